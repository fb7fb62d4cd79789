"""Which taps each output sums, and the tables through which tiles read them."""

import itertools
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.conv.direct import Region
from ...kernels.cpu.engine.records import Tables
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import Slide, ceil_div
from ..engine.staging import Line


class Band(NamedTuple):
    """Neighbouring outputs along one axis, and the taps that they sum."""

    start: int
    stop: int
    taps: range


def whole_band(slide: Slide) -> Band:
    return Band(0, slide.outputs, range(slide.taps))


def may_skip_padding(problem: Problem) -> bool:
    slides = problem.slides
    is_padded = any(s.mode == "constant" and max(s.before, s.after) > 0 for s in slides)
    return is_padded and not any(s.fill for s in slides)


def skipping_bands(slide: Slide, site: int, skip: int = 1) -> list[Band]:
    """Bands of whole sites, each `site` outputs long, without the taps that only meet padding.

    The number of taps left out is a multiple of `skip`.
    """
    if slide.mode != "constant":
        return [whole_band(slide)]
    # A band can end only where some tap enters the image or leaves it.
    leads = [slide.before - reach for reach in range(0, slide.span, slide.dilation)]
    turns = {ceil_div(lead + end, slide.stride) for lead in leads for end in (0, slide.size)}
    edges = {(turn + up) // site * site for turn in turns for up in (0, site - 1)}
    edges = {0, slide.outputs} | {edge for edge in edges if 0 < edge < slide.outputs}
    bands: list[Band] = []
    for start, stop in itertools.pairwise(sorted(edges)):
        # The band's last output has the earliest tap inside the image, and its first the latest.
        first = max(0, ceil_div(slide.before - (stop - 1) * slide.stride, slide.dilation))
        end = ceil_div(slide.before - start * slide.stride + slide.size, slide.dilation)
        count = max(0, min(end, slide.taps) - first)
        count += (slide.taps - count) % skip
        first = min(first, slide.taps - count)
        taps = range(first, first + count)
        if bands and bands[-1].taps == taps:
            start = bands.pop().start
        bands.append(Band(start, stop, taps))
    return bands


def mean_taps(bands: list[Band]) -> float:
    return sum((stop - start) * len(taps) for start, stop, taps in bands) / bands[-1].stop


def regions(
    tables: Tables,
    problem: Problem,
    bands: list[tuple[Band, Band]],
    lines: tuple[Line, Line],
    staged: Axes,
    row_bytes: int,
    shares_rows: bool,
) -> list[Region]:
    """A region for each pair of bands, with a table of its taps over one partial sum's channels.

    A tile that `shares_rows` walks down a kernel column itself, and needs only its top tap.
    """
    height, width = problem.rows.taps, problem.columns.taps
    partial = problem.partial
    channel, v, u = np.ix_(
        range(min(partial.channels, problem.inputs)), range(width), range(height)
    )
    row_cells, column_cells = (np.array(line.tap_cells) for line in lines)
    x = channel * staged.channels + row_cells[u] * staged.rows + column_cells[v] * staged.columns
    weight = ((channel * height + u) * width + v) * row_bytes
    every_tap = np.stack([x, weight], -1)  # [channel][column][row], the order of summation

    def region(rows: Band, columns: Band) -> Region:
        us, vs = rows.taps[:1] if shares_rows else rows.taps, columns.taps
        return Region(
            top=rows.start,
            bottom=rows.stop,
            left=columns.start,
            right=columns.stop,
            taps=tables.add(every_tap[:, vs.start : vs.stop, us.start : us.stop]),
            first_column=vs.start,
            end_column=vs.stop,
            first_partial=min(vs.start, width - 1) // partial.columns * partial.columns,
            column_taps=len(us),
            depth=len(rows.taps) if shares_rows else 1,
        )

    return list(itertools.starmap(region, bands))
