"""`conv2d`: the call that takes its weights every time."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..cpu.engine import threads
from ..cpu.engine.packing import view_packer
from ..dispatch import dispatch, execute
from ..interop.arrays import NUMPY, accept, accept_out, as_operand, detached, on_cpu, overlap
from ..problem.arrays import DeviceArray, Spec, check_allocation
from ..problem.convolution import describe
from ..problem.low_rank import Ranks, ranks
from ..problem.meaning import is_chunked
from ..problem.options import ActivationLike, ModeLike, PaddingLike, PairLike, parse_options
from ..problem.weights import real_weights
from ..program.schedule import Schedule
from .layer import Conv2d
from .recall import CACHED_PLANS, remembered

_SMALL_BYTES = 4096


def conv2d(
    x: Any,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PairLike = 1,
    padding: PaddingLike = None,
    dilation: PairLike = 1,
    groups: int = 1,
    *,
    padding_mode: ModeLike = "zeros",
    fill: complex = 0,
    activation: ActivationLike = None,
    layout: str | None = None,
    flip: bool = False,
    dtype: DTypeLike | None = None,
    exact: bool = True,
    device: str | None = None,
    stream: Any = None,
    out: Any = None,
) -> Any:
    """Correlate `x` with `weight`, as `torch.nn.functional.conv2d` does.

    `y[n,o,i,j] = activation(bias[o] + sum(weight[o,c,u,v] * xpad[n, c, s*i + d*u, s*j + d*v]))`

    Args:
        x: (N, C, H, W), (C, H, W) or (H, W); with `layout="NHWC"` the channels come last.
        weight: (O, C/groups, kH, kW), or (kH, kW) to filter each channel separately.
        bias: a scalar, or one value for each output channel.
        stride, dilation: an integer or a pair.
        padding: an integer, (h, w), ((top, bottom), (left, right)), "valid", "same" or "full".
            None is 0 with "zeros" and "same" with any other mode.
        padding_mode: "zeros", "constant" (uses `fill`), "circular", "reflect", "symmetric",
            "replicate", or a pair for (rows, columns).
        activation: "relu", "leaky_relu", ("leaky_relu", slope), "sigmoid", "tanh", "silu", "gelu".
        flip: turn the kernel by 180 degrees, for a true convolution.
        dtype: the result's type. Integer types round and saturate.
        exact: False permits faster algorithms whose rounding depends on position.
        device: None (where `x` lives), "cpu", "cuda", "cuda:N" or "auto".
        stream: the CUDA stream to run on.
        out: an array of the result's shape and type, which is filled and returned.
    """
    origin, given = NUMPY, out
    if type(x) is not np.ndarray or stream is not None:
        if is_chunked(x):  # lazy, so it needs a layer's copy of the weights
            return Conv2d(
                weight, bias, stride, padding, dilation, groups, padding_mode=padding_mode,
                fill=fill, activation=activation, layout=layout, flip=flip, dtype=dtype,
                exact=exact, device=device,
            )(x, out, stream)  # fmt: skip
        x, origin = accept("x", x, stream)
    if type(weight) is not np.ndarray:
        weight = as_operand("weight", weight)
    if bias is not None and type(bias) is not np.ndarray:
        bias = as_operand("bias", bias)
    if out is not None:
        out = accept_out(out, origin)
        if overlap(x, out):
            x = detached(x, origin)

    arrays = (
        x.shape, x.dtype, x.strides, weight.shape, weight.dtype,
        None if bias is None else (bias.shape, bias.dtype),
        origin.channels_last if out is None else (out.shape, out.dtype, out.strides),
        origin.device,
        None if exact is True else ranks(weight),
    )  # fmt: skip
    schedule = _schedule(
        arrays, threads.count, stride, padding, dilation, groups, padding_mode, fill, activation,
        layout, flip, dtype, exact, device,
    )  # fmt: skip

    problem = schedule.problem
    if out is None:
        out = (np.empty if origin is NUMPY else origin.empty)(problem.out_shape, problem.out.dtype)
    if schedule.on_gpu:
        schedule.on_gpu.run_once(x, weight, bias, out, origin.stream)
        return origin.wrap(out) if given is None else given
    if type(weight) is DeviceArray or type(bias) is DeviceArray:
        weight, bias = on_cpu(weight), on_cpu(bias)

    # Small weights are quicker to compare with the last call's than to prepare again.
    is_small = weight.nbytes <= _SMALL_BYTES
    content = is_small and (weight.tobytes(), bias is None or bias.tobytes())
    last_content, prepared = schedule.last_weights
    if content != last_content:
        prepared = _prepare(schedule, weight, bias)
        if is_small and prepared.nbytes <= 8 * _SMALL_BYTES:
            schedule.last_weights = content, prepared
    if origin is NUMPY:
        schedule.run(x, prepared, out)
        return out if given is None else given
    execute(schedule, x, prepared, out, origin)
    return origin.wrap(out) if given is None else given


def _prepare(schedule: Schedule, weight: Any, bias: Any) -> Any:
    """NumPy is slow to copy PyTorch's channels-last weights, so they are packed where they lie."""
    if not weight.flags.c_contiguous and weight.ndim == 4 and min(weight.strides) >= 0:
        groups, outputs = schedule.problem.groups, schedule.problem.outputs
        axes = (groups, outputs, *weight.shape[1:]), (outputs * weight.strides[0], *weight.strides)
        if prepare := view_packer(schedule, weight.dtype, *axes):
            return prepare(weight, bias)
    return schedule.prepare(*real_weights(schedule.problem, weight, bias))


def _parse_and_schedule(arrays: Any, thread_count: int, *options: Any) -> Schedule:
    return _schedule_for(arrays, thread_count, parse_options(*options))


_schedule = remembered(_parse_and_schedule, trusted=1)


@lru_cache(CACHED_PLANS)
def _schedule_for(arrays: Any, thread_count: int, options: Any) -> Schedule:
    bias, out = (Spec(*given) if type(given) is tuple else None for given in arrays[5:7])
    problem = describe(Spec(*arrays[:3]), Spec(*arrays[3:5]), bias, options, out, arrays[6] is True)
    if out is None and arrays[7] is None:
        check_allocation(problem.out_shape, problem.out.dtype)
    problem = replace(problem, reuses_weights=False, ranks=arrays[8] or Ranks())
    return dispatch(problem, thread_count, arrays[7])
