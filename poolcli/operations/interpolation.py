"""The operations of an `InterpolationGeometry`: interpolation on an oblique or warped grid."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import (
    Array,
    Box,
    DType,
    allocate_array,
    get_box_shape,
    make_slices,
    split_box,
)
from poolcli.model.interpolation import InterpolationGeometry
from poolcli.model.values import ReductionSpec
from poolcli.operations.base import Operation
from poolcli.operations.filter_passes import FilterPasses
from poolcli.operations.sampling import VolumeSampler, iter_volume_indices, make_sampleable, read_broadcast_box
from poolcli.operations.warping import (
    DISPLACEMENT_TYPE,
    PointBlock,
    PointLocator,
    choose_block_shape,
    count_spare_elements,
    expand_box,
)
from poolcli.operations.weighted import SelectedValues, ThreadBuffers, WorkingValues, copy_labels, find_valid_voxels

# The limits of one block of outputs. A spline's halo is wide, so small blocks would repeat much of its work.
_MAX_DISPLACEMENT_BYTES = 2**23
_MAX_READ_BYTES = 2**22
_MAX_SPLINE_READ_BYTES = 2**23
_MIN_BLOCK_SIDE = 2
_SPLINE_PADDING = 2  # the coefficients that the kernel may read on each side of its source


class _InterpolationOperation(Operation):
    """Divides a step into blocks of points, and interpolates each spatial volume of the step at them."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, geometry: InterpolationGeometry) -> None:
        super().__init__(bounds.order, [reduction.output_dtype])
        self._reduction = reduction
        self._spatial_axes = geometry.sampling.axes
        self._grid_shape = self._get_spatial_part(geometry.output_shape)
        # A block is split until it reads at most this much, but a few outputs must always fit.
        min_read_shape = geometry.get_max_input_shape(
            tuple(min(length, _MIN_BLOCK_SIDE) for length in bounds.output_shape)
        )
        max_read_bytes = _MAX_SPLINE_READ_BYTES if geometry.method == "cubic" else _MAX_READ_BYTES
        max_read_count = max(
            max_read_bytes // max(4, reduction.output_dtype.itemsize), math.prod(self._get_spatial_part(min_read_shape))
        )
        self._read_voxel_count = min(math.prod(self._get_spatial_part(bounds.input_shape)), max_read_count)
        self._buffers = ThreadBuffers()
        self._locator = PointLocator(geometry, bounds.order, self._read_voxel_count, self._buffers)
        method = "row_copy" if geometry.method == "nearest" and not geometry.reads_on_demand else geometry.method
        self._sampler = VolumeSampler(self._locator.points, bounds.order, method, geometry.unbounded_axes)
        self._spatial_order = self._sampler.spatial_order
        max_output_count = math.prod(bounds.output_shape)
        if self._locator.bytes_per_output:
            max_output_count = _MAX_DISPLACEMENT_BYTES // self._locator.bytes_per_output
        spatial_shape = self._get_spatial_part(bounds.output_shape)
        self._block_shape = choose_block_shape(spatial_shape, self._spatial_order, max_output_count)
        self._block_output_count = math.prod(self._block_shape)
        field_bytes = self._read_voxel_count * 3 * DISPLACEMENT_TYPE.itemsize if geometry.fields else 0
        displacement_bytes = self._block_output_count * self._locator.bytes_per_output
        self.scratch_bytes = self._sampler.scratch_bytes + field_bytes + displacement_bytes

    def _get_spatial_part[Item](self, values_by_axis: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(values_by_axis[axis] for axis in self._spatial_axes)

    @abstractmethod
    def _sample_block(self, volumes: Sequence[Array], box: Box, block: PointBlock, targets: Sequence[Array]) -> None:
        """Fill the contiguous `targets` for `block`. `volumes` are the voxels and any mask in the spatial `box`."""

    def _fill_results(
        self, arrays: Sequence[Array], input_box: Box, output_box: Box, results: Sequence[Array], fill: Sequence[float]
    ) -> None:
        """Fill `results`, which cover `output_box`. Each gets its entry of `fill` outside the input."""
        volume_count = 2 if self._reduction.is_masked else 1
        fields = arrays[volume_count:]
        if fields and not any(indices.start for indices in output_box):  # once for the job, in its first step
            self._locator.validate_overlap(fields, self._grid_shape, self._block_output_count)
        points = self._locator.points
        spatial_outputs = self._get_spatial_part(output_box)
        for outputs in split_box(spatial_outputs, self._block_shape, self._spatial_order):
            for block in self._locator.iter_blocks(fields, outputs):
                block_slices = make_slices(self._replace_spatial_part(output_box, block.outputs), output_box)
                if block.voxels is None:
                    for result, fill_value in zip(results, fill, strict=True):
                        result[block_slices] = fill_value
                    continue
                box = expand_box(block.voxels, points.halo, points.centers.input_lengths)
                read_box = self._replace_spatial_part(output_box, box)
                block_arrays = [read_broadcast_box(array, input_box, read_box) for array in arrays[:volume_count]]
                for volume_index in iter_volume_indices(get_box_shape(output_box), self._spatial_axes):
                    volume_results = [result[block_slices][volume_index] for result in results]
                    with self._open_contiguous_targets(volume_results) as targets:
                        self._sample_block([array[volume_index] for array in block_arrays], box, block, targets)

    def _replace_spatial_part(self, box: Box, spatial_box: Box) -> Box:
        ranges = dict(zip(self._spatial_axes, spatial_box, strict=True))
        return tuple(ranges.get(axis, indices) for axis, indices in enumerate(box))

    @contextmanager
    def _open_contiguous_targets(self, results: Sequence[Array]) -> Iterator[Sequence[Array]]:
        """Provide contiguous arrays for `results`: themselves, or buffers that are copied to them afterward."""
        if all(result.transpose(self._spatial_order).flags.c_contiguous for result in results):
            yield results
            return
        targets = [
            self._buffers.get_array(f"target {index}", result.shape, result.dtype, self._spatial_order)
            for index, result in enumerate(results)
        ]
        yield targets
        for result, target in zip(results, targets, strict=True):
            np.copyto(result, target)

    def _get_source_buffer(self, name: str, box: Box, dtype: DType) -> Array:
        """Return a buffer for the spatial `box`, which a kernel can read one voxel past each axis."""
        shape = get_box_shape(box)
        spare_count = count_spare_elements(shape, self._spatial_order)
        return self._buffers.get_array(name, shape, dtype, self._spatial_order, spare_count)


class WeightedInterpolation(_InterpolationOperation):
    """Linear interpolation, the mean of linear samples, and cubic interpolation."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, geometry: InterpolationGeometry) -> None:
        super().__init__(reduction, bounds, geometry)
        self._is_cubic = geometry.method == "cubic"
        self._values = WorkingValues(reduction, bounds, self._is_cubic)
        dtype = self._values.dtype
        self._passes = FilterPasses(dtype, self._spatial_order, self._buffers)
        bytes_per_input = self._values.loaded_bytes_per_voxel
        if self._is_cubic:
            line_shape = (self._read_voxel_count, *[1] * (len(self._spatial_axes) - 1))
            axes = range(len(line_shape))
            self.scratch_bytes += self._passes.estimate_spline_bytes(
                self._values.may_have_nan, axes, line_shape, line_shape
            )
        target_bytes = self._block_output_count * self._values.channel_count * dtype.itemsize
        self.scratch_bytes += self._values.scratch_bytes + self._read_voxel_count * bytes_per_input + target_bytes

    def load_kernels(self) -> None:
        self._locator.load_kernels()
        self._sampler.load_kernels(self._values.dtype)
        self._values.load_kernels()
        if self._is_cubic:
            self._passes.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        (result,) = self.allocate_outputs(output_box)
        means = self._values.get_result_channels(result, self._buffers)
        self._fill_results(arrays, input_box, output_box, means, self._values.fill_values)
        self._values.finalize_result(means, output_box, result)
        return [result]

    def _sample_block(self, volumes: Sequence[Array], box: Box, block: PointBlock, targets: Sequence[Array]) -> None:
        stored, *masks = volumes
        channels = [
            self._get_source_buffer(f"channel {index}", box, self._values.dtype) for index in range(len(targets))
        ]
        self._values.load_channels(stored, masks[0] if masks else None, channels)
        if self._is_cubic:
            assert block.voxels
            source_box = expand_box(block.voxels, 1)
            channels = [self._compute_coefficients(channels[0], box, source_box)]
            box = source_box
        for channel, target, fill_value in zip(channels, targets, self._values.fill_values, strict=True):
            self._sampler.sample_volume(
                channel, box, block.outputs, target, displacements=block.displacements, fill_value=fill_value
            )

    def _compute_coefficients(self, values: Array, values_box: Box, source_box: Box) -> Array:
        """Return the spline coefficients in `source_box`, as a view of a larger array."""
        padded_box = expand_box(source_box, _SPLINE_PADDING)
        coefficients = self._get_source_buffer("coefficients", padded_box, self._values.dtype)
        lengths = dict(enumerate(self._locator.points.centers.input_lengths))
        self._passes.compute_spline_coefficients(lengths, values, values_box, coefficients, padded_box)
        return coefficients[make_slices(source_box, padded_box)]


class SelectingInterpolation(_InterpolationOperation):
    """Copies the nearest voxel, or the label with the most weight."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, geometry: InterpolationGeometry) -> None:
        super().__init__(reduction, bounds, geometry)
        self._is_voting = geometry.method == "label"
        self._values = SelectedValues(reduction, bounds)
        item_size = reduction.input_dtype.itemsize
        bytes_per_input = 2 * item_size + 2 if reduction.drops_voxels else item_size
        target_bytes = self._block_output_count * (item_size + 1) * (1 if reduction.padding_value is None else 2)
        self.scratch_bytes += self._values.scratch_bytes + self._read_voxel_count * bytes_per_input + target_bytes

    def load_kernels(self) -> None:
        self._locator.load_kernels()
        self._sampler.load_kernels(self._reduction.input_dtype, np.dtype(bool))
        self._values.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        stored = allocate_array(get_box_shape(output_box), self._reduction.input_dtype, self.order)
        has_value = allocate_array(get_box_shape(output_box), bool, self.order)
        self._fill_results(arrays, input_box, output_box, [stored, has_value], fill=[0, 0])
        return [self._values.finalize_results(stored, has_value, output_box)]

    def _sample_block(self, volumes: Sequence[Array], box: Box, block: PointBlock, targets: Sequence[Array]) -> None:
        stored, *masks = volumes
        target, has_value = targets
        validity = None
        if self._is_voting:
            source = self._get_source_buffer("labels", box, self._reduction.input_dtype)
            copy_labels(stored, source)
            if self._reduction.drops_voxels:
                validity = self._get_source_buffer("validity", box, np.dtype(f"u{source.itemsize}"))
                np.copyto(validity, find_valid_voxels(self._reduction, stored, masks[0] if masks else None))
        else:
            source = make_sampleable(stored)
        displacements = block.displacements
        self._sampler.sample_volume(
            source, box, block.outputs, target, has_value=has_value, displacements=displacements, validity=validity
        )
        if validity is not None and self._reduction.padding_value is not None:
            # An output inside the input without a valid voxel must not get the padding value.
            has_no_label = ~has_value
            self._sampler.sample_volume(
                source, box, block.outputs, np.empty_like(target), has_value=has_value, displacements=displacements
            )
            np.copyto(target, np.array(self._reduction.ignored_values[0], target.dtype), where=has_no_label)
        if masks and not self._is_voting:
            mask = make_sampleable(masks[0])
            self._sampler.sample_volume(mask, box, block.outputs, has_value, displacements=displacements)
