"""BIDS sidecars: which files apply to an image, and how their content changes with the image."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError, make_path_error
from poolcli.formats.locations import Location
from poolcli.model.boxes import Array
from poolcli.model.volume import VolumeMetadata, compute_direction_cosines
from poolcli.model.world import Reorientation, is_reversed_by_fsl
from poolcli.runtime import concurrency
from poolcli.storage import paths, registry
from poolcli.storage.paths import is_url, join_path

JSON_SUFFIX = ".json"
SIDECAR_SUFFIXES = (JSON_SUFFIX, ".bval", ".bvec")
_DATASET_DESCRIPTION = "dataset_description.json"
_MAX_DATASET_DEPTH = 4  # directories up to the root: data type, session, subject and the root itself
_GRID_ENTITIES = ("space-", "res-")
_MAX_ENTITY_COUNT = 12  # each subset of a name's entities is looked up
# These depend on the grid, but not on the order or the directions of its axes.
_SAMPLING_FIELDS = ("SliceThickness", "SpacingBetweenSlices", "Resolution", "ReconMatrixPE", "EffectiveEchoSpacing")
_GRID_FIELDS = (
    *_SAMPLING_FIELDS,
    *("PixelSpacing", "PixelSize", "PixelSizeUnits", "ImageOrientationPatientDICOM", "ChunkTransformationMatrix"),
    "AnatomicalLandmarkCoordinates",  # in voxels
)
_VALUE_FIELDS = ("Units",)
_DIRECTION_FIELDS = ("PhaseEncodingDirection", "SliceEncodingDirection", "PhaseEncodingAxis")
# These may list a value for each volume of a series.
_PER_VOLUME_FIELDS = (
    *("VolumeTiming", "FrameTimesStart", "FrameDuration", "FrameReferenceTime", "DecayCorrectionFactor"),
    *("ScaleFactor", "ScatterFraction", "PromptRate", "RandomRate", "SinglesRate", "PostLabelingDelay"),
    *("LabelingDuration", "RepetitionTimePreparation", "EchoTime", "FlipAngle", "InversionTime"),
)
_DIRECTION_TOLERANCE = 1e-4
_SIDECARS_OPTION = Option("sidecars")

type SidecarContent = dict[str, Any] | Array  # the fields of a .json, or the table of a .bval or .bvec


class VolumeChange(NamedTuple):
    """The metadata of an image before and after a job, from which its sidecars are updated."""

    before: VolumeMetadata
    after: VolumeMetadata
    volume_indices: range | None  # the input's time points that the output retains; None if it pools across them
    reorientation: Reorientation | None = None  # set with --transform
    is_rearranged: bool = False  # by --orient, which permutes and flips the axes

    @property
    def is_warp(self) -> bool:
        """Whether directions change by a different rotation at each voxel."""
        return self.reorientation is not None and self.reorientation.rotation is None


def get_sidecar_path(location: Location, suffix: str) -> str:
    """Return the path of the sidecar that has the name of the image at `location`."""
    return paths.resolve_sibling(paths.replace_path(location.path, location.path.rstrip("/")), location.stem + suffix)


def find_sidecars(location: Location, suffixes: Sequence[str] = SIDECAR_SUFFIXES) -> dict[str, list[str]]:
    """Return, by suffix, the sidecars that apply to an image under BIDS inheritance, from general to specific."""
    directories = _find_dataset_directories(location)
    candidates = {suffix: [get_sidecar_path(location, suffix)] for suffix in suffixes}
    if directories:
        stems = list(_iter_inherited_stems(location.stem))
        for suffix, own_paths in candidates.items():
            paths = [join_path(directory, stem + suffix) for directory in directories for stem in stems]
            candidates[suffix] = paths[:-1] + own_paths
    map_paths = concurrency.map_concurrently if is_url(location.path) else map
    sidecars = {}
    for suffix, paths in candidates.items():
        existing = [path for path, exists in zip(paths, map_paths(_is_file_or_link, paths), strict=True) if exists]
        if existing:
            sidecars[suffix] = existing
    return sidecars


def find_label_table(label_map: Location) -> str | None:
    """Return the path of the dseg.tsv with the name of `label_map`, or else of the one that it inherits, or None."""
    *entities, bids_suffix = label_map.stem.split("_")
    if bids_suffix != "dseg":
        own_path = get_sidecar_path(label_map, "_dseg.tsv")
        return own_path if not is_url(own_path) and _is_file_or_link(own_path) else None
    own_path = get_sidecar_path(label_map, ".tsv")
    if tables := find_sidecars(label_map, [".tsv"]).get(".tsv"):
        if tables[-1] != own_path:
            validate_inheritance(tables)
        return tables[-1]
    # A label map has one table for all of its grids.
    shared_entities = [entity for entity in entities if not entity.startswith(_GRID_ENTITIES)]
    shared_path = paths.resolve_sibling(own_path, "_".join([*shared_entities, "dseg.tsv"]))
    return shared_path if shared_entities != entities and _is_file_or_link(shared_path) else None


def _is_file_or_link(path: str) -> bool:
    """Return whether `path` exists. A broken link (DataLad) counts, so that reading it fails and loses no field."""
    return registry.is_file(path) or os.path.islink(path)


def _find_dataset_directories(location: Location) -> list[str]:
    """Return the directories from a BIDS dataset's root to the image's; none if the image is not in a dataset."""
    if not location.stem.startswith("sub-") or location.stem.count("_") > _MAX_ENTITY_COUNT:
        return []
    directories: list[str] = []
    directory = paths.get_parent(paths.make_absolute(location.path))
    while directory and len(directories) < _MAX_DATASET_DEPTH:
        directories.insert(0, directory)
        if _is_file_or_link(paths.join_path(directory, _DATASET_DESCRIPTION)):
            return directories
        directory = paths.get_parent(directory)
    return []


def _iter_inherited_stems(stem: str) -> Iterator[str]:
    """Yield the stems with the suffix of `stem` and a subset of its entities, from the fewest entities to all."""
    *entities, bids_suffix = stem.split("_")
    for entity_count in range(len(entities) + 1):
        for subset in combinations(entities, entity_count):
            yield "_".join([*subset, bids_suffix])


def validate_inheritance(paths: Sequence[str]) -> None:
    """Reject two sidecars in one directory of which neither is more specific, since their order is undefined."""
    for general, specific in combinations(paths, 2):
        general_parts = set(os.path.basename(general).split("_"))
        specific_parts = set(os.path.basename(specific).split("_"))
        if os.path.dirname(general) == os.path.dirname(specific) and not general_parts <= specific_parts:
            raise make_path_error(general, f"and {specific} both apply to the input, in no defined order; merge them")


def validate_sidecar_source(volume: VolumeMetadata) -> None:
    """Reject an input whose acquisition parameters are in its own header, and so would be lost."""
    if volume.format_name == "dicom":
        raise PoolError(
            t"is DICOM, whose attributes {_SIDECARS_OPTION} does not translate; convert it with dcm2niix first"
        )
    if volume.gradient_signature:
        raise PoolError(
            t"has its diffusion gradients in its header, which {_SIDECARS_OPTION} does not translate; "
            t"write .nrrd without {_SIDECARS_OPTION}, which keeps them, or convert it with 3D Slicer's DWIConvert"
        )


def parse_sidecar(suffix: str, data: bytes) -> SidecarContent:
    """Parse `data`, the bytes of a sidecar whose name ends with `suffix`."""
    text = data.decode("utf-8-sig")
    if suffix != JSON_SUFFIX:
        return np.array([line.split() for line in text.splitlines() if line.strip()], float)
    fields = json.loads(text)
    if not isinstance(fields, dict):
        raise PoolError(t"is not a BIDS sidecar, which is a JSON object; correct it, or omit {_SIDECARS_OPTION}")
    return fields


def format_sidecar(content: SidecarContent) -> str:
    """Return the text of a sidecar with `content`: JSON, or rows of numbers."""
    if isinstance(content, dict):
        return json.dumps(content, indent=2) + "\n"
    rows = (" ".join(np.format_float_positional(number, trim="-") for number in row) for row in content)
    return "".join(row + "\n" for row in rows)


def update_sidecar(suffix: str, content: SidecarContent, change: VolumeChange) -> SidecarContent:
    """Return the content of the output's sidecar with `suffix`, given the input's `content`."""
    if isinstance(content, dict):
        return _update_fields(content, change)
    if change.volume_indices is None or change.after.value_semantics != "same":
        raise PoolError(t"gives a gradient for each volume, which the output no longer has; omit {_SIDECARS_OPTION}")
    if change.is_warp:
        raise PoolError(
            t"has gradients, which a displacement field would rotate differently at each voxel; fit the diffusion "
            t"model before warping, or give {Option('transform')} only affines, or omit {_SIDECARS_OPTION}"
        )
    shape = (1 if suffix == ".bval" else 3, count_volumes(change.before))
    if shape not in (content.shape, content.T.shape):
        raise PoolError(
            t"does not list {shape[1]} gradients, one for each volume; correct it, or omit {_SIDECARS_OPTION}"
        )
    table = (content if content.shape == shape else content.T)[:, change.volume_indices]
    rotation = _compute_gradient_rotation(change)
    if suffix == ".bvec" and not _is_identity(rotation):
        table = (rotation @ table).round(8) + 0.0
    return table


def is_same_table(first: Array, second: Array) -> bool:
    """Return whether two gradient tables agree, as rows or as columns."""
    return any(
        first.shape == table.shape and np.allclose(first, table, atol=_DIRECTION_TOLERANCE, equal_nan=True)
        for table in (second, second.T)
    )


def count_volumes(volume: VolumeMetadata) -> int:
    """Return the length of the time axis, or 1."""
    time_axis = volume.find_named_axis("t")
    return 1 if time_axis is None else volume.shape[time_axis]


def _is_identity(rotation: Array) -> bool:
    return np.allclose(rotation, np.eye(3), atol=_DIRECTION_TOLERANCE)


def _describe_grid(volume: VolumeMetadata) -> list[tuple[object, ...]]:
    """Return the length, spacing, unit and origin of each spatial axis, for comparison."""
    axes = ((volume.shape[index], volume.axes[index]) for index in volume.world_axes)
    return [(length, axis.spacing, axis.unit, axis.origin) for length, axis in axes]


def _compute_rotation(change: VolumeChange) -> Array:
    """Return the matrix from directions along the input's axes to those along the output's."""
    world_rotation = change.reorientation.rotation if change.reorientation else None
    affines = [change.before.affine, change.after.affine]
    if world_rotation is None:
        world_rotation = np.eye(3)
        if any(affine is None for affine in affines):
            return world_rotation
    before, after = (np.eye(3) if affine is None else compute_direction_cosines(affine) for affine in affines)
    rotation: Array = np.linalg.pinv(after) @ world_rotation @ before
    return rotation


def _make_fsl_flip(volume: VolumeMetadata) -> Array:
    """Return the matrix between the axes of `volume` and FSL's, whose first is reversed in a right-handed volume."""
    return np.diag([-1 if is_reversed_by_fsl(volume) else 1, 1, 1])


def _compute_gradient_rotation(change: VolumeChange) -> Array:
    """Return the matrix from the input's gradient vectors to the output's, both in FSL's convention."""
    rotation: Array = _make_fsl_flip(change.after) @ _compute_rotation(change) @ _make_fsl_flip(change.before)
    return rotation


def _rotate_direction(code: Any, rotation: Array) -> str | None:
    """Return the direction `code`, such as j-, after `rotation`; None if it is no longer parallel to an axis."""
    if not isinstance(code, str) or code.rstrip("-") not in list("ijk"):
        return None
    vector = rotation[:, "ijk".index(code[0])] * (-1 if code.endswith("-") else 1)
    axis = int(abs(vector).argmax())
    if abs(abs(vector) - np.eye(3)[axis]).max() >= _DIRECTION_TOLERANCE:
        return None
    return "ijk"[axis] + ("-" if vector[axis] < 0 else "")


def _has_same_slices(fields: dict[str, Any], change: VolumeChange) -> bool:
    """Return whether the output has each slice of the input: at the same index, unless it is rearranged."""
    before, after = change.before, change.after
    direction = str(fields.get("SliceEncodingDirection", "k"))[:1]
    output_direction = _rotate_direction(direction, _compute_rotation(change))
    if output_direction is None or not (change.is_rearranged or after.grid_header is before.grid_header):
        return False
    input_column = "ijk".index(direction)
    output_column = "ijk".index(output_direction[0])
    if max(input_column, output_column) >= len(after.world_axes):
        return False
    input_axis = before.world_axes[input_column]
    output_axis = after.world_axes[output_column]
    return not after.axes[output_axis].is_pooled and after.shape[output_axis] == before.shape[input_axis]


def _reorient_slice_timing(slice_times: list[Any], rotation: Array) -> dict[str, Any]:
    """Return the fields that describe `slice_times`, which were in the default direction k, after `rotation`."""
    direction = _rotate_direction("k", rotation) or "k"
    fields: dict[str, Any] = {"SliceTiming": slice_times[::-1] if direction.endswith("-") else slice_times}
    if direction[0] != "k":
        fields["SliceEncodingDirection"] = direction[0]
    return fields


def _update_fields(fields: dict[str, Any], change: VolumeChange) -> dict[str, Any]:
    """Return the JSON fields that are valid for the output. One that cannot be updated is omitted."""
    before, after, volume_indices, reorientation, _ = change
    rotation = _compute_rotation(change)
    invalid_names: set[str] = set()
    if reorientation or _describe_grid(before) != _describe_grid(after) or not _is_identity(rotation):
        invalid_names.update(_GRID_FIELDS)
    if change.is_warp:
        invalid_names.update(_DIRECTION_FIELDS)
    if change.is_rearranged and not after.is_changed:
        invalid_names.difference_update(_SAMPLING_FIELDS)
    if after.value_semantics != "same":
        invalid_names.update(_VALUE_FIELDS)
    if volume_indices is None or reorientation or not _has_same_slices(fields, change):
        invalid_names.add("SliceTiming")
    updated = {name: value for name, value in fields.items() if name not in invalid_names}
    for name in updated.keys() & _DIRECTION_FIELDS:
        updated[name] = _rotate_direction(updated[name], rotation)
    if isinstance(updated.get("SliceTiming"), list) and "SliceEncodingDirection" not in fields:
        updated |= _reorient_slice_timing(updated["SliceTiming"], rotation)
    for name in updated.keys() & _PER_VOLUME_FIELDS:
        if isinstance(updated[name], list) and len(updated[name]) == count_volumes(before):
            updated[name] = None if volume_indices is None else [updated[name][index] for index in volume_indices]
    if "RepetitionTime" in updated and volume_indices is None:
        time_axis = after.find_named_axis("t")
        is_number = isinstance(updated["RepetitionTime"], int | float)
        if is_number and time_axis is not None and after.shape[time_axis] > 1:
            updated["RepetitionTime"] *= after.axes[time_axis].scale
        else:
            updated["RepetitionTime"] = None
    return {name: value for name, value in updated.items() if value is not None or fields[name] is None}
