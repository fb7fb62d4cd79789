"""Arrays as planners see them: a shape, a type and strides, in memory of either device."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..kernels.rules.axes import Axes
from . import dtypes, geometry
from .dtypes import DType
from .options import layouts

Array: TypeAlias = NDArray[Any]


class Spec(NamedTuple):
    """An array without its data. Strides are in bytes; None means C order."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None = None
    is_on_gpu: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Depth(NamedTuple):
    """Makes a volume a batch of images: one for each depth of the output.

    A group's channels are then its own at the window's first depth, at its second, and so on.
    """

    slide: geometry.Slide
    stride: int  # in bytes
    channels: int  # of a group in the volume, or 1 if the window has a single depth
    volume_stride: int = 0  # between the volumes of a batch


class View(NamedTuple):
    """An array on the axes of images, channels and space, whatever its own axes and layout."""

    shape: Axes
    strides: Axes
    dtype: DType
    depth: Depth | None = None
    reading: str = ""  # a kind of `rules.formats` that the values pass through

    @property
    def is_virtual(self) -> bool:
        """Whether only staging can read it."""
        return bool(self.depth or self.reading)

    @property
    def is_interleaved(self) -> bool:
        """Whether a pixel's channels lie closer together than a row's pixels."""
        return self.shape.channels > 1 and abs(self.strides.channels) < abs(self.strides.columns)


def read_formats(x: View, precision: DType, summed: DType) -> tuple[str, ...]:
    """The formats that x's values pass through."""
    stored, rounded, last = map(dtypes.format_of, (x.dtype, precision, summed))
    return stored, rounded.replace("f", x.reading or "f"), last


class DeviceArray:
    """An array in a GPU's memory. Strides are in bytes, and None means C order.

    `stream` may hold unfinished work on it, and `owner` is the library's array. `lend` tells
    the library that another stream uses the memory. `is_bound` says that the library will go on
    using it on `stream`, whichever stream the caller moves to.
    """

    __slots__ = (
        "address",
        "device",
        "dtype",
        "is_bound",
        "lend",
        "owner",
        "shape",
        "stream",
        "strides",
    )

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        dtype: DType,
        strides: tuple[int, ...] | None,
        device: int,
        stream: int | None = None,
        owner: Any = None,
        lend: Callable[["DeviceArray", int], None] | None = None,
        is_bound: bool = False,
    ) -> None:
        self.address, self.shape, self.dtype = address, shape, dtype
        self.strides = strides or c_strides(shape, dtype.itemsize)
        self.device, self.stream, self.owner = device, stream, owner
        self.lend, self.is_bound = lend, is_bound

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def bounds(self) -> tuple[int, int]:
        """The address of its first byte, and that after its last."""
        low, high = reach(self.shape, self.strides)
        return self.address + low, self.address + high + self.dtype.itemsize


@functools.lru_cache(256)
def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    sizes = [max(size, 1) for size in shape]
    return tuple(itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))


def dense_strides(array: Any) -> tuple[int, ...]:
    """The strides of a copy that has no gaps and keeps the order of the axes in memory."""
    shape, strides = array.shape, array.strides
    order = sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), shape[axis]))
    dense = c_strides(tuple(shape[axis] for axis in order), array.dtype.itemsize)
    return tuple(dense[order.index(axis)] for axis in range(len(shape)))


def spec(array: Any) -> Spec:
    return Spec(array.shape, array.dtype, array.strides, type(array) is DeviceArray)


@functools.lru_cache(256)
def reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """The offsets of the lowest and of the highest element."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)


def view(array: Spec, arranged: geometry.Arrangement) -> View:
    shape = arranged.spread(array.shape, 1)
    usual = arranged.contiguous_strides(shape, array.dtype.itemsize)
    given = usual if array.strides is None else arranged.spread(array.strides, 0)
    # Strides that are never stepped along are arbitrary, and must not hide the layout.
    is_usual = 0 in shape or all(
        n == 1 or a == b for n, a, b in zip(shape, given, usual, strict=True)
    )
    return View(shape, usual if is_usual else given, array.dtype)


def check_out(out: Spec | None, shape: tuple[int, ...], dtype: DType, channels_last: bool) -> Spec:
    """The result's description, which a given `out` must match.

    With `channels_last`, a new result of four or five axes has its second as the fastest in memory.
    """
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize >= 2**56:
        raise too_large(shape, dtype)
    if out is None and channels_last and len(shape) in (4, 5):
        rank = len(shape) - 2
        arranged = geometry.arrangement(len(shape), layouts(rank)[1], rank)
        return Spec(shape, dtype, arranged.contiguous_strides(shape, dtype.itemsize))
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
