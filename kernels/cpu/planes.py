"""Reduce whole planes, as `reductions.Reduction` defines it.

A task sweeps its planes a chunk at a time, and keeps their state in scratch. Where several tasks
share a plane, each takes a band of it, and their states are merged between the passes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..formats import stored_type
from ..reductions import PEAKS, STATE_WORDS, SUMS, Reduction, lowest
from ..trace import (
    I64,
    Cell,
    Value,
    branches,
    constant,
    loop,
    maximum,
    select,
    shuffle,
    size_of,
    when,
)
from .blocks import Grid, locate
from .compiler import traced_routine
from .copy import Axes, Copy, offset, vectors
from .launch import Task
from .memory import first_lanes, load, prefetch, store
from .pool import choose, fold_lanes, locate_axes
from .records import call_routine, load_record


class State(NamedTuple):
    """An array for each word of the planes' states, and one more for their results."""

    address: int
    pitch: int  # between the arrays
    images: int
    channels: int
    area: int  # cells in a whole plane
    bits: int  # see `reductions.step_bits`


class Chunk(NamedTuple):
    """Some cells of each of a task's planes. Either `channel_step` or `cell_step` is one value."""

    state: State
    address: int
    image_step: int
    channel_step: int
    cells: int
    cell_step: int
    is_first: int
    ahead: int  # from each cell to one that will be read soon


class Stages(NamedTuple):
    """The routines that a job runs; 0 for those that it leaves out."""

    peaks: int
    sums: int
    conclude: int
    exchange: int  # a copy of states, from and to the array that is passed as the weights


class Leads(NamedTuple):
    """How many bytes ahead of its reads each pass fetches."""

    peaks: int
    sums: int
    to_next_task: int  # whether the second pass fetches the next task's planes instead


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
    stages: Stages
    deliver: int  # a copy from the results to the output
    result_size: int
    out: Axes


_Place = tuple[Value, Value, Value | None]  # an address, a plane's number, and a count of planes


class _Sweep(NamedTuple):
    """Walks a chunk with `width` neighbouring planes in a vector, and as many cells as then fit.

    Unless they fill the vector, `width` is 1 or all of an image's channels.
    """

    chunk: Any
    form: str
    width: int

    @property
    def lanes(self) -> int:
        return fold_lanes(int(self.form[2:]))

    def planes(self) -> Iterator[_Place]:
        chunk, state = self.chunk, self.chunk.state
        for image in loop(0, state.images):
            groups: Any = ((channel, None) for channel in loop(0, state.channels, self.width))
            is_across = self.width == self.lanes
            for channel, count in vectors(state.channels, self.lanes) if is_across else groups:
                address = chunk.address + image * chunk.image_step + channel * chunk.channel_step
                yield address, image * state.channels + channel, count

    def read(self, word: int, place: _Place) -> Value:
        return load(_slot(self.chunk.state, word, place[1]), I64, self.width, place[2])

    def spread(self, value: Value) -> Value:
        """A value for each plane, in every lane that holds a cell of that plane."""
        picks = [lane % self.width for lane in range(self.lanes)]
        return shuffle(value, value, picks) if value.is_vector else value

    def _cells(self, place: _Place) -> Iterator[tuple[Value, Value | None, bool]]:
        """Each vector's address, how many lanes to read, and whether the others must not count."""
        chunk, (start, _, planes) = self.chunk, place
        if self.width == self.lanes:
            for cell in loop(0, chunk.cells):
                yield start + cell * chunk.cell_step, planes, False
            return
        size, end = int(self.form[2:]), start + chunk.cells * chunk.cell_step
        step, rest = (self.lanes - self.lanes % self.width) * size, Cell(start)
        for address in loop(start, end - (self.lanes * size - 1), step):
            yield address, None, False
            rest.value = address + step
        for address in loop(rest.value, end, step):
            yield address, (end - address) >> size.bit_length() - 1, True

    def _gathered(self, total: Value, combine: Callable[..., Value], identity: int) -> Value:
        """Combine the lanes of each plane, half of them at a time."""
        cells = self.lanes // self.width
        while cells > 1:
            kept, moved = -(-cells // 2) * self.width, cells // 2 * self.width
            low = shuffle(total, total, range(kept))
            picks = [kept + lane if lane < moved else total.lanes for lane in range(kept)]
            high = shuffle(total, total.like(identity), picks)
            total = combine(low, high) if kept > 1 else combine(low[0], high[0])
            cells = kept // self.width
        return total

    def reduce(
        self,
        place: _Place,
        words: Sequence[int],
        element: Any,
        terms: Callable[[Value], Sequence[Value]],
    ) -> None:
        """Combine the `terms` of every cell into some words of the state."""
        chunk, lanes, adds = self.chunk, self.lanes, words[0] in SUMS
        combine, identity = (Value.__add__, 0) if adds else (maximum, lowest(size_of(element)))
        totals = [Cell(constant(identity, element, lanes)) for _ in words]
        for address, count, is_tail in self._cells(place):
            values = load(address, stored_type(self.form), lanes, count)
            if adds or self.width == lanes:  # the processor foresees only a first pass along a row
                prefetch(address + chunk.ahead)
            for total, term in zip(totals, terms(values), strict=False):
                if is_tail and count is not None:
                    term = select(Value(first_lanes(count, lanes)), term, identity)
                total.value = combine(total.value, term)
        for word, total in zip(words, totals, strict=True):
            total = Cell(self._gathered(total.value, combine, identity).cast("sext", I64))
            with when(chunk.is_first.equals(0)):
                total.value = combine(total.value, self.read(word, place))
            store(_slot(chunk.state, word, place[1]), total.value, place[2])


def _slot(state: Any, word: int, plane: Value, size: int = 8) -> Value:
    return state.address + word * state.pitch + plane * size


@traced_routine(Chunk)
def find_peaks(chunk: Any, reduction: Reduction, width: int) -> None:
    sweep, words = _Sweep(chunk, reduction.form, width), PEAKS[: 1 + reduction.has_sums]
    for place in sweep.planes():
        sweep.reduce(place, words, reduction.peak_type, reduction.peaks)


@traced_routine(Chunk)
def sum_steps(chunk: Any, reduction: Reduction, width: int) -> None:
    sweep, bits = _Sweep(chunk, reduction.form, width), chunk.state.bits

    def add(place: _Place, words: Sequence[int]) -> None:
        scale = sweep.spread(reduction.scale([sweep.read(word, place) for word in PEAKS]))
        sweep.reduce(place, words, I64, lambda values: reduction.steps(values, scale, bits))

    for refines in branches(reduction.needs_fine_steps(bits)):
        for place in sweep.planes():
            add(place, SUMS[: 1 + refines])


@traced_routine(State)
def conclude(state: Any, reduction: Reduction) -> None:
    planes, lanes = state.images * state.channels, fold_lanes(8)
    for first in loop(0, planes, lanes):
        count = planes - first
        words = [load(_slot(state, word, first), I64, lanes, count) for word in range(STATE_WORDS)]
        values = reduction.result(words, state.area, state.bits)
        store(_slot(state, STATE_WORDS, first, size_of(values.element)), values, count)


@traced_routine(Task)
def reduce_planes(task: Any) -> None:
    job = load_record(task.details, Planes)
    (band, *start), (_, *extent) = locate(job.grid, task.number)
    at, size, whole, stages = Axes(*start), Axes(*extent), job.grid.whole, job.stages
    state = State(task.scratch, job.pitch, size.images, size.channels, job.area, job.bits)
    staged, copies = task.scratch + (STATE_WORDS + 1) * job.pitch, job.convert.differs(0)
    strides = choose(copies, job.staged, job.x)

    # The shared states are (bands, words, images, channels).
    word_bytes, words = 8 * whole.images * whole.groups, Axes(1, STATE_WORDS, *size[:2])
    first = band * STATE_WORDS * word_bytes + 8 * (at.images * whole.groups + at.channels)
    shared = task.weights + first, Axes(0, word_bytes, 8 * whole.groups, 8)
    own = task.scratch, Axes(0, job.pitch, 8 * size.channels, 8)
    with when(stages.exchange.differs(0)):
        call_routine(stages.exchange, Copy(words, *shared, *own))

    first, stop = (job.chunk_count * edge // whole.outputs for edge in (band, band + 1))
    following = locate_axes(job.grid, task.number + 1)[0]
    to_next_task = offset(following, job.x) - offset(at, job.x)
    second_lead = select(job.leads.to_next_task > 0, to_next_task, job.leads.sums)
    is_staged = Cell(constant(-1))
    for turn in loop(0, 2):
        sweep = select(turn.equals(0), stages.peaks, stages.sums)
        for count in loop(0, select(sweep.differs(0), stop - first, 0)):
            # The second pass starts with the chunks that the first has left in the cache.
            number = select(turn.equals(0), first + count, stop - 1 - count)
            corner, cells = locate_axes(job.chunks, number)
            source = task.x + offset(at, job.x) + offset(corner, job.x)
            with when(copies & is_staged.value.differs(number)):
                shape, is_staged.value = Axes(*size[:2], *cells[2:]), number
                call_routine(job.convert, Copy(shape, source, job.x, staged, strides))
            address: Any = select(copies, staged, source)
            is_first: Any = count.equals(0)
            ahead: Any = select(turn.equals(0), job.leads.peaks, second_lead)
            chunk = Chunk(
                state,
                address,
                strides.images,
                strides.channels,
                cells.rows * cells.columns,
                strides.columns,
                is_first,
                ahead,
            )
            call_routine(sweep, chunk)

    with when(stages.exchange.differs(0)):
        call_routine(stages.exchange, Copy(words, *own, *shared))
    with when(stages.conclude.differs(0)):
        call_routine(stages.conclude, state)
        results, value = task.scratch + STATE_WORDS * job.pitch, job.result_size
        packed, to = Axes(size.channels * value, value, 0, 0), task.out + offset(at, job.out)
        call_routine(job.deliver, Copy(size, results, packed, to, job.out))
