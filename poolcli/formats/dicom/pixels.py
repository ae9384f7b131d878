"""Locates and decodes the frames in the pixel data of a DICOM file."""

import io
import struct
from array import array
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.dicom.elements import (
    DEFLATED,
    EXPLICIT_BIG_ENDIAN,
    EXPLICIT_LITTLE_ENDIAN,
    IMPLICIT_LITTLE_ENDIAN,
    ITEM_TAG,
    PIXEL_DATA_TAGS,
    SEQUENCE_DELIMITER_TAG,
    UNDEFINED_LENGTH,
    Attributes,
    ElementHeader,
    ElementReader,
    get_number,
    pydicom,
)
from poolcli.formats.raw import make_truncated_error
from poolcli.model.boxes import Array
from poolcli.storage import codecs
from poolcli.storage.codecs import RawDeflateReader

_NATIVE_SYNTAXES = (IMPLICIT_LITTLE_ENDIAN, EXPLICIT_LITTLE_ENDIAN, EXPLICIT_BIG_ENDIAN, DEFLATED)
_RLE = "1.2.840.10008.1.2.5"
# The name of the codec in imagecodecs, by transfer syntax.
_CODECS = {
    **{f"1.2.840.10008.1.2.4.{suffix}": "jpeg" for suffix in (50, 51, 57, 70)},
    **{f"1.2.840.10008.1.2.4.{suffix}": "jpegls" for suffix in (80, 81)},
    **{f"1.2.840.10008.1.2.4.{suffix}": "jpeg2k" for suffix in (90, 91, 201, 202, 203)},
}
_START_MARKERS = (b"\xff\xd8", b"\xff\x4f")
_END_MARKER = b"\xff\xd9"
_MAX_TRAILING_BYTES = 64  # after the end marker of a frame
_FLOAT_DTYPES = dict(zip(PIXEL_DATA_TAGS, ("f4", "f8"), strict=False))
_YBR_FULL = ("YBR_FULL", "YBR_FULL_422")


class PixelFormat(NamedTuple):
    """The encoding of each frame of a file."""

    syntax: str
    shape: tuple[int, ...]  # rows and columns, then samples if there are several
    dtype: str
    bits_allocated: int
    bits_stored: int
    high_bit: int
    photometric: str
    is_planar: bool
    is_byte_swapped: bool  # 8-bit samples are packed in big-endian words

    @property
    def is_native(self) -> bool:
        """Whether frames have a constant size and are not encapsulated."""
        return self.syntax in _NATIVE_SYNTAXES

    @property
    def is_raw(self) -> bool:
        """Whether any box of a frame can be read from the file without decoding."""
        needs_reordering = self.is_planar or self.is_byte_swapped or self.photometric in _YBR_FULL
        return self.is_native and self.syntax != DEFLATED and self.bits_allocated > 1 and not needs_reordering

    @property
    def file_dtype(self) -> np.dtype[np.generic]:
        """The type of a native sample, in the file's byte order."""
        return np.dtype((">" if self.syntax == EXPLICIT_BIG_ENDIAN else "<") + self.dtype)

    @property
    def frame_bits(self) -> int:
        """The size of a native frame."""
        sample_count = prod(self.shape[:2]) * 2 if self.photometric == "YBR_FULL_422" else prod(self.shape)
        return sample_count * self.bits_allocated


def parse_pixel_format(attributes: Attributes, element: ElementHeader, frame_count: int) -> PixelFormat:
    """Return the encoding of the pixel data `element`. Raise PoolError if it is invalid or unsupported."""
    syntax = attributes["TransferSyntaxUID"]
    if syntax not in (*_NATIVE_SYNTAXES, _RLE, *_CODECS):
        raise PoolError(
            f"has the unsupported TransferSyntaxUID {syntax[:64]!r}; expected uncompressed, deflated, RLE, JPEG, "
            "JPEG-LS or JPEG 2000 data; decompress it with gdcmconv --raw"
        )
    shape = (int(get_number(attributes, "Rows")), int(get_number(attributes, "Columns")))
    sample_count = int(get_number(attributes, "SamplesPerPixel")) or 1
    if min(*shape, sample_count) < 1:
        raise PoolError(f"is corrupt: Rows and Columns are {shape}; expected positive numbers; copy it again")
    bits_allocated = int(get_number(attributes, "BitsAllocated"))
    float_dtype = _FLOAT_DTYPES.get(element.tag)
    supported_bits = (8 * np.dtype(float_dtype).itemsize,) if float_dtype else (1, 8, 16, 32, 64)
    if syntax in _CODECS and 8 < bits_allocated < 16:
        bits_allocated = 16
    if bits_allocated not in supported_bits:
        raise PoolError(
            f"has BitsAllocated {bits_allocated}; expected one of {supported_bits}; convert it with dcm2niix"
        )
    bits_stored = int(get_number(attributes, "BitsStored"))
    if float_dtype or not 0 < bits_stored < bits_allocated:
        bits_stored = bits_allocated
    high_bit = int(get_number(attributes, "HighBit"))
    if not bits_stored <= high_bit < bits_allocated:
        high_bit = bits_stored - 1
    elif syntax in _CODECS:
        raise PoolError(
            f"has HighBit {high_bit} in JPEG data; expected BitsStored - 1 = {bits_stored - 1}; "
            "decompress it with gdcmconv --raw"
        )
    photometric = attributes.get("PhotometricInterpretation", "")
    if photometric.startswith("YBR_PARTIAL") and syntax not in _CODECS:
        raise PoolError("has PhotometricInterpretation YBR_PARTIAL; expected RGB or YBR_FULL; convert it with gdcmconv")
    if photometric in _YBR_FULL and sample_count != 3:
        photometric = ""
    if photometric == "YBR_FULL_422" and element.length >= 3 * prod(shape) * frame_count * bits_allocated // 8:
        photometric = "YBR_FULL"  # decompressors often leave the attribute unchanged
    integer_kind = "i" if get_number(attributes, "PixelRepresentation") else "u"
    return PixelFormat(
        syntax=syntax,
        shape=shape if sample_count == 1 else (*shape, sample_count),
        dtype=float_dtype or f"{integer_kind}{max(bits_allocated // 8, 1)}",
        bits_allocated=bits_allocated,
        bits_stored=bits_stored,
        high_bit=high_bit,
        photometric=photometric,
        is_planar=sample_count > 1 and bool(get_number(attributes, "PlanarConfiguration")),
        is_byte_swapped=syntax == EXPLICIT_BIG_ENDIAN and bits_allocated == 8 and element.vr == b"OW",
    )


def locate_frames(
    reader: ElementReader, length: int, pixel_format: PixelFormat, frame_count: int, file_size: int
) -> Sequence[int]:
    """Check that the pixel data of `length` bytes at `reader`'s position contains `frame_count` frames.

    Return the offset of each encapsulated frame, or the single offset of native pixel data.
    """
    if pixel_format.is_native == (length == UNDEFINED_LENGTH):
        raise PoolError("is corrupt: the encapsulation of its pixel data contradicts TransferSyntaxUID; copy it again")
    if not pixel_format.is_native:
        return _locate_encapsulated_frames(reader, frame_count, file_size)
    offset = reader.stream.tell()
    expected_length = -(-frame_count * pixel_format.frame_bits // 8)
    has_extra_frame = 8 * (length - expected_length - expected_length % 2) >= pixel_format.frame_bits
    if length < expected_length or has_extra_frame:
        raise PoolError(
            f"is truncated or corrupt: NumberOfFrames {frame_count:,} with its Rows and Columns needs "
            f"{expected_length:,} bytes, but its pixel data has {length:,}; export it again"
        )
    max_content_size = file_size * codecs.MAX_DEFLATE_RATIO if pixel_format.syntax == DEFLATED else file_size
    if offset + expected_length > max_content_size:
        raise make_truncated_error(offset + expected_length, file_size)
    return (offset,)


def _read_fragment_length(reader: ElementReader, file_size: int) -> int | None:
    """Return the length of the next item of encapsulated pixel data, or None after the last."""
    if reader.stream.tell() == file_size:  # some writers omit the delimiter
        return None
    tag, _, length = reader.read_header()
    if tag == SEQUENCE_DELIMITER_TAG:
        return None
    if tag != ITEM_TAG:
        raise PoolError("is corrupt: its pixel data contains an element that is not a fragment; copy it again")
    if reader.stream.tell() + length > file_size:
        raise make_truncated_error(reader.stream.tell() + length, file_size)
    return length


def _locate_encapsulated_frames(reader: ElementReader, frame_count: int, file_size: int) -> Sequence[int]:
    """Return the offset of each frame's first fragment, from the basic offset table or from the fragments."""
    stream = reader.stream
    table_length = _read_fragment_length(reader, file_size) or 0
    first_offset = stream.tell() + table_length
    if frame_count > 1 and table_length == 4 * frame_count:
        table = struct.unpack(f"<{frame_count}L", reader.read_bytes(table_length))
        is_increasing = table[0] == 0 and all(previous < offset for previous, offset in pairwise(table))
        if is_increasing and first_offset + table[-1] < file_size:
            return array("q", (first_offset + offset for offset in table))
    stream.seek(first_offset)
    fragment_offsets = array("q")
    marker_offsets = array("q")
    while (length := _read_fragment_length(reader, file_size)) is not None:
        value_offset = stream.tell()
        if len(fragment_offsets) <= frame_count:
            fragment_offsets.append(value_offset - 8)
        if len(marker_offsets) <= frame_count and stream.read(min(length, 2)) in _START_MARKERS:
            marker_offsets.append(value_offset - 8)
        stream.seek(value_offset + length)
    for offsets in (fragment_offsets, marker_offsets):
        if len(offsets) == frame_count:
            return offsets
    if frame_count == 1 and fragment_offsets:
        return fragment_offsets[:1]
    raise PoolError(
        f"is truncated or corrupt: NumberOfFrames is {frame_count:,}, which the fragments of its pixel data "
        "do not match; copy it again"
    )


def read_encapsulated_frame(stream: BinaryIO, offsets: Sequence[int], frame_index: int, file_size: int) -> bytes:
    """Return the concatenated fragments of the frame that starts at `offsets[frame_index]`."""
    reader = ElementReader(stream)
    end = offsets[frame_index + 1] if frame_index + 1 < len(offsets) else file_size
    stream.seek(offsets[frame_index])
    data = io.BytesIO()
    while stream.tell() < end and (length := _read_fragment_length(reader, file_size)) is not None:
        data.write(reader.read_bytes(length))
    return data.getvalue()


def get_native_byte_range(pixel_format: PixelFormat, frame_index: int) -> range:
    """Return the bytes of native pixel data that contain a frame, in whole words if bytes are swapped."""
    unit_bytes = 2 if pixel_format.is_byte_swapped else 1
    first_unit = frame_index * pixel_format.frame_bits // (8 * unit_bytes)
    end_unit = -(-(frame_index + 1) * pixel_format.frame_bits // (8 * unit_bytes))
    return range(first_unit * unit_bytes, end_unit * unit_bytes)


def read_native_frame(
    stream: BinaryIO | RawDeflateReader, offset: int, pixel_format: PixelFormat, frame_index: int
) -> Array:
    """Return a whole frame of the native pixel data at `offset`, with interleaved RGB samples if it has color."""
    byte_range = get_native_byte_range(pixel_format, frame_index)
    stream.seek(offset + byte_range.start)
    samples: Array = np.frombuffer(ElementReader(stream).read_bytes(len(byte_range)), pixel_format.file_dtype)
    if pixel_format.is_byte_swapped:
        samples = samples.reshape(-1, 2)[:, ::-1].ravel()
    if pixel_format.bits_allocated == 1:
        samples = np.unpackbits(samples.view(np.uint8), bitorder="little")
    first_sample = (frame_index * pixel_format.frame_bits - 8 * byte_range.start) // pixel_format.bits_allocated
    samples = samples[first_sample : first_sample + pixel_format.frame_bits // pixel_format.bits_allocated]
    if pixel_format.photometric == "YBR_FULL_422":
        if pixel_format.shape[1] % 2:
            raise PoolError("is corrupt: YBR_FULL_422 needs an even number of Columns; export it again")
        samples = samples.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]]  # two pixels share their chroma samples
    elif pixel_format.is_planar:
        samples = samples.reshape(pixel_format.shape[2], -1).T
    return _convert_to_rgb(samples.reshape(pixel_format.shape), pixel_format)


def _convert_to_rgb(frame: Array, pixel_format: PixelFormat) -> Array:
    """Return `frame` as RGB if its photometric interpretation is YBR_FULL, and otherwise unchanged."""
    if pixel_format.photometric not in _YBR_FULL:
        return frame
    if frame.dtype != np.uint8:
        raise PoolError(f"has YBR_FULL samples of type {frame.dtype}; expected uint8; convert it with gdcmconv")
    return pydicom.pixels.processing.convert_color_space(frame, "YBR_FULL", "RGB")


def _decode_rle(data: bytes, pixel_format: PixelFormat) -> Array:
    """Return the samples of an RLE frame, without any color conversion or masking of unused bits."""
    from pydicom.pixels.decoders.base import get_decoder

    decoder: Any = get_decoder(_RLE)
    frame, _ = decoder.as_array(
        pydicom.encaps.encapsulate([data]),
        raw=True,
        rows=pixel_format.shape[0],
        columns=pixel_format.shape[1],
        samples_per_pixel=prod(pixel_format.shape[2:]),
        number_of_frames=1,
        planar_configuration=1,
        bits_allocated=pixel_format.bits_allocated,
        bits_stored=pixel_format.bits_allocated,
        pixel_representation=int(pixel_format.dtype.startswith("i")),
        photometric_interpretation="RGB" if pixel_format.shape[2:] else "MONOCHROME2",
    )
    return np.asarray(frame)


def _decode_jpeg(data: bytes, pixel_format: PixelFormat) -> Array:
    """Return the samples of a JPEG, JPEG-LS or JPEG 2000 frame."""
    import imagecodecs

    # The decoders would fill in the missing part of a truncated frame.
    if data[:2] in _START_MARKERS and _END_MARKER not in data[-_MAX_TRAILING_BYTES:]:
        raise ValueError("no end marker")
    codec = _CODECS[pixel_format.syntax]
    options = {}
    if codec == "jpeg" and pixel_format.photometric == "RGB":
        options = {"colorspace": "RGB", "outcolorspace": "RGB"}
    frame: Array = getattr(imagecodecs, f"{codec}_decode")(data, **options)
    return frame


def decode_frame(data: bytes, pixel_format: PixelFormat) -> Array:
    """Return the frame that the encapsulated `data` encodes, with interleaved RGB samples if it has color."""
    try:
        frame = _decode_rle(data, pixel_format) if pixel_format.syntax == _RLE else _decode_jpeg(data, pixel_format)
    except (ValueError, RuntimeError, NotImplementedError, struct.error) as error:
        raise PoolError("has a truncated or corrupt frame, which its codec cannot decode; copy it again") from error
    if frame.squeeze().shape != tuple(length for length in pixel_format.shape if length > 1):
        raise PoolError(
            f"is corrupt: a frame has shape {frame.shape}, but Rows, Columns and SamplesPerPixel give "
            f"{pixel_format.shape}; export it again"
        )
    frame = frame.reshape(pixel_format.shape)
    return frame if _CODECS.get(pixel_format.syntax) == "jpeg" else _convert_to_rgb(frame, pixel_format)


def extract_stored_bits(samples: Array, pixel_format: PixelFormat) -> None:
    """Reduce `samples` in place to the BitsStored bits up to HighBit, with sign extension."""
    sample_bits = 8 * samples.itemsize
    if pixel_format.bits_stored < sample_bits:
        samples <<= sample_bits - 1 - pixel_format.high_bit
        samples >>= sample_bits - pixel_format.bits_stored
