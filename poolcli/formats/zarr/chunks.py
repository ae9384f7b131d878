"""Reads and writes chunks and shards on the engine's threads, which saves zarr's copy and event-loop round trip.

Bypassing the zarr library saves a copy and an event-loop round trip per chunk.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, NamedTuple, Self

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec
from zarr.core.chunk_key_encodings import V2ChunkKeyEncoding

from poolcli.errors import PoolError
from poolcli.formats.base import is_all_fill, pad_chunk
from poolcli.formats.raw import view_bytes
from poolcli.formats.zarr import nodes
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    CellIndex,
    DType,
    Shape,
    find_cell_ranges,
    iter_product,
    make_slices,
    split_on_grid,
)
from poolcli.runtime import concurrency
from poolcli.storage import paths
from poolcli.storage.codecs import MAX_ISAL_LEVEL, compress_gzip, decompress_gzip
from poolcli.storage.registry import get_store
from poolcli.storage.store import ByteRange, SyncPolicy

_SEPARATORS = ("/", ".")

_DECOMPRESSORS = {"blosc": numcodecs.Blosc().decode, "zstd": numcodecs.Zstd().decode, "gzip": decompress_gzip}

NOT_STORED = 2**64 - 1
_ENTRY_BYTES = 16
_CHECKSUM_BYTES = 4
_INDEX_CACHE_BYTES = 4 * 2**20
_MAX_CACHED_INDICES = 256
_MAX_READ_BYTES = 2**20  # of adjacent chunks, unless a single one is longer
_DEFAULT_INDEX_CODECS = ({"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"})

type ReadShard = Callable[[CellIndex, ByteRange], Any]  # returns None if the shard is not stored

# At lower levels Blosc would pick smaller blocks, for each of which zstd builds its tables again.
_MIN_ZSTD_BLOCK_BYTES = 2**17
_MIN_LEVEL_WITH_LARGE_BLOCKS = 3

type ChunkCompressor = Callable[[Array], Any]


class ChunkKeyResolver:
    """Reads chunk files by index.

    Zarr 2 arrays from before `dimension_separator` use either separator, and a web server cannot list their keys. A
    missing chunk means the fill value, so it is also looked up with the other separator until one chunk is found.
    """

    def __init__(self, array: Any, read_key: Callable[..., Any], expects_nested_keys: bool) -> None:
        """`read_key(key, byte_range)` returns bytes of a file of `array`, or None if that does not exist."""
        self._read_key = read_key
        self._rank = array.ndim
        self._is_zarr_2 = array.metadata.zarr_format == 2
        self._declared_encoding: Any
        if self._is_zarr_2:
            self._declared_encoding = V2ChunkKeyEncoding(separator=array.metadata.dimension_separator)
        else:
            self._declared_encoding = array.metadata.chunk_key_encoding
        self._encodings = [self._declared_encoding]  # the candidates, in the order in which they are tried
        for separator in _SEPARATORS:
            if separator != self._declared_encoding.separator:
                self._encodings.append(replace(self._declared_encoding, separator=separator))
        if self._is_zarr_2 and expects_nested_keys:
            self._encodings.sort(key=lambda encoding: encoding.separator != "/")

    @property
    def is_resolved(self) -> bool:
        """Whether a stored chunk has shown which separator the array uses."""
        return len(self._encodings) == 1

    def read_chunk(self, index: CellIndex, byte_range: Any = None) -> Any:
        """Return `byte_range` of the chunk or shard file at `index`, or None if it is not stored."""
        for encoding in self._encodings:
            key = encoding.encode_chunk_key(index)
            data = self._read_key(key, byte_range)
            if data is not None:
                self._resolve_encoding(encoding, key)
                return data
        return None

    def parse_key(self, key: str) -> CellIndex | None:
        """Return the index of the chunk file `key`, or None if it is some other file."""
        if not nodes.is_chunk_key(key):
            return None
        index = nodes.parse_chunk_index(key)
        for encoding in self._encodings:
            if len(index) == self._rank and encoding.encode_chunk_key(index) == key:
                self._resolve_encoding(encoding, key)
                return index
        raise self._make_mismatch_error(self._encodings[0], key)

    def _resolve_encoding(self, encoding: Any, key: str) -> None:
        if self.is_resolved:
            return
        is_declared = self._declared_encoding.encode_chunk_key(nodes.parse_chunk_index(key)) == key
        if not is_declared and self._has_explicit_separator():
            raise self._make_mismatch_error(self._declared_encoding, key)
        self._encodings = [encoding]

    def _has_explicit_separator(self) -> bool:
        if not self._is_zarr_2:
            return True
        return json.loads(bytes(self._read_key(".zarray", None))).get("dimension_separator") is not None

    def _make_mismatch_error(self, encoding: Any, key: str) -> PoolError:
        return PoolError(
            f"has a chunk with key {key}; expected keys like {encoding.encode_chunk_key((0,) * self._rank)}; "
            "correct the separator in the metadata, or remove that file"
        )


def get_sharding(array: Any) -> Mapping[str, Any] | None:
    """Return the configuration of the sharding codec of `array`, if that is its only codec."""
    codecs = [codec.to_dict() for codec in getattr(array.metadata, "codecs", ())]
    return codecs[0]["configuration"] if [codec["name"] for codec in codecs] == ["sharding_indexed"] else None


class ChunkDecoder(NamedTuple):
    """Converts the bytes of a chunk to its values."""

    decode_steps: Sequence[Callable[[Any], Any]]  # from bytes to bytes, in the order in which they apply
    dtype: DType  # in the file's byte order
    shape: Shape
    order: Any

    @classmethod
    def from_array(cls, array: Any) -> Self | None:
        """Return the decoder of a zarr `array`, or None if only the zarr library implements its codecs."""
        metadata = array.metadata
        chunks = tuple(array.chunks)
        if metadata.zarr_format == 2:
            filters_and_compressor = filter(None, [*(metadata.filters or ()), metadata.compressor])
            steps = [_DECOMPRESSORS.get(codec.codec_id, codec.decode) for codec in filters_and_compressor]
            return cls(steps[::-1], array.dtype, chunks, metadata.order)
        sharding = get_sharding(array)
        serializer, *compressors = sharding["codecs"] if sharding else [codec.to_dict() for codec in metadata.codecs]
        names = [codec["name"] for codec in compressors]
        if serializer["name"] != "bytes" or len(names) > 1 or not set(names) <= set(_DECOMPRESSORS):
            return None
        dtype = array.dtype.newbyteorder(serializer.get("configuration", {}).get("endian", "little"))
        return cls([_DECOMPRESSORS[name] for name in names], dtype, chunks, "C")

    @classmethod
    def from_compression(cls, compression: str, dtype: DType, shape: Shape) -> Self:
        """Return the decoder of the chunks that poolcli writes with `--compression`."""
        steps = [] if compression == "none" else [_DECOMPRESSORS["blosc" if compression == "lz4" else compression]]
        return cls(steps, dtype, shape, "C")

    def decode_chunk(self, data: Any) -> Array:
        """Return the values of a whole chunk, including any padding past the array's edge."""
        for decode in self.decode_steps:
            data = decode(data)
        if isinstance(data, np.ndarray):
            data = data.reshape(-1, order="A")
        return np.frombuffer(data, self.dtype).reshape(self.shape, order=self.order)


class ChunkRun(NamedTuple):
    """Adjacent chunks of a shard, each with its length in bytes. Unstored chunks have no `byte_range`."""

    shard: CellIndex
    byte_range: range | None
    chunks: list[tuple[CellIndex, int]]


def has_default_index(sharding: Mapping[str, Any]) -> bool:
    """Return whether `ShardReader` can read the index of shards with the codec configuration `sharding`."""
    return tuple(sharding["index_codecs"]) in (_DEFAULT_INDEX_CODECS, _DEFAULT_INDEX_CODECS[:1])


class ShardReader:
    """The shards of one array, with a cache of their indices."""

    def __init__(self, sharding: Mapping[str, Any], chunks_per_shard: Shape, read_shard: ReadShard) -> None:
        self._chunks_per_shard = chunks_per_shard
        self._read_shard = read_shard
        self._has_checksum = len(sharding["index_codecs"]) > 1
        self._is_index_at_start = sharding["index_location"] == "start"
        self._index_bytes = prod(chunks_per_shard) * _ENTRY_BYTES
        cache_size = max(2, min(_MAX_CACHED_INDICES, _INDEX_CACHE_BYTES // self._index_bytes))
        self._get_index = lru_cache(cache_size)(self._read_index)
        self.resident_bytes = cache_size * self._index_bytes + _MAX_READ_BYTES

    def _read_index(self, shard: CellIndex) -> Array | None:
        length = self._index_bytes + (_CHECKSUM_BYTES if self._has_checksum else 0)
        data = self._read_shard(shard, range(length) if self._is_index_at_start else length)
        if data is None:
            return None
        entries = bytes(data[: self._index_bytes])
        checksum = int.from_bytes(data[self._index_bytes :], "little")
        if len(data) < length or (self._has_checksum and checksum != google_crc32c.value(entries)):
            raise _make_corrupt_shard_error(shard)
        return np.frombuffer(entries, "<u8").reshape(*self._chunks_per_shard, 2)

    def iter_chunk_runs(self, chunk_box: Box) -> Iterator[ChunkRun]:
        """Group `chunk_box`, a box of the chunk grid, into the fewest reads that include no other bytes."""
        for shard_part in split_on_grid(chunk_box, self._chunks_per_shard):
            shard = tuple(indices.start for indices in find_cell_ranges(shard_part, self._chunks_per_shard))
            shard_index = self._get_index(shard)
            stored = []
            unstored = []
            for chunk in iter_product(shard_part):
                position = tuple(number % count for number, count in zip(chunk, self._chunks_per_shard, strict=True))
                offset, length = (NOT_STORED, NOT_STORED) if shard_index is None else shard_index[position].tolist()
                if offset == length == NOT_STORED:
                    unstored.append((chunk, 0))
                else:
                    stored.append((offset, length, chunk))
            if unstored:
                yield ChunkRun(shard, None, unstored)
            yield from _merge_adjacent_chunks(shard, sorted(stored))

    def read_run(self, run: ChunkRun) -> Iterator[tuple[CellIndex, memoryview | None]]:
        """Yield each chunk of `run` with its encoded bytes, or None if it is not stored."""
        if run.byte_range is None:
            yield from ((chunk, None) for chunk, _ in run.chunks)
            return
        data = memoryview(self._read_shard(run.shard, run.byte_range) or b"")
        if len(data) != run.byte_range.stop - run.byte_range.start:
            raise _make_corrupt_shard_error(run.shard)
        for chunk, length in run.chunks:
            yield chunk, data[:length]
            data = data[length:]


def _merge_adjacent_chunks(shard: CellIndex, stored: list[tuple[int, int, CellIndex]]) -> Iterator[ChunkRun]:
    """Yield the runs in `stored`, which has the offset, length and index of each chunk, sorted by offset."""
    start = stop = 0
    chunks: list[tuple[CellIndex, int]] = []
    for offset, length, chunk in stored:
        if chunks and (offset != stop or stop - start + length > _MAX_READ_BYTES):
            yield ChunkRun(shard, range(start, stop), chunks)
            chunks = []
        if not chunks:
            start = offset
        stop = offset + length
        chunks.append((chunk, length))
    if chunks:
        yield ChunkRun(shard, range(start, stop), chunks)


def _make_corrupt_shard_error(shard: CellIndex) -> PoolError:
    return PoolError(f"has a truncated or corrupt shard ({', '.join(map(str, shard))}); copy it again")


class Codec(NamedTuple):
    """A compressor: the zarr library's object for it, and the fastest function that implements it."""

    metadata_codec: Any  # None for no compression
    compress: ChunkCompressor


def make_codec(name: str, level: int | None, item_size: int, zarr_version: int) -> Codec:
    """Return the compressor `name` at `level`, for items of `item_size` bytes and the format `zarr_version`."""
    if name == "none":
        return Codec(None, view_bytes)
    if name == "gzip":
        level = level or MAX_ISAL_LEVEL
        gzip_codec = GzipCodec(level=level) if zarr_version == 3 else numcodecs.GZip(level)
        return Codec(gzip_codec, partial(_encode_gzip, level))
    if name == "zstd":
        zstd = numcodecs.Zstd(level or 0)
        return Codec(ZstdCodec(level=level or 0) if zarr_version == 3 else zstd, zstd.encode)
    compressor: Any = "lz4" if name == "lz4" else "zstd"
    level = level or (5 if name == "lz4" else 1)
    block_bytes = 0  # Blosc chooses
    if compressor == "zstd" and level < _MIN_LEVEL_WITH_LARGE_BLOCKS:
        block_bytes = _MIN_ZSTD_BLOCK_BYTES
    blosc_codec = (
        BloscCodec(cname=compressor, clevel=level, shuffle="shuffle", typesize=item_size, blocksize=block_bytes)
        if zarr_version == 3
        else numcodecs.Blosc(compressor, level, numcodecs.Blosc.SHUFFLE, block_bytes)
    )
    return Codec(blosc_codec, partial(_encode_blosc, compressor, level, block_bytes))


def _encode_blosc(compressor: str, level: int, block_bytes: int, chunk: Array) -> Any:
    import imagecodecs  # its build of zstd is a third faster than that of numcodecs

    return imagecodecs.blosc_encode(chunk, level, compressor=compressor, shuffle=1, blocksize=block_bytes, numthreads=1)


def _encode_gzip(level: int, chunk: Array) -> bytes:
    return compress_gzip(view_bytes(chunk), level)


@cache
def get_key_encoding(zarr_version: int) -> Any:
    """Return the chunk key encoding for the format `zarr_version`: nested, as OME-Zarr requires."""
    encodings = zarr.core.chunk_key_encodings
    return encodings.DefaultChunkKeyEncoding() if zarr_version == 3 else encodings.V2ChunkKeyEncoding(separator="/")


class EncodedChunk(NamedTuple):
    """A chunk as it is stored."""

    grid_index: CellIndex  # in the user's axis order
    data: Any  # a buffer, or None if the chunk contains only the fill value


class ChunkWriter(NamedTuple):
    """Stores each chunk as a file below `directory`. It can be pickled, and used from any thread."""

    directory: str
    zarr_version: int
    order: AxisOrder  # the user's axis for each stored axis
    chunk_shape: Shape  # in the user's axis order
    fill: Array
    compress: ChunkCompressor
    sync_policy: SyncPolicy

    def encode_key(self, index: tuple[int, ...]) -> str:
        """Return the key of the chunk at the grid `index`, which is in the user's axis order."""
        return str(get_key_encoding(self.zarr_version).encode_chunk_key(tuple(index[axis] for axis in self.order)))

    def encode_chunk(self, chunk_box: Box, box: Box, values: Array) -> EncodedChunk:
        """Compress the chunk `chunk_box` of `values`, which fill `box`, unless it contains only the fill value."""
        index = tuple(indices.start for indices in find_cell_ranges(chunk_box, self.chunk_shape))
        chunk = values[make_slices(chunk_box, box)].transpose(self.order)
        if is_all_fill(chunk, self.fill):
            return EncodedChunk(index, None)
        stored_shape = tuple(self.chunk_shape[axis] for axis in self.order)
        return EncodedChunk(index, self.compress(pad_chunk(chunk, stored_shape, self.fill)))

    def store_chunk(self, chunk: EncodedChunk) -> None:
        """Write the file of `chunk`, if it has data."""
        if chunk.data is not None:
            get_store(self.directory).write(
                self.directory, self.encode_key(chunk.grid_index), chunk.data, self.sync_policy
            )

    def write_box(self, box: Box, values: Array) -> None:
        """Store the chunks of `box`, whose voxels are `values`, except those that contain only the fill value."""

        def write_chunk(chunk_box: Box) -> None:
            self.store_chunk(self.encode_chunk(chunk_box, box, values))

        chunk_boxes = split_on_grid(box, self.chunk_shape)
        if paths.is_url(self.directory):
            list(concurrency.map_concurrently(write_chunk, chunk_boxes))
        else:
            list(map(write_chunk, chunk_boxes))
