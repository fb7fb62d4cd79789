"""A weight's structure gives the CPU's bits, wherever the weight lives."""

import numpy as np
import pytest
from hypothesis import given, settings
from structures import bell, box, image, odd, separable, structured_calls, symmetric
from support import assert_same, noise

import fastequi as fe


@settings(max_examples=settings.default.max_examples // 4)
@given(structured_calls())
def test_any_structured_call(call):
    call.x = call.x[:1, :2] if call.options["layout"] == "NHWC" else call.x[:1, :, :2]
    assert_same(call.run(device="cuda"), call.run())


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_weights_on_the_gpu_that_change_in_place(to_device, to_host, rng, dtype):
    whole = np.outer(np.arange(3, 30, 3), np.arange(1, 10))
    kernels = [make(rng, (9, 9)) for make in (noise, separable, box, symmetric, odd)]
    weight, x = np.array([*kernels, whole], dtype)[:, None], noise(rng, (1, 10, 12), dtype)
    for each in (weight, weight[::-1]):
        y = fe.conv2d(to_device(x), to_device(each), 0.5, activation="tanh")
        assert_same(to_host(y), fe.conv2d(x, each, 0.5, activation="tanh"))


def test_a_call_does_not_wait_to_learn_the_structure(fake, to_device):
    x, weight = to_device(np.ones((8, 8), "f4")), to_device(np.outer(bell(5), bell(5)))
    out = fe.conv2d(x, weight)
    fake.calls.clear()
    fe.conv2d(x, weight, out=out)
    assert not any("Synchronize" in name or "DtoH" in name for name in fake.calls)


@pytest.mark.parametrize(("make", "body"), [(separable, "structured"), (noise, "halo")])
def test_a_layer_makes_only_the_launch_that_it_needs(fake, to_device, rng, make, body):
    x, layer = to_device(np.ones((8, 8), "f4")), fe.Conv2d(make(rng, (5, 5)))
    out = layer(x)
    fake.kernels.clear()
    layer(x, out)
    assert [body in kernel.body.__name__ for kernel in fake.kernels] == [True]


@pytest.mark.parametrize(
    "shape", [(2, 300), (1, 13_000)], ids=["two pieces", "beyond shared memory"]
)
def test_wide_rows(rng, shape):
    kernel = box(rng, (1, 40 if shape[1] < 1000 else 12_990))
    x = noise(rng, shape)
    assert_same(fe.conv2d(x, kernel, device="cuda"), fe.conv2d(x, kernel))


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_an_average_of_overlapping_windows(rng, dtype):
    x, options = image(rng, (2, 6, 9), dtype), {"padding_mode": "reflect"}
    assert_same(
        fe.avg_pool2d(x, 11, 1, device="cuda", **options), fe.avg_pool2d(x, 11, 1, **options)
    )
