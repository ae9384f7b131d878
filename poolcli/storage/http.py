"""Reads files from web servers: whole, by byte range, or with cached random access."""

import errno
import hashlib
import re
import tempfile
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import Executor, Future
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import partial

from poolcli.errors import PoolError
from poolcli.runtime import system
from poolcli.storage import transport
from poolcli.storage.paths import Url
from poolcli.storage.store import (
    UNKNOWN_SIZE,
    ByteRange,
    Content,
    FileState,
    FileUnavailable,
    InputChanged,
    Store,
    clip_range,
    make_changed_error,
)
from poolcli.storage.transport import (
    Request,
    Response,
    TransientError,
    describe_status,
    get_request_executor,
    send_request,
)

_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19})", re.IGNORECASE)
_HTML_START = re.compile(rb"(?is)(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<(!doctype html|html|head|body|title)[\s>]")
_CONTENT_CODINGS = frozenset({"gzip", "x-gzip", "deflate", "zstd", "br", "compress"})  # other values are mislabels
_GZIP_SUFFIXES = (".gz", ".mgz")
_GZIP_MAGIC = b"\x1f\x8b"
_RANGE_REJECTED_STATUSES = (400, 416, 501)
_SNIFFED_BYTES = 512
_DOWNLOAD_BLOCK_BYTES = 2**18
_MAX_CACHED_DOWNLOADS = 64
_MAX_CACHED_BYTES = 2**32  # on disk; the two most recent downloads stay whatever their size

_BLOCK_BYTES = 2**16  # a smaller request is no faster
_PART_BYTES = 2**20
_MAX_CACHED_BLOCKS = 64
_MAX_PREFETCHED_PARTS = 8
RESIDENT_BYTES = _MAX_CACHED_BLOCKS * _BLOCK_BYTES + 2 * _MAX_PREFETCHED_PARTS * _PART_BYTES

type _PendingReads = dict[int, Future[memoryview]]  # by file offset


def make_remote_state(etag: str | None, size: int, modified: int = 0) -> FileState:
    """Return the state of a remote file. `modified`, in nanoseconds, counts only without an `etag`.

    Mirrors of one file differ in their dates, and servers mark a tag as weak or as "-gzip" when they compress.
    """
    opaque_tag = (etag or "").removeprefix("W/").strip('"').removesuffix("-gzip")
    if not opaque_tag:
        return FileState(inode=0, size=size, modified=modified, changed=modified)
    tag_hash = hashlib.blake2b(opaque_tag.encode(), digest_size=8).digest()
    return FileState(inode=int.from_bytes(tag_hash) + 1, size=size, modified=0, changed=0)


def check_same_version(expected: FileState, actual: FileState) -> None:
    """Raise InputChanged unless two responses describe the same version of a file."""
    if not expected.matches(actual):
        raise InputChanged(
            "changed while it was being read: its ETag, date or size differs between responses; "
            "run again when nothing is writing to it, or download it first"
        )


def _parse_state(response: Response, size: int) -> FileState:
    etag = response.headers.get("ETag")
    modified = 0
    if not etag:
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(response.headers.get("Last-Modified", ""))
            modified = int(date.replace(tzinfo=date.tzinfo or UTC).timestamp()) * 10**9
    return make_remote_state(etag, size, modified)


def _parse_content_codings(response: Response) -> set[str]:
    """Return the content codings of `response`. Raises PoolError for one that cannot be decoded."""
    names = {name.strip() for name in response.headers.get("Content-Encoding", "").lower().split(",")}
    codings = names & _CONTENT_CODINGS
    if unsupported := codings.difference(response.CONTENT_DECODERS):
        raise PoolError(f"the server uses Content-Encoding {min(unsupported)}; expected gzip, deflate or zstd")
    return codings


def _parse_content_range(response: Response) -> tuple[range, int] | None:
    """Return the offsets in a 206 response and the file size, or None if they do not describe the decoded file."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
    if not match or _parse_content_codings(response):
        return None
    first, last, size = map(int, match.groups())
    return (range(first, last + 1), size) if first <= last < size else None


def _validate_not_html(file_start: bytes) -> None:
    if _HTML_START.match(file_start[:_SNIFFED_BYTES]):
        raise FileUnavailable("the server sent an HTML page instead of the file; use a direct download URL")


class _Download:
    """A whole file in temporary storage, which is deleted with the last reference to this object."""

    def __init__(self, response: Response, decode: bool) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.is_decoded = decode and bool(_parse_content_codings(response))
        for block in response.stream(_DOWNLOAD_BLOCK_BYTES, decode_content=self.is_decoded):
            self._file.write(block)
        self._file.flush()
        self.state = _parse_state(response, self._file.tell())
        _validate_not_html(bytes(self.read(range(_SNIFFED_BYTES)).data))

    def read(self, byte_range: ByteRange) -> Content:
        offsets = clip_range(byte_range, self.state.size)
        buffer = memoryview(bytearray(len(offsets)))
        system.read_at_offset(self._file.fileno(), buffer, offsets.start)
        return Content(buffer, self.state)


class _RangeUnsupported(Exception):
    """A range request got neither usable bytes of the file nor the whole file."""


class HttpStore(Store):
    """Reads with GET only, since a signed URL allows no other method. Only 404 means that a file does not exist.

    If the server ignores ranges, a file is downloaded once and its ranges are read from the copy.
    """

    is_remote = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._downloads: OrderedDict[str, _Download] = OrderedDict()  # by URL, least recently used first
        self._download_locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()

    def _make_get_request(self, path: str, headers: dict[str, str]) -> Request:
        return Request("GET", Url.from_text(path), headers)

    def _make_status_error(self, response: Response) -> PoolError:
        """Return the error for a response with an unexpected status."""
        status = describe_status(response.status)
        if response.status in (401, 403):
            return FileUnavailable(f"the server refuses access ({status}); check the URL's credentials and query")
        error_type = FileUnavailable if 400 <= response.status < 500 else PoolError
        return error_type(f"the server answered {status}; check the URL")

    def _is_found(self, response: Response) -> bool:
        """Return True if `response` has the whole file and False if there is no such file. Otherwise raise."""
        if response.status not in (200, 203, 404):
            raise self._make_status_error(response)
        return response.status != 404

    def get_executor(self) -> Executor:
        return transport.get_request_executor()

    def get_state(self, path: str) -> FileState | None:
        try:
            request = self._make_get_request(path, {"Range": f"bytes=0-{_SNIFFED_BYTES - 1}"})
            return send_request(request, partial(self._receive_state, is_range_request=True))
        except _RangeUnsupported:
            return send_request(self._make_get_request(path, {}), partial(self._receive_state, is_range_request=False))

    def _receive_state(self, response: Response, is_range_request: bool) -> FileState | None:
        if is_range_request and response.status in (206, *_RANGE_REJECTED_STATUSES):
            content_range = _parse_content_range(response) if response.status == 206 else None
            if content_range is None:
                raise _RangeUnsupported
            size = content_range[1]
        elif not self._is_found(response):
            return None
        elif response.length_remaining is None or _parse_content_codings(response):
            size = UNKNOWN_SIZE
        else:
            size = response.length_remaining
        _validate_not_html(response.read(_SNIFFED_BYTES, decode_content=bool(_parse_content_codings(response))))
        return _parse_state(response, size)

    def read(self, path: str, byte_range: ByteRange = None) -> Content | None:
        if byte_range is None:
            return send_request(self._make_get_request(path, {}), self._receive_file)
        if download := self._find_download(path):
            return download.read(byte_range)
        try:
            return self._read_range(path, byte_range)
        except _RangeUnsupported:
            pass
        download = self._download_file(path)
        return None if download is None else download.read(byte_range)

    def _receive_file(self, response: Response) -> Content | None:
        if not self._is_found(response):
            return None
        data = response.read(decode_content=bool(_parse_content_codings(response)))
        _validate_not_html(data)
        return Content(data, _parse_state(response, len(data)))

    def _read_range(self, path: str, byte_range: range | int) -> Content | None:
        """Read `byte_range` with as many requests as the server needs, since it may send less than requested."""
        try:
            first = self._request_range(path, byte_range)
        except _RangeUnsupported:
            # Some servers support ranges, but not those that count from the end.
            state = self.get_state(path) if isinstance(byte_range, int) else None
            if state is None or state.size <= 0:
                raise
            return self._read_range(path, clip_range(byte_range, state.size))
        if first is None:
            return None
        missing = clip_range(byte_range, first.state.size)[len(first.data) :]
        parts = [first.data]
        while missing:
            content = self._request_range(path, missing)
            if content is None:
                raise InputChanged("was removed while it was being read; run again when nothing is writing to it")
            check_same_version(first.state, content.state)
            parts.append(content.data)
            missing = missing[len(content.data) :]
        return first if len(parts) == 1 else Content(b"".join(parts), first.state)

    def _request_range(self, path: str, byte_range: range | int) -> Content | None:
        """Return the start of `byte_range`: at least one byte, if the file has any there."""
        if isinstance(byte_range, int):
            header = f"bytes=-{byte_range}"
        else:
            header = f"bytes={byte_range.start}-{max(byte_range.start, byte_range.stop - 1)}"
        return send_request(self._make_get_request(path, {"Range": header}), partial(self._receive_range, byte_range))

    def _receive_range(self, byte_range: range | int, response: Response) -> Content | None:
        if response.status == 206:
            content_range = _parse_content_range(response)
        elif response.status in _RANGE_REJECTED_STATUSES or self._is_found(response):
            content_range = None
        else:
            return None
        if content_range is None:
            raise _RangeUnsupported
        received, size = content_range
        requested = clip_range(byte_range, size)
        if requested.start not in received or received.start < requested.start - _DOWNLOAD_BLOCK_BYTES:
            raise _RangeUnsupported
        byte_count = min(received.stop, requested.stop) - received.start
        data = response.read(byte_count, decode_content=False)
        if len(data) < byte_count:
            raise TransientError("the response is shorter than its Content-Range")
        if received.start == 0:
            _validate_not_html(data)
        return Content(memoryview(data)[requested.start - received.start :], _parse_state(response, size))

    def _find_download(self, path: str) -> _Download | None:
        with self._lock:
            if path in self._downloads:
                self._downloads.move_to_end(path)
            return self._downloads.get(path)

    def _download_file(self, path: str) -> _Download | None:
        """Return a cached copy of the file, or None if it does not exist. Concurrent callers share one download."""
        with self._lock:
            download_lock = self._download_locks.setdefault(path, threading.Lock())
        with download_lock:
            download = self._find_download(path) or self._request_download(path)
            if download:
                self._cache_download(path, download)
            return download

    def _request_download(self, path: str) -> _Download | None:
        def receive_download(response: Response, decode: bool) -> _Download | None:
            return _Download(response, decode) if self._is_found(response) else None

        request = self._make_get_request(path, {})
        download = send_request(request, partial(receive_download, decode=True))
        is_decoded_gzip_file = download and download.is_decoded and path.lower().endswith(_GZIP_SUFFIXES)
        if download and is_decoded_gzip_file and download.read(range(len(_GZIP_MAGIC))).data != _GZIP_MAGIC:
            # The server labels the file's own compression as a content coding.
            return send_request(request, partial(receive_download, decode=False))
        return download

    def _cache_download(self, path: str, download: _Download) -> None:
        with self._lock:
            self._downloads[path] = download
            while len(self._downloads) > 2:
                cached_bytes = sum(cached.state.size for cached in self._downloads.values())
                if len(self._downloads) <= _MAX_CACHED_DOWNLOADS and cached_bytes <= _MAX_CACHED_BYTES:
                    break
                self._downloads.popitem(last=False)

    def close(self) -> None:
        with self._lock:
            self._downloads.clear()


class RemoteFile:
    """The file at `url` in `store`, which it owns. Any thread may read. Every response must have the same version."""

    def __init__(self, store: Store, url: str) -> None:
        self._store = store
        self._url = url
        self._lock = threading.Lock()
        self._prefetched: _PendingReads = {}
        self._last_read_end = -1
        self._sequential_read_count = 0
        content = store.read(url, range(_BLOCK_BYTES))
        if content is None:
            raise FileNotFoundError(errno.ENOENT, "the server has no such file")
        self.state = content.state
        self._blocks: OrderedDict[int, Future[memoryview]] = OrderedDict({0: Future()})  # by file offset
        self._blocks[0].set_result(memoryview(content.data))

    def _fetch_range(self, start: int, length: int) -> memoryview:
        content = self._store.read(self._url, range(start, min(start + length, self.state.size)))
        if content is None:
            raise make_changed_error("was removed")
        check_same_version(self.state, content.state)
        return memoryview(content.data)

    def _request_block(self, offset: int) -> Future[memoryview]:
        with self._lock:
            if offset not in self._blocks:
                self._blocks[offset] = get_request_executor().submit(self._fetch_range, offset, _BLOCK_BYTES)
                if len(self._blocks) > _MAX_CACHED_BLOCKS:
                    self._blocks.popitem(last=False)
            self._blocks.move_to_end(offset)
            return self._blocks[offset]

    def _request_parts(self, start: int, stop: int) -> _PendingReads:
        """Request the bytes from `start` to `stop`. Each sequential read of one part prefetches one part more."""
        with self._lock:
            is_sequential = start == self._last_read_end
            self._sequential_read_count = self._sequential_read_count + 1 if is_sequential else 0
            self._last_read_end = stop
            prefetched = self._prefetched if is_sequential else {}
            prefetch_end = stop
            if stop - start == _PART_BYTES:
                prefetch_end += min(self._sequential_read_count, _MAX_PREFETCHED_PARTS) * _PART_BYTES
            parts: _PendingReads = {}
            for offset in range(start, min(prefetch_end, self.state.size), _PART_BYTES):
                length = min(_PART_BYTES, prefetch_end - offset)
                parts[offset] = prefetched.get(offset) or get_request_executor().submit(
                    self._fetch_range, offset, length
                )
            self._prefetched = {offset: part for offset, part in parts.items() if offset >= stop}
        return {offset: part for offset, part in parts.items() if offset < stop}

    def read_at(self, buffer: memoryview, start: int) -> int:
        """Fill `buffer` from the offset `start`. Returns the byte count, which is smaller only at the end."""
        stop = min(start + len(buffer), self.state.size)
        if stop <= start:
            return 0
        if len(buffer) > _BLOCK_BYTES:
            parts = self._request_parts(start, stop)
        else:
            block_offsets = range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES)
            parts = {offset: self._request_block(offset) for offset in block_offsets}
        for offset, part in parts.items():
            data = part.result()[max(start - offset, 0) : stop - offset]
            buffer_offset = max(offset - start, 0)
            buffer[buffer_offset : buffer_offset + len(data)] = data
        return stop - start

    def close(self) -> None:
        for part in self._prefetched.values():
            part.cancel()
        self._store.close()
