"""Reduces a spherical window around every voxel.

The voxels of a step are copied into a flat, zero-padded buffer. Each tap of the sphere is then one offset in it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from poolcli.kernels import abi
from poolcli.kernels.abi import get_address
from poolcli.kernels.cpu import direct
from poolcli.kernels.cpu.calls import call_kernel, make_record
from poolcli.kernels.cpu.interpreter.general_specs import make_shifted_merge_pass
from poolcli.kernels.cpu.jit import loader
from poolcli.kernels.cpu.pipeline import CallBounds, make_constants_record
from poolcli.kernels.cpu.tiers import TierSelector
from poolcli.kernels.state_specs import StateSpec
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    DType,
    Shape,
    compute_slab_shape,
    get_box_shape,
    intersect_boxes,
    invert_permutation,
    make_full_box,
    make_slices,
    replace_item,
    split_box,
)
from poolcli.model.geometry import Sphere, WindowGeometry, find_footprint_rows
from poolcli.model.values import ReductionSpec
from poolcli.model.windows import AxisWindows, ceil_div
from poolcli.operations.base import Operation, OperationSelector, WholeArrayFunction
from poolcli.operations.separable import (
    INDEX_TYPE,
    StateAccumulator,
    find_reduced_axes,
    make_inputs_readable,
    select_state_spec,
)

_GATHER_BYTES = 2**22  # of taps gathered at a time; with a quarter of this, Python overhead was half the time
_GATHER_BATCH_VOXELS = 2**18  # of one large sphere's bounding box, whose taps are copied at a time
_MIN_GATHERED_WINDOWS = 64  # one vector of windows
# Up to a radius of two voxels, one sweep over all taps is faster than sharing the results of rows. The direct kernel
# adds in the order of that sweep, so this must be at least abi.MAX_REGISTER_TAPS.
_MAX_SINGLE_SWEEP_TAPS = 33
_MAX_UNDIVIDED_VOXELS = 2**18  # in the bounding box of a sphere: a radius of 31 voxels
_SECTION_BYTES = 2**23  # of one thread's buffers, for a larger sphere


class _PaddedLayout:
    """The layout of a flat buffer for the padded input of `output_box`, in storage order `order`.

    `offsets` is the bounding box of the sphere, or of one section of it, relative to the sphere's center.
    """

    def __init__(self, offsets: Box, output_box: Box, order: AxisOrder) -> None:
        self.box = tuple(
            range(indices.start + offset[0], indices.stop + offset[-1])
            for indices, offset in zip(output_box, offsets, strict=True)
        )
        self._order = order
        self._output_box = output_box
        shape = get_box_shape(self.box)
        self.size = prod(shape)
        self.strides = [prod(shape[faster] for faster in order[order.index(axis) + 1 :]) for axis in range(len(order))]
        # A window's result is stored at the first voxel of its bounding box, so the results span this many elements.
        self.result_span = 1 + sum(
            (len(indices) - 1) * stride for indices, stride in zip(output_box, self.strides, strict=True)
        )

    def view_padded(self, buffer: Array) -> Array:
        """Return a view of `buffer` with the shape of the padded box."""
        stored_shape = [len(self.box[axis]) for axis in self._order]
        return buffer[: self.size].reshape(stored_shape).transpose(invert_permutation(self._order))

    def view_inputs(self, buffer: Array, input_box: Box) -> Array:
        """Return a view of the part of `buffer` that holds `input_box`."""
        return self.view_padded(buffer)[make_slices(input_box, self.box)]

    def view_outputs(self, buffer: Array) -> Array:
        """Return a view of the results in `buffer`."""
        return self.view_padded(buffer)[make_slices(make_full_box(get_box_shape(self._output_box)))]

    def crop_inputs(self, arrays: Sequence[Array], input_box: Box) -> tuple[list[Array], Box]:
        """Crop `arrays`, which cover `input_box`, to the padded box, and return them with their new box.

        A step may have read further voxels only to keep its rows whole.
        """
        cropped_box = intersect_boxes(input_box, self.box)
        cropped = [np.broadcast_to(array, arrays[0].shape)[make_slices(cropped_box, input_box)] for array in arrays]
        return cropped, cropped_box


def _count_padded_voxels(offsets_shape: Shape, output_shape: Shape) -> int:
    """Return the size of a `_PaddedLayout` for boxes of these shapes."""
    return prod(count + length - 1 for count, length in zip(output_shape, offsets_shape, strict=True))


class _ShiftMerger:
    """Merges shifted views of flat state buffers. Each must end with `abi.BUFFER_PADDING_BYTES` unused bytes."""

    def __init__(self, state_spec: StateSpec) -> None:
        self._specs = [make_shifted_merge_pass(component.map_spec) for component in state_spec.components]
        self._constants = make_constants_record(state_spec.constants)

    def load_kernels(self) -> None:
        loader.load_kernels(self._specs)

    def merge_shifted(
        self, component_index: int, target: Array, sources: Sequence[tuple[Array, Sequence[int]]], length: int
    ) -> None:
        """Set `target[:length]` to the merge of `buffer[offset:]`, for each (buffer, offsets) pair in `sources`."""
        row_addresses = np.array(
            [get_address(buffer) + offset * buffer.itemsize for buffer, offsets in sources for offset in offsets],
            np.int64,
        )
        arguments = make_record(
            abi.CALL,
            constants=get_address(self._constants),
            table=get_address(row_addresses),
            row_count=len(row_addresses),
            run_length=length,
            target=get_address(target),
        )
        call_kernel(self._specs[component_index], arguments)


class _ComponentBuffers(NamedTuple):
    """Flat buffers for one state component: of each voxel, of the row that starts at it, and of its sphere."""

    voxels: Array
    rows: Array
    spheres: Array


class _Section(NamedTuple):
    """Consecutive planes of a sphere."""

    offsets: Box  # from the sphere's center
    row_starts: dict[int, Array]  # by row length, ascending: the index of the first voxel of each such row


class SphereStateReducer(Operation):
    """Applies a reducer whose states merge. A sphere is rows of a few lengths, and equal lengths share their work.

    A large sphere is merged section by section, for one block of outputs at a time, so that the buffers stay small.
    The sections depend only on the sphere, and therefore so does the order of additions.
    """

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, sphere: Sphere, index_type: DType) -> None:
        self._sphere = sphere
        sphere_axes = [axis for axis in bounds.order if sphere.half_widths[axis]] or [0]
        self._row_axis = sphere_axes[-1]
        self._section_shape = get_box_shape(sphere.offsets)
        self._block_shape = bounds.output_shape
        if len(sphere_axes) > 2 and prod(self._section_shape) > _MAX_UNDIVIDED_VOXELS:
            self._section_shape = replace_item(self._section_shape, sphere_axes[0], 1)
            max_voxels = _SECTION_BYTES // (3 * StateAccumulator.get_state_bytes(reduction, bounds))
            self._block_shape = _shrink_block(bounds.output_shape, self._section_shape, max_voxels)
        padded_shape = [
            count + length - 1 for count, length in zip(self._block_shape, self._section_shape, strict=True)
        ]
        input_shape = tuple(map(min, padded_shape, bounds.input_shape, strict=True))
        # The accumulator only maps each voxel to a state and finalizes states, so its windows are the identity.
        voxel_geometry = bounds.geometry.replace_windows(
            tuple(map(AxisWindows.make_identity, bounds.geometry.output_shape))
        )
        voxel_bounds = CallBounds(voxel_geometry, bounds.order, input_shape, input_shape)
        self._accumulator = StateAccumulator(reduction, voxel_bounds, index_type)
        super().__init__(bounds.order, self._accumulator.output_types)
        self._merger = _ShiftMerger(self._accumulator.state_spec)
        self._buffer_length = _count_padded_voxels(self._section_shape, self._block_shape) + abi.BUFFER_PADDING_BYTES
        self._buffer_pool: list[list[_ComponentBuffers]] = []  # allocating for each step took half the time
        self.scratch_bytes = self._accumulator.scratch_bytes + 3 * self._buffer_length * self._accumulator.state_bytes

    @cached_property
    def _sections(self) -> list[_Section]:
        offsets = self._sphere.offsets
        return [
            _Section(section_box, self._find_row_starts(self._sphere.footprint[make_slices(section_box, offsets)]))
            for section_box in split_box(offsets, self._section_shape, self.order)
        ]

    def _find_row_starts(self, footprint: Array) -> dict[int, Array]:
        """Return the indices at which the rows of `footprint` start, by row length."""
        if self._sphere.tap_count <= _MAX_SINGLE_SWEEP_TAPS:
            return {1: np.argwhere(footprint)}
        first_indices, lengths = find_footprint_rows(footprint, self._row_axis)
        starts = np.argwhere(lengths)
        starts[:, self._row_axis] = first_indices[lengths > 0]
        lengths = lengths[lengths > 0]
        return {length: starts[lengths == length] for length in sorted(set(lengths.tolist()))}

    def load_kernels(self) -> None:
        self._accumulator.load_kernels()
        self._merger.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        blocks = list(split_box(output_box, self._block_shape, self.order))
        if len(blocks) == 1:
            return self._reduce_block(arrays, input_box, output_box)
        results = self.allocate_outputs(output_box)
        for block in blocks:
            for result, block_result in zip(results, self._reduce_block(arrays, input_box, block), strict=True):
                result[make_slices(block, output_box)] = block_result
        return results

    def _reduce_block(self, arrays: Sequence[Array], input_box: Box, block: Box) -> list[Array]:
        """Return the results of `block`, a box of outputs no larger than the block shape."""
        components = self._acquire_buffers()
        has_partial_result = False
        for section in self._sections:
            padded = _PaddedLayout(section.offsets, block, self.order)
            if not (section.row_starts and all(intersect_boxes(input_box, padded.box))):
                continue
            section_arrays, section_box = padded.crop_inputs(arrays, input_box)
            for buffers in components:
                buffers.voxels[: padded.size].view(np.uint8).fill(0)
            voxel_states = [padded.view_inputs(buffers.voxels, section_box) for buffers in components]
            self._accumulator.accumulate_into(voxel_states, section_arrays, section_box, section_box)
            for component_index, buffers in enumerate(components):
                self._merge_rows(component_index, buffers, padded, section, has_partial_result)
            has_partial_result = True
        sphere_states = [padded.view_outputs(buffers.spheres) for buffers in components]
        results = self._accumulator.finalize_state(sphere_states, block, block)
        self._buffer_pool.append(components)
        return results

    def _acquire_buffers(self) -> list[_ComponentBuffers]:
        """Return buffers for each state component, from the pool if it has any. Threads may call it concurrently."""
        with suppress(IndexError):
            return self._buffer_pool.pop()
        component_types = self._accumulator.component_types
        return [_ComponentBuffers(*np.empty((3, self._buffer_length), dtype)) for dtype in component_types]

    def _merge_rows(
        self,
        component_index: int,
        buffers: _ComponentBuffers,
        padded: _PaddedLayout,
        section: _Section,
        has_partial_result: bool,
    ) -> None:
        """Merge the rows of `section` into `buffers.spheres`, extending the row states from short to long."""
        stride = padded.strides[self._row_axis]
        row_states = buffers.voxels
        row_length = 1
        for length, starts in section.row_starts.items():
            if length > row_length:
                new_offsets = range(row_length * stride, length * stride, stride)
                row_sources = [(row_states, range(1)), (buffers.voxels, new_offsets)]
                self._merger.merge_shifted(component_index, buffers.rows, row_sources, padded.size - new_offsets[-1])
                row_states = buffers.rows
                row_length = length
            sources = [(buffers.spheres, [0])] if has_partial_result else []
            sources.append((row_states, np.dot(starts, padded.strides).tolist()))
            self._merger.merge_shifted(component_index, buffers.spheres, sources, padded.result_span)
            has_partial_result = True


def _shrink_block(block_shape: Shape, section_shape: Shape, max_voxels: int) -> Shape:
    """Halve `block_shape` until its padded input, for a section of `section_shape`, has at most `max_voxels`."""
    while _count_padded_voxels(section_shape, block_shape) > max_voxels and max(block_shape) > 1:
        # The axis with the smallest relative halo goes first, since that repeats the least work.
        axis = max(range(len(block_shape)), key=lambda axis: (block_shape[axis] - 1) / section_shape[axis])
        block_shape = replace_item(block_shape, axis, ceil_div(block_shape[axis], 2))
    return block_shape


class SphereRankReducer(Operation):
    """Applies the median, a percentile or the mode: it gathers the taps of each sphere into a column to reduce.

    It serves spheres that are too small for a sliding histogram to be faster, or too large for one to fit in memory.
    """

    def __init__(
        self, reduction: ReductionSpec, bounds: CallBounds, sphere: Sphere, select_inner: OperationSelector
    ) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._sphere = sphere
        tap_count = sphere.tap_count
        voxel_bytes = reduction.input_dtype.itemsize + 1  # with its mask
        min_window_count = _MIN_GATHERED_WINDOWS if tap_count <= abi.MAX_GATHERED_TAPS else 1
        window_count = max(_GATHER_BYTES // (tap_count * voxel_bytes), min_window_count)
        self._block_shape = compute_slab_shape(bounds.output_shape, bounds.order, window_count)
        self._is_one_window_per_block = window_count == 1
        column_geometry = WindowGeometry(
            (AxisWindows.make_adaptive(tap_count, 1), AxisWindows.make_identity(window_count)), pooled_axes=(0,)
        )
        self._inner = select_inner(
            reduction._replace(is_masked=True), CallBounds.from_geometry(column_geometry, (0, 1)), False
        )
        gathered_bytes = tap_count * window_count * voxel_bytes
        self.scratch_bytes = self._inner.scratch_bytes + gathered_bytes
        if self._is_one_window_per_block:
            self.scratch_bytes += _GATHER_BATCH_VOXELS * voxel_bytes
        else:
            padded_voxel_count = _count_padded_voxels(get_box_shape(sphere.offsets), bounds.output_shape)
            self.scratch_bytes += gathered_bytes + padded_voxel_count * voxel_bytes + tap_count * 8 * len(bounds.order)

    def load_kernels(self) -> None:
        self._inner.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        if self._is_one_window_per_block:
            return self._reduce_each_window(arrays, input_box, output_box)
        (result,) = self.allocate_outputs(output_box)
        padded = _PaddedLayout(self._sphere.offsets, output_box, self.order)
        (data, *masks), input_box = padded.crop_inputs(arrays, input_box)
        padded_data = np.zeros(padded.size, data.dtype)
        padded_mask = np.zeros(padded.size, bool)
        padded.view_inputs(padded_data, input_box)[...] = data
        padded.view_inputs(padded_mask, input_box)[...] = masks[0] if masks else True
        # Indexed by a tap of the bounding box, each of these gives that tap for every output.
        tap_views = [sliding_window_view(padded.view_padded(flat), result.shape) for flat in (padded_data, padded_mask)]
        tap_indices = np.nonzero(self._sphere.footprint)
        rank = len(output_box)
        stored_axes = (*range(rank), *(rank + axis for axis in self.order))
        for block in split_box(make_full_box(result.shape), self._block_shape, self.order):
            block_index = (slice(None),) * rank + make_slices(block)
            gathered = [view[block_index].transpose(stored_axes)[tap_indices] for view in tap_views]
            columns = [array.reshape(len(array), -1) for array in gathered]
            target = result[make_slices(block)].transpose(self.order)
            (values,) = self._inner.compute_outputs(
                columns, make_full_box(columns[0].shape), make_full_box((1, target.size))
            )
            target[...] = values.reshape(target.shape)
        return [result]

    def _reduce_each_window(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        """Reduce one sphere at a time, for spheres whose padded input and tap indices would take too much memory."""
        (result,) = self.allocate_outputs(output_box)
        column = np.zeros((self._sphere.tap_count, 1), arrays[0].dtype)
        column_mask = np.zeros(column.shape, bool)
        for block in split_box(output_box, self._block_shape, self.order):
            padded = _PaddedLayout(self._sphere.offsets, block, self.order)
            (data, *masks), cropped_box = padded.crop_inputs(arrays, input_box)
            footprint = self._sphere.footprint[make_slices(cropped_box, padded.box)]
            c_order = tuple(range(data.ndim))  # which breaks ties in a mode
            batch_shape = compute_slab_shape(data.shape, c_order, _GATHER_BATCH_VOXELS)
            voxel_count = 0
            for batch in map(make_slices, split_box(make_full_box(data.shape), batch_shape, c_order)):
                taps = slice(voxel_count, voxel_count + int(np.count_nonzero(footprint[batch])))
                column[taps, 0] = data[batch][footprint[batch]]
                column_mask[taps, 0] = masks[0][batch][footprint[batch]] if masks else True
                voxel_count = taps.stop
            column_mask[voxel_count:] = False
            (values,) = self._inner.compute_outputs(
                [column, column_mask], make_full_box(column.shape), make_full_box((1, 1))
            )
            result[make_slices(block, output_box)] = values[0, 0]
        return [result]


class DirectSphereReducer(Operation):
    """Reduces small spheres with the direct kernel, which exists only in the tuned tier.

    Until that kernel is compiled, `general` runs instead. Both give the same bits.
    """

    def __init__(self, general: Operation, state_spec: StateSpec, reduction: ReductionSpec, bounds: CallBounds) -> None:
        super().__init__(general.order, general.output_types)
        self._general = general
        self._pipeline = direct.DirectPipeline(state_spec, reduction, bounds)
        self._tier_selector: TierSelector | None = None
        self.scratch_bytes = general.scratch_bytes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tier_selector": None}  # each process selects its own tier

    def _get_tier_selector(self) -> TierSelector:
        if self._tier_selector is None:
            self._tier_selector = TierSelector(
                self._pipeline.list_specs(), lambda: []
            )  # `general` loads its own kernels
        return self._tier_selector

    def load_kernels(self) -> None:
        if not self._get_tier_selector().is_tuned():
            self._general.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        run_general = partial(self._general.compute_outputs, arrays, input_box, output_box)
        return self._run_best_tier(arrays, input_box, output_box, run_general, thread_count=1)

    def bind_whole_array(self, template: Array, fallback: WholeArrayFunction) -> WholeArrayFunction:
        box = make_full_box(template.shape)

        def reduce_array(arrays: Sequence[Array], thread_count: int) -> list[Array]:
            return self._run_best_tier(arrays, box, box, partial(fallback, arrays, thread_count), thread_count)

        return reduce_array

    def _run_best_tier(
        self,
        arrays: Sequence[Array],
        input_box: Box,
        output_box: Box,
        run_general: Callable[[], list[Array]],
        thread_count: int,
    ) -> list[Array]:
        """Return the results of `output_box` from the direct kernel if it is loaded, or else from `run_general`."""
        tier_selector = self._get_tier_selector()
        if not tier_selector.is_tuned():
            with tier_selector.measure_general_time():
                return run_general()
        arrays = make_inputs_readable(arrays, self.order)
        results = self.allocate_outputs(output_box)
        is_in_range = self._pipeline.bind_boxes(input_box, output_box, arrays[0], results[0]).run(
            arrays, results, thread_count
        )
        return results if is_in_range else run_general()  # which raises the error


def add_direct_kernel(general: Operation, reduction: ReductionSpec, bounds: CallBounds) -> Operation:
    """Return `general`, wrapped in a `DirectSphereReducer` if the direct kernel supports the job."""
    state_spec = select_state_spec(reduction, bounds, INDEX_TYPE)
    if direct.supports_direct_kernel(state_spec, bounds, find_reduced_axes(reduction, bounds)):
        return DirectSphereReducer(general, state_spec, reduction, bounds)
    return general
