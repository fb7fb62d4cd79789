"""Print the instruction set and a digest of some results, which must not depend on it."""

import hashlib

import numpy as np
from support import in_layout, noise

from fastequi import conv2d
from fastequi.kernels.cpu.engine import target


def digests():
    rng = np.random.default_rng(0)
    for dtype, weight_shape, layout, activation in [
        ("f4", (3, 3), "NCHW", "gelu"),
        ("f4", (3, 3), "NHWC", "tanh"),
        ("f4", (32, 19, 3, 3), "NCHW", "silu"),
        ("f4", (25, 27), "NCHW", None),
        ("f8", (25, 27), "NCHW", None),
        ("f2", (2, 19, 3, 3), "NHWC", None),
    ]:
        x, weight = in_layout(noise(rng, (19, 13, 37), dtype), layout), noise(rng, weight_shape)
        y = conv2d(x, weight / 4, 0.1, padding_mode="reflect", activation=activation, layout=layout)
        yield hashlib.sha256(y).hexdigest()[:16]
    photo = rng.integers(0, 256, (40, 150, 3), "u1")
    for kernel in (
        np.outer(np.hanning(9), np.hanning(7)) / 12,
        np.ones((11, 13)) / 143,
        np.eye(3) / 4,
    ):
        for dtype in ("u1", "f4"):
            y = conv2d(photo, kernel, stride=(1, 2), layout="NHWC", dtype=dtype)
            yield hashlib.sha256(y).hexdigest()[:16]


if __name__ == "__main__":
    print(target.NAME, *digests())
