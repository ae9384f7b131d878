"""What the tasks of a dask graph run: an operation on one box of outputs, from the chunks that hold its input."""

import hashlib
import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import PoolError, add_error_context
from poolcli.model.boxes import (
    Array,
    Box,
    DType,
    Shape,
    append_full_axes,
    collapse_broadcast_axes,
    convert_to_ndarray,
    get_box_shape,
    intersect_boxes,
    make_full_box,
    make_slices,
    split_box,
)
from poolcli.model.geometry import Geometry
from poolcli.operations.base import Operation
from poolcli.operations.separable import make_inputs_readable


@contextmanager
def add_task_error_context() -> Iterator[None]:
    """Make errors from the block name the array and keywords, as those from the call of an array function do."""
    try:
        with add_error_context("the array"):
            yield
    except PoolError as error:
        error.switch_to_keywords()
        raise


def make_meta(rank: int, dtype: DType) -> Array:
    """Return the empty array that tells dask the type of a chunk, so that it calls no function to find out."""
    return np.empty((0,) * rank, dtype)


def convert_chunk(chunk: Any, shape: Shape, dtype: DType) -> Array:
    """Return `chunk` as a NumPy array of `dtype`. Raise PoolError unless it has `shape`, which dask does not check."""
    values = convert_to_ndarray(chunk)
    if values.shape != shape:
        raise PoolError(f"has a chunk of shape {values.shape}; expected {shape}, which its `chunks` declare")
    if not np.can_cast(values.dtype, dtype):
        raise PoolError(f"has a chunk of type {values.dtype}; expected {dtype}, which its `dtype` declares")
    return values.astype(dtype, copy=False)


@add_task_error_context()
def copy_chunk_part(chunk: Any, chunk_box: Box, part_box: Box, dtype: DType) -> Array:
    """Return `part_box` of the `chunk` over `chunk_box`, as a copy, so that the chunk can be freed."""
    return convert_chunk(chunk, get_box_shape(chunk_box), dtype)[make_slices(part_box, chunk_box)].copy()


class InputLayout(NamedTuple):
    """Which parts of an input, of `shape` and `dtype`, one task receives."""

    shape: Shape
    dtype: DType
    part_boxes: Sequence[Box]


class _PartialInput:
    """An input of which only some `parts` are in memory. Slices are in the indices of the whole input."""

    def __init__(self, layout: InputLayout, parts: Sequence[Any]) -> None:
        self.shape = layout.shape
        self._dtype = layout.dtype
        self._parts = [
            (box, convert_chunk(part, get_box_shape(box), layout.dtype))
            for box, part in zip(layout.part_boxes, parts, strict=True)
        ]

    def __getitem__(self, slices: tuple[slice, ...]) -> Array:
        return self.read_box(tuple(range(axis_slice.start, axis_slice.stop) for axis_slice in slices))

    def read_box(self, box: Box) -> Array:
        """Return the voxels of `box`, without a copy if one part contains them."""
        values = None
        for part_box, part in self._parts:
            overlap = intersect_boxes(box, part_box)
            if not all(overlap):
                continue
            if overlap == box:
                return part[make_slices(box, part_box)]
            if values is None:
                values = np.empty(get_box_shape(box), self._dtype)
            values[make_slices(overlap, box)] = part[make_slices(overlap, part_box)]
        return np.empty(get_box_shape(box), self._dtype) if values is None else values


def adapt_box(box: Box, shape: Shape) -> Box:
    """Return `box` of the first input for an input of `shape`, which may be broadcast or have more axes."""
    return collapse_broadcast_axes(append_full_axes(box, shape), shape)


type _BoxState = tuple[Box, object]  # a box of outputs, and the state of its partial windows


class BoxComputer:
    """Computes boxes of the outputs of `operation` over `geometry`, in steps of at most `step_shape` outputs.

    Each method that reads voxels takes the layout of each input, and a list of parts for each layout.
    """

    def __init__(self, operation: Operation, geometry: Geometry, step_shape: Shape) -> None:
        self._operation = operation
        self._geometry = geometry
        self._step_shape = step_shape
        self._token = compute_digest((operation, geometry, step_shape))  # before the operation caches anything

    def __dask_tokenize__(self) -> str:
        return self._token

    @cached_property
    def _loaded_operation(self) -> Operation:
        self._operation.load_kernels()
        return self._operation

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded_operation"}

    @add_task_error_context()
    def compute_box(self, output_box: Box, layouts: Sequence[InputLayout], *parts: Sequence[Any]) -> Any:
        """Return the results over `output_box` from whole windows: one array, or a list if there are several."""
        operation = self._loaded_operation
        inputs = list(map(_PartialInput, layouts, parts, strict=True))
        step_boxes = list(split_box(output_box, self._step_shape, operation.order))
        if len(step_boxes) == 1:
            return _unpack_results(self._compute_step(inputs, output_box))
        results = operation.allocate_outputs(output_box)
        for step_box in step_boxes:
            for result, step_result in zip(results, self._compute_step(inputs, step_box), strict=True):
                result[make_slices(step_box, output_box)] = step_result
        return _unpack_results(results)

    def _compute_step(self, inputs: Sequence[_PartialInput], output_box: Box) -> list[Array]:
        geometry = self._geometry
        operation = self._operation
        input_box = geometry.get_input_box(output_box)
        arrays: list[Any] = list(inputs) if geometry.reads_on_demand else _read_inputs(inputs, input_box)

        def compute_outputs(arrays: Sequence[Array], _thread_count: int = 1) -> list[Array]:
            return operation.compute_outputs(arrays, input_box, output_box)

        is_whole_array = output_box == make_full_box(geometry.output_shape) and input_box == make_full_box(
            geometry.input_shape
        )
        if is_whole_array and geometry.is_separable and len(arrays) == 1:
            # An array in memory takes this path, which adds the floats of a very large window in another order.
            arrays = make_inputs_readable(arrays, operation.order)
            return (operation.bind_whole_array(arrays[0], compute_outputs) or compute_outputs)(arrays, 1)
        return compute_outputs(arrays)

    @add_task_error_context()
    def accumulate_box(
        self, input_box: Box, output_box: Box, layouts: Sequence[InputLayout], *parts: Sequence[Any]
    ) -> _BoxState:
        """Return the state of the windows of `output_box` from the voxels in `input_box` only."""
        arrays = _read_inputs(list(map(_PartialInput, layouts, parts, strict=True)), input_box)
        return output_box, self._loaded_operation.as_mergeable().accumulate_voxels(arrays, input_box, output_box)

    @add_task_error_context()
    def merge_states(self, output_box: Box, states: Sequence[_BoxState]) -> _BoxState:
        """Return the state of `output_box`, from `states` over boxes within it."""
        operation = self._loaded_operation.as_mergeable()
        merged_state = operation.create_state(output_box)
        for state_box, state in states:
            operation.merge_state(merged_state, output_box, state, state_box)
        return output_box, merged_state

    @add_task_error_context()
    def finalize_states(self, output_box: Box, states: Sequence[_BoxState]) -> Any:
        """Return the results over `output_box` as `compute_box` does, from `states` that complete its windows."""
        _, state = self.merge_states(output_box, states)
        return _unpack_results(self._operation.as_mergeable().finalize_state(state, output_box, output_box))


def _read_inputs(inputs: Sequence[_PartialInput], box: Box) -> list[Array]:
    return [partial_input.read_box(adapt_box(box, partial_input.shape)) for partial_input in inputs]


def _unpack_results(results: list[Array]) -> Array | list[Array]:
    return results[0] if len(results) == 1 else results


def compute_digest(value: object) -> str:
    """Return a digest of the pickle of `value` that does not depend on which of its objects are identical."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.fast = True
    pickler.dump(value)
    return hashlib.sha256(stream.getbuffer()).hexdigest()
