"""Runs a program on arrays of any layout, in blocks that stay in the CPU's cache."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from poolcli.kernels.cpu import calls
from poolcli.model.boxes import Array, DType, compute_slab_shape
from poolcli.model.windows import ceil_div
from poolcli.operations.expression.instructions import TEMPORARY_BYTES_PER_ELEMENT
from poolcli.operations.expression.program import OBJECT, Program

SCRATCH_BYTES = 2**22  # for each thread
_MAX_BLOCK_LENGTH = 2**17  # elements; blocks that fit the L2 cache are slower, since threads then contend for the GIL
_MIN_ELEMENTS_PER_THREAD = 2**15  # fewer are computed before another thread would wake
_BUFFER_ALIGNMENT = 64  # bytes

type _BlockIndex = tuple[slice, ...]


def run_in_blocks(program: Program, port_arrays: Sequence[Array], thread_count: int) -> None:
    """Run `program` on up to `thread_count` threads, with one of `port_arrays` for each port.

    The input arrays broadcast to the last, which is the output and is not empty.
    """
    port_arrays = _align_layouts(port_arrays)
    shape = port_arrays[-1].shape
    thread_count = max(1, min(thread_count, math.prod(shape) // _MIN_ELEMENTS_PER_THREAD))
    max_length = _choose_block_length(program, math.prod(shape), thread_count)
    block_shape = compute_slab_shape(shape, tuple(range(len(shape))), max_length)
    axis_slices = [
        [slice(start, start + step) for start in range(0, length, step)]
        for length, step in zip(shape, block_shape, strict=True)
    ]
    block_indices = product(*axis_slices)  # threads share it, since `next` is atomic

    def run_remaining_blocks() -> int:
        try:
            with np.errstate(all="ignore"):
                _run_blocks(program, port_arrays, block_indices, math.prod(block_shape))
        except BaseException:
            deque(block_indices, maxlen=0)  # stops the other threads
            raise
        return 0

    calls.run_on_threads(run_remaining_blocks, thread_count)


def _choose_block_length(program: Program, element_count: int, thread_count: int) -> int:
    """Return a length whose buffers fit SCRATCH_BYTES, and that divides `element_count` evenly among the threads."""
    buffer_count = len(program.register_dtypes) + len(program.port_dtypes)
    available_bytes = SCRATCH_BYTES - 2 * _BUFFER_ALIGNMENT * (buffer_count + 1)
    max_length = min(_MAX_BLOCK_LENGTH, available_bytes // (program.bytes_per_element + TEMPORARY_BYTES_PER_ELEMENT))
    block_count = ceil_div(element_count, max_length * thread_count) * thread_count
    return min(max_length, ceil_div(element_count, block_count * _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT)


def _align_layouts(arrays: Sequence[Array]) -> list[Array]:
    """Return views of `arrays` in the shape and the memory order of the last, flattened if all are contiguous."""
    out = arrays[-1]
    order = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))
    views = [
        (array if array.shape == out.shape else np.broadcast_to(array, out.shape)).transpose(order) for array in arrays
    ]
    return [view.reshape(-1) for view in views] if all(view.flags.c_contiguous for view in views) else views


def _run_blocks(
    program: Program, port_arrays: Sequence[Array], block_indices: Iterator[_BlockIndex], max_length: int
) -> None:
    """Run `program` on the blocks of `port_arrays` at `block_indices`, which have at most `max_length` elements.

    NumPy's choice between SIMD and scalar math functions depends on the strides. So a block that is not contiguous,
    aligned and of its port's dtype is copied through a staging buffer.
    """
    buffers = _allocate_buffers([*program.port_dtypes, *program.register_dtypes], max_length)
    staging_buffers, registers = buffers[: len(port_arrays)], buffers[len(port_arrays) :]
    functions_by_length: dict[int, Callable[[Sequence[Array]], None]] = {}
    for block_index in block_indices:
        blocks = [array[block_index] for array in port_arrays]
        output = blocks[-1]
        length = output.size
        is_output_staged = False
        for port_index, (block, staging_buffer) in enumerate(zip(blocks, staging_buffers, strict=True)):
            flags = block.flags
            if flags.c_contiguous and flags.aligned and block.dtype == staging_buffer.dtype:
                blocks[port_index] = block.ravel()
                continue
            blocks[port_index] = staging_buffer[:length]
            if block is output:
                is_output_staged = True
            else:
                blocks[port_index].reshape(block.shape)[...] = block
        if length not in functions_by_length:
            functions_by_length[length] = program.bind_registers([register[:length] for register in registers])
        functions_by_length[length](blocks)
        if is_output_staged:
            output[...] = blocks[-1].reshape(output.shape)


def _allocate_buffers(dtypes: Sequence[DType], length: int) -> list[Array]:
    """Return an array of `length` elements for each of `dtypes`, in this thread's scratch memory where possible."""
    # Buffers have gaps between them, since NumPy may treat adjacent arrays as overlapping and use scalar code.
    byte_counts = [(ceil_div(length * dtype.itemsize, _BUFFER_ALIGNMENT) + 1) * _BUFFER_ALIGNMENT for dtype in dtypes]
    scratch, address = calls.get_thread_scratch(sum(byte_counts))
    offset = address - scratch.ctypes.data
    buffers = []
    for dtype, byte_count in zip(dtypes, byte_counts, strict=True):
        buffers.append(np.empty(length, dtype) if dtype == OBJECT else np.ndarray(length, dtype, scratch, offset))
        offset += byte_count
    return buffers
