"""Reduce whole planes, as `reductions.Reduction` defines it.

A task sweeps its planes a chunk at a time, and keeps their state in scratch. Where several tasks
share a plane, each takes a band of it, and their states are merged between the passes.
"""

from typing import Any, NamedTuple

from ...ir.trace import BIT, F64, I64, Cell, Value, branches, constant, loop, select, size_of, when
from ...rules.axes import Axes, offset
from ...rules.reductions import PEAKS, STATE_WORDS, SUMS, Reduction
from ..engine.blocks import Grid, locate
from ..engine.compiler import traced_routine
from ..engine.copy import Copy
from ..engine.interrupts import checkpoint
from ..engine.launch import task_routine
from ..engine.memory import load, store
from ..engine.records import call_routine, load_record
from .channelwise import choose, locate_axes
from .plane_estimate import UNSETTLED, Settling
from .plane_sweep import RESULT, WORDS, Chunk, Place, State, Sweep, Word, each_vector, slot

_FEW = 32  # planes for each one in doubt


class Stages(NamedTuple):
    """The routines that a job runs; 0 for those that it leaves out."""

    estimate: int
    settle: int
    peaks: int
    sums: int
    conclude: int
    exchange: int  # a copy of states, from and to the task's operand


class Leads(NamedTuple):
    """How many bytes ahead of its reads each pass fetches."""

    forward: int
    backward: int  # the sums go back over the chunks that the peaks have left in the cache
    to_next_task: int  # whether the sums fetch the next task's planes instead


class Planes(NamedTuple):
    grid: Grid  # outputs are bands, and groups are channels
    chunks: Grid  # of one plane; a chunk is whole rows, or a part of one
    chunk_count: int
    x: Axes
    convert: int  # a copy into scratch; 0 if chunks are read where they lie
    staged: Axes
    leads: Leads
    pitch: int
    area: int
    bits: int
    error: int  # see `Settling`; 0 if no estimate comes first
    stages: Stages
    deliver: int  # a copy from the results to the output
    result_size: int
    out: Axes


@traced_routine(Chunk)
def find_peaks(chunk: Any, reduction: Reduction, width: int) -> None:
    sweep = Sweep(chunk, reduction.form, width)
    words = [Word(number, reduction.peak_type, False) for number in PEAKS[: 1 + reduction.has_sums]]
    for place in sweep.pending():
        sweep.reduce(place, words, reduction.peaks)


@traced_routine(Chunk)
def sum_steps(chunk: Any, reduction: Reduction, width: int) -> None:
    sweep, bits = Sweep(chunk, reduction.form, width), chunk.state.bits

    def add(place: Place, words: list[Word]) -> None:
        scale = sweep.spread(reduction.scale([sweep.read(word, place) for word in PEAKS]))
        sweep.reduce(place, words, lambda values: reduction.steps(values, scale, bits))

    for refines in branches(reduction.needs_fine_steps(bits)):
        for place in sweep.pending():
            add(place, [Word(number, I64, True) for number in SUMS[: 1 + refines]])


@traced_routine(State)
def conclude(state: Any, reduction: Reduction) -> None:
    for first, lanes, count in each_vector(state):
        words = [load(slot(state, word, first), I64, lanes, count) for word in range(STATE_WORDS)]
        values = reduction.result(words, state.area, state.bits)
        to = slot(state, RESULT, first, size_of(values.element))
        if reduction.has_sums:
            earlier = select(state.is_partial > 0, load(to, F64, lanes, count), float("nan"))
            values = select(earlier.equals(earlier), earlier, values)
        store(to, values, count)


def _cells_before(job: Any, chunk: Value) -> Value:
    whole, corner = job.chunks.whole, locate_axes(job.chunks, chunk)[0]
    cell = corner.rows * whole.columns + corner.columns
    return select(chunk < job.chunk_count, cell, whole.rows * whole.columns)


@task_routine("x", "states", "out")
def reduce_planes(task: Any) -> None:
    job = load_record(task.details, Planes)
    (band, *start), (_, *extent) = locate(job.grid, task.number)
    at, size, whole, stages = Axes(*start), Axes(*extent), job.grid.whole, job.stages
    state: Any = State(task.scratch, job.pitch, *size[:2], job.area, job.bits, job.error.differs(0))
    staged, copies = slot(state, WORDS, constant(0)), job.convert.differs(0)
    strides, is_staged = choose(copies, job.staged, job.x), Cell(constant(-1))
    first, stop = (job.chunk_count * edge // whole.outputs for edge in (band, band + 1))

    def sweep(routine: Value, ahead: Any, at_once: Value, backward: bool = False) -> None:
        """Chunk by chunk, or `at_once` over the whole band."""
        turns = select(routine.equals(0), 0, select(at_once, 1, stop - first))
        for count in loop(0, turns):
            checkpoint(task.watch)
            number = stop - 1 - count if backward else first + count
            corner, cells = locate_axes(job.chunks, select(at_once, first, number))
            source = task.x + offset(at, job.x) + offset(corner, job.x)
            with when(copies & is_staged.value.differs(number)):
                shape, is_staged.value = Axes(*size[:2], *cells[2:]), number
                call_routine(job.convert, Copy(shape, source, job.x, staged, strides))
            length = Cell(cells.rows * cells.columns)
            with when(at_once):
                length.value = _cells_before(job, stop) - _cells_before(job, first)
            place: Any = select(copies, staged, source), strides.images, strides.channels
            walk: Any = length.value, strides.columns, count.equals(0), ahead
            call_routine(routine, Chunk(state, *place, *walk))

    # The shared states are (bands, words, images, channels).
    word_bytes, words = 8 * whole.images * whole.groups, Axes(1, WORDS, *size[:2])
    place = band * WORDS * word_bytes + 8 * (at.images * whole.groups + at.channels)
    shared = task.states + place, Axes(0, word_bytes, 8 * whole.groups, 8)
    own = task.scratch, Axes(0, job.pitch, 8 * size.channels, 8)
    with when(stages.exchange.differs(0)):
        call_routine(stages.exchange, Copy(words, *shared, *own))

    sweep(stages.estimate, job.leads.forward, constant(0, BIT))
    settles = stages.settle.differs(0)
    with when(settles):
        call_routine(stages.settle, Settling(state, job.error))
    unsettled = load_record(slot(state, UNSETTLED, constant(0)), int)
    with when(~settles | (unsettled > 0)):
        # Looking for a few planes in every chunk would cost more than summing them.
        are_few = state.is_partial & ~copies & (unsettled * _FEW <= size.images * size.channels)
        following = locate_axes(job.grid, task.number + 1)[0]
        to_next_task = offset(following, job.x) - offset(at, job.x)
        lead = select(job.leads.to_next_task > 0, to_next_task, job.leads.backward)
        sweep(stages.peaks, job.leads.forward, are_few)
        sweep(stages.sums, lead, are_few, backward=True)
        with when(stages.conclude.differs(0)):
            call_routine(stages.conclude, state)

    with when(stages.exchange.differs(0)):
        call_routine(stages.exchange, Copy(words, *own, *shared))
    with when(settles | stages.conclude.differs(0)):
        results, value = slot(state, RESULT, constant(0)), job.result_size
        packed, to = Axes(size.channels * value, value, 0, 0), task.out + offset(at, job.out)
        call_routine(job.deliver, Copy(size, results, packed, to, job.out))
