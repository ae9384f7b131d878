"""Units of length and time, and parsers of option values, which raise ValueError, TypeError or OverflowError.

A parser raises ValueError, TypeError or OverflowError for an invalid value. `parse_option` turns that into a
UsageError that names the option.
"""

import math
import operator
import os
import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple, Self

MILLIMETERS_PER_UNIT = {
    "km": 1e6,
    "m": 1e3,
    "dm": 100.0,
    "cm": 10.0,
    "mm": 1.0,
    "um": 1e-3,
    "nm": 1e-6,
    "angstrom": 1e-7,
    "pm": 1e-9,
    "fm": 1e-12,
    "in": 25.4,
    "ft": 304.8,
}
SECONDS_PER_UNIT = {"d": 86400.0, "h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "ps": 1e-12}
# The full name of each unit, as OME-Zarr spells it.
UNIT_NAMES = {
    "km": "kilometer",
    "m": "meter",
    "dm": "decimeter",
    "cm": "centimeter",
    "mm": "millimeter",
    "um": "micrometer",
    "nm": "nanometer",
    "angstrom": "angstrom",
    "pm": "picometer",
    "fm": "femtometer",
    "in": "inch",
    "ft": "foot",
    "d": "day",
    "h": "hour",
    "min": "minute",
    "s": "second",
    "ms": "millisecond",
    "us": "microsecond",
    "ns": "nanosecond",
    "ps": "picosecond",
}
_SYMBOLS_BY_SPELLING = (
    {symbol: symbol for symbol in UNIT_NAMES}
    | {name: symbol for symbol, name in UNIT_NAMES.items()}
    | {"μm": "um", "micron": "um", "a": "angstrom", "å": "angstrom", "ångström": "angstrom"}
    | {"inche": "in", "feet": "ft"}  # `find_unit_symbol` has removed a plural's "s"
    | {"sec": "s", "hr": "h", "msec": "ms", "usec": "us", "μs": "us", "μsec": "us", "nsec": "ns"}
)

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
WORLD_AXIS_CODES = ("LR", "PA", "IS")  # the letters of the negative and the positive direction of each world axis
_AXIS_SEPARATORS = "(?i),|(?<!vo)x"  # as in 2,2,1 or 2x2x1; the x of the unit vox is not a separator
_VOXEL_UNIT = re.compile(r"(?i)(.*[\d.]) ?vox(?:els?)?")
_LABEL_RANGE = re.compile(r"([-+]?\d{1,20}) *- *([-+]?\d{1,20})")
_MAX_EXPANDED_RANGE_LENGTH = 64
_NUMBER_AND_UNIT = re.compile(r"(.*[\d.]) ?([^\W\d]+)")


def find_unit_symbol(spelling: str) -> str | None:
    """Return the symbol of the unit with this `spelling`, in any letter case, or None if it is unknown."""
    normalized = spelling.strip().casefold().replace("metre", "meter")
    if len(normalized) > 3:
        normalized = normalized.removesuffix("s")
    return _SYMBOLS_BY_SPELLING.get(normalized)


class Length(NamedTuple):
    """A physical length."""

    millimeters: float
    has_unit: bool = True  # False if the user gave a bare number


class VoxelLength(NamedTuple):
    """A length in voxels, with the explicit unit `vox`."""

    voxels: float


class Duration(NamedTuple):
    """A length of time."""

    seconds: float


type Extent = Length | VoxelLength | Duration  # a continuous distance along one axis


class Spacing(NamedTuple):
    """The distance between voxels on one axis, in the unit that the user gave."""

    size: float
    unit: str | None


class AxisSelection(NamedTuple):
    """The part of one axis that `select` reads."""

    axis: int | str
    index_or_slice: int | tuple[int | None, int | None]  # an index, or the start and stop of a slice


class LabelRange(NamedTuple):
    """The whole numbers from `first` to `last`, inclusive."""

    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"


type Label = int | float | LabelRange  # an item of a list of labels


class NamedValues[Item](tuple[Item, ...]):
    """The values of a list that names its axes, as in `x=2,y=2,z=5`."""

    axis_names: tuple[int | str, ...]

    @classmethod
    def from_pairs(cls, axis_names: Iterable[int | str], values: Iterable[Item]) -> Self:
        """Pair each of `values` with the name or number of its axis."""
        named_values = cls(values)
        named_values.axis_names = tuple(axis_names)
        return named_values


def format_value(value: object) -> str:
    """Return the command-line text of one parsed value of a list."""
    match value:
        case Length(millimeters, has_unit):
            return f"{millimeters:g}{'mm' if has_unit else ''}"
        case VoxelLength(voxels):
            return f"{voxels:g}vox"
        case Duration(seconds):
            return f"{seconds:g}s"
        case Spacing(size, unit):
            return f"{size:g}{unit or ''}"
        case (before, after):
            return str(before) if before == after else f"{before}:{after}"
    return "same" if value is None else str(value)


def parse_list[Item](parse_item: Callable[[Any], Item], value: Any) -> tuple[Item, ...]:
    """Apply `parse_item` to each item of `value`: comma-separated text, an iterable or a scalar."""
    return tuple(map(parse_item, _split_items(value, ",")))


def parse_axis_list[Item](parse_item: Callable[[Any], Item], value: Any) -> tuple[Item, ...]:
    """Parse one item per axis as `parse_list` does. In text, x is a separator too."""
    return tuple(map(parse_item, _split_items(value, _AXIS_SEPARATORS)))


def parse_named_values[Item](parse_positional: Callable[[Any], tuple[Item, ...]], value: Any) -> NamedValues[Item]:
    """Parse a mapping by axis, or text such as `x=2,y=2`. `parse_positional` parses the values without their axes."""
    if isinstance(value, Mapping):
        names = tuple(value)
        values = parse_positional(list(value.values()))
    else:
        pairs = [item.split("=") for item in value.split(",")]
        names, texts = zip(*pairs, strict=True)
        values = parse_positional(",".join(texts))
    axis_names = [parse_axis(name) for name in names]
    if len(set(axis_names)) != len(values):
        raise ValueError
    return NamedValues.from_pairs(axis_names, values)


def _split_items(value: Any, separator_pattern: str) -> list[Any]:
    """Return the items of text, of a non-empty iterable, or of a scalar."""
    if isinstance(value, str):
        return [item.strip() for item in re.split(separator_pattern, value)]
    is_iterable = isinstance(value, Iterable) and getattr(value, "ndim", None) != 0
    items = list(value) if is_iterable else [value]
    if not items:
        raise ValueError
    return items


def parse_integer(value: Any, minimum: int = 1) -> int:
    """Parse an integer of at least `minimum`. A float is invalid, even if it is integral."""
    number = int(value) if isinstance(value, str) else operator.index(value)
    if number < minimum:
        raise ValueError
    return number


def parse_number(value: Any) -> int | float:
    """Parse any number. An integer stays one, since a float cannot represent every 64-bit label."""
    try:
        return int(value) if isinstance(value, str) else operator.index(value)
    except ValueError, TypeError:
        number = float(value)
        return math.nan if math.isnan(number) else number  # a single NaN object equals itself in a tuple


def _parse_label(value: Any) -> Label:
    """Parse a number, an inclusive range such as 10-19 or -5--1, or a `range` whose step is 1."""
    if isinstance(value, range) and value.step == 1:
        first, last = value.start, value.stop - 1
    elif isinstance(value, str) and (match := _LABEL_RANGE.fullmatch(value.strip())):
        first, last = map(int, match.groups())
    else:
        return parse_number(value)
    if first > last:
        raise ValueError
    return first if first == last else LabelRange(first, last)


def parse_labels(value: Any) -> tuple[Label, ...]:
    """Parse a list of numbers and ranges. No range is expanded."""
    return parse_list(_parse_label, [value] if isinstance(value, range) and value.step == 1 else value)


def split_labels(labels: Iterable[Label]) -> tuple[tuple[int | float, ...], tuple[LabelRange, ...]]:
    """Return the numbers in `labels`, including those of its short ranges, and its other ranges."""
    values: list[int | float] = []
    ranges = []
    for label in labels:
        if not isinstance(label, LabelRange):
            values.append(label)
        elif label.last - label.first < _MAX_EXPANDED_RANGE_LENGTH:
            values += range(label.first, label.last + 1)
        else:
            ranges.append(label)
    return tuple(values), tuple(ranges)


def contains_zero(labels: Iterable[Label]) -> bool:
    """Return whether `labels` has the background label 0, by itself or in a range."""
    return any(label.first <= 0 <= label.last if isinstance(label, LabelRange) else label == 0 for label in labels)


def parse_length_unit(value: Any) -> str:
    """Parse a unit of length, in any spelling, into its symbol."""
    symbol = find_unit_symbol(str(value))
    if symbol is None or symbol not in MILLIMETERS_PER_UNIT:
        raise ValueError
    return symbol


def parse_positive_float(value: Any) -> float:
    """Parse a finite number above 0."""
    if not 0 < float(value) < math.inf:
        raise ValueError
    return float(value)


def parse_percent(value: Any) -> float:
    """Parse a number from 0 to 100."""
    if not 0 <= float(value) <= 100:
        raise ValueError
    return float(value)


def parse_ignored_values(value: Any) -> tuple[int | float, ...]:
    """Parse a list of numbers that may be empty, as click passes it for an absent repeatable option."""
    if isinstance(value, list | tuple) and not value:
        return ()
    return parse_list(parse_number, value)


def parse_value_range(value: Any) -> tuple[float, float]:
    """Parse a lower and a higher finite number."""
    low, high = parse_list(float, value)
    if not 0 < high - low < math.inf:
        raise ValueError
    return low, high


def parse_byte_count(value: Any) -> int:
    """Parse a size such as 512M or 1.5GiB into bytes. Prefixes are powers of 1024."""
    match = re.fullmatch(r"([\d.]+) ?(?:([kmgt])i?)?b?", str(value).strip().lower())
    if match is None:
        raise ValueError
    exponent = " kmgt".index(match[2] or " ")
    return int(parse_positive_float(match[1]) * 1024**exponent)


def _split_unit(value: Any, allowed_units: Container[str] = MILLIMETERS_PER_UNIT) -> tuple[Any, str | None]:
    """Return the unparsed number in `value` and the symbol of its unit, which is None if there is none."""
    match = _NUMBER_AND_UNIT.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        return value, None
    unit = find_unit_symbol(match[2])
    if unit is None or unit not in allowed_units:
        raise ValueError
    return match[1], unit


def _split_length_unit(value: Any, allowed_units: Container[str] = MILLIMETERS_PER_UNIT) -> tuple[Any, str | None]:
    """Split `value` as `_split_unit` does, but accept the unit `vox` too."""
    match = _VOXEL_UNIT.fullmatch(value) if isinstance(value, str) else None
    return (match[1], "vox") if match else _split_unit(value, allowed_units)


def _make_length(number: Any, unit: str | None) -> Length | VoxelLength:
    if unit == "vox":
        return VoxelLength(parse_positive_float(number))
    return Length(parse_positive_float(number) * MILLIMETERS_PER_UNIT[unit or "mm"], has_unit=unit is not None)


def _make_length_or_duration(number: Any, unit: str | None) -> Extent:
    if unit in SECONDS_PER_UNIT:
        return Duration(parse_positive_float(number) * SECONDS_PER_UNIT[unit])
    return _make_length(number, unit)


def parse_lengths(value: Any, allows_zero: bool = False) -> tuple[Extent, ...]:
    """Parse lengths, in mm by default, or durations.

    A unit on the last item alone applies to all, as in 4x4x40nm, unless it is a unit of time.
    """
    numbers, units = zip(*parse_axis_list(lambda item: _split_length_unit(item, UNIT_NAMES), value), strict=True)
    if isinstance(value, str) and units[-1] not in SECONDS_PER_UNIT and not any(units[:-1]):
        units = units[-1:] * len(units)
    return tuple(
        VoxelLength(0.0) if allows_zero and float(number) == 0 else _make_length_or_duration(number, unit)
        for number, unit in zip(numbers, units, strict=True)
    )


def scale_lengths(lengths: tuple[Extent, ...], factor: float) -> tuple[Extent, ...]:
    """Multiply each of `lengths` by `factor`. Their axis names, if any, are kept."""
    scaled = [
        Length(length.millimeters * factor, length.has_unit)
        if isinstance(length, Length)
        else type(length)(length[0] * factor)
        for length in lengths
    ]
    return NamedValues.from_pairs(lengths.axis_names, scaled) if isinstance(lengths, NamedValues) else tuple(scaled)


def parse_spacings(value: Any) -> tuple[Spacing, ...]:
    """Parse spacings in space or time. A unit of length on the last item alone applies to all."""
    pairs = [_split_unit(item, UNIT_NAMES) for item in _split_items(value, _AXIS_SEPARATORS)]
    numbers, units = zip(*pairs, strict=True)
    if isinstance(value, str) and units[-1] in MILLIMETERS_PER_UNIT and not any(units[:-1]):
        units = units[-1:] * len(units)
    return tuple(Spacing(parse_positive_float(number), unit) for number, unit in zip(numbers, units, strict=True))


def parse_world_position(value: Any) -> tuple[float, ...]:
    """Parse 2 or 3 world coordinates into mm. A unit after the last one applies to all."""
    items = _split_items(value, ",")
    last_number, unit = _split_unit(items[-1])
    position = tuple(float(number) * MILLIMETERS_PER_UNIT[unit or "mm"] for number in (*items[:-1], last_number))
    if len(position) not in (2, 3) or not math.isfinite(sum(position)):
        raise ValueError
    return position


def parse_radius(value: Any) -> float | Length | VoxelLength:
    """Parse a bare number of voxels, or a length with a unit."""
    number, unit = _split_length_unit(value)
    return _make_length(number, unit) if unit else parse_positive_float(number)


def parse_extent(value: Any) -> int | Length:
    """Parse an integer number of voxels, or a length with a unit."""
    number, unit = _split_length_unit(value)
    if unit is None or unit == "vox":
        return parse_integer(number)
    return Length(parse_positive_float(number) * MILLIMETERS_PER_UNIT[unit])


def parse_margin(value: Any) -> int | Length:
    """Parse an extent as `parse_extent` does, or 0 in any unit."""
    number, _ = _split_length_unit(value)
    return 0 if float(number) == 0 else parse_extent(value)


def parse_orientation_code(value: Any) -> str:
    """Parse three direction letters, one of each pair in WORLD_AXIS_CODES, into upper case."""
    code = str.upper(value).strip()
    if len(code) != len(WORLD_AXIS_CODES) or not all(set(pair) & set(code) for pair in WORLD_AXIS_CODES):
        raise ValueError
    return code


def parse_padding(value: Any) -> tuple[int, int] | None:
    """Parse the number of padding voxels before and after one axis. Return None for `same`."""
    if isinstance(value, str) and value.lower() == "same":
        return None
    widths = [parse_integer(width, minimum=0) for width in _split_items(value, ":")]
    before, after = widths * 2 if len(widths) == 1 else widths
    return before, after


def parse_axis(value: Any) -> int | str:
    """Parse an axis number, or an axis name, which is returned in lower case."""
    if not isinstance(value, str):
        return operator.index(value)
    text = value.strip()
    return text.lower() if text.isidentifier() else int(text)


def parse_axis_names(value: Any) -> tuple[str, ...]:
    """Parse distinct axis names into lower case. In text without a comma, each letter is a name."""
    items = value.split(",") if isinstance(value, str) and "," in value else value
    names = tuple(str.strip(item).lower() for item in items)
    if not names or len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
        raise ValueError
    return names


def parse_selection(value: Any) -> tuple[AxisSelection, ...]:
    """Parse a mapping from axes to indices or slices, or text such as `t=5:,c=1`."""
    pairs = value.items() if isinstance(value, Mapping) else [item.split("=") for item in str.split(value, ",")]
    return tuple(AxisSelection(parse_axis(axis), _parse_index_or_slice(index)) for axis, index in pairs)


def _parse_index_or_slice(value: Any) -> int | tuple[int | None, int | None]:
    """Return an index, or the start and stop of a slice whose step is 1."""
    if isinstance(value, str):
        if ":" not in value:
            return int(value)
        start, stop = (int(bound) if bound.strip() else None for bound in value.split(":"))
        return start, stop
    if not isinstance(value, slice):
        return operator.index(value)
    if value.step not in (None, 1):
        raise ValueError
    start, stop = (None if bound is None else operator.index(bound) for bound in (value.start, value.stop))
    return start, stop


def parse_dtype_name(value: Any) -> str:
    """Parse `same`, or anything that NumPy converts to one of DTYPES, into its name."""
    if isinstance(value, str) and value in ("same", *DTYPES):
        return value
    import numpy as np

    name: str = np.dtype(value).name
    if name not in DTYPES:
        raise ValueError
    return name


def parse_existing_directory(value: Any) -> str:
    """Parse the path of an existing directory into an absolute path."""
    path = os.fsdecode(value)
    if not os.path.isdir(path):
        raise ValueError
    return os.path.abspath(path)
