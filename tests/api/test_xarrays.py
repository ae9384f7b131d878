"""xarrays as inputs: the coordinates of results, and the geometry that coordinates supply."""

import dask.array
import nibabel
import numpy as np
import pytest
import xarray

import poolcli
from tests.support import grids
from tests.support.ome_images import read_ome

RNG = np.random.default_rng(0)
SERIES = xarray.DataArray(
    RNG.normal(size=(7, 8, 9)),
    dims=("time", "lat", "lon"),
    coords={
        "time": np.datetime64("2020-01-01", "ns") + np.arange(7) ** 2 * np.timedelta64(1, "D"),
        "lat": ("lat", np.linspace(50, 43, 8, dtype="f4"), {"units": "degrees_north"}),
        "lon": np.arange(9, dtype="u1") ** 2,
        "height": (("lon", "lat"), RNG.random((9, 8)), {"units": "m"}),
        "delay": ("time", np.arange(7) * np.timedelta64(1, "s")),
        "run": 3,
    },
    name="temperature",
    attrs={"units": "K"},
)
SCAN = xarray.DataArray(
    RNG.normal(size=(4, 6, 8)),
    dims=("z", "y", "x"),
    coords={
        "z": ("z", 10 + 2.0 * np.arange(4), {"units": "mm"}),
        "y": ("y", 5 - 1.0 * np.arange(6), {"units": "mm"}),
        "x": ("x", -3 + 0.5 * np.arange(8), {"units": "mm"}),
    },
)
MICRON_SCAN = SCAN.assign_coords({name: SCAN[name].assign_attrs(units="µm") for name in SCAN.dims})


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("boundary", ["trim", "pad"])
@pytest.mark.parametrize("kernel", [{"time": 3}, {"lat": 2, "lon": 4}, {"time": 2, "lat": 3, "lon": 3}])
def test_pool_blocks_match_coarsen(kernel, boundary, is_lazy):
    result = poolcli.pool(SERIES.chunk(4) if is_lazy else SERIES, "avg", kernel=kernel, ceil=boundary == "pad")
    expected = SERIES.coarsen(kernel, boundary).mean()
    assert isinstance(result.data, dask.array.Array) == is_lazy
    xarray.testing.assert_allclose(result, expected)
    if not is_lazy:  # dask adds chunked coordinates in another order
        xarray.testing.assert_identical(result.copy(data=expected.data), expected)


def test_pool_cftime_coordinates_match_coarsen():
    dates = xarray.date_range("2000-02-27", periods=6, calendar="noleap", use_cftime=True)
    array = xarray.DataArray(np.arange(6.0), {"date": dates})
    xarray.testing.assert_identical(poolcli.pool(array, "avg", kernel=2), array.coarsen(date=2).mean())
    assert (
        poolcli.pool(array, "avg", kernel=2, stride=1).date[1] == array.coarsen(date=4, boundary="trim").mean().date[0]
    )


def test_pool_variable_dimensions_name_axes():
    np.testing.assert_array_equal(poolcli.pool(SCAN.variable, "max", global_=True, axes="y")[:, 0], SCAN.max("y"))


def test_functions_unchanged_grid_keep_all_labels():
    array = SERIES.assign_coords(city=("lon", list("abcdefghi")))
    for result in (poolcli.smooth(array, sigma="1vox"), poolcli.pool(array, "max", kernel=3, sliding=True)):
        xarray.testing.assert_identical(result.copy(data=array.data), array)


def test_pool_overlapping_windows_get_coordinates_at_centers():
    array = SERIES.assign_coords(city=("lon", list("abcdefghi")), zone=("lat", list("abcdefgh")))
    result = poolcli.pool(array, "max", kernel={"time": 2, "lat": 2, "lon": 3}, stride={"time": 1, "lat": 1, "lon": 2})
    assert result.city.values.tolist() == list("bdfh")
    assert result.lon.values.tolist() == [1, 9, 25, 49]
    assert "zone" not in result.coords
    np.testing.assert_array_equal(result.lat, np.arange(49.5, 43, -1))
    assert result.time[1] == np.datetime64("2020-01-03T12")
    assert result.delay[0] == np.timedelta64(500, "ms")


@pytest.mark.parametrize("interpolation", ["area", "linear"])
@pytest.mark.parametrize("x_values", [np.arange(8.0), np.arange(8.0) ** 1.3])
def test_resample_ramp_values_equal_coordinates(interpolation, x_values):
    array = xarray.DataArray(np.tile(x_values, (4, 1)), {"y": np.arange(4), "x": x_values})
    result = poolcli.resample(array, shape=(4, 12), interpolation=interpolation)
    np.testing.assert_allclose(result[0, 2:-2], result.x[2:-2], atol=0.05)
    np.testing.assert_allclose(np.diff(result.x), np.diff(result.x)[0])
    np.testing.assert_allclose(result.y, array.y, atol=1e-12)


def test_pool_coordinates_and_units_supply_spacing():
    expected = SCAN.coarsen(y=2, x=4).mean()
    xarray.testing.assert_allclose(poolcli.pool(SCAN, "avg", voxel_size=2), expected)
    xarray.testing.assert_allclose(poolcli.pool(SCAN.drop_attrs(), "avg", voxel_size=2), expected)
    xarray.testing.assert_allclose(poolcli.pool(MICRON_SCAN, "avg", voxel_size="2um"), expected)
    assert poolcli.pool(SCAN.assign_coords(x=SCAN.x.copy(data=SCAN.x * 2)), "avg", voxel_size=2).shape == (4, 3, 4)
    with pytest.raises(poolcli.PoolError, match="no spacing in units of length"):
        poolcli.pool(SCAN.drop_attrs(), "avg", voxel_size="2mm")


def test_file_functions_coordinates_supply_spacing_and_origin():
    poolcli.pool_file(SCAN, "out.nii", "avg", kernel=2)
    np.testing.assert_allclose(nibabel.load("out.nii").affine[:3], [[1, 0, 0, -2.75], [0, -2, 0, 4.5], [0, 0, 4, 11]])
    assert poolcli.stats(SCAN, stats="volume")["volume"].tolist() == [SCAN.size]
    poolcli.pool_file(SERIES, "out.nc", "avg", kernel={"time": 2})
    with xarray.open_dataarray("out.nc") as written:
        np.testing.assert_array_equal(written.time, SERIES.coarsen(time=2, boundary="trim").mean().time)


def test_resample_like_xarray_gets_its_coordinates():
    reference = poolcli.pool(SCAN, "avg", kernel=2)
    xarray.testing.assert_allclose(poolcli.resample(SCAN, like=reference), reference)
    reoriented = reference.transpose("x", "z", "y")[:, ::-1]
    xarray.testing.assert_allclose(poolcli.pool(SCAN, "avg", like=reoriented), reoriented)


def test_resample_like_file_gets_world_coordinates():
    like = grids.save_grid((4, 3, 2), grids.make_affine([-1, 2, 4], [0.25, 0.5, 11]))
    expected = SCAN.coarsen(z=2, y=2, x=2).mean().transpose()[::-1, ::-1]
    xarray.testing.assert_allclose(poolcli.resample(SCAN, like=like), expected)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_calc_and_chain_keep_labels(is_lazy):
    array = SERIES.chunk(4) if is_lazy else SERIES
    result = poolcli.calc(array, "x * h - mean(x)", var={"h": array.height})
    assert isinstance(result.data, dask.array.Array) == is_lazy
    assert (result.name, result.attrs) == (SERIES.name, SERIES.attrs)
    xarray.testing.assert_allclose(result, SERIES * SERIES.height - SERIES.mean())
    result = poolcli.calc(array, "2 * x", then=["max -k lon=2 --ceil", poolcli.Step("avg", kernel={"time": 3})])
    maxima = (2 * SERIES).coarsen(lon=2, boundary="pad").max()
    xarray.testing.assert_allclose(result, maxima.coarsen(time=3, boundary="trim").mean())


def test_pool_select_keeps_scalar_coordinates():
    result = poolcli.pool(SERIES, "avg", kernel=2, select={"time": 2, "lon": slice(1, 7)})
    xarray.testing.assert_allclose(result, SERIES[2, :, 1:7].coarsen(lat=2, lon=2).mean())


def test_pool_list_of_xarrays_keeps_common_coordinates():
    members = list(SERIES)
    xarray.testing.assert_allclose(poolcli.pool(members, "avg", across=True), SERIES.mean("time"))
    stacked = poolcli.pool(members, "avg", stack="t", kernel={"lat": 2})
    xarray.testing.assert_allclose(stacked.swap_dims(t="time"), SERIES.coarsen(lat=2).mean())


def test_unpool_restores_labels():
    values, indices = poolcli.pool(SCAN.rename("scan").assign_attrs(units="K"), "max", kernel=2, return_indices=True)
    assert (indices.name, indices.attrs, indices.dims) == ("scan", {}, SCAN.dims)
    expected = SCAN.copy(data=poolcli.unpool(values.data, indices.data, shape=SCAN.shape, kernel=2))
    for output in ({"like": SCAN}, {"shape": SCAN.shape}):
        result = poolcli.unpool(values, indices.transpose(), kernel=2, **output)
        xarray.testing.assert_identical(result, expected.rename("scan").assign_attrs(units="K"))
    coordinates = poolcli.pool(SCAN, "max", kernel=2, return_indices=True, index_format="coords")[1]
    assert coordinates.dims == (*SCAN.dims, "coordinate")


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("array", "mask"),
    [
        (SERIES, SERIES.height > 0.3),
        (SERIES, (SERIES > -1).transpose()[::-1, :, ::-1]),
        (SERIES[:, :7, :7].drop_vars(SERIES.coords), SERIES[:, :7, :7].drop_vars(SERIES.coords).transpose() > -1),
        (SCAN, SCAN[0].transpose()[::-1] > -1),
        (MICRON_SCAN, SCAN.drop_attrs() > -1),
        (SCAN.rename(z="time", y="lat", x="lon"), SCAN.rename(z="time", y="lat", x="lon")[0, ::-1].transpose() > -1),
    ],
)
def test_pool_xarray_mask_aligns_by_dimension_name(array, mask, is_lazy):
    kernel = dict.fromkeys(array.dims[1:], 2)
    expected = array.where(mask.reindex_like(array).reset_coords(drop=True)).coarsen(kernel, "trim").mean()
    result = poolcli.pool(array.chunk(3) if is_lazy else array, "avg", kernel=kernel, mask=mask)
    xarray.testing.assert_allclose(result, expected)


def test_stats_xarray_label_map_aligns_by_dimension_name():
    array = xarray.DataArray([[1, 2], [3, 4]], dims=("row", "column"))
    labels = xarray.DataArray([[1, 1], [2, 2]], dims=("column", "row"))
    assert poolcli.stats(array, by=labels, stats="sum")["sum"].tolist() == [4, 6]


@pytest.mark.parametrize(
    ("array", "mask", "expected_message"),
    [
        (SERIES, (SERIES > 0).rename(lon="x"), "mask has the dimensions"),
        (SERIES, (SERIES > 0).assign_coords(lat=SERIES.lat + 0.5), "coordinates from 50.5 to 43.5 along lat"),
        (SCAN, (SCAN > 0).assign_coords(x=SCAN.x.copy(data=SCAN.x + 0.2)), "does not lie on the grid"),
        (SERIES.to_dataset(), None, "Dataset with the variables temperature"),
    ],
)
def test_pool_mismatched_mask_or_dataset_raises_pool_error(array, mask, expected_message):
    with pytest.raises(poolcli.PoolError, match=expected_message):
        poolcli.pool(array, "avg", kernel=2, mask=mask)


@pytest.mark.parametrize("dimension", ["c", "channel"])
def test_file_from_xarray_with_text_coordinates_has_channel_names(dimension):
    poolcli.pool_file(SCAN.expand_dims({dimension: ["DAPI", "GFP"]}), "out.ome.zarr", "avg", kernel=2)
    assert [channel["label"] for channel in read_ome("out.ome.zarr")["omero"]["channels"]] == ["DAPI", "GFP"]
