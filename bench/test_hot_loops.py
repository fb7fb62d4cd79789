"""The periodic heat equation, stepped in a loop. Each time is for all of a case's steps."""

import numpy as np
import pytest
from numba import njit, prange

from fastequi import Conv2d

HEAT = np.array([[0, 1, 0], [1, 6, 1], [0, 1, 0]]) / 10
LAYER = Conv2d(HEAT, padding_mode="circular")
STEPS = {8: 10_000, 32: 10_000, 100: 1000, 500: 100}  # by side


def evolve(step, a, b, steps):
    for _ in range(steps):
        step(a, b)
        a, b = b, a
    return a


jitted_evolve = njit(evolve)


@njit(fastmath=True)
def evolve_by_hand(a, b, steps):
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


def evolve_with_scipy(a, b, steps):
    correlate = pytest.importorskip("scipy.ndimage").correlate
    return evolve(lambda x, out: correlate(x, HEAT, out, "wrap"), a, b, steps)


LOOPS = {
    "plan in njit": lambda a, *rest: jitted_evolve(LAYER.plan(a.shape, a.dtype), a, *rest),
    "plan in Python": lambda a, *rest: evolve(LAYER.plan(a.shape, a.dtype), a, *rest),
    "loops in njit": evolve_by_hand,
    "scipy": evolve_with_scipy,
}


@pytest.mark.benchmark(max_time=0.1, min_rounds=3)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("side", STEPS)
def test_heat(benchmark, side, dtype, loop):
    a = np.random.default_rng(0).random((side, side), dtype)
    b, expected = np.empty_like(a), LAYER(a)
    np.testing.assert_allclose(LOOPS[loop](a, b, 1), expected, rtol=1e-5)
    benchmark.group = f"heat {side}x{side} {dtype}, {STEPS[side]} steps"
    benchmark(LOOPS[loop], a, b, STEPS[side])


@njit(parallel=True)
def evolve_ensemble(plan, a, b, steps):
    for member in prange(len(a)):
        jitted_evolve(plan, a[member], b[member], steps)


@pytest.mark.benchmark(group="16 heat equations, 32x32 float32, 1000 steps", max_time=0.2)
def test_ensemble_in_prange(benchmark):
    a = np.random.default_rng(0).random((16, 32, 32), np.float32)
    arguments = LAYER.plan(a.shape[1:], a.dtype), a, a.copy(), 1000
    evolve_ensemble(*arguments)
    benchmark(evolve_ensemble, *arguments)
