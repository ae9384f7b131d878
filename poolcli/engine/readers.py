"""Reads the input box of each step, decoding every stored chunk once."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice
from math import prod
from typing import NamedTuple, cast

import numpy as np

from poolcli.engine.planning.resources import ReadProfile
from poolcli.engine.traversal import Step
from poolcli.errors import add_error_context
from poolcli.formats.base import Source
from poolcli.model.boxes import (
    Array,
    Box,
    CellIndex,
    allocate_array,
    append_full_axes,
    collapse_broadcast_axes,
    find_cell_ranges,
    get_box_shape,
    intersect_boxes,
    invert_permutation,
    iter_product,
    make_full_box,
    make_slices,
)


def read_box(source: Source, box: Box, out: Array | None = None) -> Array:
    """Return the voxels of `box`, in a new array unless `out` is given. Errors name `source`."""
    if out is None:
        out = allocate_array(get_box_shape(box), source.volume.dtype, source.volume.storage_order)
    with add_error_context(str(source.location), "read it"):
        try:
            if out.size:
                source.read_box(box, out)
        except Exception:
            # A file that is being modified can look corrupt; report the modification.
            source.snapshot.verify_unchanged()
            raise
    return out


class BlockReader:
    """Reads each step's box separately, into a buffer that each thread reuses.

    An input with more axes than the job, such as an index map of coordinates, is read whole along those.
    An axis of length 1, such as a mask's time axis, is broadcast to every step.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._thread_state = threading.local()

    def _get_thread_buffer(self, box: Box) -> Array:
        """Return an array of the shape of `box`, in the source's storage order, backed by this thread's buffer."""
        volume = self.source.volume
        stored_shape = [len(box[axis]) for axis in volume.storage_order]
        voxel_count = prod(stored_shape)
        state = self._thread_state
        if getattr(state, "capacity", -1) < voxel_count:
            state.capacity = voxel_count
            state.buffer = None  # freed first, so that the old and new buffers never coexist
            state.buffer = np.empty(voxel_count, volume.dtype)
        buffer: Array = (
            state.buffer[:voxel_count].reshape(stored_shape).transpose(invert_permutation(volume.storage_order))
        )
        return buffer

    def request_input(self, step: Step) -> Callable[[], Array]:
        """Return a function that gives the voxels of `step`. Steps must be requested in traversal order.

        Any thread may call the function. That thread's next step may overwrite the array.
        """
        shape = self.source.volume.shape
        box = collapse_broadcast_axes(append_full_axes(step.input_box, shape), shape)

        def fetch_input() -> Array:
            view = self.source.get_view(box)
            return read_box(self.source, box, self._get_thread_buffer(box)) if view is None else view

        return fetch_input

    def wait_for_reads(self) -> None:
        """Block until no read is in progress, so that the source can be verified."""


class _OnDemandArray:
    """A whole source that reads the voxels of a tuple of slices, without steps, when it is indexed."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.shape = source.volume.shape

    def __getitem__(self, slices: tuple[slice, ...]) -> Array:
        box = tuple(range(axis_slice.start, axis_slice.stop) for axis_slice in slices)
        view = self.source.get_view(box)
        return read_box(self.source, box) if view is None else view


class OnDemandReader(BlockReader):
    """A reader for an input whose boxes the operation chooses. Its source must have random access."""

    def request_input(self, step: Step) -> Callable[[], Array]:
        return lambda: cast(Array, _OnDemandArray(self.source))


class _ReadBlock(NamedTuple):
    block_index: CellIndex  # in the grid of read blocks
    box: Box
    voxels: Future[Array]


class CachingBlockReader(BlockReader):
    """A reader for steps that share read blocks. It caches each block until no later step needs it.

    At most `max_cached_count` blocks are cached. From a stream, `read_ahead_count` more are read in advance, so that
    decompression need not pause while steps process the cached ones. Reads run on `read_executor`.
    """

    def __init__(self, source: Source, max_cached_count: int, read_ahead_count: int, read_executor: Executor) -> None:
        super().__init__(source)
        profile = ReadProfile.from_source(source)
        self._max_cached_count = max_cached_count
        self._read_ahead_count = read_ahead_count
        self._read_executor = read_executor
        self._block_shape = profile.block_shape
        self._block_offsets = [profile.get_block_offset(axis) for axis in range(len(profile.shape))]
        self._cached_blocks: dict[CellIndex, _ReadBlock] = {}  # oldest first
        self._read_ahead_blocks: deque[_ReadBlock] = deque()
        self._unread_stream_indices = self._iter_block_indices(make_full_box(profile.shape))

    def _iter_block_indices(self, box: Box) -> Iterator[CellIndex]:
        """Yield the index of each read block that `box` overlaps, in storage order."""
        shifted_box = tuple(
            range(voxel_range.start + offset, voxel_range.stop + offset)
            for voxel_range, offset in zip(box, self._block_offsets, strict=True)
        )
        return iter_product(find_cell_ranges(shifted_box, self._block_shape), self.source.volume.storage_order)

    def _submit_read(self, block_index: CellIndex) -> _ReadBlock:
        axes = zip(block_index, self._block_shape, self._block_offsets, self.source.volume.shape, strict=True)
        box = tuple(
            range(max(index * block_length - offset, 0), min((index + 1) * block_length - offset, axis_length))
            for index, block_length, offset, axis_length in axes
        )
        return _ReadBlock(block_index, box, self._read_executor.submit(read_box, self.source, box))

    def _pop_next_stream_block(self) -> _ReadBlock:
        """Return the next block of a stream, after refilling the read-ahead queue."""
        missing_count = 1 + self._read_ahead_count - len(self._read_ahead_blocks)
        self._read_ahead_blocks.extend(map(self._submit_read, islice(self._unread_stream_indices, missing_count)))
        return self._read_ahead_blocks.popleft()

    def _get_block(self, block_index: CellIndex) -> _ReadBlock:
        """Return a block from the cache, reading it first if necessary. A stream is read up to that block."""
        while block_index not in self._cached_blocks:
            block = self._pop_next_stream_block() if self.source.is_sequential else self._submit_read(block_index)
            self._cached_blocks[block.block_index] = block
            if len(self._cached_blocks) > self._max_cached_count:
                oldest_block = self._cached_blocks.pop(next(iter(self._cached_blocks)))
                if self.source.is_sequential:
                    # Even if no step uses the block, its error must surface and pending reads must not accumulate.
                    oldest_block.voxels.result()
        return self._cached_blocks[block_index]

    def wait_for_reads(self) -> None:
        for block in (*self._cached_blocks.values(), *self._read_ahead_blocks):
            block.voxels.result()

    def request_input(self, step: Step) -> Callable[[], Array]:
        input_box = step.input_box
        blocks = [self._get_block(block_index) for block_index in self._iter_block_indices(input_box)]
        for block in blocks:
            bounds = zip(block.box, step.next_read_start, strict=True)
            if all(voxel_range.stop <= next_start for voxel_range, next_start in bounds):
                self._cached_blocks.pop(block.block_index, None)

        def fetch_input() -> Array:
            if len(blocks) == 1:
                return blocks[0].voxels.result()[make_slices(input_box, blocks[0].box)]
            out = self._get_thread_buffer(input_box)
            while blocks:
                block = blocks.pop(0)  # so that its memory can be freed as soon as it has been copied
                overlap = intersect_boxes(block.box, input_box)
                out[make_slices(overlap, input_box)] = block.voxels.result()[make_slices(overlap, block.box)]
            return out

        return fetch_input
