"""The direct sum of one block: stage its input, sweep tiles over it, finish its output."""

from typing import NamedTuple

from .blocks import Extent, Grid, locate
from .compiler import helper, routine
from .copy import Axes, Copy
from .finish import Finish
from .launch import MEMO_BYTES, Task
from .pack import first_panel
from .records import invoke, read_integer, reader, write
from .stage import Stage
from .tiles import SITE_BYTES, TAP_BYTES, Operands, Site, Sweep


class Region(NamedTuple):
    """A rectangle of outputs that skip the same taps, because those fall in zero padding."""

    top: int
    bottom: int
    left: int
    right: int
    taps: int  # the address of its table
    unit_taps: int  # entries in that table for each unit of a `Stretch`


class Stretch(NamedTuple):
    """A partial sum: some units (channels, or columns of one channel) of every region's table."""

    x: int
    weight: int
    first_unit: int
    units: int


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
    stage: int
    staging: int
    finish: int
    finishing: int
    clear: int  # a copy that zeroes the staged bytes which tiles read and nothing writes; or 0
    zero: int
    staged_bytes: int
    sums_bytes: int  # 0 if the sums are made in the output itself
    siting: Siting
    regions: int  # the first covers everything and skips nothing; the rest tile the output
    region_count: int
    stretches: int
    stretch_count: int
    tile: int
    width: int  # output channels in a panel of weights
    panel_bytes: int
    bias_offset: int
    group_step: Operands
    line_step: Operands
    depth: int


_read_direct, _read_region, _read_stretch = reader(Direct), reader(Region), reader(Stretch)


@helper
def _list_sites(s: Siting, region: Region, at: Extent, size: Extent, sites: int, count: int) -> int:
    """Append the sites of a block's part in `region`, and return the new count."""
    top, bottom = max(region.top - at.rows, 0), min(region.bottom - at.rows, size.rows)
    left, right = max(region.left - at.columns, 0), min(region.right - at.columns, size.columns)
    lines, length, x_step, out_step = 1, right - left, s.x.columns, s.out.columns
    if s.period:
        lines, length = (1, length * s.period) if s.joins_columns else (length, size.groups)
        x_step = out_step = s.size
    for image in range(size.images):
        for row in range(top, bottom, s.rows):
            for column in range(left, left + lines):
                x = image * s.x.images + row * s.x.rows + column * s.x.columns
                out = image * s.out.images + row * s.out.rows + column * s.out.columns
                for i in range(0, length, s.lanes):
                    weight = i % s.period * s.size if s.period else 0
                    site = Site(
                        x + i * x_step, weight, out + i * out_step, length - i, bottom - row
                    )
                    write(sites, count, site)
                    count += 1
    return count


@routine(Task)
def direct(task: Task) -> None:
    job = _read_direct(task.details, 0)
    whole, siting = job.grid.whole, job.siting
    at, size = locate(job.grid, task.number)
    channel = at.groups * whole.outputs + at.outputs

    memo, sums = task.scratch - MEMO_BYTES, task.scratch + job.staged_bytes
    site_ends = sums + job.sums_bytes
    sites = site_ends + 8 * (job.region_count + 1)
    if not job.sums_bytes:
        sums = task.out + at.images * siting.out.images + channel * siting.out.channels
        sums += at.rows * siting.out.rows + at.columns * siting.out.columns

    # Blocks of one shape share their sites, and in one place their fill too.
    shape = (size.images * (whole.groups + 1) + size.groups) * (whole.rows + 1) + size.rows
    shape = shape * (whole.columns + 1) + size.columns
    place = at.rows * whole.columns + at.columns
    same_shape = shape == read_integer(memo, 0)
    same_place = same_shape and place == read_integer(memo, 1)
    if job.clear and read_integer(memo, 0) == 0:
        cells, strides = Axes(1, 1, 1, job.staged_bytes // siting.size), Axes(0, 0, 0, siting.size)
        invoke(job.clear, Copy(cells, job.zero, Axes(0, 0, 0, 0), task.scratch, strides))
    write(memo, 0, shape)
    write(memo, 1, place)

    start = Axes(at.images, at.groups * job.inputs, at.rows, at.columns)
    extent = Axes(size.images, size.groups * job.inputs, size.rows, size.columns)
    invoke(
        job.stage, Stage(job.staging, task.x, task.scratch, start, extent, 1 if same_place else 0)
    )

    # A tap in zero padding adds nothing, unless its weight is NaN or infinite.
    skips = job.region_count > 1 and read_integer(task.weights, 0) == 0
    first_region, end_region = (1, job.region_count) if skips else (0, 1)
    if not (same_place if skips else same_shape):
        count = 0
        write(site_ends, first_region, 0)
        for index in range(first_region, end_region):
            count = _list_sites(siting, _read_region(job.regions, index), at, size, sites, count)
            write(site_ends, index + 1, count)

    groups = 1 if siting.period else size.groups
    weights = first_panel(task.weights) + at.groups * job.group_step.weight
    for output in range(0, size.outputs, job.width):
        panel = weights + (at.outputs + output) // job.width * job.panel_bytes
        out = sums + output * siting.out.channels
        for number in range(job.stretch_count):
            stretch = _read_stretch(job.stretches, number)
            for index in range(first_region, end_region):
                region, first = _read_region(job.regions, index), read_integer(site_ends, index)
                count = read_integer(site_ends, index + 1) - first
                if count == 0:
                    continue
                sweep = Sweep(
                    Operands(task.scratch + stretch.x, panel + stretch.weight, out),
                    panel + job.bias_offset,
                    sites + first * SITE_BYTES,
                    count,
                    region.taps + stretch.first_unit * region.unit_taps * TAP_BYTES,
                    stretch.units * region.unit_taps,
                    1 if number == 0 else 0,
                    1 if number == job.stretch_count - 1 else 0,
                    size.outputs - output,
                    groups,
                    job.group_step,
                    job.line_step,
                    job.depth,
                )
                invoke(job.tile, sweep)

    if job.finish:
        start = Axes(at.images, channel, at.rows, at.columns)
        extent = Axes(size.images, size.groups * size.outputs, size.rows, size.columns)
        invoke(job.finish, Finish(job.finishing, sums, task.out, start, extent))
