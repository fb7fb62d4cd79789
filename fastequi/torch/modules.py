"""`Conv2d`, and the other modules that `convert` puts in the place of PyTorch's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..options import ModeLike, PaddingLike, PairLike, pair, parse_options
from . import grids
from .rules import Rules


def batched(layer: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    """PyTorch's layers also take one sample without its batch axis."""
    if x.dim() == 4:
        return layer(x, *arguments)
    if x.dim() != 3:
        raise ValueError(f"x must have shape (N, C, H, W) or (C, H, W), got {tuple(x.shape)}")
    return layer(x[None], *arguments)[0]


class Converted(nn.Module):
    fastequi_rules = Rules()

    def extra_repr(self) -> str:
        text, rules = super().extra_repr(), self.fastequi_rules
        changes = {"padding_mode": rules.padding_mode, "downsample": rules.downsample}
        return ", ".join([text, *(f"{k}={v}" for k, v in changes.items() if v and k not in text)])


class Conv2d(Converted, nn.Conv2d):
    """`torch.nn.Conv2d` on fastequi's kernels, with the paddings and modes of `fastequi.conv2d`.

    `padding` defaults to 0 with "zeros" and to "same" with any other mode.
    """

    fill: complex = 0
    exact = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PairLike,
        stride: PairLike = 1,
        padding: PaddingLike = None,
        dilation: PairLike = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: ModeLike = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        fill: complex = 0,
        exact: bool = True,
    ) -> None:
        options = parse_options(stride, padding, dilation, groups, padding_mode, fill, exact=exact)
        super().__init__(
            in_channels, out_channels, pair("kernel_size", kernel_size), options.stride, 0,
            options.dilation, options.groups, bias, "zeros", device, dtype,
        )  # fmt: skip
        # The attributes take nn.Conv2d's form wherever it has one.
        sides: Any = options.padding
        if not isinstance(sides, str):
            sides = tuple(before if before == after else (before, after) for before, after in sides)
        self.padding = (0, 0) if padding is None and sides == "valid" else sides
        self.padding_mode = Rules(options.modes).padding_mode
        self.fill, self.exact = options.fill, options.exact

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.fastequi_rules.downsample == "polyphase" and input.dim() == 4:
            grids.current().visit(self.fastequi_rules.name, input)
        return batched(
            self.fastequi_rules.conv2d, input, weight, bias, self.stride, self.padding,
            self.dilation, self.groups, self.padding_mode, self.fill, self.exact,
        )  # fmt: skip


class ConvTranspose2d(Converted, nn.ConvTranspose2d):
    def forward(self, input: Tensor, output_size: Any = None) -> Any:
        geometry: Any = self.stride, self.padding, self.kernel_size, 2, self.dilation
        extra = self._output_padding(input, output_size, *geometry)
        return batched(
            self.fastequi_rules.conv_transpose2d, input, self.weight, self.bias, self.stride,
            self.padding, extra, self.groups, self.dilation,
        )  # fmt: skip


class MaxPool2d(Converted, nn.MaxPool2d):
    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return batched(self.fastequi_rules.max_pool2d, input, *window, self.ceil_mode)


class AvgPool2d(Converted, nn.AvgPool2d):
    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return batched(
            self.fastequi_rules.avg_pool2d,
            input,
            *window,
            self.count_include_pad,
            self.divisor_override,
        )


class GlobalAvgPool2d(Converted, nn.AdaptiveAvgPool2d):
    def forward(self, input: Tensor) -> Any:
        return batched(self.fastequi_rules.adaptive_avg_pool2d, input, 1)


class GlobalMaxPool2d(Converted, nn.AdaptiveMaxPool2d):
    def forward(self, input: Tensor) -> Any:
        return batched(self.fastequi_rules.adaptive_max_pool2d, input, 1)


Conv2d.__module__ = "fastequi.torch"  # pickles name the public path, so that this file may move
