"""What this machine can do at best: multiply-adds a second, and bytes a second."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

import fastequi
from fastequi.kernels.cpu.engine import target

from .problems.workloads import Workload

_CHAINS = 12  # independent sums: enough to hide the latency, and they fit in 16 registers
_STEPS = 200_000


@intrinsic
def _multiply_add(_: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = target.lanes(start.bitwidth // 8)
        vector = ir.VectorType(values[0].type, lanes)
        fma = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector, [vector] * 3),
            f"llvm.fma.v{lanes}f{start.bitwidth}",
        )
        factor = builder.insert_element(vector([0.5] * lanes), values[0], cgutils.int32_t(0))
        sums = [cgutils.alloca_once_value(builder, vector([n] * lanes)) for n in range(_CHAINS)]
        with cgutils.for_range(builder, cgutils.intp_t(_STEPS)):
            for total in sums:
                builder.store(builder.call(fma, [builder.load(total), factor, factor]), total)
        total = functools.reduce(builder.fadd, map(builder.load, sums))
        parts = (builder.extract_element(total, cgutils.int32_t(n)) for n in range(lanes))
        return functools.reduce(builder.fadd, parts)

    return start(start), generate


@numba.njit(parallel=True)
def _multiply_add_on_each_thread(starts: Any) -> None:
    for thread in numba.prange(len(starts)):
        starts[thread] = 1 / _multiply_add(starts[thread])


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2])
        cgutils.raw_memcpy(builder, *pointers, values[2], 1)

    return types.void(target, source, size), generate


@numba.njit(parallel=True)
def _copy_a_row_on_each_thread(source: Any, copy: Any) -> None:
    for row in numba.prange(len(source)):
        _memcpy(copy[row].ctypes.data, source[row].ctypes.data, source.shape[1])


def _least_seconds(run: Callable[[], None], budget: float = 0.1) -> float:
    run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def peak_flops(dtype: str = "float32") -> float:
    """Operations a second of fused multiply-adds in registers, on all threads."""
    starts = np.full(fastequi.get_num_threads(), 0.5, dtype)
    operations = 2 * len(starts) * _STEPS * _CHAINS * target.lanes(starts.itemsize)
    return operations / _least_seconds(lambda: _multiply_add_on_each_thread(starts))


@functools.cache
def copy_rate(traffic: int = 2**28) -> float:
    """Bytes read plus written a second, by a copy on all threads that touches `traffic` bytes."""
    threads = fastequi.get_num_threads()
    source, copy = np.ones((2, threads, max(1, traffic // (2 * threads))), np.uint8)
    return 2 * source.size / _least_seconds(lambda: _copy_a_row_on_each_thread(source, copy))


def least_seconds(work: Workload) -> float:
    """The time of the direct sum at the FMA peak, or of a copy of its data if that is longer."""
    precision = np.result_type(np.finfo(work.out_dtype).dtype, np.float32)
    # In powers of two, so that few sizes are measured. Below 1 MiB a copy times only its launch.
    traffic = 1 << max(20, round(np.log2(work.traffic)))
    return max(work.flops / peak_flops(precision.name), work.traffic / copy_rate(traffic))


if __name__ == "__main__":
    for name in ("float32", "float64"):
        print(f"FMA peak, {name}: {peak_flops(name) / 1e9:.0f} GFLOP/s")
    for power in (20, 24, 28):
        print(f"copy within {2**power >> 20} MiB: {copy_rate(2**power) / 1e9:.0f} GB/s")
