"""`fastequi.ndimage` beside `scipy.ndimage`, with the same arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastequi import ndimage

from ..problems.ndimage import Call, problems
from . import Suite


def _call(engine: str, work: Call) -> Callable[[], Any]:
    import scipy.ndimage

    function = getattr(scipy.ndimage if engine == "scipy" else ndimage, work.function)
    exactness = {"exact": False} if engine == "inexact" else {}
    return functools.partial(function, work.input(), **work.arguments(), **exactness)


def _tolerance(work: Call) -> float:
    """SciPy truncates an integer after every pass, and a wide derivative cancels."""
    return 5e-2 if np.dtype(work.arguments().get("output", work.dtype)).kind == "u" else 1e-2


def _family(work: Call) -> str:
    rank = len(work.shape)
    return f"{rank}-D, {'large' if math.prod(work.shape) > 500_000 else 'small'}"


SUITE = Suite(
    problems,
    _call,
    dict.fromkeys(("default", "inexact"), ("scipy",)),
    tolerance=_tolerance,
    page="docs/ndimage.md",
    count=156,
    titles={"default": "the default", "inexact": "`exact=False`"},
    listed=["default"],
    family=_family,
)
