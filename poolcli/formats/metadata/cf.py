"""The CF conventions, as netCDF and xarray use them: packing, missing data, flags, coordinates and time."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.metadata.attributes import parse_numbers, parse_text, parse_text_list, parse_unit_name
from poolcli.model.boxes import Array
from poolcli.model.values import cast_scalar, decode_values, get_dtype_limits
from poolcli.model.volume import Coordinates, Scaling, VolumeMetadata

_TIME_UNITS_PATTERN = re.compile(r"\s*(\w+)\s+since\s", re.IGNORECASE)
# Attributes whose value is a list of the names of other variables.
_REFERENCE_ATTRIBUTES = ("ancillary_variables", "bounds", "climatology", "coordinates", "grid_mapping")


def _parse_exact_numbers(value: Any) -> list[Any]:
    """Return the numbers in the attribute `value`. Integers stay integers, since a float would round a 64-bit one."""
    array = np.asarray("" if value is None else value).reshape(-1)
    return array.tolist() if array.dtype.kind in "iuf" else []


def apply_value_encoding(volume: VolumeMetadata, attributes: Mapping[str, Any]) -> VolumeMetadata:
    """Return `volume` with the signedness, scaling, nodata values and valid range that `attributes` declare.

    The nodata values and the valid range apply to stored values, before scaling.
    """
    dtype = volume.dtype
    is_unsigned = dtype.kind == "i" and parse_text(attributes.get("_Unsigned")).lower() == "true"
    if is_unsigned:
        dtype = np.dtype(f"u{dtype.itemsize}")
    modulus = 2 ** (8 * dtype.itemsize)

    def read_stored_values(name: str) -> list[Any]:
        values = _parse_exact_numbers(attributes.get(name))
        return [value + modulus if is_unsigned and -modulus // 2 <= value < 0 else value for value in values]

    declared_nodata = read_stored_values("_FillValue") + read_stored_values("missing_value")
    nodata_values = (cast_scalar(value, dtype) for value in declared_nodata)
    scaling = _parse_scaling(attributes) or volume.scaling
    bounds = read_stored_values("valid_range")
    if len(bounds) != 2:
        bounds = [next(iter(read_stored_values(name)), None) for name in ("valid_min", "valid_max")]
    return replace(
        volume,
        dtype=dtype,
        nodata_values=tuple(dict.fromkeys(value for value in nodata_values if value is not None)),
        scaling=scaling,
        valid_range=_resolve_valid_range(bounds[0], bounds[1], dtype, scaling),
    )


def _parse_scaling(attributes: Mapping[str, Any]) -> Scaling | None:
    """Return the scaling from `scale_factor` and `add_offset`, or None if it is the identity."""
    scale_factor = attributes.get("scale_factor", 1)
    add_offset = attributes.get("add_offset", 0)
    slope = parse_numbers(scale_factor)
    intercept = parse_numbers(add_offset)
    if slope.size > 1 and "add_offset" not in attributes:
        return None  # a list of scale factors describes a pyramid level, not packing
    if slope.size != 1 or intercept.size != 1 or not slope[0]:
        raise PoolError(
            f"has scale_factor {scale_factor!s:.40} and add_offset {add_offset!s:.40}; "
            "expected one finite number each, and a nonzero scale_factor"
        )
    scaling = Scaling(slope=float(slope[0]), intercept=float(intercept[0]))
    return None if scaling == (1, 0) else scaling


def _resolve_valid_range(
    valid_min: float | None, valid_max: float | None, dtype: np.dtype[Any], scaling: Scaling | None
) -> tuple[float, float] | None:
    """Return the range of valid stored values, or None if every value of `dtype` is valid. None is an open bound."""
    # CF requires the stored type. Float bounds on packed integers are in real units, as netCDF-Java reads them.
    is_in_real_units = dtype.kind != "f" and float in (type(valid_min), type(valid_max))
    lower = -math.inf if valid_min is None else valid_min
    upper = math.inf if valid_max is None else valid_max
    if not lower <= upper:
        raise PoolError(f"has a valid range from {lower} to {upper}, which is empty; correct that attribute")
    if scaling and is_in_real_units:
        lower, upper = sorted(float(np.rint((bound - scaling.intercept) / scaling.slope)) for bound in (lower, upper))
    dtype_min, dtype_max = get_dtype_limits(dtype)
    return None if lower <= dtype_min and dtype_max <= upper else (lower, upper)


def build_encoding_attributes(volume: VolumeMetadata) -> dict[str, Any]:
    """Return the attributes that declare the scaling and the nodata values of `volume`."""
    attributes: dict[str, Any] = {}
    if volume.scaling:
        for name, value in zip(("scale_factor", "add_offset"), volume.scaling, strict=True):
            original = volume.attributes.get(name)  # its dtype determines the float type that readers unpack to
            attributes[name] = original if list(parse_numbers(original)) == [value] else value
    if volume.nodata_values:
        attributes["_FillValue"] = np.array(volume.nodata_values[0], volume.dtype)
    if len(volume.nodata_values) > 1 or (volume.nodata_values and "missing_value" in volume.attributes):
        attributes["missing_value"] = np.array(volume.nodata_values[1:] or volume.nodata_values, volume.dtype).squeeze()
    return attributes


def has_flags(attributes: Mapping[str, Any]) -> bool:
    """Return whether `attributes` declare a flag variable, whose values are categories."""
    return "flag_values" in attributes or "flag_masks" in attributes


def apply_flags(volume: VolumeMetadata, attributes: Mapping[str, Any]) -> VolumeMetadata:
    """Return `volume` as a label map, with `flag_meanings` as label names, if `attributes` declare flags."""
    if not has_flags(attributes):
        return volume
    values = _parse_exact_numbers(attributes.get("flag_values"))
    meanings = parse_text_list(attributes.get("flag_meanings"))
    if len(meanings) != len(values) or len(meanings) == 1:  # CF specifies one string of words; some tools write a list
        meanings = " ".join(meanings).split()
    label_names = {}
    # With another count, such as when a name contains a space, the names would be assigned to the wrong values.
    if len(meanings) == len(values):
        label_names = {int(value): name for value, name in zip(values, meanings, strict=True) if value.is_integer()}
    return replace(volume, is_label_map=True, label_names=label_names or volume.label_names)


def _format_flag_meaning(name: str) -> str:
    """Return `name` as one word, with an underscore for each run of whitespace and unprintable characters."""
    printable = "".join(character if character.isprintable() else " " for character in name)
    return "_".join(printable.split()) or "_"


def build_flag_attributes(volume: VolumeMetadata) -> dict[str, Any]:
    """Return `flag_values` and `flag_meanings` for the named labels that the dtype of `volume` can store."""
    label_names = {
        label: name for label, name in volume.label_names.items() if cast_scalar(label, volume.dtype) is not None
    }
    if not label_names:
        return {}
    return {
        "flag_values": np.array(list(label_names), volume.dtype),
        "flag_meanings": " ".join(map(_format_flag_meaning, label_names.values())),
    }


def list_auxiliary_variables(attributes: Mapping[str, Any]) -> list[str]:
    """Return the names of the auxiliary variables, such as bounds, that the variable with `attributes` refers to."""
    return [name for attribute in _REFERENCE_ATTRIBUTES for name in parse_text(attributes.get(attribute)).split()]


def unpack_values(stored: Array, attributes: Mapping[str, Any], scaling: Scaling | None = None) -> Array:
    """Return the real values of a small variable. Unscaled ones keep their dtype.

    `scaling` applies if `attributes` declare none.
    """
    metadata = replace(VolumeMetadata.from_shape(stored.shape, stored.dtype), scaling=scaling)
    metadata = apply_value_encoding(metadata, attributes)
    values = stored.astype(stored.dtype.newbyteorder("=")).view(metadata.dtype)
    return decode_values(values, metadata) if metadata.scaling else values


def is_time_coordinate(attributes: Mapping[str, Any]) -> bool:
    """Return whether `attributes` identify a coordinate variable as time, regardless of its name."""
    is_declared = parse_text(attributes.get("axis")) == "T" or parse_text(attributes.get("standard_name")) == "time"
    return is_declared or bool(_TIME_UNITS_PATTERN.match(parse_text(attributes.get("units"))))


def parse_coordinate_unit(coordinates: Coordinates) -> str | None:
    """Return the unit of the differences between `coordinates`, such as "d" for "days since 2000-01-01"."""
    units = parse_text(coordinates.attributes.get("units"))
    time_match = _TIME_UNITS_PATTERN.match(units)
    return parse_unit_name(time_match[1] if time_match else units)
