"""A transposed convolution as plain ones, one for each phase of the stride.

Where padding copied the image, the sums that land in it are folded back afterwards. A large image
keeps only those margins in a buffer; a small one is summed there whole, and then cropped.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..kernels.rules.axes import Axes
from ..kernels.rules.folding import Addition, Lines
from ..problem import geometry, gradients, stacks
from ..problem.arrays import Array, Spec, View, view
from ..problem.convolution import Problem
from ..problem.options import convolution_options, integers
from . import planes
from .convolution import blanking, copying, step_options, working_types
from .missing import refuse_omitting
from .phases import Phases, Spread, drawn_in
from .steps import Call, Derived, Operand, Program, Step, Temporary

# Of the image. Wider margins cost more apart than a crop does, which weighs most beside short sums.
# The two ways add the bias at different points, so these shares are part of the order of summation.
_THIN_MARGINS, _THIN_DEPTHWISE_MARGINS = 1 / 16, 1 / 4


def transposition(
    call: Call, output_padding: Any, output_size: Any, *arguments: Any, rank: int = 2
) -> Program:
    """`arguments` are those of `parse_options`."""
    options = convolution_options(rank, *arguments)
    refuse_omitting(options)
    extra, size = integers("output_padding", output_padding), integers("output_size", output_size)
    size = size[-rank - 2 :] if isinstance(size, tuple) else size  # as one batch has it

    def batch(y: Spec, out: Spec | None) -> Problem:
        weights = call.weight_and_bias
        return gradients.transposed(y, *weights, options, extra, size, out, call.channels_last)

    problem, repeats = stacks.described(batch, call.inputs[0], call.out, rank, call.channels_last)
    problem = replace(problem, reuses_weights=call.keeps_weights)
    result = Spec(problem.out_shape, problem.out.dtype)
    lower = {1: _of_signals, 2: _of_planes, 3: _of_volume}[rank]
    steps = lower(problem, call.operands(result)) if problem.out.shape.images else ()
    return Program(call, problem, result, list(steps), repeats)


def _of_planes(problem: Problem, operands: tuple[Operand, ...]) -> Iterator[Step]:
    return _Lowering(problem, operands).steps()


def _of_signals(problem: Problem, operands: tuple[Operand, ...]) -> Iterator[Step]:
    y, (weight, _), *rest = operands
    *channels, taps = weight.spec.shape
    as_rows = Derived(
        weight.number, Spec((*channels, 1, taps), weight.spec.dtype), np.expand_dims, (-2,)
    )
    return _of_planes(planes.on_planes(problem), (y, Operand(as_rows), *rest))


def _at_depths(weight: Array, taps: range, groups: int) -> Array:
    """Some of a weight's depths, as further channels of y in each group."""
    weight = np.broadcast_to(weight, (groups, 1, *weight.shape)) if weight.ndim == 3 else weight
    chosen = weight[:, :, taps].reshape(groups, -1, weight.shape[1], len(taps), *weight.shape[3:])
    return np.moveaxis(chosen, 3, 1).reshape(-1, weight.shape[1], *weight.shape[3:])


def _of_volume(problem: Problem, operands: tuple[Operand, ...]) -> Iterator[Step]:
    """Each phase of the depth is a transpose of planes, which reads y through its own window."""
    (y, (weight, _), *bias, out), groups, slide = operands, problem.groups, problem.slides[0]
    values, channels = problem.x.shape[2], problem.x.shape.channels
    spread = Spread(drawn_in(slide, values), values, problem.options.flip)
    whole = planes.with_planes(problem, problem.x, planes.depths(problem.out, range(slide.size)))
    last = replace(whole, options=step_options(whole, True), shares_kernel=False)

    def fill(part: Problem, volume: View, target: Operand, *bias: Operand) -> Iterator[Step]:
        phases, count = spread.phases(spread.reached), len(spread.reached)
        if len(phases) < min(slide.stride, count):  # some planes are reached by no tap
            yield blanking(
                replace(part, out=planes.depths(volume, range(count))), (y, *bias, target)
            )
        for first, taps, window in phases:
            shape = (
                channels * len(taps),
                problem.out.shape.channels // groups,
                *weight.spec.shape[-2:],
            )
            chosen = Derived(
                weight.number, Spec(shape, weight.spec.dtype), _at_depths, (taps, groups)
            )
            x = planes.through_depth(problem.x, window, channels // groups)
            made = planes.depths(volume, range(first, count, slide.stride))
            options = part.options._replace(stride=whole.options.stride, flip=whole.options.flip)
            yield from _of_planes(
                replace(part, x=x, out=made, options=options),
                (y, Operand(chosen), *bias, target.at(first * volume.strides[2])),
            )

    if spread.reached == spread.image:
        yield from fill(last, problem.out, out, *bias)
        return

    # Padding copied some planes, so all are summed in a buffer, folded back there, and cropped.
    working = working_types(problem.types, problem.types.reads_complex)
    shape = 1, problem.out.shape.channels, len(spread.reached), *problem.out.shape[3:]
    volume = view(Spec(shape, working.result), geometry.arrangement(5, None, 3))
    buffer, plane_bytes = Operand(Temporary(shape, working.result)), volume.strides[2]
    summing = replace(
        last, bias_per_channel=False, types=working, options=step_options(whole, False)
    )
    yield from fill(summing, volume, buffer)

    def plane(position: int) -> Lines:
        size = working.precision.itemsize
        return Lines((position - spread.reached.start) * plane_bytes, 0, volume.strides[1], size)

    cells = plane_bytes // working.precision.itemsize
    margins = itertools.chain(*spread.margins)
    additions = [Addition(cells, plane(at), plane(spread.source(at)), False) for at in margins]
    yield Step("fold", replace(last, out=planes.depths(volume, range(1))), (buffer, out), additions)
    image = buffer.at(plane(spread.image.start).start)
    yield copying(last, planes.depths(volume, spread.image), (image, *bias, out))


class _Zone(NamedTuple):
    """A rectangle of padded positions, and where its sums go."""

    spans: tuple[range, range]
    is_in_out: bool  # or else in the buffer
    start: int
    view: View

    def lines(self, axis: int, position: int, across: range) -> Lines:
        """The part of a row (axis 0) or column that lies in `across`."""
        steps, spans = self.view.strides[2:], self.spans
        start = (position - spans[axis].start) * steps[axis]
        start += (across.start - spans[1 - axis].start) * steps[1 - axis]
        return Lines(self.start + start, *self.view.strides[:2], steps[1 - axis])


class _Lowering:
    """`problem.x` is y and `problem.out` the result; the slides are the forward convolution's."""

    def __init__(self, problem: Problem, operands: tuple[Operand, ...]) -> None:
        self.problem, self.last = problem, replace(problem, options=step_options(problem, True))
        self.y, self.weight, *self.bias, self.out = operands
        self.axes = [
            Spread(drawn_in(slide, values), values, problem.options.flip)
            for slide, values in zip(problem.slides, problem.x.shape[2:], strict=True)
        ]
        self.working = working_types(problem.types, problem.types.reads_complex)

    def steps(self) -> Iterator[Step]:
        problem, (rows, columns) = self.problem, self.axes
        image = _Zone((rows.image, columns.image), True, 0, problem.out)
        cells = len(rows.reached) * len(columns.reached)
        margins = cells - math.prod(problem.out.shape[2:])
        adds_in_place = (
            problem.out.dtype == self.working.result
            and problem.sum_type == problem.types.precision
            and not problem.options.activation
        )
        thin = _THIN_DEPTHWISE_MARGINS if problem.inputs == 1 else _THIN_MARGINS
        if not margins:
            yield from self.spread(image, self.out)
        elif adds_in_place and margins <= thin * cells:
            spans = [(rows.image, span) for span in columns.margins if span]
            spans += [(span, columns.reached) for span in rows.margins if span]
            zones, buffer = self.in_buffer(spans)
            yield from self.spread(image, self.out)
            for zone in zones:
                yield from self.spread(zone, buffer.at(zone.start))
            yield self.fold([image, *zones], buffer)
        else:
            (whole,), buffer = self.in_buffer([(rows.reached, columns.reached)])
            yield from self.spread(whole, buffer)
            yield self.fold([whole], buffer)
            corner = [axis.image.start - axis.reached.start for axis in self.axes]
            yield copying(self.last, whole.view, (buffer, *self.bias, self.out), corner)

    def in_buffer(self, rectangles: list[tuple[range, range]]) -> tuple[list[_Zone], Operand]:
        out, dtype, zones, end = self.problem.out, self.working.result, [], 0
        arranged = geometry.arrangement(4, "NHWC" if out.is_interleaved else "NCHW")
        for spans in rectangles:
            shape = Axes(*out.shape[:2], *map(len, spans))
            view = View(shape, arranged.contiguous_strides(shape, dtype.itemsize), dtype)
            zones.append(_Zone(spans, False, end, view))
            end += math.prod(shape) * dtype.itemsize
        return zones, Operand(Temporary((end,), np.dtype(np.uint8)))

    def spread(self, zone: _Zone, target: Operand) -> Iterator[Step]:
        """The steps that fill a zone. Only the result itself gets the bias and the activation."""
        problem, bias, stride = self.last, self.bias, self.problem.options.stride
        if not zone.is_in_out:
            bias, options = [], step_options(problem, False)
            problem = replace(
                problem, out=zone.view, bias_per_channel=False, types=self.working, options=options
            )
        rows, columns = map(Spread.phases, self.axes, zone.spans)
        if len(rows) * len(columns) < math.prod(map(min, stride, zone.view.shape[2:])):
            yield blanking(problem, (self.y, *bias, target))  # for phases that no tap reaches
        if rows and columns:
            operands = self.y, self.weight, *bias, target
            yield Step("phases", problem, operands, Phases(rows, columns, stride))

    def fold(self, zones: list[_Zone], buffer: Operand) -> Step:
        """Its details are the `Addition`s. Columns were padded last, so they are folded first."""
        problem, columns = self.problem, self.axes[1]
        size = problem.types.precision.itemsize

        def lines(axis: int, position: int, across: range) -> tuple[Lines, bool]:
            zone = next(
                z for z in zones if position in z.spans[axis] and across[0] in z.spans[1 - axis]
            )
            return zone.lines(axis, position, across), zone.is_in_out

        additions = []
        bands = dict.fromkeys(zone.spans[0] for zone in zones)
        for axis, across in [*((1, band) for band in bands), (0, columns.image)]:
            spread = self.axes[axis]
            for position in itertools.chain(*spread.margins):
                source, _ = lines(axis, position, across)
                target, into_out = lines(axis, spread.source(position), across)
                for part in range(1 + problem.types.is_complex):
                    term, total = (
                        side._replace(start=side.start + part * size) for side in (source, target)
                    )
                    additions.append(Addition(len(across), term, total, into_out))
        return Step("fold", problem, (buffer, self.out), additions)
