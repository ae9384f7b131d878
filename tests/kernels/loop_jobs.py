"""Prints a digest of each job in a list that covers every loop. Tests run it under different kernels and CPUs."""

import hashlib
import sys
from typing import NamedTuple

import numpy as np

import poolcli

DEFAULT_SHAPE = (23, 31, 75)


class LoopJob(NamedTuple):
    """A call of `poolcli.pool` on a random array."""

    dtype: str
    reducer: str
    options: dict
    shape: tuple = DEFAULT_SHAPE
    has_uniform_regions: bool = False  # as in a label map


# A comment names the loops that the job is the first to use.
JOBS = [
    LoopJob("f8", "avg", {"kernel": 3, "stride": 2, "padding": 1}),  # outer-axis, strided row
    LoopJob("f8", "sum", {"kernel": 13, "stride": 1, "padding": 6}),  # scan, radix-4
    LoopJob("f2", "avg", {"kernel": 2, "ignore": 0}),  # direct
    LoopJob("u1", "mode", {"kernel": 2, "ceil": True}),
    LoopJob("f8", "avg", {"size": (5, 1, 2)}),  # horizontal
    LoopJob("f8", "avg", {"voxel_size": 1.7, "spacing": 1}),  # gather
    LoopJob("f8", "sum", {"kernel": 11, "stride": 1, "axes": 1}, shape=(23, 31, 3)),
    LoopJob("f4", "lp", {"kernel": 2, "power": 1.5}),
    LoopJob("u2", "mode", {"kernel": 4}),
    LoopJob("u4", "mode", {"voxel_size": 1.7, "spacing": 1, "ignore": 0}),
    LoopJob("f4", "median", {"kernel": 3, "stride": 1, "padding": 1}),
    LoopJob("u8", "avg", {"kernel": 2, "dtype": "same"}),
    LoopJob("i2", "min", {"kernel": 3, "stride": 2, "return_indices": True}),
    LoopJob("f4", "avg", {"kernel": 3, "stride": 2, "mask": np.random.default_rng(1).random(DEFAULT_SHAPE) < 0.6}),
    LoopJob("f8", "snr", {"global_": True, "axes": 0}),
    LoopJob("u1", "mode", {"kernel": (1, 2, 2)}, has_uniform_regions=True),
    LoopJob("u1", "mode", {"kernel": (1, 2, 2), "stride": (1, 1, 2)}, has_uniform_regions=True),
    LoopJob("f4", "max", {"kernel": (2, 3, 2), "ceil": True, "return_indices": True}),
    LoopJob("i2", "fraction", {"kernel": 2, "axes": 0, "labels": (1, 7), "ignore": 0}),
    LoopJob("u1", "percentile", {"kernel": 2, "q": 30, "ceil": True}),
    LoopJob("f4", "avg", {"voxel_size": 2.5, "spacing": 1, "axes": 2}),  # a separate value map, then gather
    LoopJob("f4", "avg", {"radius": 1.5}),  # direct, or shifted merge
    LoopJob("u1", "mode", {"radius": 1, "ignore": 0}),
    LoopJob("u2", "max", {"global_": True, "axes": 2}),  # horizontal, directly on the voxels
    LoopJob("i2", "mode", {"voxel_size": 5.3, "spacing": 1}),  # the mode by sorting
    LoopJob("f4", "mode", {"radius": 3}),  # sliding histogram
]


def run_job(job):
    """Return the arrays that `job` produces. With an index map, they include the unpooled array."""
    array = (np.random.default_rng(0).random(job.shape) * 9).astype(job.dtype)
    if job.has_uniform_regions:
        array = array.repeat(40, 2)[:, :30].repeat(3, 1)[:, :, 1:-1]
    options = dict(job.options)
    if not options.pop("return_indices", False):
        return [poolcli.pool(array, job.reducer, **options)]
    values, indices = poolcli.pool(array, job.reducer, return_indices=True, **options)
    return [values, indices, poolcli.unpool(values, indices, like=array, **options)]


def check_float16_conversion():
    """Compare conversions from and to float16 with NumPy's. A CPU without F16C does them in software."""
    all_values = np.arange(2**16, dtype="u2").view("f2")
    finite_values = all_values[np.isfinite(all_values)]
    widened = poolcli.pool(finite_values, "max", kernel=1, dtype="f4")
    assert widened.tobytes() == finite_values.astype("f4").tobytes()

    sorted_values = np.unique(finite_values).astype("f8")
    midpoints = (sorted_values[1:] + sorted_values[:-1]) / 2
    near_ties = np.concatenate([midpoints, midpoints * (1 + 1e-12), midpoints * (1 - 1e-12), [np.inf, -np.inf]])
    rounded = poolcli.pool(near_ties, "max", kernel=1, dtype="f2")
    assert rounded.tobytes() == near_ties.astype("f2").tobytes()


def print_digests(job_count):
    """Check the float16 conversions, then print one line for each of the first `job_count` jobs."""
    check_float16_conversion()
    for job in JOBS[:job_count]:
        result_bytes = b"".join(result.tobytes() for result in run_job(job))
        print(job.dtype, job.reducer, hashlib.sha256(result_bytes).hexdigest())


if __name__ == "__main__":
    print_digests(int(sys.argv[1]))
