"""Check the options of a call, and put each in one form."""

import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..kernels.rules.activations import ACTIVATIONS
from . import dtypes
from .meaning import bare

Pair: TypeAlias = tuple[int, int]
PairLike: TypeAlias = int | np.integer[Any] | Sequence[int]
PaddingLike: TypeAlias = PairLike | Sequence[int | Sequence[int]] | str | None
ModeLike: TypeAlias = str | Sequence[str]
ActivationLike: TypeAlias = str | tuple[str, float] | None
Sizes: TypeAlias = tuple[int, ...]  # one for each spatial axis
Layout: TypeAlias = str

MODES = ("zeros", "constant", "circular", "reflect", "symmetric", "replicate")
_MODE_ALIASES = {
    "wrap": "circular",
    "edge": "replicate",
    "nearest": "replicate",
    "mirror": "reflect",
}
_NAMED_PADDINGS = ("valid", "same", "full")
_INT = {int}
_LARGEST = 2**40  # keeps every index well inside 64 bits


class Options(NamedTuple):
    stride: Sizes
    padding: str | tuple[Pair, ...]
    dilation: Sizes
    groups: int
    modes: tuple[str, ...]
    fill: complex
    activation: str | None
    slope: float
    layout: Layout | None
    flip: bool
    dtype: np.dtype[Any] | None
    exact: bool
    device: str | None

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.stride)

    @property
    def layout_name(self) -> Layout:
        return self.layout or layouts(self.rank)[0]

    def arguments(self) -> dict[str, Any]:
        """The arguments of `parse_options` that give these, in its order."""
        named = self._asdict()
        slope = named.pop("slope")
        if self.activation == "leaky_relu":
            named["activation"] = "leaky_relu", slope
        return {"padding_mode" if name == "modes" else name: named[name] for name in named}

    def __eq__(self, other: Any) -> bool:
        """These are cache keys: a fill of 1 + 0j makes the result complex where 1 does not."""
        return tuple.__eq__(self, other) is True and type(self.fill) is type(other.fill)


def parse_options(
    stride: PairLike = 1,
    padding: PaddingLike = None,
    dilation: PairLike = 1,
    groups: int = 1,
    padding_mode: ModeLike = "zeros",
    fill: complex = 0,
    activation: ActivationLike = None,
    layout: str | None = None,
    flip: bool = False,
    dtype: DTypeLike | None = None,
    exact: bool = True,
    device: str | None = None,
    rank: int = 2,
) -> Options:
    modes = _modes(padding_mode, rank)
    return Options(
        sizes("stride", stride, rank),
        _padding(padding, modes),
        sizes("dilation", dilation, rank),
        integer("groups", groups, 1),
        modes,
        _fill(fill, modes),
        *_activation(activation),
        None if layout is None else one_of("layout", layout, layouts(rank)),
        _flag("flip", flip),
        None if dtype is None else dtypes.requested(dtype),
        _flag("exact", exact),
        _device(device),
    )


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not least <= number <= _LARGEST:
        raise ValueError(f"{name} must be from {least} to 2**40, got {number}")
    return number


def integers(name: str, value: Any) -> Any:
    """None, an `int` or a tuple of them."""
    if value is None or type(value) is int:
        return value
    if type(value) is tuple and _INT.issuperset(map(type, value)):
        return value
    if isinstance(value, tuple | list) or np.ndim(value) == 1:
        return tuple([item if type(item) is int else integer(name, item, 0) for item in value])
    if np.ndim(value):
        raise TypeError(
            f"{name} must be a tuple of integers, got an array of shape {np.shape(value)}"
        )
    return integer(name, value, 0)


def spatial_letters(rank: int) -> str:
    return "L" if rank == 1 else "HW".rjust(rank, "D")


def layouts(rank: int) -> tuple[Layout, Layout]:
    """With the channels first, and last."""
    return f"NC{spatial_letters(rank)}", f"N{spatial_letters(rank)}C"


def _each(name: str, value: Any, count: int) -> tuple[Any, ...]:
    """One value for all axes, or one for each."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, tuple | list):
        return (value,) * count
    if len(value) != count:
        several = "a pair" if count == 2 else f"a tuple of {count}"
        raise ValueError(f"{name} must be one value or {several}, got {value!r}")
    return tuple(value)


def sizes(name: str, value: Any, rank: int, least: int = 1) -> Sizes:
    return tuple([integer(name, item, least) for item in _each(name, value, rank)])


def pair(name: str, value: Any, least: int = 1) -> Pair:
    first, second = sizes(name, value, 2, least)
    return first, second


def one_of(name: str, value: Any, choices: Sequence[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return str(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _modes(value: Any, rank: int) -> tuple[str, ...]:
    names = (*MODES, *_MODE_ALIASES)
    modes = (one_of("padding_mode", mode, names) for mode in _each("padding_mode", value, rank))
    return tuple(_MODE_ALIASES.get(mode, mode) for mode in modes)


def _padding(value: Any, modes: tuple[str, ...]) -> str | tuple[Pair, ...]:
    if value is None:
        return "valid" if set(modes) == {"zeros"} else "same"
    if isinstance(value, str):
        return str(one_of("padding", value, _NAMED_PADDINGS))
    return tuple(pair("padding", sides, 0) for sides in _each("padding", value, len(modes)))


def _number(name: str, value: Any, kinds: str) -> Any:
    try:
        array = bare(name, float(value) if type(value) is int else value)
    except OverflowError:
        raise ValueError(
            f"{name} must fit in a float64, got about 2**{value.bit_length()}"
        ) from None
    if array.ndim or dtypes.kind(array.dtype) not in kinds:
        what = "number" if "c" in kinds else "real number"
        raise TypeError(f"{name} must be one {what}, got {value!r}")
    return complex(array) if array.dtype.kind == "c" else float(array)


def _fill(value: Any, modes: tuple[str, ...]) -> complex:
    fill = _number("fill", value, "biufc")
    if "constant" in modes:
        return fill
    if fill != 0:
        raise ValueError(f"fill={value!r} would be unused: it needs padding_mode='constant'")
    return 0.0


def _activation(value: Any) -> tuple[str | None, float]:
    if value is None:
        return None, 0.0
    if not isinstance(value, tuple | list):
        name = one_of("activation", value, tuple(ACTIVATIONS))
        return name, 0.01 if name == "leaky_relu" else 0.0
    if len(value) != 2 or value[0] != "leaky_relu":
        raise ValueError(f"activation must be a name or ('leaky_relu', slope), got {value!r}")
    return "leaky_relu", _number("the slope of activation", value[1], "iuf")


def _device(value: Any) -> str | None:
    if value is not None and not re.fullmatch(r"cpu|auto|cuda(:\d+)?", str(value)):
        raise ValueError(f"device must be None, 'cpu', 'cuda', 'cuda:N' or 'auto', got {value!r}")
    return None if value is None else str(value)
