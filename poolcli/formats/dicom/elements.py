"""The DICOM attributes that are used, and a streaming parser of the data elements that contain them.

pydicom builds every item of a sequence in memory, which takes tens of kilobytes per frame of an enhanced file.
This parser yields one item at a time, and skips the attributes that `_KEYWORDS` and the private definitions omit.
"""

import io
import math
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from poolcli.errors import PoolError, make_missing_extra_error
from poolcli.formats.catalog import DICOM_PREFIX_BYTES
from poolcli.storage.codecs import RawDeflateReader

try:
    import pydicom as pydicom
except ImportError:
    raise make_missing_extra_error("DICOM", "dicom") from None

type Numbers = tuple[float, ...]
# By keyword: a string, a tuple of numbers, or for a sequence a list of such dictionaries.
type Attributes = dict[str, Any]

# Sequences of one item, whose attributes override those of the enclosing dataset.
FUNCTIONAL_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence", "FrameContentSequence"),
    *("PixelValueTransformationSequence", "FramePixelDataPropertiesSequence", "TemporalPositionSequence"),
    *("MRTimingAndRelatedParametersSequence", "MREchoSequence", "MRImageFrameTypeSequence", "MRModifierSequence"),
    *("MRDiffusionSequence", "CardiacSynchronizationSequence", "RespiratorySynchronizationSequence"),
    *("CTImageFrameTypeSequence", "CTReconstructionSequence", "CTXRayDetailsSequence", "PETFrameTypeSequence"),
    *("MultienergyCTCharacteristicsSequence", "ImageDataTypeSequence"),
    *("MRImagingModifierSequence", "MRReceiveCoilSequence"),
)
_KEYWORDS = (
    *FUNCTIONAL_GROUPS,
    *("SharedFunctionalGroupsSequence", "DimensionIndexSequence", "DimensionIndexPointer", "DimensionIndexValues"),
    # Identification.
    *("MediaStorageSOPClassUID", "TransferSyntaxUID", "SOPClassUID", "SOPInstanceUID"),
    *("SeriesInstanceUID", "SeriesNumber", "Modality", "ImageType", "FrameType"),
    # Pixel encoding.
    *("NumberOfFrames", "Rows", "Columns", "SamplesPerPixel", "PlanarConfiguration", "PhotometricInterpretation"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"),
    # Values.
    *("RescaleSlope", "RescaleIntercept", "RescaleType", "Units", "DoseGridScaling", "ModalityLUTSequence"),
    *("RealWorldValueMappingSequence", "RealWorldValueSlope", "RealWorldValueIntercept"),
    *("PixelPaddingValue", "PixelPaddingRangeLimit", "FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit"),
    *("DoubleFloatPixelPaddingValue", "DoubleFloatPixelPaddingRangeLimit"),
    # Geometry.
    *("ImagePositionPatient", "ImageOrientationPatient", "SpacingBetweenSlices", "SliceThickness"),
    *("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing"),
    *("GridFrameOffsetVector", "SliceLocationVector", "SequenceOfUltrasoundRegions", "RegionSpatialFormat"),
    *("PhysicalUnitsXDirection", "PhysicalUnitsYDirection", "PhysicalDeltaX", "PhysicalDeltaY"),
    # Contrast.
    *("EchoNumbers", "EchoTime", "EffectiveEchoTime", "InversionTime", "InversionTimes", "FlipAngle"),
    *("RepetitionTime", "ComplexImageComponent", "DiffusionBValue", "ConvolutionKernel", "KVP"),
    *("MonoenergeticEnergyEquivalent", "DataType", "SequenceVariant", "MagnetizationTransfer", "ReceiveCoilName"),
    # Time.
    *("TemporalPositionIndex", "TemporalPositionIdentifier", "TemporalPositionTimeOffset", "FrameReferenceTime"),
    *("AcquisitionNumber", "InstanceNumber", "ImageIndex", "TriggerTime", "NominalCardiacTriggerDelayTime"),
    *("NominalRespiratoryTriggerDelayTime", "FrameTime", "FrameTimeVector", "ActualFrameDuration"),
    *("AcquisitionDate", "AcquisitionTime", "AcquisitionDateTime", "FrameAcquisitionDateTime"),
    *("NumberOfTemporalPositions", "NumberOfTimeSlices", "NumberOfTimeSlots"),
    # Nuclear medicine.
    *("DetectorInformationSequence", "GatedInformationSequence", "DataInformationSequence"),
    *("PhaseInformationSequence", "PhaseDelay", "PauseBetweenFrames", "NumberOfFramesInPhase"),
    *("EnergyWindowVector", "DetectorVector", "RotationVector", "RRIntervalVector", "AngularViewVector"),
    *("PhaseVector", "TimeSliceVector", "TimeSlotVector", "SliceVector"),
)
_VENDORS = ("Philips", "Siemens")
_STRUCT_CODES = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d", "AT": "H"}

IMPLICIT_LITTLE_ENDIAN = "1.2.840.10008.1.2"
EXPLICIT_LITTLE_ENDIAN = "1.2.840.10008.1.2.1"
EXPLICIT_BIG_ENDIAN = "1.2.840.10008.1.2.2"
DEFLATED = "1.2.840.10008.1.2.1.99"

UNDEFINED_LENGTH = 0xFFFFFFFF
ITEM_TAG = 0xFFFEE000
SEQUENCE_DELIMITER_TAG = 0xFFFEE0DD
PER_FRAME_GROUPS_TAG = 0x52009230
PIXEL_DATA_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)  # float, double and integer
_ITEM_DELIMITER_TAG = 0xFFFEE00D
_DELIMITER_GROUP = 0xFFFE

_LONG_VRS = frozenset(vr.encode() for vr in pydicom.valuerep.EXPLICIT_VR_LENGTH_32)
_ALL_VRS = frozenset(vr.encode() for vr in pydicom.valuerep.STANDARD_VR)
_NUMERIC_VRS = frozenset(("US", "SS", "UL", "SL", "FL", "FD", "DS", "IS"))
_MAX_DEPTH = 32
_MAX_RETAINED_ITEMS = 256  # per top-level sequence, nested items included
_MAX_VALUE_BYTES = 2**21


class AttributeDefinition(NamedTuple):
    """An entry of the data dictionary."""

    keyword: str
    vr: str  # value representation
    private_creator: bytes = b""  # in upper case
    default_tag: int = 0  # of a private attribute whose creator element an anonymizer has removed


def _define_public_attributes() -> dict[int, AttributeDefinition]:
    """Return the definitions of `_KEYWORDS` by tag. The ambiguous VR "US or SS" becomes US."""
    definitions = {}
    for keyword in _KEYWORDS:
        tag = pydicom.datadict.keyword_dict[keyword]
        definitions[tag] = AttributeDefinition(keyword, pydicom.datadict.dictionary_VR(tag)[:2])
    return definitions


PUBLIC_ATTRIBUTES = _define_public_attributes()
PRIVATE_BLOCK_MASK = 0xFFFF00FF  # removes the block number, which each file assigns, from a private tag
PRIVATE_ATTRIBUTES = {
    definition.default_tag & PRIVATE_BLOCK_MASK: definition
    for definition in (
        AttributeDefinition("GEImageComponent", "SS", b"GEMS_PARM_01", 0x0043102F),
        AttributeDefinition("PhilipsScaleSlope", "FL", b"PHILIPS MR IMAGING DD 001", 0x2005100E),
        AttributeDefinition("PhilipsImageComponent", "CS", b"PHILIPS MR IMAGING DD 001", 0x20051011),
        AttributeDefinition("PhilipsFrameSequence", "SQ", b"PHILIPS MR IMAGING DD 005", 0x2005140F),
        AttributeDefinition("SiemensImageTypeText", "LO", b"SIEMENS MR HEADER", 0x00511016),
        AttributeDefinition("SiemensFrameType", "CS", b"SIEMENS MR SDI 02", 0x00211175),
        AttributeDefinition("SiemensFrameSequence", "SQ", b"SIEMENS MR SDI 02", 0x002111FE),
    )
}


def decode_value(data: bytes, vr: str, byte_order: str) -> str | Numbers:
    """Decode an element's `data` as text or as numbers. A malformed number becomes NaN; an empty value is falsy."""
    if code := _STRUCT_CODES.get(vr):
        count, remainder = divmod(len(data), struct.calcsize(code))
        return (math.nan,) if remainder else struct.unpack(f"{byte_order}{count}{code}", data)
    text = data.decode("ascii", "replace").strip("\0 ")
    if vr not in ("DS", "IS"):
        return text
    if not text.strip("\\ "):
        return ()
    try:
        return tuple(map(float, text.split("\\")))
    except ValueError:
        return (math.nan,)


def get_numbers(attributes: Attributes, keyword: str, count: int) -> Numbers | None:
    """Return the `count` numbers of an attribute, or None if it is absent. Raise PoolError if it is malformed."""
    numbers: Numbers | None = attributes.get(keyword)
    if numbers is None or (len(numbers) == count and all(map(math.isfinite, numbers))):
        return numbers
    found = f"{len(numbers)} values" if all(map(math.isfinite, numbers)) else "a value that is not a finite number"
    raise PoolError(f"has an invalid {keyword}: expected {count} numeric, found {found}; export the series again")


def get_number(attributes: Attributes, keyword: str, default: float = 0.0) -> float:
    """Return the single number of an attribute, or `default` if it is absent. Raise PoolError if it is malformed."""
    numbers = get_numbers(attributes, keyword, 1)
    return default if numbers is None else numbers[0]


def find_number(attributes: Attributes, keyword: str) -> float | None:
    """Return the first number of an informative attribute, or None if it is absent or malformed."""
    numbers = attributes.get(keyword)
    return numbers[0] if numbers and math.isfinite(numbers[0]) else None


def get_first_item(attributes: Attributes, keyword: str) -> Attributes:
    """Return the first item of a sequence, or an empty dataset."""
    items: list[Attributes] = attributes.get(keyword) or [{}]
    return items[0]


def flatten_functional_groups(item: Attributes) -> Attributes:
    """Return the attributes of one shared or per-frame functional groups `item`, without their enclosing sequences."""
    flattened = {}
    for keyword, value in item.items():
        if keyword in FUNCTIONAL_GROUPS:
            flattened.update(value[0])
        elif keyword in ("PhilipsFrameSequence", "SiemensFrameSequence"):
            # These also repeat public attributes, for which the standard functional groups are authoritative.
            flattened.update({name: nested for name, nested in value[0].items() if name.startswith(_VENDORS)})
        else:
            flattened[keyword] = value
    return flattened


_PRIVATE_GROUPS = frozenset(tag >> 16 for tag in PRIVATE_ATTRIBUTES)


class ElementHeader(NamedTuple):
    """The tag, value representation and value length of a data element. `vr` is empty if it is implicit."""

    tag: int
    vr: bytes
    length: int


class ElementReader:
    """Reads the elements of `stream` in order. Every method raises PoolError if it is truncated or corrupt."""

    def __init__(self, stream: BinaryIO | RawDeflateReader, byte_order: str = "<", is_implicit: bool = False) -> None:
        self.stream = stream
        self._byte_order = byte_order
        self._is_implicit = is_implicit
        self._unpack_header = struct.Struct(byte_order + "HH2sH").unpack
        self._unpack_length = struct.Struct(byte_order + "L").unpack_from
        self._retained_item_count = 0

    def read_bytes(self, size: int) -> bytes:
        """Return exactly `size` bytes."""
        data = self.stream.read(size)
        if len(data) < size:
            raise PoolError("is truncated: it ends before its pixel data is complete; copy it again")
        return data

    def read_header(self) -> tuple[int, bytes, int]:
        """Return the fields of the next element's `ElementHeader`."""
        data = self.read_bytes(8)
        group, element, vr, length = self._unpack_header(data)
        tag = group << 16 | element
        # Some writers switch to implicit VR inside sequences.
        if self._is_implicit or group == _DELIMITER_GROUP or vr not in _ALL_VRS:
            return tag, b"", self._unpack_length(data, 4)[0]
        if vr in _LONG_VRS:
            length = self._unpack_length(self.read_bytes(4))[0]
        return tag, vr, length

    def read_dataset(self, attributes: Attributes, end: int | None = None, depth: int = 0) -> ElementHeader | None:
        """Add the defined attributes of a dataset to `attributes`, up to the offset `end` or an item delimiter.

        At `depth` 0, stop before the value of the per-frame functional groups or pixel data, and return its header.
        """
        creators: dict[int, bytes] = {}
        previous_tag = 0
        while end is None or self.stream.tell() < end:
            tag, vr, length = self.read_header()
            if tag == _ITEM_DELIMITER_TAG and depth:
                break
            if not depth and (tag in PIXEL_DATA_TAGS or tag == PER_FRAME_GROUPS_TAG):
                return ElementHeader(tag, vr, length)
            if tag == previous_tag == length == 0 and attributes:
                raise PoolError("is truncated: its header ends in zero bytes; copy it again")
            previous_tag = tag
            definition = PUBLIC_ATTRIBUTES.get(tag)
            if tag >> 16 in _PRIVATE_GROUPS:
                if 0x10 <= tag & 0xFFFF <= 0xFF and length <= _MAX_VALUE_BYTES:
                    creators[tag >> 16 << 8 | tag & 0xFF] = self.read_bytes(length).strip(b"\0 ").upper()
                    continue
                definition = _find_private_definition(tag, creators.get(tag >> 8))
            if definition is None and length != UNDEFINED_LENGTH:
                self.stream.seek(length, io.SEEK_CUR)
            elif definition is None:
                self._skip_sequence(vr, depth)
            elif value := self._read_value(definition, vr, length, depth):
                attributes[definition.keyword] = value
        return None

    def iterate_items(self, vr: bytes, length: int, depth: int = 0) -> Iterator[Attributes]:
        """Yield the items of the sequence whose header has `vr` and `length`."""
        reader = self._get_item_reader(vr, depth)
        end = None if length == UNDEFINED_LENGTH else self.stream.tell() + length
        while end is None or self.stream.tell() < end:
            item_length = reader._read_item_length()
            if item_length is None:
                return
            item: Attributes = {}
            item_end = None if item_length == UNDEFINED_LENGTH else self.stream.tell() + item_length
            if not depth:
                reader._retained_item_count = 0
            reader.read_dataset(item, item_end, depth + 1)
            yield item

    def _get_item_reader(self, vr: bytes, depth: int) -> ElementReader:
        """Return the reader for a sequence's items. Those of VR UN are always little-endian."""
        if depth >= _MAX_DEPTH:
            raise PoolError(f"is corrupt: its sequences are nested more than {_MAX_DEPTH} deep; copy it again")
        return ElementReader(self.stream) if vr == b"UN" and self._byte_order == ">" else self

    def _read_item_length(self) -> int | None:
        """Return the length of the next item, or None at the sequence delimiter."""
        tag, _, length = self.read_header()
        if tag == SEQUENCE_DELIMITER_TAG:
            return None
        if tag != ITEM_TAG:
            raise PoolError("is corrupt: a sequence contains an element that is not an item; copy it again")
        return length

    def _skip_sequence(self, vr: bytes, depth: int) -> None:
        """Skip a value of undefined length: a sequence, or the encapsulated pixel data of an icon."""
        reader = self._get_item_reader(vr, depth)
        retained_item_count = self._retained_item_count
        while (item_length := reader._read_item_length()) is not None:
            if item_length == UNDEFINED_LENGTH:
                reader.read_dataset({}, None, depth + 1)
            else:
                self.stream.seek(item_length, io.SEEK_CUR)
        self._retained_item_count = retained_item_count

    def _read_value(self, definition: AttributeDefinition, vr: bytes, length: int, depth: int) -> object:
        """Return the value of a defined attribute, which is falsy if it is empty."""
        if definition.vr == "SQ":
            return self._read_sequence(vr, length, depth)
        if length > _MAX_VALUE_BYTES:
            raise PoolError(f"is corrupt: its {definition.keyword} has a length of {length:,} bytes; copy it again")
        is_other_numeric_vr = definition.vr in _NUMERIC_VRS and vr.decode() in _NUMERIC_VRS
        value_vr = vr.decode() if is_other_numeric_vr else definition.vr
        return decode_value(self.read_bytes(length), value_vr, self._byte_order)

    def _read_sequence(self, vr: bytes, length: int, depth: int) -> list[Attributes]:
        """Return the leading items of a sequence. The first is always retained, and others up to a limit."""
        items: list[Attributes] = []
        if not depth:
            self._retained_item_count = 0
        for item in self.iterate_items(vr, length, depth + 1):
            self._retained_item_count += 1
            if not items or self._retained_item_count <= _MAX_RETAINED_ITEMS:
                items.append(item)
        return items


def _find_private_definition(tag: int, creator: bytes | None) -> AttributeDefinition | None:
    """Return the definition of the private `tag`, whose block `creator` has reserved."""
    definition = PRIVATE_ATTRIBUTES.get(tag & PRIVATE_BLOCK_MASK)
    if definition is None:
        return None
    is_match = creator == definition.private_creator if creator else tag == definition.default_tag
    return definition if is_match else None


def _peek_bytes(stream: BinaryIO, size: int) -> bytes:
    """Return up to `size` bytes without advancing `stream`."""
    data = stream.read(size)
    stream.seek(-len(data), io.SEEK_CUR)
    return data


def open_dataset(stream: BinaryIO, attributes: Attributes) -> ElementReader:
    """Add the file meta information of `stream` to `attributes`, and return a reader at the start of the dataset.

    TransferSyntaxUID is inferred from the first element if the file does not declare it.
    """
    if stream.read(DICOM_PREFIX_BYTES)[DICOM_PREFIX_BYTES - 4 :] != b"DICM":
        stream.seek(0)
    meta_reader = ElementReader(stream)
    while _peek_bytes(stream, 2) == b"\2\0":
        meta_reader.read_dataset(attributes, end=stream.tell() + 1, depth=1)
    if attributes.get("TransferSyntaxUID") == DEFLATED:
        return ElementReader(RawDeflateReader(stream))
    if _peek_bytes(stream, 2) == b"\0\0":  # a command set, which is implicit whatever the transfer syntax
        syntax = attributes.setdefault("TransferSyntaxUID", IMPLICIT_LITTLE_ENDIAN)
        return ElementReader(stream, is_implicit=syntax == IMPLICIT_LITTLE_ENDIAN)
    first_header = _peek_bytes(stream, 6)
    is_implicit = first_header[4:] not in _ALL_VRS
    if is_implicit:
        inferred_syntax = IMPLICIT_LITTLE_ENDIAN
    else:
        inferred_syntax = EXPLICIT_BIG_ENDIAN if first_header[:2] == b"\0\x08" else EXPLICIT_LITTLE_ENDIAN
    syntax = attributes.setdefault("TransferSyntaxUID", inferred_syntax)
    return ElementReader(stream, ">" if syntax == EXPLICIT_BIG_ENDIAN else "<", is_implicit)
