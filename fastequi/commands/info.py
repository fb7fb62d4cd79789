"""What a bug report needs to say about the machine."""

import platform

import llvmlite.binding
import numba
import numpy as np

from .. import __version__, get_num_threads
from ..cpu.engine import threads
from ..cuda import driver, missing
from ..kernels.cpu.engine import target
from ..kernels.ir import storage
from ..kernels.ir.host import FEATURES

_NOTABLE_FEATURES = ("avx", "fma", "f16c", "neon", "sve")


def facts() -> dict[str, str]:
    modules = numba, llvmlite, np
    chip = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    features = sorted(name for name in FEATURES if name.startswith(_NOTABLE_FEATURES))
    return {
        "fastequi": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "libraries": ", ".join(f"{module.__name__} {module.__version__}" for module in modules),
        "CPU": f"{chip}, {target.NAME}: {target.REGISTERS} vectors of {target.VECTOR_BYTES} bytes",
        "features": " ".join(features) or "none",
        "threads": f"{get_num_threads()} ({threads.layer()})",
        "GPU": _gpus(),
        "cache": storage.cache_folder() or "no folder is writable; set NUMBA_CACHE_DIR",
    }


def _gpus() -> str:
    if reason := missing():
        return f"none usable: {reason}"
    numbers = range(driver.call("cuDeviceGetCount"))
    return ", ".join(f"cuda:{number} {driver.device_name(number)}" for number in numbers)


def run() -> None:
    for name, value in facts().items():
        print(f"{name + ':':11}{value}")
