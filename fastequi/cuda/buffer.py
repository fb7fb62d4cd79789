"""Device memory that a Python object owns, such as a layer's packed weights."""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

from .driver import Gpu, call

_PER_THREAD_STREAM = 2  # one handle, for another stream in each thread
_captured: set["Buffer"] = set()  # a graph holds only addresses, and may be replayed at any time


class Buffer:
    """It lasts as long as this object, and then until the kernels that use it have finished."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._memory = _Memory(gpu, size)
        self.address = self._memory.address
        weakref.finalize(self, _retire, self._memory).atexit = False

    def used_on(self, stream: int) -> None:
        """Call it after each launch that uses the memory, while the GPU is current."""
        memory = self._memory
        if not stream:  # never destroyed or captured, so it can be asked at the end
            memory.is_used_on_default_stream = True
        elif memory.gpu.is_capturing(stream):
            _captured.add(self)
        else:
            key = (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
            if key not in memory.last_uses:
                memory.last_uses.setdefault(key, memory.gpu.new_event())
            call("cuEventRecord", memory.last_uses[key], stream)


class _Memory:
    """What is left of a `Buffer` once it has been collected."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.gpu, self.process = gpu, os.getpid()
        self.is_used_on_default_stream = False
        self.last_uses: dict[Hashable, Any] = {}  # events, which may outlive their streams
        with gpu.outside_capture():
            self.address = int(call("cuMemAlloc", size))

    def free(self) -> None:
        """cuMemFree need not wait, and waiting for the whole device would spoil any capture."""
        if self.is_used_on_default_stream:
            if self.gpu.is_barred(0):
                _retired.append(self)
                return
            self.gpu.finish(0)
        for event in self.last_uses.values():
            call("cuEventSynchronize", event)
            call("cuEventDestroy", event)
        call("cuMemFree", self.address)


_retired: deque[_Memory] = deque()


def _retire(memory: _Memory) -> None:
    _retired.append(memory)
    for _ in range(len(_retired)):
        # Another thread may empty the queue, and a failed context has nothing left to free.
        with contextlib.suppress(IndexError, RuntimeError):
            memory = _retired.popleft()
            if memory.process == os.getpid():
                with memory.gpu.outside_capture():
                    memory.free()
