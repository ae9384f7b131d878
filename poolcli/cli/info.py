"""`poolcli info`: the metadata of files, from their headers alone."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from poolcli.cli.output import format_error, print_json, print_lines, print_message
from poolcli.errors import PoolError, format_shape, format_size
from poolcli.formats.base import AmbiguousDataset, Source
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from poolcli.model import world
from poolcli.model.boxes import Array
from poolcli.model.volume import VolumeMetadata, compute_direction_cosines
from poolcli.options.parsing import WORLD_AXIS_CODES


class _OpenFailure(NamedTuple):
    """A file or dataset that cannot be opened."""

    location: Location
    error: PoolError


def _open_datasets(location: Location) -> Iterator[Source | _OpenFailure]:
    """Open `location`, or each of its datasets if it has several. A source is closed when the next is requested."""
    try:
        with open_source(location) as source:
            yield source
    except AmbiguousDataset as error:
        for name in error.names:
            yield from _open_datasets(Location(location.path, name))
    except PoolError as error:
        yield _OpenFailure(location, error)


def _get_channel_names(volume: VolumeMetadata) -> list[str] | None:
    """Return the name of each channel, or None if no channel has one."""
    names = [channel.name for axis in volume.axes for channel in axis.channels]
    return names if any(names) else None


def _build_json_fields(source: Source, given_location: Location) -> dict[str, Any]:
    """Return the fields of `info --json` for `source`, which was opened from the argument `given_location`."""
    volume = source.volume
    return {
        "input": str(given_location),
        "format": volume.format_name,
        "dataset": volume.dataset,
        "shape": volume.shape,
        "dtype": volume.dtype.name,
        "axes": [axis.name for axis in volume.axes],
        "spacing": [axis.spacing for axis in volume.axes],
        "units": [axis.unit for axis in volume.axes],
        "affine": None if volume.affine is None else volume.affine.tolist(),
        "chunks": source.chunks,
        "origin": [axis.origin for axis in volume.axes],
        "scaling": volume.scaling,
        "labels": volume.is_label_map,
        "compressed": volume.is_compressed,
        "orientation": world.get_orientation_code(volume),
        "obliquity": world.compute_obliquity(volume),
        "forms_apart": world.compute_qform_sform_distance(volume),
        "channels": _get_channel_names(volume),
        "levels": source.list_level_shapes() or None,
        "label_images": list(source.list_label_images()) or None,
    }


def _format_heading(source: Source) -> str:
    volume = source.volume
    properties = [
        str(volume.format_name),
        f"{format_shape(volume.shape)} {volume.dtype.name}",
        format_size(volume.nbytes),
    ]
    if source.chunks:
        properties.append(f"chunks {format_shape(source.chunks)}")
    if volume.is_compressed:
        properties.append("compressed")
    if volume.is_label_map:
        properties.append("label map")
    return f"{source.location._replace(dataset=volume.dataset)}: {', '.join(properties)}"


def _format_axis_table(volume: VolumeMetadata) -> Iterator[str]:
    """Yield a header and one row for each axis of `volume`, in array order."""
    directions_by_axis = {}
    for world_axis, (axis_index, is_positive) in volume.find_nearest_axes().items():
        sides = WORLD_AXIS_CODES[world_axis]
        directions_by_axis[axis_index] = " to ".join(sides if is_positive else reversed(sides))
    yield "  axis  name  length  spacing"
    for axis_index, (axis, length) in enumerate(zip(volume.axes, volume.shape, strict=True)):
        spacing = "uneven" if axis.is_uneven else "-"
        if axis.spacing:
            spacing = f"{axis.spacing:.6g} {axis.unit or ''}"
        note = directions_by_axis.get(axis_index, "") if axis_index in volume.spatial_axes else "not pooled by default"
        yield f"  {axis_index:<4}  {axis.name or '-':<4}  {length:<6}  {spacing:<12}  {note}".rstrip()


def _format_value_encoding(volume: VolumeMetadata) -> Iterator[str]:
    """Yield the lines about the scaling and the nodata values of `volume`."""
    if volume.scaling:
        yield "  value = {:.8g} * stored + {:.8g}".format(*volume.scaling)
    if volume.nodata_values:
        yield f"  no data where stored = {', '.join(map(str, volume.nodata_values))}"
    if volume.valid_range:
        yield "  no data where stored is outside {} to {}".format(*volume.valid_range)


def _compute_shear_degrees(affine: Array, axis_count: int) -> float:
    """Return the largest deviation from 90 degrees between two of the first `axis_count` columns of `affine`."""
    columns = compute_direction_cosines(affine).T[:axis_count]
    max_cosine = max((abs(float(first @ second)) for first, second in combinations(columns, 2)), default=0.0)
    return round(math.degrees(math.asin(min(max_cosine, 1.0))), 2)


def _format_orientation(volume: VolumeMetadata, affine: Array) -> str:
    """Return the line with the orientation code, in the order of the columns of `affine`, and any rotation or shear."""
    letters_by_axis = dict(zip(volume.spatial_axes, world.get_orientation_code(volume) or "", strict=False))
    line = "  orientation " + "".join(letters_by_axis.get(axis, "?") for axis in volume.world_axes)
    if volume.world_axes != volume.spatial_axes:
        line += f" (axes {','.join(map(volume.format_axis, volume.world_axes))})"
    obliquity = world.compute_obliquity(volume)
    shear = _compute_shear_degrees(affine, len(volume.spatial_axes))
    if obliquity and obliquity != shear:  # a gantry tilt has equal angles, and is only a shear
        line += f", oblique by {obliquity:.3g} degrees"
    if shear:
        line += f", sheared by {shear:.3g} degrees"
    return line


def _format_world_geometry(volume: VolumeMetadata) -> Iterator[str]:
    """Yield the lines about the orientation and the affine of `volume`, if it has one."""
    if volume.affine is None:
        return
    yield _format_orientation(volume, volume.affine)
    for row_index, row in enumerate(volume.affine[:3]):
        title = "" if row_index else "affine"
        yield f"  {title:<6}" + "".join(f"{entry + 0:12.5g}" for entry in row)  # adding 0 turns -0.0 into 0.0
    if volume.uneven_slice_axis is not None:
        steps = volume.compute_slice_steps(volume.uneven_slice_axis)
        yield f"  slices are {steps.min():.4g} to {steps.max():.4g} mm apart; the affine is exact only at the ends"
    if max_distance := world.compute_qform_sform_distance(volume):
        unit = volume.axes[volume.spatial_axes[0]].unit
        yield f"  the qform and the sform disagree, by up to {max_distance:.3g} {unit}; poolcli uses the sform"


def _format_source(source: Source) -> Iterator[str]:
    """Yield all the lines that describe `source`."""
    volume = source.volume
    yield _format_heading(source)
    yield from _format_axis_table(volume)
    yield from _format_value_encoding(volume)
    yield from _format_world_geometry(volume)
    items_by_title = {
        "channels": _get_channel_names(volume),
        "levels": list(map(format_shape, source.list_level_shapes())),
        "label images": source.list_label_images(),
    }
    for title, items in items_by_title.items():
        if items:
            yield f"  {title}: {', '.join(items)}"


def print_info(locations: Sequence[Location], as_json: bool) -> int:
    """Print the metadata of each of `locations`, as text or as JSON lines, and return the exit code."""
    exit_code = 0
    for location in locations:
        for result in _open_datasets(location):
            if isinstance(result, _OpenFailure):
                exit_code = 1
                print_message(f"poolcli: {format_error(result.error)}")
                if as_json:
                    print_json({"input": str(result.location), "status": "failed", "error": str(result.error)})
            elif as_json:
                print_json(_build_json_fields(result, location))
            else:
                print_lines(*_format_source(result))
    return exit_code
