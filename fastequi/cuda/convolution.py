"""What the GPU's algorithms for a convolution share: the choice of a tile, and packed weights."""

import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ..kernels.cuda import pack
from ..kernels.cuda.block import Kernel
from ..kernels.cuda.sums import ConvolutionArguments, TapBox
from ..kernels.rules.axes import Axes
from ..problem.arrays import DeviceArray
from ..problem.convolution import Problem
from ..problem.dtypes import format_of
from ..problem.geometry import ceil_div
from ..program.convolution import TapSubset
from ..program.steps import Operand, Step
from . import costs
from .driver import BoundKernel, Gpu
from .frames import style_and_frame
from .launches import GpuLaunch, Packed
from .work import StreamWork


class PricedTile(NamedTuple):
    """A tile, and what it would cost."""

    cycles: float
    blocks: int
    demand: costs.Demand
    tile: Any


class GpuProposal(ABC):
    """A `schedule.Proposal` that picks the cheapest of its tiles."""

    name: str
    column_multiple = 1  # for each group in the packed weights

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self.problem, self.gpu, self.size = problem, gpu, problem.sum_type.itemsize
        self.taps = TapBox(problem.inputs, problem.columns.taps, problem.rows.taps)
        slides, options = problem.slides, problem.options
        self.style, self.frame = style_and_frame(
            problem.x, problem.out, slides, problem.types, problem.sum_type, options.activation,
            options.slope,
        )  # fmt: skip
        self.choice = min(self.choices(), key=lambda choice: choice.cycles, default=None)
        self.cycles = self.choice.cycles if self.choice else np.inf

    @abstractmethod
    def choices(self) -> Any:
        """A `PricedTile` for each tile that fits."""

    @abstractmethod
    def kernel(self, choice: PricedTile) -> Kernel: ...

    def priced(self, tile: Any, blocks: int, demand: costs.Demand) -> PricedTile:
        return PricedTile(
            costs.cycles(demand, blocks, self.gpu.multiprocessors), blocks, demand, tile
        )

    @property
    def matrix(self) -> pack.Matrix:
        groups, outputs = self.problem.groups, self.problem.outputs
        return pack.Matrix(groups, outputs, outputs + -outputs % self.column_multiple)

    def launch(self, step: Step, notes: dict[str, str]) -> GpuLaunch:
        problem, choice, matrix = self.problem, self.choice, self.matrix
        assert choice is not None
        arguments = ConvolutionArguments(x=0, weights=0, out=0, frame=self.frame, matrix=matrix)
        kernel = BoundKernel(self.gpu, self.kernel(choice), choice.blocks, arguments)
        x, *weights, out = step.operands
        types, order = problem.types, (step.details, problem.options.flip)
        packed = Packed(
            key=(self.gpu.index, matrix, order, *types[:2], types.is_complex),
            sources=tuple(weight.buffer for weight in weights),
            make=functools.partial(_pack, step, matrix),
            size=_cells(problem, matrix) * self.size,
        )
        notes = {
            "algorithm": self.name,
            **notes,
            "threads": f"{choice.demand.threads} in each of {choice.blocks} blocks",
            "scratch": f"{choice.demand.shared_bytes} bytes of shared memory in each block",
        }
        return GpuLaunch(kernel, (x, Operand(packed), out), notes)


def _cells(problem: Problem, matrix: pack.Matrix) -> int:
    return (problem.taps + 1) * matrix.groups * matrix.group_columns


def _pack(
    step: Step,
    matrix: pack.Matrix,
    work: StreamWork,
    packed: int,
    weight: DeviceArray,
    bias: DeviceArray | None = None,
) -> None:
    problem, types = step.problem, step.problem.types
    if step.details:
        weight = _subset(work, weight, step.details, problem.groups)
    depth, rows, columns = problem.x.depth, problem.rows.taps, problem.columns.taps
    rank = 2 if weight.ndim % 2 == 0 else 3 if depth else 1
    address, across, steps = (
        weight.address,
        (0, 0, *weight.strides[:-rank])[-2:],
        weight.strides[-rank:],
    )
    if problem.options.flip:
        address += sum((n - 1) * step for n, step in zip(weight.shape[-rank:], steps, strict=True))
        steps = tuple(-step for step in steps)
    deep, *steps = (0, 0, *steps)[-3:]  # type: ignore[assignment]
    kernel = pack.pack(
        _stored(weight),
        bias and _stored(bias),
        (1 + types.reads_complex, 1 + types.is_complex),
        (format_of(types.precision), format_of(problem.sum_type)),
        threads=pack.THREADS,
    )
    arguments = pack.PackArguments(
        weight=address,
        bias=bias.address if bias else 0,
        packed=packed,
        weight_strides=Axes(*across, *steps),
        depth_stride=deep,
        depth_channels=weight.shape[1] if weight.ndim == 5 else 1 if rank == 3 else problem.inputs,
        bias_stride=sum(bias.strides) if bias else 0,
        matrix=matrix,
        inputs=problem.inputs,
        rows=rows,
        columns=columns,
    )
    work.launch(kernel, ceil_div(_cells(problem, matrix), pack.THREADS), arguments)


def _subset(work: StreamWork, weight: DeviceArray, taps: TapSubset, groups: int) -> DeviceArray:
    """`taps.of` on the GPU: a view, or a copy if no one stride runs through the groups' outputs."""
    start, shape, strides = taps.view(weight, groups)

    def view(address: int, shape: Any, strides: Any) -> DeviceArray:
        return DeviceArray(address, tuple(shape), weight.dtype, tuple(strides), weight.device)

    merged = shape[0] * shape[1], *shape[2:]
    if 1 in shape[:2]:
        return view(weight.address + start, merged, (strides[shape[0] == 1], *strides[2:]))
    gathered = work.scratch(shape, weight.dtype)
    for column in range(shape[4]):
        sides = (weight.address + start, strides), (gathered.address, gathered.strides)
        work.copy(
            *(view(first + column * steps[4], shape[:4], steps[:4]) for first, steps in sides)
        )
    return view(gathered.address, merged, gathered.strides[1:])


def _stored(array: DeviceArray) -> pack.Stored:
    return pack.Stored(format_of(array.dtype), array.dtype.kind == "c")
