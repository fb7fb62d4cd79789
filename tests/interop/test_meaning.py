"""What an array carries beside its numbers is never dropped in silence, by any call.

These are the refusals. `test_carriers.py` has what is honoured.
"""

from collections import deque

import numpy as np
import pytest
from support import TOOLKIT_CALLS, assert_same, noise

import fastequi as fe

u = pytest.importorskip("astropy.units")
nddata = pytest.importorskip("astropy.nddata")
Masked = pytest.importorskip("astropy.utils.masked").Masked
da = pytest.importorskip("dask.array")
xr = pytest.importorskip("xarray")
pd = pytest.importorskip("pandas")
Image = pytest.importorskip("PIL.Image")
PINT = pytest.importorskip("pint").UnitRegistry()

X, KERNEL = noise(np.random.default_rng(0), (8, 8)), np.ones((3, 3), "f4")
LAYER = fe.Conv2d(KERNEL, padding="same")


def _hidden(array):
    return np.ones(array.shape, bool)


class _MaskedWhenRead:
    """As a netCDF variable is."""

    def __init__(self, array):
        self._values = np.ma.array(array, mask=True)

    def __array__(self, dtype=None, copy=None):
        return self._values


def _masked_tensor(array):
    torch = pytest.importorskip("torch")
    return torch.masked.masked_tensor(torch.tensor(array), torch.tensor(_hidden(array)))


def _last_is(wrap):
    """Nested lists of floats, but for the very last."""

    def nested(array):
        if array.ndim == 0:
            return wrap(array)
        return [*array[:-1].tolist(), nested(np.asarray(array[-1]))]

    return nested


# name: the wrapper, and what the refusal names
CARRIERS = {
    "numpy.ma": (lambda a: np.ma.array(a, mask=True), "masked"),
    "Masked": (lambda a: Masked(a, _hidden(a)), "masked"),
    "NDData": (lambda a: nddata.NDData(a, mask=_hidden(a)), "masked"),
    "CCDData with a mask": (lambda a: nddata.CCDData(a, unit="", mask=_hidden(a)), "masked"),
    "Masked in a DataArray": (lambda a: xr.DataArray(Masked(a, _hidden(a))), "masked"),
    "masked in pint": (lambda a: PINT.Quantity(np.ma.array(a, mask=True)), "masked"),
    "masked when read": (_MaskedWhenRead, "masked"),
    "MaskedTensor": (_masked_tensor, "masked"),
    "a list that ends masked": (_last_is(lambda a: Masked(a, True)), "masked"),
    "a deque": (lambda a: deque([np.ma.array(a, mask=True)]), "masked"),
    "uncertainty": (
        lambda a: nddata.CCDData(a, unit="", uncertainty=nddata.StdDevUncertainty(abs(a))),
        "uncertainty",
    ),
    "CCDData": (lambda a: nddata.CCDData(a, unit="adu"), "unit 'adu'"),
    "Quantity": (lambda a: a * u.mJy, "unit 'mJy'"),
    "percent": (lambda a: a * u.percent, "unit '%'"),
    "pint": (lambda a: PINT.Quantity(a, "m"), "unit 'meter'"),
    "pint in a DataArray": (lambda a: xr.DataArray(PINT.Quantity(a, "m")), "unit 'meter'"),
    "a list that ends in a unit": (_last_is(lambda a: a * u.mJy), "unit 'mJy'"),
}
IN_CHUNKS = {
    "masked": lambda chunk: np.ma.array(chunk, mask=True),
    "unit 'mJy'": lambda chunk: chunk * u.mJy,
    "unit 'meter'": lambda chunk: PINT.Quantity(chunk, "m"),
}

LAZY_CALLS = {
    "conv2d": lambda x: fe.conv2d(x, KERNEL),
    "layer": LAYER,
    **TOOLKIT_CALLS,
    "locally_connected2d": lambda x: fe.locally_connected2d(x, np.ones((8, 8, 1, 1, 1, 1))),
}
TRANSPOSES = {
    "adjoint": LAYER.adjoint,
    "conv_transpose2d": lambda x: fe.conv_transpose2d(x, KERNEL),
}
BARE_CALLS = {
    "reference": lambda x: fe.reference.conv2d(x, KERNEL),
    "plan": lambda x: LAYER.plan(X.shape, X.dtype)(x, np.empty_like(X)),
    "conv2d_weight_grad": lambda x: fe.conv2d_weight_grad(x, (1, 1), X),
    "check_equivariance": lambda x: fe.check_equivariance(lambda x: x, x),
}
IMAGE_CALLS = LAZY_CALLS | TRANSPOSES | BARE_CALLS
WITH_WEIGHTS = [
    lambda **given: fe.conv2d(X, **given),
    lambda **given: fe.conv2d(da.from_array(X), **given),
    lambda **given: fe.reference.conv2d(X, **given),
    lambda **given: fe.conv_transpose2d(X, **given),
    fe.Conv2d,
]
WITH_FILL = [
    *(lambda f=f, **given: f(weight=KERNEL, **given) for f in WITH_WEIGHTS),
    lambda **given: fe.conv2d_weight_grad(X, (3, 3), X, **given),
    lambda **given: fe.translate(X, 1, **given),
    lambda **given: fe.max_pool2d(X, 2, **given),
    lambda **given: fe.avg_pool2d(X, 2, **given),
    lambda **given: fe.blur_pool2d(X, **given),
]
every_carrier = pytest.mark.parametrize(("wrap", "message"), CARRIERS.values(), ids=CARRIERS)
pytestmark = pytest.mark.filterwarnings("ignore:.*MaskedTensors", "ignore:The unit of the quantity")


@pytest.mark.parametrize("carrier", CARRIERS)
def test_images(carrier):
    wrap, message = CARRIERS[carrier]
    x, is_honoured = wrap(X), carrier in ("CCDData", "Quantity", "percent")
    for name, call in (BARE_CALLS if is_honoured else IMAGE_CALLS).items():
        is_list_for_plan = name == "plan" and isinstance(x, list)
        with pytest.raises(TypeError, match="must be an array" if is_list_for_plan else message):
            call(x)
    with pytest.raises(TypeError, match=f"grad_output .*{message}"):
        fe.conv2d_weight_grad(X, (1, 1), x)
    with pytest.raises(TypeError, match=f"the result of f .*{message}"):
        fe.check_equivariance(wrap, X)


@every_carrier
def test_weights_biases_and_fills(wrap, message):
    one = np.array(1, "f4")
    for call in WITH_WEIGHTS:
        with pytest.raises(TypeError, match=f"weight .*{message}"):
            call(weight=wrap(KERNEL))
        with pytest.raises(TypeError, match=f"bias .*{message}"):
            call(weight=KERNEL, bias=wrap(one[None]))
    with pytest.raises(TypeError, match=f"weight .*{message}"):
        fe.locally_connected2d(X, wrap(np.ones((8, 8, 1, 1, 1, 1))))
    for call in WITH_FILL:
        with pytest.raises(TypeError, match=f"fill .*{message}"):
            call(padding_mode="constant", fill=wrap(one))


@pytest.mark.parametrize("name", ["numpy.ma", "Masked", "Quantity", "MaskedTensor"])
def test_out(name):
    wrap, message = CARRIERS[name]
    x = pytest.importorskip("torch").tensor(X) if name == "MaskedTensor" else X
    for call in (
        lambda out: fe.conv2d(x, [[1.0]], out=out),
        lambda out: fe.reference.conv2d(x, [[1.0]], out=out),
        lambda out: fe.conv_transpose2d(x, [[1.0]], out=out),
        lambda out: fe.conv2d_weight_grad(x, (8, 8), [[1.0]], out=out),
        lambda out: LAYER(x, out),
        lambda out: LAYER.adjoint(x, out=out),
        lambda out: LAYER.plan(X.shape, X.dtype)(x, out),
    ):
        with pytest.raises(TypeError, match=r"out (is a masked|has the unit|must be a NumPy)"):
            call(wrap(np.zeros_like(X)))
    with pytest.raises(TypeError, match=message):
        LAYER(x, wrap(np.zeros_like(X)))


def test_an_earlier_call_with_equal_numbers_excuses_nothing():
    def call(bias, fill):
        return fe.conv2d(X, KERNEL, bias, padding_mode="constant", fill=fill)

    call(500.0, 500.0)
    for quantity in (500 * u.mJy, PINT.Quantity(500.0, "m")):
        for arguments in ((quantity, 500.0), (500.0, quantity)):
            with pytest.raises(TypeError, match="has the unit"):
                call(*arguments)


def test_a_fill_that_is_changed_in_place_is_read_again():
    fill = pytest.importorskip("torch").tensor(1.0)
    for value in (1, 2):
        y = fe.conv2d(X, [[1.0]], padding=1, padding_mode="constant", fill=fill.fill_(value))
        assert y[0, 0] == value


@pytest.mark.parametrize("message", IN_CHUNKS)
def test_dask_chunks(message):
    wrap = IN_CHUNKS[message]
    known = da.from_array(X, 4).map_blocks(wrap, meta=wrap(X[:0, :0]))
    # Only the last chunk carries anything, and Dask does not know.
    unknown = da.from_array(X, 4).map_blocks(
        lambda chunk, block_id: wrap(chunk) if all(block_id) else chunk, meta=X[:0, :0]
    )
    for call in LAZY_CALLS.values():
        with pytest.raises(TypeError, match=message):
            call(known)
        with pytest.raises(TypeError, match=message):
            call(unknown).compute()
    for weight in (known, unknown[4:, 4:]):
        with pytest.raises(TypeError, match=f"weight .*{message}"):
            fe.conv2d(X, weight)


def test_a_lazy_data_array_is_not_loaded():
    def fail(chunk):
        raise AssertionError("a chunk was computed")

    x = xr.DataArray(da.from_array(X, 4).map_blocks(fail, meta=X[:0, :0]))
    for call in LAZY_CALLS.values():
        assert isinstance(call(x.expand_dims("band")).data, da.Array)
    for call in TRANSPOSES.values():
        with pytest.raises(TypeError, match=r"Dask array.*\.compute"):
            call(x)
    for call in BARE_CALLS.values():
        with pytest.raises(TypeError, match=r"lazy DataArray.*\.data"):
            call(x)
    assert_same(fe.conv2d(X, xr.DataArray(da.from_array(KERNEL))), fe.conv2d(X, KERNEL))


@pytest.mark.parametrize("mode", ["P", "PA"])
def test_palettes(mode):
    image = Image.new(mode, (8, 8))
    for call in IMAGE_CALLS.values():
        with pytest.raises(TypeError, match=r"palette.*convert"):
            call(image)
    with pytest.raises(TypeError, match="palette"):
        fe.conv2d([image, image], KERNEL)


@pytest.mark.parametrize(
    "wrap",
    [
        Image.fromarray,
        lambda a: xr.DataArray(a, {"mask": ("dim_0", a[0] > 0)}, attrs={"units": "K"}),
        lambda a: pd.DataFrame(a, columns=["unit", "units", "data", *"abcde"]),
        lambda a: a * u.dimensionless_unscaled,
        PINT.Quantity,
        nddata.NDDataArray,
        lambda a: list(map(xr.DataArray, a)),
        memoryview,
    ],
)
def test_what_loses_no_meaning_is_taken(wrap):
    assert_same(np.asarray(LAYER(wrap(X))), LAYER(X))


def test_missing_values_of_pandas_become_nan():
    bias = pd.Series([1, None], dtype="Int64")
    assert_same(fe.conv2d(np.ones((2, 1, 1)), [[1]], bias).ravel(), np.array([2, np.nan]))
