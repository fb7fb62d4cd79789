"""Every call to the CUDA driver. This is the only code that needs a GPU to run."""

import contextlib
import ctypes
import functools
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..kernels.cuda import copy
from ..kernels.cuda.block import Kernel
from ..kernels.ir.layout import flatten

FAILURES = RuntimeError, MemoryError  # what a GPU that cannot do the work raises
MOST_BLOCKS = 2**31 - 1  # in one launch
_LEAST_CAPABILITY = 7, 5
_LEGACY_STREAM = 1  # like 0, a handle of the default stream, which cannot be captured
_POOL_KEEPS = 64 << 20  # bytes of freed temporaries that wait for the next call
_INSTALL = 'pip install "fastequi[cuda]"'
_SPAWN = "start processes by 'spawn', since CUDA does not survive a fork"


def _bindings() -> Any:
    from cuda.bindings import driver

    return driver


def _machine_code(kernel: Kernel, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    try:
        from ..kernels.cuda import ptx, toolchain

        assembler = toolchain.releases().nvjitlink[0]
    except Exception as error:  # the bindings have private types for what they cannot load
        raise RuntimeError(
            f"the GPU needs NVIDIA's NVVM and nvJitLink: {_INSTALL} ({_first_line(error)})"
        ) from None
    if assembler > (supported := call("cuDriverGetVersion") // 1000):
        raise RuntimeError(
            f"NVIDIA's driver is for CUDA {supported}, but nvJitLink for CUDA {assembler}; update "
            'the driver, or pip uninstall nvidia-nvjitlink and pip install "fastequi[cuda12]"'
        )
    return ptx.machine_code(kernel, capability)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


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
        raise RuntimeError(
            f"the GPU needs NVIDIA's driver, which did not load ({_first_line(error)})"
        ) from None
    if status:
        raise RuntimeError(
            f"CUDA found no usable GPU ({status.name}); check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            f"and {_SPAWN}"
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
    advice = f"; {_SPAWN}" if status.name == "CUDA_ERROR_NOT_INITIALIZED" else ""
    return error(f"{name} failed on the GPU: {status.name}{advice}")


def device_name(index: int) -> str:
    return call("cuDeviceGetName", 100, call("cuDeviceGet", index)).partition(b"\0")[0].decode()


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
        self.index, self.name, self.capability = index, device_name(index), (major, minor)
        if self.capability < _LEAST_CAPABILITY:
            raise RuntimeError(f"{self.name} has compute capability {major}.{minor}; 7.5 is needed")
        self._context = call("cuDevicePrimaryCtxRetain", device)
        self._current = api().cuCtxGetCurrent
        self._functions: dict[Kernel, Any] = {}
        self.held: deque[tuple[Any, list[Any]]] = deque()  # events, and what must outlive each
        # One kernel shows that the compiler, the driver and the chip go together.
        self.function(copy.copy(4, 1, threads=copy.THREADS))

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
        return self._new_stream()

    @functools.cached_property
    def trailing_stream(self) -> int:
        """It only waits for callers' streams, and stands for them after they are destroyed."""
        return self._new_stream()

    def _new_stream(self) -> int:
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
            if self.is_capturing(stream):
                raise RuntimeError(
                    f"a CUDA graph cannot capture temporary memory on {self.name}, which has no "
                    "memory pools; a Conv2d needs none"
                )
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

    def is_barred(self, stream: int) -> bool:
        """Whether it is the default stream, and using it now would spoil another's capture."""
        status = api().cuStreamIsCapturing(stream)[0]
        return bool(status) and status.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT"

    def is_capturing(self, stream: int) -> bool:
        return stream > _LEGACY_STREAM and bool(call("cuStreamIsCapturing", stream))

    def finish(self, stream: int) -> None:
        call("cuStreamSynchronize", stream)
        self.release_finished()

    def new_event(self) -> Any:
        return call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def hold(self, objects: list[Any], stream: int) -> None:
        """Keep objects alive until a later call finds the stream's present work finished."""
        event = self.new_event()
        call("cuEventRecord", event, stream)
        self.held.append((event, objects))

    def release_finished(self) -> None:
        if not self.held:
            return
        # Another thread may empty the queue.
        with self.outside_capture(), contextlib.suppress(IndexError):
            while True:
                event, objects = self.held.popleft()
                if api().cuEventQuery(event)[0].name == "CUDA_ERROR_NOT_READY":
                    self.held.appendleft((event, objects))
                    return
                objects.clear()  # here, since freeing them may call the driver
                call("cuEventDestroy", event)

    def order(self, earlier: int, later: int) -> None:
        """Have one stream wait for what another holds now. The host does not wait."""
        event = self.new_event()
        try:
            call("cuEventRecord", event, earlier)
            call("cuStreamWaitEvent", later, event, 0)
        finally:
            call("cuEventDestroy", event)


_gpu = functools.cache(Gpu)


class BoundKernel:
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
