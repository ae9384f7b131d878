"""Writes a Zarr store to S3, which has no rename.

A store is complete exactly when its root has a node file: that is written last and deleted first. To replace a
store, a complete new one is written under a staging prefix, and is kept until its copy at the output is complete.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from poolcli.errors import Option, PoolError
from poolcli.formats.catalog import ZARR_NODE_FILES
from poolcli.formats.zarr.markers import is_marker_file
from poolcli.formats.zarr.staging import ALL_METADATA_FILES, JOB_FILE, StagedStore, check_replaceable
from poolcli.runtime.concurrency import map_concurrently
from poolcli.storage.registry import read_file
from poolcli.storage.s3 import S3Store
from poolcli.storage.store import FileState, LocalStore
from poolcli.storage.transaction import Transaction, get_default_scratch_anchor, make_exists_error

# Prefixes the job ID in JOB_FILE while the chunks next to it are not all that job's, so no run may resume from them.
_STALE_PREFIX = b"stale "


def _is_complete(url: str) -> bool:
    return any(list(map_concurrently(S3Store().get_state, [f"{url}/{name}" for name in ZARR_NODE_FILES])))


def _read_job_id(url: str) -> bytes | None:
    return read_file(f"{url}/{JOB_FILE}")


def _has_files(url: str) -> bool:
    return not all(map(is_marker_file, S3Store().list_keys(url)))


def has_existing_store(url: str) -> bool:
    """Return whether `url` has any files other than markers and those of an unfinished run."""
    return _has_files(url) and (_is_complete(url) or _read_job_id(url) is None)


def _is_metadata(key: str) -> bool:
    return os.path.basename(key) in ALL_METADATA_FILES


def _get_write_rank(key: str) -> tuple[int, int]:
    """Return the sort key for writing files: chunks, then metadata from the deepest node up, attributes first."""
    if not _is_metadata(key):
        return 0, 0
    return 1, -2 * key.count("/") - key.endswith(".zattrs")


def _group_by_write_rank(keys: Iterable[str]) -> list[list[str]]:
    """Return `keys` in groups. Each group must be stored before the next one starts."""
    return [list(group) for _, group in groupby(sorted(keys, key=_get_write_rank), _get_write_rank)]


def _delete_files(url: str, keep_chunks: bool = False) -> None:
    """Delete the files below `url` except JOB_FILE and markers, in the reverse order of writing."""
    store = S3Store()
    store_keys = (key for key in store.list_keys(url) if key != JOB_FILE and not is_marker_file(key))
    keys = [key for key in store_keys if _is_metadata(key) or not keep_chunks]
    for group in reversed(_group_by_write_rank(keys)):
        store.delete(url, group)


def _delete_own_store(url: str) -> None:
    """Delete what a run wrote at `url`. JOB_FILE goes last, since it identifies any remainder as a run's."""
    _delete_files(url)
    S3Store().delete(url, [JOB_FILE])


class StagedS3Store(StagedStore):
    """Chunks go to the output, or to the staging prefix if a store is there. Metadata waits in a local directory."""

    def __init__(self, transaction: Transaction, path: str, resumed_job_digest: str | None) -> None:
        parent, name = os.path.split(path)
        self._store = S3Store()
        self._staging_url = f"{parent}/.{name}.part"
        self._job_id = (resumed_job_digest or os.urandom(16).hex()).encode()
        self._is_resumable = resumed_job_digest is not None
        self._staging_is_only_copy = False  # then it must not be deleted
        self._is_published = False
        super().__init__(transaction, path, resumed_job_digest)

    @property
    def copies_chunks(self) -> bool:
        return self.chunks_root == self._staging_url

    def create_temporary(self) -> str:
        if has_existing_store(self.path):
            self.chunks_root = self._staging_url
        else:
            self.chunks_root = self.path
            self._staging_is_only_copy = _is_complete(self._staging_url) and bool(_read_job_id(self._staging_url))
        try:
            if self._staging_is_only_copy and not self.transaction.force:
                force = Option("force", True)
                raise PoolError(t"an earlier run with {force} was interrupted; add {force} to write it again")
            self._mark_chunks_root()
        except PoolError as error:
            self.annotate_error(error)
            raise
        return self.transaction.create_scratch_path(
            self.transaction.get_scratch_anchor(get_default_scratch_anchor()), os.mkdir
        )

    def _mark_chunks_root(self) -> None:
        """Mark `chunks_root` with this job's ID, and delete what this job cannot resume from."""
        url = self.chunks_root
        previous_id = _read_job_id(url)
        if previous_id == self._job_id:
            _delete_files(url, keep_chunks=True)
            return
        if previous_id is None and _has_files(url):
            raise PoolError(f"{url} has files that poolcli did not write; move them, or pick another output name")
        if previous_id is not None:
            if self._is_resumable and not previous_id.startswith(_STALE_PREFIX):
                raise PoolError(f"cannot resume: the input or options changed; remove {url} to start again")
            self._store.write(url, JOB_FILE, _STALE_PREFIX + self._job_id)
            _delete_files(url)
        self._store.write(url, JOB_FILE, self._job_id)

    def _validate_job_id(self, url: str, expected_id: bytes) -> None:
        if _read_job_id(url) != expected_id:
            raise PoolError("another run has begun to write it; let only one do so")

    def prepare_commit(self) -> None:
        for write_metadata in self.metadata_writers:
            write_metadata()
        self._validate_job_id(self.chunks_root, self._job_id)
        if self.copies_chunks:
            check_replaceable(self.path, self.label_images)
            self._upload_metadata(self._staging_url)

    def check_path_available(self) -> None:
        if not self.transaction.force and _is_complete(self.path):
            raise make_exists_error()

    def _upload_metadata(self, url: str) -> None:
        def upload_file(key: str) -> None:
            self._store.write(url, key, Path(self.temporary_path, key).read_bytes())

        for keys in _group_by_write_rank(LocalStore().list_keys(self.temporary_path)):
            list(map_concurrently(upload_file, keys))

    def _replace_chunks(self) -> None:
        """Delete the old store, and copy the chunks of the staged one to the output."""

        def copy_chunk(chunk: tuple[str, FileState]) -> None:
            key, state = chunk
            self._store.copy(f"{self._staging_url}/{key}", f"{self.path}/{key}", state.size)

        staged_files = self._store.list_states(self._staging_url)
        chunks = [(key, state) for key, state in staged_files if key != JOB_FILE and not _is_metadata(key)]
        self._store.write(self.path, JOB_FILE, _STALE_PREFIX + self._job_id)
        self._validate_job_id(self._staging_url, self._job_id)
        self._staging_is_only_copy = True
        _delete_files(self.path)
        list(map_concurrently(copy_chunk, chunks))
        self._validate_job_id(self.path, _STALE_PREFIX + self._job_id)

    def publish_output(self) -> None:
        if self.copies_chunks:
            self._replace_chunks()
        self._upload_metadata(self.path)
        self._is_published = True
        self._staging_is_only_copy = False
        for callback in self.publish_callbacks:
            callback()
        self._store.delete(self.path, [JOB_FILE])
        if _read_job_id(self._staging_url) is not None:
            _delete_own_store(self._staging_url)

    def annotate_error(self, error: PoolError) -> None:
        if self._is_published:
            error.append_detail(f"the new store at {self.path} is complete, but {self._staging_url} may remain")
        elif self._staging_is_only_copy:
            error.append_detail(f"a complete store is at {self._staging_url}, and stays until the output is complete")

    def close(self) -> None:
        has_only_copy = self._staging_is_only_copy and self.copies_chunks
        if self._is_published or self._is_resumable or has_only_copy:
            return
        with suppress(PoolError):
            if _read_job_id(self.chunks_root) == self._job_id:
                _delete_own_store(self.chunks_root)
