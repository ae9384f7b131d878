"""Reads and writes MRC and CCP4 maps and their geometry.

Programs disagree on what positions a map. CCP4 and Coot use the start indices, IMOD uses the origin, and ChimeraX
uses the origin unless that is zero. An output sets the fields so that it overlays its source in each of them.
"""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple, Self

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats import raw
from poolcli.formats.adapters import SourceAdapter
from poolcli.formats.base import BlockEncoder, SinkRequest, Source
from poolcli.formats.locations import Location, Output
from poolcli.formats.metadata import affines
from poolcli.formats.metadata.attributes import RECORD_KEY, STAMP_KEY
from poolcli.formats.mrc import header
from poolcli.formats.mrc.header import (
    HEADER_BYTES,
    MODE_BY_DTYPE,
    RGB_MODE,
    Grid,
    MrcHeader,
    MrcVolume,
    PixelMapping,
    get_world_indices,
    has_top_down_rows,
    parse_grid,
)
from poolcli.formats.raw import RawArrayLayout
from poolcli.model.boxes import Array, Box, DType, get_box_shape, make_full_box
from poolcli.model.volume import SPATIAL_AXIS_NAMES, Axis, VolumeMetadata
from poolcli.options.parsing import MILLIMETERS_PER_UNIT
from poolcli.storage import codecs
from poolcli.storage.inputs import InputFile, InputSnapshot

_INDEX_TOLERANCE = 1e-3  # in voxels
_ROTATION_TOLERANCE = 1e-6  # of a direction cosine
_MAX_INT32 = 2**31 - 1

_MAX_EXTENDED_HEADER_BYTES = 2**24  # a larger one is skipped

_LABEL_BYTES = 80
_MAX_LABEL_COUNT = 10
_TILT_AXIS_LABEL_STARTS = (b"Tilt axis angle", b"TiltAxisAngle")  # SerialEM's and FEI's, which IMOD reads
_MACHINE_STAMPS = {"<": (0x44, 0x44, 0, 0), ">": (0x11, 0x11, 0, 0)}
_UNDETERMINED_STATISTICS = (0, -1, -2, -1)  # DMIN, DMAX, DMEAN and RMS
_MAX_SPACE_GROUP = 230
_CCP4_SETTING_STRIDE = 1000  # CCP4 adds multiples of this to a space group for its nonstandard settings
_MAX_CCP4_SPACE_GROUP = 9999


class OutputGeometry(NamedTuple):
    """The values of the header's geometry fields. Lengths are in angstroms, in the order X, Y, Z."""

    spacings: Array
    sampling: Array
    cell_angles: Array
    start_indices: Array
    origin: Array
    rotation_label: bytes | None


def compute_geometry(
    volume: VolumeMetadata, axes: Sequence[Axis | None], lengths: Sequence[int], is_ccp4: bool
) -> OutputGeometry:
    """Return the geometry of `volume`, whose columns, rows and sections run along `axes`.

    An axis is None if the volume has no such axis. `lengths` are the default MX, MY and MZ. With `is_ccp4`, start
    indices are set even if the grid does not come from an MRC file.
    """
    source = volume.header if isinstance(volume.header, MrcHeader) else None
    reference = volume.grid_header if isinstance(volume.grid_header, MrcHeader) else source
    spacings, origin = _compute_axis_geometry(volume, axes, source)
    directions = np.eye(3)
    rotation_label = None
    if volume.affine is not None and volume.has_explicit_axis_names and len(volume.spatial_axes) > 1:
        rotation = reference.grid.rotation if reference else np.eye(3)
        edges = rotation.T @ volume.affine[:3, :3]
        edges /= np.linalg.norm(edges, axis=0)
        if abs(np.tril(edges, -1)).max() < _ROTATION_TOLERANCE and (np.diag(edges) > 0).all():
            directions = np.triu(edges)
            origin = volume.affine[:3, 3] * _get_angstroms_per_unit(volume.axes[volume.spatial_axes[0]])
            if axes[2] and len(volume.spatial_axes) == 2:
                origin += directions[:, 2] * spacings[2] * axes[2].shift / axes[2].scale
            match = header.find_rotation_label(reference.fields) if reference else None
            rotation_label = match[0] if match else None
    x_edge, y_edge, z_edge = directions.T
    steps = directions * np.where(spacings, spacings, 1)
    start_indices, origin = _compute_start_indices(steps, origin, reference, is_ccp4)
    return OutputGeometry(
        spacings=spacings,
        sampling=_compute_sampling(volume, spacings, lengths),
        cell_angles=np.degrees(np.arccos([y_edge @ z_edge, x_edge @ z_edge, x_edge @ y_edge])),
        start_indices=start_indices,
        origin=origin,
        rotation_label=rotation_label,
    )


def _get_angstroms_per_unit(axis: Axis) -> float:
    """Return the factor from the unit of `axis` to angstroms. A spacing with no unit of length is written as it is."""
    return (
        MILLIMETERS_PER_UNIT.get(axis.unit or "", MILLIMETERS_PER_UNIT["angstrom"]) / MILLIMETERS_PER_UNIT["angstrom"]
    )


def _compute_axis_geometry(
    volume: VolumeMetadata, axes: Sequence[Axis | None], source: MrcHeader | None
) -> tuple[Array, Array]:
    """Return the spacing and the origin along each of `axes`.

    Where the volume has no spacing, such as between the images of a stack, those of `source` are moved with the axis.
    """
    spacings = np.zeros(3)
    origin = np.zeros(3)
    space_rank = len(volume.spatial_axes)
    is_moved = any(axis.scale != 1 or axis.shift for axis in axes if axis)
    for index, optional_axis in enumerate(axes):
        axis = optional_axis or Axis(shift=_get_first_section(source) if index == 2 else 0)
        if index < space_rank and axis.spacing:
            spacings[index] = abs(axis.spacing) * _get_angstroms_per_unit(axis)
            origin[index] = (axis.origin or 0) * _get_angstroms_per_unit(axis)
        elif source:
            # Viewers take a missing spacing as 1, so a moved grid overlays its source only with an explicit one.
            source_spacing = source.grid.spacings[index] or source.grid.spacings[0] or float(is_moved)
            spacings[index] = source_spacing * axis.scale
            origin[index] = source.grid.origin[index] + source_spacing * axis.shift
        elif index >= space_rank:
            spacings[index] = spacings[0]  # ChimeraX ignores the cell if one of its lengths is 0
    return spacings, origin


def _get_first_section(source: MrcHeader | None) -> int:
    """Return the index along Z of the first section that is selected from `source`."""
    if source is None or header.get_world_indices(source.fields)[2] != 2:
        return 0
    section_ranges = source.get_section_ranges()
    return section_ranges[-1].start if section_ranges else 0


def _compute_start_indices(
    steps: Array, origin: Array, reference: MrcHeader | None, is_ccp4: bool
) -> tuple[Array, Array]:
    """Return the start indices and the origin field for a grid whose voxel 0 is at `origin`.

    `steps` has one voxel's step along each axis as a column. `reference` is the header that the output must overlay.
    """
    no_start_indices = np.zeros(3, int)
    uses_start_indices = reference is not None and bool(reference.grid.start_indices.any())
    uses_origin = reference is not None and bool(reference.grid.explicit_origin.any())
    if (reference is None and not is_ccp4) or (uses_origin and not uses_start_indices):
        return no_start_indices, origin
    position = origin - reference.grid.origin + reference.grid.start_position if reference else origin
    exact_indices = np.linalg.solve(steps, position)
    if not (abs(exact_indices) < _MAX_INT32).all():
        return no_start_indices, origin
    start_indices = np.rint(exact_indices).astype(int)
    is_exact = abs(exact_indices - start_indices).max() < _INDEX_TOLERANCE
    return start_indices, np.zeros(3) if uses_start_indices and not uses_origin and is_exact else origin


def _compute_sampling(volume: VolumeMetadata, spacings: Array, lengths: Sequence[int]) -> Array:
    """Return MX, MY and MZ: those that keep a crystallographic unit cell if `spacings` divide it, or else `lengths`."""
    reference = volume.grid_header
    if not isinstance(reference, MrcHeader) or len(volume.shape) != 3 or len(volume.spatial_axes) != 3:
        return np.array(lengths)
    has_unit_cell = reference.fields["ispg"] > header.VOLUME_GROUP or reference.grid.start_indices.any()
    if not has_unit_cell or header.is_volume_stack(reference.fields) or not spacings.all():
        return np.array(lengths)
    exact_sampling = np.array(reference.fields["cella"].tolist()) / spacings
    sampling = np.rint(exact_sampling)
    is_valid = (abs(exact_sampling - sampling) < _INDEX_TOLERANCE) & (sampling >= 1) & (sampling < _MAX_INT32)
    return sampling.astype(int) if is_valid.all() else np.array(lengths)


class _NibbleView(SourceAdapter):
    """Unpacks rows of 4-bit values, in which the low nibble of a byte comes first."""

    def __init__(self, inner: Source, column_count: int) -> None:
        super().__init__(inner, replace(inner.volume, shape=(*inner.volume.shape[:-1], column_count)), column_count)
        self.read_bytes_per_voxel = 2
        self.chunks = (*[1] * (len(self.volume.shape) - 1), column_count) if inner.is_sequential else None

    def read_box(self, box: Box, out: Array) -> None:
        columns = box[-1]
        packed_box = (*box[:-1], range(columns.start // 2, (columns.stop + 1) // 2))
        packed = np.empty(get_box_shape(packed_box), np.uint8)
        self.inner.read_box(packed_box, packed)
        unpacked = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
        out[...] = unpacked[..., columns.start % 2 :][..., : len(columns)]


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open the MRC file at `location`, which may be gzipped."""
    raw.validate_no_dataset(location, "an MRC file")
    if location.suffix == ".rec" and any(os.path.exists(location.path[:-3] + suffix) for suffix in ("par", "PAR")):
        raise PoolError("is Philips PAR/REC, which is not read; convert it with dcm2niix")
    with ExitStack() as on_failure, codecs.translate_inflate_errors(), np.errstate(all="ignore"):
        input_file = on_failure.enter_context(InputFile(location.path, may_be_gzip=location.suffix.endswith(".gz")))
        block = input_file.stream.read(HEADER_BYTES)
        byte_order = header.detect_byte_order(block)
        fields = header.parse_fields(block, byte_order)
        header.validate_fields(fields)
        extended_header = _read_extended_header(input_file, int(fields["nsymbt"]))
        dtype = _get_dtype(fields).newbyteorder(byte_order)  # type: ignore[arg-type]
        volume = _build_volume(fields, byte_order, extended_header, dtype)
        column_count = volume.shape[-1]
        if _has_nibbles(fields):
            volume = replace(volume, shape=(*volume.shape[:-1], (column_count + 1) // 2))
        source = raw.make_raw_array_source(
            location, volume, snapshot, dtype, HEADER_BYTES + int(fields["nsymbt"]), input_file
        )
        source.resident_bytes += len(extended_header)
        on_failure.pop_all()
        return _NibbleView(source, column_count) if _has_nibbles(fields) else source


def _read_extended_header(input_file: InputFile, byte_count: int) -> bytes:
    """Return the extended header, or no bytes if it is too large. Leave a gzip stream at the first voxel."""
    if HEADER_BYTES + byte_count > input_file.state.size * input_file.max_compression_ratio:
        raise PoolError(
            f"is truncated or corrupt: NSYMBT is {byte_count:,}, more bytes than the file holds; copy it again"
        )
    if byte_count <= _MAX_EXTENDED_HEADER_BYTES:
        return bytes(input_file.stream.read(byte_count))
    if input_file.is_gzip:
        codecs.skip_bytes(input_file.stream, byte_count)
    return b""


def _has_nibbles(fields: Any) -> bool:
    """Return whether each byte holds two voxels: in mode 101, or in mode 0 as SerialEM and IMOD mark it."""
    if fields["mode"] != 0:
        return bool(fields["mode"] == header.NIBBLE_MODE)
    labels = header.get_labels(fields)
    has_flag = bool((header.get_imod_flags(fields) or 0) & header.IMOD_PACKED_NIBBLES)
    return has_flag or (len(labels) == 1 and b"4 bits packed" in labels[0])


def _get_dtype(fields: Any) -> DType:
    """Return the voxel type. Mode 0 is signed in MRC2014, but many programs write unsigned bytes."""
    if fields["mode"] != 0:
        return np.dtype(header.DTYPE_BY_MODE[int(fields["mode"])])
    imod_flags = header.get_imod_flags(fields)
    if _has_nibbles(fields):
        is_signed = False
    elif imod_flags is not None:
        is_signed = bool(imod_flags & header.IMOD_SIGNED_BYTES)
    elif fields["dmin"] < 0:
        is_signed = True
    else:
        is_signed = not (127 < fields["dmax"] <= 255 or header.has_legacy_layout(fields))
    return np.dtype(np.int8 if is_signed else np.uint8)


def _get_section_axes(fields: Any) -> dict[str, int]:
    """Return the name and length of each axis that enumerates sections, slowest first."""
    section_count = int(fields["nz"])
    if header.is_image_stack(fields):
        return {"t": section_count} if section_count > 1 else {}
    name = SPATIAL_AXIS_NAMES[header.get_world_indices(fields)[2]]
    if not header.is_volume_stack(fields):
        return {name: section_count}
    depth = int(fields["mz"])
    if depth < 1 or section_count % depth:
        raise PoolError(
            f"is a volume stack (ISPG {fields['ispg']}) with MZ {depth}, expected a divisor of NZ {section_count}; "
            "correct MZ or ISPG with IMOD's alterheader"
        )
    return {"t": section_count // depth, name: depth}


def _build_volume(fields: Any, byte_order: str, extended_header: bytes, dtype: DType) -> VolumeMetadata:
    """Return the volume that the header describes."""
    column_name, row_name, _ = (SPATIAL_AXIS_NAMES[index] for index in get_world_indices(fields))
    section_axes = _get_section_axes(fields)
    column_count = int(fields["nx"])
    if fields["mode"] == 0 and _has_nibbles(fields):
        column_count *= 2
    lengths = section_axes | {row_name: int(fields["ny"]), column_name: column_count}
    is_rgb = bool(fields["mode"] == RGB_MODE)
    if is_rgb:
        lengths["c"] = 3
    shape = tuple(lengths.values())
    grid = parse_grid(fields)
    header = MrcHeader(fields, byte_order, grid, extended_header, shape, len(section_axes), make_full_box(shape))
    volume = affines.assign_named_axes(MrcVolume.from_shape(shape, dtype), list(lengths))
    if list(section_axes) == ["t"] and grid.spacings[2]:
        section_axis = Axis("z", float(grid.spacings[2]), "angstrom", float(grid.origin[2]))
        volume = replace(volume, section_axis=section_axis)
    return replace(
        _apply_grid(volume, grid),
        format_name="mrc",
        has_color_axis=is_rgb,
        is_y_up=not has_top_down_rows(fields),
        header=header,
        grid_header=header,
    )


def _apply_grid(volume: VolumeMetadata, grid: Grid) -> VolumeMetadata:
    """Return `volume` with the spacing and origin of `grid`, and with an affine if that is skewed or rotated."""
    space_rank = len(volume.spatial_axes)
    directions = (grid.rotation @ grid.cell_directions)[:, :space_rank]
    spacings = grid.spacings[:space_rank]
    if spacings.all() and not np.array_equal(directions, np.eye(3, space_rank)):
        return affines.apply_affine(volume, affines.build_affine((directions * spacings).T, grid.origin), "angstrom")
    for name, spacing, origin in zip(SPATIAL_AXIS_NAMES, grid.spacings.tolist(), grid.origin.tolist(), strict=True):
        axis = volume.find_named_axis(name)
        if axis is not None and spacing:
            volume = volume.replace_axis(axis, Axis(name, spacing, "angstrom", origin))
    return volume


class _Statistics(NamedTuple):
    """Running statistics of the voxels, from which viewers set their display range."""

    voxel_count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    total: float = 0.0
    squared_total: float = 0.0

    def merge(self, other: Self) -> Self:
        """Return the statistics of both sets of voxels."""
        return type(self)(
            self.voxel_count + other.voxel_count,
            float(np.minimum(self.minimum, other.minimum)),
            float(np.maximum(self.maximum, other.maximum)),
            self.total + other.total,
            self.squared_total + other.squared_total,
        )


def _write_and_measure(write_box: BlockEncoder, box: Box, values: Array) -> _Statistics:
    """Write `values` to `box`, and return their statistics."""
    write_box(box, values)
    flat = values.ravel("K")
    with np.errstate(all="ignore"):
        total = flat.sum(dtype=float)
        squared_total = np.einsum("i,i", flat, flat, dtype=float)
    return _Statistics(flat.size, float(flat.min()), float(flat.max()), float(total), float(squared_total))


class MrcSink(raw.RawArraySink):
    """Writes an image, an image stack, a volume or a volume stack, with sections along z."""

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        volume.validate_even_spacing("MRC")
        self._source = volume.header if isinstance(volume.header, MrcHeader) else None
        self._is_rgb = self._source is not None and volume.is_rgb8
        color_axes = [len(volume.shape) - 1] if self._is_rgb else []
        other_axes = affines.select_nonspatial_axes(volume, 1 + len(color_axes), "MRC")
        stack_axes = [axis for axis in other_axes if axis not in color_axes]
        space_axes = affines.get_column_row_slice_axes(volume)[::-1]
        axes: list[int | None] = [*stack_axes, *[None] * (2 - len(space_axes)), *space_axes]
        self._is_volume = len(space_axes) == 3
        self._is_volume_stack = len(axes) == 4
        # Of the columns, the rows and the sections.
        self._grid_axes = [None if axis is None else volume.axes[axis] for axis in [*axes[::-1], None][:3]]
        self._section_axes = [axis for axis in axes[:-2] if axis is not None]
        # Records in the extended header have the byte order of the file, and not all their layouts are known.
        self._byte_order = self._source.byte_order if self._source and self._source.extended_header else "<"
        dtype = volume.dtype if self._is_rgb else raw.choose_stored_dtype(volume.dtype, MODE_BY_DTYPE, "MRC")
        dtype = dtype.newbyteorder(self._byte_order)  # type: ignore[arg-type]
        super().__init__(
            output, volume, affines.complete_storage_order(volume, [*axes, *color_axes]), request, dtype, None
        )
        self.axes = [*axes, *color_axes]
        self.resident_bytes += 2 * len(self._source.extended_header) if self._source else 0
        self._statistics = _Statistics()
        self._block = bytearray(HEADER_BYTES)

    def encode_header(self, stamp: str | None) -> bytes:
        fields = header.parse_fields(self._block, self._byte_order)
        *section_shape, fields["ny"], fields["nx"] = self.shape[:-1] if self._is_rgb else self.shape
        fields["nz"] = math.prod(section_shape)
        fields["mode"] = header.RGB_MODE if self._is_rgb else MODE_BY_DTYPE[self.dtype.name]
        fields["mapc"], fields["mapr"], fields["maps"] = 1, 2, 3
        fields["nversion"] = header.LATEST_VERSION
        fields["map"] = b"MAP "
        fields["machst"] = _MACHINE_STAMPS[self._byte_order]
        lengths = [int(fields["nx"]), int(fields["ny"]), section_shape[-1] if self._is_volume else 1]
        with np.errstate(all="ignore"):
            geometry = compute_geometry(self.volume, self._grid_axes, lengths, is_ccp4=self.location.suffix == ".map")
            _set_geometry(fields, geometry)
            fields["ispg"] = self._get_space_group(fields)
            extended_bytes = self._copy_source_metadata(fields, self._source, geometry) if self._source else b""
        labels = self._build_labels(stamp, geometry)
        fields["nlabl"] = len(labels)
        fields["label"][: len(labels)] = labels
        return bytes(self._block) + extended_bytes

    def _has_source_cell(self, fields: Any) -> bool:
        """Return whether `fields` describe one volume in the unit cell of the source."""
        if self._source is None or not self._is_volume or self._is_volume_stack:
            return False
        source_fields = self._source.fields
        return all(np.allclose(fields[name].tolist(), source_fields[name].tolist()) for name in ("cella", "cellb"))

    def _get_space_group(self, fields: Any) -> int:
        """Return ISPG. A crystal's space group holds only in its own unit cell."""
        if not self._is_volume:
            return header.IMAGE_STACK_GROUP
        source_group = int(self._source.fields["ispg"]) if self._source else header.VOLUME_GROUP
        if self._is_volume_stack:
            return header.VOLUME_STACK_GROUP_OFFSET + header.VOLUME_GROUP
        is_crystallographic = (
            0 < source_group <= _MAX_CCP4_SPACE_GROUP and 0 < source_group % _CCP4_SETTING_STRIDE <= _MAX_SPACE_GROUP
        )
        return source_group if is_crystallographic and self._has_source_cell(fields) else header.VOLUME_GROUP

    def _copy_source_metadata(self, fields: Any, source: MrcHeader, geometry: OutputGeometry) -> bytes:
        """Copy the fields of `source` that still apply to `fields`, and return the extended header."""
        imod_flags = header.get_imod_flags(source.fields)
        if imod_flags is not None:
            fields["imod_stamp"] = header.IMOD_STAMP
            fields["imod_flags"] = imod_flags & header.IMOD_CTF_CORRECTED
            fields["imod_flags"] |= header.IMOD_SIGNED_BYTES | header.IMOD_STANDARD_ORIGIN
            fields["imod_tilt_angles"] = source.fields["imod_tilt_angles"]
        if header.has_top_down_rows(source.fields):  # IMOD must flip the output as it flips the source
            fields["exttyp"] = source.fields["exttyp"]
            fields["nversion"] = header.FIRST_VERSION
        if header.has_symmetry_operators(source):
            extended_bytes = source.extended_header if self._has_source_cell(fields) else b""
        elif self._has_source_sections(source):
            extended_bytes = header.update_records(source, self._get_pixel_mappings(source, geometry))
        else:
            extended_bytes = b""
        if extended_bytes:
            fields["nsymbt"] = len(extended_bytes)
            fields["exttyp"] = header.get_type(source)
            fields["nint"] = 0 if header.is_legacy_fei(source) else source.fields["nint"]
            fields["nreal"] = source.fields["nreal"]
        return extended_bytes

    def _has_source_sections(self, source: MrcHeader) -> bool:
        """Return whether each section of the output is derived from one selected section of `source`."""
        section_ranges = source.get_section_ranges()
        if section_ranges is None or header.get_world_indices(source.fields)[2] != 2:
            return False
        section_axes = [self.volume.axes[axis] for axis in self._section_axes]
        section_count = math.prod(self.volume.shape[axis] for axis in self._section_axes)
        is_pooled = any(axis.is_pooled for axis in section_axes)
        return not is_pooled and section_count == math.prod(map(len, section_ranges))

    def _get_pixel_mappings(self, source: MrcHeader, geometry: OutputGeometry) -> list[PixelMapping]:
        """Return how the output's pixels relate to those of `source`, along X and Y."""
        mappings = []
        for index, optional_axis in enumerate(self._grid_axes[:2]):
            axis = optional_axis or Axis()
            spacing = float(geometry.spacings[index])
            is_scaled = not axis.spacing or math.isclose(spacing, source.grid.spacings[index] * axis.scale)
            mappings.append(PixelMapping(axis.scale, axis.shift, None if is_scaled else spacing))
        return mappings

    def _build_labels(self, stamp: str | None, geometry: OutputGeometry) -> list[bytes]:
        """Return the labels: the stamp, the options, and those that viewers read. Others may hold paths and dates."""
        source_labels = header.get_labels(self._source.fields) if self._source else []
        # Only the angle is kept, since the text after it gives the source's binning.
        tilt_axis_labels = [label for label in source_labels if label.lstrip().startswith(_TILT_AXIS_LABEL_STARTS)]
        viewer_labels = [label.partition(b",")[0].partition(b"Binning")[0] for label in tilt_axis_labels[:1]]
        viewer_labels += [geometry.rotation_label] if geometry.rotation_label else []
        record = f"{RECORD_KEY} {self.request.record}".encode()
        labels = [f"{STAMP_KEY} {stamp}".encode()] if stamp else []
        labels += [record[offset : offset + _LABEL_BYTES] for offset in range(0, len(record), _LABEL_BYTES)]
        return labels[: _MAX_LABEL_COUNT - len(viewer_labels)] + viewer_labels

    def start_output(self, fill: Array | None) -> BlockEncoder:
        return partial(_write_and_measure, super().start_output(fill))

    def write_encoded(self, encoded: _Statistics) -> None:
        self._statistics = self._statistics.merge(encoded)

    def update_header(self, file: IO[bytes], layout: RawArrayLayout) -> None:
        voxel_count = math.prod(self.shape)
        statistics = self._statistics
        if statistics.voxel_count < voxel_count:  # a sparse input leaves zeros unwritten
            statistics = statistics.merge(_Statistics(minimum=0, maximum=0))
        mean = statistics.total / voxel_count
        variance = max(statistics.squared_total / voxel_count - mean * mean, 0)
        values = (statistics.minimum, statistics.maximum, mean, math.sqrt(variance))
        fields = header.parse_fields(self._block, self._byte_order)
        fields["dmin"], fields["dmax"], fields["dmean"], fields["rms"] = (
            values if np.isfinite(values).all() else _UNDETERMINED_STATISTICS
        )
        file.seek(0)
        file.write(self._block)

    def read_stamp(self) -> str | None:
        with InputFile(self.location.path) as input_file:
            first_label = header.parse_fields(input_file.stream.read(HEADER_BYTES), "<")["label"][0]
        return str(first_label.decode().removeprefix(f"{STAMP_KEY} "))


def _set_geometry(fields: Any, geometry: OutputGeometry) -> None:
    """Store `geometry` in the header `fields`."""
    for index in range(3):
        fields[header.START_FIELDS[index]] = geometry.start_indices[index]
        fields[header.SAMPLING_FIELDS[index]] = geometry.sampling[index]
    fields["cella"] = tuple(geometry.spacings * geometry.sampling)
    fields["cellb"] = tuple(geometry.cell_angles)
    fields["origin"] = tuple(geometry.origin)


make_sink = MrcSink
