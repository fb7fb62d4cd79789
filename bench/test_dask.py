"""Filter a chunked image that is in memory, on Dask's threads, beside `map_overlap`."""

import numpy as np
import pytest

from fastequi import conv2d

da = pytest.importorskip("dask.array")
cv2 = pytest.importorskip("cv2")
ndimage = pytest.importorskip("scipy.ndimage")


def overlapped(function):
    return lambda x, kernel: x.map_overlap(
        function, len(kernel) // 2, "periodic", meta=x, kernel=kernel
    )


FILTERS = {
    "fastequi": lambda x, kernel: conv2d(x, kernel, padding_mode="circular"),
    "opencv": overlapped(lambda block, kernel: cv2.filter2D(block, -1, kernel)),
    "scipy": overlapped(lambda block, kernel: ndimage.correlate(block, kernel)),
}


@pytest.mark.parametrize("engine", FILTERS)
@pytest.mark.parametrize(("chunk", "taps"), [(256, 3), (1024, 3), (1024, 15)])
def test_filter(benchmark, chunk, taps, engine):
    """Building the graph is timed too. The result stays in chunks."""
    rng = np.random.default_rng(0)
    image, kernel = rng.random((4096, 4096), np.float32), rng.random((taps, taps), np.float32)
    x = da.from_array(image, chunk).persist()
    benchmark.group = f"Dask, 4096x4096 in chunks of {chunk}, {taps}x{taps}"
    result = benchmark.pedantic(
        lambda: FILTERS[engine](x, kernel).persist(), rounds=3, warmup_rounds=1
    )
    assert abs(result - conv2d(image, kernel, padding_mode="circular")).max() < 1e-5 * kernel.sum()
