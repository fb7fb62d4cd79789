"""JAX arrays. They are immutable, so a result is filled first and handed to JAX afterwards."""

import math
from typing import Any

import jax
import numpy as np

from ..arrays import Origin
from ..dtypes import DType

_ALIGNMENT = 64  # XLA copies memory that is less aligned


class _OnHost(Origin):
    name = "a JAX array"

    def __init__(self, placement: Any) -> None:
        self._placement = placement

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)

    def writable(self, out: Any) -> Any:
        raise TypeError("JAX arrays are immutable, so they take no out; use the returned array")

    def wrap(self, result: Any) -> Any:
        return jax.device_put(result, self._placement, may_alias=True)


def origin_of(name: str, array: Any) -> Origin:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced by jax.jit, grad or vmap; call through jax.pure_callback"
        )
    if not isinstance(array, jax.Array):
        return Origin()
    device = min(array.devices(), key=lambda device: device.id)
    return _OnHost(device if array.committed or device.platform != "cpu" else None)
