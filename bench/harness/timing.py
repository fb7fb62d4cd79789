"""What makes timings of several libraries comparable."""

import ctypes
import platform
import time

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Stop glibc from returning large results to the system, or page faults dominate the times."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def wait_for_idle_threads(patience: float = 1.0) -> None:
    """Thread pools spin after their last job, on cores that the next library needs."""
    deadline, nap = time.monotonic() + patience, 0.01
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
