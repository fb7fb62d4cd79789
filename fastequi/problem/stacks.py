"""Arrays with further leading axes, such as (T, Z, C, Y, X)."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from .arrays import Spec, c_strides, check_out
from .convolution import Problem


class Repeat(NamedTuple):
    size: int
    out: int  # strides
    x: int


Repeats = tuple[Repeat, ...]


def offsets(repeats: Repeats) -> Iterator[tuple[int, int]]:
    """Of each batch, in out and in x."""
    for index in itertools.product(*(range(axis.size) for axis in repeats)):
        steps = list(zip(index, repeats, strict=True))
        yield sum(i * axis.out for i, axis in steps), sum(i * axis.x for i, axis in steps)


def described(
    describe: Callable[[Spec, Spec | None], Problem],
    x: Spec,
    out: Spec | None,
    rank: int,
    channels_last: bool = False,
) -> tuple[Problem, Repeats]:
    """`describe(x, out)` for one batch, and the leading axes that repeat it.

    The batch takes as many of the last leading axes as have one stride in both arrays. A volume
    is alone in its batch. `out_shape` is the whole result's.
    """
    leading = len(x.shape) - rank - 1
    is_single = rank == 3 and leading > 0 and math.prod(x.shape[:leading]) > 1
    if leading <= 1 and not is_single:
        return describe(x, out), ()
    whole = describe(Spec((math.prod(x.shape[:leading]), *x.shape[leading:]), x.dtype), None)
    shape = *x.shape[:leading], *whole.out_shape[1:]
    out = check_out(out, shape, whole.out.dtype, channels_last)
    outer = (
        leading
        if is_single
        else next(
            n
            for n in range(leading)
            if _is_one_axis(x, n, leading) and _is_one_axis(out, n, leading)
        )
    )
    batch = describe(_batch(x, outer, leading), _batch(out, outer, leading))
    repeats = zip(shape[:outer], _strides(out), _strides(x), strict=False)
    return replace(batch, out_shape=shape), tuple(Repeat(*axis) for axis in repeats)


def as_one_batch(name: str, array: Spec, rank: int) -> Spec:
    leading = len(array.shape) - rank - 1
    if leading <= 1:
        return array
    if not _is_one_axis(array, 0, leading):
        raise ValueError(
            f"the leading axes of {name}, {array.shape[:leading]}, do not have one stride; "
            "pass a contiguous copy"
        )
    return _batch(array, 0, leading)


def _strides(array: Spec) -> tuple[int, ...]:
    return array.strides or c_strides(array.shape, array.dtype.itemsize)


def _stepped(array: Spec, first: int, stop: int) -> list[tuple[int, int]]:
    axes = zip(array.shape[first:stop], _strides(array)[first:stop], strict=True)
    return [(size, stride) for size, stride in axes if size > 1]


def _is_one_axis(array: Spec, first: int, stop: int) -> bool:
    axes = _stepped(array, first, stop)
    pairs = itertools.pairwise(axes)
    return 0 in array.shape or all(outer == size * inner for (_, outer), (size, inner) in pairs)


def _batch(array: Spec, first: int, stop: int) -> Spec:
    _, stride = [(1, 0), *_stepped(array, first, stop)][-1]
    shape = math.prod(array.shape[first:stop]), *array.shape[stop:]
    return array._replace(shape=shape, strides=(stride, *_strides(array)[stop:]))
