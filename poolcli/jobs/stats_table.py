"""Converts region summaries to the columns of a table of statistics."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.jobs.label_maps import RegionNames
from poolcli.jobs.region_summaries import RegionSummaryStore, RowBatch, compute_quantiles
from poolcli.model.boxes import Array
from poolcli.model.labels import AbsentLabelFinder
from poolcli.model.values import UNSCALED
from poolcli.model.volume import SPATIAL_AXIS_NAMES, VolumeMetadata
from poolcli.model.world import compute_world_affine
from poolcli.operations.regions import (
    RegionSummaryOperation,
    SummaryParts,
    decode_label_keys,
    get_label_type,
)
from poolcli.operations.sorting import find_distinct_values
from poolcli.options.parsing import Label
from poolcli.options.records import TableOptions
from poolcli.options.table import POSITION_STATISTICS

type Columns = dict[str, Array]

_MAX_BATCH_ROW_COUNT = 2**13  # as Python objects and text, a row takes about a kilobyte


def select_summary_fields(options: TableOptions, volume: VolumeMetadata) -> SummaryParts:
    """Return the summary fields that the kernels must compute for the statistics in `options`."""
    statistics = set(options.statistics)
    needs_positions = not statistics.isdisjoint(POSITION_STATISTICS)
    needs_values = bool(options.quantiles)
    may_overflow = volume.dtype == np.float64  # the extremes then distinguish a NaN input from an overflow
    needs_extremes = not statistics.isdisjoint({"min", "max"}) or needs_positions or needs_values or may_overflow
    return SummaryParts(
        squares="std" in statistics,
        extremes=needs_extremes,
        coordinates=needs_positions,
        values=needs_values,
        bounds="bbox" in statistics,
    )


def validate_unit(options: TableOptions, volume: VolumeMetadata) -> None:
    """Raise PoolError if `options` requests lengths in a unit, and the spacing of `volume` has none to convert from."""
    has_lengths = not {"volume", *POSITION_STATISTICS}.isdisjoint(options.statistics)
    for axis in volume.spatial_axes:
        if options.unit and has_lengths and not volume.axes[axis].spacing_mm:
            raise PoolError(
                t"has no spacing in a unit of length on axis {volume.format_axis(axis)}, which "
                t"{Option('units', options.unit)} needs; give its voxel size, as in {Option('spacing', '0.5um')}"
            )


class RegionRows(NamedTuple):
    """Consecutive rows of a table, each for one region at one position."""

    labels: Array
    layers: Array  # 0 unless segments overlap
    positions: Array  # flat indices on the non-spatial axes, in C order
    statistics: Columns


class StatsTable(NamedTuple):
    """The table of statistics of one volume, whose scaling has a positive slope or is absent."""

    store: RegionSummaryStore
    operation: RegionSummaryOperation
    volume: VolumeMetadata
    options: TableOptions
    buffer_bytes: int  # the limit on voxel values in memory, for quantiles
    region_names: RegionNames
    absent_label_finder: AbsentLabelFinder | None  # of `options.labels`; complete once all rows have been read

    @property
    def label_columns(self) -> list[str]:
        """The columns that identify a region."""
        if not self.operation.label_metadata:
            return []
        name_column = ["name"] if self.region_names.layers else []
        return ["label", *name_column, *(["layer"] if self.operation.layer_count > 1 else [])]

    @property
    def index_shape(self) -> list[int]:
        """The length of each non-spatial axis."""
        return [self.volume.shape[axis] for axis in self.operation.nonspatial_axes]

    @property
    def axis_names(self) -> list[str]:
        """The suffixes of a bounding box's columns: the name or number of each spatial axis."""
        return [self.volume.format_axis(axis) for axis in self.volume.spatial_axes]

    @property
    def index_columns(self) -> list[str]:
        """The column name of each non-spatial axis: its own name, or axis_N if it has none or that is taken."""
        reserved_names = {"input", "label", "name", *self.label_columns}
        reserved_names.update(self.options.list_columns(self.coordinate_names, self.axis_names))
        column_names: list[str] = []
        for axis in self.operation.nonspatial_axes:
            name = self.volume.axes[axis].name
            if not name or name in reserved_names or name in column_names:
                name = f"axis_{axis}"
            column_names.append(name)
        return column_names

    @property
    def coordinate_names(self) -> list[str]:
        """The suffixes of a position's columns: x, y and z, or without such axes the array's own names or numbers."""
        volume = self.volume
        if volume.affine is not None or volume.axes[volume.spatial_axes[0]].name in SPATIAL_AXIS_NAMES:
            return list(SPATIAL_AXIS_NAMES)
        return self.axis_names

    def iter_row_batches(self) -> Iterator[Columns]:
        """Yield the table in batches of rows, at least one. A statistic is NaN in a row with too few voxels for it."""
        for rows in self.iter_region_rows():
            label_columns = {"label": rows.labels, "layer": rows.layers}
            if self.region_names.layers:
                names = map(self.region_names.get_name, rows.labels.tolist(), rows.layers.tolist(), strict=True)
                label_columns["name"] = np.array(list(names), object)
            columns = {name: label_columns[name] for name in self.label_columns}
            yield columns | self.build_index_columns(rows.positions) | rows.statistics

    def build_index_columns(self, positions: Array) -> Columns:
        """Return the index on each non-spatial axis for each of the flat `positions`."""
        return dict(zip(self.index_columns, np.unravel_index(positions, self.index_shape or [1]), strict=False))

    def iter_region_rows(self) -> Iterator[RegionRows]:
        """Yield all rows in batches, at least one, in the order of `store`."""
        label_metadata = self.operation.label_metadata
        for batch in self.store.iter_batches():
            quantile_columns = self._compute_quantile_columns(batch)
            for start in range(0, max(len(batch.rows), 1), _MAX_BATCH_ROW_COUNT):
                rows = slice(start, start + _MAX_BATCH_ROW_COUNT)
                summaries = batch.rows[rows]
                labels = summaries["label"]
                if label_metadata:
                    labels = decode_label_keys(labels, get_label_type(label_metadata))
                if self.absent_label_finder:
                    self.absent_label_finder.add_values(find_distinct_values([labels]))
                row_quantiles = {name: column[rows] for name, column in quantile_columns.items()}
                positions, layers = self._split_positions(summaries["position"])
                yield RegionRows(labels, layers, positions, self._compute_statistics(summaries, row_quantiles))

    def list_absent_labels(self) -> list[Label]:
        """List the labels of `options.labels` that have no row. Call this after reading the rows."""
        return self.absent_label_finder.list_absent_labels() if self.absent_label_finder else []

    def _split_positions(self, summary_positions: Array) -> tuple[Array, Array]:
        """Return the flat index on the input's non-spatial axes, and the layer, for each of `summary_positions`."""
        positions, layers = np.divmod(summary_positions, self.operation.layer_count)
        if self.region_names.layer_axis in self.operation.nonspatial_axes:  # the input has the same layers
            indices = np.unravel_index(positions, self.index_shape)
            layers = indices[self.operation.nonspatial_axes.index(self.region_names.layer_axis)]
        return positions, layers

    def _compute_statistics(self, summaries: Array, quantile_columns: Columns) -> Columns:
        """Return the columns of every statistic for the rows that have these `summaries` and `quantile_columns`."""
        columns: list[Array] = []
        with np.errstate(all="ignore"):
            for name in self.options.statistics:
                if name == "bbox":
                    columns += self._list_box_columns(summaries)
                elif name in POSITION_STATISTICS:
                    columns += list(self._compute_world_positions(name, summaries)[: len(self.coordinate_names)])
                elif name in quantile_columns:
                    columns.append(quantile_columns[name])
                else:
                    columns.append(self._compute_statistic(name, summaries))
        return dict(zip(self.options.list_columns(self.coordinate_names, self.axis_names), columns, strict=True))

    @property
    def _summary_axes(self) -> list[int]:
        """The number that a summary has for each spatial axis: 0 to 2 in storage order, of which the last are used."""
        stored_axes = self.operation.stored_spatial_axes
        return [3 - len(stored_axes) + stored_axes.index(axis) for axis in sorted(stored_axes)]

    def _list_box_columns(self, summaries: Array) -> list[Array]:
        """List the start of the bounding boxes on each spatial axis, and then their stop."""
        has_voxels = summaries["count"] > 0
        fields = [f"{bound}_{axis}" for bound in ("start", "stop") for axis in self._summary_axes]
        return [_mask_integers(summaries[field], has_voxels) for field in fields]

    def _compute_quantile_columns(self, batch: RowBatch) -> Columns:
        probabilities = self.options.quantiles  # by column name
        if not probabilities:
            return {}
        stored_quantiles = compute_quantiles(
            batch, self.store.voxel_values, list(probabilities.values()), self.buffer_bytes
        )
        quantiles = self._apply_scaling(stored_quantiles)
        contains_nan = np.isnan(batch.rows["maximum"].view(self.operation.summarizer.extreme_type))
        quantiles[contains_nan] = np.nan
        return dict(zip(probabilities, quantiles.T, strict=True))

    @property
    def _has_integer_values(self) -> bool:
        return self.volume.dtype.kind != "f" and not self.volume.scaling

    def _apply_scaling(self, stored_values: Array) -> Array:
        slope, intercept = self.volume.scaling or UNSCALED
        return stored_values * slope + intercept

    def _compute_statistic(self, name: str, summaries: Array) -> Array:
        """Return the column `name`, which is neither a quantile nor a position."""
        counts = summaries["count"]
        if name == "voxels":
            return counts.astype(np.int64)
        if name == "volume":
            return np.asarray(counts * self._compute_voxel_volume())
        if name in ("min", "max"):
            return self._convert_extremes(summaries["minimum" if name == "min" else "maximum"], counts)
        slope, intercept = self.volume.scaling or UNSCALED
        if name == "std":
            self._validate_no_overflow(summaries, summaries["squares"])
            ddof = self.options.ddof
            return np.where(counts > ddof, np.sqrt(summaries["squared_deviations"] / (counts - ddof)) * slope, np.nan)
        self._validate_no_overflow(summaries, summaries["sum"])
        if name == "mean":
            return self._apply_scaling(summaries["sum"] / counts)
        if self._has_integer_values:
            return _compute_integer_sums(summaries)
        return np.asarray(summaries["sum"] * slope + intercept * counts)

    def _convert_extremes(self, extreme_bits: Array, counts: Array) -> Array:
        """Return the minima or maxima with these bit patterns: exact for integers, and NaN where `counts` is 0."""
        extremes = extreme_bits.view(self.operation.summarizer.extreme_type)
        has_voxels = counts > 0
        if not self._has_integer_values:
            return np.where(has_voxels, self._apply_scaling(extremes), np.nan)
        if extremes.dtype.kind == "f":
            extremes = np.where(has_voxels, extremes, 0).astype(np.int64)
        return _mask_integers(extremes, has_voxels)

    def _validate_no_overflow(self, summaries: Array, sums: Array) -> None:
        """Raise PoolError if any of `sums` is not finite although all values of its row are."""
        if self.volume.dtype != np.float64:
            return
        minima = summaries["minimum"].view(np.float64)
        maxima = summaries["maximum"].view(np.float64)
        if (np.isfinite(minima) & np.isfinite(maxima) & ~np.isfinite(sums)).any():
            raise PoolError("has values so large that their sums overflow float64; scale them down first")

    def _compute_affine(self) -> Array:
        return compute_world_affine(self.volume, unit=self.options.unit or "mm")

    def _compute_voxel_volume(self) -> float:
        """Return one voxel's volume in the table's unit, or NaN if that is not known."""
        spatial_axes = self.volume.spatial_axes
        if len(spatial_axes) < 3 or not all(self.volume.axes[axis].spacing_mm for axis in spatial_axes):
            return math.nan
        first_edge, second_edge, third_edge = self._compute_affine()[:3, :3].T
        # Unlike np.linalg.det, the triple product is exact for an axis-aligned grid.
        return abs(float(np.cross(first_edge, second_edge) @ third_edge))

    def _compute_world_positions(self, name: str, summaries: Array) -> Array:
        """Return the centroids or the peaks, as `name` says, with one row for each of the 3 world coordinates."""
        spatial_axes = sorted(self.operation.spatial_axes)
        counts = summaries["count"]
        if name == "centroid":
            indices = [summaries[f"index_sum_{number}"] / counts for number in self._summary_axes]
        else:
            flat_indices = np.where(counts > 0, self.operation.summarizer.max_voxels - summaries["peak_index"], 0)
            spatial_shape = [self.volume.shape[axis] for axis in spatial_axes]
            indices = list(np.unravel_index(flat_indices.astype(np.int64), spatial_shape))
        affine = self._compute_affine()
        displacements = sum(affine[:3, column, None] * axis_indices for column, axis_indices in enumerate(indices))
        return np.where(counts > 0, affine[:3, 3:] + displacements, np.nan)


def _mask_integers(integers: Array, is_valid: Array) -> Array:
    """Return `integers` with NaN where `is_valid` is false. They then become Python objects, which stay exact."""
    return integers if is_valid.all() else np.where(is_valid, integers.astype(object), math.nan)


def _compute_integer_sums(summaries: Array) -> Array:
    """Return the exact sums of integer values: as int64, or as Python integers if any is too large for that."""
    if (abs(summaries["sum"]) < 2.0**62).all():
        sums: Array = summaries["sum"].astype(np.int64) + summaries["sum_error"].astype(np.int64)
        return sums
    sum_parts = summaries[["sum", "sum_error"]].tolist()
    return np.array([int(rounded_sum) + int(remainder) for rounded_sum, remainder in sum_parts], object)
