"""Choose a tile for the implicit GEMM, which takes any problem."""

from collections.abc import Iterator

from ..kernels.cuda import gemm
from ..kernels.cuda.block import SHARED_BYTES, VECTOR_BYTES, WARP, Kernel
from ..kernels.cuda.gemm import THREAD_PIXELS, GemmShape
from ..kernels.cuda.sums import TapBox, TapStages
from ..problem.geometry import ceil_div
from .convolution import GpuProposal, PricedTile
from .costs import Demand, sector_bytes

_STAGE_BYTES = 100  # of a pixel's taps, which wait in registers
_STAGE_SETUP, _GATHER, _FINISH = 70, 8, 16  # instructions
_LINE_BYTES = 128


class ImplicitGemm(GpuProposal):
    name = "implicit GEMM"
    column_multiple = 4

    def box(self, most: int) -> TapBox:
        """The box of at most `most` taps that wastes least. It divides every partial sum."""
        whole, partial = self.taps, self.problem.partial

        def size(total: int, part: int, unit: int) -> int:
            sizes = range(1, min(part, total, most // unit) + 1)
            fitting = (n for n in sizes if part >= total or part % n == 0)
            return min(fitting, key=lambda n: ceil_div(total, n) * (n * unit + 2))

        area = whole.columns * whole.rows
        if area <= most and partial.columns == whole.columns:
            return whole._replace(channels=size(whole.channels, partial.channels, area))
        if whole.rows <= most:
            return TapBox(1, size(whole.columns, partial.columns, whole.rows), whole.rows)
        return TapBox(1, 1, size(whole.rows, whole.rows, 1))

    def choices(self) -> Iterator[PricedTile]:
        problem, size = self.problem, self.size
        images, _, rows, columns = problem.out.shape
        for pixels in (128, 64):
            for outputs in (8, 4, 2) if size == 4 else (4, 2):
                stages = TapStages(self.taps, TapBox(1, 1, 1), problem.is_compensated)
                tile = GemmShape(pixels, outputs, stages)
                most = min(_STAGE_BYTES // size, SHARED_BYTES // (tile.shared_cells * size))
                tile = tile._replace(stages=stages._replace(box=self.box(most)))
                blocks = ceil_div(images * rows * columns, pixels) * problem.groups
                blocks *= ceil_div(problem.outputs, tile.outputs)
                yield self.priced(tile, blocks, self.demand(tile))

    def demand(self, tile: GemmShape) -> Demand:
        problem, size, stages = self.problem, self.size, tile.stages
        x, out, words = problem.x.strides, problem.out.strides, size // 4
        sums, steps = THREAD_PIXELS * tile.thread_outputs, stages.steps.count
        taps = steps * stages.box.count
        loads = (THREAD_PIXELS + tile.thread_outputs) * size / VECTOR_BYTES
        pitch = abs(x.columns) * problem.columns.stride
        lines = 1 + min(WARP * pitch / _LINE_BYTES, WARP)
        # L1 serves a window's other taps.
        read = sector_bytes(tile.pixels, pitch, size) * problem.inputs * stages.whole.rows**0.5
        written = sector_bytes(gemm.PIXEL_LANES, out.columns, size) * tile.pixels / gemm.PIXEL_LANES
        return Demand(
            tile.pixels,
            min(255, (sums * stages.values_per_sum + 3 * stages.box.count) * words + 72),
            tile.shared_cells * size,
            taps * (sums * words * stages.instructions_per_tap + loads + _GATHER)
            + steps * _STAGE_SETUP
            + sums * _FINISH
            + 400,
            taps * (2 * loads + lines + words),
            read + (taps * size + written) * tile.outputs,
            2,
        )

    def kernel(self, choice: PricedTile) -> Kernel:
        threads, resident = choice.demand.threads, choice.demand.resident
        return gemm.implicit_gemm(self.style, choice.tile, threads=threads, resident=resident)
