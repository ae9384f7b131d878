"""Checks that need a new interpreter: they depend on its environment, its imports or its loaded kernels, or may crash.

The functions import poolcli's internals lazily, so that a process loads only what its own check needs.
"""

import ctypes
import math
import mmap
import os
import subprocess
import sys
import time

import numpy as np

import poolcli

TIMEOUT_SECONDS = 200


def run_isolated(function, *arguments, **variables):
    """Call this module's `function` in a new interpreter with the environment `variables`, and return its stdout."""
    source = f"from {function.__module__} import {function.__name__} as function; function(*{arguments!r})"
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout


def check_avx2_code():
    """Assert that sample kernels contain the expected 256-bit instruction, and call no external function."""
    from poolcli.kernels.abi import CountSpec, FinalizerSpec, InstructionSpec, PassSpec
    from poolcli.kernels.cpu.jit.lowering import lower_to_llvm, optimize_module

    expected_instructions = {
        PassSpec("i16", "u16", "max", "key", loop="outer_axis", lanes=32, taps=2): "vpmaxuw",
        PassSpec(
            "f32", "f64", "sum", "value", loop="strided_row", lanes=8, stride=2, channels=1, taps=2, dilation=1
        ): "vaddpd",
        PassSpec("u8", "u8", "max", "key", loop="scan", lanes=64): "vpmaxub",
        FinalizerSpec("u32", "u32", "selected", "mode", ("u32",), vote_type="u32", lanes=16, taps=8): "vpcmpeqd",
        FinalizerSpec("u32", "f64", "midpoint", "median", ("u32",), lanes=16, taps=8): "vpminud",
        FinalizerSpec("u64", "u64", "mean", components=("i128",), divides_exactly=True, lanes=4): "vdivpd",
        CountSpec("u16"): "vpcmpeqw",
        InstructionSpec("<", "u1", ("f32", "f32"), ()): "vcmpltps",
        PassSpec("u16", "u16", "sum", loop="radix4", lanes=32, channels=1, from_scratch=True, general=True): "vpaddw",
    }
    for spec, instruction in expected_instructions.items():
        module = lower_to_llvm(spec)
        machine = optimize_module(module, "haswell", "+avx2")
        declared_names = [function.name for function in module.functions if function.is_declaration]
        external_names = [name for name in declared_names if not name.startswith("llvm.")]
        assert not external_names, (spec, external_names)
        assembly_lines = machine.emit_assembly(module).splitlines()
        assert any("ymm" in line for line in assembly_lines if instruction in line), spec


def check_arrays_at_guard_pages():
    """Run every loop on arrays that start or end at an unreadable page, and compare with copies of them."""
    from tests.kernels.loop_jobs import JOBS

    page_bytes = mmap.PAGESIZE
    page_count = 200
    memory = np.frombuffer(mmap.mmap(-1, (page_count + 2) * page_bytes), "u1")
    for guard_page in (0, page_count + 1):
        guard_address = ctypes.c_void_p(memory.ctypes.data + guard_page * page_bytes)
        assert ctypes.CDLL(None).mprotect(guard_address, page_bytes, 0) == 0
    for job in JOBS:
        values = memory[page_bytes:-page_bytes].view(job.dtype)
        values[:] = np.arange(len(values)) % 7
        voxel_count = math.prod(job.shape)
        for edge_values in (values[:voxel_count], values[-voxel_count:]):
            array = edge_values.reshape(job.shape)
            actual = poolcli.pool(array, job.reducer, **job.options)
            np.testing.assert_equal(actual, poolcli.pool(array.copy(), job.reducer, **job.options))


def print_modules_after_small_job():
    """Pool c.npy, and print the names of the imported modules."""
    poolcli.pool_file("c.npy", "again.npy", "avg", kernel=2)
    print(*sys.modules)


def print_modules_after_random_jobs():
    """Check many random jobs against the reference, and print the names of the imported modules."""
    from tests.support import cases
    from tests.support.pooling import check_in_memory

    for seed in range(150):
        check_in_memory(cases.make_case(f"cold {seed}"))
    print(*sys.modules)


def print_modules_after_long_job(memory_limit):
    """Pool c.npy as if that took long enough to tune its kernels, and print the names of the imported modules."""
    from poolcli.kernels.cpu import tiers

    assert tiers._TUNING_THRESHOLD_SECONDS > 0
    tiers._TUNING_THRESHOLD_SECONDS = 0
    poolcli.pool_file("c.npy", "out.npy", "max", kernel=2, axes=0, force=True, memory=memory_limit)
    print(*sys.modules)


def check_switch_to_tuned_kernels():
    """Repeat a call until it runs tuned kernels, and assert that its result never changes."""
    from poolcli.kernels.cpu.tiers import GeneralTierCall

    general_calls = set()
    original_run = GeneralTierCall.run

    def record_and_run(call, *arguments):
        general_calls.add(call)
        return original_run(call, *arguments)

    GeneralTierCall.run = record_and_run
    array = np.random.default_rng(0).random((20, 22, 24))
    expected = poolcli.pool(array, "sum", kernel=2, axes=0)
    (call,) = general_calls
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not call._tuned_call:
        assert time.monotonic() < deadline
        assert poolcli.pool(array, "sum", kernel=2, axes=0).tobytes() == expected.tobytes()
        time.sleep(0.01)
