"""The geometry of an output grid that is oblique to the input's. Each output is sampled at a regular grid of points."""

import math
from collections.abc import Sequence
from copy import copy
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from poolcli.model.boxes import Array, Box, Shape, get_box_shape, intersect_ranges, make_full_box, replace_item
from poolcli.model.geometry import FRACTION_BITS, OVERLAP_TABLE_BITS, Geometry
from poolcli.model.windows import AxisWindows

_MAX_SUBVOXEL_EXTENT = 0.5  # in output voxels; it keeps the sum of a constant image within about 1%


class SubvoxelGrid(NamedTuple):
    """The input's voxels, split into sub-voxels and located in the output grid. Only spatial axes are numbered.

    Along each output axis, a sub-voxel overlaps at most two output voxels. Its weight in an output voxel is the
    product of those overlaps, so its weights add up to 1.
    """

    counts: Shape  # sub-voxels per voxel, along each input axis
    start: tuple[int, ...]  # the lowest position in the first sub-voxel, along each output axis
    steps: tuple[tuple[int, ...], ...]  # steps[i][j] is one sub-voxel along input axis j, along output axis i

    @classmethod
    def from_grid(cls, corner: Array, matrix: Array) -> Self:
        """Subdivide the input for outputs that begin at `corner`, and whose edges are the columns of `matrix`."""
        voxel_edges = np.linalg.inv(matrix)
        edge_lengths = np.linalg.norm(voxel_edges, axis=0)
        unit_extent = abs(voxel_edges / edge_lengths).sum(axis=1).max()
        counts = np.ceil(edge_lengths * unit_extent / _MAX_SUBVOXEL_EXTENT - 1e-6).clip(min=1)
        steps = voxel_edges / counts
        start = -voxel_edges @ corner + steps.clip(max=0).sum(axis=1)
        return cls(
            counts=tuple(map(int, counts)),
            start=tuple(map(_convert_to_fixed_point, start)),
            steps=tuple(tuple(map(_convert_to_fixed_point, row)) for row in steps),
        )

    def get_position(self, subvoxel_index: Sequence[int]) -> list[int]:
        """Return the lowest position in a sub-voxel, along each output axis."""
        return _apply_steps(self.start, self.steps, subvoxel_index)

    def find_subvoxel_box(self, input_box: Box, output_box: Box) -> Box:
        """Return a box that contains those sub-voxels of `input_box` that may overlap `output_box`."""
        corners = product(*((indices.start - 1, indices.stop) for indices in output_box))
        positions = np.ldexp(np.array(list(corners), float), FRACTION_BITS) - np.array(self.start, float)
        subvoxel_indices = np.linalg.solve(np.array(self.steps, float), positions.T)
        return tuple(
            intersect_ranges(
                range(voxels.start * count, voxels.stop * count), range(math.floor(min(hull)), math.ceil(max(hull)) + 1)
            )
            for voxels, count, hull in zip(input_box, self.counts, subvoxel_indices, strict=True)
        )

    def compute_overlap_table(self, output_axis: int) -> Array:
        """Return the fraction of a sub-voxel in the next output voxel, for each start position within a voxel."""
        table_length = 1 << OVERLAP_TABLE_BITS
        edge_lengths = np.ldexp(np.abs(np.array(self.steps[output_axis], float)), OVERLAP_TABLE_BITS - FRACTION_BITS)
        extent = edge_lengths.sum()
        density = np.ones(1)
        for edge_length in edge_lengths:
            density = np.convolve(density, np.ones(max(1, round(edge_length))))
        cumulative = np.cumulative_sum(density, include_initial=True)
        # Inset by one entry, so that a sub-voxel that only touches a face leaks nothing past it.
        inset = min(1, extent / 2)
        overshoot = np.arange(table_length) + 0.5 + extent - table_length
        table: Array = np.interp(overshoot, np.linspace(inset, extent - inset, len(cumulative)), cumulative)
        return table / float(cumulative[-1])


class ObliqueSampling(NamedTuple):
    """The positions of the sample points, in fixed point. Input voxel i contains the positions from i to i + 1.

    The input and the output have their spatial axes at the same indices, and share their other axes.
    """

    axes: tuple[int, ...]  # the spatial axes
    input_lengths: Shape  # along those axes
    point_counts: Shape  # along each axis of one output voxel
    start: tuple[int, ...]  # the position of the first point of the first output
    steps: tuple[tuple[int, ...], ...]  # steps[i][j] is one point along output axis j, along input axis i
    subvoxels: SubvoxelGrid | None = None  # set if each input voxel is split among outputs, and not sampled
    margins: Shape = (0, 0, 0)  # the input voxels beyond the points that `subvoxels` or an interpolation requires

    @classmethod
    def from_grid(
        cls, axes: Sequence[int], input_lengths: Shape, point_counts: Shape, corner: Array, matrix: Array
    ) -> Self:
        """Return the sampling of outputs that begin at `corner`, and whose edges are the columns of `matrix`."""
        steps = matrix / point_counts
        start = corner + steps.sum(axis=1) / 2
        return cls(
            axes=tuple(axes),
            input_lengths=input_lengths,
            point_counts=point_counts,
            start=tuple(map(_convert_to_fixed_point, start)),
            steps=tuple(tuple(map(_convert_to_fixed_point, row)) for row in steps),
        )

    def add_subvoxels(self, corner: Array, matrix: Array) -> Self:
        """Return a copy that splits each input voxel among outputs. The arguments are those of `from_grid`."""
        output_margins = 0.5 / np.array(self.point_counts) + _MAX_SUBVOXEL_EXTENT / 2
        margins = tuple(math.ceil(margin) for margin in abs(matrix) @ output_margins)
        return self._replace(subvoxels=SubvoxelGrid.from_grid(corner, matrix), margins=margins)

    def get_position(self, point_index: Sequence[int]) -> list[int]:
        """Return the position of the point at `point_index`, along each spatial axis of the input."""
        return _apply_steps(self.start, self.steps, point_index)

    def clip_points(self, point_box: Box) -> Box:
        """Shrink `point_box` to a box that still contains all of its points inside the input. It may be empty."""
        ranges = [point_box[axis] for axis in self.axes]
        # Two rounds, since clipping one axis tightens the bounds on the others.
        for start, steps, length in 2 * list(zip(self.start, self.steps, self.input_lengths, strict=True)):
            for column, step in enumerate(steps):
                if not step or not all(ranges):
                    continue
                # The other axes' lowest and highest contributions to the position.
                ends = [(steps[i] * ranges[i][0], steps[i] * ranges[i][-1]) for i in range(len(steps)) if i != column]
                lowest = -start - sum(map(max, ends))
                highest = (length << FRACTION_BITS) - 1 - start - sum(map(min, ends))
                first, last = (lowest, highest) if step > 0 else (highest, lowest)
                ranges[column] = intersect_ranges(ranges[column], range(-(-first // step), last // step + 1))
        for axis, indices in zip(self.axes, ranges, strict=True):
            point_box = replace_item(point_box, axis, indices)
        return point_box

    def get_edge_vectors(self, spatial_shape: Sequence[int]) -> list[list[int]]:
        """Return the edges of the grid of points in a box of outputs of `spatial_shape`, indexed as `steps` is."""
        counts = [length * count for length, count in zip(spatial_shape, self.point_counts, strict=True)]
        return [[step * (count - 1) for step, count in zip(row, counts, strict=True)] for row in self.steps]

    def find_input_ranges(self, spatial_outputs: Box) -> Box:
        """Return the voxels of the points of a box of outputs, with `margins` and unclipped. Both are spatial only."""
        first_point = [indices.start * count for indices, count in zip(spatial_outputs, self.point_counts, strict=True)]
        edge_vectors = self.get_edge_vectors(get_box_shape(spatial_outputs))
        input_ranges = []
        for position, edges, margin in zip(self.get_position(first_point), edge_vectors, self.margins, strict=False):
            lowest = (position + sum(min(edge, 0) for edge in edges)) >> FRACTION_BITS
            highest = (position + sum(max(edge, 0) for edge in edges)) >> FRACTION_BITS
            input_ranges.append(range(lowest - margin, highest + 1 + margin))
        return tuple(input_ranges)

    def crop_input(self, input_box: Box) -> Self:
        """Return the same points, for an input that is cropped to `input_box`."""
        ranges = [input_box[axis] for axis in self.axes]
        start = tuple(
            position - (indices.start << FRACTION_BITS) for position, indices in zip(self.start, ranges, strict=True)
        )
        subvoxels = self.subvoxels
        if subvoxels:
            first_index = [indices.start * count for indices, count in zip(ranges, subvoxels.counts, strict=True)]
            subvoxels = subvoxels._replace(start=tuple(subvoxels.get_position(first_index)))
        return self._replace(input_lengths=tuple(map(len, ranges)), start=start, subvoxels=subvoxels)


class PointGrid(NamedTuple):
    """The points of every output, located in one volume. Only spatial axes are numbered."""

    centers: ObliqueSampling  # with one point per output, and with margins that cover all that a sample reads
    point_offsets: Array  # fixed-point, by point and input axis; the first point is the center
    displacement_matrix: Array  # 3x3; converts the displacements so far to voxels
    halo: int  # the voxels around a point's nearest voxel that its sample depends on

    @classmethod
    def from_sampling(cls, sampling: ObliqueSampling) -> PointGrid:
        """Return the grid that has each point of `sampling` as an output."""
        return cls(sampling, np.zeros((1, len(sampling.axes)), np.int64), np.zeros((3, 3)), halo=0)

    @classmethod
    def from_affine(
        cls,
        axes: Sequence[int],
        lengths: Shape,
        affine: Array,
        relative_points: Array,
        displacement_matrix: Array,
        halo: int,
    ) -> PointGrid:
        """Locate the outputs in a volume of `lengths`.

        Args:
            axes: The spatial axes of the output.
            lengths: The volume's length along each of its spatial axes.
            affine: The 4x4 matrix from output indices to the volume's indices, without displacements.
            relative_points: The points of an output, relative to its center, in output voxels.
            displacement_matrix: The field of that name.
            halo: The field of that name.
        """
        rank = len(lengths)
        matrix = affine[:rank, :rank]
        corner = affine[:rank, 3] + 0.5 - matrix.sum(axis=1) / 2
        offsets = relative_points @ matrix.T
        margins = tuple(math.ceil(reach) + halo for reach in abs(offsets).max(axis=0))
        centers = ObliqueSampling.from_grid(axes, lengths, (1,) * rank, corner, matrix)._replace(margins=margins)
        return cls(centers, np.rint(np.ldexp(offsets, FRACTION_BITS)).astype(np.int64), displacement_matrix, halo)


class ObliqueGeometry(Geometry):
    """An output grid of `output_shape` that is oblique to the input's, and that `sampling` locates in it."""

    is_axis_aligned = False
    is_separable = False

    def __init__(self, output_shape: Shape, sampling: ObliqueSampling) -> None:
        self.windows = tuple(map(AxisWindows.make_identity, output_shape))
        self.pooled_axes = sampling.axes
        self.sampling = sampling

    @property
    def input_shape(self) -> Shape:
        shape = self.output_shape
        for axis, length in zip(self.sampling.axes, self.sampling.input_lengths, strict=True):
            shape = replace_item(shape, axis, length)
        return shape

    def get_input_box(self, output_box: Box) -> Box:
        input_box = list(output_box)
        sampling = self.sampling
        input_ranges = sampling.find_input_ranges(tuple(output_box[axis] for axis in sampling.axes))
        for axis, length, voxels in zip(sampling.axes, sampling.input_lengths, input_ranges, strict=True):
            input_box[axis] = range(min(max(voxels.start, 0), length), max(min(voxels.stop, length), 0))
        return tuple(input_box)

    def get_max_input_shape(self, output_shape: Shape) -> Shape:
        sampling = self.sampling
        edge_vectors = sampling.get_edge_vectors([output_shape[axis] for axis in sampling.axes])
        input_shape = list(output_shape)
        for i, axis in enumerate(sampling.axes):
            extent = sum(map(abs, edge_vectors[i])) >> FRACTION_BITS
            input_shape[axis] = min(sampling.input_lengths[i], extent + 2 + 2 * sampling.margins[i])
        return tuple(input_shape)

    def get_window_length(self, axis: int) -> float:
        column = self.sampling.axes.index(axis)
        point_pitch = math.hypot(*(row[column] for row in self.sampling.steps))
        return math.ldexp(point_pitch * self.sampling.point_counts[column], -FRACTION_BITS)

    def crop_input(self) -> tuple[Self, Box]:
        input_box = self.get_input_box(make_full_box(self.output_shape))
        geometry = copy(self)
        geometry.sampling = self.sampling.crop_input(input_box)
        return geometry, input_box


def _apply_steps(start: Sequence[int], steps: Sequence[Sequence[int]], index: Sequence[int]) -> list[int]:
    """Return `start + steps @ index`, in exact integers."""
    return [origin + math.sumprod(row, index) for origin, row in zip(start, steps, strict=True)]  # type: ignore[misc]


def _convert_to_fixed_point(position: float) -> int:
    return round(math.ldexp(position, FRACTION_BITS))
