"""Benchmarks of `pool` on dask arrays, on lists of arrays and on byte-swapped arrays. Each has the goal 2x."""

import os
from functools import partial
from unittest import mock

import dask.array
import numpy as np

import poolcli
from tests.benchmarks.peers import THREAD_COUNT
from tests.benchmarks.timing import Row, measure_best_times
from tests.support import files

MIN_SPEEDUP = 2
NUMPY_REDUCERS = {"avg": np.mean, "max": np.max, "std": partial(np.std, ddof=1)}


def make_dask_calls(reducer, kernel, shape, dtype, chunk_length):
    """Return calls that build and compute the same graph with poolcli and with `coarsen`, from chunks in memory."""
    array = dask.array.from_array(files.make_noise(shape, dtype), chunk_length).map_blocks(np.copy).persist()
    factors = dict.fromkeys(range(array.ndim), kernel)
    return (
        lambda: poolcli.pool(array, reducer, kernel=kernel).compute(num_workers=THREAD_COUNT),
        lambda: dask.array.coarsen(NUMPY_REDUCERS[reducer], array, factors, trim_excess=True).compute(
            num_workers=THREAD_COUNT
        ),
    )


def make_across_calls(reducer, array_count, shape, dtype):
    """Return calls that reduce a list of arrays voxel by voxel, with poolcli and with NumPy."""
    arrays = [files.make_noise(shape, dtype, seed) for seed in range(array_count)]
    return partial(poolcli.pool, arrays, reducer, across=True), partial(NUMPY_REDUCERS[reducer], arrays, axis=0)


def make_byte_swapped_calls(reducer, shape, dtype):
    """Return calls that halve a big-endian array with poolcli, and with NumPy axis by axis."""
    array = files.make_noise(shape, dtype).astype(np.dtype(dtype).newbyteorder(">"))
    combine = {"max": np.maximum, "avg": partial(np.add, dtype="f4")}[reducer]

    def halve_with_numpy():
        result = array
        for axis in range(array.ndim):
            leading_slices = (slice(None),) * axis
            result = combine(result[*leading_slices, ::2], result[*leading_slices, 1::2])
        return result / 2**array.ndim if reducer == "avg" else result

    return partial(poolcli.pool, array, reducer, kernel=2), halve_with_numpy


# By title: the peer's name, and a function that returns poolcli's call and the peer's.
JOBS = {
    "dask avg k=2, 512³ uint16 in 128³": ("coarsen", partial(make_dask_calls, "avg", 2, (512,) * 3, "u2", 128)),
    "dask max k=2, 256³ float32 in 32³": ("coarsen", partial(make_dask_calls, "max", 2, (256,) * 3, "f4", 32)),
    "dask avg k=3, 301³ float32 in 100³": ("coarsen", partial(make_dask_calls, "avg", 3, (301,) * 3, "f4", 100)),
    "dask max k=16, 8192² uint8 in 1024²": ("coarsen", partial(make_dask_calls, "max", 16, (8192,) * 2, "u1", 1024)),
    "dask avg k=4, 2048² float64 in 128²": ("coarsen", partial(make_dask_calls, "avg", 4, (2048,) * 2, "f8", 128)),
    "avg across 24 arrays, 128³ float32": ("NumPy", partial(make_across_calls, "avg", 24, (128,) * 3, "f4")),
    "max across 6 arrays, 256³ int16": ("NumPy", partial(make_across_calls, "max", 6, (256,) * 3, "i2")),
    "std across 200 arrays, 512² uint16": ("NumPy", partial(make_across_calls, "std", 200, (512,) * 2, "u2")),
    "max k=2, 256³ big-endian int16": ("NumPy", partial(make_byte_swapped_calls, "max", (256,) * 3, "i2")),
    "avg k=2, 256³ big-endian float32": ("NumPy", partial(make_byte_swapped_calls, "avg", (256,) * 3, "f4")),
}


def measure_rows(is_selected):
    """Yield a Row for each job whose title satisfies `is_selected`."""
    with mock.patch.dict(os.environ, {"POOLCLI_KERNELS": os.environ.get("POOLCLI_KERNELS", "tuned")}):
        for title in filter(is_selected, JOBS):
            peer, make_calls = JOBS[title]
            poolcli_call, peer_call = make_calls()
            np.testing.assert_allclose(poolcli_call(), peer_call(), rtol=1e-5, atol=1e-3)
            times = measure_best_times({"poolcli": poolcli_call, peer: peer_call})
            meets_goal = times[peer] >= MIN_SPEEDUP * times["poolcli"]
            yield Row(title, times["poolcli"], peer, times[peer], meets_goal=meets_goal)


def format_summary(rows):
    """Return a sentence on the goals that `rows` meet."""
    return f"Other kinds of array: {sum(row.meets_goal for row in rows)} of {len(rows)} rows meet their goal."
