"""Plan a transposed convolution as plain ones, one for each phase of the stride.

Where padding copied the image, the sums that land in it are folded back afterwards. A large image
keeps only those margins in a buffer; a small one is summed there whole, and then cropped.
"""

import itertools
import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

from ..kernels.rules.axes import Axes
from ..kernels.rules.folding import Addition, Lines
from ..problem import geometry
from ..problem.arrays import Spec, View
from ..problem.convolution import Problem
from .phases import Spread, Weave, drawn_in
from .steps import (
    FIRST_BUFFER,
    INPUT,
    ONE,
    OUT,
    Convolutions,
    Folding,
    Piece,
    Program,
    Taps,
    blanking,
    copying,
    step_options,
    working_types,
)

# Of the image. Wider margins cost more apart than a crop does, which weighs most beside short sums.
_THIN_MARGINS, _THIN_DEPTHWISE_MARGINS = 1 / 16, 1 / 4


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


def transposition(problem: Problem) -> Program:
    """`problem.x` is y and `problem.out` the result; the slides are the forward convolution's."""
    planner = _Planner(problem)
    if problem.out.shape.images:
        planner.plan()
    buffers = [planner.buffer_bytes] if planner.buffer_bytes else []
    return Program(Spec(problem.out_shape, problem.out.dtype), planner.steps, buffers)


class _Planner:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        slides = map(drawn_in, problem.slides, problem.x.shape[2:])
        self._axes = tuple(map(Spread, slides, problem.x.shape[2:], [problem.options.flip] * 2))
        self._working = working_types(problem.types, problem.types.reads_complex)
        self.buffer_bytes = 0
        self.steps: list[Any] = []

    def plan(self) -> None:
        problem, (rows, columns) = self.problem, self._axes
        image = _Zone((rows.image, columns.image), OUT, 0, problem.out.strides)
        cells = len(rows.reached) * len(columns.reached)
        margins = cells - math.prod(problem.out.shape[2:])
        adds_in_place = problem.out.dtype == self._working.result and not problem.options.activation
        thin = _THIN_DEPTHWISE_MARGINS if problem.inputs == 1 else _THIN_MARGINS
        if not margins:
            self._spread([image])
        elif (
            adds_in_place
            and margins <= thin * cells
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
            self.steps.append(Convolutions(FIRST_BUFFER, OUT, [Piece(crop, ONE, True)]))

    def _allocate(self, rows: range, columns: range) -> _Zone:
        out, start = self.problem.out, self.buffer_bytes
        shape, size = Axes(*out.shape[:2], len(rows), len(columns)), self._working.result.itemsize
        arranged = geometry.arrangement(4, "NHWC" if out.is_interleaved else "NCHW")
        self.buffer_bytes += math.prod(shape) * size
        return _Zone((rows, columns), FIRST_BUFFER, start, arranged.contiguous_strides(shape, size))

    def _view(self, zone: _Zone) -> View:
        out = self.problem.out
        dtype = out.dtype if zone.array == OUT else self._working.result
        return View(Axes(*out.shape[:2], *map(len, zone.spans)), zone.strides, dtype)

    def _spread(self, zones: list[_Zone]) -> None:
        """Add the steps that fill some zones of one array."""
        problem, target = self.problem, zones[0].array
        is_last, stride = target == OUT, problem.options.stride
        types = problem.types if is_last else self._working
        options = step_options(problem.options, is_last)
        per_channel = is_last and problem.bias_per_channel
        common = replace(problem, bias_per_channel=per_channel, types=types, options=options)
        blanks, pieces = [], []
        for zone in zones:
            whole = self._view(zone)
            rows, columns = map(Spread.phases, self._axes, zone.spans)
            steps = list(map(min, stride, whole.shape[2:]))
            if len(rows) * len(columns) < math.prod(steps):
                blanks.append(
                    Piece(blanking(whole, types, options, per_channel), ONE, is_last, zone.start)
                )
            strides = Axes(*zone.strides[:2], *map(operator.mul, zone.strides[2:], steps))
            for down, along in itertools.product(rows, columns):
                shape = Axes(*whole.shape[:2], down.slide.outputs, along.slide.outputs)
                out = View(shape, strides, whole.dtype)
                part = replace(common, out=out, out_shape=shape, slides=(down.slide, along.slide))
                start = (
                    zone.start + down.first * zone.strides.rows + along.first * zone.strides.columns
                )
                pieces.append(Piece(part, Taps(down.taps, along.taps), is_last, start))
        if blanks:
            self.steps.append(Convolutions(INPUT, target, blanks))
        if pieces:
            is_whole = len(zones) == 1 and not blanks and not zones[0].start
            weave = Weave(replace(common, out=whole), rows, columns) if is_whole else None
            self.steps.append(Convolutions(INPUT, target, pieces, weave))

    def _fold(self, zones: list[_Zone]) -> None:
        """Columns were padded last, so they are folded first."""
        problem, (rows, columns) = self.problem, self._axes
        size = problem.types.precision.itemsize

        def lines(axis: int, position: int, across: range) -> tuple[Lines, bool]:
            zone = next(
                z for z in zones if position in z.spans[axis] and across[0] in z.spans[1 - axis]
            )
            return zone.lines(axis, position, across), zone.array == OUT

        additions = []
        bands = dict.fromkeys(zone.spans[0] for zone in zones)
        for axis, across in [*((1, band) for band in bands), (0, columns.image)]:
            spread = (rows, columns)[axis]
            for position in itertools.chain(*spread.margins):
                source, _ = lines(axis, position, across)
                target, into_out = lines(axis, spread.source(position), across)
                for part in range(1 + problem.types.is_complex):
                    term, total = (
                        side._replace(start=side.start + part * size) for side in (source, target)
                    )
                    additions.append(Addition(len(across), term, total, into_out))
        self.steps.append(Folding(additions, problem.out.shape[:2], size))
