"""Separable filters: the weights along one axis for Gaussian smoothing and for interpolation on a parallel grid."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from poolcli.model.boxes import Array, Box, make_full_box
from poolcli.model.geometry import WindowGeometry
from poolcli.model.windows import AxisWindows

_GAUSSIAN_TRUNCATION = 4.0  # in standard deviations, as in SciPy
_SPLINE_POLE = math.sqrt(3) - 2
_SPLINE_PREFILTER_RADIUS = 12  # voxels; the impulse response beyond it is below 2e-7
# A position this many voxels from a voxel's center is on it. Headers store positions to about six digits.
_CENTER_TOLERANCE = 2e-5
_EDGE_BIAS = 1e-4  # voxels; it makes a position on a voxel's edge round up despite that error

NONFINITE_FILL_SIGMA = 1.0  # voxels; of the mean that replaces a NaN or an infinity in the spline prefilter


class TapTable(NamedTuple):
    """The taps of consecutive outputs. All arrays but `weights` have one element per output."""

    first_voxel: Array
    tap_count: Array
    pivot_voxel: Array  # the tap with the largest weight
    first_weight: Array  # an index into `weights`
    scale: Array  # the reciprocal of the sum of the output's weights
    weights: Array

    @classmethod
    def from_rows(cls, first_voxels: Array, weight_rows: Array) -> TapTable:
        """Return the table for one row of weights per output. Zeros at either end of a row are not taps."""
        row_count, row_length = weight_rows.shape
        is_tap = weight_rows != 0
        leading_counts = is_tap.argmax(axis=1)
        trailing_counts = is_tap[:, ::-1].argmax(axis=1)
        return cls(
            first_voxel=first_voxels + leading_counts,
            tap_count=row_length - leading_counts - trailing_counts,
            pivot_voxel=first_voxels + weight_rows.argmax(axis=1),
            first_weight=np.arange(row_count) * row_length + leading_counts,
            scale=1 / weight_rows.sum(axis=1),
            weights=weight_rows.reshape(-1),
        )

    @property
    def input_range(self) -> range:
        """The voxels from the first tap to the last."""
        return range(int(self.first_voxel.min()), int((self.first_voxel + self.tap_count).max()))


class AxisFilter(Hashable, Protocol):
    """Defines each output along one axis as a weighted mean of input voxels. It is hashable, to cache its taps."""

    @property
    def scale(self) -> float:
        """The distance between outputs, in input voxels."""

    @property
    def max_tap_count(self) -> int:
        """The maximum number of taps of one output."""

    def compute_taps(self, output_range: range) -> TapTable:
        """Return the taps of the outputs in `output_range`."""


class GaussianFilter(NamedTuple):
    """A Gaussian of `sigma` voxels on an axis of `length` voxels, normalized over the taps inside the axis."""

    length: int
    sigma: float

    @property
    def radius(self) -> int:
        """The number of taps on each side of the center."""
        return int(min(_GAUSSIAN_TRUNCATION * self.sigma + 0.5, self.length - 1))

    @property
    def scale(self) -> float:
        return 1.0

    @property
    def max_tap_count(self) -> int:
        return 2 * self.radius + 1

    def compute_taps(self, output_range: range) -> TapTable:
        radius = self.radius
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / self.sigma) ** 2)
        weights /= weights.sum()
        cumulative_weights = np.cumulative_sum(weights, include_initial=True)
        centers = np.arange(output_range.start, output_range.stop)
        first_voxels = np.maximum(centers - radius, 0)
        tap_counts = np.minimum(centers + radius + 1, self.length) - first_voxels
        first_weights = first_voxels - (centers - radius)
        return TapTable(
            first_voxel=first_voxels,
            tap_count=tap_counts,
            pivot_voxel=centers,
            first_weight=first_weights,
            scale=1 / (cumulative_weights[first_weights + tap_counts] - cumulative_weights[first_weights]),
            weights=weights,
        )


def mirror_indices(indices: Array, length: int) -> Array:
    """Map any `indices` into an axis of `length` voxels, by reflection about its first and last voxel."""
    period = max(1, 2 * (length - 1))
    phases = indices % period
    mirrored: Array = np.minimum(phases, period - phases)
    return mirrored


class SplinePrefilter(NamedTuple):
    """Converts voxels to the coefficients of the cubic B-spline that interpolates them, with mirrored edges.

    The exact filter is recursive. Its truncated impulse response gives the same bits in every tile. Outputs may lie
    outside the axis of `length` voxels.
    """

    length: int

    @property
    def scale(self) -> float:
        return 1.0

    @property
    def max_tap_count(self) -> int:
        return 2 * _SPLINE_PREFILTER_RADIUS + 1

    def compute_taps(self, output_range: range) -> TapTable:
        offsets = np.arange(-_SPLINE_PREFILTER_RADIUS, _SPLINE_PREFILTER_RADIUS + 1)
        voxels = mirror_indices(np.arange(output_range.start, output_range.stop)[:, None] + offsets, self.length)
        first_voxels = voxels.min(axis=1)
        weight_rows = np.zeros(voxels.shape)
        row_indices = np.arange(len(voxels))[:, None]
        np.add.at(weight_rows, (row_indices, voxels - first_voxels[:, None]), _SPLINE_POLE ** abs(offsets))
        return TapTable.from_rows(first_voxels, weight_rows / weight_rows.sum(axis=1, keepdims=True))


def get_spline_halo(may_have_nan: bool) -> int:
    """Return how many voxels on each side of a spline coefficient determine it. Replacing a NaN takes more."""
    fill_radius = int(_GAUSSIAN_TRUNCATION * NONFINITE_FILL_SIGMA + 0.5) if may_have_nan else 0
    return _SPLINE_PREFILTER_RADIUS + fill_radius


class AxisGrid(NamedTuple):
    """Output centers along an input axis of `length` voxels: output j is at the input index `scale * j + shift`."""

    length: int
    scale: float
    shift: float

    def compute_positions(self, output_range: range) -> Array:
        """Return the fractional input index of each output in `output_range`."""
        positions = self.scale * np.arange(output_range.start, output_range.stop) + self.shift
        centers = np.rint(positions)
        return np.where(abs(positions - centers) <= _CENTER_TOLERANCE, centers, positions)

    def find_nearest_voxels(self, output_range: range) -> Array:
        """Return the voxel that contains each output's center, or the nearest voxel. Halves go up."""
        voxels: Array = np.floor(self.compute_positions(output_range) + 0.5 + _EDGE_BIAS).astype(np.intp)
        return voxels.clip(0, self.length - 1)

    def find_inside_outputs(self, output_count: int) -> range:
        """Return those of `output_count` outputs whose centers are inside the input."""
        start, stop = (math.ceil((edge - 0.5 - _EDGE_BIAS - self.shift) / self.scale) for edge in (0, self.length))
        return range(min(max(start, 0), output_count), min(max(stop, 0), output_count))


class LinearFilter(NamedTuple):
    """Linear interpolation at the centers of `grid`. Beyond the first and last voxel's center, their values hold."""

    grid: AxisGrid

    @property
    def scale(self) -> float:
        return self.grid.scale

    @property
    def max_tap_count(self) -> int:
        return 2

    def compute_taps(self, output_range: range) -> TapTable:
        positions = self.grid.compute_positions(output_range).clip(0, self.grid.length - 1)
        fractions, lower_voxels = np.modf(positions)
        return TapTable.from_rows(lower_voxels.astype(np.int64), np.stack([1 - fractions, fractions], axis=1))


class FilterGeometry(WindowGeometry):
    """Outputs that are computed axis by axis from weights. Each of `windows` contains all taps of its output.

    `method` is "gaussian" with a `GaussianFilter` for each of `filters`, or else "nearest", "linear" or "cubic" with
    an `AxisGrid` for each of `grids`. Outputs outside `inside_box` get the fill value.
    """

    is_separable = False

    def __init__(
        self,
        windows: tuple[AxisWindows, ...],
        pooled_axes: tuple[int, ...],
        method: str,
        filters: Mapping[int, GaussianFilter] = {},
        grids: Mapping[int, AxisGrid] = {},
        inside_box: Box | None = None,
    ) -> None:
        super().__init__(windows, pooled_axes)
        self.method = method
        self.filters = filters
        self.grids = grids
        self.inside_box = inside_box or make_full_box(self.output_shape)

    def get_window_length(self, axis: int) -> float:
        return self.grids[axis].scale if axis in self.grids else super().get_window_length(axis)
