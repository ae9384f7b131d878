"""Applies one-dimensional filters to arrays of floats, axis by axis, and computes B-spline coefficients with them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import get_address
from poolcli.kernels.cpu.calls import call_kernel, make_record
from poolcli.kernels.cpu.jit import loader
from poolcli.model.boxes import Array, AxisOrder, Box, DType, Shape, make_full_box, replace_item
from poolcli.model.filters import NONFINITE_FILL_SIGMA, AxisFilter, GaussianFilter, SplinePrefilter, mirror_indices
from poolcli.operations.separable import apply_outer
from poolcli.operations.weighted import ThreadBuffers

type AxisFilters = Mapping[int, AxisFilter]  # by axis

_MAX_SEGMENT_LENGTH = 2048  # voxels of a line in one kernel call, apart from its halo; it bounds the tables of taps
# The cost of a pass for each output, apart from its taps, in units of one tap.
_PASS_COST = 2
_TRANSPOSING_PASS_COST = 8


class _Segment(NamedTuple):
    """The taps of some consecutive outputs, as a kernel reads them."""

    output_range: range
    input_range: range
    taps: Array  # TAPS records, whose voxels count from the start of `input_range`
    weights: Array


@lru_cache(maxsize=64, typed=True)
def _compute_segment(axis_filter: AxisFilter, output_range: range, dtype: DType) -> _Segment:
    table = axis_filter.compute_taps(output_range)
    input_range = table.input_range
    taps = np.empty(len(output_range), abi.TAPS)
    taps["first_voxel"] = table.first_voxel - input_range.start
    taps["tap_count"] = table.tap_count
    taps["pivot_voxel"] = table.pivot_voxel - input_range.start
    taps["first_weight"] = table.first_weight
    taps["scale"] = table.scale
    return _Segment(output_range, input_range, taps, table.weights.astype(dtype))


def _iter_segments(axis_filter: AxisFilter, output_range: range, dtype: DType) -> Iterator[_Segment]:
    output_count = max(1, int(_MAX_SEGMENT_LENGTH / max(1, axis_filter.scale)))
    for start in output_range[::output_count]:
        yield _compute_segment(axis_filter, range(start, min(start + output_count, output_range.stop)), dtype)


class _LineLayout(NamedTuple):
    """The lines along one axis of a source and a target array."""

    run_length: int  # adjacent lines that are contiguous in both arrays, and so are filtered as one
    source_offsets: Array  # in bytes
    target_offsets: Array


@lru_cache(maxsize=16)
def _find_lines(shape: Shape, source_strides: Shape, target_strides: Shape, item_size: int) -> _LineLayout:
    """Return the layout of two arrays whose `shape` is 1 on the filtered axis."""
    run_length = 1
    outer_axes = sorted((axis for axis, length in enumerate(shape) if length > 1), key=target_strides.__getitem__)
    while outer_axes and source_strides[outer_axes[0]] == target_strides[outer_axes[0]] == run_length * item_size:
        run_length *= shape[outer_axes.pop(0)]

    def list_offsets(strides: Shape) -> Array:
        axis_offsets = [np.arange(shape[axis]) * strides[axis] for axis in reversed(outer_axes)]
        return apply_outer(np.add, [np.zeros(1, np.int64), *axis_offsets]).reshape(-1)

    return _LineLayout(run_length, list_offsets(source_strides), list_offsets(target_strides))


class FilterPasses:
    """Filters arrays of `dtype` that are contiguous along the last axis of the storage `order`."""

    def __init__(self, dtype: DType, order: AxisOrder, buffers: ThreadBuffers) -> None:
        self._dtype = dtype
        self._order = order
        self._buffers = buffers

    def _get_spec(self, is_along_rows: bool) -> abi.FilterSpec:
        return abi.FilterSpec(abi.get_element_type(self._dtype), is_along_rows)

    def load_kernels(self) -> None:
        """Load the kernels of every pass."""
        loader.load_kernels([self._get_spec(is_along_rows=False), self._get_spec(is_along_rows=True)])

    def _order_passes(self, filters: AxisFilters) -> list[int]:
        """Return the axes of `filters` in the order that takes least work: those that shrink the array go first.

        It does not depend on the box, so neither does the rounding.
        """

        def get_growth_per_cost(axis: int) -> float:
            fixed_cost = _TRANSPOSING_PASS_COST if axis == self._order[-1] else _PASS_COST
            return (1 - filters[axis].scale) / (fixed_cost + filters[axis].max_tap_count)

        return sorted((axis for axis in self._order if axis in filters), key=get_growth_per_cost)

    def estimate_scratch_bytes(self, filters: AxisFilters, input_shape: Shape, output_shape: Shape) -> int:
        """Return the memory of `apply_filters` between arrays of these shapes, without those two."""
        buffer_counts = [0, 0]
        shape = input_shape
        for pass_index, axis in enumerate(self._order_passes(filters)[:-1]):
            shape = replace_item(shape, axis, output_shape[axis])
            buffer_counts[pass_index % 2] = max(buffer_counts[pass_index % 2], math.prod(shape))
        max_tap_count = max((axis_filter.max_tap_count for axis_filter in filters.values()), default=0)
        workspace_bytes = (2 * _MAX_SEGMENT_LENGTH + max_tap_count) * abi.FILTER_VECTOR_BYTES
        return sum(buffer_counts) * self._dtype.itemsize + workspace_bytes

    def estimate_spline_bytes(
        self, may_have_nan: bool, axes: Iterable[int], values_shape: Shape, target_shape: Shape
    ) -> int:
        """Return the memory of `compute_spline_coefficients` along `axes`, with its target but without its values."""
        prefilters = {axis: SplinePrefilter(values_shape[axis]) for axis in axes}
        item_size = self._dtype.itemsize
        if may_have_nan:  # repairing a NaN takes five whole arrays, two of them for passes, and masks
            return math.prod(map(max, values_shape, target_shape, strict=True)) * (6 * item_size + 3)
        return math.prod(target_shape) * item_size + self.estimate_scratch_bytes(prefilters, values_shape, target_shape)

    def find_input_box(self, filters: AxisFilters, output_box: Box) -> Box:
        """Return the box of all taps of `output_box`."""
        input_box = list(output_box)
        for axis, axis_filter in filters.items():
            ranges = [segment.input_range for segment in _iter_segments(axis_filter, output_box[axis], self._dtype)]
            input_box[axis] = range(min(taps.start for taps in ranges), max(taps.stop for taps in ranges))
        return tuple(input_box)

    def apply_filters(
        self, filters: AxisFilters, source: Array, source_box: Box, target: Array, target_box: Box
    ) -> None:
        """Fill `target` from `source`, which contains all taps. The two boxes differ only on the axes of `filters`."""
        axes = self._order_passes(filters)
        if not axes:
            np.copyto(target, source)
        for pass_index, axis in enumerate(axes):
            pass_target = target
            if axis != axes[-1] or target.strides[self._order[-1]] != target.itemsize:
                shape = replace_item(source.shape, axis, target.shape[axis])
                pass_target = self._buffers.get_array(f"pass {pass_index % 2}", shape, self._dtype, self._order)
            self._filter_axis(filters[axis], axis, source, source_box[axis], pass_target, target_box[axis])
            source = pass_target
        if axes and source is not target:
            np.copyto(target, source)

    def _filter_axis(
        self, axis_filter: AxisFilter, axis: int, source: Array, source_range: range, target: Array, target_range: range
    ) -> None:
        source_stride = source.strides[axis]
        target_stride = target.strides[axis]
        lines = _find_lines(replace_item(target.shape, axis, 1), source.strides, target.strides, target.itemsize)
        is_along_rows = lines.run_length == 1 and source_stride == target_stride == target.itemsize
        for segment in _iter_segments(axis_filter, target_range, self._dtype):
            assert source_range.start <= segment.input_range.start, (source_range, segment.input_range)
            assert segment.input_range.stop <= source_range.stop, (source_range, segment.input_range)
            workspace_bytes = (len(segment.input_range) + len(segment.output_range)) * abi.FILTER_VECTOR_BYTES
            workspace = self._buffers.get_array("lines", (workspace_bytes * is_along_rows,), np.dtype(np.uint8), (0,))
            arguments = make_record(
                abi.FILTERING,
                source=get_address(source) + (segment.input_range.start - source_range.start) * source_stride,
                target=get_address(target) + (segment.output_range.start - target_range.start) * target_stride,
                line_count=len(lines.source_offsets),
                source_offsets=get_address(lines.source_offsets),
                target_offsets=get_address(lines.target_offsets),
                source_stride=source_stride,
                target_stride=target_stride,
                run_length=lines.run_length,
                input_count=len(segment.input_range),
                output_count=len(segment.output_range),
                taps=get_address(segment.taps),
                weights=get_address(segment.weights),
                workspace=get_address(workspace),
            )
            call_kernel(self._get_spec(is_along_rows), arguments)

    def compute_spline_coefficients(
        self, lengths: Mapping[int, int], values: Array, values_box: Box, target: Array, target_box: Box
    ) -> None:
        """Fill `target` with the cubic B-spline coefficients of `values`, along the axes with the given `lengths`.

        `target_box` may extend beyond those axes. `values_box` must contain `get_spline_halo` voxels around it, or
        around its mirror image. Where a value is not finite, only its own coefficient is NaN.
        """
        prefilters = {axis: SplinePrefilter(length) for axis, length in lengths.items()}
        self.apply_filters(prefilters, values, values_box, target, target_box)
        if math.isfinite(target.min()) and math.isfinite(target.max()):
            return
        is_finite = np.isfinite(values)
        self.apply_filters(prefilters, self._fill_nonfinite(values, is_finite, lengths), values_box, target, target_box)
        for axis, length in lengths.items():
            voxels = mirror_indices(np.arange(target_box[axis].start, target_box[axis].stop), length)
            is_finite = is_finite.take(voxels - values_box[axis].start, axis)
        np.copyto(target, np.nan, where=~is_finite)

    def _fill_nonfinite(self, values: Array, is_finite: Array, axes: Iterable[int]) -> Array:
        """Return a copy of `values` with the local mean along `axes`, or else 0, wherever one is not finite."""
        gaussians = {axis: GaussianFilter(values.shape[axis], NONFINITE_FILL_SIGMA) for axis in axes}
        box = make_full_box(values.shape)
        filled = np.empty_like(values)
        totals = np.empty_like(values)
        weights = np.empty_like(values)
        np.copyto(filled, is_finite)
        self.apply_filters(gaussians, filled, box, weights, box)
        np.copyto(filled, values, where=is_finite)
        self.apply_filters(gaussians, filled, box, totals, box)
        np.divide(totals, weights, out=filled, where=~is_finite & (weights > 0))
        return filled
