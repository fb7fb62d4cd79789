"""The transpose of a window's motion along one axis.

Padded position p receives y[i] * weight[u] wherever p = stride * i + dilation * u. Positions a
stride apart share their taps, so each such phase is a plain convolution of y with those taps
turned round, and no zero is ever multiplied between the samples.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..kernels.rules import padding
from ..kernels.rules.axes import Axes, offset
from ..problem.arrays import View
from ..problem.geometry import Slide, window
from .convolution import TapSubset
from .steps import Step


class Phase(NamedTuple):
    first: int  # the first of its positions, counted from the start of the stretch
    taps: range  # of the weight
    slide: Slide  # over y


class Phases(NamedTuple):
    """The details of the step "phases", which fills a rectangle of a transposed convolution.

    Its problem has the rectangle as its `out`, and the forward slides.
    """

    rows: list[Phase]
    columns: list[Phase]
    stride: tuple[int, ...]


def apart(step: Step) -> Iterator[Step]:
    """A "phases" step as one convolution for each phase."""
    (rows, columns, stride), whole = step.details, step.problem.out
    steps = map(min, stride, whole.shape[2:])
    strides = Axes(*whole.strides[:2], *map(operator.mul, whole.strides[2:], steps))
    *read, written = step.operands
    for down, along in itertools.product(rows, columns):
        shape = Axes(*whole.shape[:2], down.slide.outputs, along.slide.outputs)
        out, slides = View(shape, strides, whole.dtype), (down.slide, along.slide)
        part = replace(step.problem, out=out, out_shape=shape, slides=slides)
        first = written.at(offset((down.first, along.first), whole.strides[2:]))
        yield Step("convolution", part, (*read, first), TapSubset(down.taps, along.taps))


class Family(NamedTuple):
    """Phases that one convolution makes as its channels, over a window that serves them all."""

    slide: Slide
    phases: tuple[Phase, ...]

    @property
    def tap_shifts(self) -> list[int]:
        return [phase.taps.start - self.phases[0].taps.start for phase in self.phases]

    def lead(self, phase: Phase) -> int:
        """The outputs of the window that come before a phase's first."""
        return self.slide.before - phase.slide.before


def families(phases: list[Phase]) -> list[Family]:
    """Join the phases that have equally many taps. An axis has two such counts at most."""
    result = []
    for taps in dict.fromkeys(phase.slide.taps for phase in phases):
        members = tuple(phase for phase in phases if phase.slide.taps == taps)
        slides = [phase.slide for phase in members]
        head = max(slides, key=lambda slide: slide.before)
        outputs = max(head.before - slide.before + slide.outputs for slide in slides)
        slide = window(head.size, -head.before, outputs, taps, 1, head.dilation, head.mode)
        result.append(Family(slide, members))
    return result


def drawn_in(slide: Slide, values: int) -> Slide:
    """A slide that reads the same cells, with no taps needlessly far out in the padding."""
    size, travel = slide.size, (values - 1) * slide.stride
    period = {"circular": size, "reflect": max(1, 2 * size - 2), "symmetric": 2 * size}.get(
        slide.mode
    )
    if period and slide.dilation > period:
        return slide._replace(
            dilation=(slide.dilation - 1) % period + 1, before=slide.before % period
        )
    gap = size + travel + 1  # taps this far apart never meet the image together
    if slide.mode != "replicate" or slide.dilation <= gap:
        return slide
    tap = min(max(-((travel - slide.before) // slide.dilation), 0), slide.taps)
    start = min(max(tap * slide.dilation - slide.before, -travel), size)
    return slide._replace(dilation=gap, before=tap * gap - start)


class Spread(NamedTuple):
    """A forward `slide`, and how many values it spreads back."""

    slide: Slide
    values: int
    flip: bool

    @property
    def is_periodic(self) -> bool:
        """Whether y wraps round as the image does, which leaves nothing to fold."""
        return self.slide.mode == "circular" and self.values * self.slide.stride == self.slide.size

    @property
    def image(self) -> range:
        """The padded positions of the image itself."""
        return range(self.slide.before, self.slide.before + self.slide.size)

    @property
    def reached(self) -> range:
        """The image, with the padding that was copied from it and read."""
        image, (before, after) = self.image, self.slide.borders
        if self.is_periodic:
            return image
        stop = max(image.stop, (self.values - 1) * self.slide.stride + self.slide.span)
        return range(
            image.start * (before.mode == "constant"),
            image.stop if after.mode == "constant" else stop,
        )

    @property
    def margins(self) -> tuple[range, range]:
        image, reached = self.image, self.reached
        return range(reached.start, image.start), range(image.stop, reached.stop)

    def source(self, position: int) -> int:
        """The padded position in the image that a margin's was copied from."""
        slide = self.slide
        mode = padding.mode_number(slide.mode)
        return int(padding.source_index(position - slide.before, slide.size, mode)) + slide.before

    def phases(self, stretch: range) -> list[Phase]:
        """The phases of some padded positions, less those that no tap reaches."""
        _, taps, stride, dilation, *_ = self.slide
        common = math.gcd(stride, dilation)
        step, mode = stride // common, "circular" if self.is_periodic else "constant"
        phases = []
        for tap in range(min(taps, step)):
            first = (dilation * tap - stretch.start) % stride
            turned = range(tap, taps, step)[::-1]
            if count := len(stretch[first::stride]):
                start = (stretch[first] - dilation * turned[0]) // stride
                spacing = dilation // common if len(turned) > 1 else 1
                slide = window(self.values, start, count, len(turned), 1, spacing, mode)
                stored = range(taps)[::-1] if self.flip else range(taps)
                phases.append(Phase(first, stored[tap::step][::-1], slide))
        return phases
