"""In-memory benchmarks of poolcli.pool against the peers and a memory-bandwidth floor."""

import math
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np

import poolcli
from poolcli.kernels.cpu.jit import store
from poolcli.kernels.cpu.jit.loader import get_vector_bytes
from tests.benchmarks.peers import PEERS, THREAD_COUNT, Job, get_imaging_peers, get_unpooling_peers
from tests.benchmarks.resampling_jobs import measure_array_rows
from tests.benchmarks.table_jobs import measure_table_rows
from tests.benchmarks.timing import Row, measure_best_times, time_call
from tests.support import files

SMALL = (32,) * 3
MEDIUM = (128,) * 3
LARGE = (256,) * 3
HUGE = (512,) * 3
ODD = (181, 217, 181)
LARGE_ODD = (301, 353, 317)
LARGE_PLANE = (5477, 6211)
FIRST_CALL_COUNT = 6


def make_sliding_options(kernel, **extra_options):
    """Return the options of a stride-1 window that preserves the shape."""
    return {"kernel": kernel, "stride": 1, "padding": kernel // 2, **extra_options}


def list_jobs():
    """Yield every Job of the table."""
    halve = {"kernel": 2}
    overlap = {"kernel": 3, "stride": 2, "padding": 1}
    for reducer in ("max", "avg"):
        yield from (Job(shape, "u2", reducer, halve) for shape in (SMALL, MEDIUM, HUGE, ODD))
        yield from (Job(LARGE, dtype, reducer, halve) for dtype in ("u1", "i4", "u8", "f2", "f4", "f8"))
        yield from (Job(LARGE, "i2", reducer, {"kernel": kernel}) for kernel in (3, 4, 5, 8))
        yield from (Job(shape, "f4", reducer, overlap) for shape in (SMALL, MEDIUM, LARGE))
        yield Job(ODD, "u1", reducer, overlap)
        yield Job(MEDIUM, "u1", reducer, halve)
        yield Job(LARGE, "f4", reducer, halve, "F")
        yield from (Job(LARGE, "f4", reducer, make_sliding_options(kernel)) for kernel in (3, 7, 15, 31))
        yield from (Job(ODD, "u1", reducer, make_sliding_options(kernel)) for kernel in (3, 7, 31))
        yield Job(LARGE, "f4", reducer, {"kernel": 3, "stride": 2, "dilation": 2})
        yield Job((4096, 4096), "f4", reducer, halve)
        yield Job((64, 512, 512), "u2", reducer, overlap | {"axes": (1, 2)})
        yield from (
            Job((2**24,), "f4", reducer, options) for options in (halve, {"kernel": 8}, make_sliding_options(31))
        )
        yield Job((*ODD, 3), "u1", reducer, halve | {"axes": (0, 1, 2)})
        yield Job((64, 96, 96, 32), "f4", reducer, halve | {"axes": (0, 1, 2)})
        yield from (Job((1024, 1024, row), "i2", reducer, halve | {"axes": (0, 1, 2)}) for row in (4, 15))
        yield Job(LARGE, "u2", reducer, halve | {"ignore": 0})
        yield from (Job(LARGE, "f4", reducer, {"size": size}) for size in (100, 7))
        yield from (Job(shape, dtype, reducer, {"size": 1}) for shape, dtype in ((MEDIUM, "f4"), (HUGE, "u1")))
        yield from (Job(LARGE, "i2", reducer, {"size": 1, "axes": (axis,)}) for axis in range(3))
        yield Job(ODD, "u1", reducer, {"size": 1, "axes": (2,)})
        yield Job(LARGE, "i2", reducer, {"voxel_size": 1.5, "spacing": 1})
        yield Job(ODD, "i2", reducer, {"voxel_size": 2.5, "spacing": 1, "axes": (2,)})
        yield Job((2000, 2100, 3), "u1", reducer, {"kernel": 16, "axes": (0, 1)})
    yield Job(LARGE, "u1", "avg", halve | {"dtype": "same"})
    yield Job(LARGE, "i2", "min", halve)
    yield Job(LARGE, "u2", "sum", halve)
    yield Job(LARGE, "f4", "lp", halve)
    yield Job(LARGE, "f4", "lp", halve | {"power": 1.5})
    indices = {"return_indices": True}
    yield from (Job(LARGE, dtype, "max", halve | indices) for dtype in ("u1", "f4", "f8"))
    yield from (
        Job(ODD, "f4", "max", options | indices) for options in (overlap, make_sliding_options(3), {"size": 50})
    )
    yield from (Job(LARGE, "i2", "max", {"size": 1, "axes": (axis,)} | indices) for axis in (0, 2))
    yield from (Job(LARGE, dtype, "mode", halve) for dtype in ("u1", "u4", "u8"))
    yield from (Job(LARGE, "u4", "mode", {"kernel": kernel}) for kernel in (3, 4, 8))
    yield from (Job(shape, "u2", "mode", halve) for shape in (SMALL, MEDIUM))
    yield from (Job(LARGE, "u2", "median", {"kernel": kernel}) for kernel in (2, 3, 5))
    yield Job(MEDIUM, "f4", "median", {"kernel": 3, "stride": 1})
    yield from (Job(LARGE, "f4", "median", {"size": 1, "axes": (axis,)}) for axis in (0, 2))
    yield from (Job(LARGE_ODD, "i2", reducer, halve) for reducer in ("max", "avg", "std", "median"))
    for reducer in ("max", "avg"):
        yield from (Job(LARGE_ODD, dtype, reducer, halve) for dtype in ("u1", "f4"))
        yield from (
            Job(LARGE_ODD, "i2", reducer, options) for options in ({"kernel": 3}, overlap, make_sliding_options(7))
        )
        yield Job(LARGE_ODD, "f4", reducer, make_sliding_options(3))
        yield Job(LARGE_PLANE, "u2", reducer, halve)
    yield Job(LARGE_ODD, "f4", "max", halve | indices)
    yield Job(LARGE_ODD, "u4", "mode", halve)
    yield from (Job(LARGE_ODD, "u8", "mode", {"kernel": kernel}, is_segmented=True) for kernel in (2, (1, 2, 2)))
    yield from (Job(LARGE, dtype, "std", {"size": 1, "axes": (0,)}) for dtype in ("i2", "f4"))
    yield Job(LARGE, "f4", "var", {"kernel": 4})
    yield Job(LARGE, "u2", "percentile", {"kernel": 4, "q": 90})
    yield Job(LARGE, "u1", "fraction", halve | {"labels": 3})
    yield Job(LARGE, "i2", "avg", halve | {"mask": True})
    yield from (Job(ODD, "i2", reducer, {"radius": 3}) for reducer in ("max", "avg"))
    yield from (Job(ODD, dtype, "max", {"radius": 1}) for dtype in ("u1", "f4"))
    yield from (Job(LARGE, dtype, "avg", {"radius": 1}) for dtype in ("i2", "f4"))
    yield from (Job(LARGE, "f4", "unpool", options) for options in (halve, overlap))


def format_title(job):
    """Return the row title of `job`."""
    templates = {"kernel": "k={}", "stride": "s={}", "padding": "p={}", "dilation": "d={}", "return_indices": "indices"}
    templates["mask"] = "masked"
    options = [
        templates.get(name, name + "={}").format(value) for name, value in job.options.items() if name != "spacing"
    ]
    shape = f"{job.shape[0]}³" if len(set(job.shape)) == 1 and len(job.shape) == 3 else "x".join(map(str, job.shape))
    text = " ".join([job.reducer, *options]).replace(", ", ",").replace(",)", ")").replace("size=1 ", "global ")
    text = text.removesuffix("size=1") + "global" * text.endswith("size=1")
    return (
        f"{text}, {shape} {np.dtype(job.dtype).name}" + " Fortran" * (job.order == "F") + " segments" * job.is_segmented
    )


def are_results_equal(job, poolcli_result, peer_result):
    """Return whether both results are equal, apart from the peer's rounding and tie-breaking."""
    poolcli_result, peer_result = (
        result[0] if isinstance(result, tuple) else result for result in (poolcli_result, peer_result)
    )
    if poolcli_result.shape != peer_result.shape:
        return False
    if job.reducer == "mode":
        windows = files.split_into_windows(job.array, job.factors)
        return np.array_equal(*((windows == result[..., None]).sum(-1) for result in (poolcli_result, peer_result)))
    if job.reducer == "median" and peer_result.dtype.kind != "f":  # tensorstore takes the lower of the middle two
        return (peer_result <= poolcli_result).all() and (poolcli_result - peer_result).mean() < 20
    tolerance = (
        1
        if job.reducer == "avg"
        and "f" not in (peer_result.dtype.kind, poolcli_result.dtype.kind + peer_result.dtype.kind)
        else 0
    )
    return np.allclose(
        poolcli_result.astype("f8"), peer_result.astype("f8"), 2e-3 if job.dtype == "f2" else 1e-4, tolerance
    )


def make_memory_floor(inputs, outputs, executor):
    """Return a function in which the same threads only read `inputs` and fill new arrays the size of `outputs`."""
    input_bytes = [array.ravel("K").view("u1") for array in inputs]
    part_count = THREAD_COUNT if sum(array.nbytes for array in (*inputs, *outputs)) > 2**20 else 1

    def get_part(array, part_index):
        return array[len(array) * part_index // part_count : len(array) * (part_index + 1) // part_count]

    def call():
        new_outputs = [np.empty(output.nbytes, "u1") for output in outputs]

        def process_part(part_index):
            for array in input_bytes:
                get_part(array, part_index).max()
            for array in new_outputs:
                get_part(array, part_index).fill(1)

        futures = [executor.submit(process_part, part_index) for part_index in range(1, part_count)]
        process_part(0)
        for future in futures:
            future.result()

    return call


def make_poolcli_call(job):
    """Return the poolcli call of `job`, and the arrays that it reads."""
    if job.reducer == "unpool":
        inputs = poolcli.pool(job.array, "max", return_indices=True, **job.options)
        return partial(poolcli.unpool, *inputs, shape=job.shape, **job.options), inputs
    masks = {"mask": job.mask} if job.has_option("mask") else {}
    return partial(poolcli.pool, job.array, job.reducer, **job.options | masks), [job.array, *masks.values()]


def restrict_to_avx2():
    """Make this process compile its kernels for x86-64-v3."""
    features = ",".join(f"+{feature}" for feature in store.get_prebuilt_targets()["x86-64-v3"])
    os.environ.update(NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES=features)


def time_poolcli(job):
    """Return the best seconds of poolcli on `job`, after one warm-up call."""
    poolcli_call, _ = make_poolcli_call(job)
    poolcli_call()
    return measure_best_times({"poolcli": poolcli_call})["poolcli"]


def time_first_calls(job, cache_directory):
    """Return the best seconds of the first calls of `job` in this process, which must be new, with an empty cache."""
    os.environ.update(POOLCLI_KERNELS="", POOLCLI_CACHE_DIR=cache_directory)
    poolcli_call, _ = make_poolcli_call(job)
    return min(time_call(poolcli_call)[0] for _ in range(FIRST_CALL_COUNT))


def measure_first_calls(job):
    """Return `time_first_calls` of a new process."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(time_first_calls, job, cache_directory).result()


def measure_job(job, executor, avx2_process):
    """Time `job` in poolcli and in each peer that gives the same result, and return a Row."""
    # Most laptops lack AVX-512, so a CPU that has it must meet the goal without it too.
    avx2_seconds = avx2_process.submit(time_poolcli, job).result() if get_vector_bytes() > 32 else None
    poolcli_call, inputs = make_poolcli_call(job)
    if job.reducer == "unpool":
        peers = get_unpooling_peers(job, *inputs)
    else:
        peers = get_imaging_peers(job) or {name: call for name, make_call in PEERS.items() if (call := make_call(job))}
    poolcli_result = poolcli_call()
    first_times = {}
    for name, call in peers.items():
        seconds, peer_result = time_call(call)
        if are_results_equal(job, poolcli_result, peer_result):
            first_times[name] = seconds
    if not first_times:
        raise AssertionError(f"{format_title(job)}: no peer gives poolcli's result")
    min_seconds = min(first_times.values())
    fastest_peers = {name: peers[name] for name, seconds in first_times.items() if seconds < max(3 * min_seconds, 0.02)}
    outputs = poolcli_result if isinstance(poolcli_result, tuple) else [poolcli_result]
    times = measure_best_times(
        {
            "poolcli": poolcli_call,
            "floor": make_memory_floor(inputs, outputs, executor),
            **(fastest_peers if min_seconds < 1 else {}),
        }
    )
    poolcli_seconds = times.pop("poolcli")
    floor_seconds = times.pop("floor")
    peer, peer_seconds = min((first_times | times).items(), key=lambda item: item[1])
    worst_seconds = max(poolcli_seconds, avx2_seconds or 0)
    if job.shape == SMALL:
        meets_goal = worst_seconds <= peer_seconds + 2e-4
    else:
        meets_goal = peer_seconds >= 2 * worst_seconds or worst_seconds <= 1.3 * floor_seconds
    return Row(
        format_title(job),
        poolcli_seconds,
        peer,
        peer_seconds,
        floor_seconds,
        meets_goal=meets_goal,
        cold_seconds=measure_first_calls(job) if job.shape in (ODD, LARGE_ODD, LARGE_PLANE) else None,
        avx2_seconds=poolcli_seconds if get_vector_bytes() == 32 else avx2_seconds,
    )


def measure_rows(is_selected):
    """Yield a Row for each job whose title satisfies `is_selected`."""
    # Repeated calls switch to the tuned kernels automatically, but only after a second or two.
    tier = {"POOLCLI_KERNELS": os.environ.get("POOLCLI_KERNELS", "tuned")}
    avx2_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), restrict_to_avx2)
    with ThreadPoolExecutor(THREAD_COUNT) as executor, avx2_process, mock.patch.dict(os.environ, tier):
        for job in list_jobs():
            if is_selected(format_title(job)):
                yield measure_job(job, executor, avx2_process)
    yield from measure_array_rows(is_selected)
    yield from measure_table_rows(is_selected)


def compute_mean_speedup(rows):
    """Return the geometric mean of the speedups of `rows`."""
    return statistics.geometric_mean(row.speedup for row in rows) if rows else math.nan


def format_summary(rows):
    """Return a sentence on the goals that `rows` meet and their mean speedups."""
    large_rows = [row for row in rows if " 32³" not in row.title]
    odd_rows = [
        row for row in rows if any("x".join(map(str, shape)) in row.title for shape in (LARGE_ODD, LARGE_PLANE))
    ]
    goal_text = f"In memory: {sum(row.meets_goal for row in rows)} of {len(rows)} rows meet their goal"
    large_speedup = compute_mean_speedup(large_rows)
    odd_speedup = compute_mean_speedup(odd_rows)
    speedup_text = f"{large_speedup:.1f}x from 128³ up, "
    speedup_text += f"and {odd_speedup:.1f}x on the {len(odd_rows)} odd ones of 34 Mvoxel"
    summary = f"{goal_text}. The geometric mean over the fastest peer is {speedup_text}."
    if cold_speedups := [row.peer_seconds / row.cold_seconds for row in rows if row.cold_seconds]:
        summary += f" In a process's first calls it is {statistics.geometric_mean(cold_speedups):.1f}x"
        summary += f" on {len(cold_speedups)} rows, and at worst {min(cold_speedups):.1f}x."
    return summary
