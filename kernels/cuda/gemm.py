"""The implicit GEMM: pixels x taps, gathered as they are needed, times taps x output channels.

Pixels are numbered through the whole batch, so small maps fill their tiles. Each thread gathers
one pixel's taps of the next stage into registers while it multiplies the present stage from shared
memory, which has two halves that take turns.
"""

from typing import Any, NamedTuple

from ..ir.trace import Cell, Value, constant, loop, minimum, size_of, when
from .block import VECTOR_BYTES, Shared, barrier, load, narrow, split, thread_index, traced_kernel
from .images import Images, Style
from .sums import ConvolutionArguments, Sums, TapBox, TapStages, tiles, weight_address

# A warp is 8 threads along the pixels and 4 along the channels, so each 16-byte load from shared
# memory brings at most 128 different bytes. Two warps lie side by side along the channels.
PIXEL_LANES, CHANNEL_LANES, CHANNEL_WARPS = 8, 4, 2
THREAD_PIXELS = CHANNEL_LANES * CHANNEL_WARPS  # which makes as many threads as pixels


class GemmShape(NamedTuple):
    pixels: int  # in a block, and its threads: a multiple of 64
    thread_outputs: int
    stages: TapStages  # no box may straddle the end of a partial sum

    @property
    def outputs(self) -> int:
        return self.thread_outputs * CHANNEL_LANES * CHANNEL_WARPS

    @property
    def shared_cells(self) -> int:
        return 2 * self.stages.box.count * (self.pixels + self.outputs)


class _Block:
    def __init__(self, arguments: Any, block: Value, style: Style, tile: GemmShape) -> None:
        self.arguments, self.style, self.tile = arguments, style, tile
        self.images = images = Images(arguments.x, arguments.out, arguments.frame, style)
        self.lanes, depth = VECTOR_BYTES // size_of(images.real), tile.stages.box.count
        self.x_stages = Shared(images.real, 2 * depth * tile.pixels)
        self.weight_stages = Shared(images.real, 2 * depth * tile.outputs)

        # Neighbouring blocks share their pixels, and find them in the cache.
        panels = tiles(arguments.matrix.outputs, tile.outputs, images.index_type)
        panel, self.group, strip = split(images.index(block), panels, arguments.matrix.groups)
        self.first_output, self.first_pixel = panel * tile.outputs, strip * tile.pixels
        self.thread = thread_index()
        pixel_lane, team, warp = split(self.thread, PIXEL_LANES, THREAD_PIXELS)
        self.own_output = team * tile.thread_outputs
        # A thread's pixels are 8 apart, so that a warp's stores fill whole sectors. In shared
        # memory they lie side by side, for vector loads.
        self.own_pixel = warp * (PIXEL_LANES * THREAD_PIXELS) + pixel_lane
        self.own_slot = self._slot(self.own_pixel)

    def _slot(self, pixel: Value) -> Value:
        lane, member, run = split(pixel, PIXEL_LANES, self.lanes)
        return (run * PIXEL_LANES + lane) * self.lanes + member

    def locate(self, pixel: Value) -> list[Value]:
        """The column, row and image of one of the block's pixels."""
        frame, number = self.arguments.frame, self.first_pixel + self.images.index(pixel)
        return split(number, frame.columns.outputs, frame.rows.outputs)

    def sources(self, column: Value, row: Value, start: TapBox) -> tuple[list[Value], list[Value]]:
        """The columns and the rows of x that a pixel reads in a stage."""
        images, style, box = self.images, self.style, self.tile.stages.box
        left = column * style.columns.stride + start.columns * style.columns.dilation
        top = row * style.rows.stride + start.rows * style.rows.dilation
        return (
            [images.column(left + v * style.columns.dilation) for v in range(box.columns)],
            [images.row(top + u * style.rows.dilation) for u in range(box.rows)],
        )

    def gather_x(
        self, image: Value, columns: list[Value], rows: list[Value], start: TapBox
    ) -> list[Cell]:
        """Taps past the end of the sum are zeros here and in the weights, and so add nothing."""
        stages = self.tile.stages
        first = self.group * stages.whole.channels + start.channels
        count = self.images.index(stages.extent(start).count)
        taps = [(c, v, u) for c in range(stages.box.channels) for v in columns for u in rows]
        fetched = [
            self.images.fetch(image, first + c, row, column, count > k)
            for k, (c, column, row) in enumerate(taps)
        ]
        return [Cell(cell.value) for cell in fetched]

    def weight_vectors(self) -> list[tuple[Value, Value]]:
        """The tap and the output of each vector that this thread copies in a stage."""
        tile = self.tile
        across = tile.outputs // self.lanes
        vector, tap = split(self.thread, across)
        taps = range(0, tile.stages.box.count, tile.pixels // across)
        return [(tap + more, vector * self.lanes) for more in taps]

    def gather_weights(self, start: TapBox) -> list[Cell]:
        images, stages, vectors = self.images, self.tile.stages, []
        for tap, output in self.weight_vectors():
            tap, output = images.index(tap), self.first_output + images.index(output)
            exists = output < images.index(self.arguments.matrix.group_columns)
            vectors.append(Cell(constant(0, images.real, self.lanes)))
            with when(exists & (tap < stages.extent(start).count)):
                place = stages.tap(start) + tap, self.group, output
                address = weight_address(self.arguments, images.real, *place)
                vectors[-1].value = load(address, images.real, self.lanes)
        return vectors

    def publish(self, half: Value, xs: list[Cell], weights: list[Cell]) -> None:
        tile, depth = self.tile, self.tile.stages.box.count
        slot = half * (depth * tile.pixels) + self._slot(self.thread)
        for k, x in enumerate(xs):
            self.x_stages.store(slot + k * tile.pixels, x.value)
        for (tap, output), vector in zip(self.weight_vectors(), weights, strict=True):
            with when(tap < depth):
                self.weight_stages.store((half * depth + tap) * tile.outputs + output, vector.value)

    def multiply(self, half: Value, sums: Sums) -> None:
        tile, lanes, depth = self.tile, self.lanes, self.tile.stages.box.count
        x_start = half * (depth * tile.pixels) + self.own_slot
        weight_start = half * (depth * tile.outputs) + self.own_output
        width = min(lanes, tile.thread_outputs)
        for k in range(depth):
            xs = [
                self.x_stages.load(x_start + (k * tile.pixels + i * PIXEL_LANES), lanes)
                for i in range(0, THREAD_PIXELS, lanes)
            ]
            weights = [
                self.weight_stages.load(weight_start + (k * tile.outputs + j), width)
                for j in range(0, tile.thread_outputs, width)
            ]
            for i in range(THREAD_PIXELS):
                for j in range(tile.thread_outputs):
                    sums.add(i, j, xs[i // lanes][i % lanes], weights[j // width][j % width])

    def finish(self, sums: Sums) -> None:
        arguments, images, tile = self.arguments, self.images, self.tile
        count = images.index(arguments.matrix.outputs)
        first = self.first_output + images.index(self.own_output)
        outputs = [first + j for j in range(tile.thread_outputs)]
        last_row = arguments, images.real, tile.stages.whole.count, self.group
        biases = [
            load(weight_address(*last_row, minimum(output, count - 1)), images.real)
            for output in outputs
        ]
        for i in range(THREAD_PIXELS):
            column, row, image = self.locate(self.own_pixel + i * PIXEL_LANES)
            for j, output in enumerate(outputs):
                wanted = (image < images.index(arguments.frame.images)) & (output < count)
                channel, total = self.group * count + output, sums.result(i, j, biases[j])
                images.finish(image, channel, row, column, total, wanted)


@traced_kernel(ConvolutionArguments)
def implicit_gemm(arguments: Any, number: Value, style: Style, tile: GemmShape) -> None:
    block, stages = _Block(arguments, number, style, tile), tile.stages
    index = block.images.index
    sums = Sums(THREAD_PIXELS, tile.thread_outputs, block.images.real, stages)
    column, row, image = block.locate(block.thread)
    image = minimum(image, index(arguments.frame.images) - 1)
    whole_window = stages.box[1:] == stages.whole[1:]
    window = block.sources(column, row, stages.start(index(0))) if whole_window else None

    for stage in loop(index(0), stages.steps.count + 1):
        half, gathers = narrow(stage) & 1, stage < stages.steps.count
        with when(gathers):
            start = stages.start(stage)
            xs = block.gather_x(image, *(window or block.sources(column, row, start)), start)
            weights = block.gather_weights(start)
        with when(stage > 0):
            block.multiply(half ^ 1, sums)
            start = stages.start(stage - 1)
            sums.reach(TapBox(*(at + size for at, size in zip(start, stages.box, strict=True))))
        with when(gathers):
            block.publish(half, xs, weights)
            barrier()
    block.finish(sums)
