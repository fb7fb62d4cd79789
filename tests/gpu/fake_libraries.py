"""Stand-ins for the array libraries' GPU sides, on the memory of `FakeDriver`."""

import contextlib
import ctypes
import importlib
import math
import sys
import types

import numpy as np
import pytest

from fastequi.interop.arrays import as_operand


def device_memory(fake, shape, dtype, device=0):
    """A NumPy view of fresh memory on a fake GPU."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = (ctypes.c_byte * size).from_address(fake.allocate(size, device))
    return np.ndarray(shape, dtype, memory)


class FakeStream(int):
    def __cuda_stream__(self):
        return 0, int(self)


class FakeArray:
    """An array with the CUDA Array Interface, as Numba's is. `host` views its memory."""

    __cuda_ndarray__ = True

    def __init__(self, host, stream=None):
        self.host, self.shape, self.dtype, self.stream = host, host.shape, host.dtype, stream
        self.strides = host.strides

    @classmethod
    def of(cls, fake, values, device=0, stream=None):
        host = device_memory(fake, values.shape, values.dtype, device)
        host[...] = values
        return cls(host, stream)

    @classmethod
    def over(cls, array):
        """A view of any library's array on the fake GPU."""
        view = as_operand("array", array)
        memory = (ctypes.c_byte * (view.bounds()[1] - view.address)).from_address(view.address)
        return cls(np.ndarray(view.shape, view.dtype, memory, 0, view.strides))

    def __getitem__(self, index):
        return type(self)(self.host[index], self.stream)

    @property
    def __cuda_array_interface__(self):
        interface = self.host.__array_interface__ | {"stream": int(self.stream or 0) or None}
        repeats = tuple(slice(None if stride else 1) for stride in self.strides)
        if self.host[repeats].flags.c_contiguous:  # Numba overlooks broadcast axes
            interface["strides"] = None
        return interface if self.host.size else interface | {"data": (0, False)}


def fake_numba(patch, fake):
    def device_array(shape, dtype, stream):
        return FakeArray(device_memory(fake, shape, dtype, fake.cuCtxGetDevice()[1]), stream)

    space = types.SimpleNamespace
    cudadrv = space(driver=space(Stream=FakeStream))
    cuda = space(device_array=device_array, external_stream=FakeStream, cudadrv=cudadrv)
    patch.setattr("fastequi.interop.interface._numba", lambda: cuda)


class Library:
    """What the tests do alike with each library: make an array, and read a result."""

    current_stream = 0

    def __init__(self, patch, fake):
        self.fake, self.allocated_on = fake, []

    @contextlib.contextmanager
    def using(self, stream):
        before, self.current_stream = self.current_stream, int(stream)
        try:
            yield
        finally:
            self.current_stream = before

    def memory(self, shape, dtype, device=0):
        self.allocated_on.append(self.current_stream)
        self.allocated_in_capture = bool(self.fake.streams.mark(self.current_stream).graph)
        return device_memory(self.fake, shape, dtype, device)


class FakeTorch(Library):
    """Real tensors over a fake GPU's memory, which say that they are on it."""

    def __init__(self, patch, fake):
        import torch

        super().__init__(patch, fake)
        lent = self.lent = []

        class Tensor(torch.Tensor):
            is_cuda, is_cpu = True, False

            def get_device(self):
                return fake._owner(self.data_ptr(), 0)

            def record_stream(self, stream):
                lent.append(stream)

        def empty(shape, dtype, device, memory_format=torch.contiguous_format):
            like = real_empty(shape, dtype=dtype, device="meta", memory_format=memory_format)
            memory = torch.from_numpy(self.memory((like.nbytes or 16,), "u1", device.index))
            return memory.view(dtype).as_strided(shape, like.stride()).as_subclass(Tensor)

        real_empty, self.kind, self._torch, self._empty = torch.empty, Tensor, torch, empty
        patch.setattr(torch, "empty", empty)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.current_stream, False)
        patch.setattr(torch.cuda, "stream", self.using)
        patch.setattr(torch.cuda, "ExternalStream", lambda stream, device: stream)

    def array(self, values, device=0, **keywords):
        values = self._torch.as_tensor(values)
        device = self._torch.device("cuda", device)
        return self._empty(values.shape, values.dtype, device, **keywords).copy_(values)


class FakeCupy(Library):
    def __init__(self, patch, fake):
        super().__init__(patch, fake)
        space, self._device = types.SimpleNamespace, 0

        class ndarray:
            __module__ = "cupy"

            def __init__(array, host):
                array.shape, array.dtype, array.strides = host.shape, host.dtype, host.strides
                array.data, array.device = space(ptr=host.ctypes.data), space(id=self._device)

        @contextlib.contextmanager
        def device(index):
            self._device = index
            yield
            self._device = 0

        cupy = self._cupy = space(
            ndarray=ndarray,
            empty=lambda shape, dtype: ndarray(self.memory(shape, dtype, self._device)),
            cuda=space(
                Device=device,
                Stream=space(from_external=lambda other: self.using(other.__cuda_stream__()[1])),
                get_current_stream=lambda device: space(ptr=self.current_stream),
            ),
        )
        self.kind = ndarray
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setattr(importlib.import_module("fastequi.interop.cupy"), "cupy", cupy)

    def array(self, values, device=0):
        with self._cupy.cuda.Device(device):
            return self.kind(FakeArray.of(self.fake, values, device).host)


class FakeJax(Library):
    """JAX's own CPU arrays, taken for a GPU's."""

    def __init__(self, patch, fake):
        import jax

        from fastequi.interop import jax as adapter

        def view(origin, name, value):
            fake.memory[value.unsafe_buffer_pointer()] = value.nbytes, 0, value
            return real_view(origin, name, value)

        real_view, self.kind, self.array = adapter._OnGpu.view, jax.Array, jax.numpy.array
        patch.setattr(adapter._OnGpu, "view", view)
        patch.setattr(adapter, "_cuda_index", lambda device: 0)


class FakeNumba(Library):
    kind = FakeArray

    def array(self, values, device=0):
        return FakeArray.of(self.fake, values, device, self.current_stream)


FAKES = {"torch": FakeTorch, "cupy": FakeCupy, "jax": FakeJax, "numba": FakeNumba}


def libraries(*names):
    """Run a test with each of these as its `library`."""
    return pytest.mark.parametrize("library", names or FAKES, indirect=True)


def real_library(name):
    """The same on hardware."""
    if name == "numba":
        cuda = pytest.importorskip("numba.cuda")
        return types.SimpleNamespace(kind=cuda.devicearray.DeviceNDArray, array=cuda.to_device)
    module = pytest.importorskip(name)
    if name == "torch":
        return types.SimpleNamespace(kind=module.Tensor, array=lambda a: module.tensor(a).cuda())
    if name == "cupy":
        return types.SimpleNamespace(kind=module.ndarray, array=module.asarray)
    if module.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU backend")
    return types.SimpleNamespace(kind=module.Array, array=module.numpy.array)
