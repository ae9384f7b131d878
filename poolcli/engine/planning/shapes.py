"""Chooses the shapes of steps, tiles and default output chunks. Chunk shapes never depend on memory or threads."""

from collections.abc import Callable, Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from poolcli.engine.planning.memory import GridCost
from poolcli.engine.planning.resources import (
    STEP_OVERHEAD_BYTES,
    ReadProfile,
    WriteProfile,
    compute_common_chunk_shape,
    count_contiguous_runs,
    get_planner_config,
    sum_item_sizes,
)
from poolcli.engine.traversal import Tiling
from poolcli.kernels.cpu.schedule import MAX_CHANNEL_COUNT
from poolcli.model.boxes import AxisOrder, Shape, compute_slab_shape, replace_item
from poolcli.model.geometry import Geometry
from poolcli.model.windows import ceil_div

# Costs, as the bytes that could be moved in the same time.
_SYSTEM_CALL_COST = 16 * 1024  # one read or write call
_ROW_COPY_COST = 16  # copying one row out of a decoded chunk
_SHARED_CHUNK_COST = 1 / 4  # each byte of the chunks that a step overlaps, which neighboring steps mostly share
# Beyond the target size, a step doubles only if that reduces its cost per output to this fraction.
_MAX_DOUBLING_COST_RATIO = 0.88

_CHUNK_SIZE_TOLERANCE = 1.5  # a chunk may be this many times the default size, rather than much smaller
_MAX_ALIGNED_CHUNK_FACTOR = 4  # times the default size, for a chunk that aligns with the input's chunks
_MAX_BUFFERED_VOXELS = 2**21  # of results that wait for a stream to complete their layer of chunks


class PlanRequest(NamedTuple):
    """The planner's input for a job with one output grid."""

    geometry: Geometry
    inputs: Sequence[ReadProfile]
    outputs: Sequence[WriteProfile]
    estimate_cost: Callable[[Tiling], GridCost]
    partial_state_bytes: int = 0  # per window that spans several steps; 0 if windows cannot be split
    fixed_tile: Mapping[int, int] = {}  # the tile lengths that the user fixed, by axis
    reads_all_voxels: bool = False  # including those that lie in no window

    @property
    def first_input(self) -> ReadProfile:
        """The input whose storage order the steps follow."""
        return self.inputs[0]

    @property
    def has_sequential_output(self) -> bool:
        """Whether any output can only be written forward."""
        return any(output.is_sequential for output in self.outputs)


def get_min_step_shape(geometry: Geometry, order: AxisOrder) -> list[int]:
    """Return the smallest step, in outputs. Short trailing axes stay whole: kernels treat them as pixel channels."""
    step_shape = [1] * len(order)
    channel_count = 1
    for axis in reversed(order):
        windows = geometry.windows[axis]
        channel_count *= windows.input_length
        if channel_count > MAX_CHANNEL_COUNT or windows.window_count > MAX_CHANNEL_COUNT:
            break
        step_shape[axis] = windows.window_count
    return step_shape


def choose_tiling(
    request: PlanRequest, max_step_bytes: int, reorders_outputs: bool, forces_partial_windows: bool
) -> Tiling:
    """Return a tiling whose steps hold at most `max_step_bytes`, unless a single window is larger.

    `forces_partial_windows` splits any such window. With `reorders_outputs`, forward-only outputs go through a
    scratch file and so do not constrain the tile shape.
    """
    shape = request.geometry.output_shape
    order = request.first_input.order
    chunk_shape = compute_common_chunk_shape(request.outputs)
    max_window_bytes = max_step_bytes if forces_partial_windows else get_planner_config().max_whole_window_bytes
    split_axes = _choose_split_axes(request, max_window_bytes, forces_partial_windows)
    step_range = _get_step_range(request, chunk_shape, split_axes)
    smallest_tiling = Tiling(
        geometry=request.geometry,
        order=order,
        column_shape=shape,
        tile_shape=shape,
        step_shape=tuple(step_range.min_shape),
        split_axes=split_axes,
        reads_all_voxels=request.reads_all_voxels,
    )
    tiling = _grow_step(request, smallest_tiling, step_range, max_step_bytes)

    min_tile_shape = _choose_min_tile_shape(request, tiling, max_step_bytes)
    tile_shape = [
        min(axis_length, ceil_div(tile_length, chunk_length) * chunk_length)
        for axis_length, tile_length, chunk_length in zip(shape, min_tile_shape, chunk_shape, strict=True)
    ]
    for output in request.outputs:
        if output.is_sequential and not reorders_outputs:
            tile_shape = _expand_tile_for_sequential_output(tile_shape, shape, output.order, order)
    return tiling._replace(tile_shape=tuple(tile_shape))


class _StepRange(NamedTuple):
    """The step lengths that are allowed on each axis."""

    min_shape: list[int]
    max_shape: list[int]
    unit_shape: list[int]  # a growing step passes through these lengths, which align with chunks or read blocks


def _get_step_range(request: PlanRequest, output_chunks: Shape, split_axes: Sequence[int]) -> _StepRange:
    geometry = request.geometry
    first_input = request.first_input
    block_shape = first_input.block_shape
    min_shape = get_min_step_shape(geometry, first_input.order)
    max_shape = list(geometry.output_shape)
    unit_shape = list(output_chunks)
    for axis, windows in enumerate(geometry.windows):
        if axis in split_axes:
            min_shape[axis] = unit_shape[axis] = block_shape[axis]
            max_shape[axis] = windows.get_max_input_length(1)
        elif axis in request.fixed_tile:
            min_shape[axis] = max_shape[axis] = max(min_shape[axis], min(max_shape[axis], request.fixed_tile[axis]))
        elif first_input.needs_decoding and output_chunks[axis] == 1 and windows.denominator == 1:
            unit_shape[axis] = block_shape[axis] // gcd(block_shape[axis], windows.step)
    return _StepRange(min_shape, max_shape, unit_shape)


def _choose_split_axes(request: PlanRequest, max_window_bytes: int, is_forced: bool) -> tuple[int, ...]:
    """Return the axes, slowest first, along which a window is split so that a part fits in `max_window_bytes`."""
    if not request.partial_state_bytes:
        return ()
    first_input = request.first_input
    all_windows = request.geometry.windows
    block_shape = first_input.block_shape
    read_shape = [
        max(windows.get_max_input_length(1), length) for windows, length in zip(all_windows, block_shape, strict=True)
    ]
    split_axes = []
    for position, axis in enumerate(first_input.order):
        windows = all_windows[axis]
        if windows.get_max_input_length(1) <= block_shape[axis]:
            continue
        resident_shape = list(read_shape)
        if first_input.is_sequential:  # a stream yields whole planes
            for faster_axis in first_input.order[position + 1 :]:
                resident_shape[faster_axis] = all_windows[faster_axis].input_length
        # Heavily overlapping windows would repeat their shared work for each part.
        is_split_efficient = windows.max_tap_count > MAX_CHANNEL_COUNT and (
            windows.window_count == 1 or windows.span <= 2 * windows.step
        )
        if prod(resident_shape) * first_input.item_size > max_window_bytes and (is_split_efficient or is_forced):
            split_axes.append(axis)
            read_shape[axis] = block_shape[axis]
    return tuple(split_axes)


def _choose_min_tile_shape(request: PlanRequest, tiling: Tiling, max_state_bytes: int) -> list[int]:
    """Return the shape of the outputs that a step contributes to. That is usually the step shape."""
    geometry = request.geometry
    split_axes = tiling.split_axes
    tile_shape = list(_extend_oblique_tile(request, tiling.step_shape))
    for axis in split_axes:
        # Overlapping windows share each partial read, as many of them as have room for their states.
        windows = geometry.windows[axis]
        cross_section = prod(
            length for other_axis, length in enumerate(tile_shape) if other_axis not in split_axes or other_axis < axis
        )
        max_window_count = max_state_bytes // (cross_section * request.partial_state_bytes)
        overlapping_count = ceil_div(windows.span, windows.step)
        tile_shape[axis] = request.fixed_tile.get(axis, max(1, min(overlapping_count, max_window_count)))
    if request.first_input.is_sequential and split_axes:
        # The stream passes through every window of a plane before any of them is complete.
        for axis in tiling.order[tiling.order.index(split_axes[0]) + 1 :]:
            tile_shape[axis] = geometry.output_shape[axis]
    return tile_shape


class _StepEstimate(NamedTuple):
    cost_per_output: float  # as the bytes that could be moved in the same time
    resident_bytes: int


def _extend_oblique_tile(request: PlanRequest, step_shape: Sequence[int]) -> Shape:
    """Return `step_shape`, but with whole rows if the grid is oblique and an output is written row by row.

    The input box of a long, oblique step is mostly unused. So compact steps are collected into a tile of whole rows.
    """
    geometry = request.geometry
    has_row_output = not all(output.chunks or output.takes_summaries for output in request.outputs)
    if geometry.is_axis_aligned or request.fixed_tile or not has_row_output:
        return tuple(step_shape)
    row_axis = request.first_input.order[-1]
    return replace_item(tuple(step_shape), row_axis, geometry.output_shape[row_axis])


def count_intermediate_bytes(tiling: Tiling) -> int:
    """Return the size of the results between the operations of one step. Partial windows have no halo to repeat."""
    return 0 if tiling.split_axes else tiling.geometry.count_intermediate_bytes(tiling.step_shape)


def _estimate_step(request: PlanRequest, tiling: Tiling) -> _StepEstimate:
    """Return the time and memory of one step of `tiling`."""
    first_input = request.first_input
    read_shape = tiling.read_shape
    output_shape = [1 if axis in tiling.split_axes else length for axis, length in enumerate(tiling.step_shape)]
    bytes_per_output = request.partial_state_bytes if tiling.split_axes else sum_item_sizes(request.outputs)
    resident_bytes = prod(read_shape) * first_input.item_size + prod(output_shape) * bytes_per_output
    resident_bytes += count_intermediate_bytes(tiling)

    cost: float = resident_bytes + STEP_OVERHEAD_BYTES
    row_count = count_contiguous_runs(read_shape, first_input.shape, first_input.order)
    if first_input.chunks:
        lengths = zip(first_input.shape, read_shape, first_input.chunks, strict=True)
        decoded_voxels = prod(
            min(axis_length, ceil_div(read_length, chunk_length) * chunk_length)
            for axis_length, read_length, chunk_length in lengths
        )
        cost += decoded_voxels * first_input.item_size * _SHARED_CHUNK_COST + row_count * _ROW_COPY_COST
    else:
        cost += row_count * _SYSTEM_CALL_COST
    tile_shape = _extend_oblique_tile(request, output_shape)
    for output in request.outputs:
        if not output.chunks and not tiling.split_axes:
            run_count = count_contiguous_runs(tile_shape, request.geometry.output_shape, output.order)
            cost += run_count * _SYSTEM_CALL_COST * prod(output_shape) / prod(tile_shape)
    return _StepEstimate(cost / prod(tiling.step_shape), resident_bytes)


def _grow_step(request: PlanRequest, tiling: Tiling, step_range: _StepRange, max_step_bytes: int) -> Tiling:
    """Repeatedly double the step along the axis that saves most in halo, system calls or partly used chunks."""
    target_step_bytes = get_planner_config().target_step_bytes
    while True:
        current = _estimate_step(request, tiling)
        candidates: list[tuple[float, Tiling]] = []
        for axis in reversed(tiling.order):
            length = tiling.step_shape[axis]
            new_length = min(step_range.max_shape[axis], _get_next_step_length(length, step_range.unit_shape[axis]))
            if new_length <= length:
                continue
            candidate = tiling._replace(step_shape=replace_item(tiling.step_shape, axis, new_length))
            estimate = _estimate_step(request, candidate)
            if estimate.resident_bytes <= max_step_bytes:
                # Normalized to one doubling, so that a small final increase to a whole row counts in full.
                cost_ratio = (estimate.cost_per_output / current.cost_per_output) ** (length / (new_length - length))
                candidates.append((cost_ratio, candidate))
        if not candidates:
            return tiling
        best_ratio, best_tiling = min(candidates, key=lambda pair: pair[0])
        if current.resident_bytes >= target_step_bytes and best_ratio > _MAX_DOUBLING_COST_RATIO:
            return tiling
        tiling = best_tiling


def _get_next_step_length(length: int, unit_length: int) -> int:
    """Return roughly twice `length`, such that repeated calls pass through `unit_length` exactly."""
    next_length = unit_length
    while ceil_div(next_length, 2) > length:
        next_length = ceil_div(next_length, 2)
    return next_length if next_length > length else 2 * length


def _expand_tile_for_sequential_output(
    tile_shape: Sequence[int], shape: Shape, output_order: AxisOrder, input_order: AxisOrder
) -> list[int]:
    """Return the smallest shape that contains `tile_shape`, such that tiles are consecutive in a forward-only file."""
    expanded_shape = list(tile_shape)
    slowest_axis = next((axis for axis in output_order if tile_shape[axis] > 1), None)
    if slowest_axis is not None:
        for axis in output_order[output_order.index(slowest_axis) + 1 :]:
            expanded_shape[axis] = shape[axis]
    # Tiles are visited in `input_order`, so the axes that have several must come in the same order in the output.
    divided_axes = [axis for axis in output_order if expanded_shape[axis] < shape[axis]]
    while divided_axes != [axis for axis in input_order if axis in divided_axes]:
        fastest_axis = divided_axes.pop()
        expanded_shape[fastest_axis] = shape[fastest_axis]
    return expanded_shape


def _grow_chunk_shape(
    initial_shape: Sequence[int], shape: Shape, spatial_axes: Sequence[int], factor: int, fixed_axis: int | None = None
) -> Shape:
    """Multiply the shortest side of `initial_shape` by `factor` until the chunk has about the default size.

    Other axes grow only once `spatial_axes` span all of `shape`. `fixed_axis` never grows.
    """
    chunk_shape = list(initial_shape)
    max_voxels = _CHUNK_SIZE_TOLERANCE * get_planner_config().default_chunk_voxels
    other_axes = [axis for axis in range(len(shape)) if axis not in spatial_axes]
    for axes in (spatial_axes, other_axes):
        while prod(chunk_shape) * factor < max_voxels * (factor - 1):
            growable_axes = [axis for axis in reversed(axes) if chunk_shape[axis] < shape[axis] and axis != fixed_axis]
            if not growable_axes:
                break
            shortest_axis = min(growable_axes, key=lambda axis: chunk_shape[axis])
            chunk_shape[shortest_axis] = min(shape[shortest_axis], chunk_shape[shortest_axis] * factor)
    return tuple(chunk_shape)


def _align_with_input_chunks(geometry: Geometry, input_chunks: Shape, min_shape: Sequence[int]) -> list[int]:
    """Return the smallest output shape, at least `min_shape`, whose windows advance by whole `input_chunks`."""
    aligned_shape = []
    for windows, chunk_length, min_length in zip(geometry.windows, input_chunks, min_shape, strict=True):
        aligned_length = chunk_length // gcd(chunk_length, windows.step) if windows.denominator == 1 else 1
        aligned_shape.append(min(windows.window_count, max(min_length, aligned_length)))
    return aligned_shape


def choose_pooling_chunk_shape(geometry: Geometry, profile: ReadProfile, spatial_axes: Sequence[int]) -> Shape:
    """Return a near-cubic chunk shape for the output of `geometry`, aligned with the chunks of the input `profile`.

    If the input is a stream, the chunk is thinner along its slowest axis, which limits the results held in memory.
    """
    shape = geometry.output_shape
    order = profile.order
    initial_shape = get_min_step_shape(geometry, order)
    if profile.chunks:
        aligned_shape = _align_with_input_chunks(geometry, profile.chunks, initial_shape)
        max_voxels = _MAX_ALIGNED_CHUNK_FACTOR * get_planner_config().default_chunk_voxels
        initial_shape = list(compute_slab_shape(aligned_shape, order, max_voxels))
    chunk_shape = _grow_chunk_shape(initial_shape, shape, spatial_axes, 2)

    slowest_axis = next((axis for axis in order if chunk_shape[axis] > 1), None)
    if not profile.is_sequential or slowest_axis is None:
        return chunk_shape
    if profile.shape[slowest_axis] <= profile.block_shape[slowest_axis]:
        return chunk_shape
    plane_voxels = prod(shape[axis] for axis in order[order.index(slowest_axis) + 1 :])
    max_plane_count = max(1, _MAX_BUFFERED_VOXELS // plane_voxels)
    depth = 2 ** (max_plane_count.bit_length() - 1)
    if depth >= chunk_shape[slowest_axis]:
        return chunk_shape
    initial_shape[slowest_axis] = depth
    return _grow_chunk_shape(initial_shape, shape, spatial_axes, 2, fixed_axis=slowest_axis)


def choose_power_chunk_shape(
    geometry: Geometry, profile: ReadProfile, spatial_axes: Sequence[int], factor: int
) -> Shape:
    """Return a chunk shape whose sides are powers of `factor`, so that many pyramid levels' windows fit in a chunk."""
    return _grow_chunk_shape(get_min_step_shape(geometry, profile.order), geometry.output_shape, spatial_axes, factor)
