"""The models in data/torch-*.pt. Every release must open the files of all earlier ones.

`python tests/stored_models.py FILE` writes one of `FILES`. Its classes must keep their names here.
"""

import sys
from pathlib import Path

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


class Gated(nn.Module):
    """Its 1-D layer runs across the channels of an image."""

    def __init__(self):
        super().__init__()
        self.conv, self.across = nn.Conv2d(2, 3, 3, padding=1), nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x):
        y = self.conv(x)
        return y * self.across(y.mean((2, 3))[:, None])[:, 0, :, None, None]


def stack(rank, padding_mode="zeros"):
    def layer(name, *arguments, **keywords):
        return getattr(nn, f"{name}{rank}d")(*arguments, **keywords)

    return nn.Sequential(
        layer("Conv", 2, 2, 3, padding=1, padding_mode=padding_mode),
        layer("MaxPool", 2),
        layer("ConvTranspose", 2, 2, 2, 2),
        layer("AvgPool", 2),
        layer("AdaptiveAvgPool", 1),
        layer("AdaptiveMaxPool", 1),
    )


def input_for(name, x):
    """From a batch of images."""
    if "signal" in name:
        return x.flatten(2)
    return x.unflatten(3, (3, 4)) if "volume" in name else x


def first_models():
    from fastequi.torch import Conv2d, convert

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


def models_with_other_ranks():
    """These could be converted before 1-D and 3-D layers had rules."""
    from fastequi.torch import convert

    return {
        "gated": convert(Gated(), "circular"),
        "circular signal": convert(stack(1, "circular"), "circular"),
    }


def models_of_each_rank():
    from fastequi.torch import Conv1d, Conv3d, convert

    sides = ("constant", "replicate")
    return {
        "signal layer": Conv1d(2, 2, 3, padding_mode=(sides,), fill=((1, 0),)),
        "volume layer": Conv3d(2, 1, 2, padding_mode=("circular", sides, "reflect"), fill=2),
        "reflected signal": convert(stack(1), "reflect"),
        "blurred volume": convert(stack(3), ("zeros", "reflect", "circular"), "blur"),
        "gated": convert(Gated(), "reflect"),
    }


FILES = {
    "torch-87f7d48.pt": first_models,
    "torch-other-ranks.pt": models_with_other_ranks,
    "torch-each-rank.pt": models_of_each_rank,
}

if __name__ == "__main__":
    import stored_models  # so that the classes are stored under this module's name

    torch.manual_seed(0)
    stored, x = stored_models.FILES[Path(sys.argv[1]).name](), torch.randn(2, 2, 8, 12)
    with torch.no_grad():
        entries = {
            name: (model, model.state_dict(), model(input_for(name, x)))
            for name, model in stored.items()
        }
    torch.save((x, entries), sys.argv[1])
