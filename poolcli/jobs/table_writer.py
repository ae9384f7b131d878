"""Runs the statistics jobs of several inputs, and writes their rows as one table for each output."""

import filecmp
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple, Self

from poolcli.engine.planning.resources import MIB, ResourceBudget
from poolcli.errors import PoolError, UsageError, add_error_context
from poolcli.formats import csv
from poolcli.jobs.report import Report
from poolcli.jobs.runner import JobSettings, compute_budget, create_transaction
from poolcli.jobs.scheduler import BatchObserver, schedule_tasks
from poolcli.jobs.stats import StatsJob, StatsTask
from poolcli.jobs.stats_table import StatsTable
from poolcli.jobs.validation import validate_output_file
from poolcli.options.records import TableOptions
from poolcli.storage.transaction import StagedOutput, find_existing_ancestor, get_default_scratch_anchor

type _TextWriter = Callable[[str], object]
type _TableConsumer = Callable[[str, StatsTable], int]  # takes the name of an input, and returns its number of rows

_CELLS_PER_WRITE = 2**15
_MIN_BYTES_PER_INPUT = 48 * MIB


class _TaskResult(NamedTuple):
    """The table of one input, whose rows have not been written yet."""

    task: StatsTask
    table: StatsTable
    exit_stack: ExitStack  # owns the table's memory and scratch files
    seconds: float
    plan: dict[str, Any] | None  # set in a dry run, which leaves the table empty


class _TaskFailure(NamedTuple):
    task: StatsTask
    error: Exception


class _InputColumns(NamedTuple):
    """The column names of a table that depend on an input."""

    label_columns: list[str]
    index_columns: list[str]
    coordinate_names: list[str]
    axis_names: list[str]

    @classmethod
    def from_table(cls, table: StatsTable) -> Self:
        return cls(table.label_columns, table.index_columns, table.coordinate_names, table.axis_names)

    @classmethod
    def from_union(cls, inputs: Sequence[Self]) -> Self:
        """Return the columns that any of `inputs` has."""
        return cls(*(list(dict.fromkeys(chain.from_iterable(lists))) for lists in zip(*inputs, strict=True)))


def write_tables(
    tasks: Sequence[StatsTask],
    options: TableOptions,
    settings: JobSettings,
    observer: BatchObserver,
    write_stdout: _TextWriter,
) -> None:
    """Write one table for each distinct output of `tasks`. The text of tasks without an output goes to `write_stdout`.

    A file that would lack the rows of a failed input is not written.
    """
    settings = settings._replace(on_compiler_wait=observer.on_compiler_wait)
    tasks_by_output: dict[str | None, dict[int, StatsTask]] = {}
    for task_index, task in enumerate(tasks):
        output_key = task.output and os.path.normpath(task.output)
        tasks_by_output.setdefault(output_key, {})[task_index] = task
    for output_key, tasks_by_index in tasks_by_output.items():
        writer = _TableWriter(tasks_by_index, options, settings, observer)
        reports = writer.write_file() if output_key else writer.write_text(write_stdout)
        for report in reports:
            observer.show_report(report)


class _TableWriter:
    """Writes the table of tasks that have the same output."""

    def __init__(
        self,
        tasks_by_index: dict[int, StatsTask],
        options: TableOptions,
        settings: JobSettings,
        observer: BatchObserver,
    ) -> None:
        self._tasks_by_index = tasks_by_index
        self._options = options
        self._settings = settings
        self._observer = observer
        self._output_path = next(iter(tasks_by_index.values())).output
        suffix = os.path.splitext(self._output_path)[1].lower() if self._output_path else ".tsv"
        self._delimiter = csv.DELIMITERS[suffix]
        self._column_names: list[str] = []  # empty until the header is written

    def write_file(self) -> list[Report]:
        """Write the whole table or nothing. With --update, a file that has the same text is not replaced."""
        path = str(self._output_path)
        try:
            with create_transaction(self._settings) as transaction, add_error_context(path, "write it"):
                validate_output_file(path, transaction.force)
                if self._settings.dry_run:
                    return self.write_text(lambda text: None)
                temporary_path = transaction.stage_output(path, StagedOutput).temporary_path
                with open(temporary_path, "w", encoding="utf-8", newline="") as file:
                    reports = self.write_text(file.write)
                if any(report.error for report in reports):
                    message = f"{path}: is not written, since it would lack the rows of the inputs that failed"
                    return [
                        report if report.error else replace(report, status="failed", error=message)
                        for report in reports
                    ]
                may_skip = self._settings.storage.skips_up_to_date and os.path.exists(path)
                if may_skip and filecmp.cmp(temporary_path, path, shallow=False):
                    return [replace(report, status="skipped") for report in reports]
                transaction.commit()
                return reports
        except UsageError:
            raise
        except PoolError as error:
            return [self._make_failure_report(task, error) for task in self._tasks_by_index.values()]

    def write_text(self, write: _TextWriter) -> list[Report]:
        """Run every task, pass the table's text to `write`, and return a report for each task."""
        budget = compute_budget(self._settings, [task.location for task in self._tasks_by_index.values()])
        if self._options.is_wide and not self._settings.dry_run:
            return self._write_wide_table(budget, write)
        input_columns = self._list_input_columns() if len(self._tasks_by_index) > 1 else []
        return self._run_tasks(budget, partial(self._write_rows, input_columns, write))

    def _write_wide_table(self, budget: ResourceBudget, write: _TextWriter) -> list[Report]:
        """Run every task, and then write their rows, since the header depends on the labels of all inputs."""
        from poolcli.jobs.wide_table import WideTable

        with create_transaction(self._settings) as transaction:
            scratch_path = transaction.get_scratch_anchor(self._output_path or get_default_scratch_anchor())
            with WideTable(find_existing_ancestor(scratch_path), budget) as table:
                reports = self._run_tasks(budget, table.add_table)
                if not all(report.error for report in reports):
                    header = ["input", *table.index_columns, *table.list_region_headers()]
                    write(csv.format_header(header, self._delimiter))
                    for rows in batched(table.iter_rows(), 1 + _CELLS_PER_WRITE // len(header), strict=False):
                        write(csv.format_lines(rows, self._delimiter))
        return reports

    def _run_tasks(self, budget: ResourceBudget, consume_table: _TableConsumer) -> list[Report]:
        """Run every task within `budget`, pass their tables to `consume_table` in order, and return their reports."""
        job_count = self._compute_job_count(budget)
        reports = []

        def handle_error(task_index: int, error: Exception) -> _TaskResult | _TaskFailure:
            return _TaskFailure(self._tasks_by_index[task_index], error)

        def consume_result(result: _TaskResult | _TaskFailure) -> None:
            if isinstance(result, _TaskResult):
                with result.exit_stack:
                    reports.append(self._consume_table(result, consume_table))
            else:
                reports.append(self._make_failure_report(result.task, result.error))

        schedule_tasks(
            self._tasks_by_index,
            run=self._run_task,
            handle_error=handle_error,
            consume_result=consume_result,
            job_count=job_count,
            max_pending=job_count - 1,
        )
        return reports

    def _compute_job_count(self, budget: ResourceBudget) -> int:
        """Return how many tasks may run at once. One more stays in memory while its rows are written."""
        if self._settings.resources.scheduler:
            return 1
        return max(
            1, min(budget.thread_count, len(self._tasks_by_index), budget.max_buffer_bytes // _MIN_BYTES_PER_INPUT - 1)
        )

    def _list_input_columns(self) -> list[_InputColumns]:
        """Open each input for the columns that depend on it. One that cannot be opened is reported when it runs."""
        input_columns = []
        for task in self._tasks_by_index.values():
            with suppress(PoolError), ExitStack() as exit_stack:
                job = StatsJob(task, self._options, self._settings, 1, exit_stack)
                input_columns.append(_InputColumns.from_table(job.table))
        return input_columns

    def _run_task(self, task_index: int, job_count: int) -> _TaskResult:
        """Compute the table of one task, with its share of the budget among `job_count` jobs."""
        start_time = time.perf_counter()
        task = self._tasks_by_index[task_index]
        progress = partial(self._observer.update_progress, task_index)
        try:
            with ExitStack() as exit_stack, add_error_context(str(task.location)):
                job = StatsJob(task, self._options, self._settings, job_count, exit_stack)
                plan = None
                if self._settings.dry_run:
                    plan = job.describe_plan()
                else:
                    job.compute_table(progress)
                return _TaskResult(task, job.table, exit_stack.pop_all(), time.perf_counter() - start_time, plan)
        finally:
            progress(None)

    def _list_column_names(self, input_columns: Sequence[_InputColumns]) -> list[str]:
        """Return the header of the table: the union of `input_columns`, then the statistics."""
        union = _InputColumns.from_union(input_columns)
        label_columns = [name for name in ("label", "name", "layer") if name in union.label_columns]
        statistics = self._options.list_columns(union.coordinate_names, union.axis_names)
        return list(dict.fromkeys(["input", *label_columns, *union.index_columns, *statistics]))

    def _write_rows(
        self, input_columns: Sequence[_InputColumns], write: _TextWriter, input_name: str, table: StatsTable
    ) -> int:
        """Write the rows of `table`, after the header if they are the first. Return their number."""
        if not self._column_names:
            self._column_names = self._list_column_names(input_columns or [_InputColumns.from_table(table)])
            write(csv.format_header(self._column_names, self._delimiter))
        row_count = 0
        for columns in table.iter_row_batches():
            write(csv.format_rows(self._column_names, input_name, columns, self._delimiter))
            row_count += len(next(iter(columns.values())))
        return row_count

    def _consume_table(self, result: _TaskResult, consume_table: _TableConsumer) -> Report:
        """Pass the table of `result` to `consume_table`, except in a dry run. Return the task's report."""
        start_time = time.perf_counter()
        input_name = str(result.task.location)
        report = Report(input=input_name, output=self._output_path or "-", input_shape=result.table.volume.shape)
        if result.plan:
            return replace(report, plan=result.plan)
        with add_error_context(input_name):
            row_count = consume_table(input_name, result.table)
        seconds = round(result.seconds + time.perf_counter() - start_time, 3)
        return replace(report, rows=row_count, absent_labels=result.table.list_absent_labels() or None, seconds=seconds)

    def _make_failure_report(self, task: StatsTask, error: Exception) -> Report:
        message = self._observer.format_failure(task.location, error)
        return Report(input=str(task.location), output=self._output_path or "-", status="failed", error=message)
