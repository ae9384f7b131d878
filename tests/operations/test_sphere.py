"""A spherical window around every voxel."""

import math
import random

import numpy as np
import pytest

import poolcli
from poolcli.operations import rank as rank_operations
from poolcli.operations import sphere
from tests.support import cases, files, reference
from tests.support.commands import assert_cli_error, run_cli
from tests.support.settings import SEED_COUNT


def compute_reference(array, reducer, voxel_vectors, radius, axes, mask, ignored_values=(), **options):
    """Return the exact result of each sphere, and its first flat index. `voxel_vectors` has a column per axis."""
    indices = np.indices(array.shape).reshape(array.ndim, -1).T
    unpooled_indices = np.delete(indices, axes, axis=1)
    is_valid = (mask & ~np.isin(array, ignored_values)).ravel()
    results = []
    result_indices = []
    for center, unpooled_index in zip(indices, unpooled_indices, strict=True):
        distances = np.linalg.norm((indices - center)[:, axes] @ voxel_vectors.T, axis=1)
        is_inside = (distances <= radius + 1e-9) & (unpooled_indices == unpooled_index).all(axis=1)
        taps = np.flatnonzero(is_inside & is_valid)
        values = array.ravel()[taps].tolist() if mask[tuple(center)] else []
        result = reference.reduce_window(reducer, values, **options)
        matching_taps = [tap for tap, value in zip(taps, values, strict=False) if value == result or value != value]
        results.append(result)
        result_indices.append(matching_taps[0] if matching_taps else -1)
    return np.array(results, object).reshape(array.shape), np.reshape(result_indices, array.shape)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 48))
def test_sphere_with_random_options_equals_reference(seed, small_buffer_limits):
    rng = random.Random(seed)
    reducer = cases.REDUCERS[seed % len(cases.REDUCERS)]
    rank = rng.choice([2, 3, 3, 4])
    max_length = {2: 14, 3: 7, 4: 4}[rank]
    shape = [rng.randint(2, max_length) for _ in range(rank)]
    array = cases.make_array_with_ties(rng, shape, rng.choice(["u1", "i2", "f4"]))
    axes = sorted(rng.sample(range(rank), rng.randint(1, min(rank, 3))))
    options = cases.choose_reducer_options(rng, reducer)
    spacing = np.array(rng.choices([1, 1, 0.5, 2], k=rank))
    radius = rng.choice([1, 1.5, 2, 3])
    mask = np.random.default_rng(seed).random(array.shape) < (0.7 if seed % 5 < 2 else 2)
    exact, expected_indices = compute_reference(array, reducer, np.diag(spacing[axes]), radius, axes, mask, **options)
    options |= {"radius": f"{radius}mm", "spacing": spacing, "axes": axes, "fill": 9}
    if not mask.all():
        options["mask"] = mask

    if reducer in ("max", "min"):
        actual, actual_indices = poolcli.pool(array, reducer, return_indices=True, index_format="array", **options)
        np.testing.assert_array_equal(actual_indices, expected_indices)
    else:
        actual = poolcli.pool(array, reducer, **options)
    np.testing.assert_allclose(actual, reference.convert_results(exact, actual.dtype, 9), rtol=2e-7, atol=1e-12)


@pytest.mark.parametrize("reducer", ["avg", "std", "median", "mode"])
def test_sphere_with_tiles_is_byte_identical_to_untiled(reducer):
    array = np.random.default_rng(0).random((12, 17, 150)).round(1 if reducer == "mode" else 15)
    untiled = poolcli.pool(array, reducer, radius=2.3, threads=3)
    tiled = poolcli.pool(array, reducer, radius=2.3, tile=(5, 3, 41), threads=3)
    assert tiled.tobytes() == untiled.tobytes()


def set_min_sliding_taps(monkeypatch, tap_count):
    monkeypatch.setattr(rank_operations, "_MIN_SLIDING_FOOTPRINT_TAPS", tap_count)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 60))
def test_sliding_histogram_on_random_sphere_equals_reference_and_gathered_taps(seed, monkeypatch):
    rng = random.Random(seed)
    numpy_rng = np.random.default_rng(seed)
    shape = rng.choice([[rng.randint(5, 16), rng.randint(5, 16)], [rng.randint(5, 7) for _ in range(3)]])
    dtype = np.dtype(rng.choice("?bBhHiIlefd"))
    array = numpy_rng.integers(0, rng.choice([2, 5, 100]), shape).astype(dtype, order=rng.choice("CF"))
    if dtype.kind in "iu" and rng.random() < 0.5:
        array.flat[:2] = np.iinfo(dtype).min // 4, np.iinfo(dtype).max // 4
    if dtype.kind == "f":
        array[numpy_rng.random(shape) < 0.01] = rng.choice([np.nan, -0.0])
    axes = sorted(rng.sample(range(len(shape)), rng.randint(2, len(shape))))
    spacing = np.array(rng.choices([1, 1, 0.6, 2.5, 9], k=len(shape)))
    spacing[rng.choice(axes)] = 1
    radius = rng.choice([2, 3, 4.5, 20])
    reducer = rng.choice(["median", "mode", "percentile"])
    options = {"q": rng.choice([0, 25, 90, 100])} if reducer == "percentile" else {}
    mask = numpy_rng.random(shape) < rng.choice([0.6, 2])
    ignored_values = rng.choice([[], [1]])
    exact, _ = compute_reference(
        array, reducer, np.diag(spacing[axes]), radius, axes, mask, ignored_values=ignored_values, **options
    )
    options |= {"radius": f"{radius}mm", "spacing": spacing, "axes": axes, "ignore": ignored_values, "fill": 1}
    options |= rng.choice([{}, {"tile": 4}]) | ({} if mask.all() else {"mask": mask})

    set_min_sliding_taps(monkeypatch, math.inf)
    gathered = poolcli.pool(array, reducer, **options)
    set_min_sliding_taps(monkeypatch, 0)
    monkeypatch.delattr(sphere, "SphereRankReducer")  # so that a job that does not slide fails
    actual = poolcli.pool(array, reducer, memory="256M", **options)

    assert actual.tobytes() == gathered.tobytes()
    np.testing.assert_allclose(actual, reference.convert_results(exact, actual.dtype, 1), rtol=2e-7)


@pytest.mark.parametrize("min_sliding_taps", [0, math.inf])
@pytest.mark.parametrize("reducer", ["median", "mode"])
def test_sphere_above_kernel_tap_limit_equals_reference(reducer, min_sliding_taps, monkeypatch):
    set_min_sliding_taps(monkeypatch, min_sliding_taps)
    array = files.make_noise((66, 66), "u1") // 9
    samples = poolcli.pool(array, reducer, radius=37, select="0=:64")[::21, ::13]
    for (i, j), actual in np.ndenumerate(samples):
        is_inside = np.hypot(*(np.indices((64, 66)) - np.reshape([21 * i, 13 * j], (2, 1, 1)))) <= 37
        assert actual == reference.reduce_window(reducer, array[:64][is_inside].tolist())


def test_sphere_on_sheared_grid_is_round_in_world_coordinates():
    array = files.make_noise((7, 8, 6))
    affine = np.array([[0.9, 0, 0, 0], [0, 1.1, 0.8, 0], [0, 0, 1.5, 0], [0, 0, 0, 1]])
    run_cli("sum -o out.nii --radius 2.5mm", files.save_volume("in.nii.gz", array, affine=affine))
    exact, _ = compute_reference(array, "sum", affine[:3, :3], 2.5, [0, 1, 2], np.ones(array.shape, bool))
    np.testing.assert_array_equal(files.load_volume("out.nii"), exact.astype(int))


@pytest.mark.parametrize("reducer", ["median", "mode"])
def test_sliding_histogram_on_sheared_grid_equals_reference(reducer):
    array = files.make_noise((8, 9, 7)) % 6
    affine = np.array([[0.9, 0.7, 0, 0], [0, 1.1, 0.8, 0], [0, 0, 0.8, 0], [0, 0, 0, 1]])
    run_cli(f"{reducer} -o out.nii --radius 3.1mm", files.save_volume("in.nii.gz", array, affine=affine))
    exact, _ = compute_reference(array, reducer, affine[:3, :3], 3.1, [0, 1, 2], np.ones(array.shape, bool))
    np.testing.assert_array_equal(files.load_volume("out.nii"), exact.astype(float))


@pytest.mark.parametrize(("radius", "expected_message"), [("200", "--sliding"), ("2mm", "--spacing")])
def test_radius_too_large_or_without_spacing_is_rejected(radius, expected_message):
    np.lib.format.open_memmap("in.npy", "w+", "u1", (300, 300, 300))
    assert_cli_error("max in.npy -o out.npy --radius", radius, expected_message=expected_message)


@pytest.mark.parametrize("reducer", cases.REDUCERS)
def test_sphere_in_sections_equals_undivided_sphere(reducer, monkeypatch):
    rng = random.Random(reducer)
    array = cases.make_array_with_ties(rng, [9, 11, 10], "i2")
    options = cases.choose_reducer_options(rng, reducer) | {"radius": 4, "mask": files.make_noise(array.shape) > 20}
    if reducer == "max":
        options["return_indices"] = True
    expected = poolcli.pool(array, reducer, **options)
    set_min_sliding_taps(monkeypatch, math.inf)
    monkeypatch.setattr(sphere, "_MAX_UNDIVIDED_VOXELS", 1)
    monkeypatch.setattr(sphere, "_SECTION_BYTES", 4000)
    monkeypatch.setattr(sphere, "_GATHER_BYTES", 1)
    monkeypatch.setattr(sphere, "_GATHER_BATCH_VOXELS", 200)
    monkeypatch.setattr(sphere, "_MIN_GATHERED_WINDOWS", 1)
    np.testing.assert_allclose(poolcli.pool(array, reducer, **options), expected, rtol=1e-6)


@pytest.mark.parametrize("reducer", ["max", "avg", "std", "median", "mode"])
def test_sphere_with_largest_radius_has_a_plan_under_256m(reducer):
    np.lib.format.open_memmap("in.npy", "w+", "f4", (300, 300, 300))
    report = poolcli.pool_file("in.npy", "out.npy", reducer, radius=100, memory="256M", dry_run=True)
    assert report.plan["memory"] <= 256 * 2**20
