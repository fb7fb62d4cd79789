"""The gradients on a GPU against the CPU's."""

import numpy as np
import pytest
from calls import calls
from hypothesis import given, settings
from support import assert_same, in_layout, noise, whole_numbers

from fastequi import Conv2d, conv2d, conv2d_weight_grad, conv_transpose2d
from fastequi.cuda import driver

# x, weight, options
CASES = {
    "dense": ((2, 9, 13, 12), (70, 9, 3, 3), {"padding": 1}),
    "grouped": ((2, 6, 9, 8), (18, 3, 3, 2), {"groups": 2, "stride": 2, "padding_mode": "reflect"}),
    "gaps": ((1, 3, 7, 7), (20, 3, 1, 1), {"stride": (2, 3)}),
    "depthwise": ((3, 5, 8, 10), (5, 1, 3, 3), {"groups": 5, "stride": 2, "padding_mode": "wrap"}),
    "thin_margins": ((1, 2, 70, 72), (3, 3), {"padding_mode": "replicate", "flip": True}),
}


def check(x, weight, place=np.asarray, back=np.asarray, **options):
    y = whole_numbers(np.random.default_rng(1), conv2d(x, weight, **options).shape, x.dtype)
    bias = np.arange(x.shape[-1 if options.get("layout") == "NHWC" else 1], dtype=x.dtype)
    sized = {"output_size": x.shape, **options}
    result = conv_transpose2d(place(y), place(weight), place(bias), device="cuda", **sized)
    assert_same(back(result), conv_transpose2d(y, weight, bias, **sized))
    result = conv2d_weight_grad(place(x), weight.shape, place(y), device="cuda", **options)
    assert_same(back(result), conv2d_weight_grad(x, weight.shape, y, **options))


@settings(max_examples=settings.default.max_examples // 10)
@given(calls().filter(lambda call: call.x.size * call.weight.size < 10**6))
def test_any_geometry(call):
    check(call.x, call.weight, **call.options)


@pytest.mark.parametrize("name", CASES)
def test_device_arrays(rng, to_device, to_host, name):
    x, weight, options = CASES[name]
    check(whole_numbers(rng, x), whole_numbers(rng, weight), to_device, to_host, **options)


@pytest.mark.parametrize(("name", "dtype"), [("depthwise", "f8"), ("grouped", "c8")])
def test_other_types_with_channels_last(rng, name, dtype):
    x, weight, options = CASES[name]
    x = in_layout(whole_numbers(rng, x, dtype), "NHWC")[:, ::-1]
    check(x, whole_numbers(rng, weight, dtype), layout="NHWC", **options)


def test_a_layers_adjoint_has_the_cpus_bits(rng):
    x, weight, options = CASES["grouped"]
    weight = noise(rng, weight)
    y = conv2d(noise(rng, x), weight, **options)
    on_gpu = Conv2d(weight, device="cuda", **options).adjoint(y, x)
    assert_same(on_gpu, Conv2d(weight, **options).adjoint(y, x))


def test_device_arrays_on_the_cpu(rng, to_device, to_host):
    x, weight = noise(rng, (1, 40, 6, 7)), noise(rng, (9, 40, 3, 3))
    y = conv2d(x, weight)
    result = conv_transpose2d(to_device(y), to_device(weight), device="cpu")
    assert_same(to_host(result), conv_transpose2d(y, weight))
    result = conv2d_weight_grad(to_device(x), weight.shape, to_device(y), device="cpu")
    assert_same(to_host(result), conv2d_weight_grad(x, weight.shape, y))


@pytest.mark.parametrize(("name", "dtype"), [("dense", "f4"), ("dense", "f8"), ("depthwise", "f4")])
def test_gpu_kernels_compile(fake, monkeypatch, name, dtype):
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    from test_ptx import check_compiles

    x, weight, options = CASES[name]
    x, weight, options = (
        np.ones(x, dtype),
        np.ones(weight, dtype),
        options | {"padding_mode": "symmetric"},
    )
    monkeypatch.setattr(driver.gpu(0), "_functions", {})
    check(x, weight, **options)
    ours = [
        k for k in driver.gpu(0)._functions if k.body.__module__.endswith(("weight_grad", "fold"))
    ]
    assert len(ours) == 2
    for kernel in ours:
        check_compiles(kernel, (9, 0), dtype == "f8")
