"""Recognizes masks and label maps that their files do not declare, by their values and their names."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import NamedTuple

import numpy as np

from poolcli.formats.adapters import RearrangedSource, SourceAdapter
from poolcli.formats.base import Source
from poolcli.jobs.sampling import (
    MAX_SEARCHED_VOXELS,
    ForegroundSampler,
    get_center_voxel,
    iter_small_blocks,
    read_slices,
)
from poolcli.model.boxes import Array, make_full_box
from poolcli.model.volume import VolumeMetadata

_LABEL_NAME_PATTERN = "seg|label|atlas|parc"
_MIN_EQUAL_NEIGHBOR_FRACTION = 0.6  # in a label map, of the non-zero voxels
_MAX_INCONCLUSIVE_PAIR_COUNT = 16  # so few neighbor pairs say nothing about that fraction
_MAX_GRAYSCALE_LABEL_COUNT = 8  # up to this many values, gray levels are as distinct as colors

_MIN_NOISE_TRANSITION_COUNT = 1024
_MIN_NOISE_REPEAT_FRACTION = 0.6  # isolated wrong labels in a segmentation give at most 0.5
_MAX_UNSEARCHED_BLOCK_COUNT = 256  # checked for noise in a volume that is too large to search


class Segmentation(NamedTuple):
    """What is known about a volume of integers in constant patches: a mask or a label map."""

    center_voxel: list[int]  # along the spatial axes; in the foreground, if that was found
    is_label_map: bool  # its name or its number of values suggests labels


class _NoiseDetector:
    """Recognizes a measured image from its first blocks.

    A transition is a pair of neighbors with different non-zero values. In noise, most are directly followed by another.
    Constant regions have none, so empty slices and the padding around a field of view have no effect.
    """

    def __init__(self, volume: VolumeMetadata) -> None:
        spatial_axes = [axis for axis in reversed(volume.storage_order) if axis in volume.spatial_axes]
        self._row_axis = next((axis for axis in spatial_axes if volume.shape[axis] > 2), spatial_axes[0])
        self._transition_count = 0
        self._repeat_count = 0

    def add_block(self, values: Array) -> None:
        """Count the transitions in `values`."""
        rows = np.moveaxis(values, self._row_axis, 0)
        is_nonzero = rows != 0
        is_transition = (rows[1:] != rows[:-1]) & is_nonzero[1:] & is_nonzero[:-1]
        self._transition_count += int(np.count_nonzero(is_transition[1:]))
        self._repeat_count += int(np.count_nonzero(is_transition[1:] & is_transition[:-1]))

    @property
    def is_noisy(self) -> bool:
        """Whether the blocks so far are conclusively noise."""
        return (
            self._transition_count >= _MIN_NOISE_TRANSITION_COUNT
            and self._repeat_count > _MIN_NOISE_REPEAT_FRACTION * self._transition_count
        )


def _open_reader(source: Source) -> AbstractContextManager[Source]:
    """Return a reader of the voxels of `source` for one pass, which leaves the position of a stream unchanged."""
    return source.make_opener()() if source.is_sequential else nullcontext(source)


def _has_only_integers(values: Array) -> bool:
    return values.dtype.kind != "f" or np.array_equal(values, np.rint(values))


def _find_center_unless_noisy(source: Source) -> list[int] | None:
    """Return a central voxel of the first volume's foreground, or None as soon as noise or a fraction is found."""
    volume = source.volume
    scanned_axes = (*volume.spatial_axes, volume.find_channel_axis())
    shape = tuple(length if axis in scanned_axes else 1 for axis, length in enumerate(volume.shape))
    is_searchable = math.prod(shape) <= MAX_SEARCHED_VOXELS
    detector = _NoiseDetector(volume)
    sampler = ForegroundSampler(volume)
    with _open_reader(source) as reader:
        blocks = iter_small_blocks(reader, make_full_box(shape))
        for box, values in islice(blocks, None if is_searchable else _MAX_UNSEARCHED_BLOCK_COUNT):
            if values.min() == 0 == values.max():
                continue
            detector.add_block(values)
            if detector.is_noisy or not _has_only_integers(values):
                return None
            sampler.add_block(box, values)
    center = sampler.find_center() if is_searchable else None
    return get_center_voxel(volume) if center is None else [int(index) for index in center]


def _is_piecewise_constant(plane: Array, spatial_axes: Sequence[int]) -> bool:
    """Return whether most non-zero voxels of `plane` equal their neighbor, along each of `spatial_axes`."""
    for axis in spatial_axes:
        rows = np.moveaxis(plane, axis, 0)
        equals_neighbor = (rows[1:] == rows[:-1])[rows[1:] != 0]
        is_conclusive = equals_neighbor.size > _MAX_INCONCLUSIVE_PAIR_COUNT
        if is_conclusive and equals_neighbor.mean() < _MIN_EQUAL_NEIGHBOR_FRACTION:
            return False
    return True


def _may_hold_labels(volume: VolumeMetadata) -> bool:
    return not (volume.scaling or volume.has_color_axis) and volume.find_channel_axis() is None


def detect_segmentation(source: Source) -> Segmentation | None:
    """Return None unless the first volume of `source` has integers in constant patches.

    A measured image is usually rejected by its first non-empty block. Any other is judged by the orthogonal slices
    through the center of its foreground, which takes two passes. The position of a stream does not change.
    """
    volume = source.volume
    center_voxel = None if volume.has_color_axis else _find_center_unless_noisy(source)
    if center_voxel is None:
        return None
    spatial_axes = volume.spatial_axes
    slices = [{axis: index} for axis, index in zip(spatial_axes, center_voxel, strict=True)]
    with _open_reader(source) as reader:
        planes = read_slices(reader, volume, slices if len(spatial_axes) == 3 else [{}], volume.find_channel_axis())
    if not all(_has_only_integers(plane) and _is_piecewise_constant(plane, spatial_axes) for plane in planes):
        return None
    has_label_name = bool(re.search(_LABEL_NAME_PATTERN, os.path.basename(str(source.location)).lower()))
    value_count = len(np.unique(np.concatenate([plane.reshape(-1) for plane in planes])))
    suggests_labels = has_label_name or value_count > _MAX_GRAYSCALE_LABEL_COUNT
    return Segmentation(center_voxel, is_label_map=suggests_labels and _may_hold_labels(volume))


def _remove_flips(source: Source) -> Source:
    """Return `source` as it was before --orient flipped it, since reading a stream backward decodes all of it."""
    if not (isinstance(source, RearrangedSource) and source.axis_mapping.flipped_axes):
        return source
    inner = source.inner
    if isinstance(inner, SourceAdapter) and inner.inner.is_sequential and not inner.is_sequential:
        return inner.inner  # `inner` would copy the stream at its first read
    return inner


def is_undeclared_label_map(source: Source) -> bool:
    """Return whether `preview` colors `source` as a label map, although its file does not declare it to be one.

    `source` may be any view, array or stream, and can still be read from its start afterward.
    """
    if source.volume.is_label_map or not _may_hold_labels(source.volume):
        return False
    segmentation = detect_segmentation(_remove_flips(source))
    return segmentation is not None and segmentation.is_label_map
