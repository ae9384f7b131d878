"""The median, a percentile or the mode of large windows: by sorting, by a sliding histogram, or by counting."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import get_address
from poolcli.kernels.cpu.calls import call_kernel, make_record
from poolcli.kernels.cpu.jit import loader
from poolcli.kernels.cpu.pipeline import CallBounds, compute_mask_offset
from poolcli.model.boxes import (
    Array,
    Box,
    DType,
    allocate_array,
    count_voxels,
    get_box_shape,
    intersect_boxes,
    invert_permutation,
    make_full_box,
    make_slices,
    replace_item,
)
from poolcli.model.geometry import Geometry, WindowGeometry, find_footprint_rows
from poolcli.model.values import ReductionSpec, compute_valid_mask
from poolcli.model.windows import AxisWindows, ceil_div
from poolcli.operations.base import MergeableOperation, Operation
from poolcli.operations.separable import (
    SeparableReducer,
    apply_outer,
    get_mask_copy_bytes,
    make_inputs_readable,
    make_out_of_range_error,
)
from poolcli.operations.sorting import BATCH_LENGTH, find_distinct_values, find_run_starts, sort_in_place
from poolcli.options.reducers import REDUCERS

_CONVERTER_BLOCK_OUTPUTS = 2**12  # outputs that the converter's kernels are scheduled for; a call may have more
_SORT_BYTES_PER_VOXEL = 40  # of temporary arrays, while a batch is counted or filtered

# With fewer taps than these, the kernels that gather whole windows are faster than a sliding histogram.
_MIN_SLIDING_QUANTILE_TAPS = 256
_MIN_SLIDING_MODE_TAPS = 100
# Gathering a footprint is slower than gathering a box, so the limits for a footprint are lower.
_MIN_SLIDING_FOOTPRINT_TAPS = 25
# For a type whose ranks must be searched for, that limit is multiplied by these.
_SEARCHED_MODE_TAP_FACTOR = 2
_SEARCHED_QUANTILE_TAP_FACTOR = 5
_MAX_SLIDING_TAPS = 2**31 - 1  # the histogram has 32-bit counts
_MIN_SLIDING_REUSE = 4  # windows that share a voxel along the sliding axis
# Searching for the ranks of a large window takes as long as sorting it this many times.
_MIN_SEARCHED_WINDOWS_PER_CALL = 32
_MAX_DENSE_RANGE = 2**16  # integers in a range no longer than this are ranked by subtracting their minimum
_RANK_BYTES_PER_VOXEL = 6  # its rank, and the tests of whether it is masked or ignored
_SEARCH_BYTES_PER_VOXEL = 18  # in addition, if ranks are searched for among the distinct values
_SLIDING_BYTES_PER_OUTPUT = 64  # its selected values, and their conversion
_BYTES_PER_TAP_ROW = 48  # its record, and the temporary arrays while the records are built

MODE_STATE_BYTES = 16  # for each window of a CountingModeReducer
_MAX_ENTRIES_PER_CALL = 2**16  # enough for every 16-bit value, and with its hash slots still within the L2 cache
_BYTES_PER_ENTRY = 192  # while the entries are sorted
_PENDING_STEP_COUNT = 4  # the counts of about this many steps wait to be merged


class _SelectionConverter:
    """Converts the stored values that were selected from each window to results.

    The reducer's own kernel applies the scaling and the output type, to windows of just `values_per_window` values.
    """

    def __init__(self, reduction: ReductionSpec, geometry: Geometry, values_per_window: int) -> None:
        self._reduction = reduction
        self._values_per_window = values_per_window
        windows = AxisWindows.make_nonoverlapping(
            values_per_window * math.prod(geometry.output_shape), values_per_window
        )
        bounds = CallBounds(
            WindowGeometry((windows,), (0,)),
            order=(0,),
            output_shape=(_CONVERTER_BLOCK_OUTPUTS,),
            input_shape=(values_per_window * _CONVERTER_BLOCK_OUTPUTS,),
        )
        self._reducer = SeparableReducer(reduction._replace(ignored_values=(), is_masked=False), bounds)

    def load_kernels(self) -> None:
        self._reducer.load_kernels()

    def convert_values(self, selected: Array, is_nonempty: Array) -> Array:
        """Return each window's result. `selected` has the shape of `is_nonempty`, plus a last axis for the values."""
        reduction = self._reduction
        if is_nonempty.all():
            return self._reduce_values(selected).reshape(is_nonempty.shape)
        if reduction.empty_value is None:
            raise make_out_of_range_error(reduction.output_dtype)
        result = np.full(is_nonempty.shape, reduction.empty_value, reduction.output_dtype)
        windows = selected.reshape(-1, self._values_per_window)
        result[is_nonempty] = self._reduce_values(windows.compress(is_nonempty.reshape(-1), axis=0))
        return result

    def _reduce_values(self, selected: Array) -> Array:
        """Return a 1-D array with the result of each window of `selected`, in C order."""
        values = selected.ravel()
        if not values.size:
            return np.empty(0, self._reduction.output_dtype)
        output_box = make_full_box([values.size // self._values_per_window])
        return self._reducer.compute_outputs([values], make_full_box(values.shape), output_box)[0]


class SortingReducer(Operation):
    """Computes the median or a percentile of windows too large for a sorting network, by sorting each one."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._reduction = reduction
        self._geometry = bounds.geometry
        self._is_percentile = "q" in reduction.reducer.options
        if self._is_percentile:  # each window has its own interpolation weight, so this class interpolates
            conversion = reduction._replace(reducer=REDUCERS["max"], input_dtype=np.dtype(np.float64))
            self._converter = _SelectionConverter(conversion, bounds.geometry, values_per_window=1)
        else:
            self._converter = _SelectionConverter(reduction, bounds.geometry, values_per_window=2)
        tap_count = bounds.geometry.max_tap_count
        self.scratch_bytes = (
            tap_count * reduction.input_dtype.itemsize + min(tap_count, BATCH_LENGTH) * _SORT_BYTES_PER_VOXEL
        )

    def load_kernels(self) -> None:
        self._converter.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        selected, voxel_counts = self.select_values(arrays, input_box, output_box)
        # Converting in storage order avoids transposing the selected values and the results.
        selected = selected.transpose(*self.order, -1)
        voxel_counts = voxel_counts.transpose(self.order)
        if self._is_percentile:
            low, high = np.moveaxis(selected.astype(np.float64) + 0.0, -1, 0)  # a sort may select either signed zero
            selected = interpolate_values(low, high, (voxel_counts - 1) * self._reduction.quantile % 1)[..., None]
        return [self._converter.convert_values(selected, voxel_counts > 0).transpose(invert_permutation(self.order))]

    def select_values(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> tuple[Array, Array]:
        """Return, for each window, the two values that its result lies between, and its number of valid voxels."""
        selected = np.zeros((*get_box_shape(output_box), 2), self._reduction.input_dtype)
        voxel_counts = np.zeros(get_box_shape(output_box), np.int64)
        axis_slices = list(map(_get_window_slices, self._geometry.windows, input_box, output_box, strict=True))
        arrays = [np.broadcast_to(array, arrays[0].shape) for array in arrays]
        for output_index in np.ndindex(voxel_counts.shape):
            window = tuple(axis_slices[axis][index] for axis, index in enumerate(output_index))
            window_arrays = [array[window].transpose(self.order) for array in arrays]
            values = sort_in_place(self._copy_valid_voxels(*window_arrays))
            if not values.size:
                continue
            has_nan = values[-1] != values[-1]
            rank = (values.size - 1) * self._reduction.quantile
            selected[output_index] = values[-1] if has_nan else values[[math.floor(rank), math.ceil(rank)]]
            voxel_counts[output_index] = values.size
        return selected, voxel_counts

    def _copy_valid_voxels(self, window: Array, mask: Array | None = None) -> Array:
        """Return a 1-D copy of the voxels of `window` that are in `mask` and not ignored."""
        dtype = self._reduction.input_dtype
        values = np.array(window, dtype, order="C").reshape(-1) if mask is None else np.asarray(window[mask], dtype)
        if not self._reduction.ignored_values:
            return values
        valid_count = 0
        for start in range(0, values.size, BATCH_LENGTH):
            batch = values[start : start + BATCH_LENGTH]
            valid = batch[compute_valid_mask(batch, self._reduction.ignored_values)]
            values[valid_count : valid_count + valid.size] = valid
            valid_count += valid.size
        return values[:valid_count]


def interpolate_values(low: Array, high: Array, fraction: Array) -> Array:
    """Interpolate linearly from `low` to `high`, which may be infinite, with the rounding of the compiled kernels."""
    with np.errstate(all="ignore"):
        difference = high - low
        from_nearer_end = np.where(fraction < 0.5, low + difference * fraction, high - difference * (1 - fraction))
        weighted_sum = low * (1 - fraction) + high * fraction
        return np.where(low == high, low, np.where(np.isfinite(difference), from_nearer_end, weighted_sum))


def _get_window_slices(windows: AxisWindows, input_range: range, output_range: range) -> list[slice]:
    """Return the slice of each window of `output_range`, along one axis of an array that covers `input_range`."""
    coverage = windows.compute_coverage(input_range, output_range)
    starts = (coverage.first_voxel - input_range.start).tolist()
    return [
        slice(start, start + tap_count * windows.dilation, windows.dilation)
        for start, tap_count in zip(starts, coverage.tap_count.tolist(), strict=True)
    ]


def _trim_padding_taps(windows: AxisWindows) -> AxisWindows:
    """Return `windows` without the taps at either end that lie in the padding in every window."""
    dilation = windows.dilation
    first_tap = max(0, ceil_div(windows.padding_before - (windows.window_count - 1) * windows.step, dilation))
    last_tap = max(
        first_tap, min(windows.kernel_size - 1, (windows.input_length - 1 + windows.padding_before) // dilation)
    )
    return windows._replace(
        padding_before=windows.padding_before - first_tap * dilation, span=(last_tap - first_tap) * dilation + 1
    )


def _get_sliding_windows(geometry: Geometry) -> Sequence[AxisWindows]:
    """Return the windows that a histogram slides over, by axis. With a footprint, they span its bounding box."""
    return list(map(_trim_padding_taps, geometry.windows)) if geometry.is_separable else geometry.windows


def _get_period(windows: AxisWindows) -> int:
    """Return the distance, in windows, to the next one that shares taps with a window: 1 unless they are dilated."""
    return windows.dilation // math.gcd(windows.dilation, windows.step)


def _get_reuse(windows: AxisWindows, output_count: int) -> float:
    """Return how many of `output_count` consecutive windows share one voxel."""
    period = _get_period(windows)
    return min(output_count // period, windows.kernel_size * windows.dilation / (windows.step * period))


def _has_dense_ranks(input_type: DType) -> bool:
    """Return whether every array of `input_type` can be ranked by subtracting its minimum."""
    return input_type.kind in "iu" and bool(256**input_type.itemsize <= _MAX_DENSE_RANGE)


def _get_min_sliding_taps(geometry: Geometry, input_type: DType, is_mode: bool) -> int:
    """Return the number of taps from which a sliding histogram is faster than gathering each window."""
    if geometry.is_separable:
        return _MIN_SLIDING_MODE_TAPS if is_mode else _MIN_SLIDING_QUANTILE_TAPS
    if _has_dense_ranks(input_type):
        return _MIN_SLIDING_FOOTPRINT_TAPS
    return _MIN_SLIDING_FOOTPRINT_TAPS * (_SEARCHED_MODE_TAP_FACTOR if is_mode else _SEARCHED_QUANTILE_TAP_FACTOR)


def should_slide(bounds: CallBounds, input_type: DType, is_mode: bool) -> bool:
    """Return whether a sliding histogram is the fastest algorithm for the mode, or else for a quantile."""
    geometry = bounds.geometry
    if geometry.max_tap_count < _get_min_sliding_taps(geometry, input_type, is_mode):
        return False
    is_large = geometry.max_tap_count > abi.MAX_GATHERED_TAPS
    has_few_windows = math.prod(bounds.output_shape) < _MIN_SEARCHED_WINDOWS_PER_CALL
    if is_large and has_few_windows and not (is_mode or _has_dense_ranks(input_type)):
        return False
    trimmed = _get_sliding_windows(geometry)
    if not all(
        windows.denominator == 1 and windows.kernel_size <= 2 * windows.max_tap_count + 1 for windows in trimmed
    ):
        return False
    if math.prod(windows.kernel_size for windows in trimmed) > _MAX_SLIDING_TAPS:
        return False
    reuse = max(_get_reuse(windows, windows.window_count) for windows in trimmed)
    # Integers are ranked so cheaply that any overlap is faster than reducing each large window separately.
    if input_type.kind != "f" and is_large:
        return reuse > 1
    return reuse >= _MIN_SLIDING_REUSE


def _compute_grid_offsets(counts: Sequence[int], strides: Sequence[int], axes: Sequence[int]) -> Array:
    """Return the flat offsets of a grid over `axes`, in C order. `counts` and `strides` are indexed by axis."""
    axis_offsets = [np.arange(counts[axis]) * strides[axis] for axis in axes]
    return apply_outer(np.add, [np.zeros(1, np.int64), *axis_offsets]).reshape(-1)


class SlidingHistogramReducer(SortingReducer):
    """Computes a quantile or the mode of wide overlapping windows, by updating a histogram from each to the next.

    A window is a box or a convex footprint. Each of its rows along the sliding axis loses one tap and gains one.
    """

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, is_mode: bool) -> None:
        super().__init__(reduction, bounds)
        self._spec = abi.SlidingHistogramSpec(is_mode=is_mode)
        self._windows = _get_sliding_windows(bounds.geometry)
        self._kernel_shape = tuple(windows.kernel_size for windows in self._windows)
        box_tap_count = math.prod(self._kernel_shape)
        self._tap_count = box_tap_count if bounds.geometry.is_separable else bounds.geometry.max_tap_count
        self._sliding_axis = max(
            reversed(self.order), key=lambda axis: _get_reuse(self._windows[axis], bounds.output_shape[axis])
        )
        # Rows along this axis, listed in C order, have their taps in C order, which breaks ties in a mode.
        self._tie_axis = max((axis for axis, length in enumerate(self._kernel_shape) if length > 1), default=0)
        self._row_axes = [self._sliding_axis, self._tie_axis] if is_mode else [self._sliding_axis]
        output_box = self._extend_to_whole_periods(make_full_box(bounds.output_shape))
        input_type = reduction.input_dtype
        search_bytes = 0 if _has_dense_ranks(input_type) else _SEARCH_BYTES_PER_VOXEL + input_type.itemsize
        row_count = sum(box_tap_count // self._kernel_shape[axis] for axis in self._row_axes)
        self.scratch_bytes = (
            count_voxels(self._get_padded_input_box(output_box)) * _RANK_BYTES_PER_VOXEL
            + math.prod(bounds.input_shape) * search_bytes
            + count_voxels(output_box) * _SLIDING_BYTES_PER_OUTPUT
            + row_count * _BYTES_PER_TAP_ROW
        )

    def load_kernels(self) -> None:
        super().load_kernels()
        loader.load_kernels([self._spec])

    @cached_property
    def _row_extents(self) -> dict[int, tuple[Array, Array]]:
        """By axis, the first index and the length of a window's rows along it. A box has one pair for all rows."""
        footprint = self._geometry.footprint
        if footprint is None:
            return {axis: (np.array(0), np.array(self._kernel_shape[axis])) for axis in self._row_axes}
        return {axis: find_footprint_rows(footprint, axis) for axis in self._row_axes}

    def _build_tap_rows(self, row_axis: int, order: Sequence[int], tap_strides: Sequence[int]) -> Array:
        """Return a window's nonempty rows along `row_axis` as `abi.TAP_ROW` records, sorted by the axes in `order`."""
        face_shape = replace_item(self._kernel_shape, row_axis, 1)
        first_indices, lengths = (
            np.broadcast_to(array, face_shape).transpose(order).reshape(-1) for array in self._row_extents[row_axis]
        )
        rows = np.empty(len(lengths), abi.TAP_ROW)
        rows["start"] = _compute_grid_offsets(face_shape, tap_strides, order) + first_indices * tap_strides[row_axis]
        rows["stop"] = rows["start"] + lengths * tap_strides[row_axis]
        nonempty_rows: Array = rows[lengths > 0]
        return nonempty_rows

    def _extend_to_whole_periods(self, output_box: Box) -> Box:
        """Extend `output_box` so that the lines of windows that dilation interleaves all have the same length."""
        output_range = output_box[self._sliding_axis]
        period = _get_period(self._windows[self._sliding_axis])
        length = ceil_div(len(output_range), period) * period
        return replace_item(output_box, self._sliding_axis, range(output_range.start, output_range.start + length))

    def _get_padded_input_box(self, output_box: Box) -> Box:
        """Return the box that the windows of `output_box` span, including the padding."""
        return tuple(
            range(
                indices.start * windows.step - windows.padding_before,
                indices[-1] * windows.step - windows.padding_before + windows.span,
            )
            for windows, indices in zip(self._windows, output_box, strict=True)
        )

    def _rank_voxels(self, arrays: Sequence[Array], input_box: Box, padded_box: Box) -> tuple[Array, Array]:
        """Return the sorted values, and the rank from 1 of each voxel of `padded_box`; 0 if it does not count."""
        inner_box = intersect_boxes(input_box, padded_box)
        ranks = allocate_array(get_box_shape(padded_box), np.int32, self.order, is_zeroed=True)
        if not count_voxels(inner_box):
            return np.zeros(1, arrays[0].dtype), ranks
        data, *masks = (np.broadcast_to(array, arrays[0].shape)[make_slices(inner_box, input_box)] for array in arrays)
        inner_ranks = ranks[make_slices(inner_box, padded_box)]
        values = _rank_values(data, inner_ranks)
        inner_ranks += 1
        if self._reduction.ignored_values:
            masks.append(compute_valid_mask(data, self._reduction.ignored_values))
        for mask in masks:
            inner_ranks *= mask
        return values, ranks

    def select_values(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> tuple[Array, Array]:
        is_mode = self._spec.is_mode
        sliding_axis = self._sliding_axis
        sliding_windows = self._windows[sliding_axis]
        period = _get_period(sliding_windows)
        other_axes = [axis for axis in self.order if axis != sliding_axis]
        line_axes = [*other_axes, sliding_axis]
        all_axes = range(len(self._windows))
        extended_box = self._extend_to_whole_periods(output_box)
        values, ranks = self._rank_voxels(arrays, input_box, self._get_padded_input_box(extended_box))

        voxel_strides = np.array(ranks.strides) // ranks.itemsize
        tap_strides = voxel_strides * [windows.dilation for windows in self._windows]
        window_strides = voxel_strides * [windows.step for windows in self._windows]
        line_counts = replace_item(get_box_shape(extended_box), sliding_axis, period)
        rows = self._build_tap_rows(sliding_axis, self.order, tap_strides)
        tie_rows = self._build_tap_rows(self._tie_axis, all_axes, tap_strides) if is_mode else rows
        line_offsets = _compute_grid_offsets(line_counts, window_strides, line_axes)

        histogram = np.zeros(len(values) + 1, np.int32)
        histogram_totals = np.zeros(self._tap_count + 1 if is_mode else len(histogram), np.int64)
        windows_per_line = len(extended_box[sliding_axis]) // period
        lines_shape = (*(line_counts[axis] for axis in line_axes), windows_per_line)
        selected_indices = np.zeros((*lines_shape, 2), np.int32)
        voxel_counts = np.empty((*lines_shape, 1), np.int32)
        arguments = make_record(
            abi.SLIDING,
            voxels=get_address(ranks),
            corners=get_address(line_offsets),
            line_count=len(line_offsets),
            window_count=windows_per_line,
            step=period * sliding_windows.step // sliding_windows.dilation,
            stride=tap_strides[sliding_axis],
            rows=get_address(rows),
            row_count=len(rows),
            tie_rows=get_address(tie_rows),
            tie_stride=tap_strides[self._tie_axis],
            tap_count=self._tap_count,
            counts=get_address(histogram),
            bucket_totals=get_address(histogram_totals),
            bucket_bits=len(histogram).bit_length() // 2,
            nan_rank=len(values) if values[-1] != values[-1] else 0,
            selected_indices=get_address(selected_indices),
            voxel_counts=get_address(voxel_counts),
            quantile=self._reduction.quantile,
        )
        call_kernel(self._spec, arguments)

        def arrange_outputs(lines: Array) -> Array:
            """Return `lines` with the axes of `output_box`, followed by its own last axis."""
            interleaved = lines.swapaxes(-3, -2).reshape(*lines.shape[:-3], -1, lines.shape[-1])
            return np.moveaxis(interleaved, all_axes, line_axes)[make_slices(output_box, extended_box)]

        return arrange_outputs(values.take(selected_indices)), arrange_outputs(voxel_counts)[..., 0]


def _rank_values(data: Array, ranks: Array) -> Array:
    """Return a sorted array that contains every value of `data`, and write each voxel's index in it to `ranks`."""
    if data.dtype.kind in "iu":
        minimum = data.min()
        range_length = int(data.max()) - int(minimum) + 1
        if range_length <= _MAX_DENSE_RANGE:
            # The difference of two signed values may not fit their own type.
            difference_type = np.promote_types(data.dtype, np.int32 if minimum < 0 else "u1")
            np.subtract(data, minimum, out=ranks, dtype=difference_type)
            dense_values: Array = np.arange(range_length).astype(data.dtype) + minimum
            return dense_values
    values = find_distinct_values([data])
    ranks[...] = np.searchsorted(values, data)
    return values


class _ModeState:
    """The modes of the complete windows of `output_box`, and the weight of each value in the incomplete ones."""

    def __init__(self, output_box: Box, input_type: DType, geometry: Geometry) -> None:
        self.entries: list[Array] = []  # arrays of abi.ENTRY records, which number the windows in C order
        self.modes = np.zeros(get_box_shape(output_box), input_type)
        self.has_mode = np.zeros(get_box_shape(output_box), bool)
        # A window's full weight is the product of its element from each of these.
        self.axis_weights = [
            windows.compute_coverage(range(windows.input_length), output_range).weight
            for windows, output_range in zip(geometry.windows, output_box, strict=True)
        ]
        self.accumulated_weight = 0

    @property
    def is_complete(self) -> bool:
        return self.accumulated_weight == _get_total_weight(self.axis_weights)

    @property
    def entry_count(self) -> int:
        return sum(map(len, self.entries))


def _get_total_weight(axis_weights: list[Array]) -> int:
    """Return the sum of the outer product of `axis_weights`."""
    return math.prod(int(weights.sum()) for weights in axis_weights)


class CountingModeReducer(MergeableOperation[_ModeState]):
    """Computes the mode of whole or partial windows of any size, by counting each value in a hash table.

    `check_entry_count` receives the number of entries in memory, and raises an error if there are too many.
    """

    state_bytes = MODE_STATE_BYTES

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, check_entry_count: Callable[[int], None]) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._reduction = reduction
        self._geometry = bounds.geometry
        self._check_entry_count = check_entry_count
        self._converter = _SelectionConverter(reduction, bounds.geometry, values_per_window=1)
        self._spec = abi.CountSpec(f"u{8 * reduction.input_dtype.itemsize}")
        self._capacity = min(_MAX_ENTRIES_PER_CALL, math.prod(bounds.output_shape) * bounds.geometry.max_tap_count)
        self.scratch_bytes = self._capacity * _BYTES_PER_ENTRY + get_mask_copy_bytes(reduction, bounds)

    def load_kernels(self) -> None:
        loader.load_kernels([self._spec])
        self._converter.load_kernels()

    def create_state(self, output_box: Box) -> _ModeState:
        return _ModeState(output_box, self._reduction.input_dtype, self._geometry)

    def accumulate_voxels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> _ModeState:
        data, *masks = make_inputs_readable(arrays, self.order)
        state = self.create_state(output_box)
        coverages = list(map(AxisWindows.compute_coverage, self._geometry.windows, input_box, output_box, strict=True))
        coverage_tables = []
        for coverage, windows, output_range in zip(coverages, self._geometry.windows, output_box, strict=True):
            table = np.empty(len(output_range), abi.COVERAGE)
            table["first"] = coverage.first_voxel
            table["tap_count"] = coverage.tap_count
            table["start"], table["stop"] = windows.compute_edges(output_range)
            coverage_tables.append(table)
        axis_records = self._build_axis_records(data, coverage_tables)
        slot_bits = (2 * min(self._capacity, self._geometry.max_tap_count) - 1).bit_length()
        entries = np.empty(self._capacity, abi.ENTRY)
        hash_slots = np.empty(2**slot_bits, np.int64)
        box_offset = sum(indices.start * stride for indices, stride in zip(input_box, data.strides, strict=True))
        arguments = make_record(
            abi.COUNTING,
            rank=len(axis_records),
            axes=get_address(axis_records),
            source=get_address(data) - box_offset,
            slots=get_address(hash_slots),
            slot_bits=slot_bits,
            entries=get_address(entries),
            capacity=self._capacity,
            masked=bool(masks),
            mask=compute_mask_offset(data, masks[0]) if masks else 0,
        )
        has_more_voxels = True
        while has_more_voxels:
            arguments["entry_count"] = 0
            hash_slots[:] = -1
            has_more_voxels = bool(call_kernel(self._spec, arguments))
            state.entries.append(entries[: arguments["entry_count"][0]].copy())
            self._compact_if_needed(state)
            self._check_entry_count(state.entry_count)
        state.accumulated_weight = _get_total_weight([coverage.weight for coverage in coverages])
        if state.entries:
            self._compact_entries(state)
        self._check_entry_count(_PENDING_STEP_COUNT * state.entry_count)
        return state

    def _build_axis_records(self, data: Array, coverage_tables: list[Array]) -> Array:
        """Return the kernel's description of each axis of `data`, in storage order."""
        index_strides = self._geometry.get_index_strides("array")
        output_shape = [len(table) for table in coverage_tables]
        records = []
        for axis in self.order:
            windows = self._geometry.windows[axis]
            records.append(
                abi.pack_fields(
                    abi.COUNTING_AXIS,
                    window_count=output_shape[axis],
                    coverage=get_address(coverage_tables[axis]),
                    stride=data.strides[axis],
                    dilation=windows.dilation,
                    unit=windows.denominator,
                    weighted=windows.is_weighted,
                    index_weight=index_strides[axis],
                    window_weight=math.prod(output_shape[axis + 1 :]),
                )
            )
        return np.array(records, abi.COUNTING_AXIS)

    def accumulate_constant(self, value: Array, input_box: Box, output_box: Box) -> _ModeState:
        state = self.create_state(output_box)
        coverages = list(map(AxisWindows.compute_coverage, self._geometry.windows, input_box, output_box, strict=True))
        axis_weights = [coverage.weight for coverage in coverages]
        index_strides = self._geometry.get_index_strides("array")
        first_indices = [
            coverage.first_voxel * stride for coverage, stride in zip(coverages, index_strides, strict=True)
        ]
        entries = np.empty(state.modes.size, abi.ENTRY)
        entries["window"] = np.arange(len(entries))
        entries["is_valid"] = True
        entries["label"] = value.view(f"u{value.itemsize}").astype(np.int64)
        entries["weight"] = apply_outer(np.multiply, axis_weights).reshape(-1)
        entries["first_index"] = apply_outer(np.add, first_indices).reshape(-1)
        state.entries.append(entries[entries["weight"] > 0])
        state.accumulated_weight = _get_total_weight(axis_weights)
        self._compact_entries(state)
        return state

    def merge_state(self, tile_state: _ModeState, tile_box: Box, step_state: _ModeState, output_box: Box) -> None:
        offset = np.array([[inner.start - outer.start] for inner, outer in zip(output_box, tile_box, strict=True)])
        for entries in step_state.entries:
            tile_indices = np.array(np.unravel_index(entries["window"], get_box_shape(output_box))) + offset
            entries["window"] = np.ravel_multi_index(tuple(tile_indices), get_box_shape(tile_box))
            tile_state.entries.append(entries)
        output_slices = make_slices(output_box, tile_box)
        np.copyto(tile_state.modes[output_slices], step_state.modes, where=step_state.has_mode)
        tile_state.has_mode[output_slices] |= step_state.has_mode
        tile_state.accumulated_weight += step_state.accumulated_weight
        self._compact_if_needed(tile_state)
        self._check_entry_count(tile_state.entry_count)

    def finalize_state(self, tile_state: _ModeState, tile_box: Box, output_box: Box) -> list[Array]:
        assert tile_state.is_complete
        output_slices = make_slices(output_box, tile_box)
        modes = tile_state.modes[output_slices]
        return [self._converter.convert_values(modes[..., None], tile_state.has_mode[output_slices])]

    def _compact_if_needed(self, state: _ModeState) -> None:
        """Compact `state` once it is complete, and whenever its entries have doubled, which amortizes the sorting."""
        if state.entries and (state.is_complete or state.entry_count > 2 * len(state.entries[0])):
            self._compact_entries(state)

    def _compact_entries(self, state: _ModeState) -> None:
        """Merge duplicate entries, store the modes of the complete windows, and drop those windows' entries."""
        entries = self._merge_duplicates(np.concatenate(state.entries))
        window_starts = find_run_starts(entries["window"])
        window_indices = np.unravel_index(entries["window"][window_starts], state.modes.shape)
        axis_weights = [weights[indices] for weights, indices in zip(state.axis_weights, window_indices, strict=True)]
        is_window_complete = np.add.reduceat(entries["weight"], window_starts) == np.prod(axis_weights, axis=0)
        is_complete = np.repeat(is_window_complete, np.diff(window_starts, append=len(entries)))
        state.entries = [] if is_complete.all() else [entries[~is_complete]]
        is_valid = (entries["is_valid"] > 0) & compute_valid_mask(
            self._decode_values(entries), self._reduction.ignored_values
        )
        entries = entries[is_complete & is_valid]
        values = self._decode_values(entries)
        is_number = values == values  # a NaN is the mode, whatever its weight
        ranking = np.lexsort((entries["first_index"], -entries["weight"], is_number, entries["window"]))
        mode_entries = ranking[find_run_starts(entries["window"][ranking])]
        state.modes.flat[entries["window"][mode_entries]] = values[mode_entries]
        state.has_mode.flat[entries["window"][mode_entries]] = True

    def _decode_values(self, entries: Array) -> Array:
        """Return the value of each of `entries`, in the input's type."""
        input_type = self._reduction.input_dtype
        values: Array = entries["label"].astype(f"u{input_type.itemsize}").view(input_type)
        return values

    def _merge_duplicates(self, entries: Array) -> Array:
        """Return one entry for each window and value, sorted by both."""
        entries = entries[np.lexsort((self._decode_values(entries), entries["is_valid"], entries["window"]))]
        is_start = np.zeros(len(entries), bool)
        for column in (entries["window"], entries["is_valid"], self._decode_values(entries)):
            is_start[find_run_starts(column)] = True
        starts = np.flatnonzero(is_start)
        merged: Array = entries[starts]
        merged["weight"] = np.add.reduceat(entries["weight"], starts)
        merged["first_index"] = np.minimum.reduceat(entries["first_index"], starts)
        return merged
