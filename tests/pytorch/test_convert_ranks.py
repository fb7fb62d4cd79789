"""`convert` on models of signals and volumes."""

import pytest

torch = pytest.importorskip("torch")
from exporters import EXPORTERS  # noqa: E402
from model_parts import CHECKPOINTS  # noqa: E402
from test_convert import gradients  # noqa: E402
from test_convert_usage import Does  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import fastequi.torch as ft  # noqa: E402
from fastequi.torch import convert  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
other_ranks = pytest.mark.parametrize("rank", [1, 3])


def layer(name, rank, *arguments, **keywords):
    return getattr(nn, f"{name}{rank}d")(*arguments, **keywords)


def data(rank):
    torch.manual_seed(0)
    return torch.randn(2, 3, *(6, 6, 8)[-rank:])


class Network(nn.Module):
    """It pads in every way that has a rule, by layers and in its own code."""

    def __init__(self, rank, stride=1):
        super().__init__()
        self.rank = rank
        self.layers = nn.Sequential(
            layer("ReplicationPad", rank, 1),
            layer("Conv", rank, 3, 5, 3),
            nn.ReLU(True),
            layer("Conv", rank, 5, 5, 3, stride, 1),
            layer("MaxPool", rank, 3, 1, 1),
            layer("AvgPool", rank, 3, 1, 1, count_include_pad=False),
            layer("ConvTranspose", rank, 5, 3, 3, stride, 1, stride - 1),
        )
        self.weight = nn.Parameter(torch.randn(3, 3, *[2] * rank))
        self.largest, self.mean = (layer(f"Adaptive{n}Pool", rank, 1) for n in ("Max", "Avg"))

    def forward(self, x):
        conv, pool = (getattr(F, f"{name}{self.rank}d") for name in ("conv", "avg_pool"))
        y = pool(conv(F.pad(x + self.layers(x), (1, 0) * self.rank), self.weight), 3, 1, 1)
        return y * self.mean(y) + self.largest(y)


def on_torus(model, x, rank):
    for axis in range(-rank, 0):
        x = torch.cat([x] * 3, axis)
    y = model(x)
    for axis in range(-rank, 0):
        y = y.chunk(3, axis)[1]
    return y


@other_ranks
def test_the_plain_copy_computes_the_same(rank):
    x, model = data(rank).double(), Network(rank, 2).double()
    converted = convert(model)
    assert type(converted.layers[1]) is getattr(ft, f"Conv{rank}d")
    assert_close(converted.state_dict(), model.state_dict())
    assert_close(gradients(converted, x), gradients(model, x))
    with torch.profiler.profile() as profile, torch.no_grad():
        y = converted(x[0])
    assert_close(y, model(x[0]))
    names = {f"conv{rank}d", f"conv_transpose{rank}d", "global_avg_pool2d", "global_max_pool2d"}
    assert {f"fastequi::{name}" for name in names} <= {event.name for event in profile.events()}


@other_ranks
@pytest.mark.parametrize(("stride", "sample"), [(1, ...), (1, 0), (2, ...)])
def test_a_circular_model_is_equivariant_along_every_axis(rank, stride, sample):
    x, model = data(rank)[sample], convert(Network(rank, stride), "circular")
    assert model.layers[3].padding_mode == "circular"
    for axis in range(-rank, 0):
        assert torch.equal(model(x.roll(stride, axis)), model(x).roll(stride, axis))


@other_ranks
def test_the_mean_of_a_circular_model_is_invariant(rank):
    x, axes = data(rank), tuple(range(2, 2 + rank))
    model = Does(lambda m, x: m.conv(x).mean(axes), conv=layer("Conv", rank, 3, 20, 3, padding=1))
    model = convert(model, "circular")
    assert torch.equal(model(x.roll([1] * rank, axes)), model(x))


@other_ranks
@pytest.mark.parametrize(
    "make",
    [
        lambda rank: layer("Conv", rank, 3, 2, 3, padding="same", dilation=2),
        lambda rank: layer("Conv", rank, 3, 2, 3, 2, 1, padding_mode="reflect"),
        lambda rank: layer("ConvTranspose", rank, 3, 2, 4, 2, 1),
        lambda rank: layer("MaxPool", rank, 3, 2, ceil_mode=True),
        lambda rank: layer("AvgPool", rank, 3, 2, 1, count_include_pad=False),
        lambda rank: nn.Upsample(scale_factor=2, mode="linear" if rank == 1 else "trilinear"),
    ],
)
def test_each_layer_as_written_and_on_a_torus(rank, make):
    x, model = data(rank).double(), nn.Sequential(make(rank)).double()
    assert_close(gradients(convert(model), x), gradients(model, x))
    assert_close(convert(model, "circular")(x), on_torus(model, x, rank))


def test_a_mode_for_each_axis():
    x, conv = data(3), nn.Conv3d(3, 2, 3, padding=1)
    modes = "zeros", "reflect", "circular"
    assert torch.equal(
        convert(conv, modes)(x), ft.conv3d(x, conv.weight, conv.bias, padding_mode=modes)
    )
    with pytest.raises(ValueError, match="pads as a 3-D layer; pass one mode"):
        convert(conv, modes[1:])(x)
    with pytest.raises(ValueError, match="one mode for both sides"):
        convert(conv, (modes[:2], "zeros", "zeros"))
    with pytest.raises(ValueError, match="pads as a 2-D layer; pass one mode"):
        convert(nn.Conv2d(4, 2, 3, padding=1), modes)(x[0])


@other_ranks
def test_blur_filters_before_it_subsamples(rank):
    x, conv = data(rank), layer("Conv", rank, 3, 2, 3, 2, 1)
    kernel = row = torch.tensor([0.25, 0.5, 0.25])
    for _ in range(rank - 1):
        kernel = kernel[..., None] * row
    dense = getattr(F, f"conv{rank}d")(x, conv.weight, conv.bias, 1, 1)
    expected = getattr(ft, f"conv{rank}d")(dense, kernel, stride=2, padding_mode="reflect")
    assert_close(convert(conv, downsample="blur")(x), expected)


@other_ranks
def test_polyphase_sampling_is_refused(rank):
    for module in (layer("Conv", rank, 3, 2, 1, 2), layer("MaxPool", rank, 2)):
        with pytest.raises(ValueError, match=f"layer '0' .* is {rank}-D, and polyphase grids are"):
            convert(nn.Sequential(module), downsample="polyphase")(data(rank))


@other_ranks
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda y: torch.cat([y, 0 * y[..., :1]], -1), {"padding_mode": "circular"}),
        (lambda y: y[..., [0, *range(8)]], {"padding_mode": "circular"}),
        (lambda y: F.pad(y.movedim(1, -1), (0, 0, 1, 1)), {"padding_mode": "circular"}),
        (lambda y: y[..., ::2], {"downsample": "blur"}),
        (lambda y: y.unflatten(-1, (4, 2)).sum(-1), {"downsample": "blur"}),
    ],
)
def test_other_ways_to_pad_and_stride_are_refused(rank, function, options):
    model = Does(lambda m, x: function(m.conv(x)), conv=layer("Conv", rank, 3, 2, 3, padding=1))
    with pytest.raises(ValueError, match="no rule covers it"):
        convert(model, **options)(data(rank))


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ((nn.ZeroPad3d(1), nn.Conv3d(2, 2, 3)), (2, 4, 4, 4), "give x a batch and"),
        ((nn.ZeroPad3d(1), nn.MaxPool3d(3)), (2, 4, 4, 4), "give x a batch and"),
        ((nn.Conv3d(2, 2, 3), nn.Flatten(2), nn.AvgPool1d(3, 1, 1)), (1, 2, 4, 4, 4), "1-D window"),
        ((nn.MaxPool1d(3, 1, 1, return_indices=True),), (1, 2, 8), "max_pool1d_with_indices pads"),
    ],
)
def test_what_has_no_rule_is_refused(layers, shape, message):
    with pytest.raises(ValueError, match=message):
        convert(nn.Sequential(*layers), "circular")(torch.ones(shape))


@other_ranks
def test_a_pad_on_an_input_and_pools_of_integers(rank):
    x = data(rank)
    pad, pool = layer("ZeroPad", rank, 1), layer("MaxPool", rank, 3, 2, 1)
    assert torch.equal(convert(pad, "circular")(x), F.pad(x, (1, 1) * rank, "circular"))
    assert torch.equal(convert(pool)(x), pool(x))
    integers, pool = (9 * x).long(), layer("AvgPool", rank, 3, 2, 1)
    assert torch.equal(convert(pool)(integers), pool(integers))


def test_a_signal_may_go_on_to_recurrent_layers_and_attention():
    def read(m, x):
        tokens = m.conv(x).mT
        return m.rnn(tokens)[1][0][0] + (tokens.mT @ tokens).mean(1)

    model = Does(read, conv=nn.Conv1d(3, 9, 3), rnn=nn.LSTM(9, 9, batch_first=True))
    x = torch.randn(12, 3, 6)
    assert_close(convert(model, "circular", "blur")(x), model(x))


def test_inputs_in_other_forms():
    tokens = Does(
        lambda m, x: m.conv(m.embed(x).transpose(1, 2)),
        embed=nn.Embedding(9, 4),
        conv=nn.Conv1d(4, 2, 3, padding=1),
    )
    grey = Does(lambda m, x: m.conv(x[:, None]), conv=nn.Conv3d(1, 2, 3, padding=1))
    padded = Does(lambda m, x: m.conv(F.pad(x[:, None], (1,) * 6)), conv=nn.Conv3d(1, 2, 3))
    for model, x in (
        (padded, data(3)[:, 0]),
        (tokens, torch.randint(9, (2, 7))),
        (grey, data(3)[:, 0]),
    ):
        assert_close(convert(model, "circular")(x), on_torus(model, x, x.dim() - 1))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("checkpoint", [None, "reentrant", "offloaded"])
def test_a_layer_across_channels_keeps_its_padding(rank, checkpoint):
    def attend(m, x):
        def gated(y):
            gate = m.across(y.flatten(2).mean(2)[:, None])
            return m.second(F.pad(y, (1, 1) * rank)) * gate.view(2, -1, *[1] * rank)

        return CHECKPOINTS[checkpoint](gated, m.first(x)) if checkpoint else gated(m.first(x))

    x, across = data(rank).double(), nn.Conv1d(1, 1, 3, padding=1)
    first, second = layer("Conv", rank, 3, 5, 3, padding=1), layer("Conv", rank, 5, 5, 3)
    model = Does(attend, first=first, second=second, across=across).double()
    converted = convert(convert(model, "reflect"), "circular")
    first.padding_mode = "circular"

    def expected(x):
        y = first(x)
        gate = across(y.flatten(2).mean(2)[:, None]).view(2, -1, *[1] * rank)
        return second(F.pad(y, (1, 1) * rank, "circular")) * gate

    results = []
    for function in (converted, expected):
        y = function(leaf := x.clone().requires_grad_())
        y.square().sum().backward()
        results.append((y, leaf.grad))
    assert_close(*results)


@other_ranks
def test_padding_mode_can_be_set_again(rank):
    x, model = data(rank), nn.Sequential(layer("Conv", rank, 3, 2, 3, padding=1))
    converted = convert(model, "circular")
    converted[0].padding_mode = "zeros"
    assert_close(converted(x), model(x))


def test_volumes_keep_their_memory_format():
    x = data(3).contiguous(memory_format=torch.channels_last_3d)
    for module in (nn.Conv3d(3, 2, 3), nn.ConvTranspose3d(3, 2, 2, 2), nn.MaxPool3d(2)):
        assert convert(module)(x).is_contiguous(memory_format=torch.channels_last_3d)
        assert convert(module)(x.contiguous()).is_contiguous()


@other_ranks
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_exporters(rank, exporter):
    torch.compiler.reset()
    x, model = data(rank), convert(Network(rank, 2), "circular").eval()
    assert_close(EXPORTERS[exporter](model, x)(-x), model(-x), atol=1e-4, rtol=1e-4)
