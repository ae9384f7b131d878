"""Reads NIfTI-1, NIfTI-2 and Analyze 7.5 files and pairs, with their headers and extensions.

nibabel interprets the header only. Its own reading inflates from the start for every slice, misses a
bad checksum, and widens scaled data.
"""

import io
import logging
import math
import re
import struct
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from nibabel.fileholders import FileHolder
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spm2analyze import Spm2AnalyzeHeader, Spm2AnalyzeImage

from poolcli.errors import PoolError, add_error_context
from poolcli.formats import raw
from poolcli.formats.base import Source
from poolcli.formats.locations import Location, PrefetchedLocation
from poolcli.formats.raw import RawArrayLayout, RawSource
from poolcli.model.boxes import AxisMapping
from poolcli.model.volume import COORDINATE_AXIS, Axis, NiftiTransform, Scaling, VolumeMetadata, compute_axis_origins
from poolcli.storage import codecs, paths, registry
from poolcli.storage.inputs import InputFile, InputSnapshot

MAX_EXTENSION_BYTES = 32 * 2**20
_MAX_EXTENSION_COUNT = 10_000
_MAX_GAP_TEXT_BYTES = 2**20
_PREFIX_BYTES = 8  # an extension's size and code
_ALIGNMENT = 16
_REVERSED_SLICE_CODES = {1: 2, 2: 1, 3: 4, 4: 3, 5: 6, 6: 5}  # each increasing order and its decreasing one

_DICOM_CODE = 2
_AFNI_CODE = 4
_COMMENT_CODE = 6
_XCEDE_CODE = 8
FREESURFER_CODE = 14
_WORKBENCH_CODE = 30
CIFTI_CODE = 32

_RECORD_PREFIX = b'{"poolcli":'
_STAMP_PREFIX = b'{"poolcli_stamp":'
# The magic number, and the tags PatientName and PatientID in either byte order.
_BINARY_DICOM_MARKER = rb"DICM|\x10\0[\x10\x20]\0(?:PN|LO|UN|.\0\0\0)|\0\x10\0[\x10\x20](?:PN|LO)"
# In lower-case text: dcmstack's keys, and patient attributes by keyword or by tag.
_TEXT_DICOM_MARKERS = (
    rb"dcmmeta_",
    rb"patient(?:'?s)?[ _.-]?(?:name|id|birth|dob|age|sex|gender|weight|size|address)",
    rb"0010(?:, ?(?:0x)?|[|_])00[123]0",
    rb'001000[123]0"',
)

SPACE_BITS = 7  # of xyzt_units
TIME_BITS = 56
SPACE_UNITS = {1: "m", 2: "mm", 3: "um"}
TIME_UNITS = {8: "s", 16: "ms", 24: "us", 32: "Hz", 40: "ppm", 48: "rad/s"}
COLOR_TYPES = {128: 3, 2304: 4}  # datatype code: channels
ALIGNED = 2  # the code of a transform to another file's world coordinates
LABEL_INTENTS = (1002, 1003)

_CIFTI_INTENTS = range(3000, 3100)
_MAX_MAT_BYTES = 2**22  # 128 bytes for each volume of a series
_SILENT_LOGGER = logging.Logger("nibabel's header repairs", logging.CRITICAL + 1)


class Extension(NamedTuple):
    """A header extension: its `ecode`, and its data without the size and code."""

    code: int
    content: bytes


class Gap(NamedTuple):
    """The bytes between the fixed header and the voxels."""

    extensions: list[Extension]
    text: bytes  # the content, if the file declares no extension
    bytes_read: int


def read_gap(stream: Any, max_bytes: int, byte_order: str) -> Gap:
    """Read the extensions in the next `max_bytes` of `stream`.

    As in the reference library, the list ends at the first bytes that are not an extension.
    """
    extensions: list[Extension] = []
    flags = stream.read(min(max_bytes, 4))
    bytes_read = len(flags)
    if flags[:1] in (b"", b"\0"):
        text = stream.read(min(max_bytes - bytes_read, _MAX_GAP_TEXT_BYTES))
        return Gap(extensions, text, bytes_read + len(text))
    while max_bytes - bytes_read >= _ALIGNMENT:
        prefix = stream.read(_PREFIX_BYTES)
        bytes_read += len(prefix)
        size, code = struct.unpack(byte_order + "ii", prefix.ljust(_PREFIX_BYTES, b"\0"))
        if not 0 <= size - _PREFIX_BYTES <= max_bytes - bytes_read:
            break
        if bytes_read + size > MAX_EXTENSION_BYTES or len(extensions) > _MAX_EXTENSION_COUNT:
            raise PoolError("has more than 32M or 10,000 of NIfTI extensions, or a corrupt header")
        extensions.append(Extension(code, stream.read(size - _PREFIX_BYTES)))
        bytes_read += len(extensions[-1].content)
    return Gap(extensions, b"", bytes_read)


def encode_extensions(extensions: Sequence[Extension]) -> bytes:
    """Return the bytes that follow the fixed header."""
    parts = [b"\1\0\0\0"]
    for code, content in extensions:
        padded = content + bytes(-(len(content) + _PREFIX_BYTES) % _ALIGNMENT)
        parts.append(struct.pack("=ii", len(padded) + _PREFIX_BYTES, code) + padded)
    return b"".join(parts)


def build_record_extensions(record: str, stamp: str | None) -> list[Extension]:
    """Return the comments that hold the options in `record` and, with --update, the `stamp`."""
    stamps = [Extension(_COMMENT_CODE, b'%s"%s"}' % (_STAMP_PREFIX, stamp.encode()))] if stamp else []
    return [*stamps, Extension(_COMMENT_CODE, _RECORD_PREFIX + record.encode() + b"}")]


def find_stamp(extensions: Sequence[Extension]) -> str | None:
    """Return the stamp from `build_record_extensions`, if there is one."""
    stamps = [content for _, content in extensions if content.startswith(_STAMP_PREFIX)]
    return stamps[-1].removeprefix(_STAMP_PREFIX).strip(b'"}\0').decode() if stamps else None


def _is_afni(extension: Extension) -> bool:
    return extension.code == _AFNI_CODE or b"<AFNI_atr" in extension.content


def parse_label_names(extensions: Sequence[Extension]) -> dict[int, str]:
    """Return the name of each label in the Workbench and AFNI tables of `extensions`."""
    names: dict[int, str] = {}
    for extension in extensions:
        if _is_afni(extension) or b"<LabelTable" in extension.content.replace(b"\0", b""):
            from poolcli.formats.nifti import label_tables

            text = label_tables.decode_text(extension.content)
            names |= label_tables.parse_workbench_table(text)
            names |= label_tables.parse_afni_tables(text)
    return names


def parse_gap_label_names(gap: Gap) -> dict[int, str]:
    """Return the name of each label in the text that MRIcron stores in place of extensions."""
    from poolcli.formats.nifti import label_tables

    return label_tables.parse_mricron_table(label_tables.decode_text(gap.text))


def _has_patient_data(extension: Extension) -> bool:
    """Return whether `extension` holds DICOM attributes or a subject's record, by its code or by its content."""
    if extension.code in (_DICOM_CODE, _XCEDE_CODE) or re.search(_BINARY_DICOM_MARKER, extension.content, re.DOTALL):
        return True
    text = extension.content.replace(b"\0", b"").lower()  # without NULs, so that UTF-16 matches too
    return any(re.search(marker, text) for marker in _TEXT_DICOM_MARKERS)


def select_extensions(extensions: Sequence[Extension], volume: VolumeMetadata) -> list[Extension]:
    """Return the source's `extensions` that the output `volume` keeps, with a table of its label names."""
    kept = []
    for extension in extensions:
        if _is_afni(extension):  # AFNI prefers its grid, type and statistics to the header's
            from poolcli.formats.nifti import label_tables

            tables = label_tables.extract_afni_tables(label_tables.decode_text(extension.content))
            extension = Extension(_AFNI_CODE, tables)
        is_record = extension.content.startswith((_RECORD_PREFIX, _STAMP_PREFIX))
        has_stale_grid = extension.code == FREESURFER_CODE and volume.is_changed
        if extension.content and not (is_record or has_stale_grid or _has_patient_data(extension)):
            kept.append(extension)
    if parse_label_names(kept) == volume.label_names:
        return kept
    kept = [extension for extension in kept if not parse_label_names([extension])]
    if volume.label_names:
        from poolcli.formats.nifti import label_tables

        kept.append(Extension(_WORKBENCH_CODE, label_tables.encode_workbench_table(volume.label_names)))
    return kept


class NiftiHeader(NamedTuple):
    """A source's header, from which a NIfTI output is derived."""

    fields: Any  # nibabel's header object
    extensions: list[Extension]


class _NiftiVolume(VolumeMetadata):
    """A volume whose header has fields that refer to its axes."""

    def reorient_grid(self, mapping: AxisMapping) -> Self:
        """Also reorient the header. The result counts as unedited, so that an output keeps all of its fields."""
        volume = super().reorient_grid(mapping)
        header = self.header
        if volume is self or not isinstance(header, NiftiHeader) or self.grid_header is not header:
            return volume
        if self.world_axes != self.spatial_axes or len(self.spatial_axes) != 3:
            return volume
        fields = header.fields.copy()
        _reorient_acquisition_fields(fields, mapping, self)
        old_spacings = fields["pixdim"][1:4].copy()
        fields["pixdim"][1:4] = [old_spacings[column] for column in _list_old_columns(mapping, self)]
        if qform := (volume.nifti_transforms or {}).get("qform"):
            fields.set_qform(qform.matrix, qform.code)
        extensions = [extension for extension in header.extensions if extension.code != FREESURFER_CODE]
        oriented_header = NiftiHeader(fields, extensions)
        return replace(volume, header=oriented_header, grid_header=oriented_header, is_edited=self.is_edited)


def _list_old_columns(mapping: AxisMapping, volume: VolumeMetadata) -> list[int]:
    """List, for x, y and z after `mapping`, the index among the spatial axes of `volume` that each had before."""
    return [volume.spatial_axes.index(mapping.view_axes.index(axis)) for axis in volume.spatial_axes]


def _reorient_acquisition_fields(fields: Any, mapping: AxisMapping, volume: VolumeMetadata) -> None:
    """Update dim_info and the slice timing in the header `fields` of `volume`, for its axes after `mapping`."""
    old_columns = _list_old_columns(mapping, volume)
    encoding_columns = fields.get_dim_info()  # frequency, phase and slice
    fields.set_dim_info(*(None if column is None else old_columns.index(column) for column in encoding_columns))
    if encoding_columns[2] is None:
        fields["slice_code"] = fields["slice_start"] = fields["slice_end"] = 0
        return
    slice_axis = volume.spatial_axes[encoding_columns[2]]
    if slice_axis in mapping.flipped_axes:
        last_index = volume.shape[slice_axis] - 1
        start, end = int(fields["slice_start"]), int(fields["slice_end"])
        fields["slice_code"] = _REVERSED_SLICE_CODES.get(int(fields["slice_code"]), 0)
        if 0 <= start <= (end or last_index) <= last_index and (start or end):  # an end of 0 is unset
            fields["slice_start"] = last_index - (end or last_index)
            fields["slice_end"] = last_index - start


def read_fixed_header(stream: Any) -> tuple[bytes, str]:
    """Return the fixed part of the header at the start of `stream`, and its byte order."""
    start = stream.read(4)
    for order, name in (("<", "little"), (">", "big")):
        size = int.from_bytes(start, name)  # type: ignore[arg-type]
        if size in (Nifti1Header.sizeof_hdr, Nifti2Header.sizeof_hdr):
            block = start + stream.read(size - 4)
            if len(block) < size:
                raise PoolError("is truncated inside its NIfTI header; copy it again")
            return block, order
    raise PoolError("is not a NIfTI or Analyze file: sizeof_hdr is neither 348 nor 540; check its suffix")


def read_transforms(header: Any) -> dict[str, NiftiTransform]:
    """Return the transforms that are set in `header`; the last takes precedence."""
    transforms = {}
    if header["qform_code"]:
        # Rounding can push the quaternion of a 180° rotation past length 1; the reference library rescales it.
        names = ("quatern_b", "quatern_c", "quatern_d")
        length = float(np.linalg.norm([float(header[name]) for name in names]))
        if length > 1 + 1e-7:
            for name in names:
                header[name] = header[name] / length
        transforms["qform"] = NiftiTransform(int(header["qform_code"]), header.get_qform())
    if header["sform_code"]:
        transforms["sform"] = NiftiTransform(int(header["sform_code"]), header.get_sform())
    if not all(np.isfinite(transform.matrix).all() for transform in transforms.values()):
        raise PoolError("has a corrupt header: its qform or sform is not finite")
    return transforms


def get_file_axes(volume: VolumeMetadata, color_axis: int | None = None) -> list[int | None]:
    """Return the axes of `volume`, except `color_axis`, in NIfTI's order: x, y, z, t, others. None is a missing one."""
    spatial_axes: list[int | None] = list(volume.world_axes)
    other_axes = [axis for axis in range(len(volume.shape)) if axis not in (*spatial_axes, color_axis)]
    other_axes.sort(key=lambda axis: volume.axes[axis].name != "t")
    # A time axis that was pooled to length 1 is omitted, unless an axis other than an index map's follows it.
    later_names = [volume.axes[axis].name for axis in other_axes[1:]]
    if other_axes and later_names in ([], [COORDINATE_AXIS]):
        first_axis = volume.axes[other_axes[0]]
        if first_axis.name == "t" and first_axis.is_pooled and volume.shape[other_axes[0]] == 1:
            other_axes = other_axes[1:]
    return [*spatial_axes, *[None] * (3 - len(spatial_axes)), *other_axes] if other_axes else spatial_axes


class _NiftiSource(Source):
    def list_axis_orders(self, written_volume: VolumeMetadata) -> list[Sequence[int | None]]:
        return [get_file_axes(written_volume)]


class _RawNiftiSource(_NiftiSource, RawSource):
    pass


class _CompressedNiftiSource(_NiftiSource, raw.StreamSource):
    pass


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open a single file, or a pair by either of its names."""
    raw.validate_no_dataset(location, "a NIfTI file")
    is_pair = not location.suffix.startswith(".nii")
    header_path = _find_pair_member(location, "hdr") if is_pair else location.path
    with ExitStack() as on_failure, codecs.translate_inflate_errors():
        prefetched_file = location.detach_file() if isinstance(location, PrefetchedLocation) else None
        input_file = on_failure.enter_context(
            prefetched_file or InputFile(header_path, may_be_gzip=True, may_be_zstd=True)
        )
        header, gap, position = read_header(input_file.stream, is_pair)
        offset = _get_data_offset(header, is_pair)
        if is_pair:
            codecs.skip_bytes(input_file.stream, MAX_EXTENSION_BYTES)  # to verify the gzip checksum
            snapshot.add_file(header_path, input_file.state)
            input_file.close()
            # Voxels can start with gzip's magic number too, so here the suffix decides.
            path = _find_pair_member(location, "img")
            position = 0
            input_file = on_failure.enter_context(InputFile(path, may_be_gzip=path.lower().endswith(".gz")))
        input_file.add_to_snapshot(snapshot)
        volume, dtype = _build_volume(header, gap, header_path, snapshot)
        layout = RawArrayLayout(
            path=input_file.path, offset=offset, shape=volume.shape, order=volume.storage_order, dtype=dtype
        )
        source: Source
        if input_file.is_gzip or input_file.is_zstd:
            codecs.skip_bytes(input_file.stream, offset - position)
            source = _CompressedNiftiSource(location, replace(volume, is_compressed=True), snapshot, layout, input_file)
        else:
            source = _RawNiftiSource(location, volume, snapshot, layout, input_file)
        on_failure.pop_all()
        return source


def _find_pair_member(location: Location, extension: str) -> str:
    """Return the path of the file with `extension`, "hdr" or "img", in the pair that `location` belongs to."""
    if location.suffix[1:4] == extension:
        return location.path
    stem = location.path[: -len(location.suffix)]
    compression_suffixes = (".GZ", ".gz", "") if location.suffix.endswith(".gz") else ("", ".gz", ".GZ")
    for compression_suffix, name in product(compression_suffixes, (extension, extension.upper(), extension.title())):
        path = paths.replace_path(location.path, f"{stem}.{name}{compression_suffix}")
        if registry.is_file(path):
            return path
    raise PoolError(f"is half of a pair, and {stem}.{extension} is missing; put both in one directory")


def read_header(stream: Any, is_pair: bool = False) -> tuple[Any, Gap, int]:
    """Return the fixed header in `stream`, the gap that follows it, and the stream's position."""
    block, byte_order = read_fixed_header(stream)
    header_class: Any = Nifti2Header if len(block) == Nifti2Header.sizeof_hdr else Nifti1Header
    magic = block[4:8] if header_class is Nifti2Header else block[344:348]
    if magic not in (header_class.single_magic + b"\0", header_class.pair_magic + b"\0"):
        if not is_pair or header_class is Nifti2Header:
            raise PoolError("is not a NIfTI file: its magic number is wrong; check its suffix")
        return Spm2AnalyzeHeader(block, byte_order, check=False), Gap([], b"", 0), len(block)
    header = header_class(block, byte_order, check=False)
    max_gap_bytes = MAX_EXTENSION_BYTES if is_pair else _get_data_offset(header, is_pair) - len(block)
    gap = read_gap(stream, max_gap_bytes, byte_order)
    return header, gap, len(block) + gap.bytes_read


def _get_data_offset(header: Any, is_pair: bool) -> int:
    if not math.isfinite(header["vox_offset"]):
        raise PoolError("has a corrupt header: vox_offset is not a number")
    return max(int(header["vox_offset"]), 0 if is_pair else header.sizeof_hdr + 4)


def _build_volume(header: Any, gap: Gap, path: str, snapshot: InputSnapshot) -> tuple[VolumeMetadata, np.dtype[Any]]:
    """Return the volume that `header` describes, and its type in the file's byte order."""
    is_nifti = isinstance(header, Nifti1Header)
    intent = int(header["intent_code"]) if is_nifti else 0
    if intent in _CIFTI_INTENTS or any(extension.code == CIFTI_CODE for extension in gap.extensions):
        raise PoolError("is CIFTI, a table of brain locations and not a volume; extract one with wb_command")
    if not 1 <= header["dim"][0] <= 7:
        raise PoolError(f"has a corrupt header: dim[0] is {header['dim'][0]}, expected 1 to 7 axes")
    shape = header.get_data_shape()
    code = int(header["datatype"])
    try:
        dtype = np.dtype(np.uint8) if code in COLOR_TYPES else header.get_data_dtype()
    except KeyError:
        dtype = np.dtype("V")
    if dtype.kind == "V":
        raise PoolError(f"has voxels of an unknown or unsupported type (NIfTI datatype {code})")
    with np.errstate(all="ignore"):
        header["pixdim"] = np.where(np.isfinite(header["pixdim"]), header["pixdim"], 0)
        header["vox_offset"] = 0
        header.check_fix(_SILENT_LOGGER, error_level=100)
        if is_nifti:
            forms = read_transforms(header)
        else:
            forms = {"sform": NiftiTransform(ALIGNED, _read_analyze_affine(header, path, snapshot))}
    affine = next((form.matrix for form in reversed(forms.values())), None)
    axes = _build_axes(header, len(shape), affine, is_nifti)
    order = tuple(reversed(range(len(shape))))
    is_color = code in COLOR_TYPES
    declares_labels = intent in LABEL_INTENTS
    if is_color:
        axes = [*(axis._replace(name="u") if axis.name == "c" else axis for axis in axes), Axis("c")]
        order = (*order, len(shape))
        shape = (*shape, COLOR_TYPES[code])
    names = parse_label_names(gap.extensions)
    if declares_labels and gap.text.strip(b"\0"):
        names = parse_gap_label_names(gap)
    fields = header if is_nifti else Nifti1Header.from_header(header, check=False)
    source_header = NiftiHeader(fields=fields, extensions=gap.extensions)
    volume = replace(
        _NiftiVolume.from_shape(shape, dtype, order),
        axes=tuple(axes),
        has_explicit_axis_names=True,
        has_color_axis=is_color,
        is_y_up=True,
        affine=affine,
        nifti_transforms=forms,
        scaling=None if is_color else _get_scaling(header, is_nifti),
        is_label_map=declares_labels or any(names),  # Workbench gives any volume a table with just the background
        label_names=names,
        format_name="nifti" if is_nifti else "analyze",
        header=source_header,
        grid_header=source_header if is_nifti else None,
    )
    return volume, dtype


def _read_analyze_affine(header: Any, header_path: str, snapshot: InputSnapshot) -> Any:
    """Return SPM's affine: from a .mat file next to `header_path`, or else from the origin in `header`."""
    for suffix in (".mat", ".MAT", ".mat.gz"):
        mat_path = paths.resolve_sibling(header_path, Location(header_path).stem + suffix)
        if not registry.is_file(mat_path):
            if not paths.is_url(mat_path):
                snapshot.add_file(mat_path)
            continue
        with InputFile(mat_path, may_be_gzip=True) as mat_file:
            snapshot.add_file(mat_path, mat_file.state)
            content = mat_file.stream.read(_MAX_MAT_BYTES)
        if b"\0" not in content[:256]:
            break  # text, such as a matrix from FSL's flirt, which does not describe this file's grid
        # From memory, since nibabel would derive the .mat's name and compression from the header's.
        contents = {"header": header.binaryblock, "image": b"", "mat": content}
        file_map = {part: FileHolder(fileobj=io.BytesIO(data)) for part, data in contents.items()}
        with add_error_context(mat_path, "read the SPM affine in it (this needs scipy)"):
            return Spm2AnalyzeImage.from_file_map(file_map).affine
    return header.get_best_affine()


def _build_axes(header: Any, rank: int, affine: Any, is_nifti: bool) -> list[Axis]:
    units = int(header["xyzt_units"]) if is_nifti else 0
    axes = []
    for position, name in enumerate("xyztcvw"[:rank]):
        spacing = abs(float(header["pixdim"][position + 1]))
        unit = None
        origin = None
        if position < 3:
            unit = _get_unit(units & SPACE_BITS, SPACE_UNITS) or "mm"
            if affine is not None:
                spacing = float(np.linalg.norm(affine[:3, position]))
                origin = compute_axis_origins(affine)[position]
        elif name == "t":
            offset = float(header["toffset"]) if is_nifti else 0.0
            unit = _get_unit(units & TIME_BITS, TIME_UNITS)
            origin = offset if math.isfinite(offset) else 0.0
        axes.append(Axis(name=name, spacing=spacing or None, unit=unit, origin=origin) if position < 4 else Axis(name))
    return axes


def _get_unit(code: int, unit_by_code: Mapping[int, str]) -> str | None:
    """Return the unit for one part of xyzt_units, or None if `code` is 0, which means unspecified."""
    if code and code not in unit_by_code:
        expected = ", ".join(f"{known_code} ({unit})" for known_code, unit in unit_by_code.items())
        raise PoolError(
            f"has unit code {code} in xyzt_units, expected 0 or one of {expected}; "
            "correct it with nifti_tool -mod_hdr -mod_field xyzt_units"
        )
    return unit_by_code.get(code)


def _get_scaling(header: Any, is_nifti: bool) -> Scaling | None:
    slope, intercept = (header["scl_slope"], header["scl_inter"]) if is_nifti else header.get_slope_inter()
    if not slope or not math.isfinite(slope):
        return None
    scaling = Scaling(float(slope), float(intercept) if intercept and math.isfinite(intercept) else 0.0)
    return None if scaling == (1, 0) else scaling
