"""The job that packs weights into panels."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.engine import pack
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import VECTOR_BYTES
from ...kernels.rules.axes import Axes
from ...problem import weights
from ...problem.arrays import Array
from ...problem.convolution import Problem
from ...problem.dtypes import DType
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Schedule
from . import jobs
from .staging import copier, spread_out

_TASK_BYTES = 32 << 10


class Panels(NamedTuple):
    """A layout of packed weights, and of the arrays that they come from."""

    groups: int
    outputs: int
    taps: int
    width: int
    source: DType
    packed: DType
    weight_stride: int
    bias_stride: int
    flags_nonfinite: bool
    margin_bytes: int = 0  # that may be read on either side, and hold anything

    @property
    def row_bytes(self) -> int:
        return self.width * self.packed.itemsize

    @property
    def panel_bytes(self) -> int:
        return (self.taps + 1) * self.row_bytes

    @property
    def group_bytes(self) -> int:
        return ceil_div(self.outputs, self.width) * self.panel_bytes


def panels_of(problem: Problem, width: int, flags_nonfinite: bool = False) -> Panels:
    sizes = problem.groups, problem.outputs, problem.taps, width
    types = problem.types.precision, problem.sum_type
    return Panels(*sizes, *types, *weights.strides(problem), flags_nonfinite)


def interleaved_panel(problem: Problem, flags_nonfinite: bool = False) -> Panels:
    """One panel of all depthwise channels, repeated far enough that a vector may start at any."""
    size = problem.sum_type.itemsize
    row_bytes = spread_out(round_up(problem.groups * size + VECTOR_BYTES, VECTOR_BYTES))
    return panels_of(problem, row_bytes // size, flags_nonfinite)._replace(
        groups=1, outputs=problem.groups
    )


@functools.lru_cache(256)
def packer(
    panels: Panels, available: int, spare_bytes: int = 0, source: pack.Source | None = None
) -> Callable[[Array, Array], Array]:
    """`pack(weight, bias)`, which returns the packed weights with `spare_bytes` after them."""
    size, tables = panels.packed.itemsize, Tables()
    group_block = ceil_div(_TASK_BYTES, panels.panel_bytes)
    stride = panels.weight_stride
    dense = Axes(panels.outputs * stride, 0, panels.source.itemsize, stride)
    details = pack.Packing(
        *panels[:4],
        source or pack.Source(1, dense, False),
        panels.bias_stride,
        group_block,
        copier(panels.source, panels.packed),
        panels.flags_nonfinite,
    )
    tasks = ceil_div(panels.groups, group_block) * ceil_div(panels.outputs, panels.width)
    total = pack.HEADER_BYTES + panels.groups * panels.group_bytes
    work = jobs.Work(pack.pack(size), details, tables, jobs.spread(tasks, total / 12, available))
    run, *_ = jobs.launcher(work)
    margin, int64 = panels.margin_bytes // 8, np.dtype(np.int64)
    words = ceil_div(total + spare_bytes, 8) + 2 * margin

    def prepare(weight: Array, bias: Array, _keep_alive: Tables = tables) -> Array:
        packed = np.empty(words, int64)[margin:]
        packed[0] = 0
        run(weight, bias, packed)
        return packed

    prepare.reading = functools.partial(packer, panels, available, spare_bytes)  # type: ignore[attr-defined]
    prepare.panels = panels  # type: ignore[attr-defined]
    return prepare


def view_packer(
    schedule: Schedule, dtype: DType, shape: Sequence[int], strides: Sequence[int]
) -> Callable[[Array, Array | None], Array] | None:
    """`schedule.prepare` for a strided weight, read where it lies; None if it needs a copy first.

    The axes are (groups, outputs, inputs, rows, columns). The array passed starts at the kernel's
    lowest address.
    """
    problem, (_, outputs, inputs, rows, columns) = schedule.problem, shape
    tap = strides[4] if columns > 1 else strides[3]
    if (
        not hasattr(schedule.prepare, "reading")
        or not dtype == problem.types.precision == problem.types.rounded
        or problem.shares_kernel
        or problem.options.flip
        or (rows > 1 and strides[3] != columns * tap)
    ):
        return None
    output = strides[outputs > 1]  # a panel may hold depthwise groups as its outputs
    source = pack.Source(inputs, Axes(strides[0], strides[2], abs(tap), output), tap < 0)
    prepare = schedule.prepare.reading(source)
    return lambda weight, bias: prepare(weight, weights.real_bias(problem, bias))


def preparer(
    panels: Panels,
    available: int,
    spare_bytes: int,
    work: jobs.Work,
    source: pack.Source | None = None,
) -> Callable[[Array, Array], Array]:
    """Like `packer`, and then `work` fills the spare bytes from the packed weights."""
    packed, (run, *_) = packer(panels, available, spare_bytes, source), jobs.launcher(work)

    def prepare(weight: Array, bias: Array) -> Array:
        prepared = packed(weight, bias)
        run(prepared, prepared, prepared)
        return prepared

    prepare.reading = functools.partial(preparer, panels, available, spare_bytes, work)  # type: ignore[attr-defined]
    prepare.panels = panels  # type: ignore[attr-defined]
    return prepare
