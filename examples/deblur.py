"""Richardson-Lucy deblurring of a photograph that was blurred by a known camera shake.

The photograph is scikit-image's `camera`, by Lav Varshney (CC0).
"""

import time

import matplotlib.pyplot as plt
import numpy as np
from skimage import data, metrics, restoration

import fastequi

ITERATIONS, RADIUS = 40, 7


def deblur(blurred, shake, iterations):
    blur = fastequi.Conv2d(shake, padding_mode="symmetric", flip=True)
    # At a mirrored border the adjoint is not the turned kernel, nor does it sum to one.
    coverage = blur.adjoint(np.ones_like(blurred))
    estimate = blurred.copy()
    for _ in range(iterations):
        estimate *= blur.adjoint(blurred / blur(estimate)) / coverage
    return estimate.clip(0, 1)


def timed(name, method):
    method(blurred, shake, 1)
    began = time.perf_counter()
    result = method(blurred, shake, ITERATIONS)
    print(f"{name}: {(time.perf_counter() - began) * 1e3:.0f} ms for {ITERATIONS} iterations")
    return result


path = np.linspace(-1, 1, 200)
extent = [(-RADIUS - 0.5, RADIUS + 0.5)] * 2
shake, *_ = np.histogram2d(4 * np.sin(3 * path), RADIUS * path, 2 * RADIUS + 1, extent)
shake = (shake / shake.sum()).astype(np.float32)

scene = data.camera().astype(np.float32) / 255
sharp = scene[RADIUS:-RADIUS, RADIUS:-RADIUS]  # as in a camera, the scene goes on past the frame
noise = np.random.default_rng(0).standard_normal(sharp.shape, np.float32) / 500
blurred = (fastequi.conv2d(scene, shake, flip=True) + noise).clip(1e-3, 1)

pictures = {
    "Blurred": blurred,
    "fastequi": timed("fastequi", deblur),
    "scikit-image": timed("scikit-image", restoration.richardson_lucy),
}
figure, panels = plt.subplots(1, 3, figsize=(12, 4.5), layout="constrained")
quality, inner = {}, np.s_[50:-50, 50:-50]
for panel, (name, picture) in zip(panels, pictures.items(), strict=True):
    quality[name] = metrics.peak_signal_noise_ratio(sharp, picture)
    inside = metrics.peak_signal_noise_ratio(sharp[inner], picture[inner])
    print(f"{name}: PSNR {quality[name]:.1f} dB, and {inside:.1f} dB away from the border")
    panel.imshow(picture, cmap="gray", vmin=0, vmax=1)
    panel.set(title=f"{name}, {quality[name]:.1f} dB", xticks=[], yticks=[])
assert quality["fastequi"] > quality["Blurred"] + 3
figure.supxlabel("Photograph by Lav Varshney (CC0), from scikit-image", fontsize="small")
figure.savefig("deblur.png")
