"""Schedules many tasks concurrently under one memory cap, after validating their files against each other."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from poolcli.engine.planning.resources import MIB
from poolcli.errors import PoolError, UsageError
from poolcli.formats.adapters import RearrangedSource
from poolcli.formats.base import Source
from poolcli.formats.locations import Location, Output, ResourcePath
from poolcli.formats.registry import open_source
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.report import Report
from poolcli.jobs.runner import JobSettings, compute_budget, create_transaction, get_location
from poolcli.jobs.tasks import Task, run_task
from poolcli.jobs.validation import ResourceAccess, list_read_accesses, validate_accesses, validate_storage_options
from poolcli.operations.base import InsufficientMemoryError
from poolcli.options.records import InputOptions
from poolcli.runtime.concurrency import OrderedFutureQueue, create_executor, make_completed_future
from poolcli.storage.transaction import Transaction

_MIN_BYTES_PER_JOB = 16 * MIB
_MAX_PENDING_PER_JOB = 8  # so that one slow input does not leave the other threads idle


class BatchObserver(NamedTuple):
    """The callbacks through which a batch reports results, errors and progress."""

    show_report: Callable[[Report], None]  # receives each task's report, in task order
    format_error: Callable[[Exception], str]  # returns the message for an error
    # Receives a task's index and the fraction done, or None once the task has ended.
    update_progress: Callable[[int, float | None], None] = lambda task_index, fraction_done: None
    on_compiler_wait: Callable[[], object] | None = None  # called whenever a task must wait for the kernel compiler

    def format_failure(self, input_location: Location, error: Exception) -> str:
        """Return the message for `error`, prefixed with `input_location` unless it already names a file."""
        message = self.format_error(error)
        return message if isinstance(error, PoolError) and error.path else f"{input_location}: {message}"


class _Retry(NamedTuple):
    """The result of a task that needs more than its share of the memory."""

    task_index: int


def schedule_tasks[Result](
    task_indices: Iterable[int],
    run: Callable[[int, int], Result],
    handle_error: Callable[[int, Exception], Result],
    consume_result: Callable[[Result], object],
    job_count: int,
    max_pending: int,
) -> None:
    """Run tasks concurrently. One that runs out of memory is retried alone, with the whole budget.

    Args:
        task_indices: The tasks, in the order in which they start and their results are consumed.
        run: Runs a task, given its index and the number of jobs that share the budget.
        handle_error: Returns the result of a task that raised. A UsageError ends the batch instead.
        consume_result: Receives each result on the calling thread.
        job_count: The number of tasks that run at once.
        max_pending: The number of submitted tasks whose results may be unconsumed before submission blocks.
    """

    def attempt_task(task_index: int, sharing_job_count: int) -> Result | _Retry:
        try:
            return run(task_index, sharing_job_count)
        except UsageError:
            raise
        except Exception as error:
            if isinstance(error, InsufficientMemoryError) and sharing_job_count > 1:
                return _Retry(task_index)
            return handle_error(task_index, error)

    def finish_task(result: Result | _Retry) -> None:
        if isinstance(result, _Retry):
            queue.wait_for_futures()
            result = attempt_task(result.task_index, 1)
        assert not isinstance(result, _Retry)
        consume_result(result)

    with ExitStack() as exit_stack:
        workers = create_executor(job_count, exit_stack)
        queue: OrderedFutureQueue[Result | _Retry] = OrderedFutureQueue(finish_task, max_pending)
        for task_index in task_indices:
            queue.add_future(workers.submit(attempt_task, task_index, job_count))
        queue.drain_results()


def run_batch(tasks: Sequence[Task], settings: JobSettings, observer: BatchObserver) -> None:
    """Run all `tasks`, and pass their reports to `observer`. A task that fails does not stop the others."""
    settings = settings._replace(on_compiler_wait=observer.on_compiler_wait)
    for task in tasks:
        validate_storage_options(task.job.output_locations, settings.storage)
    if len(tasks) == 1:  # a task validates its own files
        _run_concurrently(tasks, settings, observer, job_count=1)
        return
    accesses = [access for index, task in enumerate(tasks) for access in _iter_task_accesses(index, task, settings)]
    validate_accesses(accesses)
    if not _has_shared_output_file(accesses):
        _run_concurrently(tasks, settings, observer, _compute_job_count(tasks, settings))
    elif all(Output(task.job.output_locations[0]).format.has_datasets for task in tasks):
        _run_in_groups(tasks, settings, observer)
    else:  # one at a time, so that the shared file's bytes do not depend on which task is faster
        _run_concurrently(tasks, settings, observer, job_count=1)


def _run_in_groups(tasks: Sequence[Task], settings: JobSettings, observer: BatchObserver) -> None:
    """Run `tasks` that add datasets to one file. That copies the file, so groups of doubling size share a copy.

    A failure may leave a partial dataset in the group's staged output, so the tasks before it are then run again.
    """
    start_index = 0
    group_size = 1
    while start_index < len(tasks):
        group = range(start_index, min(start_index + group_size, len(tasks)))
        reports = []
        try:
            with create_transaction(settings) as transaction:
                for task_index in group:
                    progress = partial(observer.update_progress, task_index)
                    reports.append(run_task(tasks[task_index], settings, progress=progress, transaction=transaction))
                transaction.commit()
            group_size *= 2
        except UsageError:
            raise
        except Exception as error:
            group_size = len(reports) if 0 < len(reports) < len(group) else 1
            if len(group) > 1:
                continue
            task = tasks[start_index]
            reports = [task.make_failure_report(observer.format_failure(task.location, error))]
        for task_index, report in zip(group, reports, strict=True):
            observer.update_progress(task_index, None)
            observer.show_report(report)
        start_index = group.stop


def _run_concurrently(tasks: Sequence[Task], settings: JobSettings, observer: BatchObserver, job_count: int) -> None:
    """Run `job_count` of `tasks` at once. Other threads commit them, so that no core is idle while the disk syncs."""
    commit_slots = threading.Semaphore(job_count)

    def report_failure(task_index: int, error: Exception) -> Report:
        observer.update_progress(task_index, None)
        task = tasks[task_index]
        return task.make_failure_report(observer.format_failure(task.location, error))

    def run_and_submit_commit(task_index: int, sharing_job_count: int) -> Future[Report]:
        progress = partial(observer.update_progress, task_index)
        with ExitStack() as rollback:
            transaction = rollback.enter_context(create_transaction(settings))
            report = run_task(tasks[task_index], settings, sharing_job_count, progress, transaction)
            rollback.pop_all()
        commit_slots.acquire()
        return committers.submit(commit_task, task_index, transaction, report)

    def commit_task(task_index: int, transaction: Transaction, report: Report) -> Report:
        start_time = time.perf_counter()
        try:
            with transaction:
                transaction.commit()
        except Exception as error:
            return report_failure(task_index, error)
        finally:
            commit_slots.release()
        observer.update_progress(task_index, None)
        commit_seconds = time.perf_counter() - start_time
        return replace(report, seconds=report.seconds and round(report.seconds + commit_seconds, 3))

    with ExitStack() as exit_stack:
        committers = create_executor(job_count, exit_stack)
        schedule_tasks(
            range(len(tasks)),
            run=run_and_submit_commit,
            handle_error=lambda task_index, error: make_completed_future(report_failure(task_index, error)),
            consume_result=lambda report_future: observer.show_report(report_future.result()),
            job_count=job_count,
            max_pending=_MAX_PENDING_PER_JOB * job_count,
        )


def _compute_job_count(tasks: Sequence[Task], settings: JobSettings) -> int:
    """Return how many of `tasks` may run at once."""
    if settings.resources.scheduler:
        return 1
    locations = [location for task in tasks for location in (task.location, *task.job.output_locations)]
    budget = compute_budget(settings, locations)
    return max(1, min(budget.thread_count, len(tasks), budget.max_buffer_bytes // _MIN_BYTES_PER_JOB))


def _has_shared_output_file(accesses: Sequence[ResourceAccess]) -> bool:
    """Return whether one job writes part of a file of which another job reads or writes a part."""
    job_indices_by_path: dict[str, set[int]] = defaultdict(set)
    written_paths = set()
    for access in accesses:
        if access.resource.subpath:
            path = os.path.realpath(access.resource.path)
            job_indices_by_path[path].add(access.job_index)
            if access.is_write:
                written_paths.add(path)
    return any(len(job_indices_by_path[path]) > 1 for path in written_paths)


def _iter_task_accesses(job_index: int, task: Task, settings: JobSettings) -> Iterator[ResourceAccess]:
    """Yield what `task` will read and write. An input that cannot be opened is left for the task itself to report."""
    with ExitStack() as exit_stack:
        main_source: Source | None = None
        for reference in task.job.transforms:
            location = reference.location
            yield ResourceAccess(ResourcePath(location.path), job_index, input_name=str(location))
        entries = (*task.sources, *task.job.other_inputs, settings.resolve_crop_input(task.location))
        for input_index, location in enumerate(map(get_location, filter(None, entries))):
            is_main = input_index == 0
            source = None
            if not _is_single_file(location) or (is_main and task.job.outputs_depend_on_volume):
                with suppress(PoolError):
                    source = exit_stack.enter_context(open_source(location))
            if source:
                yield from list_read_accesses(source, job_index)
            else:
                resource = ResourcePath(location.path, (location.dataset,) if location.dataset else ())
                yield ResourceAccess(resource, job_index, input_name=str(location))
            if is_main:
                main_source = source
        with suppress(PoolError):
            if main_source:
                main_source = _describe_main_input(main_source, settings.inputs)
            yield from task.iter_write_accesses(task.job.list_outputs(main_source), settings, job_index)


def _describe_main_input(source: Source, options: InputOptions) -> Source:
    """Return a source with the metadata that `options` give `source`, except for --crop-to, which only shrinks it."""
    source = MainInput.from_source(source, options).source
    if not options.orient:
        return source
    from poolcli.model.orientation import find_orientation_mapping

    mapping = find_orientation_mapping(source.volume, options.orient)
    return RearrangedSource(source, mapping, source.volume.reorient_grid(mapping))


def _is_single_file(location: Location) -> bool:
    """Return whether the suffix of `location` guarantees that the volume depends on no other file."""
    return location.format is not None and location.suffix in location.format.single_file_suffixes
