"""Shapes: which axis of an array is which, and where a window goes."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..kernels.rules.axes import Axes
from .options import Border, Layout, Options, layouts, spatial_letters

_PHOTO_CHANNELS = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return a + -a % multiple


def cross(numbers: Iterable[int]) -> str:
    return "x".join(map(str, numbers))


def axes(values: Iterable[int]) -> Axes:
    """A number for the images, for the channels, and for each spatial axis, by name."""
    values = tuple(values)
    return (Axes if len(values) == 4 else _axes_of(len(values) - 2))._make(values)


@functools.cache
def _axes_of(rank: int) -> Any:
    spatial = [*(f"depth{axis}" for axis in range(rank - 2)), "rows", "columns"][-rank:]
    return collections.namedtuple("Axes", ["images", "channels", *spatial])


class Arrangement(NamedTuple):
    """The axes that an array has, as indices into the images, channels and spatial axes."""

    order: tuple[int, ...]
    rank: int  # of space

    def spread(self, values: Sequence[int], missing: int) -> Axes:
        """An array's shape or strides, on every axis."""
        given = dict(zip(self.order, values, strict=True))
        return axes([given.get(axis, missing) for axis in range(2 + self.rank)])

    def pick(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(values[axis] for axis in self.order)

    def contiguous_strides(self, shape: Sequence[int], itemsize: int) -> Axes:
        strides = [0] * len(shape)
        for axis in reversed(self.order):
            strides[axis] = itemsize
            itemsize *= max(shape[axis], 1)
        return axes(strides)


def has_channels_last(layout: Layout | None) -> bool:
    return layout is not None and layout.endswith("C")


@functools.cache
def arrangement(ndim: int, layout: Layout | None, rank: int = 2) -> Arrangement:
    """An array may lack the images' axis, and then the channels' too."""
    spatial = tuple(range(2, 2 + rank))
    order = (0, *spatial, 1) if has_channels_last(layout) else (0, 1, *spatial)
    return Arrangement(spatial if ndim == rank else order[-ndim:], rank)


def image_axes(
    shape: Sequence[int],
    layout: Layout | None,
    channels: int | None = None,
    name: str = "x",
    rank: int = 2,
) -> tuple[Arrangement, Axes]:
    """Read the shape of `x`. `channels` is the count that the weight expects, if it has one."""
    if not rank <= len(shape) <= rank + 2:
        letters = layout or layouts(rank)[0]
        forms = [f"({', '.join(form)})" for form in (letters, letters[1:], spatial_letters(rank))]
        raise ValueError(
            f"{name} must have shape {forms[0]}, {forms[1]} or {forms[2]}, got {shape}"
        )
    arranged = arrangement(len(shape), layout, rank)
    image = arranged.spread(shape, 1)
    if min(image[1:]) < 1:
        raise ValueError(
            f"{name} must have at least one channel, row and column, got shape {shape}"
        )
    if rank == 2 and layout is None and image.channels != channels and looks_like_a_photo(shape):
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
    # If these differ, `mode` is like "constant/reflect" and `fill` is NaN, which nothing skips.
    sides: tuple[Border, Border] | None = None

    @property
    def borders(self) -> tuple[Border, Border]:
        return self.sides or (Border(self.mode, self.fill),) * 2

    def with_borders(self, before: Border, after: Border) -> "Slide":
        if before.mode == after.mode and str(before.fill) == str(after.fill):
            return self._replace(mode=before.mode, fill=before.fill, sides=None)
        return self._replace(
            mode=f"{before.mode}/{after.mode}", fill=math.nan, sides=(before, after)
        )

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.span) // self.stride + 1


def slides(size: Sequence[int], kernel: Sequence[int], options: Options) -> tuple[Slide, ...]:
    """The window's motion along each spatial axis."""
    found = tuple(slide(size[axis], kernel[axis], options, axis) for axis in range(options.rank))
    if any(each.outputs < 1 for each in found):
        dilated = "" if max(options.dilation) == 1 else f" with dilation {options.dilation}"
        raise ValueError(
            f"the kernel spans {cross(each.span for each in found)}{dilated}, which is larger than "
            f"the padded input, {cross(each.padded for each in found)}; use a smaller kernel or "
            "more padding"
        )
    return found


def slide(size: int, taps: int, options: Options, axis: int) -> Slide:
    reach = options.dilation[axis] * (taps - 1)
    if isinstance(options.padding, str):
        half = (reach + options.flip) // 2
        named = {"valid": (0, 0), "same": (half, reach - half), "full": (reach, reach)}
        before, after = named[options.padding]
    else:
        before, after = options.padding[axis]
    found = Slide(size, taps, options.stride[axis], options.dilation[axis], before, after, "", 0)
    return found.with_borders(*options.borders(axis))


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
