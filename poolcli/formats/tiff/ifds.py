"""Parses and validates the image file directories (IFDs) of a TIFF file."""

import io
import logging
import os
import re
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile

from poolcli.errors import PoolError
from poolcli.formats.raw import make_truncated_error
from poolcli.model.boxes import Array
from poolcli.storage import paths
from poolcli.storage.inputs import InputFile

BYTE, ASCII, SHORT, LONG, RATIONAL, IFD, LONG8, IFD8 = 1, 2, 3, 4, 5, 13, 16, 18
MAX_HEADER_BYTES = 16
MAX_CLASSIC_OFFSET = 2**32 - 1
_CLASSIC_VERSION, _BIG_VERSION = 42, 43
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_INTEGER_SIZES = {SHORT: 2, 8: 2, LONG: 4, 9: 4, IFD: 4, LONG8: 8, 17: 8, IFD8: 8}  # in bytes, by field type
_MAX_TAG_COUNT = 4096
_IFD_READ_BYTES = 512  # covers a typical IFD with one read
_TEXT_BLOCK_BYTES = 2**20
_FIRST_VALUE_OFFSET = 1024  # leaves space for a first IFD of 49 tags
_DATA_ALIGNMENT = 16

_DATA_LOSS = re.compile(
    "(?i)invalid (page|offset)|corrupt|missing|truncated|failed to (read|reshape)|does not match|circular"
)
_OME_ROOT = re.compile(rb"\s*(\xef\xbb\xbf)?(<\?.*?\?>|<!--.*?-->|\s)*+<(\w+:)?OME[\s>]", re.DOTALL)
_OME_PROLOG_BYTES = 4096
_BUFFER_BYTES = 4096  # tags are scattered between the strips
_UNASSIGNED_TAG = b"\xfe\xfe"  # the same code in both byte orders
_capture = threading.local()


class Tag(IntEnum):
    """Tag codes."""

    NEW_SUBFILE_TYPE = 254
    IMAGE_WIDTH = 256
    IMAGE_LENGTH = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    DESCRIPTION = 270
    STRIP_OFFSETS = 273
    ORIENTATION = 274
    SAMPLES_PER_PIXEL = 277
    ROWS_PER_STRIP = 278
    STRIP_BYTE_COUNTS = 279
    X_RESOLUTION = 282
    Y_RESOLUTION = 283
    PLANAR_CONFIGURATION = 284
    RESOLUTION_UNIT = 296
    SOFTWARE = 305
    COLOR_MAP = 320
    TILE_WIDTH = 322
    TILE_LENGTH = 323
    TILE_OFFSETS = 324
    TILE_BYTE_COUNTS = 325
    SUB_IFDS = 330
    EXTRA_SAMPLES = 338
    SAMPLE_FORMAT = 339
    JPEG_TABLES = 347
    JPEG_OFFSET = 513
    JPEG_BYTE_COUNT = 514
    GDAL_NODATA = 42113
    IMAGEJ_BYTE_COUNTS = 50838
    IMAGEJ_METADATA = 50839


STRIP_TAGS = (Tag.STRIP_OFFSETS, Tag.STRIP_BYTE_COUNTS)
TILE_TAGS = (Tag.TILE_OFFSETS, Tag.TILE_BYTE_COUNTS)

type Entry = tuple[int, int, int, bytes]  # code, field type, value count, and the inline value or its offset


class Ifd(NamedTuple):
    """One directory. Of entries with the same code, `entries` has the first."""

    offset: int
    entries: dict[int, Entry]
    next_offset: int
    size: int  # in bytes


class IfdEncoding:
    """The binary layout of IFDs, for one byte order of classic TIFF or BigTIFF."""

    def __init__(self, byte_order: str, is_big: bool) -> None:
        self.count = struct.Struct(byte_order + ("Q" if is_big else "H"))
        self.entry = struct.Struct(byte_order + ("HHQ8s" if is_big else "HHI4s"))
        self.offset = struct.Struct(byte_order + ("Q" if is_big else "I"))
        self.offset_type = LONG8 if is_big else LONG  # the field type of a segment's offset or size
        self.ifd_type = IFD8 if is_big else IFD  # the field type of a SubIFD's offset
        self._is_big = is_big

    def get_ifd_size(self, tag_count: int) -> int:
        """Return the size in bytes of an IFD with `tag_count` entries."""
        return self.count.size + tag_count * self.entry.size + self.offset.size

    def encode_header(self, first_ifd_offset: int) -> bytes:
        """Return the header of a little-endian file."""
        if self._is_big:
            return struct.pack("<2sHHHQ", b"II", _BIG_VERSION, 8, 0, first_ifd_offset)
        return struct.pack("<2sHI", b"II", _CLASSIC_VERSION, first_ifd_offset)

    def encode_offsets(self, values: Sequence[int]) -> bytes:
        """Return `values` as little-endian integers of the size of an offset."""
        return encode_integers(self.offset_type, *values).data

    def encode_ifd(
        self, tags: Mapping[int, TagValue], value_offsets: Mapping[int, int]
    ) -> tuple[bytearray, dict[int, int]]:
        """Return an IFD that links to no other, and by tag code the position in it of each entry's value field.

        `value_offsets` has the file offset of each value in `tags` that is too large for that field.
        """
        ifd = bytearray(self.count.pack(len(tags)))
        field_positions = {}
        for code, value in sorted(tags.items()):
            is_inline = len(value.data) <= self.offset.size
            field = value.data if is_inline else self.offset.pack(value_offsets[code])
            ifd += self.entry.pack(code, value.field_type, value.item_count, field)
            field_positions[code] = len(ifd) - self.offset.size
        return ifd + bytes(self.offset.size), field_positions


def make_corruption_error(cause: str) -> PoolError:
    """Return the error for a file whose structure is invalid."""
    return PoolError(f"is truncated, corrupt or not a TIFF file ({cause}); copy it again")


class IfdReader:
    """Parses the IFDs of an open file, on any thread. Sizes are checked against the file before any allocation."""

    def __init__(self, input_file: InputFile) -> None:
        self.input_file = input_file
        header = self.read_bytes(0, min(MAX_HEADER_BYTES, input_file.state.size)).ljust(MAX_HEADER_BYTES, b"\0")
        self.byte_order = _BYTE_ORDERS.get(header[:2], "<")
        (self.version,) = struct.unpack_from(self.byte_order + "H", header, 2)
        if header[:2] not in _BYTE_ORDERS or self.version not in (_CLASSIC_VERSION, _BIG_VERSION):
            raise make_corruption_error("it does not start with II or MM and version 42 or 43")
        self._encoding = IfdEncoding(self.byte_order, is_big=self.version == _BIG_VERSION)
        (self.first_offset,) = self._encoding.offset.unpack_from(header, self._encoding.offset.size)

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`."""
        if offset + size > self.input_file.state.size:
            raise make_truncated_error(offset + size, self.input_file.state.size)
        buffer = bytearray(size)
        if size and self.input_file.read_at(memoryview(buffer), offset) < size:
            raise make_truncated_error(offset + size)
        return bytes(buffer)

    def read_ifd(self, offset: int) -> Ifd:
        """Parse the IFD at `offset`."""
        encoding = self._encoding
        available = self.input_file.state.size - offset
        if offset < 8 or available < encoding.count.size:
            raise make_corruption_error(f"page offset {offset:,} is outside the file")
        data = self.read_bytes(offset, min(_IFD_READ_BYTES, available))
        (tag_count,) = encoding.count.unpack_from(data)
        if tag_count > _MAX_TAG_COUNT:
            raise make_corruption_error(f"the page at offset {offset:,} has {tag_count:,} tags")
        size = encoding.get_ifd_size(tag_count)
        if size > len(data):
            data = self.read_bytes(offset, size)
        entries_end = size - encoding.offset.size
        entries = list(encoding.entry.iter_unpack(data[encoding.count.size : entries_end]))
        (next_offset,) = encoding.offset.unpack_from(data, entries_end)
        return Ifd(offset, {entry[0]: entry for entry in reversed(entries)}, next_offset, size)

    def iterate_ifds(self) -> Iterator[Ifd]:
        """Yield the IFDs of the main chain, skipping those without tags."""
        offset = self.first_offset
        checkpoint = None  # Brent's cycle detection
        ifd_count = total_size = 0
        while offset:
            ifd = self.read_ifd(offset)
            total_size += ifd.size
            if offset == checkpoint or total_size > self.input_file.state.size:
                raise make_corruption_error("its chain of pages is circular")
            ifd_count += 1
            if ifd_count.bit_count() == 1:
                checkpoint = offset
            if ifd.entries:
                yield ifd
            offset = ifd.next_offset

    def find_entry_offset(self, ifd: Ifd, code: int) -> int:
        """Return the file offset of the entry of tag `code` in `ifd`."""
        return ifd.offset + self.read_bytes(ifd.offset, ifd.size).index(self._encoding.entry.pack(*ifd.entries[code]))

    def read_value(self, entry: Entry, start: int = 0, stop: int | None = None) -> bytes:
        """Return the bytes of the items `start` to `stop` of a tag of integers, text or bytes."""
        _, field_type, count, field = entry
        item_size = _INTEGER_SIZES.get(field_type, 1)
        stop = count if stop is None else min(stop, count)
        if count * item_size <= len(field):
            return field[start * item_size : stop * item_size]
        (offset,) = self._encoding.offset.unpack(field)
        return self.read_bytes(offset + start * item_size, max(stop - start, 0) * item_size)

    def read_integers(self, entry: Entry, start: int = 0, stop: int | None = None) -> Array:
        """Return the items `start` to `stop` of a tag of unsigned integers."""
        dtype = f"{self.byte_order}u{_INTEGER_SIZES.get(entry[1], 1)}"
        return np.frombuffer(self.read_value(entry, start, stop), dtype)

    def iterate_description(self, ifd: Ifd) -> Iterator[bytes]:
        """Yield the ImageDescription of `ifd` in blocks, up to its terminating NUL."""
        entry = ifd.entries.get(Tag.DESCRIPTION)
        if entry is None:
            return
        for start in range(0, entry[2], _TEXT_BLOCK_BYTES):
            block, terminator, _ = self.read_value(entry, start, start + _TEXT_BLOCK_BYTES).partition(b"\0")
            yield block
            if terminator:
                return


class TagValue(NamedTuple):
    """The value of a tag to write. `data` is little-endian."""

    field_type: int
    item_count: int
    data: bytes


def encode_integers(field_type: int, *values: int) -> TagValue:
    """Encode `values` as SHORT, LONG or LONG8."""
    return TagValue(field_type, len(values), np.array(values, f"<u{_INTEGER_SIZES[field_type]}").tobytes())


def encode_text(text: str) -> TagValue:
    """Encode `text` with a terminating NUL."""
    data = text.encode() + b"\0"
    return TagValue(ASCII, len(data), data)


def align_position(file: IO[bytes]) -> int:
    """Pad `file` up to the next aligned offset, and return that."""
    file.write(bytes(-file.tell() % _DATA_ALIGNMENT))
    return file.tell()


def write_description(file: IO[bytes], description: Iterable[str]) -> TagValue:
    """Write the parts of `description` to `file`, and return its tag, whose `data` is only a placeholder."""
    start = file.tell()
    file.writelines(text.encode() for text in description)
    file.write(bytes(8))  # the terminator, and padding so that the text is never inline
    return TagValue(ASCII, max(file.tell() - start - 7, 9), bytes(9))


def write_values(file: IO[bytes], tags: Mapping[int, TagValue]) -> dict[int, int]:
    """Write the values of `tags` to `file`, and return their offsets by tag code."""
    value_offsets = {}
    for code, value in tags.items():
        value_offsets[code] = align_position(file)
        file.write(value.data)
    return value_offsets


class StackWriter:
    """Writes the metadata of a little-endian file whose pages are one strip each, contiguous and uncompressed."""

    def __init__(self, file: IO[bytes], page_count: int, page_bytes: int) -> None:
        self._file = file
        self._page_count = page_count
        self._page_bytes = page_bytes
        self._value_offsets: dict[int, int] = {}

    def write(
        self,
        description: Iterable[str],
        page_tags: Mapping[int, TagValue],
        first_page_tags: Mapping[int, TagValue],
        prefers_single_ifd: bool,
    ) -> int:
        """Write everything but the voxels, and return their offset.

        A file above 4 GiB is BigTIFF, or with `prefers_single_ifd` classic TIFF with only its first IFD.
        """
        first_tags = {**page_tags, **first_page_tags}
        self._file.seek(_FIRST_VALUE_OFFSET)
        description_tag = write_description(self._file, description)
        self._value_offsets = {Tag.DESCRIPTION: _FIRST_VALUE_OFFSET, **write_values(self._file, first_tags)}
        first_tags[Tag.DESCRIPTION] = description_tag

        data_offset = align_position(self._file)
        data_end = data_offset + self._page_count * self._page_bytes
        chain_offset = data_end + data_end % 2
        classic_ifd_size = IfdEncoding("<", is_big=False).get_ifd_size(len(page_tags) + 2)
        is_large = chain_offset + self._page_count * classic_ifd_size > MAX_CLASSIC_OFFSET
        has_single_ifd = is_large and prefers_single_ifd and data_offset + self._page_bytes <= MAX_CLASSIC_OFFSET
        is_big = is_large and not has_single_ifd
        ifd_count = 1 if has_single_ifd else self._page_count

        self._file.truncate(data_end)
        self._file.seek(0)
        encoding = IfdEncoding("<", is_big)
        self._file.write(encoding.encode_header(MAX_HEADER_BYTES))
        strip_offsets = range(data_offset, data_end, self._page_bytes)[:ifd_count]
        self._write_chain(encoding, MAX_HEADER_BYTES, first_tags, strip_offsets[:1], chain_offset * (ifd_count > 1))
        self._write_chain(encoding, chain_offset, page_tags, strip_offsets[1:], final_link=0)
        return data_offset

    def _write_chain(
        self,
        encoding: IfdEncoding,
        offset: int,
        tags: Mapping[int, TagValue],
        strip_offsets: Sequence[int],
        final_link: int,
    ) -> None:
        """Write consecutive IFDs at `offset`, one for each of `strip_offsets`. The last links to `final_link`."""
        all_tags = dict(tags)
        all_tags[Tag.STRIP_OFFSETS] = encode_integers(encoding.offset_type, 0)
        all_tags[Tag.STRIP_BYTE_COUNTS] = encode_integers(encoding.offset_type, self._page_bytes)
        template, field_positions = encoding.encode_ifd(all_tags, self._value_offsets)
        strip_field = field_positions[Tag.STRIP_OFFSETS]
        link_field = len(template) - encoding.offset.size
        self._file.seek(offset)
        for strip_offset in strip_offsets:
            offset += len(template)
            encoding.offset.pack_into(template, strip_field, strip_offset)
            encoding.offset.pack_into(template, link_field, final_link if strip_offset == strip_offsets[-1] else offset)
            self._file.write(template)


def _filter_record(record: logging.LogRecord) -> bool:
    """Suppress tifffile's records on a thread that is within `raise_on_damage`, and collect those of data loss."""
    messages = getattr(_capture, "messages", None)
    if messages is None:
        return True
    if record.levelno >= logging.WARNING and _DATA_LOSS.search(record.getMessage()):
        messages.append(re.sub(r"^<.*?> *", "", record.getMessage()))
    return False


logging.getLogger("tifffile").addFilter(_filter_record)


@contextmanager
def raise_on_damage() -> Iterator[None]:
    """Raise PoolError if tifffile fails in the block, or logs that it dropped or zero-filled data."""
    outer_messages = getattr(_capture, "messages", None)
    messages: list[str] = []
    _capture.messages = messages
    try:
        yield
    except tifffile.TiffFileError as error:
        raise make_corruption_error(str(error)[:100]) from None
    except (LookupError, TypeError, ValueError, ArithmeticError, AssertionError, RuntimeError, struct.error) as error:
        raise make_corruption_error("a tag has an invalid type or value") from error
    finally:
        _capture.messages = outer_messages
    if messages:
        raise make_corruption_error(messages[0][:120])


def read_ome_prolog(reader: IfdReader, ifd: Ifd) -> bytes | None:
    """Return the start of the description of `ifd` if that is OME-XML."""
    entry = ifd.entries.get(Tag.DESCRIPTION)
    prolog = reader.read_value(entry, 0, _OME_PROLOG_BYTES) if entry else b""
    return prolog if _OME_ROOT.match(prolog) else None


class _TagMaskingReader(io.BufferedReader):
    """Presents the entry at `entry_offset` under an unassigned code, so that tifffile does not load its value."""

    def __init__(self, input_file: InputFile, entry_offset: int) -> None:
        super().__init__(input_file.open_reader().detach(), _BUFFER_BYTES)
        self._entry_offset = entry_offset

    def read(self, size: int | None = -1) -> bytes:
        start = self._entry_offset - self.tell()
        data = super().read(size)
        stop = start + len(_UNASSIGNED_TAG)
        return data[:start] + _UNASSIGNED_TAG + data[stop:] if start >= 0 and stop <= len(data) else data


def open_tiff(reader: IfdReader) -> Any:
    """Return a TiffFile without its OME-XML, which has an element for each plane and is parsed as a stream."""
    first_ifd = reader.read_ifd(reader.first_offset)
    if read_ome_prolog(reader, first_ifd):
        file: io.BufferedReader = _TagMaskingReader(
            reader.input_file, reader.find_entry_offset(first_ifd, Tag.DESCRIPTION)
        )
    else:
        file = io.BufferedReader(reader.input_file.open_reader().detach(), _BUFFER_BYTES)
    return tifffile.TiffFile(file, name=os.path.basename(reader.input_file.path))


def open_vendor_tiff(reader: IfdReader) -> Any:
    """Return a TiffFile that is opened by path if it is local, so that tifffile can find the other files of a set."""
    return open_tiff(reader) if paths.is_url(reader.input_file.path) else tifffile.TiffFile(reader.input_file.path)
