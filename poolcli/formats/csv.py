"""Formats tables as TSV and CSV, as BIDS tools, spreadsheets and pandas read them."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

import numpy as np

from poolcli.model.boxes import Array

DELIMITERS = {".tsv": "\t", ".csv": ","}
_FORMULA_PREFIX_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_text(text: str) -> str:
    """Escape control characters, which a terminal would interpret, and quote what a spreadsheet would evaluate.

    Spreadsheets do not display the leading quote.
    """
    escaped = _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)
    return f"'{escaped}" if _FORMULA_PREFIX_PATTERN.match(text) else escaped


def format_lines(rows: Iterable[Iterable[object]], delimiter: str) -> str:
    """Return one line for each of `rows`, whose text is already escaped. None is an empty cell."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def format_header(column_names: Sequence[str | int], delimiter: str) -> str:
    """Return the header line of a table, with its line terminator. A negative number needs no quote."""
    return format_lines([[escape_text(name) if isinstance(name, str) else name for name in column_names]], delimiter)


def format_rows(column_names: Sequence[str], input_name: str, columns: Mapping[str, Array], delimiter: str) -> str:
    """Return one line for each row of `columns`, with the cells in the order of `column_names`.

    The column "input" repeats `input_name`, and other absent columns are empty. Numbers round-trip exactly.
    """
    row_count = len(next(iter(columns.values())))
    cell_columns: list[Iterable[object]] = []
    for name in column_names:
        column = columns.get(name)
        if column is None or (name == "volume" and np.isnan(column).all()):
            cell_columns.append(repeat(escape_text(input_name) if name == "input" else "", row_count))
        elif name == "name":
            cell_columns.append(map(escape_text, column))
        else:
            cell_columns.append(column.tolist())
    return format_lines(zip(*cell_columns, strict=True), delimiter)
