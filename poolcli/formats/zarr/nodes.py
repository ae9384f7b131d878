"""The nodes of a Zarr hierarchy in a directory, a zip file or on a server. Nodes are named by their full paths."""

import asyncio
import json
import math
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import zarr
import zarr.abc.store

from poolcli.errors import PoolError
from poolcli.formats.catalog import ZARR_NODE_FILES, is_zarr_node
from poolcli.formats.metadata.attributes import parse_text
from poolcli.model.boxes import CellIndex
from poolcli.runtime.concurrency import map_concurrently
from poolcli.storage.inputs import InputFile, InputSnapshot, hash_unordered
from poolcli.storage.paths import decode_path, is_url, join_path
from poolcli.storage.registry import get_store
from poolcli.storage.store import ByteRange, Content, FileState, FileUnavailable, LocalStore, Store, make_changed_error

NODE_METADATA_FILES = (*ZARR_NODE_FILES, ".zattrs")
_CHUNK_KEY = re.compile(r"(c[./])?\d+([./]\d+)*")

type _MetadataFiles = dict[str, Content | None]  # by file name

_MAX_SNAPSHOT_CHUNKS = 100_000  # in S3; listing more takes longer than many jobs
_MAX_TRACKED_SHARDS = 1024  # more than have their index cached


def open_node(path: str, snapshot: InputSnapshot | None = None) -> Any:
    """Open the array or group at `path`, after adding its metadata files to `snapshot`."""
    if snapshot:
        for name in NODE_METADATA_FILES:
            snapshot.add_file(os.path.join(path, name))
    node = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
    if isinstance(node, zarr.Group) and node.metadata.consolidated_metadata:  # a copy, which may be out of date
        return zarr.open_group(node.store, mode="r", use_consolidated=False)
    return node


def is_chunk_key(key: str) -> bool:
    """Return whether `key` is a chunk key under any of Zarr's encodings."""
    return bool(_CHUNK_KEY.fullmatch(key))


def parse_chunk_index(key: str) -> CellIndex:
    """Return the grid index in a chunk `key`, whatever its encoding."""
    return tuple(map(int, re.findall(r"\d+", key)))


def _convert_to_json(value: Any) -> Any:
    """Return `value` as JSON types, or None if JSON cannot represent it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, bytes):
        return parse_text(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | dict) else None


def convert_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `attributes` that JSON can represent, as JSON types."""
    converted = {name: _convert_to_json(value) for name, value in attributes.items()}
    return {name: value for name, value in converted.items() if value is not None}


class StoreReader:
    """Reads a Zarr hierarchy in a local directory. It is also the base class for other kinds of storage."""

    def __init__(self, store: Store | None = None) -> None:
        self._store = store or LocalStore(follow_links=True)
        self.is_remote = self._store.is_remote
        self.executor = self._store.get_executor()

    def read(self, path: str, byte_range: ByteRange = None) -> bytes | memoryview | None:
        """Return `byte_range` of a chunk or shard, or None if it is not stored."""
        content = self._store.read(path, byte_range)
        return None if content is None else content.data

    def is_node(self, path: str) -> bool:
        """Return whether `path` is an array or a group."""
        return is_zarr_node(path)

    def open_node(self, path: str, snapshot: InputSnapshot | None = None) -> Any:
        """Open the array or group at `path`, and add its metadata files to `snapshot`."""
        return open_node(path, snapshot)

    def list_children(self, path: str) -> Iterable[str]:
        """Return the names in the group at `path` that may be nodes."""
        return self._store.list_subdirectories(path)

    def list_keys(self, path: str) -> Iterator[str] | None:
        """Return the key of each file below the array at `path`, or None if they cannot be listed."""
        return self._store.list_keys(path)

    def add_chunks_to_snapshot(
        self, path: str, chunk_count: int, snapshot: InputSnapshot, hash_now: bool = False
    ) -> None:
        """Add the chunks of the array at `path` to `snapshot`. `chunk_count` is the size of its chunk grid."""
        snapshot.add_directory(path, hash_now)

    def compute_version(self, path: str, snapshot: InputSnapshot) -> str | None:
        """Return a digest that changes whenever the array may have changed, or None if there is none."""
        return snapshot.compute_digest()

    def iter_members(self, path: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the relative path, after `prefix`, and the node of every array and group below `path`."""
        for name in sorted(self.list_children(path)):
            child_path = join_path(path, name)
            if name.startswith(".") or not self.is_node(child_path):
                continue
            node = self.open_node(child_path)
            yield prefix + name, node
            if isinstance(node, zarr.Group) and not os.path.islink(child_path):
                yield from self.iter_members(child_path, f"{prefix}{name}/")

    def close(self) -> None:
        """Close the store."""
        self._store.close()


class _AdaptedStoreReader(StoreReader):
    """The base class of hierarchies that the zarr library reads through `_NodeAdapter`."""

    def _read_metadata(self, path: str) -> _MetadataFiles:
        return {name: self._store.read(join_path(path, name)) for name in NODE_METADATA_FILES}

    def is_node(self, path: str) -> bool:
        metadata = self._read_metadata(path)
        return any(metadata[name] for name in ZARR_NODE_FILES)

    def open_node(self, path: str, snapshot: InputSnapshot | None = None) -> Any:
        metadata = self._read_metadata(path) | {".zmetadata": None}
        return zarr.open(_NodeAdapter(self, path, metadata), mode="r", zarr_format=3 if metadata["zarr.json"] else 2)


class _NodeAdapter(zarr.abc.store.Store):
    """The files of the node at `path` as a read-only store of the zarr library."""

    supports_writes = False
    supports_deletes = False
    supports_listing = False

    def __init__(self, reader: StoreReader, path: str, metadata: _MetadataFiles) -> None:
        super().__init__(read_only=True)
        self._reader = reader
        self._path = path
        self._metadata = metadata

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key in self._metadata:
            content = self._metadata[key]
            return None if content is None else prototype.buffer.from_bytes(content.data)
        requested = getattr(byte_range, "suffix", None)
        if byte_range is not None and requested is None:
            requested = range(byte_range.start, byte_range.end)
        path = join_path(self._path, key)
        data = await asyncio.get_running_loop().run_in_executor(
            self._reader.executor, self._reader.read, path, requested
        )
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def exists(self, key: str) -> bool:
        return await self.get(key, zarr.core.buffer.default_buffer_prototype()) is not None

    def _raise_unsupported(self, *_: Any) -> Any:
        raise NotImplementedError

    set = delete = list = list_prefix = list_dir = _raise_unsupported  # type: ignore[assignment]


class ZipStoreReader(_AdaptedStoreReader):
    """A hierarchy in a zip file, at its root or in a directory of it."""

    def __init__(self, path: str, snapshot: InputSnapshot) -> None:
        from poolcli.storage.archive import ZipStore

        self._path = path
        with ExitStack() as on_failure:
            self._input_file = on_failure.enter_context(InputFile(path)).add_to_snapshot(snapshot)
            super().__init__(ZipStore(path, self._input_file.open_reader(), ZARR_NODE_FILES))
            on_failure.pop_all()

    def add_chunks_to_snapshot(
        self, path: str, chunk_count: int, snapshot: InputSnapshot, hash_now: bool = False
    ) -> None:
        """Do nothing, since the snapshot has the state of the zip file."""

    def compute_version(self, path: str, snapshot: InputSnapshot) -> str | None:
        digest = snapshot.compute_digest()
        return digest and f"{digest} {path[len(self._path) + 1 :]}"

    def close(self) -> None:
        super().close()
        self._input_file.close()


class RemoteStoreReader(_AdaptedStoreReader):
    """A hierarchy on a server. Only 404 means that a chunk is not stored, and only S3 can list chunks."""

    def __init__(self, root: str) -> None:
        super().__init__(get_store(root))
        self._root = root
        self._metadata: dict[str, _MetadataFiles] = {}
        self._listed_arrays: set[str] = set()
        self._lock = threading.Lock()
        self._shard_states: OrderedDict[str, FileState] = OrderedDict()  # least recently read first

    def read(self, path: str, byte_range: ByteRange = None) -> bytes | memoryview | None:
        try:
            content = self._store.read(path, byte_range)
        except FileUnavailable as error:
            key = decode_path(path).removeprefix(decode_path(self._root)).lstrip("/")
            raise PoolError(f"cannot read {key}, and only 404 marks a chunk as not stored: {error}") from None
        if content is None:
            return None
        if byte_range is not None:
            self._check_shard_state(path, content.state)
        return content.data

    def _check_shard_state(self, path: str, state: FileState) -> None:
        """Raise InputChanged if a shard differs from the version whose index was read."""
        with self._lock:
            expected = self._shard_states.setdefault(path, state)
            self._shard_states.move_to_end(path)
            if len(self._shard_states) > _MAX_TRACKED_SHARDS:
                self._shard_states.popitem(last=False)
        if not expected.matches(state):
            raise make_changed_error()

    def _try_read_file(self, path: str) -> Content | FileUnavailable | None:
        try:
            return self._store.read(path)
        except FileUnavailable as error:
            return error

    def _read_metadata(self, path: str) -> _MetadataFiles:
        if path not in self._metadata:
            responses = map_concurrently(self._try_read_file, [join_path(path, name) for name in NODE_METADATA_FILES])
            self._metadata[path] = self._parse_metadata_responses(
                path, dict(zip(NODE_METADATA_FILES, responses, strict=True))
            )
        return self._metadata[path]

    def _parse_metadata_responses(
        self, path: str, responses: dict[str, Content | FileUnavailable | None]
    ) -> _MetadataFiles:
        """Return the metadata files of the node at `path`.

        Some servers answer 403 or an HTML page for a missing file. That counts as missing unless the server
        answers 404 for another file of the node, or has no file at the root.
        """
        metadata = {name: response if isinstance(response, Content) else None for name, response in responses.items()}
        errors = [response for response in responses.values() if isinstance(response, FileUnavailable)]
        if errors and not metadata["zarr.json"]:
            is_node = any(metadata[name] for name in ZARR_NODE_FILES)
            if is_node and isinstance(responses[".zattrs"], FileUnavailable) and None in responses.values():
                raise PoolError(f"cannot read {join_path(path, '.zattrs')}: {responses['.zattrs']}")
            if not is_node and path == self._root:
                raise errors[0]
        return metadata

    def open_node(self, path: str, snapshot: InputSnapshot | None = None) -> Any:
        for name, content in self._read_metadata(path).items():
            if snapshot and content:
                snapshot.add_file(join_path(path, name), content.state)
        return super().open_node(path)

    def list_children(self, path: str) -> Iterable[str]:
        if self._store.can_list(path):
            return super().list_children(path)
        consolidated = None
        if zarr_json := self._read_metadata(path)["zarr.json"]:
            consolidated = json.loads(bytes(zarr_json.data)).get("consolidated_metadata")
        elif isinstance(zmetadata := self._try_read_file(join_path(path, ".zmetadata")), Content):
            consolidated = json.loads(bytes(zmetadata.data))
        names = {key.partition("/")[0] for key in (consolidated or {}).get("metadata", ())}
        return names or {"0", "1"}  # bioformats2raw numbers its images from 0

    def list_keys(self, path: str) -> Iterator[str] | None:
        return super().list_keys(path) if path in self._listed_arrays else None

    def add_chunks_to_snapshot(
        self, path: str, chunk_count: int, snapshot: InputSnapshot, hash_now: bool = False
    ) -> None:
        if chunk_count <= _MAX_SNAPSHOT_CHUNKS and self._store.can_list(path):
            snapshot.add_directory(path, hash_now)
            self._listed_arrays.add(path)

    def compute_version(self, path: str, snapshot: InputSnapshot) -> str | None:
        if path in self._listed_arrays:
            return snapshot.compute_digest()
        if not self._store.can_list(path):
            return None
        return f"{snapshot.compute_digest()} {hash_unordered(self._store.list_states(path))}"


def open_store_reader(path: str, snapshot: InputSnapshot) -> StoreReader:
    """Open the hierarchy at `path`. A zip file is added to `snapshot`."""
    if path.lower().endswith((".zip", ".ozx")) and not os.path.isdir(path):
        return ZipStoreReader(path, snapshot)
    return RemoteStoreReader(path) if is_url(path) else StoreReader()
