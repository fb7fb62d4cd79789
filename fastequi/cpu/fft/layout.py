"""One block of a convolution in one tile: where its values lie, and the records that say so."""

import dataclasses
import functools
import itertools
import math

import numpy as np

from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import Run
from ...kernels.cpu.engine.target import LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.fft.block import Geometry, Pending
from ...kernels.cpu.fft.fourier import POINT_BYTES
from ...kernels.cpu.fft.job import NOTES_BYTES, Interleaving, Scratch
from ...kernels.cpu.fft.scatter import Input
from ...kernels.ir.layout import Address, size_of
from ...kernels.rules.axes import Axes
from ...kernels.rules.local import filter_of
from ...problem.convolution import Problem
from ...problem.dtypes import DType
from ...problem.geometry import ceil_div, round_up
from ..engine import staging
from . import precision, tiling, transforms
from .transforms import Points

SPECTRA_BYTES = 64 << 20
_DEAR_AREA = 2048  # from here on, a direct sum costs far more than preparing for another level
_CELLS_PER_SCATTERED_INPUT = 4  # at least, so that their list stays short


def kernel_count(problem: Problem) -> int:
    """How many output channels have weights of their own."""
    is_shared = problem.shares_kernel and not problem.types.is_complex
    return 1 if is_shared else problem.groups * problem.outputs


class Layout:
    def __init__(self, problem: Problem, dtype: DType, block: Extent, points: Points) -> None:
        self.problem, self.dtype, self.block, self.points = problem, dtype, block, points
        self.size, self.cells = dtype.itemsize, 2 * math.prod(points)
        self.most_inputs = self.cells // _CELLS_PER_SCATTERED_INPUT
        self.axes = down, across = tuple(map(tiling.axis_of, problem.slides))
        self.order = tiling.order_of(problem)

        self.filter = filter_of(problem.inputs, down.taps, across.taps, problem.is_compensated)
        if self.order < 0:
            self.filter = self.filter._replace(rows=1, columns=down.taps, partial_columns=down.taps)
        self.shape = Axes(1, problem.inputs, down.cells(block.rows), across.cells(block.columns))
        self.lines, self.pitch = self.shape[2:][:: self.order]
        rows, columns = (self.pitch * self.size, self.size)[:: self.order]
        self.staged = Axes(0, self.cells * self.size, rows, columns)
        # A strided block is the unit-stride one, subsampled on its way out.
        part_bytes = self.cells * self.size + LINE_BYTES
        self.sums = Axes(0, part_bytes, rows * down.stride, columns * across.stride)

        self.interleaving = [
            Interleaving(axis.spacing, min(axis.spacing, slide.outputs), slide.outputs)
            for axis, slide in zip(self.axes, problem.slides, strict=True)
        ]
        images = problem.out.shape.images
        self.whole = Extent(problem.outputs, images, problem.groups, down.outputs, across.outputs)
        phases = math.prod(axis.phases for axis in self.interleaving)
        self.tasks = math.prod(map(ceil_div, self.whole, block)) * phases

    @functools.cached_property
    def has_magnitudes(self) -> bool:
        """Whether a float64 sum may take a second level. Few need it, so it must come cheap."""
        problem, kernels = self.problem, kernel_count(self.problem) * self.problem.inputs
        if problem.is_compensated or not problem.options.exact:
            return False
        is_cheap = problem.reuses_weights or self.tasks >= 8 * kernels or problem.area >= _DEAR_AREA
        return is_cheap and (
            kernels == 1 or 3 * kernels * self.staged.channels <= SPECTRA_BYTES // 4
        )

    @functools.cached_property
    def slicing(self) -> precision.Slicing:
        found = precision.slicing(self.points, self.filter)
        is_deep = self.problem.is_compensated or self.has_magnitudes
        return found if is_deep else found._replace(levels=1)

    @property
    def spectra(self) -> int:
        """For each input channel."""
        return self.slicing.levels + self.has_magnitudes

    @property
    def strips_bytes(self) -> int:
        return self.slicing.levels * self.points[0] * POINT_BYTES

    def geometry(self, tables: Tables) -> Geometry:
        (down, across), (height, width) = self.axes[:: self.order], self.block[3:][:: self.order]
        row_step = self.pitch * (down.stride if height > 1 else 1)
        column_step = across.stride if width > 1 else 1
        outputs = np.add.outer(np.arange(height) * row_step, np.arange(width) * column_step)
        wanted = np.zeros(self.cells, np.int8)
        wanted[outputs] = 1
        return Geometry(
            filter=self.filter,
            rows=self.lines,
            pitch=self.pitch,
            cells=self.cells,
            end=int(outputs[-1, -1]) + 1,
            row_step=row_step,
            column_step=column_step,
            wanted=tables.add(wanted.view(np.int64)),
        )

    def scratch(self) -> tuple[Scratch, int]:
        """The places in it, and its size. Neighbours of x are read, so it is never at an end."""
        problem, plane = self.problem, self.staged.channels
        spectrum = transforms.spectrum_bytes(self.points, self.size)
        is_in_place = problem.inputs == self.block.outputs == 1
        scattered = self.most_inputs * size_of(Input) * problem.options.exact
        sizes = Scratch(
            spectra=problem.inputs * self.spectra * spectrum,
            product=0 if is_in_place else self.slicing.levels * spectrum,
            x=problem.inputs * plane,
            head=plane * problem.options.exact,
            tails=(1 + problem.types.is_complex) * self.sums.channels,
            magnitudes=plane * problem.options.exact,
            flags=self.cells,
            columns=self.pitch,
            pending=size_of(Pending) + max(8 * plane // VECTOR_BYTES, scattered),
            strips=self.strips_bytes,
            notes=NOTES_BYTES,
        )
        # Vectors that start in an array may end a little past it.
        padded = (round_up(size + 2 * VECTOR_BYTES, LINE_BYTES) for size in sizes)
        *places, end = itertools.accumulate(padded, initial=0)
        scratch = Scratch(*places)
        return scratch._replace(product=scratch.spectra) if is_in_place else scratch, end

    def staging(self, tables: Tables) -> Address:
        x, slides, types = self.problem.x, self.problem.slides, self.problem.types
        rows, columns = (
            staging.Line(
                cells=cells,
                step=slide.dilation if slide.taps > 1 else 1,
                advance=axis.stride,
                runs=(Run(-slide.before, 0, slide.taps - 1),),
                tap_cells=(),
            )
            for slide, axis, cells in zip(slides, self.axes, self.shape[2:], strict=True)
        )
        return staging.staging(tables, x, slides, (rows, columns), self.staged, types, self.dtype)

    def finishing(self, tables: Tables) -> Address:
        out, (down, across) = self.problem.out, self.axes
        images, channels, rows, columns = out.strides
        spaced = Axes(images, channels, rows * down.spacing, columns * across.spacing)
        phase = dataclasses.replace(self.problem, out=out._replace(strides=spaced))
        return staging.finishing(tables, phase, self.sums, self.dtype)
