"""Results on another grid that must not depend on the input's extent, storage order or tiling."""

import json
import random

import nibabel
import numpy as np
import pytest
import zarr

import poolcli
from poolcli.operations import oblique
from poolcli.operations.sampling import VolumeSampler
from tests.support import cases, files
from tests.support.commands import run_cli
from tests.support.grids import make_affine, make_rotation, save_grid
from tests.support.settings import SEED_COUNT


def save_oblique_grid(rng, input_extent):
    """Save a randomly rotated grid that contains a cube of `input_extent` mm around the origin."""
    spacing = np.array([rng.choice([0.4, 1, 1.7, 2.2, 5]) for _ in range(3)])
    shape = np.ceil(2 * input_extent / spacing).astype(int) + 1
    rotation = make_rotation(*(rng.choice([0, 45, rng.uniform(-180, 180)]) for _ in range(2)), rng.uniform(5, 85))
    return save_grid(shape, rotation @ make_affine(spacing, -spacing * (shape - 1) / 2))


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_label_reducers_on_cropped_map_equal_uncropped(seed, small_buffer_limits):
    rng = random.Random(seed)
    labels = cases.make_array_with_ties(rng, [5, 6, 7], rng.choice(["u1", "i2", "f4"]))
    input_name = rng.choice(["in.nii", "in.nii.gz", "in.nrrd"])
    files.save_volume(f"cropped_{input_name}", labels, affine=make_affine(1, [-2, -3, -3]))
    files.save_volume(input_name, np.pad(labels, 20), affine=make_affine(1, [-22, -23, -23]))
    like = save_oblique_grid(rng, 5) if seed % 2 else save_grid((6, 5, 7), make_affine([2.5, -3, 2], [-6.25, 6, -7]))
    for reducer, options in [("mode", {}), ("fraction", {}), ("fraction", {"labels": [0, 1]})]:
        for name in (input_name, f"cropped_{input_name}"):
            poolcli.pool_file(name, f"{name}.npy", reducer, like=like, force=True, **options)
        np.testing.assert_array_equal(
            files.load_volume(f"cropped_{input_name}.npy"), files.load_volume(f"{input_name}.npy")
        )


def test_fraction_with_shape_conserves_volume():
    fractions = poolcli.pool(np.ones((5, 5, 5), "u1"), "fraction", voxel_size=4, shape=4, spacing=1)
    assert fractions.sum() * 4**3 == 5**3


def test_padded_sparse_store_equals_dense_array():
    attributes = {"resolution": [1.0] * 3, "units": "mm"}
    store = zarr.create_array("in.zarr", shape=(20, 20, 20), chunks=(4, 4, 4), dtype="u1", attributes=attributes)
    store[:3, 9:14, 15:] = 7
    poolcli.pool_file("in.zarr", "out.npy", "fraction", voxel_size=3, shape=12)
    expected = poolcli.pool(store[...], "fraction", voxel_size=3, shape=12, spacing=1)
    np.testing.assert_array_equal(files.load_volume("out.npy"), expected)


@pytest.mark.parametrize("spacing", [2, 2.5, 18])
@pytest.mark.parametrize("seed", range(4))
def test_mode_with_like_ignores_storage_order(seed, spacing, small_buffer_limits):
    rng = random.Random(seed)
    indices = np.indices((18, 36, 18))
    image = nibabel.Nifti1Image((indices[0] % 2 + 2 * ((indices[1] + indices[2]) % 2)).astype("u1"), np.eye(4))
    image.to_filename("in.nii")
    orientation = np.column_stack([rng.sample(range(3), 3), rng.choices([1, -1], k=3)])
    image.as_reoriented(orientation).to_filename("other.nii.gz")
    like = save_grid([int(length // spacing) for length in image.shape], make_affine(spacing, [(spacing - 1) / 2] * 3))
    for name in ("in.nii", "other.nii.gz"):
        poolcli.pool_file(name, f"{name}.npy", "mode", like=like)
    np.testing.assert_array_equal(files.load_volume("other.nii.gz.npy"), files.load_volume("in.nii.npy"))


@pytest.mark.parametrize("seed", range(SEED_COUNT or 10))
def test_oblique_sum_conserves_each_voxel_at_its_position(seed):
    rng = random.Random(seed)
    # Each volume of the series has one voxel that is not 0.
    series = np.eye(24, dtype="f4").reshape(2, 3, 4, 24) * 5
    affine = make_affine([1, -1.5, rng.choice([0.5, 2])], [-1, 1, -2])
    like = save_oblique_grid(rng, 5)
    poolcli.pool_file(files.save_volume("in.nii", series, affine=affine), "out.nii", "sum", like=like)
    sums = files.load_volume("out.nii").reshape(-1, 24)
    np.testing.assert_allclose(sums.sum(axis=0, dtype=float), 5, rtol=1e-6)
    assert sums.min() >= 0
    output = nibabel.load("out.nii")
    centroids = np.indices(output.shape[:3]).reshape(3, -1) @ sums / 5
    voxel_indices = np.indices(series.shape[:3]).reshape(3, -1).T
    expected = nibabel.affines.apply_affine(np.linalg.solve(output.affine, affine), voxel_indices)
    assert abs(centroids.T - expected).max() <= 0.5


def test_oblique_sum_with_shared_faces_loses_nothing():
    files.save_volume("in.nii", np.ones((6, 6, 6), "f4"), affine=make_affine(1, [0, -2.5, -2.5]))
    poolcli.pool_file(
        "in.nii", "out.npy", "sum", like=save_grid((2, 5, 5), make_rotation(20, 0, 0) @ make_affine(3, [1, -6, -6]))
    )
    np.testing.assert_allclose(files.load_volume("out.npy").sum(axis=(1, 2)), 108, rtol=1e-6)


@pytest.mark.parametrize("spacing", [0.7, 1.5, 3])
def test_oblique_sum_of_constant_image_is_uniform(spacing):
    files.save_volume("in.nii", np.ones((30, 30, 30), "u1"), affine=make_affine(1, [-15] * 3))
    like = save_grid((5, 5, 5), make_rotation(10, 45, 30) @ make_affine(spacing, [-2 * spacing] * 3))
    poolcli.pool_file("in.nii", "out.npy", "sum", like=like)
    np.testing.assert_allclose(files.load_volume("out.npy"), spacing**3, rtol=0.015)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 6))
def test_oblique_sum_ignores_tile_and_excludes_masked_voxels(seed, monkeypatch):
    rng = random.Random(seed)
    stored = files.make_noise((7, 8, 9), seed=seed)
    mask = files.make_noise(stored.shape, "u1", seed + 1) % 3
    affine = make_affine(1, [-3, -4, -4])
    image = nibabel.Nifti1Image(stored, affine)
    image.header.set_slope_inter(0.5, 10)
    image.to_filename("in.nii")
    options = {
        "like": save_oblique_grid(rng, 8),
        "mask": files.save_volume("mask.nii", mask, affine=affine),
        "ignore": 12,
    }
    poolcli.pool_file("in.nii", "whole.npy", "sum", fill=np.nan, dtype="float64", **options)
    monkeypatch.setattr(oblique, "_SLAB_VOXELS", 1)
    poolcli.pool_file("in.nii", "tiled.npy", "sum", fill=np.nan, dtype="float64", tile=(7, 5, 9), **options)
    sums = files.load_volume("whole.npy")
    np.testing.assert_array_equal(files.load_volume("tiled.npy"), sums)
    assert np.nansum(sums) == pytest.approx((stored * 0.5 + 10)[(mask > 0) & (stored != 4)].sum(), rel=1e-12)
    assert np.isnan(sums[0, 0, 0])


def test_oblique_sum_keeps_nan_local():
    volume = np.ones((12, 12, 12), "f4")
    volume[6, 6, 6] = np.nan
    files.save_volume("in.nii", volume, affine=make_affine(1, [-6] * 3))
    poolcli.pool_file(
        "in.nii", "out.npy", "sum", like=save_grid((5, 5, 5), make_rotation(10, 20, 30) @ make_affine(4, [-8] * 3))
    )
    assert np.argwhere(np.isnan(files.load_volume("out.npy"))).tolist() == [[2, 2, 2]]


def test_oblique_sum_of_plane_conserves_total():
    plane = files.make_noise((9, 8))
    files.save_volume("in.nii", plane, affine=make_affine(1, [-4, -4, 0]))
    poolcli.pool_file(
        "in.nii",
        "out.npy",
        "sum",
        like=save_grid((9, 9), make_rotation(0, 0, 25) @ make_affine([2, 2, 1], [-8, -8, 0])),
    )
    assert files.load_volume("out.npy").sum() == pytest.approx(plane.sum(), rel=1e-6)


@pytest.mark.parametrize("degrees", [0, 10])
@pytest.mark.parametrize("input_name", ["in.nii", "in.nii.gz"])
def test_lost_labels_on_partial_grid_lists_labels_on_every_side(degrees, input_name):
    labels = np.ones((20, 20, 6), "u1")
    labels[0, 0, 0] = 2
    labels[19, 19, 5] = 3
    labels[10, 10, 3] = 4
    files.save_volume(input_name, labels)
    like = save_grid((3, 3, 3), make_affine(1, [7, 7, 0.5]) @ make_rotation(0, 0, degrees) @ make_affine(2.2))
    report = json.loads(run_cli("mode", input_name, "-o out.nii --lost-labels --json --like", like).stdout)
    assert report["lost_labels"] == [2, 3, 4]


def test_oblique_grid_outside_input_is_not_sampled(monkeypatch):
    files.save_volume("in.nii", np.ones((20, 20, 20), "u1"), affine=make_affine(0.2, [-2] * 3))
    sample_volume = VolumeSampler.sample_volume
    point_counts = []

    def count_points(sampler, source, source_box, points, target, **options):
        point_counts.append(target.size)
        sample_volume(sampler, source, source_box, points, target, **options)

    monkeypatch.setattr(VolumeSampler, "sample_volume", count_points)
    poolcli.pool_file(
        "in.nii", "out.npy", "max", like=save_grid((90, 90, 90), make_rotation(20, 30, 40) @ make_affine(1, [-45] * 3))
    )
    covered_count = files.load_volume("out.npy").sum()
    assert covered_count > 4**3
    assert sum(point_counts) < 8 * covered_count * 10**3
