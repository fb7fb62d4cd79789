"""Each gradient beside the forward call and beside PyTorch's. Choose with `-k`."""

import functools
import math

import pytest

from fastequi import Conv2d, conv2d, conv2d_weight_grad, conv_transpose2d

from .workloads import WORKLOADS

CALLS = "conv2d", "conv_transpose2d", "conv2d_weight_grad", "layer", "adjoint"
PEER_CALLS = "torch_input_grad", "torch_weight_grad"


def _ours(name, work, x, weight, y):
    options = {key: value for key, value in work.options.items() if key != "activation"}
    layer = Conv2d(weight, **options)
    return {
        "conv2d": lambda: conv2d(x, weight, **options),
        "conv_transpose2d": lambda: conv_transpose2d(y, weight, output_size=x.shape, **options),
        "conv2d_weight_grad": lambda: conv2d_weight_grad(x, weight.shape, y, **options),
        "layer": lambda: layer(x),
        "adjoint": lambda: layer.adjoint(y, x.shape),
    }[name]


def _pytorch(name, work, x, weight, y):
    torch = pytest.importorskip("torch")
    if math.prod(work.kernel) > 81:
        pytest.skip("PyTorch takes seconds on large kernels")
    x, y = (torch.from_numpy(work.to_nchw(array)) for array in (x, y))
    weight = torch.from_numpy(weight).expand(work.full_weight).clone()
    leaf = (x if name == "torch_input_grad" else weight).requires_grad_()
    layer = torch.nn.Conv2d(
        work.x[1], work.out[1], work.kernel, work.strides, work.pads, work.dilations,
        work.full_groups, False, work.mode,
    )  # fmt: skip
    result = torch.func.functional_call(layer, {"weight": weight}, x)
    return functools.partial(torch.autograd.grad, result, leaf, y, retain_graph=True)


@pytest.mark.benchmark(max_time=0.05, min_time=2e-4, min_rounds=3)
@pytest.mark.parametrize("name", CALLS + PEER_CALLS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_gradient(benchmark, workload, name):
    work = WORKLOADS[workload]
    x, weight, _ = work.arrays()
    call = (_ours if name in CALLS else _pytorch)(
        name, work, x, weight, conv2d(x, weight, **work.options)
    )
    call()
    benchmark.group = f"gradients of {workload}"
    benchmark(call)
