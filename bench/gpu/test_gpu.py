"""fastequi, PyTorch and CuPy on a GPU, with the data resident. `python -m bench.gpu` runs it.

Each workload's row is printed as soon as it is known.
"""

import dataclasses
import functools
import itertools
import statistics
from collections import defaultdict

import numpy as np
import pytest

import fastequi

from ..problems.workloads import GROUPS

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)
torch.backends.cudnn.benchmark = True

CALLS = 10  # between two synchronisations, so that launches overlap with kernels
_FULL_BYTES, _FULL_FLOPS = 4e8, 5e10  # either keeps a large GPU busy, and outgrows its cache
_NDIMAGE_MODES = {
    "zeros": "constant",
    "circular": "wrap",
    "reflect": "mirror",
    "replicate": "nearest",
}
_TIMED_GROUPS = "dense", "strided", "grouped", "periodic", "filter", "double"
# The groups take turns, so that a run that is cut short has some of each.
CASES = {
    work.name: (group, work)
    for turn in itertools.zip_longest(*(GROUPS[group] for group in _TIMED_GROUPS))
    for group, work in zip(_TIMED_GROUPS, turn, strict=True)
    if work
}


def _ours(work, x, weight):
    return functools.partial(fastequi.Conv2d(weight, **work.options), x)


def _torch(work, x, weight, tf32=False):
    if tf32 and work.dtype != "float32":
        pytest.skip("TF32 stands for float32 only")
    torch.backends.cudnn.allow_tf32 = tf32
    functional, (rows, columns) = torch.nn.functional, work.pads
    is_last, pads_itself = work.layout == "NHWC", work.mode == "zeros"
    kernel = torch.tensor(np.broadcast_to(weight, work.full_weight)).cuda()
    kernel = kernel.to(memory_format=torch.channels_last) if is_last else kernel
    geometry = work.strides, work.pads if pads_itself else 0, work.dilations, work.full_groups
    x = x.permute(0, 3, 1, 2) if is_last else x

    def run():
        padded = x if pads_itself else functional.pad(x, (columns, columns, rows, rows), work.mode)
        y = functional.conv2d(padded, kernel, None, *geometry)
        return y.permute(0, 2, 3, 1) if is_last else y

    return run


def _cupy(work, x, weight):
    if weight.size != np.prod(work.kernel):
        pytest.skip("ndimage takes one kernel")
    cupy, ndimage = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.ndimage")
    kernel = cupy.asarray(work.from_nchw(weight.reshape(1, 1, *work.kernel)).copy())
    return functools.partial(
        ndimage.correlate, cupy.asarray(x), kernel, mode=_NDIMAGE_MODES[work.mode]
    )


TF32 = "cuDNN TF32"  # PyTorch's default, whose products keep 11 bits of each factor
ENGINES = {
    "fastequi": _ours,
    "cuDNN": _torch,
    TF32: functools.partial(_torch, tf32=True),
    "CuPy": _cupy,
}


class Table:
    """Markdown. A ratio is the fastest peer's time over ours, without TF32 and with it."""

    def __init__(self):
        self.bandwidth, self._ratios = np.nan, defaultdict(list)

    def add(self, group, work, seconds):
        if not self._ratios:
            times = (f"{engine}, us" for engine in ENGINES)
            print()
            _print_row("Workload", *times, "Ratio", "With TF32", "TFLOP/s", "Of a copy's rate")
            _print_row(*["---"] * (len(ENGINES) + 5))
        ours = seconds.get("fastequi", np.nan)  # one that failed its check has no time
        peers = {"cuDNN", "CuPy"}, {"cuDNN", "CuPy", TF32}
        ratios = [
            min(map(seconds.get, each & set(seconds)), default=np.nan) / ours for each in peers
        ]
        self._ratios[group] += [] if np.isnan(ratios).any() else [ratios]
        _print_row(
            work.name,
            *(f"{seconds[engine] * 1e6:.0f}" if engine in seconds else "" for engine in ENGINES),
            *(f"{ratio:.2f}" for ratio in ratios),
            f"{work.flops / ours / 1e12:.1f}",
            f"{work.traffic / ours / self.bandwidth:.0%}",
        )

    def conclude(self):
        print("\nGeometric means of the ratios:")
        for group, ratios in self._ratios.items():
            if ratios:
                without, with_tf32 = map(statistics.geometric_mean, zip(*ratios, strict=True))
                print(f"- {group}: {without:.2f}, and {with_tf32:.2f} with TF32")


def _print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


@pytest.fixture(scope="module")
def table():
    yield (table := Table())
    table.conclude()


@pytest.fixture(scope="module", params=CASES)
def case(request, table):
    """A workload, its arrays, its input repeated on the GPU, and the times found so far."""
    group, work = CASES[request.param]
    x, weight, _ = work.arrays()
    copies = max(1, int(min(_FULL_BYTES / work.traffic, _FULL_FLOPS / work.flops)))
    seconds = {}
    yield work, x, weight, torch.from_numpy(x).cuda().repeat(copies, 1, 1, 1), seconds
    table.add(group, dataclasses.replace(work, x=(copies * len(x), *work.x[1:])), seconds)


def _seconds(benchmark, call):
    def calls():
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()

    benchmark.extra_info["calls"] = CALLS
    benchmark.pedantic(calls, rounds=7, warmup_rounds=1)
    return benchmark.stats["median"] / CALLS


def test_copy(benchmark, table):
    source = torch.zeros(int(_FULL_BYTES) // 8).cuda()
    copy = functools.partial(torch.empty_like(source).copy_, source)
    table.bandwidth = 2 * source.nbytes / _seconds(benchmark, copy)
    print(f"A copy moves {table.bandwidth / 1e9:.0f} GB/s.", flush=True)


def test_host_time(benchmark):
    layer, x = fastequi.Conv2d(np.ones((3, 3))), torch.zeros(16, 16).cuda()
    layer(x)
    benchmark.pedantic(layer, (x,), rounds=20, iterations=200)
    print(f"A layer call takes {benchmark.stats['median'] * 1e6:.1f} us.", flush=True)


@pytest.mark.parametrize("engine", ENGINES)
def test_workload(benchmark, case, engine):
    work, x, weight, batch, seconds = case
    call = ENGINES[engine](work, batch, weight)
    y = call()[-len(x) :]
    y = y.get() if engine == "CuPy" else y.cpu().numpy()
    assert work.error(y, x, weight, None) < (1e-2 if engine == TF32 else 1e-3)
    seconds[engine] = _seconds(benchmark, call)
