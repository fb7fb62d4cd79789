"""Lay out a block's padded input in scratch, and plan the way of its sums to the output."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.cpu.engine import copy, target
from ...kernels.cpu.engine.finish import Finishing, finisher
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import Run, StagedAxis, StagedDepth, Staging, stager
from ...kernels.cpu.engine.target import LINE_BYTES
from ...kernels.rules import padding
from ...kernels.rules.axes import Axes
from ...problem.arrays import View, read_formats
from ...problem.convolution import Problem
from ...problem.dtypes import DType, Types, format_of
from ...problem.geometry import Slide, ceil_div, round_up
from ..costs import Counts


class Line(NamedTuple):
    """One axis of a block in scratch."""

    cells: int
    step: int
    advance: int
    runs: tuple[Run, ...]
    tap_cells: tuple[int, ...]  # what each tap of the block's first output reads


@functools.lru_cache(256)
def dense_line(slide: Slide, outputs: int) -> Line:
    """Every padded position from the first that is read to the last."""
    taps = tuple(range(0, slide.span, slide.dilation))
    run = Run(-slide.before, 0, slide.span - 1)
    return Line((outputs - 1) * slide.stride + slide.span, 1, slide.stride, (run,), taps)


@functools.lru_cache(256)
def phased_line(slide: Slide, outputs: int) -> Line:
    """Only the positions that are read, with neighbouring outputs' side by side.

    Taps share a run if they are in the same phase of the stride and their reads overlap.
    """
    runs: list[Run] = []
    tap_cells, cells = {}, 0
    for reach in sorted(range(0, slide.span, slide.dilation), key=lambda r: r % slide.stride):
        position = reach - slide.before
        extra, phase = divmod(position - runs[-1].position, slide.stride) if runs else (0, 1)
        if phase or extra > runs[-1].extra + outputs:
            runs.append(Run(position, cells, extra := 0))
        runs[-1] = runs[-1]._replace(extra=extra)
        tap_cells[reach] = runs[-1].cell + extra
        cells = tap_cells[reach] + outputs
    return Line(cells, slide.stride, 1, tuple(runs), tuple(tap_cells[r] for r in sorted(tap_cells)))


def any_line(slide: Slide, outputs: int) -> Line:
    """The dense line, which is quicker to fill, unless under half of it would be read."""
    dense = dense_line(slide, outputs)
    return dense if dense.cells <= 2 * outputs * slide.taps else phased_line(slide, outputs)


def spread_out(size: int) -> int:
    """A pitch of at least `size` bytes whose multiples fall in different cache sets."""
    return size if size < 4 * LINE_BYTES else (ceil_div(size, LINE_BYTES) | 1) * LINE_BYTES


def planar_strides(shape: Axes, size: int, row_multiple: int = 1) -> Axes:
    row = round_up(shape.columns * size, row_multiple)
    row += LINE_BYTES * (row % (8 * LINE_BYTES) == 0)
    plane = spread_out(shape.rows * row)
    return Axes(shape.channels * plane, plane, row, size)


def interleaved_strides(shape: Axes, size: int, tight: bool = False) -> Axes:
    pixel = shape.channels * size if tight else spread_out(shape.channels * size)
    row = spread_out(shape.columns * pixel)
    return Axes(shape.rows * row, size, row, pixel)


def pixel_list_strides(shape: Axes, size: int) -> Axes:
    """Interleaved with no gap between rows, so a copy that turns a narrow map can join them."""
    pixel = spread_out(shape.channels * size)
    return Axes(shape.rows * shape.columns * pixel, size, shape.columns * pixel, pixel)


def count_copy(
    counts: Counts, shape: Sequence[Any], source: Axes, to: Axes, source_size: int, size: int
) -> None:
    """Count the work of `copy.copy` between these strides, which writes values of `size` bytes."""
    axes = sorted([(abs(t), abs(s), n) for n, s, t in zip(shape, source, to, strict=True) if n > 1])
    (pitch, step, length), *outer = axes or [(size, source_size, 1)]
    while outer and outer[0][:2] == (pitch * length, step * length):
        length *= outer.pop(0)[2]
    lanes, values = target.lanes(max(size, source_size, 4)), math.prod(shape)
    across = next((n for _, stride, n in outer if stride == source_size), 1)
    counts.calls += 1
    counts.masked_stores += values / length * (length % lanes > 0 and pitch == size)
    if pitch == size and step <= copy.LONGEST_STEP * source_size:
        counts.copied_vectors += values / length * ceil_div(length, lanes) * step / source_size
    elif pitch == size and min(across, lanes) * min(length, lanes) >= 2 * lanes:
        across *= next((n for _, stride, n in outer if stride == across * source_size), 1)
        squares = values / (length * across) * ceil_div(length, lanes) * ceil_div(across, lanes)
        counts.transposed_vectors += squares * lanes
    else:
        counts.single_values += values


def formats(*dtypes: DType) -> list[str]:
    """The formats that a value passes through, without repeats."""
    return [form for form, _ in itertools.groupby(map(format_of, dtypes))]


def copier(*dtypes: DType) -> int:
    """The routine that copies from the first type to the last, rounding to those between."""
    return _copier(formats(*dtypes))


def _reader(x: View, types: Types, staged: DType) -> int:
    return _copier(
        [form for form, _ in itertools.groupby(read_formats(x, types.precision, staged))]
    )


def _copier(forms: list[str]) -> int:
    widest = max(4, *(int(form[2:]) for form in forms))
    return copy.copy(target.lanes(widest), *forms)


def constants(tables: Tables, values: Any, precision: DType, stored: DType, pitch: int = 8) -> int:
    """The address of some values, `pitch` bytes apart."""
    step = pitch // stored.itemsize
    spaced = np.zeros(round_up(len(values) * step, 8), stored)
    with np.errstate(over="ignore"):
        spaced[: len(values) * step : step] = np.asarray(values, precision)
    return tables.add(spaced.view(np.int64))


def source_indices(slide: Slide) -> NDArray[np.int64]:
    """The index in x of each padded position, or FILLED."""
    indices, mode = np.arange(slide.padded) - slide.before, padding.mode_number(slide.mode)
    for at in np.flatnonzero((indices < 0) | (indices >= slide.size)):
        indices[at] = padding.source_index(int(indices[at]), slide.size, mode)
    return indices


def staging(
    tables: Tables,
    x: View,
    slides: tuple[Slide, ...],
    lines: tuple[Line, Line],
    strides: Axes,
    types: Types,
    staged: DType,
    joins_groups: bool = False,
) -> int:
    """The address of the `Staging` that fills these lines from `x`.

    With `joins_groups`, a volume's groups lie side by side, and its depths a channel apart.
    """

    def fills(slide: Slide) -> int:
        parts = [part for _, fill in slide.borders for part in (fill.real, fill.imag)]
        return constants(tables, parts, types.precision, staged)

    depth = StagedDepth(taps=0)
    if x.depth:
        slide = x.depth.slide
        group = slide.taps * x.depth.channels * (1 + types.reads_complex) * strides.channels
        depth = StagedDepth(
            group_step=staged.itemsize if joins_groups else group,
            taps=slide.taps,
            size=slide.size,
            mode=padding.mode_number(slide.mode),
            fill=fills(slide),
            stride=slide.stride,
            dilation=slide.dilation,
            before=slide.before,
            step=x.depth.stride,
            channels=x.depth.channels,
            outputs=slide.outputs,
            volume_step=x.depth.volume_stride,
        )
    rows, columns = (
        StagedAxis(
            size=slide.size,
            mode=padding.mode_number(slide.mode),
            fill=fills(slide),
            stride=slide.stride,
            step=line.step,
            advance=line.advance,
            runs=tables.add(line.runs),
            run_count=len(line.runs),
        )
        for slide, line in zip(slides, lines, strict=True)
    )
    record = Staging(
        stager=stager(),
        rows=rows,
        columns=columns,
        depth=depth,
        source=x.strides,
        staged=strides,
        parts=1 + types.reads_complex,
        imaginary=x.dtype.itemsize // 2 * (x.dtype.kind == "c"),
        convert=_reader(x, types, staged),
        fill=copy.fill(staged.itemsize),
        zero=tables.add([0]),
    )
    return tables.add(record)


def _finishers(problem: Problem, sum_type: DType) -> tuple[int, int]:
    """The activation's routine, or 0, and the copy from the sums to the output."""
    types, activation = problem.types, problem.options.activation
    return (
        copy.activate(activation, sum_type.itemsize, types.precision.itemsize) if activation else 0,
        copier(sum_type, types.precision, types.rounded, problem.out.dtype),
    )


def compile_staging(x: View, types: Types, staged: DType) -> None:
    stager(), copy.fill(staged.itemsize), _reader(x, types, staged)


def compile_finishing(problem: Problem, sum_type: DType) -> None:
    finisher(), _finishers(problem, sum_type)


def compile_transfers(problem: Problem, sum_type: DType) -> None:
    """Compile all that `staging` and `finishing` can ask for."""
    compile_staging(problem.x, problem.types, sum_type)
    compile_finishing(problem, sum_type)


def finishing(tables: Tables, problem: Problem, sums: Axes | None, sum_type: DType) -> int:
    """The address of a `Finishing`. `sums` are their strides in scratch, or None if in `out`."""
    out, types, (activate, convert) = problem.out, problem.types, _finishers(problem, sum_type)
    record = Finishing(
        finisher=finisher(),
        out=out.strides,
        sums=sums or out.strides,
        parts=1 + types.is_complex,
        imaginary=out.dtype.itemsize // 2,
        activate=activate,
        slope=constants(tables, [problem.options.slope], types.precision, types.precision),
        convert=convert if sums else 0,
    )
    return tables.add(record)
