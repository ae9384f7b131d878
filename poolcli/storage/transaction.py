"""Atomic outputs: each is written under a temporary name, synced, and then renamed."""

import os
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Self

from poolcli.errors import Option, PoolError, add_error_context
from poolcli.runtime import system
from poolcli.runtime.concurrency import create_thread_pool, make_completed_future
from poolcli.storage.paths import is_url

_MAX_NAME_PREFIX_BYTES = 150  # of the 255 that a name may have

_BACKGROUND_SYNC_BYTES = 2**24


def make_exists_error(dataset: str | None = None) -> PoolError:
    """Return the error for an output file, or a `dataset` in it, that exists and may not be replaced."""
    force = Option("force", True)
    if dataset:
        return PoolError(t"its dataset {dataset} already exists; add {force} to replace that dataset alone")
    return PoolError(t"already exists; add {force} to replace it")


def check_is_file(path: str) -> None:
    """Raise a PoolError if `path` exists and is not a regular file."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise PoolError(
            t"exists and is not a regular file, so even {Option('force', True)} keeps it; pick another output name"
        )


def resolve_parent_directory(path: str) -> str:
    """Return `path` with the links and `..` in its directory resolved. Its last component may still be a link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def make_hidden_path(path: str, suffix: str) -> str:
    """Return a hidden path next to `path`, ending in `suffix`, so that no glob or Makefile takes it for a result."""
    directory, name = os.path.split(resolve_parent_directory(path))
    # Truncate as UTF-8 in any locale, since some file systems reject an incomplete character.
    prefix = os.fsencode(name)[:_MAX_NAME_PREFIX_BYTES].decode("utf-8", "ignore").encode()
    if prefix != os.fsencode(name):  # names with the same prefix must not share a lock or a resumed store
        prefix += b"-%08x" % zlib.crc32(os.fsencode(name))
    return os.path.join(directory, f".{os.fsdecode(prefix)}.{suffix}")


def get_default_scratch_anchor() -> str:
    """Return the anchor path for scratch files when a job writes no file."""
    import tempfile

    return os.path.join(tempfile.gettempdir(), "poolcli")


def find_existing_ancestor(path: str) -> str:
    """Return the closest ancestor of `path` that exists."""
    directory = os.path.dirname(resolve_parent_directory(path))
    return directory if os.path.lexists(directory) else find_existing_ancestor(directory)


def get_free_bytes(path: str) -> int:
    """Return the free bytes on the file system that will contain `path`."""
    import shutil

    return shutil.disk_usage(find_existing_ancestor(path)).free


def _create_empty_file(path: str) -> None:
    open(path, "x").close()


class BackgroundSync:
    """Syncs the file at `path` on a thread while it is written, so that the commit's sync has little left to do.

    Starting the writeback is not enough, since a drive or a hypervisor holds the data in its own cache until a sync.
    """

    def __init__(self, path: str, exit_stack: ExitStack) -> None:
        self._path = path
        self._executor = create_thread_pool(1, exit_stack)
        self._pending_sync: Future[None] = make_completed_future(None)
        self._unsynced_bytes = 0

    def add_written_bytes(self, byte_count: int) -> None:
        """Count `byte_count` more written bytes, and start a sync if enough are waiting and none is running."""
        self._unsynced_bytes += byte_count
        if self._unsynced_bytes >= _BACKGROUND_SYNC_BYTES and self._pending_sync.done():
            self.wait_for_sync()
            self._unsynced_bytes = 0
            self._pending_sync = self._executor.submit(system.sync_path, self._path, flushes_drive_cache=False)

    def wait_for_sync(self) -> None:
        """Raise the error of the latest sync. The system reports a failed write only once, so none may be dropped."""
        self._pending_sync.result()


class StagedOutput:
    """The output file for `path`, which has the name `temporary_path` until `transaction` commits."""

    def __init__(self, transaction: Transaction, path: str) -> None:
        self.transaction = transaction
        self.path = path
        self.temporary_path = self.create_temporary()
        self._pinned_mtime: int | None = None

    def pin_mtime(self) -> int:
        """Return the file's modification time in nanoseconds, and make `prepare_commit` restore it."""
        self._pinned_mtime = os.stat(self.temporary_path).st_mtime_ns
        return self._pinned_mtime

    def create_temporary(self) -> str:
        """Create the temporary file, and return its path."""
        return self.transaction.create_scratch_path(self.path)

    def prepare_commit(self) -> None:
        """Do every step of the commit that can fail, except the rename."""
        if self._pinned_mtime is not None:
            os.utime(self.temporary_path, ns=(self._pinned_mtime, self._pinned_mtime))
        system.sync_path(self.temporary_path)

    def check_path_available(self) -> None:
        """Raise a PoolError if a file that may not be replaced has appeared at the output path."""
        if not self.transaction.force and os.path.lexists(self.path):
            raise make_exists_error()

    def publish_output(self) -> None:
        """Rename the file to its output path."""
        if not self.transaction.force:
            try:
                # Unlike a rename, a link cannot replace what appeared during the run.
                os.link(self.temporary_path, self.path)
                return
            except OSError:
                if os.path.lexists(self.path):
                    raise make_exists_error() from None
        os.replace(self.temporary_path, self.path)

    def annotate_error(self, error: PoolError) -> None:
        """Add the location of any data that the failed transaction keeps to the message of `error`."""

    def close(self) -> None:
        """Release open files and locks."""


class Transaction:
    """The outputs and scratch files of one job. On exit it removes everything that `commit` did not publish.

    `force` allows outputs to replace existing files. `scratch_directory` is the value of --scratch.
    """

    def __init__(self, force: bool = False, scratch_directory: str | None = None) -> None:
        self.force = force
        self._scratch_directory = scratch_directory
        self._staged_outputs: dict[str, StagedOutput] = {}
        self._created_paths: list[str] = []

    def create_parent_directories(self, path: str) -> None:
        """Create the missing directories above `path`. Those still empty when the transaction ends are removed."""
        directory = os.path.dirname(path)
        if directory and not os.path.isdir(directory):
            self.create_parent_directories(directory)
            with suppress(FileExistsError):
                self.create_tracked_path(os.path.realpath(directory), os.mkdir, only_if_empty=True)

    def create_tracked_path(self, path: str, create: Callable[[str], object], only_if_empty: bool = False) -> str:
        """Call `create(path)` and return `path`, which is removed when the transaction ends."""
        system.create_temporary_path(path, create, only_if_empty)
        self._created_paths.append(path)
        return path

    def get_scratch_anchor(self, output_path: str) -> str:
        """Return the path next to which scratch files go: `output_path`, unless --scratch is set or it is a URL."""
        if self._scratch_directory:
            return os.path.join(self._scratch_directory, "poolcli")
        return get_default_scratch_anchor() if is_url(output_path) else output_path

    def create_scratch_path(self, anchor_path: str, create: Callable[[str], object] = _create_empty_file) -> str:
        """Create a temporary path next to `anchor_path` with `create`. It is removed when the transaction ends."""
        path = make_hidden_path(anchor_path, f"{os.urandom(6).hex()}.part")
        while True:
            self.create_parent_directories(anchor_path)
            try:
                return self.create_tracked_path(path, create)
            except FileNotFoundError:
                # A concurrent job that failed may just have removed the empty directory that it made.
                if os.path.lexists(os.path.dirname(anchor_path) or "."):
                    raise

    def stage_output[Staged: StagedOutput](self, path: str, factory: Callable[[Transaction, str], Staged]) -> Staged:
        """Return the staged output for `path`. The first sink of a file creates it, by calling `factory`."""
        if is_url(path):
            key = path
        elif factory is StagedOutput:  # a plain file replaces a link, not the link's target
            key = resolve_parent_directory(path)
        else:
            key = os.path.realpath(path)
        if key not in self._staged_outputs:
            self._staged_outputs[key] = factory(self, path)
        return self._staged_outputs[key]  # type: ignore[return-value]

    def commit(self) -> None:
        """Publish every output, in the reverse order of creation."""
        for key in sorted(self._staged_outputs):  # the same order in every process, since this may take locks
            with add_error_context(self._staged_outputs[key].path, "write it"):
                self._staged_outputs[key].prepare_commit()
        with system.defer_cleanup():
            for staged in self._staged_outputs.values():
                with add_error_context(staged.path):
                    staged.check_path_available()
            for staged in reversed(self._staged_outputs.values()):
                with add_error_context(staged.path, "write it"):
                    staged.publish_output()
        for directory in {os.path.dirname(staged.temporary_path) for staged in self._staged_outputs.values()}:
            with suppress(OSError):  # some file systems cannot sync a directory
                system.sync_path(directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            for staged in self._staged_outputs.values():
                if isinstance(error, PoolError):
                    staged.annotate_error(error)
                staged.close()
        finally:
            for path in reversed(self._created_paths):
                system.remove_temporary_path(path)
