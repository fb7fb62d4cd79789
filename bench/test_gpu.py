"""fastequi, PyTorch and CuPy on a GPU, with the data resident. `python -m bench.gpu` runs it."""

import dataclasses
import functools

import numpy as np
import pytest

import fastequi

from .workloads import GROUPS

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)
torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False

CALLS = 10  # between two synchronisations, so that launches overlap with kernels
_FULL_BYTES, _FULL_FLOPS = 4e8, 5e10  # either keeps a large GPU busy, and outgrows its cache
_NDIMAGE_MODES = {
    "zeros": "constant",
    "circular": "wrap",
    "reflect": "mirror",
    "replicate": "nearest",
}
CASES = {
    work.name: (group, work)
    for group in ("dense", "strided", "grouped", "periodic", "filter", "double")
    for work in GROUPS[group]
}


def _ours(work, x, weight):
    return functools.partial(fastequi.Conv2d(weight, **work.options), x)


def _torch(work, x, weight):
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


ENGINES = {"fastequi": _ours, "torch": _torch, "cupy": _cupy}


def _time(benchmark, call, **facts):
    def calls():
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()

    benchmark.extra_info.update(facts, calls=CALLS)
    benchmark.pedantic(calls, rounds=7, warmup_rounds=1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", CASES)
def test_workload(benchmark, name, engine):
    group, work = CASES[name]
    x, weight, _ = work.arrays()
    copies = max(1, int(min(_FULL_BYTES / work.traffic, _FULL_FLOPS / work.flops)))
    call = ENGINES[engine](work, torch.from_numpy(x).cuda().repeat(copies, 1, 1, 1), weight)

    y, expected = call()[-len(x) :], fastequi.conv2d(x, weight, **work.options)
    y = y.get() if engine == "cupy" else y.cpu().numpy()
    assert abs(y - expected).max() <= (0 if engine == "fastequi" else 1e-3 * expected.std())

    full = dataclasses.replace(work, x=(copies * len(x), *work.x[1:]))
    _time(
        benchmark, call, group=group, case=name, engine=engine, bytes=full.traffic, flops=full.flops
    )


def test_copy(benchmark):
    source = torch.zeros(int(_FULL_BYTES) // 8).cuda()
    copy = functools.partial(torch.empty_like(source).copy_, source)
    _time(benchmark, copy, case="copy", bytes=2 * source.nbytes)


def test_host_time(benchmark):
    layer, x = fastequi.Conv2d(np.ones((3, 3))), torch.zeros(16, 16).cuda()
    layer(x)
    benchmark.extra_info.update(case="host", calls=1)
    benchmark.pedantic(layer, (x,), rounds=20, iterations=200)
