"""`convert`."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from ..options import ModeLike, one_of, parse_options
from . import modules
from .interception import RESAMPLERS, intercepting
from .rules import Rules, two

_Model = TypeVar("_Model", bound=nn.Module)
_REPLACEMENTS: dict[Any, Any] = {
    nn.Conv2d: modules.Conv2d,
    nn.ConvTranspose2d: modules.ConvTranspose2d,
    nn.MaxPool2d: modules.MaxPool2d,
    nn.AvgPool2d: modules.AvgPool2d,
    nn.AdaptiveAvgPool2d: modules.GlobalAvgPool2d,
    nn.AdaptiveMaxPool2d: modules.GlobalMaxPool2d,
}
_SPATIAL = (
    *_REPLACEMENTS, *RESAMPLERS, nn.Upsample, nn.ConstantPad2d, nn.CircularPad2d,
    nn.ReflectionPad2d, nn.ReplicationPad2d,
)  # fmt: skip
_CIRCULAR = "circular", "circular"


def convert(
    model: _Model, padding_mode: ModeLike | None = None, downsample: str | None = None
) -> _Model:
    """A copy of `model` whose convolutions and pools run on fastequi. Its `state_dict` is the same.

    Args:
        padding_mode: the mode for all padding; None keeps each layer's own.
        downsample: "polyphase" puts each stride on the grid of largest norm, so that a circular
            shift of the input only shifts the feature maps. It implies circular padding. "blur"
            low-pass filters before each stride, so the model needs fine-tuning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modes = None if padding_mode is None else parse_options(padding_mode=padding_mode).modes
    if modes:
        modes = two(["zeros" if mode == "constant" else mode for mode in modes])
    if (
        downsample is not None
        and one_of("downsample", downsample, ("polyphase", "blur")) == "polyphase"
    ):
        if modes not in (None, _CIRCULAR):
            raise ValueError(
                f"downsample='polyphase' needs circular padding, got padding_mode={padding_mode!r}"
            )
        modes = _CIRCULAR
    for name, module in model.named_modules():
        _check(module, Rules(modes, downsample, name or type(module).__name__))
    converted = copy.deepcopy(model)
    for name, module in converted.named_modules():
        _convert(module, Rules(modes, downsample, name or type(module).__name__))
    return converted


def _check(module: Any, rules: Rules) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"layer {rules.name!r} is TorchScript; convert the model before scripting it"
        )
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and isinstance(module, _SPATIAL):
        raise ValueError(f"layer {rules.name!r} is lazy; run the model once before converting it")
    if (
        isinstance(module, nn.MaxPool2d)
        and module.return_indices
        and (rules.modes or rules.downsample)
    ):
        raise rules.refusal("it returns indices")
    if (
        rules.downsample
        and isinstance(module, tuple(RESAMPLERS))
        and two(getattr(module, "stride", None)) != (1, 1)
    ):
        raise rules.refusal(f"no rule covers the stride of {type(module).__name__}")


def _convert(module: Any, rules: Rules) -> None:
    """Change the module's class, which keeps its parameters, hooks and attributes as they are."""
    kind: Any = getattr(module, "fastequi_base", type(module))
    earlier = getattr(module, "fastequi_rules", Rules())
    rules = Rules(rules.modes or earlier.modes, rules.downsample or earlier.downsample, rules.name)
    if rules.downsample == "polyphase" and rules.modes != _CIRCULAR:
        raise rules.refusal("it must keep its circular padding")
    is_local = two(getattr(module, "output_size", 1)) != (1, 1)
    if kind in _REPLACEMENTS and not is_local and not getattr(module, "return_indices", False):
        module.__class__ = _REPLACEMENTS[kind]
    elif not isinstance(module, modules.Converted):
        is_changed = bool(rules.modes or rules.downsample)
        has_own_code = not kind.__module__.startswith("torch.") or any(
            True for _ in module.children()
        )
        is_variant = isinstance(module, tuple(_REPLACEMENTS))
        if kind.forward is nn.Module.forward or not (
            is_variant or (is_changed and (has_own_code or isinstance(module, _SPATIAL)))
        ):
            return
        module.__class__ = intercepting(kind)
    if rules.modes and isinstance(module, modules.Conv2d):
        module.padding_mode, module.fill = rules.padding_mode, 0
    module.fastequi_rules = rules
