"""Find how far the output moves when the input does."""

from collections.abc import Iterator

import numpy as np

from ..problem.arrays import Array
from .meter import AxisMotion, Meter, along
from .numerics import widened

_CANDIDATES = 3  # steps to try for each stride


def find_period(meter: Meter, axis: int) -> int | None:
    """The least shift along an axis whose multiples leave the output as it is."""
    for stride in meter.strides(axis):
        meter.probe.refuse_repeats(axis, stride)
        if not any(meter.change(along(axis, k * stride)).is_real.any() for k in (1, -1, 2)):
            return stride
    return None


def find_motion(meter: Meter, axis: int) -> AxisMotion | None:
    """The least stride along an axis for which some of the output moves with the input."""
    still = meter.motion(axis)
    if still.size == 1:
        return still
    if still.outputs == 1:
        period = find_period(meter, axis)
        return meter.motion(axis, period) if period else None
    for stride, step in _candidates(meter, axis):
        motion = meter.motion(axis, stride, step)
        # Half a turn is its own inverse, so even a mirror follows it.
        if (step == 1 or 2 * stride != still.size) and _holds_inside(meter, motion):
            return motion
    return None


def guess_motion(meter: Meter, axis: int, stride: int | None) -> AxisMotion:
    """Where no shift showed a motion, the shapes' ratio is all there is to measure errors by."""
    size, outputs = meter.sizes(axis)
    stride = stride or max(1, round(size / outputs))
    return meter.motion(axis, stride, max(1, round(stride * outputs / size)))


def _candidates(meter: Meter, axis: int) -> Iterator[tuple[int, int]]:
    """Strides and steps to try. Those that fit the shapes go first, because under polyphase
    sampling a stride near the true one can fit a few shifts by chance."""
    probe, (size, outputs) = meter.probe, meter.sizes(axis)
    for stride in meter.strides(axis):
        if size % stride == 0 and outputs * stride % size == 0:
            probe.refuse_repeats(axis, stride)
            yield stride, outputs * stride // size
    base = _lines(probe.base, axis, meter.scale)
    for stride in meter.strides(axis):
        probe.refuse_repeats(axis, stride)
        moved = _lines(probe.output(along(axis, stride)), axis, meter.scale)
        yield from ((stride, step) for step in _likely_steps(base, moved, meter.rtol + 1e-14))


def _lines(y: Array, axis: int, scale: float) -> Array:
    """Each row or column of an output as one number: its projection on a random direction."""
    cells = np.moveaxis(np.where(np.isfinite(y), widened(y), 0), 2 + axis, 0)
    weights = np.random.default_rng(0).standard_normal(cells[0].size)
    weights /= np.sqrt(np.square(weights).sum())
    return (cells.reshape(len(cells), -1) / scale * weights).sum(1)


def _likely_steps(base: Array, moved: Array, noise: float) -> list[int]:
    """The steps by which most lines of the output have moved."""
    steps = np.arange(1, len(base) // 2 + 1)
    deepest = (len(base) - 1 + steps) // 2  # the line that a border would reach last
    possible = steps[abs(moved[deepest] - base[deepest - steps]) <= 4 * noise].tolist()

    def mismatch(step: int) -> float:
        return float(np.log(abs(moved - np.roll(base, step)) + noise).sum())

    return sorted(possible, key=mismatch)[:_CANDIDATES]


def _holds_inside(meter: Meter, motion: AxisMotion) -> bool:
    border = 0
    for cells in (motion.stride, -motion.stride, 2 * motion.stride):
        if abs(cells) < motion.size:
            wrong = meter.errors_along(motion, cells).real_lines(motion.axis)
            border = max(border, motion.depths(cells)[wrong].max(initial=-1) + 1)
            if not changes_inside(meter, motion, border):
                return False
    return True


def changes_inside(meter: Meter, motion: AxisMotion, border: int) -> bool:
    """Whether one stride changes anything clear of the border, so that a match there counts."""
    if motion.step == 0:
        return True
    changed = meter.change(along(motion.axis, motion.stride)).real_lines(motion.axis)
    return bool(changed[motion.depths(motion.stride) >= border].any())
