"""`check_equivariance` on generated pipelines, whose border and stride are known by construction.

It must name them, call no real error rounding and no rounding an error, or say that it cannot tell.
"""

import os
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from scipy import fft, ndimage
from support import noise

import fastequi as fe

SEEDS = range(int(os.environ.get("FASTEQUI_TEST_PIPELINES", 12)))
TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": "f2", "float32": "f4", "float64": "f8"}
X = noise(np.random.default_rng(0), (1, 2, 96, 96))


def direct(x, kernel, mode):
    return ndimage.correlate(x, kernel[None, None], mode=mode)


def by_fft(x, kernel, mode):
    reach = len(kernel) // 2 * (mode != "wrap")
    padded = np.pad(x, [(0, 0)] * 2 + [(reach, reach)] * 2, "edge" if mode == "nearest" else mode)
    spectrum = fft.rfft2(padded) * fft.rfft2(kernel.astype(x.dtype), padded.shape[2:]).conj()
    y = np.roll(fft.irfft2(spectrum, padded.shape[2:]), len(kernel) // 2, (2, 3))
    return y[..., reach : reach + x.shape[2], reach : reach + x.shape[3]]


class Pipeline(NamedTuple):
    """Filters, then perhaps a branch through a coarser grid, then a scale and an offset."""

    dtype: np.dtype
    filter: object
    kernels: list
    mode: str
    rectifies: bool
    stride: int
    branch: float  # its weight beside the rest
    scale: float
    offset: float

    def __call__(self, x):
        working = np.result_type(self.dtype, "f4") if self.dtype.itemsize > 2 else np.dtype("f4")

        def stored(y):
            return y.astype(self.dtype).astype(working)

        y = x.astype(working)
        for kernel in self.kernels:
            y = stored(self.filter(y, kernel, self.mode))
            y = np.maximum(y, y / 4) if self.rectifies else y
        if self.stride > 1:
            coarse = y[..., :: self.stride, :: self.stride]
            y = y + self.branch * coarse.repeat(self.stride, 2).repeat(self.stride, 3)
        return ((y + self.offset) * self.scale).astype(self.dtype)

    @property
    def border(self):
        """The branch holds a cell at the top for `stride` outputs, and none nearer the bottom."""
        reach = sum(len(kernel) // 2 for kernel in self.kernels) * (self.mode != "wrap")
        return -(-reach // self.stride) * self.stride


def generated(seed, type_name):
    rng, dtype = np.random.default_rng(seed), np.dtype(TYPES[type_name])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    sizes = pick([3] * pick(1, 2, 5, 14, 18), [5] * pick(1, 3, 8), [3, 7, 5])
    kernels = [rng.uniform(pick(1, 0.3), 1, (size, size)) for size in sizes]
    signs = pick(lambda k: 1, lambda k: np.where(rng.random(k.shape) < 0.3, -1.5, 1))
    kernels = [kernel * signs(kernel) for kernel in kernels]
    kernels = [k / max(abs(k.sum()), np.linalg.norm(k)) for k in kernels]
    is_half = dtype.itemsize == 2
    return Pipeline(
        dtype,
        pick(direct, direct, by_fft),
        kernels,
        pick("wrap", "constant", "nearest"),
        pick(False, True),
        pick(1, 1, 2, 3, 4),
        pick(1, 0.03, 1e-3 if is_half else 1e-5),
        pick(1, 1e-2, 50) if is_half else pick(1, 1e-12, 1e15),
        pick(0, 0, 3, 100) if is_half else pick(0, 0, 300, -101325),
    )


def assert_right_or_refused(f):
    x = X.astype(f.dtype)
    try:
        report = fe.check_equivariance(f, x)
    except ValueError as error:
        assert "too coarse" in str(error)
        assert f.dtype.itemsize == 2 or (f.dtype == "f4" and (f.offset or f.branch < 1e-4))
        return
    # A branch can be lost in the last place, or be no larger than the FFT's own rounding.
    changed = np.mean(f(x) != f._replace(branch=0)(x))
    is_drowned = f.filter is by_fft and f.dtype == "f4" and f.branch < 1e-4
    if report.stride == 1 and (changed < 1e-3 or (is_drowned and f.offset)):
        f = f._replace(stride=1)
    assert report.stride == f.stride
    assert report.verdict == (
        "interior" if f.border else "strided" if f.stride > 1 else "equivariant"
    )
    least = 1 if report.fades else f._replace(stride=1).border if is_drowned else f.border
    assert least <= report.border <= f.border
    assert report.bitwise or report.fades or f.filter is by_fft or changed < 1e-3


@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize("seed", SEEDS)
def test_generated_pipelines(seed, type_name):
    assert_right_or_refused(generated(seed, type_name))


def repeated(step, count):
    def f(x):
        for _ in range(count):
            x = step(x)
        return x

    return f


def summary(f, x=X):
    report = fe.check_equivariance(f, x)
    return report.verdict, report.stride, report.border, report.bitwise


def box(x):
    return fe.conv2d(x, np.ones((3, 3)) / 9, padding=1)


def blocks(x):
    return fe.max_pool2d(x, 2).repeat(2, -1).repeat(2, -2)


def spectral(x):
    return by_fft(x, X[0, 0, :5, :5], "wrap")


@pytest.mark.parametrize(("count", "offset"), [(14, 0), (30, 0), (14, 101325)])
def test_leakage_is_not_rounding(count, offset):
    report = fe.check_equivariance(lambda x: repeated(box, count)(x) + offset, X[0, 0])
    assert (report.border, report.bitwise, report.fades) == (count, True, False)


def test_a_border_that_sinks_below_the_rounding_is_said_to():
    report = fe.check_equivariance(lambda x: by_fft(repeated(box, 25)(x), np.eye(1), "wrap"), X)
    assert report.fades and "may be wider" in str(report)
    assert 14 <= report.border < 25
    with pytest.raises(ValueError, match="too small"):
        fe.check_equivariance(repeated(box, 14), X[..., :28, :28])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: blocks(x) + 101325,
        lambda x: blocks(x + 101325),
        lambda x: x + blocks(x) / 1e5,
        lambda x: np.concatenate([1e3 * x + 101325, blocks(x) / 1e4], 1),
    ],
    ids=["offset after", "offset before", "faint", "beside a larger channel"],
)
def test_a_stride_is_not_rounding(f):
    assert summary(f) == ("strided", 2, 0, True)


@pytest.mark.parametrize(("slope", "offset"), [(1e-5, 0), (0.1, 101325)])
def test_a_ramp_is_not_rounding(slope, offset):
    ramp = np.linspace(1, 1 + slope, 96, dtype="f4")
    assert fe.check_equivariance(lambda x: x * ramp + offset, X).causes == ("position",)


def test_an_offset_changes_no_error():
    plain, raised = (fe.check_equivariance(lambda x, c=c: blocks(x) + c, X) for c in (50, 101325))
    assert raised.errors == pytest.approx(plain.errors, rel=0.01)
    assert fe.check_equivariance(lambda x: blocks(x) + 101325, X, rtol=0.01).verdict == "strided"


@pytest.mark.parametrize(
    "f",
    [
        lambda x: blocks(x) + np.float32(1e10),
        lambda x: (x + blocks(x) / 200).astype(ml_dtypes.bfloat16),
        lambda x: x[..., ::2, ::2].mean((2, 3)) + np.float32(101325),
        lambda x: x - by_fft(x, np.eye(1), "wrap"),
    ],
    ids=["all lost", "bfloat16", "classes", "nothing but rounding"],
)
def test_a_type_too_coarse_to_tell(f):
    with pytest.raises(ValueError, match=r"too coarse.*finer type"):
        fe.check_equivariance(f, X)


def by_running_sums(x):
    sums = np.pad(abs(x), [(0, 0), (0, 0), (3, 2), (3, 2)], "wrap").cumsum(2).cumsum(3)
    return sums[..., 5:, 5:] - sums[..., :-5, 5:] - sums[..., 5:, :-5] + sums[..., :-5, :-5]


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (spectral, X + 101325),
        (lambda x: spectral(x + 300), X),
        (lambda x: spectral(x.astype("f4")).astype("f8"), X.astype("f8")),
        (lambda x: spectral(x.astype("f4")), (X * 20 + 128).astype("u1")),
        (spectral, np.where(X > 3.3, X**9, 0)),
        (by_running_sums, X),
    ],
    ids=["offset in x", "offset inside", "float32 inside", "integers", "stars", "running sums"],
)
def test_rounding_is_no_error(f, x):
    assert summary(f, x) == ("equivariant", 1, 0, False)


@pytest.mark.parametrize("offset", [0, 300])
def test_winograds_tiles_are_no_stride(rng, offset):
    weight, x = noise(rng, (32, 32, 3, 3)) / 12, noise(rng, (32, 48, 48)) + offset
    layer = fe.Conv2d(weight, padding_mode="circular", activation="relu", exact=False)
    assert "algorithm: Winograd" in str(layer.plan(x.shape, x.dtype))
    assert summary(repeated(layer, 3), x) == ("equivariant", 1, 0, False)


def test_a_long_sum_is_invariant(rng):
    photo = rng.random((200, 200, 3), "f4")
    report = fe.check_equivariance(lambda x: x.mean((0, 1)), photo, layout="NHWC")
    assert (report.verdict, report.bitwise) == ("invariant", False)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def u_net(torch, levels, inputs=2):
    def convolutions(channels):
        layers = [torch.nn.Conv2d(c, 4, 3, 1, 1, padding_mode="circular") for c in (channels, 4)]
        return torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1])

    class Level(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = convolutions(inputs), convolutions(8)
            self.inner = u_net(torch, levels - 1, 4)

        def forward(self, x):
            x = self.down(x)
            y = self.inner(torch.nn.functional.max_pool2d(x, 2))
            return self.up(torch.cat([x, torch.nn.functional.interpolate(y, scale_factor=2)], 1))

    return (Level() if levels else convolutions(inputs)).eval()


@pytest.mark.parametrize("levels", [0, 2, 4])
def test_the_stride_of_a_u_net(torch, levels):
    x = torch.tensor(X[..., :64, :64])
    assert summary(u_net(torch, levels), x)[:3] == (
        "strided" if levels else "equivariant",
        2**levels,
        0,
    )


def test_a_u_net_in_bfloat16_is_right_or_refused(torch):
    try:
        found = summary(u_net(torch, 2).bfloat16(), torch.tensor(X[..., :32, :32]).bfloat16())
    except ValueError as error:
        assert "too coarse" in str(error)
    else:
        assert found[:2] == ("strided", 4)


def test_rounded_coordinates_are_no_border(torch):
    enlarge = torch.nn.Upsample(scale_factor=3, mode="bilinear").eval()
    assert summary(enlarge, X[..., :46, :58])[:3] == ("interior", 1, 1)


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ({"padding": 1}, ("border",)),
        ({"padding": 1, "stride": 2, "padding_mode": "reflect"}, ("border",)),
        ({"padding": 1, "padding_mode": "circular"}, ()),
    ],
    ids=str,
)
def test_a_normalisation_spreads_the_border(torch, options, causes):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3, **options), torch.nn.GroupNorm(2, 4))
    report = fe.check_equivariance(model.eval(), X[..., :44, :44])
    assert (report.verdict, report.causes) == ("broken" if causes else "equivariant", causes)
    assert "No border" not in str(report)
