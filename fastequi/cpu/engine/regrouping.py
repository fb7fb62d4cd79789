"""Pack the taps of a weight that one piece of a transposed convolution uses."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...kernels.cpu.engine import pack
from ...kernels.cpu.engine.gather import Places, gather
from ...kernels.cpu.engine.records import Tables
from ...kernels.rules.axes import Axes
from ...problem.arrays import Array, Spec
from ...problem.weights import real_bias, real_weights
from ...program.schedule import Schedule
from ...program.steps import Taps
from .packing import view_packer
from .staging import formats

Prepare = Callable[[Array, Array | None], Any]


def taps_preparer(taps: Taps, weight: Spec, schedule: Schedule) -> Prepare:
    """`schedule.prepare` for some taps of weights with this shape, type and strides."""
    problem, phases = schedule.problem, len(taps.shifts)
    prepare = _in_place(taps, weight, schedule) or (
        lambda array, bias: schedule.prepare(
            *real_weights(problem, taps.of(array, problem.groups), bias)
        )
    )
    if phases == 1 or not problem.bias_per_channel:
        return prepare
    return lambda array, bias: prepare(array, bias.repeat(phases))  # type: ignore[union-attr]


def _in_place(taps: Taps, weight: Spec, schedule: Schedule) -> Prepare | None:
    """Pack the taps from where they lie, with no copy of them between."""
    problem = schedule.problem
    if problem.types.is_complex or not hasattr(schedule.prepare, "reading"):
        return None
    start, (_, channels, inputs, *kernel), strides = taps.view(weight, problem.groups)
    group_stride, channel_stride, input_stride, *steps = strides
    cells = np.add.outer(*(np.arange(n) * step for n, step in zip(kernel, steps, strict=True)))
    shifts = np.array(taps.shifts) @ np.array(weight.strides)[-2:]
    outputs = start + np.add.outer(np.arange(channels) * channel_stride, shifts).ravel()
    spacings = np.unique(np.diff(outputs)).tolist() or [group_stride]
    # Evenly spaced taps move as whole vectors, up to 40% sooner.
    if len(spacings) == 1 and outputs[0] + cells.min() == 0:
        shape = problem.groups, len(outputs), inputs, *kernel
        strides = group_stride, spacings[0], input_stride, *steps
        if evenly := view_packer(schedule, weight.dtype, shape, strides):
            return evenly

    tables = Tables()
    places = Places(
        tables.add(np.add.outer(np.arange(problem.groups) * group_stride, outputs)),
        len(outputs),
        inputs,
        input_stride,
        tables.add(cells),
        cells.size,
        spacings == [weight.dtype.itemsize],
    )
    panels = schedule.prepare.panels  # type: ignore[attr-defined]
    routine = gather(*formats(weight.dtype, panels.source, panels.packed))
    source = pack.Source(1, Axes(0, 0, 0, 0), False, routine, tables.add(places))
    packer = schedule.prepare.reading(source)

    def prepare(array: Array, bias: Array | None, _keep_alive: Tables = tables) -> Any:
        return packer(array, real_bias(problem, bias))

    return prepare
