"""Prepare the weights for the FFT: measure each kernel, and transform its tails."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine, size_of
from ...ir.trace import F64, FLOATS, Cell, Operand, Value, constant, loop, minimum, select, when
from ...rules.summation import HUGE
from ..engine import target
from ..engine.copy import vectors
from ..engine.interrupts import checkpoint
from ..engine.launch import task_routine
from ..engine.memory import load, store
from ..engine.pack import first_panel
from ..engine.records import call_routine, load_record, store_record
from ..engine.target import LINE_BYTES
from . import fourier
from .block import Geometry, clear
from .fourier import Tile
from .levels import Grids, Tails
from .survey import LARGEST, Values, common_unit, norm, power_of_two_below, read_survey, real_bits

FACTS_BYTES = 2 * LINE_BYTES


class Kernels(NamedTuple):
    """After the packed weights come, for each output channel, its facts and its inputs' spectra."""

    tile: Address
    geometry: Address
    start: int
    is_shared: int  # whether all channels have one kernel
    levels: int  # each input has a spectrum for so many tails,
    has_magnitudes: int  # and then perhaps one of its magnitudes
    channel_bytes: int
    ratio: int  # see `Grids`
    largest_norm: int  # in the coarsest grid, as the bits of a float64
    survey: Routine
    transform_tails: Routine


class _Facts(NamedTuple):
    """The norms of the tails follow. All but the first are the bits of a float64."""

    is_ordinary: int  # with no weight that a transform leaves out
    unit: int  # of which every weight is a multiple
    total: int  # of their magnitudes
    coarsest: int
    running_total: int  # see `_running_total`


class Kernel:
    """Traced access to what is prepared for one output channel."""

    def __init__(self, k: Any, packed: Value, channel: Value, size: int) -> None:
        shape = load_record(k.geometry, Geometry).filter
        self.taps = shape.channels * shape.rows * shape.columns
        self.weights = first_panel(packed) + channel * (self.taps + 1) * size
        own = select(k.is_shared > 0, 0, channel) * (FACTS_BYTES + shape.channels * k.channel_bytes)
        self.facts = first_panel(packed) + k.start + own
        self.norms, self.spectra = self.facts + size_of(_Facts), self.facts + FACTS_BYTES
        facts = load_record(self.facts, _Facts)
        self.is_ordinary = facts.is_ordinary > 0
        self.unit, self.total, self.coarsest, self.running_total = (
            bits.as_float() for bits in facts[1:]
        )

    def norm(self, tail: Operand) -> Value:
        return load(self.norms + 8 * tail, F64)


def coarsest_grid(squares: Value, largest_norm: Value) -> Value:
    return power_of_two_below(norm(squares) * 2 / largest_norm.as_float())


def _running_total(shape: Any, weights: Value) -> Value:
    """The magnitudes of all that a sum of partial sums rounds on a window of ones, added up."""
    magnitudes, total = (Cell(constant(0, F64)) for _ in range(2))
    for channel in loop(0, shape.channels):
        for first in loop(0, shape.columns, shape.partial_columns):
            partial = Cell(constant(0, F64))
            for column in loop(first, minimum(first + shape.partial_columns, shape.columns)):
                for row in loop(0, shape.rows):
                    tap = (channel * shape.rows + row) * shape.columns + column
                    partial.value += load(weights + 8 * tap, F64)
                    magnitudes.value += abs(partial.value)
            total.value += partial.value
            magnitudes.value += abs(total.value)
    return magnitudes.value


@task_routine("out")
def transform_kernels(task: Any, size: int, exact: bool) -> None:
    """The scratch holds a tile, a line for a survey, and the strips."""
    k = load_record(task.details, Kernels)
    tile, geometry = load_record(k.tile, Tile), load_record(k.geometry, Geometry)
    shape, lanes, notes = geometry.filter, target.lanes(size), task.scratch + geometry.cells * size
    kernel, limit = Kernel(k, task.out, task.number, size), real_bits(LARGEST if exact else HUGE)
    call_routine(k.survey, Values(kernel.weights, kernel.taps, limit, notes))
    found = read_survey(notes)
    coarsest = coarsest_grid(found.squares, k.largest_norm).bits()
    unit = common_unit(kernel.weights, kernel.taps, constant(0, F64)).bits() if exact else 0
    is_ordinary = (found.outliers + found.nans).equals(0)
    running = Cell(constant(0, F64))
    if exact:
        with when(k.has_magnitudes > 0):
            running.value = _running_total(shape, kernel.weights)
    facts = _Facts(
        is_ordinary=is_ordinary,
        unit=unit,
        total=found.total.bits(),
        coarsest=coarsest,
        running_total=running.value.bits(),
    )
    store_record(kernel.facts, facts)

    def transform(first: Value, slot: Any, levels: Any, is_absolute: bool) -> None:
        tails = Tails(
            tile=k.tile,
            source=task.scratch,
            limit=limit,
            is_absolute=int(is_absolute),
            centre=0,
            grids=Grids(levels, coarsest, k.ratio),
            spectra=first + slot * tile.spectrum_bytes,
            squares=kernel.norms + 8 * slot,
            strips=notes + LINE_BYTES,
            watch=task.watch,
        )
        call_routine(k.transform_tails, tails)

    clear(kernel.norms, kernel.spectra)
    clear(task.scratch, notes)
    for channel in loop(0, shape.channels):
        checkpoint(task.watch, is_rare=True)
        for row in loop(0, shape.rows):
            source = kernel.weights + (channel * shape.rows + row) * shape.columns * size
            for column, count in vectors(shape.columns, lanes):
                values = load(source + column * size, FLOATS[size], lanes, count)
                store(task.scratch + (row * geometry.pitch + column) * size, values, count)
        first = kernel.spectra + channel * k.channel_bytes
        transform(first, 0, k.levels, is_absolute=False)
        with when(k.has_magnitudes > 0):
            transform(first, k.levels, 1, is_absolute=True)
        for spectrum in loop(first, first + k.channel_bytes, tile.spectrum_bytes):
            for rows in loop(0, tile.spectrum_bytes, tile.strip_bytes):
                checkpoint(task.watch)
                fourier.transform_rows(tile, spectrum, rows)
    for at in loop(kernel.norms, kernel.norms + 8 * k.levels, 8):
        store(at, norm(load(at, F64)))
