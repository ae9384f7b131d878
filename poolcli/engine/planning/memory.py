"""Estimates every buffer that a plan will hold, including its cache of decoded input, before any is allocated."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple, Self

from poolcli.engine.planning.resources import (
    MIB,
    ReadProfile,
    WriteProfile,
    compute_common_chunk_shape,
    count_contiguous_runs,
    get_planner_config,
    sum_item_sizes,
)
from poolcli.engine.traversal import TileSizes, Tiling, Traversal
from poolcli.model.boxes import AxisOrder, Shape, compute_slab_shape
from poolcli.model.windows import ceil_div

REORDERING_BYTES = 16 * MIB  # a few slabs in transit from a scratch file to the output
TRANSPOSE_BLOCK_BYTES = 2 * MIB  # the most that a scratch copy transposes at once
_MAX_COPY_STEP_BYTES = 16 * MIB
_MIN_WRITE_BYTES = 1024  # per write call, when making a scratch copy
_CODEC_CHUNK_COPIES = 3  # a chunk as stored, decompressed and unshuffled; or the reverse
_STREAM_DECODER_BYTES = 2 * MIB  # the decompressor's buffers


class GridCost(NamedTuple):
    """The memory that computing and writing one output grid takes."""

    outputs: Sequence[WriteProfile]
    state_bytes: int  # per output voxel of an open tile
    scratch_bytes: int  # per thread


class WriteBlock(NamedTuple):
    """The shape of the blocks in which a finished tile is written, and the axis order in which they follow."""

    shape: Shape
    order: AxisOrder


class Plan(NamedTuple):
    """How one pass of a job will run."""

    traversal: Traversal
    thread_count: int
    memory_breakdown: Mapping[str, int]  # bytes, by buffer category
    write_blocks: tuple[WriteBlock, ...]  # for each output grid
    is_input_copied: tuple[bool, ...]  # for each input, whether a scratch copy is made first
    copy_phase_bytes: int  # the memory for making those copies, which is freed before the first step
    reorders_outputs: bool  # forward-only outputs go through a scratch file
    cached_block_count: int = 0  # decoded read blocks of the first input that are kept for later steps
    read_ahead_block_count: int = 0  # further blocks of a stream that are read before a step requests them
    decodes_per_chunk: float = 1.0
    io_amplification: float = 1.0  # the bytes that the steps move, divided by the minimum for the job

    @property
    def peak_bytes(self) -> int:
        """The most memory that the buffers hold at any time."""
        return max(sum(self.memory_breakdown.values()), self.copy_phase_bytes)

    def add_buffer(self, category: str, byte_count: int) -> Self:
        """Return a copy of the plan with one more entry in its memory breakdown."""
        return self._replace(memory_breakdown={**self.memory_breakdown, category: byte_count})


def count_steps_in_flight(thread_count: int) -> int:
    """Return how many steps are in progress at once. Two extra keep the threads busy while results are consumed."""
    return 1 if thread_count == 1 else thread_count + 2


def estimate_decoding_bytes(profile: ReadProfile) -> int:
    """Return the memory that one thread needs to decode an input."""
    if profile.chunks:
        return _CODEC_CHUNK_COPIES * max(MIB, prod(profile.chunks) * profile.item_size)
    return _STREAM_DECODER_BYTES if profile.is_sequential else 0


def choose_copy_step_shape(profile: ReadProfile) -> Shape:
    """Return the box shape in which to copy an input: enough whole read blocks that each row is a long write."""
    block_shape = profile.block_shape
    step_shape = block_shape
    while step_shape != profile.shape:
        step_bytes = prod(step_shape) * profile.item_size
        write_count = count_contiguous_runs(step_shape, profile.shape, profile.order)
        if step_bytes >= min(_MAX_COPY_STEP_BYTES, _MIN_WRITE_BYTES * write_count):
            break
        step_shape = compute_slab_shape(
            profile.shape, profile.order, 2 * prod(step_shape) + prod(block_shape), block_shape
        )
    return step_shape


def estimate_copy_bytes(profile: ReadProfile, thread_count: int) -> int:
    """Return the memory for making a scratch copy of an input, in its own axis order and then perhaps in another."""
    decode_bytes = estimate_decoding_bytes(profile) + prod(choose_copy_step_shape(profile)) * profile.item_size
    bytes_per_thread = max(decode_bytes, 3 * TRANSPOSE_BLOCK_BYTES)
    return thread_count * bytes_per_thread + get_planner_config().max_in_memory_copy_bytes + profile.resident_bytes


def _choose_write_block(tile_shape: Shape, outputs: Sequence[WriteProfile]) -> WriteBlock:
    """Return the blocks in which to write a tile. A forward-only output, if there is one, sets their order."""
    leading_output = next((output for output in outputs if output.is_sequential), outputs[0])
    chunk_shape = compute_common_chunk_shape(outputs)
    if leading_output.is_sequential and prod(chunk_shape) > 1:
        return WriteBlock(tile_shape, leading_output.order)
    max_voxels = get_planner_config().write_block_bytes // sum_item_sizes(outputs)
    return WriteBlock(
        compute_slab_shape(tile_shape, leading_output.order, max_voxels, chunk_shape), leading_output.order
    )


def _estimate_encoding_bytes(
    tile_sizes: TileSizes, write_block: WriteBlock, outputs: Sequence[WriteProfile], thread_count: int
) -> int:
    """Return the memory of results being written: as computed, as encoded, and in the encoders' own copies."""
    block_voxels = prod(write_block.shape if tile_sizes.is_multi_step else tile_sizes.tile_shape)
    block_count = tile_sizes.tile_count * ceil_div(prod(tile_sizes.tile_shape), block_voxels)
    block_bytes = block_voxels * sum_item_sizes(outputs)
    if any(output.queues_encoded_blocks for output in outputs):
        queued_count = 2 * count_steps_in_flight(thread_count)
    elif all(output.chunks for output in outputs):
        queued_count = 0  # an encoder that stores chunks itself holds only one at a time
    else:
        queued_count = thread_count
    encoder_bytes = max(
        _CODEC_CHUNK_COPIES * prod(output.chunks or ()) * output.item_size
        + output.encoder_bytes
        + block_voxels * output.encoder_item_size
        for output in outputs
    )
    return min(queued_count, block_count) * block_bytes + min(thread_count, block_count) * (block_bytes + encoder_bytes)


def _estimate_open_tile_bytes(tile_sizes: TileSizes, state_bytes: int, thread_count: int) -> int:
    """Return the memory of the states of open tiles, and of the step results that wait to be merged into them."""
    if not tile_sizes.is_multi_step:
        return 0
    live_tile_count = 2 if tile_sizes.tile_count > 1 else 1  # a closed tile stays in memory while it is written
    tile_voxels = live_tile_count * prod(tile_sizes.tile_shape)
    step_voxels = count_steps_in_flight(thread_count) * prod(tile_sizes.step_output_shape)
    return state_bytes * (tile_voxels + step_voxels)


def _needs_scratch_copy(secondary_input: ReadProfile, first_input: ReadProfile) -> bool:
    """Return whether `secondary_input` would be slow to read in steps that follow `first_input`."""
    has_same_rank = len(secondary_input.shape) == len(first_input.shape)
    needs_transpose = has_same_rank and secondary_input.needs_transpose(first_input.order)
    return secondary_input.needs_decoding or (needs_transpose and not secondary_input.is_in_memory)


def _estimate_decoder_bytes(first_input: ReadProfile, thread_count: int) -> int:
    """Return the memory for decoding the first input during the steps. A stream has only one decoder."""
    decoder_count = 1 if first_input.is_sequential else thread_count
    return decoder_count * estimate_decoding_bytes(first_input) + first_input.resident_bytes


def build_plan(
    traversal: Traversal,
    inputs: Sequence[ReadProfile],
    grid_costs: Sequence[GridCost],
    max_thread_count: int,
    copies_first_input: bool,
    reorders_outputs: bool,
) -> Plan:
    """Return the plan for `traversal`, with its memory breakdown.

    Steps follow the first of `inputs`, which is copied to scratch if `copies_first_input`. Any other input that
    would have to be decoded or read out of its own order is always copied.
    """
    thread_count = min(max_thread_count, max(traversal.step_count, 2))
    first_input, *secondary_inputs = inputs
    copy_flags = (copies_first_input, *(_needs_scratch_copy(profile, first_input) for profile in secondary_inputs))
    copied_inputs = [profile for profile, is_copied in zip(inputs, copy_flags, strict=True) if is_copied]
    in_memory_copy_bytes = len(copied_inputs) * get_planner_config().max_in_memory_copy_bytes
    copy_bytes = max((estimate_copy_bytes(profile, thread_count) for profile in copied_inputs), default=0)

    write_blocks = []
    encoding_bytes = 0
    open_tile_bytes = 0
    for tile_sizes, cost in zip(traversal.list_tile_sizes(), grid_costs, strict=True):
        write_block = _choose_write_block(tile_sizes.tile_shape, cost.outputs)
        write_blocks.append(write_block)
        grid_encoding_bytes = _estimate_encoding_bytes(tile_sizes, write_block, cost.outputs, thread_count)
        encoding_bytes = max(encoding_bytes, grid_encoding_bytes)
        open_tile_bytes += _estimate_open_tile_bytes(tile_sizes, cost.state_bytes, thread_count)

    read_shape = traversal.read_shape
    # Axes beyond the job's own, as in an index map of coordinates, are read whole.
    bytes_per_voxel = sum(profile.item_size * prod(profile.shape[len(read_shape) :]) for profile in inputs)
    outputs = [output for cost in grid_costs for output in cost.outputs]
    sink_bytes = sum(output.resident_bytes for output in outputs) + max(output.finish_bytes for output in outputs)
    memory_breakdown = {
        "read buffers": thread_count * prod(read_shape) * bytes_per_voxel,
        "decoders": 0 if copies_first_input else _estimate_decoder_bytes(first_input, thread_count),
        "scratch copies": in_memory_copy_bytes,
        "kernels": thread_count * max(cost.scratch_bytes for cost in grid_costs),
        "open tiles": open_tile_bytes,
        "encoders": encoding_bytes,
        "sinks": sink_bytes,
        "reordering": REORDERING_BYTES if reorders_outputs else 0,
    }
    return Plan(
        traversal=traversal,
        thread_count=thread_count,
        memory_breakdown=memory_breakdown,
        write_blocks=tuple(write_blocks),
        is_input_copied=copy_flags,
        copy_phase_bytes=copy_bytes + in_memory_copy_bytes,
        reorders_outputs=reorders_outputs,
    )


class BlockCounts(NamedTuple):
    """Numbers of decoded read blocks."""

    cached: int  # kept for later steps
    per_step: int  # overlapped by one step


def _is_block_aligned(profile: ReadProfile, tiling: Tiling, axis: int, output_count: int) -> bool:
    """Return whether consecutive runs of `output_count` outputs along `axis` share no read block."""
    windows = tiling.geometry.windows[axis]
    if output_count >= windows.window_count:
        return True
    starts_on_block_edge = not windows.padding_before and not profile.get_block_offset(axis)
    is_disjoint = not windows.has_overlap and windows.denominator == 1
    return starts_on_block_edge and is_disjoint and output_count * windows.step % profile.block_shape[axis] == 0


def estimate_decodes_per_chunk(profile: ReadProfile, tiling: Tiling) -> float:
    """Return how often a read block is decoded on average. One at a column's edge is decoded again for the next."""
    decode_count = 1.0
    for axis, (output_count, block_length) in enumerate(zip(tiling.column_shape, profile.block_shape, strict=True)):
        if not _is_block_aligned(profile, tiling, axis, output_count):
            decode_count *= 1 + block_length / (output_count * tiling.geometry.windows[axis].scale)
    return decode_count


def count_cached_blocks(profile: ReadProfile, tiling: Tiling) -> BlockCounts:
    """Return the read blocks of the input `profile` that `tiling` must cache, and those that one step overlaps."""
    block_shape = profile.block_shape
    total_counts = profile.count_blocks_per_axis()

    def count_spanned_blocks(axis: int, output_count: int) -> int:
        """Return the most blocks along `axis` that the input of `output_count` consecutive outputs overlaps."""
        read_length = tiling.get_max_read_length(axis, output_count)
        is_offset = tiling.geometry.windows[axis].padding_before < 0 or profile.get_block_offset(axis)
        if _is_block_aligned(profile, tiling, axis, output_count) and not is_offset:
            return min(total_counts[axis], ceil_div(read_length, block_shape[axis]))
        return min(total_counts[axis], ceil_div(read_length - 1, block_shape[axis]) + 1)

    def count_resident_blocks(counts: Sequence[int]) -> int:
        """Return the blocks in memory for a box of `counts` blocks. In a stream, that is all from first to last."""
        if profile.is_sequential:
            for position, axis in enumerate(profile.order):
                if counts[axis] > 1:
                    return counts[axis] * prod(total_counts[faster] for faster in profile.order[position + 1 :])
        return prod(counts)

    step_counts = [
        ceil_div(step_length + profile.get_block_offset(axis), block_shape[axis])
        if axis in tiling.split_axes
        else count_spanned_blocks(axis, step_length)
        for axis, step_length in enumerate(tiling.step_shape)
    ]
    blocks_per_step = prod(step_counts)

    # The traversal is a nest of loops: tiles within a column, then steps within a tile, each over every axis. The
    # outermost loop whose iterations share a block decides: one whole iteration's blocks are cached for the next.
    iteration_counts = [count_spanned_blocks(axis, length) for axis, length in enumerate(tiling.column_shape)]
    loop_levels = (
        (tiling.column_shape, tiling.tile_shape, ()),
        (tiling.tile_shape, tiling.step_shape, tiling.split_axes),
    )
    for outer_shape, inner_shape, split_axes in loop_levels:
        for position, axis in enumerate(profile.order):
            if axis in split_axes:
                iteration_counts[axis] = step_counts[axis]
                shares_blocks = False
            elif inner_shape[axis] < outer_shape[axis]:
                iteration_counts[axis] = count_spanned_blocks(axis, inner_shape[axis])
                shares_blocks = not _is_block_aligned(profile, tiling, axis, inner_shape[axis])
            else:
                continue
            slower_axes = profile.order[:position]
            is_interleaved = profile.is_sequential and any(iteration_counts[slower] > 1 for slower in slower_axes)
            if shares_blocks or is_interleaved:
                return BlockCounts(count_resident_blocks(iteration_counts) + blocks_per_step, blocks_per_step)
    return BlockCounts(count_resident_blocks(step_counts) if profile.is_sequential else 0, blocks_per_step)
