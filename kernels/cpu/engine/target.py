"""Every number that depends on the chip, taken from the features that Numba compiles for."""

from ...ir.host import FEATURES

# feature, name, bytes in a vector, vector registers
_INSTRUCTION_SETS = (
    ("avx512bw", "AVX-512", 64, 32),
    ("avx2", "AVX2", 32, 16),
    ("neon", "NEON", 16, 32),
)
NAME, VECTOR_BYTES, REGISTERS = next(
    (row[1:] for row in _INSTRUCTION_SETS if row[0] in FEATURES), ("generic", 16, 16)
)
FREE_MASKS = NAME == "AVX-512"  # elsewhere a branch around the mask is faster

LINE_BYTES = 64
SET_BYTES = 4096  # addresses this far apart share a cache set
SET_LINES = 10  # about what a first-level set holds
L1_BYTES = 32 << 10
L2_BYTES = 512 << 10
LAST_CACHE_BYTES = 16 << 20
# Each row of a tile takes a general register, and x86 has ten to spare.
MOST_SITES = 10


def lanes(size: int) -> int:
    return VECTOR_BYTES // size
