"""Reduce whole planes, as `reductions.Reduction` defines it.

A block takes a band of some planes, and leaves its part of their state in an array of shape
(words, bands, planes). The next kernel merges the bands.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..ir.layout import Address
from ..ir.trace import I64, Cell, Value, constant, loop, maximum, select, when
from ..rules.formats import convert, float_format
from ..rules.reductions import PEAKS, SUMS, Reduction, lowest
from .block import Shared, barrier, load, split, store, thread_index, traced_kernel, widen
from .images import Frame, Images, Style

THREADS = 256


class PlaneArguments(NamedTuple):
    x: Address
    out: Address  # contiguous
    states: Address
    frame: Frame
    channels: int  # real ones
    planes: int
    bands: int
    sharers: int  # a block's threads on each plane: a power of two
    interleaved: int  # whether neighbouring threads take neighbouring planes
    bits: int


def _rule(word: int) -> tuple[Callable[[Value, Value], Value], Value]:
    """How parts of a word combine, and the value that changes nothing."""
    return (Value.__add__, constant(0)) if word in SUMS else (maximum, constant(lowest(8)))


def _slot(job: Any, word: int, band: Value, plane: Value) -> Value:
    return job.states + 8 * ((word * job.bands + band) * job.planes + plane)


def _merged(job: Any, word: int, plane: Value) -> Value:
    combine, identity = _rule(word)
    total = Cell(identity)
    for band in loop(0, job.bands):
        total.value = combine(total.value, load(_slot(job, word, band, plane), I64))
    return total.value


def _words(reduction: Reduction, adds: bool) -> Sequence[int]:
    return SUMS if adds else PEAKS[: 1 + reduction.has_sums]


@traced_kernel(PlaneArguments)
def sweep(job: Any, block: Value, style: Style, reduction: Reduction, adds: bool) -> None:
    """The first pass over the cells, or with `adds` the second."""
    images, words = Images(job.x, job.out, job.frame, style), _words(reduction, adds)
    thread, together = widen(thread_index()), constant(THREADS) // job.sharers
    pitch = select(job.interleaved > 0, together, 1)  # between threads that share a plane
    fast, sharer, slow = split(thread, pitch, job.sharers)
    band, group = split(block, job.bands)
    plane = group * together + fast + slow
    exists, width = plane < job.planes, job.frame.columns.size

    totals = [Cell(_rule(word)[1]) for word in words]
    with when(exists):
        channel, image = split(images.index(plane), job.channels)
        scale = reduction.scale([_merged(job, word, plane) for word in PEAKS]) if adds else None
        cells = job.frame.rows.size * width
        for cell in loop(band * job.sharers + sharer, cells, job.bands * job.sharers):
            column, row = split(images.index(cell), width)
            value = images.fetch(image, channel, row, column).value
            terms = (
                reduction.peaks(value) if scale is None else reduction.steps(value, scale, job.bits)
            )
            for word, total, term in zip(words, totals, terms, strict=True):
                total.value = _rule(word)[0](total.value, widen(term))

    for word, total in zip(words, totals, strict=True):
        parts = Shared(I64, THREADS)
        parts.store(thread, total.value)
        for half in (THREADS >> level for level in range(1, THREADS.bit_length())):
            barrier()
            with when((sharer < half) & (job.sharers > half)):
                total.value = _rule(word)[0](total.value, parts.load(thread + half * pitch))
                parts.store(thread, total.value)
        with when(exists & sharer.equals(0)):
            store(_slot(job, word, band, plane), total.value)


@traced_kernel(PlaneArguments)
def conclude(job: Any, block: Value, reduction: Reduction, form: str) -> None:
    plane = block * THREADS + widen(thread_index())
    with when(plane < job.planes):
        state = [_merged(job, word, plane) for word in range(4 if reduction.has_sums else 1)]
        value = reduction.result(state, job.frame.rows.size * job.frame.columns.size, job.bits)
        made = float_format(8) if reduction.has_sums else reduction.form
        store(job.out + plane * int(form[2:]), convert(value, made, form))
