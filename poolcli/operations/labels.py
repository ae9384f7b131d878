"""Resamples a label map onto a parallel grid that is finer on some axis, where most windows hold a single label."""

import math
from collections.abc import Sequence

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import get_address
from poolcli.kernels.cpu.calls import call_kernel, make_record
from poolcli.kernels.cpu.jit import loader
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array, Box, allocate_array, get_box_shape
from poolcli.model.values import ReductionSpec
from poolcli.model.windows import AxisWindows
from poolcli.operations.base import Operation
from poolcli.operations.weighted import SelectedValues, ThreadBuffers, copy_labels

_MAX_TAP_COUNT = 64  # voting takes time for each tap and each distinct label, so `mode` is faster beyond this
_EXACT_WEIGHT_LIMIT = 2**53
_MIN_ROW_LENGTH = 2 * abi.SAMPLE_LANES


def should_vote(reduction: ReductionSpec, bounds: CallBounds) -> bool:
    """Return whether `LabelVote` can compute the mode of `reduction`, and suits the windows of `bounds`."""
    geometry = bounds.geometry
    is_widened = any(windows.is_weighted and windows.span > windows.step for windows in geometry.windows)
    return (
        is_widened
        and not reduction.drops_voxels
        and geometry.max_tap_count <= _MAX_TAP_COUNT
        and geometry.max_weight < _EXACT_WEIGHT_LIMIT
        and geometry.output_shape[bounds.order[-1]] >= _MIN_ROW_LENGTH
    )


def _list_taps(windows: AxisWindows, input_range: range, output_range: range) -> tuple[Array, Array]:
    """Return the index into `input_range` and the weight of each tap, by output. Unused taps repeat a voxel."""
    starts, stops = (edges[:, None] for edges in windows.compute_edges(output_range))
    coverage = windows.compute_coverage(input_range, output_range)
    voxels = coverage.first_voxel[:, None] + np.arange(windows.max_tap_count)
    last_voxels = (coverage.first_voxel + coverage.tap_count - 1)[:, None]
    overlaps = np.minimum(stops, (voxels + 1) * windows.denominator) - np.maximum(starts, voxels * windows.denominator)
    indices = np.minimum(voxels, last_voxels).clip(input_range.start, input_range.stop - 1) - input_range.start
    return indices, np.where(voxels <= last_voxels, overlaps, 0).astype(np.float64)


class LabelVote(Operation):
    """Gives each output the label with the most weight in its window, and of equals the first in C order.

    The taps along rows are gathered first. A kernel then compares whole rows, and counts only where they differ.
    """

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._windows = bounds.geometry.windows
        self._input_type = reduction.input_dtype
        self._spec = abi.VoteSpec(f"u{8 * reduction.input_dtype.itemsize}")
        self._values = SelectedValues(reduction, bounds)
        self._buffers = ThreadBuffers()
        row_axis = bounds.order[-1]
        row_length = bounds.output_shape[row_axis]
        input_row_count = math.prod(bounds.input_shape) // max(1, bounds.input_shape[row_axis])
        gathered_count = input_row_count * row_length * self._windows[row_axis].max_tap_count
        table_bytes = 3 * 8 * bounds.geometry.max_tap_count * math.prod(bounds.output_shape) // row_length
        copied_count = gathered_count + math.prod(bounds.input_shape)
        self.scratch_bytes = self._values.scratch_bytes + copied_count * self._input_type.itemsize + table_bytes

    def load_kernels(self) -> None:
        loader.load_kernels([self._spec])
        self._values.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        shape = get_box_shape(output_box)
        stored = allocate_array(shape, self._input_type, self.order, is_zeroed=not all(input_box))
        if all(input_box):
            self._vote(arrays[0], input_box, output_box, stored)
        # An output without a voxel lies outside the input, and so gets the fill value afterward.
        return [self._values.finalize_results(stored, np.broadcast_to(True, shape), output_box)]

    def _vote(self, array: Array, input_box: Box, output_box: Box, target: Array) -> None:
        """Fill the contiguous `target`, which covers `output_box`, from `array`, which covers `input_box`."""
        *outer_axes, row_axis = self.order
        taps = list(map(_list_taps, self._windows, input_box, output_box, strict=True))
        column_indices, column_weights = taps[row_axis]
        labels = self._buffers.get_array("labels", array.shape, self._input_type, self.order)
        copy_labels(array, labels)
        gathered_shape = (*(array.shape[axis] for axis in outer_axes), *column_indices.T.shape)
        gathered_order = tuple(range(len(gathered_shape)))
        gathered = self._buffers.get_array("rows", gathered_shape, self._input_type, gathered_order, abi.SAMPLE_LANES)
        labels.transpose(self.order).take(column_indices.T, axis=-1, out=gathered, mode="clip")
        padded_weights = np.pad(np.ascontiguousarray(column_weights.T), ((0, 0), (0, abi.SAMPLE_LANES)))

        # The tables have an axis for each outer axis of the output, and then one for the taps of each axis.
        rank = len(self.order)
        tap_counts = [indices.shape[1] for indices, _ in taps]
        column_taps = np.indices(tap_counts)[row_axis]
        row_offsets = column_taps * gathered.strides[-2]
        row_weights = np.ones(tap_counts)
        for position, axis in reversed(list(enumerate(outer_axes))):
            indices, weights = taps[axis]
            table_shape = [1] * (2 * rank - 1)
            table_shape[position], table_shape[rank - 1 + axis] = indices.shape
            row_offsets = row_offsets + indices.reshape(table_shape) * gathered.strides[position]
            row_weights = row_weights * weights.reshape(table_shape)
        column_weight_offsets = column_taps * padded_weights.strides[0]
        votes = np.empty(column_taps.size * abi.SAMPLE_VOTE_BYTES, np.uint8)
        arguments = make_record(
            abi.VOTING,
            source=get_address(gathered),
            target=get_address(target),
            rows=row_offsets.size // column_taps.size,
            columns=len(column_indices),
            tap_count=column_taps.size,
            row_offsets=get_address(row_offsets),
            row_weights=get_address(row_weights),
            column_weights=get_address(padded_weights),
            column_weight_offsets=get_address(column_weight_offsets),
            votes=get_address(votes),
        )
        call_kernel(self._spec, arguments)
