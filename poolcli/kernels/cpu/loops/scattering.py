"""Kernels that scatter values onto another grid: conservative distribution and unpooling."""

import math
from typing import Any

from poolcli.kernels import abi
from poolcli.kernels.abi import DistributeSpec, ScatterSpec, get_byte_size
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    get_call_record,
    get_distribution_record,
    get_float64_pointer,
    get_int64_pointer,
    get_sampled_axis_record,
    get_unpool_axis_record,
    inlined,
    traced,
)
from poolcli.kernels.cpu.jit.memory import (
    RecordReader,
    load_lanes,
    load_prefix,
    make_range_mask,
    scatter_lanes,
)
from poolcli.kernels.cpu.jit.vectors import find_first_true, make_constant, make_constant_vector
from poolcli.kernels.cpu.loops.oblique_rows import clip_columns, get_row_start
from poolcli.model.geometry import FRACTION_BITS, OVERLAP_TABLE_BITS

_TABLE_LENGTH = 1 << OVERLAP_TABLE_BITS

_SCATTER_LANES = 8
# Adding this to a smaller integer-valued float leaves the integer in the low bits. Only AVX-512 converts int64 vectors.
_CONVERSION_BIAS = 2.0**52


@inlined
def _get_overlap(tables: Any, axis_index: int, position: int) -> Any:
    """Return the fraction of a sub-voxel that lies past the output voxel in which it starts."""
    table_index = (position >> (FRACTION_BITS - OVERLAP_TABLE_BITS)) & (_TABLE_LENGTH - 1)
    return tables[axis_index * _TABLE_LENGTH + table_index]


@inlined
def _split_value(value: float, fraction: float, is_finite: bool) -> tuple[float, float]:
    """Split `value` into the parts for two neighbours. A NaN or an infinity goes only where its weight is not 0."""
    if is_finite:
        second_part = value * fraction
        return value - second_part, second_part
    return value if fraction < 1 else 0.0, value if fraction > 0 else 0.0


@inlined
def _add_to_pair(totals: Any, index: int, stride: int, value: float, fraction: float, is_finite: bool) -> None:
    """Split `value` between `totals[index]` and `totals[index + stride]`, which gets `fraction` of it."""
    first_part, second_part = _split_value(value, fraction, is_finite)
    totals[index] += first_part
    totals[index + stride] += second_part


def build_distribution_kernel(_spec: DistributeSpec) -> Kernel:
    """Build the distribution kernel. It adds each sub-voxel's value to the 2x2x2 totals that it may overlap."""

    def kernel(address: int, _: int) -> int:
        job = get_distribution_record(address, 0)
        axis_0 = get_sampled_axis_record(job.axes, 0)
        axis_1 = get_sampled_axis_record(job.axes, 1)
        axis_2 = get_sampled_axis_record(job.axes, 2)
        stride_0 = axis_0.stride
        stride_1 = axis_1.stride
        stride_2 = axis_2.stride
        step_0 = axis_0.per_column
        step_1 = axis_1.per_column
        step_2 = axis_2.per_column
        values = get_float64_pointer(job.values)
        totals = get_float64_pointer(job.totals)
        tables = get_float64_pointer(job.overlap_tables)
        column_offsets = get_int64_pointer(job.column_offsets)
        for plane in range(job.planes):
            for row in range(job.rows):
                start_0 = get_row_start(axis_0, plane, row)
                start_1 = get_row_start(axis_1, plane, row)
                start_2 = get_row_start(axis_2, plane, row)
                first, stop = clip_columns(axis_0, start_0, 0, job.columns)
                first, stop = clip_columns(axis_1, start_1, first, stop)
                first, stop = clip_columns(axis_2, start_2, first, stop)
                row_offset = get_int64_pointer(job.plane_offsets)[plane] + get_int64_pointer(job.row_offsets)[row]
                for column in range(first, stop):
                    value = values[row_offset + column_offsets[column]]
                    if value == 0:
                        continue
                    position_0 = start_0 + column * step_0
                    position_1 = start_1 + column * step_1
                    position_2 = start_2 + column * step_2
                    index = (position_0 >> FRACTION_BITS) * stride_0
                    index += (position_1 >> FRACTION_BITS) * stride_1
                    index += (position_2 >> FRACTION_BITS) * stride_2
                    overlap_0 = _get_overlap(tables, 0, position_0)
                    overlap_1 = _get_overlap(tables, 1, position_1)
                    overlap_2 = _get_overlap(tables, 2, position_2)
                    is_finite = abs(value) < math.inf
                    for part_0 in _split_value(value, overlap_0, is_finite):
                        lower_part, upper_part = _split_value(part_0, overlap_1, is_finite)
                        _add_to_pair(totals, index, stride_2, lower_part, overlap_2, is_finite)
                        _add_to_pair(totals, index + stride_1, stride_2, upper_part, overlap_2, is_finite)
                        index += stride_0
        return 0

    return kernel


def _convert_to_float(number: Lanes) -> Lanes:
    if number.bits < 64:
        return number.to("f64")
    return (number | make_constant(_CONVERSION_BIAS, "f64").view("i64")).view("f64") - _CONVERSION_BIAS


def _convert_to_integer(number: Lanes) -> Lanes:
    return (number + _CONVERSION_BIAS).view("i64") ^ make_constant(_CONVERSION_BIAS, "f64").view("i64")


def build_scatter_kernel(spec: ScatterSpec) -> Kernel:
    """Build the unpooling kernel. At the first index outside its window, it returns 1 with each axis's `position`
    there.

    The axes are in traversal order, in which values and indices have contiguous rows. Index arithmetic uses float64,
    which is exact below 2^53 and divides far faster than integers. Values outside the requested box are stored to the
    call's `temp_buffer`, which avoids a branch per value.
    """
    value_size = get_byte_size(spec.value)
    index_size = get_byte_size(spec.index_type)
    last_axis = len(spec.indexed) - 1

    def floor_divide(number: Lanes, reciprocal: Lanes) -> Lanes:
        return ((number + 0.5) * reciprocal).floor()

    @traced
    def scatter_vector(call: RecordReader, values: Lanes, indices: Lanes, first: Lanes, stop: Lanes | None) -> Lanes:
        """Scatter one vector. Return the first lane with an invalid index, or else the number of lanes."""
        integer_index = load_prefix(indices + first * index_size, spec.index_type, _SCATTER_LANES, stop)
        index = _convert_to_float(integer_index)
        is_present = ~integer_index.equals(-1)
        is_present = is_present if stop is None else is_present & make_range_mask(0, stop, _SCATTER_LANES)
        is_valid = integer_index.to("i64").view("u64") < call.length.view("u64")
        is_requested = is_present
        target_offset = make_constant(0, "f64")
        for axis_index, indexed in enumerate(spec.indexed):
            axis = RecordReader(call.axis + axis_index * abi.UNPOOL_AXIS.itemsize, abi.UNPOOL_AXIS)
            position = first if axis_index == last_axis else load_lanes(axis.get_field_address("position"), "i64")
            voxel = edge = position.to("f64") * axis.step + axis.edge
            if axis_index == last_axis:
                voxel = edge = edge + make_constant_vector(range(_SCATTER_LANES), "f64") * axis.step
            if indexed:
                quotient = floor_divide(index, axis.inverse_weight)
                voxel = quotient - floor_divide(quotient, axis.inverse_length) * axis.length
                if spec.general:  # on an axis that the indices omit, each window is one voxel
                    voxel = select(axis.indexed > 0, voxel, edge)
                window_offset = voxel * axis.unit - edge
                is_valid = is_valid & (window_offset + axis.unit > 0) & (window_offset < axis.span)
                if spec.dilated:
                    is_valid = is_valid & (floor_divide(window_offset, axis.inverse_dilation) * axis.dilation).equals(
                        window_offset
                    )
            is_requested = is_requested & (voxel >= axis.in_start) & (voxel < axis.in_stop)
            target_offset = target_offset + (voxel - axis.in_start) * axis.target_stride
        addresses = select(
            is_requested & is_valid, _convert_to_integer(target_offset) * value_size + call.target, call.temp_buffer
        )
        scatter_lanes(addresses, load_prefix(values + first * value_size, spec.value, _SCATTER_LANES, stop))
        return find_first_true(is_present & ~is_valid)

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        row_axis = get_unpool_axis_record(call.axis, last_axis)
        while True:
            values = call.source
            indices = call.indices
            window_count = row_axis.count
            for axis_index in range(last_axis):
                axis = get_unpool_axis_record(call.axis, axis_index)
                values += axis.position * axis.value_stride
                indices += axis.position * axis.index_stride
            for first in range(0, window_count, _SCATTER_LANES):
                if first + _SCATTER_LANES <= window_count:
                    invalid_lane = scatter_vector(call, values, indices, first, None)
                else:
                    invalid_lane = scatter_vector(call, values, indices, first, window_count - first)
                if invalid_lane < _SCATTER_LANES:
                    row_axis.position = first + invalid_lane
                    return 1
            for axis_index in range(last_axis - 1, -2, -1):
                if axis_index < 0:
                    return 0
                axis = get_unpool_axis_record(call.axis, axis_index)
                axis.position += 1
                if axis.position < axis.count:
                    break
                axis.position = 0

    return kernel
