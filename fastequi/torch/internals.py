"""What PyTorch is doing at the moment. Every private name of PyTorch's that we use is here."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.nn import functional
from torch.utils import _python_dispatch

_PLAIN = Tensor, torch.nn.Parameter

below_autograd = torch._C._AutoDispatchBelowAutograd
function_mode_count = torch._C._len_torch_function_stack
function_mode_at = torch._C._get_function_stack_at
c_pad = torch._C._nn.pad


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    )


def is_traced() -> bool:
    """Whether `torch.jit.trace` is at work. Sizes are then tensors."""
    return not torch.compiler.is_compiling() and torch._C._get_tracing_state() is not None


def is_recorded() -> bool:
    """Whether a compiler or tracer is reading the code, whose sizes may then be symbols."""
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


def is_exported() -> bool:
    """Whether what is being recorded will run by itself later, with or without gradients."""
    return is_traced() or torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def is_exported_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def is_in_custom_forward() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def backward_pass() -> int:
    """The number of the backward pass that is running, or -1."""
    return -1 if torch.compiler.is_dynamo_compiling() else torch._C._current_graph_task_id()


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The innermost pair of `torch.autograd.graph.saved_tensors_hooks`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def outside_checkpoints() -> Any:
    """A context for what is not done again. A selective checkpoint counts the calls in it."""
    mode = None if torch.compiler.is_compiling() else _python_dispatch._get_current_dispatch_mode()
    if mode is not None and type(mode).__module__ == "torch.utils.checkpoint":
        return _python_dispatch._pop_mode_temporarily()
    return contextlib.nullcontext()


def library_of(function: Any) -> str | None:
    """The namespace of an operator from `torch.ops`."""
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return function.__module__.rpartition(".")[2] if is_operator else None


def show_modes_everything() -> None:
    """Eager code tells function modes of these calls, but `torch.compile` does only if asked."""
    from torch._dynamo.variables.torch import get_overridable_functions

    own = [value for value in vars(torch._C._nn).values() if inspect.isbuiltin(value)]
    old = functional.upsample, functional.upsample_nearest, functional.upsample_bilinear
    get_overridable_functions().update(own, old, [functional.hardswish, torch.as_strided])


def viewed_by(view: Tensor) -> Tensor | None:
    return view._base


def needs_dispatcher(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether a mode, a profiler or a special kind of tensor must see the call."""
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in _PLAIN and torch._C._has_storage(tensor) and tensor.data_ptr()
        ):
            return True
    return bool(
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or profiler._is_profiler_enabled
    )


def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` out of `torch.jit.trace`'s sight, which takes the result for a constant."""
    if not is_traced():
        return function(*arguments)
    state, set_state = torch._C._get_tracing_state(), torch._C._set_tracing_state  # type: ignore[attr-defined]
    set_state(None)
    try:
        return function(*arguments)
    finally:
        set_state(state)


def sizes(x: Tensor) -> tuple[int, ...]:
    """The shape, as numbers even under `torch.jit.trace`."""
    shape = x.shape
    return untraced(Tensor.size, x) if shape and type(shape[0]) is Tensor else shape


def constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a pure function of options, which `torch.compile` should call and not trace."""
    torch.compiler.assume_constant_result(function)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*fixed(arguments))
        return function(*arguments)

    return call


def fixed(value: Any) -> Any:
    """The compiler may have made a number symbolic."""
    if isinstance(value, tuple | list):
        return tuple([fixed(item) for item in value])
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value
