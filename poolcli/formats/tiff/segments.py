"""Divides the pages of an output into segments, which are strips or tiles, and compresses them."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple, Self

import numpy as np

from poolcli.formats.base import pad_chunk
from poolcli.formats.raw import view_bytes
from poolcli.formats.tiff.ifds import LONG, Tag, TagValue, encode_integers
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    DType,
    Shape,
    compute_grid_shape,
    get_box_shape,
    iter_cell_overlaps,
    make_contiguous,
)
from poolcli.model.windows import ceil_div
from poolcli.storage import codecs

# The value of the Compression tag, by the name in --compression. TIFF calls gzip's algorithm Deflate.
COMPRESSION_CODES = {"none": 1, "lzw": 5, "gzip": 8, "zstd": 50000}
_MAX_EXPANSIONS = {"none": 1, "lzw": 1.51, "gzip": 1.125, "zstd": 1.01}  # of incompressible data
_MAX_FRAMING_BYTES = 64  # a codec's header and checksum

_TILE_LENGTH = 256  # in pixels
_TILE_ALIGNMENT = 16  # TIFF requires a multiple of this
_MAX_STRIP_BYTES = 2**18  # unless one row is larger


class SegmentGrid(NamedTuple):
    """The strips or tiles of all pages of one level, which are numbered in C order of the file's axes."""

    lengths: Mapping[str, int]  # of the file's axes by letter, from slowest to fastest
    segment_lengths: Mapping[str, int]  # of one segment, likewise
    is_tiled: bool
    item_size: int  # bytes per sample

    @classmethod
    def from_lengths(cls, lengths: Mapping[str, int], item_size: int, is_tiled: bool) -> Self:
        """Choose the segment shape. It depends on neither the memory limit nor the thread count."""
        segment_lengths = {letter: length if letter in "XS" else 1 for letter, length in lengths.items()}
        if is_tiled:
            for letter in "YX":
                padded_length = ceil_div(lengths[letter], _TILE_ALIGNMENT) * _TILE_ALIGNMENT
                segment_lengths[letter] = min(_TILE_LENGTH, padded_length)
        else:
            max_row_count = max(1, _MAX_STRIP_BYTES // (prod(segment_lengths.values()) * item_size))
            aligned_row_count = 1 << (max_row_count.bit_length() - 1)  # a power of two aligns with the input's chunks
            segment_lengths["Y"] = lengths["Y"] if lengths["Y"] <= max_row_count else aligned_row_count
        return cls(lengths, segment_lengths, is_tiled, item_size)

    @property
    def segment_shape(self) -> Shape:
        """The shape of one segment on the file's axes."""
        return tuple(self.segment_lengths.values())

    @property
    def segment_bytes(self) -> int:
        """The size of one segment before compression."""
        return prod(self.segment_shape) * self.item_size

    @property
    def page_count(self) -> int:
        """The number of planes."""
        return prod(self.lengths.get(letter, 1) for letter in "TCZ")

    @property
    def segments_per_page(self) -> int:
        """The number of strips or tiles in one plane."""
        return prod(ceil_div(self.lengths[letter], self.segment_lengths[letter]) for letter in "YX")

    @property
    def segment_count(self) -> int:
        """The number of strips or tiles in all planes."""
        return self.page_count * self.segments_per_page

    def compute_max_data_bytes(self, codec: str) -> int:
        """Return an upper bound on the size of all segments after compression with `codec`."""
        max_segment_bytes = int(self.segment_bytes * _MAX_EXPANSIONS[codec]) + _MAX_FRAMING_BYTES
        return self.segment_count * max_segment_bytes

    def encode_shape_tags(self) -> dict[int, TagValue]:
        """Return the tags that declare the segment shape."""
        row_count = encode_integers(LONG, self.segment_lengths["Y"])
        if not self.is_tiled:
            return {Tag.ROWS_PER_STRIP: row_count}
        return {Tag.TILE_LENGTH: row_count, Tag.TILE_WIDTH: encode_integers(LONG, self.segment_lengths["X"])}


class EncodedSegments(NamedTuple):
    """The compressed segments of one box."""

    indices: list[int]  # in their SegmentGrid, ascending
    byte_counts: list[int]
    data: bytes  # all of them, concatenated


class SegmentEncoder(NamedTuple):
    """Compresses the segments of a volume, on any thread or process."""

    grid: SegmentGrid
    file_axes: Sequence[int | None]  # as in `Sink.axes`
    order: AxisOrder  # as in `Sink.order`
    dtype: DType  # of the stored samples
    codec: str
    level: int | None

    def encode_box(self, box: Box, values: Array) -> EncodedSegments:
        """Compress `values`, whose `box` consists of whole segments except at the edges of the volume."""
        file_box = tuple(range(1) if axis is None else box[axis] for axis in self.file_axes)
        values = values.transpose(self.order).reshape(get_box_shape(file_box))
        segment_shape = self.grid.segment_shape
        cell_indices = []
        blocks = []
        for overlap in iter_cell_overlaps(file_box, segment_shape):
            segment = make_contiguous(values[overlap.box_slices], self.dtype)
            if self.grid.is_tiled:  # the last strip of a page is not padded
                segment = pad_chunk(segment, segment_shape)
            cell_indices.append(overlap.cell_index)
            blocks.append(self._compress_segment(view_bytes(segment)))
        grid_shape = compute_grid_shape(tuple(self.grid.lengths.values()), segment_shape)
        indices = np.ravel_multi_index(tuple(np.transpose(cell_indices)), grid_shape).tolist()
        return EncodedSegments(indices, list(map(len, blocks)), b"".join(blocks))

    def _compress_segment(self, data: memoryview) -> bytes | memoryview:
        if self.codec == "none":
            return data
        if self.codec == "zstd":
            from compression import zstd

            return zstd.compress(data, self.level)
        level = self.level or codecs.MAX_ISAL_LEVEL
        if self.codec == "gzip" and level <= codecs.MAX_ISAL_LEVEL:
            return codecs.compress_zlib(data, level)
        import imagecodecs

        # Its Deflate encoder is libdeflate, which is about twice as fast as zlib.
        return bytes(imagecodecs.lzw_encode(data) if self.codec == "lzw" else imagecodecs.deflate_encode(data, level))
