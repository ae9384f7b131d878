"""Open input files, and snapshots that detect changes to them. NumPy is not imported, so prefetching can start first.

The same snapshot serves the check at the end of a run, a cluster's workers, --resume and --update.
"""

import errno
import io
import os
import time
from collections.abc import Iterator
from typing import Any, Self

from poolcli.errors import PoolError
from poolcli.runtime import system
from poolcli.storage import codecs
from poolcli.storage.paths import is_url, make_absolute
from poolcli.storage.registry import get_store
from poolcli.storage.store import UNKNOWN_SIZE, FileState, LocalStore, make_changed_error, walk

_NANOSECONDS_PER_SECOND = 10**9
# File times advance in ticks of the system clock, or on some file systems in one or two whole seconds.
_FINE_TICK_NS = _NANOSECONDS_PER_SECOND // 100
_COARSE_TICK_NS = 2 * _NANOSECONDS_PER_SECOND


def hash_unordered(items: Iterator[object]) -> str:
    """Return a hash of `items` that does not depend on their order, in constant memory."""
    import hashlib

    hashes = (hashlib.blake2b(ascii(item).encode(), digest_size=16).digest() for item in items)
    return hex(sum(map(int.from_bytes, hashes)))


class InputSnapshot:
    """The states of all files of an input. A format adds each file before reading it."""

    def __init__(self) -> None:
        self._files: dict[str, FileState | None] = {}  # None for a file whose absence matters
        self._descriptors: dict[int, FileState] = {}
        self._directories: dict[str, str | None] = {}  # each with a digest of its listing, once that is computed
        self._last_change_ns = 0

    @property
    def paths(self) -> list[str]:
        """The files and directories that exist."""
        return [path for path, state in self._files.items() if state] + list(self._directories)

    @property
    def last_change_ns(self) -> int:
        """The time of the last change to any file, in nanoseconds."""
        return max([self._last_change_ns, *(state.changed for state in self._files.values() if state)])

    def add_file(self, path: str, state: FileState | None = None) -> None:
        """Add the file at `path` with `state`, by default its current one."""
        if make_absolute(path) not in self._files:
            self._files[make_absolute(path)] = state or get_store(path).get_state(path)

    def get_file_size(self, path: str) -> int:
        """Return the size in bytes that the file at `path` had when it was added."""
        state = self._files[make_absolute(path)]
        return state.size if state else 0

    def add_open_file(self, path: str, descriptor: int, state: FileState) -> None:
        """Add a file that stays open, by `descriptor` as well as by `path`."""
        self.add_file(path, state)
        self._descriptors[descriptor] = state

    def add_directory(self, path: str, hash_now: bool = False) -> None:
        """Add a directory of chunks. Unless `hash_now` is set, the slow listing waits for `finalize_snapshot`."""
        path = make_absolute(path)
        self._directories[path] = self._hash_directory(path) if hash_now else None

    def merge_snapshot(self, other: InputSnapshot) -> None:
        """Add the files and directories of `other`, by path."""
        self._files |= {path: state for path, state in other._files.items() if path not in self._files}
        self._directories |= other._directories

    def finalize_snapshot(self) -> None:
        """Complete the snapshot. Call this before any voxel is read."""
        for directory, digest in self._directories.items():
            self._directories[directory] = digest or self._hash_directory(directory)
        # A second write within the same tick would not change the state, so wait for the next tick.
        last_change_ns = self.last_change_ns
        tick_ns = _FINE_TICK_NS if last_change_ns % _NANOSECONDS_PER_SECOND else _COARSE_TICK_NS
        delay_ns = last_change_ns + tick_ns - time.time_ns()
        if 0 < delay_ns <= tick_ns:
            time.sleep(delay_ns / _NANOSECONDS_PER_SECOND)

    def _hash_directory(self, directory: str) -> str:
        if is_url(directory):
            return hash_unordered(get_store(directory).list_states(directory))
        return hash_unordered(self._list_local_states(directory))

    def _list_local_states(self, directory: str) -> Iterator[tuple[str, FileState]]:
        """Yield the state of `directory` and of every file and directory below it, by relative path."""
        store = LocalStore()
        yield "", FileState.from_file(directory)
        for entry in walk(directory):
            state = store.get_state(entry.path)
            if state is None and entry.is_symlink():
                raise PoolError(f"its file {entry.path} is a broken link; fetch or restore what it links to")
            if state is None:
                raise make_changed_error()
            self._last_change_ns = max(self._last_change_ns, state.changed)
            yield entry.path[len(directory) :], state

    def compute_digest(self) -> str | None:
        """Return a hash that survives moving the input's directory, or None if a server sends no validator."""
        if any(state and not (state.inode or state.modified) for state in self._files.values()):
            return None
        assert all(self._directories.values())
        files = [(os.path.basename(path), state) for path, state in self._files.items()]
        return hash_unordered(iter([files, list(self._directories.values())]))

    def copy_for_worker(self) -> InputSnapshot:
        """Return a copy with what is quick to verify and can be pickled: the files, by path."""
        copy = InputSnapshot()
        copy._files = dict(self._files)
        return copy

    def verify_unchanged(self, replaceable_path: str | None = None) -> None:
        """Raise InputChanged if any state differs. The open file at `replaceable_path` may have been replaced."""
        for descriptor, expected_state in self._descriptors.items():
            state = FileState.from_file(descriptor)
            if replaceable_path:  # unlinking a file updates its change time
                state = state._replace(changed=expected_state.changed)
            _compare_states(expected_state, state)
        for path, expected in self._files.items():
            if not replaceable_path or path != make_absolute(replaceable_path):
                _compare_states(expected, get_store(path).get_state(path))
        for directory, digest in self._directories.items():
            exists = is_url(directory) or os.path.isdir(directory)
            if digest and (not exists or self._hash_directory(directory) != digest):
                raise make_changed_error()


def _compare_states(expected: FileState | None, actual: FileState | None) -> None:
    if expected is None or actual is None:
        if expected != actual:
            raise make_changed_error("was removed" if expected else "changed")
    elif expected.inode != actual.inode:
        raise make_changed_error("was replaced")
    elif not expected.matches(actual):
        raise make_changed_error("shrank" if UNKNOWN_SIZE < actual.size < expected.size else "changed")


class InputFile:
    """The open `file` at `path`, its `state` when it was opened, and the `stream` of its decoded content.

    With `may_be_gzip`, `stream` inflates a file that starts with gzip's magic number. Likewise `may_be_zstd`.
    """

    def __init__(self, path: str, may_be_gzip: bool = False, may_be_zstd: bool = False) -> None:
        self.path = path
        self.resident_bytes = 0  # of the cache of a remote file
        self.file: Any
        if is_url(path):
            from poolcli.storage.http import RESIDENT_BYTES, RemoteFile

            self._remote_file: RemoteFile | None = RemoteFile(get_store(path), path)
            self.state = self._remote_file.state
            self.resident_bytes = RESIDENT_BYTES
            self.file = _PositionedReader(self)
        else:
            self._remote_file = None
            self.file = open(path, "rb", buffering=0)  # noqa: SIM115
            self.state = FileState.from_file(self.file.fileno())
        # The content decides, since downloads are often inflated or deflated without being renamed.
        prefix = self.file.read(len(codecs.ZSTD_MAGIC)) if may_be_gzip or may_be_zstd else b""
        self.is_gzip = may_be_gzip and prefix.startswith(codecs.GZIP_MAGIC)
        self.is_zstd = may_be_zstd and codecs.is_zstd_prefix(prefix)
        self.file.seek(0)
        self.stream: Any = self.file
        self.max_compression_ratio: float = 1  # the size of the content divided by the size of the file
        if self.is_gzip:
            self.attach_gzip_decoder()
        elif self.is_zstd:
            self._attach_zstd_decoder()

    def _attach_zstd_decoder(self) -> None:
        from poolcli.storage.zstd_frames import MAX_ZSTD_RATIO, ZstdReader

        self.max_compression_ratio = MAX_ZSTD_RATIO
        try:
            self.stream = ZstdReader(self.file)
        except BaseException:
            self.close()
            raise

    def attach_gzip_decoder(self) -> None:
        """Make `stream` inflate the file as gzip, from its current position."""
        self.stream = codecs.GzipReader(self.file)
        self.max_compression_ratio = codecs.MAX_DEFLATE_RATIO

    def attach_decoder(self, decoded_blocks: Iterator[bytes], max_compression_ratio: float) -> None:
        """Make `stream` read from `decoded_blocks`, which expand the file by at most `max_compression_ratio`."""
        self.stream = codecs.IteratorReader(decoded_blocks)
        self.max_compression_ratio = max_compression_ratio

    def read_at(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` from byte `offset` of the file, and return the byte count. It is thread-safe."""
        if self._remote_file:
            return self._remote_file.read_at(buffer, offset)
        return system.read_at_offset(self.file.fileno(), buffer, offset)

    def open_reader(self) -> io.BufferedReader:
        """Return a buffered file with an independent position, for a library's parser."""
        return io.BufferedReader(_PositionedReader(self))

    def add_to_snapshot(self, snapshot: InputSnapshot) -> Self:
        """Add the file to `snapshot`, which may be verified only while the file is open. Return `self`."""
        if self._remote_file:
            snapshot.add_file(self.path, self.state)
        else:
            snapshot.add_open_file(self.path, self.file.fileno(), self.state)
        return self

    def close(self) -> None:
        """Close the file, and stop the threads that decode it."""
        if self.is_zstd:
            self.stream.close()
        (self._remote_file or self.file).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _PositionedReader(io.RawIOBase):
    """A seekable file object that reads `input_file` at a position of its own."""

    def __init__(self, input_file: InputFile) -> None:
        self._input_file = input_file
        self._position = 0
        self.name = None

    def __repr__(self) -> str:
        """Return the path, since h5py uses this as the file's name."""
        return self._input_file.path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, self._input_file.state.size)[whence]
        if origin + offset < 0:
            raise OSError(errno.EINVAL, "a position before the file's start")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        byte_count = self._input_file.read_at(memoryview(buffer).cast("B"), self._position)
        self._position += byte_count
        return byte_count
