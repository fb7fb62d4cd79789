"""Most float32 means in one pass: those that a plain float64 sum settles.

Such a sum rounds differently when the plane is shifted. But if every value within its error, and
within that of `reductions.Reduction`, rounds to the same float32, then so does the exact one.
"""

from typing import Any, NamedTuple

from ...ir.trace import F32, F64, I32, I64, Cell, Value, constant, select
from ...rules.formats import float_format
from ...rules.reductions import lowest
from ..engine.compiler import traced_routine
from ..engine.memory import count_lanes, load, store
from ..engine.records import store_record
from .plane_sweep import RESULT, Chunk, State, Sweep, Word, each_vector, slot

PEAK, SUM, UNSETTLED = range(3)  # words of the state; the last is one count for all planes


class Settling(NamedTuple):
    state: State
    error: int  # of a mean, at most, in units of 2**-52 of the plane's largest magnitude


@traced_routine(Chunk)
def estimate(chunk: Any, width: int) -> None:
    def terms(values: Value) -> list[Value]:
        return [values.bits() & ~lowest(4), values.cast("fpext", F64)]

    sweep = Sweep(chunk, float_format(4), width)
    for place in sweep.planes():
        sweep.reduce(place, [Word(PEAK, I32, False), Word(SUM, F64, True)], terms)


@traced_routine(Settling)
def settle(job: Any) -> None:
    """Write each plane's mean, or NaN if it is in doubt."""
    state, unsettled = job.state, Cell(constant(0))
    share = constant(1, F64) / state.area.cast("sitofp", F64)
    for first, lanes, count in each_vector(state):
        peak = load(slot(state, PEAK, first), I64, lanes, count).cast("trunc", I32).as_float()
        error = peak.cast("fpext", F64) * (job.error.cast("sitofp", F64) * 2.0**-52)
        mean = load(slot(state, SUM, first), F64, lanes, count) * share
        low, high = ((mean + side).cast("fptrunc", F32) for side in (-error, error))
        is_settled = low.equals(high) & low.bits().equals(high.bits())  # no NaN, and one zero
        result = select(is_settled, low.cast("fpext", F64), float("nan"))
        store(slot(state, RESULT, first), result, count)
        unsettled.value += count_lanes(~is_settled, count)
    store_record(slot(state, UNSETTLED, constant(0)), unsettled.value)
