"""Parses the values of attributes and header fields: strings, numbers, units, axis names and colors."""

import re
from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.model.boxes import Array, pad_to_3d
from poolcli.model.volume import SPATIAL_AXIS_NAMES, STANDARD_NAMES, VolumeMetadata, normalize_axis_name
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, SECONDS_PER_UNIT, find_unit_symbol

# The keys of poolcli's own attributes and header fields.
RECORD_KEY = "poolcli"  # the options that produced an output
STAMP_KEY = "poolcli_stamp"  # the hash that --update compares
LABELS_KEY = "poolcli_labels"  # identifies a label map, in a format that has no field for that
GEOMETRY_KEY = "poolcli_geometry"  # what no common convention stores: units, origins, qform and sform, label names

_SI_PREFIX_EXPONENTS = {
    "yocto": -24,
    "zepto": -21,
    "atto": -18,
    "femto": -15,
    "centi": -2,
    "deci": -1,
    "deca": 1,
    "hecto": 2,
    "kilo": 3,
    "mega": 6,
    "giga": 9,
    "tera": 12,
    "peta": 15,
    "exa": 18,
    "zetta": 21,
    "yotta": 24,
}
# Spellings of "not calibrated", in lower case and singular.
_DIMENSIONLESS = frozenset(
    ["", "pixel", "px", "voxel", "index", "frame", "unit", "none", "unknown", "a.u.", "arbitrary", "dimensionless", "?"]
)

LABEL_COLOR_COUNT = 255  # the colors repeat after this many labels
_HUE_INCREMENT = 0.618034  # the inverse golden ratio, whose multiples modulo 1 stay well separated
_SATURATIONS = (0.85, 0.55, 0.7)
_BRIGHTNESSES = (1.0, 0.8)


def parse_text(value: Any) -> str:
    """Return `value` as a string, also if it is bytes, None or an array of single characters, as Imaris writes."""
    if isinstance(value, np.ndarray):
        return "".join(map(parse_text, value.reshape(-1).tolist()))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def parse_text_list(value: Any) -> list[str]:
    """Return `value`, which is one string or a sequence of them, as a list of strings."""
    return [parse_text(item) for item in np.asarray(value, object).reshape(-1)]


def parse_numbers(value: Any) -> Array:
    """Return `value` as a 1-D float array, which is empty unless every element is a finite number."""
    with suppress(ValueError, TypeError):
        array = np.asarray(value)
        if array.dtype.kind in "iuf" and np.isfinite(array).all():
            return array.astype(float).reshape(-1)
    return np.empty(0)


def parse_unit_name(value: Any) -> str | None:
    """Return the symbol of the unit `value` if it is a known unit, or else its spelling; None if it is blank."""
    spelling = parse_text(value)
    return find_unit_symbol(spelling) or spelling.strip() or None


def parse_color(value: Any) -> str | None:
    """Return a hexadecimal color, with an optional # and alpha, as upper-case RRGGBB; None for anything else."""
    match = re.fullmatch("#?([0-9A-F]{6})([0-9A-F]{2})?", parse_text(value).upper())
    return match[1] if match else None


class DeclaredUnit(NamedTuple):
    """A value in the declared unit, multiplied by `factor`, is in the known unit `name` (None: uncalibrated)."""

    name: str | None
    factor: float = 1.0


def _list_prefixed_units(word: str, name: str) -> dict[str, DeclaredUnit]:
    return {prefix + word: DeclaredUnit(name, 10.0**exponent) for prefix, exponent in _SI_PREFIX_EXPONENTS.items()}


_RARE_LENGTH_UNITS = _list_prefixed_units("meter", "m") | {
    "yard": DeclaredUnit("ft", 3.0),
    "mile": DeclaredUnit("ft", 5280.0),
    "parsec": DeclaredUnit("m", 3.0856775814913673e16),
}
_RARE_TIME_UNITS = _list_prefixed_units("second", "s")


def parse_length_unit(spelling: str, field: str) -> DeclaredUnit:
    """Parse a unit of length. `field` names its header field in an error."""
    return _parse_unit(spelling, field, MILLIMETERS_PER_UNIT, _RARE_LENGTH_UNITS, "length, such as micrometer")


def parse_time_unit(spelling: str, field: str) -> DeclaredUnit:
    """Parse a unit of time. `field` names its header field in an error."""
    return _parse_unit(spelling, field, SECONDS_PER_UNIT, _RARE_TIME_UNITS, "time, such as second")


def _parse_unit(
    spelling: str, field: str, units: Mapping[str, float], rare_units: Mapping[str, DeclaredUnit], quantity: str
) -> DeclaredUnit:
    """Look up `spelling` in `units`, then in `rare_units`. An unknown unit is an error, not a silent mm or s."""
    name = find_unit_symbol(spelling)
    if name in units:
        return DeclaredUnit(name)
    word = spelling.strip().lower().replace("metre", "meter")
    if _DIMENSIONLESS & {word, word.removesuffix("s")}:
        return DeclaredUnit(None)
    rare_unit = rare_units.get(word.removesuffix("s"))
    if rare_unit:
        return rare_unit
    raise PoolError(f"has {field} {spelling[:40]!r}; expected a unit of {quantity}; correct it in the metadata")


def apply_axis_names(volume: VolumeMetadata, names: Sequence[str | None]) -> VolumeMetadata:
    """Return `volume` with the axis `names` of its file. A list of the wrong length or with duplicates is ignored."""
    labels = [(name or "").strip() for name in names]
    normalized_names = list(map(normalize_axis_name, labels))
    nonempty_names = [name for name in normalized_names if name]
    has_duplicates = len(set(nonempty_names)) < len(nonempty_names)
    if len(names) != len(volume.axes) or not nonempty_names or has_duplicates:
        return volume
    axes = tuple(
        axis._replace(name=name or None, label=label or None)
        for axis, name, label in zip(volume.axes, normalized_names, labels, strict=True)
    )
    result = replace(volume, axes=axes, has_explicit_axis_names=True)
    # If only some spatial axes are named, the unnamed ones must still count as spatial.
    return apply_implied_axis_names(result) if set(nonempty_names) & set(SPATIAL_AXIS_NAMES) else result


def find_xyz_axes(volume: VolumeMetadata) -> list[int | None]:
    """Return the axes x, y and z: the last three in reverse, unless axis names contradict that; None if absent."""
    named_axes = [volume.find_named_axis(name) for name in SPATIAL_AXIS_NAMES]
    positional_axes = list(pad_to_3d(reversed(volume.default_spatial_axes), None))
    is_consistent = all(
        named_axis in (None, positional_axis)
        for named_axis, positional_axis in zip(named_axes, positional_axes, strict=True)
    )
    return positional_axes if is_consistent else named_axes


def apply_implied_axis_names(volume: VolumeMetadata) -> VolumeMetadata:
    """Return `volume` with the names x, y and z on those axes of `find_xyz_axes` that are unnamed."""
    for axis, name in zip(find_xyz_axes(volume), SPATIAL_AXIS_NAMES, strict=True):
        if axis is not None and not volume.axes[axis].name:
            volume = volume.replace_axis(axis, volume.axes[axis]._replace(name=name))
    return volume


def is_standard_axis_name(name: str | None) -> bool:
    """Return whether `name` is x, y, z, t or c."""
    return name in STANDARD_NAMES.values()


def get_label_color(label: int) -> tuple[float, float, float]:
    """Return the RGB color of `label`, from 0 to 1. Label 0 is black, and consecutive labels differ clearly."""
    if not label:
        return 0.0, 0.0, 0.0
    index = (label - 1) % LABEL_COLOR_COUNT
    hue = index * _HUE_INCREMENT % 1
    return hsv_to_rgb(hue, _SATURATIONS[index % 3], _BRIGHTNESSES[index // 3 % 2])
