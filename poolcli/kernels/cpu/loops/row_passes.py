"""Passes whose lanes run along the reduced axis, which is the fastest axis except for a few channels."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

from poolcli.kernels import abi
from poolcli.kernels.abi import BUFFER_PADDING_BYTES, MAX_UNROLLED_TAPS, RADIX4_STRIP_BYTES, PassSpec, get_byte_size
from poolcli.kernels.arithmetic import reducers
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    get_axis_record,
    get_call_record,
    get_window_record,
    inlined,
    traced,
)
from poolcli.kernels.cpu.jit.memory import RecordReader, load_lanes, store_lanes, store_scratch_prefix
from poolcli.kernels.cpu.jit.vectors import concatenate_vectors, make_constant_vector, shuffle_lanes
from poolcli.kernels.cpu.loops.primitives import PassPrimitives


def build_strided_row_pass(spec: PassSpec) -> Kernel:
    """Build the pass for short regular windows: merge shifted copies of a row, and keep one pixel per stride."""
    primitives = PassPrimitives(spec)
    stride = spec.stride
    channels = spec.channels
    taps = spec.taps
    pixel_size = get_byte_size(spec.source) * channels
    output_size = get_byte_size(spec.state) * channels
    depends_on_position = bool(spec.tap_transform)
    # All taps of non-overlapping windows are in one loaded vector.
    uses_one_load = spec.dilation == 1 and 1 < taps <= stride
    pixels_per_vector = spec.lanes // channels
    last_tap_offset = (taps - 1) * spec.dilation
    outputs_per_vector = (pixels_per_vector - (taps if uses_one_load else 1)) // stride + 1
    loaded_pixels = -(-spec.lanes // channels) + (0 if uses_one_load else last_tap_offset)

    def select_strided_lanes(states: Lanes, shift: int) -> Lanes:
        lane_indices = [
            (output * stride + shift) * channels + channel
            for output in range(outputs_per_vector)
            for channel in range(channels)
        ]
        padding_count = 2 ** (len(lane_indices) - 1).bit_length() - len(lane_indices)  # up to a power of two
        return shuffle_lanes(states, lane_indices + lane_indices[-1:] * padding_count)

    @traced
    def reduce_windows(call: RecordReader, row: Lanes, start: Lanes, length: Lanes | None) -> Lanes:
        def merge_all(parts: Iterable[Lanes]) -> Lanes:
            return reduce(partial(primitives.merge, call), parts)

        if uses_one_load:
            states = primitives.load_row_states(call, row, start, length)
            return merge_all(select_strided_lanes(states, tap) for tap in range(taps))
        shifted = (primitives.load_row_states(call, row, start + tap * spec.dilation, length) for tap in range(taps))
        return select_strided_lanes(merge_all(shifted), 0)

    store_state = traced(store_scratch_prefix)

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        axis = get_axis_record(call.axis, 0)
        row_count = call.row_count
        length = call.length
        output_count = call.output_count
        source = call.source
        source_row_stride = call.source_row_stride
        target = call.target
        target_row_stride = call.target_row_stride
        first_voxel = call.first_output * stride - axis.pad_before - call.origin + max(call.tap, 0) * axis.dilation
        windows_tile_row = (
            first_voxel >= 0 and first_voxel + last_tap_offset < stride and length == output_count * stride
        )
        if windows_tile_row and not depends_on_position and source_row_stride == length * pixel_size:
            # Treat the contiguous rows as one.
            length *= row_count
            output_count *= row_count
            row_count = 1
        # Interior vectors lie entirely within the row. Their stores may overrun, so they run first.
        vector_count = (output_count + outputs_per_vector - 1) // outputs_per_vector
        vector_stride = outputs_per_vector * stride
        interior_start = min(vector_count, max(0, (vector_stride - 1 - first_voxel) // vector_stride))
        interior_stop = max(
            interior_start,
            min(output_count // outputs_per_vector, (length - loaded_pixels - first_voxel) // vector_stride + 1),
        )
        for row in range(row_count if interior_start < interior_stop else 0):
            for vector in range(interior_start, interior_stop):
                state = reduce_windows(
                    call, source + row * source_row_stride, first_voxel + vector * vector_stride, None
                )
                store_state(target + row * target_row_stride + vector * outputs_per_vector * output_size, state, None)
        # An edge vector has the same masks in every row.
        for edge_vector in range(interior_start + vector_count - interior_stop):
            edge_index = edge_vector if edge_vector < interior_start else edge_vector - interior_start + interior_stop
            output = edge_index * outputs_per_vector
            start = first_voxel + output * stride
            stop = min(outputs_per_vector, output_count - output) * channels
            for row in range(row_count):
                state = reduce_windows(call, source + row * source_row_stride, start, length)
                store_state(target + row * target_row_stride + output * output_size, state, stop)
        return 0

    return kernel


def build_horizontal_pass(spec: PassSpec) -> Kernel:
    """Build the pass for any undilated windows on the fastest axis: one window at a time, reduced horizontally."""
    primitives = PassPrimitives(spec)
    lanes = spec.lanes
    source_size = get_byte_size(spec.source)
    state_size = get_byte_size(spec.state)

    @traced
    def merge_vector(
        call: RecordReader, state: Lanes, address: Lanes, stop: Lanes | None, voxel: Lanes, edge: Lanes
    ) -> Lanes:
        if stop is None:
            return primitives.merge(call, state, primitives.load_states(call, address, None, voxel, edge))
        return primitives.merge(call, state, primitives.load_partial_states(call, address, 0, stop, voxel, edge))

    @traced
    def store_reduced(call: RecordReader, address: Lanes, state: Lanes) -> None:
        while (half := state.width // 2) >= 1:
            state = primitives.merge(
                call, shuffle_lanes(state, range(half)), shuffle_lanes(state, range(half, 2 * half))
            )
        store_lanes(address, state)

    get_empty_state = traced(primitives.get_empty_state)

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        row_count = call.row_count
        source_row_stride = call.source_row_stride
        target_row_stride = call.target_row_stride
        for output in range(call.output_count):  # the outer loop, so that masks and weights are computed once
            window = get_window_record(call.table, output)
            first = window.first
            tap_count = window.tap_count
            edge = window.edge
            source = call.source + first * source_size
            target = call.target + output * state_size
            full_length = tap_count & -lanes
            for _ in range(row_count):
                state = get_empty_state()
                for i in range(0, full_length, lanes):
                    state = merge_vector(call, state, source + i * source_size, None, first + i, edge)
                if full_length < tap_count:
                    tail = source + full_length * source_size
                    state = merge_vector(call, state, tail, tap_count - full_length, first + full_length, edge)
                store_reduced(call, target, state)
                source = source + source_row_stride
                target = target + target_row_stride
        return 0

    return kernel


def build_gather_pass(spec: PassSpec) -> Kernel:
    """Build the pass for short windows of varying size on the fastest axis, `spec.lanes` windows at a time.

    It gathers `spec.taps` states per window, zeroes those past the window's end, and merges them in the same order as
    the horizontal pass.
    """
    primitives = PassPrimitives(spec)
    lanes = spec.lanes
    taps = spec.taps
    state_size = get_byte_size(spec.state)
    word_size = min(taps * state_size, 8)  # LLVM assembles a vector fastest from integer words

    @traced
    def reduce_windows(call: RecordReader, output: Lanes, source: Lanes, target: Lanes, stop: Lanes) -> None:
        window_indices = ((output + lane).minimum(call.output_count - 1) for lane in range(lanes))
        windows = [RecordReader(call.table + index * abi.WINDOW.itemsize, abi.WINDOW) for index in window_indices]
        axis = RecordReader(call.axis, abi.AXIS)
        gathered_tap = call.tap.maximum(0)
        first_voxels = [select(gathered_tap < window.tap_count, window.first + gathered_tap, 0) for window in windows]
        words = [
            load_lanes(source + first * state_size, f"u{8 * word_size}", taps * state_size // word_size)
            for first in first_voxels
        ]
        states = concatenate_vectors(words).view(spec.state)

        def repeat_per_tap(values: Iterable[Lanes]) -> Lanes:
            return concatenate_vectors([value.broadcast(taps) for value in values])

        offsets = make_constant_vector([*range(taps)] * lanes, "i64")
        if spec.tap_transform:
            voxel = repeat_per_tap(first_voxels)
            edge = repeat_per_tap(window.edge for window in windows)
            position = reducers.TapPosition(axis, call.origin, voxel, offsets, edge)
            states = reducers.TAP_TRANSFORMS[spec.tap_transform](states, position)
        is_tap = offsets + gathered_tap < repeat_per_tap(window.tap_count for window in windows)
        tap_mask = select(is_tap, offsets.constant(-1, f"u{spec.state[1:]}"), 0)  # loop-invariant, unlike a select
        states = (states.view(tap_mask.element) & tap_mask).view(spec.state)
        columns = [shuffle_lanes(states, range(tap, taps * lanes, taps)) for tap in range(taps)]
        while half := len(columns) // 2:
            columns = [primitives.merge(call, *pair) for pair in zip(columns[:half], columns[half:], strict=True)]
        store_scratch_prefix(target, columns[0], stop)

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        row_count = call.row_count
        source_row_stride = call.source_row_stride
        target_row_stride = call.target_row_stride
        output_count = call.output_count
        for output in range(0, output_count, lanes):  # the outer loop, so that masks and weights are computed once
            source = call.source
            target = call.target + output * state_size
            for row in range(row_count):
                row_source = source + row * source_row_stride
                row_target = target + row * target_row_stride
                reduce_windows(call, output, row_source, row_target, output_count - output)
        return 0

    return kernel


def _count_levels(tap_count: int) -> int:
    """Return the number of levels above the row itself. The top level covers two base-4 digits if that saves taps."""
    level_count = 0
    while tap_count > MAX_UNROLLED_TAPS and tap_count >> 2 * level_count > 7:
        level_count += 1
    return level_count


def _get_digit(tap_count: int, level_count: int, level: int) -> int:
    """Return how many sub-windows of 4**`level` taps a window of `tap_count` taps contains."""
    high_digits = tap_count >> 2 * level
    return high_digits if level == level_count else high_digits % 4


_count_levels_inlined = inlined(_count_levels)
_get_digit_inlined = inlined(_get_digit)


def _load_and_merge(primitives: PassPrimitives, call: RecordReader, addresses: Iterable[Lanes]) -> Lanes:
    spec = primitives.spec
    return reduce(
        partial(primitives.merge, call), (load_lanes(address, spec.state, spec.lanes) for address in addresses)
    )


def _make_window_reducer(primitives: PassPrimitives) -> Any:
    """Return reduce_window(), which merges the sub-windows of one window, from the lowest level up."""
    static_tap_count = primitives.spec.taps

    @traced
    def reduce_unrolled(
        call: RecordReader, address: Lanes, level_size: Lanes, tap_stride: Lanes, _tap_count: Lanes, _level_count: Lanes
    ) -> Lanes:
        level_count = _count_levels(static_tap_count)
        start = 0
        addresses = []
        for level in range(level_count + 1):
            for _ in range(_get_digit(static_tap_count, level_count, level)):
                addresses.append(address + level_size * level + tap_stride * start)
                start += 4**level
        return _load_and_merge(primitives, call, addresses)

    get_empty_state = traced(primitives.get_empty_state)
    merge_vector = traced(
        lambda call, state, address: primitives.merge(call, state, load_lanes(address, state.element, state.width))
    )

    def reduce_in_loop(
        call: Any, address: int, level_size: int, tap_stride: int, tap_count: int, level_count: int
    ) -> Any:
        state = get_empty_state()
        for level in range(level_count + 1):
            for _ in range(_get_digit_inlined(tap_count, level_count, level)):
                state = merge_vector(call, state, address)
                address += tap_stride << 2 * level
            address += level_size
        return state

    return inlined(reduce_in_loop) if primitives.spec.general else reduce_unrolled


def build_radix4_pass(spec: PassSpec) -> Kernel:
    """Build the pass that composes each window from sub-windows of 1, 4, 16... taps, by the base-4 digits of its size.

    A scan would be scalar on this axis. This takes log(kernel size) vector sweeps over rows that stay in the L1 cache.
    The general form loads each channel as a separate voxel.
    """
    primitives = PassPrimitives(spec)
    lanes = spec.lanes
    state_size = get_byte_size(spec.state)
    is_general = spec.general
    static_tap_count = spec.taps
    loaded_channels = spec.channels
    pixels_per_vector = lanes // loaded_channels
    extra_lanes = lanes if lanes % loaded_channels else 0
    reduce_window = _make_window_reducer(primitives)
    load_row_states = traced(primitives.load_row_states)
    store_state = traced(store_lanes)
    copy_state = traced(lambda target, source: store_lanes(target, load_lanes(source, spec.state)))

    @traced
    def merge_four(call: RecordReader, address: Lanes, level_stride: Lanes) -> Lanes:
        return _load_and_merge(primitives, call, (address + level_stride * tap for tap in range(4)))

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        axis = get_axis_record(call.axis, 0)
        output_count = call.output_count
        base = call.temp_buffer
        stride = axis.step
        start_count = (output_count - 1) * axis.step + 1
        first_voxel = call.first_output * stride - axis.pad_before - call.origin
        tap_count = static_tap_count
        span = axis.span
        channels = loaded_channels
        channel_split = 1
        if is_general:
            tap_count = (span - 1) // axis.dilation + 1
            channels = call.run_length
            channel_split = call.run_length
            if call.tap >= 0:
                tap_count = 1
                span = 1
                first_voxel = first_voxel + call.tap * axis.dilation
        level_count = _count_levels_inlined(tap_count)
        pixel_size = channels * state_size
        padded_length = start_count - 1 + span
        tap_stride = axis.dilation * pixel_size
        length = call.length * channel_split
        # The bytes per buffered row, rounded up to full vectors.
        pitch = (padded_length * channels + lanes - 1 + extra_lanes) // lanes * lanes * state_size
        batch_rows = max(1, RADIX4_STRIP_BYTES // pitch)  # batching short rows avoids store-to-load stalls
        level_size = batch_rows * pitch + BUFFER_PADDING_BYTES
        for row in range(0, call.row_count, batch_rows):
            row_count = min(batch_rows, call.row_count - row)
            source = call.source + row * call.source_row_stride
            source_row_stride = call.source_row_stride
            # Level 0: the rows as states, with padding.
            for position in range(0, padded_length * channel_split, pixels_per_vector):
                voxel = first_voxel * channel_split + position
                target = base + position * loaded_channels * state_size
                if voxel >= 0 and (length - voxel) * loaded_channels >= lanes:
                    for batch_row in range(row_count):
                        store_state(
                            target + batch_row * pitch,
                            load_row_states(call, source + batch_row * source_row_stride, voxel, None),
                        )
                else:
                    for batch_row in range(row_count):
                        store_state(
                            target + batch_row * pitch,
                            load_row_states(call, source + batch_row * source_row_stride, voxel, length),
                        )
            # Level n: the sub-window of 4**n taps that starts at each voxel.
            for level in range(level_count):
                lower_level = base + level * level_size
                level_stride = tap_stride << 2 * level
                for offset in range(0, row_count * pitch - 3 * level_stride, lanes * state_size):
                    store_state(lower_level + level_size + offset, merge_four(call, lower_level + offset, level_stride))
            # Compute the window at every start, then keep one per stride.
            for batch_row in range(row_count):
                target = call.target + (row + batch_row) * call.target_row_stride
                unstrided_target = target if stride == 1 else base + (level_count + 1) * level_size
                for offset in range(0, start_count * pixel_size, lanes * state_size):
                    store_state(
                        unstrided_target + offset,
                        reduce_window(
                            call, base + batch_row * pitch + offset, level_size, tap_stride, tap_count, level_count
                        ),
                    )
                for offset in range(0, pixel_size if stride > 1 else 0, state_size):
                    for output in range(output_count):
                        copy_state(
                            target + output * pixel_size + offset,
                            unstrided_target + output * stride * pixel_size + offset,
                        )
        return 0

    return kernel
