"""Convolve one block through its spectrum, by overlap and save.

To stay exact, an output is kept only if every value within the error bound rounds to the same
float32. The others, and those whose window holds a huge value or a NaN, are settled by the direct
sum. docs/algorithms.md derives the bound.
"""

import math
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import F32, FLOATS, Cell, Value, constant, llvm, loop, select, when
from ...rules.axes import Axes
from ..engine import target
from ..engine.blocks import Grid, locate
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import task_routine
from ..engine.memory import broadcast, count_lanes, load, store
from ..engine.pack import first_panel
from ..engine.records import call_routine, load_record
from ..engine.stage import stage
from ..engine.target import LINE_BYTES
from .fourier import (
    POINT_BYTES,
    Complex,
    Plane,
    Strip,
    Tile,
    invert_columns,
    load_point,
    store_point,
)
from .settle import PENDING, Unsettled


class Kernels(NamedTuple):
    """After the packed weights come, for each output channel, a line of sums and its spectra."""

    tile: Address
    transform_columns: Routine
    inputs: int
    height: int
    width: int
    start: int
    spectrum_bytes: int
    shared: int  # whether all channels have one kernel, and so one spectrum


class Spectral(NamedTuple):
    grid: Grid
    kernels: Kernels
    row_stride: int
    column_stride: int
    staging: Address
    staged: Axes
    # Places in scratch. With one input and one output, the product takes the spectrum's place.
    # Settling comes after the product's last use, and works in its place.
    spectra_at: int
    product_at: int
    strip_at: int
    sums_at: int
    sums: Axes
    factors: Address  # the inverse's scale and of the bound's factor, 8 bytes apart
    settle: Routine
    tile: Routine
    one_tap: Address
    parts: int
    finishing: Address


def _prepared(k: Any, weights: Value, channel: Value, size: int) -> tuple[Value, Value]:
    """The addresses of an output channel's packed weights, and of its sums and spectra."""
    panel_bytes = (k.inputs * k.height * k.width + 1) * size
    own = select(k.shared > 0, 0, channel) * (LINE_BYTES + k.inputs * k.spectrum_bytes)
    return first_panel(weights) + channel * panel_bytes, first_panel(weights) + k.start + own


@task_routine("out")
def transform_kernels(task: Any, size: int) -> None:
    k = load_record(task.details, Kernels)
    tile = load_record(k.tile, Tile)
    weights, sums = _prepared(k, task.out, task.number, size)
    store(sums, constant(0, FLOATS[size], 2))
    for channel in loop(0, k.inputs):
        checkpoint(task.watch, is_rare=True)
        spectrum = sums + LINE_BYTES + channel * k.spectrum_bytes
        source = weights + channel * k.height * k.width * size
        plane = Plane(
            tile=k.tile,
            source=source,
            pitch=k.width * size,
            rows=k.height,
            columns=k.width,
            spectrum=spectrum,
            strip=task.scratch,
            sums=sums,
        )
        call_routine(k.transform_columns, plane)
        for strip in loop(spectrum, spectrum + k.spectrum_bytes, tile.strip_bytes):
            call_routine(tile.forward, Strip(strip, tile.across))


@task_routine("x", "weights", "out")
def spectral(task: Any, size: int, exact: bool) -> None:
    job = load_record(task.details, Spectral)
    k, real, lanes = job.kernels, FLOATS[size], target.lanes(size)
    tile = load_record(k.tile, Tile)
    at, block = locate(job.grid, task.number)
    spectra, product = task.scratch + job.spectra_at, task.scratch + job.product_at
    strip, x_sums = task.scratch + job.strip_at, task.scratch + job.strip_at - LINE_BYTES
    # A strided block is the unit-stride one, subsampled on its way out.
    rows, columns = (
        (block.rows - 1) * job.row_stride + 1,
        (block.columns - 1) * job.column_stride + 1,
    )

    start = Axes(at.images, at.groups * k.inputs, at.rows, at.columns)
    shape = Axes(1, k.inputs, block.rows, block.columns)
    stage(job.staging, task.x, task.scratch, start, shape)
    store(x_sums, constant(0, real, 2))
    for channel in loop(0, k.inputs):
        checkpoint(task.watch, is_rare=True)
        plane = Plane(
            tile=k.tile,
            source=task.scratch + channel * job.staged.channels,
            pitch=job.staged.rows,
            rows=rows + k.height - 1,
            columns=columns + k.width - 1,
            spectrum=spectra + channel * k.spectrum_bytes,
            strip=strip,
            sums=x_sums,
        )
        call_routine(k.transform_columns, plane)
    x_squares, x_poison = load(x_sums, real), load(x_sums + size, real)

    def multiply(kernels: Value, is_first: Value) -> None:
        """Finish the transforms, multiply and start back, one strip at a time while it is in L1."""
        for first in loop(0, k.spectrum_bytes, tile.strip_bytes):
            checkpoint(task.watch)
            for channel in loop(0, k.inputs):
                own = first + channel * k.spectrum_bytes
                with when(is_first):
                    call_routine(tile.forward, Strip(spectra + own, tile.across))
                for point in loop(0, tile.across.points * POINT_BYTES, POINT_BYTES):
                    x, w = (load_point(of + own + point, size) for of in (spectra, kernels))
                    term = x.times(Complex(w.real, -w.imag))  # conjugated: a correlation
                    total = [Cell(part) for part in term]
                    with when(channel > 0):
                        so_far = load_point(product + first + point, size).plus(term)
                        total[0].value, total[1].value = so_far
                    store_point(product + first + point, Complex(*(part.value for part in total)))
            call_routine(tile.inverse, Strip(product + first, tile.across))

    def one_output(channel: Value, sums: Value, is_first: Value) -> None:
        weights, w_sums = _prepared(k, task.weights, channel, size)
        w_squares, w_poison = load(w_sums, real), load(w_sums + size, real)
        bias = broadcast(weights + k.inputs * k.height * k.width * size, real, lanes)
        scale = load(job.factors, real) + w_poison
        bound = load(job.factors + 8, real) * llvm("sqrt", x_squares * w_squares)
        pending = Cell(constant(0))

        def keep(row: Value, column: Value, values: Value) -> None:
            y = values * scale
            is_sure = abs(y) < math.inf
            if exact:
                low, high = (((y + e) + bias).cast("fptrunc", F32).bits() for e in (-bound, bound))
                is_sure &= low.equals(high)
            pending.value += count_lanes(~is_sure, columns - column)
            result = select(is_sure, (y + bias).bits(), PENDING)
            store(sums + row * job.sums.rows + column * size, result)

        multiply(w_sums + LINE_BYTES, is_first)
        invert_columns(tile, product, strip, (rows, columns), size, keep)
        with when((pending.value > 0) | ~x_poison.equals(0)):
            unsettled = Unsettled(
                x=task.scratch,
                x_channel=job.staged.channels,
                x_row=job.staged.rows,
                inputs=k.inputs,
                weights=weights,
                height=k.height,
                width=k.width,
                sums=sums,
                sums_row=job.sums.rows,
                rows=rows,
                columns=columns,
                pending=pending.value,
                x_is_ordinary=x_poison.equals(0),
                weights_are_ordinary=w_poison.equals(0),
                work=product,
                tile=job.tile,
                one_tap=job.one_tap,
                watch=task.watch,
            )
            call_routine(job.settle, unsettled)

    sums = task.scratch + job.sums_at
    for output in loop(0, block.outputs, job.parts):
        channel = at.groups * job.grid.whole.outputs + at.outputs + output
        for part in loop(0, job.parts):
            one_output(channel + part, sums + part * job.sums.channels, (output + part).equals(0))
        done = start._replace(channels=channel), shape._replace(channels=job.parts)
        finish(job.finishing, sums, task.out, *done)
