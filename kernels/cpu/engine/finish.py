"""Turn a block's sums into the result: the activation, then the output's format and layout."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import Value, loop, when
from ...rules.axes import Axes, offset
from .compiler import traced_routine
from .copy import Activate, Copy
from .records import call_routine, load_record


class Finishing(NamedTuple):
    finisher: Routine
    out: Axes
    sums: Axes
    parts: int  # 2 if pairs of real channels make a complex one
    imaginary: int  # bytes from an output value to its imaginary part
    activate: Routine  # 0 if there is no activation
    slope: Address
    convert: Routine  # 0 if the sums are made in the output itself


class Finish(NamedTuple):
    finishing: Address
    sums: Address
    out: Address
    start: Axes  # counting real channels
    shape: Axes


def finish(finishing: Value, sums: Value, out: Value, start: Axes, shape: Axes) -> None:
    """In traced code, finish one block."""
    block = Finish(finishing, sums, out, start, shape)
    call_routine(load_record(finishing, Finishing).finisher, block)


@traced_routine(Finish)
def finisher(block: Any) -> None:
    finishing = load_record(block.finishing, Finishing)
    out, sums, parts = finishing.out, finishing.sums, finishing.parts
    with when(finishing.activate.differs(0)):
        call_routine(finishing.activate, Activate(block.shape, block.sums, sums, finishing.slope))
    with when(finishing.convert.differs(0)):
        start, shape = (a._replace(channels=a.channels >> parts - 1) for a in block[-2:])
        strides = sums._replace(channels=sums.channels * parts)
        for part in loop(0, parts):
            source = block.sums + part * sums.channels
            to = block.out + offset(start, out) + part * finishing.imaginary
            call_routine(finishing.convert, Copy(shape, source, strides, to, out))
