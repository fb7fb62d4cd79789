"""A kernel of low rank on one block: for each term, a pass down and a pass across."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import loop
from ...rules.axes import Axes
from ..engine.blocks import Grid, locate
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import task_routine
from ..engine.pack import first_panel
from ..engine.prefetch import Ahead, start_streams
from ..engine.records import call_routine, load_record
from ..engine.stage import stage
from ..engine.tiles import Operands, Sweep


class SeparablePass(NamedTuple):
    """A sweep of column tiles from one place in scratch to another, always over a whole block."""

    tile: Routine
    start: Operands  # the weights' offset is within a term
    line_step: Operands
    sites: Address
    site_count: int
    taps: Address
    tap_count: int
    depth: int


class Separable(NamedTuple):
    grid: Grid
    staging: Address
    staged_shape: Axes
    down: SeparablePass
    across: SeparablePass
    rank: int
    term_bytes: int
    panel_bytes: int
    finishing: Address
    ahead: Ahead
    streams_at: int


@task_routine("x", "weights", "out")
def separable(task: Any) -> None:
    job = load_record(task.details, Separable)
    at, block = locate(job.grid, task.number)
    start, streams = Axes(*at[1:]), task.scratch + job.streams_at
    stage(job.staging, task.x, task.scratch, start, job.staged_shape)
    start_streams(job.ahead, job.grid, task, at, streams)

    panel = first_panel(task.weights) + at.groups * job.panel_bytes
    for term in loop(0, job.rank):
        checkpoint(task.watch)
        weights = panel + term * job.term_bytes
        ends: Any = (1, 0), (term.equals(0), term.equals(job.rank - 1))
        for step, (is_first, is_last) in zip((job.down, job.across), ends, strict=True):
            x, weight, out = step.start
            sweep = Sweep(
                start=Operands(task.scratch + x, weights + weight, task.scratch + out),
                bias=panel + job.rank * job.term_bytes,
                sites=step.sites,
                site_count=step.site_count,
                taps=step.taps,
                tap_count=step.tap_count,
                is_first=is_first,
                is_last=is_last,
                channels=1,
                groups=1,
                group_step=Operands(0, 0, 0),
                line_step=step.line_step,
                depth=step.depth,
                streams=streams,
                stream_count=job.ahead.streams,
            )
            call_routine(step.tile, sweep)

    sums = task.scratch + job.across.start.out
    finish(job.finishing, sums, task.out, start, Axes(*block[1:]))
