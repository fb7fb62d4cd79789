"""Follow an image's cells through the operations that have no rule.

Each function here is told of one call, after it has run. It reports to the rules whatever the call
did to the image's axes, and returns the result's `Cells`. An operation that is not named here must
leave the extent of those axes alone.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..internals import constant, sizes
from ..rules import Rules
from .cells import LOOSE, MAP, SPECTRUM, Cells
from .names import CONTRACTION, INTERPOLATION, PADDING, RECURRENCE, UPSAMPLER, WINDOW, matches

_INTEGERS = int, np.integer, torch.SymInt
_CROPS = {"indexing", "narrow", "split", "split_with_sizes", "tensor_split", "chunk"}
_JOINS = {"cat", "concat", "concatenate", *_CROPS}


class OpCall(NamedTuple):
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    rules: Rules
    cells: Cells  # of the operand that the result takes after
    before: Sequence[int]  # its shape
    after: Sequence[int]  # the result's

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return self.args[position] if position < len(self.args) else default

    def dims(self, position: int, *names: str, default: Any = ()) -> list[int]:
        given = self.argument(position, *names, "dim", "dims", "axis", default=default)
        if isinstance(given, _INTEGERS) and self.name in ("flip", "permute"):
            given = self.args[position:] or given
        given = given if isinstance(given, tuple | list) else [given]
        numbers = [dim for dim in given if isinstance(dim, _INTEGERS) and type(dim) is not bool]
        return [int(dim) % len(self.before) for dim in numbers]


def located(extents: Sequence[int], shape: Sequence[int], near: Sequence[int]) -> Any:
    """Axes of `shape` with a map's extents: those at `near`, else the last such neighbours."""
    rank, count, order = len(shape), len(near), 1 if near[0] <= near[-1] else -1
    starts = reversed(range(rank - count + 1))
    neighbours = [tuple(range(axis, axis + count))[::order] for axis in starts]
    for axes in (tuple(near), *neighbours):
        if min(axes) >= 0 and max(axes) < rank and [shape[a] for a in axes] == list(extents):
            return axes
    return None


def _any_less(first: Sequence[int], second: Sequence[int]) -> bool:
    return any([a < b for a, b in zip(first, second, strict=True)])


def _with_new_extents(call: OpCall, axes: Sequence[int]) -> Cells:
    """The image's axes are now `axes`. Report how their extents have changed."""
    cells, rules = call.cells.at(axes), call.rules
    old, new = call.cells.extents(call.before), cells.extents(call.after)
    if old == new or cells.form != MAP:
        return cells
    rules.resizes(call.name)
    if _any_less(new, old) and call.name not in _CROPS:
        rules.strides(call.name)
    if _any_less(old, new) and not matches(call.name, UPSAMPLER):
        rules.pads(call.name)
    return cells.resized(call.after)


def _any_other(call: OpCall) -> Cells:
    cells, before, after = call.cells, call.before, call.after
    gained, extents = len(after) - len(before), cells.extents(before)
    is_signal = cells.form == MAP and len(extents) == 1
    if is_signal and (matches(call.name, CONTRACTION) or matches(call.name, RECURRENCE)):
        # These take its cells for tokens, as they do an image's flattened ones.
        is_kept = gained == 0 and cells.extents(after) == extents
        cells = cells if is_kept else cells.loose(cells.axes)
    if cells.form == MAP and gained == 0:
        return _with_new_extents(call, cells.axes)
    if cells.form == MAP:
        axes = located(extents, after, [axis + gained for axis in cells.axes])
        if axes is None and len(after) > 1 and not matches(call.name, CONTRACTION):
            call.rules.resizes(call.name)
            call.rules.strides(call.name)
        return cells.at(axes or ())
    if gained == 0 and (call.name in _JOINS or cells.extents(after) == extents):
        return cells
    return cells.at([axis for axis, size in enumerate(after) if size != 1 and size in extents])


def _reduction(call: OpCall) -> Cells:
    cells, before, after = call.cells, call.before, call.after
    if len(after) > len(before) or (cells.form == MAP and math.prod(after) > math.prod(before)):
        return _any_other(call)  # torch.max of two tensors
    if len(after) == len(before):
        return cells.at([axis for axis in cells.axes if after[axis] == before[axis]])
    dims = call.dims(2 if "norm" in call.name or call.name in ("quantile", "kthvalue") else 1)
    return _without(cells, dims) if len(dims) == len(before) - len(after) else cells.loose()


def _without(cells: Cells, dims: Sequence[int]) -> Cells:
    return cells.at([a - sum([dim < a for dim in dims]) for a in cells.axes if a not in dims])


def _permutation(call: OpCall) -> Cells:
    rank = len(call.before)
    order = list(range(rank))
    if call.name == "permute":
        order = call.dims(1)
    elif call.name in ("T", "H", "t"):
        order = order[::-1]
    elif call.name in ("movedim", "moveaxis"):
        moves = list(zip(call.dims(2, "destination"), call.dims(1, "source"), strict=True))
        order = [axis for axis in order if axis not in [source for _, source in moves]]
        for destination, source in sorted(moves):
            order.insert(destination, source)
    else:
        [first] = call.dims(1, "dim0", "axis0", default=-2)
        [second] = call.dims(2, "dim1", "axis1", default=-1)
        order[first], order[second] = second, first
    return call.cells.at([order.index(axis) for axis in call.cells.axes])


def _covering(before: Sequence[int], axis: int, after: Sequence[int]) -> list[int]:
    """The axes over which a reshape spreads `axis`."""
    outer, inner = math.prod(before[:axis]), math.prod(before[: axis + 1])
    return [
        new
        for new in range(len(after))
        if after[new] != 1
        and math.prod(after[:new]) < inner
        and math.prod(after[: new + 1]) > outer
    ]


def _map_after_reshape(cells: Any, spread: list[list[int]], before: Any, after: Any) -> Any:
    """The axes of its rows and columns, if the result is a map again."""
    split = [covering for covering in spread if len(covering) > 1]
    if cells.form == LOOSE and split and len(split[-1]) >= len(cells.size):
        return located(cells.size, after, split[-1][-len(cells.size) :])
    if cells.form == MAP and all([len(covering) == 1 for covering in spread]):
        return located(cells.size, after, [covering[0] for covering in spread])
    if cells.form == MAP and 1 in cells.size:  # an axis of one cell covers nothing
        return located(cells.size, after, [a + len(after) - len(before) for a in cells.axes])
    return None


def _reshape(call: OpCall) -> Cells:
    cells, before, after = call.cells, call.before, call.after
    if tuple(before) == tuple(after):
        return cells
    spread = [_covering(before, axis, after) for axis in cells.axes]
    axes = sorted({new for covering in spread for new in covering})
    if cells.size is None or cells.form == SPECTRUM:
        return cells.at(axes)
    found = _map_after_reshape(cells, spread, before, after)
    if found and all([axis in axes or after[axis] == 1 for axis in found]):
        offsets = cells.grid.image.offset if cells.grid.is_coarse else None
        if offsets is not None and 1 < after[0] < min(before[0], sizes(offsets)[0]):
            raise call.rules.refusal(
                f"{call.name} regroups a batch whose samples each have a grid of their own"
            )
        return cells._replace(form=MAP, axes=found)
    # Flattened cells may share an axis with other things, but not be cut up.
    whole = [axis for axis in axes if after[axis] % math.prod(cells.size) == 0]
    if (cells.form == MAP or not whole) and any([len(covering) > 1 for covering in spread]):
        call.rules.strides(call.name)
    return cells.loose(whole or axes)


def index_parts(index: Any, rank: int) -> list[Any]:
    """An index with an item for each axis, and None for each new one."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        is_mask = isinstance(part, Tensor) and part.dtype == torch.bool
        parts += [part] * part.dim() if is_mask else [None if type(part) is bool else part]
    given = len([part for part in parts if part is not None and part is not ...])
    at = [place for place, part in enumerate(parts) if part is ...] or [len(parts)]
    return parts[: at[0]] + [slice(None)] * (rank - given) + parts[at[0] + 1 :]


def step_of(part: Any) -> int:
    return int(part.step or 1) if isinstance(part, slice) else 1


def _is_scalar(part: Any) -> bool:
    return isinstance(part, _INTEGERS) or (isinstance(part, Tensor) and part.dim() == 0)


def _indexing(call: OpCall) -> Cells:
    cells, rules, before = call.cells, call.rules, call.before
    parts = index_parts(call.args[1], len(before))
    kept = [place for place, part in enumerate(parts) if not _is_scalar(part)]  # result's axes
    places = [place for place, part in enumerate(parts) if part is not None]  # operand's axes
    own = [parts[places[axis]] for axis in cells.axes]  # the parts that index the image
    if any([step_of(part) > 1 for part in own]):
        rules.strides("indexing")
    if len(before) == 4 and before[0] > 1 and not isinstance(parts[places[0]], slice):
        cells = cells.detached()
    call = call._replace(name="indexing", cells=cells)

    def is_list(part: Any) -> bool:
        return not (part is None or isinstance(part, slice) or _is_scalar(part))

    if any([isinstance(part, Tensor) and part.dtype == torch.bool for part in own]):
        return _masked(call)
    if any([is_list(part) for part in own]):
        return _gathered(call)
    if any([is_list(part) for part in parts]):
        return _any_other(call)
    axes = [kept.index(places[axis]) for axis in cells.axes if places[axis] in kept]
    if cells.form == MAP and any([before[a] > 1 for a in cells.axes if places[a] not in kept]):
        rules.resizes("indexing")  # it takes one row or column
    result = cells.at(axes)
    if result.form != MAP:
        return result
    new = result.extents(call.after)
    if rules.is_polyphase and cells.size and not _any_less(new, cells.size):
        return result  # only a margin was cut, and what is left still wraps round
    return _with_new_extents(call, axes)


def _gathered(call: OpCall) -> Cells:
    """Cells picked by position may be anything, a padded copy too if there are enough of them."""
    if call.cells.form == MAP:
        call.rules.resizes(call.name)
        if math.prod(call.after) < math.prod(call.before):
            call.rules.strides(call.name)
        else:
            call.rules.pads(call.name)
    elif call.cells.size and call.cells.axes and math.prod(call.after) < math.prod(call.before):
        call.rules.strides(call.name)
    return call.cells.loose()


def _masked(call: OpCall) -> Cells:
    if call.cells.form == MAP:
        call.rules.strides(call.name)
    return call.cells.loose()


def _along(call: OpCall) -> Cells:
    """Operations that pick or move cells along the axes that they are given."""
    position, default = _ALONG[call.name]
    dims, cells = call.dims(position, default=default), call.cells
    on_image = any([dim in cells.axes and call.before[dim] > 1 for dim in dims])
    is_turned = on_image and call.name in ("flip", "rot90")
    if is_turned or (len(call.before) == 4 and 0 in dims and call.before[0] > 1):
        cells = cells.detached()
    if call.name in ("select", "unbind"):
        if on_image and cells.form == MAP:
            call.rules.resizes(call.name)
        return _without(cells, dims)
    if is_turned and cells.form == MAP:
        return cells.resized(call.after)
    call = call._replace(cells=cells)
    return _gathered(call) if on_image and call.name not in ("flip", "roll") else _any_other(call)


def _sliding(call: OpCall) -> Cells:
    """`Tensor.unfold`, which adds an axis at the end for the cells of each window."""
    if call.dims(1, "dimension")[0] not in call.cells.axes:
        return call.cells
    call.rules.resizes("unfold")
    if call.argument(3, "step") > 1:
        call.rules.strides("unfold")
    return call.cells.loose(call.cells.axes)


def _fourier(call: OpCall) -> Cells:
    cells = call.cells
    if call.name.startswith("fft_i") and cells.form == SPECTRUM and cells.size:
        ndim = len(call.after)
        axes = located(cells.size, call.after, range(ndim - len(cells.size), ndim))
        if axes:
            return cells._replace(form=MAP, axes=axes)
        if call.name.endswith(("2", "n")) or len(cells.size) == 1:  # all back, at another size
            call.rules.strides(call.name)
    elif cells.form == MAP and any([call.after[a] > call.before[a] for a in cells.axes]):
        call.rules.pads(call.name, "zeros")
    return cells._replace(form=SPECTRUM, axes=())


def _padding(call: OpCall) -> Cells:
    widths, rank = call.argument(1, "pad", "padding"), len(call.before)
    mode = call.argument(2, "mode", default="constant") if call.name == "pad" else None
    for place, width in enumerate(widths):
        if rank - 1 - place // 2 in call.cells.axes and width != 0:
            call.rules.resizes(call.name)
            if width > 0:
                is_flattened = call.cells.form == LOOSE and call.cells.size is not None
                copying = None if is_flattened else mode  # it would copy from the wrong rows
                call.rules.pads(call.name, "zeros" if mode == "constant" else copying)
    return call.cells.resized(call.after)


def _window(call: OpCall) -> Cells:
    """Convolutions, pools and resamplers that have no rule."""
    name, cells, rules, before, after = call.name, call.cells, call.rules, call.before, call.after
    count = _spatial_axes(name) or len(before) - 2
    slid = [axis for axis in cells.axes if axis >= len(before) - count]
    if not slid:
        return _any_other(call)
    mode, widths = _own_padding(call, count)
    if any([widths[axis - len(before)] for axis in slid]):
        rules.pads(name, mode)
    if len(after) != len(before):
        rules.resizes(name)
        rules.strides(name)
        return cells.loose(range(2, len(after)))
    changed = [axis for axis in slid if after[axis] != before[axis]]
    if "pool" in name and changed and all([after[axis] == 1 for axis in changed]):
        return _reduction(call)
    if changed:
        rules.resizes(name)
        if any([after[axis] < before[axis] for axis in changed]):
            rules.strides(name)
        style = call.argument(3, "mode", default="nearest") if name == "interpolate" else name
        if matches(style, INTERPOLATION):
            rules.interpolates(name)
    return cells.resized(after)


def _own_padding(call: OpCall, count: int) -> tuple[str | None, list[Any]]:
    """The mode in which a window pads, and whether it does along each of its `count` axes."""
    position = _padding_position(call.name)
    if position is None:
        return None, [not matches(call.name, UPSAMPLER) and "adaptive" not in call.name] * count
    widths = call.argument(position, "padding", default=0) if position else 0
    if "pool" in call.name and call.argument(4 if "avg" in call.name else 5, "ceil_mode") is True:
        return None, [True] * count
    if isinstance(widths, str):
        kernel = sizes(call.argument(1, "weight"))[2:]
        return "zeros", [widths == "same" and taps > 1 for taps in kernel]
    widths = list(widths) if isinstance(widths, tuple | list) else [widths]
    return "zeros", widths if len(widths) == count else [any(widths)] * count


def _opaque(call: OpCall) -> Cells:
    """Operations that may read any cell, such as `grid_sample` or another library's."""
    if call.cells.axes:
        call.rules.pads(call.name)
        if call.cells.extents(call.before) != list(call.after[-len(call.cells.axes) :]):
            call.rules.strides(call.name)
    return _any_other(call)


@constant
def _spatial_axes(name: str) -> int:
    """How many a window has, or 0 if its name does not say."""
    found = re.search(r"([123])d", name)
    return int(found[1]) if found else 2 if name in ("fold", "unfold", "im2col", "col2im") else 0


@constant
def _padding_position(name: str) -> int | None:
    """Where a window takes its `padding`: 0 if it has none, and None if we do not know it."""
    known = {
        r"conv(_transpose)?[123]d|convolution|fold|col2im|max_unpool[123]d": 4,
        r"(max|avg)_pool[123]d(_with_indices)?|unfold|im2col": 3,
        r"(lp|fractional_max)_pool[123]d(_with_indices)?|pixel_unshuffle": 0,
    }
    return next((place for names, place in known.items() if matches(name, names)), None)


# The position of each one's axes among its arguments, and their default.
_ALONG = {
    "flip": (1, ()), "rot90": (2, (0, 1)), "roll": (2, ()), "select": (1, ()), "unbind": (1, 0),
    "gather": (1, ()), "index_select": (1, ()), "take_along_dim": (2, ()), "scatter": (1, ()),
    "scatter_add": (1, ()), "scatter_reduce": (1, ()), "index_add": (1, ()), "index_copy": (1, ()),
    "diff": (2, -1),
}  # fmt: skip
# The first pattern that matches an operation's name gives its follower.
_FOLLOWERS: dict[str, Callable[[OpCall], Cells]] = {
    "sum|nansum|mean|nanmean|prod|amax|amin|aminmax|max|min|argmax|argmin|std|var|std_mean|"
    "var_mean|norm|linalg_norm|linalg_vector_norm|logsumexp|median|nanmedian|mode|quantile|"
    "kthvalue|any|all|count_nonzero": _reduction,
    "permute|transpose|swapaxes|swapdims|movedim|moveaxis|t|T|H|mT|mH|adjoint": _permutation,
    "view|reshape|view_as|reshape_as|flatten|unflatten|ravel|squeeze|unsqueeze": _reshape,
    "getitem": _indexing,
    "|".join(_ALONG): _along,
    "masked_select": _masked,
    "take|as_strided|index": _gathered,
    r"Tensor\.unfold": _sliding,
    ".*::.*|grid_sample|grid_sampler(_[23]d)?|slice_scatter|gradient": _opaque,
    "fft_(?!.*shift).*": _fourier,
    PADDING: _padding,
    WINDOW: _window,
    ".*": _any_other,
}


@constant
@functools.cache
def _pattern_for(name: str) -> str:
    return next(pattern for pattern in _FOLLOWERS if matches(name, pattern))


def _is_another_image(call: OpCall, result: Cells) -> bool:
    """Whether the result has other samples, or is a slice of an input's channels."""
    before, after = call.before, call.after
    if len(before) == len(after) == 4 and before[0] != after[0]:
        return True
    is_slice = call.name in (*_CROPS, "getitem", "unbind", "select") and before != after
    return call.cells.is_input and is_slice and call.cells.extents(before) == result.extents(after)


def follow(call: OpCall) -> Cells:
    """The cells of a call's result."""
    name, cells, before, after = call.name, call.cells, call.before, call.after
    follower = _FOLLOWERS[_pattern_for(name)]
    if not cells.axes and follower is not _fourier:
        return cells
    if follower is _any_other and before == after and cells.size == tuple(before[2:]):
        return cells  # the usual case, of an operation on each cell of a map
    is_cellwise = follower in (_any_other, _indexing) and "norm" not in name
    if call.rules.is_polyphase and not is_cellwise and cells.has_margin(before):
        raise call.rules.refusal(f"{name} takes a padded map, which only a 2-D window may")
    result = follower(call)
    is_given_a_batch = len(before) < len(after) == 4 and result.axes == (2, 3)
    if is_given_a_batch and cells.size is None and cells.extents(before) == list(after[2:]):
        return result._replace(form=MAP, size=tuple(after[2:]))  # so the input was an image
    keeps_samples = follower in (_reshape, _permutation) or result.form != MAP
    return result if keeps_samples or not _is_another_image(call, result) else result.detached()
