"""The driver: the loop over cache-sized blocks of outputs, which runs a job's passes and finalizer on each block.

Threads call it with the same job and claim tasks from an atomic counter. Axis 0 is an extra axis of length 1, along
which the stages of a median or mode stack their gathered taps.
"""

from typing import Any

from poolcli.kernels import abi
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    fetch_and_add,
    get_axis_record,
    get_call_record,
    get_int64_pointer,
    get_job_record,
    get_loop_record,
    get_stage_record,
    get_window_record,
    inlined,
    invoke_kernel,
    traced,
)
from poolcli.kernels.cpu.jit.memory import load_lanes, store_lanes, store_scratch_prefix

# The scratch offsets of the driver's arrays, each with one integer per axis.
_FIRST_OUTPUTS, _OUTPUT_COUNTS, _ORIGINS, _INPUT_LENGTHS, _INTERIOR, _SHAPE, _SOURCE_STRIDES, _TARGET_STRIDES = range(
    0, 8 * 8 * abi.MAX_RANK, 8 * abi.MAX_RANK
)
_CALL_SIZE = abi.CALL.itemsize
_AXIS_SIZE = abi.AXIS.itemsize
_NEXT_TASK_OFFSET = abi.get_field_offset(abi.JOB, "next_task")
_WEIGHT_LANES = 16
_TABLES_CHANGED = 1
_SHAPE_CHANGED = 2
_SOURCES_OFFSET = abi.get_field_offset(abi.JOB, "source")


@inlined
def _get_window_start(axis: Any, output: int) -> Any:
    """Return the start of window `output`, in 1/unit of a voxel."""
    return output * axis.step - axis.pad_before


@inlined
def _get_window_bounds(axis: Any, output: int) -> tuple[int, int]:
    """Return the voxel range [start, stop) of window `output`, before clipping."""
    edge = _get_window_start(axis, output)
    if axis.unit == 1:
        return edge, edge + axis.span
    return (edge + axis.snap) // axis.unit, (edge + axis.span - axis.snap + axis.unit - 1) // axis.unit


@inlined
def _snap_and_clip_edge(axis: Any, edge: int) -> Any:
    """Snap `edge` to a voxel boundary within `axis.snap`, and clip it to the volume."""
    nearest = (edge + axis.snap) // axis.unit * axis.unit
    return min(max(nearest if edge - nearest <= axis.snap else edge, 0), axis.length * axis.unit)


@inlined
def _clip_taps(start: int, stop: int, low: int, high: int, dilation: int) -> tuple[int, int]:
    """Return the first tap of the window [start, stop) in [low, high), and the number of such taps."""
    if dilation == 1:
        first = min(max(start, low), high)
        return first, max(0, min(stop, high) - first)
    first = start + (max(low - start, 0) + dilation - 1) // dilation * dilation
    return first, max(0, (min(stop, high) - first + dilation - 1) // dilation)


@inlined
def _fill_window_table(axis: Any, table: int, first_output: int, output_count: int, origin: int) -> None:
    """Write a WINDOW record to `table` for each output of a block whose first voxel is `origin`."""
    for index in range(output_count):
        window = get_window_record(table, index)
        edge = _get_window_start(axis, first_output + index)
        start, stop = _get_window_bounds(axis, first_output + index)
        first_voxel, tap_count = _clip_taps(start, stop, axis.in_start, axis.in_stop, axis.dilation)
        relative_edge = edge - origin * axis.unit
        window.first = first_voxel - origin
        window.tap_count = tap_count
        window.edge = relative_edge
        if axis.weighted:
            covered_length = _snap_and_clip_edge(axis, edge + axis.span) - _snap_and_clip_edge(axis, edge)
            window.inside_weight = window.padded_weight = covered_length
        else:
            window.inside_weight = tap_count
            window.padded_weight = _clip_taps(start, stop, start, axis.length + axis.pad_after, axis.dilation)[1]


@traced
def _store_weight(address: Lanes, value: Lanes, weight_size: Lanes) -> None:
    """Store `value` as float32 or float64 without a branch. It always writes 8 bytes."""
    as_float32 = value.to("f32").view("u32").to("u64")
    store_lanes(address, select(weight_size.equals(4), as_float32, value.view("u64")))


@traced
def _scale_weights(target: Lanes, source: Lanes, factor: Lanes, weight_size: Lanes, length: Lanes) -> None:
    """Set `target` to the weights at `source` times `factor`. `length` is in units of 4 bytes."""
    raw = load_lanes(source, "u32", _WEIGHT_LANES)
    as_float32 = (raw.view("f32") * factor.to("f32")).view("u32")
    as_float64 = (raw.view("f64") * factor).view("u32")
    store_scratch_prefix(target, select(weight_size.equals(4), as_float32, as_float64), length)


@inlined
def _compute_window_weights(job: Any, scratch: int, buffer: int, includes_padding: int) -> None:
    """Fill `buffer` with the weight of each window of the block: the outer product of the per-axis weights."""
    output_counts = get_int64_pointer(scratch + _OUTPUT_COUNTS)
    weight_size = job.weight_size
    run_bytes = job.weight_size
    for axis_index in range(job.rank - 1, 0, -1):
        axis = get_axis_record(job.axes, axis_index)
        count = output_counts[axis_index]
        for iteration in range(count):
            # The other rows are scaled copies of the first, so that one is scaled last.
            output = iteration if axis_index == job.rank - 1 else count - 1 - iteration
            window = get_window_record(scratch + axis.window_table, output)
            target = buffer + output * run_bytes
            if not axis.has_window_weights:
                factor = 1.0
            else:
                factor = window.padded_weight if includes_padding else window.inside_weight
            if axis_index == job.rank - 1:
                _store_weight(target, factor, weight_size)
            elif output or factor != 1:
                for i in range(0, run_bytes, 4 * _WEIGHT_LANES):
                    _scale_weights(target + i, buffer + i, factor, weight_size, (run_bytes - i) >> 2)
        run_bytes *= count


@inlined
def _move_to_block(axis: Any, scratch: int, axis_index: int, block: int) -> int:
    """Make `block` the current block on one axis. Return the flags _TABLES_CHANGED and _SHAPE_CHANGED."""
    first_outputs = get_int64_pointer(scratch + _FIRST_OUTPUTS)
    output_counts = get_int64_pointer(scratch + _OUTPUT_COUNTS)
    input_lengths = get_int64_pointer(scratch + _INPUT_LENGTHS)
    was_interior = get_int64_pointer(scratch + _INTERIOR)
    first_output = axis.out_start + block * axis.block_length
    first_output = min(first_output, axis.out_stop - axis.block_length) if axis.shifts_last_block else first_output
    if first_output == first_outputs[axis_index]:
        return 0
    output_count = min(axis.block_length, axis.out_stop - first_output)
    start = _get_window_bounds(axis, first_output)[0]
    stop = _get_window_bounds(axis, first_output + output_count - 1)[1]
    origin = min(max(start, axis.in_start), axis.in_stop)
    if axis.is_reduced:
        length = output_count
    else:
        length = axis.in_stop - origin if axis.reads_to_end else max(0, min(stop, axis.in_stop) - origin)
    is_interior = axis.unit == 1 and start >= axis.in_start and stop <= axis.in_stop
    changes = _SHAPE_CHANGED if output_count != output_counts[axis_index] or length != input_lengths[axis_index] else 0
    if not (is_interior and was_interior[axis_index] and output_count == output_counts[axis_index]):
        changes |= _TABLES_CHANGED
        if axis.window_table:
            _fill_window_table(axis, scratch + axis.window_table, first_output, output_count, origin)
    first_outputs[axis_index] = first_output
    output_counts[axis_index] = output_count
    input_lengths[axis_index] = length
    was_interior[axis_index] = is_interior
    get_int64_pointer(scratch + _ORIGINS)[axis_index] = first_output if axis.is_reduced else origin
    return changes


@inlined
def _plan_loops(address: int, scratch: int, rank: int, stage: Any) -> None:
    """Coalesce a block's axes into the longest runs and most rows that its strides allow; the rest become loops."""
    call = get_call_record(address, 0)
    shape = get_int64_pointer(scratch + _SHAPE)
    source_strides = get_int64_pointer(scratch + _SOURCE_STRIDES)
    target_strides = get_int64_pointer(scratch + _TARGET_STRIDES)
    run_length = 1
    loop_count = 0
    call_count = 1
    row_loop = get_loop_record(address + _CALL_SIZE, 0)
    row_loop.length = 1
    row_loop.source_stride = 0
    row_loop.target_stride = 0
    for axis_index in range(rank - 1, -1, -1):
        length = shape[axis_index]
        source_stride = source_strides[axis_index]
        target_stride = target_strides[axis_index]
        if axis_index == stage.axis or length == 1:
            continue
        if axis_index > stage.axis and loop_count == 0 and source_stride == run_length and target_stride == run_length:
            run_length *= length
            continue
        last_loop = get_loop_record(address + _CALL_SIZE, max(loop_count - 1, 0))
        if (
            loop_count
            and source_stride == last_loop.source_stride * last_loop.length
            and target_stride == last_loop.target_stride * last_loop.length
        ):
            last_loop.length *= length
        else:
            loop = get_loop_record(address + _CALL_SIZE, loop_count)
            loop.length = length
            loop.source_stride = source_stride
            loop.target_stride = target_stride
            loop_count += 1
        call_count *= length if loop_count > 1 else 1
    row_count = row_loop.length
    call_count = call_count if run_length else 0
    call.run_length = run_length
    call.row_count = row_count
    call.loop_count = loop_count
    call.call_count = call_count
    source_row_stride = row_loop.source_stride * stage.source_size
    target_row_stride = row_loop.target_stride * stage.target_size
    call.source_row_stride = source_row_stride
    call.target_row_stride = target_row_stride
    call.source_step = source_strides[stage.axis] * stage.source_size
    call.target_step = target_strides[stage.axis] * stage.target_size


@inlined
def _configure_calls(job: Any, scratch: int) -> None:
    """Set the fields of each stage's CALL record that depend only on the block's shape."""
    output_counts = get_int64_pointer(scratch + _OUTPUT_COUNTS)
    input_lengths = get_int64_pointer(scratch + _INPUT_LENGTHS)
    shape = get_int64_pointer(scratch + _SHAPE)
    source_strides = get_int64_pointer(scratch + _SOURCE_STRIDES)
    target_strides = get_int64_pointer(scratch + _TARGET_STRIDES)
    for stage_index in range(job.stage_count):
        stage = get_stage_record(job.stages, stage_index)
        is_finalizer = stage_index == job.stage_count - 1
        call = get_call_record(scratch + stage.call, 0)
        reduced_axis = stage.axis
        source_elements = 1
        target_elements = 1
        for axis_index in range(job.rank - 1, -1, -1):
            axis = get_axis_record(job.axes, axis_index)
            if is_finalizer:
                length = output_counts[axis_index]
            else:
                length = input_lengths[axis_index] if stage.input_number else shape[axis_index]
            shape[axis_index] = output_counts[axis_index] if axis_index == reduced_axis and reduced_axis else length
            source_strides[axis_index] = axis.in_stride if stage.input_number else source_elements
            target_strides[axis_index] = axis.out_stride if is_finalizer else target_elements
            source_elements = source_elements * length
            target_elements = target_elements * shape[axis_index]
        _plan_loops(scratch + stage.call, scratch, job.rank, stage)
        shape[0] *= max(stage.gathered_taps, 1)
        # Each grouped assignment loads before it stores. LLVM cannot reorder these, since the records might alias.
        call.constants, call.temp_buffer = job.constants, scratch + stage.temp_buffer
        call.axis, call.table = (
            job.axes + reduced_axis * _AXIS_SIZE,
            scratch + get_axis_record(job.axes, reduced_axis).window_table,
        )
        call.length, call.output_count, call.tap_size = (
            input_lengths[reduced_axis],
            output_counts[reduced_axis],
            target_elements * stage.target_size,
        )
        call.scratch, call.components, call.pitch = scratch, job.components, source_elements
        call.bytecode, call.workspace, call.source_size = stage.bytecode, scratch + job.workspace, stage.source_size
        call.inside_weights, call.padded_weights = scratch + job.inside_weights, scratch + job.padded_weights
        call.index_row_stride = get_loop_record(scratch + stage.call + _CALL_SIZE, 0).target_stride * job.index_size


@inlined
def _run_block(job: Any, sources: Any, scratch: int) -> int:
    """Run every stage on the current block. Return 1 if a value is out of range."""
    first_outputs = get_int64_pointer(scratch + _FIRST_OUTPUTS)
    origins = get_int64_pointer(scratch + _ORIGINS)
    input_offset = output_offset = source = out_of_range = 0
    for index in range(1, job.rank):
        axis = get_axis_record(job.axes, index)
        input_offset += (origins[index] - (axis.out_start if axis.is_reduced else axis.in_start)) * axis.in_stride
        output_offset += (first_outputs[index] - axis.out_start) * axis.out_stride
    for stage_index in range(job.stage_count):
        stage = get_stage_record(job.stages, stage_index)
        call = get_call_record(scratch + stage.call, 0)
        target = scratch + stage.buffer
        if stage.input_number:
            source = sources[stage.input_number - 1] + input_offset * stage.source_size
        elif stage_index == job.stage_count - 1:
            source = 0
            target = job.output + output_offset * stage.target_size
        call.origin, call.first_output, call.mask = origins[stage.axis], first_outputs[stage.axis], job.mask
        for tap in range(max(stage.gathered_taps, 1)):
            call.tap = tap if stage.gathered_taps else -1
            for call_index in range(call.call_count):
                source_offset = 0
                target_offset = 0
                remaining_index = call_index
                for index in range(1, call.loop_count):
                    loop = get_loop_record(scratch + stage.call + _CALL_SIZE, index)
                    remaining_index, iteration = remaining_index // loop.length, remaining_index % loop.length
                    source_offset += iteration * loop.source_stride
                    target_offset += iteration * loop.target_stride
                call.source = source + source_offset * stage.source_size
                call.target = target + tap * call.tap_size + target_offset * stage.target_size
                call.indices = job.indices + (output_offset + target_offset) * job.index_size
                out_of_range |= invoke_kernel(stage.kernel, scratch + stage.call, 0)
        source = target
    return out_of_range


def _run_job(address: int, scratch: int) -> int:
    """Claim and run tasks of the JOB record at `address` until none is left."""
    job = get_job_record(address, 0)
    out_of_range = 0
    for axis_index in range(job.rank):
        get_int64_pointer(scratch + _FIRST_OUTPUTS)[axis_index] = get_int64_pointer(scratch + _OUTPUT_COUNTS)[
            axis_index
        ] = -1
    inner_axis = get_axis_record(job.axes, job.inner_axis)
    while True:
        task = fetch_and_add(address + _NEXT_TASK_OFFSET, 1)
        changes = 0
        first_block = 0
        if task >= job.task_count:
            return out_of_range
        for stage_index in range(job.stage_count):
            get_call_record(scratch + get_stage_record(job.stages, stage_index).call, 0).next_output = -1
        for axis_index in range(job.rank - 1, -1, -1):
            axis = get_axis_record(job.axes, axis_index)
            if axis_index == job.inner_axis:
                tasks_per_line = (inner_axis.block_count + job.blocks_per_task - 1) // job.blocks_per_task
                task, first_block = task // tasks_per_line, task % tasks_per_line * job.blocks_per_task
            else:
                changes |= _move_to_block(axis, scratch, axis_index, task % axis.block_count)
                task //= axis.block_count
        for block in range(first_block, min(first_block + job.blocks_per_task, inner_axis.block_count)):
            changes |= _move_to_block(inner_axis, scratch, job.inner_axis, block)
            if changes & _SHAPE_CHANGED:
                _configure_calls(job, scratch)
            if changes & _TABLES_CHANGED and job.inside_weights:
                for includes_padding in range(2 if job.padded_weights else 1):
                    weights = scratch + (job.padded_weights if includes_padding else job.inside_weights)
                    _compute_window_weights(job, scratch, weights, includes_padding)
            out_of_range |= _run_block(job, get_int64_pointer(address + _SOURCES_OFFSET), scratch)
            changes = 0


def build_driver(_: abi.ControlSpec) -> Kernel:
    """Return the driver kernel, which returns 1 if a value is out of range for the output type."""
    return _run_job
