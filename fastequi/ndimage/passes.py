"""Run a term's kernels on arrays of any rank and strides, as convolutions of views."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..api.calls import Operation
from ..api.convolution import CONVOLVING
from ..api.recall import CACHED_PLANS
from ..kernels.rules.structure import LEAST_AREA
from ..kernels.rules.summation import SMALL_AREA
from ..problem import dtypes
from ..problem.arrays import DeviceArray, Spec, spec
from ..problem.dtypes import DType
from ..problem.options import layouts
from .terms import Kernel, Term, Window

Pass = Callable[[Any, Any], Any]  # of x and out
_LEAST_COLUMNS = 16  # to fill a vector
_PAGE_BYTES = 4096


class Settings(NamedTuple):
    """How one call sums."""

    precision: DType
    exact: bool = True
    device: str | None = None
    omits: bool = False  # whether NaNs are missing values
    threads: int = 1


class _Axis(NamedTuple):
    """An axis of a view, which is made of any number of the array's own."""

    parts: tuple[int, ...] = ()

    def size(self, array: Spec) -> int:
        return math.prod(array.shape[part] for part in self.parts)


def _joined(axes: Sequence[int], x: Any, out: Any) -> list[_Axis]:
    """Axes in x's order of memory. Neighbours are joined where both arrays leave no gap."""
    joined: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: -abs(x.strides[axis])):
        if joined and all(
            each.strides[joined[-1].parts[-1]] == each.strides[axis] * each.shape[axis]
            for each in (x, out)
        ):
            joined[-1] = _Axis((*joined[-1].parts, axis))
        else:
            joined.append(_Axis((axis,)))
    return joined


def _is_one_chain(line: Any) -> bool:
    """Whether the engine sums these weights one by one, and so alike as a row or as a column."""
    is_box = len(line) >= LEAST_AREA and (line == line[0]).all()
    return len(line) <= SMALL_AREA and not is_box


def _arranged(kernel: Kernel, x: Any, out: Any) -> list[_Axis]:
    """The views' axes: any leading ones, the channels, and at least two of space."""
    others = [axis for axis, size in enumerate(x.shape) if size > 1 and axis not in kernel.axes]
    leading, space = _joined(others, x, out), [_Axis((axis,)) for axis in kernel.axes]
    if len(space) > 1:
        return leading + space
    if not leading:
        return [_Axis(), *space]
    *leading, closest = leading
    if abs(x.strides[closest.parts[-1]]) >= abs(x.strides[kernel.axes[0]]):
        # Rows that lie whole pages apart share their cache sets, so no tile should span several.
        is_paged = x.strides[closest.parts[-1]] % _PAGE_BYTES == 0
        if is_paged and not leading and _is_one_chain(kernel.weights):
            return [closest, _Axis(), _Axis(), *space]
        return [*leading, closest, *space]
    if closest.size(x) >= _LEAST_COLUMNS and _is_one_chain(kernel.weights):
        return [*leading, *space, closest]
    *leading, rows = leading or [_Axis()]
    return [*leading, closest, rows, *space]  # `closest` is a pixel's channels


class _DeviceView:
    """A GPU array's memory with other axes, as the engine takes it from any library."""

    def __init__(self, array: DeviceArray, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.owner, self.dtype = array.owner, array.dtype
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (array.address, False),
            "shape": shape,
            "strides": strides,
            "typestr": array.dtype.str,
            "stream": array.stream or None,
        }


def _view(axes: list[_Axis], array: Spec) -> tuple[Spec, Callable[[Any], Any]]:
    """The view of an array like this, and the function that takes it."""
    steps: Any = array.strides
    shape = tuple(axis.size(array) for axis in axes)
    strides = tuple(steps[axis.parts[-1]] if axis.parts else 0 for axis in axes)
    view = array._replace(shape=shape, strides=strides)
    if array.is_on_gpu:
        return view, lambda array: _DeviceView(array, shape, strides)
    order = [part for axis in axes for part in axis.parts]
    if order == sorted(order):
        return view, operator.methodcaller("reshape", shape)
    order += [axis for axis in range(len(array.shape)) if axis not in order]
    return view, lambda array: array.transpose(order).reshape(shape)


@functools.lru_cache(CACHED_PLANS)
def one_pass(
    kernel: Kernel,
    windows: tuple[Window, ...],
    fill: complex,
    settings: Settings,
    x: Spec,
    out: Spec,
) -> Pass:
    """The function that applies `kernel` to arrays like these."""
    axes = _arranged(kernel, x, out)
    space = [
        windows[axis.parts[0]] if axis.parts[:1] and axis.parts[0] in kernel.axes else Window()
        for axis in axes[-max(len(kernel.axes), 2) :]
    ]
    is_complex = kernel.weights.dtype.kind == "c"
    weights = kernel.weights.reshape([window.taps for window in space])
    weights = weights.astype(working_type(settings.precision, is_complex))
    modes = tuple(window.mode if window.taps > 1 else "replicate" for window in space)
    padding = tuple((window.before, window.after) for window in space)
    fill = fill if "constant" in modes else 0.0
    operation = CONVOLVING[len(space)](
        1, padding, 1, 1, modes, fill, None, layouts(len(space))[0], False,
        dtypes.native(out.dtype), settings.exact, settings.device,
        "omit" if settings.omits else "propagate",
    )  # fmt: skip
    (x_view, view_x), (out_view, view_out) = _view(axes, x), _view(axes, out)
    if x.is_on_gpu or settings.device not in (None, "cpu"):
        return lambda x, out: operation.call((view_x(x), weights), view_out(out))
    # Everything is checked, so a small call saves a quarter by going straight to the executable.
    run = _executable(operation, x_view, spec(weights), out_view, settings.threads).run
    if (x_view, out_view) == (x, out):
        return lambda x, out: run((out, x, weights))
    return lambda x, out: run((view_out(out), view_x(x), weights))


@functools.lru_cache(CACHED_PLANS)
def _executable(operation: Operation, x: Spec, weights: Spec, out: Spec, threads: int) -> Any:
    """Kernels of one shape share it, so a new sigma or new weights need no new plan."""
    return operation.plan((x, weights), out)


def working_type(precision: DType, is_complex: bool) -> DType:
    return np.promote_types(precision, np.complex64) if is_complex else precision


def writes_directly(x: DType, out: DType, precision: DType) -> bool:
    """Whether a convolution from `x` to `out`, under real weights, sums in `precision`."""
    if out.kind in "bc":
        return False
    return dtypes.resolve(x, precision, None, 0.0, dtypes.native(out)).precision == precision


def in_turn(
    term: Term, settings: Settings, x: Any, out: Any, empty: Callable[[tuple[int, ...]], Any]
) -> None:
    """Apply each kernel to the last one's result. `empty` gives room for those in between."""
    for kernel, fill in zip(term.kernels, term.fills, strict=True):
        shape = tuple(
            [out.shape[axis] if axis in kernel.axes else size for axis, size in enumerate(x.shape)]
        )
        y = out if kernel is term.kernels[-1] else empty(shape)
        one_pass(kernel, term.windows, fill, settings, spec(x), spec(y))(x, y)
        x = y
