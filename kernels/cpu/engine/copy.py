"""Move a block of up to four axes between any two layouts and formats."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import (
    FLOATS,
    Operand,
    Value,
    branches,
    constant,
    loop,
    minimum,
    select,
    shuffle,
    when,
)
from ...rules.activations import ACTIVATIONS
from ...rules.axes import Axes
from ...rules.formats import NATIVE, convert, float_format, stored_type
from . import target
from .compiler import traced_routine
from .memory import broadcast, load, opaque, prefetch, store, transpose

_VECTOR_STEPS = (1, 0, 2, 3, 4)  # contiguous, one value, and what strides and RGB(A) make
LONGEST_STEP = max(_VECTOR_STEPS)
_ABREAST = 4
_AHEAD_BYTES = 3 * target.LINE_BYTES  # a square reads more rows than hardware prefetches along


class Copy(NamedTuple):
    shape: Axes
    source: Address
    source_strides: Axes
    target: Address
    target_strides: Axes


class Activate(NamedTuple):
    shape: Axes
    address: Address
    strides: Axes
    slope: Address  # one value


class _Axis(NamedTuple):
    length: Value
    source: Value
    target: Value


def swap_if(condition: Value, a: _Axis, b: _Axis) -> tuple[_Axis, _Axis]:
    def choose(chosen: _Axis, otherwise: _Axis) -> _Axis:
        return _Axis(*(select(condition, *pair) for pair in zip(chosen, otherwise, strict=True)))

    return choose(b, a), choose(a, b)


def _joined(outer: _Axis, inner: _Axis) -> tuple[_Axis, _Axis]:
    """`inner` takes over `outer` if that continues it in both arrays."""
    joins = outer.source.equals(inner.length * inner.source)
    joins &= outer.target.equals(inner.length * inner.target)
    return (
        outer._replace(length=select(joins, 1, outer.length)),
        inner._replace(length=inner.length * select(joins, outer.length, 1)),
    )


def arranged(shape: Axes, source: Axes, target: Axes) -> list[_Axis]:
    """The axes from the target's slowest to its fastest, contiguous ones merged into the last."""
    axes = [_Axis(*fields) for fields in zip(shape, source, target, strict=True)]  # type: ignore[arg-type]
    axes = [a._replace(target=select(a.length.equals(1), 2**62, a.target)) for a in axes]
    for i, j in ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2)):
        axes[i], axes[j] = swap_if(abs(axes[i].target) < abs(axes[j].target), axes[i], axes[j])
    for i in (2, 1):
        axes[i], axes[3] = _joined(axes[i], axes[3])
    return axes


def walk(axes: list[_Axis], source: Value, target: Value) -> Iterator[tuple[Value, Value]]:
    if not axes:
        yield source, target
        return
    for i in loop(0, axes[0].length):
        yield from walk(axes[1:], source + i * axes[0].source, target + i * axes[0].target)


def vectors(count: Value, lanes: int, first: Operand = 0) -> Iterator[tuple[Value, Value | None]]:
    """(start, None) for each whole vector, then (start, count) for the rest."""
    whole = count & -lanes
    for start in loop(first, whole, lanes):
        yield start, None
    with when(whole < count):
        yield whole, count - whole


def load_every(
    step: int, address: Value, form: str, lanes: int, count: Value | None, group: int = 1
) -> Value:
    """A vector of every `step`th value or `group` of values, reading nothing after the last one."""
    element, size = stored_type(form), int(form[2:])
    if step == 0:
        return broadcast(address, element, lanes)
    if step == 1:
        return load(address, element, lanes, count)
    wanted = [lane + lane // group * group * (step - 1) for lane in range(lanes)]
    span = wanted[lanes - lanes % group - 1] + 1
    gathered = None
    for start in (min(first, span - lanes) for first in range(0, span, lanes)):
        reach = None if count is None else (count - group) * step + group - start
        part = load(address + start * size, element, lanes, reach)
        places = [place - start for place in wanted]
        picks = [lanes + at if 0 <= at < lanes else lane for lane, at in enumerate(places)]
        gathered = shuffle(part if gathered is None else gathered, part, picks)
    assert gathered is not None
    return gathered


def _transposing(
    across: _Axis, along: _Axis, source: Value, target: Value, forms: tuple[str, ...], lanes: int
) -> None:
    """Copy a matrix that is contiguous `across` in the source and `along` in the target."""
    for i in loop(0, across.length, lanes):
        for j in loop(0, along.length, lanes):
            tall, wide = across.length - i, along.length - j
            at = source + i * across.source + j * along.source
            rows = []
            for k in range(1, lanes + 1):  # a short square repeats its last row
                rows.append(load(at, stored_type(forms[0]), lanes, tall))
                prefetch(at + _AHEAD_BYTES)
                at = opaque(at + select(wide > k, along.source, 0))
            at = target + i * across.target + j * along.target
            with ExitStack() as nested:
                for k, column in enumerate(transpose(rows)):
                    nested.enter_context(when(tall > k))
                    store(at, convert(column, *forms), wide)
                    at = opaque(at + across.target)


def _elementwise(
    axes: list[_Axis], source: Value, target: Value, form: str, change: Callable[[Value], Value]
) -> None:
    for cell_in, cell_out in walk(axes, source, target):
        store(cell_out, change(load(cell_in, stored_type(form))))


@traced_routine(Copy)
def copy(block: Any, lanes: int, *forms: str) -> None:
    """Copy from the first format to the last, rounding to each one between."""
    source, target = block.source, block.target
    size_in, size_out = int(forms[0][2:]), int(forms[-1][2:])
    *outer, inner = axes = arranged(block.shape, block.source_strides, block.target_strides)
    contiguous = inner.target.equals(size_out)

    done = constant(0).equals(1)
    for step in _VECTOR_STEPS:
        fits = contiguous & inner.source.equals(step * size_in)
        done |= fits
        with when(fits):
            for row_in, row_out in walk(outer, source, target):
                # Integers that stay narrow would fill only part of each vector.
                wide = lanes * _ABREAST * (step == 1 and max(size_in, size_out) < 4)
                for i in loop(0, inner.length & -wide, wide) if wide else ():
                    values = load(row_in + i * size_in, stored_type(forms[0]), wide)
                    store(row_out + i * size_out, convert(values, *forms))
                for i, count in vectors(inner.length, lanes, inner.length & -wide):
                    values = load_every(step, row_in + i * step * size_in, forms[0], lanes, count)
                    store(row_out + i * size_out, convert(values, *forms), count)

    with when(~done):
        for at in (0, 1):
            closer = outer[at].source.equals(size_in) & (outer[at].length > 1)
            outer[at], outer[2] = swap_if(closer, outer[at], outer[2])
        outer[1], outer[2] = _joined(outer[1], outer[2])
        filled = minimum(outer[2].length, lanes) * minimum(inner.length, lanes) >= 2 * lanes
        for transposes in branches(contiguous & outer[2].source.equals(size_in) & filled):
            if transposes:
                for matrix_in, matrix_out in walk(outer[:2], source, target):
                    _transposing(outer[2], inner, matrix_in, matrix_out, forms, lanes)
            else:
                _elementwise(axes, source, target, forms[0], lambda value: convert(value, *forms))


@traced_routine(Copy)
def fill(block: Any, size: int) -> None:
    """`copy` for a source of one value that needs no conversion. It is much quicker to compile."""
    element, lanes = stored_type(f"{NATIVE}u{size}"), target.lanes(max(size, 4))
    *outer, inner = axes = arranged(block.shape, block.source_strides, block.target_strides)
    for contiguous in branches(inner.target.equals(size)):
        value = broadcast(block.source, element, lanes if contiguous else 1)
        for _, row in walk(outer if contiguous else axes, block.source, block.target):
            for i, count in vectors(inner.length, lanes) if contiguous else [(0, None)]:
                store(row + i * size, value, count)


@traced_routine(Activate)
def activate(block: Any, name: str, size: int, precision: int) -> None:
    """Apply an activation in place to floats of `size` bytes, computing with `precision` bytes."""
    stored, working, lanes = float_format(size), float_format(precision), target.lanes(size)
    slope = load(block.slope, FLOATS[precision])

    def change(values: Value) -> Value:
        return convert(ACTIVATIONS[name](convert(values, stored, working), slope), working, stored)

    *outer, inner = axes = arranged(block.shape, block.strides, block.strides)
    for contiguous in branches(inner.target.equals(size)):
        if not contiguous:
            _elementwise(axes, block.address, block.address, stored, change)
            continue
        for row, _ in walk(outer, block.address, block.address):
            # An activation is one long chain, so several vectors go through it side by side.
            whole = inner.length & -(_ABREAST * lanes)
            for at in loop(row, row + whole * size, _ABREAST * lanes * size):
                store(at, change(load(at, FLOATS[size], _ABREAST * lanes)))
            for i in loop(whole, inner.length, lanes):
                values = load(row + i * size, FLOATS[size], lanes, inner.length - i)
                store(row + i * size, change(values), inner.length - i)
