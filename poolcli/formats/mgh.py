"""Reads and writes FreeSurfer's .mgh and .mgz files.

The trailer says whether the voxels are labels, so it is needed before they are read. In an .mgz, reaching it can take a
whole extra pass of inflation. Two shortcuts avoid that pass, and `_MgzSource.verify` checks what they concluded.
"""

import io
import json
import math
import struct
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, header_dtype

from poolcli.errors import PoolError
from poolcli.formats import raw
from poolcli.formats.base import SinkRequest, Source
from poolcli.formats.locations import Location, Output
from poolcli.formats.metadata import affines
from poolcli.formats.metadata.attributes import RECORD_KEY, STAMP_KEY, get_label_color
from poolcli.formats.raw import RawArrayLayout
from poolcli.model.boxes import Array, DType, pad_to_3d
from poolcli.model.volume import Axis, VolumeMetadata, compute_direction_cosines
from poolcli.storage import codecs
from poolcli.storage.inputs import InputFile, InputSnapshot

PARAMETER_BYTES = 20  # TR, flip angle, TE, TI and field of view, as float32
_COLOR_TABLE_TAG = 1  # it has no length field
_REAL_RAS_TAG = 2  # it has no length field, and one int32
_COMMAND_LINE_TAG = 3
_FIELD_STRENGTH_TAG = 43
_INT32_LENGTH_TAGS = (20, 30)  # all others have an int64 length
_COLOR_TABLE_VERSION = 2
_COLOR_BYTES = 16  # red, green, blue and transparency, as int32
_MAX_LABEL = 2**31 - 2  # the table stores the largest label plus 1 as an int32
_MAX_COLOR_TABLE_BYTES = 2**24
_MAX_TAG_COUNT = 100_000
_MAX_PARSED_TAG_BYTES = 2**20
_METADATA_PREFIX = f'{{"{RECORD_KEY}"'.encode()

FORMAT_VERSION = 1
TYPE_CODES = {"uint8": 0, "int16": 4, "int32": 1, "float32": 3}
_DTYPE_BY_CODE = {code: name for name, code in TYPE_CODES.items()} | {10: "uint16"}
_LABEL_INTENT = 1
_WARP_INTENTS = (3, 4)
_SUPPORTED_INTENTS = (0, _LABEL_INTENT, 2, 5, 0xFFFF)  # intensity, label, shape, time series, unspecified
_CORONAL_STEPS = ((-1, 0, 0), (0, 0, -1), (0, 1, 0))  # FreeSurfer's geometry for a file that has none
_BYTES_PER_LABEL = 300  # of memory, for a name and a color

_MAX_TAIL_BYTES = 2**20  # of the compressed stream


class Trailer(NamedTuple):
    """The parts of a trailer that are kept. The other tags hold paths, or describe the source's grid or frames."""

    parameters: bytes  # PARAMETER_BYTES of them
    label_names: Mapping[int, str]
    label_colors: Mapping[int, bytes]
    has_color_table: bool
    field_strength: bytes  # in tesla, as a float32; empty if unknown
    metadata: Mapping[str, Any]  # poolcli's own

    @property
    def repetition_time(self) -> float:
        """In milliseconds."""
        return float(struct.unpack_from(">f", self.parameters)[0])


EMPTY_TRAILER = Trailer(bytes(PARAMETER_BYTES), {}, {}, has_color_table=False, field_strength=b"", metadata={})


def parse_trailer(stream: Any) -> Trailer:
    """Parse `stream`, which is positioned after the last voxel. Every part is optional."""
    trailer = EMPTY_TRAILER._replace(parameters=stream.read(PARAMETER_BYTES).ljust(PARAMETER_BYTES, b"\0"))
    for _ in range(_MAX_TAG_COUNT):
        tag = int.from_bytes(stream.read(4).ljust(4, b"\0"), signed=True)
        if tag <= 0:
            return trailer
        if tag == _COLOR_TABLE_TAG:
            label_names, label_colors = _ColorTableParser(stream).parse_table()
            trailer = trailer._replace(label_names=label_names, label_colors=label_colors, has_color_table=True)
            continue
        length = 4 if tag == _REAL_RAS_TAG else int.from_bytes(stream.read(4 if tag in _INT32_LENGTH_TAGS else 8))
        if length > _MAX_PARSED_TAG_BYTES:
            codecs.skip_bytes(stream, length)
            continue
        content = stream.read(length)
        if tag == _FIELD_STRENGTH_TAG and len(content) == 4:
            trailer = trailer._replace(field_strength=content)
        elif content.startswith(_METADATA_PREFIX):
            with suppress(ValueError, RecursionError):
                trailer = trailer._replace(metadata=json.loads(content.partition(b"\0")[0]))
    raise PoolError(f"has more than {_MAX_TAG_COUNT:,} MGH tags, so it is corrupt; save it again with mri_convert")


class _ColorTableParser:
    """Parses one color table from a stream that is positioned after its tag."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._remaining_bytes = _MAX_COLOR_TABLE_BYTES

    def _read_bytes(self, count: int) -> bytes:
        if 0 <= count <= self._remaining_bytes:
            self._remaining_bytes -= count
            content: bytes = self._stream.read(count)
            if len(content) == count:
                return content
        raise PoolError("has an MGH color table that is truncated, corrupt or larger than 16M; copy it again")

    def _read_integer(self) -> int:
        return int.from_bytes(self._read_bytes(4), signed=True)

    def _read_text(self) -> str:
        return self._read_bytes(self._read_integer()).partition(b"\0")[0].decode(errors="replace")

    def parse_table(self) -> tuple[dict[int, str], dict[int, bytes]]:
        """Return the name and the color of each label.

        Version 1 starts with its entry count, and numbers the entries in order. Version 2 starts with -2.
        """
        entry_count = self._read_integer()
        has_label_numbers = entry_count < 0
        if has_label_numbers and entry_count != -_COLOR_TABLE_VERSION:
            raise PoolError(
                f"has an MGH color table of version {-entry_count}, expected 1 or 2; convert it with mri_convert"
            )
        if has_label_numbers:
            self._read_integer()  # the largest label plus 1
        self._read_text()  # the path of the lookup table
        if has_label_numbers:
            entry_count = self._read_integer()
        names = {}
        colors = {}
        for index in range(entry_count):
            label = self._read_integer() if has_label_numbers else index
            names[label] = self._read_text()
            colors[label] = self._read_bytes(_COLOR_BYTES)
        return names, colors


def encode_trailer(trailer: Trailer) -> bytes:
    """Return the bytes of `trailer`. A color table is written if labels have names."""
    tags = {
        _FIELD_STRENGTH_TAG: trailer.field_strength,
        _COMMAND_LINE_TAG: json.dumps(trailer.metadata).encode() + b"\0",
    }
    encoded_tags = [struct.pack(">iq", tag, len(content)) + content for tag, content in tags.items() if content]
    return b"".join([trailer.parameters, _encode_color_table(trailer), *encoded_tags])


def _encode_color_table(trailer: Trailer) -> bytes:
    names = {label: name for label, name in trailer.label_names.items() if 0 <= label <= _MAX_LABEL}
    if not names:
        return b""
    parts = [struct.pack(">3i", _COLOR_TABLE_TAG, -_COLOR_TABLE_VERSION, max(names) + 1), _encode_text("")]
    parts.append(struct.pack(">i", len(names)))
    for label, name in sorted(names.items()):
        default_color = struct.pack(">4i", *(round(255 * component) for component in get_label_color(label)), 0)
        parts += [struct.pack(">i", label), _encode_text(name), trailer.label_colors.get(label, default_color)]
    return b"".join(parts)


def _encode_text(text: str) -> bytes:
    content = text.replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace") + b"\0"
    return struct.pack(">i", len(content)) + content


class MghHeader(NamedTuple):
    """The metadata of an MGH source that an MGH output is derived from."""

    path: str
    trailer: Trailer | None  # None if it holds only scan parameters, which have not been read

    def load_trailer(self) -> Trailer:
        """Return the trailer, reading it if necessary."""
        return self.trailer or read_trailer(self.path)


class _MgzSource(raw.StreamSource):
    def __init__(
        self,
        location: Location,
        volume: VolumeMetadata,
        snapshot: InputSnapshot,
        layout: RawArrayLayout,
        input_file: InputFile,
    ) -> None:
        super().__init__(
            location, replace(volume, is_compressed=True), snapshot, layout, input_file.add_to_snapshot(snapshot)
        )
        assert isinstance(volume.header, MghHeader)
        self._assumed_trailer = volume.header.trailer
        self._is_trailer_verified = False

    def verify_integrity(self) -> None:
        """Also compare the trailer with the one assumed, since the footer describes only the last gzip member."""
        if not self._is_trailer_verified:
            self._is_trailer_verified = True
            self._skip_to_offset(self._layout.end)
            with codecs.translate_inflate_errors():
                actual = parse_trailer(self._stream)
            expected = self._assumed_trailer or EMPTY_TRAILER._replace(parameters=actual.parameters)
            if repr(actual) != repr(expected):  # as text, in which NaNs are equal
                raise PoolError("has several gzip members, which hide its MGH tags; decompress it to .mgh with gunzip")
        super().verify_integrity()


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open the .mgh or .mgz file at `location`."""
    raw.validate_no_dataset(location, "an MGH file")
    with ExitStack() as on_failure, codecs.translate_inflate_errors():
        input_file = on_failure.enter_context(InputFile(location.path, may_be_gzip=True))
        fields, volume, dtype = _read_header(input_file)
        layout = RawArrayLayout(
            path=input_file.path, offset=DATA_OFFSET, shape=volume.shape, order=volume.storage_order, dtype=dtype
        )
        has_frames = len(volume.shape) > 3
        volume = affines.apply_affine(
            affines.assign_named_axes(volume, "xyzt" if has_frames else "xyz"), _compute_affine(fields)
        )
        header = MghHeader(location.path, _find_trailer(input_file, layout.end, needs_parameters=has_frames))
        trailer = header.trailer or EMPTY_TRAILER
        if has_frames and 0 < trailer.repetition_time < math.inf:
            volume = volume.replace_axis(3, Axis("t", spacing=trailer.repetition_time, unit="ms"))
        is_labels = _get_intent(fields) == _LABEL_INTENT or trailer.has_color_table or trailer.metadata.get("labels")
        volume = replace(
            volume, format_name="mgh", is_label_map=bool(is_labels), label_names=trailer.label_names, header=header
        )
        if input_file.is_gzip:
            source: Source = _MgzSource(location, volume, snapshot, layout, input_file)
        else:
            source = raw.make_raw_array_source(location, volume, snapshot, dtype, DATA_OFFSET, input_file)
        source.resident_bytes += _BYTES_PER_LABEL * len(trailer.label_names)
        on_failure.pop_all()
        return source


def _get_intent(fields: Any) -> int:
    """Return the intent code, which is stored above the lowest byte of the version."""
    return int(fields["version"]) >> 8 & 0xFFFF


def _read_header(input_file: InputFile) -> tuple[Any, VolumeMetadata, DType]:
    """Return the header's fields, a volume with no geometry, and the voxel type in the file's byte order."""
    block = input_file.stream.read(DATA_OFFSET)
    if len(block) < DATA_OFFSET:
        raise PoolError("is truncated inside its MGH header; copy it again")
    fields = np.frombuffer(block, header_dtype, 1)[0]
    version = int(fields["version"]) & 0xFF
    if version != FORMAT_VERSION:
        raise PoolError(f"is not an MGH volume: its version is {version}, expected {FORMAT_VERSION}; check its suffix")
    if int(fields["type"]) not in _DTYPE_BY_CODE:
        raise PoolError(
            f"has MGH type {fields['type']}, expected one of {sorted(_DTYPE_BY_CODE)}; "
            "convert it with mri_convert -odt float"
        )
    intent = _get_intent(fields)
    if intent in _WARP_INTENTS:
        raise PoolError(f"is a warp field (MGH intent {intent}), not an image; convert it with mri_warp_convert")
    if intent not in _SUPPORTED_INTENTS:
        raise PoolError(
            f"has MGH intent {intent}, expected one of {list(_SUPPORTED_INTENTS)}; convert it to NIfTI with mri_convert"
        )
    dtype = np.dtype(_DTYPE_BY_CODE[int(fields["type"])]).newbyteorder(">")
    dimensions = fields["dims"].tolist()
    shape = dimensions[:3] if dimensions[3] == 1 else dimensions
    return fields, VolumeMetadata.from_shape(shape, dtype, tuple(reversed(range(len(shape))))), dtype


def _compute_affine(fields: Any) -> Array:
    """Return the affine from voxel indices to RAS, in millimetres."""
    half_shape = fields["dims"][:3] / 2
    if fields["goodRASFlag"] <= 0:
        coronal_steps = np.array(_CORONAL_STEPS, float)
        return affines.build_affine(coronal_steps, -half_shape @ coronal_steps)
    with np.errstate(all="ignore"):
        steps = fields["Mdc"].astype(float) * fields["delta"][:, None]
        return affines.build_affine(steps, fields["Pxyz_c"] - half_shape @ steps)


def read_trailer(path: str) -> Trailer:
    """Read the trailer of the file at `path`. For an .mgz, that inflates all the voxels."""
    with InputFile(path, may_be_gzip=True) as input_file, codecs.translate_inflate_errors():
        _, volume, _ = _read_header(input_file)
        if input_file.is_gzip:
            codecs.skip_bytes(input_file.stream, volume.nbytes)
            return parse_trailer(input_file.stream)
        reader = input_file.open_reader()
        reader.seek(min(DATA_OFFSET + volume.nbytes, input_file.state.size))
        return parse_trailer(reader)


def _find_trailer(input_file: InputFile, body_end: int, needs_parameters: bool) -> Trailer | None:
    """Return the trailer at offset `body_end` of the content, or None if it has no tags and is not needed."""
    if input_file.is_gzip:
        tail = bytearray(min(input_file.state.size, _MAX_TAIL_BYTES))
        input_file.read_at(memoryview(tail), input_file.state.size - len(tail))
        trailer_length = (int.from_bytes(tail[-4:], "little") - body_end) % 2**32
        if trailer_length <= PARAMETER_BYTES and not needs_parameters:
            return None
        content = codecs.inflate_gzip_tail(bytes(tail), trailer_length)
        if content is not None:
            with suppress(PoolError):  # the full pass reports the error, unless the footer was misleading
                return parse_trailer(io.BytesIO(content))
    return read_trailer(input_file.path)


class MghSink(raw.RawArraySink):
    """Writes version 1 with no intent, which every reader supports."""

    compresses_header = True

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        volume.validate_even_spacing("MGH")
        axes = [*pad_to_3d(volume.world_axes, None), *affines.select_nonspatial_axes(volume, 1, "MGH")]
        dtype = raw.choose_stored_dtype(volume.dtype, TYPE_CODES, "MGH").newbyteorder(">")
        codec: raw.StreamCodec | None = "gzip" if output.location.suffix == ".mgz" else None
        super().__init__(output, volume, affines.complete_storage_order(volume, axes[::-1]), request, dtype, codec)
        self.axes = axes

    def encode_header(self, stamp: str | None) -> bytes:
        affine = affines.compute_ras_affine(self.volume)
        fields = np.zeros((), header_dtype)
        fields["version"] = FORMAT_VERSION
        fields["dims"] = (*self.shape, 1)[:4]
        fields["type"] = TYPE_CODES[self.dtype.name]
        fields["goodRASFlag"] = 1
        spacings = np.linalg.norm(affine[:3, :3], axis=0)
        center = affine[:3] @ [*np.divide(self.shape[:3], 2), 1]
        if max(spacings.max(), abs(center).max()) > float(np.finfo(np.float32).max):
            raise PoolError("has a spacing or position beyond the range of MGH's float32; check them with poolcli info")
        fields["delta"] = spacings
        fields["Mdc"] = compute_direction_cosines(affine).T
        fields["Pxyz_c"] = center
        return fields.tobytes().ljust(DATA_OFFSET, b"\0")

    def encode_trailer(self, stamp: str | None) -> bytes:
        volume = self.volume
        source = volume.header.load_trailer() if isinstance(volume.header, MghHeader) else EMPTY_TRAILER
        repetition_time, flip_angle, echo_time, inversion_time, _ = struct.unpack(">5f", source.parameters)
        frame_axis = self.axes[3] if len(self.axes) > 3 else None
        if frame_axis is not None:
            repetition_time = 1000 * (affines.get_spacing_seconds(volume.axes[frame_axis]) or 0)
        with np.errstate(all="ignore"):
            # FreeSurfer computes the last parameter, the field of view, from the grid.
            parameters = np.array([repetition_time, flip_angle, echo_time, inversion_time, 0], ">f4").tobytes()
        metadata = {RECORD_KEY: json.loads(self.request.record), "labels": volume.is_label_map}
        if stamp:
            metadata[STAMP_KEY] = stamp
        return encode_trailer(source._replace(parameters=parameters, label_names=volume.label_names, metadata=metadata))

    def read_stamp(self) -> str | None:
        return str(read_trailer(self.location.path).metadata[STAMP_KEY])


make_sink = MghSink
