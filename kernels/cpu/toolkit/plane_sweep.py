"""Sweep a band of some planes, a chunk at a time, and combine their cells into their states."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...ir.trace import I64, Cell, Value, constant, loop, maximum, select, shuffle, size_of, when
from ...rules.axes import Axes, offset
from ...rules.formats import stored_type
from ...rules.reductions import lowest
from ..engine.blocks import locate
from ..engine.copy import Copy, vectors
from ..engine.interrupts import checkpoint
from ..engine.memory import first_lanes, load, prefetch, store
from ..engine.records import call_routine
from .channelwise import fold_lanes, locate_axes


class StateWord(NamedTuple):
    """One word of a plane's state, and how terms are combined into it."""

    number: int
    element: Any  # the terms' type; the state holds an int64 or a float64
    adds: bool  # or else it keeps the largest

    @property
    def identity(self) -> int:
        return 0 if self.adds else lowest(size_of(self.element))

    def combine(self, total: Value, term: Value) -> Value:
        return total + term if self.adds else maximum(total, term)


class PlaneGroup(NamedTuple):
    """One chunk of the neighbouring planes that share a vector."""

    address: Value
    cells: Value
    is_first_chunk: Value
    first_plane: Value
    planes: Value | None  # how many lanes hold a plane, unless all do


class PlaneBand:
    """A task's cells. A vector holds `width` planes, and as many cells of each as then fit.

    Unless they fill the vector, `width` is 1 or all of an image's channels.
    """

    def __init__(self, task: Any, job: Any, form: str, width: int) -> None:
        self.task, self.job, self.form, self.width = task, job, form, width
        self.lanes = fold_lanes(int(form[2:]))
        (self.number, *start), (_, *shape) = locate(job.grid, task.number)
        self.start: Any = Axes(*start)
        self.shape: Any = Axes(*shape)
        self._staged_chunk = Cell(constant(-1))  # a second pass may find it still in scratch

    def slot(self, word: int, plane: Value, size: int = 8) -> Value:
        """Scratch starts with an array for each word of the states."""
        return self.task.scratch + word * self.job.word_bytes + plane * size

    def groups(self) -> Iterator[PlaneGroup]:
        job, task, (images, channels, _, _) = self.job, self.task, self.shape
        bands, is_staged = job.grid.whole.outputs, job.convert.differs(0)
        first, stop = (job.chunk_count * edge // bands for edge in (self.number, self.number + 1))
        for number in loop(first, stop):
            checkpoint(task.watch)
            corner, chunk = locate_axes(job.chunks, number)
            source = task.x + offset(self.start, job.x) + offset(corner, job.x)
            staged = task.scratch + job.staged_at
            with when(is_staged & self._staged_chunk.value.differs(number)):
                shape = Axes(images, channels, chunk.rows, chunk.columns)
                call_routine(job.convert, Copy(shape, source, job.x, staged, job.cells))
                self._staged_chunk.value = number
            for image in loop(0, images):
                whole: Any = ((channel, None) for channel in loop(0, channels, self.width))
                is_across = self.width == self.lanes
                for channel, count in vectors(channels, self.lanes) if is_across else whole:
                    place = image * job.cells.images + channel * job.cells.channels
                    yield PlaneGroup(
                        address=select(is_staged, staged, source) + place,
                        cells=chunk.rows * chunk.columns,
                        is_first_chunk=number.equals(first),
                        first_plane=image * channels + channel,
                        planes=count,
                    )

    def read(self, word: int, group: PlaneGroup, element: Any) -> Value:
        return load(self.slot(word, group.first_plane), element, self.width, group.planes)

    def spread(self, value: Value) -> Value:
        """A value for each plane, in every lane that holds a cell of that plane."""
        picks = [lane % self.width for lane in range(self.lanes)]
        return shuffle(value, value, picks) if value.is_vector else value

    def reduce(
        self, group: PlaneGroup, words: Sequence[StateWord], terms: Callable[[Value], list[Value]]
    ) -> None:
        """Combine the `terms` of every cell into some words of the states."""
        totals = [Cell(constant(word.identity, word.element, self.lanes)) for word in words]
        for address, count, is_tail in self._vectors(group):
            values = load(address, stored_type(self.form), self.lanes, count)
            if words[-1].adds or self.width == self.lanes:  # maxima along a row keep up without
                prefetch(address + self.job.ahead)
            for word, total, term in zip(words, totals, terms(values), strict=False):
                if is_tail:
                    term = select(Value(first_lanes(count, self.lanes)), term, word.identity)
                total.value = word.combine(total.value, term)
        for word, total in zip(words, totals, strict=True):
            value = self._across_lanes(total.value, word)
            total = Cell(value if value.is_float else value.cast("sext", I64))
            with when(~group.is_first_chunk):
                earlier = self.read(word.number, group, total.value.element)
                total.value = word.combine(total.value, earlier)
            store(self.slot(word.number, group.first_plane), total.value, group.planes)

    def _vectors(self, group: PlaneGroup) -> Iterator[tuple[Value, Any, bool]]:
        """Each vector's address, how many lanes to read, and whether the others must not count."""
        start, cell_bytes, size = group.address, self.job.cells.columns, int(self.form[2:])
        if self.width == self.lanes:
            for cell in loop(0, group.cells):
                yield start + cell * cell_bytes, group.planes, False
            return
        step = (self.lanes - self.lanes % self.width) * size
        end, tail = start + group.cells * cell_bytes, Cell(start)
        for address in loop(start, end - (self.lanes * size - 1), step):
            yield address, None, False
            tail.value = address + step
        for address in loop(tail.value, end, step):
            yield address, (end - address) >> size.bit_length() - 1, True

    def _across_lanes(self, total: Value, word: StateWord) -> Value:
        """Combine the lanes of each plane, half of them at a time."""
        cells = self.lanes // self.width
        while cells > 1:
            kept, moved = -(-cells // 2) * self.width, cells // 2 * self.width
            low = shuffle(total, total, range(kept))
            picks = [kept + lane if lane < moved else total.lanes for lane in range(kept)]
            high = shuffle(total, total.like(word.identity), picks)
            total = word.combine(low, high) if kept > 1 else word.combine(low[0], high[0])
            cells = kept // self.width
        return total
