"""Convolve one block through its spectrum, by overlap and save."""

from typing import Any, NamedTuple

from ...ir.trace import F64, Value, loop, minimum, when
from ...rules.axes import Axes, offset
from ...rules.summation import HUGE
from ..engine.blocks import locate
from ..engine.finish import finish
from ..engine.launch import task_routine
from ..engine.memory import load
from ..engine.records import call_routine, load_record
from ..engine.stage import stage
from .block import Block, Geometry
from .exact import ExactTile
from .job import ONE_LEVEL, Spectral, StagedTile
from .survey import wide
from .weights import Kernel


class _InexactTile(StagedTile):
    def make_outputs(self, arrays: Any, kernel: Kernel) -> None:
        """Every estimate is kept, unless it overflowed or its window has a value left out."""
        self.multiply(kernel, ONE_LEVEL, self.spectra)
        self.add_levels(ONE_LEVEL, arrays.tail, bias=wide(Block(arrays, self.size).bias))
        may_overflow = ~(load(self.squares, F64) * kernel.norm(0) * kernel.norm(0) < HUGE)
        with when((self.found.outliers > 0) | ~kernel.is_ordinary | may_overflow):
            self.mark_windows(arrays, kernel)
            call_routine(self.job.methods.sum_in_order, arrays)
            call_routine(self.job.methods.repeat_windows, arrays)


class _Span(NamedTuple):
    """A tile's outputs along one axis.

    Every tile is a whole one, so the last steps back over some outputs, which it drops.
    """

    first: Value
    dropped: Value
    first_kept: Value
    kept: Value


def _span(axis: Any, phase: Value, start: Value, length: Value, whole_length: Value) -> _Span:
    first_kept, dropped = start * axis.spacing + phase, whole_length - length
    left = (axis.outputs - first_kept + axis.spacing - 1) // axis.spacing
    return _Span(first_kept - dropped * axis.spacing, dropped, first_kept, minimum(length, left))


@task_routine("x", "weights", "out")
def spectral(task: Any, size: int, exact: bool, compensated: bool) -> None:
    job = load_record(task.details, Spectral)
    number, column_phase = task.number // job.columns.phases, task.number % job.columns.phases
    at, block = locate(job.grid, number // job.rows.phases)
    whole = job.grid.block
    rows = _span(job.rows, number % job.rows.phases, at.rows, block.rows, whole.rows)
    columns = _span(job.columns, column_phase, at.columns, block.columns, whole.columns)

    inputs = load_record(job.kernels.geometry, Geometry).filter.channels
    start = Axes(at.images, at.groups * inputs, rows.first, columns.first)
    shape = Axes(1, inputs, whole.rows, whole.columns)
    stage(job.staging, task.x, task.scratch + job.scratch.x, start, shape)
    tile = ExactTile(task, job, compensated) if exact else _InexactTile(task, job, size)

    sums = tile.at.tails + offset((rows.dropped, columns.dropped), job.sums[2:])
    out = task.out + offset((rows.first_kept, columns.first_kept), job.out[2:])
    for output in loop(0, block.outputs, job.parts):
        channel = at.groups * job.grid.whole.outputs + at.outputs + output
        for part in loop(0, job.parts):
            kernel = Kernel(job.kernels, task.weights, channel + part, size)
            tile.make_outputs(tile.arrays(kernel, part), kernel)
        kept = Axes(1, job.parts, rows.kept, columns.kept)
        finish(job.finishing, sums, out, Axes(at.images, channel, 0, 0), kept)
