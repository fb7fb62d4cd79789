"""`check_equivariance`: check the arguments, and refuse what supports no verdict."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..api.translation import parse_shift
from ..problem.options import Pair, PairLike, pair, parse_options
from .meter import Meter
from .numerics import epsilon, gaps_between, magnitudes, widened
from .probe import Probe
from .report import Report
from .rounding import output_variation
from .verdicts import judge
from .weighing import weigh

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
        rtol: errors up to this share of the output's variation count as rounding; by default
            the rounding of `f` is measured.
        layout, device: of `x`, as for `translate`.

    Raises:
        ValueError: if `x` or its type cannot support a verdict, if `f` is not deterministic, or
            if it is a PyTorch module in training mode.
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

    probe = Probe(f, x, parse_options(layout=layout, device=device), np.geterr())
    with np.errstate(all="ignore"):  # any output may hold infinities and NaNs
        _refuse_unsupported(probe, asked, given)
        meter = Meter(probe, output_variation(probe), asked, given)
        _refuse_randomness(meter, rtol or 0)
        report = _report(meter, rtol)
        _refuse_randomness(meter, rtol or 0)  # again, in case `f` has learnt from the calls
        if report.verdict == "broken" and probe.is_image:
            _refuse_small_image(probe, rtol, given)
    return report


def _report(meter: Meter, rtol: float | None) -> Report:
    return weigh(meter) if rtol is None else judge(meter._replace(tolerance=rtol * meter.scale))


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


def _refuse_unsupported(probe: Probe, asked: list[Pair] | None, given: Pair | None) -> None:
    image = widened(probe.image)
    spread = abs(image - image[..., :1, :1]) > epsilon(probe.host.dtype) * magnitudes(image)
    if not (spread | (np.isnan(image) != np.isnan(image[..., :1, :1]))).any():
        raise ValueError("x is a constant image, so shifting it shows nothing; try random noise")
    for axis in (0, 1):
        probe.refuse_repeats(axis, 1)
        if given and given[axis] >= probe.size[axis] > 1:
            raise ValueError(f"x, of size {probe.size}, is too small to shift by stride={given}")
    if not np.isfinite(widened(probe.base)).any():
        raise ValueError("f(x) holds no finite value, so there is nothing to compare")
    if asked is not None and not any(np.mod(shift, probe.size).any() for shift in asked):
        raise ValueError(f"shifts must hold one that moves x, of size {probe.size}; got {asked}")


def _refuse_randomness(meter: Meter, rtol: float) -> None:
    error = gaps_between(meter.probe.fresh_output((0, 0)), meter.probe.base).max() / meter.scale
    if error > rtol:
        raise ValueError(
            f"f is not deterministic: two calls on x differ by {error:.2g} of the variation. "
            "Fix its seed or turn dropout off; if that is mere rounding, pass a larger rtol"
        )


def _refuse_small_image(probe: Probe, rtol: float | None, given: Pair | None) -> None:
    """A border that covers the image looks like breakage, until the image is made larger."""
    if max(probe.size) * 3 > _LARGEST_RETRY:
        return
    # Odd, so that a stride which does not divide the size still does not.
    rows, columns = (1 if n == 1 else max(3, _SMALLEST_RETRY // n | 1) for n in probe.size)
    try:
        larger = probe.enlarged((rows, columns))
        report = _report(Meter(larger, output_variation(larger), None, given), rtol)
    except Exception:  # `f` is the caller's, and may take only one size
        return
    if report.verdict not in ("broken", "invariant"):
        raise ValueError(
            f"x, of size {probe.size}, is too small for a verdict, or has no detail clear of the "
            f"border; use a larger image. At size {larger.size} the result is {report}"
        )
