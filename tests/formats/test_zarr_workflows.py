"""Zarr outputs in batch workflows: marker files, jobs that are queued again, and the fields of plates."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from ome_zarr_models import open_ome_zarr

import poolcli
from poolcli.errors import PoolError
from tests.support import files
from tests.support.commands import assert_cli_error, read_directory_tree, run_cli
from tests.support.ome_images import read_levels, read_ome, save_image

VALUES = files.make_noise((8, 12, 16), "u2")
LABELS = VALUES % 3
MARKERS = [".snakemake_timestamp", ".done", "_SUCCESS", ".command.log", "pyramid.done", "0/.DS_Store", "2/._zarr.json"]


def write_pyramid(output="out.ome.zarr", source="in.npy", **options):
    return poolcli.pyramid_file(source, output, "max", **{"levels": 2} | options).status


def create_markers(store):
    for name in MARKERS:
        Path(store, name).write_text(name)
        os.utime(Path(store, name), (5, 7))


def assert_markers_unchanged(store):
    assert all(Path(store, name).read_text() == name and Path(store, name).stat().st_mtime == 7 for name in MARKERS)


@pytest.mark.parametrize("option", ["force", "update"])
def test_marker_files_are_kept_and_other_files_refused(option):
    np.save("in.npy", VALUES)
    write_pyramid()
    create_markers("out.ome.zarr")
    assert write_pyramid(levels=1, **{option: True}) == "ok"
    assert len(read_levels("out.ome.zarr")) == 2
    assert_markers_unchanged("out.ome.zarr")
    Path("out.ome.zarr/.notes").touch()
    assert_cli_error(f"pyramid min in.npy -o out.ome.zarr --{option}", expected_message="also holds .notes")


def test_marker_files_in_levels_replaced_in_place_are_kept():
    np.save("in.npy", VALUES)
    write_pyramid()
    create_markers("out.ome.zarr")
    for level_count in (1, 2):
        write_pyramid(None, "out.ome.zarr", in_place=True, force=True, levels=level_count)
        assert len(read_levels("out.ome.zarr")) == level_count + 1
        assert_markers_unchanged("out.ome.zarr")


def test_directory_with_only_a_marker_is_replaced_by_force():
    np.save("in.npy", VALUES)
    os.mkdir("out.zarr")
    Path("out.zarr/.snakemake_timestamp").touch()
    poolcli.convert_file("in.npy", "out.zarr", force=True)
    assert sorted(os.listdir("out.zarr")) == [".snakemake_timestamp", "c", "zarr.json"]


@pytest.mark.parametrize(
    ("command", "chunk_path"),
    [
        ("max in.npy -k 2 -o out.zarr --indices indices.npy", "out.zarr/c/0/0/0"),
        ("pyramid max in.npy --levels 1 -o out.ome.zarr --ngff 0.6 --shards 16", "out.ome.zarr/1/c/0/0/0"),
        ("pyramid max in.npy --levels 1 -o out.ome.zarr --ngff 0.4", "out.ome.zarr/1/0/0/0"),
        ("pyramid max image.zarr --levels 2 --in-place", "image.zarr/2/c/0/0/0"),
        ("pyramid max in.npy -o image.zarr/labels/cells", "image.zarr/labels/cells/0/c/0/0/0"),
    ],
)
def test_finished_resume_job_is_skipped_only_if_complete_and_identical(command, chunk_path):
    np.save("in.npy", VALUES)
    save_image("image.zarr", [VALUES])
    run_cli(command, "--resume")
    Path(chunk_path.partition("/")[0], ".done").touch()
    files_before = read_directory_tree()
    assert json.loads(run_cli(command, "--resume --json").stdout)["status"] == "skipped"
    assert read_directory_tree() == files_before
    assert_cli_error(command, "--resume --compression gzip", expected_message="--force")
    os.unlink(chunk_path)
    assert_cli_error(command, "--resume", expected_message="--force")


def test_finished_resume_job_after_input_change_is_refused():
    np.save("in.npy", VALUES)
    write_pyramid(resume=True)
    np.save("in.npy", VALUES + 1)
    with pytest.raises(PoolError, match="already exists"):
        write_pyramid(resume=True)


def save_plate(version):
    """Save a plate with the wells A/1 and A/2, which have one field each."""

    def create_group(path, metadata):
        if version == "0.4":
            attributes = {key: value | {"version": version} for key, value in metadata.items()}
            return zarr.create_group(path, zarr_format=2, attributes=attributes)
        return zarr.create_group(path, attributes={"ome": {"version": version, **metadata}} if metadata else {})

    wells = [{"path": f"A/{index + 1}", "rowIndex": 0, "columnIndex": index} for index in range(2)]
    plate = {"rows": [{"name": "A"}], "columns": [{"name": "1"}, {"name": "2"}], "wells": wells}
    create_group("plate.ome.zarr", {"plate": plate})
    create_group("plate.ome.zarr/A", {})
    np.save("in.npy", VALUES)
    for well in wells:
        create_group(f"plate.ome.zarr/{well['path']}", {"well": {"images": [{"path": "0"}]}})
        write_pyramid(ngff=version, spacing="2,0.4,0.4um", axis_names="zyx")
        os.rename("out.ome.zarr", f"plate.ome.zarr/{well['path']}/0")


@pytest.mark.parametrize(("version", "separator"), [("0.4", ""), ("0.5", ":"), ("0.6", "")])
def test_labels_added_to_a_field_leave_the_plate_valid_and_unchanged(version, separator):
    save_plate(version)
    tifffile.imwrite("cells.tif", LABELS)
    files_before = read_directory_tree()
    run_cli(f"pyramid mode cells.tif -o plate.ome.zarr{separator}/A/1/0/labels/cells")
    files_after = read_directory_tree()
    assert files_after.items() > files_before.items()
    field = "plate.ome.zarr/A/1/0"
    assert all(path.is_relative_to(f"{field}/labels") for path in files_after.keys() - files_before.keys())
    open_ome_zarr(zarr.open_group("plate.ome.zarr", mode="r"), version=version)
    assert open_ome_zarr(zarr.open_group(field, mode="r"), version=version).labels is not None
    np.testing.assert_array_equal(read_levels(f"{field}/labels/cells")[0], LABELS)
    datasets = [read_ome(path)["multiscales"][0]["datasets"] for path in (field, f"{field}/labels/cells")]
    assert datasets[0] == datasets[1]


def test_labels_computed_from_a_field_are_added_to_it():
    save_plate("0.5")
    run_cli("convert plate.ome.zarr/A/2/0 -o plate.ome.zarr/A/2/0/labels/copy")
    np.testing.assert_array_equal(read_levels("plate.ome.zarr/A/2/0/labels/copy")[0], VALUES)


@pytest.mark.parametrize(
    ("group", "message"), [("", "plate.ome.zarr/A/1/0"), ("/A/2", "A/2/0"), ("/B/1/0", "not the directory")]
)
def test_labels_added_to_a_group_that_is_no_image_are_refused(group, message):
    save_plate("0.5")
    assert_cli_error(f"pyramid mode in.npy -o plate.ome.zarr{group}/labels/cells", expected_message=message)


def test_file_in_a_nested_labels_directory_is_not_a_label_image():
    np.save("in.npy", LABELS)
    poolcli.convert_file("in.npy", "project.zarr/derived/labels/cells.npy")
    np.testing.assert_array_equal(np.load("project.zarr/derived/labels/cells.npy"), LABELS)
