"""Converts the input of a label reducer to what the kernels take: packed colors, or matches with listed labels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats.adapters import (
    ConvertedSource,
    ExpandingSink,
    PackedColorSource,
    unpack_colors,
)
from poolcli.formats.base import Sink, Source
from poolcli.model.boxes import Array, DType
from poolcli.model.geometry import Geometry
from poolcli.model.values import (
    ReductionSpec,
    compute_valid_mask,
    make_reduction_spec,
)
from poolcli.model.volume import VolumeMetadata
from poolcli.model.windows import AxisWindows
from poolcli.options.parsing import contains_zero
from poolcli.options.records import ValueOptions
from poolcli.options.reducers import REDUCERS

if TYPE_CHECKING:
    from poolcli.model.labels import LabelSet

_MATCH_NODATA_VALUE = 2  # marks an ignored voxel among matches, which are 0 or 1
_GRAY_LEVELS = range(256)


class ReducerInputAdapter(NamedTuple):
    """The source and value options that the engine receives in place of the user's.

    For a label reducer on a color volume, each voxel's channels are packed into one integer. For a reducer that counts
    matches, the source may hold 1 where a voxel matches and 0 elsewhere. Otherwise nothing changes.
    """

    source: Source
    value_options: ValueOptions
    packed_channel_count: int = 0
    matched_volume: VolumeMetadata | None = None  # the original metadata, if `source` holds matches

    @classmethod
    def from_source(cls, source: Source, options: ValueOptions, geometry: Geometry) -> Self:
        """Adapt `source` to the reducer in `options`, which is applied with `geometry`."""
        reducer = REDUCERS[options.reducer]
        if reducer.reduces_label_matches:
            reduction = make_reduction_spec(source.volume, geometry, options)
            if reduction.needs_label_prefilter:
                return cls(_make_match_view(source, reduction), options, matched_volume=source.volume)
        if not (source.volume.has_color_axis and reducer.is_categorical and geometry.windows[-1].is_identity):
            return cls(source, options)
        channel_count = source.volume.shape[-1]
        return cls(PackedColorSource(source), _pack_color_options(options, channel_count), channel_count)

    def adapt_geometry(self, geometry: Geometry) -> Geometry:
        """Return the window geometry over `source`, given the `geometry` over the original input."""
        if not self.packed_channel_count:
            return geometry
        return geometry.replace_windows((*geometry.windows[:-1], AxisWindows.make_identity(1)))

    def make_reduction(self, geometry: Geometry, is_same_format: bool) -> ReductionSpec:
        """Return the reduction of `source`, given the `geometry` over the original input."""
        volume = self.source.volume
        adapted_geometry = self.adapt_geometry(geometry)
        reduction = make_reduction_spec(
            self.matched_volume or volume, adapted_geometry, self.value_options, is_same_format
        )
        if not self.matched_volume:
            return reduction
        return reduction._replace(input_dtype=volume.dtype, ignored_values=volume.nodata_values, label_filter=None)

    def convert_background(self, background: float) -> float:
        """Return the value that `source` has for a voxel whose stored value is `background`, the label 0."""
        if not self.matched_volume:
            return background
        return int(contains_zero(self.value_options.labels))

    def adapt_sink(self, sink: Sink) -> Sink:
        """Return a sink that takes the results of pooling `source`, and writes them to `sink` with colors unpacked."""
        if not self.packed_channel_count:
            return sink
        packed_volume = replace(sink.volume, shape=(*sink.volume.shape[:-1], 1), dtype=self.source.volume.dtype)
        return ExpandingSink(sink, packed_volume, partial(_unpack_colors, self.packed_channel_count, sink.volume.dtype))


def _pack_gray_level(level: float, channel_count: int) -> int:
    return int.from_bytes(bytes([int(level)] * channel_count))


def _pack_color_options(options: ValueOptions, channel_count: int) -> ValueOptions:
    """Return `options` for packed colors, with the gray levels of --ignore and --fill packed too."""
    if options.dtype in ("bool", "int8"):
        raise PoolError(t"its colors do not fit the output type {options.dtype}; choose a wider {Option('dtype')}")
    if options.fill is not None and options.fill not in _GRAY_LEVELS:
        raise PoolError(t"has colors, and {Option('fill', options.fill)} is not one; give a gray level from 0 to 255")
    ignore = tuple(_pack_gray_level(value, channel_count) for value in options.ignore if value in _GRAY_LEVELS)
    fill = None if options.fill is None else _pack_gray_level(options.fill, channel_count)
    return options._replace(ignore=ignore, fill=fill, dtype=None)


def _unpack_colors(channel_count: int, dtype: DType, packed_colors: Array) -> Array:
    return unpack_colors(np.ascontiguousarray(packed_colors), channel_count).astype(dtype)


def _make_match_view(source: Source, reduction: ReductionSpec) -> Source:
    """Return a view of `source` that is 1 where a voxel matches the labels of `reduction`, and 0 elsewhere."""
    from poolcli.model.labels import LabelSet

    assert reduction.label_filter
    dtype = np.dtype(np.float32 if reduction.input_dtype.kind == "f" else np.uint8)
    values, is_inclusive, ranges = reduction.label_filter
    listed_labels = LabelSet(np.array(values, reduction.input_dtype), ranges, source.volume.scaling)
    convert = partial(_compute_matches, listed_labels, is_inclusive, reduction.ignored_values, dtype)
    nodata_values = (_MATCH_NODATA_VALUE,) if reduction.ignored_values else ()
    return ConvertedSource(source, convert, dtype, nodata_values)


def _compute_matches(
    listed_labels: LabelSet, matches_listed: bool, ignored_values: Sequence[float], dtype: DType, stored_values: Array
) -> Array:
    """Return 1 where `stored_values` are among `listed_labels`; without `matches_listed`, where they are not.

    NaN stays NaN, and `ignored_values` become the nodata value.
    """
    is_match: Array = listed_labels.match_values(stored_values) == matches_listed
    matches = is_match.view(np.uint8).astype(dtype, copy=False)
    if dtype.kind == "f":
        np.copyto(matches, np.nan, where=np.isnan(stored_values))
    if ignored_values:
        np.copyto(matches, _MATCH_NODATA_VALUE, where=~compute_valid_mask(stored_values, ignored_values))
    return matches
