"""Reads the headers of DICOM files, and groups them into series."""

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poolcli.errors import PoolError, add_error_context, format_shape, make_path_error
from poolcli.formats.base import AmbiguousDataset
from poolcli.formats.catalog import DICOM, DICOM_PREFIX_BYTES, has_dicom_signature
from poolcli.formats.dicom.elements import (
    PER_FRAME_GROUPS_TAG,
    Attributes,
    ElementHeader,
    ElementReader,
    find_number,
    flatten_functional_groups,
    get_first_item,
    get_number,
    open_dataset,
    pydicom,
)
from poolcli.formats.dicom.frames import Frame, FrameFactory, iterate_frame_attributes
from poolcli.formats.dicom.pixels import PixelFormat, locate_frames, parse_pixel_format
from poolcli.formats.dicom.stacking import FrameStack, stack_frames
from poolcli.formats.locations import Location
from poolcli.storage.inputs import InputFile
from poolcli.storage.store import FileState, iter_visible_files, make_natural_sort_key

MAX_FRAME_COUNT = 150_000  # per file; their metadata is read before a job's memory is planned
_TEMPORAL_POSITION_POINTER = (0x0020, 0x9128)


class SeriesKey(NamedTuple):
    """The identifiers of a series. Its description is not read, since it may name a person."""

    uid: str
    number: str


@dataclass(slots=True)
class DicomFile:
    """The header of a file that contains an image, or that is too damaged to rule one out."""

    path: str
    state: FileState | None = None
    series: SeriesKey | None = None  # None if the file is damaged before its series is identified
    sop_class: str = ""
    instance_uid: str = ""
    modality: str = ""
    has_signature: bool = False  # the content or the suffix shows that it is DICOM
    has_pixel_data: bool = False
    pixel_format: PixelFormat | None = None
    frame_offsets: Sequence[int] = ()  # as `locate_frames` returns them
    frame_count: int = 0
    frames: list[Frame] = field(default_factory=list)
    error: str = ""  # why the file cannot be read


def read_file(path: str, factory: FrameFactory, is_selected: Callable[[SeriesKey], bool]) -> DicomFile | None:
    """Return the header of `path`, or None if it is not DICOM or not an image.

    A defect is recorded in `error`, since it matters only if the file's series is read. Frames are built only for
    series that satisfy `is_selected`.
    """
    file = DicomFile(path, has_signature=path.lower().endswith(tuple(DICOM.read_only_suffixes)))
    attributes: Attributes = {}
    try:
        with InputFile(path) as input_file:
            file.state = input_file.state
            stream = io.BufferedReader(input_file.file)
            prefix = stream.read(DICOM_PREFIX_BYTES)
            if not has_dicom_signature(prefix):
                return _describe_unrecognized_file(file, prefix)
            file.has_signature |= prefix.endswith(b"DICM")
            stream.seek(0)
            try:
                reader = open_dataset(stream, attributes)
                element = reader.read_dataset(attributes)
            finally:
                _identify_file(file, attributes, factory)
            assert element
            file.has_pixel_data = True
            file.series = file.series or _get_series_key(attributes)
            if is_selected(file.series):
                _read_frames(file, reader, element, attributes, factory)
    except PoolError as error:
        if file.state is None:
            raise
        file.error = error.args[0]
        file.frames = []
    except (FileNotFoundError, PermissionError) as error:
        file.error = f"cannot read it: {error.strerror}"
    return file if file.has_pixel_data or _is_image_class(file.sop_class, attributes) else None


def _describe_unrecognized_file(file: DicomFile, prefix: bytes) -> DicomFile | None:
    """Return `file` with an error if its first bytes, `prefix`, may be the remains of a DICOM file."""
    if not prefix:
        file.error = "is empty (0 bytes); copy it again"
    elif file.has_signature or len(prefix) < DICOM_PREFIX_BYTES or not any(prefix):
        file.error = "is truncated or not a DICOM file; copy it again"
    return file if file.error else None


def _get_series_key(attributes: Attributes) -> SeriesKey:
    number = find_number(attributes, "SeriesNumber")
    uid = re.sub(r"[^\w.-]", "?", attributes.get("SeriesInstanceUID", "")[:128])
    return SeriesKey(uid, "" if number is None else str(int(number)))


def _identify_file(file: DicomFile, attributes: Attributes, factory: FrameFactory) -> None:
    """Copy the identifiers among `attributes`, which may be incomplete, to `file`."""
    sop_class = attributes.get("SOPClassUID") or attributes.get("MediaStorageSOPClassUID", "")
    file.sop_class = factory.intern_value(sop_class)
    file.has_signature |= bool(sop_class)
    file.instance_uid = attributes.get("SOPInstanceUID", "")
    file.modality = factory.intern_value(re.sub(r"\W", "", attributes.get("Modality", "")[:8]))
    if "SeriesInstanceUID" in attributes:
        file.series = factory.intern_value(_get_series_key(attributes))


def _is_image_class(sop_class: str, attributes: Attributes) -> bool:
    """Return whether a file of `sop_class` without pixel data should have had some. With no class, it may have."""
    if not sop_class:
        return True
    name = pydicom.uid.UID(sop_class, validation_mode=pydicom.config.IGNORE).name
    return "Image Storage" in name or "BitsAllocated" in attributes


def _validate_layout(attributes: Attributes) -> None:
    """Raise PoolError for images whose frames are not plain slices."""
    if {"MOSAIC", "VFRAME"} & set(attributes.get("ImageType", "").split("\\")):
        raise PoolError("is a mosaic (ImageType), which tiles many slices in one image; convert it with dcm2niix")
    if attributes.get("Modality") == "SEG":
        raise PoolError("has Modality SEG, whose frames are segments rather than slices; convert it with dcmqi")
    if attributes.get("Modality") == "SM":
        raise PoolError("has Modality SM, whose frames are tiles rather than slices; convert it with bioformats2raw")


def _read_frames(
    file: DicomFile, reader: ElementReader, element: ElementHeader, attributes: Attributes, factory: FrameFactory
) -> None:
    """Read the rest of `file`, from the value of `element`: the per-frame functional groups or the pixel data."""
    assert file.state
    _validate_layout(attributes)
    frame_count = int(get_number(attributes, "NumberOfFrames")) or 1
    if not 0 < frame_count <= MAX_FRAME_COUNT:
        raise PoolError(
            f"has NumberOfFrames {frame_count:,}; expected 1 to {MAX_FRAME_COUNT:,}; "
            "if it is not corrupt, convert it with dcm2niix"
        )
    file.frame_count = frame_count
    attributes |= flatten_functional_groups(get_first_item(attributes, "SharedFunctionalGroupsSequence"))
    if element.tag == PER_FRAME_GROUPS_TAG:
        items = reader.iterate_items(element.vr, element.length)
        for index, frame_attributes in enumerate(_merge_functional_groups(attributes, items, frame_count)):
            file.frames.append(factory.build_frame(frame_attributes, file.path, index))
        element = reader.read_dataset({}) or element
    file.pixel_format = factory.intern_value(parse_pixel_format(attributes, element, frame_count))
    file.frame_offsets = locate_frames(reader, element.length, file.pixel_format, frame_count, file.state.size)
    if not file.frames:
        for index, frame_attributes in enumerate(iterate_frame_attributes(attributes, frame_count)):
            file.frames.append(factory.build_frame(frame_attributes, file.path, index))


def _merge_functional_groups(
    attributes: Attributes, items: Iterator[Attributes], frame_count: int
) -> Iterator[Attributes]:
    """Yield the file's `attributes` overridden by each of the per-frame `items`, which number 0 or `frame_count`."""
    pointers = [item.get("DimensionIndexPointer") for item in attributes.get("DimensionIndexSequence", ())]
    item_count = 0
    for item in items:
        item_count += 1
        if item_count > frame_count:
            continue
        merged = attributes | flatten_functional_groups(item)
        for pointer, index in zip(pointers, merged.get("DimensionIndexValues", ()), strict=False):
            if pointer == _TEMPORAL_POSITION_POINTER:
                merged.setdefault("TemporalPositionIndex", (index,))
        merged.setdefault("DimensionIndexValues", (item_count,))
        yield merged
    if item_count not in (0, frame_count):
        raise PoolError(
            f"is corrupt: PerFrameFunctionalGroupsSequence has {item_count:,} items; expected NumberOfFrames, "
            f"{frame_count:,}; export it again"
        )


def _scan_files(path: str, requested_name: str) -> list[DicomFile]:
    """Return the headers of the images at or below `path`, with frames for the series `requested_name`, or for all."""
    parent, name = os.path.split(path)
    root = (parent or ".") if name == "DICOMDIR" else path
    factory = FrameFactory()
    files = []
    for file_path in iter_visible_files(root, recurse=True) if os.path.isdir(root) else [root]:
        with add_error_context(file_path, "read it"):
            file = read_file(file_path, factory, lambda key: not requested_name or requested_name in key)
        if file:
            files.append(file)
    return files


def _group_by_name(files: Sequence[DicomFile]) -> dict[str, list[DicomFile]]:
    """Group the files that have pixel data by series number, or by UID where numbers are absent or not unique."""
    files_by_key: dict[SeriesKey, list[DicomFile]] = {}
    for file in files:
        if file.series and file.has_pixel_data:
            files_by_key.setdefault(file.series, []).append(file)
    number_counts = Counter(key.number for key in files_by_key)
    files_by_name: dict[str, list[DicomFile]] = {}
    for key in sorted(files_by_key, key=lambda key: (make_natural_sort_key(key.number), key.uid)):
        name = key.number if key.number and number_counts[key.number] == 1 else key.uid
        files_by_name.setdefault(name, []).extend(files_by_key[key])
    return files_by_name


def _filter_by_name(files_by_name: dict[str, list[DicomFile]], requested_name: str) -> dict[str, list[DicomFile]]:
    """Return the series whose number or UID is `requested_name`, or all if it is empty."""
    return {
        name: files
        for name, files in files_by_name.items()
        if not requested_name or requested_name in (files[0].series or ())
    }


def select_series(location: Location) -> tuple[str, list[DicomFile]]:
    """Return the name and the files of the series that `location` names, or of the only series."""
    requested_name = (location.dataset or "").strip("/")
    files = _scan_files(location.path, requested_name)
    files_by_name = _group_by_name(files)
    candidates = _filter_by_name(files_by_name, requested_name)
    if len(candidates) == 1:
        name, series_files = candidates.popitem()
        _validate_damaged_files(series_files, files)
        return name, series_files
    if not candidates:
        for file in files:
            is_requested = file.series is not None and requested_name in file.series
            if file.error and (is_requested or (file.has_signature and not files_by_name)):
                raise make_path_error(file.path, file.error)
    if not files_by_name:
        raise PoolError(files[0].error if files and files[0].path == location.path else "holds no DICOM image")
    if candidates:
        raise AmbiguousDataset(location.path, _summarize_series(candidates), "several series")
    summaries = _summarize_series(_group_by_name(_scan_files(location.path, "")))
    raise AmbiguousDataset(location.path, summaries, f"no series {requested_name}, but these")


def stack_series(files: Sequence[DicomFile]) -> FrameStack:
    """Return the ordered frames of a series. Raise PoolError if a file is unreadable or they are no regular stack."""
    for file in files:
        if file.error:
            raise make_path_error(file.path, file.error)
    sample_layouts = {(file.pixel_format.shape, file.pixel_format.dtype) for file in files if file.pixel_format}
    if len(sample_layouts) > 1:
        found = " and ".join(f"{format_shape(shape)} {dtype}" for shape, dtype in sorted(sample_layouts)[:2])
        raise PoolError(f"mixes images of different sizes or types ({found}); split the series with dcm2niix")
    unique_files: dict[object, DicomFile] = {}
    for file in files:
        # Anonymizers may give different images one UID, so a copy also has equal metadata.
        unique_files.setdefault((file.instance_uid or file.path, file.frames[0][1:]), file)
    return stack_frames([frame for file in unique_files.values() for frame in file.frames])


def _summarize_series(files_by_name: dict[str, list[DicomFile]]) -> dict[str, str]:
    """Return the modality and shape of each series by name, the largest readable one first."""
    summaries = {}
    readable_counts = {}
    for name, files in files_by_name.items():
        frame_shape = files[0].pixel_format.shape if files[0].pixel_format else ()
        shape = (sum(file.frame_count or 1 for file in files), *frame_shape)
        summaries[name] = f"{files[0].modality} {format_shape(shape)}".strip()
        try:
            readable_counts[name] = len(stack_series(files).frames)
        except PoolError:
            readable_counts[name] = 0
            summaries[name] += ", no regular stack"
    return {name: summaries[name] for name in sorted(summaries, key=lambda name: -readable_counts[name])}


def _get_name_template(path: str) -> str:
    """Return the base name of `path` with "#" for each number, UID or hexadecimal hash."""
    return re.sub(r"[0-9a-f]{8,}|\d+(\.\d+)*", "#", os.path.basename(path).lower())


def _index_name_templates(files: Sequence[DicomFile]) -> dict[str, set[str]]:
    """Return the name templates of `files` by directory."""
    templates: dict[str, set[str]] = {}
    for file in files:
        templates.setdefault(os.path.dirname(file.path), set()).add(_get_name_template(file.path))
    return templates


def _validate_damaged_files(series_files: Sequence[DicomFile], all_files: Sequence[DicomFile]) -> None:
    """Raise the error of any file without pixel data that belongs to the series, or that may belong to it.

    A file that ends before its SeriesInstanceUID is attributed by its SOP class, its directory and its name.
    """
    damaged_files = [file for file in all_files if not file.has_pixel_data]
    if not damaged_files:
        return
    uids = {file.series.uid for file in series_files if file.series}
    numbers = {"", *(file.series.number for file in series_files if file.series)}
    sop_classes = {"", *(file.sop_class for file in series_files)}
    templates = _index_name_templates(series_files)
    other_templates = _index_name_templates([file for file in all_files if file.series and file.series.uid not in uids])
    for file in damaged_files:
        directory = os.path.dirname(file.path)
        template = _get_name_template(file.path)
        if file.series:
            is_member = file.series.uid in uids and file.series.number in numbers
        elif file.sop_class not in sop_classes:
            is_member = False
        elif directory in templates:
            is_other_name = template in other_templates.get(directory, ())
            is_plausible = file.has_signature or _is_numbered_empty_file(file)
            is_member = template in templates[directory] or (is_plausible and not is_other_name)
        else:
            # A series with a directory for each file has no other file in the directory of a damaged one.
            has_same_name = any(template in directory_templates for directory_templates in templates.values())
            is_member = len(templates) > 1 and directory not in other_templates and has_same_name
        if is_member:
            raise make_path_error(file.path, file.error)


def _is_numbered_empty_file(file: DicomFile) -> bool:
    """Return whether `file` is empty and has a number but no suffix, unlike a lock file or an empty log."""
    template = _get_name_template(file.path)
    return file.state is not None and file.state.size == 0 and "#" in template and "." not in template
