"""The tables of taps that tiles read, in the order of summation."""

import itertools
from typing import NamedTuple

import numpy as np

from ..geometry import Slide
from ..kernels import summation
from ..kernels.cpu.copy import Axes
from ..kernels.cpu.direct import Region, Stretch
from ..kernels.cpu.records import Tables
from ..problem import Problem
from .blocking import ceil_div
from .staging import Line

_MOST_REGIONS = 128


class Band(NamedTuple):
    """Outputs along one axis, and the taps that they sum."""

    start: int
    stop: int
    taps: range


def whole_band(slide: Slide) -> Band:
    return Band(0, slide.outputs, range(slide.taps))


def _bands(slide: Slide) -> list[Band]:
    """Runs of outputs that have the same taps inside the image."""
    if slide.mode != "constant":
        return [whole_band(slide)]
    reaches = [slide.before - reach for reach in range(0, slide.span, slide.dilation)]
    edges = {ceil_div(reach + end, slide.stride) for reach in reaches for end in (0, slide.size)}
    edges = {0, slide.outputs} | {edge for edge in edges if 0 < edge < slide.outputs}
    bands = []
    for start, stop in itertools.pairwise(sorted(edges)):
        first = slide.before - start * slide.stride
        low, high = (ceil_div(first + end, slide.dilation) for end in (0, slide.size))
        bands.append(Band(start, stop, range(max(low, 0), min(high, slide.taps))))
    return bands


def may_skip_padding(problem: Problem) -> bool:
    slides = problem.rows, problem.columns
    is_padded = any(s.mode == "constant" and s.before + s.after for s in slides)
    return is_padded and problem.area <= summation.SMALL_AREA and not any(s.fill for s in slides)


def skipping(problem: Problem) -> tuple[list[Band], list[Band]] | None:
    """Bands of rows and of columns that skip the taps in zero padding, if there are few enough."""
    if not may_skip_padding(problem):
        return None
    rows, columns = _bands(problem.rows), _bands(problem.columns)
    return (rows, columns) if 1 < len(rows) * len(columns) <= _MOST_REGIONS else None


def pieces(bands: list[Band], block: int) -> list[tuple[int, float, float]]:
    """How an average block meets the bands: (outputs, how often, taps) for each length of piece."""
    blocks = ceil_div(bands[-1].stop, block)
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
) -> tuple[list[Region], list[Stretch]]:
    """A table for each area over one partial sum's channels, and the partial sums themselves."""
    width = problem.columns.taps
    partial = summation.partial_sum(problem.rows.taps, width)
    channels = np.arange(min(partial.channels, problem.inputs)).reshape(-1, 1, 1)
    row_cells, column_cells = (np.array(line.tap_cells) for line in lines)
    splits_channels = partial.columns < width

    regions = []
    for rows, columns in areas:
        u, v = np.array(rows.taps, int), np.array(columns.taps, int)[:, None]
        x = (
            channels * staged.channels
            + row_cells[u] * staged.rows
            + column_cells[v] * staged.columns
        )
        weight = (channels * problem.area + u * width + v) * row_bytes
        table = tables.add(np.stack([x, weight], -1))
        regions.append(Region(*rows[:2], *columns[:2], table, len(u) * (splits_channels or len(v))))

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
