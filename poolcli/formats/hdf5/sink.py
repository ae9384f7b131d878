"""Writes chunked HDF5 datasets. To add to an existing file, it locks and copies that, adds them, and renames."""

import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count, takewhile
from math import prod
from typing import Any

import h5py
import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats.base import BlockEncoder, Sink, SinkRequest, compute_stamp, estimate_encoder_bytes
from poolcli.formats.hdf5 import chunks, conventions, files
from poolcli.formats.hdf5.chunks import ChunkEncoder
from poolcli.formats.hdf5.conventions import EnumHeader
from poolcli.formats.hdf5.files import get_link_resource, get_object_resource, set_attributes
from poolcli.formats.locations import Location, Output, ResourcePath
from poolcli.formats.metadata import cf
from poolcli.formats.metadata.attributes import RECORD_KEY, STAMP_KEY, parse_text
from poolcli.formats.metadata.conventions import build_output_attributes
from poolcli.model.boxes import Array, compute_grid_shape, make_slices
from poolcli.model.volume import VolumeMetadata
from poolcli.runtime import system
from poolcli.storage.codecs import MAX_ISAL_LEVEL
from poolcli.storage.transaction import StagedOutput, Transaction, make_exists_error, make_hidden_path

_MAX_CHUNK_BYTES = 2**32
_CHUNK_OVERHEAD_BYTES = 1024  # of the Python objects that carry one chunk from an encoding thread to the writer
_INDEX_CACHE_BYTES = 8 * 2**20  # HDF5's cache of the chunk index, when it is full
_INDEX_ENTRY_BYTES = 64  # on disk
# netCDF-3 and HDF4 have the same suffixes as HDF5, and may contain many variables.
_OTHER_CONTAINER_SIGNATURES = (b"CDF", b"\x0e\x03\x13\x01")


class _DeferredErrorFile(io.FileIO):
    """A file that hides write errors from HDF5, which can crash or leak the file after one, until `check_errors`."""

    first_error: OSError | None = None

    def write(self, data: Any) -> int:
        buffer = memoryview(data).cast("B")
        position = self.tell()
        with self._record_error():
            system.write_at_offset(self.fileno(), buffer, position)
        self.seek(position + len(buffer))
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        with self._record_error():
            return super().truncate(size)
        return size or 0

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.first_error = self.first_error or error

    def check_errors(self) -> None:
        """Raise the first error of any earlier write."""
        if self.first_error:
            raise self.first_error


def validate_dataset_name(file: Any, name: str) -> None:
    """Raise a PoolError if writing a dataset `name` to `file` would be invalid or would damage other objects."""
    components = name.strip("/").split("/")
    if len(components) > 1 and conventions.is_classic_netcdf(file):
        raise PoolError(f"is a classic netCDF file, which does not support groups, so it cannot hold {name}")
    for depth in range(1, len(components)):
        ancestor = "/".join(components[:depth])
        if ancestor in file and not (isinstance(file.get(ancestor), h5py.Group) and file[ancestor].file == file):
            raise PoolError(f"/{ancestor} is not a group of this file, so it cannot hold {name}; pick another name")
    node = file.get(name)
    force = Option("force", True)
    if isinstance(node, h5py.Group | h5py.Datatype):
        description = "a group" if isinstance(node, h5py.Group) else "a named type"
        raise PoolError(t"{name} is {description}, and even {force} keeps other datasets; pick another name")
    if node is not None and node.is_scale:
        raise PoolError(t"{name} is a dimension of other datasets, so even {force} keeps it; pick another name")


class StagedHdf5File(StagedOutput):
    """A new temporary file for the output datasets. An existing file at `path` is not read before `prepare_commit`."""

    def __init__(self, transaction: Transaction, path: str, is_netcdf: bool) -> None:
        # A symbolic link is followed, so that the file's other datasets stay at the path that their users know.
        super().__init__(transaction, os.path.realpath(path) if os.path.islink(path) else path)
        self._exit_stack = ExitStack()
        self._is_netcdf = is_netcdf
        self.raw_file, self.file = self._open_file(self.temporary_path, "w")
        # For each new dataset by name, the function that writes its metadata once it is in the final file.
        self.metadata_writers: dict[str, Callable[[Any], None]] = {}
        self.stale_names: list[str] = []  # of an earlier output's datasets that are removed without a replacement
        self.is_merged = False  # the datasets were added to a copy of an existing file

    def _open_file(self, path: str, mode: str) -> tuple[_DeferredErrorFile, Any]:
        raw_file = self._exit_stack.enter_context(_DeferredErrorFile(path, "r+"))
        file = files.open_file(raw_file, mode, track_order=self._is_netcdf)

        def close_file() -> None:
            with suppress(Exception):
                file.close()

        self._exit_stack.callback(close_file)
        return raw_file, file

    def _acquire_lock(self) -> None:
        """Lock the output until `close`, so that concurrent runs add their datasets one after another."""
        lock_path = make_hidden_path(self.path, "lock")
        self._exit_stack.enter_context(system.lock_file(lock_path))
        system.create_temporary_path(lock_path, lambda _: None)
        self._exit_stack.callback(system.remove_temporary_path, lock_path)

    def prepare_commit(self) -> None:
        self.file.flush()
        self.raw_file.check_errors()
        self._acquire_lock()
        self.is_merged = files.is_hdf5(self.path)
        raw_file, file = self._merge_with_existing() if self.is_merged else (self.raw_file, self.file)
        for name, write_metadata in self.metadata_writers.items():
            write_metadata(file[name])
        file.close()
        raw_file.check_errors()
        super().prepare_commit()

    def _merge_with_existing(self) -> tuple[_DeferredErrorFile, Any]:
        """Stage a copy of the existing file with the new datasets added, and return it as `_open_file` does."""
        files.acquire_read_lock(self.path, self._exit_stack)
        self.temporary_path = self.create_temporary()
        shutil.copyfile(self.path, self.temporary_path)
        raw_file, file = self._open_file(self.temporary_path, "r+")
        for name in (*self.metadata_writers, *self.stale_names):
            validate_dataset_name(file, name)
            if name in file and not self.transaction.force:
                raise make_exists_error(name)
            if name in file:
                conventions.remove_dataset(file, name)
        for name in self.metadata_writers:
            conventions.create_parent_groups(file, name, self._is_netcdf)
            self.file.copy(name, file, name)
            raw_file.check_errors()
        shutil.copymode(self.path, self.temporary_path)
        return raw_file, file

    def check_path_available(self) -> None:
        if not self.is_merged:
            super().check_path_available()

    def publish_output(self) -> None:
        if self.is_merged:
            os.replace(self.temporary_path, self.path)
        else:
            super().publish_output()

    def close(self) -> None:
        self._exit_stack.close()


def _get_dataset_name(output: Output) -> str:
    if output.level is not None:
        return f"{output.location.dataset or ''}/s{output.level}"
    return output.location.dataset or output.inherited_name or "/data"


def _list_stale_levels(file: Any, output: Output) -> list[str]:
    """Return the datasets of an earlier pyramid in `file` that are deeper than `output`, if that is the last level.

    They must be removed, or they would appear to belong to the new pyramid.
    """
    if output.level is None or not output.is_last_level or file is None:
        return []

    def read_record(name: str) -> str:
        return parse_text(files.get_attributes(file.get(name)).get(RECORD_KEY))

    old_record = read_record(_get_dataset_name(output))
    if '"levels"' not in old_record:
        return []
    deeper_names = (_get_dataset_name(output._replace(level=level)) for level in count(output.level + 1))
    return list(takewhile(lambda name: read_record(name) == old_record, deeper_names))


def list_replaced_resources(output: Output, may_replace: bool) -> list[ResourcePath]:
    """Return the links that writing `output` replaces or removes, and their current targets."""
    path = output.location.path
    with files.open_existing(path) as file:
        names = [_get_dataset_name(output), *(_list_stale_levels(file, output) if may_replace else ())]
        links = [get_link_resource(path, file, name) for name in names]
        targets = [] if file is None else [file.get(name) for name in names]
        return links + [get_object_resource(node)._replace(is_link_target=True) for node in targets if node is not None]


class Hdf5Sink(Sink):
    """Writes one dataset, to a new file or in addition to the datasets of an existing one."""

    has_fill = True
    overhead_bytes_per_chunk = _CHUNK_OVERHEAD_BYTES

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        path = output.location.path
        self._name = _get_dataset_name(output)
        self._output = output
        self._request = request
        with files.open_existing(path) as file:
            self._is_netcdf = output.location.suffix == ".nc" or (file is not None and conventions.is_netcdf_file(file))
            self._has_existing_output = os.path.lexists(path) if file is None else self._name in file
            self._stale_names = _list_stale_levels(file, output)
        super().__init__(Location(path, self._name), volume, volume.storage_order)
        self._dtype = volume.dtype
        if self._is_netcdf:
            self._dtype = np.dtype(conventions.NETCDF_DTYPE_FALLBACKS.get(volume.dtype.name, volume.dtype))
        self.chunks = request.chunks
        chunk_bytes = prod(request.chunks) * self._dtype.itemsize
        if chunk_bytes >= _MAX_CHUNK_BYTES:
            raise PoolError(t"an HDF5 chunk must be under 4G, not {chunk_bytes:,} B; give smaller {Option('chunks')}")
        self._codec = request.storage.compression or ("gzip" if volume.is_compressed else "none")
        self._writes_raw_chunks = self._codec in ("none", "gzip")  # otherwise HDF5 applies the filters
        self._chunk_count = prod(compute_grid_shape(volume.shape, self.chunks))
        encoder_bytes = estimate_encoder_bytes(self._codec, request.storage.compression_level, chunk_bytes)
        self.encoder_bytes = encoder_bytes if self._writes_raw_chunks else 0
        # HDF5 filters one chunk at a time and has one cache per file, so only a pyramid's first level counts them.
        if not output.level:
            self.resident_bytes = min(_INDEX_CACHE_BYTES, self._chunk_count * _CHUNK_OVERHEAD_BYTES)
            self.resident_bytes += 0 if self._writes_raw_chunks else encoder_bytes + 3 * chunk_bytes

    def has_existing_output(self) -> bool:
        return self._has_existing_output

    def check_replaceable(self) -> None:
        super().check_replaceable()
        path = self.location.path
        with files.open_existing(path) as file:
            if file is not None:
                validate_dataset_name(file, self._name)
            elif os.path.exists(path):
                with open(path, "rb") as other_file:
                    signature = other_file.read(4)
                if signature.startswith(_OTHER_CONTAINER_SIGNATURES) or (signature and self._output.location.dataset):
                    raise PoolError("exists and is not HDF5, so nothing can be added to it; pick another name")

    def is_current(self) -> bool:
        with suppress(Exception), files.open_existing(self.location.path) as file:
            dataset = file[self._name]
            return parse_text(dataset.attrs[STAMP_KEY]) == self._compute_stamp(dataset)
        return False

    def _compute_stamp(self, dataset: Any) -> str:
        scales = [scale for dimension in dataset.dims for scale in dimension.values()]
        return compute_stamp(self._request.job_digest, [chunks.hash_dataset(node) for node in (dataset, *scales)])

    def estimate_disk_bytes(self, stored_fraction: float) -> int:
        """Count whole chunks, and count them twice if they are then copied into an existing file."""
        chunk_bytes = prod(self._request.chunks) * self._dtype.itemsize + _INDEX_ENTRY_BYTES
        copy_count = 2 if self.count_copied_bytes() else 1
        return int(self._chunk_count * chunk_bytes * stored_fraction) * copy_count

    def count_copied_bytes(self) -> int:
        return os.path.getsize(self.location.path) if files.is_hdf5(self.location.path) else 0

    def _build_filter_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `create_dataset` that select the compression."""
        level = self._request.storage.compression_level
        if self._codec == "none":
            return {}
        if self._codec == "lzf":
            return {"compression": "lzf", "shuffle": True}
        if self._codec == "gzip":
            return {"compression": "gzip", "compression_opts": level or MAX_ISAL_LEVEL, "shuffle": True}
        plugins = import_module("hdf5plugin")
        # Importing netCDF4 points HDF5 at that package's filters, which are built for another HDF5 and cannot write.
        with suppress(RuntimeError):  # a filter that an open dataset uses cannot be replaced
            plugins.register(self._codec, force=True)
        if self._codec == "blosc":
            return dict(plugins.Blosc("zstd", level or 1))
        compressor = plugins.Zstd(level or 3) if self._codec == "zstd" else plugins.LZ4()
        return {**compressor, "shuffle": True}

    def _choose_dataset_type(self) -> Any:
        """Return the source's enum type if it had one and its members still apply, or else the plain type."""
        volume = self.volume
        header = volume.header
        if isinstance(header, EnumHeader) and volume.is_label_map and volume.dtype.kind in "iu" and not self._is_netcdf:
            limits = np.iinfo(volume.dtype)
            if all(limits.min <= value <= limits.max for value in header.members.values()):
                return h5py.enum_dtype(header.members, volume.dtype)
        return self._dtype

    def start_output(self, fill: Array | None) -> BlockEncoder:
        filter_options = self._build_filter_options()
        create_staged_file = partial(StagedHdf5File, is_netcdf=self._is_netcdf)
        self._staged = self._request.transaction.stage_output(self.location.path, create_staged_file)
        conventions.create_parent_groups(self._staged.file, self._name, self._is_netcdf)
        self._dataset = self._staged.file.create_dataset(
            self._name,
            self.volume.shape,
            self._choose_dataset_type(),
            chunks=self.chunks,
            fillvalue=None if fill is None else fill.astype(self._dtype),
            track_order=self._is_netcdf,
            **filter_options,
        )
        self._staged.metadata_writers[self._name] = self._write_metadata
        self._staged.stale_names += self._stale_names
        encoder = ChunkEncoder(
            chunk_shape=self._request.chunks,
            dtype=self._dtype,
            order=self.volume.storage_order,
            fill=fill,
            applies_filters=self._writes_raw_chunks,
            gzip_level=filter_options["compression_opts"] if self._codec == "gzip" else None,
        )
        return encoder.encode_box

    def write_encoded(self, encoded: Any) -> None:
        for chunk_box, data in encoded:
            if self._writes_raw_chunks:
                self._dataset.id.write_direct_chunk(tuple(index_range.start for index_range in chunk_box), data)
            else:
                self._dataset[make_slices(chunk_box)] = data
            self._staged.raw_file.check_errors()

    def _write_metadata(self, dataset: Any) -> None:
        """Write the attributes, axis labels, dimension scales and stamp of `dataset`, which is in its final file."""
        volume = replace(self.volume, dtype=self._dtype)
        attributes = build_output_attributes(volume, self._request.record)
        if self._is_netcdf and not cf.has_flags(attributes):
            attributes |= cf.build_flag_attributes(volume)
        set_attributes(dataset, attributes, self._is_netcdf)
        if self._is_netcdf and not self._staged.is_merged:
            set_attributes(dataset.file, volume.file_attributes or {}, is_netcdf=True)
        for axis_index, axis in enumerate(volume.axes):
            if volume.has_explicit_axis_names and axis.name:
                dataset.dims[axis_index].label = axis.label or axis.name
        reserved_names = [name.rpartition("/")[2] for name in self._staged.metadata_writers]
        conventions.attach_scales(dataset, volume, reserved_names, self._is_netcdf)
        if self._request.job_digest:
            dataset.attrs[STAMP_KEY] = self._compute_stamp(dataset)


make_sink = Hdf5Sink
