"""The one form in which the operators take their geometry."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...api.recall import remembered
from ...problem import geometry
from ...problem.options import parse_options
from ..internals import constant


class WindowParams(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # top, bottom, left, right
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    row_mode: str = "zeros"
    column_mode: str = "zeros"
    fill: complex = 0.0
    exact: bool = True

    def excess(self, kernel: Sequence[int], axis: int) -> int:
        """The kernel's span less the padding."""
        span = self.dilation[axis] * (kernel[axis] - 1) + 1
        return span - self.padding[2 * axis] - self.padding[2 * axis + 1]

    def outputs(self, size: Sequence[int], kernel: Sequence[int]) -> list[int]:
        return [(size[a] - self.excess(kernel, a)) // self.stride[a] + 1 for a in (0, 1)]

    @property
    def modes(self) -> tuple[str, str]:
        return self.row_mode, self.column_mode

    def with_modes(self, modes: Sequence[str]) -> "WindowParams":
        return self._replace(row_mode=modes[0], column_mode=modes[1])

    def linear(self) -> "WindowParams":
        return self._replace(fill=0.0) if self.fill else self

    def conjugate(self) -> "WindowParams":
        return self._replace(fill=self.fill.conjugate()) if isinstance(self.fill, complex) else self


@constant
@remembered
def parse(height: int, width: int, *options: Any) -> Any:
    """A window's fields, the activation and its slope, from a kernel's size and the options."""
    parsed = parse_options(*options)
    rows, columns = geometry.slide(0, height, parsed, 0), geometry.slide(0, width, parsed, 1)
    padding = rows.before, rows.after, columns.before, columns.after
    window = (
        parsed.stride,
        padding,
        parsed.dilation,
        parsed.groups,
        *parsed.modes,
        parsed.fill,
        parsed.exact,
    )
    return window, parsed.activation, parsed.slope


def window_of(
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    groups: int = 1,
    mode: Any = "zeros",
    fill: complex = 0,
    exact: bool = True,
) -> WindowParams:
    options = stride, padding, dilation, groups, mode, fill, None, None, False, None, exact
    return WindowParams(*parse(kernel[0], kernel[1], *options)[0])


def two(value: Any) -> tuple[Any, Any]:
    """PyTorch's pairs may also have a single item."""
    if type(value) is tuple and len(value) == 2:
        return value  # caches know the same object sooner than an equal one
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)
