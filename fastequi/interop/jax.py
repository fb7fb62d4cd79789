"""JAX arrays. They are immutable, so a result is filled first and handed to JAX afterwards."""

import math
from typing import Any

import jax
import numpy as np

from ..cuda import driver
from ..problem.arrays import DeviceArray, c_strides
from ..problem.dtypes import DType
from .arrays import DeviceOrigin, Origin

_ALIGNMENT = 64  # XLA copies memory that is less aligned
_PER_THREAD_STREAM = 2  # CUDA's handle for each thread's own stream
_NO_OUT = "JAX arrays are immutable, so they take no out; use the returned array"


class _OnHost(Origin):
    name = "a JAX array"

    def __init__(self, placement: Any) -> None:
        self._placement = placement

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)

    def writable(self, out: Any) -> Any:
        raise TypeError(_NO_OUT)

    def wrap(self, result: Any) -> Any:
        return jax.device_put(result, self._placement, may_alias=True)


class _OnGpu(DeviceOrigin):
    """JAX does not show its streams, so the host waits for the input and then for the result."""

    name = "a JAX array"

    def __init__(self, placement: Any, index: int) -> None:
        super().__init__(index, _PER_THREAD_STREAM)
        self._placement = placement

    def view(self, name: str, value: Any) -> DeviceArray:
        address, order = (
            value.block_until_ready().unsafe_buffer_pointer(),
            value.format.layout.major_to_minor,
        )
        dense = c_strides(tuple(value.shape[axis] for axis in order), value.dtype.itemsize)
        strides = tuple(dense[order.index(axis)] for axis in range(value.ndim))
        return DeviceArray(address, value.shape, value.dtype, strides, self.device, None, value)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        with jax.enable_x64(True):  # or JAX would allocate half the bytes
            return self.view("out", jax.numpy.zeros(shape, dtype, device=self._placement))

    def writable(self, out: Any) -> Any:
        raise TypeError(_NO_OUT)

    def wrap(self, result: Any) -> Any:
        gpu = driver.gpu(self.device)
        with gpu:
            gpu.finish(self.stream or 0)
        return result.owner.astype(jax.dtypes.canonicalize_dtype(result.dtype))


def origin_of(name: str, array: Any) -> Origin:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced by jax.jit, grad or vmap; call through jax.pure_callback, "
            "as under 'JAX' in docs/arrays.md"
        )
    if not isinstance(array, jax.Array):
        return Origin()
    device = min(array.devices(), key=lambda device: device.id)
    if (index := _cuda_index(device)) is not None:
        if len(array.devices()) > 1:
            raise ValueError(f"{name} is sharded over several GPUs; pass one of its shards")
        return _OnGpu(device, index)
    return _OnHost(device if array.committed or device.platform != "cpu" else None)


def _cuda_index(device: Any) -> int | None:
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    return device.local_hardware_id if is_cuda else None
