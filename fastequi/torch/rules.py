"""What a converted layer computes. The methods take the arguments of PyTorch's functions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..equivariance.pooling import binomial_kernel
from . import convolutions, grids, sampling
from .convolutions import Window
from .functional import promoted, spread, window_of
from .registry import constant, is_transformed

_INTERPOLATION_REACH = 2  # cells; bicubic's is the widest


def two(value: Any) -> tuple[Any, Any]:
    """PyTorch's pairs may also have a single item."""
    if type(value) is tuple and len(value) == 2:
        return value  # caches know the same object sooner than an equal one
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)


def _filter(x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """One kernel on every channel."""
    weight = kernel.expand(x.shape[1], 1, -1, -1)
    return convolutions.conv2d(x, weight, None, *window._replace(groups=int(x.shape[1])), None, 0.0)


def _constant(x: Tensor, values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)


@constant
def _binomial(height: int, width: int) -> Any:
    return tuple(map(tuple, binomial_kernel((height, width)).tolist()))


@dataclasses.dataclass(frozen=True)
class Rules:
    modes: tuple[str, str] | None = None  # None keeps each layer's own
    downsample: str | None = None
    name: str = ""  # of the layer, in its model

    @property
    def padding_mode(self) -> Any:
        """The modes as a user writes them."""
        return self.modes[0] if self.modes and self.modes[0] == self.modes[1] else self.modes

    def refusal(self, what: str) -> ValueError:
        asked = (
            f"downsample={self.downsample!r}"
            if self.downsample
            else f"padding_mode={self.padding_mode!r}"
        )
        return ValueError(f"layer {self.name!r} cannot take {asked}: {what}")

    def _strided(self, x: Tensor, kernel: Sequence[int], window: Window, run: Any) -> Tensor:
        """`run(x, window)`, with the stride done as `downsample` says."""
        stride, is_strided = window.stride, max(window.stride) > 1
        if self.downsample == "blur" and is_strided:
            return self._blur(run(x, window._replace(stride=(1, 1))), stride, stride)
        if self.downsample == "polyphase":
            state = grids.current()
            if state.padded is not None and state.padded[0] is x:
                top, bottom, left, right = widths = state.padded[1]
                x = x[..., top : x.shape[2] - bottom, left : x.shape[3] - right]
                window = window._replace(
                    padding=tuple(a + b for a, b in zip(widths, window.padding, strict=True))
                )
            self._check_periodic(x.shape[2:], window.outputs(x.shape[2:], kernel), stride)
            x = state.align(x, stride) if is_strided else x
        return run(x, window)

    def _blur(self, x: Tensor, against: Sequence[int], stride: Any) -> Tensor:
        kernel = 2 * against[0] - 1, 2 * against[1] - 1
        window = window_of(kernel, stride, "same", mode=self.modes or "reflect")
        return _filter(x, _constant(x, _binomial(*kernel)), window)

    def _check_periodic(
        self, fine: Sequence[int], coarse: Sequence[int], stride: Sequence[int]
    ) -> None:
        if coarse[0] * stride[0] != fine[0] or coarse[1] * stride[1] != fine[1]:
            raise self.refusal(
                f"with stride {tuple(stride)} it pairs {fine[0]}x{fine[1]} cells with "
                f"{coarse[0]}x{coarse[1]}, so the image does not wrap round. The stride must "
                "divide the size, and the padding must be 'same'"
            )

    def conv2d(
        self, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
        dilation: Any = 1, groups: int = 1, mode: Any = "zeros", fill: complex = 0,
        exact: bool = True,
    ) -> Tensor:  # fmt: skip
        if self.modes and self.modes != two(mode):
            mode, fill = self.modes, 0
        padding = padding if isinstance(padding, str) else two(padding)
        kernel = weight.shape[2:]
        window = window_of(kernel, two(stride), padding, two(dilation), groups, mode, fill, exact)
        input, weight, bias = promoted(input, weight, bias, window.fill)

        def run(x: Tensor, window: Window) -> Tensor:
            return convolutions.conv2d(x, weight, bias, *window, None, 0.0)

        return self._strided(input, kernel, window, run) if self.downsample else run(input, window)

    def conv_transpose2d(
        self, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
        output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
    ) -> Tensor:  # fmt: skip
        # The transpose of a mirror is no mirror, so only wrapping carries over.
        modes = self.modes and tuple(m if m == "circular" else "zeros" for m in self.modes)
        window = window_of(
            weight.shape[2:], two(stride), two(padding), two(dilation), groups, modes or "zeros"
        )
        result = spread(input, weight, bias, window, two(output_padding))
        if self.downsample != "polyphase":
            return result
        self._check_periodic(result.shape[2:], input.shape[2:], window.stride)
        return grids.current().restore(result, window.stride)

    def _pool_window(
        self, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> Window:
        window = window_of(
            kernel, two(stride or kernel), two(padding), two(dilation), mode=self.modes or "zeros"
        )
        widths = list(window.padding)
        for axis in (0, 1) if ceil_mode else ():
            size, step = x.shape[2 + axis], window.stride[axis]
            starts_inside = (
                window.outputs(x.shape[2:], kernel)[axis] * step < size + widths[2 * axis]
            )
            if starts_inside:
                widths[2 * axis + 1] += int(-(size - window.excess(kernel, axis)) % step)
        return window._replace(padding=tuple(widths))

    def max_pool2d(
        self, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
        dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
    ) -> Tensor:  # fmt: skip
        kernel = two(kernel_size)
        window = self._pool_window(input, kernel, stride, padding, dilation, ceil_mode)
        if _is_global(input, kernel, window):
            return self.adaptive_max_pool2d(input, 1)
        rows, columns = (
            "constant" if mode == "zeros" else mode
            for mode in (window.row_mode, window.column_mode)
        )
        fill = -math.inf if "constant" in (rows, columns) else 0.0

        def run(x: Tensor, window: Window) -> Tensor:
            if not (x.requires_grad or is_transformed() or max(window.dilation) > 1):
                return sampling.max_pool2d(x, kernel, window.stride, window.padding, rows, columns)
            top, bottom, left, right = window.padding
            if rows != "constant" or columns != "constant" or (top, left) != (bottom, right):
                x = _filter(
                    x,
                    _constant(x, [[1]]),
                    Window((1, 1), window.padding, (1, 1), 1, rows, columns, fill),
                )
                top = left = 0
            return torch.ops.aten.max_pool2d.default(
                x, kernel, window.stride, (top, left), window.dilation
            )

        return self._strided(input, kernel, window, run)

    def avg_pool2d(
        self, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
        ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
    ) -> Tensor:  # fmt: skip
        kernel, given = two(kernel_size), two(padding)
        window = self._pool_window(input, kernel, stride, padding, 1, ceil_mode)
        if _is_global(input, kernel, window) and not divisor_override:
            return self.adaptive_avg_pool2d(input, 1)
        weight = _constant(input, 1 / (divisor_override or kernel[0] * kernel[1])).expand(kernel)

        def run(x: Tensor, window: Window) -> Tensor:
            y = _filter(x, weight, window)
            counted = [given[i // 2] * count_include_pad for i in range(4)]
            uncounted = tuple(width - n for width, n in zip(window.padding, counted, strict=True))
            if (
                divisor_override
                or not any(uncounted)
                or "zeros" not in (window.row_mode, window.column_mode)
            ):
                return y
            cells = weight.new_ones(1, 1, x.shape[2] + 2 * counted[0], x.shape[3] + 2 * counted[2])
            return y / _filter(cells, weight, window._replace(padding=uncounted)).to(y.dtype)

        return self._strided(input, kernel, window, run)

    def adaptive_avg_pool2d(self, input: Tensor, output_size: Any) -> Tensor:
        if two(output_size) == (1, 1):
            return sampling.global_avg_pool2d(input)[..., None, None]
        return self._same_size(input, functional.adaptive_avg_pool2d(input, output_size))

    def adaptive_max_pool2d(
        self, input: Tensor, output_size: Any, return_indices: bool = False
    ) -> Tensor:
        if two(output_size) != (1, 1):
            return self._same_size(input, functional.adaptive_max_pool2d(input, output_size))
        if input.requires_grad or is_transformed():
            return torch.ops.aten.adaptive_max_pool2d.default(input, (1, 1))[0]
        return sampling.global_max_pool2d(input)[..., None, None]

    def _same_size(self, x: Tensor, result: Tensor) -> Tensor:
        if self.downsample and result.shape != x.shape:
            raise self.refusal(
                f"it resamples {tuple(x.shape[2:])} cells to {tuple(result.shape[2:])}"
            )
        return result

    def mean(self, input: Tensor, dim: Any = None, keepdim: bool = False, **rest: Any) -> Any:
        if rest or not isinstance(dim, tuple | list) or sorted(axis % 4 for axis in dim) != [2, 3]:
            return NotImplemented
        return self.adaptive_avg_pool2d(input, 1) if keepdim else sampling.global_avg_pool2d(input)

    def pad(
        self, input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
    ) -> Any:
        if (
            not self.modes
            or len(pad) != 4
            or min(pad) < 0
            or (mode == "constant" and "zeros" in self.modes)
        ):
            return NotImplemented
        widths = tuple(int(width) for width in (*pad[2:], *pad[:2]))
        result = _filter(
            input, _constant(input, [[1]]), Window((1, 1), widths, (1, 1), 1, *self.modes)
        )
        grids.current().padded = result, widths
        return result

    def interpolate(
        self, input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
        align_corners: Any = None, recompute_scale_factor: Any = None, antialias: bool = False,
    ) -> Any:  # fmt: skip
        if self.modes != ("circular", "circular"):
            return NotImplemented
        scales = (
            two(scale_factor)
            if size is None
            else [n / m for n, m in zip(two(size), input.shape[2:], strict=True)]
        )
        rows, columns = int(scales[0]), int(scales[1])
        if rows != scales[0] or columns != scales[1] or align_corners:
            if self.downsample != "polyphase":
                return NotImplemented
            raise self.refusal(
                "only upsampling by a whole factor, without align_corners, moves with the image"
            )
        reach = 0 if mode.startswith("nearest") else _INTERPOLATION_REACH
        x = self.pad(input, (reach,) * 4) if reach else input
        y = functional.interpolate(x, None, (float(rows), float(columns)), mode)
        y = y[
            ...,
            reach * rows : y.shape[2] - reach * rows,
            reach * columns : y.shape[3] - reach * columns,
        ]
        return grids.current().restore(y, (rows, columns))

    def getitem(self, input: Tensor, index: Any) -> Any:
        """`x[..., ::2, ::2]` is a stride too."""
        if not (
            self.downsample
            and isinstance(index, tuple)
            and (len(index) == 4 or (len(index) == 3 and index[0] is ...))
        ):
            return NotImplemented
        stride = tuple(part.step or 1 if isinstance(part, slice) else 1 for part in index[-2:])
        if min(stride) == 1:
            return NotImplemented
        if self.downsample == "blur":
            return self._blur(input, stride, 1)[index]
        self._check_periodic(
            input.shape[2:], [n // s for n, s in zip(input.shape[2:], stride, strict=True)], stride
        )
        return grids.current().align(input, stride)[index]


def _is_global(x: Tensor, kernel: Sequence[int], window: Window) -> bool:
    return kernel[0] == x.shape[2] and kernel[1] == x.shape[3] and not any(window.padding)
