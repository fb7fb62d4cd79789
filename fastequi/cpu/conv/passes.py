"""Plan the passes that a weight's structure allows: lay a recipe out in scratch, and count it."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ...kernels.cpu.conv.passes import (
    BAND,
    RUN_BYTES,
    Pass,
    Passes,
    Recipe,
    Rows,
    Style,
    Tap,
    Window,
    passes,
)
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.copy import fill
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.ir.layout import Routine, size_of
from ...kernels.rules.axes import Axes
from ...kernels.rules.structure import BOX, PLAIN, SCALE, SEPARABLE, SYMMETRIC
from ...problem.arrays import Array
from ...problem.convolution import Problem
from ...problem.dtypes import Types, format_of
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined
from ..costs import Counts
from ..engine import footprints, jobs, staging
from ..engine.staging import Line
from . import analysis, recipes
from .planner import Planner
from .recipes import ACROSS, INPUT, LEVEL, LINE, Sum

_NAMES = {PLAIN: "nonzero taps", SEPARABLE: "separable", BOX: "box", SYMMETRIC: "symmetric"}
_WIDE_BYTES = 2048  # a row that is long enough to be read from memory at full speed
_MOST_CONVERTED_TAPS = 9
STRIP_BYTES = L2_BYTES // 2


class _Scratch(NamedTuple):
    """A block's place in scratch. Each plane holds its staged input and then its recipe's sums."""

    rows: Line
    cells: int  # columns of the input
    strip: int  # how many of them are staged at once
    strip_pitch: int
    pitch: int
    staged: Axes
    sums_shape: Axes
    sums: Axes


class PlanePasses(Planner):
    name = "passes over planes"
    follows_structure = True
    is_interleaved = False

    def __init__(self, problem: Problem, available: int) -> None:
        if problem.structure is None:
            raise Declined("the weight has no structure")
        self.structure, types = problem.structure, problem.types
        self.dtype = self.structure.sum_type or types.precision
        super().__init__(problem, available, self.dtype.itemsize)
        self.pixel = problem.groups if self.is_interleaved else 1
        self.kinds = set(self.structure.kinds) - ({PLAIN} if self.structure.is_binding else set())
        self.name = f"{' and '.join(_NAMES[kind] for kind in sorted(self.kinds))}, {self.name}"
        self.name += f", of rank {self.structure.terms}" * (self.structure.terms > 1)

        # The last pass writes the result's own type, unless an activation comes between.
        self.scaling_type = self.structure.scaling_type or types.precision
        written = (types.rounded, problem.out.dtype)[self.scaling_type.kind != "f" :]
        self.finished = problem
        if problem.options.activation:
            written = (types.precision,)
        else:
            as_it_is = Types(problem.out.dtype, False, problem.out.dtype, problem.out.dtype)
            self.finished = dataclasses.replace(problem, types=as_it_is)
        self.written = written[-1]
        stride, run = problem.columns.stride, RUN_BYTES // self.size
        pace = (stride, self.pixel) if 1 < stride <= run // self.pixel else (1, 1)
        writes = tuple(staging.formats(self.scaling_type, *written))
        self.dropped = stride // pace[0]  # the stride that is left to `finish`
        out, item = problem.out.strides, problem.out.dtype.itemsize
        is_dense = out.columns == self.pixel * item and (self.pixel == 1 or out.channels == item)
        self.writes_out = is_dense and self.dropped == 1 and not problem.options.activation

        # A tall kernel's halo would leave no room in the cache for rows of any length.
        shape = recipes.Shape(problem.rows.taps, problem.columns.taps, self.structure.terms)
        sums = [each for kind in self.kinds for each in recipes.recipe(kind, shape, False)]
        self.levels = 1 + sum(each.stage == LEVEL for each in sums)
        halo = self.levels * min(problem.rows.span, BAND * problem.rows.taps)
        wide = _WIDE_BYTES + problem.columns.span * self.pixel * self.size
        self.has_strips = self.kinds <= {SEPARABLE, BOX} and 2 * halo * wide > STRIP_BYTES
        self.recipes = {kind: recipes.recipe(kind, shape, self.has_strips) for kind in self.kinds}

        # A tile converts a row again for each band that reads it, where staging does that once.
        x = problem.x
        is_dense = x.strides.columns == self.pixel * x.dtype.itemsize
        is_dense &= self.pixel == 1 or x.strides.channels == x.dtype.itemsize
        is_cheap = x.dtype == self.dtype or problem.rows.taps <= _MOST_CONVERTED_TAPS
        takes_columns = self.kinds <= {SEPARABLE, BOX} and self.levels == 1
        self.in_place = is_dense and is_cheap and takes_columns and not self.has_strips
        reads = tuple(staging.formats(x.dtype, self.dtype)) * self.in_place
        self.style = Style(reads, format_of(self.dtype), writes, *pace)

        columns = ceil_div(len(self.style.kept), self.pixel * self.dropped)
        self.grain = Extent(1, 1, self.pixel, BAND, columns)
        if self.has_strips or self.kinds != set(self.structure.kinds):
            self.largest = self.whole._replace(outputs=1, images=1, groups=self.pixel)
        least = self.grain._replace(rows=problem.rows.taps // 4 + 1, columns=problem.columns.span)
        self.most_bytes = max(L2_BYTES * (1 + self.has_strips), self.scratch_bytes(least))
        fills = [slide.fill for slide in problem.slides]
        self.is_finite = problem.x.dtype.kind in "biu" and all(abs(f) < 1e38 for f in fills)
        self.scans = PLAIN in self.kinds and not self.is_finite

    def slides(self, each: Sum) -> bool:
        rows = self.problem.rows
        cells = [(term.source, term.row, term.column) for term in each.terms]
        is_column = cells == [(INPUT, row, 0) for row in range(rows.taps)]
        return is_column and rows.taps >= BAND - 1 and rows.stride == rows.dilation == 1

    def scratch(self, block: Extent) -> _Scratch:
        problem, pixel_bytes = self.problem, self.pixel * self.size
        line = staging.dense_line if self.levels > 1 else staging.any_line
        rows = line(problem.rows, block.rows)
        strip = cells = (block.columns - 1) * problem.columns.stride + problem.columns.span
        if self.has_strips:
            runs = max(2, STRIP_BYTES // (self.levels * rows.cells * RUN_BYTES))
            strip = min(cells, max(1, runs * RUN_BYTES // pixel_bytes))
        # A tile may read and write a run past the end of a row.
        pitches = [
            staging.spread_out(round_up(n * pixel_bytes, LINE_BYTES) + RUN_BYTES)
            for n in (strip, cells)
        ]
        plane = max(self.places(sums, block, rows, *pitches)[-1] for sums in self.recipes.values())
        plane = staging.spread_out(plane)
        staged = Axes(block.groups // self.pixel * plane, plane, pitches[0], pixel_bytes)

        item, width = self.written.itemsize, (block.columns - 1) * self.dropped + 1
        shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
        row = round_up(
            max(width * self.pixel * (not self.writes_out), len(self.style.kept)) * item, 16
        )
        plane = staging.spread_out(block.rows * row)
        sums = Axes(
            shape.channels // self.pixel * plane, plane, row, self.pixel * item * self.dropped
        )
        if self.is_interleaved:
            staged, sums = staged._replace(channels=self.size), sums._replace(channels=item)
        return _Scratch(rows, cells, strip, pitches[0], pitches[1], staged, shape, sums)

    def places(
        self, sums: list[Sum], block: Extent, rows: Line, strip_pitch: int, pitch: int
    ) -> list[int]:
        """Where each sum lies in a plane. The last is the result, and its place the plane's end."""
        tall, band = rows.cells * strip_pitch, BAND * pitch
        sizes = {LEVEL: tall, LINE: block.rows * pitch if self.has_strips else band, ACROSS: band}
        return list(itertools.accumulate((sizes[each.stage] for each in sums[:-1]), initial=tall))

    def scratch_bytes(self, block: Extent) -> int:
        scratch = self.scratch(block)
        return block.images * (scratch.staged.images + scratch.sums.images)

    def reserved_bytes(self, block: Extent) -> int:
        return block.images * self.scratch(block).sums.images

    @functools.cached_property
    def loads(self) -> list[tuple[Sum, int, float]]:
        """The longest recipe's sums, each with its loads and how many of them are unaligned."""
        found, step = [], self.problem.columns.dilation * self.pixel * self.size
        for each in max(self.recipes.values(), key=lambda sums: sum(len(s.terms) for s in sums)):
            count = self.structure.nonzeros if self.kinds == {PLAIN} else len(each.terms)
            shifted = sum(term.column * step % VECTOR_BYTES > 0 for term in each.terms)
            found.append((each, count, count * shifted / len(each.terms)))
        return found

    def count(self, counts: Counts, block: Extent) -> int:
        scratch, run = self.scratch(block), self.style.lanes
        planes, strips = block.images * block.groups // self.pixel, ceil_div(*scratch[1:3])
        inputs = planes * scratch.rows.cells * scratch.strip * self.pixel * self.size
        self.count_arrays(counts, block)
        staged = 1.0
        if self.in_place:
            edges = min(1, 2 * run / self.pixel / self.problem.columns.padded)
            staged -= footprints.inner_share(self.problem.rows, block.rows) * (1 - edges)
        inputs *= staged
        for _ in range(strips):
            shape = Axes(
                block.images, block.groups, scratch.rows.cells, scratch.cells * staged / strips
            )  # type: ignore[arg-type]
            self.count_staging(counts, shape, scratch.staged)
        counts.loads += self.scans * block.outputs * inputs / VECTOR_BYTES

        runs = strips * ceil_div(ceil_div(scratch.cells, strips) * self.pixel, run)
        last_runs = ceil_div(block.columns * self.dropped * self.pixel, len(self.style.kept))
        for number, (each, loads, unaligned) in enumerate(self.loads, 1):
            bands = ceil_div(scratch.rows.cells if each.stage == LEVEL else block.rows, BAND)
            bands *= planes * block.outputs
            tiles = bands * (last_runs if number == len(self.loads) else runs)
            vectors = tiles * BAND * RUN_BYTES / VECTOR_BYTES
            counts.multiply_adds += vectors * loads
            counts.loads += vectors * loads
            counts.unaligned_loads += vectors * unaligned
            counts.stores += vectors / 2
            counts.tiles += tiles
            counts.sites += 4 * bands
        lines = self.problem.rows.taps * self.levels + BAND * len(self.loads)
        counts.touch(inputs * strips * 2 * self.levels, inputs * self.levels)
        counts.touch(vectors * VECTOR_BYTES * len(self.loads), lines * scratch.pitch)
        kept = block.images * scratch.staged.images
        if not (self.writes_out and block.columns * self.pixel >= len(self.style.kept)):
            self.count_finishing(counts, scratch.sums_shape, scratch.sums, self.written.itemsize)
            kept += block.images * scratch.sums.images
        return kept

    def preparation(self) -> Counts:
        return Counts()  # a function keeps it while the weight stays the same

    def compile(self) -> Routine:
        staging.compile_staging(self.problem.x, self.staged_types, self.dtype)
        staging.compile_finishing(self.finished, self.written)
        fill(8)
        return passes(self.style)

    @property
    def staged_types(self) -> Types:
        return self.problem.types._replace(precision=self.dtype)

    def laid_out(self, sums: list[Sum], block: Extent) -> tuple[list[Pass], list[list[Tap]]]:
        """A recipe's passes, and their taps, whose weights are still indices."""
        problem, scratch = self.problem, self.scratch(block)
        rows, tall, pitch = scratch.rows, scratch.strip_pitch, scratch.pitch
        places = self.places(sums, block, rows, tall, pitch)
        column_step = problem.columns.dilation * self.pixel
        lie = {
            LEVEL: Rows(tall, tall),
            LINE: Rows(pitch * self.has_strips, pitch),
            ACROSS: Rows(0, pitch),
        }
        found, lists, entry = [], [], 1
        for each, place in zip(sums, places, strict=True):
            source, spacing, extra_rows = lie[LEVEL], 1, 1
            if each.stage == LEVEL:
                spacing = problem.rows.stride
                extra_rows = problem.rows.span - each.reach * problem.rows.dilation
            elif each.stage == LINE:
                source = Rows(rows.advance * tall, rows.advance * tall)
            else:
                source = lie[sums[each.terms[0].source].stage]
            found.append(
                Pass(
                    taps=entry * size_of(Tap),
                    tap_count=len(each.terms),
                    slides=self.slides(each),
                    source=source,
                    target_at=place,
                    target=lie[each.stage],
                    spacing=spacing,
                    extra_rows=extra_rows,
                    unread=each.reach * column_step * (each.stage == ACROSS),
                    joins_strips=each.stage == LINE,
                )
            )
            lists.append(
                [
                    Tap(
                        (0 if term.source == INPUT else places[term.source])
                        + (0 if each.stage == ACROSS else rows.tap_cells[term.row] * tall)
                        + term.column * column_step * self.size,
                        term.value,
                    )
                    for term in each.terms
                ]
            )
            entry += 1 + len(each.terms)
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
        filler = _TableFiller(problem, lists, kinds, self.dtype, self.scaling_type)

        # Strips begin at any padded column, so columns are staged as if for a kernel of one.
        slides = problem.rows, problem.columns._replace(taps=1, stride=1)
        lines = scratch.rows, staging.dense_line(slides[1], scratch.strip)
        sums_at = round_up(block.images * scratch.staged.images + RUN_BYTES, LINE_BYTES)
        streams_at = sums_at + block.images * scratch.sums.images
        values = math.prod(block._replace(rows=ceil_div(block.rows, BAND))) * self.dropped
        tiles = values / len(self.style.kept)
        x, (rows, columns) = problem.x.strides, problem.slides
        ahead = footprints.ahead(tables, problem, self.blocking, tiles, revisits_out=False)
        details = Passes(
            grid=Grid(self.whole, block),
            recipes=tables.add([by_kind[kind] for kind in kinds]),
            is_shared=structure.is_shared,
            table_bytes=filler.entries * size_of(Tap),
            pixel=self.pixel,
            rows=Window(rows.size, rows.before, rows.stride, rows.span),
            columns=Window(columns.size, columns.before, columns.stride, columns.span),
            x=x,
            x_rows=Rows(x.rows * rows.stride, x.rows * rows.stride),
            x_tap=x.rows * rows.dilation,
            strip=scratch.strip,
            staging=staging.staging(
                tables, problem.x, slides, lines, scratch.staged, self.staged_types, self.dtype
            ),
            staged=scratch.staged,
            scanned_bytes=self.scans * scratch.rows.cells * scratch.strip_pitch,
            is_finite=self.is_finite,
            clear=fill(8) if self.dtype.kind == "f" else 0,
            zero=tables.add([0]),
            sums_at=sums_at,
            sums=scratch.sums,
            out=problem.out.strides,
            writes_out=self.writes_out,
            divisor=structure.divisor,
            finishing=staging.finishing(tables, self.finished, scratch.sums, self.written),
            ahead=ahead._replace(streams=0) if self.in_place else ahead,
            streams_at=streams_at,
        )
        scratch_bytes = streams_at + STREAMS_BYTES
        work = jobs.Work(self.compile(), details, tables, self.blocking, scratch_bytes)
        return jobs.Schedule(f"{self.name}, in {self.dtype}", work, filler, filler)


class InterleavedPasses(PlanePasses):
    name = "passes over rows of pixels"
    is_interleaved = True

    def __init__(self, problem: Problem, available: int) -> None:
        if not problem.x.is_interleaved or problem.outputs > 1:
            raise Declined("channels are not last, or the layer is not depthwise")
        if problem.structure and not problem.structure.is_shared:
            raise Declined("the channels differ in kernel or bias")
        super().__init__(problem, available)


class _TableFiller:
    """Makes each output channel's table of `Tap`s from the weight and the bias."""

    def __init__(
        self, problem: Problem, lists: dict[int, list[list[Tap]]], kinds: bytes, *types: Any
    ) -> None:
        self._problem, self._kinds, self._types = problem, np.frombuffer(kinds, np.uint8), types
        self._lists, self._columns = {}, problem.structure.terms
        for kind, each in lists.items():
            # A count's entry sorts before its list, and has the weight ONE.
            numbered = [
                (n, *tap) for n, taps in enumerate(each) for tap in [(0, recipes.ONE), *taps]
            ]
            starts = np.cumsum([0, *(len(taps) + 1 for taps in each[:-1])])
            self._lists[kind] = *np.array(numbered).T, starts
        self.entries = 1 + max(len(each[0]) for each in self._lists.values())

    def __call__(self, weight: Array, bias: Array | None = None) -> Array:
        found, (dtype, scaling_type) = analysis.find(self._problem, weight, bias), self._types
        assert found is not None
        count = len(self._kinds)
        values = np.hstack([found.descriptions, found.kernels.reshape(len(found.kernels), -1)])
        scales, biases = values[:, SCALE] * found.unit, found.biases[:count]
        values[:, recipes.ONE] = 1
        if dtype.kind != "f":
            values = values.astype(np.int64)  # from which a negative weight wraps round
        if scaling_type.kind != "f":
            scales, biases = -math.log2(found.unit), (biases / found.unit).astype(np.int64)
        table = np.zeros((count, self.entries, 2), np.int64)
        endings = table[:, 0].view(scaling_type)[:, :: 8 // scaling_type.itemsize]
        endings[:, 0], endings[:, 1] = scales, biases

        for kind, (numbers, offsets, indices, starts) in self._lists.items():
            channels = np.flatnonzero(self._kinds == kind)
            weights = values[channels % len(values)][:, indices].astype(dtype)
            is_last = (weights == 0) & (numbers >= self._columns * (kind == SEPARABLE))
            order = np.argsort(2 * numbers + is_last, 1, "stable")
            taps = np.zeros((*weights.shape, 2), np.int64)
            taps[..., 0] = offsets[order]
            taps[:, starts, 0] = np.add.reduceat(~is_last, starts, 1, np.int64) - 1
            taps[..., 1:].view(dtype)[...] = np.take_along_axis(weights, order, 1)[..., None]
            table[channels, 1 : 1 + len(numbers)] = taps
        return table
