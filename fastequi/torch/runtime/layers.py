"""What converted layers compute. Most methods take the arguments of PyTorch's function."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor
from torch.nn import functional

from ...problem.options import spatial_letters
from ..internals import constant, fixed, is_exported, is_traced, is_transformed, sizes, untraced
from ..operators import convolutions, portable, sampling
from ..operators.arguments import convolve_transposed, per_channel, promoted
from ..operators.window import RANKS, WindowParams, each, padding_only, window_of
from ..rules import Rules
from .cells import LOOSE
from .following import index_parts, step_of
from .formats import in_format, is_channels_last
from .grids import PhaseGrid
from .strides import Resampler, constant_for, filtered

_INTERPOLATION_REACH = 3  # cells; Lanczos' is the widest
_IN_EACH_RANK = (
    "conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool",
)  # fmt: skip
# PyTorch's functions whose names tell their rank, with the method of `LayerCall` for each.
RANKED = {f"{method}{rank}d": (method, rank) for method in _IN_EACH_RANK for rank in RANKS}


def _padded(x: Tensor, window: WindowParams) -> Tensor:
    if not any(window.padding):
        return x
    if is_exported() or not x.is_floating_point():
        return portable.pad(x, window)
    window = padding_only(window.padding, window.modes, window.fill)
    return filtered(x, constant_for(x, 1), (1,) * window.rank, window)


@constant
def _lowest_terms(new: int, old: int) -> tuple[int, int]:
    return Fraction(new, old).as_integer_ratio()


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


class LayerCall(Resampler):
    """One call of a layer, on a batch. A method returns NotImplemented if it has no rule."""

    def run(self, name: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """As PyTorch's layers do, this takes one sample too, and keeps a memory format."""
        if name in ("convolve", "convolve_transposed", "mean", "getitem"):  # these keep x as it is
            return getattr(self, name)(x, *args, **kwargs)
        if x.dim() != self.rank + 2:
            if x.dim() != self.rank + 1:
                space = ", ".join(spatial_letters(self.rank))
                raise ValueError(
                    f"x must have shape (N, C, {space}) or (C, {space}), got {x.shape}"
                )
            self._move_axes(1)
            y = self.run(name, x[None], *args, **kwargs)
            self._move_axes(-1)
            return y if y is NotImplemented else y[0]
        channels_last = is_channels_last(x)
        if name in ("conv", "conv_transpose"):
            channels_last = channels_last or is_channels_last(args[0] if args else kwargs["weight"])
            # The input is often the smaller to rearrange. Signals have only the one format.
            if channels_last == x.is_contiguous() and self.rank > 1:
                x = in_format(x, channels_last)
            if not channels_last:  # the result is then contiguous already
                return getattr(self, name)(x, *args, **kwargs)
        y = getattr(self, name)(x, *args, **kwargs)
        return y if y is NotImplemented or name == "unfold" else in_format(y, channels_last)

    def _move_axes(self, by: int) -> None:
        if self.cells:
            self.cells = self.cells.at([axis + by for axis in self.cells.axes])

    # Convolutions.

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Any, window: WindowParams, *activation: Any
    ) -> Tensor:
        bias = bias if bias is None else per_channel(bias, weight.shape[0])
        if self is PLAIN[self.rank]:  # a shortcut, for small calls
            return convolutions.conv(x, weight, bias, window, *activation)

        def run(x: Tensor, window: WindowParams) -> Tensor:
            return convolutions.conv(x, weight, bias, window, *activation)

        return self._slide(x, sizes(weight)[2:], window, run)

    def conv(
        self, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
        dilation: Any = 1, groups: int = 1, mode: Any = "zeros", fill: Any = 0,
        exact: bool = True,
    ) -> Tensor:  # fmt: skip
        rank = self.rank
        padding = padding if isinstance(padding, str) else each(padding, rank)
        options = each(stride, rank), padding, each(dilation, rank), int(groups), mode, fill, exact
        window = window_of(_kernel_of(weight, rank), *options)
        y = self.convolve(*promoted(input, weight, bias, window.fill), window, None, 0.0)
        return _typed(y, input, weight)

    def convolve_transposed(
        self, y: Tensor, weight: Tensor, bias: Any, window: WindowParams, *size: Any
    ) -> Tensor:
        if not self._has_rule(y, sizes(weight)[2:], window):
            return self._without_rule(
                y, convolve_transposed(y, weight, bias, window, *size), window
            )
        if self.rules.modes:
            # The transpose of a mirror is no mirror, so only wrapping carries over.
            modes = self._in_our_modes(window).modes
            window = window.with_modes([m if m == "circular" else "zeros" for m in modes])
        x = convolve_transposed(y, weight, bias, window, *size)
        if self.rules.is_polyphase:
            self._check_periodic(sizes(x)[2:], sizes(y)[2:], window)
        return self._upsampled(y, x, window.stride)

    def conv_transpose(
        self, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
        output_padding: Any = 0, groups: int = 1, dilation: Any = 1, mode: Any = "zeros",
    ) -> Tensor:  # fmt: skip
        rank = self.rank
        options = each(stride, rank), each(padding, rank), each(dilation, rank), int(groups), mode
        window, extra = window_of(_kernel_of(weight, rank), *options), each(output_padding, rank)
        y = self.convolve_transposed(*promoted(input, weight, bias, 0), window, extra)
        return _typed(y, input, weight)

    # Pools.

    def _pool_window(
        self, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> WindowParams:
        rank = self.rank
        options = each(stride or kernel, rank), each(padding, rank), each(dilation, rank)
        window = window_of(kernel, *options)
        if not ceil_mode:
            return window
        widths = list(window.padding)
        for axis in range(rank):
            # One more window may overhang the end, if it starts before the padding there.
            reach = window.dilation[axis] * (kernel[axis] - 1) - widths[2 * axis + 1]
            widths[2 * axis + 1] += max(0, min(window.stride[axis] - 1, reach))
        return window._replace(padding=tuple(widths))

    def _is_global(self, x: Tensor, kernel: Sequence[int], padding: Any) -> bool:
        if is_traced() and not self.rules.is_polyphase:
            return False  # the trace may meet a larger map
        return tuple(sizes(x)[2:]) == tuple(kernel) and not any(each(padding, self.rank))

    def max_pool(
        self, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
        dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
    ) -> Any:  # fmt: skip
        if return_indices:
            return NotImplemented
        kernel = tuple([int(taps) for taps in each(kernel_size, self.rank)])
        if self._is_global(input, kernel, padding) and max(each(dilation, self.rank)) == 1:
            return self.adaptive_max_pool(_pinned(input), 1)

        def run(x: Tensor, window: WindowParams) -> Tensor:
            modes = ["constant" if mode == "zeros" else mode for mode in window.modes]
            if _needs_indices(x) or max(window.dilation) > 1 or self.rank != 2:
                return portable.max_pool(x, kernel, window.with_modes(modes))
            return sampling.max_pool2d(x, kernel, window.stride, window.padding, *modes)

        window = self._pool_window(kernel, stride, padding, dilation, ceil_mode)
        return self._slide(input, kernel, window, run)

    def avg_pool(
        self, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
        ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
    ) -> Tensor:  # fmt: skip
        kernel = tuple([int(taps) for taps in each(kernel_size, self.rank)])
        if self._is_global(input, kernel, padding) and _is_inexact(input) and not divisor_override:
            return self.adaptive_avg_pool(_pinned(input), 1)
        divisor = divisor_override or math.prod(kernel)

        def counts(x: Tensor, window: WindowParams) -> Tensor | None:
            """How many cells each window holds, if that is not all of them."""
            if divisor_override or "zeros" not in window.modes or not any(window.padding):
                return None
            counted = each(padding if count_include_pad else 0, self.rank)
            uncounted = tuple([n - counted[side // 2] for side, n in enumerate(window.padding)])
            if not any(uncounted):
                return None
            one = constant_for(x, 1)
            cells = one.expand(1, 1, *[x.shape[2 + a] + 2 * n for a, n in enumerate(counted)])
            return filtered(cells, one, kernel, window._replace(padding=uncounted))

        def run(x: Tensor, window: WindowParams) -> Tensor:
            count = counts(x, window)
            if _is_inexact(x):
                y = filtered(x, constant_for(x, 1 / divisor), kernel, window)
                return y if count is None else y / (count / divisor).to(y.dtype)
            sums = _padded(x, window)
            for axis, taps in enumerate(kernel):
                sums = sums.unfold(2 + axis, taps, window.stride[axis]).sum(-1)
            return sums.div(divisor if count is None else count.long(), rounding_mode="trunc")

        window = self._pool_window(kernel, stride, padding, 1, ceil_mode)
        return self._slide(input, kernel, window, run)

    def _reduced(self, x: Tensor, pool: Callable[[Tensor], Tensor], keepdim: bool = True) -> Tensor:
        """`pool` gives one value for each plane of a batch of images, in any order of its cells."""
        if self.cells:
            if self.rules.is_polyphase and self.cells.has_margin(sizes(x)):
                raise self.rules.refusal("it pools the whole of a padded map")
            self.cells = self.cells.at([axis for axis in self.cells.axes if axis < 2])
        if self.rank != 2:
            x = x[:, :, None] if self.rank == 1 else x.flatten(2, 3)
        y = pool(x)
        for _ in range(self.rank * keepdim):
            y = y.unsqueeze(-1)
        return y

    def adaptive_avg_pool(self, input: Tensor, output_size: Any) -> Any:
        if each(output_size, self.rank) != (1,) * self.rank:
            return NotImplemented
        return self._reduced(input, sampling.global_avg_pool2d)

    def adaptive_max_pool(
        self, input: Tensor, output_size: Any, return_indices: bool = False
    ) -> Any:
        if each(output_size, self.rank) != (1,) * self.rank or return_indices:
            return NotImplemented
        if _needs_indices(input):
            return self._reduced(input, lambda x: functional.adaptive_max_pool2d(x, 1).flatten(1))
        return self._reduced(input, sampling.global_max_pool2d)

    def mean(self, input: Tensor, dim: Any = None, keepdim: bool = False, **rest: Any) -> Any:
        ndim, dims = self.rank + 2, [dim] if isinstance(dim, int) else dim
        if rest or input.dim() != ndim or not input.is_floating_point():
            return NotImplemented
        if not isinstance(dims, tuple | list) or sorted([a % ndim for a in dims]) != [
            *range(2, ndim)
        ]:
            return NotImplemented
        return self._reduced(input, sampling.global_avg_pool2d, keepdim)

    # What models do to maps in their own code.

    def pad(
        self, input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
    ) -> Any:
        rank, cells = self.rank, self.cells
        modes = self.rules.modes_for(rank)
        if not (modes and cells and (rank != 2 or cells.is_upright(4))):
            return NotImplemented
        ours, others = [*pad, *[0] * 2 * rank][: 2 * rank], pad[2 * rank :]
        widths = fixed([int(width) for width in portable.last_axis_first(ours)])
        fill = (value or 0.0) if mode == "constant" and "zeros" in modes else 0.0
        filled = ["constant" if fill and name == "zeros" else name for name in modes]
        added = tuple([max(width, 0) for width in widths])
        y = _padded(input, padding_only(added, filled, fill))
        if min(widths) < 0:
            y = functional.pad(y, [min(width, 0) for width in portable.last_axis_first(widths)])
        if any(others):
            y = functional.pad(y, [*[0] * 2 * rank, *others], mode, value)
        y = y.clone() if y is input else y  # F.pad always gives a new tensor
        if not (self.rules.is_polyphase and cells.size):
            y = self._resized(y)
            if self.cells and cells.is_input and any(others):
                self.cells = self.cells._replace(has_padded_channels=True)
            return y
        if sizes(y)[2] < cells.size[0] or sizes(y)[3] < cells.size[1]:
            self.rules.resizes("pad")
        self.cells = cells._replace(margin=(cells.margin[0] + added[0], cells.margin[1] + added[2]))
        return y

    def unfold(
        self, input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
    ) -> Any:
        kernel = each(kernel_size, self.rank)
        window = window_of(
            kernel, each(stride, self.rank), each(padding, self.rank), each(dilation, self.rank)
        )
        if max(window.stride) > 1:
            self.rules.strides("unfold")

        def run(x: Tensor, window: WindowParams) -> Tensor:
            columns = functional.unfold(_padded(x, window), kernel, dilation, 0, stride)
            return columns.unflatten(2, window.outputs(x.shape[2:], kernel))

        y = self._slide(input, kernel, window, run)
        self.cells = self.cells and self.cells._replace(form=LOOSE, axes=(2,))
        return y.flatten(2)

    def interpolate(
        self, input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
        align_corners: Any = None, recompute_scale_factor: Any = None, antialias: bool = False,
    ) -> Any:  # fmt: skip
        rules, old = self.rules, sizes(input)[2:]
        modes = rules.modes_for(self.rank) or ()
        if "circular" not in modes or (size is None) == (scale_factor is None):
            return NotImplemented
        scales = None if scale_factor is None else each(scale_factor, self.rank)
        new = _new_size(old, size, scales)
        changes = [1 + (n != m) for n, m in zip(new, old, strict=True)] if self.rank != 2 else ()
        if not self._has_rule(input, changes, padding_only([0] * 2 * self.rank, modes)):
            return NotImplemented
        ratios = [  # the first form also takes a compiler's symbols
            (int(n // m), 1) if n % m == 0 else _lowest_terms(n, m)
            for n, m in zip(new, old, strict=True)
        ]
        is_one_cell, is_unchanged = tuple(old) == (1,) * self.rank, ratios == [(1, 1)] * self.rank
        # PyTorch places the new cells by the factor, even where the size had to be rounded.
        is_rounded = not (scales is None or recompute_scale_factor) and any(
            [scale * q != p for scale, (p, q) in zip(scales or (), ratios, strict=True)]
        )
        is_periodic = is_one_cell or not (is_rounded or (align_corners and not is_unchanged))
        if rules.is_polyphase and not (is_periodic and ratios[0][1] == ratios[1][1] == 1):
            raise rules.refusal(
                "only upsampling by a whole factor, without align_corners, moves with the image"
            )
        if any([p < q for p, q in ratios]):
            rules.strides("interpolate")
        arguments = mode, align_corners, recompute_scale_factor, antialias
        if is_one_cell:
            y = functional.interpolate(input, size, scale_factor)
        elif mode.startswith(("nearest", "area")) or (is_unchanged and is_periodic):
            y = functional.interpolate(input, size, scale_factor, *arguments)
        elif is_periodic:
            y = self._interpolate_round(input, ratios, mode, antialias)
            if is_traced() and size is not None:  # so that another ratio fails
                y = y.reshape(*y.shape[:2], *each(size, self.rank))
        else:
            raise rules.refusal(
                "interpolation wraps round only without align_corners, and by a factor that "
                "gives a whole number of cells"
            )
        return self._upsampled(input, y, tuple([p for p, _ in ratios]))

    def _interpolate_round(self, x: Tensor, ratios: Any, mode: str, antialias: bool) -> Tensor:
        """Along an axis, each `q` cells become `p`. So the margins are multiples of `q`."""
        periods = [
            math.ceil(_INTERPOLATION_REACH / min(p, q)) * (wanted == "circular")
            for (p, q), wanted in zip(ratios, self.rules.modes_for(self.rank) or (), strict=True)
        ]
        widths = [count * q for count, (_, q) in zip(periods, ratios, strict=True) for _ in (0, 1)]
        x = _padded(x, padding_only(widths, ["circular"] * self.rank))
        size = [x.shape[2 + axis] * p // q for axis, (p, q) in enumerate(ratios)]
        y = functional.interpolate(x, size, None, mode, antialias=antialias)
        margins = [count * p for count, (p, _) in zip(periods, ratios, strict=True)]
        return y[(slice(None),) * 2 + tuple([slice(n, -n or None) for n in margins])]

    def getitem(self, input: Tensor, index: Any) -> Any:
        """`x[..., ::2, ::2]` is a stride too."""
        cells = self.cells
        if not (self.rules.downsample and input.dim() == 4 and cells and cells.is_upright(4)):
            return NotImplemented
        parts = index_parts(index, 4)
        stride = step_of(parts[-2]), step_of(parts[-1])
        if max(stride) == 1 or not all([isinstance(part, slice) for part in parts]):
            return NotImplemented
        if self.rules.downsample == "blur":
            return self._resized(self._blur(input, stride, 1)[index])
        before, after = sizes(input), sizes(input[index])
        if cells.has_margin(before) or after[0] != before[0]:
            return NotImplemented
        self._check_periodic(before[2:], after[2:], window_of((1, 1), stride, 0))
        return self._resized(self._on_grid(PhaseGrid.coarser, input, stride)[index])


PLAIN = {rank: LayerCall(Rules(), None, rank) for rank in RANKS}


def method_and_rank(name: str, x: Tensor) -> tuple[str, int]:
    """For one of `RANKED`, or a method that takes only batches."""
    return RANKED.get(name) or (name, x.dim() - 2)


def _kernel_of(weight: Tensor, rank: int) -> Sequence[int]:
    shape = sizes(weight)
    if len(shape) != rank + 2:
        raise ValueError(f"the weight of a {rank}-D layer must have {rank + 2} axes, got {shape}")
    return shape[2:]


def _needs_indices(x: Tensor) -> bool:
    """Whether a maximum may be differentiated, now or in an exported program."""
    return x.requires_grad or is_transformed() or is_exported()


def _pinned(x: Tensor) -> Tensor:
    """Makes a trace fail on another size, for which it would be wrong."""
    return x.reshape(*x.shape[:2], *sizes(x)[2:]) if is_traced() else x


def _typed(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """PyTorch convolves integers of one type in that type, wrapping round."""
    return y if y.dtype == x.dtype or x.dtype != weight.dtype else y.long().to(x.dtype)


def _new_size(old: Sequence[int], size: Any, scales: Any) -> list[int]:
    if size is not None:
        return [untraced(int, n) if isinstance(n, Tensor) else n for n in each(size, len(old))]
    return [
        n * int(scale) if scale == int(scale) else math.floor(n * scale)
        for n, scale in zip(old, scales, strict=True)
    ]
