"""Files of machine code, which read back exactly as they were written or not at all."""

import contextlib
import functools
import hashlib
import shutil
from pathlib import Path
from typing import Any

from numba.core import caching


@functools.cache
def sources_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def digest(*identity: Any) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def cache_folder() -> str | None:
    """Where machine code is kept, or None if no folder is writable."""
    try:
        return str(caching.FunctionCache(cache_folder).cache_path)
    except RuntimeError:
        return None


def _sealed(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest() + content


def read(path: Path) -> bytes | None:
    """What `write` stored, or None if that is missing, unreadable or damaged."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes() if path.is_file() else b""  # a pipe would never answer
        content = stored[hashlib.sha256().digest_size :]
        if stored == _sealed(path, content):
            return content
    return None


def write(path: Path, content: bytes) -> None:
    """Replace whatever is at `path`, or leave nothing if there is no room.

    It takes no lock and no temporary file, since `read` rejects what is half written.
    """
    _remove(path)
    try:
        with path.open("xb") as file:
            file.write(_sealed(path, content))
    except FileExistsError:
        pass  # another process is writing it
    except OSError:
        _remove(path)


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
