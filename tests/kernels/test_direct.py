"""The direct kernel, which pools small non-overlapping windows and small spheres without passes."""

import random
from itertools import product

import numpy as np
import pytest

import poolcli
from poolcli.api import in_memory
from poolcli.kernels.cpu.direct import DirectPipeline
from poolcli.kernels.cpu.interpreter import bytecode
from poolcli.kernels.cpu.jit import compiler_client, loader
from tests.kernels.tier_comparison import compute_on_both_tiers
from tests.support import cases
from tests.support.settings import SEED_COUNT

MAX_ATTEMPTS = 100  # random jobs in which to find one that uses the direct kernel


def make_window_job(rng):
    """Return an array with rows of a few vectors in any storage order, a reducer, and non-overlapping windows."""
    outer_shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))]
    outer_shape += [rng.randint(3, 9) for _ in range(rng.randint(0, 2))]
    storage_kernel = []
    for axis, length in enumerate(outer_shape):
        may_be_pooled = length >= 3 and len(outer_shape) - axis <= 2
        storage_kernel.append(rng.randint(1, 3) if may_be_pooled else 1)
    storage_shape = [*outer_shape, rng.randint(40, 150)]
    storage_kernel.append(rng.choice([2, 2, 3]))
    permutation = rng.sample(range(len(storage_shape)), len(storage_shape))
    array = np.ascontiguousarray(cases.make_array_with_ties(rng, storage_shape, rng.choice(cases.TYPES))).transpose(
        permutation
    )
    pooled_axes = [axis for axis, storage_axis in enumerate(permutation) if storage_kernel[storage_axis] > 1]
    kernel = [storage_kernel[permutation[axis]] for axis in pooled_axes]

    reducer = rng.choice([*cases.REDUCERS, "max", "min", "mode"])
    options = {"axes": pooled_axes, "kernel": kernel, "ceil": rng.random() < 0.6}
    options |= rng.choice([{}, {"padding": [(rng.randrange(2), rng.randrange(2)) for _ in pooled_axes]}])
    options |= rng.choice([{}, {}, {"ignore": 0}, {"mask": cases.make_array_with_ties(rng, array.shape, "?")}])
    options |= rng.choice([{}, {}, {"tile": [rng.choice([2, 20]) for _ in pooled_axes]}])
    options |= cases.choose_reducer_options(rng, reducer)
    if reducer == "lp":
        options["power"] = 2
    if reducer in ("max", "min"):
        options["return_indices"] = rng.random() < 0.7
    if reducer in ("avg", "median") and array.dtype.kind != "f" and rng.random() < 0.5:
        options["dtype"] = "same"
    return array, reducer, options


def make_sphere_job(rng):
    """Return a job like those of `make_window_job`, but with a small sphere and possibly anisotropic voxels."""
    array, reducer, options = make_window_job(rng)
    for name in ("kernel", "ceil", "padding", "return_indices"):
        options.pop(name, None)
    options["spacing"] = [rng.choice([1, 1, 1.5]) for _ in array.shape]
    options["radius"] = f"{rng.choice([1, 1.5, 1.8, 2.5])}mm"
    return array, reducer, options


def pool_to_bytes(array, reducer, options):
    """Return the bytes of each array that `poolcli.pool` returns."""
    results = poolcli.pool(array, reducer, **options)
    return [result.tobytes() for result in (results if isinstance(results, tuple) else [results])]


def pool_to_bytes_or_message(array, reducer, options):
    """Return what `pool_to_bytes` does, or the error message if the job fails."""
    try:
        return pool_to_bytes(array, reducer, options)
    except poolcli.PoolError as error:
        return str(error)


@pytest.mark.parametrize("make_job", [make_window_job, make_sphere_job])
@pytest.mark.parametrize("seed", range(SEED_COUNT or 3))
def test_direct_kernel_on_random_job_matches_general_passes(seed, make_job, monkeypatch):
    direct_calls = []
    original_bind = DirectPipeline.bind_boxes

    def record_and_bind(*arguments):
        direct_calls.append(arguments)
        return original_bind(*arguments)

    monkeypatch.setattr(DirectPipeline, original_bind.__name__, record_and_bind)
    rng = random.Random(seed)
    for _ in range(MAX_ATTEMPTS):
        general_result, tuned_result = compute_on_both_tiers(monkeypatch, pool_to_bytes_or_message, *make_job(rng))
        assert tuned_result == general_result
        if direct_calls:
            break
    assert direct_calls


def test_direct_kernel_with_windows_outside_volume_is_not_used(monkeypatch):
    monkeypatch.setenv("POOLCLI_KERNELS", "tuned")
    monkeypatch.delattr(DirectPipeline, DirectPipeline.bind_boxes.__name__)
    result = poolcli.pool(np.ones((4, 64), "u1"), "max", voxel_size=2, spacing=1, shape=(8, 32), tile=(1, 32))
    assert result[:, 0].tolist() == [0, 0, 0, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
def test_halving_without_compiler_runs_tuned_kernels(dtype, monkeypatch):
    monkeypatch.setenv("POOLCLI_CACHE_DIR", "empty")
    monkeypatch.delattr(compiler_client, compiler_client.compile_all.__name__)
    volume = np.ascontiguousarray(cases.make_array_with_ties(random.Random(dtype), (5, 7, 131), dtype))
    arrays_and_axes = [(volume, (0, 1, 2)), (volume, (1, 2)), (volume.T, (0, 1, 2)), (volume.T, (0, 1))]
    reducers = ["max", "min", "avg"] if volume.dtype.kind == "f" else ["max", "min", "avg", "mode"]
    for reducer, (array, axes) in product(reducers, arrays_and_axes):
        options = {"kernel": 2, "axes": axes}
        general_result, tuned_result = compute_on_both_tiers(monkeypatch, pool_to_bytes, array, reducer, options)
        assert tuned_result == general_result


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_common_windows_without_compiler_run_tuned_kernels(dtype, vector_bytes, monkeypatch):
    """With other registers than those of the prebuilt kernels, they take the place of the general ones."""
    monkeypatch.setenv("POOLCLI_CACHE_DIR", "empty")
    monkeypatch.delattr(compiler_client, compiler_client.compile_all.__name__)
    volume = np.ascontiguousarray(cases.make_array_with_ties(random.Random(dtype), (9, 12, 261), dtype))
    windows = [{"kernel": 3}, {"kernel": 4}, {"kernel": 3, "stride": 2, "padding": 1}, {"kernel": 5, "sliding": True}]
    jobs = [*product(["max", "min", "avg"], windows), ("median", {"kernel": 3}), ("max", {"radius": 1})]
    for reducer, options in jobs:
        monkeypatch.setenv("POOLCLI_KERNELS", "general")
        general_result = pool_to_bytes(volume, reducer, options)
        with monkeypatch.context() as patches:
            patches.delenv("POOLCLI_KERNELS")
            patches.setattr(in_memory, "_prepared", {})
            patches.setattr(loader, "get_vector_bytes", lambda: vector_bytes)
            patches.setattr(loader, "compile_in_background", lambda specs: False)
            patches.delattr(bytecode, bytecode.record_finalizer.__name__)  # which every general pipeline needs
            assert pool_to_bytes(volume, reducer, options) == general_result, (reducer, options)
