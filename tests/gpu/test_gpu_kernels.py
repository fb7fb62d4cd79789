"""The GPU's kernels give the CPU's bits, for every tile, border and type."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from calls import calls
from emulator import READ, SHARED_READ, SHARED_WRITE, WRITE, bank_passes, sector_use
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ACTIVATIONS,
    MODES,
    TESTS,
    assert_same,
    in_layout,
    noise,
    run_python,
    whole_numbers,
)

import fastequi as fe
from fastequi.cuda import backend, convolution, driver, gemm, halo

ALGORITHMS = {"gemm": gemm.ImplicitGemm, "halo": halo.HaloTile}


@pytest.fixture(params=ALGORITHMS)
def algorithm(request, monkeypatch):
    """Leaves the dispatcher one kernel to choose."""
    only = ALGORITHMS[request.param]
    monkeypatch.setattr(backend, "ALGORITHMS", [only])
    return only


def check(x, weight, bias=None, **options):
    # A layer plans afresh, where conv2d would remember another algorithm's plan.
    on_gpu = fe.Conv2d(weight, bias, device="cuda", **options)(x)
    on_cpu = fe.conv2d(x, weight, bias, **options)
    assert on_gpu.dtype == on_cpu.dtype
    if on_cpu.dtype == ml_dtypes.bfloat16:  # whose NaNs NumPy does not know
        on_gpu, on_cpu = on_gpu.astype("f4"), on_cpu.astype("f4")
    assert_same(on_gpu, on_cpu)


@settings(max_examples=settings.default.max_examples // 5)
@given(calls(values=noise), st.integers(0, 9999))
def test_any_window_and_any_tile(algorithm, call, number):
    every = algorithm.choices

    def one(proposal):
        tiles = [choice for choice in every(proposal) if choice.blocks < 500]
        return [tiles[number % len(tiles)]] if tiles else every(proposal)

    with mock.patch.object(algorithm, "choices", one):
        check(*call.arrays, **call.options)


@pytest.mark.parametrize("rows", MODES)
def test_modes_against_the_reference(algorithm, rng, rows):
    modes = rows, MODES[(MODES.index(rows) + 1) % len(MODES)]
    options = {
        "padding": ((9, 1), (2, 12)),
        "padding_mode": modes,
        "fill": 3 * ("constant" in modes),
    }
    x, weight = whole_numbers(rng, (2, 3, 4, 5)), whole_numbers(rng, (5, 3, 2, 2))
    on_gpu = fe.Conv2d(weight, device="cuda", **options)(x)
    assert_same(on_gpu, fe.reference.conv2d(x, weight, **options))


@pytest.mark.parametrize(
    ("x", "weight", "dtype"),
    [
        ((2, 31, 9, 11), (70, 31, 3, 3), "f4"),  # partial sums of channels, and a ragged last stage
        ((1, 131, 5, 7), (9, 131, 1, 1), "f4"),
        ((1, 3, 9, 10), (5, 3, 7, 7), "f8"),  # stages of columns
        ((1, 2, 6, 120), (2, 2, 5, 111), "f4"),  # partial sums of columns
        ((1, 1, 27, 29), (2, 1, 23, 25), "f4"),  # a large kernel, summed in float64
        ((1, 2, 23, 24), (3, 2, 19, 21), "f8"),  # compensated
        ((1, 1, 2, 410), (1, 1, 1, 401), "f8"),
        ((1, 1, 2052, 2), (1, 1, 2049, 1), "f4"),
        ((1, 2, 310, 3), (3, 2, 301, 2), "f4"),  # stages of rows
    ],
)
def test_order_of_summation(algorithm, rng, x, weight, dtype):
    arrays = (noise(rng, shape, dtype) for shape in (x, weight, weight[:1]))
    check(*arrays, activation="leaky_relu")


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ("u1", "i2", {"dtype": "u1", "padding_mode": "constant", "fill": 9}),
        (">i2", ">f8", {"dtype": "i8"}),
        ("f2", "f2", {}),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, {}),
        ("c8", "c16", {"flip": True}),
        ("f4", "c8", {}),
        ("?", "f4", {"padding_mode": ("constant", "zeros"), "fill": 1 + 2j}),
    ],
)
def test_types(algorithm, rng, x, weight, options):
    values = whole_numbers if np.dtype(x).kind in "iub" else noise
    arrays = (
        values(rng, (2, 4, 5, 6), x),
        values(rng, (6, 2, 1, 2), weight),
        values(rng, (6,), weight),
    )
    check(*arrays, padding=1, groups=2, **options)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(rng, activation, dtype):
    special = [np.nan, np.inf, -np.inf, 0, np.finfo(dtype).smallest_subnormal, -100, -740]
    x = np.concatenate([special, 8 * noise(rng, (249,))]).astype(dtype)
    check(x.reshape(1, -1), np.ones((1, 1)), activation=activation)


def test_nan_and_infinity_stay_in_their_windows(algorithm, rng):
    x, weight = noise(rng, (2, 31, 9, 11)), noise(rng, (70, 31, 3, 3))
    x[0, 30, 4, 4], x[1, 0, 0, 0], weight[69, 0, 0, 0], weight[:, 30] = np.nan, np.inf, np.inf, 0
    check(x, weight, np.zeros(70, "f4"), activation="leaky_relu")


def test_a_compensated_sum_on_hard_data(algorithm, rng):
    """Its sums cancel, so that even their last bits depend on the order."""
    weight = noise(rng, (19, 21), "f8")
    x = np.add.outer(np.arange(24), np.arange(40) / 7) * np.reshape([1, 1e-310, 1e306], (3, 1, 1))
    x[0, 0, 0], x[0, 23, 0], x[0, 23, 39] = np.inf, -np.inf, np.nan
    check(x, weight + weight[::-1, ::-1] - 2 * weight.mean())


def test_a_locally_connected_layer_with_a_large_kernel(rng):
    x, weight = noise(rng, (2, 20, 23), "f8"), noise(rng, (3, 2, 19, 21), "f8")
    tied = np.broadcast_to(weight, (2, 3, *weight.shape))
    for device in ("cpu", "cuda"):
        assert_same(fe.locally_connected2d(x, tied, device=device), fe.conv2d(x, weight))


def test_64_bit_indices(algorithm, rng, monkeypatch):
    narrow = convolution.style_and_frame

    def wide(*arguments):
        style, frame = narrow(*arguments)
        return style._replace(wide=True), frame

    x, weight = noise(rng, (2, 3, 9, 11)), noise(rng, (5, 3, 2, 3))
    if algorithm is gemm.ImplicitGemm:
        check(x, weight, stride=2**33, padding=2**32 + 1, padding_mode="circular")
    check(x, weight, stride=(2**33, 1), dilation=(2**34, 1), padding_mode="symmetric")
    monkeypatch.setattr(convolution, "style_and_frame", wide)
    check(x, weight, padding=4, padding_mode="reflect")


def test_more_blocks_than_a_grid_holds(algorithm, rng, monkeypatch):
    monkeypatch.setattr(driver, "MOST_BLOCKS", 2)
    check(
        noise(rng, (5, 31, 9, 11)),
        noise(rng, (70, 31, 3, 3)),
        np.ones(70, "f4"),
        activation="leaky_relu",
    )


@pytest.mark.parametrize(
    ("algorithm", "x", "weight", "layout"),
    [
        ("gemm", (1, 28, 16, 32), (64, 28, 3, 3), "NCHW"),
        ("halo", (1, 16, 32, 32), (64, 16, 3, 3), "NHWC"),
        ("halo", (1, 1, 128, 256), (7, 7), "NCHW"),
        ("halo", (1, 64, 32, 32), (3, 3), "NHWC"),
        ("halo", (1, 3, 64, 128), (5, 5), "NHWC"),
    ],
    indirect=["algorithm"],
)
def test_warps_use_whole_sectors_and_all_banks(algorithm, fake, rng, x, weight, layout):
    figures = []

    def observe(kernel, log):
        if kernel.body.__name__ not in ("pack", "describe"):
            banks = (bank_passes(log, kind) for kind in (SHARED_READ, SHARED_WRITE))
            figures.append([*banks, sector_use(log, READ), sector_use(log, WRITE)])
            fake.observer = None

    fake.observer = observe
    layer = fe.Conv2d(noise(rng, weight), padding_mode="circular", layout=layout, device="cuda")
    layer(in_layout(noise(rng, x), layout))
    reads, writes, loaded, stored = figures[0]
    assert reads < 1.3 and writes < 1.5 and loaded > 0.5 and stored > 0.9


def test_in_numbas_simulator():
    """The other tests schedule a block's threads themselves, which is much faster."""
    script = """
        import numpy as np, fastequi as fe
        from fake_driver import FakeDriver
        from fastequi.cuda import backend, driver, gemm, halo
        from support import MODES, assert_same, whole_numbers

        fake, rng = FakeDriver(), np.random.default_rng(0)
        fake.in_numba = True
        driver._bindings, driver._machine_code = lambda: fake, fake.machine_code
        x, weight = whole_numbers(rng, (1, 3, 4, 5)), whole_numbers(rng, (3, 3, 2, 2))
        for only in (gemm.ImplicitGemm, halo.HaloTile):
            backend.ALGORITHMS = [only]
            for modes in zip(MODES[::2], MODES[1::2]):
                options = {"padding": 1, "padding_mode": modes, "fill": 2 * ("constant" in modes)}
                y = fe.Conv2d(weight, device="cuda", **options)(x)
                assert_same(y, fe.reference.conv2d(x, weight, **options))
        print(len(fake.kernels))
    """
    assert int(run_python(script, cwd=TESTS / "gpu", NUMBA_ENABLE_CUDASIM=1)) == 12
