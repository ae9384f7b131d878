"""Lists that name their axes, the unit vox, and lists whose order is ambiguous."""

import json

import h5py
import nibabel
import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli

VOLUME = files.make_noise((12, 10, 8))


@pytest.fixture
def nifti_path():
    return files.save_volume("in.nii", VOLUME, affine=np.diag([1.0, 2, 3, 1]))


@pytest.mark.parametrize(
    ("named_options", "positional_options"),
    [
        ("-k z=4,x=2,y=1", "-k 2,1,4"),
        ("-k z=4", "-k 1,1,4"),
        ("-k SI=2,0=3", "-k 3,1,2"),
        ("-k x=4mm,y=2vox", "-k 4,2"),
        ("-k 3 -s z=1", "-k 3 -s 3,3,1"),
        ("-k 3 -p y=2:0 -d x=2 -s 1", "-k 3 -p 0,2:0,0 -d 2,1,1 -s 1"),
        ("-k y=2,x=3 -s 1,2", "-k 3,2 -s 2,1"),
        ("-k y=2,x=3 --axes x,y", "-k 3,2"),
        ("--voxel-size z=6000,y=4000,x=3000um", "--voxel-size 3,4,6"),
        ("--voxel-size 2vox", "-k 2 --ceil"),
        ("--voxel-size 1.5x2x1vox", "--voxel-size 1.5,4,3"),
        ("--size z=2,x=5", "--size 5,10,2"),
        ("--shape y=3,x=4,z=5 --voxel-size z=2,y=3,x=4", "--shape 4,3,5 --voxel-size 4,3,2"),
        ("--voxel-size 4 --spacing z=2", "--voxel-size 4 --spacing 1,2,2"),
        ("-k 2 --tile z=1,x=2", "-k 2"),
        ("--radius 1vox", "--radius 1"),
    ],
)
def test_named_list_equals_positional_list(nifti_path, named_options, positional_options):
    run_cli("avg", nifti_path, "-o named.nii", named_options)
    run_cli("avg", nifti_path, "-o positional.nii", positional_options)
    np.testing.assert_array_equal(files.load_volume("named.nii"), files.load_volume("positional.nii"))
    np.testing.assert_allclose(nibabel.load("named.nii").affine, nibabel.load("positional.nii").affine)


def test_mapping_in_python_names_axes_on_every_call():
    for kernel, expected_shape in [({"x": 2}, (12, 10, 4)), ({"z": 2}, (6, 10, 8)), ({1: 5, -1: 2}, (12, 2, 4))]:
        assert poolcli.pool(VOLUME, "max", kernel=kernel, axis_names="zyx").shape == expected_shape


def test_named_chunks_apply_and_are_recorded(nifti_path):
    run_cli("avg", nifti_path, "-o out.h5 -k z=2 --chunks z=2,x=3,y=5")
    with h5py.File("out.h5") as file:
        assert file["data"].chunks == (3, 5, 2)
        record = json.loads(file["data"].attrs["poolcli"])
    assert record == {"reducer": "avg", "kernel": {"z": 2}, "chunks": {"z": 2, "x": 3, "y": 5}}


@pytest.mark.parametrize(
    ("options", "expected_message", "exit_code"),
    [
        ("-k x=2,3", "AXIS=VALUE", 2),
        ("-k x=2,x=3", "AXIS=VALUE", 2),
        ("-k x=2x3", "AXIS=VALUE", 2),
        ("-k 1.5vox", "whole numbers", 2),
        ("-k q=2", "no axis named 'q'", 1),
        ("-k x=2,LR=3", "names an axis twice", 1),
        ("-k x=2 -s y=1", "differ in axis y", 1),
        ("-k x=2 --axes x,z", "differ in axis z", 1),
        ("--radius 1.5", "1.5mm or 1.5vox", 1),
        ("-k 2 -k 3", "--kernel is given 2 times", 2),
        ("-k 2 -o other.nii", "--output is given 2 times", 2),
    ],
)
def test_invalid_list_is_rejected(nifti_path, options, expected_message, exit_code):
    assert_cli_error("avg", nifti_path, "-o out.nii", options, expected_message=expected_message, exit_code=exit_code)


def test_fractional_radius_without_spacing_means_voxels():
    expected = poolcli.pool(VOLUME, "max", radius="1.5vox", spacing=3)
    np.testing.assert_array_equal(poolcli.pool(VOLUME, "max", radius=1.5), expected)


def test_summary_names_axes_and_replaced_spacing(nifti_path):
    result = run_cli("avg", nifti_path, "-o out.nii -k 2,1,4 --spacing 1,2,5 --json")
    assert "window x=2,y=1,z=4 voxels, spacing x=2,y=2,z=20 mm, --spacing replaced z=3 mm" in result.stderr
    assert json.loads(result.stdout)["replaced_spacing"] == {"z": [3, "mm"]}


@pytest.mark.parametrize(
    ("arguments", "named_form"),
    [
        ("avg --voxel-size 3,4,8", "--voxel-size x=3,y=4,z=8"),
        ("avg -k 2,1", "--kernel x=2,y=1"),
        ("max -k 3 -p 1,1,0:1", "--padding x=1,y=1,z=0:1"),
        ("convert --spacing 1,1,5um", "--spacing x=1um,y=1um,z=5um"),
        ("pyramid avg --factor 2,2,1", "--factor x=2,y=2,z=1"),
        ("convert --chunks 2,2,1", "--chunks x=2,y=2,z=1"),
    ],
)
def test_asymmetric_positional_list_on_dicom_is_rejected(arguments, named_form):
    assert_cli_error(arguments, files.save_volume("series", VOLUME), "-o out.h5", expected_message=named_form)


@pytest.mark.parametrize(
    ("options", "expected_shape"),
    [("-k 2,1,2", (6, 10, 4)), ("-k 4,2,1 --axes x,y,z --chunks 1,2,2", (12, 5, 2)), ("-k x=4,y=2", (12, 5, 2))],
)
def test_unambiguous_list_on_dicom_is_accepted(options, expected_shape):
    run_cli("avg", files.save_volume("series", VOLUME), "-o out.h5", options)
    assert files.load_volume("out.h5").shape == expected_shape


def test_named_factor_applies_to_an_image_and_its_labels():
    poolcli.convert_file(VOLUME, "in.ome.zarr", spacing=1, axis_names="zyx")
    poolcli.convert_file(VOLUME % 3, "in.ome.zarr/labels/cells")
    run_cli("pyramid avg in.ome.zarr -o levels.ome.zarr --factor x=4,y=2 --levels 1 --chunks x=2")
    run_cli("max in.ome.zarr -o pooled.ome.zarr -k x=4,y=2 -s y=2")
    for name in ("levels.ome.zarr:/1", "levels.ome.zarr:/labels/cells/1", "pooled.ome.zarr:/labels/cells/0"):
        assert files.load_volume(name).shape == (12, 5, 2)
