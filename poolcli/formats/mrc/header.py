"""The main and extended headers of MRC files."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from mrcfile.dtypes import HEADER_DTYPE, get_ext_header_dtype

from poolcli.errors import PoolError
from poolcli.model.boxes import Array, AxisMapping, Box, Shape
from poolcli.model.volume import VolumeMetadata

_FEI_TYPES = (b"FEI1", b"FEI2")
_SYMMETRY_TYPES = (b"CCP4", b"MRCO")
_METRES_PER_ANGSTROM = 1e-10
_SERIALEM_ITEM_BYTES = (2, 6, 4, 2, 2, 4, 2, 4, 2, 4, 2)  # for each bit of NREAL
_SERIALEM_TILT_ANGLE = 1
_SERIALEM_PIECE_COORDINATES = 2
_LEGACY_FEI_COUNTS = ((0, 32), (128, 32))  # NINT and NREAL; some versions store the record's byte count in NINT
_LEGACY_FEI_RECORD_BYTES = 128
_LEGACY_FEI_PIXEL_SIZE_OFFSET = 44

MODE_BY_DTYPE = {"int8": 0, "int16": 1, "uint16": 6, "float16": 12, "float32": 2}
RGB_MODE = 16
NIBBLE_MODE = 101
DTYPE_BY_MODE = {mode: name for name, mode in MODE_BY_DTYPE.items()}
DTYPE_BY_MODE |= {3: "complex64", 4: "complex64", RGB_MODE: "uint8", NIBBLE_MODE: "uint8"}

IMAGE_STACK_GROUP = 0
VOLUME_GROUP = 1
VOLUME_STACK_GROUP_OFFSET = 400  # added to the space group of the volumes
_VOLUME_STACK_GROUPS = range(401, 631)

FIRST_VERSION = 20140
LATEST_VERSION = 20141
# Files from before MRC2014 hold arbitrary bytes in NVERSION, so only these values count as later versions.
_LATER_VERSIONS = range(LATEST_VERSION + 1, 21000)

IMOD_STAMP = 1146047817
IMOD_SIGNED_BYTES = 1
IMOD_STANDARD_ORIGIN = 4
IMOD_PACKED_NIBBLES = 16
IMOD_CTF_CORRECTED = 32

START_FIELDS = ("nxstart", "nystart", "nzstart")
SAMPLING_FIELDS = ("mx", "my", "mz")
_SIZE_FIELDS = ("nx", "ny", "nz")
_AXIS_FIELDS = ("mapc", "mapr", "maps")
_DELTAVISION_ID = -16224
_MACHINE_STAMPS = (b"DD", b"DA", b"\x11\x11")
_ROTATION_LABEL = re.compile(rb"Chimera rotation:" + rb" +(-?\d+\.?\d*)" * 4)

# The type and offset of each field that a dialect puts in bytes that MRC2014 leaves unused or uses otherwise.
_DIALECT_FIELDS: dict[str, Any] = {
    "creator_id": ("i2", 96),
    "skew_flag": ("i4", 96),
    "skew_matrix": (("f4", (3, 3)), 100),
    "skew_translation": (("f4", 3), 136),
    "nint": ("i2", 128),
    "nreal": ("i2", 130),
    "imod_stamp": ("i4", 152),
    "imod_flags": ("i4", 156),
    "imod_tilt_angles": (("f4", 6), 172),
    "legacy_origin_zxy": (("f4", 3), 208),
}
_FIELDS_DTYPE = np.dtype(dict(HEADER_DTYPE.fields) | _DIALECT_FIELDS)  # type: ignore[call-overload]
HEADER_BYTES = _FIELDS_DTYPE.itemsize


class PixelMapping(NamedTuple):
    """Along X or Y, output pixel j is centered on source pixel `scale * j + shift`."""

    scale: float
    shift: float
    spacing_override: float | None  # in angstroms, if the output's spacing is not the source's times `scale`


def get_type(header: MrcHeader) -> bytes:
    """Return EXTTYP. For a file from before MRC2014, infer it from NINT, NREAL and ISPG, or return no bytes."""
    fields = header.fields
    declared_type: bytes = fields["exttyp"].strip()
    if declared_type.isalnum():
        return declared_type
    nint, nreal = get_integers(fields, ("nint", "nreal"))
    serialem_bytes = sum(size for bit, size in enumerate(_SERIALEM_ITEM_BYTES) if nreal >> bit & 1)
    if nint > 0 and nint == serialem_bytes:
        return b"SERI"
    if min(nint, nreal) >= 0 and nint + nreal:
        return b"AGAR"
    return b"" if is_image_stack(fields) else b"CCP4"


def has_symmetry_operators(header: MrcHeader) -> bool:
    """Return whether the extended header holds symmetry operators."""
    return get_type(header) in _SYMMETRY_TYPES and not is_image_stack(header.fields)


def is_legacy_fei(header: MrcHeader) -> bool:
    """Return whether the records are those that FEI's software wrote before MRC2014: 32 floats each."""
    return get_type(header) == b"AGAR" and (header.fields["nint"], header.fields["nreal"]) in _LEGACY_FEI_COUNTS


def _get_record_bytes(header: MrcHeader) -> int:
    """Return the size of one section's record, or 0 if it is unknown."""
    extended_type = get_type(header)
    nint, nreal = get_integers(header.fields, ("nint", "nreal"))
    if extended_type in _FEI_TYPES:
        declared_bytes = int.from_bytes(header.extended_header[:4], "little" if header.byte_order == "<" else "big")
        return declared_bytes or int(get_ext_header_dtype(extended_type).itemsize)
    if is_legacy_fei(header):
        return _LEGACY_FEI_RECORD_BYTES
    return max(0, {b"SERI": nint, b"AGAR": 4 * (nint + nreal)}.get(extended_type, 0))


def update_records(header: MrcHeader, mappings: Sequence[PixelMapping]) -> bytes:
    """Return the records of the selected sections, with their pixel sizes and coordinates on the output's grid.

    `mappings` are those of X and Y. Records of an unknown layout are returned only if every section is selected.
    """
    section_ranges = header.get_section_ranges()
    if section_ranges is None:
        return b""
    section_shape = header.shape[: header.section_rank]
    has_all_sections = tuple(map(len, section_ranges)) == section_shape
    record_bytes = _get_record_bytes(header)
    record_count = len(header.extended_header) // record_bytes if record_bytes else 0
    if not record_count:
        return header.extended_header if has_all_sections else b""
    content = np.frombuffer(header.extended_header, np.uint8).copy()
    records = content[: record_count * record_bytes].reshape(record_count, record_bytes)
    _update_pixel_fields(header, records[: int(header.fields["nz"])], mappings)
    if has_all_sections:
        return content.tobytes()
    if record_count < header.fields["nz"]:
        return b""
    records_by_section = records[: int(header.fields["nz"])].reshape(*section_shape, record_bytes)
    selection = tuple(slice(indices.start, indices.stop) for indices in section_ranges)
    return records_by_section[selection].tobytes()


def _view_field(records: Array, offset: int, dtype: str) -> Array:
    """Return a writable view of one field of `records`, whose rows are bytes. It is empty if they are too short."""
    end = offset + np.dtype(dtype).itemsize
    return records[:, offset:end].view(dtype) if end <= records.shape[1] else np.empty(0, dtype)


def _update_pixel_fields(header: MrcHeader, records: Array, mappings: Sequence[PixelMapping]) -> None:
    """Update, in place, the fields of `records` that depend on the size of a pixel."""
    extended_type = get_type(header)
    byte_order = header.byte_order
    if extended_type in _FEI_TYPES:
        fei_fields = get_ext_header_dtype(b"FEI2").fields  # FEI1's fields come first
        for name, mapping in zip("XY", mappings, strict=True):
            _update_pixel_sizes(_view_field(records, fei_fields[f"Pixel size {name}"][1], byte_order + "f8"), mapping)
            if extended_type == b"FEI2":
                centers = _view_field(records, fei_fields[f"Beam center {name} pixel"][1], byte_order + "i4")
                centers[centers != 0] = np.rint((centers[centers != 0] - mapping.shift) / mapping.scale)
    elif is_legacy_fei(header):
        _update_pixel_sizes(_view_field(records, _LEGACY_FEI_PIXEL_SIZE_OFFSET, byte_order + "f4"), mappings[0])
    elif extended_type == b"SERI" and header.fields["nreal"] & _SERIALEM_PIECE_COORDINATES:
        first_offset = _SERIALEM_ITEM_BYTES[0] if header.fields["nreal"] & _SERIALEM_TILT_ANGLE else 0
        for index, mapping in enumerate(mappings):
            coordinates = _view_field(records, first_offset + 2 * index, byte_order + "u2")
            coordinates[...] = np.rint(coordinates / mapping.scale).clip(max=np.iinfo(np.uint16).max)


def _update_pixel_sizes(pixel_sizes: Array, mapping: PixelMapping) -> None:
    """Update, in place, `pixel_sizes` in metres. A size of 0 is unset, and stays so."""
    if mapping.spacing_override is None:
        pixel_sizes *= mapping.scale
    else:
        pixel_sizes[pixel_sizes != 0] = mapping.spacing_override * _METRES_PER_ANGSTROM


def parse_fields(block: bytes | bytearray, byte_order: str) -> Any:
    """Return the header in `block` as a NumPy record, which is a writable view if `block` is a bytearray."""
    return np.frombuffer(block, _FIELDS_DTYPE.newbyteorder(byte_order), 1)[0]


def get_integers(fields: Any, names: tuple[str, ...]) -> list[int]:
    """Return the values of the integer fields `names`."""
    return [int(fields[name]) for name in names]


def get_imod_flags(fields: Any) -> int | None:
    """Return IMOD's flags, or None if the header has no IMOD stamp."""
    return int(fields["imod_flags"]) if fields["imod_stamp"] == IMOD_STAMP else None


def has_legacy_layout(fields: Any) -> bool:
    """Return whether the header predates MRC2000, and so has neither the MAP identifier nor a machine stamp."""
    return not fields["map"].startswith(b"MAP") and fields["machst"].tobytes()[:2] not in _MACHINE_STAMPS


def has_top_down_rows(fields: Any) -> bool:
    """Return whether the first row is the top one, as IMOD assumes for files from FEI's software."""
    is_from_fei = fields["exttyp"].startswith(b"FEI") and fields["nversion"] == FIRST_VERSION
    return bool(is_from_fei and get_imod_flags(fields) is None)


def get_labels(fields: Any) -> list[bytes]:
    """Return the text labels that are in use."""
    return list(fields["label"][: max(int(fields["nlabl"]), 0)])


def detect_byte_order(block: bytes) -> str:
    """Return "<" or ">" for the header `block`.

    The machine stamp is often missing or wrong. Swapped sizes are negative or far larger, so the sizes decide.
    """
    if len(block) < HEADER_BYTES:
        raise PoolError("is truncated inside its MRC header; copy it again")
    candidates = []
    for byte_order in "<>":
        fields = parse_fields(block, byte_order)
        sizes = get_integers(fields, _SIZE_FIELDS)
        if min(sizes) > 0 and int(fields["mode"]) in DTYPE_BY_MODE:
            has_invalid_axes = not 0 <= fields["mapc"] <= 3
            candidates.append((has_invalid_axes, math.prod(sizes), byte_order))
    if not candidates:
        fields = parse_fields(block, "<")
        raise PoolError(
            f"is not an MRC file: NX, NY, NZ are {get_integers(fields, _SIZE_FIELDS)} and MODE is {fields['mode']}, "
            f"expected positive sizes and a mode in {sorted(DTYPE_BY_MODE)}; check its suffix"
        )
    return min(candidates)[-1]


def validate_fields(fields: Any) -> None:
    """Raise PoolError if a field is invalid, or has a meaning that is not supported."""
    if fields["nsymbt"] < 0:
        raise PoolError(f"has a corrupt MRC header: NSYMBT is {fields['nsymbt']}, expected a byte count; copy it again")
    if int(fields["nversion"]) in _LATER_VERSIONS:
        raise PoolError(
            f"has MRC NVERSION {fields['nversion']}, expected at most {LATEST_VERSION}; convert it with IMOD's newstack"
        )
    if fields["creator_id"] == _DELTAVISION_ID and has_legacy_layout(fields):
        raise PoolError(
            "is a DeltaVision file, whose sections interleave z, channels and time; "
            "convert it to OME-Zarr with bioformats2raw"
        )
    if _has_skew_transform(fields):
        raise PoolError(
            "has a CCP4 skew transformation (LSKFLG is 1, expected 0), which is not applied; "
            "resample it with CCP4's maprot, or set LSKFLG to 0 to ignore it"
        )


def _has_skew_transform(fields: Any) -> bool:
    """Return whether the header holds a CCP4 skew transformation other than the identity."""
    matrix = fields["skew_matrix"].astype(float)
    if fields["skew_flag"] != 1 or not np.isfinite(matrix).all():
        return False
    is_rotation = np.allclose(matrix @ matrix.T, np.eye(3), atol=0.01)  # other programs use these bytes otherwise
    return bool(is_rotation and (fields["skew_translation"].any() or not np.allclose(matrix, np.eye(3))))


def get_world_indices(fields: Any) -> list[int]:
    """Return the world axis (0 for X, 1 for Y, 2 for Z) of the columns, the rows and the sections."""
    values = get_integers(fields, _AXIS_FIELDS)
    if values == [0, 0, 0]:
        return [0, 1, 2]
    if sorted(values) != [1, 2, 3]:
        raise PoolError(
            f"has MRC mapc, mapr and maps {values}, expected 1, 2 and 3 in any order; convert it with IMOD's newstack"
        )
    return [value - 1 for value in values]


def is_image_stack(fields: Any) -> bool:
    """Return whether the sections are separate images. Sections along X or Y always belong to a volume."""
    return bool(fields["ispg"] == IMAGE_STACK_GROUP and get_world_indices(fields)[2] == 2)


def is_volume_stack(fields: Any) -> bool:
    """Return whether the sections form several volumes of MZ sections each."""
    return int(fields["ispg"]) in _VOLUME_STACK_GROUPS


class Grid(NamedTuple):
    """The position of the voxels. Lengths are in angstroms, and vectors are in the order X, Y, Z."""

    spacings: Array  # 0 where the header has none
    cell_directions: Array  # of the cell's edges, as unit columns
    rotation: Array  # that ChimeraX applies to the cell's edges
    start_indices: Array
    explicit_origin: Array  # zeros where the header has none

    @property
    def start_position(self) -> Array:
        """The position of voxel 0 by the start indices. Viewers take a missing spacing as 1."""
        position: Array = self.cell_directions @ (np.where(self.spacings, self.spacings, 1) * self.start_indices)
        return position

    @property
    def origin(self) -> Array:
        """The position of voxel 0: the explicit origin unless that is zero, as in ChimeraX."""
        return self.explicit_origin if self.explicit_origin.any() else self.start_position


def parse_grid(fields: Any) -> Grid:
    """Return the grid that the header defines."""
    cell_lengths = np.array(fields["cella"].tolist())
    if not (np.isfinite(cell_lengths) & (cell_lengths >= 0)).all():
        raise PoolError(
            f"has MRC cell lengths (CELLA) {cell_lengths.tolist()}, expected positive numbers or 0; "
            "set the pixel spacing with IMOD's alterheader"
        )
    sampling = np.array(get_integers(fields, SAMPLING_FIELDS))
    spacings = np.divide(cell_lengths, sampling, out=np.zeros(3), where=sampling > 0)
    start_indices = np.zeros(3)
    start_indices[get_world_indices(fields)] = get_integers(fields, START_FIELDS)
    return Grid(
        spacings=spacings,
        cell_directions=_parse_cell_directions(fields),
        rotation=_parse_rotation(fields),
        start_indices=start_indices,
        explicit_origin=_parse_origin(fields, spacings),
    )


def _parse_cell_directions(fields: Any) -> Array:
    """Return the cell's edges as unit columns, with the first along X and the second in the XY plane."""
    angles = [angle or 90.0 for angle in fields["cellb"].tolist()]
    if all(0 < angle < 180 for angle in angles):
        cos_alpha, cos_beta, cos_gamma = (0.0 if angle == 90 else math.cos(math.radians(angle)) for angle in angles)
        sin_gamma = math.sin(math.radians(angles[2]))
        third_edge_y = (cos_alpha - cos_beta * cos_gamma) / sin_gamma
        squared_height = 1 - cos_beta**2 - third_edge_y**2
        if squared_height > 0:
            return np.array([[1, cos_gamma, cos_beta], [0, sin_gamma, third_edge_y], [0, 0, math.sqrt(squared_height)]])
    raise PoolError(
        f"has MRC cell angles (CELLB) {angles}, which no unit cell has; "
        "set them with IMOD's alterheader, to 90 for a rectangular grid"
    )


def find_rotation_label(fields: Any) -> re.Match[bytes] | None:
    """Return the match for the last label in which ChimeraX stores a rotation's axis and angle in degrees."""
    return next(filter(None, map(_ROTATION_LABEL.match, reversed(get_labels(fields)))), None)


def _parse_rotation(fields: Any) -> Array:
    """Return the 3x3 matrix of the rotation label, or the identity."""
    match = find_rotation_label(fields)
    *axis, degrees = map(float, match.groups()) if match else [0.0] * 4
    if not any(axis) or not degrees:
        return np.eye(3)
    return _make_rotation_matrix(axis, math.radians(degrees))


def _make_rotation_matrix(axis: list[float], radians: float) -> Array:
    """Return the 3x3 matrix of a rotation by `radians` about the vector `axis`, by Rodrigues' formula."""
    x, y, z = axis
    norm = math.sqrt(x * x + y * y + z * z)
    x, y, z = x / norm, y / norm, z / norm
    cosine = math.cos(radians)
    sine = math.sin(radians)
    versine = 1 - cosine
    xy = x * (y * versine)
    yz = y * (z * versine)
    zx = z * (x * versine)
    return np.array(
        [
            [x * (x * versine) + cosine, xy - z * sine, zx + y * sine],
            [xy + z * sine, y * (y * versine) + cosine, yz - x * sine],
            [zx - y * sine, yz + x * sine, z * (z * versine) + cosine],
        ]
    )


def _parse_origin(fields: Any, spacings: Array) -> Array:
    """Return the origin with MRC2014's sign, or zeros if it is missing or uninitialized."""
    origin = np.array(fields["origin"].tolist())
    imod_flags = get_imod_flags(fields)
    is_mrc2014 = fields["nversion"] in (FIRST_VERSION, LATEST_VERSION)
    if has_legacy_layout(fields) and fields["legacy_origin_zxy"].any():
        has_start_indices = any(get_integers(fields, START_FIELDS))
        origin = np.zeros(3) if has_start_indices else 0.0 - np.roll(fields["legacy_origin_zxy"].tolist(), -1)
    elif imod_flags is not None and not imod_flags & IMOD_STANDARD_ORIGIN and not is_mrc2014:
        origin = 0.0 - origin
    max_origins = np.where(spacings, spacings * 2**24, np.inf)  # beyond these, float32 cannot resolve one voxel
    return origin if (abs(origin) < max_origins).all() else np.zeros(3)


class MrcHeader(NamedTuple):
    """The metadata of an MRC source that an MRC output is derived from."""

    fields: Any
    byte_order: str
    grid: Grid
    extended_header: bytes
    shape: Shape  # of the source's volume
    section_rank: int  # the number of leading axes that enumerate sections
    selected_box: Box | None  # of the source's volume; None if unknown

    def get_section_ranges(self) -> Box | None:
        """Return the selected range on each axis that enumerates sections."""
        return self.selected_box and self.selected_box[: self.section_rank]


class MrcVolume(VolumeMetadata):
    """A volume whose header records the selected box, which an axis that --select drops cannot do."""

    def crop_grid(self, box: Box) -> Self:
        volume = super().crop_grid(box)
        if not isinstance(self.header, MrcHeader):
            return volume
        selected_box = box if self.shape == self.header.shape else None
        return replace(volume, header=self.header._replace(selected_box=selected_box))

    def reorient_grid(self, mapping: AxisMapping) -> Self:
        volume = super().reorient_grid(mapping)
        if volume is self or not isinstance(self.header, MrcHeader):
            return volume
        return replace(volume, header=self.header._replace(selected_box=None))  # the sections may have moved
