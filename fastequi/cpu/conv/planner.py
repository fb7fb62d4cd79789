"""What every algorithm's planner does: count a block's work, and choose the cheapest block."""

import functools
import math
from abc import ABC, abstractmethod

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div
from ...program.schedule import Declined
from ..costs import Counts
from ..engine import footprints, staging
from ..engine.blocking import Blocking, Cost, choose_blocks
from ..engine.packing import Panels

STREAMED_BYTES = target.L2_BYTES // 2  # more weights than this are prefetched as tiles go


class Planner(ABC):
    name: str
    panels: Panels
    unfit = ""  # why it cannot take this size of input
    follows_structure = False  # or else sums in the plain order, or in none
    # The bounds of a block; see `choose_blocks`.
    grain: Extent
    largest: Extent | None = None
    longest = math.inf
    most_bytes = target.L2_BYTES

    def __init__(self, problem: Problem, available: int, size: int) -> None:
        """`size` is that of a sum, in bytes."""
        if (structure := problem.structure) and not self.follows_structure:
            if structure.is_binding:
                raise Declined("the weight's structure asks for another order of summation")
            if structure.sum_type and structure.is_shared:  # which spares a first call seconds
                raise Declined("one kernel of integers is quicker in passes")
        self.problem, self.available = problem, available
        self.size, self.lanes = size, target.lanes(size)
        images, _, rows, columns = problem.out.shape
        self.whole = Extent(problem.outputs, images, problem.groups, rows, columns)

    @abstractmethod
    def count(self, counts: Counts, block: Extent) -> int:
        """Add a block's work to `counts`, and return the bytes that it keeps at hand."""

    @property
    def phases(self) -> tuple[int, int]:
        """Down and across: how many consecutive tasks have blocks that interlock."""
        return 1, 1

    def reserved_bytes(self, block: Extent) -> int:
        return 0

    def cost(self, block: Extent) -> Cost:
        counts = Counts()
        kept_bytes = self.count(counts, block)
        return Cost(counts.cycles, kept_bytes, self.reserved_bytes(block))

    @functools.cached_property
    def blocking(self) -> Blocking:
        bounds = self.largest, self.longest, self.most_bytes
        return choose_blocks(self.whole, self.grain, self.cost, self.available, *bounds)

    @functools.cached_property
    def cycles(self) -> float:
        if self.unfit:
            return math.inf
        if self.problem.reuses_weights:
            return self.blocking.cycles
        return self.blocking.cycles + self.preparation().cycles / self.blocking.threads

    def preparation(self) -> Counts:
        """The work of preparing the weights."""
        counts, panels, size = Counts(), self.panels, self.size
        count = panels.groups * ceil_div(panels.outputs, panels.width)
        shape = Axes(count, min(panels.width, panels.outputs), 1, panels.taps)
        source = Axes(shape.channels * panels.taps * size, panels.taps * size, 0, size)
        packed = Axes(panels.panel_bytes, size, 0, panels.row_bytes)
        staging.count_copy(counts, shape, source, packed, size, size)
        counts.touch(2 * count * panels.panel_bytes, 2 * count * panels.panel_bytes)
        return counts

    def count_stores(self, counts: Counts, stores: float, length: int) -> None:
        """Count stores of vectors of sums, which cover runs of `length` values."""
        counts.stores += stores
        counts.masked_stores += stores / ceil_div(length, self.lanes) * (length % self.lanes > 0)

    def count_arrays(self, counts: Counts, block: Extent) -> None:
        """Count one pass over a block's part of x and of out."""
        problem = self.problem
        outputs = block.groups * block.outputs // (1 + problem.types.is_complex)
        reads, writes = footprints.reads(problem, block), (block.images, outputs, *block[3:])
        among = footprints.bytes_of(problem.x) + footprints.bytes_of(problem.out)
        # Stores wait for a new run's first lines longer than loads, which tiles prefetch.
        for array, extent, waits in (problem.x, reads, 1), (problem.out, writes, 2):
            runs, run_bytes = footprints.runs(array, extent)
            counts.touch(runs * run_bytes, among, waits * runs)

    def count_staging(self, counts: Counts, shape: Axes, staged: Axes, step: int = 1) -> None:
        """Count filling `shape` in scratch from every `step`th column of x."""
        x = self.problem.x
        source = Axes(*x.strides[:3], x.strides.columns * step)
        staging.count_copy(counts, shape, source, staged, x.dtype.itemsize, self.size)
        # Each edge of the image that a block meets cuts it into further copies.
        down, across = (
            1 + ((slide.before > 0) + (slide.after > 0)) * min(1, cells / slide.padded)
            for slide, cells in zip(self.problem.slides, shape[2:], strict=True)
        )
        counts.calls += down * across * min(step, self.problem.columns.taps)

    def count_finishing(
        self, counts: Counts, shape: Axes, sums: Axes | None, size: int = 0
    ) -> None:
        """Count the activation, and the copy to out unless the sums are made there."""
        out, activation = self.problem.out, self.problem.options.activation
        if activation in ("relu", "leaky_relu"):
            counts.copied_vectors += math.prod(shape) / self.lanes
        elif activation:
            counts.exponentials += math.prod(shape) / self.lanes
        if sums:
            size = size or self.size
            staging.count_copy(counts, shape, sums, out.strides, size, out.dtype.itemsize)
