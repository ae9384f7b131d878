"""HDF5 conventions of other writers, and adding datasets to existing files."""

import json
import os
import shutil
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
import zarr

import poolcli
from poolcli.cli import commands
from tests.support import files
from tests.support.commands import COMMAND, assert_cli_error, run_cli

VOLUME = files.make_noise((20, 34, 40))
POOLED = files.split_into_windows(VOLUME, 2).max(-1)


def save_dataset(name="data", array=VOLUME, path="in.h5", attributes=(), **storage):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=array, **storage).attrs.update(attributes)
    return path


def pool_to_hdf5(source="in.h5", reducer="max", **options):
    """Return the output's values and attributes."""
    report = poolcli.pool_file(source, "out.h5:/result", reducer, force=True, **options or {"kernel": 2})
    with h5py.File("out.h5") as file:
        assert file["result"].shape == report.shape
        return file["result"][()], dict(file["result"].attrs)


@pytest.mark.parametrize(
    "storage",
    [
        {"compression": "gzip"},
        {"compression": "gzip", "shuffle": True, "dtype": ">i8"},
        {"compression": "gzip", "fletcher32": True},
        {"scaleoffset": 0},
        {"shuffle": True},
        hdf5plugin.Blosc(),
        hdf5plugin.Bitshuffle(),
        hdf5plugin.Zstd(),
        {**hdf5plugin.Zstd(), "shuffle": True},
    ],
)
def test_dataset_with_any_filter_is_decoded(storage):
    hdf5plugin.register()  # replaces the filters that netCDF4 registered in another test
    run_cli("max", save_dataset(chunks=(16, 16, 16), **storage), "-o out.npy -k 2")
    np.testing.assert_array_equal(files.load_volume("out.npy"), POOLED)


def test_chunk_with_filter_mask_is_read_unfiltered():
    with h5py.File(save_dataset(chunks=(16, 16, 16), compression="gzip", shuffle=True), "a") as file:
        file["data"].id.write_direct_chunk((0, 0, 0), VOLUME[:16, :16, :16].tobytes(), filter_mask=3)
    np.testing.assert_array_equal(pool_to_hdf5()[0], POOLED)


def test_matlab_file_with_user_block_gives_its_numeric_array():
    with h5py.File("in.mat", "w", userblock_size=512) as file:
        file.create_dataset("volume", data=VOLUME).attrs["MATLAB_class"] = np.bytes_("int16")
        file.create_dataset("title", data=np.ones((9, 1), "u2")).attrs["MATLAB_class"] = np.bytes_("char")
        file["#refs#/a"] = np.ones((2, 2))
    np.testing.assert_array_equal(pool_to_hdf5("in.mat")[0], POOLED)


def test_dataset_without_name_is_selected_only_if_unambiguous():
    save_dataset("times", np.arange(20))
    save_dataset("notes", np.array([b"a", b"b"]))
    save_dataset("deep/volume")
    run_cli("max in.h5 -o out.h5 -k 2")
    np.testing.assert_array_equal(files.load_volume("out.h5:/deep/volume"), POOLED)
    save_dataset("small", VOLUME[:2])
    assert_cli_error("max in.h5 -o o.h5 -k 2", expected_message=["/deep/volume (20x34x40)", "/small (2x34x40)"])
    assert_cli_error("max in.h5:/missing -o o.h5 -k 2", expected_message=["no dataset /missing", "/small"])
    listed_names = [json.loads(line)["dataset"] for line in run_cli("info in.h5 --json").stdout.splitlines()]
    assert listed_names == ["/deep/volume", "/small", "/times"]


def test_nexus_file_gives_default_signal_and_axes():
    save_dataset("entry/scan/counts", path="in.nxs")
    save_dataset("entry/scan/errors", path="in.nxs")
    save_dataset("entry/scan/angle", np.arange(20) * 0.5, "in.nxs")
    with h5py.File("in.nxs", "a") as file:
        file.attrs["default"] = "entry"
        file["entry"].attrs["default"] = "scan"
        file["entry/scan"].attrs.update(NX_class="NXdata", signal="counts", axes=["angle", ".", "."])
    np.testing.assert_array_equal(pool_to_hdf5("in.nxs")[0], POOLED)
    np.testing.assert_allclose(files.load_volume("out.h5:/angle"), np.arange(10) + 0.25)


def test_netcdf_variable_with_packing_is_unpacked_with_coordinates():
    stored = np.array([[40000, 65535, 65535, 65535], [10, 20, 65535, 65535]], "u2")
    packing = {"_Unsigned": "true", "_FillValue": np.int16(-1), "scale_factor": 0.5, "add_offset": 3.0}
    save_dataset("height", stored.view("i2"), attributes=packing | {"units": "m", "valid_range": [0, -6]})
    with h5py.File("in.h5", "a") as file:
        for dimension, name, values in zip(file["height"].dims, ("lat", "lon"), ([60, 50], [0, 1, 4, 9]), strict=True):
            file.create_dataset(name, data=values).make_scale(name)
            dimension.attach_scale(file[name])
    values, attributes = pool_to_hdf5(reducer="avg")
    np.testing.assert_allclose(values, [[40030 / 3 * 0.5 + 3, np.nan]], 1e-6)
    assert attributes["units"] == "m"
    assert not {"scale_factor", "valid_range"} & set(attributes)
    values, attributes = pool_to_hdf5()
    assert values.tolist() == [[40000, 65535]]
    assert attributes["_FillValue"] == 65535
    assert attributes["scale_factor"] == 0.5
    with h5py.File("out.h5") as file:
        assert [dimension[0][()].tolist() for dimension in file["result"].dims] == [[55], [0.5, 6.5]]
        assert sorted(file) == ["lat", "lon", "result"]


@pytest.mark.parametrize(
    ("reducer", "options", "packing", "expected", "fill_value"),
    [
        ("sum", {}, {}, 100, -(2**31)),
        ("avg", {"divisor": 1, "dtype": "same"}, {}, 100, -(2**15)),
        ("max", {"dtype": "int16"}, {"add_offset": 40.0}, 100, -(2**15)),
        ("avg", {"dtype": "same"}, {}, 50, 100),
    ],
)
def test_result_equal_to_fill_value_is_not_marked_missing(reducer, options, packing, expected, fill_value):
    save_dataset(array=np.array([40, 60, 100, 100], "i2"), attributes={"_FillValue": np.int16(100), **packing})
    values, attributes = pool_to_hdf5(reducer=reducer, kernel=2, **options)
    assert values.tolist() == [expected, fill_value]
    assert attributes["_FillValue"] == fill_value


def test_spacing_attributes_after_pooling_are_updated():
    tags = {
        "axes": [{"key": key, "typeFlags": 2, "resolution": size} for key, size in zip("zyx", (40, 4, 0), strict=True)]
    }
    geometry = {"element_size_um": [0.04, 0.004, 0.004], "resolution": [40, 4, 4], "offset": [400, 0, -8]}
    save_dataset(attributes=geometry | {"axistags": json.dumps(tags), "stain": 'a "b"\n{c}', "max": 119})
    attributes = pool_to_hdf5(kernel=(1, 2, 3), stride=(1, 2, 2))[1]
    np.testing.assert_allclose(attributes["element_size_um"], [0.04, 0.008, 0.008])
    assert attributes["resolution"].tolist() == [40, 8, 8]
    assert attributes["offset"].tolist() == [400, 0, -6]
    assert [axis["resolution"] for axis in json.loads(attributes["axistags"])["axes"]] == [40, 8, 0]
    assert attributes["stain"] == 'a "b"\n{c}'
    assert "max" not in attributes
    assert pool_to_hdf5(voxel_size="40x8x8nm")[0].shape == (20, 17, 20)


def test_ilastik_trailing_channel_axis_is_not_pooled():
    save_dataset(array=VOLUME[..., :3], attributes={"axistags": json.dumps({"axes": [{"key": key} for key in "yxc"]})})
    assert pool_to_hdf5()[0].shape == (10, 17, 3)


def test_imaris_dataset_with_padding_is_cropped():
    def encode_text(value):
        return np.frombuffer(str(value).encode(), "S1")

    name = "DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data"
    with h5py.File(save_dataset(name, np.pad(VOLUME, (0, 12)), "in.ims", chunks=(16, 16, 16)), "a") as file:
        image = file.create_group("DataSetInfo/Image")
        for index, (axis, length) in enumerate(zip("XYZ", VOLUME.shape[::-1], strict=True)):
            file[name].parent.attrs[f"ImageSize{axis}"] = encode_text(length)
            image.attrs.update(
                {f"ExtMin{index}": encode_text(5), f"ExtMax{index}": encode_text(5 + length * (index + 1))}
            )
    values, attributes = pool_to_hdf5(f"in.ims:/{name}")
    np.testing.assert_array_equal(values, POOLED)
    np.testing.assert_allclose(attributes["element_size_um"], [6, 4, 2])


def test_bigdataviewer_int16_cells_are_read_as_uint16():
    save_dataset("t00000/s00/0/cells", np.array([[[40000, 7]]], "u2").view("i2"))
    np.testing.assert_array_equal(pool_to_hdf5()[0], np.array([[[40000]]], "u2"), strict=True)


def test_minc_2_file_is_refused():
    assert_cli_error(
        "max", save_dataset("minc-2.0/image/0/image", path="in.mnc"), "-o out.npy -k 2", expected_message="MINC-2"
    )


def test_virtual_dataset_is_read_only_with_all_sources():
    os.mkdir("sources")
    layout = h5py.VirtualLayout(VOLUME.shape, "i2")
    for start in (0, 10):
        save_dataset(
            array=VOLUME[start : start + 10], path=f"sources/{start}.h5", chunks=(5, 16, 16), compression="gzip"
        )
        layout[start : start + 10] = h5py.VirtualSource(f"{start}.h5", "data", (10, 34, 40))
    with h5py.File("sources/in.h5", "w") as file:
        file.create_virtual_dataset("all", layout)
    np.testing.assert_array_equal(pool_to_hdf5("sources/in.h5")[0], POOLED)
    assert_cli_error("max sources/in.h5 -o sources/0.h5:/data -k 2 -f", expected_message="an input is never replaced")
    os.remove("sources/10.h5")
    assert_cli_error("max sources/in.h5 -o out.npy -k 2", expected_message=["virtual", "10.h5"])


def test_dataset_added_to_existing_file_keeps_other_objects():
    with h5py.File(save_dataset("raw"), "a") as file:
        file.attrs["note"] = "kept"
        file["link"] = h5py.SoftLink("/raw")
        file["group/other"] = [1, 2]
    os.chmod("in.h5", 0o640)
    run_cli("max in.h5:/raw -o in.h5:/small/half -k 2 --indices in.h5:/small/where")
    run_cli("min in.h5:/raw -o in.h5:/small/where -k 2 --force")
    assert_cli_error("max in.h5:/raw -o in.h5:/small/half -k 2", expected_message="--force")
    assert_cli_error("max in.h5:/raw -o in.h5:/link -k 2 --force", expected_message="an input is never replaced")
    assert_cli_error("max in.h5:/raw -o in.h5:/group -k 2 --force", expected_message="is a group")
    assert_cli_error("max in.h5:/raw -o in.h5:/raw/below -k 2 --force", expected_message="is not a group")
    with h5py.File("in.h5") as file:
        assert file.attrs["note"] == "kept"
        assert file["group/other"][()].tolist() == [1, 2]
        np.testing.assert_array_equal(file["link"], VOLUME)
        np.testing.assert_array_equal(file["small/half"], POOLED)
        np.testing.assert_array_equal(file["small/where"], files.split_into_windows(VOLUME, 2).min(-1))
    assert os.listdir() == ["in.h5"]
    assert os.stat("in.h5").st_mode & 0o777 == 0o640


def test_concurrent_runs_on_one_file_each_add_their_dataset():
    save_dataset()
    processes = [
        subprocess.Popen([*COMMAND, "max", "in.h5", "-o", f"out.h5:/{index}", "-k", "2", "-q"]) for index in range(6)
    ]
    assert [process.wait(120) for process in processes] == [0] * 6
    for index in range(6):
        np.testing.assert_array_equal(files.load_volume(f"out.h5:/{index}"), POOLED)
    assert sorted(os.listdir()) == ["in.h5", "out.h5"]


def test_output_open_for_writing_is_refused():
    shutil.copy(save_dataset(), "out.h5")
    with h5py.File("out.h5", "a"):
        assert_cli_error("max in.h5 -o out.h5:/half -k 2", expected_message=["out.h5", "open for writing"])


@pytest.mark.parametrize("target", ["in.h5", "out.h5"])
def test_update_with_multiple_datasets_checks_each_separately(target):
    def run_updates():
        return [
            poolcli.pool_file("in.h5:/data", f"{target}:/{reducer}", reducer, kernel=2, update=True).status
            for reducer in ("max", "min")
        ]

    save_dataset()
    assert run_updates() == ["ok", "ok"]
    assert run_updates() == ["skipped", "skipped"]
    with h5py.File("in.h5", "a") as file:
        file["data"][...] = 9
    assert run_updates() == ["ok", "ok"]
    assert run_updates() == ["skipped", "skipped"]
    assert (files.load_volume(f"{target}:/min") == 9).all()


def save_with_dimension_labels(labels, array=VOLUME[:4, :4, :4], **attributes):
    with h5py.File(save_dataset(array=array, attributes=attributes), "a") as file:
        for dimension, label in zip(file["data"].dims, labels, strict=True):
            dimension.label = label


@pytest.mark.parametrize("labels", [("depth", "y", "x"), ("z", "row", "col"), ("", "Y", "X"), ("z", "", "")])
def test_element_size_with_partly_named_axes_is_updated(labels):
    save_with_dimension_labels(labels, element_size_um=[2, 0.5, 0.5])
    assert pool_to_hdf5(kernel=(2, 2, 2))[1]["element_size_um"].tolist() == [4, 1, 1]
    if "" in labels:
        assert pool_to_hdf5()[0].shape == (2, 2, 2)


def test_unpool_after_axes_are_transposed_restores_positions():
    array = np.random.default_rng(0).permutation(32).reshape(4, 4, 2).astype("u1")
    save_with_dimension_labels(("lat", "lon", "time"), array)
    assert pool_to_hdf5(kernel=2, axes="time")[1]["DIMENSION_LABELS"].tolist() == ["lat", "lon", "time"]
    options = {"kernel": 2, "index_format": "coords"}
    poolcli.pool_file("in.h5", "out.ome.zarr", "max", indices="where.ome.zarr", **options)
    poolcli.unpool_file("out.ome.zarr", "back.npy", indices="where.ome.zarr", like="in.h5", **options)
    maxima = files.split_into_windows(array, (2, 2, 1)).max(-1)
    np.testing.assert_array_equal(files.load_volume("back.npy"), np.where(np.isin(array, maxima), array, 0))


def test_descending_and_integer_coordinates_are_pooled_exactly():
    times = np.arange(3) + 1_700_000_000_000_000_001
    with h5py.File(save_dataset(array=VOLUME[:3, :8, :8]), "a") as file:
        for dimension, name, values in zip(file["data"].dims, "tyx", (times, range(7, -1, -1), range(8)), strict=True):
            file.create_dataset(name, data=values).make_scale(name)
            file[name].attrs["units"] = "ns" if name == "t" else "mm"
            dimension.attach_scale(file[name])
    assert pool_to_hdf5(kernel="2mm")[0].shape == (3, 4, 4)
    assert pool_to_hdf5(voxel_size=2)[0].shape == (3, 4, 4)
    assert (files.load_volume("out.h5:/t") == times).all()
    assert files.load_volume("out.h5:/y").tolist() == [6.5, 4.5, 2.5, 0.5]


@pytest.mark.parametrize(
    "attributes",
    [
        {"affine": np.array([[0, 0, -3, 90], [1, 0, 0, -20], [0, 2, 0, 5], [0, 0, 0, 1.0]])},
        {"resolution": [40, 4, 4]},
        {"resolution": [40, 4, 4], "offset": [80, 8, 8], "element_size_um": [0.04, 0.004, 0.004]},
    ],
)
@pytest.mark.parametrize("via", ["via.h5", "via.zarr", "via.ome.zarr"])
def test_transform_after_two_poolings_equals_that_after_one(attributes, via):
    def read_transforms(name):
        return zarr.open_group(name).attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"]

    save_dataset(attributes=attributes)
    poolcli.pool_file("in.h5", "once.ome.zarr", "max", kernel=5, stride=4)
    poolcli.pool_file("in.h5", via, "max", kernel=3, stride=2)
    poolcli.pool_file(via, "twice.ome.zarr", "max", kernel=2)
    for once, twice in zip(read_transforms("once.ome.zarr"), read_transforms("twice.ome.zarr"), strict=True):
        np.testing.assert_allclose(twice[once["type"]], once[once["type"]])
    if "offset" in attributes:
        np.testing.assert_allclose(read_transforms("once.ome.zarr")[1]["translation"], [0.18, 0.018, 0.018])


def test_corrupt_fill_value_message_is_refused():
    with open(save_dataset(chunks=(8, 8, 8)), "r+b") as file:
        fill_message = file.read().index(b"\x05\0\x08\0\x01\0\0\0\x02")
        file.seek(fill_message + 15)
        file.write(b"\x80")  # the top byte of the value's size
    assert_cli_error("max in.h5 -o out.npy -k 2", expected_message=["in.h5", "fill-value"])


def test_blosc_after_importing_netcdf4_round_trips():
    files.save_volume("c.npy", VOLUME)
    script = """import netCDF4, poolcli
poolcli.pool_file("c.npy", "out.h5", "max", kernel=1, compression="blosc")
poolcli.pool_file("out.h5", "back.npy", "max", kernel=1)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_array_equal(files.load_volume("back.npy"), VOLUME)


def test_batch_into_one_file_with_bad_input_continues_with_few_copies(monkeypatch):
    names = [files.save_volume(f"c{index:02}.nii.gz", VOLUME + index) for index in range(40)]
    os.truncate(names[20], os.path.getsize(names[20]) - 20)
    copies = []
    copy_file = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copies.append(copy_file(*paths)))
    assert (
        commands.build_root_command().main(["max", *names, "-k", "2", "-o", "all.h5:/{stem}"], standalone_mode=False)
        == 1
    )
    with h5py.File("all.h5") as file:
        assert sorted(file) == [f"c{index:02}" for index in range(40) if index != 20]
        assert len(copies) <= 10
        assert all(np.array_equal(file[name], POOLED + int(name[1:])) for name in file)
