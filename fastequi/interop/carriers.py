"""Take the labels, unit and mask off an array before a call, and give them to its result.

    carrier = Carrier("x", x)
    wrap = carrier.wrapper()  # refuses what cannot be kept, before anything is written
    y = wrap(function(carrier.unmasked(), carrier.in_unit("fill", fill)))

Wrappers nest, as a masked `Quantity` in a `DataArray` does. What this module does not take off
is refused by `problem/meaning.py`. Classes are known by name, so that no library is imported before
its arrays turn up.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..problem import dtypes
from ..problem.dtypes import DType
from ..problem.meaning import is_chunked, masked_error, refuse_meaning
from . import astropy, xarray
from .regridding import SAME_CELLS, Regridding

Wrap = Callable[[Any], Any]

# The first that a class derives from counts: a masked `Quantity` loses its mask first.
_WRAPPERS = (
    "xarray.DataArray",
    "astropy.NDData",
    "astropy.Masked",
    "numpy.MaskedArray",
    "astropy.Quantity",
    "dask.Array",  # whose chunks may be masked
)
_SCALE_FREE = None, "relu", "leaky_relu"


@functools.cache
def _wrapper_name(kind: Any) -> str | None:
    bases = {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    return next((name for name in _WRAPPERS if name in bases), None)


def is_carrier(value: Any) -> bool:
    """If not, `Carrier` would change nothing, and a caller in a hurry can go without it."""
    return _wrapper_name(type(value)) is not None  # type: ignore[arg-type]


def _is_quantity(value: Any) -> bool:
    return _wrapper_name(type(value)) == "astropy.Quantity"  # type: ignore[arg-type]


class Carrier:
    """Any array, taken apart. `values` still hold the cells that its masks hide."""

    def __init__(self, name: str, array: Any) -> None:
        self.name, self.unit = name, None
        self._masks: list[Any] = []
        self._wrappers: list[Callable[[Regridding], Wrap]] = []  # the outermost first
        while (inner := self._take_off(array)) is not array:
            array = inner
        refuse_meaning(name, array, but_masks=True)
        self.values = array

    def _take_off(self, array: Any) -> Any:
        """What the outermost wrapper holds."""
        match _wrapper_name(type(array)):  # type: ignore[arg-type]
            case "xarray.DataArray":
                self._wrappers.append(functools.partial(xarray.wrapper, self.name, array))
                return array.data
            case "astropy.NDData":
                self._wrappers.append(functools.partial(astropy.nddata_wrapper, self.name, array))
                self._masks += [] if array.mask is None else [array.mask]
                self.unit = array.unit
                return array.data
            case "astropy.Masked":
                self._masks.append(array.mask)
                return array.unmasked
            case "numpy.MaskedArray":
                refuse_meaning(self.name, array, but_masks=True)  # a subclass may carry more
                self._masks.append(np.ma.getmask(array))
                return np.ma.getdata(array)
            case "astropy.Quantity":
                self._wrappers.append(lambda _: functools.partial(astropy.quantity, array.unit))
                self.unit = array.unit
                return array.view(np.ndarray)
        return array

    def unmasked(self) -> Any:
        """The values, for a call that cannot leave cells out."""
        if self._masks:
            raise masked_error(self.name)
        return self.values

    def with_nans(self, precision: DType) -> Any:
        """The values, with NaN in each masked cell. Integers become `precision` to hold it."""
        values = self.values
        if not self._masks and not is_chunked(values):
            return values
        is_floating = dtypes.kind(dtypes.check(self.name, values.dtype)) in "fc"
        dtype = values.dtype if is_floating else precision
        if is_chunked(values):  # always, since Dask need not know that its chunks are masked
            fill = functools.partial(_chunk_with_nans, self.name, dtype)
            meta = Carrier(self.name, values._meta).values.astype(dtype)
            values = values.map_blocks(fill, meta=meta)
        for mask in filter(np.any, self._masks):
            values = np.where(mask, dtype.type(np.nan), values.astype(dtype, copy=False))
        return values

    def in_unit(self, name: str, value: Any) -> Any:
        """A bias or a fill, with each `Quantity` in it as a number of the array's unit."""
        if self.unit is None:
            return value
        if type(value) in (tuple, list):
            items = [self.in_unit(name, item) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else type(value)(items)
        if not _is_quantity(value):
            return value
        if not value.unit.is_equivalent(self.unit):
            raise TypeError(
                f"{name} has the unit '{value.unit}', which does not convert to {self.name}'s, "
                f"'{self.unit}'; convert it first, or pass plain numbers in {self.name}'s unit"
            )
        return value.to_value(self.unit)

    def check_activation(self, activation: str | None) -> None:
        if activation not in _SCALE_FREE and self.unit is not None and self.unit != "":
            raise TypeError(
                f"{self.name} has the unit '{self.unit}', but activation={activation!r} takes "
                f"pure numbers; divide {self.name} by a scale in that unit"
            )

    def plain_out(self, out: Any) -> Any:
        """The memory of an `out` that has the array's unit. Any other wrapper is refused."""
        if _is_quantity(out) and self.unit is not None and out.unit == self.unit:
            return out.view(np.ndarray)
        refuse_meaning("out", out)
        if self._wrappers and is_carrier(out):
            raise TypeError(
                f"out must be a plain array, or a Quantity in {self.name}'s unit, got "
                f"{type(out).__name__}; pass its .data, which the result will share"
            )
        return out

    def wrapper(self, regridding: Regridding = SAME_CELLS) -> Wrap:
        """A function that gives a result all that the array carried, but for its masks."""
        wraps = [wrapper(regridding) for wrapper in reversed(self._wrappers)]
        return lambda result: functools.reduce(lambda inner, wrap: wrap(inner), wraps, result)


def _chunk_with_nans(name: str, dtype: DType, chunk: Any) -> Any:
    refuse_meaning(name, chunk, but_masks=True)
    return Carrier(name, chunk).with_nans(dtype).astype(dtype, copy=False)
