"""Images and large kernels of full rank on which an FFT's estimates are hard to round."""

import numpy as np


def stars(rng, size, density):
    return np.where(rng.random(size) < density, rng.pareto(1, size), 0)


def _place(size):
    """Coordinates from 0 to 1."""
    return np.meshgrid(*(np.linspace(0, 1, side) for side in size), indexing="ij")


def _noise_with(value, count):
    def image(rng, size, kind):
        x = rng.standard_normal(size)
        x.flat[rng.choice(x.size, count)] = rng.choice(np.ravel(value), count)
        return x

    return image


def _noise_where(is_inside, value):
    return lambda rng, size, kind: np.where(
        is_inside(*_place(size)), value, rng.standard_normal(size)
    )


def _in_disc(rows, columns):
    return np.hypot(rows - 0.5, columns - 0.5) < 0.35


def _sparse_and_not_finite(rng, size, kind):
    x = stars(rng, size, 0.002)
    x.flat[rng.choice(x.size, 3)] = np.inf, -np.inf, np.nan
    return x


def _bright_patch(rng, size, kind):
    return rng.standard_normal(size) * np.where(np.maximum(*_place(size)) < 0.2, 1e4, 1)


# Each is a function of a generator, a size, and the `finfo` of the type that it is meant for.
IMAGES = {
    "noise": lambda rng, size, kind: rng.standard_normal(size),
    "photo": lambda rng, size, kind: rng.integers(0, 256, size),
    "mask": lambda rng, size, kind: rng.random(size) < 0.05,
    "offset": lambda rng, size, kind: rng.standard_normal(size) + 1e4,
    "stars on an offset": lambda rng, size, kind: (
        rng.standard_normal(size) + 3e3 + 1e8 * stars(rng, size, 0.0003)
    ),
    "flat": lambda rng, size, kind: np.full(size, 0.7),
    "zeros": lambda rng, size, kind: np.zeros(size),
    "discs": lambda rng, size, kind: np.where(_in_disc(*_place(size)), 0.7, 0.2),
    "stripes": lambda rng, size, kind: np.tile(rng.random((size[0], 1)), size[1]),
    "ramp": lambda rng, size, kind: np.add(*_place(size)),
    "30 orders": lambda rng, size, kind: (
        rng.standard_normal(size) * 10 ** rng.uniform(-15, 15, size)
    ),
    "30 orders, sorted": lambda rng, size, kind: (
        rng.standard_normal(size) * 1e30 ** (_place(size)[1] - 0.5)
    ),
    "tiny": lambda rng, size, kind: rng.standard_normal(size) * float(kind.tiny) ** 0.45,
    "subnormal": lambda rng, size, kind: stars(rng, size, 0.2) * (float(kind.tiny) / 1e4),
    "huge": lambda rng, size, kind: rng.standard_normal(size) * 1e33,
    "overflowing": lambda rng, size, kind: rng.uniform(-1, 1, size) * (float(kind.max) / 10),
    "few stars": lambda rng, size, kind: stars(rng, size, 0.0005),
    "many stars": lambda rng, size, kind: stars(rng, size, 0.01),
    "stars on noise": _noise_with([6e4, 1e6, -3e8], 12),
    "bright patch": _bright_patch,
    "half empty": _noise_where(lambda rows, columns: columns > 0.5, 0),
    "hot pixel": _noise_with(1e30, 1),
    "fill value": _noise_where(lambda rows, columns: rows + columns < 0.7, 9.97e36),
    "NaN": _noise_with(np.nan, 1),
    "NaN region": _noise_where(_in_disc, np.nan),
    "infinities": _noise_with([np.inf, -np.inf], 6),
    "infinite region": _noise_where(lambda rows, columns: rows + columns < 0.5, np.inf),
    "sparse and not finite": _sparse_and_not_finite,
}


def bell(shape, widths):
    """It is askew and off its centre, and so has no structure. Its edges lie `widths` out."""
    rows, columns = (
        widths * (2 * place - 1.01) * (side > 1)
        for place, side in zip(_place(shape), shape, strict=True)
    )
    values = np.exp(-(rows**2 + rows * columns / 2 + columns**2) / 2)
    return values / values.sum()


def _less_its_mean(kernel):
    return kernel - kernel.mean()


def _odd(kernel):
    return kernel - kernel[:, ::-1]


def _with_one(value, others):
    def kernel(rng, shape):
        values = others * rng.random(shape)
        values[3, 20] = value
        return values

    return kernel


KERNELS = {
    "noise": lambda rng, shape: rng.standard_normal(shape),
    "whole numbers": lambda rng, shape: rng.integers(-1, 3, shape),
    "narrow bell": lambda rng, shape: bell(shape, 11),
    "cancelling": lambda rng, shape: bell(shape, 4) - bell(shape, 3),
    "cancelling noise": lambda rng, shape: _less_its_mean(rng.standard_normal(shape)),
    "odd": lambda rng, shape: _odd(rng.standard_normal(shape)),
    "nearly a shift": _with_one(1, 1e-20),
    "infinite": _with_one(np.inf, 1),
}
