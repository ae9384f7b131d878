"""Reduces onto an oblique grid: by sampling points in each output voxel or, for a sum, by splitting input voxels."""

from collections.abc import Sequence
from math import prod

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import get_address
from poolcli.kernels.cpu.calls import call_kernel, make_record
from poolcli.kernels.cpu.jit import loader
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    allocate_array,
    compute_slab_shape,
    get_box_shape,
    make_slices,
    replace_item,
    split_box,
)
from poolcli.model.geometry import FRACTION_BITS, OVERLAP_TABLE_BITS, WindowGeometry
from poolcli.model.oblique import ObliqueSampling, PointGrid, SubvoxelGrid
from poolcli.model.values import UNSCALED, ReductionSpec, compute_valid_mask
from poolcli.model.windows import AxisWindows
from poolcli.operations.base import Operation, OperationSelector
from poolcli.operations.sampling import (
    LOOP_NAMES,
    VolumeSampler,
    iter_volume_indices,
    make_sampleable,
    read_broadcast_box,
)
from poolcli.operations.separable import make_out_of_range_error
from poolcli.operations.weighted import make_converter

_POINTS_PER_BATCH = 2**20  # so that they stay in the cache between being sampled and being reduced
_SLAB_VOXELS = 2**17  # converted to float64 at a time, so that they stay in the cache
_FLOAT64 = np.dtype(np.float64)
_DISTRIBUTION_SPEC = abi.DistributeSpec()


class ObliqueReducer(Operation):
    """Samples a regular grid of points in each output voxel, and reduces them as nonoverlapping windows.

    A point outside the input has the background value of `reduction`, or is masked if that has none.
    """

    def __init__(
        self, reduction: ReductionSpec, bounds: CallBounds, sampling: ObliqueSampling, select_inner: OperationSelector
    ) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._sampling = sampling
        self._input_type = reduction.input_dtype
        self._background = reduction.background
        self._fill_value = reduction.empty_value or 0
        point_counts = dict(zip(sampling.axes, sampling.point_counts, strict=True))
        self._window_shape = [point_counts.get(axis, 1) for axis in range(len(bounds.order))]
        point_windows = tuple(
            AxisWindows.make_nonoverlapping(output_count * point_count, point_count)
            for output_count, point_count in zip(bounds.geometry.output_shape, self._window_shape, strict=True)
        )
        self._point_geometry = WindowGeometry(point_windows, bounds.geometry.pooled_axes)
        self._point_order = tuple(sorted(bounds.order, key=lambda axis: axis in point_counts))  # spatial axes last
        self._sampler = VolumeSampler(PointGrid.from_sampling(sampling), self._point_order, "row_copy")
        points_per_output = prod(self._window_shape)
        self._block_shape = compute_slab_shape(
            bounds.output_shape, self._point_order, _POINTS_PER_BATCH // points_per_output
        )
        block_points = [count * length for count, length in zip(self._block_shape, self._window_shape, strict=True)]
        self._batch_shape = compute_slab_shape(block_points, self._point_order, _POINTS_PER_BATCH)
        self._has_partial_windows = points_per_output > _POINTS_PER_BATCH
        # Such a state is complete without the points outside the input.
        self._may_skip_outside_points = reduction.reducer.has_mergeable_state and reduction.background is None
        inner_bounds = CallBounds(
            self._point_geometry, self._point_order, output_shape=self._block_shape, input_shape=self._batch_shape
        )
        inner = select_inner(reduction._replace(is_masked=True), inner_bounds, self._has_partial_windows)
        self._inner = inner.as_mergeable()
        self.scratch_bytes = inner.scratch_bytes + prod(self._batch_shape) * (reduction.input_dtype.itemsize + 2)

    def load_kernels(self) -> None:
        self._sampler.load_kernels(self._input_type, np.dtype(bool))
        self._inner.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        (result,) = self.allocate_outputs(output_box)
        arrays = list(map(make_sampleable, arrays))
        result[...] = self._fill_value
        for uncropped_block in split_box(self._crop_to_input(output_box), self._block_shape, self._point_order):
            block = self._crop_to_input(uncropped_block)
            if all(block):
                result[make_slices(block, output_box)] = self._reduce_block(arrays, input_box, block)
        return [result]

    def _crop_to_input(self, output_box: Box) -> Box:
        """Shrink `output_box` to the outputs that may have a point inside the input."""
        point_box = self._sampling.clip_points(self._point_geometry.get_input_box(output_box))
        return self._point_geometry.get_output_box(point_box) if all(point_box) else (range(0),) * len(output_box)

    def _reduce_block(self, arrays: Sequence[Array], input_box: Box, block: Box) -> Array:
        """Return the results of the outputs in `block`. `arrays` cover `input_box`."""
        point_box = self._point_geometry.get_input_box(block)
        if self._has_partial_windows and self._may_skip_outside_points:
            clipped_box = self._sampling.clip_points(point_box)
            if all(clipped_box):
                point_box = clipped_box
        is_covered = np.zeros(get_box_shape(block), bool)
        state = None
        for batch in split_box(point_box, self._batch_shape, self._point_order):
            samples, is_valid = self._sample_points(arrays, input_box, batch)
            if self._background is not None:
                is_covered |= self._find_covered_outputs(is_valid)
                np.copyto(samples, np.array(self._background, samples.dtype), where=~is_valid)
                is_valid[...] = True
            batch_state = self._inner.accumulate_voxels([samples, is_valid], batch, block)
            if state is None:
                state = batch_state
            else:
                self._inner.merge_state(state, block, batch_state, block)
        (result,) = self._inner.finalize_state(state, block, block)
        if self._background is not None:
            result[~is_covered] = self._fill_value
        return result

    def _find_covered_outputs(self, is_inside: Array) -> Array:
        """Return whether each output of a block has a point for which `is_inside` is true."""
        if self._has_partial_windows or is_inside.all():  # a block with partial windows is a single output
            return np.asarray(is_inside.any())
        for axis in self._point_order:
            window_starts = range(0, is_inside.shape[axis], self._window_shape[axis])
            is_inside = np.logical_or.reduceat(is_inside, window_starts, axis)
        return is_inside

    def _sample_points(self, arrays: Sequence[Array], input_box: Box, point_box: Box) -> list[Array]:
        """Return the voxel at each point of `point_box`, and whether it is inside both the input and any mask."""
        spatial_axes = self._sampling.axes
        spatial_inputs = tuple(input_box[axis] for axis in spatial_axes)
        spatial_points = tuple(point_box[axis] for axis in spatial_axes)
        samples = allocate_array(get_box_shape(point_box), self._input_type, self._point_order)
        is_valid = allocate_array(get_box_shape(point_box), bool, self._point_order)
        source_box = tuple(
            input_box[axis] if axis in spatial_axes else indices for axis, indices in enumerate(point_box)
        )
        stored, *masks = (read_broadcast_box(array, input_box, source_box) for array in arrays)
        for index in iter_volume_indices(get_box_shape(point_box), spatial_axes):
            self._sampler.sample_volume(
                stored[index], spatial_inputs, spatial_points, samples[index], has_value=is_valid[index]
            )
            for mask in masks:
                self._sampler.sample_volume(mask[index], spatial_inputs, spatial_points, is_valid[index])
        return [samples, is_valid]


class _SubvoxelDistributor:
    """Adds input voxels to the totals of output voxels. Arrays, boxes and `order` have the spatial axes only."""

    def __init__(self, subvoxels: SubvoxelGrid, order: AxisOrder) -> None:
        self._subvoxels = subvoxels
        self._order = order
        self._overlap_tables = np.zeros((3, 1 << OVERLAP_TABLE_BITS))
        for axis in range(len(order)):
            self._overlap_tables[axis] = subvoxels.compute_overlap_table(axis)

    def add_voxels(self, values: Array, input_box: Box, totals: Array, output_box: Box) -> None:
        """Add `values`, which covers `input_box`, to `totals`, once for each sub-voxel. Both are float64.

        `totals` covers `output_box` with a border of one voxel. Each total receives its terms in the input's storage
        order, so it does not depend on the boxes.
        """
        subvoxels = self._subvoxels
        subvoxel_box = subvoxels.find_subvoxel_box(input_box, output_box)
        first_position = subvoxels.get_position([indices.start for indices in subvoxel_box])
        axis_records = np.zeros(3, abi.SAMPLED_AXIS)
        axis_records["length"] = 1
        for axis, output_range in enumerate(output_box):
            axis_record = axis_records[axis]
            axis_record["start"] = first_position[axis] - ((output_range.start - 1) << FRACTION_BITS)
            axis_record["length"] = len(output_range) + 1
            axis_record["stride"] = totals.strides[axis] // totals.itemsize
            for loop_name, input_axis in zip(LOOP_NAMES, reversed(self._order), strict=False):
                axis_record[f"per_{loop_name}"] = subvoxels.steps[axis][input_axis]
        offsets = dict.fromkeys(LOOP_NAMES, np.zeros(1, np.int64))
        for loop_name, axis in zip(LOOP_NAMES, reversed(self._order), strict=False):
            voxel_indices = np.arange(subvoxel_box[axis].start, subvoxel_box[axis].stop) // subvoxels.counts[axis]
            offsets[loop_name] = (voxel_indices - input_box[axis].start) * (values.strides[axis] // values.itemsize)
        arguments = make_record(
            abi.DISTRIBUTION,
            values=get_address(values),
            totals=get_address(totals),
            axes=get_address(axis_records),
            overlap_tables=get_address(self._overlap_tables),
            **{f"{loop_name}s": len(table) for loop_name, table in offsets.items()},
            **{f"{loop_name}_offsets": get_address(table) for loop_name, table in offsets.items()},
        )
        call_kernel(_DISTRIBUTION_SPEC, arguments)


class ObliqueSum(Operation):
    """Computes `sum`, or `avg` with a divisor, by splitting each input voxel among the outputs that it overlaps.

    The total is therefore conserved.
    """

    def __init__(
        self, reduction: ReductionSpec, bounds: CallBounds, spatial_axes: tuple[int, ...], subvoxels: SubvoxelGrid
    ) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._reduction = reduction
        self._spatial_axes = spatial_axes
        self._spatial_order = tuple(spatial_axes.index(axis) for axis in bounds.order if axis in spatial_axes)
        self._distributor = _SubvoxelDistributor(subvoxels, self._spatial_order)
        self._divisor = prod(subvoxels.counts) * (reduction.divisor or 1)
        # An output that no voxel overlaps has a total of 0, which is correct unless its stored fill value differs.
        self._tracks_coverage = reduction.empty_value != 0 or reduction.keeps_scaling
        conversion = ReductionSpec(
            reduction.reducer,
            _FLOAT64,
            reduction.output_dtype,
            is_masked=self._tracks_coverage,
            empty_value=reduction.empty_value,
        )
        self._converter = make_converter(conversion, bounds)
        plane_voxel_count = prod(bounds.input_shape[spatial_axes[axis]] for axis in self._spatial_order[1:])
        padded_output_count = prod(bounds.output_shape[axis] + 2 for axis in spatial_axes)
        float_count = 2 * max(_SLAB_VOXELS, plane_voxel_count) + padded_output_count + prod(bounds.output_shape)
        self.scratch_bytes = self._converter.scratch_bytes + float_count * (_FLOAT64.itemsize + 1)

    def load_kernels(self) -> None:
        loader.load_kernels([_DISTRIBUTION_SPEC])
        self._converter.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        reduction = self._reduction
        totals = allocate_array(get_box_shape(output_box), _FLOAT64, self.order)
        is_covered = allocate_array(get_box_shape(output_box), bool, self.order)
        arrays = [np.broadcast_to(array, get_box_shape(input_box)) for array in arrays]
        spatial_inputs = tuple(input_box[axis] for axis in self._spatial_axes)
        spatial_outputs = tuple(output_box[axis] for axis in self._spatial_axes)
        for index in iter_volume_indices(get_box_shape(output_box), self._spatial_axes):
            volumes = [array[index] for array in arrays]
            totals[index] = self._distribute_volume(volumes, spatial_inputs, spatial_outputs, counts_only=False)
            if self._tracks_coverage:
                is_covered[index] = (
                    self._distribute_volume(volumes, spatial_inputs, spatial_outputs, counts_only=True) > 0
                )
        if reduction.input_dtype == _FLOAT64 and not np.isfinite(totals).all() and np.isfinite(arrays[0]).all():
            raise make_out_of_range_error(reduction.output_dtype)
        if reduction.keeps_scaling:
            totals -= reduction.scaling.intercept
            totals /= reduction.scaling.slope
        converter_inputs = [totals, is_covered] if self._tracks_coverage else [totals]
        return self._converter.compute_outputs(converter_inputs, output_box, output_box)

    def _distribute_volume(self, arrays: Sequence[Array], input_box: Box, output_box: Box, counts_only: bool) -> Array:
        """Return the totals of `output_box` from one spatial volume and its mask. With `counts_only`, a voxel is 1."""
        order = self._spatial_order
        padded_totals = allocate_array([len(indices) + 2 for indices in output_box], _FLOAT64, order, is_zeroed=True)
        if all(input_box):
            # Only whole planes, so that the order of additions does not depend on the box.
            plane_voxel_count = prod(len(input_box[axis]) for axis in order[1:])
            slab_shape = replace_item(get_box_shape(input_box), order[0], max(1, _SLAB_VOXELS // plane_voxel_count))
            for slab_box in split_box(input_box, slab_shape, order):
                slab_arrays = [array[make_slices(slab_box, input_box)] for array in arrays]
                values = self._get_subvoxel_values(slab_arrays, counts_only)
                self._distributor.add_voxels(values, slab_box, padded_totals, output_box)
        return padded_totals[(slice(1, -1),) * len(order)]

    def _get_subvoxel_values(self, arrays: Sequence[Array], counts_only: bool) -> Array:
        """Return the real value of each voxel's sub-voxels, or 0 where the voxel is ignored or masked."""
        stored, *masks = arrays
        slope, intercept = self._reduction.scaling
        values = allocate_array(stored.shape, _FLOAT64, self._spatial_order)
        if counts_only:
            values[...] = 1
        else:
            np.multiply(stored, slope / self._divisor, out=values, dtype=_FLOAT64)
            if self._reduction.scaling != UNSCALED:
                values += intercept / self._divisor
        if self._reduction.ignored_values:
            masks.append(compute_valid_mask(stored, self._reduction.ignored_values))
        for mask in masks:
            np.copyto(values, 0, where=~mask)
        return values
