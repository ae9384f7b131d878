"""Parses BigDataViewer's SpimData XML, and converts its view registrations to a volume's geometry.

The XML does not state the unit of global coordinates. Fiji's exporter uses the unit of voxelSize, and BigStitcher
uses the smallest voxel edge of the dataset. The unit is therefore inferred by comparing voxelSize with the transforms.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import IO, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.metadata import affines
from poolcli.formats.metadata.attributes import parse_length_unit
from poolcli.model.boxes import Array
from poolcli.model.volume import VolumeMetadata

MAX_VIEW_COUNT = 2**17
_KNOWN_VERSIONS = ("0.1", "0.2")
_VIEW_ATTRIBUTES = ("tile", "angle", "illumination")  # setups that differ in none of these are channels
_UNUSED_ELEMENTS = ("ViewInterestPointsFile", "PairwiseResult", "FileMapping")  # each may occur once per view
_PATTERN_ENTRY = re.compile(r"(?P<first>\d{1,9})(-(?P<last>\d{1,9})(:(?P<step>0*[1-9]\d{0,8}))?)?")
_HINT = "correct the XML"

_CALIBRATION_TOLERANCE = 1e-3  # relative
_MAX_REGISTRATION_SCALING = 1.5  # between voxelSize and a transform that includes the calibration
_POSITION_TOLERANCE = 0.01  # voxels
_METRIC_FACTORS = (1e-6, 1e-3, 1e3, 1e6)  # global coordinates in another metric unit than voxelSize


class ViewId(NamedTuple):
    """Identifies one 3-D stack."""

    time_point: int
    setup: int


class ViewSetup(NamedTuple):
    """One channel of one tile, angle and illumination."""

    id: int
    channel_name: str
    color: str | None  # RRGGBB
    size: tuple[str, ...]  # x, y, z; only listed in messages
    voxel_size: tuple[float, ...]  # x, y, z, or empty
    unit: str
    image_key: tuple[object, ...]  # equal for the setups that are channels of one image


class Registration(NamedTuple):
    """The transforms from a view's x, y, z indices to global coordinates."""

    matrices: Array  # shape (n, 4, 4), in file order: the last is applied first
    calibration_index: int | None  # of the transform that is named "calibration"


class SpimData(NamedTuple):
    """The fields of the XML that determine values, axes and geometry."""

    base_path: str
    hdf5_path: str
    partition_paths: list[str]
    setups: list[ViewSetup]  # sorted by id
    min_voxel_edge: float  # the smallest positive voxelSize entry of all setups
    time_points: list[int] | None  # sorted; None if the XML does not list them
    missing_views: set[ViewId]
    registrations: Mapping[ViewId, Registration]


def parse_spimdata(file: IO[bytes]) -> SpimData:
    """Parse the XML in `file`. Per-view elements are released as they are read, to bound memory."""
    registrations: dict[ViewId, Registration] = {}
    root = None
    try:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if root is None:
                root = element
                _validate_root(root)
            if event == "end" and element.tag == "ViewRegistration":
                registrations[_parse_view_id(element)] = _parse_registration(element)
                _validate_view_count(len(registrations))
            if event == "end" and element.tag in ("ViewRegistration", *_UNUSED_ELEMENTS):
                element.clear()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise PoolError(f"is truncated, or is not BigDataViewer's XML ({error}); copy it again") from None
    assert root is not None
    loader = _find_hdf5_loader(root)
    setups = _parse_setups(root)
    voxel_edges = [edge for setup in setups for edge in setup.voxel_size if edge > 0]
    return SpimData(
        base_path=root.findtext("BasePath", ".").strip(),
        hdf5_path=loader.findtext("hdf5", "").strip(),
        partition_paths=[(path.text or "").strip() for path in loader.iterfind("partition/path")],
        setups=setups,
        min_voxel_edge=min(voxel_edges, default=1.0),
        time_points=_parse_time_points(root.find("SequenceDescription/Timepoints")),
        missing_views=set(map(_parse_view_id, root.iterfind("SequenceDescription/MissingViews/MissingView"))),
        registrations=registrations,
    )


def parse_settings_colors(file: IO[bytes]) -> dict[int, str]:
    """Return RRGGBB by setup id from a viewer's .settings.xml. A malformed file gives no colors."""
    try:
        converters = ElementTree.parse(file).iterfind("SetupAssignments/ConverterSetups/ConverterSetup")
        return {
            int(converter.findtext("id", "")): f"{int(converter.findtext('color', '')) & 0xFFFFFF:06X}"
            for converter in converters
        }
    except ElementTree.ParseError, LookupError, ValueError:
        return {}


def _validate_root(root: Element) -> None:
    if root.tag != "SpimData":
        raise PoolError(f"has the root element {root.tag[:40]}; only BigDataViewer's XML (SpimData) is read")
    version = root.get("version")
    if version is not None and version not in _KNOWN_VERSIONS:
        raise PoolError(f"has SpimData version {version[:20]!r}; expected 0.2; export it as OME-Zarr")


def _validate_view_count(view_count: int) -> None:
    if view_count > MAX_VIEW_COUNT:
        raise PoolError(f"lists {view_count} or more views; the limit is {MAX_VIEW_COUNT}; export fewer time points")


def _find_hdf5_loader(root: Element) -> Element:
    loader = root.find("SequenceDescription/ImageLoader")
    loader_format = "none" if loader is None else loader.get("format", "bdv.hdf5")
    if loader is None or loader_format != "bdv.hdf5" or not loader.findtext("hdf5"):
        raise PoolError(
            f"has ImageLoader format {loader_format[:40]!r}; expected bdv.hdf5 with an hdf5 path; "
            "export it as HDF5 or OME-Zarr"
        )
    return loader


def _parse_id(value: str | None, field: str) -> int:
    if value is None or not re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        raise PoolError(f"has {field} {(value or '')[:40]!r}; expected a non-negative integer; {_HINT}")
    return int(value)


def _parse_numbers(value: str, count: int, field: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, value.split()))
    except ValueError:
        numbers = ()
    if len(numbers) != count or not all(abs(number) < 1e30 for number in numbers):
        raise PoolError(f"has {field} {value.strip()[:60]!r}; expected {count} finite numbers; {_HINT}")
    return numbers


def _parse_view_id(element: Element) -> ViewId:
    time_point = _parse_id(element.get("timepoint"), f"{element.tag} timepoint")
    return ViewId(time_point, _parse_id(element.get("setup"), f"{element.tag} setup"))


def _parse_registration(element: Element) -> Registration:
    transforms = element.findall("ViewTransform")
    matrices = np.tile(np.eye(4), (len(transforms), 1, 1))
    calibration_index = None
    for index, transform in enumerate(transforms):
        transform_type = transform.get("type", "affine")
        if transform_type not in ("affine", "generic"):
            raise PoolError(f"has ViewTransform type {transform_type[:40]!r}; expected affine; export the fused image")
        entries = _parse_numbers(transform.findtext("affine", ""), 12, "ViewTransform affine")
        matrices[index, :3] = np.reshape(entries, (3, 4))
        if (transform.findtext("Name") or transform.findtext("name", "")).strip().lower() == "calibration":
            calibration_index = index
    return Registration(matrices, calibration_index)


def _parse_setups(root: Element) -> list[ViewSetup]:
    channel_names = {
        channel.findtext("id"): channel.findtext("name", "") for channel in root.iterfind(".//Attributes/Channel")
    }
    colors = {
        settings.findtext("id"): _parse_display_color(settings)
        for settings in root.iterfind(".//Attributes/Displaysettings")
    }
    setups: dict[int, ViewSetup] = {}
    for element in root.iterfind("SequenceDescription/ViewSetups/ViewSetup"):
        setup_id = _parse_id(element.findtext("id"), "ViewSetup id")
        if setup_id in setups:
            raise PoolError(f"has ViewSetup id {setup_id} twice; expected unique ids; {_HINT}")
        size = tuple(element.findtext("size", "").split())
        voxel_size_text = element.findtext("voxelSize/size")
        voxel_size = _parse_numbers(voxel_size_text, 3, "voxelSize size") if voxel_size_text else ()
        unit = element.findtext("voxelSize/unit", "").strip()
        attribute_ids = [element.findtext(f"attributes/{name}") for name in _VIEW_ATTRIBUTES]
        setups[setup_id] = ViewSetup(
            id=setup_id,
            channel_name=channel_names.get(element.findtext("attributes/channel")) or element.findtext("name", ""),
            color=colors.get(element.findtext("attributes/displaysettings")),
            size=size,
            voxel_size=voxel_size,
            unit=unit,
            image_key=(size, voxel_size, *attribute_ids),
        )
    if not setups:
        raise PoolError(f"has no ViewSetup; expected at least one; {_HINT}")
    return [setups[setup_id] for setup_id in sorted(setups)]


def _parse_display_color(settings: Element) -> str | None:
    """Return RRGGBB from a Displaysettings element, whose color is red, green, blue and alpha from 0 to 255."""
    if settings.findtext("isset", "true").strip() != "true":
        return None
    try:
        components = bytes(int(word) for word in settings.findtext("color", "").split())
    except ValueError:
        return None
    return components[:3].hex().upper() if len(components) >= 3 else None


def _parse_time_points(element: Element | None) -> list[int] | None:
    if element is None:
        return None
    list_type = element.get("type", "")
    if list_type == "range":
        first = _parse_id(element.findtext("first"), "Timepoints first")
        ranges = [range(first, _parse_id(element.findtext("last"), "Timepoints last") + 1)]
    elif list_type == "pattern":
        pattern = "".join(element.findtext("integerpattern", "").split()) or "0"
        ranges = [_parse_pattern_entry(entry) for entry in pattern.rstrip(",").split(",")]
    elif list_type == "list":
        ids = [_parse_id(child.findtext("id") or child.text, "Timepoint id") for child in element]
        ranges = [range(time_point, time_point + 1) for time_point in ids]
    else:
        raise PoolError(f"has Timepoints type {list_type[:40]!r}; expected range, pattern or list; {_HINT}")
    _validate_view_count(sum(map(len, ranges)))
    time_points = sorted(set[int]().union(*ranges))
    if not time_points:
        raise PoolError(f"has no time point in Timepoints; expected at least one; {_HINT}")
    return time_points


def _parse_pattern_entry(entry: str) -> range:
    """Parse N, FIRST-LAST or FIRST-LAST:STEP. The range includes LAST, and may descend."""
    match = _PATTERN_ENTRY.fullmatch(entry)
    if not match:
        raise PoolError(f"has {entry[:40]!r} in integerpattern; expected N, FIRST-LAST or FIRST-LAST:STEP; {_HINT}")
    first = int(match["first"])
    last = int(match["last"] or first)
    step = int(match["step"] or 1)
    return range(first, last + 1, step) if last >= first else range(first, last - 1, -step)


class ViewGeometry(NamedTuple):
    """The world coordinates of one view."""

    affine: Array  # from x, y, z indices to coordinates in `unit`
    unit: str | None

    def matches(self, other: ViewGeometry, size: Sequence[int]) -> bool:
        """Return whether both put each corner of a stack of x, y, z `size` at the same position."""
        corners = np.array(list(product(*((0, length) for length in size), [1])))
        distance = np.linalg.norm(corners @ (self.affine - other.affine).T, axis=1).max()
        return self.unit == other.unit and bool(distance <= _POSITION_TOLERANCE * _get_spacings(self.affine).min())


def compute_view_geometry(
    setup: ViewSetup, registration: Registration | None, min_voxel_edge: float, resolution: Array
) -> ViewGeometry:
    """Compose a view's transforms, and scale them to the unit of its voxelSize.

    `min_voxel_edge` is the smallest voxelSize entry of all setups. `resolution` holds the x, y, z subsampling
    factors of the first stored level.
    """
    unit = parse_length_unit(setup.unit, "voxelSize unit")
    affine = np.eye(4) if registration is None else _compose_matrices(registration.matrices)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise PoolError(f"has a singular ViewRegistration for setup {setup.id}; expected rank 3; correct the XML")
    voxel_size = np.array(setup.voxel_size)
    is_calibrated = voxel_size.size > 0 and voxel_size.min() > 0 and not setup.unit.lower().startswith(("pixel", "px"))
    if is_calibrated:
        if registration is None or np.array_equal(affine[:3, :3], np.eye(3)):  # global coordinates count voxels
            scales = voxel_size
        else:
            scales = np.full(3, _infer_global_unit(setup, registration, min_voxel_edge))
        affine = np.diag([*scales * unit.factor, 1]) @ affine
    subsampling = np.diag([*resolution, 1.0])
    subsampling[:3, 3] = (resolution - 1) / 2
    return ViewGeometry(affine @ subsampling, unit.name if is_calibrated else None)


def apply_view_geometry(volume: VolumeMetadata, geometry: ViewGeometry) -> VolumeMetadata:
    """Position a `volume` that has axes x, y and z and no geometry. Only a rotation, flip or shear sets its affine."""
    affine, unit = geometry
    if unit is None and np.array_equal(affine, np.eye(4)):
        return volume
    spacings = _get_spacings(affine)
    if not np.allclose(affine[:3, :3] / spacings, np.eye(3), rtol=0, atol=1e-12):
        volume = affines.apply_affine(volume, affine)
        for axis in volume.world_axes:
            volume = volume.replace_axis(axis, volume.axes[axis]._replace(unit=unit))
        return volume
    has_origin = affine[:3, 3].any()
    for column, axis in enumerate(volume.world_axes):
        origin = float(affine[column, 3]) if has_origin else None
        positioned = volume.axes[axis]._replace(spacing=float(spacings[column]), unit=unit, origin=origin)
        volume = volume.replace_axis(axis, positioned)
    return volume


def _compose_matrices(matrices: Array) -> Array:
    with np.errstate(all="ignore"):
        return reduce(np.matmul, matrices, np.eye(4))


def _get_spacings(affine: Array) -> Array:
    spacings: Array = np.linalg.norm(affine[:3, :3], axis=0)
    return spacings


def _iter_calibration_candidates(registration: Registration) -> Iterator[Array]:
    """Yield the transforms that may be the calibration, the most probable first."""
    if registration.calibration_index is not None:
        yield registration.matrices[registration.calibration_index]
    yield _compose_matrices(registration.matrices)
    yield registration.matrices[-1]


def _infer_global_unit(setup: ViewSetup, registration: Registration, min_voxel_edge: float) -> float:
    """Return the length of one global unit, in the unit of the setup's voxelSize."""
    voxel_size = np.array(setup.voxel_size)
    default_units = (1.0, min_voxel_edge, min(setup.voxel_size), setup.voxel_size[0])
    for matrix in _iter_calibration_candidates(registration):
        for global_unit in (*default_units, *_METRIC_FACTORS):
            if np.allclose(_get_spacings(matrix) * global_unit, voxel_size, rtol=_CALIBRATION_TOLERANCE, atol=0):
                return global_unit
    spacings = _get_spacings(_compose_matrices(registration.matrices))
    ratio = float(np.median(voxel_size / spacings))
    nearest = min(default_units, key=lambda global_unit: abs(math.log(global_unit / ratio)))
    if len(set(default_units)) == 1 or 1 / _MAX_REGISTRATION_SCALING < nearest / ratio < _MAX_REGISTRATION_SCALING:
        return nearest
    found = " ".join(f"{spacing:g}" for spacing in spacings)
    expected = " ".join(f"{size:g}" for size in voxel_size)
    raise PoolError(
        f"has a ViewRegistration that scales setup {setup.id} by {found}; expected its voxelSize {expected}, "
        "in that unit or relative to the smallest edge; correct voxelSize in the XML"
    )
