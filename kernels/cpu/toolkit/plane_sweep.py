"""Sweep a chunk of some planes, and combine their cells into the planes' states."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...ir.trace import (
    F64,
    I64,
    Cell,
    Value,
    constant,
    loop,
    maximum,
    select,
    shuffle,
    size_of,
    when,
)
from ...rules.formats import stored_type
from ...rules.reductions import STATE_WORDS, lowest
from ..engine.copy import vectors
from ..engine.memory import any_lane, first_lanes, load, prefetch, store
from .channelwise import fold_lanes

RESULT, WORDS = STATE_WORDS, STATE_WORDS + 1  # the result follows the words of a state


class State(NamedTuple):
    """An array for each word of the planes' states, and one more for their results."""

    address: int
    pitch: int  # between the arrays
    images: int
    channels: int
    area: int  # cells in a whole plane
    bits: int  # see `reductions.step_bits`
    is_partial: int  # whether the results are there already, apart from those that are NaN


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


Place = tuple[Value, Value, Value | None]  # an address, a plane's number, and a count of planes


class Word(NamedTuple):
    """How terms are combined into one word of the state."""

    number: int
    element: Any  # the terms' type; the state holds an int64 or a float64
    adds: bool  # or else it keeps the largest

    @property
    def identity(self) -> int:
        return 0 if self.adds else lowest(size_of(self.element))

    def combine(self, total: Value, term: Value) -> Value:
        return total + term if self.adds else maximum(total, term)


class Sweep(NamedTuple):
    """Walks a chunk with `width` neighbouring planes in a vector, and as many cells as then fit.

    Unless they fill the vector, `width` is 1 or all of an image's channels.
    """

    chunk: Any
    form: str
    width: int

    @property
    def lanes(self) -> int:
        return fold_lanes(int(self.form[2:]))

    def planes(self) -> Iterator[Place]:
        chunk, state = self.chunk, self.chunk.state
        for image in loop(0, state.images):
            groups: Any = ((channel, None) for channel in loop(0, state.channels, self.width))
            is_across = self.width == self.lanes
            for channel, count in vectors(state.channels, self.lanes) if is_across else groups:
                address = chunk.address + image * chunk.image_step + channel * chunk.channel_step
                yield address, image * state.channels + channel, count

    def pending(self) -> Iterator[Place]:
        """The `planes` that lack a result."""
        for place in self.planes():
            is_pending = Cell(self.chunk.state.is_partial.equals(0))
            with when(~is_pending.value):
                results = self.read(RESULT, place, F64)
                lacks = ~results.equals(results)
                is_pending.value = any_lane(lacks) if lacks.is_vector else lacks
            with when(is_pending.value):
                yield place

    def read(self, word: int, place: Place, element: Any = I64) -> Value:
        return load(slot(self.chunk.state, word, place[1]), element, self.width, place[2])

    def spread(self, value: Value) -> Value:
        """A value for each plane, in every lane that holds a cell of that plane."""
        picks = [lane % self.width for lane in range(self.lanes)]
        return shuffle(value, value, picks) if value.is_vector else value

    def _cells(self, place: Place) -> Iterator[tuple[Value, Value | None, bool]]:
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

    def _gathered(self, total: Value, word: Word) -> Value:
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

    def reduce(
        self, place: Place, words: Sequence[Word], terms: Callable[[Value], Sequence[Value]]
    ) -> None:
        """Combine the `terms` of every cell into some words of the state."""
        chunk, lanes = self.chunk, self.lanes
        totals = [Cell(constant(word.identity, word.element, lanes)) for word in words]
        for address, count, is_tail in self._cells(place):
            values = load(address, stored_type(self.form), lanes, count)
            if words[-1].adds or self.width == lanes:  # maxima along a row keep up without
                prefetch(address + chunk.ahead)
            for word, total, term in zip(words, totals, terms(values), strict=False):
                if is_tail and count is not None:
                    term = select(Value(first_lanes(count, lanes)), term, word.identity)
                total.value = word.combine(total.value, term)
        for word, total in zip(words, totals, strict=True):
            value = self._gathered(total.value, word)
            total = Cell(value if value.is_float else value.cast("sext", I64))
            with when(chunk.is_first.equals(0)):
                before = self.read(word.number, place, total.value.element)
                total.value = word.combine(total.value, before)
            store(slot(chunk.state, word.number, place[1]), total.value, place[2])


def slot(state: Any, word: int, plane: Value, size: int = 8) -> Value:
    return state.address + word * state.pitch + plane * size


def each_vector(state: Any) -> Iterator[tuple[Value, int, Value]]:
    """Over all of the planes' states: the first plane, the lanes, and how many planes are left."""
    planes, lanes = state.images * state.channels, fold_lanes(8)
    for first in loop(0, planes, lanes):
        yield first, lanes, planes - first
