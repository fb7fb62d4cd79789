"""Plan the equivariance toolkit's operations on a GPU."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..cpu.toolkit.local import filter_of
from ..kernels.cuda import planes, windows
from ..kernels.cuda.images import Frame, Style, Window
from ..kernels.rules import reductions
from ..problem.arrays import DeviceArray
from ..problem.convolution import Problem
from ..problem.dtypes import format_of
from ..problem.geometry import ceil_div
from ..program.schedule import Schedule
from .driver import Gpu
from .frames import style_and_frame
from .work import Work

# Of the call's `Work`, x, whatever takes the place of weights, and out.
Launcher = Callable[[Work, DeviceArray, Any, DeviceArray], None]

_CELLS_PER_THREAD, _MOST_BANDS, _BLOCKS_PER_MULTIPROCESSOR = 8, 256, 8


class Runner:
    """What `Schedule.on_gpu` holds for one of the toolkit's operations."""

    def __init__(self, operation: str, problem: Problem, gpu: Gpu) -> None:
        self._gpu = gpu
        plan = _whole_planes if operation.startswith("global") else _windows
        self._launch = plan(operation, problem, gpu)

    def run(self, x: Any, weights: Any, out: Any, stream: int | None) -> None:
        with Work(self._gpu, stream) as work:
            target, source = work.write(out), work.read(x)
            self._launch(work, source, weights, target)


def schedule(operation: str, problem: Problem, gpu: Gpu) -> Schedule:
    runner: Any = Runner(operation, problem, gpu)
    threads, device = windows.THREADS, f"cuda:{gpu.index} ({gpu.name})"
    return Schedule(
        problem, device, operation, threads, 0, 0, None, lambda *_: None, runner.run, on_gpu=runner
    )


def _described(operation: str, problem: Problem) -> tuple[Style, Frame]:
    types, slides = problem.types, problem.slides
    if operation in ("translate", "downsample", "upsample"):  # which move bits as they are
        types = types._replace(precision=types.precision if types.is_complex else types.result)
    work = problem.sum_type if operation == "locally connected" else types.precision
    style, frame = style_and_frame(problem.x, problem.out, slides, types, work)
    # Windows are arguments here, so one kernel serves them all.
    rows, columns = (Window(0, 0, 1, window.mode) for window in (style.rows, style.columns))
    wide = style.wide or math.prod(problem.x.shape[2:]) >= 2**31
    height, width = problem.out.shape[2:]
    return style._replace(rows=rows, columns=columns, wide=wide), frame._replace(
        rows=frame.rows._replace(outputs=height), columns=frame.columns._replace(outputs=width)
    )


def _windows(operation: str, problem: Problem, gpu: Gpu) -> Launcher:
    style, frame = _described(operation, problem)
    out, threads = problem.out, windows.THREADS
    channels = out.shape.channels * style.write_parts
    blocks = ceil_div(math.prod(out.shape._replace(channels=channels)), threads)
    details = channels, out.is_interleaved, *problem.options.stride, filter_of(problem)

    def launch(work: Work, x: DeviceArray, weights: Any, out: DeviceArray) -> None:
        tables, moved = [0, 0], frame
        if operation in ("max", "average"):
            kernel = windows.pool(style, operation == "average", threads=threads)
        elif operation == "locally connected":
            kernel = windows.locally_connected(style, threads=threads)
            tables = [work.read(array).address for array in weights]
        elif operation == "translate":
            down, right = weights.tolist()
            is_far = max(abs(down), abs(right), frame.rows.size, frame.columns.size) >= 2**29
            kernel = windows.move(
                style._replace(wide=style.wide or is_far), operation, threads=threads
            )
            moved = frame._replace(
                rows=frame.rows._replace(before=frame.rows.before + down),
                columns=frame.columns._replace(before=frame.columns.before + right),
            )
        else:
            kernel = windows.move(style, operation, threads=threads)
            tables[0] = work.read(weights).address
        work.launch(
            kernel,
            blocks,
            windows.Windows(x.address, out.address, tables[0], tables[1], moved, *details),
        )

    return launch


def _whole_planes(operation: str, problem: Problem, gpu: Gpu) -> Launcher:
    style, frame = _described(operation, problem)
    (images, channels, height, width), threads = problem.x.shape, planes.THREADS
    channels, area = channels * style.read_parts, height * width
    count, reduction = images * channels, reductions.Reduction(operation, style.reads[-1])

    # Neighbouring threads read neighbouring values: a pixel's channels, or a plane's cells.
    together = min(32, 1 << (channels - 1).bit_length()) if problem.x.is_interleaved else 1
    sharers = min(threads // together, 1 << (area // _CELLS_PER_THREAD).bit_length())
    groups = ceil_div(count, threads // sharers)
    wanted = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors, max(groups, 1))
    bands = min(_MOST_BANDS, wanted, ceil_div(area, sharers * _CELLS_PER_THREAD))
    details = channels, count, bands, sharers, problem.x.is_interleaved, reductions.step_bits(area)
    passes = (False, True)[: 1 + reduction.has_sums]
    sweeps = [planes.sweep(style, reduction, adds, threads=threads) for adds in passes]
    conclude = planes.conclude(reduction, format_of(problem.out.dtype), threads=threads)

    def launch(work: Work, x: DeviceArray, weights: Any, out: DeviceArray) -> None:
        states = work.scratch((reductions.STATE_WORDS, bands, count), np.dtype(np.int64))
        arguments = planes.Planes(x.address, out.address, states.address, frame, *details)
        for kernel in sweeps:
            work.launch(kernel, groups * bands, arguments)
        work.launch(conclude, ceil_div(count, threads), arguments)

    return launch
