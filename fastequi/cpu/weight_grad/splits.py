"""What the tilings of a weight's gradient share: a task's block, its scratch and the job."""

import itertools
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.weight_grad.splits import Factor, KernelSize, SplitJob, sum_split
from ...kernels.ir.layout import Routine
from ...kernels.rules.axes import Axes
from ...problem.arrays import View, c_strides
from ...problem.convolution import Problem
from ...problem.dtypes import DType
from ...problem.geometry import pointwise, round_up
from ...problem.gradients import real_shape
from ..costs import Counts
from ..engine import footprints, jobs, staging
from ..engine.blocking import Cost, choose_blocks
from .order import Order, count_of


class SplitScratch(NamedTuple):
    x: Axes  # strides
    grad: Axes
    sums: Axes
    ends: list[int]  # of those three, and of the tiling's own part


class Tiling(ABC):
    """A block is an `Extent` of outputs, splits as images, groups, and inputs as rows."""

    grain: Extent  # which keeps the two parts of a complex channel together
    lines: tuple[staging.Line, ...]
    x_interleaved = grad_interleaved = False  # in scratch
    row_multiple = VECTOR_BYTES  # of a planar row there
    reads_grad_in_place = False
    overhangs = False  # whether tiles multiply bytes of scratch that nothing has written
    most_bytes = L2_BYTES
    own_bytes = spare_rows = 0  # of scratch, and of x below a chunk

    def __init__(self, problem: Problem, order: Order, staged: DType) -> None:
        self.problem, self.order, self.chunk = problem, order, order.chunks.block
        self.staged, self.size, shape = staged, staged.itemsize, real_shape(problem)
        self.lanes, self.inputs = target.lanes(self.size), shape.channels
        self.outputs = shape.images // problem.groups
        self.whole = Extent(self.outputs, order.splits, problem.groups, self.inputs, 1)
        self.largest = self.whole._replace(images=1)

    @abstractmethod
    def sums(self, block: Extent) -> tuple[Axes, int]:
        """The strides of a block's finished sums, and the bytes that they need on the way."""

    @abstractmethod
    def tile(self, tables: Tables, block: Extent, scratch: SplitScratch) -> tuple[Routine, Any]:
        """A routine of `Products`, and its record."""

    @abstractmethod
    def count_products(self, counts: Counts, block: Extent) -> None:
        """Of one chunk."""

    def taps(self, block: Extent, staged: Axes) -> Any:
        """The offset in the staged x of each (input, row, column) of a weight."""
        rows, columns = (np.array(line.tap_cells) for line in self.lines)
        window = np.add.outer(rows * staged.rows, columns * staged.columns)
        return np.add.outer(np.arange(block.rows) * staged.channels, window)

    def factors(self, block: Extent) -> tuple[Axes, Axes]:
        """The shapes of a chunk of x and of the gradient."""
        x = Axes(self.chunk.images, block.groups * block.rows, *(each.cells for each in self.lines))
        return x, Axes(self.chunk.images, block.groups * block.outputs, *self.chunk[3:])

    def scratch(self, block: Extent) -> SplitScratch:
        shapes, size = self.factors(block), self.size
        x, grad = (staging.planar_strides(shape, size, self.row_multiple) for shape in shapes)
        x = staging.interleaved_strides(shapes[0], size) if self.x_interleaved else x
        grad = staging.pixel_list_strides(shapes[1], size) if self.grad_interleaved else grad
        # A tile that overhangs reads up to its own width beyond a factor.
        x_bytes = self.chunk.images * x.images + self.spare_rows * x.rows + self.grain.rows * size
        grad_bytes = self.chunk.images * grad.images + self.grain.outputs * size
        if self.reads_grad_in_place:
            grad, grad_bytes = self.problem.out.strides, 0
        sums, sums_bytes = self.sums(block)
        sizes = (round_up(n, LINE_BYTES) for n in (x_bytes, grad_bytes, sums_bytes, self.own_bytes))
        return SplitScratch(x, grad, sums, list(itertools.accumulate(sizes)))

    def cost(self, block: Extent) -> Cost:
        """Smaller blocks share the work more evenly, but each stages both factors again."""
        if block.groups > 1 and block.rows < self.inputs:  # whose inputs would not be consecutive
            return Cost(math.inf, 0)
        counts, scratch = Counts(), self.scratch(block)
        arrays, shapes = (self.problem.x, self.problem.out), self.factors(block)
        for array, shape, strides in zip(arrays, shapes, scratch[:2], strict=True):
            footprints.count_pass(counts, array, shape)
            if strides is not array.strides:  # unless it is read in place
                size = array.dtype.itemsize
                staging.count_copy(counts, shape, array.strides, strides, size, self.size)
        counts.touch(2 * scratch.ends[1], scratch.ends[-1])
        self.count_products(counts, block)
        chunks = count_of(self.order.chunks) * block.images / self.order.splits
        return Cost(counts.cycles * chunks, scratch.ends[-1])

    def factor(self, tables: Tables, array: View, slides: Any, lines: Any, strides: Axes) -> Factor:
        """How to stage x or the gradient into these strides, at the start of scratch."""
        types = self.problem.types
        if array is self.problem.out:
            types = types._replace(reads_complex=array.dtype.kind == "c")
        how = staging.staging(tables, array, slides, lines, strides, types, self.staged)
        # Planes are turned a vector's worth at a time, so that each is read in one run.
        turns = strides.channels < strides.columns and not array.is_interleaved
        rows, columns = (s * line.advance for s, line in zip(strides[2:], lines, strict=True))
        between = strides._replace(rows=rows, columns=columns)
        return Factor(how, 0, between, self.lanes if turns else 2 * array.shape.channels)

    def plan(self, available: int) -> jobs.Work:
        problem, tables, precision = self.problem, Tables(), self.problem.types.precision
        blocking = choose_blocks(
            self.whole, self.grain, self.cost, available, self.largest, most_bytes=self.most_bytes
        )
        scratch = self.scratch(blocking.block)
        slides = tuple(map(pointwise, problem.out.shape[2:]))
        lines = tuple(map(staging.dense_line, slides, self.chunk[3:]))
        grad = self.factor(tables, problem.out, slides, lines, scratch.grad)
        grad = grad._replace(staging=0) if self.reads_grad_in_place else grad
        multiply, tiling = self.tile(tables, blocking.block, scratch)
        size, shape, ends = precision.itemsize, real_shape(problem), scratch.ends
        out = Axes(*c_strides(shape, size))
        details = SplitJob(
            grid=Grid(self.whole, blocking.block),
            kernel=KernelSize(problem.rows.taps, problem.columns.taps),
            chunks=self.order.chunks,
            chunk_count=count_of(self.order.chunks),
            x=self.factor(tables, problem.x, problem.slides, self.lines, scratch.x),
            grad=grad._replace(staged_at=ends[0]),
            multiply=multiply,
            tiling=tables.add(tiling),
            tiling_at=ends[2],
            copy=staging.copier(precision),
            zero=tables.add([0]),
            cleared=ends[1] // size if self.overhangs else 0,
            sums_at=ends[1],
            sums=scratch.sums,
            out=Axes(*out[:2], -out.rows, -out.columns) if problem.options.flip else out,
            first_tap=(problem.area - 1) * size if problem.options.flip else 0,
            split_bytes=math.prod(shape) * size,
        )
        return jobs.Work(sum_split(size), details, tables, blocking, ends[-1])
