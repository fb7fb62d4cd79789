"""What several test files share: comparisons, test data and fresh processes."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import fastequi

TESTS = Path(__file__).parent
INDEX_MODES = ("circular", "reflect", "symmetric", "replicate")
MODES = ("zeros", "constant", *INDEX_MODES)
ACTIVATIONS = ("relu", "leaky_relu", "sigmoid", "tanh", "silu", "gelu")
TOOLKIT_CALLS = {
    "translate": lambda x: fastequi.translate(x, 1),
    "max_pool2d": lambda x: fastequi.max_pool2d(x, 2),
    "avg_pool2d": lambda x: fastequi.avg_pool2d(x, 2),
    "blur_pool2d": fastequi.blur_pool2d,
    "global_avg_pool2d": fastequi.global_avg_pool2d,
    "global_max_pool2d": fastequi.global_max_pool2d,
    "downsample": lambda x: fastequi.polyphase_downsample2d(x)[0],
    "upsample": lambda x: fastequi.polyphase_upsample2d(x, (0, 0)),
}


def assert_same(actual, expected):
    """The same shape, type and values, NaNs included."""
    np.testing.assert_array_equal(actual, expected, strict=True)


def whole_numbers(rng, shape, dtype="float32"):
    """Values so small that their sums are exact in any order."""
    kind = np.dtype(dtype).kind
    real, imaginary = rng.integers(0 if kind in "ub" else -3, 4, (2, *shape))
    return np.asarray(real + 1j * imaginary if kind == "c" else real).astype(dtype)


def noise(rng, shape, dtype="float32"):
    """Unit-normal values, whose sums show any change of order."""
    real = rng.standard_normal(shape)
    is_complex = np.dtype(dtype).kind == "c"
    return np.asarray(real + 1j * rng.standard_normal(shape) if is_complex else real, dtype)


def in_layout(x, layout):
    """A contiguous copy of an NCHW or CHW array, in the given layout."""
    return np.ascontiguousarray(np.moveaxis(x, -3, -1) if layout == "NHWC" else x)


def channels_first(y, layout):
    return np.moveaxis(y, -1, -3) if layout == "NHWC" else y


def _spaced(array):
    wide = np.zeros([2 * size for size in array.shape], array.dtype)
    view = wide[(slice(None, None, 2),) * array.ndim]
    view[...] = array
    return view


def _unaligned(array):
    return np.frombuffer(bytearray(b"?" + array.tobytes()), array.dtype, offset=1).reshape(
        array.shape
    )


def _field(array):
    records = np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


# Equal values, laid out in memory in other ways.
VIEWS = {
    "contiguous": np.copy,
    "transposed": np.asfortranarray,
    "axes rolled": lambda array: np.moveaxis(np.moveaxis(array, -1, 0).copy(), 0, -1),
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "spaced": _spaced,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "unaligned": _unaligned,
    "field of a record": _field,
    "read-only": lambda array: np.broadcast_to(array, array.shape),
}


def guarded(values, side):
    """A copy that touches a page which can be neither read nor written."""
    if not hasattr(mmap, "PROT_READ"):
        return values.copy()
    page = mmap.PAGESIZE
    room = values.nbytes + -values.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (room - values.nbytes) * (side == "end")
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def start_python(*arguments, cwd=None, **environment):
    """A fresh interpreter that can import this fastequi and the tests' modules."""
    paths = os.pathsep.join(map(str, [Path(fastequi.__file__).parents[1], TESTS]))
    variables = os.environ | {"PYTHONPATH": paths} | environment
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What a process printed. It must end, and with success."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}\n{errors}"
    return output


def run_python(code, cwd=None, **environment):
    """Run `code` in a fresh interpreter. A variable set to None is removed."""
    return output_of(start_python("-c", textwrap.dedent(code), cwd=cwd, **environment))
