"""Refuse what an array carries beside its numbers, since a result would silently lose it.

`interop/carriers.py` first takes off x whatever a call can honour; this is for all that is left.
Libraries are known only by the attributes that they give such things, so none is imported.
"""

import functools
from collections import UserList, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_SEQUENCES = list, tuple, deque, UserList
_PLAIN = frozenset({np.ndarray, np.memmap, float, int, bool, complex, *np.sctypeDict.values()})
_CONTENTS = "data", "magnitude"  # where a wrapper keeps its array


class _Meaning(NamedTuple):
    attributes: tuple[str, ...]
    matters: Callable[[Any, Any], bool]  # of an attribute's value, and of the array
    refusal: str


_MASKED = (
    "{name} is a masked array, whose mask would be ignored. With nan_policy='omit', a convolution "
    "or a layer leaves out the masked cells of x, if that is one array of numpy.ma or astropy. "
    "Anywhere else pass plain values, as from .filled(value)"
)
_MEANINGS = (
    # pandas' `mask` is a method, and netCDF4's is a switch.
    _Meaning(("mask",), lambda mask, _: mask is not False and not callable(mask), _MASKED),
    _Meaning(("get_mask",), lambda *_: True, _MASKED),
    _Meaning(
        ("uncertainty",),
        lambda *_: True,
        "{name} has an uncertainty, which would be dropped; pass its .data",
    ),
    _Meaning(
        ("unit", "units"),
        lambda unit, _: str(unit) not in ("", "dimensionless"),
        "{name} has the unit '{found}', which would be dropped. Pass plain numbers "
        "(.to_value(unit), .m_as(unit), or a CCDData's .data), with a bias and a fill in x's unit; "
        "the result is in x's unit times the weight's",
    ),
    _Meaning(
        ("mode",),
        lambda mode, image: hasattr(image, "getpalette") and mode in ("P", "PA"),
        "{name} is an image with a palette, so its values are indices and not colours; "
        "use .convert('RGB'), 'RGBA' or 'L' first",
    ),
)
_ATTRIBUTES = frozenset({*_CONTENTS, *(name for each in _MEANINGS for name in each.attributes)})


@functools.cache
def libraries(kind: type) -> frozenset[str]:
    """Known by name, so that no library is imported before its arrays turn up."""
    return frozenset(str(base.__module__).partition(".")[0] for base in kind.__mro__)


def is_chunked(value: Any) -> bool:
    return "dask" in libraries(type(value))  # type: ignore[arg-type]


@functools.cache
def _declared(kind: type) -> frozenset[str]:
    return _ATTRIBUTES.intersection(dir(kind))


def _attributes(value: Any) -> frozenset[str]:
    """Not by `hasattr`: xarray and pandas show a user's own labels as attributes."""
    declared = _declared(type(value))  # type: ignore[arg-type]
    return declared | _ATTRIBUTES.intersection(getattr(value, "__dict__", ()))


@functools.cache
def may_carry(kind: type) -> bool:
    """Whether a library's own kind of array has been extended, as by PyTorch's `MaskedTensor`."""
    return bool(_declared(kind) - {"data", "mode"})


def _layers(value: Any) -> Iterator[Any]:
    """A wrapper, the array in it, and so on. A Dask array holds an example of its chunks."""
    seen = {np.ndarray, memoryview, type(None)}
    while type(value) not in seen:
        seen.add(type(value))
        yield value
        if is_chunked(value):
            value = getattr(value, "_meta", None)
        elif not isinstance(value, np.ndarray):
            names = _attributes(value)
            value = next((getattr(value, name) for name in _CONTENTS if name in names), None)


def masked_error(name: str) -> TypeError:
    return TypeError(_MASKED.format(name=name))


def refuse_meaning(name: str, value: Any, but_masks: bool = False) -> None:
    if type(value) in _PLAIN:
        return
    for layer in _layers(value):
        names = _attributes(layer)
        for attributes, matters, refusal in _MEANINGS:
            if but_masks and refusal is _MASKED:
                continue
            for attribute in attributes:
                found = getattr(layer, attribute, None) if attribute in names else None
                if found is not None and matters(found, layer):
                    raise TypeError(refusal.format(name=name, found=found))


def refuse_loading(name: str, value: Any) -> None:
    """For an image, which may be larger than memory. Weights are simply computed."""
    if not isinstance(value, np.ndarray) and any(map(is_chunked, list(_layers(value))[1:])):
        refuse_meaning(name, value)
        raise TypeError(
            f"{name} is a lazy {type(value).__name__}, all of which would be loaded; pass "
            f"{name}.data, its Dask array, to stay lazy, or call .compute() first"
        )


def _are_floats(items: Any) -> bool:
    """Adding them is five times quicker than looking at each. A mask or a unit shows in the sum."""
    try:
        return type(items[0]) is float and type(sum(items)) is float
    except Exception:  # of any library, about items that cannot be added
        return False


def bare(name: str, value: Any) -> Any:
    """`value` as a NumPy array, which must then hold all that it meant."""
    if type(value) in _PLAIN:
        return np.asarray(value)
    if isinstance(value, _SEQUENCES):
        if _are_floats(value):
            return np.fromiter(value, float, len(value))
        is_plain = _PLAIN.issuperset(map(type, value))
        return np.asarray(value if is_plain else [bare(name, item) for item in value])
    refuse_meaning(name, value)
    if is_chunked(value):
        return bare(name, value.compute())
    array = np.asanyarray(value)  # some show their mask only once they are read
    if array is not value:
        refuse_meaning(name, array)
    return np.asarray(array)
