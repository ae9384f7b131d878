"""Chooses the chunks of a lazy result, so that each task has a bounded input and the graph grows linearly."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask
from dask.utils import parse_bytes

from poolcli.model.geometry import Geometry
from poolcli.model.windows import AxisWindows, ceil_div

type Chunks = tuple[tuple[int, ...], ...]  # for each axis, the length of each chunk

_TARGET_TASK_BYTES = 2**21  # of input
_MIN_TASK_COUNT = 32  # that remain when small chunks are grouped
_MIN_CUBE_SIDE = 32  # voxels; of the input chunks of an oblique grid


class ChunkPlan(NamedTuple):
    """How an operation is divided into tasks."""

    first_input: Any  # the dask array, rechunked if necessary
    output_chunks: Chunks
    split_axes: tuple[int, ...] = ()  # along these, each input chunk gives a state of partial windows


def list_chunk_edges(lengths: Sequence[int]) -> list[int]:
    """Return the start of each chunk of `lengths`, and then the stop of the last."""
    return list(accumulate(lengths, initial=0))


def find_chunk_range(edges: Sequence[int], voxel_range: range) -> range:
    """Return the indices of the chunks between `edges` that overlap `voxel_range`."""
    if not voxel_range:
        return range(0)
    return range(bisect_right(edges, voxel_range.start) - 1, bisect_left(edges, voxel_range.stop))


def plan_chunks(array: Any, geometry: Geometry, can_split_windows: bool) -> ChunkPlan:
    """Return the plan for `geometry` over the dask `array`.

    Windows stay whole unless the input of a task would exceed dask's `array.chunk-size`. They are then split if
    `can_split_windows`, and otherwise the other axes get shorter chunks.
    """
    if not geometry.is_axis_aligned:
        return _plan_oblique_chunks(array, geometry)
    output_chunks = _choose_output_chunks(array, geometry)
    long_axes = tuple(
        axis
        for axis, (windows, chunk_length) in enumerate(zip(geometry.windows, array.chunksize, strict=True))
        if windows.get_max_input_length(1) > chunk_length and (windows.window_count == 1 or windows.halo <= 1)
    )
    input_shape = geometry.get_max_input_shape(tuple(map(max, output_chunks)))
    if not long_axes or math.prod(input_shape) * array.itemsize <= parse_bytes(dask.config.get("array.chunk-size")):
        return ChunkPlan(array, output_chunks)
    if can_split_windows:
        return ChunkPlan(array, output_chunks, long_axes)
    array = array.rechunk([input_shape[axis] if axis in long_axes else "auto" for axis in range(array.ndim)])
    return ChunkPlan(array, _choose_output_chunks(array, geometry))


def _choose_output_chunks(array: Any, geometry: Geometry) -> Chunks:
    """Return an output chunk for each chunk of `array`, or for a group where many small ones are downsampled.

    Scheduling a task takes longer than pooling a small chunk. No output chunk grows beyond the input's by this.
    """
    chunk_bytes = math.prod(array.chunksize) * array.itemsize
    max_group_size = min(_TARGET_TASK_BYTES // chunk_bytes, array.npartitions // _MIN_TASK_COUNT)
    group_shape = [1] * array.ndim
    for axis, windows in enumerate(geometry.windows):
        group_shape[axis] = max(
            1, min(int(windows.scale), array.numblocks[axis], max_group_size // math.prod(group_shape))
        )
    return tuple(map(_align_output_chunks, geometry.windows, array.chunks, group_shape, strict=True))


def _align_output_chunks(windows: AxisWindows, input_lengths: Sequence[int], group_length: int) -> tuple[int, ...]:
    """Return the output chunks along one axis: each has the windows whose centers are in `group_length` input chunks.

    Chunks are merged until each is as long as the halo on one side, and divided if they exceed the input's.
    """
    min_length = max(1, math.ceil(windows.halo / 2 / windows.scale))
    max_length = max(*input_lengths, 2 * min_length)
    edges = [0]
    for input_edge in list_chunk_edges(input_lengths)[group_length:-1:group_length]:
        edge = math.ceil((input_edge - 0.5 - windows.shift) / windows.scale)
        if edges[-1] + min_length <= edge < windows.window_count:
            edges.append(edge)
    lengths: list[int] = []
    for start, stop in pairwise([*edges, windows.window_count]):
        lengths += _divide_length(stop - start, max_length)
    return tuple(lengths)


def _divide_length(length: int, max_length: int) -> tuple[int, ...]:
    """Return the fewest lengths of at most `max_length` that add up to `length`, all equal but the last."""
    part_length = ceil_div(length, ceil_div(length, max_length))
    return tuple(min(part_length, length - start) for start in range(0, length, part_length))


def _plan_oblique_chunks(array: Any, geometry: Geometry) -> ChunkPlan:
    """Return a plan with cubic chunks along the pooled axes, of which an oblique box intersects only a few.

    If the input is read on demand, any output may need any voxel, so it has one chunk along those axes.
    """
    axes = geometry.pooled_axes
    side = max(_MIN_CUBE_SIDE, round(math.prod(array.chunksize[axis] for axis in axes) ** (1 / len(axes))))
    array = array.rechunk(dict.fromkeys(axes, -1 if geometry.reads_on_demand else side))
    output_side = side
    while output_side > 1 and not geometry.reads_on_demand:
        output_shape = tuple(min(output_side, length) for length in geometry.output_shape)
        if max(geometry.get_max_input_shape(output_shape)[axis] for axis in axes) <= 2 * side:
            break
        output_side //= 2
    output_chunks = tuple(
        _divide_length(length, output_side) if axis in axes else tuple(filter(None, array.chunks[axis]))
        for axis, length in enumerate(geometry.output_shape)
    )
    return ChunkPlan(array, output_chunks)
