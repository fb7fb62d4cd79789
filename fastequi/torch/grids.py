"""The polyphase grids of one pass through a model.

The first layer that strides over maps of some size picks their grid, and every other keeps to it.
All maps of one size thus lie on one grid, so any branches can be added or joined.
"""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import sampling


class Pass:
    def __init__(self) -> None:
        self.rules: Any = None  # of the innermost converted module that is running
        self.padded: Any = None  # the last explicit padding: its result and its widths
        self._phases: list[tuple[Any, Tensor]] = []
        self._seen: list[Any] = []

    def visit(self, name: str, x: Tensor) -> None:
        """A layer with weights that runs again has a new image, which needs grids of its own."""
        visit = name, _place(x, (1, 1))
        if visit in self._seen:
            self._phases = [pair for pair in self._phases if pair[0][1] > x.shape[2]]
            self._seen = [other for other in self._seen if other[1][1] > x.shape[2]]
        self._seen.append(visit)

    def phase(self, place: tuple[int, ...]) -> Tensor | None:
        """The phase that earlier layers chose for a stride, perhaps in several smaller ones."""
        images, rows, columns, down, along = place
        for known, first in self._phases:
            if known == place:
                return first
            first_down, first_along = known[3:]
            if known[:3] == place[:3] and down % first_down == 0 and along % first_along == 0:
                smaller = rows // first_down, columns // first_along
                rest = self.phase((images, *smaller, down // first_down, along // first_along))
                if rest is not None:
                    return first + rest * rest.new_tensor(known[3:])
        return None

    def align(self, x: Tensor, stride: Sequence[int]) -> Tensor:
        """Shift each sample so that a plain stride lands on its grid."""
        phase = self.phase(_place(x, stride))
        if phase is None:
            phase = sampling.strongest_phase(x.detach(), stride)
            self._phases.append((_place(x, stride), phase))
        return sampling.roll(x, -phase)

    def restore(self, x: Tensor, stride: Sequence[int]) -> Tensor:
        """Undo `align` on maps that were upsampled again."""
        phase = self.phase(_place(x, stride))
        return x if phase is None else sampling.roll(x, phase)


def _place(x: Tensor, stride: Sequence[int]) -> tuple[int, ...]:
    return x.shape[0], x.shape[2], x.shape[3], stride[0], stride[1]


running = threading.local()


def current() -> Pass:
    """A layer that is called on its own makes a pass of its own."""
    return getattr(running, "value", None) or Pass()
