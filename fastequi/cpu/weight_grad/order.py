"""The order in which a weight's gradient is summed, and so the definition of its bits.

Pixels are cut into chunks. Runs of chunks are the splits, which are summed apart and then added.
The tiling fixes the order within a chunk. These rules read only shapes, layouts and the instruction
set. They favour what is quick, but are no costs: changing a number here changes results.
"""

import itertools
import math
from typing import Any, NamedTuple

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.rules import summation
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT32, FLOAT64
from ...problem.geometry import Slide, ceil_div, round_up
from ...problem.gradients import real_shape
from ..fft import transforms

_CHUNK_BYTES = 512 << 10
_SPLIT_BYTES = 16 << 20  # of all the splits' weights together
_TILE_SIDES = sorted(odd << power for odd in transforms.ODD_FACTORS for power in range(1, 14))


class Order(NamedTuple):
    tiling: str  # "spectra", or what fills the lanes: "outputs", "inputs", "pixels" or "groups"
    chunks: Grid  # of the gradient's images, rows and columns
    splits: int
    cells: tuple[int, int] = (0, 0)  # of an FFT


def evenly(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal parts of about `most` or less."""
    return min(total, round_up(ceil_div(total, ceil_div(total, max(most, 1))), unit))


def tile_vectors(channels: int, lanes: int) -> int:
    """The width of a tile that has these channels in its lanes."""
    return evenly(ceil_div(channels, lanes), target.REGISTERS // 8)


def count_of(grid: Grid) -> int:
    return math.prod(map(ceil_div, *grid))


def orders(problem: Problem) -> list[Order]:
    """The direct order, perhaps after an FFT's. `problem.out` stands for the output's gradient."""
    spectral = _spectral_order(problem)
    direct = _direct_order(problem, spectral.splits if spectral else 64)
    return [spectral._replace(splits=direct.splits), direct] if spectral else [direct]


def _direct_order(problem: Problem, most_splits: int) -> Order:
    size, shape = problem.types.precision.itemsize, real_shape(problem)
    lanes, spread = target.lanes(size), math.prod(problem.options.stride)
    inputs, outputs = shape.channels, shape.images // problem.groups
    tiling = _lowest_score(problem, inputs, outputs, lanes)
    if tiling == "outputs":  # under a large stride, a chunk of a few inputs still fits the cache
        pixels = min(512, max(64, _CHUNK_BYTES // (2 * spread * min(inputs, lanes) * size)))
    elif tiling == "inputs":
        pixels = 512 // spread
    elif inputs * outputs > 1:
        pixels = 2048
    elif problem.x.is_interleaved and 2 * problem.groups >= lanes:
        tiling, pixels = "groups", 512
    else:
        pixels = 2048 if problem.x.is_interleaved and lanes >= 4 else 8192

    images, _, height, width = problem.out.shape
    # At least twice the kernel's height, or chunks would stage mostly each other's rows.
    reach = 2 * ceil_div(problem.rows.span, problem.rows.stride)
    least_rows = min(height, max(min(8, pixels // lanes), reach))
    columns = evenly(width, max(pixels // least_rows, lanes), lanes)
    rows = evenly(height, max(pixels // columns, least_rows))
    chunk = Extent(1, evenly(images, pixels // (rows * columns)), 1, rows, columns)
    chunks = Grid(Extent(1, images, 1, height, width), chunk)

    least_pixels = 1024 if tiling in ("outputs", "inputs") else 8192  # of a split
    fitting = _SPLIT_BYTES // (math.prod(shape) * size)
    most = min(most_splits, count_of(chunks), images * height * width // least_pixels, fitting)
    return Order(tiling, chunks, splits=1 << max(most, 1).bit_length() - 1)


def _lowest_score(problem: Problem, inputs: int, outputs: int, lanes: int) -> str:
    """A score is a tile's work for one pixel, plus that of transposing each factor for it."""

    def across(channels: int) -> float:
        """For one broadcast value. A narrow tile waits for its loads."""
        vectors = tile_vectors(channels, lanes)
        return round_up(ceil_div(channels, lanes), vectors) / 2 * {1: 1.5, 2: 1.05}.get(vectors, 1)

    spread = math.prod(problem.options.stride)
    x_turn, grad_turn = (4 * n / lanes for n in (inputs * spread, outputs))
    x_last, grad_last = problem.x.is_interleaved, problem.out.is_interleaved
    scores: dict[str, float] = {}
    if outputs > 1:
        sweeps = problem.area * inputs * across(outputs) + 2
        scores["outputs"] = sweeps + grad_turn * (not grad_last)
    if 2 * outputs <= lanes or outputs == 1:
        staging_x = x_turn * x_last
        if problem.columns.stride > 1:  # its phases are picked apart, again for each block
            is_scalar = x_last or problem.columns.stride > 4
            staging_x = (1.5 * inputs * spread if is_scalar else x_turn) * ceil_div(outputs, 2)
        dots = 0.9 * problem.area * inputs * outputs / lanes
        scores["pixels"] = dots + staging_x + grad_turn * grad_last
    if 2 * inputs > lanes and inputs > 1 and spread <= 9:
        sweeps = 1.15 * problem.area * max(outputs, 3) * across(inputs)
        scores["inputs"] = sweeps + x_turn * (not x_last)
    return min(scores, key=scores.__getitem__)


class _TileSide(NamedTuple):
    cells: int
    outputs: int  # in a chunk
    blocks: int


def _tile_sides(slide: Slide, unit: int) -> list[_TileSide]:
    """The tile sides worth trying: the shortest for each number of chunks."""
    sides: dict[int, _TileSide] = {}
    for cells in (size for size in _TILE_SIDES if size % unit == 0 and size >= slide.taps):
        blocks = ceil_div(slide.outputs, cells - slide.taps + 1)
        sides.setdefault(blocks, _TileSide(cells, ceil_div(slide.outputs, blocks), blocks))
    return [side for side in sides.values() if side.cells <= max(8 * slide.taps, 256)]


def _spectral_order(problem: Problem) -> Order | None:
    """The tiles of the FFT that is tried first, for a large float32 kernel on enough pixels."""
    rows, columns, lanes = problem.rows, problem.columns, target.lanes(FLOAT64.itemsize)
    is_large = problem.types.precision == FLOAT32 and summation.is_broad(rows.taps, columns.taps)
    is_plain = problem.options.stride == problem.options.dilation == (1, 1)
    if not (is_large and is_plain) or problem.types.is_complex:
        return None
    pixels = Extent(1, problem.x.shape.images, 1, rows.outputs, columns.outputs)

    def score(sides: Any) -> float:
        """In the units of `_lowest_score`. It grows where four spectra outgrow the cache."""
        cells, chunks = sides[0].cells * sides[1].cells, sides[0].blocks * sides[1].blocks
        spill = math.log(max(1, 4 * cells * FLOAT64.itemsize / _CHUNK_BYTES), 8)
        return cells * (pixels.images * chunks + 1) * 8 * (1 + spill / 2)

    tiles = itertools.product(_tile_sides(rows, 2 * lanes), _tile_sides(columns, lanes))
    best = min(tiles, key=score, default=None)
    if best is None or score(best) > math.prod(pixels) * problem.area / (4 * lanes):
        return None
    chunks = Grid(pixels, Extent(1, 1, 1, best[0].outputs, best[1].outputs))
    count = count_of(chunks)
    most_splits = min(count, 16, max(2, count // 8))  # each takes an inverse transform
    return Order("spectra", chunks, most_splits, (best[0].cells, best[1].cells))
