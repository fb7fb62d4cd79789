"""The gradient of one large kernel, through spectra in float64.

It is the correlation of the input with the output's gradient, so the chunks' products are added as
spectra, and one inverse transform serves them all.
"""

import math
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import F32, F64, Value, constant, llvm, loop, select, when
from ..conv import fourier
from ..conv.fourier import POINT_BYTES, Complex, Plane, Strip, Tile, load_point, store_point
from ..engine.compiler import traced_routine
from ..engine.interrupts import checkpoint
from ..engine.memory import load, store
from ..engine.records import call_routine, load_record
from .splits import Products

_SIZE = 8
_MARGIN = 2.0**12  # a sum is kept if it is this many times the bound on its error


class SpectralTiling(NamedTuple):
    """Its scratch has the spectra of x, of the gradient and of the sums, a strip, and a line."""

    tile: Address
    transform_columns: Routine
    spectrum_bytes: int
    factors: Address  # of the inverse's scale and of the bound's factor


@traced_routine(Products)
def add_spectra(job: Any) -> None:
    """A sum that rounding may have spoilt, or that met a NaN or a huge value, comes out as NaN."""
    tiling, kernel = load_record(job.tiling, SpectralTiling), job.kernel
    tile, is_first = load_record(tiling.tile, Tile), job.is_first > 0
    *spectra, product, strip = (job.scratch + i * tiling.spectrum_bytes for i in range(4))
    norm = strip + tile.down.points * POINT_BYTES  # a plane's sum of squares, then NaN or 0
    bound = norm + 2 * _SIZE  # the sum, over the chunks, of the product of both norms

    squares, chunk = constant(1, F64), job.chunk[3:]
    reach = [cells + taps - 1 for cells, taps in zip(chunk, kernel, strict=True)]
    for factor, extent, spectrum in zip((job.x, job.grad), (reach, chunk), spectra, strict=True):
        checkpoint(job.watch, is_rare=True)
        store(norm, constant(0, F64, 2))
        plane = Plane(
            tile=tiling.tile,
            source=factor.address,
            pitch=factor.strides.rows,
            rows=extent[0],
            columns=extent[1],
            spectrum=spectrum,
            strip=strip,
            sums=norm,
        )
        call_routine(tiling.transform_columns, plane)
        squares *= load(norm, F64) + load(norm + _SIZE, F64)
    store(bound, select(is_first, 0, load(bound, F64)) + llvm("sqrt", squares))

    for row in loop(0, tiling.spectrum_bytes, tile.strip_bytes):
        for spectrum in spectra:
            call_routine(tile.forward, Strip(spectrum + row, tile.across))
        for point in loop(row, row + tile.across.points * POINT_BYTES, POINT_BYTES):
            x, grad = (load_point(spectrum + point, _SIZE) for spectrum in spectra)
            so_far = Complex(*(select(is_first, 0, p) for p in load_point(product + point, _SIZE)))
            store_point(product + point, x.times(Complex(grad.real, -grad.imag)).plus(so_far))

    with when(job.is_last > 0):
        for row in loop(0, tiling.spectrum_bytes, tile.strip_bytes):
            call_routine(tile.inverse, Strip(product + row, tile.across))
        least = load(bound, F64) * load(tiling.factors + _SIZE, F64) * _MARGIN

        def keep(row: Value, column: Value, values: Value) -> None:
            sums = values * load(tiling.factors, F64)
            kept = select(abs(sums) >= least, sums, math.nan).cast("fptrunc", F32)
            store(job.sums.address + row * job.sums.strides.rows + column * 4, kept)

        fourier.invert_columns(tile, product, strip, kernel, _SIZE, keep)
