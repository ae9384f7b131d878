"""The direct kernel: a tuned loop that pools small non-overlapping windows, or small spheres, without passes."""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import get_address, get_byte_size
from poolcli.kernels.cpu.jit import loader
from poolcli.kernels.cpu.pipeline import (
    MIN_RUN_COUNT,
    BoundCall,
    CallBounds,
    count_useful_threads,
    get_element_strides,
    list_compared_values,
    make_constants_record,
    specialize_finalizer,
)
from poolcli.kernels.state_specs import StateSpec
from poolcli.model.boxes import Array, Box, Shape, compute_slab_shape, get_box_shape
from poolcli.model.values import ReductionSpec
from poolcli.model.windows import AxisWindows, ceil_div

PREBUILT_VECTOR_BYTES = 32  # of the tuned kernels that come with the package
_POOLED_AXIS_COUNT = 3  # the kernel pools along the fastest axes only
_MIN_LANES = 4
_MIN_UNPOOLED_ROW_LENGTH = 32  # a shorter unpooled row holds channels, for which passes fill their vectors better
_MIN_RUN_VOXELS = 2**16
_MAX_RUN_VOXELS = 2**21


def _list_storage_axes(bounds: CallBounds) -> list[int]:
    """Return the axes in storage order, except those of length 1 that the windows leave unchanged."""
    return [axis for axis in bounds.order if bounds.geometry.windows[axis] != AxisWindows.make_identity(1)]


def _to_storage_order[Item](bounds: CallBounds, values_by_axis: Sequence[Item], fill_value: Item) -> list[Item]:
    """Return the values of the storage axes, padded in front with `fill_value` to at least three items."""
    axes = _list_storage_axes(bounds)
    return [fill_value] * (_POOLED_AXIS_COUNT - len(axes)) + [values_by_axis[axis] for axis in axes]


def _count_full_row_windows(bounds: CallBounds) -> int:
    """Return how many windows along the fastest axis have all their taps, at most those of one call."""
    row_axis = _list_storage_axes(bounds)[-1]
    windows = bounds.geometry.windows[row_axis]
    first_full = max(0, ceil_div(windows.padding_before, windows.step))
    last_full = (windows.input_length + windows.padding_before - windows.span) // windows.step
    return min(bounds.output_shape[row_axis], last_full + 1 - first_full)


def supports_direct_kernel(state: StateSpec, bounds: CallBounds, reduced_axes: Sequence[int]) -> bool:
    """Return whether the direct kernel can compute `state` within `bounds`.

    The windows must be small, either spheres or non-overlapping, and `reduced_axes` must be among the three fastest.
    """
    axes = _list_storage_axes(bounds)
    map_spec = state.components[0].map_spec
    finalizer = state.finalizer
    if not reduced_axes or not set(reduced_axes) <= set(axes[-_POOLED_AXIS_COUNT:]):
        return False
    if finalizer.finalizer == "state" or finalizer.padded:
        return False
    if map_spec.merge == "norm" or map_spec.is_fractional_power:
        return False  # unrolling would give each tap its own copy of a long computation
    axis_windows = [bounds.geometry.windows[axis] for axis in axes]
    row_windows = axis_windows[-1]
    min_full_windows = _MIN_UNPOOLED_ROW_LENGTH if row_windows.is_identity else _MIN_LANES
    if _count_full_row_windows(bounds) < min_full_windows:
        return False
    if bounds.geometry.footprint is not None:
        # The spheres at the ends of a row are computed one at a time, so there must be few.
        is_small = bounds.geometry.max_tap_count <= abi.MAX_REGISTER_TAPS and row_windows.span <= abi.MAX_UNROLLED_TAPS
        return is_small and not finalizer.index_type
    return (
        all(windows.denominator == windows.dilation == 1 for windows in axis_windows)
        and all(windows.span == windows.step <= abi.MAX_UNROLLED_TAPS for windows in axis_windows)
        and not any(windows.may_be_empty for windows in axis_windows)  # the loop reads a voxel for every window
        and prod(windows.span for windows in axis_windows) <= abi.MAX_REGISTER_TAPS
    )


def make_direct_spec(state: StateSpec, bounds: CallBounds, vector_bytes: int) -> abi.DirectSpec:
    """Return the direct kernel for registers of `vector_bytes`. `supports_direct_kernel` must accept the job."""

    def select_pooled_axes[Item](values_by_axis: Sequence[Item], fill_value: Item) -> list[Item]:
        return _to_storage_order(bounds, values_by_axis, fill_value)[-_POOLED_AXIS_COUNT:]

    pooled_windows = select_pooled_axes(bounds.geometry.windows, AxisWindows.make_identity(1))
    kernel_shape = tuple(windows.kernel_size for windows in pooled_windows)
    footprint = bounds.geometry.footprint
    sphere_taps = [] if footprint is None else np.argwhere(footprint).tolist()
    finalizer = specialize_finalizer(state.finalizer, len(sphere_taps) or prod(kernel_shape), vector_bytes)
    # A vector is one register of the narrowest keys, since the taps occupy the other registers.
    register_lanes = vector_bytes // get_byte_size(
        finalizer.source if finalizer.index_type else finalizer.components[0]
    )
    max_lanes = 2 ** (_count_full_row_windows(bounds).bit_length() - 1)
    user_axes = select_pooled_axes(range(len(bounds.order)), -1)
    breaks_ties = finalizer.loop == "mode" or finalizer.index_type
    return abi.DirectSpec(
        value_maps=tuple(component.map_spec for component in state.components),
        finalizer=finalizer._replace(lanes=min(max(register_lanes, _MIN_LANES), max_lanes)),
        taps=kernel_shape,
        c_order=tuple(np.argsort(user_axes).tolist()) if breaks_ties else (),
        has_edges=not all(windows.are_all_full for windows in pooled_windows[:-1]),
        ball=tuple(tuple(select_pooled_axes(tap, 0)) for tap in sphere_taps),
    )


class DirectPipeline:
    """Replaces a tuned `KernelPipeline` for a job that `supports_direct_kernel` accepts."""

    scratch_bytes = 0

    def __init__(self, state: StateSpec, reduction: ReductionSpec, bounds: CallBounds) -> None:
        self._to_storage_order = partial(_to_storage_order, bounds)
        self._constants = state.constants
        self._compared_values = list_compared_values(reduction)
        self._windows = self._to_storage_order(bounds.geometry.windows, AxisWindows.make_identity(1))
        self._index_weights = self._to_storage_order(
            bounds.geometry.get_index_strides(reduction.index_format or "flat"), 0
        )
        self._spec = make_direct_spec(state, bounds, PREBUILT_VECTOR_BYTES)
        if not loader.is_prebuilt(self._spec):  # the loop is mostly memory-bound, so wider registers gain little
            self._spec = make_direct_spec(state, bounds, loader.get_vector_bytes())

    def list_specs(self) -> list[abi.KernelSpec]:
        """Return the specs of all kernels that it needs."""
        return [self._spec]

    def _choose_run_shape(self, output_shape: Shape) -> Shape:
        """Return the shape of the outputs that a thread claims at once. Both shapes are in storage order.

        Large runs keep a thread on its own memory pages, and small ones balance the load.
        """
        voxels_per_output = prod(windows.step for windows in self._windows)
        run_voxels = prod(output_shape) * voxels_per_output // MIN_RUN_COUNT
        run_voxels = min(max(run_voxels, _MIN_RUN_VOXELS), _MAX_RUN_VOXELS)
        pooled_shape = compute_slab_shape(
            output_shape[-_POOLED_AXIS_COUNT:], (0, 1, 2), run_voxels // voxels_per_output
        )
        return (1,) * (len(output_shape) - _POOLED_AXIS_COUNT) + pooled_shape

    def count_blocks(self, output_shape: Shape) -> int:
        """Return the number of blocks that threads can divide among them in a call for `output_shape`."""
        storage_shape = tuple(self._to_storage_order(output_shape, 1))
        return prod(map(ceil_div, storage_shape, self._choose_run_shape(storage_shape), strict=True))

    def bind_boxes(self, input_box: Box, output_box: Box, source: Array, target: Array) -> BoundCall:
        """Prepare a call from `input_box` to `output_box`, for arrays with the strides of `source` and `target`."""
        input_ranges = self._to_storage_order(input_box, range(1))
        output_ranges = self._to_storage_order(output_box, range(1))
        input_strides = self._to_storage_order(get_element_strides(source), 0)
        output_strides = self._to_storage_order(get_element_strides(target), 0)
        run_shape = self._choose_run_shape(get_box_shape(tuple(output_ranges)))
        axis_fields = [
            abi.pack_fields(
                abi.AXIS,
                length=windows.input_length,
                step=windows.step,
                span=windows.span,
                pad_before=windows.padding_before,
                in_start=input_ranges[axis].start,
                in_stop=input_ranges[axis].stop,
                out_start=output_ranges[axis].start,
                out_stop=output_ranges[axis].stop,
                block_length=run_shape[axis],
                block_count=ceil_div(len(output_ranges[axis]), run_shape[axis]),
                index_weight=self._index_weights[axis],
                in_stride=input_strides[axis],
                out_stride=output_strides[axis],
            )
            for axis, windows in enumerate(self._windows)
        ]
        axis_records = np.array(axis_fields, np.int64)
        run_count = self.count_blocks(get_box_shape(output_box))
        constants = make_constants_record({**self._constants, "match_values": get_address(self._compared_values)})
        job_fields = abi.pack_fields(
            abi.JOB,
            rank=len(axis_records),
            axes=get_address(axis_records),
            constants=get_address(constants),
            task_count=run_count,
        )
        return BoundCall(
            kernel=loader.wrap_kernel(loader.load_kernels(self.list_specs())[self._spec]),
            job_fields=job_fields,
            referenced_objects=(axis_records, constants, self._compared_values),
            scratch_bytes=0,
            max_threads=min(run_count, count_useful_threads(source.nbytes)),
            is_masked=self._spec.value_maps[0].masked,
        )
