"""Reduce whole planes, in a way that does not depend on the order of their cells.

A task sweeps its planes a chunk at a time, and keeps a few integers for each plane in scratch.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import reductions
from ..formats import stored_type
from ..trace import I64, Cell, Value, branches, call, constant, llvm, loop, mangle, select, size_of, when
from .blocks import Grid
from .compiler import traced_routine
from .copy import Axes, Copy, _vectors, offset
from .launch import Task
from .memory import _mask, load, store
from .pool import choose, fold_lanes, locate_axes
from .records import call_routine, load_record

# The arrays in scratch, each with up to 8 bytes a plane.
ABOVE, BELOW, COARSE, FINE, RESULT = range(5)
STATE_ARRAYS = 5


class Chunk(NamedTuple):
    """Some cells of each of a task's planes. Either `channel_step` or `cell_step` is one value."""

    address: int
    images: int
    image_step: int
    channels: int
    channel_step: int
    cells: int
    cell_step: int
    state: int
    state_bytes: int  # of each array
    is_first: int
    is_last: int
    area: int  # cells in a whole plane
    bits: int  # see `reductions.step_bits`


class Planes(NamedTuple):
    grid: Grid  # groups are channels
    chunks: Grid  # of one plane; a chunk is whole rows, or a part of one
    chunk_count: int
    x: Axes
    convert: int  # a copy into scratch; 0 if chunks are read where they lie
    staged: Axes
    state_bytes: int
    bits: int
    first_pass: int
    second_pass: int  # 0 if one is enough
    deliver: int  # a copy from the results to the output
    result_size: int
    out: Axes


class _Sweep(NamedTuple):
    """Walks a chunk, with a plane to each lane if `across`, else with a plane's cells in them."""

    chunk: Any
    form: str
    across: bool

    @property
    def lanes(self) -> int:
        return fold_lanes(int(self.form[2:]))

    def slot(self, array: int, plane: Value, element: Any) -> Value:
        return self.chunk.state + array * self.chunk.state_bytes + plane * size_of(element)

    def planes(self) -> Iterator[tuple[Value, Value, Value | None]]:
        """The address and number of each plane or vector of planes, and how many it holds."""
        chunk = self.chunk
        for image in loop(0, chunk.images):
            channels = ((channel, None) for channel in loop(0, chunk.channels))
            for channel, count in _vectors(chunk.channels, self.lanes) if self.across else channels:
                address = chunk.address + image * chunk.image_step + channel * chunk.channel_step
                yield address, image * chunk.channels + channel, count

    def read(self, array: int, plane: Value, element: Any, count: Value | None) -> Value:
        address = self.slot(array, plane, element)
        return load(address, element, self.lanes if self.across else 1, count)

    def reduce(
        self,
        place: tuple[Value, Value, Value | None],
        arrays: Sequence[int],
        element: Any,
        operation: str,
        terms: Callable[[Value], Sequence[Value]],
    ) -> None:
        """Combine the `terms` of every cell into `arrays`, by "add" or "smax"."""
        (address, plane, planes), chunk, lanes = place, self.chunk, self.lanes
        stored = stored_type(self.form)
        identity = 0 if operation == "add" else reductions.lowest(size_of(element))
        totals = [Cell(constant(identity, element, lanes)) for _ in arrays]

        def combine(a: Value, b: Value) -> Value:
            return a + b if operation == "add" else llvm(operation, a, b)

        rows = ((cell, planes) for cell in loop(0, chunk.cells))
        for cell, count in rows if self.across else _vectors(chunk.cells, lanes):
            values = load(address + cell * chunk.cell_step, stored, lanes, count)
            for total, term in zip(totals, terms(values), strict=True):
                if count is not None and not self.across:
                    term = select(Value(_mask(count, lanes)), term, identity)
                total.value = combine(total.value, term)
        for array, total in zip(arrays, totals, strict=True):
            value = total.value
            if not self.across:
                name = f"llvm.vector.reduce.{operation}.{mangle(value.ir.type)}"
                value = Value(call(name, element, value.ir))
            earlier = select(chunk.is_first > 0, identity, self.read(array, plane, element, planes))
            store(self.slot(array, plane, element), combine(earlier, value), planes)

    def conclude(self, result: Callable[[Callable[[int, Any], Value]], Value]) -> None:
        """After the last chunk, store each plane's `result` of its state."""
        with when(self.chunk.is_last > 0):
            planes, sweep = self.chunk.images * self.chunk.channels, self._replace(across=True)
            for first in loop(0, planes, self.lanes):
                count = planes - first
                values = result(lambda array, element: sweep.read(array, first, element, count))  # noqa: B023
                store(self.slot(RESULT, first, values.element), values, count)


def _integer_type(form: str) -> Any:
    return stored_type(f"|i{form[2:]}")


@traced_routine(Chunk)
def largest(chunk: Any, form: str, across: bool) -> None:
    sweep, element, signed = _Sweep(chunk, form, across), _integer_type(form), form[1] == "i"
    for place in sweep.planes():
        sweep.reduce(place, [ABOVE], element, "smax", lambda x: [reductions.rank(x, signed)])
    sweep.conclude(lambda read: reductions.unrank(read(ABOVE, element), form[1] == "f", signed))


@traced_routine(Chunk)
def extremes(chunk: Any, form: str, across: bool) -> None:
    sweep = _Sweep(chunk, form, across)
    for place in sweep.planes():
        sweep.reduce(place, [ABOVE, BELOW], _integer_type(form), "smax", reductions.extremes)


@traced_routine(Chunk)
def mean(chunk: Any, form: str, across: bool, squares: bool) -> None:
    sweep, peak = _Sweep(chunk, form, across), _integer_type(form)

    def add_steps(arrays: list[int], place: tuple[Value, Value, Value | None]) -> None:
        above, below = (sweep.read(array, place[1], peak, place[2]) for array in (ABOVE, BELOW))
        factor = reductions.scale((above, below))

        def steps(x: Value) -> Sequence[Value]:
            return reductions.steps(x, factor, chunk.bits, squares)[: len(arrays)]

        sweep.reduce(place, arrays, I64, "add", steps)

    for refines in branches(reductions.needs_fine_steps(chunk.bits, size_of(peak))):
        for place in sweep.planes():
            add_steps([COARSE, FINE] if refines else [COARSE], place)

    def result(read: Callable[[int, Any], Value]) -> Value:
        sums, peaks = (read(COARSE, I64), read(FINE, I64)), (read(ABOVE, peak), read(BELOW, peak))
        return reductions.mean(sums, peaks, chunk.area, chunk.bits, squares)

    sweep.conclude(result)


@traced_routine(Task)
def reduce_planes(task: Any) -> None:
    job = load_record(task.details, Planes)
    at, size = locate_axes(job.grid, task.number)
    state, staged = task.scratch, task.scratch + STATE_ARRAYS * job.state_bytes
    copies = job.convert.differs(0)
    strides = choose(copies, job.staged, job.x)

    for turn in loop(0, select(job.second_pass.differs(0), 2, 1)):
        for number in loop(0, job.chunk_count):
            corner, cells = locate_axes(job.chunks, number)
            source = task.x + offset(at, job.x) + offset(corner, job.x)
            with when(copies & (turn.equals(0) | (job.chunk_count > 1))):
                shape = Axes(*size[:2], *cells[2:])
                call_routine(job.convert, Copy(shape, source, job.x, staged, strides))
            chunk = Chunk(
                select(copies, staged, source),
                size.images,
                strides.images,
                size.channels,
                strides.channels,
                cells.rows * cells.columns,
                strides.columns,
                state,
                job.state_bytes,
                number.equals(0),
                number.equals(job.chunk_count - 1),
                job.chunks.whole.rows * job.chunks.whole.columns,
                job.bits,
            )
            call_routine(select(turn.equals(0), job.first_pass, job.second_pass), chunk)

    results, value = state + RESULT * job.state_bytes, job.result_size
    packed, to = Axes(size.channels * value, value, 0, 0), task.out + offset(at, job.out)
    call_routine(job.deliver, Copy(size, results, packed, to, job.out))
