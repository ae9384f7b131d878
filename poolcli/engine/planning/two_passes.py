"""Plans a pooling task as two passes, for windows so wide that a step within the memory limit is nearly all halo.

The first pass pools the slowest axes, a few rows of every slice at a time, and writes its states to scratch files.
The second merges those states along the other axes, slice by slice. Neither has a halo on the other's axes.
A Gaussian is divided in the same way.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod

import numpy as np

from poolcli.engine.execution import Execution
from poolcli.engine.intermediates import IntermediateVolume
from poolcli.engine.planning.builder import OperationRequest, OutputGridSpec, PoolingTask, build_execution
from poolcli.engine.planning.resources import ResourceBudget
from poolcli.engine.planning.search import estimate_relative_time
from poolcli.kernels import abi
from poolcli.kernels.cpu import schedule
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array, Box, DType, allocate_array, compute_grid_shape, get_box_shape
from poolcli.model.filters import FilterGeometry
from poolcli.model.geometry import Geometry
from poolcli.model.volume import VolumeMetadata
from poolcli.model.windows import AxisWindows
from poolcli.operations.base import InsufficientMemoryError, Operation
from poolcli.operations.filters import FirstFilterPass, SecondFilterPass
from poolcli.operations.separable import StateAccumulator, select_state_spec
from poolcli.operations.wrappers import crop_mask
from poolcli.storage.transaction import Transaction

_MAX_WORD_BYTES = 8  # no volume has a wider type, so a wider state component takes two scratch files
# Measured: two passes take this much longer than their bytes suggest, as they fill new files.
_SCRATCH_TIME_FACTOR = 1.5


def _list_word_types(component_bytes: int) -> list[DType]:
    """Return the unsigned types, one per scratch file, that together hold a state component of `component_bytes`."""
    word_bytes = min(component_bytes, _MAX_WORD_BYTES)
    return [np.dtype(f"u{word_bytes}")] * (component_bytes // word_bytes)


def _list_state_types(task: PoolingTask) -> list[DType]:
    """Return the type of each scratch file that holds a reducer's states."""
    components = select_state_spec(task.reduction, task.full_bounds, task.index_type).components
    return [
        dtype for component in components for dtype in _list_word_types(abi.get_byte_size(component.map_spec.state))
    ]


def _view_as_words(component: Array) -> list[Array]:
    """Return views of the state `component`, one for each of its scratch files."""
    word_type = _list_word_types(component.itemsize)[0]
    return list(np.moveaxis(component[..., None].view(word_type), -1, 0))


class _FirstPassOperation(Operation):
    """Pools the slowest axes, and returns the unfinalized states as one array for each scratch file."""

    def __init__(self, task: PoolingTask, bounds: CallBounds) -> None:
        super().__init__(bounds.order, _list_state_types(task))
        self._accumulator = StateAccumulator(task.reduction, bounds, task.index_type, task.geometry)
        self.scratch_bytes = self._accumulator.scratch_bytes

    def load_kernels(self) -> None:
        self._accumulator.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        components = self._accumulator.accumulate_voxels(arrays, input_box, output_box)
        return [word for component in components for word in _view_as_words(component)]


class _MaskForwardingOperation(Operation):
    """Runs `inner` and also returns the mask, which the second pass needs again: a stream is read only once."""

    def __init__(self, inner: Operation) -> None:
        super().__init__(inner.order, [*inner.output_types, np.dtype(bool)])
        self._inner = inner
        self.scratch_bytes = inner.scratch_bytes

    def load_kernels(self) -> None:
        self._inner.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        mask = np.broadcast_to(crop_mask(arrays[1], input_box, output_box), get_box_shape(output_box))
        return [*self._inner.compute_outputs(arrays, input_box, output_box), mask]


class _SecondPassOperation(Operation):
    """Merges and finalizes the states from the scratch files. A trailing mask array is left to its wrapper."""

    def __init__(self, task: PoolingTask, bounds: CallBounds) -> None:
        accumulator = StateAccumulator(task.reduction, bounds, task.index_type, task.geometry, reads_states=True)
        super().__init__(bounds.order, accumulator.output_types)
        self._accumulator = accumulator
        wide_item_sizes = [dtype.itemsize for dtype in accumulator.component_types if dtype.itemsize > _MAX_WORD_BYTES]
        reassembled_bytes = prod(bounds.input_shape) * sum(wide_item_sizes)
        merged_state_bytes = prod(bounds.output_shape) * accumulator.state_bytes
        self.scratch_bytes = accumulator.scratch_bytes + merged_state_bytes + reassembled_bytes

    def load_kernels(self) -> None:
        self._accumulator.load_kernels()

    def _assemble_component(self, words: Iterator[Array], dtype: DType, input_box: Box) -> Array:
        """Consume as many of `words` as hold one state component of type `dtype`, and return the component."""
        if dtype.itemsize <= _MAX_WORD_BYTES:
            return next(words)
        component = allocate_array(get_box_shape(input_box), dtype, self.order)
        for word in _view_as_words(component):
            word[...] = next(words)
        return component

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        words = iter(arrays)
        components = [self._assemble_component(words, dtype, input_box) for dtype in self._accumulator.component_types]
        return self._accumulator.compute_outputs(components, input_box, output_box)


def _split_geometry(geometry: Geometry, second_pass_axes: Sequence[int]) -> tuple[Geometry, Geometry]:
    """Return the geometries of the first and second pass. Each leaves the other's axes unchanged."""
    first_windows = []
    second_windows = []
    for axis, windows in enumerate(geometry.windows):
        is_pooled_second = axis in second_pass_axes
        first_windows.append(AxisWindows.make_identity(windows.input_length) if is_pooled_second else windows)
        second_windows.append(windows if is_pooled_second else AxisWindows.make_identity(windows.window_count))
    return geometry.replace_windows(tuple(first_windows)), geometry.replace_windows(tuple(second_windows))


def _estimate_time(execution: Execution, extra_bytes: int = 0) -> float:
    """Return the run time of `execution`, as the bytes that one thread could move. Each pass adds `extra_bytes`."""
    total_time = 0.0
    for pass_execution in execution.passes:
        input_bytes = sum(source.volume.nbytes for source in pass_execution.inputs)
        output_bytes = sum(sink.volume.nbytes for sink in pass_execution.output_grids[0].sinks)
        total_time += estimate_relative_time(pass_execution.plan) * (input_bytes + output_bytes + extra_bytes)
    return total_time


def _is_faster_than_single_pass(task: PoolingTask, two_passes: Execution, single_pass: Execution) -> bool:
    geometry = task.geometry
    # Windows that share their work compute states for the halo too. Those with a few dilated taps only read it.
    halo_state_bytes = 0
    if any(map(schedule.has_high_overlap, geometry.windows)):
        halo_state_bytes = prod(geometry.input_shape) * StateAccumulator.get_state_bytes(
            task.reduction, task.full_bounds
        )
    single_pass_time = _estimate_time(single_pass, halo_state_bytes)
    if task.stored_chunks and single_pass.sparsity:  # at best it skips every chunk that is not stored
        single_pass_time *= len(task.stored_chunks.indices) / prod(
            compute_grid_shape(geometry.input_shape, task.stored_chunks.chunks)
        )
    return _SCRATCH_TIME_FACTOR * _estimate_time(two_passes) < single_pass_time


def _preserves_summation_order(second_pass_windows: Sequence[AxisWindows]) -> bool:
    """Return whether a single pass would also reduce these axes last, and use the same loops on the others."""
    if any(map(schedule.has_long_windows, second_pass_windows[:-1])):
        return False
    return prod(windows.input_length for windows in second_pass_windows) > schedule.MAX_CHANNEL_COUNT


def _iter_second_pass_axes(task: PoolingTask, single_pass: Execution | None) -> Iterator[Sequence[int]]:
    """Yield the axes that the second pass would pool, for each valid way to divide the halos between two passes."""
    geometry = task.geometry
    order = task.full_bounds.order
    is_smoothing = isinstance(geometry, FilterGeometry) and geometry.method == "gaussian"
    has_states = task.reduction.reducer.has_mergeable_state and geometry.is_separable and not geometry.is_weighted
    if not (is_smoothing or has_states) or task.tile or task.counts_output_labels:
        return
    # Another summation order changes the last digits of a float sum, which only a plan with partial windows may do.
    sums_floats = (
        has_states
        and "f64" in select_state_spec(task.reduction, task.full_bounds, task.index_type).finalizer.components
    )
    must_preserve_order = sums_floats and single_pass and not single_pass.plan.traversal.has_partial_windows(0)
    overlapping_axes = [axis for axis in order if geometry.windows[axis].has_overlap]
    for last_first_pass_axis in overlapping_axes[:-1]:
        second_pass_axes = order[order.index(last_first_pass_axis) + 1 :]
        second_pass_windows = [geometry.windows[axis] for axis in second_pass_axes]
        if task.masks_outputs and not all(windows.keeps_grid for windows in second_pass_windows):
            continue
        if must_preserve_order and not _preserves_summation_order(second_pass_windows):
            continue
        yield second_pass_axes


def _build_two_passes(
    task: PoolingTask, second_pass_axes: Sequence[int], transaction: Transaction, budget: ResourceBudget
) -> Execution:
    first_geometry, second_geometry = _split_geometry(task.geometry, second_pass_axes)
    order = task.full_bounds.order

    def create_first_operation(request: OperationRequest) -> Operation:
        operation: Operation
        if isinstance(first_geometry, FilterGeometry):
            operation = FirstFilterPass(task.reduction, request.bounds, first_geometry)
        else:
            operation = _FirstPassOperation(task, request.bounds)
        return _MaskForwardingOperation(operation) if task.masks_outputs else operation

    def create_second_operation(request: OperationRequest) -> Operation:
        if isinstance(second_geometry, FilterGeometry):
            return task.wrap_with_fill(SecondFilterPass(task.reduction, request.bounds, second_geometry))
        return task.wrap_with_fill(_SecondPassOperation(task, request.bounds))

    whole_request = OperationRequest(CallBounds.from_geometry(first_geometry, order), has_partial_windows=False)
    location = task.sinks[0].location
    state_volumes = [
        IntermediateVolume(
            location, VolumeMetadata.from_shape(first_geometry.output_shape, dtype, order), transaction, location.path
        )
        for dtype in create_first_operation(whole_request).output_types
    ]
    first_grid = OutputGridSpec(first_geometry, [volume.sink for volume in state_volumes], create_first_operation)
    second_grid = OutputGridSpec(second_geometry, task.sinks, create_second_operation)
    first_pass = build_execution(task.inputs, [first_grid], budget)
    return build_execution(state_volumes, [second_grid], budget)._replace(earlier_passes=[first_pass])


def plan_two_passes(
    task: PoolingTask, single_pass: Execution | None, transaction: Transaction, budget: ResourceBudget
) -> Execution | None:
    """Return the fastest two-pass execution of `task`, or None if none fits `budget` or `single_pass` is faster.

    `single_pass` is None if no single pass fits. Scratch files are created in `transaction` when the passes run.
    """
    candidates = []
    for second_pass_axes in _iter_second_pass_axes(task, single_pass):
        with suppress(InsufficientMemoryError):
            candidates.append(_build_two_passes(task, second_pass_axes, transaction, budget))
    if not candidates:
        return None
    fastest = min(candidates, key=_estimate_time)
    return fastest if single_pass is None or _is_faster_than_single_pass(task, fastest, single_pass) else None
