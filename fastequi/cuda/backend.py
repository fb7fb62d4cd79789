"""Run a program on a GPU."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from ..kernels.cuda import fold
from ..problem import stacks
from ..problem.arrays import Array, DeviceArray
from ..problem.convolution import Problem
from ..problem.geometry import ceil_div
from ..program import phases
from ..program.convolution import structure_counts
from ..program.executable import Buffers, Executable, Shared
from ..program.schedule import Algorithm, Choice, choose
from ..program.steps import Constant, Prepared, Program, Step
from . import gemm, halo, omitting, toolkit, weight_grad
from .buffer import Buffer
from .driver import BoundKernel, Gpu
from .launches import GpuLaunch, Packed, Planned, StepPlanner
from .structured import Structured
from .work import StreamWork, on_cpu

ALGORITHMS: list[Algorithm] = [gemm.ImplicitGemm, halo.HaloTile]
_BYTE = np.dtype(np.uint8)


def proposals(problem: Problem, gpu: Gpu) -> Choice:
    return choose(ALGORITHMS, problem, gpu)


def _fold(step: Step, gpu: Gpu) -> Iterator[GpuLaunch]:
    (buffer, out), planes = step.operands, step.problem.out.shape[:2]
    kernel = fold.fold(step.problem.types.precision.itemsize, threads=fold.THREADS)
    for addition in step.details:
        blocks = ceil_div(addition.cells * math.prod(planes), fold.THREADS)
        bound = BoundKernel(gpu, kernel, blocks, fold.FoldArguments(0, 0, addition, *planes))
        yield GpuLaunch(bound, (buffer, out if addition.into_out else buffer))


_PLANNERS: dict[str, StepPlanner] = {
    "phases": lambda step, _: phases.apart(step),
    "fold": _fold,
    "weight gradient": weight_grad.weight_gradient,
    **dict.fromkeys(("global max", "global average", "global rms"), toolkit.whole_planes),
    **dict.fromkeys(("max", "average", "locally connected", "quotient"), toolkit.windows),
    **dict.fromkeys(("translate", "downsample", "upsample"), toolkit.windows),
}


class GpuExecutable(Executable):
    """It takes arrays on either device. Those on the host travel."""

    def __init__(self, program: Program, gpu: Gpu) -> None:
        self.gpu, self.device = gpu, f"cuda:{gpu.index} ({gpu.name})"
        self._proposals = functools.cache(proposals)  # phases often have equal problems
        self._structured: list[Structured] = []
        super().__init__(program)
        self._take(self.launches)
        sources = {source for prepared in self.prepared for source in prepared.sources}
        # They stay on the GPU, since a CUDA graph cannot capture an upload.
        self._constants = {
            id(each.array): _uploaded(gpu, each.array)
            for each in sources
            if isinstance(each, Constant)
        }

    def _take(self, launches: list[GpuLaunch]) -> None:
        self.launches = launches
        self._places = [
            [(self.number(buffer), offset) for buffer, offset in launch.operands]
            for launch in launches
        ]
        operations = [step.operation for step in self.program.steps]
        is_alone = len(launches) == 1 and not self.program.repeats
        self._is_one_convolution = operations == ["convolution"] and is_alone

    def plan(self, step: Step) -> Planned:
        if step.operation != "convolution":
            return _PLANNERS[step.operation](step, self.gpu)
        if step.problem.options.nan_policy == "omit":
            return omitting.steps(step)
        choice = self._proposals(step.problem, self.gpu)
        plain, problem = choice.best.launch(step, choice.notes()), step.problem
        if problem.finds_structure and structure_counts(problem):
            self._structured.append(Structured(problem, plain, choice.best.matrix, self.gpu))
            return self._structured[-1].launches
        return [plain]

    def keep(self, weights: Buffers, shared: Shared) -> Self:
        bound = super().keep(weights, shared)
        made = dict(zip(self.prepared, bound.kept[len(weights) :], strict=True))
        idle = [id(launch) for each in self._structured for launch in each.idle(made)]
        bound._take([launch for launch in self.launches if id(launch) not in idle])
        return bound

    def prepare(self, wanted: list[Prepared], buffers: Buffers) -> list[Any]:
        """They are finished by the time that any stream can use them."""
        gpu = self.gpu
        with gpu.outside_capture(), StreamWork(gpu, gpu.private_stream) as work:
            prepared = self._prepare(work, wanted, buffers, functools.partial(Buffer, gpu))
            work.finish()
        return prepared

    def _prepare(
        self,
        work: StreamWork,
        wanted: list[Prepared],
        buffers: Buffers,
        allocate: Callable[[int], Any],
    ) -> list[Any]:
        on_gpu: dict[int, DeviceArray] = {}
        alive: list[Any] = []  # so that no id is used twice

        def read(array: Any) -> DeviceArray:
            if memory := self._constants.get(id(array)):
                return DeviceArray(work.use(memory), array.shape, array.dtype, None, work.gpu.index)
            return on_gpu.get(id(array)) or on_gpu.setdefault(id(array), work.read(array))

        def make(prepared: Prepared) -> Any:
            sources = prepared.arrays(buffers, on_cpu)
            alive.extend(sources)
            if not isinstance(prepared, Packed):
                return prepared.make(*sources)
            memory = allocate(prepared.size)
            prepared.make(work, _address(work, memory), *map(read, sources))
            return memory

        return list(map(make, wanted))

    def run(self, buffers: Buffers) -> None:
        self.run_on(None, buffers)

    def run_on(self, stream: int | None, buffers: Buffers) -> None:
        gpu, (out, x) = self.gpu, buffers[:2]
        inputs, rest = buffers[1 : self.first_weight], buffers[self.first_weight :]
        is_prepared = len(rest) > len(self.program.call.weights)
        if (
            is_prepared
            and self._is_one_convolution
            and isinstance(x, DeviceArray)
            and x.stream == out.stream == stream
            and x.device == out.device == gpu.index
            and not gpu.held
            and gpu.is_current()
        ):  # a layer's usual call, for which `StreamWork` has nothing to do
            packed = rest[-1]
            self.launches[0].run(stream or 0, x.address, packed.address, out.address)
            packed.used_on(stream or 0)
            return
        with StreamWork(gpu, stream) as work:
            # These come first, since they may bring this stream into a capture.
            every = [work.write(out), *map(work.read, inputs), *rest]
            if not is_prepared:
                every += self._prepare(
                    work, self.prepared, buffers, lambda size: work.scratch((size,), _BYTE)
                )
            every += [work.scratch(each.shape, each.dtype) for each in self.temporaries]
            for batch in stacks.offsets(self.program.repeats):
                shifts = dict(enumerate(batch))  # of buffers 0 and 1
                for (run, _, _), places in zip(self.launches, self._places, strict=True):
                    operands = [_address(work, every[n], at + shifts.get(n, 0)) for n, at in places]
                    run(work.stream if isinstance(run, BoundKernel) else work, *operands)

    def notes(self) -> dict[str, str]:
        return dict([launch for launch in self.launches if launch.notes][-1].notes)


def _address(work: StreamWork, buffer: Any, offset: int = 0) -> Any:
    """An array on the host stands for itself."""
    if isinstance(buffer, np.ndarray):
        return buffer
    return offset + (work.use(buffer) if isinstance(buffer, Buffer) else buffer.address)


def _uploaded(gpu: Gpu, array: Array) -> Buffer:
    memory = Buffer(gpu, array.nbytes)
    with gpu.outside_capture():
        gpu.upload(memory.address, array.ctypes.data, array.nbytes, gpu.private_stream)
        gpu.finish(gpu.private_stream)
    return memory
