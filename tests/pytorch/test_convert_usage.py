"""Converted models as they are used: in parts, on several images, and among PyTorch's tools."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")
from model_parts import CHECKPOINTS, Model, on_torus  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import fastequi.torch as ft  # noqa: E402
from fastequi.torch import convert  # noqa: E402

SHIFTS = (0, 1), (1, 0), (3, 2), (5, 7)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 4, 16, 24)


class Does(nn.Module):
    """Its `forward` is `function(self, ...)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 4, 3, 3) / 6)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def down():
    return nn.Conv2d(4, 4, 3, 2, 1)


def up():
    return nn.ConvTranspose2d(4, 4, 4, 2, 1)


def polyphase(model):
    return convert(model, downsample="polyphase")


def wrapped(x, weight):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), weight)


def assert_equivariant(model, *inputs):
    for shift in SHIFTS:
        moved = [x.roll(shift, (2, 3)) for x in inputs]
        assert_close(model(*moved), model(*inputs).roll(shift, (2, 3)))


# Other methods, and parts called from outside.


class Methods(nn.Module):
    def __init__(self, x):
        super().__init__()
        self.weight, self.state = nn.Parameter(torch.randn(4, 4, 3, 3)), x
        self.chosen = self.plain

    def plain(self, x):
        return F.conv2d(x, self.weight, padding=1)

    @staticmethod
    def static(x, weight):
        return F.conv2d(x, weight, padding=1)

    @property
    def next_state(self):
        return F.conv2d(self.state, self.weight, padding=1)

    def steps(self, x):
        while True:
            x = yield F.conv2d(x, self.weight, padding=1)


def test_every_kind_of_method_follows_the_rules(x):
    m = convert(Methods(x), "circular")
    steps = m.steps(-x)
    next(steps)
    for y in (m.plain(x), m.chosen(x), m.static(x, m.weight), m.next_state, steps.send(x)):
        assert_close(y, wrapped(x, m.weight))
    assert_close(F.conv2d(x, m.weight, padding=1), type(m).static(x, m.weight))


def test_parts_hand_their_grids_on(x):
    model = polyphase(nn.Sequential(down(), down(), up(), up()))
    assert torch.equal(model[3](model[2](model[:2](x))), model(x))
    with pytest.raises(ValueError, match=r"layer '2' .* grid is not known"):
        model[2](model[:2](x).relu())


def test_maps_kept_between_methods_keep_their_grids(x):
    class Stateful(Does):
        def encode(self, x):
            self.skip = self.first(x)
            return self.second(self.skip)

        def decode(self, z):
            return self.last(self.skip + self.third(z))

    layers = {"first": down(), "second": down(), "third": up(), "last": up()}
    model = polyphase(Stateful(lambda m, x: m.decode(m.encode(x)), **layers))
    assert torch.equal(model.decode(model.encode(x)), model(x))
    assert_equivariant(model, x)


def test_branches_called_from_outside_are_refused(x):
    model = polyphase(Does(lambda m, x: m.a(x) + m.b(x), a=down(), b=down()))
    assert torch.equal(model.a(x), model.a(x))
    with pytest.raises(ValueError, match="'a' and 'b' would each choose a grid"):
        model.b(x)


def test_a_result_does_not_depend_on_where_its_input_came_from(x):
    class Stepper(Model):
        def twice(self, x):
            return self(self(x))

    model = polyphase(Stepper(["layer"]))
    y = model.predict(x)
    assert torch.equal(model.twice(x), model(y.clone()))
    assert torch.equal(model.encode(y), model.encode(y.clone()))


def test_an_image_that_is_being_optimised(x):
    model = polyphase(Model(["pad", "pools"], has_stride=False))
    assert torch.equal(model(nn.Parameter(x)), model(x))


# Several images.


@pytest.mark.parametrize("checkpoint", [None, "reentrant", "hooks"])
def test_two_encoders_can_be_fused(checkpoint, x):
    def fuse(m, a, b):
        a, b = m.a(a), m.b(b)
        decode = lambda a: m.up(a * b)  # noqa: E731
        return CHECKPOINTS[checkpoint](decode, a) if checkpoint else decode(a)

    model = polyphase(Does(fuse, a=down(), b=down(), up=up()))
    other = torch.randn_like(x)
    assert_equivariant(model, x, other)

    def gradient(x, other):
        model(x := x.clone().requires_grad_(), other).square().sum().backward()
        return x.grad

    assert_equivariant(gradient, x, other)


def test_two_encoders_are_each_invariant(x):
    def compare(m, pair):
        return m.a(pair[:, :4]).amax((2, 3)) * m.b(pair[:, 4:]).amax((2, 3))

    model, other = polyphase(Does(compare, a=down(), b=down())), torch.randn_like(x)
    for shift in SHIFTS:
        moved = torch.cat([x, other.roll(shift, (2, 3))], 1)
        assert torch.equal(model(moved), model(torch.cat([x, other], 1)))


@pytest.mark.parametrize(
    "mix",
    [
        lambda z: z - z.flip(0),
        lambda z: z - z[[1, 0]],
        lambda z: torch.sub(*z.chunk(2)),
        lambda z: z[0] - z[1],
        lambda z: z.repeat(2, 1, 1, 1).view(2, 2, *z.shape[1:]).sum(1) + z,
    ],
)
def test_samples_on_different_grids_are_not_mixed(mix, x):
    with pytest.raises(ValueError, match="grid"):
        polyphase(Does(lambda m, x: mix(m.down(x)), down=down()))(x)


def test_strides_that_do_not_divide_each_other(x):
    def pyramid(m, x):
        return sum(F.interpolate(F.max_pool2d(x, n), scale_factor=n) for n in (4, 3, 2))

    assert_equivariant(polyphase(Does(pyramid)), x.repeat(1, 1, 3, 1) + torch.randn(48, 24))


# What else a model may do.


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_our_own_functions_follow_the_rules(layout, x):
    def both(m, x):
        x = x.movedim(1, 3) if layout == "NHWC" else x
        z = ft.conv2d(x, m.weight, stride=2, padding=1, activation="tanh", layout=layout)
        y = ft.conv_transpose2d(z, m.weight, None, 2, 1, 1, layout=layout)
        return y.movedim(3, 1) if layout == "NHWC" else y

    assert_equivariant(polyphase(Does(both)), x)


def test_photos_with_their_channels_last(x):
    model = Does(lambda m, x: m.up(m.down(x[..., :4].permute(0, 3, 1, 2))), down=down(), up=up())
    assert_equivariant(lambda x: polyphase(model)(x.movedim(1, 3)), x)


def test_interpolation_that_cannot_wrap_is_refused():
    model = nn.Sequential(nn.ReLU(), nn.UpsamplingBilinear2d(scale_factor=2))
    with pytest.raises(ValueError, match="layer '1' cannot take padding_mode='circular'"):
        convert(model, "circular")(torch.ones(1, 2, 8, 8))


def test_an_input_is_followed_once_it_has_a_batch_axis():
    model = Does(lambda m, x: x[None, None].view(1, 1, 4, 2, 4, 2).sum((3, 5)))
    with pytest.raises(ValueError, match="view subsamples"):
        polyphase(model)(torch.randn(8, 8))


def test_a_method_that_pads_for_the_whole_model(x):
    class Padding(Does):
        def predict(self, x):
            return self(F.pad(x, (2, 2, 2, 2)))

    with pytest.raises(ValueError, match="pools the whole of a padded map"):
        polyphase(Padding(lambda m, x: x.mean((2, 3)))).predict(x)


@pytest.mark.parametrize("mode", [None, "circular"])
def test_a_converted_model_within_one_that_is_converted_later(mode, x):
    inner = polyphase(nn.Sequential(down(), up(), up()))
    assert torch.equal(convert(nn.Sequential(inner), mode)(x), inner(x))


def test_lazy_layers_without_rules_can_start_later(x):
    model = polyphase(nn.Sequential(down(), nn.LazyLinear(12)))
    assert model(x).shape == (2, 4, 8, 12)
    with pytest.raises(ValueError, match="is lazy"):
        convert(nn.LazyBatchNorm2d())


@pytest.mark.parametrize("name", ["windows", "pixel shuffle", "pool3d", "fraction", "shrink"])
def test_a_padding_mode_leaves_resampling_alone(name, x):
    model = Model([name])
    assert_close(convert(model, "circular")(x), on_torus(model, x), atol=1e-4, rtol=1e-4)


def test_a_padded_constant_is_not_taken_for_a_kernel(x):
    model = Does(lambda m: F.conv2d(F.pad(m.weight, (1, 1, 1, 1)), m.weight))
    with pytest.raises(ValueError, match="could have been a kernel"):
        convert(model, "circular")()


@pytest.mark.parametrize("modes", [("circular", "zeros"), ("zeros", "circular")])
def test_a_mode_for_each_axis(modes, x):
    def both(m, x):
        return F.interpolate(F.conv2d(F.pad(x, (1,) * 4, value=3), m.weight), None, 2, "bilinear")

    model, axis = Does(both), 2 + modes.index("circular")
    expected = model(torch.cat([x] * 3, axis)).chunk(3, axis)[1]
    assert_close(convert(model, modes)(x), expected)


class Handwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return F.conv2d(x, weight, padding=1)

    @staticmethod
    def backward(ctx, grad):
        return torch.nn.grad.conv2d_input(grad.shape, ctx.weight.detach(), grad, padding=1), None


class WithoutContext(Handwritten):
    forward = staticmethod(lambda x, weight: F.conv2d(x, weight, padding=1))
    setup_context = staticmethod(lambda ctx, inputs, output: None)


@pytest.mark.parametrize("function", [Handwritten, WithoutContext])
def test_a_handwritten_gradient_is_refused(function, x):
    model = convert(Does(lambda m, x: function.apply(x, m.weight)), "circular")
    with torch.no_grad():
        assert_close(model(x), wrapped(x, model.weight))
    with pytest.raises(ValueError, match="cannot take padding_mode"):
        model(x.requires_grad_()).sum().backward()
    assert x.grad is None and not torch.overrides.has_torch_function((x,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused():
    @torch.jit.script
    def halve(x):
        return F.avg_pool2d(x, 2)

    with pytest.raises(ValueError, match="avg_pool2d in the TorchScript function halve"):
        polyphase(Does(lambda m, x: halve(x)))
    with pytest.raises(ValueError, match=r"layer '1' .* TorchScript function halve"):
        polyphase(nn.Sequential(Does(lambda m, x: x), Does(lambda m, x: halve(x))))
    with pytest.raises(TypeError, match=r"use torch\.jit\.trace"):
        torch.jit.script(convert(Does(None), "circular"))


def test_a_traced_graph_needs_a_module_around_it(x):
    traced = torch.fx.symbolic_trace(Model(["conv2d"]))
    with pytest.raises(ValueError, match=r"nn\.Sequential"):
        polyphase(traced)
    assert_equivariant(copy.deepcopy(polyphase(nn.Sequential(traced))), x)


@pytest.mark.parametrize("checkpoint", ["reentrant", "hooks"])
def test_a_pass_keeps_no_tensor_alive(checkpoint, x):
    model, seen = polyphase(Model(["conv2d", "layer"])), []
    model.checkpoint = checkpoint
    model.parts[0].register_forward_hook(lambda *call: seen.append(weakref.ref(call[2])))
    gc.disable()
    try:
        y = model(x)
        node = weakref.ref(y.grad_fn)
        del y
        assert seen and not any(alive() for alive in (node, *seen))
    finally:
        gc.enable()


# PyTorch's own tools.


class Doubled(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, 2 * self.weight, padding=self.padding)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d, Doubled])
def test_padding_mode_can_be_set_again(kind, x):
    model = nn.Sequential(kind(4, 4, 3, padding=1))
    converted = convert(model, "circular")
    assert converted[0].padding_mode == "circular"
    assert_equivariant(converted, x)
    converted[0].padding_mode = "zeros"
    assert_close(converted(x), model(x))

    converted = polyphase(model)
    converted[0].padding_mode = "zeros"
    with pytest.raises(ValueError, match="must keep its circular padding"):
        converted(x)


def test_a_pools_options_can_be_set_again(x):
    pool, largest = convert(nn.AdaptiveAvgPool2d(1)), convert(nn.MaxPool2d(2))
    pool.output_size, largest.return_indices = 2, True
    assert_close(pool(x), F.adaptive_avg_pool2d(x, 2))
    assert_close(largest(x), F.max_pool2d(x, 2, return_indices=True))


INPUTS = {
    "contiguous": lambda: torch.randn(1, 3, 8, 8),
    "channels last": lambda: torch.randn(1, 8, 8, 3).permute(0, 3, 1, 2),
    "photo": lambda: torch.randn(8, 8, 3).permute(2, 0, 1).unsqueeze(0),
    "one photo": lambda: torch.randn(8, 8, 3).permute(2, 0, 1),
    "cropped photos": lambda: torch.randn(2, 9, 9, 3).permute(0, 3, 1, 2)[..., 1:, 1:],
    "grey": lambda: torch.randn(2, 1, 8, 8).to(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(2, 3, 8, 8).mT,
    "broadcast": lambda: torch.randn(2, 1, 8, 8).expand(2, 3, 8, 8),
}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("options", [{}, {"downsample": "polyphase"}], ids=["plain", "polyphase"])
def test_results_have_pytorchs_memory_format(name, options):
    x = INPUTS[name]()
    channels = x.shape[-3]
    for layer in (
        nn.Conv2d(channels, 5, 3, 2, 1),
        nn.Conv2d(channels, 5, 3, 1, 1).to(memory_format=torch.channels_last),
        nn.ConvTranspose2d(channels, 5, 2, 2),
        nn.MaxPool2d(2),
        nn.AvgPool2d(3, 1, 1),
        nn.ZeroPad2d(1),
        nn.Upsample(scale_factor=2, mode="bilinear") if x.dim() == 4 else nn.MaxPool2d(3, 1, 1),
    ):
        for needs_gradient in (False, True):
            with torch.set_grad_enabled(needs_gradient):
                x.requires_grad_(needs_gradient)
                assert convert(layer, **options)(x).stride() == layer(x).stride(), layer


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (nn.MaxPool2d(2), torch.uint8),
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), torch.int8),
        (nn.MaxPool2d(3, 1, 1, dilation=2), torch.int64),
        (nn.MaxPool2d((16, 24)), torch.int16),
        (nn.AvgPool2d(2), torch.int64),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), torch.int64),
        (nn.AvgPool2d((16, 24)), torch.int64),
    ],
    ids=str,
)
def test_pools_of_integers(layer, dtype, x):
    limits = torch.iinfo(dtype)
    x = torch.randint(max(limits.min, -(2**54)), min(limits.max, 2**54), x.shape, dtype=dtype)
    assert_close(convert(layer)(x), layer(x))
    if layer.padding:
        expected = layer(x.repeat(1, 1, 3, 3))[..., 16 // layer.stride :, 24 // layer.stride :]
        y = convert(layer, "circular")(x)
        if getattr(layer, "dilation", 1) == 1:
            assert_close(y, expected[..., : y.shape[2], : y.shape[3]])


def test_a_convolution_of_integers(x):
    layer = nn.Conv2d(4, 2, 3, bias=False).requires_grad_(False)
    layer.weight.data, x = torch.randint(-9, 9, (2, 4, 3, 3)), (9 * x).long()
    assert_close(convert(layer)(x), layer(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("apply", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        (lambda m: prune.l1_unstructured(m, "weight", 0.5), lambda m: prune.remove(m, "weight")),
        (parametrizations.weight_norm, lambda m: parametrize.remove_parametrizations(m, "weight")),
    ],
)
@pytest.mark.parametrize("is_applied_first", [True, False])
def test_weights_that_are_computed(apply, remove, is_applied_first, x):
    layer = nn.Conv2d(4, 4, 3, padding=1, bias=False).eval()
    if is_applied_first:
        before = apply(layer)(x)
        converted = convert(layer, "circular")
    else:
        before, converted = layer(x), apply(convert(layer, "circular"))
    y = converted(x)
    y.sum().backward()
    assert all(parameter.grad is not None for parameter in converted.parameters())
    assert_close(y, wrapped(x, converted.weight))
    remove(converted)
    assert type(converted) is ft.Conv2d
    assert_close(converted(x), y)
    assert torch.equal(layer(x), before)


def test_operators_that_wait_stay_out_of_cuda_graphs():
    for operator in (torch.ops.fastequi.roll, torch.ops.fastequi.strongest_phase):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags
