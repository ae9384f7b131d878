"""Measures the steps between the slices of a DICOM series, and tells uneven spacing from missing slices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.dicom.elements import Numbers
from poolcli.formats.dicom.frames import Frame
from poolcli.model.boxes import Array

POSITION_TOLERANCE_MM = 1e-2
_STEP_TOLERANCE = 0.01  # relative
_ONE_DECIMAL_ERROR_MM = 0.1
_MAX_ROUNDING_ERROR = 0.25  # of a step, where positions have only one decimal
_MAX_DUPLICATE_DISTANCE_MM = 0.15
_MAX_DUPLICATE_STEP_RATIO = 0.2  # to the adjacent steps
_MAX_SHORT_SERIES_STEP_COUNT = 3  # so few steps need not repeat their regular spacing
_MAX_GAP_RATIO = 4  # to the adjacent steps; a longer gap lacks slices even if it is no whole multiple of those


class SliceSteps(NamedTuple):
    """The positions of collinear slices, relative to the first."""

    mean_step: Array  # a vector in mm; under a gantry tilt it is not along the slices' normal
    uneven_offsets: Array | None = None  # the distance in mm to each slice; None if they are evenly spaced


def format_position(position: Array | Numbers, normal: Array) -> str:
    """Return the coordinate of `position` on the patient axis that is nearest to `normal`, as in "z=33.1"."""
    axis = int(abs(normal).argmax())
    return f"{'xyz'[axis]}={position[axis]:.1f}"


def measure_slice_steps(frames: Sequence[Frame], origins: Array, normal: Array) -> SliceSteps:
    """Return the steps between `frames`, which have one item per slice and whose `origins` ascend along `normal`.

    Raise PoolError if the slices are not collinear, or if one is missing or repeated.
    """
    if len(frames) == 1:
        return SliceSteps(normal * (frames[0].geometry.slice_spacing or 1))
    displacements = origins - origins[0]
    mean_step = displacements[-1] / (len(frames) - 1)
    mean_length = float(np.linalg.norm(mean_step))
    has_one_decimal = np.allclose(origins @ normal * 10, np.round(origins @ normal * 10))
    rounding_error = _ONE_DECIMAL_ERROR_MM if has_one_decimal else POSITION_TOLERANCE_MM
    tolerance = _compute_tolerance(mean_length, rounding_error)
    if np.linalg.norm(displacements - np.outer(range(len(frames)), mean_step), axis=1).max() <= tolerance:
        return SliceSteps(mean_step)
    step_counts = (displacements @ normal) / (mean_step @ normal)
    line_distances = np.linalg.norm(displacements - np.outer(step_counts, mean_step), axis=1)
    if line_distances.max() > tolerance:
        farthest_origin = origins[line_distances.argmax()]
        raise PoolError(
            f"has slices that are not collinear: the one at {format_position(farthest_origin, normal)} "
            f"is {line_distances.max():.3g} mm off the line from the first to the last; split the series with dcm2niix"
        )
    offsets = step_counts * mean_length
    validator = _UnevenSliceValidator(frames, origins, normal, np.diff(offsets), rounding_error)
    validator.validate_steps()
    validator.validate_instance_numbers()
    return SliceSteps(mean_step, offsets)


def _compute_tolerance(step_length: float, rounding_error: float) -> float:
    """Return the error in mm that a position may have among slices that are `step_length` mm apart."""
    return max(_STEP_TOLERANCE * step_length, min(rounding_error, _MAX_ROUNDING_ERROR * step_length))


class _UnevenSliceValidator(NamedTuple):
    """Finds missing and repeated slices among unevenly spaced ones. Step i leads from slice i to slice i + 1."""

    frames: Sequence[Frame]
    origins: Array
    normal: Array
    step_lengths: Array  # in mm
    rounding_error: float  # of a position, in mm

    def _format_slice(self, slice_index: int) -> str:
        return format_position(self.origins[slice_index], self.normal)

    def validate_steps(self) -> None:
        """Raise PoolError for a step that is almost zero, or that spans slices at the spacing next to it."""
        lengths = self.step_lengths.tolist()
        for step_index, length in enumerate(lengths):
            adjacent_lengths = [
                lengths[index] for index in (step_index - 1, step_index + 1) if 0 <= index < len(lengths)
            ]
            if length <= _MAX_DUPLICATE_DISTANCE_MM and length < _MAX_DUPLICATE_STEP_RATIO * min(adjacent_lengths):
                raise PoolError(
                    f"has duplicate slice positions: two images at {self._format_slice(step_index)} are "
                    f"{length:.3g} mm apart; remove the repeated images, or split the series with dcm2niix"
                )
            spacing = self._find_interrupted_spacing(length, adjacent_lengths)
            if spacing and not self._is_explained_by_thickness(step_index):
                start, end = self.origins[step_index : step_index + 2]
                missing_origin = start + (end - start) * spacing / length
                raise PoolError(
                    f"has missing slices: none at {format_position(missing_origin, self.normal)}, "
                    f"so from {self._format_slice(step_index)} to {self._format_slice(step_index + 1)} the step is "
                    f"{length:.4g} mm, and next to it {spacing:.4g} mm; fetch the whole series"
                )

    def _find_interrupted_spacing(self, length: float, adjacent_lengths: Sequence[float]) -> float | None:
        """Return the regular spacing in which a step of `length` is an isolated gap, or None if it is no gap."""
        longest_adjacent = max(adjacent_lengths)
        if length <= longest_adjacent + 2 * _compute_tolerance(longest_adjacent, self.rounding_error):
            return None
        for spacing in adjacent_lengths:
            tolerance = _compute_tolerance(spacing, self.rounding_error) + POSITION_TOLERANCE_MM
            multiple = round(length / spacing)
            is_multiple = multiple > 1 and abs(length - multiple * spacing) <= multiple * tolerance
            if is_multiple or length > _MAX_GAP_RATIO * longest_adjacent:
                repeat_count = np.count_nonzero(abs(self.step_lengths - spacing) <= tolerance)
                if repeat_count > 1 or len(self.step_lengths) <= _MAX_SHORT_SERIES_STEP_COUNT:
                    return spacing
        return None

    def _is_explained_by_thickness(self, step_index: int) -> bool:
        """Return whether SliceThickness changes at a step, to a value that spans it.

        A constant thickness explains nothing, since overlapping slices are thicker than their spacing.
        """
        nearby_frames = self.frames[max(step_index - 1, 0) : step_index + 3]
        if len({frame.geometry.slice_thickness for frame in nearby_frames} - {None}) < 2:
            return False
        thickness = max(frame.geometry.slice_thickness or 0 for frame in self.frames[step_index : step_index + 2])
        # Under a gantry tilt, the thickness is along the normal and so shorter than the step.
        distance = float((self.origins[step_index + 1] - self.origins[step_index]) @ self.normal)
        return distance <= thickness + _compute_tolerance(thickness, self.rounding_error)

    def validate_instance_numbers(self) -> None:
        """Raise PoolError if InstanceNumber has a gap, the only sign of a missing slice where the spacing changes."""
        slice_indices = {
            number: slice_index
            for slice_index, frame in enumerate(self.frames)
            if (number := frame.get_time_key("InstanceNumber")) is not None
        }
        numbers = sorted(slice_indices)
        increments = np.diff(numbers)
        if len(increments) and increments.max() > increments.min():
            gap_index = int(increments.argmax())
            raise PoolError(
                f"has missing slices: InstanceNumber jumps from {numbers[gap_index]:g}, at "
                f"{self._format_slice(slice_indices[numbers[gap_index]])}, to {numbers[gap_index + 1]:g}; "
                "fetch the whole series"
            )
