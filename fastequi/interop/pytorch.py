"""PyTorch tensors."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from ..cuda import driver
from ..kernels.cpu.engine.target import LINE_BYTES
from ..problem import dtypes
from ..problem.arrays import DeviceArray
from ..problem.dtypes import DType
from .arrays import DeviceOrigin, Origin, wrong_out

_ALIGNED_BYTES = 1 << 16  # a smaller result would not repay the microsecond
_PLAIN = torch.Tensor, torch.nn.Parameter
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes
_REAL = {torch.float32, torch.float64, torch.float16, torch.uint8, torch.int32, torch.int64}


class _Exported(tuple[Any]):
    """A capsule for NumPy. `Tensor.__dlpack__` takes longer than a small convolution."""

    def __dlpack__(self, **_: Any) -> Any:
        return self[0]


def plain_view(tensor: torch.Tensor) -> Any:
    """Not `.numpy()`, after which the caller could never resize the tensor."""
    return np.from_dlpack(_Exported((to_dlpack(tensor),)))


def _aligned_empty(shape: tuple[int, ...], dtype: DType) -> Any:
    """NumPy's memory starts within a cache line, which slows the next layer by up to a third."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGNED_BYTES:
        return np.empty(shape, dtype)
    memory = np.empty(size + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % LINE_BYTES)


class _OnHost(Origin):
    name = "a PyTorch tensor on the CPU"

    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last

    def view(self, name: str, value: Any) -> Any:
        if type(value) in _PLAIN and _is_ordinary(value):
            return plain_view(value)
        return _through(np.from_dlpack, _readable(name, value))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        if self.channels_last and len(shape) in CHANNELS_LAST:
            order = (0, 3, 1, 2) if len(shape) == 4 else (0, 4, 1, 2, 3)
            return _aligned_empty((shape[0], *shape[2:], shape[1]), dtype).transpose(order)
        return _aligned_empty(shape, dtype)

    def writable(self, out: Any) -> Any:
        if not (isinstance(out, torch.Tensor) and out.is_cpu):
            raise wrong_out(self, out)
        return _through(torch.Tensor.numpy, _written(out))  # NumPy 1's DLPack views are read-only

    def wrap(self, result: Any) -> Any:
        if result.dtype.kind == "V":
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)


_ON_HOST = _OnHost(False), _OnHost(True)


# PyTorch's allocator remembers for good each stream that it has taken memory on, by its handle.
_stream_owners: dict[int | None, Any] = {}


def _lend(array: DeviceArray, stream: int) -> None:
    array.owner.record_stream(_wrapped(stream, array.device))


class _OnGpu(DeviceOrigin):
    name = "a PyTorch tensor on the GPU"

    def view(self, name: str, value: Any) -> DeviceArray:
        return self._described(value if _is_ordinary(value) else _readable(name, value))

    def _described(self, tensor: torch.Tensor) -> DeviceArray:
        dtype = dtypes.of_torch("x", tensor.dtype)
        strides = _in_bytes(tensor.stride(), dtype.itemsize)
        place = tensor.get_device(), self.current_stream
        return DeviceArray(
            tensor.data_ptr(), tuple(tensor.shape), dtype, strides, *place, tensor, _lend
        )

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        is_last = self.channels_last and len(shape) in CHANNELS_LAST
        keywords: Any = {
            "dtype": _torch_type(dtype),
            "device": _cuda(self.device),
            "memory_format": CHANNELS_LAST[len(shape)] if is_last else torch.contiguous_format,
        }
        if self.stream == self.current_stream:
            return self._described(torch.empty(shape, **keywords))
        if type(self.stream_owner) is not int:
            _stream_owners.setdefault(self.stream, self.stream_owner)
        gpu = driver.gpu(self.device)
        with gpu:
            if gpu.is_capturing(self.current_stream):  # join it, so that the memory is the graph's
                gpu.order(self.current_stream, self.stream or 0)
        # PyTorch reuses memory in the order of the stream that was current when it was taken.
        with torch.cuda.stream(_wrapped(self.stream, self.device)):
            return self._described(torch.empty(shape, **keywords))

    def writable(self, out: Any) -> DeviceArray:
        if not (isinstance(out, torch.Tensor) and out.is_cuda):
            raise wrong_out(self, out)
        return self._described(_written(out))


@functools.lru_cache(256)
def _in_bytes(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(stride * itemsize for stride in strides)


@functools.cache
def _torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


@functools.cache
def _cuda(index: int) -> torch.device:
    return torch.device("cuda", index)


def _wrapped(stream: int | None, device: int) -> Any:
    return (
        torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
    )


def has_channels_last(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    return tensor.is_contiguous(memory_format=CHANNELS_LAST.get(tensor.ndim, torch.channels_last))


def origin_of(name: str, tensor: Any) -> Origin:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be an array, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}; use .to_dense()")
    channels_last = has_channels_last(tensor)
    if tensor.is_cuda:
        device = tensor.get_device()
        # What Triton calls too; the public form builds a Stream, and takes microseconds.
        origin = _OnGpu(device, torch._C._cuda_getCurrentRawStream(device))
        origin.channels_last = channels_last
        return origin
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on device {tensor.device}; move it to 'cpu' or 'cuda'")
    return _ON_HOST[channels_last]


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """A quick test for the usual tensors, which `_readable` would leave as they are."""
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    return tensor.dtype in _REAL and not (is_tracked or tensor.is_neg())


def _through(export: Any, tensor: torch.Tensor) -> Any:
    if tensor.dtype is torch.bfloat16:
        return export(tensor.view(torch.int16)).view(dtypes.named("bfloat16"))
    return export(tensor)


def _detached(name: str, tensor: torch.Tensor) -> torch.Tensor:
    dtypes.of_torch(name, tensor.dtype)
    if not tensor.requires_grad:
        return tensor
    if torch.is_grad_enabled():
        raise TypeError(
            f"{name} requires a gradient, which this call would lose; use fastequi.torch, "
            f"torch.no_grad() or {name}.detach()"
        )
    return tensor.detach()


def _readable(name: str, tensor: torch.Tensor) -> torch.Tensor:
    tensor = _detached(name, tensor)
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _written(out: torch.Tensor) -> torch.Tensor:
    origin_of("out", out)
    if out.is_conj() or out.is_neg():
        raise ValueError("out is a lazily conjugated or negated view; pass a plain tensor")
    detached = _detached("out", out)
    torch.autograd.graph.increment_version(out)  # or a graph that saved it would go wrong silently
    return detached
