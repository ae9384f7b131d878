"""The job that writes every level of a multiscale pyramid in one pass. A label image gets the levels of its image."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from poolcli.engine.execution import Execution
from poolcli.engine.planning import shapes
from poolcli.engine.planning.builder import OperationRequest, OutputGridSpec, build_execution
from poolcli.engine.planning.resources import ReadProfile
from poolcli.engine.scratch import ReorderingSink
from poolcli.errors import Option, PoolError, UsageError
from poolcli.formats import registry
from poolcli.formats.adapters import CroppingSink
from poolcli.formats.base import Source, StoredChunks
from poolcli.formats.catalog import FORMATS
from poolcli.formats.locations import LEVEL_PLACEHOLDER, Location, Output
from poolcli.formats.metadata import affines, conventions
from poolcli.jobs.base import JobContext, PreparedJob, make_output
from poolcli.jobs.records import record_level_options, record_value_options
from poolcli.jobs.reducer_inputs import ReducerInputAdapter
from poolcli.model.axis_options import convert_levels_to_positional, map_positional_values, select_pooled_axes
from poolcli.model.boxes import compute_slab_shape
from poolcli.model.resolution import (
    AxisLevel,
    LevelGrid,
    compute_level_geometries,
    has_ambiguous_last_axis,
    validate_default_axes,
)
from poolcli.model.values import ReductionSpec, make_pooled_metadata, make_reduction_spec
from poolcli.model.volume import VolumeMetadata
from poolcli.model.windows import AxisWindows, ceil_div
from poolcli.operations import selection
from poolcli.operations.base import Operation
from poolcli.options.parsing import NamedValues
from poolcli.options.records import LevelOptions, ValueOptions

type ImageLevels = Sequence[Mapping[str, AxisLevel]]  # for each level, its axes by name

# Level 0 is a copy, made by the cheapest reducer. Like the other levels, it keeps any scaling.
_COPY_OPTIONS = ValueOptions("max", dtype="same")
_DEFAULT_FACTOR = 2
_PLANE_RANK = 2
_MIN_PLANAR_STEP_VOXELS = 2**16


def read_image_levels(image_path: str) -> ImageLevels:
    """Return the levels of the existing image at `image_path`, relative to its level 0."""
    from poolcli.formats.zarr.staging import list_existing_levels

    volumes = []
    for level_path in list_existing_levels(image_path):
        with registry.open_source(Location(image_path, f"/{level_path}")) as source:
            volumes.append(source.volume)
    return [_describe_level(volume, volumes[0]) for volume in volumes]


def _describe_level(level: VolumeMetadata, full_resolution: VolumeMetadata) -> dict[str, AxisLevel]:
    axis_levels = {}
    for index, (axis, full_axis) in enumerate(zip(level.axes, full_resolution.axes, strict=True)):
        if axis.spacing and full_axis.spacing:
            shift = ((axis.origin or 0) - (full_axis.origin or 0)) / full_axis.spacing
            axis_levels[level.format_axis(index)] = AxisLevel(
                level.shape[index], axis.spacing / full_axis.spacing, shift
            )
    return axis_levels


def map_level_grids(image_levels: ImageLevels, labels: VolumeMetadata) -> list[LevelGrid]:
    """Return the grid of each level of `labels`, which may lack axes of the image or have other lengths."""
    if not image_levels:
        return []
    from poolcli.formats.zarr.ome_writer import get_axis_order

    axes_by_name = {name: axis for axis, name in zip(*get_axis_order(labels), strict=True)}
    level_grids: list[LevelGrid] = []
    for image_level in image_levels:
        grid = {}
        for name in image_level.keys() & axes_by_name.keys():
            length = labels.shape[axes_by_name[name]]
            if length == image_levels[0][name].length:
                grid[axes_by_name[name]] = image_level[name]
            elif length > 1:
                factor = max(1, round(image_level[name].scale))
                grid[axes_by_name[name]] = AxisLevel(ceil_div(length, factor), factor, (factor - 1) / 2)
        level_grids.append(grid)
    return level_grids


def apply_level_grid(
    pooled: VolumeMetadata, labels: VolumeMetadata, windows: Sequence[AxisWindows], grid: LevelGrid
) -> VolumeMetadata:
    """Return `pooled`, the result of `windows` on `labels`, with the shape and the transform of `grid`."""
    for axis, level in grid.items():
        if level == (windows[axis].window_count, windows[axis].scale, windows[axis].shift):
            continue
        expected = labels.axes[axis].resample_grid(level.scale, level.shift, level.length)
        pooled = conventions.apply_axis_spacing(pooled, axis, expected.spacing or 0, expected.unit, expected.origin)
        pooled = pooled.replace_axis(axis, expected)
    shape = tuple(grid[axis].length if axis in grid else length for axis, length in enumerate(pooled.shape))
    return replace(pooled, shape=shape)


def _name_excluded_last_axis(volume: VolumeMetadata, pooled_axes: Collection[int]) -> VolumeMetadata:
    """Return `volume` with its last axis named c, if that may hold colors and is not among `pooled_axes`."""
    last_axis = len(volume.shape) - 1
    if has_ambiguous_last_axis(volume) and last_axis not in pooled_axes:
        return volume.replace_axis(last_axis, volume.axes[last_axis]._replace(name="c"))
    return volume


def _list_requested_factors(levels: LevelOptions, volume: VolumeMetadata) -> dict[int, int] | None:
    """Return the factor of each axis that --axes or --factor selects, or None if they leave the axes open."""
    if not levels.axes and not isinstance(levels.factor, NamedValues) and len(levels.factor) <= _PLANE_RANK:
        return None
    levels = convert_levels_to_positional(levels, volume)
    axes = select_pooled_axes(volume, levels.axes, 1)
    return map_positional_values(Option("factor"), levels.factor or (_DEFAULT_FACTOR,), axes)


def restrict_levels_to_plane(levels: LevelOptions, volume: VolumeMetadata) -> LevelOptions:
    """Return `levels` with one factor for the x and y axes of `volume`, as the OME-TIFF specification has it.

    Raise PoolError if `levels` reduces another axis, or x and y by different factors.
    """
    factors = _list_requested_factors(levels, volume)
    if factors is None:
        validate_default_axes(volume, volume.spatial_axes)
    else:
        volume = _name_excluded_last_axis(volume, [axis for axis in factors if factors[axis] > 1])
    plane_axes = tuple(sorted(affines.get_column_row_slice_axes(volume)[:_PLANE_RANK]))
    if factors is None:
        factors = map_positional_values(Option("factor"), levels.factor or (_DEFAULT_FACTOR,), plane_axes)
    plane_option = Option("axes", ",".join(map(volume.format_axis, plane_axes)))
    for axis, factor in factors.items():
        if axis not in plane_axes and factor > 1 and volume.shape[axis] > 1:
            raise PoolError(
                t"an OME-TIFF pyramid is reduced in x and y only, not along axis {volume.format_axis(axis)}; "
                t"use {plane_option}, or end {Option('output')} in .ome.zarr"
            )
    plane_factors = [factors.get(axis, 1) for axis in plane_axes if volume.shape[axis] > 1] or [_DEFAULT_FACTOR]
    if len(set(plane_factors)) > 1:
        raise PoolError(
            t"an OME-TIFF pyramid has one factor for x and y, not {plane_factors[0]} and {plane_factors[1]}; "
            t"use {plane_option} with one {Option('factor')}, or end {Option('output')} in .ome.zarr"
        )
    return levels._replace(factor=(plane_factors[0],), axes=plane_axes)


@dataclass(frozen=True)
class PyramidJob:
    """A `Job` that writes a multiscale pyramid."""

    values: ValueOptions
    levels: LevelOptions
    output: Location
    mask: Location | Source | None = None
    is_in_place: bool = False  # the output is the input, and keeps its first level
    label_image: str | None = None  # its name, if the input is a label image that is pooled along with its image
    image_levels: ImageLevels = ()  # of that image
    outputs_depend_on_volume: bool = True
    transforms: tuple[()] = ()

    def __post_init__(self) -> None:
        if self._has_single_location and not (Output(self.output).format.supports_levels or self._has_planar_levels):
            suffixes = " or ".join(
                (file_format.planar_pyramid_suffixes or file_format.writable_suffixes)[0]
                for file_format in FORMATS
                if file_format.supports_levels or file_format.planar_pyramid_suffixes
            )
            raise UsageError(
                t"a pyramid is written to {suffixes}, or to one file per level: "
                t"put {LEVEL_PLACEHOLDER} in {Option('output')}"
            )

    @property
    def other_inputs(self) -> Sequence[Location | Source]:
        """The mask, if given."""
        return [self.mask] if self.mask else []

    @property
    def output_locations(self) -> Sequence[Location]:
        """The output, which may be a template for each level's."""
        return [self.output]

    @property
    def accepts_uneven_slices(self) -> bool:
        """False, since each level has one spacing per axis."""
        return False

    @property
    def supports_label_images(self) -> bool:
        """Whether one output holds all levels, and so can hold label images too."""
        return self._has_single_location

    @property
    def _has_single_location(self) -> bool:
        return LEVEL_PLACEHOLDER not in str(self.output)

    @property
    def _has_planar_levels(self) -> bool:
        return self._has_single_location and Output(self.output).has_planar_levels

    def _resolve_level_options(self, volume: VolumeMetadata) -> LevelOptions:
        """Return `levels`, restricted to the x and y axes of `volume` if the output requires that."""
        return restrict_levels_to_plane(self.levels, volume) if self._has_planar_levels else self.levels

    def list_outputs(self, source: Source | None) -> list[Output]:
        """List the output of each level; without `source`, only that of level 0."""
        level_count = 1
        if source:
            level_count = len(compute_level_geometries(source.volume, self._resolve_level_options(source.volume)))
        if self._has_single_location:
            output = Output(self.output, label_image=self.label_image, is_in_place=self.is_in_place)
            return [
                output._replace(level=level, is_last_level=level == level_count - 1) for level in range(level_count)
            ]
        path, dataset = self.output
        return [
            make_output(
                Location(path.replace(LEVEL_PLACEHOLDER, level), dataset and dataset.replace(LEVEL_PLACEHOLDER, level)),
                source,
            )
            for level in map(str, range(level_count))
        ]

    def _resolve_image_levels(self) -> ImageLevels:
        """Return the levels that a label image follows; none for other outputs, or with --factor or --axes."""
        is_added_to_image = Output(self.output).adds_to_image and self._has_single_location
        if is_added_to_image and not (self.levels.factor or self.levels.axes):
            return read_image_levels(self.output.path)
        return self.image_levels

    def prepare(self, context: JobContext) -> PreparedJob:
        """Create a sink for each level, and plan one pass that computes them all."""
        source = context.source
        volume = source.volume
        level_grids = map_level_grids(self._resolve_image_levels(), volume)
        geometries = compute_level_geometries(volume, self._resolve_level_options(volume), level_grids)
        pooled_axes = geometries[0].pooled_axes
        is_same_format = source.format is context.outputs[0].format
        if self._has_single_location:
            volume = _name_excluded_last_axis(volume, pooled_axes)
        max_factor = max(self.levels.factor or [_DEFAULT_FACTOR])
        default_chunks = shapes.choose_power_chunk_shape(
            geometries[0], ReadProfile.from_source(source), volume.spatial_axes, max_factor
        )
        chunk_layout = context.resolve_chunk_layout(volume, pooled_axes, default_chunks)
        option_record = record_value_options(self.values) | record_level_options(self.levels)
        option_record["levels"] = len(geometries) - 1
        output_reduction = make_reduction_spec(volume, geometries[0], self.values, is_same_format)
        input_adapter = ReducerInputAdapter.from_source(source, self.values, geometries[-1])
        copy_options = _COPY_OPTIONS._replace(
            masked=input_adapter.value_options.masked, fill=input_adapter.value_options.fill
        )
        output_specs = []
        for level, (output, geometry) in enumerate(zip(context.outputs, geometries, strict=True)):
            pooled = make_pooled_metadata(volume, geometry, output_reduction)
            output_volume = pooled
            if level < len(level_grids):
                output_volume = apply_level_grid(pooled, volume, geometry.windows, level_grids[level])
            sink = context.create_sink(output, output_volume, option_record, chunk_layout)
            if output_volume.shape != pooled.shape:
                sink = CroppingSink(sink, pooled)
            if sink.chunks and not (output.format.is_chunked or self._has_planar_levels):
                sink = ReorderingSink(sink, context.runner.transaction)  # its chunks do not follow `chunk_layout`
            adapted_geometry = input_adapter.adapt_geometry(geometry)
            value_options = input_adapter.value_options if level else copy_options
            reduction = make_reduction_spec(
                input_adapter.source.volume, adapted_geometry, value_options, is_same_format
            )
            create_operation = partial(_create_level_operation, reduction)
            output_specs.append(
                OutputGridSpec(adapted_geometry, [input_adapter.adapt_sink(sink)], create_operation, reduction)
            )
        masks = [context.main_input.align_mask(mask).source for mask in context.inputs[1:]]
        inputs = [input_adapter.source, *masks]
        chunk_shape = chunk_layout.chunk_shape
        if self._has_planar_levels:  # whole TIFF tiles; small planes are grouped, since each step has a fixed cost
            tile_shape = context.sinks[0].chunks
            chunk_shape = compute_slab_shape(volume.shape, volume.storage_order, _MIN_PLANAR_STEP_VOXELS, tile_shape)

        def plan_levels(stored_chunks: StoredChunks | None) -> Execution:
            return build_execution(
                inputs,
                output_specs,
                context.runner.budget,
                stored_chunks=stored_chunks,
                tile=context.resolve_tile(pooled_axes),
                pyramid_chunks=tuple(map(min, chunk_shape, input_adapter.source.volume.shape, strict=False)),
            )

        execution = context.runner.plan_execution(inputs, plan_levels)
        return PreparedJob(execution, volume.shape, uncovered_counts=dict.fromkeys(pooled_axes, 0), is_pyramid=True)


def _create_level_operation(reduction: ReductionSpec, request: OperationRequest) -> Operation:
    """Create the operation that computes one level."""
    bounds, has_partial_windows, is_sparse, label_limit = request
    return selection.select_operation(
        reduction, bounds, has_partial_windows, is_sparse=is_sparse, label_limit=label_limit
    )
