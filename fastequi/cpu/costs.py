"""The kinds of work that planners count, and what each costs.

`python -m bench.costs --write` fits the prices of the instruction set that it runs on. To add a
kind, give it a line in `Counts` with a guess at its price, count it, and fit again.
"""

import operator
from dataclasses import dataclass, field, fields
from typing import Any

from ..kernels.cpu.engine import target
from ..kernels.cpu.engine.target import L1_BYTES, L2_BYTES, LAST_CACHE_BYTES, LINE_BYTES

CLOCK = 3.5e9  # the cycles in which prices are given, per second
PRICED_AS = "avx512" if target.VECTOR_BYTES == 64 else "avx2"


def _price(**cycles: float) -> Any:
    return field(default=0, metadata=cycles)


@dataclass(slots=True)
class Counts:
    """Work for one thread. Arithmetic, loads and stores count vectors, however full."""

    # Register tiles
    multiply_adds: float = _price(avx512=0.8, avx2=0.43)
    loads: float = _price(avx512=0.096, avx2=0.16)
    unaligned_loads: float = _price(avx512=0.58, avx2=0.11)  # on top of `loads`, like the next two
    masked_loads: float = _price(avx512=0.53, avx2=1)
    conflicts: float = _price(avx512=2.4, avx2=5.5)  # loads from an overfull cache set
    stores: float = _price(avx512=0.92, avx2=0.95)
    masked_stores: float = _price(avx512=0.53, avx2=8.1)  # on top of a tile's store, or of a copy
    tiles: float = _price(avx512=0.75, avx2=21)
    sites: float = _price(avx512=5.7, avx2=4.1)  # listed
    # Passes over rows
    row_taps: float = _price(avx512=1.3, avx2=0.58)  # a multiply-add with a load of its own
    shifted_taps: float = _price(avx512=0.76, avx2=0.95)  # on top of that, if it is not aligned
    row_sums: float = _price(avx512=1.7, avx2=1.6)
    bands: float = _price(avx512=47, avx2=18)
    # Copies
    copied_vectors: float = _price(avx512=2.7, avx2=2.2)
    transposed_vectors: float = _price(avx512=3.5, avx2=3.6)
    single_values: float = _price(avx512=1.2, avx2=1.8)
    exponentials: float = _price(avx512=28, avx2=18)  # vectors through a smooth activation
    # Transforms
    winograd_vectors: float = _price(avx512=4.5, avx2=4)  # into products, or out of them
    winograd_weights: float = _price(avx512=15, avx2=9.3)
    butterflies: float = _price(avx512=7.5, avx2=4.5)  # complex vectors through one pass of an FFT
    fft_points: float = _price(avx512=7.9, avx2=2.2)  # complex vectors into an FFT, or out of one
    # Memory
    l2_lines: float = _price(avx512=0.75, avx2=0.71)  # lines that miss the first-level cache,
    l3_lines: float = _price(avx512=1.2, avx2=1.5)  # those that miss the second too,
    memory_lines: float = _price(avx512=11, avx2=12)  # and those that miss all
    l3_jumps: float = _price(avx512=3.3, avx2=7.4)  # starts of runs of such lines
    memory_jumps: float = _price(avx512=8.2, avx2=12)
    # Overheads
    calls: float = _price(avx512=150, avx2=95)
    tasks: float = _price(avx512=1300, avx2=1800)
    launches: float = _price(avx512=5500, avx2=4600)  # on several threads

    @property
    def cycles(self) -> float:
        return sum(map(operator.mul, _amounts(self), _PRICES))

    def touch(self, size: float, among: float, runs: float = 0) -> None:
        """Count reading or writing `size` bytes, in `runs`, of a working set of `among` bytes.

        A cache is taken to hold a random part of the working set.
        """
        if among > L1_BYTES:
            self.l2_lines += size / LINE_BYTES * (1 - L1_BYTES / among)
        if among > L2_BYTES:
            self.l3_lines += size / LINE_BYTES * (1 - L2_BYTES / among)
            self.l3_jumps += runs * (1 - L2_BYTES / among)
        if among > LAST_CACHE_BYTES:
            self.memory_lines += size / LINE_BYTES * (1 - LAST_CACHE_BYTES / among)
            self.memory_jumps += runs * (1 - LAST_CACHE_BYTES / among)


PRICES = Counts(**{kind.name: kind.metadata[PRICED_AS] for kind in fields(Counts)})
_amounts = operator.attrgetter(*(kind.name for kind in fields(Counts)))
_PRICES = _amounts(PRICES)
