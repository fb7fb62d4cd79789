"""Seeded random calls of every function in `ndimage`, on any rank."""

import functools

import numpy as np

from fastequi import ndimage

MODES = "reflect", "constant", "nearest", "mirror", "wrap"
SMOOTHING = "gaussian_filter", "gaussian_filter1d", "uniform_filter", "uniform_filter1d"


def draw(rng, name, ndim, mode=None):
    """Keywords for a function. No window reaches over 4 cells to either side."""

    def each(count, make):
        return tuple(make() for _ in range(count)) if rng.random() < 0.6 else make()

    def any_mode():
        return mode or str(rng.choice(MODES))

    is_1d = name.endswith("1d")
    given = {"cval": float(rng.choice([0, 2.5]))}
    if is_1d or name in ("sobel", "prewitt"):
        given["axis"], count = int(rng.integers(-ndim, ndim)), 1 if is_1d else ndim
    else:
        most = min(ndim, 3) if name.startswith("co") else ndim
        count = int(rng.choice([most, rng.integers(1, most + 1)]))
        given["axes"] = tuple(rng.permutation(ndim)[:count].tolist())
    is_single = is_1d or name.startswith("co")
    given["mode"] = any_mode() if is_single else each(count, any_mode)
    if name.startswith("co"):
        shape = rng.integers(1, 6, count)
        given["weights"] = rng.standard_normal(shape) * (rng.random(shape) < rng.choice([0.7, 1]))
        given["origin"] = -int(rng.integers(2)) * int(min(shape) > 1)
    elif name.startswith("uniform"):
        given["size"] = (
            int(rng.integers(2, 6)) if is_1d else each(count, lambda: rng.integers(1, 6))
        )
        given["origin"] = -int(rng.integers(2))
    elif is_1d:
        given |= {"sigma": rng.uniform(0.4, 1), "order": int(rng.integers(4))}
    elif name.startswith("gaussian"):
        sigmas = ndim if name.endswith("magnitude") else count
        given["sigma"] = each(sigmas, lambda: rng.choice([0, 0.6, 0.8, 1]))
        if name == "gaussian_filter":
            given["order"] = each(count, lambda: int(rng.choice([0, 0, 0, 1, 2])))
    return given


def calls(name, ndim, count=4, mode=None):
    """The function with its keywords, which are also its `keywords`."""
    rng = np.random.default_rng([ndim, *name.encode()])
    function = getattr(ndimage, name)
    return [functools.partial(function, **draw(rng, name, ndim, mode)) for _ in range(count)]
