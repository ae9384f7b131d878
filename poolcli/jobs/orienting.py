"""Applies --orient to a source, so that each chunk or stream is still decoded once."""

from contextlib import ExitStack
from math import prod

import numpy as np

from poolcli.engine.planning.resources import get_planner_config
from poolcli.engine.scratch import RandomAccessSource, ScratchCopier
from poolcli.formats.adapters import RearrangedSource
from poolcli.formats.base import Source, StoredChunks
from poolcli.jobs.inputs import MainInput, replace_metadata
from poolcli.model.boxes import AxisMapping, Shape
from poolcli.model.volume import VolumeMetadata

_MAX_FLIPPED_READ_BLOCKS = 2  # a stream is flipped in memory if that takes no more than this many read blocks


def orient_input(
    main_input: MainInput, mapping: AxisMapping, copier: ScratchCopier, exit_stack: ExitStack
) -> MainInput:
    """Return `main_input` with its spatial axes permuted and flipped by `mapping`, and named x, y and z.

    A stream that would be read backward is copied by `copier` at the first read. `exit_stack` closes that copy.
    """
    source = main_input.source
    volume = source.volume.reorient_grid(mapping)
    voxel_mapping = mapping.drop_singleton_flips(source.volume.shape)
    if source.is_sequential and voxel_mapping.flipped_axes:
        block_bytes = prod(_get_flipped_block_shape(source, voxel_mapping)) * volume.dtype.itemsize
        if block_bytes > _MAX_FLIPPED_READ_BLOCKS * get_planner_config().stream_read_block_bytes:
            source = RandomAccessSource(source, copier, exit_stack)
    replaced_spacings = {
        _get_oriented_name(name, source.volume, volume, mapping): spacing
        for name, spacing in main_input.replaced_spacings.items()
    }
    if voxel_mapping.is_identity:
        source = replace_metadata(source, volume)
    else:
        source = _OrientedSource(source, voxel_mapping, volume)
    return main_input._replace(source=source, orientation=mapping, replaced_spacings=replaced_spacings)


def _get_oriented_name(name: str, before: VolumeMetadata, after: VolumeMetadata, mapping: AxisMapping) -> str:
    """Return the name in `after` of the axis that `before` calls `name`, or `name` if there is no such axis."""
    for axis, view_axis in enumerate(mapping.view_axes):
        if view_axis is not None and before.format_axis(axis) == name:
            return after.format_axis(view_axis)
    return name


def _get_flipped_block_shape(stream: Source, mapping: AxisMapping) -> Shape:
    """Return the smallest box of `stream` that is whole along each axis that `mapping` flips, and each faster one."""
    order = stream.volume.storage_order
    whole_axes = order[min(map(order.index, mapping.flipped_axes)) :]
    chunk_shape = stream.chunks or (1,) * len(order)
    return tuple(length if axis in whole_axes else chunk_shape[axis] for axis, length in enumerate(stream.volume.shape))


class _OrientedSource(RearrangedSource):
    """A rearranged source whose chunks follow the flips, so that the engine can read it without a scratch copy."""

    def __init__(self, inner: Source, mapping: AxisMapping, volume: VolumeMetadata | None = None) -> None:
        super().__init__(inner, mapping, volume)
        if inner.is_sequential and mapping.flipped_axes:
            self.chunks = mapping.map_values(_get_flipped_block_shape(inner, mapping), 1)
        elif inner.chunks and mapping.flipped_axes:
            offsets = list(inner.chunk_offset or [0] * len(inner.chunks))
            for axis in mapping.flipped_axes:
                offsets[axis] = -(offsets[axis] + inner.volume.shape[axis]) % inner.chunks[axis]
            self.chunk_offset = mapping.map_values(offsets, 0)

    def list_stored_chunks(self) -> StoredChunks | None:
        """Return the cells of a grid that starts at the view's voxel 0 and that a stored chunk overlaps."""
        stored = self.inner.list_stored_chunks()
        if stored is None:
            return None
        indices = stored.indices
        for axis in self.axis_mapping.flipped_axes:
            full_chunk_count, remainder = divmod(self.inner.volume.shape[axis], stored.chunks[axis])
            indices = indices.copy()
            indices[:, axis] = full_chunk_count - 1 - indices[:, axis]
            if remainder:  # each chunk extends into the next cell
                next_indices = indices.copy()
                next_indices[:, axis] += 1
                indices = np.unique(np.concatenate([indices[indices[:, axis] >= 0], next_indices]), axis=0)
        stored_axes = list(self.axis_mapping.map_values(range(indices.shape[1]), 0))
        return StoredChunks(indices[:, stored_axes], self.axis_mapping.map_values(stored.chunks, 1), stored.fill)
