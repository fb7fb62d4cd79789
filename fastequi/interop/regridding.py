"""Where the cells of a result lie among those of x, so that coordinates can follow them."""

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from ..problem.convolution import Problem
from ..problem.geometry import Slide, has_channels_last
from ..problem.options import Layout

Shape = tuple[int, ...]


class Positions(NamedTuple):
    """Along one axis, cell i of the result lies at index `first + i * step` of x."""

    first: Fraction
    step: Fraction
    size: int


class Regridding(NamedTuple):
    """What a call does to the axes of x. Those that it does not name keep their cells."""

    moved: Mapping[int, Positions] = {}
    replaced: tuple[int, ...] = ()  # by cells that have no fixed place in x, such as new channels
    reduced: tuple[int, ...] = ()
    adds_axis: bool = False


SAME_CELLS = Regridding()


def to_centres(problem: Problem, shape: Shape) -> Regridding:
    """Each output lies at the centre of its window. `shape` is that of x."""
    centres = [
        Positions(_first_centre(slide), Fraction(slide.stride), slide.outputs)
        for slide in problem.slides
    ]
    return _regridding(problem, shape, centres)


def from_centres(problem: Problem, shape: Shape) -> Regridding:
    """The inverse, for a transpose: each input lies at the centre of the window that it writes."""
    cells = [
        Positions(-_first_centre(slide) / slide.stride, Fraction(1, slide.stride), slide.size)
        for slide in problem.slides
    ]
    return _regridding(problem, shape, cells)


def by_phase(ndim: int, layout: Layout | None) -> Regridding:
    """Polyphase sampling gives each sample a grid of its own."""
    return Regridding(replaced=_spatial_axes(ndim, layout, 2))


def _spatial_axes(ndim: int, layout: Layout | None, rank: int) -> tuple[int, ...]:
    stop = ndim - (has_channels_last(layout) and ndim > rank)
    return tuple(range(stop - rank, stop))


def _first_centre(slide: Slide) -> Fraction:
    return Fraction(slide.span - 1, 2) - slide.before


def _regridding(problem: Problem, shape: Shape, positions: list[Positions]) -> Regridding:
    result = problem.out_shape
    if len(result) > len(shape):
        return Regridding(adds_axis=True)
    spatial = _spatial_axes(len(shape), problem.options.layout, len(positions))
    if len(result) < len(shape):
        return Regridding(reduced=spatial)
    along = zip(spatial, positions, strict=True)
    others = (axis for axis in range(len(shape)) if axis not in spatial)
    return Regridding(
        moved={axis: cells for axis, cells in along if cells != (0, 1, shape[axis])},
        replaced=tuple(axis for axis in others if result[axis] != shape[axis]),
    )
