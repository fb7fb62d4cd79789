"""`Conv1d`, `Conv2d` and `Conv3d`, and the other classes that converted modules have."""

import dataclasses
import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..problem.options import FillLike, ModeLike, PaddingLike, PairLike, convolution_options, sizes
from .functional import check_nan_policy
from .internals import constant
from .operators.window import RANKS, each, modes_and_fill
from .rules import Rules, in_one_form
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
        if base_of(self) is type(self) or type(self) in _PUBLIC:  # it has a public name
            return super().__reduce_ex__(protocol)
        return empty_converted, (self.fastequi_base,), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        _upgrade(self)

    def __prepare_scriptable__(self) -> None:
        raise TypeError("torch.jit.script cannot compile fastequi's layers; use torch.jit.trace")


class _Layer(Converted):
    """Each subclass has the code of one of PyTorch's layers, for any rank."""

    fastequi_rank: int

    def __init_subclass__(cls, rank: int | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if rank:
            cls.fastequi_rank, cls.fastequi_base = rank, cls.__bases__[1]

    def extra_repr(self) -> str:
        text, rules = super().extra_repr(), self.fastequi_rules()
        changes = {"padding_mode": rules.padding_mode, "downsample": rules.downsample}
        shown = [f"{name}={to}" for name, to in changes.items() if to and name not in text]
        return ", ".join([text, *shown])


@constant
def _modes(rank: int, padding_mode: Any, fill: Any) -> tuple[str, ...]:
    options = convolution_options(rank, padding_mode=padding_mode, fill=fill)
    return in_one_form(modes_and_fill(options)[0])


class _Convolution(_Layer):
    padding_mode: Any
    fill: Any = 0
    # The mode and fill from before `convert`, for a 1-D or 3-D layer that slides along channels.
    fastequi_own_border: Any = None

    def fastequi_rules(self) -> Rules:
        """The layer's `padding_mode` has the last word, as in PyTorch."""
        rules = Rules(**self.fastequi_options)
        is_set_again = rules.modes and self.padding_mode != rules.padding_mode
        if is_set_again and rules.modes_for(self.fastequi_rank):
            rules.modes = _modes(self.fastequi_rank, self.padding_mode, self.fill)
        return rules

    def fastequi_border(self) -> Any:
        """The mode and fill wherever the rules do not replace them."""
        own = self.fastequi_own_border
        if own and self.padding_mode == Rules(**self.fastequi_options).padding_mode:
            return own
        return self.padding_mode, self.fill


class _Conv(_Convolution):
    exact = True

    def __init__(
        self: Any,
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
        fill: FillLike = 0,
        exact: bool = True,
        nan_policy: str = "propagate",
    ) -> None:
        check_nan_policy(nan_policy)
        rank = self.fastequi_rank
        options: Any = convolution_options(
            rank, stride, padding, dilation, groups, padding_mode, fill, exact=exact
        )
        pytorchs: Any = super()
        pytorchs.__init__(
            in_channels, out_channels, sizes("kernel_size", kernel_size, rank), options.stride, 0,
            options.dilation, options.groups, bias, "zeros", device, dtype,
        )  # fmt: skip
        # The attributes take PyTorch's form wherever it has one.
        sides: Any = options.padding
        if not isinstance(sides, str):
            sides = tuple(before if before == after else (before, after) for before, after in sides)
        self.padding = (0,) * rank if padding is None and sides == "valid" else sides
        has_sides = isinstance(options.modes[0], tuple)
        self.padding_mode = options.modes if has_sides else Rules(options.modes).padding_mode
        self.fill, self.exact = options.fill, options.exact

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return self.fastequi_run(
            f"conv{self.fastequi_rank}d", input, weight, bias, self.stride, self.padding,
            self.dilation, self.groups, *self.fastequi_border(), self.exact,
        )  # fmt: skip


class Conv1d(_Conv, nn.Conv1d, rank=1):
    """`torch.nn.Conv1d` on fastequi's kernels. Its arguments are those of `Conv2d`."""


class Conv2d(_Conv, nn.Conv2d, rank=2):
    """`torch.nn.Conv2d` on fastequi's kernels, with the paddings and modes of `fastequi.conv2d`.

    `padding` defaults to 0 with "zeros" and to "same" with any other mode.
    """


class Conv3d(_Conv, nn.Conv3d, rank=3):
    """`torch.nn.Conv3d` on fastequi's kernels. Its arguments are those of `Conv2d`."""


class _ConvTranspose(_Convolution):
    def forward(self: Any, input: Tensor, output_size: Any = None) -> Any:
        rank = self.fastequi_rank
        geometry = self.stride, self.padding, self.kernel_size, rank, self.dilation
        extra = self._output_padding(input, output_size, *geometry)
        return self.fastequi_run(
            f"conv_transpose{rank}d", input, self.weight, self.bias, self.stride, self.padding,
            extra, self.groups, self.dilation, self.fastequi_border()[0],
        )  # fmt: skip


class _Pool(_Layer):
    def fastequi_as_written(self, input: Tensor) -> Any:
        return under(self.fastequi_rules(), super().forward, (input,), {}, True)


class _MaxPool(_Pool):
    def forward(self: Any, input: Tensor) -> Any:
        if self.return_indices:
            return self.fastequi_as_written(input)
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self.fastequi_run(f"max_pool{self.fastequi_rank}d", input, *window, self.ceil_mode)


class _AvgPool(_Pool):
    divisor_override: int | None = None  # which nn.AvgPool1d lacks

    def forward(self: Any, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        counting = self.count_include_pad, self.divisor_override
        return self.fastequi_run(f"avg_pool{self.fastequi_rank}d", input, *window, *counting)


class _GlobalAvgPool(_Pool):
    def forward(self: Any, input: Tensor) -> Any:
        rank = self.fastequi_rank
        if each(self.output_size, rank) != (1,) * rank:
            return self.fastequi_as_written(input)
        return self.fastequi_run(f"adaptive_avg_pool{rank}d", input, 1)


class _GlobalMaxPool(_Pool):
    def forward(self: Any, input: Tensor) -> Any:
        rank = self.fastequi_rank
        if each(self.output_size, rank) != (1,) * rank or self.return_indices:
            return self.fastequi_as_written(input)
        return self.fastequi_run(f"adaptive_max_pool{rank}d", input, 1)


_PUBLIC = Conv1d, Conv2d, Conv3d
_PYTORCHS_NAMES = {
    _ConvTranspose: "ConvTranspose",
    _MaxPool: "MaxPool",
    _AvgPool: "AvgPool",
    _GlobalAvgPool: "AdaptiveAvgPool",
    _GlobalMaxPool: "AdaptiveMaxPool",
}
_INNER = [
    type(f"{ours.__name__[1:]}{rank}d", (ours, getattr(nn, f"{name}{rank}d")), {}, rank=rank)
    for ours, name in _PYTORCHS_NAMES.items()
    for rank in RANKS
]
LAYERS: dict[type, Any] = {vars(layer)["fastequi_base"]: layer for layer in (*_PUBLIC, *_INNER)}
# The first pickles name these classes.
globals().update({layer.__name__: layer for layer in _INNER})


@functools.cache
def _converted_class(base: Any) -> Any:
    """Ours for one of PyTorch's layers. Any other class gets a subclass of the same name."""
    if base in LAYERS or base in _PUBLIC:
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
    if isinstance(module, _Convolution) and rules.modes_for(module.fastequi_rank):
        if module.fastequi_rank != 2 and not module.fastequi_own_border:
            module.fastequi_own_border = module.padding_mode, module.fill
        module.padding_mode = rules.padding_mode
        if isinstance(module, _Conv):
            module.fill = 0


def empty_converted(base: Any) -> nn.Module:
    """A converted module of class `base` with no state yet. Pickles call this."""
    return object.__new__(_converted_class(base))


def _upgrade(module: Any) -> None:
    """The first pickles held a `Rules` object, and named the whole model after its class."""
    if rules := vars(module).pop("fastequi_rules", None):
        rules.is_whole = rules.name == base_of(module).__name__
        give_rules(module, rules)
    # Older releases stored the options on a 1-D or 3-D layer, but left its mode as it was.
    is_other_rank = isinstance(module, _Convolution) and module.fastequi_rank != 2
    if is_other_rank and module.fastequi_options and not module.fastequi_own_border:
        give_rules(module, Rules(**module.fastequi_options))


# Pickles name the public path, so that this file may move.
for _public in (*_PUBLIC, empty_converted):
    _public.__module__ = "fastequi.torch"
