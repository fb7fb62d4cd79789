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
    """Work for one thread. Arithmetic, loads and stores count whole vectors, however full."""

    # Register tiles
    multiply_adds: float = _price(avx512=1.1, avx2=0.45)
    loads: float = _price(avx512=0.33, avx2=0.1)
    unaligned_loads: float = _price(avx512=0.62, avx2=0.2)  # on top of `loads`, like the next two
    masked_loads: float = _price(avx512=1.3, avx2=3)
    conflicts: float = _price(avx512=0.044, avx2=1)  # loads from an overfull cache set
    stores: float = _price(avx512=2.4, avx2=1.5)
    tiles: float = _price(avx512=2.2, avx2=20)
    sites: float = _price(avx512=4, avx2=5)  # listed
    # Copies
    copied_vectors: float = _price(avx512=5.5, avx2=1)
    transposed_vectors: float = _price(avx512=6.6, avx2=3)
    single_values: float = _price(avx512=1.9, avx2=1.5)
    exponentials: float = _price(avx512=36, avx2=20)  # vectors through a smooth activation
    # Transforms
    winograd_vectors: float = _price(avx512=8.1, avx2=3)  # into products, or out of them
    butterflies: float = _price(avx512=8.7, avx2=4)  # complex vectors through one pass of an FFT
    fft_points: float = _price(avx512=21, avx2=14)  # complex vectors into an FFT, or out of one
    settled_taps: float = _price(avx512=11, avx2=8)  # of outputs that an exact FFT sums again
    # Memory
    l2_lines: float = _price(avx512=0.85, avx2=1)  # lines that miss the first-level cache,
    l3_lines: float = _price(avx512=5, avx2=2)  # those that miss the second too,
    memory_lines: float = _price(avx512=19, avx2=8)  # and those that miss all
    l3_jumps: float = _price(avx512=9.4, avx2=10)  # starts of runs of such lines
    memory_jumps: float = _price(avx512=8.1, avx2=50)
    # Overheads
    calls: float = _price(avx512=180, avx2=50)
    tasks: float = _price(avx512=210, avx2=300)
    launches: float = _price(avx512=8500, avx2=5000)  # on several threads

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
