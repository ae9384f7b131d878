"""Resolves the geometry of `resample`: the output grid, and how each method reads the input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.model.boxes import Array, AxisMapping, make_full_box, pad_to_3d
from poolcli.model.filters import AxisGrid, FilterGeometry, get_spline_halo
from poolcli.model.geometry import WindowGeometry
from poolcli.model.interpolation import FieldSampling, InterpolationGeometry, UnevenAxis
from poolcli.model.oblique import PointGrid
from poolcli.model.reference_grid import compute_grid_transform, find_parallel_grid
from poolcli.model.resolution import ResolvedGrid, resolve_geometry
from poolcli.model.transforms import AffineTransform, DisplacementField, Transform
from poolcli.model.values import UNSCALED
from poolcli.model.volume import NiftiTransform, VolumeMetadata, compute_axis_origins, compute_direction_cosines
from poolcli.model.world import GridTransform, compute_world_affine
from poolcli.options.records import WindowOptions

_MIN_SHEAR_COSINE = 1e-3  # of the angle between two axes; below it, rounding in a header explains the shear
_RATIO_TOLERANCE = 1e-4  # relative, for spacings that were stored as float32
_SAME_GRID_TOLERANCE = 1e-4  # voxels, over the whole grid
_EXTENT_TOLERANCE = 1e-3  # voxels
_MAX_POINTS_PER_OUTPUT = 2**15


def resolve_resampling(
    volume: VolumeMetadata,
    options: WindowOptions,
    reference: VolumeMetadata | None = None,
    reference_path: str = "",
    transforms: Sequence[Transform] = (),
    has_fill: bool = False,
) -> ResolvedGrid:
    """Return the grid on which `options.interpolation` resamples `volume`: that of `reference`, or of `options`.

    With `has_fill`, the corners that a shear leaves empty get the fill value, and not the edge value.
    """
    method = options.interpolation
    assert method
    even_volume, uneven_axes = _make_evenly_spaced(volume)
    identity = AxisMapping(tuple(range(len(volume.shape))), len(volume.shape))
    if reference is None:
        if uneven_axes or _is_sheared(volume):
            return _resolve_orthogonal_grid(even_volume, uneven_axes, options, identity, has_fill)
        pooling = resolve_geometry(volume, options)
        grids = {
            axis: AxisGrid(windows.input_length, windows.scale, windows.shift)
            for axis, windows in enumerate(pooling.windows)
        }
        return _resolve_parallel_grid(ResolvedGrid(pooling, identity), grids, method, volume, bool(options.shape))

    transform = compute_grid_transform(even_volume, reference, reference_path, transforms)
    is_affine = not uneven_axes and all(isinstance(step, AffineTransform) for step in transforms)
    parallel_grid = find_parallel_grid(volume, transform) if is_affine else None
    if parallel_grid is None:
        geometry = _make_interpolation_geometry(even_volume, reference, transform, method, transforms, uneven_axes)
        return ResolvedGrid(geometry, identity, reference)
    grids = {
        axis: AxisGrid(volume.shape[axis], ratio, start + (ratio - 1) / 2)
        for axis, (start, ratio) in parallel_grid.starts_and_ratios.items()
    }
    resolved = ResolvedGrid(parallel_grid.geometry, parallel_grid.orientation, reference)
    return _resolve_parallel_grid(resolved, grids, method, volume, may_pad=True)


def _resolve_parallel_grid(
    pooling: ResolvedGrid, grids: Mapping[int, AxisGrid], method: str, volume: VolumeMetadata, may_pad: bool
) -> ResolvedGrid:
    """Adapt the windows with which `pooling` would average `volume` to `method`. `grids` have their centers.

    With `may_pad`, an output whose center is outside the input gets the fill value.
    """
    geometry = pooling.geometry
    assert isinstance(geometry, WindowGeometry)
    windows = list(geometry.windows)
    full_box = make_full_box(geometry.output_shape)
    inside_ranges = list(full_box)
    changed_grids = {}
    for axis, grid in grids.items():
        output_count = windows[axis].window_count
        end_positions = [grid.compute_positions(range(index, index + 1))[0] for index in (0, output_count - 1)]
        if windows[axis].is_identity and end_positions == [0, grid.length - 1]:
            continue
        changed_grids[axis] = grid
        if may_pad:
            inside_ranges[axis] = grid.find_inside_outputs(output_count)
        overshoot = 0 if may_pad else max(0, math.ceil(end_positions[1] - (grid.length - 1)))
        windows[axis] = windows[axis].widen_windows(_get_min_window_length(method, overshoot, volume))
    inside_box = tuple(inside_ranges)
    pooling = pooling._replace(is_inside_input=inside_box == full_box)
    if method in ("area", "label"):
        geometry = geometry.replace_windows(windows)
        return pooling._replace(geometry=geometry, inside_box=None if pooling.is_inside_input else inside_box)
    geometry = FilterGeometry(tuple(windows), geometry.pooled_axes, method, grids=changed_grids, inside_box=inside_box)
    return pooling._replace(geometry=geometry)


def _get_min_window_length(method: str, overshoot: int, volume: VolumeMetadata) -> int:
    """Return the voxels around a center that `method` reads, if centers lie up to `overshoot` beyond the last voxel."""
    if method in ("area", "label"):
        return 1  # the overlaps of a box that is one voxel wide are the linear weights
    if method == "cubic":
        return 2 * (2 + _get_spline_halo(volume) + 2 * overshoot)
    return 2 * (1 + overshoot)


def _get_spline_halo(volume: VolumeMetadata) -> int:
    return get_spline_halo(may_have_nan=volume.dtype.kind == "f" or bool(volume.nodata_values))


def _make_evenly_spaced(volume: VolumeMetadata) -> tuple[VolumeMetadata, list[UnevenAxis]]:
    """Return `volume` with the mean spacing on each unevenly spaced spatial axis, and those axes."""
    uneven_axes = []
    for spatial_index, axis_index in enumerate(volume.spatial_axes):
        axis = volume.axes[axis_index]
        if not axis.is_uneven:
            continue
        assert axis.coordinates
        coordinates = axis.coordinates.values.astype(np.float64)
        steps = np.diff(coordinates)
        if not ((steps > 0).all() or (steps < 0).all()):
            raise PoolError(
                t"the coordinates of axis {volume.format_axis(axis_index)} neither increase nor decrease throughout; "
                t"replace them with {Option('spacing')}"
            )
        spacing = float(steps.mean())
        uneven_axes.append(UnevenAxis(spatial_index, (coordinates - coordinates[0]) / spacing))
        even_axis = axis._replace(spacing=spacing, origin=float(coordinates[0]), coordinates=None)
        volume = volume.replace_axis(axis_index, even_axis)
    return volume, uneven_axes


def _is_sheared(volume: VolumeMetadata) -> bool:
    if volume.affine is None:
        return False
    directions = compute_direction_cosines(volume.affine)[:, : len(volume.spatial_axes)]
    return bool(abs(np.triu(directions.T @ directions, 1)).max() > _MIN_SHEAR_COSINE)


def _resolve_orthogonal_grid(
    volume: VolumeMetadata,
    uneven_axes: Sequence[UnevenAxis],
    options: WindowOptions,
    orientation: AxisMapping,
    has_fill: bool,
) -> ResolvedGrid:
    """Apply `options` to the orthogonal grid that covers `volume`, which is sheared or has `uneven_axes`."""
    assert options.interpolation
    covering_volume = _make_covering_volume(volume, uneven_axes)
    pooling = resolve_geometry(covering_volume, options)
    if not set(pooling.pooled_axes) <= set(volume.spatial_axes):
        raise PoolError(
            t"is sheared or unevenly spaced, so only its spatial axes can be resampled; "
            t"resample those first, and then the other {Option('axes')}"
        )
    reference = covering_volume.pool_grid(pooling.windows)
    transform = GridTransform.from_volumes(reference, volume)
    rank = len(volume.spatial_axes)
    is_sheared = (abs(transform.matrix * transform.shape) > _EXTENT_TOLERANCE).sum(axis=1) > 1
    unbounded_axes = [axis for axis in range(rank) if not (options.shape or (has_fill and is_sheared[axis]))]
    geometry = _make_interpolation_geometry(
        volume, reference, transform, options.interpolation, (), uneven_axes, unbounded_axes
    )
    return ResolvedGrid(geometry, orientation, reference)


def _make_covering_volume(volume: VolumeMetadata, uneven_axes: Sequence[UnevenAxis]) -> VolumeMetadata:
    """Return the metadata of the orthogonal, evenly spaced grid that covers `volume` and keeps its in-plane axes."""
    world_axes = volume.world_axes
    rank = len(world_axes)
    edges = {axis: (-0.5, volume.shape[axis] - 0.5) for axis in world_axes}
    for spatial_index, knots in uneven_axes:
        edges[volume.spatial_axes[spatial_index]] = (-knots[1] / 2, knots[-1] + (knots[-1] - knots[-2]) / 2)
    unshearing = _compute_unshearing(volume)
    corners = np.array(list(product(*edges.values()))) @ unshearing.T
    to_volume_indices = np.eye(4)  # from the covering grid's indices, first to unsheared ones
    shape = list(volume.shape)
    axes = list(volume.axes)
    for column, axis in enumerate(world_axes):
        start, stop = corners[:, column].min(), corners[:, column].max()
        if any(volume.spatial_axes[uneven_axis.spatial_index] == axis for uneven_axis in uneven_axes):
            scale = (stop - start) / shape[axis]
        else:
            scale = 1.0
            start = math.floor(start + 0.5 + _EXTENT_TOLERANCE) - 0.5  # on the lattice of the first slice
            shape[axis] = math.ceil(stop - start - _EXTENT_TOLERANCE)
        to_volume_indices[column, [column, 3]] = scale, start + scale / 2
        resampled_axis = axes[axis].resample_grid(scale, start + scale / 2, shape[axis])
        axes[axis] = resampled_axis._replace(scale=1.0, shift=0.0, coordinates=None)
    covering_volume = replace(volume, shape=tuple(shape), axes=tuple(axes), grid_header=None)
    if volume.affine is None:
        return covering_volume
    to_volume_indices[:rank] = np.linalg.solve(unshearing, to_volume_indices[:rank])
    affine = volume.affine @ to_volume_indices
    spacings = np.linalg.norm(affine[:3, :3], axis=0)
    for axis, spacing, origin in zip(world_axes, spacings, compute_axis_origins(affine), strict=False):
        axes[axis] = axes[axis]._replace(spacing=float(spacing), origin=origin)
    # A qform cannot have held the shear, so each form becomes the affine, with the code of the form that it came from.
    codes = {name: form.code for name, form in (volume.nifti_transforms or {}).items() if form.code}
    nifti_transforms = {name: NiftiTransform(codes.get("sform", code), affine) for name, code in codes.items()} or None
    return replace(covering_volume, axes=tuple(axes), affine=affine, nifti_transforms=nifti_transforms)


def _compute_unshearing(volume: VolumeMetadata) -> Array:
    """Return the matrix from indices along `volume.world_axes` to those of an orthogonal grid with the same slices.

    The slice axis is the one that is least orthogonal to the others, or else the last.
    """
    rank = len(volume.world_axes)
    if volume.affine is None or not _is_sheared(volume):
        return np.eye(rank)
    vectors = volume.affine[:3, :rank]
    cosines = abs(compute_direction_cosines(volume.affine).T @ compute_direction_cosines(volume.affine))[:rank, :rank]
    sheared_counts = (cosines > _MIN_SHEAR_COSINE).sum(axis=0)
    spacings = np.linalg.norm(vectors, axis=0)
    # In-plane voxels are square, so of two axes that are sheared against each other the odd one crosses the slices.
    has_equal_spacing = np.isclose(spacings[:, None], spacings, rtol=_RATIO_TOLERANCE).sum(axis=0) > 1
    order = sorted(range(rank), key=lambda column: (sheared_counts[column], not has_equal_spacing[column]))
    triangle = np.linalg.qr(vectors[:, order], mode="r")
    unshearing = np.empty((rank, rank))
    unshearing[np.ix_(order, order)] = triangle / np.diag(triangle)[:, None]
    return unshearing


def _list_relative_points(matrix: Array, method: str) -> Array:
    """Return the points of an output whose edges are the columns of `matrix`: its center, then any that replace it."""
    center = np.zeros((1, len(matrix)))
    if method not in ("area", "label"):
        return center
    counts = np.ceil(np.linalg.norm(matrix, axis=0) * (1 - _RATIO_TOLERANCE))
    if counts.prod() > _MAX_POINTS_PER_OUTPUT:
        raise PoolError(
            t"an oblique output voxel spans {counts.prod():.3g} input voxels, above the maximum "
            t"{_MAX_POINTS_PER_OUTPUT:,}; "
            t"use {'mode' if method == 'label' else 'avg'}, or resample in two steps, first to smaller voxels"
        )
    if counts.prod() == 1:
        return center
    axis_points = [(np.arange(count) + 0.5) / count - 0.5 for count in counts]
    return np.concatenate([center, np.stack(np.meshgrid(*axis_points, indexing="ij"), -1).reshape(-1, len(matrix))])


def _make_interpolation_geometry(
    volume: VolumeMetadata,
    reference: VolumeMetadata,
    transform: GridTransform,
    method: str,
    transforms: Sequence[Transform],
    uneven_axes: Sequence[UnevenAxis],
    unbounded_axes: Sequence[int] = (),
) -> InterpolationGeometry:
    """Return the geometry of `method` on the grid of `reference`. `transform` includes the affine `transforms`."""
    spatial_axes = volume.spatial_axes
    rank = len(spatial_axes)
    densest_matrix = transform.matrix[:rank, :rank].copy()
    for spatial_index, knots in uneven_axes:
        densest_matrix[spatial_index] /= np.diff(knots).min()
    relative_points = _list_relative_points(densest_matrix, method)
    fields, world_per_displacement = _plan_field_sampling(reference, spatial_axes, transforms, relative_points)
    affine = np.eye(4)
    affine[:3, :3] = transform.matrix
    affine[:3, 3] = transform.offset
    halo = {"nearest": 0, "cubic": 3 + _get_spline_halo(volume)}.get(method, 1)
    points = PointGrid.from_affine(
        spatial_axes,
        transform.base_shape[:rank],
        affine,
        relative_points,
        np.linalg.solve(compute_world_affine(volume)[:3, :3], world_per_displacement),
        halo,
    )
    grid_lengths = dict(zip(spatial_axes, transform.shape, strict=False))
    output_shape = tuple(grid_lengths.get(axis, length) for axis, length in enumerate(volume.shape))
    point_method = "linear" if method == "area" and len(relative_points) == 1 else method
    return InterpolationGeometry(output_shape, point_method, points, fields, uneven_axes, unbounded_axes)


def _plan_field_sampling(
    reference: VolumeMetadata, spatial_axes: Sequence[int], transforms: Sequence[Transform], relative_points: Array
) -> tuple[list[FieldSampling], Array]:
    """Return the sampling of each displacement field, and the matrix from the final displacements to the world.

    A point's position is always an affine function of its output's indices, plus a displacement.
    """
    rank = len(spatial_axes)
    grid_shape = np.array([reference.shape[axis] for axis in reference.spatial_axes])
    indices_to_world = compute_world_affine(reference)
    world_per_displacement = np.zeros((3, 3))
    fields: list[FieldSampling] = []
    for step in transforms:
        if not isinstance(step, DisplacementField):
            indices_to_world = step.matrix @ indices_to_world
            world_per_displacement = step.matrix[:3, :3] @ world_per_displacement
            continue
        world_to_field = np.linalg.inv(compute_world_affine(step.volume))
        affine = world_to_field @ indices_to_world
        lengths = step.volume.shape[:-1]
        displacement_matrix = world_to_field[:3, :3] @ world_per_displacement
        field_grid = GridTransform(
            affine[:3, :3], affine[:3, 3], pad_to_3d(grid_shape.tolist(), 1), pad_to_3d(lengths, 1)
        )
        if not field_grid.overlaps_base(margin=0):
            raise PoolError(
                t"a displacement field in {Option('transform')} does not overlap the grid of {Option('like')}; "
                t"check the order of the transforms, and that the field is for this reference"
            )
        deviations = abs(affine - np.eye(4))[:rank]
        is_same_grid = (deviations[:, :rank] @ grid_shape + deviations[:, 3]).max() <= _SAME_GRID_TOLERANCE
        has_only_centers = not fields and len(relative_points) == 1
        fields.append(
            FieldSampling(
                points=PointGrid.from_affine(spatial_axes, lengths, affine, relative_points, displacement_matrix, 1),
                carry_matrix=np.linalg.solve(step.vector_matrix, world_per_displacement),
                scaling=step.volume.scaling or UNSCALED,
                is_on_output_grid=bool(is_same_grid and has_only_centers and (grid_shape <= lengths).all()),
                path=step.path,
            )
        )
        world_per_displacement = step.vector_matrix
    return fields, world_per_displacement
