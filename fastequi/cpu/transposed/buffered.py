"""Make the phases of a transposed convolution in a buffer, and interleave them from there.

Apart, phases store every other value of a row, and each stages the input again for a few outputs.
In a buffer their planes are dense, and those with equally many taps are one convolution's channels.
"""

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...dispatch import cpu_cycles
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L2_BYTES, LAST_CACHE_BYTES, VECTOR_BYTES
from ...kernels.cpu.transposed.interleave import MOST_ZIPPED, Interleave, interleave
from ...kernels.rules.axes import Axes
from ...problem.arrays import View
from ...problem.geometry import ceil_div
from ...program.phases import Weave, families
from ...program.steps import Piece, Taps
from ..engine import jobs, staging

_TASK_VALUES = 8192
_PREPARING_CYCLES = 5000  # in Python, for each piece of each call that brings its weight
_LAUNCH_CYCLES = 4000
_SCATTERING_CYCLES = 1.2  # to store one value apart from its neighbours


class Merged(NamedTuple):
    pieces: list[Piece]  # their offsets are in the buffer
    buffer: View
    starts: np.ndarray  # the offset of each (channel, phase of the row, phase of the column)

    @property
    def buffer_bytes(self) -> int:
        return self.buffer.shape.images * self.buffer.strides.images + VECTOR_BYTES


def merged(weave: Weave, apart: list[Piece], available: int) -> Merged | None:
    """None if the phases are quicker `apart`."""
    problem, out = weave.problem, weave.problem.out
    if len(apart) == 1 or out.dtype.itemsize > 8 or not _has_dense_rows(out):
        return None
    cycles = functools.cache(lambda part: cpu_cycles(part, available))
    preparing = 0 if problem.reuses_weights else _PREPARING_CYCLES

    def cost(pieces: list[Piece], value_cycles: float) -> float:
        moving = math.prod(out.shape) * value_cycles / available
        return moving + sum(cycles(piece.problem) + preparing for piece in pieces)

    plan = _buffered(weave, apart[0].has_bias)
    scatters = len(weave.columns) > 1 and not out.is_interleaved
    together = cost(plan.pieces, _interleaving_cycles(out)) + _LAUNCH_CYCLES
    return plan if together < cost(apart, _SCATTERING_CYCLES * scatters) else None


def _has_dense_rows(out: View) -> bool:
    size = out.dtype.itemsize
    if out.is_interleaved:
        return (out.strides.channels, out.strides.columns) == (size, size * out.shape.channels)
    return out.strides.columns == size


def _interleaving_cycles(out: View) -> float:
    """For each value, with its way through the buffer."""
    size = math.prod(out.shape) * out.dtype.itemsize
    byte_cycles = 0.05 if size < L2_BYTES else 0.1 if size < LAST_CACHE_BYTES / 2 else 0.3
    return out.dtype.itemsize * byte_cycles * (2 if out.is_interleaved else 1)


def _buffered(weave: Weave, has_bias: bool) -> Merged:
    """One convolution for each family of rows and of columns, on planes of its own."""
    problem, rows, columns = weave.problem, families(weave.rows), families(weave.columns)
    out, size = problem.out, problem.out.dtype.itemsize
    phases = len(weave.rows), len(weave.columns)
    sides = [max(family.slide.outputs for family in axis) for axis in (rows, columns)]
    shape = Axes(out.shape.images, out.shape.channels * math.prod(phases), *sides)
    strides = staging.planar_strides(shape, size)
    starts, pieces, first = np.empty((out.shape.channels, *phases), int), [], 0
    for down, along in itertools.product(rows, columns):
        members = list(itertools.product(down.phases, along.phases))
        planes = Axes(
            shape.images, out.shape.channels * len(members), down.slide.outputs, along.slide.outputs
        )
        part = replace(
            problem,
            out=View(planes, strides, out.dtype),
            out_shape=planes,
            slides=(down.slide, along.slide),
            shares_kernel=problem.shares_kernel and len(members) == 1,
        )
        taps = Taps(
            down.phases[0].taps,
            along.phases[0].taps,
            tuple(itertools.product(down.tap_shifts, along.tap_shifts)),
        )
        pieces.append(Piece(part, taps, has_bias, first))
        own = first + np.arange(planes.channels).reshape(-1, len(members)) * strides.channels
        for index, (row, column) in enumerate(members):
            corner = down.lead(row) * strides.rows + along.lead(column) * strides.columns
            starts[:, row.first, column.first] = own[:, index] + corner
        first += planes.channels * strides.channels
    return Merged(pieces, View(shape, strides, out.dtype), starts)


def interleaving(plan: Merged, out: View, available: int) -> jobs.Work:
    """From the buffer to `out`. With channels last, a row's channels take turns too."""
    tables, (images, planes, rows, length) = Tables(), out.shape
    starts = plan.starts
    if out.is_interleaved:
        starts = starts.transpose(1, 2, 0).reshape(1, starts.shape[1], -1)
        planes, length = 1, length * planes
    _, row_phases, streams = starts.shape
    tall = ceil_div(_TASK_VALUES, length)
    deep = ceil_div(tall, rows)
    grid = Grid(
        Extent(1, images, planes, rows, 1), Extent(1, ceil_div(deep, planes), deep, tall, 1)
    )
    details = Interleave(
        grid, tables.add(starts), streams, row_phases, plan.buffer.strides, out.strides, length
    )
    cycles = math.prod(out.shape) * _interleaving_cycles(out)
    blocking = jobs.spread(math.prod(map(ceil_div, *grid)), cycles, available)
    routine = interleave(out.dtype.itemsize, streams * (streams <= MOST_ZIPPED))
    return jobs.Work(routine, details, tables, blocking)
