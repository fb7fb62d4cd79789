"""Give a block's outputs the bits of the defined sum, by whichever way is cheapest on its data.

An estimate is kept if every value within its error bound rounds alike. If many are not, the block
is tried again on more levels, or by scattering. The last few are made from their windows. Which way
is taken changes only the time. docs/large-kernels.md derives the bounds.
"""

from typing import Any, NamedTuple

from ...ir.trace import F64, Cell, Value, constant, llvm, loop, loop_while, minimum, select, when
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES
from ..engine.memory import load
from ..engine.records import call_routine, load_record, store_record
from . import windows
from .block import Pending, clear
from .job import ONE_LEVEL, Errors, StagedTile
from .levels import Grids
from .scatter import Scattering
from .settle import UNDERFLOW, Bound, Estimates
from .survey import LARGEST, Survey, common_unit, norm
from .weights import Kernel, coarsest_grid

_PEAK_OVER_RMS, _OUTLIER_OVER_RMS = 16, 6  # a tile with such a peak is searched for such values
_BELOW_THE_BOUND = 1 / 8  # how far a level's measured error bound may lie under its grid
_EVENNESS = 0.8  # the squared mean magnitude over the mean square, from which a tile has an offset
_HABIT = 8  # blocks that start on the levels at which a hard one ended
_FLAGGING_GAIN = 4  # windows are flagged once the pending outputs cost this many times as much
_NEVER = 2**60  # the price of what cannot be done


class _Habit(NamedTuple):
    levels: int
    blocks_left: int


class ExactTile(StagedTile):
    """Wherever it counts levels, none means that every input is scattered instead."""

    def __init__(self, task: Any, job: Any, compensated: bool) -> None:
        super().__init__(task, job, 8)
        self.compensated, prices = compensated, job.prices
        self.errors: Any = Errors(*(bits.as_float() for bits in job.errors))
        with when(self.found.outliers > self.found.nonzeros):  # then they are data, and no fill
            self.survey(LARGEST)
        inputs = self.found.nonzeros + self.found.outliers
        fits = inputs <= job.most_inputs
        self.scattering_price = select(fits, inputs * prices.scattered_input, _NEVER)
        self.is_sparse = self.scattering_price <= job.usual_levels * prices.level
        self.most_outliers = minimum(prices.level // prices.scattered_input, job.most_inputs)
        self.unit = Cell(constant(-1, F64))  # of which every x is a multiple, once it is known
        self.absolute_spectra = Cell(constant(0))
        with when(~self.is_sparse):
            self._leave_out_outliers()
        self.coarsest = coarsest_grid(self.found.squares, job.largest_norm)
        self.misses_outliers = self.found.outliers > self.most_outliers

    def _leave_out_outliers(self) -> None:
        """Lower the limit while a few values above it make up most of the norm."""
        helps = Cell(constant(0).equals(0))

        def rms() -> Value:
            return llvm("sqrt", self.found.squares / self.length.cast("sitofp", F64))

        for _ in loop_while(lambda: helps.value & (self.found.peak > _PEAK_OVER_RMS * rms())):
            before, squares = load_record(self.at.notes, Survey), self.found.squares
            self.survey(_OUTLIER_OVER_RMS * rms() + UNDERFLOW)
            are_few = self.found.outliers <= self.most_outliers
            helps.value = are_few & (4 * self.found.squares < squares)
            with when(~helps.value):
                store_record(self.at.notes, before)

    def _magnitude(self, kernel: Kernel) -> Value:
        """No window's kept terms have a larger sum of magnitudes."""
        return minimum(norm(self.found.squares) * kernel.norm(0), self.found.peak * kernel.total)

    def _centre(self) -> Value:
        """One of x's values if all lie near it, and otherwise zero. Any would give a true bound."""
        found, geometry = self.found, self.geometry
        sample = load(
            self.at.x + 8 * (geometry.rows // 2 * geometry.pitch + geometry.pitch // 2), F64
        )
        count = (geometry.filter.channels * geometry.rows * geometry.pitch).cast("sitofp", F64)
        is_offset = found.total * found.total > _EVENNESS * count * found.squares
        return select(is_offset & (abs(sample) < found.limit), sample, 0)

    def _first_levels(self, kernel: Kernel) -> Value:
        """Fewer than usual are enough if all the sums lie on a coarse grid, as integers do."""
        job, memo = self.job, self.task.scratch - MEMO_BYTES
        levels, grid = Cell(constant(1)), Cell(self.coarsest * kernel.coarsest)
        ratio = job.kernels.ratio.as_float()
        with when(self.unit.value < 0):
            finest = Cell(grid.value * _BELOW_THE_BOUND)
            for _ in loop(1, job.usual_levels):
                finest.value *= ratio
            self.unit.value = common_unit(self.at.x, self.length, finest.value / kernel.unit)
        unit = self.unit.value * kernel.unit
        for _ in loop_while(lambda: (levels.value < job.usual_levels) & (grid.value > unit)):
            levels.value, grid.value = levels.value + 1, grid.value * ratio

        habit = load_record(memo, _Habit)
        store_record(memo, _Habit(habit.levels, habit.blocks_left - 1))
        is_hard = (habit.blocks_left > 0) & levels.value.equals(job.usual_levels)
        is_hard &= (habit.levels > 0) | self._scatters_sooner(job.usual_levels + 1)
        first = select(is_hard, habit.levels, levels.value)
        return select(kernel.is_ordinary, select(self.is_sparse, 0, first), 1)

    def _levels_price(self, levels: Value) -> Value:
        price = (levels + int(not self.compensated)) * self.job.prices.level
        return select(levels <= self.job.kernels.levels, price, _NEVER)

    def _scatters_sooner(self, levels: Value) -> Value:
        """Scattering leaves nothing pending, so it may cost more than the levels do."""
        return self.scattering_price < minimum(self._levels_price(levels) * 2, _NEVER)

    def _last_level_norms(self, kernel: Kernel, levels: Value) -> Value:
        """The sum, over the last level's correlations, of the product of the two norms."""
        total = Cell(constant(0, F64))
        for i in loop(0, levels):
            own, following = (norm(load(self.squares + 8 * j, F64)) for j in (i, i + 1))
            sliced = own + select(i + 1 < levels, following, 0)
            total.value += sliced * kernel.norm(levels - 1 - i)
        return total.value

    def _estimate(self, arrays: Any, kernel: Kernel, levels: Value) -> Estimates:
        job, found, errors = self.job, self.found, self.errors
        error, relative, magnitude, negligible = (Cell(constant(0, F64)) for _ in range(4))
        # A float64 sum errs about as much as one level does, so more need each window's own bound.
        is_local = (levels > 1) & (not self.compensated)
        with when(
            (levels > job.usual_levels) & self.unit.value.equals(0)
        ):  # a finer one counts now
            self.unit.value = common_unit(self.at.x, self.length, constant(0, F64))
        with when(levels > 0):
            magnitude.value = self._magnitude(kernel)
            outliers = select(self.misses_outliers, 0, found.outliers)
            by_outliers = outliers.cast("sitofp", F64) * errors.outlier
            with when(is_local):
                centre = self._centre()
                self.multiply(kernel, ONE_LEVEL, self.absolute_spectra, centre)
                self.add_levels(ONE_LEVEL, arrays.magnitudes)
                distances = norm(load(self.squares + 8 * job.kernels.levels, F64))
                magnitude.value = errors.transform * distances * kernel.norm(0)
                rounded = errors.rounding * kernel.running_total + by_outliers * kernel.total
                error.value = abs(centre) * rounded
            grids = Grids(levels, self.coarsest.bits(), job.kernels.ratio)
            self.multiply(kernel, grids, self.spectra)
            by_fft = errors.transform * self._last_level_norms(kernel, levels) + UNDERFLOW
            unit = self.unit.value * kernel.unit
            unit = select(2 * by_fft < unit, unit, 0)  # rounding to it removes the error
            grids = grids._replace(coarsest=(self.coarsest * kernel.coarsest).bits())
            self.add_levels(grids, arrays.tail, unit)
            error.value += select(unit > 0, 0, by_fft)
            relative.value, negligible.value = errors.order + by_outliers, unit / 2

        scatters = levels.equals(0) | (found.outliers > 0) & ~self.misses_outliers
        with when(scatters):
            stale = {arrays.tail: levels < 1, arrays.head: levels < 2, arrays.magnitudes: ~is_local}
            for array, is_stale in stale.items():
                with when(is_stale):
                    clear(array, array + 8 * self.geometry.end)
            limit = select(levels > 0, found.limit, 0).bits()
            call_routine(job.methods.scatter, Scattering(arrays, limit, self.at.columns))
            checkpoint(self.task.watch)
        bound = Bound(*(cell.value.bits() for cell in (error, relative, magnitude, negligible)))
        return Estimates(arrays, bound, (levels > 1) | scatters, is_local | scatters)

    def make_outputs(self, arrays: Any, kernel: Kernel) -> None:
        job, prices, methods = self.job, self.job.prices, self.job.methods
        levels, memo = Cell(self._first_levels(kernel)), self.task.scratch - MEMO_BYTES
        is_done, is_marked = (Cell(constant(0).equals(1)) for _ in range(2))

        def refining_price() -> Value:
            return load_record(arrays.pending, Pending).outputs * prices.refined_output

        def summing_price() -> Value:
            return load_record(arrays.pending, Pending).vectors * prices.ordered_vector

        for _ in loop_while(lambda: ~is_done.value):
            estimates = self._estimate(arrays, kernel, levels.value)
            call_routine(methods.test_rounding, estimates)

            misses = self.misses_outliers & (levels.value > 0)
            is_marked.value = misses | (self.found.nans > 0) | ~kernel.is_ordinary
            is_marked.value |= refining_price() > _FLAGGING_GAIN * prices.flagging
            with when(is_marked.value):
                self.mark_windows(arrays, kernel, select(misses, 0, windows.OUTLIER))
                call_routine(methods.settle_flat, arrays)

            deeper = levels.value + 1
            other_price = minimum(self._levels_price(deeper), self.scattering_price)
            other_price = select((levels.value > 0) & kernel.is_ordinary, other_price, _NEVER)
            # Too few to start again for may yet be enough to start the next blocks deeper.
            step_price = self._levels_price(deeper) - levels.value * prices.level
            with when((levels.value > 0) & (refining_price() > step_price)):
                store_record(memo, _Habit(deeper, _HABIT))
            with when(refining_price() <= other_price):
                unit = self.unit.value * kernel.unit
                bound = estimates.bound._replace(
                    relative=job.errors.order, negligible=(unit / 2).bits()
                )
                call_routine(methods.refine, estimates._replace(bound=bound))
            checkpoint(self.task.watch)
            is_done.value = summing_price() <= other_price
            with when(~is_done.value):
                levels.value = select(self._scatters_sooner(deeper), 0, deeper)
                store_record(memo, _Habit(levels.value, _HABIT))
        call_routine(methods.sum_in_order, arrays)
        with when(is_marked.value):
            call_routine(methods.repeat_windows, arrays)
