"""Find the polyphase grid of largest norm in one pass, unless it leads by very little.

The sums here round differently when the image is shifted. So a grid is chosen only if it leads by
more than their error and that of `reductions.Reduction` together, and so wins there too.
"""

from typing import Any, NamedTuple

from ...ir.layout import Routine
from ...ir.trace import F64, FLOATS, Cell, Value, constant, fma, loop, maximum, select, total
from ...rules.axes import Axes, offset
from ..engine import target
from ..engine.blocks import Grid
from ..engine.copy import Copy, vectors
from ..engine.launch import task_routine
from ..engine.memory import load, store
from ..engine.records import call_routine, load_record, store_record
from .channelwise import choose, locate_axes
from .move import Stride, stretched

UNDECIDED = -1
_LEAST_ENERGY = 2.0**-900  # above which no square that underflowed can matter


class EnergyJob(NamedTuple):
    grid: Grid  # over the coarse array, an image to a block
    blocks: int  # in an image
    fine: Axes
    stride: Stride
    is_interleaved: int
    parts: int  # 2 if values are complex
    imaginary: int  # bytes from a value to its imaginary part
    convert: Routine


@task_routine("x", "energies")
def sum_squares(task: Any, size: int) -> None:
    """`task.energies` is (tasks, grids) floats."""
    job, lanes = load_record(task.details, EnergyJob), 2 * target.lanes(8)
    at, shape = locate_axes(job.grid, task.number)
    strides, grids = stretched(job.fine, job.stride), job.stride.rows * job.stride.columns
    pixel, row = shape.channels * size, shape.columns * size
    interleaved = Axes(0, size, shape.columns * pixel, pixel)
    dense = choose(job.is_interleaved > 0, interleaved, Axes(0, shape.rows * row, row, size))
    for grid in loop(0, grids):
        phase = grid // job.stride.columns, grid % job.stride.columns
        first = task.x + offset(at, strides) + offset(phase, job.fine[2:])
        sums = Cell(constant(0, F64, lanes))
        for part in loop(0, job.parts):
            source = first + part * job.imaginary
            call_routine(job.convert, Copy(shape, source, strides, task.scratch, dense))
            for i, count in vectors(shape.channels * shape.rows * shape.columns, lanes):
                values = load(task.scratch + i * size, FLOATS[size], lanes, count)
                values = values.cast("fpext", F64)
                sums.value = fma(values, values, sums.value)
        energy = total([sums.value[lane] for lane in range(lanes)])
        store(task.energies + 8 * (task.number * grids + grid), energy)


@task_routine("energies", "phases")
def choose_phases(task: Any) -> None:
    """From the sums in `task.energies`, write each image's phase, or `UNDECIDED`."""
    job = load_record(task.details, EnergyJob)
    whole, grids = job.grid.whole, job.stride.rows * job.stride.columns
    terms: Value = (whole.groups * whole.rows * whole.columns * job.parts).cast("sitofp", F64)
    # The exact sums err by less than the first term, and these by less than the second.
    margin = 2.0**-24 + terms * 2.0**-49
    for image in loop(0, whole.images):
        best, second, overall = (Cell(constant(0, F64)) for _ in range(3))
        winner = Cell(constant(0))
        for grid in loop(0, grids):
            energy = Cell(constant(0, F64))
            for block in loop(image * job.blocks, (image + 1) * job.blocks):
                energy.value += load(task.energies + 8 * (block * grids + grid), F64)
            leads = energy.value > best.value
            second.value = select(leads, best.value, maximum(second.value, energy.value))
            best.value = select(leads, energy.value, best.value)
            winner.value = select(leads, grid, winner.value)
            overall.value += energy.value
        is_clear = best.value - second.value > margin * best.value
        is_clear &= (best.value > _LEAST_ENERGY) & (overall.value < float("inf"))
        phase = winner.value // job.stride.columns, winner.value % job.stride.columns
        store_record(task.phases, tuple(select(is_clear, step, UNDECIDED) for step in phase), image)
