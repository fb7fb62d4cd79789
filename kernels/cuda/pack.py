"""Pack a weight and a bias as the matrix that both convolution kernels read.

It has a row for each tap, in the order of summation, and a last row of biases. It has a column for
each real output channel; a group's columns may be followed by zeros.
"""

from typing import Any, NamedTuple

from ..ir.layout import Address
from ..ir.trace import Cell, Value, constant, select, size_of, when
from ..rules.axes import Axes
from ..rules.formats import convert, stored_type
from .block import load, split, store, thread_index, traced_kernel, widen

THREADS = 256


class Matrix(NamedTuple):
    groups: int
    outputs: int  # real channels in a group
    group_columns: int  # those and their zeros


class PackArguments(NamedTuple):
    weight: Address
    bias: Address
    packed: Address
    weight_strides: Axes  # of outputs, inputs, rows and columns; negative ones turn the kernel
    depth_stride: int
    depth_channels: int  # a volume's inputs are so many channels at each depth
    bias_stride: int
    matrix: Matrix
    inputs: int  # real channels in a group
    rows: int
    columns: int


class Stored(NamedTuple):
    form: str
    is_complex: bool


def _part(address: Value, stored: Stored, part: Value, forms: tuple[str, str]) -> Value:
    """The real (0) or imaginary (1) part of a number."""
    if stored.is_complex:
        address += part * int(stored.form[2:])
    value = convert(load(address, stored_type(stored.form)), stored.form, *forms)
    return value if stored.is_complex else select(part.equals(0), value, 0)


@traced_kernel(PackArguments)
def pack(
    arguments: Any,
    block: Value,
    weight: Stored,
    bias: Stored | None,
    parts: tuple[int, int],
    forms: tuple[str, str],
) -> None:
    """`parts` are an input's and an output's; `forms` are the precision and the sum's format."""
    matrix, real = arguments.matrix, stored_type(forms[1])
    cell = block * THREADS + widen(thread_index())
    sizes = matrix.group_columns, matrix.groups, arguments.rows, arguments.columns
    output, group, u, v, channel = split(cell, *sizes)
    is_tap = channel < arguments.inputs
    is_bias = channel.equals(arguments.inputs) & (u + v).equals(0)
    part_in, source = split(channel, parts[0])
    part_out, target = split(group * matrix.outputs + output, parts[1])

    value = Cell(constant(0, real))
    with when(is_tap & (output < matrix.outputs)):
        own, depth = split(source, arguments.depth_channels)
        address = arguments.weight + depth * arguments.depth_stride
        for i, stride in zip((target, own, u, v), arguments.weight_strides, strict=True):
            address += i * stride
        # A complex weight acts on (real, imaginary) as [[re, -im], [im, re]].
        entry = _part(address, weight, part_in ^ part_out, forms)
        value.value = select(part_in > part_out, -entry, entry)
    if bias:
        with when(is_bias & (output < matrix.outputs)):
            address = arguments.bias + target * arguments.bias_stride
            value.value = _part(address, bias, part_out, forms)
    with when(is_tap | is_bias):
        store(arguments.packed + cell * size_of(real), value.value)
