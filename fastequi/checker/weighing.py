"""Tell rounding from real error, when the caller has not said how much is which.

The first verdict allows for all possible rounding. If the errors that it lets pass have a pattern,
a closer look allows only for the measured rounding. If even that is large enough to hide a real
error, the verdict stands only with a second reason.
"""

import numpy as np

from ..problem.dtypes import FLOAT32
from ..problem.options import Pair
from .meter import Meter
from .numerics import epsilon, magnitudes
from .probe import Probe
from .report import Report
from .rounding import is_swallowed, rounding_of
from .verdicts import judge

# Shares of the output's variation.
_COARSE = 1e-3  # rounding that could hide an error of note
_HOPELESS = 1 / 8  # rounding that could hide any
_FINE = 3e-5  # rounding that float32 may have with no offset
_RARE = 3e-6  # the mean error of sums in float32, once they are rounded to a half type

_DOUBT = 2  # an error under this many tolerances may be on either side


def weigh(strict: Meter) -> Report:
    """The verdict, or a `ValueError` if the types leave it open. `strict` tolerates no error."""
    probe = strict.probe
    if is_swallowed(probe):
        raise _too_coarse(probe, "all")
    rounding = rounding_of(probe, strict.scale)
    mean_rounding = rounding.mean / strict.scale
    lenient = strict._replace(tolerance=rounding.possible, is_given=False)
    report = judge(lenient)
    if not report.rtol:
        return report
    if report.rtol <= _COARSE:
        is_even = report.verdict != "broken" and report._evidence.is_even(max(probe.size))
        if report.bitwise or is_even:
            return report
        report = _closer_look(report, lenient._replace(tolerance=rounding.measured), mean_rounding)

    # An error under the last place changes a share of the cells, so the mean still shows its size.
    is_harmless = report._evidence.mean_error <= (_RARE if _is_half(probe) else mean_rounding)
    if report.rtol <= (_COARSE if is_harmless or report.verdict == "broken" else _FINE):
        return report
    if report.bitwise and report.verdict in ("invariant", "equivariant"):
        return report
    return _confirmed(report, strict, is_harmless)


def _confirmed(report: Report, meter: Meter, is_harmless: bool) -> Report:
    """Rounding may hide a real error in `report`, so compare it with a verdict that allows none."""
    strict = judge(meter)
    if strict.verdict in ("equivariant", "adaptive"):
        return strict
    is_usable = report.bitwise or report.rtol < _HOPELESS
    if report.bitwise or report.verdict == "broken":
        is_sure = (strict.verdict, strict.stride) == (report.verdict, report.stride)
    else:
        is_sure = is_harmless or _is_noise(meter, report, strict)
    if not (is_usable and is_sure):
        raise _too_coarse(meter.probe, f"{report.rtol:.2g}")
    return report


def _is_half(probe: Probe) -> bool:
    return max(epsilon(probe.host.dtype), epsilon(probe.out_dtype)) > epsilon(FLOAT32)


def _is_noise(meter: Meter, report: Report, strict: Report) -> bool:
    """Whether errors in most cells are rounding. A half type's never are: it rounds a finer sum."""
    probe, evidence = meter.probe, report._evidence
    # An FFT is exact for some large fractions of a turn, which are therefore no stride.
    has_stride = strict.verdict != "broken" and 4 * np.max(strict.stride) < min(probe.size)
    if _is_half(probe) or has_stride:
        return False
    last_place = epsilon(probe.out_dtype) * magnitudes(probe.base).max() / meter.scale
    if report.rtol <= _COARSE and evidence.mean_error <= last_place:
        return True
    return evidence.is_even(max(4 * np.max(report.stride), min(probe.size) // 8))


def _closer_look(first: Report, meter: Meter, mean_rounding: float) -> Report:
    """Errors with a pattern get no benefit of the doubt, and may be a faint stride's."""
    is_broken = first.verdict == "broken"
    if is_broken and min(map(np.median, first._evidence.means.values())) > first.rtol:
        return first
    closer = judge(meter)
    is_changed = (closer.verdict, closer.border) != (first.verdict, first.border)
    if closer.bitwise or not (is_broken or is_changed):
        return closer
    # Resampling by other factors than powers of two rounds its coordinates, which no nudge shows.
    if not is_broken and np.any(np.log2(np.divide(first.upsampling, first.stride)) % 1):
        return first
    # A stride's errors on both sides of the tolerance look like a border, or like position.
    for harmless in (0, mean_rounding) if meter.probe.is_image and not meter.stride else ():
        if stride := _stride_by_means(meter, first, harmless):
            strided = judge(meter._replace(stride=stride))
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
        for stride in meter.strides(axis)[strides[axis] - 1 :: strides[axis]]:
            if 4 * stride > meter.probe.size[axis]:  # where even an FFT may be exact
                break
            motion = meter.motion(axis, stride, stride // strides[axis] * steps[axis])
            if np.median(meter.errors_along(motion, stride).mean.mean(1 - axis)) <= harmless:
                return stride
        return None

    rows, columns = least(0), least(1)
    return (rows, columns) if rows and columns and [rows, columns] != strides else None


def _too_coarse(probe: Probe, share: str) -> ValueError:
    return ValueError(
        f"f, from {probe.host.dtype} to {probe.out_dtype}, is too coarse for a verdict: its "
        f"rounding may reach {share} of the output's variation, and could hide real errors. "
        "Check f in a finer type or without its offset, or pass rtol to say what is rounding"
    )
