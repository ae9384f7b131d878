"""Loads each kernel's machine code: from memory, else from the package or the user's cache, else by compiling it."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import llvmlite
from llvmlite.binding import initfini, orcjit, targets

from poolcli.kernels.abi import KernelSpec
from poolcli.kernels.cpu.jit import store
from poolcli.runtime import system

_KERNEL_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # a call releases the GIL
# Machine code depends only on its spec, so all jobs of a process share these two tables.
_object_codes: dict[KernelSpec, bytes] = {}
_linked_libraries: dict[KernelSpec, Any] = {}
_has_waited_for_compiler = False  # until then, no compiler is idle and `compiler_client` need not be imported
_llvm_lock = threading.Lock()
system.register_fork_lock(_llvm_lock.acquire, _llvm_lock.release)


class CompilerLimits(NamedTuple):
    """The compiler processes that a job's memory limit allows."""

    process_count: int = 2  # concurrent processes, before the job starts
    allows_background: bool = True  # one process may run concurrently with the job
    tunes_first: bool = False  # the job waits for tuned kernels even if general ones are available


class KernelRuntime(NamedTuple):
    """How one job loads its kernels."""

    limits: CompilerLimits = CompilerLimits()
    on_compiler_wait: Callable[[], object] | None = None  # called whenever the job must wait for the compiler

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply this runtime to the kernels that the current thread loads in the block, then stop idle compilers."""
        token = _active_runtime.set(self)
        try:
            yield
        finally:
            _active_runtime.reset(token)
            _stop_idle_compilers()


_active_runtime: ContextVar[KernelRuntime] = ContextVar("kernel_runtime")


def get_active_runtime() -> KernelRuntime:
    """Return the runtime that the current thread has activated, or else the default one."""
    return _active_runtime.get(KernelRuntime())


def are_in_memory(specs: Iterable[KernelSpec]) -> bool:
    """Return whether this process holds the object code of all `specs`."""
    return all(spec in _object_codes for spec in specs)


def are_available(specs: Iterable[KernelSpec]) -> bool:
    """Return whether all `specs` can be loaded without compiling."""
    return all(map(_fetch_object_code, specs))


def is_prebuilt(spec: KernelSpec) -> bool:
    """Return whether the package contains the kernel `spec` for this CPU."""
    target = _select_prebuilt_target()
    return target is not None and store.get_prebuilt_path(spec, target).exists()


def load_kernels(specs: Iterable[KernelSpec], process_count: int = 1) -> dict[KernelSpec, int]:
    """Link the kernels `specs` into this process, and return the address of each.

    Missing kernels are compiled first, on up to `process_count` processes.
    """
    unique_specs = dict.fromkeys(specs)
    missing_entries = _find_missing_entries(unique_specs)
    if missing_entries:
        _compile_and_wait(missing_entries, process_count)
    unlinked_specs = [spec for spec in unique_specs if spec not in _linked_libraries]
    if unlinked_specs:
        _link_kernels(unlinked_specs)
    return {spec: _linked_libraries[spec]["kernel"] for spec in unique_specs}


def compile_in_background(specs: Iterable[KernelSpec]) -> bool:
    """Start compiling the missing kernels of `specs`. Return False if the background compiler is busy."""
    from poolcli.kernels.cpu.jit import compiler_client

    missing_entries = _find_missing_entries(specs)
    if not missing_entries:
        return True
    return compiler_client.start_background_compiler(missing_entries, _detect_cpu(), _object_codes.__setitem__)


def wrap_kernel(address: int) -> Callable[[int, int], int]:
    """Return a Python callable for the kernel at `address`."""
    return _KERNEL_PROTOTYPE(address)


def get_vector_bytes() -> int:
    """Return the width of the CPU's vector registers, in bytes."""
    _, features = _detect_cpu()
    if "+avx512bw" in features:
        return 64
    return 32 if "+avx2" in features else 16


def _find_missing_entries(specs: Iterable[KernelSpec]) -> dict[KernelSpec, store.CacheEntry]:
    """Return the cache entry of each kernel in `specs` that must be compiled."""
    return {spec: _get_cache_entry(spec) for spec in specs if not _fetch_object_code(spec)}


def _fetch_object_code(spec: KernelSpec) -> bool:
    """Read the kernel `spec` into memory from the package or the cache, and return whether it is in memory."""
    if spec not in _object_codes:
        object_code = _read_prebuilt_code(spec) or _get_cache_entry(spec).read_code()
        if object_code:
            _object_codes[spec] = object_code
    return spec in _object_codes


def _read_prebuilt_code(spec: KernelSpec) -> bytes:
    """Return the package's object code for `spec`, or no bytes if it has none."""
    target = _select_prebuilt_target()
    if target:
        with suppress(FileNotFoundError):
            return store.get_prebuilt_path(spec, target).read_bytes()
    return b""


def _get_cache_entry(spec: KernelSpec) -> store.CacheEntry:
    # Each release of Numba has its own version of llvmlite, so that version identifies both.
    toolchain = repr((llvmlite.__version__, sys.platform, platform.machine(), _detect_cpu()))
    return store.CacheEntry.from_spec(spec, toolchain)


def _compile_and_wait(entries: dict[KernelSpec, store.CacheEntry], process_count: int) -> None:
    """Compile the kernels in `entries` into memory, after notifying the active runtime."""
    global _has_waited_for_compiler
    from poolcli.kernels.cpu.jit import compiler_client

    _has_waited_for_compiler = True
    on_compiler_wait = get_active_runtime().on_compiler_wait
    if on_compiler_wait:
        on_compiler_wait()
    _object_codes.update(compiler_client.compile_all(entries, _detect_cpu(), process_count))


def _stop_idle_compilers() -> None:
    """Free the memory of the compiler processes that jobs have waited for."""
    if _has_waited_for_compiler:
        from poolcli.kernels.cpu.jit import compiler_client

        compiler_client.stop_idle_compilers()


def _link_kernels(specs: Iterable[KernelSpec]) -> None:
    """Link the object code of `specs`, which must be in memory, into `_linked_libraries`."""
    with _llvm_lock:
        for spec in specs:
            if spec not in _linked_libraries:
                builder = orcjit.JITLibraryBuilder().add_object_img(_object_codes[spec]).add_current_process()
                library_name = f"kernel{len(_linked_libraries)}"
                _linked_libraries[spec] = builder.export_symbol("kernel").link(_get_linker(), library_name)
    system.release_library_pages(store.LLVM_LIBRARY_NAME)  # frees 17 to 110 MB for the buffers


@cache
def _get_linker() -> Any:
    initfini.initialize_native_target()
    initfini.initialize_native_asmprinter()
    # Unlike JITLink, the older linker maps code and constants separately, and aborts if a large array lies between.
    return orcjit.create_lljit_compiler(use_jit_link=True)


@cache
def _detect_cpu() -> tuple[str, str]:
    """Return the name and features of the CPU to compile for.

    NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host's, as they do in Numba.
    """
    name = os.environ.get("NUMBA_CPU_NAME")
    features = ""
    if not name:
        with _llvm_lock:
            name = targets.get_host_cpu_name()
            features = targets.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


@cache
def _select_prebuilt_target() -> str | None:
    """Return the newest target of the prebuilt kernels that this CPU can run, if any."""
    _, features = _detect_cpu()
    feature_flags = features.split(",")
    for target, required_features in store.get_prebuilt_targets().items():
        if all(f"+{feature}" in feature_flags for feature in required_features):
            return target
    return None
