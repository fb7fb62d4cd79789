"""Tell whether writing to one NumPy array may change another.

Addresses do not settle it, since a file or a block of shared memory can be mapped twice.
"""

import functools
import os
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..problem.arrays import reach

_MAPS = "/proc/self/maps"
_CHEAP_COPY_BYTES = 1 << 15  # copying this much is quicker than asking the system


class _Place(NamedTuple):
    """The mapping that holds an address."""

    file: tuple[bytes, bytes]  # the device and the inode
    origin: int  # the address that the file's first byte would have
    is_shared: bool  # whether writes reach the file


def may_alias(x: NDArray[Any], out: NDArray[Any]) -> bool:
    """False only if `out` is surely no part of `x`."""
    x_base, out_base = x.base, out.base
    if x_base is out_base is not None:
        return np.may_share_memory(x, out)
    x_owner, out_owner = x if x_base is None else x_base, out if out_base is None else out_base
    x_is_numpys = type(x_owner) is np.ndarray and x_owner.flags.owndata
    out_is_numpys = type(out_owner) is np.ndarray and out_owner.flags.owndata
    if x_is_numpys and out_is_numpys and x_owner is not out_owner:
        return False
    if x_is_numpys or out_is_numpys:  # NumPy's own memory has one address
        return np.may_share_memory(x, out)
    if x.nbytes <= _CHEAP_COPY_BYTES or np.may_share_memory(x, out):
        return True
    try:
        return _place_of(out).is_shared and _share_a_file(x, out)
    except OSError:  # only Linux lists a process's mappings
        return not _are_different_files(x, out)


def _share_a_file(x: NDArray[Any], out: NDArray[Any]) -> bool:
    read, written = _place_of(x), _place_of(out)
    (start, end), (out_start, out_end) = _bytes_of(x, read), _bytes_of(out, written)
    return read.file == written.file and start < out_end and out_start < end


def _bytes_of(array: NDArray[Any], place: _Place) -> tuple[int, int]:
    """The offsets in the file of an array's first byte, and of that after its last."""
    low, high = reach(array.shape, array.strides)
    first = array.ctypes.data - place.origin
    return first + low, first + high + array.itemsize


def _place_of(array: NDArray[Any]) -> _Place:
    while isinstance(array.base, np.ndarray):
        array = array.base
    holder: Any = array.base
    holder = holder.obj if type(holder) is memoryview else holder
    if hasattr(holder, "untyped_storage"):  # a tensor, which was made for this view alone
        holder = holder.untyped_storage()
        address = holder.data_ptr()
    else:
        address = array.ctypes.data
    try:
        return _remembered_place(address, weakref.ref(holder))
    except TypeError:  # no weak reference to it, or no hash
        return _place(address)


@functools.lru_cache(256)
def _remembered_place(address: int, holder: weakref.ref[Any]) -> _Place:
    """A mapping lasts as long as its holder, and a dead reference equals no later one."""
    return _place(address)


def _place(address: int) -> _Place:
    with open(_MAPS, "rb") as mappings:
        for line in mappings:
            span, permissions, offset, device, inode = line.split(None, 5)[:5]
            start, end = (int(edge, 16) for edge in span.split(b"-"))
            if start <= address < end:
                return _Place((device, inode), start - int(offset, 16), permissions.endswith(b"s"))
    return _Place((b"", b""), 0, False)  # of an empty array


def _are_different_files(*arrays: NDArray[Any]) -> bool:
    maps = (array if isinstance(array, np.memmap) else array.base for array in arrays)
    try:
        return not os.path.samefile(*(getattr(each, "filename", None) or "" for each in maps))
    except OSError:
        return False
