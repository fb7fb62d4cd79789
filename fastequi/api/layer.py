"""The layers, which prepare their weights once, and keep a `Plan` for each kind of input."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
from numba.extending import typeof_impl
from numpy.typing import ArrayLike, DTypeLike

from ..cpu.engine import threads
from ..interop.arrays import as_array, is_plain_out
from ..problem import dtypes
from ..problem.arrays import Array, Spec, spec
from ..problem.convolution import check_weights
from ..problem.options import (
    ActivationLike,
    FillLike,
    ModeLike,
    PaddingLike,
    PairLike,
    convolution_options,
    integer,
    integers,
)
from ..program.missing import check_signs
from .calls import LayerWeights, Operation, PlanCache
from .convolution import CONVOLVING
from .gradients import TRANSPOSING
from .plan import Plan
from .recall import CACHED_PLANS


def _frozen_copy(name: str, value: ArrayLike) -> Array:
    copy = as_array(name, value).copy()
    copy.flags.writeable = False
    return copy


class Layer:
    """A layer takes inputs of any size, can be pickled, and can be shared between threads."""

    _rank: ClassVar[int]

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
        fill: FillLike = 0,
        activation: ActivationLike = None,
        layout: str | None = None,
        flip: bool = False,
        dtype: DTypeLike | None = None,
        exact: bool = True,
        device: str | None = None,
        nan_policy: str = "propagate",
    ) -> None:
        self._options = convolution_options(
            self._rank, stride, padding, dilation, groups, padding_mode, fill, activation, layout,
            flip, dtype, exact, device, nan_policy,
        )  # fmt: skip
        self._weight = _frozen_copy("weight", weight)
        self._bias = None if bias is None else _frozen_copy("bias", bias)
        check_weights(
            spec(self._weight), None if self._bias is None else spec(self._bias), self._options
        )
        if self._options.nan_policy == "omit":
            check_signs(self._weight, self._rank)
        weights = (self._weight,) if self._bias is None else (self._weight, self._bias)
        forward = CONVOLVING[self._rank](*self._options.arguments().values())
        self._forward = LayerWeights(*weights).bound(forward)
        self._plans = self._forward.plans
        self._adjoint_weights, self._adjoints = LayerWeights(self._weight), PlanCache(CACHED_PLANS)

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
                f"make a new {type(self).__name__}(..., {name}=...)"
            )
        super().__setattr__(name, value)

    def __call__(self, x: Any, out: Any = None, stream: Any = None) -> Any:
        # Plain NumPy arrays go straight to a plan, which saves a fifth of a small call.
        if type(x) is not np.ndarray or stream is not None:
            return self._forward.call((x,), out, stream)
        if out is None:
            key: Any = x.shape, x.dtype, x.strides, threads.count
            plan = self._plans.get(key) or self._plan(key, spec(x), None)
            out = np.empty(plan.out_shape, plan.out_dtype)
        elif is_plain_out(out, x):
            key = x.shape, x.dtype, x.strides, threads.count, out.shape, out.dtype, out.strides
            plan = self._plans.get(key) or self._plan(key, spec(x), spec(out))
        else:
            return self._forward.call((x,), out)
        plan._run((out, x) + plan._kept)  # noqa: RUF005 (unpacking is slower)
        return out

    def adjoint(
        self, y: Any, output_size: PairLike | None = None, out: Any = None, stream: Any = None
    ) -> Any:
        """The transpose of the layer's linear part: `conv_transpose2d`, with no bias or activation.

        A stride maps several sizes to y's. `output_size` picks one; the default is the smallest.
        """
        size = None if output_size is None else integers("output_size", output_size)
        return (self._adjoints.get(size) or self._adjoint(size)).call((y,), out, stream)

    def _adjoint(self, size: Any) -> Operation:
        dtype = self._options.dtype
        keeps_type = dtype is None or dtypes.kind(dtype) in "fc"
        linear = self._options._replace(activation=None, dtype=dtype if keeps_type else None)
        adjoint = self._adjoint_weights.bound(
            TRANSPOSING[self._rank](0, size, *linear.arguments().values())
        )
        return self._adjoints.add(size, adjoint)

    def plan(self, shape: Sequence[int], dtype: DTypeLike) -> Plan:
        """The plan for C-contiguous inputs of this shape and type."""
        if not isinstance(shape, tuple | list):
            raise TypeError(f"shape must be a tuple such as x.shape, got {type(shape).__name__}")
        x = Spec(tuple(integer("shape", size, 0) for size in shape), dtypes.parse(dtype))
        key = x, threads.count
        return self._plans.get(key) or self._plan(key, x, None)

    def _plan(self, key: Hashable, x: Spec, out: Spec | None) -> Plan:
        return self._plans.add(key, Plan(self._forward.plan((x,), out)))

    # The stored format: the constructor's arguments by name, and nothing else.
    def __getstate__(self) -> dict[str, Any]:
        return {"weight": self._weight, "bias": self._bias, **self._options.arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Layer.__init__(self, **state)

    def __repr__(self) -> str:
        defaults = convolution_options(self._rank).arguments()
        changed = [
            f"{k}={v!r}" for k, v in self._options.arguments().items() if str(v) != str(defaults[k])
        ]
        bias = [] if self._bias is None else [f"bias of shape {self._bias.shape}"]
        parts = f"weight of shape {self._weight.shape}", *bias, *changed
        return f"{type(self).__name__}({', '.join(parts)})"


class Conv1d(Layer):
    """`conv1d` with its weights copied and prepared once. The arguments are `conv1d`'s."""

    _rank = 1


class Conv2d(Layer):
    """`conv2d` with its weights copied and prepared once. The arguments are `conv2d`'s."""

    _rank = 2


class Conv3d(Layer):
    """`conv3d` with its weights copied and prepared once. The arguments are `conv3d`'s."""

    _rank = 3


@typeof_impl.register(Layer)
def _refuse_in_jitted_code(*_: Any) -> None:
    """Numba gives a `ValueError` from here as its reason for not taking an argument or a global."""
    raise ValueError(
        "a layer cannot be called in jitted code; pass layer.plan(x.shape, x.dtype) as an "
        "argument, and call that as plan(x, out)"
    )


_ARGUMENTS = frozenset(inspect.signature(Layer).parameters)
# Pickles name the public path, so that this file may move.
Conv1d.__module__ = Conv2d.__module__ = Conv3d.__module__ = "fastequi"
