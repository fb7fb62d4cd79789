"""The equivariance toolkit beside PyTorch and NumPy.

`python -m bench.test_equivariance results.json` makes a table from `--benchmark-json`.
"""

import functools
import json
import math
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import fastequi as fe

SHAPES = [
    (1, 8, 16, 16),
    (1, 512, 7, 7),
    (8, 256, 14, 14),
    (1, 64, 112, 112),
    (32, 64, 32, 32),
    (1, 3, 1080, 1920),
]
SPATIAL_AXES = {"NCHW": (2, 3), "NHWC": (1, 2)}


def on_tensor(function):
    """PyTorch holds NHWC memory as an NCHW tensor with permuted strides."""

    def peer(x, layout):
        torch = pytest.importorskip("torch")
        tensor = torch.from_numpy(x if layout == "NCHW" else x.transpose(0, 3, 1, 2))
        return functools.partial(function, torch.nn.functional, tensor)

    return peer


@functools.cache
def binomial_weight(channels):
    torch = pytest.importorskip("torch")
    return torch.outer(*[torch.tensor([0.25, 0.5, 0.25])] * 2).repeat(channels, 1, 1, 1)


def blur_pool(functional, x):
    padded, channels = functional.pad(x, (1, 1, 1, 1), "reflect"), x.shape[1]
    return functional.conv2d(padded, binomial_weight(channels), stride=2, groups=channels)


def on_array(function, *arguments):
    return lambda x, layout: functools.partial(function, x, *arguments, SPATIAL_AXES[layout])


# name: our function, its arguments, the peer
OPERATIONS = {
    "max pool 2x2": (fe.max_pool2d, (2,), on_tensor(lambda f, x: f.max_pool2d(x, 2))),
    "max pool 3x3": (fe.max_pool2d, (3, 2, 1), on_tensor(lambda f, x: f.max_pool2d(x, 3, 2, 1))),
    "avg pool 2x2": (fe.avg_pool2d, (2,), on_tensor(lambda f, x: f.avg_pool2d(x, 2))),
    "avg pool 3x3": (fe.avg_pool2d, (3, 1, 1), on_tensor(lambda f, x: f.avg_pool2d(x, 3, 1, 1))),
    "blur pool": (fe.blur_pool2d, (), on_tensor(blur_pool)),
    "global avg": (fe.global_avg_pool2d, (), on_array(np.mean)),
    "global max": (fe.global_max_pool2d, (), on_array(np.max)),
    "translate": (fe.translate, ((3, -5),), on_array(np.roll, (3, -5))),
}


@functools.lru_cache(1)
def calls(name, shape, layout):
    """Ours and the peer's, once they are seen to agree."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    x = x if layout == "NCHW" else np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    function, arguments, peer = OPERATIONS[name]
    ours, theirs = functools.partial(function, x, *arguments, layout=layout), peer(x, layout)
    expected = theirs()
    if layout == "NHWC" and not isinstance(expected, np.ndarray):
        expected = expected.permute(0, 2, 3, 1)
    np.testing.assert_allclose(ours(), expected, atol=1e-5)
    return {"fastequi": ours, "peer": theirs}


@pytest.fixture(scope="module", autouse=True)
def _settled_threads():
    """A new thread may share its parent's core for a second, which stalls every small call."""
    pair, deadline = calls("max pool 2x2", SHAPES[3], "NHWC"), time.monotonic() + 3
    while time.monotonic() < deadline:
        for call in pair.values():
            call()


@pytest.mark.benchmark(max_time=0.03, min_rounds=5)
@pytest.mark.parametrize("engine", ["fastequi", "peer"])
@pytest.mark.parametrize("layout", SPATIAL_AXES)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize("name", OPERATIONS)
def test_toolkit(benchmark, name, shape, layout, engine):
    benchmark.group = f"{name} {shape} {layout}"
    benchmark(calls(name, shape, layout)[engine])


@pytest.mark.benchmark(max_time=0.1)
@pytest.mark.parametrize("engine", ["fastequi", "numpy"])
@pytest.mark.parametrize(("shape", "dtype"), [((16, 7, 7, 2048), "f4"), ((1, 256, 256, 1), "c16")])
def test_global_average_at_its_worst(benchmark, shape, dtype, engine):
    x, benchmark.group = np.ones(shape, dtype), f"global avg {shape} {dtype}"
    ours = functools.partial(fe.global_avg_pool2d, x, layout="NHWC")
    benchmark(ours if engine == "fastequi" else functools.partial(x.mean, (1, 2)))


def table(path):
    """Markdown: the peer's median time over ours."""
    times = defaultdict(dict)
    for result in json.loads(Path(path).read_text())["benchmarks"]:
        if result["name"].startswith("test_toolkit"):
            case = result["params"]
            key = case["name"], case["layout"], tuple(case["shape"])
            times[key][case["engine"]] = result["stats"]["median"]
    header = ["Operation", "Layout", *("x".join(map(str, shape)) for shape in SHAPES), "Mean"]
    rows = [header, ["---"] * len(header)]
    for name, layout in dict.fromkeys(key[:2] for key in times):
        cases = [times[name, layout, shape] for shape in SHAPES]
        ratios = [case["peer"] / case["fastequi"] for case in cases]
        figures = [f"{r:.{int(math.log10(r) < 1)}f}" for r in ratios]
        rows.append([name, layout, *figures, f"**{statistics.geometric_mean(ratios):.1f}**"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table(sys.argv[1]))
