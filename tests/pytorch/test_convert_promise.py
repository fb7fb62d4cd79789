"""However a converted model is run, the result is right or refused."""

import contextlib

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
from exporters import EXPORTERS  # noqa: E402
from model_parts import CHECKPOINTS, COVERED, PARTS, UNCOVERED, Model, on_torus  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastequi.torch import convert  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
OPTIONS = {
    "plain": {},
    "circular": {"padding_mode": "circular"},
    "reflect": {"padding_mode": "reflect"},
    "blur": {"downsample": "blur"},
    "polyphase": {"downsample": "polyphase"},
}
SHIFTS = (1, 0), (2, 3), (7, 6)


def build(names, option, has_stride=True, dtype=torch.float64):
    torch.manual_seed(0)
    model = Model(names, has_stride).to(dtype)
    return model, convert(model, **OPTIONS[option]), torch.randn(2, 4, 16, 24, dtype=dtype)


@contextlib.contextmanager
def refusal_allowed(is_allowed=True):
    try:
        yield
    except ValueError as error:
        if not (is_allowed and "cannot take" in str(error)):
            raise


def with_gradients(model, x, call=None):
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = (model if call is None else call)(x)
    y.sin().sum().backward()
    return y, x.grad, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def check_promise(model, converted, x, option):
    y = converted(x)
    if option == "polyphase":
        for shift in SHIFTS:
            assert_close(converted(x.roll(shift, (2, 3))), y.roll(shift, (2, 3)))
    elif option == "circular":
        assert_close(y, on_torus(model, x))
    elif option == "plain":
        assert_close(y, model(x))


@pytest.mark.parametrize("option", ["circular", "polyphase"])
@pytest.mark.parametrize("has_stride", [False, True])
def test_each_operation(option, has_stride):
    for name in PARTS:
        try:
            with refusal_allowed(name in UNCOVERED), torch.no_grad():
                check_promise(*build([name], option, has_stride), option)
        except Exception as error:
            error.add_note(name)
            raise


def parts(names, most=3):
    return st.lists(st.sampled_from(sorted(names)), min_size=1, max_size=most)


def check_other_ways(converted, x, checkpoints):
    expected = with_gradients(converted, x)
    for call in (converted.predict, lambda x: converted.decode(converted.encode(x))):
        assert_close(with_gradients(converted, x, call), expected)
    for converted.checkpoint in checkpoints:
        assert_close(with_gradients(converted, x), expected)


@pytest.mark.parametrize("option", OPTIONS)
def test_each_kind_of_checkpoint(option):
    _, converted, x = build(["conv2d", "layers down and up", "pad"], option)
    check_other_ways(converted, x, CHECKPOINTS)


@given(
    parts(COVERED) | parts(PARTS),
    st.sampled_from(list(OPTIONS)),
    st.sampled_from(list(CHECKPOINTS)),
)
def test_generated_models(names, option, checkpoint):
    model, converted, x = build(names, option)
    with refusal_allowed(not set(names) <= set(COVERED)):
        check_promise(model, converted, x, option)
        check_other_ways(converted, x, [checkpoint])


@pytest.mark.parametrize("checkpoint", ["reentrant", "hooks"])
def test_a_checkpoint_in_a_compiled_model(checkpoint):
    _, converted, x = build(["conv2d"], "polyphase")
    expected, converted.checkpoint = with_gradients(converted, x), checkpoint
    torch.compiler.reset()
    assert_close(with_gradients(converted, x, torch.compile(converted, backend="eager")), expected)


@pytest.mark.parametrize("compiled", ["model", "part", "function"])
def test_compiled_pieces_get_the_rules_once(compiled, monkeypatch):
    _, converted, x = build(["conv2d", "bilinear", "stencil", "pools"], "polyphase")
    expected, bilinear = converted(x), PARTS["bilinear"]
    torch.compiler.reset()
    if compiled == "model":
        monkeypatch.setitem(PARTS, "conv2d", with_a_graph_break(PARTS["conv2d"]))
        converted.compile(backend="eager")
    elif compiled == "part":
        converted.parts[1].compile(backend="eager")
    else:
        both = torch.compile(lambda m, x: COVERED["stencil"](m, bilinear(m, x)), backend="eager")
        monkeypatch.setitem(PARTS, "bilinear", both)
        monkeypatch.setitem(PARTS, "stencil", lambda m, x: x)
    assert_close(converted(x), expected)


def with_a_graph_break(part):
    def broken(m, x):
        torch._dynamo.graph_break()
        return part(m, x)

    return broken


# One of PyTorch's exporters fails on each of these, converted or not.
NOT_EXPORTED = {"antialias", "attention", "spectrum", "pad a kernel", "numpy's axes"}


@pytest.mark.parametrize("exporter", EXPORTERS)
@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@given(names=parts(set(COVERED) - NOT_EXPORTED), option=st.sampled_from(list(OPTIONS)))
@example(names=["layers down and up", "pools"], option="plain")
@example(names=["shift by padding", "pools", "bilinear"], option="circular")
@example(names=["pad", "slices"], option="polyphase")
def test_exporters(exporter, names, option):
    _, converted, x = build(names, option, dtype=torch.float32)
    torch.compiler.reset()
    if option == "polyphase" and exporter in ("fx", "onnx", "traced onnx"):
        with pytest.raises(Exception, match=r"use torch\.export"):
            EXPORTERS[exporter](converted.eval(), x)
        return
    exported = EXPORTERS[exporter](converted.eval(), x)
    is_for_any_size = exporter in ("trace", "fx", "traced onnx")
    x = torch.randn(2, 4, 32, 16) if is_for_any_size else torch.randn_like(x)
    assert_close(exported(x), converted(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_exporters_refuse_what_a_call_refuses(exporter):
    _, converted, x = build(["conv1d"], "circular", dtype=torch.float32)
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"another rank pads|rules\.pads"):
        EXPORTERS[exporter](converted.eval(), x)(x)
