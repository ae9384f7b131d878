"""Kernels that compute weighted sums along one axis, for smoothing and for interpolation on parallel grids."""

import math
from typing import Any

from poolcli.kernels.abi import FILTER_VECTOR_BYTES, FilterSpec, get_byte_size
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    get_filtering_record,
    get_int64_pointer,
    get_taps_record,
    inlined,
    traced,
)
from poolcli.kernels.cpu.jit.memory import load_lanes, load_prefix, store_lanes, store_prefix
from poolcli.kernels.cpu.jit.vectors import concatenate_vectors, shuffle_lanes

_STRIP_BYTES = 2048  # of each run at a time, so that neighboring outputs find their shared taps in the cache
_TRANSPOSED_BYTES = 32  # of each line in one transposition


def _make_weighted_sum(element: str) -> Any:
    """Return sum_taps(), which stores one output's vector at `target`. `stop` is its lane count, or None for all."""
    item_size = get_byte_size(element)
    lane_count = FILTER_VECTOR_BYTES // item_size

    @traced
    def load_pivot(address: Lanes, stop: Lanes | None) -> Lanes:
        """Load the pivot, with 0 for a value that is not finite, whose differences would all be NaN."""
        pivot = load_prefix(address, element, lane_count, stop)
        return select(abs(pivot) < math.inf, pivot, 0)

    @traced
    def weight_tap(address: Lanes, stop: Lanes | None, pivot: Lanes, weight_address: Lanes) -> Lanes:
        return (load_prefix(address, element, lane_count, stop) - pivot) * load_lanes(weight_address, element)

    @traced
    def add_vectors(first: Lanes, second: Lanes) -> Lanes:
        return first + second

    @traced
    def store_sum(address: Lanes, stop: Lanes | None, pivot: Lanes, total: Lanes, scale: Lanes) -> None:
        store_prefix(address, pivot + total * scale.to(element), stop)

    def sum_taps(taps: Any, weights: int, source: int, stride: int, target: int, stop: int | None) -> None:
        pivot = load_pivot(source + taps.pivot_voxel * stride, stop)
        address = source + taps.first_voxel * stride
        weight_address = weights + taps.first_weight * item_size
        total = weight_tap(address, stop, pivot, weight_address)
        for tap in range(1, taps.tap_count):
            term = weight_tap(address + tap * stride, stop, pivot, weight_address + tap * item_size)
            total = add_vectors(total, term)
        store_sum(target, stop, pivot, total, taps.scale)

    return inlined(sum_taps)


def _build_outer_axis_filter(element: str) -> Kernel:
    """Build the kernel whose vectors hold neighbors on the faster axes."""
    sum_taps = _make_weighted_sum(element)
    item_size = get_byte_size(element)

    def kernel(address: int, _: int) -> int:
        job = get_filtering_record(address, 0)
        run_bytes = job.run_length * item_size
        last_offset = run_bytes - FILTER_VECTOR_BYTES  # the last vector of a run overlaps the one before it
        weights = job.weights
        stride = job.source_stride
        for line in range(job.line_count):
            source = job.source + get_int64_pointer(job.source_offsets)[line]
            for strip_start in range(0, run_bytes, _STRIP_BYTES):
                strip_stop = min(strip_start + _STRIP_BYTES, run_bytes)
                target = job.target + get_int64_pointer(job.target_offsets)[line]
                for output in range(job.output_count):
                    taps = get_taps_record(job.taps, output)
                    if last_offset < 0:
                        sum_taps(taps, weights, source, stride, target, job.run_length)
                    else:
                        for vector_start in range(strip_start, strip_stop, FILTER_VECTOR_BYTES):
                            offset = min(vector_start, last_offset)
                            sum_taps(taps, weights, source + offset, stride, target + offset, None)
                    target += job.target_stride
        return 0

    return kernel


def _transpose_square(rows: list[Lanes]) -> list[Lanes]:
    """Return the columns of the square matrix `rows`, by exchanging off-diagonal blocks of doubling size."""
    width = len(rows)
    rows = list(rows)
    for level in range(width.bit_length() - 1):
        block = 1 << level
        upper_lanes = [width + lane - block if lane & block else lane for lane in range(width)]
        lower_lanes = [width + lane if lane & block else lane + block for lane in range(width)]
        for index in range(width):
            if not index & block:
                pair = concatenate_vectors([rows[index], rows[index + block]])
                rows[index] = shuffle_lanes(pair, upper_lanes)
                rows[index + block] = shuffle_lanes(pair, lower_lanes)
    return rows


def _make_line_transposer(element: str, is_loading: bool) -> Any:
    """Return transpose_lines(), which copies lines into the lanes of a buffer of vectors or, if not loading, back.

    Lanes beyond `last_line` repeat that line.
    """
    item_size = get_byte_size(element)
    side = _TRANSPOSED_BYTES // item_size
    lane_count = FILTER_VECTOR_BYTES // item_size

    def get_line_address(base: Lanes, offsets: Lanes, line: Lanes, last_line: Lanes) -> Lanes:
        return base + load_lanes(offsets + line.minimum(last_line) * 8, "i64", invariant=True)

    @traced
    def copy_square(base: Lanes, offsets: Lanes, line: Lanes, last_line: Lanes, buffer: Lanes) -> None:
        line_addresses = [get_line_address(base, offsets, line + index, last_line) for index in range(side)]
        buffer_addresses = [buffer + index * FILTER_VECTOR_BYTES for index in range(side)]
        sources, targets = (line_addresses, buffer_addresses) if is_loading else (buffer_addresses, line_addresses)
        columns = _transpose_square([load_lanes(source, element, side) for source in sources])
        for target, column in zip(targets, columns, strict=True):
            store_lanes(target, column)

    @traced
    def copy_value(base: Lanes, offsets: Lanes, line: Lanes, last_line: Lanes, buffer: Lanes) -> None:
        line_address = get_line_address(base, offsets, line, last_line)
        source, target = (line_address, buffer) if is_loading else (buffer, line_address)
        store_lanes(target, load_lanes(source, element))

    def transpose_lines(base: int, offsets: int, first_line: int, last_line: int, length: int, buffer: int) -> None:
        if length < side:
            for lane in range(lane_count):
                for voxel in range(length):
                    lane_address = buffer + voxel * FILTER_VECTOR_BYTES + lane * item_size
                    copy_value(base + voxel * item_size, offsets, first_line + lane, last_line, lane_address)
            return
        for lane in range(0, lane_count, side):
            for square_start in range(0, length, side):
                voxel = min(square_start, length - side)
                lane_address = buffer + voxel * FILTER_VECTOR_BYTES + lane * item_size
                copy_square(base + voxel * item_size, offsets, first_line + lane, last_line, lane_address)

    return inlined(transpose_lines)


def _build_row_filter(element: str) -> Kernel:
    """Build the kernel for the contiguous axis. It transposes a group of lines, so that each lane holds one line."""
    sum_taps = _make_weighted_sum(element)
    load_lines = _make_line_transposer(element, is_loading=True)
    store_lines = _make_line_transposer(element, is_loading=False)
    lane_count = FILTER_VECTOR_BYTES // get_byte_size(element)

    def kernel(address: int, _: int) -> int:
        job = get_filtering_record(address, 0)
        inputs = job.workspace
        outputs = inputs + job.input_count * FILTER_VECTOR_BYTES
        weights = job.weights
        last_line = job.line_count - 1
        for first_line in range(0, job.line_count, lane_count):
            load_lines(job.source, job.source_offsets, first_line, last_line, job.input_count, inputs)
            for output in range(job.output_count):
                target = outputs + output * FILTER_VECTOR_BYTES
                sum_taps(get_taps_record(job.taps, output), weights, inputs, FILTER_VECTOR_BYTES, target, None)
            store_lines(job.target, job.target_offsets, first_line, last_line, job.output_count, outputs)
        return 0

    return kernel


def build_filter_kernel(spec: FilterSpec) -> Kernel:
    """Build the kernel that runs one FILTERING record. The source and the target must not overlap."""
    return _build_row_filter(spec.value) if spec.is_along_rows else _build_outer_axis_filter(spec.value)
