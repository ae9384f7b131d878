"""OME-Zarr's versions, shards and label images, and xarray's groups."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from ome_zarr_models import v04, v05

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, read_directory_tree, run_cli

IMAGE = files.make_noise((2, 12, 20, 24), "u2")
LABELS = files.make_noise((12, 20, 24), "u1", seed=1) % 4
HALVING_OPTIONS = {"kernel": 2, "ceil": True, "dtype": "same"}


def make_image(name="in.ome.zarr", options=""):
    run_cli(f"convert {files.save_volume('c.npy', IMAGE)} --axis-names czyx --spacing 2,1,1um -o {name} {options}")
    return name


def add_labels(image):
    np.save("labels.npy", LABELS)
    run_cli(f"convert labels.npy --axis-names zyx --spacing 2,1,1um -o {image}/labels/cells")


@pytest.mark.parametrize(("version", "model"), [("0.4", v04.Image), ("0.5", v05.Image)])
def test_image_with_channels_and_labels_is_valid_in_each_version(version, model):
    add_labels(make_image(options=f"--ngff {version} --channel-names DAPI,GFP"))
    run_cli(f"pyramid avg in.ome.zarr --levels 2 --factor 2 --ngff {version} -o out.ome.zarr")
    for name in ("in.ome.zarr", "out.ome.zarr"):
        group = zarr.open_group(name, mode="r")
        image = model.from_zarr(group)
        assert image.labels.ome_attributes.labels == ["cells"]
        omero = group.attrs.get("ome", group.attrs)["omero"]
        assert [channel["label"] for channel in omero["channels"]] == ["DAPI", "GFP"]
    np.testing.assert_array_equal(group["1"], poolcli.pool(IMAGE, "avg", **HALVING_OPTIONS))
    np.testing.assert_array_equal(group["labels/cells/1"], poolcli.pool(LABELS, "mode", **HALVING_OPTIONS))
    info_text = run_cli("info out.ome.zarr").stdout
    assert "DAPI, GFP" in info_text
    assert "2x12x20x24, 2x6x10x12, 2x3x5x6" in info_text
    assert "label images: cells" in info_text


def test_label_images_are_pooled_by_mode_or_reported_as_not_copied():
    add_labels(make_image())
    run_cli("max in.ome.zarr -k 2 --select z=2:8,c=1 -o out.ome.zarr")
    np.testing.assert_array_equal(zarr.open("out.ome.zarr/labels/cells/0"), poolcli.pool(LABELS[2:8], "mode", kernel=2))
    assert "labels/cells" in run_cli("max in.ome.zarr -k 2 -o out.npy").stderr
    assert_cli_error("avg in.ome.zarr/labels/cells -k 2 -o other.npy", expected_message="mode")


def test_labels_without_origin_take_the_grid_of_their_image():
    run_cli(f"convert {make_image()} --select z=2:,y=4: -o part.ome.zarr")
    for name, options in (("plain", ""), ("rounded", "--spacing 2.01,1,1um")):
        run_cli("pyramid mode", files.save_volume("in.tif", LABELS[2:, 4:]), options, f"-o part.ome.zarr/labels/{name}")
        table = poolcli.stats("part.ome.zarr", by=f"part.ome.zarr/labels/{name}", stats="sum")
        assert table["sum"][0] == IMAGE[0, 2:, 4:][LABELS[2:, 4:] == 1].sum()
    np.save("half.npy", LABELS[2::2, 4::2, ::2])
    assert_cli_error("convert half.npy -o part.ome.zarr/labels/half", expected_message="--spacing")
    run_cli("convert half.npy --spacing 4,2,2um -o part.ome.zarr/labels/half")
    assert json.loads(run_cli("info --json part.ome.zarr/labels/half").stdout)["origin"] == pytest.approx([5, 4.5, 0.5])


def test_sharded_output_opens_in_tensorstore():
    array = files.make_noise((40, 50, 70))
    array[:32, :32] = 0
    run_cli("convert", files.save_volume("c.npy", array), "--chunks 16 --shards 32 -o out.zarr")
    store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{os.getcwd()}/out.zarr"}).result()
    np.testing.assert_array_equal(store.read().result(), array)
    assert store.chunk_layout.read_chunk.shape == (16, 16, 16)
    assert store.chunk_layout.write_chunk.shape == (32, 32, 32)
    assert len([data for data in read_directory_tree("out.zarr").values() if data]) == 1 + 9
    assert_cli_error("convert c.npy --shards 32 --ngff 0.4 -o out.ome.zarr", expected_message="0.5", exit_code=2)


@pytest.mark.parametrize(("version", "model"), [("0.4", v04.Image), ("0.5", v05.Image)])
def test_levels_added_in_place_leave_level_0_unchanged(version, model):
    def read_level_0_files():
        return {path: (data, path.stat().st_mtime_ns) for path, data in read_directory_tree("in.ome.zarr/0").items()}

    add_labels(make_image(options=f"--ngff {version}"))
    Path("in.ome.zarr/notes.txt").write_text("user notes")
    before = read_level_0_files()
    run_cli("pyramid avg in.ome.zarr --in-place --levels 2 --factor 2")
    assert read_level_0_files() == before
    assert Path("in.ome.zarr/notes.txt").read_text() == "user notes"
    group = zarr.open_group("in.ome.zarr", mode="r")
    image = model.from_zarr(group)
    assert len(image.ome_attributes.multiscales[0].datasets) == 3
    np.testing.assert_array_equal(group["1"], poolcli.pool(IMAGE, "avg", **HALVING_OPTIONS))
    np.testing.assert_array_equal(group["labels/cells/1"], poolcli.pool(LABELS, "mode", **HALVING_OPTIONS))
    assert_cli_error("pyramid max in.ome.zarr --in-place --levels 1", expected_message="--force")


@pytest.mark.parametrize("path", ["../other.zarr", "labels/cells/0", "./0", "0"])
def test_level_path_outside_own_directory_is_refused_in_place(path):
    add_labels(make_image())
    files.save_volume("other.zarr", LABELS)
    document = json.loads(Path("in.ome.zarr/zarr.json").read_text())
    levels = document["attributes"]["ome"]["multiscales"][0]["datasets"]
    levels.append(levels[0] | {"path": path})
    Path("in.ome.zarr/zarr.json").write_text(json.dumps(document))
    assert_cli_error("pyramid avg in.ome.zarr --in-place --levels 1 --force", expected_message="separate directory")


def test_bioformats2raw_store_gives_its_only_image():
    make_image("raw.zarr/0.ome.zarr", "--ngff 0.4")
    os.rename("raw.zarr/0.ome.zarr", "raw.zarr/0")
    zarr.open_group("raw.zarr", mode="a", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    run_cli("convert raw.zarr -o out.npy")
    np.testing.assert_array_equal(files.load_volume("out.npy"), IMAGE)
    assert_cli_error("pyramid avg raw.zarr --in-place --levels 1", expected_message="raw.zarr/0")
    run_cli("pyramid avg raw.zarr/0 --in-place --levels 1")
    add_labels("raw.zarr/0")
    assert "label images: cells" in run_cli("info raw.zarr").stdout


@pytest.mark.parametrize("source", ["in.nc", "in.zarr"])
@pytest.mark.parametrize("output", ["out.nc", "out.zarr"])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_dataset_after_pooling_keeps_coordinates_and_attributes(source, output):
    coordinates = {"lat": np.linspace(-40, 55, 20), "lon": np.arange(24.0) ** 1.5}
    dataset = xarray.Dataset({"rain": (("lat", "lon"), IMAGE[0, 0].astype("f4"))}, coordinates, {"title": "example"})
    save_dataset = dataset.to_netcdf if source == "in.nc" else dataset.to_zarr
    save_dataset(source)
    run_cli(f"avg {source} -k 2 -o {output}")
    options = {"consolidated": False} if output == "out.zarr" else {}
    with xarray.open_dataset(output, engine="zarr" if output == "out.zarr" else "netcdf4", **options) as actual:
        xarray.testing.assert_allclose(next(iter(actual.values())), dataset["rain"].coarsen(lat=2, lon=2).mean())
        if (source, output) == ("in.nc", "out.nc"):
            assert actual.attrs["title"] == "example"
