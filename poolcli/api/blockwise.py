"""Pools arrays that kernels cannot read in place: each thread copies one block at a time into a buffer in its cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolcli.api.adapters import describe_array
from poolcli.kernels.cpu import calls
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.axis_options import insert_stack_axis
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    Shape,
    invert_permutation,
    make_full_box,
    make_slices,
    split_box,
)
from poolcli.model.geometry import Geometry
from poolcli.model.resolution import resolve_geometry
from poolcli.model.values import ReductionSpec, make_reduction_spec
from poolcli.model.windows import ceil_div
from poolcli.operations.base import WholeArrayFunction
from poolcli.operations.selection import select_operation
from poolcli.options.records import INPUT_AXIS, parse_operation, parse_resources
from poolcli.options.reducers import REDUCER_KEYWORDS
from poolcli.options.table import Keywords, is_given
from poolcli.runtime import system

type BlockReader = Callable[[Sequence[Array], Box, Array], None]  # copies a box of an input into the last argument


_BLOCK_BYTES = 2**22  # on smaller blocks, the calls cost more than the cache saves
_MIN_COPY_BYTES = 2**15  # from each array of a stack, per block
_ACROSS_KEYWORDS = frozenset(("reducer", "across", "threads", "dtype", "ignore", "fill", *REDUCER_KEYWORDS))
_MIN_HALOS_PER_BLOCK = 4  # along each axis
_MAX_BLOCK_BYTES = 2**24  # the engine reads larger windows in parts


def choose_block_shape(geometry: Geometry, chunk_shape: Shape, order: AxisOrder, max_voxels: int) -> Shape:
    """Return the outputs of one kernel call: `chunk_shape`, halved until it has `max_voxels` or halos would dominate.

    The outer axes of `order` are halved first. On an oblique grid the longest is, which keeps the input box small.
    """
    min_lengths = [max(1, _MIN_HALOS_PER_BLOCK * windows.halo / windows.scale) for windows in geometry.windows]
    shape = list(chunk_shape)
    while max(math.prod(shape), math.prod(geometry.get_max_input_shape(tuple(shape)))) > max_voxels:
        divisible_axes = [axis for axis in order if shape[axis] >= 2 * min_lengths[axis]]
        if not divisible_axes:
            break
        axis = divisible_axes[0] if geometry.is_axis_aligned else max(divisible_axes, key=shape.__getitem__)
        shape[axis] = ceil_div(shape[axis], 2)
    return tuple(shape)


def bind_in_blocks(
    reduction: ReductionSpec, geometry: Geometry, order: AxisOrder, read_block: BlockReader, min_block_bytes: int = 0
) -> WholeArrayFunction | None:
    """Return a function that pools arrays on a number of threads, or None if its windows are too large for that.

    `read_block` copies from those arrays into a block in storage `order`. `min_block_bytes` raises its target size.
    """
    dtype = reduction.input_dtype
    max_voxels = min(max(_BLOCK_BYTES, min_block_bytes), _MAX_BLOCK_BYTES) // dtype.itemsize
    block_shape = choose_block_shape(geometry, geometry.output_shape, order, max_voxels)
    input_shape = geometry.get_max_input_shape(block_shape)
    if math.prod(input_shape) * dtype.itemsize > _MAX_BLOCK_BYTES:
        return None
    operation = select_operation(reduction, CallBounds(geometry, order, block_shape, input_shape))
    operation.load_kernels()
    output_boxes = split_box(make_full_box(geometry.output_shape), block_shape, order)
    blocks = [(geometry.get_input_box(box), box) for box in output_boxes]
    permutation = invert_permutation(order)

    def pool_blocks(arrays: Sequence[Array], thread_count: int) -> list[Array]:
        results = operation.allocate_outputs(make_full_box(geometry.output_shape))
        pending_blocks = iter(blocks)  # a list iterator can be shared between threads

        def pool_pending_blocks() -> int:
            buffer = np.empty(math.prod(input_shape), dtype)
            for input_box, output_box in pending_blocks:
                stored_shape = [len(input_box[axis]) for axis in order]
                block = buffer[: math.prod(stored_shape)].reshape(stored_shape).transpose(permutation)
                read_block(arrays, input_box, block)
                block_results = operation.compute_outputs([block], input_box, output_box)
                for result, block_result in zip(results, block_results, strict=True):
                    result[make_slices(output_box)] = block_result
            return 0

        calls.run_on_threads(pool_pending_blocks, min(thread_count, len(blocks)))
        return results

    return pool_blocks


def copy_array_block(arrays: Sequence[Array], box: Box, out: Array) -> None:
    """Copy `box` of the only one of `arrays` into `out`."""
    out[...] = arrays[0][make_slices(box)]


def copy_stack_block(arrays: Sequence[Array], box: Box, out: Array) -> None:
    """Copy `box` of the stack of `arrays`, whose first axis is always whole, into `out`."""
    slices = make_slices(box[1:])
    for array, array_out in zip(arrays, out, strict=True):
        array_out[...] = array[slices]


def reduce_across(arrays: Sequence[Any], keywords: Keywords) -> list[Array] | None:
    """Return the result of `pool` with `across`, or None unless `arrays` are alike and `keywords` need no engine."""
    first = arrays[0]
    are_alike = all(
        type(array) is np.ndarray and (array.shape, array.dtype) == (first.shape, first.dtype) for array in arrays
    )
    if not are_alike or any(is_given(keywords, keyword) for keyword in keywords.keys() - _ACROSS_KEYWORDS):
        return None
    window_options, value_options = parse_operation(keywords)
    volume, _ = insert_stack_axis(describe_array(first), INPUT_AXIS, len(arrays))
    geometry = resolve_geometry(volume, window_options)
    reduction = make_reduction_spec(volume, geometry, value_options)
    if reduction.needs_label_prefilter:
        return None
    min_block_bytes = len(arrays) * _MIN_COPY_BYTES
    run_kernels = bind_in_blocks(reduction, geometry, volume.storage_order, copy_stack_block, min_block_bytes)
    thread_count = parse_resources(keywords).threads or system.count_usable_cpus()
    return run_kernels and [result[0] for result in run_kernels(arrays, thread_count)]
