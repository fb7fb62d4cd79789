"""`torch.fx.symbolic_trace`. Its proxies have no shapes, so the rules apply when the graph runs."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node, Proxy

from ..rules import Rules


def has_proxy(types: Any) -> bool:
    return bool(types) and any([issubclass(kind, Proxy) for kind in types])


def record(x: Proxy, function: Callable[..., Any], *arguments: Any) -> Any:
    """One node for the whole call."""
    return x.tracer.create_proxy("call_function", function, arguments, {})


def trace(call: Callable[[], Any], inputs: list[Proxy], rules: Rules, begin: Any) -> Any:
    """Trace a method, and turn each of its nodes into `pass.run(rules, function, arguments)`.

    The graph gets that pass from `begin(inputs)`.
    """
    if rules.is_polyphase:
        raise rules.refusal("torch.fx cannot follow its grids; use torch.export or torch.compile")
    state = record(inputs[0], begin, inputs).node
    result = call()
    node = state.next
    while node.op != "root":
        node, current = node.next, node
        if current.target is begin:  # a method that this one called
            current.replace_all_uses_with(state)
            state.graph.erase_node(current)
        elif current.op.startswith("call_") and not hasattr(current.target, "rules"):
            _put_under(rules, current, state)
    return result


def _put_under(rules: Rules, node: Node, state: Node) -> None:
    op, target, arguments = node.op, node.target, node.args
    if op == "call_module":
        with node.graph.inserting_before(node):
            arguments = node.graph.create_node("get_attr", target), *arguments

    def ruled(running: Any, *args: Any, **kwargs: Any) -> Any:
        if callable(target):
            return running.run(rules, target, args, kwargs)
        method = args[0] if op == "call_module" else getattr(args[0], target)
        return running.run(rules, method, args[1:], kwargs)

    name = getattr(target, "__name__", "module" if op == "call_module" else target)
    vars(ruled)["rules"], ruled.__name__ = rules, f"ruled_{name}"
    node.op, node.target, node.args = "call_function", ruled, (state, *arguments)
