"""Compression and decompression of streams and chunks.

Libraries are imported where they are used: the command starts to inflate its first input before it imports NumPy.
ISA-L is used where it can be, since it is two or more times faster than zlib.
"""

import io
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, BinaryIO, cast

from poolcli.errors import PoolError
from poolcli.runtime import system
from poolcli.storage.store import start_trailing_writeback

GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
GZIP_FOOTER_BYTES = 8  # the checksum, and the inflated size modulo 2**32
DEFLATE_BLOCK_BYTES = 2**19  # of the content that one thread deflates
MAX_DEFLATE_RATIO = 1032  # the limit of the format
MAX_BZIP2_RATIO = 5 * 10**7  # a block of about 40 bytes decodes to at most 46 MB
MAX_ISAL_LEVEL = 2  # up to this gzip level ISA-L compresses as well as zlib, and several times faster

# The `wbits` argument that selects each container of a deflate stream.
_RAW_WBITS = -15
_ZLIB_WBITS = 15
_GZIP_WBITS = 31

_GZIP_HEADER = GZIP_MAGIC + b"\x08\0\0\0\0\0\0\xff"  # with no file name and no time
_ZLIB_HEADER = b"\x78\x01"
_EMPTY_FINAL_BLOCK = b"\x03\0"
_ZSTD_SKIPPABLE_MAGICS = range(0x184D2A50, 0x184D2A60)
_FLUSH_MARKER = b"\0\0\xff\xff"

_GZIP_READ_BYTES = 2**20
_DECODE_BLOCK_BYTES = 2**18
_RAW_INFLATE_BYTES = 2**16
_SKIP_BLOCK_BYTES = 2**19
_PREFETCH_BLOCK_BYTES = 2**22
_PREFETCH_BLOCK_COUNT = 14  # as many as can be inflated while the libraries are imported
_MAX_INFLATED_TAIL_BYTES = 2**23
_MAX_FLUSH_ATTEMPTS = 8


@contextmanager
def translate_inflate_errors() -> Iterator[None]:
    """Convert the exceptions that ISA-L raises for truncated or corrupt data to PoolError."""
    try:
        yield
    except EOFError:
        raise PoolError("is truncated: the compressed stream or its checksum ends early; copy it again") from None
    except Exception as error:
        from gzip import BadGzipFile

        from isal.igzip_lib import IsalError

        if not isinstance(error, (BadGzipFile, IsalError)):  # type: ignore[arg-type]  # the stub declares an instance
            raise
        cause = "the gzip checksum is wrong" if "CRC" in str(error) else f"bad deflated data ({error})"
        raise PoolError(f"is corrupt: {cause}; copy it again") from None


def skip_bytes(stream: Any, byte_count: float) -> int:
    """Discard `byte_count` bytes of `stream`, or fewer at its end. Return the number discarded."""
    skipped_count = 0
    while skipped_count < byte_count:
        data = stream.read(int(min(byte_count - skipped_count, _SKIP_BLOCK_BYTES)))
        if not data:
            break
        skipped_count += len(data)
    return skipped_count


def is_zstd_prefix(prefix: bytes) -> bool:
    """Return whether the four bytes `prefix` are the magic number of a Zstandard frame or of a skippable frame."""
    return prefix == ZSTD_MAGIC or int.from_bytes(prefix, "little") in _ZSTD_SKIPPABLE_MAGICS


class PrefetchingReader(io.RawIOBase):
    """The decoded content that `reader.readinto` returns, the start of which can be decoded in the background."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader
        self._prefetched_blocks: deque[memoryview | Exception] = deque()
        self._prefetch_thread: threading.Thread | None = None
        self._should_stop_prefetch = False

    def start_prefetch(self) -> None:
        """Decode the first blocks on a background thread, until a read catches up with it."""
        self._prefetch_thread = threading.Thread(target=self._prefetch_blocks, daemon=True)
        self._prefetch_thread.start()

    def _prefetch_blocks(self) -> None:
        try:
            for _ in range(_PREFETCH_BLOCK_COUNT):
                block = system.allocate_large_buffer(_PREFETCH_BLOCK_BYTES)
                if self._should_stop_prefetch:
                    break
                byte_count = _fill_buffer(self._reader, block)
                if not byte_count:
                    break
                self._prefetched_blocks.append(block[:byte_count])
        except Exception as error:
            self._prefetched_blocks.append(error)

    def readinto(self, buffer: Any) -> int:
        if self._prefetch_thread and not self._prefetched_blocks:
            self._should_stop_prefetch = True
            self._prefetch_thread.join()
        if not self._prefetched_blocks:
            return cast(int, self._reader.readinto(buffer))
        block = self._prefetched_blocks.popleft()
        if isinstance(block, Exception):
            raise block
        byte_count = min(len(block), len(buffer))
        memoryview(buffer)[:byte_count] = block[:byte_count]
        if byte_count < len(block):
            self._prefetched_blocks.appendleft(block[byte_count:])
        return byte_count

    def read(self, size: int = -1) -> bytes:
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: _fill_buffer(self, buffer)])


def _fill_buffer(reader: Any, buffer: memoryview) -> int:
    """Read from `reader` until `buffer` is full or the stream ends, and return the byte count."""
    offset = 0
    while offset < len(buffer) and (byte_count := reader.readinto(buffer[offset:])):
        offset += byte_count
    return offset


class GzipReader(PrefetchingReader):
    """The inflated content of the gzip members that start at the current position of `file`."""

    def __init__(self, file: Any) -> None:
        from isal import isal_zlib

        # The base of isal's public gzip file. Unlike that, it inflates directly into the caller's buffer.
        super().__init__(isal_zlib._GzipReader(file, _GZIP_READ_BYTES))


class RawDeflateReader:
    """The inflated content of the raw deflate stream in `compressed_file`, with forward-only seeks."""

    def __init__(self, compressed_file: BinaryIO) -> None:
        import zlib

        self._compressed_file = compressed_file
        self._inflater = zlib.decompressobj(_RAW_WBITS)
        self._block = io.BytesIO()
        self._position = 0

    def _inflate_block(self) -> bool:
        """Replace the current block with the next. Return False at the end of the stream."""
        import zlib

        while not self._inflater.eof:
            data = self._inflater.unconsumed_tail or self._compressed_file.read(_RAW_INFLATE_BYTES)
            try:
                block = self._inflater.decompress(data, _RAW_INFLATE_BYTES)
            except zlib.error:
                raise PoolError("is corrupt: its deflate stream is invalid; copy it again") from None
            if block:
                self._block = io.BytesIO(block)
                return True
            if not data:
                break
        return False

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer at the end of the stream."""
        data = bytearray(self._block.read(size))
        while len(data) < size and self._inflate_block():
            data += self._block.read(size - len(data))
        self._position += len(data)
        return bytes(data)

    def tell(self) -> int:
        """Return the offset in the inflated content."""
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Advance to `offset`, which must not precede the current position."""
        target = offset + (self._position if whence == io.SEEK_CUR else 0)
        while self._position < target and self.read(min(target - self._position, _RAW_INFLATE_BYTES)):
            pass
        return self._position


class IteratorReader(io.RawIOBase):
    """A readable stream of the bytes that the iterator `blocks` yields."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._unread = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            block = next(self._blocks, None)
            if block is None:
                return 0
            self._unread = memoryview(block)
        byte_count = min(len(self._unread), len(buffer))
        memoryview(buffer)[:byte_count] = self._unread[:byte_count]
        self._unread = self._unread[byte_count:]
        return byte_count


def decode_zlib(file: IO[bytes]) -> Iterator[bytes]:
    """Inflate a zlib stream or one gzip member from `file`, up to and including its checksum."""
    from isal import isal_zlib

    data = file.read(_DECODE_BLOCK_BYTES)
    inflater = isal_zlib.decompressobj(_GZIP_WBITS if data.startswith(GZIP_MAGIC) else _ZLIB_WBITS)
    while not inflater.eof:
        block = inflater.decompress(data, 4 * _DECODE_BLOCK_BYTES)
        if not block and not data:
            raise EOFError
        yield block
        data = inflater.unconsumed_tail or file.read(_DECODE_BLOCK_BYTES)


def decode_bzip2(file: IO[bytes]) -> Iterator[bytes]:
    """Decompress the bzip2 streams in `file`."""
    from compression import bz2

    try:
        with bz2.open(file) as stream:
            while block := stream.read(_DECODE_BLOCK_BYTES):
                yield block
    except OSError as error:
        if error.errno is not None:  # a failure of the file, not of the decompressor
            raise
        raise PoolError("is corrupt: its voxels are not valid bzip2 data; copy it again") from None


def inflate_gzip_tail(tail: bytes, byte_count: int) -> bytes | None:
    """Return the last `byte_count` inflated bytes of a gzip stream that ends with `tail`, if `tail` suffices.

    A writer that deflates blocks independently, as ParallelDeflater does, ends each with a flush marker. Inflation can
    start after one. It fails if the data refers to anything before that.
    """
    import zlib

    search_end = len(tail)
    for _ in range(_MAX_FLUSH_ATTEMPTS):
        search_end = tail.rfind(_FLUSH_MARKER, 0, search_end)
        if search_end < 0:
            break
        inflater = zlib.decompressobj(_RAW_WBITS)
        with suppress(zlib.error):
            content = inflater.decompress(tail[search_end + len(_FLUSH_MARKER) :], _MAX_INFLATED_TAIL_BYTES)
            if inflater.eof and len(inflater.unused_data) == GZIP_FOOTER_BYTES and len(content) >= byte_count:
                return content[len(content) - byte_count :]
    return None


def decompress_gzip(data: Any) -> bytes:
    """Return the content of the gzip members in the buffer `data`."""
    from isal import igzip

    with translate_inflate_errors():
        return cast(bytes, igzip.decompress(data))


def try_decompress_zlib(data: bytes, max_bytes: int) -> bytes | None:
    """Return the content of the zlib stream `data`, or None if it is corrupt or does not end within `max_bytes`."""
    from isal import igzip_lib

    decompressor = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        content = decompressor.decompress(data, max_bytes)
    except igzip_lib.IsalError:  # type: ignore[misc]  # the stub declares an instance
        return None
    return content if decompressor.eof else None


def try_decompress_zstd(data: bytes, max_bytes: int) -> bytes | None:
    """Return the content of the zstd frame `data`, or None if it is corrupt or does not end within `max_bytes`."""
    from compression import zstd

    decompressor = zstd.ZstdDecompressor()
    try:
        content = decompressor.decompress(data, max_bytes)
    except zstd.ZstdError:
        return None
    return content if decompressor.eof else None


def compress_zlib(data: memoryview, level: int) -> bytes:
    """Return `data` as a zlib stream, at the gzip compression `level`."""
    if level <= MAX_ISAL_LEVEL:
        from isal import isal_zlib

        return isal_zlib.compress(data, level)
    import zlib

    return zlib.compress(data, level)


def compress_gzip(data: memoryview, level: int) -> bytes:
    """Return `data` as a gzip member with no time in its header, at the compression `level`."""
    import gzip

    from isal import igzip

    compress = igzip.compress if level <= MAX_ISAL_LEVEL else gzip.compress
    return compress(data, level, mtime=0)


def _deflate_block(block: bytearray, isal_level: int) -> bytes:
    from isal import isal_zlib

    deflater = isal_zlib.compressobj(isal_level, wbits=_RAW_WBITS)
    return deflater.compress(block) + deflater.flush(isal_zlib.Z_SYNC_FLUSH)


class ParallelCompressor:
    """Writes `compress_block` of each `block_bytes` of the content to `file`, calling it on `thread_count` threads.

    Blocks have a fixed size, so the bytes depend on neither the thread count nor the sizes of the writes.
    """

    def __init__(
        self, file: IO[bytes], thread_count: int, block_bytes: int, compress_block: Callable[[bytearray], bytes]
    ) -> None:
        from poolcli.runtime.concurrency import OrderedFutureQueue, create_executor

        self._file = file
        self._block_bytes = block_bytes
        self._compress_block = compress_block
        self._exit_stack = ExitStack()
        self._executor = create_executor(thread_count, self._exit_stack)
        self._compressed_blocks: OrderedFutureQueue[bytes] = OrderedFutureQueue(self._write_block, 2 * thread_count)
        self._buffer = bytearray()

    @staticmethod
    def estimate_resident_bytes(thread_count: int, block_bytes: int) -> int:
        """Return the memory of the queued blocks, before and after compression."""
        return (4 * thread_count + 3) * block_bytes

    def write(self, data: bytes | memoryview) -> None:
        """Append `data` to the uncompressed content."""
        data = memoryview(data)
        while len(data):
            free_bytes = self._block_bytes - len(self._buffer)
            self._buffer += data[:free_bytes]
            data = data[free_bytes:]
            if len(self._buffer) == self._block_bytes:
                self._submit_buffer()

    def _submit_buffer(self) -> None:
        block = self._buffer
        self._buffer = bytearray()
        self._compressed_blocks.add_future(self._executor.submit(self._compress_block, block))

    def _write_block(self, block: bytes) -> None:
        start = self._file.tell()
        self._file.write(block)
        start_trailing_writeback(self._file.fileno(), start, start + len(block))

    def finish_stream(self) -> None:
        """Write the last block."""
        self._submit_buffer()
        self._compressed_blocks.drain_results()

    def close(self) -> None:
        """Stop the threads. The file stays open."""
        self._exit_stack.close()


class ParallelDeflater(ParallelCompressor):
    """Writes one gzip member, or unless `is_gzip` one zlib stream, to `file`, deflating on `thread_count` threads."""

    def __init__(self, file: IO[bytes], thread_count: int, gzip_level: int | None, is_gzip: bool) -> None:
        from isal import isal_zlib

        isal_level = 1 if gzip_level == 1 else 2  # ISA-L's levels are 0 to 3, and 3 gains little
        super().__init__(file, thread_count, DEFLATE_BLOCK_BYTES, partial(_deflate_block, isal_level=isal_level))
        self._is_gzip = is_gzip
        self._update_checksum = isal_zlib.crc32 if is_gzip else isal_zlib.adler32
        self._checksum = self._update_checksum(b"")
        self._input_byte_count = 0
        file.write(_GZIP_HEADER if is_gzip else _ZLIB_HEADER)

    def write(self, data: bytes | memoryview) -> None:
        self._checksum = self._update_checksum(data, self._checksum)
        self._input_byte_count += len(data)
        super().write(data)

    def finish_stream(self) -> None:
        """Write the last block and the checksum."""
        super().finish_stream()
        if self._is_gzip:
            footer = struct.pack("<II", self._checksum, self._input_byte_count % 2**32)
        else:
            footer = self._checksum.to_bytes(4)
        self._file.write(_EMPTY_FINAL_BLOCK + footer)
