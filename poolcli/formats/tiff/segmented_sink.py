"""Writes compressed TIFF, and the levels of an OME-TIFF pyramid."""

from collections.abc import Mapping
from math import prod
from typing import Any

from poolcli.formats.base import BlockEncoder, SinkRequest, estimate_encoder_bytes
from poolcli.formats.locations import Output
from poolcli.formats.tiff import ifds, image
from poolcli.formats.tiff.base_sink import TiffSink
from poolcli.formats.tiff.ifds import LONG, SHORT, Tag, TagValue, encode_integers
from poolcli.formats.tiff.segmented_file import SORT_BATCH_BYTES, Level, SegmentedFile
from poolcli.formats.tiff.segments import COMPRESSION_CODES, SegmentEncoder, SegmentGrid
from poolcli.model.boxes import Array
from poolcli.model.volume import Axis, VolumeMetadata
from poolcli.options.parsing import MILLIMETERS_PER_UNIT

_SORT_BATCH_COPIES = 3  # a batch as read and as joined, and the previous one
_REDUCED_IMAGE = 1  # as a NewSubfileType
_MAX_OME_STRIP_WIDTH = 4096  # in pixels; a wider plane is tiled, so that viewers decode only the part that they show
_SEGMENT_OVERHEAD_BYTES = 512  # of the Python objects that carry one segment from an encoding thread to the writer
_MIN_PIXEL_CENTIMETERS = 1e-8  # the reciprocal of a smaller size is not precise as a ratio of 32-bit integers


class SegmentedSink(TiffSink):
    """Writes compressed pages, or one level of a pyramid, in any order of strips or tiles."""

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        super().__init__(output, volume, request)
        self._is_pyramid = output.level is not None
        self._level_index = output.level or 0
        self._is_last_level = output.is_last_level or not self._is_pyramid
        # ImageJ reads no tiles.
        is_tiled = self._is_pyramid or (self._is_ome and self._lengths["X"] > _MAX_OME_STRIP_WIDTH)
        grid = SegmentGrid.from_lengths(self._lengths, self.item_size, is_tiled)
        codec = request.storage.compression or "none"
        compression_level = request.storage.compression_level
        self._encoder = SegmentEncoder(grid, self.axes, self.order, self._dtype, codec, compression_level)
        segment_lengths = dict(zip(self.axes, grid.segment_shape, strict=True))
        self.chunks = tuple(min(length, segment_lengths.get(axis, 1)) for axis, length in enumerate(volume.shape))
        padding_bytes = grid.segment_bytes - prod(self.chunks) * self.item_size
        self.overhead_bytes_per_chunk = padding_bytes + _SEGMENT_OVERHEAD_BYTES
        self.encoder_bytes = estimate_encoder_bytes(codec, compression_level, grid.segment_bytes)
        self.finish_bytes = _SORT_BATCH_COPIES * max(SORT_BATCH_BYTES, grid.segment_bytes)

    def _encode_level_resolution(self) -> dict[int, TagValue]:
        """Return the resolution tags of a pyramid level, since OME-XML has the spacing of level 0 only."""
        axes = [self._axis_by_letter.get(letter, Axis()) for letter in "XY"]
        sizes = [abs(axis.spacing_mm or 0) / MILLIMETERS_PER_UNIT["cm"] for axis in axes]
        tags: dict[int, TagValue] = {}
        if all(size / axis.scale >= _MIN_PIXEL_CENTIMETERS for size, axis in zip(sizes, axes, strict=True)):
            tags[Tag.RESOLUTION_UNIT] = encode_integers(SHORT, image.CENTIMETER)
        else:
            sizes = [axis.scale for axis in axes]
        encodable_sizes = [min(size, ifds.MAX_CLASSIC_OFFSET) for size in sizes]
        width, height = map(image.encode_resolution, encodable_sizes)
        return {**tags, Tag.X_RESOLUTION: width, Tag.Y_RESOLUTION: height}

    def _describe_level(self, page_tags: Mapping[int, TagValue]) -> Level:
        grid = self._encoder.grid
        tags = {**page_tags, **grid.encode_shape_tags()}
        tags[Tag.COMPRESSION] = encode_integers(SHORT, COMPRESSION_CODES[self._encoder.codec])
        if self._is_pyramid:
            tags |= self._encode_level_resolution()
        if self._level_index:
            tags[Tag.NEW_SUBFILE_TYPE] = encode_integers(LONG, _REDUCED_IMAGE)
        return Level(grid, tags, self._encoder.codec)

    def estimate_disk_bytes(self, stored_fraction: float) -> int:
        needs_sorted_copy = self._is_pyramid and self._encoder.codec != "none"
        return (2 if needs_sorted_copy else 1) * super().estimate_disk_bytes(stored_fraction)

    def start_output(self, fill: Array | None) -> BlockEncoder:
        self._file = self.request.transaction.stage_output(self.location.path, SegmentedFile)
        if self._level_index:
            self._file.add_level(self._describe_level(self._build_page_tags()))
        else:
            description, page_tags, first_page_tags = self._build_metadata(self.create_stamp(self._file))
            self._file.add_level(self._describe_level(page_tags), description, first_page_tags)
        if self._is_last_level:
            self._file.write_ifds()
        return self._add_scaling(self._encoder.encode_box)

    def write_encoded(self, encoded: Any) -> None:
        self._file.write_segments(self._level_index, encoded)

    def finish_output(self) -> None:
        if self._is_last_level:
            self._file.sort_segments()

    def is_current(self) -> bool:
        return self._level_index > 0 or super().is_current()  # the stamp of level 0 covers the whole file
