"""Pack a convolution's weights into the panels that its tiles read."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.cpu.engine import pack
from ...kernels.cpu.engine.gather import Places, gather
from ...kernels.cpu.engine.launch import Place
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import VECTOR_BYTES
from ...kernels.rules.axes import Axes
from ...problem import weights
from ...problem.arrays import Array, Spec, c_strides
from ...problem.convolution import Problem
from ...problem.dtypes import DType
from ...problem.geometry import ceil_div, round_up
from ...problem.weights import as_applied, real_bias, real_weight
from ...program.convolution import TapSubset
from ...program.executable import Buffers
from ...program.steps import Operand, Prepared, Step
from ..costs import Counts
from . import jobs
from .staging import copier, formats, spread_out

_WORD = np.dtype(np.int64)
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

    def compile(self) -> None:
        copier(self.source, self.packed), pack.pack(self.packed.itemsize)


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


class Packing(NamedTuple):
    """How an algorithm wants its weights."""

    panels: Panels
    spare_bytes: int = 0  # after the panels
    transform: jobs.Work | None = None  # fills those from the panels


class _Stored(NamedTuple):
    """A real weight as it lies in memory, and which of its values to pack."""

    weight: Spec
    groups: int
    outputs: int  # in a group
    subset: TapSubset | None = None
    flip: bool = False

    def offsets(self) -> tuple[NDArray[np.int64], int, NDArray[np.int64]]:
        """A value lies at `outputs[o] + c * input_stride + taps[t]`, with o over all groups."""
        strides = self.weight.strides or c_strides(self.weight.shape, self.weight.dtype.itemsize)
        output_stride, input_stride, *steps = (0, 0, *strides)[-4:]
        if self.subset is None:
            rows, columns = (range(n)[:: -1 if self.flip else 1] for n in self.weight.shape[-2:])
            outputs = np.arange(self.groups * self.outputs) * output_stride
        else:
            rows, columns, shifts = self.subset
            group_stride, output_stride, input_stride = self.subset.view(self.weight, self.groups)[
                2
            ][:3]
            group, output = np.indices((self.groups, self.outputs // len(shifts)))
            firsts = group * group_stride + output * output_stride
            outputs = np.add.outer(firsts, np.dot(shifts, steps)).ravel()
        taps = np.add.outer(np.multiply(rows, steps[0]), np.multiply(columns, steps[1]))
        return outputs, input_stride, taps.ravel()


def _spacing(offsets: NDArray[np.int64]) -> int | None:
    """The distance between neighbours along the last axis, if that is always the same."""
    steps = np.diff(offsets).ravel()
    step = int(steps[0]) if steps.size else 0
    return step if (steps == step).all() else None


def _source(tables: Tables, panels: Panels, stored: _Stored) -> pack.Source:
    """Evenly spaced values move as whole vectors, up to 40% sooner. Others are gathered."""
    dtype, (outputs, input_stride, taps) = stored.weight.dtype, stored.offsets()
    inputs, by_group = panels.taps // len(taps), outputs.reshape(panels.groups, -1)
    group, output, tap = map(_spacing, (by_group[:, 0], by_group, taps))
    if group is not None and output is not None and tap is not None and dtype == panels.source:
        strides = Axes(group, input_stride * (inputs > 1), abs(tap), output)
        if min(filter(None, map(abs, strides)), default=0) <= dtype.itemsize:
            return pack.Source(outputs[0] + taps.min(), inputs, strides, tap < 0)
    places = Places(
        outputs=tables.add(outputs),
        group_outputs=panels.outputs,
        inputs=inputs,
        input_stride=input_stride,
        taps=tables.add(taps),
        area=len(taps),
        is_contiguous=output == dtype.itemsize,
    )
    routine = gather(*formats(dtype, panels.source, panels.packed))
    return pack.Source(gather=routine, places=tables.add(places))


@functools.lru_cache(256)
def _filler(panels: Panels, stored: _Stored, available: int) -> Callable[[Buffers], None]:
    """The job that fills the panels, as a function of the weight, the bias and their place."""
    tables, group_block = Tables(), ceil_div(_TASK_BYTES, panels.panel_bytes)
    details = pack.Pack(
        groups=panels.groups,
        outputs=panels.outputs,
        taps=panels.taps,
        width=panels.width,
        source=_source(tables, panels, stored),
        bias_stride=panels.bias_stride,
        group_block=group_block,
        convert=copier(panels.source, panels.packed),
        flags_nonfinite=panels.flags_nonfinite,
    )
    tasks = ceil_div(panels.groups, group_block) * ceil_div(panels.outputs, panels.width)
    blocking = jobs.spread(
        tasks,
        Counts(transposed_vectors=panels.groups * panels.group_bytes / VECTOR_BYTES).cycles,
        available,
    )
    work = jobs.Work(pack.pack(panels.packed.itemsize), details, tables, blocking)
    return jobs.launcher(work, [Place(0), Place(1), Place(2)]).run


def packed_weights(step: Step, key: Hashable, packing: Packing, available: int) -> Operand:
    """The operand that takes the place of a convolution's weight and bias."""
    problem, subset, (panels, spare_bytes, transform) = step.problem, step.details, packing
    sources = tuple(operand.buffer for operand in step.operands[1:-1])
    types, channels = problem.types, (problem.groups, problem.outputs)
    stored = _Stored(sources[0].spec, *channels, subset, problem.options.flip)
    # NumPy converts a whole weight, since a kernel for its type would take long to compile.
    by_numpy = types.is_complex or (stored.weight.dtype != types.precision and not subset)
    by_numpy |= len(stored.weight.shape) % 2 == 1  # a signal's or a volume's
    if by_numpy:
        outputs = (math.prod(channels), 1) if panels.weight_stride else ()
        stored = _Stored(Spec((*outputs, 1, panels.taps), types.precision), *channels)
    fill = _filler(panels, stored, available)
    finish = transform and jobs.launcher(transform, [Place(0)]).run
    phases = len(subset.shifts) if subset and problem.bias_per_channel else 1
    margin = panels.margin_bytes // 8
    words = ceil_div(pack.HEADER_BYTES + panels.groups * panels.group_bytes + spare_bytes, 8)

    def converted(weight: Array) -> Array:
        weight = subset.of(weight, problem.groups) if subset else weight
        return real_weight(problem, as_applied(problem, weight))

    def make(weight: Array, bias: Array | None = None) -> Array:
        if phases > 1 and bias is not None:
            bias = bias.repeat(phases)
        packed = np.empty(words + 2 * margin, _WORD)[margin:]
        packed[0] = 0
        fill((converted(weight) if by_numpy else weight, real_bias(problem, bias), packed))
        if finish:
            finish((packed,))
        return packed

    key = key, subset, problem.options.flip, types.reads_complex, types.is_complex
    return Operand(Prepared(key, sources, make))
