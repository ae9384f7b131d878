"""Parses OME-XML, and maps its planes to the pages of OME-TIFF files."""

import codecs
import math
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from math import prod
from typing import Any, NamedTuple, cast
from xml.parsers import expat

import numpy as np

from poolcli.errors import PoolError, add_error_context
from poolcli.formats.metadata.attributes import LABELS_KEY
from poolcli.formats.tiff import ifds, image
from poolcli.formats.tiff.ifds import IfdReader
from poolcli.formats.tiff.image import Stack, TiffHeader, set_channels, set_spacing
from poolcli.formats.tiff.pages import PageTable
from poolcli.model.boxes import Array, Shape
from poolcli.model.volume import Axis, Channel, Coordinates, VolumeMetadata
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, SECONDS_PER_UNIT, find_unit_symbol
from poolcli.storage import paths, registry
from poolcli.storage.inputs import InputFile, InputSnapshot

type Attributes = Mapping[str, str]

ALL_PLANES = -1  # as the plane count of a TiffData
TIFF_DATA_FIELD_COUNT = 6
_INVALID_BYTE = re.compile("[\udc80-\udcff]")  # as surrogateescape decodes one
_MAX_INTEGER = 2**31 - 1
_SI_EXPONENTS = dict(zip("YZEPTGMkh", (24, 21, 18, 15, 12, 9, 6, 3, 2), strict=True)) | {"da": 1, "": 0}
_SI_EXPONENTS |= dict(zip("dcmµnpfazy", (-1, -2, -3, -6, -9, -12, -15, -18, -21, -24), strict=True))
_METERS_PER = {f"{prefix}m": 10.0**exponent for prefix, exponent in _SI_EXPONENTS.items()}
_METERS_PER |= {"thou": 2.54e-5, "li": 0.0254 / 12, "pt": 0.0254 / 72, "yd": 0.9144, "mi": 1609.344}
_METERS_PER |= {"ua": 149_597_870_700.0, "ly": 9.4607304725808e15, "pc": 3.0856775814913673e16}
_SECONDS_PER = {f"{prefix}s": 10.0**exponent for prefix, exponent in _SI_EXPONENTS.items()}
_NONPHYSICAL_UNITS = ("pixel", "reference frame")
_SYMBOLS = {"um": "µm", "angstrom": "Å", "us": "µs"}  # by short name, where they differ
_SHORT_NAMES = {symbol: name for name, symbol in _SYMBOLS.items()} | {"μm": "um", "μs": "us", "\u212b": "angstrom"}

_XML_BLOCK_BYTES = 2**20
_MAX_JITTER = 0.25  # as a fraction of the step: coordinates that deviate less from a regular grid are regular
_INTERVAL_TOLERANCE = 0.01  # relative difference within which DeltaT agrees with TimeIncrement
_MAX_PLANE_COUNT = 2**23  # bounds the plane map, which is allocated before all files are indexed


def make_attribute_error(name: str, value: object, expected: str) -> PoolError:
    """Return the error for an attribute with an invalid value."""
    return PoolError(f"has the OME attribute {name}={value!r:.40}, expected {expected}; correct it with tiffcomment")


def get_unit_symbol(unit: str) -> str:
    """Return OME's symbol for the short name `unit`."""
    return _SYMBOLS.get(unit, unit)


def parse_unit(name: str, symbol: str, is_time: bool) -> tuple[str, float] | None:
    """Return a short unit name, and how many of it make the `symbol` of attribute `name`; None for pixels.

    Symbols are case-sensitive: Mm is a megameter. Words such as micron are accepted in any case.
    """
    if symbol in _NONPHYSICAL_UNITS:
        return None
    known_units, si_units = (SECONDS_PER_UNIT, _SECONDS_PER) if is_time else (MILLIMETERS_PER_UNIT, _METERS_PER)
    unit = find_unit_symbol(symbol) if len(symbol) > 2 else _SHORT_NAMES.get(symbol, symbol)
    if unit in known_units:
        return unit, 1.0
    if symbol in si_units:
        return "s" if is_time else "m", si_units[symbol]
    raise make_attribute_error(name, symbol, "a unit of time such as s" if is_time else "a unit of length such as µm")


def parse_integer(attributes: Attributes, name: str, default: int | None = None) -> int:
    """Return the non-negative integer in attribute `name`, which is required if `default` is None."""
    text = attributes.get(name)
    if text is None and default is not None:
        return default
    if text is None or not text.strip().isdecimal() or len(text) > 20 or int(text) > _MAX_INTEGER:
        raise make_attribute_error(name, text, "a non-negative integer")
    return int(text)


def parse_float(attributes: Attributes, name: str) -> float:
    """Return the number in attribute `name`, or NaN if that is absent or empty."""
    try:
        return float(attributes.get(name) or "nan")
    except ValueError:
        raise make_attribute_error(name, attributes[name], "a number") from None


def _decode_latin1(invalid_byte: re.Match[str]) -> str:
    """Decode a byte that is not UTF-8. Some writers store µ in Latin-1, whatever encoding they declare."""
    return invalid_byte[0].encode(errors="surrogateescape").decode("latin-1")


class FileReference(NamedTuple):
    """The UUID element of a TiffData."""

    name: str | None
    uuid: str


class Modulo(NamedTuple):
    """A dimension that is interleaved within Z, C or T, and varies faster."""

    name: str
    length: int


@dataclass
class PlaneCoordinates:
    """The coordinates of planes along one axis, in `unit`, with their indices on that axis."""

    unit: str
    indices: array[int] = field(default_factory=lambda: array("q"))
    values: array[float] = field(default_factory=lambda: array("d"))


@dataclass
class OmeImage:
    """One Image element."""

    pixels: Attributes = field(default_factory=dict)
    description: str = ""
    channels: list[Attributes] = field(default_factory=list)
    annotation_ids: set[str] = field(default_factory=set)
    # For each TiffData: IFD, plane count, FirstZ, FirstC, FirstT, and the index in `OmeDocument.files`.
    tiff_data: array[int] = field(default_factory=lambda: array("i"))
    coordinates: dict[str, PlaneCoordinates] = field(default_factory=dict)  # by axis letter


class OmeDocument:
    """The elements of a document that describe voxels."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self.uuid: str | None = None
        self.metadata_file: str | None = None  # of a BinaryOnly document
        self.images: list[OmeImage] = []
        self.files: dict[FileReference | None, int] = {None: 0}  # None is the file that holds the document
        self.modulos: dict[str, dict[str, Modulo]] = {}  # by annotation ID and axis letter
        self._open_elements: list[tuple[str, Attributes]] = []
        self._text: list[str] = []
        self._label_count = 0
        xml_parser = expat.ParserCreate(namespace_separator=" ")
        xml_parser.StartElementHandler = self._start_element
        xml_parser.EndElementHandler = self._end_element
        xml_parser.CharacterDataHandler = self._add_text
        xml_parser.EntityDeclHandler = self._reject_entity
        try:
            for index, text in enumerate(codecs.iterdecode(blocks, "utf-8-sig", "surrogateescape")):
                xml_parser.Parse(_INVALID_BYTE.sub(_decode_latin1, text if index else text.lstrip()))
            xml_parser.Parse("", True)
        except expat.ExpatError as error:
            raise PoolError(f"has invalid OME-XML ({str(error)[:100]}); correct it with tiffcomment") from None

    def _reject_entity(self, *_: object) -> None:
        raise PoolError("has OME-XML that declares an entity; remove its DOCTYPE with tiffcomment")

    def _add_text(self, text: str) -> None:
        if self._open_elements[-1][0] in ("UUID", "Description"):
            self._text.append(text)

    def _start_element(self, qualified_name: str, attributes: Attributes) -> None:
        name = qualified_name.rpartition(" ")[2]
        self._open_elements.append((name, attributes))
        self._text.clear()
        depth = len(self._open_elements)
        if depth == 1:
            self.uuid = attributes.get("UUID", "").strip().lower() or None
        elif depth == 2 and name == "Image":
            self.images.append(OmeImage())
        elif depth == 2 and name == "BinaryOnly":
            self.metadata_file = attributes.get("MetadataFile", "")
        elif self._open_elements[1][0] == "Image":
            self._start_image_element(self.images[-1], self._open_elements[-2][0], name, attributes)
        elif name.startswith("ModuloAlong"):
            self._label_count = 0
        elif name == "Label":
            self._label_count += 1

    def _start_image_element(self, image: OmeImage, parent: str, name: str, attributes: Attributes) -> None:
        match parent, name:
            case "Pixels", "Plane":
                _add_plane(image, attributes)
            case "Pixels", "TiffData":
                default_count = parse_integer(attributes, "NumPlanes", 1 if "IFD" in attributes else ALL_PLANES)
                image.tiff_data.append(parse_integer(attributes, "IFD", 0))
                image.tiff_data.append(parse_integer(attributes, "PlaneCount", default_count))
                image.tiff_data.extend(parse_integer(attributes, f"First{letter}", 0) for letter in "ZCT")
                image.tiff_data.append(self.files[None])
            case "Image", "Pixels":
                image.pixels = attributes
            case "Pixels", "Channel":
                image.channels.append(attributes)
            case "Image" | "Pixels", "AnnotationRef":
                image.annotation_ids.add(attributes.get("ID", ""))

    def _end_element(self, _: str) -> None:
        name, attributes = self._open_elements.pop()
        if name not in ("UUID", "Description") and not name.startswith("ModuloAlong"):
            return
        match [ancestor for ancestor, _ in self._open_elements[1:5]], name:
            case ["Image", "Pixels", "TiffData"], "UUID":
                reference = FileReference(attributes.get("FileName"), "".join(self._text).strip().lower())
                self.images[-1].tiff_data[-1] = self.files.setdefault(reference, len(self.files))
            case ["Image"], "Description":
                self.images[-1].description = "".join(self._text)
            case ["StructuredAnnotations", _, *_], "ModuloAlongZ" | "ModuloAlongC" | "ModuloAlongT":
                annotation_id = self._open_elements[2][1].get("ID", "")
                self.modulos.setdefault(annotation_id, {})[name[-1]] = _parse_modulo(attributes, self._label_count)


def _parse_modulo(attributes: Attributes, label_count: int) -> Modulo:
    name = attributes.get("Type", "").lower()
    name = name if name in ("angle", "phase", "tile", "lifetime", "lambda") else "other"
    if label_count:
        return Modulo(name, label_count)
    step = parse_float(attributes, "Step") if "Step" in attributes else 1.0
    step_count = (parse_float(attributes, "End") - parse_float(attributes, "Start")) / (step or math.nan)
    if not 0 <= step_count < _MAX_INTEGER:
        raise make_attribute_error("End", attributes.get("End"), "a Modulo range with Start, Step and End")
    return Modulo(name, round(step_count) + 1)


def _add_plane(image: OmeImage, attributes: Attributes) -> None:
    """Record the coordinates of a Plane of channel 0 that is the first in time or in z."""
    channel_index = parse_integer(attributes, "TheC", 0)
    z_index = parse_integer(attributes, "TheZ", 0)
    time_index = parse_integer(attributes, "TheT", 0)
    if channel_index:
        return
    if not z_index:
        _add_coordinate(image, "T", time_index, attributes)
    if not time_index:
        _add_coordinate(image, "Z", z_index, attributes)
    if not z_index and not time_index:
        _add_coordinate(image, "X", 0, attributes)
        _add_coordinate(image, "Y", 0, attributes)


def _add_coordinate(image: OmeImage, letter: str, index: int, attributes: Attributes) -> None:
    is_time = letter == "T"
    name = "DeltaT" if is_time else f"Position{letter}"
    value = parse_float(attributes, name)
    if not math.isfinite(value):
        return
    parsed = parse_unit(f"{name}Unit", attributes.get(f"{name}Unit", "s" if is_time else "reference frame"), is_time)
    if parsed is None:
        return
    unit, factor = parsed
    if letter not in image.coordinates:
        image.coordinates[letter] = PlaneCoordinates(unit=unit)
    coordinates = image.coordinates[letter]
    coordinates.indices.append(index)
    coordinates.values.append(convert_unit(value * factor, unit, coordinates.unit))


def convert_unit(value: float, unit: str, target_unit: str) -> float:
    """Convert `value` between two short unit names of length or of time."""
    factors = SECONDS_PER_UNIT if unit in SECONDS_PER_UNIT else MILLIMETERS_PER_UNIT
    return value * (factors[unit] / factors[target_unit])


def is_companion(path: str) -> bool:
    """Return whether `path` names a file that holds only OME-XML."""
    return path.lower().endswith((".ome", ".xml"))


def parse_document(input_file: InputFile) -> OmeDocument:
    """Parse the OME-XML of a companion file, or of the first page of a TIFF file."""
    if is_companion(input_file.path):
        return OmeDocument(iter(partial(input_file.open_reader().read, _XML_BLOCK_BYTES), b""))
    reader = IfdReader(input_file)
    return OmeDocument(reader.iterate_description(reader.read_ifd(reader.first_offset)))


def _read_file_uuid(input_file: InputFile) -> str | None:
    if is_companion(input_file.path):
        prolog = input_file.open_reader().read(_XML_BLOCK_BYTES)
    else:
        reader = IfdReader(input_file)
        prolog = ifds.read_ome_prolog(reader, reader.read_ifd(reader.first_offset)) or b""
    match = re.search(rb"""\sUUID=["']([^"']*)""", prolog)
    return match[1].decode(errors="replace").strip().lower() if match else None


def _find_referenced_file(anchor_path: str, name: str, uuid: str | None, element: str) -> str:
    """Return the path of the file `name` in `element`. One outside the anchor's directory must have `uuid`."""
    path = paths.resolve_sibling(anchor_path, name)
    if not name or not registry.is_file(path):
        raise PoolError(f"its OME {element} names the file {name!r:.120}, which is missing; put it beside this one")
    if os.path.isabs(name) or ".." in name.split("/"):
        with add_error_context(path, "read it"), InputFile(path) as input_file:
            if not uuid or _read_file_uuid(input_file) != uuid:
                raise PoolError(f"is outside the directory of {anchor_path}, and lacks the UUID that is listed there")
    return path


class OmeDataset:
    """The images that a file describes, itself or through the metadata file that it names."""

    def __init__(self, input_file: InputFile, snapshot: InputSnapshot) -> None:
        self._input_file = input_file
        self._snapshot = snapshot
        self._document = parse_document(input_file)
        self._document_path = input_file.path
        self._known_paths: dict[str | None, str] = {
            self._document.uuid: input_file.path
        }  # by UUID; they may be renamed
        if self._document.metadata_file is not None:
            path = _find_referenced_file(input_file.path, self._document.metadata_file, None, "BinaryOnly")
            with add_error_context(path, "read it"), InputFile(path) as metadata_file:
                snapshot.add_file(path, metadata_file.state)
                self._document = parse_document(metadata_file)
            self._document_path = path
            self._known_paths.setdefault(self._document.uuid, path)
        self._references = list(self._document.files)
        self.images = [image for image in self._document.images if image.tiff_data]
        if not self.images and len(self._document.images) == 1:
            self.images = self._document.images
            self.images[0].tiff_data.extend((0, ALL_PLANES, 0, 0, 0, 0))
        if not self.images:
            raise PoolError("has OME-XML without an Image that has TiffData; export it again with Bio-Formats")

    def list_file_names(self) -> set[str]:
        """Return the names of the files that the document refers to, and of its own."""
        names = {reference.name for reference in self._references if reference and reference.name}
        return names | {os.path.basename(self._document_path), os.path.basename(self._input_file.path)}

    def count_files(self, image: OmeImage) -> int:
        """Return how many files hold the planes of `image`."""
        return len(set(image.tiff_data[TIFF_DATA_FIELD_COUNT - 1 :: TIFF_DATA_FIELD_COUNT]))

    def _get_modulos(self, image: OmeImage) -> dict[str, Modulo]:
        modulos: dict[str, Modulo] = {}
        for annotation_id in sorted(image.annotation_ids):
            modulos |= self._document.modulos.get(annotation_id, {})
        return modulos

    def get_shape(self, image: OmeImage) -> Shape:
        """Return the sizes of `image` for a listing, without those of 1."""
        lengths = [length for length in _read_plane_lengths(image).values() if length > 1]
        return *lengths, parse_integer(image.pixels, "SizeY"), parse_integer(image.pixels, "SizeX")

    def _resolve_path(self, reference: FileReference | None) -> str:
        if reference is None:
            return self._input_file.path
        if reference.uuid in self._known_paths:
            return self._known_paths[reference.uuid]
        name = reference.name or ""
        if name.lower() == os.path.basename(self._input_file.path).lower():
            return self._input_file.path
        is_only_file = len(self._references) == 2 and not is_companion(self._input_file.path)
        if is_only_file and not (name and registry.is_file(paths.resolve_sibling(self._document_path, name))):
            return self._input_file.path  # it was renamed
        return _find_referenced_file(self._document_path, name, reference.uuid, "TiffData")

    def _iterate_runs(self, image: OmeImage, table: PageTable) -> Iterator[tuple[dict[str, int], range]]:
        """Yield each TiffData's first plane by axis letter, and its page indices in `table`, which is filled here."""
        file_pages: dict[int, range] = {}
        for ifd, plane_count, *first_plane, file_index in batched(image.tiff_data, TIFF_DATA_FIELD_COUNT, strict=True):
            if not plane_count:
                continue
            if file_index not in file_pages:
                file_pages[file_index] = self._index_file(self._resolve_path(self._references[file_index]), table)
            page_indices = file_pages[file_index][ifd:]
            if plane_count != ALL_PLANES:
                page_indices = page_indices[:plane_count]
            yield dict(zip("ZCT", first_plane, strict=True)), page_indices

    def _index_file(self, path: str, table: PageTable) -> range:
        if path == self._input_file.path:
            return table.add_file(IfdReader(self._input_file))
        with add_error_context(path, "read it"), InputFile(path) as input_file, ifds.raise_on_damage():
            self._snapshot.add_file(path, input_file.state)
            keyframe_count = len(table.keyframes)
            page_indices = table.add_file(IfdReader(input_file))
            for keyframe in table.keyframes[keyframe_count:]:
                image.load_tags(keyframe)
            return page_indices

    def _map_planes(self, image: OmeImage, lengths: Mapping[str, int], table: PageTable) -> Array:
        """Return the index in `table` of each plane, in C order of `lengths`."""
        plane_count = prod(lengths.values())
        page_indices = np.empty(0, np.int64)
        for first_plane, run in self._iterate_runs(image, table):
            start = 0
            for letter, length in lengths.items():
                if first_plane[letter] >= length:
                    raise make_attribute_error(f"First{letter}", first_plane[letter], f"less than {length}")
                start = start * length + first_plane[letter]
            run = run[: plane_count - start]
            if not len(page_indices):
                if self.count_files(image) == 1 and plane_count > len(table.ifd_offsets):
                    break
                if plane_count > _MAX_PLANE_COUNT:
                    raise make_attribute_error("SizeZ x SizeC x SizeT", plane_count, f"at most {_MAX_PLANE_COUNT:,}")
                page_indices = np.full(plane_count, -1, np.int32)
            page_indices[start : start + len(run)] = np.arange(run.start, run.stop)
        found_count = int(np.count_nonzero(page_indices >= 0)) if len(page_indices) else len(table.ifd_offsets)
        if found_count < plane_count or not len(page_indices):
            raise PoolError(
                f"is incomplete or truncated: its OME-XML lists {plane_count:,} planes, but TiffData locates "
                f"{found_count:,}; copy all of its files again"
            )
        return page_indices

    def build_stack(self, image: OmeImage) -> Stack:
        """Index the files of `image`, and return its pages with Modulo dimensions as separate axes."""
        lengths = _read_plane_lengths(image)
        table = PageTable()
        page_indices = self._map_planes(image, lengths, table)
        keyframe = table.get_page(page_indices[0]).keyframe
        _validate_pixels(image, keyframe)
        modulos = self._get_modulos(image)
        shape: list[int] = []
        axis_codes: list[str] = []
        for letter, length in lengths.items():
            modulo = modulos.get(letter, Modulo("", 1))
            if length % modulo.length:
                raise make_attribute_error(f"Size{letter}", length, f"a multiple of its Modulo of {modulo.length}")
            shape += [length // modulo.length, modulo.length]
            axis_codes += [letter, modulo.name + letter.lower() if modulo.name in axis_codes else modulo.name]
        indices = cast(Sequence[int], page_indices)
        return Stack((*shape, *keyframe.shape), [*axis_codes, *keyframe.axes], table, indices).squeeze_axes()

    def apply_metadata(self, volume: VolumeMetadata, image: OmeImage) -> VolumeMetadata:
        """Return `volume` with the spacing, origin, channels and label declaration of `image`."""
        modulos = self._get_modulos(image)
        for letter in "XYZT":
            volume = _calibrate_axis(volume, image, letter, modulos[letter].length if letter in modulos else 1)
        channel_stride = modulos["C"].length if "C" in modulos else 1
        volume = set_channels(volume, list_channels(image)[::channel_stride])
        return replace(
            volume, is_label_map=volume.is_label_map or f"{LABELS_KEY}=true" in image.description.splitlines()
        )


def _get_sample_count(image: OmeImage) -> int:
    counts = {parse_integer(channel, "SamplesPerPixel", 1) or 1 for channel in image.channels} or {1}
    if len(counts) > 1:
        raise make_attribute_error("SamplesPerPixel", sorted(counts), "the same value in every Channel")
    return counts.pop()


def _read_plane_lengths(image: OmeImage) -> dict[str, int]:
    """Return the number of pages along Z, C and T, from the slowest axis to the fastest."""
    order = image.pixels.get("DimensionOrder", "")
    if order[:2] != "XY" or sorted(order[2:]) != ["C", "T", "Z"]:
        raise make_attribute_error("DimensionOrder", order, "XY and a permutation of ZCT")
    lengths = {letter: parse_integer(image.pixels, f"Size{letter}") for letter in reversed(order[2:])}
    sample_count = _get_sample_count(image)
    if lengths["C"] % sample_count:
        raise make_attribute_error("SizeC", lengths["C"], f"a multiple of SamplesPerPixel, {sample_count}")
    lengths["C"] //= sample_count
    for letter, length in lengths.items():
        if not length:
            raise make_attribute_error(f"Size{letter}", length, "a positive integer")
    return lengths


def _validate_pixels(image: OmeImage, keyframe: Any) -> None:
    """Raise PoolError if the Pixels element contradicts the page `keyframe`."""
    for name, expected in (("SizeX", keyframe.imagewidth), ("SizeY", keyframe.imagelength)):
        if parse_integer(image.pixels, name) != expected:
            raise make_attribute_error(name, image.pixels[name], f"{expected}, as in its pages")
    if _get_sample_count(image) != keyframe.samplesperpixel:
        expected = f"{keyframe.samplesperpixel}, as in its pages"
        raise make_attribute_error("SamplesPerPixel", _get_sample_count(image), expected)


def _parse_channel(attributes: Attributes) -> Channel:
    """Return the name and color of a Channel, whose Color is RGBA in a signed 32-bit integer."""
    color = None
    if re.fullmatch(r"[-+]?\d{1,10}", attributes.get("Color", "")):
        color = image.format_color((int(attributes["Color"]) % 2**32).to_bytes(4))
    return Channel(attributes.get("Name", ""), color=color)


def list_channels(image: OmeImage) -> list[Channel]:
    """Return the name and color of each Channel element of `image`."""
    return list(map(_parse_channel, image.channels))


def _list_coordinates(planes: PlaneCoordinates, length: int, stride: int) -> Array:
    """Return the coordinate of every `stride`-th plane, with NaN for those that have none."""
    indices, remainders = np.divmod(np.asarray(planes.indices), stride)
    is_selected = (remainders == 0) & (indices < length)
    values = np.full(length, np.nan)
    values[indices[is_selected]] = np.asarray(planes.values)[is_selected]
    return values


def _calibrate_axis(volume: VolumeMetadata, image: OmeImage, letter: str, stride: int) -> VolumeMetadata:
    """Apply the declared step of the axis `letter`, and the coordinates of its planes."""
    name = letter.lower()
    axis = volume.find_named_axis(name)
    if axis is None:
        return volume
    is_time = letter == "T"
    attribute = "TimeIncrement" if is_time else f"PhysicalSize{letter}"
    spacing = abs(parse_float(image.pixels, attribute))
    declared_unit = None
    if spacing > 0:
        symbol = image.pixels.get(f"{attribute}Unit") or ("s" if is_time else "µm")
        declared_unit = parse_unit(f"{attribute}Unit", symbol, is_time)
    planes = image.coordinates.get(letter)
    if declared_unit:
        unit, factor = declared_unit
        spacing *= factor
    elif planes:
        unit = planes.unit
        spacing = np.nan
    else:
        return volume
    if not planes:
        return set_spacing(volume, name, spacing, unit)

    values = _list_coordinates(planes, volume.shape[axis] if letter in "ZT" else 1, stride)
    values *= convert_unit(1.0, planes.unit, unit)
    if letter == "Z" and len(values) > 1 and (np.diff(values) < 0).all():
        values = -values  # coordinates are measured along the array axis
        volume = replace(volume, header=TiffHeader(is_z_descending=True))
    if len(values) > 1 and (np.diff(values) > 0).all():
        regular_values, step = np.linspace(values[0], values[-1], len(values), retstep=True)
        if np.abs(values - regular_values).max() > _MAX_JITTER * step:
            coordinates = Coordinates(name, values, {"units": unit})
            return volume.replace_axis(axis, Axis(name, unit=unit, origin=float(values[0]), coordinates=coordinates))
        if not declared_unit or (is_time and abs(step - spacing) > _INTERVAL_TOLERANCE * step):
            spacing = float(step)
    return set_spacing(volume, name, spacing, unit, values[0])
