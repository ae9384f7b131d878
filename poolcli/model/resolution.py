"""Resolves window and pyramid options against the metadata of one volume, into the windows of each axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError, format_shape, format_spacing
from poolcli.model.axis_options import (
    convert_levels_to_positional,
    convert_window_to_positional,
    map_positional_values,
    map_values_to_axes,
    select_pooled_axes,
)
from poolcli.model.boxes import AxisMapping, Box
from poolcli.model.geometry import Geometry, Sphere, SphereGeometry, WindowGeometry
from poolcli.model.volume import VolumeMetadata, compute_direction_cosines
from poolcli.model.windows import AxisWindows, ceil_div
from poolcli.options.parsing import SECONDS_PER_UNIT, Duration, Extent, Length, VoxelLength
from poolcli.options.records import LevelOptions, WindowOptions, describe_invalid_padding

if TYPE_CHECKING:
    from poolcli.model.filters import GaussianFilter

# These limits keep every position that a kernel computes within 64 bits.
MAX_WINDOW_LENGTH = 2**39
_MAX_VOXEL_COUNT = 2**58
_MAX_DENOMINATOR = 10_000  # of a ratio of spacings; enough to undo their rounding to float32
# In output voxels. Headers round spacings to about six digits, which moves the far edge of 1,000 voxels this far.
_EXTENT_TOLERANCE = Fraction(3, 1000)
_COMPONENT_COUNTS = range(2, 5)  # from a 2-D vector to RGBA
_MIN_IMAGE_SIDE = 16  # in voxels

MAX_COARSEST_LENGTH = 256  # without --levels
MAX_LEVEL_COUNT = 32
_MIN_ANISOTROPY = 1.999999  # 2, less the rounding error of a float32 spacing


class ResolvedGrid(NamedTuple):
    """A geometry, and how its outputs are stored."""

    geometry: Geometry
    orientation: AxisMapping  # from the geometry's axes and directions to the stored ones
    reference: VolumeMetadata | None = None  # has the output's grid, unless the geometry's windows give it
    inside_box: Box | None = None  # if set, the outputs outside it get the fill value
    is_inside_input: bool = False  # no output's center is outside the input; False if that is not known


def resolve_geometry(volume: VolumeMetadata, options: WindowOptions) -> Geometry:
    """Return the window geometry that `options` give on `volume`. Default options give the identity."""
    windows = [AxisWindows.make_identity(length) for length in volume.shape]
    if options == WindowOptions():
        return WindowGeometry(tuple(windows), volume.spatial_axes)
    options = convert_window_to_positional(options, volume)
    pooled_axes = select_pooled_axes(volume, options.axes, len(options.defining_list))
    active_axes = pooled_axes
    if not options.axes and len(options.defining_list) == 1:  # a single value skips axes of length 1
        active_axes = tuple(axis for axis in pooled_axes if volume.shape[axis] > 1)

    def get_axis_value[Item](axis: int, keyword: str, values: Sequence[Item]) -> Item:
        list_axes = active_axes if len(values) == len(active_axes) else pooled_axes
        return map_positional_values(Option(keyword), values, list_axes)[axis]

    def map_lengths(keyword: str, values: Sequence[Extent]) -> dict[int, Length | VoxelLength]:
        return {axis: _resolve_duration(volume, axis, get_axis_value(axis, keyword, values)) for axis in active_axes}

    voxel_sizes = {}
    if options.voxel_size:
        voxel_sizes = map_lengths("voxel_size", options.voxel_size)
        _validate_implicit_unit(volume, {axis: size for axis, size in voxel_sizes.items() if isinstance(size, Length)})
    sphere = _make_sphere(volume, active_axes, options.radius) if options.radius else None
    gaussians = _make_gaussians(volume, map_lengths("sigma", options.sigma)) if options.sigma else {}
    for axis in active_axes:
        if options.sigma:
            tap_count = gaussians[axis].max_tap_count if axis in gaussians else 1
            windows[axis] = AxisWindows.make_fixed(volume.shape[axis], tap_count, stride=1, padding=None)
        elif sphere:
            windows[axis] = AxisWindows.make_fixed(
                volume.shape[axis], 2 * sphere.half_widths[axis] + 1, stride=1, padding=None
            )
        elif options.shape:
            window_count = get_axis_value(axis, "shape", options.shape)
            windows[axis] = _make_centered_windows(volume, axis, window_count, voxel_sizes.get(axis))
        elif options.size:
            windows[axis] = AxisWindows.make_adaptive(volume.shape[axis], get_axis_value(axis, "size", options.size))
        elif options.voxel_size:
            windows[axis] = _make_resampling_windows(volume, axis, voxel_sizes[axis])
        else:
            windows[axis] = _make_fixed_windows(
                volume,
                axis,
                kernel=get_axis_value(axis, "kernel", options.kernel),
                stride=get_axis_value(axis, "stride", options.stride or options.kernel),
                padding=get_axis_value(axis, "padding", options.padding),
                dilation=get_axis_value(axis, "dilation", options.dilation),
                ceil=options.ceil,
            )
    are_axes_explicit = options.axes or len(options.defining_list) == len(volume.shape)
    if not are_axes_explicit and not windows[-1].is_identity:
        validate_default_axes(volume, pooled_axes)
    for axis in active_axes:
        _validate_windows(windows[axis], volume.format_axis(axis))
    if options.sigma:
        from poolcli.model.filters import FilterGeometry

        return FilterGeometry(tuple(windows), pooled_axes, "gaussian", filters=gaussians)
    geometry = (
        SphereGeometry(tuple(windows), pooled_axes, sphere) if sphere else WindowGeometry(tuple(windows), pooled_axes)
    )
    if math.prod(geometry.output_shape) > _MAX_VOXEL_COUNT:
        raise PoolError(
            f"an output of {format_shape(geometry.output_shape)} is too large to store; the limit is 2^58 voxels"
        )
    return geometry


def override_shape(volume: VolumeMetadata, shape: Sequence[int]) -> VolumeMetadata:
    """Return `volume` with unpool's --shape, which is named, or has a length for every axis or every spatial axis."""
    positional_axes = range(len(volume.shape)) if len(shape) == len(volume.shape) else volume.spatial_axes
    lengths = map_values_to_axes(Option("shape"), shape, volume, positional_axes)
    return replace(volume, shape=tuple(lengths.get(axis, length) for axis, length in enumerate(volume.shape)))


def has_ambiguous_last_axis(volume: VolumeMetadata) -> bool:
    """Return whether the last axis of `volume` is unnamed and short enough to hold colors or vector components."""
    *leading_lengths, last_length = volume.shape
    follows_image_axes = len(leading_lengths) >= 2 and min(leading_lengths[-2:]) >= _MIN_IMAGE_SIDE
    return follows_image_axes and last_length in _COMPONENT_COUNTS and not volume.axes[-1].name


def validate_default_axes(volume: VolumeMetadata, pooled_axes: Sequence[int]) -> None:
    """Raise PoolError if the last axis, which `pooled_axes` include by default, may hold colors."""
    if has_ambiguous_last_axis(volume):
        leading_axes = range(len(volume.shape) - 1)[-len(pooled_axes) :]
        without_last_axis = Option("axes", ",".join(map(str, leading_axes)))
        with_last_axis = Option("axes", ",".join(map(str, pooled_axes)))
        raise PoolError(
            t"its last axis, of length {volume.shape[-1]}, may hold colors or vector components; "
            t"add {without_last_axis} to keep them separate, or {with_last_axis} if it is spatial"
        )


def _validate_windows(windows: AxisWindows, axis_name: str) -> None:
    """Raise PoolError if there is no window, or if a position could overflow."""
    if windows.window_count < 1:
        raise PoolError(
            t"a window of {windows.span} voxels does not fit axis {axis_name} of length {windows.input_length}; "
            t"use a smaller {Option('kernel')}, add {Option('padding')} or {Option('ceil', True)}, "
            t"or choose other {Option('axes')}"
        )
    max_parameter = max(windows.span, windows.step, windows.window_count)
    if max_parameter > MAX_WINDOW_LENGTH or windows.window_count * windows.step > _MAX_VOXEL_COUNT:
        raise PoolError(f"the window, stride or size on axis {axis_name} is too large; the limit is 2^39 voxels")


def _make_fixed_windows(
    volume: VolumeMetadata,
    axis: int,
    kernel: int | Length,
    stride: int | Length,
    padding: tuple[int, int] | None,
    dilation: int,
    ceil: bool,
) -> AxisWindows:
    """Return `AxisWindows.make_fixed` for `axis`, with a `kernel` or `stride` that is a length rounded to voxels."""
    stride_voxels = _round_to_voxels(volume, axis, stride)
    if isinstance(kernel, Length) and stride_voxels == 1 and padding is None:
        # Only an odd kernel size has a center voxel, and so preserves the grid.
        kernel_voxels = 2 * math.floor(_convert_to_voxels(volume, axis, kernel) / 2) + 1
    else:
        kernel_voxels = _round_to_voxels(volume, axis, kernel)
    error_message = describe_invalid_padding(kernel_voxels, padding, dilation)
    if error_message is not None:
        raise PoolError(error_message)
    return AxisWindows.make_fixed(volume.shape[axis], kernel_voxels, stride_voxels, padding, dilation, ceil)


def _make_sphere(volume: VolumeMetadata, axes: Sequence[int], radius: float | Length | VoxelLength) -> Sphere:
    """Return the spherical kernel of `radius` over `axes`. A radius without a unit is in voxels."""
    if isinstance(radius, VoxelLength):
        return Sphere.from_radius(volume.shape, axes, np.eye(len(axes)), radius.voxels)
    if not isinstance(radius, Length):
        if not radius.is_integer() and any(volume.axes[axis].spacing for axis in axes):
            raise PoolError(
                t"{Option('radius', radius)} is fractional and has no unit, so it may mean voxels or a length; "
                t"write {radius:g}mm or {radius:g}vox"
            )
        return Sphere.from_radius(volume.shape, axes, np.eye(len(axes)), radius)
    step_vectors = np.diag([_require_spacing_mm(volume, axis) for axis in axes])
    if volume.affine is not None and set(axes) <= set(volume.world_axes):  # the axes may not be orthogonal
        columns = [volume.world_axes.index(axis) for axis in axes]
        step_vectors = compute_direction_cosines(volume.affine)[:, columns] @ step_vectors
    return Sphere.from_radius(volume.shape, axes, step_vectors, radius.millimeters)


def _make_gaussians(volume: VolumeMetadata, sigmas: Mapping[int, Length | VoxelLength]) -> dict[int, GaussianFilter]:
    """Return the filter for each axis of `sigmas` on which it reaches a neighbor. A bare number is in voxels."""
    from poolcli.model.filters import GaussianFilter

    gaussians = {}
    for axis, sigma in sigmas.items():
        if isinstance(sigma, VoxelLength):
            sigma_voxels = sigma.voxels
        elif sigma.has_unit:
            sigma_voxels = sigma.millimeters / _require_spacing_mm(volume, axis)
        elif volume.axes[axis].spacing:
            unit = "s" if volume.axes[axis].unit in SECONDS_PER_UNIT else "mm"
            raise PoolError(
                f"has a spacing on axis {volume.format_axis(axis)}, so a width without a unit may mean voxels or a "
                f"length; add {unit} or vox, as in 6{unit} or 1.5vox"
            )
        else:
            sigma_voxels = sigma.millimeters
        gaussians[axis] = GaussianFilter(volume.shape[axis], sigma_voxels)
    return {axis: gaussian for axis, gaussian in gaussians.items() if gaussian.radius}


def _make_centered_windows(
    volume: VolumeMetadata, axis: int, window_count: int, voxel_size: Length | VoxelLength | None
) -> AxisWindows:
    """Return `window_count` windows centered on `axis`: each of `voxel_size`, or else together spanning the axis."""
    length = volume.shape[axis]
    ratio = _compute_size_ratio(volume, axis, voxel_size) if voxel_size else Fraction(length, window_count)
    start = (length - window_count * ratio) / 2
    return AxisWindows.from_exact_grid(length, window_count, start, ratio)


def _compute_size_ratio(volume: VolumeMetadata, axis: int, voxel_size: Length | VoxelLength) -> Fraction:
    """Return `voxel_size` in input voxels along `axis`."""
    option = Option("voxel_size")
    if isinstance(voxel_size, VoxelLength):
        if voxel_size.voxels < 1 / _MAX_DENOMINATOR:
            raise PoolError(t"{option} {voxel_size.voxels:g}vox is below the minimum of 1/{_MAX_DENOMINATOR} voxel")
        return Fraction(voxel_size.voxels).limit_denominator(_MAX_DENOMINATOR)
    ratio = _convert_to_voxels(volume, axis, voxel_size)
    if not ratio:
        raise PoolError(
            t"{option} {voxel_size.millimeters:g} mm is under 1/{_MAX_DENOMINATOR} of the spacing, "
            t"{_require_spacing_mm(volume, axis):g} mm; check the unit (mm, um or nm)"
        )
    return ratio


def _make_resampling_windows(volume: VolumeMetadata, axis: int, voxel_size: Length | VoxelLength) -> AxisWindows:
    """Return windows of `voxel_size` along `axis`. If they nearly divide the axis, they are adjusted to do so."""
    length = volume.shape[axis]
    ratio = _compute_size_ratio(volume, axis, voxel_size)
    window_count = round(length / ratio)
    if ratio.denominator > 1 and window_count and abs(length / ratio - window_count) <= _EXTENT_TOLERANCE:
        ratio = Fraction(length, window_count)
    return AxisWindows.make_resampling(length, ratio)


def _validate_implicit_unit(volume: VolumeMetadata, voxel_sizes: dict[int, Length]) -> None:
    """Raise PoolError if `voxel_sizes` have no unit and, read as mm, exceed the entire volume, as in microscopy."""
    exceeds_axis = [
        not size.has_unit and _convert_to_voxels(volume, axis, size) > volume.shape[axis] and volume.axes[axis].unit
        for axis, size in voxel_sizes.items()
    ]
    if not exceeds_axis or not all(exceeds_axis):
        return
    axes = [volume.axes[axis] for axis in voxel_sizes]
    axis_names = list(map(volume.format_axis, voxel_sizes))
    spacing = format_spacing(axis_names, [abs(axis.spacing or 0) for axis in axes], [axis.unit for axis in axes])
    size = next(iter(voxel_sizes.values())).millimeters
    suggestion = Option("voxel_size", f"{size:g}{axes[0].unit}")
    raise PoolError(
        t"{Option('voxel_size')} {size:g} is read as mm, which exceeds the whole volume, and its spacing is "
        t"{spacing}; add the intended unit, as in {suggestion}"
    )


def _resolve_duration(volume: VolumeMetadata, axis: int, extent: Extent) -> Length | VoxelLength:
    """Return `extent` in voxels along `axis` if it is a duration, and otherwise unchanged."""
    if not isinstance(extent, Duration):
        return extent
    spacing, unit = volume.axes[axis].spacing, volume.axes[axis].unit
    if not spacing or unit not in SECONDS_PER_UNIT:
        raise PoolError(
            t"has no even spacing in units of time on axis {volume.format_axis(axis)}, which a duration requires; "
            t"name the time axis, as in t=2s, supply its spacing with {Option('spacing')}, or give voxels, as in 2vox"
        )
    return VoxelLength(extent.seconds / (abs(spacing) * SECONDS_PER_UNIT[unit]))


def _require_spacing_mm(volume: VolumeMetadata, axis: int) -> float:
    """Return the spacing of `axis` in mm, or raise PoolError if it has none in a unit of length."""
    spacing = volume.axes[axis].spacing_mm
    if spacing is None:
        cause = "unevenly spaced coordinates" if volume.axes[axis].is_uneven else "no spacing in units of length"
        raise PoolError(
            t"has {cause} on axis {volume.format_axis(axis)}; "
            t"supply it with {Option('spacing')}, or give lengths in voxels, as in 2vox"
        )
    return spacing


def _convert_to_voxels(volume: VolumeMetadata, axis: int, length: Length) -> Fraction:
    """Return `length` in voxels along `axis`, as the nearest simple fraction, so that a half stays exactly 1/2.

    If neither `length` nor the coordinates of the axis have a unit, they are taken to have the same one.
    """
    metadata = volume.axes[axis]
    is_unitless = metadata.coordinates is not None and not metadata.unit and not length.has_unit
    spacing = abs(metadata.spacing) if is_unitless and metadata.spacing else _require_spacing_mm(volume, axis)
    exact = Fraction(length.millimeters) / Fraction(spacing)
    return exact.limit_denominator(_MAX_DENOMINATOR)


def _round_to_voxels(volume: VolumeMetadata, axis: int, extent: int | Length) -> int:
    """Return `extent` as a voxel count along `axis`. A length is rounded half up, to at least 1."""
    if isinstance(extent, int):
        return extent
    return max(1, math.floor(_convert_to_voxels(volume, axis, extent) + Fraction(1, 2)))


class AxisLevel(NamedTuple):
    """One axis of a level. Its voxel j is centered on voxel `scale * j + shift` of level 0."""

    length: int
    scale: float
    shift: float


type LevelGrid = Mapping[int, AxisLevel]  # by axis; an axis that is absent is not downsampled


def compute_level_geometries(
    volume: VolumeMetadata, options: LevelOptions, grids: Sequence[LevelGrid] = ()
) -> list[Geometry]:
    """Return the window geometry of each level, from level 0. Each is `-k TOTAL_FACTOR --ceil` on the input.

    The first levels follow `grids`. Where a grid rounds a length down, its geometry has one more window.
    """
    if options.levels is not None and options.levels > MAX_LEVEL_COUNT:
        raise PoolError(t"{Option('levels', options.levels)} is too many; the limit is {MAX_LEVEL_COUNT}")
    options = convert_levels_to_positional(options, volume)
    axes = select_pooled_axes(volume, options.axes, 1)
    factors = map_positional_values(Option("factor"), options.factor, axes) if options.factor else None
    are_axes_explicit = options.axes or len(options.factor) == len(volume.shape)
    if not are_axes_explicit and (not factors or factors[axes[-1]] > 1):
        validate_default_axes(volume, axes)
    grid_axes = {axis for grid in grids for axis, level in grid.items() if level.length < volume.shape[axis]}
    pooled_axes = (*axes, *sorted(grid_axes - set(axes)))
    total_factors = [1] * len(volume.shape)
    geometries: list[Geometry] = []
    while True:
        if len(geometries) < len(grids):
            grid = grids[len(geometries)]
            windows = [_make_level_windows(length, grid.get(axis)) for axis, length in enumerate(volume.shape)]
            total_factors = [math.ceil(axis_windows.scale) for axis_windows in windows]
        else:
            windows = list(map(AxisWindows.make_nonoverlapping, volume.shape, total_factors, strict=True))
        geometries.append(WindowGeometry(tuple(windows), pooled_axes))
        shape = geometries[-1].output_shape
        reducible_axes = [axis for axis in axes if shape[axis] > 1 and (not factors or factors[axis] > 1)]
        if options.levels is None:
            if all(shape[axis] <= MAX_COARSEST_LENGTH for axis in reducible_axes):
                return geometries
        elif len(geometries) > options.levels:
            return geometries
        spacings = _get_comparable_spacings(volume, axes)
        level_spacings = {axis: spacings[axis] * total_factors[axis] for axis in reducible_axes}
        level_factors = factors or _choose_default_factors(level_spacings)
        for axis, factor in level_factors.items():
            if volume.shape[axis] > 1:
                total_factors[axis] *= factor
        if max(total_factors) > MAX_WINDOW_LENGTH:
            raise PoolError(
                t"{Option('factor')} and {Option('levels')} make a window of more than 2^39 voxels; "
                t"lower {Option('levels')}"
            )


def find_integer_factor(full_length: int, length: int, estimate: float) -> int | None:
    """Return a factor that divides `full_length` into `length`, rounded down or up, or None if there is none.

    The integer nearest to `estimate` is preferred, since several factors can give a short length.
    """
    for factor in (round(estimate), round(full_length / length)):
        if 1 <= factor <= MAX_WINDOW_LENGTH and length in (full_length // factor, ceil_div(full_length, factor)):
            return factor
    return None


def _make_level_windows(full_length: int, level: AxisLevel | None) -> AxisWindows:
    """Return the windows that downsample an axis of `full_length` voxels to `level`."""
    if level is None:
        return AxisWindows.make_nonoverlapping(full_length, 1)
    factor = find_integer_factor(full_length, level.length, level.scale)
    return (
        AxisWindows.make_nonoverlapping(full_length, factor)
        if factor
        else AxisWindows.make_adaptive(full_length, level.length)
    )


def _get_comparable_spacings(volume: VolumeMetadata, axes: Sequence[int]) -> dict[int, float]:
    """Return the spacings of `axes`: in mm if all are lengths, else as declared, else all 1."""
    millimeters = [volume.axes[axis].spacing_mm for axis in axes]
    declared = [volume.axes[axis].spacing for axis in axes]
    for spacings in (millimeters, declared):
        if all(spacings):
            return {axis: abs(spacing or 0) for axis, spacing in zip(axes, spacings, strict=True)}
    return dict.fromkeys(axes, 1.0)


def _choose_default_factors(spacings: Mapping[int, float]) -> dict[int, int]:
    """Return the factor 2 for each axis whose spacing is less than twice the finest."""
    return {axis: 2 for axis, spacing in spacings.items() if spacing < _MIN_ANISOTROPY * min(spacings.values())}
