"""Writes .nii, .nii.gz and .nii.zst."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from poolcli.errors import PoolError
from poolcli.formats import raw
from poolcli.formats.base import SinkRequest
from poolcli.formats.locations import Output
from poolcli.formats.metadata import affines
from poolcli.formats.nifti import source
from poolcli.formats.nifti.source import (
    ALIGNED,
    COLOR_TYPES,
    LABEL_INTENTS,
    TIME_BITS,
    NiftiHeader,
    get_file_axes,
    read_header,
)
from poolcli.model.volume import NiftiTransform, VolumeMetadata
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, SECONDS_PER_UNIT
from poolcli.storage.inputs import InputFile

_STATISTICAL_INTENTS = range(2, 25)
_MAX_RANK = 7
_MAX_NIFTI_1_LENGTH = 32767
_UNIT_CODES = {name: code for code, name in (source.SPACE_UNITS | source.TIME_UNITS).items()}
_GRID_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
# Converters from DICOM may store a patient identifier in db_name, which NIfTI does not use.
_UNCOPIED_FIELDS = {"sizeof_hdr", "magic", "eol_check", "dim", "db_name"}
_VALUE_DEPENDENT_FIELDS = {
    *("cal_min", "cal_max", "glmin", "glmax"),
    *("slice_code", "slice_start", "slice_end", "slice_duration"),
}
_WIDER_DTYPES = {"bool": "uint8", "float16": "float32"}  # NIfTI lacks these


class NiftiSink(raw.RawArraySink):
    """Writes a .nii in any order of boxes, or a compressed one sequentially."""

    compresses_header = True

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        self._color_axis = len(volume.shape) - 1 if volume.is_rgb8 else None  # the axis within one RGB voxel
        axes = get_file_axes(volume, self._color_axis)
        if len(axes) > _MAX_RANK:
            raise PoolError(f"NIfTI holds at most {_MAX_RANK} axes, not {len(axes)}; write .h5 or .npy")
        volume.validate_even_spacing("NIfTI")
        # Coordinates such as latitudes are written with NIfTI's code for an unknown unit.
        if not any(volume.axes[axis].coordinates for axis in volume.spatial_axes):
            affines.validate_length_units(volume)
        order = affines.complete_storage_order(volume, [*reversed(axes), self._color_axis])
        dtype = np.dtype(_WIDER_DTYPES.get(volume.dtype.name, volume.dtype.name))
        super().__init__(output, volume, order, request, dtype, output.location.implied_codec)
        self.axes = axes

    def encode_header(self, stamp: str | None) -> bytes:
        volume = self.volume
        axes = self.axes
        source_header = volume.header if isinstance(volume.header, NiftiHeader) else None
        is_from_nifti_2 = source_header and isinstance(source_header.fields, Nifti2Header)
        is_nifti_2 = max(self.shape) > _MAX_NIFTI_1_LENGTH or is_from_nifti_2
        header: Any = Nifti2Header() if is_nifti_2 else Nifti1Header()
        if source_header:
            for name in set(source_header.fields.keys()) & set(header.keys()) - _UNCOPIED_FIELDS:
                header[name] = source_header.fields[name]
        header["dim"] = [len(axes), *self.shape, *[1] * (_MAX_RANK - len(axes))]
        header.set_data_dtype(self.dtype)
        if self._color_axis is not None:
            channels = volume.shape[self._color_axis]
            header["datatype"] = next(code for code, count in COLOR_TYPES.items() if count == channels)
            header["bitpix"] = 8 * channels
        header["scl_slope"], header["scl_inter"] = volume.scaling or (1, 0)
        with np.errstate(all="ignore"):
            if isinstance(volume.grid_header, NiftiHeader):
                _copy_grid(header, volume, volume.grid_header.fields)
            else:
                _set_grid(header, volume)
            _set_other_axes(header, volume, axes, has_source_pixdim=source_header is not None)
        _clear_stale_fields(header, volume)
        kept_extensions = source.select_extensions(source_header.extensions if source_header else [], volume)
        record_extensions = source.build_record_extensions(self.request.record, stamp)
        encoded = source.encode_extensions(kept_extensions + record_extensions)
        header["vox_offset"] = header.sizeof_hdr + len(encoded)
        return bytes(header.binaryblock) + encoded

    def read_stamp(self) -> str | None:
        with InputFile(self.location.path, may_be_gzip=True, may_be_zstd=True) as input_file:
            _, gap, _ = read_header(input_file.stream)
        return source.find_stamp(gap.extensions)


def _copy_grid(header: Any, volume: VolumeMetadata, grid: Any) -> None:
    """Set the grid of `volume` from the NIfTI header `grid`. The quaternion is copied, to avoid rounding it."""
    for name in _GRID_FIELDS:
        header[name] = grid[name]
    unit_code = int(grid["xyzt_units"]) & ~TIME_BITS
    if not unit_code and volume.grid_header is not volume.header:
        unit_code = _UNIT_CODES["mm"]
    header["xyzt_units"] = int(header["xyzt_units"]) & TIME_BITS | unit_code
    header["pixdim"][:4] = grid["pixdim"][:4].astype(float) * [1, *np.diag(volume.compute_source_transform())[:3]]
    for name, (_, matrix) in (volume.compute_nifti_transforms() or {}).items():
        for row, letter in enumerate("xyz"):
            if name == "qform":
                header[f"qoffset_{letter}"] = matrix[row, 3]
            else:
                header[f"srow_{letter}"] = matrix[row]


def _set_grid(header: Any, volume: VolumeMetadata) -> None:
    """Set the transforms, spacing and spatial unit in `header` for a `volume` whose grid is not from NIfTI."""
    for name in _GRID_FIELDS:
        header[name] = 0
    spatial_axes = [volume.axes[axis] for axis in volume.world_axes]
    unit, factors = _choose_common_unit([axis.unit for axis in spatial_axes if axis.spacing])
    spacings = [axis.spacing * factors[axis.unit] if axis.spacing else axis.scale for axis in spatial_axes]
    forms = volume.compute_nifti_transforms()
    if forms is None and volume.affine is not None:
        forms = {
            "sform": NiftiTransform(ALIGNED, np.diag([*[factors.get(spatial_axes[0].unit, 1)] * 3, 1]) @ volume.affine)
        }
    elif forms is None and any(axis.spacing for axis in spatial_axes):
        affine = np.diag([*spacings, *[1.0] * (4 - len(spatial_axes))])
        for row, axis in enumerate(spatial_axes):
            affine[row, 3] = (axis.origin or 0) * factors[axis.unit] if axis.spacing else axis.shift
        forms = {"qform": NiftiTransform(ALIGNED, affine), "sform": NiftiTransform(ALIGNED, affine)}
    thickness = np.ones(3)  # the spacing of the spatial axes that the volume lacks
    if volume.affine is not None:
        thickness = np.linalg.norm(volume.affine[:3, :3], axis=0) * factors.get(spatial_axes[0].unit, 1)
    header["pixdim"][:4] = 1, *np.abs(spacings), *thickness[len(spatial_axes) :]
    for name, (code, matrix) in (forms or {}).items():
        set_transform = header.set_qform if name == "qform" else header.set_sform
        set_transform(matrix, code)
    header["xyzt_units"] = int(header["xyzt_units"]) & TIME_BITS | _UNIT_CODES.get(unit or "", 0)


def _set_other_axes(header: Any, volume: VolumeMetadata, axes: Sequence[int | None], has_source_pixdim: bool) -> None:
    """Set pixdim for time and later axes. With `has_source_pixdim`, `header` has the source's values."""
    for position, axis in enumerate(axes[3:], 4):
        if has_source_pixdim and axis is not None:
            header["pixdim"][position] = float(header["pixdim"][position]) * volume.axes[axis].scale
    time_axis = volume.find_named_axis("t")
    if time_axis is None or (time_axis not in axes and not has_source_pixdim):
        return
    time = volume.axes[time_axis]
    unit = time.unit or ""
    factor = 1.0
    if unit in SECONDS_PER_UNIT and unit not in _UNIT_CODES:
        factor = SECONDS_PER_UNIT[unit]
        unit = "s"
    header["toffset"] = (time.origin or 0) * factor
    if time_axis in axes and (time.spacing or not has_source_pixdim):
        header["pixdim"][4] = 0 if time.is_uneven else (time.spacing or time.scale) * factor
        code = _UNIT_CODES[unit] if time.spacing and unit in source.TIME_UNITS.values() else 0
        header["xyzt_units"] = int(header["xyzt_units"]) & ~TIME_BITS | code


def _choose_common_unit(units: list[str | None]) -> tuple[str | None, dict[str | None, float]]:
    """Return one unit that NIfTI supports, and the factor from each of `units` to it."""
    if not units or not all(unit in MILLIMETERS_PER_UNIT for unit in units):
        return None, dict.fromkeys(units, 1.0)
    millimeters_by_unit = {unit: MILLIMETERS_PER_UNIT[unit or ""] for unit in units}
    min_size = min(millimeters_by_unit.values())
    common_unit = "um" if min_size < 1 else "m" if min_size >= 1000 else "mm"
    return common_unit, {unit: size / MILLIMETERS_PER_UNIT[common_unit] for unit, size in millimeters_by_unit.items()}


def _clear_stale_fields(header: Any, volume: VolumeMetadata) -> None:
    """Reset the fields of `header` that were copied from the source and do not apply to `volume`."""
    intent = int(header["intent_code"])
    if volume.is_changed:
        for name in _VALUE_DEPENDENT_FIELDS & set(header.keys()):
            header[name] = 0
    if volume.grid_header is not volume.header:  # dim_info refers to axes, which may have moved
        header["dim_info"] = 0
    if (
        volume.value_semantics != "same"
        or (volume.is_changed and intent in _STATISTICAL_INTENTS)
        or (intent in LABEL_INTENTS and not volume.is_label_map)
    ):
        header.set_intent("none")
    if volume.is_label_map and header["intent_code"] not in LABEL_INTENTS:
        header.set_intent("label")


make_sink = NiftiSink
