"""ITK's MetaImage: .mha, or .mhd with its data file."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats import raw, text
from poolcli.formats.base import SinkRequest, Source
from poolcli.formats.locations import Location, Output
from poolcli.formats.metadata import affines
from poolcli.formats.metadata.attributes import LABELS_KEY, RECORD_KEY, STAMP_KEY
from poolcli.formats.raw import RawArrayLayout
from poolcli.formats.text import make_field_error, parse_integer, parse_list
from poolcli.model.boxes import Array, DType
from poolcli.model.volume import Axis, Scaling, VolumeMetadata
from poolcli.storage import codecs
from poolcli.storage.inputs import InputFile, InputSnapshot

type Fields = Mapping[str, str]

_ELEMENT_TYPES = {
    "uint8": "UCHAR",
    "uint16": "USHORT",
    "uint32": "UINT",
    "uint64": "ULONG_LONG",
    "int8": "CHAR",
    "int16": "SHORT",
    "int32": "INT",
    "int64": "LONG_LONG",
    "float32": "FLOAT",
    "float64": "DOUBLE",
}
_DTYPE_NAMES = {code: name for name, code in _ELEMENT_TYPES.items()} | {"LONG": "int32", "ULONG": "uint32"}
_AXIS_NAMES = "xyztvw"
# Synonyms, in ITK's order of precedence.
_SPACING_FIELDS = ("ElementSpacing", "ElementSize")
_ORIGIN_FIELDS = ("ImagePosition", "Origin", "Offset", "Position")
_DIRECTION_FIELDS = ("TransformMatrix", "Rotation", "Orientation")
_BYTE_ORDER_FIELDS = ("BinaryDataByteOrderMSB", "ElementByteOrderMSB")
_GRID_FIELDS = (*_SPACING_FIELDS, *_ORIGIN_FIELDS, *_DIRECTION_FIELDS, "ElementOrigin", "ElementDirection")
_SLOPE_FIELD = "ElementToIntensityFunctionSlope"
_INTERCEPT_FIELD = "ElementToIntensityFunctionOffset"
_DATA_FILE_FIELD = "ElementDataFile"  # it ends the header
_PARSED_FIELDS = {
    *(*_GRID_FIELDS, *_BYTE_ORDER_FIELDS, _SLOPE_FIELD, _INTERCEPT_FIELD, _DATA_FILE_FIELD),
    *("ObjectType", "FileFormatVersion", "NDims", "DimSize", "ElementNumberOfChannels", "ElementType"),
    *("DistanceUnits", "HeaderSize", "BinaryData", "CompressedData", "CompressedDataSize"),
    *(LABELS_KEY, STAMP_KEY, affines.UNORIENTED_KEY),
}
_SIZE_DIGIT_COUNT = 20
_MAX_VALUE_LENGTH = 450  # characters; ITK reads a line into a buffer of 500


def _read_fields(input_file: InputFile) -> tuple[dict[str, str], int]:
    """Return the fields that affect the image, and the byte offset of the header's end."""
    fields: dict[str, str] = {}
    for line_number, (line, offset) in enumerate(text.read_lines(input_file), 1):
        if not line.strip() or line.lstrip().startswith(("#", "//")):
            continue
        name, *values = re.split(r"[=:]+", line, maxsplit=1)
        if not values:
            raise PoolError(
                f"is truncated or not a MetaImage: line {line_number} is not 'Field = value'; check its suffix"
            )
        if (name := name.strip()) in _PARSED_FIELDS:
            fields[name] = values[0].strip()
        if name == _DATA_FILE_FIELD:
            return fields, offset
    raise PoolError(f"is truncated or not a MetaImage: its header has no {_DATA_FILE_FIELD}; check its suffix")


def _parse_boolean(fields: Fields, names: Sequence[str], default: bool = False) -> bool:
    """Return the first of the fields `names` that is present."""
    name = next((name for name in names if name in fields), None)
    if name is None:
        return default
    initial = fields[name][:1].upper()
    if initial not in ("T", "1", "F", "0"):
        raise make_field_error(name, fields[name], "True or False")
    return initial in ("T", "1")


def _parse_integer(fields: Fields, name: str, default: int, minimum: int, maximum: int) -> int:
    expected = f"an integer from {minimum} to {maximum}"
    values = parse_list(name, fields.get(name, str(default)), text.parse_integer, expected)
    if len(values) != 1 or not minimum <= values[0] <= maximum:
        raise make_field_error(name, fields.get(name, ""), expected)
    return values[0]


def _parse_numbers(fields: Fields, names: Sequence[str], default: Array) -> Array:
    """Return the first of the fields `names` that is present, in the shape of `default`. ITK ignores extra numbers."""
    name = next((name for name in names if name in fields), None)
    if name is None:
        return default
    expected = f"{default.size} finite numbers" if default.size > 1 else "a finite number"
    numbers = np.array(parse_list(name, fields[name], float, expected)[: default.size])
    if numbers.size < default.size or not (abs(numbers) < affines.MAX_COORDINATE).all():
        raise make_field_error(name, fields[name], expected)
    return numbers.reshape(default.shape)


def _parse_dtype(fields: Fields) -> DType:
    if fields.get("ObjectType", "Image") != "Image":
        raise make_field_error("ObjectType", fields["ObjectType"], "Image")
    code = fields.get("ElementType", "").removeprefix("MET_").removesuffix("_ARRAY")
    if code not in _DTYPE_NAMES:
        raise make_field_error("ElementType", fields.get("ElementType", ""), "a numeric type such as MET_SHORT")
    return np.dtype(_DTYPE_NAMES[code]).newbyteorder(">" if _parse_boolean(fields, _BYTE_ORDER_FIELDS) else "<")


def _parse_sizes(fields: Fields) -> list[int]:
    rank = _parse_integer(fields, "NDims", default=0, minimum=1, maximum=len(_AXIS_NAMES))
    text = fields.get("DimSize", "")
    expected = f"{rank} positive integers, as NDims says"
    sizes = parse_list("DimSize", text, parse_integer, expected)
    if len(sizes) < rank or min(sizes[:rank]) < 1 or max(sizes[rank:], default=1) > 1 or math.prod(sizes) >= 2**63:
        raise make_field_error("DimSize", text, expected)
    return sizes[:rank]


def _parse_scaling(fields: Fields) -> Scaling | None:
    slope = float(_parse_numbers(fields, [_SLOPE_FIELD], np.ones(1))[0])
    intercept = float(_parse_numbers(fields, [_INTERCEPT_FIELD], np.zeros(1))[0])
    if not slope:
        raise make_field_error(_SLOPE_FIELD, fields[_SLOPE_FIELD], "a number other than 0")
    return None if (slope, intercept) == (1, 0) else Scaling(slope, intercept)


def _parse_pose(fields: Fields, rank: int) -> tuple[Array, Array]:
    """Return the direction of each axis as a row, and the origin."""
    identity = np.eye(rank)
    directions = _parse_numbers(fields, _DIRECTION_FIELDS, identity)
    if not directions.any():  # MetaIO's value for a matrix that was never set
        directions = identity
    origin = _parse_numbers(fields, _ORIGIN_FIELDS, np.zeros(rank))
    # Version 1 has these two fields for the image, and uses the others for its transform within a scene.
    element_directions = _parse_numbers(fields, ["ElementDirection"], directions)
    element_origin = _parse_numbers(fields, ["ElementOrigin"], origin)
    is_consistent = np.allclose(directions, element_directions) and np.allclose(origin, element_origin)
    if not is_consistent and (origin.any() or not np.array_equal(directions, identity)):
        raise PoolError(
            "its ElementOrigin or ElementDirection differs from its Offset or TransformMatrix, and ITK's versions "
            "disagree on which applies; remove one pair from the header"
        )
    return element_directions, element_origin


def _apply_geometry(volume: VolumeMetadata, fields: Fields, rank: int) -> VolumeMetadata:
    if not fields.keys() & _GRID_FIELDS:
        return volume
    directions, origin = _parse_pose(fields, rank)
    if directions[:3, 3:].any() or directions[3:, :3].any():
        raise PoolError("its TransformMatrix mixes spatial and other axes; expected zeros between them; correct it")
    steps = directions * _parse_numbers(fields, _SPACING_FIELDS, np.ones(rank))[:, None]
    if (time_axis := volume.find_named_axis("t")) is not None:
        volume = volume.replace_axis(time_axis, Axis("t", float(steps[3, 3]) or None, origin=float(origin[3])))
    units = [affines.parse_itk_unit(fields.get("DistanceUnits", ""))] * 3
    grid = affines.LpsGrid(affines.pad_vectors_to_3d(steps[:3]), affines.pad_vectors_to_3d(origin), units)
    field_names = "TransformMatrix, ElementSpacing and DistanceUnits"
    return affines.apply_lps_grid(volume, grid, fields.get(affines.UNORIENTED_KEY), field_names)


def _build_volume(fields: Fields, dtype: DType) -> VolumeMetadata:
    _parse_integer(fields, "FileFormatVersion", default=0, minimum=0, maximum=1)
    shape = _parse_sizes(fields)
    rank = len(shape)
    names = list(_AXIS_NAMES[:rank])
    channel_count = _parse_integer(fields, "ElementNumberOfChannels", default=1, minimum=1, maximum=2**31)
    if channel_count > 1:
        shape.insert(0, channel_count)
        names.insert(0, "c")
    volume = affines.assign_named_axes(
        VolumeMetadata.from_shape(shape, dtype, tuple(reversed(range(len(shape))))), names
    )
    volume = _apply_geometry(volume, fields, rank)
    is_labels = _parse_boolean(fields, [LABELS_KEY])
    return replace(
        volume, format_name="metaimage", is_lps_by_default=True, scaling=_parse_scaling(fields), is_label_map=is_labels
    )


def _seek_voxels(input_file: InputFile, offset: int, fields: Fields, dtype: DType, voxel_bytes: int) -> int:
    """Start decoding at the byte `offset` or after HeaderSize. Return the voxels' offset in the decoded content."""
    file_size = input_file.state.size
    header_size = _parse_integer(fields, "HeaderSize", default=0, minimum=-1, maximum=file_size)
    is_compressed = _parse_boolean(fields, ["CompressedData"])
    is_text = not is_compressed and not _parse_boolean(fields, ["BinaryData"], default=True)
    if header_size == -1 and not is_text:  # the data ends the file
        stored_bytes = voxel_bytes
        if is_compressed:
            stored_bytes = _parse_integer(fields, "CompressedDataSize", default=0, minimum=0, maximum=file_size)
        header_size = file_size - (stored_bytes or file_size)
    offset = max(offset, header_size)
    input_file.file.seek(offset)
    if is_compressed:
        input_file.attach_decoder(codecs.decode_zlib(input_file.file), codecs.MAX_DEFLATE_RATIO)
    elif is_text:
        input_file.attach_decoder(text.decode_text(input_file.file, dtype), dtype.itemsize)
    return 0 if is_compressed or is_text else offset


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open an .mha, or an .mhd with its data file."""
    raw.validate_no_dataset(location, "a MetaImage")
    with ExitStack() as on_failure, codecs.translate_inflate_errors():
        input_file = on_failure.enter_context(InputFile(location.path))
        fields, offset = _read_fields(input_file)
        dtype = _parse_dtype(fields)
        volume = _build_volume(fields, dtype)
        if fields[_DATA_FILE_FIELD].upper() != "LOCAL":
            input_file = on_failure.enter_context(raw.open_data_file(input_file, fields[_DATA_FILE_FIELD], snapshot))
            offset = 0
        offset = _seek_voxels(input_file, offset, fields, dtype, volume.nbytes)
        source = raw.make_raw_array_source(location, volume, snapshot, dtype, offset, input_file)
        on_failure.pop_all()
        return source


class MetaImageSink(raw.RawArraySink):
    """Writes an .mha in LPS: the channels if there are any, then space, then a series if there is one."""

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        volume.validate_even_spacing("MetaImage")
        other_axes = affines.select_nonspatial_axes(volume, 2, "MetaImage")
        self._channel_axes = [
            axis for axis in other_axes[-1:] if len(other_axes) > 1 or volume.axes[axis].name not in ("t", None)
        ]
        self._series_axes = [axis for axis in other_axes if axis not in self._channel_axes]
        self._geometry = affines.build_output_geometry(volume, 3 if self._series_axes else 1)
        axes = [*self._channel_axes, *self._geometry.axes, *self._series_axes]
        dtype = raw.choose_stored_dtype(volume.dtype, _ELEMENT_TYPES, "MetaImage").newbyteorder("<")
        order = affines.complete_storage_order(volume, axes[::-1])
        codec: raw.StreamCodec | None = "zlib" if raw.should_deflate(volume, request) else None
        super().__init__(output, volume, order, request, dtype, codec)
        self.axes = axes

    def _format_geometry(self) -> dict[str, str]:
        grid = self._geometry
        series = [self.volume.axes[axis] for axis in self._series_axes]
        if grid.is_default and not any(axis.spacing for axis in series):
            return {}
        spatial_count = len(grid.axes)
        steps = np.eye(spatial_count + len(series))
        steps[:spatial_count, :spatial_count] = grid.steps
        origin = list(grid.origin)
        for axis in series:
            steps[-1, -1] = affines.get_spacing_seconds(axis) or 1
            origin.append(affines.get_spacing_seconds(axis._replace(spacing=axis.origin)) or 0)
        spacings = np.linalg.norm(steps, axis=1)
        if not spacings.all():
            raise PoolError(t"an axis has a spacing of 0, which MetaImage cannot hold; set {Option('spacing')}")
        fields = {
            "TransformMatrix": affines.format_numbers((steps / spacings[:, None]).ravel()),
            "Offset": affines.format_numbers(origin),
            "ElementSpacing": affines.format_numbers(spacings),
        }
        if grid.unit != "mm":
            fields["DistanceUnits"] = grid.unit
        if grid.unoriented_units:
            fields[affines.UNORIENTED_KEY] = grid.unoriented_units
        return fields

    def encode_header(self, stamp: str | None) -> bytes:
        sizes = self.shape[len(self._channel_axes) :]
        fields: dict[str, object] = {
            "ObjectType": "Image",
            "NDims": len(sizes),
            "BinaryData": True,
            "BinaryDataByteOrderMSB": False,
            "CompressedData": bool(self.codec),
        }
        if self.codec:
            fields["CompressedDataSize"] = "0" * _SIZE_DIGIT_COUNT
        fields.update(self._format_geometry())
        if len(self.request.record) <= _MAX_VALUE_LENGTH:
            fields[RECORD_KEY] = self.request.record
        if stamp:
            fields[STAMP_KEY] = stamp
        if self.volume.is_label_map:
            fields[LABELS_KEY] = True
        fields["DimSize"] = " ".join(map(str, sizes))
        if self._channel_axes:
            fields["ElementNumberOfChannels"] = self.shape[0]
        if scaling := self.volume.scaling:
            fields[_SLOPE_FIELD] = affines.format_numbers([scaling.slope])
            fields[_INTERCEPT_FIELD] = affines.format_numbers([scaling.intercept])
        fields["ElementType"] = f"MET_{_ELEMENT_TYPES[self.dtype.name]}"
        fields[_DATA_FILE_FIELD] = "LOCAL"
        self._header = "".join(f"{name} = {value}\n" for name, value in fields.items()).encode()
        return self._header

    def update_header(self, file: IO[bytes], layout: RawArrayLayout) -> None:
        if self.codec:
            compressed_size = file.seek(0, os.SEEK_END) - layout.offset
            prefix = b"CompressedDataSize = "
            file.seek(self._header.index(prefix) + len(prefix))
            file.write(str(compressed_size).ljust(_SIZE_DIGIT_COUNT).encode())

    def read_stamp(self) -> str | None:
        with InputFile(self.location.path) as input_file:
            return _read_fields(input_file)[0].get(STAMP_KEY)


make_sink = MetaImageSink
