"""Builds the metadata of an OME-Zarr image of version 0.4, 0.5 or 0.6."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.zarr.ome import (
    IntrinsicAxis,
    Json,
    Level,
    OmeHeader,
    Transform,
    ValueRange,
    build_dataset,
    build_omero,
)
from poolcli.formats.zarr.ome_matrices import build_matrix
from poolcli.model.boxes import Array, AxisOrder
from poolcli.model.volume import SPATIAL_AXIS_NAMES, VolumeMetadata, compute_direction_cosines
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, SECONDS_PER_UNIT, UNIT_NAMES

_INTRINSIC_NAME = "intrinsic"
_WORLD_NAME = "world"
_RAS_AXES: list[Json] = [
    {"name": name, "type": "space", "orientation": {"type": "anatomical", "value": value}}
    for name, value in [("z", "inferior-to-superior"), ("y", "posterior-to-anterior"), ("x", "left-to-right")]
]
_RAS_DIRECTIONS = np.eye(3)[::-1]
_ROUNDING_TOLERANCE = 1e-12  # relative; a smaller difference is a rounding error of float64
_NO_HEADER = OmeHeader(None, image_label={}, custom_axes={}, orientations={}, translation_offsets={}, affine=None)


def _get_header(volume: VolumeMetadata) -> OmeHeader:
    return volume.header if isinstance(volume.header, OmeHeader) else _NO_HEADER


def get_axis_order(volume: VolumeMetadata) -> tuple[AxisOrder, list[str]]:
    """Return the axes of `volume` in OME's order t, c, z, y, x, and the name of each in the output."""
    space_axes = list(volume.spatial_axes)
    if {volume.axes[axis].name for axis in space_axes} <= set(SPATIAL_AXIS_NAMES):
        space_axes.sort(key=volume.format_axis, reverse=True)
        space_names = list(map(volume.format_axis, space_axes))
    else:
        space_names = list("zyx"[-len(space_axes) :])
    other_axes = [axis for axis in range(len(volume.shape)) if axis not in space_axes]
    other_axes.sort(key=lambda axis: {"t": 0, "c": 2}.get(volume.format_axis(axis), 1))
    if len(space_axes) < 2 or len(other_axes) > 2:
        raise PoolError("OME-Zarr holds 2 or 3 space axes and at most 2 others; write a plain .zarr or .h5")
    other_names = list(map(volume.format_axis, other_axes))
    if other_names and other_names != ["t"]:
        last_name = other_names[-1] if other_names[-1] in _get_header(volume).custom_axes else "c"
        other_names = ["t", last_name][-len(other_names) :]
    return (*other_axes, *space_axes), other_names + space_names


def build_attributes(
    levels: Sequence[Level], reducer: str, ngff_version: str, has_parent: bool, value_ranges: Mapping[int, ValueRange]
) -> dict[str, Any]:
    """Return the attributes of the group that holds `levels`.

    With `has_parent` it is a label image in the `labels` group of another image. `value_ranges` is the range of each
    channel of level 0.
    """
    volume = levels[0].volume
    order, names = get_axis_order(volume)
    version = {"version": ngff_version} if ngff_version == "0.4" else {}
    axes = [_build_axis(volume, axis, name) for axis, name in zip(order, names, strict=True)]
    if ngff_version == "0.6":
        geometry = _build_coordinate_systems(levels, axes, order)
    else:
        datasets = [build_dataset(level.path, _build_transform(level.volume, order)) for level in levels]
        geometry = {"axes": axes, "datasets": datasets}
    attributes: dict[str, Any] = {"multiscales": [version | {"type": reducer} | geometry]}
    if omero := build_omero(volume, value_ranges):
        attributes["omero"] = omero
    if volume.is_label_map or has_parent:
        source = {"source": {"image": "../../"}} if has_parent else {}
        attributes["image-label"] = _build_image_label(volume) | version | source
    return attributes if version else {"ome": {"version": ngff_version, **attributes}}


def inherit_coordinate_systems(labels: VolumeMetadata, image: VolumeMetadata) -> VolumeMetadata:
    """Return `labels` with a header under which they are written in the coordinate systems of the OME `image`."""
    image_header = _get_header(image)
    header = _get_header(labels)._replace(
        orientations=image_header.orientations,
        translation_offsets=image_header.translation_offsets,
        affine=image_header.affine,
        world=image_header.world,
    )
    return replace(labels, header=header)


def _build_coordinate_systems(levels: Sequence[Level], axes: Sequence[Json], order: AxisOrder) -> dict[str, Any]:
    """Return the systems, datasets and transformations of a multiscale of version 0.6, whose arrays have `axes`.

    The levels map into the intrinsic system. If there is a world system, one affine maps from there into it.
    """
    volume = levels[0].volume
    intrinsic_axes = list(axes)
    source_axes = _find_intrinsic_axes(volume, order)
    for index, source_axis in source_axes.items():
        entry = {**axes[index], "unit": source_axis.stored_unit}
        intrinsic_axes[index] = {key: value for key, value in entry.items() if value}
    transforms = [_build_intrinsic_transform(level.volume, order, source_axes) for level in levels]
    systems = [{"name": _INTRINSIC_NAME, "axes": intrinsic_axes}]
    datasets = [
        build_dataset(level.path, transform, output={"name": _INTRINSIC_NAME})
        for level, transform in zip(levels, transforms, strict=True)
    ]
    multiscale: dict[str, Any] = {"coordinateSystems": systems, "datasets": datasets}
    if volume.affine is None and not source_axes:
        return multiscale
    source_world = _get_header(volume).world
    world_name = source_world.name if source_world and source_world.name != _INTRINSIC_NAME else _WORLD_NAME
    world_axes, index_to_world = _build_world_system(volume, axes, order)
    systems.append({"name": world_name, "axes": world_axes})
    linear = index_to_world[:-1, :-1] / transforms[0].scale
    world_origin = index_to_world[:-1, -1]
    translation = world_origin - linear @ transforms[0].translation
    translation[abs(translation) <= _ROUNDING_TOLERANCE * abs(world_origin).max()] = 0
    references = {"input": {"name": _INTRINSIC_NAME}, "output": {"name": world_name}}
    return multiscale | {"coordinateTransformations": [_build_affine_transform(linear, translation) | references]}


def _build_affine_transform(linear: Array, translation: Array) -> dict[str, Any]:
    """Return the transformation that applies `linear`, which has a row for each output axis, and then `translation`."""
    rows = np.column_stack([linear, translation]) + 0.0  # adding 0.0 turns -0.0 into 0.0
    affine = {"type": "affine", "affine": rows.tolist()}
    output_rank, input_rank = linear.shape
    if output_rank == input_rank:
        return affine
    # ome-zarr-models accepts the affine of a plane into three dimensions only inside byDimension.
    child = {"transformation": affine, "inputAxes": list(range(input_rank)), "outputAxes": list(range(output_rank))}
    return {"type": "byDimension", "transformations": [child]}


def _find_intrinsic_axes(volume: VolumeMetadata, order: AxisOrder) -> dict[int, IntrinsicAxis]:
    """Return, by index in `order`, the axes that keep the intrinsic coordinates of a source with a world system."""
    world = _get_header(volume).world
    if world is None or not _has_source_orientation(volume):
        return {}
    intrinsic_axes = {}
    for index, axis in enumerate(volume.axes[axis_index] for axis_index in order):
        source_axis = world.intrinsic_axes.get(axis.name or "")
        if source_axis and source_axis.unit == axis.unit and (axis.spacing or 0) > 0:
            intrinsic_axes[index] = source_axis
    return intrinsic_axes


def _build_intrinsic_transform(
    volume: VolumeMetadata, order: AxisOrder, source_axes: Mapping[int, IntrinsicAxis]
) -> Transform:
    """Return the transform from the indices of the level `volume` to intrinsic coordinates."""
    transform = _build_transform(volume, order)
    for index, source_axis in source_axes.items():
        axis = volume.axes[order[index]]
        transform.scale[index] = source_axis.ratio * (axis.spacing or 1)
        transform.translation[index] = source_axis.ratio * (axis.origin or 0) + source_axis.offset
    return transform


def _build_world_system(volume: VolumeMetadata, axes: Sequence[Json], order: AxisOrder) -> tuple[list[Json], Array]:
    """Return the axes of the world system, and the homogeneous matrix into it from array indices in `order`."""
    transform = _build_transform(volume, order)
    matrix = build_matrix(np.diag(transform.scale), transform.translation)
    if volume.affine is None:
        return list(axes), matrix
    other_count = len(order) - len(volume.spatial_axes)
    ras_matrix = volume.affine[:3, [*map(volume.world_axes.index, order[other_count:]), 3]]
    space_axes, directions = _choose_world_space_axes(volume, ras_matrix)
    unit = {"unit": axes[-1]["unit"]} if "unit" in axes[-1] else {}
    space_axes = [
        {key: entry[key] for key in ("name", "type", "orientation") if entry.get(key)} | unit for entry in space_axes
    ]
    space_rows = np.pad(directions @ ras_matrix, [(0, 0), (other_count, 0)])
    return [*axes[:other_count], *space_axes], np.vstack([matrix[:other_count], space_rows, matrix[-1]])


def _choose_world_space_axes(volume: VolumeMetadata, ras_matrix: Array) -> tuple[Sequence[Json], Array]:
    """Return space axes that span the columns of `ras_matrix`, and their directions: the source's, or those of RAS."""
    candidates = [(_RAS_AXES[1:], _RAS_DIRECTIONS[1:])]
    source_world = _get_header(volume).world
    if source_world and source_world.directions is not None:
        candidates.insert(0, (list(source_world.space_axes), source_world.directions))
    for space_axes, directions in candidates:
        if np.array_equal(directions.T @ directions @ ras_matrix, ras_matrix):
            return space_axes, directions
    return _RAS_AXES, _RAS_DIRECTIONS


def _has_source_orientation(volume: VolumeMetadata) -> bool:
    """Return whether the space axes of `volume` point in the directions that its OME source declares."""
    header = _get_header(volume)
    if header.affine is None or volume.affine is None:
        return header.affine is None and volume.affine is None
    return np.allclose(compute_direction_cosines(header.affine), compute_direction_cosines(volume.affine))


def _build_axis(volume: VolumeMetadata, axis: int, name: str) -> dict[str, Any]:
    header = _get_header(volume)
    if name in header.custom_axes:
        return {key: value for key, value in header.custom_axes[name].items() if value}
    if name == "c":
        return {"name": name, "type": "channel"}
    entry: dict[str, Any] = {"name": name, "type": "time" if name == "t" else "space"}
    unit = volume.axes[axis].unit
    if volume.axes[axis].spacing and unit in (SECONDS_PER_UNIT if name == "t" else MILLIMETERS_PER_UNIT):
        entry["unit"] = UNIT_NAMES[unit]
    if name in header.orientations and _has_source_orientation(volume):
        entry["orientation"] = header.orientations[name]
    elif orientation := _find_rearranged_orientation(volume, axis):
        entry["orientation"] = orientation
    return entry


def _find_rearranged_orientation(volume: VolumeMetadata, axis: int) -> Json | None:
    """Return the `orientation` entry of `axis`, if `volume` permutes and flips the axes of its OME source."""
    header = _get_header(volume)
    if header.affine is None or volume.affine is None or axis not in volume.world_axes:
        return None
    if set(header.orientations) != set(SPATIAL_AXIS_NAMES):  # needed to identify the columns of `header.affine`
        return None
    cosines = compute_direction_cosines(header.affine).T @ compute_direction_cosines(volume.affine)
    if not np.allclose(cosines, cosines.round()):
        return None
    axis_cosines = cosines[:, volume.world_axes.index(axis)]
    source_column = int(abs(axis_cosines).argmax())
    orientation = header.orientations[SPATIAL_AXIS_NAMES[source_column]]
    if axis_cosines[source_column] > 0:
        return orientation
    ends = str(orientation["value"] if isinstance(orientation, Mapping) else orientation).split("-to-")
    return {"type": "anatomical", "value": "-to-".join(reversed(ends))}


def _build_transform(volume: VolumeMetadata, order: AxisOrder) -> Transform:
    """Return the position of a level along its own axes, without the rotations and flips of its affine."""
    offsets = _get_header(volume).translation_offsets if _has_source_orientation(volume) else {}
    scale = []
    translation = []
    for axis in (volume.axes[index] for index in order):
        scale.append(abs(axis.spacing or axis.scale))
        if axis.spacing:
            origin = (axis.origin or 0.0) * (1 if axis.spacing > 0 else -1)
            translation.append(origin + offsets.get(axis.name or "", 0.0))
        else:
            translation.append(axis.shift)
    return Transform(np.array(scale, float), np.array(translation, float))


def _build_image_label(volume: VolumeMetadata) -> dict[str, Any]:
    inherited = _get_header(volume).image_label
    image_label = {key: value for key, value in inherited.items() if key not in ("source", "version")}
    if volume.label_names:
        properties = [{"label-value": value, "name": name} for value, name in volume.label_names.items()]
        image_label.setdefault("properties", properties)
    return image_label
