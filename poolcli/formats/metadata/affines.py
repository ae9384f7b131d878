"""Converts between a volume's geometry and the affine in an image header, including ITK's LPS grids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats.metadata.attributes import parse_unit_name
from poolcli.model.boxes import Array, pad_to_3d
from poolcli.model.volume import Axis, VolumeMetadata, compute_axis_origins
from poolcli.model.world import compute_world_affine
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, SECONDS_PER_UNIT

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # to RAS; it is its own inverse
_UNCALIBRATED_UNITS = ("pixel", "px", "voxel", "vox")

# ITK's world coordinates are LPS. It aligns an image without an orientation with the LPS axes, and it ignores units.
# This key identifies an output whose source has no orientation. Its value lists the unit of each spatial axis.
UNORIENTED_KEY = "poolcli_unoriented"
_NO_UNIT = "none"
_ITK_FORMATS = ("nrrd", "metaimage")
MAX_COORDINATE = 1e30  # products of smaller numbers stay finite
_MIN_DETERMINANT = 1e-9  # of unit direction vectors


def apply_affine(volume: VolumeMetadata, affine: Array, unit: str | None = "mm") -> VolumeMetadata:
    """Return `volume`, whose spatial axes are named, with `affine` from x, y and z indices to RAS in `unit`."""
    if not np.isfinite(affine).all():
        raise PoolError("has a corrupt header: its directions or its origin are not finite")
    spacings = np.linalg.norm(affine[:3, :3], axis=0)
    origins = compute_axis_origins(affine)
    for column, index in enumerate(volume.world_axes):
        axis = volume.axes[index]._replace(spacing=float(spacings[column]) or None, unit=unit, origin=origins[column])
        volume = volume.replace_axis(index, axis)
    return replace(volume, affine=affine + 0.0)  # adding 0.0 turns -0.0 into 0.0


def build_affine(steps: Array, origin: Sequence[float] | Array) -> Array:
    """Build a 4x4 affine from `steps`, which has a row for each axis. A plane gets its unit normal as third axis."""
    affine = np.eye(4)
    affine[: steps.shape[1], : len(steps)] = steps.T
    affine[: len(origin), 3] = origin
    if len(steps) == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        length = np.linalg.norm(normal)
        if length:
            affine[:3, 2] = normal / length
    return affine


def assign_named_axes(volume: VolumeMetadata, names: Sequence[str | None]) -> VolumeMetadata:
    """Return `volume` with its axes replaced by new ones that have only `names`."""
    return replace(volume, axes=tuple(map(Axis, names)), has_explicit_axis_names=True)


def is_uncalibrated(unit: str | None) -> bool:
    """Return whether `unit` is absent, or says that distances are counted in voxels."""
    return not unit or unit.lower().removesuffix("s") in _UNCALIBRATED_UNITS


def validate_length_units(volume: VolumeMetadata) -> None:
    """Raise a PoolError if a spatial axis has a spacing in a unit that cannot be converted to mm."""
    for index in volume.spatial_axes:
        axis = volume.axes[index]
        if axis.spacing and axis.unit not in MILLIMETERS_PER_UNIT and not is_uncalibrated(axis.unit):
            raise PoolError(
                t"axis {volume.format_axis(index)} has the unit {str(axis.unit)[:40]!r}, and the output format needs "
                t"a length such as mm or um; add {Option('spacing')}, or write .h5"
            )


def compute_ras_affine(volume: VolumeMetadata) -> Array:
    """Return the affine from indices along `world_axes` to RAS in mm. A unit that is not a length is an error."""
    validate_length_units(volume)
    columns = [*map(volume.spatial_axes.index, volume.world_axes), *range(len(volume.spatial_axes), 4)]
    return compute_world_affine(volume, by_name=False)[:, columns]


def get_spacing_seconds(axis: Axis) -> float | None:
    """Return the spacing of `axis` in seconds. A spacing without a unit is returned as it is."""
    return axis.spacing and axis.spacing * SECONDS_PER_UNIT.get(axis.unit or "s", 1)


def select_nonspatial_axes(volume: VolumeMetadata, max_count: int, format_title: str) -> list[int]:
    """List the non-spatial axes, time first, for the format `format_title`, which stores at most `max_count` of them.

    An axis of length 1 is omitted, unless it is the only one and was not pooled.
    """
    indices = [index for index in range(len(volume.shape)) if index not in volume.spatial_axes]
    indices.sort(key=lambda index: volume.axes[index].name != "t")
    if len(indices) > 1 or any(volume.axes[index].is_pooled for index in indices):
        indices = [index for index in indices if volume.shape[index] > 1]
    if len(indices) > max_count:
        noun = "axis" if max_count == 1 else "axes"
        capacity = f"the spatial axes and {max_count} more {noun}" if max_count else "only spatial axes"
        raise PoolError(
            t"{format_title} holds {capacity}; "
            t"add {Option('select')} for axis {volume.format_axis(indices[-1])}, or write .h5"
        )
    return indices


def get_column_row_slice_axes(volume: VolumeMetadata) -> tuple[int, ...]:
    """List the spatial axes as column, row and slice: x, y and z, or from last to first if they are unnamed."""
    return (
        volume.world_axes
        if volume.has_explicit_axis_names and volume.axes[volume.spatial_axes[0]].name
        else volume.spatial_axes[::-1]
    )


def complete_storage_order(volume: VolumeMetadata, slowest_first: Sequence[int | None]) -> tuple[int, ...]:
    """Return the storage order of all axes in a file that stores `slowest_first`. The others have length 1."""
    stored_axes = [axis for axis in slowest_first if axis is not None]
    omitted_axes = [axis for axis in range(len(volume.shape)) if axis not in stored_axes]
    return (*omitted_axes, *stored_axes)


class LpsGrid(NamedTuple):
    """The spatial grid that a header describes."""

    steps: Array  # a row of three LPS components for each spatial axis; zeros where the spacing is unknown
    origin: Array  # the three LPS coordinates of the center of voxel 0
    units: Sequence[str | None]  # of the three coordinates; None where they count voxels


class OutputGeometry(NamedTuple):
    """The spatial grid of an output."""

    axes: list[int | None]  # None is an added axis of length 1
    steps: Array  # a row of LPS components for each of `axes`
    origin: Array
    unit: str
    unoriented_units: str | None  # the value of UNORIENTED_KEY, if the volume has no orientation
    is_default: bool  # the header can omit the grid


def parse_itk_unit(spelling: str) -> str | None:
    """Return the unit of a header's spatial coordinates: mm if `spelling` is blank, and None if it counts voxels."""
    unit = parse_unit_name(spelling.strip("?")) or "mm"
    return None if is_uncalibrated(unit) else unit


def pad_vectors_to_3d(vectors: Array) -> Array:
    """Crop the last axis of `vectors` to three components, or pad it with zeros."""
    padded = np.zeros((*vectors.shape[:-1], 3))
    padded[..., : vectors.shape[-1]] = vectors[..., :3]
    return padded


def format_numbers(numbers: Sequence[float] | Array, separator: str = " ") -> str:
    """Format `numbers` with the fewest digits that parse back to the same values."""
    return separator.join(repr(float(number) + 0.0).removesuffix(".0") for number in numbers)


def apply_lps_grid(
    volume: VolumeMetadata, grid: LpsGrid, unoriented_units: str | None, field_names: str
) -> VolumeMetadata:
    """Return `volume`, whose spatial axes are named, on `grid`.

    `unoriented_units` is the header's value of UNORIENTED_KEY. `field_names` names the header's fields in errors.
    """
    if not (abs(np.append(grid.steps, grid.origin)) < MAX_COORDINATE).all():
        raise PoolError(f"has a corrupt header: expected finite numbers in {field_names}; correct the header")
    axis_count = len(grid.steps)
    spacings = np.diagonal(grid.steps)
    is_diagonal = np.count_nonzero(grid.steps) == np.count_nonzero(spacings)
    # ITK copies unknown keys to the files that it saves, so the key only counts while the grid is still aligned.
    if is_diagonal and unoriented_units and len(unoriented_units.split()) == axis_count:
        units = [None if unit == _NO_UNIT else parse_unit_name(unit) for unit in unoriented_units.split()]
        return _apply_spacings(volume, grid._replace(units=units))
    used_units = grid.units[:axis_count] if is_diagonal else grid.units
    is_metric = all(unit in MILLIMETERS_PER_UNIT for unit in used_units)
    if is_diagonal and (spacings >= 0).all() and not (is_metric and spacings.all()):
        return _apply_spacings(volume, grid)
    if not is_metric and any(used_units):
        unit = next(unit for unit in used_units if unit not in MILLIMETERS_PER_UNIT) or "pixel"
        raise PoolError(
            f"has an orientation in the unit {unit[:40]!r}; expected a length such as mm or um in {field_names}; "
            "correct the header"
        )
    unit_scales = np.array([MILLIMETERS_PER_UNIT.get(unit or "", 1.0) for unit in grid.units])
    unit_scales /= unit_scales[0]
    steps = _trim_and_validate_steps(grid.steps * unit_scales, field_names)
    affine = LPS_TO_RAS @ build_affine(steps, grid.origin * unit_scales)
    return apply_affine(volume, affine, grid.units[0])


def _apply_spacings(volume: VolumeMetadata, grid: LpsGrid) -> VolumeMetadata:
    """Give each spatial axis its spacing, unit and origin from a diagonal `grid`, and no orientation."""
    for row, index in enumerate(volume.world_axes):
        spacing = float(grid.steps[row, row])
        origin = float(grid.origin[row])
        unit = grid.units[row]
        if spacing and (spacing, unit, origin) != (1, None, 0):
            volume = volume.replace_axis(index, volume.axes[index]._replace(spacing=spacing, unit=unit, origin=origin))
    return volume


def _trim_and_validate_steps(steps: Array, field_names: str) -> Array:
    """Return `steps` without a last row of zeros (a slice of unknown thickness). Dependent rows are an error."""
    if len(steps) > 1 and not steps[-1].any():
        steps = steps[:-1]
    lengths = np.linalg.norm(steps, axis=1, keepdims=True)
    if not lengths.all() or np.linalg.svdvals(steps / lengths).prod() < _MIN_DETERMINANT:
        raise PoolError(f"has a corrupt header: {field_names} give zero or coplanar axis directions; correct them")
    return steps


def build_output_geometry(volume: VolumeMetadata, min_axis_count: int = 1) -> OutputGeometry:
    """Return the grid on which ITK overlays `volume` on its source, with at least `min_axis_count` axes.

    ITK needs as many axes as its world has, so a plane outside z = 0 gets a third axis.
    """
    affine = compute_ras_affine(volume)
    axes: list[int | None] = list(volume.world_axes)
    unit = _choose_output_unit(volume)
    if volume.affine is None:
        for column, index in enumerate(volume.world_axes):
            if not volume.axes[index].spacing:  # ITK gives the source a spacing of 1
                affine[column, column] = volume.axes[index].scale
                affine[column, 3] = volume.axes[index].shift
    elif unit == "mm":
        affine = LPS_TO_RAS @ affine
    else:
        affine = LPS_TO_RAS @ volume.affine
    extends_into_missing_axes = affine[len(axes) : 3, [*range(len(axes)), 3]].any()
    if len(axes) < min_axis_count or extends_into_missing_axes:
        axes = list(pad_to_3d(axes, None))
    rank = len(axes)
    unoriented_units = None
    if volume.affine is None:
        unoriented_units = " ".join(_NO_UNIT if _is_in_voxel_units(volume, index) else unit for index in axes)
    has_spacing = volume.affine is not None or any(volume.axes[index].spacing for index in volume.spatial_axes)
    is_default = not has_spacing and np.array_equal(affine, np.eye(4))
    return OutputGeometry(axes, affine[:rank, :rank].T, affine[:rank, 3], unit, unoriented_units, is_default)


def _is_in_voxel_units(volume: VolumeMetadata, index: int | None) -> bool:
    return index is None or volume.axes[index].spacing_mm is None


def _choose_output_unit(volume: VolumeMetadata) -> str:
    """Return mm, or the unit of a NRRD or MetaImage source, whose numbers ITK displays without converting them."""
    unit = volume.axes[volume.world_axes[0]].unit
    has_itk_grid = volume.format_name in _ITK_FORMATS and volume.affine is not None and volume.nifti_transforms is None
    return unit if has_itk_grid and unit in MILLIMETERS_PER_UNIT else "mm"
