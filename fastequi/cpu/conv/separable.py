"""Plan separable passes, for `exact=False` and depthwise kernels of low rank."""

import math

from ...kernels.cpu.conv.separable import Separable, SeparablePass, separable
from ...kernels.cpu.engine import tiles
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import VECTOR_BYTES
from ...kernels.cpu.engine.tiles import COLUMN_ROWS, Operands, Site, Tap
from ...kernels.ir.layout import Routine
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import round_up
from ...program.schedule import Declined
from ..costs import Counts
from ..engine import footprints, jobs, staging
from ..engine.packing import Packing, panels_of
from .arrangements import count_columns
from .planner import Planner


class SeparablePasses(Planner):
    name = "separable passes"

    def __init__(self, problem: Problem, available: int) -> None:
        self.dtype, options = problem.types.precision, problem.options
        self.rank = problem.ranks.at(self.dtype)
        if options.exact:
            raise Declined("it sums in another order, which needs exact=False")
        if not self.rank or (problem.inputs, problem.outputs) != (1, 1):
            raise Declined("the weight is not a depthwise kernel of low rank")
        if options.stride != (1, 1) or options.dilation != (1, 1):
            raise Declined("the kernel is strided or dilated")
        super().__init__(problem, available, self.dtype.itemsize)
        self.name += f" of rank {self.rank}"
        taps, panels = self.rank * (problem.rows.taps + problem.columns.taps), panels_of(problem, 1)
        stride = taps * self.size * bool(panels.weight_stride)
        self.panels = panels._replace(taps=taps, packed=self.dtype, weight_stride=stride)
        self.grain = Extent(1, 1, 1, COLUMN_ROWS, self.lanes)
        self.largest = self.whole._replace(images=1, groups=1)

    def shapes(self, block: Extent) -> list[Axes]:
        """Of the staged input, of its sums down the columns, and of the result, in whole tiles."""
        rows, columns = round_up(block.rows, COLUMN_ROWS), round_up(block.columns, self.lanes)
        wide = round_up(columns + self.problem.columns.taps - 1, self.lanes)
        tall = rows + self.problem.rows.taps - 1
        return [Axes(1, 1, tall, wide), Axes(1, 1, rows, wide), Axes(1, 1, rows, columns)]

    def count(self, counts: Counts, block: Extent) -> int:
        rows, columns = self.problem.slides
        staged, middle, sums = shapes = self.shapes(block)
        strides = [staging.planar_strides(shape, self.size, VECTOR_BYTES) for shape in shapes]
        self.count_arrays(counts, block)
        self.count_staging(counts, staged, strides[0])
        self.count_finishing(counts, sums, strides[2])
        down, across = (self.rank * math.prod(s) / COLUMN_ROWS / self.lanes for s in (middle, sums))
        count_columns(counts, down, rows.taps, shares_rows=True, is_aligned=True)
        count_columns(counts, across * columns.taps, 1, shares_rows=True, is_aligned=False)
        counts.stores += (down + across) * COLUMN_ROWS
        counts.tiles += down + across
        counts.calls += 2 * self.rank
        scratch_bytes = sum(plane.images for plane in strides)
        counts.touch(scratch_bytes * (self.rank + 1), scratch_bytes)
        return scratch_bytes

    def compile(self) -> list[Routine]:
        self.panels.compile()
        staging.compile_transfers(self.problem, self.dtype)
        depths = self.problem.rows.taps, 1
        return [separable(), *(tiles.column_tile_for(self.size, False, depth) for depth in depths)]

    def schedule(self) -> jobs.Schedule:
        problem, tables, size = self.problem, Tables(), self.size
        slides, types, dtype = problem.slides, problem.types, self.dtype
        height, width = problem.rows.taps, problem.columns.taps
        task, down_tile, across_tile = self.compile()
        shapes = self.shapes(self.blocking.block)
        strides = [staging.planar_strides(shape, size, VECTOR_BYTES) for shape in shapes]
        places = [sum(step.images for step in strides[:i]) for i in range(4)]

        def one_pass(i: int, tile: int, first_weight: int, taps: int, depth: int) -> SeparablePass:
            x_row, out_row = strides[i].rows, strides[i + 1].rows
            sites = [
                Site(row * x_row + at, 0, row * out_row + at, self.lanes, COLUMN_ROWS)
                for row in range(0, shapes[i + 1].rows, COLUMN_ROWS)
                for at in range(0, shapes[i + 1].columns * size, VECTOR_BYTES)
            ]
            return SeparablePass(
                tile=tile,
                start=Operands(places[i], first_weight * size, places[i + 1]),
                line_step=Operands(x_row, size, out_row),
                sites=tables.add(sites),
                site_count=len(sites),
                taps=tables.add([Tap(v * size, v * size) for v in range(taps)]),
                tap_count=taps,
                depth=depth,
            )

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
            grid=Grid(self.whole, self.blocking.block),
            staging=staging.staging(tables, problem.x, slides, lines, strides[0], types, dtype),
            staged_shape=outputs,
            down=down,
            across=across,
            rank=self.rank,
            term_bytes=(height + width) * size,
            panel_bytes=self.panels.panel_bytes,
            finishing=staging.finishing(tables, problem, strides[2], dtype),
            ahead=footprints.ahead(tables, problem, self.blocking, tile_count),
            streams_at=places[3],
        )
        work = jobs.Work(task, details, tables, self.blocking, places[3] + STREAMS_BYTES)
        name = f"{self.name}, in {self.dtype}"
        packing = Packing(self.panels, rank=self.rank)
        return jobs.Schedule(name, work, (self.panels, self.rank), packing)
