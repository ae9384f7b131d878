"""Kernels that summarize regions by runs or voxel by voxel, and merge the partial summaries of a region.

Each sum is compensated: a second float accumulates its rounding errors. That gives about 100 binary digits, so the
order of the additions does not affect a result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from poolcli.kernels import abi
from poolcli.kernels.abi import SUMMARY_LANES, SummarizeSpec, SummaryMergeSpec, get_bit_width, get_byte_size
from poolcli.kernels.arithmetic import variance
from poolcli.kernels.arithmetic.lanes import BOOL, Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    get_int64_pointer,
    get_summarizing_record,
    get_summary_merge_record,
    get_summary_record,
    inlined,
    traced,
)
from poolcli.kernels.cpu.jit.memory import (
    RecordReader,
    copy_bytes,
    load_lanes,
    load_masked,
    make_range_mask,
    store_lanes,
)
from poolcli.kernels.cpu.jit.vectors import make_constant_vector

_FIELDS = list(abi.SUMMARY.names or ())
_MERGED_FIELDS = _FIELDS[_FIELDS.index("minimum") : _FIELDS.index("squared_deviations")]
_SUMMARY_SIZE = abi.SUMMARY.itemsize
_LANE_PITCH = 8 * SUMMARY_LANES
_BLOCK_LENGTH = 8 * SUMMARY_LANES  # the voxels of a long run that are accumulated in registers
_EMPTY_BOX_START = 2**63 - 1
_EXACT_SQUARE_BITS = 24  # a value with at most this many bits has an exact float64 square
_SPLITTER = 2.0**27 + 1  # Dekker's constant, which splits a float64 into halves whose products are exact


class _SummaryView:
    """Access by name to a SUMMARY record, or to one per lane if `width` > 0. Fields are `pitch` bytes apart."""

    def __init__(self, address: Lanes, extremum_type: str, pitch: int = 8, width: int = 0) -> None:
        self._address = address
        self._extremum_type = extremum_type
        self._pitch = pitch
        self._width = width

    def __getitem__(self, name: str) -> Lanes:
        element = self._extremum_type if name in ("minimum", "maximum") else "f64"
        return load_lanes(self._address + _FIELDS.index(name) * self._pitch, element, self._width)

    def __setitem__(self, name: str, lanes: Lanes) -> None:
        store_lanes(self._address + _FIELDS.index(name) * self._pitch, lanes)


type _SummaryFields = _SummaryView | Mapping[str, Lanes]


def _get_type_range(element: str) -> tuple[float, float]:
    return {"f64": (-math.inf, math.inf), "i64": (-(2**63), 2**63 - 1), "u64": (0, 2**64 - 1)}[element]


def _clear_summary(summary: _SummaryView) -> None:
    type_min, type_max = _get_type_range(summary["minimum"].element)
    for name in _MERGED_FIELDS:
        summary[name] = summary[name].constant(
            {"minimum": type_max, "maximum": type_min}.get(name, 0), summary[name].element
        )


def _add_with_error(first: Lanes, second: Lanes) -> tuple[Lanes, Lanes]:
    """Return the sum of two floats and its exact rounding error (Knuth's TwoSum)."""
    total = first + second
    second_part = total - first
    return total, (first - (total - second_part)) + (second - second_part)


def _add_compensated(summary: _SummaryView, name: str, value: Lanes, error: Lanes | None) -> None:
    """Add `value` and its optional `error` to the compensated sum `name`."""
    summary[name], rounding_error = _add_with_error(summary[name], value)
    summary[f"{name}_error"] += rounding_error if error is None else rounding_error + error


def _merge_extrema(summary: _SummaryView | dict[str, Lanes], other: _SummaryFields) -> None:
    """Merge the minimum and maximum of `other` into `summary`. NaN propagates."""
    for name, wins in (
        ("minimum", other["minimum"] < summary["minimum"]),
        ("maximum", other["maximum"] > summary["maximum"]),
    ):
        summary[name] = select(wins | other[name].is_nan(), other[name], summary[name])


def _merge_coordinates(summary: _SummaryView, other: _SummaryFields) -> None:
    """Merge the index sums and the peak index. It compares the maxima, so it must precede `_merge_extrema`."""
    current_max = summary["maximum"]
    other_max = other["maximum"]
    ties = other_max.equals(current_max) | other_max.is_nan() & current_max.is_nan()
    wins = (
        (other_max > current_max)
        | other_max.is_nan() & ~current_max.is_nan()
        | ties & (other["peak_index"] > summary["peak_index"])
    )
    summary["peak_index"] = select(wins, other["peak_index"], summary["peak_index"])
    for axis in range(3):
        summary[f"index_sum_{axis}"] += other[f"index_sum_{axis}"]


def _merge_summaries(summary: _SummaryView, other: _SummaryView) -> None:
    summary["count"] += other["count"]
    for name in ("sum", "squares"):
        _add_compensated(summary, name, other[name], other[f"{name}_error"])
    _merge_coordinates(summary, other)
    _merge_extrema(summary, other)


def _convert_to_floats(values: Lanes) -> tuple[Lanes, Lanes | None]:
    """Convert `values` to float64. For 64-bit integers, also return the exact conversion error."""
    if values.kind == "f" or values.bits < 64:
        return values.to("f64"), None
    return _add_with_error((values >> 32).to("f64") * 2.0**32, (values & 0xFFFFFFFF).to("f64"))


def _compute_square_error(value: Lanes, error: Lanes | None) -> Lanes:
    """Return (value + error)**2 minus the rounded product value * value."""
    scaled = value * _SPLITTER
    high = scaled - (scaled - value)
    low = value - high
    rounding_error = ((high * high - value * value) + high * low * 2) + low * low
    return rounding_error if error is None else rounding_error + value * error * 2


class _Accumulators(NamedTuple):
    """Traced functions that add voxels to the summary at an address, which has as many lanes as the voxels."""

    # These take (job, summary, values, is_valid, index), where `index` is that of the first value.
    add_sums: Any
    add_squares: Any
    add_coordinates: Any
    add_extrema: Any
    # These take (summary, address), and add the _BLOCK_LENGTH valid voxels at `address`.
    add_block_sums: Any
    add_block_squares: Any
    add_block_extrema: Any


def _make_accumulators(element: str) -> _Accumulators:
    """Return the functions that accumulate voxels of the type `element`."""
    extremum_type = abi.get_extremum_type(element)
    is_small_integer = element[0] != "f" and get_bit_width(element) <= 16  # one call has too few values to round a sum
    has_exact_square = element in ("f16", "f32") or get_bit_width(element) <= _EXACT_SQUARE_BITS

    def add(summary: _SummaryView, name: str, value: Lanes, error: Lanes | None) -> None:
        if is_small_integer:
            summary[name] += value
        else:
            _add_compensated(summary, name, value, error)

    def add_square(summary: _SummaryView, value: Lanes, error: Lanes | None) -> None:
        add(summary, "squares", value * value, None if has_exact_square else _compute_square_error(value, error))

    def mask_values(values: Lanes, is_valid: Lanes) -> tuple[Lanes, Lanes | None]:
        value, error = _convert_to_floats(values)
        return select(is_valid, value, 0), error and select(is_valid, error, 0)

    def add_sums(job: RecordReader, summary: _SummaryView, values: Lanes, is_valid: Lanes, index: Lanes) -> None:
        summary["count"] += select(is_valid, values.constant(1, "f64"), 0)
        add(summary, "sum", *mask_values(values, is_valid))

    def add_squares(job: RecordReader, summary: _SummaryView, values: Lanes, is_valid: Lanes, index: Lanes) -> None:
        add_square(summary, *mask_values(values, is_valid))

    def mask_extrema(values: Lanes, is_valid: Lanes) -> dict[str, Lanes]:
        (type_min, type_max) = _get_type_range(extremum_type)
        widened = values.to(extremum_type)
        return {"minimum": select(is_valid, widened, type_max), "maximum": select(is_valid, widened, type_min)}

    def add_coordinates(job: RecordReader, summary: _SummaryView, values: Lanes, is_valid: Lanes, index: Lanes) -> None:
        other = mask_extrema(values, is_valid)
        reversed_index = job.index_limit
        row = ((index.to("f64") + 0.5) / job.columns.to("f64")).floor()
        plane = ((row + 0.5) / job.rows.to("f64")).floor()
        column = index.to("f64") - row * job.columns.to("f64") + make_constant_vector(range(SUMMARY_LANES), "f64")
        for axis, box_index in enumerate((plane, row - plane * job.rows.to("f64"), column)):
            coordinate = (box_index + getattr(job, f"corner_{axis}")).broadcast(SUMMARY_LANES)
            other[f"index_sum_{axis}"] = select(is_valid, coordinate, 0)
            reversed_index = reversed_index - coordinate * getattr(job, f"weight_{axis}")
        _merge_coordinates(summary, other | {"peak_index": select(is_valid, reversed_index, 0)})

    def add_extrema(job: RecordReader, summary: _SummaryView, values: Lanes, is_valid: Lanes, index: Lanes) -> None:
        _merge_extrema(summary, mask_extrema(values, is_valid))

    def add_block_sums(summary: _SummaryView, vectors: Sequence[Lanes]) -> None:
        summary["count"] += len(vectors)
        if is_small_integer:
            vectors = [reduce(Lanes.__add__, (vector.to("i32") for vector in vectors))]
        for vector in vectors:
            add(summary, "sum", *_convert_to_floats(vector))

    def add_block_squares(summary: _SummaryView, vectors: Sequence[Lanes]) -> None:
        for vector in vectors:
            add_square(summary, *_convert_to_floats(vector))

    def add_block_extrema(summary: _SummaryView, vectors: Sequence[Lanes]) -> None:
        first, *others = (vector.to("f32") if element == "f16" else vector for vector in vectors)
        extrema = {"minimum": first, "maximum": first}
        for vector in others:
            _merge_extrema(extrema, {"minimum": vector, "maximum": vector})
        _merge_extrema(summary, {name: lanes.to(extremum_type) for name, lanes in extrema.items()})

    def view_summary(address: Lanes, width: int) -> _SummaryView:
        return _SummaryView(address, extremum_type, _LANE_PITCH if width else 8, width)

    def trace_accumulator(accumulate: Callable[..., None]) -> Any:
        return traced(
            lambda job, summary, values, is_valid, index: accumulate(
                job, view_summary(summary, values.width), values, is_valid, index
            )
        )

    def load_block(address: Lanes) -> list[Lanes]:
        indices = range(0, _BLOCK_LENGTH, SUMMARY_LANES)
        return [load_lanes(address + index * get_byte_size(element), element, SUMMARY_LANES) for index in indices]

    def trace_block_accumulator(accumulate: Callable[..., None]) -> Any:
        # All loads precede the first store, so LLVM can keep the summary in registers.
        return traced(lambda summary, address: accumulate(view_summary(summary, SUMMARY_LANES), load_block(address)))

    return _Accumulators(
        *map(trace_accumulator, (add_sums, add_squares, add_coordinates, add_extrema)),
        *map(trace_block_accumulator, (add_block_sums, add_block_squares, add_block_extrema)),
    )


@inlined
def _extend_bounds(summary: int, axis: int, start: int, stop: int) -> None:
    """Extend the box of the BOUNDED_SUMMARY at the address `summary` to include [start, stop) on `axis`."""
    bounds = get_int64_pointer(summary + _SUMMARY_SIZE)
    bounds[axis] = min(bounds[axis], start)
    bounds[3 + axis] = max(bounds[3 + axis], stop)


def _make_vector_loader(element: str) -> Any:
    """Return a function that loads a vector from `index` of an array, without reading past its `length`."""
    load_full = traced(lambda address: load_lanes(address, element, SUMMARY_LANES))
    load_partial = traced(lambda address, stop: load_masked(address, element, SUMMARY_LANES, 0, stop))
    item_size = get_byte_size(element)

    def load_values(array: int, index: int, length: int) -> Any:
        if index + SUMMARY_LANES <= length:
            return load_full(array + index * item_size)
        return load_partial(array + index * item_size, length - index)

    return inlined(load_values)


def build_summary_kernel(spec: SummarizeSpec) -> Kernel:
    """Build the kernel that writes a summary for each region and position, and returns the number of copied values."""
    extremum_type = abi.get_extremum_type(spec.value)
    item_size = get_byte_size(spec.value)
    accumulators = _make_accumulators(spec.value)
    add_sums, add_squares, add_coordinates, add_extrema, *block_accumulators = accumulators
    add_block_sums, add_block_squares, add_block_extrema = block_accumulators
    load_value = traced(lambda address: load_lanes(address, spec.value))
    load_region_index = traced(lambda address: load_lanes(address, "u16").to("i64"))
    load_values = _make_vector_loader(spec.value)
    load_mask = _make_vector_loader("u8")
    mask_first_lanes = traced(lambda stop: make_range_mask(0, stop, SUMMARY_LANES))
    apply_mask = traced(lambda is_valid, mask: is_valid & ~mask.equals(0))
    clear = traced(lambda summary: _clear_summary(_SummaryView(summary, extremum_type)))
    clear_lanes = traced(lambda lanes: _clear_summary(_SummaryView(lanes, extremum_type, _LANE_PITCH, SUMMARY_LANES)))
    merge_lane = traced(
        lambda summary, lane: _merge_summaries(
            _SummaryView(summary, extremum_type), _SummaryView(lane, extremum_type, _LANE_PITCH)
        )
    )
    load_mask_flag = traced(lambda address: load_lanes(address, "u8").to(BOOL).to("i64"))
    copy_memory = traced(copy_bytes)

    @inlined
    def add_run(job: Any, values: int, mask: int, start: int, stop: int) -> None:
        lanes = job.lane_summaries
        while stop - start >= _BLOCK_LENGTH and not mask and not job.needs_coordinates:
            add_block_sums(lanes, values + start * item_size)
            if job.needs_squares:
                add_block_squares(lanes, values + start * item_size)
            if job.needs_extrema:
                add_block_extrema(lanes, values + start * item_size)
            start += _BLOCK_LENGTH
        for index in range(start, stop, SUMMARY_LANES):
            vector = load_values(values, index, job.voxel_count)
            is_valid = mask_first_lanes(stop - index)
            if mask:
                is_valid = apply_mask(is_valid, load_mask(mask, index, job.voxel_count))
            add_sums(job, lanes, vector, is_valid, index)
            if job.needs_squares:
                add_squares(job, lanes, vector, is_valid, index)
            if job.needs_coordinates:
                add_coordinates(job, lanes, vector, is_valid, index)
            if job.needs_extrema:
                add_extrema(job, lanes, vector, is_valid, index)

    @inlined
    def copy_run(target: int, values: int, mask: int, start: int, stop: int) -> Any:
        """Copy the valid values in [start, stop) to `target`, and return their number."""
        if not mask:
            copy_memory(target, values + start * item_size, (stop - start) * item_size)
            return stop - start
        count = 0
        for index in range(start, stop):
            copy_memory(target + count * item_size, values + index * item_size, item_size)
            count += load_mask_flag(mask + index)
        return count

    @inlined
    def add_run_bounds(job: Any, summary: int, mask: int, start: int, stop: int) -> None:
        """Extend the bounding box of `summary` to the valid voxels in [start, stop), which lie in one row."""
        while mask and start < stop and not load_mask_flag(mask + start):
            start += 1
        while mask and start < stop and not load_mask_flag(mask + stop - 1):
            stop -= 1
        if start < stop:
            flat_row = start // job.columns
            plane = int(job.corner_0) + flat_row // job.rows
            row = int(job.corner_1) + flat_row % job.rows
            column = int(job.corner_2) + start - flat_row * job.columns
            _extend_bounds(summary, 0, plane, plane + 1)
            _extend_bounds(summary, 1, row, row + 1)
            _extend_bounds(summary, 2, column, column + stop - start)

    @inlined
    def scatter_voxels(job: Any) -> None:
        """Add each voxel to the summary of its region, whose `values_offset` becomes 1 even if the voxel is masked."""
        needs_squares = job.needs_squares
        needs_extrema = job.needs_extrema
        region_indices = job.region_indices
        region_pitch = job.position_count * _SUMMARY_SIZE
        for index in range(job.region_count * job.position_count):
            clear(job.summaries + index * _SUMMARY_SIZE)
        for position in range(job.position_count):
            summaries = job.summaries + position * _SUMMARY_SIZE
            values = job.values + position * job.voxel_count * item_size
            mask = job.mask + position * job.mask_pitch
            for index in range(job.voxel_count):
                summary = summaries + load_region_index(region_indices + 2 * index) * region_pitch
                get_summary_record(summary, 0).values_offset = 1
                if mask and not load_mask_flag(mask + index):
                    continue
                value = load_value(values + index * item_size)
                add_sums(job, summary, value, True, index)
                if needs_squares:
                    add_squares(job, summary, value, True, index)
                if needs_extrema:
                    add_extrema(job, summary, value, True, index)

    def kernel(address: int, _: int) -> int:
        job = get_summarizing_record(address, 0)
        if job.region_indices:
            scatter_voxels(job)
            return 0
        needs_bounds = job.summary_size > _SUMMARY_SIZE
        copied_count = 0
        starts = get_int64_pointer(job.starts)
        lengths = get_int64_pointer(job.lengths)
        bounds = get_int64_pointer(job.bounds)
        for region in range(job.region_count):
            for position in range(job.position_count):
                summary = job.summaries + (region * job.position_count + position) * job.summary_size
                values = job.values + position * job.voxel_count * item_size
                mask = job.mask + position * job.mask_pitch
                max_run_length = 0
                get_summary_record(summary, 0).values_offset = copied_count
                clear_lanes(job.lane_summaries)
                for axis in range(3 if needs_bounds else 0):
                    get_int64_pointer(summary + _SUMMARY_SIZE)[axis] = _EMPTY_BOX_START
                for run in range(bounds[region], bounds[region + 1]):
                    start = starts[run]
                    stop = starts[run] + lengths[run]
                    max_run_length = max(max_run_length, lengths[run])
                    add_run(job, values, mask, start, stop)
                    if needs_bounds:
                        add_run_bounds(job, summary, mask, start, stop)
                    if job.copies:
                        copied_count += copy_run(job.copies + copied_count * item_size, values, mask, start, stop)
                clear(summary)
                for lane in range(min(max_run_length, SUMMARY_LANES)):
                    merge_lane(summary, job.lane_summaries + 8 * lane)
        return copied_count

    return kernel


def build_summary_merge_kernel(spec: SummaryMergeSpec) -> Kernel:
    """Build the kernel that merges summaries. Those of one label and position must be consecutive in `order`."""
    merge_summary = traced(
        lambda summary, other: _merge_summaries(
            _SummaryView(summary, spec.extremum_type), _SummaryView(other, spec.extremum_type)
        )
    )
    copy_memory = traced(copy_bytes)

    @traced
    def finalize_summary(job: RecordReader, address: Lanes) -> None:
        """Renormalize each compensated sum, and compute the squared deviations."""
        summary = _SummaryView(address, spec.extremum_type)
        for name in ("sum", "squares"):
            error = select(abs(summary[name]) < math.inf, summary[f"{name}_error"], 0)
            summary[name], summary[f"{name}_error"] = _add_with_error(summary[name], error)
        sums, squares = ((summary[name], summary[f"{name}_error"]) for name in ("sum", "squares"))
        summary["squared_deviations"] = variance.sum_squared_deviations(summary["count"], sums, squares, job)

    def kernel(address: int, _: int) -> int:
        job = get_summary_merge_record(address, 0)
        count = 0
        summary_size = job.summary_size
        for index in range(job.count):
            other = job.summaries + get_int64_pointer(job.order)[index] * summary_size
            last = job.merged + (count - 1) * summary_size
            last_record = get_summary_record(last, 0)
            other_record = get_summary_record(other, 0)
            if count and (last_record.label, last_record.position) == (other_record.label, other_record.position):
                merge_summary(last, other)
                other_bounds = get_int64_pointer(other + _SUMMARY_SIZE)
                for axis in range(3 if summary_size > _SUMMARY_SIZE else 0):
                    _extend_bounds(last, axis, other_bounds[axis], other_bounds[3 + axis])
            else:
                copy_memory(last + summary_size, other, summary_size)
                count += 1
        for index in range(count):
            finalize_summary(job, job.merged + index * summary_size)
        return count

    return kernel
