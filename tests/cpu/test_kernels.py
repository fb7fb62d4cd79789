"""Each CPU algorithm on its own: the bits of its sums, its partial tiles and its reach in memory.

test_instruction_sets.py runs this file again under AVX2.
"""

import numpy as np
import pytest
from summation_model import modelled_conv2d
from support import assert_same, channels_first, guarded, in_layout, noise, whole_numbers

from fastequi import conv2d, reference
from fastequi.cpu.engine import jobs
from fastequi.kernels.cpu.engine.launch import Place, task_routine
from fastequi.kernels.cpu.engine.records import Tables, store_record

LAYOUTS = "NCHW", "NHWC"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "groups", "weight_shape", "stride", "dilation"),
    [
        ("f4", 1, (1, 1, 3, 3), 1, 1),
        ("f4", 1, (1, 1, 15, 15), 1, 1),
        ("f4", 1, (1, 40, 3, 3), 1, 1),
        ("f4", 1, (3, 40, 3, 3), 2, 1),
        ("f4", 1, (16, 70, 3, 3), 1, 1),
        ("f4", 1, (16, 300, 1, 1), 2, 1),
        ("f4", 1, (16, 3, 7, 7), 2, 1),
        ("f4", 1, (70, 20, 3, 3), 1, 6),
        ("f4", 3, (24, 5, 5, 3), 1, 2),
        ("f4", 3, (3, 1, 3, 3), 1, 1),
        ("f4", 70, (70, 1, 7, 7), 1, 1),
        ("f4", 19, (19, 1, 3, 3), 2, 1),
        ("f4", 19, (19, 1, 3, 5), 1, 2),
        ("f4", 19, (19, 1, 31, 31), 1, 1),  # mostly over padding
        ("f4", 9, (9, 1, 17, 19), 2, 1),
        ("f4", 9, (9, 1, 17, 19), 2, 3),
        ("f4", 1, (1, 2, 3, 201), 1, 1),  # a channel is cut into several partial sums
        ("f4", 1, (16, 1, 301, 3), 1, 1),
        ("f4", 1, (1, 1, 25, 27), 1, 1),  # summed in float64
        ("f4", 2, (2, 1, 33, 33), 1, 1),
        ("f4", 1, (16, 2, 25, 27), 2, 1),
        ("f8", 1, (16, 40, 3, 3), 1, 1),
        ("f8", 3, (3, 1, 3, 3), 1, 1),
        ("f4", 1, (1, 2, 3, 127), 1, 1),  # in float32, just
        ("f4", 1, (2, 2, 1, 385), 1, 1),  # thin, but summed in float64
        ("f4", 1, (1, 2, 385, 1), 2, 1),
        ("f4", 1, (1, 1, 2049, 1), 1, 1),  # compensated
        ("f8", 9, (9, 1, 5, 75), 1, 1),  # not compensated, just
        ("f8", 1, (1, 1, 25, 27), 1, 1),
        ("f8", 9, (9, 1, 21, 19), 2, 3),
        ("f8", 1, (9, 2, 3, 131), 1, 2),
    ],
    ids=str,
)
def test_sums_follow_the_stated_order(
    each_algorithm, rng, dtype, groups, weight_shape, stride, dilation, layout
):
    x = noise(rng, (2, groups * weight_shape[1], 13, 21), dtype)
    weight, bias = noise(rng, weight_shape, dtype), noise(rng, weight_shape[:1], dtype)
    pads = [(dilation * (k // 2),) * 2 for k in weight_shape[2:]]
    expected = modelled_conv2d(np.pad(x, [(0, 0), (0, 0), *pads]), weight, bias, stride, dilation)
    x = in_layout(x, layout)
    options = {"stride": stride, "padding": pads, "dilation": dilation, "groups": groups}
    for name, layer in each_algorithm(x, weight, bias, layout=layout, **options):
        assert np.array_equal(channels_first(layer(x), layout), expected), name


def test_the_model_notices_another_order(rng):
    x, weight, bias = noise(rng, (1, 4, 9, 9)), noise(rng, (2, 4, 3, 3)), noise(rng, (2,))
    y, backwards = (modelled_conv2d(x[:, ::s], weight[:, ::s], bias) for s in (1, -1))
    np.testing.assert_allclose(y, backwards, atol=1e-5)
    assert not np.array_equal(y, backwards)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weight_shape", [(32, 32, 5, 5), (32, 1, 5, 5), (32, 1, 31, 31)], ids=str)
def test_an_infinite_weight_meets_the_zero_padding(each_algorithm, rng, weight_shape, layout):
    x, weight = (
        in_layout(whole_numbers(rng, (8, 32, 5, 6)), layout),
        whole_numbers(rng, weight_shape),
    )
    weight[-1, 0, 0, 0] = np.inf
    options = {"padding": "same", "groups": 32 // weight_shape[1], "layout": layout}
    expected = reference.conv2d(x, weight, **options)
    assert np.isnan(channels_first(expected, layout)[:, -1, 0]).all()
    for name, layer in each_algorithm(x, weight, **options):
        assert np.array_equal(layer(x), expected, equal_nan=True), name


def test_routines_of_one_name_in_two_modules_stay_apart():
    def routine_in(module, number):
        def write(task):
            store_record(task.out, number)

        write.__module__ = module
        return task_routine("out")(write)()

    out = np.zeros(1, np.int64)
    for number, module in enumerate(["first", "second"], 1):
        work = jobs.Work(routine_in(module, number), [0], Tables(), jobs.spread(1, 0, 1))
        jobs.launcher(work, [Place(0)]).run((out,))
        assert out[0] == number


def _check_between_guards(layers, x, weight, **options):
    expected = reference.conv2d(x, weight, 1, **options)
    for name, layer in layers(x, weight, 1, **options):
        for side in ("start", "end"):
            out = layer(guarded(x, side), guarded(np.full_like(expected, 99), side))
            assert np.array_equal(out, expected), (name, x.shape, weight.shape, options)


_KINDS = {
    "plane": (1, 1, 1),
    "depthwise": (3, 1, 1),
    "few outputs": (1, 2, 7),
    "dense": (1, 3, 33),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", _KINDS)
def test_every_partial_tile_of_pixels(each_algorithm, rng, kind, layout):
    groups, inputs, outputs = _KINDS[kind]
    weight = whole_numbers(rng, (groups * outputs, inputs, 3, 3))
    for width in range(1, 68):
        x = in_layout(whole_numbers(rng, (1, groups * inputs, 1 + width % 19, width)), layout)
        options = {"padding": 1, "stride": 1 + (width % 5 == 0), "groups": groups}
        mode = ("zeros", "circular", "reflect")[width % 3]
        _check_between_guards(
            each_algorithm, x, weight, padding_mode=mode, layout=layout, **options
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("depthwise", [False, True])
def test_every_partial_tile_of_channels(each_algorithm, rng, depthwise, layout):
    for channels in range(1, 68):
        x = in_layout(whole_numbers(rng, (1, channels, 4, 5)), layout)
        weight = whole_numbers(rng, (3, 3) if depthwise else (channels, channels, 3, 3))
        _check_between_guards(each_algorithm, x, weight, layout=layout)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (3, 2), (20, 1)])
def test_every_run_of_outputs_under_a_large_kernel(each_algorithm, rng, stride, dilation):
    weight = whole_numbers(rng, (9, 1, 16, 17))
    options = {"padding": "same", "stride": (1, stride), "dilation": dilation, "groups": 9}
    for outputs in range(1, 19):
        x = whole_numbers(rng, (1, 9, 2, outputs * stride))
        _check_between_guards(each_algorithm, x, weight, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kernel_height(each_algorithm, rng, layout):
    x = in_layout(whole_numbers(rng, (1, 3, 29, 18)), layout)
    for height in range(1, 19):
        _check_between_guards(each_algorithm, x, whole_numbers(rng, (height, 2)), layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64", "complex64"])
def test_conversions_stay_inside_their_arrays(each_algorithm, rng, dtype, layout):
    weight = whole_numbers(rng, (3, 3, 1, 1))
    for width in (1, 7, 15, 17, 33):
        x = in_layout(whole_numbers(rng, (3, 2, width), dtype), layout)
        _check_between_guards(each_algorithm, x, weight, layout=layout, dtype=dtype)


@pytest.mark.parametrize("weight_shape", [(3, 3), (7, 3, 3, 3), (33, 3, 1, 1), (3, 3, 5, 5)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("side", ["start", "end"])
def test_weights_and_activations_stay_inside_their_arrays(rng, side, layout, weight_shape):
    x, weight = in_layout(whole_numbers(rng, (3, 9, 11)), layout), whole_numbers(rng, weight_shape)
    bias, options = whole_numbers(rng, weight_shape[:1]), {"layout": layout, "activation": "relu"}
    expected = reference.conv2d(x, weight, bias, **options)
    x, weight, bias, out = (guarded(array, side) for array in (x, weight, bias, expected * 0))
    assert_same(conv2d(x, weight, bias, out=out, **options), expected)
