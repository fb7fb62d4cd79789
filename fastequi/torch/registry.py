"""Register an operator with `torch.library`, with its shapes and its derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from .. import threads

Operator = Callable[..., Tensor]
_PLAIN = Tensor, torch.nn.Parameter
_LIBRARY = torch.library.Library("fastequi", "DEF")


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    )


def is_recorded() -> bool:
    """Whether a compiler or tracer is reading the code, whose sizes may then be symbols."""
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


def _needs_dispatcher(tensors: tuple[Tensor | None, ...]) -> bool:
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


def constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a pure function of options, which `torch.compile` should call and not trace."""
    torch.compiler.assume_constant_result(function)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*_fixed(arguments))
        return function(*arguments)

    return call


def _fixed(value: Any) -> Any:
    """The compiler may have made a number symbolic."""
    if isinstance(value, tuple | list):
        return tuple([_fixed(item) for item in value])
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def empty_as(model: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A result in the memory format that fastequi gives it."""
    is_last = not model.is_contiguous() and model.is_contiguous(memory_format=torch.channels_last)
    form = torch.channels_last if is_last and len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype or model.dtype, device=model.device, memory_format=form)


def _hashable(arguments: Any) -> list[Any]:
    """The dispatcher hands over lists where its caller had tuples."""
    return [tuple(a) if isinstance(a, list) else a for a in arguments]


def operator(name: str, definition: Any) -> Operator:
    """Register a class with a `schema`, `run` and `fake`.

    A differentiable one also has `torch.autograd.Function`'s `setup_context`, `backward` and `jvp`.
    Its `backward` returns a tuple, which may end after the last tensor's gradient.
    """
    _LIBRARY.define(name + definition.schema, tags=torch.Tag.pt2_compliant_tag)
    op = getattr(torch.ops.fastequi, name).default

    count = definition.schema.partition("->")[0].count("Tensor")  # they come first

    def run(*arguments: Any) -> Any:
        if torch.get_num_threads() > 1:
            return definition.run(*arguments)
        with threads.single():  # as in a DataLoader's worker
            return definition.run(*arguments)

    def run_dispatched(*arguments: Any) -> Any:
        tensors = (None if tensor is None else tensor.detach() for tensor in arguments[:count])
        return run(*tensors, *_hashable(arguments[count:]))

    def run_each(batch: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
        def member(index: int) -> list[Any]:
            pairs = zip(arguments, axes, strict=True)
            return [a.select(axis, index) if isinstance(axis, int) else a for a, axis in pairs]

        return torch.stack([op(*member(index)) for index in range(batch.batch_size)]), 0

    def evaluate(*arguments: Any) -> Any:
        """With no derivative. The dispatcher takes longer than a small convolution."""
        if not _needs_dispatcher(arguments[:count]):
            return run(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    torch.library.register_vmap(op, run_each, lib=_LIBRARY)
    _LIBRARY.impl(name, run_dispatched, "CompositeExplicitAutograd")
    torch.library.register_fake(op, definition.fake, lib=_LIBRARY)
    if not hasattr(definition, "backward"):
        return op
    return _differentiable(op, evaluate, count, definition)


@dataclasses.dataclass
class _Sealed:
    """A sequence, kept from `vmap`, which would look for a tangent for each of its items."""

    items: Any


def _opened(arguments: Any) -> list[Any]:
    return [a.items if isinstance(a, _Sealed) else a for a in arguments]


def _differentiable(op: Any, evaluate: Operator, count: int, definition: Any) -> Operator:
    """Register the derivative for compilers and tracers, and give `op` two ways round it."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        arguments = arguments[:-1] + arguments[-1]
        result = evaluate(*arguments)
        definition.setup_context(ctx, arguments, result)
        return result

    def backward(ctx: Any, grad: Tensor) -> Any:
        gradients = definition.backward(ctx, grad)
        return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))

    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        definition.setup_context(ctx, _hashable(_opened(inputs)), output)

    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)

    def function(**members: Any) -> Any:
        static = {key: staticmethod(member) for key, member in members.items()}
        return type(
            "Fastequi" + definition.__name__.lstrip("_"),
            (torch.autograd.Function,),
            {**static, "generate_vmap_rule": True},
        )

    # This form costs tens of microseconds less. Its options come as one tuple.
    eager = function(forward=forward, backward=backward)
    # torch.library takes no forward derivative, and would silently drop the tangents.
    transformed = function(
        forward=lambda *arguments: op(*_opened(arguments)),
        setup_context=setup_context,
        backward=backward,
        jvp=definition.jvp,
    )

    def call(*arguments: Any) -> Any:
        if is_recorded():
            return op(*arguments)
        if is_transformed():
            return transformed.apply(
                *[_Sealed(a) if isinstance(a, tuple | list) else a for a in arguments]
            )
        if torch.is_grad_enabled():
            return eager.apply(*arguments[:count], arguments[count:])
        return evaluate(*arguments)

    return call
