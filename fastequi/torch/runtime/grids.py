"""Polyphase grids: which of an image's pixels the cells of a feature map stand on.

The first layer to take an image to some coarseness chooses the grid, and every other keeps to it,
so that a network's branches line up. A grid's pixels are `offset` plus multiples of its `step`.
One offset, that of the coarsest grid so far, therefore gives all the finer ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem.options import Pair
from ..internals import outside_checkpoints, sizes, untraced
from ..operators import sampling
from ..rules import Rules

# Lengths are counted in small parts of a pixel, so that upsampling beyond the pixels divides them.
PIXEL = 2**16 * 3**4 * 5**2 * 7**2 * 11 * 13
PIXELS = PIXEL, PIXEL
_LOST = (
    "A map loses its grid when it is changed outside the model, flipped, or moved within its batch"
)


class Image:
    """The grids chosen so far for one batch of images."""

    def __init__(self, step: Pair = PIXELS, finest: Pair | None = None) -> None:
        self.step = step  # of the coarsest grid
        self.offset: Tensor | None = None  # (samples, 2); None until there is a choice
        self.finest = finest  # if this map may itself lie on a grid that nobody remembers
        self.chooser: tuple[str, str] | None = None  # the model and layer of the first choice

    def up_to(self, step: Pair) -> "Image":
        """A copy that is free to choose again the grids that are coarser than `step`."""
        image = Image(lcm(step, self.finest or PIXELS), self.finest)
        if self.offset is not None and image.step != PIXELS:
            image.offset = self.offset % _factor(image.step, self.offset)
        return image

    def phase(self, fine: Pair, coarse: Pair) -> Tensor | None:
        """For each sample, the first cell of a fine grid that is also on the coarse one."""
        if self.offset is None or not _is_coarse(coarse):
            return None
        return self.offset % _factor(coarse, self.offset) // _factor(fine, self.offset)

    def choose(self, x: Tensor, step: Pair, coarsest: Pair) -> None:
        """Among the coarser grids within those so far, take that on which `x` is strongest."""
        down, along = _ratio(self.step, step)
        known = _rolled(x, self.phase(step, self.step), -1)[..., ::down, ::along]
        phase = sampling.strongest_phase(known, _ratio(coarsest, self.step))
        offset = phase * _factor(self.step, phase)
        self.step, self.offset = coarsest, offset if self.offset is None else self.offset + offset


class PhaseGrid(NamedTuple):
    image: Image
    step: Pair = PIXELS

    @property
    def is_coarse(self) -> bool:
        return _is_coarse(self.step)

    def detached(self) -> "PhaseGrid":
        """For a map that was flipped or whose samples were reordered, so that no offset fits it."""
        step = lcm(self.step, PIXELS)
        return PhaseGrid(Image(step, step if self.is_coarse else self.image.finest), self.step)

    def _for(self, x: Tensor) -> "PhaseGrid":
        offset = self.image.offset
        return self if offset is None or sizes(offset)[0] == sizes(x)[0] else self.detached()

    def coarser(self, x: Tensor, stride: Sequence[int], rules: Rules) -> tuple[Tensor, "PhaseGrid"]:
        """`x` shifted so that a plain stride lands on the chosen grid, and that grid."""
        image = self._for(x).image
        step = self.step[0] * stride[0], self.step[1] * stride[1]
        if lcm(step, image.step) != image.step:
            with outside_checkpoints():
                image.choose(x.detach(), self.step, lcm(step, image.step))
            image.chooser = image.chooser or (rules.model, rules.name)
        return _rolled(x, image.phase(self.step, step), -1), PhaseGrid(image, step)

    def finer(self, y: Tensor, factor: Sequence[int], rules: Rules) -> tuple[Tensor, "PhaseGrid"]:
        """Undo `coarser` on `y`, which was upsampled from a map on this grid."""
        image, step = self._for(y).image, _ratio(self.step, factor)
        if image.finest and lcm(step, image.finest) != step:
            raise rules.refusal(
                f"it upsamples a map whose grid is not known. {_LOST}. Call the whole model, pass "
                "a part's result on as it is, or convert this part by itself"
            )
        if self.step[0] % factor[0] or self.step[1] % factor[1]:
            if self.is_coarse:
                raise rules.refusal(f"upsampling by {tuple(factor)} does not undo its strides")
            return y, PhaseGrid(Image())
        return _rolled(y, image.phase(step, self.step), 1), PhaseGrid(image, step)

    def lag(self, other: "PhaseGrid", rules: Rules) -> Tensor | None:
        """The shift that lines a map of another image up with one of the same size on this grid.

        Each cell here is paired with the first one there that does not lie before it, which is
        a pairing that moves with the two images.
        """
        if other.image is self.image or not (self.is_coarse or other.is_coarse):
            return None
        if other.step != self.step and not other.image.finest:
            return None  # a constant, or an input of lower resolution
        here, there = (grid.image.phase((1, 1), self.step) for grid in (self, other))
        is_known = {self.image.finest, other.image.finest} <= {None, PIXELS}
        if not is_known or here is None or there is None or sizes(here) != sizes(there):
            raise rules.refusal(f"it combines maps whose grids are not both known. {_LOST}")
        return -(there < here).long()


def lcm(first: Sequence[int], second: Sequence[int]) -> Pair:
    return math.lcm(first[0], second[0]), math.lcm(first[1], second[1])


def _is_coarse(step: Pair) -> bool:
    """Whether a grid leaves some pixels out, so that it has to be chosen."""
    return lcm(step, PIXELS) != PIXELS


def _ratio(large: Sequence[int], small: Sequence[int]) -> Pair:
    return large[0] // small[0], large[1] // small[1]


def _factor(pair: Pair, beside: Tensor) -> Tensor | int:
    if pair[0] == pair[1]:
        return pair[0]
    return untraced(lambda: torch.tensor(pair, device=beside.device))


def _rolled(x: Tensor, shifts: Tensor | None, sign: int) -> Tensor:
    return x if shifts is None else sampling.roll(x, sign * shifts)
