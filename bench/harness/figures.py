"""Write figures into the docs, each between its `<!-- name -->` and `<!-- /name -->`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
TITLES = {"conv2d": "`conv2d`", "layer": "layer", "inexact": "`exact=False`"}


def table(head: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(head) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def fill_in(page: str, texts: Mapping[str, str], root: Path = ROOT) -> None:
    text = re.sub(
        rf"<!-- ({'|'.join(texts)}) -->\n.*?<!-- /\1 -->",
        lambda match: f"<!-- {match[1]} -->\n\n{texts[match[1]]}\n\n<!-- /{match[1]} -->",
        (root / page).read_text("utf-8"),
        flags=re.DOTALL,
    )
    (root / page).write_text(text, "utf-8")


def save_chart(figure: Any, path: Path) -> None:
    """The same figure always gives the same file."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastequi"}):
        figure.savefig(path, metadata={"Date": None})
