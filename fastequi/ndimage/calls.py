"""The path of a call: find its filter and its types, take the arrays, and return their kind."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import empty, ndarray

from ..api.calls import PlanCache
from ..api.recall import remembered
from ..cpu.engine import threads
from ..interop.arrays import accept, accept_out, as_array, detached, is_plain_out, overlap
from ..interop.carriers import Carrier, is_carrier
from ..problem import dtypes
from ..problem.arrays import Array, Spec, c_strides, check_out, spec
from ..problem.dtypes import FLOAT64, DType
from ..problem.meaning import is_chunked
from ..problem.options import one_of, parse_options
from ..program.missing import check_signs
from . import gpu, host, lazy
from .arguments import number, supported
from .passes import Pass, Settings
from .terms import Filter, Term

Definition = Callable[..., Filter]
_KINDS_OF_INPUT = 16  # that a request remembers
_MOST_CACHED_BYTES = 1 << 15  # of weights
_TYPES = type, np.dtype, str


class Request:
    """A function with its arguments, waiting for its input."""

    def __init__(self, define: Definition, *arguments: Any, is_complex: bool = False) -> None:
        """`is_complex` says so of the weights."""
        *self._arguments, self._cval, exact, device, nan_policy = arguments
        self._define, self._has_complex_weights = define, is_complex
        options = parse_options(exact=exact, device=device)
        omits = one_of("nan_policy", nan_policy, ("propagate", "omit")) == "omit"
        self._settings = Settings(FLOAT64, options.exact, options.device, omits)
        self._filters: dict[int, Filter] = {}
        self._known = PlanCache(_KINDS_OF_INPUT)

    def __call__(self, x: Any, output: Any) -> Any:
        """Plain NumPy arrays need no accepting and no wrapping, and go straight on."""
        if type(x) is not ndarray:
            return self._call_any(x, output)
        if output is None:
            key: Any = x.shape, x.dtype, x.strides, threads.count
            run, dtype = self._known.get(key) or self._plan(key, spec(x), None)
            output = empty(x.shape, dtype)
        elif is_plain_out(output, x):
            run = self._evaluator(x, output)
        elif _names_a_type(output):
            return self(x, empty(x.shape, self._result_type(x, output)))
        else:
            return self._call_any(x, output)
        run(x, output)
        return output

    def _call_any(self, given: Any, output: Any) -> Any:
        if not is_carrier(given):
            return self._call_plain(given, output)
        # Whatever the result cannot keep is refused before anything is written.
        x = Carrier("input", given)
        wrap = x.wrapper()
        is_new = _names_a_type(output)
        target = self._result_type(x.values, output) if is_new else x.plain_out(output)
        request = self._in_unit_of(x)
        if self._settings.omits:
            dtype = target if is_new else dtypes.parse(getattr(target, "dtype", float))
            values = x.with_nans(_precision(request._filter(x.values.ndim), x.values.dtype, dtype))
        else:
            values = x.unmasked()
        if not is_chunked(values):
            result = request._call_plain(values, target)
        else:
            described = lazy.describe(values, None if is_new else output)
            checked = request._checked(described, Spec(described.shape, target))
            result = lazy.evaluate(*checked, values, target)
        return output if target is not output and not is_new else wrap(result)

    def _in_unit_of(self, x: Carrier) -> "Request":
        cval = x.in_unit("cval", self._cval)
        if cval is self._cval:
            return self
        request = copy.copy(self)
        request._cval, request._filters, request._known = cval, {}, PlanCache(_KINDS_OF_INPUT)
        return request

    def _call_plain(self, given: Any, output: Any) -> Any:
        x, origin = accept("input", given)
        if is_new := _names_a_type(output):
            result = origin.empty(x.shape, self._result_type(x, output))
        else:
            result = accept_out(output, origin)
            x = detached(x, origin) if overlap(x, result) else x
        if origin.device is None:
            self._evaluator(x, result)(x, result)
        else:
            gpu.evaluate(*self._checked(spec(x), spec(result)), x, result, origin)
        return origin.wrap(result) if is_new else output

    def _evaluator(self, x: Array, out: Array) -> Pass:
        key = x.shape, x.dtype, x.strides, threads.count, out.shape, out.dtype, out.strides
        return (self._known.get(key) or self._plan(key, spec(x), spec(out)))[0]

    def _plan(self, key: Hashable, x: Spec, out: Spec | None) -> tuple[Pass, DType]:
        if out is None:
            dtype = self._result_type(x, None)
            out = Spec(x.shape, dtype, c_strides(x.shape, dtype.itemsize))
        return self._known.add(key, (host.evaluator(*self._checked(x, out), x, out), out.dtype))

    def _filter(self, ndim: int) -> Filter:
        if ndim not in self._filters:
            cval = number("cval", self._cval, "biufc")
            self._filters[ndim] = self._define(ndim, cval, *self._arguments)
        return self._filters[ndim]

    def _is_complex(self, x: Any) -> bool:
        return x.dtype.kind == "c" or self._has_complex_weights

    def _result_type(self, x: Any, output: Any) -> DType:
        if output is None:
            dtype = dtypes.native(supported("input", x.dtype))
        else:
            dtype = supported("output", dtypes.parse(output))
        if dtype.kind == "c" or isinstance(output, str) or not self._is_complex(x):
            return dtype
        if output is not None:
            warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        return np.promote_types(dtype, np.complex64)

    def _checked(self, x: Spec, out: Spec) -> tuple[Filter, Settings]:
        if np.iscomplexobj(self._cval) and x.dtype.kind != "c":
            error = ValueError if self._has_complex_weights else TypeError
            raise error(f"cval={self._cval} needs complex input; convert it, or pass a real cval")
        whole = self._filter(len(x.shape))
        supported("input", x.dtype)
        supported("output", out.dtype)
        if out.shape != x.shape:
            raise RuntimeError(f"output must have the input's shape {x.shape}, got {out.shape}")
        if self._is_complex(x) and out.dtype.kind != "c":
            raise RuntimeError(
                f"output must have complex dtype, as the result has, not {out.dtype}"
            )
        check_out(out, x.shape, dtypes.native(out.dtype), False)
        for kernel in whole.terms[0].kernels if self._settings.omits else ():
            check_signs(kernel.weights, kernel.weights.ndim)
        precision = _precision(whole, x.dtype, out.dtype)
        return whole, self._settings._replace(precision=precision, threads=threads.count)


def _names_a_type(output: Any) -> bool:
    """PyTorch's types are instances of a class of their own, which is called dtype too."""
    return output is None or isinstance(output, _TYPES) or type(output).__name__ == "dtype"


def _precision(whole: Filter, x: DType, out: DType) -> DType:
    """`conv2d`'s for this input, or the result's if that is finer. Sums of integers stay exact."""
    if dtypes.kind(out) in "fc" and dtypes.format_of(out).endswith("8"):
        return FLOAT64
    if x.kind in "biu" and sum(map(_integer_gain, whole.terms)) * 256**x.itemsize > 2**24:
        return FLOAT64
    return dtypes.resolve(x, FLOAT64, None, 0.0, None).precision


def _integer_gain(term: Term) -> float:
    """The most by which a term magnifies its input, or 0 if its weights are not all integers."""
    weights = [kernel.weights for kernel in term.kernels]
    are_whole = all((each == np.rint(each)).all() for each in weights)
    return math.prod(float(abs(each).sum()) for each in weights) if are_whole else 0


def requests(define: Definition) -> Callable[..., Request]:
    """From `define`'s arguments, `cval`, `exact`, `device` and `nan_policy` to their `Request`."""
    return remembered(functools.partial(Request, define))


def weighted_requests(define: Definition) -> Callable[..., Request]:
    """The same with weights first. They count by value, since the caller may change them."""

    def make(content: bytes, shape: tuple[int, ...], dtype: DType, *arguments: Any) -> Request:
        return Request(define, content, shape, dtype, *arguments, is_complex=dtype.kind == "c")

    recall = remembered(make, trusted=3)

    def find(weights: Any, *arguments: Any) -> Request:
        if type(weights) is not ndarray:
            weights = as_array("weights", weights)
        finder = recall if weights.nbytes <= _MOST_CACHED_BYTES else make
        return finder(weights.tobytes(), weights.shape, weights.dtype, *arguments)

    return find
