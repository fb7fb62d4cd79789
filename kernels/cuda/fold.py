"""Carry out one `Addition` in every plane, a cell to a thread."""

from typing import Any, NamedTuple

from ..ir.layout import Address
from ..ir.trace import FLOATS, Value, when
from ..rules.folding import Addition
from .block import load, split, store, thread_index, traced_kernel, widen

THREADS = 256


class FoldArguments(NamedTuple):
    source: Address
    target: Address
    addition: Addition
    images: int
    channels: int


@traced_kernel(FoldArguments)
def fold(arguments: Any, block: Value, size: int) -> None:
    add, number = arguments.addition, block * THREADS + widen(thread_index())
    cell, channel, image = split(number, add.cells, arguments.channels)
    term, total = (
        base + side.start + image * side.images + channel * side.channels + cell * side.cells
        for base, side in ((arguments.source, add.source), (arguments.target, add.target))
    )
    with when(image < arguments.images):
        store(total, load(total, FLOATS[size]) + load(term, FLOATS[size]))
