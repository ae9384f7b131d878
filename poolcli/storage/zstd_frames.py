"""Reads and writes Zstandard files (RFC 8878), whose independent frames can be processed on separate threads."""

import math
from collections import deque
from collections.abc import Iterator
from compression import zstd
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import IO, NamedTuple

from poolcli.errors import Option, PoolError, format_size
from poolcli.runtime.concurrency import create_executor
from poolcli.storage.codecs import ZSTD_MAGIC, IteratorReader, ParallelCompressor, PrefetchingReader, is_zstd_prefix

MAX_ZSTD_RATIO = 2**15  # a run-length block of 4 bytes decodes to 128 KiB
FRAME_CONTENT_BYTES = 2**20  # of each frame that is written

_MAX_HEADER_BYTES = 18
_SINGLE_SEGMENT_FLAG = 0x20  # in the frame header's descriptor: the window is the whole content
_MAX_WINDOW_LOG = zstd.DecompressionParameter.window_log_max.bounds()[1]
_READ_BYTES = 2**20
_MAX_BLOCK_BYTES = 2**23
_BLOCK_COPIES = 3  # in memory for each frame that is being decoded: its input, its window and its content


def _make_corruption_error(cause: str) -> PoolError:
    return PoolError(f"is corrupt: {cause}; copy it again")


def _make_truncation_error() -> PoolError:
    return PoolError("is truncated: a zstd frame or its checksum ends early; copy it again")


class _FrameHeader(NamedTuple):
    content_bytes: int | None  # None if the frame does not declare it
    window_bytes: int  # the decoded history that the decoder keeps in memory


def _parse_frame_header(data: memoryview) -> _FrameHeader | None:
    """Parse the header at the start of `data`. Return None for a skippable frame."""
    if len(data) < len(ZSTD_MAGIC):
        raise _make_truncation_error()
    if not is_zstd_prefix(bytes(data[: len(ZSTD_MAGIC)])):
        raise _make_corruption_error("a zstd frame is followed by bytes that are not a frame")
    if data[: len(ZSTD_MAGIC)] != ZSTD_MAGIC:
        return None
    try:
        frame_info = zstd.get_frame_info(data)
    except zstd.ZstdError:
        if len(data) < _MAX_HEADER_BYTES:
            raise _make_truncation_error() from None
        raise _make_corruption_error("a zstd frame header is invalid") from None
    if frame_info.dictionary_id:
        raise PoolError(f"needs the zstd dictionary {frame_info.dictionary_id}; decompress it with zstd -d -D FILE")
    content_bytes = frame_info.decompressed_size
    if data[4] & _SINGLE_SEGMENT_FLAG:
        return _FrameHeader(content_bytes, content_bytes or 0)
    exponent, mantissa = divmod(data[5], 8)
    window_bytes = (8 + mantissa) << (7 + exponent)
    return _FrameHeader(content_bytes, min(window_bytes, content_bytes or window_bytes))


class _FrameDecoder:
    """Decodes one frame, in blocks of at most `block_bytes`."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self.decompressor = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG})

    def decode_block(self, data: bytes | memoryview = b"") -> bytes:
        """Append `data` to the input, and return the next block of content."""
        try:
            return self.decompressor.decompress(data, self._block_bytes)
        except zstd.ZstdError as error:
            is_checksum_error = "checksum" in str(error)
            cause = "a zstd checksum is wrong" if is_checksum_error else f"bad zstd data ({error})"
            raise _make_corruption_error(cause) from None

    def iterate_remaining_blocks(self) -> Iterator[bytes]:
        """Yield the rest of the content that the input so far decodes to."""
        while not (self.decompressor.eof or self.decompressor.needs_input):
            yield self.decode_block()


class ZstdReader(PrefetchingReader):
    """The content of the frames in `file`, from its current position. Skippable frames are ignored.

    It decodes on the calling thread, and accepts any window size, until `set_limits` is called.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._input = memoryview(b"")  # read from the file, and not yet passed to a decoder
        self._exit_stack = ExitStack()
        self._thread_count = 1
        self._executor = create_executor(1, self._exit_stack)
        self._max_window_bytes = math.inf
        self._block_bytes = _READ_BYTES
        first_header = self._find_next_frame() or _FrameHeader(content_bytes=0, window_bytes=0)
        self._first_window_bytes = first_header.window_bytes
        first_frame_bytes = first_header.content_bytes or 4 * first_header.window_bytes  # pzstd's frame size
        self._parallel_block_bytes = max(_READ_BYTES, first_frame_bytes)
        super().__init__(IteratorReader(self._iterate_blocks()))

    @property
    def resident_bytes(self) -> int:
        """The memory of the window and the buffers, under the current limits."""
        frame_count = 1 if self._thread_count == 1 else self._thread_count + 1
        return self._first_window_bytes + frame_count * _BLOCK_COPIES * self._block_bytes

    def set_limits(self, thread_count: int, max_bytes: int) -> None:
        """Decode on up to `thread_count` threads, if the first frame is small enough for that within `max_bytes`.

        A later frame whose window exceeds both `max_bytes` and the first frame's is an error.
        """
        self._max_window_bytes = max(max_bytes, self._first_window_bytes)
        thread_count = min(thread_count, max_bytes // (_BLOCK_COPIES * self._parallel_block_bytes) - 1)
        if thread_count > 1 and self._parallel_block_bytes <= _MAX_BLOCK_BYTES:
            self._block_bytes = self._parallel_block_bytes
            self._executor = create_executor(thread_count, self._exit_stack)
            self._thread_count = thread_count

    def _extend_input(self) -> bool:
        """Append the next bytes of the file to the input buffer. Return False at the end of the file."""
        data = self._file.read(max(_READ_BYTES, len(self._input)))
        if data:
            self._input = memoryview(b"".join((self._input, data)) if self._input else data)
        return bool(data)

    def _take_input(self, byte_count: int) -> memoryview:
        data = self._input[:byte_count]
        self._input = self._input[byte_count:]
        return data

    def _find_next_frame(self) -> _FrameHeader | None:
        """Advance to the next frame that is not skippable and return its header, or None at the end of the file."""
        while True:
            if len(self._input) < _MAX_HEADER_BYTES:
                self._extend_input()
            if not self._input:
                return None
            if header := _parse_frame_header(self._input):
                return header
            self._skip_input(8 + int.from_bytes(self._input[4:8], "little"))  # its magic number, size and payload

    def _skip_input(self, byte_count: int) -> None:
        while byte_count := byte_count - len(self._take_input(byte_count)):
            if not self._extend_input():
                raise _make_truncation_error()

    def _take_whole_frame(self) -> memoryview | None:
        """Remove the next frame from the input and return it, or return None if it is large, incomplete or invalid."""
        while True:
            try:
                return self._take_input(zstd.get_frame_size(self._input))
            except zstd.ZstdError:
                is_large = len(self._input) > self._block_bytes + _READ_BYTES // 2  # beyond any incompressible block
                if is_large or not self._extend_input():
                    return None

    def _stream_frame(self) -> Iterator[bytes]:
        """Yield the content of the next frame, reading its input as that is needed."""
        decoder = _FrameDecoder(self._block_bytes)
        while not decoder.decompressor.eof:
            if not (self._input or self._extend_input()):
                raise _make_truncation_error()
            yield decoder.decode_block(self._take_input(len(self._input)))
            yield from decoder.iterate_remaining_blocks()
        self._input = memoryview(decoder.decompressor.unused_data)

    def _validate_window(self, header: _FrameHeader) -> None:
        if header.window_bytes > self._max_window_bytes:
            raise PoolError(
                t"has a zstd frame with a window of {format_size(header.window_bytes)}, and the memory limit allows "
                t"{format_size(int(self._max_window_bytes))}; raise {Option('memory')}, or compress it without --long"
            )

    def _iterate_blocks(self) -> Iterator[bytes]:
        pending_frames: deque[tuple[_FrameDecoder, Future[bytes]]] = deque()  # each with its first block

        def drain_frames(max_pending: int) -> Iterator[bytes]:
            while len(pending_frames) > max_pending:
                decoder, first_block = pending_frames.popleft()
                yield first_block.result()
                yield from decoder.iterate_remaining_blocks()

        while header := self._find_next_frame():
            self._validate_window(header)
            if frame := self._take_whole_frame():
                decoder = _FrameDecoder(self._block_bytes)
                pending_frames.append((decoder, self._executor.submit(decoder.decode_block, frame)))
                yield from drain_frames(0 if self._thread_count == 1 else self._thread_count)
            else:
                yield from drain_frames(0)
                yield from self._stream_frame()
        yield from drain_frames(0)

    def close(self) -> None:
        """Stop the threads. The file stays open."""
        self._exit_stack.close()


def create_frame_writer(file: IO[bytes], thread_count: int, level: int | None) -> ParallelCompressor:
    """Return a compressor that writes frames with their content size and checksum to `file`, at zstd's `level`."""
    options: dict[int, int] = {
        zstd.CompressionParameter.compression_level: level or zstd.COMPRESSION_LEVEL_DEFAULT,
        zstd.CompressionParameter.checksum_flag: True,
    }
    return ParallelCompressor(file, thread_count, FRAME_CONTENT_BYTES, partial(zstd.compress, options=options))
