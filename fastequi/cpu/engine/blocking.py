"""Choose the block of output that one task computes."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.target import L1_BYTES, L2_BYTES
from ...problem.geometry import ceil_div, round_up
from . import threads

LONGEST_TASK = 5e6  # cycles; Ctrl-C waits for tasks, since a checkpoint would slow their loops
_TASK_CYCLES = 300
_LAUNCH_CYCLES = 5000
_LATENESS = 0.15
_PATIENCE = 3  # splits that bring nothing before the search ends


class Cost(NamedTuple):
    cycles: float
    scratch_bytes: int


class Blocking(NamedTuple):
    block: Extent
    tasks: int
    threads: int
    cycles: float  # until the last thread ends


def least_wasteful(vectors: int, most: int) -> int:
    """The tile width that covers so many vectors with the fewest to spare, and then the widest."""
    widths = range(min(vectors, 2), min(vectors, most) + 1)
    return min(widths, key=lambda width: (round_up(vectors, width), -width))


def tile_count(outputs: int, spacing: int, length: int) -> int:
    """How many starts `blocks.tile_starts` gives."""
    whole, rest = divmod(outputs, spacing * length)
    return whole * spacing + min(rest, spacing)


def finish_time(cycles: float, tasks: int, workers: int, fullness: float = 1) -> float:
    """When the last thread ends. A whole task takes `cycles`; the mean is `fullness` of one."""
    rounds = max(1, (tasks * fullness + -tasks % workers) / workers)
    # Threads start and run unevenly, so the last one ends a part of a task late.
    return cycles * (rounds + _LATENESS * (workers > 1)) + _LAUNCH_CYCLES * (workers > 1)


def choose_blocks(
    whole: Extent,
    grain: Extent,
    cost: Callable[[Extent], Cost],
    available: int,
    largest: Extent | None = None,
    longest: float = math.inf,
) -> Blocking:
    """Halve the block along whichever axis ends the job soonest, while that helps.

    A block's sides are multiples of `grain`, or whole. `cost` prices one block on one thread, and
    scratch beyond the second-level cache slows it in proportion. `longest` bounds that price.
    """
    cost = functools.cache(cost)
    is_empty = whole.images == 0
    whole = whole._replace(images=max(whole.images, 1))
    workers = threads.worthwhile(cost(whole).cycles, available)

    def grains(extent: Extent) -> int:
        return math.prod(map(ceil_div, extent, grain))

    def judge(block: Extent) -> Blocking:
        cycles, scratch_bytes = cost(block)
        cycles = cycles * max(1, scratch_bytes / L2_BYTES) + _TASK_CYCLES
        tasks = math.prod(map(ceil_div, whole, block))
        fullness = grains(whole) / grains(block) / tasks
        return Blocking(
            block, tasks, min(workers, tasks), finish_time(cycles, tasks, workers, fullness)
        )

    best = current = judge(Extent(*map(min, whole, (max(side, 1) for side in largest or whole))))
    # One thread gains nothing from dividing what fits the first-level cache.
    price = cost(best.block)
    wasted = _PATIENCE * (
        workers == 1 and price.scratch_bytes <= L1_BYTES and price.cycles <= longest
    )
    while wasted < _PATIENCE and (halves := list(_halves(whole, current.block, grain))):
        current = min(map(judge, halves), key=lambda blocking: blocking.cycles)
        price = cost(best.block)
        is_too_large = price.scratch_bytes > 2 * L2_BYTES or price.cycles > longest
        is_better = current.cycles < best.cycles or is_too_large
        best, wasted = (current, 0) if is_better else (best, wasted + 1)
    return best._replace(tasks=0, threads=1) if is_empty else best


def _halves(whole: Extent, block: Extent, grain: Extent) -> Iterator[Extent]:
    for axis, (total, side, unit) in enumerate(zip(whole, block, grain, strict=True)):
        half = round_up(ceil_div(total, 2 * ceil_div(total, side)), unit)
        # A block's output channels must be consecutive, so only a single group is divided.
        if half < side and (axis > 0 or block.groups == 1):
            yield block._replace(**{Extent._fields[axis]: half})
