"""The job that packs weights into panels."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import weights
from ..arrays import Array
from ..dtypes import DType
from ..kernels.cpu import pack
from ..kernels.cpu.records import Tables
from ..kernels.cpu.target import VECTOR_BYTES
from ..problem import Problem
from . import jobs
from .blocking import ceil_div, round_up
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


def interleaved_panel(problem: Problem) -> Panels:
    """One panel of all depthwise channels, repeated far enough that a vector may start at any."""
    size = problem.sum_type.itemsize
    row_bytes = spread_out(round_up(problem.groups * size + VECTOR_BYTES, VECTOR_BYTES))
    return panels_of(problem, row_bytes // size)._replace(groups=1, outputs=problem.groups)


@functools.lru_cache(256)
def packer(panels: Panels, available: int, spare_bytes: int = 0) -> Callable[[Array, Array], Array]:
    """`pack(weight, bias)`, which returns the packed weights with `spare_bytes` after them."""
    size, tables = panels.packed.itemsize, Tables()
    group_block = ceil_div(_TASK_BYTES, panels.panel_bytes)
    details = pack.Packing(
        *panels[:4],
        panels.source.itemsize,
        panels.weight_stride,
        panels.bias_stride,
        group_block,
        copier(panels.source, panels.packed),
        panels.flags_nonfinite,
    )
    tasks = ceil_div(panels.groups, group_block) * ceil_div(panels.outputs, panels.width)
    total = pack.HEADER_BYTES + panels.groups * panels.group_bytes
    work = jobs.Work(pack.pack(size), details, tables, jobs.spread(tasks, total / 12, available))
    run, *_ = jobs.launcher(work)
    words, int64 = ceil_div(total + spare_bytes, 8), np.dtype(np.int64)

    def prepare(weight: Array, bias: Array, _keep_alive: Tables = tables) -> Array:
        packed = np.empty(words, int64)
        packed[0] = 0
        run(weight, bias, packed)
        return packed

    return prepare


def preparer(
    panels: Panels, available: int, spare_bytes: int, work: jobs.Work
) -> Callable[[Array, Array], Array]:
    """Like `packer`, and then `work` fills the spare bytes from the packed weights."""
    packed, (run, *_) = packer(panels, available, spare_bytes), jobs.launcher(work)

    def prepare(weight: Array, bias: Array) -> Array:
        prepared = packed(weight, bias)
        run(prepared, prepared, prepared)
        return prepared

    return prepare
