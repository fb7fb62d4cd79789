"""Hypothesis strategies for valid calls of a convolution."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from support import MODES, in_layout, whole_numbers

import fastequi


@dataclass(repr=False)
class Call:
    x: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None
    options: dict
    rank: int = 2

    def __repr__(self):
        arrays = (a if a is None else (a.shape, a.dtype.str) for a in self.arrays)
        return f"Call({', '.join(map(str, arrays))}, {self.options}, {self.rank})"

    @property
    def arrays(self):
        return self.x, self.weight, self.bias

    def run(self, **changes):
        return getattr(fastequi, f"conv{self.rank}d")(*self.arrays, **self.options | changes)

    def expected(self, **changes):
        return getattr(fastequi.reference, f"conv{self.rank}d")(
            *self.arrays, **self.options | changes
        )

    def transposed(self, y, **changes):
        function = getattr(fastequi, f"conv_transpose{self.rank}d")
        return function(y, self.weight, output_size=self.x.shape, **self.options | changes)

    def weight_gradient(self, y, **changes):
        function = getattr(fastequi, f"conv{self.rank}d_weight_grad")
        return function(self.x, self.weight.shape, y, **self.options | changes)

    def layer(self):
        return getattr(fastequi, f"Conv{self.rank}d")(self.weight, self.bias, **self.options)


def _pairs(values):
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


# Around the lane counts and tile widths of every instruction set.
_CHANNELS = ((1, 1, 1), (1, 3, 2), (1, 2, 7), (1, 17, 33), (1, 40, 70), (1, 20, 1), (2, 3, 9),
             (3, 1, 1), (3, 1, 2), (19, 1, 1), (70, 1, 1))  # fmt: skip


@st.composite
def calls(draw, dtypes=("float32",), values=whole_numbers, modes=MODES):
    """Every argument that moves a window. The input has all four axes."""
    groups, inputs, outputs = draw(st.sampled_from(_CHANNELS))
    kernel, dilation = draw(_pairs((3, 1, 2, 5))), draw(_pairs((1, 1, 2, 5)))
    widths = _pairs((0, 1, 2, 11))
    padding = draw(st.sampled_from(("same", "full", "valid")) | st.tuples(widths, widths))
    mode = draw(st.sampled_from(modes) | _pairs(modes))
    size = []
    for axis in (0, 1):
        span = dilation[axis] * (kernel[axis] - 1) + 1
        added = {"same": span, "full": span, "valid": 0}.get(padding)
        least = max(1, span - (sum(padding[axis]) if added is None else added))
        size.append(least + draw(st.sampled_from((6, 0, 1, 3, 16, 37))))
    options = {
        "stride": draw(_pairs((1, 1, 2, 3))),
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "padding_mode": mode,
        "fill": 2 if "constant" in mode else 0,
        "layout": draw(st.sampled_from(("NCHW", "NHWC"))),
        "flip": draw(st.booleans()),
    }
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(dtypes))
    x = values(rng, (draw(st.integers(1, 3)), groups * inputs, *size), dtype)
    shares_kernel = inputs == outputs == 1 and draw(st.booleans())
    weight = values(rng, kernel if shares_kernel else (groups * outputs, inputs, *kernel), dtype)
    bias_shape = draw(st.sampled_from((None, (), (groups * outputs,))))
    bias = None if bias_shape is None else np.asarray(values(rng, bias_shape, dtype))
    return Call(in_layout(x, options["layout"]), weight, bias, options)


@st.composite
def ranked_calls(draw, dtypes=("float32",), values=whole_numbers):
    """Any rank, any number of leading axes, and a border for each side."""
    rank = draw(st.sampled_from((3, 1, 2)))

    def each(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    groups, inputs, outputs = draw(st.sampled_from(((1, 1, 1), (1, 3, 2), (3, 1, 1), (2, 2, 9))))
    kernel, dilation = each(3, 1, 2), each(1, 1, 2)
    sided = ("constant", "reflect"), ("replicate", "constant"), ("zeros", "symmetric")
    modes = each(*MODES, "constant", *sided)
    fills = [(2, 3) if m == "constant" else 2 * ("constant" in m) for m in modes]
    layouts = ("NCL", "NLC"), ("NCHW", "NHWC"), ("NCDHW", "NDHWC")
    options = {
        "stride": each(1, 1, 2),
        "padding": draw(st.sampled_from(("same", each((0, 0), (1, 2), (6, 7))))),
        "dilation": dilation,
        "groups": groups,
        "padding_mode": modes,
        "fill": draw(st.sampled_from((0, tuple(fills)))),
        "layout": draw(st.sampled_from(layouts[rank - 1])),
        "flip": draw(st.booleans()),
    }
    size = [d * (k - 1) + more for d, k, more in zip(dilation, kernel, each(4, 1, 2), strict=True)]
    size[-1] += draw(st.sampled_from((0, 17)))
    leading = draw(st.sampled_from(((2,), (), (1,), (2, 3), (2, 1, 2))))
    channels = groups * inputs
    shape = (*size, channels) if options["layout"].endswith("C") else (channels, *size)
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(dtypes))
    shares_kernel = inputs == outputs == 1 and draw(st.booleans())
    weight = values(rng, kernel if shares_kernel else (groups * outputs, inputs, *kernel), dtype)
    bias_shape = draw(st.sampled_from((None, (), (groups * outputs,))))
    bias = None if bias_shape is None else np.asarray(values(rng, bias_shape, dtype))
    return Call(values(rng, (*leading, *shape), dtype), weight, bias, options, rank)
