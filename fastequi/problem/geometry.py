"""Shapes: which axis of an array is which, and where a window goes."""

from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.rules.axes import Axes
from .options import Layout, Options, Pair

_PHOTO_CHANNELS = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return a + -a % multiple


class Arrangement(NamedTuple):
    """The axes that an array has, as indices into (images, channels, rows, columns)."""

    order: tuple[int, ...]

    def spread(self, values: Sequence[int], missing: int) -> Axes:
        """An array's shape or strides, on all four axes."""
        given = dict(zip(self.order, values, strict=True))
        return Axes(*(given.get(axis, missing) for axis in range(4)))

    def pick(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(values[axis] for axis in self.order)

    def contiguous_strides(self, shape: Axes, itemsize: int) -> Axes:
        strides = [0] * 4
        for axis in reversed(self.order):
            strides[axis] = itemsize
            itemsize *= max(shape[axis], 1)
        return Axes(*strides)


def arrangement(rank: int, layout: Layout | None) -> Arrangement:
    order = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    return Arrangement((2, 3) if rank == 2 else order[4 - rank :])


def image_axes(
    shape: Sequence[int], layout: Layout | None, channels: int | None = None, name: str = "x"
) -> tuple[Arrangement, Axes]:
    """Read the shape of `x`. `channels` is the count that a 4-D weight expects."""
    if not 2 <= len(shape) <= 4:
        axes = "(N, H, W, C), (H, W, C)" if layout == "NHWC" else "(N, C, H, W), (C, H, W)"
        raise ValueError(f"{name} must have shape {axes} or (H, W), got {shape}")
    arranged = arrangement(len(shape), layout)
    image = arranged.spread(shape, 1)
    if min(image[1:]) < 1:
        raise ValueError(
            f"{name} must have at least one channel, row and column, got shape {shape}"
        )
    if layout is None and image.channels != channels and looks_like_a_photo(shape):
        expected = "" if channels is None else f" (weight expects {channels} channels)"
        raise ValueError(
            f"{name} of shape {shape} looks like a photo with its channels last{expected}; "
            "pass layout='NHWC' if it is, or layout='NCHW' if it is not"
        )
    return arranged, image


def looks_like_a_photo(shape: Sequence[int]) -> bool:
    return len(shape) > 2 and shape[-1] <= _PHOTO_CHANNELS and 2 * shape[-1] < min(shape[-3:-1])


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int  # of the input
    taps: int
    stride: int
    dilation: int
    before: int  # padding
    after: int
    mode: str  # "zeros" is "constant" with a fill of 0
    fill: complex

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.span) // self.stride + 1


def slides(size: Pair, kernel: Pair, options: Options) -> tuple[Slide, Slide]:
    """The window's motion along the rows and along the columns."""
    rows, columns = (slide(size[axis], kernel[axis], options, axis) for axis in (0, 1))
    if rows.outputs < 1 or columns.outputs < 1:
        dilated = "" if options.dilation == (1, 1) else f" with dilation {options.dilation}"
        raise ValueError(
            f"the kernel spans {rows.span}x{columns.span}{dilated}, which is larger than the "
            f"padded input, {rows.padded}x{columns.padded}; use a smaller kernel or more padding"
        )
    return rows, columns


def slide(size: int, taps: int, options: Options, axis: int) -> Slide:
    reach = options.dilation[axis] * (taps - 1)
    if isinstance(options.padding, str):
        half = (reach + options.flip) // 2
        named = {"valid": (0, 0), "same": (half, reach - half), "full": (reach, reach)}
        before, after = named[options.padding]
    else:
        before, after = options.padding[axis]
    mode = options.modes[axis]
    border = ("constant" if mode == "zeros" else mode, options.fill if mode == "constant" else 0.0)
    return Slide(size, taps, options.stride[axis], options.dilation[axis], before, after, *border)


def window(
    size: int,
    first: int,
    outputs: int,
    taps: int = 1,
    stride: int = 1,
    dilation: int = 1,
    mode: str = "constant",
) -> Slide:
    """A window that starts at cell `first` of `size`. Its padding is negative where it crops."""
    end = first + (outputs - 1) * stride + (taps - 1) * dilation + 1
    return Slide(size, taps, stride, dilation, -first, end - size, mode, 0.0)


def pointwise(size: int) -> Slide:
    return window(size, 0, size)
