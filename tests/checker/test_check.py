"""`check_equivariance` on functions whose answer is known."""

import numpy as np
import pytest
from scipy import ndimage, signal
from support import noise

import fastequi as fe

RNG = np.random.default_rng(0)
X = noise(RNG, (2, 3, 24, 32))
KERNEL = noise(RNG, (5, 5))
DENSE = noise(RNG, (24 * 32, 24 * 32))


def blur(x, mode="wrap", kernel=KERNEL):
    return ndimage.correlate(x, kernel.reshape((1,) * (x.ndim - 2) + kernel.shape), mode=mode)


def valid(x):
    return blur(x)[..., 2:-2, 2:-2]


def by_fft(x):
    return np.fft.irfft2(np.fft.rfft2(x) * np.fft.rfft2(KERNEL, x.shape[-2:])).astype("f4")


def hot_pixel(x):
    x[..., 5, 7] = 9  # in place, which must not reach the caller's array
    return x


# name: function, verdict, bitwise, stride, upsampling, border, causes
CASES = {
    "circular": (blur, "equivariant", True, 1, 1, 0, ""),
    "fft": (by_fft, "equivariant", False, 1, 1, 0, ""),
    "threshold": (lambda x: blur(x) > 0, "equivariant", True, 1, 1, 0, ""),
    "channel sum": (lambda x: x[:, 0] + x[:, 1], "equivariant", True, 1, 1, 0, ""),
    "channels moved last": (lambda x: np.moveaxis(x, 1, -1), "equivariant", True, 1, 1, 0, ""),
    "row maxima": (lambda x: x.max(3, keepdims=True), "equivariant", True, 1, 1, 0, ""),
    "enlarged": (lambda x: x.repeat(3, 2).repeat(3, 3), "equivariant", True, 1, 3, 0, ""),
    "zeros": (lambda x: blur(x, "constant"), "interior", True, 1, 1, 2, "border"),
    "valid": (valid, "interior", True, 1, 1, 0, "border"),
    "small crop": (lambda x: x[..., 6:18, 8:24], "interior", True, 1, 1, 0, "border"),
    "full": (
        lambda x: signal.convolve(x, KERNEL[None, None], method="direct"),
        "interior",
        True,
        1,
        1,
        4,
        "border",
    ),
    "stride": (lambda x: blur(x)[..., ::2, ::2], "strided", True, 2, 1, 0, "stride"),
    "two strides": (lambda x: x[..., ::3, ::4], "strided", True, (3, 4), 1, 0, "stride"),
    "down and up": (
        lambda x: x[..., ::4, ::4].repeat(4, 2).repeat(4, 3),
        "strided",
        True,
        4,
        4,
        0,
        "stride",
    ),
    "stride and zeros": (
        lambda x: blur(x, "constant")[..., ::2, ::2],
        "interior",
        True,
        2,
        1,
        1,
        "border stride",
    ),
    "indivisible": (lambda x: blur(x)[..., ::3, ::3], "interior", True, 3, 1, 0, "stride size"),
    "polyphase": (lambda x: fe.polyphase_downsample2d(x)[0], "adaptive", True, 2, 1, 0, ""),
    "maximum": (lambda x: x.max((2, 3)), "invariant", True, 1, 1, 0, ""),
    "mean": (lambda x: x.mean((2, 3)), "invariant", False, 1, 1, 0, ""),
    "scalar": (lambda x: float(x.max()), "invariant", True, 1, 1, 0, ""),
    "spectrum": (lambda x: abs(np.fft.fft2(x)), "invariant", False, 1, 1, 0, ""),
    "strided classifier": (
        lambda x: x[..., ::4, ::4].max((2, 3)),
        "broken",
        False,
        4,
        1,
        0,
        "stride",
    ),
    "one row as classes": (lambda x: x[:, 0, 0], "broken", False, 1, 1, 0, "position"),
    "ramp": (lambda x: x * np.linspace(1, 1.1, x.shape[-1]), "broken", False, 1, 1, 0, "position"),
    "hot pixel": (hot_pixel, "broken", False, 1, 1, 0, "position"),
    "flip": (lambda x: x[..., ::-1], "broken", False, 1, 1, 0, "position"),
    "dense": (
        lambda x: (x.reshape(6, -1) @ DENSE).reshape(x.shape),
        "broken",
        False,
        1,
        1,
        0,
        "position",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_verdicts(name):
    f, *expected, causes = CASES[name]
    x = X.copy()
    report = fe.check_equivariance(f, x)
    found = [report.verdict, report.bitwise, report.stride, report.upsampling, report.border]
    assert found == expected
    assert report.causes == tuple(causes.split())
    assert all(cause in str(report) for cause in report.causes)
    assert np.array_equal(x, X)


def test_errors_are_shares_of_the_largest_output():
    def f(x):
        return blur(x, "constant")

    report = fe.check_equivariance(f, X, [(1, 0), (-3, 37)])
    assert list(report.errors) == [(1, 0), (-3, 37)]
    assert list(fe.check_equivariance(f, X, (1, 2)).errors) == [(1, 2)]
    for shift, error in report.errors.items():
        gap = f(np.roll(X, shift, (2, 3))) - np.roll(f(X), shift, (2, 3))
        assert error == pytest.approx(abs(gap).max() / abs(f(X)).max())


def test_rtol_separates_rounding_from_breakage():
    assert fe.check_equivariance(by_fft, X, rtol=0).verdict == "broken"
    assert fe.check_equivariance(CASES["ramp"][0], X, rtol=0.2).verdict == "equivariant"
    hidden_float32 = fe.check_equivariance(by_fft, X, rtol=1e-12)
    assert "pass a larger rtol" in str(hidden_float32)


def test_consistency_counts_shifts_that_keep_the_top_class():
    x = np.float32([[[[1, 0, 0, 0], [0, 0, 0, 0]]]])
    report = fe.check_equivariance(lambda x: x[:, 0, 0], x, [(0, 1), (0, 2), (0, 4), (1, 0)])
    assert report.consistency == 0.5
    assert fe.check_equivariance(lambda x: x.max((2, 3)), X).consistency == 1
    assert fe.check_equivariance(blur, X).consistency is None


@pytest.mark.parametrize("shape", [(1, 5), (5, 5), (1, 1, 8, 5)])
def test_a_size_that_the_stride_does_not_divide_is_named(shape, rng):
    def f(x):
        return blur(x, kernel=KERNEL[:3, :3])[..., ::2, ::2]

    report = fe.check_equivariance(f, noise(rng, shape))
    assert "size" in report.causes
    assert "does not divide" in str(report)


def test_a_sparse_image_still_shows_the_border():
    x = np.zeros((40, 40), "f4")
    x[13, 27] = 1
    assert fe.check_equivariance(lambda x: blur(x, "constant"), x).verdict == "interior"


def test_a_thin_image_has_its_own_band_on_each_axis(rng):
    report = fe.check_equivariance(lambda x: blur(x, "constant", KERNEL[:1]), noise(rng, (3, 40)))
    assert (report.verdict, report.border) == ("interior", 2)


def test_nans_may_move_with_the_image():
    x = X.copy()
    x[0, 0, 3, 4] = np.nan
    report = fe.check_equivariance(blur, x)
    assert (report.verdict, report.bitwise) == ("equivariant", True)


def test_photos_and_reused_outputs(rng):
    photo, out = rng.integers(0, 256, (20, 30, 3), "u1"), np.empty((20, 30, 3), "u1")

    def median(x):
        return ndimage.median_filter(x, (3, 3, 1), output=out)

    report = fe.check_equivariance(median, photo, layout="NHWC")
    assert (report.verdict, report.border, report.bitwise) == ("interior", 1, True)
    with pytest.raises(ValueError, match="layout"):
        fe.check_equivariance(median, photo)


@pytest.mark.parametrize(
    ("f", "x", "keywords", "message"),
    [
        (blur, np.ones((8, 8), "f4"), {}, "constant"),
        (blur, np.ones((2, 8, 8), "f4") * [[[1]], [[2]]], {}, "constant"),
        (blur, X[0, 0, :1].repeat(8, 0), {}, "identical rows"),
        (lambda x: x[::2, ::2], np.float32(np.indices((8, 8)).sum(0) % 2), {}, "repeats every 2"),
        (lambda x: blur(x, "constant"), X[..., :4, :4], {}, "too small"),
        (lambda x: x + RNG.random() * 1e-6, X, {}, "not deterministic"),
        (lambda x: x * np.nan, X, {}, "no finite value"),
        (lambda x: x[..., x[0, 0, 0] > 0], X, {}, "different shapes"),
        (blur, X[:0], {}, "empty batch"),
        (blur, X, {"shifts": [(0, 0), (24, 32)]}, "one that moves x"),
        (blur, X, {"shifts": []}, "one that moves x"),
        (blur, X, {"stride": 24}, "too small"),
        (blur, X, {"rtol": -1}, "rtol"),
    ],
)
def test_refusals(f, x, keywords, message):
    with pytest.raises(ValueError, match=message):
        fe.check_equivariance(f, x, **keywords)


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="f must be a function"):
        fe.check_equivariance(X, blur)
    with pytest.raises(TypeError, match="one array"):
        fe.check_equivariance(fe.polyphase_downsample2d, X)
    with pytest.raises(TypeError, match="one array, got list"):
        fe.check_equivariance(lambda x: [x, x[..., ::2, ::2]], X)
    with pytest.raises(TypeError, match="shift must be an integer"):
        fe.check_equivariance(blur, X, [(0.5, 0)])


def test_pytorch_models_run_without_gradients_and_never_learn():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.MaxPool2d(2))
    x = torch.from_numpy(X).requires_grad_()
    for f in (model, model.forward, lambda x: model(x)):
        with pytest.raises(ValueError, match="training mode"):
            fe.check_equivariance(f, x)
    assert model[1].num_batches_tracked == 0
    model(x)  # no hook is left behind
    for given in (x, X):
        report = fe.check_equivariance(model.eval(), given)
        assert (report.verdict, report.stride, report.border) == ("interior", 2, 1)


def test_jax_functions_get_jax_arrays():
    jax = pytest.importorskip("jax")
    report = fe.check_equivariance(lambda x: x.at[..., 0].set(0), jax.numpy.asarray(X))
    assert (report.verdict, report.border) == ("interior", 1)


@pytest.mark.parametrize("name", ["circular", "zeros", "strided classifier"])
def test_plots_show_the_errors(name):
    pytest.importorskip("matplotlib").use("Agg")
    report = fe.check_equivariance(CASES[name][0], X)
    figure = report.plot()
    figure.canvas.draw()
    points = [line.get_ydata() for line in figure.axes[2].lines if line.get_marker() != "+"]
    assert sorted(np.concatenate(points)) == sorted(report.errors.values())
    pytest.importorskip("matplotlib.pyplot").close(figure)


@pytest.mark.parametrize("seed", range(6))
def test_a_deep_polyphase_stride_is_not_mistaken_for_a_near_one(seed):
    def f(x):
        return fe.polyphase_downsample2d(fe.polyphase_downsample2d(x, 4)[0], 2)[0]

    report = fe.check_equivariance(f, noise(np.random.default_rng(seed), (56, 56)))
    assert (report.verdict, report.stride) == ("adaptive", 8)
