"""Time the periodic heat equation, stepped in a loop, and rewrite the table of docs/hot-loops.md.

python -m bench.hot_loops
"""

import functools
import itertools
from typing import Any

import numpy as np
from numba import njit

from fastequi import Conv2d

from .harness import figures
from .harness.measure import seconds

HEAT = np.array([[0, 1, 0], [1, 6, 1], [0, 1, 0]]) / 10
LAYER = Conv2d(HEAT, padding_mode="circular")
STEPS = {8: 1000, 32: 1000, 100: 100, 500: 10}  # by side


def repeat(step: Any, x: Any, out: Any, steps: int) -> Any:
    for _ in range(steps - 1):
        step(x, out)
    return step(x, out)


def evolve(step: Any, a: Any, b: Any, steps: int) -> Any:
    for _ in range(steps):
        step(a, b)
        a, b = b, a
    return a


jitted_repeat, jitted_evolve = njit(repeat), njit(evolve)


@njit(fastmath=True)
def evolve_by_hand(a: Any, b: Any, steps: int) -> Any:
    """The same nine taps as plain loops. Unsigned indices let the interior vectorise."""
    k0, k1, k2, k3, k4, k5, k6, k7, k8 = HEAT.astype(a.dtype).ravel()
    side = len(a)

    def cell(a, up, i, down, left, j, right):
        return (
            (k0 * a[up, left] + k1 * a[up, j] + k2 * a[up, right])
            + (k3 * a[i, left] + k4 * a[i, j] + k5 * a[i, right])
            + (k6 * a[down, left] + k7 * a[down, j] + k8 * a[down, right])
        )

    for _ in range(steps):
        for i in range(side):
            up, down = np.uint64(i - 1 if i else side - 1), np.uint64(i + 1 if i < side - 1 else 0)
            for j in range(side - 2):
                left, middle, right = np.uint64(j), np.uint64(j + 1), np.uint64(j + 2)
                b[i, middle] = cell(a, up, i, down, left, middle, right)
            b[i, 0] = cell(a, up, i, down, side - 1, 0, 1)
            b[i, side - 1] = cell(a, up, i, down, side - 2, side - 1, 0)
        a, b = b, a
    return a


def evolve_with_scipy(a: Any, b: Any, steps: int) -> Any:
    from scipy.ndimage import correlate

    return evolve(lambda x, out: correlate(x, HEAT, out, "wrap"), a, b, steps)


LOOPS = {
    "Plan in `@njit`": lambda a, *rest: jitted_evolve(LAYER.plan(a.shape, a.dtype), a, *rest),
    "Plan from Python": lambda a, *rest: evolve(LAYER.plan(a.shape, a.dtype), a, *rest),
    "Hand-written stencil": evolve_by_hand,
    "`scipy.ndimage`": evolve_with_scipy,
}


def _row(side: int, dtype: str) -> list[str]:
    a = np.random.default_rng(0).random((side, side), dtype)
    b, steps = np.empty_like(a), STEPS[side]
    for loop in LOOPS.values():
        np.testing.assert_allclose(loop(a, b, 1), LAYER(a), rtol=1e-5)
    calls = [functools.partial(loop, a, b, steps) for loop in LOOPS.values()]
    times = np.min([[seconds(call) for call in calls] for _ in range(5)], 0) / steps * 1e6
    return [f"{side}x{side}", dtype, *(f"{float(f'{time:.2g}'):g}" for time in times)]


def main() -> None:
    rows = itertools.starmap(_row, itertools.product(STEPS, ("float32", "float64")))
    print(table := figures.table(["Grid", "Type", *LOOPS], rows, 2))
    figures.fill_in("docs/hot-loops.md", {"heat": table})


if __name__ == "__main__":
    main()
