"""Choose shifts, and reach a verdict for one tolerance."""

import math
from typing import Any

import numpy as np

from ..problem.arrays import Array
from ..problem.options import Pair
from . import borders
from .evidence import Evidence
from .meter import Errors, Meter, along
from .motion import find_motion, find_period, guess_motion
from .numerics import widened
from .report import Report

_NEAR = 8  # every shift up to this is tried along each axis


def _shifts(meter: Meter, stride: Pair) -> list[Pair]:
    """By default, near ones along each axis, and far ones that carry the middle over the edges."""
    if meter.shifts:
        return meter.shifts
    probe = meter.probe
    image = np.nan_to_num(widened(probe.image), posinf=0, neginf=0)
    salience = abs(image - image.mean((2, 3), keepdims=True)).max((0, 1))
    # On a sparse image, a border shows only once a feature reaches it.
    feature = np.unravel_index(salience.argmax(), probe.size)
    shifts = [(1, 1), (-1, 2), (-stride[0], -stride[1])]
    for axis, step in enumerate(stride):
        cells = sorted({*range(1, _NEAR + 1), step // 2, step, step + 1, 2 * step})
        shifts += [along(axis, n) for n in cells if n < probe.size[axis]]
    half = np.floor_divide(probe.size, 2)
    for far in (half // 2, half, (half - feature) % probe.size - half):
        shifts.append(tuple(far - far % stride))
    reduced = (_reduced(shift, probe.size) for shift in shifts)
    return [shift for shift in dict.fromkeys(reduced) if any(shift)]


def _reduced(shift: Pair, size: Pair) -> Pair:
    """The same circular shift with no whole turns, and with its sign."""
    return int(math.fmod(shift[0], size[0])), int(math.fmod(shift[1], size[1]))


def judge(meter: Meter) -> Report:
    shifts = _shifts(meter, meter.stride or (1, 1))
    if meter.probe.is_image and any(meter.change(shift).is_real.any() for shift in shifts):
        return _judge_equivariance(meter)
    return _judge_invariance(meter, shifts)


def _judge_invariance(meter: Meter, shifts: list[Pair]) -> Report:
    """The verdict on an output that cannot move, or does not."""
    probe, base = meter.probe, meter.probe.base
    changes: dict[Pair, Errors] = {}
    kept_classes = []

    def measure(shifts: list[Pair]) -> None:
        for shift in shifts:
            if shift not in changes:
                changes[shift] = meter.change(shift)
                kept_classes.append(_same_class(probe.output(shift), base))

    measure(shifts)
    stride, cause = (1, 1), None
    if any(change.is_real.any() for change in changes.values()):
        rows, columns = (find_period(meter, axis) for axis in (0, 1))
        if rows and columns and (rows, columns) != (1, 1):
            stride, cause = (rows, columns), "stride"
            measure(_shifts(meter, stride))
        elif meter.stride and np.mod(probe.size, meter.stride).any():
            stride, cause = meter.stride, "size"
        else:
            cause = "position"
    errors = {shift: float(change.largest.max()) for shift, change in changes.items()}
    shown = max(errors, key=errors.__getitem__)
    is_classifier = not probe.is_image and (base.shape[1] > 1 or base.dtype.kind in "biu")
    return Report(
        verdict="broken" if cause else "invariant",
        bitwise=not any(errors.values()),
        errors=errors,
        stride=_one_or_pair(stride),
        consistency=float(np.mean(kept_classes)) if is_classifier else None,
        causes=(cause,) if cause else (),
        rtol=meter.rtol,
        _evidence=Evidence(
            size=probe.size,
            output=base,
            shift=shown,
            error_map=changes[shown].largest,
            residue=errors[shown],
            interior_errors={},
            means={shift: np.full(1, change.mean.mean()) for shift, change in changes.items()},
        ),
    )


def _same_class(y: Array, base: Array) -> float:
    if base.shape[1] == 1:  # labels
        return float(np.mean(y == base))
    return float(np.mean(widened(y).real.argmax(1) == widened(base).real.argmax(1)))


def _one_or_pair(values: Any) -> Any:
    return values[0] if values[0] == values[1] else tuple(values)


def _judge_equivariance(meter: Meter) -> Report:
    """The verdict on an image that moves."""
    probe, given = meter.probe, meter.stride or (None, None)
    found = [find_motion(meter, axis) for axis in (0, 1)]
    rows, columns = (found[axis] or guess_motion(meter, axis, given[axis]) for axis in (0, 1))
    motions, stride = (rows, columns), (rows.stride, columns.stride)

    # The verdict also rests on the shifts that showed the stride.
    listed = _shifts(meter, stride)
    units = [along(axis, n) for axis in (0, 1) for n in (1, stride[axis])]
    tried = dict.fromkeys(_reduced(shift, probe.size) for shift in listed + units)
    maps = {shift: meter.error_map(shift, motions) for shift in tried}
    multiples = {shift: errors for shift, errors in maps.items() if not np.mod(shift, stride).any()}
    widths, fades = borders.find_band(meter, multiples, motions)

    # Each verdict, with the pixels at which it allows no error.
    everywhere = np.ones(probe.base.shape[2:], bool)
    causes = ["stride"] * (stride != (1, 1)) + ["size"] * bool(np.mod(probe.size, stride).any())
    if all(found) and not any(errors.is_real.any() for errors in maps.values()):
        verdict = "adaptive" if "stride" in causes else "equivariant"
        claimed, causes = dict.fromkeys(maps, everywhere), []
    elif all(found) and not any(errors.is_real.any() for errors in multiples.values()):
        verdict, claimed = "strided", dict.fromkeys(multiples, everywhere)
    elif all(found) and borders.is_border(meter, multiples, motions, widths):
        verdict = "interior"
        claimed = {shift: borders.interior(shift, motions, widths) for shift in multiples}
        if max(widths) > 0 or "size" not in causes:
            causes.insert(0, "border")
    else:
        verdict, claimed = "broken", dict.fromkeys(maps, everywhere)
        causes = ["border" if borders.is_worst_at_edges(meter) else "position"]
    residues = {s: float(maps[s].largest[at].max(initial=0)) for s, at in claimed.items()}
    means = {s: _line_means(maps[s], at) for s, at in claimed.items() if any(s) and at.any()}

    is_interior = verdict == "interior"
    if is_interior:  # a quarter turn parts the edges from where they used to be
        shown = min(multiples, key=lambda s: abs(np.divide(s, probe.size) - 0.25).sum())
    else:
        shown = max(maps, key=lambda s: (maps[s].is_real.sum(), maps[s].largest.max()))
    return Report(
        verdict=verdict,
        bitwise=not any(residues.values()),
        errors={shift: float(maps[_reduced(shift, probe.size)].largest.max()) for shift in listed},
        stride=_one_or_pair(stride),
        upsampling=_one_or_pair([max(motion.step, 1) for motion in motions]),
        border=max(widths) if is_interior else 0,
        causes=tuple(causes),
        rtol=meter.rtol,
        fades=is_interior and fades,
        _evidence=Evidence(
            size=probe.size,
            output=probe.base,
            shift=shown,
            error_map=maps[shown].largest,
            residue=max(residues.values()),
            interior_errors=residues if is_interior else {},
            means=means,
        ),
    )


def _line_means(errors: Errors, where: Array) -> Array:
    """The mean error of each row and each column, within a rectangle."""
    within = errors.mean[where.any(1)][:, where.any(0)]
    return np.concatenate([within.mean(0), within.mean(1)])
