"""The axes, type and metadata of an ImageJ TIFF or OME-TIFF output."""

import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from html import escape
from itertools import product
from typing import Any, NamedTuple

from poolcli.formats import raw
from poolcli.formats.base import BlockEncoder, FileSink, SinkRequest
from poolcli.formats.locations import Output
from poolcli.formats.metadata import affines
from poolcli.formats.metadata.attributes import LABELS_KEY, RECORD_KEY, STAMP_KEY
from poolcli.formats.tiff import ifds, image
from poolcli.formats.tiff.ifds import LONG, SHORT, IfdReader, Tag, TagValue, encode_integers
from poolcli.formats.tiff.image import TiffHeader
from poolcli.formats.tiff.ome import get_unit_symbol
from poolcli.model.boxes import Array, Box, DType
from poolcli.model.values import decode_values, get_float_dtype
from poolcli.model.volume import Axis, Channel, VolumeMetadata
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, SECONDS_PER_UNIT
from poolcli.storage.inputs import InputFile

_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_PIXEL_TYPES = {"float32": "float", "float64": "double"}  # where NumPy's name differs

IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")  # those that ImageJ writes itself
_TYPES = dict.fromkeys((*IMAGEJ_TYPES, "int32", "uint32", "float64"))
_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3}  # by NumPy's kind
_MIN_IS_BLACK, _RGB = 1, 2
_UNASSOCIATED_ALPHA = 2
_SCALING_ITEM_SIZE = 32  # temporary bytes per voxel in `real_values`


def _format_attributes(attributes: Mapping[str, object]) -> str:
    return "".join(f' {name}="{escape(str(value))}"' for name, value in attributes.items())


def _has_unit(letter: str, axis: Axis) -> bool:
    return axis.unit in (SECONDS_PER_UNIT if letter == "T" else MILLIMETERS_PER_UNIT)


def _format_channel(index: int, channel: Channel, sample_count: int) -> str:
    attributes: dict[str, object] = {"ID": f"Channel:0:{index}", "SamplesPerPixel": sample_count}
    if name := "".join(filter(str.isprintable, channel.name)):
        attributes["Name"] = name
    if channel.color:
        attributes["Color"] = int.from_bytes(bytes.fromhex(channel.color + "FF"), signed=True)
    return f"<Channel{_format_attributes(attributes)}/>"


def _format_coordinate(letter: str, axis: Axis | None, index: int, header: TiffHeader) -> str:
    """Return the Plane attributes for position `index` of `axis`, or "" if its coordinates are unknown or implied."""
    if axis is None or not _has_unit(letter, axis):
        return ""
    if axis.is_uneven and axis.coordinates is not None:
        value = float(axis.coordinates.values[index])
    elif axis.spacing and axis.origin is not None and (axis.origin or letter != "T"):
        value = float(axis.origin + index * abs(axis.spacing))
    else:
        return ""
    if letter == "Z" and header.is_z_descending:
        value = 0.0 - value
    name = "DeltaT" if letter == "T" else f"Position{letter}"
    return f' {name}="{value}" {name}Unit="{get_unit_symbol(axis.unit or "")}"'


def _iterate_planes(lengths: Mapping[str, int], axes: Mapping[str, Axis], header: TiffHeader) -> Iterator[str]:
    first = {letter: _format_coordinate(letter, axes.get(letter), 0, header) for letter in "XYZT"}
    if not any(first.values()):
        return
    for time_index in range(lengths.get("T", 1)):
        shared = _format_coordinate("T", axes.get("T"), time_index, header) + first["X"] + first["Y"]
        for channel_index, z_index in product(range(lengths.get("C", 1)), range(lengths.get("Z", 1))):
            position = _format_coordinate("Z", axes.get("Z"), z_index, header)
            yield f'<Plane TheZ="{z_index}" TheC="{channel_index}" TheT="{time_index}"{shared}{position}/>'


def iterate_xml(
    dtype: DType, lengths: Mapping[str, int], axes: Mapping[str, Axis], header: TiffHeader, notes: Mapping[str, str]
) -> Iterator[str]:
    """Yield the document for pages in the order T, C, Z. `lengths` and `axes` are keyed by letter."""
    sample_count = lengths.get("S", 1)
    channel_count = lengths.get("C", 1)
    pixels: dict[str, object] = {"ID": "Pixels:0", "DimensionOrder": "XYZCT"}
    pixels["Type"] = _PIXEL_TYPES.get(dtype.name, dtype.name)
    pixels |= {f"Size{letter}": lengths.get(letter, 1) for letter in "XYZT"}
    pixels["SizeC"] = channel_count * sample_count
    pixels["BigEndian"] = "false"
    if sample_count > 1:
        pixels["Interleaved"] = "true"
    for letter, axis in axes.items():
        if letter in "XYZT" and axis.spacing and _has_unit(letter, axis):
            name = "TimeIncrement" if letter == "T" else f"PhysicalSize{letter}"
            pixels[name] = float(abs(axis.spacing))
            pixels[f"{name}Unit"] = get_unit_symbol(axis.unit or "")
    description = escape("\n".join(f"{name}={value}" for name, value in notes.items()))
    identifier = uuid.uuid5(uuid.NAMESPACE_OID, description + _format_attributes(pixels))  # reproducible

    yield '<?xml version="1.0" encoding="UTF-8"?>'
    yield f'<OME xmlns="{_NAMESPACE}" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"'
    yield f' xsi:schemaLocation="{_NAMESPACE} {_NAMESPACE}/ome.xsd" UUID="{identifier.urn}" Creator="poolcli">'
    yield f'<Image ID="Image:0" Name="Image0"><Description>{description}</Description>'
    yield f"<Pixels{_format_attributes(pixels)}>"
    channels = axes["C"].channels if "C" in axes else ()
    for index in range(channel_count):
        yield _format_channel(index, channels[index] if index < len(channels) else Channel(""), sample_count)
    yield f'<TiffData IFD="0" PlaneCount="{lengths.get("T", 1) * channel_count * lengths.get("Z", 1)}"/>'
    yield from _iterate_planes(lengths, axes, header)
    yield "</Pixels></Image></OME>"


def _assign_letters(volume: VolumeMetadata) -> dict[str, int]:
    """Return the axis of `volume` for each of the letters T, C, Z, Y, X and S that it has."""
    is_rgb = volume.is_rgb8
    letters = dict(zip("XYZ", affines.get_column_row_slice_axes(volume), strict=False))
    if is_rgb:
        letters["S"] = len(volume.shape) - 1
    others = [
        axis
        for axis in affines.select_nonspatial_axes(volume, 3 if is_rgb else 2, "TIFF")
        if axis not in letters.values()
    ]
    first_is_time = len(others) > 1 or (others and volume.axes[others[0]].name == "t")
    if len(others) > 1 and volume.axes[others[0]].name == "c":
        others.reverse()
    return letters | dict(zip("TC" if first_is_time else "C", others, strict=False))


def _encode_real_values(encode: BlockEncoder, volume: VolumeMetadata, box: Box, stored: Array) -> Any:
    return encode(box, decode_values(stored, volume))


class _Metadata(NamedTuple):
    """The tags of a file, apart from those that describe its strips or tiles."""

    description: Iterable[str]
    page_tags: dict[int, TagValue]
    first_page_tags: dict[int, TagValue]  # in addition to `page_tags`


class TiffSink(FileSink):
    """Chooses the axes, type and metadata of the pages."""

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        volume.validate_even_spacing("TIFF")
        self._is_ome = output.location.suffix.startswith(".ome")
        axis_indices = _assign_letters(volume)
        letters = [letter for letter in ("TCZYXS" if self._is_ome else "TZCYXS") if letter in (*axis_indices, "Y")]
        axes = [axis_indices.get(letter) for letter in letters]
        super().__init__(output, volume, affines.complete_storage_order(volume, axes), request)
        self.axes = axes
        self._lengths = dict(zip(letters, self.shape, strict=True))
        self._axis_by_letter = {letter: volume.axes[axis] for letter, axis in axis_indices.items()}

        can_store_scaling = not self._is_ome and volume.dtype.name in image.CALIBRATED_TYPES
        self._applies_scaling = volume.scaling is not None and not can_store_scaling
        self._file_volume = volume
        if self._applies_scaling:
            self._file_volume = replace(volume, dtype=get_float_dtype(volume.dtype), scaling=None, nodata_values=())
            self.encode_bytes_per_voxel = _SCALING_ITEM_SIZE
        types = _TYPES | dict.fromkeys(["int8"] if self._is_ome else ["int64", "uint64"])
        title = "OME-TIFF" if self._is_ome else "TIFF"
        self._dtype = raw.choose_stored_dtype(self._file_volume.dtype, types, title).newbyteorder("<")

    @property
    def item_size(self) -> int:
        return self._dtype.itemsize

    def _build_page_tags(self) -> dict[int, TagValue]:
        sample_count = self._lengths.get("S", 1)
        unit_ratio = encode_integers(LONG, 1, 1)._replace(field_type=ifds.RATIONAL, item_count=1)
        tags: dict[int, TagValue] = {
            Tag.IMAGE_WIDTH: encode_integers(LONG, self._lengths["X"]),
            Tag.IMAGE_LENGTH: encode_integers(LONG, self._lengths["Y"]),
            Tag.BITS_PER_SAMPLE: encode_integers(SHORT, *[8 * self._dtype.itemsize] * sample_count),
            Tag.COMPRESSION: encode_integers(SHORT, 1),
            Tag.PHOTOMETRIC: encode_integers(SHORT, _RGB if "S" in self._lengths else _MIN_IS_BLACK),
            Tag.SAMPLES_PER_PIXEL: encode_integers(SHORT, sample_count),
            Tag.X_RESOLUTION: unit_ratio,
            Tag.Y_RESOLUTION: unit_ratio,
            Tag.RESOLUTION_UNIT: encode_integers(SHORT, 1),
        }
        if self._dtype.kind != "u":
            tags[Tag.SAMPLE_FORMAT] = encode_integers(SHORT, _SAMPLE_FORMATS[self._dtype.kind])
        if sample_count > 1:
            tags[Tag.PLANAR_CONFIGURATION] = encode_integers(SHORT, 1)
        if sample_count == 4:
            tags[Tag.EXTRA_SAMPLES] = encode_integers(SHORT, _UNASSOCIATED_ALPHA)
        return tags

    def _build_metadata(self, stamp: str | None) -> _Metadata:
        """Return the tags of the file. `stamp` is the digest of --update."""
        notes = {RECORD_KEY: self.request.record}
        if stamp:
            notes[STAMP_KEY] = stamp
        if self.volume.is_label_map:
            notes[LABELS_KEY] = "true"
        volume = self._file_volume
        page_tags = self._build_page_tags()
        first_page_tags: dict[int, TagValue] = {Tag.SOFTWARE: ifds.encode_text("poolcli")}
        if volume.nodata_values:
            first_page_tags[Tag.GDAL_NODATA] = ifds.encode_text(str(volume.nodata_values[0]))
        description: Iterable[str]
        if self._is_ome:
            header = volume.header if isinstance(volume.header, TiffHeader) else TiffHeader()
            description = iterate_xml(self._dtype, self._lengths, self._axis_by_letter, header, notes)
        else:
            text, imagej_tags = image.encode_metadata(volume, self._lengths, self._axis_by_letter, notes)
            description = [text]
            for code, value in imagej_tags.items():
                (page_tags if code in page_tags else first_page_tags)[code] = value
        return _Metadata(description, page_tags, first_page_tags)

    def _add_scaling(self, encode: BlockEncoder) -> BlockEncoder:
        """Return `encode`, preceded by the volume's scaling if the file cannot store that."""
        if not self._applies_scaling:
            return encode
        return partial(_encode_real_values, encode, self.volume.drop_format_metadata())

    def read_stamp(self) -> str | None:
        with InputFile(self.location.path) as input_file:
            reader = IfdReader(input_file)
            description_start = next(reader.iterate_description(reader.read_ifd(reader.first_offset)))
        match = re.search(rf"^{STAMP_KEY}=(\w+)", description_start.decode(errors="replace"), re.MULTILINE)
        return match[1] if match else None
