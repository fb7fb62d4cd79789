"""Stand-ins for the array libraries' GPU sides, on the memory of `FakeDriver`."""

import ctypes
import math
import types

import numpy as np


def device_memory(fake, shape, dtype, device=0):
    """A NumPy view of fresh memory on a fake GPU."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = (ctypes.c_byte * size).from_address(fake.allocate(size, device))
    return np.ndarray(shape, dtype, memory)


class FakeArray:
    """An array with the CUDA Array Interface, as Numba's is. `host` views its memory."""

    def __init__(self, host, stream=None):
        self.host, self.shape, self.dtype, self.stream = host, host.shape, host.dtype, stream

    @classmethod
    def of(cls, fake, values, device=0, stream=None):
        host = device_memory(fake, values.shape, values.dtype, device)
        host[...] = values
        return cls(host, stream)

    def __getitem__(self, index):
        return type(self)(self.host[index], self.stream)

    @property
    def __cuda_array_interface__(self):
        interface = self.host.__array_interface__ | {"stream": self.stream or None}
        return interface if self.host.size else interface | {"data": (0, False)}


def fake_numba(patch, fake):
    def device_array(shape, dtype, stream):
        return FakeArray(device_memory(fake, shape, dtype, fake.cuCtxGetDevice()[1]), stream)

    cuda = types.SimpleNamespace(device_array=device_array, external_stream=int)
    patch.setattr("fastequi.libraries.interface._numba", lambda: cuda)
