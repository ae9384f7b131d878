"""The array functions on dask arrays: lazy results that equal those for NumPy arrays, bit for bit."""

import itertools
import os
import random
import subprocess
import sys
import textwrap

import dask
import dask.array
import distributed
import h5py
import numpy as np
import pytest
import xarray

import poolcli
from poolcli.api import dask_chunks, dask_graphs
from tests.support import cases, files, grids, transforms
from tests.support.pooling import make_fitting_case, pool_case
from tests.support.settings import SEED_COUNT

VOLUME = np.random.default_rng(0).normal(size=(11, 14, 13))
MASK = VOLUME[::-1] > -0.5
IRREGULAR_CHUNKS = ((1, 6, 0, 4), (9, 2, 3), (5, 8))


@pytest.fixture(autouse=True)
def use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def forbid_computation():
    def reject_graph(*_arguments, **_keywords):
        raise AssertionError("a dask array was computed")

    return dask.config.set(scheduler=reject_graph)


def split_randomly(array, rng):
    """Return `array` as a dask array with up to four chunks of random lengths along each axis."""
    max_cut_count = 3 if array.ndim < 4 else 1
    cuts = [sorted({0, length, *rng.choices(range(length), k=rng.randint(0, max_cut_count))}) for length in array.shape]
    return dask.array.from_array(array, [tuple(np.diff(axis_cuts).tolist()) for axis_cuts in cuts])


def assert_computes_to(lazy, expected):
    """Assert that the dask array `lazy` declares the shape and type of `expected`, and that each chunk has its bits."""
    assert isinstance(lazy, dask.array.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    chunks = dask.compute(*lazy.to_delayed().flat)
    for chunk, slices in zip(chunks, dask.array.core.slices_from_chunks(lazy.chunks), strict=True):
        np.testing.assert_array_equal(chunk, expected[slices], strict=True)
        assert chunk.tobytes() == expected[slices].tobytes()


def pool_case_lazily(case, array, seed):
    rng = random.Random(seed)
    if "mask" in case.options and rng.random() < 0.7:
        case.options["mask"] = split_randomly(case.options["mask"].astype(rng.choice(["?", "u1", "i2", "f4"])), rng)
    with forbid_computation():
        return pool_case(case, split_randomly(array, rng))


@pytest.mark.parametrize(("kind", "seed"), list(itertools.product(cases.WINDOW_KINDS, range(SEED_COUNT // 5 or 8))))
def test_pool_random_job_and_chunks_matches_numpy_result(kind, seed, monkeypatch):
    if seed % 2:  # the code paths of large arrays
        monkeypatch.setattr(dask_graphs, "_MIN_UNUSED_CHUNK_BYTES", 1)
        monkeypatch.setattr(dask_chunks, "_MIN_TASK_COUNT", 1)
        monkeypatch.setattr(dask_graphs, "_MAX_STEP_BYTES", 64)
    case = make_fitting_case(f"{kind}{seed}", kind=kind, masked=seed % 3 == 0)
    array = np.ascontiguousarray(case.array)
    if array.dtype == "f8":
        array = array * np.random.default_rng(seed).random(array.shape)
    expected_results = pool_case(case, array)
    for result, expected in zip(pool_case_lazily(case, array, seed), expected_results, strict=True):
        assert_computes_to(result, expected)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 20))
def test_pool_windows_above_chunk_size_limit_match_reference(seed, monkeypatch):
    monkeypatch.setattr(dask_graphs, "_STATES_PER_MERGE", 2)
    case = make_fitting_case(seed, kind=["adaptive", "voxel", "shape", "fixed"][seed % 4], masked=seed % 3 == 0)
    with dask.config.set({"array.chunk-size": "64B"}):
        results = pool_case_lazily(case, case.array, seed)
    case.assert_matches(*dask.compute(*results))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        *[
            (poolcli.resample, {"interpolation": method, **grid})
            for method in ("area", "label", "nearest", "linear", "cubic")
            for grid in ({"shape": (25, 6, 13)}, {"shape": (9, 20, 8), "voxel_size": 1.7, "spacing": 1})
        ],
        (poolcli.resample, {"shape": 7, "mask": MASK}),
        (poolcli.calc, {"expression": "where(x > 0, x * y, 1)", "var": {"y": VOLUME[::-1]}, "mask": MASK}),
        (poolcli.calc, {"expression": "x - percentile(x, 30) / max(abs(x - min(x)))", "mask": MASK}),
        (poolcli.calc, {"expression": "(x - mean(x)) / std(x) + sum(x > 0)"}),
        (poolcli.pool, {"reducer": "min", "radius": 2, "then": ["max --radius 2", 'calc "input - x"']}),
        (
            poolcli.pool,
            {"reducer": "max", "kernel": 2, "then": ["resample --shape 9", "calc 'x > mean(x)'", "fraction -k 2"]},
        ),
        (poolcli.smooth, {"sigma": 1, "then": poolcli.Step("convert", mask=dask.array.from_array(MASK * 2, 4))}),
        (poolcli.smooth, {"sigma": (2, 0.5, 1)}),
        (poolcli.smooth, {"sigma": 1, "mask": MASK}),
        (poolcli.smooth, {"sigma": 1, "select": "0=3,2=2:12"}),
        (poolcli.pool, {"reducer": "avg", "radius": 2.5, "mask": MASK}),
        (poolcli.pool, {"reducer": "median", "radius": 2}),
        (
            poolcli.pool,
            {"reducer": "max", "kernel": 2, "crop_to": np.pad(np.ones((5, 4, 7)), [(3, 3), (5, 5), (1, 5)])},
        ),
        (poolcli.pool, {"reducer": "fraction", "labels": [0], "shape": 20, "voxel_size": 1, "spacing": 1}),
    ],
)
def test_function_irregular_chunks_matches_numpy_result(function, options):
    with forbid_computation():
        result = function(dask.array.from_array(VOLUME, IRREGULAR_CHUNKS), **options)
    assert_computes_to(result, function(VOLUME, **options))


def test_pool_large_global_window_matches_numpy_bits():
    array = np.random.default_rng(1).normal(size=(64, 64, 64))
    result = poolcli.pool(dask.array.from_array(array, 24), "avg", global_=True)
    assert_computes_to(result, poolcli.pool(array, "avg", global_=True))


@pytest.mark.parametrize("rotation", [np.eye(4), np.diag([-1, 1, 1, 1])[[1, 0, 2, 3]], grids.make_rotation(20, 5, -10)])
@pytest.mark.parametrize("has_warp", [False, True])
def test_resample_reference_grid_matches_numpy_result(rotation, has_warp, monkeypatch):
    monkeypatch.setattr(dask_chunks, "_MIN_CUBE_SIDE", 1)
    coordinates = {
        name: (name, np.arange(n) - n / 2, {"units": "mm"}) for name, n in zip("zyx", VOLUME.shape, strict=True)
    }
    array = xarray.DataArray(VOLUME, coordinates, tuple("zyx"))
    options = {"like": grids.save_grid((9, 12, 16), rotation @ grids.make_affine([1.3] * 3, [-7] * 3))}
    if has_warp:
        options["transform"] = transforms.save_nifti_field("warp.nii.gz", transforms.make_vectors())
    with forbid_computation():
        result = poolcli.resample(array.chunk(5), **options)
    assert_computes_to(result.data, poolcli.resample(array, **options).values)


@pytest.mark.parametrize("options", [{"across": True}, {"stack": "t", "kernel": 2}])
def test_pool_list_with_dask_array_is_lazy(options):
    arrays = [VOLUME, MASK, VOLUME.astype("f4") / 3]
    with forbid_computation():
        result = poolcli.pool([arrays[0], *(dask.array.from_array(array, 6) for array in arrays[1:])], "avg", **options)
    assert_computes_to(result, poolcli.pool(arrays, "avg", **options))


def test_pool_mask_in_file_or_hdf5_dataset_matches_numpy_result():
    series = np.stack([VOLUME, -VOLUME])
    expected = poolcli.pool(series, "avg", kernel=3, mask=MASK)
    with h5py.File(files.save_volume("gzip.h5", MASK.astype("u1"))) as file:
        for mask in (files.save_volume("c.npy", MASK), files.save_volume("mask.npz", MASK), file["volume"]):
            assert_computes_to(poolcli.pool(dask.array.from_array(series, 5), "avg", kernel=3, mask=mask), expected)


@pytest.mark.parametrize("index_format", ["flat", "array", "coords"])
def test_unpool_lazy_values_and_indices_matches_numpy_result(index_format):
    window = {"kernel": 3, "stride": 2, "padding": 1, "index_format": index_format}
    array = dask.array.from_array(VOLUME, IRREGULAR_CHUNKS)
    with forbid_computation():
        values, indices = poolcli.pool(array, "max", return_indices=True, **window)
        result = poolcli.unpool(values, indices, like=array, **window)
    assert_computes_to(result, poolcli.unpool(*dask.compute(values, indices), like=VOLUME, **window))


def test_pool_process_and_distributed_schedulers_match_numpy_result():
    def apply_functions(array):
        return [
            poolcli.smooth(array, sigma=1, mask=MASK, then="calc 'x - percentile(x - min(x), 50)' --ignore nan"),
            *poolcli.pool(array, "max", kernel=3, stride=2, return_indices=True, index_format="coords"),
        ]

    results = apply_functions(dask.array.from_array(VOLUME, 8))
    with distributed.Client(
        processes=False, protocol="tcp", host="127.0.0.1", n_workers=2, dashboard_address=None
    ) as client:
        for scheduler in ("threads", "processes", client):
            computed = dask.compute(*results, scheduler=scheduler, num_workers=1 if scheduler == "processes" else 2)
            for result, expected in zip(computed, apply_functions(VOLUME), strict=True):
                np.testing.assert_array_equal(result, expected, strict=True)


def test_keys_depend_only_on_input_and_options(capsys):
    script = textwrap.dedent("""
        import dask.array, numpy, poolcli
        array = dask.array.ones((8, 8), chunks=4)
        for _ in range(2):
            results = [
                poolcli.pool(array, "avg", kernel=2),
                poolcli.pool(array, "avg", kernel=2, ignore=1),
                poolcli.pool(array + 1, "avg", kernel=2),
                poolcli.pool(array, "avg", kernel=2, mask=numpy.eye(8)),
                poolcli.pool(array, "avg", kernel=2, mask=1 - numpy.eye(8)),
                poolcli.pool(array, "fraction", radius=2, labels=[1]),
                poolcli.pool(array, "fraction", radius=2, labels=[2]),
                poolcli.pool(array, "max", kernel=2, return_indices=True, index_format="coords")[1],
                poolcli.smooth(array, sigma=1),
                poolcli.smooth(array, sigma=1.01),
                poolcli.resample(array, shape=5),
                poolcli.calc(array, "x - mean(x)"),
                poolcli.calc(array, "x - std(x)"),
                poolcli.calc(array, "x - percentile(x + 1, 10)"),
                poolcli.calc(array, "x - percentile(x + 1, 20)"),
            ]
            dask.compute(*results)
            print(*(result.name for result in results))
    """)
    exec(script, {})
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    child_output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    lines = (capsys.readouterr().out + child_output).splitlines()
    assert len(set(lines)) == 1
    assert len(set(lines[0].split())) == len(lines[0].split())


@pytest.mark.parametrize(
    "options",
    [
        {"reducer": "max", "kernel": 2},
        {"reducer": "max", "kernel": "50%", "sliding": True},
        {"reducer": "avg", "global_": True},
        {"reducer": "avg", "global_": True, "axes": 0},
    ],
)
def test_pool_graph_grows_linearly_with_chunk_count(options):
    for side in (16, 48):
        array = dask.array.zeros((side * 1000, side * 1000), chunks=1000)
        window = {"kernel": side * 500 + 1} if options.get("sliding") else {}
        tasks = poolcli.pool(array, **options | window).dask.to_dict().values()
        assert sum(len(getattr(task, "dependencies", ())) for task in tasks) <= 20 * side**2


def test_pool_aligned_windows_keep_chunk_grid_and_read_only_their_chunk():
    computed_chunks = []

    def record_chunk(chunk, block_id=None):
        computed_chunks.append(block_id)
        return chunk

    array = dask.array.ones((24, 20), chunks=8).map_blocks(record_chunk, meta=np.empty((0, 0)))
    assert poolcli.smooth(array, sigma=1).chunks == array.chunks
    result = poolcli.pool(array, "sum", kernel=2)
    assert result.chunks == ((4, 4, 4), (4, 4, 2))
    assert result.blocks[1, 2].compute().tolist() == [[4, 4]] * 4
    assert computed_chunks == [(1, 2)]


LABELS = np.arange(1, 65).reshape(4, 4, 4).repeat(6, 0).repeat(6, 1).repeat(6, 2)


@pytest.mark.parametrize(
    ("make_result", "expected_message"),
    [
        (lambda array: poolcli.resample(array, shape=5), "looks like a label map.*interpolation='label'"),
        (
            lambda array: poolcli.pool(array, "avg", kernel=2, mask=array / 100),
            "array in mask: has the value .* and no 0",
        ),
        (lambda array: poolcli.calc(array, "x", then="resample --shape 5"), "looks like a label map"),
        (lambda array: poolcli.pool(array, "avg", kernel=2, mask=-array), "apply a threshold"),
        (lambda array: poolcli.pool(array, "sum", kernel=2, dtype="i1"), "does not fit.*a wider dtype"),
        (lambda array: poolcli.pool(dask.array.ma.masked_equal(array, 1), "max", kernel=2), "masked array"),
        (lambda array: poolcli.pool(array.map_blocks(lambda chunk: chunk[1:]), "max", kernel=2), "chunk of shape"),
        (lambda array: poolcli.pool(array.map_blocks(np.sqrt, dtype=int), "max", kernel=2), "chunk of type float64"),
    ],
)
def test_function_invalid_values_raise_when_computed(make_result, expected_message):
    with forbid_computation():
        result = make_result(dask.array.from_array(LABELS, 12))
    with pytest.raises(poolcli.PoolError, match=expected_message):
        result.compute()


def test_pool_unknown_chunk_sizes_raises_at_once():
    array = dask.array.arange(8)
    with pytest.raises(poolcli.PoolError, match="compute its chunk sizes"):
        poolcli.pool(array[array > 2], "max", kernel=2)
