"""Reads and writes the attributes of HDF5 datasets and Zarr arrays, in the conventions of Fiji, ilastik and others."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from poolcli.formats.metadata import cf
from poolcli.formats.metadata.attributes import (
    GEOMETRY_KEY,
    RECORD_KEY,
    apply_axis_names,
    apply_implied_axis_names,
    find_xyz_axes,
    is_standard_axis_name,
    parse_color,
    parse_numbers,
    parse_text,
    parse_text_list,
    parse_unit_name,
)
from poolcli.model.boxes import Array
from poolcli.model.volume import (
    COORDINATE_AXIS,
    Channel,
    Coordinates,
    NiftiTransform,
    VolumeMetadata,
    compute_axis_origins,
    compute_direction_cosines,
)
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, UNIT_NAMES

RESOLUTION_ATTRIBUTES = ("resolution", "voxel_size")
_AXIS_NAME_ATTRIBUTES = ("DIMENSION_LABELS", "_ARRAY_DIMENSIONS", "axis_names")
_SPACING_TOLERANCE = 1e-5  # relative; accepts a spacing that was rounded to float32 or to a few printed digits

# Attributes that are never copied: the format or this module regenerates them, or they refer to other datasets.
_REGENERATED_PATTERN = re.compile(
    "DIMENSION_(LIST|LABELS)|REFERENCE_LIST|CLASS|NAME|_Netcdf4.*|_NCProperties|_nc3_strict|_Quantize.*|_ARRAY_DIMENSIONS"
    "|poolcli(_.*)?|_Unsigned|_FillValue|missing_value|scale_factor|add_offset|coordinates|grid_mapping"
    "|ancillary_variables|bounds|climatology|cell_measures|formula_terms|target|MATLAB_(class|int_decode)"
    "|IMAGE_(SUBCLASS|VERSION)"
)
# The next two patterns match names in snake case, such as pixel_size_x for PixelSizeX.
_STATISTIC_PATTERN = re.compile(
    r"((valid|actual|data|display)_?)?(range|min(imum)?|max(imum)?)(_?(val(ue)?|id))?|mean|std|histogram.*"
    r"|drange|checksum|md5|sha_?\d+|cell_methods|image_minmaxrange"
)
_GRID_PROPERTY_PATTERN = re.compile(
    r"shape|size|dimensions|dims?|scales?|step|delta|d_?[xyzt]|n_?[xyz]|width|height|axistags|downsampling_factors"
    r"|.*(spacing|resolution|pixdim|affine|geo_?transform|slice_?thickness|increment|image_size|image_position).*"
    r"|.*(pixel|voxel|element|physical|cell|step|grid)_?(size|width|height|depth|pitch|dim).*|.*_per_(pixel|voxel)"
    r"|([a-z]+_)?(origin|offset|translat(e|ion)|transform(ation)?|zooms?|vox_?2_?ras|[qs]form)(_(matrix|[xyz]|[mun]m))?"
    r"|[xyz]_?(scale|step|res|size)|(scale|step|delta|res|size)_?[xyz]|grib_n[xyij]|grib_number_of_points"
)
_QUANTITY_PATTERN = re.compile("units?|long_name|standard_name")  # attributes that say what the values measure


def apply_geometry_attributes(volume: VolumeMetadata, attributes: Mapping[str, Any]) -> VolumeMetadata:
    """Return `volume` with the axis names and the geometry that the array's own `attributes` declare.

    The attribute `poolcli_geometry` is applied first. Each standard attribute then overrides it where they disagree.
    """
    for name in _AXIS_NAME_ATTRIBUTES:
        if name in attributes and not volume.has_explicit_axis_names:
            volume = apply_axis_names(volume, parse_text_list(attributes[name]))
    axistags = parse_axistags(attributes, len(volume.axes))
    tags = axistags["axes"] if axistags else []
    if tags:
        volume = apply_axis_names(volume, [parse_text(tag.get("key")) for tag in tags])
    has_poolcli_geometry = False
    with suppress(ValueError, TypeError, KeyError, AttributeError):  # absent or malformed
        volume = _apply_poolcli_geometry(volume, json.loads(parse_text(attributes[GEOMETRY_KEY])))
        has_poolcli_geometry = True
    if has_poolcli_geometry:
        volume = _apply_affine_attribute(volume, attributes, keeps_units=True)
    for axis, tag in enumerate(tags):
        volume = apply_axis_spacing(volume, axis, parse_numbers(tag.get("resolution")).sum(), None)
    for name in RESOLUTION_ATTRIBUTES:
        volume = _apply_resolution(volume, attributes, name)
    volume = _apply_element_size(volume, parse_numbers(attributes.get("element_size_um")), has_poolcli_geometry)
    return volume if has_poolcli_geometry else _apply_affine_attribute(volume, attributes, keeps_units=False)


def apply_axis_spacing(
    volume: VolumeMetadata, axis: int, spacing: float, unit: str | None, origin: float | None = None
) -> VolumeMetadata:
    """Return `volume` with `spacing` and `origin`, both in `unit`, on `axis`, and with its affine updated to match.

    A `unit` of None keeps the current unit. Without `origin`, the current one is scaled with the spacing.
    A spacing of 0, or values that only repeat the current ones, change nothing.
    """
    old_axis = volume.axes[axis]
    old_spacing = abs(old_axis.spacing or 0)
    is_affine_axis = volume.affine is not None and axis in volume.world_axes
    to_old_unit = MILLIMETERS_PER_UNIT.get(unit, 1) / MILLIMETERS_PER_UNIT.get(old_axis.unit or "", 1) if unit else 1
    is_same_spacing = math.isclose(abs(spacing) * to_old_unit, old_spacing, rel_tol=_SPACING_TOLERANCE)
    is_same_origin = origin is None or (
        is_affine_axis
        and math.isclose(origin * to_old_unit, old_axis.origin or 0, abs_tol=_SPACING_TOLERANCE * old_spacing)
    )
    adds_unit = unit and not old_axis.unit
    if not spacing or (old_spacing and is_same_spacing and is_same_origin and not adds_unit):
        return volume
    if is_affine_axis and old_axis.unit in MILLIMETERS_PER_UNIT:  # an affine has one unit for all its axes
        spacing = spacing * to_old_unit
        origin = origin and origin * to_old_unit
        unit = old_axis.unit
    if origin is None and old_axis.origin and old_axis.spacing:
        origin = old_axis.origin * spacing / old_axis.spacing
    new_axis = old_axis._replace(spacing=float(spacing), unit=unit or old_axis.unit, origin=origin)
    volume = volume.replace_axis(axis, new_axis)
    return _update_affine_from_axes(volume) if is_affine_axis else volume


def _update_affine_from_axes(volume: VolumeMetadata) -> VolumeMetadata:
    """Return `volume` with an affine that has the same directions, and the spacings and origins of its axes."""
    assert volume.affine is not None
    affine = volume.affine.copy()
    directions = compute_direction_cosines(volume.affine)
    origins = compute_axis_origins(volume.affine)
    for column, index in enumerate(volume.world_axes):
        axis = volume.axes[index]
        if axis.spacing:
            affine[:3, column] = directions[:, column] * axis.spacing
            origins[column] = axis.origin or 0.0
    affine[:3, 3] = directions @ origins
    return replace(volume, affine=affine, nifti_transforms=None)


def apply_axis_coordinates(volume: VolumeMetadata, axis: int, coordinates: Coordinates) -> VolumeMetadata:
    """Return `volume` with `coordinates` on `axis`, unless one is not finite. Time coordinates name the axis t."""
    if not np.isfinite(coordinates.values).all():
        return volume
    unit = cf.parse_coordinate_unit(coordinates)
    spacing = coordinates.spacing
    if spacing:
        volume = apply_axis_spacing(volume, axis, spacing, unit, float(coordinates.values[0]))
        new_axis = volume.axes[axis]._replace(coordinates=coordinates)
    else:
        new_axis = volume.axes[axis].replace_coordinates(coordinates)._replace(unit=unit or volume.axes[axis].unit)
    if cf.is_time_coordinate(coordinates.attributes):
        new_axis = new_axis._replace(name="t", label=new_axis.label or coordinates.name)
    if new_axis.is_uneven and axis in volume.spatial_axes:
        volume = replace(volume, affine=None, nifti_transforms=None)
    return volume.replace_axis(axis, new_axis)


def parse_axistags(attributes: Mapping[str, Any], rank: int) -> Any:
    """Return the JSON of ilastik's `axistags` attribute, or None unless it describes `rank` axes."""
    with suppress(ValueError, TypeError, KeyError):
        axistags = json.loads(parse_text(attributes["axistags"]))
        if len(axistags["axes"]) == rank and all(isinstance(tag, dict) for tag in axistags["axes"]):
            return axistags
    return None


class Resolution(NamedTuple):
    """A `resolution` or `voxel_size` attribute, with its `offset`. The arrays have one element for each of `axes`."""

    axes: Sequence[int]
    spacings: Array
    corner: Array  # the outer corner of voxel 0


def parse_resolution(volume: VolumeMetadata, attributes: Mapping[str, Any], name: str) -> Resolution:
    """Parse the attribute `name`, which is "resolution" or "voxel_size", and the attribute "offset".

    The list applies to the spatial axes or else to the last axes; to none if it is longer than the rank.
    """
    spacings = parse_numbers(attributes.get(name))
    offset = parse_numbers(attributes.get("offset"))
    rank = len(volume.axes)
    if spacings.size == 1:
        spacings = np.repeat(spacings, len(volume.spatial_axes))
    elif spacings.size > rank:
        spacings = spacings[:0]
    axes = volume.spatial_axes if spacings.size == len(volume.spatial_axes) else range(rank - spacings.size, rank)
    padded_offset = np.concatenate([np.zeros(spacings.size), offset])
    return Resolution(axes=axes, spacings=spacings, corner=padded_offset[offset.size :])


def _apply_resolution(volume: VolumeMetadata, attributes: Mapping[str, Any], name: str) -> VolumeMetadata:
    """Apply the attribute `name`, with "offset" and "units". Without an offset, an affine keeps its origin."""
    axes, spacings, corner = parse_resolution(volume, attributes, name)
    unit_spellings = parse_text_list(attributes.get("units", attributes.get("unit")))
    units = [parse_unit_name(spelling) for spelling in unit_spellings] or [None]
    keeps_origin = volume.affine is not None and "offset" not in attributes
    for position, axis in enumerate(axes):
        unit = units[position - spacings.size] if len(units) >= spacings.size else units[0]
        origin = None if keeps_origin else float(corner[position] + spacings[position] / 2)
        volume = apply_axis_spacing(volume, axis, spacings[position], unit if unit in UNIT_NAMES else None, origin)
    return volume


def _apply_element_size(volume: VolumeMetadata, sizes_um: Array, is_poolcli_output: bool) -> VolumeMetadata:
    """Apply `sizes_um`, the value of Fiji's attribute `element_size_um`, which lists z, y and x."""
    if sizes_um.size not in (2, 3):
        return volume
    volume = apply_implied_axis_names(volume)
    reversed_sizes = sizes_um[::-1]
    sizes_by_axis = {
        axis: size for axis, size in zip(find_xyz_axes(volume), reversed_sizes, strict=False) if axis is not None
    }
    # poolcli writes the list in array order, as Fiji reads it. Its first release wrote z, y, x.
    matches_spacings = all(
        math.isclose(size / 1000, volume.axes[axis].spacing_mm or 0, rel_tol=_SPACING_TOLERANCE)
        for axis, size in sizes_by_axis.items()
    )
    if is_poolcli_output and not matches_spacings:
        sizes_by_axis = dict(zip(sorted(sizes_by_axis, reverse=True), reversed_sizes, strict=False))
    for axis, size in sizes_by_axis.items():
        volume = apply_axis_spacing(volume, axis, size, "um")
    return volume


def _apply_affine_attribute(volume: VolumeMetadata, attributes: Mapping[str, Any], keeps_units: bool) -> VolumeMetadata:
    """Apply the 4x4 attribute "affine", which is in the units of the axes if `keeps_units`, or else in mm."""
    elements = parse_numbers(attributes.get("affine"))
    if elements.size != 16:
        return volume
    affine = elements.reshape(4, 4)
    for column, (axis, origin) in enumerate(zip(volume.world_axes, compute_axis_origins(affine), strict=False)):
        unit = volume.axes[axis].unit if keeps_units else "mm"
        volume = apply_axis_spacing(volume, axis, float(np.linalg.norm(affine[:3, column])), unit, origin)
    matches_nifti_transform = any(np.allclose(matrix, affine) for _, matrix in (volume.nifti_transforms or {}).values())
    return replace(volume, affine=affine, nifti_transforms=volume.nifti_transforms if matches_nifti_transform else None)


def _parse_first_number(value: Any) -> float | None:
    return next(map(float, parse_numbers(value)), None)


def _apply_poolcli_geometry(volume: VolumeMetadata, record: Any) -> VolumeMetadata:
    """Apply `record`, the JSON of the attribute `poolcli_geometry`. A malformed one raises a built-in exception."""
    axes = []
    for axis, axis_record in zip(volume.axes, record["axes"], strict=True):
        name = parse_text(axis_record["name"]) or None
        if axis.name and (is_standard_axis_name(axis.name) or name != "t"):  # a time axis may have any name
            name = axis.name
        spacing = _parse_first_number(axis_record["spacing"]) or None
        origin = _parse_first_number(axis_record["origin"])
        axes.append(axis._replace(name=name, spacing=spacing, unit=parse_unit_name(axis_record["unit"]), origin=origin))
    channels = tuple(Channel(parse_text(name), color=parse_color(color)) for name, color in record.get("channels", ()))
    for index, axis in enumerate(axes):
        if axis.name == "c" and len(channels) == volume.shape[index]:
            axes[index] = axis._replace(channels=channels)
    transform_records = record["forms"]
    transforms = None
    if transform_records is not None:
        transforms = {
            name: NiftiTransform(
                int(transform_records[name][0]), parse_numbers(transform_records[name][1]).reshape(4, 4)
            )
            for name in ("qform", "sform")
            if name in transform_records
        }
    return replace(
        volume,
        axes=tuple(axes),
        nifti_transforms=transforms,
        is_label_map=volume.is_label_map or bool(record["labels"]),
        label_names={int(label): parse_text(name) for label, name in record.get("label_names", {}).items()},
    )


def apply_attributes(volume: VolumeMetadata, attributes: Mapping[str, Any]) -> VolumeMetadata:
    """Return `volume` with the array's own `attributes`, and the value encoding, geometry and flags they declare."""
    volume = cf.apply_value_encoding(volume, attributes)
    volume = replace(volume, attributes=dict(attributes))
    volume = apply_geometry_attributes(volume, attributes)
    return cf.apply_flags(volume, attributes)


def _is_invalidated_by_pooling(name: str) -> bool:
    """Return whether the attribute `name` appears to be a statistic of the values or a property of the grid."""
    snake_case_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\s.:-]+", "_", name).lower()
    return bool(_STATISTIC_PATTERN.fullmatch(snake_case_name) or _GRID_PROPERTY_PATTERN.fullmatch(snake_case_name))


def select_invariant_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return those `attributes` that stay valid when the values and the grid change."""
    return {
        name: value
        for name, value in attributes.items()
        if not _REGENERATED_PATTERN.fullmatch(name) and not _is_invalidated_by_pooling(name)
    }


def build_output_attributes(volume: VolumeMetadata, record: str) -> dict[str, Any]:
    """Return all attributes of the output `volume`. `record` is the JSON of the options that produced it."""
    return (
        _select_inherited_attributes(volume)
        | cf.build_encoding_attributes(volume)
        | _build_geometry_attributes(volume)
        | {RECORD_KEY: record}
    )


def _select_inherited_attributes(volume: VolumeMetadata) -> dict[str, Any]:
    """Return the attributes of the source that are valid for the output `volume`."""
    source_attributes = volume.attributes
    # With packing, a range attribute may be in stored units, which the output can change.
    is_packed = {"_Unsigned", "scale_factor", "add_offset"} & set(source_attributes)
    if volume.is_changed or is_packed:
        inherited = select_invariant_attributes(source_attributes)
    else:
        inherited = {
            name: value for name, value in source_attributes.items() if not _REGENERATED_PATTERN.fullmatch(name)
        }
    has_spacing_units = any(parse_numbers(source_attributes.get(name)).size for name in RESOLUTION_ATTRIBUTES)
    has_other_quantity = volume.value_semantics == "indices" or (
        volume.is_computed and volume.value_semantics != "same"
    )
    for name in list(inherited):
        describes_values = _QUANTITY_PATTERN.fullmatch(name) and not (has_spacing_units and "unit" in name)
        is_stale_flag = name.startswith("flag_") and not volume.is_label_map
        if (has_other_quantity and describes_values) or is_stale_flag:
            del inherited[name]
    if parse_text(inherited.get("dtype")) == "bool" and volume.dtype != np.int8:  # xarray would cast the values to bool
        del inherited["dtype"]
    return inherited


def _build_geometry_attributes(volume: VolumeMetadata) -> dict[str, Any]:
    """Return every attribute that describes the axes and the grid of `volume`."""
    # The per-axis attributes of the source do not cover the coordinate axis of an index map.
    source_axes = tuple(axis for axis in volume.axes if axis.name != COORDINATE_AXIS)
    grid = replace(volume, axes=source_axes, shape=volume.shape[: len(source_axes)])
    attributes = _build_axistags(volume, len(source_axes)) | _build_element_size(grid)
    for name in RESOLUTION_ATTRIBUTES:
        attributes |= _build_resolution(grid, name)
    if volume.affine is not None:
        attributes["affine"] = volume.affine
    if volume.is_label_map or any(axis.spacing or axis.name for axis in source_axes):
        attributes[GEOMETRY_KEY] = json.dumps(_build_poolcli_geometry(volume))
    return attributes


def _build_axistags(volume: VolumeMetadata, source_rank: int) -> dict[str, Any]:
    """Return ilastik's `axistags` for the grid of `volume`, if its source has that attribute."""
    axistags = parse_axistags(volume.attributes, source_rank)
    if axistags is None:
        return {}
    for axis, tag in zip(volume.axes, axistags["axes"], strict=False):
        tag["resolution"] = float(parse_numbers(tag.get("resolution")).sum()) * axis.scale
    if len(volume.axes) > source_rank:
        key = "c" if volume.find_named_axis("c") is None else "?"
        axistags["axes"].append({"key": key, "typeFlags": 1, "resolution": 0, "description": COORDINATE_AXIS})
    return {"axistags": json.dumps(axistags)}


def _build_element_size(volume: VolumeMetadata) -> dict[str, Any]:
    """Return Fiji's `element_size_um`, in array order, if the spacing of every spatial axis is a length."""
    indices = sorted(index for index in find_xyz_axes(volume) if index is not None)
    axes = [volume.axes[index] for index in indices]
    source_sizes = parse_numbers(volume.attributes.get("element_size_um"))
    has_coordinates = any(axis.coordinates for axis in volume.axes)
    if not axes or not all(axis.spacing_mm for axis in axes) or (has_coordinates and not source_sizes.size):
        return {}
    sizes = [abs(axis.spacing or 0) if axis.unit == "um" else (axis.spacing_mm or 0) * 1000 for axis in axes]
    default_sizes = source_sizes if source_sizes.size in (2, 3) else np.ones(3)
    absent_axis_count = max(0, default_sizes.size - len(sizes))
    return {"element_size_um": np.array([*default_sizes[:absent_axis_count], *sizes])}


def _build_resolution(volume: VolumeMetadata, name: str) -> dict[str, Any]:
    """Return the attribute `name`, and "offset" if needed, for the grid of `volume`, if its source has `name`."""
    axes, source_spacings, source_corner = parse_resolution(volume, volume.attributes, name)
    if not axes or any(volume.axes[axis].is_uneven for axis in axes):
        return {}
    scales = np.array([volume.axes[axis].scale for axis in axes], float)
    shifts = np.array([volume.axes[axis].shift for axis in axes], float)
    arrays = {name: source_spacings * scales}
    corner = source_corner + source_spacings * (shifts + (1 - scales) / 2)
    source_offset_length = parse_numbers(volume.attributes.get("offset")).size
    if source_offset_length:
        omitted_count = max(0, len(corner) - source_offset_length)  # the leading axes that the source's offset omits
        arrays["offset"] = corner if corner[:omitted_count].any() else corner[omitted_count:]
    elif corner.any() and volume.affine is None:
        arrays["offset"] = corner
    if np.asarray(volume.attributes[name]).dtype.kind not in "iu":
        return arrays
    # Tools that store whole nanometers expect to read integers.
    return {key: array.astype(np.int64) if (array == array.round()).all() else array for key, array in arrays.items()}


def _build_poolcli_geometry(volume: VolumeMetadata) -> dict[str, Any]:
    """Return the JSON content of the attribute `poolcli_geometry`. Its keys are part of the file format."""
    record: dict[str, Any] = {
        "axes": [
            {"name": axis.name, "spacing": axis.spacing, "unit": axis.unit, "origin": axis.origin}
            for axis in volume.axes
        ],
        "forms": None,
        "labels": volume.is_label_map,
    }
    transforms = volume.compute_nifti_transforms()
    if transforms is not None:
        record["forms"] = {name: (code, matrix.tolist()) for name, (code, matrix) in transforms.items()}
    channels = [(channel.name, channel.color) for axis in volume.axes for channel in axis.channels]
    if channels:
        record["channels"] = channels
    if volume.label_names:
        record["label_names"] = dict(volume.label_names)
    return record
