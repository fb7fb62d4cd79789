"""CuPy arrays."""

from typing import Any

import cupy

from ..problem.arrays import DeviceArray
from ..problem.dtypes import DType
from .arrays import DeviceOrigin, Origin


class _OnGpu(DeviceOrigin):
    name = "a CuPy array"

    def owns(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray)

    def view(self, name: str, value: Any) -> DeviceArray:
        place = value.device.id, self.current_stream
        return DeviceArray(value.data.ptr, value.shape, value.dtype, value.strides, *place, value)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        # CuPy's pool reuses memory in the order of the stream that was current when it was taken.
        with cupy.cuda.Device(self.device):
            if self.stream == self.current_stream:
                return self.view("out", cupy.empty(shape, dtype))
            with cupy.cuda.Stream.from_external(self):
                return self.view("out", cupy.empty(shape, dtype))

    def __cuda_stream__(self) -> tuple[int, int | None]:
        return 0, self.stream


def origin_of(name: str, array: Any) -> Origin:
    device = array.device.id
    return _OnGpu(device, cupy.cuda.get_current_stream(device).ptr)
