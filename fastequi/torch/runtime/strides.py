"""Strides and their inverses, done as `convert`'s `downsample` says."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...api.pooling import binomial_kernel
from ..internals import constant, fixed, sizes, untraced
from ..operators import convolutions
from ..operators.window import WindowParams, window_of
from ..rules import CIRCULAR, Rules
from .cells import MAP, Cells
from .grids import PIXELS, Image, PhaseGrid

Run = Callable[[Tensor, WindowParams], Tensor]


def filtered(x: Tensor, kernel: Tensor, window: WindowParams) -> Tensor:
    """One kernel on every channel."""
    channels = sizes(x)[1]
    weight = kernel.expand(channels, 1, -1, -1)
    return convolutions.conv2d(x, weight, None, *window._replace(groups=int(channels)), None, 0.0)


def constant_for(x: Tensor, values: Any) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return untraced(lambda: torch.tensor(values, dtype=dtype, device=x.device))


@constant
def _binomial(height: int, width: int) -> Any:
    return tuple(map(tuple, binomial_kernel((height, width)).tolist()))


class Resampler:
    """It turns `cells` from those of a layer's input into those of its result."""

    def __init__(self, rules: Rules, cells: Cells | None = None) -> None:
        self.rules, self.cells = rules, cells

    def _slide(self, x: Tensor, kernel: Sequence[int], window: WindowParams, run: Run) -> Tensor:
        """`run(x, window)`, with the stride done as `downsample` says."""
        stride, rules = window.stride, self.rules
        if rules.downsample == "blur" and max(stride) > 1:
            y = self._blur(run(x, window._replace(stride=(1, 1))), stride, stride)
        elif rules.is_polyphase:
            x, window = self._take_in_margins(x, window)
            self._check_periodic(sizes(x)[2:], window.outputs(sizes(x)[2:], kernel), window)
            y = run(self._on_grid(PhaseGrid.coarser, x, stride), window)
        else:
            y = run(x, window)
        return self._resized(y)

    def _resized(self, y: Tensor) -> Tensor:
        """`y` is the map from here on."""
        if self.cells and self.cells.is_upright(4):
            grid = self.cells.grid
            if grid.step != PIXELS and not self.rules.is_polyphase:
                grid = PhaseGrid(Image())  # forget the grid of a polyphase model within this one
            self.cells = Cells(MAP, (2, 3), grid, tuple(sizes(y)[2:]))
        return y

    def _blur(self, x: Tensor, against: Sequence[int], stride: Any) -> Tensor:
        kernel = 2 * against[0] - 1, 2 * against[1] - 1
        window = window_of(kernel, stride, "same", mode=self.rules.modes or "reflect")
        return filtered(x, constant_for(x, _binomial(*kernel)), window)

    def _take_in_margins(self, x: Tensor, window: WindowParams) -> tuple[Tensor, WindowParams]:
        """Move an explicit padding into the window, since only the map itself can be shifted."""
        cells, shape = self.cells, sizes(x)
        if not (cells and cells.size and cells.is_upright(4) and cells.has_margin(shape)):
            return x, window
        extra = shape[2] - cells.size[0], shape[3] - cells.size[1]
        top, left = min(cells.margin[0], extra[0]), min(cells.margin[1], extra[1])
        widths = top, bottom, left, right = fixed((top, extra[0] - top, left, extra[1] - left))
        padding = tuple([a + b for a, b in zip(widths, window.padding, strict=True)])
        x = x[..., top : -bottom or None, left : -right or None]
        return x, window._replace(padding=padding)

    def _check_periodic(
        self, fine: Sequence[int], coarse: Sequence[int], window: WindowParams
    ) -> None:
        stride = window.stride
        if any(window.padding) and window.modes != CIRCULAR:
            raise self.rules.refusal("it must keep its circular padding")
        if coarse[0] * stride[0] != fine[0] or coarse[1] * stride[1] != fine[1]:
            raise self.rules.refusal(
                f"with stride {tuple(stride)} it pairs {fine[0]}x{fine[1]} cells with "
                f"{coarse[0]}x{coarse[1]}, so the image does not wrap round. The stride must "
                "divide the size, and the padding must be 'same'"
            )

    def _on_grid(self, move: Any, x: Tensor, factor: Sequence[int]) -> Tensor:
        """`x` after `move`, which is `PhaseGrid.coarser` or `PhaseGrid.finer`."""
        cells = self.cells
        if max(factor) == 1 or cells is None or not cells.axes:
            return x
        if not cells.is_upright(4):
            raise self.rules.refusal("it resamples axes that are not the image's rows and columns")
        x, grid = move(cells.grid, x, fixed(factor), self.rules)
        self.cells = cells._replace(grid=grid)
        return x

    def _upsampled(self, x: Tensor, y: Tensor, factor: Sequence[int]) -> Tensor:
        if not self.rules.is_polyphase:
            return self._resized(y)
        if self.cells and self.cells.has_margin(sizes(x)):
            raise self.rules.refusal("it upsamples a padded map")
        return self._resized(self._on_grid(PhaseGrid.finer, y, factor))
