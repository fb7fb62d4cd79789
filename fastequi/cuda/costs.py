"""Estimate a kernel's time from what each block asks of a multiprocessor.

The rates are an H100's published ones. They only rank tiles, and no result depends on them.
"""

import math
from typing import NamedTuple

from ..kernels.cuda.block import WARP

CLOCK = 1.7e9
SECTOR_BYTES = 32
_ISSUES = 4  # warp instructions in a cycle; a float64 multiply-add takes two turns
_CACHE_BYTES = 24  # between L2 and one multiprocessor, in a cycle
_LATENCY = 700  # cycles for which a block waits on a round of global loads
_REGISTERS = 512  # for each lane of each of those four schedulers
_SPARE_REGISTERS = 24
_SHARED_BYTES = 200 << 10
_BUSY_WARPS = 8  # fewer leave gaps between dependent instructions


class Demand(NamedTuple):
    """One block's needs. Counts are for each of its threads."""

    threads: int
    registers: int
    shared_bytes: int
    instructions: float
    memory_turns: float  # passes through the banks of shared memory and L1
    cache_bytes: float  # for the whole block
    waits: int

    def fitting(self, registers: int) -> int:
        """Blocks that fit a multiprocessor, up to what the smallest GPU holds."""
        warps = min(_ISSUES * (_REGISTERS // min(registers, 256)), 1024 // WARP)
        return max(1, warps * WARP // self.threads)

    @property
    def resident(self) -> int:
        """What the compiler is asked for. A spill would cost more than one block fewer."""
        return self.fitting(self.registers + _SPARE_REGISTERS)


def cycles(demand: Demand, blocks: int, multiprocessors: int) -> float:
    warps, queue = demand.threads / WARP, math.ceil(blocks / multiprocessors)
    together = min(
        demand.fitting(demand.registers), _SHARED_BYTES // demand.shared_bytes, max(queue, 1)
    )
    uses = (
        warps * demand.instructions / _ISSUES * max(1, _BUSY_WARPS / (warps * together)) ** 0.5,
        warps * demand.memory_turns,
        demand.cache_bytes / _CACHE_BYTES,
    )
    # Within a block, copying and summing take turns. Other blocks fill the gaps.
    busy = max(uses) + (sum(uses) - max(uses)) / (1 + together)
    waiting = demand.waits * _LATENCY
    idle = waiting / together * waiting / (waiting + (together - 1) * busy)
    return max(queue, 1) * (busy + idle)


def sector_bytes(count: float, stride: int, size: int) -> float:
    """The traffic for a run of elements `stride` bytes apart, which starts anywhere in a sector."""
    return (count - 1) * min(max(abs(stride), size), SECTOR_BYTES) + SECTOR_BYTES
