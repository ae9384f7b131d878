"""Maps per-axis option lists to axes, and applies --axis-names, --spacing, --select and --stack to metadata."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from poolcli.errors import Option, PoolError, format_shape
from poolcli.model.boxes import Array, AxisMapping, Box, make_full_box, replace_item
from poolcli.model.volume import (
    SPATIAL_AXIS_NAMES,
    Axis,
    NiftiTransform,
    VolumeMetadata,
    compute_axis_origins,
    normalize_axis_name,
)
from poolcli.options.parsing import (
    MILLIMETERS_PER_UNIT,
    SECONDS_PER_UNIT,
    AxisSelection,
    NamedValues,
    Spacing,
    format_value,
)
from poolcli.options.records import INPUT_AXIS, LevelOptions, WindowOptions

_WORLD_AXIS_BY_DIRECTION = {"lr": 0, "rl": 0, "ap": 1, "pa": 1, "si": 2, "is": 2}
_AXES_OPTION = Option("axes")

_SPACING_TOLERANCE = 1e-6  # relative; headers round spacings to float32


def find_axis(volume: VolumeMetadata, name: int | str, option: Option = _AXES_OPTION) -> int:
    """Return the axis of `volume` that `name` denotes: an index, an axis name or a direction such as "lr".

    `option` is the source of `name`, for error messages.
    """
    rank = len(volume.shape)
    if isinstance(name, int):
        if not -rank <= name < rank:
            raise PoolError(t"has no axis {name}; {option} takes 0 to {rank - 1}, or -{rank} to -1")
        return name % rank
    named_axis = volume.find_named_axis(name)
    if named_axis is not None:
        return named_axis
    if name in _WORLD_AXIS_BY_DIRECTION:
        nearest = volume.find_nearest_axes().get(_WORLD_AXIS_BY_DIRECTION[name])
        if nearest is None:
            raise PoolError(t"has no orientation that identifies the {name.upper()} axis; give {option} an axis index")
        nearest_axis, _ = nearest
        return nearest_axis
    axis_names = ", ".join(volume.format_axis(axis) for axis in range(rank))
    raise PoolError(t"has no axis named {name!r}; give {option} one of {axis_names}")


def find_axes(volume: VolumeMetadata, names: Sequence[int | str], option: Option = _AXES_OPTION) -> tuple[int, ...]:
    """Return the axes of `volume` that `names` denote, which must be distinct."""
    axes = tuple(find_axis(volume, name, option) for name in names)
    if len(set(axes)) < len(axes):
        raise PoolError(t"{option} names an axis twice in {','.join(map(str, names))}; list each axis once")
    return axes


def select_pooled_axes(volume: VolumeMetadata, names: Sequence[int | str], value_count: int) -> tuple[int, ...]:
    """Return the axes to pool: those in `names`, or else the default for a positional list of `value_count` values."""
    if names:
        return find_axes(volume, names)
    rank = len(volume.shape)
    spatial_axes = volume.spatial_axes
    if value_count in (1, len(spatial_axes)):
        return spatial_axes
    if value_count == rank or (value_count == rank - 1 and volume.has_color_axis):
        return tuple(range(value_count))
    if value_count == 2 and len(spatial_axes) == 3:
        return tuple(axis for axis in spatial_axes if volume.axes[axis].name in ("x", "y")) or spatial_axes[1:]
    raise PoolError(
        t"a window of {value_count} values does not match shape {format_shape(volume.shape)}; "
        t"give one value, or select the axes with {_AXES_OPTION}"
    )


def map_positional_values[Item](option: Option, values: Sequence[Item], axes: Sequence[int]) -> dict[int, Item]:
    """Map each of `axes` to its item of the positional list `values`, which has one item for all or one for each."""
    if not values:
        return {}
    if len(values) not in (1, len(axes)):
        raise PoolError(t"{option} has {len(values)} values for {len(axes)} axes; give 1 or {len(axes)}")
    return {axis: values[position % len(values)] for position, axis in enumerate(axes)}


def map_values_to_axes[Item](
    option: Option,
    values: Sequence[Item],
    volume: VolumeMetadata,
    positional_axes: Sequence[int],
    is_order_known: bool = False,
) -> dict[int, Item]:
    """Map axes of `volume` to the `values` of `option`: by name, or else in the order of `positional_axes`.

    `is_order_known` accepts any positional list: the user gave --axes, or the list cannot change a result.
    """
    if isinstance(values, NamedValues):
        return dict(zip(find_axes(volume, values.axis_names, option), values, strict=True))
    values_by_axis = map_positional_values(option, values, positional_axes)
    is_symmetric = tuple(values) == tuple(reversed(values))
    if volume.requires_named_lists and not is_order_known and not is_symmetric:
        names = [volume.format_axis(axis) for axis in positional_axes]
        texts = [format_value(value) for value in values]
        named_list = ",".join(f"{name}={text}" for name, text in zip(reversed(names), texts, strict=True))
        raise PoolError(
            t"{Option(option.keyword, ','.join(texts))} is ambiguous, since this format's axis order is "
            t"{','.join(names)}; name the axes, as in {Option(option.keyword, named_list)}"
        )
    return values_by_axis


def convert_window_to_positional(window: WindowOptions, volume: VolumeMetadata) -> WindowOptions:
    """Return `window` with positional lists only. A named size list selects the pooled axes, as --axes does."""
    size_lists = {
        "kernel": window.kernel,
        "size": window.size,
        "voxel_size": window.voxel_size,
        "shape": window.shape,
        "sigma": window.sigma,
    }
    for keyword, sizes in size_lists.items():
        if isinstance(sizes, NamedValues) and not window.axes:
            window = window._replace(axes=find_axes(volume, sizes.axis_names, Option(keyword)))
    pooled_axes = select_pooled_axes(volume, window.axes, len(window.defining_list))

    def convert_list[Item](keyword: str, values: tuple[Item, ...], defaults: Sequence[Item] = ()) -> tuple[Item, ...]:
        if not isinstance(values, NamedValues) and len(values) != len(pooled_axes):
            return values
        option = Option(keyword)
        values_by_axis = map_values_to_axes(option, values, volume, pooled_axes, is_order_known=bool(window.axes))
        defaults_by_axis = map_positional_values(option, defaults, pooled_axes)
        return _order_values(option, defaults_by_axis | values_by_axis, volume, pooled_axes)

    kernel = convert_list("kernel", window.kernel)
    return window._replace(
        kernel=kernel,
        size=convert_list("size", window.size),
        voxel_size=convert_list("voxel_size", window.voxel_size),
        shape=convert_list("shape", window.shape),
        sigma=convert_list("sigma", window.sigma),
        stride=convert_list("stride", window.stride, defaults=kernel),
        padding=convert_list("padding", window.padding, defaults=[(0, 0)]),
        dilation=convert_list("dilation", window.dilation, defaults=[1]),
    )


def convert_levels_to_positional(levels: LevelOptions, volume: VolumeMetadata) -> LevelOptions:
    """Return `levels` with a positional --factor. A named one selects the downsampled axes, as --axes does."""
    option = Option("factor")
    if isinstance(levels.factor, NamedValues) and not levels.axes:
        levels = levels._replace(axes=find_axes(volume, levels.factor.axis_names, option))
    pooled_axes = select_pooled_axes(volume, levels.axes, 1)
    factors = map_values_to_axes(option, levels.factor, volume, pooled_axes, is_order_known=bool(levels.axes))
    if not isinstance(levels.factor, NamedValues):
        return levels
    return levels._replace(factor=_order_values(option, factors, volume, pooled_axes))


def _order_values[Item](
    option: Option, values_by_axis: dict[int, Item], volume: VolumeMetadata, pooled_axes: Sequence[int]
) -> tuple[Item, ...]:
    """List the values in the order of `pooled_axes`, which must be exactly the keys of `values_by_axis`."""
    mismatched_axes = values_by_axis.keys() ^ set(pooled_axes)
    if mismatched_axes:
        mismatched = ",".join(map(volume.format_axis, sorted(mismatched_axes)))
        expected = ",".join(map(volume.format_axis, pooled_axes))
        raise PoolError(t"{option} and the pooled axes ({expected}) differ in axis {mismatched}; name the same axes")
    return tuple(values_by_axis[axis] for axis in pooled_axes)


def override_axis_names(volume: VolumeMetadata, names: Sequence[str]) -> VolumeMetadata:
    """Apply --axis-names, one name per axis. An axis that becomes or stops being spatial loses its spacing."""
    if not names:
        return volume
    if len(names) != len(volume.shape):
        raise PoolError(
            t"has shape {format_shape(volume.shape)}, but {Option('axis_names')} has {len(names)} names; "
            t"give one per axis"
        )
    result = volume.drop_per_axis_attributes().rename_axes(
        {axis: normalize_axis_name(name) for axis, name in enumerate(names)}
    )
    for axis in set(result.spatial_axes) ^ set(volume.spatial_axes):
        is_section_axis = axis == 0 and axis in result.spatial_axes
        new_axis = (volume.section_axis if is_section_axis else None) or Axis()
        result = result.replace_axis(axis, new_axis._replace(name=result.axes[axis].name))
    return replace(result, has_color_axis=volume.has_color_axis and result.axes[-1].name == "c")


def override_spacing(volume: VolumeMetadata, spacings: Sequence[Spacing]) -> VolumeMetadata:
    """Apply --spacing to the spatial axes, or to all. An affine keeps its directions and the position of voxel 0."""
    if not spacings:
        return volume
    rank = len(volume.shape)
    axes = list(volume.axes)
    column_scales = np.ones(4)
    positional_axes = range(rank) if len(spacings) == rank else volume.spatial_axes
    spacings_by_axis = map_values_to_axes(Option("spacing"), spacings, volume, positional_axes)
    for index, (spacing, given_unit) in spacings_by_axis.items():
        if index == volume.uneven_slice_axis:
            raise PoolError(
                t"has unevenly spaced slices along {volume.format_axis(index)}, whose positions {Option('spacing')} "
                t"would discard; give them one spacing with poolcli resample --voxel-size"
            )
        unit = _resolve_spacing_unit(volume, index, given_unit)
        if volume.affine is not None and index in volume.world_axes:
            affine_unit = volume.axes[volume.world_axes[0]].unit or "mm"  # an affine has one unit for all its axes
            spacing = spacing * MILLIMETERS_PER_UNIT.get(unit, 1) / MILLIMETERS_PER_UNIT.get(affine_unit, 1)
            unit = affine_unit
            column = volume.world_axes.index(index)
            column_scales[column] = spacing / (np.linalg.norm(volume.affine[:3, column]) or 1)
        old_axis = axes[index]
        origin = (old_axis.origin or 0) * spacing / old_axis.spacing if old_axis.spacing else 0.0
        axes[index] = old_axis._replace(spacing=spacing, unit=unit, origin=origin, coordinates=None)
    result = replace(volume.drop_per_axis_attributes(), axes=tuple(axes), grid_header=None, is_edited=True)
    return _scale_affine_columns(result, column_scales)


def _resolve_spacing_unit(volume: VolumeMetadata, axis: int, unit: str | None) -> str:
    """Return `unit`, or the default unit of `axis`. A time unit on a spatial axis, or the reverse, is an error."""
    name = volume.axes[axis].name
    is_time = name == "t"
    is_length = axis in volume.spatial_axes and bool(name)
    if (is_length and unit in SECONDS_PER_UNIT) or (is_time and unit in MILLIMETERS_PER_UNIT):
        raise PoolError(
            t"{Option('spacing')} in {unit} is invalid for axis {volume.format_axis(axis)}, which needs a unit of "
            t"{'time' if is_time else 'length'}; give each value its own unit"
        )
    return unit or ("s" if is_time else "mm")


def _scale_affine_columns(volume: VolumeMetadata, column_scales: Array) -> VolumeMetadata:
    """Multiply the columns of the affine and of the NIfTI transforms by `column_scales`, and update the origins."""
    if volume.affine is None:
        return replace(volume, nifti_transforms=None)
    affine = volume.affine * column_scales
    for axis, origin in zip(volume.world_axes, compute_axis_origins(affine), strict=False):
        volume = volume.replace_axis(axis, volume.axes[axis]._replace(origin=origin))
    transforms = volume.nifti_transforms
    if transforms:
        transforms = {name: NiftiTransform(code, matrix * column_scales) for name, (code, matrix) in transforms.items()}
    return replace(volume, affine=affine, nifti_transforms=transforms)


def find_replaced_spacings(original: VolumeMetadata, edited: VolumeMetadata) -> dict[str, Spacing]:
    """Return, by axis name, each spacing of `original` that `override_spacing` changed in `edited`."""
    replaced_spacings = {}
    for index, (old_axis, new_axis) in enumerate(zip(original.axes, edited.axes, strict=True)):
        old_spacing = old_axis.spacing_mm or old_axis.spacing or 0
        new_spacing = new_axis.spacing_mm or new_axis.spacing or 0
        if old_axis.spacing and not math.isclose(old_spacing, new_spacing, rel_tol=_SPACING_TOLERANCE):
            replaced_spacings[original.format_axis(index)] = Spacing(abs(old_axis.spacing), old_axis.unit)
    return replaced_spacings


class Selection(NamedTuple):
    """The result of --select: a box of a volume, and the axes that are dropped since an integer indexes them."""

    box: Box
    dropped_axes: tuple[int, ...]

    @classmethod
    def from_selectors(cls, volume: VolumeMetadata, selectors: Sequence[AxisSelection]) -> Self:
        """Resolve `selectors`, each an index or a slice of one axis, against `volume`."""
        option = Option("select")
        box = make_full_box(volume.shape)
        dropped_axes = []
        selected_axes = set[int]()
        for name, index_or_bounds in selectors:
            axis = find_axis(volume, name, option)
            if axis in selected_axes:
                raise PoolError(t"{option} names an axis twice: {volume.format_axis(axis)}; list each axis once")
            selected_axes.add(axis)
            length = volume.shape[axis]
            if isinstance(index_or_bounds, tuple):
                index_range = box[axis][slice(*index_or_bounds)]
            else:
                index_range = box[axis][index_or_bounds:][:1] if index_or_bounds >= -length else range(0)
                dropped_axes.append(axis)
            if not index_range:
                raise PoolError(
                    t"{option} selects no voxel of axis {volume.format_axis(axis)}, whose indices are 0 to {length - 1}"
                )
            box = replace_item(box, axis, index_range)
        if len(dropped_axes) == len(box):
            raise PoolError(t"{option} drops every axis; keep one with a slice, such as 0=5:6")
        return cls(box, tuple(dropped_axes))


def make_squeeze_mapping(dropped_axes: Collection[int], rank: int) -> AxisMapping:
    """Return the mapping that removes `dropped_axes`, each of length 1, from a volume with `rank` axes."""
    retained_axes = [axis for axis in range(rank) if axis not in dropped_axes]
    view_axes = tuple(retained_axes.index(axis) if axis in retained_axes else None for axis in range(rank))
    return AxisMapping(view_axes, len(retained_axes))


def squeeze_axes(volume: VolumeMetadata, dropped_axes: Collection[int]) -> VolumeMetadata:
    """Return `volume` without `dropped_axes`, each of length 1. The voxels keep their world coordinates."""
    if not dropped_axes:
        return volume
    if set(dropped_axes) & set(volume.spatial_axes):
        volume = _detach_from_source_grid(volume)
    mapping = make_squeeze_mapping(dropped_axes, len(volume.shape))
    result = replace(
        volume.drop_per_axis_attributes(),
        shape=mapping.map_values(volume.shape, 1),
        axes=mapping.map_values(volume.axes, Axis()),
        storage_order=mapping.map_order(volume.storage_order),
        is_edited=True,
    )
    return result.reorder_affine_columns([mapping.view_axes[axis] for axis in volume.world_axes])


def _detach_from_source_grid(volume: VolumeMetadata) -> VolumeMetadata:
    """Make the scales, shifts and NIfTI transforms refer to the grid of `volume` itself, not of its source file.

    Unnamed spatial axes get names where needed, so that the rest stay spatial when one is dropped.
    """
    axes = list(volume.axes)
    needs_names = volume.affine is not None or len(axes) > len(volume.spatial_axes)
    for name, axis in zip(SPATIAL_AXIS_NAMES, volume.world_axes, strict=False):
        axes[axis] = axes[axis]._replace(scale=1.0, shift=0.0)
        if needs_names and not axes[axis].name:
            axes[axis] = axes[axis]._replace(name=name)
    return replace(volume, axes=tuple(axes), nifti_transforms=volume.compute_nifti_transforms(), grid_header=None)


def insert_stack_axis(member: VolumeMetadata, name: str, member_count: int) -> tuple[VolumeMetadata, int]:
    """Return the metadata of `member_count` volumes like `member`, stacked along a new axis `name`, and its index.

    The new axis is the slowest-varying in storage.
    """
    if member.find_named_axis(name) is not None or (name == "z" and len(member.spatial_axes) > 2):
        raise PoolError(
            t"has an axis {name} already, and {Option('stack')} adds a new one; "
            t"choose another name, or drop the axis with {Option('select')}"
        )
    if name == "z" and not any(member.axes[axis].name for axis in member.spatial_axes):
        member = member.rename_axes(dict(zip(reversed(member.spatial_axes), "xy", strict=False)))
    member_names = [axis.name or "" for axis in member.axes]
    noncolor_names = member_names[:-1] if member.has_color_axis else member_names
    new_index = 0 if name == INPUT_AXIS else _choose_stack_index(name, noncolor_names)

    def renumber_axes(axes: Sequence[int]) -> list[int]:
        return [axis + 1 if axis >= new_index else axis for axis in axes]

    stack = replace(
        member.drop_per_axis_attributes(),
        shape=(*member.shape[:new_index], member_count, *member.shape[new_index:]),
        axes=(*member.axes[:new_index], _make_stack_axis(member, name), *member.axes[new_index:]),
        storage_order=(new_index, *renumber_axes(member.storage_order)),
        has_explicit_axis_names=member.has_explicit_axis_names or (name != INPUT_AXIS and not any(member_names)),
        is_edited=True,
    )
    column_axes = renumber_axes(member.world_axes)
    if name == "z":
        column_axes.append(new_index)
    return stack.reorder_affine_columns(column_axes), new_index


def shift_axis_index(axis: int | str) -> int | str:
    """Return the name or index of `axis` after a new axis is inserted at index 0."""
    return axis + 1 if isinstance(axis, int) and axis >= 0 else axis


def _choose_stack_index(name: str, existing_names: Sequence[str]) -> int:
    """Return the index of the new axis `name`: in NIfTI's axis order if the first axis is x, else in OME-Zarr's."""
    conventional_order = list("xyztc" if existing_names[:1] == ["x"] else "tczyx")
    preceding_names = conventional_order[: conventional_order.index(name)]
    preceding_axes = [axis for axis, existing_name in enumerate(existing_names) if existing_name in preceding_names]
    return max(preceding_axes, default=-1) + 1


def _make_stack_axis(member: VolumeMetadata, name: str) -> Axis:
    """Return the new axis `name`. A z axis takes its spacing and origin from the affine of `member`."""
    if name != "z" or member.affine is None:
        return Axis(name)
    spacing = float(np.linalg.norm(member.affine[:3, 2]))
    unit = member.axes[member.spatial_axes[0]].unit
    return Axis(name, spacing=spacing or None, unit=unit, origin=compute_axis_origins(member.affine)[2])
