"""The command's output: summaries, errors and a progress bar on stderr, and data on stdout."""

import functools
import gc
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from poolcli.errors import PoolError, format_named_list, format_shape, format_size, format_spacing
from poolcli.options.reducers import REDUCERS
from poolcli.options.table import Keywords
from poolcli.runtime import system

if TYPE_CHECKING:
    from poolcli.jobs.report import Report
    from poolcli.jobs.scheduler import BatchObserver

_MAX_LISTED_LABELS = 40
_MAX_LISTED_SIDECARS = 3
# In Hounsfield units: a display range that starts between these suggests a CT.
_CT_PADDING_VALUE = -3100
_CT_AIR_VALUE = -900

_REDRAW_INTERVAL_SECONDS = 0.3
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}[{elapsed}<{remaining}]"

_BATCH_GC_THRESHOLD = 1000  # allocations between collections; near Python's default


class StdoutClosedError(Exception):
    """The reader of stdout has closed the pipe. Not an OSError, which click would turn into exit code 1."""


def _escape_unprintable(text: str) -> str:
    """Escape control characters and line breaks in `text`, since a file name may contain any character."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_message(text: str) -> None:
    """Print `text` as one line on stderr."""
    with suppress(OSError, AttributeError):  # the job should finish even if stderr is closed
        sys.stderr.write(_escape_unprintable(text) + "\n")
        sys.stderr.flush()


def print_lines(*lines: str) -> None:
    """Print each of `lines` as one line on stdout."""
    write_stdout("".join(_escape_unprintable(line) + "\n" for line in lines))


def write_stdout(text: str) -> None:
    """Write `text` to stdout without escaping, and flush it."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise StdoutClosedError from None
    except OSError as error:
        raise PoolError(f"cannot write to standard output: {error.strerror}") from None


def _stringify_nonfinite(value: Any) -> Any:
    """Return `value` with NaN and infinities as strings, since JSON has no such numbers."""
    if isinstance(value, list | tuple):
        return [_stringify_nonfinite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_json(fields: dict[str, Any]) -> None:
    """Print `fields` as one line of JSON on stdout."""
    print_lines(json.dumps({name: _stringify_nonfinite(value) for name, value in fields.items()}))


def format_error(error: BaseException) -> str:
    """Return a one-line message for `error`. If POOLCLI_TRACEBACK is set, also print its traceback."""
    if os.environ.get("POOLCLI_TRACEBACK"):
        import traceback

        traceback.print_exception(error)
    if isinstance(error, PoolError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; try a smaller --memory or fewer --threads"
    return f"internal error ({type(error).__name__}: {error}); POOLCLI_TRACEBACK=1 prints the traceback"


def _format_inputs(report: Report) -> str:
    other_count = len(report.inputs or ()) - 1
    return f"{report.input} and {other_count} more" if other_count > 0 else report.input


def _format_operation(report: Report, operation: str) -> str:
    """Return the name `operation` with the axes, shapes, window and spacing in `report`."""
    input_shape = report.input_shape or ()
    if not report.shape:  # a table
        rows = "" if report.rows is None else f", {report.rows} {'row' if report.rows == 1 else 'rows'}"
        return f"{operation} of {format_shape(input_shape)}{rows}"
    axis_names = report.axes or ()
    if axis_names:
        operation += f" over {','.join(axis_names)}"
    elif operation in REDUCERS:
        operation += " across the inputs"
    shapes = " -> ".join(map(format_shape, report.levels or (input_shape, report.shape)))
    parts = [operation, f"{shapes} {report.dtype}"]
    if report.window:
        window_lengths = [f"{round(length, 2):.10g}" for length in report.window]
        parts.append(f"window {format_named_list(axis_names, window_lengths)} voxels")
    if spacing := format_spacing(axis_names, report.spacing or (), report.units or ()):
        parts.append(f"spacing {spacing}")
    if report.replaced_spacing:
        spacings, units = zip(*report.replaced_spacing.values(), strict=True)
        parts.append(f"--spacing replaced {format_spacing(list(report.replaced_spacing), spacings, units)}")
    if report.levels and len(report.levels) == 1:
        parts.append("level 0 only (--levels N adds more)")
    return ", ".join(parts)


def _format_uncovered_clause(report: Report) -> str:
    """Return the clause about trailing slices that no window covers, or "" if there are none."""
    counts_by_axis = zip(report.axes or (), report.uncovered or (), strict=True)
    descriptions = [f"{count} on {axis}" for axis, count in counts_by_axis if count]
    return f"; trailing slices left uncovered: {', '.join(descriptions)} (--ceil keeps them)" if descriptions else ""


def _format_not_copied_clause(report: Report) -> str:
    """Return the clause about the input's sidecars and label images that were not copied, or "" if there are none."""
    paths = report.left_behind
    if not paths:
        return ""
    from poolcli.formats.metadata.bids import SIDECAR_SUFFIXES

    listed_paths = paths[:_MAX_LISTED_SIDECARS]
    names = [os.path.basename(path) if path.endswith(SIDECAR_SUFFIXES) else path for path in listed_paths]
    remainder = f" and {len(paths) - len(names)} more" if len(paths) > len(names) else ""
    hint = "see --sidecars" if paths[0].endswith(SIDECAR_SUFFIXES) else "an .ome.zarr output keeps them"
    return f"; not copied: {', '.join(names)}{remainder} ({hint})"


def _format_labels(labels: Sequence[object]) -> str:
    listed_labels = ", ".join(map(str, labels[:_MAX_LISTED_LABELS])) or "none"
    omitted_count = len(labels) - _MAX_LISTED_LABELS
    return f"{listed_labels} and {omitted_count} more (see --json)" if omitted_count > 0 else listed_labels


def _list_label_clauses(report: Report) -> list[str]:
    """List the clauses about labels that the output lost, and about listed labels that the input lacks."""
    clauses = [] if report.lost_labels is None else [f"lost labels: {_format_labels(report.lost_labels)}"]
    return [*clauses, f"absent labels: {_format_labels(report.absent_labels)}"] if report.absent_labels else clauses


def format_summary(report: Report, operation: str) -> str:
    """Return the one-line summary of a finished or skipped job."""
    line = f"{_format_inputs(report)} -> {report.output}"
    if report.status == "skipped":
        return f"{line}: up to date, skipped"
    if report.dataset and not report.output.endswith(report.dataset):
        line += f":{report.dataset}"
    line += f": {_format_operation(report, operation)}, {report.seconds:.2f} s"
    if report.resumed:
        line += f"; resumed with {report.resumed:.0%} done"
    line += _format_uncovered_clause(report)
    line += "".join(f"; {clause}" for clause in _list_label_clauses(report))
    line += _format_not_copied_clause(report)
    if report.lost_orientation:
        line += "; this format cannot hold the orientation, as .nii.gz or .nrrd would"
    return line


def format_preview_summary(output: str, input_count: int, display_ranges: Sequence[tuple[float, float]]) -> str:
    """Return the summary of a preview, with a hint if one of `display_ranges` gives a CT no soft-tissue contrast."""
    has_ct = any(_CT_PADDING_VALUE <= low <= _CT_AIR_VALUE and high > 0 for low, high in display_ranges)
    hint = "; for soft tissue in a CT, add --range -160,240" if has_ct else ""
    return f"{output}: slices of {input_count} {'inputs' if input_count > 1 else 'input'}{hint}"


def format_plan(report: Report, operation: str) -> list[str]:
    """Return the lines that a dry run prints for one job."""
    plan = report.plan
    if not plan:
        return [format_summary(report, operation)]
    index_map = f" and {report.indices}" if report.indices else ""
    pass_count = f" in {plan['passes']} passes" if plan["passes"] > 1 else ""
    scratch_note = ", using a scratch file" if plan["scratch"] else ""
    return [
        f"{_format_inputs(report)} -> {report.output}{index_map}",
        f"  shapes  {_format_operation(report, operation)}{_format_uncovered_clause(report)}",
        f"  tile    {format_shape(plan['tile'])}, steps: {plan['steps']}{pass_count}, threads: {plan['threads']}",
        f"  memory  at most {format_size(plan['memory'])}",
        f"  disk    {format_size(plan['disk'])} before compression{scratch_note}",
    ]


class ProgressBar:
    """A bar that a background thread redraws, so that its clock runs during long steps.

    It is drawn only if stderr is a terminal. A run that ends before the first redraw never imports tqdm.
    """

    def __init__(self, job_count: int, is_enabled: bool) -> None:
        self._job_count = job_count
        self._finished_count = 0
        self._fractions_by_job: dict[int, float] = {}  # of the running jobs
        self._bar: Any = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        if is_enabled and sys.stderr is not None and sys.stderr.isatty():
            threading.Thread(target=self._redraw_until_closed, daemon=True).start()

    def update(self, job_index: int, fraction: float | None) -> None:
        """Record the completed `fraction` of a job. None marks the job as finished."""
        with self._lock:
            if fraction is None:
                self._finished_count += 1
                self._fractions_by_job.pop(job_index, None)
            else:
                self._fractions_by_job[job_index] = fraction

    def _redraw_until_closed(self) -> None:
        while not self._closed.wait(_REDRAW_INTERVAL_SECONDS):
            from tqdm import tqdm

            with self._lock:
                if self._closed.is_set():
                    return
                if self._bar is None:
                    tqdm.set_lock(threading.RLock())  # the default is a semaphore that is shared between processes
                    self._bar = tqdm(total=self._job_count, bar_format=_BAR_FORMAT, leave=False, smoothing=0)
                self._bar.desc = f"{self._finished_count}/{self._job_count} files " if self._job_count > 1 else ""
                self._bar.n = self._finished_count + sum(self._fractions_by_job.values())
                self._bar.refresh()

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Erase the bar, and block redraws while the caller prints."""
        with self._lock:
            if self._bar is not None:
                self._bar.clear()
            yield

    def close(self) -> None:
        """Erase the bar and stop its thread."""
        with self._lock:
            self._closed.set()
            if self._bar is not None:
                self._bar.close()


def _print_report(report: Report, operation: str, keywords: Keywords) -> None:
    """Print the plan, summary or JSON line of `report`, as `keywords` selects. The caller prints its error."""
    is_dry_run = keywords["dry_run"]
    is_json = keywords["json"]
    if not report.error:
        if is_dry_run and not is_json:
            print_lines(*format_plan(report, operation))
        elif not is_dry_run and not keywords["quiet"]:
            print_message(format_summary(report, operation))
        elif (report.lost_labels or report.absent_labels) and not is_json:
            print_message(f"{report.input}: {'; '.join(_list_label_clauses(report))}")
    if is_json:
        print_json({name: value for name, value in vars(report).items() if value is not None})


def run_and_report(
    run_tasks: Callable[[BatchObserver], None], task_count: int, operation: str, keywords: Keywords
) -> int:
    """Call `run_tasks` with an observer that prints progress and reports, and return the exit code."""
    from poolcli.jobs.scheduler import BatchObserver

    is_quiet = keywords["quiet"]
    system.pin_malloc_thresholds()
    if task_count > 1:  # start-up raised the threshold, but the garbage of a batch would accumulate
        gc.freeze()
        gc.set_threshold(_BATCH_GC_THRESHOLD)
    failure_count = 0
    printed_errors: set[str] = set()  # an error in a file that several tasks share is printed once

    def handle_report(report: Report) -> None:
        nonlocal failure_count
        if report.error:
            failure_count += 1
        with progress_bar.suspend():
            if report.error and report.error not in printed_errors:
                print_message(f"poolcli: {report.error}")
                printed_errors.add(report.error)
            _print_report(report, operation, keywords)

    @functools.cache  # prints once
    def announce_compilation() -> None:
        with progress_bar.suspend():
            print_message("poolcli: compiling kernels for this kind of job; later runs will not wait")

    with closing(ProgressBar(task_count, is_enabled=not is_quiet and not keywords["dry_run"])) as progress_bar:
        on_compile = None if is_quiet else announce_compilation
        run_tasks(BatchObserver(handle_report, format_error, progress_bar.update, on_compile))
    if not task_count and not is_quiet:
        print_message("poolcli: the list of inputs is empty, so there is nothing to do")
    if failure_count and task_count > 1 and not is_quiet:
        print_message(f"poolcli: {failure_count} of {task_count} inputs failed")
    return 1 if failure_count else 0
