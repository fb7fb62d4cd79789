"""The halo tile: a block copies a padded rectangle of x into shared memory, and slides over it.

A thread sums a strip of one column, for a few output channels. Going down a kernel column it loads
each cell once for all the rows that use it, and a warp's loads lie side by side.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..ir.trace import Cell, Value, constant, loop, minimum, size_of, when
from .block import (
    VECTOR_BYTES,
    WARP,
    Shared,
    barrier,
    load,
    narrow,
    repeat,
    split,
    thread_index,
    traced_kernel,
)
from .images import Images, Style
from .sums import ConvolutionArguments, Sums, TapBox, TapStages, tiles, weight_address

_LOADS_IN_FLIGHT = 24  # for each thread, each in a register
_LINE_SETUP = 4  # what starting on a line costs, in loads
_MOST_UNROLLED = 1000  # multiply-adds; more would outgrow the instruction cache
_BANK_BYTES = 128
_ROW_SLACK = 3  # cells


class Seats(NamedTuple):
    """A number for each axis of a block's threads."""

    columns: Any
    strips: Any
    teams: Any  # which share a group's output channels
    groups: Any


class HaloShape(NamedTuple):
    seats: Seats
    thread_rows: int
    thread_outputs: int
    stages: TapStages
    reads_interleaved: bool  # whether neighbouring threads take channels, not columns
    writes_interleaved: bool

    @property
    def threads(self) -> int:
        return math.prod(self.seats)


class Layout(NamedTuple):
    """A stage in shared memory, in cells: planes of x, and a run of weights for each team."""

    planes: int
    rows: int
    columns: int
    row_pitch: int
    plane_pitch: int
    run: int  # a kernel column of a thread's weights
    weight_cells: int

    @property
    def cells(self) -> int:
        return self.planes * self.plane_pitch + self.weight_cells


def tight_layout(style: Style, tile: HaloShape, size: int) -> Layout:
    seats, box, lanes = tile.seats, tile.stages.box, VECTOR_BYTES // size
    rows = (seats.strips * tile.thread_rows - 1) * style.rows.stride
    rows += (box.rows - 1) * style.rows.dilation + 1
    columns = (seats.columns - 1) * style.columns.stride
    columns += (box.columns - 1) * style.columns.dilation + 1
    run = (-(-box.rows * tile.thread_outputs // lanes) | 1) * lanes  # odd, to spread over the banks
    weights = box.channels * box.columns * seats.groups * seats.teams * run
    return Layout(seats.groups * box.channels, rows, columns, columns, rows * columns, run, weights)


def _seat(thread: Any, tile: HaloShape, digits: Callable[..., Sequence[Any]]) -> Seats:
    """Neighbouring threads write neighbouring outputs."""
    order = (2, 3, 0, 1) if tile.writes_interleaved else (0, 1, 2, 3)
    found = dict(zip(order, digits(thread, *(tile.seats[axis] for axis in order)), strict=False))
    return Seats(*(found[axis] for axis in range(4)))


def _window(seat: Seats, style: Style, tile: HaloShape, layout: Layout) -> Any:
    """The first cell that a thread reads."""
    plane = seat.groups * (tile.stages.box.channels * layout.plane_pitch)
    row = seat.strips * (tile.thread_rows * style.rows.stride * layout.row_pitch)
    return plane + row + seat.columns * style.columns.stride


def _line_place(position: Any, tile: HaloShape, layout: Layout, digits: Callable[..., Any]) -> Any:
    """The plane and the column of a position along one row of every plane, in x's order."""
    if tile.reads_interleaved:
        return digits(position, layout.planes)
    return digits(position, layout.columns)[::-1]


def _digits(index: int, *sizes: int) -> list[int]:
    return [index % sizes[0], *_digits(index // sizes[0], *sizes[1:])] if sizes else [index]


def spread_layout(style: Style, tile: HaloShape, size: int) -> Layout:
    """The layout whose pitches give a warp the fewest bank conflicts."""
    tight, banks = tight_layout(style, tile, size), _BANK_BYTES // size
    seats = [_seat(thread, tile, _digits) for thread in range(banks)]
    line = range(min(banks, tight.planes * tight.columns))
    places = [_line_place(position, tile, tight, _digits) for position in line]

    def turns(cells: set[int]) -> int:
        hits = [cell % banks for cell in cells]
        return max(map(hits.count, hits))

    def conflicts(layout: Layout) -> tuple[int, int, int]:
        reads = turns({_window(seat, style, tile, layout) for seat in seats})
        writes = turns({plane * layout.plane_pitch + column for plane, column in places})
        return reads, writes, layout.cells

    return min(
        (
            tight._replace(row_pitch=pitch, plane_pitch=tight.rows * pitch + gap)
            for pitch in range(tight.columns, tight.columns + _ROW_SLACK + 1)
            for gap in range(WARP if tight.planes > 1 else 1)
        ),
        key=conflicts,
    )


def most_shared_bytes(style: Style, tile: HaloShape, size: int) -> int:
    """What a block takes at most, whichever pitches are chosen."""
    tight = tight_layout(style, tile, size)
    slack = tight.planes * (tight.rows * _ROW_SLACK + WARP)
    return (tight.cells + slack) * size + 8 * (tight.rows + _LOADS_IN_FLIGHT) + 2 * VECTOR_BYTES


class Sharing(NamedTuple):
    chunk: int  # lines that a thread copies at one position, with all their loads in flight
    turns: int

    @property
    def cost(self) -> int:
        return self.turns * (self.chunk + _LINE_SETUP)


@functools.lru_cache(4096)
def sharing(length: int, lines: int, threads: int) -> Sharing:
    """The cheapest way for a block's threads to copy some lines."""
    chunks = range(1, min(lines, _LOADS_IN_FLIGHT) + 1)
    ways = (Sharing(chunk, -(-length * -(-lines // chunk) // threads)) for chunk in chunks)
    return min(ways, key=lambda way: way.cost)


def _turns(length: int, lines: int, threads: int) -> Iterator[tuple[Value, list[Value]]]:
    """A position along the lines, and the lines where this thread copies it."""
    chunk = sharing(length, lines, threads).chunk
    for turn in loop(thread_index(), length * -(-lines // chunk), threads):
        position, number = split(turn, length)
        yield position, [number * chunk + line for line in range(chunk)]


class _Block:
    def __init__(self, arguments: Any, block: Value, style: Style, tile: HaloShape) -> None:
        self.arguments, self.style, self.tile = arguments, style, tile
        self.images = images = Images(arguments.x, arguments.out, arguments.frame, style)
        self.layout = layout = spread_layout(style, tile, size_of(images.real))
        self.cells = Shared(images.real, layout.planes * layout.plane_pitch)
        self.weights = Shared(images.real, layout.weight_cells)
        self.source_rows = Shared(images.index_type, layout.rows + _LOADS_IN_FLIGHT)
        self.seat = _seat(thread_index(), tile, split)

        frame, matrix, seats = arguments.frame, arguments.matrix, tile.seats
        self.whole = Seats(frame.columns.outputs, frame.rows.outputs, matrix.outputs, matrix.groups)
        self.whole = Seats(*map(images.index, self.whole))
        sizes = seats._replace(
            strips=seats.strips * tile.thread_rows, teams=seats.teams * tile.thread_outputs
        )
        # Neighbouring blocks share their input or its cache lines.
        order = (2, 3, 0, 1) if tile.reads_interleaved else (2, 0, 1, 3)
        counts = [tiles(self.whole[axis], sizes[axis], images.index_type) for axis in order]
        *digits, self.image = split(images.index(block), *counts)
        self.first = Seats(*(digits[order.index(axis)] * sizes[axis] for axis in range(4)))

    def list_rows(self, start: TapBox) -> None:
        rows, index = self.style.rows, self.images.index
        top = self.first.strips * rows.stride + start.rows * rows.dilation
        layout, threads = self.layout, self.tile.threads
        chunk = sharing(layout.planes * layout.columns, layout.rows, threads).chunk
        for row in loop(thread_index(), -(-layout.rows // chunk) * chunk, threads):
            self.source_rows.store(row, self.images.row(top + index(row)))

    def stage_x(self, start: TapBox) -> None:
        images, tile, layout, columns = self.images, self.tile, self.layout, self.style.columns
        whole, box, index = tile.stages.whole, tile.stages.box, images.index
        left = self.first.columns * columns.stride + start.columns * columns.dilation
        for position, rows in _turns(layout.planes * layout.columns, layout.rows, tile.threads):
            plane, column = _line_place(position, tile, layout, split)
            channel, group = split(index(plane), box.channels)
            # Planes past the end repeat the last. No result that is kept reads them.
            group = minimum(self.first.groups + group, self.whole.groups - 1)
            channel = group * whole.channels + minimum(start.channels + channel, whole.channels - 1)
            source = images.column(left + index(column))
            fetched = [
                images.fetch(self.image, channel, self.source_rows.load(row), source)
                for row in rows
            ]
            first = plane * layout.plane_pitch + column
            for line, (row, cell) in enumerate(zip(rows, fetched, strict=True)):
                with when((row < layout.rows) | (line < (layout.rows % len(rows) or len(rows)))):
                    self.cells.store(first + row * layout.row_pitch, cell.value)

    def stage_weights(self, start: TapBox) -> None:
        images, tile, run = self.images, self.tile, self.layout.run
        seats, stages, box, index = tile.seats, tile.stages, tile.stages.box, images.index
        extent, teams = stages.extent(start), seats.groups * seats.teams
        length, lines = teams * tile.thread_outputs * box.rows, box.channels * box.columns
        for position, columns in _turns(length, lines, tile.threads):
            team, member, group, u = split(position, seats.teams, tile.thread_outputs, seats.groups)
            place = (
                minimum(self.first.groups + index(group), self.whole.groups - 1),
                minimum(
                    self.first.teams + index(member * seats.teams + team), self.whole.teams - 1
                ),
            )
            weights = [Cell(constant(0, images.real)) for _ in columns]
            for column, weight in zip(map(index, columns), weights, strict=True):
                with when((column < extent.channels * extent.columns) & (index(u) < extent.rows)):
                    tap = stages.tap(start) + index(u) + column * stages.whole.rows
                    address = weight_address(self.arguments, images.real, tap, *place)
                    weight.value = load(address, images.real)
            first = (group * seats.teams + team) * run + u * tile.thread_outputs + member
            for column, weight in zip(columns, weights, strict=True):
                with when(column < lines):
                    self.weights.store(first + column * (teams * run), weight.value)

    def add_column(self, sums: Sums, channel: Value, column: Value, depth: int) -> None:
        """sums[row] += x[row + u] * weight[u], for `depth` rows u of one kernel column."""
        style, tile, layout, seat = self.style, self.tile, self.layout, self.seat
        real, seats = self.images.real, tile.seats
        lanes = VECTOR_BYTES // size_of(real)
        top = _window(seat, style, tile, layout) + channel * layout.plane_pitch
        top += column * (style.columns.dilation if tile.stages.box.columns > 1 else 0)
        line = channel * tile.stages.box.columns + column
        run = ((line * seats.groups + seat.groups) * seats.teams + seat.teams) * layout.run
        x = functools.cache(lambda row: self.cells.load(top + row * layout.row_pitch))
        weights = functools.cache(lambda vector: self.weights.load(run + vector * lanes, lanes))
        for u in range(depth):
            for row in range(tile.thread_rows):
                cell = x(row * style.rows.stride + u * style.rows.dilation)
                for member in range(tile.thread_outputs):
                    vector, lane = divmod(u * tile.thread_outputs + member, lanes)
                    sums.add(row, member, cell, weights(vector)[lane])

    def slide(self, start: TapBox, sums: Sums) -> None:
        tile, index = self.tile, self.images.index
        whole, box, extent = tile.stages.whole, tile.stages.box, tile.stages.extent(start)
        size = box.columns * box.rows * tile.thread_rows * tile.thread_outputs
        unrolls = (
            box.columns == whole.columns
            and size * tile.stages.instructions_per_tap <= _MOST_UNROLLED
        )
        for channel in repeat(extent.channels):
            for column in map(narrow, range(box.columns)) if unrolls else repeat(extent.columns):
                for depth in {box.rows, whole.rows % box.rows} - {0}:
                    with when(index(extent.rows).equals(depth)):
                        self.add_column(sums, channel, column, depth)
                done = index(channel) + 1, index(column) + 1, box.rows
                sums.reach(TapBox(*(at + more for at, more in zip(start, done, strict=True))))

    def finish(self, sums: Sums) -> None:
        images, tile, whole, first = self.images, self.tile, self.whole, self.first
        seat = Seats(*map(images.index, self.seat))
        column, group = first.columns + seat.columns, first.groups + seat.groups
        top = first.strips + seat.strips * tile.thread_rows
        for member in range(tile.thread_outputs):
            output = first.teams + seat.teams + member * tile.seats.teams
            with when((column < whole.columns) & (group < whole.groups) & (output < whole.teams)):
                place = tile.stages.whole.count, group, output
                bias = load(weight_address(self.arguments, images.real, *place), images.real)
                for row in range(tile.thread_rows):
                    at = self.image, group * whole.teams + output, top + row, column
                    images.finish(*at, sums.result(row, member, bias), top + row < whole.strips)


@traced_kernel(ConvolutionArguments)
def halo_tile(arguments: Any, number: Value, style: Style, tile: HaloShape) -> None:
    block = _Block(arguments, number, style, tile)
    sums = Sums(tile.thread_rows, tile.thread_outputs, block.images.real, tile.stages)
    for stage in loop(block.images.index(0), tile.stages.steps.count):
        start = tile.stages.start(stage)
        block.list_rows(start)
        barrier()
        block.stage_weights(start)
        block.stage_x(start)
        barrier()
        block.slide(start, sums)
    block.finish(sums)
