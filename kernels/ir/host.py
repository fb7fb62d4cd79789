"""The features of the CPU that Numba compiles for."""

import platform

from numba.core import config
from numba.core.codegen import get_host_cpu_features

_features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
if platform.machine().lower() in ("aarch64", "arm64"):
    _features += ",+neon"  # every such chip has it, but LLVM cannot list features on every system
FEATURES = frozenset(feature[1:] for feature in _features.split(",") if feature.startswith("+"))
