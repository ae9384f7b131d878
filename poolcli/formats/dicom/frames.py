"""The position, timing and value mapping of each frame of a single-frame or multi-frame DICOM file."""

import re
from collections.abc import Hashable, Iterator
from datetime import date
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.dicom.elements import Attributes, Numbers, find_number, get_first_item, get_number, get_numbers
from poolcli.model.volume import Scaling

SECONDS_PER_DAY = 86400
# The attributes that may order the volumes of a series, the most reliable first. AcquisitionTime is in seconds.
TIME_KEYWORDS = (
    *("TemporalPositionIndex", "TemporalPositionIdentifier", "TemporalPositionTimeOffset", "FrameReferenceTime"),
    *("AcquisitionNumber", "TriggerTime", "NominalCardiacTriggerDelayTime", "NominalRespiratoryTriggerDelayTime"),
    *("AcquisitionTime", "ImageIndex", "InstanceNumber"),
)
# The attributes that are equal in volumes that differ in time alone, with the name of the difference.
CONTRAST_KEYWORDS = {
    **dict.fromkeys(("EchoTime", "EffectiveEchoTime", "EchoNumbers"), "echoes"),
    **dict.fromkeys(("InversionTime", "InversionTimes"), "inversion times"),
    "FlipAngle": "flip angles",
    "RepetitionTime": "repetition times",
    **dict.fromkeys(("KVP", "MonoenergeticEnergyEquivalent"), "X-ray energies"),
    **dict.fromkeys(("SequenceVariant", "MagnetizationTransfer"), "sequence variants"),
    "ReceiveCoilName": "receive coils",
    **dict.fromkeys(("Units", "RescaleType"), "value units"),
    "ConvolutionKernel": "reconstruction kernels",
    **dict.fromkeys(("ImageType", "FrameType", "DataType"), "image types"),
}
_TIME_COUNT_KEYWORDS = ("NumberOfTemporalPositions", "NumberOfTimeSlices", "NumberOfTimeSlots")
_SPACING_KEYWORDS = ("PixelSpacing", "ImagerPixelSpacing", "ImagePlanePixelSpacing", "NominalScannedPixelSpacing")
_COMPONENTS_BY_TERM = {
    **dict.fromkeys(("M", "MAGNITUDE"), "magnitude"),
    **dict.fromkeys(("P", "PHASE", "PHASE MAP", "PHASE_MAP"), "phase"),
    **dict.fromkeys(("R", "REAL"), "real"),
    **dict.fromkeys(("I", "IMAGINARY"), "imaginary"),
}
_COMPONENT_KEYWORDS = ("ComplexImageComponent", "FrameType", "ImageType", "PhilipsImageComponent", "SiemensFrameType")
_GE_COMPONENTS: dict[float | None, str] = {0: "MAGNITUDE", 1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
_ULTRASOUND_2D_FORMAT = 1
_ULTRASOUND_CENTIMETERS = 3
_DATE_TIME = re.compile(r"(\d{8})?(\d\d):?(\d\d):?(\d\d(?:\.\d*)?)?(?:[+-]\d{4})?")

# NM dimensions that are neither space nor time.
_UNSUPPORTED_VECTORS = {
    "EnergyWindowVector": "energy windows",
    "DetectorVector": "detectors",
    "RotationVector": "rotations",
    "RRIntervalVector": "R-R intervals",
    "AngularViewVector": "projection angles",
}
_SPACING_TOLERANCE = 0.01  # relative


class PlaneGeometry(NamedTuple):
    """The geometry of a frame apart from its position. Lengths are in mm."""

    orientation: Numbers | None
    pixel_spacing: Numbers | None  # between rows, then between columns
    slice_spacing: float | None
    slice_thickness: float | None


class Padding(NamedTuple):
    """The stored value that marks pixels outside the image, and the inclusive range of values that do so too."""

    value: float
    minimum: float
    maximum: float


class ValueMapping(NamedTuple):
    """The meaning of a frame's stored values."""

    scaling: Scaling
    padding: Numbers | None  # the padding value and the range limit, as their attributes encode them
    philips_scale_slope: float | None


class Acquisition(NamedTuple):
    """The parameters that the frames of a time series share."""

    contrast: tuple[Numbers | str | None, ...]  # by CONTRAST_KEYWORDS
    component: str | None  # of a complex MR image
    nominal_interval: float | None  # seconds between volumes
    declared_time_count: tuple[int, str]  # the number of time points, and its attribute's keyword
    is_diffusion: bool
    is_cine: bool  # the frames of its file are consecutive in time


class Frame(NamedTuple):
    """The metadata of one 2-D image."""

    path: str
    index_in_file: int
    position: Numbers | None
    geometry: PlaneGeometry
    value_mapping: ValueMapping
    acquisition: Acquisition
    time_keys: tuple[float | None, ...]  # by TIME_KEYWORDS
    dimension_indices: Numbers  # of a diffusion frame in an enhanced file

    def get_time_key(self, keyword: str) -> float | None:
        """Return the value of one of TIME_KEYWORDS."""
        return self.time_keys[TIME_KEYWORDS.index(keyword)]


class FrameFactory:
    """Builds frames that share equal metadata, so that a frame takes a few hundred bytes."""

    def __init__(self) -> None:
        self._instances: dict[tuple[type, Hashable], Hashable] = {}

    def intern_value[T: Hashable](self, value: T) -> T:
        """Return the first instance seen that equals `value`."""
        return self._instances.setdefault((type(value), value), value)  # type: ignore[return-value]

    def build_frame(self, attributes: Attributes, path: str, index_in_file: int) -> Frame:
        """Return the frame that `attributes` describe. Raise PoolError if they are invalid or unsupported."""
        acquisition = self.intern_value(_parse_acquisition(attributes))
        time_keys = [find_number(attributes, keyword) for keyword in TIME_KEYWORDS if keyword != "AcquisitionTime"]
        time_keys.insert(TIME_KEYWORDS.index("AcquisitionTime"), _parse_acquisition_time(attributes))
        return Frame(
            path=path,
            index_in_file=index_in_file,
            position=get_numbers(attributes, "ImagePositionPatient", 3),
            geometry=self.intern_value(_parse_geometry(attributes)),
            value_mapping=self.intern_value(_parse_value_mapping(attributes)),
            acquisition=acquisition,
            time_keys=tuple(time_keys),
            dimension_indices=attributes.get("DimensionIndexValues", ()) if acquisition.is_diffusion else (),
        )


def _parse_geometry(attributes: Attributes) -> PlaneGeometry:
    """Return the orientation and spacings. An all-zero orientation and a zero spacing count as absent."""
    orientation = get_numbers(attributes, "ImageOrientationPatient", 6)
    slice_thickness = find_number(attributes, "SliceThickness")
    slice_spacing = find_number(attributes, "SpacingBetweenSlices") or slice_thickness
    return PlaneGeometry(
        orientation=orientation if orientation and any(orientation) else None,
        pixel_spacing=_parse_pixel_spacing(attributes),
        slice_spacing=abs(slice_spacing) if slice_spacing else None,
        slice_thickness=abs(slice_thickness) if slice_thickness else None,
    )


def _parse_pixel_spacing(attributes: Attributes) -> Numbers | None:
    """Return the row and column spacing in mm from the first attribute that has one."""
    for keyword in _SPACING_KEYWORDS:
        spacing = get_numbers(attributes, keyword, 2)
        if spacing and min(spacing) < 0:
            raise PoolError(f"has {keyword} {spacing}; expected positive lengths; export the series again")
        if spacing and min(spacing) > 0:
            return spacing
    region_spacings = set()
    for region in attributes.get("SequenceOfUltrasoundRegions", ()):
        units = {find_number(region, "PhysicalUnitsXDirection"), find_number(region, "PhysicalUnitsYDirection")}
        is_planar = find_number(region, "RegionSpatialFormat") in (_ULTRASOUND_2D_FORMAT, None)
        if is_planar and units == {_ULTRASOUND_CENTIMETERS}:
            deltas = (get_number(region, "PhysicalDeltaY"), get_number(region, "PhysicalDeltaX"))
            region_spacings.add(tuple(round(10 * abs(delta), 9) for delta in deltas))
    # Regions of different scales leave the image without one spacing.
    spacing = region_spacings.pop() if len(region_spacings) == 1 else None
    return spacing if spacing and min(spacing) > 0 else None


def _parse_scaling(attributes: Attributes) -> Scaling:
    """Return the rescale, or the real-world value mapping where the rescale is absent or the identity."""
    if "ModalityLUTSequence" in attributes:
        raise PoolError(
            "has a ModalityLUTSequence; expected a linear RescaleSlope; apply the lookup table with pydicom"
        )
    slope = get_number(attributes, "DoseGridScaling") or get_number(attributes, "RescaleSlope") or 1.0
    rescale = Scaling(slope, get_number(attributes, "RescaleIntercept"))
    items = attributes.get("RealWorldValueMappingSequence")
    if rescale != (1, 0) or not items:
        return rescale
    mappings = {
        Scaling(get_number(item, "RealWorldValueSlope"), get_number(item, "RealWorldValueIntercept")) for item in items
    }
    if rescale in mappings:
        return rescale
    mapping = mappings.pop()
    if mappings or not mapping.slope:
        raise PoolError(
            "has a RealWorldValueMappingSequence with a lookup table or several mappings; expected one slope and "
            "intercept; apply the mapping with pydicom"
        )
    return mapping


def _parse_value_mapping(attributes: Attributes) -> ValueMapping:
    """Return the scaling, the padding and the private scale slope."""
    padding = None
    for prefix in ("", "Float", "DoubleFloat"):
        if value := attributes.get(f"{prefix}PixelPaddingValue"):
            limit = attributes.get(f"{prefix}PixelPaddingRangeLimit") or value
            padding = (value[0], limit[0])
    return ValueMapping(_parse_scaling(attributes), padding, find_number(attributes, "PhilipsScaleSlope") or None)


def decode_padding(encoded: Numbers, dtype: str) -> Padding:
    """Return the padding of samples of `dtype`. PixelRepresentation decides the sign, whatever the VR is."""
    values = list(encoded)
    if not dtype.startswith("f"):
        lowest_value = -(2**15) if dtype.startswith("i") else 0
        values = [(value - lowest_value) % 2**16 + lowest_value for value in values]
    return Padding(values[0], min(values), max(values))


def _parse_component(attributes: Attributes) -> str | None:
    """Return the component of a complex MR image that standard or vendor attributes declare. Phase has precedence."""
    if attributes.get("Modality", "MR") != "MR":
        return None
    terms = [_GE_COMPONENTS.get(find_number(attributes, "GEImageComponent"), "")]
    for keyword in _COMPONENT_KEYWORDS:
        terms += attributes.get(keyword, "").split("\\")
    terms += attributes.get("SiemensImageTypeText", "").replace("/", " ").split()
    components = [_COMPONENTS_BY_TERM.get(term.strip()) for term in terms]
    return "phase" if "phase" in components else next(filter(None, components), None)


def _parse_acquisition(attributes: Attributes) -> Acquisition:
    """Return the contrast parameters and the declared properties of the time axis."""
    interval_ms = find_number(attributes, "FrameTime") or find_number(attributes, "RepetitionTime") or 0
    return Acquisition(
        contrast=tuple(map(attributes.get, CONTRAST_KEYWORDS)),
        component=_parse_component(attributes),
        nominal_interval=interval_ms / 1000 if interval_ms > 0 else None,
        declared_time_count=max((int(find_number(attributes, name) or 0), name) for name in _TIME_COUNT_KEYWORDS),
        is_diffusion="DiffusionBValue" in attributes,
        is_cine="FrameTime" in attributes or "FrameTimeVector" in attributes,
    )


def _parse_acquisition_time(attributes: Attributes) -> float | None:
    """Return the start of the acquisition in seconds from an arbitrary midnight, or None if it is not recorded."""
    candidates = [attributes.get("FrameAcquisitionDateTime", ""), "", attributes.get("AcquisitionDateTime", "")]
    if time_text := attributes.get("AcquisitionTime"):
        date_text = attributes.get("AcquisitionDate", "")
        candidates[1] = date_text + time_text if len(date_text) == 8 and date_text.isdigit() else time_text
    for text in candidates:
        if match := _DATE_TIME.fullmatch(text):
            date_text, hours, minutes, seconds = match.groups()
            return (
                _count_days(date_text) * SECONDS_PER_DAY + int(hours) * 3600 + int(minutes) * 60 + float(seconds or 0)
            )
    return None


def _count_days(date_text: str | None) -> int:
    """Return the days from the year 2000 to a YYYYMMDD date, or 0 if it is absent or invalid."""
    try:
        return (date.fromisoformat(date_text or "") - date(2000, 1, 1)).days
    except ValueError:
        return 0


def iterate_frame_attributes(attributes: Attributes, frame_count: int) -> Iterator[Attributes]:
    """Yield the attributes of each of a file's `frame_count` frames. The same dictionary is updated each time."""
    attributes = attributes | _get_detector_geometry(attributes)
    if frame_count == 1:
        yield attributes
        return
    _validate_nuclear_medicine_layout(attributes, frame_count)
    time_slots = get_numbers(attributes, "TimeSlotVector", frame_count)
    if time_slots and len(set(time_slots)) > 1:
        gating = get_first_item(get_first_item(attributes, "GatedInformationSequence"), "DataInformationSequence")
        attributes["FrameTime"] = gating.get("FrameTime") or attributes.get("FrameTime", (0,))
    start_times = _compute_start_times(attributes, frame_count)
    if start_times:
        attributes.setdefault("FrameTime", (0,))
    slice_numbers = get_numbers(attributes, "SliceVector", frame_count)
    slice_offsets = _compute_slice_offsets(attributes, frame_count, slice_numbers)
    origin = get_numbers(attributes, "ImagePositionPatient", 3)
    orientation = get_numbers(attributes, "ImageOrientationPatient", 6)
    attributes.pop("ImagePositionPatient", None)
    positions = None
    if slice_offsets and origin and orientation and any(orientation):
        positions = np.add(origin, np.outer(slice_offsets, np.cross(orientation[:3], orientation[3:])))
    elif slice_offsets:
        attributes["SpacingBetweenSlices"] = (_compute_uniform_spacing(slice_offsets),)
    if positions is None and slice_numbers and not time_slots:
        _validate_slice_order(slice_numbers)
    if slice_numbers and len(set(slice_numbers)) == frame_count:
        attributes.pop("FrameTime", None)
    for frame_index in range(frame_count):
        if positions is not None:
            attributes["ImagePositionPatient"] = tuple(positions[frame_index].tolist())
        if time_slots:
            attributes["TemporalPositionIndex"] = (time_slots[frame_index],)
        if start_times:
            attributes["TemporalPositionTimeOffset"] = (start_times[frame_index],)
        yield attributes


def _is_reconstruction(attributes: Attributes) -> bool:
    """Return whether a file is a tomographic reconstruction of nuclear medicine."""
    return "SliceVector" in attributes or "\\RECON " in attributes.get("ImageType", "")


def _get_detector_geometry(attributes: Attributes) -> Attributes:
    """Return the position and orientation of an NM reconstruction, which its first detector's item records."""
    if not _is_reconstruction(attributes):
        return {}
    detector = get_first_item(attributes, "DetectorInformationSequence")
    keywords = ("ImagePositionPatient", "ImageOrientationPatient")
    return {keyword: detector[keyword] for keyword in keywords if keyword in detector}


def _validate_nuclear_medicine_layout(attributes: Attributes, frame_count: int) -> None:
    """Raise PoolError if frames differ in an NM dimension that is neither a slice nor a time."""
    for keyword, dimension in _UNSUPPORTED_VECTORS.items():
        value_count = len(set(attributes.get(keyword, ())))
        if value_count > 1:
            raise PoolError(
                f"has frames of {value_count} {dimension} ({keyword}); expected slices or time points; "
                "export a reconstruction, or extract the frames with pydicom"
            )
    if attributes.get("Modality") != "NM":
        return
    for keyword, vector in (("NumberOfTimeSlots", "TimeSlotVector"), ("NumberOfTimeSlices", "TimeSliceVector")):
        if (find_number(attributes, keyword) or 1) > 1 and vector not in attributes:
            raise PoolError(f"has {keyword} above 1 but no {vector} to order its frames; convert it with dcm2niix")
    has_order = any(keyword in attributes for keyword in ("TimeSlotVector", "TimeSliceVector", "FrameTime"))
    layouts = {"STATIC", "WHOLE BODY", "TOMO", "GATED TOMO", "DYNAMIC", "GATED"}
    layouts.intersection_update(attributes.get("ImageType", "").split("\\"))
    if layouts and not has_order and not _is_reconstruction(attributes):
        raise PoolError(
            f"has {frame_count} frames of ImageType {min(layouts)}, which are not slices; expected RECON TOMO; "
            "export a reconstruction, or extract the frames with pydicom"
        )


def _compute_start_times(attributes: Attributes, frame_count: int) -> list[float]:
    """Return the start of each frame in seconds for a cine or a dynamic NM acquisition, or else an empty list."""
    if "FrameTimeVector" in attributes and not find_number(attributes, "FrameTime"):
        increments = get_numbers(attributes, "FrameTimeVector", frame_count) or ()
        return [milliseconds / 1000 for milliseconds in accumulate(increments)]
    time_slices = get_numbers(attributes, "TimeSliceVector", frame_count)
    if not time_slices:
        return []
    phase_numbers = get_numbers(attributes, "PhaseVector", frame_count) or (1,) * frame_count
    phase_timing: dict[float, tuple[float, float]] = {}  # the start and the frame period, in ms
    phase_end = 0.0
    for phase_number, phase in enumerate(attributes.get("PhaseInformationSequence") or [attributes], 1):
        pause = get_number(phase, "PauseBetweenFrames")
        period = get_number(phase, "ActualFrameDuration") + pause
        phase_start = phase_end + get_number(phase, "PhaseDelay")
        phase_end = phase_start + period * phase_numbers.count(phase_number) - pause
        if period > 0:
            phase_timing[phase_number] = (phase_start, period)
    if not phase_timing.keys() >= set(phase_numbers):
        raise PoolError("has a dynamic phase with no ActualFrameDuration in PhaseInformationSequence; export it again")
    start_times = []
    for number, time_slice in zip(phase_numbers, time_slices, strict=True):
        phase_start, period = phase_timing[number]
        start_times.append((phase_start + period * (time_slice - 1)) / 1000)
    return start_times


def _compute_slice_offsets(attributes: Attributes, frame_count: int, slice_numbers: Numbers | None) -> list[float]:
    """Return each frame's distance in mm from ImagePositionPatient along the normal, or an empty list if unknown."""
    if offsets := get_numbers(attributes, "GridFrameOffsetVector", frame_count):
        return [offset - offsets[0] for offset in offsets]
    spacing = get_number(attributes, "SpacingBetweenSlices")
    if _is_reconstruction(attributes):
        spacing = spacing or get_number(attributes, "SliceThickness")
    if spacing and slice_numbers:
        return [(number - 1) * spacing for number in slice_numbers]
    if "FrameTime" in attributes:
        return []
    if locations := get_numbers(attributes, "SliceLocationVector", frame_count):
        # The sign of a slice location is arbitrary, so it gives a spacing but no direction.
        attributes["SpacingBetweenSlices"] = (_compute_uniform_spacing(list(locations)),)
        return []
    return [frame_index * spacing for frame_index in range(frame_count)] if spacing else []


def _compute_uniform_spacing(offsets: list[float]) -> float:
    """Return the constant step of `offsets` in mm. Raise PoolError if they are uneven."""
    steps = np.diff(offsets)
    if np.ptp(steps) > 2 * _SPACING_TOLERANCE * abs(steps.mean()):
        raise PoolError(
            f"has uneven slices: steps range from {steps.min():.4g} to {steps.max():.4g} mm; resample it with dcm2niix"
        )
    return float(steps.mean())


def _validate_slice_order(slice_numbers: Numbers) -> None:
    """Raise PoolError unless frames that have no position are stored in the order of their slice numbers."""
    if (np.diff(slice_numbers) != 1).any():
        raise PoolError("has a SliceVector that is not consecutive, and no slice positions; convert it with dcm2niix")
