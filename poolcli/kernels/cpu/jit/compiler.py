"""The compiler process: reads pickled kernel requests from stdin, and writes each kernel's object code to stdout.

It is a separate process so that a job neither holds Numba's memory nor is affected by the user's Numba settings.
It caches what it compiles, and completes its request even if the job has ended.
"""

import os
import pickle
import select
import sys
from contextlib import ExitStack, suppress
from io import BufferedReader

from poolcli.kernels import abi
from poolcli.kernels.cpu.jit.store import LLVM_LIBRARY_NAME, CacheEntry
from poolcli.runtime import system

LENGTH_PREFIX_BYTES = 8  # each response starts with the length of its object code, in little-endian order
_IDLE_TIMEOUT_SECONDS = 5
_MAX_KERNELS_PER_PROCESS = 16  # Numba never frees a kernel, so the process exits and a new one continues


def _read_or_compile(spec: abi.KernelSpec, entry: CacheEntry) -> bytes:
    """Return the object code of `spec`. The lock on `entry` lets only one of several processes compile it."""
    with ExitStack() as exit_stack:
        with suppress(OSError):
            os.makedirs(entry.directory, mode=0o700, exist_ok=True)
            lock_path = f"{entry.path}.lock"
            exit_stack.enter_context(system.lock_file(lock_path))
            exit_stack.callback(_remove_lock_file, lock_path)
        cached_code = entry.read_code()
        if cached_code:
            return cached_code
        from poolcli.kernels.cpu.jit.lowering import emit_object_code, lower_to_llvm

        # Each phase uses other parts of LLVM, so releasing them in between lowers the peak.
        system.release_library_pages(LLVM_LIBRARY_NAME)
        module = lower_to_llvm(spec)
        system.release_library_pages(LLVM_LIBRARY_NAME)
        object_code = emit_object_code(module, os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"])
        entry.write_code(object_code)
        return object_code


def _remove_lock_file(path: str) -> None:
    with suppress(OSError):  # the user may delete the cache at any time
        os.remove(path)


def _wait_for_request(requests: BufferedReader) -> bool:
    """Return whether a request arrives before the idle timeout and before the end of `requests`."""
    readable, _, _ = select.select([requests], [], [], _IDLE_TIMEOUT_SECONDS)
    return bool(readable and requests.peek())


def main() -> None:
    """Serve requests until the idle timeout. The only command-line argument is the increment of the nice value."""
    os.nice(int(sys.argv[1]))
    requests = os.fdopen(0, "rb")
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a library prints enters the responses
    # Numba would import SciPy, which takes 30 MB and is not used. None in sys.modules makes that import fail.
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]
    kernel_count = 0
    while kernel_count < _MAX_KERNELS_PER_PROCESS and _wait_for_request(requests):
        for spec, entry in pickle.load(requests).items():
            object_code = _read_or_compile(spec, entry)
            kernel_count += 1
            with suppress(BrokenPipeError):
                responses.write(len(object_code).to_bytes(LENGTH_PREFIX_BYTES, "little") + object_code)
                responses.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
