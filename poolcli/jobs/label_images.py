"""The label images of an OME image: aligning an added one with it, and pooling existing ones along with it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from poolcli.errors import Option, PoolError, format_shape
from poolcli.jobs.base import Job
from poolcli.jobs.chain import ChainJob
from poolcli.jobs.inputs import MainInput, replace_metadata
from poolcli.jobs.pool import PoolStep
from poolcli.jobs.pyramid import PyramidJob
from poolcli.jobs.runner import JobSettings
from poolcli.jobs.steps import StepRequest
from poolcli.model.axis_options import convert_levels_to_positional, convert_window_to_positional, select_pooled_axes
from poolcli.model.boxes import Array, AxisMapping, Shape
from poolcli.model.resolution import AxisLevel, compute_level_geometries
from poolcli.model.volume import Axis, VolumeMetadata
from poolcli.model.world import has_world_position
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, AxisSelection, NamedValues, Spacing
from poolcli.options.records import InputOptions, LevelOptions, ValueOptions, WindowOptions

_SPACING_TOLERANCE = 0.01  # relative; a spacing this close to the image's was typed with fewer digits
_EDGE_TOLERANCE = 1e-6  # voxels


def align_with_image(labels: MainInput, image: VolumeMetadata) -> MainInput:
    """Position `labels` that have no origin on `image`: on its grid if they have its shape, else at its corner."""
    from poolcli.formats.zarr.ome_writer import inherit_coordinate_systems

    volume = labels.source.volume
    if not has_world_position(volume if labels.selection else labels.original_volume):
        volume = _position_on_image(_infer_axis_names(volume, image), image)
    return labels._replace(source=replace_metadata(labels.source, inherit_coordinate_systems(volume, image)))


def _position_on_image(volume: VolumeMetadata, image: VolumeMetadata) -> VolumeMetadata:
    """Return the labels `volume` with the spacings, origins and affine that start them at the corner of `image`."""
    label_shape = [volume.shape[axis] for axis in volume.spatial_axes]
    image_shape = [image.shape[axis] for axis in image.spatial_axes]
    for index, label_axis in enumerate(volume.axes):
        image_index = image.find_named_axis(label_axis.name)
        if image_index is None or not image.axes[image_index].spacing:
            continue
        image_axis = image.axes[image_index]
        ratio = (label_axis.spacing_mm or 0) / (image_axis.spacing_mm or math.inf)
        if volume.shape[index] == image.shape[image_index] and (not ratio or abs(ratio - 1) < _SPACING_TOLERANCE):
            ratio = 1
        if ratio:
            aligned = image_axis.resample_grid(ratio, (ratio - 1) / 2, volume.shape[index])
            label_axis = label_axis._replace(spacing=aligned.spacing, unit=aligned.unit, origin=aligned.origin)
            volume = volume.replace_axis(index, label_axis)
        elif index in volume.spatial_axes:
            raise PoolError(
                t"has shape {format_shape(label_shape)}, and its image has {format_shape(image_shape)}; "
                t"give its voxel size with {Option('spacing')}"
            )
    return replace(volume, affine=_compute_label_affine(volume, image))


def _compute_label_affine(labels: VolumeMetadata, image: VolumeMetadata) -> Array | None:
    """Return the affine of `labels`, whose axes are positioned along those of `image`; None if that has none."""
    label_axes = [labels.axes[axis] for axis in labels.world_axes]
    image_axes = [image.axes[axis] for axis in image.world_axes]
    if (
        image.affine is None
        or [axis.name for axis in label_axes] != [axis.name for axis in image_axes][: len(label_axes)]
    ):
        return None
    label_to_image = np.eye(4)
    for column, (label_axis, image_axis) in enumerate(zip(label_axes, image_axes, strict=False)):
        if label_axis.spacing and image_axis.spacing:
            label_to_image[column, column] = label_axis.spacing / image_axis.spacing
            label_to_image[column, 3] = ((label_axis.origin or 0) - (image_axis.origin or 0)) / image_axis.spacing
    affine: Array = image.affine @ label_to_image
    return affine


def _infer_axis_names(labels: VolumeMetadata, image: VolumeMetadata) -> VolumeMetadata:
    """Name the axes of unnamed `labels` after all axes of `image`, those other than c, or the last ones."""
    if labels.has_explicit_axis_names:
        return labels
    names = [image.format_axis(axis) for axis in range(len(image.shape))]
    if len(labels.shape) != len(names):
        names = [name for name in names if name != "c"]
    if len(labels.shape) > len(names):
        return labels
    return labels.rename_axes(dict(enumerate(names[-len(labels.shape) :])))


def map_input_options(main_input: MainInput, options: InputOptions, labels: VolumeMetadata) -> InputOptions:
    """Return the options that apply the --select, --crop-to and --spacing of an image to one of its label images.

    `labels` may lack axes of the image, and may have another spacing or extent.
    """
    return InputOptions(
        select=_map_selection(main_input, labels),
        spacing=_map_spacing(main_input, labels) if options.spacing else (),
        orient=options.orient,
    )


def map_orientation(main_input: MainInput, labels: VolumeMetadata) -> AxisMapping | None:
    """Return the mapping that applies the --orient of an image, if given, to its label image `labels`."""
    if main_input.orientation is None:
        return None
    from poolcli.model.orientation import transfer_orientation_mapping

    return transfer_orientation_mapping(main_input.orientation, main_input.selected_volume, labels)


def map_settings(image_settings: JobSettings, input_options: InputOptions, labels: VolumeMetadata) -> JobSettings:
    """Return the settings for the label image `labels`, without the options that apply only to its image."""
    storage = image_settings.storage._replace(
        chunks=_filter_applicable_lengths(image_settings.storage.chunks, labels),
        shards=_filter_applicable_lengths(image_settings.storage.shards, labels),
        channel_names=(),
    )
    resources = image_settings.resources._replace(tile=())
    return image_settings._replace(resources=resources, storage=storage, inputs=input_options, sidecars=False)


def _filter_applicable_lengths(lengths: Shape, labels: VolumeMetadata) -> Shape:
    """Return an image's per-axis `lengths` if they are a single value or name only axes of `labels`; else ()."""
    if isinstance(lengths, NamedValues):
        is_applicable = all(labels.find_named_axis(str(name)) is not None for name in lengths.axis_names)
    else:
        is_applicable = len(lengths) == 1
    return lengths if is_applicable else ()


def _map_selection(main_input: MainInput, labels: VolumeMetadata) -> tuple[AxisSelection, ...]:
    """Return the ranges of `labels` that cover the selected part of the image."""
    if main_input.selection is None:
        return ()
    axis_selections = []
    for image_axis, index_range in enumerate(main_input.selection.box):
        label_axis = labels.find_named_axis(main_input.original_volume.axes[image_axis].name)
        is_dropped = image_axis in main_input.selection.dropped_axes
        if label_axis is None or (len(index_range) == main_input.original_volume.shape[image_axis] and not is_dropped):
            continue
        scale, offset = _map_voxel_edges(main_input.original_volume, image_axis, labels, label_axis)
        start = math.floor(scale * index_range.start + offset + _EDGE_TOLERANCE)
        stop = math.ceil(scale * index_range.stop + offset - _EDGE_TOLERANCE)
        length = labels.shape[label_axis]
        if is_dropped and (stop <= 0 or start >= length):
            name = labels.format_axis(label_axis)
            suggested_option = Option("select", f"{name}={index_range.start}:{index_range.stop}")
            raise PoolError(
                t"does not cover index {index_range.start} of the image's axis {name}; "
                t"keep that axis with {suggested_option}"
            )
        start = min(max(start, 0), length - 1)  # an array cannot be empty, so the nearest voxel remains
        axis_selections.append(AxisSelection(label_axis, start if is_dropped else (start, max(stop, start + 1))))
    return tuple(axis_selections)


def _map_spacing(main_input: MainInput, labels: VolumeMetadata) -> tuple[Spacing, ...]:
    """Return the spacing of each spatial axis of `labels` after --spacing has replaced the image's."""
    spacings = []
    for label_axis in labels.spatial_axes:
        name = labels.axes[label_axis].name
        selected_axis = main_input.selected_volume.find_named_axis(name)
        image_axis = main_input.original_volume.find_named_axis(name)
        if selected_axis is None or image_axis is None:
            return ()
        scale, _ = _map_voxel_edges(main_input.original_volume, image_axis, labels, label_axis)
        replaced_axis = main_input.selected_volume.axes[selected_axis]
        spacings.append(Spacing((replaced_axis.spacing or 1) / scale, replaced_axis.unit))
    return tuple(spacings)


def _map_voxel_edges(
    image: VolumeMetadata, image_axis: int, labels: VolumeMetadata, label_axis: int
) -> tuple[float, float]:
    """Return the scale and offset from a voxel edge of `image` to a position in the voxels of `labels`.

    Writers often omit the half-voxel translation of a coarser grid, or the transform of labels. So the extents count as
    equal unless the transforms put them more than a voxel apart.
    """
    image_length = image.shape[image_axis]
    label_length = labels.shape[label_axis]
    image_spacing, image_start = _get_spacing_and_start(image.axes[image_axis])
    label_spacing, label_start = _get_spacing_and_start(labels.axes[label_axis])
    is_comparable = (image.axes[image_axis].unit is None) == (labels.axes[label_axis].unit is None)
    may_lack_transform = label_length == image_length and not labels.axes[label_axis].origin
    if image_spacing and label_spacing and is_comparable and label_length > 1 and not may_lack_transform:
        scale = image_spacing / label_spacing
        offset = (image_start - label_start) / label_spacing
        extent_error = max(abs(offset), abs(scale * image_length + offset - label_length))
        if math.isclose(scale, 1) or extent_error > max(1, scale):
            return scale, offset
    return label_length / image_length, 0.0


def _get_spacing_and_start(axis: Axis) -> tuple[float, float]:
    """Return the spacing of `axis` and the outer edge of its voxel 0, in mm if its unit is a length."""
    unit_length = MILLIMETERS_PER_UNIT.get(axis.unit or "", 1.0)
    spacing = (axis.spacing or 0) * unit_length
    return spacing, (axis.origin or 0) * unit_length - spacing / 2


def make_label_job(job: Job, image: VolumeMetadata, name: str, labels: VolumeMetadata, level_count: int) -> Job:
    """Return the job that pools the label image `name` by mode, as `job` pools `image` into `level_count` outputs."""
    values = ValueOptions("mode", fill=0)
    if isinstance(job, PyramidJob):
        image_options = convert_levels_to_positional(job.levels, image)
        list_indices, axes = _find_shared_axes(image, labels, select_pooled_axes(image, image_options.axes, 1))
        options = LevelOptions(level_count - 1, _select_entries(image_options.factor, list_indices), axes)
        image_levels = [
            {
                image.format_axis(axis): AxisLevel(windows.window_count, windows.scale, windows.shift)
                for axis, windows in enumerate(geometry.windows)
            }
            for geometry in compute_level_geometries(image, job.levels)
        ]
        values = values._replace(dtype="same")
        return replace(job, values=values, levels=options, mask=None, label_image=name, image_levels=image_levels)
    assert isinstance(job, ChainJob)
    steps = [_make_label_step(step, image, labels, values) for step in _select_grid_steps(job.steps)]
    return ChainJob(steps or [PoolStep(WindowOptions(), values)], job.output_locations[:1], label_image=name)


def _select_grid_steps(steps: Sequence[StepRequest]) -> list[PoolStep]:
    """Return those of an image's `steps` that its label images follow.

    A calc that reads the chain's input has that input's grid, so the steps before it are omitted: the windows of a
    top-hat would erase every object. They are kept if one has --like, which may permute the axes.
    """
    grid_steps: list[PoolStep] = []
    for step in steps:
        if isinstance(step, PoolStep):
            grid_steps.append(step)
            continue
        from poolcli.jobs.calc import CalcStep

        if isinstance(step, CalcStep) and step.reads_chain_input and not any(entry.like for entry in grid_steps):
            grid_steps.clear()
    return grid_steps


def _make_label_step(step: PoolStep, image: VolumeMetadata, labels: VolumeMetadata, values: ValueOptions) -> PoolStep:
    """Return the step that reduces the label image `labels` with `values`, onto the grid that `step` gives `image`."""
    window = WindowOptions() if step.window.sigma else step.window
    if window.interpolation not in (None, "nearest"):
        window = window._replace(interpolation="label")
    if not window.like and window != WindowOptions():
        window = convert_window_to_positional(window, image)
        list_indices, axes = _find_shared_axes(
            image, labels, select_pooled_axes(image, window.axes, len(window.defining_list))
        )
        window = _select_window_axes(window, list_indices, axes) if axes else WindowOptions()
    return PoolStep(window, values, like=step.like, transforms=step.transforms)


def _select_window_axes(window: WindowOptions, list_indices: Sequence[int], axes: tuple[int, ...]) -> WindowOptions:
    """Return `window` for the pooled `axes`, with the entries of each per-axis list at `list_indices`."""
    return window._replace(
        kernel=_select_entries(window.kernel, list_indices),
        stride=_select_entries(window.stride, list_indices),
        padding=_select_entries(window.padding, list_indices),
        dilation=_select_entries(window.dilation, list_indices),
        size=_select_entries(window.size, list_indices),
        voxel_size=_select_entries(window.voxel_size, list_indices),
        shape=_select_entries(window.shape, list_indices),
        axes=axes,
    )


def _find_shared_axes(
    image: VolumeMetadata, labels: VolumeMetadata, pooled_axes: Sequence[int]
) -> tuple[list[int], tuple[int, ...]]:
    """Return the `pooled_axes` of `image` that `labels` has too: their indices in that list, and in `labels`."""
    label_axes = [labels.find_named_axis(image.axes[axis].name) for axis in pooled_axes]
    shared = {index: axis for index, axis in enumerate(label_axes) if axis is not None and labels.shape[axis] > 1}
    return list(shared), tuple(shared.values())


def _select_entries[Item](values: tuple[Item, ...], indices: Sequence[int]) -> tuple[Item, ...]:
    """Return the entries of a per-axis list at `indices`. A single value applies to every axis."""
    return tuple(values[index] for index in indices) if len(values) > 1 else values
