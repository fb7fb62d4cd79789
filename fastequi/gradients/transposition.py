"""Plan a transposed convolution as plain ones, one for each phase of the stride.

Where padding copied the image, the sums that land in it are folded back afterwards. A large image
keeps only those margins in a buffer; a small one is summed there whole, and then cropped.
"""

import itertools
import math
from collections.abc import Hashable, MutableMapping
from typing import Any, NamedTuple

from .. import geometry
from ..arrays import Array
from ..kernels.cpu.copy import Axes
from ..kernels.folding import Addition, Lines
from ..problem import Problem, View
from ..schedule import Schedule
from ..weights import real_weights
from .phases import Spread
from .steps import ONE, Device, Together, blanking, copying, step_options, working_types

_THIN_MARGINS = 1 / 16  # of the image; wider ones cost more apart than a crop does
_Y, _BUFFER, _OUT = range(3)


class _Zone(NamedTuple):
    """A rectangle of padded positions, and where its sums go."""

    spans: tuple[range, range]
    array: int
    start: int
    strides: Axes

    def lines(self, axis: int, position: int, across: range) -> Lines:
        """The part of a row (axis 0) or column that lies in `across`."""
        steps, spans = self.strides[2:], self.spans
        start = (position - spans[axis].start) * steps[axis]
        start += (across.start - spans[1 - axis].start) * steps[1 - axis]
        return Lines(self.start + start, *self.strides[:2], steps[1 - axis])


class _Piece(NamedTuple):
    schedule: Schedule
    offset: int
    taps: tuple[range, range] | None  # None for the weight `ONE`
    has_bias: bool


class _Step(NamedTuple):
    source: int
    target: int
    pieces: list[_Piece]
    together: Together


class Transposition:
    """`problem.x` is y and `problem.out` the result; the slides are the forward convolution's."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self._device = problem, device
        slides = problem.rows, problem.columns
        self._axes = tuple(map(Spread, slides, problem.x.shape[2:]))
        self._working = working_types(problem.types, problem.types.reads_complex)
        self._buffer_bytes = 0
        self._steps: list[_Step] = []
        if problem.out.shape.images:
            self._plan()

    def _plan(self) -> None:
        problem, (rows, columns) = self.problem, self._axes
        image = _Zone((rows.image, columns.image), _OUT, 0, problem.out.strides)
        cells = len(rows.reached) * len(columns.reached)
        margins = cells - math.prod(problem.out.shape[2:])
        adds_in_place = problem.out.dtype == self._working.result and not problem.options.activation
        if not margins:
            self._spread([image])
        elif (
            adds_in_place
            and margins <= _THIN_MARGINS * cells
            and problem.sum_type == problem.types.precision
        ):
            spans = [(rows.image, span) for span in columns.margins if span]
            spans += [(span, columns.reached) for span in rows.margins if span]
            zones = [self._allocate(*pair) for pair in spans]
            self._spread([image])
            self._spread(zones)
            self._fold([image, *zones])
        else:
            whole = self._allocate(rows.reached, columns.reached)
            self._spread([whole])
            self._fold([whole])
            corner = [axis.image.start - axis.reached.start for axis in self._axes]
            options = step_options(problem.options, True)
            crop = copying(
                self._view(whole),
                problem.out,
                corner,
                problem.types,
                options,
                problem.bias_per_channel,
            )
            self._add_step(_BUFFER, _OUT, [_Piece(self._device.convolve(crop), 0, None, True)])

    def _allocate(self, rows: range, columns: range) -> _Zone:
        out, start = self.problem.out, self._buffer_bytes
        shape, size = Axes(*out.shape[:2], len(rows), len(columns)), self._working.result.itemsize
        arranged = geometry.arrangement(4, "NHWC" if out.is_interleaved else "NCHW")
        self._buffer_bytes += math.prod(shape) * size
        return _Zone((rows, columns), _BUFFER, start, arranged.contiguous_strides(shape, size))

    def _view(self, zone: _Zone) -> View:
        out = self.problem.out
        dtype = out.dtype if zone.array == _OUT else self._working.result
        return View(Axes(*out.shape[:2], *map(len, zone.spans)), zone.strides, dtype)

    def _spread(self, zones: list[_Zone]) -> None:
        """Add the steps that fill some zones of one array."""
        problem, is_last = self.problem, zones[0].array == _OUT
        types = problem.types if is_last else self._working
        options, per_channel = (
            step_options(problem.options, is_last),
            is_last and problem.bias_per_channel,
        )
        stride = problem.rows.stride, problem.columns.stride
        schedules: dict[Problem, Schedule] = {}
        blanks, pieces = [], []
        for zone in zones:
            whole = self._view(zone)
            phases = list(itertools.product(*map(Spread.phases, self._axes, zone.spans)))
            if len(phases) < math.prod(map(min, stride, whole.shape[2:])):
                blank = self._device.convolve(blanking(whole, types, options, per_channel))
                blanks.append(_Piece(blank, zone.start, None, is_last))
            for down, along in phases:
                shape = Axes(*whole.shape[:2], down.slide.outputs, along.slide.outputs)
                steps = (
                    step * min(s, size)
                    for step, s, size in zip(zone.strides[2:], stride, whole.shape[2:], strict=True)
                )
                out = View(shape, Axes(*zone.strides[:2], *steps), whole.dtype)
                part = Problem(
                    problem.x, out, shape, down.slide, along.slide, problem.groups,
                    problem.shares_kernel, per_channel, types, options,
                )  # fmt: skip
                if part not in schedules:
                    schedules[part] = self._device.convolve(part)
                start = down.first * zone.strides.rows + along.first * zone.strides.columns
                taps = down.taps, along.taps
                pieces.append(_Piece(schedules[part], zone.start + start, taps, is_last))
        for step in filter(None, (blanks, pieces)):
            self._add_step(_Y, zones[0].array, step)

    def _add_step(self, source: int, target: int, pieces: list[_Piece]) -> None:
        schedules, offsets, *_ = zip(*pieces, strict=True)
        self._steps.append(_Step(source, target, pieces, self._device.together(schedules, offsets)))

    def _fold(self, zones: list[_Zone]) -> None:
        """Columns were padded last, so they are folded first."""
        problem, (rows, columns) = self.problem, self._axes
        size = problem.types.precision.itemsize

        def lines(axis: int, position: int, across: range) -> tuple[Lines, bool]:
            zone = next(
                z for z in zones if position in z.spans[axis] and across[0] in z.spans[1 - axis]
            )
            return zone.lines(axis, position, across), zone.array == _OUT

        additions = []
        bands = dict.fromkeys(zone.spans[0] for zone in zones)
        for axis, across in [*((1, band) for band in bands), (0, columns.image)]:
            spread = (rows, columns)[axis]
            for position in itertools.chain(*spread.margins):
                source, _ = lines(axis, position, across)
                target, into_out = lines(axis, spread.source(position), across)
                for part in range(1 + problem.types.is_complex):
                    pair = (
                        side._replace(start=side.start + part * size) for side in (source, target)
                    )
                    additions.append(Addition(len(across), *pair, into_out))
        run = self._device.fold(additions, problem.out.shape[:2], problem.types.precision)
        self._steps.append(_Step(_BUFFER, _OUT, [], Together(lambda _: ONE, run)))

    def prepare(
        self, weight: Array, bias: Array | None, shared: MutableMapping[Hashable, Any]
    ) -> list[Any]:
        """The weights for `run`. `shared` holds what other calls made of this weight and bias."""
        problem = self.problem
        if problem.options.flip:
            weight = weight[..., ::-1, ::-1]
        if not problem.shares_kernel:
            weight = weight.reshape(problem.groups, -1, *weight.shape[1:]).swapaxes(1, 2)

        def prepared(schedule: Schedule, _: int, taps: Any, has_bias: bool) -> Any:
            key = schedule.preparation, schedule.problem.types, taps, has_bias and bias is not None
            if (ready := shared.get(key)) is None:
                part = ONE if taps is None else weight[..., _slice(taps[0]), _slice(taps[1])]
                if part.ndim > 2:
                    part = self._device.regroup(part, problem.types.precision)
                arrays = real_weights(schedule.problem, part, bias if has_bias else None)
                ready = shared[key] = schedule.prepare(*arrays)
            return ready

        return [step.together.bundle([prepared(*p) for p in step.pieces]) for step in self._steps]

    def run(self, y: Any, prepared: list[Any], out: Any) -> None:
        arrays = y, self._buffer_bytes and self._device.empty(self._buffer_bytes), out
        for (source, target, _, together), weights in zip(self._steps, prepared, strict=False):
            together.run(arrays[source], weights, arrays[target])


def _slice(turned: range) -> slice:
    return slice(turned.start, None, turned.step)
