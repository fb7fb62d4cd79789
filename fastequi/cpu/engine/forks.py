"""Keep `fork` safe. The child has only the thread that forked, so no other may hold a lock."""

import functools
import importlib._bootstrap
import os
import sys
import threading
import time
from pathlib import Path

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

_FORKED_WITHOUT_EXEC = 0x40  # in the flags of /proc/self/stat


def _was_forked() -> bool:
    try:
        # As bytes, since Linux may cut the process's name in the middle of a character.
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


is_child = _was_forked()  # even if the fork came before this import


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "fastequi"


def _another_thread_imports_us() -> bool:
    references = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    locks = (reference() for name, reference in references.items() if _is_ours(name))
    return any(lock and lock.owner not in (None, threading.get_ident()) for lock in locks)


def _before() -> None:
    """Wait for compilers and for our lazy imports, whose half-done work a child cannot finish."""
    while True:
        global_compiler_lock.acquire()
        ffi.lib._lock.__enter__()
        if not _another_thread_imports_us():
            return
        _after()  # the import may need them
        time.sleep(0.01)


def _after() -> None:
    ffi.lib._lock.__exit__()
    global_compiler_lock.release()


def _renew_property_locks() -> None:
    """Before Python 3.12, a `cached_property` has one lock for all its instances."""
    modules = [vars(module) for name, module in sys.modules.items() if module and _is_ours(name)]
    classes = {item for names in modules for item in names.values() if issubclass(type(item), type)}
    for attribute in (attribute for kind in classes for attribute in vars(kind).values()):
        if type(attribute) is functools.cached_property:
            vars(attribute)["lock"] = threading.RLock()


def _in_child() -> None:
    global is_child
    is_child = True
    _after()
    if sys.version_info < (3, 12):
        _renew_property_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
