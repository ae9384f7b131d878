"""Histogram kernels for windows of any size: a hash table of value counts, and a sliding histogram."""

import math
from typing import Any

from poolcli.kernels.abi import CountSpec, SlidingHistogramSpec, get_byte_size
from poolcli.kernels.arithmetic.lanes import Lanes
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    get_counting_axis_record,
    get_counting_record,
    get_coverage_record,
    get_entry_record,
    get_int32_pointer,
    get_int64_pointer,
    get_sliding_record,
    get_tap_row_record,
    inlined,
    traced,
)
from poolcli.kernels.cpu.jit.memory import load_lanes
from poolcli.kernels.cpu.jit.vectors import find_first_true

_VECTOR_BYTES = 32
_FIBONACCI_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64  # 2^64 / the golden ratio, which hashes consecutive labels far apart

# A frequency bucket stores the number of its ranks in its low 32 bits, and their sum in its high 32 bits.
_RANK_SUM_SHIFT = 32
_RANK_COUNT_MASK = 2**_RANK_SUM_SHIFT - 1


@inlined
def _sum_tap_weights(axis: Any, coverage: Any, start: int, stop: int) -> Any:
    """Return the total weight of the taps [start, stop) of a window."""
    if not axis.weighted:
        return stop - start
    low = (coverage.first + start) * axis.unit
    high = (coverage.first + stop) * axis.unit
    return min(high, coverage.stop) - max(low, coverage.start)


@inlined
def _add_to_entry(job: Any, window: int, label: int, is_valid: int, weight: int, index: int) -> None:
    """Add `weight` to the entry of `label`. Windows are counted in order, so slots of earlier windows are free."""
    slots = get_int64_pointer(job.slots)
    slot_mask = (1 << job.slot_bits) - 1
    slot = (label * _FIBONACCI_MULTIPLIER >> 64 - job.slot_bits) & slot_mask
    while slots[slot] >= 0 and get_entry_record(job.entries, slots[slot]).window == window:
        entry = get_entry_record(job.entries, slots[slot])
        if entry.label == label and entry.is_valid == is_valid:
            entry.weight += weight
            entry.first_index = min(entry.first_index, index)
            return
        slot = (slot + 1) & slot_mask
    entry = get_entry_record(job.entries, job.entry_count)
    entry.window = window
    entry.label = label
    entry.weight = weight
    entry.first_index = index
    entry.is_valid, slots[slot] = is_valid, job.entry_count
    job.entry_count += 1


@inlined
def _advance_row(job: Any) -> bool:
    """Advance to the next row of this window, or else to the next window. Return False at the end."""
    for axis_index in range(job.rank - 2, -1, -1):
        axis = get_counting_axis_record(job.axes, axis_index)
        axis.tap += 1
        if axis.tap < get_coverage_record(axis.coverage, axis.window).tap_count:
            return True
        axis.tap = 0
    for axis_index in range(job.rank - 1, -1, -1):
        axis = get_counting_axis_record(job.axes, axis_index)
        axis.window += 1
        if axis.window < axis.window_count:
            return True
        axis.window = 0
    return False


def _make_run_scanner(element: str) -> tuple[Any, Any]:
    """Return load_label(), and find_run_end(), which finds the first tap after `start` with a different value."""
    item_size = get_byte_size(element)
    lanes = _VECTOR_BYTES // get_byte_size(element)
    load_label = traced(lambda address: load_lanes(address, element).to("i64"))

    @traced
    def count_equal_prefix(address: Lanes, label: Lanes) -> Lanes:
        return find_first_true(~load_lanes(address, element, lanes).equals(label.to(element)))

    @inlined
    def find_run_end(source: int, step: int, start: int, tap_count: int) -> Any:
        label = load_label(source + start * step)
        stop = start + 1
        while step == item_size and stop + lanes <= tap_count:
            equal_count = count_equal_prefix(source + stop * step, label)
            stop += equal_count
            if equal_count < lanes:
                return stop
        while stop < tap_count and load_label(source + stop * step) == label:
            stop += 1
        return stop

    return load_label, find_run_end


def build_counting_kernel(spec: CountSpec) -> Kernel:
    """Build the counting kernel. It returns 1 when its entries are full, and resumes from there in the next call."""
    (load_label, find_run_end) = _make_run_scanner(spec.value)
    (load_mask, find_mask_run_end) = _make_run_scanner("u8")
    item_size = get_byte_size(spec.value)

    def kernel(address: int, _: int) -> int:
        job = get_counting_record(address, 0)
        row_axis = get_counting_axis_record(job.axes, job.rank - 1)
        while True:
            coverage = get_coverage_record(row_axis.coverage, row_axis.window)
            source = job.source + coverage.first * row_axis.stride
            index = coverage.first * row_axis.index_weight
            window = row_axis.window * row_axis.window_weight
            weight = 1
            tap_count = coverage.tap_count
            for axis_index in range(job.rank - 1):
                axis = get_counting_axis_record(job.axes, axis_index)
                outer_coverage = get_coverage_record(axis.coverage, axis.window)
                voxel = outer_coverage.first + axis.tap * axis.dilation
                source = source + voxel * axis.stride
                index = index + voxel * axis.index_weight
                window += axis.window * axis.window_weight
                weight *= _sum_tap_weights(axis, outer_coverage, axis.tap, axis.tap + 1)
                if not outer_coverage.tap_count:
                    tap_count = 0
            step = row_axis.stride * row_axis.dilation
            is_valid = 1
            mask_run_end = 0 if job.masked else tap_count
            mask = source // item_size + job.mask
            mask_step = step // item_size
            while row_axis.tap < tap_count:
                if job.entry_count == job.capacity:
                    return 1
                start = row_axis.tap
                if start >= mask_run_end:
                    is_valid = load_mask(mask + start * mask_step)
                    mask_run_end = find_mask_run_end(mask, mask_step, start, tap_count)
                row_axis.tap = find_run_end(source, step, start, mask_run_end) if is_valid else mask_run_end
                label = load_label(source + start * step) if is_valid else 0
                first_index = index + start * row_axis.dilation * row_axis.index_weight
                _add_to_entry(
                    job,
                    window,
                    label,
                    is_valid,
                    weight * _sum_tap_weights(row_axis, coverage, start, row_axis.tap),
                    first_index,
                )
            row_axis.tap = 0
            if not _advance_row(job):
                return 0

    return kernel


@inlined
def _update_quantile_histogram(job: Any, rank: int, delta: int) -> None:
    """Add `delta` to the count of `rank` and to its bucket of adjacent ranks, which a search can skip in one step."""
    get_int32_pointer(job.counts)[rank] += delta
    get_int64_pointer(job.bucket_totals)[rank >> job.bucket_bits] += delta


@inlined
def _find_rank(job: Any, position: int) -> Any:
    """Return the rank at `position` in the sorted window, in which invalid voxels come first."""
    counts = get_int32_pointer(job.counts)
    bucket_totals = get_int64_pointer(job.bucket_totals)
    bucket = 0
    while position >= bucket_totals[bucket]:
        position -= bucket_totals[bucket]
        bucket += 1
    rank = bucket << job.bucket_bits
    while position >= counts[rank]:
        position -= counts[rank]
        rank += 1
    return rank


@inlined
def _select_quantile(job: Any, corner: int, valid_count: int) -> tuple[Any, Any]:
    """Return the two ranks that the quantile of `valid_count` voxels lies between."""
    position = (valid_count - 1) * job.quantile
    invalid_count = job.tap_count - valid_count
    low = math.floor(position)
    high = math.ceil(position)
    low_rank = _find_rank(job, invalid_count + low)
    return low_rank, _find_rank(job, invalid_count + high) if high > low else low_rank


@inlined
def _update_mode_histogram(job: Any, rank: int, delta: int) -> None:
    """Add `delta` to the count of `rank`, and move `rank` to the bucket of its new frequency."""
    counts = get_int32_pointer(job.counts)
    bucket_totals = get_int64_pointer(job.bucket_totals)
    old_count = counts[rank]
    counts[rank] = old_count + delta
    if rank:
        bucket_totals[old_count] -= (rank << _RANK_SUM_SHIFT) + 1
        bucket_totals[old_count + delta] += (rank << _RANK_SUM_SHIFT) + 1
        job.max_count = max(job.max_count, old_count + delta)


@inlined
def _find_first_mode(job: Any, corner: int) -> Any:
    """Return the first rank, in C order, that occurs `job.max_count` times in the window at `corner`."""
    counts = get_int32_pointer(job.counts)
    voxels = get_int32_pointer(job.voxels)
    row_index = 0
    while True:
        row = get_tap_row_record(job.tie_rows, row_index)
        offset = row.start
        while offset < row.stop:
            rank = voxels[corner + offset]
            if counts[rank] == job.max_count and rank:
                return rank
            offset += job.tie_stride
        row_index += 1


@inlined
def _select_mode(job: Any, corner: int, valid_count: int) -> tuple[Any, Any]:
    """Return, twice, the most frequent rank in the window at `corner`."""
    bucket_totals = get_int64_pointer(job.bucket_totals)
    while not bucket_totals[job.max_count] & _RANK_COUNT_MASK:
        job.max_count -= 1
    is_tie = bucket_totals[job.max_count] & _RANK_COUNT_MASK > 1
    rank = _find_first_mode(job, corner) if is_tie else bucket_totals[job.max_count] >> _RANK_SUM_SHIFT
    return rank, rank


def build_sliding_histogram_kernel(spec: SlidingHistogramSpec) -> Kernel:
    """Build the sliding-histogram kernel. The histogram must be empty, and is empty again on return.

    Voxels are given as 1-based ranks among the distinct values. Rank 0 is an invalid voxel. A window is a list
    of rows along the sliding axis, so it may have any convex footprint.
    """
    update_histogram, select_ranks = (
        (_update_mode_histogram, _select_mode) if spec.is_mode else (_update_quantile_histogram, _select_quantile)
    )

    @inlined
    def update_window(job: Any, corner: int, delta: int) -> None:
        voxels = get_int32_pointer(job.voxels)
        for row_index in range(job.row_count):
            row = get_tap_row_record(job.rows, row_index)
            offset = row.start
            while offset < row.stop:
                update_histogram(job, voxels[corner + offset], delta)
                offset += job.stride

    @inlined
    def slide_by_one_tap(job: Any, corner: int) -> None:
        voxels = get_int32_pointer(job.voxels)
        rows = job.rows
        for row_index in range(job.row_count):
            row = get_tap_row_record(rows, row_index)
            leaving = voxels[corner + row.start]
            entering = voxels[corner + row.stop]
            if leaving != entering:  # usually equal in a label map
                update_histogram(job, leaving, -1)
                update_histogram(job, entering, 1)

    def kernel(address: int, _: int) -> int:
        job = get_sliding_record(address, 0)
        counts = get_int32_pointer(job.counts)
        selected_indices = get_int32_pointer(job.selected_indices)
        voxel_counts = get_int32_pointer(job.voxel_counts)
        for line in range(job.line_count):
            corner = get_int64_pointer(job.corners)[line]
            update_window(job, corner, 1)
            for window in range(job.window_count):
                for _ in range(job.step if window else 0):
                    slide_by_one_tap(job, corner)
                    corner += job.stride
                valid_count = job.tap_count - counts[0]
                output = line * job.window_count + window
                voxel_counts[output] = valid_count
                if not valid_count:
                    continue
                has_nan = job.nan_rank > 0 and counts[job.nan_rank] > 0
                low, high = (job.nan_rank, job.nan_rank) if has_nan else select_ranks(job, corner, valid_count)
                selected_indices[2 * output] = low - 1
                selected_indices[2 * output + 1] = high - 1
            update_window(job, corner, -1)
        return 0

    return kernel
