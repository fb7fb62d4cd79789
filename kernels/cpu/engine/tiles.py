"""The register tiles. Each adds one partial sum to many outputs, as one chain of FMAs apiece.

A tile reads its input through a table of taps and a list of sites, so it knows nothing of kernel
size, stride, dilation, padding or image size.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

from ...ir.layout import Address, size_of
from ...ir.trace import FLOATS, Cell, Value, branches, constant, fma, loop, minimum, select, when
from ...rules.summation import Chain
from . import target
from .compiler import traced_routine
from .memory import broadcast, load, opaque, prefetch, store
from .prefetch import advance
from .records import load_record
from .target import LINE_BYTES


class Tap(NamedTuple):
    x: int  # offsets in bytes
    weight: int


class Site(NamedTuple):
    """A pixel, a vector of pixels, or a column of such vectors."""

    x: int  # offsets in bytes
    weight: int
    out: int
    lanes: int
    rows: int


class Operands(NamedTuple):
    """An address, or a step in bytes, for each array."""

    x: int
    weight: int
    out: int


class Sweep(NamedTuple):
    start: Operands
    bias: Address
    sites: Address
    site_count: int
    taps: Address
    tap_count: int
    is_first: int  # later partial sums add to what `out` holds
    is_last: int  # the last adds the bias
    channels: int  # output channels that exist, which may be fewer than the tile's
    groups: int
    group_step: Operands
    line_step: Operands  # between a tile's output channels, or between a column tile's rows
    depth: int  # kernel rows under each tap of a column tile
    streams: Address = 0  # see prefetch.py
    stream_count: int = 0
    weights_ahead: int = 0  # bytes from each weight to one that a later sweep needs


TAP_BYTES, SITE_BYTES = size_of(Tap), size_of(Site)
COMPENSATED_CHAINS = 5  # enough to hide a step's latency, and few enough for 16 registers


def sites_per_tile(channel_vectors: bool, width: int, compensated: bool = False) -> int:
    """As many sites as leave registers for one step's vectors and one broadcast value."""
    if compensated:
        return COMPENSATED_CHAINS
    spare = target.REGISTERS - 1
    return min(
        target.MOST_SITES, (spare - width) // width if channel_vectors else spare // (width + 1)
    )


def tile_heights(sites: int) -> list[int]:
    """A whole tile's sites, then those of the smaller tiles that finish a list."""
    return sorted({-(-sites * thirds // 3) for thirds in (1, 2, 3)}, reverse=True)


# Eight chains fill two FMA pipes of latency four; each needs a sum and an input row in registers.
COLUMN_ROWS = min(8, (target.REGISTERS - 1) // 2)


def _groups(sweep: Any, together: int = 1) -> Iterator[tuple[Operands, Value, Value]]:
    """The operands and the bias of every `together`th group, and how many groups are left."""
    for group in loop(0, sweep.groups, together):
        shifts = [group * step for step in sweep.group_step]
        start = Operands(*(a + b for a, b in zip(sweep.start, shifts, strict=True)))
        yield start, sweep.bias + shifts[1], sweep.groups - group


def _taps(sweep: Any) -> Iterator[Any]:
    for address in loop(sweep.taps, sweep.taps + sweep.tap_count * TAP_BYTES, TAP_BYTES):
        yield load_record(address, Tap)


def _add_partials(
    sweep: Any, bias: Value, outputs: Callable[[], Iterator[tuple[Value, Value, Value]]]
) -> None:
    """Add each (address, partial sum, lanes) of `outputs` to the running total there."""
    bias = (bias.bits() & (-sweep.is_last).cast("trunc", bias.bits().element)).as_float()
    for is_first in branches(sweep.is_first > 0):
        for address, total, count in outputs():
            if not is_first:
                total = load(address, total.element, total.lanes, count) + total
            store(address, total + bias, count)


@traced_routine(Sweep)
def outer_tile(
    sweep: Any,
    size: int,
    channel_vectors: bool,
    width: int,
    depthwise: bool = False,
    compensated: bool = False,
) -> None:
    """sums[site, channel] += x[site + tap] * weight[tap, channel], for several sites at once.

    With `channel_vectors`, a site is a pixel and the tile is `width` vectors of output channels
    wide. Without, a site is a vector of pixels and the tile is `width` channels wide.
    If `depthwise`, the channels are the sweep's groups, and each has an x of its own.
    """
    real, lanes = FLOATS[size], target.lanes(size)
    read_x, read_weight = (broadcast, load) if channel_vectors else (load, broadcast)
    span = lanes if channel_vectors else 1
    row_bytes = width * span * size

    def add_tap(sums: list[list[Chain]], inputs: list[Value], row: Value, count: Any) -> None:
        xs = _Lazy(lambda i: read_x(inputs[i], real, lanes))
        weights = _Lazy(lambda j: read_weight(row + j * span * size, real, lanes))

        def own_x(i: int, j: int) -> Value:
            left = None if count is None else count - j * lanes
            return load(inputs[i] + j * lanes * size, real, lanes, left)

        # Vectors stay in registers while the broadcast values pass by.
        cells = [(i, j) for i in range(len(sums)) for j in range(width)]
        for i, j in cells if channel_vectors else sorted(cells, key=lambda cell: cell[1]):
            x = own_x(i, j) if depthwise else xs[i]
            sums[i][j].add(x, weights[j])

    def add_taps(
        sums: list[list[Chain]], windows: list[Value], weight: Value, first: Value
    ) -> None:
        # The first two tiles each prefetch half of a later row of weights.
        ahead = weight + sweep.weights_ahead + select(first > 0, row_bytes // 2, 0)
        is_early = (first < 2 * heights[0]) & (sweep.weights_ahead > 0)
        may_prefetch = row_bytes > LINE_BYTES and not depthwise
        for prefetches in branches(is_early) if may_prefetch else [False]:
            # x may end with the last group.
            for is_whole in branches(channels >= width * lanes) if depthwise else [True]:
                for tap in _taps(sweep):
                    for line in range(0, row_bytes // 2, LINE_BYTES) if prefetches else ():
                        prefetch(ahead + tap.weight + line)
                    inputs = [window + tap.x for window in windows]
                    add_tap(sums, inputs, weight + tap.weight, None if is_whole else channels)

    def tile(start: Any, bias: Value, first: Value, height: int, least: int) -> None:
        left = sweep.site_count - first
        places = [
            sweep.sites + (first + (i if i < least else minimum(left - 1, i))) * SITE_BYTES
            for i in range(height)
        ]
        windows = [opaque(start.x + load_record(place, Site).x) for place in places]
        sums = [
            [Chain(constant(0, real, lanes), compensated) for _ in range(width)] for _ in places
        ]
        add_taps(sums, windows, start.weight, first)

        def outputs(j: int) -> Iterator[tuple[Value, Value, Value]]:
            out = start.out + j * sweep.line_step.out
            for i, place in enumerate(places):
                with nullcontext() if i < least else when(left > i):
                    site = load_record(place, Site)
                    count = channels - j * span if channel_vectors else site.lanes
                    yield out + site.out, sums[i][j].value, count

        for j in range(width):
            with when(channels > j * span):
                offset = read_weight(bias + j * span * size, real, lanes)
                _add_partials(sweep, offset, partial(outputs, j))

    def tiles() -> Iterator[tuple[Any, Value]]:
        firsts = partial(loop, 0, sweep.site_count, heights[0])
        if depthwise:  # a pixel's channels are neighbours in memory
            return ((group, first) for first in firsts() for group in _groups(sweep, width * lanes))
        return ((group, first) for group in _groups(sweep) for first in firsts())

    heights = tile_heights(sites_per_tile(channel_vectors, width, compensated))
    for (start, bias, groups), first in tiles():
        advance(sweep.streams, sweep.stream_count)
        channels = groups if depthwise else sweep.channels
        left = minimum(sweep.site_count - first, heights[0])
        for height, shorter in zip(heights, [*heights[1:], 0], strict=True):
            with when((left <= height) & (left > shorter)):
                tile(start, bias, first, height, shorter + 1)


def add_column(sums: list[Cell], rows: Any, weights: Iterator[Value]) -> None:
    for u, weight in enumerate(weights):
        for row, total in enumerate(sums):
            total.value = fma(rows[row + u], weight, total.value)


def column_outputs(
    sums: list[Cell], address: Value, step: Value, rows: Value
) -> Iterator[tuple[Value, Value]]:
    """(address, sum) for the first `rows` of a column tile."""
    with ExitStack() as nested:
        for row, total in enumerate(sums):
            nested.enter_context(when(rows > row))
            yield address, total.value
            address = opaque(address + step)


@traced_routine(Sweep)
def column_tile(sweep: Any, size: int, weight_vectors: bool, tall: bool, rest: int) -> None:
    """sums[row] += x[row + u] * weight[u] down each kernel column, for one channel a lane.

    Each input row is loaded once for all the output rows that use it. A column is whole stretches
    of COLUMN_ROWS taps (if `tall`), then `rest` taps.
    """
    real, lanes, step = FLOATS[size], target.lanes(size), sweep.line_step
    read_weight = load if weight_vectors else broadcast

    def stretch(sums: list[Cell], x: Value, weights: Value, depth: int) -> None:
        addresses = [x]
        for _ in range(COLUMN_ROWS + depth - 2):
            addresses.append(opaque(addresses[-1] + step.x))
        rows = _Lazy(lambda i: load(addresses[i], real, lanes))
        taps = [weights]
        for _ in range(depth - 1):
            taps.append(opaque(taps[-1] + step.weight))
        add_column(sums, rows, (read_weight(tap, real, lanes) for tap in taps[:depth]))

    def outputs(out: Value, site: Any, sums: list[Cell]) -> Iterator[tuple[Value, Value, Value]]:
        for address, total in column_outputs(sums, out, step.out, site.rows):
            yield address, total, site.lanes

    for start, bias, _ in _groups(sweep):
        for place in loop(sweep.sites, sweep.sites + sweep.site_count * SITE_BYTES, SITE_BYTES):
            advance(sweep.streams, sweep.stream_count)
            site = load_record(place, Site)
            sums = [Cell(constant(0, real, lanes)) for _ in range(COLUMN_ROWS)]
            for tap in _taps(sweep):
                x, weights = start.x + site.x + tap.x, start.weight + site.weight + tap.weight
                whole = sweep.depth - rest
                for u in loop(0, whole, COLUMN_ROWS) if tall else ():
                    stretch(sums, x + u * step.x, weights + u * step.weight, COLUMN_ROWS)
                if tall:
                    x, weights = x + whole * step.x, weights + whole * step.weight
                stretch(sums, x, weights, rest)
            offset = read_weight(bias + site.weight, real, lanes)
            _add_partials(sweep, offset, partial(outputs, start.out + site.out, site, sums))


def column_tile_for(size: int, weight_vectors: bool, depth: int) -> int:
    stretches, rest = divmod(depth, COLUMN_ROWS)
    return column_tile(size, weight_vectors, stretches > 0, rest)


class _Lazy(dict[int, Value]):
    """Loads each value where it is first used, which keeps few registers live."""

    def __init__(self, make: Any) -> None:
        self._make = make

    def __missing__(self, index: int) -> Value:
        return self.setdefault(index, self._make(index))
