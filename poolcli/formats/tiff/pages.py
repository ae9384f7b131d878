"""Indexes the pages of TIFF files, and reads a box of one page."""

import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
import tifffile

from poolcli.errors import PoolError
from poolcli.formats.raw import RawArrayLayout, make_truncated_error, read_raw_box
from poolcli.formats.tiff import ifds
from poolcli.formats.tiff.ifds import Entry, Ifd, IfdReader, Tag, make_corruption_error
from poolcli.model.boxes import Array, Box, Shape, compute_grid_shape, get_box_shape, iter_cell_overlaps
from poolcli.storage import paths
from poolcli.storage.inputs import InputFile

_COALESCED_READ_BYTES = 2**18  # many programs write strips of 8 kB
_MAX_PADDING_BYTES = 64  # between segments that are read together
_MAX_LAYOUT_COUNT = 4096
# Resident bytes of tifffile's objects, and of one row of `PageTable`.
_BYTES_PER_KEYFRAME, _BYTES_PER_FRAME, _BYTES_PER_SEGMENT, _BYTES_PER_ROW = 2**14, 512, 80, 40
# The tags that determine how a page is decoded. Those of the second group have a value for each sample.
_LAYOUT_TAGS = (254, 255, 256, 257, 259, 262, 266, 274, 277, 278, 284, 317, 322, 323, 32997, 32998)
_SAMPLE_TAGS = (258, 338, 339, 530)
_SEGMENT_TAGS = (ifds.TILE_TAGS, ifds.STRIP_TAGS, (Tag.JPEG_OFFSET, Tag.JPEG_BYTE_COUNT))

type Extent = tuple[int, int]  # offset and byte count


class Page(NamedTuple):
    """Where a page is stored. `keyframe` is a tifffile page with the same layout."""

    path: str
    keyframe: Any
    data_offset: int  # of the values if they are contiguous and need no decoding, and otherwise 0


class Pages(Protocol):
    """Pages by index."""

    @property
    def resident_bytes(self) -> int: ...

    def get_page(self, index: int) -> Page: ...

    def read_segments(self, index: int, input_file: InputFile, segments: range) -> tuple[list[Extent], bytes | None]:
        """Return the extents of the strips or tiles `segments` of page `index`, and its JPEG tables."""


def get_segment_shape(keyframe: Any) -> Shape:
    """Return the shape of a strip or tile on tifffile's five axes: planes, depth, rows, columns and samples."""
    if keyframe.is_tiled:
        return 1, keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth, keyframe.shaped[4]
    return 1, 1, min(keyframe.rowsperstrip or keyframe.shaped[2], keyframe.shaped[2]), *keyframe.shaped[3:]


def is_raw(keyframe: Any) -> bool:
    """Return whether the page has strips that need no decoding."""
    if keyframe.dtype is None or keyframe.is_tiled or keyframe.is_subsampled:
        return False
    is_byte_aligned = keyframe.bitspersample == 8 * keyframe.dtype.itemsize and keyframe.fillorder == 1
    return bool(is_byte_aligned and keyframe.compression == 1 and keyframe.predictor == 1)


def _find_data_offset(offsets: Array, byte_counts: Array, page_bytes: int) -> int:
    """Return the offset of raw strips if they are contiguous and hold `page_bytes`, and otherwise 0."""
    if len(offsets) == 1 and len(byte_counts) == 1:
        return int(offsets[0]) if int(byte_counts[0]) >= page_bytes else 0
    is_contiguous = len(offsets) == len(byte_counts) > 0 and np.array_equal(np.diff(offsets), byte_counts[:-1])
    return int(offsets[0]) if is_contiguous and int(byte_counts.sum()) >= page_bytes else 0


def _get_segment_entries(ifd: Ifd) -> tuple[Entry, Entry]:
    for offsets_tag, byte_counts_tag in _SEGMENT_TAGS:
        if offsets_tag in ifd.entries and byte_counts_tag in ifd.entries:
            return ifd.entries[offsets_tag], ifd.entries[byte_counts_tag]
    raise make_corruption_error(f"the page at offset {ifd.offset:,} lacks StripOffsets or StripByteCounts")


class PageTable:
    """The pages of one or more files, as arrays. Strip offsets stay in the file until a page is read."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.keyframes: list[Any] = []  # one for each distinct layout
        self.layout_indices = array("H")
        self.ifd_offsets = array("Q")
        self._path_indices = array("I")
        self._data_offsets = array("Q")
        self._layouts: dict[object, int] = {}
        self._raw_sizes: list[int] = []  # for each layout, the bytes of a page if it needs no decoding, or else 0

    @property
    def resident_bytes(self) -> int:
        segment_count = sum(len(keyframe.dataoffsets) for keyframe in self.keyframes)
        keyframe_bytes = _BYTES_PER_KEYFRAME * len(self.keyframes) + _BYTES_PER_SEGMENT * segment_count
        return keyframe_bytes + _BYTES_PER_ROW * len(self.ifd_offsets) + _BYTES_PER_FRAME * len(self.paths)

    def add_file(self, reader: IfdReader, tiff: Any = None) -> range:
        """Append the pages of a file, and return their indices. `tiff` is its TiffFile, if one is open."""
        return self.add_pages(reader, reader.iterate_ifds(), tiff)

    def add_pages(self, reader: IfdReader, page_ifds: Iterable[Ifd], tiff: Any = None) -> range:
        """Append the pages `page_ifds` of one file, as `add_file` does."""
        start = len(self.ifd_offsets)
        for ifd in page_ifds:
            sample_values = [reader.read_value(ifd.entries[code], 0, 8) for code in _SAMPLE_TAGS if code in ifd.entries]
            signature = (reader.byte_order, *map(ifd.entries.get, _LAYOUT_TAGS), *sample_values)
            if signature not in self._layouts:
                self._layouts[signature] = len(self.keyframes)
                tiff = tiff or ifds.open_tiff(reader)
                self._add_keyframe(tiff, ifd)
            layout_index = self._layouts[signature]
            data_offset = 0
            if page_bytes := self._raw_sizes[layout_index]:
                offsets, byte_counts = map(reader.read_integers, _get_segment_entries(ifd))
                data_offset = _find_data_offset(offsets, byte_counts, page_bytes)
            self.layout_indices.append(layout_index)
            self.ifd_offsets.append(ifd.offset)
            self._path_indices.append(len(self.paths))
            self._data_offsets.append(data_offset)
        self.paths.append(reader.input_file.path)
        return range(start, len(self.ifd_offsets))

    def _add_keyframe(self, tiff: Any, ifd: Ifd) -> None:
        if len(self.keyframes) == _MAX_LAYOUT_COUNT:
            raise PoolError(f"has pages of over {_MAX_LAYOUT_COUNT} different shapes or types; split it with tiffsplit")
        keyframe = tiff.pages.first
        if keyframe.offset != ifd.offset:
            tiff.filehandle.seek(ifd.offset)
            keyframe = tifffile.TiffPage(tiff, len(self.ifd_offsets))
        self.keyframes.append(keyframe)
        self._raw_sizes.append(keyframe.nbytes if is_raw(keyframe) else 0)

    def get_page(self, index: int) -> Page:
        keyframe = self.keyframes[self.layout_indices[index]]
        return Page(self.paths[self._path_indices[index]], keyframe, self._data_offsets[index])

    def read_segments(self, index: int, input_file: InputFile, segments: range) -> tuple[list[Extent], bytes | None]:
        reader = IfdReader(input_file)
        ifd = reader.read_ifd(self.ifd_offsets[index])
        offsets, byte_counts = (
            reader.read_integers(entry, segments.start, segments.stop).tolist() for entry in _get_segment_entries(ifd)
        )
        tables_entry = ifd.entries.get(Tag.JPEG_TABLES)
        return list(zip(offsets, byte_counts, strict=False)), reader.read_value(tables_entry) if tables_entry else None


class VendorPages:
    """The pages of a series that tifffile assembled. It repairs the strip offsets of some vendors' files."""

    def __init__(self, path: str, frames: Sequence[Any]) -> None:
        self._path = path
        self._frames = frames

    @property
    def resident_bytes(self) -> int:
        return sum(_BYTES_PER_FRAME + _BYTES_PER_SEGMENT * len(frame.dataoffsets) for frame in self._frames)

    def get_page(self, index: int) -> Page:
        frame = self._frames[index]
        is_in_main_file = paths.is_url(self._path) or frame.parent is frame.parent.root
        data_offset = 0
        if is_raw(frame.keyframe):
            byte_counts = np.array(frame.databytecounts)
            data_offset = _find_data_offset(np.array(frame.dataoffsets), byte_counts, frame.keyframe.nbytes)
        return Page(self._path if is_in_main_file else frame.parent.filehandle.path, frame.keyframe, data_offset)

    def read_segments(self, index: int, input_file: InputFile, segments: range) -> tuple[list[Extent], bytes | None]:
        frame = self._frames[index]
        selection = slice(segments.start, segments.stop)
        return list(zip(frame.dataoffsets[selection], frame.databytecounts[selection], strict=False)), frame.jpegtables


class PageAxes:
    """Maps the last axes of a volume to tifffile's five axes of a page. Axes of length 1 need no counterpart."""

    def __init__(self, shape: Sequence[int], keyframe: Any) -> None:
        self._keyframe = keyframe
        self._rank = len(shape)
        volume_axes = [axis for axis, length in enumerate(shape) if length > 1]
        page_axes = [axis for axis, length in enumerate(keyframe.shaped) if length > 1]
        self._volume_axes = dict(zip(page_axes, volume_axes, strict=True))

    def convert_box(self, box: Box) -> Box:
        """Return `box` on the five axes."""
        return tuple(box[self._volume_axes[axis]] if axis in self._volume_axes else range(1) for axis in range(5))

    def get_chunk_shape(self) -> Shape:
        """Return the shape of a strip or tile on the volume's axes."""
        segment_shape = get_segment_shape(self._keyframe)
        chunk_shape = [1] * self._rank
        for page_axis, volume_axis in self._volume_axes.items():
            chunk_shape[volume_axis] = min(segment_shape[page_axis], self._keyframe.shaped[page_axis])
        return tuple(chunk_shape)


def read_page(pages: Pages, index: int, input_file: InputFile, box: Box, out: Array, fill_value: float) -> None:
    """Fill the contiguous `out` with `box`, on the five axes, of page `index`. Absent segments get `fill_value`."""
    _, keyframe, data_offset = pages.get_page(index)
    out = out.reshape(get_box_shape(box))
    if data_offset:
        dtype = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
        read_raw_box(
            RawArrayLayout(input_file.path, data_offset, keyframe.shaped, tuple(range(5)), dtype), input_file, box, out
        )
        return
    segment_shape = get_segment_shape(keyframe)
    grid = compute_grid_shape(keyframe.shaped, segment_shape)
    strides = [prod(grid[axis + 1 :]) for axis in range(len(grid))]
    parts = list(iter_cell_overlaps(box, segment_shape))
    segment_indices = [sum(map(operator.mul, part.cell_index, strides, strict=True)) for part in parts]
    span = range(segment_indices[0], segment_indices[-1] + 1)
    span_extents, jpeg_tables = pages.read_segments(index, input_file, span)
    if len(span_extents) < len(span):
        raise make_corruption_error("a page lists too few strips or tiles")
    segments = _iterate_segments(input_file, [span_extents[each - span.start] for each in segment_indices])
    with ifds.raise_on_damage():
        for part, segment_index, data in zip(parts, segment_indices, segments, strict=True):
            if data is None:
                out[part.box_slices] = fill_value
                continue
            try:
                values = keyframe.decode(data, segment_index, jpegtables=jpeg_tables, jpegheader=keyframe.jpegheader)[0]
            except (ValueError, RuntimeError) as error:
                cause = str(error)[:100]
                raise PoolError(f"has a strip or tile that cannot be decoded ({cause}); copy it again") from None
            out[part.box_slices] = values[part.cell_slices[1:]]


def _iterate_segments(input_file: InputFile, segment_extents: Sequence[Extent]) -> Iterator[bytearray | None]:
    """Yield the bytes of each extent, or None for one that a sparse file omits. Adjacent reads are coalesced."""
    buffer_offset = 0
    buffer = bytearray()
    for index, (offset, byte_count) in enumerate(segment_extents):
        if not (offset and byte_count):
            yield None
            continue
        if offset < buffer_offset or offset + byte_count > buffer_offset + len(buffer):
            end = _find_coalesced_end(segment_extents, index)
            if end > input_file.state.size:
                raise make_truncated_error(end, input_file.state.size)
            buffer_offset = offset
            buffer = bytearray(end - offset)
            input_file.read_at(memoryview(buffer), offset)
        start = offset - buffer_offset
        yield buffer if byte_count == len(buffer) else buffer[start : start + byte_count]


def _find_coalesced_end(segment_extents: Sequence[Extent], first_index: int) -> int:
    """Return the end offset of one read that covers extent `first_index` and the adjacent extents after it."""
    start, byte_count = segment_extents[first_index]
    end = start + byte_count
    for index in range(first_index + 1, len(segment_extents)):
        offset, byte_count = segment_extents[index]
        if not end <= offset <= end + _MAX_PADDING_BYTES or offset + byte_count > start + _COALESCED_READ_BYTES:
            break
        end = offset + byte_count
    return end
