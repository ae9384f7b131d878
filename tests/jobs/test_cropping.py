"""--crop-to and --margin, against the corners of every foreground voxel."""

import json
import os
from itertools import product
from pathlib import Path

import nibabel
import numpy as np
import pytest
import zarr
from scipy.spatial.transform import Rotation

import poolcli
from poolcli.engine.planning.resources import PlannerConfig, override_planner_config
from tests.support.commands import assert_cli_error, run_cli
from tests.support.dicom_files import make_image, save_datasets, save_series
from tests.support.files import make_noise, save_scaled_nifti

AFFINE = np.array([[-1.0, 0, 0, 10], [0, 2, 0, -20], [0, 0, 3, -21], [0, 0, 0, 1]])
SHAPE = (20, 18, 16)
BOX = np.s_[4:9, 6:8, 3:11]


def save_inputs(shape=SHAPE):
    """Write in.nii.gz and roi.nii.gz, whose foreground spans BOX, and return the first."""
    roi = np.zeros(SHAPE, "u1")
    roi[4, 7, 10] = roi[8, 6, 3] = 1
    nibabel.save(nibabel.Nifti1Image(roi, AFFINE), "roi.nii.gz")
    nibabel.save(nibabel.Nifti1Image(make_noise(shape), AFFINE), "in.nii.gz")
    return nibabel.load("in.nii.gz")


def assert_same_image(name, expected):
    image = nibabel.load(name)
    np.testing.assert_array_equal(image.get_fdata(), expected.get_fdata())
    np.testing.assert_allclose(image.affine, expected.affine, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected_box"),
    [
        ("", BOX),
        ("--margin 0mm", BOX),
        ("--margin 2", np.s_[2:11, 4:10, 1:13]),
        ("--margin 4mm", np.s_[0:13, 4:10, 1:13]),
        ("--margin 1,0,6mm", np.s_[3:10, 6:8, 1:13]),
        ("--margin z=1", np.s_[4:9, 6:8, 2:12]),
        ("--margin 1m", np.s_[:, :, :]),
        ("--margin 1 --select x=6:,z=:5", np.s_[6:10, 5:9, 2:5]),
    ],
)
def test_crop_to_margin_widens_the_box_within_the_selection(options, expected_box):
    image = save_inputs((*SHAPE, 2))
    run_cli(f"convert in.nii.gz --crop-to roi.nii.gz {options} -o out.nii".replace("  ", " "))
    assert_same_image("out.nii", image.slicer[expected_box])


@pytest.mark.parametrize("seed", range(20))
def test_crop_to_another_grid_is_tight_around_voxel_corners(seed):
    rng = np.random.default_rng(seed)
    image = save_inputs()
    roi = rng.random((9, 8, 7, 2)) < 0.004
    roi[4, 4, 3, 1] = True
    affine = np.eye(4)
    affine[:3, :3] = (Rotation.random(rng=rng).as_matrix() if seed % 4 else np.eye(3)) * rng.uniform(0.4, 3, 3)
    affine[:3, 3] = -affine[:3, :3] @ [4, 4, 3] + rng.uniform(-2, 2, 3)
    nibabel.save(nibabel.Nifti1Image(roi.astype("u1"), affine), "oblique.nii")
    name = ["oblique.nii", "oblique.nii.gz", "oblique.zarr"][seed % 3]
    if seed % 3:
        poolcli.convert_file("oblique.nii", name, chunks=2 if name.endswith("zarr") else None)
    with override_planner_config(PlannerConfig(scan_slab_bytes=50, stream_read_block_bytes=50)):
        poolcli.convert_file("in.nii.gz", "out.nii", crop_to=name)
    corners = np.argwhere(roi.any(axis=-1))[:, None] + list(product([-0.5, 0.5], repeat=3))
    positions = nibabel.affines.apply_affine(np.linalg.solve(AFFINE, affine), corners).reshape(-1, 3) + 0.5
    starts = np.floor(positions.min(axis=0) + 1e-3).astype(int).clip(0)
    stops = np.ceil(positions.max(axis=0) - 1e-3).astype(int)
    assert_same_image("out.nii", image.slicer[tuple(map(slice, starts, stops, strict=True))])


def test_crop_to_with_orient_takes_the_margin_in_the_order_of_the_result():
    save_series("series", make_noise((8, 10, 12)))
    run_cli("convert series --orient RAS -o oriented.nii")
    oriented = nibabel.load("oriented.nii")
    roi = np.zeros(oriented.shape, "u1")
    roi[3:5, 2, 4:7] = 1
    nibabel.save(nibabel.Nifti1Image(roi, oriented.affine), "roi.nii")
    run_cli("convert series --orient RAS --crop-to roi.nii --margin 2,1,0 -o out.nii")
    assert_same_image("out.nii", oriented.slicer[1:7, 1:4, 4:7])
    assert_cli_error("convert series --crop-to roi.nii --margin 2,1,0 -o other.nii", expected_message="ambiguous")


def test_crop_to_excludes_nan_and_scaled_zero():
    values = make_noise((6, 5, 4))
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "in.nii")
    stored = np.full(values.shape, 5, "i2")
    stored[2:4, 1, 3] = 0
    save_scaled_nifti("scaled.nii", stored, 2, -10)
    floats = np.where(stored, np.nan, -0.5)
    floats[0, 0, 0] = 0
    for region in ("scaled.nii", floats):
        poolcli.convert_file("in.nii", "out.npy", crop_to=region, force=True)
        np.testing.assert_array_equal(np.load("out.npy"), values[2:4, 1:2, 3:4])


@pytest.mark.parametrize("shape", [(9,), (9, 8), (9, 8, 7)])
def test_crop_to_array_crops_an_array(shape):
    values = make_noise(shape)
    box = (slice(2, 5), slice(1, 7), slice(6, 7))[: len(shape)]
    region = np.zeros(shape, bool)
    region[box] = True
    np.testing.assert_array_equal(poolcli.pool(values, "max", kernel=1, crop_to=region), values[box])
    assert poolcli.stats(values, crop_to=region, stats="sum")["sum"] == values[box].sum()


def test_crop_to_huge_sparse_store_reads_only_stored_chunks():
    for name, value in (("in.zarr", 7), ("roi.zarr", 1)):
        array = zarr.create_array(name, shape=(100_000,) * 3, chunks=(32,) * 3, dtype="u1")
        array[50_000:50_040, 70:73, 99_990:] = value
    run_cli("convert in.zarr --crop-to roi.zarr -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), np.full((40, 3, 10), 7))


def test_crop_to_keeps_a_mask_and_label_map_of_the_whole_input():
    image = save_inputs()
    table = poolcli.stats("in.nii.gz", crop_to="roi.nii.gz", orient="ASR", by="roi.nii.gz", stats="sum")
    masked = image.get_fdata() * nibabel.load("roi.nii.gz").get_fdata()
    assert table["sum"].tolist() == [masked.sum()]
    run_cli("convert in.nii.gz --crop-to roi.nii.gz --mask roi.nii.gz -o out.nii")
    assert_same_image("out.nii", nibabel.Nifti1Image(masked, AFFINE).slicer[BOX])


def test_crop_to_across_inputs_counts_axes_without_the_input_axis():
    image = save_inputs()
    run_cli("max in.nii.gz in.nii.gz --across --crop-to roi.nii.gz --margin 1=1 -o out.nii")
    assert_same_image("out.nii", image.slicer[4:9, 5:9, 3:11])


def test_crop_to_ome_label_images_follow_their_image():
    save_inputs()
    run_cli("convert in.nii.gz -o in.ome.zarr")
    run_cli("convert roi.nii.gz -o in.ome.zarr/labels/roi")
    run_cli("convert in.ome.zarr --crop-to in.ome.zarr/labels/roi -o out.ome.zarr")
    run_cli("convert out.ome.zarr/labels/roi -o out.nii")
    assert_same_image("out.nii", nibabel.load("roi.nii.gz").slicer[BOX])


def test_crop_to_template_is_an_input_of_each_job():
    image = save_inputs()
    for stem in "ab":
        nibabel.save(image, f"{stem}.nii")
        Path(f"{stem}_roi.nii.gz").write_bytes(Path("roi.nii.gz").read_bytes())
    command = "convert a.nii b.nii --crop-to {stem}_roi.nii.gz --update --json -o out/"

    def list_statuses():
        return [json.loads(line)["status"] for line in run_cli(command).stdout.splitlines()]

    first_status, _ = list_statuses()
    assert b"roi" not in Path("out/a.nii").read_bytes()[:1000]
    assert list_statuses() == ["skipped", "skipped"]
    nibabel.save(image, "b_roi.nii.gz")
    os.utime("b_roi.nii.gz", (0, 0))
    assert list_statuses() == ["skipped", first_status]
    assert_same_image("out/b.nii", image)


@pytest.mark.parametrize(
    "command",
    [
        "convert in.nii.gz --crop-to roi.nii.gz -o roi.nii.gz --force",
        "convert in.nii.gz other.nii.gz --crop-to copy/other.nii.gz -o copy/ --force",
    ],
)
def test_crop_to_file_is_never_replaced(command):
    image = save_inputs()
    os.mkdir("copy")
    nibabel.save(image, "other.nii.gz")
    nibabel.save(image, "copy/other.nii.gz")
    assert_cli_error(command, expected_message="is also an input")


@pytest.mark.parametrize(
    ("options", "expected_message", "exit_code"),
    [
        ("--crop-to empty.nii", ["empty.nii", "no voxel other than 0", "--crop-to"], 1),
        ("--crop-to distant.nii --margin 1m", ["distant.nii", "outside in.nii.gz"], 1),
        ("--crop-to small.npy", ["small.npy", "no world coordinates"], 1),
        ("--crop-to missing.nii", ["missing.nii"], 1),
        ("--crop-to roi.nii.gz --select z=12:", ["roi.nii.gz", "--select keeps 12 to 15"], 1),
        ("--crop-to roi.nii.gz --margin 1,2", ["--margin has 2 values"], 1),
        ("--crop-to roi.nii.gz --margin t=1", ["--margin", "not spatial"], 1),
        ("--crop-to roi.nii.gz --margin 1.5", ["--margin", "1.5"], 2),
        ("--margin 2", ["--margin", "--crop-to"], 2),
    ],
)
def test_crop_to_invalid_request_names_the_cause(options, expected_message, exit_code):
    save_inputs((*SHAPE, 2))
    nibabel.save(nibabel.Nifti1Image(np.zeros(SHAPE, "u1"), AFFINE), "empty.nii")
    distant_affine = nibabel.affines.from_matvec(np.eye(3), [500, 0, 0])
    nibabel.save(nibabel.Nifti1Image(np.ones((2, 2, 2), "u1"), distant_affine), "distant.nii")
    np.save("small.npy", np.ones((2, 2, 2)))
    assert_cli_error(f"convert in.nii.gz {options} -o out.nii", expected_message=expected_message, exit_code=exit_code)


def test_crop_to_uneven_slices_uses_their_true_positions():
    positions = [0, 1, 2, 3, 4, 5, 6, 11, 16, 21, 26, 31]
    values = make_noise((len(positions), 4, 4))
    save_datasets("series", [make_image(plane, (0, 0, z)) for plane, z in zip(values, positions, strict=True)])
    for z, margin, expected_slices in [(3, 0, np.s_[3:4]), (3, "2mm", np.s_[1:6]), (20, "4mm", np.s_[8:11])]:
        affine = nibabel.affines.from_matvec(np.diag([100.0, 100, 1]), [0, 0, z])
        nibabel.save(nibabel.Nifti1Image(np.ones((1, 1, 1), "u1"), affine), "roi.nii")
        poolcli.convert_file("series", "out.npy", crop_to="roi.nii", margin=margin, force=True)
        np.testing.assert_array_equal(np.load("out.npy"), values[expected_slices])
