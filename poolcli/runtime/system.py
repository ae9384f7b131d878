"""Platform-specific operating system calls, and the registry of temporary files that a signal handler deletes."""

import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from itertools import takewhile

from poolcli.errors import PoolError

# On Windows this module must still import, so that `validate_platform` can report the remedy.
_IS_POSIX = sys.platform != "win32"
if _IS_POSIX:
    import fcntl

_MAX_TRANSFER_BYTES = 2**30  # macOS fails a read or write of 2 GiB or more
# Parameter numbers of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MMAP_THRESHOLD_BYTES = 6 * 2**20  # a step's buffers are smaller, and so are reused; larger ones return to the system
_TRIM_THRESHOLD_BYTES = 8 * 2**20  # the most free memory that a heap retains
_GROUP_OR_OTHER_WRITE_BITS = 0o022
_CGROUP_MEMBERSHIP_PATH = "/proc/self/cgroup"
_CGROUP_ROOT_PATH = "/sys/fs/cgroup"
_SLURM_MEMORY_UNIT_BYTES = 2**20

_registry_lock = threading.RLock()
_temporary_paths: dict[str, bool] = {}  # for each path, whether it is a directory to delete only if empty


def validate_platform() -> None:
    """Raise `PoolError` on a platform that lacks the POSIX calls in this module."""
    if not _IS_POSIX:
        raise PoolError(
            "poolcli does not run natively on Windows; install it inside WSL (wsl --install), and run it there"
        )


# Reading and writing


def read_at_offset(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Fill `buffer` from byte `offset` of a file. Return the bytes read, which are fewer only at end of file."""
    bytes_read = 0
    while bytes_read < len(buffer):
        count = os.preadv(descriptor, [buffer[bytes_read : bytes_read + _MAX_TRANSFER_BYTES]], offset + bytes_read)
        if not count:
            break
        bytes_read += count
    return bytes_read


def write_at_offset(descriptor: int, data: memoryview, offset: int) -> None:
    """Write all of `data` at byte `offset` of a file."""
    bytes_written = 0
    while bytes_written < len(data):
        remainder = data[bytes_written : bytes_written + _MAX_TRANSFER_BYTES]
        bytes_written += os.pwrite(descriptor, remainder, offset + bytes_written)


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Start flushing `length` finished bytes at `offset` to disk, so that a later sync has little left to do."""
    if hasattr(os, "posix_fadvise"):  # macOS lacks it
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def sync_path(path: str, flushes_drive_cache: bool = True) -> None:
    """Block until the file or directory at `path` would survive a power failure.

    On macOS, fsync stops at the drive's own cache. Flushing that cache is slow and covers every file synced
    earlier, so only the last of many files needs `flushes_drive_cache`.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if flushes_drive_cache and hasattr(fcntl, "F_FULLFSYNC"):
            with suppress(OSError):  # network file systems do not support it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


# File names, permissions and locks


def is_case_insensitive(directory: str) -> bool:
    """Return whether two names in `directory` that differ only in letter case refer to the same file."""
    import tempfile

    with suppress(OSError), tempfile.NamedTemporaryFile(dir=directory, prefix=".case") as probe:
        return os.path.exists(os.path.join(directory, os.path.basename(probe.name).upper()))
    return False


def try_lock(descriptor: int, is_shared: bool = False) -> bool:
    """Take the flock that HDF5 also uses. Return False if another process holds it. Closing the file releases it."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks
    return True


@contextmanager
def lock_file(path: str) -> Iterator[None]:
    """Hold an exclusive lock on `path`, waiting for it if necessary. The holder may delete the file before release.

    The filelock package is not used because it leaves the lock file behind, among the user's own files.
    """
    while True:
        with open(path, "a") as file:
            with suppress(OSError):  # a file system without locks
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                is_still_linked = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
            except FileNotFoundError:
                is_still_linked = False
            if is_still_linked:
                yield
                return


def get_cache_directory() -> str:
    """Return the directory for this user's compiled kernels."""
    if configured_directory := os.environ.get("POOLCLI_CACHE_DIR"):
        return configured_directory
    import platformdirs

    return platformdirs.user_cache_dir("poolcli")


def is_private(descriptor: int) -> bool:
    """Return whether only this user or root can have written the open file."""
    status = os.fstat(descriptor)
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & _GROUP_OR_OTHER_WRITE_BITS


# CPUs and memory


def _iter_cgroup_limits(controller: str, v2_file_name: str, *v1_file_names: str) -> Iterator[list[str]]:
    """Yield the fields in `controller`'s limit files, for this process's cgroup and for each ancestor."""
    from pathlib import Path

    with suppress(OSError):
        for line in Path(_CGROUP_MEMBERSHIP_PATH).read_text().splitlines():
            _, v1_controllers, group_path = line.split(":", 2)
            if v1_controllers and controller not in v1_controllers.split(","):
                continue
            file_names = v1_file_names if v1_controllers else [v2_file_name]
            for group in (Path(group_path), *Path(group_path).parents):
                with suppress(OSError):
                    directory = Path(_CGROUP_ROOT_PATH, v1_controllers, group.relative_to("/"))
                    yield [field for name in file_names for field in (directory / name).read_text().split()]


@cache
def _read_cpu_quotas() -> list[int]:
    """Return each cgroup CPU quota that applies to this process, rounded up to whole CPUs."""
    limits = _iter_cgroup_limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return [math.ceil(int(quota) / int(period)) for quota, period in limits if quota.isdigit()]


@cache
def _read_cgroup_memory_limits() -> list[int]:
    """Return each cgroup limit, in bytes, above which this process is killed or throttled."""
    limits = [
        *_iter_cgroup_limits("memory", "memory.max", "memory.limit_in_bytes"),
        *_iter_cgroup_limits("memory", "memory.high"),
    ]
    return [int(field) for fields in limits for field in fields if field.isdigit()]


def _read_slurm_count(variable_name: str) -> int:
    """Return the integer in the environment variable `variable_name`. 0 means no limit, or no valid value."""
    text = os.environ.get(variable_name, "").strip()
    return int(text) if text.isdecimal() else 0


def _list_slurm_cpu_limits() -> list[int]:
    """List the CPUs that SLURM allocated to this task and, on this node, to its step, where it exports them."""
    return list(filter(None, map(_read_slurm_count, ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"))))


def _list_slurm_memory_limits() -> list[int]:
    """List the bytes that SLURM allocated by --mem, --mem-per-cpu and --mem-per-gpu. `--mem=0` is the whole node."""
    limits = [
        _read_slurm_count("SLURM_MEM_PER_NODE"),
        _read_slurm_count("SLURM_MEM_PER_CPU") * min(_list_slurm_cpu_limits(), default=1),
        _read_slurm_count("SLURM_MEM_PER_GPU") * (_read_slurm_count("SLURM_GPUS_ON_NODE") or 1),
    ]
    return [limit * _SLURM_MEMORY_UNIT_BYTES for limit in limits if limit]


def count_usable_cpus() -> int:
    """Return the number of CPUs that this process's affinity, cgroup quota and SLURM allocation allow."""
    return max(1, min([os.process_cpu_count() or 1, *_read_cpu_quotas(), *_list_slurm_cpu_limits()]))


def get_usable_memory_bytes() -> int:
    """Return the smallest of physical memory, this process's cgroup limits and its SLURM allocation."""
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical_bytes, *_read_cgroup_memory_limits(), *_list_slurm_memory_limits()])


def allocate_large_buffer(size: int) -> memoryview:
    """Map `size` anonymous bytes, in huge pages where available, since each small page costs a fault to fill."""
    import mmap

    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(buffer)


def release_library_pages(library_name: str) -> None:
    """Remove the code and constants of the loaded library `library_name` from this process's resident memory.

    Linux maps a whole page cache folio, of up to 2 MiB, on each fault, so most of a sparsely used library can be
    resident. The pages stay in the page cache, and are mapped again on their next use.
    """
    import ctypes
    import mmap

    with suppress(FileNotFoundError), open("/proc/self/maps", "rb") as file:  # only Linux has it
        mappings = [line.split()[:2] for line in file if f"/{library_name}.so".encode() in line]
        # The last read-only mapping before the writable data holds relocated tables, which differ from the file.
        unmodified_mappings = list(takewhile(lambda mapping: b"w" not in mapping[1], mappings))[:-1]
        for address_range, _ in unmodified_mappings:
            start, stop = (int(address, 16) for address in address_range.split(b"-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def pin_malloc_thresholds() -> None:
    """Pin glibc's malloc thresholds. Left dynamic, they retain freed blocks of 32 MB per thread, outside any plan."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


# Forks and signals


def _register_at_fork(**handlers: Callable[[], object]) -> None:
    if _IS_POSIX:
        os.register_at_fork(**handlers)


def register_fork_reset(reset: Callable[[], object]) -> None:
    """Call `reset` in the child of every fork, where other threads are gone but the locks that they held remain."""
    _register_at_fork(after_in_child=reset)


def register_fork_lock(acquire: Callable[[], object], release: Callable[[], object]) -> None:
    """Hold a lock across every fork, so that the child never inherits a half-finished critical section."""
    _register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)


def _get_termination_signals() -> tuple[signal.Signals, ...]:
    return signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def install_signal_handlers(clean_up: Callable[[], None]) -> None:
    """Call `clean_up` before SIGINT, SIGTERM or SIGHUP ends the process. A signal that nohup ignores stays ignored."""
    for signal_number in _get_termination_signals():
        if signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda received_signal, _: _exit_with_signal(received_signal, clean_up))


def exit_with_sigpipe(clean_up: Callable[[], None]) -> None:
    """Call `clean_up` and exit silently by SIGPIPE, as a program does whose standard output was closed."""
    _exit_with_signal(signal.SIGPIPE, clean_up)


def _exit_with_signal(signal_number: int, clean_up: Callable[[], None]) -> None:
    """Call `clean_up`, then raise the signal with its default action, so that shells and make see the cause."""
    for termination_signal in _get_termination_signals():
        signal.signal(termination_signal, signal.SIG_IGN)
    clean_up()
    signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)


def defer_cleanup() -> AbstractContextManager[bool]:
    """Return a context manager that makes `remove_all_temporary_paths` wait until its block ends."""
    return _registry_lock


def create_temporary_path(path: str, create: Callable[[str], object], only_if_empty: bool = False) -> None:
    """Call `create(path)` and register the file or directory for deletion, optionally `only_if_empty`."""
    with _registry_lock:
        create(path)
        _temporary_paths[path] = only_if_empty


def remove_temporary_path(path: str) -> None:
    """Delete `path`, if it is registered and still exists."""
    with _registry_lock, suppress(OSError, KeyError):
        only_if_empty = _temporary_paths.pop(path)
        if only_if_empty:
            os.rmdir(path)
        elif os.path.isdir(path) and not os.path.islink(path):
            import shutil

            # Renamed first, so that threads still writing into it fail instead of refilling it.
            renamed_path = path + "~"
            os.rename(path, renamed_path)
            for _ in range(2):
                shutil.rmtree(renamed_path, ignore_errors=True)
        else:
            os.unlink(path)


def remove_all_temporary_paths() -> None:
    """Delete every registered path as the process exits. The lock stays held, so that no thread creates another."""
    _registry_lock.acquire()
    for path in reversed(list(_temporary_paths)):
        remove_temporary_path(path)


def _reset_registry() -> None:
    """Forget the registered paths in a forked child, since they belong to the parent."""
    global _registry_lock
    _registry_lock = threading.RLock()
    _temporary_paths.clear()


register_fork_reset(_reset_registry)
