"""One call's work on a GPU: its arrays, its temporaries and its launches, in order on one stream.

    with StreamWork(gpu, origin.stream) as work:
        target, source = work.write(y), work.read(x)   # host arrays travel, and come back
        work.launch(kernel(size, threads=128), blocks, Arguments(source.address, ...))

Take strides from what `read` and `write` return. `kernels/cuda/block.py` says how to write a
kernel; `kernels/cuda/images.py` pads and finishes, and `frames.py` here fills its records. Tests
in tests/gpu/ get an emulated GPU that runs any such kernel, or the real one on request.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..kernels.cuda import copy
from ..kernels.cuda.block import Kernel
from ..kernels.rules.axes import Axes
from ..problem.arrays import Array, DeviceArray, dense_strides
from ..problem.dtypes import DType
from . import driver
from .buffer import Buffer
from .driver import BoundKernel, Gpu


def on_host(gpu: Gpu, stream: int | None, run: Callable[..., Any], out: Any, *inputs: Any) -> None:
    """`run(out, *inputs)` on NumPy arrays, for an `out` on the GPU."""
    with StreamWork(gpu, stream) as work:
        result = _laid_out_like(out)
        run(result, *map(work.fetch, inputs))
        work.copy(work.read(result), work.write(out))


def on_cpu(array: Any) -> Array:
    """A NumPy array, or a copy of a `DeviceArray` with `dense_strides`."""
    if type(array) is not DeviceArray:
        return array
    with StreamWork(driver.gpu(array.device), array.stream) as transfer:
        return transfer.fetch(array)


def _laid_out_like(array: Any) -> Array:
    """An uninitialised NumPy array with no gaps, whose axes lie in the same order."""
    memory = np.empty(math.prod(array.shape) * array.dtype.itemsize, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, 0, dense_strides(array))


def _is_dense(array: Any) -> bool:
    axes = zip(array.shape, array.strides, dense_strides(array), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in axes)


class StreamWork:
    """Use it in a `with`. The host waits at the end only if a host array is to be written."""

    __slots__ = "_borrowed", "_buffers", "_followers", "_held", "_results", "gpu", "stream"

    def __init__(self, gpu: Gpu, stream: int | None) -> None:
        self.gpu, self.stream = gpu, stream or 0
        self._borrowed: list[int] = []
        self._buffers: list[Buffer] = []
        self._followers: set[int] = set()  # streams that must wait for this one
        self._held: list[Any] = []  # arrays whose memory is reused as soon as they are collected
        self._results: list[tuple[DeviceArray, Array]] = []

    def __enter__(self) -> "StreamWork":
        self.gpu.__enter__()
        return self

    def __exit__(self, error: Any, *details: Any) -> None:
        try:
            self._outlive_the_call()
            for result, host in () if error else self._results:
                self._download(result, host)
        finally:
            try:
                for address in self._borrowed:
                    self.gpu.give_back(address, self.stream)
            finally:
                self.gpu.__exit__()

    def _outlive_the_call(self) -> None:
        """The kernels run after the call has returned, and its arrays may be collected by then."""
        for stream in self._followers:
            self.gpu.order(self.stream, stream)
        for buffer in self._buffers:
            buffer.used_on(self.stream)
        self.gpu.release_finished()
        if self._held and not self.gpu.is_capturing(self.stream):
            self.gpu.hold(self._held, self.stream)

    def use(self, buffer: Buffer) -> int:
        """The buffer's address, for this stream's kernels."""
        self._buffers.append(buffer)
        return buffer.address

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """An uninitialised C-contiguous array, until the `with` ends."""
        return self._like(DeviceArray(0, shape, dtype, None, self.gpu.index))

    def _like(self, array: Any) -> DeviceArray:
        size = math.prod(array.shape) * array.dtype.itemsize
        self._borrowed.append(self.gpu.borrow(max(size, 1), self.stream))
        address, strides = self._borrowed[-1], dense_strides(array)
        return DeviceArray(address, array.shape, array.dtype, strides, self.gpu.index)

    def read(self, array: Array | DeviceArray) -> DeviceArray:
        """The array on the GPU, ready for this stream. Host arrays get `dense_strides`.

        Calling `write` first spares a host array a copy.
        """
        if isinstance(array, DeviceArray):
            return self._ready(array)
        self._refuse_capture()
        # The driver reads pinned memory after the call has returned, and any array may be pinned.
        # So the caller's own is safe only if the host is going to wait for a result.
        if not (_is_dense(array) and self._results):
            given, array = array, _laid_out_like(array)
            array[...] = given
        self._held.append(array)
        uploaded = self._like(array)
        if array.size:
            self.gpu.upload(uploaded.address, array.ctypes.data, array.nbytes, self.stream)
        return uploaded

    def write(self, array: Array | DeviceArray) -> DeviceArray:
        """Where kernels put all of the array's values. Host arrays get `dense_strides`."""
        if isinstance(array, DeviceArray):
            return self._ready(array, followed=array.is_bound)
        self._refuse_capture()
        self._results.append((self._like(array), array))
        return self._results[-1][0]

    def _ready(self, array: DeviceArray, followed: bool = False) -> DeviceArray:
        if array.device != self.gpu.index:
            raise ValueError(
                f"an array on cuda:{array.device} was given to a call on cuda:{self.gpu.index}; "
                "put all arrays on one device"
            )
        if array.stream == self.stream or array.owner is None:
            return array
        gpu, other = self.gpu, array.stream
        is_captured = other is not None and gpu.is_capturing(other)
        # A capture cannot wait for work outside it; whoever launches the graph orders that.
        if other is not None and (is_captured or not gpu.is_capturing(self.stream)):
            gpu.order(other, self.stream)  # which also brings this stream into other's capture
            # Within a graph, only an edge keeps the array's library from reusing the memory.
            if followed or (is_captured and not array.lend):
                self._followers.add(other)
        if array.lend:
            array.lend(array, gpu.trailing_stream)
            if not gpu.is_capturing(self.stream):
                self._followers.add(gpu.trailing_stream)
        else:
            self._held.append(array.owner)
        return array

    def _refuse_capture(self) -> None:
        if self.gpu.is_capturing(self.stream) or self.gpu.is_barred(self.stream):
            raise RuntimeError(
                "a CUDA graph cannot capture a copy to or from the host; put every array on the "
                "GPU, or keep the weights in a Conv2d"
            )

    def detached(self, array: DeviceArray) -> DeviceArray:
        """A copy with `dense_strides`, for an `out` that overlaps the array."""
        target = self._like(array)
        self.copy(self._ready(array), target)
        return target

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        """Between arrays of one shape and type, with at most four axes."""
        shape, parts = target.shape, 1 + (target.dtype.kind == "c")
        order = sorted(range(len(shape)), key=lambda axis: -abs(target.strides[axis]))

        def axes(values: Sequence[int], missing: int) -> Axes:
            return Axes(*[missing] * (4 - len(order)), *(values[axis] for axis in order))

        geometry = axes(shape, 1), axes(source.strides, 0), axes(target.strides, 0)
        kernel = copy.copy(target.dtype.itemsize // parts, parts, threads=copy.THREADS)
        arguments = copy.CopyArguments(source.address, target.address, *geometry)
        self.launch(kernel, -(-math.prod(shape) // copy.THREADS), arguments)

    def fetch(self, array: Array | DeviceArray) -> Array:
        """The array's values on the host, now, with `dense_strides` if they had to travel."""
        if not isinstance(array, DeviceArray):
            return array
        self._refuse_capture()
        host = _laid_out_like(array)
        self._download(self._ready(array) if _is_dense(array) else self.detached(array), host)
        return host

    def _download(self, source: DeviceArray, host: Array) -> None:
        landing = host if _is_dense(host) else _laid_out_like(host)
        if host.size:
            self.gpu.download(landing.ctypes.data, source.address, host.nbytes, self.stream)
            self.gpu.finish(self.stream)
        if landing is not host:
            host[...] = landing

    def finish(self) -> None:
        """Have the host wait for the work so far."""
        self.gpu.finish(self.stream)
        self._held.clear()
        self._buffers.clear()

    def launch(self, kernel: Kernel, blocks: int, arguments: Any) -> None:
        """Any number of blocks, also none. A plan keeps a `BoundKernel`, which is quicker."""
        BoundKernel(self.gpu, kernel, blocks, arguments)(self.stream)
