"""Checkpointing runs part of a model again in the backward pass, where the rules must hold too.

A checkpoint does so either when a saved tensor is unpacked, or in the `backward` of a custom
`torch.autograd.Function`. Whenever a pass finds itself inside one of the two, it arranges to be
resumed there. No particular implementation of checkpointing is assumed.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks

from .. import internals
from ..rules import Rules

Resume = Callable[[], Any]  # gives a pass, to be entered, with the rules and maps of the moment


class _Unpacking:
    def __init__(self, unpack: Callable[[Any], Any], resume: Resume) -> None:
        self.unpack, self.resume = unpack, resume

    def __call__(self, packed: Any) -> Any:
        resumed = self.resume()
        return resumed.run(resumed.rules, self.unpack, (packed,), {})


class _Backward:
    """A custom function's `backward` must repeat whatever the rules changed in its `forward`."""

    def __init__(self, node: Any, resume: Resume, rules: Rules) -> None:
        self.resume, self.rules, self.name = resume, rules, type(node).__name__
        self.changed: set[str] = set()
        self._running: Any = None
        node.register_prehook(self._enter)
        node.register_hook(self._exit)

    def _enter(self, *_: Any) -> None:
        if self.changed:
            # If `backward` raises, autograd itself restores the stack of modes.
            self._running = self.resume().__enter__()

    def _exit(self, *_: Any) -> None:
        if self.changed:
            self._running.__exit__(None, None, None)
            if left_out := self.changed - self._running.watcher.changed:
                raise _handwritten(self.rules, self.name, min(left_out))


def _handwritten(rules: Rules, function: str, operation: str) -> ValueError:
    return rules.refusal(
        f"the rules change {operation} in {function}. Its backward must run that again, or it "
        "would give the old gradient. Leave the gradient to autograd"
    )


def _contexts() -> list[Any]:
    """Those of the custom functions whose `forward` is running, innermost first."""
    contexts: list[Any] = []
    frame = inspect.currentframe() if internals.is_in_custom_forward() else None
    while frame:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            contexts += [first] if isinstance(first, FunctionCtx) else []
        frame = frame.f_back
    return contexts


class Watcher:
    """Looks out, on behalf of one pass, for the checkpoints that start inside it."""

    def __init__(self) -> None:
        is_compiled = torch.compiler.is_dynamo_compiling()
        self._outer_hooks = None if is_compiled else internals.saved_tensor_hooks()
        self._outer_contexts = 0 if is_compiled else len(_contexts())
        self._needs_gradients = torch.is_grad_enabled()
        self.changed: set[str] = set()  # by the rules, while autograd was recording

    def _inner_contexts(self) -> list[Any]:
        contexts = _contexts()
        return contexts[: len(contexts) - self._outer_contexts]

    def look(self, rules: Rules, resumer: Callable[[], Resume]) -> None:
        """Call this before each operation."""
        hooks = internals.saved_tensor_hooks()
        if hooks and hooks != self._outer_hooks and not isinstance(hooks[1], _Unpacking):
            # The checkpoint will pop ours in the place of its own.
            ours = saved_tensors_hooks(hooks[0], _Unpacking(hooks[1], resumer()))
            ours.__exit__()
            ours.__enter__()
        for context in self._inner_contexts():
            if not hasattr(context, "fastequi_backward"):
                context.fastequi_backward = _Backward(context, resumer(), rules)

    def note(self, rules: Rules, operation: str) -> None:
        """A rule has changed what `operation` computes."""
        contexts = self._inner_contexts()
        if contexts or torch.is_grad_enabled():
            self.changed.add(operation)
        elif self._needs_gradients and internals.is_in_custom_forward():
            raise _handwritten(rules, "a custom function whose forward takes no context", operation)
        for context in contexts:
            context.fastequi_backward.changed.add(operation)
