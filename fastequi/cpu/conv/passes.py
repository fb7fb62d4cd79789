"""Plan the passes that a weight's structure allows: lay a recipe out in scratch, and count it."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from ...kernels.cpu.conv.bands import (
    BAND,
    RUN_BYTES,
    RUNNING,
    SHIFTED,
    SLIDING,
    Pass,
    Rows,
    Style,
    Tap,
)
from ...kernels.cpu.conv.passes import Motion, Passes, Recipe, passes
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.copy import fill
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.ir.layout import Routine, size_of
from ...kernels.rules.axes import Axes
from ...kernels.rules.structure import BOX, PLAIN, SEPARABLE, SYMMETRIC
from ...problem.arrays import View
from ...problem.convolution import Problem
from ...problem.dtypes import Types, format_of
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined
from ..costs import Counts
from ..engine import footprints, jobs, staging
from . import recipes
from .planner import Planner
from .recipes import ACROSS, INPUT, LEVEL, LINE, Sum
from .tap_tables import TapList, TapTables

_NAMES = {PLAIN: "nonzero taps", SEPARABLE: "separable", BOX: "box", SYMMETRIC: "symmetric"}
_WIDE_BYTES = 2048  # a row that is long enough to be read from memory at full speed
_MOST_CONVERTED_TAPS = 9  # in place, each band converts its rows again
_LEAST_TURNED_PLANES = 8
STRIP_BYTES = L2_BYTES
_MOST_LINES_BYTES = 2 << 20


class _Scratch(NamedTuple):
    """A block's place in scratch. Each plane holds its staged input and then its recipe's sums."""

    rows: staging.Line
    cells: int  # columns of the input
    strip: int  # how many of them are staged at once
    staged: Axes
    pitch: int  # of the lines, and of what is made from them
    sums_shape: Axes
    sums: Axes


class PlanePasses(Planner):
    name = "passes over planes"
    follows_structure = True
    is_interleaved = False

    def __init__(self, problem: Problem, available: int) -> None:
        if problem.structure is None:
            raise Declined("the weight has no structure")
        self.structure = structure = problem.structure
        self.dtype = structure.sum_type or problem.types.precision
        self.scaling_type = structure.scaling_type or problem.types.precision
        super().__init__(problem, available, self.dtype.itemsize)
        self.pixel = problem.groups if self.is_interleaved else 1
        self.kinds = set(structure.kinds) - ({PLAIN} if structure.is_binding else set())
        self.name = f"{' and '.join(_NAMES[kind] for kind in sorted(self.kinds))}, {self.name}"
        self.name += f", of rank {structure.terms}" * (structure.terms > 1)
        fills = [slide.fill for slide in problem.slides]
        is_integer = problem.x.dtype.kind in "biu" and not problem.x.depth
        self.is_finite = is_integer and all(abs(fill) < 1e38 for fill in fills)
        self.scans = PLAIN in self.kinds and not self.is_finite
        self._choose_recipes()
        self._choose_style()

        columns = ceil_div(len(self.style.kept), self.pixel * self.dropped)
        self.grain = Extent(1, 1, self.pixel, BAND, columns)
        if self.has_strips or self.kinds != set(structure.kinds):
            self.largest = self.whole._replace(outputs=1, images=1, groups=self.pixel)
        # A smaller block would be nearly all halo.
        least = self.grain._replace(rows=problem.rows.taps // 4 + 1, columns=problem.columns.span)
        usual = _MOST_LINES_BYTES if self.has_strips else L2_BYTES
        self.most_bytes = max(usual, self.scratch(least).staged.images)

    def _choose_recipes(self) -> None:
        problem, rows = self.problem, self.problem.rows
        self.down = SHIFTED
        if rows.stride == rows.dilation == 1 and rows.taps >= BAND - 1:
            runs = self.kinds == {BOX} and self.structure.sum_type is not None
            self.down = RUNNING if runs else SLIDING if self.kinds & {SEPARABLE, BOX} else SHIFTED
        shape = recipes.Shape(rows.taps, problem.columns.taps, self.structure.terms)

        def chosen(has_strips: bool) -> dict[int, list[Sum]]:
            return {
                k: recipes.recipe(k, shape, has_strips, self.down == RUNNING) for k in self.kinds
            }

        sums = itertools.chain(*chosen(False).values())
        self.levels = 1 + sum(each.stage == LEVEL for each in sums)
        takes_columns = self.kinds <= {SEPARABLE, BOX}
        is_cheap = problem.x.dtype == self.dtype or rows.taps <= _MOST_CONVERTED_TAPS
        may_read_x = (
            self._is_dense(problem.x)
            and not problem.x.is_virtual
            and (is_cheap or self.down == RUNNING)
        )
        # A tall kernel's halo would leave no room in the cache for rows of any length.
        halo = self.levels * min(rows.span, BAND * rows.taps)
        wide = _WIDE_BYTES + problem.columns.span * self.pixel * self.size
        self.has_strips = takes_columns and 2 * halo * wide > STRIP_BYTES
        self.in_place = takes_columns and may_read_x and self.levels == 1 and not self.has_strips
        self.recipes = chosen(self.has_strips)

    def _choose_style(self) -> None:
        """The last pass writes the result's own type, unless an activation comes between."""
        problem, types, out = self.problem, self.problem.types, self.problem.out
        self.finished, written = problem, [types.precision]
        if not problem.options.activation:
            written = [types.rounded] * (self.scaling_type.kind == "f") + [out.dtype]
            as_it_is = Types(out.dtype, False, out.dtype, out.dtype)
            self.finished = dataclasses.replace(problem, types=as_it_is)
        self.written, self.staged_types = written[-1], types._replace(precision=self.dtype)
        stride = problem.columns.stride
        picks = 1 < stride <= RUN_BYTES // self.size // self.pixel
        self.dropped = 1 if picks else stride  # the stride that is left to `finish`
        self.writes_out = self._is_dense(out) and self.dropped == 1 and self.finished is not problem
        self.style = Style(
            reads=tuple(staging.formats(problem.x.dtype, self.dtype)) * self.in_place,
            work=format_of(self.dtype),
            writes=tuple(staging.formats(self.scaling_type, *written)),
            down=self.down,
            stride=stride if picks else 1,
            pixel=self.pixel if picks else 1,
        )

    def _is_dense(self, array: View) -> bool:
        """Whether the values in a row of a plane lie side by side."""
        strides, size = array.strides, array.dtype.itemsize
        return strides.columns == self.pixel * size and (
            self.pixel == 1 or strides.channels == size
        )

    def method(self, each: Sum) -> int:
        return self.down if recipes.is_column(each, self.problem.rows.taps) else SHIFTED

    def scratch(self, block: Extent) -> _Scratch:
        problem, pixel_bytes, item = self.problem, self.pixel * self.size, self.written.itemsize
        line = staging.dense_line if self.levels > 1 else staging.any_line
        rows = line(problem.rows, block.rows)
        strip = cells = (block.columns - 1) * problem.columns.stride + problem.columns.span
        if self.has_strips:
            runs = max(2, STRIP_BYTES // (self.levels * rows.cells * RUN_BYTES))
            strip = min(cells, max(1, runs * RUN_BYTES // pixel_bytes))
        # A tile may read and write a run past the end of a row.
        tall, pitch = (
            staging.spread_out(round_up(n * pixel_bytes, LINE_BYTES) + RUN_BYTES)
            for n in (strip, cells)
        )
        places = (
            self.places(sums, block, rows.cells * tall, pitch) for sums in self.recipes.values()
        )
        plane = staging.spread_out(max(each[-1] for each in places))
        staged = Axes(block.groups // self.pixel * plane, plane, tall, pixel_bytes)

        shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
        width = 0 if self.writes_out else ((block.columns - 1) * self.dropped + 1) * self.pixel
        row = round_up(max(width, len(self.style.kept)) * item, 16)
        plane = staging.spread_out(block.rows * row)
        sums = Axes(
            shape.channels // self.pixel * plane, plane, row, self.pixel * item * self.dropped
        )
        if self.is_interleaved:
            staged, sums = staged._replace(channels=self.size), sums._replace(channels=item)
        return _Scratch(rows, cells, strip, staged, pitch, shape, sums)

    def places(self, sums: list[Sum], block: Extent, input_bytes: int, pitch: int) -> list[int]:
        """Where each sum lies in a plane. The last is the result, and its place the plane's end."""
        lines = block.rows if self.has_strips else BAND
        sizes = {LEVEL: input_bytes, LINE: lines * pitch, ACROSS: BAND * pitch}
        return list(itertools.accumulate([input_bytes, *(sizes[each.stage] for each in sums[:-1])]))

    @functools.cached_property
    def tile_work(self) -> list[tuple[int, Counts]]:
        """The stage of each of the longest recipe's sums, and the work of a vector of it."""
        found, step = [], self.problem.columns.dilation * self.pixel * self.size
        for each in max(self.recipes.values(), key=lambda sums: sum(len(s.terms) for s in sums)):
            taps = self.structure.nonzeros if self.kinds == {PLAIN} else len(each.terms)
            shifted = sum(term.column * step % VECTOR_BYTES > 0 for term in each.terms)
            work = Counts(row_taps=taps, shifted_taps=taps * shifted / len(each.terms))
            if self.method(each) != SHIFTED:
                work = Counts(multiply_adds=taps if self.down == SLIDING else BAND)
            found.append((each.stage, work))
        return found

    def count(self, counts: Counts, block: Extent) -> int:
        problem, scratch, run = self.problem, self.scratch(block), self.style.lanes
        rows, strips = scratch.rows.cells, ceil_div(scratch.cells, scratch.strip)
        staged = 1.0  # the share of the input that is not read in place
        if self.in_place:
            edges = min(1, (2 * run / self.pixel + problem.columns.span) / problem.columns.padded)
            staged -= footprints.inner_share(problem.rows, block.rows) * (1 - edges)
        self.count_arrays(counts, block)
        shape = Axes(block.images, block.groups, rows, math.ceil(scratch.cells * staged / strips))
        for _ in range(strips):
            self.count_staging(counts, shape, scratch.staged)
        strip_bytes = math.prod(shape) * self.size
        counts.loads += self.scans * block.outputs * strip_bytes / VECTOR_BYTES
        counts.touch(2 * self.levels * strips * strip_bytes, self.levels * strip_bytes)

        planes = block.images * block.groups // self.pixel * block.outputs
        in_strips = strips * ceil_div(ceil_div(scratch.cells, strips) * self.pixel, run)
        runs = [in_strips] * (len(self.tile_work) - 1)
        runs.append(ceil_div(block.columns * self.dropped * self.pixel, len(self.style.kept)))
        for (stage, work), count in zip(self.tile_work, runs, strict=True):
            bands = planes * ceil_div(rows if stage == LEVEL else block.rows, BAND)
            count = ceil_div(count, BAND) if block.rows == 1 and stage != LEVEL else count
            vectors = bands * count * BAND * RUN_BYTES / VECTOR_BYTES
            counts.multiply_adds += vectors * work.multiply_adds
            counts.row_taps += vectors * work.row_taps
            counts.shifted_taps += vectors * work.shifted_taps
            counts.row_sums += vectors
            counts.bands += bands * (1 if stage == ACROSS else strips)
            counts.touch(vectors * VECTOR_BYTES, BAND * (len(runs) + 1) * scratch.pitch)
        if self.has_strips:  # whose lines are written in short runs
            counts.touch(2 * block.rows * scratch.pitch, scratch.staged.images, strips * rows * 2)
        if self.writes_out and block.columns * self.pixel >= len(self.style.kept):
            return block.images * scratch.staged.images
        self.count_finishing(counts, scratch.sums_shape, scratch.sums, self.written.itemsize)
        return block.images * (scratch.staged.images + scratch.sums.images)

    def preparation(self) -> Counts:
        return Counts()  # a function keeps its tables while the weight stays the same

    def compile(self) -> Routine:
        staging.compile_staging(self.problem.x, self.staged_types, self.dtype)
        staging.compile_finishing(self.finished, self.written)
        fill(8)
        return passes(self.style)

    def laid_out(self, sums: list[Sum], block: Extent) -> tuple[list[Pass], list[TapList]]:
        """A recipe's passes, and their taps."""
        rows, scratch = self.problem.rows, self.scratch(block)
        line, tall, pitch = scratch.rows, scratch.staged.rows, scratch.pitch
        places = {INPUT: 0, **dict(enumerate(self.places(sums, block, line.cells * tall, pitch)))}
        column_step = self.problem.columns.dilation * self.pixel
        made = {
            LEVEL: Rows(tall, tall),
            LINE: Rows(pitch * self.has_strips, pitch),
            ACROSS: Rows(0, pitch),
        }
        read = {LEVEL: made[LEVEL], LINE: Rows(line.advance * tall, line.advance * tall)}

        def tap(stage: int, term: recipes.Term) -> Tap:
            down = 0 if stage == ACROSS else line.tap_cells[term.row] * tall
            return Tap(
                places[term.source] + down + term.column * column_step * self.size, term.value
            )

        found, lists, entry = [], [], 1
        for number, each in enumerate(sums):
            stage, terms, reach = each
            step = Pass(
                taps=entry * size_of(Tap),
                tap_count=len(terms),
                method=self.method(each),
                source=read.get(stage) or made[sums[terms[0].source].stage],
                target_at=places[number],
                target=made[stage],
                spacing=rows.stride if stage == LEVEL else 1,
                extra_rows=rows.span - reach * rows.dilation if stage == LEVEL else 1,
                unread=reach * column_step if stage == ACROSS else 0,
                makes_lines=stage == LINE,
            )
            keeps_order = recipes.is_column(each, rows.taps) and each is not sums[-1]
            found.append(step)
            lists.append(TapList([tap(stage, term) for term in terms], keeps_order))
            entry += 1 + len(terms)
        return found, lists

    def schedule(self) -> jobs.Schedule:
        problem, tables, block = self.problem, Tables(), self.blocking.block
        scratch, structure = self.scratch(block), self.structure
        by_kind, lists = {PLAIN: Recipe(0, 0, 0)}, {}
        for kind, sums in self.recipes.items():
            steps, lists[kind] = self.laid_out(sums, block)
            in_strip = (LEVEL, LINE) if self.has_strips else (LEVEL,)
            strip_passes = sum(each.stage in in_strip for each in sums)
            by_kind[kind] = Recipe(tables.add(steps), strip_passes, len(steps))
        channels = 1 if structure.is_shared else problem.groups * problem.outputs
        kinds = structure.kinds * (channels // len(structure.kinds))
        tap_tables = TapTables(problem, lists, kinds, self.dtype, self.scaling_type)

        # Strips begin at any padded column, so columns are staged as if for a kernel of one.
        slides = problem.rows, problem.columns._replace(taps=1, stride=1)
        lines = scratch.rows, staging.dense_line(slides[1], scratch.strip)
        rows, columns = (
            Motion(s.size, s.before, s.stride, s.dilation, s.span) for s in problem.slides
        )
        sums_at = round_up(block.images * scratch.staged.images + RUN_BYTES, LINE_BYTES)
        streams_at = sums_at + block.images * scratch.sums.images
        tiles = math.prod(block) * self.dropped / BAND / len(self.style.kept)
        prefetches = not (self.in_place or self.has_strips)
        details = Passes(
            grid=Grid(self.whole, block),
            recipes=tables.add([by_kind[kind] for kind in kinds]),
            is_shared=structure.is_shared,
            table_bytes=tap_tables.entries * size_of(Tap),
            pixel=self.pixel,
            rows=rows,
            columns=columns,
            x=problem.x.strides,
            strip=scratch.strip,
            staging=staging.staging(
                tables, problem.x, slides, lines, scratch.staged, self.staged_types, self.dtype
            ),
            staged=scratch.staged,
            scanned_bytes=self.scans * scratch.rows.cells * scratch.staged.rows,
            is_finite=self.is_finite,
            clear=fill(8) if self.dtype.kind == "f" else 0,
            zero=tables.add([0]),
            fills_zeros=not any(slide.fill for slide in problem.slides),
            sums_at=sums_at,
            sums=scratch.sums,
            out=problem.out.strides,
            writes_out=self.writes_out,
            divisor=structure.divisor,
            finishing=staging.finishing(tables, self.finished, scratch.sums, self.written),
            ahead=footprints.ahead(tables, problem, self.blocking, tiles, False)
            if prefetches
            else footprints.NOTHING_AHEAD,
            streams_at=streams_at,
        )
        work = jobs.Work(self.compile(), details, tables, self.blocking, streams_at + STREAMS_BYTES)
        return jobs.Schedule(f"{self.name}, in {self.dtype}", work, tap_tables, tap_tables)


class InterleavedPasses(PlanePasses):
    name = "passes over rows of pixels"
    is_interleaved = True

    def __init__(self, problem: Problem, available: int) -> None:
        if problem.outputs > 1:
            raise Declined("the layer is not depthwise")
        if not problem.x.is_interleaved and problem.groups < _LEAST_TURNED_PLANES:
            raise Declined("there are too few planes to be worth turning")
        if problem.structure and not problem.structure.is_shared:
            raise Declined("the channels differ in kernel or bias")
        super().__init__(problem, available)
