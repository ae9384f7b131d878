"""DICOM series of mixed slice thickness or spacing."""

import json

import nibabel
import numpy as np
import pytest

import poolcli
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.dicom_files import make_image, save_datasets

OFFSETS = np.array([0, 2.5, 5, 7.5, 11.25, 16.25, 21.25, 26.25])  # in mm: four thin slices, then four thick ones
ORIGIN = np.array([-20, 10, 33.0])
TILTED_DIRECTION = np.array([0, 0.28, 0.96])
LPS_TO_RAS = np.array([-1, -1, 1])
VOLUME = files.make_noise((16, 10, 14))


def save_uneven_series(offsets=OFFSETS, direction=(0, 0, 1), **attribute_lists):
    """Write a slice at each of `offsets` along `direction`. Each attribute has one value per slice."""
    datasets = [
        make_image(
            VOLUME[index],
            ORIGIN + np.multiply(direction, offset),
            **{keyword: values[index] for keyword, values in attribute_lists.items()},
        )
        for index, offset in enumerate(offsets)
    ]
    return save_datasets("series", datasets)


def read_metadata(directory):
    with open_source(Location(directory)) as source:
        return source.volume


def compute_slice_origins(volume):
    """Return the RAS position of each slice's first voxel."""
    slice_indices = np.arange(volume.shape[0])
    if volume.axes[0].is_uneven:
        positions = volume.axes[0].coordinates.values
        slice_indices = (positions - positions[0]) / (positions[-1] - positions[0]) * (len(positions) - 1)
    return volume.affine[:3, 3] + np.outer(slice_indices, volume.affine[:3, 2])


@pytest.mark.parametrize("direction", [(0, 0, 1), TILTED_DIRECTION])
def test_uneven_series_after_any_crops_has_true_slice_positions(direction):
    volume = read_metadata(save_uneven_series(direction=direction))
    expected = (ORIGIN + np.outer(OFFSETS, direction)) * LPS_TO_RAS
    np.testing.assert_allclose(np.diff(volume.axes[0].coordinates.values), np.diff(OFFSETS), atol=1e-5)
    for start in range(len(OFFSETS)):
        tail = volume.crop_grid((range(start, len(OFFSETS)), range(10), range(14)))
        for length in range(1, len(OFFSETS) - start + 1):
            cropped = tail.crop_grid((range(length), range(10), range(14)))
            np.testing.assert_allclose(compute_slice_origins(cropped), expected[start : start + length], atol=1e-5)
            is_uneven = len(set(np.diff(OFFSETS[start : start + length]))) > 1
            assert cropped.axes[0].is_uneven == is_uneven
            assert (cropped.axes[0].coordinates is not None) == is_uneven


def test_even_selection_of_uneven_series_is_an_ordinary_volume():
    save_uneven_series(direction=TILTED_DIRECTION)
    run_cli("convert series --select z=4:8 -o thick.nii")
    image = nibabel.load("thick.nii")
    np.testing.assert_array_equal(image.get_fdata().T, VOLUME[4:8])
    np.testing.assert_allclose(image.affine[:3, 2], 5 * TILTED_DIRECTION * LPS_TO_RAS, atol=1e-4)
    np.testing.assert_allclose(image.affine[:3, 3], (ORIGIN + OFFSETS[4] * TILTED_DIRECTION) * LPS_TO_RAS, atol=1e-4)
    run_cli("max thick.nii -k 1 -o copy.nii")
    run_cli("stats series --select z=4:8 --mask copy.nii")


@pytest.mark.parametrize(
    "command",
    [
        "convert series -o out.h5",
        "convert series --select z=2:6 -o out.npy",
        "convert series --spacing z=3 -o out.npy",
        "avg series -k 2 -o out.npy",
        "max series series --across -o out.npy",
        "pyramid avg series -o out.ome.zarr",
        "stats series",
        "preview series -o out.png",
        "preview even.nii --overlay series -o out.png",
        "avg even.nii --like series -o out.nii",
        "avg even.nii -k 2 --mask series -o out.nii",
        "stats even.nii --by series",
    ],
)
def test_command_other_than_resample_refuses_uneven_series(command):
    save_uneven_series()
    files.save_volume("even.nii", VOLUME[:8].T)
    assert_cli_error(command, expected_message=["series", "unevenly spaced", "poolcli resample", "--voxel-size"])


def test_mask_on_the_mean_grid_of_uneven_series_is_refused():
    files.save_volume("mask.nii", np.ones((14, 10, 8), "u1"), affine=read_metadata(save_uneven_series()).affine)
    assert_cli_error("stats series --select z=4:8 --mask mask.nii", expected_message="grid")


def test_info_of_uneven_series_gives_its_steps():
    save_uneven_series()
    assert "slices are 2.5 to 5 mm apart" in run_cli("info series").stdout
    assert json.loads(run_cli("info series --json").stdout)["spacing"] == [None, 1, 1]


@pytest.mark.parametrize(
    ("steps", "attribute_lists"),
    [
        ([2, 2, 4, 4, 4], {"InstanceNumber": [6, 5, 4, 3, 2, 1]}),
        ([2, 2, 2, 4], {"SliceThickness": [2, 2, 2, 2, 6]}),
        ([5, 5, 1.3, 2.5, 2.5], {}),
        ([1, 1.5, 3, 1.2, 2.2], {}),
    ],
)
def test_complete_series_with_mixed_steps_is_uneven(steps, attribute_lists):
    assert read_metadata(save_uneven_series(np.cumsum([0, *steps]), **attribute_lists)).axes[0].is_uneven


@pytest.mark.parametrize(
    ("steps", "attribute_lists", "message"),
    [
        ([5, 5, 10], {"InstanceNumber": [7, 8, 9, 10]}, "missing slices: none at z=48.0"),
        ([5, 10], {}, "missing slices"),
        ([2, 2, 4, 2, 5, 5, 5], {}, "missing slices: none at z=39.0"),
        ([2, 2, 5, 5, 15, 5], {}, "missing slices"),
        ([2.5, 2.5, 5, 2.5], {"SliceThickness": [5] * 5}, "missing slices"),
        ([0.6, 0.7, 0.6, 1.2, 0.7, 0.6], {}, "missing slices"),
        ([5, 5, 83.4, 5], {}, "missing slices"),
        ([2, 2, 4, 4, 4], {"InstanceNumber": [1, 2, 3, 5, 6, 7]}, "InstanceNumber jumps from 3"),
        ([2, 2, 0, 5, 5], {"InstanceNumber": [1, 2, 3, 4, 5, 6]}, "duplicate"),
        ([2, 2, 0.05, 5, 5], {}, "duplicate"),
    ],
)
def test_series_with_missing_or_repeated_slice_cannot_be_opened(steps, attribute_lists, message):
    with pytest.raises(poolcli.PoolError, match=message):
        read_metadata(save_uneven_series(np.cumsum([0, *steps]), **attribute_lists))


def test_series_with_a_displaced_slice_cannot_be_opened():
    positions = [(0, 0, 0), (0, 0, 2), (3, 0, 4), (0, 0, 9), (0, 0, 14)]
    with pytest.raises(poolcli.PoolError, match=r"not collinear: the one at z=4\.0 is 3 mm off"):
        read_metadata(save_datasets("series", [make_image(VOLUME[0], position) for position in positions]))
