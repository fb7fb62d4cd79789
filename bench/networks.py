"""`python -m bench.networks`: whole models before and after `convert`, for docs/pytorch.md."""

import torch
from torch import nn

from fastequi.torch import convert

from .harness import figures, timing
from .harness.measure import best_in_turns

_ROUNDS = 3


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


def decoder():
    """Four blocks of a 2x2 transposed convolution, a 3x3 layer and a ReLU."""
    layers = []
    for width in (128, 64, 32, 16):
        upsample = nn.ConvTranspose2d(2 * width, width, 2, 2)
        layers += [upsample, nn.Conv2d(width, width, 3, 1, 1), nn.ReLU(True)]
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
    "ResNet-18, one 224x224 image": (resnet18, (1, 3, 224, 224), False),
    "ResNet-18, eight images": (resnet18, (8, 3, 224, 224), False),
    "ResNet-18, training on four": (resnet18, (4, 3, 224, 224), True),
    "Decoder, one 256x256 image": (decoder, (1, 256, 16, 16), False),
    "Decoder, training on two": (decoder, (2, 256, 16, 16), True),
    "Circular depthwise 3x3, training on 8x32x64x64": (
        lambda: circular_depthwise(3), (8, 32, 64, 64), True,
    ),
    "The same, 7x7": (lambda: circular_depthwise(7), (8, 32, 64, 64), True),
    "The same, 3x3, on 2x16x32x32": (lambda: circular_depthwise(3, 16), (2, 16, 32, 32), True),
}  # fmt: skip


def _cells(make, shape, trains, form):
    torch.manual_seed(0)
    model = make().to(memory_format=form).train(trains)
    x = torch.randn(shape).contiguous(memory_format=form)
    calls = [
        training_step(twin, x) if trains else torch.no_grad()(lambda twin=twin: twin(x))
        for twin in (model, convert(model))
    ]
    theirs, ours = best_in_turns(calls, _ROUNDS)
    return f"{theirs * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{theirs / ours:.2f}"


def main():
    timing.keep_freed_memory()
    forms = torch.contiguous_format, torch.channels_last
    rows = [
        [name, *(cell for form in forms for cell in _cells(*network, form))]
        for name, network in NETWORKS.items()
    ]
    ours = "Converted", "Speed-up"
    table = figures.table(["Model", "PyTorch", *ours, "PyTorch, channels last", *ours], rows)
    figures.fill_in("docs/pytorch.md", {"networks": table})
    print(table)


if __name__ == "__main__":
    main()
