"""Orders the frames of a DICOM series in space and time."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.dicom.elements import Numbers
from poolcli.formats.dicom.frames import CONTRAST_KEYWORDS, SECONDS_PER_DAY, TIME_KEYWORDS, Frame
from poolcli.formats.dicom.positions import POSITION_TOLERANCE_MM, format_position, measure_slice_steps
from poolcli.formats.metadata import affines
from poolcli.model.boxes import Array
from poolcli.model.volume import Axis, Coordinates

type Slices = list[list[Frame]]  # the frames at each slice position

INDEX_KEYWORDS = ("TemporalPositionIndex", "TemporalPositionIdentifier")
_COUNTER_KEYWORDS = ("AcquisitionNumber", "ImageIndex", "InstanceNumber")
_TRIGGER_KEYWORDS = ("TriggerTime", "NominalCardiacTriggerDelayTime", "NominalRespiratoryTriggerDelayTime")
# The attributes that measure time, the most reliable first, with the seconds in their unit.
_CLOCK_UNITS = {
    "TemporalPositionTimeOffset": 1.0,
    "AcquisitionTime": 1.0,
    "FrameReferenceTime": 1e-3,
    **dict.fromkeys(_TRIGGER_KEYWORDS, 1e-3),
}
_CONTRAST_TOLERANCE = 1e-3  # relative
_INTERVAL_TOLERANCE = 0.02  # relative
_CLOCK_JITTER_SECONDS = 0.02
_MAX_CLOCK_ERROR = 0.25  # of an interval; a missing time point causes a larger deviation
_MIN_MIDNIGHT_GAP_SECONDS = 18 * 3600
_FETCH_HINT = "fetch the whole series"

_DIRECTION_TOLERANCE = 1e-3  # of a direction cosine, between slices
_ORTHONORMALITY_TOLERANCE = 0.02
_PIXEL_SPACING_TOLERANCE = 1e-3  # relative


def is_varying(frames: Sequence[Frame], keyword: str) -> bool:
    """Return whether `frames` have several values of the time attribute `keyword`."""
    return len({frame.get_time_key(keyword) for frame in frames} - {None}) > 1


def validate_single_component(frames: Sequence[Frame]) -> None:
    """Raise PoolError if `frames` mix components of a complex image."""
    components = {frame.acquisition.component or "magnitude" for frame in frames}
    if len(components) > 1:
        raise PoolError(
            f"mixes {' and '.join(sorted(components))} images; expected one component; split the series with dcm2niix"
        )


def validate_constant_contrast(frames: Sequence[Frame]) -> None:
    """Raise PoolError if `frames` differ in an acquisition parameter other than time and diffusion weighting."""
    acquisitions = {frame.acquisition for frame in frames}
    if len(acquisitions) == 1:
        return
    for index, (keyword, difference) in enumerate(CONTRAST_KEYWORDS.items()):
        if keyword == "RepetitionTime" and any(is_varying(frames, name) for name in _TRIGGER_KEYWORDS):
            continue  # under gating it follows the heart rate
        if keyword == "FrameType" and any(acquisition.is_diffusion for acquisition in acquisitions):
            continue
        values = [acquisition.contrast[index] for acquisition in acquisitions]
        if any(isinstance(value, str) for value in values):
            if len(set(values) - {None}) == 1:
                continue
            found = "differs"
        else:
            numbers = [value[0] for value in values if isinstance(value, tuple) and math.isfinite(value[0])]
            if not numbers or math.isclose(min(numbers), max(numbers), rel_tol=_CONTRAST_TOLERANCE):
                continue
            found = f"ranges from {min(numbers):g} to {max(numbers):g}"
        raise PoolError(
            f"has several {difference} at one position ({keyword} {found}); expected volumes that differ in time "
            "alone; split the series with dcm2niix"
        )


def sort_by_time(slices: Slices, position_labels: Sequence[str]) -> tuple[Slices, Axis]:
    """Return `slices` with the frames of each in time order, and the time axis.

    `position_labels` name the slices in messages. Raise PoolError unless they are one complete time series.
    """
    for frames in slices:
        validate_constant_contrast(frames)
    _validate_frame_counts(slices, position_labels)
    sorted_slices = _sort_frames(slices, position_labels[0])
    time_axis = build_time_axis(sorted_slices[0])
    _validate_completeness(sorted_slices, time_axis)
    return sorted_slices, time_axis


def _validate_frame_counts(slices: Slices, position_labels: Sequence[str]) -> None:
    """Raise PoolError unless every position has the same number of frames."""
    counts = [len(frames) for frames in slices]
    if min(counts) == max(counts):
        return
    max_index = counts.index(max(counts))
    frames = slices[max_index]
    index_count = max(len({frame.get_time_key(keyword) for frame in frames}) for keyword in INDEX_KEYWORDS)
    has_repeated_index = 1 < index_count < len(frames)
    has_repeated_keys = len({frame.time_keys for frame in frames}) < len(frames)
    if has_repeated_index or has_repeated_keys or (index_count == 1 and statistics.median_low(counts) == 1):
        raise PoolError(
            f"has duplicate slice positions: {max(counts)} images at {position_labels[max_index]}, and "
            f"{min(counts)} elsewhere; remove the repeated or overlapping images, or split the series with dcm2niix"
        )
    raise PoolError(
        f"has missing slices in a time point: {min(counts)} images at {position_labels[counts.index(min(counts))]}, "
        f"and {max(counts)} elsewhere; {_FETCH_HINT}"
    )


def _collect_time_keys(slices: Slices, keyword: str) -> Array | None:
    """Return the values of `keyword` with a row per slice, or None if any frame lacks it."""
    index = TIME_KEYWORDS.index(keyword)
    if slices[0][0].time_keys[index] is None:
        return None
    keys = np.array([[frame.time_keys[index] for frame in frames] for frames in slices], float)
    if np.isnan(keys).any():
        return None
    return _unwrap_midnight(keys) if keyword == "AcquisitionTime" else keys


def _unwrap_midnight(seconds: Array) -> Array:
    """Return `seconds` with a day added to those after midnight, if the date is absent or does not advance."""
    distinct = np.unique(seconds)
    gaps = np.diff(distinct)
    is_one_date = distinct[0] // SECONDS_PER_DAY == distinct[-1] // SECONDS_PER_DAY
    if not is_one_date or gaps.max(initial=0) < _MIN_MIDNIGHT_GAP_SECONDS:
        return seconds
    return np.where(seconds <= distinct[gaps.argmax()], seconds + SECONDS_PER_DAY, seconds)


def _sort_frames(slices: Slices, position_label: str) -> Slices:
    """Return `slices` sorted by the first attribute that distinguishes all frames at every position."""
    for keyword in TIME_KEYWORDS:
        keys = _collect_time_keys(slices, keyword)
        if keys is None:
            continue
        sorted_keys = np.sort(keys)
        if not np.diff(sorted_keys).all():
            if keyword in INDEX_KEYWORDS and np.ptp(keys, axis=1).any() and not slices[0][0].acquisition.is_diffusion:
                break  # another dimension varies within a time point
            continue
        if keyword == "InstanceNumber" and not (_are_disjoint(sorted_keys) or _are_disjoint(sorted_keys.T)):
            continue
        return [[frames[index] for index in np.argsort(row)] for frames, row in zip(slices, keys, strict=True)]
    if all(len({frame.dimension_indices for frame in frames} - {()}) == len(frames) for frames in slices):
        return [sorted(frames, key=_get_dimension_indices) for frames in slices]
    raise PoolError(
        f"has {len(slices[0])} images at {position_label} that are duplicates or unordered: no temporal index, "
        "acquisition time or instance number orders them; convert the series with dcm2niix"
    )


def _get_dimension_indices(frame: Frame) -> Numbers:
    return frame.dimension_indices


def _are_disjoint(rows: Array) -> bool:
    """Return whether the value ranges of `rows` do not overlap."""
    ranges = sorted(zip(rows.min(axis=1), rows.max(axis=1), strict=True))
    return all(previous[1] < following[0] for previous, following in pairwise(ranges))


def _measure_times(frames: Sequence[Frame]) -> Array | None:
    """Return the seconds from the first of the sorted `frames` to each, by the first clock that advances."""
    for keyword, unit_seconds in _CLOCK_UNITS.items():
        keys = _collect_time_keys([list(frames)], keyword)
        if keys is None:
            continue
        times: Array = np.round((keys[0] - keys[0, 0]) * unit_seconds, 6)
        steps = np.diff(times)
        if (steps > 0).all():
            return times
        # A clock that counts whole seconds repeats its values if volumes are less than a second apart.
        is_coarse_clock = keyword == "AcquisitionTime" and steps.min() == 0 and steps.max() == 1 and times[-1] > 1
        if is_coarse_clock and _measure_deviation(times, times[-1] / len(steps)) <= 1:
            return times
    return None


def _measure_deviation(times: Array, interval: float) -> float:
    """Return the largest difference in seconds between `times` and the multiples of `interval`."""
    return float(abs(times - interval * np.arange(len(times))).max())


def build_time_axis(frames: Sequence[Frame]) -> Axis:
    """Return the time axis of the sorted `frames` of one slice. Uneven times become coordinates without a spacing."""
    nominal_interval = frames[0].acquisition.nominal_interval
    times = _measure_times(frames)
    if times is None:
        return Axis("t", nominal_interval, "s", origin=0.0) if nominal_interval else Axis("t")
    interval = float(times[-1]) / (len(times) - 1)
    has_whole_seconds = (times == np.round(times)).all()
    clock_error = 1.0 if has_whole_seconds else _CLOCK_JITTER_SECONDS
    tolerance = max(_INTERVAL_TOLERANCE * interval, min(clock_error, _MAX_CLOCK_ERROR * interval))
    if nominal_interval and 0.5 < nominal_interval / interval < 2:
        deviation = _measure_deviation(times, nominal_interval)
        if deviation <= tolerance or (has_whole_seconds and deviation < clock_error):
            return Axis("t", nominal_interval, "s", origin=0.0)
    if _measure_deviation(times, interval) <= tolerance or not np.diff(times).all():
        return Axis("t", interval, "s", origin=0.0)
    return Axis("t", unit="s", origin=0.0, coordinates=Coordinates("t", times, {"units": "s"}))


def _find_gap(values: Array) -> int | None:
    """Return the index before the first gap, if ascending `values` are a regular sequence that lacks some members."""
    multiples = np.diff(values) / np.diff(values).min()
    is_regular = abs(multiples - np.round(multiples)).max() <= _INTERVAL_TOLERANCE * multiples.max()
    gap_indices = np.flatnonzero(multiples > 1.5)
    return int(gap_indices[0]) if is_regular and len(gap_indices) else None


def _make_gap_error(keyword: str, values: Array, gap_index: int) -> PoolError:
    return PoolError(
        f"has a missing time point: {keyword} jumps from {values[gap_index]:g} to {values[gap_index + 1]:g}; "
        f"{_FETCH_HINT}"
    )


def _validate_completeness(slices: Slices, time_axis: Axis) -> None:
    """Raise PoolError if indices, a declared count, counters or times show that a time point is missing."""
    volume_count = len(slices[0])
    declared_count, count_keyword = slices[0][0].acquisition.declared_time_count
    has_indices = _validate_temporal_indices(slices, declared_count == volume_count)
    if declared_count > volume_count:
        raise PoolError(
            f"has a missing time point: {count_keyword} is {declared_count}, but there are {volume_count} volumes; "
            f"{_FETCH_HINT}"
        )
    if has_indices or declared_count == volume_count:
        return
    times = _measure_times(slices[0])
    if times is not None and np.ptp(np.diff(times)) <= _MAX_CLOCK_ERROR * np.diff(times).min():
        return
    for keyword in _COUNTER_KEYWORDS:
        keys = _collect_time_keys(slices, keyword)
        if keys is not None and (np.diff(keys) > 0).all():
            gap_index = _find_gap(keys[0])
            if gap_index is not None:
                raise _make_gap_error(keyword, keys[0], gap_index)
            return
    # PET and NM protocols have frames of several durations, which are often multiples of each other.
    has_own_durations = any(
        slices[0][0].get_time_key(keyword) is not None
        for keyword in ("FrameReferenceTime", "TemporalPositionTimeOffset")
    )
    if time_axis.coordinates and not has_own_durations:
        gap_index = _find_gap(time_axis.coordinates.values)
        if gap_index is not None:
            raise _make_gap_error("the time in seconds", time_axis.coordinates.values, gap_index)


def _validate_temporal_indices(slices: Slices, has_declared_count: bool) -> bool:
    """Raise PoolError if temporal indices have a gap or differ between slices. Return whether there are any."""
    for keyword in INDEX_KEYWORDS:
        keys = _collect_time_keys(slices, keyword)
        if keys is None or not (np.diff(keys) > 0).all():
            continue
        distinct = np.unique(keys)
        if len(distinct) == keys.size and len(slices) > 1:  # it numbers images rather than volumes
            continue
        if len(distinct) > keys.shape[1]:
            raise PoolError(f"has missing slices: {keyword} has other values at some positions; {_FETCH_HINT}")
        gap_indices = np.flatnonzero(np.diff(distinct) > 1)
        if len(gap_indices) and not has_declared_count:
            raise _make_gap_error(keyword, distinct, int(gap_indices[0]))
        return True
    return False


class FrameStack(NamedTuple):
    """Frames in C order over the axes that precede the rows and the columns."""

    frames: Sequence[Frame]
    axis_lengths: dict[str, int]  # by name: t, z, both or neither
    affine: Array | None = None
    time_axis: Axis = Axis("t")
    slice_offsets: Array | None = None  # if they are uneven, the distance in mm from the first slice to each


def stack_frames(frames: Sequence[Frame]) -> FrameStack:
    """Sort `frames` by time and by position along their normal. Raise PoolError if they are no complete stack."""
    validate_single_component(frames)
    geometries = {frame.geometry for frame in frames}
    has_plane = all(geometry.orientation and geometry.pixel_spacing for geometry in geometries)
    if not has_plane or any(frame.position is None for frame in frames):
        return _stack_without_positions(frames)
    geometry = frames[0].geometry
    assert geometry.pixel_spacing
    _validate_geometries(frames)
    row_direction, column_direction = np.array(geometry.orientation).reshape(2, 3)
    normal = np.cross(row_direction, column_direction)
    slices = _group_by_position(frames, normal)
    origins = np.array([slice_frames[0].position for slice_frames in slices])
    time_axis = Axis("t")
    if len(slices) < len(frames):
        slices, time_axis = sort_by_time(slices, [format_position(origin, normal) for origin in origins])
    slice_step, slice_offsets = measure_slice_steps([slice_frames[0] for slice_frames in slices], origins, normal)
    row_spacing, column_spacing = geometry.pixel_spacing
    steps = np.array([row_direction * column_spacing, column_direction * row_spacing, slice_step])
    axis_lengths = {}
    if len(slices[0]) > 1:
        axis_lengths["t"] = len(slices[0])
    if len(frames) > 1:
        axis_lengths["z"] = len(slices)
    sorted_frames = [frame for volume_frames in zip(*slices, strict=True) for frame in volume_frames]
    affine = affines.LPS_TO_RAS @ affines.build_affine(steps, origins[0])
    return FrameStack(sorted_frames, axis_lengths, affine, time_axis, slice_offsets)


def _stack_without_positions(frames: Sequence[Frame]) -> FrameStack:
    """Stack the frames of one file along t if they have times, and otherwise along z in storage order."""
    if any(frame.path != frames[0].path for frame in frames):
        raise PoolError(
            "has images without ImagePositionPatient, ImageOrientationPatient or PixelSpacing, so their order is "
            "unknown; name one file"
        )
    if len(frames) == 1:
        return FrameStack(frames, {})
    validate_constant_contrast(frames)
    has_distinct_offsets = len({frame.get_time_key("TemporalPositionTimeOffset") for frame in frames}) == len(frames)
    if has_distinct_offsets or any(is_varying(frames, keyword) for keyword in INDEX_KEYWORDS):
        (sorted_frames,), time_axis = sort_by_time([list(frames)], ["an unknown position"])
        return FrameStack(sorted_frames, {"t": len(frames)}, time_axis=time_axis)
    if frames[0].acquisition.is_cine:
        return FrameStack(frames, {"t": len(frames)}, time_axis=build_time_axis(frames))
    if all(frame.position for frame in frames) and frames[0].geometry.orientation:
        orientation = frames[0].geometry.orientation
        if len(_group_by_position(frames, np.cross(orientation[:3], orientation[3:]))) < len(frames):
            raise PoolError("has duplicate slice positions and no PixelSpacing; convert it with dcm2niix")
    return FrameStack(frames, {"z": len(frames)})


def _validate_geometries(frames: Sequence[Frame]) -> None:
    """Raise PoolError unless `frames` share one orthonormal orientation and one pixel spacing."""
    geometries = list(dict.fromkeys(frame.geometry for frame in frames))
    orientations = np.array([geometry.orientation for geometry in geometries])
    directions = orientations[0].reshape(2, 3)
    if abs(directions).max() > 2 or abs(directions @ directions.T - np.eye(2)).max() > _ORTHONORMALITY_TOLERANCE:
        raise PoolError(
            f"has ImageOrientationPatient {geometries[0].orientation}; expected two orthogonal unit vectors; "
            "export the series again"
        )
    if np.ptp(orientations, axis=0).max() > _DIRECTION_TOLERANCE:
        raise PoolError(
            "mixes slices at different angles (ImageOrientationPatient), as a localizer does; "
            "split the series with dcm2niix"
        )
    spacings = np.array([geometry.pixel_spacing for geometry in geometries])
    if not np.allclose(spacings, spacings[0], _PIXEL_SPACING_TOLERANCE):
        raise PoolError("mixes slices of different pixel spacings (PixelSpacing); split the series with dcm2niix")


def _group_by_position(frames: Sequence[Frame], normal: Array) -> list[list[Frame]]:
    """Return the frames of each slice, in ascending order along `normal`."""
    positions = np.array([frame.position for frame in frames])
    distances = positions @ normal
    order = np.argsort(distances, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(distances[order]) > POSITION_TOLERANCE_MM) + 1)
    for indices in groups:
        if len(indices) > 1 and np.ptp(positions[indices], axis=0).max() > 2 * POSITION_TOLERANCE_MM:
            raise PoolError(
                f"has several images side by side in the plane {format_position(positions[indices[0]], normal)}; "
                "split the series with dcm2niix"
            )
    return [[frames[index] for index in indices] for indices in groups]
