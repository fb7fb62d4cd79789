"""Find faint discs in noise, from one Zarr array to another, a few chunks in memory at a time.

Usage: python out_of_core.py [side of the image, 8192 by default]
"""

import sys
import tempfile
import time

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import zarr
from dask.diagnostics import ProgressBar
from scipy import ndimage

import fastequi

SIDE, CHUNK, RADIUS = int(sys.argv[1]) if sys.argv[1:] else 8192, 1024, 7
DISC = np.hypot(*np.ogrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1]) <= RADIUS
MEAN = (DISC / DISC.sum()).astype(np.float32)


def save(name, lazy, folder):
    """Compute and write chunk by chunk, and return the stored array."""
    stored = zarr.create_array(
        f"{folder}/{name}", shape=lazy.shape, chunks=lazy.chunksize, dtype="f4", compressors=None
    )
    began = time.perf_counter()
    with ProgressBar(dt=0.05):
        lazy.store(stored, lock=False)
    print(f"{name}: {time.perf_counter() - began:.2f} s")
    return da.from_zarr(stored)


random = da.random.default_rng(0)
centres = random.random((SIDE, SIDE), dtype=np.float32, chunks=CHUNK) < 2e-4
noise = random.standard_normal((SIDE, SIDE), dtype=np.float32, chunks=CHUNK)

with tempfile.TemporaryDirectory() as folder:
    image = save("test image", fastequi.conv2d(centres, 0.7 * DISC, padding="same") + noise, folder)

    ours = save("fastequi", fastequi.conv2d(image, MEAN, padding_mode="symmetric"), folder)
    usual = image.map_overlap(ndimage.correlate, RADIUS, "reflect", weights=MEAN, meta=image)
    usual = save("map_overlap with SciPy", usual, folder)
    assert abs(ours - usual).max().compute() < 1e-5

    corner = np.s_[CHUNK - 150 : CHUNK + 150, CHUNK - 150 : CHUNK + 150]
    before, after = image[corner].compute(), ours[corner].compute()

figure, panels = plt.subplots(1, 2, figsize=(7, 3.8), layout="constrained")
panels[0].imshow(before, cmap="gray")
panels[1].imshow(after, cmap="gray", vmin=0)
for panel, title in zip(panels, ("Input", "Filtered"), strict=True):
    panel.set(title=f"{title}, where four chunks meet", xticks=[], yticks=[])
figure.savefig("out_of_core.png")
