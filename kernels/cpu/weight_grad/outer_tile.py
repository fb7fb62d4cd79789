"""The convolution's outer tile with its roles turned: a site is a weight, and a tap is a pixel."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import loop, when
from ...rules.axes import offset
from ..engine.compiler import traced_routine
from ..engine.interrupts import checkpoint
from ..engine.records import call_routine, load_record, store_record
from ..engine.target import VECTOR_BYTES
from ..engine.tiles import TAP_BYTES, Operands, Sweep, Tap
from .splits import Products

CHAIN_PIXELS = 128  # in one partial sum, at most; it is part of the order of summation


class TapShift(NamedTuple):
    """Where one tap of the kernel lies in the staged input, and in the sums."""

    x: int
    sums: int


class OuterTiling(NamedTuple):
    tile: Routine
    width: int  # channels in its lanes
    sites: Address
    sites_per_channel: int
    shifts: Address  # it sweeps once for each
    shift_count: int


@traced_routine(Products)
def outer_sweeps(job: Any, across_inputs: bool) -> None:
    tiling, block, chunk = load_record(job.tiling, OuterTiling), job.block, job.chunk
    # One factor is broadcast, and the other has its channels in the lanes.
    factors = (job.x, block.rows), (job.grad, block.outputs)
    (scalars, others), (vectors, channels) = factors[::-1] if across_inputs else factors

    table = job.scratch  # of the chunk's pixels
    with when(job.has_new_shape > 0):
        for image in loop(0, chunk.images):
            for row in loop(0, chunk.rows):
                for column in loop(0, chunk.columns):
                    pixel = (offset((image, 0, row, column), f.strides) for f in (scalars, vectors))
                    index = (image * chunk.rows + row) * chunk.columns + column
                    store_record(table, Tap(*pixel), index)

    pixels = chunk.images * chunk.rows * chunk.columns
    chains = (pixels + CHAIN_PIXELS - 1) // CHAIN_PIXELS
    group_step = Operands(
        others * scalars.strides.channels,
        channels * vectors.strides.channels,
        block.outputs * job.sums.strides.images,
    )
    for lane in loop(0, channels, tiling.width):
        for chain in loop(0, chains):
            checkpoint(job.watch)
            first, end = (pixels * (chain + i) // chains for i in (0, 1))
            for index in loop(0, tiling.shift_count):
                shift = load_record(tiling.shifts, TapShift, index)
                skipped = lane * vectors.strides.channels
                starts = (
                    vectors.address + shift.x + skipped,
                    job.sums.address + shift.sums + skipped,
                )
                sweep = Sweep(
                    start=Operands(scalars.address, *starts),
                    bias=vectors.address,  # read, but never added
                    sites=tiling.sites,
                    site_count=others * tiling.sites_per_channel,
                    taps=table + first * TAP_BYTES,
                    tap_count=end - first,
                    is_first=(job.is_first > 0) & chain.equals(0),
                    is_last=0,
                    channels=channels - lane,
                    groups=block.groups,
                    group_step=group_step,
                    line_step=Operands(0, 0, VECTOR_BYTES),
                    depth=1,
                )
                call_routine(tiling.tile, sweep)
