"""`check_equivariance`: choose shifts, weigh the errors and reach a verdict."""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..arrays import Array
from ..options import Pair, PairLike, pair, parse_options
from .motion import Meter, Motion, along, largest_magnitude, widened
from .probe import Probe, default_rtol
from .report import Evidence, Report
from .translation import parse_shift

_NEAR = 8  # every shift up to this is tried along each axis
_SMALLEST_RETRY, _LARGEST_RETRY = 128, 1024  # cells along a side


def check_equivariance(
    f: Callable[[Any], Any],
    x: Any,
    shifts: Iterable[PairLike] | None = None,
    *,
    stride: PairLike | None = None,
    rtol: float | None = None,
    layout: str | None = None,
    device: str | None = None,
) -> Report:
    """Shift `x` circularly, and report how the result of `f` follows.

    Args:
        f: any function of one array that returns one, such as a PyTorch or JAX model.
        x: an image or a batch with detail all over it. `f` gets the same kind of array.
        shifts: the (rows, columns) shifts to report on; by default some near and some far.
        stride: the stride of `f`; by default it is found by trying shifts.
        rtol: errors up to this share of the output's largest value count as rounding; by default
            two thirds of the digits of the floating type.
        layout, device: of `x`, as for `translate`.

    Raises:
        ValueError: if `x` cannot support a verdict, if `f` is not deterministic, or if it is a
            PyTorch module in training mode.
    """
    if not callable(f):
        raise TypeError(f"f must be a function of an array, got {type(f).__name__}")
    asked = None if shifts is None else _parse_shifts(shifts)
    given = None if stride is None else pair("stride", stride)
    if rtol is not None and not 0 <= _real("rtol", rtol) < 1:
        raise ValueError(f"rtol must be at least 0 and below 1, got {rtol!r}")
    torch = sys.modules.get("torch")
    if torch and isinstance(f, torch.nn.Module) and type(x) is np.ndarray:
        x = torch.from_numpy(x.astype(x.dtype.newbyteorder("=")))

    probe = Probe(f, x, parse_options(layout=layout, device=device))
    meter = Meter(probe, default_rtol(probe.host.dtype, probe.out_dtype) if rtol is None else rtol)
    _refuse_unsupported(meter, asked, given)
    _refuse_randomness(meter, rtol or 0)
    report = _judge(meter, asked, given)
    _refuse_randomness(meter, rtol or 0)  # again, in case `f` has learnt from the calls
    if report.verdict == "broken" and probe.is_image:
        _refuse_small_image(meter, given)
    return report


def _real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.floating | np.integer):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def _parse_shifts(shifts: Any) -> list[Pair]:
    if not isinstance(shifts, Iterable) or isinstance(shifts, str):
        raise TypeError(f"shifts must be a list of (rows, columns) pairs, got {shifts!r}")
    if isinstance(shifts, tuple) and len(shifts) == 2 and all(map(np.isscalar, shifts)):
        shifts = [shifts]  # one shift, as `translate` takes it
    return list(dict.fromkeys(map(parse_shift, shifts)))


def _refuse_unsupported(meter: Meter, asked: list[Pair] | None, given: Pair | None) -> None:
    probe = meter.probe
    image = widened(probe.image)
    with np.errstate(all="ignore"):
        spread = abs(image - image[..., :1, :1]) > meter.rtol * largest_magnitude(image)
    if not (spread | (np.isnan(image) != np.isnan(image[..., :1, :1]))).any():
        raise ValueError("x is a constant image, so shifting it shows nothing; try random noise")
    for axis in (0, 1):
        meter.refuse_repeats(axis, 1)
        if given and given[axis] >= probe.size[axis] > 1:
            raise ValueError(f"x, of size {probe.size}, is too small to shift by stride={given}")
    if not np.isfinite(widened(probe.base)).any():
        raise ValueError("f(x) holds no finite value, so there is nothing to compare")
    if asked is not None and not any(np.mod(shift, probe.size).any() for shift in asked):
        raise ValueError(f"shifts must hold one that moves x, of size {probe.size}; got {asked}")


def _refuse_randomness(meter: Meter, rtol: float) -> None:
    error = meter.errors(meter.probe.fresh_output((0, 0)), meter.probe.base)
    if error > rtol:
        raise ValueError(
            f"f is not deterministic: two calls on x differ by {error:.2g} of the largest value. "
            "Fix its seed or turn dropout off; if that is mere rounding, pass a larger rtol"
        )


def _refuse_small_image(meter: Meter, given: Pair | None) -> None:
    """A border that covers the image looks like breakage, until the image is made larger."""
    probe = meter.probe
    if max(probe.size) * 3 > _LARGEST_RETRY:
        return
    # Odd, so that a stride which does not divide the size still does not.
    rows, columns = (1 if n == 1 else max(3, _SMALLEST_RETRY // n | 1) for n in probe.size)
    try:
        larger = Meter(probe.enlarged((rows, columns)), meter.rtol)
        report = _follow(larger, None, given) if larger.probe.is_image else None
    except Exception:  # `f` is the caller's, and may take only one size
        return
    if report is not None and report.verdict != "broken":
        raise ValueError(
            f"x, of size {probe.size}, is too small for a verdict, or has no detail clear of the "
            f"border; use a larger image. At size {larger.probe.size} the result is {report}"
        )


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


def _judge(meter: Meter, asked: list[Pair] | None, given: Pair | None) -> Report:
    probe = meter.probe
    shifts = asked or _default_shifts(probe, given or (1, 1))
    if probe.is_image and any(meter.change(shift).max() > meter.rtol for shift in shifts):
        return _follow(meter, asked, given)
    return _stay(meter, asked, given)


def _stay(meter: Meter, asked: list[Pair] | None, given: Pair | None) -> Report:
    """The verdict on an output that cannot move, or does not."""
    probe, base = meter.probe, meter.probe.base
    errors: dict[Pair, float] = {}
    kept, changes = {}, {}

    def measure(shifts: list[Pair]) -> None:
        for shift in shifts:
            if shift not in errors:
                y = probe.output(shift)
                changes[shift] = meter.errors(y, base, (0, 1) if probe.is_image else 0)
                errors[shift], kept[shift] = float(changes[shift].max()), _same_class(y, base)

    measure(asked or _default_shifts(probe, given or (1, 1)))
    moves, stride = max(errors.values()) > meter.rtol, (1, 1)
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
        Evidence(probe.size, base, shown, changes[shown], max(errors.values()), {}),
    )


def _same_class(y: Array, base: Array) -> float:
    if base.shape[1] == 1:  # labels
        return float(np.mean(y == base))
    return float(np.mean(widened(y).real.argmax(1) == widened(base).real.argmax(1)))


def _one_or_pair(values: Any) -> Any:
    return values[0] if values[0] == values[1] else tuple(values)


def _follow(meter: Meter, asked: list[Pair] | None, given: Pair | None) -> Report:
    """The verdict on an image that moves."""
    probe, rtol = meter.probe, meter.rtol
    found = [meter.motion(axis, given) for axis in (0, 1)]
    rows, columns = (
        found[axis] or _guess(meter.still(axis), given and given[axis]) for axis in (0, 1)
    )
    motions, stride = (rows, columns), (rows.stride, columns.stride)

    # The verdict also rests on the shifts that showed the stride.
    listed = asked or _default_shifts(probe, stride)
    units = [along(axis, n) for axis in (0, 1) for n in (1, stride[axis])]
    tried = dict.fromkeys(_reduced(shift, probe.size) for shift in listed + units)
    maps = {shift: meter.error_map(shift, motions) for shift in tried}
    multiples = {shift: errors for shift, errors in maps.items() if not np.mod(shift, stride).any()}
    borders = _borders(multiples, motions, rtol)
    inside = {
        shift: float(errors[_interior(shift, motions, borders)].max(initial=0))
        for shift, errors in multiples.items()
    }

    def worst(chosen: dict[Pair, Array]) -> float:
        return float(max(errors.max() for errors in chosen.values()))

    causes = ["stride"] * (stride != (1, 1)) + ["size"] * bool(np.mod(probe.size, stride).any())
    if worst(maps) <= rtol and all(found):
        verdict, residue, causes = (
            "adaptive" if "stride" in causes else "equivariant",
            worst(maps),
            [],
        )
    elif worst(multiples) <= rtol and all(found):
        verdict, residue = "strided", worst(multiples)
    elif all(found) and _is_border(meter, multiples, motions, borders):
        verdict, residue = "interior", max(inside.values())
        causes = ["border"] * (max(borders) > 0 or "size" not in causes) + causes
    else:
        verdict, residue, causes = "broken", worst(maps), ["position"]

    if verdict == "interior":  # a quarter turn parts the edges from where they used to be
        shown = min(multiples, key=lambda s: abs(np.divide(s, probe.size) - 0.25).sum())
    else:
        shown = max(maps, key=lambda s: ((maps[s] > rtol).sum(), maps[s].max()))
    return Report(
        verdict,
        residue == 0,
        {shift: float(maps[_reduced(shift, probe.size)].max()) for shift in listed},
        _one_or_pair(stride),
        _one_or_pair([max(motion.step, 1) for motion in motions]),
        max(borders) if verdict == "interior" else 0,
        None,
        tuple(causes),
        rtol,
        Evidence(
            probe.size,
            probe.base,
            shown,
            maps[shown],
            residue,
            inside if verdict == "interior" else {},
        ),
    )


def _guess(still: Motion, stride: int | None) -> Motion:
    """Where no shift showed a motion, the shapes' ratio is all there is to measure errors by."""
    stride = stride or max(1, round(still.size / still.outputs))
    return still._replace(stride=stride, step=max(1, round(stride * still.outputs / still.size)))


def _borders(maps: dict[Pair, Array], motions: tuple[Motion, Motion], rtol: float) -> list[int]:
    """The narrowest bands, at the top and bottom and at the sides, that hold every error."""
    borders = [0, 0]
    # A shift along one axis shows that axis's band alone, so those go first.
    for shift in sorted(maps, key=all):
        wrong = np.nonzero((maps[shift] > rtol) & _interior(shift, motions, borders))
        down, across = (motions[axis].depths(shift[axis])[wrong[axis]] for axis in (0, 1))
        by_rows = down - borders[0] <= across - borders[1] if all(shift) else bool(shift[0])
        for axis, depths in enumerate((down[by_rows], across[np.logical_not(by_rows)])):
            borders[axis] = max(borders[axis], int(depths.max(initial=-1)) + 1)
    return borders


def _interior(shift: Pair, motions: tuple[Motion, Motion], borders: list[int]) -> Array:
    down, across = (motions[axis].depths(shift[axis]) >= borders[axis] for axis in (0, 1))
    return np.outer(down, across)


def _is_border(
    meter: Meter, maps: dict[Pair, Array], motions: tuple[Motion, Motion], borders: list[int]
) -> bool:
    """Whether the bands leave something that moved, and begin at the edges as padding's do."""
    for axis, (motion, border) in enumerate(zip(motions, borders, strict=True)):
        if border >= motion.outputs or not meter.has_evidence(axis, motion, border):
            return False
        if border and motion.step:
            unit = along(axis, motion.stride)
            at_edges = maps[unit].max(1 - axis)[motion.depths(motion.stride) == 0]
            is_busy = np.mean(meter.change(unit).take([0, -1], axis) > meter.rtol) > 0.5
            if is_busy and not (at_edges > meter.rtol).any():
                return False
    return True
