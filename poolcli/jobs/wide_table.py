"""Arranges one statistic of several inputs as a matrix, with a column for each region, in bounded memory."""

import math
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from tempfile import SpooledTemporaryFile
from typing import NamedTuple, Self

import numpy as np

from poolcli.engine.planning.resources import MIB, ResourceBudget
from poolcli.errors import Option, PoolError
from poolcli.formats.csv import escape_text
from poolcli.jobs.label_maps import RegionNames
from poolcli.jobs.stats_table import StatsTable
from poolcli.model.boxes import Array

_MAX_BUFFERED_BYTES = MIB
_COLUMN_BUDGET_FRACTION = 0.25
_BYTES_PER_COLUMN = 1000  # for its key, its header, and its cell in one row as an object and as text


class _Region(NamedTuple):
    """The region of a column. Columns are sorted by these fields."""

    label: int
    layer: int
    name: str  # or ""

    def format_label(self) -> str:
        """Return the label, with the layer unless that is the first."""
        return f"{self.label}, layer {self.layer}" if self.layer else str(self.label)


class CellBatch(NamedTuple):
    """Cells of one input, sorted by position."""

    positions: Array  # flat indices on the input's non-spatial axes, in C order
    columns: Array  # indices of region columns
    values: Array


class InputRows(NamedTuple):
    """The rows of one input: one for each index on its non-spatial axes."""

    input_name: str
    axis_lengths: dict[str, int]  # of those axes, by column name
    batch_count: int  # in the spill file

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return math.prod(self.axis_lengths.values())


class WideTable:
    """Collects the cells of each input's table, in a file in `directory`, until all columns are known.

    Regions of different inputs share a column if they have the same unique name, or else the same label. `budget`
    limits the number of columns.
    """

    def __init__(self, directory: str | None, budget: ResourceBudget) -> None:
        self._file = SpooledTemporaryFile(_MAX_BUFFERED_BYTES, dir=directory)  # noqa: SIM115
        self._max_column_count = int(budget.max_buffer_bytes * _COLUMN_BUDGET_FRACTION) // _BYTES_PER_COLUMN
        self._regions: list[_Region] = []  # in the order of their first cell
        self._region_indices: dict[str | _Region, int] = {}  # by unique name, or else by region
        self._inputs: list[InputRows] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add_table(self, input_name: str, table: StatsTable) -> int:
        """Append the cells of `table`, whose rows are sorted by position. Return the number of rows that it adds."""
        names = table.region_names
        name_counts = Counter(name for layer in names.layers for name in layer.values())
        region_indices: dict[tuple[int, int], int] = {}  # by label and layer
        batch_count = 0
        for rows in table.iter_region_rows():
            keys = list(zip(rows.labels.tolist(), rows.layers.tolist(), strict=True))
            for label, layer in sorted(set(keys).difference(region_indices)):
                region_indices[label, layer] = self._add_region(label, layer, names, name_counts)
            columns = np.array([region_indices[key] for key in keys], np.intp)
            (values,) = rows.statistics.values()
            pickle.dump(CellBatch(rows.positions, columns, values), self._file)
            batch_count += 1
        axis_lengths = dict(zip(table.index_columns, table.index_shape, strict=True))
        self._inputs.append(InputRows(input_name, axis_lengths, batch_count))
        return self._inputs[-1].row_count

    def _add_region(self, label: int, layer: int, names: RegionNames, name_counts: Counter[str]) -> int:
        """Return the index of a region in `_regions`, which it joins if no earlier input has it."""
        region = _Region(label, layer, names.get_name(label, layer))
        key = region.name if region.name and name_counts[region.name] == 1 else region
        if key not in self._region_indices:
            if len(self._regions) == self._max_column_count:
                raise PoolError(
                    t"has over {self._max_column_count:,} regions, more columns than {Option('memory')} allows; "
                    t"select some with {Option('labels')}, or omit {Option('wide')} for a row per region"
                )
            self._region_indices[key] = len(self._regions)
            self._regions.append(region)
        return self._region_indices[key]

    @property
    def index_columns(self) -> list[str]:
        """The column name of each non-spatial axis of any input."""
        return list(dict.fromkeys(name for rows in self._inputs for name in rows.axis_lengths))

    def list_region_headers(self) -> list[str | int]:
        """List the distinct header of each region column: its name, with its label if necessary, or else its label."""
        regions = sorted(self._regions)
        texts = [escape_text(region.name) or str(region.label) for region in regions]
        leading_texts = ["input", *map(escape_text, self.index_columns)]
        text_counts = Counter([*leading_texts, *texts])
        used_texts = set(text_counts)
        headers: list[str | int] = []
        for region, text in zip(regions, texts, strict=True):
            if text_counts[text] == 1 or not (region.name or region.layer or text in leading_texts):
                headers.append(region.name or region.label)
                continue
            header = f"{region.name or 'label'} ({region.format_label()})"
            while escape_text(header) in used_texts:
                header += "_"
            used_texts.add(escape_text(header))
            headers.append(header)
        return headers

    def iter_inputs(self) -> Iterator[tuple[InputRows, Iterator[CellBatch]]]:
        """Yield each input with its cells, all of which must be consumed before the next input is."""
        column_order = sorted(range(len(self._regions)), key=self._regions.__getitem__)
        columns_by_region = np.argsort(column_order)
        self._file.seek(0)
        for rows in self._inputs:
            batches = (pickle.load(self._file) for _ in range(rows.batch_count))
            yield rows, (batch._replace(columns=columns_by_region[batch.columns]) for batch in batches)

    def iter_rows(self) -> Iterator[list[object]]:
        """Yield the cells of each row: the input, `index_columns` and the regions. An absent one is None."""
        index_columns = self.index_columns
        for rows, batches in self.iter_inputs():
            input_cell = escape_text(rows.input_name)
            region_rows = _iter_region_cells(batches, rows.row_count, len(self._regions))
            for indices, cells in zip(product(*map(range, rows.axis_lengths.values())), region_rows, strict=True):
                indices_by_column = dict(zip(rows.axis_lengths, indices, strict=True))
                yield [input_cell, *map(indices_by_column.get, index_columns), *cells]


def _iter_region_cells(batches: Iterator[CellBatch], row_count: int, column_count: int) -> Iterator[Sequence[object]]:
    """Yield `row_count` rows of `column_count` cells, which are None where `batches` have no value."""
    cells = np.full(column_count, None)
    position = 0
    for positions, columns, values in batches:
        row_starts = np.flatnonzero(np.diff(positions, prepend=-1)).tolist()
        for start, stop in pairwise([*row_starts, len(positions)]):
            while position < positions[start]:
                yield cells.tolist()
                cells.fill(None)
                position += 1
            cells[columns[start:stop]] = values[start:stop]
    for _ in range(position, row_count):
        yield cells.tolist()
        cells.fill(None)
