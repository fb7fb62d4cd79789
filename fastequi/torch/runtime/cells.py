"""Which axes of a tensor hold an image's cells."""

from collections.abc import Sequence
from typing import NamedTuple

from ...problem.options import Pair
from .grids import PhaseGrid

MAP = "map"  # the axes are the rows and the columns
LOOSE = "loose"  # the axes, if any, may hold cells: flattened, reduced to a strip, or of a signal
SPECTRUM = "spectrum"
PADDED_WEIGHT = "padded weight"  # padded with zeros as written, since it came from no input


class Cells(NamedTuple):
    form: str
    axes: tuple[int, ...]
    grid: PhaseGrid
    size: tuple[int, ...] | None = None  # of the map, less the margin of an explicit padding
    margin: Pair = (0, 0)  # above and to the left of it
    is_input: bool = False  # until a window has slid over it

    def extents(self, shape: Sequence[int]) -> list[int]:
        return [shape[axis] for axis in self.axes]

    def is_upright(self, rank: int) -> bool:
        return self.form == MAP and self.axes == (rank - 2, rank - 1)

    def has_margin(self, shape: Sequence[int]) -> bool:
        return self.form == MAP and tuple(self.extents(shape)) != self.size

    def at(self, axes: Sequence[int]) -> "Cells":
        """A map that loses one of its axes is no longer one."""
        form = LOOSE if self.form == MAP and len(axes) != 2 else self.form
        return self._replace(form=form, axes=tuple(axes))

    def resized(self, shape: Sequence[int]) -> "Cells":
        return self._replace(size=tuple(self.extents(shape))) if self.form == MAP else self

    def loose(self, axes: Sequence[int] = ()) -> "Cells":
        return self._replace(form=LOOSE, axes=tuple(axes))

    def detached(self) -> "Cells":
        return self._replace(grid=self.grid.detached())
