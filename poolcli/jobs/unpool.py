"""The job that scatters a pooled volume's values to the positions that its index map records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from poolcli.engine.planning import shapes
from poolcli.engine.planning.builder import OperationRequest, OutputGridSpec, build_execution
from poolcli.engine.planning.resources import ReadProfile
from poolcli.errors import Option, PoolError, add_error_context, make_path_error
from poolcli.formats.adapters import RearrangedSource
from poolcli.formats.base import Source
from poolcli.formats.locations import Location, Output
from poolcli.jobs.base import JobContext, PreparedJob, make_output
from poolcli.jobs.records import record_window_options
from poolcli.model.boxes import Array, AxisMapping
from poolcli.model.geometry import Geometry, make_shape_mismatch_error
from poolcli.model.resolution import override_shape, resolve_geometry
from poolcli.model.values import cast_scalar, decode_values, get_float_dtype, make_index_metadata
from poolcli.model.volume import COORDINATE_AXIS, Axis, VolumeMetadata
from poolcli.model.world import get_orientation_code
from poolcli.operations.unpool import Unpooler, UnpoolOperation
from poolcli.options.parsing import Length
from poolcli.options.records import WindowOptions

_SCRATCH_BYTES_PER_NUMBER = 24  # three 64-bit arrays, for each value and each component of its index
_AXIS_SORT_KEYS = {"t": -1, "c": 1, COORDINATE_AXIS: 1}  # by name; other non-spatial axes have 0


@dataclass(frozen=True)
class UnpoolJob:
    """A `Job` that unpools onto the grid of the file `like`, or else onto a grid of `shape`."""

    window: WindowOptions
    index_format: str
    output: Location
    indices: Location
    like: Location | None
    shape: Sequence[int]
    outputs_depend_on_volume: bool = False
    supports_label_images: bool = False
    accepts_uneven_slices: bool = False
    transforms: tuple[()] = ()

    @property
    def other_inputs(self) -> Sequence[Location]:
        """The index map, then the reference grid if given."""
        return [self.indices, self.like] if self.like else [self.indices]

    @property
    def output_locations(self) -> Sequence[Location]:
        """The only output."""
        return [self.output]

    def list_outputs(self, source: Source | None) -> list[Output]:
        """List the only output."""
        return [make_output(self.output, source)]

    def prepare(self, context: JobContext) -> PreparedJob:
        """Align the values and the index map with the windows, create the sink and plan the execution."""
        original_volume, geometry = self._resolve_original_grid(context)
        expected_volume = original_volume.pool_grid(geometry.windows)
        values = _align_axes(context.source, expected_volume)
        indices = _align_axes(context.inputs[1], make_index_metadata(expected_volume, geometry, self.index_format))
        if indices.volume.scaling or indices.volume.dtype.kind == "b":
            raise make_path_error(str(self.indices), "is scaled or boolean, so it is not an index map")

        input_volume = context.source.volume
        stored_zero = _find_stored_zero(input_volume)
        is_same_format = context.source.format is self.output.format
        keeps_encoding = not input_volume.scaling or (stored_zero is not None and is_same_format)
        output_volume = _describe_output(original_volume, input_volume, keeps_encoding)
        inverse_geometry = geometry.replace_windows(tuple(windows.invert_windows() for windows in geometry.windows))
        default_chunks = shapes.choose_power_chunk_shape(
            inverse_geometry, ReadProfile.from_source(values), output_volume.spatial_axes, 2
        )
        chunk_layout = context.resolve_chunk_layout(output_volume, geometry.pooled_axes, default_chunks)
        record = record_window_options(self.window) | {"reducer": "unpool", "index_format": self.index_format}
        sink = context.create_sink(context.outputs[0], output_volume, record, chunk_layout)

        background = np.array(stored_zero if keeps_encoding else 0, output_volume.dtype)
        unpooler = Unpooler(geometry, values.volume.storage_order, self.index_format, background)
        convert = None if keeps_encoding else partial(_apply_scaling, input_volume.drop_format_metadata())
        index_component_count = prod(indices.volume.shape[len(output_volume.shape) :])

        def create_operation(request: OperationRequest) -> UnpoolOperation:
            scratch_bytes = prod(request.bounds.input_shape) * (1 + index_component_count) * _SCRATCH_BYTES_PER_NUMBER
            return UnpoolOperation(unpooler, indices.volume.dtype, str(indices.location), convert, scratch_bytes)

        inputs = [values, indices]
        grid_spec = OutputGridSpec(inverse_geometry, [sink], create_operation)
        tile = context.resolve_tile(geometry.pooled_axes)
        runner = context.runner
        execution = runner.plan_execution(
            inputs, lambda _: build_execution(inputs, [grid_spec], runner.budget, tile=tile)
        )
        return PreparedJob(
            execution, input_shape=geometry.output_shape, uncovered_counts=dict.fromkeys(geometry.pooled_axes, 0)
        )

    def _resolve_original_grid(self, context: JobContext) -> tuple[VolumeMetadata, Geometry]:
        """Return the metadata of the volume that was pooled, and the window geometry over it."""
        if self.like:
            reference = context.inputs[2].volume
            with add_error_context(str(self.like)):
                _validate_same_orientation(reference, context.source)
                return reference, resolve_geometry(reference, self.window)
        pooled = context.source.volume
        lost_time_axis = len(self.shape) == 4 and [axis.name for axis in pooled.axes] == ["x", "y", "z"]
        if lost_time_axis:  # it was pooled to length 1, which the format dropped
            pooled = replace(
                pooled,
                shape=(*pooled.shape, 1),
                axes=(*pooled.axes, Axis("t")),
                storage_order=(3, *pooled.storage_order),
            )
        window_lengths = (*self.window.kernel, *self.window.stride)
        if self.window.voxel_size or any(isinstance(length, Length) for length in window_lengths):
            raise PoolError(
                t"a window in physical units needs the original spacing; "
                t"give {Option('like')} instead of {Option('shape')}"
            )
        geometry = resolve_geometry(override_shape(pooled, self.shape), self.window)
        return pooled.unpool_grid(geometry.windows), geometry


def _validate_same_orientation(reference: VolumeMetadata, pooled: Source) -> None:
    """Raise PoolError if `pooled` has other axis directions than `reference`, as after pooling with --orient."""
    reference_code = get_orientation_code(reference, reference.world_axes)
    pooled_code = get_orientation_code(pooled.volume, pooled.volume.world_axes)
    if reference_code and pooled_code and len(reference_code) == len(pooled_code) and reference_code != pooled_code:
        raise PoolError(
            t"has the orientation {reference_code}, and {pooled.location} has {pooled_code}; {Option('like')} needs "
            t"the grid that was pooled, so first convert it with {Option('orient', pooled_code)}"
        )


def _find_stored_zero(volume: VolumeMetadata) -> float | None:
    """Return the stored value that the scaling of `volume` maps to 0, or None if its dtype has none."""
    if not volume.scaling:
        return 0
    return cast_scalar(-volume.scaling.intercept / volume.scaling.slope, volume.dtype)


def _describe_output(grid: VolumeMetadata, pooled: VolumeMetadata, keeps_encoding: bool) -> VolumeMetadata:
    """Return a volume with the geometry of `grid` and the values of `pooled`: as stored, or with scaling applied."""
    return replace(
        grid,
        dtype=pooled.dtype if keeps_encoding else get_float_dtype(pooled.dtype),
        scaling=pooled.scaling if keeps_encoding else None,
        nodata_values=(),
        valid_range=None,
        is_label_map=pooled.is_label_map,
        label_names=pooled.label_names,
        is_compressed=pooled.is_compressed,
        value_semantics="changed",
    )


def _iter_axis_mappings(source: Source, expected: VolumeMetadata) -> Iterator[Sequence[int | None]]:
    """Yield the candidates for which axis of `expected` each axis of `source` was written from, likeliest first."""
    volume = source.volume
    yield from source.list_axis_orders(expected)
    if volume.has_explicit_axis_names and expected.has_explicit_axis_names:
        yield [expected.find_named_axis(axis.name and axis.name.lower()) for axis in volume.axes]
    if volume.has_explicit_axis_names:
        has_spatial_names = any(expected.axes[axis].name for axis in expected.spatial_axes)
        source_axes = _sort_non_singleton_axes(volume, has_spatial_names)
        expected_axes = _sort_non_singleton_axes(expected, has_spatial_names)
        axis_mapping = dict(zip(source_axes, expected_axes, strict=False))
        yield [axis_mapping.get(axis) for axis in range(len(volume.shape))]
    yield range(len(expected.shape))


def _sort_non_singleton_axes(volume: VolumeMetadata, uses_world_order: bool) -> list[int]:
    """List the axes longer than 1 in an order that no format changes: spatial, time, others, channels."""
    spatial_axes = volume.world_axes if uses_world_order else volume.spatial_axes
    non_spatial_axes = [axis for axis in range(len(volume.shape)) if axis not in volume.spatial_axes]
    non_spatial_axes.sort(key=lambda axis: _AXIS_SORT_KEYS.get(volume.axes[axis].name or "", 0))
    return [axis for axis in (*spatial_axes, *non_spatial_axes) if volume.shape[axis] > 1]


def _align_axes(source: Source, expected: VolumeMetadata) -> Source:
    """Return a view of `source` with the axes of `expected`. Raise PoolError if no axis mapping gives its shape."""
    for axes in _iter_axis_mappings(source, expected):
        lengths = tuple(1 if axis is None else expected.shape[axis] for axis in axes)
        if lengths == source.volume.shape and prod(lengths) == prod(expected.shape):
            return RearrangedSource(source, AxisMapping(tuple(axes), len(expected.shape)))
    with add_error_context(str(source.location)):
        raise make_shape_mismatch_error(source.volume.shape, expected.shape)


def _apply_scaling(volume: VolumeMetadata, stored_values: Array) -> Array:
    return decode_values(stored_values, volume).astype(get_float_dtype(volume.dtype))
