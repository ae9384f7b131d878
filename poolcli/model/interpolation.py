"""The geometry of interpolation on an oblique or warped grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolcli.model.boxes import Array, Box, Shape, make_full_box
from poolcli.model.oblique import ObliqueGeometry, PointGrid

_WARP_MARGIN = 8  # the voxels by which displacements are assumed to widen a step's input, on each side


class FieldSampling(NamedTuple):
    """How one displacement field is sampled. Displacements are always in the units of the latest field's vectors."""

    points: PointGrid  # in the field
    carry_matrix: Array  # 3x3; converts the earlier fields' displacements to the units of this field
    scaling: tuple[float, float]  # the slope and intercept of its stored values
    is_on_output_grid: bool  # each output's only point is the center of the field's voxel of the same index
    path: str  # of the field's file, for error messages


class UnevenAxis(NamedTuple):
    """Maps positions along an axis as if it were evenly spaced to its true, fractional voxel indices."""

    spatial_index: int
    even_positions: Array  # of each voxel's center, increasing from 0 to the last index

    def find_true_indices(self, positions: Array) -> Array:
        """Return the index at each of `positions`. The first and last interval extend beyond the axis."""
        knots = self.even_positions
        last_index = len(knots) - 1
        before_first = np.minimum(positions, 0) / knots[1]
        after_last = np.maximum(positions - last_index, 0) / (last_index - knots[-2])
        indices: Array = np.interp(positions, knots, np.arange(len(knots))) + before_first + after_last
        return indices


class InterpolationGeometry(ObliqueGeometry):
    """Outputs that are interpolated at `points` by `method`, a value of --interpolation.

    The points are displaced by each of `fields` in turn, which are the job's last inputs, and then by `uneven_axes`.
    Along `unbounded_axes`, which count spatial axes, no point is outside the input: the edge value holds.
    """

    def __init__(
        self,
        output_shape: Shape,
        method: str,
        points: PointGrid,
        fields: Sequence[FieldSampling] = (),
        uneven_axes: Sequence[UnevenAxis] = (),
        unbounded_axes: Sequence[int] = (),
    ) -> None:
        super().__init__(output_shape, points.centers)
        self.method = method
        self.fields = fields
        self.uneven_axes = uneven_axes
        self.unbounded_axes = unbounded_axes
        self._points = points

    @property
    def points(self) -> PointGrid:
        """The points in the input, which may have been cropped."""
        return self._points._replace(centers=self.sampling)

    @property
    def reads_on_demand(self) -> bool:
        return bool(self.fields or self.uneven_axes or self.unbounded_axes)

    def get_input_box(self, output_box: Box) -> Box:
        return make_full_box(self.input_shape) if self.reads_on_demand else super().get_input_box(output_box)

    def get_max_input_shape(self, output_shape: Shape) -> Shape:
        shape = super().get_max_input_shape(output_shape)
        if not self.reads_on_demand:
            return shape
        return tuple(
            min(length + 2 * _WARP_MARGIN, input_length) if axis in self.pooled_axes else length
            for axis, (length, input_length) in enumerate(zip(shape, self.input_shape, strict=True))
        )
