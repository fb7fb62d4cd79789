"""One block of a locally connected layer. Only images share weights, so they fill the lanes."""

import functools
from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import FLOATS, Value, constant, loop, minimum
from ...rules.axes import Axes, offset
from ...rules.local import Filter, window_sums
from ..engine import target
from ..engine.blocks import Grid
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import task_routine
from ..engine.memory import load, store
from ..engine.records import load_record
from ..engine.stage import stage
from .channelwise import locate_axes
from .move import Stride

CHAINS = 8  # output channels summed together, to hide the latency of an FMA


class LocalJob(NamedTuple):
    grid: Grid  # a block has all channels, and at most a vector of images
    shape: Filter
    stride: Stride
    staging: Address
    staged: Axes
    sums_at: int
    sums: Axes
    finishing: Address


@task_routine("x", "weights", "biases", "out")
def locally_connected(task: Any, weight_size: int, size: int) -> None:
    job, real, lanes = load_record(task.details, LocalJob), FLOATS[size], target.lanes(size)
    at, block = locate_axes(job.grid, task.number)
    inputs = block._replace(channels=job.shape.channels)
    stage(job.staging, task.x, task.scratch, at, inputs)
    sums = task.scratch + job.sums_at
    taps = job.shape.channels * job.shape.rows * job.shape.columns

    def read(array: Value, index: Value) -> Value:
        return load(array + index * weight_size, FLOATS[weight_size]).cast("fpext", real)

    def read_x(corner: Value, *tap: Value) -> Value:
        return load(corner + offset(tap, job.staged[1:]), real, lanes, block.images)

    for row in loop(0, block.rows):
        for column in loop(0, block.columns):
            cell = row * job.stride.rows, column * job.stride.columns
            window = functools.partial(read_x, task.scratch + offset(cell, job.staged[2:]))
            pixel = (at.rows + row) * job.grid.whole.columns + at.columns + column
            for first in loop(0, block.channels, CHAINS):
                checkpoint(task.watch)
                channels = [minimum(first + i, block.channels - 1) for i in range(CHAINS)]
                outputs = [pixel * block.channels + channel for channel in channels]
                filters = [
                    functools.partial(read, task.weights + output * taps * weight_size)
                    for output in outputs
                ]
                totals = window_sums(job.shape, constant(0, real, lanes), window, filters)
                for channel, output, total in zip(channels, outputs, totals, strict=True):
                    to = sums + offset((channel, row, column), job.sums[1:])
                    store(to, total + read(task.biases, output), block.images)
    finish(job.finishing, sums, task.out, at, block)
