"""The Python functions that compute statistics by region, as columns or as a file."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Unpack

import numpy as np

from poolcli.api.adapters import (
    Path,
    PathOrArray,
    StatsFileKeywords,
    StatsKeywords,
    export_function,
    resolve_inputs,
    wrap_auxiliary_arrays,
)
from poolcli.errors import add_error_context
from poolcli.formats.locations import Location, parse_path_argument
from poolcli.jobs import requests
from poolcli.jobs.report import Report
from poolcli.jobs.runner import JobSettings, compute_budget
from poolcli.jobs.scheduler import BatchObserver
from poolcli.jobs.stats import StatsJob
from poolcli.jobs.stats_table import Columns, StatsTable
from poolcli.jobs.table_writer import write_tables
from poolcli.model.boxes import Array
from poolcli.options.table import Keywords


@export_function
def stats(source: PathOrArray | Sequence[PathOrArray], **options: Unpack[StatsKeywords]) -> dict[str, Array]:
    """Return the statistics of the array or file `source`, as columns that `pandas.DataFrame` accepts.

    There is one row for each label and each index on the non-spatial axes. With `wide`, each label is a column.

    >>> stats([1, 3, 8], by=[5, 5, 7], stats="mean")
    {'label': array([5, 7]), 'mean': array([2., 8.])}
    """
    return compute_columns(source, options)


def compute_columns(source: Any, options: Keywords) -> Columns:
    """Return the table of `source`. `options` are those of `stats`, or of a function whose `then` ends with it."""
    keywords = wrap_auxiliary_arrays(options)
    settings = requests.parse_settings(keywords)
    table_options, make_task = requests.parse_stats_request(keywords)
    task = make_task(resolve_inputs(source, settings.inputs.stacks_inputs), None)
    with ExitStack() as exit_stack, add_error_context(str(task.location)):
        table = StatsJob(task, table_options, settings, 1, exit_stack).compute_table()
        columns = _collect_wide_columns(table, settings) if table_options.is_wide else _collect_columns(table)
    if not isinstance(task.sources[0], Location):
        return columns
    row_count = len(next(iter(columns.values()))) if columns else 1
    return {"input": np.full(row_count, str(task.location), object)} | columns


def _collect_columns(table: StatsTable) -> Columns:
    row_batches = list(table.iter_row_batches())
    return {name: _concatenate_column([batch[name] for batch in row_batches]) for name in row_batches[0]}


def _collect_wide_columns(table: StatsTable, settings: JobSettings) -> Columns:
    """Return the index columns of `table`, then a column for each region, with NaN where the region is absent."""
    from poolcli.jobs.wide_table import WideTable

    with WideTable(settings.resources.scratch, compute_budget(settings, [])) as wide_table:
        row_count = wide_table.add_table("", table)
        headers = wide_table.list_region_headers()
        _, batches = next(wide_table.iter_inputs())
        positions, columns, values = map(_concatenate_column, zip(*batches, strict=True))
    shape = (len(headers), row_count)
    matrix = np.empty(shape, values.dtype) if len(values) == math.prod(shape) else np.full(shape, np.nan)
    matrix[columns, positions] = values
    return table.build_index_columns(np.arange(row_count)) | dict(zip(map(str, headers), matrix, strict=True))


def _concatenate_column(parts: Sequence[Array]) -> Array:
    """Concatenate the `parts` of one column. Integers that are mixed with a NaN become floats."""
    column = np.concatenate(parts)
    if column.dtype == object and any(isinstance(value, float) for value in column):
        return column.astype(float)
    return column


@export_function
def stats_file(
    sources: PathOrArray | Sequence[PathOrArray], output: Path, **options: Unpack[StatsFileKeywords]
) -> list[Report]:
    """Write the statistics of `sources`, one input or a list, to a .tsv or .csv. Return a report for each input."""
    return write_table_file(sources, output, options)


def write_table_file(sources: Any, output: Path, options: Keywords) -> list[Report]:
    """Do what `stats_file` does, also with the `options` of a function whose `then` ends with stats."""
    keywords = wrap_auxiliary_arrays(options)
    settings = requests.parse_settings(keywords)
    is_path_list = isinstance(sources, list | tuple) and all(isinstance(item, str | os.PathLike) for item in sources)
    inputs = resolve_inputs(sources, is_path_list or settings.inputs.stacks_inputs)
    input_groups = [inputs] if settings.inputs.stacks_inputs else [[source] for source in inputs]
    table_options, make_task = requests.parse_stats_request(keywords)
    tasks = [make_task(group, parse_path_argument(output)) for group in input_groups]
    reports: list[Report] = []
    write_tables(tasks, table_options, settings, BatchObserver(reports.append, _raise_error), print)
    return reports


def _raise_error(error: Exception) -> str:
    """Raise `error` instead of describing it, so that a failed input reaches the caller as an exception."""
    raise error
