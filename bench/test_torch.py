"""Whole networks, as PyTorch runs them and after `convert`."""

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from fastequi.torch import convert  # noqa: E402

FORMATS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
ENGINES = {"torch": lambda model: model, "fastequi": convert}


class Residual(nn.Module):
    def __init__(self, main, shortcut=()):
        super().__init__()
        self.main, self.shortcut = nn.Sequential(*main), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.main(x).add_(self.shortcut(x)).relu_()


def normalised(inputs, outputs, kernel, stride=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return convolution, nn.BatchNorm2d(outputs)


def resnet18():
    layers = [*normalised(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for level in range(8):
        width, stride = 64 << level // 2, 2 if level in (2, 4, 6) else 1
        first = normalised(width // stride, width, 3, stride)
        shortcut = normalised(width // stride, width, 1, stride) if stride > 1 else ()
        layers.append(Residual([*first, nn.ReLU(True), *normalised(width, width, 3)], shortcut))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def circular_depthwise(kernel, width=32):
    """Four blocks of a depthwise layer, a pointwise layer and a ReLU."""
    layers = []
    for _ in range(4):
        spatial = nn.Conv2d(width, width, kernel, 1, kernel // 2, 1, width, padding_mode="circular")
        layers += [spatial, nn.Conv2d(width, width, 1), nn.ReLU(True)]
    return nn.Sequential(*layers)


def training_step(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)

    def step():
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()

    return step


# The model, the input's shape, and whether it is trained.
NETWORKS = {
    "resnet18": (resnet18, (1, 3, 224, 224), False),
    "resnet18_n8": (resnet18, (8, 3, 224, 224), False),
    "resnet18_training": (resnet18, (4, 3, 224, 224), True),
    "depthwise3_training": (lambda: circular_depthwise(3), (8, 32, 64, 64), True),
    "depthwise7_training": (lambda: circular_depthwise(7), (8, 32, 64, 64), True),
    "depthwise3_small_training": (lambda: circular_depthwise(3, 16), (2, 16, 32, 32), True),
}


@pytest.mark.benchmark(max_time=0.3, min_rounds=3)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("network", NETWORKS)
def test_network(benchmark, network, form, engine):
    make, shape, trains = NETWORKS[network]
    torch.manual_seed(0)
    model = ENGINES[engine](make().to(memory_format=FORMATS[form]).train(trains))
    x = torch.randn(shape).contiguous(memory_format=FORMATS[form])
    call = training_step(model, x) if trains else torch.no_grad()(lambda: model(x))
    call()
    benchmark.group = f"{network} in {form}"
    benchmark(call)
