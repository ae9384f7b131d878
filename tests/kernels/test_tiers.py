"""General and tuned kernels: identical results, no wait for general ones, and a switch to tuned ones in long jobs."""

import os
import platform
import random
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import poolcli
from poolcli.kernels.cpu.interpreter import bytecode
from poolcli.kernels.cpu.jit import compiler_client, store
from poolcli.kernels.cpu.jit.loader import KernelRuntime, get_active_runtime, get_vector_bytes
from tests.kernels import loop_jobs, subprocess_checks
from tests.kernels.tier_comparison import compute_on_both_tiers
from tests.support import cases, files
from tests.support.commands import run_cli
from tests.support.pooling import make_fitting_case, pool_case
from tests.support.settings import ROOT, SEED_COUNT

# An empty cache, and the automatic choice of a tier.
FIRST_RUN_VARIABLES = {"POOLCLI_CACHE_DIR": "cache", "POOLCLI_KERNELS": ""}
VOLUME = files.make_noise((40, 42, 44))
JOB_COUNT = len(loop_jobs.JOBS)


def make_cpu_variables(cpu_name):
    """Return the environment variables that select `cpu_name`, or skip the test if this CPU cannot run its code."""
    features = store.get_prebuilt_targets().get(cpu_name, ())
    if platform.machine() != "x86_64" or not all(llvm.get_host_cpu_features()[feature] for feature in features):
        pytest.skip(f"this CPU cannot run code for {cpu_name}")
    return {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in features)}


@cache
def compute_digests(tier, cpu_name=None, job_count=JOB_COUNT):
    """Return the digests of the first `job_count` jobs that cover every loop, from a new process."""
    environment = os.environ | {"POOLCLI_KERNELS": tier}
    if cpu_name:
        environment |= make_cpu_variables(cpu_name)
    command = [sys.executable, "-m", loop_jobs.__name__, str(job_count)]
    return subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout.splitlines()


@pytest.mark.parametrize(
    ("tier", "cpu_name", "job_count"),
    [
        ("tuned", None, JOB_COUNT),
        ("tuned", "x86-64-v3", 7),
        ("tuned", "x86-64", 1),
        ("general", "x86-64-v2", JOB_COUNT),
    ],
)
def test_every_loop_on_other_tier_or_cpu_gives_identical_bytes(tier, cpu_name, job_count):
    if cpu_name == "x86-64-v3" and get_vector_bytes() == 32:
        pytest.skip("this CPU's own kernels are for AVX2")
    expected = compute_digests("general")
    assert len(expected) == JOB_COUNT
    assert compute_digests(tier, cpu_name, job_count) == expected[:job_count]


@pytest.mark.parametrize("seed", range(SEED_COUNT or 2))
def test_random_job_on_both_tiers_gives_identical_bytes(seed, monkeypatch):
    case = make_fitting_case(f"tiers {seed}", dtype=random.Random(seed).choice(["f8"] * 7 + cases.TYPES))
    array = case.array * np.random.default_rng(seed).random(case.array.shape) if case.array.dtype == "f8" else None

    def pool_to_bytes():
        return [result.tobytes() for result in pool_case(case, array)]

    general_result, tuned_result = compute_on_both_tiers(monkeypatch, pool_to_bytes)
    assert tuned_result == general_result


@pytest.mark.parametrize("seed", range(SEED_COUNT or 40))
def test_bytecode_on_long_rows_matches_small_tiles(seed):
    """The interpreter processes long rows in place and in strips, but copies short rows."""
    rng = random.Random(seed)
    shape = rng.sample([rng.randint(12, 20), rng.randint(12, 40), rng.randint(130, 900)], 3)
    array = (np.random.default_rng(seed).random(shape) * 5).astype(rng.choice(cases.TYPES))
    reducer = rng.choice(cases.REDUCERS)
    axes = rng.sample(range(3), rng.randint(1, 3))
    window_choices = [{"kernel": 2}, {"kernel": 3, "stride": rng.randint(1, 3), "padding": 1}]
    if reducer not in ("median", "mode", "percentile") or len(axes) == 1:
        window_choices.append({"kernel": 11, "stride": 1, "padding": 5})
    if reducer not in cases.UNWEIGHTED_REDUCERS:
        window_choices.append({"voxel_size": 1.6})
    options = rng.choice(window_choices) | rng.choice([{}, {"ignore": 0}]) | {"axes": axes, "spacing": 1}
    options |= cases.choose_reducer_options(rng, reducer) | rng.choice([{}, {}, {"mask": array > 0}])
    actual = poolcli.pool(array, reducer, **options)
    expected = poolcli.pool(array, reducer, tile=17, **options)
    assert actual.tobytes() == expected.tobytes()


def test_general_tier_with_empty_cache_compiles_nothing():
    output = subprocess_checks.run_isolated(
        subprocess_checks.print_modules_after_random_jobs, POOLCLI_CACHE_DIR="cache", POOLCLI_KERNELS="general"
    )
    assert compiler_client.__name__ not in output.split()
    assert not os.path.exists("cache")


@pytest.mark.parametrize("cache_directory", ["cache", "c.npy/cache"])
def test_small_job_with_empty_or_invalid_cache_starts_no_compiler(cache_directory):
    files.save_volume("c.npy", VOLUME)
    environment = os.environ | FIRST_RUN_VARIABLES | {"POOLCLI_CACHE_DIR": cache_directory}
    completed = run_cli("avg c.npy -o out.npy -k 2", env=environment)
    assert len(completed.stderr.splitlines()) == 1
    assert sorted(os.listdir()) == ["c.npy", "out.npy"]
    np.testing.assert_array_equal(files.load_volume("out.npy"), files.split_into_windows(VOLUME, 2).mean(-1))


def test_job_that_waits_for_compiler_reports_it_once():
    files.save_volume("c.npy", VOLUME)
    environment = os.environ | FIRST_RUN_VARIABLES | {"POOLCLI_KERNELS": "tuned"}
    assert run_cli("max c.npy -o a.npy -k 1", env=environment).stderr.count("compiling") == 1
    assert "compiling" not in run_cli("max c.npy -o b.npy -k 1", env=environment).stderr


def test_kernel_runtime_after_its_block_is_inactive():
    runtime = KernelRuntime(on_compiler_wait=print)
    with runtime.activate():
        assert get_active_runtime() is runtime
    assert get_active_runtime() == KernelRuntime()


def test_repeated_calls_without_cache_switch_to_tuned_kernels():
    Path("cache").touch()  # a file, so that the directory cannot be created
    subprocess_checks.run_isolated(subprocess_checks.check_switch_to_tuned_kernels, **FIRST_RUN_VARIABLES)


def list_modules_after_long_job(memory_limit):
    """Return the modules that a new process imports for a job that is long enough to tune its kernels."""
    return subprocess_checks.run_isolated(
        subprocess_checks.print_modules_after_long_job, memory_limit, **FIRST_RUN_VARIABLES
    ).split()


def test_long_job_with_enough_memory_caches_tuned_kernels_for_next_job():
    files.save_volume("c.npy", VOLUME)
    assert compiler_client.__name__ not in list_modules_after_long_job("256M")

    first_job_modules = list_modules_after_long_job("4G")
    assert bytecode.__name__ in first_job_modules
    assert compiler_client.__name__ in first_job_modules
    deadline = time.monotonic() + subprocess_checks.TIMEOUT_SECONDS
    while not list(Path("cache").glob("*.kernel")):
        assert time.monotonic() < deadline
        time.sleep(0.05)

    next_job_modules = list_modules_after_long_job("4G")
    assert bytecode.__name__ not in next_job_modules
    assert compiler_client.__name__ not in next_job_modules
