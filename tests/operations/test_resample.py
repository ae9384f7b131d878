"""`resample` against a naive reference, on parallel, oblique, warped, sheared and unevenly spaced grids."""

import json
from typing import NamedTuple

import h5py
import nibabel
import numpy as np
import pytest
from scipy import ndimage

import poolcli
from tests.support import files, resampling
from tests.support.commands import assert_cli_error, run_cli
from tests.support.grids import make_affine, make_rotation, save_grid
from tests.support.settings import SEED_COUNT

METHODS = ["area", "label", "nearest", "linear", "cubic"]
GRID_KINDS = ["parallel", "oblique", "warped"]
FILL_VALUE = 77


class Case(NamedTuple):
    """A saved job: in.nii onto grid.nii.gz."""

    array: np.ndarray
    output_shape: tuple
    index_affine: np.ndarray  # from output indices to input indices, without displacements
    locate_points: object
    transforms: list
    is_parallel: bool

    @property
    def positions(self):
        return self.locate_points(np.indices(self.output_shape).astype("f8"))

    def sum_area(self, array):
        if self.is_parallel:
            return resampling.average_parallel(array, self.index_affine, self.output_shape)
        point_counts = np.ceil(np.linalg.norm(self.index_affine[:3, :3], axis=0) - 1e-4)
        return resampling.average_oblique(array, self.locate_points, point_counts, self.output_shape)

    def resample(self, output="out.nii", **options):
        poolcli.resample_file("in.nii", output, like="grid.nii.gz", transform=self.transforms, force=True, **options)
        return files.load_volume(output)


def make_centered_affine(rng, shape, directions, min_spacing, max_spacing):
    """Return a random anisotropic affine near the origin, with flips, as NIfTI stores it."""
    affine = directions @ make_affine(rng.uniform(min_spacing, max_spacing, 3) * rng.choice([-1, 1], 3))
    affine[:3, 3] = rng.uniform(-1, 1, 3) - affine[:3, :3] @ (np.array(shape) - 1) / 2
    return affine.astype("f4").astype("f8")


def make_case(seed, kind, dtype="i2", label_count=None):
    rng = np.random.default_rng([seed, GRID_KINDS.index(kind)])
    shape = tuple(rng.choice([3, 7, 12, 21, 40], 3))
    output_shape = tuple(rng.choice([1, 5, 9, 17, 35], 3))
    array = rng.integers(0, label_count or 120, shape).astype(dtype)
    if label_count and seed % 2:
        array = ndimage.maximum_filter(array, 4)
    directions = np.eye(4) if kind == "parallel" else make_rotation(*rng.uniform(-40, 40, 3))
    affine = make_centered_affine(rng, shape, directions, 1, 2.5)
    directions = (
        np.eye(4)[:, [*rng.permutation(3), 3]] if kind == "parallel" else make_rotation(*rng.uniform(-180, 180, 3))
    )
    grid_affine = make_centered_affine(rng, output_shape, directions, 0.5, 4)
    files.save_volume("in.nii", array, affine=affine)
    save_grid(output_shape, grid_affine)
    steps = []
    names = []
    world_affine = np.eye(4)
    for index in range(rng.integers(1, 3) if kind == "warped" else 0):
        is_on_grid = index == 0 and seed % 2
        field_shape = output_shape if is_on_grid else (9, 8, 7)
        field_affine = (
            grid_affine if is_on_grid else make_centered_affine(rng, field_shape, make_rotation(9, 5, 20), 3, 6)
        )
        vectors = rng.normal(0, 1.5, (*field_shape, 3)).astype("f4")
        matrix = make_rotation(*rng.uniform(-20, 20, 3)) @ make_affine(rng.uniform(0.9, 1.1, 3), rng.uniform(-1, 1, 3))
        np.savetxt(f"affine{index}.txt", matrix)
        names += [resampling.save_itk_field(f"warp{index}.nii.gz", vectors, field_affine), f"ras:affine{index}.txt"]
        steps.append((vectors, field_affine, matrix))
        world_affine = matrix @ world_affine

    def locate_points(indices):
        points = resampling.apply_matrix(grid_affine, indices)
        for vectors, field_affine, matrix in steps:
            points = resampling.apply_matrix(matrix, resampling.displace_points(points, vectors, field_affine))
        return resampling.apply_matrix(np.linalg.inv(affine), points)

    index_affine = np.linalg.inv(affine) @ world_affine @ grid_affine
    return Case(array, output_shape, index_affine, locate_points, names, kind == "parallel")


def find_unambiguous(positions):
    """Return the outputs whose center is not within rounding of a voxel's edge."""
    return (abs(positions % 1 - 0.5) > 2e-4).all(axis=0)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 8))
@pytest.mark.parametrize("kind", GRID_KINDS)
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
def test_point_interpolation_on_random_grid_matches_scipy(method, kind, seed):
    dtype = ["i2", "f4", "u1", "f8", "i4"][seed % 5]
    case = make_case(seed, kind, dtype)
    result = case.resample(interpolation=method, fill=FILL_VALUE)
    positions = case.positions
    is_inside = resampling.find_inside(positions, case.array.shape)
    expected = np.where(is_inside, resampling.interpolate(case.array, positions, method), FILL_VALUE)
    is_compared = find_unambiguous(positions)
    np.testing.assert_allclose(
        result[is_compared], expected[is_compared], atol=120 * (3e-5 if case.transforms else 1e-5)
    )
    float_dtype = "f8" if dtype in ("f8", "i4") else "f4"
    assert result.dtype == (dtype if method == "nearest" else float_dtype)
    np.testing.assert_array_equal(nibabel.load("out.nii").affine, nibabel.load("grid.nii.gz").affine)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 8))
@pytest.mark.parametrize("kind", GRID_KINDS)
@pytest.mark.parametrize("method", ["area", "linear"])
def test_weighted_mean_with_excluded_voxels_is_renormalized(method, kind, seed):
    case = make_case(seed, kind)
    is_valid = np.ones(case.array.shape, bool)
    options = {}
    if seed % 4 >= 2:
        is_valid &= case.array != 5
        options["ignore"] = 5
    if seed % 2:
        mask = files.make_noise(case.array.shape, seed=seed + 1) > 40
        is_valid &= mask
        options["mask"] = files.save_volume("mask.nii.gz", mask.astype("u1"), affine=nibabel.load("in.nii").affine)
    result = case.resample(interpolation=method, fill=FILL_VALUE, **options)
    positions = case.positions
    sum_weighted = case.sum_area if method == "area" else lambda array: resampling.interpolate(array, positions, method)
    weights = sum_weighted(is_valid)
    has_value = resampling.find_inside(positions, case.array.shape) & (weights > 0)
    expected = np.divide(sum_weighted(case.array * is_valid), weights, np.full(weights.shape, 77.0), where=has_value)
    is_compared = find_unambiguous(positions) & ((weights == 0) | (weights > 0.05))
    assert np.mean(abs(result - expected)[is_compared] > 0.1) < 0.002  # a point of `area` may lie on the edge


@pytest.mark.parametrize("seed", range(SEED_COUNT or 8))
@pytest.mark.parametrize("kind", GRID_KINDS)
def test_label_on_random_grid_has_most_area_weight(kind, seed):
    case = make_case(seed, kind, ["u1", "i2", "f4", "i8"][seed % 4], label_count=6)
    ignored_labels = [5] if seed % 3 == 0 else []
    result = case.resample(interpolation="label", fill=FILL_VALUE, ignore=ignored_labels or None)
    assert result.dtype == case.array.dtype
    weights = np.array([case.sum_area(case.array == label) * (label not in ignored_labels) for label in range(6)])
    has_label = resampling.find_inside(case.positions, case.array.shape) & (weights.max(axis=0) > 0)
    chosen_weights = np.take_along_axis(weights, result.clip(0, 5).astype(int)[None], 0)[0]
    is_right = np.where(
        has_label, (result < 6) & (chosen_weights >= 0.998 * weights.max(axis=0) - 1e-3), result == FILL_VALUE
    )
    assert np.mean(~is_right[find_unambiguous(case.positions)]) < 0.002


@pytest.mark.parametrize("seed", range(SEED_COUNT or 3))
@pytest.mark.parametrize("kind", GRID_KINDS)
@pytest.mark.parametrize("method", METHODS)
def test_result_with_other_tiles_and_buffers_is_bit_identical(method, kind, seed, request):
    case = make_case(seed, kind, "f4", label_count=6 if method == "label" else None)
    if method in ("linear", "cubic"):
        case.array[1, 2, 1] = np.nan
        files.save_volume("in.nii", case.array, affine=nibabel.load("in.nii").affine)
    expected = case.resample(interpolation=method)
    np.testing.assert_array_equal(
        case.resample("out.nii.gz", interpolation=method, tile=(7, 4, 6), threads=3), expected
    )
    request.getfixturevalue("small_buffer_limits")
    np.testing.assert_array_equal(case.resample("out.zarr", interpolation=method, tile=(9, 9, 5)), expected)


@pytest.mark.parametrize("kind", GRID_KINDS)
@pytest.mark.parametrize("method", METHODS)
def test_series_is_resampled_volume_by_volume(method, kind):
    case = make_case(1, kind, label_count=6)
    expected = case.resample(interpolation=method)
    series = np.stack([case.array * 0, case.array, case.array], axis=-1)
    files.save_volume("in.nii", series, affine=nibabel.load("in.nii").affine)
    np.testing.assert_array_equal(case.resample(interpolation=method), np.stack([expected * 0, expected, expected], -1))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "options", [{"voxel_size": (0.7, 3.3, 1)}, {"shape": (20, 4, 7)}, {"voxel_size": 0.9, "shape": 16}]
)
def test_grid_equals_that_of_avg(method, options):
    files.save_volume(
        "in.nii", files.make_noise((9, 11, 7)), affine=make_rotation(5, 9, 2) @ make_affine([1, 1.2, 2.5])
    )
    poolcli.pool_file("in.nii", "avg.nii", "avg", **options)
    poolcli.resample_file("in.nii", "out.nii", interpolation=method, **options)
    assert nibabel.load("out.nii").shape == nibabel.load("avg.nii").shape
    np.testing.assert_allclose(nibabel.load("out.nii").affine, nibabel.load("avg.nii").affine, atol=1e-6)


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("shape", [(41,), (2, 33), (13, 1, 22)])
def test_voxel_size_with_center_beyond_input_gets_no_fill(method, shape):
    array = files.make_noise(shape) + 1
    for voxel_size in (0.3, 2, 10.0):
        result = poolcli.resample(
            array,
            spacing=1,
            voxel_size=f"{voxel_size}mm",
            interpolation=method,
            fill=-1,
            axes=range(len(shape)),
            tile=3,
        )
        positions = (np.indices(result.shape) + 0.5) * voxel_size - 0.5
        np.testing.assert_allclose(result, resampling.interpolate(array, positions + 1e-9, method), atol=2e-3)


def test_area_is_avg_where_coarser_and_linear_where_finer():
    array = files.make_noise((12, 9, 10))
    coarser = poolcli.resample(array, shape=(5, 4, 10))
    np.testing.assert_array_equal(coarser, poolcli.pool(array, "avg", shape=(5, 4, 10)))
    expected = poolcli.resample(coarser, shape=(5, 4, 27), interpolation="linear")
    np.testing.assert_allclose(poolcli.resample(array, shape=(5, 4, 27)), expected, rtol=1e-6)


@pytest.mark.parametrize("kind", GRID_KINDS)
@pytest.mark.parametrize("method", ["area", "linear"])
def test_constant_image_stays_exactly_constant(method, kind):
    case = make_case(2, kind)
    files.save_volume("in.nii", np.full_like(case.array, -1023), affine=nibabel.load("in.nii").affine)
    assert np.unique(case.resample(interpolation=method, fill=-1023)).tolist() == [-1023]


@pytest.mark.parametrize("angle", [0, 20])
@pytest.mark.parametrize(("method", "radius"), [("area", 1), ("linear", 1), ("cubic", 2)])
def test_nan_reaches_only_outputs_that_weight_it(method, radius, angle):
    array = np.full((20, 20, 20), 100, "f4")
    array[10, 10, 10] = np.nan
    files.save_volume("in.nii", array)
    grid_affine = make_affine(1, [10] * 3) @ make_rotation(0, angle, angle) @ make_affine(0.7, [-6.1] * 3)
    poolcli.resample_file("in.nii", "out.nii", like=save_grid((18,) * 3, grid_affine), interpolation=method, fill=100)
    result = files.load_volume("out.nii")
    is_near = (abs(resampling.apply_matrix(grid_affine, np.indices(result.shape)) - 10) < radius).all(axis=0)
    np.testing.assert_array_equal(np.isnan(result), is_near)
    np.testing.assert_allclose(result[~is_near], 100, rtol=1e-5)


def test_cubic_overshoot_with_integer_dtype_is_clipped():
    step = np.repeat(np.array([0, 255], "u1"), 8)
    exact = poolcli.resample(step, shape=48, interpolation="cubic")
    assert exact.min() < -10
    np.testing.assert_array_equal(
        poolcli.resample(step, shape=48, interpolation="cubic", dtype="same"), exact.clip(0, 255).round()
    )


@pytest.mark.parametrize("kind", GRID_KINDS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("output", ["out.nii", "out.npy"])
def test_scaled_input_gives_real_values(output, method, kind):
    case = make_case(3, kind, label_count=6)
    affine = nibabel.load("in.nii").affine
    files.save_volume("in.nii", case.array * -2.0 + 4, affine=affine)
    expected = case.resample(output, interpolation=method)
    image = nibabel.Nifti1Image(case.array, affine)
    image.header.set_slope_inter(-2, 4)
    image.to_filename("in.nii")
    case.resample(output, interpolation=method)
    result = nibabel.load(output).get_fdata() if output == "out.nii" else np.load(output)
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_label_ties_do_not_depend_on_input_orientation():
    labels = files.make_noise((8, 8, 8), "u1") % 3
    save_grid((9, 9, 7), make_rotation(0, 0, 15) @ make_affine(1, [0, 0, 0.5]))
    image = nibabel.Nifti1Image(labels, np.eye(4))
    results = []
    for orientation in ([[0, 1], [1, 1], [2, 1]], [[1, -1], [2, 1], [0, -1]]):
        image.as_reoriented(np.array(orientation)).to_filename("in.nii")
        poolcli.resample_file("in.nii", "out.nii", like="grid.nii.gz", interpolation="label", force=True)
        results.append(files.load_volume("out.nii"))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("slice_axis", range(3))
@pytest.mark.parametrize("method", ["area", "linear", "cubic"])
def test_sheared_input_goes_onto_orthogonal_grid_that_covers_it(method, slice_axis):
    affine = make_affine([0.8, 0.8, 3], [5, -7, 2])
    affine[1, 2] = 1.1
    order = np.roll([0, 1, 2], slice_axis + 1)
    shape = np.array([20, 24, 12])[order]
    affine = (make_rotation(10, 0, 25) @ affine)[:, [*order, 3]]
    gradient = np.array([1, 2, 3])
    world_positions = resampling.apply_matrix(affine, np.indices(shape))
    files.save_volume("in.nii", np.tensordot(gradient, world_positions, 1).astype("f4"), affine=affine)
    poolcli.resample_file("in.nii", "out.nii", voxel_size=0.8, interpolation=method, fill=np.nan)
    image = nibabel.load("out.nii")
    vectors = image.affine[:3, :3]
    np.testing.assert_allclose(vectors.T @ vectors, 0.64 * np.eye(3), atol=1e-5)
    np.testing.assert_allclose(np.delete(vectors, slice_axis, 1), np.delete(affine[:3, :3], slice_axis, 1), atol=1e-5)
    covered_indices = resampling.apply_matrix(np.linalg.inv(image.affine), world_positions)
    assert resampling.find_inside(covered_indices, image.shape).all()
    output_positions = resampling.apply_matrix(image.affine, np.indices(image.shape))
    input_indices = resampling.apply_matrix(np.linalg.inv(affine), output_positions)
    is_interior = resampling.find_inside(input_indices - 4, shape - 8)
    expected = np.tensordot(gradient, output_positions, 1)
    np.testing.assert_allclose(image.get_fdata()[is_interior], expected[is_interior], atol=0.03)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("method", ["area", "linear"])
def test_uneven_slices_are_placed_by_their_coordinates(method, direction):
    z_positions = direction * np.array([0, 1, 2, 3, 4, 7, 10, 13, 18.0])
    with h5py.File("in.h5", "w") as file:
        file["data"] = np.broadcast_to(z_positions[:, None, None], (9, 5, 7))
        for axis, (name, values) in enumerate({"z": z_positions, "y": np.arange(5.0), "x": np.arange(7.0)}.items()):
            file[name] = values
            file[name].attrs["units"] = "mm"
            file[name].make_scale(name)
            file["data"].dims[axis].attach_scale(file[name])
    poolcli.resample_file("in.h5", "out.h5", voxel_size=2, interpolation=method, fill=np.nan)
    info = json.loads(run_cli("info --json out.h5").stdout)
    assert info["shape"] == [11, 3, 4]
    centers = direction * (0.5 + 2 * np.arange(11))
    assert info["origin"][0] == pytest.approx(centers[0])
    result = files.load_volume("out.h5:/data")
    np.testing.assert_allclose(result[1:8], np.broadcast_to(centers[1:8, None, None], (7, 3, 4)), atol=1e-5)
    np.testing.assert_allclose(result[-1], z_positions[-1])


def test_default_for_declared_label_map_keeps_labels():
    files.save_volume("in_dseg.nii", files.make_noise((6, 6, 6), "u1") % 2 * 50)
    run_cli("resample in_dseg.nii --voxel-size 0.7 -o out.nii")
    assert np.unique(files.load_volume("out.nii")).tolist() == [0, 50]
    assert_cli_error(
        "resample in_dseg.nii --voxel-size 2 --interpolation linear -o x.nii", expected_message="--not-labels"
    )
    run_cli("resample in_dseg.nii --voxel-size 0.7 --not-labels -o mixed.nii")
    assert len(np.unique(files.load_volume("mixed.nii"))) > 2


def test_default_for_undeclared_label_map_is_refused():
    files.save_volume("in.nii.gz", np.kron(files.make_noise((4, 4, 4)), np.ones((6, 6, 6), "i2")))
    assert_cli_error("resample in.nii.gz --voxel-size 2 -o out.nii", expected_message="--interpolation label")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", ["--voxel-size, --shape and --like", "--voxel-size and --shape may be combined"]),
        ("--shape 4 --interpolation sinc", "area, label, nearest, linear, cubic"),
        ("--shape 4 --interpolation cubic --ignore 0", "cannot exclude voxels"),
        ("--shape 4 --interpolation cubic --mask in.npy", "cannot exclude voxels"),
        ("--shape 4 --interpolation linear --lost-labels", "label and nearest only"),
        ("--shape 4 --transform affine.tfm", "--like"),
    ],
)
def test_invalid_options_are_usage_errors(arguments, expected_message):
    files.save_volume("in.npy", files.make_noise((5, 5, 5)))
    assert_cli_error("resample in.npy -o out.npy", arguments, expected_message=expected_message, exit_code=2)


@pytest.mark.parametrize("field_names", [["nan"], ["nan", "zero"], ["zero", "nan"]])
def test_field_with_nan_is_named_in_error(field_names):
    files.save_volume("in.nii", files.make_noise((5, 5, 5)))
    resampling.save_itk_field("nan.nii", np.full((5, 5, 5, 3), np.nan), np.eye(4))
    resampling.save_itk_field("zero.nii", np.zeros((5, 5, 5, 3)), np.eye(4))
    arguments = [f"--transform {name}.nii" for name in field_names]
    assert_cli_error("resample in.nii --like in.nii -o out.nii", *arguments, expected_message="nan.nii: has NaN")


@pytest.mark.parametrize("method", ["nearest", "cubic"])
def test_field_is_refused_only_if_it_displaces_every_point_outside(method):
    files.save_volume("in.nii", np.full((40, 40, 40), 5, "f4"))
    arguments = f"resample in.nii --like in.nii --transform warp.nii --interpolation {method} --tile 20 -o out.nii"
    vectors = np.zeros((40, 40, 40, 3))
    vectors[..., 2] = 39.6 - np.arange(40)  # 0.1 voxel beyond the last slice
    resampling.save_itk_field("warp.nii", vectors, np.eye(4))
    assert_cli_error(arguments, expected_message="displaces every point out")
    vectors[-1, -1, -1, 2] = 0.4
    resampling.save_itk_field("warp.nii", vectors, np.eye(4))
    run_cli(arguments)
    assert np.argwhere(files.load_volume("out.nii")).tolist() == [[39, 39, 39]]


def test_voxel_size_as_duration_resamples_time_axis():
    series = files.make_noise((3, 3, 3, 8), "f4") / 7
    poolcli.convert_file(series, "in.nii", axis_names="xyzt", spacing="1mm,1mm,1mm,2s")
    run_cli("resample in.nii --voxel-size t=500ms -o out.nii")
    assert nibabel.load("out.nii").header.get_zooms()[3] == 0.5
    np.testing.assert_array_equal(files.load_volume("out.nii"), poolcli.resample(series, shape=32, axes=3))
    run_cli("resample in.nii --voxel-size x=3,t=4s -o mixed.nii")
    assert nibabel.load("mixed.nii").header.get_zooms() == (3, 1, 1, 4)


def save_volume_with_missing_half(dtype, missing_value):
    array = np.full((24, 24, 24), 50, dtype)
    array[12:] = missing_value
    with h5py.File("in.h5", "w") as file:
        file["data"] = array
        file["data"].attrs["_FillValue"] = array.dtype.type(missing_value)
        file["data"].attrs["affine"] = np.eye(4)


@pytest.mark.parametrize("angle", [0, 20])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("method", METHODS)
def test_missing_voxels_stay_missing_and_only_outside_is_zero(method, dtype, angle):
    save_volume_with_missing_half(dtype, 9999)
    grid_affine = make_affine(1, [12] * 3) @ make_rotation(0, angle, angle) @ make_affine(0.9, [-16.2] * 3)
    grid = save_grid((37,) * 3, grid_affine)
    poolcli.resample_file("in.h5", "out.h5", like=grid, interpolation=method)
    poolcli.resample_file("in.h5", "tiled.h5", like=grid, interpolation=method, tile=7)
    result = files.load_volume("out.h5")
    np.testing.assert_allclose(files.load_volume("tiled.h5"), result, rtol=1e-5)
    positions = resampling.apply_matrix(grid_affine, np.indices(result.shape))
    distances = abs(positions - 11.5).max(axis=0)
    missing_value = np.nan if result.dtype.kind == "f" else 9999
    np.testing.assert_array_equal(result[distances > 12.01], 0)
    np.testing.assert_array_equal(result[(distances < 11.99) & (positions[0] > 13)], missing_value)
    tolerance = 2e-4 if method == "cubic" else 1e-5  # the prefilter reaches past the extrapolated part of the gap
    np.testing.assert_allclose(result[(distances < 11.99) & (positions[0] < 9.9)], 50, rtol=tolerance)


@pytest.mark.parametrize("method", ["nearest", "label"])
def test_scaled_input_without_outside_voxels_keeps_its_type(method):
    image = nibabel.Nifti1Image(np.arange(512, dtype="i2").reshape(8, 8, 8), np.eye(4))
    image.header.set_slope_inter(0.3, 0.1)  # 0 has no stored value
    nibabel.save(image, "in.nii")
    poolcli.resample_file("in.nii", "out.nii", shape=5, interpolation=method)
    assert nibabel.load("out.nii").get_data_dtype() == "i2"


def test_lost_labels_with_default_area_is_refused():
    files.save_volume("in.nii", files.make_noise((8, 8, 8)))
    with pytest.raises(poolcli.PoolError, match="label and nearest only, not with area"):
        poolcli.resample_file("in.nii", "out.nii", shape=4, lost_labels=True)
