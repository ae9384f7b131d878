"""The storage of an HDF5 dataset: its filters, its backing files, and direct access to its chunks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from itertools import count
from math import prod
from typing import Any, NamedTuple

import h5py
import numpy as np
from isal import isal_zlib

from poolcli.errors import PoolError
from poolcli.formats.base import MAX_LISTED_CHUNKS, is_all_fill, pad_chunk
from poolcli.formats.hdf5.files import open_file, read_portable_attributes
from poolcli.formats.metadata.attributes import STAMP_KEY
from poolcli.formats.raw import view_bytes
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    CellIndex,
    Shape,
    compute_grid_shape,
    compute_slab_shape,
    find_cell_ranges,
    iter_product,
    make_full_box,
    make_slices,
    split_into_cell_groups,
    split_on_grid,
)
from poolcli.storage import codecs
from poolcli.storage.inputs import InputFile, InputSnapshot

# HDF5's filter IDs.
DEFLATE = 1
SHUFFLE = 2
FLETCHER32 = 3
ZSTD = 32015
DECODABLE_PIPELINES: tuple[list[int], ...] = ([], [DEFLATE], [SHUFFLE, DEFLATE], [ZSTD], [SHUFFLE, ZSTD])

MIN_DIRECT_CHUNK_BYTES = 4096  # HDF5 reads smaller chunks faster than Python does
MAX_CHUNKS_PER_READ = 256  # HDF5 allocates about 6 kB for each chunk in one call
_MAX_VIRTUAL_DEPTH = 8
_SAMPLED_CHUNK_COUNT = 16  # read to validate a list of chunks
_HASH_BLOCK_BYTES = 2**22


def decode_chunk(data: bytes, filter_ids: Sequence[int], dtype: np.dtype[Any], value_count: int) -> Array | None:
    """Return the flat values of a stored chunk, or None if `data` does not decode to exactly `value_count` of them."""
    expected_bytes = value_count * dtype.itemsize
    content: bytes | None = data
    if ZSTD in filter_ids:
        content = codecs.try_decompress_zstd(data, expected_bytes + 1)
    elif DEFLATE in filter_ids:
        content = codecs.try_decompress_zlib(data, expected_bytes + 1)
    if content is None or len(content) != expected_bytes:
        return None
    # The shuffle filter stores the first byte of every value, then every second byte, and so on.
    byte_planes = np.frombuffer(content, np.uint8).reshape(dtype.itemsize if SHUFFLE in filter_ids else 1, -1)
    while len(byte_planes) > 1:  # NumPy vectorizes shifts, but not a transposition of bytes
        high_halves = np.left_shift(byte_planes[1::2], 8 * byte_planes.itemsize, dtype=f"<u{2 * byte_planes.itemsize}")
        byte_planes = np.bitwise_or(high_halves, byte_planes[::2], out=high_halves)
    return byte_planes.reshape(-1).view(dtype)


def _shuffle_bytes(chunk: Array) -> Array:
    """Apply the shuffle filter: return a row for each byte position of the values in `chunk`."""
    words = chunk.reshape(-1).view(f"<u{chunk.itemsize}")
    byte_planes = np.empty((chunk.itemsize, words.size), np.uint8)
    for byte_index, byte_plane in enumerate(byte_planes):
        np.right_shift(words, 8 * byte_index, out=byte_plane, casting="unsafe")
    return byte_planes


class ChunkEncoder(NamedTuple):
    """Splits boxes into chunks, and encodes those unless the filters are left to HDF5."""

    chunk_shape: Shape
    dtype: np.dtype[Any]
    order: AxisOrder  # of the traversal, so that the order of the chunks in the file does not depend on the tile shape
    fill: Array | None
    applies_filters: bool
    gzip_level: int | None  # None for no compression

    def encode_box(self, box: Box, values: Array) -> list[tuple[Box, Any]]:
        """Return the box and data of each chunk of `values`, except those that contain only the fill value."""
        values = values.astype(self.dtype, copy=False)
        encoded_chunks = []
        for chunk_box in split_on_grid(box, self.chunk_shape, self.order):
            chunk_values = values[make_slices(chunk_box, box)]
            if not is_all_fill(chunk_values, self.fill):
                encoded_chunks.append((chunk_box, self._encode_chunk(chunk_values)))
        return encoded_chunks

    def _encode_chunk(self, values: Array) -> Any:
        if not self.applies_filters:
            return values
        chunk = pad_chunk(values, self.chunk_shape, self.fill)
        if self.gzip_level is None:
            return chunk.tobytes()
        return codecs.compress_zlib(view_bytes(_shuffle_bytes(chunk)), self.gzip_level)


def load_filters(dataset: Any) -> list[int]:
    """Return the filter IDs of `dataset`, after loading any plugins they need. Raise if one is unavailable."""
    properties = dataset.id.get_create_plist()
    filter_ids = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    if not all(map(h5py.h5z.filter_avail, filter_ids)):
        import_module("hdf5plugin")
    for filter_id in filter_ids:
        if not h5py.h5z.filter_avail(filter_id):
            raise PoolError(f"needs HDF5 filter {filter_id}, which is not installed; set HDF5_PLUGIN_PATH to it")
    return filter_ids


def iter_backing_datasets(dataset: Any, snapshot: InputSnapshot, depth: int = 0) -> Iterator[Any]:
    """Yield `dataset` and, if it is virtual, its sources recursively, and add their files to `snapshot`.

    Each is valid only until the iterator advances. A missing source raises, since HDF5 would read it as zeros.
    """
    snapshot.add_file(dataset.file.filename)
    _add_external_files(dataset, snapshot)
    yield dataset
    if not dataset.is_virtual:
        return
    properties = dataset.id.get_create_plist()
    patterns = dict.fromkeys(
        (properties.get_virtual_filename(index), properties.get_virtual_dsetname(index))
        for index in range(properties.get_virtual_count())
    )
    for file_pattern, name_pattern in patterns:
        # With %b, the sources are a numbered series, which ends at the first missing one.
        is_series = "%b" in (file_pattern + name_pattern).replace("%%", "")
        for block_number in count() if is_series else [0]:
            file_name = _expand_source_pattern(file_pattern, block_number)
            name = _expand_source_pattern(name_pattern, block_number)
            with ExitStack() as exit_stack:
                file = dataset.file if file_name == "." else _open_source_file(dataset, file_name, snapshot, exit_stack)
                source_dataset = file.get(name) if file and depth < _MAX_VIRTUAL_DEPTH else None
                if isinstance(source_dataset, h5py.Dataset):
                    yield from iter_backing_datasets(source_dataset, snapshot, depth + 1)
                    continue
            if block_number:
                break
            raise PoolError(f"is a virtual dataset, and its source {file_name}:{name} is missing; restore it")


def _expand_source_pattern(pattern: str, block_number: int) -> str:
    return "%".join(segment.replace("%b", str(block_number)) for segment in pattern.split("%%"))


def _open_source_file(dataset: Any, file_name: str, snapshot: InputSnapshot, exit_stack: ExitStack) -> Any:
    """Open the source file of a virtual `dataset` by HDF5's search order, or return None if it is not found.

    Every path that is tried is added to `snapshot`, since a new file at an earlier one would change the data.
    """
    directory = os.path.dirname(os.path.abspath(dataset.file.filename))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", directory).split(":")
    paths = [file_name] if os.path.isabs(file_name) else []
    relative_path = os.path.basename(file_name) if paths else file_name
    paths += [os.path.join(prefix, relative_path) for prefix in (*filter(None, prefixes), directory, "")]
    for path in paths:
        snapshot.add_file(path)
        if os.path.isfile(path):
            return exit_stack.enter_context(open_file(path))
    return None


def list_external_files(dataset: Any) -> list[str]:
    """Return the paths of the raw files in which `dataset` stores its values, if it has external storage."""
    return [path for path, _, _ in dataset.external or ()]


def _add_external_files(dataset: Any, snapshot: InputSnapshot) -> None:
    """Add the external files of `dataset` to `snapshot`, and raise if one is missing or too short."""
    remaining_bytes = dataset.nbytes
    for path, offset, size in dataset.external or ():
        snapshot.add_file(path)
        used_bytes = min(size, remaining_bytes)
        if not os.path.isfile(path) or os.path.getsize(path) < offset + used_bytes:
            raise PoolError(f"stores its voxels in {path}, which is missing or truncated; run from its directory")
        remaining_bytes -= used_bytes


def list_chunk_indices(dataset: Any) -> Array | None:
    """Return the sorted grid indices of the stored chunks of `dataset`, or None if it is dense or they are invalid."""
    stored_count = dataset.id.get_num_chunks()
    if stored_count > MAX_LISTED_CHUNKS or stored_count >= prod(compute_grid_shape(dataset.shape, dataset.chunks)):
        return None
    # An extensible array stores its unlimited axis first, and HDF5 lists the chunks without undoing that.
    unlimited_axes = [axis for axis, length in enumerate(dataset.maxshape) if length is None]
    if stored_count and len(unlimited_axes) == 1 and unlimited_axes != [0]:
        return None
    offsets = np.full((stored_count, dataset.ndim), -1, np.int64)
    row_indices = count()

    def record_offset(chunk_info: Any) -> None:
        offsets[next(row_indices)] = chunk_info.chunk_offset

    try:
        if stored_count:
            dataset.id.chunk_iter(record_offset)
    except IndexError, OverflowError, RuntimeError, OSError:  # a corrupt index
        return None
    if ((offsets < 0) | (offsets >= dataset.shape)).any() or (offsets % dataset.chunks).any():
        return None
    sampled_offsets = offsets[:: 1 + stored_count // _SAMPLED_CHUNK_COUNT].tolist()
    if any(read_raw_chunk(dataset, tuple(offset)) is None for offset in sampled_offsets):
        return None
    indices = np.floor_divide(offsets, dataset.chunks, out=offsets)
    indices = indices[np.lexsort(indices.T[::-1])]
    has_duplicates = (indices[1:] == indices[:-1]).all(axis=1).any()
    return None if has_duplicates else indices


def read_raw_chunk(dataset: Any, offset: CellIndex, remote_file: InputFile | None = None) -> tuple[int, bytes] | None:
    """Return the mask of skipped filters and the stored bytes of the chunk at the voxel `offset`, or None if unstored.

    A `remote_file` is read directly, since HDF5 would make only one request at a time.
    """
    if remote_file:
        chunk_info = dataset.id.get_chunk_info_by_coord(offset)
        if chunk_info.byte_offset is None or chunk_info.byte_offset + chunk_info.size > remote_file.state.size:
            return None
        data = bytearray(chunk_info.size)
        remote_file.read_at(memoryview(data), chunk_info.byte_offset)
        return chunk_info.filter_mask, bytes(data)
    # If the dataset has no stored chunk at all, h5py uses an arbitrary size, which fails in various ways.
    with suppress(RuntimeError, OSError, ValueError, MemoryError, SystemError, OverflowError):
        raw_chunk: tuple[int, bytes] = dataset.id.read_direct_chunk(offset)
        return raw_chunk
    return None


def hash_dataset(dataset: Any) -> str:
    """Return a hash of the values and attributes of `dataset`, for when other datasets change its file's times.

    It reads all the data, but decompresses only small chunks.
    """
    import hashlib

    attributes = {name: np.asarray(value).tolist() for name, value in read_portable_attributes(dataset).items()}
    attributes.pop(STAMP_KEY, None)
    metadata = (dataset.shape, dataset.dtype, dataset.dtype.metadata, dataset.chunks, sorted(attributes.items()))
    digest = hashlib.sha256(ascii(metadata).encode())
    if not dataset.shape or dataset.dtype.hasobject:
        digest.update(ascii(np.asarray(dataset[()]).tolist()).encode())
    elif dataset.chunks and prod(dataset.chunks) * dataset.dtype.itemsize >= MIN_DIRECT_CHUNK_BYTES:
        _hash_raw_chunks(dataset, digest)
    else:
        _hash_decoded_values(dataset, digest)
    return digest.hexdigest()


def _hash_raw_chunks(dataset: Any, digest: Any) -> None:
    stored_indices = list_chunk_indices(dataset)
    if stored_indices is not None:
        digest.update(np.asarray(dataset.fillvalue).tobytes())
    chunk_grid = find_cell_ranges(make_full_box(dataset.shape), dataset.chunks)
    for index in iter_product(chunk_grid) if stored_indices is None else stored_indices:
        offset = tuple(int(position) * length for position, length in zip(index, dataset.chunks, strict=True))
        filter_mask, data = read_raw_chunk(dataset, offset) or (None, b"")
        digest.update(ascii((offset, filter_mask, len(data), isal_zlib.crc32(data))).encode())


def _hash_decoded_values(dataset: Any, digest: Any) -> None:
    c_order = tuple(range(dataset.ndim))
    block_shape = compute_slab_shape(
        dataset.shape, c_order, _HASH_BLOCK_BYTES // dataset.dtype.itemsize, dataset.chunks
    )
    for block_box in split_on_grid(make_full_box(dataset.shape), block_shape):
        for read_box in split_into_cell_groups(block_box, dataset.chunks or block_shape, MAX_CHUNKS_PER_READ):
            digest.update(isal_zlib.crc32(dataset[make_slices(read_box)].tobytes()).to_bytes(4))
