"""Run a gradient's `Program` on the CPU."""

import functools
import math
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from ..cuda.work import check_no_stream, on_host
from ..dispatch import dispatch
from ..interop.arrays import NUMPY, Origin, on_cpu
from ..kernels.cpu.engine.blocks import Extent, Grid
from ..kernels.cpu.engine.records import Tables
from ..kernels.cpu.engine.target import LINE_BYTES
from ..kernels.cpu.transposed.fold import Fold, fold
from ..kernels.cpu.transposed.lockstep import Member, Members, address_reader, together
from ..problem.arrays import Array, DeviceArray, Spec
from ..problem.geometry import ceil_div, round_up
from ..problem.weights import real_weights
from ..program.schedule import Schedule
from ..program.steps import (
    FIRST_BUFFER,
    GRAD_OUTPUT,
    INPUT,
    OUT,
    Convolutions,
    Folding,
    Piece,
    Program,
    Taps,
)
from .engine import jobs
from .engine.regrouping import taps_preparer
from .transposed import buffered
from .transposed.depthwise import can_weave, woven_schedule

_FOLD_CELLS = 8192  # in one task
_Shared = MutableMapping[Hashable, Any] | None
_Prepare = Callable[[Any, Any, _Shared], Array]  # of the weight and the bias


class _Launch(NamedTuple):
    run: Callable[[Any, Any, Any], None]
    source: int
    weights: int | None  # an array's number; None for what `prepare` made
    target: int
    keep_alive: Any
    prepare: _Prepare | None = None


class _Addresses(np.ndarray):
    """The addresses of some arrays, which it keeps alive."""

    arrays: list[Array]


class CpuProgram:
    def __init__(
        self, program: Program, weight: Spec | None, device: str | None, available: int
    ) -> None:
        self.result, self._buffers = program.result, program.buffers
        self._weight, self._device, self._available = weight, device, available
        self._launches = []
        for step in program.steps:
            if isinstance(step, Convolutions):
                self._launches.append(self._convolutions(step))
            elif isinstance(step, Folding):
                self._launches.append(self._folding(step))
            else:
                self._launches.append(_Launch(step.sums.run, INPUT, GRAD_OUTPUT, step.target, step))

        is_single = [launch[1:4] for launch in self._launches] == [(INPUT, None, OUT)]
        # `run(x, prepared[0], out)` for NumPy arrays, if one launch is the whole program.
        self.shortcut = self._launches[0].run if is_single else None

    def _convolutions(self, step: Convolutions) -> _Launch:
        weave, available = step.whole, self._available
        if weave and can_weave(weave):
            taps = Taps(range(weave.problem.rows.taps), range(weave.problem.columns.taps))
            piece = Piece(weave.problem, taps, step.pieces[0].has_bias)
            return self._launch(step, [piece], [woven_schedule(weave, available)])
        schedule = functools.cache(lambda problem: dispatch(problem, available))
        plan = weave and buffered.merged(weave, step.pieces, available)
        pieces = plan.pieces if plan else step.pieces
        launch = self._launch(step, pieces, [schedule(piece.problem) for piece in pieces])
        if not plan:
            return launch

        work = buffered.interleaving(plan, weave.problem.out, available)
        (interleave, *_), convolve = jobs.launcher(work), launch.run
        size, address_of = plan.buffer_bytes + LINE_BYTES, address_reader()

        def run(y: Any, weights: Any, out: Any) -> None:
            buffer = np.empty(size, np.uint8)
            buffer = buffer[-address_of(buffer) % LINE_BYTES :]
            convolve(y, weights, buffer)
            interleave(buffer, buffer, out)

        return launch._replace(run=run, keep_alive=(launch.keep_alive, work))

    def _launch(
        self, step: Convolutions, pieces: list[Piece], schedules: list[Schedule]
    ) -> _Launch:
        preparers = list(map(self._preparer, pieces, schedules))
        if len(pieces) == 1 and not pieces[0].offset:
            return _Launch(
                schedules[0].run, step.source, None, step.target, schedules, preparers[0]
            )

        tables, workspaces, end = Tables(), {}, 0
        for schedule in schedules:
            if schedule.job not in workspaces:
                workspaces[schedule.job] = end
                end += schedule.scratch_bytes // schedule.threads
        members = [
            Member(s.job, p.offset, workspaces[s.job])
            for s, p in zip(schedules, pieces, strict=True)
        ]
        tasks, workers = max(s.tasks for s in schedules), max(s.threads for s in schedules)
        details = Members(tables.add(members), len(members), tasks)
        cycles = sum(s.cycles for s in schedules)
        blocking = jobs.spread(tasks, 0, 1)._replace(threads=workers, cycles=cycles)
        run, *_ = jobs.launcher(jobs.Work(together(), details, tables, blocking, end))

        address_of = address_reader()

        def prepare_all(weight: Any, bias: Any, shared: _Shared) -> Array:
            prepared = [prepare(weight, bias, shared) for prepare in preparers]
            addresses = _Addresses(len(prepared), np.int64)
            addresses[:] = list(map(address_of, prepared))
            addresses.arrays = prepared
            return addresses

        return _Launch(run, step.source, None, step.target, (schedules, tables), prepare_all)

    def _preparer(self, piece: Piece, schedule: Schedule) -> _Prepare:
        problem, taps, has_bias, _ = piece
        if not isinstance(taps, Taps):
            unbiased = schedule.prepare(*real_weights(problem, taps, None))
            return lambda _, bias, shared: (
                schedule.prepare(*real_weights(problem, taps, bias))
                if has_bias and bias is not None
                else unbiased
            )
        assert self._weight
        key = schedule.preparation, problem.types, taps
        make = taps_preparer(taps, self._weight, schedule)

        def prepare(weight: Array, bias: Any, shared: _Shared) -> Any:
            ready = shared.get(key) if shared else None
            if ready is None:
                ready = make(weight, bias if has_bias else None)
                if shared is not None:
                    shared[key] = ready
            return ready

        return prepare

    def _folding(self, step: Folding) -> _Launch:
        tables, (images, channels) = Tables(), step.planes
        cells = sum(addition.cells for addition in step.additions)
        block = round_up(ceil_div(_FOLD_CELLS, cells), 16 if channels > 16 else 1)
        grid = Grid(
            Extent(1, images, channels, 1, 1), Extent(1, ceil_div(block, channels), block, 1, 1)
        )
        details = Fold(grid, tables.add(step.additions), len(step.additions))
        blocking = jobs.spread(
            math.prod(map(ceil_div, *grid)), images * channels * cells, self._available
        )
        run, *_ = jobs.launcher(jobs.Work(fold(step.size), details, tables, blocking))
        return _Launch(run, FIRST_BUFFER, FIRST_BUFFER, OUT, tables)

    def prepare(self, weight: Any, bias: Any = None, shared: _Shared = None) -> list[Any]:
        """The weights for `run`. `shared` holds what other programs made of them, with no bias."""
        return [step.prepare and step.prepare(weight, bias, shared) for step in self._launches]

    def run_once(self, x: Any, weight: Any, bias: Any, out: Any, origin: Origin) -> None:
        if type(weight) is DeviceArray or type(bias) is DeviceArray:
            weight, bias = on_cpu(weight), on_cpu(bias)
        if self.shortcut and origin.device is None and origin.stream is None:
            self.shortcut(x, self._launches[0].prepare(weight, bias, None), out)  # type: ignore[misc]
        else:
            self.run(x, None, self.prepare(weight, bias), out, origin)

    def run(self, x: Any, grad_output: Any, prepared: list[Any], out: Any, origin: Origin) -> None:
        if origin.device is not None:
            on_host(
                origin, lambda x, y, out: self.run(x, y, prepared, out, NUMPY), x, grad_output, out
            )
            return
        if origin.stream is not None:
            check_no_stream(self._device, origin)
        arrays = [x, grad_output, out]
        for size in self._buffers:
            arrays.append(np.empty(size, np.uint8))
        for (run, source, weights, target, _, _), ready in zip(
            self._launches, prepared, strict=True
        ):
            run(arrays[source], ready if weights is None else arrays[weights], arrays[target])
