"""Plan the kernel that makes all phases of a strided, depthwise transposed convolution at once."""

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.engine.target import L1_BYTES, L2_BYTES, VECTOR_BYTES
from ...kernels.cpu.transposed.depthwise import STRIP_ROWS, Phases, Woven, woven
from ...kernels.cpu.transposed.interleave import MOST_ZIPPED
from ...kernels.rules.axes import Axes
from ...problem.geometry import Slide
from ...program.phases import Phase, Weave
from ...program.schedule import Schedule
from ...program.steps import window
from ..engine import jobs, staging
from ..engine.blocking import Cost, choose_blocks
from ..engine.packing import packer, panels_of

_LARGEST_AREA = 64  # the kernel is unrolled


def can_weave(weave: Weave) -> bool:
    problem, types = weave.problem, weave.problem.types
    return (
        problem.inputs == problem.outputs == 1
        and problem.area <= _LARGEST_AREA
        and len(weave.rows) == problem.rows.stride
        and 1 < len(weave.columns) == problem.columns.stride <= MOST_ZIPPED
        and problem.out.dtype == types.rounded == types.precision
        and problem.out.strides.columns == types.precision.itemsize
    )


def _joined(phases: list[Phase]) -> tuple[Slide, Phases]:
    """One window over y that holds every phase's, and what each phase reads of it."""
    phases = sorted(phases, key=lambda phase: phase.first)
    before, first = max(phase.slide.before for phase in phases), phases[0].slide
    reads = tuple(
        tuple((before - slide.before + i * slide.dilation, tap) for i, tap in enumerate(taps))
        for _, taps, slide in phases
    )
    span = 1 + max(pairs[-1][0] for pairs in reads)
    return window(first.size, -before, first.outputs, span, mode=first.mode), reads


def woven_schedule(weave: Weave, available: int) -> Schedule:
    """It takes the whole kernel as it is stored."""
    problem, tables, dtype = weave.problem, Tables(), weave.problem.types.precision
    (rows, down), (columns, along) = _joined(weave.rows), _joined(weave.columns)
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
        cycles = scratch_bytes / VECTOR_BYTES * (problem.area / 2 + 12) + 1000
        return Cost(cycles, scratch_bytes * L2_BYTES // L1_BYTES)  # it should stay in L1

    whole = Extent(1, *problem.out.shape[:2], rows.outputs, columns.outputs)
    blocking = choose_blocks(whole, Extent(1, 1, 1, STRIP_ROWS, 16 * lanes), cost, available)
    lines, staged, scratch_bytes = layout(blocking.block)
    details = Woven(
        Grid(whole, blocking.block),
        stage(),
        staging.staging(tables, problem.x, (rows, columns), lines, staged, problem.types, dtype),
        staged,
        problem.out.strides,
        *problem.out.shape[2:],
        finish(),
        staging.finishing(tables, problem.out, None, problem.types, problem.options, dtype),
    )
    work = jobs.Work(woven(size, down, along), details, tables, blocking, scratch_bytes)
    panels = panels_of(problem, 1)
    return jobs.schedule(problem, "woven phases", work, panels, packer(panels, available))
