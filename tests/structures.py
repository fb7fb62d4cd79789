"""Kernels of each structure, and the sums that docs/exactness.md states for them, in NumPy."""

import math

import numpy as np
from calls import Call
from hypothesis import strategies as st
from summation_model import _FMA
from support import MODES, in_layout, noise


def bell(size, sigma=None):
    values = np.exp(-0.5 * (np.linspace(-1, 1, size) * (size - 1) / 2 / (sigma or size / 5)) ** 2)
    return values / values.sum()


def separable(rng, shape):
    return np.outer(*(rng.uniform(0.5, 2, n) * rng.choice([-1, 1], n) for n in shape))


def box(rng, shape):
    return np.full(shape, rng.uniform(0.1, 3) / math.prod(shape))


def symmetric(rng, shape, signs=(1, 1)):
    kernel = rng.standard_normal(shape)
    kernel = kernel + signs[0] * kernel[::-1]
    return kernel + signs[1] * kernel[:, ::-1]


def odd(rng, shape):
    return symmetric(rng, shape, (-1, -1))


def sparse(rng, shape):
    kernel = np.zeros(shape)
    kernel.flat[rng.choice(kernel.size, kernel.size // 4, replace=False)] = 1
    return kernel * rng.standard_normal(shape)


def dyadic(rng, shape):
    return rng.integers(-2, 4, shape) / 8


def binomial(_, shape):
    return np.outer(*([math.comb(n - 1, k) / 2 ** (n - 1) for k in range(n)] for n in shape))


SHAPES = {
    separable: [(5, 5), (3, 9), (8, 6), (19, 17)],
    box: [(5, 5), (1, 27), (9, 14), (39, 21)],
    symmetric: [(9, 9), (10, 12)],
    odd: [(9, 9), (12, 7)],
    sparse: [(5, 5), (9, 11)],
    dyadic: [(3, 3), (2, 5)],
    binomial: [(3, 3), (5, 5)],
}


def image(rng, shape, dtype):
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)
    return noise(rng, shape, dtype)


@st.composite
def structured_calls(draw, dtypes=("f4", "f4", "f8", "u1", "i2"), modes=MODES):
    """The padding is "same", and the input has all four axes."""
    rng, make = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(list(SHAPES)))
    shape, dtype = draw(st.sampled_from(SHAPES[make])), draw(st.sampled_from(dtypes))
    groups, outputs = draw(st.sampled_from([(1, 1), (3, 1), (3, 1), (20, 1), (1, 3), (2, 2)]))
    weight = make(rng, shape)
    if outputs > 1 or draw(st.booleans()):
        makers = draw(st.sampled_from([[make], [make, noise, box]]))
        kernels = [makers[n % len(makers)](rng, shape) for n in range(groups * outputs)]
        weight = np.array(kernels)[:, None]
    mode = draw(st.sampled_from(modes) | st.tuples(*[st.sampled_from(modes)] * 2))
    steps = st.tuples(*[st.sampled_from((1, 1, 1, 2, 3))] * 2)
    options = {
        "stride": draw(steps),
        "padding": "same",
        "dilation": draw(steps),
        "groups": groups,
        "padding_mode": mode,
        "fill": draw(st.sampled_from((2, 0.3))) if "constant" in mode else 0,
        "layout": draw(st.sampled_from(("NCHW", "NHWC"))),
        "flip": draw(st.booleans()),
    }
    size = draw(st.sampled_from((12, 1, 7, 30))), draw(st.sampled_from((78, 1, 6, 18, 150)))
    x = image(rng, (draw(st.integers(1, 2)), groups, *size), dtype)
    bias = draw(st.sampled_from((None, np.asarray(3.0), rng.standard_normal(groups * outputs))))
    return Call(in_layout(x, options["layout"]), weight, bias, options)


def _chain(terms, weights):
    total = terms[0].dtype.type(0)
    for term, weight in zip(terms, weights, strict=True):
        total = _FMA[term.dtype](term, term.dtype.type(weight), total)
    return total


def _tree(terms, weights):
    if len(terms) <= 8:
        return _chain(terms, weights)
    end = len(terms) - len(terms) % 4
    fours = [_chain(terms[i : i + 4], weights[i : i + 4]) for i in range(0, end, 4)]
    total = _tree(fours, [1] * len(fours))
    return _chain([total, *terms[end:]], [1, *weights[end:]])


def _power_of_two(value):
    return 2.0 ** (math.frexp(value)[1] - 1)


def modelled(make, x, kernel, bias):
    """Of a plane, without padding, under a kernel of fractions."""
    kernel, (rows, columns) = kernel.astype(x.dtype), kernel.shape
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape)
    cells = [[windows[..., u, v] for u in range(rows)] for v in range(columns)]
    if make is box:
        cell = min(1, _power_of_two(kernel[0, 0]))
        total = _tree([_tree(column, [cell] * rows) for column in cells], [1] * columns)
        scale = kernel[0, 0] / cell
    elif make is separable:
        p, q = np.unravel_index(abs(kernel).argmax(), kernel.shape)
        down = kernel[:, q] / x.dtype.type(2 * _power_of_two(abs(kernel[:, q]).sum()))
        total, scale = _chain([_chain(column, down) for column in cells], kernel[p] / down[p]), 1
    else:
        sign, sums = 1 if make is symmetric else -1, []
        for v, column in enumerate(cells):
            pairs = [(column[u], column[-1 - u]) for u in range(rows // 2)]
            folded = [_chain(pair, [0.5, 0.5 * sign]) for pair in pairs]
            folded += [column[rows // 2] / 2] * (rows % 2)
            sums.append(_chain(folded, kernel[: len(folded), min(v, columns - 1 - v)]))
        total, scale = _chain(sums, [1 if 2 * v < columns else sign for v in range(columns)]), 2
    return _FMA[x.dtype](total, x.dtype.type(scale), x.dtype.type(bias))
