"""Adapters that wrap a source or a sink, and lazily crop, pad, permute or convert its voxels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from poolcli.formats.base import BlockEncoder, Sink, Source, StoredChunks
from poolcli.formats.locations import Location, ResourcePath
from poolcli.model.boxes import (
    Array,
    AxisMapping,
    AxisOrder,
    Box,
    DType,
    Shape,
    allocate_array,
    append_full_axes,
    compute_slab_shape,
    get_box_shape,
    intersect_boxes,
    make_full_box,
    make_slices,
    split_on_grid,
)
from poolcli.model.values import get_dtype_limits
from poolcli.model.volume import Axis, VolumeMetadata

_CONVERSION_BLOCK_VOXELS = 2**18  # few enough for the temporary arrays to fit the CPU cache

_EXPANSION_BYTES_PER_VALUE = 24  # three temporary arrays of int64


class SourceAdapter(Source):
    """Base class of sources that change the voxels and metadata of the source `inner`, and delegate all else to it.

    `arguments` are the constructor arguments of the subclass after `inner`, for reopening it in another process.
    """

    def __init__(self, inner: Source, volume: VolumeMetadata, *arguments: Any) -> None:
        super().__init__(inner.location, volume, inner.snapshot)
        self.inner = inner
        self._arguments = arguments
        self.format = inner.format
        self.chunks = inner.chunks
        self.chunk_offset = inner.chunk_offset
        self.is_sequential = inner.is_sequential
        self.is_in_memory = inner.is_in_memory
        self.resident_bytes = inner.resident_bytes
        self.scratch_bytes = inner.scratch_bytes
        self.read_bytes_per_voxel = inner.read_bytes_per_voxel

    def list_stored_chunks(self) -> StoredChunks | None:
        """Return None, which means dense. `inner` is still called, since it raises for chunks that it would misread."""
        self.inner.list_stored_chunks()
        return None

    def list_resources(self) -> list[ResourcePath]:
        return self.inner.list_resources()

    def compute_version(self, written: Sequence[str] = ()) -> str | None:
        return self.inner.compute_version(written)

    def list_label_images(self) -> dict[str, Location]:
        return self.inner.list_label_images()

    def list_axis_orders(self, written: VolumeMetadata) -> list[Sequence[int | None]]:
        return self.inner.list_axis_orders(written)

    def preserve_padding(self) -> None:
        self.inner.preserve_padding()

    def verify_integrity(self) -> None:
        self.inner.verify_integrity()

    def close(self) -> None:
        self.inner.close()

    def make_opener(self) -> Callable[[], Source]:
        return partial(_reopen_adapter, type(self), self.inner.make_opener(), self._arguments)


def _reopen_adapter(
    adapter_type: Callable[..., Source], open_inner: Callable[[], Source], arguments: tuple[Any, ...]
) -> Source:
    return adapter_type(open_inner(), *arguments)


class ValidRangeSource(SourceAdapter):
    """Replaces each value outside `volume.valid_range` with a nodata value."""

    def __init__(self, inner: Source) -> None:
        volume = inner.volume
        assert volume.valid_range
        self._valid_min, self._valid_max = volume.valid_range
        dtype_min, dtype_max = get_dtype_limits(volume.dtype)
        nodata_values = volume.nodata_values or (dtype_min if dtype_min < self._valid_min else dtype_max,)
        super().__init__(inner, replace(volume, nodata_values=nodata_values))

    def _replace_invalid(self, values: Array) -> Array:
        """Overwrite the invalid elements of `values` in place, and return `values`."""
        invalid = (values < self._valid_min) | (values > self._valid_max)
        np.copyto(values, np.array(self.volume.nodata_values[0], values.dtype), where=invalid)
        return values

    def read_box(self, box: Box, out: Array) -> None:
        self.inner.read_box(box, out)
        self._replace_invalid(out)

    def list_stored_chunks(self) -> StoredChunks | None:
        stored = self.inner.list_stored_chunks()
        return stored and stored._replace(fill=self._replace_invalid(stored.fill.copy()))

    def make_opener(self) -> Callable[[], Source]:
        return Source.make_opener(self)  # opening the location applies this adapter again


class CroppedSource(SourceAdapter):
    """The voxels in `box` of the source `inner`."""

    def __init__(self, inner: Source, box: Box) -> None:
        super().__init__(inner, inner.describe_box(box, inner.volume), box)
        self.box = box
        if inner.chunks and inner.is_sequential:
            self.chunks = tuple(map(min, inner.chunks, get_box_shape(box), strict=True))
        elif inner.chunks:
            inner_offsets = inner.chunk_offset or [0] * len(box)
            self.chunk_offset = tuple(
                (index_range.start + offset) % chunk_length
                for index_range, offset, chunk_length in zip(box, inner_offsets, inner.chunks, strict=True)
            )

    def _translate_box(self, box: Box) -> Box:
        return tuple(
            crop_range[index_range.start : index_range.stop]
            for crop_range, index_range in zip(self.box, box, strict=True)
        )

    def read_box(self, box: Box, out: Array) -> None:
        self.inner.read_box(self._translate_box(box), out)

    def get_view(self, box: Box) -> Array | None:
        return self.inner.get_view(self._translate_box(box))


class PaddedSource(SourceAdapter):
    """Pads each axis by `widths` (before, after) with the stored `value`. The geometry is not updated."""

    def __init__(self, inner: Source, widths: Sequence[tuple[int, int]], value: float) -> None:
        inner_shape = inner.volume.shape
        shape = tuple(length + sum(width) for length, width in zip(inner_shape, widths, strict=True))
        super().__init__(inner, replace(inner.volume, shape=shape), widths, value)
        self.widths = widths
        self.value = np.array(value, inner.volume.dtype)
        self._inner_box = tuple(
            range(before, before + length) for length, (before, _) in zip(inner_shape, widths, strict=True)
        )
        self.read_bytes_per_voxel += inner.volume.dtype.itemsize
        if inner.chunks and inner.is_sequential:  # its chunks are whole rows or planes, and must stay so
            lengths = zip(inner.chunks, inner_shape, shape, strict=True)
            self.chunks = tuple(padded if chunk == length else chunk for chunk, length, padded in lengths)
        elif inner.chunks:
            offsets = zip(inner.chunk_offset or [0] * len(shape), widths, inner.chunks, strict=True)
            self.chunk_offset = tuple((offset - before) % chunk for offset, (before, _), chunk in offsets)

    def read_box(self, box: Box, out: Array) -> None:
        overlap = intersect_boxes(box, self._inner_box)
        if overlap != box:
            out[...] = self.value
        if not all(overlap):
            return
        inner_box = tuple(range(part.start, part.stop) for part in make_slices(overlap, self._inner_box))
        if overlap == box:
            self.inner.read_box(inner_box, out)
            return
        values = allocate_array(get_box_shape(overlap), out.dtype, self.volume.storage_order)
        self.inner.read_box(inner_box, values)
        out[make_slices(overlap, box)] = values

    def list_stored_chunks(self) -> StoredChunks | None:
        stored = self.inner.list_stored_chunks()
        if not stored or stored.fill != self.value:
            return None
        chunk_shifts, remainders = np.divmod([indices.start for indices in self._inner_box], stored.chunks)
        return None if remainders.any() else stored._replace(indices=stored.indices + chunk_shifts)


class RearrangedSource(SourceAdapter):
    """Permutes and flips the axes of `inner` by `mapping`. Without `volume`, it has no axis names or geometry.

    A sequential or chunked source is slow to read backward, so the engine first copies such a view to a scratch file.
    """

    def __init__(self, inner: Source, mapping: AxisMapping, volume: VolumeMetadata | None = None) -> None:
        volume = volume or replace(
            inner.volume,
            shape=mapping.map_values(inner.volume.shape, 1),
            storage_order=mapping.map_order(inner.volume.storage_order),
            axes=(Axis(),) * mapping.view_rank,
        )
        super().__init__(inner, volume, mapping)
        self.axis_mapping = mapping
        self.chunks = inner.chunks and mapping.map_values(inner.chunks, 1)
        self.chunk_offset = inner.chunk_offset and mapping.map_values(inner.chunk_offset, 0)
        if mapping.flipped_axes:
            self.read_bytes_per_voxel += volume.dtype.itemsize

    def read_box(self, box: Box, out: Array) -> None:
        inner_volume = self.inner.volume
        inner_box = self.axis_mapping.unmap_box(box, inner_volume.shape)
        inner_out = self.axis_mapping.unmap_array(out)
        if not self.axis_mapping.flipped_axes:
            self.inner.read_box(inner_box, inner_out)
            return
        # A flipped array is not contiguous.
        buffer = allocate_array(inner_out.shape, inner_volume.dtype, inner_volume.storage_order)
        self.inner.read_box(inner_box, buffer)
        inner_out[...] = buffer


def crop_source(source: Source, box: Box) -> Source:
    """Return the voxels in `box` of `source`. A flipping adapter stays outermost, where the engine detects it."""
    if isinstance(source, RearrangedSource) and source.axis_mapping.flipped_axes:
        inner_box = source.axis_mapping.unmap_box(box, source.inner.volume.shape)
        return type(source)(CroppedSource(source.inner, inner_box), source.axis_mapping)
    return CroppedSource(source, box)


class ConvertedSource(SourceAdapter):
    """Applies `convert` to the stored values of `inner`. The results are unscaled, of `dtype`, with `nodata_values`."""

    def __init__(
        self, inner: Source, convert: Callable[[Array], Array], dtype: DType, nodata_values: tuple[float, ...] = ()
    ) -> None:
        volume = replace(inner.volume, dtype=dtype, scaling=None, nodata_values=nodata_values)
        super().__init__(inner, volume, convert, dtype, nodata_values)
        self.convert = convert
        self.read_bytes_per_voxel += inner.volume.dtype.itemsize

    def read_box(self, box: Box, out: Array) -> None:
        order = self.volume.storage_order
        stored_values = self.inner.get_view(box)
        if stored_values is None:
            stored_values = allocate_array(out.shape, self.inner.volume.dtype, order)
            self.inner.read_box(box, stored_values)
        block_shape = compute_slab_shape(out.shape, order, _CONVERSION_BLOCK_VOXELS)
        for block in split_on_grid(make_full_box(out.shape), block_shape, order):
            out[make_slices(block)] = self.convert(stored_values[make_slices(block)])

    def list_stored_chunks(self) -> StoredChunks | None:
        stored = self.inner.list_stored_chunks()
        if stored is None:
            return None
        converted_fill = self.convert(stored.fill.reshape(1)).astype(self.volume.dtype)
        return stored._replace(fill=converted_fill.reshape(()))


class PackedColorSource(SourceAdapter):
    """Packs the RGB or RGBA bytes of each voxel into one uint32, red lowest. The color axis then has length 1."""

    def __init__(self, inner: Source) -> None:
        volume = inner.volume
        super().__init__(inner, replace(volume, shape=(*volume.shape[:-1], 1), dtype=np.dtype(np.uint32)))
        self.read_bytes_per_voxel += volume.shape[-1]

    def read_box(self, box: Box, out: Array) -> None:
        volume = self.inner.volume
        inner_box = (*box[:-1], range(volume.shape[-1]))
        channels = allocate_array(get_box_shape(inner_box), volume.dtype, volume.storage_order)
        self.inner.read_box(inner_box, channels)
        out[...] = 0
        out.view(np.uint8)[..., : volume.shape[-1]] = channels


def unpack_colors(packed: Array, channel_count: int) -> Array:
    """Return the `channel_count` bytes of each value from a PackedColorSource along the last axis, without a copy."""
    return packed.view(np.uint8)[..., :channel_count]


class SinkAdapter(Sink):
    """Base class of sinks that transform boxes and values, and delegate everything else to the sink `inner`."""

    def __init__(self, inner: Sink, volume: VolumeMetadata, order: AxisOrder) -> None:
        super().__init__(inner.location, volume, order)
        self._inner = inner
        self.is_sequential = inner.is_sequential
        self.has_parallel_writes = inner.has_parallel_writes
        self.has_fill = inner.has_fill
        self.is_raw = inner.is_raw
        self.resident_bytes = inner.resident_bytes
        self.finish_bytes = inner.finish_bytes
        self.encoder_bytes = inner.encoder_bytes
        self.overhead_bytes_per_chunk = inner.overhead_bytes_per_chunk
        self.encode_bytes_per_voxel = inner.encode_bytes_per_voxel

    @property
    def item_size(self) -> int:
        return self._inner.item_size

    def estimate_scratch_bytes(self) -> int:
        return self._inner.estimate_scratch_bytes()

    def write_encoded(self, encoded: Any) -> None:
        self._inner.write_encoded(encoded)

    def finish_output(self) -> None:
        self._inner.finish_output()

    def close(self) -> None:
        self._inner.close()


def _encode_expanded(encode_block: BlockEncoder, expand: Callable[[Array], Array], box: Box, values: Array) -> Any:
    expanded = expand(values)
    return encode_block(append_full_axes(box[: expanded.ndim - 1], expanded.shape), expanded)


class ExpandingSink(SinkAdapter):
    """Accepts the values of `volume`, and applies `expand` to turn each into a vector along the last axis of `inner`.

    This unpacks a color into channels, or a flat index into coordinates. `volume` lacks that axis, or has it with
    length 1. If `inner` is sequential, that axis must be its fastest-varying.
    """

    def __init__(self, inner: Sink, volume: VolumeMetadata, expand: Callable[[Array], Array]) -> None:
        rank = len(volume.shape)
        vector_axis = len(inner.volume.shape) - 1
        assert not inner.is_sequential or inner.order[-1] == vector_axis
        super().__init__(inner, volume, tuple(axis for axis in inner.order if axis < rank))
        self._expand = expand
        self.encode_bytes_per_voxel = _EXPANSION_BYTES_PER_VALUE
        self.chunks = inner.chunks and tuple(map(min, inner.chunks, volume.shape, strict=False))

    @property
    def item_size(self) -> int:
        return self._inner.item_size * self._inner.volume.shape[-1]

    def start_output(self, fill: Array | None) -> BlockEncoder:
        """Start the output. `fill` must expand to a vector of equal components, as the index -1 does."""
        inner_fill = None if fill is None else self._expand(fill.reshape(1)).reshape(-1)[:1].reshape(())
        return partial(_encode_expanded, self._inner.start_output(inner_fill), self._expand)

    def has_box(self, box: Box) -> bool:
        shape = self._inner.volume.shape
        return self._inner.has_box(append_full_axes(box[: len(shape) - 1], shape))


def _encode_rearranged(
    encode_block: BlockEncoder, mapping: AxisMapping, stored_shape: Shape, box: Box, values: Array
) -> Any:
    return encode_block(mapping.unmap_box(box, stored_shape), mapping.unmap_array(values))


class RearrangedSink(SinkAdapter):
    """Accepts values in the view that `mapping` gives of `inner`. A flip requires that `inner` accept any box."""

    def __init__(self, inner: Sink, mapping: AxisMapping) -> None:
        assert not mapping.flipped_axes or not (inner.is_sequential or inner.chunks)
        order = mapping.map_order(inner.order)
        volume = VolumeMetadata.from_shape(mapping.map_values(inner.volume.shape, 1), inner.volume.dtype, order)
        super().__init__(inner, volume, order)
        self._mapping = mapping
        self.chunks = inner.chunks and mapping.map_values(inner.chunks, 1)

    def start_output(self, fill: Array | None) -> BlockEncoder:
        return partial(_encode_rearranged, self._inner.start_output(fill), self._mapping, self._inner.volume.shape)

    def has_box(self, box: Box) -> bool:
        return self._inner.has_box(self._mapping.unmap_box(box, self._inner.volume.shape))


def _crop_box(box: Box, shape: Shape) -> Box:
    return tuple(range(length)[indices.start : indices.stop] for indices, length in zip(box, shape, strict=True))


def _encode_cropped(encode_block: BlockEncoder, shape: Shape, box: Box, values: Array) -> Any:
    cropped_box = _crop_box(box, shape)
    return encode_block(cropped_box, values[make_slices(cropped_box, box)]) if all(cropped_box) else None


class CroppingSink(SinkAdapter):
    """Accepts the values of `volume`, and discards those outside the smaller sink `inner`, with parallel writes."""

    def __init__(self, inner: Sink, volume: VolumeMetadata) -> None:
        assert inner.has_parallel_writes
        super().__init__(inner, volume, inner.order)
        self.chunks = inner.chunks

    def start_output(self, fill: Array | None) -> BlockEncoder:
        return partial(_encode_cropped, self._inner.start_output(fill), self._inner.volume.shape)

    def has_box(self, box: Box) -> bool:
        cropped_box = _crop_box(box, self._inner.volume.shape)
        return not all(cropped_box) or self._inner.has_box(cropped_box)
