"""`conv2d`, the layer and `exact=False` on random convolutions."""

from .. import ceilings
from ..harness import figures
from ..peers import engines
from ..problems.convolutions import problems
from . import Suite

SUITE = Suite(
    problems,
    engines.checked_call,
    engines.RIVALS,
    tolerance=None,
    page="docs/speed.md",
    titles=figures.TITLES,
    listed=["layer"],
    ceiling=ceilings.least_seconds,
)
