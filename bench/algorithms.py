"""`python -m bench.algorithms`: measure the figures of docs/algorithms.md and rewrite them."""

from collections.abc import Iterator

import numpy as np

import fastequi
from fastequi.problem.arrays import Array

from .harness import figures, timing
from .harness.measure import best_times
from .problems.workloads import Workload

_SIDE = 1024
_KERNEL_SIDES = 3, 5, 7, 9, 11, 13, 15, 17, 21, 25, 31, 39, 47, 63, 79, 95, 127, 159, 191, 255


def _bell(side: int) -> Array:
    bell = np.exp(-0.5 * np.linspace(-3, 3, side) ** 2)
    return (bell / bell.sum()).astype(np.float32)


def _algorithm(layer: fastequi.Conv2d, x: Array) -> str:
    return str(layer.plan(x.shape, x.dtype)).splitlines()[2].split(None, 1)[1].rsplit(",", 1)[0]


def _chart() -> None:
    from matplotlib.figure import Figure

    works = [Workload(str(k), (1, 1, _SIDE, _SIDE), (k, k), mode="reflect") for k in _KERNEL_SIDES]
    labels = {"layer": "fastequi", "inexact": "exact=False", "opencv": "OpenCV", "fft": "scipy.fft"}
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for engine, times in best_times([*labels, "ndimage"], works, 3).items():
        label = labels.get(engine, "scipy.ndimage")
        axes.loglog([*map(int, times)], [t * 1e3 for t in times.values()], ".-", label=label)
    axes.set(xlabel="kernel side", ylabel="milliseconds", xticks=[3, 7, 15, 31, 63, 127, 255])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(color="0.9")
    axes.legend(frameon=False, loc="lower right")
    figures.save_chart(figure, figures.ROOT / "docs/figures/kernel-size.svg")


def _errors() -> Iterator[list[str]]:
    import torch

    rng = np.random.default_rng(0)
    for dtype, x_shape, weight_shape in [
        ("float32", (1, 64, 56, 56), (64, 64, 3, 3)),
        ("float32", (8, 512, 14, 14), (64, 512, 3, 3)),
        ("float32", (1, 64, 60, 60), (64, 64, 5, 5)),
        ("float32", (1, 1, 512, 512), (1, 1, 31, 31)),
        ("float32", (1, 1, 512, 512), (1, 1, 9, 9)),
        ("float64", (1, 64, 56, 56), (64, 64, 3, 3)),
        ("float64", (1, 1, 256, 256), (1, 1, 31, 31)),
    ]:
        x, weight = (rng.standard_normal(shape).astype(dtype) for shape in (x_shape, weight_shape))
        if weight_shape[-1] == 9:
            weight = np.outer(_bell(9), _bell(9))[None, None]
        windows = np.lib.stride_tricks.sliding_window_view(x, weight_shape[2:], (2, 3))
        wide = np.longdouble if dtype == "float64" else np.float64
        truth = np.einsum("ncijuv,ocuv->noij", windows, weight.astype(wide), dtype=wide)
        inexact = fastequi.Conv2d(weight, exact=False)
        peer = torch.nn.functional.conv2d(torch.from_numpy(x), torch.from_numpy(weight)).numpy()
        errors = (
            abs(y - truth).max() / truth.std()
            for y in (inexact(x), fastequi.conv2d(x, weight), peer)
        )
        name = ", ".join(["x".join(map(str, weight_shape)), dtype])
        yield [name, _algorithm(inexact, x), *(f"{error:.1e}" for error in errors)]


def main() -> None:
    timing.keep_freed_memory()
    _chart()
    texts = {
        "errors": figures.table(
            ["Weight", "`exact=False` picks", "Its error", "Default", "PyTorch"], _errors(), 2
        ),
    }
    figures.fill_in("docs/algorithms.md", texts)
    print(*texts.values(), sep="\n\n")


if __name__ == "__main__":
    main()
