"""Unpooling: writes pooled values back at their indices, for one box of the unpooled volume at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolcli.errors import Option, PoolError, add_error_context
from poolcli.kernels import abi
from poolcli.kernels.abi import get_address
from poolcli.kernels.cpu.calls import call_kernel, make_record
from poolcli.kernels.cpu.interpreter.general_specs import generalize_scatter
from poolcli.kernels.cpu.tiers import TierSelector
from poolcli.model.boxes import Array, AxisOrder, Box, DType, allocate_array, get_box_shape, invert_permutation
from poolcli.model.geometry import Geometry
from poolcli.operations.base import Operation

_MAX_INDEX_COUNT = 2**50  # the kernel divides in float64
_SINGLE_VOXEL_AXIS = np.array(
    abi.pack_fields(
        abi.UNPOOL_AXIS, count=1, length=1, step=1, span=1, unit=1, dilation=1, in_stop=1, inverse_dilation=1
    ),
    abi.UNPOOL_AXIS,
)


class Unpooler:
    """Scatters the outputs of `geometry` over its input. `stored_zero` is the stored value that means 0."""

    def __init__(self, geometry: Geometry, order: AxisOrder, index_format: str, stored_zero: Array) -> None:
        self.order = order
        self.dtype = stored_zero.dtype
        self._geometry = geometry
        self._index_format = index_format
        self._stored_zero = stored_zero
        self._index_strides = geometry.get_index_strides(index_format)
        axis_lengths = [windows.input_length * windows.denominator for windows in geometry.windows]
        index_count = max(geometry.get_index_limit(index_format), *axis_lengths)
        if index_count > _MAX_INDEX_COUNT:
            raise PoolError(f"cannot unpool into {index_count:,} voxels; the maximum is 2^50")
        # Overlapping windows can index the same voxel twice, and then the last in C order must be written last.
        has_overlap = any(windows.has_overlap for windows in geometry.windows)
        self._loop_order = tuple(range(len(order))) if has_overlap else order
        self._tier_selectors: dict[abi.ScatterSpec, TierSelector] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tier_selectors": {}}  # each process selects its own tier

    def _make_tuned_spec(self, index_type: DType) -> abi.ScatterSpec:
        return abi.ScatterSpec(
            value=f"u{8 * self.dtype.itemsize}",
            index_type=abi.get_element_type(index_type),
            indexed=tuple(self._index_strides[axis] > 0 for axis in self._loop_order),
            dilated=any(windows.dilation > 1 for windows in self._geometry.windows),
        )

    def _get_tier_selector(self, tuned_spec: abi.ScatterSpec) -> TierSelector:
        if tuned_spec not in self._tier_selectors:
            self._tier_selectors[tuned_spec] = TierSelector([tuned_spec], lambda: [generalize_scatter(tuned_spec)])
        return self._tier_selectors[tuned_spec]

    def load_kernel(self, index_type: DType) -> None:
        """Load the kernel for an index map that is stored as `index_type`."""
        self._get_tier_selector(self._make_tuned_spec(_get_kernel_index_type(index_type, self._index_format)))

    def _convert_to_flat(self, indices: Array) -> Array:
        """Return flat indices in the kernel's type. Coordinates give -1 for an empty window, and -2 if out of range."""
        indices = _validate_indices(indices)
        if self._index_format != "coords":
            return indices.astype(_get_kernel_index_type(indices.dtype, self._index_format), copy=False)
        lengths = [self._geometry.windows[axis].input_length for axis in sorted(self._geometry.pooled_axes)]
        coordinates = indices.astype(np.int64)
        is_in_range = ((coordinates >= 0) & (coordinates < lengths)).all(-1)
        flat_indices = coordinates @ [math.prod(lengths[position + 1 :]) for position in range(len(lengths))]
        return np.where(is_in_range, flat_indices, np.where((coordinates == -1).all(-1), -1, -2))

    def _make_rows_contiguous(self, array: Array) -> Array:
        """Return `array`, or a copy if it is not contiguous along the kernel's innermost loop."""
        if array.strides[self._loop_order[-1]] == array.itemsize:
            return array
        return np.ascontiguousarray(array.transpose(self._loop_order)).transpose(invert_permutation(self._loop_order))

    def allocate_target(self, box: Box) -> Array:
        """Return an array over `box` of the unpooled volume, filled with the stored zero."""
        target = allocate_array(get_box_shape(box), self.dtype, self.order, is_zeroed=True)
        if self._stored_zero:
            target[...] = self._stored_zero
        return target

    def scatter_values(self, values: Array, indices: Array, window_box: Box, target_box: Box, target: Array) -> None:
        """Write `values` at `indices`, which both cover `window_box`, into `target`, which covers `target_box`."""
        if not values.size:
            return
        flat_indices = self._make_rows_contiguous(self._convert_to_flat(indices))
        values = self._make_rows_contiguous(values)
        tuned_spec = self._make_tuned_spec(flat_indices.dtype)
        tier_selector = self._get_tier_selector(tuned_spec)
        spec = tuned_spec if tier_selector.is_tuned() else generalize_scatter(tuned_spec)
        padded_records = np.full(len(spec.indexed), _SINGLE_VOXEL_AXIS)
        axis_records = padded_records[-len(target_box) :]
        for position, axis in enumerate(self._loop_order):
            windows = self._geometry.windows[axis]
            axis_records[position] = abi.pack_fields(
                abi.UNPOOL_AXIS,
                count=len(window_box[axis]),
                value_stride=values.strides[axis],
                index_stride=flat_indices.strides[axis],
                indexed=tuned_spec.indexed[position],
                length=windows.input_length,
                step=windows.step,
                span=windows.span,
                unit=windows.denominator,
                dilation=windows.dilation,
                edge=window_box[axis].start * windows.step - windows.padding_before,
                in_start=target_box[axis].start,
                in_stop=target_box[axis].stop,
                target_stride=target.strides[axis] // target.itemsize,
                inverse_weight=1 / (self._index_strides[axis] or 1),
                inverse_length=1 / windows.input_length,
                inverse_dilation=1 / windows.dilation,
            )
        discard_slot = np.empty(1, self.dtype)  # receives the values that belong outside `target_box`
        arguments = make_record(
            abi.CALL,
            length=self._geometry.get_index_limit(self._index_format),
            axis=get_address(padded_records),
            source=get_address(values),
            indices=get_address(flat_indices),
            target=get_address(target),
            temp_buffer=get_address(discard_slot),
        )
        with tier_selector.measure_general_time():
            has_invalid_index = call_kernel(spec, arguments)
        if has_invalid_index:
            loop_positions = axis_records["position"]
            local_index = tuple(int(loop_positions[self._loop_order.index(axis)]) for axis in range(len(target_box)))
            window_index = tuple(axis_range[offset] for axis_range, offset in zip(window_box, local_index, strict=True))
            raise PoolError(
                t"index {indices[local_index].tolist()} at {window_index} lies outside its window; "
                t"use the window options and the {Option('index_format')} that produced the index map"
            )


def _get_kernel_index_type(stored_type: DType, index_format: str) -> DType:
    """Return the type in which the kernel reads an index map of `stored_type`."""
    return np.dtype(np.int32 if stored_type == np.int32 and index_format != "coords" else np.int64)


def _validate_indices(indices: Array) -> Array:
    """Return `indices` limited to the range of int64. Floats must be integral: some tools save only floats."""
    if indices.dtype.kind == "f" and not ((indices == np.rint(indices)) & (np.abs(indices) < 2.0**53)).all():
        raise PoolError("contains values that are not whole numbers, so it is not an index map")
    return np.minimum(indices, 2**62) if indices.dtype == np.uint64 else indices


class UnpoolOperation(Operation):
    """Writes values, the first input, back at their indices, the second.

    `index_type` is the index map's stored type, and `index_path` names it in errors. `convert_values` converts stored
    values to the output's type and units.
    """

    def __init__(
        self,
        unpooler: Unpooler,
        index_type: DType,
        index_path: str,
        convert_values: Callable[[Array], Array] | None,
        scratch_bytes: int,
    ) -> None:
        super().__init__(unpooler.order, [unpooler.dtype])
        self._unpooler = unpooler
        self._index_type = index_type
        self._index_path = index_path
        self._convert_values = convert_values
        self.scratch_bytes = scratch_bytes

    def load_kernels(self) -> None:
        self._unpooler.load_kernel(self._index_type)

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        values, indices = arrays
        result = self._unpooler.allocate_target(output_box)
        with add_error_context(self._index_path):
            if self._convert_values:
                values = self._convert_values(values)
            self._unpooler.scatter_values(values, indices, input_box, output_box, result)
        return [result]
