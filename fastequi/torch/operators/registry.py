"""Register an operator with `torch.library`, with its shapes and its derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...cpu.engine import threads
from ...interop.pytorch import CHANNELS_LAST, has_channels_last
from .. import internals
from ..internals import is_recorded, is_transformed

Operator = Callable[..., Tensor]
_LIBRARY = torch.library.Library("fastequi", "DEF")


def empty_as(model: Tensor, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A result in the memory format that fastequi gives it."""
    is_last = has_channels_last(model) and len(shape) in CHANNELS_LAST
    form = CHANNELS_LAST[len(shape)] if is_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype or model.dtype, device=model.device, memory_format=form)


def _hashable(arguments: Any) -> list[Any]:
    """The dispatcher hands over lists where its caller had tuples."""
    return [tuple(a) if isinstance(a, list) else a for a in arguments]


def operator(name: str, definition: Any) -> Operator:
    """Register an object with a `schema`, `run` and `fake`.

    ONNX export calls its `portable`, which computes the same with PyTorch's own functions.
    One that reads a result on the host says `waits = True`, which keeps it out of CUDA graphs.
    A differentiable one also has `torch.autograd.Function`'s `setup_context` and `jvp`. Its
    `gradients` returns a function for each tensor, of which only those that are needed run.
    """
    tags = [torch.Tag.pt2_compliant_tag]
    if getattr(definition, "waits", False):
        tags.append(torch.Tag.cudagraph_unsafe)
    _LIBRARY.define(name + definition.schema, tags=tags)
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
        if not internals.needs_dispatcher(arguments[:count]):
            return run(*arguments)
        with internals.below_autograd():
            return op(*arguments)

    torch.library.register_vmap(op, run_each, lib=_LIBRARY)
    _LIBRARY.impl(name, run_dispatched, "CompositeExplicitAutograd")
    torch.library.register_fake(op, definition.fake, lib=_LIBRARY)
    has_derivative = hasattr(definition, "gradients")
    eager = _differentiable(op, evaluate, count, definition) if has_derivative else evaluate

    def call(*arguments: Any) -> Any:
        if not is_recorded():
            return eager(*arguments)
        if not internals.is_exported_to_onnx():
            return op(*arguments)
        if not hasattr(definition, "portable"):
            raise ValueError(f"ONNX has no {name}, which polyphase models need; use torch.export")
        return definition.portable(*arguments)

    return call


def composite(name: str, schema: str, function: Operator) -> Operator:
    """Register a function of other operators, which a tracer will record as one."""
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, lambda *given: function(*_hashable(given)), "CompositeImplicitAutograd")
    return getattr(torch.ops.fastequi, name).default


class _Options(tuple[Any, ...]):
    """The arguments after the tensors, as one. `vmap` would seek tangents within a plain tuple."""


def _flat(arguments: Any) -> Any:
    return arguments[:-1] + arguments[-1]


def _differentiable(op: Any, evaluate: Operator, count: int, definition: Any) -> Operator:
    """Register the derivative for compilers and tracers, and return the quicker eager call."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        arguments = _flat(arguments)
        result = evaluate(*arguments)
        definition.setup_context(ctx, arguments, result)
        return result

    def backward(ctx: Any, grad: Tensor) -> Any:
        gradients, needs = definition.gradients(ctx, grad), enumerate(ctx.needs_input_grad)
        return tuple([gradients[index]() if is_needed else None for index, is_needed in needs])

    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        definition.setup_context(ctx, _hashable(inputs), output)

    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)

    def function(**members: Any) -> Any:
        name = "Fastequi" + type(definition).__name__.lstrip("_")
        static = {key: staticmethod(member) for key, member in members.items()}
        return type(name, (torch.autograd.Function,), {**static, "generate_vmap_rule": True})

    # This form costs tens of microseconds less.
    eager = function(forward=forward, backward=backward)
    # torch.library takes no forward derivative, and would silently drop the tangents.
    transformed = function(
        forward=lambda *arguments: op(*_flat(arguments)),
        setup_context=lambda ctx, inputs, output: setup_context(ctx, _flat(inputs), output),
        backward=backward,
        jvp=definition.jvp,
    )

    def call(*arguments: Any) -> Any:
        if is_transformed():
            return transformed.apply(*arguments[:count], _Options(arguments[count:]))
        if torch.is_grad_enabled():
            return eager.apply(*arguments[:count], arguments[count:])
        return evaluate(*arguments)

    return call
