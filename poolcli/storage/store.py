"""The `Store` protocol, the types that its implementations share, and the store of the local file system."""

import os
import re
from collections.abc import Buffer, Iterable, Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Literal, NamedTuple, Protocol, Self

from poolcli.errors import PoolError
from poolcli.runtime import system

if TYPE_CHECKING:
    from concurrent.futures import Executor

UNKNOWN_SIZE = -1

type ByteRange = range | int | None  # offsets in a file, a byte count from its end, or the whole file
type SyncPolicy = Literal["now", "soon", "never"]  # when a written file must be on disk

PARTIAL_SUFFIX = ".partial"  # of a file that is still being written
_MIN_WRITEBACK_BYTES = 2**15  # smaller files reach the disk sooner when they are synced together
_WRITEBACK_BLOCK_BYTES = 2**22


class FileState(NamedTuple):
    """The version of a file. No program can write to a local file and leave `changed` as it was."""

    inode: int  # on a server, a hash of the ETag; 0 if there is none
    size: int  # bytes, or UNKNOWN_SIZE
    modified: int  # nanoseconds since the epoch, or 0
    changed: int

    @classmethod
    def from_file(cls, file: str | int) -> Self:
        """Return the state of a local path or a file descriptor."""
        status = os.stat(file)
        return cls(inode=status.st_ino, size=status.st_size, modified=status.st_mtime_ns, changed=status.st_ctime_ns)

    def matches(self, other: FileState) -> bool:
        """Return whether `other` can be the same version. An unknown size matches any size."""
        if UNKNOWN_SIZE in (self.size, other.size):
            other = other._replace(size=self.size)
        return self == other


class Content(NamedTuple):
    """The result of a read."""

    data: bytes | memoryview
    state: FileState  # of the whole file


class Pieces(NamedTuple):
    """The data of a file that may not fit in memory."""

    buffers: Iterable[Buffer]
    max_size: int  # upper bound of their total, in bytes


class InputChanged(PoolError):
    """An input differs from the version that was opened."""


class FileUnavailable(PoolError):
    """A server answered with a client error or an HTML page, as some do for a file that does not exist."""


def make_changed_error(change: str = "changed") -> InputChanged:
    """Return the error for an input that differs from the version that was opened. `change` is a verb phrase."""
    return InputChanged(f"{change} while it was being read; run again when nothing is writing to it")


class Store(Protocol):
    """Files of one kind of storage, named by full paths. A key is a path relative to a directory.

    Any thread may call any method. The default methods describe a store that is read-only and cannot list.
    """

    is_remote: bool = False

    def read(self, path: str, byte_range: ByteRange = None) -> Content | None:
        """Return as much of `byte_range` as the file has, or None if it does not exist. Any other failure raises."""

    def get_state(self, path: str) -> FileState | None:
        """Return the current state of a file, or None if it does not exist."""

    def get_executor(self) -> Executor | None:
        """Return the thread pool for concurrent reads, or None if reads have no latency to hide."""
        return None

    def can_list(self, directory: str) -> bool:
        """Return whether the `list_*` methods give the complete content of `directory`."""
        return False

    def list_keys(self, directory: str) -> Iterator[str]:
        """Yield the key of every file below `directory`, which need not exist."""
        raise PoolError("this kind of storage has no directory listing")

    def list_states(self, directory: str) -> Iterator[tuple[str, FileState]]:
        """Yield the key and the state of every file below `directory`."""
        for key in self.list_keys(directory):
            if state := self.get_state(f"{directory}/{key}"):
                yield key, state

    def list_subdirectories(self, directory: str) -> Iterable[str]:
        """Return the names of the directories directly in `directory`."""
        return {key.partition("/")[0] for key in self.list_keys(directory) if "/" in key}

    def write(self, directory: str, key: str, data: Buffer | Pieces, sync: SyncPolicy = "soon") -> None:
        """Store a file below `directory` atomically."""
        raise PoolError("this kind of storage is read-only")

    def delete(self, directory: str, keys: Iterable[str]) -> None:
        """Delete files below `directory`, in any order."""
        raise PoolError("this kind of storage is read-only")

    def delete_directory(self, directory: str) -> None:
        """Delete every file below `directory`, which need not exist."""
        self.delete(directory, list(self.list_keys(directory)))

    def close(self) -> None:
        """Release open files."""
        return


def clip_range(byte_range: ByteRange, size: int) -> range:
    """Return the offsets that `byte_range` selects in a file of `size` bytes."""
    if byte_range is None:
        return range(size)
    if isinstance(byte_range, range):
        return range(size)[byte_range.start : byte_range.stop]
    return range(max(size - byte_range, 0), size)


def read_range(file: IO[bytes], size: int, byte_range: ByteRange) -> bytes:
    """Read `byte_range` from a newly opened `file` of `size` bytes."""
    if byte_range is None:
        return file.read()
    offsets = clip_range(byte_range, size)
    file.seek(offsets.start)
    return file.read(len(offsets))


def walk(directory: str, follow_links: bool = True) -> Iterator[os.DirEntry[str]]:
    """Yield every file and directory below `directory`."""
    with os.scandir(directory) as entries:
        for entry in entries:
            yield entry
            if entry.is_dir(follow_symlinks=follow_links):
                yield from walk(entry.path, follow_links)


def make_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key for `name` under which slice_2 precedes slice_10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name.lower())]


def iter_visible_files(directory: str, recurse: bool) -> Iterator[str]:
    """Yield the paths of the files and broken links in `directory`, in natural order, without hidden ones."""
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    visible.sort(key=lambda entry: make_natural_sort_key(entry.name))
    for entry in visible:
        if entry.is_file() or (entry.is_symlink() and not os.path.exists(entry.path)):
            yield entry.path
        elif recurse and entry.is_dir(follow_symlinks=False):
            yield from iter_visible_files(entry.path, recurse)


def start_trailing_writeback(descriptor: int, start: int, stop: int) -> None:
    """Start the writeback that is due after a sequential write of the bytes from `start` to `stop`.

    It trails the write by one block, so that it covers only blocks that are complete.
    """
    start_block = start // _WRITEBACK_BLOCK_BYTES - 1
    stop_block = stop // _WRITEBACK_BLOCK_BYTES - 1
    if 0 <= start_block < stop_block:
        byte_count = (stop_block - start_block) * _WRITEBACK_BLOCK_BYTES
        system.start_writeback(descriptor, start_block * _WRITEBACK_BLOCK_BYTES, byte_count)


class LocalStore(Store):
    """The local file system. Unless `follow_links` is set, a listing treats a symbolic link as a file."""

    def __init__(self, follow_links: bool = False) -> None:
        self._follow_links = follow_links

    def read(self, path: str, byte_range: ByteRange = None) -> Content | None:
        with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
            state = FileState.from_file(file.fileno())
            return Content(read_range(file, state.size, byte_range), state)
        return None

    def get_state(self, path: str) -> FileState | None:
        try:
            return FileState.from_file(path)
        except FileNotFoundError, NotADirectoryError:
            return None

    def can_list(self, directory: str) -> bool:
        return True

    def list_keys(self, directory: str) -> Iterator[str]:
        if not os.path.isdir(directory):
            return
        prefix_length = len(os.path.join(directory, ""))
        for entry in walk(directory, self._follow_links):
            if not entry.is_dir(follow_symlinks=self._follow_links):
                yield entry.path[prefix_length:]

    def list_subdirectories(self, directory: str) -> Iterable[str]:
        with os.scandir(directory) as entries:
            return [entry.name for entry in entries if entry.is_dir()]

    def write(self, directory: str, key: str, data: Buffer | Pieces, sync: SyncPolicy = "soon") -> None:
        path = f"{directory}/{key}"
        make_subdirectory(os.path.dirname(path), directory)
        partial_path = f"{path}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}"
        with open(partial_path, "wb") as file:
            file.writelines(data.buffers if isinstance(data, Pieces) else [data])
            if sync == "soon" and file.tell() >= _MIN_WRITEBACK_BYTES:
                system.start_writeback(file.fileno(), 0, file.tell())
        if sync == "now":
            system.sync_path(partial_path)
        os.replace(partial_path, path)

    def delete(self, directory: str, keys: Iterable[str]) -> None:
        for key in keys:
            os.unlink(f"{directory}/{key}")

    def delete_directory(self, directory: str) -> None:
        import shutil

        if os.path.isdir(directory):
            shutil.rmtree(directory)


def make_subdirectory(directory: str, root: str) -> None:
    """Create `directory` below `root`, but never `root`: if that is missing, the run is being cleaned up."""
    if directory != root and not os.path.isdir(directory):
        make_subdirectory(os.path.dirname(directory), root)
        with suppress(FileExistsError):
            os.mkdir(directory)
