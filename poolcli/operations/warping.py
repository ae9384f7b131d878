"""Computes where the points of an `InterpolationGeometry` lie: their displacements, and the voxels that they reach."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError, make_path_error
from poolcli.kernels import abi
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    Shape,
    count_voxels,
    get_box_shape,
    make_full_box,
    make_slices,
    replace_item,
    split_box,
)
from poolcli.model.geometry import FRACTION_BITS
from poolcli.model.interpolation import FieldSampling, InterpolationGeometry
from poolcli.model.oblique import PointGrid
from poolcli.operations.sampling import VolumeSampler
from poolcli.operations.weighted import ThreadBuffers

DISPLACEMENT_TYPE = np.dtype(np.float32)
_ROW_ASPECT_RATIO = 4  # reads and kernels have a cost for each row
_MAX_SEARCHED_POINT_COUNT = 2**15  # in one block of the search for a point inside the input


class PointBlock(NamedTuple):
    """A box of outputs whose points reach few enough voxels to read at once. Its boxes have the spatial axes only."""

    outputs: Box
    displacements: Array | None  # by component, point and output
    voxels: Box | None  # the nearest voxels of the points, clamped to the volume; None if all points are outside


def expand_box(box: Box, margin: int, lengths: Shape | None = None) -> Box:
    """Return `box` with `margin` more voxels on each side, clipped to any `lengths`."""
    expanded = tuple(range(voxels.start - margin, voxels.stop + margin) for voxels in box)
    if lengths is None:
        return expanded
    return tuple(
        range(max(voxels.start, 0), min(voxels.stop, length)) for voxels, length in zip(expanded, lengths, strict=True)
    )


def count_spare_elements(shape: Shape, order: AxisOrder) -> int:
    """Return how many elements after an array of `shape` lie one voxel past each of its axes."""
    return sum(math.prod(shape[axis] for axis in order[position + 1 :]) for position in range(len(order)))


def _choose_split_axis(shape: Shape, order: AxisOrder) -> int:
    """Return the axis along which to halve a block of `shape`, so that it stays compact but keeps long rows."""
    return max(order, key=lambda axis: (shape[axis] - 1) / (_ROW_ASPECT_RATIO if axis == order[-1] else 1))


def choose_block_shape(shape: Shape, order: AxisOrder, max_count: int) -> Shape:
    """Halve `shape` until it has at most `max_count` outputs, or one."""
    while math.prod(shape) > max(max_count, 1):
        axis = _choose_split_axis(shape, order)
        shape = replace_item(shape, axis, math.ceil(shape[axis] / 2))
    return shape


def _crop_displacements(displacements: Array, outputs: Box, box: Box) -> Array:
    """Return the view for `box` of `displacements`, which cover `outputs`."""
    return displacements[slice(None), slice(None), *make_slices(box, outputs)]


def _find_reached_voxels(
    points: PointGrid, outputs: Box, displacements: Array | None, field_path: str, unbounded_axes: Sequence[int]
) -> Box | None:
    """Return the `voxels` of a `PointBlock`. `field_path` is the file that added to `displacements` last."""
    point_ranges = expand_box(points.centers.find_input_ranges(outputs), -points.halo)
    if displacements is not None:
        extremes = np.array([(component.min(), component.max()) for component in displacements], np.float64)
        if not np.isfinite(extremes).all():
            raise make_path_error(
                field_path,
                t"has NaN or infinite vectors; expected finite displacements in {Option('transform')}; "
                t"replace them with 0, or repeat the registration",
            )
        shifts = points.displacement_matrix[: len(outputs), :, None] * extremes
        point_ranges = tuple(
            range(voxels.start + math.floor(lowest) - 1, voxels.stop + math.ceil(highest) + 1)
            for voxels, lowest, highest in zip(point_ranges, shifts.min(2).sum(1), shifts.max(2).sum(1), strict=True)
        )
    clamped_ranges = []
    for axis, (voxels, length) in enumerate(zip(point_ranges, points.centers.input_lengths, strict=True)):
        if axis not in unbounded_axes and (voxels.stop <= 0 or voxels.start >= length):
            return None
        clamped_ranges.append(range(min(max(voxels.start, 0), length - 1), max(min(voxels.stop, length), 1)))
    return tuple(clamped_ranges)


def _compute_positions(points: PointGrid, outputs: Box, axis: int) -> Array:
    """Return the undisplaced index along the input's `axis` of each point of `outputs`, in a broadcastable shape."""
    point_indices, *output_indices = np.ix_(range(len(points.point_offsets)), *outputs)
    fixed_positions = points.centers.start[axis] + points.point_offsets[point_indices, axis]
    for step, indices in zip(points.centers.steps[axis], output_indices, strict=True):
        if step:  # otherwise the positions need not have this axis
            fixed_positions = fixed_positions + step * indices
    positions: Array = np.ldexp(fixed_positions, -FRACTION_BITS) - 0.5
    return positions


def _has_center_inside(points: PointGrid, block: PointBlock) -> bool:
    """Return whether the displaced center of any output of `block` is inside the volume of `points`."""
    if block.voxels is None:
        return False
    assert block.displacements is not None
    centers = points._replace(point_offsets=points.point_offsets[:1])
    is_inside = np.ones(get_box_shape(block.outputs), bool)
    for axis, length in enumerate(points.centers.input_lengths):
        shifts = np.einsum("c,c...->...", points.displacement_matrix[axis], block.displacements[:, 0])
        positions = _compute_positions(centers, block.outputs, axis)[0] + shifts
        is_inside &= (positions >= -0.5) & (positions < length - 0.5)
    return bool(is_inside.any())


class PointLocator:
    """Finds the points of `geometry` for outputs in storage `order`, in blocks that read at most `max_read_voxels`."""

    def __init__(
        self, geometry: InterpolationGeometry, order: AxisOrder, max_read_voxels: int, buffers: ThreadBuffers
    ) -> None:
        self._fields = geometry.fields
        self._field_samplers = [VolumeSampler(field.points, order, "linear") for field in geometry.fields]
        self._uneven_axes = geometry.uneven_axes
        self._unbounded_axes = geometry.unbounded_axes
        self._even_points = geometry.points
        # The points in the input. With uneven axes, their final displacements are in voxels.
        self.points = geometry.points._replace(displacement_matrix=np.eye(3)) if self._uneven_axes else geometry.points
        self._spatial_order = VolumeSampler(self.points, order, "nearest").spatial_order
        self._max_read_voxels = max_read_voxels
        self._buffers = buffers

    @property
    def bytes_per_output(self) -> int:
        """The memory of one output's displacements, with their temporary copies."""
        if not (self._fields or self._uneven_axes):
            return 0
        copy_count = 4 if len(self._fields) > 1 or self._uneven_axes else 2
        return copy_count * 3 * DISPLACEMENT_TYPE.itemsize * len(self.points.point_offsets)

    def load_kernels(self) -> None:
        """Load the kernels that sample the fields."""
        for sampler in self._field_samplers:
            sampler.load_kernels(DISPLACEMENT_TYPE)

    def iter_blocks(self, fields: Sequence[Array], outputs: Box) -> Iterator[PointBlock]:
        """Yield blocks that cover the spatial box `outputs`. `fields` are the whole displacement fields."""
        displacements = None
        for index, field in enumerate(fields):
            displacements = self._add_field(index, field, outputs, displacements)
        if self._uneven_axes:
            displacements = self._correct_uneven_axes(outputs, displacements)
        return self._split_block(self.points, outputs, displacements, len(fields), self._unbounded_axes)

    def validate_overlap(self, fields: Sequence[Array], grid_shape: Shape, max_block_count: int) -> None:
        """Raise PoolError if `fields` displace every output of the spatial `grid_shape` out of the input.

        The search starts at the central output, which nearly always ends it. It continues in blocks of at most
        `max_block_count` outputs.
        """
        central_box = tuple(range(length // 2, length // 2 + 1) for length in grid_shape)
        max_block_count = min(max_block_count, _MAX_SEARCHED_POINT_COUNT)
        block_shape = choose_block_shape(grid_shape, self._spatial_order, max_block_count)
        for outputs in chain([central_box], split_box(make_full_box(grid_shape), block_shape, self._spatial_order)):
            if any(_has_center_inside(self.points, block) for block in self.iter_blocks(fields, outputs)):
                return
        raise PoolError(
            t"does not overlap the grid of {Option('like')} through {Option('transform')}, which displaces every "
            t"point out of it; check the order and direction of the transforms, and that the vectors are in mm"
        )

    def _get_displacement_buffer(self, name: str, outputs: Box) -> Array:
        shape = (3, len(self.points.point_offsets), *get_box_shape(outputs))
        order = (0, 1, *(2 + axis for axis in self._spatial_order))
        return self._buffers.get_array(name, shape, DISPLACEMENT_TYPE, order, abi.SAMPLE_LANES)

    def _split_block(
        self,
        points: PointGrid,
        outputs: Box,
        displacements: Array | None,
        field_count: int,
        unbounded_axes: Sequence[int] = (),
    ) -> Iterator[PointBlock]:
        """Halve `outputs` until the voxels of each part fit in memory. A block is valid until the next is requested.

        `displacements` are those of the first `field_count` fields.
        """
        field_path = self._fields[field_count - 1].path if field_count else ""
        pending_boxes = [outputs]
        while pending_boxes:
            box = pending_boxes.pop()
            box_displacements = None if displacements is None else _crop_displacements(displacements, outputs, box)
            voxels = _find_reached_voxels(points, box, box_displacements, field_path, unbounded_axes)
            read_count = count_voxels(expand_box(voxels, points.halo, points.centers.input_lengths)) if voxels else 0
            if read_count > self._max_read_voxels and count_voxels(box) > 1:
                axis = _choose_split_axis(get_box_shape(box), self._spatial_order)
                middle = len(box[axis]) // 2
                pending_boxes += [replace_item(box, axis, half) for half in (box[axis][middle:], box[axis][:middle])]
                continue
            if box_displacements is not None and box != outputs:
                contiguous_displacements = self._get_displacement_buffer("block displacements", box)
                np.copyto(contiguous_displacements, box_displacements)
                box_displacements = contiguous_displacements
            yield PointBlock(box, box_displacements, voxels)

    def _add_field(self, index: int, field: Array, outputs: Box, earlier: Array | None) -> Array:
        """Return the displacements of `outputs` after the field at `index`, given those of the `earlier` ones."""
        sampling = self._fields[index]
        displacements = self._get_displacement_buffer(f"displacements {index % 2}", outputs)
        displacements[len(outputs) :] = 0
        if sampling.is_on_output_grid:
            self._load_vectors(sampling, field, outputs, displacements[:, 0])
            return displacements
        for block in self._split_block(sampling.points, outputs, earlier, index):
            self._sample_field(index, field, block, _crop_displacements(displacements, outputs, block.outputs))
        if earlier is not None:
            _add_matrix_product(displacements, sampling.carry_matrix, earlier)
        return displacements

    @staticmethod
    def _load_vectors(sampling: FieldSampling, field: Array, box: Box, components: Array) -> None:
        """Copy the real values of the vectors in `box` to `components`, whose first axis is the component."""
        components = components[: len(box)]
        np.copyto(components, np.moveaxis(field[*make_slices(box), slice(0, len(box))], -1, 0), casting="unsafe")
        slope, intercept = sampling.scaling
        if slope != 1 or intercept:
            components *= slope
            components += intercept

    def _sample_field(self, index: int, field: Array, block: PointBlock, target: Array) -> None:
        """Fill `target` with the vectors of the field at `index`, at every point of `block`."""
        if block.voxels is None:
            target[...] = 0
            return
        sampling = self._fields[index]
        box = expand_box(block.voxels, sampling.points.halo, sampling.points.centers.input_lengths)
        shape = get_box_shape(box)
        order = self._spatial_order
        spare_count = count_spare_elements(shape, order)
        component_order = (0, *(1 + axis for axis in order))
        components = self._buffers.get_array(
            "field", (len(box), *shape), DISPLACEMENT_TYPE, component_order, spare_count
        )
        self._load_vectors(sampling, field, box, components)
        samples = self._get_displacement_buffer("field samples", block.outputs)
        for component, component_samples in zip(components, samples, strict=False):
            self._field_samplers[index].sample_volume(
                component, box, block.outputs, component_samples, displacements=block.displacements
            )
        target[: len(box)] = samples[: len(box)]

    def _correct_uneven_axes(self, outputs: Box, field_displacements: Array | None) -> Array:
        """Return the displacements, in voxels, that also move each point to its true index on the uneven axes."""
        points = self._even_points
        displacements = self._get_displacement_buffer("voxel displacements", outputs)
        displacements[...] = 0
        if field_displacements is not None:
            _add_matrix_product(displacements, points.displacement_matrix, field_displacements)
        for uneven_axis in self._uneven_axes:
            axis = uneven_axis.spatial_index
            positions = _compute_positions(points, outputs, axis)
            displaced_positions = positions if field_displacements is None else positions + displacements[axis]
            displacements[axis] = uneven_axis.find_true_indices(displaced_positions) - positions
        return displacements


def _add_matrix_product(target: Array, matrix: Array, vectors: Array) -> None:
    """Add `matrix @ vectors` to `target`. Unlike BLAS, it rounds each element alike whatever the shape."""
    for row, column in zip(*np.nonzero(matrix), strict=True):
        target[row] += vectors[column] * float(matrix[row, column])
