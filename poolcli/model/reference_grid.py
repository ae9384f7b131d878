"""Resolves the geometry that pools a volume onto the grid of a reference file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import permutations
from typing import NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.model.boxes import Array, AxisMapping, Shape
from poolcli.model.geometry import Geometry, WindowGeometry
from poolcli.model.oblique import ObliqueGeometry, ObliqueSampling
from poolcli.model.transforms import AffineTransform, Transform
from poolcli.model.volume import SPATIAL_AXIS_NAMES, VolumeMetadata
from poolcli.model.windows import EDGE_TOLERANCE, AxisWindows
from poolcli.model.world import GridTransform, compute_world_affine, has_common_world, has_world_position

_MIN_SPACING_RATIO = 1 / 10_000  # a reference grid that is finer than this must be in another unit
_MAX_GRID_EXTENT = 2**30  # input voxels from the input's corner; kernels store a point's position in 64 bits
_SPACING_RATIO_TOLERANCE = 1e-5  # relative, for spacings that were stored as float32
_MIN_POINTS_PER_AXIS = 4  # sample points in an oblique output voxel


class ParallelGrid(NamedTuple):
    """A reference grid whose axes are parallel to those of the input, in any order and direction."""

    geometry: WindowGeometry  # along the axes and directions of the input
    orientation: AxisMapping  # from those to the reference's
    starts_and_ratios: Mapping[int, tuple[float, float]]  # by axis, in input voxels: the first edge, and the spacing


def resolve_reference_grid(
    volume: VolumeMetadata, transform: GridTransform, conserves_total: bool
) -> tuple[Geometry, AxisMapping]:
    """Return the geometry that pools `volume` onto the grid that `transform` locates, and the output's orientation.

    `conserves_total` is true for a sum.
    """
    if parallel_grid := find_parallel_grid(volume, transform):
        return parallel_grid.geometry, parallel_grid.orientation
    spatial_axes = volume.spatial_axes
    spatial_rank = len(spatial_axes)
    matrix = transform.matrix[:spatial_rank, :spatial_rank]
    corner = transform.corner[:spatial_rank]
    point_counts = _count_sample_points(volume, matrix)
    sampling = ObliqueSampling.from_grid(
        spatial_axes, transform.base_shape[:spatial_rank], point_counts, corner, matrix
    )
    if conserves_total:
        sampling = sampling.add_subvoxels(corner, matrix)
    grid_lengths = dict(zip(spatial_axes, transform.shape, strict=False))
    output_shape = tuple(grid_lengths.get(axis, length) for axis, length in enumerate(volume.shape))
    rank = len(volume.shape)
    return ObliqueGeometry(output_shape, sampling), AxisMapping(tuple(range(rank)), rank)


def find_parallel_grid(volume: VolumeMetadata, transform: GridTransform) -> ParallelGrid | None:
    """Return the windows over `volume` of the grid that `transform` locates, or None if that grid is oblique."""
    spatial_axes = volume.spatial_axes
    spatial_rank = len(spatial_axes)
    matrix = transform.matrix[:spatial_rank, :spatial_rank]
    grid_shape = transform.shape[:spatial_rank]
    parallel_axes = _find_parallel_axes(matrix * grid_shape)
    if parallel_axes is None:
        return None
    axes = list(range(len(volume.shape)))
    windows = [AxisWindows.make_identity(length) for length in volume.shape]
    starts_and_ratios = {}
    flipped_axes = []
    for reference_axis, (source_axis, count) in enumerate(zip(parallel_axes, grid_shape, strict=True)):
        ratio = float(matrix[source_axis, reference_axis])
        start = float(transform.corner[source_axis])
        if ratio < 0:
            start += ratio * count
            ratio = -ratio
            flipped_axes.append(spatial_axes[reference_axis])
        axis = spatial_axes[source_axis]
        windows[axis] = AxisWindows.from_float_grid(volume.shape[axis], count, start, ratio)
        starts_and_ratios[axis] = start, ratio
        axes[spatial_axes[reference_axis]] = axis
    orientation = AxisMapping(tuple(axes), len(axes), tuple(flipped_axes))
    tie_order = None if orientation.is_identity else orientation
    geometry = WindowGeometry(tuple(windows), spatial_axes, tie_order)
    stored_shape = orientation.unmap_values(geometry.output_shape, 1)
    orientation = orientation._replace(flipped_axes=tuple(axis for axis in flipped_axes if stored_shape[axis] > 1))
    return ParallelGrid(geometry, orientation, starts_and_ratios)


def compute_grid_transform(
    volume: VolumeMetadata, reference: VolumeMetadata, reference_path: str, transforms: Sequence[Transform] = ()
) -> GridTransform:
    """Return the transform from the grid of `reference` to the voxels of `volume`, or raise if they do not match.

    It includes the affine ones among `transforms`, which apply to a point of `reference` in their order.
    """
    if not has_common_world(volume, reference):
        subject = f"{reference_path} " if has_world_position(volume) else ""
        raise PoolError(
            t"{subject}has no world coordinates (an affine, or a spacing with an origin), which {Option('like')} "
            t"requires; for another shape over the same extent, use {Option('shape')}"
        )
    spatial_rank = len(volume.spatial_axes)
    if len(reference.spatial_axes) != spatial_rank:
        raise PoolError(
            t"has {spatial_rank} spatial axes and {reference_path} has {len(reference.spatial_axes)}; "
            t"{Option('like')} requires the same number"
        )
    matrices = [step.matrix for step in transforms if isinstance(step, AffineTransform)]
    world_transform = reduce(lambda earlier, later: later @ earlier, matrices) if matrices else None
    transform = GridTransform.from_volumes(reference, volume, world_transform)
    is_affine = len(matrices) == len(transforms)
    if is_affine and not transform.overlaps_base(margin=EDGE_TOLERANCE):
        remedy = t"check the direction of {Option('transform')}" if transforms else t"register the two first"
        raise PoolError(t"does not overlap the grid of {reference_path} in world coordinates; {remedy}")
    if matrices and (abs(transform.matrix[spatial_rank:, :spatial_rank]) @ transform.shape[:spatial_rank] > 0.5).any():
        raise PoolError(
            t"has {spatial_rank} spatial axes, and {Option('transform')} tilts the grid of {reference_path} out of "
            t"their plane; give a transform within that plane"
        )
    spacing_ratios = np.linalg.norm(transform.matrix, axis=0)[:spatial_rank]
    if spacing_ratios.min() < _MIN_SPACING_RATIO:
        raise PoolError(
            t"{Option('like', reference_path)}: spacing ratio {spacing_ratios.min():.3g} is below "
            t"the minimum {_MIN_SPACING_RATIO:g}; check the units of both files with poolcli info"
        )
    grid_extent = (spacing_ratios * transform.shape[:spatial_rank]).sum() + max(transform.base_shape)
    if grid_extent > _MAX_GRID_EXTENT:
        raise PoolError(
            t"{Option('like', reference_path)}: the two grids span {grid_extent:.3g} input voxels, above "
            t"the maximum {_MAX_GRID_EXTENT:,}; check the units of both files with poolcli info"
        )
    return transform


def _find_parallel_axes(grid_edges: Array) -> tuple[int, ...] | None:
    """Return the input axis parallel to each column of `grid_edges`, or None if any deviates over its whole length."""
    for axes in permutations(range(len(grid_edges))):
        deviations = abs(grid_edges)
        deviations[axes, range(len(axes))] = 0
        if deviations.sum(axis=1).max() <= EDGE_TOLERANCE:
            return axes
    return None


def _count_sample_points(volume: VolumeMetadata, matrix: Array) -> Shape:
    """Return the points along each column of `matrix` that are at most half the finest input spacing apart."""
    voxel_vectors = compute_world_affine(volume)[:3, : len(matrix)]
    max_pitch = np.linalg.norm(voxel_vectors, axis=0).min() / 2
    counts = np.linalg.norm(voxel_vectors @ matrix, axis=0) / max_pitch
    return tuple(max(_MIN_POINTS_PER_AXIS, math.ceil(count * (1 - _SPACING_RATIO_TOLERANCE))) for count in counts)


def apply_reference_grid(reference: VolumeMetadata, pooled: VolumeMetadata, orientation: AxisMapping) -> VolumeMetadata:
    """Return the metadata `pooled`, stored in `orientation`, with the spatial axes and geometry of `reference`."""
    axes = list(pooled.axes)
    for output_axis, reference_axis in zip(pooled.spatial_axes, reference.spatial_axes, strict=True):
        axes[output_axis] = reference.axes[reference_axis]._replace(is_pooled=True)
        if pooled.has_explicit_axis_names and not reference.has_explicit_axis_names:
            name = SPATIAL_AXIS_NAMES[reference.world_axes.index(reference_axis)]
            axes[output_axis] = axes[output_axis]._replace(name=name)
    return replace(
        pooled.drop_per_axis_attributes(),
        shape=orientation.unmap_values(pooled.shape, 1),
        storage_order=orientation.unmap_order(pooled.storage_order),
        axes=tuple(axes),
        has_explicit_axis_names=pooled.has_explicit_axis_names or reference.has_explicit_axis_names,
        is_y_up=reference.is_y_up,
        affine=reference.affine,
        nifti_transforms=reference.nifti_transforms,
        grid_header=reference.grid_header,
    )
