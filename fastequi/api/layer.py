"""`Conv2d`, which prepares its weights once, and keeps a `Plan` for each kind of input."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numba.extending import typeof_impl
from numpy.typing import ArrayLike, DTypeLike

from ..cpu.engine import threads
from ..dispatch import dispatch, execute
from ..interop.arrays import NUMPY, Origin, accept, accept_out, as_array, detached, overlap
from ..problem import dtypes, low_rank
from ..problem.arrays import Array, Spec, check_allocation, spec
from ..problem.convolution import check_weights, describe
from ..problem.meaning import is_chunked
from ..problem.options import (
    ActivationLike,
    ModeLike,
    PaddingLike,
    PairLike,
    integer,
    parse_options,
)
from ..problem.weights import real_weights
from .plan import Plan

CACHED_PLANS = 64


def _frozen_copy(name: str, value: ArrayLike) -> Array:
    copy = as_array(name, value).copy()
    copy.flags.writeable = False
    return copy


class Conv2d:
    """`conv2d` with its weights copied and prepared once. The arguments are `conv2d`'s.

    A layer takes inputs of any size, can be pickled, and can be shared between threads.
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: PairLike = 1,
        padding: PaddingLike = None,
        dilation: PairLike = 1,
        groups: int = 1,
        *,
        padding_mode: ModeLike = "zeros",
        fill: complex = 0,
        activation: ActivationLike = None,
        layout: str | None = None,
        flip: bool = False,
        dtype: DTypeLike | None = None,
        exact: bool = True,
        device: str | None = None,
    ) -> None:
        self._options = parse_options(
            stride, padding, dilation, groups, padding_mode, fill, activation, layout, flip,
            dtype, exact, device,
        )  # fmt: skip
        self._weight = _frozen_copy("weight", weight)
        self._bias = None if bias is None else _frozen_copy("bias", bias)
        self._specs = spec(self._weight), None if self._bias is None else spec(self._bias)
        check_weights(*self._specs, self._options)
        self._plans: dict[Hashable, Plan] = {}
        self._prepared: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._on_gpu: dict[Hashable, Any] = {}

    @property
    def weight(self) -> Array:
        """The layer's read-only copy."""
        return self._weight

    @property
    def bias(self) -> Array | None:
        """The layer's read-only copy."""
        return self._bias

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARGUMENTS:
            raise AttributeError(
                f"a layer's {name} is fixed, since its plans depend on it; "
                f"make a new Conv2d(..., {name}=...)"
            )
        super().__setattr__(name, value)

    def __call__(self, x: Any, out: Any = None, stream: Any = None) -> Any:
        if type(x) is not np.ndarray or stream is not None:
            return self._call_any(x, out, stream)
        if out is None:
            key: Any = x.shape, x.dtype, x.strides, threads.count
            plan = self._plans.get(key) or self._plan(key, spec(x), None)
            out = np.empty(plan.out_shape, plan.out_dtype)
        elif type(out) is np.ndarray and out.flags.writeable and not overlap(x, out):
            key = x.shape, x.dtype, x.strides, threads.count, out.shape, out.dtype, out.strides
            plan = self._plans.get(key) or self._plan(key, spec(x), spec(out))
        else:
            return self._call_any(x, out, stream)
        plan._run(x, plan._prepared, out)
        return out

    def _call_any(self, x: Any, out: Any, stream: Any) -> Any:
        """The whole of a call; `__call__` is its shortcut for plain NumPy arrays."""
        if is_chunked(x):
            from ..interop.chunked import convolve

            return convolve(self, x, out, stream)
        x, origin = accept("x", x, stream)
        if out is None:
            key: Any = x.shape, x.dtype, x.strides, threads.count, origin.device
            key += (origin.channels_last,)
            plan = self._plans.get(key) or self._plan(key, spec(x), None, origin)
            y = origin.empty(plan.out_shape, plan.out_dtype)
        else:
            y = accept_out(out, origin)
            x = detached(x, origin) if overlap(x, y) else x
            key = x.shape, x.dtype, x.strides, threads.count, origin.device
            key += y.shape, y.dtype, y.strides
            plan = self._plans.get(key) or self._plan(key, spec(x), spec(y), origin)
        execute(plan._schedule, x, plan._prepared, y, origin)
        return origin.wrap(y) if out is None else out

    def adjoint(
        self, y: Any, output_size: PairLike | None = None, out: Any = None, stream: Any = None
    ) -> Any:
        """The transpose of the layer's linear part: `conv_transpose2d`, with no bias or activation.

        A stride maps several sizes to y's. `output_size` picks one; the default is the smallest.
        """
        return self._adjoint.apply(y, output_size, out, stream)

    @functools.cached_property
    def _adjoint(self) -> Any:
        from .gradients import Adjoint

        return Adjoint(self._weight, self._options)

    def plan(self, shape: Sequence[int], dtype: DTypeLike) -> Plan:
        """The plan for C-contiguous inputs of this shape and type."""
        if not isinstance(shape, tuple | list):
            raise TypeError(f"shape must be a tuple such as x.shape, got {type(shape).__name__}")
        x = Spec(tuple(integer("shape", size, 0) for size in shape), dtypes.parse(dtype))
        key = x, threads.count
        return self._plans.get(key) or self._plan(key, x, None)

    def _plan(self, key: Hashable, x: Spec, out: Spec | None, origin: Origin = NUMPY) -> Plan:
        problem = describe(x, *self._specs, self._options, out, origin.channels_last)
        if out is None and x.strides is not None and origin.device is None:
            check_allocation(problem.out_shape, problem.out.dtype)
        if not self._options.exact:
            problem = dataclasses.replace(problem, ranks=low_rank.ranks(self._weight))
        schedule = dispatch(problem, threads.count, origin.device)
        prepared = self._prepared.get(schedule.preparation)
        if prepared is None and schedule.on_gpu:
            # Kept as long as the layer: a captured CUDA graph holds only the address.
            kept = schedule.prepare(self._weight, self._bias)
            prepared = self._on_gpu.setdefault(schedule.preparation, kept)
            self._prepared[schedule.preparation] = prepared
        elif prepared is None:
            prepared = schedule.prepare(*real_weights(problem, self._weight, self._bias))
            self._prepared[schedule.preparation] = prepared
        plan = Plan(x, schedule, prepared)
        # Replaced whole and never changed, so threads need no lock.
        self._plans = dict([*self._plans.items(), (key, plan)][-CACHED_PLANS:])
        return plan

    def _arguments(self) -> dict[str, Any]:
        """The options as the constructor's keywords."""
        arguments = self._options._asdict()
        slope, arguments["padding_mode"] = arguments.pop("slope"), arguments.pop("modes")
        if arguments["activation"] == "leaky_relu":
            arguments["activation"] = "leaky_relu", slope
        return arguments

    # The stored format: the constructor's arguments by name, and nothing else.
    def __getstate__(self) -> dict[str, Any]:
        return {"weight": self._weight, "bias": self._bias, **self._arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Conv2d.__init__(self, **state)

    def __repr__(self) -> str:
        defaults = Conv2d(np.ones((1, 1)))._arguments()
        changed = [f"{k}={v!r}" for k, v in self._arguments().items() if str(v) != str(defaults[k])]
        bias = [] if self._bias is None else [f"bias of shape {self._bias.shape}"]
        return f"Conv2d({', '.join([f'weight of shape {self._weight.shape}', *bias, *changed])})"


@typeof_impl.register(Conv2d)
def _refuse_in_jitted_code(*_: Any) -> None:
    """Numba gives a `ValueError` from here as its reason for not taking an argument or a global."""
    raise ValueError(
        "a Conv2d cannot be called in jitted code; pass layer.plan(x.shape, x.dtype) as an "
        "argument, and call that as plan(x, out)"
    )


_ARGUMENTS = frozenset(inspect.signature(Conv2d).parameters)
Conv2d.__module__ = "fastequi"  # pickles name the public path, so that this file may move
