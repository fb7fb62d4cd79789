"""Draw a report. Importing this module imports Matplotlib."""

import textwrap
from typing import Any

import numpy as np

try:
    import matplotlib.pyplot as plt
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import MaxNLocator, ScalarFormatter
except ImportError as error:
    raise ImportError("plots need Matplotlib: pip install 'fastequi[plot]'") from error

from ..problem.options import Pair
from .evidence import Evidence
from .numerics import widened

_EXACT = "#e8f1f8"


def draw(title: str, errors: dict[Pair, float], rtol: float, evidence: Evidence) -> Any:
    figure, (output, where, how) = plt.subplots(
        1, 3, figsize=(11, 3.9), layout="constrained", width_ratios=(1, 1.1, 1.35)
    )
    figure.suptitle(textwrap.fill(title, 135), x=0.01, ha="left", fontsize=10)
    drawn = np.concatenate([evidence.error_map.ravel(), list(errors.values())])
    top = drawn[np.isfinite(drawn)].max(initial=1.0)
    least = min(drawn[drawn > 0].min(initial=1.0), max(rtol, 1e-16), 1e-3)
    floor = 10 ** np.floor(np.log10(max(least, 1e-18)))

    def shown(values: Any) -> Any:
        """Zero stays zero, and the rest fit the scale."""
        return np.where(np.greater(values, 0), np.clip(values, floor, top), 0)

    where.set_title(f"Error after a shift by {evidence.shift}")
    values = widened(evidence.output[0])
    values = abs(values) if values.dtype.kind == "c" else values
    if evidence.is_image:
        _draw_maps(figure, output, where, values, shown(evidence.error_map), LogNorm(floor, top))
    else:
        output.set(title="f(x), first sample", xlabel="output")
        output.plot(values.ravel(), ".", color="0.3")
        where.plot(shown(evidence.error_map).ravel(), ".", color="C3")
        _error_axis(where, "output", floor, top, rtol)

    series = {
        "down": ("v", [shift for shift in errors if not shift[1]]),
        "across": (">", [shift for shift in errors if shift[1] and not shift[0]]),
        "both": ("D", [shift for shift in errors if all(shift)]),
    }
    for label, (marker, shifts) in series.items():
        if shifts:
            heights = shown([errors[shift] for shift in shifts])
            how.plot(_distances(shifts), heights, marker, fillstyle="none", label=label)
    if inside := evidence.interior_errors:
        where.set_title(f"{where.get_title()}:\nat the edges, and where they moved to")
        heights = shown(list(inside.values()))
        how.plot(_distances(list(inside)), heights, "k+", label="clear of the border")
    how.set_title("Largest error for each shift")
    _error_axis(how, "shift, in input cells", floor, top, rtol)
    how.legend(fontsize=8, loc="center right")
    for axes in (output, where, how):
        axes.title.set_fontsize(10)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    how.set_xscale("symlog", base=2, linthresh=8, linscale=2)
    farthest = _distances(list(errors)).max()
    ticks = [1, 2, 4, 6, *(2**power for power in range(3, int(farthest).bit_length()))]
    how.set(xticks=ticks, xlim=(0, max(9, 1.2 * farthest)))
    how.xaxis.set_major_formatter(ScalarFormatter())
    return figure


def _distances(shifts: list[Any]) -> Any:
    return np.abs(shifts).max(1)


def _draw_maps(figure: Any, output: Any, where: Any, values: Any, errors: Any, norm: Any) -> None:
    is_thin = max(errors.shape) > 4 * min(errors.shape)
    style = {"aspect": "auto" if is_thin else "equal", "interpolation": "nearest"}
    output.set_title("f(x), first channel")
    output.imshow(values[0], cmap="gray", **style)
    # Keep each block's largest error, or a thin band could fall between the screen's pixels.
    rows, columns = errors.shape
    for axis, size in enumerate(errors.shape):
        errors = np.maximum.reduceat(errors, np.arange(0, size, -(-size // 128)), axis)
    colours = plt.get_cmap("YlOrRd").with_extremes(bad=_EXACT)
    extent = -0.5, columns - 0.5, rows - 0.5, -0.5
    image = where.imshow(np.ma.masked_equal(errors, 0), colours, norm, extent=extent, **style)
    where.set_xlabel("pale blue is exact")
    figure.colorbar(image, ax=where, shrink=0.8)


def _error_axis(axes: Any, label: str, floor: float, top: float, rtol: float) -> None:
    axes.set_yscale("symlog", linthresh=floor, linscale=max(1, np.log10(top / floor) / 8))
    axes.set(xlabel=label, ylim=(-floor / 2, 3 * top))
    powers = range(
        int(np.log10(top)), int(np.log10(floor)) - 1, -max(1, int(np.log10(top / floor) / 4))
    )
    axes.set_yticks(
        [0, *(10.0**p for p in powers)], ["exact", *(f"1e{p}" if p else "1" for p in powers)]
    )
    axes.axhspan(-floor / 2, rtol, color=_EXACT, label=f"rounding, to {rtol:.0e}")
