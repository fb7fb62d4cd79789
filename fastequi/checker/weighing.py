"""Tell rounding from real error, when the caller has not said how much is which."""

import numpy as np

from ..problem.dtypes import FLOAT32
from ..problem.options import Pair
from .motion import Meter, along
from .probe import Probe
from .report import Report
from .rounding import Rounding, epsilon, is_swallowed, magnitudes, rounding_of
from .verdicts import judge

# Shares of the output's variation.
_COARSE = 1e-3  # rounding that could hide an error of note
_HOPELESS = 1 / 8  # rounding that could hide any
_FINE = 3e-5  # rounding that float32 may have with no offset
_RARE = 3e-6  # the mean error of sums in float32, once they are rounded to a half type

# Rounding differs by less than these factors between shifts, and between rows or columns.
_ACROSS_SHIFTS, _ACROSS_LINES = 4, 16
_DOUBT = 2  # an error under this many tolerances may be on either side


def weigh(probe: Probe, scale: float, asked: list[Pair] | None, given: Pair | None) -> Report:
    """The verdict, or a `ValueError` if the types leave it open."""
    if is_swallowed(probe):
        raise _too_coarse(probe, "all")
    rounding = rounding_of(probe, scale)
    report = judge(Meter(probe, scale, rounding.possible), asked, given)
    if not report.rtol:
        return report
    if report.rtol <= _COARSE:
        if report.bitwise or (report.verdict != "broken" and _is_even(report, max(probe.size))):
            return report
        meter = Meter(probe, scale, rounding.measured)
        report = _closer_look(report, meter, rounding, asked, given)

    # An error under the last place changes a share of the cells, so the mean still shows its size.
    harmless = _RARE if _is_half(probe) else rounding.mean / scale
    is_harmless = _mean_error(report) <= harmless
    if report.rtol <= (_COARSE if is_harmless or report.verdict == "broken" else _FINE):
        return report
    if report.bitwise and report.verdict in ("invariant", "equivariant"):
        return report

    # Rounding may hide a real error here, so the verdict needs a second reason.
    strict = judge(Meter(probe, scale, 0, is_given=True), asked, given)
    if strict.verdict in ("equivariant", "adaptive"):
        return strict
    is_usable = report.bitwise or report.rtol < _HOPELESS
    if report.bitwise or report.verdict == "broken":
        is_sure = (strict.verdict, strict.stride) == (report.verdict, report.stride)
    else:
        is_sure = is_harmless or _is_noise(probe, scale, report, strict)
    if not (is_usable and is_sure):
        raise _too_coarse(probe, f"{report.rtol:.2g}")
    return report


def _is_half(probe: Probe) -> bool:
    return max(epsilon(probe.host.dtype), epsilon(probe.out_dtype)) > epsilon(FLOAT32)


def _mean_error(report: Report) -> float:
    """Of the worst shift, where the verdict allows none."""
    return max((float(means.mean()) for means in report._evidence.means.values()), default=0)


def _is_noise(probe: Probe, scale: float, report: Report, strict: Report) -> bool:
    """Whether errors in most cells are rounding. A half type's never are: it rounds a finer sum."""
    # An FFT is exact for some large fractions of a turn, which are therefore no stride.
    has_stride = strict.verdict != "broken" and 4 * np.max(strict.stride) < min(probe.size)
    if _is_half(probe) or has_stride:
        return False
    last_place = epsilon(probe.out_dtype) * magnitudes(probe.base).max() / scale
    if report.rtol <= _COARSE and _mean_error(report) <= last_place:
        return True
    return _is_even(report, max(4 * np.max(report.stride), min(probe.size) // 8))


def _closer_look(
    first: Report, meter: Meter, rounding: Rounding, asked: list[Pair] | None, given: Pair | None
) -> Report:
    """Errors with a pattern get no benefit of the doubt, and may be a faint stride's."""
    is_broken = first.verdict == "broken"
    if is_broken and min(map(np.median, first._evidence.means.values())) > first.rtol:
        return first
    closer = judge(meter, asked, given)
    is_changed = (closer.verdict, closer.border) != (first.verdict, first.border)
    if closer.bitwise or not (is_broken or is_changed):
        return closer
    # Resampling by other factors than powers of two rounds its coordinates, which no nudge shows.
    if not is_broken and np.any(np.log2(np.divide(first.upsampling, first.stride)) % 1):
        return first
    # A stride's errors on both sides of the tolerance look like a border, or like position.
    for harmless in (0, rounding.mean / meter.scale) if meter.probe.is_image and not given else ():
        if stride := _stride_by_means(meter, first, harmless):
            strided = judge(meter, asked, stride)
            is_clean = is_broken or strided.bitwise or strided.border <= first.border + max(stride)
            if strided.verdict in ("strided", "interior") and is_clean:
                return strided
    if not is_broken and first._evidence.residue < _DOUBT * closer.rtol:
        raise _too_coarse(meter.probe, f"{closer.rtol:.2g}")
    return closer


def _stride_by_means(meter: Meter, first: Report, harmless: float) -> Pair | None:
    """A multiple of the first stride at which the mean error falls to rounding's."""
    strides, steps = (np.broadcast_to(n, 2).tolist() for n in (first.stride, first.upsampling))

    def least(axis: int) -> int | None:
        for stride in meter.strides(axis, None)[strides[axis] - 1 :: strides[axis]]:
            if 4 * stride > meter.probe.size[axis]:  # where even an FFT may be exact
                break
            motion = meter.still(axis)._replace(
                stride=stride, step=stride // strides[axis] * steps[axis]
            )
            errors = meter.error_map(along(axis, stride), meter.moving(axis, motion))
            if np.median(errors.mean.mean(1 - axis)) <= harmless:
                return stride
        return None

    rows, columns = least(0), least(1)
    return (rows, columns) if rows and columns and [rows, columns] != strides else None


def _is_even(report: Report, farthest: int) -> bool:
    """Whether the errors that a verdict lets pass favour no shift and no place."""
    means = report._evidence.means
    lines = [means[shift] for shift in means if max(map(abs, shift)) <= farthest]
    usual = [np.median(each) for each in lines] or [0]
    return bool(lines) and (
        max(usual) <= _ACROSS_SHIFTS * min(usual)
        and max(map(np.max, lines)) <= _ACROSS_LINES * max(usual)
    )


def _too_coarse(probe: Probe, share: str) -> ValueError:
    return ValueError(
        f"f, from {probe.host.dtype} to {probe.out_dtype}, is too coarse for a verdict: its "
        f"rounding may reach {share} of the output's variation, and could hide real errors. "
        "Check f in a finer type or without its offset, or pass rtol to say what is rounding"
    )
