"""Every number that depends on the chip, taken from the features that Numba compiles for."""

import platform

from numba.core import config
from numba.core.codegen import get_host_cpu_features

_features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
if platform.machine().lower() in ("aarch64", "arm64"):
    _features += ",+neon"  # every such chip has it, but LLVM cannot list features on every system
FEATURES = frozenset(feature[1:] for feature in _features.split(",") if feature.startswith("+"))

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
CONVERTS_HALVES = "f16c" in FEATURES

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
