"""A pytest plugin that lets bench/gpu/test_gpu.py run on the stand-ins, with small workloads."""

import dataclasses
import sys
import types

import pytest
import scipy.ndimage
import torch
from fake_driver import FakeDriver
from fake_libraries import FakeTorch

from bench.problems import workloads
from fastequi.cuda import driver

fake, patch = FakeDriver(), pytest.MonkeyPatch()
driver._bindings, driver._machine_code = lambda: fake, fake.machine_code
library = FakeTorch(patch, fake)
torch.Tensor.cuda = lambda tensor: library.array(tensor.contiguous())
library.kind.repeat = lambda tensor, *copies: torch.Tensor.repeat(tensor, *copies).cuda()
torch.cuda.is_available, torch.cuda.synchronize = lambda: True, lambda: None


def _correlate(*arguments, **keywords):
    y = scipy.ndimage.correlate(*arguments, **keywords)
    return y.view(type("ndarray", (type(y),), {"get": lambda array: array.copy()}))


for group in workloads.GROUPS.values():
    group[:] = [dataclasses.replace(work, x=(1, work.x[1], 9, 9)) for work in group]


def pytest_collection_modifyitems(items):
    module = items[0].module
    module.CALLS, module._FULL_BYTES = 1, 4000
    space = types.SimpleNamespace
    sys.modules["cupy"] = space(asarray=lambda array: torch.as_tensor(array).numpy())
    sys.modules["cupyx.scipy.ndimage"] = space(correlate=_correlate)


@pytest.fixture(autouse=True)
def _run_each_kernel_once():
    """The first call is checked. The others only take time."""
    seen = set()

    def run(kernel, *rest):
        if kernel not in seen:
            seen.add(kernel)
            FakeDriver._run(fake, kernel, *rest)

    fake._run = run
