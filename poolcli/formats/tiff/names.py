"""Arranges the files of a series on the axes t, c and z, from their names or from a pattern."""

import glob
import os
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise, product
from typing import NamedTuple

from poolcli.errors import Option, PoolError
from poolcli.formats.locations import Location
from poolcli.storage.store import make_natural_sort_key

PATTERN_HINT = "select the files with a pattern, as in 'img_t{t}_ch{c}_z{z}.tif'"
_AXIS_ORDER = "tcz"
_DECIMAL = r"[-+]?[0-9]+(?:\.[0-9]+)?"
_INTEGER = r"[-+]?[0-9]+"
_WORD = r"[^\W_](?:[^\W_]|[-+ ()]|\.(?=[0-9]))*?"  # a value of t or z, such as baseline, but not 3.ome or 3_mask
_ANY_NAME = r"[^/]+"
_SUFFIX_SEPARATOR = re.compile(r"_|\.(?![0-9])")  # as in DAPI_mask and DAPI.ome, but not in Cy5.5
_FIELD = re.compile(r"\{(\w+(?::\w+)?)\}")  # with a format specification, it is an error
# The last word before a number, then = or #, which binds the two as in C=0, or else a separator.
_MARKER = re.compile(r"((?i:time[-_ ]point)|[A-Z]?[a-z]+|[A-Z]+)(?: ?[=#] ?|([-_ .]?))$")
_AXIS_BY_MARKER = {
    **dict.fromkeys(("c", "ch", "chn", "chan", "channel", "wavelength"), "c"),
    **dict.fromkeys(("t", "tp", "tm", "time", "timepoint", "hour", "day", "week"), "t"),
    **dict.fromkeys(("z", "slice", "plane"), "z"),
}
# Directly before a number, these mark separate fields of view, acquisition settings or dyes, which are not slices.
_NON_AXIS_MARKERS = (
    *("tile", "pos", "position", "well", "field", "fov", "site", "scene", "view", "x", "y", "xy"),
    *("angle", "tilt", "cam", "camera", "echo", "w", "cy", "alexa"),
)
_TIME_SUFFIX = re.compile(r" ?(ms|s|h|(msec|sec|second|min|minute|hr|hour|day|week)s?)(?![A-Za-z])")
_NON_AXIS_SUFFIX = re.compile(r" ?(nm|deg|degrees?|°)(?![A-Za-z])")  # a wavelength or an angle
_MIN_WAVELENGTH = 200  # in nm; channel numbers from here on are names, which need not be evenly spaced
_MIN_ROUNDED_STEP = 4  # in units of the last decimal; with smaller steps, rounding could hide a missing file


class FileGrid(NamedTuple):
    """The files of a series, in C order of the axes."""

    paths: list[str]
    lengths: dict[str, int]  # by axis name
    channel_names: Sequence[str] = ()

    def list_channel_paths(self) -> list[str]:
        """Return the first file of each index of the axis c, which the grid must have."""
        stride = self.lengths.get("z", 1)
        return self.paths[: self.lengths["c"] * stride : stride]


def _make_series_error(cause: str) -> PoolError:
    return PoolError(t"{cause}; {PATTERN_HINT}, or list them with {Option('stack', 'z')}")


def _find_marker(prefix: str) -> tuple[str, str]:
    """Return the lower-case word that `prefix` ends in, and the separator after it."""
    match = _MARKER.search(prefix[-32:])
    is_sample_letter = match and len(match[1]) == 1 and match[1].isupper() and match[2]  # as in mouse_C_001
    return ("", "") if not match or is_sample_letter else (re.sub("[-_ ]", "", match[1].lower()), match[2] or "")


def _parse_numbers(texts: Sequence[str], prefix: str) -> dict[str, Fraction]:
    """Return the value of each distinct text of a field. A hyphen that all have may be a separator, as in img-1."""
    numbers = {text: Fraction(text) for text in texts}
    if not all(text.startswith("-") for text in numbers):
        return numbers
    is_position = _find_marker(prefix)[0] == "z"
    follows_separator = not prefix[-1:].isalnum()
    is_zero_padded = any(re.match("-0[0-9]", text) for text in numbers)
    has_decimals = any("." in text for text in numbers)
    is_sign = (follows_separator or has_decimals) if is_position else (follows_separator and not is_zero_padded)
    if is_sign and all(numbers.values()):
        return numbers
    return {text: -number for text, number in numbers.items()}


def _validate_spacing(numbers: Mapping[str, Fraction], texts: Sequence[str], names: Sequence[str]) -> None:
    """Raise PoolError unless `numbers` are evenly spaced. The file `names[i]` has the field text `texts[i]`."""
    text_by_value = {value: text for text, value in numbers.items()}
    values = sorted(text_by_value)
    steps = [upper - lower for lower, upper in pairwise(values)]
    if not steps:
        return
    min_step = min(steps)
    decimal_count = max(len(text.partition(".")[2]) for text in numbers)
    last_digit = Fraction(1, 10**decimal_count)
    tolerance = last_digit if decimal_count and min_step >= _MIN_ROUNDED_STEP * last_digit else 0
    for index, step in enumerate(steps):
        if step - min_step > tolerance:
            before, after = (names[texts.index(text_by_value[value])] for value in values[index : index + 2])
            raise _make_series_error(
                f"has a gap between {before} and {after}: the step is {float(step):g}, expected {float(min_step):g}"
            )


def _rank_field(axis: str, texts: Sequence[str], prefix: str, names: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return each file's index along `axis`, and for each index its text, or "" if that is a counter."""
    distinct = list(dict.fromkeys(texts))
    if not all(re.fullmatch(_DECIMAL, text) for text in distinct):
        words = sorted(distinct, key=lambda text: (make_natural_sort_key(text), text))
        word_indices = {word: index for index, word in enumerate(words)}
        return [word_indices[text] for text in texts], words
    numbers = _parse_numbers(distinct, prefix)
    values = sorted(set(numbers.values()))
    are_wavelengths = axis == "c" and values[0] >= _MIN_WAVELENGTH
    if not are_wavelengths:
        _validate_spacing(numbers, texts, names)
    value_indices = {value: index for index, value in enumerate(values)}
    text_indices = {text: value_indices[value] for text, value in numbers.items()}
    return [text_indices[text] for text in texts], [str(value) if are_wavelengths else "" for value in values]


def _arrange_files(
    paths: Sequence[str], names: Sequence[str], fields: Mapping[str, Sequence[str]], prefixes: Mapping[str, str]
) -> FileGrid:
    """Sort `paths` into a complete grid. By axis, `fields` has each file's text and `prefixes` the text before it."""
    axes = [axis for axis in _AXIS_ORDER if axis in fields]
    indices: dict[str, list[int]] = {}
    labels: dict[str, list[str]] = {}
    for axis in axes:
        indices[axis], labels[axis] = _rank_field(axis, fields[axis], prefixes[axis], names)
    file_by_position: dict[tuple[int, ...], int] = {}
    for file_index, position in enumerate(zip(*indices.values(), strict=True)):
        other_index = file_by_position.setdefault(position, file_index)
        if other_index != file_index:
            raise _make_series_error(f"has two files for one position, {names[other_index]} and {names[file_index]}")
    lengths = {axis: len(labels[axis]) for axis in axes}
    ordered_paths = []
    for position in product(*map(range, lengths.values())):
        if position not in file_by_position:
            missing = [
                f"{axis}={fields[axis][indices[axis].index(index)]}" for axis, index in zip(axes, position, strict=True)
            ]
            raise _make_series_error(f"has no file for {', '.join(missing)} in the series of {names[0]}")
        ordered_paths.append(paths[file_by_position[position]])
    return FileGrid(ordered_paths, lengths, labels.get("c", ()))


def _infer_axis(prefix: str, suffix: str) -> str | None:
    """Return the axis of the number between the texts `prefix` and `suffix`, or None if it is not an axis."""
    marker, separator = _find_marker(prefix)
    if marker in _AXIS_BY_MARKER:
        return _AXIS_BY_MARKER[marker]
    if marker == "tile" or (marker in _NON_AXIS_MARKERS and not separator) or _NON_AXIS_SUFFIX.match(suffix):
        return None
    return "t" if _TIME_SUFFIX.match(suffix) else "z"


def _infer_grid(paths: Sequence[str], names: Sequence[str], number_syntax: str) -> FileGrid:
    """Arrange `paths`, taking the matches of `number_syntax` in their `names` for the fields."""
    number = re.compile(number_syntax)
    stems = [Location(name).stem.replace("\N{MINUS SIGN}", "-") for name in names]
    templates = [number.sub("/", stem).casefold() for stem in stems]
    common_template = Counter(templates).most_common(1)[0][0]
    example_index = templates.index(common_template)
    for name, template in zip(names, templates, strict=True):
        if template != common_template:
            raise _make_series_error(f"holds {name}, which does not share the name template of {names[example_index]}")
    literals = number.split(stems[example_index])
    fields: dict[str, Sequence[str]] = {}
    prefixes: dict[str, str] = {}
    for column, texts in enumerate(zip(*map(number.findall, stems), strict=True)):
        if len(set(map(Fraction, set(texts)))) == 1:
            continue
        axis = _infer_axis(literals[column], literals[column + 1])
        if axis is None or axis in fields:
            cause = f"is a second field for axis {axis}" if axis else "does not mark a slice, channel or time point"
            other_name = next(name for name, text in zip(names, texts, strict=True) if text != texts[0])
            raise _make_series_error(
                f"is not one series: {literals[column]}{texts[0]} differs from {names[0]} to {other_name}, and {cause}"
            )
        fields[axis] = texts
        prefixes[axis] = literals[column]
    if not fields:
        raise _make_series_error(f"has two files for one position, {names[0]} and {names[1]}")
    return _arrange_files(paths, names, fields, prefixes)


def arrange_directory(paths: Sequence[str]) -> FileGrid:
    """Arrange two or more files whose names share a template. Raise PoolError unless they are one complete series."""
    names = [os.path.basename(path) for path in paths]
    try:
        return _infer_grid(paths, names, _DECIMAL)
    except PoolError as decimal_error:
        try:
            return _infer_grid(paths, names, _INTEGER)  # a period may be a separator, as in scan1.9 and scan1.10
        except PoolError:
            raise decimal_error from None


def _split_pattern(pattern: str) -> tuple[str, list[str], list[str]]:
    """Return the existing directory that `pattern` starts with, then the literal texts and the fields between them."""
    directory = os.path.dirname(pattern)
    while _FIELD.search(directory) and not os.path.isdir(directory):
        directory = os.path.dirname(directory)
    parts = _FIELD.split(pattern[len(directory) :].lstrip("/"))
    literals = parts[::2]
    axes = parts[1::2]
    for axis in axes:
        if axis not in tuple(_AXIS_ORDER):
            raise PoolError(f"has the unknown field {{{axis}}}; use {{t}}, {{c}} or {{z}}")
    if not axes:
        raise PoolError("does not exist")
    if not all(literals[1:-1]):
        raise PoolError("has two fields with no text between them; separate them as the file names do")
    return directory, literals, axes


def _is_directory_field(literals: Sequence[str], field_index: int) -> bool:
    """Return whether the field after `literals[field_index]` is the whole name of a directory."""
    return literals[field_index][-1:] in ("", "/") and literals[field_index + 1].startswith("/")


def _compile_pattern(literals: Sequence[str], axes: Sequence[str], word_axes: str) -> re.Pattern[str]:
    """Return the expression in which each field matches a number, or also text if it is in `word_axes`."""
    expression = re.escape(literals[0])
    for index, axis in enumerate(axes):
        if axis in axes[:index]:
            expression += f"(?P={axis})"
        elif axis not in word_axes:
            expression += f"(?P<{axis}>{_DECIMAL})"
        elif axis == "c" or _is_directory_field(literals, index):
            expression += f"(?P<{axis}>{_ANY_NAME})"
        else:
            expression += f"(?P<{axis}>{_DECIMAL}|{_WORD})"
        expression += re.escape(literals[index + 1])
    return re.compile(expression)


def _is_derived_name(name: str, channel_names: Container[str]) -> bool:
    """Return whether `name` is one of `channel_names` with a suffix or prefix, as DAPI_mask and MAX_DAPI are."""
    return any(
        name[: separator.start()] in channel_names or name[separator.end() :] in channel_names
        for separator in _SUFFIX_SEPARATOR.finditer(name)
    )


def arrange_pattern(pattern: str) -> FileGrid:
    """Arrange the files that match `pattern`, such as img_t{t}_ch{c}_z{z}.tif. They must form a complete grid."""
    directory, literals, axes = _split_pattern(pattern)
    candidates = sorted(glob.iglob("*".join(map(glob.escape, literals)), root_dir=directory or None))
    # Words are tried last for t and z, so that img_{z}.tif does not match img_MAX.tif next to numbered slices.
    for word_axes in ("c", "ct", "cz", "ctz"):
        expression = _compile_pattern(literals, axes, word_axes)
        if matches := list(filter(None, map(expression.fullmatch, candidates))):
            break
    else:
        raise PoolError("matches no file; {c} stands for any name, {t} and {z} for a number or a word")
    if "c" in axes and not _is_directory_field(literals, axes.index("c")):
        channel_names = {match["c"] for match in matches}
        matches = [match for match in matches if not _is_derived_name(match["c"], channel_names)]
    names = [match.string for match in matches]
    fields = {axis: [match[axis] for match in matches] for axis in axes}
    prefixes = {axis: literals[axes.index(axis)] for axis in axes}
    return _arrange_files([os.path.join(directory, name) for name in names], names, fields, prefixes)
