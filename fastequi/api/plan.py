"""`Plan`: a layer's executable for one kind of input, behind the cheapest call."""

import functools
from typing import Any

import numpy as np

from ..dispatch import ByWayOfHost
from ..interop.arrays import accept, accept_out, overlap, share_addresses
from ..kernels.cpu.engine.records import Tables
from ..problem.arrays import c_strides
from . import jitted


class Plan:
    """Everything decided for one shape and type of input. Made by `Conv2d.plan`."""

    _numba_type_ = jitted.plan_type

    def __init__(self, executable: Any) -> None:
        self.x_shape, self.x_dtype = executable.program.call.inputs[0][:2]
        self.out_shape, self.out_dtype = executable.shape, executable.dtype
        self._executable, self._tables = executable, Tables()
        self._run, self._kept = executable.run, executable.kept

    def __call__(self, x: Any, out: Any) -> Any:
        """Fill and return `out`. Both arrays are C-contiguous, and they do not overlap."""
        if not (
            type(x) is type(out) is np.ndarray
            and x.shape == self.x_shape
            and out.shape == self.out_shape
            and x.dtype is self.x_dtype
            and out.dtype is self.out_dtype
            and x.flags.c_contiguous
            and out.flags.carray
        ):
            return self._call_checked(x, out)
        if x is out or not (x.flags.owndata and out.flags.owndata):
            x = _apart(x, out)
        self._run((out, x) + self._kept)  # noqa: RUF005 (unpacking is slower)
        return out

    def _call_checked(self, x: Any, out: Any) -> Any:
        if isinstance(x, list | tuple):
            raise TypeError(f"x must be an array for a plan, got {type(x).__name__}")
        x, origin = accept("x", x)
        executable, y = self._executable, accept_out(out, origin)
        if origin.device is not None and executable.gpu is None:
            if executable.program.problem.options.device != "cpu":
                raise ValueError("x is on a GPU, but this plan is for the CPU; use device='cuda'")
            executable = ByWayOfHost(executable)
        _check_planned("x", x, self.x_shape, self.x_dtype)
        _check_planned("out", y, self.out_shape, self.out_dtype)
        executable.run_on(origin.stream, (y, _apart(x, y), *self._kept))
        return out

    @functools.cached_property
    def _record(self) -> int:
        """What a jitted function is given in place of the plan."""
        if gpu := self._executable.gpu:
            raise TypeError(f"a jitted function needs a CPU plan, not cuda:{gpu.index}")
        arrays = (self.x_dtype, self.x_shape), (self.out_dtype, self.out_shape)
        return jitted.record(self._tables, self._executable.jobs, self._kept, *arrays)

    def __repr__(self) -> str:
        lines = {
            "problem": self._executable.program.problem,
            "device": self._executable.device,
            **self._executable.notes(),
            "output": f"{self.out_shape} {self.out_dtype}",
        }
        indented = (str(text).replace("\n", "\n" + " " * 11) for text in lines.values())
        return "\n".join(
            f"{name + ':':11}{text}" for name, text in zip(lines, indented, strict=True)
        )

    def __reduce__(self) -> Any:
        raise TypeError("a plan holds machine code; pickle its layer, and call layer.plan again")


def _check_planned(name: str, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have the planned shape {shape}, got {array.shape}")
    if array.dtype != dtype:
        raise TypeError(f"{name} must have the planned type {dtype}, got {array.dtype}")
    if array.strides == (dense := c_strides(shape, dtype.itemsize)) or 0 in shape:
        return
    if any(size > 1 and a != b for size, a, b in zip(shape, array.strides, dense, strict=True)):
        raise ValueError(f"{name} must be C-contiguous for a plan; the layer takes any strides")


def _apart(x: Any, out: Any) -> Any:
    if not overlap(x, out):
        return x
    if share_addresses(x, out):
        raise ValueError("out overlaps x; a plan needs separate arrays, or call the layer")
    return x.copy()  # the two may be maps of one file, which is no sure reason to refuse
