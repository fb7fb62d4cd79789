"""`conv2d`, the layer and `exact=False` on random convolutions."""

from fastequi.kernels.rules.summation import is_large

from .. import ceilings
from ..harness import figures
from ..peers import engines
from ..problems.convolutions import problems
from ..problems.workloads import Workload
from . import Suite


def has_no_exact_fft(work: Workload) -> bool:
    """Large kernels in double precision have none, and count with `exact=False`."""
    return is_large(*work.kernel) and work.dtype in ("float64", "complex128")


def _counted(engine: str, work: Workload) -> str:
    return "inexact" if has_no_exact_fft(work) and engine == "layer" else engine


SUITE = Suite(
    problems,
    engines.checked_call,
    engines.RIVALS,
    tolerance=None,
    page="docs/speed.md",
    titles=figures.TITLES,
    listed=["layer"],
    ceiling=ceilings.least_seconds,
    counted=_counted,
)
