"""The toolkit's GPU kernels give the CPU's bits."""

import numpy as np
import pytest
from support import assert_same, in_layout, noise
from toolkit_calls import CALLS

import fastequi as fe
from fastequi import ndimage

X = noise(np.random.default_rng(1), (3, 3, 12, 18))
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_device_arrays(call, layout, to_device, to_host):
    x = in_layout(X, layout)
    expected = call(x, layout=layout)
    for device in (None, "cpu"):
        y = call(to_device(x), layout=layout, device=device)
        assert hasattr(y, "__cuda_array_interface__")
        assert_same(to_host(y), expected)


@each_call
def test_host_arrays_travel(call, fake):
    for x in (X[0, :, ::-1].transpose(0, 2, 1).copy().transpose(0, 2, 1), X[:, ::-1], X[:0]):
        assert_same(call(x, device="cuda"), call(x))
    assert fake.kernels


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, ">u8") for name in ("max", "global max", "translate and fill")),
        *((name, "f2") for name in ("max", "global average", "down and up")),
        *(
            (name, "c8")
            for name in ("average", "global average", "down and up", "locally connected")
        ),
    ],
)
def test_types(name, dtype, rng):
    x = (
        rng.integers(0, 2**64, X.shape, "u8").astype(dtype)
        if "u" in dtype
        else noise(rng, X.shape, dtype)
    )
    assert_same(CALLS[name](x, device="cuda"), CALLS[name](x))


@pytest.mark.parametrize("shape", [(1, 1, 300, 250), (2, 70, 3, 3), (1, 40, 30, 20), (5, 2, 1, 1)])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_global_pools_over_every_arrangement_of_threads(shape, layout, rng):
    x = noise(rng, shape) * np.exp(3 * noise(rng, shape))
    x[0, 1:3, 0, 0] = [np.nan, -np.inf][: shape[1] - 1]
    x = in_layout(x, layout)
    for pool in (fe.global_avg_pool2d, fe.global_max_pool2d):
        y, expected = (pool(x, layout=layout, device=device) for device in ("cuda", "cpu"))
        assert_same(y, expected)  # PTX leaves a NaN's payload and sign open
        assert_same(np.signbit(y[y == 0]), np.signbit(expected[expected == 0]))


def test_ties_are_settled_as_on_the_cpu(to_device, to_host, rng):
    x = np.float32(rng.choice([-1, 1], X.shape))
    assert_same(to_host(CALLS["phase"](to_device(x))), CALLS["phase"](x))


def test_the_checker_takes_device_arrays(to_device):
    report = fe.check_equivariance(CALLS["circular max"], to_device(X[:1]), [(1, 2)])
    assert (report.verdict, report.bitwise) == ("equivariant", True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("max", "u1"),
        ("circular max", "f4"),
        ("average", "f2"),
        ("global average", "f4"),
        ("global max", "i2"),
        ("translate and fill", ">i8"),
        ("down and up", "c16"),
        ("locally connected", "f4"),
    ],
)
def test_gpu_kernels_compile_and_assemble(name, dtype, fake):
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    from test_ptx import check_compiles

    CALLS[name](abs(X[:1]).astype(dtype), device="cuda")
    assert fake.kernels
    for kernel in dict.fromkeys(fake.kernels):
        check_compiles(kernel, (9, 0), name in ("global average", "down and up"))


NDIMAGE_CALLS = {
    "two passes": lambda x, **more: ndimage.gaussian_filter(x, 0.6, mode="wrap", **more),
    "joined axes": lambda x, **more: ndimage.uniform_filter1d(x, 4, 0, **more),
    "several terms": lambda x, **more: ndimage.laplace(x, **more),
}


@pytest.mark.parametrize("name", NDIMAGE_CALLS)
def test_ndimage(name, fake, to_device, to_host):
    call, x = NDIMAGE_CALLS[name], to_device(X[0])
    y, expected = call(x), call(X[0])
    assert hasattr(y, "__cuda_array_interface__")
    assert bool(fake.kernels) or name == "several terms"
    assert_same(to_host(y), expected)
    assert_same(call(X[0], device="cuda"), expected)
    assert call(x, output=x) is x
    assert_same(to_host(x), expected)
