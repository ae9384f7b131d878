"""Files of format version 1 must stay readable, with all their metadata.

Commit a385bee wrote v1/ from VOLUME and AFFINE, with `max -k 2` unless a test says otherwise.
"""

import json
import shutil

import nibabel
import numpy as np
import pytest

import poolcli
from tests.released.expected import AFFINE, POOLED, POOLED_AFFINE, VOLUME, assert_nifti_copy_matches
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.settings import ROOT


@pytest.fixture(autouse=True)
def _version_1_files(use_temporary_directory):
    shutil.copytree(ROOT / "tests/released/v1", ".", dirs_exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(VOLUME, AFFINE), "in.nii")


@pytest.mark.parametrize("name", ["max.nii.gz", "max.h5", "max.nc", "max.zarr", "max.ome.zarr"])
def test_output_keeps_values_and_affine(name):
    assert_nifti_copy_matches(name, POOLED, POOLED_AFFINE)


@pytest.mark.parametrize("level_pattern", ["pyramid.h5:/s{}", "pyramid.ome.zarr:/{}", "level{}.nii.gz"])
def test_pyramid_keeps_every_level(level_pattern):
    assert_nifti_copy_matches(level_pattern.format(0), VOLUME, AFFINE)
    assert_nifti_copy_matches(level_pattern.format(1), POOLED, POOLED_AFFINE)


@pytest.mark.parametrize("name", ["pyramid.h5", "pyramid.ome.zarr"])
def test_update_replaces_released_pyramid(name):
    poolcli.pyramid_file("in.nii", name, "min", levels=1, factor=2, update=True)
    level = f"{name}:/s1" if name.endswith(".h5") else f"{name}:/1"
    assert_nifti_copy_matches(level, files.split_into_windows(VOLUME, 2).min(-1), POOLED_AFFINE)


@pytest.mark.parametrize("indices", ["flat.nii.gz", "coords.h5", "array.ome.zarr"])
def test_index_map_restores_maxima(indices):
    index_format = indices.partition(".")[0]
    poolcli.unpool_file("max.nii.gz", "back.nii", indices=indices, like="in.nii", kernel=2, index_format=index_format)
    is_maximum = POOLED.repeat(2, 0).repeat(2, 1).repeat(2, 2) == VOLUME
    np.testing.assert_array_equal(files.load_volume("back.nii"), VOLUME * is_maximum)


def test_output_of_fiji_input_keeps_spacing():
    """The input of microns.h5 had an element_size_um of 2, 0.5, 0.25."""
    info = json.loads(run_cli("info microns.h5 --json").stdout)
    assert info["axes"] == ["z", "y", "x"]
    assert info["spacing"] == [4, 1, 0.5]
    assert info["units"] == ["um"] * 3


def test_label_map_keeps_values_and_is_rejected_by_avg():
    """labels.h5 is `mode -k 1` of VOLUME % 3."""
    assert_cli_error("avg labels.h5 -o out.h5 -k 2", expected_message="label")
    assert_nifti_copy_matches("labels.h5", VOLUME % 3, AFFINE)


def test_netcdf_output_accepts_another_dataset():
    run_cli("min in.nii -o max.nc:/more -k 2")
    assert_nifti_copy_matches("max.nc:/data", POOLED, POOLED_AFFINE)
    assert_nifti_copy_matches("max.nc:/more", files.split_into_windows(VOLUME, 2).min(-1), POOLED_AFFINE)
