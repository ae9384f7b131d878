"""Parses --transform, and opens its files as one chain from world positions of the output to those of the input."""

import os
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import numpy as np

from poolcli.errors import Option, PoolError, UsageError, add_error_context
from poolcli.formats.locations import Location, expand_template, parse_input_location, parse_path_argument
from poolcli.formats.transforms.base import Convention, Grid, OpenField, TransformContent
from poolcli.formats.transforms.coordinates import compute_fsl_affine, compute_itk_affine
from poolcli.formats.transforms.reader import read_transform_file
from poolcli.jobs.base import OpenTransforms, TransformFile, TransformReference
from poolcli.jobs.runner import JobRunner
from poolcli.model.axis_options import override_spacing
from poolcli.model.boxes import Array, pad_to_3d
from poolcli.model.transforms import AffineTransform, Transform
from poolcli.model.volume import VolumeMetadata
from poolcli.model.world import Reorientation, compute_common_world_affine, compute_world_affine
from poolcli.options.table import Keywords, is_given
from poolcli.storage.inputs import InputSnapshot

_PREFIX = re.compile(r"(?i)(inverse|fsl|ras):")
_IDENTITY_TOLERANCE = 1e-9
_GRID_TOLERANCE_MM = 1e-3  # an .lta rounds a grid to float32


def parse_transforms(keywords: Keywords, main_input_location: Location) -> tuple[TransformReference, ...]:
    """Parse the option `transform`: one path with its prefixes, or several. Templates refer to the main input."""
    values = keywords.get("transform")
    if values is None:
        return ()
    if not isinstance(values, list | tuple):
        values = [values]
    if values and not is_given(keywords, "like"):
        raise UsageError(t"{Option('transform')} needs the output's grid; add {Option('like', 'FILE')}")
    references = tuple(_parse_reference(value, main_input_location) for value in values)
    conventions = [convention for convention, _ in groupby(reference.convention for reference in references)]
    if conventions.count("fsl") > 1:
        raise UsageError(
            t"{Option('transform')} has fsl: matrices on both sides of another transform, so the grids between "
            t"them are unknown; convert them with lta_convert --infsl"
        )
    return references


def _parse_reference(value: object, main_input_location: Location) -> TransformReference:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(t"{Option('transform')} takes paths of transform files, not {type(value).__name__}")
    path = os.fsdecode(value)
    prefixes = []
    while match := _PREFIX.match(path):
        prefixes.append(match[1].lower())
        path = path[match.end() :]
    conventions: list[Literal["fsl", "ras"]] = [
        "fsl" if name == "fsl" else "ras" for name in prefixes if name != "inverse"
    ]
    if len(conventions) > 1 or prefixes.count("inverse") > 1 or not path:
        raise UsageError(
            t"{Option('transform')} has the prefixes {':'.join(prefixes) or 'none'}{'' if path else ' and no path'}; "
            t"expected a path after at most one inverse: and one of fsl: and ras:"
        )
    if re.fullmatch(r"\[.*\]", path) and not os.path.lexists(path):
        raise UsageError(t"{Option('transform')} does not take ANTs' [FILE,1]; write inverse:FILE, or FILE for 0")
    location = parse_input_location(expand_template(parse_path_argument(path), main_input_location))
    return TransformReference(location, next(iter(conventions), None), is_inverse="inverse" in prefixes)


def open_transforms(
    runner: JobRunner,
    references: Sequence[TransformReference],
    input_volume: VolumeMetadata,
    reference_volume: VolumeMetadata,
) -> OpenTransforms:
    """Read the files of `references`. Their fields stay open for as long as the inputs of `runner`.

    `input_volume` is the main input as stored, before --spacing, --select, --crop-to and --orient, and
    `reference_volume` is that of --like. As in antsApplyTransforms, the first file applies first to an output point.
    """
    if not references:
        return OpenTransforms()
    exit_stack = runner.create_exit_stack()
    files = []
    contents = []
    for reference in references:
        snapshot = InputSnapshot()
        with add_error_context(str(reference.location), "read it"):
            content = read_transform_file(reference.location, reference.convention, snapshot, exit_stack)
            _validate_dimension(content, reference_volume)
            if reference.is_inverse:
                content = _invert_content(content)
            elif len(references) == 1:
                _validate_direction(content, input_volume, reference_volume)
            snapshot.finalize_snapshot()
        files.append(TransformFile(reference, snapshot))
        contents.append(content)

    positioned_volume = override_spacing(input_volume, runner.input_options.spacing)
    components = _chain_components(references, contents, input_volume, positioned_volume, reference_volume)
    transforms = _merge_affines(components)
    return OpenTransforms(
        transforms=transforms,
        field_sources=[runner.open_input(entry.source) for entry in components if isinstance(entry, OpenField)],
        files=files,
        kinds=["affine" if isinstance(transform, AffineTransform) else "field" for transform in transforms],
        reorientation=_compute_reorientation(transforms),
    )


def _chain_components(
    references: Sequence[TransformReference],
    contents: Sequence[TransformContent],
    input_volume: VolumeMetadata,
    positioned_volume: VolumeMetadata,
    reference_volume: VolumeMetadata,
) -> list[Array | OpenField]:
    """Concatenate `contents`, one for each of `references`, with the conversions into and out of their conventions.

    `positioned_volume` is `input_volume` after --spacing.
    """
    components: list[Array | OpenField] = []
    for convention, group in groupby(range(len(contents)), lambda index: contents[index].convention):
        indices = list(group)
        with add_error_context(str(references[indices[0]].location), "apply it"):
            to_reference = _compute_conversion(convention, reference_volume, reference_volume, positioned_volume)
            to_input = _compute_conversion(convention, input_volume, positioned_volume, reference_volume)
            # FSL's coordinates always refer to the two files. Between files, ITK's are plain RAS.
            if convention == "fsl" or indices[0] == 0:
                components += _omit_identity(to_reference)
            components += [component for index in indices for component in contents[index].components]
            if convention == "fsl" or indices[-1] == len(contents) - 1:
                components += _omit_identity(np.linalg.inv(to_input))
    return components


def _validate_dimension(content: TransformContent, reference_volume: VolumeMetadata) -> None:
    """Raise PoolError unless `content` has the dimension of `reference_volume`. One slice may take a 2-D affine."""
    lengths = [reference_volume.shape[axis] for axis in reference_volume.world_axes]
    is_affine = not any(isinstance(component, OpenField) for component in content.components)
    if content.dimension not in (None, len(lengths)) and not (is_affine and lengths[2:] == [1]):
        raise PoolError(
            t"is a {content.dimension}-D transform, but {Option('like')} has {len(lengths)} spatial axes; "
            t"give a transform of that dimension"
        )


def _invert_content(content: TransformContent) -> TransformContent:
    matrices = [component for component in content.components if not isinstance(component, OpenField)]
    if len(matrices) < len(content.components):
        raise PoolError(
            "has a displacement field, and inverse: inverts only affines; "
            "give the inverse that the registration wrote, such as 1InverseWarp.nii.gz or InverseComposite.h5"
        )
    return content._replace(components=[np.linalg.inv(matrix) for matrix in reversed(matrices)])


def _has_grid(volume: VolumeMetadata, grid: Grid) -> bool:
    shape = pad_to_3d((volume.shape[axis] for axis in volume.spatial_axes), 1)
    return shape == grid.shape and np.allclose(compute_world_affine(volume), grid.affine, atol=_GRID_TOLERANCE_MM)


def _validate_direction(
    content: TransformContent, input_volume: VolumeMetadata, reference_volume: VolumeMetadata
) -> None:
    """Raise PoolError if `content` records that it was made to resample `reference_volume` onto `input_volume`."""
    if not content.grids:
        return
    source_grid, destination_grid = content.grids
    is_reversed = _has_grid(reference_volume, source_grid) and _has_grid(input_volume, destination_grid)
    if is_reversed and not _has_grid(input_volume, source_grid):
        raise PoolError(
            t"has the grid of {Option('like')} as its source and that of the input as its destination, "
            t"which is the opposite direction; write inverse:FILE"
        )


def _compute_conversion(
    convention: Convention, stored_volume: VolumeMetadata, volume: VolumeMetadata, other_volume: VolumeMetadata
) -> Array:
    """Return the 4x4 matrix from the world positions of `volume` to the coordinates that `convention` gives it.

    `stored_volume` is `volume` before --spacing, and `other_volume` is the one that it is compared with.
    """
    if convention == "ras":
        return np.eye(4)
    voxel_affine = compute_fsl_affine(stored_volume) if convention == "fsl" else compute_itk_affine(volume)
    conversion: Array = voxel_affine @ np.linalg.inv(compute_common_world_affine(volume, other_volume))
    return conversion


def _omit_identity(matrix: Array) -> list[Array]:
    return [] if np.allclose(matrix, np.eye(4), rtol=0, atol=_IDENTITY_TOLERANCE) else [matrix]


def _merge_affines(components: Sequence[Array | OpenField]) -> list[Transform]:
    """Return the transforms of `components`, with each run of consecutive matrices multiplied into one."""
    transforms: list[Transform] = []
    for component in components:
        if isinstance(component, OpenField):
            transforms.append(component.field._replace(path=str(component.source.location)))
        elif transforms and isinstance(transforms[-1], AffineTransform):
            transforms[-1] = AffineTransform(component @ transforms[-1].matrix)
        else:
            transforms.append(AffineTransform(component))
    return transforms


def _compute_reorientation(transforms: Sequence[Transform]) -> Reorientation:
    """Return the effect of the merged `transforms` on directions: the rotation of the affine's polar decomposition."""
    if len(transforms) > 1 or not isinstance(transforms[0], AffineTransform):
        return Reorientation(rotation=None)
    left, _, right = np.linalg.svd(transforms[0].matrix[:3, :3])
    return Reorientation(rotation=(left @ right).T)  # transposed, since the affine maps the output to the input
