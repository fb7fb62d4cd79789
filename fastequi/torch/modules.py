"""`Conv2d`, and the other classes that converted modules have."""

import dataclasses
import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..problem.options import ModeLike, PaddingLike, PairLike, pair, parse_options
from .internals import constant
from .operators.window import two
from .rules import Rules
from .runtime.methods import ruled_members
from .runtime.passes import call_layer, call_layer_under, under


class Converted(nn.Module):
    fastequi_base: type[nn.Module]  # the class that it had
    fastequi_options: dict[str, Any] = {}  # noqa: RUF012 (the fields of its `Rules`)

    def fastequi_rules(self) -> Rules:
        return Rules(**self.fastequi_options)

    def fastequi_run(self, name: str, x: Tensor, *rest: Any) -> Any:
        if not self.fastequi_options:
            return call_layer(name, x, *rest)
        return call_layer_under(self.fastequi_rules(), name, x, *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if base_of(self) is type(self) or type(self) is Conv2d:  # it has a public name
            return super().__reduce_ex__(protocol)
        return empty_converted, (self.fastequi_base,), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        _upgrade(self)

    def __prepare_scriptable__(self) -> None:
        raise TypeError("torch.jit.script cannot compile fastequi's layers; use torch.jit.trace")


class _Layer(Converted):
    def extra_repr(self) -> str:
        text, rules = super().extra_repr(), self.fastequi_rules()
        changes = {"padding_mode": rules.padding_mode, "downsample": rules.downsample}
        shown = [f"{name}={to}" for name, to in changes.items() if to and name not in text]
        return ", ".join([text, *shown])


@constant
def _modes(padding_mode: Any) -> tuple[str, ...]:
    return parse_options(padding_mode=padding_mode).modes


class _Convolution(_Layer):
    padding_mode: Any

    def fastequi_rules(self) -> Rules:
        """The layer's `padding_mode` has the last word, as in PyTorch."""
        rules = Rules(**self.fastequi_options)
        if rules.modes and self.padding_mode != rules.padding_mode:
            rules.modes = _modes(self.padding_mode)
        return rules


class Conv2d(_Convolution, nn.Conv2d):
    """`torch.nn.Conv2d` on fastequi's kernels, with the paddings and modes of `fastequi.conv2d`.

    `padding` defaults to 0 with "zeros" and to "same" with any other mode.
    """

    fastequi_base = nn.Conv2d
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
        options: Any = parse_options(
            stride, padding, dilation, groups, padding_mode, fill, exact=exact
        )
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

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return self.fastequi_run(
            "conv2d", input, weight, bias, self.stride, self.padding, self.dilation, self.groups,
            self.padding_mode, self.fill, self.exact,
        )  # fmt: skip


class ConvTranspose2d(_Convolution, nn.ConvTranspose2d):
    fastequi_base = nn.ConvTranspose2d

    def forward(self, input: Tensor, output_size: Any = None) -> Any:
        geometry: Any = self.stride, self.padding, self.kernel_size, 2, self.dilation
        extra = self._output_padding(input, output_size, *geometry)
        return self.fastequi_run(
            "conv_transpose2d", input, self.weight, self.bias, self.stride, self.padding, extra,
            self.groups, self.dilation, self.padding_mode,
        )  # fmt: skip


class _Pool(_Layer):
    def fastequi_as_written(self, input: Tensor) -> Any:
        return under(self.fastequi_rules(), super().forward, (input,), {}, True)


class MaxPool2d(_Pool, nn.MaxPool2d):
    fastequi_base = nn.MaxPool2d

    def forward(self, input: Tensor) -> Any:
        if self.return_indices:
            return self.fastequi_as_written(input)
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self.fastequi_run("max_pool2d", input, *window, self.ceil_mode)


class AvgPool2d(_Pool, nn.AvgPool2d):
    fastequi_base = nn.AvgPool2d

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        counting = self.count_include_pad, self.divisor_override
        return self.fastequi_run("avg_pool2d", input, *window, *counting)


class GlobalAvgPool2d(_Pool, nn.AdaptiveAvgPool2d):
    fastequi_base = nn.AdaptiveAvgPool2d

    def forward(self, input: Tensor) -> Any:
        if two(self.output_size) != (1, 1):
            return self.fastequi_as_written(input)
        return self.fastequi_run("adaptive_avg_pool2d", input, 1)


class GlobalMaxPool2d(_Pool, nn.AdaptiveMaxPool2d):
    fastequi_base = nn.AdaptiveMaxPool2d

    def forward(self, input: Tensor) -> Any:
        if two(self.output_size) != (1, 1) or self.return_indices:
            return self.fastequi_as_written(input)
        return self.fastequi_run("adaptive_max_pool2d", input, 1)


LAYERS: dict[type, Any] = {
    layer.fastequi_base: layer
    for layer in (Conv2d, ConvTranspose2d, MaxPool2d, AvgPool2d, GlobalAvgPool2d, GlobalMaxPool2d)
}


@functools.cache
def _converted_class(base: Any) -> Any:
    """Ours for one of PyTorch's layers. Any other class gets a subclass of the same name."""
    if base in LAYERS or base is Conv2d:
        return LAYERS.get(base, base)
    # With our layer between `base` and PyTorch's, `super().forward` reaches ours.
    ours = next((layer for kind, layer in LAYERS.items() if issubclass(base, kind)), Converted)
    bases = (base,) if issubclass(base, ours) else (base, ours)
    # Libraries use the name to look up and to save their models.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    plain = type(base)(base.__name__, bases, names)

    def setstate(self: Any, state: Any) -> None:
        plain.__setstate__(self, state)
        _upgrade(self)

    stored = {"__reduce_ex__": Converted.__reduce_ex__, "__setstate__": setstate}
    members = names | stored | ruled_members(plain) | {"fastequi_base": base}
    return type(base)(base.__name__, (plain,), members)


def base_of(module: nn.Module) -> Any:
    """The class that a module had before any conversion or parametrization."""
    kind = parametrize.type_before_parametrizations(module)
    return vars(kind).get("fastequi_base", kind)


def give_rules(module: Any, rules: Rules) -> None:
    """Change the module's class, which keeps its parameters, hooks and attributes as they are."""
    kind = _converted_class(base_of(module))
    if parametrize.is_parametrized(module):
        # `remove_parametrizations` goes back to the first base of a class that is the module's own.
        kind = type(kind)(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind
    if rules.changes_anything:
        module.fastequi_options = dataclasses.asdict(rules)
    if rules.modes and isinstance(module, _Convolution):
        module.padding_mode = rules.padding_mode
        if isinstance(module, Conv2d):
            module.fill = 0


def empty_converted(base: Any) -> nn.Module:
    """A converted module of class `base` with no state yet. Pickles call this."""
    return object.__new__(_converted_class(base))


def _upgrade(module: Any) -> None:
    """The first pickles held a `Rules` object, and named the whole model after its class."""
    if rules := vars(module).pop("fastequi_rules", None):
        rules.is_whole = rules.name == base_of(module).__name__
        give_rules(module, rules)


# Pickles name the public path, so that this file may move.
Conv2d.__module__ = empty_converted.__module__ = "fastequi.torch"
