"""Sorts and merges region summaries, and selects the quantiles of regions, in bounded memory."""

from collections.abc import Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from poolcli.formats.base import BlockEncoder, Sink
from poolcli.formats.locations import Location
from poolcli.formats.raw import view_bytes
from poolcli.model.boxes import Array, Box, DType
from poolcli.model.volume import VolumeMetadata
from poolcli.operations import regions
from poolcli.operations.rank import interpolate_values
from poolcli.operations.regions import (
    MAX_SUMMARY_BYTES,
    PartialSummaries,
    RegionSummaryOperation,
)
from poolcli.operations.sorting import sort_in_place

PEAK_BUFFER_COUNT = 5  # while it sorts, a store takes this many times its `buffer_bytes`
_SPARSE_INDEX_STRIDE = 64  # summaries of a sorted run per key that stays in memory

_MIN_LARGE_REGION_VOXELS = 256  # a large region is sorted alone; smaller ones are sorted in groups
_BLOCK_VALUE_COUNT = 2**18  # values in one group of small regions, or in one read of a radix selection
_DIGIT_BITS = 16


class SpooledArray:
    """An append-only 1D array that moves to an unnamed file in `directory` once it exceeds `max_memory_bytes`."""

    def __init__(self, dtype: DType, max_memory_bytes: int, directory: str | None) -> None:
        self.dtype = dtype
        self._length = 0
        self._file = SpooledTemporaryFile(max_memory_bytes, dir=directory)  # noqa: SIM115

    def append(self, items: Array) -> range:
        """Append `items` and return their indices. Every append must precede the first read."""
        self._file.write(view_bytes(items))
        self._length += len(items)
        return range(self._length - len(items), self._length)

    def read_into(self, out: Array, start: int) -> Array:
        """Fill `out` with the items from index `start`, and return it."""
        self._file.seek(start * self.dtype.itemsize)
        self._file.readinto(view_bytes(out))
        return out

    def read(self, index_range: range) -> Array:
        """Return the items in `index_range`."""
        return self.read_into(np.empty(len(index_range), self.dtype), index_range.start)

    def close(self) -> None:
        """Free the memory or the file."""
        self._file.close()


def _make_sort_keys(summaries: Array) -> Array:
    """Return a 16-byte string for each of `summaries` that sorts by label, then by position."""
    key_parts = np.empty((len(summaries), 2), ">u8")
    key_parts[:, 0] = summaries["label"].view(np.uint64) ^ np.uint64(2**63)
    key_parts[:, 1] = summaries["position"].view(np.uint64) ^ np.uint64(2**63)
    return key_parts.view("S16").reshape(-1)


def _argsort_summaries(summaries: Array) -> Array:
    return np.lexsort((summaries["position"], summaries["label"]))


def _swap_sort_fields(summaries: Array) -> None:
    summaries["label"], summaries["position"] = summaries["position"].copy(), summaries["label"].copy()


class _SortedRun(NamedTuple):
    """Sorted summaries that were spilled to disk."""

    index_range: range  # in the spill file
    sparse_index: Array  # the sort key of every `_SPARSE_INDEX_STRIDE`th summary


class RowBatch(NamedTuple):
    """The summaries of consecutive rows of a table."""

    rows: Array  # one merged summary for each row
    partial_summaries: Array  # if voxel values are stored: the summaries that `rows` were merged from, in order


class RegionSummaryStore(Sink):
    """The sink of `operation`. It buffers about `buffer_bytes` of summaries, and as many of voxel values.

    The rest is spilled to files in `directory`. Rows are sorted by label and then position, or with
    `sorts_by_position` the other way around; those two fields are then swapped while the store holds them.
    """

    takes_summaries = True

    def __init__(
        self,
        location: Location,
        volume: VolumeMetadata,
        operation: RegionSummaryOperation,
        buffer_bytes: int,
        directory: str | None,
        sorts_by_position: bool,
    ) -> None:
        super().__init__(location, volume, volume.storage_order)
        self._operation = operation
        self._summarizer = operation.summarizer
        self._summary_type = operation.summarizer.summary_type
        self._sorts_by_position = sorts_by_position
        self._max_buffered_count = buffer_bytes // self._summary_type.itemsize
        self._buffered_arrays: list[Array] = []
        self._buffered_count = 0
        self._sorted_runs: list[_SortedRun] = []
        self._spilled_summaries = SpooledArray(self._summary_type, 1, directory)
        self.voxel_values = SpooledArray(volume.dtype, buffer_bytes, directory)  # only if quantiles are requested
        self.resident_bytes = PEAK_BUFFER_COUNT * buffer_bytes
        self.encoder_bytes = 2 * MAX_SUMMARY_BYTES

    @property
    def item_size(self) -> int:
        """The bytes per voxel of an unfinished step, which passes on its values, labels and mask."""
        labels = self._operation.label_metadata
        return self.volume.dtype.itemsize + (labels.dtype.itemsize * self._operation.layer_count if labels else 0) + 1

    def start_output(self, fill: Array | None) -> BlockEncoder:
        """Return an encoder that passes on a step's summaries unchanged."""
        return _pass_through

    def write_encoded(self, step_result: PartialSummaries) -> None:
        """Store the summaries of one step, and summarize the boxes that it left unfinished."""
        for batch in step_result.batches:
            self._add_summaries(batch)
        for batch in self._operation.summarize_pending_boxes(step_result):
            self._add_summaries(batch)

    def _add_summaries(self, batch: regions.SummaryBatch) -> None:
        batch.summaries["values_offset"] += self.voxel_values.append(batch.values).start
        if self._sorts_by_position:
            _swap_sort_fields(batch.summaries)
        self._buffered_arrays.append(batch.summaries)
        self._buffered_count += len(batch.summaries)
        if self._buffered_count > self._max_buffered_count:
            self._compact_buffer(always_spill=False)

    def _concatenate_summaries(self, arrays: list[Array]) -> Array:
        # Raw records are copied whole, which is several times faster than field by field.
        record_type = np.dtype((np.void, self._summary_type.itemsize))
        records = np.concatenate([np.empty(0, record_type), *(array.view(record_type) for array in arrays)])
        return records.view(self._summary_type)

    def _drain_buffer(self) -> Array:
        """Remove and return the buffered summaries, sorted, and merged by row unless they point to voxel values."""
        summaries = self._concatenate_summaries(self._buffered_arrays)
        self._buffered_arrays = []
        self._buffered_count = 0
        sort_order = _argsort_summaries(summaries)
        if self._summarizer.required_parts.values:
            return summaries[sort_order]
        return self._summarizer.merge_summaries(summaries, sort_order)

    def _compact_buffer(self, always_spill: bool) -> None:
        """Sort and merge the buffer, and spill it as a sorted run if it is still more than half full."""
        summaries = self._drain_buffer()
        if always_spill or 2 * len(summaries) > self._max_buffered_count:
            sparse_index = _make_sort_keys(summaries[::_SPARSE_INDEX_STRIDE])
            self._sorted_runs.append(_SortedRun(self._spilled_summaries.append(summaries), sparse_index))
        else:
            self._buffered_arrays = [summaries.copy()]
            self._buffered_count = len(summaries)

    def iter_batches(self) -> Iterator[RowBatch]:
        """Yield the summaries of all rows, in order."""
        partitions = self._iter_spilled_partitions() if self._sorted_runs else [self._drain_buffer()]
        for summaries in partitions:
            sort_order = _argsort_summaries(summaries)
            partial_summaries = summaries[sort_order if self._summarizer.required_parts.values else sort_order[:0]]
            rows = self._summarizer.merge_summaries(summaries, sort_order)
            if self._sorts_by_position:
                _swap_sort_fields(rows)
            yield RowBatch(rows, partial_summaries)

    def _iter_spilled_partitions(self) -> Iterator[Array]:
        """Yield the summaries of all sorted runs by ascending key range, with ranges that each fit in the buffer."""
        self._compact_buffer(always_spill=True)
        indexed_keys = np.sort(np.concatenate([run.sparse_index for run in self._sorted_runs]))
        keys_per_partition = max(1, self._max_buffered_count // (2 * _SPARSE_INDEX_STRIDE))
        end_keys = np.unique(indexed_keys[::keys_per_partition])[1:]
        consumed_counts = [0] * len(self._sorted_runs)
        for end_key in (*end_keys, None):
            partition = []
            for run_index, run in enumerate(self._sorted_runs):
                summaries = self._read_run(run, consumed_counts[run_index], end_key)
                consumed_counts[run_index] += len(summaries)
                partition.append(summaries)
            yield self._concatenate_summaries(partition)

    def _read_run(self, run: _SortedRun, start: int, end_key: bytes | None) -> Array:
        """Return the summaries of `run` from index `start` whose keys are below `end_key`, or all if that is None."""
        if end_key is None:
            return self._spilled_summaries.read(run.index_range[start:])
        stop = int(np.searchsorted(run.sparse_index, end_key)) * _SPARSE_INDEX_STRIDE
        index_range = run.index_range[start:stop]
        if not index_range:
            return np.empty(0, self._summary_type)
        summaries = self._spilled_summaries.read(index_range)
        return summaries[: np.searchsorted(_make_sort_keys(summaries), end_key)]

    def discard(self) -> None:
        """Free the store's memory and files."""
        self._buffered_arrays = []
        self._spilled_summaries.close()
        self.voxel_values.close()


def _pass_through(box: Box, step_result: Any) -> Any:
    return step_result


def compute_quantiles(
    batch: RowBatch, voxel_values: SpooledArray, probabilities: Sequence[float], buffer_bytes: int
) -> Array:
    """Return the quantiles that `numpy.quantile` would, with a row for each of `batch` and a column per probability.

    At most `buffer_bytes` of `voxel_values` are in memory at once. A row without voxels is NaN.
    """
    row_counts = batch.rows["count"].astype(np.int64)
    fractional_ranks = np.maximum(row_counts - 1, 0)[:, None] * np.array(probabilities)
    ranks = np.stack([np.floor(fractional_ranks), np.ceil(fractional_ranks)], axis=1).astype(np.int64)
    ranked_values = np.full(ranks.shape, np.nan)

    # Each non-empty partial summary points to one segment of `voxel_values`.
    is_non_empty = batch.partial_summaries["count"] > 0
    segment_starts = batch.partial_summaries["values_offset"][is_non_empty]
    segment_lengths = batch.partial_summaries["count"][is_non_empty].astype(np.int64)
    row_offsets = np.concatenate([[0], np.cumsum(row_counts)])
    first_segments = np.searchsorted(np.cumsum(segment_lengths), row_offsets, side="right")  # of each row

    for row in np.flatnonzero(row_counts >= _MIN_LARGE_REGION_VOXELS):
        segments = slice(first_segments[row], first_segments[row + 1])
        starts = segment_starts[segments]
        index_ranges = list(map(range, starts, starts + segment_lengths[segments], strict=True))
        if row_counts[row] * voxel_values.dtype.itemsize <= buffer_bytes:
            ranked_values[row] = sort_in_place(_read_ranges(voxel_values, index_ranges))[ranks[row]]
        else:
            selected_values = _radix_select(voxel_values, index_ranges, ranks[row].reshape(-1))
            ranked_values[row] = selected_values.reshape(ranks[row].shape)

    is_small = (row_counts > 0) & (row_counts < _MIN_LARGE_REGION_VOXELS)
    segment_rows = np.repeat(np.arange(len(row_counts)), np.diff(first_segments))
    row_groups = np.where(is_small, np.cumsum(row_counts * is_small) // _BLOCK_VALUE_COUNT, -1)
    for group in np.unique(row_groups[is_small]):
        rows = np.flatnonzero(row_groups == group)
        group_segments = np.flatnonzero(row_groups[segment_rows] == group)
        group_segments = group_segments[np.argsort(segment_starts[group_segments])]
        lengths = segment_lengths[group_segments]
        values = _read_ranges(voxel_values, _merge_adjacent_ranges(segment_starts[group_segments], lengths))
        value_rows = np.repeat(segment_rows[group_segments], lengths)
        sorted_values = values[np.lexsort((values, value_rows))]
        row_starts = np.cumsum(row_counts[rows]) - row_counts[rows]
        ranked_values[rows] = sorted_values[row_starts[:, None, None] + ranks[rows]]
    return interpolate_values(ranked_values[:, 0], ranked_values[:, 1], fractional_ranks % 1)


def _merge_adjacent_ranges(starts: Array, lengths: Array) -> list[range]:
    """Return the ranges with the sorted `starts` and these `lengths`, with adjacent ones merged."""
    stops = starts + lengths
    has_gap = starts[1:] != stops[:-1]
    return list(map(range, starts[np.append(True, has_gap)], stops[np.append(has_gap, True)], strict=True))


def _read_ranges(voxel_values: SpooledArray, index_ranges: Sequence[range]) -> Array:
    """Return the concatenation of `index_ranges` of `voxel_values`."""
    values = np.empty(sum(map(len, index_ranges)), voxel_values.dtype)
    offset = 0
    for index_range in index_ranges:
        voxel_values.read_into(values[offset : offset + len(index_range)], index_range.start)
        offset += len(index_range)
    return values


def _iter_radix_keys(voxel_values: SpooledArray, index_ranges: Sequence[range]) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of the values in `index_ranges`, each with unsigned integers that sort as its values do."""
    item_size = voxel_values.dtype.itemsize
    key_dtype = np.dtype(f"u{item_size}")
    sign_bit = np.array(1 << (8 * item_size - 1), key_dtype)
    for index_range in index_ranges:
        for start in range(0, len(index_range), _BLOCK_VALUE_COUNT):
            values = voxel_values.read(index_range[start : start + _BLOCK_VALUE_COUNT])
            bits = values.view(key_dtype)
            if values.dtype.kind == "f":
                yield values, np.where(bits & sign_bit, ~bits, bits | sign_bit)
            elif values.dtype.kind == "i":
                yield values, bits ^ sign_bit
            else:
                yield values, bits


def _radix_select(voxel_values: SpooledArray, index_ranges: Sequence[range], ranks: Array) -> Array:
    """Return the values of `ranks` within `index_ranges`. Each pass over them determines one digit of each key."""
    key_bits = 8 * voxel_values.dtype.itemsize
    digit_bits = min(key_bits, _DIGIT_BITS)
    radix = 2**digit_bits
    remaining_ranks = ranks.copy()  # among the keys that have the prefix
    prefixes = [0] * len(ranks)  # the leading digits of each rank's key
    selected_values = np.zeros(len(ranks))
    for shift in range(key_bits - digit_bits, -1, -digit_bits):
        is_first_digit = shift + digit_bits == key_bits
        histograms = {prefix: np.zeros(radix, np.int64) for prefix in prefixes}
        values_by_last_digit = {prefix: np.zeros(radix) for prefix in prefixes}
        for values, keys in _iter_radix_keys(voxel_values, index_ranges):
            for prefix in histograms:
                has_prefix = slice(None) if is_first_digit else keys >> (shift + digit_bits) == prefix
                digits = ((keys[has_prefix] >> shift) & (radix - 1)).astype(np.intp)
                histograms[prefix] += np.bincount(digits, minlength=radix)
                if not shift:
                    values_by_last_digit[prefix][digits] = values[has_prefix]
        for index, prefix in enumerate(prefixes):
            cumulative_counts = np.cumsum(histograms[prefix])
            digit = int(np.searchsorted(cumulative_counts, remaining_ranks[index], side="right"))
            remaining_ranks[index] -= cumulative_counts[digit] - histograms[prefix][digit]
            prefixes[index] = prefix << digit_bits | digit
            selected_values[index] = values_by_last_digit[prefix][digit]
    return selected_values
