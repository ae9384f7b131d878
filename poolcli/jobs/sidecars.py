"""Writes an input's BIDS sidecars for its output, and keeps a replaced output from invalidating those that exist."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError, add_error_context, make_path_error
from poolcli.formats.locations import Location, ResourcePath
from poolcli.formats.metadata import bids
from poolcli.formats.metadata.bids import SidecarContent, VolumeChange
from poolcli.formats.registry import open_source
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.validation import ResourceAccess
from poolcli.model.volume import VolumeMetadata
from poolcli.model.world import Reorientation, compute_world_affine, has_world_position
from poolcli.storage.paths import is_url
from poolcli.storage.registry import read_file
from poolcli.storage.transaction import StagedOutput, Transaction

_GEOMETRY_TOLERANCE = 1e-4  # relative; headers round to float32


class Sidecar(NamedTuple):
    """A sidecar file to write."""

    path: str
    text: str

    def is_current(self) -> bool:
        """Return whether the file already has this text."""
        return os.path.isfile(self.path) and Path(self.path).read_bytes() == self.text.encode()

    def write(self, transaction: Transaction) -> None:
        """Stage the file in `transaction`."""
        with add_error_context(self.path, "write it"):
            Path(transaction.stage_output(self.path, StagedOutput).temporary_path).write_bytes(self.text.encode())


def list_local_sidecars(inputs: Sequence[Location]) -> list[str]:
    """List the sidecars of those inputs that are local, ordered by suffix."""
    input_sidecars = [bids.find_sidecars(location) for location in inputs if not is_url(location.path)]
    paths = (
        path for suffix in bids.SIDECAR_SUFFIXES for sidecars in input_sidecars for path in sidecars.get(suffix, ())
    )
    return list(dict.fromkeys(paths))


def iter_sidecar_accesses(job_index: int, inputs: Sequence[Location], output: Location) -> Iterator[ResourceAccess]:
    """Yield an access for each sidecar of `inputs` that a job reads, and each of `output` that it writes."""
    first_paths: dict[str, str] = {}
    for location in inputs:
        for suffix, paths in bids.find_sidecars(location).items():
            yield from (ResourceAccess(ResourcePath(path), job_index, input_name=path) for path in paths)
            first_paths.setdefault(suffix, paths[-1])
    for suffix, input_path in first_paths.items():
        output_path = bids.get_sidecar_path(output, suffix)
        yield ResourceAccess(ResourcePath(output_path), job_index, input_name=input_path, output_name=output_path)


def make_sidecars(inputs: Sequence[Location], output: Location, change: VolumeChange) -> list[Sidecar]:
    """Return the sidecars of `output`, whose image results from `inputs` by `change`."""
    bids.validate_sidecar_source(change.before)
    if is_url(output.path):
        raise PoolError(t"{Option('sidecars', True)} writes local files only; give {Option('output')} a local path")
    input_sidecars = [bids.find_sidecars(location) for location in inputs]
    sidecars = []
    for suffix in bids.SIDECAR_SUFFIXES:
        path = bids.get_sidecar_path(output, suffix)
        content = _derive_content(suffix, [paths.get(suffix, []) for paths in input_sidecars], change)
        if content is not None:
            sidecars.append(Sidecar(path, bids.format_sidecar(content)))
        elif os.path.lexists(path):
            raise make_path_error(
                path, f"would be read as the output's sidecar, but the input has no {suffix} sidecar; move or remove it"
            )
    return sidecars


def describe_change(main_input: MainInput, volume: VolumeMetadata, reorientation: Reorientation | None) -> VolumeChange:
    """Return the change from `main_input` to the output `volume`. `reorientation` is set with --transform."""
    input_time_axis = main_input.original_volume.find_named_axis("t")
    output_time_axis = volume.find_named_axis("t")
    volume_indices: range | None = range(bids.count_volumes(main_input.original_volume))
    if output_time_axis is not None and volume.axes[output_time_axis].is_pooled:
        volume_indices = None
    elif input_time_axis is not None and main_input.selection:
        volume_indices = main_input.selection.box[input_time_axis]
    is_rearranged = main_input.orientation is not None and volume.grid_header is main_input.source.volume.grid_header
    return VolumeChange(main_input.original_volume, volume, volume_indices, reorientation, is_rearranged)


def _read_content(suffix: str, paths: Sequence[str]) -> SidecarContent:
    """Read the sidecars of one image, from general to specific. JSON fields are merged; the last table wins."""
    bids.validate_inheritance(paths)
    fields: dict[str, Any] = {}
    for path in paths if suffix == bids.JSON_SUFFIX else paths[-1:]:
        with add_error_context(path, "read it"):
            if (data := read_file(path)) is None:
                raise PoolError("is a broken link; fetch its target, for example with datalad get")
            content = bids.parse_sidecar(suffix, data)
        if not isinstance(content, dict):
            return content
        fields |= content
    return fields


def _derive_content(
    suffix: str, paths_by_input: Sequence[Sequence[str]], change: VolumeChange
) -> SidecarContent | None:
    """Return the content of the output's sidecar, or None if no input has one. Joined inputs keep shared fields."""
    contents = []
    for paths in filter(None, paths_by_input):
        with add_error_context(paths[-1], "read it"):
            if len(paths_by_input) > 1 and suffix != bids.JSON_SUFFIX:
                raise PoolError(
                    t"describes one input, but the output joins {len(paths_by_input)}; omit {Option('sidecars', True)}"
                )
            contents.append(bids.update_sidecar(suffix, _read_content(suffix, paths), change))
    if len(paths_by_input) == 1 or not contents:
        return next(iter(contents), None)
    if len(contents) < len(paths_by_input):
        return {}
    first, *others = (content for content in contents if isinstance(content, dict))
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def validate_existing_sidecars(inputs: Sequence[Location], output: Location, change: VolumeChange) -> None:
    """Reject replacing `output` by the result of `change`, without --sidecars, if a sidecar would become wrong."""
    paths = {suffix: bids.get_sidecar_path(output, suffix) for suffix in bids.SIDECAR_SUFFIXES}
    paths = {suffix: path for suffix, path in paths.items() if os.path.isfile(path)}
    if not paths:
        return
    input_sidecars = [{} if is_url(location.path) else bids.find_sidecars(location) for location in inputs]
    replacement = _describe_replacement(output, change.after)
    for suffix, path in paths.items():
        paths_by_input = [sidecars.get(suffix, []) for sidecars in input_sidecars]
        input_sidecar_paths = map(os.path.realpath, chain.from_iterable(paths_by_input))
        if os.path.realpath(path) in input_sidecar_paths:
            continue  # it describes an input that has the output's stem
        try:
            content = _read_content(suffix, [path])
        except PoolError:
            continue  # not a BIDS sidecar
        is_valid = not replacement or _is_unchanged(suffix, content, replacement)
        if any(paths_by_input):
            is_valid = _matches_inputs(suffix, content, paths_by_input, change, is_valid)
        if not is_valid:
            raise make_path_error(
                path,
                t"would not describe the new {output.name}; add {Option('sidecars', True)} to update it, or remove it",
            )


def _describe_replacement(output: Location, volume: VolumeMetadata) -> VolumeChange | None:
    """Return the change from the existing image at `output` to `volume`, or None if their grids are equal."""
    try:
        with open_source(output) as source:
            old_volume = source.volume
    except PoolError:
        return VolumeChange(volume, volume, None)
    if not has_world_position(old_volume):  # its format stores no geometry, and perhaps no axis names
        has_same_lengths = _sort_non_singleton_lengths(old_volume) == _sort_non_singleton_lengths(volume)
        return None if has_same_lengths else VolumeChange(volume, volume, None)
    volume_count = bids.count_volumes(volume)
    has_same_volumes = bids.count_volumes(old_volume) == volume_count
    old_grid = _describe_grid(old_volume)
    new_grid = _describe_grid(volume)
    if has_same_volumes and old_grid.shape == new_grid.shape:
        tolerance = _GEOMETRY_TOLERANCE * abs(old_grid[:9]).max()
        if np.allclose(old_grid, new_grid, rtol=_GEOMETRY_TOLERANCE, atol=tolerance):
            return None
    return VolumeChange(old_volume, volume, range(volume_count) if has_same_volumes else None)


def _sort_non_singleton_lengths(volume: VolumeMetadata) -> list[int]:
    return sorted(length for length in volume.shape if length > 1)


def _describe_grid(volume: VolumeMetadata) -> np.ndarray:
    """Return the voxel edges, the origin and the spatial shape as one vector, whatever the order of the axes."""
    matrix = compute_world_affine(volume)[:3]
    columns = [*map(volume.spatial_axes.index, volume.world_axes), *range(len(volume.spatial_axes), 4)]
    return np.concatenate([matrix.T[columns].ravel(), [volume.shape[axis] for axis in volume.world_axes]])


def _is_equal(first: SidecarContent, second: SidecarContent) -> bool:
    if isinstance(first, dict) or isinstance(second, dict):
        return first == second
    return bids.is_same_table(first, second)


def _is_unchanged(suffix: str, content: SidecarContent, change: VolumeChange) -> bool:
    """Return whether `content` is the same before and after `change`."""
    with suppress(PoolError):
        return _is_equal(bids.update_sidecar(suffix, content, change), content)
    return False


def _matches_inputs(
    suffix: str, content: SidecarContent, paths_by_input: Sequence[Sequence[str]], change: VolumeChange, was_valid: bool
) -> bool:
    """Return whether an existing sidecar agrees with those of the inputs.

    `was_valid` says that the replacement itself does not invalidate it, which decides for what the inputs lack.
    """
    with suppress(PoolError):
        original = _read_content(suffix, next(filter(None, paths_by_input)))
        if was_valid and _is_equal(content, original) and not change.reorientation:
            return True  # the user's own copy
        expected = _derive_content(suffix, paths_by_input, change)
        if not (isinstance(content, dict) and isinstance(original, dict) and isinstance(expected, dict)):
            return expected is not None and _is_equal(content, expected)
        shared_names = content.keys() & original.keys()
        is_consistent = all(content[name] == expected.get(name) for name in shared_names)
        return is_consistent and (was_valid or shared_names == content.keys())
    return False
