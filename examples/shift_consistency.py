"""A pretrained ResNet-18 under circular shifts and under real ones, before and after conversion.

Polyphase sampling makes it invariant to circular shifts only. When a window slides over a larger
photograph, new pixels enter, another grid may win, and the result jumps.

The weights are timm/resnet18.a1_in1k by Ross Wightman (Apache 2.0), 47 MB from Hugging Face. The
photographs come with scikit-image, whose documentation of `skimage.data` credits each.

Usage: python shift_consistency.py [number of shifts, at most and by default 32]
"""

import sys
import timeit

import matplotlib.pyplot as plt
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import color, data, transform
from torch import nn

from fastequi.torch import convert

SHIFTS = range(1 + min(int(sys.argv[1]) if sys.argv[1:] else 32, 32))
PHOTOS = (
    data.chelsea, data.astronaut, data.camera, data.clock, data.coffee, data.coins,
    data.hubble_deep_field, data.retina, data.rocket,
)  # fmt: skip
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


def resnet18():
    """The same as `timm.create_model("resnet18.a1_in1k", pretrained=True)`, with no timm."""
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for level, width in enumerate((64, 128, 256, 512), 1):
        stride = min(level, 2)
        blocks = Block(width // stride, width, stride), Block(width, width, 1)
        model.add_module(f"layer{level}", nn.Sequential(*blocks))
    model.pool, model.flatten, model.fc = (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def prepared(photo):
    """The photograph's middle square, at 256x256, as the network expects it."""
    photo, side = photo if photo.ndim == 3 else color.gray2rgb(photo), min(photo.shape[:2])
    top, left = (photo.shape[0] - side) // 2, (photo.shape[1] - side) // 2
    photo = transform.resize(photo[top : top + side, left : left + side], (256, 256))
    return (
        ((torch.from_numpy(photo).float() - MEAN) / DEVIATION).permute(2, 0, 1)[None].contiguous()
    )


def window(photo, column):
    return photo[..., 16:240, column : column + 224]


def largest_jump(model, start, end):
    """Halve the way between two images 20 times, keeping the half with the larger change."""
    ends = [(x, model(x)) for x in (start, end)]
    for _ in range(20):
        middle = (ends[0][0] + ends[1][0]) / 2
        logits = model(middle)
        nearer = min((0, 1), key=lambda side: (ends[side][1] - logits).abs().max())
        ends[nearer] = middle, logits
    return [(first - second).abs().max() for first, second in zip(*ends, strict=True)]


torch.set_grad_enabled(False)
photos = [prepared(load()) for load in PHOTOS]
x = window(photos[0], 16).contiguous()
original = resnet18()
models = {
    "PyTorch": original,
    "converted": convert(original),
    "circular": convert(original, padding_mode="circular"),
    "polyphase": convert(original, downsample="polyphase"),
}

figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
rolled, favourite = {}, original(x).argmax()
for name, model in models.items():
    rolled[name] = torch.cat([model(x.roll((3 * step, step), (2, 3))) for step in SHIFTS])
    slid = torch.stack([model(torch.cat([window(p, step) for p in photos])) for step in SHIFTS])
    seconds = min(timeit.repeat(lambda: model(x), number=1, repeat=len(SHIFTS)))  # noqa: B023
    change, flips = (rolled[name] - rolled[name][0]).abs().max(), slid.argmax(2).diff(dim=0) != 0
    apart, jump = largest_jump(model, window(photos[0], 0), window(photos[0], 32))
    print(
        f"{name}: {seconds * 1e3:.1f} ms\n"
        f"  circular shifts move a logit by up to {change:.2g}\n"
        f"  sliding by a pixel flips the top class {flips.sum()} times in {flips.numel()}\n"
        f"  between two images {apart:.0e} apart, a logit jumps by {jump:.2g}"
    )
    if name != "converted":  # whose line would hide PyTorch's
        for panel, logits in zip(panels, (rolled[name], slid[:, 0]), strict=True):
            panel.plot(logits.softmax(1)[:, favourite], label=name)

difference = (rolled["converted"] - rolled["PyTorch"]).abs().max()
print(f"The plain conversion's logits are within {difference:.1e} of PyTorch's.")
assert difference < 1e-4
assert (rolled["polyphase"] == rolled["polyphase"][0]).all()

panels[0].set(
    title="Circular shifts",
    xlabel="Columns shifted (and three times as many rows)",
    ylabel=f"Probability of class {favourite}",
)
panels[1].set(title="A window that slides over the photograph", xlabel="Columns moved")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
figure.savefig("shift_consistency.png")
