"""Calls kernels from Python: on one record, or on worker threads with reusable scratch memory."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.cpu.jit import loader
from poolcli.model.boxes import Array, DType

_MAX_RETAINED_SCRATCH_BYTES = 32 * 2**20
_SCRATCH_ALIGNMENT = 64  # bytes
_thread_local = threading.local()


def make_record(record_dtype: DType, **fields: float) -> Array:
    """Return an array of one `abi` record of the type `record_dtype`. Fields that are not given are 0."""
    return np.array([abi.pack_fields(record_dtype, **fields)], record_dtype)


def call_kernel(spec: abi.KernelSpec, arguments: Array) -> int:
    """Run the kernel `spec` on the record `arguments`, loading it if necessary, and return its result."""
    kernel = loader.wrap_kernel(loader.load_kernels([spec])[spec])
    return kernel(abi.get_address(arguments), 0)


def get_thread_scratch(byte_count: int) -> tuple[Array, int]:
    """Return this thread's scratch buffer, and the aligned address of `byte_count` bytes in it.

    The caller must hold a reference to the buffer while it uses the address.
    """
    scratch: tuple[Array, int] | None = getattr(_thread_local, "scratch", None)
    if scratch is None or len(scratch[0]) < byte_count + _SCRATCH_ALIGNMENT:
        buffer = np.empty(byte_count + _SCRATCH_ALIGNMENT, np.uint8)
        aligned_address = (buffer.ctypes.data + _SCRATCH_ALIGNMENT - 1) // _SCRATCH_ALIGNMENT * _SCRATCH_ALIGNMENT
        scratch = buffer, aligned_address
        _thread_local.scratch = scratch if byte_count <= _MAX_RETAINED_SCRATCH_BYTES else None
    return scratch


class _WorkerTask:
    """One call of a function on a worker thread. It is canceled if the submitter acquires its lock first."""

    def __init__(self, function: Callable[[], int]) -> None:
        self._function: Callable[[], int] | None = function
        self._lock = threading.Lock()
        self.result = 0
        self.error: BaseException | None = None

    def run(self) -> None:
        """Call the function unless it is canceled, and store its result or exception."""
        with self._lock:
            try:
                self.result = self._function() if self._function else 0
            except BaseException as error:
                self.error = error

    def cancel_or_wait(self) -> None:
        """Cancel the call if it has not started, and otherwise wait until it returns.

        A KeyboardInterrupt is deferred until then, since the worker may write to memory that the caller would free.
        """
        deferred_interrupt = None
        while True:
            try:
                with self._lock:
                    self._function = None
                break
            except KeyboardInterrupt as interrupt:
                deferred_interrupt = interrupt
        if deferred_interrupt:
            raise deferred_interrupt


class _WorkerPool:
    """Daemon threads that run tasks from a queue.

    The futures of a ThreadPoolExecutor cost several times more, which is measurable on a volume of a few megabytes.
    """

    def __init__(self) -> None:
        self.tasks: SimpleQueue[_WorkerTask] = SimpleQueue()
        self._thread_count = 0

    def ensure_threads(self, thread_count: int) -> None:
        """Start threads until there are at least `thread_count`."""
        while self._thread_count < thread_count:
            self._thread_count += 1
            threading.Thread(target=self._run_tasks, name="poolcli-helper", daemon=True).start()

    def _run_tasks(self) -> None:
        while True:
            self.tasks.get().run()


_worker_pools: dict[int, _WorkerPool] = {}  # by process ID, since threads do not survive a fork


def run_on_threads(function: Callable[[], int], thread_count: int) -> list[int]:
    """Call `function` on this thread and on up to `thread_count` - 1 workers, and return the results.

    Worker calls that have not started when this thread's call returns are canceled, with the result 0. So each call
    must continue until no work is left.
    """
    if thread_count == 1:
        return [function()]
    pool = _worker_pools.get(os.getpid()) or _worker_pools.setdefault(os.getpid(), _WorkerPool())
    pool.ensure_threads(thread_count - 1)
    tasks = [_WorkerTask(function) for _ in range(thread_count - 1)]
    try:
        for task in tasks:
            pool.tasks.put(task)
        own_result = function()
    finally:
        for task in tasks:
            task.cancel_or_wait()
    for task in tasks:
        if task.error:
            raise task.error
    return [own_result, *(task.result for task in tasks)]
