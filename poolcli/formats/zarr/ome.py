"""The structure of OME-Zarr metadata: images, levels, transforms and display settings."""

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.metadata.attributes import parse_color, parse_numbers, parse_text
from poolcli.model.boxes import Array, Box, Shape
from poolcli.model.resolution import find_integer_factor
from poolcli.model.values import get_dtype_limits
from poolcli.model.volume import RGBA_COLORS, Channel, VolumeMetadata
from poolcli.storage.paths import get_parent

type Json = Mapping[str, Any]

SYSTEM_SEPARATOR = "@"  # in a dataset name, precedes the name of the coordinate system to read it in

_VERSIONS_WITH_AXES = ("0.1", "0.2", "0.3", "0.4", "0.5")
_VERSION_WITH_SYSTEMS = re.compile(r"0\.6([.-]?(dev|rc)\d*)?")
_DEFAULT_COLORS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
_WINDOW_KEYS = ("min", "max", "start", "end")


class IntrinsicAxis(NamedTuple):
    """An axis of the intrinsic system of OME-Zarr 0.6. Its coordinate is `ratio * position + offset`."""

    unit: str | None  # of the position, which is measured as `Axis.origin` is
    stored_unit: str | None  # of the coordinate, as the file spells it
    ratio: float
    offset: float


class WorldSystem(NamedTuple):
    """The coordinate system into which an image of version 0.6 maps its intrinsic one."""

    name: str
    space_axes: Sequence[Json]
    directions: Array | None  # the RAS unit vector of each of `space_axes` as a row; None if the mapping is per axis
    intrinsic_axes: Mapping[str, IntrinsicAxis]  # by the name of a volume's axis


class OmeHeader(NamedTuple):
    """The metadata of an OME source that `VolumeMetadata` has no field for, and that an OME output keeps."""

    omero: Json | None  # only if the image has no channel axis
    image_label: Json
    custom_axes: Mapping[str, Json]  # the entries of `axes` that are not space, time or channel, by name
    orientations: Mapping[str, Json]  # the `orientation` entries, by axis name
    translation_offsets: Mapping[str, float]  # `translation` minus `Axis.origin`, by the name of an oriented axis
    affine: Any  # of the source; the orientations hold while its directions do
    world: WorldSystem | None = None


class Level(NamedTuple):
    """One array of a multiscale image. `path` is relative to the image's group."""

    path: str
    volume: VolumeMetadata


def make_field_error(field: str, value: object, expected: str) -> PoolError:
    """Return the error for a metadata `field` that has an invalid `value`."""
    return PoolError(f"has OME {field} {value!r:.80}; expected {expected}; correct it in the metadata")


def _get_ome_attributes(group_attributes: Json) -> Json:
    attributes = group_attributes.get("ome")
    return attributes if isinstance(attributes, Mapping) else group_attributes


def get_image_metadata(group_attributes: Json) -> Json:
    """Return a group's OME metadata, which is empty unless the group is an image."""
    attributes = _get_ome_attributes(group_attributes)
    multiscales = attributes.get("multiscales")
    if not multiscales:
        return {}
    if not isinstance(multiscales, list) or not all(map(_is_multiscale, multiscales)):
        raise make_field_error("multiscales", multiscales, "a list of objects that each have datasets with a path")
    return attributes


def _is_multiscale(multiscale: object) -> bool:
    datasets = multiscale.get("datasets") if isinstance(multiscale, Mapping) else None
    if not isinstance(datasets, list) or not datasets:
        return False
    return all(isinstance(dataset, Mapping) and isinstance(dataset.get("path"), str | int) for dataset in datasets)


def list_dataset_paths(multiscale: Json) -> list[str]:
    """Return the array paths of one entry of `multiscales`, in their listed order."""
    return [str(dataset["path"]).strip("/") for dataset in multiscale["datasets"]]


def list_level_paths(image_metadata: Json) -> list[str]:
    """Return the array paths of the first entry of `multiscales`, or none if `image_metadata` is empty."""
    return list_dataset_paths(image_metadata["multiscales"][0]) if image_metadata else []


def find_multiscale(image_metadata: Json, path: str) -> Json | None:
    """Return the first entry of `multiscales` that lists the array `path`."""
    multiscales = image_metadata["multiscales"]
    return next((entry for entry in multiscales if path in map(posixpath.normpath, list_dataset_paths(entry))), None)


def get_level_index(multiscale: Json, path: str) -> int:
    """Return the index of the dataset of `multiscale` whose array is `path`."""
    return list(map(posixpath.normpath, list_dataset_paths(multiscale))).index(path)


def get_scene(group_attributes: Json) -> Json:
    """Return the `scene` of a group, which positions the images below it; empty if it has none."""
    scene = _get_ome_attributes(group_attributes).get("scene")
    return scene if isinstance(scene, Mapping) else {}


def has_coordinate_systems(multiscale: Json) -> bool:
    """Return whether `multiscale` has the form of version 0.6."""
    return "coordinateSystems" in multiscale


def get_version(image_metadata: Json, multiscale: Json) -> str | None:
    """Return the declared version of one entry of `multiscales`."""
    version = image_metadata.get("version") or multiscale.get("version")
    return str(version) if version else None


def validate_version(image_metadata: Json, multiscale: Json) -> None:
    """Raise PoolError unless `multiscale` has a known version, and the fields of that version."""
    version = get_version(image_metadata, multiscale)
    if version is None:
        return
    expects_systems = bool(_VERSION_WITH_SYSTEMS.fullmatch(version))
    if not expects_systems and version.partition("-")[0] not in _VERSIONS_WITH_AXES:
        raise PoolError(
            f"is OME-Zarr {version:.30}, whose axes and transforms poolcli cannot read; "
            "expected version 0.1 to 0.6; save it as 0.5 or 0.6"
        )
    if expects_systems != has_coordinate_systems(multiscale):
        raise PoolError(
            f"is OME-Zarr {version:.30} {'without' if expects_systems else 'with'} coordinateSystems; "
            "expected them from version 0.6 on; correct the version in the metadata"
        )


def list_label_names(group_attributes: Json) -> list[str]:
    """Return the names of the label images that a `labels` group lists. A name may not leave that group."""
    names = _get_ome_attributes(group_attributes).get("labels")
    if not isinstance(names, list):
        return []
    return [name for name in names if isinstance(name, str) and re.fullmatch(r"[^./][^/]*", name)]


def find_labels_group(groups: Mapping[str, Json]) -> str | None:
    """Return the path of the `labels` group of an image among `groups`, which maps paths to attributes."""
    for path, attributes in groups.items():
        name = posixpath.basename(path)
        parent = get_parent(path) or ""  # a URL is a key of `groups` only with its query
        if name == "labels" and (
            "labels" in _get_ome_attributes(attributes) or get_image_metadata(groups.get(parent, {}))
        ):
            return path
    return None


class Transform(NamedTuple):
    """Voxel i of an axis has its center at `scale * i + translation`."""

    scale: Array
    translation: Array

    def compose(self, inner: Transform) -> Transform:
        """Return the transform that applies `inner` first, and then this one."""
        return Transform(self.scale * inner.scale, self.scale * inner.translation + self.translation)

    def to_json(self) -> list[dict[str, Any]]:
        """Return the value of `coordinateTransformations`."""
        return [
            {"type": "scale", "scale": self.scale.tolist()},
            {"type": "translation", "translation": self.translation.tolist()},
        ]


def build_dataset(path: str, transform: Transform, output: Any = None) -> dict[str, Any]:
    """Return the entry of `datasets` for the array `path`. In version 0.6, `output` refers to the intrinsic system."""
    steps = transform.to_json()
    if output is not None:
        array_reference = path if isinstance(output, str) else {"path": path}  # drafts refer by plain strings
        steps = [{"type": "sequence", "input": array_reference, "output": output, "transformations": steps}]
    return {"path": path, "coordinateTransformations": steps}


def list_steps(owner: Json) -> Sequence[Json]:
    """Return the transformations of a dataset, multiscale or sequence, with each sequence replaced by its steps.

    A sequence calls them `transformations`, as drafts of 0.4 do everywhere.
    """
    steps = owner.get("coordinateTransformations") or owner.get("transformations") or []
    if not isinstance(steps, list) or not all(isinstance(step, Mapping) for step in steps):
        raise make_field_error("coordinateTransformations", steps, "a list of objects")
    return [inner for step in steps for inner in (list_steps(step) if step.get("type") == "sequence" else [step])]


def parse_transform(owner: Json, rank: int) -> Transform:
    """Compose the transformations of a dataset or a multiscale whose arrays have `rank` axes."""
    identity = Transform(np.ones(rank), np.zeros(rank))
    transform = identity
    for step in list_steps(owner):
        step_type = step.get("type")
        if step_type == "identity":
            continue
        if step_type not in ("scale", "translation"):
            raise make_field_error("transform type", step_type, "scale, translation or identity")
        if step_type not in step and "path" in step:
            raise PoolError(
                f"has an OME {step_type} transform with path {step['path']!r:.80}; expected a list of numbers; "
                "put the numbers in the metadata"
            )
        values = parse_numbers(step.get(step_type))
        if values.size != rank:
            raise make_field_error(step_type, step.get(step_type), f"{rank} finite numbers, one for each axis")
        transform = identity._replace(**{step_type: values}).compose(transform)
    return transform


def infer_downsampling(full_shape: Shape, shape: Shape, level: int) -> Transform:
    """Return the transform from the voxels of a `level` that declares none to those of the full resolution."""
    factors = [
        find_integer_factor(full_length, length, 1 if length == full_length else 2 ** min(level, 62))
        or full_length / length
        for full_length, length in zip(full_shape, shape, strict=True)
    ]
    scale = np.array(factors, float)
    return Transform(scale, (scale - 1) / 2)


def find_full_resolution(image_metadata: Json) -> str:
    """Return the path of the first multiscale's finest level: the first, unless a later one has smaller voxels."""
    multiscale = image_metadata["multiscales"][0]
    voxel_volumes = list(map(_compute_voxel_volume, multiscale["datasets"]))
    paths = list_dataset_paths(multiscale)
    return paths[voxel_volumes.index(min(voxel_volumes))] if all(voxel_volumes) else paths[0]


def _compute_voxel_volume(dataset: Json) -> float:
    """Return the product of a dataset's nonzero scales, or 0 if it declares none."""
    scales = [float(scale) for step in list_steps(dataset) for scale in parse_numbers(step.get("scale")) if scale]
    return abs(math.prod(scales)) if scales else 0


class ValueRange(NamedTuple):
    """The minimum and maximum of the finite values that are not nodata."""

    low: float
    high: float


class RangeCalculator(NamedTuple):
    """Measures boxes of a volume. It can be pickled, and used from any thread."""

    channel_axis: int | None  # None makes the whole volume channel 0
    nodata_values: Sequence[float]

    def get_channels(self, box: Box) -> range:
        """Return the indices of the channels in `box`."""
        return range(1) if self.channel_axis is None else box[self.channel_axis]

    def measure_box(self, box: Box, values: Array) -> dict[int, ValueRange]:
        """Return the range of `values`, which fill `box`, for each channel that has a valid value there."""
        by_channel = values[None] if self.channel_axis is None else np.moveaxis(values, self.channel_axis, 0)
        value_ranges = zip(self.get_channels(box), map(self.measure_values, by_channel), strict=True)
        return {channel: value_range for channel, value_range in value_ranges if value_range}

    def measure_values(self, values: Array) -> ValueRange | None:
        """Return the range of `values`, or None if none is valid."""
        bounds = np.array([values.min(), values.max()])
        if not self._find_valid(bounds).all():
            values = values[self._find_valid(values)]
            if not values.size:
                return None
            bounds = np.array([values.min(), values.max()])
        low, high = bounds.tolist()
        return ValueRange(low + 0, high + 0)  # converts bool to int, and -0.0 to 0.0

    def _find_valid(self, values: Array) -> Array:
        is_valid: Array = np.isfinite(values)
        for nodata_value in self.nodata_values:
            is_valid &= values != nodata_value
        return is_valid


def merge_ranges(total: dict[int, ValueRange], value_ranges: Mapping[int, ValueRange]) -> None:
    """Extend each channel's range in `total` to include its range in `value_ranges`."""
    for channel, value_range in value_ranges.items():
        previous = total.get(channel, value_range)
        total[channel] = ValueRange(min(previous.low, value_range.low), max(previous.high, value_range.high))


def parse_channels(omero: Json) -> tuple[Channel, ...]:
    """Return the channels that `omero` lists. Display settings change no value, so malformed ones are ignored."""
    entries = omero.get("channels")
    if not isinstance(entries, list) or not all(isinstance(entry, Mapping) for entry in entries):
        return ()
    return tuple(Channel(parse_text(entry.get("label")), entry, parse_color(entry.get("color"))) for entry in entries)


def _get_source_omero(volume: VolumeMetadata) -> Json:
    """Return the settings of an OME source that has no channel axis."""
    if isinstance(volume.header, OmeHeader) and volume.find_named_axis("c") is None:
        return volume.header.omero or {}
    return {}


def _list_output_channels(volume: VolumeMetadata) -> Sequence[Channel]:
    channel_axis = volume.find_named_axis("c")
    if channel_axis is not None:
        return volume.axes[channel_axis].channels
    return parse_channels(_get_source_omero(volume))[:1]


def add_rgb_channels(volume: VolumeMetadata) -> VolumeMetadata:
    """Describe an RGB or RGBA axis as channels that viewers blend into the original colors. Alpha is hidden."""
    axis = volume.axes[-1]
    if not volume.has_color_axis or axis.is_pooled or volume.is_label_map or volume.value_semantics == "indices":
        return volume
    window = _build_window(ValueRange(0, 255))
    names = [channel.name for channel in axis.channels] or [""] * volume.shape[-1]
    channels = tuple(
        Channel(name, {"active": index < 3, "window": window}, RGBA_COLORS[index]) for index, name in enumerate(names)
    )
    return volume.replace_axis(len(volume.axes) - 1, axis._replace(channels=channels))


def add_default_channels(volume: VolumeMetadata) -> VolumeMetadata:
    """Give an image's axis c unnamed channels if it has none, and if each can have its own default color."""
    axis = volume.find_named_axis("c")
    if axis is None or volume.axes[axis].channels or volume.is_label_map or volume.value_semantics == "indices":
        return volume
    if not 1 < volume.shape[axis] <= len(_DEFAULT_COLORS) or volume.has_color_axis:
        return volume
    return volume.replace_axis(axis, volume.axes[axis]._replace(channels=(Channel(""),) * volume.shape[axis]))


def _has_valid_window(channel: Channel, volume: VolumeMetadata) -> bool:
    """Return whether the display window that `channel` has from its source still applies to `volume`."""
    window = channel.display.get("window")
    if volume.value_semantics != "same" or volume.is_computed or not isinstance(window, Mapping):
        return False
    bounds = parse_numbers([window.get(key) for key in _WINDOW_KEYS])
    low, high = get_dtype_limits(volume.dtype)
    return bounds.size == len(_WINDOW_KEYS) and low <= window["start"] <= window["end"] <= high


def needs_value_ranges(volume: VolumeMetadata) -> bool:
    """Return whether `build_omero` needs the range of the values that are written."""
    return not all(_has_valid_window(channel, volume) for channel in _list_output_channels(volume))


def build_omero(volume: VolumeMetadata, value_ranges: Mapping[int, ValueRange]) -> dict[str, Any] | None:
    """Return the `omero` metadata of an output, or None if it has no channels to describe.

    `value_ranges` has the range of each channel, by index, that holds a finite value.
    """
    entries = []
    for index, channel in enumerate(_list_output_channels(volume)):
        entry = {"active": True, **channel.display}
        entry["color"] = channel.color or _DEFAULT_COLORS[index % len(_DEFAULT_COLORS)]
        if not _has_valid_window(channel, volume):
            entry["window"] = _build_window(value_ranges.get(index, ValueRange(0, 0)))
        if channel.name:
            entry["label"] = channel.name
        entries.append(entry)
    if not entries:
        return None
    inherited = {key: value for key, value in _get_source_omero(volume).items() if key not in ("version", "rdefs")}
    return inherited | {"channels": entries}


def _build_window(value_range: ValueRange) -> dict[str, float]:
    """Return the display window for `value_range`. Viewers reject an empty one, so that is extended to 0."""
    low, high = value_range
    if low == high:
        low, high = sorted((0, high or 1))
    return {"min": low, "max": high, "start": low, "end": high}
