"""Reads small samples of a volume in one forward pass: points, slices, and the center of the foreground."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from poolcli.engine.readers import read_box
from poolcli.engine.scratch import iter_read_boxes
from poolcli.formats.base import Source
from poolcli.model.boxes import (
    Array,
    Box,
    compute_grid_shape,
    compute_slab_shape,
    get_box_shape,
    get_cell_box,
    make_full_box,
    make_slices,
    split_box,
    split_on_grid,
)
from poolcli.model.volume import VolumeMetadata
from poolcli.storage.paths import is_url

MAX_SLICE_LENGTH = 384  # voxels along each axis; a longer slice is subsampled
MAX_SEARCHED_VOXELS = 2**32  # finding the foreground of more would take minutes

_BLOCK_VOXELS = 2**17  # few enough for a scan to stop early, and for its temporary arrays to fit the CPU cache
_MAX_CANDIDATE_COUNT = 2**18
_SUBSAMPLING_FACTOR = 3  # not 2, since row lengths are often powers of two


class _PointGroup(NamedTuple):
    """The points of one NumPy index that lie in one block."""

    axis_indices: Sequence[Array]  # the whole index, with an array for each axis
    point_offsets: Array  # flat offsets into those arrays and into `result`
    result: Array


def read_points(source: Source, point_sets: Sequence[Sequence[Array | int]]) -> list[Array]:
    """Return the values at each of `point_sets`, a NumPy advanced index. It reads only the blocks with a point."""
    shape = source.volume.shape
    order = source.volume.storage_order
    block_shape = get_box_shape(next(iter_read_boxes(source)))
    block_counts = compute_grid_shape(shape, block_shape)
    stored_block_counts = [block_counts[axis] for axis in order]
    results = []
    groups_by_block: dict[int, list[_PointGroup]] = defaultdict(list)
    for point_set in point_sets:
        axis_indices = np.broadcast_arrays(*point_set)
        result = np.empty(axis_indices[0].shape, source.volume.dtype)
        results.append(result)
        block_indices = [axis_indices[axis] // block_shape[axis] for axis in order]
        block_numbers = np.ravel_multi_index(block_indices, stored_block_counts).reshape(-1)
        sorted_offsets = np.argsort(block_numbers, kind="stable")
        group_starts = np.flatnonzero(np.diff(block_numbers[sorted_offsets])) + 1
        for point_offsets in np.split(sorted_offsets, group_starts):
            block_number = int(block_numbers[point_offsets[0]])
            groups_by_block[block_number].append(_PointGroup(axis_indices, point_offsets, result))
    for block_number in sorted(groups_by_block):
        stored_block_index = map(int, np.unravel_index(block_number, stored_block_counts))
        block_index = dict(zip(order, stored_block_index, strict=True))
        box = get_cell_box([block_index[axis] for axis in range(len(shape))], block_shape, shape)
        values = read_box(source, box)
        for group in groups_by_block[block_number]:
            local_indices = tuple(
                indices.flat[group.point_offsets] - index_range.start
                for indices, index_range in zip(group.axis_indices, box, strict=True)
            )
            group.result.flat[group.point_offsets] = values[local_indices]
    return results


def get_center_voxel(volume: VolumeMetadata) -> list[int]:
    """Return the index of the middle of each spatial axis."""
    return [volume.shape[axis] // 2 for axis in volume.spatial_axes]


def _make_slice_index(
    volume: VolumeMetadata, fixed_indices: Mapping[int, int], channel_axis: int | None
) -> list[Array]:
    """Return the NumPy advanced index of one slice of `read_slices`."""
    indices = []
    for axis, length in enumerate(volume.shape):
        is_sampled = axis in (*volume.spatial_axes, channel_axis) and axis not in fixed_indices
        sample_count = min(length, MAX_SLICE_LENGTH) if is_sampled else 1
        if sample_count > 1:
            axis_indices = ((np.arange(sample_count) + 0.5) * (length / sample_count)).astype(int)
        else:
            axis_indices = np.array(fixed_indices.get(axis, 0))
        broadcast_shape = [sample_count if other_axis == axis else 1 for other_axis in range(len(volume.shape))]
        indices.append(axis_indices.reshape(broadcast_shape))
    return indices


def read_slices(
    source: Source, volume: VolumeMetadata, slices: Iterable[Mapping[int, int]], channel_axis: int | None
) -> list[Array]:
    """Return the values of `slices`, with all axes of `volume` and at most `MAX_SLICE_LENGTH` voxels along each.

    Each slice has the index on each spatial axis that it does not span. `channel_axis` is read whole, and the other
    non-spatial axes at index 0. `volume` describes `source`, which may itself have no axis names.
    """
    return read_points(source, [_make_slice_index(volume, fixed_indices, channel_axis) for fixed_indices in slices])


def iter_small_blocks(source: Source, box: Box) -> Iterator[tuple[Box, Array]]:
    """Yield blocks that cover `box`, with their values. It reads ahead only by a chunk, or a request to a server."""
    order = source.volume.storage_order
    block_shape = compute_slab_shape(get_box_shape(box), order, _BLOCK_VOXELS)
    has_costly_reads = source.chunks or (is_url(source.location.path) and not source.is_sequential)
    read_shape = get_box_shape(next(iter_read_boxes(source))) if has_costly_reads else block_shape
    for outer_box in split_on_grid(box, read_shape, order):
        values = source.get_view(outer_box)
        if values is None:
            values = read_box(source, outer_box)
        for block_box in split_box(outer_box, compute_slab_shape(values.shape, order, _BLOCK_VOXELS), order):
            yield block_box, values[make_slices(block_box, outer_box)]


class ForegroundSampler:
    """Collects the positions of a bounded, regular sample of the non-zero voxels of `volume`."""

    def __init__(self, volume: VolumeMetadata) -> None:
        self._volume = volume
        self._samples = [np.empty((0, len(volume.spatial_axes)), np.intp)]
        self._stride = 1
        self._foreground_count = 0

    def add_block(self, box: Box, values: Array) -> None:
        """Sample the foreground of `values`, the voxels of `box`."""
        order = self._volume.storage_order
        stored_values = values.transpose(order)
        is_foreground = stored_values != 0
        if values.dtype.kind == "f":
            is_foreground &= ~np.isnan(stored_values)
        block_count = int(np.count_nonzero(is_foreground))
        if not block_count:
            return
        while (self._foreground_count + block_count) // self._stride > _MAX_CANDIDATE_COUNT:
            self._samples = [np.concatenate(self._samples)[::_SUBSAMPLING_FACTOR]]
            self._stride *= _SUBSAMPLING_FACTOR
        offsets = np.flatnonzero(is_foreground)[-self._foreground_count % self._stride :: self._stride]
        indices = dict(zip(order, np.unravel_index(offsets, stored_values.shape), strict=True))
        self._samples.append(np.column_stack([indices[axis] + box[axis].start for axis in self._volume.spatial_axes]))
        self._foreground_count += block_count

    def find_center(self) -> Array | None:
        """Return the spatial indices of the sampled voxel nearest to the centroid of all, or None if there is none.

        Unlike the centroid, it is inside a lesion even if there are two.
        """
        if not self._foreground_count:
            return None
        candidates = np.concatenate(self._samples)
        distances = np.linalg.norm(candidates - candidates.mean(axis=0), axis=1)
        center: Array = candidates[distances.argmin()]
        return center


def find_foreground_center(source: Source) -> Array | None:
    """Return the spatial indices of a central non-zero voxel; None if there is none, or `source` is too large."""
    volume = source.volume
    if math.prod(volume.shape) > MAX_SEARCHED_VOXELS:
        return None
    sampler = ForegroundSampler(volume)
    for box, values in iter_small_blocks(source, make_full_box(volume.shape)):
        sampler.add_block(box, values)
    return sampler.find_center()
