"""Find the band along the output's edges in which it does not follow the input."""

import numpy as np

from ..problem.arrays import Array
from ..problem.options import Pair
from .meter import AxisMotion, Errors, Meter, Motions, along
from .motion import changes_inside, guess_motion
from .numerics import loudness, widened
from .rounding import MARGIN

# In tolerances. Beside a larger error than the first, small ones are rounding and no tail of it.
# One over the second is a clear end of the band even if rounding goes on behind it.
_CLIFF, _CLEAR_END = 1000, 30
_LEAST_CLEAR = 3  # depths behind a tail, to show that it has ended


def find_band(meter: Meter, maps: dict[Pair, Errors], motions: Motions) -> tuple[list[int], bool]:
    """The narrowest band that holds every real error, and the tail in which those die away.

    The result is its width along each axis, and whether it may go on below the rounding.
    """
    widths = [0, 0]
    # A shift along one axis shows that axis's band alone, so those go first.
    for shift in sorted(maps, key=all):
        wrong = np.nonzero(maps[shift].is_real & interior(shift, motions, widths))
        down, across = (motions[axis].depths(shift[axis])[wrong[axis]] for axis in (0, 1))
        # After a diagonal shift, an error goes to the band that has to grow least to hold it.
        by_rows = down - widths[0] <= across - widths[1] if all(shift) else bool(shift[0])
        for axis, depths in enumerate((down[by_rows], across[np.logical_not(by_rows)])):
            widths[axis] = max(widths[axis], int(depths.max(initial=-1)) + 1)
    if meter.is_given:
        return widths, False
    tails = [_with_tail(meter, maps, motion, widths[motion.axis]) for motion in motions]
    return [width for width, _ in tails], any(fades for _, fades in tails)


def interior(shift: Pair, motions: Motions, widths: list[int]) -> Array:
    down, across = (motions[axis].depths(shift[axis]) >= widths[axis] for axis in (0, 1))
    return np.outer(down, across)


class _Profile:
    """The errors of the shifts along one axis, in tolerances, by their depth from the edges."""

    def __init__(self, maps: dict[Pair, Errors], motion: AxisMotion) -> None:
        axis = motion.axis
        shifts = [shift for shift in maps if shift[axis] and not shift[1 - axis]]
        self.mean, self.largest, counts = np.zeros((3, (motion.outputs + 1) // 2))
        for shift in shifts:
            depths, excess = motion.depths(shift[axis]), np.minimum(maps[shift].excess, 2 * _CLIFF)
            inside = depths >= 0
            np.add.at(counts, depths[inside], 1)
            np.add.at(self.mean, depths[inside], excess.mean(1 - axis)[inside])
            np.maximum.at(self.largest, depths[inside], excess.max(1 - axis)[inside])
        self.mean /= np.maximum(counts, 1)

    def end(self, width: int, factor: float = MARGIN) -> int:
        """The first depth from `width` on that does not stand out from the deepest ones."""
        end = (width + len(self.mean)) // 2
        for _ in range(2):  # the second time, against all that lies behind the first end
            rounding, end = self.mean[end:].max(initial=0), width
            while end < len(self.mean) and self.mean[end] > factor * rounding:
                end += 1
        return end

    def is_exact_from(self, width: int) -> bool:
        return width < len(self.mean) and not self.largest[width:].any()


def _with_tail(
    meter: Meter, maps: dict[Pair, Errors], motion: AxisMotion, width: int
) -> tuple[int, bool]:
    """Each layer carries the border's error further in, and weakens it."""
    if not 0 < 2 * width < motion.outputs:
        return width, False
    profile = _Profile(maps, motion)
    is_cliff = profile.largest[width - 1] > _CLIFF and profile.largest[width] < 1 / MARGIN
    if is_cliff and not profile.largest[-1]:  # a loop's last few cells may round in their own way
        return width, False
    width = profile.end(width)
    if (loud := _with_loud_edges(meter, motion)) is not None:
        end = loud.end(width)
        if loud.is_exact_from(end) and profile.is_exact_from(end):
            return end, max(loud.largest[end - 1], profile.largest[end - 1]) <= 1
    is_exact = profile.is_exact_from(width)
    fades = profile.largest[width - 1] <= (1 if is_exact else _CLEAR_END)
    fades |= profile.end(width, 2) > width
    if fades and not is_exact and width + _LEAST_CLEAR > len(profile.mean):
        return motion.outputs, fades
    return width, fades


def _with_loud_edges(meter: Meter, motion: AxisMotion) -> _Profile | None:
    """Huge values on the edges of x lift the faintest part of a tail above the last bit."""
    huge, image = loudness(meter.probe.host.dtype), widened(meter.probe.image).copy()
    if huge == 1:
        return None
    edges = np.moveaxis(image, 2 + motion.axis, 0)
    edges[[0, -1]] = np.random.default_rng(0).standard_normal(edges[:2].shape) * huge
    if (probe := meter.probe.with_image(image)) is None:
        return None
    loud, shifts = meter._replace(probe=probe), (motion.stride, -motion.stride)
    return _Profile({along(motion.axis, n): loud.errors_along(motion, n) for n in shifts}, motion)


def is_border(meter: Meter, maps: dict[Pair, Errors], motions: Motions, widths: list[int]) -> bool:
    """Whether the bands leave something that moved, and begin at the edges as padding's do."""
    for axis, (motion, width) in enumerate(zip(motions, widths, strict=True)):
        if width >= motion.outputs or not changes_inside(meter, motion, width):
            return False
        if width and motion.step:
            unit = along(axis, motion.stride)
            at_edges = maps[unit].real_lines(axis)[motion.depths(motion.stride) == 0]
            is_busy = np.mean(meter.change(unit).is_real.take([0, -1], axis)) > 0.5
            if is_busy and not at_edges.any():
                return False
    return True


def is_worst_at_edges(meter: Meter) -> bool:
    """Whether a border explains most of an error that covers the image.

    It is judged at half a turn, where a gradual dependence on position is as large anywhere.
    """
    for axis in (0, 1):
        (size, outputs), halves = meter.sizes(axis), set()
        for stride in meter.strides(axis):
            half, motion = size // 2 // stride * stride, guess_motion(meter, axis, stride)
            fits_the_shapes = abs(motion.step * size / stride / outputs - 1) <= 0.3
            if half in halves or not fits_the_shapes:
                continue
            halves.add(half)
            lines = np.minimum(meter.errors_along(motion, half).mean, 1).mean(1 - axis)
            at_edges = lines[motion.depths(half) <= 0]
            if at_edges.size and at_edges.mean() > 4 * np.median(lines) > 0:
                return True
    return False
