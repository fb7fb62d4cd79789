"""Copy an array of up to four axes between any two layouts."""

from typing import Any, NamedTuple

from llvmlite import ir

from ..ir.layout import Address
from ..ir.trace import Value, when
from ..rules.axes import Axes
from .block import load, split, store, thread_index, traced_kernel, widen

THREADS = 256


class CopyArguments(NamedTuple):
    source: Address
    target: Address
    shape: Axes
    source_strides: Axes
    target_strides: Axes


@traced_kernel(CopyArguments)
def copy(arguments: Any, block: Value, size: int, parts: int) -> None:
    """One element to a thread: `parts` words of `size` bytes."""
    indices = split(block * THREADS + widen(thread_index()), *arguments.shape[:0:-1])[::-1]
    source, target = arguments.source, arguments.target
    for i, here, there in zip(indices, *arguments[3:], strict=True):
        source, target = source + i * here, target + i * there
    with when(indices[0] < arguments.shape.images):
        for offset in range(0, parts * size, size):
            store(target + offset, load(source + offset, ir.IntType(8 * size)))
