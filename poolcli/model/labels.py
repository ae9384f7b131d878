"""Lists of labels that may contain ranges: which voxels match them, and which of their labels a volume lacks."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from poolcli.model.boxes import Array
from poolcli.model.values import UNSCALED, encode_values, get_integer_limits
from poolcli.model.volume import Scaling, VolumeMetadata
from poolcli.options.parsing import Label, LabelRange, split_labels

MAX_ABSENT_ENTRIES = 1000  # labels or ranges in a report
_MAX_INTERVAL_COUNT = 2**16  # runs of consecutive labels that a `AbsentLabelFinder` retains: the lowest ones


def _round_to_labels(stored: Array, scaling: Scaling | None) -> Array:
    """Return the whole number that each of `stored` is the nearest stored value of, or NaN if there is none."""
    if stored.dtype.kind != "f" and not scaling:
        return stored.view(np.uint8) if stored.dtype == bool else stored
    slope, intercept = scaling or UNSCALED
    with np.errstate(all="ignore"):
        labels = np.rint(stored.astype(np.float64) * slope + intercept)
        encoded = (labels - intercept) / slope
        encoded = encoded.astype(stored.dtype) if stored.dtype.kind == "f" else np.rint(encoded)
    return np.where(encoded == stored, labels, np.nan)


def match_ranges(stored: Array, ranges: Sequence[LabelRange], scaling: Scaling | None) -> Array:
    """Return whether each of `stored`, under `scaling`, is a whole number in one of `ranges`."""
    is_match = np.zeros_like(stored, bool)
    labels = _round_to_labels(stored, scaling) if ranges else stored
    for first, last in ranges:
        is_match |= (labels >= first) & (labels <= last)
    return is_match


class LabelSet(NamedTuple):
    """The listed labels, in the value encoding of one volume."""

    stored_values: Array
    ranges: tuple[LabelRange, ...]  # of real values
    scaling: Scaling | None

    @classmethod
    def from_labels(cls, labels: Sequence[Label], volume: VolumeMetadata) -> Self:
        """Return the set of `labels` for the stored values of `volume`."""
        values, ranges = split_labels(labels)
        return cls(np.array(encode_values(volume, values), volume.dtype), ranges, volume.scaling)

    def match_values(self, stored: Array) -> Array:
        """Return whether each of the `stored` values is in the set."""
        is_match: Array = np.isin(stored, self.stored_values)
        return is_match | match_ranges(stored, self.ranges, self.scaling) if self.ranges else is_match


class AbsentLabelFinder:
    """Tracks which of the listed `labels` occur among stored values of `volume`, in bounded memory."""

    def __init__(self, labels: Sequence[Label], volume: VolumeMetadata) -> None:
        self._labels = list(dict.fromkeys(labels))
        self._scaling = volume.scaling
        self._ranges = [label for label in self._labels if isinstance(label, LabelRange)]
        self._missing_values = {
            label: next(iter(encode_values(volume, [label])), math.nan)
            for label in self._labels
            if not isinstance(label, LabelRange)
        }
        self._label_type = np.dtype(np.uint64 if volume.dtype == np.uint64 and not volume.scaling else np.int64)
        # The disjoint, ascending, inclusive intervals of the labels in `_ranges` that occur.
        self._firsts = np.empty(0, self._label_type)
        self._lasts = np.empty(0, self._label_type)
        self._max_known_label = math.inf  # finite once intervals have been dropped

    def add_values(self, distinct_values: Array) -> None:
        """Record that the stored `distinct_values` occur."""
        if self._missing_values:
            present_values = set(distinct_values.tolist())
            self._missing_values = {
                label: stored for label, stored in self._missing_values.items() if stored not in present_values
            }
        listed_values = distinct_values[match_ranges(distinct_values, self._ranges, self._scaling)]
        labels = _round_to_labels(listed_values, self._scaling)
        if labels.dtype.kind == "f":
            labels = labels[abs(labels) <= get_integer_limits(self._label_type)[1] // 2]
        if labels.size:
            self._add_labels(labels.astype(self._label_type))

    def _add_labels(self, labels: Array) -> None:
        firsts = np.sort(np.concatenate([self._firsts, labels]))
        lasts = np.sort(np.concatenate([self._lasts, labels]))
        has_gap = (firsts[1:] > lasts[:-1]) & (firsts[1:] - 1 > lasts[:-1])  # the first test excludes an underflow
        self._firsts = firsts[np.append(True, has_gap)][:_MAX_INTERVAL_COUNT]
        self._lasts = lasts[np.append(has_gap, True)][:_MAX_INTERVAL_COUNT]
        if self._lasts[-1] < lasts[-1]:
            self._max_known_label = min(self._max_known_label, int(self._lasts[-1]))

    @property
    def has_all_labels(self) -> bool:
        """Whether every listed label has occurred, so that further values cannot change the result."""
        return self._max_known_label == math.inf and next(self._iter_absent_labels(), None) is None

    def list_absent_labels(self) -> list[Label]:
        """List the labels that have not occurred, in the listed order, with at most MAX_ABSENT_ENTRIES entries."""
        return list(islice(self._iter_absent_labels(), MAX_ABSENT_ENTRIES))

    def _iter_absent_labels(self) -> Iterator[Label]:
        for label in self._labels:
            if isinstance(label, LabelRange):
                yield from (gap.first if gap.first == gap.last else gap for gap in self._iter_gaps(label))
            elif label in self._missing_values:
                yield label

    def _iter_gaps(self, label_range: LabelRange) -> Iterator[LabelRange]:
        """Yield the maximal parts of `label_range` in which no label has occurred."""
        next_label = label_range.first
        overlaps = (self._lasts >= label_range.first) & (self._firsts <= label_range.last)
        for first, last in zip(self._firsts[overlaps], self._lasts[overlaps], strict=True):
            if next_label < int(first) <= self._max_known_label:
                yield LabelRange(next_label, int(first) - 1)
            next_label = int(last) + 1
        if next_label <= label_range.last <= self._max_known_label:
            yield LabelRange(next_label, label_range.last)
