"""Reads the names of labels from a text file: a BIDS dseg.tsv, a FreeSurfer color table, or ITK-SNAP's descriptions."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from poolcli.errors import Option, PoolError, add_error_context
from poolcli.formats.nifti.label_tables import decode_text
from poolcli.formats.text import parse_integer
from poolcli.storage.inputs import InputFile

_MAX_TABLE_BYTES = 2**23
_MAX_LINE_COUNT = 100_000  # while it is parsed, a line takes about 400 bytes
_MAX_QUOTED_LENGTH = 60
_MAX_LABEL_LENGTH = 30  # characters
_STATISTICS_HEADER = b"input\t"
_MISSING_VALUE = "n/a"  # in BIDS
_NUMBER = r"[-+]?[0-9]++(?:\.[0-9]*+)?"
# The label, three color components, the opacity and two visibility flags; then the name in quotes.
_ITK_SNAP_LINE = re.compile(rf'(?P<label>\S++)(?:\s++{_NUMBER}){{6}}\s++"(?P<name>.*)"')
_LABEL_AND_TEXT = re.compile(rf"(?P<label>{_NUMBER})\s++(?P<text>.+)")
_IGNORED_LINE = re.compile(r"\s*+(?:$|#(?![0-9a-fA-F]{6}[\t,]))")  # blank or a comment, but not a row's first color
_COMMENT = re.compile(r"\s#\s.*")
_TISSUE_TYPE_MARKER = "#ctTType"  # a FreeSurfer table that has it lists a tissue type after each color
_RGB_LENGTH = 3
_RGBA_LENGTH = 4

type _Entry = tuple[int, str, str]  # the line number, the label and the name


def read_label_names(path: str, is_implicit: bool) -> dict[int, str] | None:
    """Return the name of each label in the file at `path`, which may be a URL.

    If `is_implicit`, the file was found by its name. The result is then None for an earlier output of `stats`.
    """
    with add_error_context(path, "read it"), InputFile(path) as input_file:
        content = input_file.open_reader().read(_MAX_TABLE_BYTES + 1)
        if is_implicit and content.startswith(_STATISTICS_HEADER):
            return None
        try:
            return parse_label_names(content)
        except PoolError as error:
            if is_implicit:
                error.append_detail(t"it was found beside the label map, and {Option('label_names')} overrides it")
            raise


def parse_label_names(content: bytes) -> dict[int, str]:
    """Return the name of each label in `content`, whose format is detected. Labels without a name are omitted."""
    if len(content) > _MAX_TABLE_BYTES:
        raise PoolError(f"exceeds {_MAX_TABLE_BYTES // 2**20}M, the limit for a table of label names")
    text = decode_text(content)
    if "\0" in text:
        raise PoolError("is not text; expected label names as a BIDS dseg.tsv, a FreeSurfer LUT or ITK-SNAP's labels")
    if text.count("\n") > _MAX_LINE_COUNT:
        raise PoolError(f"exceeds {_MAX_LINE_COUNT:,} lines, the limit for a table of label names")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if not _IGNORED_LINE.match(line)]
    if not lines:
        raise PoolError("lists no labels; expected a line with a label and its name")
    first_line = lines[0][1].strip()
    if _LABEL_AND_TEXT.fullmatch(first_line):
        entries = _iter_lookup_entries(lines, max_number_count=_RGBA_LENGTH + (_TISSUE_TYPE_MARKER in text))
    else:
        entries = _iter_bids_entries(lines)
    names: dict[int, str] = {}
    for line_number, label_text, name in entries:
        label = _parse_label(label_text, line_number)
        if names.setdefault(label, name) != name:
            raise PoolError(
                f"line {line_number} names the label {label} {_quote_text(name)}, but an earlier line names it "
                f"{_quote_text(names[label])}; remove one of them"
            )
    return {label: name for label, name in names.items() if name}


def _quote_text(text: str) -> str:
    return repr(text[:_MAX_QUOTED_LENGTH])


def _parse_label(text: str, line_number: int) -> int:
    try:
        if len(text) > _MAX_LABEL_LENGTH:
            raise ValueError
        return parse_integer(text)
    except ValueError:
        raise PoolError(f"line {line_number} has the label {_quote_text(text)}; expected a whole number") from None


def _iter_lookup_entries(lines: Sequence[tuple[int, str]], max_number_count: int) -> Iterator[_Entry]:
    """Yield the entries of numbered `lines` without a header: ITK-SNAP's, or FreeSurfer's.

    In the latter, a name may be followed by up to `max_number_count` numbers, which start with its color.
    """
    for line_number, line in lines:
        if match := _ITK_SNAP_LINE.fullmatch(line.strip()):
            yield line_number, match["label"], match["name"].strip()
        elif match := _LABEL_AND_TEXT.fullmatch(line.strip()):
            yield line_number, match["label"], _remove_color(match["text"], max_number_count)
        else:
            raise PoolError(f"line {line_number} is {_quote_text(line)}; expected a label and then its name")


def _remove_color(text: str, max_number_count: int) -> str:
    """Return the name in `text`, which 3 to `max_number_count` numbers and then a comment may follow."""
    for candidate in (text.partition("#")[0], _COMMENT.sub("", text)):
        for number_count in range(max_number_count, _RGB_LENGTH - 1, -1):
            words = candidate.rsplit(maxsplit=number_count)
            if len(words) > number_count and all(re.fullmatch(_NUMBER, word) for word in words[1:]):
                return words[0]
    return text


def _iter_bids_entries(lines: Sequence[tuple[int, str]]) -> Iterator[_Entry]:
    """Yield the entries of numbered `lines` whose first is a header with the columns index and name."""
    (header_number, header_line), *rows = lines
    delimiter = "\t" if "\t" in header_line.strip() else ","
    header = [name.lower() for name in _split_cells(header_line, delimiter, header_number)]
    name_column = "name" if "name" in header else "label"  # as in several published atlases
    if "index" not in header or name_column not in header:
        raise PoolError(
            f"line {header_number} is {_quote_text(header_line)}; expected a label and its name, or a header with the "
            "tab-separated columns 'index' and 'name'"
        )
    label_index = header.index("index")
    name_index = header.index(name_column)
    for line_number, line in rows:
        cells = _split_cells(line, delimiter, line_number)
        if len(cells) <= max(label_index, name_index) or any(cells[len(header) :]):
            raise PoolError(f"line {line_number} has {len(cells)} columns; expected {len(header)}, as in the header")
        yield line_number, cells[label_index], "" if cells[name_index] == _MISSING_VALUE else cells[name_index]


def _split_cells(line: str, delimiter: str, line_number: int) -> list[str]:
    """Return the cells of `line`, without surrounding blanks. A cell in double quotes may contain `delimiter`."""
    try:
        return [cell.strip() for cell in next(csv.reader(io.StringIO(line), delimiter=delimiter))]
    except csv.Error as error:
        raise PoolError(f"line {line_number} is not a row of a table: {error}") from None
