"""Run a gradient's `Program` on a GPU."""

import functools
import math
from collections.abc import Hashable, MutableMapping
from typing import Any

import numpy as np

from ..dispatch import dispatch
from ..interop.arrays import Origin
from ..kernels.cuda import fold
from ..problem.arrays import DeviceArray
from ..problem.geometry import ceil_div
from ..program.steps import (
    FIRST_BUFFER,
    GRAD_OUTPUT,
    INPUT,
    ONE,
    OUT,
    Convolutions,
    Folding,
    Piece,
    Program,
    Taps,
)
from .buffer import Buffer
from .driver import Gpu, Launch
from .work import Work

_BYTE = np.dtype(np.uint8)


class GpuProgram:
    """It has the methods of `cpu.gradients.CpuProgram`."""

    shortcut = None

    def __init__(self, program: Program, gpu: Gpu) -> None:
        self.result, self._program, self._gpu = program.result, program, gpu
        plan = functools.cache(lambda problem: dispatch(problem, 1, gpu.index))
        steps = program.steps
        self._pieces = [p for step in steps if isinstance(step, Convolutions) for p in step.pieces]
        self._schedules = [plan(piece.problem) for piece in self._pieces]
        self._unbiased = [
            None if isinstance(piece.weight, Taps) else schedule.prepare(piece.weight, None)
            for piece, schedule in zip(self._pieces, self._schedules, strict=True)
        ]
        self._folds = [
            (self._fold(step, addition), OUT if addition.into_out else FIRST_BUFFER)
            for step in steps
            if isinstance(step, Folding)
            for addition in step.additions
        ]

    @functools.cached_property
    def _one(self) -> Buffer:
        """The weight `ONE`, kept on the GPU since a CUDA graph cannot capture an upload."""
        gpu, memory = self._gpu, Buffer(self._gpu, ONE.nbytes)
        with gpu.outside_capture():
            gpu.upload(memory.address, ONE.ctypes.data, ONE.nbytes, gpu.private_stream)
            gpu.finish(gpu.private_stream)
        return memory

    def _fold(self, step: Folding, addition: Any) -> Launch:
        blocks = ceil_div(addition.cells * math.prod(step.planes), fold.THREADS)
        kernel = fold.fold(step.size, threads=fold.THREADS)
        return Launch(self._gpu, kernel, blocks, fold.Fold(0, 0, addition, *step.planes))

    def prepare(
        self, weight: Any, bias: None = None, shared: MutableMapping[Hashable, Any] | None = None
    ) -> list[Buffer]:
        """Packed weights that stay on the GPU, from one on the host."""
        shared, prepared = {} if shared is None else shared, []
        for piece, schedule, ready in zip(
            self._pieces, self._schedules, self._unbiased, strict=True
        ):
            if isinstance(piece.weight, Taps):
                key = schedule.preparation, piece.weight
                ready = shared.get(key) or schedule.prepare(
                    piece.weight.of(weight, piece.problem.groups), None
                )
                shared[key] = ready
            prepared.append(ready)
        return prepared  # type: ignore[return-value]

    def run(
        self, x: Any, grad_output: Any, prepared: list[Buffer], out: Any, origin: Origin
    ) -> None:
        with Work(self._gpu, origin.stream) as work:
            arrays = self._arrays(work, x, grad_output, out)
            self._enqueue(work, arrays, [work.use(kept) for kept in prepared])

    def run_once(self, x: Any, weight: Any, bias: Any, out: Any, origin: Origin) -> None:
        with Work(self._gpu, origin.stream) as work:
            arrays = self._arrays(work, x, None, out)  # first, since they may start a capture here
            weight, bias = work.read(weight), None if bias is None else work.read(bias)

            def packed(index: int) -> int:
                piece, runner = self._pieces[index], self._schedules[index].on_gpu
                own_bias, kept = bias if piece.has_bias else None, self._unbiased[index]
                if kept is None:
                    return runner.pack(work, _taps(work, weight, piece), own_bias)
                if own_bias is None:
                    return work.use(kept)
                one = DeviceArray(work.use(self._one), ONE.shape, ONE.dtype, None, work.gpu.index)
                return runner.pack(work, one, own_bias)

            self._enqueue(work, arrays, [packed(i) for i in range(len(self._pieces))])

    def _arrays(self, work: Work, x: Any, grad_output: Any, out: Any) -> list[Any]:
        written = work.write(out)
        given = [work.read(x), None if grad_output is None else work.read(grad_output), written]
        return given + [work.scratch((size,), _BYTE) for size in self._program.buffers]

    def _enqueue(self, work: Work, arrays: list[Any], packed: list[int]) -> None:
        index = 0
        for step in self._program.steps:
            if isinstance(step, Convolutions):
                for piece in step.pieces:
                    target = DeviceArray(
                        arrays[step.target].address + piece.offset, (), _BYTE, (), self._gpu.index
                    )
                    self._schedules[index].on_gpu.enqueue(
                        work, arrays[step.source], packed[index], target
                    )
                    index += 1
            elif isinstance(step, Folding):
                for launch, array in self._folds:
                    launch(work.stream, arrays[FIRST_BUFFER].address, arrays[array].address)
            else:
                step.sums.launch(
                    work.stream, *(arrays[i].address for i in (INPUT, GRAD_OUTPUT, step.target))
                )


def _taps(work: Work, weight: DeviceArray, piece: Piece) -> DeviceArray:
    """`Taps.of` on the GPU: a view, or a copy if no one stride runs through the groups' outputs."""
    assert isinstance(piece.weight, Taps)
    start, shape, strides = piece.weight.view(weight, piece.problem.groups)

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
