"""Plan a large kernel's gradient by FFT, with the direct sums to fall back on."""

import itertools
import math
from typing import Any

import numpy as np

from ...kernels.cpu.conv import fourier
from ...kernels.cpu.conv.fourier import POINT_BYTES
from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.engine.target import L2_BYTES, LINE_BYTES
from ...kernels.cpu.weight_grad.fft import Side, WeightSpectral, weight_spectral
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT32, FLOAT64
from ...problem.geometry import ceil_div, round_up
from ...program.reduction import adding_splits
from ...program.steps import Step
from ..conv import transforms
from ..conv.fft import tile_sides
from ..engine import jobs, staging
from .splits import Splits, grad_staging, results
from .tilings import direct_sums

_SIZE = FLOAT64.itemsize
_CELL_CYCLES = 8  # to stage, transform and multiply one cell of both tiles, in the cache
_MOST_SPLITS = 16


def weight_gradient(step: Step, available: int) -> jobs.Planned:
    (splits, direct), by_fft = _weight_sums(step.problem, available)
    sums, adding = adding_splits(step, splits)
    operands = *step.operands[:2], sums
    if by_fft is None:
        return [jobs.Launch(direct, operands), *adding]
    launches = [jobs.Launch(work, operands) for work in (by_fft, direct)]
    return [jobs.Script(_fft_or_else_direct, launches, (sums,)), *adding]


def _fft_or_else_direct(by_fft: Any, direct: Any, sums: Any) -> None:
    by_fft()
    if np.isnan(sums).any():
        direct()


def _weight_sums(problem: Problem, available: int) -> tuple[Splits, jobs.Work | None]:
    """The direct sums, and an FFT to try first. The thread count decides nothing here."""
    rows, columns, lanes = problem.rows, problem.columns, target.lanes(_SIZE)
    if not (
        (problem.types.precision, problem.sum_type) == (FLOAT32, FLOAT64)
        and problem.options.stride == problem.options.dilation == (1, 1)
        and not problem.types.is_complex
    ):
        return direct_sums(problem, available), None

    def cycles(sides: Any) -> float:
        cells, chunks = sides[0].cells * sides[1].cells, sides[0].blocks * sides[1].blocks
        spill = math.log(max(1, 4 * cells * _SIZE / L2_BYTES), 8)
        return cells * (problem.x.shape.images * chunks + 1) * _CELL_CYCLES * (1 + spill / 2)

    best = min(
        itertools.product(tile_sides(rows, 2 * lanes), tile_sides(columns, lanes)),
        key=cycles,
        default=None,
    )
    pixels = Extent(1, problem.x.shape.images, 1, rows.outputs, columns.outputs)
    if best is None or cycles(best) > math.prod(pixels) * problem.area / (4 * lanes):
        return direct_sums(problem, available), None
    chunks = Grid(pixels, Extent(1, 1, 1, best[0].outputs, best[1].outputs))
    count = math.prod(map(ceil_div, *chunks))
    # Each split costs an inverse transform.
    direct = direct_sums(problem, available, min(count, _MOST_SPLITS, max(2, count // 8)))
    work = _work(problem, chunks, (best[0].cells // 2, best[1].cells), direct.splits)
    blocking = jobs.spread(work.blocking.tasks, cycles(best) * problem.groups, available)
    return direct, work._replace(blocking=blocking)


def _work(problem: Problem, chunks: Grid, points: tuple[int, int], splits: int) -> jobs.Work:
    tables, slides, chunk = Tables(), problem.slides, chunks.block
    count, lanes = math.prod(map(ceil_div, *chunks)), target.lanes(_SIZE)
    tile = transforms.tile(tables, points, FLOAT64)
    lines = staging.dense_line(slides[0], chunk.rows), staging.dense_line(slides[1], chunk.columns)
    staged = staging.planar_strides(Axes(1, 1, lines[0].cells, lines[1].cells), _SIZE, LINE_BYTES)
    spectrum_bytes = points[0] // lanes * tile.strip_bytes
    sizes = staged.images, *[spectrum_bytes] * 3, points[0] * POINT_BYTES, LINE_BYTES
    x_at, grad_at, product_at, strip_at, norms_at, end = itertools.accumulate(
        round_up(size, LINE_BYTES) for size in sizes
    )
    error = 1.01 * (3 * sum(map(transforms.rounding_units, points)) + count + 8) * 2.0**-53
    whole = Extent(problem.outputs, splits, problem.groups, problem.inputs, 1)
    x = staging.staging(tables, problem.x, slides, lines, staged, problem.types, FLOAT64)
    details = WeightSpectral(
        Grid(whole, Extent(1, 1, 1, 1, 1)),
        chunks,
        count,
        stage(),
        Side(x, staged.rows, slides[0].taps - 1, slides[1].taps - 1, x_at),
        Side(grad_staging(tables, problem, chunk, staged, FLOAT64), staged.rows, 0, 0, grad_at),
        tables.add(tile),
        fourier.transform_columns(_SIZE),
        spectrum_bytes,
        product_at,
        strip_at,
        norms_at,
        staging.constants(tables, [1 / math.prod(points), error], FLOAT64, FLOAT64),
        staging.copier(FLOAT32),
        results(problem),
    )
    return jobs.Work(weight_spectral(), details, tables, jobs.spread(math.prod(whole), 0, 1), end)
