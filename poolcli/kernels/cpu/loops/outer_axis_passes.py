"""Passes whose lanes hold adjacent elements of the axes that are stored faster than the reduced axis."""

from typing import Any

from poolcli.kernels.abi import PassSpec, get_byte_size
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    get_axis_record,
    get_call_record,
    get_int64_pointer,
    get_window_record,
    inlined,
    traced,
)
from poolcli.kernels.cpu.jit.memory import RecordReader, load_lanes, prefetch_bytes, store_lanes, store_scratch_prefix
from poolcli.kernels.cpu.loops.primitives import PassPrimitives, get_strip_length, make_strip_mapper

_PREFETCH_BYTES = 2048  # keeps memory busy during the later passes of a block


def _make_sweep(spec: PassSpec, is_first: bool = False) -> Any:
    """Return sweep(), which sets `target` to the merge of `accumulated` and the taps, for `run_length` elements.

    `accumulated` is an address or 0. Taps merge in order, so their grouping does not affect the result. If `is_first`,
    there is no `accumulated` and there are exactly `spec.taps` taps; otherwise there are 1 to `spec.taps`.
    """
    primitives = PassPrimitives(spec)
    lanes = spec.lanes
    source_size = get_byte_size(spec.source)
    state_size = get_byte_size(spec.state)

    @traced
    def merge_taps(
        call: RecordReader, accumulator: Lanes, source: Lanes, tap_stride: Lanes, tap_count: Lanes, stop: Lanes | None,
        voxel: Lanes, dilation: Lanes, edge: Lanes,
    ) -> Lanes:  # fmt: skip
        for tap in range(spec.taps):
            if is_first or not tap:
                state = primitives.load_states(call, source + tap_stride * tap, stop, voxel + dilation * tap, edge)
                if spec.value_map and stop is None:
                    prefetch_bytes(source + tap_stride * tap + _PREFETCH_BYTES, lanes * source_size)
            else:  # a missing tap reloads tap 0 and is zeroed, unless the merge is idempotent
                address = source + select(tap_count > tap, tap_stride * tap, 0)
                state = primitives.load_states(call, address, stop, voxel + dilation * tap, edge)
                state = state if spec.merge == "max" and not spec.tap_transform else select(tap_count > tap, state, 0)
            accumulator = primitives.merge(call, None if is_first and not tap else accumulator, state)
        return accumulator

    get_empty_state = traced(primitives.get_empty_state)
    store_state = traced(store_scratch_prefix)
    load_state = traced(lambda address: load_lanes(address, spec.state, lanes))

    def sweep(
        call: Any, target: int, accumulated: int, source: int, tap_stride: int, tap_count: int, run_length: int,
        voxel: int, dilation: int, edge: int,
    ) -> None:  # fmt: skip
        full_length = run_length & -lanes
        for i in range(0, full_length, lanes):
            accumulator = load_state(accumulated + i * state_size) if accumulated else get_empty_state()
            address = source + i * source_size
            accumulator = merge_taps(call, accumulator, address, tap_stride, tap_count, None, voxel, dilation, edge)
            store_state(target + i * state_size, accumulator, None)
        remainder = run_length - full_length
        offset = full_length * state_size
        if remainder:
            accumulator = load_state(accumulated + offset) if accumulated else get_empty_state()
            tail = source + full_length * source_size
            accumulator = merge_taps(call, accumulator, tail, tap_stride, tap_count, remainder, voxel, dilation, edge)
            store_state(target + offset, accumulator, remainder)

    return inlined(sweep)


def _make_general_sweep(spec: PassSpec) -> Any:
    """Return a sweep function that first maps the voxels strip by strip, if the stage has bytecode."""
    sweep = _make_sweep(spec)
    map_strip = make_strip_mapper(spec)
    strip_length = get_strip_length(spec)
    state_size = get_byte_size(spec.state)
    taps_per_sweep = spec.taps

    def sweep_strips(
        call: Any, target: int, accumulated: int, source: int, tap_stride: int, tap_count: int, run_length: int,
        voxel: int, dilation: int, edge: int,
    ) -> None:  # fmt: skip
        start = 0
        while start < run_length:
            length = run_length
            states = source
            state_stride = tap_stride
            offset = start * state_size
            if call.bytecode:
                length = min(strip_length, run_length - start)
                states = map_strip(call, source, start, length, min(tap_count, taps_per_sweep), tap_stride)
                state_stride = length * state_size
            strip_target = target + offset
            strip_accumulated = accumulated + offset if accumulated else 0
            sweep(call, strip_target, strip_accumulated, states, state_stride, tap_count, length, voxel, dilation, edge)
            start += length

    return inlined(sweep_strips)


def _make_clear(spec: PassSpec) -> Any:
    """Return clear_states(), which writes empty states for a window without voxels."""
    lanes = spec.lanes
    state_size = get_byte_size(spec.state)
    store_state = traced(
        lambda address, stop: store_scratch_prefix(address, PassPrimitives(spec).get_empty_state(), stop)
    )

    def clear_states(target: int, run_length: int) -> None:
        for i in range(0, run_length, lanes):
            store_state(target + i * state_size, run_length - i)

    return inlined(clear_states)


@inlined
def _get_window_taps(table: int, output: int, tap: int, dilation: int) -> tuple[int, int, int]:
    """Return the first voxel, tap count and edge of window `output`; of its single `tap` if that is >= 0."""
    window = get_window_record(table, output)
    if tap < 0:
        return window.first, window.tap_count, window.edge
    return window.first + tap * dilation, 1 if tap < window.tap_count else 0, window.edge


def build_outer_axis_pass(spec: PassSpec) -> Kernel:
    """Build the pass that accepts any windows and merges `spec.taps` taps per sweep."""
    clear_states = _make_clear(spec)
    taps_per_sweep = spec.taps
    if spec.general and spec.lanes > 1:
        first_sweep = sweep = _make_general_sweep(spec)
    else:
        first_sweep = _make_sweep(spec, is_first=True)
        sweep = _make_sweep(spec)

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        dilation = get_axis_record(call.axis, 0).dilation
        run_length = call.run_length
        output_count = call.output_count
        table = call.table
        tap = call.tap
        source_step = call.source_step
        target_step = call.target_step
        tap_stride = source_step * dilation
        for row in range(call.row_count):
            source = call.source + row * call.source_row_stride
            target = call.target + row * call.target_row_stride
            for output in range(output_count):
                voxel, tap_count, edge = _get_window_taps(table, output, tap, dilation)
                accumulated = 0
                if tap_count >= taps_per_sweep:
                    first_tap = source + voxel * source_step
                    first_sweep(
                        call, target, 0, first_tap, tap_stride, taps_per_sweep, run_length, voxel, dilation, edge
                    )
                    voxel += taps_per_sweep * dilation
                    tap_count -= taps_per_sweep
                    accumulated = target
                elif not tap_count:
                    clear_states(target, run_length)
                while tap_count > 0:
                    next_tap = source + voxel * source_step
                    sweep(call, target, accumulated, next_tap, tap_stride, tap_count, run_length, voxel, dilation, edge)
                    voxel += taps_per_sweep * dilation
                    tap_count -= taps_per_sweep
                    accumulated = target
                target += target_step
        return 0

    return kernel


def build_scan_pass(spec: PassSpec) -> Kernel:
    """Build the pass for wide sliding windows, with a constant cost per voxel (van Herk, Gil and Werman).

    Pivots are one span apart, anchored to the volume. A window is the merge of a suffix aggregate, from its start to
    the next pivot, and a prefix aggregate, from that pivot to its end. Adjacent windows share both. Unlike in a running
    sum, no voxel outside a window affects its result.

    The aggregates persist in the stage's temporary buffer, so a call that continues the previous one reuses them. A
    block can then be a single plane, and the later passes stay in the cache.
    """
    primitives = PassPrimitives(spec)
    lanes = spec.lanes
    source_size = get_byte_size(spec.source)
    state_size = get_byte_size(spec.state)

    is_general = spec.general
    map_strip = make_strip_mapper(spec)
    strip_length = get_strip_length(spec)

    @traced
    def extend_aggregate(
        call: RecordReader, aggregate: Lanes, accumulated: Lanes, source: Lanes, stop: Lanes | None, voxel: Lanes
    ) -> Lanes:
        previous = load_lanes(accumulated, spec.state, lanes)
        state = primitives.merge(call, previous, primitives.load_states(call, source, stop, voxel, voxel))
        store_lanes(aggregate, state)
        return state

    @traced
    def store_window(call: RecordReader, target: Lanes, suffix: Lanes, prefix: Lanes, stop: Lanes | None) -> None:
        store_scratch_prefix(target, primitives.merge(call, load_lanes(suffix, spec.state, lanes), prefix), stop)

    load_state = traced(lambda address: load_lanes(address, spec.state, lanes))
    clear_vector = traced(lambda address: store_lanes(address, primitives.get_empty_state()))

    @inlined
    def sweep(call: Any, aggregate: int, accumulated: int, source: int, voxel: int, suffix: int, target: int) -> None:
        """Set `aggregate` to `accumulated` merged with `source`, then `target` to `suffix` merged with that.

        An address of 0 for `source` or `target` skips that step.
        """
        run_length = call.run_length
        source_row_stride = call.source_row_stride
        target_row_stride = call.target_row_stride
        slab_offset = 0
        for row in range(call.row_count):
            row_start = source + row * source_row_stride
            for i in range(0, run_length, lanes):
                if is_general and source and call.bytecode and i % strip_length == 0:
                    strip = map_strip(
                        call, source + row * source_row_stride, i, min(strip_length, run_length - i), 1, 0
                    )
                    row_start = strip - i * source_size
                voxel_address = row_start + i * source_size
                target_address = target + row * target_row_stride + i * state_size
                if not source:
                    state = load_state(accumulated + slab_offset)
                elif i + lanes <= run_length:
                    state = extend_aggregate(
                        call, aggregate + slab_offset, accumulated + slab_offset, voxel_address, None, voxel
                    )
                else:
                    state = extend_aggregate(
                        call, aggregate + slab_offset, accumulated + slab_offset, voxel_address, run_length - i, voxel
                    )
                if target and i + lanes <= run_length:
                    store_window(call, target_address, suffix + slab_offset, state, None)
                elif target:
                    store_window(call, target_address, suffix + slab_offset, state, run_length - i)
                slab_offset += lanes * state_size

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        axis = get_axis_record(call.axis, 0)
        voxel_stride = call.source_step
        origin = call.origin
        # Slab 0 is the prefix aggregate. Slab 1 + n is the suffix aggregate of the n voxels below the pivot.
        slab_bytes = call.row_count * ((call.run_length + lanes - 1) & -lanes) * state_size
        prefix_slab = call.temp_buffer
        empty_slab = prefix_slab + slab_bytes
        base = call.source - origin * voxel_stride
        is_continuation = call.first_output == call.next_output and base == call.last_base
        pivot = call.pivot if is_continuation else -1
        scan_end = call.scan_end
        for i in range(0, 0 if is_continuation else slab_bytes, lanes * state_size):
            clear_vector(empty_slab + i)
        for output in range(call.output_count):
            window = get_window_record(call.table, output)
            padded_start = (call.first_output + output) * axis.step
            first = origin + window.first
            stop = origin + window.first + window.tap_count
            needs_new_pivot = padded_start >= pivot
            pivot = (padded_start // axis.span + 1) * axis.span if needs_new_pivot else pivot
            split_voxel = min(max(pivot - axis.pad_before, first), stop)
            if needs_new_pivot:
                for depth in range(split_voxel - first):
                    voxel = split_voxel - 1 - depth
                    longer_suffix = empty_slab + (depth + 1) * slab_bytes
                    shorter_suffix = empty_slab + depth * slab_bytes
                    sweep(call, longer_suffix, shorter_suffix, base + voxel * voxel_stride, voxel - origin, 0, 0)
            scan_end = split_voxel if needs_new_pivot else max(scan_end, split_voxel)
            while True:
                accumulated = prefix_slab if scan_end > split_voxel else empty_slab
                is_last = scan_end + 1 >= stop
                source = base + scan_end * voxel_stride if scan_end < stop else 0
                target = call.target + output * call.target_step
                block_voxel = scan_end - origin
                suffix = empty_slab + (split_voxel - first) * slab_bytes
                sweep(call, prefix_slab, accumulated, source, block_voxel, suffix, target if is_last else 0)
                scan_end = min(scan_end + 1, stop)
                if is_last:
                    break
        call.next_output = call.first_output + call.output_count
        call.last_base = base
        call.pivot = pivot
        call.scan_end = scan_end
        return 0

    return kernel


def build_shifted_merge_pass(spec: PassSpec) -> Kernel:
    """Build the pass that merges `run_length` states from each of the `row_count` addresses in the call's `table`.

    It processes full vectors, so every array needs padding at its end. The first source may be the target.
    """
    primitives = PassPrimitives(spec)
    vector_size = spec.lanes * get_byte_size(spec.state)
    load_state = traced(lambda address: load_lanes(address, spec.state, spec.lanes))
    store_state = traced(store_lanes)
    merge_states = traced(primitives.merge)
    state_size = get_byte_size(spec.state)

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        sources = get_int64_pointer(call.table)
        source_count = call.row_count
        target = call.target
        for offset in range(0, call.run_length * state_size, vector_size):
            state = load_state(sources[0] + offset)
            for index in range(1, source_count):
                state = merge_states(call, state, load_state(sources[index] + offset))
            store_state(target + offset, state)
        return 0

    return kernel
