"""The gradient of one large kernel, over one split of the pixels, through spectra in float64.

It is the correlation of the input with the output's gradient, so the tiles' products are added as
spectra, and one inverse transform serves them all.
"""

import math
from typing import Any, NamedTuple

from ...ir.trace import F32, F64, Cell, Value, constant, llvm, loop, select
from ...rules.axes import Axes
from ..conv.fourier import (
    POINT_BYTES,
    Complex,
    Plane,
    Strip,
    Tile,
    invert_columns,
    load_point,
    store_point,
)
from ..engine.blocks import Grid, locate
from ..engine.copy import Copy
from ..engine.interrupts import checkpoint
from ..engine.launch import task_routine
from ..engine.memory import load, store
from ..engine.records import call_routine, load_record
from ..engine.stage import Stage
from .splits import Results, result_offset

_SIZE = 8
_MARGIN = 2.0**12  # a sum is kept if it is this many times the bound on its error


class Side(NamedTuple):
    """The input, or the output's gradient."""

    staging: int
    pitch: int
    extra_rows: int  # beyond a chunk's own
    extra_columns: int
    spectrum_at: int


class WeightSpectral(NamedTuple):
    grid: Grid  # of outputs, splits as images, groups, and inputs as rows, one at a time
    chunks: Grid
    chunk_count: int
    stage: int
    x: Side
    grad: Side
    tile: int
    transform_columns: int
    spectrum_bytes: int
    product_at: int  # places in scratch, which starts with the staged plane
    strip_at: int
    norms_at: int
    factors: int  # the address of the inverse's scale and of the bound's factor
    copy: int
    out: Results


@task_routine("x", "grad", "sums")
def weight_spectral(task: Any) -> None:
    """A sum that rounding may have spoilt, or that met a NaN or a huge value, comes out as NaN."""
    job = load_record(task.details, WeightSpectral)
    tile, whole, (at, _) = (
        load_record(job.tile, Tile),
        job.grid.whole,
        locate(job.grid, task.number),
    )
    product, strip, norms = (task.scratch + p for p in (job.product_at, job.strip_at, job.norms_at))
    output, bound = at.groups * whole.outputs + at.outputs, Cell(constant(0, F64))
    sides = (job.x, task.x, at.groups * whole.rows + at.rows), (job.grad, task.grad, output)

    first, end = (job.chunk_count * (at.images + i) // whole.images for i in (0, 1))
    for number in loop(first, end):
        place, chunk = locate(job.chunks, number)
        squares = constant(1, F64)
        for side, source, channel in sides:
            checkpoint(task.watch, is_rare=True)
            start, shape = Axes(place.images, channel, *place[3:]), Axes(1, 1, *chunk[3:])
            call_routine(job.stage, Stage(side.staging, source, task.scratch, start, shape, 0))
            store(norms, constant(0, F64, 2))
            extent = chunk.rows + side.extra_rows, chunk.columns + side.extra_columns
            spectrum = task.scratch + side.spectrum_at
            plane = Plane(job.tile, task.scratch, side.pitch, *extent, spectrum, strip, norms)
            call_routine(job.transform_columns, plane)
            squares *= load(norms, F64) + load(norms + _SIZE, F64)
        bound.value += llvm("sqrt", squares)
        for row in loop(0, job.spectrum_bytes, tile.strip_bytes):
            strips = [task.scratch + side.spectrum_at + row for side in (job.x, job.grad)]
            for address in strips:
                call_routine(tile.forward, Strip(address, tile.across))
            for point in loop(0, tile.across.points * POINT_BYTES, POINT_BYTES):
                x, grad = (load_point(address + point, _SIZE) for address in strips)
                term, total = x.times(Complex(grad.real, -grad.imag)), product + row + point
                so_far = (select(number > first, part, 0) for part in load_point(total, _SIZE))
                store_point(total, term.plus(Complex(*so_far)))

    for row in loop(0, job.spectrum_bytes, tile.strip_bytes):
        call_routine(tile.inverse, Strip(product + row, tile.across))
    least = bound.value * load(job.factors + _SIZE, F64) * _MARGIN

    def keep(row: Value, column: Value, values: Value) -> None:
        sums = values * load(job.factors, F64)
        kept = select(abs(sums) >= least, sums, math.nan).cast("fptrunc", F32)
        store(task.scratch + row * job.x.pitch + column * 4, kept)

    kernel = job.x.extra_rows + 1, job.x.extra_columns + 1
    invert_columns(tile, product, strip, kernel, _SIZE, keep)
    to = task.sums + result_offset(job.out, whole, at)
    block = Axes(1, 1, *kernel), task.scratch, Axes(0, 0, job.x.pitch, 4), to, job.out.strides
    call_routine(job.copy, Copy(*block))
