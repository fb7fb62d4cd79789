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
ModeLike: TypeAlias = str | Sequence[str | Sequence[str]]
FillLike: TypeAlias = complex | Sequence[complex | Sequence[complex]]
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
_SIDED = "padding", "fill"
_INT = {int}
_LARGEST = 2**40  # keeps every index well inside 64 bits


class Border(NamedTuple):
    mode: str
    fill: complex


class Options(NamedTuple):
    stride: Sizes
    padding: str | tuple[Pair, ...]
    dilation: Sizes
    groups: int
    modes: tuple[Any, ...]  # for each axis a name, or a pair if its sides differ
    fill: Any  # a number, or a pair for each axis
    activation: str | None
    slope: float
    layout: Layout | None
    flip: bool
    dtype: np.dtype[Any] | None
    exact: bool
    device: str | None
    nan_policy: str = "propagate"

    def borders(self, axis: int) -> tuple[Border, Border]:
        """Before and after. "zeros" is "constant" with a fill of 0."""
        fills = self.fill[axis] if isinstance(self.fill, tuple) else self.fill
        before, after = (
            Border("constant" if mode == "zeros" else mode, fill if mode == "constant" else 0.0)
            for mode, fill in zip(_sides(self.modes[axis]), _sides(fills), strict=True)
        )
        return before, after

    @property
    def any_fill(self) -> complex:
        """One of the fills, which all have one type."""
        return self.fill[0][0] if isinstance(self.fill, tuple) else self.fill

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
        return tuple.__eq__(self, other) is True and type(self.any_fill) is type(other.any_fill)


def parse_options(
    stride: PairLike = 1,
    padding: PaddingLike = None,
    dilation: PairLike = 1,
    groups: int = 1,
    padding_mode: ModeLike = "zeros",
    fill: FillLike = 0,
    activation: ActivationLike = None,
    layout: str | None = None,
    flip: bool = False,
    dtype: DTypeLike | None = None,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
    rank: int = 2,
    takes_sides: bool = False,
) -> Options:
    modes = _modes(padding_mode, rank)
    fills = _fill(fill, modes)
    if not takes_sides and any(isinstance(each, tuple) for each in (fills, *modes)):
        raise ValueError(
            "this call takes one padding_mode for each axis, and one fill; "
            "only convolutions of arrays take one for each side"
        )
    return Options(
        sizes("stride", stride, rank),
        _padding(padding, modes),
        sizes("dilation", dilation, rank),
        integer("groups", groups, 1),
        modes,
        fills,
        *_activation(activation),
        None if layout is None else one_of("layout", layout, layouts(rank)),
        _flag("flip", flip),
        None if dtype is None else dtypes.requested(dtype),
        _flag("exact", exact),
        _device(device),
        one_of("nan_policy", nan_policy, ("propagate", "omit")),
    )


def convolution_options(rank: int, *arguments: Any, **keywords: Any) -> Options:
    return parse_options(*arguments, **keywords, rank=rank, takes_sides=True)  # type: ignore[misc]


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
        hint = f"; for the two sides of the one axis write ({value!r},)" * (
            count == 1 == len(value) - 1
        )
        raise ValueError(
            f"{name} must be one value or {several}, got {value!r}{hint * name.startswith(_SIDED)}"
        )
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


def _sides(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value, value)


def _modes(value: Any, rank: int) -> tuple[Any, ...]:
    def axis(entry: Any) -> Any:
        names = (
            one_of("padding_mode", n, (*MODES, *_MODE_ALIASES))
            for n in _each("padding_mode", entry, 2)
        )
        before, after = (_MODE_ALIASES.get(name, name) for name in names)
        if before != after and "circular" in (before, after):
            raise ValueError(
                f"padding_mode={entry!r} is circular on one side of an axis, but a ring has no "
                "sides; pass 'circular' for that whole axis"
            )
        return before if before == after else (before, after)

    return tuple(map(axis, _each("padding_mode", value, rank)))


def _padding(value: Any, modes: tuple[Any, ...]) -> str | tuple[Pair, ...]:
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


def _fill(value: Any, modes: tuple[Any, ...]) -> Any:
    if type(value) is int and value == 0:
        return 0.0
    if not isinstance(value, tuple | list) and not (type(value) is np.ndarray and value.ndim):
        fill = _number("fill", value, "biufc")
        if not any("constant" in _sides(mode) for mode in modes):
            if fill != 0:
                raise ValueError(
                    f"fill={value!r} would be unused: it needs padding_mode='constant'"
                )
            return 0.0
        return fill

    def sides(entry: Any, mode: Any) -> list[complex]:
        if isinstance(entry, tuple | list) or (type(entry) is np.ndarray and entry.ndim):
            given = (_number("fill", side, "biufc") for side in _each("fill", entry, 2))
            return [_fill(side, (name,)) for side, name in zip(given, _sides(mode), strict=True)]
        fill = _fill(entry, (mode,))  # which serves whichever side is constant
        return [fill if name == "constant" else 0.0 for name in _sides(mode)]

    fills = list(map(sides, _each("fill", value, len(modes)), modes))
    kind: Any = complex if any(type(fill) is complex for pair in fills for fill in pair) else float
    return tuple((kind(before), kind(after)) for before, after in fills)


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
