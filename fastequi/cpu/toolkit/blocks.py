"""Choose a task's block, for operations that treat each channel apart."""

from collections.abc import Callable

from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.rules.axes import Axes
from ..costs import Counts
from ..engine.blocking import LONGEST_TASK, Blocking, Cost, choose_blocks


def channel_blocks(
    shape: Axes, grain: Axes, count: Callable[[Counts, Axes], int], available: int, images: int = 0
) -> tuple[Grid, Blocking]:
    """`count` adds a block's work and returns the bytes that it reuses. `images` bounds a block."""

    def cost(block: Extent) -> Cost:
        counts = Counts()
        kept_bytes = count(counts, Axes(*block[1:]))
        return Cost(counts.cycles, kept_bytes)

    whole = Extent(1, *shape)
    largest = whole._replace(images=images or shape.images)
    blocking = choose_blocks(whole, Extent(1, *grain), cost, available, largest, LONGEST_TASK)
    return Grid(whole, blocking.block), blocking
