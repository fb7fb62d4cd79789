"""Which axes of a tensor hold an image's cells."""

from collections.abc import Sequence
from typing import NamedTuple

from ...problem.options import Pair
from .grids import PhaseGrid

MAP = "map"  # the axes are the rows and the columns, or all those of a signal or a volume
LOOSE = "loose"  # the axes, if any, may hold cells: flattened, reduced to a strip, or only guessed
SPECTRUM = "spectrum"
PADDED_WEIGHT = "padded weight"  # padded with zeros as written, since it came from no input


class Cells(NamedTuple):
    form: str
    axes: tuple[int, ...]
    grid: PhaseGrid
    size: tuple[int, ...] | None = None  # of the map, less the margin of an explicit padding
    margin: Pair = (0, 0)  # above and to the left of it
    is_input: bool = False  # until a window has slid over it
    has_padded_channels: bool = False  # by F.pad on an input, which a volume's depth may have been

    def extents(self, shape: Sequence[int]) -> list[int]:
        return [shape[axis] for axis in self.axes]

    def is_upright(self, ndim: int, rank: int = 2) -> bool:
        """Whether this is a map of `rank` axes, which are the last of the tensor's."""
        axes = self.axes
        is_map = self.form == MAP and len(axes) == rank
        return is_map and axes[0] == ndim - rank and axes[-1] == ndim - 1

    def are_under_window(self, shape: Sequence[int], reached: Sequence[int]) -> bool:
        """Whether a 1-D or 3-D window over these axes of a batch slides over a map of its rank."""
        rank, slid = len(shape) - 2, [axis for axis in reached if axis in self.axes]
        if self.size is None:  # nothing is known, so the window tells
            return True
        if len(self.size) != rank:  # an input of four axes is only taken for images at first
            return self.is_input and bool(slid) and all([shape[a] in self.size for a in slid])
        if any([axis >= 2 for axis in self.axes]):
            return True
        # With no cells left it is a decoder's first map, unless the window runs across channels.
        return self.form != MAP and not (rank == 1 and shape[1] == 1)

    def has_margin(self, shape: Sequence[int]) -> bool:
        return self.form == MAP and tuple(self.extents(shape)) != self.size

    def at(self, axes: Sequence[int]) -> "Cells":
        """A map that loses one of its axes is no longer one."""
        form = LOOSE if self.form == MAP and len(axes) != len(self.axes) else self.form
        return Cells(form, tuple(axes), *self[2:])

    def resized(self, shape: Sequence[int]) -> "Cells":
        return self._replace(size=tuple(self.extents(shape))) if self.form == MAP else self

    def loose(self, axes: Sequence[int] = ()) -> "Cells":
        return self._replace(form=LOOSE, axes=tuple(axes))

    def detached(self) -> "Cells":
        return self._replace(grid=self.grid.detached())
