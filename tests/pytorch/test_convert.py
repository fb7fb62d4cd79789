"""`fastequi.torch.convert`."""

import copy
import pickle

import pytest

import fastequi

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from fastequi.torch import convert  # noqa: E402

SHIFTS = (0, 1), (1, 0), (3, 2), (5, 7), (14, 9)


class Bottleneck(nn.Module):
    """Its branches stride over different maps."""

    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(True), nn.Conv2d(4, 4, 3, 2, 1))
        self.shortcut = nn.Sequential(nn.AvgPool2d(2, 2, ceil_mode=True), nn.Conv2d(4, 4, 1))

    def forward(self, x):
        y = self.main(x)
        y += self.shortcut(x)
        return y


def resnet():
    stem = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, Bottleneck(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Standardised(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(
            functional.pad(x, (0, 1, 0, 1)), self.weight - self.weight.mean(), stride=2
        )


class Functional(nn.Module):
    """Its strides are in its code."""

    def __init__(self):
        super().__init__()
        self.stem, self.pad = Standardised(3, 4, 3), nn.ReflectionPad2d(1)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3))

    def forward(self, x):
        x = functional.max_pool2d(self.conv(self.pad(self.stem(x))), 2)
        return (x[:, :, ::2, ::2] + functional.avg_pool2d(x.relu(), 2)).mean((-2, -1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 3, 4, 2, 1)
        self.pool, self.resize = nn.MaxPool2d(2), nn.Upsample(scale_factor=2)

    def forward(self, x):
        middle = self.down(x)
        low = self.pool(middle)
        return (
            x + self.up(middle + self.resize(low)) + functional.interpolate(low[:, :3], x.shape[2:])
        )


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(3, 3, 32, 48)


def gradients(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(
        model(x).square().mean(), [x, *model.parameters()], allow_unused=True
    )


@pytest.mark.parametrize("make", [resnet, Functional, UNet])
def test_the_plain_copy_computes_the_same(make, x):
    model = make().eval()
    before = repr(model), [type(module) for module in model.modules()]
    converted = convert(model)
    assert (repr(model), [type(module) for module in model.modules()]) == before
    assert not {nn.Conv2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d} & set(map(type, converted.modules()))
    torch.testing.assert_close(converted.state_dict(), model.state_dict())
    torch.testing.assert_close(gradients(converted, x), gradients(model, x))
    with torch.no_grad():
        torch.testing.assert_close(converted(x), model(x))


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.MaxPool2d(2, 3, 1, ceil_mode=True),
        nn.MaxPool2d((2, 3), 1, 1, dilation=2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d((2, 3), divisor_override=5),
        nn.AvgPool2d((32, 48)),
        nn.AdaptiveMaxPool2d(1),
        nn.AdaptiveAvgPool2d((3, None)),
    ],
    ids=str,
)
def test_pools_keep_pytorchs_results(pool, x):
    torch.testing.assert_close(convert(pool)(x[0]), pool(x[0]))
    torch.testing.assert_close(gradients(convert(pool), x), gradients(pool, x))


def test_padding_mode_reaches_every_layer(x):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1)
    )
    expected = x
    for layer in model:
        expected = layer(functional.pad(expected, (1,) * 4, "reflect"))[..., 1:-1, 1:-1]
    torch.testing.assert_close(convert(model, "reflect")(x), expected)


@pytest.mark.parametrize("make", [resnet, Functional])
@pytest.mark.parametrize("grad", [False, True])
def test_polyphase_classifiers_are_invariant(make, grad, x):
    model = make().eval()
    converted = convert(model, downsample="polyphase")
    with torch.set_grad_enabled(grad):
        expected = converted(x)
        assert not torch.equal(
            convert(model, "circular")(x.roll(1, 3)), convert(model, "circular")(x)
        )
        for shift in SHIFTS:
            assert torch.equal(converted(x.roll(shift, (2, 3))), expected)
        assert torch.equal(converted(x[1:2]), expected[1:2])


def test_polyphase_unet_and_its_gradient_are_equivariant(x):
    model = convert(UNet(), downsample="polyphase")
    for shift in SHIFTS:
        moved = x.roll(shift, (2, 3))
        assert torch.equal(model(moved), model(x).roll(shift, (2, 3)))
        torch.testing.assert_close(
            gradients(model, moved)[0], gradients(model, x)[0].roll(shift, (2, 3))
        )


def test_polyphase_derivatives(x):
    model = convert(resnet().double().eval(), downsample="polyphase")
    inputs = [x[:2, :, :8, :16].double().requires_grad_()]
    assert torch.autograd.gradcheck(model, inputs, check_forward_ad=True, fast_mode=True)


def test_a_block_called_alone_shares_its_grid(x):
    block, x = convert(resnet(), downsample="polyphase")[4:], x.repeat(1, 2, 1, 1)[:, :4]
    for shift in SHIFTS:
        assert torch.equal(block(x.roll(shift, (2, 3))), block(x))


def test_each_image_of_a_twin_network_gets_its_own_grids(x):
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode = resnet()

        def forward(self, a, b):
            return self.encode(a) - self.encode(b)

    assert not convert(Twins().eval(), downsample="polyphase")(x, x.roll((1, 3), (2, 3))).any()


def test_blur_filters_before_it_subsamples(x):
    conv = nn.Conv2d(3, 4, 3, 2, 1)
    with torch.no_grad():
        expected = fastequi.blur_pool2d(functional.conv2d(x, conv.weight, conv.bias, 1, 1))
        expected = fastequi.blur_pool2d(functional.max_pool2d(expected, 2, 1))
        blurred = convert(nn.Sequential(conv, nn.MaxPool2d(2)), downsample="blur")
        torch.testing.assert_close(blurred(x), expected)


def test_copies_pickles_and_compiles(x):
    model = convert(resnet().eval(), downsample="polyphase")
    compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), convert(model), compiled):
        assert torch.equal(twin(x.roll(1, 2)), model(x))


@pytest.mark.parametrize(
    "layer",
    [
        nn.LPPool2d(2, 2),
        nn.PixelUnshuffle(2),
        nn.Unfold(2, stride=2),
        nn.MaxPool2d(2, return_indices=True),
    ],
)
def test_a_stride_with_no_rule_is_named(layer):
    with pytest.raises(ValueError, match=r"layer '0\.1' cannot take downsample='polyphase'"):
        convert(nn.Sequential(nn.Sequential(nn.ReLU(), layer)), downsample="polyphase")


def test_a_size_that_does_not_wrap_is_named(x):
    model = convert(resnet().eval(), downsample="polyphase")
    with pytest.raises(ValueError, match=r"layer '3' .* 15x24 .* must divide"):
        model(x[..., :30, :])
    # The failed pass has left nothing behind.
    assert torch.equal(functional.max_pool2d(x, 2), x.unfold(2, 2, 2).unfold(3, 2, 2).amax((4, 5)))


def test_bad_arguments():
    with pytest.raises(ValueError, match="downsample must be one of"):
        convert(resnet(), downsample="max")
    with pytest.raises(ValueError, match="needs circular padding"):
        convert(resnet(), "reflect", "polyphase")
    with pytest.raises(ValueError, match="is lazy"):
        convert(nn.LazyConv2d(3, 3))
    with pytest.raises(TypeError, match="model must be"):
        convert(resnet)


def test_only_a_replaced_forward_is_refused():
    model = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1, bias=False))
    model.train = lambda mode=True: model
    y = convert(model, padding_mode="circular")(torch.ones(1, 1, 4, 4))
    assert y.unique().numel() == 1
