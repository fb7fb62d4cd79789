"""The gradient of one large kernel, through spectra in float64.

It is the correlation of the input with the output's gradient, so the chunks' products are added as
spectra, and one inverse transform serves them all.
"""

import math
from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import F32, F64, Cell, Value, constant, fma, llvm, loop, minimum, select, when
from ...rules.summation import HUGE
from ..engine import target
from ..engine.compiler import traced_routine
from ..engine.interrupts import checkpoint
from ..engine.memory import load, store
from ..engine.records import load_record
from ..fft import fourier
from ..fft.fourier import POINT_BYTES, Complex, Tile, load_point, store_point
from ..fft.survey import sum_of_lanes
from .splits import Products

_SIZE = 8
_MARGIN = 2.0**12  # a sum is kept if it is this many times the bound on its error


class SpectralTiling(NamedTuple):
    """Its scratch has the spectra of x, of the gradient and of the sums, a strip, and a line."""

    tile: Address
    factors: Address  # of the inverse's scale and of the bound's factor


def _transform_columns(tile: Any, plane: Any, extent: Any, strip: Value, spectrum: Value) -> Value:
    """Start on a plane's spectrum. Returns its sum of squares, or NaN if a value is huge."""
    (rows, columns), lanes = extent, target.lanes(_SIZE)
    squares = [Cell(constant(0, F64, lanes)) for _ in range(2)]
    for column in loop(0, tile.across.points, lanes):
        for first in loop(0, tile.down.points):
            for part, own in enumerate(squares):
                row = first + part * tile.down.points
                source = plane.address + minimum(row, rows - 1) * plane.strides.rows
                values = load(
                    source + column * _SIZE, F64, lanes, select(row < rows, columns - column, 0)
                )
                own.value = fma(select(abs(values) < HUGE, values, math.nan), values, own.value)
                store(strip + first * POINT_BYTES + part * target.VECTOR_BYTES, values)
        fourier.transform_columns(tile, strip, spectrum, column, _SIZE)
    return sum_of_lanes(squares[0].value + squares[1].value)


@traced_routine(Products)
def add_spectra(job: Any) -> None:
    """A sum that rounding may have spoilt, or that met a NaN or a huge value, comes out as NaN."""
    tiling, kernel = load_record(job.tiling, SpectralTiling), job.kernel
    tile, is_first, lanes = load_record(tiling.tile, Tile), job.is_first > 0, target.lanes(_SIZE)
    *spectra, product, strip = (job.scratch + i * tile.spectrum_bytes for i in range(4))
    bound = (
        strip + tile.down.points * POINT_BYTES
    )  # the sum, over the chunks, of the norms' product

    squares, chunk = constant(1, F64), job.chunk[3:]
    reach = [cells + taps - 1 for cells, taps in zip(chunk, kernel, strict=True)]
    for factor, extent, spectrum in zip((job.x, job.grad), (reach, chunk), spectra, strict=True):
        checkpoint(job.watch, is_rare=True)
        squares *= _transform_columns(tile, factor, extent, strip, spectrum)
    store(bound, select(is_first, 0, load(bound, F64)) + llvm("sqrt", squares))

    for rows in loop(0, tile.spectrum_bytes, tile.strip_bytes):
        for spectrum in spectra:
            fourier.transform_rows(tile, spectrum, rows)
        for point in loop(rows, rows + tile.across.points * POINT_BYTES, POINT_BYTES):
            x, grad = (load_point(spectrum + point, _SIZE) for spectrum in spectra)
            so_far = Complex(*(select(is_first, 0, p) for p in load_point(product + point, _SIZE)))
            store_point(product + point, x.times(grad.conjugate()).plus(so_far))

    with when(job.is_last > 0):
        for rows in loop(0, tile.spectrum_bytes, tile.strip_bytes):
            fourier.transform_rows(tile, product, rows, inverse=True)
        least = load(bound, F64) * load(tiling.factors + _SIZE, F64) * _MARGIN
        for column in loop(0, kernel[1], lanes):
            fourier.invert_columns(tile, strip, product, column, _SIZE)
            for row, offset in fourier.strip_rows(tile, kernel[0]):
                sums = load(strip + offset, F64, lanes) * load(tiling.factors, F64)
                kept = select(abs(sums) >= least, sums, math.nan).cast("fptrunc", F32)
                store(job.sums.address + row * job.sums.strides.rows + column * 4, kept)
