"""Summarizes the voxels of each labeled region within one step, and merges the summaries."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from poolcli.errors import Option, make_path_error
from poolcli.kernels import abi
from poolcli.kernels.abi import get_address
from poolcli.kernels.arithmetic import variance
from poolcli.kernels.cpu.calls import call_kernel, make_record
from poolcli.kernels.cpu.jit import loader
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    DType,
    Shape,
    collapse_broadcast_axes,
    get_box_shape,
    make_contiguous,
    make_slices,
    replace_item,
)
from poolcli.model.labels import LabelSet
from poolcli.model.values import compute_valid_mask, decode_values
from poolcli.model.volume import VolumeMetadata
from poolcli.operations.base import Operation

_ROUNDING_COUNT = 16  # roundings of the trailing digits, in computing the sum of squared deviations

# A box that exceeds either limit is halved. Otherwise a step in which every voxel is its own region would take 100
# times its size.
MAX_RUNS = 2**16
MAX_SUMMARIES = 2**14
_MAX_CACHED_BOXES = 4  # boxes whose runs are cached: a whole volume of most series
_BYTES_PER_RUN = 64 + 16 * _MAX_CACHED_BOXES  # while they are sorted, and in the cache
MAX_SUMMARY_BYTES = 2 * MAX_SUMMARIES * abi.BOUNDED_SUMMARY.itemsize  # the maximum size of one step's summaries
# Below these mean run lengths, adding voxel by voxel is faster than by runs. A series sorts its runs only once.
_MAX_SCATTERED_RUN_LENGTH = 64
_MAX_SERIES_SCATTERED_RUN_LENGTH = 3
_MAX_SCATTERED_VOXELS = 2**21  # a float64 sums this many squares of 16-bit integers exactly
_SIGN_BIT = np.uint64(2**63)
_LABEL_TOLERANCE = 1e-3  # tools that scale a label map into 16 bits leave its values this far from integers


class RegionRuns(NamedTuple):
    """The run-length encoding of regions in a flat array of voxels, sorted by region."""

    starts: Array
    lengths: Array
    region_offsets: Array  # region i has the runs from region_offsets[i] to region_offsets[i + 1]
    labels: Array  # of the regions, as ascending int64 sort keys


class RegionIndices(NamedTuple):
    """The region of each voxel of a flat array. A region may have no voxel."""

    indices: Array  # uint16, into `labels`
    labels: Array  # of the regions, as int64 sort keys
    is_included: Array  # whether each region gets a summary


type Regions = RegionRuns | RegionIndices


class SummaryParts(NamedTuple):
    """The parts of a summary that are required in addition to the count and the sum."""

    squares: bool
    extremes: bool
    coordinates: bool  # the centroid and the position of the maximum; this requires `extremes`
    values: bool  # a copy of every value
    bounds: bool  # the bounding box


class RegionSummarizer(NamedTuple):
    """Calls the summary kernels for values of `dtype`, in regions of at most `max_voxels`."""

    dtype: DType
    required_parts: SummaryParts
    max_voxels: int

    @property
    def extreme_type(self) -> DType:
        """The type of a summary's minimum and maximum."""
        return self.dtype if self.dtype.itemsize == 8 else np.dtype(np.float64)

    @property
    def summary_type(self) -> DType:
        """The record type of a summary."""
        return abi.BOUNDED_SUMMARY if self.required_parts.bounds else abi.SUMMARY

    @property
    def _summary_spec(self) -> abi.SummarizeSpec:
        return abi.SummarizeSpec(abi.get_element_type(self.dtype))

    @property
    def _merge_spec(self) -> abi.SummaryMergeSpec:
        return abi.SummaryMergeSpec(abi.get_element_type(self.extreme_type))

    def load_kernels(self) -> None:
        """Load the kernels that summarize and merge."""
        loader.load_kernels([self._summary_spec, self._merge_spec])

    def summarize_regions(
        self, values: Array, mask: Array | None, regions: Regions, box_fields: Mapping[str, float]
    ) -> tuple[Array, Array]:
        """Return a summary for each region and each row of `values`, and a copy of the values if that is required.

        `values` and `mask` are contiguous, and `mask` may have one row for all. `box_fields` has the fields of the
        kernel's arguments that locate the voxels. The caller sets each summary's position.
        """
        position_count, voxel_count = values.shape
        summaries = np.zeros((len(regions.labels), position_count), self.summary_type)
        summaries["label"] = regions.labels[:, None]
        copy_count = 0
        if isinstance(regions, RegionIndices):
            region_arrays = {"region_indices": regions.indices}
        else:
            region_arrays = {"starts": regions.starts, "lengths": regions.lengths, "bounds": regions.region_offsets}
            copy_count = int(regions.lengths.sum()) * position_count if self.required_parts.values else 0
        copied_values = np.empty(copy_count, self.dtype)
        lane_summaries = np.empty(abi.SUMMARY_LANES, abi.SUMMARY)
        arguments = make_record(
            abi.SUMMARIZING,
            values=get_address(values),
            voxel_count=voxel_count,
            position_count=position_count,
            mask=0 if mask is None else get_address(mask),
            mask_pitch=0 if mask is None or len(mask) == 1 else voxel_count,
            region_count=len(regions.labels),
            summaries=get_address(summaries),
            summary_size=summaries.itemsize,
            lane_summaries=get_address(lane_summaries),
            copies=get_address(copied_values) if self.required_parts.values else 0,
            needs_squares=self.required_parts.squares,
            needs_extrema=self.required_parts.extremes,
            needs_coordinates=self.required_parts.coordinates,
            **{name: get_address(array) for name, array in region_arrays.items()},
            **box_fields,
        )
        copied_count = call_kernel(self._summary_spec, arguments)
        if isinstance(regions, RegionIndices):
            has_voxels = summaries["values_offset"][:, 0] != 0
            summaries = summaries[regions.is_included & has_voxels]
        return summaries, copied_values[:copied_count]

    def merge_summaries(self, summaries: Array, sort_order: Array) -> Array:
        """Return one complete summary for each label and position. `sort_order` sorts `summaries` by those two."""
        merged = np.empty_like(summaries)
        digit_count = variance.count_leading_digits(self.max_voxels)
        arguments = make_record(
            abi.SUMMARY_MERGE,
            summaries=get_address(summaries),
            summary_size=summaries.itemsize,
            order=get_address(sort_order),
            count=len(sort_order),
            merged=get_address(merged),
            leading_mask=variance.get_leading_mask(digit_count),
            noise_floor=variance.get_noise_floor(digit_count, _ROUNDING_COUNT),
        )
        merged_count = call_kernel(self._merge_spec, arguments)
        return merged[:merged_count]


def get_label_type(label_metadata: VolumeMetadata) -> DType:
    """Return the type of a table's labels, for a label map with `label_metadata`."""
    return np.dtype(np.uint64 if label_metadata.dtype == np.uint64 and not label_metadata.scaling else np.int64)


def _encode_label_keys(labels: Array) -> Array:
    """Convert `labels`, which are int64 or uint64, to int64 keys with the same sort order."""
    return (labels ^ _SIGN_BIT).view(np.int64) if labels.dtype == np.uint64 else labels


def decode_label_keys(keys: Array, dtype: DType) -> Array:
    """Convert int64 sort `keys` back to labels of `dtype`."""
    return keys.view(np.uint64) ^ _SIGN_BIT if dtype == np.uint64 else keys


class SummaryBatch(NamedTuple):
    """Summaries, and the copied values that they refer to."""

    summaries: Array
    values: Array


class PartialSummaries(NamedTuple):
    """The summaries of one step. If they reached their size limit, it also has the work that remains."""

    batches: list[SummaryBatch]
    arrays: Sequence[Array]  # the step's inputs, if any box is pending
    input_box: Box  # which `arrays` cover
    pending_boxes: list[tuple[Box, int]]  # each with a layer of the label map


@dataclass
class RegionSummaryOperation(Operation):
    """Summarizes each region. The inputs are the values, then optionally a label map, then optionally a mask.

    A label map of overlapping segments has one more axis than the values, the last, which indexes its layers.
    A position is one index on the nonspatial axes and the layers.
    Each tile is one step, whose result is a `PartialSummaries`.
    """

    summarizer: RegionSummarizer
    shape: Shape
    order: AxisOrder
    spatial_axes: Sequence[int]
    ignored_values: Sequence[float]
    label_metadata: VolumeMetadata | None  # the metadata of the second input
    label_path: str  # for errors
    is_masked: bool  # by the last input
    label_selection: LabelSet | None = None  # the labels to summarize; by default, all but 0
    scratch_bytes: int = MAX_RUNS * _BYTES_PER_RUN + MAX_SUMMARY_BYTES
    output_types: Sequence[DType] = ()  # the result is not an array
    _run_cache: dict[tuple[Box, int], Regions] = field(default_factory=dict)  # by spatial box and layer

    @property
    def stored_spatial_axes(self) -> list[int]:
        """The spatial axes in storage order. If there are fewer than three, they are a summary's last axes."""
        return [axis for axis in self.order if axis in self.spatial_axes]

    @property
    def nonspatial_axes(self) -> list[int]:
        """The nonspatial axes, which a position indexes in C order."""
        return [axis for axis in range(len(self.shape)) if axis not in self.spatial_axes]

    @property
    def layer_count(self) -> int:
        """The length of the label map's additional axis, or 1."""
        return prod(self.label_metadata.shape[len(self.shape) :]) if self.label_metadata else 1

    def load_kernels(self) -> None:
        self.summarizer.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Any]:
        result = PartialSummaries([], arrays, input_box, [(input_box, layer) for layer in range(self.layer_count)])
        summary_count = 0
        for batch in self.summarize_pending_boxes(result):
            result.batches.append(batch)
            summary_count += len(batch.summaries)
            if summary_count >= MAX_SUMMARIES:
                break
        copied_arrays = [np.array(array) for array in arrays] if result.pending_boxes else []
        return [result._replace(arrays=copied_arrays)]

    def summarize_pending_boxes(self, partial_summaries: PartialSummaries) -> Iterator[SummaryBatch]:
        """Yield the summaries of each pending box of `partial_summaries`, and remove the box from its list."""
        input_box = partial_summaries.input_box
        pending_boxes = partial_summaries.pending_boxes
        while pending_boxes:
            box, layer = pending_boxes.pop()
            local_box = tuple(
                range(len(input_range))[axis_slice]
                for input_range, axis_slice in zip(input_box, make_slices(box, input_box), strict=True)
            )
            arrays = [array[..., layer] if array.ndim > len(box) else array for array in partial_summaries.arrays]
            arrays = [array[make_slices(collapse_broadcast_axes(local_box, array.shape))] for array in arrays]
            regions = self._get_cached_regions(arrays, box, layer)
            position_count = prod(len(box[axis]) for axis in self.nonspatial_axes)
            if regions is None or len(regions.labels) * position_count > MAX_SUMMARIES:
                pending_boxes.extend((half, layer) for half in self._split_box(box, arrays))
            elif len(regions.labels):
                yield self._summarize_box(arrays, box, layer, regions)

    def _split_box(self, box: Box, arrays: Sequence[Array]) -> list[Box]:
        """Return the second and the first half of `box`, preferably along a nonspatial axis of the label map."""
        label_axes = [axis for axis in self.nonspatial_axes if self.label_metadata and arrays[1].shape[axis] > 1]
        axis = next(axis for axis in (*label_axes, *self.order) if len(box[axis]) > 1)
        middle = len(box[axis]) // 2
        return [replace_item(box, axis, box[axis][middle:]), replace_item(box, axis, box[axis][:middle])]

    def _reshape_to_rows(self, array: Array) -> Array:
        """Return `array` as a contiguous, aligned array in native byte order, with one row for each position."""
        rows = make_contiguous(
            array.transpose([*self.nonspatial_axes, *self.stored_spatial_axes]), array.dtype.newbyteorder("=")
        )
        return np.require(rows, requirements="A").reshape(prod(array.shape[axis] for axis in self.nonspatial_axes), -1)

    def _get_cached_regions(self, arrays: Sequence[Array], box: Box, layer: int) -> Regions | None:
        """Return `_find_regions(arrays, box)`, from a cache if one label map applies to every position."""
        if not (self.label_metadata and self.nonspatial_axes) or any(
            self.label_metadata.shape[axis] > 1 for axis in self.nonspatial_axes
        ):
            return self._find_regions(arrays, box)
        cache_key = (tuple(box[axis] for axis in self.spatial_axes), layer)
        if cache_key in self._run_cache:
            return self._run_cache[cache_key]
        regions = self._find_regions(arrays, box)
        if isinstance(regions, RegionRuns) and len(self._run_cache) < _MAX_CACHED_BOXES:
            self._run_cache[cache_key] = regions
        return regions

    def _find_regions(self, arrays: Sequence[Array], box: Box) -> Regions | None:
        """Return the regions in `box`, or None if they have too many runs or differ between positions."""
        voxel_count = prod(len(box[axis]) for axis in self.spatial_axes)
        parts = self.summarizer.required_parts
        needs_indices = parts.coordinates or parts.bounds
        max_run_length = len(box[self.stored_spatial_axes[-1]]) if needs_indices else voxel_count
        if not self.label_metadata:
            if voxel_count > MAX_RUNS * max_run_length:
                return None
            starts = np.arange(0, voxel_count, max_run_length)
            lengths = np.full_like(starts, max_run_length)
            return RegionRuns(starts, lengths, region_offsets=np.array([0, len(starts)]), labels=np.zeros(1, np.int64))
        if any(arrays[1].shape[axis] > 1 for axis in self.nonspatial_axes):
            return None
        (stored_labels,) = self._reshape_to_rows(arrays[1])
        label_bits = stored_labels.view(f"u{stored_labels.itemsize}")
        is_start = np.empty(voxel_count, bool)
        np.not_equal(label_bits[1:], label_bits[:-1], out=is_start[1:])
        is_start[::max_run_length] = True
        run_count = np.count_nonzero(is_start)
        is_series = any(self.shape[axis] > 1 for axis in self.nonspatial_axes)
        run_length_limit = _MAX_SERIES_SCATTERED_RUN_LENGTH if is_series else _MAX_SCATTERED_RUN_LENGTH
        may_scatter = not (needs_indices or parts.values) and voxel_count < run_count * run_length_limit
        if may_scatter and (regions := self._index_regions(stored_labels, self.label_metadata)):
            return regions
        if run_count > MAX_RUNS:
            return None
        starts = np.flatnonzero(is_start)
        lengths = np.diff(starts, append=voxel_count)
        run_labels = self._decode_labels(stored_labels[starts], self.label_metadata)
        run_order = np.flatnonzero(self._select_labels(run_labels))
        run_order = run_order[np.argsort(run_labels[run_order], kind="stable")]
        keys = _encode_label_keys(run_labels[run_order].astype(get_label_type(self.label_metadata)))
        region_offsets = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [len(keys) > 0]]))
        return RegionRuns(starts[run_order], lengths[run_order], region_offsets, labels=keys[region_offsets[:-1]])

    def _index_regions(self, stored_labels: Array, label_metadata: VolumeMetadata) -> RegionIndices | None:
        """Return a region for each integer in the range of `stored_labels`, or None if they are unsuitable for that."""
        if stored_labels.dtype.kind not in "iu" or label_metadata.scaling or len(stored_labels) > _MAX_SCATTERED_VOXELS:
            return None
        min_label = stored_labels.min()
        region_count = int(stored_labels.max()) - int(min_label) + 1
        if region_count > min(MAX_SUMMARIES, len(stored_labels)):
            return None
        label_type = get_label_type(label_metadata)
        labels = np.arange(region_count, dtype=label_type) + min_label.astype(label_type)
        is_included = self._select_labels(self._decode_labels(labels, label_metadata))
        indices = np.subtract(stored_labels, min_label, dtype=np.uint16, casting="unsafe")  # exact modulo 2**16
        return RegionIndices(indices, _encode_label_keys(labels), is_included)

    def _select_labels(self, labels: Array) -> Array:
        """Return whether each of the integer `labels` is a region of the table."""
        if self.label_selection is None:
            return labels.astype(bool)
        return self.label_selection.match_values(labels.astype(self.label_selection.stored_values.dtype))

    def _decode_labels(self, stored: Array, label_metadata: VolumeMetadata) -> Array:
        """Return the integer label of each `stored` value; 0 for no label."""
        if stored.dtype.kind != "f" and not label_metadata.scaling:
            return (
                stored * compute_valid_mask(stored, label_metadata.nodata_values)
                if label_metadata.nodata_values
                else stored
            )
        real = decode_values(stored, label_metadata)
        real[np.isnan(real)] = 0
        rounded = np.rint(real)
        if not (abs(real - rounded) <= _LABEL_TOLERANCE).all() or not (abs(rounded) < 2.0**63).all():
            raise make_path_error(
                self.label_path,
                t"contains values that are not whole numbers, so it is not a label map; pass it as {Option('mask')}",
            )
        return rounded.astype(np.int64)

    def _summarize_box(self, arrays: Sequence[Array], box: Box, layer: int, regions: Regions) -> SummaryBatch:
        """Return the summary of each of `regions`, from `layer`, at each position of `box`, which `arrays` cover."""
        values = self._reshape_to_rows(arrays[0])
        is_valid = compute_valid_mask(values, self.ignored_values) if self.ignored_values else None
        if self.is_masked:
            has_one_row = is_valid is None and all(arrays[-1].shape[axis] == 1 for axis in self.nonspatial_axes)
            mask_shape = [
                1 if has_one_row and axis in self.nonspatial_axes else length
                for axis, length in enumerate(get_box_shape(box))
            ]
            mask = self._reshape_to_rows(np.broadcast_to(arrays[-1], mask_shape))
            is_valid = mask if is_valid is None else np.logical_and(is_valid, mask, out=is_valid)
        box_fields = self._get_box_fields(box)
        summaries, copied_values = self.summarizer.summarize_regions(values, is_valid, regions, box_fields)
        if self.nonspatial_axes:
            indices = np.ix_(*(box[axis] for axis in self.nonspatial_axes))
            summaries["position"] = np.ravel_multi_index(
                indices, [self.shape[axis] for axis in self.nonspatial_axes]
            ).ravel()
        if self.layer_count > 1:
            summaries["position"] = summaries["position"] * self.layer_count + layer
        return SummaryBatch(summaries.reshape(-1), copied_values)

    def _get_box_fields(self, box: Box) -> dict[str, float]:
        """Return the kernel arguments that locate `box`. The index of a peak spans the spatial axes in C order."""
        row_count, column_count = (1, *(len(box[axis]) for axis in self.stored_spatial_axes))[-2:]
        fields: dict[str, float] = {
            "rows": row_count,
            "columns": column_count,
            "index_limit": self.summarizer.max_voxels,
        }
        for kernel_axis, axis in enumerate(self.stored_spatial_axes, 3 - len(self.spatial_axes)):
            fields[f"corner_{kernel_axis}"] = box[axis].start
            fields[f"weight_{kernel_axis}"] = prod(self.shape[faster] for faster in self.spatial_axes if faster > axis)
        return fields
