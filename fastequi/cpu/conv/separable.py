"""Plan separable passes, for `exact=False` and depthwise kernels of low rank."""

import math

from ...kernels.cpu.conv.separable import Pass, Separable, separable
from ...kernels.cpu.engine import target, tiles
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.engine.target import VECTOR_BYTES
from ...kernels.cpu.engine.tiles import COLUMN_ROWS, Operands, Site, Tap
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import round_up
from ...program.schedule import Declined, Schedule
from ..engine import footprints, jobs, staging
from ..engine.blocking import Cost, choose_blocks
from ..engine.packing import Packing, packer, panels_of


class SeparablePasses:
    def __init__(self, problem: Problem, available: int) -> None:
        self.dtype, options = problem.types.precision, problem.options
        self.rank = problem.ranks.at(self.dtype)
        if options.exact or not self.rank or (problem.inputs, problem.outputs) != (1, 1):
            raise Declined("not an inexact depthwise filter of low rank")
        if options.stride != (1, 1) or options.dilation != (1, 1):
            raise Declined("strided or dilated")
        self.problem, self.available, self.size = problem, available, self.dtype.itemsize
        self.lanes, self.name = target.lanes(self.size), f"separable passes of rank {self.rank}"
        taps, panels = self.rank * (problem.rows.taps + problem.columns.taps), panels_of(problem, 1)
        stride = taps * self.size * bool(panels.weight_stride)
        self.panels = panels._replace(taps=taps, packed=self.dtype, weight_stride=stride)
        self.whole = Extent(1, *problem.out.shape)
        grain, plane = (
            Extent(1, 1, 1, COLUMN_ROWS, self.lanes),
            self.whole._replace(images=1, groups=1),
        )
        self.blocking = choose_blocks(self.whole, grain, self.cost, available, plane)
        self.cycles = self.blocking.cycles

    def shapes(self, block: Extent) -> list[Axes]:
        """Of the staged input, of its sums down the columns, and of the result, in whole tiles."""
        rows, columns = round_up(block.rows, COLUMN_ROWS), round_up(block.columns, self.lanes)
        wide = round_up(columns + self.problem.columns.taps - 1, self.lanes)
        tall = rows + self.problem.rows.taps - 1
        return [Axes(1, 1, tall, wide), Axes(1, 1, rows, wide), Axes(1, 1, rows, columns)]

    def cost(self, block: Extent) -> Cost:
        problem, (staged, middle, sums) = self.problem, self.shapes(block)
        copying = staging.copy_cycles(staged, self.size, False, False) * (
            1 + 2 * problem.x.is_interleaved
        )
        copying += staging.copy_cycles(sums, self.size, False, False) * (
            1 + 6 * problem.out.is_interleaved
        )
        down = math.prod(middle) * (0.6 * problem.rows.taps + 3)
        across = math.prod(sums) * (1.1 * problem.columns.taps + 3)  # each load is unaligned
        scratch_bytes = sum(map(math.prod, (staged, middle, sums))) * self.size
        cycles = (
            copying * staging.cache_penalty(scratch_bytes)
            + self.rank * (down + across) / self.lanes
        )
        return Cost(
            cycles * block.images * block.groups + footprints.run_cycles(problem, block),
            scratch_bytes,
        )

    def compile(self) -> list[int]:
        packer(self.panels, self.available)
        staging.compile_transfers(self.problem, self.dtype)
        depths = self.problem.rows.taps, 1
        return [separable(), *(tiles.column_tile_for(self.size, False, depth) for depth in depths)]

    def schedule(self) -> Schedule:
        problem, tables, size = self.problem, Tables(), self.size
        slides, types = problem.slides, problem.types
        height, width = problem.rows.taps, problem.columns.taps
        task, down_tile, across_tile = self.compile()
        shapes = self.shapes(self.blocking.block)
        strides = [staging.planar_strides(shape, size, VECTOR_BYTES) for shape in shapes]
        places = [sum(step.images for step in strides[:i]) for i in range(4)]

        def one_pass(i: int, tile: int, first_weight: int, taps: int, depth: int) -> Pass:
            x_row, out_row = strides[i].rows, strides[i + 1].rows
            sites = [
                Site(row * x_row + at, 0, row * out_row + at, self.lanes, COLUMN_ROWS)
                for row in range(0, shapes[i + 1].rows, COLUMN_ROWS)
                for at in range(0, shapes[i + 1].columns * size, VECTOR_BYTES)
            ]
            start = Operands(places[i], first_weight * size, places[i + 1])
            table = tables.add([Tap(v * size, v * size) for v in range(taps)])
            steps = Operands(x_row, size, out_row)
            return Pass(tile, start, steps, tables.add(sites), len(sites), table, taps, depth)

        down, across = (
            one_pass(0, down_tile, 0, 1, height),
            one_pass(1, across_tile, height, width, 1),
        )
        outputs = shapes[0]._replace(rows=shapes[1].rows, columns=shapes[1].columns - width + 1)
        lines = (
            staging.dense_line(slides[0], outputs.rows),
            staging.dense_line(slides[1], outputs.columns),
        )
        tile_count = self.rank * (down.site_count + across.site_count)
        details = Separable(
            Grid(self.whole, self.blocking.block),
            stage(),
            staging.staging(tables, problem.x, slides, lines, strides[0], types, self.dtype),
            outputs,
            down,
            across,
            self.rank,
            (height + width) * size,
            self.panels.panel_bytes,
            finish(),
            staging.finishing(tables, problem.out, strides[2], types, problem.options, self.dtype),
            footprints.ahead(tables, problem, self.blocking, tile_count),
            places[3],
        )
        work = jobs.Work(task, details, tables, self.blocking, places[3] + STREAMS_BYTES)
        name = f"{self.name}, in {self.dtype}"
        packing = Packing(self.panels, rank=self.rank)
        return jobs.schedule(problem, name, work, (self.panels, self.rank), packing)
