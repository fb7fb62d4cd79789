"""How long a new process takes to import the package and make one call."""

import os
import shutil
import subprocess
import sys

import pytest

_CALL = """
import numpy as np, fastequi
fastequi.conv2d(np.ones({}, "f4"), np.ones({}, "f4"), padding="same")
"""
_FILTER, _LAYER = _CALL.format((1080, 1920), (3, 3)), _CALL.format((64, 56, 56), (64, 64, 3, 3))
# What to run, and whether the cache of machine code is emptied first.
STARTS = {
    "Import Numba alone": ("import numba", False),
    "Import fastequi": ("import fastequi", False),
    "Import and a 3x3 filter, first ever": (_FILTER, True),
    "Import and a 3x3 filter, later": (_FILTER, False),
    "Import and a 64-channel layer, first ever": (_LAYER, True),
    "Import and a 64-channel layer, later": (_LAYER, False),
}


@pytest.mark.benchmark(group="start-up")
@pytest.mark.parametrize("start", STARTS)
def test_start(benchmark, tmp_path_factory, start):
    code, is_first = STARTS[start]
    cache = tmp_path_factory.getbasetemp() / "machine code"

    def prepare():
        if is_first:
            shutil.rmtree(cache, ignore_errors=True)

    # The interpreter's own exit is left out.
    command = [sys.executable, "-c", f"{code}\nimport os; os._exit(0)"]
    # An installed package has its bytecode.
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    benchmark.pedantic(
        lambda: subprocess.run(command, check=True, env=environment),
        setup=prepare,
        rounds=2 if is_first else 5,
        warmup_rounds=0 if is_first else 1,
    )
