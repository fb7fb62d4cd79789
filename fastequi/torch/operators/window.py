"""The one form in which the operators take their geometry."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...api.recall import remembered
from ...problem import geometry
from ...problem.options import Options, convolution_options
from ..internals import constant

RANKS = 1, 2, 3
Borders = tuple[tuple[str, complex], ...]  # a mode and a fill for each side of one axis


class WindowParams(NamedTuple):
    """`torch.jit.trace` records no list of strings or of complex numbers. So an axis with a border
    for each side has them in the text of its mode, as in "constant=1.0/reflect".
    """

    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before and after each axis in turn: top, bottom, left, right
    dilation: tuple[int, ...]
    groups: int
    modes: tuple[str, ...]
    fill: complex = 0.0  # of the axes whose mode is just "constant"; complex if any fill is
    exact: bool = True

    @property
    def rank(self) -> int:
        return len(self.stride)

    def arguments(self) -> tuple[Any, ...]:
        """As an operator takes them, with a string for each axis."""
        stride, padding, dilation, groups, modes, fill, exact = self
        return stride, padding, dilation, groups, *modes, fill, exact

    def widths(self, axis: int) -> tuple[int, ...]:
        return self.padding[2 * axis : 2 * axis + 2]

    def borders(self, axis: int) -> Borders:
        return _borders(self.modes[axis], self.fill)

    def excess(self, kernel: Sequence[int], axis: int) -> int:
        """The kernel's span less the padding."""
        span = self.dilation[axis] * (kernel[axis] - 1) + 1
        return span - self.padding[2 * axis] - self.padding[2 * axis + 1]

    def outputs(self, size: Sequence[int], kernel: Sequence[int]) -> list[int]:
        return [(size[a] - self.excess(kernel, a)) // self.stride[a] + 1 for a in range(self.rank)]

    def reaches(self, kernel: Sequence[int], axis: int) -> bool:
        """Whether it does more along this axis than take each cell by itself."""
        return kernel[axis] > 1 or self.stride[axis] > 1 or any(self.widths(axis))

    def with_modes(self, modes: Sequence[str]) -> "WindowParams":
        """And with no fill."""
        return WindowParams(*self[:4], tuple(modes), 0.0, self.exact)

    def unstrided(self) -> "WindowParams":
        return self._replace(stride=(1,) * self.rank)

    def linear(self) -> "WindowParams":
        has_fill = self.fill or "=" in "".join(self.modes)
        return self._with_fills(lambda _: 0.0) if has_fill else self

    def conjugate(self) -> "WindowParams":
        is_complex = isinstance(self.fill, complex)
        return self._with_fills(lambda fill: fill.conjugate()) if is_complex else self

    def _with_fills(self, change: Callable[[complex], complex]) -> "WindowParams":
        modes = [
            _text([(name, change(fill)) for name, fill in self.borders(axis)])
            if "=" in mode
            else mode
            for axis, mode in enumerate(self.modes)
        ]
        return self._replace(modes=tuple(modes), fill=change(self.fill))


def from_arguments(arguments: Sequence[Any]) -> WindowParams:
    stride, padding, dilation, groups, *modes, fill, exact = arguments
    return WindowParams(stride, padding, dilation, groups, tuple(modes), fill, exact)


def padding_only(widths: Sequence[int], modes: Sequence[str], fill: complex = 0.0) -> WindowParams:
    ones = (1,) * len(modes)
    return WindowParams(ones, tuple(widths), ones, 1, tuple(modes), fill)


def _text(borders: Sequence[tuple[str, complex]]) -> str:
    return "/".join([f"{mode}={fill!r}" if mode == "constant" else mode for mode, fill in borders])


@constant
def _borders(text: str, fill: complex) -> Borders:
    def border(side: str) -> tuple[str, complex]:
        mode, _, number = side.partition("=")
        if not number:
            return mode, fill if mode == "constant" else 0.0
        return mode, complex(number) if "j" in number else float(number)

    sides = text.split("/")
    return border(sides[0]), border(sides[-1])


def modes_and_fill(options: Options) -> tuple[tuple[str, ...], complex]:
    """The fields of a window."""
    has_fills = isinstance(options.fill, tuple)
    modes = tuple(
        _text(options.borders(axis))
        if isinstance(mode, tuple) or (has_fills and mode == "constant")
        else mode
        for axis, mode in enumerate(options.modes)
    )
    return modes, type(options.any_fill)(0) if has_fills else options.fill


@functools.partial(remembered, trusted=1)
def _parse(kernel: tuple[int, ...], *options: Any) -> tuple[WindowParams, str | None, float]:
    parsed = convolution_options(len(kernel), *options)
    slides = [geometry.slide(0, taps, parsed, axis) for axis, taps in enumerate(kernel)]
    padding = tuple(width for slide in slides for width in (slide.before, slide.after))
    window = parsed.stride, padding, parsed.dilation, parsed.groups, *modes_and_fill(parsed)
    return WindowParams(*window, parsed.exact), parsed.activation, parsed.slope


@constant
def _parse_to_plain_tuples(*arguments: Any) -> Any:
    window, *activation = _parse(*arguments)
    return tuple(window), *activation


def parse(kernel: Sequence[int], *options: Any) -> tuple[WindowParams, str | None, float]:
    """A window, the activation and its slope, from a kernel's size and the options."""
    if not torch.compiler.is_compiling():
        return _parse(kernel, *options)
    fields, activation, slope = _parse_to_plain_tuples(kernel, *options)
    return WindowParams(*fields), activation, slope


def window_of(
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    groups: int = 1,
    mode: Any = "zeros",
    fill: Any = 0,
    exact: bool = True,
) -> WindowParams:
    options = stride, padding, dilation, groups, mode, fill, None, None, False, None, exact
    return parse(kernel, *options)[0]


def each(value: Any, rank: int) -> tuple[Any, ...]:
    """One value for each axis. PyTorch's tuples may also have a single item."""
    if type(value) is tuple and len(value) == rank:
        return value  # caches know the same object sooner than an equal one
    if not isinstance(value, (tuple, list)):
        return (value,) * rank
    return tuple(value) * rank if len(value) == 1 else tuple(value)
