"""Contiguous arrays in files and compressed streams, and the source and sink of formats that store one after a header.

They are accessed with pread and pwrite. A memory map is no faster, counts against the memory limit, and kills the
process if the file shrinks or the disk fills.
"""

import os
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats.base import BlockEncoder, FileSink, SinkRequest, Source, estimate_encoder_bytes
from poolcli.formats.locations import Location, Output
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    DType,
    Shape,
    allocate_array,
    compute_slab_shape,
    get_box_shape,
    intersect_boxes,
    make_contiguous,
    make_slices,
    replace_item,
    split_box,
)
from poolcli.model.volume import VolumeMetadata
from poolcli.runtime import system
from poolcli.storage import codecs, paths, registry
from poolcli.storage.inputs import InputFile, InputSnapshot
from poolcli.storage.paths import is_url, make_absolute
from poolcli.storage.store import start_trailing_writeback
from poolcli.storage.transaction import BackgroundSync

_OFFSET_BATCH_SIZE = 8192
_MAX_GAP_BYTES = 16 * 1024  # reading this many unneeded bytes costs no more than another system call
_MAX_FULL_ROW_BYTES = 4 * _MAX_GAP_BYTES  # a longer row is worth its own system call, which avoids a copy
_ROW_BUFFER_BYTES = 2**20  # for reading full rows; it stays in the L2 cache for the copy

# Threads that all make small system calls spend most of their time contending for the GIL, so they are serialized.
_SMALL_RUN_BYTES = 32 * 1024
_small_run_lock = threading.Lock()

_SKIP_BUFFER_BYTES = 2**19
_TRAILER_READ_BYTES = 2**16

type StreamCodec = Literal["gzip", "zlib", "zstd"]


def _reset_small_run_lock() -> None:
    """Replace the lock in a forked child, since a thread of the parent may have held it."""
    global _small_run_lock
    _small_run_lock = threading.Lock()


system.register_fork_reset(_reset_small_run_lock)


class RawArrayLayout(NamedTuple):
    """The position and layout of a contiguous array in a file, or in a file's decoded content."""

    path: str
    offset: int  # of the first voxel, in bytes
    shape: Shape
    order: AxisOrder
    dtype: np.dtype[Any]  # in the file's byte order
    is_scratch: bool = False  # the data need never be written back to disk

    @property
    def end(self) -> int:
        """The byte offset that follows the last voxel."""
        return self.offset + prod(self.shape) * self.dtype.itemsize

    def transfer_runs(self, box: Box, data: memoryview, transfer: Callable[[memoryview, int], None]) -> None:
        """Call `transfer(buffer, file_offset)` for each run of `box` that is contiguous in the file.

        `data` has the bytes of `box` in storage order, and each `buffer` is a slice of it.
        """
        first_offset = self.offset
        run_bytes = self.dtype.itemsize
        stride = self.dtype.itemsize
        # The axes that enumerate the runs, fastest first.
        outer_lengths: list[int] = []
        outer_strides: list[int] = []
        for axis in reversed(self.order):
            first_offset += box[axis].start * stride
            if run_bytes == stride and not outer_lengths:
                run_bytes *= len(box[axis])
            elif len(box[axis]) > 1:
                outer_lengths.append(len(box[axis]))
                outer_strides.append(stride)
            stride *= self.shape[axis]
        if not outer_lengths:
            transfer(data, first_offset)
            return
        run_count = prod(outer_lengths)
        with _small_run_lock if run_bytes < _SMALL_RUN_BYTES and not is_url(self.path) else nullcontext():
            for batch_start in range(0, run_count, _OFFSET_BATCH_SIZE):
                run_indices = np.arange(batch_start, min(run_count, batch_start + _OFFSET_BATCH_SIZE))
                offsets = first_offset + np.dot(outer_strides, np.unravel_index(run_indices, outer_lengths, order="F"))
                for run_index, offset in enumerate(offsets.tolist(), batch_start):
                    transfer(data[run_index * run_bytes : (run_index + 1) * run_bytes], offset)

    def write_box(self, box: Box, values: Array) -> None:
        """Write `values` to `box` of the array. A sink can return this method as its BlockEncoder."""
        descriptor = os.open(self.path, os.O_WRONLY)

        def write_run(buffer: memoryview, offset: int) -> None:
            system.write_at_offset(descriptor, buffer, offset)
            if not self.is_scratch and len(buffer) == values.size * self.dtype.itemsize:
                start_trailing_writeback(descriptor, offset, offset + len(buffer))

        try:
            self.transfer_runs(box, self.encode_values(values), write_run)
        finally:
            os.close(descriptor)

    def encode_values(self, values: Array) -> memoryview:
        """Return the bytes of `values` in the file's axis order and type."""
        return view_bytes(make_contiguous(values.transpose(self.order), self.dtype))

    def initialize_file(self, header: bytes = b"") -> None:
        """Write `header` to the existing empty file, and extend the file to its full length."""
        with open(self.path, "r+b") as file:
            file.write(header)
            file.truncate(self.end)


def view_bytes(array: Array) -> memoryview:
    """Return the bytes of the C-contiguous `array`, without a copy."""
    return array.reshape(-1).view(np.uint8).data


def make_truncated_error(expected_bytes: int, actual_bytes: int | None = None) -> PoolError:
    """Return the error for a file that is shorter than `expected_bytes`. `actual_bytes` is None if it is unknown."""
    actual = "ends early" if actual_bytes is None else f"has {actual_bytes:,}"
    return PoolError(f"is truncated: its header declares {expected_bytes:,} bytes but it {actual}; copy it again")


def read_box_in_runs(layout: RawArrayLayout, read_run: Callable[[memoryview, int], None], box: Box, out: Array) -> None:
    """Read `box` of the array `layout` into `out`, which is contiguous in storage order.

    `read_run(buffer, file_offset)` must fill `buffer`. It is called with increasing offsets.
    """

    def read_exact_box(exact_box: Box, destination: Array) -> None:
        layout.transfer_runs(exact_box, view_bytes(destination.transpose(layout.order)), read_run)
        if not layout.dtype.isnative:
            destination.byteswap(inplace=True)

    axis = _find_full_row_axis(layout, box)
    if axis is None:
        read_exact_box(box, out)
        return
    full_rows_box = replace_item(box, axis, range(layout.shape[axis]))
    buffer_shape = compute_slab_shape(get_box_shape(full_rows_box), layout.order, _ROW_BUFFER_BYTES // out.itemsize)
    for buffer_box in split_box(full_rows_box, buffer_shape, layout.order):
        buffer = allocate_array(get_box_shape(buffer_box), out.dtype, layout.order)
        read_exact_box(buffer_box, buffer)
        requested_box = intersect_boxes(buffer_box, box)
        out[make_slices(requested_box, box)] = buffer[make_slices(requested_box, buffer_box)]


def _find_full_row_axis(layout: RawArrayLayout, box: Box) -> int | None:
    """Return the axis along which reading full rows is faster than reading only the range of `box`, if any."""
    run_bytes = layout.dtype.itemsize
    row_bytes = layout.dtype.itemsize
    for outer_axis, axis in reversed(list(pairwise(layout.order))):
        run_bytes *= len(box[axis])
        row_bytes *= layout.shape[axis]
        if run_bytes < row_bytes:
            is_gap_small = row_bytes - run_bytes <= _MAX_GAP_BYTES and row_bytes <= _MAX_FULL_ROW_BYTES
            return axis if is_gap_small and len(box[outer_axis]) > 1 else None
    return None


def read_raw_box(layout: RawArrayLayout, input_file: InputFile, box: Box, out: Array) -> None:
    """Read `box` of the uncompressed array `layout` from `input_file` into `out`. It is thread-safe."""

    def read_run(buffer: memoryview, offset: int) -> None:
        if input_file.read_at(buffer, offset) < len(buffer):
            raise make_truncated_error(layout.end)

    read_box_in_runs(layout, read_run, box, out)


class RawSource(Source):
    """Random access to the uncompressed array `layout`. It owns `input_file`, which must be in `snapshot`."""

    def __init__(
        self,
        location: Location,
        volume: VolumeMetadata,
        snapshot: InputSnapshot,
        layout: RawArrayLayout,
        input_file: InputFile,
    ) -> None:
        super().__init__(location, volume, snapshot)
        self.resident_bytes = input_file.resident_bytes
        self._layout = layout
        self._input_file = input_file
        if input_file.state.size < layout.end:
            raise make_truncated_error(layout.end, input_file.state.size)

    def read_box(self, box: Box, out: Array) -> None:
        read_raw_box(self._layout, self._input_file, box, out)

    def close(self) -> None:
        self._input_file.close()

    def make_opener(self) -> Callable[[], Source]:
        return partial(open_raw_source, self.location, self._layout._replace(path=make_absolute(self._layout.path)))


def open_raw_source(location: Location, layout: RawArrayLayout) -> Source:
    """Open the array `layout` as a volume with no axis names or geometry. Errors name `location`."""
    snapshot = InputSnapshot()
    volume = VolumeMetadata.from_shape(layout.shape, layout.dtype, layout.order)
    with ExitStack() as on_failure:
        input_file = on_failure.enter_context(InputFile(layout.path).add_to_snapshot(snapshot))
        source = RawSource(location, volume, snapshot, layout, input_file)
        on_failure.pop_all()
        return source


class StreamSource(Source):
    """Reads the array `layout` from the stream of `input_file`, which must be positioned at the first voxel."""

    is_sequential = True

    def __init__(
        self,
        location: Location,
        volume: VolumeMetadata,
        snapshot: InputSnapshot,
        layout: RawArrayLayout,
        input_file: InputFile,
    ) -> None:
        super().__init__(location, volume, snapshot)
        if layout.end > input_file.state.size * input_file.max_compression_ratio:
            raise PoolError(
                f"is truncated or corrupt: its header declares {layout.end:,} bytes, "
                f"more than {input_file.state.size:,} compressed bytes can hold"
            )
        self._layout = layout
        self._input_file = input_file
        self._stream = input_file.stream
        self._position = layout.offset
        self._update_resident_bytes()

    def _update_resident_bytes(self) -> None:
        decoder_bytes = self._stream.resident_bytes if self._input_file.is_zstd else 0
        self.resident_bytes = self._input_file.resident_bytes + decoder_bytes

    def set_decoder_limits(self, thread_count: int, max_bytes: int) -> None:
        if self._input_file.is_zstd:
            self._stream.set_limits(thread_count, max_bytes)
            self._update_resident_bytes()

    def _read_exactly(self, buffer: memoryview) -> None:
        """Fill `buffer` with the next bytes of the stream, or raise if it ends first."""
        self._position += len(buffer)
        with codecs.translate_inflate_errors():
            while len(buffer):
                byte_count = self._stream.readinto(buffer)
                if not byte_count:
                    raise make_truncated_error(self._layout.end)
                buffer = buffer[byte_count:]

    def _skip_to_offset(self, offset: int) -> None:
        assert offset >= self._position
        discard_buffer = memoryview(bytearray(min(_SKIP_BUFFER_BYTES, offset - self._position)))
        while self._position < offset:
            self._read_exactly(discard_buffer[: offset - self._position])

    def _read_run(self, buffer: memoryview, offset: int) -> None:
        self._skip_to_offset(offset)
        self._read_exactly(buffer)

    def read_box(self, box: Box, out: Array) -> None:
        read_box_in_runs(self._layout, self._read_run, box, out)

    def close(self) -> None:
        self._input_file.close()

    def verify_integrity(self) -> None:
        """Also read the rest of the stream, since the checksum is at its end."""
        self._skip_to_offset(self._layout.end)
        with codecs.translate_inflate_errors():
            while self._stream.read(_TRAILER_READ_BYTES):
                pass
        super().verify_integrity()


def validate_no_dataset(location: Location, title: str) -> None:
    """Raise a PoolError if `location` names a dataset, since the format `title` has none."""
    if location.dataset:
        raise PoolError(f"{title} holds one image and no names; leave out the part after the colon")


def open_data_file(header_file: InputFile, name: str, snapshot: InputSnapshot) -> InputFile:
    """Open the data file `name` that a detached `header_file` refers to, and close `header_file`."""
    is_list = name.upper().split()[:1] == ["LIST"]
    path = paths.resolve_sibling(header_file.path, name)
    is_pattern = bool(re.search(r"%\d*[di]", name)) and not registry.is_file(path)
    if is_list or is_pattern:
        raise PoolError(
            "stores each slice in a separate file, which is not supported; save it as one file in 3D Slicer"
        )
    if not name or not registry.is_file(path):
        file_name = os.path.basename(name.partition("?")[0])[:200]  # a URL's credentials and query are omitted
        raise PoolError(
            f"its data file {file_name!r} is missing or not a regular file; put it in the header's directory"
        )
    snapshot.add_file(header_file.path, header_file.state)
    header_file.close()
    return InputFile(path)


def make_raw_array_source(
    location: Location,
    volume: VolumeMetadata,
    snapshot: InputSnapshot,
    dtype: DType,
    offset: int,
    input_file: InputFile,
) -> Source:
    """Return the source of the array at byte `offset` of the decoded content. A stream must be at that offset."""
    layout = RawArrayLayout(
        path=input_file.path, offset=offset, shape=volume.shape, order=volume.storage_order, dtype=dtype
    )
    input_file.add_to_snapshot(snapshot)
    if input_file.stream is input_file.file:
        return RawSource(location, volume, snapshot, layout, input_file)
    # Text and hexadecimal encodings are streams too, but are not compressed.
    is_compressed = input_file.max_compression_ratio >= codecs.MAX_DEFLATE_RATIO
    return StreamSource(location, replace(volume, is_compressed=is_compressed), snapshot, layout, input_file)


def choose_stored_dtype(dtype: DType, types: Mapping[str, object], title: str) -> DType:
    """Return the narrowest of `types`, those of the format `title`, that represents every value of `dtype`."""
    candidates = [np.dtype(name) for name in types if np.can_cast(dtype, name)]
    if dtype.kind != "f":  # NumPy counts int64 to float64 as safe, although it rounds
        candidates = [other for other in candidates if other.kind != "f" or other.itemsize > dtype.itemsize]
    if not candidates:
        raise PoolError(t"{title} has no type for {dtype.name}; add {Option('dtype')} with one of {', '.join(types)}")
    return min(candidates, key=lambda candidate: (candidate.kind == "f", candidate.itemsize))


class RawArraySink(FileSink):
    """Writes a header and one contiguous array: uncompressed in any order of boxes, or compressed sequentially."""

    is_raw = True
    compresses_header = False  # the whole file is one compressed stream

    def __init__(
        self,
        output: Output,
        volume: VolumeMetadata,
        order: AxisOrder,
        request: SinkRequest,
        dtype: DType,
        codec: StreamCodec | None,
    ) -> None:
        super().__init__(output, volume, order, request)
        self.dtype = dtype  # in the file's byte order
        self.codec = codec
        self.is_sequential = codec is not None
        self.has_parallel_writes = codec is None
        self.resident_bytes = _estimate_compressor_bytes(codec, request) if codec else 0
        self._exit_stack = ExitStack()

    @abstractmethod
    def encode_header(self, stamp: str | None) -> bytes:
        """Return the bytes that precede the voxels. `stamp` is the digest of --update."""

    def update_header(self, file: IO[bytes], layout: RawArrayLayout) -> None:
        """Update the header fields in `file` that depend on the written voxels."""

    def encode_trailer(self, stamp: str | None) -> bytes:
        """Return the bytes that follow the voxels."""
        return b""

    @property
    def item_size(self) -> int:
        return self.dtype.itemsize

    def start_output(self, fill: Array | None) -> BlockEncoder:
        path, stamp = self.stage_file()
        header = self.encode_header(stamp)
        self._trailer = self.encode_trailer(stamp)
        self._layout = RawArrayLayout(
            path=path, offset=len(header), shape=self.volume.shape, order=self.order, dtype=self.dtype
        )
        self._file = self._exit_stack.enter_context(open(path, "r+b"))  # noqa: SIM115
        self._background_sync = BackgroundSync(path, self._exit_stack)
        if not self.codec:
            self._layout.initialize_file(header)
            return partial(_write_values, self._layout)
        self._file.write(b"" if self.compresses_header else header)
        self._compressor = _create_compressor(self._file, self.codec, self.request)
        self._exit_stack.callback(self._compressor.close)
        self._compressor.write(header if self.compresses_header else b"")
        return partial(_encode_values, self._layout)

    def write_encoded(self, encoded: Any) -> None:
        if self.codec:
            self._compressor.write(encoded.data)
        else:
            self._background_sync.add_written_bytes(encoded)

    def finish_output(self) -> None:
        self._background_sync.wait_for_sync()
        if self.codec:
            self._compressor.write(self._trailer)
            self._compressor.finish_stream()
        else:
            self._file.seek(self._layout.end)
            self._file.write(self._trailer)
        self.update_header(self._file, self._layout)
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # after a full disk, closing tries the failed write again
            self._exit_stack.close()


def _estimate_compressor_bytes(codec: StreamCodec, request: SinkRequest) -> int:
    thread_count = request.thread_count
    if codec != "zstd":
        return codecs.ParallelCompressor.estimate_resident_bytes(thread_count, codecs.DEFLATE_BLOCK_BYTES)
    from poolcli.storage.zstd_frames import FRAME_CONTENT_BYTES

    queue_bytes = codecs.ParallelCompressor.estimate_resident_bytes(thread_count, FRAME_CONTENT_BYTES)
    encoder_bytes = estimate_encoder_bytes(codec, request.storage.compression_level, FRAME_CONTENT_BYTES)
    return queue_bytes + thread_count * encoder_bytes


def _create_compressor(file: IO[bytes], codec: StreamCodec, request: SinkRequest) -> codecs.ParallelCompressor:
    level = request.storage.compression_level
    if codec != "zstd":
        return codecs.ParallelDeflater(file, request.thread_count, level, is_gzip=codec == "gzip")
    from poolcli.storage.zstd_frames import create_frame_writer

    return create_frame_writer(file, request.thread_count, level)


def _write_values(layout: RawArrayLayout, box: Box, values: Array) -> int:
    """Write `values` to `box`, and return their size in bytes."""
    layout.write_box(box, values)
    return values.size * layout.dtype.itemsize


def _encode_values(layout: RawArrayLayout, box: Box, values: Array) -> Array:
    return np.frombuffer(layout.encode_values(values), np.uint8)


def should_deflate(volume: VolumeMetadata, request: SinkRequest) -> bool:
    """Return whether to deflate: as --compression says, or else if the input was compressed."""
    return request.storage.compression == "gzip" if request.storage.compression else volume.is_compressed
