"""Reads a dataset of an HDF5 file, or a series of datasets as one volume."""

import operator
import os
import re
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from math import prod
from typing import Any

import h5py
import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.base import MultipartSource, Source, StoredChunks, make_missing_dataset_error, select_only_dataset
from poolcli.formats.catalog import READABLE_FORMATS_TEXT
from poolcli.formats.hdf5 import chunks, conventions
from poolcli.formats.hdf5.chunks import DECODABLE_PIPELINES, FLETCHER32, SHUFFLE, decode_chunk
from poolcli.formats.hdf5.files import NotHdf5Error, get_link_resource, get_object_resource, open_input
from poolcli.formats.locations import Location, ResourcePath
from poolcli.formats.raw import RawArrayLayout, RawSource
from poolcli.model.boxes import (
    Array,
    Box,
    CellOverlap,
    Shape,
    find_cell_ranges,
    get_cell_box,
    iter_cell_overlaps,
    iter_product,
    make_full_box,
    make_slices,
    split_into_cell_groups,
)
from poolcli.model.volume import Axis, Channel, VolumeMetadata
from poolcli.runtime import concurrency
from poolcli.storage import paths, registry
from poolcli.storage.inputs import InputFile, InputSnapshot
from poolcli.storage.store import InputChanged

_UNWRITTEN_CHUNK_LENGTH = 64  # along each axis, for a contiguous dataset that was never written
_NOT_HDF5_HINTS = {
    ".png": "PNG is written but not read",
    ".mat": "save it from MATLAB with -v7.3",
    ".nc": "convert it with nccopy -k nc4",
}

TIME_AXIS = 0
CHANNEL_AXIS = 1
_MAX_OPEN_DATASETS = 32


def _select_only_volume(file: h5py.File, location: Location) -> str:
    """Return the path of the only volume in `file`, ignoring all but BigDataViewer's full resolution if it has one."""
    shapes = conventions.list_volume_shapes(file)
    bigdataviewer_shapes = {name: shape for name, shape in shapes.items() if re.fullmatch(r"/t\d+/s\d+/0/cells", name)}
    if not bigdataviewer_shapes:
        return select_only_dataset(location.path, shapes)
    xml_path = paths.resolve_sibling(location.path, f"{location.stem}.xml")
    if registry.is_file(xml_path):
        xml_location = Location(xml_path)
        raise PoolError(f"is BigDataViewer's, whose spacing and channels are in {xml_location}; name that instead")
    return select_only_dataset(location.path, bigdataviewer_shapes)


def open_source(location: Location, snapshot: InputSnapshot) -> Hdf5Source:
    """Open the dataset that `location` names, or else the NeXus default signal or the file's only volume."""
    with ExitStack() as on_failure:
        input_file = on_failure.enter_context(InputFile(location.path).add_to_snapshot(snapshot))
        try:
            file = on_failure.enter_context(open_input(input_file))
        except NotHdf5Error:
            hint = _NOT_HDF5_HINTS.get(location.suffix, f"poolcli reads {READABLE_FORMATS_TEXT}")
            raise PoolError(f"is not HDF5; {hint}") from None
        conventions.validate_not_minc(file)
        name = location.dataset or conventions.find_default_signal(file) or _select_only_volume(file, location)
        name = "/" + name.strip("/")
        if not isinstance(file.get(name), h5py.Dataset):
            link = file.get(name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                raise PoolError(f"links to {link.filename}:{link.path}, which is missing; put it in the same directory")
            raise make_missing_dataset_error(name, conventions.list_volume_shapes(file))
        source = Hdf5Source(Location(location.path, name), snapshot, file, input_file)
        on_failure.pop_all()
        return source


def _get_stored_dtype(dataset: Any) -> np.dtype[Any]:
    """Return the type of `dataset` in the file's byte order, without h5py's metadata."""
    if dataset.dtype.names in (("real", "imag"), ("r", "i")):
        return np.dtype(complex)
    dtype: np.dtype[Any] = dataset.dtype if dataset.dtype.kind == "O" else np.dtype(dataset.dtype.str)
    return dtype


class Hdf5Source(Source):
    """Reads a dataset of the `h5py.File` `file`, which was opened from `input_file`.

    Unfiltered, gzip and zstd storage is decoded here, concurrently. Any other is read through HDF5.
    """

    def __init__(self, location: Location, snapshot: InputSnapshot, file: Any, input_file: InputFile) -> None:
        name = location.dataset or ""
        dataset = file[name]
        self.resident_bytes = input_file.resident_bytes
        self._file = file
        self._dataset = dataset
        self._input_files = [input_file]
        self._is_remote = paths.is_url(location.path)
        self._stored_dtype = _get_stored_dtype(dataset)
        volume = replace(
            VolumeMetadata.from_shape(dataset.shape or (), self._stored_dtype), format_name="hdf5", dataset=name
        )
        self._filter_ids = chunks.load_filters(dataset)
        self._resources = [get_link_resource(location.path, file, name)]
        volume = self._inspect_backing_datasets(volume, snapshot)
        group_path, _, member_name = name.rpartition("/")
        group = file[group_path or "/"]
        volume, self._auxiliary_datasets = conventions.apply_conventions(dataset, group, member_name, volume)
        for auxiliary_dataset in self._auxiliary_datasets:
            snapshot.add_file(location.path if self._is_remote else auxiliary_dataset.file.filename)
            self._resources.append(get_object_resource(auxiliary_dataset))
        super().__init__(location, volume, snapshot)

        # A type with padding bits or an unusual float layout needs HDF5's conversion.
        has_numpy_layout = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
        chunk_bytes = prod(dataset.chunks or [0]) * self._stored_dtype.itemsize
        is_decodable = has_numpy_layout and self._filter_ids in DECODABLE_PIPELINES
        self._decodes_chunks = is_decodable and chunk_bytes >= chunks.MIN_DIRECT_CHUNK_BYTES
        is_contiguous = dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS and not dataset.external
        self._is_unwritten = is_contiguous and not dataset.id.get_storage_size()
        if self._is_unwritten:
            self.chunks = tuple(min(_UNWRITTEN_CHUNK_LENGTH, length) for length in volume.shape)
        is_raw = has_numpy_layout and is_contiguous and not self._is_unwritten and volume.shape == dataset.shape
        self._raw_source = self._open_raw_source() if is_raw else None

    def _inspect_backing_datasets(self, volume: VolumeMetadata, snapshot: InputSnapshot) -> VolumeMetadata:
        """Set the resources and chunk shape from the backing datasets, and mark `volume` if compressed."""
        dataset = self._dataset
        if self._is_remote and (dataset.is_virtual or dataset.external or dataset.file != self._file):
            raise PoolError("refers to other files, which are not searched for on a server; download them all")
        for backing_dataset in [dataset] if self._is_remote else chunks.iter_backing_datasets(dataset, snapshot):
            self._resources.append(get_object_resource(backing_dataset))
            self._resources += map(ResourcePath, chunks.list_external_files(backing_dataset))
            if set(chunks.load_filters(backing_dataset)) - {SHUFFLE, FLETCHER32}:
                volume = replace(volume, is_compressed=True)
            if backing_dataset.chunks and backing_dataset.ndim <= dataset.ndim and not self.chunks:
                self.chunks = (1,) * (dataset.ndim - backing_dataset.ndim) + backing_dataset.chunks
        return volume

    def _open_raw_source(self) -> Source:
        """Return a source that reads the contiguous dataset directly from its file."""
        path = self.location.path if self._is_remote else self._dataset.file.filename
        if self._dataset.file != self._file:
            linked_file = InputFile(path).add_to_snapshot(self.snapshot)
            self._input_files.append(linked_file)
            weakref.finalize(self, linked_file.close)  # a source that shares `_file` with others is never closed
        offset = self._dataset.id.get_offset()
        volume = self.volume
        layout = RawArrayLayout(
            path=path, offset=offset, shape=volume.shape, order=volume.storage_order, dtype=self._stored_dtype
        )
        return RawSource(self.location, volume, self.snapshot, layout, self._input_files[-1])

    def list_stored_chunks(self) -> StoredChunks | None:
        if self._is_remote:  # listing them would download the whole index
            return None
        if self._is_unwritten:
            indices: Array | None = np.empty((0, self._dataset.ndim), np.int64)
        else:
            indices = chunks.list_chunk_indices(self._dataset) if self._dataset.chunks else None
        if indices is None or self.chunks is None:
            return None
        # A volume without its dataset's padding may have fewer chunks.
        chunk_grid = find_cell_ranges(make_full_box(self.volume.shape), self.chunks)
        indices = indices[(indices < [len(index_range) for index_range in chunk_grid]).all(axis=1)]
        missing_index = _find_missing_chunk(chunk_grid, indices)
        if missing_index is None:
            return None
        # Querying the fill value crashes HDF5 on some corrupt headers, and the fill time may override it, so read one.
        missing_box = get_cell_box(missing_index, self.chunks, self.volume.shape)
        fill = np.empty([1] * len(chunk_grid), self.volume.dtype)
        self.read_box(tuple(index_range[:1] for index_range in missing_box), fill)
        return StoredChunks(indices=indices, chunks=self.chunks, fill=fill.reshape(()))

    def read_box(self, box: Box, out: Array) -> None:
        if self._raw_source:
            self._raw_source.read_box(box, out)
            return
        out = out.view(self._stored_dtype.newbyteorder("="))
        if self._decodes_chunks:
            self._read_with_decoder(box, out)
            return
        for sub_box in split_into_cell_groups(box, self.chunks or self.volume.shape, chunks.MAX_CHUNKS_PER_READ):
            self._read_with_library(sub_box, box, out)

    def _read_with_decoder(self, box: Box, out: Array) -> None:
        chunk_shape = self._dataset.chunks

        def read_chunk(overlap: CellOverlap) -> None:
            chunk_offset = tuple(map(operator.mul, overlap.cell_index, chunk_shape, strict=True))
            values = self._decode_chunk(chunk_offset, chunk_shape)
            if values is None:
                ranges = zip(box, overlap.box_slices, strict=True)
                self._read_with_library(tuple(index_range[selection] for index_range, selection in ranges), box, out)
            else:
                out[overlap.box_slices] = values.reshape(chunk_shape)[overlap.cell_slices]

        chunk_overlaps = iter_cell_overlaps(box, chunk_shape)
        if self._is_remote:
            list(concurrency.map_concurrently(read_chunk, chunk_overlaps))
        else:
            list(map(read_chunk, chunk_overlaps))

    def _decode_chunk(self, offset: tuple[int, ...], chunk_shape: Shape) -> Array | None:
        """Return the flat values of the chunk at the voxel `offset`, or None if HDF5 must handle it.

        That applies to a chunk that is not stored, is encoded unusually, or is corrupt.
        """
        raw_chunk = chunks.read_raw_chunk(self._dataset, offset, self._input_files[0] if self._is_remote else None)
        if raw_chunk is None:
            return None
        skipped_mask, data = raw_chunk
        applied_ids = [filter_id for bit, filter_id in enumerate(self._filter_ids) if not skipped_mask >> bit & 1]
        return decode_chunk(data, applied_ids, self._stored_dtype, prod(chunk_shape))

    def _read_with_library(self, sub_box: Box, box: Box, out: Array) -> None:
        """Read `sub_box` through HDF5 into its part of `out`, which covers `box`."""
        out[make_slices(sub_box, box)] = 0  # with a fill time of "never", HDF5 does not write unstored voxels
        try:
            self._dataset.read_direct(out, make_slices(sub_box), make_slices(sub_box, box))
        except OSError as error:
            start = ", ".join(str(index_range.start) for index_range in sub_box)
            raise PoolError(f"has a corrupt chunk near voxel ({start}): {error}; copy it again") from None

    def list_resources(self) -> list[ResourcePath]:
        return self._resources

    def _hash_content(self) -> str:
        # The geometry is included because Imaris and BigDataViewer store it in attributes of other objects.
        axes = [(axis.spacing, axis.origin, axis.name) for axis in self.volume.axes]
        dataset_hashes = map(chunks.hash_dataset, (self._dataset, *self._auxiliary_datasets))
        return ascii([(self.volume.shape, self.volume.dtype, axes), *dataset_hashes])

    def compute_version(self, output_paths: Sequence[str] = ()) -> str | None:
        """Return the snapshot's digest, or a hash of the content if writing `output_paths` changes an input file."""
        existing_outputs = [] if self._is_remote else [path for path in output_paths if os.path.exists(path)]
        if any(os.path.samefile(output, path) for output in existing_outputs for path in self.snapshot.paths):
            return self._hash_content()
        digest = self.snapshot.compute_digest()
        return digest and f"{digest} {self.location.dataset}"

    def verify_integrity(self) -> None:
        """Also accept a file that a concurrent run has replaced with a copy, in order to add a dataset."""
        try:
            self.snapshot.verify_unchanged()
        except InputChanged as error:
            if self._is_remote:
                raise
            self.snapshot.verify_unchanged(replaceable_path=self.location.path)
            if not self._is_replaced_by_copy():
                raise error from None

    def _is_replaced_by_copy(self) -> bool:
        try:
            with open_source(self.location, InputSnapshot()) as current:
                return bool(self._file.id != current._file.id and self._hash_content() == current._hash_content())
        except PoolError, OSError:
            return False

    def close(self) -> None:
        for input_file in self._input_files:
            input_file.close()
        self._file.close()


def _find_missing_chunk(chunk_grid: Box, stored_indices: Array) -> tuple[int, ...] | None:
    """Return the first index of `chunk_grid` that is not among the sorted rows of `stored_indices`, if any."""
    for index, stored_index in zip_longest(iter_product(chunk_grid), stored_indices):
        if stored_index is None or index != tuple(stored_index):
            return index
    return None


class DatasetSeries(MultipartSource):
    """Reads the z, y, x datasets `dataset_names[time][channel]`, and closes `file` and `input_file` with itself.

    Every dataset must have the shape and type of the dataset `reference_name`.
    """

    def __init__(
        self,
        location: Location,
        snapshot: InputSnapshot,
        dataset_names: Sequence[Sequence[str]],
        reference_name: str,
        file: Any,
        input_file: InputFile,
    ) -> None:
        self._dataset_names = [name for channel_names in dataset_names for name in channel_names]
        self._file = file
        self._input_file = input_file
        self._lock = threading.Lock()
        self._open_cached_dataset = lru_cache(_MAX_OPEN_DATASETS)(self._open_dataset)
        reference = Hdf5Source(Location(input_file.path, reference_name), snapshot, file, input_file)
        self._reference = reference.volume
        if len(self._reference.shape) != 3:
            raise PoolError(f"has shape {self._reference.shape} in {reference_name}; expected 3 axes (z, y, x)")
        volume = replace(
            self._reference,
            shape=(len(dataset_names), len(dataset_names[0]), *self._reference.shape),
            storage_order=tuple(range(5)),
            axes=(Axis("t"), Axis("c"), *self._reference.axes),
            has_explicit_axis_names=True,
            attributes={},
            dataset=None,
        )
        super().__init__(location, volume, snapshot, outer_rank=2)
        self.chunks = reference.chunks and (1, 1, *reference.chunks)
        self.resident_bytes = reference.resident_bytes

    def _open_dataset(self, name: str) -> Source:
        source = Hdf5Source(Location(self._input_file.path, name), InputSnapshot(), self._file, self._input_file)
        if (source.volume.shape, source.volume.dtype) != (self._reference.shape, self._reference.dtype):
            raise PoolError(
                f"has shape {source.volume.shape} and type {source.volume.dtype} in {name}; expected "
                f"{self._reference.shape} and {self._reference.dtype} as in {self._reference.dataset}; name one dataset"
            )
        return source

    def read_part(self, part_index: int, box: Box, out: Array) -> None:
        with self._lock:
            source = self._open_cached_dataset(self._dataset_names[part_index])
        source.read_box(box, out.view(source.volume.dtype))

    def close(self) -> None:
        self._file.close()
        self._input_file.close()


def set_channels(volume: VolumeMetadata, channels: Sequence[Channel]) -> VolumeMetadata:
    """Return `volume` with `channels` on its channel axis, unless none of them has a name or a color."""
    if not any(channel.name or channel.color for channel in channels):
        return volume
    return volume.replace_axis(CHANNEL_AXIS, volume.axes[CHANNEL_AXIS]._replace(channels=tuple(channels)))
