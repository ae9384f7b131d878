"""Applies --crop-to: finds the bounding box of a file's foreground in the voxels of the main input, and selects it."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from poolcli.engine.planning.memory import estimate_decoding_bytes
from poolcli.engine.planning.resources import ReadProfile, ResourceBudget, get_planner_config
from poolcli.engine.readers import read_box
from poolcli.engine.scratch import iter_read_boxes
from poolcli.errors import Option, PoolError, add_error_context, format_shape
from poolcli.formats.base import Source
from poolcli.formats.locations import ResourcePath
from poolcli.jobs.inputs import MainInput, MetadataView, collapse_non_spatial_axes, list_excluded_values
from poolcli.model.axis_options import Selection, make_squeeze_mapping, map_values_to_axes, shift_axis_index
from poolcli.model.boxes import Array, AxisMapping, Box, get_cell_box, make_full_box, replace_item
from poolcli.model.orientation import find_orientation_mapping
from poolcli.model.values import compute_valid_mask
from poolcli.model.volume import VolumeMetadata
from poolcli.model.windows import EDGE_TOLERANCE
from poolcli.model.world import GridTransform, has_common_world, has_world_position
from poolcli.operations.base import InsufficientMemoryError
from poolcli.options.parsing import Length, NamedValues, format_value
from poolcli.options.records import InputOptions
from poolcli.runtime.concurrency import create_executor

_CROP_OPTION = Option("crop_to")
_MARGIN_OPTION = Option("margin")
_MIN_EFFICIENT_ROW_LENGTH = 64  # voxels
_TEMPORARY_BYTES_PER_VOXEL = 4  # boolean arrays, while a block is measured


class _IndexTransform(NamedTuple):
    """The affine map from the voxel indices of the --crop-to file to those along `axes` of the main input."""

    axes: Sequence[int]
    matrix: Array  # a row for each of `axes`, and a column for each axis of the file
    offset: Array


class _Bounds(NamedTuple):
    """The lowest and the highest value of each linear function of a voxel's index, over a set of voxels."""

    lower: Array
    upper: Array


def crop_input(main_input: MainInput, region: Source, options: InputOptions, budget: ResourceBudget) -> MainInput:
    """Return the part of `main_input` in the bounding box of the foreground of `region`, plus `options.margin`.

    The result depends on the files of `region` too.
    """
    margins = _resolve_margins(main_input, options)
    volume = main_input.full_source.volume
    shape = volume.shape
    selection = main_input.selection or Selection(make_full_box(shape), ())
    input_name = str(main_input.source.location)
    with add_error_context(str(region.location), "read it"):
        transform = _find_index_transform(region.volume, main_input, selection.box)
        region.snapshot.finalize_snapshot()
        bounds = _scan_foreground(region, transform.matrix, budget)
        region.verify_integrity()
        if bounds is None:
            raise PoolError(t"has no voxel other than 0 or NaN, so {_CROP_OPTION} has no bounding box; check the file")
        box = selection.box
        for axis, foreground in zip(transform.axes, _convert_to_ranges(bounds, transform, volume), strict=True):
            axis_name = volume.format_axis(axis)
            location = f"indices {foreground.start} to {foreground[-1]} of axis {axis_name}"
            if foreground.stop <= 0 or foreground.start >= shape[axis]:
                raise PoolError(
                    t"has its non-zero voxels outside {input_name}, at {location}, whose length is {shape[axis]}; "
                    t"{_CROP_OPTION} needs an overlap, so register the two first"
                )
            widened = _add_margin(foreground, margins.get(axis, 0), volume, axis)
            cropped = range(max(widened.start, box[axis].start), min(widened.stop, box[axis].stop))
            if not cropped:
                raise PoolError(
                    t"has its non-zero voxels at {location} of {input_name}, and {Option('select')} keeps "
                    t"{box[axis].start} to {box[axis][-1]}; {_CROP_OPTION} needs an overlap, so select other indices"
                )
            box = replace_item(box, axis, cropped)
    cropped_input = main_input.apply_selection(selection._replace(box=box))
    return cropped_input._replace(source=_RegionDependentSource(cropped_input.source, region))


def _resolve_margins(main_input: MainInput, options: InputOptions) -> dict[int, int | Length]:
    """Return the margin by axis of the whole input. A list refers to the axes after --select and --orient."""
    full_volume = main_input.full_source.volume
    margin = options.margin
    if len(margin) == 1 and not isinstance(margin, NamedValues):
        for axis in full_volume.spatial_axes:
            _validate_margin(margin[0], full_volume, axis)
        return dict.fromkeys(full_volume.spatial_axes, margin[0])
    if options.across and isinstance(margin, NamedValues):
        margin = NamedValues.from_pairs(map(shift_axis_index, margin.axis_names), margin)
    volume = main_input.source.volume
    dropped_axes = main_input.selection.dropped_axes if main_input.selection else ()
    mapping: AxisMapping = make_squeeze_mapping(dropped_axes, len(full_volume.shape))
    if options.orient:
        orientation = find_orientation_mapping(volume, options.orient)
        volume = volume.reorient_grid(orientation)
        mapping = mapping.compose_mapping(orientation)
    margins = {}
    for axis, value in map_values_to_axes(_MARGIN_OPTION, margin, volume, volume.spatial_axes).items():
        _validate_margin(value, volume, axis)
        margins[mapping.view_axes.index(axis)] = value
    return margins


def _validate_margin(margin: int | Length, volume: VolumeMetadata, axis: int) -> None:
    """Raise PoolError unless `margin` can be applied to `axis` of `volume`."""
    axis_name = volume.format_axis(axis)
    if axis not in volume.spatial_axes:
        spatial_names = ", ".join(map(volume.format_axis, volume.spatial_axes))
        raise PoolError(t"{_MARGIN_OPTION} names axis {axis_name}, which is not spatial; use {spatial_names}")
    if isinstance(margin, Length) and not volume.axes[axis].spacing_mm and axis != volume.uneven_slice_axis:
        raise PoolError(
            t"has no spacing in a unit of length on axis {axis_name}, which {Option('margin', format_value(margin))} "
            t"needs; give the margin in voxels, or add {Option('spacing')}"
        )


def _add_margin(indices: range, margin: int | Length, volume: VolumeMetadata, axis: int) -> range:
    """Extend `indices`, which overlap `axis` of `volume`, on both sides by the fewest voxels that span `margin`."""
    if not isinstance(margin, Length):
        return range(indices.start - margin, indices.stop + margin)
    if spacing := volume.axes[axis].spacing_mm:
        voxel_count = math.ceil(min(margin.millimeters / spacing, volume.shape[axis]) - EDGE_TOLERANCE)
        return range(indices.start - voxel_count, indices.stop + voxel_count)
    steps = volume.compute_slice_steps(axis)
    distance = margin.millimeters - EDGE_TOLERANCE * steps.min()
    count_before = 1 + np.count_nonzero(steps[: max(indices.start, 0)][::-1].cumsum() < distance)
    count_after = 1 + np.count_nonzero(steps[indices[-1] :].cumsum() < distance)
    return range(indices.start - count_before, indices.stop + count_after)


def _find_index_transform(region: VolumeMetadata, main_input: MainInput, selected_box: Box) -> _IndexTransform:
    """Return the transform from `region` to the whole input: exact if it has the input's grid, as a mask does."""
    original = main_input.original_volume
    for candidate in (region, collapse_non_spatial_axes(region)):
        if alignment := main_input.find_file_alignment(candidate):
            return _convert_axis_mapping(region, *alignment)
    full_source = main_input.full_source
    if original.uneven_slice_axis is not None:  # a selection would have another affine
        selected_box = make_full_box(original.shape)
    selected = full_source.describe_box(selected_box, full_source.volume)  # geometry may vary by time or channel
    input_name = str(full_source.location)
    if not has_common_world(region, selected):
        subject = input_name if has_world_position(region) else "it"
        raise PoolError(
            t"has shape {format_shape(region.shape)}, and {input_name} has {format_shape(original.shape)}; "
            t"{_CROP_OPTION} needs the same shape, since {subject} has no world coordinates"
        )
    axes = selected.spatial_axes
    if len(region.spatial_axes) != len(axes) and (region.affine is None or selected.affine is None):
        raise PoolError(
            t"has {len(region.spatial_axes)} spatial axes and {input_name} has {len(axes)}; "
            t"{_CROP_OPTION} requires the same number"
        )
    transform = GridTransform.from_volumes(region, selected)
    matrix = np.zeros((len(axes), len(region.shape)))
    matrix[:, region.spatial_axes] = transform.matrix[: len(axes), : len(region.spatial_axes)]
    offset = transform.offset[: len(axes)] + [selected_box[axis].start for axis in axes]
    return _IndexTransform(axes, matrix, offset)


def _convert_axis_mapping(region: VolumeMetadata, mapping: AxisMapping, spatial_axes: Sequence[int]) -> _IndexTransform:
    """Return the transform that `mapping` applies to the indices of `region`, along the input's `spatial_axes`."""
    axes = [axis for axis in spatial_axes if axis in mapping.view_axes]
    matrix = np.zeros((len(axes), len(region.shape)))
    offset = np.zeros(len(axes))
    for row, region_axis in enumerate(map(mapping.view_axes.index, axes)):
        is_flipped = region_axis in mapping.flipped_axes
        matrix[row, region_axis] = -1 if is_flipped else 1
        offset[row] = region.shape[region_axis] - 1 if is_flipped else 0
    return _IndexTransform(axes, matrix, offset)


def _convert_to_ranges(bounds: _Bounds, transform: _IndexTransform, volume: VolumeMetadata) -> list[range]:
    """Return, for each axis of `transform`, the indices of `volume` that voxels centered within `bounds` overlap."""
    half_extents = abs(transform.matrix).sum(axis=1) / 2
    tolerances = np.minimum(EDGE_TOLERANCE, half_extents / 2)
    # Input voxel i spans [i, i + 1) here.
    starts = bounds.lower + transform.offset + 0.5 - half_extents + tolerances
    stops = bounds.upper + transform.offset + 0.5 + half_extents - tolerances
    if volume.uneven_slice_axis is not None:
        row = transform.axes.index(volume.uneven_slice_axis)
        starts[row], stops[row] = _locate_uneven_slices(volume, np.array([starts[row], stops[row]]))
    return [
        range(math.floor(start), max(math.ceil(stop), math.floor(start) + 1))
        for start, stop in zip(starts, stops, strict=True)
    ]


def _locate_uneven_slices(volume: VolumeMetadata, positions: Array) -> Array:
    """Convert `positions` from the affine's even slices to the true ones of `volume`. Slice i spans [i, i + 1)."""
    assert volume.uneven_slice_axis is not None
    centers = volume.compute_slice_indices(volume.uneven_slice_axis) + 0.5
    padded_centers = np.pad(centers, 1, "reflect", reflect_type="odd")
    edges = (padded_centers[:-1] + padded_centers[1:]) / 2
    overhangs = positions - positions.clip(edges[0], edges[-1])
    slice_positions: Array = np.interp(positions, edges, np.arange(len(edges))) + overhangs
    return slice_positions


def _scan_foreground(region: Source, matrix: Array, budget: ResourceBudget) -> _Bounds | None:
    """Return the bounds of `matrix @ index` over the foreground of `region`, in one pass; None if it has none."""
    excluded_values = list_excluded_values(region.volume)
    stored = region.list_stored_chunks()
    boxes: Iterable[Box] = iter_read_boxes(region)
    if stored and not compute_valid_mask(stored.fill.reshape(1), excluded_values).any():
        boxes = (get_cell_box(index.tolist(), stored.chunks, region.volume.shape) for index in stored.indices)
    thread_count = _choose_thread_count(region, budget)
    total = None
    with ExitStack() as exit_stack:
        workers = create_executor(thread_count, exit_stack)
        measure_box = partial(_measure_box, region, excluded_values, matrix)
        for bounds in filter(None, workers.map(measure_box, boxes, buffersize=2 * thread_count)):
            previous: _Bounds = total or bounds
            total = _Bounds(np.minimum(previous.lower, bounds.lower), np.maximum(previous.upper, bounds.upper))
    return total


def _choose_thread_count(region: Source, budget: ResourceBudget) -> int:
    """Return how many blocks of `region` may be measured at once. Raise InsufficientMemoryError if not even one."""
    profile = ReadProfile.from_source(region)
    block_voxels = max(math.prod(profile.block_shape), get_planner_config().scan_slab_bytes // profile.item_size)
    block_bytes = block_voxels * (profile.item_size + _TEMPORARY_BYTES_PER_VOXEL)
    thread_bytes = max(block_bytes, estimate_decoding_bytes(profile))
    if profile.chunks and max(profile.block_bytes, estimate_decoding_bytes(profile)) > budget.max_buffer_bytes:
        raise InsufficientMemoryError(
            f"one stored chunk ({format_shape(profile.chunks)})", thread_bytes + budget.baseline_bytes
        )
    if profile.is_sequential:
        return 1
    return max(1, min(budget.thread_count, budget.target_buffer_bytes // thread_bytes))


def _measure_box(region: Source, excluded_values: Sequence[float], matrix: Array, box: Box) -> _Bounds | None:
    """Return the bounds of `matrix @ index` over the foreground of `region` in `box`, or None if it has none there.

    A linear function has its extremes at the first or the last foreground voxel of some row.
    """
    order = region.volume.storage_order
    is_foreground = compute_valid_mask(read_box(region, box), excluded_values).transpose(order)
    if not is_foreground.any():
        return None
    columns = matrix[:, order]
    if unused_axes := np.flatnonzero(~columns.any(axis=0)).tolist():
        is_foreground = is_foreground.any(axis=tuple(unused_axes), keepdims=True)
    row_axis = max(
        reversed(range(len(order))), key=lambda axis: min(is_foreground.shape[axis], _MIN_EFFICIENT_ROW_LENGTH)
    )
    rows = np.moveaxis(is_foreground, row_axis, -1)[None]  # the added axis lets a line have row indices too
    row_indices = np.nonzero(rows.any(axis=-1))
    rows = rows[row_indices]
    end_indices = np.array([rows.argmax(axis=1), rows.shape[1] - 1 - rows[:, ::-1].argmax(axis=1)])
    row_positions = np.delete(columns, row_axis, axis=1) @ np.array(row_indices)[1:]
    positions = row_positions[:, None] + columns[:, row_axis, None, None] * end_indices
    box_position = matrix @ [index_range.start for index_range in box]
    return _Bounds(positions.min(axis=(1, 2)) + box_position, positions.max(axis=(1, 2)) + box_position)


class _RegionDependentSource(MetadataView):
    """The source `inner`, whose files include those of the `region` that it was cropped to."""

    def __init__(self, inner: Source, region: Source) -> None:
        super().__init__(inner, inner.volume)
        self._region = region
        self.resident_bytes += region.resident_bytes

    def list_resources(self) -> list[ResourcePath]:
        return [*self.inner.list_resources(), *self._region.list_resources()]

    def compute_version(self, written: Sequence[str] = ()) -> str | None:
        versions = [source.compute_version(written) for source in (self.inner, self._region)]
        return None if None in versions else ascii([*versions, self._region.volume.dataset])

    def verify_integrity(self) -> None:
        self.inner.verify_integrity()
        with add_error_context(str(self._region.location), "read it"):
            self._region.snapshot.verify_unchanged()
