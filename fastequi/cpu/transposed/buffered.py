"""Make the phases of a transposed convolution in a buffer, and interleave them from there.

Apart, phases store every other value of a row, and each stages the input again for a few outputs.
In a buffer their planes are dense, and those with equally many taps are one convolution's channels.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.transposed.interleave import MOST_ZIPPED, Interleave, interleave
from ...kernels.rules.axes import Axes
from ...problem.arrays import View
from ...problem.geometry import ceil_div
from ...program.convolution import TapSubset
from ...program.phases import families
from ...program.schedule import Declined
from ...program.steps import Operand, Step, Temporary
from ..convolution import Convolutions
from ..costs import Counts
from ..engine import jobs, staging, threads
from ..engine.blocking import finish_time
from .apart import in_lockstep

_TASK_VALUES = 8192


class BufferedPhases:
    name = "phases as channels of a buffer"

    def __init__(self, step: Step, available: int) -> None:
        (rows, columns, stride), out = step.details, step.problem.out
        phases = len(rows) * len(columns)
        if phases == 1 or phases < math.prod(map(min, stride, out.shape[2:])):
            raise Declined("there is one phase, or some have no taps")
        if out.dtype.itemsize > 8 or not _has_dense_rows(out):
            raise Declined("the result's rows are not dense, or its values are too wide")
        self._step, self._available = step, available
        self._families = families(rows), families(columns)
        sides = [max(family.slide.outputs for family in axis) for axis in self._families]
        shape = Axes(out.shape.images, out.shape.channels * phases, *sides)
        self._strides = staging.planar_strides(shape, out.dtype.itemsize)
        size = shape.images * self._strides.images + VECTOR_BYTES + LINE_BYTES
        self._buffer = Operand(Temporary((size,), np.dtype(np.uint8), LINE_BYTES))
        # The offset in the buffer of each (channel, phase of the row, phase of the column).
        self._starts = np.empty((out.shape.channels, len(rows), len(columns)), int)
        self._convolutions = Convolutions(list(self._steps()), available)
        streams = len(columns) * (out.shape.channels if out.is_interleaved else 1)
        interleaving = _count_interleaving(out, streams).cycles
        workers = threads.worthwhile(interleaving, available)
        self.cycles = self._convolutions.cycles + finish_time(
            interleaving / workers, workers, workers
        )

    def _steps(self) -> Iterator[Step]:
        """One convolution for each family of rows and of columns, on planes of its own."""
        problem, strides, first = self._step.problem, self._strides, 0
        images, channels, _, _ = problem.out.shape
        for down, along in itertools.product(*self._families):
            members = list(itertools.product(down.phases, along.phases))
            planes = Axes(images, channels * len(members), down.slide.outputs, along.slide.outputs)
            part = replace(
                problem,
                out=View(planes, strides, problem.out.dtype),
                out_shape=planes,
                slides=(down.slide, along.slide),
                shares_kernel=problem.shares_kernel and len(members) == 1,
            )
            shifts = tuple(itertools.product(down.tap_shifts, along.tap_shifts))
            taps = TapSubset(down.phases[0].taps, along.phases[0].taps, shifts)
            yield Step(
                "convolution", part, (*self._step.operands[:-1], self._buffer.at(first)), taps
            )
            own = first + np.arange(planes.channels).reshape(-1, len(members)) * strides.channels
            for index, (row, column) in enumerate(members):
                corner = down.lead(row) * strides.rows + along.lead(column) * strides.columns
                self._starts[:, row.first, column.first] = own[:, index] + corner
            first += planes.channels * strides.channels

    def launches(self) -> Iterator[jobs.Launch]:
        yield in_lockstep(self._convolutions.launches())
        work = _interleaving(self._starts, self._strides, self._step.problem.out, self._available)
        yield jobs.Launch(work, (self._buffer, self._step.operands[-1]))


def _has_dense_rows(out: View) -> bool:
    size = out.dtype.itemsize
    if out.is_interleaved:
        return (out.strides.channels, out.strides.columns) == (size, size * out.shape.channels)
    return out.strides.columns == size


def _count_interleaving(out: View, streams: int) -> Counts:
    """`streams` rows of the buffer take turns in a row of the result."""
    counts, size = Counts(calls=1), math.prod(out.shape) * out.dtype.itemsize
    lanes = target.lanes(max(out.dtype.itemsize, 4))
    if streams <= MOST_ZIPPED:
        counts.copied_vectors += math.prod(out.shape) / lanes
    else:
        counts.transposed_vectors += math.prod(out.shape) / streams * ceil_div(streams, lanes)
    counts.touch(2 * size, 2 * size)
    return counts


def _interleaving(starts: Any, buffer: Axes, out: View, available: int) -> jobs.Work:
    """From the buffer to `out`. With channels last, a row's channels take turns too."""
    tables, (images, planes, rows, length) = Tables(), out.shape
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
        grid=grid,
        starts=tables.add(starts),
        streams=streams,
        row_phases=row_phases,
        buffer=buffer,
        out=out.strides,
        length=length,
    )
    cycles = _count_interleaving(out, streams).cycles
    blocking = jobs.spread(math.prod(map(ceil_div, *grid)), cycles, available)
    routine = interleave(out.dtype.itemsize, streams * (streams <= MOST_ZIPPED))
    return jobs.Work(routine, details, tables, blocking)
