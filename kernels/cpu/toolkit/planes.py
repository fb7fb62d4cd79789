"""Reduce whole planes, as `reductions.Reduction` defines it.

A task finds its planes' peaks, adds their steps, and concludes. Where planes are cut into bands for
several threads, or into Dask's chunks, a job does one of these stages, and the operand `states`
carries what it found to the next. That is an array of (bands, SHARED_WORDS, images, channels).

Most float32 means need no second pass. The first also makes a plain float64 sum, which rounds
differently when the plane is shifted. But if every value within its error, and within that of
`Reduction`, rounds to the same float32, then that is the result.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from ...ir.layout import Routine
from ...ir.trace import BIT, F32, F64, I64, Cell, Value, branches, constant, loop, select, when
from ...rules.axes import Axes, offset
from ...rules.reductions import PEAKS, STATE_WORDS, SUMS, Reduction
from ..engine.blocks import Grid
from ..engine.copy import Copy
from ..engine.launch import task_routine
from ..engine.memory import any_lane, load, store
from ..engine.records import call_routine, load_record
from .channelwise import fold_lanes
from .plane_sweep import PlaneBand, StateWord

# A state has these words beside those of `Reduction`. A plane that needs no steps has a scale of 0.
PLAIN_SUM, SCALE, RESULT = range(STATE_WORDS, STATE_WORDS + 3)
SHARED_WORDS, WORDS = PLAIN_SUM + 1, RESULT + 1
ALL_STAGES, FIND_PEAKS, ADD_STEPS, CONCLUDE = range(4)
_LANES = fold_lanes(8)


class PlanesJob(NamedTuple):
    grid: Grid  # outputs are bands, and groups are channels
    stage: int
    chunks: Grid  # of one plane; a chunk is whole rows, or a part of one
    chunk_count: int
    x: Axes
    convert: Routine  # copies a chunk into scratch; 0 if chunks are read where they lie
    staged_at: int
    cells: Axes  # the strides of a chunk where it is read
    ahead: int  # bytes from a cell to one that will be read soon
    word_bytes: int  # of the array in scratch for each word
    area: int  # cells in a whole plane
    bits: int  # see `reductions.step_bits`
    error: int  # of a plain mean, at most, in units of 2**-52 of the plane's largest magnitude
    deliver: Routine  # copies the results to the output
    out: Axes


def _state_vectors(band: PlaneBand) -> Iterator[tuple[Value, Value]]:
    """The first plane of each vector of states, and how many planes are left."""
    planes = band.shape.images * band.shape.channels
    for first in loop(0, planes, _LANES):
        yield first, planes - first


def _exchange(band: PlaneBand, stage: int, words: list[StateWord]) -> None:
    """A job for this stage shares the words that it made. Later jobs merge those of all bands."""
    job, whole, (images, channels, _, _) = band.job, band.job.grid.whole, band.shape
    word_bytes = 8 * whole.images * whole.groups
    for image in loop(0, select(job.stage >= stage, images, 0)):
        for channel in loop(0, channels, _LANES):
            plane = (band.start.images + image) * whole.groups + band.start.channels + channel
            for word in words:
                own, count = band.slot(word.number, image * channels + channel), channels - channel
                shared = band.task.states + word.number * word_bytes + 8 * plane
                element, band_bytes = F64 if word.element == F64 else I64, SHARED_WORDS * word_bytes
                with when(job.stage.equals(stage)):
                    store(shared + band.number * band_bytes, load(own, I64, _LANES), count)
                with when(job.stage > stage):
                    total = Cell(load(shared, element, _LANES, count))
                    for other in loop(1, whole.outputs):
                        term = load(shared + other * band_bytes, element, _LANES, count)
                        total.value = word.combine(total.value, term)
                    store(own, total.value, count)


def _choose_scales(band: PlaneBand, reduction: Reduction, estimates: bool) -> Value:
    """Write the scales, and the means that plain sums decide. Return whether any plane is left."""
    job, any_left = band.job, Cell(constant(not estimates, BIT))
    share = constant(1, F64) / job.area.cast("sitofp", F64)
    for first, count in _state_vectors(band):
        peaks = [load(band.slot(word, first), I64, _LANES, count) for word in PEAKS]
        scale = reduction.scale(peaks)
        if estimates:
            mean = load(band.slot(PLAIN_SUM, first), F64, _LANES, count) * share
            error = reduction.largest(peaks) * (job.error.cast("sitofp", F64) * 2.0**-52)
            low, high = ((mean + side).cast("fptrunc", F32) for side in (-error, error))
            is_decided = low.equals(high) & low.bits().equals(high.bits())  # no NaN, and one zero
            store(band.slot(RESULT, first), low.cast("fpext", F64))
            scale = select(is_decided, 0, scale)
            any_left.value |= any_lane(~is_decided)
        store(band.slot(SCALE, first), scale)
    return any_left.value


def _add_steps(band: PlaneBand, reduction: Reduction, words: list[StateWord]) -> None:
    for needs_fine_steps in branches(reduction.needs_fine_steps(band.job.bits)):
        for group in band.groups():
            scale = band.spread(band.read(SCALE, group, F64))
            steps = partial(reduction.steps, scale=scale, bits=band.job.bits)
            with when(any_lane(scale) if scale.is_vector else scale.differs(0)):
                band.reduce(group, words if needs_fine_steps else words[:1], steps)


def _conclude(band: PlaneBand, reduction: Reduction) -> None:
    for first, count in _state_vectors(band):
        state = [load(band.slot(word, first), I64, _LANES, count) for word in range(STATE_WORDS)]
        result = reduction.result(state, band.job.area, band.job.bits)
        to = band.slot(RESULT, first, reduction.result_size)
        if reduction.has_sums:
            is_decided = load(band.slot(SCALE, first), F64, _LANES).equals(0)
            result = select(is_decided, load(to, F64, _LANES), result)
        store(to, result)


@task_routine("x", "states", "out")
def reduce_planes(task: Any, reduction: Reduction, width: int, estimates: bool) -> None:
    job = load_record(task.details, PlanesJob)
    band = PlaneBand(task, job, reduction.form, width)
    peaks = [StateWord(n, reduction.peak_type, adds=False) for n in PEAKS[: 1 + reduction.has_sums]]
    peaks += [StateWord(PLAIN_SUM, F64, adds=True)] * estimates
    sums = [StateWord(n, I64, adds=True) for n in SUMS]

    def runs(stage: int) -> Value:
        return job.stage.equals(stage) | job.stage.equals(ALL_STAGES)

    def peak_terms(values: Value) -> list[Value]:
        return reduction.peaks(values) + ([values.cast("fpext", F64)] if estimates else [])

    with when(runs(FIND_PEAKS)):
        for group in band.groups():
            band.reduce(group, peaks, peak_terms)
    _exchange(band, FIND_PEAKS, peaks)

    any_left = constant(True, BIT)
    if reduction.has_sums:
        any_left = _choose_scales(band, reduction, estimates)
        with when(runs(ADD_STEPS) & any_left):
            _add_steps(band, reduction, sums)
        _exchange(band, ADD_STEPS, sums)

    with when(runs(CONCLUDE)):
        with when(any_left):
            _conclude(band, reduction)
        size = reduction.result_size
        results = band.slot(RESULT, constant(0)), Axes(band.shape.channels * size, size, 0, 0)
        to = task.out + offset(band.start, job.out)
        call_routine(job.deliver, Copy(band.shape, *results, to, job.out))
