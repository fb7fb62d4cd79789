"""Choose a halo tile, which suits few channels in a group, and channels that come last."""

import itertools
from collections.abc import Iterator

from ..kernels.cuda import halo
from ..kernels.cuda.block import SHARED_BYTES, VECTOR_BYTES, WARP, Kernel
from ..kernels.cuda.halo import HaloShape, Seats
from ..kernels.cuda.sums import TapBox, TapStages
from ..problem.geometry import ceil_div
from .convolution import GpuProposal, PricedTile
from .costs import SECTOR_BYTES, Demand, sector_bytes

_THREADS = (64, 96, 128, 192, 256)
_SUM_BYTES = 256  # a thread's outputs, which take as many registers again for their totals
_MOST_UNROLLED = 2048  # multiply-adds for one kernel column
_SETUP, _COPY, _FINISH = 300, 8, 9  # instructions


def _powers(total: int, most: int, least: int = 1) -> list[int]:
    """Powers of two up to the first that covers `total`, which is itself a size if it is 3."""
    sizes = [n for n in (1, 2, 4, 8, 16, 32, 64, 128) if least <= n <= most and n < 2 * total]
    return [3 if n == 4 and total == 3 else n for n in sizes] or [least]


def _halvings(total: int, most: int) -> Iterator[int]:
    """Ever smaller pieces of at most `most`, each cutting `total` as evenly as it can."""
    while most:
        size = ceil_div(total, ceil_div(total, most))
        yield size
        most = size // 2


class HaloTile(GpuProposal):
    name = "halo tile"

    def choices(self) -> Iterator[PricedTile]:
        problem = self.problem
        images, _, rows, columns = problem.out.shape
        for tile in filter(None, map(self.staged, self.shapes())):
            seats = tile.seats
            blocks = images * ceil_div(problem.groups, seats.groups)
            blocks *= ceil_div(problem.outputs, seats.teams * tile.thread_outputs)
            blocks *= ceil_div(rows, seats.strips * tile.thread_rows)
            yield self.priced(tile, blocks * ceil_div(columns, seats.columns), self.demand(tile))

    def shapes(self) -> Iterator[HaloShape]:
        problem = self.problem
        stages = TapStages(self.taps, self.taps, problem.is_compensated)
        height, width = problem.out.shape[2:]
        interleaved = problem.x.is_interleaved, problem.out.is_interleaved
        for outputs in _powers(problem.outputs, 8)[-2:]:
            all_teams = ceil_div(problem.outputs, outputs)
            for rows, teams, groups, columns, strips in itertools.product(
                _powers(height, min(16, _SUM_BYTES // (self.size * outputs)))[-3:],
                _powers(all_teams, 16)[-3:],
                _powers(problem.groups, 32),
                _powers(width, 128, 4),
                (1, 2, 4, 8),
            ):
                threads = columns * strips * teams * groups
                if threads in _THREADS and (groups == 1 or teams >= all_teams):
                    seats = Seats(columns, strips, teams, groups)
                    yield HaloShape(seats, rows, outputs, stages, *interleaved)
        yield HaloShape(
            Seats(64, 1, 1, 1), 1, 1, stages, *interleaved
        )  # for outputs too few to share

    def staged(self, tile: HaloShape) -> HaloShape | None:
        """The tile with the largest box that fits shared memory."""
        whole = self.taps
        sums = tile.thread_rows * tile.thread_outputs
        tallest = _MOST_UNROLLED // (sums * tile.stages.instructions_per_tap)
        channels = _halvings(whole.channels, max(8, 64 // (whole.columns * whole.rows)))
        for box in itertools.chain(
            (whole._replace(channels=n) for n in channels),
            (TapBox(1, n, whole.rows) for n in _halvings(whole.columns, whole.columns // 2)),
            (TapBox(1, 1, n) for n in _halvings(whole.rows, min(tallest, whole.rows // 2))),
        ):
            tile = tile._replace(stages=tile.stages._replace(box=box))
            if (
                box.rows <= tallest
                and halo.most_shared_bytes(self.style, tile, self.size) <= SHARED_BYTES
            ):
                return tile
        return None

    def demand(self, tile: HaloShape) -> Demand:
        problem, size, seats, stages = self.problem, self.size, tile.seats, tile.stages
        layout, box, words = halo.tight_layout(self.style, tile, size), stages.box, size // 4
        x, out, steps = problem.x.strides, problem.out.strides, stages.steps.count
        sums, channels = tile.thread_rows * tile.thread_outputs, seats.teams * tile.thread_outputs
        kernel_columns = stages.whole.channels * stages.whole.columns * stages.steps.rows
        span = (tile.thread_rows - 1) * problem.rows.stride + (box.rows - 1) * problem.rows.dilation
        x_loads = kernel_columns * min(span + 1, tile.thread_rows * box.rows)
        weight_loads = kernel_columns * ceil_div(
            box.rows * tile.thread_outputs * size, VECTOR_BYTES
        )
        weight_line = seats.groups * channels * box.rows
        ways = (
            halo.sharing(layout.planes * layout.columns, layout.rows, tile.threads),
            halo.sharing(weight_line, box.channels * box.columns, tile.threads),
        )
        copies = steps * sum(way.cost for way in ways)

        def traffic(
            interleaved: bool, strides: tuple[int, ...], planes: int, columns: int
        ) -> float:
            """Bytes of sectors for one row of a block."""
            if not interleaved:
                return planes * sector_bytes(columns, strides[3], size)
            pixel = ceil_div(planes * abs(strides[1]), SECTOR_BYTES) * SECTOR_BYTES
            return min(pixel, max(abs(strides[3]), size)) * columns + SECTOR_BYTES

        read = (
            steps * layout.rows * traffic(tile.reads_interleaved, x, layout.planes, layout.columns)
        )
        written = traffic(tile.writes_interleaved, out, seats.groups * channels, seats.columns)
        written *= seats.strips * tile.thread_rows
        if tile.writes_interleaved:  # one store covers a channel from each team, and no more
            written *= max(1, min(tile.thread_outputs, SECTOR_BYTES / (seats.teams * size)))
        weights = problem.taps * seats.groups * channels * size
        in_warp = seats.teams * seats.groups if tile.writes_interleaved else 1
        turns = words * (2 if problem.columns.stride % 2 == 0 and in_warp < WARP // 2 else 1)
        held = sums * stages.values_per_sum + tile.thread_rows + 2 * tile.thread_outputs
        return Demand(
            tile.threads,
            min(255, (held + 12) * words + 40),
            layout.cells * size,
            problem.taps * sums * words * stages.instructions_per_tap
            + x_loads
            + weight_loads
            + copies * _COPY
            + sums * _FINISH
            + _SETUP,
            x_loads * turns + weight_loads * max(1.5, min(in_warp, WARP) / 8) + 3 * copies + sums,
            read + written + weights,
            steps * sum(way.turns for way in ways),
        )

    def kernel(self, choice: PricedTile) -> Kernel:
        threads, resident = choice.demand.threads, choice.demand.resident
        return halo.halo_tile(self.style, choice.tile, threads=threads, resident=resident)
