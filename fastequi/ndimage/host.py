"""Evaluate a filter on NumPy arrays, block by block.

NumPy does only what IEEE 754 fixes for each cell alone, so no result depends on the blocks.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

from ..cpu.engine import threads
from ..problem import dtypes
from ..problem.arrays import Array, Spec, spec
from ..problem.dtypes import FLOAT32, DType
from . import blocks, passes
from .passes import Pass, Settings
from .terms import Filter, Kernel, Term, Window

BLOCK_BYTES = 4 << 20  # of all terms' results together
_COMPLEX_NAN = complex(np.nan, np.nan)


def needs_only_passes(whole: Filter, settings: Settings, x: DType, out: DType) -> bool:
    """Whether the engine alone makes the result, as long as no hole holds a NaN or an infinity."""
    term = whole.terms[0]
    if len(whole.terms) > 1 or whole.is_magnitude or not term.kernels:
        return False
    if not _engine_sums_alone(term, settings):
        return False
    return x.kind != "c" and not term.is_complex and _is_written(term, settings, x, out)


def _engine_sums_alone(term: Term, settings: Settings) -> bool:
    """Omitting in each pass would weigh a row with one valid cell like a full one."""
    return len(term.kernels) == 1 or not settings.omits


def _is_written(term: Term, settings: Settings, x: DType, out: DType) -> bool:
    """Whether the last pass can write `out` itself."""
    read = x if len(term.kernels) == 1 else settings.precision
    return passes.writes_directly(read, out, settings.precision)


def may_hide_nonfinite(term: Term, x: DType) -> bool:
    return term.has_holes and (dtypes.kind(x) in "fc" or not np.isfinite(term.fills[0]))


def evaluator(whole: Filter, settings: Settings, x: Spec, out: Spec) -> Pass:
    """The function that filters arrays like these, which do not overlap."""
    if 0 in out.shape:
        return lambda x, out: None
    if not x.shape:
        as_row = evaluator(whole, settings, *(Spec((1,), a.dtype, (0,)) for a in (x, out)))
        return lambda x, out: as_row(x[None], out[None])
    term, cells = whole.terms[0], BLOCK_BYTES // settings.precision.itemsize // len(whole.terms)
    is_direct = needs_only_passes(whole, settings, x.dtype, out.dtype)
    by_blocks = functools.partial(_by_blocks, whole, settings, is_direct, cells)
    if not is_direct or len(term.kernels) > 1:
        return by_blocks
    only = passes.one_pass(term.kernels[0], term.windows, term.fills[0], settings, x, out)
    if not may_hide_nonfinite(term, x.dtype):
        return only
    if math.prod(x.shape) > cells or not np.isfinite(term.fills[0]):
        return by_blocks
    return lambda x, out: (only if _is_all(np.isfinite(x)) else by_blocks)(x, out)


def _is_all(flags: Array) -> bool:
    return np.count_nonzero(flags) == flags.size  # a third of the time of `all` on a small array


def _by_blocks(
    whole: Filter, settings: Settings, is_direct: bool, cells: int, x: Array, out: Array
) -> None:
    sums = _Sums(whole, settings, is_direct)
    if out.size <= cells:
        sums.filter(x, None, out)
        return
    taps = [max(term.windows[axis].taps for term in whole.terms) for axis in range(x.ndim)]
    for block in blocks.cut(out.shape, x.strides, taps, cells):
        with sums.borrowed():
            sums.filter(x, block, out[block])


class _Sums(blocks.Scratch):
    """The work on one call's blocks. `is_direct` is the answer of `needs_only_passes`."""

    def __init__(self, whole: Filter, settings: Settings, is_direct: bool) -> None:
        super().__init__()
        self._whole, self._settings, self._is_direct = whole, settings, is_direct

    def filter(self, x: Array, block: blocks.Block | None, out: Array) -> None:
        """Fill `out` with a block of the result, or with all of it."""
        terms, is_magnitude = self._whole
        if len(terms) == 1 and not is_magnitude:
            term, x = self._read(terms[0], x, block)
            if not term.kernels:
                store(x, out)  # not by way of floats, which hold no large integer
            elif self._is_direct and not self._has_nonfinite(term, x):
                self._passes(term, x, out, self._settings)
            else:
                store(self._term(term, x, self._room(x, out)), out)
            return
        results = [self._room(x, out) for _ in terms]
        for term, result in zip(terms, results, strict=True):
            with self.borrowed():
                self._term(*self._read(term, x, block), result)
        combine(results, is_magnitude, out)

    def _read(self, term: Term, x: Array, block: blocks.Block | None) -> tuple[Term, Array]:
        if block is None:
            return term, x
        part, windows = blocks.read(x, term.windows, block, self.empty)
        return term._replace(windows=windows), part

    def _room(self, x: Array, out: Array) -> Array:
        """For a term's result before it is rounded."""
        is_complex = x.dtype.kind == "c" or self._whole.terms[0].is_complex
        return self.empty(out.shape, passes.working_type(self._settings.precision, is_complex))

    def _has_nonfinite(self, term: Term, x: Array) -> bool:
        """Whether anything under a hole could spread."""
        if not may_hide_nonfinite(term, x.dtype):
            return False
        finite = np.isfinite(x, self.empty(x.shape, np.dtype(bool)))
        return not (_is_all(finite) and np.isfinite(term.fills[0]))

    def _term(self, term: Term, x: Array, y: Array) -> Array:
        if not term.kernels:
            y[...] = x
        elif x.dtype.kind == "c" and not term.is_complex:  # only real kernels have a structure
            if self._settings.omits:
                x = np.where(np.isnan(x), x.dtype.type(_COMPLEX_NAN), x)
            self._term(term._replace(fills=tuple(f.real for f in term.fills)), x.real, y.real)
            self._term(term._replace(fills=tuple(f.imag for f in term.fills)), x.imag, y.imag)
        elif self._has_nonfinite(term, x):
            self._around_holes(term, x, y)
        else:
            self._sum(term, x, y)
        return y

    def _passes(self, term: Term, x: Array, y: Array, settings: Settings) -> Array:
        passes.in_turn(term, settings, x, y, lambda shape: self.empty(shape, settings.precision))
        return y

    def _sum(self, term: Term, x: Array, y: Array) -> None:
        """Under "omit", the valid cells' sum is divided by their share of the weight."""
        if _engine_sums_alone(term, self._settings):
            self._passes(term, x, y, self._settings)
            return
        # An inexact sum would leave rounding error as the weight of a window with no valid cell.
        settings = self._settings._replace(exact=True, omits=False)
        valid, has_valid_fill = ~np.isnan(x), not np.isnan(term.fills[0])
        cleaned = term if has_valid_fill else term.with_kernels(term.kernels, 0.0)
        self._passes(cleaned, np.where(valid, x, x.dtype.type(0)), y, settings)
        weighing = term.with_kernels(term.kernels, float(has_valid_fill))
        weight = self._passes(weighing, valid, self.empty(y.shape, y.dtype), settings)
        with np.errstate(all="ignore"):
            y /= weight
            y *= math.prod(kernel.weights.sum().item() for kernel in term.kernels)

    def _around_holes(self, term: Term, x: Array, y: Array) -> None:
        """Sum without the NaNs and infinities, and then put in those that a weight lies on."""

        def spreads(values: Array) -> Array:
            return np.isinf(values) if self._settings.omits else ~np.isfinite(values)

        def counted(kernels: Iterable[Kernel], cells: Array, fill: Array) -> Array:
            counting = term.with_kernels(list(kernels), float(fill))
            settings = self._settings._replace(precision=FLOAT32, exact=True, omits=False)
            return self._passes(counting, cells, self.empty(y.shape, FLOAT32), settings)

        bad, fill = spreads(x), np.array(term.fills[0])
        cleaned = term.with_kernels(term.kernels, 0.0) if spreads(fill) else term
        self._sum(cleaned, np.where(bad, x.dtype.type(0), x), y)
        count = counted((kernel.footprint for kernel in term.kernels), bad, spreads(fill))
        np.copyto(y, _COMPLEX_NAN if term.is_complex else np.nan, where=count > 0)
        if not term.is_complex and (np.isinf(fill) or np.isinf(x).any()):
            # The sum is infinite where all that spread are infinite products of one sign.
            signs = (kernel.signs for kernel in term.kernels)
            balance = counted(signs, _infinite_signs(x), _infinite_signs(fill))
            np.copyto(y, np.copysign(np.inf, balance), where=(abs(balance) == count) & (count > 0))


def _infinite_signs(values: Array) -> Array:
    return np.subtract(values == np.inf, values == -np.inf, dtype=np.int8)


def combine(results: list[Array], is_magnitude: bool, out: Array) -> None:
    """Put the terms' results together in `out`. They are overwritten."""
    *firsts, last = results
    target = out if out.dtype == last.dtype else last
    with np.errstate(all="ignore"):
        if is_magnitude:
            for each in results:
                _square(each)
        for each in firsts[1:]:
            firsts[0] += each
        total = np.add(firsts[0], last, last if is_magnitude else target) if firsts else last
        if is_magnitude:
            total = np.sqrt(total, target)
    if total is not out:
        store(total, out)


def _square(values: Array) -> None:
    """NumPy's complex product fuses its multiply-adds in some parts of an array only."""
    if values.dtype.kind != "c":
        values *= values
        return
    real, imag = values.real, values.imag
    real[...], imag[...] = real * real - imag * imag, 2 * real * imag


def store(values: Array, out: Array) -> None:
    """Convert to the result's type. Integers are rounded half to even and saturated."""
    if np.can_cast(values.dtype, out.dtype) or dtypes.kind(out.dtype) in "fc":
        with np.errstate(over="ignore"):
            np.copyto(out, values, "unsafe")
    elif out.dtype.kind == "b":
        np.greater(values, 0.5, out)
    elif values.dtype.kind in "iu":
        given, wanted = np.iinfo(values.dtype), np.iinfo(out.dtype)
        limits = max(given.min, wanted.min), min(given.max, wanted.max)
        out[...] = values.clip(*map(values.dtype.type, limits))
    else:  # the engine's own conversion, in one pass
        precision = dtypes.resolve(values.dtype, FLOAT32, None, 0.0, None).precision
        settings = Settings(precision, threads=threads.count)
        copying, windows = _identity(out.ndim - 1), (Window(),) * out.ndim
        passes.one_pass(copying, windows, 0.0, settings, spec(values), spec(out))(values, out)


@functools.cache
def _identity(axis: int) -> Kernel:
    return Kernel((axis,), np.ones(1))
