"""Give a result the unit of a `Quantity`, or the unit, header and WCS of a `CCDData`."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .regridding import SAME_CELLS, Regridding

_NOT_PROPAGATED = {"uncertainty": "an uncertainty", "flags": "flags", "psf": "a PSF"}
_DISTORTION_TABLES = "cpdis1", "cpdis2", "det2im1", "det2im2"


def quantity(unit: Any, values: Any) -> Any:
    units = importlib.import_module("astropy.units")
    values = np.asarray(values)
    return units.Quantity(values, unit, values.dtype, copy=False, subok=True)


def nddata_wrapper(name: str, x: Any, regridding: Regridding) -> Callable[[Any], Any]:
    for attribute, what in _NOT_PROPAGATED.items():
        if getattr(x, attribute, None) is not None:
            raise TypeError(
                f"{name} has {what}, which the result cannot keep; set .{attribute} to None on "
                "a copy, or pass its .data"
            )
    wcs = copy.deepcopy(x.wcs) if regridding == SAME_CELLS else _moved_wcs(name, x, regridding)
    return lambda values: type(x)(values, unit=x.unit, meta=copy.deepcopy(x.meta), wcs=wcs)


def _moved_wcs(name: str, x: Any, regridding: Regridding) -> Any:
    if x.wcs is None:
        if "CRPIX1" in x.meta:
            raise ValueError(
                f"{name}'s header holds a WCS, which would be wrong for the result's pixels; set "
                f"{name}.wcs = WCS({name}.meta), or use padding='same' with an odd kernel"
            )
        return None
    is_fits = hasattr(x.wcs, "sip")
    if not is_fits or any(getattr(x.wcs, table) is not None for table in _DISTORTION_TABLES):
        reason = "only a FITS WCS with no distortion tables can be moved"
    elif regridding._replace(moved={}) != SAME_CELLS:
        reason = "they do not lie along the same axes"
    else:
        return _resampled(x.wcs, x.data.shape, regridding)
    raise ValueError(
        f"{name}'s WCS cannot follow the result's pixels, since {reason}; pass a "
        f"{type(x).__name__} with no wcs, or its .data"
    )


def _resampled(wcs: Any, shape: tuple[int, ...], regridding: Regridding) -> Any:
    """`WCS.slice` would not do: it starts at a whole pixel, and never outside the image."""
    first, step, sizes = np.zeros(wcs.naxis), np.ones(wcs.naxis), [*shape[::-1], *[1] * wcs.naxis]
    for axis, positions in regridding.moved.items():
        if (fits_axis := len(shape) - 1 - axis) < wcs.naxis:
            first[fits_axis], step[fits_axis], sizes[fits_axis] = positions

    new = wcs.deepcopy()
    linear = new.wcs
    linear.crpix = (linear.crpix - 1 - first) / step + 1  # FITS counts from 1
    if linear.has_pc() or not linear.has_cd():
        linear.pc = linear.get_pc() * step
    if linear.has_cd():
        linear.cd = linear.cd * step
    linear.set()
    if wcs.sip is not None:
        new.sip = _resampled_sip(wcs.sip, first[:2], step[:2])
    if wcs.pixel_shape is not None:
        new.pixel_shape = sizes[: wcs.naxis]
    if wcs.pixel_bounds is not None:
        new.pixel_bounds = [
            bounds and tuple((np.array(bounds) - first[axis]) / step[axis])
            for axis, bounds in enumerate(wcs.pixel_bounds)
        ]
    return new


def _resampled_sip(sip: Any, first: Any, step: Any) -> Any:
    """Coefficient [p, q] multiplies u**p * v**q, and gives a distance in pixels along one axis."""

    def scaled(coefficients: Any, axis: int) -> Any:
        if coefficients is None:
            return None
        p, q = np.indices(coefficients.shape)
        return coefficients * step[0] ** p * step[1] ** q / step[axis]

    polynomials = map(scaled, (sip.a, sip.b, sip.ap, sip.bp), (0, 1, 0, 1))
    return type(sip)(*polynomials, (sip.crpix - 1 - first) / step + 1)
