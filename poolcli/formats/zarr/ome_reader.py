"""Applies the axes, transforms, orientation and channels of OME-Zarr to a volume, in their form up to version 0.5."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.metadata import affines, conventions
from poolcli.formats.metadata.attributes import (
    DeclaredUnit,
)
from poolcli.formats.zarr import ome
from poolcli.formats.zarr.ome import (
    Json,
    OmeHeader,
    Transform,
    infer_downsampling,
    list_steps,
    make_field_error,
    parse_channels,
    parse_transform,
)
from poolcli.formats.zarr.ome_axes import (
    TYPES_BY_NAME,
    assign_names,
    get_unit_ratio,
    normalize_axes,
    parse_directions,
    parse_unit,
)
from poolcli.model.boxes import Array, Shape
from poolcli.model.volume import VolumeMetadata

_LABEL_NAME_KEYS = ("name", "label-name", "class")  # the specification does not fix the keys of a label's properties


def build_affine(directions: Array, spacings: Array, translation: Array, anchor: Array) -> Array:
    """Return the RAS affine of a level. All arguments are in x, y, z order and have one unit.

    `anchor` is the translation of the image's full resolution, which ngff-zarr and ITK treat as an LPS position.
    The level's own `translation` differs from it along the array's axes.
    """
    rank = len(anchor)
    anchor_position = affines.LPS_TO_RAS[:3, :rank] @ anchor
    return affines.build_affine(directions * spacings[:, None], anchor_position + (translation - anchor) @ directions)


def apply_metadata(
    volume: VolumeMetadata,
    image_metadata: Json,
    multiscale: Json,
    level: int,
    get_shape: Callable[[str], Shape],
    parent_multiscale: Json | None,
) -> VolumeMetadata:
    """Return `volume` with the axes, geometry, channels and labels of the dataset at index `level` of `multiscale`.

    `get_shape` returns the shape of another level by its path. `parent_multiscale` is that of the image which a label
    image belongs to, and is otherwise None.
    """
    axes = _parse_axes(multiscale, volume)
    volume = _apply_axis_names(volume, axes)
    units = [parse_unit(entry, axis.name) for entry, axis in zip(axes, volume.axes, strict=True)]
    transform = compute_level_transform(multiscale, level, volume.shape, get_shape)
    factors = np.array([unit.factor for unit in units])
    transform = Transform(transform.scale * factors, transform.translation * factors)
    stored_volume = volume
    declares_transform = bool(list_steps(multiscale) or list_steps(multiscale["datasets"][level]))
    for axis, unit in enumerate(units):
        if axes[axis].get("type") != "channel" and (declares_transform or not volume.axes[axis].spacing):
            origin = float(transform.translation[axis])
            volume = conventions.apply_axis_spacing(volume, axis, transform.scale[axis], unit.name, origin)
    oriented_multiscale = multiscale
    if parent_multiscale and _has_orientation(parent_multiscale):
        oriented_multiscale = parent_multiscale
    if not _has_orientation(oriented_multiscale):
        return _apply_display(volume, image_metadata, axes, {}, {})
    volume, orientations = _apply_orientation(volume, stored_volume, oriented_multiscale, transform, units)
    offsets = {
        axis.name or "": float(translation) * get_unit_ratio(unit.name, axis.unit) - (axis.origin or 0)
        for axis, translation, unit in zip(volume.axes, transform.translation, units, strict=True)
    }
    return _apply_display(volume, image_metadata, axes, orientations, offsets)


def _parse_axes(multiscale: Json, volume: VolumeMetadata) -> list[Json]:
    """Return one entry for each axis of `volume`. Before version 0.3 the axes are t, c, z, y, x."""
    rank = len(volume.shape)
    array_names = [axis.label or axis.name or "" for axis in volume.axes]
    default_names = array_names if all(array_names) and volume.has_explicit_axis_names else list("tczyx"[-rank:])
    axes = normalize_axes(multiscale.get("axes") or default_names)
    names = [axis["name"] for axis in axes]
    if len(names) != rank or len(set(names)) < rank:
        raise make_field_error("axes", names, f"{rank} different names, one for each axis of the array")
    if names != array_names and sorted(names) == sorted(array_names) and volume.has_explicit_axis_names:
        raise make_field_error("axes", names, f"the order of the array's dimension names {array_names}")
    return axes


def _apply_axis_names(volume: VolumeMetadata, axes: Sequence[Json]) -> VolumeMetadata:
    """Name the axes. Each keeps the file's spelling as its label, unless that is another axis's name."""
    names = assign_names(axes)
    named_axes = []
    for axis, name, entry in zip(volume.axes, names, axes, strict=True):
        is_other_axis_name = entry["name"].lower() != name and entry["name"].lower() in TYPES_BY_NAME
        named_axes.append(axis._replace(name=name, label=name if is_other_axis_name else entry["name"]))
    return replace(volume, axes=tuple(named_axes), has_explicit_axis_names=True)


def compute_level_transform(multiscale: Json, level: int, shape: Shape, get_shape: Callable[[str], Shape]) -> Transform:
    """Return the transform of a level that has `shape`, including the transform that all levels share."""
    datasets = multiscale["datasets"]
    rank = len(shape)
    transform = parse_transform(datasets[level], rank)
    if level and not list_steps(datasets[level]):
        full_shape = get_shape(ome.list_dataset_paths(multiscale)[0])
        if len(full_shape) != rank:
            raise PoolError(f"has {rank} axes in level {level}; expected {len(full_shape)}, as in level 0")
        transform = parse_transform(datasets[0], rank).compose(infer_downsampling(full_shape, shape, level))
    return parse_transform(multiscale, rank).compose(transform)


def _has_orientation(multiscale: Json) -> bool:
    return any(axis.get("orientation") is not None for axis in normalize_axes(multiscale.get("axes") or []))


def _apply_orientation(
    volume: VolumeMetadata,
    stored_volume: VolumeMetadata,
    multiscale: Json,
    transform: Transform,
    units: Sequence[DeclaredUnit],
) -> tuple[VolumeMetadata, dict[str, Json]]:
    """Set the affine from the orientations in `multiscale`, and also return those by axis name.

    `stored_volume` has the geometry of the array's own attributes. It is kept if it has the same steps, since a
    translation cannot express the exact position of an output that was cropped or pooled along a flipped axis.
    """
    axes = normalize_axes(multiscale["axes"])
    names = assign_names(axes)
    orientations = {
        name: axis["orientation"] for name, axis in zip(names, axes, strict=True) if axis.get("orientation")
    }
    world_axes = list(volume.world_axes)
    world_names = [volume.format_axis(axis) for axis in world_axes]
    if not set(world_names) <= set(names):
        raise make_field_error("label axes", world_names, f"axes of the oriented image, which has {names}")
    entries = [names.index(name) for name in world_names]
    directions = parse_directions([axes[entry] for entry in entries])
    if directions is None:
        return volume, orientations
    unit = units[world_axes[0]].name or "mm"
    ratios = np.array([get_unit_ratio(units[axis].name, unit) for axis in world_axes])
    affine = build_affine(
        directions,
        spacings=np.where(transform.scale, transform.scale, 1)[world_axes] * ratios,
        translation=transform.translation[world_axes] * ratios,
        anchor=_compute_anchor(multiscale, axes, unit)[entries],
    )
    stored_affine = stored_volume.affine if stored_volume.axes[world_axes[0]].unit == unit else None
    if stored_affine is not None and np.allclose(stored_affine[:3, :3], affine[:3, :3], rtol=1e-5, atol=0):
        affine = stored_affine
    return replace(affines.apply_affine(volume, affine, unit), nifti_transforms=None), orientations


def _compute_anchor(multiscale: Json, axes: Sequence[Json], unit: str) -> Array:
    """Return the translation of the first level of `multiscale`, with lengths in `unit`."""
    rank = len(axes)
    transform = parse_transform(multiscale, rank).compose(parse_transform(multiscale["datasets"][0], rank))
    units = map(parse_unit, axes, assign_names(axes), strict=True)
    anchor: Array = transform.translation * [own.factor * get_unit_ratio(own.name, unit) for own in units]
    return anchor


def _apply_display(
    volume: VolumeMetadata,
    image_metadata: Json,
    axes: Sequence[Json],
    orientations: Mapping[str, Json],
    translation_offsets: Mapping[str, float],
) -> VolumeMetadata:
    """Set the channels, the label names and the header."""
    omero = _get_object(image_metadata, "omero")
    image_label = _get_object(image_metadata, "image-label")
    channels = parse_channels(omero)
    channel_axis = volume.find_named_axis("c")
    if channel_axis is not None and len(channels) == volume.shape[channel_axis]:
        volume = volume.replace_axis(channel_axis, volume.axes[channel_axis]._replace(channels=channels))
    header = OmeHeader(
        omero=omero if channel_axis is None else None,
        image_label=image_label,
        custom_axes={axis["name"]: axis for axis in axes if axis["type"] not in TYPES_BY_NAME.values()},
        orientations=orientations,
        translation_offsets=translation_offsets,
        affine=volume.affine,
    )
    return replace(
        volume,
        is_label_map=volume.is_label_map or "image-label" in image_metadata,
        label_names=_parse_label_names(image_label) or volume.label_names,
        header=header,
    )


def _get_object(parent: Json, key: str) -> Json:
    value = parent.get(key)
    return value if isinstance(value, Mapping) else {}


def _parse_label_names(image_label: Json) -> dict[int, str]:
    properties = image_label.get("properties") or []
    if not isinstance(properties, list) or not all(isinstance(entry, Mapping) for entry in properties):
        raise make_field_error("image-label properties", properties, "a list of objects")
    names = {}
    for entry in properties:
        if name := next((entry[key] for key in _LABEL_NAME_KEYS if key in entry), None):
            try:
                names[int(entry.get("label-value"))] = str(name)
            except TypeError, ValueError, OverflowError:
                raise make_field_error("label-value", entry.get("label-value"), "an integer") from None
    return names
