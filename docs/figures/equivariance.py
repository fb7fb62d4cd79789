"""Run the examples of docs/equivariance.md, and draw the reports that it shows."""

import re
from pathlib import Path

HERE = Path(__file__).parent
page, scope = (HERE.parent / "equivariance.md").read_text("utf-8"), {}
for example in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
    exec(example, scope)
for name in re.findall(r"figures/equivariance-(\w+)\.png", page):
    scope[name].plot().savefig(HERE / f"equivariance-{name}.png", dpi=80)
