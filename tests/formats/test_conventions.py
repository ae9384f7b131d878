"""Values, axes and geometry follow each format's conventions, and its reference library reads the outputs."""

import json

import h5py
import netCDF4
import nibabel
import numpy as np
import pytest
import xarray
import zarr

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.ome_images import write_two_level_image

VOLUME = files.make_noise((4, 6, 8))
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def pool_and_load(source, output="out.npy", reducer="avg", **options):
    """Pool `source`, by default with a kernel size of 2. Return the output's values, unless it is netCDF."""
    poolcli.pool_file(source, output, reducer, force=True, **options or {"kernel": 2})
    return files.load_volume(output) if ".nc" not in output else None


def read_info(name):
    return json.loads(run_cli("info --json", name).stdout)


@pytest.mark.parametrize(
    ("dtype", "first_value", "attributes"),
    [
        *((dtype, np.ma.masked, {}) for dtype in ("i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")),
        ("i2", 500, {"valid_range": np.array([0, 200], "i2")}),
        ("f4", -1, {"valid_min": np.float32(0)}),
        ("u1", 201, {"valid_max": np.uint8(200)}),
        ("i2", 500, {"valid_range": np.array([0, 200], "i2"), "scale_factor": 0.5, "add_offset": 1000.0}),
        ("i1", -3, {"valid_range": np.array([0, -56], "i1"), "_Unsigned": "true"}),
    ],
)
def test_nodata_in_netcdf_matches_the_mask_of_netcdf4(dtype, first_value, attributes):
    with netCDF4.Dataset("in.nc", "w") as file:
        dimensions = [file.createDimension(name, length) for name, length in zip("zyx", VOLUME.shape, strict=True)]
        variable = file.createVariable("v", dtype, dimensions)
        variable[...] = VOLUME
        variable[0, 0, 0] = first_value
        variable.setncatts(attributes)
    with netCDF4.Dataset("in.nc") as file:
        windows = files.split_into_windows(file["v"][...], 2)
    assert windows.mask.sum() == 1
    np.testing.assert_allclose(pool_and_load("in.nc"), windows.mean(-1), 1e-6)
    pool_and_load("in.nc", "out.nc", "max")
    with netCDF4.Dataset("out.nc") as file:
        np.testing.assert_allclose(file["v"][...], windows.max(-1), 1e-6)


def save_packed_hdf5(valid_range):
    with h5py.File("in.h5", "w") as file:
        file["v"] = np.array([10, 20, 30, 90], "i2")
        file["v"].attrs.update(scale_factor=0.1, add_offset=200.0, valid_range=valid_range)


def test_float_valid_range_on_packed_integers_is_in_real_units():
    save_packed_hdf5(valid_range=np.array([200, 205], "f4"))
    np.testing.assert_allclose(pool_and_load("in.h5"), [201.5, 203], 1e-6)


def test_empty_valid_range_is_rejected():
    save_packed_hdf5(valid_range=[5, 1])
    assert_cli_error("avg in.h5 -o new.npy -k 2", expected_message="valid range")


def test_default_fill_value_in_poolcli_netcdf_output_is_data():
    pool_and_load(files.save_volume("c.npy", np.array([65535, 1], "u2")), "out.nc", "max", kernel=1)
    assert pool_and_load("out.nc").tolist() == [32768]


def make_weather_dataset(**coordinates):
    dimensions = ("valid_time", "lat", "lon")
    times = np.datetime64("2020-01-01") + np.arange(4) * np.timedelta64(6, "h")
    grid = {"valid_time": times, "lat": 60 - np.arange(6.0), "lon": np.arange(8.0)} | coordinates
    return xarray.Dataset({name: (dimensions, VOLUME.astype("f4")) for name in "uv"}, grid)


@pytest.mark.parametrize("source", ["in.nc", "v2.zarr", "v3.zarr"])
def test_xarray_input_with_time_keeps_coordinates_and_shared_dimensions(source):
    data = make_weather_dataset()
    if source == "in.nc":
        data.to_netcdf(source)
    else:
        data.to_zarr(source, zarr_format=int(source[1]))
    for name in "uv":
        pool_and_load(f"{source}:/{name}", f"out.nc:/{name}")
    pool_and_load(f"{source}:/u", "out.nc:/daily", kernel=2, axes="t")
    with xarray.open_dataset("out.nc") as pooled:
        xarray.testing.assert_allclose(pooled[["u", "v"]], data.coarsen(lat=2, lon=2).mean())
        assert pooled.daily.shape == (2, 6, 8)
        assert pooled[pooled.daily.dims[0]][0] == np.datetime64("2020-01-01T03")
    poolcli.convert_file("out.nc:/u", "copy.zarr")
    assert read_info("copy.zarr")["axes"] == ["t", "lat", "lon"]
    poolcli.pool_file("out.nc:/u", "out.nii", "max", kernel=1)
    assert nibabel.load("out.nii").header.get_zooms()[3] == 6 * 3600


@pytest.mark.parametrize("netcdf_format", ["NETCDF4", "NETCDF4_CLASSIC"])
def test_netcdf_file_with_added_datasets_stays_readable_and_writable(netcdf_format):
    with netCDF4.Dataset("in.nc", "w", format=netcdf_format) as file:
        file.title = "kept"
        file.createDimension("time", None)
        file.createDimension("y", 6)
        file.createDimension("x", 8)
        file.createVariable("time", "f8", ("time",))[:] = np.arange(4)
        file.createVariable("v", "f4", ("time", "y", "x"))[:] = VOLUME
    files.save_volume("in.nii", VOLUME)
    files.save_volume("flags.npy", VOLUME > 50)
    run_cli("max in.nc:/v -o in.nc:/small -k 2 --indices in.nc:/where --index-format coords")
    run_cli("max in.nii -o in.nc:/scan -k 1")
    run_cli("max in.nii -o in.nc:/scan -k 2 --force")
    run_cli("max flags.npy -o in.nc:/flags -k 2")
    if netcdf_format == "NETCDF4":
        run_cli("pyramid avg in.nii -o in.nc:/levels --levels 2")
    else:
        assert_cli_error("pyramid avg in.nii -o in.nc:/levels --levels 2", expected_message="does not support groups")
    assert_cli_error("max in.nii -o in.nc:/time -k 2 --force", expected_message="dimension")
    with netCDF4.Dataset("in.nc", "a") as file:
        assert file.title == "kept"
        assert file["v"].dimensions == ("time", "y", "x")
        assert file["small"].dimensions[0] == "time"
        if netcdf_format == "NETCDF4":
            assert file["levels/s1"].shape == (2, 3, 4)
        file.history = "added later"
    with xarray.open_dataset("in.nc") as data:
        np.testing.assert_array_equal(data.v, VOLUME)
        np.testing.assert_array_equal(data.scan, files.split_into_windows(VOLUME, 2).max(-1))
        np.testing.assert_array_equal(data.flags, files.split_into_windows(VOLUME > 50, 2).max(-1))


@pytest.mark.parametrize("source", ["in.nii", "c.npy", "v3.zarr"])
def test_netcdf_output_from_other_formats_opens_in_netcdf4_and_xarray(source):
    pool_and_load(files.save_volume(source, VOLUME), "out.nc")
    with netCDF4.Dataset("out.nc", "a") as file:
        file.history = "added later"
    with xarray.open_dataset("out.nc") as data:
        np.testing.assert_array_equal(data["data"], files.split_into_windows(VOLUME, 2).mean(-1))
    assert read_info("out.nc")["spacing"] == [None if source == "c.npy" else 2] * 3


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", [{"dtype": "i2", "_FillValue": 0}, {"_FillValue": -9.0}, {}])
def test_zarr_from_xarray_applies_fill_value_and_coordinates(version, encoding):
    values = np.where(VOLUME % 7, VOLUME, np.nan)
    grid = {
        name: (name, np.arange(length) * 2.0, {"units": "MM"}) for name, length in zip("zyx", VOLUME.shape, strict=True)
    }
    data = xarray.Dataset({"v": (tuple("zyx"), values)}, grid | {"height": (("y", "x"), VOLUME[0])})
    data.to_zarr("in.zarr", zarr_format=version, encoding={"v": encoding})
    np.testing.assert_allclose(
        pool_and_load("in.zarr", voxel_size=4), np.nanmean(files.split_into_windows(values, 2), -1), 1e-6
    )


def test_uneven_coordinates_give_no_spacing():
    make_weather_dataset(lat=[0.0, 1, 3, 9, 20, 50]).u.to_netcdf("in.nc")
    for output in ("out.nii", "out.ome.zarr"):
        assert_cli_error(f"avg in.nc -o {output} -k 2", expected_message=["lat", "uneven"])
    pool_and_load("in.nc", "out.h5")
    assert read_info("out.h5")["spacing"][1:] == [None, 2]
    assert files.load_volume("out.h5:/lat").tolist() == [0.5, 6, 35]


def test_nexus_scaling_is_applied_only_if_scalar():
    with h5py.File("in.nxs", "w") as file:
        group = file.create_group("data")
        group.attrs.update(NX_class="NXdata", signal="counts", axes=["angle", ".", "."])
        group.update(counts=VOLUME, counts_scaling_factor=0.5, counts_offset=100, angle=np.arange(4), angle_offset=10)
    for reducer, numpy_reducer in (("avg", np.mean), ("max", np.max)):
        pool_and_load("in.nxs", "out.h5:/r", reducer)
        np.testing.assert_allclose(
            pool_and_load("out.h5:/r", kernel=1), numpy_reducer(files.split_into_windows((VOLUME + 100) / 2, 2), -1)
        )
    assert files.load_volume("out.h5:/angle").tolist() == [10.5, 12.5]
    with h5py.File("in.nxs", "a") as file:
        del file["data/counts_offset"]
        file["data/counts_offset"] = VOLUME
    assert_cli_error("avg in.nxs -o new.npy -k 2", expected_message="counts_offset")


def test_ome_zarr_with_unsupported_version_or_transform_is_rejected():
    write_two_level_image(zarr.create_group("newer.zarr"), version="0.6")
    write_two_level_image(zarr.create_group("rotated.zarr"), transform={"type": "rotation", "rotation": []})
    assert_cli_error("avg newer.zarr -o out.npy -k 2", expected_message="0.6")
    assert_cli_error("avg rotated.zarr -o out.npy -k 2", expected_message="rotation")


def test_bioformats2raw_store_with_several_images_requires_a_dataset_name():
    root = zarr.create_group("in.zarr", attributes={"bioformats2raw.layout": 3})
    write_two_level_image(root.create_group("0"))
    assert pool_and_load("in.zarr").shape == (2, 3, 4)
    write_two_level_image(root.create_group("1"))
    assert_cli_error("avg in.zarr -o new.npy -k 2", expected_message="/0 (4x6x8), /1 (4x6x8);")


def test_edited_standard_attribute_overrides_poolcli_geometry():
    files.save_volume("in.nii", VOLUME, affine=np.diag([-1.0, 2, 3, 1]))
    pool_and_load("in.nii", "out.ome.zarr", kernel=1)
    pool_and_load("in.nii", "out.h5", kernel=1)
    group = zarr.open_group("out.ome.zarr")
    ome = group.attrs["ome"]
    ome["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"] = [7, 6, 5]
    group.attrs["ome"] = ome
    with h5py.File("out.h5", "a") as file:
        assert file["data"].attrs["element_size_um"].tolist() == [1000, 2000, 3000]
        file["data"].attrs["element_size_um"] = [5000, 6000, 7000]
    for edited_path in ("out.ome.zarr", "out.h5"):
        pool_and_load(edited_path, "copy.nii", kernel=1)
        np.testing.assert_allclose(nibabel.load("copy.nii").affine, np.diag([-5, 6, 7, 1]))


def test_attributes_that_describe_the_input_grid_are_dropped():
    grid_names = [
        "PixelSpacing",
        "SliceThickness",
        "voxel_size_um",
        "pixel_width",
        "dx",
        "GeoTransform",
        "PhysicalSizeX",
    ]
    invariant_names = ["objective", "stain", "exposure_time", "sample_size", "wavelength"]
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("d", data=VOLUME).attrs.update(dict.fromkeys(grid_names + invariant_names, 1))
    pool_and_load("in.h5", "out.h5")
    assert set(h5py.File("out.h5")["d"].attrs) == {*invariant_names, "poolcli"}
