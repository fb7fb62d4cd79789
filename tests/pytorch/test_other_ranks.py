"""`fastequi.torch` on signals and volumes, on stacks, and with a border for each side."""

import io
import pickle

import pytest
from support import assert_same

import fastequi

torch = pytest.importorskip("torch")
from exporters import EXPORTERS  # noqa: E402
from test_torch import check_derivatives, leaves  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import fastequi.torch as ft  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
other_ranks = pytest.mark.parametrize("rank", [1, 3])
every_rank = pytest.mark.parametrize("rank", [1, 2, 3])
SIZE, KERNEL, STRIDE = (4, 5, 6), (2, 3, 3), (2, 1, 2)
LAST = {1: "NLC", 2: "NHWC", 3: "NDHWC"}


def sided(rank, fill=1.5):
    modes = ("symmetric", "constant"), "circular", ("constant", "replicate")
    return {"padding_mode": modes[-rank:], "fill": ((0, -2), 0, (fill, 0))[-rank:]}


def with_gradients(function, *inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.sin().sum(), inputs)


@other_ranks
@pytest.mark.parametrize("batch", [(), (2,)])
def test_pytorchs_results_and_gradients(rank, batch):
    x, weight, bias = leaves((*batch, 4, *SIZE[-rank:]), (4, 2, *KERNEL[-rank:]), (4,))
    for name, arguments in {
        f"conv{rank}d": (STRIDE[-rank:], 1, 2, 2),
        f"conv_transpose{rank}d": (STRIDE[-rank:], 1, 1, 2, 2),
    }.items():
        ours, theirs = (
            with_gradients(lambda *t: function(*t, *arguments), x, weight, bias)  # noqa: B023
            for function in (getattr(ft, name), getattr(F, name))
        )
        assert_close(ours, theirs)


@every_rank
@pytest.mark.parametrize("is_last", [False, True])
def test_the_array_functions_shapes_and_values(rank, is_last):
    size, layout = SIZE[-rank:], LAST[rank] if is_last else None
    image = (*size, 2) if is_last else (2, *size)
    for shape in (size, image, (3, *image), (2, 1, 3, *image)):
        channels = 1 if shape is size else 2
        for kernel in (KERNEL[-rank:], (channels, channels, *KERNEL[-rank:])):
            x, weight = (t.detach() for t in leaves(shape, kernel))
            for name, options in {
                f"conv{rank}d": {**sided(rank), "activation": "relu"},
                f"conv_transpose{rank}d": {"padding_mode": sided(rank)["padding_mode"]},
            }.items():
                options |= {"layout": layout, "flip": is_last, "stride": 2}
                y = getattr(ft, name)(x, weight, **options)
                expected = getattr(fastequi, name)(x.numpy(), weight.numpy(), **options)
                assert_same(y.numpy(), expected)
                assert y.is_contiguous() or not is_last or shape is image or channels == 1


@every_rank
@pytest.mark.parametrize("fill", [1.5, 1 - 2j])
def test_derivatives_with_a_border_for_each_side(rank, fill):
    dtype = torch.complex128 if fill.imag else torch.float64
    inputs = leaves((2, 2, *SIZE[-rank:]), (2, 1, *KERNEL[-rank:]), (2,), dtype=dtype)
    options = {"stride": STRIDE[-rank:], "padding": ((2, 1),) * rank, "groups": 2}
    options |= sided(rank, fill)
    check_derivatives(lambda *t: getattr(ft, f"conv{rank}d")(*t, **options), inputs)
    del options["fill"]
    check_derivatives(lambda *t: getattr(ft, f"conv_transpose{rank}d")(*t, **options), inputs)


@other_ranks
@pytest.mark.parametrize("is_last", [False, True])
def test_opcheck(rank, is_last):
    x, y, weight = leaves((2, 2, *[4] * rank), (2, 3, *[2] * rank), (3, 2, *[3] * rank))
    if is_last:
        x, y = (t.detach().movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, y))
    window = [2] * rank, [1, 1] * rank, [1] * rank, 1, *["constant=1.0/reflect"] * rank, 0.0, True
    for name, arguments in {
        f"conv{rank}d": (x, weight, None, *window, "tanh", 0.0),
        f"conv_transpose{rank}d": (y, weight, None, [4] * rank, *window),
        f"conv{rank}d_weight_grad": (x, y, weight.shape, weight.dtype, *window),
    }.items():
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        torch.library.opcheck(getattr(torch.ops.fastequi, name), arguments, test_utils=checks)


class Both(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.layer = getattr(ft, f"Conv{rank}d")(2, 2, 3, 2, **sided(rank))
        self.conv, self.transpose = (getattr(ft, f"conv{n}{rank}d") for n in ("", "_transpose"))

    def forward(self, x):
        weight, modes = self.layer.weight, self.layer.padding_mode
        y = self.conv(self.layer(x)[None], weight[0, 0], padding_mode="reflect", activation="tanh")
        return self.transpose(y, weight, None, 2, 1, 1, padding_mode=modes)


@other_ranks
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_exporters(rank, exporter):
    torch.manual_seed(0)
    torch.compiler.reset()
    model, x = Both(rank).eval(), torch.randn(2, 2, *SIZE[-rank:])
    assert_close(EXPORTERS[exporter](model, x)(-x), model(-x))


@other_ranks
def test_compiled_gradients_vmap_and_autocast(rank):
    (x,) = leaves((3, 2, *SIZE[-rank:]), dtype=torch.float32)
    model = Both(rank)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    expected = with_gradients(model, x)
    assert_close(with_gradients(compiled, x), expected)
    each = torch.func.vmap(torch.func.grad(lambda sample: model(sample).sin().sum()))
    assert_close(each(x), expected[1][0])
    with torch.autocast("cpu"):
        assert torch.equal(model(x), expected[0])


@other_ranks
@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect", "replicate"])
def test_modules_stand_in_for_pytorchs(rank, mode):
    arguments = 4, 6, KERNEL[-rank:], 2, 1, 1, 2, True, mode
    theirs, ours = (getattr(library, f"Conv{rank}d")(*arguments) for library in (nn, ft))
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs) and isinstance(ours, type(theirs))
    (x,) = leaves((4, *SIZE[-rank:]), dtype=torch.float32)
    assert_close(pickle.loads(pickle.dumps(ours))(x), theirs(x))


@every_rank
def test_a_module_with_a_border_for_each_side(rank):
    layer, x = getattr(ft, f"Conv{rank}d")(2, 3, 3, **sided(rank)), torch.randn(2, *SIZE[-rank:])
    torch.save(layer, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = getattr(ft, f"conv{rank}d")(x, layer.weight, layer.bias, **sided(rank))
    assert torch.equal(twin(x), expected) and torch.equal(ft.convert(layer)(x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ft.conv1d(x, x[0]), r"weight must have shape \(O, C/groups, kL\)"),
        (lambda x: ft.conv3d(x[0], x), r"x must have shape \(N, C, D, H, W\)"),
        (lambda x: ft.conv1d(x, x, stride=(1, 1)), "stride must be one value"),
        (lambda x: ft.conv1d(x, x, layout="NHWC"), "layout must be one of 'NCL', 'NLC'"),
        (lambda x: ft.conv1d(x, x, padding_mode=(("circular", "zeros"),)), "one side"),
        (lambda x: ft.conv1d(x, x, nan_policy="omit"), "no gradient. Pass x.detach"),
        (lambda x: ft.conv2d(x, x[0], nan_policy="raise"), "nan_policy must be one of"),
        (lambda x: ft.conv_transpose3d(x, x, output_size=(5, 5)), "output_size must be"),
        (lambda x: ft.Conv3d(1, 1, 3, nan_policy="omit"), "no gradient"),
        (lambda x: ft.Conv3d(1, 1, (3, 3)), "kernel_size must be one value or a tuple of 3"),
        (lambda x: ft.Conv3d(1, 1, 3)(x), r"x must have shape \(N, C, D, H, W\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 2, 3))
