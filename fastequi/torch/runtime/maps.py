"""What one pass through a model knows about its tensors."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ...problem.geometry import looks_like_a_photo
from ..internals import sizes, untraced
from ..rules import Rules
from .cells import LOOSE, MAP, PADDED_WEIGHT, Cells
from .grids import PIXELS, Image, PhaseGrid, lcm

# What the parts of a model, called one by one, hand on to each other. Both die with the tensors.
HANDED_ON: Any = WeakTensorKeyDictionary()
_CHOOSERS: Any = WeakTensorKeyDictionary()
_NESTED = tuple, list, dict


def found_in(items: Iterable[Any], kind: type) -> list[Any]:
    """The instances of `kind` among `items`, and in the lists, tuples and dicts there."""
    found = []
    for item in items:
        if issubclass(type(item), kind):  # several times quicker than `isinstance` for tensors
            found.append(item)
        elif isinstance(item, _NESTED):
            found += found_in(item.values() if isinstance(item, dict) else item, kind)
    return found


class _Known:
    """A `WeakTensorKeyDictionary` for one pass, at a fifth of the cost: dead entries just stay."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Cells]] = {}

    def __setitem__(self, x: Tensor, cells: Cells) -> None:
        self._entries[id(x)] = weakref.ref(x), cells

    def get(self, x: Tensor) -> Cells | None:
        entry = self._entries.get(id(x))
        return entry[1] if entry and entry[0]() is x else None

    def items(self) -> list[tuple[Tensor, Cells]]:
        entries = [(reference(), cells) for reference, cells in self._entries.values()]
        return [(x, cells) for x, cells in entries if x is not None]


def guess(x: Tensor, grid: PhaseGrid) -> Cells:
    """The cells of an input, which only its shape tells of."""
    shape, rank = sizes(x), x.dim()
    if rank not in (3, 4):  # a plane or a signal, or else a batch of volumes with channels
        return Cells(LOOSE, tuple(range(2 if rank > 4 else 0, rank)), grid, is_input=True)
    axes = (rank - 3, rank - 2) if untraced(_is_photo, shape) else (rank - 2, rank - 1)
    return Cells(MAP if rank == 4 else LOOSE, axes, grid, is_input=True).resized(shape)


def _is_photo(shape: Sequence[int]) -> bool:
    return isinstance(shape[-1], int) and shape[-1] <= 4 and looks_like_a_photo(shape)


class Maps:
    """The `Cells` of every tensor that came from the pass's inputs."""

    def __init__(self, earlier: Any = None) -> None:
        """`earlier` holds the cells of tensors from before the pass, and is given the new ones."""
        self.known: Any = {} if torch.compiler.is_dynamo_compiling() else _Known()
        self.earlier = earlier
        self._levels: list[tuple[int, Cells]] = []  # each grid so far, with its batch size
        self._by_shape: dict[tuple[int, ...], Cells] = {}  # what 1-D and 3-D layers have taken

    def take(self, inputs: list[Tensor], is_whole: bool) -> None:
        """Each input is an image of its own, unless it comes with a grid."""
        given = [None if self.earlier is None else self.earlier.get(x) for x in inputs]
        copies: list[tuple[Image, Image]] = []
        for x, cells in zip(inputs, given, strict=True):
            if x.dim() == 0 or self.known.get(x):
                continue
            if cells is None or (is_whole and not cells.grid.is_coarse):
                grid = PhaseGrid(Image(PIXELS, None if is_whole else PIXELS))
                cells = cells._replace(grid=grid) if cells and cells.form == MAP else guess(x, grid)
            else:
                image = _copied_image(cells, given, copies)
                cells = cells._replace(grid=PhaseGrid(image, cells.grid.step))
            self.put(x, cells, is_level=True)

    def hand_on(self, inputs: list[Tensor], rules: Rules) -> None:
        for x in inputs:
            cells = self.known.get(x)
            if self.earlier is HANDED_ON and cells and cells.grid.image.chooser:
                _check_one_chooser(x, cells.grid.image.chooser, rules)
        for x, cells in self.known.items():
            if not any([x is given for given in inputs]):
                self.earlier[x] = cells

    def put(self, x: Tensor, cells: Cells, is_level: bool = False) -> None:
        self.known[x] = cells
        if is_level and cells.is_upright(4) and x.dim() == 4:
            samples = sizes(x)[0]
            for level in self._alike(samples, cells.size):
                if level.grid == cells.grid:
                    return
            self._levels.append((samples, cells))

    def _alike(self, samples: int, size: Any) -> list[Cells]:
        return [cells for count, cells in self._levels if count == samples and cells.size == size]

    def of(self, x: Tensor, rules: Rules, must_know: bool) -> Cells | None:
        """None if `x` did not come from an input, as far as one can tell.

        A map may have come through code that we do not see, or back from autograd's storage. It is
        then known by its size. If that fits several grids and we `must_know`, it is an error.
        """
        cells = self.known.get(x)
        if cells is None and self.earlier is not None:
            cells = self.earlier.get(x)
        if cells is not None or isinstance(x, nn.Parameter) or x.dim() != 4:
            return cells
        shape, is_transposed = sizes(x), x.stride(2) < x.stride(3) and min(sizes(x)[2:]) > 1
        size = (shape[3], shape[2]) if is_transposed else (shape[2], shape[3])
        alike = self._alike(shape[0], size)
        if len(alike) > 1 and rules.is_polyphase:
            if not must_know:
                return None  # more likely noise, or a constant
            raise rules.refusal(
                "it takes a map that may belong to any of several images. Saved-tensor hooks, "
                "nested checkpoints and code outside PyTorch hide where a map came from"
            )
        return alike[-1].at((3, 2) if is_transposed else (2, 3)) if alike else None

    def recalled(self, x: Tensor, cells: Cells | None, is_resumed: bool) -> Cells | None:
        """A checkpoint's input may come back from storage, and must get the rule that it had."""
        if torch.compiler.is_compiling():
            return cells
        if cells and not is_resumed:
            self._by_shape[tuple(sizes(x))] = cells
        return cells or (self._by_shape.get(tuple(sizes(x))) if is_resumed else None)

    def under_window(self, x: Tensor, rules: Rules) -> Cells | None:
        """The cells of what a 2-D window is about to slide over, which is most likely a map."""
        cells, rank = self.of(x, rules, must_know=True), x.dim()
        if cells and cells.is_upright(rank):
            return cells
        check_is_data(cells, rules)
        size, axes = tuple(sizes(x)[-2:]), (rank - 2, rank - 1)
        if math.prod(size) == 1:  # one value for each channel, which no shift changes
            return cells and cells.loose()
        grid = PhaseGrid(Image())
        if cells and cells.form == MAP:
            if cells.grid.is_coarse:
                return cells  # `LayerCall` refuses to stride over it
            grid = cells.grid.detached()
        elif cells and (cells.size == size or (cells.size is None and axes[1] in cells.axes)):
            grid = cells.grid
        elif cells and cells.size and cells.axes and rules.is_polyphase:
            return cells
        return Cells(MAP, axes, grid, size)


def check_is_data(cells: Cells | None, rules: Rules) -> None:
    if cells and cells.form == PADDED_WEIGHT:
        raise rules.refusal(
            "it slides over a tensor that F.pad filled with a constant, since that tensor came "
            "from no input and could have been a kernel. Use the layer's own padding"
        )


def _copied_image(cells: Cells, given: list[Any], copies: list[tuple[Image, Image]]) -> Image:
    """The image of `cells`, keeping only those grids that the inputs lie on."""
    image, step = cells.grid
    for original, copy in copies:
        if original is image:
            return copy
    for other in given:
        if other and other.grid.image is image:
            step = lcm(step, other.grid.step)
    copies.append((image, image.up_to(step)))
    return copies[-1][1]


def _check_one_chooser(x: Tensor, chooser: tuple[str, str], rules: Rules) -> None:
    """Two branches that are called from outside would be added up there, out of line."""
    model, layer = _CHOOSERS.setdefault(x, chooser)
    if model == chooser[0] and layer != chooser[1]:
        raise rules.refusal(
            f"layers {layer!r} and {chooser[1]!r} would each choose a grid for the same map. Call "
            "them from one method of the model or, if their results never meet, give each a clone"
        )
