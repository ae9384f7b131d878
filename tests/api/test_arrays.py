"""`pool` on arrays of every kind, and its effect on the calling process."""

import multiprocessing
import random
import subprocess
import sys

import dask.array
import h5py
import numpy as np
import pytest
import xarray
import zarr

import poolcli
from poolcli.api import blockwise, in_memory
from tests.support import cases, files
from tests.support.commands import measure_python_peak
from tests.support.pooling import check_in_memory
from tests.support.settings import SEED_COUNT

VOLUME = files.make_noise((12, 18, 20))
POOLED_VOLUME = files.split_into_windows(VOLUME, 2).max(-1)


@pytest.mark.parametrize(
    ("array", "options", "expected_message"),
    [
        (np.zeros(4, "c8"), {"kernel": 2}, "complex"),
        (np.array(["a", "b"]), {"kernel": 2}, "text"),
        (np.array([None, 1]), {"kernel": 2}, "object"),
        (np.zeros((4, 0)), {"kernel": 2}, "empty axis"),
        (np.float32(1), {"kernel": 1}, "0 axes"),
        (np.ma.masked_equal([1, 2], 1), {"kernel": 2}, "masked"),
        ([np.ma.masked_equal([1, 2], 1)] * 2, {"kernel": 2}, "masked"),
        (np.zeros(4), {"kernel": 2, "mask": np.ma.masked_equal([1, 2, 3, 4], 1)}, "array in mask: .*masked"),
        (np.zeros(4), {"kernel": 5}, "does not fit"),
        (np.zeros(4), {"kernel": 2.5}, "whole numbers"),
        (np.zeros(4), {"voxel_size": 2}, "no spacing"),
        (np.zeros((4, 4, 4)), {"kernel": 2, "axes": "SI"}, "no orientation"),
        (np.zeros((4, 4, 4)), {"size": 10**5}, "does not fit in memory"),
        (np.zeros(4), {"kernal": 2}, "no such option"),
    ],
)
def test_pool_invalid_array_or_option_raises_pool_error(array, options, expected_message):
    with pytest.raises(poolcli.PoolError, match=expected_message):
        poolcli.pool(array, "max", **options)


def test_pool_masked_array_without_masked_elements_returns_masked_array():
    result = poolcli.pool(np.ma.masked_equal([1, 2, 4, 3], 0), "max", kernel=2)
    assert isinstance(result, np.ma.MaskedArray)
    assert result.tolist() == [2, 4]


def test_pool_repeated_call_uses_its_own_array_and_options():
    first = files.make_noise((8, 8), seed=1)
    second = files.make_noise((8, 8), seed=2)
    for array, kernel in ((first, [2, 2]), (second, [2, 2]), (second, [2, 4]), (second.T, [2, 4])):
        np.testing.assert_array_equal(
            poolcli.pool(array, "max", kernel=kernel), files.split_into_windows(array, kernel).max(-1)
        )


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(in_memory, "_prepared", {})
    monkeypatch.setattr(in_memory, "_MAX_FULL_COPY_BYTES", 0)
    monkeypatch.setattr(blockwise, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(blockwise, "_MIN_COPY_BYTES", 0)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 15))
def test_pool_byte_swapped_array_in_blocks_matches_reference(seed, small_blocks):
    check_in_memory(cases.make_case(seed, dtype=[">i2", ">f4"][seed % 2]))


@pytest.mark.parametrize("reducer", cases.REDUCERS)
def test_pool_across_arrays_in_blocks_matches_engine(reducer, small_blocks):
    rng = random.Random(reducer)
    dtype = rng.choice(["f8", ">i2", "u1"])
    arrays = [cases.make_array_with_ties(rng, (5, 6, 7), dtype) for _ in range(5)]
    options = cases.choose_reducer_options(rng, reducer) | rng.choice([{}, {"ignore": 0}])
    expected = poolcli.pool(arrays, reducer, across=True, memory="64M", **options)
    np.testing.assert_array_equal(poolcli.pool(arrays, reducer, across=True, **options), expected, strict=True)


def _pool_ones(_):
    return poolcli.pool(np.ones((128, 128, 128), "u1"), "sum", kernel=2, threads=2).max()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pool_after_fork_returns_correct_result():
    assert _pool_ones(0) == 8
    with multiprocessing.get_context("fork").Pool(1) as workers:
        assert workers.apply_async(_pool_ones, [0]).get(60) == 8


def test_pool_import_and_call_change_no_global_state():
    script = """
import gc, os, signal, sys, warnings, numpy
get_state = lambda: (dict(os.environ), signal.getsignal(2), signal.getsignal(15), gc.get_threshold(), numpy.geterr())
state_before = get_state()
import poolcli
poolcli.pool(numpy.ones(4), "max", kernel=2)
assert get_state() == state_before
assert sys.modules.keys().isdisjoint(["numba", "dask", "xarray", "torch", "numpy.ma"])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_pool_equal_option_of_another_type_is_validated_again():
    booleans = np.array([False, True, False, False])
    assert poolcli.pool(booleans, "min", kernel=2).tolist() == [False, False]
    assert poolcli.pool(booleans, "min", kernel=2, ignore=False).tolist() == [True, False]
    poolcli.pool(booleans, "min", kernel=[2])
    for kernel in (2.0, [2.0], np.float32(2), np.array([2.0])):
        with pytest.raises(poolcli.UsageError, match="whole numbers"):
            poolcli.pool(booleans, "min", kernel=kernel)


def generate_lazy_arrays():
    with h5py.File(files.save_volume("gzip.h5", VOLUME)) as file:
        yield file["volume"]
    yield zarr.open_array(files.save_volume("v3.zarr", VOLUME))
    yield dask.array.from_array(VOLUME, chunks=((5, 7), 6, 20))
    yield xarray.DataArray(dask.array.from_array(VOLUME, chunks=5))
    xarray.DataArray(VOLUME, name="v").to_netcdf("in.nc")
    with xarray.open_dataarray("in.nc") as array:
        yield array


def test_functions_lazy_array_input_matches_numpy_result(small_buffer_limits):
    for array in generate_lazy_arrays():
        result = poolcli.pool(array, "max", kernel=2)
        assert type(result) is (np.ndarray if isinstance(array, h5py.Dataset | zarr.Array) else type(array))
        np.testing.assert_array_equal(result, POOLED_VOLUME, strict=True)
        poolcli.pool_file(array, "out.nii", "max", voxel_size=4, spacing=2, force=True)
        np.testing.assert_array_equal(files.load_volume("out.nii"), POOLED_VOLUME)
        poolcli.pyramid_file(array, "out.h5", "max", levels=1, force=True)
        np.testing.assert_array_equal(files.load_volume("out.h5:/s1"), POOLED_VOLUME)


def test_pool_file_output_that_backs_input_array_is_rejected():
    with h5py.File(files.save_volume("gzip.h5", VOLUME)) as file:
        arrays = {
            "gzip.h5:/volume": file["volume"],
            "v3.zarr": zarr.open_array(files.save_volume("v3.zarr", VOLUME)),
            "c.npy": np.load(files.save_volume("c.npy", VOLUME), mmap_mode="r"),
        }
        for output, array in arrays.items():
            with pytest.raises(poolcli.PoolError, match="never replaced"):
                poolcli.pool_file(array, output, "max", kernel=2, force=True)


def test_pool_file_update_with_array_input_never_skips():
    for value in (1, 2):
        assert poolcli.pool_file(np.full(4, value), "out.npy", "max", kernel=2, update=True).status == "ok"
    assert files.load_volume("out.npy").tolist() == [2, 2]


def test_pool_xarray_dimensions_name_axes():
    array = xarray.DataArray(VOLUME, dims=("y", "time", "x"))
    assert poolcli.pool(array, "max", kernel=2).shape == (6, 18, 10)
    np.testing.assert_array_equal(poolcli.pool(array, "max", global_=True, axes="time"), VOLUME.max(1, keepdims=True))


@pytest.mark.parametrize("array_expression", ["stored", "dask.array.from_zarr(stored)"])
def test_pool_lazy_array_stays_under_memory_limit(array_expression):
    stored = zarr.create_array("in.zarr", shape=(640, 768, 768), chunks=(64, 256, 256), dtype="i2", fill_value=3)
    stored[-1, -1, -1] = 9
    script = f"""
import dask.array, numpy, poolcli, zarr
stored = zarr.open_array("in.zarr")
dask.config.set(num_workers=2)
result = numpy.asarray(poolcli.pool({array_expression}, "max", kernel=8, memory="64M"))
assert result.shape == (80, 96, 96)
assert result.sum() == 3 * result.size + 6
"""
    assert measure_python_peak(script) < 300 * 2**20


@pytest.mark.filterwarnings("ignore:.*fork")
def test_unpool_fork_during_compilation_succeeds_in_child():
    script = """
import os, signal, threading, numpy, poolcli
from poolcli.kernels.cpu.jit import compiler_client

started = threading.Event()
forked = threading.Event()
compile_all = compiler_client.compile_all

def compile_after_fork(*arguments):
    started.set()
    forked.wait()
    return compile_all(*arguments)

compiler_client.compile_all = compile_after_fork
os.environ.update(POOLCLI_KERNELS="tuned", POOLCLI_CACHE_DIR="cache")
run_unpool = lambda: poolcli.unpool([5], [1], shape=2, kernel=2).tolist()
thread = threading.Thread(target=run_unpool)
thread.start()
assert started.wait(60)
if not (child := os.fork()):
    signal.alarm(120)
    forked.set()
    os._exit(run_unpool() != [0, 5])
forked.set()
thread.join()
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_kernel_linking_across_huge_allocation_succeeds():
    script = """
import ctypes, mmap, numpy, poolcli
poolcli.pool(numpy.ones(8, "u1"), "max", kernel=2)
huge_array = numpy.empty(5 * 2**30, "u1")
pages = []
get_address = lambda page: ctypes.addressof(ctypes.c_char.from_buffer(page))
for _ in range(2**20):  # fills every gap in the address space above the array
    page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
    if get_address(page) < huge_array.ctypes.data:
        break
    pages.append(page)
for freed_page in pages[:FREE_PAGE_COUNT]:
    freed_page.close()
assert poolcli.pool(numpy.ones(4, "f4"), "lp", kernel=4, power=0.5).tolist() == [16]
"""
    for free_page_count in (1, 2, 3, 5):
        subprocess.run([sys.executable, "-c", script.replace("FREE_PAGE_COUNT", str(free_page_count))], check=True)


@pytest.mark.parametrize("window", [{"radius": 1}, {"radius": 3}, {"kernel": 2, "tile": 2}, {"kernel": 2}])
def test_pool_list_mutated_after_call_does_not_affect_cache(window):
    array = np.arange(128, dtype="u1").reshape(4, 4, 8) % 3
    labels = [1]
    expected = poolcli.pool(array, "fraction", labels=labels, **window)
    labels[0] = 2
    np.testing.assert_array_equal(poolcli.pool(array, "fraction", labels=[1], **window), expected)


def test_pool_same_value_under_another_keyword_is_not_served_from_cache():
    array = np.arange(6)
    assert poolcli.pool(array, "max", kernel=2).tolist() == [1, 3, 5]
    assert poolcli.pool(array, "max", size=2).tolist() == [2, 5]
