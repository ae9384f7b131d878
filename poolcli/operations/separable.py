"""Reduces separable windows with the compiled kernels. Arrays and boxes are in the volume's own axis order."""

import math
from collections.abc import Sequence

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.kernels import abi, state_specs
from poolcli.kernels.abi import PassSpec
from poolcli.kernels.cpu import schedule
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.kernels.cpu.tiers import TieredPipeline
from poolcli.kernels.state_specs import StateComponent, StateSpec, make_merging_finalizer, strip_value_map
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    DType,
    allocate_array,
    get_box_shape,
    invert_permutation,
    make_contiguous,
    make_full_box,
    make_slices,
    replace_item,
)
from poolcli.model.geometry import Geometry, WindowGeometry
from poolcli.model.values import ReductionSpec, get_integer_limits
from poolcli.model.windows import AxisWindows, ceil_div
from poolcli.operations.base import MergeableOperation, Operation, WholeArrayFunction

INDEX_TYPE = np.dtype(np.int64)
_SLICE_COUNT = 16  # slices of one very large window, which threads reduce concurrently
_MIN_SLICED_ARRAY_BYTES = 2**20  # a smaller array is reduced before a second thread would start
_MIN_SLICE_BYTES = 4096  # shorter slices of rows took five times as long as whole rows
_FLOAT64_SIGNIFICAND_BITS = 53

type StateArrays = list[Array]  # the states of a box of windows: one array for each state component


class SeparableReducer(Operation):
    """Reduces whole windows in one kernel call, to their values and, if `reduction` requests them, flat indices."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, index_type: DType = INDEX_TYPE) -> None:
        super().__init__(bounds.order, _get_output_types(reduction, index_type))
        self._reduction = reduction
        self._bounds = bounds
        state = select_state_spec(reduction, bounds, index_type)
        reduced_axes = find_reduced_axes(reduction, bounds)
        self._pipeline = TieredPipeline(state, reduction, bounds, reduced_axes)
        self._fallback_pipeline = (
            TieredPipeline(state.fallback, reduction, bounds, reduced_axes) if state.fallback else None
        )
        self.scratch_bytes = self._pipeline.scratch_bytes + get_mask_copy_bytes(reduction, bounds)

    def load_kernels(self) -> None:
        self._pipeline.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        arrays = make_inputs_readable(arrays, self.order)
        results = self.allocate_outputs(output_box)
        if not self._pipeline.bind_boxes(input_box, output_box, arrays[0], results[0]).run(arrays, results):
            self._recompute_with_fallback(arrays, input_box, output_box, results[0])
        return results

    def bind_whole_array(self, template: Array, fallback: WholeArrayFunction) -> WholeArrayFunction:
        """Distribute the windows among the threads or, if there are too few, slices of an axis that is pooled whole."""
        sliced_axis = self._find_axis_to_slice(template)
        if sliced_axis is not None:
            return StateAccumulator(self._reduction, self._bounds).bind_in_slices(template, sliced_axis)
        output_shape = self._bounds.geometry.output_shape
        input_box = make_full_box(template.shape)
        output_box = make_full_box(output_shape)
        output_template = allocate_array(output_shape, self._reduction.output_dtype, self.order)
        bound_call = self._pipeline.bind_boxes(input_box, output_box, template, output_template)
        stored_shape = [output_shape[axis] for axis in self.order]
        permutation = invert_permutation(self.order)

        def reduce_array(arrays: Sequence[Array], thread_count: int) -> list[Array]:
            results = [np.empty(stored_shape, dtype).transpose(permutation) for dtype in self.output_types]
            if not bound_call.run(arrays, results, thread_count):
                self._recompute_with_fallback(arrays, input_box, output_box, results[0])
            return results

        return reduce_array

    def _find_axis_to_slice(self, template: Array) -> int | None:
        """Return a long axis that one window spans, if `template` has too few windows to occupy the threads."""
        geometry = self._bounds.geometry
        if template.nbytes < _MIN_SLICED_ARRAY_BYTES or not self._reduction.reducer.has_mergeable_state:
            return None
        if self._pipeline.count_blocks(geometry.output_shape) >= _SLICE_COUNT:
            return None
        for axis in self.order:
            windows = geometry.windows[axis]
            is_global = (
                windows.window_count == 1
                and windows.max_tap_count == len(windows.get_input_range(range(1))) == windows.input_length
            )
            axis_bytes = windows.input_length * abs(template.strides[axis])
            is_long = windows.input_length >= _SLICE_COUNT and axis_bytes >= _SLICE_COUNT * _MIN_SLICE_BYTES
            if is_global and is_long and not windows.is_weighted:
                return axis
        return None

    def _recompute_with_fallback(self, arrays: Sequence[Array], input_box: Box, output_box: Box, result: Array) -> None:
        """Recompute the windows that overflowed in the fast kernels. They are NaN in `result`, if it is a float."""
        recomputed = np.empty_like(result)
        pipeline = self._fallback_pipeline
        if not (
            pipeline and pipeline.bind_boxes(input_box, output_box, arrays[0], recomputed).run(arrays, [recomputed])
        ):
            raise make_out_of_range_error(self._reduction.output_dtype)
        np.copyto(result, recomputed, where=np.isnan(result) if result.dtype.kind == "f" else True)


class StateAccumulator(MergeableOperation[StateArrays]):
    """Reduces partial windows, for the reducers whose states merge.

    `bounds` may pool only some of the axes of `full_geometry`. A second accumulator, for which `reads_states` is true
    because its inputs are the states of the first, then pools the other axes.
    """

    def __init__(
        self,
        reduction: ReductionSpec,
        bounds: CallBounds,
        index_type: DType = INDEX_TYPE,
        full_geometry: Geometry | None = None,
        reads_states: bool = False,
    ) -> None:
        super().__init__(bounds.order, _get_output_types(reduction, index_type))
        self._reduction = reduction
        self._bounds = bounds
        self._reads_states = reads_states
        full_bounds = bounds._replace(geometry=full_geometry or bounds.geometry)
        self._full_input_box = make_full_box(full_bounds.geometry.input_shape)
        self.state_spec = select_state_spec(reduction, full_bounds, index_type)
        self._passes = [component.map_spec for component in self.state_spec.components]
        self.component_types = [np.dtype(f"V{abi.get_byte_size(pass_spec.state)}") for pass_spec in self._passes]
        merge_passes = [strip_value_map(pass_spec) for pass_spec in self._passes]
        reduced_axes = find_reduced_axes(reduction._replace(index_format=None) if reads_states else reduction, bounds)
        self._accumulate_pipelines = [
            self._build_state_pipeline(pass_spec, bounds, reduced_axes)
            for pass_spec in (merge_passes if reads_states else self._passes)
        ]
        self._merge_pipelines = [self._build_state_pipeline(pass_spec, bounds, []) for pass_spec in merge_passes]
        final_state_spec = self.state_spec._replace(components=tuple(map(StateComponent, merge_passes)))
        self._finalize_pipeline = TieredPipeline(final_state_spec, reduction, full_bounds, [])
        self._pipelines = [*self._accumulate_pipelines, *self._merge_pipelines, self._finalize_pipeline]
        self._voxel_states: dict[bytes, StateArrays] = {}  # by the bytes of the voxel's value
        kernel_bytes = max(pipeline.scratch_bytes for pipeline in self._pipelines)
        self.scratch_bytes = kernel_bytes + get_mask_copy_bytes(reduction, bounds)

    @property
    def state_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.component_types)

    @staticmethod
    def get_state_bytes(reduction: ReductionSpec, bounds: CallBounds) -> int:
        """Return the `state_bytes` that an accumulator would have, without building its pipelines."""
        components = select_state_spec(reduction, bounds, INDEX_TYPE).components
        return sum(abi.get_byte_size(component.map_spec.state) for component in components)

    def _build_state_pipeline(
        self, pass_spec: PassSpec, bounds: CallBounds, reduced_axes: Sequence[int]
    ) -> TieredPipeline:
        """Return the pipeline that runs `pass_spec` along `reduced_axes`, and merges into one state component."""
        state_spec = StateSpec(
            (StateComponent(pass_spec),), make_merging_finalizer(pass_spec), self.state_spec.constants
        )
        return TieredPipeline(state_spec, self._reduction, bounds, reduced_axes)

    def load_kernels(self) -> None:
        for pipeline in self._pipelines:
            pipeline.load_kernels()

    def create_state(self, output_box: Box) -> StateArrays:
        return [
            allocate_array(get_box_shape(output_box), dtype, self.order, is_zeroed=True)
            for dtype in self.component_types
        ]

    def accumulate_voxels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> StateArrays:
        state = self.create_state(output_box)
        self.accumulate_into(state, arrays, input_box, output_box)
        return state

    def accumulate_into(self, state: StateArrays, arrays: Sequence[Array], input_box: Box, output_box: Box) -> None:
        """Add the voxels of `arrays`, which cover `input_box`, to `state`, which covers `output_box`."""
        if self._reads_states:
            component_sources = [[make_readable(array, self.order)] for array in arrays]
        else:
            component_sources = [make_inputs_readable(arrays, self.order)] * len(state)
        for pipeline, sources, component in zip(self._accumulate_pipelines, component_sources, state, strict=True):
            pipeline.bind_boxes(input_box, output_box, sources[0], component).run(sources, [component])

    def merge_state(self, tile_state: StateArrays, tile_box: Box, step_state: StateArrays, output_box: Box) -> None:
        for pipeline, source, tile_component in zip(self._merge_pipelines, step_state, tile_state, strict=True):
            target = tile_component[make_slices(output_box, tile_box)]
            pipeline.bind_boxes(self._full_input_box, output_box, source, target).run([source], [target])

    def finalize_state(self, tile_state: StateArrays, tile_box: Box, output_box: Box) -> list[Array]:
        sources = [component[make_slices(output_box, tile_box)] for component in tile_state]
        results = self.allocate_outputs(output_box)
        bound_call = self._finalize_pipeline.bind_boxes(self._full_input_box, output_box, sources[0], results[0])
        if not bound_call.run(sources, results):
            raise make_out_of_range_error(self._reduction.output_dtype)
        return results

    def _get_voxel_state(self, value: Array) -> StateArrays:
        """Return the state of a single voxel of `value`, with no weight and no index."""
        key = value.tobytes()
        if key not in self._voxel_states:
            bounds = CallBounds.from_geometry(WindowGeometry((AxisWindows.make_identity(1),), ()), (0,))
            box = make_full_box((1,))
            voxel = value.reshape(1)
            state = [np.zeros(1, dtype) for dtype in self.component_types]
            for pass_spec, component in zip(self._passes, state, strict=True):
                pipeline = self._build_state_pipeline(pass_spec, bounds, [])
                pipeline.bind_boxes(box, box, voxel, component).run([voxel], [component])
            self._voxel_states[key] = state
        return self._voxel_states[key]

    def is_constant_exact(self, value: Array) -> bool:
        """Return whether `accumulate_constant` gives the same bits as adding voxels of `value` one at a time."""
        for pass_spec, component in zip(self._passes, self._get_voxel_state(value), strict=True):
            term = float(component.view(float)[0]) if pass_spec.state == "f64" else 0.0
            if not (term and np.isfinite(term)):
                continue
            numerator = abs(term.as_integer_ratio()[0])
            odd_significand = numerator // (numerator & -numerator)
            total_bits = (odd_significand * self._bounds.geometry.max_weight).bit_length()
            if pass_spec.merge != "sum" or total_bits > _FLOAT64_SIGNIFICAND_BITS:
                return False
        return True

    def accumulate_constant(self, value: Array, input_box: Box, output_box: Box) -> StateArrays:
        geometry = self._bounds.geometry
        state = self.create_state(output_box)
        coverages = list(map(AxisWindows.compute_coverage, geometry.windows, input_box, output_box, strict=True))
        for pass_spec, voxel_state, component in zip(self._passes, self._get_voxel_state(value), state, strict=True):
            axis_weights = [
                coverage.weight if pass_spec.tap_transform == "weight" else coverage.tap_count for coverage in coverages
            ]
            weights = apply_outer(np.multiply, axis_weights)
            if pass_spec.merge == "max":
                component[weights > 0] = voxel_state
            else:
                component[...] = _repeat_state(voxel_state, pass_spec, weights, self._reduction.power)
            if pass_spec.tap_transform == "index" and any(voxel_state.tobytes()):
                # An index is stored counting from the end, so that the first voxel has the largest key.
                index_strides = geometry.get_index_strides(self._reduction.index_format or "flat")
                reversed_indices = [
                    (windows.input_length - 1 - coverage.first_voxel) * stride
                    for windows, coverage, stride in zip(geometry.windows, coverages, index_strides, strict=True)
                ]
                low_word = component[..., None].view(f"u{min(component.itemsize, 8)}")[..., 0]
                low_word += np.where(weights > 0, 2 * apply_outer(np.add, reversed_indices), 0).astype(low_word.dtype)
        return state

    def bind_in_slices(self, template: Array, axis: int) -> WholeArrayFunction:
        """Return a function for arrays like `template` whose windows span all of `axis`.

        Threads reduce slices of that axis, and the states of the slices are then merged.
        """
        geometry = self._bounds.geometry
        axis_length = template.shape[axis]
        slice_windows = AxisWindows.make_nonoverlapping(axis_length, ceil_div(axis_length, _SLICE_COUNT))
        slice_geometry = geometry.replace_windows(replace_item(geometry.windows, axis, slice_windows))
        identity_windows = tuple(map(AxisWindows.make_identity, slice_geometry.output_shape))
        merge_windows = AxisWindows.make_nonoverlapping(slice_windows.window_count, slice_windows.window_count)
        merge_geometry = geometry.replace_windows(replace_item(identity_windows, axis, merge_windows))
        slice_bounds = CallBounds.from_geometry(slice_geometry, self.order)
        merge_bounds = CallBounds.from_geometry(merge_geometry, self.order)
        input_box = make_full_box(template.shape)
        slice_box = make_full_box(slice_geometry.output_shape)
        output_box = make_full_box(geometry.output_shape)
        reduced_axes = find_reduced_axes(self._reduction, self._bounds)

        calls = []
        components = zip(self._passes, self.create_state(slice_box), self.create_state(output_box), strict=True)
        for pass_spec, slice_template, state_template in components:
            slice_pipeline = self._build_state_pipeline(pass_spec, slice_bounds, reduced_axes)
            merge_pipeline = self._build_state_pipeline(strip_value_map(pass_spec), merge_bounds, [axis])
            slice_call = slice_pipeline.bind_boxes(input_box, slice_box, template, slice_template)
            merge_call = merge_pipeline.bind_boxes(slice_box, output_box, slice_template, state_template)
            calls.append((slice_call, merge_call))
        output_template = allocate_array(geometry.output_shape, self._reduction.output_dtype, self.order)
        finalize_call = self._finalize_pipeline.bind_boxes(input_box, output_box, state_template, output_template)

        def reduce_array(arrays: Sequence[Array], thread_count: int) -> list[Array]:
            state = self.create_state(output_box)
            slice_state = self.create_state(slice_box)
            for (slice_call, merge_call), slice_component, component in zip(calls, slice_state, state, strict=True):
                slice_call.run(arrays, [slice_component], thread_count)
                merge_call.run([slice_component], [component])
            results = self.allocate_outputs(output_box)
            if not finalize_call.run(state, results):  # SeparableReducer has fallback kernels, or raises the error
                return SeparableReducer(self._reduction, self._bounds).compute_outputs(arrays, input_box, output_box)
            return results

        return reduce_array


def _repeat_state(voxel_state: Array, pass_spec: PassSpec, weights: Array, power: float) -> Array:
    """Return, for each of `weights`, the merge of that many copies of `voxel_state`. `power` is that of a norm."""
    if pass_spec.state == "f64":
        factors = weights ** (1 / power) if pass_spec.merge == "norm" else weights
        with np.errstate(invalid="ignore"):
            return np.where(weights > 0, voxel_state.view(float)[0] * factors, 0).view(voxel_state.dtype)
    if pass_spec.state != "i128":
        word_type = np.dtype(f"u{voxel_state.itemsize}")  # products wrap around as the kernels' sums do
        totals: Array = weights.astype(word_type) * voxel_state.view(word_type)[0]
        return totals.view(voxel_state.dtype)
    # NumPy has no 128-bit integers. There are few distinct weights, so each product uses Python's integers.
    distinct_weights, weight_indices = np.unique(weights, return_inverse=True)
    word_bytes = 8 if pass_spec.merge == "halves" else 16
    raw_state = voxel_state.tobytes()
    words = [int.from_bytes(raw_state[start : start + word_bytes], "little") for start in range(0, 16, word_bytes)]
    raw_products = b"".join(
        (word * weight % 256**word_bytes).to_bytes(word_bytes, "little")
        for weight in distinct_weights.tolist()
        for word in words
    )
    return np.frombuffer(raw_products, voxel_state.dtype)[weight_indices].reshape(weights.shape)


def _get_output_types(reduction: ReductionSpec, index_type: DType) -> list[DType]:
    """Return the type of the values, and `index_type` if `reduction` has an index map."""
    return [reduction.output_dtype, index_type] if reduction.index_format else [reduction.output_dtype]


def select_state_spec(reduction: ReductionSpec, bounds: CallBounds, index_type: DType) -> StateSpec:
    """Return the state specification for `reduction`. `index_type` is the type of its index map, if it has one."""
    return state_specs.build_state_spec(
        reduction, bounds.geometry, abi.get_element_type(index_type) if reduction.index_format else ""
    )


def find_reduced_axes(reduction: ReductionSpec, bounds: CallBounds) -> list[int]:
    """Return the axes that need a kernel pass: those that are pooled, and those that a flat index spans."""
    indexed_axes = bounds.geometry.get_indexed_axes(reduction.index_format) if reduction.index_format else ()
    return [
        axis
        for axis, windows in enumerate(bounds.geometry.windows)
        if not windows.is_identity or (axis in indexed_axes and windows.input_length > 1)
    ]


def is_readable(array: Array, order: AxisOrder) -> bool:
    """Return whether kernels can read `array` in place: aligned, in native byte order, with contiguous rows."""
    if not array.dtype.isnative or not array.flags.aligned or not array.itemsize:
        return False
    if array.flags.c_contiguous and order == tuple(range(array.ndim)):
        return True
    expected_stride = array.itemsize
    for axis in reversed(order):
        if array.shape[axis] > 1 and array.strides[axis] != expected_stride:
            return False
        expected_stride *= array.shape[axis]
        if expected_stride > schedule.MAX_CHANNEL_COUNT * array.itemsize:
            break
    return not any(stride % array.itemsize for stride in array.strides)


def make_readable(array: Array, order: AxisOrder) -> Array:
    """Return `array` if kernels can read it in place, or else a copy in storage order `order`."""
    if is_readable(array, order):
        return array
    copy = allocate_array(array.shape, array.dtype.newbyteorder("="), order)
    copy[...] = array
    return copy


def make_inputs_readable(arrays: Sequence[Array], order: AxisOrder) -> list[Array]:
    """Return the voxels as kernels can read them, and any mask broadcast to the same shape and memory layout."""
    if len(arrays) == 1:
        return [make_readable(arrays[0], order)]
    dense_arrays = (make_contiguous(np.broadcast_to(array, arrays[0].shape).transpose(order)) for array in arrays)
    return [make_readable(array.transpose(invert_permutation(order)), order) for array in dense_arrays]


def get_mask_copy_bytes(reduction: ReductionSpec, bounds: CallBounds) -> int:
    """Return the size of the copies that `make_inputs_readable` may make of masked voxels and their mask."""
    return math.prod(bounds.input_shape) * (reduction.input_dtype.itemsize + 1) if reduction.is_masked else 0


def make_out_of_range_error(output_type: DType) -> PoolError:
    """Return the error for a result that `output_type` cannot represent."""
    value_range = "" if output_type.kind == "f" else " ({} to {}, and no NaN)".format(*get_integer_limits(output_type))
    remedy = t"scale the values down first" if output_type == np.float64 else t"use a wider {Option('dtype')}"
    return PoolError(t"a result does not fit the output type {output_type.name}{value_range}; {remedy}")


def apply_outer(ufunc: np.ufunc, vectors: Sequence[Array]) -> Array:
    """Return the outer `ufunc` of `vectors`: an array with one axis for each vector."""
    result = vectors[0]
    for vector in vectors[1:]:
        result = ufunc.outer(result, vector)
    return result
