"""Parses the entries of OME-Zarr's `axes`: their types, names, units and anatomical orientations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from poolcli.formats.metadata.attributes import (
    DeclaredUnit,
    parse_length_unit,
    parse_text,
    parse_time_unit,
    parse_unit_name,
)
from poolcli.formats.zarr.ome import Json, make_field_error
from poolcli.model.boxes import Array
from poolcli.model.volume import SPATIAL_AXIS_NAMES, normalize_axis_name
from poolcli.options.parsing import MILLIMETERS_PER_UNIT

_RIGHT, _ANTERIOR, _SUPERIOR = np.eye(3)
_BODY_DIRECTIONS = {
    ("left", "right"): _RIGHT,
    ("posterior", "anterior"): _ANTERIOR,
    ("inferior", "superior"): _SUPERIOR,
    ("caudal", "rostral"): _ANTERIOR,
    ("caudal", "cranial"): _SUPERIOR,
}
_DORSAL = ("ventral", "dorsal")
# These describe limbs, tissues and organs, and have no direction in RAS.
_LOCAL_PAIRS = (
    ("dorsal", "palmar"),
    ("dorsal", "plantar"),
    ("proximal", "distal"),
    ("superficial", "deep"),
    ("apical", "basal"),
    ("apex", "base"),
)
_KNOWN_VALUES = [
    "-to-".join(ends) for pair in (*_BODY_DIRECTIONS, _DORSAL, *_LOCAL_PAIRS) for ends in (pair, pair[::-1])
]

_NAMES_BY_TYPE = {"time": "t", "channel": "c"}
TYPES_BY_NAME = {"t": "time", "c": "channel"} | dict.fromkeys(SPATIAL_AXIS_NAMES, "space")


def normalize_axes(entries: Any) -> list[Json]:
    """Return the entries of `axes` as objects that have a `name`, and a lower-case `type` where one is implied."""
    if not isinstance(entries, list | str):
        raise make_field_error("axes", entries, "a list")
    axes: list[Json] = []
    for entry in entries:
        axis = {"name": entry} if isinstance(entry, str) else entry
        if not isinstance(axis, Mapping) or not isinstance(axis.get("name"), str) or not axis["name"].strip():
            raise make_field_error("axis", entry, "an object with a name")
        axis_type = parse_text(axis.get("type")).lower()
        if axis_type not in TYPES_BY_NAME.values():
            axis_type = TYPES_BY_NAME.get(normalize_axis_name(axis["name"]), axis_type)
        axes.append({**axis, "type": axis_type})
    return axes


def assign_names(axes: Sequence[Json]) -> list[str]:
    """Return poolcli's name for each axis. The type decides which are t, c and z, y, x; others keep their names."""
    names = [normalize_axis_name(axis["name"]) for axis in axes]
    types = [axis["type"] for axis in axes]
    for index, name in enumerate(names):
        if TYPES_BY_NAME.get(name, types[index]) != types[index] or name in names[:index]:
            names[index] = f"{name}{index}"
    for axis_type, name in _NAMES_BY_TYPE.items():
        if axis_type in types and name not in names:
            names[types.index(axis_type)] = name
    space_axes = [index for index, axis_type in enumerate(types) if axis_type == "space"]
    if len(space_axes) > len(SPATIAL_AXIS_NAMES):
        raise make_field_error("axes", [axis["name"] for axis in axes], "at most 3 of type space")
    unused_names = [name for name in SPATIAL_AXIS_NAMES if name not in names]
    for index in reversed(space_axes):
        if names[index] not in SPATIAL_AXIS_NAMES:
            names[index] = unused_names.pop(0)
    return names


def parse_unit(axis: Json, name: str | None) -> DeclaredUnit:
    """Return the unit of the entry `axis`, whose name in poolcli is `name`."""
    spelling = parse_text(axis.get("unit"))
    field = f"OME axis {axis['name'][:40]} with unit"
    if name in SPATIAL_AXIS_NAMES:
        return parse_length_unit(spelling, field)
    if name == "t":
        return parse_time_unit(spelling, field)
    return DeclaredUnit(parse_unit_name(spelling))


def get_unit_ratio(from_unit: str | None, to_unit: str | None) -> float:
    """Return the factor between two units of length, or 1 if either is not one."""
    if from_unit in MILLIMETERS_PER_UNIT and to_unit in MILLIMETERS_PER_UNIT:
        return MILLIMETERS_PER_UNIT[from_unit] / MILLIMETERS_PER_UNIT[to_unit]
    return 1.0


def parse_directions(space_axes: Sequence[Json]) -> Array | None:
    """Return the RAS unit vector of each entry of `space_axes` as a row, or None if none has a direction in RAS."""
    values = list(map(_parse_value, space_axes))
    directions = [_find_direction(value, _BODY_DIRECTIONS) for value in values]
    # Dorsal is superior in the head, and posterior in the trunk, whose long axis is the superior one.
    has_superior_axis = any(direction is not None and direction[2] for direction in directions)
    known_directions = _BODY_DIRECTIONS | {_DORSAL: -_ANTERIOR if has_superior_axis else _SUPERIOR}
    directions = [_find_direction(value, known_directions) for value in values]
    rows = np.array([direction for direction in directions if direction is not None])
    if not len(rows):
        return None
    if np.linalg.matrix_rank(rows) < len(space_axes):
        raise make_field_error("orientation", values, "a different body axis for every space axis")
    return rows


def _parse_value(axis: Json) -> str | None:
    orientation = axis.get("orientation")
    if orientation is None:
        return None
    if not isinstance(orientation, Mapping):
        orientation = {"value": orientation}
    if orientation.get("type", "anatomical") != "anatomical":
        raise make_field_error("orientation type", orientation["type"], "anatomical")
    if orientation.get("value") not in _KNOWN_VALUES:
        raise make_field_error("orientation", orientation.get("value"), "an anatomical term such as left-to-right")
    return str(orientation["value"])


def _find_direction(value: str | None, known_directions: Mapping[tuple[str, str], Array]) -> Array | None:
    start, _, end = (value or "").partition("-to-")
    if (end, start) in known_directions:
        return -known_directions[end, start]
    return known_directions.get((start, end))
