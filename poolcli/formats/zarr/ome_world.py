"""Applies the coordinate systems of an OME-Zarr 0.6 image to a volume.

A mapping that only scales and translates each axis is what earlier versions can express, and is read as they are.
Any other mapping of the space axes gives the volume an affine.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.metadata import affines
from poolcli.formats.zarr import ome
from poolcli.formats.zarr.ome import IntrinsicAxis, Json, OmeHeader, Transform, WorldSystem
from poolcli.formats.zarr.ome_axes import assign_names, get_unit_ratio, parse_directions, parse_unit
from poolcli.formats.zarr.ome_matrices import build_matrix
from poolcli.formats.zarr.ome_reader import apply_metadata, compute_level_transform
from poolcli.formats.zarr.ome_systems import (
    Scope,
    WorldMapping,
    find_label_mapping,
    find_world_mapping,
    is_array_system,
)
from poolcli.model.boxes import Array, Shape
from poolcli.model.volume import SPATIAL_AXIS_NAMES, VolumeMetadata

_AFFINE_TOLERANCE = 1e-6  # relative to the largest voxel edge


class ImageContext(NamedTuple):
    """The metadata that positions an image."""

    image: Scope
    parent: Scope | None  # the image to which a label image belongs
    scenes: Sequence[Scope]
    selected_system: str | None  # the name of the coordinate system that the user selected


class _MappedImage:
    """The intrinsic axes of a multiscale, and what `mapping` does to each."""

    def __init__(self, scope: Scope, mapping: WorldMapping | None) -> None:
        self._multiscale = scope.metadata
        self.axes = scope.get_intrinsic_axes()
        self.mapping = mapping or WorldMapping("", self.axes, np.eye(len(self.axes) + 1))
        self._linear = self.mapping.matrix[:-1, :-1]
        if mapping and is_array_system(self.axes):
            self.axes = self._adopt_world_axes()
        self.space_axes = _list_space_axes(self.axes)
        self.world_space_axes = _list_space_axes(self.mapping.axes)
        self._world_axis_by_axis = self._match_nonspatial_axes()
        self.directions = None  # the RAS unit vector of each world space axis as a row, if the volume gets an affine
        if mapping:
            self.directions = parse_directions([mapping.axes[axis] for axis in self.world_space_axes])
        self.is_oriented = self.directions is not None
        if not self.is_oriented and (aligned_axes := self._match_aligned_axes()) is not None:
            self._world_axis_by_axis |= aligned_axes
        else:
            self._validate_space_mapping()
            self.directions = self._get_named_directions() if self.directions is None else self.directions

    def _make_error(self, cause: str) -> PoolError:
        return PoolError(
            f"has an OME transform into {self.mapping.name:.40} that {cause}; correct it in the metadata, or select "
            f"another coordinate system by appending :/{ome.SYSTEM_SEPARATOR}NAME to the image's path"
        )

    def _adopt_world_axes(self) -> list[Json]:
        """Name each array axis after the world axis that it is nearest to, or else the one at the same index."""
        rank = len(self.axes)
        if len(self.mapping.axes) != rank:
            raise self._make_error(f"maps {rank} axes of type array to {len(self.mapping.axes)}")
        nearest_axes = abs(self._linear).argmax(axis=0).tolist()
        world_axes = (
            self.mapping.axes[axis] for axis in (nearest_axes if len(set(nearest_axes)) == rank else range(rank))
        )
        return [{"name": axis["name"], "type": axis["type"]} for axis in world_axes]

    def _match_nonspatial_axes(self) -> dict[int, int]:
        """Return the world axis of each non-spatial axis that the mapping keeps. It may not mix them with others."""
        matches = {}
        for world_axis, axis in np.argwhere(self._linear).tolist():
            if axis in self.space_axes and world_axis in self.world_space_axes:
                continue
            is_separate = np.count_nonzero(self._linear[world_axis]) == np.count_nonzero(self._linear[:, axis]) == 1
            entry, world_entry = self.axes[axis], self.mapping.axes[world_axis]
            if not is_separate or entry["type"] != world_entry["type"]:
                raise self._make_error(f"mixes the axis {entry['name']:.40} into {world_entry['name']:.40}")
            matches[axis] = world_axis
        return matches

    def _match_aligned_axes(self) -> dict[int, int] | None:
        """Return the world axis of each space axis, if the mapping only scales it into the one of the same name."""
        names = assign_names(self.axes)
        world_names = assign_names(self.mapping.axes)
        if {names[axis] for axis in self.space_axes} != {world_names[axis] for axis in self.world_space_axes}:
            return None
        world_axes = [world_names.index(names[axis]) for axis in self.space_axes]
        block = self._linear[np.ix_(world_axes, self.space_axes)]
        is_aligned = np.array_equal(np.sign(block), np.eye(len(block)))
        return dict(zip(self.space_axes, world_axes, strict=True)) if is_aligned else None

    @property
    def _space_block(self) -> Array:
        return self._linear[np.ix_(self.world_space_axes, self.space_axes)]

    def _validate_space_mapping(self) -> None:
        if not self.space_axes or not self.world_space_axes:
            raise self._make_error("has no space axes at its input or output")
        if np.linalg.matrix_rank(self._space_block) < len(self.space_axes):
            raise self._make_error("is singular, or drops a space axis")
        if not self.is_oriented and parse_directions([self.axes[axis] for axis in self.space_axes]) is not None:
            raise self._make_error("rotates or flips axes with an orientation into axes without one")

    def _get_named_directions(self) -> Array:
        """Return the directions of world axes without an orientation: x, y and z are the three of RAS."""
        names = assign_names(self.mapping.axes)
        return np.eye(3)[[SPATIAL_AXIS_NAMES.index(names[axis]) for axis in self.world_space_axes]]

    def flatten_multiscale(self) -> Json:
        """Return the multiscale in the form of version 0.5, without any part of the mapping that needs an affine."""
        axes = list(self.axes)
        transform = Transform(np.ones(len(axes)), np.zeros(len(axes)))
        for axis, world_axis in self._world_axis_by_axis.items():
            transform.scale[axis], transform.translation[axis] = self.mapping.matrix[world_axis, [axis, -1]]
            kept_unit = axes[axis].get("unit") if transform.scale[axis] == 1 else None
            axes[axis] = {**axes[axis], "unit": self.mapping.axes[world_axis].get("unit") or kept_unit}
        if self.directions is not None:
            axes = [{**axis, "orientation": None} for axis in axes]
        return {
            "axes": axes,
            "datasets": self._multiscale["datasets"],
            "coordinateTransformations": transform.to_json(),
        }

    def _list_world_space_entries(self) -> list[Json]:
        """Return the world's space axes. After a rigid mapping, those without a unit have the intrinsic one."""
        entries = [self.mapping.axes[axis] for axis in self.world_space_axes]
        intrinsic_units = {str(self.axes[axis].get("unit") or "") for axis in self.space_axes}
        is_rigid = np.allclose(self._space_block.T @ self._space_block, np.eye(len(self.space_axes)), atol=1e-4)
        kept_unit = intrinsic_units.pop() if is_rigid and len(intrinsic_units) == 1 else None
        return [{**entry, "unit": entry.get("unit") or kept_unit} for entry in entries]

    def compute_affine(self, volume: VolumeMetadata, level_transform: Transform) -> tuple[Array, str | None]:
        """Return the RAS affine of the level `volume` and its unit. `level_transform` gives intrinsic coordinates."""
        assert self.directions is not None
        units = [parse_unit(entry, "x") for entry in self._list_world_space_entries()]
        unit = units[-1].name
        if len({own.name is None for own in units}) > 1:
            raise self._make_error("has a unit on only some of its space axes")
        ratios = np.array([own.factor * get_unit_ratio(own.name, unit) for own in units])
        scale = np.where(level_transform.scale, level_transform.scale, 1)
        matrix = self.mapping.matrix @ build_matrix(np.diag(scale), level_transform.translation)
        ras_matrix = (self.directions.T * ratios) @ matrix[self.world_space_axes]
        affine = affines.build_affine(ras_matrix[:, list(volume.world_axes)].T, ras_matrix[:, -1])
        return affine, unit or ("mm" if self.is_oriented else None)

    def describe_world(self, volume: VolumeMetadata, level_transform: Transform) -> WorldSystem:
        """Return what an output needs to have the same coordinate systems as the level `volume`."""
        intrinsic_axes = {}
        for axis, entry, scale, translation in zip(volume.axes, self.axes, *level_transform, strict=True):
            if axis.name and axis.spacing and scale / axis.spacing > 0:
                ratio = float(scale / axis.spacing)
                offset = float(translation - ratio * (axis.origin or 0))
                intrinsic_axes[axis.name] = IntrinsicAxis(axis.unit, entry.get("unit"), ratio, offset)
        space_axes = [self.mapping.axes[axis] for axis in self.world_space_axes]
        return WorldSystem(self.mapping.name, space_axes, self.directions, intrinsic_axes)


def _list_space_axes(axes: Sequence[Json]) -> list[int]:
    return [index for index, axis in enumerate(axes) if axis["type"] == "space"]


def _apply_affine(
    volume: VolumeMetadata, stored_volume: VolumeMetadata, affine: Array, unit: str | None
) -> VolumeMetadata:
    """Set `affine`. If that of the array's own attributes agrees, it is kept, with NIfTI's qform and sform."""
    columns = [*range(len(volume.world_axes)), 3]
    stored_affine = stored_volume.affine if stored_volume.axes[volume.world_axes[0]].unit == unit else None
    tolerance = _AFFINE_TOLERANCE * abs(affine[:3, columns[:-1]]).max()
    if stored_affine is not None and np.allclose(stored_affine[:, columns], affine[:, columns], 0, tolerance):
        return replace(
            affines.apply_affine(volume, stored_affine, unit), nifti_transforms=stored_volume.nifti_transforms
        )
    return replace(affines.apply_affine(volume, affine, unit), nifti_transforms=None)


def apply_coordinate_systems(
    volume: VolumeMetadata, image_metadata: Json, context: ImageContext, path: str, get_shape: Callable[[str], Shape]
) -> VolumeMetadata:
    """Return `volume` with the axes, geometry, channels and labels of the level `path` of `context.image`.

    `get_shape` returns the shape of another level by its path.
    """
    scope, parent, scenes, selected_system = context
    has_parent_systems = parent is not None and ome.has_coordinate_systems(parent.metadata)
    if parent and has_parent_systems:
        mapping = find_label_mapping(scope, parent, scenes, selected_system)
    else:
        mapping = find_world_mapping(scope, scenes, selected_system)
    image = _MappedImage(scope, mapping)
    parent_multiscale: Json | None = parent.metadata if parent and image.directions is None else None
    if parent and parent_multiscale and has_parent_systems:
        parent_multiscale = _flatten_parent(parent, context)
    if image.directions is None and (mapping or selected_system):  # the array's own attributes describe another system
        volume = replace(volume, affine=None, nifti_transforms=None)
    multiscale = image.flatten_multiscale()
    level = ome.get_level_index(multiscale, path)
    result = apply_metadata(volume, image_metadata, multiscale, level, get_shape, parent_multiscale)
    if mapping is None:
        return result
    level_transform = compute_level_transform({"datasets": multiscale["datasets"]}, level, volume.shape, get_shape)
    if image.directions is not None:
        result = _apply_affine(result, volume, *image.compute_affine(result, level_transform))
    assert isinstance(result.header, OmeHeader)
    header = result.header._replace(affine=result.affine, world=image.describe_world(result, level_transform))
    return replace(result, header=header)


def _flatten_parent(parent: Scope, context: ImageContext) -> Json | None:
    """Return the image of a label image in the form of version 0.5, if its intrinsic axes have an orientation."""
    if not any(axis.get("orientation") for axis in parent.get_intrinsic_axes()):
        return None
    return _MappedImage(
        parent, find_world_mapping(parent, context.scenes, context.selected_system)
    ).flatten_multiscale()
