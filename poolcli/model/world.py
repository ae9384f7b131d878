"""World coordinates: the orientation of a volume, and the transform or axis mapping between two grids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations, product
from typing import NamedTuple, Self

import numpy as np

from poolcli.errors import PoolError
from poolcli.model.boxes import Array, AxisMapping, Box, Shape, get_box_shape, make_full_box, pad_to_3d, replace_item
from poolcli.model.volume import SPATIAL_AXIS_NAMES, VolumeMetadata, compute_direction_cosines
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, WORLD_AXIS_CODES
from poolcli.options.records import INPUT_AXIS

_MIN_ROTATION_RADIANS = 1e-3
_QFORM_TOLERANCE_VOXELS = 0.05  # a qform stores an angle to only three or four digits
_MIN_NORMAL_LENGTH = 1e-9  # a shorter cross product comes from parallel edges

_CENTER_TOLERANCE_VOXELS = 0.01
_MAX_LATTICE_INDEX = 2**53
# An axis mapping, and the axes of the reference that it treats as spatial. Those are never broadcast.
type AxisAlignment = tuple[AxisMapping, Sequence[int]]


def has_world_position(volume: VolumeMetadata) -> bool:
    """Return whether the voxels of `volume` have world coordinates: from an affine, or from spacings and origins."""
    spatial_axes = [volume.axes[axis] for axis in volume.spatial_axes]
    return volume.affine is not None or all(axis.spacing and axis.origin is not None for axis in spatial_axes)


def has_common_world(first: VolumeMetadata, second: VolumeMetadata) -> bool:
    """Return whether the positions of `first` and `second` are known in the same world coordinates.

    A spacing without an origin puts voxel 0 at 0, as every output does. That is comparable with a volume that has
    only an origin, such as its own pooled copy, but not with scanner coordinates from an affine.
    """
    return _is_located_relative_to(first, second) or _is_located_relative_to(second, first)


def _is_located_relative_to(volume: VolumeMetadata, reference: VolumeMetadata) -> bool:
    has_spacing = all(volume.axes[axis].spacing for axis in volume.spatial_axes)
    return has_world_position(reference) and (has_world_position(volume) or (has_spacing and reference.affine is None))


def _get_unit_scale(unit: str | None, target_unit: str) -> float:
    """Return the length of `unit` in `target_unit`, or 1 if it is not a unit of length."""
    if unit not in MILLIMETERS_PER_UNIT:
        return 1.0
    return float(f"{MILLIMETERS_PER_UNIT[unit] / MILLIMETERS_PER_UNIT[target_unit]:.15g}")  # exact for powers of 10


def compute_world_affine(volume: VolumeMetadata, by_name: bool = True, unit: str = "mm") -> Array:
    """Return the 4x4 matrix from indices along `volume.spatial_axes` to world coordinates, in `unit` if they have one.

    Without an affine, each axis is parallel to a world axis: with `by_name` the one that it is named for, and
    otherwise the one that NIfTI would assign. Without a spacing either, the unit is one voxel.
    """
    spatial_axes = [volume.axes[axis] for axis in volume.spatial_axes]
    columns = [volume.world_axes.index(axis) for axis in volume.spatial_axes]
    unit_scales = [_get_unit_scale(axis.unit, unit) for axis in spatial_axes]
    if volume.affine is not None:
        unit_scale = unit_scales[0]
        matrix: Array = np.diag([unit_scale, unit_scale, unit_scale, 1]) @ volume.affine
        return matrix[:, [*columns, *range(len(columns), 4)]]
    names = [axis.name for axis in spatial_axes]
    if by_name and set(names) <= set(SPATIAL_AXIS_NAMES):
        columns = [SPATIAL_AXIS_NAMES.index(name) for name in names]
    unused_columns = [column for column in range(4) if column not in columns]
    matrix = np.eye(4)[:, [*columns, *unused_columns]]
    for index, (axis, world_axis, unit_scale) in enumerate(zip(spatial_axes, columns, unit_scales, strict=True)):
        matrix[world_axis, index] = (axis.spacing or 1) * unit_scale
        matrix[world_axis, 3] = (axis.origin or 0) * unit_scale
    return matrix


def get_orientation_code(volume: VolumeMetadata, axes: Sequence[int] = ()) -> str | None:
    """Return the directions, such as "RAS", of `axes` or else the spatial axes; None without an orientation."""
    letters = {
        axis: WORLD_AXIS_CODES[world_axis][is_positive]
        for world_axis, (axis, is_positive) in volume.find_nearest_axes().items()
    }
    return "".join(letters.get(axis, "?") for axis in axes or volume.spatial_axes) if letters else None


def compute_obliquity(volume: VolumeMetadata) -> float | None:
    """Return the largest angle, in degrees, between a spatial axis and its nearest world axis; None without affine."""
    if volume.affine is None:
        return None
    directions = compute_direction_cosines(volume.affine)[:, : len(volume.spatial_axes)]
    cosines = abs(directions).max(axis=0)
    angles = np.degrees(np.arccos(cosines.clip(0, 1)))
    return round(float(angles.max()), 2)


def is_rotated_or_flipped(volume: VolumeMetadata) -> bool:
    """Return whether the affine of `volume` rotates or flips it. The shear of a crystal's unit cell does not count."""
    if volume.affine is None:
        return False
    directions = compute_direction_cosines(volume.affine)[:, : len(volume.spatial_axes)]
    is_rotated = abs(np.tril(directions, -1)).max() > _MIN_ROTATION_RADIANS
    is_flipped = np.diag(directions).min() < 0
    return bool(is_rotated or is_flipped)


def is_reversed_by_fsl(volume: VolumeMetadata) -> bool:
    """Return whether FSL reverses the first axis of `volume`, as it does if the affine is right-handed."""
    return volume.affine is not None and bool(np.linalg.det(volume.affine[:3, :3]) > 0)


class Reorientation(NamedTuple):
    """The effect of a job's spatial transforms on directions, such as diffusion gradients."""

    rotation: Array | None  # 3x3, from the input's world to the output's; None if a warp makes it vary by voxel


def compute_qform_sform_distance(volume: VolumeMetadata) -> float | None:
    """Return the largest distance between the qform's and the sform's position of a corner voxel, in world units.

    The result is None unless both are set, and 0 if rounding explains the difference.
    """
    matrices = [matrix for code, matrix in (volume.nifti_transforms or {}).values() if code]
    if len(matrices) < 2:
        return None
    lengths = pad_to_3d((volume.shape[axis] for axis in volume.world_axes), 1)
    end_indices = [(0, length - 1) for length in lengths]
    homogeneous_corners = np.array(list(product(*end_indices, [1])))
    displacements = homogeneous_corners @ (matrices[0] - matrices[1]).T
    max_distance = float(np.linalg.norm(displacements, axis=1).max())
    min_spacing = np.linalg.norm(matrices[0][:3, :3], axis=0).min()
    return max_distance if max_distance > _QFORM_TOLERANCE_VOXELS * min_spacing else 0.0


def compute_common_world_affine(volume: VolumeMetadata, other: VolumeMetadata) -> Array:
    """Return `compute_world_affine` of `volume`, in the world coordinates in which it is compared with `other`.

    ITK aligns a NRRD or MetaImage without an orientation with LPS, so the files that it derives from one are LPS.
    """
    matrix = compute_world_affine(volume, by_name=volume.affine is None and other.affine is None)
    is_unoriented_itk_file = volume.affine is None and volume.is_lps_by_default
    if is_unoriented_itk_file and other.affine is not None and np.trace(other.affine[:2, :2]) < 0:
        matrix[:2] *= -1
    return matrix


def _get_3d_shape(volume: VolumeMetadata) -> Shape:
    return pad_to_3d((volume.shape[axis] for axis in volume.spatial_axes), 1)


class GridTransform(NamedTuple):
    """The affine map from the voxel indices of a grid to those of a base grid.

    Both grids have three spatial axes here; missing ones have length 1.
    """

    matrix: Array  # 3x3; column i is one step along axis i of the grid, in base indices
    offset: Array  # the center of the grid's first voxel, in base indices
    shape: Shape
    base_shape: Shape

    @classmethod
    def from_volumes(cls, grid: VolumeMetadata, base: VolumeMetadata, world_transform: Array | None = None) -> Self:
        """Return the transform from the spatial indices of `grid` to those of `base`.

        The optional 4x4 `world_transform` maps world positions of `grid` to those of `base`.
        """
        grid_to_world = compute_common_world_affine(grid, base)
        if world_transform is not None:
            grid_to_world = world_transform @ grid_to_world
        try:
            affine = np.linalg.solve(compute_common_world_affine(base, grid), grid_to_world)
            np.linalg.inv(affine)  # raises if the affine of `grid` is singular
        except np.linalg.LinAlgError:
            raise PoolError(
                "cannot be aligned with the other file, since one of their affines is singular; repair its header"
            ) from None
        return cls(
            matrix=affine[:3, :3], offset=affine[:3, 3], shape=_get_3d_shape(grid), base_shape=_get_3d_shape(base)
        )

    @property
    def corner(self) -> Array:
        """The outer corner of the grid's first voxel, in coordinates where base voxel i spans [i, i + 1)."""
        corner: Array = self.offset + 0.5 - self.matrix.sum(axis=1) / 2
        return corner

    def overlaps_base(self, margin: float) -> bool:
        """Return whether the grid and the base overlap by more than `margin` base voxels (separating axis test)."""
        grid_edges = (self.matrix * self.shape).T
        base_edges = np.diag(self.base_shape)
        edges = np.concatenate([grid_edges, base_edges])
        normals = np.cross(edges[:, None], edges[None]).reshape(-1, 3)
        lengths = np.linalg.norm(normals, axis=1)
        is_nonzero = lengths > _MIN_NORMAL_LENGTH
        normals = normals[is_nonzero] / lengths[is_nonzero, None]
        center_offset = self.corner + grid_edges.sum(axis=0) / 2 - base_edges.sum(axis=0) / 2
        center_distances = abs(normals @ center_offset)
        half_extent_sums = abs(normals @ edges.T).sum(axis=1) / 2
        return bool((center_distances < half_extent_sums - margin).all())


def find_axis_mapping(volume: VolumeMetadata, reference: VolumeMetadata, can_broadcast: bool) -> AxisAlignment | None:
    """Return the axis mapping under which `volume` has the voxel grid of `reference`, or None if there is none.

    With `can_broadcast`, `volume` may lack non-spatial axes of `reference`.
    """
    if has_world_position(volume) and has_world_position(reference):
        candidates = _iter_alignments_by_position(volume, reference, GridTransform.from_volumes(volume, reference))
    else:
        candidates = _iter_alignments_by_shape(volume, reference)
    return _select_alignment(candidates, volume, reference, can_broadcast)


def find_lattice_mapping(volume: VolumeMetadata, reference: VolumeMetadata) -> tuple[Box, AxisAlignment] | None:
    """Return a box of indices of `volume`, and the mapping under which that box has the voxel grid of `reference`.

    The box may exceed `volume` on its spatial axes. The result is None if the two have different lattices.
    """
    if len(volume.spatial_axes) != len(reference.spatial_axes) or not _has_known_offset(volume, reference):
        return None
    inverse = GridTransform.from_volumes(reference, volume)
    corners = np.rint([inverse.offset, inverse.offset + inverse.matrix @ (np.array(inverse.shape) - 1)])
    if not (abs(corners) < _MAX_LATTICE_INDEX).all():
        return None
    box = make_full_box(volume.shape)
    for axis, corner_indices in zip(volume.spatial_axes, corners.T, strict=False):
        box = replace_item(box, axis, range(int(corner_indices.min()), int(corner_indices.max()) + 1))
    resized = replace(volume, shape=get_box_shape(box))
    transform = GridTransform.from_volumes(volume, reference)
    first_voxel = pad_to_3d((box[axis].start for axis in volume.spatial_axes), 0)
    transform = transform._replace(
        offset=transform.offset + transform.matrix @ first_voxel, shape=_get_3d_shape(resized)
    )
    candidates = _iter_alignments_by_position(resized, reference, transform)
    alignment = _select_alignment(candidates, resized, reference, can_broadcast=True)
    return (box, alignment) if alignment else None


def _has_known_offset(first: VolumeMetadata, second: VolumeMetadata) -> bool:
    """Return whether the headers locate one volume in the other. An absent origin is 0 only beside a non-zero one."""
    if has_world_position(first) and has_world_position(second):
        return True
    origins = (volume.axes[axis].origin for volume in (first, second) for axis in volume.spatial_axes)
    return has_common_world(first, second) and any(origins)


def _select_alignment(
    candidates: Iterable[AxisAlignment], volume: VolumeMetadata, reference: VolumeMetadata, can_broadcast: bool
) -> AxisAlignment | None:
    """Return the first of `candidates` that gives `volume` the shape of `reference`, or None if there is none."""
    for mapping, spatial_axes in candidates:
        drops_voxels = any(
            view_axis is None and length != 1 for view_axis, length in zip(mapping.view_axes, volume.shape, strict=True)
        )
        mapped_shape = mapping.map_values(volume.shape, 1)
        matches_shape = all(
            length == expected_length or (can_broadcast and length == 1 and axis not in spatial_axes)
            for axis, (length, expected_length) in enumerate(zip(mapped_shape, reference.shape, strict=True))
        )
        if matches_shape and not drops_voxels:
            return mapping, spatial_axes
    return None


def _list_nonspatial_axes(volume: VolumeMetadata) -> list[int]:
    """Return the non-spatial axes of `volume` that are longer than 1."""
    return [axis for axis, length in enumerate(volume.shape) if length > 1 and axis not in volume.spatial_axes]


def _complete_alignment(
    spatial_pairs: Mapping[int, int],
    volume: VolumeMetadata,
    reference: VolumeMetadata,
    flipped_axes: Sequence[int] = (),
) -> AxisAlignment:
    """Extend `spatial_pairs`, from axes of `volume` to axes of `reference`, to the non-spatial axes.

    Those are paired by name, and the remaining ones in order.
    """
    pairs = dict(spatial_pairs)
    source_axes = _list_nonspatial_axes(volume)
    reference_axes = [axis for axis in _list_nonspatial_axes(reference) if reference.axes[axis].name != INPUT_AXIS]
    for axis in source_axes:
        name = volume.axes[axis].name
        reference_axis = reference.find_named_axis(name.lower()) if name else None
        if reference_axis in reference_axes:
            pairs[axis] = reference_axis
    unpaired_source_axes = [axis for axis in source_axes if axis not in pairs]
    unpaired_reference_axes = [axis for axis in reference_axes if axis not in pairs.values()]
    pairs |= zip(unpaired_source_axes, unpaired_reference_axes, strict=False)
    view_axes = tuple(map(pairs.get, range(len(volume.shape))))
    return AxisMapping(view_axes, len(reference.shape), tuple(flipped_axes)), reference.spatial_axes


def _iter_alignments_by_position(
    volume: VolumeMetadata, reference: VolumeMetadata, transform: GridTransform
) -> Iterator[AxisAlignment]:
    """Yield each permutation, with flips, that puts the voxel centers of `volume` on those of `reference`.

    `transform` maps the indices of `volume` to those of `reference`.
    """
    last_indices = np.array(transform.shape) - 1
    for permutation in permutations(range(3)):
        is_flipped = (transform.matrix[permutation, range(3)] < 0) & (last_indices > 0)
        exact_matrix = np.zeros((3, 3))
        exact_matrix[permutation, range(3)] = np.where(is_flipped, -1, 1)
        first_voxel_error = transform.offset + np.minimum(exact_matrix, 0) @ last_indices
        edge_errors = (transform.matrix - exact_matrix) * last_indices
        max_corner_errors = abs(first_voxel_error + edge_errors.sum(axis=1) / 2) + abs(edge_errors).sum(axis=1) / 2
        if max_corner_errors.max() <= _CENTER_TOLERANCE_VOXELS:
            spatial_pairs = {
                axis: reference.spatial_axes[index]
                for axis, index in zip(volume.spatial_axes, permutation, strict=False)
                if index < len(reference.spatial_axes)
            }
            flipped_axes = [axis for index, axis in enumerate(volume.spatial_axes[:3]) if is_flipped[index]]
            yield _complete_alignment(spatial_pairs, volume, reference, flipped_axes)


def _iter_alignments_by_shape(volume: VolumeMetadata, reference: VolumeMetadata) -> Iterator[AxisAlignment]:
    """Yield the candidates when world coordinates are unknown: by axis name if possible, or else by axis order."""
    names = [volume.axes[axis].name for axis in volume.spatial_axes]
    name_matches = [reference.find_named_axis(name) if name in SPATIAL_AXIS_NAMES else None for name in names]
    reference_axes = [axis for axis in name_matches if axis is not None]
    if volume.has_explicit_axis_names and reference.has_explicit_axis_names and len(reference_axes) == len(names):
        yield _complete_alignment(dict(zip(volume.spatial_axes, reference_axes, strict=True)), volume, reference)
        return
    reference_rank = len(reference.shape)
    source_axes = tuple(range(len(volume.shape)))
    if len(source_axes) == reference_rank:
        yield AxisMapping(source_axes, reference_rank), reference.spatial_axes
    if len(volume.spatial_axes) >= len(reference.spatial_axes):
        yield _complete_alignment(
            dict(zip(volume.spatial_axes, reference.spatial_axes, strict=False)), volume, reference
        )
    # The leading axes of an unnamed reference may be the spatial ones, as in an array from nibabel.
    effective_rank = 1 + max((axis for axis in source_axes if volume.shape[axis] > 1), default=0)
    if 1 < effective_rank < reference_rank and not any(axis.name for axis in reference.axes):
        view_axes = tuple(axis if axis < effective_rank else None for axis in source_axes)
        yield AxisMapping(view_axes, reference_rank), source_axes[:effective_rank]
