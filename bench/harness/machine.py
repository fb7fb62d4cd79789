"""What a report says about the machine that it was measured on."""

import importlib.metadata
from typing import Any

import fastequi
from fastequi.commands.info import facts

from ..ceilings import copy_rate, peak_flops
from .timing import wait_for_idle_threads

_PACKAGES = "numba", "numpy", "torch", "onnxruntime", "openvino", "opencv-python-headless", "scipy"


def description() -> dict[str, Any]:
    wait_for_idle_threads()
    installed = (
        found for name in _PACKAGES for found in importlib.metadata.distributions(name=name)
    )
    return {
        "chip": facts()["CPU"].partition(":")[0],
        "threads": fastequi.get_num_threads(),
        "ceilings": {"copy": copy_rate()} | {t: peak_flops(t) for t in ("float32", "float64")},
        "versions": [f"{package.name} {package.version}" for package in installed],
    }
