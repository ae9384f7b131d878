"""Operations that wrap another one: to reorient its arrays, to overwrite some outputs, or to accept constant steps."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array, AxisMapping, Box, make_slices
from poolcli.model.geometry import WindowGeometry
from poolcli.operations.base import MergeableAdapter, MergeableOperation, Operation


class SparseInputAdapter(MergeableAdapter):
    """Runs `inner` on stored voxels, and `constant_operation`, which reads no voxels, on constant steps."""

    def __init__(self, inner: Operation, constant_operation: MergeableOperation[Any]) -> None:
        super().__init__(inner)
        self._constant_operation = constant_operation

    def accumulate_constant(self, value: Array, input_box: Box, output_box: Box) -> list[Array]:
        state = self._constant_operation.accumulate_constant(value, input_box, output_box)
        return self._constant_operation.finalize_state(state, output_box, output_box)


def crop_mask(mask: Array, input_box: Box, output_box: Box) -> Array:
    """Crop `mask`, which covers `input_box`, to `output_box` on the same grid. Axes of length 1 are broadcast."""
    axis_slices = zip(make_slices(output_box, input_box), mask.shape, strict=True)
    return mask[tuple(slice(None) if length == 1 else axis_slice for axis_slice, length in axis_slices)]


class MaskedOutputOperation(Operation):
    """Runs `inner`, which keeps the input's grid, and overwrites the outputs outside the mask, the last input.

    `fill_values` has the value to write for each result.
    """

    def __init__(self, inner: Operation, fill_values: Sequence[float]) -> None:
        super().__init__(inner.order, inner.output_types)
        self._inner = inner
        self._fill_values = fill_values
        self.scratch_bytes = inner.scratch_bytes

    def load_kernels(self) -> None:
        self._inner.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        results = self._inner.compute_outputs(arrays, input_box, output_box)
        is_outside = ~crop_mask(arrays[-1], input_box, output_box)
        for result, fill_value in zip(results, self._fill_values, strict=False):
            np.copyto(result, np.array(fill_value, result.dtype), where=is_outside)
        return results


def reorient_bounds(bounds: CallBounds, orientation: AxisMapping) -> CallBounds:
    """Return `bounds` with its axes permuted and reversed into the stored orientation of `orientation`."""
    geometry = bounds.geometry
    windows = list(orientation.unmap_values(geometry.windows, geometry.windows[0]))
    for axis in orientation.flipped_axes:
        windows[axis] = windows[axis].mirror_axis()
    return CallBounds(
        WindowGeometry(tuple(windows), geometry.pooled_axes),
        orientation.unmap_order(bounds.order),
        output_shape=orientation.unmap_values(bounds.output_shape, 1),
        input_shape=orientation.unmap_values(bounds.input_shape, 1),
    )


class ReorientedOperation(MergeableOperation[Any]):
    """Runs `inner`, which was made for `reorient_bounds(bounds, orientation)`, on arrays oriented as `bounds` is.

    `voxel_bytes` is the input's item size: kernels need a copy of an array that has a reversed axis.
    """

    def __init__(self, inner: Operation, bounds: CallBounds, orientation: AxisMapping, voxel_bytes: int) -> None:
        super().__init__(bounds.order, inner.output_types)
        self._inner = inner.as_mergeable()
        self._orientation = orientation
        self._input_shape = orientation.unmap_values(bounds.geometry.input_shape, 1)
        self._output_shape = orientation.unmap_values(bounds.geometry.output_shape, 1)
        copy_bytes = prod(bounds.input_shape) * voxel_bytes if orientation.flipped_axes else 0
        self.scratch_bytes = inner.scratch_bytes + copy_bytes

    @property
    def state_bytes(self) -> int:
        return self._inner.state_bytes

    def _map_input_box(self, box: Box) -> Box:
        return self._orientation.unmap_box(box, self._input_shape)

    def _map_output_box(self, box: Box) -> Box:
        return self._orientation.unmap_box(box, self._output_shape)

    def load_kernels(self) -> None:
        self._inner.load_kernels()

    def create_state(self, output_box: Box) -> Any:
        return self._inner.create_state(self._map_output_box(output_box))

    def accumulate_voxels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> Any:
        reoriented_arrays = [self._orientation.unmap_array(array) for array in arrays]
        return self._inner.accumulate_voxels(
            reoriented_arrays, self._map_input_box(input_box), self._map_output_box(output_box)
        )

    def accumulate_constant(self, value: Array, input_box: Box, output_box: Box) -> Any:
        return self._inner.accumulate_constant(value, self._map_input_box(input_box), self._map_output_box(output_box))

    def merge_state(self, tile_state: Any, tile_box: Box, step_state: Any, output_box: Box) -> None:
        self._inner.merge_state(
            tile_state, self._map_output_box(tile_box), step_state, self._map_output_box(output_box)
        )

    def finalize_state(self, tile_state: Any, tile_box: Box, output_box: Box) -> list[Array]:
        results = self._inner.finalize_state(
            tile_state, self._map_output_box(tile_box), self._map_output_box(output_box)
        )
        return [self._orientation.invert_mapping().unmap_array(result) for result in results]


class FillOutsideOperation(MergeableOperation[Any]):
    """Runs `inner`, and sets the outputs outside `covered_box` to `fill_value`."""

    def __init__(self, inner: Operation, covered_box: Box, fill_value: float) -> None:
        super().__init__(inner.order, inner.output_types)
        self._inner = inner.as_mergeable()
        self._covered_box = covered_box
        self._fill_value = fill_value
        self.scratch_bytes = inner.scratch_bytes

    @property
    def state_bytes(self) -> int:
        return self._inner.state_bytes

    def load_kernels(self) -> None:
        self._inner.load_kernels()

    def create_state(self, output_box: Box) -> Any:
        return self._inner.create_state(output_box)

    def accumulate_voxels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> Any:
        return self._inner.accumulate_voxels(arrays, input_box, output_box)

    def accumulate_constant(self, value: Array, input_box: Box, output_box: Box) -> Any:
        return self._inner.accumulate_constant(value, input_box, output_box)

    def merge_state(self, tile_state: Any, tile_box: Box, step_state: Any, output_box: Box) -> None:
        self._inner.merge_state(tile_state, tile_box, step_state, output_box)

    def finalize_state(self, tile_state: Any, tile_box: Box, output_box: Box) -> list[Array]:
        (result,) = self._inner.finalize_state(tile_state, tile_box, output_box)
        for axis, (output_range, covered_range) in enumerate(zip(output_box, self._covered_box, strict=True)):
            along_axis = np.moveaxis(result, axis, 0)
            along_axis[: max(covered_range.start - output_range.start, 0)] = self._fill_value
            along_axis[max(covered_range.stop - output_range.start, 0) :] = self._fill_value
        return [result]
