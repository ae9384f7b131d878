"""The operations of a `FilterGeometry`: Gaussian smoothing, and interpolation on a parallel grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.arithmetic.interpolation import compute_spline_weights
from poolcli.kernels.cpu import calls
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    allocate_array,
    compute_slab_shape,
    count_voxels,
    get_box_shape,
    intersect_boxes,
    invert_permutation,
    make_full_box,
    make_slices,
    split_box,
)
from poolcli.model.filters import AxisGrid, FilterGeometry, LinearFilter, TapTable
from poolcli.model.values import ReductionSpec
from poolcli.operations.base import Operation, WholeArrayFunction
from poolcli.operations.filter_passes import AxisFilters, FilterPasses
from poolcli.operations.weighted import SelectedValues, ThreadBuffers, WorkingValues
from poolcli.operations.wrappers import crop_mask

_BLOCK_BYTES = 2**22  # of the input or the output of one block of an array in memory, whichever is larger
_MIN_ROW_LENGTH = abi.FILTER_VECTOR_BYTES // 4  # fewer contiguous values leave lanes of a vector unused


class SplineFilter(NamedTuple):
    """Evaluates cubic B-spline coefficients at the centers of `grid`. Its taps may lie outside the axis."""

    grid: AxisGrid

    @property
    def scale(self) -> float:
        return self.grid.scale

    @property
    def max_tap_count(self) -> int:
        return 4

    def compute_taps(self, output_range: range) -> TapTable:
        positions = self.grid.compute_positions(output_range)
        lower_voxels = np.floor(positions)
        weight_rows = np.stack(compute_spline_weights(positions - lower_voxels), axis=1)
        return TapTable.from_rows(lower_voxels.astype(np.int64) - 1, weight_rows)


def _choose_working_order(order: AxisOrder, filters: AxisFilters, geometry: FilterGeometry) -> AxisOrder:
    """Return `order`, but with fast axes that are short and not filtered, such as colors, as the slowest ones."""
    last_position = max((position for position, axis in enumerate(order) if axis in filters), default=len(order) - 1)
    fast_axes = order[last_position + 1 :]
    if math.prod(geometry.input_shape[axis] for axis in fast_axes) >= _MIN_ROW_LENGTH:
        return order
    return (*fast_axes, *order[: last_position + 1])


class FilterOperation(Operation):
    """Computes weighted means axis by axis: Gaussian smoothing, and linear and cubic interpolation."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, geometry: FilterGeometry) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._geometry = geometry
        self._is_cubic = geometry.method == "cubic"
        filter_type = SplineFilter if self._is_cubic else LinearFilter
        self._filters: AxisFilters = {
            **{axis: gaussian for axis, gaussian in geometry.filters.items() if not geometry.windows[axis].is_identity},
            **{axis: filter_type(grid) for axis, grid in geometry.grids.items()},
        }
        self._values = WorkingValues(reduction, bounds, self._is_cubic)
        self._buffers = ThreadBuffers()
        self._working_order = _choose_working_order(bounds.order, self._filters, geometry)
        dtype = self._values.dtype
        self._passes = FilterPasses(dtype, self._working_order, self._buffers)
        pass_bytes = self._passes.estimate_scratch_bytes(self._filters, bounds.input_shape, bounds.output_shape)
        if self._is_cubic:
            coefficient_shape = tuple(
                min(input_length + 4, math.ceil(output_length * windows.scale) + 4)
                if axis in self._filters
                else input_length
                for axis, (input_length, output_length, windows) in enumerate(
                    zip(bounds.input_shape, bounds.output_shape, geometry.windows, strict=True)
                )
            )
            pass_bytes = self._passes.estimate_spline_bytes(
                self._values.may_have_nan, self._filters, bounds.input_shape, coefficient_shape
            ) + self._passes.estimate_scratch_bytes(self._filters, coefficient_shape, bounds.output_shape)
        transposed_bytes = 0 if self._working_order == bounds.order else math.prod(bounds.output_shape) * dtype.itemsize
        self.scratch_bytes = (
            math.prod(bounds.input_shape) * self._values.loaded_bytes_per_voxel
            + pass_bytes
            + self._values.scratch_bytes
            + transposed_bytes
        )

    def load_kernels(self) -> None:
        self._passes.load_kernels()
        self._values.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        (result,) = self.allocate_outputs(output_box)
        self._fill_result(arrays, input_box, output_box, result)
        return [result]

    def bind_whole_array(self, template: Array, fallback: WholeArrayFunction) -> WholeArrayFunction:
        """Let the threads fill blocks of the result, which are small enough for their passes to stay in the cache."""
        geometry = self._geometry
        full_box = make_full_box(geometry.output_shape)
        input_box = make_full_box(template.shape)
        # At least twice as long as its halo.
        min_block_shape = [
            math.ceil(2 * (windows.max_tap_count - 1) / windows.scale) or 1 for windows in geometry.windows
        ]
        max_output_count = int(
            _BLOCK_BYTES / self._values.dtype.itemsize / max(1, template.size / count_voxels(full_box))
        )
        block_shape = compute_slab_shape(geometry.output_shape, self.order, max_output_count, min_block_shape)
        blocks = list(split_box(full_box, block_shape, self.order))

        def filter_array(arrays: Sequence[Array], thread_count: int) -> list[Array]:
            (result,) = self.allocate_outputs(full_box)
            pending_blocks = iter(blocks)  # a list iterator can be shared between threads

            def fill_pending_blocks() -> int:
                for block in pending_blocks:
                    self._fill_result(arrays, input_box, block, result[make_slices(block)])
                self._buffers.release_buffers()
                return 0

            calls.run_on_threads(fill_pending_blocks, min(thread_count, len(blocks)))
            return [result]

        return filter_array

    def _fill_result(self, arrays: Sequence[Array], input_box: Box, output_box: Box, result: Array) -> None:
        """Fill `result`, which covers `output_box`. `arrays` cover `input_box`."""
        means = self._values.get_result_channels(result, self._buffers)
        inside_box = intersect_boxes(output_box, self._geometry.inside_box)
        if inside_box != output_box:
            for channel_means, fill_value in zip(means, self._values.fill_values, strict=True):
                channel_means[...] = fill_value
        if all(inside_box):
            channels, channels_box = self._load_channels(arrays, input_box, inside_box)
            for channel, channel_means in zip(channels, means, strict=True):
                target = channel_means[make_slices(inside_box, output_box)]
                self._passes.apply_filters(self._filters, channel, channels_box, target, inside_box)
        self._values.finalize_result(means, output_box, result)

    def _load_channels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> tuple[list[Array], Box]:
        """Return the arrays that the filters read for `output_box`, and their box."""
        taps_box = self._passes.find_input_box(self._filters, output_box)
        values_box = self._geometry.get_input_box(output_box) if self._is_cubic else taps_box
        stored = arrays[0][make_slices(values_box, input_box)]
        channels = [stored]
        if self._values.needs_loading(stored) or stored.strides[self._working_order[-1]] != stored.itemsize:
            mask = crop_mask(arrays[1], input_box, values_box) if len(arrays) > 1 else None
            channels = [self._get_buffer(f"channel {index}", values_box) for index in range(self._values.channel_count)]
            self._values.load_channels(stored, mask, channels)
        if not self._is_cubic:
            return channels, taps_box
        coefficients = self._get_buffer("coefficients", taps_box)
        lengths = {axis: grid.length for axis, grid in self._geometry.grids.items()}
        self._passes.compute_spline_coefficients(lengths, channels[0], values_box, coefficients, taps_box)
        return [coefficients], taps_box

    def _get_buffer(self, name: str, box: Box) -> Array:
        return self._buffers.get_array(name, get_box_shape(box), self._values.dtype, self._working_order)


class FirstFilterPass(FilterOperation):
    """Smooths along the slowest axes of a job that takes two passes, and returns each channel unfinalized."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, geometry: FilterGeometry) -> None:
        super().__init__(reduction, bounds, geometry)
        self.output_types = [self._values.dtype] * self._values.channel_count

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        results = self.allocate_outputs(output_box)
        channels, channels_box = self._load_channels(arrays, input_box, output_box)
        for channel, result in zip(channels, results, strict=True):
            self._passes.apply_filters(self._filters, channel, channels_box, result, output_box)
        return results


class SecondFilterPass(FilterOperation):
    """Smooths the results of `FirstFilterPass` along the other axes. They are bit-identical to those of one pass."""

    def _load_channels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> tuple[list[Array], Box]:
        channels = list(arrays[: self._values.channel_count])
        if self._working_order != self.order:
            for index, channel in enumerate(channels):
                channels[index] = self._get_buffer(f"channel {index}", input_box)
                np.copyto(channels[index], channel)
        return channels, input_box


class NearestOperation(Operation):
    """Copies the nearest voxel to each output of a parallel grid."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, geometry: FilterGeometry) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._geometry = geometry
        self._input_type = reduction.input_dtype
        self._values = SelectedValues(reduction, bounds)
        # Copying along rows is the slow part, so it goes between the axes that shrink and those that grow.
        growths = {axis: 1 / grid.scale for axis, grid in geometry.grids.items()}
        self._axes = sorted(growths, key=lambda axis: 1 if axis == bounds.order[-1] else growths[axis])
        max_voxel_count = math.prod(map(max, bounds.input_shape, bounds.output_shape, strict=True))
        self.scratch_bytes = self._values.scratch_bytes + 2 * max_voxel_count * reduction.input_dtype.itemsize

    def load_kernels(self) -> None:
        self._values.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        shape = get_box_shape(output_box)
        inside_box = intersect_boxes(output_box, self._geometry.inside_box)
        inside_slices = make_slices(inside_box, output_box)
        has_value = allocate_array(shape, bool, self.order, is_zeroed=True)
        if inside_box == output_box:
            stored = self._copy_nearest(arrays[0], input_box, output_box).astype(self._input_type, copy=not self._axes)
        else:
            stored = allocate_array(shape, self._input_type, self.order, is_zeroed=True)
            if all(inside_box):
                stored[inside_slices] = self._copy_nearest(arrays[0], input_box, inside_box)
        if all(inside_box):
            has_value[inside_slices] = self._copy_nearest(arrays[1], input_box, inside_box) if len(arrays) > 1 else True
        return [self._values.finalize_results(stored, has_value, output_box)]

    def _copy_nearest(self, array: Array, input_box: Box, output_box: Box) -> Array:
        """Return the voxels of `array` for `output_box`. Axes that it broadcasts are not expanded."""
        in_storage_order = array.transpose(self.order)
        for axis in self._axes:
            if array.shape[axis] == len(input_box[axis]):
                voxels = self._geometry.grids[axis].find_nearest_voxels(output_box[axis]) - input_box[axis].start
                in_storage_order = in_storage_order.take(voxels, self.order.index(axis))
        return in_storage_order.transpose(invert_permutation(self.order))
