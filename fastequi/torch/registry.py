"""Register an operator with `torch.library`, with its shapes and its derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import threads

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
        return function(*(_fixed(arguments) if torch.compiler.is_compiling() else arguments))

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


def operator(definition: Any) -> Callable[..., Tensor]:
    """Decorate a class with a `schema`, `run` and `fake`, and return the operator as a function.

    A differentiable one also has `torch.autograd.Function`'s `setup_context`, `backward` and `jvp`.
    """
    name = definition.__name__
    _LIBRARY.define(name + definition.schema, tags=torch.Tag.pt2_compliant_tag)
    op = getattr(torch.ops.fastequi, name).default

    def run(*arguments: Any) -> Any:
        with torch.no_grad():
            if torch.get_num_threads() > 1:
                return definition.run(*arguments)
            with threads.single():  # as in a DataLoader's worker
                return definition.run(*arguments)

    def run_each(batch: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
        def member(index: int) -> list[Any]:
            pairs = zip(arguments, axes, strict=True)
            return [a.select(axis, index) if isinstance(axis, int) else a for a, axis in pairs]

        return torch.stack([op(*member(index)) for index in range(batch.batch_size)]), 0

    torch.library.register_vmap(op, run_each, lib=_LIBRARY)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, definition.fake, lib=_LIBRARY)
    if not hasattr(definition, "backward"):
        return op  # type: ignore[no-any-return]
    torch.library.register_autograd(
        op, definition.backward, setup_context=definition.setup_context, lib=_LIBRARY
    )

    # torch.library takes no forward derivative, and would silently drop the tangents.
    members = {
        key: staticmethod(getattr(definition, key)) for key in ("setup_context", "backward", "jvp")
    }
    members["forward"] = staticmethod(lambda *arguments: op(*arguments))
    function: Any = type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

    def call(*arguments: Any) -> Any:
        return function.apply(*arguments) if is_transformed() else op(*arguments)

    return call
