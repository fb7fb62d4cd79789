"""Accept arrays as users have them, with no copy, and give results back as the same kind."""

import copy
import functools
import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..cuda import driver
from ..cuda.work import StreamWork, on_cpu, on_host
from ..problem.arrays import Array, DeviceArray
from ..problem.dtypes import DType
from ..problem.meaning import bare, is_chunked, libraries, may_carry, refuse_loading, refuse_meaning
from .aliasing import may_alias


class Origin:
    """The library that an array came from. This class is NumPy's, and serves lists too."""

    name = "a NumPy array"
    channels_last = False  # whether (N, C, H, W) results are laid out as (N, H, W, C)
    device: int | None = None  # the GPU's number
    stream: int | None = None  # the CUDA stream that the call runs on
    stream_owner: Any = None  # which destroys that stream when it is collected

    def view(self, name: str, value: Any) -> Any:
        items, shape = _unnested(value)
        try:
            array = bare(name, items)
            return array.reshape(shape + array.shape[1:]) if len(shape) > 1 else array
        except ValueError as error:
            reason = "its lists differ in length or depth" if len(shape) > 1 else error
            raise ValueError(f"{name} is not a rectangular array: {reason}") from None

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Memory for a result."""
        return np.empty(shape, dtype)

    def writable(self, out: Any) -> Any:
        """A view of the caller's `out`."""
        check_writable(out)
        return out

    def wrap(self, result: Any) -> Any:
        """What the caller gets for a result, whether `empty` made it or NumPy did."""
        return result


NUMPY = Origin()


class DeviceOrigin(Origin):
    """A library whose arrays are on a GPU. Its views are `DeviceArray`s."""

    device: int

    def __init__(self, device: int, current_stream: int) -> None:
        self.device = device
        self.stream = self.current_stream = current_stream

    def owns(self, value: Any) -> bool:
        raise NotImplementedError

    def writable(self, out: Any) -> Any:
        if not self.owns(out):
            raise wrong_out(self, out)
        return _aligned("out", self.view("out", out))

    def wrap(self, result: Any) -> Any:
        """`result` must come from `empty`."""
        return result.owner


def _aligned(name: str, array: DeviceArray) -> DeviceArray:
    """A GPU cannot read across its elements' boundaries, and trying ends the whole context."""
    size = array.dtype.itemsize >> (array.dtype.kind == "c")
    if size and math.gcd(array.address, *array.strides) % size:
        raise ValueError(f"{name} is not aligned to {size} bytes, as a GPU needs; pass a copy")
    return array


def stream_handle(stream: Any) -> int:
    """The number that the driver knows a stream by."""
    handle = stream
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = int((protocol() if callable(protocol) else protocol)[1])
    elif hasattr(stream, "cuda_stream"):  # PyTorch's, before it had the protocol
        handle = stream.cuda_stream
    if type(handle) is not int or not 0 <= handle < 2**63:
        raise TypeError(
            f"stream must be a PyTorch, CuPy or Numba stream or its handle, got {stream!r}"
        )
    return handle


_MODULES = {"torch": "pytorch", "jax": "jax", "jaxlib": "jax", "cupy": "cupy"}


@functools.cache
def _finder(kind: Any) -> Callable[[str, Any], Origin]:
    for library in libraries(kind) & _MODULES.keys():
        find = _import(_MODULES[library])
        return functools.partial(_unless_it_carries, find) if may_carry(kind) else find
    is_numbas = hasattr(kind, "__cuda_ndarray__")
    return _import("interface") if is_numbas else _by_interface


@functools.cache
def _import(module: str) -> Callable[[str, Any], Origin]:
    return importlib.import_module(f".{module}", __package__).origin_of


def _unless_it_carries(find: Callable[[str, Any], Origin], name: str, value: Any) -> Origin:
    refuse_meaning(name, value)
    return find(name, value)


def _by_interface(name: str, value: Any) -> Origin:
    is_on_gpu = hasattr(value, "__cuda_array_interface__")
    return _unless_it_carries(_import("interface"), name, value) if is_on_gpu else NUMPY


def origin_of(name: str, value: Any) -> Origin:
    return _finder(type(value))(name, value)  # type: ignore[arg-type]


def accept(name: str, value: Any, stream: Any = None) -> tuple[Any, Origin]:
    """A view of the array that decides the result's kind, and its origin."""
    if type(value) is np.ndarray and stream is None:
        return value, NUMPY
    origin = origin_of(name, value)
    if origin is NUMPY and not isinstance(value, (np.ndarray, list)):
        if is_chunked(value):
            kind = "array" if type(value).__name__ == "Array" else type(value).__name__
            raise TypeError(
                f"{name} is a Dask {kind}, which this call does not take; use .compute()"
            )
        refuse_loading(name, value)
    if stream is not None:
        origin = copy.copy(origin) if origin.device is None else origin  # host origins are shared
        origin.stream, origin.stream_owner = stream_handle(stream), stream
    array = origin.view(name, value)
    return (array if origin.device is None else _aligned(name, array)), origin


def accept_out(out: Any, origin: Origin) -> Any:
    """A view of the caller's `out`, which must be the same kind of array as x."""
    if type(out) is not np.ndarray and may_carry(type(out)):  # type: ignore[arg-type]
        refuse_meaning("out", out)
    return origin.writable(out)


def as_operand(name: str, value: Any) -> Any:
    """A NumPy array or a `DeviceArray`, wherever the value is."""
    if type(value) is np.ndarray:
        return value
    array = origin_of(name, value).view(name, value)
    return _aligned(name, array) if type(array) is DeviceArray else array


def as_array(name: str, value: Any) -> Array:
    """Any kind of array as NumPy's. One on a GPU is copied."""
    return value if type(value) is np.ndarray else on_cpu(as_operand(name, value))


def _unnested(value: Any) -> tuple[Any, tuple[int, ...]]:
    """Join lists of equal length, which `bare` would visit one by one."""
    if type(value) is not list:
        return value, ()
    shape: tuple[int, ...] = (len(value),)
    while len(shape) < 4 and value and type(value[0]) is list and value[0]:
        if len(value) > 1 and len({type(item) is list and len(item) for item in value}) > 1:
            break
        shape += (len(value[0]),)
        value = functools.reduce(operator.iadd, value, [])
    return value, shape


def check_writable(out: Any) -> None:
    if type(out) is not np.ndarray:
        if not isinstance(out, np.ndarray):
            raise wrong_out(NUMPY, out)
        refuse_meaning("out", out)
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")


def wrong_out(origin: Origin, out: Any) -> TypeError:
    return TypeError(f"out must be {origin.name}, as x is, got {type(out).__name__}")


def overlap(x: Any, out: Any) -> bool:
    """Whether writing to `out` may change `x`."""
    if type(x) is DeviceArray or type(out) is DeviceArray:
        return share_addresses(x, out)
    if x.flags.owndata and out.flags.owndata:  # much the quickest to tell
        return x is out
    return may_alias(x, out)


def is_plain_out(out: Any, x: Array) -> bool:
    """Whether a call on this NumPy array can write straight to `out`."""
    if type(out) is not np.ndarray or not (flags := out.flags).writeable:
        return False
    return x is not out if flags.owndata and x.flags.owndata else not may_alias(x, out)


def share_addresses(x: Any, out: Any) -> bool:
    if type(x) is DeviceArray or type(out) is DeviceArray:
        if type(x) is not type(out):
            return False
        first, second = x.bounds(), out.bounds()
        return bool(first[0] < second[1] and second[0] < first[1])
    return np.may_share_memory(x, out)


def detached(x: Any, origin: Origin = NUMPY) -> Any:
    """A copy of `x` in memory of its own, for an `out` that overlaps it."""
    if type(x) is not DeviceArray:
        return x.copy(order="K")
    target = origin.empty(x.shape, x.dtype)
    with StreamWork(driver.gpu(x.device), origin.stream) as transfer:
        transfer.copy(transfer.read(x), transfer.write(target))
    return target


def placed(array: Array, origin: Origin) -> Any:
    """A NumPy array as the caller's kind, on the caller's device."""
    if origin.device is None:
        return origin.wrap(array)
    out = origin.empty(array.shape, array.dtype)
    on_host(driver.gpu(origin.device), origin.stream, np.copyto, out, array)
    return origin.wrap(out)
