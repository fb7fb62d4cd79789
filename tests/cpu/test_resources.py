"""What compiles and when, and how much memory calls take."""

import re
import sys

import numpy as np
import pytest
from support import run_python

from fastequi import Conv2d, set_num_threads

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MEMORY = """
import numpy as np, fastequi
from pathlib import Path
def megabytes(field="VmRSS"):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) / 1024
"""


def test_import_compiles_nothing_and_loads_no_extra():
    code = """
        import sys
        from numba.core import event
        before = set(sys.modules)
        with event.install_recorder("numba:compile") as compiler:
            import fastequi
        extras = "torch", "jax", "dask", "cupy", "matplotlib", "scipy.fft", "numba.cuda"
        print(len(compiler.buffer), sorted(set(extras) & (set(sys.modules) - before)))
    """
    assert run_python(code) == "0 []\n"


def test_a_new_image_or_batch_size_compiles_nothing():
    # The lock is also taken to load from the disk cache. Each kind of call starts afresh.
    code = """
        import functools, gc, itertools
        import numpy as np, fastequi
        from numba.core import event
        from support import in_layout

        def forget_machine_code():
            fastequi.api.calls.PLANS.clear()
            for cached in gc.get_objects():
                if type(cached) is type(functools.cache(int)) and "fastequi" in cached.__module__:
                    cached.cache_clear()

        sizes = (1, 9, 9), (1, 1, 1), (0, 5, 5), (1, 300, 1), (1, 1, 300), (9, 7, 7), (2, 200, 150)
        weights = [(3, 3), (1, 3, 3, 3), (7, 3, 3, 3), (40, 3, 1, 1), (25, 27)]
        for shape, layout, first in itertools.product(weights, ("NCHW", "NHWC"), sizes[1::5]):
            forget_machine_code()
            for n, height, width in [first, *sizes]:
                x = in_layout(np.ones((n, 3, height, width), "f4"), layout)
                with event.install_recorder("numba:compiler_lock") as compiler:
                    fastequi.conv2d(x, np.ones(shape), padding="same", layout=layout)
                if first:
                    assert compiler.buffer
                elif compiler.buffer:
                    print(shape, layout, x.shape)
                first = None
    """
    assert run_python(code) == ""


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("size", [(1, 10**5, 10**5), (1, 9, 10**8), (1, 10**8, 9), (10**8, 9, 9)])
@pytest.mark.parametrize(
    ("channels", "weight_shape", "options"),
    [
        (3, (3, 3), {}),
        (1, (127, 127), {}),
        (64, (64, 64, 3, 3), {}),
        (64, (64, 64, 3, 3), {"dilation": 500}),
        (3, (7, 3, 7, 7), {"stride": 50}),
        (2048, (16, 2048, 3, 3), {}),
    ],
    ids=str,
)
def test_scratch_is_a_few_megabytes_a_thread(channels, weight_shape, options, size, layout, exact):
    set_num_threads(2)
    layer = Conv2d(np.ones(weight_shape), padding="same", layout=layout, exact=exact, **options)
    shape = (size[0], channels, *size[1:]) if layout == "NCHW" else (*size, channels)
    scratch = re.search(r"scratch: +(\d+) bytes", str(layer.plan(shape, np.float32)))
    assert int(scratch[1]) <= 2 * 8 * 2**20


@on_linux
def test_padding_and_conversion_make_no_copy_of_the_input():
    code = """
fastequi.set_num_threads(2)
x, out = np.ones((2, 4, 16, 256, 256), "f4")
cases = [(x, (16, 16, 9, 9)), (x, (9, 9)), (x.astype("u1"), (9, 9)), (x[..., ::-1], (9, 9))]
for image, shape in cases:
    fastequi.conv2d(image[:1, :, :32], np.ones(shape), padding_mode="circular")
Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before = megabytes()
for image, shape in cases:
    fastequi.conv2d(image, np.ones(shape), padding_mode="circular", out=out)
print(megabytes("VmHWM") - before)
"""
    assert float(run_python(MEMORY + code)) < 6  # x is 16


@on_linux
def test_memory_stays_flat():
    code = """
x, out, weight = np.ones((8, 8), "f4"), np.ones((6, 6), "f4"), np.ones((3, 3), "f4")
layer = fastequi.Conv2d(weight)
plan = layer.plan(x.shape, x.dtype)
def calls(count):
    for _ in range(count // 4):
        fastequi.conv2d(x, weight), layer(x), layer(x, out), plan(x, out)
def shapes(heights):
    for height in heights:
        for width in range(3, 53):
            fastequi.conv2d(np.ones((height, width), "f4"), weight)
            layer(np.ones((height, width + 50), "f4"))
calls(1000), shapes(range(103, 123))
before = megabytes()
calls(10**6), shapes(range(3, 103))
print(megabytes() - before)
"""
    assert float(run_python(MEMORY + code)) < 2
