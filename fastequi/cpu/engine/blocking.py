"""Choose the block of output that one task computes."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.target import L1_BYTES, L2_BYTES
from ...problem.geometry import ceil_div, round_up
from ..costs import PRICES
from . import threads

LONGEST_TASK = 5e6  # cycles; Ctrl-C waits for tasks, since a checkpoint would slow their loops
_LATENESS = 0.35  # threads run unevenly, so the last one ends this part of a task late
_MOST_RESERVED = 8 << 20
_PATIENCE = 2  # splits that bring nothing before the search ends


class Cost(NamedTuple):
    cycles: float
    scratch_bytes: int  # and those of the arrays that a task passes over again
    reserved_bytes: int = 0  # scratch for rare cases, which takes memory but no cache


class Blocking(NamedTuple):
    block: Extent
    tasks: int
    threads: int
    cycles: float  # until the last thread ends


def tile_count(outputs: int, spacing: int, length: int) -> int:
    """How many starts `blocks.tile_starts` gives."""
    whole, rest = divmod(outputs, spacing * length)
    return whole * spacing + min(rest, spacing)


def finish_time(cycles: float, tasks: int, workers: int, fullness: float = 1) -> float:
    """When the last thread ends. A whole task takes `cycles`; the mean is `fullness` of one."""
    rounds = max(1, (tasks * fullness + -tasks % workers) / workers)
    return cycles * (rounds + _LATENESS * (workers > 1)) + PRICES.launches * (workers > 1)


def choose_blocks(
    whole: Extent,
    grain: Extent,
    cost: Callable[[Extent], Cost],
    available: int,
    largest: Extent | None = None,
    longest: float = math.inf,
    most_bytes: int = L2_BYTES,
) -> Blocking:
    """Halve the block along whichever axis ends the job soonest, while that helps.

    A block's sides are multiples of `grain`, or whole, and at most `largest`. `cost` prices one
    block on one thread, and `longest` bounds that price. Scratch beyond `most_bytes` raises the
    price in proportion, and a block with twice as much is divided whatever that costs.
    """
    cost = functools.cache(cost)
    is_empty = whole.images == 0
    whole = whole._replace(images=max(whole.images, 1))
    workers = threads.worthwhile(cost(whole).cycles, available)

    grains = math.prod(map(ceil_div, whole, grain))

    def judge(block: Extent) -> Blocking:
        cycles, scratch_bytes, _ = cost(block)
        cycles = cycles * max(1, scratch_bytes / most_bytes) + PRICES.tasks
        tasks = math.prod(map(ceil_div, whole, block))
        fullness = grains / math.prod(map(ceil_div, block, grain)) / tasks
        used = min(workers, tasks)
        return Blocking(block, tasks, used, finish_time(cycles, tasks, used, fullness))

    def is_allowed(block: Extent, most_scratch: int) -> bool:
        cycles, scratch_bytes, reserved = cost(block)
        return cycles <= longest and scratch_bytes <= most_scratch and reserved <= _MOST_RESERVED

    best = current = judge(Extent(*map(min, whole, (max(side, 1) for side in largest or whole))))
    # One thread gains nothing from dividing what fits the first-level cache.
    wasted = _PATIENCE if workers == 1 and is_allowed(best.block, L1_BYTES) else 0
    while wasted < _PATIENCE and (halves := list(_halves(whole, current.block, grain))):
        current = min(map(judge, halves), key=lambda blocking: blocking.cycles)
        is_better = current.cycles < best.cycles or not is_allowed(best.block, 2 * most_bytes)
        best, wasted = (current, 0) if is_better else (best, wasted + 1)
    return best._replace(tasks=0, threads=1) if is_empty else best


def _halves(whole: Extent, block: Extent, grain: Extent) -> Iterator[Extent]:
    for axis, (total, side, unit) in enumerate(zip(whole, block, grain, strict=True)):
        half = round_up(ceil_div(total, 2 * ceil_div(total, side)), unit)
        # A block's output channels must be consecutive, so only a single group is divided.
        if half < side and (axis > 0 or block.groups == 1):
            yield Extent._make((*block[:axis], half, *block[axis + 1 :]))
