"""The pooling windows along one axis, in exact integer arithmetic."""

import math
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np

from poolcli.model.boxes import Array

# A window edge within this many voxels of a voxel boundary lies on it. Headers store positions to about six digits.
EDGE_TOLERANCE = 1e-3
# How far, in voxels, an edge may move to become a multiple of 1/denominator: further for a small denominator.
_MAX_SMALL_DENOMINATOR = 16
_SMALL_DENOMINATOR_TOLERANCE = EDGE_TOLERANCE / 2
_LARGE_DENOMINATOR_TOLERANCE = EDGE_TOLERANCE / 10


def ceil_div(numerator: int, denominator: int) -> int:
    """Return `numerator / denominator`, rounded up."""
    return -(-numerator // denominator)


class WindowCoverage(NamedTuple):
    """The part of each window that lies in a range of input voxels. Each array has one element per window."""

    first_voxel: Array  # the index of the window's first voxel in the range
    tap_count: Array  # the number of its voxels in the range
    weight: Array  # their total weight


class AxisWindows(NamedTuple):
    """`window_count` equally spaced windows over an axis of `input_length` voxels.

    `step`, `span`, the paddings and `snap_tolerance` are in units of 1/`denominator` voxel. Window j covers
    [j * step - padding_before, j * step - padding_before + span), and includes every `dilation`-th voxel that it
    overlaps. Dilation requires a denominator of 1.
    When resampling to another grid, `padding_before` may be negative, and windows may lie outside the axis.
    """

    input_length: int
    window_count: int
    step: int = 1
    span: int = 1
    denominator: int = 1
    padding_before: int = 0
    padding_after: int = 0
    dilation: int = 1
    is_weighted: bool = False  # each voxel is weighted by its overlap with the window
    snap_tolerance: int = 0  # a window edge within this distance of a voxel boundary is moved onto it

    @classmethod
    def make_identity(cls, length: int) -> Self:
        """Return one-voxel windows, which leave an axis of `length` voxels unchanged."""
        return cls(input_length=length, window_count=length)

    @classmethod
    def make_fixed(
        cls,
        length: int,
        kernel: int,
        stride: int,
        padding: tuple[int, int] | None = (0, 0),
        dilation: int = 1,
        ceil: bool = False,
    ) -> Self:
        """Return windows of `kernel` voxels, `stride` voxels apart, over an axis of `length` voxels.

        `padding` is the voxel count before and after the axis; None means "same". `ceil` is PyTorch's ceil_mode.
        """
        span = dilation * (kernel - 1) + 1
        if padding is None:
            window_count = ceil_div(length, stride)
            total_padding = max(0, (window_count - 1) * stride + span - length)
            padding = (total_padding // 2, total_padding - total_padding // 2)
        else:
            max_offset = length + sum(padding) - span
            window_count = (ceil_div(max_offset, stride) if ceil else max_offset // stride) + 1
            last_start = (window_count - 1) * stride - padding[0]
            if ceil and last_start >= length:
                window_count -= 1
        return cls(
            input_length=length,
            window_count=window_count,
            step=stride,
            span=span,
            padding_before=padding[0],
            padding_after=padding[1],
            dilation=dilation if kernel > 1 else 1,
        )

    @classmethod
    def make_nonoverlapping(cls, length: int, factor: int) -> Self:
        """Return windows of `factor` voxels that partition an axis of `length` voxels. The last may be shorter."""
        return cls.make_fixed(length, factor, factor, ceil=True)

    @classmethod
    def make_adaptive(cls, length: int, window_count: int) -> Self:
        """Return the windows of PyTorch's adaptive pooling: each includes, unweighted, every voxel that it overlaps."""
        ratio = Fraction(length, window_count)
        return cls(
            input_length=length,
            window_count=window_count,
            step=ratio.numerator,
            span=ratio.numerator,
            denominator=ratio.denominator,
        )

    @classmethod
    def make_resampling(cls, length: int, ratio: Fraction) -> Self:
        """Return adjacent windows of `ratio` voxels that cover the axis, and weight partly covered voxels."""
        step, denominator = ratio.as_integer_ratio()
        window_count = ceil_div(length * denominator, step)
        return cls(
            input_length=length,
            window_count=window_count,
            step=step,
            span=step,
            denominator=denominator,
            is_weighted=denominator > 1,
        )

    @classmethod
    def from_exact_grid(cls, length: int, window_count: int, start: Fraction, ratio: Fraction) -> Self:
        """Return `window_count` adjacent windows of `ratio` voxels, from `start`. Voxel i spans [i, i + 1)."""
        denominator = math.lcm(start.denominator, ratio.denominator)
        step = int(ratio * denominator)
        return cls(
            input_length=length,
            window_count=window_count,
            step=step,
            span=step,
            denominator=denominator,
            padding_before=int(-start * denominator),
            is_weighted=denominator > 1,
            snap_tolerance=min(int(denominator * EDGE_TOLERANCE), step // 4),
        )

    @classmethod
    def from_float_grid(cls, length: int, window_count: int, start: float, ratio: float) -> Self:
        """Return `from_exact_grid` for the smallest denominator that keeps every window edge within tolerance.

        A small denominator keeps the total weight of a window within a narrow integer type.
        """
        denominators = np.arange(1, 2**10)
        while True:
            start_numerators = np.rint(start * denominators)
            ratio_numerators = np.maximum(1, np.rint(ratio * denominators))
            first_edge_errors = start_numerators / denominators - start
            last_edge_errors = first_edge_errors + window_count * (ratio_numerators / denominators - ratio)
            max_errors = np.maximum(abs(first_edge_errors), abs(last_edge_errors))
            tolerances = np.select(
                [denominators == 1, denominators <= _MAX_SMALL_DENOMINATOR],
                [EDGE_TOLERANCE, _SMALL_DENOMINATOR_TOLERANCE],
                _LARGE_DENOMINATOR_TOLERANCE,
            )
            accepted_indices = np.flatnonzero(max_errors <= tolerances)
            if accepted_indices.size:
                index = accepted_indices[0]
                denominator = int(denominators[index])
                exact_start = Fraction(int(start_numerators[index]), denominator)
                exact_ratio = Fraction(int(ratio_numerators[index]), denominator)
                return cls.from_exact_grid(length, window_count, exact_start, exact_ratio)
            denominators = denominators[-1] + np.arange(1, 2**15)

    def invert_windows(self) -> Self:
        """Return one window per input voxel, over the outputs. It includes at least the outputs that use that voxel."""
        return type(self)(
            input_length=self.window_count,
            window_count=self.input_length,
            step=self.denominator,
            span=max(1, self.denominator + self.span - self.step),
            denominator=self.step,
            padding_before=self.span - self.padding_before - self.step,
        )

    def mirror_axis(self) -> Self:
        """Return the same windows for the flipped axis. They must be undilated."""
        overhang = self._last_start + self.span - self.input_length * self.denominator
        return self._replace(padding_before=overhang, padding_after=0)

    def widen_windows(self, min_length: int) -> Self:
        """Return windows with the same centers that are at least `min_length` voxels wide. They must be undilated."""
        growth = min_length * self.denominator - self.span
        if growth <= 0:
            return self
        factor = 1 + growth % 2  # each edge moves by half of the growth
        return self._replace(
            step=self.step * factor,
            span=(self.span + growth) * factor,
            denominator=self.denominator * factor,
            padding_before=self.padding_before * factor + growth * factor // 2,
            is_weighted=self.denominator * factor > 1,
            snap_tolerance=self.snap_tolerance * factor,
        )

    def find_overhang(self) -> tuple[int, int]:
        """Return how many voxels the windows that overlap the axis extend before its start and after its end."""
        output_range = self.find_covered_outputs()
        if not output_range:
            return 0, 0
        first_starts, _ = self.compute_edges(output_range[:1])
        _, last_stops = self.compute_edges(output_range[-1:])
        voxels_before = -(int(first_starts[0]) // self.denominator)
        voxels_after = ceil_div(int(last_stops[0]), self.denominator) - self.input_length
        return max(0, voxels_before), max(0, voxels_after)

    def find_covered_outputs(self) -> range:
        """Return the indices of the windows that overlap the axis by more than `snap_tolerance`."""
        start = (self.snap_tolerance + self.padding_before - self.span) // self.step + 1
        stop = ceil_div(self.input_length * self.denominator - self.snap_tolerance + self.padding_before, self.step)
        return range(max(start, 0), min(stop, self.window_count))

    def pad_axis(self, voxels_before: int, voxels_after: int) -> Self:
        """Return the same windows for the axis extended by `voxels_before` and `voxels_after`."""
        length = self.input_length + voxels_before + voxels_after
        return self._replace(input_length=length, padding_before=self.padding_before - voxels_before * self.denominator)

    def get_input_range(self, output_range: range) -> range:
        """Return the input voxels that the windows in `output_range` cover, halo included, clipped to the axis."""
        start = (output_range.start * self.step - self.padding_before) // self.denominator
        stop = ceil_div((output_range.stop - 1) * self.step - self.padding_before + self.span, self.denominator)
        return range(min(max(start, 0), self.input_length), max(min(stop, self.input_length), 0))

    def get_output_range(self, input_range: range) -> range:
        """Return the indices of the windows that overlap the voxels in `input_range`."""
        start = (input_range.start * self.denominator + self.padding_before - self.span) // self.step + 1
        stop = ceil_div(input_range.stop * self.denominator + self.padding_before, self.step)
        return range(max(start, 0), min(stop, self.window_count))

    def compute_edges(self, output_range: range) -> tuple[Array, Array]:
        """Return the starts and the stops of the windows in `output_range`, in units of 1/`denominator` voxel."""
        starts = np.arange(output_range.start, output_range.stop) * self.step - self.padding_before
        return self._snap_edges(starts), self._snap_edges(starts + self.span)

    def _snap_edges(self, edges: Array) -> Array:
        boundaries = (edges + self.snap_tolerance) // self.denominator * self.denominator
        return np.where(edges - boundaries <= self.snap_tolerance, boundaries, edges)

    def compute_coverage(self, input_range: range, output_range: range) -> WindowCoverage:
        """Return the part of each window in `output_range` that lies in the voxels of `input_range`."""
        start_edges, stop_edges = self.compute_edges(output_range)
        start_voxels = start_edges // self.denominator
        stop_voxels = -(-stop_edges // self.denominator)
        first_voxels = np.maximum(start_voxels, input_range.start)
        first_voxels += (start_voxels - first_voxels) % self.dilation
        clipped_stops = np.minimum(stop_voxels, input_range.stop)
        tap_counts = np.maximum(0, -((first_voxels - clipped_stops) // self.dilation))
        if not self.is_weighted:
            return WindowCoverage(first_voxel=first_voxels, tap_count=tap_counts, weight=tap_counts)
        min_edge = input_range.start * self.denominator
        max_edge = input_range.stop * self.denominator
        weights = stop_edges.clip(min_edge, max_edge) - start_edges.clip(min_edge, max_edge)
        return WindowCoverage(first_voxel=first_voxels, tap_count=tap_counts, weight=weights)

    def get_max_input_length(self, output_count: int) -> int:
        """Return the maximum number of input voxels that `output_count` consecutive windows cover."""
        return min(
            self.input_length,
            ceil_div((output_count - 1) * self.step + self.span + self.denominator - 1, self.denominator),
        )

    @property
    def is_identity(self) -> bool:
        """Whether each output is the input voxel at the same index."""
        return self.span == 1 and self.keeps_grid

    @property
    def keeps_grid(self) -> bool:
        """Whether there is exactly one window centered on each input voxel."""
        return (
            self.step == self.denominator == 1
            and self.window_count == self.input_length
            and self.span == 2 * self.padding_before + 1
        )

    @property
    def are_all_full(self) -> bool:
        """Whether every window consists of the same number of whole voxels, without padding."""
        return self.denominator == 1 and self.padding_before <= 0 and self._last_start + self.span <= self.input_length

    @property
    def _last_start(self) -> int:
        return (self.window_count - 1) * self.step - self.padding_before

    @property
    def has_overlap(self) -> bool:
        """Whether a voxel can belong to more than one window."""
        return self.window_count > 1 and (self.span > self.step or self.denominator > 1)

    @property
    def halo(self) -> float:
        """The number of voxels that consecutive windows share."""
        return max(0, self.span - self.step) / self.denominator

    @property
    def kernel_size(self) -> int:
        """The number of taps of a fixed window, including those in the padding."""
        return (self.span - 1) // self.dilation + 1

    @property
    def max_tap_count(self) -> int:
        """The maximum number of input voxels in one window."""
        return ceil_div(self.get_max_input_length(1), self.dilation)

    @property
    def max_weight(self) -> int:
        """The maximum total weight of one window."""
        return self.span + 2 * self.snap_tolerance if self.is_weighted else self.max_tap_count

    @property
    def may_be_empty(self) -> bool:
        """Whether a window can contain no voxel, because it lies outside the axis or its dilation exceeds the axis."""
        is_first_outside = self.span - self.padding_before <= self.snap_tolerance
        is_last_outside = self._last_start + self.snap_tolerance >= self.input_length * self.denominator
        return is_first_outside or is_last_outside or self.dilation > self.input_length

    @property
    def scale(self) -> float:
        """The distance between windows, in voxels. Output j is centered on input index `scale * j + shift`."""
        return self.step / self.denominator

    @property
    def shift(self) -> float:
        """The center of window 0, as a fractional input index."""
        return (self.span / self.denominator - 1) / 2 - self.padding_before / self.denominator

    @property
    def uncovered_count(self) -> int:
        """The number of voxels after the last window."""
        return self.input_length - self.get_input_range(range(self.window_count)).stop
