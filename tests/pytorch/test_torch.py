"""`fastequi.torch`: the functions, the module and the operators."""

import io

import pytest
from calls import calls
from hypothesis import given, settings
from support import ACTIVATIONS, MODES, assert_same, run_python

torch = pytest.importorskip("torch")
from torch.autograd import gradcheck, gradgradcheck  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

import fastequi.torch as ft  # noqa: E402


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def check_derivatives(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@settings(max_examples=30)
@given(calls())
def test_same_bits_as_the_array_function(call):
    tensors = (None if array is None else torch.from_numpy(array) for array in call.arrays)
    assert_same(ft.conv2d(*tensors, **call.options).numpy(), call.run())


@pytest.mark.parametrize("mode", [*MODES, ("circular", "constant")])
def test_derivatives_in_every_mode(mode):
    options = {"padding_mode": mode, "fill": 1.5 * ("constant" in mode), "flip": mode == "reflect"}
    check_derivatives(
        lambda *inputs: ft.conv2d(*inputs, (2, 1), ((1, 2), (3, 0)), (1, 2), 2, **options),
        leaves((2, 4, 6, 5), (6, 2, 3, 2), (6,)),
    )


@pytest.mark.parametrize("activation", [*ACTIVATIONS, ("leaky_relu", -0.3)])
def test_derivatives_of_fused_activations(activation):
    check_derivatives(
        lambda *inputs: ft.conv2d(*inputs, activation=activation, layout="NHWC"),
        leaves((5, 6, 2), (3, 3), ()),
    )


def test_complex_derivatives():
    x, weight = leaves((1, 2, 5, 4), (3, 2, 3, 2), dtype=torch.complex128)
    for inputs in ([x, weight], [*leaves(x.shape), weight], [x, *leaves(weight.shape)]):
        check_derivatives(lambda *pair: ft.conv2d(*pair, padding_mode="constant", fill=2j), inputs)


@pytest.mark.parametrize("arguments", [(2, 1, 1), (1, 1, 1, 2, 2)])
def test_transposed_function(arguments):
    inputs = leaves((2, 4, 3, 4), (4, 1, 3, 2), (2 if len(arguments) > 3 else 1,))
    expected = torch.nn.functional.conv_transpose2d(*inputs, *arguments)
    torch.testing.assert_close(ft.conv_transpose2d(*inputs, *arguments), expected)
    check_derivatives(
        lambda *t: ft.conv_transpose2d(*t, *arguments, padding_mode="reflect"), inputs
    )


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_opcheck(form):
    x, y, weight, bias = leaves((2, 4, 6, 6), (2, 6, 3, 3), (6, 2, 3, 3), (6,))
    x, y = (t.detach().contiguous(memory_format=form).requires_grad_() for t in (x, y))
    window = [2, 2], [1, 1, 1, 1], [1, 1], 2, "circular", "reflect", 0.0, True
    ops = torch.ops.fastequi
    for op, *arguments in [
        (ops.conv2d, x, weight, bias, *window, "tanh", 0.0),
        (ops.conv_transpose2d, y, weight, None, [6, 6], *window),
        (ops.conv2d_weight_grad, x, y, weight.shape, weight.dtype, *window),
        (ops.global_avg_pool2d, x),
        (ops.roll, x, torch.tensor([[0, 1], [1, 1]])),
        (ops.max_pool2d, x.detach(), [3, 3], *window[:2], "circular", "constant"),
        (ops.global_max_pool2d, x.detach()),
        (ops.strongest_phase, x.detach(), [2, 2]),
    ]:
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiles_to_one_graph(backend, dynamic):
    layer = ft.Conv2d(2, 4, 3, 2, padding_mode="circular", dtype=torch.float64)

    def function(x, kernel):
        y = ft.conv2d(layer(x), kernel, padding_mode="reflect", activation=("leaky_relu", 0.2))
        return ft.conv_transpose2d(y, layer.weight, stride=2, padding=1, output_size=x.shape)

    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    for size in (8, 11) if dynamic else (8,):
        inputs = leaves((2, 2, size, 6), (3, 3))
        results = [f(*inputs) for f in (compiled, function)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), [*inputs, layer.weight]) for y in results)
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_exports_and_traces():
    layer, x = ft.Conv2d(2, 4, 3, 2, padding_mode="reflect"), torch.randn(1, 2, 6, 7)
    for twin in (torch.export.export(layer, (x,)).module(), torch.jit.trace(layer, x)):
        assert torch.equal(twin(-x), layer(-x))


def test_hessian():
    x, weight = leaves((1, 2, 4, 4), (3, 2, 3, 3))

    def hessian(conv2d):
        return torch.func.hessian(lambda *pair: conv2d(*pair).square().sum(), (0, 1))(x, weight)

    torch.testing.assert_close(hessian(ft.conv2d), hessian(torch.nn.functional.conv2d))


def test_gradients_for_each_sample():
    x, weight = leaves((3, 2, 5, 5), (4, 2, 3, 3))

    def gradients(conv2d):
        gradient = torch.func.grad(lambda weight, x: conv2d(x, weight).square().sum())
        return torch.func.vmap(gradient, (None, 0))(weight, x)

    torch.testing.assert_close(gradients(ft.conv2d), gradients(torch.nn.functional.conv2d))


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect", "replicate"])
def test_module_stands_in_for_pytorchs(mode):
    arguments = 4, 6, (3, 2), 2, (1, 2), 1, 2, True, mode
    theirs, ours = torch.nn.Conv2d(*arguments), ft.Conv2d(*arguments)
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    torch.save(ours, stored := io.BytesIO())
    stored.seek(0)
    (x,) = leaves((4, 7, 9), dtype=torch.float32)
    torch.testing.assert_close(torch.load(stored, weights_only=False)(x), theirs(x))


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 2)])
def test_channels_last_weights_give_the_same_bits(stride, groups):
    x, weight, bias = leaves((2, 20, 6, 7), (36, 20 // groups, 3, 2), (36,), dtype=torch.float32)
    results = []
    for form in (torch.contiguous_format, torch.channels_last):
        y = ft.conv2d(x, weight.contiguous(memory_format=form), bias, stride, groups=groups)
        results.append((y, *torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_module_reads_weights_changed_in_place():
    layer, x = ft.Conv2d(1, 1, 3, 2, bias=False, padding_mode="wrap"), torch.ones(1, 1, 6, 6)
    for value in (1, 2):
        layer.weight.data.fill_(value)
        assert torch.equal(layer(x), torch.full((1, 1, 3, 3), 9.0 * value))


def test_tensors_can_still_be_resized():
    """Sharded training frees a weight's storage between passes."""
    x, weight, bias, grad = leaves((1, 2, 5, 5), (3, 2, 3, 3), (3,), (1, 3, 3, 3))
    ft.conv2d(x, weight, bias).backward(grad)
    assert all(tensor.untyped_storage().resizable() for tensor in (x, weight, bias, grad))


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_large_results_are_aligned_as_pytorchs_are(form):
    x = torch.ones(1, 2, 100, 100).contiguous(memory_format=form)
    results = [ft.conv2d(x, torch.ones(3, 2, 1, 1)) for _ in range(4)]
    assert all(y.is_contiguous(memory_format=form) and y.data_ptr() % 64 == 0 for y in results)


def test_modes_profilers_and_special_tensors_see_the_operator():
    x, weight, grads = leaves((1, 2, 5, 5), (3, 2, 3, 3), (4, 1, 3, 3, 3), dtype=torch.float32)
    assert "fastequi.conv2d" in make_fx(lambda *pair: ft.conv2d(*pair))(x, weight).code
    with torch.profiler.profile() as profile:
        ft.conv2d(x, weight)
    assert "fastequi::conv2d" in [event.name for event in profile.events()]
    assert ft.conv2d(x.to("meta"), weight.to("meta")).shape == (1, 3, 3, 3)
    assert torch.equal(ft.conv2d(x, weight._neg_view()), -ft.conv2d(x, weight))
    torch.testing.assert_close(
        *(
            torch.autograd.grad(conv2d(x, weight), (x, weight), grads, is_grads_batched=True)
            for conv2d in (ft.conv2d, torch.nn.functional.conv2d)
        )
    )


def test_half_input_keeps_float32_weights():
    x, weight = leaves((1, 2, 5, 5), (3, 2, 3, 3), dtype=torch.float32)
    y = ft.conv2d(x.bfloat16(), weight)
    assert y.dtype == torch.bfloat16
    expected = torch.nn.functional.conv2d(x.bfloat16().float(), weight)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), weight) for z in (y, expected)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ft.conv2d(x.numpy(), x), TypeError, "x must be a tensor"),
        (lambda x: ft.conv2d(x, x[0]), ValueError, "weight must have shape"),
        (lambda x: ft.conv2d(x[0, 0, 0], x), ValueError, "x must have shape"),
        (lambda x: ft.conv2d(x, x[:, :1]), ValueError, "has 2 channels"),
        (lambda x: ft.conv2d(x, x.to("meta")), ValueError, "meta device"),
        (lambda x: ft.conv2d(x, x, stride=0), ValueError, "stride"),
        (lambda x: ft.conv2d(x, x, dtype=torch.uint8), TypeError, "no gradient"),
        (lambda x: ft.Conv2d(1, 1, 3, padding_mode="torus"), ValueError, "padding_mode"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(1, 2, 3, 3))


def test_a_missing_pytorch_names_the_command():
    code = """
        import sys
        sys.modules["torch"] = None
        try:
            import fastequi.torch
        except ImportError as error:
            print(error)
    """
    assert "pip install 'fastequi[torch]'" in run_python(code)
