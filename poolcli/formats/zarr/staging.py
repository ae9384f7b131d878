"""Stages a local Zarr store and commits it: as a new store, as a replacement, or as an addition to an OME image."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

import numpy as np
import zarr

from poolcli.errors import Option, PoolError
from poolcli.formats.zarr import nodes, ome
from poolcli.formats.zarr.markers import copy_marker_files, has_only_marker_files, is_marker_file
from poolcli.formats.zarr.nodes import RemoteStoreReader, StoreReader, open_store_reader
from poolcli.formats.zarr.ome import Transform, find_full_resolution, parse_transform
from poolcli.runtime import system
from poolcli.storage import paths, registry
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.paths import decode_path, is_url, join_path
from poolcli.storage.registry import get_store, read_file
from poolcli.storage.store import PARTIAL_SUFFIX, walk
from poolcli.storage.transaction import StagedOutput, Transaction, make_hidden_path

JOB_FILE = "poolcli-job"  # marks a store that a run has not finished
MEMBERS_ATTRIBUTE = "poolcli_members"  # the attribute that lists the arrays of a group for xarray
ALL_METADATA_FILES = (*nodes.NODE_METADATA_FILES, ".zmetadata")

_SYNC_THREAD_COUNT = 16  # a file system commits concurrent syncs together
_SYNC_BATCH_SIZE = 4096

type Document = dict[str, Any]

_NODE_FILES = {2: (".zgroup", ".zarray", ".zattrs"), 3: ("zarr.json",)}
_CONSOLIDATED_FILES = {2: ".zmetadata", 3: "zarr.json"}
_EMPTY_GROUPS: dict[int, Document] = {2: {"zarr_format": 2}, 3: {"zarr_format": 3, "node_type": "group"}}


def get_zarr_version(ngff_version: str) -> int:
    """Return the version of Zarr that the written version `ngff_version` of OME-Zarr is stored in."""
    return 2 if ngff_version == "0.4" else 3


def _list_array_prefixes(reader: StoreReader, path: str, label_images: Collection[str]) -> list[str]:
    """Return the key prefix of each array that belongs to the node at `path` or to one of its `label_images`."""
    node = reader.open_node(path)
    if not isinstance(node, zarr.Group):
        return [""]
    members: Any = node.attrs.get(MEMBERS_ATTRIBUTE, ())
    prefixes = [f"{name}/" for name in ome.list_level_paths(ome.get_image_metadata(node.attrs)) or members]
    for name in label_images:
        label_path = join_path(path, f"labels/{name}")
        if reader.is_node(label_path):
            prefixes += [f"labels/{name}/{prefix}" for prefix in _list_array_prefixes(reader, label_path, ())]
    return prefixes


def check_replaceable(path: str, label_images: Collection[str] = ()) -> None:
    """Raise PoolError unless each file at `path` is a marker, or part of one array or image or its `label_images`."""
    reader = RemoteStoreReader(path) if is_url(path) else StoreReader()
    force = Option("force", True)
    if not reader.is_node(path):
        if has_only_marker_files(path):
            return
        raise PoolError(t"exists and is not a Zarr store, so even {force} keeps it; pick another name")
    array_prefixes = _list_array_prefixes(reader, path, label_images)
    node_prefixes = {""}
    for prefix in array_prefixes:
        node_prefixes.update(prefix[: index + 1] for index, character in enumerate(prefix) if character == "/")
    metadata_keys = {prefix + name for prefix in node_prefixes for name in (*ALL_METADATA_FILES, JOB_FILE)}
    for key in get_store(path).list_keys(path):
        array_keys = (key.removeprefix(prefix) for prefix in array_prefixes if key.startswith(prefix))
        if key not in metadata_keys and not any(map(nodes.is_chunk_key, array_keys)) and not is_marker_file(key):
            top_level_name = key.partition("/")[0]
            unexpected = key if f"{top_level_name}/" in node_prefixes else top_level_name
            raise PoolError(t"also holds {unexpected}, so even {force} keeps it; move that away, or pick another name")


class StagedStore(StagedOutput):
    """A staged directory. Its metadata is written last, since an incomplete store with metadata would look valid.

    With a `resumed_job_digest`, the directory has a fixed name and is kept after a failed run.
    """

    def __init__(self, transaction: Transaction, path: str, resumed_job_digest: str | None) -> None:
        self._job_digest = resumed_job_digest
        self._lock_descriptor = -1
        self.metadata_writers: list[Callable[[], None]] = []
        self.publish_callbacks: list[Callable[[], None]] = []  # called after the store is published
        self.images: dict[str, list[ome.Level]] = {}  # by their directories in the store
        self.label_images: Sequence[str] = ()
        self.chunks_root = ""  # the directory or URL to which chunks are written
        super().__init__(transaction, path)
        self.chunks_root = self.chunks_root or self.temporary_path

    @property
    def copies_chunks(self) -> bool:
        """Whether publishing copies the chunks, which may change their versions, instead of renaming them."""
        return False

    def create_temporary(self) -> str:
        if self._job_digest is None:
            return self.transaction.create_scratch_path(self.path, os.mkdir)
        directory = make_hidden_path(self.path, "resume")
        os.makedirs(directory, exist_ok=True)
        self._lock_descriptor = os.open(os.path.join(directory, JOB_FILE), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not system.try_lock(self._lock_descriptor):
                raise PoolError("another run is resuming it now; wait for that one")
            previous_digest = os.read(self._lock_descriptor, len(self._job_digest)).decode(errors="replace")
            if previous_digest != self._job_digest and len(os.listdir(directory)) > 1:
                raise PoolError(f"cannot resume: the input or options changed; remove {directory} to start again")
        except BaseException:
            self.close()
            raise
        system.write_at_offset(self._lock_descriptor, memoryview(self._job_digest.encode()), 0)
        system.sync_path(os.path.join(directory, JOB_FILE))
        return directory

    def write_metadata_files(self) -> None:
        """Write the metadata, after deleting any metadata and partial files that a killed run left."""
        for entry in walk(self.temporary_path):
            if entry.name.endswith(PARTIAL_SUFFIX) or entry.name in nodes.NODE_METADATA_FILES:
                os.unlink(entry.path)
        for write_metadata in self.metadata_writers:
            write_metadata()

    def prepare_commit(self) -> None:
        self.write_metadata_files()
        if self.transaction.force:
            copy_marker_files(self.path, self.temporary_path)
        sync_store(self.temporary_path)
        self.check_path_available()
        if os.path.lexists(self.path):
            check_replaceable(self.path, self.label_images)

    def publish_output(self) -> None:
        backup_path = None
        if os.path.lexists(self.path):
            backup_path = os.path.join(self.transaction.create_scratch_path(self.path, os.mkdir), "old")
            os.rename(self.path, backup_path)
        try:
            os.rename(self.temporary_path, self.path)
        except OSError:
            if backup_path:
                os.rename(backup_path, self.path)
            raise
        if self._job_digest is not None:
            os.unlink(os.path.join(self.path, JOB_FILE))
        for callback in self.publish_callbacks:
            callback()

    def close(self) -> None:
        if self._lock_descriptor >= 0:
            os.close(self._lock_descriptor)
            self._lock_descriptor = -1


def sync_store(root: str) -> None:
    """Wait until every file below `root` is durable on disk."""

    def sync_files(paths: Sequence[str]) -> None:
        for path in paths:
            system.sync_path(path, flushes_drive_cache=False)

    paths = (entry.path for entry in walk(root))
    with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as executor:
        while batch := list(islice(paths, _SYNC_BATCH_SIZE)):
            list(executor.map(sync_files, (batch[start::_SYNC_THREAD_COUNT] for start in range(_SYNC_THREAD_COUNT))))
    system.sync_path(root)


def _read_document(directory: str, key: str) -> Document | None:
    content = read_file(paths.join_path(directory, key))
    document: Document | None = None if content is None else json.loads(content)
    return document


def _edit_document(directory: str, name: str, edit: Callable[[Document], None]) -> None:
    """Apply `edit` to a JSON file and replace it atomically. Concurrent local edits of that file are serialized."""
    with ExitStack() as exit_stack:
        if not paths.is_url(directory):
            lock_path = make_hidden_path(f"{directory}/{name}", "lock")
            exit_stack.enter_context(system.lock_file(lock_path))
            exit_stack.callback(os.unlink, lock_path)
        document = _read_document(directory, name) or {}
        original = json.dumps(document)
        edit(document)
        if json.dumps(document) != original:
            get_store(directory).write(directory, name, json.dumps(document, indent=2).encode(), sync="now")


def ensure_group(path: str, zarr_version: int) -> None:
    """Make the existing directory `path` a group, unless it is one."""

    def initialize_document(document: Document) -> None:
        if not document:
            document.update(_EMPTY_GROUPS[zarr_version])

    _edit_document(path, _NODE_FILES[zarr_version][0], initialize_document)


def edit_ome_attributes(path: str, ngff_version: str, edit: Callable[[Document], None]) -> None:
    """Apply `edit` to the OME attributes of the group at `path`. If it has none, they get `ngff_version`."""

    def edit_zarr_3_document(document: Document) -> None:
        attributes = document.setdefault("attributes", {})
        if "multiscales" not in attributes:
            attributes.setdefault("ome", {"version": ngff_version})
        edit_attributes(attributes)

    def edit_attributes(attributes: Document) -> None:
        edit(attributes.get("ome", attributes))

    if get_zarr_version(ngff_version) == 3:
        _edit_document(path, "zarr.json", edit_zarr_3_document)
    else:
        _edit_document(path, ".zattrs", edit_attributes)


def list_parent_paths(node_path: str) -> list[str]:
    """Return the groups between a store's root and `node_path`, nearest first: a/b/c gives a/b and a."""
    return list(map(str, PurePosixPath(node_path).parents[:-1]))


def update_consolidated_metadata(path: str, zarr_version: int, node_paths: Collection[str]) -> None:
    """Update every consolidated copy of the group `path` and of `node_paths`, which are relative to it.

    A copy may be in that group or in any group above it. Nodes that no longer exist are removed from it.
    """
    for directory in _iter_enclosing_groups(paths.make_absolute(path), zarr_version):
        document = _read_document(directory, _CONSOLIDATED_FILES[zarr_version])
        if document and _get_consolidated_entries(document, zarr_version) is not None:
            prefix = os.path.relpath(decode_path(paths.make_absolute(path)), decode_path(directory))
            changed_paths = {os.path.normpath(f"{prefix}/{node_path}") for node_path in (".", *node_paths)}
            changed_paths.update(*map(list_parent_paths, list(changed_paths)))
            _update_copy(directory, zarr_version, changed_paths)


def _iter_enclosing_groups(path: str, zarr_version: int) -> Iterator[str]:
    directory: str | None = path
    while directory and registry.is_file(paths.join_path(directory, _NODE_FILES[zarr_version][0])):
        yield directory
        directory = paths.get_parent(directory)


def _get_consolidated_entries(document: Document, zarr_version: int) -> Document | None:
    consolidated = document if zarr_version == 2 else document.get("consolidated_metadata") or {}
    entries: Document | None = consolidated.get("metadata")
    return entries


def _update_copy(directory: str, zarr_version: int, node_paths: Collection[str]) -> None:
    """Re-read `node_paths` into the consolidated metadata of `directory`."""

    def update_entries(document: Document) -> None:
        entries = _get_consolidated_entries(document, zarr_version)
        assert entries is not None
        for node_path in sorted(node_paths):
            for name in _NODE_FILES[zarr_version]:
                key = os.path.normpath(f"{node_path}/{name}")
                if key == _CONSOLIDATED_FILES[zarr_version]:
                    continue
                entry_name = key if zarr_version == 2 else node_path
                node_document = _read_document(directory, key)
                if node_document is None:
                    entries.pop(entry_name, None)
                    continue
                if node_document.get("node_type") == "group":  # its members are entries of their own
                    node_document["consolidated_metadata"] = {
                        "kind": "inline",
                        "must_understand": False,
                        "metadata": {},
                    }
                entries[entry_name] = node_document
        # zarr-python expects the members of a group to be adjacent.
        sorted_entries = sorted(entries.items(), key=lambda entry: (entry[0].count("/"), entry[0]))
        entries.clear()
        entries.update(sorted_entries)

    _edit_document(directory, _CONSOLIDATED_FILES[zarr_version], update_entries)


def _has_path_overlap(first: str, second: str) -> bool:
    """Return whether two node paths are equal, or one contains the other."""
    return f"{first}/".startswith(f"{second}/") or f"{second}/".startswith(f"{first}/")


def _make_not_an_image_error(reader: StoreReader, path: str, node: Any) -> PoolError:
    """Return the error for an addition to the `node` at `path`, which is None or not an image."""
    if isinstance(node, zarr.Group):
        members = reader.iter_members(path)
        image_names = (name for name, member in members if ome.get_image_metadata(member.attrs))
        if name := next(image_names, None):
            return PoolError(f"has its images in subgroups; name one, as in {path}/{name}")
    return PoolError("is not the directory of an OME-Zarr image, so nothing can be added; write the image first")


class ExistingImage(NamedTuple):
    """The metadata of an image that a job adds to."""

    zarr_version: int
    metadata: ome.Json

    @property
    def ngff_version(self) -> str:
        """The version of OME-Zarr in which additions are written."""
        if self.zarr_version == 2:
            return "0.4"
        return "0.6" if ome.has_coordinate_systems(self.metadata["multiscales"][0]) else "0.5"

    @classmethod
    def from_path(cls, path: str) -> Self:
        """Read the group at `path`; raise unless it is an image whose levels each have their own directory."""
        reader = open_store_reader(path, InputSnapshot())
        node = reader.open_node(path) if reader.is_node(path) and not os.path.isfile(path) else None
        metadata = ome.get_image_metadata(node.attrs) if isinstance(node, zarr.Group) else {}
        if node is None or not metadata:
            raise _make_not_an_image_error(reader, path, node)
        paths = ome.list_level_paths(metadata)
        for index, level_path in enumerate(paths):
            is_outside = {"", ".", ".."} & set(level_path.split("/")) or _has_path_overlap(level_path, "labels")
            if is_outside or any(_has_path_overlap(level_path, other) for other in paths[:index]):
                raise PoolError(
                    t"lists the level path {level_path!r:.80}; expected a separate directory within the image; "
                    t"write a new image with {Option('output')} instead"
                )
        full_resolution = find_full_resolution(metadata)
        if full_resolution != paths[0]:
            raise PoolError(
                t"lists its full resolution {full_resolution} after {paths[0]}; expected it first; "
                t"write a new image with {Option('output')} instead"
            )
        return cls(node.metadata.zarr_format, metadata)

    def _is_reserved(self, path: str) -> bool:
        """Return whether `path` overlaps the full resolution, or an array of another entry of `multiscales`."""
        reserved_paths = ome.list_level_paths(self.metadata)[:1]
        for multiscale in self.metadata["multiscales"][1:]:
            reserved_paths += map(os.path.normpath, ome.list_dataset_paths(multiscale))
        return any(_has_path_overlap(path, reserved_path) for reserved_path in reserved_paths)

    def list_replaceable_levels(self) -> list[str]:
        """Return the paths of the levels that new ones replace."""
        return [path for path in ome.list_level_paths(self.metadata) if not self._is_reserved(path)]

    def get_level_path(self, level: int) -> str:
        """Return the path of a new `level`. It follows the first level's: s0 gives s1, and a0/b gives a1/b."""
        if level == 0:
            return ome.list_level_paths(self.metadata)[0]
        unreserved_paths = (path for path in self._iter_level_paths() if not self._is_reserved(path))
        return next(islice(unreserved_paths, level - 1, None))

    def _iter_level_paths(self) -> Iterator[str]:
        first_path = ome.list_level_paths(self.metadata)[0]
        zero = re.search(r"(?<![\d.])0+(?![\d.])", first_path)
        if zero and self._is_parent_reserved(first_path[: zero.start()]):
            zero = None
        for number in count(1):
            if zero:
                yield first_path[: zero.start()] + str(number).zfill(len(zero[0])) + first_path[zero.end() :]
            else:
                yield str(number)

    def _is_parent_reserved(self, prefix: str) -> bool:
        """Return whether another entry of `multiscales` lists a group of `prefix`, which reserves all paths in it."""
        return any(ome.find_multiscale(self.metadata, parent) for parent in list_parent_paths(f"{prefix}0"))


def register_label_image(image_path: str, ngff_version: str, name: str, level_paths: Sequence[str] = ()) -> None:
    """Add `name` to the `labels` group of an image.

    `level_paths` are the arrays that the label image has or had, whose consolidated metadata is updated.
    """

    def add_name(attributes: Document) -> None:
        attributes["labels"] = list(dict.fromkeys([*attributes.get("labels", ()), name]))

    labels_path = paths.join_path(image_path, "labels")
    zarr_version = get_zarr_version(ngff_version)
    ensure_group(labels_path, zarr_version)
    edit_ome_attributes(labels_path, ngff_version, add_name)
    update_consolidated_metadata(paths.join_path(labels_path, name), zarr_version, level_paths)


def is_label_image_registered(image_path: str, name: str) -> bool:
    """Return whether the `labels` group of the image at `image_path` lists `name`."""
    reader = open_store_reader(image_path, InputSnapshot())
    labels_path = join_path(image_path, "labels")
    return reader.is_node(labels_path) and name in ome.list_label_names(reader.open_node(labels_path).attrs)


def list_existing_levels(path: str) -> list[str]:
    """Return the level paths of the image at `path`; none if there is no image."""
    reader = open_store_reader(path, InputSnapshot())
    return ome.list_level_paths(ome.get_image_metadata(reader.open_node(path).attrs)) if reader.is_node(path) else []


class StagedLevels(StagedStore):
    """Stages the new levels of an image. The image lists only its first level while the others are swapped."""

    def prepare_commit(self) -> None:
        self.write_metadata_files()
        sync_store(self.temporary_path)

    def check_path_available(self) -> None:
        """Do nothing, since the image is expected to exist."""

    def publish_output(self) -> None:
        image = ExistingImage.from_path(self.path)
        new_levels = self.images[""][1:]
        old_paths = image.list_replaceable_levels()
        self._write_level_list(image, [])
        update_consolidated_metadata(self.path, image.zarr_version, ())
        trash_directory = self.transaction.create_scratch_path(self.path, os.mkdir)
        marker_paths = [level.path for level in new_levels if has_only_marker_files(f"{self.path}/{level.path}")]
        replaced_paths = list(dict.fromkeys([*old_paths, *marker_paths]))
        for index, old_path in enumerate(replaced_paths):
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}/{old_path}", f"{trash_directory}/{index}")
        for level in new_levels:
            os.renames(f"{self.temporary_path}/{level.path}", f"{self.path}/{level.path}")
            for parent_path in list_parent_paths(level.path):
                ensure_group(f"{self.path}/{parent_path}", image.zarr_version)
        for index, old_path in enumerate(replaced_paths):
            copy_marker_files(f"{trash_directory}/{index}", f"{self.path}/{old_path}")
            self._remove_empty_parents(old_path)
        self._write_level_list(image, new_levels)
        update_consolidated_metadata(self.path, image.zarr_version, [*old_paths, *(level.path for level in new_levels)])
        get_store(self.path).delete_directory(self.temporary_path)

    def _remove_empty_parents(self, level_path: str) -> None:
        """Remove the groups above a removed level that have no other member."""
        for parent_path in list_parent_paths(level_path):
            directory = f"{self.path}/{parent_path}"
            if os.path.isdir(directory) and set(os.listdir(directory)) <= set(nodes.NODE_METADATA_FILES):
                get_store(self.path).delete_directory(directory)

    def _write_level_list(self, image: ExistingImage, levels: Sequence[ome.Level]) -> None:
        """Replace the datasets after the first one with `levels`."""

        def replace_datasets(attributes: Document) -> None:
            datasets = attributes["multiscales"][0]["datasets"]
            del datasets[1:]
            output = datasets[0]["coordinateTransformations"][-1]["output"] if image.ngff_version == "0.6" else None
            for path, volume in levels:
                scale = np.array([axis.scale for axis in volume.axes], float)
                shift = np.array([axis.shift for axis in volume.axes], float)
                transform = parse_transform(datasets[0], len(volume.axes)).compose(Transform(scale, shift))
                datasets.append(ome.build_dataset(path, transform, output))

        edit_ome_attributes(self.path, image.ngff_version, replace_datasets)
