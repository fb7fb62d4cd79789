"""Fill a panel's rows from a weight whose values are found through tables of offsets."""

from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import Value, branches, loop
from ...rules.formats import convert, stored_type
from . import target
from .compiler import traced_routine
from .memory import load, prefetch, store
from .records import load_record

_ABREAST = 8


class Places(NamedTuple):
    """A value lies at `outputs[o] + c * input_stride + taps[t]`, in bytes."""

    outputs: Address  # o counts over all groups
    group_outputs: int
    inputs: int
    input_stride: int
    taps: Address
    area: int
    is_contiguous: int  # whether a group's outputs lie side by side


class Gather(NamedTuple):
    places: Address
    weight: Address
    first: int  # output
    outputs: int
    groups: int
    panel: Address
    group_bytes: int
    row_bytes: int


@traced_routine(Gather)
def gather(block: Any, *forms: str) -> None:
    """Convert from the first format to the last, rounding to each one between."""
    places, element = load_record(block.places, Places), stored_type(forms[0])
    size, lanes = int(forms[-1][2:]), target.lanes(max(4, *(int(form[2:]) for form in forms)))

    def move(outputs: Value, kernels: Value, rows: Value, first: Value, width: int) -> None:
        """`width` outputs' taps of one input."""
        sources = [kernels + load_record(outputs, int, first + i) for i in range(width)]
        for source in sources:
            prefetch(source + places.input_stride)
        for index in loop(0, places.area):
            tap, to = load_record(places.taps, int, index), rows + index * block.row_bytes
            for i, source in enumerate(sources):
                store(to + (first + i) * size, convert(load(source + tap, element), *forms))

    def move_vectors(kernel: Value, rows: Value) -> None:
        for index in loop(0, places.area):
            source, to = (
                kernel + load_record(places.taps, int, index),
                rows + index * block.row_bytes,
            )
            for first in loop(0, block.outputs, lanes):
                left = block.outputs - first
                values = load(source + first * int(forms[0][2:]), element, lanes, left)
                store(to + first * size, convert(values, *forms), left)

    whole = block.outputs & -_ABREAST
    for group in loop(0, block.groups):
        outputs = places.outputs + 8 * (block.first + group * places.group_outputs)
        for channel in loop(0, places.inputs):
            kernels = block.weight + channel * places.input_stride
            rows = block.panel + group * block.group_bytes + channel * places.area * block.row_bytes
            for is_contiguous in branches(places.is_contiguous > 0):
                if is_contiguous:
                    move_vectors(kernels + load_record(outputs, int), rows)
                    continue
                for first in loop(0, whole, _ABREAST):
                    move(outputs, kernels, rows, first, _ABREAST)
                for first in loop(whole, block.outputs):
                    move(outputs, kernels, rows, first, 1)
