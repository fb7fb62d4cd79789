"""Turn a block's sums into the result: the activation, then the output's format and layout."""

from typing import NamedTuple

from .compiler import routine
from .copy import Activate, Axes, Copy
from .records import invoke, reader


class Finishing(NamedTuple):
    out: Axes
    sums: Axes
    parts: int  # 2 if pairs of real channels make a complex one
    imaginary: int  # bytes from an output value to its imaginary part
    activate: int  # 0 if there is no activation
    slope: int
    convert: int  # 0 if the sums are made in the output itself


class Finish(NamedTuple):
    finishing: int
    sums: int
    out: int
    start: Axes  # counting real channels
    shape: Axes


read_finishing = reader(Finishing)


@routine(Finish)
def finish(block: Finish) -> None:
    finishing = read_finishing(block.finishing, 0)
    out, sums, parts = finishing.out, finishing.sums, finishing.parts
    start, shape = block.start, block.shape
    if finishing.activate:
        invoke(finishing.activate, Activate(shape, block.sums, sums, finishing.slope))
    if finishing.convert:
        first = block.out + start.images * out.images + start.channels // parts * out.channels
        first += start.rows * out.rows + start.columns * out.columns
        pairs = Axes(shape.images, shape.channels // parts, shape.rows, shape.columns)
        strides = Axes(sums.images, sums.channels * parts, sums.rows, sums.columns)
        for part in range(parts):
            source, to = block.sums + part * sums.channels, first + part * finishing.imaginary
            invoke(finishing.convert, Copy(pairs, source, strides, to, out))
