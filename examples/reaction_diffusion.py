"""Gray-Scott reaction and diffusion on a torus, with the whole time loop in one jitted function."""

import time

import matplotlib.pyplot as plt
import numpy as np
from numba import njit
from scipy import ndimage

import fastequi

SIDE, STEPS, SCIPY_STEPS = 128, 10_000, 500
FEED, KILL = np.float32(0.055), np.float32(0.062)
LAPLACIAN = np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]], np.float32) / 20
DIFFUSION = np.array([[LAPLACIAN], [LAPLACIAN / 2]])  # one kernel for each chemical


def react(u, v, diffused_u, diffused_v):
    reaction = u * v * v
    new_u = u + diffused_u - reaction + FEED - FEED * u
    new_v = v + diffused_v + reaction - (FEED + KILL) * v
    return new_u, new_v


react_in_one_cell = njit(react)


@njit
def simulate(diffuse, start, steps):
    state, change = start.copy(), np.empty_like(start)
    u, v, du, dv = state[0].ravel(), state[1].ravel(), change[0].ravel(), change[1].ravel()
    for _ in range(steps):
        diffuse(state, change)
        for i in range(len(u)):
            u[i], v[i] = react_in_one_cell(u[i], v[i], du[i], dv[i])
    return state


def simulate_with_scipy(start, steps):
    u, v = start
    for _ in range(steps):
        du = ndimage.correlate(u, DIFFUSION[0, 0], mode="wrap")
        dv = ndimage.correlate(v, DIFFUSION[1, 0], mode="wrap")
        u, v = react(u, v, du, dv)
    return np.array([u, v])


seeds = ndimage.maximum_filter(np.random.default_rng(1).random((SIDE, SIDE)) < 6e-4, 7, mode="wrap")
start = np.array([1 - 0.5 * seeds, 0.01 + 0.5 * seeds], np.float32)
layer = fastequi.Conv2d(DIFFUSION, groups=2, padding_mode="circular")
diffuse = layer.plan(start.shape, start.dtype)
early = simulate(diffuse, start, SCIPY_STEPS)  # this call compiles

began = time.perf_counter()
late = simulate(diffuse, start, STEPS)
print(f"fastequi in @njit: {(time.perf_counter() - began) / STEPS * 1e6:.1f} us a step")

began = time.perf_counter()
usual = simulate_with_scipy(start, SCIPY_STEPS)
print(f"SciPy and NumPy: {(time.perf_counter() - began) / SCIPY_STEPS * 1e6:.1f} us a step")
np.testing.assert_allclose(early, usual, atol=1e-3)

shifted = simulate(diffuse, np.roll(start, (37, 50), (1, 2)), STEPS)
assert np.array_equal(shifted, np.roll(late, (37, 50), (1, 2)))
print(f"After {STEPS} steps, a shifted start gives the shifted pattern to the last bit.")

figure, panels = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
titles = f"Step {SCIPY_STEPS}", f"Step {STEPS}", "The same, from a shifted start"
for panel, title, state in zip(panels, titles, (early, late, shifted), strict=True):
    panel.imshow(state[1], cmap="magma", vmin=0, vmax=0.45)
    panel.set(title=title, xticks=[], yticks=[])
figure.savefig("reaction_diffusion.png")
