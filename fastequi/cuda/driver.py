"""Every call to the CUDA driver. This is the only code that needs a GPU to run."""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from ..kernels.cpu.records import flatten
from ..kernels.cuda.block import Kernel

MOST_BLOCKS = 2**31 - 1  # in one launch
_LEAST_CAPABILITY = 7, 5
_POOL_KEEPS = 64 << 20  # bytes of freed temporaries that wait for the next call
_INSTALL = 'pip install "fastequi[cuda]"'


def _bindings() -> Any:
    from cuda.bindings import driver
    from numba.cuda.cudadrv import nvvm

    if not nvvm.is_available():
        raise ImportError("NVIDIA's compiler library, libNVVM, was not found")
    return driver


def _machine_code(kernel: Kernel, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    from ..kernels.cuda.ptx import machine_code

    return machine_code(kernel, capability)


@functools.cache
def api() -> Any:
    """NVIDIA's bindings, started."""
    try:
        bindings = _bindings()
    except ImportError as error:
        raise RuntimeError(f"the GPU needs the cuda extra: {_INSTALL} ({error})") from None
    try:
        (status,) = bindings.cuInit(0)
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise RuntimeError(
            f"the GPU needs NVIDIA's driver, which did not load ({reason})"
        ) from None
    if status:
        raise RuntimeError(
            f"CUDA found no usable GPU ({status.name}); check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "and start processes by 'spawn', since CUDA does not survive a fork"
        )
    return bindings


def call(name: str, *arguments: Any) -> Any:
    """The result of a driver function, if it has one."""
    result = getattr(api(), name)(*arguments)
    if result[0]:
        raise _failure(name, result[0])
    return result[-1]


def _failure(name: str, status: Any) -> Exception:
    error = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
    return error(f"{name} failed on the GPU: {status.name}")


def gpu(index: int | None) -> "Gpu":
    """The GPU of this number, or the thread's current one."""
    if index is None:
        index = int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0
    return _gpu(index)


def device_of(address: int) -> int:
    cuda = api()
    attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    answer = cuda.cuPointerGetAttribute(attribute, address)
    if not answer[0]:
        return int(answer[1])
    with gpu(None):  # the thread may have no context
        return int(call("cuPointerGetAttribute", attribute, address))


class Gpu:
    """A device and its primary context, which PyTorch, CuPy, JAX and Numba use too.

    `with gpu:` makes it the thread's current one, as the methods require.
    """

    def __init__(self, index: int) -> None:
        count = call("cuDeviceGetCount")
        if index >= count:
            raise RuntimeError(f"there is no cuda:{index}; CUDA sees {count} GPUs")
        device, attributes = call("cuDeviceGet", index), api().CUdevice_attribute
        major, minor, self.multiprocessors, self._has_pools = (
            call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
                "MEMORY_POOLS_SUPPORTED",  # not on some virtual GPUs, nor in Windows' TCC mode
            )
        )
        self.index, self.capability = index, (major, minor)
        self.name = call("cuDeviceGetName", 100, device).partition(b"\0")[0].decode()
        if self.capability < _LEAST_CAPABILITY:
            raise RuntimeError(f"{self.name} has compute capability {major}.{minor}; 7.5 is needed")
        self._context = call("cuDevicePrimaryCtxRetain", device)
        self._current = api().cuCtxGetCurrent
        self._functions: dict[Kernel, Any] = {}

    def is_current(self) -> bool:
        return bool(self._current()[1] == self._context)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *error: Any) -> None:
        call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Allow one-off calls that would otherwise spoil the capture of a CUDA graph."""
        relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self:
            previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", previous)

    def function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            name, cubin = _machine_code(kernel, self.capability)
            with self.outside_capture():
                module = call("cuModuleLoadData", cubin)
                self._functions[kernel] = call("cuModuleGetFunction", module, name)
        return self._functions[kernel]

    @functools.cached_property
    def private_stream(self) -> int:
        """For one-off work, such as a layer's weights, that no caller's stream should see."""
        with self.outside_capture():
            return int(call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING)))

    @functools.cached_property
    def _pool(self) -> Any:
        cuda = api()
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with self.outside_capture():
            pool = call("cuMemPoolCreate", properties)
            call("cuMemPoolSetAttribute", pool, threshold, cuda.cuuint64_t(_POOL_KEEPS))
        return pool

    def borrow(self, size: int, stream: int) -> int:
        """Memory for work on `stream`, until `give_back`."""
        if not self._has_pools:
            return int(call("cuMemAlloc", size))
        return int(call("cuMemAllocFromPoolAsync", size, self._pool, stream))

    def give_back(self, address: int, stream: int) -> None:
        if self._has_pools:
            call("cuMemFreeAsync", address, stream)
        else:
            self.finish(stream)
            call("cuMemFree", address)

    def upload(self, address: int, host: int, size: int, stream: int) -> None:
        call("cuMemcpyHtoDAsync", address, host, size, stream)

    def download(self, host: int, address: int, size: int, stream: int) -> None:
        call("cuMemcpyDtoHAsync", host, address, size, stream)

    def is_capturing(self, stream: int) -> bool:
        return bool(call("cuStreamIsCapturing", stream))

    def finish(self, stream: int) -> None:
        call("cuStreamSynchronize", stream)

    def order(self, earlier: int, later: int) -> None:
        """Have one stream wait for what another holds now. The host does not wait."""
        event = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            call("cuEventRecord", event, earlier)
            call("cuStreamWaitEvent", later, event, 0)
        finally:
            call("cuEventDestroy", event)


_gpu = functools.cache(Gpu)


class Buffer:
    """Device memory that lasts as long as this object."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        with gpu.outside_capture():
            self.address = int(call("cuMemAlloc", size))
        weakref.finalize(self, _free, gpu, self.address, os.getpid()).atexit = False


def _free(gpu: Gpu, address: int, process: int) -> None:
    # A context that has failed or been reset has nothing left to free.
    if process == os.getpid():
        with contextlib.suppress(RuntimeError), gpu.outside_capture():
            call("cuMemFree", address)  # which waits for the kernels that still read it


class Launch:
    """A kernel with its arguments. Each call may replace the leading ones, the addresses."""

    def __init__(self, gpu: Gpu, kernel: Kernel, blocks: int, arguments: Any) -> None:
        words = [*flatten(arguments), 0]
        assert type(arguments) is kernel.arguments and len(words) == kernel.words + 1
        self._function, self._threads = gpu.function(kernel), kernel.threads
        self._launch = api().cuLaunchKernel
        self._grids = [(at, min(MOST_BLOCKS, blocks - at)) for at in range(0, blocks, MOST_BLOCKS)]
        self._words: Any = (ctypes.c_int64 * len(words))(*words)
        first = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        self._table, self._lock = ctypes.addressof(self._pointers), threading.Lock()

    def __call__(self, stream: int, *addresses: int) -> None:
        with self._lock:  # the driver has copied the arguments by the time it returns
            self._words[: len(addresses)] = addresses
            for first, blocks in self._grids:
                self._words[-1] = first
                (status,) = self._launch(
                    self._function, blocks, 1, 1, self._threads, 1, 1, 0, stream, self._table, 0
                )
                if status:
                    raise _failure("cuLaunchKernel", status)
