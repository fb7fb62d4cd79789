"""The models in data/torch-*.pt. Every release must open the files of all earlier ones.

`python tests/stored_models.py FILE` writes such a file. Its classes must keep their names here.
"""

import sys

import torch
from torch import nn
from torch.nn import functional


class Scaled(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, 2 * self.weight, self.bias, self.stride, self.padding)


class Network(nn.Module):
    """It has a layer of each kind that `convert` treats in its own way."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(2, 3, 3, 2), nn.BatchNorm2d(3))
        self.scaled, self.up = Scaled(3, 3, 3, 1, 1), nn.ConvTranspose2d(3, 2, 4, 2, 1)
        self.largest, self.mean = nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)
        self.resize = nn.Upsample(scale_factor=2)
        self.pools = nn.ModuleList([nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1)])

    def forward(self, x):
        middle = self.scaled(self.stem(x)).tanh()
        low = self.largest(middle) + self.mean(middle)
        y = self.up(middle + self.resize(low))
        return y * self.pools[0](y) + self.pools[1](y)


def models():
    from fastequi.torch import Conv2d, convert

    torch.manual_seed(0)
    network = Network().eval()
    options = {"padding_mode": ("constant", "circular"), "fill": 2, "exact": False}
    return {
        "layer": Conv2d(2, 4, (3, 2), (1, 2), ((1, 0), (2, 3)), groups=2, **options),
        "plain": convert(network),
        "reflect": convert(network, "reflect"),
        "circular": convert(network, "circular"),
        "blur": convert(network, downsample="blur"),
        "polyphase": convert(network, downsample="polyphase"),
        "polyphase pool": convert(nn.MaxPool2d(2), downsample="polyphase"),
        "polyphase upsampling": convert(nn.Upsample(scale_factor=2), downsample="polyphase"),
    }


if __name__ == "__main__":
    import stored_models  # so that the classes are stored under this module's name

    stored, x = stored_models.models(), torch.randn(2, 2, 8, 12)
    with torch.no_grad():
        entries = {name: (model, model.state_dict(), model(x)) for name, model in stored.items()}
    torch.save((x, entries), sys.argv[1])
