"""Apply the rules to what a model's own `forward` does, such as `F.max_pool2d(x, 2)`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from . import grids
from .rules import Rules

_RULE_NAMES = {
    functional.conv2d: "conv2d",
    functional.conv_transpose2d: "conv_transpose2d",
    functional.max_pool2d: "max_pool2d",
    torch.max_pool2d: "max_pool2d",
    functional.avg_pool2d: "avg_pool2d",
    functional.adaptive_avg_pool2d: "adaptive_avg_pool2d",
    functional.adaptive_max_pool2d: "adaptive_max_pool2d",
    functional.pad: "pad",
    functional.interpolate: "interpolate",
    torch.mean: "mean",
    Tensor.mean: "mean",
    Tensor.__getitem__: "getitem",
}

# What changes the resolution in a way that no rule covers.
RESAMPLERS = {
    nn.FractionalMaxPool2d: functional.fractional_max_pool2d,
    nn.LPPool2d: functional.lp_pool2d,
    nn.MaxUnpool2d: functional.max_unpool2d,
    nn.PixelShuffle: functional.pixel_shuffle,
    nn.PixelUnshuffle: functional.pixel_unshuffle,
    nn.Unfold: functional.unfold,
}
_UNCOVERED = {*RESAMPLERS.values(), functional.max_pool2d_with_indices}


class _Interceptor(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RULE_NAMES:
            x = args[0] if args else kwargs.get("input")
            if isinstance(x, Tensor) and x.dim() == 4 and x.is_floating_point():
                result = getattr(grids.current().rules, _RULE_NAMES[func])(*args, **kwargs)
                if result is not NotImplemented:
                    return result
        elif func in _UNCOVERED:
            rules = grids.current().rules
            if rules.downsample and (
                func is not functional.unfold or kwargs["stride"] not in (1, (1, 1))
            ):
                raise rules.refusal(f"no rule covers the stride of {func.__name__}")
        return func(*args, **kwargs)


@functools.cache
def intercepting(base: Any) -> Any:
    """A subclass whose `forward` follows its `fastequi_rules`, and shares grids with its parts."""

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = grids.current()
        outer, state.rules = state.rules, self.fastequi_rules
        grids.running.value = state
        try:
            if outer is not None:
                return base.forward(self, *args, **kwargs)
            with _Interceptor():
                return base.forward(self, *args, **kwargs)
        finally:
            state.rules = outer
            if outer is None:
                grids.running.value = None

    def reduce(self: Any, protocol: int) -> Any:
        return _blank, (base,), self.__getstate__()

    # It keeps its name, which libraries use to look up and to save their models.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "fastequi_base": base,
        "fastequi_rules": Rules(),
    }
    return type(base)(base.__name__, (base,), names | members)


def _blank(base: Any) -> Any:
    return object.__new__(intercepting(base))
