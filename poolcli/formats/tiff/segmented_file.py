"""Writes a TIFF file whose strips or tiles arrive in any order, with the reduced levels of each page as its SubIFDs.

All IFDs precede the voxels. Each segment's offset and size go straight to the tables in the file, so memory does not
grow with the number of segments. The finished file has its segments in index order, level by level, so that its bytes
do not depend on the plan. Compressed segments that arrive in another order are appended, and sorted in a final copy.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import IO, NamedTuple

import numpy as np

from poolcli.formats.tiff import ifds
from poolcli.formats.tiff.ifds import IfdEncoding, Tag, TagValue
from poolcli.formats.tiff.segments import EncodedSegments, SegmentGrid
from poolcli.runtime import system
from poolcli.storage.store import start_trailing_writeback
from poolcli.storage.transaction import StagedOutput, Transaction

SORT_BATCH_BYTES = 2**22  # of the segments that are copied at once, before compression


class Level(NamedTuple):
    """The pages of one resolution."""

    grid: SegmentGrid
    tags: Mapping[int, TagValue]  # of each page, apart from the tables of its segments and SubIFDs
    codec: str


def _read_bytes(descriptor: int, offset: int, byte_count: int) -> bytearray:
    buffer = bytearray(byte_count)
    system.read_at_offset(descriptor, memoryview(buffer), offset)
    return buffer


class _IfdRun:
    """Consecutive IFDs with the same tags. Each is followed by those of its tables that do not fit in an entry.

    Args:
        encoding: Classic TIFF or BigTIFF.
        offset: The file offset of the first IFD.
        pages: The indices of their pages in `grid`.
        grid: The segments of the level.
        tags: The tags other than the tables.
        value_offsets: By tag code, the file offset of each value in `tags`.
        sub_ifd_count: The number of reduced levels that each IFD refers to.
    """

    def __init__(
        self,
        encoding: IfdEncoding,
        offset: int,
        pages: range,
        grid: SegmentGrid,
        tags: Mapping[int, TagValue],
        value_offsets: Mapping[int, int],
        sub_ifd_count: int,
    ) -> None:
        self._encoding = encoding
        self._offset = offset
        self.pages = pages
        self._segment_tags = ifds.TILE_TAGS if grid.is_tiled else ifds.STRIP_TAGS
        table_lengths: dict[int, int] = {Tag.SUB_IFDS: sub_ifd_count} if sub_ifd_count else {}
        table_lengths |= dict.fromkeys(self._segment_tags, grid.segments_per_page)
        table_tags = {
            code: TagValue(encoding.ifd_type if code == Tag.SUB_IFDS else encoding.offset_type, length, b"")
            for code, length in table_lengths.items()
        }
        self._template, self._field_positions = encoding.encode_ifd({**tags, **table_tags}, value_offsets)
        self._stride = len(self._template)
        self._table_positions: dict[int, int] = {}  # by tag code, relative to the IFD
        for code, length in table_lengths.items():
            if length == 1:
                self._table_positions[code] = self._field_positions[code]
            else:
                self._table_positions[code] = self._stride
                self._stride += length * encoding.offset.size
        self.end_offset = offset + len(pages) * self._stride

    def get_ifd_offset(self, page_index: int) -> int:
        """Return the file offset of the IFD of page `page_index`."""
        return self._offset + (page_index - self.pages.start) * self._stride

    def write_ifds(self, file: IO[bytes], linked_page_count: int, reduced_runs: Sequence[_IfdRun]) -> None:
        """Write the IFDs, with a SubIFD in each of `reduced_runs`. The first `linked_page_count` pages form a chain."""
        offset_struct = self._encoding.offset
        for page_index in self.pages:
            ifd_offset = self.get_ifd_offset(page_index)
            ifd = self._template.copy()
            next_offset = ifd_offset + self._stride if page_index + 1 < linked_page_count else 0
            offset_struct.pack_into(ifd, len(ifd) - offset_struct.size, next_offset)
            for code, table_position in self._table_positions.items():
                if table_position != self._field_positions[code]:
                    offset_struct.pack_into(ifd, self._field_positions[code], ifd_offset + table_position)
            if reduced_runs:  # their table is inline, or directly follows the IFD
                table = self._encoding.encode_offsets([run.get_ifd_offset(page_index) for run in reduced_runs])
                position = self._table_positions[Tag.SUB_IFDS]
                ifd[position : position + len(table)] = table
            file.seek(ifd_offset)
            file.write(ifd)

    def _list_table_offsets(self, page_index: int, first_segment: int) -> list[int]:
        """Return the file offsets of the two table entries of segment `first_segment` of a page."""
        base_offset = self.get_ifd_offset(page_index) + first_segment * self._encoding.offset.size
        return [base_offset + self._table_positions[code] for code in self._segment_tags]

    def write_extents(
        self, descriptor: int, page_index: int, first_segment: int, offsets: Sequence[int], byte_counts: Sequence[int]
    ) -> None:
        """Store the `offsets` and `byte_counts` of consecutive segments of a page, from index `first_segment`."""
        table_offsets = self._list_table_offsets(page_index, first_segment)
        for table_offset, values in zip(table_offsets, (offsets, byte_counts), strict=True):
            system.write_at_offset(descriptor, memoryview(self._encoding.encode_offsets(values)), table_offset)

    def read_extents(self, descriptor: int, page_index: int, segments: range) -> list[list[int]]:
        """Return the offsets and the byte counts that were stored for the `segments` of a page."""
        item_size = self._encoding.offset.size
        return [
            np.frombuffer(_read_bytes(descriptor, table_offset, len(segments) * item_size), f"<u{item_size}").tolist()
            for table_offset in self._list_table_offsets(page_index, segments.start)
        ]


def _split_consecutive(
    segments: EncodedSegments, segments_per_page: int
) -> Iterator[tuple[int, list[int], memoryview]]:
    """Yield the first index, the byte counts and the data of each run of consecutive `segments` in one page."""
    indices = segments.indices
    data = memoryview(segments.data)
    for _, group in groupby(range(len(indices)), lambda at: (indices[at] // segments_per_page, indices[at] - at)):
        positions = list(group)
        byte_counts = [segments.byte_counts[position] for position in positions]
        yield indices[positions[0]], byte_counts, data[: sum(byte_counts)]
        data = data[sum(byte_counts) :]


class SegmentedFile(StagedOutput):
    """The staged file that the sinks of all levels share. Add every level before writing any segment."""

    def __init__(self, transaction: Transaction, path: str) -> None:
        super().__init__(transaction, path)
        self._descriptor = os.open(self.temporary_path, os.O_RDWR)
        self._levels: list[Level] = []
        self._first_page_tags: dict[int, TagValue] = {}
        self._runs_by_level: list[list[_IfdRun]] = []
        self._value_offsets_by_level: list[dict[int, int]] = []
        self._end_offset = ifds.MAX_HEADER_BYTES
        self._data_offset = 0  # of the first segment
        self._next_number: int | None = 0  # of the segment that is due, over all levels; None after any other arrived

    def add_level(
        self, level: Level, description: Iterable[str] = (), first_page_tags: Mapping[int, TagValue] | None = None
    ) -> None:
        """Add the next smaller `level`. Only the first takes a `description` and `first_page_tags`."""
        with open(self._descriptor, "wb", closefd=False) as file:
            file.seek(self._end_offset)
            value_offsets: dict[int, int] = {}
            if first_page_tags is not None:
                value_offsets[Tag.DESCRIPTION] = file.tell()
                self._first_page_tags = {**first_page_tags, Tag.DESCRIPTION: ifds.write_description(file, description)}
            value_offsets |= ifds.write_values(file, {**level.tags, **(first_page_tags or {})})
            self._end_offset = ifds.align_position(file)
        self._levels.append(level)
        self._value_offsets_by_level.append(value_offsets)

    def _lay_out_ifds(self, encoding: IfdEncoding) -> list[list[_IfdRun]]:
        """Return the runs of IFDs of each level. Level 0 has two, since its first page has more tags."""
        runs_by_level: list[list[_IfdRun]] = []
        offset = self._end_offset
        for level, value_offsets in zip(self._levels, self._value_offsets_by_level, strict=True):
            pages = range(level.grid.page_count)
            page_groups = [(pages, level.tags)]
            sub_ifd_count = 0
            if not runs_by_level:
                page_groups = [(pages[:1], {**level.tags, **self._first_page_tags}), (pages[1:], level.tags)]
                sub_ifd_count = len(self._levels) - 1
            runs = []
            for group_pages, tags in page_groups:
                runs.append(_IfdRun(encoding, offset, group_pages, level.grid, tags, value_offsets, sub_ifd_count))
                offset = runs[-1].end_offset
            runs_by_level.append(runs)
        return runs_by_level

    def write_ifds(self) -> None:
        """Write the header and every IFD: as BigTIFF, if the file could otherwise exceed 4 GiB."""
        encoding = IfdEncoding("<", is_big=True)
        max_file_bytes = self._lay_out_ifds(encoding)[-1][-1].end_offset
        max_file_bytes += sum(level.grid.compute_max_data_bytes(level.codec) for level in self._levels)
        if max_file_bytes <= ifds.MAX_CLASSIC_OFFSET:
            encoding = IfdEncoding("<", is_big=False)
        self._runs_by_level = self._lay_out_ifds(encoding)
        main_runs, *reduced_levels = self._runs_by_level
        reduced_runs = [run for (run,) in reduced_levels]
        with open(self._descriptor, "wb", closefd=False) as file:
            file.seek(0)
            file.write(encoding.encode_header(main_runs[0].get_ifd_offset(0)))
            for run in main_runs:
                run.write_ifds(file, self._levels[0].grid.page_count, reduced_runs)
            for run in reduced_runs:
                run.write_ifds(file, linked_page_count=0, reduced_runs=())
        self._data_offset = self._end_offset = self._runs_by_level[-1][-1].end_offset

    def _get_run(self, level_index: int, page_index: int) -> _IfdRun:
        return next(run for run in self._runs_by_level[level_index] if page_index in run.pages)

    def _allocate_extent(self, level_index: int, first_index: int, byte_counts: Sequence[int]) -> int:
        """Return the file offset for consecutive segments of a level that start at index `first_index`."""
        finer_grids = [level.grid for level in self._levels[:level_index]]
        if self._levels[level_index].codec == "none":  # they are tiles of one size, so their offsets are known
            finer_bytes = sum(grid.segment_count * grid.segment_bytes for grid in finer_grids)
            return self._data_offset + finer_bytes + first_index * byte_counts[0]
        number = sum(grid.segment_count for grid in finer_grids) + first_index
        self._next_number = number + len(byte_counts) if number == self._next_number else None
        offset = self._end_offset
        self._end_offset += sum(byte_counts)
        return offset

    def write_segments(self, level_index: int, segments: EncodedSegments) -> None:
        """Store `segments` of level `level_index`, and record where they are."""
        segments_per_page = self._levels[level_index].grid.segments_per_page
        for first_index, byte_counts, data in _split_consecutive(segments, segments_per_page):
            offset = self._allocate_extent(level_index, first_index, byte_counts)
            system.write_at_offset(self._descriptor, data, offset)
            if self._next_number is not None:  # otherwise this file will be discarded
                start_trailing_writeback(self._descriptor, offset, offset + len(data))
            page_index, first_segment = divmod(first_index, segments_per_page)
            offsets = list(accumulate(byte_counts[:-1], initial=offset))
            run = self._get_run(level_index, page_index)
            run.write_extents(self._descriptor, page_index, first_segment, offsets, byte_counts)

    def _read_segments(self, descriptor: int, level_index: int) -> Iterator[EncodedSegments]:
        """Yield the segments of a level from the open file `descriptor`, in batches and in index order."""
        grid = self._levels[level_index].grid
        page_segments = range(grid.segments_per_page)
        batch_size = max(1, SORT_BATCH_BYTES // grid.segment_bytes)
        for page_index in range(grid.page_count):
            for start in page_segments[::batch_size]:
                batch = page_segments[start : start + batch_size]
                offsets, byte_counts = self._get_run(level_index, page_index).read_extents(
                    descriptor, page_index, batch
                )
                data = b"".join(map(partial(_read_bytes, descriptor), offsets, byte_counts, strict=True))
                yield EncodedSegments([page_index * len(page_segments) + index for index in batch], byte_counts, data)

    def sort_segments(self) -> None:
        """Replace the staged file with a copy whose segments are in index order, unless they already are."""
        if self._next_number is not None:
            return
        with open(self.temporary_path, "r+b") as unsorted_file:
            self.temporary_path = self.create_temporary()
            unsorted_descriptor, self._descriptor = self._descriptor, os.open(self.temporary_path, os.O_RDWR)
            os.close(unsorted_descriptor)
            for offset in range(0, self._data_offset, SORT_BATCH_BYTES):
                metadata = unsorted_file.read(min(SORT_BATCH_BYTES, self._data_offset - offset))
                system.write_at_offset(self._descriptor, memoryview(metadata), offset)
            self._end_offset = self._data_offset
            self._next_number = 0
            for level_index in range(len(self._levels)):
                for segments in self._read_segments(unsorted_file.fileno(), level_index):
                    self.write_segments(level_index, segments)
            unsorted_file.truncate(0)  # so that its pages are never written back

    def close(self) -> None:
        os.close(self._descriptor)
