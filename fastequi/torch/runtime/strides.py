"""Strides and their inverses, done as `convert`'s `downsample` says."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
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


def filtered(x: Tensor, taps: Tensor, kernel: Sequence[int], window: WindowParams) -> Tensor:
    """One kernel on every channel. `taps` may be one number for all of them."""
    channels = sizes(x)[1]
    weight = taps.expand(channels, 1, *kernel)
    return convolutions.conv(x, weight, None, WindowParams(*window[:3], int(channels), *window[4:]))


def constant_for(x: Tensor, values: Any) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return untraced(lambda: torch.tensor(values, dtype=dtype, device=x.device))


@constant
def _binomial(*kernel: int) -> Any:
    """Flattened."""
    factors = [binomial_kernel((1, taps)) for taps in kernel]
    return tuple(functools.reduce(np.outer, factors).ravel().tolist())


class Resampler:
    """It turns `cells` from those of a layer's input into those of its result."""

    def __init__(self, rules: Rules, cells: Cells | None = None, rank: int = 2) -> None:
        self.rules, self.cells, self.rank = rules, cells, rank

    def _slide(self, x: Tensor, kernel: Sequence[int], window: WindowParams, run: Run) -> Tensor:
        """`run(x, window)`, with the padding and the stride done as the rules say."""
        if not self._has_rule(x, kernel, window):
            return self._without_rule(x, run(x, window), window)
        stride, rules, window = window.stride, self.rules, self._in_our_modes(window)
        if rules.downsample == "blur" and max(stride) > 1:
            y = self._blur(run(x, window.unstrided()), stride, stride)
        elif rules.is_polyphase:
            x, window = self._take_in_margins(x, window)
            self._check_periodic(sizes(x)[2:], window.outputs(sizes(x)[2:], kernel), window)
            y = run(self._on_grid(PhaseGrid.coarser, x, stride), window)
        else:
            y = run(x, window)
        return self._resized(y)

    def _has_rule(self, x: Tensor, kernel: Sequence[int], window: WindowParams) -> bool:
        """Whether the window slides over a map of its own rank. If so, `cells` become that map's.

        A 2-D window always does. Others also run across channels, and over maps of another rank.
        """
        rank, cells = self.rank, self.cells
        if rank == 2:
            return True
        reached = [2 + axis for axis in range(rank) if window.reaches(kernel, axis)]
        if not reached or (cells and not cells.are_under_window(sizes(x), reached)):
            return False
        if self.rules.is_polyphase:
            if cells and not any([axis in cells.axes for axis in reached]):
                return False
            raise self.rules.refusal(
                f"it is {rank}-D, and polyphase grids are 2-D. Pass padding_mode='circular' "
                "alone, or with downsample='blur'"
            )
        if cells:
            self.cells = Cells(MAP, tuple(range(2, 2 + rank)), cells.grid, tuple(sizes(x)[2:]))
        return True

    def _without_rule(self, x: Tensor, y: Tensor, window: WindowParams) -> Tensor:
        """Report what the window, in its own modes, has done to any axes that hold cells."""
        cells, name = self.cells, f"a {self.rank}-D window on a map of another rank"
        if cells is None:
            return y
        for axis in [axis for axis in cells.axes if axis >= 2]:
            if any(window.widths(axis - 2)):
                self.rules.pads(name, window.modes[axis - 2])
            if window.stride[axis - 2] > 1:
                self.rules.strides(name)
            if sizes(x)[axis] != sizes(y)[axis]:
                self.rules.resizes(name)
        if cells.extents(sizes(x)) != cells.extents(sizes(y)):
            cells = cells.resized(sizes(y))
        self.cells = cells._replace(is_input=cells.is_input and not any(window.padding))
        return y

    def _in_our_modes(self, window: WindowParams) -> WindowParams:
        if not self.rules.modes:
            return window
        modes = self.rules.modes_for(self.rank)
        if modes is None and any(window.padding):
            raise self.rules.refusal(
                f"it pads as a {self.rank}-D layer; pass one mode for all axes, or convert the "
                "parts of each rank by themselves"
            )
        return window if modes is None or modes == window.modes else window.with_modes(modes)

    def _resized(self, y: Tensor) -> Tensor:
        """`y` is the map from here on."""
        if self.cells and self.cells.is_upright(2 + self.rank, self.rank):
            grid = self.cells.grid
            if grid.step != PIXELS and not self.rules.is_polyphase:
                grid = PhaseGrid(Image())  # forget the grid of a polyphase model within this one
            self.cells = Cells(MAP, self.cells.axes, grid, tuple(sizes(y)[2:]))
        return y

    def _blur(self, x: Tensor, against: Sequence[int], stride: Any) -> Tensor:
        kernel = tuple([2 * step - 1 for step in against])
        window = self._in_our_modes(window_of(kernel, stride, "same", mode="reflect"))
        return filtered(x, constant_for(x, _binomial(*kernel)).reshape(kernel), kernel, window)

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
