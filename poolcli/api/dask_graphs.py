"""Builds the dask graph of one operation: a task for each output chunk, which depends on the chunks that it reads."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import batched, pairwise, product
from typing import Any

import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize

import poolcli
from poolcli.api.blockwise import choose_block_shape
from poolcli.api.dask_chunks import Chunks, find_chunk_range, list_chunk_edges, plan_chunks
from poolcli.api.dask_tasks import BoxComputer, InputLayout, adapt_box, copy_chunk_part, make_meta
from poolcli.engine.planning.builder import OperationRequest, OutputGridSpec
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Box, CellIndex, DType, count_voxels, intersect_boxes
from poolcli.model.geometry import Geometry

# A task gets a copy of the part that it reads, from a task of its own, if that saves holding or sending this much.
_MIN_UNUSED_CHUNK_BYTES = 2**20
_MAX_COPIED_FRACTION = 1 / 4  # of the chunk
_STATES_PER_MERGE = 8
_MAX_STEP_BYTES = 2**23  # keeps the temporary arrays of a task small


def build_lazy_outputs(inputs: Sequence[Any], grid: OutputGridSpec, can_split_windows: bool, label: str) -> list[Any]:
    """Return a dask array for each result of the operation of `grid` on the dask arrays `inputs`. Nothing is computed.

    `can_split_windows` says whether the operation merges partial windows. `label` is the prefix of the task keys.
    """
    geometry = grid.geometry
    first_input, output_chunks, split_axes = plan_chunks(inputs[0], geometry, can_split_windows)
    inputs = [first_input, *(match_chunks(array, first_input, geometry) for array in inputs[1:])]
    step_shape = tuple(map(max, output_chunks))
    order = tuple(range(first_input.ndim))
    if not split_axes:
        step_shape = choose_block_shape(geometry, step_shape, order, _MAX_STEP_BYTES // first_input.itemsize)
    input_shape = tuple(
        first_input.chunksize[axis] if axis in split_axes else length
        for axis, length in enumerate(geometry.get_max_input_shape(step_shape))
    )
    bounds = CallBounds(geometry, order, step_shape, input_shape)
    operation = grid.create_operation(OperationRequest(bounds, has_partial_windows=bool(split_axes)))
    computer = BoxComputer(operation, geometry, step_shape)
    token = tokenize(poolcli.__version__, computer, [array.name for array in inputs], output_chunks, split_axes)
    builder = _GraphBuilder(label, token, inputs, geometry, computer)
    for chunk_index, output_box in _iter_chunk_boxes(output_chunks):
        if split_axes:
            builder.add_partial_window_tasks(chunk_index, output_box, split_axes)
        else:
            builder.add_whole_window_task(chunk_index, output_box)
    return builder.make_arrays(output_chunks, operation.output_types)


def match_chunks(array: Any, first_input: Any, geometry: Geometry) -> Any:
    """Return `array` with the chunks of `first_input`, and with one along each axis that it does not share."""
    if geometry.reads_on_demand and array.ndim != first_input.ndim:  # a displacement field
        return array.rechunk(-1)
    shared_chunks = {
        axis: first_input.chunks[axis]
        for axis, length in enumerate(array.shape[: first_input.ndim])
        if length == first_input.shape[axis]
    }
    return array.rechunk(tuple(shared_chunks.get(axis, -1) for axis in range(array.ndim)))


def _iter_chunk_boxes(chunks: Chunks) -> Iterator[tuple[CellIndex, Box]]:
    """Yield the index and the box of each chunk, in C order."""
    axis_ranges = [[range(*edges) for edges in pairwise(list_chunk_edges(lengths))] for lengths in chunks]
    return zip(product(*(range(len(lengths)) for lengths in chunks)), product(*axis_ranges), strict=True)


class _GraphBuilder:
    """Collects the tasks with which `computer` computes `geometry` from the dask arrays `inputs`."""

    def __init__(
        self, label: str, token: str, inputs: Sequence[Any], geometry: Geometry, computer: BoxComputer
    ) -> None:
        self._label = label
        self._token = token
        self._inputs = inputs
        self._edges = [list(map(list_chunk_edges, array.chunks)) for array in inputs]
        self._geometry = geometry
        self._computer = computer
        self._tasks: dict[Any, Task] = {}

    def _make_name(self, role: str = "") -> str:
        return "-".join(filter(None, (self._label, role, self._token)))

    def _add_task(self, role: str, index: Sequence[int], function: Any, *arguments: Any) -> TaskRef:
        key: Any = (self._make_name(role), *index)
        self._tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def _refer_to_parts(self, input_index: int, box: Box) -> tuple[InputLayout, List]:
        """Return the layout and the references of the parts of an input that together contain `box`."""
        array = self._inputs[input_index]
        dtype = array.dtype.newbyteorder("=")
        edges = self._edges[input_index]
        part_boxes = []
        references = []
        for chunk_index in product(*map(find_chunk_range, edges, box, strict=True)):
            chunk_box = tuple(
                range(*axis_edges[index : index + 2]) for axis_edges, index in zip(edges, chunk_index, strict=True)
            )
            part_box = intersect_boxes(box, chunk_box)
            reference = TaskRef((array.name, *chunk_index))
            chunk_bytes = count_voxels(chunk_box) * dtype.itemsize
            part_bytes = count_voxels(part_box) * dtype.itemsize
            if part_bytes <= _MAX_COPIED_FRACTION * chunk_bytes and chunk_bytes - part_bytes >= _MIN_UNUSED_CHUNK_BYTES:
                part_index = [input_index, *(edge for part in part_box for edge in (part.start, part.stop))]
                reference = self._add_task("halo", part_index, copy_chunk_part, reference, chunk_box, part_box, dtype)
                chunk_box = part_box
            if part_bytes:
                part_boxes.append(chunk_box)
                references.append(reference)
        return InputLayout(array.shape, dtype, part_boxes), List(*references)

    def _make_input_arguments(self, input_boxes: Sequence[Box]) -> list[Any]:
        """Return the arguments with which a method of `BoxComputer` reads one of `input_boxes` from each input."""
        layouts, references = zip(
            *map(self._refer_to_parts, range(len(input_boxes)), input_boxes, strict=True), strict=True
        )
        return [layouts, *references]

    def _adapt_input_box(self, input_box: Box) -> list[Box]:
        return [adapt_box(input_box, array.shape) for array in self._inputs]

    def _list_on_demand_boxes(self, output_box: Box) -> list[Box]:
        """Return the box of each input that `output_box` may read: all of it, except along the unpooled axes."""
        geometry = self._geometry
        input_box = tuple(
            range(length) if axis in geometry.pooled_axes else output_box[axis]
            for axis, length in enumerate(geometry.input_shape)
        )
        return [adapt_box(input_box if math.prod(array.numblocks) > 1 else (), array.shape) for array in self._inputs]

    def add_whole_window_task(self, chunk_index: CellIndex, output_box: Box) -> None:
        """Add the task of the output chunk at `chunk_index`, which covers `output_box`."""
        if self._geometry.reads_on_demand:
            input_boxes = self._list_on_demand_boxes(output_box)
        else:
            input_boxes = self._adapt_input_box(self._geometry.get_input_box(output_box))
        arguments = self._make_input_arguments(input_boxes)
        self._add_task("", chunk_index, BoxComputer.compute_box, self._computer, output_box, *arguments)

    def add_partial_window_tasks(self, chunk_index: CellIndex, output_box: Box, split_axes: Sequence[int]) -> None:
        """Add a task for each input chunk along `split_axes`, and a tree that merges them into one output chunk."""
        input_box = self._geometry.get_input_box(output_box)
        axis_ranges = [
            [range(*edges[index : index + 2]) for index in find_chunk_range(edges, input_range)]
            if axis in split_axes
            else [input_range]
            for axis, (edges, input_range) in enumerate(zip(self._edges[0], input_box, strict=True))
        ]
        states: list[TaskRef] = []
        for chunk_box in product(*axis_ranges):
            part_box = intersect_boxes(chunk_box, input_box)
            state_box = intersect_boxes(output_box, self._geometry.get_output_box(part_box))
            if all(part_box) and all(state_box):
                arguments = [
                    self._computer,
                    part_box,
                    state_box,
                    *self._make_input_arguments(self._adapt_input_box(part_box)),
                ]
                states.append(
                    self._add_task("state", (*chunk_index, len(states)), BoxComputer.accumulate_box, *arguments)
                )
        while len(states) > _STATES_PER_MERGE:
            states = [
                self._add_task(
                    "merge",
                    (*chunk_index, len(states), position),
                    BoxComputer.merge_states,
                    self._computer,
                    output_box,
                    List(*group),
                )
                for position, group in enumerate(batched(states, _STATES_PER_MERGE, strict=False))
            ]
        self._add_task("", chunk_index, BoxComputer.finalize_states, self._computer, output_box, List(*states))

    def make_arrays(self, chunks: Chunks, dtypes: Sequence[DType]) -> list[Any]:
        """Return the dask array of each result. `dtypes` are their types."""
        name = self._make_name()
        graph = HighLevelGraph.from_collections(name, self._tasks, self._inputs)
        if len(dtypes) == 1:
            return [_make_array(graph, name, chunks, dtypes[0])]
        result_lists = _make_array(graph, name, chunks, np.dtype(object))
        return [
            result_lists.map_blocks(operator.getitem, position, meta=make_meta(len(chunks), dtype))
            for position, dtype in enumerate(dtypes)
        ]


def _make_array(graph: HighLevelGraph, name: str, chunks: Chunks, dtype: DType) -> Any:
    return dask.array.Array(graph, name, chunks, meta=make_meta(len(chunks), dtype))
