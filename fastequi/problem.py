"""One immutable, validated description of a convolution. Everything downstream reads only this."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from . import dtypes, geometry
from .dtypes import DType, Types
from .geometry import Slide
from .kernels import summation
from .kernels.cpu.copy import Axes
from .low_rank import Ranks
from .options import Options


class Spec(NamedTuple):
    """An array without its data. Strides are in bytes; None means C order."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None = None


class View(NamedTuple):
    """An array on all four axes, whatever its rank and layout."""

    shape: Axes
    strides: Axes
    dtype: DType

    @property
    def is_interleaved(self) -> bool:
        """Whether a pixel's channels lie closer together than a row's pixels."""
        return self.shape.channels > 1 and abs(self.strides.channels) < abs(self.strides.columns)


@dataclass(frozen=True)
class Problem:
    x: View
    out: View
    out_shape: tuple[int, ...]  # as the caller sees it
    rows: Slide
    columns: Slide
    groups: int
    shares_kernel: bool  # a 2-D weight, which filters each channel
    bias_per_channel: bool
    types: Types
    options: Options
    reuses_weights: bool = True  # False if they are prepared anew for each call
    ranks: Ranks = Ranks()  # noqa: RUF009

    @property
    def inputs(self) -> int:
        """Real input channels in a group: a complex channel is two."""
        return self.x.shape.channels // self.groups * (1 + self.types.reads_complex)

    @property
    def outputs(self) -> int:
        """Real output channels in a group."""
        return self.out.shape.channels // self.groups * (1 + self.types.is_complex)

    @property
    def area(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def taps(self) -> int:
        """Terms in the sum for one real output."""
        return self.inputs * self.area

    @property
    def multiply_adds(self) -> int:
        images, _, rows, columns = self.out.shape
        return images * self.groups * self.outputs * rows * columns * self.taps

    @property
    def sum_type(self) -> DType:
        is_large = summation.is_large(self.rows.taps, self.columns.taps)
        return dtypes.FLOAT64 if is_large else self.types.precision

    @property
    def converts_x(self) -> bool:
        """Whether x holds anything but the very values that are summed."""
        return not self.x.dtype == self.types.precision == self.sum_type or self.types.reads_complex

    @property
    def converts_sums(self) -> bool:
        return not self.out.dtype == self.types.rounded == self.types.precision == self.sum_type

    def __str__(self) -> str:
        def cross(*numbers: int) -> str:
            return "x".join(map(str, numbers))

        rows, columns, options = self.rows, self.columns, self.options
        weight = self.out.shape.channels, self.x.shape.channels // self.groups
        padding = (rows.before, rows.after), (columns.before, columns.after)
        return ", ".join(
            [
                f"x {cross(*self.x.shape)} {self.x.dtype.name} in {options.layout or 'NCHW'}",
                f"weight {cross(*weight, rows.taps, columns.taps)}",
                f"stride {cross(*options.stride)}",
                f"dilation {cross(*options.dilation)}",
                f"padding {padding} {'/'.join(dict.fromkeys(options.modes))}",
                *filter(None, [options.activation]),
            ]
        )


def check_weights(weight: Spec, bias: Spec | None, options: Options) -> None:
    """Everything that can be known to be wrong before there is an input."""
    dtypes.check("weight", weight.dtype)
    if len(weight.shape) not in (2, 4) or 0 in weight.shape:
        raise ValueError(
            f"weight must have shape (O, C/groups, kH, kW) or (kH, kW), with no empty axis, "
            f"got {weight.shape}"
        )
    if bias is not None:
        if bias.dtype.kind == "U":
            raise TypeError(
                "bias has type str: it is the argument after the weight, as in PyTorch. Pass a "
                "padding by name, as in padding='same' or padding_mode='reflect'"
            )
        dtypes.check("bias", bias.dtype)
        if len(bias.shape) > 1:
            raise ValueError(
                f"bias must be a scalar or one value a channel, got shape {bias.shape}"
            )
    if len(weight.shape) == 4:
        if weight.shape[0] % options.groups:
            raise ValueError(
                f"groups={options.groups} must divide the weight's {weight.shape[0]} "
                "output channels"
            )
        _check_bias(bias, weight.shape[0])


def _check_bias(bias: Spec | None, channels: int) -> None:
    if bias is not None and bias.shape not in ((), (channels,)):
        raise ValueError(
            f"bias must be a scalar or have shape ({channels},), one value for each output "
            f"channel, got shape {bias.shape}"
        )


def describe(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    options: Options,
    out: Spec | None,
    channels_last: bool = False,
) -> Problem:
    """`channels_last` is `arrays.Origin`'s, and gives the strides of a result that has no `out`."""
    check_weights(weight, bias, options)
    shares_kernel, groups = len(weight.shape) == 2, options.groups
    expected = None if shares_kernel else weight.shape[1] * groups
    arranged, image = geometry.image_axes(x.shape, options.layout, expected)
    if shares_kernel:
        if groups not in (1, image.channels):
            raise ValueError(
                f"a 2-D weight filters each of the {image.channels} channels separately; "
                f"leave out groups={groups}"
            )
        groups = image.channels
        _check_bias(bias, groups)
    elif image.channels != expected:
        fitting, rest = divmod(image.channels, weight.shape[1])
        hint = "" if rest or weight.shape[0] % fitting else f"; groups={fitting} would fit"
        raise ValueError(
            f"x of shape {x.shape} has {image.channels} channels in layout "
            f"{options.layout or 'NCHW'}, but weight of shape {weight.shape} with "
            f"groups={groups} needs {expected}{hint}"
        )

    dtypes.check("x", x.dtype)
    types = dtypes.resolve(x.dtype, weight.dtype, bias and bias.dtype, options.fill, options.dtype)
    if options.activation and types.is_complex:
        raise TypeError(
            f"activation={options.activation!r} needs a real result, not {types.result}"
        )

    rows, columns = geometry.slides(image[2:], (weight.shape[-2], weight.shape[-1]), options)
    channels = groups if shares_kernel else weight.shape[0]
    result = Axes(image.images, channels, rows.outputs, columns.outputs)
    result_axes = geometry.arrangement(max(len(x.shape), 2 if shares_kernel else 3), options.layout)
    out = check_out(out, result_axes.pick(result), types.result)
    if channels_last and out.strides is None:
        out = with_channels_last(out)
    return Problem(
        view(x, arranged),
        view(out, result_axes),
        out.shape,
        rows,
        columns,
        groups,
        shares_kernel,
        bias is not None and bias.shape != (),
        types,
        options,
    )


def with_channels_last(array: Spec) -> Spec:
    """A four-axis array whose second axis is the fastest in memory."""
    strides = geometry.arrangement(4, "NHWC").contiguous_strides
    return array._replace(strides=tuple(strides(Axes(*array.shape), array.dtype.itemsize)))


def view(array: Spec, arranged: geometry.Arrangement) -> View:
    shape = arranged.spread(array.shape, 1)
    usual = arranged.contiguous_strides(shape, array.dtype.itemsize)
    given = usual if array.strides is None else arranged.spread(array.strides, 0)
    # Strides that are never stepped along are arbitrary, and must not hide the layout.
    is_usual = 0 in shape or all(
        n == 1 or a == b for n, a, b in zip(shape, given, usual, strict=True)
    )
    return View(shape, usual if is_usual else given, array.dtype)


def check_out(out: Spec | None, shape: tuple[int, ...], dtype: DType) -> Spec:
    """The result's description, which a given `out` must match."""
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize >= 2**56:
        raise too_large(shape, dtype)
    if out is None:
        return Spec(shape, dtype)
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape {shape}, got {out.shape}")
    if dtypes.native(out.dtype) != dtype:
        raise TypeError(f"out must have the result's type {dtype}, got {out.dtype}; see dtype=")
    if out.strides is not None and 0 not in shape and _overlaps_itself(out.strides, out):
        raise ValueError(f"out has elements that share memory (strides {out.strides}); pass a copy")
    return out


def _overlaps_itself(strides: tuple[int, ...], array: Spec) -> bool:
    reach = array.dtype.itemsize
    for stride, size in sorted(zip(map(abs, strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def too_large(shape: tuple[int, ...], dtype: DType) -> ValueError:
    size = math.prod(shape) * dtype.itemsize / 2**30
    return ValueError(
        f"the result, {dtype} of shape {shape}, is too large to allocate ({size:.3g} GiB); "
        "check padding, or pass a memory-mapped out"
    )


def check_allocation(shape: tuple[int, ...], dtype: DType) -> None:
    """Fail before any planning or compiling if the system would refuse the result."""
    try:
        np.empty(shape, dtype)
    except MemoryError:
        raise too_large(shape, dtype) from None
