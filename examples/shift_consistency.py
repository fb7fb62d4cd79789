"""A pretrained ResNet-18 under circular shifts of a photograph, before and after conversion.

The weights are timm/resnet18.a1_in1k by Ross Wightman (Apache 2.0), 47 MB from Hugging Face. The
photograph is scikit-image's `chelsea`, by Stefan van der Walt (CC0).

Usage: python shift_consistency.py [number of shifts, 64 by default]
"""

import sys
import timeit

import matplotlib.pyplot as plt
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import data, transform
from torch import nn

from fastequi.torch import convert

SHIFTS = range(int(sys.argv[1]) if sys.argv[1:] else 64)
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


torch.set_grad_enabled(False)
photo = torch.from_numpy(transform.resize(data.chelsea()[:, 75:375], (224, 224))).float()
x = ((photo - MEAN) / DEVIATION).permute(2, 0, 1)[None].contiguous()
original = resnet18()
models = {
    "PyTorch": original,
    "converted": convert(original),
    "circular": convert(original, padding_mode="circular"),
    "polyphase": convert(original, padding_mode="circular", downsample="polyphase"),
}

figure, (left, right) = plt.subplots(
    1, 2, figsize=(10, 4), width_ratios=(2, 3), layout="constrained"
)
logits, favourite = {}, original(x).argmax()
for name, model in models.items():
    logits[name] = torch.cat([model(x.roll((3 * step, step), (2, 3))) for step in SHIFTS])
    seconds = min(timeit.repeat(lambda: model(x), number=1, repeat=len(SHIFTS)))  # noqa: B023
    change, classes = (logits[name] - logits[name][0]).abs().max(), logits[name].argmax(1)
    print(
        f"{name}: {seconds * 1e3:.1f} ms; class {classes[0]} in "
        f"{(classes == classes[0]).sum()} of {len(SHIFTS)} shifts; logits move by {change:.3g}"
    )
    if name != "converted":  # whose line would hide PyTorch's
        right.plot(logits[name].softmax(1)[:, favourite], label=name)

difference = (logits["converted"] - logits["PyTorch"]).abs().max()
print(f"The plain conversion's logits are within {difference:.1e} of PyTorch's.")
assert difference < 1e-4
assert (logits["polyphase"] == logits["polyphase"][0]).all()

left.imshow(photo.roll((3 * SHIFTS[-1], SHIFTS[-1]), (0, 1)))
left.set(title="The largest shift", xticks=[], yticks=[])
right.set(
    xlabel="Columns shifted (and three times as many rows)",
    ylabel=f"Probability of class {favourite}",
)
right.legend()
figure.supxlabel("Photograph by Stefan van der Walt (CC0), from scikit-image", fontsize="small")
figure.savefig("shift_consistency.png")
