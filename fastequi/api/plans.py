"""Plan a gradient for its device, once for each kind of call. Arrays come as a `Spec`'s fields."""

import functools
from dataclasses import replace
from typing import Any

from ..cpu.backend import CpuProgram
from ..cpu.weight_grad import fft
from ..cuda.work import named_gpu
from ..kernels.rules.axes import Axes
from ..problem import gradients
from ..problem.arrays import Spec, check_allocation, dense_strides
from ..problem.options import Options
from ..program.reduction import reduction
from ..program.transposition import transposition
from .recall import CACHED_PLANS


@functools.lru_cache(CACHED_PLANS)
def transposed(
    y: Any, weight: Any, weight_on_host: bool, bias: Any, options: Options, output_padding: Any,
    output_size: Any, reuses_weights: bool, out: Any, channels_last: bool, home: int | None,
    thread_count: int,
) -> Any:  # fmt: skip
    weight = Spec(*weight)
    problem = gradients.transposed(
        Spec(*y), weight, bias and Spec(*bias), options, output_padding, output_size,
        out and Spec(*out), channels_last,
    )  # fmt: skip
    if out is None and home is None:
        check_allocation(problem.out_shape, problem.out.dtype)
    gpu = named_gpu(options.device, home)
    x, result = (_moved(view, home is None, gpu) for view in (problem.x, problem.out))
    program = transposition(replace(problem, x=x, out=result, reuses_weights=reuses_weights))
    if gpu is None:
        return CpuProgram(
            program, _moved(weight, weight_on_host, gpu), options.device, thread_count
        )
    from ..cuda.backend import GpuProgram

    return GpuProgram(program, gpu)


@functools.lru_cache(CACHED_PLANS)
def weight_gradient(
    x: Any, weight_shape: Any, grad: Any, grad_on_host: bool, options: Options, out: Any,
    channels_last: bool, home: int | None, thread_count: int,
) -> tuple[Any, Any]:  # fmt: skip
    """The plan, and the constant weights of its steps."""
    problem, weight = gradients.weight_gradient(
        Spec(*x), weight_shape, Spec(*grad), options, out and Spec(*out), channels_last
    )
    if out is None and home is None:
        check_allocation(weight.shape, weight.dtype)
    gpu = named_gpu(options.device, home)
    problem = replace(
        problem, x=_moved(problem.x, home is None, gpu), out=_moved(problem.out, grad_on_host, gpu)
    )
    weight = _moved(weight, home is None, gpu)
    plan: Any
    if gpu is None:
        program = reduction(problem, weight, lambda p: fft.weight_sums(p, thread_count))
        plan = CpuProgram(program, None, options.device, thread_count)
    else:
        from ..cuda.backend import GpuProgram
        from ..cuda.weight_grad import weight_sums

        plan = GpuProgram(reduction(problem, weight, lambda p: weight_sums(p, gpu)), gpu)
    return plan, plan.prepare(None)


def _moved(array: Any, is_on_host: bool, gpu: Any) -> Any:
    """A `Spec` or `View` as the kernels see it: a copy, if the array is on the other device."""
    if is_on_host == (gpu is None) or array.strides is None:
        return array
    strides = dense_strides(array)
    return array._replace(strides=Axes(*strides) if len(strides) == 4 else strides)
