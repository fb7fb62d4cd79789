"""Translation and polyphase sampling."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_pooling import NUMPY_MODES, in_layout

import fastequi as fe


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_translate_reads_beyond_the_edges_as_numpy_pads(mode, layout):
    x = np.random.default_rng(0).standard_normal((2, 3, 7, 20), "f4")
    padded = np.pad(x, ((0, 0), (0, 0), (50, 50), (50, 50)), NUMPY_MODES[mode])
    for down, right in [(0, 0), (1, -2), (-6, 19), (7, 0), (-45, 33)]:
        expected = padded[..., 50 - down : 57 - down, 50 - right : 70 - right]
        assert_array_equal(in_layout(fe.translate, x, layout, (down, right), mode), expected)


@pytest.mark.parametrize("dtype", ["u1", ">i8", "f4", "c8", "c16"])
def test_translate_keeps_every_bit(dtype):
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(1).integers(0, 256, (3, 150, 200 * dtype.itemsize), "u1")
    for x in (raw.view(dtype), raw.view(dtype)[::-1, ::2, 1:].swapaxes(1, 2)):
        expected = np.roll(x, (3, -70), (1, 2)).astype(dtype.newbyteorder("="))
        result = fe.translate(x, (3, -70))
        assert result.dtype == expected.dtype
        assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_translate_reflects_complex_values_whole(layout):
    x = np.random.default_rng(1).standard_normal((2, 3, 5, 14), "f4").view("c8")
    expected = np.pad(x, ((0, 0), (0, 0), (2, 0), (0, 3)), "reflect")[..., :5, 3:]
    assert_array_equal(in_layout(fe.translate, x, layout, (2, -3), "reflect"), expected)


def test_translate_fills_exactly_or_refuses():
    assert fe.translate([[1, 2]], (0, 1), "constant", fill=2**63 - 1).tolist() == [[2**63 - 1, 1]]
    assert fe.translate([[1j, 2]], (0, -1), "constant", fill=3 + 4j).tolist() == [[2, 3 + 4j]]
    for fill in (256, -1, 0.5, np.nan):
        with pytest.raises(ValueError, match="fill must be a whole number from 0 to 255"):
            fe.translate(np.ones((2, 2), "u1"), 1, "constant", fill=fill)
    with pytest.raises(TypeError, match="complex"):
        fe.translate(np.ones((2, 2)), 1, "constant", fill=1j)
    with pytest.raises(TypeError, match="shift must be an integer"):
        fe.translate(np.ones((2, 2)), (0.5, 0))


@pytest.mark.parametrize("stride", [(2, 2), (3, 3), (1, 2)])
@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1), ("f8", 1e200), ("f8", 1e-200), ("c8", 1j)])
def test_polyphase_keeps_the_grid_of_largest_norm(stride, dtype, scale):
    values = np.random.default_rng(2).standard_normal((5, 9, 12, 18))
    x = (values * scale).astype(dtype)
    grids = {(p, q): np.s_[:, p :: stride[0], q :: stride[1]] for p, q in np.ndindex(stride)}
    y, phase = fe.polyphase_downsample2d(x, stride)
    up = fe.polyphase_upsample2d(y, phase, stride)
    for n in range(len(x)):
        best = max(grids, key=lambda grid: np.linalg.norm(values[n][grids[grid]]))
        assert tuple(phase[n]) == best
        assert_array_equal(y[n], x[n][grids[best]], strict=True)
        expected = np.zeros_like(x[n])
        expected[grids[best]] = y[n]
        assert_array_equal(up[n], expected, strict=True)
    last, same = fe.polyphase_downsample2d(np.moveaxis(x, 1, -1).copy(), stride, layout="NHWC")
    assert_array_equal(same, phase)
    assert_array_equal(last, np.moveaxis(y, 1, -1))
    last = fe.polyphase_upsample2d(last, phase, stride, layout="NHWC")
    assert_array_equal(last, np.moveaxis(up, 1, -1))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("dtype", "channels"), [("u1", 3), ("u1", 8), ("c8", 1), ("c16", 2)])
def test_polyphase_moves_every_bit(dtype, channels, layout, rng):
    x = rng.integers(0, 256, (2, channels, 90, 70 * np.dtype(dtype).itemsize), "u1").view(dtype)
    y = in_layout(lambda x, **k: fe.polyphase_downsample2d(x, 2, (1, 0), **k)[0], x, layout)
    assert y.tobytes() == x[..., 1::2, ::2].tobytes()
    expected = np.zeros_like(x)
    expected[..., ::2, 1::2] = y
    assert in_layout(fe.polyphase_upsample2d, y, layout, (0, 1)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("lead", [0, 1e-16, 1e-12, 1e-8, 1e-7, 1e-3])
def test_polyphase_follows_a_shift_however_small_the_lead(lead, rng):
    x = rng.standard_normal((1, 3, 120, 400))
    x[..., 1::2] = rng.permuted(x[..., ::2], axis=3) * (1 + lead)
    column = fe.polyphase_downsample2d(x, (1, 2))[1][0, 1]
    assert column == 1 or lead < 1e-15
    for right in range(1, 12):
        phase = fe.polyphase_downsample2d(np.roll(x, (7 * right, right), (2, 3)), (1, 2))[1]
        assert phase.tolist() == [[0, (column + right) % 2]]


def tied_images():
    rng = np.random.default_rng(3)
    yield np.float32([[3, 5, 4, 0]]), (1, 2)
    yield np.float32([[1, np.nan, 2, np.inf]]), (1, 2)
    yield np.array([[2**60, 2**60 + 1, 2**60 + 2, 2**60]]), (1, 2)
    yield np.float32(rng.choice([-1, 1], (2, 6, 6))), (3, 2)
    yield np.float32(rng.random((3, 4))).repeat(2, 0).repeat(2, 1), (2, 2)
    # The same values on both grids, in an order that no roll relates.
    yield np.float32([[1, 1, 2, 3, 3, 2]]), (1, 2)


@pytest.mark.parametrize(("x", "stride"), list(tied_images()))
def test_polyphase_settles_ties_by_content(x, stride):
    def kept(image):
        return fe.polyphase_upsample2d(*fe.polyphase_downsample2d(image, stride), stride)

    for shift in itertools.product(*map(range, x.shape[-2:])):
        assert_array_equal(kept(np.roll(x, shift, (-2, -1))), np.roll(kept(x), shift, (-2, -1)))


def test_polyphase_takes_a_given_phase():
    x = np.arange(32, dtype="f4").reshape(2, 1, 4, 4)
    y, phase = fe.polyphase_downsample2d(x, phase=[[0, 1], [1, 0]])
    assert_array_equal(y, [x[0, :, ::2, 1::2], x[1, :, 1::2, ::2]])
    assert phase.tolist() == [[0, 1], [1, 0]]
    assert_array_equal(fe.polyphase_downsample2d(x, phase=(0, 0))[0], x[..., ::2, ::2])
    y, phase = fe.polyphase_downsample2d(x[:0])
    assert (y.shape, phase.shape) == ((0, 1, 2, 2), (0, 2))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3,), ValueError, "must divide the size of x, 4x4"),
        ((2, [[0, 2]]), ValueError, "below the stride"),
        ((2, [[-1, 0]]), ValueError, "at least 0"),
        ((2, [[0, 0], [0, 0]]), ValueError, r"shape \(1, 2\)"),
        ((2, [[0.0, 1.0]]), TypeError, "integers"),
    ],
)
def test_polyphase_refuses_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        fe.polyphase_downsample2d(np.ones((4, 4), "f4"), *arguments)
