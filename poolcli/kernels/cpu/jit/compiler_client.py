"""The client of compiler processes. One that a job waited for stays idle a few seconds, for further kernels."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from poolcli.errors import PoolError
from poolcli.kernels.abi import KernelSpec
from poolcli.kernels.cpu.jit import compiler
from poolcli.kernels.cpu.jit.store import CacheEntry

type Cpu = tuple[str, str]  # name and features
_BACKGROUND_NICENESS = 10  # the compiler then gets a tenth of one core while a job uses every core


def make_numba_environment(cpu_name: str, cpu_features: str) -> dict[str, str]:
    """Return this process's environment, with poolcli's Numba settings for that CPU in place of the user's."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    return environment | {
        "NUMBA_CPU_NAME": cpu_name,
        "NUMBA_CPU_FEATURES": cpu_features,
        "NUMBA_OPT": "0",  # the linked module is optimized once, not each helper function as well
        "OPENBLAS_NUM_THREADS": "1",
    }


class _CompilerProcess:
    """A child process that runs the module `compiler`, and the pipes to it."""

    def __init__(self, cpu: Cpu, niceness: int = 0) -> None:
        package_parent = Path(__file__).parents[__name__.count(".")]
        search_path = os.pathsep.join([*filter(None, sys.path), str(package_parent)])
        self._parent_pid = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", compiler.__name__, str(niceness)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=make_numba_environment(*cpu) | {"PYTHONPATH": search_path},
            cwd="/",  # Numba reads a configuration file in the working directory
            process_group=0,  # so that Ctrl-C interrupts only the job
        )
        self.error_output = b""  # complete after `stop`
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()

    @property
    def is_own_child(self) -> bool:
        """Whether the current process started it, as opposed to inheriting this object through a fork."""
        return self._parent_pid == os.getpid()

    def _read_stderr(self) -> None:
        assert self._process.stderr
        self.error_output = self._process.stderr.read()
        self._process.wait()

    def send_request(self, entries: Mapping[KernelSpec, CacheEntry]) -> None:
        """Request the kernels in `entries`. The responses come in the same order."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), pickle.dumps(entries))

    def read_response(self) -> bytes:
        """Wait for the next kernel's object code. Return no bytes if the process has exited."""
        assert self._process.stdout
        length = int.from_bytes(self._process.stdout.read(compiler.LENGTH_PREFIX_BYTES), "little")
        object_code = self._process.stdout.read(length)
        return object_code if len(object_code) == length else b""

    def compile_kernel(self, spec: KernelSpec, entry: CacheEntry) -> bytes:
        """Return the object code of `spec`, or no bytes if the process has exited."""
        self.send_request({spec: entry})
        return self.read_response()

    def stop(self) -> None:
        """Kill the process and close its pipes, unless it belongs to the parent of a fork."""
        if self.is_own_child:
            self._process.kill()
            self._stderr_reader.join()
            with self._process:  # its exit closes the pipes
                pass


_idle_processes: list[_CompilerProcess] = []
# Held while a background compiler runs. There is one for each process ID, since threads do not survive a fork.
_background_locks: dict[int, threading.Lock] = {}


def compile_all(entries: Mapping[KernelSpec, CacheEntry], cpu: Cpu, max_processes: int) -> dict[KernelSpec, bytes]:
    """Return the object code for `cpu` of each kernel in `entries`, using up to `max_processes` compilers."""
    pending = iter(entries.items())  # shared by the threads
    process_count = min(max_processes, len(entries))
    object_codes: dict[KernelSpec, bytes] = {}
    with ThreadPoolExecutor(process_count) as executor:
        futures = [executor.submit(_compile_pending, pending, cpu) for _ in range(process_count)]
        for future in futures:
            object_codes |= future.result()
    return object_codes


def _compile_pending(pending: Iterator[tuple[KernelSpec, CacheEntry]], cpu: Cpu) -> dict[KernelSpec, bytes]:
    """Compile kernels from `pending` one at a time until it is exhausted, and return their object code."""
    # A process returns to _idle_processes only between complete responses, so an interrupt cannot interleave them.
    process = None
    with suppress(IndexError):
        process = _idle_processes.pop()
    object_codes = {}
    for spec, entry in pending:
        object_code = process.compile_kernel(spec, entry) if process and process.is_own_child else b""
        if not object_code:  # no process was running, or it had just exited
            if process:
                process.stop()
            process = _CompilerProcess(cpu)
            object_code = process.compile_kernel(spec, entry)
            if not object_code:
                process.stop()
                raise _make_compiler_error(spec, process.error_output)
        object_codes[spec] = object_code
    if process:
        _idle_processes.append(process)
    return object_codes


def _make_compiler_error(spec: KernelSpec, error_output: bytes) -> PoolError:
    """Return the error for a compiler that exited during `spec`, with all of `error_output` as a note."""
    lines = error_output.decode(errors="replace").strip().splitlines() or ["it was killed"]
    error = PoolError(f"the kernel compiler failed ({lines[-1]}); check that numba is installed")
    error.add_note("\n".join([repr(spec), *lines]))
    return error


def start_background_compiler(
    entries: Mapping[KernelSpec, CacheEntry], cpu: Cpu, on_compiled: Callable[[KernelSpec, bytes], None]
) -> bool:
    """Start compiling `entries` at low priority. Return False if a background compiler is running already.

    Another thread passes each spec and its object code to `on_compiled`. A failure is ignored, since the general
    kernels continue to run.
    """
    background_lock = _background_locks.setdefault(os.getpid(), threading.Lock())
    if not background_lock.acquire(blocking=False):
        return False

    def collect_responses(process: _CompilerProcess) -> None:
        for spec in entries:
            object_code = process.read_response()
            if object_code:
                on_compiled(spec, object_code)
        process.stop()
        background_lock.release()

    with suppress(OSError):
        process = _CompilerProcess(cpu, _BACKGROUND_NICENESS)
        process.send_request(entries)
        threading.Thread(target=collect_responses, args=(process,), name="poolcli-tuning", daemon=True).start()
    return True


def stop_idle_compilers() -> None:
    """Stop the idle compiler processes now, to free their memory."""
    with suppress(IndexError):
        while True:
            _idle_processes.pop().stop()
