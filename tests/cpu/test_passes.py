"""The passes over structured kernels: the bits of their sums, their variants and their memory."""

import numpy as np
import pytest
from structures import SHAPES, bell, binomial, box, image, modelled, odd, separable, symmetric
from summation_model import modelled_conv2d
from support import VIEWS, assert_same, channels_first, guarded, in_layout, noise

import fastequi as fe
from fastequi import Conv2d, reference
from fastequi.cpu.conv import passes
from fastequi.kernels.cpu.conv import bands

LAYOUTS = "NCHW", "NHWC"
ORDERED = [(make, shape) for make in (separable, box, symmetric, odd) for shape in SHAPES[make]]


def planned(weight, shape=(1080, 1920), x_type="f4", **options):
    executable = Conv2d(weight, padding="same", **options).plan(shape, x_type)._executable
    return executable.notes()["algorithm"], executable.launches[-1].work


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("make", "shape"), [*ORDERED, (box, (150, 3)), (separable, (90, 40))])
def test_sums_follow_the_stated_order(each_algorithm, rng, make, shape, dtype, layout):
    x, kernel = noise(rng, (3, shape[0] + 10, shape[1] + 70), dtype), make(rng, shape)
    expected = np.array([modelled(make, plane, kernel, 0.3) for plane in x])
    x = in_layout(x, layout)
    for name, layer in each_algorithm(x, kernel, 0.3, layout=layout):
        assert np.array_equal(channels_first(layer(x), layout), expected), name


def test_leaving_zeros_out_keeps_the_plain_order(each_algorithm, rng):
    x, kernel = noise(rng, (1, 1, 30, 90)), noise(rng, (1, 1, 9, 9)) * np.eye(9, dtype="f4")
    expected, found = modelled_conv2d(x, kernel, np.zeros(1, "f4")), []
    for name, layer in each_algorithm(x, kernel):
        found.append(name)
        assert_same(layer(x), expected)
    assert "PlanePasses" in found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("make", "dtype"), [(separable, "f4"), (box, "f4"), (box, "u1")])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 2), (40, 1)])
def test_strips_give_the_same_bits(monkeypatch, rng, make, dtype, stride, dilation, layout):
    x, kernel = in_layout(image(rng, (3, 50, 330), dtype), layout), make(rng, (13, 21))
    options = {"stride": stride, "dilation": dilation, "layout": layout, "padding_mode": "circular"}
    expected = Conv2d(kernel, **options)(x)
    monkeypatch.setattr(passes, "STRIP_BYTES", 1)
    layer = Conv2d(kernel, **options)
    job = layer.plan(x.shape, x.dtype)._executable.launches[0].work.details
    assert job.strip <= 64
    assert_same(layer(x), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_every_width_stays_inside_its_arrays(each_algorithm, rng, dtype, layout):
    kernel = binomial(rng, (5, 5))
    for width in [*range(1, 70), 127, 128, 129, 130]:
        x = in_layout(image(rng, (3, 1 + width % 9, width), "u1").astype(dtype), layout)
        options = {
            "padding_mode": "reflect",
            "stride": 1 + width % 2,
            "layout": layout,
            "dtype": dtype,
        }
        expected = reference.conv2d(x, kernel, **options)
        for name, layer in each_algorithm(x, kernel, **options):
            for side in ("start", "end") if "Passes" in name else ():
                out = layer(guarded(x, side), guarded(np.full_like(expected, 99), side))
                assert np.array_equal(out, expected), (name, width)


@pytest.mark.parametrize(
    ("weight", "x_type", "options", "expected"),
    [
        (np.outer(bell(15), bell(15)), "f4", {}, "separable, passes over planes, in float32"),
        (np.ones((51, 51)), "f8", {}, "box, passes over planes, in float64"),
        (symmetric(np.random.default_rng(0), (13, 13)), "f4", {}, "symmetric"),
        (np.eye(13), "f4", {}, "nonzero taps"),
        (binomial(None, (3, 3)), "u1", {"dtype": "u1"}, "in int16"),
        (binomial(None, (5, 5)), "u1", {"dtype": "u1"}, "in uint16"),
        (np.ones((15, 15)) / 225, "u1", {}, "box, passes over planes, in uint16"),
        (np.outer([1, 2, 1], [-1, 0, 1]), "u2", {}, "in float32"),
        (
            np.outer(bell(9), bell(9)) + np.outer(*np.eye(9)[[1, 2]]),
            "u1",
            {"exact": False},
            "rank 2",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_recipe_and_type_is_chosen(weight, x_type, options, expected):
    assert expected in planned(weight, x_type=x_type, **options)[0]


@pytest.mark.parametrize(
    ("weight", "x_type", "method", "in_place"),
    [
        (np.outer(bell(15), bell(15)), "f4", bands.SLIDING, True),
        (np.outer(bell(15), bell(15)), "u1", bands.SLIDING, False),
        (binomial(None, (3, 3)), "u1", bands.SLIDING, True),
        (np.ones((31, 31)) / 961, "u1", bands.RUNNING, True),
        (np.ones((31, 31)) / 961, "f4", bands.SLIDING, False),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_how_columns_are_summed(monkeypatch, rng, weight, x_type, method, in_place, layout):
    styles, routine = set(), passes.passes
    monkeypatch.setattr(passes, "passes", lambda style: styles.add(style) or routine(style))
    x = in_layout(image(rng, (3, 401, 333), x_type), layout)
    layer = Conv2d(weight, padding_mode="reflect", padding=(0, 9), layout=layout)
    results = [layer(guarded(x, side)) for side in ("start", "end")]
    assert (method, in_place) in {(style.down, bool(style.reads)) for style in styles}
    for y in results:
        assert_same(y, layer(VIEWS["spaced"](x.astype("f4"))))  # which is staged, in floats


def test_colour_is_not_turned():
    name, work = planned(binomial(None, (5, 5)), (1080, 1920, 3), "u1", layout="NHWC", stride=2)
    assert "rows of pixels" in name and work.details.writes_out


@pytest.mark.parametrize("make", [separable, box])
@pytest.mark.parametrize("side", [31, 301, 1001])
def test_scratch_stays_a_few_megabytes(rng, make, side):
    assert planned(make(rng, (side, side)), (20_000, 20_000))[1].scratch_bytes < 8 << 20


def test_averages_take_the_passes_where_they_are_quicker():
    def task(window, stride, dtype):
        fe.api.calls.PLANS.clear()
        fe.avg_pool2d(np.zeros((500, 500), dtype), window, stride)
        return type(fe.api.calls.PLANS.popitem()[1].launches[0].work.details).__name__

    assert task(31, 1, "u1") == task(7, 1, "u1") == "Passes"
    assert task(2, 2, "f4") == task(16, 16, "u1") == task(500, 1, "f4") == "PoolJob"
