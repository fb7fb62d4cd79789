"""`convert`."""

import copy
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from ..problem.options import ModeLike, convolution_options, one_of
from . import modules
from .operators.window import RANKS, each
from .rules import CIRCULAR, Rules, in_one_form
from .runtime.methods import ruled
from .runtime.names import PADDING, WINDOW, matches

_Model = TypeVar("_Model", bound=nn.Module)
_RESAMPLERS = (
    nn.FractionalMaxPool2d, nn.LPPool2d, nn.MaxUnpool2d, nn.PixelShuffle, nn.PixelUnshuffle,
    nn.Unfold,
)  # fmt: skip
# The files of torch.nn whose modules keep their class, since no rule could concern them.
_UNTOUCHED = {
    f"torch.nn.modules.{name}"
    for name in ("activation", "batchnorm", "dropout", "instancenorm", "linear", "normalization")
}


def convert(
    model: _Model, padding_mode: ModeLike | None = None, downsample: str | None = None
) -> _Model:
    """A copy of `model` whose convolutions and pools run on fastequi. Its `state_dict` is the same.

    Args:
        padding_mode: the mode for all padding, or one for each axis; None keeps each layer's own.
        downsample: "polyphase" puts each stride on the grid of largest norm, so that a circular
            shift of the input only shifts the feature maps. It implies circular padding. "blur"
            low-pass filters before each stride, so the model needs fine-tuning.

    Raises:
        ValueError: here or in a call, if the model pads, strides or resamples the image's axes in a
            way that no rule covers.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modes = None if padding_mode is None else _modes(padding_mode)
    if downsample is not None:
        one_of("downsample", downsample, ("polyphase", "blur"))
    if downsample == "polyphase":
        if modes not in (None, CIRCULAR):
            raise ValueError(
                f"downsample='polyphase' needs circular padding, got padding_mode={padding_mode!r}"
            )
        modes = CIRCULAR
    kind = modules.base_of(model).__name__

    def rules_for(name: str) -> Rules:
        return Rules(modes, downsample, name or kind, kind, is_whole=not name)

    scanned: set[Any] = set()
    for name, module in _layers(model):
        _check(module, rules_for(name), scanned)
    with _CopyingResults():
        converted = copy.deepcopy(model)
    for name, module in _layers(converted):
        _convert(module, rules_for(name))
    for _, module in _layers(converted):
        _rebind(module)
    return converted


def _modes(padding_mode: ModeLike) -> tuple[str, ...]:
    is_listed = isinstance(padding_mode, tuple | list) and len(padding_mode) in RANKS
    rank = len(padding_mode) if is_listed else 2
    modes = convolution_options(rank, padding_mode=padding_mode).modes
    if any(isinstance(mode, tuple) for mode in modes):
        raise ValueError(
            f"convert takes one mode for both sides of an axis, got padding_mode={padding_mode!r}; "
            "fastequi.torch's Conv1d, Conv2d and Conv3d take one for each side"
        )
    return in_one_form(["zeros" if mode == "constant" else mode for mode in modes])


class _CopyingResults(TorchFunctionMode):
    """`deepcopy` refuses a tensor with a history, as is the weight that pruning computes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """All modules but those that compute a weight."""
    of_weights = {
        part
        for module in model.modules()
        if parametrize.is_parametrized(module)
        for part in module.get_submodule("parametrizations").modules()
    }
    return (pair for pair in model.named_modules() if pair[1] not in of_weights)


def _check(module: Any, rules: Rules, scanned: set[Any]) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"layer {rules.name!r} is TorchScript; convert the model before scripting it"
        )
    is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.cls_to_become
    # It would change its class when it first runs, and lazy buffers cannot be copied.
    if is_lazy and (_changes_class(module, rules) or list(module.buffers())):
        raise ValueError(f"layer {rules.name!r} is lazy; run the model once before converting it")
    if not rules.changes_anything:
        return
    if isinstance(module, nn.MaxPool2d) and module.return_indices:
        raise rules.refusal("it returns indices")
    is_strided = each(getattr(module, "stride", None), 2) != (1, 1)
    if rules.downsample and isinstance(module, _RESAMPLERS) and is_strided:
        raise rules.refusal(f"no rule covers the stride of {type(module).__name__}")
    if isinstance(module, torch.fx.GraphModule) and rules.is_whole:
        raise rules.refusal("a GraphModule rewrites its own forward; put it in an nn.Sequential")
    if "forward" in vars(module) and not isinstance(module.forward, MethodType):
        raise rules.refusal("its forward was replaced on the instance; do that after converting")
    for function in _scripted_functions(module, scanned):
        for line in str(function.inlined_graph).splitlines():
            name = line.partition("aten::")[2].partition("(")[0]
            if matches(name, WINDOW) or matches(name, PADDING):
                raise rules.refusal(
                    f"no rule reaches {name} in the TorchScript function {function.name}"
                )


def _scripted_functions(module: nn.Module, scanned: set[Any]) -> Iterator[Any]:
    """Those that the module's methods reach, other than by a class or function in `scanned`."""
    kinds = [kind for kind in type(module).__mro__ if not (kind in scanned or _is_pytorchs(kind))]
    scanned.update(kinds)
    pending = [value for owner in (module, *kinds) for value in vars(owner).values()]
    while pending:
        value = pending.pop()
        if isinstance(value, torch.jit.ScriptFunction):
            yield value
        elif isinstance(value, FunctionType) and not (value in scanned or _is_pytorchs(value)):
            scanned.add(value)
            pending += [value.__globals__.get(name) for name in value.__code__.co_names]
            pending += inspect.getclosurevars(value).nonlocals.values()


def _is_pytorchs(thing: Any) -> bool:
    return (thing.__module__ or "").startswith("torch.")


def _changes_class(module: nn.Module, rules: Rules) -> bool:
    if isinstance(module, (modules.Converted, *modules.LAYERS)):
        return True
    kind = modules.base_of(module)
    is_holder = _is_pytorchs(kind) and kind.forward is nn.Module.forward
    return rules.changes_anything and not (is_holder or kind.__module__ in _UNTOUCHED)


def _convert(module: Any, rules: Rules) -> None:
    if not _changes_class(module, rules):
        return
    if isinstance(module, modules.Converted) and module.fastequi_options:
        if not rules.changes_anything:
            return
        earlier = module.fastequi_rules()
        # A polyphase model stays a whole one within a larger model that is not.
        rules.is_whole |= earlier.is_whole and earlier.is_polyphase and not rules.downsample
        rules.modes = rules.modes or earlier.modes
        rules.downsample = rules.downsample or earlier.downsample
        if rules.is_polyphase and rules.modes != CIRCULAR:
            raise rules.refusal("it must keep its circular padding")
    modules.give_rules(module, rules)


def _rebind(module: nn.Module) -> None:
    """Methods that a module keeps as attributes were bound before their class changed."""
    for name, value in list(vars(module).items()):
        if isinstance(value, MethodType) and getattr(value.__self__, "fastequi_options", None):
            vars(module)[name] = MethodType(
                ruled(value.__func__, name == "forward"), value.__self__
            )
