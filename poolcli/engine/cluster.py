"""Runs a job's steps on dask.distributed, in batches, with the same `StepRunner` on each worker."""

import logging
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, Self

import poolcli
from poolcli.engine.runner import Event, StepProcessor, StepRunner
from poolcli.engine.traversal import Step, Tile
from poolcli.errors import PoolError, add_error_context, make_missing_extra_error
from poolcli.formats.base import Source
from poolcli.model.boxes import count_voxels
from poolcli.model.volume import VolumeMetadata
from poolcli.runtime.concurrency import OrderedFutureQueue
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.paths import is_url
from poolcli.storage.store import InputChanged

try:
    import distributed
except ImportError:
    raise make_missing_extra_error("running on a dask cluster", "cluster") from None

CONNECT_TIMEOUT_SECONDS = 10
MAX_BATCH_BYTES = 128 * 2**20  # of input: about a second of work, against milliseconds of scheduling
_MAX_RETURNED_BYTES = 8 * 2**20  # per batch, of results that pass through this process
_MIN_BATCHES_PER_THREAD = 8  # so that the workers' threads finish at about the same time
_MAX_PENDING_BATCHES_PER_THREAD = 4
_MAX_BATCH_OVERRUN_FACTOR = 4  # a batch may grow to this multiple of its target size in order to complete a tile
_RESULT_POLL_SECONDS = 2
_WORKER_POLL_SECONDS = 0.2
_WORKER_RECOUNT_SECONDS = 5
_DEFAULT_WORKER_WAIT_SECONDS = 30
_MAX_CAUSE_LENGTH = 200  # characters kept of dask's own message
_SILENCED_LOGGERS = ("distributed", "distributed.client", "tornado.application", "asyncio")  # they log tracebacks


class Batch(NamedTuple):
    """Consecutive steps that run as one dask task."""

    steps: list[Step]
    owned_tiles: set[Tile]  # those that are opened and closed within the batch, and so are merged on the worker


class WorkerPayload(NamedTuple):
    """What a worker needs for any batch of a job."""

    processor: StepProcessor
    input_openers: Sequence[Callable[[], Source]]
    input_snapshots: Sequence[InputSnapshot]
    required_paths: Sequence[str]  # local paths that must exist on every worker

    @classmethod
    def from_inputs(cls, processor: StepProcessor, inputs: Sequence[Source], probe_path: str | None) -> Self:
        """Return the payload for `inputs`. `probe_path` is a file in the output directory, if that is local."""
        input_paths = [path for source in inputs for path in source.snapshot.paths]
        return cls(
            processor=processor,
            input_openers=[source.make_opener() for source in inputs],
            input_snapshots=[source.snapshot.copy_for_worker() for source in inputs],
            required_paths=[path for path in (*input_paths, probe_path) if path and not is_url(path)],
        )

    def validate_inputs(self) -> None:
        """Raise `PoolError` unless this worker sees the same files that the command opened."""
        for path in self.required_paths:
            if not os.path.exists(path):
                raise PoolError(
                    f"worker {socket.gethostname()} cannot see {path}; "
                    "put inputs and outputs on a file system that every worker mounts at the same path"
                )
        try:
            for snapshot in self.input_snapshots:
                snapshot.verify_unchanged()
        except InputChanged as error:
            raise PoolError(t"{error}, or worker {socket.gethostname()} sees another file at its path") from None


def run_worker_batch(version: str, pickled_payload: bytes, pickled_batch: bytes) -> list[Event] | PoolError:
    """Run one batch on a worker, which must have poolcli `version`, and return its events.

    A `PoolError` is returned instead of raised, since the worker would log a raised one as its own failure.
    """
    if version != poolcli.__version__:
        return PoolError(f"worker {socket.gethostname()} has poolcli {poolcli.__version__}; install {version} there")
    payload: WorkerPayload = pickle.loads(pickled_payload)
    batch: Batch = pickle.loads(pickled_batch)
    events: list[Event] = []
    try:
        payload.validate_inputs()
        with ExitStack() as exit_stack:
            inputs = [exit_stack.enter_context(open_input()) for open_input in payload.input_openers]
            with StepRunner(payload.processor, 1, events.append, batch.owned_tiles.__contains__) as runner:
                runner.run_steps(inputs, batch.steps)
        payload.validate_inputs()
    except PoolError as error:
        return error
    return events


def _iter_batches(
    steps: Iterable[Step], input_item_size: int, target_bytes: int, returned_bytes_per_output: int
) -> Iterator[Batch]:
    """Group `steps` into batches that read about `target_bytes` each.

    A batch preferably ends where few tiles are open, since a tile that spans batches is merged in this process.
    """
    batch = Batch([], set())
    input_bytes = 0
    returned_bytes = 0
    open_tiles: set[Tile] = set()
    inherited_tiles: set[Tile] = set()  # those that were already open when the batch began
    for step in steps:
        has_open_fine_tile = any(tile.grid_index <= 1 for tile in open_tiles - inherited_tiles)
        max_input_bytes = _MAX_BATCH_OVERRUN_FACTOR * target_bytes if has_open_fine_tile else target_bytes
        if step.updates and (input_bytes >= max_input_bytes or returned_bytes >= _MAX_RETURNED_BYTES):
            yield batch
            batch = Batch([], set())
            input_bytes = 0
            returned_bytes = 0
            inherited_tiles = set(open_tiles)
        batch.steps.append(step)
        if step.reads_input:
            input_bytes += count_voxels(step.input_box) * input_item_size
        returned_bytes += sum(count_voxels(update.output_box) for update in step.updates) * returned_bytes_per_output
        open_tiles.update(update.tile for update in step.updates if not update.is_only_update)
        open_tiles.difference_update(step.closed_tiles)
        batch.owned_tiles.update(set(step.closed_tiles) - inherited_tiles)
    if batch.steps:
        yield batch


@contextmanager
def connect_scheduler(address: str) -> Iterator[ClusterConnection]:
    """Connect to the dask scheduler at `address` for the `with` block, and silence dask's logging meanwhile."""
    with ExitStack() as exit_stack:
        for logger in map(logging.getLogger, _SILENCED_LOGGERS):
            exit_stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        try:
            client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise PoolError(
                f"cannot reach a dask scheduler at {address}; start one with 'dask scheduler', or check the address"
            ) from error
        try:
            yield ClusterConnection(client, address)
        finally:
            with suppress(Exception):
                client.close(timeout=_RESULT_POLL_SECONDS)


class ClusterConnection:
    """Submits batches through a dask `client` to the scheduler at `address`."""

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert any exception from dask into a `PoolError`, except `TimeoutError`, which the caller handles."""
        try:
            yield
        except PoolError, TimeoutError:
            raise
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_CAUSE_LENGTH]
            raise PoolError(
                f"the cluster at {self._address} failed ({cause}); "
                "check that it is running and that its workers have poolcli installed"
            ) from error

    def count_worker_threads(self) -> int:
        """Return the total threads of all workers. Wait for the first, which a batch queue may still be starting."""
        address = self._address
        deadline = time.monotonic() + float(os.environ.get("POOLCLI_WORKER_WAIT", _DEFAULT_WORKER_WAIT_SECONDS))
        while True:
            try:
                with self.translate_errors():
                    threads_by_worker = self._client.nthreads(callback_timeout=CONNECT_TIMEOUT_SECONDS)
            except TimeoutError:
                raise PoolError(
                    f"the scheduler at {address} did not respond within {CONNECT_TIMEOUT_SECONDS} s; "
                    "check that it is running"
                ) from None
            if thread_count := sum(threads_by_worker.values()):
                return int(thread_count)
            if time.monotonic() > deadline:
                raise PoolError(f"the scheduler at {address} has no workers; start some with 'dask worker {address}'")
            time.sleep(_WORKER_POLL_SECONDS)

    def batch_steps(
        self, steps: Iterable[Step], volume: VolumeMetadata, returned_bytes_per_output: int
    ) -> Iterator[Batch]:
        """Group `steps` over the input `volume` into batches whose size suits the number of worker threads."""
        target_bytes = min(MAX_BATCH_BYTES, volume.nbytes // (_MIN_BATCHES_PER_THREAD * self.count_worker_threads()))
        return _iter_batches(steps, volume.dtype.itemsize, target_bytes, returned_bytes_per_output)

    def run_batches(
        self,
        payload: WorkerPayload,
        batches: Iterable[Batch],
        consume_events: Callable[[list[Event]], None],
        report_steps: Callable[[int], None],
    ) -> None:
        """Run `batches`. In order, pass each one's events to `consume_events` and its step count to `report_steps`."""
        # Pickled here, so that dask does not search the arguments for tasks of its own.
        with add_error_context("the input", "send it to the cluster"):
            pickled_payload = pickle.dumps(payload)
        pending_batches: set[_PendingBatch] = set()

        def consume_batch(finished_batch: _PendingBatch) -> None:
            pending_batches.remove(finished_batch)
            consume_events(finished_batch.events)
            report_steps(finished_batch.step_count)

        queue = OrderedFutureQueue(consume_batch, max_pending=0)
        next_recount_time = 0.0
        try:
            for batch in batches:
                if time.monotonic() >= next_recount_time:
                    queue.max_pending = _MAX_PENDING_BATCHES_PER_THREAD * self.count_worker_threads() - 1
                    next_recount_time = time.monotonic() + _WORKER_RECOUNT_SECONDS
                with self.translate_errors():
                    dask_future = self._client.submit(
                        run_worker_batch, poolcli.__version__, pickled_payload, pickle.dumps(batch), pure=False
                    )
                pending_batch = _PendingBatch(self, dask_future, sum(step.reads_input for step in batch.steps))
                pending_batches.add(pending_batch)
                queue.add_future(pending_batch)
            queue.drain_results()
        finally:
            with suppress(Exception):
                self._client.cancel([pending.dask_future for pending in pending_batches], force=True)


class _PendingBatch(Future["_PendingBatch"]):
    """A submitted batch. Waiting for its result also checks that the cluster still has workers."""

    def __init__(self, connection: ClusterConnection, dask_future: Any, step_count: int) -> None:
        super().__init__()
        self._connection = connection
        self.dask_future = dask_future
        self.step_count = step_count
        self.events: list[Event] = []

    def result(self, timeout: float | None = None) -> Self:
        while True:
            with suppress(TimeoutError), self._connection.translate_errors():
                events_or_error = self.dask_future.result(timeout=_RESULT_POLL_SECONDS)
                break
            self._connection.count_worker_threads()  # raises if the scheduler or all workers are gone
        if isinstance(events_or_error, PoolError):
            raise events_or_error
        self.events = events_or_error
        return self
