"""A weight's gradient over one split of the pixels, which are numbered through the whole batch.

There are no atomic additions, so every run gives the same bits.
"""

from typing import Any, NamedTuple

from ..ir.layout import Address
from ..ir.trace import Cell, Value, constant, fma, loop, minimum, size_of, when
from .block import VECTOR_BYTES, Shared, barrier, split, store, thread_index, traced_kernel, widen
from .images import Fetched, Frame, Images, Style
from .sums import tiles

THREADS = 256
SIDE = 16  # threads along each side of an outer product's tile, and pixels in one of its stages
CHAIN_PIXELS = 128  # in one partial sum


class WeightGradArguments(NamedTuple):
    x: Address
    grad: Address
    sums: Address
    x_frame: Frame
    grad_frame: Frame
    groups: int
    outputs: int  # real channels in a group
    inputs: int
    split_pixels: int


class FactorStyles(NamedTuple):
    x: Style
    grad: Style
    flip: bool


class _Block:
    """Both factors at a pixel, and the place of their sum. Taps are in the weight's own order."""

    def __init__(self, arguments: Any, operands: FactorStyles) -> None:
        self._arguments, self._style, self._flip = arguments, operands.x, operands.flip
        self._x = Images(arguments.x, arguments.sums, arguments.x_frame, operands.x)
        self._grad = Images(arguments.grad, arguments.sums, arguments.grad_frame, operands.grad)
        self.index, self.index_type, self.real = self._x.index, self._x.index_type, self._x.real
        self.outputs, self.inputs = self.index(arguments.outputs), self.index(arguments.inputs)
        self.taps = self.inputs * (operands.x.rows.taps * operands.x.columns.taps)
        self.channels = self.index(arguments.groups) * self.outputs

    def pixels(self, part: Value) -> tuple[Value, Value]:
        frame, count = self._arguments.x_frame, self.index(self._arguments.split_pixels)
        total = self.index(frame.images * frame.rows.outputs * frame.columns.outputs)
        return part * count, minimum(total - part * count, count) + part * count

    def locate(self, pixel: Value) -> list[Value]:
        """The column, the row and the image."""
        frame = self._arguments.x_frame
        return split(pixel, frame.columns.outputs, frame.rows.outputs)

    def grad(self, place: list[Value], channel: Value, wanted: Value) -> Fetched:
        return self._grad.fetch(place[2], channel, place[1], place[0], wanted)

    def x(self, place: list[Value], group: Value, tap: Value, wanted: Value) -> Fetched:
        rows, columns = self._style.rows, self._style.columns
        v, u, channel = split(tap, columns.taps, rows.taps)
        if self._flip:
            v, u = -v + (columns.taps - 1), -u + (rows.taps - 1)
        row = self._x.row(place[1] * rows.stride + u * rows.dilation)
        column = self._x.column(place[0] * columns.stride + v * columns.dilation)
        return self._x.fetch(
            place[2], group * self.inputs + channel, row, column, wanted & (tap < self.taps)
        )

    def finish(self, part: Value, channel: Value, tap: Value, total: Value, wanted: Value) -> None:
        cell = (widen(part) * widen(self.channels) + widen(channel)) * widen(self.taps) + widen(tap)
        with when(wanted & (tap < self.taps)):
            store(self._arguments.sums + cell * size_of(self.real), total)


def _zeros(count: int, real: Any) -> list[Cell]:
    return [Cell(constant(0, real)) for _ in range(count)]


@traced_kernel(WeightGradArguments)
def outer_products(
    arguments: Any, number: Value, operands: FactorStyles, tall: int, wide: int
) -> None:
    """A matrix product through shared memory. A thread has `tall` outputs by `wide` taps."""
    block = _Block(arguments, operands)
    index, real = block.index, block.real
    panels = (
        tiles(block.taps, SIDE * wide, block.index_type),
        tiles(block.outputs, SIDE * tall, block.index_type),
    )
    tap_panel, output_panel, group, part = split(index(number), *panels, arguments.groups)
    first_tap, first_output = tap_panel * (SIDE * wide), output_panel * (SIDE * tall)
    lane, team = split(thread_index(), SIDE)
    start, stop = block.pixels(part)
    # Rows a vector longer than they need be fall in different banks.
    lanes = VECTOR_BYTES // size_of(real)
    pitches = SIDE * tall + lanes, SIDE * wide + lanes
    stages = [Shared(real, SIDE * pitch) for pitch in pitches]

    def gather(pixel: Value) -> list[list[Cell]]:
        """A thread fetches one pixel, so neighbouring threads read neighbouring addresses."""
        place, inside = block.locate(pixel), pixel < stop
        outputs = [first_output + index(team) + SIDE * k for k in range(tall)]
        grads = [
            block.grad(place, group * block.outputs + o, inside & (o < block.outputs))
            for o in outputs
        ]
        xs = [
            block.x(place, group, first_tap + index(team) + SIDE * k, inside) for k in range(wide)
        ]
        return [[Cell(cell.value) for cell in cells] for cells in (grads, xs)]

    def run(shared: Shared, first: Value, count: int) -> list[Value]:
        width = min(count, lanes)
        vectors = [shared.load(first + i, width) for i in range(0, count, width)]
        return [vectors[i // width][i % width] for i in range(count)]

    totals, ahead = _zeros(tall * wide, real), gather(start + index(lane))
    for chain in loop(start, stop, CHAIN_PIXELS):
        sums = _zeros(tall * wide, real)
        for stage in loop(chain, minimum(chain + CHAIN_PIXELS, stop), SIDE):
            for shared, pitch, cells in zip(stages, pitches, ahead, strict=True):
                for k, cell in enumerate(cells):
                    shared.store(lane * pitch + team + SIDE * k, cell.value)
            barrier()
            following = gather(stage + SIDE + index(lane))  # in flight during the products
            for pixel in range(SIDE):
                grads = run(stages[0], team * tall + pixel * pitches[0], tall)
                xs = run(stages[1], lane * wide + pixel * pitches[1], wide)
                for k, total in enumerate(sums):
                    total.value = fma(grads[k // wide], xs[k % wide], total.value)
            for cell, new in zip(ahead[0] + ahead[1], following[0] + following[1], strict=True):
                cell.value = new.value
            barrier()
        for total, partial in zip(totals, sums, strict=True):
            total.value += partial.value

    for k, total in enumerate(totals):
        output, tap = (
            first_output + index(team) * tall + k // wide,
            first_tap + index(lane) * wide + k % wide,
        )
        block.finish(part, group * block.outputs + output, tap, total.value, output < block.outputs)


@traced_kernel(WeightGradArguments)
def dot_products(
    arguments: Any, number: Value, operands: FactorStyles, across: int, wide: int
) -> None:
    """For few outputs in a group. A thread has `wide` taps of one output, and some of the pixels.

    Neighbouring threads take `across` neighbouring channels, and then neighbouring pixels.
    """
    block = _Block(arguments, operands)
    index, real, walkers = block.index, block.real, THREADS // across
    panels = (
        tiles(block.taps, wide, block.index_type),
        tiles(block.channels, across, block.index_type),
    )
    tap_panel, channel_panel, part = split(index(number), *panels)
    thread = thread_index()
    lane, walker = split(thread, across)
    channel = channel_panel * across + index(lane)
    group, exists = split(channel, block.outputs)[1], channel < block.channels
    taps = [tap_panel * wide + k for k in range(wide)]
    start, stop = block.pixels(part)

    totals = _zeros(wide, real)
    for chain in loop(start, stop, walkers * CHAIN_PIXELS):
        sums = _zeros(wide, real)
        for first in loop(chain, minimum(stop - chain, walkers * CHAIN_PIXELS) + chain, walkers):
            place, wanted = (
                block.locate(first + index(walker)),
                exists & (first + index(walker) < stop),
            )
            grad, xs = (
                block.grad(place, channel, wanted),
                [block.x(place, group, tap, wanted) for tap in taps],
            )
            for total, x in zip(sums, xs, strict=True):
                total.value = fma(grad.value, x.value, total.value)
        for total, partial in zip(totals, sums, strict=True):
            total.value += partial.value

    shared, half = Shared(real, wide * THREADS), THREADS // 2
    for k, total in enumerate(totals):
        shared.store(thread + k * THREADS, total.value)
    while half >= across:
        barrier()
        with when(thread < half):
            for cell in (thread + k * THREADS for k in range(wide)):
                shared.store(cell, shared.load(cell) + shared.load(cell + half))
        half //= 2
    with when(thread < across):
        for k, tap in enumerate(taps):
            block.finish(part, channel, tap, shared.load(thread + k * THREADS), exists)
