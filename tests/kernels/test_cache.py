"""The cache of compiled kernels, the source hash that invalidates it, and the imports of a cached job."""

import ast
import importlib
import os
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.cpu.jit import compiler, compiler_client, lowering, store
from poolcli.runtime import system
from tests.kernels.subprocess_checks import print_modules_after_small_job, run_isolated
from tests.support import files
from tests.support.commands import COMMAND, drop_root_file_privileges, run_cli

VOLUME = files.make_noise((40, 42, 44))
JOB_TIMEOUT_SECONDS = 280


class RunningJob(NamedTuple):
    """A process that averages c.npy."""

    process: subprocess.Popen
    output_path: str
    kernel_size: int


def start_tuned_job(cache_directory, kernel_size=2, variables=None, **popen_options):
    """Start a job whose tuned kernels are not prebuilt, with the additional environment `variables`."""
    output_path = f"{random.random()}.npy"
    arguments = f"avg c.npy -o {output_path} -k {kernel_size} --dtype float64 -q".split()
    environment = os.environ | {"POOLCLI_CACHE_DIR": cache_directory, "POOLCLI_KERNELS": "tuned"} | (variables or {})
    process = subprocess.Popen([*COMMAND, *arguments], env=environment, **popen_options)
    return RunningJob(process, output_path, kernel_size)


def assert_jobs_succeed(*jobs):
    """Wait for each of `jobs`, and compare its output with NumPy's."""
    for job in jobs:
        assert job.process.wait(JOB_TIMEOUT_SECONDS) == 0
        np.testing.assert_array_equal(
            files.load_volume(job.output_path), files.split_into_windows(VOLUME, job.kernel_size).mean(-1)
        )


def test_cache_after_concurrent_jobs_and_corruption_is_rebuilt():
    files.save_volume("c.npy", VOLUME)
    assert_jobs_succeed(*[start_tuned_job("cache", kernel_size=6) for _ in range(4)])  # three passes and a finalizer
    assert Path("cache").stat().st_mode & 0o777 == 0o700
    entry_paths = sorted(Path("cache").iterdir())
    assert {path.suffix for path in entry_paths} == {".kernel"}

    contents = [path.read_bytes() for path in entry_paths]
    entry_paths[0].write_bytes(b"")
    entry_paths[1].write_bytes(contents[1][:-50])
    entry_paths[2].write_bytes(contents[2][:-50] + bytes(50))
    entry_paths[3].write_bytes(contents[0])  # intact, but another kernel's
    assert_jobs_succeed(start_tuned_job("cache", kernel_size=6))
    assert all(len(path.read_bytes()) > 500 for path in entry_paths)
    assert entry_paths[3].read_bytes() != contents[0]


def test_job_with_read_only_cache_succeeds():
    files.save_volume("c.npy", VOLUME)
    os.mkdir("read_only", 0o555)
    assert_jobs_succeed(start_tuned_job("read_only", preexec_fn=drop_root_file_privileges))
    assert not os.listdir("read_only")


def test_cache_shared_with_other_cpu_and_numba_settings_has_separate_entries():
    files.save_volume("c.npy", VOLUME)
    assert_jobs_succeed(start_tuned_job("cache", variables={"NUMBA_CPU_NAME": "generic", "NUMBA_DISABLE_JIT": "1"}))
    generic_entries = set(os.listdir("cache"))
    assert len(generic_entries) == 1
    assert_jobs_succeed(start_tuned_job("cache"))
    assert len(set(os.listdir("cache")) - generic_entries) == 1


def test_compiler_with_locked_entry_waits_for_other_process(monkeypatch):
    monkeypatch.setenv("POOLCLI_CACHE_DIR", ".")
    spec = abi.CountSpec("u8")
    entry = store.CacheEntry.from_spec(spec, "")
    with ThreadPoolExecutor() as executor:
        with system.lock_file(f"{entry.path}.lock"):
            future = executor.submit(compiler_client.compile_all, {spec: entry}, ("generic", ""), 1)
            assert not wait([future], timeout=1).done
            entry.write_code(b"the other process's code")
        assert future.result() == {spec: b"the other process's code"}
    compiler_client.stop_idle_compilers()


def test_cache_above_entry_limit_evicts_least_recently_used(monkeypatch):
    monkeypatch.setattr(store, "MAX_CACHE_ENTRIES", 2)
    first, second, third = (store.CacheEntry(".", key) for key in "abc")
    first.write_code(b"1")
    second.write_code(b"2")
    Path("notes.txt").touch()
    os.utime(second.path, (1, 1))
    third.write_code(b"3")
    assert sorted(os.listdir()) == ["a.kernel", "c.kernel", "notes.txt"]


def iter_project_imports(module):
    """Yield the source module and the name of each import from poolcli in `module`, including those in functions.

    The name is None if a whole module is imported.
    """
    for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name.startswith("poolcli"):
                    yield importlib.import_module(alias.name), None
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module.__name__} has a relative import"
            if node.module.startswith("poolcli"):
                for alias in node.names:
                    source = __import__(node.module, fromlist=[alias.name])
                    imported = getattr(source, alias.name)
                    yield (imported, None) if isinstance(imported, ModuleType) else (source, alias.name)


def list_hashed_constant_names():
    """Return the names in the definition of `store.EXTERNAL_CONSTANTS`."""
    for node in ast.parse(Path(store.__file__).read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "EXTERNAL_CONSTANTS":
            return [element.id for element in node.value.elts]
    raise AssertionError("store defines no EXTERNAL_CONSTANTS")


def test_source_hash_for_every_compiler_import_covers_it():
    hashed_paths = store.list_source_paths()
    hashed_constant_names = list_hashed_constant_names()
    # These only locate, lock and check the cache's files, so they cannot change any machine code.
    harmless_modules = {
        function.__module__ for function in (system.get_cache_directory, system.lock_file, system.is_private)
    }
    visited_modules = [compiler]
    uncovered_imports = []
    for module in visited_modules:  # the list grows until it holds every hashed module that the compiler imports
        for source, name in iter_project_imports(module):
            if source.__file__ in hashed_paths:
                if source not in visited_modules:
                    visited_modules.append(source)
            elif source.__name__ not in harmless_modules and name not in hashed_constant_names:
                uncovered_imports.append((module.__name__, source.__name__, name))
    assert lowering in visited_modules
    assert abi in visited_modules
    assert not uncovered_imports


def test_source_hash_with_changed_external_constant_changes(monkeypatch):
    compute_hash = store._hash_sources.__wrapped__
    original_hash = compute_hash()
    monkeypatch.setattr(store, "EXTERNAL_CONSTANTS", tuple(value + 1 for value in store.EXTERNAL_CONSTANTS))
    assert compute_hash() != original_hash


def test_job_with_available_kernels_imports_no_compiler_or_unused_library():
    run_cli("avg", files.save_volume("c.npy", VOLUME), "-o out.npy -k 2")
    imported_modules = set(run_isolated(print_modules_after_small_job).split())
    assert store.__name__ in imported_modules
    assert not {"numba", compiler_client.__name__, "h5py", "nibabel", "tqdm"} & imported_modules


def test_command_on_nifti_skips_optional_imports_of_libraries():
    Path("pydicom.py").write_text("raise SystemExit(7)")
    environment = os.environ | {"PYTHONVERBOSE": "1"}
    completed = run_cli("avg", files.save_volume("in.nii.gz", VOLUME), "-o out.nii -k 2", env=environment)
    imported_modules = set(re.findall(r"^import '(.*)'", completed.stderr, re.M))
    assert "nibabel.nifti1" in imported_modules
    assert not {"ssl", "nibabel.gifti", "llvmlite.ir"} & imported_modules
