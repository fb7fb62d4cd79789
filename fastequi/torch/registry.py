"""Register an operator with `torch.library`, with its shapes and its derivatives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import threads

Operator = Callable[..., Tensor]
_LIBRARY = torch.library.Library("fastequi", "DEF")


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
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


def operator(name: str, definition: Any) -> Operator:
    """Register a class with a `schema`, `run` and `fake`.

    A differentiable one also has `torch.autograd.Function`'s `setup_context`, `backward` and `jvp`.
    """
    _LIBRARY.define(name + definition.schema, tags=torch.Tag.pt2_compliant_tag)
    op = getattr(torch.ops.fastequi, name).default

    def run(x: Tensor, *rest: Any) -> Any:
        x = x.detach() if x.requires_grad else x
        if torch.get_num_threads() > 1:
            return definition.run(x, *rest)
        with threads.single():  # as in a DataLoader's worker
            return definition.run(x, *rest)

    def run_each(batch: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
        def member(index: int) -> list[Any]:
            pairs = zip(arguments, axes, strict=True)
            return [a.select(axis, index) if isinstance(axis, int) else a for a, axis in pairs]

        return torch.stack([op(*member(index)) for index in range(batch.batch_size)]), 0

    torch.library.register_vmap(op, run_each, lib=_LIBRARY)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, definition.fake, lib=_LIBRARY)
    if not hasattr(definition, "backward"):
        return op
    torch.library.register_autograd(
        op, definition.backward, setup_context=definition.setup_context, lib=_LIBRARY
    )

    return _differentiable(op, definition)


@dataclasses.dataclass
class _Sealed:
    """A sequence, kept from `vmap`, which would look for a tangent for each of its items."""

    items: Any


def _opened(arguments: Any) -> list[Any]:
    return [a.items if isinstance(a, _Sealed) else a for a in arguments]


def _differentiable(op: Any, definition: Any) -> Operator:
    """`op`, with two ways round the derivative that is registered for compilers and tracers."""

    def plain(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        result = plain(*arguments)
        definition.setup_context(ctx, arguments, result)
        return result

    def function(**members: Any) -> Any:
        static = {key: staticmethod(member) for key, member in members.items()}
        return type(
            "Fastequi" + definition.__name__.lstrip("_"),
            (torch.autograd.Function,),
            {**static, "generate_vmap_rule": True},
        )

    # This form costs tens of microseconds less.
    eager = function(forward=forward, backward=definition.backward)
    # torch.library takes no forward derivative, and would silently drop the tangents.
    transformed = function(
        forward=lambda *arguments: op(*_opened(arguments)),
        setup_context=lambda ctx, inputs, output: definition.setup_context(
            ctx, _opened(inputs), output
        ),
        backward=definition.backward,
        jvp=definition.jvp,
    )

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return op(*arguments)
        if is_transformed():
            return transformed.apply(
                *[_Sealed(a) if isinstance(a, tuple | list) else a for a in arguments]
            )
        return eager.apply(*arguments) if torch.is_grad_enabled() else plain(*arguments)

    return call
