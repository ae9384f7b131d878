"""Random jobs against the naive reference, in memory and through files."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

import poolcli
from poolcli.kernels.cpu import schedule
from tests.support import cases, files
from tests.support.pooling import check_in_memory, force_two_passes, make_fitting_case, pool_case
from tests.support.settings import SEED_COUNT

REDUCER_WINDOW_SEEDS = list(itertools.product(cases.REDUCERS, cases.WINDOW_KINDS, range(SEED_COUNT // 60 or 2)))
REDUCER_TYPES = list(itertools.product(cases.REDUCERS, cases.TYPES))
TUNED_REDUCER_WINDOWS = [("max", "sliding"), ("avg", "voxel"), ("std", "fixed"), ("mode", "adaptive")]
MAX_TWO_PASS_ATTEMPTS = 100


def check_random_file_job(seed):
    """Assert that a random job between random formats gives the reference result, and leaves no other file."""
    rng = random.Random(seed)
    dtype = rng.choice(["u1", "f4", ">i2"])
    case = make_fitting_case(
        seed, dtype=dtype, kind=rng.choice(["adaptive", *cases.WINDOW_KINDS]), masked=seed % 3 == 0
    )
    rank = case.array.ndim
    needs_spacing = "voxel_size" in case.options
    input_path = rng.choice([name for name in files.SOURCES if not (needs_spacing and ".np" in name)])
    # In the remaining cases, NIfTI would reorder the axes.
    output_names = [name for name in files.SINKS if ".nii" not in name or rank <= 3 or ".nii" in input_path]
    output_path = rng.choice(output_names)
    index_path = "indices_" + rng.choice(output_names)
    options = dict(case.options, threads=rng.choice([1, 2, 3]), indices=index_path if case.has_indices else None)
    if output_path.endswith((".h5", ".zarr")):
        options["chunks"] = [rng.randint(2, 9) for _ in range(rank)]
    files.save_volume(input_path, case.array, tuple(rng.randint(min(length, 2), length) for length in case.array.shape))
    if "mask" in options:  # NPY has no geometry, so the input's geometry and axis order do not affect the mask
        options["mask"] = files.save_volume(rng.choice(["mask.npz", "f_mask.npy"]), options["mask"])

    poolcli.pool_file(input_path, output_path, case.reducer, **options)

    values = files.load_volume(output_path).reshape(case.expected.shape)
    indices = files.load_volume(index_path).reshape(case.expected_indices.shape) if case.has_indices else None
    case.assert_matches(values, indices)
    expected_names = {input_path, output_path, options["indices"], options.get("mask")} - {None}
    assert {path.name for path in Path().iterdir()} == expected_names


def check_tiles_and_threads_keep_bits(seed, monkeypatch):
    """Assert that a random job gives the same bits with small kernel blocks, random tiles and several threads."""
    rng = random.Random(seed)
    case = make_fitting_case(seed, dtype=rng.choice(["f8", "f8", "u1"]))
    array = case.array
    if array.dtype == "f8":
        array = array * np.random.default_rng(seed).random(array.shape)
    array = np.asarray(array, order=rng.choice("CF"))
    expected = [result.tobytes() for result in pool_case(case, array)]
    monkeypatch.setattr(schedule, schedule.choose_block_shape.__name__, schedule.choose_block_shape.__wrapped__)
    for name in ("BLOCK_BYTES", "OVERLAP_BLOCK_BYTES", "WIDE_BLOCK_BYTES"):
        monkeypatch.setattr(schedule, name, 200)
    for thread_count in (1, 3):
        tile = [rng.choice([2, 3, 5, 40]) for _ in case.options["axes"]]
        assert [result.tobytes() for result in pool_case(case, array, tile=tile, threads=thread_count)] == expected


@pytest.fixture
def tuned_kernels(monkeypatch):
    """Use compiled kernels. Each job compiles for seconds, so its tests take a few seeds that no other test uses."""
    monkeypatch.setenv("POOLCLI_KERNELS", "tuned")


@pytest.mark.parametrize(("reducer", "window_kind", "seed"), REDUCER_WINDOW_SEEDS)
def test_pool_with_each_reducer_and_window_matches_reference(reducer, window_kind, seed):
    check_in_memory(cases.make_case(f"{reducer}{window_kind}{seed}", reducer, window_kind))


@pytest.mark.parametrize(("reducer", "dtype"), REDUCER_TYPES)
def test_pool_with_each_reducer_and_dtype_matches_reference(reducer, dtype):
    check_in_memory(cases.make_case(f"{reducer}{dtype}{SEED_COUNT}", reducer, dtype=dtype))


@pytest.mark.parametrize(("reducer", "window_kind", "seed"), REDUCER_WINDOW_SEEDS[:: 1 if SEED_COUNT else 2])
def test_pool_with_mask_matches_reference(reducer, window_kind, seed):
    check_in_memory(cases.make_case(f"masked {reducer}{window_kind}{seed}", reducer, window_kind, masked=True))


@pytest.mark.parametrize(("reducer", "window_kind"), TUNED_REDUCER_WINDOWS)
def test_pool_on_tuned_kernels_matches_reference(reducer, window_kind, tuned_kernels):
    check_in_memory(make_fitting_case(f"tuned {reducer}", reducer=reducer, kind=window_kind))


@pytest.mark.parametrize("seed", range(SEED_COUNT or 40))
def test_pool_with_any_tile_and_thread_count_gives_same_bits(seed, monkeypatch):
    check_tiles_and_threads_keep_bits(seed, monkeypatch)


def test_pool_on_tuned_kernels_with_any_tile_gives_same_bits(tuned_kernels, monkeypatch):
    check_tiles_and_threads_keep_bits(1_000_001, monkeypatch)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_pool_of_strided_view_matches_reference(seed):
    rng = random.Random(seed)
    case = make_fitting_case(seed, dtype="i2")
    order = rng.sample(range(case.array.ndim), case.array.ndim)
    strides = [rng.choice([1, 2, -1]) for _ in order]
    buffer = np.zeros([2 * case.array.shape[axis] + 1 for axis in order], "i2").transpose(np.argsort(order))
    strided_view = buffer[tuple(slice(None, None, stride) for stride in strides)]
    view = strided_view[tuple(map(slice, case.array.shape))]
    view[...] = case.array
    case.assert_matches(*pool_case(case, view))


@pytest.mark.parametrize("seed", range(SEED_COUNT or 90))
def test_pool_file_between_any_formats_in_small_steps_matches_reference(seed, small_buffer_limits):
    check_random_file_job(seed)


@pytest.mark.parametrize("seed", range(1_000_002, 1_000_006))
def test_pool_file_on_tuned_kernels_in_small_steps_matches_reference(seed, tuned_kernels, small_buffer_limits):
    check_random_file_job(seed)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 20))
def test_two_passes_with_random_options_match_reference(seed, small_buffer_limits, monkeypatch):
    rng = random.Random(seed)
    two_pass_executions = force_two_passes(monkeypatch)
    dtype = "i8" if seed % 4 == 0 else None
    for attempt in range(MAX_TWO_PASS_ATTEMPTS):
        window_kind = rng.choice(["fixed", "sliding", "adaptive"])
        case = make_fitting_case(f"{seed} {attempt}", kind=window_kind, dtype=dtype, masked=seed % 3 == 0)
        case.assert_matches(*pool_case(case, memory="256M", threads=rng.choice([1, 3])))
        if two_pass_executions:
            break
    assert two_pass_executions


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_two_passes_on_floats_give_same_bits_as_one_pass(seed, monkeypatch):
    rng = random.Random(seed)
    shape = [rng.randint(20, 40) for _ in range(3)]
    array = np.asarray(np.random.default_rng(seed).random(shape), order=rng.choice("CF"))
    options = {"kernel": [rng.choice([3, 7, 9, 17]) for _ in range(3)], "stride": 1, "padding": "same"}
    options |= rng.choice([{}, {"dilation": 2}, {"mask": array > 0.3}, {"stride": (2, 1, 2)}])
    reducer = rng.choice(["avg", "std", "lp"])
    expected = poolcli.pool(array, reducer, **options)
    two_pass_executions = force_two_passes(monkeypatch)
    assert poolcli.pool(array, reducer, memory="256M", **options).tobytes() == expected.tobytes()
    assert two_pass_executions


@pytest.mark.parametrize("seed", range(SEED_COUNT or 24))
def test_unpool_with_random_windows_scatters_values_to_their_indices(seed, small_buffer_limits):
    rng = random.Random(seed)
    case = make_fitting_case(seed, reducer="max", dtype="u1", kind=rng.choice(["fixed", "adaptive", "voxel"]))
    spacing = [1] * case.array.ndim
    window_options = {name: value for name, value in case.options.items() if name not in ("ignore", "dtype", "fill")}
    window_options.setdefault("index_format", "flat")
    pool_options = window_options | {"return_indices": True, "spacing": spacing, "ignore": case.options.get("ignore")}
    _, indices = poolcli.pool(case.array, "max", **pool_options)
    _, array_indices = poolcli.pool(case.array, "max", **pool_options | {"index_format": "array"})
    values = np.random.default_rng(seed).integers(1, 200, case.expected.shape).astype("u1")
    expected = np.zeros(case.array.shape, "u1")
    for value, index in zip(values.flat, array_indices.flat, strict=True):
        if index >= 0:
            expected.flat[index] = value

    actual = poolcli.unpool(np.asfortranarray(values), indices, like=case.array, spacing=spacing, **window_options)
    np.testing.assert_array_equal(actual, expected)

    values_path = files.save_volume(rng.choice(["c.npy", "f.npy", "gzip.h5", "in.npz"]), values)
    index_path = files.save_volume(rng.choice(["indices.npy", "lzf.h5"]), indices)
    output_path = rng.choice(["out.npy", "out.h5"])
    reference_path = files.save_volume("plain.h5", case.array)
    poolcli.unpool_file(values_path, output_path, indices=index_path, like=reference_path, **window_options)
    np.testing.assert_array_equal(files.load_volume(output_path), expected)
