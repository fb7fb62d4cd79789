"""Each variant of the toolkit and of the weight's gradient is used on its own kind of problem."""

from unittest import mock

import numpy as np
import pytest
from support import assert_same, in_layout, noise, whole_numbers

import fastequi as fe
from fastequi.api import calls, polyphase
from fastequi.cpu.engine import jobs, staging, threads
from fastequi.cpu.toolkit import planes
from fastequi.cpu.weight_grad import order, splits, tilings
from fastequi.kernels.cpu.engine import target
from fastequi.kernels.cpu.engine.compiler import traced_routine
from fastequi.kernels.cpu.engine.memory import load, store
from fastequi.kernels.cpu.engine.stage import Stage
from fastequi.kernels.cpu.toolkit import pool
from fastequi.kernels.cpu.toolkit.channelwise import fold_lanes
from fastequi.kernels.cpu.toolkit.planes import ADD_STEPS, CONCLUDE, FIND_PEAKS
from fastequi.kernels.cpu.weight_grad.splits import Products, SplitJob
from fastequi.kernels.ir.trace import F32
from fastequi.kernels.rules import reductions
from fastequi.problem import gradients
from fastequi.problem.arrays import spec
from fastequi.problem.options import parse_options


@pytest.fixture
def planned(monkeypatch):
    """The records of the jobs that calls plan from now on."""
    records, launcher = [], jobs.launcher
    monkeypatch.setattr(
        jobs, "launcher", lambda work, *rest: records.append(work.details) or launcher(work, *rest)
    )
    calls.PLANS.clear()
    yield records
    calls.PLANS.clear()


def spy(monkeypatch, module, name):
    """The arguments of each call of a function."""
    seen, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: seen.append(given) or function(*given))
    return seen


def test_a_plain_sum_decides_most_float32_means(planned, monkeypatch, rng):
    x = 1 + whole_numbers(rng, (2, 8, 16, 16)) / 8
    monkeypatch.setattr(reductions, "step_bits", lambda area: 1)  # which ruins the exact sum
    monkeypatch.setattr(planes, "_plain_mean_error", lambda *_: 256)
    assert_same(fe.global_avg_pool2d(x), x.mean((2, 3)))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_only_undecided_planes_take_the_exact_sum(planned, monkeypatch, rng, layout):
    x = 1 + whole_numbers(rng, (2, 40, 16, 16)) / 8
    x[1, 3] = -1000
    x[1, 3, :8], x[1, 3, 0, 0] = 1000, 1000.125  # whose mean nearly cancels
    monkeypatch.setattr(reductions, "step_bits", lambda area: 1)
    monkeypatch.setattr(planes, "_plain_mean_error", lambda *_: 2**20)
    is_wrong = fe.global_avg_pool2d(in_layout(x, layout), layout=layout) != x.mean((2, 3), "f8")
    assert np.argwhere(is_wrong).tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("function", "stages"),
    [
        (fe.global_max_pool2d, [FIND_PEAKS, CONCLUDE]),
        (fe.global_avg_pool2d, [FIND_PEAKS, ADD_STEPS, CONCLUDE]),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_threads_share_a_large_plane_in_bands(planned, rng, function, stages, dtype):
    if threads.count < 2:
        pytest.skip("needs two threads")
    x = noise(rng, (1, 3, 1000, 1100), dtype)
    x[0, 1] -= x[0, 1, ::-1]  # which a plain sum cannot decide
    x = in_layout(x, "NHWC")
    banded = function(x, layout="NHWC")
    assert [job.stage for job in planned] == stages
    fe.set_num_threads(1)
    assert_same(banded, function(x, layout="NHWC"))


@pytest.mark.parametrize(("channels", "width"), [(3, 3), (100, fold_lanes(2))])
def test_neighbouring_planes_share_a_vector(planned, monkeypatch, channels, width):
    variants = spy(monkeypatch, planes.planes, "reduce_planes")
    fe.global_max_pool2d(np.ones((1, 9, 9, channels), "i2"), layout="NHWC")
    assert [variant[1] for variant in variants] == [width]


def test_planes_are_read_in_place_with_a_prefetch(planned):
    fe.global_max_pool2d(np.ones((2, 30, 30, 64), "f4"), layout="NHWC")
    (job,) = planned
    assert job.convert == 0 and job.ahead > 0


@pytest.mark.parametrize(("window", "passes"), [(2, 1), (3, 1), (15, 2)])
def test_large_windows_take_two_passes(planned, window, passes):
    fe.max_pool2d(np.ones((64, 64), "f4"), window, 1)
    assert 1 + bool(planned[0].fold_down) == passes


@pytest.mark.parametrize(("layout", "group"), [("NCHW", 1), ("NHWC", 2)])
def test_strided_windows_are_read_in_vectors(planned, monkeypatch, layout, group):
    variants = spy(monkeypatch, pool, "fold")
    fe.avg_pool2d(in_layout(np.ones((1, 2, 64, 64), "f4"), layout), 2, layout=layout)
    assert variants[-1][2:] == (2, group)


def test_pools_read_and_write_in_place(planned):
    fe.max_pool2d(np.ones((4, 64, 64), "f4"), 3, 2, 1)
    assert planned[0].reads_x and not planned[0].finishing


def test_one_pass_finds_a_clear_phase(monkeypatch, rng):
    x = noise(rng, (3, 4, 16, 16))
    x[..., 1::2, ::2] *= 2
    monkeypatch.delattr(polyphase, "_strongest_exactly")
    assert fe.polyphase_downsample2d(x)[1].tolist() == [[1, 0]] * 3


@pytest.mark.parametrize(("channels", "dtype"), [(4, "u1"), (1, "c8")])
def test_narrow_pixels_move_as_words(planned, channels, dtype):
    fe.polyphase_upsample2d(np.ones((1, 20, 20, channels), dtype), (0, 1), layout="NHWC")
    (job,) = planned
    assert job.grid.whole.groups == 1


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("fill", "job_count"), [(0, 1), (1, 2)])
def test_complex_parts_pair_up_if_their_fills_agree(planned, layout, fill, job_count):
    x = in_layout(np.ones((2, 3, 8, 8), "c8"), layout)
    fe.translate(x, 1, "constant", fill=fill, layout=layout)
    assert len(planned) == job_count


def weight_grad(rng, x_shape, weight_shape, layout="NCHW", **options):
    """Take the gradient, and check that it is the transpose of the convolution."""
    groups = x_shape[1] // weight_shape[1]
    options |= {"groups": groups, "layout": layout}
    x, weight = in_layout(whole_numbers(rng, x_shape), layout), whole_numbers(rng, weight_shape)
    y = fe.conv2d(x, weight, **options)
    grad = whole_numbers(rng, y.shape)
    found = fe.conv2d_weight_grad(x, weight_shape, grad, **options)
    assert np.sum(found * weight, dtype="f8") == np.sum(y * grad, dtype="f8")


TILINGS = {
    "outputs": ((1, 3, 20, 20), (64, 3, 3, 3), "NCHW"),
    "inputs": ((1, 64, 20, 20), (3, 64, 3, 3), "NHWC"),
    "pixels": ((1, 8, 20, 20), (8, 1, 3, 3), "NCHW"),
    "groups": ((1, 32, 20, 20), (32, 1, 3, 3), "NHWC"),
    "spectra": ((1, 1, 300, 300), (1, 1, 45, 45), "NCHW"),
}


@pytest.mark.parametrize("name", tilings._TILINGS)
def test_each_tiling_has_its_kind_of_layer(planned, monkeypatch, rng, name):
    used = spy(monkeypatch, tilings._TILINGS[name], "tile")
    weight_grad(rng, *TILINGS[name])
    assert used[0][0].order.tiling == name


def test_the_fft_needs_no_direct_sums_on_ordinary_data(planned, monkeypatch, rng):
    monkeypatch.setattr(tilings, "_fft_or_else_direct", lambda by_fft, *_: by_fft())
    x, grad = rng.random((2, 300, 300), "f4")
    assert np.isfinite(fe.conv2d_weight_grad(x, (45, 45), grad, padding="same")).all()


@pytest.mark.parametrize("name", ["pixels", "groups"])
def test_dot_tiles_read_the_gradient_in_place(planned, monkeypatch, rng, name):
    variants = spy(monkeypatch, tilings, "dot_tile")
    weight_grad(rng, *TILINGS[name])
    (job,) = (job for job in planned if isinstance(job, SplitJob))
    assert job.grad.staging == 0
    assert variants[0][1] == 3  # and each row of x once for a whole kernel column


def test_planes_are_turned_a_vector_at_a_time(planned, rng):
    weight_grad(rng, *TILINGS["outputs"])
    (job,) = (job for job in planned if isinstance(job, SplitJob))
    assert job.grad.channels == target.lanes(4)


@traced_routine(Stage)
def note_kept_fill(block):
    store(block.scratch, block.keep_fill.cast("sitofp", F32))


@traced_routine(Products)
def report_reuse(job):
    """The first two sums say whether the padding was kept, and whether the shape was new."""
    store(job.sums.address, load(job.x.address, F32))
    store(job.sums.address + job.sums.strides.rows, job.has_new_shape.cast("sitofp", F32))


def test_like_chunks_keep_their_padding_and_their_table_of_pixels(planned, monkeypatch):
    # Only the factors are staged so, not the splits that the next step adds.
    spy = mock.patch.object(staging, "stager", note_kept_fill)
    monkeypatch.setattr(splits.Tiling, "factor", spy(splits.Tiling.factor))
    monkeypatch.setattr(tilings, "dot_tile", lambda *_: report_reuse())
    fe.set_num_threads(1)
    x = np.ones((4, 1, 64, 128), "f4")  # each image is a chunk, and a split
    assert fe.conv2d_weight_grad(x, (2, 1), x, padding="same").tolist() == [[3], [1]]


def test_a_block_of_several_groups_keeps_its_inputs_together(rng):
    weight_grad(rng, (1, 16, 330, 330), (4, 4, 9, 9), "NHWC", dilation=30)


# For (images, channels, side), a weight, a layout and a stride: the tiling, then a chunk's images,
# rows and columns and the number of splits, under AVX2 and under AVX-512.
ORDERS = {
    ((4, 64, 56), (64, 64, 3, 3), "NCHW", 1): ("outputs", (1, 8, 56, 8), (1, 8, 56, 8)),
    ((1, 16, 256), (64, 16, 16, 16), "NCHW", 16): ("outputs", (1, 8, 8, 1), (1, 4, 16, 1)),
    ((2, 64, 64), (3, 64, 3, 3), "NHWC", 2): ("inputs", (1, 8, 16, 2), (1, 8, 16, 2)),
    ((32, 96, 14), (96, 1, 3, 3), "NCHW", 1): ("pixels", (32, 14, 14, 1), (32, 14, 14, 1)),
    ((2, 12, 128), (6, 4, 3, 3), "NCHW", 1): ("pixels", (1, 16, 128, 4), (1, 16, 128, 4)),
    ((1, 3, 512), (3, 1, 5, 5), "NHWC", 1): ("pixels", (1, 11, 176, 32), (1, 11, 176, 32)),
    ((4, 96, 112), (96, 1, 3, 3), "NHWC", 1): ("groups", (1, 9, 56, 4), (1, 8, 64, 4)),
    ((1, 1, 1024), (1, 1, 63, 63), "NCHW", 1): ("spectra", (1, 256, 256, 2), (1, 256, 256, 2)),
}


@pytest.mark.parametrize("case", ORDERS)
def test_the_order_of_a_weights_gradient_stays(monkeypatch, case):
    name, avx2, avx512 = ORDERS[case]
    (images, channels, side), weight, layout, stride = case
    options = parse_options(stride, "same", 1, channels // weight[1], layout=layout)
    shapes = (images, channels, side, side), (images, weight[0], side // stride, side // stride)
    x, grad = (spec(in_layout(np.empty(shape, "f4"), layout)) for shape in shapes)
    problem, _ = gradients.weight_gradient(x, weight, grad, options, None, False)
    for vector_bytes, registers, expected in (32, 16, avx2), (64, 32, avx512):
        monkeypatch.setattr(target, "VECTOR_BYTES", vector_bytes)
        monkeypatch.setattr(target, "REGISTERS", registers)
        tiling, (_, chunk), count, _ = order.orders(problem)[0]
        assert (tiling, chunk.images, chunk.rows, chunk.columns, count) == (name, *expected)
