"""Whole-volume scans, and scratch files for inputs and outputs that cannot follow the order of a job's steps."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from poolcli.engine.planning.memory import (
    REORDERING_BYTES,
    TRANSPOSE_BLOCK_BYTES,
    choose_copy_step_shape,
    estimate_decoding_bytes,
)
from poolcli.engine.planning.resources import ReadProfile, count_contiguous_runs, get_planner_config
from poolcli.engine.readers import read_box
from poolcli.errors import add_error_context
from poolcli.formats.adapters import RearrangedSink, RearrangedSource, SourceAdapter
from poolcli.formats.arrays import ArraySource
from poolcli.formats.base import BlockEncoder, Sink, Source, is_all_fill, pad_chunk
from poolcli.formats.raw import RawArrayLayout, open_raw_source
from poolcli.model.boxes import (
    Array,
    AxisMapping,
    AxisOrder,
    Box,
    DType,
    Shape,
    allocate_array,
    compute_grid_shape,
    compute_slab_shape,
    find_cell_ranges,
    get_box_shape,
    get_cell_box,
    invert_permutation,
    make_full_box,
    make_slices,
    split_on_grid,
)
from poolcli.model.volume import MAX_RANK
from poolcli.runtime import system
from poolcli.runtime.concurrency import create_executor
from poolcli.storage.transaction import Transaction

_REORDERED_CHUNK_COPIES = 5  # a chunk as read from the scratch file, and on its way through an encoder


def iter_read_boxes(source: Source) -> Iterator[Box]:
    """Yield boxes that cover `source`, in an order and a size that it reads efficiently."""
    profile = ReadProfile.from_source(source)
    if profile.needs_decoding:
        box_shape = profile.block_shape
    else:
        box_shape = compute_slab_shape(
            profile.shape, profile.order, get_planner_config().scan_slab_bytes // profile.item_size
        )
    return split_on_grid(make_full_box(profile.shape), box_shape, profile.order)


def create_scratch_array(
    shape: Shape, order: AxisOrder, dtype: DType, transaction: Transaction, anchor_path: str
) -> RawArrayLayout:
    """Create a zero-filled raw array file in `transaction`, in the scratch directory for the output `anchor_path`."""
    raw_array = RawArrayLayout(
        path=transaction.create_scratch_path(transaction.get_scratch_anchor(anchor_path)),
        offset=0,
        shape=shape,
        order=order,
        dtype=dtype,
        is_scratch=True,
    )
    raw_array.initialize_file()
    return raw_array


class ScratchCopier(NamedTuple):
    """Makes random-access copies of sources, in memory or in scratch files. Closing a copy frees its space."""

    transaction: Transaction
    anchor_path: str  # an output, in whose directory the scratch files are created
    thread_count: int
    is_shared: bool = False  # other processes read the copies, so each is a file that is not unlinked while open
    concurrent_copy_count: int = 1  # how many copies divide the allowance for in-memory copies
    spare_memory_bytes: int = 0  # raises that allowance; the caller accounts for it

    def copy_source(self, source: Source, order: AxisOrder) -> Source:
        """Decode `source` once, and return a copy that is stored in `order`, or in its own if the ranks differ."""
        profile = ReadProfile.from_source(source)
        if len(order) != len(profile.order):
            order = profile.order
        transposes_on_disk = profile.needs_transpose(order) and not self.fits_in_memory(source)
        with ExitStack() as exit_stack:
            # Flipping or transposing needs random access, so an encoded source is first copied as it is stored.
            if profile.needs_decoding and isinstance(source, RearrangedSource) and source.axis_mapping.flipped_axes:
                inner_copy = exit_stack.enter_context(self.copy_source(source.inner, source.inner.volume.storage_order))
                source = RearrangedSource(inner_copy, source.axis_mapping)
            elif profile.needs_decoding and transposes_on_disk:
                source = exit_stack.enter_context(self.copy_source(source, profile.order))
            profile = ReadProfile.from_source(source)
            if transposes_on_disk:
                step_shape = _choose_transpose_step_shape(profile, order)
            else:
                step_shape = choose_copy_step_shape(profile)
            if self.fits_in_memory(source):
                return self._copy_to_memory(source, order, step_shape)
            return self._copy_to_file(source, order, step_shape)

    def fits_in_memory(self, source: Source) -> bool:
        """Return whether a copy of `source` is an array instead of a file."""
        total_bytes = source.volume.nbytes * self.concurrent_copy_count
        max_bytes = max(self.spare_memory_bytes, get_planner_config().max_in_memory_copy_bytes)
        return total_bytes <= max_bytes and not self.is_shared

    def _copy_to_memory(self, source: Source, order: AxisOrder, step_shape: Shape) -> Source:
        volume = source.volume
        array = allocate_array(volume.shape, volume.dtype, order)

        def write_box(box: Box, values: Array) -> None:
            array[make_slices(box)] = values

        self._copy_boxes(source, step_shape, write_box)
        return ArraySource(array, replace(volume, storage_order=order), source.location)

    def _copy_to_file(self, source: Source, order: AxisOrder, step_shape: Shape) -> Source:
        volume = source.volume
        zero = np.zeros(())
        with add_error_context(self.anchor_path, "write a scratch file beside it"):
            raw_array = create_scratch_array(volume.shape, order, volume.dtype, self.transaction, self.anchor_path)

            def write_box(box: Box, values: Array) -> None:
                if not is_all_fill(values, zero):  # zeros stay holes in a sparse file
                    raw_array.write_box(box, values)

            self._copy_boxes(source, step_shape, write_box)
            copy = open_raw_source(source.location, raw_array)
        if not self.is_shared:
            system.remove_temporary_path(raw_array.path)
        return copy

    def _copy_boxes(self, source: Source, step_shape: Shape, write_box: BlockEncoder) -> None:
        """Read all of `source` in boxes of `step_shape`, and pass each to `write_box`, on any thread."""

        def copy_box(box: Box) -> None:
            write_box(box, read_box(source, box))

        with ExitStack() as exit_stack:
            workers = create_executor(1 if source.is_sequential else self.thread_count, exit_stack)
            boxes = split_on_grid(make_full_box(source.volume.shape), step_shape, source.volume.storage_order)
            list(workers.map(copy_box, boxes, buffersize=2 * self.thread_count))


class RandomAccessSource(SourceAdapter):
    """Gives random access to the stream `inner`, which `copier` decodes at the first read."""

    def __init__(self, inner: Source, copier: ScratchCopier, exit_stack: ExitStack) -> None:
        super().__init__(inner, inner.volume)
        profile = ReadProfile.from_source(inner)
        self.is_in_memory = copier.fits_in_memory(inner)
        self.is_sequential = False
        self.chunks = None
        self.read_bytes_per_voxel = 0
        self.resident_bytes += estimate_decoding_bytes(profile) + profile.block_bytes
        if self.is_in_memory:
            self.resident_bytes += inner.volume.nbytes
        else:
            self.scratch_bytes += inner.volume.nbytes
        self._copier = copier
        self._exit_stack = exit_stack
        self._lock = threading.Lock()
        self._copy: Source | None = None
        self._copy_error: Exception | None = None

    def _get_copy(self) -> Source:
        """Return the copy, and make it on the first call. A stream cannot be read again, so a failure is final."""
        with self._lock:
            if self._copy_error:
                raise self._copy_error
            if self._copy is None:
                try:
                    copy = self._copier.copy_source(self.inner, self.volume.storage_order)
                except Exception as error:
                    self._copy_error = error
                    raise
                self._copy = self._exit_stack.enter_context(copy)
            return self._copy

    def read_box(self, box: Box, out: Array) -> None:
        self._get_copy().read_box(box, out)

    def get_view(self, box: Box) -> Array | None:
        with add_error_context(str(self.location), "read it"):
            return self._get_copy().get_view(box)

    def make_opener(self) -> Callable[[], Source]:
        return self._get_copy().make_opener()


def _choose_transpose_step_shape(profile: ReadProfile, target_order: AxisOrder) -> Shape:
    """Return a box shape whose contiguous runs are long both in the input's order and in `target_order`."""
    shape = profile.shape
    step_shape = [1] * len(shape)
    while 2 * prod(step_shape) * profile.item_size <= TRANSPOSE_BLOCK_BYTES and tuple(step_shape) != shape:
        orders = (profile.order, target_order)
        fragmented_order = max(orders, key=lambda order: count_contiguous_runs(step_shape, shape, order))
        axis = next(axis for axis in reversed(fragmented_order) if step_shape[axis] < shape[axis])
        step_shape[axis] = min(shape[axis], 2 * step_shape[axis])
    return tuple(step_shape)


def iter_value_blocks(source: Source) -> Iterator[Array]:
    """Yield arrays that together contain every stored value of `source`, each at least once.

    A stream is opened a second time, so that the job's position in it does not move.
    """
    if stored_chunks := source.list_stored_chunks():
        yield stored_chunks.fill.reshape(1)
        for chunk_index in stored_chunks.indices:
            yield read_box(source, get_cell_box(chunk_index.tolist(), stored_chunks.chunks, source.volume.shape))
        return
    with ExitStack() as exit_stack:
        reader = exit_stack.enter_context(source.make_opener()()) if source.is_sequential else source
        for box in iter_read_boxes(reader):
            yield read_box(reader, box)


class _ChunkedScratchArray(NamedTuple):
    """A scratch file of whole chunks. Its raw array has the axes of the chunk grid, then those within a chunk."""

    raw_array: RawArrayLayout
    chunk_shape: Shape
    order: AxisOrder  # of both groups of axes

    def _permute_to_storage[Item](self, values: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(values[axis] for axis in self.order)

    def write_chunks(self, box: Box, values: Array) -> None:
        """Write `values`, whose `box` consists of whole chunks."""
        stored_chunk_shape = self._permute_to_storage(self.chunk_shape)
        for chunk_box in split_on_grid(box, self.chunk_shape):
            chunk = pad_chunk(values[make_slices(chunk_box, box)].transpose(self.order), stored_chunk_shape)
            file_box = self._permute_to_storage(find_cell_ranges(chunk_box, self.chunk_shape)) + make_full_box(
                chunk.shape
            )
            self.raw_array.write_box(file_box, chunk.reshape(get_box_shape(file_box)))

    def read_values(self, file_source: Source, box: Box) -> Array:
        """Read `box` from the open file. Along an axis where it spans several chunks, those are read whole."""
        rank = len(box)
        chunk_ranges = find_cell_ranges(box, self.chunk_shape)
        covered_ranges = []  # in the volume
        inner_ranges = []  # within each chunk
        for voxel_range, chunk_range, chunk_length in zip(box, chunk_ranges, self.chunk_shape, strict=True):
            if len(chunk_range) == 1:
                offset = voxel_range.start % chunk_length
                covered_ranges.append(voxel_range)
                inner_ranges.append(range(offset, offset + len(voxel_range)))
            else:
                covered_ranges.append(range(chunk_range.start * chunk_length, chunk_range.stop * chunk_length))
                inner_ranges.append(range(chunk_length))
        covered_box = tuple(covered_ranges)
        chunks = read_box(file_source, self._permute_to_storage(chunk_ranges) + self._permute_to_storage(inner_ranges))
        # Each grid axis is placed before its inner axis, so that reshaping joins the two.
        interleaved = chunks.transpose([axis for position in range(rank) for axis in (position, rank + position)])
        covered = interleaved.reshape(self._permute_to_storage(get_box_shape(covered_box))).transpose(
            invert_permutation(self.order)
        )
        return covered[make_slices(box, covered_box)]


class ReorderingSink(Sink):
    """Accepts boxes in any order, and passes them to `sink` in its own order when finished.

    With `chunks`, the scratch file is chunked. That suits a sink whose fastest axis differs from the input's, which
    would otherwise take millions of tiny writes.
    """

    has_parallel_writes = True
    is_raw = True

    def __init__(self, sink: Sink, transaction: Transaction, chunks: Shape | None = None) -> None:
        super().__init__(sink.location, sink.volume, sink.order if chunks is None else sink.volume.storage_order)
        self._sink = sink
        self._transaction = transaction
        self.chunks = chunks
        encoding_bytes = sink.encoder_bytes + _REORDERED_CHUNK_COPIES * prod(sink.chunks or ()) * sink.item_size
        self.finish_bytes = sink.resident_bytes + sink.finish_bytes + encoding_bytes + REORDERING_BYTES

    def estimate_scratch_bytes(self) -> int:
        return self.volume.nbytes

    def start_output(self, fill: Array | None) -> BlockEncoder:
        volume = self.volume
        order = self._sink.order
        anchor_path = self.location.path
        self._encode = self._sink.start_output(None)
        if self.chunks is None:
            self._raw_array = create_scratch_array(volume.shape, order, volume.dtype, self._transaction, anchor_path)
            return self._raw_array.write_box
        chunk_counts = compute_grid_shape(volume.shape, self.chunks)
        file_shape = tuple(lengths[axis] for lengths in (chunk_counts, self.chunks) for axis in order)
        file_order = tuple(range(len(file_shape)))
        self._raw_array = create_scratch_array(file_shape, file_order, volume.dtype, self._transaction, anchor_path)
        return _ChunkedScratchArray(self._raw_array, self.chunks, order).write_chunks

    def finish_output(self) -> None:
        sink = self._sink
        shape = self.volume.shape
        slab_shape = compute_slab_shape(
            shape, sink.order, get_planner_config().scan_slab_bytes // sink.item_size, sink.chunks
        )
        with open_raw_source(self.location, self._raw_array) as file_source:
            for slab_box in split_on_grid(make_full_box(shape), slab_shape, sink.order):
                if self.chunks is None:
                    sink.write_encoded(self._encode(slab_box, read_box(file_source, slab_box)))
                    continue
                # A box thinner than a chunk must not straddle two, or both would be read whole.
                cell_shape = [
                    chunk_length if slab_length < chunk_length else axis_length
                    for slab_length, chunk_length, axis_length in zip(slab_shape, self.chunks, shape, strict=True)
                ]
                chunked_array = _ChunkedScratchArray(self._raw_array, self.chunks, sink.order)
                for box in split_on_grid(slab_box, cell_shape, sink.order):
                    sink.write_encoded(self._encode(box, chunked_array.read_values(file_source, box)))
        sink.finish_output()

    def close(self) -> None:
        self._sink.close()


def wrap_transposing_sink(sink: Sink, transaction: Transaction, chunks: Shape) -> Sink:
    """Return `sink`, behind a scratch file of `chunks` if it is large and its fastest axis is not the input's."""
    volume = sink.volume
    needs_scratch_file = (
        sink.is_raw
        and ReadProfile(volume.shape, volume.storage_order, item_size=1).needs_transpose(sink.order)
        and len(volume.shape) <= MAX_RANK // 2  # the scratch array has twice as many axes
        and volume.nbytes > get_planner_config().max_direct_transpose_bytes
    )
    return ReorderingSink(sink, transaction, chunks) if needs_scratch_file else sink


def wrap_axis_mapping_sink(sink: Sink, axis_mapping: AxisMapping, transaction: Transaction) -> Sink:
    """Return a sink that applies `axis_mapping` and writes to `sink`. Flipping an axis may need a scratch file."""
    if axis_mapping.is_identity:
        return sink
    if axis_mapping.flipped_axes and (sink.is_sequential or sink.chunks):
        sink = ReorderingSink(sink, transaction)
    return RearrangedSink(sink, axis_mapping)
