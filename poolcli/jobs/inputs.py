"""Applies the input options to a job's main input, and aligns masks and label maps with it."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from poolcli.engine.scratch import iter_value_blocks
from poolcli.errors import Option, PoolError, add_error_context, format_shape
from poolcli.formats.adapters import ConvertedSource, CroppedSource, PaddedSource, RearrangedSource, SourceAdapter
from poolcli.formats.base import Source, StoredChunks
from poolcli.model import axis_options
from poolcli.model.axis_options import Selection
from poolcli.model.boxes import (
    Array,
    AxisMapping,
    Box,
    collapse_broadcast_axes,
    get_box_shape,
    intersect_boxes,
    make_full_box,
    replace_item,
)
from poolcli.model.values import compute_valid_mask, decode_values, encode_values
from poolcli.model.volume import VolumeMetadata
from poolcli.options.parsing import Spacing
from poolcli.options.records import InputOptions

if TYPE_CHECKING:
    from poolcli.model.world import AxisAlignment

_INTEGER_TOLERANCE = 1e-6  # a scaled 1 may be 255 times a float32 slope


class MetadataView(SourceAdapter):
    """A source with the same voxels and other axis names or geometry."""

    def read_box(self, box: Box, out: Array) -> None:
        self.inner.read_box(box, out)

    def get_view(self, box: Box) -> Array | None:
        return self.inner.get_view(box)

    def describe_box(self, box: Box, volume: VolumeMetadata) -> VolumeMetadata:
        return self.inner.describe_box(box, volume)

    def list_stored_chunks(self) -> StoredChunks | None:
        return self.inner.list_stored_chunks()

    def make_opener(self) -> Callable[[], Source]:
        return self.inner.make_opener()  # other processes need only the voxels


def replace_metadata(source: Source, volume: VolumeMetadata) -> Source:
    """Return a view of `source` described by `volume`, which has the same shape, order and value encoding."""
    return source if volume is source.volume else MetadataView(source, volume)


def validate_even_slices(source: Source) -> None:
    """Raise PoolError if `source` has slices that its affine does not locate, which only `resample` can process."""
    volume = source.volume
    axis = volume.uneven_slice_axis
    if axis is None:
        return
    steps = volume.compute_slice_steps(axis)
    command = ["poolcli", "resample", str(source.location), "--voxel-size", f"z={steps.min():.4g}", "-o", "even.nii.gz"]
    with add_error_context(str(source.location)):
        raise PoolError(
            f"has unevenly spaced slices, from {steps.min():.4g} to {steps.max():.4g} mm apart; expected one spacing; "
            f"put them on a regular grid first: {shlex.join(command)}"
        )


class AlignedInput(NamedTuple):
    """A mask or label map that has the main input's axes, with length 1 on those along which it is broadcast."""

    source: Source
    spatial_axes: Sequence[int]  # the axes of the main input that its spatial axes map to


class _Placement(NamedTuple):
    """How a mask or label map lies on the main input."""

    box: Box  # its indices that cover the grid; they may be out of bounds
    alignment: AxisAlignment  # of `box`
    is_on_file_grid: bool  # the grid is that of the whole file, not that of `MainInput.source`


class MainInput(NamedTuple):
    """A job's source, after --axis-names, --spacing, --select, --crop-to and --orient, in that order."""

    source: Source
    original_volume: VolumeMetadata  # after --axis-names
    full_source: Source  # after --spacing
    selected_volume: VolumeMetadata  # after --select and --crop-to
    selection: Selection | None = None  # of `full_source`, by --select and --crop-to
    orientation: AxisMapping | None = None  # of `selected_volume`, by --orient
    replaced_spacings: Mapping[str, Spacing] = {}  # the file's own that --spacing replaced, by axis name
    chain_input: MainInput | None = None  # the first step's, if `source` is the result of a step

    @classmethod
    def from_source(cls, source: Source, options: InputOptions) -> Self:
        """Apply the axis names, spacing and selection in `options` to `source`."""
        original_volume = axis_options.override_axis_names(source.volume, options.axis_names)
        source = replace_metadata(source, axis_options.override_spacing(original_volume, options.spacing))
        main_input = cls(
            source=source,
            original_volume=original_volume,
            full_source=source,
            selected_volume=source.volume,
            replaced_spacings=axis_options.find_replaced_spacings(original_volume, source.volume),
        )
        if not options.select:
            return main_input
        return main_input.apply_selection(Selection.from_selectors(source.volume, options.select))

    def apply_selection(self, selection: Selection) -> Self:
        """Return the input that consists of `selection` of `full_source`, in place of any earlier selection."""
        source: Source = CroppedSource(self.full_source, selection.box)
        if selection.dropped_axes:
            reduced_volume = axis_options.squeeze_axes(source.volume, selection.dropped_axes)
            axis_mapping = axis_options.make_squeeze_mapping(selection.dropped_axes, len(selection.box))
            source = RearrangedSource(source, axis_mapping, reduced_volume)
        return self._replace(source=source, selected_volume=source.volume, selection=selection)

    def find_file_alignment(self, volume: VolumeMetadata) -> AxisAlignment | None:
        """Return the mapping under which `volume` has the grid of the whole file, or None if there is none."""
        from poolcli.model.world import find_axis_mapping

        if self.original_volume.uneven_slice_axis is not None:
            return None
        return find_axis_mapping(volume, self.original_volume, can_broadcast=True)

    def _find_placement(self, volume: VolumeMetadata) -> _Placement | None:
        """Return where the grid of `volume` lies, or None if it has another lattice."""
        from poolcli.model.world import find_axis_mapping, find_lattice_mapping

        full_box = make_full_box(volume.shape)
        if alignment := self.find_file_alignment(volume):
            return _Placement(full_box, alignment, is_on_file_grid=True)
        if alignment := find_axis_mapping(volume, self.source.volume, can_broadcast=True):
            return _Placement(full_box, alignment, is_on_file_grid=False)
        for reference, is_on_file_grid in ((self.original_volume, True), (self.source.volume, False)):
            if reference.uneven_slice_axis is None and (mapping := find_lattice_mapping(volume, reference)):
                box, alignment = mapping
                if not all(intersect_boxes(box, full_box)):
                    raise PoolError(f"lies wholly outside {self.source.location}; check the origins of both files")
                return _Placement(box, alignment, is_on_file_grid)
        return None

    def find_equivalent_chain_input(self) -> MainInput | None:
        """Return `chain_input` if `source` still has its grid and its axis order, and otherwise None."""
        from poolcli.model.world import find_axis_mapping

        if self.chain_input is None or self.chain_input.source.volume.uneven_slice_axis is not None:
            return None
        input_volume, volume = self.chain_input.source.volume, self.source.volume
        alignment = find_axis_mapping(input_volume, volume, can_broadcast=False)
        if alignment is None or input_volume.shape != volume.shape:
            return None
        axis_mapping, _ = alignment
        keeps_axes = all(
            axis_mapping.view_axes[axis] == axis and axis not in axis_mapping.flipped_axes
            for axis, length in enumerate(volume.shape)
            if length > 1
        )
        return self.chain_input if keeps_axes else None

    def align_input(self, other: Source, extra_axis: int | None = None, remedy_command: str = "mode") -> AlignedInput:
        """Map `other` onto the main input's axes. It may have the grid of the whole file, or that of `source`.

        On the same lattice it may have another extent, and is then 0 outside its own. Its `extra_axis`, if given, is
        not aligned, and becomes an additional last axis. While the steps of a chain keep the grid, it may also have
        any grid that `chain_input` accepts. For another grid, the error suggests resampling with `remedy_command`.
        """
        validate_even_slices(self.source)  # `other` is on a regular grid
        shape = other.volume.shape
        volume = other.volume if extra_axis is None else replace(other.volume, shape=replace_item(shape, extra_axis, 1))
        with add_error_context(str(other.location)):
            placement = self._find_placement(volume)
        if placement is None:
            if chain_input := self.find_equivalent_chain_input():
                return chain_input.align_input(other, extra_axis, remedy_command)
            with add_error_context(str(other.location)):
                command = None if self.chain_input else remedy_command
                raise make_grid_mismatch_error(other, self.original_volume, str(self.source.location), command)
        box, (axis_mapping, spatial_axes), is_on_file_grid = placement
        later_mappings = []  # from the axes that `other` is aligned with to those of `source`
        if is_on_file_grid and self.selection:
            box = _select_aligned_box(box, axis_mapping, self.selection.box)
            rank = len(self.selection.box)
            later_mappings.append(axis_options.make_squeeze_mapping(self.selection.dropped_axes, rank))
        if is_on_file_grid and self.orientation:
            later_mappings.append(self.orientation.drop_singleton_flips(self.selected_volume.shape))
        for later_mapping in later_mappings:
            axis_mapping = axis_mapping.compose_mapping(later_mapping)
            mapped_axes = (later_mapping.view_axes[axis] for axis in spatial_axes)
            spatial_axes = sorted(axis for axis in mapped_axes if axis is not None)
        if extra_axis is not None:
            box = replace_item(box, extra_axis, range(shape[extra_axis]))
            view_axes = replace_item(axis_mapping.view_axes, extra_axis, axis_mapping.view_rank)
            axis_mapping = axis_mapping._replace(view_axes=view_axes, view_rank=axis_mapping.view_rank + 1)
        other = _resize_source(other, box)
        return AlignedInput(other if axis_mapping.is_identity else RearrangedSource(other, axis_mapping), spatial_axes)

    def align_mask(self, mask: Source) -> AlignedInput:
        """Validate `mask`, convert it to booleans and map it onto the main input's axes."""
        volume = mask.volume
        with add_error_context(str(mask.location)):
            validate_mask_values(mask)
        if volume.dtype != bool or volume.nodata_values or volume.scaling:
            is_included = partial(compute_valid_mask, ignored_values=list_excluded_values(volume))
            mask = ConvertedSource(mask, is_included, np.dtype(bool))
        return self.align_input(mask)


def _select_aligned_box(box: Box, axis_mapping: AxisMapping, selected_box: Box) -> Box:
    """Return the part of `box` that lies in `selected_box` after `axis_mapping`. A broadcast axis stays whole."""
    shape = get_box_shape(box)
    mapped_box = collapse_broadcast_axes(selected_box, axis_mapping.map_values(shape, 1))
    parts = zip(box, axis_mapping.unmap_box(mapped_box, shape), strict=True)
    return tuple(indices[part.start : part.stop] for indices, part in parts)


def _resize_source(source: Source, box: Box) -> Source:
    """Return the voxels in `box` of `source`, with the real value 0 at indices that are out of bounds."""
    volume = source.volume
    full_box = make_full_box(volume.shape)
    if box == full_box:
        return source
    overlap = intersect_boxes(box, full_box)
    if overlap == box:
        return CroppedSource(source, box)
    if (volume.scaling and volume.scaling.intercept) or 0 in volume.nodata_values:  # a stored 0 is not the value 0
        decode = partial(decode_values, volume=volume.drop_format_metadata())
        source = ConvertedSource(source, decode, np.dtype(np.float64), (np.nan,) if volume.nodata_values else ())
    if not all(overlap):  # a source cannot be empty, so `box` is cropped from the padding before it
        source = CroppedSource(source, make_full_box([1] * len(box)))
        padded = PaddedSource(source, [(len(indices), 0) for indices in box], 0)
        return CroppedSource(padded, make_full_box(get_box_shape(box)))
    widths = [
        (part.start - indices.start, indices.stop - part.stop) for part, indices in zip(overlap, box, strict=True)
    ]
    return PaddedSource(source if overlap == full_box else CroppedSource(source, overlap), widths, 0)


def list_excluded_values(mask: VolumeMetadata) -> tuple[float, ...]:
    """List the stored values with which `mask` excludes a voxel: 0, NaN and its nodata values."""
    return (*encode_values(mask, [0, np.nan]), *mask.nodata_values)


def validate_mask_values(mask: Source) -> None:
    """Reject a mask that excludes no voxel and has negative or fractional values: it still needs a threshold."""
    if mask.volume.dtype.kind in "bu" and not mask.volume.scaling:
        return
    excluded_values = list_excluded_values(mask.volume)
    invalid_values = np.empty(0)
    for stored_values in iter_value_blocks(mask):
        if not compute_valid_mask(stored_values, excluded_values).all():
            return
        if not invalid_values.size:
            values = decode_values(stored_values, mask.volume)
            invalid_values = values[(values < 0) | (abs(values - values.round()) > _INTEGER_TOLERANCE)][:1]
    if invalid_values.size:
        raise PoolError(
            t"has the value {invalid_values[0]:.6g} and no 0, so as {Option('mask')} it would include every voxel; "
            t"apply a threshold first, so that the voxels to exclude are 0"
        )


def collapse_non_spatial_axes(volume: VolumeMetadata) -> VolumeMetadata:
    """Return `volume` with length 1 on each non-spatial axis."""
    shape = tuple(length if axis in volume.spatial_axes else 1 for axis, length in enumerate(volume.shape))
    return replace(volume, shape=shape)


def make_grid_mismatch_error(
    source: Source, reference: VolumeMetadata, reference_name: str, remedy_command: str | None
) -> PoolError:
    """Return the error for a `source` that is not on the grid of `reference`.

    It suggests resampling with `remedy_command`, which is None if `reference` is the result of a step and not a file.
    """
    from poolcli.model.world import find_axis_mapping, has_world_position

    shapes = f"has shape {format_shape(source.volume.shape)}, and {reference_name} has {format_shape(reference.shape)}"
    if not (has_world_position(source.volume) and has_world_position(reference)):
        return PoolError(f"{shapes}; they must match, since one of the two has no world coordinates")
    if find_axis_mapping(
        collapse_non_spatial_axes(source.volume), collapse_non_spatial_axes(reference), can_broadcast=False
    ):
        return PoolError(f"{shapes}; their spatial grids match, but their other axes must match too")
    mismatch = f"does not lie on the grid of {reference_name}"
    if remedy_command is None:
        return PoolError(
            t"{mismatch}; use it in a step before the grid changes, or write that result to a file "
            t"and resample with that file as {Option('like')}"
        )
    output_name = f"{source.location.stem}_on_grid{source.location.output_suffix}"
    command = shlex.join(["poolcli", remedy_command, str(source.location), "--like", reference_name, "-o", output_name])
    return PoolError(f"{mismatch}; resample it first: {command}")
