"""The metadata of a volume and of its axes: shape, dtype, spatial geometry and value encoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from poolcli.errors import PoolError
from poolcli.model.boxes import Array, AxisMapping, AxisOrder, Box, Shape, get_box_shape, replace_item
from poolcli.model.windows import AxisWindows
from poolcli.options.parsing import MILLIMETERS_PER_UNIT
from poolcli.options.records import INPUT_AXIS

SPATIAL_AXIS_NAMES = ("x", "y", "z")
RGBA_COLORS = ("FF0000", "00FF00", "0000FF", "FFFFFF")  # as `Channel.color`
COORDINATE_AXIS = "coordinate"  # the name of the extra axis of an index map in the format "coords"
MAX_COORDINATE_COUNT = 2**20  # per axis
_EVEN_SPACING_TOLERANCE = 0.01  # relative to the spacing; accepts coordinates that were rounded to a few digits
STANDARD_NAMES = {name: name for name in "xyztc"} | {"time": "t", "channel": "c", "channels": "c", "c^": "c"}

MAX_RANK = 16
_UNSUPPORTED_KIND_NAMES = {"c": "complex", "O": "object", "S": "text", "U": "text", "T": "text", "V": "compound"}
_PER_AXIS_ATTRIBUTES = ("axistags", "resolution", "voxel_size", "offset", "axis_names")
_NONSPATIAL_AXIS_NAMES = ("t", "c", COORDINATE_AXIS, INPUT_AXIS)


def normalize_axis_name(label: str) -> str:
    """Return the one-letter axis name for `label`, such as t for "Time", or `label` itself if there is none."""
    return STANDARD_NAMES.get(label.lower(), label)


class Coordinates(NamedTuple):
    """A coordinate variable, as in netCDF and NeXus: the position of each voxel along an axis."""

    name: str
    values: Array
    attributes: Mapping[str, Any]

    @property
    def spacing(self) -> float | None:
        """The distance between consecutive values; None unless there are several and they are evenly spaced."""
        if len(self.values) < 2:
            return None
        values = self.values.astype(float)
        spacing = float(values[-1] - values[0]) / (len(values) - 1)
        rounding_error = np.spacing(np.abs(self.values).max()) if self.values.dtype.kind == "f" else 0
        even_values = values[0] + spacing * np.arange(len(values))
        max_deviation = np.abs(values - even_values).max()
        is_even = max_deviation <= _EVEN_SPACING_TOLERANCE * abs(spacing) + rounding_error
        return spacing if spacing and is_even else None

    def interpolate_values(self, indices: Array) -> Self:
        """Return the coordinates at fractional voxel `indices`, by linear interpolation and extrapolation."""
        last_index = len(self.values) - 1
        lower_indices = np.clip(np.floor(indices).astype(int), 0, max(last_index - 1, 0))
        upper_indices = np.minimum(lower_indices + 1, last_index)
        slopes = np.subtract(self.values[upper_indices], self.values[lower_indices], dtype=float)
        return self._replace(values=self.values[lower_indices] + slopes * (indices - lower_indices))


class Channel(NamedTuple):
    """The metadata of one channel, which is one index of the axis c."""

    name: str
    display: Mapping[str, Any] = {}  # rendering settings, as in OME-Zarr's "omero" attribute
    color: str | None = None  # RRGGBB in upper-case hexadecimal


class Axis(NamedTuple):
    """The metadata of one axis of a volume. None means unknown."""

    name: str | None = None
    spacing: float | None = None  # in `unit`
    unit: str | None = None
    origin: float | None = None  # the center of voxel 0, in `unit`
    # Voxel j of this axis is centered on voxel `scale * j + shift` of the source file.
    scale: float = 1.0
    shift: float = 0.0
    is_pooled: bool = False
    label: str | None = None  # the name as the file spells it, such as "time" for t
    coordinates: Coordinates | None = None
    channels: tuple[Channel, ...] = ()

    @property
    def spacing_mm(self) -> float | None:
        """The absolute spacing in mm; None unless `unit` is a unit of length."""
        if self.spacing is None or self.unit not in MILLIMETERS_PER_UNIT:
            return None
        return abs(self.spacing) * MILLIMETERS_PER_UNIT[self.unit]

    @property
    def is_uneven(self) -> bool:
        """Whether the axis has coordinates that are not evenly spaced."""
        return self.spacing is None and self.coordinates is not None and len(self.coordinates.values) > 1

    def replace_coordinates(self, coordinates: Coordinates) -> Self:
        """Return a copy with `coordinates`, and the origin and spacing that they imply. Uneven ones give no spacing."""
        spacing = coordinates.spacing if len(coordinates.values) > 1 else self.spacing
        return self._replace(coordinates=coordinates, spacing=spacing, origin=float(coordinates.values[0]))

    def resample_grid(self, scale: float, shift: float, length: int) -> Self:
        """Return the axis of `length` voxels whose voxel j is centered on voxel `scale * j + shift` of this one."""
        coordinates = None
        if self.coordinates is not None and length <= MAX_COORDINATE_COUNT:
            coordinates = self.coordinates.interpolate_values(scale * np.arange(length) + shift)
        return self._transform_grid(scale, shift, coordinates)._replace(is_pooled=True, channels=())

    def crop_grid(self, index_range: range) -> Self:
        """Return the axis that consists of the voxels in `index_range`."""
        selection = slice(index_range.start, index_range.stop)
        coordinates = self.coordinates
        if coordinates is not None:
            coordinates = coordinates._replace(values=coordinates.values[selection])
        return self._transform_grid(1, index_range.start, coordinates)._replace(channels=self.channels[selection])

    def flip_grid(self, length: int) -> Self:
        """Return the axis whose `length` voxels are in reverse order. Positions are measured in its own direction."""
        if self.coordinates is not None:
            return self.replace_coordinates(
                self.coordinates._replace(values=-self.coordinates.values[::-1].astype(float))
            )
        if self.spacing is None:
            return self
        return self._replace(origin=-((self.origin or 0.0) + (length - 1) * self.spacing) + 0.0)

    def _transform_grid(self, scale: float, shift: float, coordinates: Coordinates | None) -> Self:
        """Return a copy with `coordinates` whose voxel j is centered on voxel `scale * j + shift` of this axis."""
        axis = self._replace(scale=self.scale * scale, shift=self.shift + self.scale * shift, coordinates=coordinates)
        if self.spacing is None:
            return axis if coordinates is None else axis.replace_coordinates(coordinates)
        return axis._replace(spacing=self.spacing * scale, origin=(self.origin or 0.0) + shift * self.spacing)


def compute_direction_cosines(affine: Array) -> Array:
    """Return the 3x3 matrix whose columns are the unit vectors, in world coordinates, of the axes of `affine`."""
    column_norms = np.linalg.norm(affine[:3, :3], axis=0)
    directions: Array = affine[:3, :3] / np.maximum(column_norms, 1e-300)
    return directions


def _match_world_axes(affine: Array) -> dict[int, tuple[int, bool]]:
    """Map each non-degenerate column of `affine` to a distinct world axis, and whether it has the same direction.

    The result equals that of nibabel's `io_orientation`, whose import would take longer than a small job.
    """
    linear = np.asarray(affine, np.float64)[:3, :3]
    column_norms = np.sqrt(np.sum(linear * linear, axis=0))
    # The polar decomposition gives the nearest matrix without shear.
    left, singular_values, right = np.linalg.svd(linear / np.where(column_norms == 0, 1, column_norms))
    is_nonzero = singular_values > singular_values.max() * 3 * np.finfo(np.float64).eps
    rotation = np.dot(left[:, is_nonzero], right[is_nonzero])
    matches = {}
    for column in np.argsort(-np.max(rotation**2, axis=0), kind="stable"):  # the best-aligned column first
        direction = rotation[:, column]
        if not np.allclose(direction, 0):
            world_axis = int(np.argmax(np.abs(direction)))
            matches[int(column)] = (world_axis, bool(direction[world_axis] > 0))
            rotation[world_axis] = 0
    return matches


def compute_axis_origins(affine: Array) -> list[float]:
    """Return the position of voxel 0 along each axis direction of `affine`, for formats that store no rotation."""
    origins = np.linalg.pinv(compute_direction_cosines(affine)) @ affine[:3, 3]
    return [float(origin) for origin in origins]


class Scaling(NamedTuple):
    """The linear map from stored to real values: `real = slope * stored + intercept`."""

    slope: float
    intercept: float


class NiftiTransform(NamedTuple):
    """A NIfTI qform or sform: the code of a world coordinate system, and the 4x4 affine into it."""

    code: int
    matrix: Array


@dataclass(frozen=True, eq=False)
class VolumeMetadata:
    """Everything that is known about a volume without reading its voxels. Methods return modified copies."""

    shape: Shape
    dtype: np.dtype[Any]  # as stored, in native byte order
    storage_order: AxisOrder

    # Axes
    axes: tuple[Axis, ...]
    # False if the names are only implied, as by element_size_um; such axes are never transposed.
    has_explicit_axis_names: bool = False
    has_color_axis: bool = False  # the last axis is RGB or RGBA
    # The axes are z, y, x, but the format's users list sizes as x, y, z; so an asymmetric list must name its axes.
    requires_named_lists: bool = False

    # Spatial geometry
    affine: Array | None = None  # from indices along `world_axes` to RAS+, in the unit of the spatial axes
    nifti_transforms: Mapping[str, NiftiTransform] | None = None  # "qform" and "sform", for the grid of the source file
    # The coordinates of an uneven spatial axis are true slice positions, and `affine` is exact only at its two ends.
    has_slice_positions: bool = False
    # The geometry that axis 0 has if --axis-names makes it spatial, such as Z of an MRC image stack.
    section_axis: Axis | None = None
    is_y_up: bool = False  # y increases upward on screen; applies only without an affine
    is_lps_by_default: bool = False  # without an affine, ITK aligns the axes with LPS

    # Value encoding
    scaling: Scaling | None = None
    nodata_values: tuple[int | float, ...] = ()  # stored values that mean "no data"
    valid_range: tuple[float, float] | None = None  # stored values outside it also mean "no data"
    padding_value: float | None = None  # the real value of a window whose voxels are all in `nodata_values`
    is_label_map: bool = False
    label_names: Mapping[int, str] = field(default_factory=dict)
    # The names of the labels in each layer of overlapping segments, along the file's first non-spatial axis.
    layer_names: Sequence[Mapping[int, str]] = ()
    is_phase: bool = False  # the file declares that its values are wrapped angles
    gradient_signature: str | None = None  # identifies the diffusion gradients in the header, if there are any
    # A vendor's private scale factor that is not applied. Values under different factors are not comparable.
    unapplied_scale: float | None = None

    # Differences from the source file
    value_semantics: Literal["same", "changed", "indices"] = "same"  # whether the values measure the source's quantity
    is_edited: bool = False  # voxels were cropped, masked, concatenated with others or repositioned
    is_computed: bool = False  # an expression gave the values, so their range is unrelated to the source's

    # Format metadata
    format_name: str | None = None  # as `poolcli info` names it; None for an array in memory
    dataset: str | None = None
    is_compressed: bool = False
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of an HDF5 or Zarr source
    file_attributes: Mapping[str, Any] | None = None  # the global attributes of netCDF or xarray
    header: object = None  # a format-specific record, which only the writer of the same format uses
    grid_header: object = None  # the header of the file that `Axis.scale` and `Axis.shift` refer to, while still valid

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biuf" or self.dtype.itemsize > 8:
            kind_name = _UNSUPPORTED_KIND_NAMES.get(self.dtype.kind, self.dtype.name)
            remedy = "take their magnitude or real part first" if kind_name == "complex" else "convert them first"
            raise PoolError(f"cannot pool {kind_name} values, only booleans, integers and floats; {remedy}")
        if not 1 <= len(self.shape) <= MAX_RANK:
            raise PoolError(f"has {len(self.shape)} axes; a volume needs 1 to {MAX_RANK}")
        if min(self.shape) < 1:
            raise PoolError(f"has an empty axis (shape {self.shape}); every axis needs at least one voxel")

    @classmethod
    def from_shape(cls, shape: Sequence[int], dtype: np.dtype[Any], order: AxisOrder = ()) -> Self:
        """Return metadata without axis names or geometry. The default storage `order` is C order."""
        return cls(
            shape=tuple(map(int, shape)),
            dtype=dtype if dtype.isnative else dtype.newbyteorder("="),
            storage_order=order or tuple(range(len(shape))),
            axes=(Axis(),) * len(shape),
        )

    @property
    def nbytes(self) -> int:
        """The uncompressed size of the voxels, in bytes."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_changed(self) -> bool:
        """Whether the grid, or the quantity that the values measure, differs from that of the source file."""
        return self.value_semantics != "same" or self.is_edited or any(axis.is_pooled for axis in self.axes)

    @property
    def is_rgb8(self) -> bool:
        """Whether the last axis is unpooled RGB or RGBA with 8 bits per channel, as image formats store it."""
        return self.has_color_axis and self.dtype == np.uint8 and not self.axes[-1].is_pooled

    def find_named_axis(self, name: str | None) -> int | None:
        """Return the first axis whose name or label, in lower case, is `name`. None matches no axis."""
        for index, axis in enumerate(self.axes):
            if name in ((axis.name or "").lower(), (axis.label or "").lower()):
                return index
        return None

    def find_channel_axis(self, candidate_axes: Sequence[int] | None = None) -> int | None:
        """Return the axis that an image draws as colors, or None: the last of length 2 to 4, unnamed or named c.

        `candidate_axes` defaults to the non-spatial axes.
        """
        if candidate_axes is None:
            candidate_axes = [axis for axis in range(len(self.shape)) if axis not in self.spatial_axes]
        for axis in reversed(candidate_axes):
            if 2 <= self.shape[axis] <= 4 and self.axes[axis].name in ("c", None):
                return axis
        return None

    def format_axis(self, axis: int) -> str:
        """Return the name of `axis` for a message, or its index if it has no name."""
        return self.axes[axis].name or str(axis)

    @property
    def default_spatial_axes(self) -> tuple[int, ...]:
        """The last three axes that are not named as non-spatial; if there are none, the last three of all."""
        candidates = tuple(index for index, axis in enumerate(self.axes) if axis.name not in _NONSPATIAL_AXIS_NAMES)
        return candidates[-3:] or tuple(range(len(self.axes)))[-3:]

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        """The spatial axes, in array order: those named x, y or z, or else `default_spatial_axes`."""
        return (
            tuple(index for index, axis in enumerate(self.axes) if axis.name in SPATIAL_AXIS_NAMES)
            or self.default_spatial_axes
        )

    @property
    def world_axes(self) -> tuple[int, ...]:
        """The spatial axes in the order of NIfTI and of the columns of `affine`: x, y, z, or else array order."""
        if self.has_explicit_axis_names and self.axes[self.spatial_axes[0]].name in SPATIAL_AXIS_NAMES:
            return tuple(sorted(self.spatial_axes, key=lambda axis: self.axes[axis].name or ""))
        return self.spatial_axes

    def compute_source_transform(self) -> Array:
        """Return the 4x4 matrix from indices along `world_axes` to voxel indices of the source file."""
        matrix = np.eye(4)
        for column, axis in enumerate(self.world_axes):
            matrix[column, column] = self.axes[axis].scale
            matrix[column, 3] = self.axes[axis].shift
        return matrix

    def compute_nifti_transforms(self) -> dict[str, NiftiTransform] | None:
        """Return `nifti_transforms` for this volume's own grid."""
        if self.nifti_transforms is None:
            return None
        source_transform = self.compute_source_transform()
        return {
            name: NiftiTransform(code, matrix @ source_transform)
            for name, (code, matrix) in self.nifti_transforms.items()
        }

    def pool_grid(self, windows: Sequence[AxisWindows]) -> Self:
        """Return the metadata on the output grid of `windows`, which has one item per axis."""
        axes = list(self.axes)
        for index, axis_windows in zip(range(len(axes)), windows, strict=True):
            if not axis_windows.is_identity:
                axes[index] = axes[index].resample_grid(
                    axis_windows.scale, axis_windows.shift, axis_windows.window_count
                )
        return self._replace_grid(tuple(axis_windows.window_count for axis_windows in windows), axes)

    def unpool_grid(self, windows: Sequence[AxisWindows]) -> Self:
        """Return the metadata on the input grid of `windows`. This is the inverse of `pool_grid`."""
        axes = list(self.axes)
        for index, axis_windows in zip(range(len(axes)), windows, strict=True):
            if not axis_windows.is_identity:
                scale = axis_windows.scale
                axes[index] = axes[index].resample_grid(
                    1 / scale, -axis_windows.shift / scale, axis_windows.input_length
                )
        return self._replace_grid(tuple(axis_windows.input_length for axis_windows in windows), axes)

    def crop_grid(self, box: Box) -> Self:
        """Return the metadata of the voxels in `box`, which keep their world coordinates."""
        axes = [
            axis if len(index_range) == length else axis.crop_grid(index_range)
            for axis, index_range, length in zip(self.axes, box, self.shape, strict=True)
        ]
        has_color_axis = self.has_color_axis and len(box[-1]) == self.shape[-1]
        result = replace(self._replace_grid(get_box_shape(box), axes), is_edited=True, has_color_axis=has_color_axis)
        slice_axis = self.uneven_slice_axis
        if slice_axis is None or len(box[slice_axis]) == self.shape[slice_axis]:
            return result
        return result._fit_affine_to_slices(slice_axis, self.compute_slice_indices(slice_axis), box[slice_axis])

    @property
    def uneven_slice_axis(self) -> int | None:
        """The axis along which `affine` is exact only for the first and the last slice, or None if there is none."""
        if not self.has_slice_positions or self.affine is None:
            return None
        return next((axis for axis in self.spatial_axes if self.axes[axis].is_uneven), None)

    def compute_slice_steps(self, axis: int) -> Array:
        """Return the distance from each slice along the uneven `axis` to the next, in the unit of that axis."""
        coordinates = self.axes[axis].coordinates
        assert coordinates is not None
        return np.abs(np.diff(coordinates.values))

    def compute_slice_indices(self, axis: int) -> Array:
        """Return the fractional index of `affine` at which each slice along the uneven `axis` lies."""
        offsets = np.cumulative_sum(self.compute_slice_steps(axis), include_initial=True)
        slice_indices: Array = offsets / offsets[-1] * (len(offsets) - 1)
        return slice_indices

    def assign_slice_offsets(self, axis: int, offsets: Array) -> Self:
        """Return a copy whose slices along `axis` lie `offsets` from the first, in the unit of that axis.

        `affine` must be exact for the first and the last slice. Even `offsets` give an axis without coordinates.
        """
        assert self.affine is not None
        column = self.world_axes.index(axis)
        old_axis = self.axes[axis]
        origin = compute_axis_origins(self.affine)[column]
        coordinates = Coordinates(self.format_axis(axis), origin + offsets, {"units": old_axis.unit})
        if len(offsets) > 1 and coordinates.spacing is None:
            return replace(self.replace_axis(axis, old_axis.replace_coordinates(coordinates)), has_slice_positions=True)
        spacing = float(np.linalg.norm(self.affine[:3, column]))
        even_axis = old_axis._replace(spacing=spacing, origin=origin, coordinates=None)
        return replace(self.replace_axis(axis, even_axis), has_slice_positions=False)

    def _fit_affine_to_slices(self, axis: int, slice_indices: Array, kept_range: range) -> Self:
        """Correct the result of cropping the uneven `axis` to `kept_range`, as if its slices had been even.

        `slice_indices` are from `compute_slice_indices` before the crop.
        """
        assert self.affine is not None
        column = self.world_axes.index(axis)
        kept_indices = slice_indices[kept_range.start : kept_range.stop]
        index_offsets = kept_indices - kept_indices[0]
        if len(kept_range) > 1:
            step = index_offsets[-1] / (len(kept_range) - 1)
        else:  # a single slice is as thick as the distance to its nearest neighbor
            step = np.diff(slice_indices[max(kept_range.start - 1, 0) : kept_range.stop + 1]).min()
        index_transform = np.eye(4)
        index_transform[column, [column, 3]] = step, kept_indices[0] - kept_range.start
        offsets = index_offsets * np.linalg.norm(self.affine[:3, column])
        return replace(self, affine=self.affine @ index_transform).assign_slice_offsets(axis, offsets)

    def reorient_grid(self, mapping: AxisMapping) -> Self:
        """Return the metadata after `mapping` permutes and flips the spatial axes, which become x, y, z in array order.

        The voxels keep their world coordinates.
        """
        if mapping.is_identity and self.world_axes == self.spatial_axes:
            return replace(self, requires_named_lists=False) if self.requires_named_lists else self
        axes = list(self.axes)
        new_to_old_indices = np.eye(4)
        for old_column, axis in enumerate(self.world_axes):
            new_column = self.spatial_axes.index(mapping.view_axes[axis])
            axes[axis] = axes[axis]._replace(name=SPATIAL_AXIS_NAMES[new_column], label=None, scale=1.0, shift=0.0)
            if coordinates := axes[axis].coordinates:
                axes[axis] = axes[axis]._replace(coordinates=coordinates._replace(name=SPATIAL_AXIS_NAMES[new_column]))
            new_to_old_indices[old_column] = np.eye(4)[new_column]
            if axis in mapping.flipped_axes:
                axes[axis] = axes[axis].flip_grid(self.shape[axis])
                new_to_old_indices[old_column, [new_column, 3]] = -1, self.shape[axis] - 1
        transforms = self.compute_nifti_transforms()
        if transforms:
            transforms = {
                name: NiftiTransform(code, matrix @ new_to_old_indices) for name, (code, matrix) in transforms.items()
            }
        return replace(
            self.drop_per_axis_attributes(),
            shape=mapping.map_values(self.shape, 1),
            storage_order=mapping.map_order(self.storage_order),
            axes=mapping.map_values(axes, Axis()),
            has_explicit_axis_names=True,
            requires_named_lists=False,
            affine=None if self.affine is None else self.affine @ new_to_old_indices,
            nifti_transforms=transforms,
            section_axis=None,
            is_edited=True,
            grid_header=None,
        )

    def _replace_grid(self, shape: Shape, axes: Sequence[Axis]) -> Self:
        """Return a copy with `shape` and `axes`, and with the affine updated for their scales and shifts."""
        result = replace(self, shape=shape, axes=tuple(axes))
        if self.affine is None:
            return result
        new_to_old_indices = np.linalg.solve(self.compute_source_transform(), result.compute_source_transform())
        return replace(result, affine=self.affine @ new_to_old_indices)

    def drop_per_axis_attributes(self) -> Self:
        """Return a copy without the attributes that list one value per axis of the source."""
        stale_names = set(_PER_AXIS_ATTRIBUTES)
        if {"resolution", "voxel_size"} & self.attributes.keys() or np.ndim(self.attributes.get("units", "")):
            stale_names.add("units")  # otherwise it is the unit of the values
        attributes = {name: value for name, value in self.attributes.items() if name not in stale_names}
        return replace(self, attributes=attributes)

    def drop_format_metadata(self) -> Self:
        """Return a copy without headers and attributes, which may be large or fail to unpickle in another process."""
        return replace(self, attributes={}, header=None, grid_header=None)

    def replace_axis(self, index: int, axis: Axis) -> Self:
        """Return a copy whose axis at `index` is `axis`."""
        return replace(self, axes=replace_item(self.axes, index, axis))

    def assign_channel_names(self, names: Sequence[str]) -> Self:
        """Return a copy with channel `names`. They are ignored unless there is one per channel and one is not empty."""
        axis = self.find_named_axis("c")
        if axis is None or len(names) != self.shape[axis] or not any(names):
            return self
        old_channels = self.axes[axis].channels or [Channel("")] * len(names)
        channels = tuple(channel._replace(name=name) for channel, name in zip(old_channels, names, strict=True))
        return self.replace_axis(axis, self.axes[axis]._replace(channels=channels))

    def append_coordinate_axis(self, length: int) -> Self:
        """Return a copy with a non-spatial last axis of `length`, for the coordinates in an index map."""
        new_axis = len(self.axes)
        is_column_major = self.storage_order[0] > self.storage_order[-1]
        order = (new_axis, *self.storage_order) if is_column_major else (*self.storage_order, new_axis)
        axes = (*self.axes, Axis(COORDINATE_AXIS))
        return replace(self, shape=(*self.shape, length), axes=axes, storage_order=order, has_color_axis=False)

    def rename_axes(self, names: Mapping[int, str]) -> Self:
        """Return a copy with `names`, by axis index. The columns of the affines follow the new `world_axes`."""
        axes = tuple(
            axis._replace(name=names[index], label=None) if index in names else axis
            for index, axis in enumerate(self.axes)
        )
        return replace(self, axes=axes, has_explicit_axis_names=True).reorder_affine_columns(self.world_axes)

    def reorder_affine_columns(self, column_axes: Sequence[int | None]) -> Self:
        """Return a copy whose affines have their columns in the order of `world_axes`.

        `column_axes` has the axis of each current column, or None if that axis was dropped.
        If a spatial axis has no column, the affines are removed.
        """
        if list(column_axes) == list(self.world_axes):
            return self
        if not set(self.world_axes) <= set(column_axes):
            return replace(self, affine=None, nifti_transforms=None, grid_header=None)
        used_columns = [column_axes.index(axis) for axis in self.world_axes]
        columns = [*used_columns, *(column for column in range(4) if column not in used_columns)]
        transforms = self.nifti_transforms
        if transforms:
            transforms = {name: NiftiTransform(code, matrix[:, columns]) for name, (code, matrix) in transforms.items()}
        return replace(
            self,
            affine=None if self.affine is None else self.affine[:, columns],
            nifti_transforms=transforms,
            grid_header=self.grid_header if columns == sorted(columns) else None,
        )

    def transpose_axes(self, permutation: AxisOrder) -> Self:
        """Return a copy whose axis i is this volume's axis `permutation[i]`. The spatial axes must be named."""
        if permutation == tuple(range(len(permutation))):
            return self
        return replace(
            self.drop_per_axis_attributes(),
            shape=tuple(self.shape[axis] for axis in permutation),
            axes=tuple(self.axes[axis] for axis in permutation),
            storage_order=tuple(map(permutation.index, self.storage_order)),
        )

    def find_nearest_axes(self) -> dict[int, tuple[int, bool]]:
        """Map world axes 0, 1 and 2 (R, A, S) to the nearest array axis, and whether that has the same direction."""
        if self.affine is None:
            return {}
        nearest = _match_world_axes(self.affine)
        return {
            nearest[column][0]: (axis, nearest[column][1])
            for column, axis in enumerate(self.world_axes)
            if column in nearest
        }

    def validate_even_spacing(self, format_name: str) -> None:
        """Raise PoolError if a spatial axis is unevenly spaced, since `format_name` stores one spacing per axis."""
        for axis in self.spatial_axes:
            if self.axes[axis].is_uneven:
                raise PoolError(
                    f"axis {self.format_axis(axis)} has unevenly spaced coordinates, which {format_name} cannot "
                    "store; write .h5 or .nc to keep them, or .npy for the values alone"
                )
