"""Pooling onto the grid of a reference file: parallel in any axis order and direction, or oblique."""

import itertools
import math
import random
from fractions import Fraction

import h5py
import nibabel
import numpy as np
import pytest
import zarr

import poolcli
from poolcli.model.windows import AxisWindows
from poolcli.operations import oblique
from tests.support import cases, files, reference
from tests.support.commands import assert_cli_error, run_cli
from tests.support.grids import make_affine, make_rotation, save_grid
from tests.support.settings import SEED_COUNT


def compute_world_coordinates(shape, affine):
    return nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


@pytest.mark.parametrize("seed", range(SEED_COUNT or 60))
def test_parallel_grid_with_random_options_equals_reference(seed, small_buffer_limits):
    rng = random.Random(seed)
    reducer = rng.choice(cases.REDUCERS)
    shape = [rng.randint(1, 9) for _ in range(3)] + rng.choice([[], [2]])
    has_whole_voxels = reducer in cases.UNWEIGHTED_REDUCERS or seed % 4 == 0
    ratio_choices = ["1", "2", "3"] if has_whole_voxels else ["1", "2", "3", "3/2", "3/4", "9/4"]
    ratios = [Fraction(rng.choice(ratio_choices)) for _ in range(3)]
    starts = [Fraction(rng.randint(-24, 4 * length - 4), 4) for length in shape[:3]]
    if has_whole_voxels:
        starts = [Fraction(math.floor(start)) for start in starts]
    counts = [
        max(math.floor(-start / ratio) + 1, 0) + rng.randint(1, 5) for start, ratio in zip(starts, ratios, strict=True)
    ]
    array = cases.make_array_with_ties(rng, shape, rng.choice(["u1", "i2", "f4"]))
    options = cases.choose_reducer_options(rng, reducer)
    has_mask = seed % 3 == 0
    mask = np.random.default_rng(seed).random(shape[:3] + [1] * len(shape[3:])) < 0.7 if has_mask else True
    windows = dict(enumerate(map(reference.make_grid_windows, shape, counts, starts, ratios, strict=False)))

    affine = make_rotation(10, 20, 30) @ make_affine([1, -2, 0.5], [30, -20, 7])
    centers = [float(start + ratio / 2) - 0.5 for start, ratio in zip(starts, ratios, strict=True)]
    orientation = np.column_stack([rng.sample(range(3), 3), rng.choices([1, -1], k=3)])

    def get_output_order(index):
        return [index[axis] * orientation[axis, 1] for axis in np.argsort(orientation[:, 0])]

    tie_key = get_output_order if reducer == "mode" else None
    exact, exact_indices = reference.pool_array(array, reducer, windows, mask=mask, tie_key=tie_key, **options)
    like = nibabel.Nifti1Image(np.zeros(counts, "u1"), affine @ make_affine(ratios, centers)).as_reoriented(orientation)
    nibabel.save(like, "like.nii")
    input_path = files.save_volume(rng.choice(["in.nii", "in.nii.gz"]), array, affine=affine)
    output_path = rng.choice(files.SINKS)
    if has_mask:
        options["mask"] = files.save_volume("mask.nii.gz", mask.astype("u1"), affine=affine)
    fill = int(0 in options.get("labels", ()) and not has_mask)
    if seed % 2:
        fill = options["fill"] = 5
    if reducer in ("max", "min"):
        options["indices"] = "indices_" + rng.choice(files.SINKS)
    poolcli.pool_file(input_path, output_path, reducer, like="like.nii", threads=rng.choice([1, 3]), **options)

    actual = files.load_volume(output_path)
    expected = nibabel.apply_orientation(reference.convert_results(exact, actual.dtype, fill), orientation)
    np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-12)
    if "indices" in options:
        expected_indices = nibabel.apply_orientation(exact_indices, orientation)
        np.testing.assert_array_equal(files.load_volume(options["indices"]), expected_indices)
    if ".nii" in output_path:
        np.testing.assert_array_equal(nibabel.load(output_path).affine, nibabel.load("like.nii").affine)


@pytest.mark.parametrize("seed", range(30))
def test_fitted_windows_have_edges_within_a_thousandth_of_a_voxel(seed):
    rng = random.Random(seed)
    start = rng.uniform(-9, 9)
    ratio = math.exp(rng.uniform(-2, 3))
    count = rng.choice([3, 90, 4000])
    windows = AxisWindows.from_float_grid(500, count, start, ratio)
    actual = windows.compute_edges(range(count))[0] / windows.denominator
    exact = start + ratio * np.arange(count)
    is_snapped = actual == exact.round()
    is_near_voxel_edge = abs(exact - exact.round()) < 0.0005
    assert is_snapped[is_near_voxel_edge].all()
    assert abs(actual - exact)[~is_snapped].max(initial=0) < 1e-3


@pytest.mark.parametrize("reducer", ["max", "avg", "sum", "mode"])
@pytest.mark.parametrize("ratio", [1.41421, 4100.41421])
def test_window_edge_near_voxel_edge_excludes_adjacent_voxel(reducer, ratio):
    edge = 3 * math.ceil(ratio)
    array = np.zeros((2 * edge, 1, 1), "f4")
    array[edge] = np.nan
    save_grid((4, 1, 1), make_affine([ratio, 1, 1], [edge + 0.0004 - 1.5 * ratio - 0.5, 0, 0]))
    poolcli.pool_file(files.save_volume("in.nii", array), "out.npy", reducer, like="grid.nii.gz")
    assert np.isnan(files.load_volume("out.npy")).ravel().tolist() == [False, False, True, False]


def iter_samples(array, mask, affine, like_shape, like_affine, has_background):
    """Yield each output's index and values, from the sub-grid that docs/rules.md describes."""
    finest_spacing = nibabel.affines.voxel_sizes(affine).min()
    like_spacing = nibabel.affines.voxel_sizes(like_affine)
    point_counts = [max(4, math.ceil(2 * spacing / finest_spacing - 1e-4)) for spacing in like_spacing]
    axis_offsets = [(np.arange(count) + 0.5) / count - 0.5 for count in point_counts]
    offsets = np.array(list(itertools.product(*axis_offsets)))
    to_input = np.linalg.inv(affine) @ like_affine
    for output_index in np.ndindex(like_shape):
        voxels = np.floor(nibabel.affines.apply_affine(to_input, offsets + output_index) + 0.5).astype(int)
        is_inside = ((voxels >= 0) & (voxels < array.shape[:3])).all(axis=1)
        voxels = tuple((voxels * is_inside[:, None]).T)
        is_valid = np.full(len(offsets), is_inside.any()) if has_background else is_inside & mask[voxels]
        yield output_index, (array[voxels] * is_inside[:, None])[is_valid]


@pytest.mark.parametrize("seed", range(SEED_COUNT or 24))
def test_oblique_grid_with_random_options_equals_reference(seed, small_buffer_limits, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(oblique, "_POINTS_PER_BATCH", rng.choice([50, 3000]))
    reducer = ["avg", "max", "min", "mode", "fraction"][seed % 5]
    array = cases.make_array_with_ties(rng, [9, 8, 7, 2], rng.choice(["u1", "i2", "u4"]))
    mask = np.random.default_rng(seed).random(array.shape[:3]) < (0.7 if seed % 4 == 0 else 2)
    files.save_volume("in.nii.gz", array, affine=make_affine([1, 1.5, -1], [-4, -5, 3]))
    rotation = make_rotation(*(rng.uniform(-180, 180) for _ in range(3)))
    spacing = [rng.uniform(0.8, 3) for _ in range(3)]
    save_grid((4, 3, 5), rotation @ make_affine(spacing) @ make_affine(1, [-1.5, -1, -2]))
    options = {} if mask.all() else {"mask": files.save_volume("mask.npy", mask)}
    output_path = rng.choice(files.SINKS)
    tile = rng.choice([None, 2])
    poolcli.pool_file("in.nii.gz", output_path, reducer, like="grid.nii.gz", fill=3, tile=tile, **options)

    actual = files.load_volume(output_path)
    assert actual.shape == (4, 3, 5, 2)
    affine = nibabel.load("in.nii.gz").affine
    like_affine = nibabel.load("grid.nii.gz").affine
    has_background = reducer in ("mode", "fraction") and mask.all()
    for output_index, values in iter_samples(array, mask, affine, (4, 3, 5), like_affine, has_background):
        results = [reference.reduce_window(reducer, series) for series in values.T.tolist()]
        expected = [3 if result is None else float(result) for result in results]
        np.testing.assert_allclose(actual[output_index], expected, rtol=1e-6)


def test_oblique_avg_of_world_coordinates_equals_grid_coordinates():
    affine = make_rotation(5, 0, -9) @ make_affine([1, 1, 1.2], [-30, -30, -30])
    like_affine = make_rotation(20, 35, -10) @ make_affine(3, [-12] * 3)
    files.save_volume("ramp.nii.gz", compute_world_coordinates((64, 64, 56), affine).astype("f4"), affine=affine)
    run_cli("avg ramp.nii.gz -o out.nii.gz --like", save_grid((9, 9, 9), like_affine))
    error = files.load_volume("out.nii.gz") - compute_world_coordinates((9, 9, 9), like_affine)
    assert abs(error).max() < 0.06
    assert abs(error.mean(axis=(0, 1, 2))).max() < 0.002


def test_oblique_grid_conserves_sum_and_maximum():
    array = files.make_noise((20, 20, 20))
    array[7, 11, 3] = 999
    files.save_volume("in.nii", array, affine=make_affine(1, [-10] * 3))
    save_grid((12, 12, 12), make_rotation(31, 12, 40) @ make_affine(4, [-22] * 3))
    run_cli("sum in.nii -o sum.nii --like grid.nii.gz")
    run_cli("max in.nii -o max.nii --like grid.nii.gz")
    assert files.load_volume("sum.nii").sum() == pytest.approx(array.sum(), rel=1e-6)
    assert files.load_volume("max.nii").max() == 999


def test_like_output_has_reference_qform_and_sform_and_input_time_axis():
    bold = nibabel.Nifti1Image(files.make_noise((8, 8, 8, 3)), make_affine(1))
    bold.header.set_zooms((1, 1, 1, 2.5))
    bold.header.set_xyzt_units("mm", "sec")
    nibabel.save(bold, "bold.nii")
    like = nibabel.Nifti1Image(np.zeros((3, 4, 2, 7), "u1"), None)
    like.set_qform(make_rotation(3, 4, 5) @ make_affine([-2, 2, 3]), 1)
    like.set_sform(make_affine([-2, 2, 3], [6, 0, 1]), 4)
    nibabel.save(like, "like.nii")
    run_cli("avg bold.nii -o out.nii --like like.nii")

    actual = nibabel.load("out.nii").header
    expected = nibabel.load("like.nii").header
    for field in ("qform_code", "sform_code", "quatern_b", "quatern_d", "qoffset_x", "srow_x", "srow_z"):
        np.testing.assert_array_equal(actual[field], expected[field])
    assert actual.get_zooms() == (2, 2, 3, 2.5)
    assert actual.get_xyzt_units() == ("mm", "sec")
    assert actual.get_data_shape() == (3, 4, 2, 3)
    assert actual["pixdim"][0] == -1


def test_like_across_formats_and_units_aligns_grids():
    array = files.make_noise((8, 10, 12))
    with h5py.File("stack.h5", "w") as file:
        file.create_dataset("raw", data=array).attrs["element_size_um"] = [2, 1, 1]
    run_cli("avg stack.h5 -o half.ome.zarr -k 2")
    run_cli("convert half.ome.zarr -o half.nii")
    run_cli("convert stack.h5 -o stack.ome.zarr")
    run_cli("max stack.h5 -o out.ome.zarr --like half.ome.zarr")
    run_cli("max stack.ome.zarr -o out.npy --like half.nii")

    np.testing.assert_array_equal(files.load_volume("out.ome.zarr"), files.split_into_windows(array, 2).max(-1))
    np.testing.assert_array_equal(files.load_volume("out.npy"), files.split_into_windows(array, 2).max(-1).T)
    actual = zarr.open_group("out.ome.zarr").attrs["ome"]["multiscales"][0]
    expected = zarr.open_group("half.ome.zarr").attrs["ome"]["multiscales"][0]
    assert actual["datasets"] == expected["datasets"]
    assert actual["axes"] == expected["axes"]


def test_voxel_size_with_shape_centers_output():
    affine = make_rotation(9, 0, 0) @ make_affine([1, 2, 1], [5, 6, 7])
    files.save_volume("in.nii", files.make_noise((10, 11, 12)), affine=affine)
    run_cli("avg in.nii -o out.nii --voxel-size 1.5 --shape 4,21,9 --fill -1024")
    output = nibabel.load("out.nii")
    np.testing.assert_allclose(output.affine @ [1.5, 10, 4, 1], affine @ [4.5, 5, 5.5, 1], atol=1e-5)
    assert output.header.get_zooms() == (1.5,) * 3
    assert (output.get_fdata()[:, :3] == -1024).all()


@pytest.mark.parametrize(
    ("arguments", "expected_message", "exit_code"),
    [
        ("avg in.nii --like disjoint.nii", "does not overlap", 1),
        ("avg in.nii --like near_corner.nii", "does not overlap", 1),
        ("avg in.nii --like c.npy", "c.npy has no world coordinates", 1),
        ("avg c.npy --like in.nii", "c.npy: has no world coordinates", 1),
        ("max in.nii --like oblique.nii --indices indices.nii", "parallel axes", 1),
        ("median in.nii --like oblique.nii", "cannot weight parts", 1),
        ("std in.nii --shape 4", "cannot weight parts", 1),
        ("max in.nii --shape 9 --fill nan", "does not fit", 1),
        ("avg in.nii --like in.nii --axes 0", "--axes", 2),
        ("avg in.nii --like in.nii --shape 3", "exactly one", 2),
        ("avg in.nii -k 3 --sliding -s 2", "--sliding", 2),
        ("unpool in.nii --indices in.nii --like in.nii --radius 2", "--radius", 2),
    ],
)
def test_grid_options_that_are_invalid_are_rejected(arguments, expected_message, exit_code):
    array = files.make_noise((6, 6, 6))
    files.save_volume("in.nii", array)
    files.save_volume("c.npy", array)
    save_grid((6, 6, 6), make_affine(1, [6, 0, 0]), "disjoint.nii")
    save_grid((6, 6, 6), make_rotation(0, 0, 9), "oblique.nii")
    # Only the bounding box of this grid overlaps the input.
    save_grid((1, 9, 6), make_affine(1, [9.5, 3, 0]) @ make_rotation(0, 0, 45), "near_corner.nii")
    assert_cli_error(arguments, "-o out.nii", expected_message=expected_message, exit_code=exit_code)


def test_oblique_grid_with_flipped_compressed_mask_equals_plain_mask(small_buffer_limits):
    mask = files.make_noise((20, 22, 24), "u1", seed=1) % 2
    flipped_affine = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, 23], [0, 0, 0, 1]])
    like_affine = np.array([[1.6, -1.2, 0, 9], [1.2, 1.6, 0, 4], [0, 0, 2, 6], [0, 0, 0, 1]])
    files.save_volume("in.nii.gz", files.make_noise(mask.shape))
    save_grid((4, 4, 4), like_affine, "grid.nii")
    files.save_volume("plain.nii", mask)
    files.save_volume("flipped.nii.gz", mask[:, :, ::-1], affine=flipped_affine)
    for mask_name in ("plain.nii", "flipped.nii.gz"):
        poolcli.pool_file("in.nii.gz", f"{mask_name}.npy", "avg", like="grid.nii", mask=mask_name)
    np.testing.assert_array_equal(files.load_volume("flipped.nii.gz.npy"), files.load_volume("plain.nii.npy"))
