"""PyTorch and JAX arrays on the CPU: the same bits as NumPy's, the same kind back, no copy."""

import ml_dtypes
import numpy as np
import pytest

import fastequi as fe
from fastequi.interop.arrays import accept

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")

rng = np.random.default_rng(0)
X = rng.standard_normal((2, 3, 9, 8), np.float32)
W = rng.standard_normal((4, 3, 3, 3), np.float32)
CALLS = {
    "conv2d": lambda x, w=W, **keywords: fe.conv2d(x, w, padding=1, **keywords),
    "layer": lambda x, w=W, **keywords: fe.Conv2d(w, padding=1)(x, **keywords),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_tensor_keeps_kind_and_memory_format(call, memory_format):
    x = torch.tensor(X).contiguous(memory_format=memory_format)
    y = call(x, torch.tensor(W))
    assert type(y) is torch.Tensor and y.is_contiguous(memory_format=memory_format)
    assert np.array_equal(y.numpy(), call(X))
    assert accept("x", x)[0].ctypes.data == x.data_ptr()


@every_call
def test_bfloat16(call):
    expected = call(X.astype(ml_dtypes.bfloat16)).astype(np.float32)
    y = call(torch.tensor(X).bfloat16())
    assert y.dtype is torch.bfloat16 and np.array_equal(y.float().numpy(), expected)
    y = call(jax.numpy.asarray(X, jax.numpy.bfloat16))
    assert y.dtype == jax.numpy.bfloat16 and np.array_equal(np.asarray(y, np.float32), expected)


@every_call
def test_tensor_out_is_filled_and_autograd_is_told(call):
    out, scale = torch.zeros(2, 4, 9, 8), torch.ones(1, requires_grad=True)
    loss = (out * scale).sum()
    assert call(torch.tensor(X), out=out) is out
    assert np.array_equal(out.numpy(), call(X))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_tensor_written_over_itself():
    x = torch.tensor([[1.0, 2, 3, 4]])
    assert fe.conv2d(x, np.ones((1, 3)), padding="same", out=x).tolist() == [[3, 6, 9, 7]]


def test_plan_takes_tensors_and_their_types():
    x, out = torch.tensor(X), torch.empty(2, 4, 9, 8)
    assert fe.Conv2d(W, padding=1).plan(x.shape, x.dtype)(x, out) is out
    assert np.array_equal(out.numpy(), fe.conv2d(X, W, padding=1))
    assert fe.conv2d(x, W, dtype=torch.bfloat16).dtype is torch.bfloat16


def test_lazy_conjugate_is_read_as_its_values():
    x = torch.tensor([[1 + 2j]]).conj()
    assert fe.conv2d(x, [[1.0]]).item() == 1 - 2j
    assert fe.conv2d(x.imag, [[1.0]]).item() == -2


@every_call
def test_gradients_are_refused_only_while_they_are_on(call):
    x, w = torch.tensor(X, requires_grad=True), torch.tensor(W, requires_grad=True)
    for arguments in [(x, W), (X, w)]:
        with pytest.raises(TypeError, match=r"fastequi\.torch"):
            call(*arguments)
    with torch.no_grad():
        assert np.array_equal(call(x, w).numpy(), call(X))


@every_call
@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (torch.tensor(X).to_sparse(), None, "dense"),
        (torch.tensor(X).to("meta"), None, "meta"),
        (torch.tensor(X).to(torch.float8_e5m2), None, "float8"),
        (torch.tensor(X), np.empty((2, 4, 9, 8), np.float32), "out must be a PyTorch"),
        (X, torch.empty(2, 4, 9, 8), "out must be a NumPy"),
        (torch.tensor(X), torch.empty(1).expand(2, 4, 9, 8), "share memory"),
    ],
)
def test_refusals(call, x, out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(x, out=out)


@every_call
def test_jax(call):
    x = jax.numpy.asarray(X)
    y = call(x, jax.numpy.asarray(W))
    assert isinstance(y, jax.Array) and np.array_equal(y, call(X))
    with pytest.raises(TypeError, match="immutable"):
        call(x, out=y)
    with pytest.raises(TypeError, match="pure_callback"):
        jax.jit(call)(x)


def test_jax_crosses_both_ways_without_a_copy():
    x = jax.numpy.asarray(X)
    view, origin = accept("x", x)
    assert view.ctypes.data == x.unsafe_buffer_pointer()
    result = origin.empty(X.shape, X.dtype)
    assert origin.wrap(result).unsafe_buffer_pointer() == result.ctypes.data


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (2, 3, 4, 5, 6)], ids=str)
def test_a_tensor_with_its_second_axis_last_in_every_rank(rank, shape):
    x, kernel = rng.normal(size=shape), rng.normal(size=(2,) * rank)
    tensor = torch.from_numpy(x).movedim(1, -1).contiguous().movedim(-1, 1)
    for name in (f"conv{rank}d", f"conv_transpose{rank}d"):
        y = getattr(fe, name)(tensor, kernel)
        assert y.stride(1) == 1 and np.array_equal(y, getattr(fe, name)(x, kernel))
