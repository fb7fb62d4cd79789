"""What the planner tells the FFT's tasks, and the steps that both kinds of FFT take."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine, size_of
from ...ir.trace import Cell, Operand, Value, constant, loop, maximum, select, when
from ...rules.axes import Axes
from ...rules.summation import HUGE
from ..engine.blocks import Grid
from ..engine.interrupts import checkpoint
from ..engine.records import call_routine, load_record
from . import windows
from .block import Arrays, Geometry, clear
from .fourier import Tile
from .levels import MOST_LEVELS, Grids, Levels, Product, Tails
from .survey import Survey, Values, read_survey, real_bits
from .weights import Kernel, Kernels

NOTES_BYTES = size_of(Survey) + 8 * (MOST_LEVELS + 1)
ONE_LEVEL = Grids(1, 0, 0)


class Methods(NamedTuple):
    multiply: Routine
    add_levels: Routine
    flag_windows: Routine
    mark_windows: Routine
    repeat_windows: Routine
    sum_in_order: Routine
    # An inexact FFT has none of these.
    test_rounding: Routine = 0
    settle_flat: Routine = 0
    refine: Routine = 0
    scatter: Routine = 0


class Prices(NamedTuple):
    """In cycles."""

    level: int
    flagging: int
    refined_output: int
    ordered_vector: int
    scattered_input: int


class Errors(NamedTuple):
    """Each is the bits of a float64."""

    transform: int  # over the product of two norms
    order: int  # of the defined sum, over the sum of its terms' magnitudes
    outlier: int  # of scattering one onto an estimate, likewise
    rounding: int  # of one operation, over its result


class Scratch(NamedTuple):
    """Offsets in bytes."""

    spectra: int
    product: int  # with one input and one output, it takes the spectra's place
    x: int
    head: int
    tails: int  # one for each part of a complex output
    magnitudes: int
    flags: int
    columns: int
    pending: int
    strips: int
    notes: int  # a `Survey`, and then the sum of squares of each tail of x


class Interleaving(NamedTuple):
    """Under dilation, a block takes outputs that are `spacing` apart along an axis."""

    spacing: int
    phases: int
    outputs: int


class Spectral(NamedTuple):
    grid: Grid
    rows: Interleaving
    columns: Interleaving
    kernels: Kernels
    methods: Methods
    prices: Prices
    errors: Errors
    scratch: Scratch
    usual_levels: int
    most_inputs: int  # that can be listed for scattering
    scale: int  # of an inverse transform, as the bits of a float64
    largest_norm: int  # of x in its coarsest grid, likewise
    staging: Address
    finishing: Address
    sums: Axes  # strides
    out: Axes
    parts: int


class StagedTile:
    """A block's input in scratch, with what is known of it so far."""

    def __init__(self, task: Any, job: Any, size: int) -> None:
        self.task, self.job, self.size = task, job, size
        self.at: Any = Scratch(*(task.scratch + place for place in job.scratch))
        self.geometry = geometry = load_record(job.kernels.geometry, Geometry)
        self.tile = load_record(job.kernels.tile, Tile)
        self.length = geometry.filter.channels * geometry.cells
        self.squares: Any = self.at.notes + size_of(Survey)
        self.spectra = Cell(constant(0))  # how many of x's tails have one
        self._is_flagged = Cell(constant(0))
        for channel in loop(self.at.x, self.at.x + self.length * size, geometry.cells * size):
            clear(channel + geometry.rows * geometry.pitch * size, channel + geometry.cells * size)
        self.survey(HUGE)

    @property
    def found(self) -> Any:
        return read_survey(self.at.notes)

    def survey(self, limit: Operand) -> None:
        values = Values(self.at.x, self.length, real_bits(limit), self.at.notes)
        call_routine(self.job.kernels.survey, values)

    def arrays(self, kernel: Kernel, part: Value) -> Arrays:
        at = self.at
        return Arrays(
            geometry=self.job.kernels.geometry,
            x=at.x,
            weights=kernel.weights,
            head=at.head,
            tail=at.tails + part * self.job.sums.channels,
            magnitudes=at.magnitudes,
            flags=at.flags,
            pending=at.pending,
            watch=self.task.watch,
        )

    def multiply(self, kernel: Kernel, grids: Any, made: Cell, centre: Value | None = None) -> None:
        """Make the levels' spectra. `made` counts the spectra of x that are at hand for them.

        With a `centre`, they are of x's distances from it and of the kernel's magnitudes.
        """
        k, at, inputs = self.job.kernels, self.at, self.geometry.filter.channels
        slot: Any = 0 if centre is None else k.levels
        first, is_fresh = slot * self.tile.spectrum_bytes, grids.levels > made.value
        with when(is_fresh):
            clear(self.squares + 8 * slot, self.squares + 8 * (slot + grids.levels))
            for channel in loop(0, inputs):
                checkpoint(self.task.watch, is_rare=True)
                tails = Tails(
                    tile=k.tile,
                    source=at.x + channel * self.geometry.cells * self.size,
                    limit=self.found.limit.bits(),
                    is_absolute=int(centre is not None),
                    centre=0 if centre is None else centre.bits(),
                    grids=grids,
                    spectra=at.spectra + channel * k.channel_bytes + first,
                    squares=self.squares + 8 * slot,
                    strips=at.strips,
                    watch=self.task.watch,
                )
                call_routine(k.transform_tails, tails)
        product = Product(
            tile=k.tile,
            levels=grids.levels,
            inputs=inputs,
            x=at.spectra + first,
            weights=kernel.spectra + first,
            channel_bytes=k.channel_bytes,
            is_fresh=is_fresh,
            product=at.product,
            watch=self.task.watch,
        )
        call_routine(self.job.methods.multiply, product)
        made.value = select(at.product.equals(at.spectra), 0, maximum(made.value, grids.levels))

    def add_levels(
        self, grids: Grids, into: Value, last_grid: Operand = 0, bias: Operand = 0
    ) -> None:
        columns = self.tile.across.points
        levels = Levels(
            tile=self.job.kernels.tile,
            product=self.at.product,
            grids=grids,
            last_grid=real_bits(last_grid),
            scale=self.job.scale,
            bias=real_bits(bias),
            rows=(self.geometry.end + columns - 1) // columns,
            head=self.at.head,
            tail=into,
            strips=self.at.strips,
            watch=self.task.watch,
        )
        call_routine(self.job.methods.add_levels, levels)
        checkpoint(self.task.watch)

    def mark_windows(self, arrays: Arrays, kernel: Kernel, ignored: Any = 0) -> None:
        with when(self._is_flagged.value.equals(0)):
            flagging = windows.Flagging(arrays, self.found.limit.bits())
            call_routine(self.job.methods.flag_windows, flagging)
            self._is_flagged.value = constant(1)
        # Under a weight that the FFT left out, every sum is pending, and zeros do count.
        assumed = select(kernel.is_ordinary, 0, windows.OUTLIER | windows.NONZERO)
        call_routine(self.job.methods.mark_windows, windows.Marking(arrays, assumed, ignored))
