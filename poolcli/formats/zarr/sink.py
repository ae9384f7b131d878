"""Writes a Zarr 3 array, a group for xarray, or OME-Zarr 0.4 to 0.6. zarr-python writes the metadata."""

import base64
import math
import os
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import zarr

import poolcli
from poolcli.errors import Option, PoolError
from poolcli.formats.base import BlockEncoder, Sink, SinkRequest, compute_stamp, estimate_encoder_bytes
from poolcli.formats.locations import Location, Output, ResourcePath
from poolcli.formats.metadata.attributes import STAMP_KEY
from poolcli.formats.metadata.conventions import build_output_attributes
from poolcli.formats.zarr import chunks, nodes, ome, shards, stamps
from poolcli.formats.zarr.chunks import ChunkDecoder
from poolcli.formats.zarr.markers import has_only_marker_files
from poolcli.formats.zarr.nodes import convert_attributes
from poolcli.formats.zarr.ome import (
    RangeCalculator,
    ValueRange,
    merge_ranges,
    needs_value_ranges,
)
from poolcli.formats.zarr.ome_writer import build_attributes, get_axis_order
from poolcli.formats.zarr.staging import (
    MEMBERS_ATTRIBUTE,
    ExistingImage,
    StagedLevels,
    StagedStore,
    check_replaceable,
    get_zarr_version,
    is_label_image_registered,
    list_existing_levels,
    register_label_image,
)
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    CellIndex,
    DType,
    compute_grid_shape,
    find_cell_ranges,
    get_cell_box,
    invert_permutation,
    iter_product,
    make_full_box,
    make_slices,
)
from poolcli.model.volume import VolumeMetadata
from poolcli.runtime import concurrency
from poolcli.storage import paths
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.registry import get_store, read_file
from poolcli.storage.store import SyncPolicy

_DEFAULT_NGFF_VERSION = "0.5"
_MIN_FILE_BYTES = 4096  # on disk
_RESUMED_CHUNKS_IN_MEMORY = 2


def needs_group(volume: VolumeMetadata) -> bool:
    """Return whether a bare array would lose netCDF's dimensions and attributes, or uneven coordinates."""
    is_netcdf = volume.format_name == "hdf5" and volume.file_attributes is not None
    return is_netcdf or any(axis.is_uneven for axis in volume.axes)


def _sanitize_name(name: str) -> str:
    """Return `name` as a valid node name, which is also a directory name."""
    return name.replace("/", "_").replace("\0", "_").lstrip(".").replace("zarr.json", "zarr_json") or "data"


def get_dimension_names(volume: VolumeMetadata) -> list[str]:
    """Return a unique name for each axis of `volume`."""
    names: list[str] = []
    for index, axis in enumerate(volume.axes):
        name = _sanitize_name((axis.coordinates and axis.coordinates.name) or axis.label or axis.name or f"dim_{index}")
        names.append(f"{name}_{index}" if name in names else name)
    return names


def get_variable_name(volume: VolumeMetadata) -> str:
    """Return the name of the array that holds the values, which differs from every dimension name."""
    name = _sanitize_name(os.path.basename(volume.dataset or ""))
    return f"{name}_values" if name in get_dimension_names(volume) else name


def encode_fill_value(attributes: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """Return `attributes` with a float `_FillValue` in base64, as xarray writes it, since JSON has no NaN."""
    if "_FillValue" not in attributes or dtype.kind != "f":
        return attributes
    return attributes | {"_FillValue": base64.b64encode(struct.pack("<d", attributes["_FillValue"])).decode()}


def write_group(directory: str, volume: VolumeMetadata, variable_name: str) -> None:
    """Write the group's metadata and the coordinate arrays of `volume` into `directory`."""
    named_axes = zip(get_dimension_names(volume), volume.axes, strict=True)
    coordinates_by_name = {name: axis.coordinates for name, axis in named_axes if axis.coordinates}
    attributes = convert_attributes(volume.file_attributes or {}) | {
        MEMBERS_ATTRIBUTE: [variable_name, *coordinates_by_name]
    }
    group = zarr.create_group(zarr.storage.LocalStore(directory), attributes=attributes)
    for name, coordinates in coordinates_by_name.items():
        group.create_array(
            name,
            data=coordinates.values,
            dimension_names=[name],
            attributes=convert_attributes(coordinates.attributes),
            overwrite=True,
        )


def _get_store_path(output: Output) -> str:
    """Return the directory that is committed as a unit. A label image that is added to an image is its own."""
    if output.label_image and output.is_in_place:
        return f"{output.location.path}/labels/{output.label_image}"
    return output.location.path + (output.location.dataset or "")


def list_replaced_resources(output: Output, may_replace: bool) -> list[ResourcePath]:
    """Return the directories that writing `output` replaces."""
    path = _get_store_path(output)
    if not output.is_in_place:
        return [] if output.level or output.label_image else [ResourcePath(path)]
    image = ExistingImage.from_path(path)
    level_paths = [image.get_level_path(output.level)] if output.level else []
    if output.is_last_level:
        new_paths = set(map(image.get_level_path, range((output.level or 0) + 1)))
        level_paths += [old_path for old_path in image.list_replaceable_levels() if old_path not in new_paths]
    return [ResourcePath(f"{path}/{level_path}") for level_path in level_paths]


def count_levels(path: str) -> int:
    """Return the number of levels of the existing image at `path`."""
    return len(ome.list_level_paths(ExistingImage.from_path(path).metadata))


class ZarrSink(Sink):
    """Writes a store that is one array, one level of an OME image, or the variable of a group for xarray."""

    has_parallel_writes = True
    has_fill = True

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        storage = request.storage
        path = _get_store_path(output)
        self._output = output
        self._request = request
        self._level = output.level or 0
        self._is_unchanged = output.is_in_place and not self._level  # the existing full resolution
        self._is_ome = output.is_ome_image or bool(storage.ngff or storage.channel_names)
        self._image_path = f"labels/{output.label_image}" if output.label_image and not output.is_in_place else ""
        self._image = None
        self._ngff_version = storage.ngff or _DEFAULT_NGFF_VERSION
        if output.adds_to_image:
            self._image = ExistingImage.from_path(path if output.is_in_place else output.location.path)
            self._ngff_version = self._image.ngff_version
        self._zarr_version = get_zarr_version(self._ngff_version)
        self._validate_options(volume)
        if self._is_ome and not (output.adds_to_image or output.label_image):
            volume = ome.add_rgb_channels(volume)
            if self._ngff_version == "0.6":
                volume = ome.add_default_channels(volume)
        self._array_path, order, self._dimension_names = self._choose_array_layout(volume)
        super().__init__(Location(path), volume, order)
        self.axes = order
        self.chunks = request.chunks
        self._compression = storage.compression or "blosc"
        self._codec = chunks.make_codec(
            self._compression, storage.compression_level, volume.dtype.itemsize, self._zarr_version
        )
        self._chunk_bytes = math.prod(request.chunks) * volume.dtype.itemsize
        self.encoder_bytes = estimate_encoder_bytes(self._compression, storage.compression_level, self._chunk_bytes)
        self.encode_bytes_per_voxel = 3 * volume.dtype.itemsize if paths.is_url(path) else 0
        # Otherwise each chunk becomes a file first, which any process can write, and a resumed run can find.
        self._appends_to_shards = bool(request.shards) and not (
            storage.resume or request.is_on_cluster or paths.is_url(path)
        )
        self._range_calculator = None
        self._value_ranges: dict[int, ValueRange] = {}
        self._stored_counts: Counter[int] = Counter()  # of chunks, by channel
        if self._is_ome and not self._level and not output.is_in_place and needs_value_ranges(volume):
            self._range_calculator = RangeCalculator(volume.find_named_axis("c"), volume.nodata_values)
            if volume.nodata_values or volume.dtype.kind == "f":  # two masks, and a copy of the valid values
                self.encode_bytes_per_voxel = max(self.encode_bytes_per_voxel, 2 + volume.dtype.itemsize)

    def _validate_options(self, volume: VolumeMetadata) -> None:
        ngff_version = self._request.storage.ngff
        if ngff_version and ngff_version != self._ngff_version:
            raise PoolError(
                t"is not OME-Zarr {ngff_version}, and additions have the image's version; omit {Option('ngff')}"
            )
        if self._zarr_version == 2 and self._request.shards:
            raise PoolError(t"OME-Zarr 0.4 has no shards; omit {Option('shards')}")
        if self._output.location.dataset and volume.dtype.kind == "f":
            raise PoolError(
                t"a label image holds integers, not {volume.dtype}; use mode, or add {Option('dtype', 'uint32')}"
            )

    def _choose_array_layout(self, volume: VolumeMetadata) -> tuple[str, AxisOrder, Sequence[str | None] | None]:
        """Return the array's path in the store, the order of its axes, and their names in that order."""
        order = tuple(range(len(volume.shape)))
        names = [axis.label or axis.name for axis in volume.axes] if volume.has_explicit_axis_names else None
        if self._image and self._output.is_in_place:
            return self._image.get_level_path(self._level), order, names
        if self._is_ome:
            volume.validate_even_spacing("OME-Zarr")
            return os.path.join(self._image_path, str(self._level)), *get_axis_order(volume)
        if needs_group(volume):
            return get_variable_name(volume), order, get_dimension_names(volume)
        return "", order, names

    def has_existing_output(self) -> bool:
        if self._output.is_in_place:
            return False  # `check_replaceable` checks its levels
        if paths.is_url(self.location.path):
            from poolcli.formats.zarr.s3_staging import has_existing_store

            return not (self._level or self._image_path) and has_existing_store(self.location.path)
        return super().has_existing_output()

    def check_replaceable(self) -> None:
        if self._image and self._output.is_in_place:
            self._check_levels_replaceable(self._image)
        elif not (self._level or self._image_path) and self.has_existing_output():
            check_replaceable(self.location.path, self._request.label_images)

    def _check_levels_replaceable(self, image: ExistingImage) -> None:
        if len(ome.list_level_paths(image.metadata)) > 1 and not self._request.transaction.force:
            raise PoolError(t"has levels already; add {Option('force', True)} to replace all but the first")
        old_paths = image.list_replaceable_levels()
        for level_path in old_paths if self._is_unchanged else [self._array_path]:
            directory = f"{self.location.path}/{level_path}"
            if os.path.lexists(directory) and not has_only_marker_files(directory):
                check_replaceable(directory)
                if level_path not in old_paths:
                    raise PoolError(f"holds an array {level_path} that is not one of its levels; move that array")

    @property
    def _has_stamp(self) -> bool:
        """Whether the array gets a stamp. In S3 and in place, only --resume compares one."""
        storage = self._request.storage
        return storage.resume or (storage.update and not (paths.is_url(self.location.path) or self._output.is_in_place))

    def is_current(self) -> bool:
        with suppress(Exception):  # a store that cannot be read is written again
            return self._has_stamp and self._is_listed() and (self._is_unchanged or self._has_matching_stamp())
        return False

    def _is_listed(self) -> bool:
        """Return whether the existing image lists the level or label image that the job adds to it, if any."""
        if self._image and self._output.is_in_place:
            remaining_paths = ome.list_level_paths(self._image.metadata)[self._level :]
            return remaining_paths[0] == self._array_path and (len(remaining_paths) == 1) == self._output.is_last_level
        dataset = self._output.location.dataset
        return not dataset or is_label_image_registered(self._output.location.path, os.path.basename(dataset))

    def _has_matching_stamp(self) -> bool:
        path = self.location.path
        directory = paths.join_path(path, self._array_path)
        stamp = nodes.open_store_reader(path, InputSnapshot()).open_node(directory).attrs[STAMP_KEY]
        return any(
            stamp == self._compute_stamp(path, stamps.hash_chunks(directory, includes_versions))
            for includes_versions in ((True, False) if paths.is_url(path) else (True,))
        )

    def _compute_stamp(self, store_path: str, chunks_digest: str) -> str:
        """Return the stamp: a digest of the job, of the metadata in `store_path`, and of `chunks_digest`."""
        job_digest = self._request.job_digest
        image_path = self._image_path if self._is_ome else None
        if self._image and self._output.is_in_place:
            # The job's digest covers the image's list of levels, which the job itself changes.
            level_0_digest = stamps.hash_chunks(f"{self.location.path}/{self._image.get_level_path(0)}")
            job_digest = f"{poolcli.__version__} {self._request.record} {level_0_digest}"
            image_path = None
        metadata_text = stamps.serialize_metadata(store_path, self._array_path, image_path)
        return compute_stamp(job_digest, [chunks_digest, metadata_text])

    def estimate_disk_bytes(self, stored_fraction: float) -> int:
        if self._is_unchanged or paths.is_url(self.location.path):
            return 0
        chunk_count = math.prod(compute_grid_shape(self.volume.shape, self._request.chunks))
        copy_count = 2 if self._request.shards else 1
        return int(copy_count * chunk_count * max(self._chunk_bytes, _MIN_FILE_BYTES) * stored_fraction)

    def _join_staged_store(self) -> StagedStore:
        """Add the array to the staged store, which the first sink of a store creates."""
        staged_class: type[StagedStore] = StagedLevels if self._output.is_in_place else StagedStore
        if paths.is_url(self.location.path):
            from poolcli.formats.zarr.s3_staging import StagedS3Store

            staged_class = StagedS3Store
        resumed_job_digest = self._request.job_digest if self._request.storage.resume else None
        staged = self._request.transaction.stage_output(
            self.location.path, partial(staged_class, resumed_job_digest=resumed_job_digest)
        )
        staged.label_images = staged.label_images or self._request.label_images
        if self._image_path not in staged.images and not self._output.is_in_place:
            staged.metadata_writers.append(self._write_group_metadata)
            if self._output.location.dataset:
                staged.publish_callbacks.append(
                    partial(self._register_added_labels, list_existing_levels(self.location.path))
                )
        level_path = self._array_path.removeprefix(self._image_path).lstrip("/")
        staged.images.setdefault(self._image_path, []).append(ome.Level(level_path, self.volume))
        return staged

    def _register_added_labels(self, old_level_paths: Sequence[str]) -> None:
        name = os.path.basename(self._output.location.dataset or "")
        level_paths = [*old_level_paths, *(level.path for level in self._staged.images[self._image_path])]
        register_label_image(self._output.location.path, self._ngff_version, name, level_paths)

    def start_output(self, fill: Array | None) -> BlockEncoder:
        self._staged = self._join_staged_store()
        if self._is_unchanged:
            return _discard_box
        self._staged.metadata_writers.append(self._write_array_metadata)
        self._directory = paths.join_path(self._staged.chunks_root, self._array_path)
        self._is_sparse = fill is not None
        self._writer = chunks.ChunkWriter(
            directory=f"{self._directory}/{shards.UNSHARDED_DIRECTORY}" if self._request.shards else self._directory,
            zarr_version=self._zarr_version,
            order=self.order,
            chunk_shape=self._request.chunks,
            fill=np.zeros((), self.volume.dtype) if fill is None else fill,
            compress=self._codec.compress,
            sync_policy=self._get_sync_policy(),
        )
        if not paths.is_url(self._directory):
            os.makedirs(self._writer.directory, exist_ok=True)
        write_box: BlockEncoder = self._writer.write_box
        if self._appends_to_shards:
            self._appender = shards.ShardAppender(
                self._writer, self._directory, self.volume.shape, self._request.shards, self._count_stored_chunk
            )
            write_box = self._appender.write_box
        if self._range_calculator is None:
            return write_box
        if self._request.storage.resume:
            self._measure_resumed_chunks(self._range_calculator)
        return partial(_write_and_measure, write_box, self._range_calculator)

    def _get_sync_policy(self) -> SyncPolicy:
        if self._request.storage.resume:  # a resumed run trusts every chunk that exists
            return "now"
        return "never" if self._request.shards else "soon"

    def write_encoded(self, encoded: Mapping[int, ValueRange] | None) -> None:
        merge_ranges(self._value_ranges, encoded or {})

    def _iter_stored_chunks(self) -> Iterator[CellIndex]:
        """Yield the grid index, along the volume's axes, of each chunk that has been written."""
        for key in filter(nodes.is_chunk_key, get_store(self._directory).list_keys(self._writer.directory)):
            stored_index = nodes.parse_chunk_index(key)
            yield tuple(stored_index[axis] for axis in invert_permutation(self.order))

    def _measure_resumed_chunks(self, calculator: RangeCalculator) -> None:
        """Measure the chunks that an interrupted run has written, since they are not computed again."""
        stored_shape = tuple(self._writer.chunk_shape[axis] for axis in self.order)
        decoder = ChunkDecoder.from_compression(self._compression, self.volume.dtype, stored_shape)

        def measure_chunk(index: CellIndex) -> dict[int, ValueRange]:
            data = read_file(paths.join_path(self._writer.directory, self._writer.encode_key(index)))
            values = decoder.decode_chunk(data).transpose(invert_permutation(self.order))
            box = get_cell_box(index, self._writer.chunk_shape, self.volume.shape)
            return calculator.measure_box(box, values[make_slices(box, box)])

        chunk_indices = self._iter_stored_chunks()
        for value_ranges in concurrency.map_concurrently(measure_chunk, chunk_indices, _RESUMED_CHUNKS_IN_MEMORY):
            self.write_encoded(value_ranges)

    def _count_stored_chunk(self, index: CellIndex) -> None:
        if self._range_calculator:
            box = get_cell_box(index, self._writer.chunk_shape, self.volume.shape)
            self._stored_counts.update(self._range_calculator.get_channels(box))

    def _measure_fill(self, calculator: RangeCalculator) -> None:
        """Add the fill value to the range of each channel that lacks a chunk, since sparse jobs skip such chunks."""
        if not self._appends_to_shards:
            for index in self._iter_stored_chunks():
                self._count_stored_chunk(index)
        grid = compute_grid_shape(self.volume.shape, self._writer.chunk_shape)
        chunks_per_channel = math.prod(length for axis, length in enumerate(grid) if axis != calculator.channel_axis)
        fill_range = calculator.measure_values(self._writer.fill.reshape(1))
        for channel in calculator.get_channels(make_full_box(self.volume.shape)):
            if fill_range and self._stored_counts[channel] < chunks_per_channel:
                self.write_encoded({channel: fill_range})

    @cached_property
    def _resumed_keys(self) -> set[str]:
        return set(get_store(self._directory).list_keys(self._writer.directory))

    def has_box(self, box: Box) -> bool:
        if self._is_unchanged or not self._request.storage.resume:
            return self._is_unchanged
        keys = map(self._writer.encode_key, iter_product(find_cell_ranges(box, self._writer.chunk_shape)))
        if paths.is_url(self._directory):
            return self._resumed_keys.issuperset(keys)
        return all(os.path.exists(f"{self._writer.directory}/{key}") for key in keys)

    def finish_output(self) -> None:
        if self._range_calculator and self._is_sparse:
            self._measure_fill(self._range_calculator)
        if self._is_unchanged:
            return
        if self._appends_to_shards:
            self._appender.finish_shards()
        elif self._request.shards:
            shards.assemble_shards(self._writer, self._directory, self.volume.shape, self._request.shards)

    def _write_group_metadata(self) -> None:
        directory = os.path.join(self._staged.temporary_path, self._image_path)
        if not self._is_ome:
            if self._array_path:
                write_group(directory, self.volume, self._array_path)
            return
        attributes = build_attributes(
            self._staged.images[self._image_path],
            reducer=self._request.reducer.name if self._request.reducer else "none",
            ngff_version=self._ngff_version,
            has_parent=bool(self._image_path or self._output.location.dataset),
            value_ranges=self._value_ranges,
        )
        store = zarr.storage.LocalStore(directory)
        zarr.create_group(store, attributes=attributes, zarr_format=self._zarr_version)  # type: ignore[arg-type]
        if self._output.label_image:
            register_label_image(self._staged.temporary_path, self._ngff_version, self._output.label_image)

    def _build_array_attributes(self) -> dict[str, Any]:
        volume = self.volume
        if self._is_ome and not self._output.is_in_place:
            volume = volume.rename_axes(dict(zip(*get_axis_order(volume), strict=True))).transpose_axes(self.order)
        attributes = build_output_attributes(volume, self._request.record)
        if self._array_path and not self._is_ome:
            attributes = encode_fill_value(attributes, self.volume.dtype)
        if self._zarr_version == 2:
            attributes["_ARRAY_DIMENSIONS"] = self._dimension_names
        return nodes.convert_attributes(attributes)

    def _write_array_metadata(self) -> None:
        directory = os.path.join(self._staged.temporary_path, self._array_path)
        shard_shape = self._request.shards
        array = zarr.create_array(
            zarr.storage.LocalStore(directory),
            shape=self.shape,
            dtype=self.volume.dtype,
            chunks=tuple(self._writer.chunk_shape[axis] for axis in self.order),
            shards=tuple(shard_shape[axis] for axis in self.order) if shard_shape else None,
            compressors=self._codec.metadata_codec,
            fill_value=self._writer.fill[()],
            dimension_names=self._dimension_names if self._zarr_version == 3 else None,
            attributes=self._build_array_attributes(),
            chunk_key_encoding=chunks.get_key_encoding(self._zarr_version),
            zarr_format=self._zarr_version,  # type: ignore[arg-type]
        )
        if self._has_stamp:
            chunks_digest = stamps.hash_chunks(self._directory, includes_versions=not self._staged.copies_chunks)
            array.attrs[STAMP_KEY] = self._compute_stamp(self._staged.temporary_path, chunks_digest)


def _discard_box(box: Box, values: Array) -> None:
    """The encoder of a level that is not written."""


def _write_and_measure(
    write_box: BlockEncoder, calculator: RangeCalculator, box: Box, values: Array
) -> dict[int, ValueRange]:
    write_box(box, values)
    return calculator.measure_box(box, values)


make_sink = ZarrSink
