"""A stand-in for NVIDIA's driver bindings, whose two GPUs are the emulator and host memory.

The second has no memory pools, like some virtual GPUs.

It refuses what the real one does: calls with no current context, a kernel or memory of another
device, and unsafe calls while a stream is being captured. It promises no more than the real one
does: freeing memory waits for nothing, and copies from the host are asynchronous.
"""

import collections
import ctypes
import enum
import functools
import itertools
import threading
import types

import numpy as np
from emulator import Emulated
from fake_streams import Mark, Refused, Streams

Status = enum.IntEnum(
    "Status",
    {
        "CUDA_SUCCESS": 0,
        "CUDA_ERROR_INVALID_VALUE": 1,
        "CUDA_ERROR_OUT_OF_MEMORY": 2,
        "CUDA_ERROR_NOT_INITIALIZED": 3,
        "CUDA_ERROR_NO_DEVICE": 100,
        "CUDA_ERROR_INVALID_IMAGE": 200,
        "CUDA_ERROR_INVALID_CONTEXT": 201,
        "CUDA_ERROR_INVALID_HANDLE": 400,
        "CUDA_ERROR_NOT_READY": 600,
        "CUDA_ERROR_ILLEGAL_ADDRESS": 700,
        "CUDA_ERROR_NOT_SUPPORTED": 801,
        "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": 900,
        "CUDA_ERROR_STREAM_CAPTURE_MERGE": 902,
        "CUDA_ERROR_STREAM_CAPTURE_ISOLATION": 905,
        "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT": 906,
    },
)
_GUARD = 4096  # bytes around each allocation, so that a stray access is reported and not a crash
_CAPACITY = 1 << 33
_emulated = functools.cache(Emulated)
_running = threading.Lock()


class _Properties:
    def __init__(self):
        self.location = types.SimpleNamespace()


def _enum(*names):
    return enum.IntEnum("Enum", names)


class FakeDriver:
    CUdevice_attribute = _enum(
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
        "CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED",
    )
    CUpointer_attribute = _enum("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL")
    CUstreamCaptureMode = _enum("CU_STREAM_CAPTURE_MODE_GLOBAL", "CU_STREAM_CAPTURE_MODE_RELAXED")
    CUstream_flags = _enum("CU_STREAM_NON_BLOCKING")
    CUevent_flags = _enum("CU_EVENT_DISABLE_TIMING")
    CUmemAllocationType = _enum("CU_MEM_ALLOCATION_TYPE_PINNED")
    CUmemLocationType = _enum("CU_MEM_LOCATION_TYPE_DEVICE")
    CUmemPool_attribute = _enum("CU_MEMPOOL_ATTR_RELEASE_THRESHOLD")
    CUmemPoolProps, cuuint64_t = _Properties, int

    def __init__(self):
        self.calls = []  # (name, *arguments)
        self.kernels = []  # of every launch
        self.memory = {}  # address: (size, device, its NumPy array)
        self.observer = None  # called with each block's kernel and accesses
        self.in_numba = False
        self.streams = Streams()
        self.capture, self.busy = self.streams.capture, self.streams.busy
        self._modules, self._events, self._freed = [], {}, collections.deque(maxlen=64)
        self._graph_of = {}  # the capture, if any, that took memory from a pool
        self._handles, self._thread = itertools.count(1000), threading.local()

    def __getattr__(self, name):
        function = object.__getattribute__(self, "_" + name)

        def call(*arguments):
            self.calls.append((name, *arguments))
            try:
                result = function(*arguments)
            except Refused as refusal:
                return (Status[f"CUDA_ERROR_{refusal}"],)
            return (Status.CUDA_SUCCESS,) + (() if result is None else (result,))

        return call

    def names(self):
        return [call[0] for call in self.calls]

    def machine_code(self, kernel, capability):
        """Stands for the compiler."""
        self._modules.append(kernel)
        return b"entry", str(len(self._modules) - 1).encode()

    def allocate(self, size, device=0):
        """The address of device memory that reads as NaN."""
        if size > _CAPACITY:
            raise Refused("OUT_OF_MEMORY")
        memory = np.full(size + 2 * _GUARD + 256, 0xFF, np.uint8)
        address = memory.ctypes.data + _GUARD + -memory.ctypes.data % 256
        self.memory[address] = size, device, memory
        return address

    def free(self, address):
        """The bytes stay for a while, so that a late access is reported and not a crash."""
        self._freed.append(self.memory.pop(address))

    def order(self, earlier, later):
        """What a library's `later.wait_stream(earlier)` does."""
        self.streams.wait(later, self.streams.mark(earlier))

    def _enqueue(self, stream, step):
        self._device()
        self.streams.enqueue(stream, step)

    def _stack(self):
        return vars(self._thread).setdefault("contexts", [])

    def _device(self):
        if not self._stack():
            raise Refused("INVALID_CONTEXT")
        return self._stack()[-1] - 1

    def _unsafe_in_capture(self):
        if getattr(self._thread, "mode", 1) == 1:
            for graph in self.streams.graphs():
                graph.spoil("UNSUPPORTED")
        return self._device()

    def _owner(self, address, size=1):
        for start, (length, device, _) in list(self.memory.items()):
            if start <= address and address + size <= start + length:
                return device
        raise Refused("INVALID_VALUE")

    def _cuInit(self, flags):
        pass

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceGetCount(self):
        return 2

    def _cuDeviceGet(self, index):
        return index

    def _cuDeviceGetAttribute(self, attribute, device):
        return (9, 0, self.multiprocessors, device == 0)[attribute - 1]

    multiprocessors = 1  # so that small problems get the tiles of large ones

    def _cuDeviceGetName(self, length, device):
        return b"Emulated".ljust(length, b"\0")

    def _cuDevicePrimaryCtxRetain(self, device):
        return device + 1

    def _cuCtxPushCurrent(self, context):
        self._stack().append(context)

    def _cuCtxPopCurrent(self):
        self._device()
        return self._stack().pop()

    def _cuCtxGetCurrent(self):
        return [0, *self._stack()][-1]

    _cuCtxGetDevice = _device

    def _cuPointerGetAttribute(self, attribute, address):
        return self._owner(address)

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self._thread.mode = getattr(self._thread, "mode", 1), mode
        return previous

    def _cuModuleLoadData(self, cubin):
        return self._unsafe_in_capture(), self._modules[int(cubin)]

    def _cuModuleGetFunction(self, module, name):
        return module

    def _new_handle(self, *flags):
        self._device()
        return next(self._handles)

    _cuStreamCreate = _new_handle

    def _cuEventCreate(self, flags):
        self._events[event := self._new_handle()] = Mark()
        return event

    def _cuEventRecord(self, event, stream):
        self._device()
        assert event in self._events
        self._events[event] = self.streams.mark(stream)

    def _cuEventQuery(self, event):
        self._unsafe_in_capture()
        if not self.streams.is_done(self._events[event]):
            raise Refused("NOT_READY")

    def _cuEventSynchronize(self, event):
        self._unsafe_in_capture()
        self.streams.finish(self._events[event])

    def _cuEventDestroy(self, event):
        del self._events[event]

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        self._device()

    def _cuMemPoolCreate(self, properties):
        self._unsafe_in_capture()
        if properties.location.id:
            raise Refused("NOT_SUPPORTED")
        return properties.location.id

    def _cuMemAlloc(self, size):
        return self.allocate(size, self._unsafe_in_capture())

    def _cuMemFree(self, address):
        self._unsafe_in_capture()
        self._owner(address)
        self.free(address)

    def _cuMemAllocFromPoolAsync(self, size, pool, stream):
        assert pool == self._device()
        address = self.allocate(size, pool)
        self._graph_of[address] = self.streams.mark(stream).graph
        return address

    def _cuMemFreeAsync(self, address, stream):
        graph = self.streams.mark(stream).graph
        if graph is not self._graph_of.pop(address):
            raise Refused("INVALID_VALUE")
        if not graph:  # which keeps its memory
            self._enqueue(stream, lambda: self.free(address))

    def _cuMemcpyHtoDAsync(self, address, host, size, stream):
        self._owner(address, size)
        self._enqueue(stream, lambda: ctypes.memmove(address, host, size))

    def _cuMemcpyDtoHAsync(self, host, address, size, stream):
        self._owner(address, size)
        self._enqueue(stream, lambda: ctypes.memmove(host, address, size))

    def _cuStreamIsCapturing(self, stream):
        self._device()
        if self.streams.barring(stream):
            raise Refused("STREAM_CAPTURE_IMPLICIT")  # but the capture goes on
        return int(bool(self.streams.mark(stream).graph))

    def _cuStreamWaitEvent(self, stream, event, flags):
        self._device()
        self.streams.wait(stream, self._events[event])

    def _cuStreamSynchronize(self, stream):
        self._unsafe_in_capture()
        self.streams.finish(self.streams.mark(stream))

    def _cuLaunchKernel(self, function, *arguments):
        blocks, *shape, shared_bytes, stream, table, extra = arguments
        device, kernel = function
        if device != self._device():
            raise Refused("INVALID_HANDLE")
        assert 0 < blocks < 2**31 and shape == [1, 1, kernel.threads, 1, 1]
        assert shared_bytes == extra == 0
        pointers = (ctypes.c_void_p * (kernel.words + 1)).from_address(table)
        words = np.array([ctypes.c_int64.from_address(pointer).value for pointer in pointers])
        self.kernels.append(kernel)
        self._enqueue(stream, lambda: self._run(kernel, words, blocks, device))

    def _run(self, kernel, words, blocks, device):
        spans = [(at, at + m[0]) for at, m in list(self.memory.items()) if m[1] == device]
        allocations = np.array(sorted(spans)).reshape(-1, 2).T
        with _running:
            emulated = _emulated(kernel)
            for block in range(words[-1], words[-1] + blocks)[::-1]:  # no order is promised
                if self.in_numba:
                    emulated.run_in_numba(words, block)
                    continue
                log = emulated.run_block(words, block)
                emulated.check(log, allocations)
                if self.observer:
                    self.observer(kernel, log)
