"""The direct sum of one block: stage its input, sweep tiles over it, finish its output."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import Cell, Value, constant, loop, maximum, minimum, select, when
from ...rules.axes import Axes, offset
from ...rules.summation import Partial
from ..engine.blocks import Grid, locate
from ..engine.copy import Copy
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, task_routine
from ..engine.pack import first_panel
from ..engine.prefetch import STREAMS_BYTES, Ahead, start_streams
from ..engine.records import call_routine, load_record, store_record
from ..engine.stage import stage
from ..engine.tiles import SITE_BYTES, TAP_BYTES, Operands, Site, Sweep


class Region(NamedTuple):
    """A rectangle of outputs that skip the same taps, because those fall in zero padding."""

    top: int
    bottom: int
    left: int
    right: int
    taps: Address  # a `Tap` for each channel of a partial sum, kernel column and row that count
    first_column: int  # the kernel columns that count
    end_column: int
    first_partial: int  # the column where the partial sum that holds the first of them begins
    column_taps: int  # entries for each
    depth: int  # see `Sweep`


class Siting(NamedTuple):
    """How a block is covered with sites."""

    rows: int  # in each site
    lanes: int
    period: int  # channels that take turns along a vector; 0 if a vector holds just one
    joins_columns: int  # whether such a vector runs on into the next pixel
    size: int
    x: Axes  # strides between neighbouring outputs
    out: Axes


class Direct(NamedTuple):
    grid: Grid
    inputs: int  # channels in each group
    partial: Partial
    staging: Address  # 0 if tiles read x in place,
    x_shift: int  # this far from a block's origin
    finishing: Address
    clear: Routine  # a copy that zeroes the staged bytes which tiles read and nothing writes; or 0
    zero: Address
    fills_zeros: int  # whether that leaves the fill in place too
    skips_all: int  # whether the regions read none of the fill
    staged_bytes: int
    sums_bytes: int  # 0 if the sums are made in the output itself
    siting: Siting
    regions: Address  # the first covers everything and skips nothing; the rest tile the output
    region_count: int
    tile: Routine
    width: int  # output channels in a panel of weights
    panel_bytes: int
    channel_bytes: int  # of one input channel's weights in a panel
    group_step: Operands
    line_step: Operands
    ahead: Ahead
    weights_ahead: int  # see `Sweep`
    if_not_finite: Address = 0  # another `Direct`, if this one must skip padding


def _list_sites(s: Any, region: Any, at: Any, size: Any, sites: Value, count: Cell) -> None:
    """Append the sites of a block's part in `region`."""
    top, bottom = maximum(region.top - at.rows, 0), minimum(region.bottom - at.rows, size.rows)
    left = maximum(region.left - at.columns, 0)
    columns = minimum(region.right - at.columns, size.columns) - left
    interleaved = s.period > 0
    by_pixel = interleaved & s.joins_columns.equals(0)
    length = select(by_pixel, size.groups, columns * maximum(s.period, 1))
    x_step, out_step = (select(interleaved, s.size, strides.columns) for strides in (s.x, s.out))
    for image in loop(0, size.images):
        for row in loop(top, bottom, s.rows):
            for column in loop(left, left + select(by_pixel, columns, 1)):
                x, out = (offset((image, 0, row, column), strides) for strides in (s.x, s.out))
                for i in loop(0, length, s.lanes):
                    channel = Cell(constant(0))
                    with when(interleaved):
                        channel.value = i % s.period
                    place = x + i * x_step, channel.value * s.size, out + i * out_step
                    store_record(sites, Site(*place, length - i, bottom - row), count.value)
                    count.value += 1


def _recall(job: Any, scratch: Value, at: Any, size: Any) -> tuple[Value, Value, Value]:
    """Whether this is the thread's first block, or has its last one's shape, or its place too."""
    whole, memo = job.grid.whole, scratch - MEMO_BYTES
    shape = size.images
    for side, limit in zip(size[2:], whole[2:], strict=True):
        shape = shape * (limit + 1) + side
    place = at.rows * whole.columns + at.columns
    last_shape, last_place = load_record(memo, int), load_record(memo, int, 1)
    store_record(memo, (shape, place))
    same_shape = shape.equals(last_shape)
    return last_shape.equals(0), same_shape, same_shape & place.equals(last_place)


@task_routine("x", "weights", "out")
def direct(task: Any) -> None:
    # A tap in zero padding adds nothing, unless its weight is NaN or infinite.
    is_finite, other = (
        load_record(task.weights, int).equals(0),
        load_record(task.details, Direct).if_not_finite,
    )
    job = load_record(select(is_finite | other.equals(0), task.details, other), Direct)
    siting, staged = job.siting, task.scratch
    at, size = locate(job.grid, task.number)
    is_first, same_shape, same_place = _recall(job, task.scratch, at, size)

    skips = (job.region_count > 1) & is_finite
    clears = is_first & job.clear.differs(0)
    with when(clears):
        cells, strides = Axes(1, 1, 1, job.staged_bytes // siting.size), Axes(0, 0, 0, siting.size)
        call_routine(job.clear, Copy(cells, job.zero, Axes(0, 0, 0, 0), staged, strides))
    start = Axes(at.images, at.groups * job.inputs, at.rows, at.columns)
    shape = Axes(size.images, size.groups * job.inputs, size.rows, size.columns)
    has_fill = same_place | (clears & (job.fills_zeros > 0)) | (skips & (job.skips_all > 0))
    with when(job.staging.differs(0)):
        stage(job.staging, task.x, staged, start, shape, keep_fill=has_fill)
    x = select(job.staging.differs(0), staged, task.x + offset(at, job.ahead.x_step) + job.x_shift)

    start = start._replace(channels=at.groups * job.grid.whole.outputs + at.outputs)
    shape = shape._replace(channels=size.groups * size.outputs)
    sums = select(
        job.sums_bytes > 0, staged + job.staged_bytes, task.out + offset(start, siting.out)
    )
    streams = staged + job.staged_bytes + job.sums_bytes
    site_ends = streams + STREAMS_BYTES
    sites = site_ends + 8 * (job.region_count + 1)

    regions = select(skips, 1, 0), select(skips, job.region_count, 1)
    with when(~select(skips, same_place, same_shape)):
        count = Cell(constant(0))
        store_record(site_ends, 0, regions[0])
        for index in loop(*regions):
            _list_sites(siting, load_record(job.regions, Region, index), at, size, sites, count)
            store_record(site_ends, count.value, index + 1)

    def sum_region(index: Value, start: Operands, bias: Value, channel: Value, left: Value) -> None:
        """Add to a region the partial sums that begin at input channel `channel`."""
        region, cut = load_record(job.regions, Region, index), job.partial.columns
        first_site, end_site = (load_record(site_ends, int, index + i) for i in (0, 1))
        channels = minimum(job.partial.channels, job.inputs - channel)
        # Even a region with no taps needs one sweep, which stores the bias.
        end = maximum(region.end_column, region.first_partial + 1)
        for column in loop(region.first_partial, select(end_site > first_site, end, 0), cut):
            checkpoint(task.watch)
            skipped = maximum(column - region.first_column, 0)
            columns = minimum(column + cut, region.end_column) - region.first_column - skipped
            sweep = Sweep(
                start=start,
                bias=bias,
                sites=sites + first_site * SITE_BYTES,
                site_count=end_site - first_site,
                taps=region.taps + skipped * region.column_taps * TAP_BYTES,
                tap_count=channels * columns * region.column_taps,
                is_first=channel.equals(0) & column.equals(region.first_partial),
                is_last=(channel + channels).equals(job.inputs) & (column + cut >= end),
                channels=left,
                groups=select(siting.period > 0, 1, size.groups),
                group_step=job.group_step,
                line_step=job.line_step,
                depth=region.depth,
                streams=streams,
                stream_count=job.ahead.streams,
                weights_ahead=job.weights_ahead,
            )
            call_routine(job.tile, sweep)

    start_streams(job.ahead, job.grid, task, at, streams)
    weights = first_panel(task.weights) + at.groups * job.group_step.weight
    for output in loop(0, size.outputs, job.width):
        panel = weights + (at.outputs + output) // job.width * job.panel_bytes
        bias, out = panel + job.inputs * job.channel_bytes, sums + output * siting.out.channels
        for channel in loop(0, job.inputs, job.partial.channels):
            first = Operands(
                x + channel * siting.x.channels, panel + channel * job.channel_bytes, out
            )
            for index in loop(*regions):
                sum_region(index, first, bias, channel, size.outputs - output)

    finish(job.finishing, sums, task.out, start, shape)
