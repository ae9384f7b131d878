"""Reads Zarr 2 and 3, sharded or not, with the conventions of OME-Zarr and xarray."""

import base64
import os
import struct
import zlib
from array import array as packed_array
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import starmap
from math import prod
from typing import Any
from zipfile import BadZipFile

import numpy as np
import zarr

from poolcli.errors import PoolError
from poolcli.formats.base import (
    MAX_LISTED_CHUNKS,
    Source,
    StoredChunks,
    make_missing_dataset_error,
    select_only_dataset,
)
from poolcli.formats.locations import Location
from poolcli.formats.metadata import cf, conventions
from poolcli.formats.metadata.attributes import RECORD_KEY, apply_axis_names, parse_text_list
from poolcli.formats.metadata.conventions import select_invariant_attributes
from poolcli.formats.zarr import ome
from poolcli.formats.zarr.chunks import ChunkDecoder, ChunkKeyResolver, ShardReader, get_sharding, has_default_index
from poolcli.formats.zarr.nodes import StoreReader, open_store_reader
from poolcli.formats.zarr.ome import SYSTEM_SEPARATOR, find_full_resolution
from poolcli.formats.zarr.ome_reader import apply_metadata
from poolcli.formats.zarr.ome_writer import get_axis_order
from poolcli.model.boxes import (
    Array,
    Box,
    CellIndex,
    Shape,
    compute_grid_shape,
    find_cell_ranges,
    iter_cell_overlaps,
    iter_product,
    make_full_box,
    make_slices,
    split_into_cell_groups,
)
from poolcli.model.volume import MAX_COORDINATE_COUNT, Coordinates, VolumeMetadata
from poolcli.runtime import concurrency
from poolcli.storage import paths
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.paths import decode_path, join_path
from poolcli.storage.store import ByteRange

# zarr decodes all the chunks of one request concurrently, into an array of its own.
_MAX_REQUEST_CHUNKS = 256
_MAX_REQUEST_BYTES = 2**20
_REMOTE_REQUEST_CHUNKS = 4  # within zarr's default concurrency, so several requests run concurrently
_MAX_PARAMETER_COUNT = 1024  # of an array that holds a transformation's matrix
_NESTED_KEY_VERSIONS = ("0.2", "0.3")  # of OME-Zarr; they predate dimension_separator


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open the array that `location` names, the full resolution of an image, or a group's only volume."""
    root = paths.make_absolute(location.path)
    name = (location.dataset or "").strip("/")
    with ExitStack() as on_failure:
        reader = on_failure.enter_context(closing(open_store_reader(root, snapshot)))
        if not reader.is_node(root):
            raise PoolError("holds no Zarr store; check the name")
        system_name = None
        if SYSTEM_SEPARATOR in name and not reader.is_node(join_path(root, name)):
            name, _, system_name = name.partition(SYSTEM_SEPARATOR)
            name = name.strip("/")
        if not reader.is_node(join_path(root, name)):
            raise make_missing_dataset_error(name, _list_volume_shapes(reader, root, ""))
        node = reader.open_node(join_path(root, name), snapshot)
        if isinstance(node, zarr.Group) and not ome.get_image_metadata(node.attrs):
            name = select_only_dataset(location.path, _list_volume_shapes(reader, root, name)).strip("/")
            node = reader.open_node(join_path(root, name), snapshot)
        if isinstance(node, zarr.Group):
            name = os.path.normpath(os.path.join(name, find_full_resolution(ome.get_image_metadata(node.attrs))))
            node = reader.open_node(join_path(root, name), snapshot) if reader.is_node(join_path(root, name)) else None
        if not isinstance(node, zarr.Array):
            raise PoolError(f"lacks the array {name:.200}, which its metadata lists as full resolution; copy it again")
        directory = join_path(root, name) if paths.is_url(root) else os.path.normpath(join_path(root, name))
        dataset = _format_dataset_name(name, system_name)
        source = ZarrSource(Location(location.path, dataset), snapshot, reader, directory, node, system_name)
        on_failure.pop_all()
        return source


def _format_dataset_name(node_path: str, system_name: str | None) -> str | None:
    """Return the dataset name that selects the node at `node_path`, in the coordinate system `system_name` if any."""
    if system_name is not None:
        return f"/{node_path}{SYSTEM_SEPARATOR}{system_name}"
    return f"/{node_path}" if node_path else None


def _list_volume_shapes(reader: StoreReader, root: str, group_name: str) -> dict[str, Shape]:
    """Return the shapes of a group's images and other numeric arrays, except coordinates and ancillary variables."""
    group_path = join_path(root, group_name)
    members = dict(reader.iter_members(group_path)) if isinstance(reader.open_node(group_path), zarr.Group) else {}
    shapes: dict[str, Shape] = {}
    auxiliary_names: set[str] = set()
    for name, member in members.items():
        if any(name.startswith(image_name + "/") for image_name in shapes):
            continue
        if isinstance(member, zarr.Group):
            if image_metadata := ome.get_image_metadata(member.attrs):
                level_path = join_path(group_path, f"{name}/{find_full_resolution(image_metadata)}")
                if reader.is_node(level_path):
                    shapes[name] = reader.open_node(level_path).shape
        elif member.shape and member.dtype.kind in "biufc":
            shapes[name] = member.shape
            referenced_names = cf.list_auxiliary_variables(member.attrs) + _get_dimension_names(member)
            auxiliary_names.update(os.path.join(os.path.dirname(name), sibling) for sibling in referenced_names)
    names = [name for name in shapes if name not in auxiliary_names] or shapes
    return {os.path.join("/", group_name, name): shapes[name] for name in names}


def _get_dimension_names(array: Any) -> list[str]:
    return parse_text_list(getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def _read_attributes(array: Any, is_ome: bool = False) -> dict[str, Any]:
    """Return the attributes of `array`, with xarray's fill value as netCDF's `_FillValue`."""
    attributes = dict(array.attrs)
    is_xarray_2 = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes and RECORD_KEY not in attributes
    if is_xarray_2 and array.fill_value is not None:
        # OME writers also set _ARRAY_DIMENSIONS, but their fill value 0 is a valid intensity.
        if array.fill_value != 0 or not is_ome:
            attributes.setdefault("_FillValue", array.fill_value)
    elif isinstance(attributes.get("_FillValue"), str):
        with suppress(ValueError, struct.error):
            (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(attributes["_FillValue"]))
    return attributes


def _read_ancestors(reader: StoreReader, root: str, directory: str, snapshot: InputSnapshot) -> dict[str, Any]:
    """Return the attributes of each group above `directory` by path, nearest first.

    Within a store, directories without metadata are skipped. Groups above an image are left out of `snapshot`, since
    a concurrent job on another image updates their consolidated metadata; only a scene, which positions it, is added.
    """
    groups: dict[str, Any] = {}
    is_above_image = False
    parent = paths.get_parent(directory)
    while parent:
        if reader.is_node(parent):
            groups[parent] = reader.open_node(parent, None if is_above_image else snapshot).attrs
            if is_above_image and ome.get_scene(groups[parent]):
                reader.open_node(parent, snapshot)
            is_above_image = is_above_image or bool(ome.get_image_metadata(groups[parent]))
        elif is_above_image or not (parent.startswith(f"{root}/") or ".zarr/" in parent.lower()):
            break
        parent = paths.get_parent(parent)
    return groups


def _get_relative_path(path: str, directory: str) -> str:
    return os.path.relpath(decode_path(path), decode_path(directory))


def _apply_coordinates(
    volume: VolumeMetadata, array: Any, reader: StoreReader, group_path: str, snapshot: InputSnapshot
) -> VolumeMetadata:
    """Position each axis by the sibling array that has its dimension's name, as xarray does."""
    for axis, name in enumerate(_get_dimension_names(array)[: array.ndim]):
        path = join_path(group_path, name)
        length = volume.shape[axis]
        if not name or "/" in name or length > MAX_COORDINATE_COUNT or not reader.is_node(path):
            continue
        node = reader.open_node(path, snapshot)
        if isinstance(node, zarr.Array) and node.shape == (length,) and node.dtype.kind in "iuf":
            reader.add_chunks_to_snapshot(path, node.nchunks, snapshot, hash_now=True)
            attributes = _read_attributes(node)
            values = cf.unpack_values(np.asarray(node[...]), attributes)
            volume = conventions.apply_axis_coordinates(
                volume, axis, Coordinates(name, values, select_invariant_attributes(attributes))
            )
    return volume


def _read_parameters(reader: StoreReader, snapshot: InputSnapshot, group_path: str, array_path: str) -> Array:
    """Return the numbers of an OME transformation that are in the array `array_path` of the group at `group_path`."""
    path = join_path(group_path, array_path.lstrip("/"))
    is_node = ".." not in array_path.split("/") and reader.is_node(path)
    node = reader.open_node(path, snapshot) if is_node else None
    if not isinstance(node, zarr.Array) or node.size > _MAX_PARAMETER_COUNT:
        raise ome.make_field_error("transform path", array_path, "an array below the group that holds one matrix")
    reader.add_chunks_to_snapshot(path, node.nchunks, snapshot, hash_now=True)
    return np.asarray(node[...])


class ZarrSource(Source):
    """Reads an array. It decodes common codecs itself, and leaves the others to the zarr library."""

    def __init__(
        self,
        location: Location,
        snapshot: InputSnapshot,
        reader: StoreReader,
        directory: str,
        array: Any,
        system_name: str | None,
    ) -> None:
        """`system_name` is the coordinate system of OME-Zarr 0.6 that the user selected, if any."""
        self._system_name = system_name
        self._array = array
        self._reader = reader
        self._directory = directory
        self.chunks = tuple(array.chunks)
        groups = _read_ancestors(reader, paths.make_absolute(location.path), directory, snapshot)
        self._image_path = next(
            (path for path, attributes in groups.items() if ome.get_image_metadata(attributes)), None
        )
        self._image_metadata = ome.get_image_metadata(groups[self._image_path]) if self._image_path else {}
        volume = VolumeMetadata.from_shape(array.shape, array.dtype)
        volume = replace(volume, format_name="zarr", dataset=location.dataset, is_compressed=bool(array.compressors))
        self._stored_dtype = volume.dtype
        self._fill = np.array(0 if array.fill_value is None else array.fill_value, self._stored_dtype)
        super().__init__(location, self._apply_conventions(volume, groups, snapshot), snapshot)
        multiscale = self._find_multiscale()
        has_nested_keys = multiscale and ome.get_version(self._image_metadata, multiscale) in _NESTED_KEY_VERSIONS
        self._chunk_keys = ChunkKeyResolver(array, self._read_key, bool(has_nested_keys))
        self._decoder = ChunkDecoder.from_array(array)
        self._shards = None
        sharding = get_sharding(array)
        if sharding and has_default_index(sharding):
            self._shards = ShardReader(
                sharding, compute_grid_shape(array.shards, array.chunks), self._chunk_keys.read_chunk
            )
            self.resident_bytes = self._shards.resident_bytes
        elif sharding:
            self._decoder = None
        reader.add_chunks_to_snapshot(directory, array.nchunks, snapshot)
        self.read_bytes_per_voxel = 2 * array.dtype.itemsize if reader.is_remote else 0

    def _apply_conventions(
        self, volume: VolumeMetadata, groups: dict[str, Any], snapshot: InputSnapshot
    ) -> VolumeMetadata:
        """Apply the array's attributes, and those of `groups`, which are its ancestors by path."""
        volume = apply_axis_names(volume, getattr(self._array.metadata, "dimension_names", None) or ())
        volume = conventions.apply_attributes(volume, _read_attributes(self._array, is_ome=bool(self._image_path)))
        labels_path = ome.find_labels_group(groups)
        parent_path = paths.get_parent(self._directory)
        multiscale = self._find_multiscale()
        if self._system_name is not None and not (multiscale and ome.has_coordinate_systems(multiscale)):
            raise PoolError(
                f"has no coordinate systems, which only images of OME-Zarr 0.6 have; "
                f"omit {SYSTEM_SEPARATOR}{self._system_name:.60}"
            )
        if multiscale:
            volume = self._apply_multiscale(volume, multiscale, groups, snapshot)
        elif not self._image_path and parent_path in groups:
            volume = _apply_coordinates(volume, self._array, self._reader, parent_path, snapshot)
            volume = replace(
                volume,
                file_attributes=select_invariant_attributes([*groups.values()][-1])
                if volume.has_explicit_axis_names
                else None,
            )
        return replace(volume, is_label_map=True) if labels_path else volume

    def _apply_multiscale(
        self, volume: VolumeMetadata, multiscale: ome.Json, groups: dict[str, Any], snapshot: InputSnapshot
    ) -> VolumeMetadata:
        """Apply `multiscale`, which lists the array. `groups` are the attributes of its ancestors by path."""
        assert self._image_path
        ome.validate_version(self._image_metadata, multiscale)
        level_path = _get_relative_path(self._directory, self._image_path)
        labels_path = ome.find_labels_group(groups)
        parent_path = (labels_path and paths.get_parent(labels_path)) or ""
        parent_metadata = ome.get_image_metadata(groups.get(parent_path, {}))
        parent_multiscale = parent_metadata["multiscales"][0] if parent_metadata else None
        if not ome.has_coordinate_systems(multiscale):
            level = ome.get_level_index(multiscale, level_path)
            return apply_metadata(
                volume, self._image_metadata, multiscale, level, self._read_level_shape, parent_multiscale
            )
        from poolcli.formats.zarr.ome_systems import Scope
        from poolcli.formats.zarr.ome_world import ImageContext, apply_coordinate_systems

        def make_scope(group_path: str, metadata: ome.Json) -> Scope:
            read_parameters = partial(_read_parameters, self._reader, snapshot, group_path)
            return Scope(os.path.normpath(decode_path(group_path)), metadata, read_parameters)

        context = ImageContext(
            image=make_scope(self._image_path, multiscale),
            parent=make_scope(parent_path, parent_multiscale) if parent_multiscale else None,
            scenes=[make_scope(path, scene) for path, group in groups.items() if (scene := ome.get_scene(group))],
            selected_system=self._system_name,
        )
        return apply_coordinate_systems(volume, self._image_metadata, context, level_path, self._read_level_shape)

    def _find_multiscale(self) -> ome.Json | None:
        """Return the entry of `multiscales` that lists the array."""
        if not self._image_path:
            return None
        return ome.find_multiscale(self._image_metadata, _get_relative_path(self._directory, self._image_path))

    def _has_level(self, level_path: str) -> bool:
        return bool(self._image_path and self._reader.is_node(join_path(self._image_path, level_path)))

    def _read_level_shape(self, level_path: str) -> Shape:
        if not self._image_path or not self._has_level(level_path):
            raise PoolError(f"lacks the level {level_path:.200}, which its metadata lists; copy it again")
        return tuple(self._reader.open_node(join_path(self._image_path, level_path)).shape)

    def _read_key(self, key: str, byte_range: ByteRange) -> Any:
        return self._reader.read(join_path(self._directory, key), byte_range)

    def read_box(self, box: Box, out: Array) -> None:
        out = out.view(self._stored_dtype)
        try:
            if self._decoder:
                self._read_with_decoder(self._decoder, box, out)
            else:
                self._read_with_library(box, out)
        except (ValueError, RuntimeError, EOFError, OSError, BadZipFile, zlib.error) as error:
            start = ", ".join(str(index_range.start) for index_range in box)
            raise PoolError(f"has a corrupt or unreadable chunk near voxel ({start}): {error}") from None

    def _read_with_library(self, box: Box, out: Array) -> None:
        """Read `box` into `out` through the zarr library, a few chunks per request."""
        chunks = self._array.chunks
        max_chunk_count = min(_MAX_REQUEST_CHUNKS, _MAX_REQUEST_BYTES // (prod(chunks) * out.itemsize))

        def read_sub_box(sub_box: Box) -> None:
            for index in iter_product(find_cell_ranges(sub_box, self._array.shards or chunks)):
                if not self._chunk_keys.is_resolved:  # the library reads a chunk under another key as the fill value
                    self._chunk_keys.read_chunk(index, range(1))
            out[make_slices(sub_box, box)] = self._array[make_slices(sub_box)]

        if self._reader.is_remote:
            list(
                concurrency.map_concurrently(read_sub_box, split_into_cell_groups(box, chunks, _REMOTE_REQUEST_CHUNKS))
            )
        else:
            list(map(read_sub_box, split_into_cell_groups(box, chunks, max_chunk_count)))

    def _read_with_decoder(self, decoder: ChunkDecoder, box: Box, out: Array) -> None:
        """Read `box` into `out`, decoding each chunk with `decoder` on the thread that fetches it."""
        overlap_by_index = {overlap.cell_index: overlap for overlap in iter_cell_overlaps(box, decoder.shape)}

        def copy_chunk(index: CellIndex, data: Any) -> None:
            overlap = overlap_by_index[index]
            out[overlap.box_slices] = self._fill if data is None else decoder.decode_chunk(data)[overlap.cell_slices]

        map_requests = self._reader.executor.map if self._reader.executor else map
        shards = self._shards
        if shards:
            chunk_runs = shards.iter_chunk_runs(find_cell_ranges(box, decoder.shape))
            list(map_requests(lambda run: list(starmap(copy_chunk, shards.read_run(run))), chunk_runs))
        else:
            list(map_requests(lambda index: copy_chunk(index, self._chunk_keys.read_chunk(index)), overlap_by_index))

    def list_stored_chunks(self) -> StoredChunks | None:
        array = self._array
        keys = self._reader.list_keys(self._directory)
        file_shape = array.shards or array.chunks
        chunks_per_file = compute_grid_shape(file_shape, array.chunks)
        if keys is None or prod(chunks_per_file) > MAX_LISTED_CHUNKS:
            return None
        file_grid = find_cell_ranges(make_full_box(array.shape), file_shape)
        max_file_count = min(MAX_LISTED_CHUNKS // prod(chunks_per_file), prod(map(len, file_grid)) - 1)
        file_indices = packed_array("q")
        for key in keys:
            index = self._chunk_keys.parse_key(key)
            if index is not None and all(entry in cells for entry, cells in zip(index, file_grid, strict=True)):
                file_indices.extend(index)
            if len(file_indices) > max_file_count * array.ndim:
                return None
        first_chunks = np.frombuffer(file_indices, np.int64).reshape(-1, 1, array.ndim) * chunks_per_file
        offsets = np.indices(chunks_per_file).reshape(array.ndim, -1).T
        indices = (first_chunks + offsets).reshape(-1, array.ndim)
        return StoredChunks(indices=indices, chunks=tuple(array.chunks), fill=self._fill.view(self.volume.dtype))

    def compute_version(self, output_paths: Sequence[str] = ()) -> str | None:
        return self._reader.compute_version(self._directory, self.snapshot)

    def list_level_shapes(self) -> list[Shape]:
        multiscale = self._find_multiscale()
        paths = ome.list_dataset_paths(multiscale) if multiscale else []
        return [self._read_level_shape(path) for path in paths if self._has_level(path)]

    def list_label_images(self) -> dict[str, Location]:
        if not self._image_path:
            return {}
        labels_path = join_path(self._image_path, "labels")
        if not self._reader.is_node(labels_path):
            return {}
        prefix = _get_relative_path(labels_path, paths.make_absolute(self.location.path))
        return {
            name: Location(self.location.path, _format_dataset_name(f"{prefix}/{name}", self._system_name))
            for name in ome.list_label_names(self._reader.open_node(labels_path).attrs)
            if self._reader.is_node(join_path(labels_path, name))
        }

    def close(self) -> None:
        self._reader.close()

    def list_axis_orders(self, written_volume: VolumeMetadata) -> list[Sequence[int | None]]:
        return [get_axis_order(written_volume)[0]] if isinstance(self.volume.header, ome.OmeHeader) else []
