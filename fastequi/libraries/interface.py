"""Numba's device arrays, and any others with the CUDA Array Interface. Results are Numba's."""

from typing import Any

import numpy as np

from ..arrays import DeviceArray, DeviceOrigin, Origin
from ..cuda import driver
from ..dtypes import DType


class _OnGpu(DeviceOrigin):
    name = "a device array"

    def owns(self, value: Any) -> bool:
        return hasattr(value, "__cuda_array_interface__")

    def view(self, name: str, value: Any) -> DeviceArray:
        interface = value.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError(f"{name} has a mask, which would be ignored")
        address, read_only = interface["data"]
        if read_only and name == "out":
            raise ValueError("out is read-only; pass a writable array")
        dtype = np.dtype(getattr(value, "dtype", interface["typestr"]))  # no typestr is bfloat16's
        strides = interface.get("strides")
        device = driver.device_of(address) if address else driver.gpu(None).index
        geometry = tuple(interface["shape"]), dtype, strides and tuple(strides)
        # Numba gives None for its default stream too.
        return DeviceArray(address, *geometry, device, interface.get("stream") or 0, value)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        cuda = _numba()
        with driver.gpu(self.device):
            stream = cuda.external_stream(self.stream) if self.stream else 0
            return self.view("out", cuda.device_array(shape, dtype, stream=stream))


def _numba() -> Any:
    from numba import cuda

    return cuda


def origin_of(name: str, array: Any) -> Origin:
    view = _OnGpu(0, 0).view(name, array)
    return _OnGpu(view.device, view.stream or 0)
