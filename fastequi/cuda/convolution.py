"""Run a convolution on a GPU, whichever kernel was chosen."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ..kernels.cuda import pack
from ..kernels.cuda.block import Kernel
from ..kernels.cuda.sums import Convolution, Taps
from ..kernels.rules.axes import Axes
from ..problem.arrays import DeviceArray
from ..problem.convolution import Problem
from ..problem.dtypes import format_of
from ..program.schedule import Schedule
from . import costs
from .buffer import Buffer
from .driver import Gpu, Launch
from .frames import style_and_frame
from .work import Work


class Choice(NamedTuple):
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
        self.taps = Taps(problem.inputs, problem.columns.taps, problem.rows.taps)
        slides, options = problem.slides, problem.options
        self.style, self.frame = style_and_frame(
            problem.x, problem.out, slides, problem.types, problem.sum_type, options.activation,
            options.slope,
        )  # fmt: skip
        self.choice = min(self.choices(), key=lambda choice: choice.cycles, default=None)
        self.cycles = self.choice.cycles if self.choice else np.inf

    @abstractmethod
    def choices(self) -> Any:
        """A `Choice` for each tile that fits."""

    @abstractmethod
    def kernel(self, choice: Choice) -> Kernel: ...

    def priced(self, tile: Any, blocks: int, demand: costs.Demand) -> Choice:
        return Choice(costs.cycles(demand, blocks, self.gpu.multiprocessors), blocks, demand, tile)

    def compile(self) -> None:  # noqa: B027
        """Nothing yet: the tile depends on the image's size, so only the chosen one is compiled."""

    def schedule(self) -> Schedule:
        problem, choice, gpu = self.problem, self.choice, self.gpu
        assert choice is not None
        columns = problem.outputs + -problem.outputs % self.column_multiple
        matrix = pack.Matrix(problem.groups, problem.outputs, columns)
        arguments = Convolution(0, 0, 0, self.frame, matrix)
        runner = Runner(
            problem, gpu, Launch(gpu, self.kernel(choice), choice.blocks, arguments), matrix
        )
        return Schedule(
            problem,
            f"cuda:{gpu.index} ({gpu.name})",
            self.name,
            choice.demand.threads,
            choice.blocks,
            choice.demand.shared_bytes,
            (gpu.index, matrix, *problem.types[:2], problem.types.is_complex),
            runner.keep,
            runner.run,
            on_gpu=runner,
        )


class Runner:
    """The calls of one schedule. It takes weights as the caller gave them, on either device."""

    def __init__(self, problem: Problem, gpu: Gpu, launch: Launch, matrix: pack.Matrix) -> None:
        self.gpu, self._problem, self._launch, self._matrix = gpu, problem, launch, matrix
        self._cells = (problem.taps + 1) * matrix.groups * matrix.group_columns

    def keep(self, weight: Any, bias: Any) -> Buffer:
        """Packed weights that stay on the GPU, finished by the time any stream can use them."""
        gpu = self.gpu
        packed = Buffer(gpu, self._cells * self._problem.sum_type.itemsize)
        with gpu.outside_capture(), Work(gpu, gpu.private_stream) as work:
            self._pack(work, weight, bias, work.use(packed))
            work.finish()
        return packed

    def run(self, x: Any, packed: Buffer, out: Any, stream: int | None = None) -> None:
        if (
            isinstance(x, DeviceArray)
            and x.stream == out.stream == stream
            and x.device == out.device == self.gpu.index
            and not self.gpu.held
            and self.gpu.is_current()
        ):  # the usual call, for which `Work` has nothing to do
            self._launch(stream or 0, x.address, packed.address, out.address)
            packed.used_on(stream or 0)
            return
        with Work(self.gpu, stream) as work:
            target, source = work.write(out), work.read(x)
            self.enqueue(work, source, work.use(packed), target)

    def run_once(self, x: Any, weight: Any, bias: Any, out: Any, stream: int | None) -> None:
        with Work(self.gpu, stream) as work:
            target, source = work.write(out), work.read(x)
            self.enqueue(work, source, self.pack(work, weight, bias), target)

    def enqueue(self, work: Work, x: DeviceArray, packed: int, out: DeviceArray) -> None:
        self._launch(work.stream, x.address, packed, out.address)

    def pack(self, work: Work, weight: Any, bias: Any) -> int:
        """The address of packed weights that last until the work ends."""
        packed = work.scratch((self._cells,), self._problem.sum_type).address
        self._pack(work, weight, bias, packed)
        return packed

    def _pack(self, work: Work, weight: Any, bias: Any, packed: int) -> None:
        problem, types = self._problem, self._problem.types
        weight, bias = work.read(weight), None if bias is None else work.read(bias)
        address, strides = weight.address, Axes(*(0, 0, *weight.strides)[-4:])
        rows, columns = weight.shape[-2:]
        if problem.options.flip:
            address += (rows - 1) * strides.rows + (columns - 1) * strides.columns
            strides = strides._replace(rows=-strides.rows, columns=-strides.columns)
        kernel = pack.pack(
            _stored(weight),
            bias and _stored(bias),
            (1 + types.reads_complex, 1 + types.is_complex),
            (format_of(types.precision), format_of(problem.sum_type)),
            threads=pack.THREADS,
        )
        arguments = pack.Pack(
            address,
            bias.address if bias else 0,
            packed,
            strides,
            sum(bias.strides) if bias else 0,
            self._matrix,
            problem.inputs,
            rows,
            columns,
        )
        work.launch(kernel, -(-self._cells // pack.THREADS), arguments)


def _stored(array: DeviceArray) -> pack.Stored:
    return pack.Stored(format_of(array.dtype), array.dtype.kind == "c")
