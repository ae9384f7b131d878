"""Files of format version 2 must stay readable, with all their metadata.

Commit 3a90a5c wrote v2/ from VOLUME and AFFINE with `--update`: `max.*` by `max -k 2`, and `labels.*` by `mode -k 1`
of `in.seg.nrrd`. MRC and TIFF cannot store a rotation, so their input had ALIGNED_AFFINE.
`records.json` maps commands on `in.nii` to the option records that they stored.
"""

import json
import re
import shutil
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest

import poolcli
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from tests.released.expected import AFFINE, POOLED, POOLED_AFFINE, VOLUME, assert_nifti_copy_matches
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli

RELEASED_DIRECTORY = Path(__file__).with_name("v2")
ALIGNED_AFFINE = np.array([[1, 0, 0, 10], [0, 1.5, 0, -20], [0, 0, 2, 30], [0, 0, 0, 1]])
LABEL_NAMES = {1: "liver", 2: "left kidney & cyst"}
ORIENTED_OUTPUTS = [f"max.{suffix}" for suffix in ("nii", "nii.gz", "h5", "nc", "zarr", "nrrd", "mha", "mgh", "mgz")]
ORIENTED_OUTPUTS += ["max.ome.zarr", "ngff04.ome.zarr", "sharded.ome.zarr"]
ALIGNED_OUTPUTS = ["max.mrc", "max.tif", "max.ome.tif"]
NAMED_LABEL_MAPS = [f"labels.{suffix}" for suffix in ("nii.gz", "h5", "nc", "zarr", "ome.zarr", "seg.nrrd", "mgz")]
RECORDS = json.loads((RELEASED_DIRECTORY / "records.json").read_text())


@pytest.fixture(autouse=True)
def _version_2_files(use_temporary_directory):
    shutil.copytree(RELEASED_DIRECTORY, ".", dirs_exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(VOLUME, AFFINE), "in.nii")


@pytest.mark.parametrize("name", ORIENTED_OUTPUTS)
def test_oriented_output_keeps_values_and_affine(name):
    assert_nifti_copy_matches(name, POOLED, POOLED_AFFINE)


@pytest.mark.parametrize("name", ALIGNED_OUTPUTS)
def test_aligned_output_keeps_values_spacing_and_origin(name):
    poolcli.convert_file(name, "copy.mha")
    assert_nifti_copy_matches("copy.mha", POOLED, ALIGNED_AFFINE @ np.linalg.solve(AFFINE, POOLED_AFFINE))


def test_npy_output_with_stamp_keeps_values():
    np.testing.assert_array_equal(files.read_with_poolcli("max.npy"), POOLED)


@pytest.mark.parametrize("name", NAMED_LABEL_MAPS)
def test_label_map_keeps_values_and_names(name):
    assert_nifti_copy_matches(name, VOLUME % 3, AFFINE)
    separator = "_" if name.endswith(".nc") else " "  # CF's flag_meanings is a list of words
    expected_names = [label_name.replace(" ", separator) for label_name in LABEL_NAMES.values()]
    assert list(poolcli.stats(name, by=name)["name"]) == expected_names


@pytest.mark.parametrize("name", [*NAMED_LABEL_MAPS, "labels.mha", "labels.ome.tif"])
def test_label_map_is_rejected_by_avg(name):
    assert_cli_error(f"avg {name} -o out.h5 -k 2", expected_message="label")


@pytest.mark.parametrize("name", ["flat.nrrd", "flat.mha", "flat.mgz"])
def test_index_map_restores_maxima(name):
    poolcli.unpool_file("max.nii", "restored.nii", indices=name, like="in.nii", kernel=2)
    is_maximum = POOLED.repeat(2, 0).repeat(2, 1).repeat(2, 2) == VOLUME
    np.testing.assert_array_equal(files.load_volume("restored.nii"), VOLUME * is_maximum)


@pytest.mark.parametrize("level_pattern", ["pyramid.h5:/s{}", "pyramid.ome.zarr:/{}"])
def test_pyramid_keeps_every_level(level_pattern):
    assert_nifti_copy_matches(level_pattern.format(0), VOLUME, AFFINE)
    assert_nifti_copy_matches(level_pattern.format(1), POOLED, POOLED_AFFINE)


def test_pyramid_keeps_its_label_image():
    with open_source(Location("pyramid.ome.zarr")) as source:
        assert list(source.list_label_images()) == ["organs"]
    assert_nifti_copy_matches("pyramid.ome.zarr:/labels/organs", VOLUME % 3, AFFINE)


@pytest.mark.parametrize("name", [*ORIENTED_OUTPUTS, *ALIGNED_OUTPUTS, "max.npy"])
def test_update_replaces_stamped_output_once(name):
    statuses = [poolcli.pool_file("in.nii", name, "min", kernel=2, update=True).status for _ in range(2)]
    assert statuses == ["ok", "skipped"]


@pytest.mark.parametrize("name", ["max.nii", "max.nrrd", "max.mha", "max.mgh", *ALIGNED_OUTPUTS])
def test_stamp_is_stored_under_the_released_key(name):
    poolcli.pool_file("in.nii", f"new_{name}", "max", kernel=2, update=True)
    for path in (name, f"new_{name}"):
        assert re.search(rb"(?s)poolcli_stamp.*?[0-9a-f]{32}", Path(path).read_bytes()), path


@pytest.mark.parametrize("arguments", RECORDS)
def test_option_record_equals_the_released_one(arguments):
    run_cli(arguments, "in.nii -o record.h5")
    with h5py.File("record.h5") as file:
        assert file["s1" if arguments.startswith("pyramid") else "data"].attrs["poolcli"] == RECORDS[arguments]
