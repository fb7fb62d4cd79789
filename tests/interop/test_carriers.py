"""Labels, units, headers and masks that a call honours."""

import re

import numpy as np
import pytest
from support import TESTS, TOOLKIT_CALLS, assert_same, noise, run_python

import fastequi as fe

u = pytest.importorskip("astropy.units")
nddata = pytest.importorskip("astropy.nddata")
fits = pytest.importorskip("astropy.io.fits")
astropy_wcs = pytest.importorskip("astropy.wcs")
Masked = pytest.importorskip("astropy.utils.masked").Masked
da = pytest.importorskip("dask.array")
xr = pytest.importorskip("xarray")
pd = pytest.importorskip("pandas")

X, KERNEL = noise(np.random.default_rng(0), (8, 10)), np.ones((3, 3), "f4")
ROWS, COLUMNS = np.indices(X.shape, float)
START = np.datetime64("2020-01-01", "s")

CALLS = {
    "conv2d": lambda x: fe.conv2d(x, KERNEL, 1.0, 2, activation="relu"),
    "layer": fe.Conv2d(KERNEL, padding="full"),
    "adjoint": fe.Conv2d(KERNEL, stride=2).adjoint,
    "conv_transpose2d": lambda x: fe.conv_transpose2d(x, KERNEL),
    **TOOLKIT_CALLS,
    "locally_connected2d": lambda x: fe.locally_connected2d(x, np.ones((8, 10, 1, 1, 1, 1))),
}


def labelled(values=X):
    """Each coordinate is linear in the row and the column."""
    coords = {
        "time": START + np.arange(8) * np.timedelta64(1, "s"),
        "x": ("x", np.arange(10, dtype="u1"), {"units": "km"}),
        "depth": ("x", 5 - np.arange(10, dtype="f4")),
        "slant": (("x", "time"), (3 * ROWS + COLUMNS).T),
        "run": 7,
    }
    return xr.DataArray(values, coords, ("time", "x"), "heat", {"units": "K"})


def random_windows(seed):
    rng = np.random.default_rng(seed)
    padding = ["valid", "same", "full", rng.integers(0, 5, (2, 2)).tolist()][seed % 4]
    stride, dilation = rng.integers(1, 4, 2).tolist(), rng.integers(1, 3, 2).tolist()
    options = {"stride": stride, "dilation": dilation, "padding": padding, "flip": seed % 3 == 0}
    return np.ones(rng.integers(1, 5, 2), "f4"), options


def window_centres(kernel, options):
    """The mean index in each window, from a filtered ramp whose padding goes on rising."""
    rows, columns = np.indices((60, 60), float)
    count = fe.conv2d(X, kernel, **options).shape
    ramps = (fe.reference.conv2d(ramp, kernel, **options) for ramp in (rows, columns))
    found = []
    for axis, means in enumerate(ramp / kernel.size for ramp in ramps):
        inside = np.moveaxis(means, axis, 0)[8:10, 8]  # two windows that hold no padding
        found.append(inside[0] + (inside[1] - inside[0]) * (np.arange(count[axis]) - 8))
    return found


def assert_at(y, rows, columns):
    """`y` has the coordinates that `labelled` would have at these indices."""
    np.testing.assert_allclose((y.time - START) / np.timedelta64(1, "s"), rows, atol=1e-6)
    np.testing.assert_allclose(y.x, columns, atol=1e-12)
    np.testing.assert_allclose(y.depth, 5 - columns, atol=1e-6)
    np.testing.assert_allclose(y.slant, 3 * rows + columns[:, None], atol=1e-12)
    assert (y.x.attrs, y.depth.dtype, y.run) == ({"units": "km"}, "f4", 7)
    assert set(y.indexes) == {"time", "x"}


@pytest.mark.parametrize("name", CALLS)
def test_every_call_keeps_what_x_carries(name):
    call, values = CALLS[name], X[None]
    expected = call(values)
    y = call(xr.DataArray(values, {"band": ["V"]}, ("band", "y", "x"), "flux", {"a": 1}))
    assert (y.name, y.attrs, y.band.item()) == ("flux", {"a": 1}, "V")
    assert y.dims == ("band", "y", "x")[: expected.ndim]
    assert_same(y.data, expected)

    y = call(values * u.mJy)
    assert y.unit == u.mJy
    assert_same(y.value, expected)

    y = call(nddata.CCDData(values, unit="adu", meta={"OBJECT": "M31"}))
    assert (type(y), y.unit, y.meta) == (nddata.CCDData, u.adu, {"OBJECT": "M31"})
    assert_same(y.data, expected)

    y = call(xr.DataArray(values * u.mJy))
    assert y.data.unit == u.mJy
    assert_same(y.data.value, expected)


@pytest.mark.parametrize("seed", range(24))
def test_coordinates_follow_the_centres(seed):
    kernel, options = random_windows(seed)
    y = fe.conv2d(labelled(), kernel, **options)
    assert_same(y.data, fe.conv2d(X, kernel, **options))
    assert_at(y, *window_centres(kernel, options))
    if min(y.shape) > 1:
        back = fe.conv_transpose2d(y, kernel, output_size=X.shape, **options)
        assert_at(back, ROWS[:, 0], COLUMNS[0])


def test_the_coordinates_of_pools_and_translations():
    x = labelled()
    xr.testing.assert_allclose(
        fe.avg_pool2d(x, 2).drop_vars("time"), x.coarsen(time=2, x=2).mean().drop_vars("time")
    )
    assert_at(fe.max_pool2d(x, 2), np.arange(0.5, 8, 2), np.arange(0.5, 10, 2))
    xr.testing.assert_identical(fe.translate(x, (1, 2)), x.roll(time=1, x=2))
    xr.testing.assert_identical(fe.global_max_pool2d(x), x.max(keep_attrs=True))


def test_uneven_coordinates_are_interpolated_between_neighbours():
    x = xr.DataArray(
        X[:1, :4], {"x": [0, 1, 3, 7], "gap": ("x", [0.1, np.nan, 0.2, 0.7])}, ("y", "x")
    )
    assert fe.conv2d(x, [[1.0, 1]], padding="full").x.data.tolist() == [-0.5, 0.5, 2, 5, 9]
    y = fe.conv2d(x, [[1.0]], padding=(0, 1))
    assert_same(y.x.data, np.array([-1, 0, 1, 3, 7, 11]))
    assert_same(y.gap.data[1:-1], x.gap.data)


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020-01-01", periods=10, unit="ns") + pd.Timedelta(1),
        pd.date_range("1500-01-01", periods=10, unit="s"),
        pd.date_range("2020-01-01", periods=10, tz="Asia/Tokyo"),
        pd.timedelta_range(0, periods=10, freq="D"),
        pd.Index(pd.date_range("2020-01-01", periods=10).to_pydatetime(), object),
    ],
)
def test_times_stay_exact(times):
    y = fe.conv2d(xr.DataArray(X, {"t": times}, ("y", "t")), [[1.0, 1]], padding=(0, 1))
    half_a_day = pd.Timedelta(12, "h").as_unit("s")
    assert list(y.indexes["t"][1:]) == [time + half_a_day for time in times]


@pytest.mark.parametrize(
    "labels",
    [
        list("abcdefghij"),
        np.arange(10) > 4,
        pd.CategoricalIndex(range(10)),
        pd.interval_range(0, 10),
        pd.period_range("2020", periods=10, freq="M"),
        pd.MultiIndex.from_product([[0, 1], list("abcde")]),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_labels_that_are_not_numbers_are_picked_or_refused(labels):
    is_stacked = isinstance(labels, pd.MultiIndex)
    coords = xr.Coordinates.from_pandas_multiindex(labels, "x") if is_stacked else {"x": labels}
    x, out = xr.DataArray(X, coords, ("y", "x")), np.zeros((8, 9), "f4")
    xr.testing.assert_identical(fe.conv2d(x, [[0.0, 1, 0]], stride=(1, 2)), x[:, 1:-1:2])
    xr.testing.assert_identical(fe.conv2d(x, [[1.0], [0]]), x[:-1])
    with pytest.raises(ValueError, match=r"not numbers.*drop_vars\(\['x'"):
        fe.conv2d(x, [[1.0, 1]], out=out)
    assert not out.any()


def test_channels_and_layouts():
    x = xr.concat([labelled()] * 2, pd.Index(["u", "v"], name="wind"))
    y = fe.conv2d(x, np.ones((2, 2, 2, 2)))
    assert y.wind.data.tolist() == ["u", "v"]
    last = fe.conv2d(x.transpose(..., "wind"), np.ones((2, 2, 2, 2)), layout="NHWC")
    xr.testing.assert_identical(last, y.transpose(..., "wind"))
    with pytest.raises(ValueError, match=r"other cells along 'wind'.*drop_vars\(\['wind'\]\)"):
        fe.conv2d(x, np.ones((3, 2, 1, 1)))
    assert fe.conv2d(x.drop_vars("wind"), np.ones((3, 2, 1, 1))).sizes["wind"] == 3


def test_coordinates_that_cannot_follow():
    x = labelled()
    with pytest.raises(ValueError, match="expand_dims"):
        fe.conv2d(x, np.ones((1, 1, 3, 3)))
    with pytest.raises(ValueError, match=r"no spacing.*drop_vars"):
        fe.conv2d(x[:1], KERNEL, padding="full")
    for name in ("downsample", "upsample"):
        with pytest.raises(ValueError, match="drop_vars"):
            CALLS[name](x)


def test_a_lazy_data_array_and_its_coordinates_stay_lazy():
    x = labelled().rename(None)
    y = fe.conv2d(x.chunk(4), KERNEL[:2], stride=2, padding_mode="reflect")
    assert isinstance(y.data, da.Array) and isinstance(y.slant.data, da.Array)
    xr.testing.assert_identical(y, fe.conv2d(x, KERNEL[:2], stride=2, padding_mode="reflect"))


def test_the_result_shares_no_metadata_with_x():
    x, frame = labelled(), nddata.CCDData(X, unit="adu", meta=fits.Header({"A": 1}), wcs=sky("pc"))
    y, smooth = (fe.conv2d(each, KERNEL, padding="same") for each in (x, frame))
    y.attrs["units"] = y.x.attrs["units"] = smooth.header["A"] = "changed"
    xr.testing.assert_identical(x, labelled())
    assert frame.header["A"] == 1 and smooth.wcs is not frame.wcs


def test_a_bias_and_a_fill_are_converted():
    def call(x, bias, fill):
        return fe.conv2d(x, KERNEL, bias, padding_mode="constant", fill=fill)

    expected = call(X, 2000.0, 500.0)
    for x in (X * u.mJy, nddata.CCDData(X, unit="mJy")):
        for bias in (2 * u.Jy, [2 * u.Jy], 2000.0):
            assert_same(np.asarray(call(x, bias, 0.5 * u.Jy)), expected)
        for name, arguments in (("bias", (2 * u.m, 0)), ("fill", (0, 2 * u.m))):
            with pytest.raises(TypeError, match=f"{name} has the unit 'm'.*'mJy'"):
                call(x, *arguments)
        with pytest.raises(TypeError, match="weight has the unit"):
            fe.conv2d(x, KERNEL / u.m)
    assert fe.translate(X * u.mJy, 1, "constant", fill=1 * u.Jy)[0, 0] == 1 * u.Jy
    sides = {"padding": 1, "padding_mode": "constant"}
    y = fe.conv2d(X * u.mJy, KERNEL, fill=((1 * u.Jy, 0), 2 * u.Jy), **sides)
    assert_same(y.value, fe.conv2d(X, KERNEL, fill=((1000, 0), 2000), **sides))
    assert fe.translate(X * u.percent, 1, "constant", fill=1 * u.one)[0, 0] == 100 * u.percent


def test_activations_that_need_pure_numbers():
    with pytest.raises(TypeError, match=r"unit '%'.*tanh"):
        fe.conv2d(X * u.percent, KERNEL, activation="tanh")
    assert fe.conv2d(X * u.one, KERNEL, activation="tanh").unit == u.one


def test_a_quantity_keeps_an_integer_type_and_a_logarithmic_unit():
    assert fe.conv2d(X * u.adu, KERNEL, dtype="i2").dtype == "i2"
    assert fe.max_pool2d(X * u.ABmag, 2).unit == u.ABmag


def test_out():
    layer, out = fe.Conv2d(KERNEL, padding="same"), np.zeros_like(X)
    for x in (labelled(), X * u.mJy, nddata.CCDData(X, unit="mJy")):
        y = layer(x, out)
        assert type(y) is type(x) and np.shares_memory(np.asarray(y), out)
    same_unit = np.zeros_like(X) * u.mJy
    assert layer(X * u.mJy, same_unit) is same_unit
    assert_same(same_unit.value, layer(X))
    for wrong in (labelled(np.zeros_like(X)), np.zeros_like(X) * u.Jy, np.zeros_like(X) * u.one):
        with pytest.raises(TypeError, match=r"^out "):
            layer(X * u.mJy, wrong)
        assert not np.asarray(wrong).any()


def sky(kind):
    header = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 30, "CRVAL2": 40}
    header |= {"CRPIX1": 3.5, "CRPIX2": 6, "NAXIS": 2, "NAXIS1": 10, "NAXIS2": 8}
    matrix = {"1_1": -0.02, "1_2": 0.01, "2_1": 0.005, "2_2": 0.03}
    if kind == "crota":
        header |= {"CDELT1": -0.02, "CDELT2": 0.03, "CROTA2": 25}
    else:
        header |= {("PC" if kind == "pc" else "CD") + at: value for at, value in matrix.items()}
    if kind == "sip":
        header |= {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "A_ORDER": 2, "B_ORDER": 2}
        header |= {"A_2_0": 0.01, "A_1_1": 0.02, "B_0_2": -0.01, "B_2_0": 0.03}
    return astropy_wcs.WCS(fits.Header(header))


@pytest.mark.parametrize("kind", ["pc", "cd", "crota", "sip"])
@pytest.mark.parametrize("seed", range(4))
def test_a_wcs_follows_the_centres(kind, seed, tmp_path):
    kernel, options = random_windows(seed)
    y = fe.conv2d(nddata.CCDData(X, unit="adu", wcs=sky(kind)), kernel, **options)
    assert y.wcs.array_shape == y.shape
    y.write(tmp_path / "y.fits")
    expected = sky(kind).all_pix2world(*np.meshgrid(*window_centres(kernel, options)[::-1]), 0)
    for wcs in (y.wcs, nddata.CCDData.read(tmp_path / "y.fits").wcs):
        found = wcs.all_pix2world(*np.indices(y.shape)[::-1], 0)
        np.testing.assert_allclose(found, expected, 0, 1e-9)


def test_what_a_frame_cannot_keep():
    tabulated, out = sky("pc"), np.zeros((6, 8), "f4")
    tabulated.cpdis1 = astropy_wcs.DistortionLookupTable(X, (1, 1), (1, 1), (1, 1))
    for extra, message in (
        ({"uncertainty": nddata.StdDevUncertainty(abs(X))}, "uncertainty"),
        ({"flags": np.zeros(X.shape)}, "flags"),
        ({"psf": KERNEL}, "PSF"),
        ({"wcs": tabulated}, "distortion tables"),
        ({"meta": sky("pc").to_header()}, "header holds a WCS"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            fe.conv2d(nddata.CCDData(X, unit="adu", **extra), KERNEL, out=out)
        assert not out.any()
    frame = nddata.CCDData(X, unit="adu", wcs=tabulated)
    assert fe.conv2d(frame, KERNEL, padding="same").wcs.cpdis1 is not None
    for call in (fe.global_max_pool2d, lambda x: fe.conv2d(x, np.ones((2, 1, 1, 1)))):
        with pytest.raises(ValueError, match="same axes"):
            call(nddata.CCDData(X, unit="adu", wcs=sky("pc")))


HIDDEN = np.random.default_rng(1).random(X.shape) < 0.3
HIDDEN[:4, :4] = True  # some windows have no valid cell


def _in_chunks(array, mask, is_known, masked=np.ma.array):
    meta = masked(array[:0, :0], mask=mask[:0, :0]) if is_known else array[:0, :0]
    return da.map_blocks(
        lambda a, m: masked(a, mask=m), da.from_array(array, 4), da.from_array(mask, 4), meta=meta
    )


MASKS = {
    "numpy.ma": lambda a, mask: np.ma.array(a, mask=mask),
    "Masked": Masked,
    "CCDData": lambda a, mask: nddata.CCDData(a, unit="adu", mask=mask),
    "masked Quantity": lambda a, mask: Masked(u.Quantity(a, u.adu, a.dtype), mask),
    "Quantity in numpy.ma": lambda a, mask: np.ma.array(u.Quantity(a, u.adu, a.dtype), mask=mask),
    "Masked in a DataArray": lambda a, mask: labelled(Masked(a, mask)),
    "chunks": lambda a, mask: _in_chunks(a, mask, True),
    "Masked chunks": lambda a, mask: _in_chunks(a, mask, True, Masked),
    "chunks that Dask does not know": lambda a, mask: _in_chunks(a, mask, False),
    "chunks in a DataArray": lambda a, mask: labelled(_in_chunks(a, mask, False)),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    ("given", "weight", "wanted", "computed"),
    [
        ("f4", "f8", None, "f4"),
        (">f8", "f4", None, "f8"),
        ("f2", "f4", None, "f2"),
        (">i2", "f4", None, "f4"),
        ("u1", "i8", None, "f8"),
        ("i4", "f4", None, "f8"),
        ("u1", "f4", "u1", "f4"),
        ("i4", "f8", "f4", "f4"),
    ],
)
def test_masked_cells_are_missing(name, given, weight, wanted, computed):
    values, kernel = (40 * abs(X)).astype(given), np.arange(1, 10, dtype=weight).reshape(3, 3)
    options = {"padding_mode": "reflect", "dtype": wanted, "nan_policy": "omit"}
    x, before = MASKS[name](values, HIDDEN), values.copy()
    expected = fe.conv2d(np.where(HIDDEN, np.nan, values).astype(computed), kernel, **options)
    assert expected.dtype == fe.conv2d(values, kernel, **options).dtype
    for y in (fe.conv2d(x, kernel, **options), fe.Conv2d(kernel, **options)(x)):
        assert y.dtype == expected.dtype and getattr(y, "mask", None) is None
        assert getattr(y, "unit", None) == (u.adu if "Quantity" in name or "CCD" in name else None)
        assert isinstance(y, xr.DataArray) == ("DataArray" in name)
        assert_same(np.asarray(y), expected)
    assert_same(values, before)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_refused_unless_cells_are_omitted(name):
    with pytest.raises(TypeError, match="nan_policy='omit'"):
        np.asarray(fe.conv2d(MASKS[name](X, HIDDEN), KERNEL))


def test_an_empty_mask_and_a_full_one():
    layer, values = fe.Conv2d(KERNEL, nan_policy="omit"), (40 * X).astype("i2")
    assert_same(layer(np.ma.array(values)), layer(values))
    assert np.isnan(layer(nddata.NDData(values, mask=True)).data).all()


def test_the_reference_takes_masks_too():
    x = np.ma.array((40 * X).astype("i2"), mask=HIDDEN)
    y, expected = (each.conv2d(x, KERNEL, nan_policy="omit") for each in (fe.reference, fe))
    np.testing.assert_allclose(y, expected, 1e-6)
    assert y.dtype == expected.dtype
    with pytest.raises(TypeError, match="unit 'adu'"):
        fe.reference.conv2d(MASKS["CCDData"](X, HIDDEN), KERNEL, nan_policy="omit")


def test_omitting_excuses_no_other_loss():
    table = pytest.importorskip("astropy.table")
    in_chunks = _in_chunks(X, HIDDEN, False, lambda a, mask: Masked(a * u.m, mask))
    for x in (table.MaskedColumn(X, mask=HIDDEN, unit="m"), in_chunks):
        with pytest.raises(TypeError, match="unit 'm'"):
            np.asarray(fe.conv2d(x, KERNEL, nan_policy="omit"))
    with pytest.raises(TypeError, match="weight is a masked"):
        fe.conv2d(X, np.ma.array(KERNEL), nan_policy="omit")


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
def test_volumes_and_signals_with_leading_axes(layout):
    sizes = {"run": 2, "time": 2, "channel": 2, "z": 5, "y": 6, "x": 7}
    values = noise(np.random.default_rng(2), tuple(sizes.values()))
    x = xr.DataArray(values, {dim: np.arange(size) for dim, size in sizes.items()})
    x = x.transpose(..., "channel") if layout == "NDHWC" else x
    y = fe.conv3d(x, np.ones((2, 3, 1)), stride=(1, 2, 3), layout=layout)
    assert_same(y.data, fe.conv3d(x.data, np.ones((2, 3, 1)), stride=(1, 2, 3), layout=layout))
    expected = {"time": [0, 1], "z": [0.5, 1.5, 2.5, 3.5], "y": [1, 3], "x": [0, 3, 6]}
    assert y.dims == x.dims and {dim: y[dim].data.tolist() for dim in expected} == expected
    signal = fe.conv1d(x.transpose(..., "z"), [1.0, 1, 1])
    xr.testing.assert_identical(signal.coords.to_dataset(), x.isel(z=[1, 2, 3]).coords.to_dataset())


def test_no_library_is_imported_for_another_ones_arrays():
    code = """
        import sys, numpy as np, fastequi
        fastequi.conv2d(np.ma.masked_less(np.eye(4), 1), [[1.0]], nan_policy="omit")
        print(sorted({"astropy", "xarray", "dask", "pandas"} & set(sys.modules)))
    """
    assert run_python(code) == "[]\n"


def recipe(heading):
    page = (TESTS.parent / "docs" / "arrays.md").read_text("utf-8")
    scope = {}
    exec(re.search(rf"^## {heading}\n.*?^```python\n(.*?)^```", page, re.S | re.M)[1], scope)
    return scope


def test_the_xarray_recipe():
    recipe("xarray")


@pytest.mark.filterwarnings("ignore:nan_treatment='interpolate'")
@pytest.mark.parametrize(
    ("boundary", "fill"), [("fill", 0), ("fill", 2.5), ("fill", np.nan), ("extend", 0), ("wrap", 0)]
)
def test_the_astropy_recipe(rng, boundary, fill):
    ours, theirs = map(recipe("astropy").get, ("fast_convolve", "convolve"))
    image, kernel = rng.random((30, 40)), rng.random((5, 7))
    image[rng.random(image.shape) < 0.1], image[10:20, 10:20] = np.nan, np.nan
    x = np.ma.array(image, mask=rng.random(image.shape) < 0.1)
    expected = theirs(x, kernel, boundary, fill)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(ours(x, kernel, boundary, fill), expected, 1e-13)

    unscaled = fe.conv2d(x, kernel, flip=True, nan_policy="omit")
    expected = theirs(x, kernel, None, normalize_kernel=False)
    np.testing.assert_allclose(unscaled, expected[2:-2, 3:-3], 1e-13)
