"""Writes shards. Each has its chunks in C order and then its index, in whatever order the chunks are computed."""

import operator
import os
import threading
from collections.abc import Callable, Iterator
from itertools import batched
from math import prod
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.zarr.chunks import NOT_STORED, ChunkWriter, EncodedChunk
from poolcli.model.boxes import (
    Array,
    Box,
    CellIndex,
    Shape,
    compute_grid_shape,
    get_cell_box,
    iter_product,
    make_full_box,
    split_on_grid,
)
from poolcli.runtime import concurrency, system
from poolcli.storage.registry import get_store, read_file
from poolcli.storage.store import Pieces, make_subdirectory, start_trailing_writeback

UNSHARDED_DIRECTORY = "loose"  # the directory for chunks that are not yet in their shards
_MAX_OVERHEAD_BYTES = 256  # of a chunk's header and index entry
_CONCURRENT_CHUNK_READS = 8
_CONCURRENT_SHARD_WRITES = 2
_MAX_EXPANSION_RATIO = 1.1  # of incompressible data in any codec


def _encode_index(entries: Array) -> bytes:
    """Return the shard index with the offset and length `entries` of its chunks, followed by its checksum."""
    index_bytes = entries.astype("<u8").tobytes()
    return index_bytes + int.to_bytes(google_crc32c.value(index_bytes), 4, "little")


def assemble_shards(writer: ChunkWriter, directory: str, array_shape: Shape, shard_shape: Shape) -> None:
    """Move the chunk files that `writer` stored into the shards of the array in `directory`, a few at a time."""
    chunks_per_shard = [shard // chunk for shard, chunk in zip(shard_shape, writer.chunk_shape, strict=True)]
    shard_counts = compute_grid_shape(array_shape, shard_shape)
    padded_chunk_counts = list(map(operator.mul, shard_counts, chunks_per_shard, strict=True))
    chunk_bytes = prod(writer.chunk_shape) * writer.fill.itemsize
    max_shard_bytes = prod(chunks_per_shard) * int(chunk_bytes * _MAX_EXPANSION_RATIO + _MAX_OVERHEAD_BYTES)
    store = get_store(directory)
    stored_keys = set(store.list_keys(writer.directory))

    def write_shard(shard_index: tuple[int, ...]) -> None:
        chunk_indices = iter_product(get_cell_box(shard_index, chunks_per_shard, padded_chunk_counts), writer.order)
        keys = list(map(writer.encode_key, chunk_indices))
        if stored_keys.intersection(keys):
            buffers = _generate_shard(writer.directory, [key if key in stored_keys else None for key in keys])
            store.write(directory, writer.encode_key(shard_index), Pieces(buffers, max_shard_bytes))

    list(concurrency.map_concurrently(write_shard, iter_product(make_full_box(shard_counts)), _CONCURRENT_SHARD_WRITES))
    store.delete_directory(writer.directory)


def _generate_shard(directory: str, keys: list[str | None]) -> Iterator[Any]:
    """Yield the chunk files `keys` in `directory`, and then their shard index. None is a chunk that is not stored."""
    shard_index = np.full((len(keys), 2), NOT_STORED, "<u8")
    offset = 0
    stored_positions = [position for position, key in enumerate(keys) if key]
    for positions in batched(stored_positions, _CONCURRENT_CHUNK_READS, strict=False):
        contents = concurrency.map_concurrently(read_file, [f"{directory}/{keys[position]}" for position in positions])
        for position, data in zip(positions, contents, strict=True):
            if data is None:
                raise PoolError(f"the chunk {directory}/{keys[position]} was removed during the run; run again")
            yield data
            shard_index[position] = (offset, len(data))
            offset += len(data)
    yield _encode_index(shard_index)


class _GrowingShard:
    """The shard file at `path`. `chunk_indices` are its chunks within the array, in the order in which it has them."""

    def __init__(self, path: str, chunk_indices: Iterator[CellIndex], writer: ChunkWriter, chunk_counts: Shape) -> None:
        self._path = path
        self._chunk_indices = chunk_indices
        self._writer = writer
        self._chunk_counts = chunk_counts
        self._next_index = next(chunk_indices, None)
        self._early_chunks: dict[CellIndex, bool] = {}  # whether each chunk that arrived out of order has a file
        self._entries: dict[CellIndex, tuple[int, int]] = {}  # the offset and length of each appended chunk
        self._size = 0

    @property
    def is_complete(self) -> bool:
        """Whether every chunk has been appended."""
        return self._next_index is None

    def is_next_chunk(self, index: CellIndex) -> bool:
        """Return whether the chunk at `index` can be appended now. That stays true until it is added."""
        return index == self._next_index

    def add_chunk(self, chunk: EncodedChunk, has_file: bool) -> None:
        """Append `chunk` if it is next, and the early chunks that follow it. If it is early, it must be in a file."""
        if has_file or not self.is_next_chunk(chunk.grid_index):
            self._early_chunks[chunk.grid_index] = has_file
        else:
            self._append_next_chunk(chunk.data)
        while self._next_index in self._early_chunks:
            self._append_next_chunk(self._pop_early_chunk())

    def _pop_early_chunk(self) -> bytes | None:
        """Return the data of the next chunk, and delete its file. A chunk without a file has none."""
        assert self._next_index is not None
        if not self._early_chunks.pop(self._next_index, False):
            return None
        path = Path(self._writer.directory, self._writer.encode_key(self._next_index))
        data = path.read_bytes()
        path.unlink()
        return data

    def _append_next_chunk(self, data: Any) -> None:
        assert self._next_index is not None
        if data is not None:
            self._entries[self._next_index] = (self._size, len(data))
            self._append_bytes(data)
        self._next_index = next(self._chunk_indices, None)

    def _append_bytes(self, data: bytes, is_last: bool = False) -> None:
        if not self._size:
            make_subdirectory(os.path.dirname(self._path), os.path.dirname(self._writer.directory))
        with open(self._path, "ab") as file:
            file.write(data)
            file.flush()
            if is_last:
                system.start_writeback(file.fileno(), 0, self._size + len(data))
            else:
                start_trailing_writeback(file.fileno(), self._size, self._size + len(data))
        self._size += len(data)

    def finish_shard(self) -> None:
        """Append the remaining early chunks and the index. A chunk that never arrived is not stored."""
        while not self.is_complete:
            self._append_next_chunk(self._pop_early_chunk())
        if self._entries:
            entries = np.full((*self._chunk_counts, 2), NOT_STORED, np.uint64)
            entries[tuple((np.array(list(self._entries)) % self._chunk_counts).T)] = list(self._entries.values())
            self._append_bytes(_encode_index(entries.transpose(*self._writer.order, -1)), is_last=True)


class ShardAppender:
    """Appends chunks to the local shards of the array in `directory` as the threads of this process compute them.

    Unlike `assemble_shards`, it makes a file only for a chunk that is computed before its predecessor. An interrupted
    run cannot be resumed. `on_stored` receives the grid index of each chunk that has data, on one thread at a time.
    """

    def __init__(
        self,
        writer: ChunkWriter,
        directory: str,
        array_shape: Shape,
        shard_shape: Shape,
        on_stored: Callable[[CellIndex], None],
    ) -> None:
        self._writer = writer
        self._directory = directory
        self._on_stored = on_stored
        self._grid_shape = compute_grid_shape(array_shape, writer.chunk_shape)
        self._chunks_per_shard = compute_grid_shape(shard_shape, writer.chunk_shape)
        self._open_shards: dict[CellIndex, _GrowingShard] = {}
        self._lock = threading.Lock()

    def write_box(self, box: Box, values: Array) -> None:
        """Store the chunks of `box`, whose voxels are `values`. It is thread-safe."""
        for chunk_box in split_on_grid(box, self._writer.chunk_shape):
            self._add_chunk(self._writer.encode_chunk(chunk_box, box, values))

    def _open_shard(self, shard_index: CellIndex) -> _GrowingShard:
        if shard_index not in self._open_shards:
            path = f"{self._directory}/{self._writer.encode_key(shard_index)}"
            chunk_box = get_cell_box(shard_index, self._chunks_per_shard, self._grid_shape)
            chunk_indices = iter_product(chunk_box, self._writer.order)
            self._open_shards[shard_index] = _GrowingShard(path, chunk_indices, self._writer, self._chunks_per_shard)
        return self._open_shards[shard_index]

    def _add_chunk(self, chunk: EncodedChunk) -> None:
        shard_index = tuple(map(operator.floordiv, chunk.grid_index, self._chunks_per_shard, strict=True))
        with self._lock:
            shard = self._open_shard(shard_index)
            needs_file = chunk.data is not None and not shard.is_next_chunk(chunk.grid_index)
        if needs_file:
            self._writer.store_chunk(chunk)
        with self._lock:
            if chunk.data is not None:
                self._on_stored(chunk.grid_index)
            shard.add_chunk(chunk, needs_file)
            if shard.is_complete:
                self._open_shards.pop(shard_index).finish_shard()

    def finish_shards(self) -> None:
        """Finish the shards with chunks that a sparse job has skipped, and remove the directory of early chunks."""
        for shard in self._open_shards.values():
            shard.finish_shard()
        get_store(self._directory).delete_directory(self._writer.directory)
