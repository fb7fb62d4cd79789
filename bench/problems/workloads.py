"""The convolutions that speed is stated on, and their data."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastequi import reference
from fastequi.problem.arrays import Array

Pair = tuple[int, int]
NUMPY_MODES = {
    "zeros": "constant",
    "circular": "wrap",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
}


@dataclass(frozen=True)
class Workload:
    name: str
    x: tuple[int, int, int, int]  # N, C, H, W in both layouts
    weight: tuple[int, ...]  # O, C/groups, kH, kW; or kH, kW for one kernel on every channel
    stride: int | Pair = 1
    dilation: int | Pair = 1
    groups: int = 1
    mode: str = "zeros"
    padding: int | Pair | None = None  # on both sides; None is dilation * (k // 2)
    layout: str = "NCHW"
    dtype: str = "float32"  # of x
    bias: bool = False
    activation: str | None = None
    view: str | None = None  # x as a "crop" of a larger array, or every "other" column of one

    @property
    def kernel(self) -> Pair:
        return self.weight[-2], self.weight[-1]

    @property
    def strides(self) -> Pair:
        return _pair(self.stride)

    @property
    def dilations(self) -> Pair:
        return _pair(self.dilation)

    @property
    def pads(self) -> Pair:
        halves = np.array(self.kernel) // 2 * self.dilations
        return _pair(halves if self.padding is None else self.padding)

    @property
    def spans(self) -> Pair:
        return _pair((np.array(self.kernel) - 1) * self.dilations + 1)

    @property
    def full_weight(self) -> tuple[int, ...]:
        """The weight's shape on four axes."""
        return self.weight if len(self.weight) == 4 else (self.x[1], 1, *self.weight)

    @property
    def full_groups(self) -> int:
        return self.x[1] // self.full_weight[1]

    @property
    def out(self) -> tuple[int, int, int, int]:
        size = (np.add(self.x[2:], np.multiply(2, self.pads)) - self.spans) // self.strides + 1
        return self.x[0], self.full_weight[0], *_pair(size)

    @property
    def unread(self) -> Pair:
        """Padded rows and columns after the last window: a transpose's `output_padding`."""
        return _pair((np.add(self.x[2:], np.multiply(2, self.pads)) - self.spans) % self.strides)

    @property
    def out_dtype(self) -> np.dtype[Any]:
        """Also the weight's type."""
        dtype = np.dtype(self.dtype)
        return dtype if dtype.kind in "fc" else np.result_type(dtype, np.float32)

    @property
    def flops(self) -> int:
        real_terms = 4 if self.out_dtype.kind == "c" else 1
        return 2 * real_terms * math.prod(self.out) * math.prod(self.full_weight[1:])

    @property
    def traffic(self) -> int:
        """The bytes that must be read or written at least once."""
        rest = (math.prod(self.out) + math.prod(self.weight)) * self.out_dtype.itemsize
        return math.prod(self.x) * np.dtype(self.dtype).itemsize + rest

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `fastequi.conv2d`."""
        return {
            "stride": self.strides,
            "padding": self.pads,
            "dilation": self.dilations,
            "groups": self.groups,
            "padding_mode": self.mode,
            "layout": self.layout,
            "activation": self.activation,
        }

    def arrays(self, seed: int = 0) -> tuple[Array, Array, Array | None]:
        """x in the workload's layout, the weight and the bias."""
        rng = np.random.default_rng(seed)

        def draw(shape: Any, dtype: Any) -> Array:
            if np.dtype(dtype).kind in "iub":
                return rng.integers(0, 128, shape).astype(dtype)
            real = rng.standard_normal(shape, np.float32).astype(dtype)
            return real + 1j * draw(shape, real.real.dtype) if real.dtype.kind == "c" else real

        x = np.ascontiguousarray(self.from_nchw(draw(self.x, self.dtype)))
        if self.view:
            wide = np.repeat(x, 2, columns := 2 if self.layout == "NHWC" else 3)
            cut = slice(self.x[3]) if self.view == "crop" else slice(None, None, 2)
            x = wide[(slice(None),) * columns + (cut,)]
        bias = draw(self.out[1], self.out_dtype) if self.bias else None
        return x, draw(self.weight, self.out_dtype), bias

    def to_nchw(self, array: Array) -> Array:
        return array.transpose(0, 3, 1, 2) if self.layout == "NHWC" else array

    def from_nchw(self, array: Array) -> Array:
        return array.transpose(0, 2, 3, 1) if self.layout == "NHWC" else array

    def padded(self, x: Array) -> Array:
        """Of an NCHW array."""
        mode: Any = NUMPY_MODES[self.mode]
        return np.pad(x, [(pad, pad) for pad in (0, 0, *self.pads)], mode)

    def error(self, y: Array, x: Array, weight: Array, bias: Array | None) -> float:
        """The largest error on a 4x4 grid of pixels, corners included, over the sums' RMS."""
        y, padded = self.to_nchw(y), self.padded(self.to_nchw(x)[-1:])[0]
        if y.shape != self.out or y.dtype != self.out_dtype:
            return math.inf
        rows, columns = (np.linspace(0, size - 1, 4, dtype=int) for size in self.out[2:])
        windows = np.lib.stride_tricks.sliding_window_view(padded, self.spans, (1, 2))
        windows = windows[:, :: self.strides[0], :: self.strides[1]][:, rows[:, None], columns]
        batch = windows.reshape(self.x[1], -1, *self.spans).swapaxes(0, 1)
        options = self.options | {"padding": 0, "layout": "NCHW"}
        sums = reference.conv2d(batch, weight, bias, **options | {"activation": None})
        wanted = reference.conv2d(sums, [[1]], activation=self.activation, layout="NCHW")
        got = np.moveaxis(y[-1][:, rows[:, None], columns], 0, -1)
        scale = np.sqrt(np.mean(abs(sums).astype(float) ** 2)) or 1
        return float(abs(got - wanted.reshape(got.shape)).max() / scale)


def _pair(value: Any) -> Pair:
    first, second = np.broadcast_to(value, 2).tolist()
    return first, second


GROUPS = {
    "dense": [  # 3x3 layers of ResNet, VGG and U-Net
        Workload("res2", (1, 64, 56, 56), (64, 64, 3, 3)),
        Workload("res3_n8", (8, 128, 28, 28), (128, 128, 3, 3)),
        Workload("res4", (1, 256, 14, 14), (256, 256, 3, 3)),
        Workload("res5_n8", (8, 512, 7, 7), (512, 512, 3, 3)),
        Workload("vgg3", (1, 256, 56, 56), (256, 256, 3, 3)),
        Workload("unet", (1, 32, 256, 256), (32, 32, 3, 3)),
        Workload("res2_nhwc", (4, 64, 56, 56), (64, 64, 3, 3), layout="NHWC"),
    ],
    "strided": [  # stems, and down-sampling, pointwise and dilated layers
        Workload("stem", (1, 3, 224, 224), (64, 3, 7, 7), stride=2),
        Workload("down", (4, 128, 56, 56), (128, 128, 3, 3), stride=2),
        Workload("pointwise", (1, 256, 56, 56), (64, 256, 1, 1)),
        Workload("atrous", (1, 128, 33, 33), (128, 128, 3, 3), dilation=6),
        Workload("lenet", (64, 6, 14, 14), (16, 6, 5, 5)),
    ],
    "grouped": [  # MobileNet, ConvNeXt and ResNeXt
        Workload("mobile", (1, 144, 56, 56), (144, 1, 3, 3), groups=144),
        Workload("mobile_s2", (8, 96, 112, 112), (96, 1, 3, 3), groups=96, stride=2),
        Workload("convnext", (1, 96, 56, 56), (96, 1, 7, 7), groups=96),
        Workload("resnext", (1, 128, 56, 56), (128, 4, 3, 3), groups=32),
    ],
    "periodic": [  # the padding modes, in neural PDE solvers and style networks
        Workload("pde", (4, 32, 64, 64), (32, 32, 3, 3), mode="circular"),
        Workload("pde5", (1, 16, 128, 128), (16, 16, 5, 5), mode="circular"),
        Workload("style", (1, 3, 256, 256), (32, 3, 9, 9), mode="reflect"),
        Workload("nca", (8, 16, 72, 72), (48, 1, 3, 3), groups=16, mode="circular"),
    ],
    "filter": [  # one kernel on an image
        Workload("hd3", (1, 1, 1080, 1920), (1, 1, 3, 3), mode="reflect"),
        Workload("hd7", (1, 1, 1080, 1920), (1, 1, 7, 7), mode="replicate"),
        Workload("psf15", (1, 1, 1024, 1024), (1, 1, 15, 15), mode="reflect"),
        Workload("rgb5", (1, 3, 720, 1280), (5, 5), mode="reflect", layout="NHWC"),
    ],
    "hotloop": [  # so small that the call's overhead decides
        Workload("tiny", (1, 1, 16, 16), (1, 1, 3, 3)),
        Workload("life", (1, 1, 64, 64), (1, 1, 3, 3), mode="circular"),
        Workload("mnist", (1, 1, 28, 28), (8, 1, 5, 5)),
        Workload("board", (1, 16, 8, 8), (16, 16, 3, 3)),
    ],
    "double": [
        Workload("res2_f64", (1, 64, 56, 56), (64, 64, 3, 3), dtype="float64"),
        Workload("heat_f64", (1, 1, 512, 512), (1, 1, 3, 3), mode="circular", dtype="float64"),
        Workload("pde_f64", (1, 8, 128, 128), (8, 8, 5, 5), mode="circular", dtype="float64"),
    ],
    "large": [  # kernels on which a transform beats the direct sum
        Workload("psf31", (1, 1, 1024, 1024), (1, 1, 31, 31)),
        Workload("psf63", (1, 1, 1024, 1024), (1, 1, 63, 63), mode="reflect"),
        Workload("psf127", (1, 1, 2048, 2048), (1, 1, 127, 127)),
        Workload("lenia", (1, 3, 256, 256), (3, 3, 53, 53), mode="circular"),
    ],
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
