"""A pass: one call into a converted model, during which every operation on a tensor is seen.

An operation gets its rule from `LayerCall`. One that has none runs as it is, and `following` then
either finds the image's axes in its result or refuses it.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function

from .. import internals
from ..internals import sizes
from ..operators import sampling
from ..rules import Rules
from . import following, symbolic
from .cells import LOOSE, MAP, PADDED_WEIGHT, SPECTRUM, Cells
from .grids import Image, PhaseGrid
from .layers import PLAIN, RANKED, LayerCall, method_and_rank
from .maps import HANDED_ON, Maps, check_is_data, found_in, guess
from .names import CONTRACTION, PADDING, WINDOW, matches, name_of
from .recomputation import Resume, Watcher

_RULES = {
    **{getattr(functional, name): name for name in RANKED},
    **{getattr(torch, name): name for name in RANKED if name.startswith("max_pool")},
    functional.unfold: "unfold",
    functional.pad: "pad",
    internals.c_pad: "pad",
    functional.interpolate: "interpolate",
    functional.upsample: "interpolate",
    functional.upsample_nearest: "interpolate",
    torch.mean: "mean",
    Tensor.mean: "mean",
    Tensor.__getitem__: "getitem",
    operator.getitem: "getitem",
}
_GLOBAL = "adaptive_avg_pool", "adaptive_max_pool", "mean"  # their rules only fix the rounding
_TAKE_A_TEMPLATE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
internals.show_modes_everything()


class ModelPass(TorchFunctionMode):
    def __init__(self, rules: Rules, maps: Maps, is_resumed: bool = False) -> None:
        self.rules = rules  # of the innermost converted module that is running
        self.maps, self.is_resumed = maps, is_resumed
        self.watcher, self._backward_pass = Watcher(), internals.backward_pass()
        self._is_interrupted, self.is_compiled = False, torch.compiler.is_dynamo_compiling()

    def is_awake(self) -> bool:
        """Not during another pass, nor in a backward pass that started within this one."""
        return not self._is_interrupted and self._backward_pass == internals.backward_pass()

    def run(self, rules: Rules, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function` in this pass, which may be running already."""
        other, outer, self.rules = current(), self.rules, rules
        if other and other is not self:
            other._is_interrupted = True
        try:
            if other is self:
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)
        finally:
            self.rules = outer
            if other:
                other._is_interrupted = False

    def watch(self) -> None:
        """`torch.compile` does not take a checkpoint, in which a pass would have side effects."""
        if not self.is_compiled:
            self.watcher.look(self.rules, self._resumer)

    def _resumer(self) -> Resume:
        return functools.partial(ModelPass, self.rules, self.maps, True)

    def _note(self, operation: str) -> None:
        if not self.is_compiled:
            self.watcher.note(self.rules, operation)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() and not self.is_compiled:
            return _eagerly(self.__torch_function__, func, types, args, kwargs)
        kwargs, name = kwargs or {}, name_of(func)
        if name is None or not self.is_awake() or symbolic.has_proxy(types):
            return func(*args, **kwargs)
        self.watch()
        if func is call_layer:
            return self._apply_rule(*method_and_rank(*args[:2]), *args[1:])
        x = args[0] if args else kwargs.get("input")
        rule = _RULES.get(func)
        if rule and isinstance(x, Tensor):
            keywords = {key: value for key, value in kwargs.items() if key != "input"}
            rule, rank = RANKED.get(rule) or (rule, self._rank(rule, x, args[1:], keywords))
            if rank and x.dim() - rank in (1, 2):
                result = self._apply_rule(rule, rank, x, *args[1:], **keywords)
                if result is not NotImplemented:
                    return result
        return self._follow(func, name, args, kwargs)

    def _cells_of(self, x: Tensor) -> Cells | None:
        return self.maps.of(x, self.rules, must_know=self.is_resumed)

    def _rank(self, name: str, x: Tensor, args: Any, kwargs: Any) -> int:
        """Of the rule for an operation whose name does not say, or 0 if it has none."""
        if name in ("getitem", "unfold") or (x.dim() == 4 and name != "pad"):
            return 2
        cells = self._cells_of(x)
        if name == "pad":
            cells = self.maps.recalled(x, cells, self.is_resumed) if x.dim() != 4 else cells
            rank = _padded_rank(x, cells, *args, **kwargs)
        elif name == "mean":
            rank = x.dim() - 2 if cells and cells.is_upright(x.dim(), x.dim() - 2) else 0
        else:
            cells = self.maps.recalled(x, cells, self.is_resumed)
            rank = x.dim() - 2 if cells and cells.axes else 0
        return rank if rank == 2 or (rank in (1, 3) and not self.rules.is_polyphase) else 0

    def _under_window(self, name: str, rank: int, x: Tensor) -> Cells | None:
        if rank == 2:
            return self.maps.under_window(x, self.rules)
        cells = self.maps.recalled(x, self._cells_of(x), self.is_resumed)
        check_is_data(cells, self.rules)
        if cells and cells.has_padded_channels and rank == 3:
            raise self.rules.refusal(
                "F.pad took its volume for a batch of images; give x a batch and a channel axis "
                "before padding it"
            )
        is_one_volume = x.dim() == 4 and name in ("conv", "conv_transpose")
        if cells and cells.is_input and (is_one_volume or (rank == 3 and name == "pad")):
            return cells._replace(form=LOOSE, axes=tuple(range(x.dim() - 3, x.dim())), size=None)
        if cells is None:  # a signal or a volume that the model keeps
            axes = () if isinstance(x, nn.Parameter) else range(x.dim() - rank, x.dim())
            return Cells(LOOSE, tuple(axes), PhaseGrid(Image()))
        return cells

    def _apply_rule(self, name: str, rank: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_window = name not in (*_GLOBAL, "getitem") and x.dim() - rank in (1, 2)
        cells = self._under_window(name, rank, x) if is_window else self._cells_of(x)
        layer = LayerCall(self.rules, cells, rank)
        result = layer.run(name, x, *args, **kwargs)
        if result is not NotImplemented:
            if layer.cells:
                self.maps.put(result, layer.cells, is_level=True)
            if name not in _GLOBAL:
                self._note(name)
        return result

    def _follow(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Run an operation with no rule. Its results take after one operand, the leader."""
        tensors = found_in((args[:1] if name in _TAKE_A_TEMPLATE else args, kwargs), Tensor)
        if not tensors or name.startswith("new_"):
            return func(*args, **kwargs)
        operands = [(x, self._cells_of(x)) for x in tensors]
        if operands[0][1] is None:
            operands[0] = tensors[0], self._suspected(name, tensors[0], args, kwargs)
        if name == "getitem" and operands[0][1]:
            operands = operands[:1]
        known = [(x, cells) for x, cells in operands if cells]
        if not known:
            return func(*args, **kwargs)
        leader, cells = known[0]
        for x, other in known[1:]:
            if _precedence(x, other) > _precedence(leader, cells):
                leader, cells = x, other
        for x, other in known:
            if other.grid.image is not cells.grid.image:
                aligned = self._in_line(name, x, other, cells.grid, cells.extents(sizes(leader)))
                args, kwargs = _replaced((args, kwargs), x, aligned)
        if name in ("setitem", "copy") and known[-1][0] is tensors[-1] is not tensors[0]:
            self._check_write(name, tensors[0], *known[-1])

        before = sizes(leader)
        result = func(*args, **kwargs)
        for y in found_in((result,), Tensor):
            call = following.OpCall(name, args, kwargs, self.rules, cells, before, sizes(y))
            self.maps.put(y, following.follow(call))
        return result

    def _suspected(self, name: str, x: Tensor, args: Any, kwargs: Any) -> Cells | None:
        """`x` came from no input. It may be a kernel, but also an image that the model keeps."""
        if not self.rules.changes_anything:
            return None
        if matches(name, PADDING):
            mode = args[2] if name == "pad" and len(args) > 2 else kwargs.get("mode", "constant")
            if mode == "constant":
                is_changed = self.rules.modes not in (None, ("zeros", "zeros"))
                return Cells(PADDED_WEIGHT, (), PhaseGrid(Image())) if is_changed else None
        elif isinstance(x, nn.Parameter) or not (
            matches(name, WINDOW) or (name == "getitem" and x.dim() == 4)
        ):
            return None
        cells = guess(x, PhaseGrid(Image()))._replace(size=None)
        # A step along the last axis alone is how position encodings pair sines with cosines.
        return cells.loose(cells.axes[:1] if name == "getitem" else cells.axes)

    def _in_line(self, name: str, x: Tensor, cells: Cells, grid: PhaseGrid, extents: Any) -> Tensor:
        """`x`, a map of another image, shifted to line up with maps of `extents` on `grid`."""
        is_map = cells.is_upright(4) and x.dim() == 4
        is_paired = is_map or not matches(name, CONTRACTION)
        if not (is_paired and math.prod(extents) > 1 and cells.extents(sizes(x)) == extents):
            return x
        shifts = grid.lag(cells.grid, self.rules)
        if shifts is None:
            return x
        if not is_map:
            raise self.rules.refusal(f"{name} combines two images' maps that are not (N, C, H, W)")
        self._note(name)
        return sampling.roll(x, shifts)

    def _check_write(self, name: str, target: Tensor, value: Tensor, cells: Cells) -> None:
        """Writing a map into a larger tensor is a way to pad it."""
        whole = internals.viewed_by(target) if name == "copy" else None
        whole = target if whole is None or whole.dim() != target.dim() else whole
        if cells.form == MAP:
            near = [axis + whole.dim() - value.dim() for axis in cells.axes]
            found = following.located(cells.extents(sizes(value)), sizes(whole), near)
            if found is None:
                self.rules.pads("writing to a slice")
                self.rules.strides("writing to a slice")
            elif self.maps.known.get(whole) is None or whole is not target:
                self.maps.put(whole, cells.at(found))
        elif cells.form == SPECTRUM:
            self.maps.put(whole, cells)


def _padded_rank(x: Tensor, cells: Any, pad: Any, mode: str = "constant", value: Any = None) -> int:
    """The rank of the map that `F.pad` is given, or 0 if it is none."""
    ndim = x.dim()
    # Such an input was taken for a batch of images, but only a constant could pad their channels.
    pads_a_volume = len(pad) == 6 and (mode != "constant" if ndim == 4 else any(pad[:4]))
    if cells and cells.is_input and cells.form == MAP and ndim > 3 and pads_a_volume:
        return 3
    if cells and cells.size:
        rank = len(cells.size)
        is_signal = rank == 1 and ndim - 1 in cells.axes  # which nothing can have flattened
        return rank if is_signal or cells.is_upright(ndim, rank) else 0
    rank = 3 if ndim > 4 else 2 if ndim == 4 or (ndim == 3 and len(pad) == 4) else 1
    if cells is None:
        return rank if mode != "constant" else 0  # only a constant could pad a kernel
    has_cells = rank == 2 or all([axis in cells.axes for axis in range(ndim - rank, ndim)])
    return rank if cells.form == LOOSE and has_cells else 0


def _precedence(x: Tensor, cells: Cells) -> tuple[Any, ...]:
    """A result takes after the operand that says most about the image, or else the first such."""
    area = math.prod(cells.extents(sizes(x))) if cells.form == MAP else -1
    was_a_map, is_spectrum = bool(cells.size and cells.axes), cells.form == SPECTRUM
    is_data = cells.form != PADDED_WEIGHT
    return area, was_a_map, is_spectrum, bool(cells.axes), is_data, cells.grid.step


def _replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    if old is new or value is old:
        return new if value is old else value
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_replaced(item, old, new) for item in value])
    return value


def current() -> ModelPass | None:
    for depth in range(internals.function_mode_count() - 1, -1, -1):
        mode = internals.function_mode_at(depth)
        if isinstance(mode, ModelPass):
            return mode if mode.is_awake() else None
    return None


def call_layer(name: str, x: Any, *arguments: Any) -> Any:
    """A method of `LayerCall`, under the rules of the pass if one is running."""
    if isinstance(x, Proxy):
        return symbolic.record(x, call_layer, name, x, *arguments)
    if internals.function_mode_count() and current():
        return handle_torch_function(call_layer, (x,), name, x, *arguments)
    method, rank = method_and_rank(name, x)
    return PLAIN[rank].run(method, x, *arguments)


def call_layer_under(rules: Rules, name: str, x: Any, *arguments: Any) -> Any:
    if rules.downsample or isinstance(x, Proxy) or current():
        return under(rules, lambda x: call_layer(name, x, *arguments), (x,), {}, is_forward=True)
    method, rank = method_and_rank(name, x)
    return LayerCall(rules, None, rank).run(method, x, *arguments)  # a mode alone needs no pass


def _begin(inputs: Any) -> ModelPass:
    """For a graph that `torch.fx` traced."""
    maps = Maps()
    maps.take(found_in(inputs, Tensor), is_whole=True)
    return ModelPass(Rules(), maps)


@torch.compiler.disable(reason="a pass through a converted model compiles as one graph, or not")
def _eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def under(rules: Rules, function: Any, args: Any, kwargs: Any, is_forward: bool) -> Any:
    """Call a converted module's method.

    A graph for part of a pass would run while the pass does, and so get the rules twice. After a
    graph break in a `try` block, `torch.compile` runs this whole function as it is.
    """
    try:
        running = current()
        if torch.compiler.is_dynamo_compiling() and (running is None or running.is_compiled):
            return _call(running, rules, function, args, kwargs, is_forward)
        return _eagerly(_call, running, rules, function, args, kwargs, is_forward)
    finally:
        pass


def _call(
    running: ModelPass | None, rules: Rules, function: Any, args: Any, kwargs: Any, is_forward: bool
) -> Any:
    """Join the running pass, or start one.

    The whole model's `forward` always starts from the pixels. Any other call from outside takes up
    the grids that its inputs were left on, and leaves its own results' for the next.
    """
    is_whole, is_compiling = is_forward and rules.is_whole, torch.compiler.is_compiling()
    if running:
        running.watch()
    if not is_compiling and (proxies := found_in((args, kwargs), Proxy)):
        state = running or ModelPass(rules, Maps())
        return symbolic.trace(
            lambda: state.run(rules, function, args, kwargs), proxies, rules, _begin
        )
    if running and not is_whole:
        return running.run(rules, function, args, kwargs)

    outside = None if is_whole or is_compiling else HANDED_ON
    earlier = running.maps.known if running else outside
    maps, inputs = Maps(earlier), found_in((args, kwargs), Tensor)
    maps.take(inputs, is_whole)
    result = ModelPass(rules, maps).run(rules, function, args, kwargs)
    if earlier is not None:
        maps.hand_on(inputs, rules)
    return result
