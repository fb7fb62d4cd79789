"""Choose the device for a call, and make its program ready to run there."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Self

from .cpu import convolution
from .cpu.by_structure import executable_for
from .cpu.costs import CLOCK
from .cuda import driver
from .cuda.work import on_cpu, on_host
from .problem.arrays import DeviceArray, Spec, check_allocation, dense_strides
from .program.executable import Buffers, Shared
from .program.steps import Call, Program

# What "auto" assumes of copies from pageable memory over PCIe.
_TRAVEL_SECONDS, _TRAVEL_BYTES_PER_SECOND = 60e-6, 8e9


def dispatch(
    describe: Callable[[Call], Program],
    call: Call,
    home: int | None,
    has_stream: bool,
    threads: int,
) -> Any:
    """An `Executable`, or one of the stand-ins below. `home` is the GPU that holds x, if any."""
    program = describe(call)
    if home is None and call.out is None and call.inputs[0].strides is not None:
        check_allocation(program.result.shape, program.result.dtype)

    def seen_from(is_gpu: bool) -> Program:
        moved = _after_travel(call, is_gpu)
        return program if moved == call else describe(moved)

    def for_cpu() -> Any:
        executable = executable_for(seen_from(False), threads)
        is_at_hand = not any(array.is_on_gpu for array in call.inputs + call.weights)
        return executable if is_at_hand else ByWayOfHost(executable)

    def for_gpu(gpu: driver.Gpu) -> Any:
        from .cuda.backend import GpuExecutable

        return GpuExecutable(seen_from(True), gpu)

    device = program.problem.options.device
    reason = "where x is" if device in (None, "auto") else "as asked"
    if device == "auto" and home is None:
        executable = None
        try:
            gpu, reason = _worthwhile_gpu(program, threads)
            executable = gpu and _OrOnCpu(for_gpu(gpu), for_cpu)
        except driver.FAILURES as error:
            reason = f"auto: there is no usable GPU: {error}"
        executable = executable or for_cpu()
    elif gpu := _named_gpu(device, home):
        executable = for_gpu(gpu)
    elif has_stream and home is None:
        raise ValueError("a stream needs a GPU; leave it out on the CPU")
    else:
        executable = for_cpu()
    executable.device += f", {reason}"
    return executable


def _named_gpu(device: str | None, home: int | None) -> driver.Gpu | None:
    if device == "cpu" or (home is None and device is None):
        return None
    number = (device or "").partition(":")[2]
    if number and home not in (None, int(number)):
        raise ValueError(f"x is on cuda:{home}, but device={device!r}; move x, or leave device out")
    return driver.gpu(int(number) if number else home)


def _worthwhile_gpu(program: Program, threads: int) -> tuple[driver.Gpu | None, str]:
    """The GPU if it repays the copies, and why. Only a convolution has estimates to compare."""
    if not program.is_one_convolution:
        return None, "where x is"
    problem, batches = program.steps[0].problem, math.prod(axis.size for axis in program.repeats)
    here = batches * convolution.proposals(problem, threads).best.cycles / CLOCK
    size = program.call.inputs[0].nbytes + program.result.nbytes
    travel = _TRAVEL_SECONDS + size / _TRAVEL_BYTES_PER_SECOND
    if here <= travel:
        return None, "auto: the work would not repay the copies to a GPU"
    from .cuda import backend, costs

    gpu = driver.gpu(None)
    there = travel + batches * backend.proposals(problem, gpu).best.cycles / costs.CLOCK
    why = f"auto: an estimated {here * 1e3:.2g} ms on the CPU, {there * 1e3:.2g} ms by the GPU"
    return gpu if there < here else None, why


def _after_travel(call: Call, is_gpu: bool) -> Call:
    """The call as a device sees it: arrays from the other one are copies with no gaps."""

    def moved(array: Spec) -> Spec:
        stays = array.is_on_gpu == is_gpu or array.strides is None
        return array if stays else array._replace(strides=dense_strides(array))

    return call._replace(
        inputs=tuple(map(moved, call.inputs)),
        weights=tuple(map(moved, call.weights)),
        out=call.out and moved(call.out),
    )


class _StandIn:
    """It has the attributes by which callers know an `Executable`."""

    def __init__(self, executable: Any) -> None:
        self._executable, self.program = executable, executable.program
        self.shape, self.dtype, self.kept = executable.shape, executable.dtype, executable.kept
        self.gpu, self.device = executable.gpu, executable.device

    def notes(self) -> dict[str, str]:
        return dict(self._executable.notes())

    def run(self, buffers: Buffers) -> None:
        self.run_on(None, buffers)

    def run_on(self, stream: int | None, buffers: Buffers) -> None:
        raise NotImplementedError


class ByWayOfHost(_StandIn):
    """A CPU's executable, for arrays on a GPU."""

    def keep(self, weights: Buffers, shared: Shared) -> "ByWayOfHost":
        return ByWayOfHost(self._executable.keep(weights, shared))

    def run_on(self, stream: int | None, buffers: Buffers) -> None:
        out, run = buffers[0], self._executable.run
        if type(out) is DeviceArray:
            on_host(driver.gpu(out.device), stream, lambda *host: run(host), *buffers)
        else:
            run(tuple(map(on_cpu, buffers)))


class _OrOnCpu(_StandIn):
    """What "auto" runs on a GPU. By a later call that may be full, or lost to a fork."""

    def __init__(self, on_gpu: Any, for_cpu: Callable[[], Any]) -> None:
        super().__init__(on_gpu)
        self._for_cpu = functools.cache(for_cpu)

    def keep(self, weights: Buffers, shared: Shared) -> Self:
        bound = copy.copy(self)
        bound.kept = weights  # if they cannot be prepared now, each call tries again
        with contextlib.suppress(*driver.FAILURES):
            bound.kept = self._executable.keep(weights, shared).kept
        return bound

    def run_on(self, stream: int | None, buffers: Buffers) -> None:
        try:
            self._executable.run_on(stream, buffers)
        except driver.FAILURES:
            if type(buffers[0]) is DeviceArray:  # which a plan takes too
                raise
            call = self.program.call
            self._for_cpu().run(buffers[: 1 + len(call.inputs + call.weights)])
