"""Choose shifts, and reach a verdict for one tolerance."""

import math
from typing import Any

import numpy as np

from ..problem.arrays import Array
from ..problem.options import Pair
from . import borders
from .motion import Errors, Meter, along, guessed
from .probe import Probe, widened
from .report import Evidence, Report

_NEAR = 8  # every shift up to this is tried along each axis


def _default_shifts(probe: Probe, stride: Pair) -> list[Pair]:
    """Near shifts along each axis, and far ones that carry the image's middle across the edges."""
    image = np.nan_to_num(widened(probe.image), posinf=0, neginf=0)
    with np.errstate(all="ignore"):
        salience = abs(image - image.mean((2, 3), keepdims=True)).max((0, 1))
    # On a sparse image, a border shows only once a feature reaches it.
    feature = np.unravel_index(salience.argmax(), probe.size)
    shifts = [(1, 1), (-1, 2), (-stride[0], -stride[1])]
    for axis, step in enumerate(stride):
        cells = sorted({*range(1, _NEAR + 1), step // 2, step, step + 1, 2 * step})
        shifts += [along(axis, n) for n in cells if n < probe.size[axis]]
    half = np.floor_divide(probe.size, 2)
    far = [half // 2, half, (half - feature) % probe.size - half]
    for place in far:
        shifts.append(tuple(int(n - n % step) for n, step in zip(place, stride, strict=True)))  # type: ignore[arg-type]
    reduced = (_reduced(shift, probe.size) for shift in shifts)
    return [shift for shift in dict.fromkeys(reduced) if any(shift)]


def _reduced(shift: Pair, size: Pair) -> Pair:
    """The same circular shift with no whole turns, and with its sign."""
    return int(math.fmod(shift[0], size[0])), int(math.fmod(shift[1], size[1]))


def judge(meter: Meter, asked: list[Pair] | None, given: Pair | None) -> Report:
    probe = meter.probe
    shifts = asked or _default_shifts(probe, given or (1, 1))
    if probe.is_image and any(meter.change(shift).is_real.any() for shift in shifts):
        return _follow(meter, asked, given)
    return _stay(meter, asked, given)


def _stay(meter: Meter, asked: list[Pair] | None, given: Pair | None) -> Report:
    """The verdict on an output that cannot move, or does not."""
    probe, base = meter.probe, meter.probe.base
    errors: dict[Pair, float] = {}
    changes: dict[Pair, Errors] = {}
    kept = {}

    def measure(shifts: list[Pair]) -> None:
        for shift in shifts:
            if shift not in errors:
                changes[shift] = meter.change(shift)
                errors[shift] = float(changes[shift].largest.max())
                kept[shift] = _same_class(probe.output(shift), base)

    measure(asked or _default_shifts(probe, given or (1, 1)))
    moves, stride = any(change.is_real.any() for change in changes.values()), (1, 1)
    causes: tuple[str, ...] = ()
    if moves:
        rows, columns = (meter.period(axis, given) for axis in (0, 1))
        causes = ("position",)
        if rows and columns and (rows, columns) != (1, 1):
            stride, causes = (rows, columns), ("stride",)
            measure(asked or _default_shifts(probe, stride))
        elif given and np.mod(probe.size, given).any():
            stride, causes = given, ("size",)
    shown = max(errors, key=errors.__getitem__)
    is_classifier = not probe.is_image and (base.shape[1] > 1 or base.dtype.kind in "biu")
    return Report(
        "broken" if moves else "invariant",
        not any(errors.values()),
        errors,
        _one_or_pair(stride),
        1,
        0,
        float(np.mean(list(kept.values()))) if is_classifier else None,
        causes,
        meter.rtol,
        Evidence(
            probe.size,
            base,
            shown,
            changes[shown].largest,
            max(errors.values()),
            {},
            {shift: np.full(1, change.mean.mean()) for shift, change in changes.items()},
        ),
    )


def _same_class(y: Array, base: Array) -> float:
    if base.shape[1] == 1:  # labels
        return float(np.mean(y == base))
    return float(np.mean(widened(y).real.argmax(1) == widened(base).real.argmax(1)))


def _one_or_pair(values: Any) -> Any:
    return values[0] if values[0] == values[1] else tuple(values)


def _follow(meter: Meter, asked: list[Pair] | None, given: Pair | None) -> Report:
    """The verdict on an image that moves."""
    probe = meter.probe
    found = [meter.motion(axis, given) for axis in (0, 1)]
    rows, columns = (
        found[axis] or guessed(meter.still(axis), given and given[axis]) for axis in (0, 1)
    )
    motions, stride = (rows, columns), (rows.stride, columns.stride)

    # The verdict also rests on the shifts that showed the stride.
    listed = asked or _default_shifts(probe, stride)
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
        causes = ["border"] * (max(widths) > 0 or "size" not in causes) + causes
    else:
        verdict, claimed = "broken", dict.fromkeys(maps, everywhere)
        causes = ["border" if borders.is_worst_at_edges(meter, given) else "position"]
    residues = {s: float(maps[s].largest[where].max(initial=0)) for s, where in claimed.items()}

    is_interior = verdict == "interior"
    if is_interior:  # a quarter turn parts the edges from where they used to be
        shown = min(multiples, key=lambda s: abs(np.divide(s, probe.size) - 0.25).sum())
    else:
        shown = max(maps, key=lambda s: (maps[s].is_real.sum(), maps[s].largest.max()))
    return Report(
        verdict,
        not any(residues.values()),
        {shift: float(maps[_reduced(shift, probe.size)].largest.max()) for shift in listed},
        _one_or_pair(stride),
        _one_or_pair([max(motion.step, 1) for motion in motions]),
        max(widths) if is_interior else 0,
        None,
        tuple(causes),
        meter.rtol,
        Evidence(
            probe.size,
            probe.base,
            shown,
            maps[shown].largest,
            max(residues.values()),
            residues if is_interior else {},
            {
                s: _line_means(maps[s], where)
                for s, where in claimed.items()
                if any(s) and where.any()
            },
        ),
        is_interior and bool(fades),
    )


def _line_means(errors: Errors, where: Array) -> Array:
    """The mean error of each row and each column, within a rectangle."""
    within = errors.mean[where.any(1)][:, where.any(0)]
    return np.concatenate([within.mean(0), within.mean(1)])
