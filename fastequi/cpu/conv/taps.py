"""The tables of taps that tiles read, in the order of summation."""

import itertools
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.conv.direct import Region, Stretch
from ...kernels.cpu.engine.records import Tables
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import Slide, ceil_div
from ..engine.staging import Line

_MOST_REGIONS = 128


class Band(NamedTuple):
    """Outputs along one axis, and the taps that they sum."""

    start: int
    stop: int
    taps: range


def whole_band(slide: Slide) -> Band:
    return Band(0, slide.outputs, range(slide.taps))


def _bands(slide: Slide, unit: int, stretch: int) -> list[Band]:
    """Runs of outputs, in whole units, that have the same taps inside the image.

    Taps are left out only `stretch` at a time.
    """
    if slide.mode != "constant":
        return [whole_band(slide)]
    reaches = [slide.before - reach for reach in range(0, slide.span, slide.dilation)]
    edges = {ceil_div(reach + end, slide.stride) for reach in reaches for end in (0, slide.size)}
    edges = {(edge + up) // unit * unit for edge in edges for up in (0, unit - 1)}
    edges = {0, slide.outputs} | {edge for edge in edges if 0 < edge < slide.outputs}
    bands: list[Band] = []
    for start, stop in itertools.pairwise(sorted(edges)):
        low = max(0, ceil_div(slide.before - (stop - 1) * slide.stride, slide.dilation))
        high = ceil_div(slide.before - start * slide.stride + slide.size, slide.dilation)
        count = max(0, min(high, slide.taps) - low)
        count += (slide.taps - count) % stretch
        low = min(low, slide.taps - count)
        if bands and bands[-1].taps == range(low, low + count):
            start = bands.pop().start
        bands.append(Band(start, stop, range(low, low + count)))
    return bands


def may_skip_padding(problem: Problem) -> bool:
    slides = problem.slides
    is_padded = any(s.mode == "constant" and max(s.before, s.after) > 0 for s in slides)
    return is_padded and not any(s.fill for s in slides)


def skipping(
    problem: Problem, units: tuple[int, int], stretch: int
) -> tuple[list[Band], list[Band]] | None:
    """Bands of rows and of columns that skip taps in zero padding, if there are few enough."""
    if not may_skip_padding(problem):
        return None
    rows, columns = _bands(problem.rows, units[0], stretch), _bands(problem.columns, units[1], 1)
    skips = (rows, columns) != ([whole_band(problem.rows)], [whole_band(problem.columns)])
    return (rows, columns) if skips and len(rows) * len(columns) <= _MOST_REGIONS else None


def pieces(bands: list[Band], block: int, unit: int) -> list[tuple[int, float, float]]:
    """How an average whole block meets the bands: (outputs, how often, taps) for each length."""
    blocks = ceil_div(bands[-1].stop, unit) / ceil_div(block, unit)
    counts: dict[int, list[int]] = {}
    for start, stop, taps in bands:
        cuts = ceil_div(stop, block) - start // block
        tally = counts.setdefault(ceil_div(stop - start, cuts), [0, 0])
        tally[0] += cuts
        tally[1] += cuts * len(taps)
    return [(length, cuts / blocks, taps / cuts) for length, (cuts, taps) in counts.items()]


def tap_tables(
    tables: Tables,
    problem: Problem,
    areas: list[tuple[Band, Band]],
    lines: tuple[Line, Line],
    staged: Axes,
    row_bytes: int,
    by_column: bool,
) -> tuple[list[Region], list[Stretch]]:
    """A table for each area over one partial sum's channels, and the partial sums themselves.

    With `by_column`, a table has only the top tap of each kernel column.
    """
    width = problem.columns.taps
    partial = summation.partial_sum(problem.rows.taps, width)
    channels = np.arange(min(partial.channels, problem.inputs)).reshape(-1, 1, 1)
    row_cells, column_cells = (np.array(line.tap_cells) for line in lines)
    splits_channels = partial.columns < width

    regions = []
    for rows, columns in areas:
        u, v = (
            np.array(rows.taps[:1] if by_column else rows.taps, int),
            np.array(columns.taps, int)[:, None],
        )
        x = (
            channels * staged.channels
            + row_cells[u] * staged.rows
            + column_cells[v] * staged.columns
        )
        weight = (channels * problem.area + u * width + v) * row_bytes
        table = tables.add(np.stack([x, weight], -1))
        held = columns.taps if splits_channels else range(partial.channels)
        unit_taps, depth = len(u) * (splits_channels or len(v)), len(rows.taps) if by_column else 1
        regions.append(
            Region(*rows[:2], *columns[:2], table, held.start, held.stop, unit_taps, depth)
        )

    stretches = []
    for channel in range(0, problem.inputs, partial.channels):
        shift = channel * staged.channels, channel * problem.area * row_bytes
        for column in range(0, width, partial.columns):
            if splits_channels:
                units = min(partial.columns, width - column)
            else:
                units = min(partial.channels, problem.inputs - channel)
            stretches.append(Stretch(*shift, column, units))
    return regions, stretches


def partial_count(problem: Problem) -> int:
    partial = summation.partial_sum(problem.rows.taps, problem.columns.taps)
    return ceil_div(problem.inputs, partial.channels) * ceil_div(
        problem.columns.taps, partial.columns
    )
