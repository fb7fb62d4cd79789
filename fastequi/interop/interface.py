"""Numba's device arrays, and any others with the CUDA Array Interface. Results are Numba's."""

import functools
from typing import Any

import numpy as np

from ..cuda import driver
from ..problem.arrays import DeviceArray
from ..problem.dtypes import DType
from .arrays import DeviceOrigin, Origin


def _is_numbas(value: Any) -> bool:
    return hasattr(value, "__cuda_ndarray__")


def _described(name: str, value: Any, device: int | None = None) -> DeviceArray:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name} has a mask, which would be ignored")
    address, read_only = interface["data"]
    if read_only and name == "out":
        raise ValueError("out is read-only; pass a writable array")
    dtype = getattr(value, "dtype", None)  # no typestr names bfloat16
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
    if device is None:
        device = driver.device_of(address) if address else driver.gpu(None).index
    strides, stream = interface.get("strides"), interface.get("stream")
    if _is_numbas(value):
        strides = value.strides  # Numba's interface calls a broadcast array contiguous
    shape, strides = tuple(interface["shape"]), strides and tuple(strides)
    # Numba names no stream for its default one either, which may hold work.
    return DeviceArray(
        address, shape, dtype, strides, device, stream or 0, value, None, bool(stream)
    )


class _OnGpu(DeviceOrigin):
    name = "a device array"

    def __init__(self, first: DeviceArray) -> None:
        super().__init__(first.device, first.stream or 0)
        self._first, x = first, first.owner
        # The interface promises a stream only for as long as the array lives.
        self.stream_owner = x.stream if _is_numbas(x) else x

    def owns(self, value: Any) -> bool:
        is_like_x = type(value) is type(self._first.owner)  # the interface is slow to make
        return is_like_x or hasattr(value, "__cuda_array_interface__")

    def view(self, name: str, value: Any) -> DeviceArray:
        is_known = value is self._first.owner and name != "out"
        return self._first if is_known else _described(name, value)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        cuda = _numba()
        stream: Any = 0
        with driver.gpu(self.device):
            if isinstance(self.stream_owner, cuda.cudadrv.driver.Stream):
                stream = self.stream_owner
            elif self.stream:
                stream = cuda.external_stream(self.stream)
                stream.owner = self.stream_owner  # the result goes on using it
            return _described("out", cuda.device_array(shape, dtype, stream=stream), self.device)


@functools.cache
def _numba() -> Any:
    from numba import cuda

    return cuda


def origin_of(name: str, array: Any) -> Origin:
    return _OnGpu(_described(name, array))
