"""Plan the kernel that makes all phases of a strided, depthwise transposed convolution at once."""

from collections.abc import Iterator

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L1_BYTES, VECTOR_BYTES
from ...kernels.cpu.transposed.depthwise import STRIP_ROWS, Depthwise, Reads, all_phases
from ...kernels.cpu.transposed.interleave import MOST_ZIPPED
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import Slide, window
from ...program.convolution import TapSubset
from ...program.phases import Phase, Phases
from ...program.schedule import Declined
from ...program.steps import Step
from ..costs import Counts
from ..engine import jobs, staging
from ..engine.blocking import Cost, choose_blocks
from ..engine.packing import Packing, packed_weights, panels_of

_LARGEST_AREA = 64  # the kernel is unrolled


class DepthwisePhases:
    name = "depthwise phases in registers"
    cycles = 0  # nothing else comes near, where it applies

    def __init__(self, step: Step, available: int) -> None:
        problem, (rows, columns, stride) = step.problem, step.details
        if problem.inputs > 1 or problem.outputs > 1 or problem.area > _LARGEST_AREA:
            raise Declined("not depthwise, or the kernel is too large to unroll")
        if (len(rows), len(columns)) != stride or not 1 < stride[1] <= MOST_ZIPPED:
            raise Declined("some phases have no taps, or too many share a row")
        if problem.converts_sums or problem.out.strides.columns != problem.out.dtype.itemsize:
            raise Declined("the result needs a conversion, or its rows are not dense")
        self._step, self._available = step, available

    def launches(self) -> Iterator[jobs.Launch]:
        step, problem = self._step, self._step.problem
        as_stored = step._replace(
            details=TapSubset(range(problem.rows.taps), range(problem.columns.taps))
        )
        panels = panels_of(problem, 1)
        packed = packed_weights(as_stored, panels, Packing(panels), self._available)
        y, *_, out = step.operands
        yield jobs.Launch(_work(problem, step.details, self._available), (y, packed, out))


def _joined(phases: list[Phase]) -> tuple[Slide, Reads]:
    """One window over y that holds every phase's, and what each phase reads of it."""
    phases = sorted(phases, key=lambda phase: phase.first)
    before, first = max(phase.slide.before for phase in phases), phases[0].slide
    reads = tuple(
        tuple((before - slide.before + i * slide.dilation, tap) for i, tap in enumerate(taps))
        for _, taps, slide in phases
    )
    span = 1 + max(pairs[-1][0] for pairs in reads)
    return window(first.size, -before, first.outputs, span, mode=first.mode), reads


def _work(problem: Problem, phases: Phases, available: int) -> jobs.Work:
    tables, dtype = Tables(), problem.types.precision
    (rows, down), (columns, along) = _joined(phases.rows), _joined(phases.columns)
    size, lanes = dtype.itemsize, target.lanes(dtype.itemsize)

    def layout(block: Extent) -> tuple[tuple[staging.Line, staging.Line], Axes, int]:
        lines = staging.dense_line(rows, block.rows), staging.dense_line(columns, block.columns)
        shape = Axes(block.images, block.groups, lines[0].cells, lines[1].cells)
        strides = staging.planar_strides(shape, size, VECTOR_BYTES)
        return (
            lines,
            strides,
            block.images * strides.images + STRIP_ROWS * strides.rows + VECTOR_BYTES,
        )

    def cost(block: Extent) -> Cost:
        scratch_bytes = layout(block)[2]
        vectors = scratch_bytes / VECTOR_BYTES
        counts = Counts(
            multiply_adds=vectors * problem.area,
            stores=vectors * len(down) * len(along),
            copied_vectors=vectors,
            calls=4,
        )
        return Cost(counts.cycles, scratch_bytes)

    whole = Extent(1, *problem.out.shape[:2], rows.outputs, columns.outputs)
    grain = Extent(1, 1, 1, STRIP_ROWS, 16 * lanes)
    blocking = choose_blocks(whole, grain, cost, available, most_bytes=L1_BYTES)
    lines, staged, scratch_bytes = layout(blocking.block)
    details = Depthwise(
        grid=Grid(whole, blocking.block),
        staging=staging.staging(
            tables, problem.x, (rows, columns), lines, staged, problem.types, dtype
        ),
        staged=staged,
        out=problem.out.strides,
        rows=problem.out.shape.rows,
        columns=problem.out.shape.columns,
        finishing=staging.finishing(tables, problem, None, dtype),
    )
    return jobs.Work(all_phases(size, down, along), details, tables, blocking, scratch_bytes)
