"""Makes a checkout's top-level `kernels/` importable as `fastequi.kernels`.

An installed copy has that folder here, and Python prefers it to this file.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

__path__ = [str(Path(__file__).resolve().parents[1] / "kernels")]

if TYPE_CHECKING:  # which cannot follow `__path__`

    def __getattr__(name: str) -> Any: ...
