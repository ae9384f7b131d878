"""Computes the whole-volume functions of `calc` as the statistics of one region that has every valid voxel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from poolcli.formats.arrays import ArraySource
from poolcli.formats.base import BlockEncoder, Sink
from poolcli.formats.locations import Location
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.runner import JobRunner
from poolcli.jobs.stats import RegionInputs, build_stats_step
from poolcli.model.boxes import Array, DType
from poolcli.model.volume import VolumeMetadata
from poolcli.operations.calc import AggregateValues
from poolcli.options.expression import Aggregate
from poolcli.options.records import InputOptions, TableOptions

_SORTING_BUFFER_COUNT = 3  # finding percentiles takes this many times the memory that holds their values


def _get_statistic_name(aggregate: Aggregate) -> str:
    """Return the name of `aggregate` among the statistics of a table."""
    if aggregate.percent is None:
        return aggregate.function
    return f"p{np.format_float_positional(aggregate.percent, trim='-')}"


class AggregateRequest(NamedTuple):
    """The `aggregates` that share one argument, whose values over `volume` have `dtype`."""

    volume: VolumeMetadata
    dtype: DType
    aggregates: Sequence[Aggregate]


class AggregateSink(Sink):
    """Collects the summaries of one argument, and finally adds the aggregates of `request` to `aggregate_values`.

    `summary_operation` gives the summaries that this sink takes.
    """

    takes_summaries = True

    def __init__(self, runner: JobRunner, request: AggregateRequest, aggregate_values: AggregateValues) -> None:
        volume, dtype, aggregates = request
        super().__init__(Location(runner.anchor_path), volume, volume.storage_order)
        self.request = request
        self._aggregate_values = aggregate_values
        flat_volume = VolumeMetadata.from_shape([math.prod(volume.shape)], dtype)
        placeholder = ArraySource(np.broadcast_to(np.zeros((), dtype), flat_volume.shape), flat_volume, self.location)
        options = TableOptions(tuple(dict.fromkeys(map(_get_statistic_name, aggregates))))
        main_input = MainInput.from_source(placeholder, InputOptions())
        self._table = build_stats_step(runner, main_input, RegionInputs(None, None), options, runner.anchor_path).table
        self.summary_operation = self._table.operation
        self._value_bytes = flat_volume.nbytes if options.quantiles else 0
        self.resident_bytes = min(self._value_bytes, self._table.buffer_bytes)
        self.finish_bytes = _SORTING_BUFFER_COUNT * self.resident_bytes

    @property
    def item_size(self) -> int:
        """The bytes per voxel of a finished step, which has a copy of its values only for percentiles."""
        return self._table.volume.dtype.itemsize if self._value_bytes else 1

    def estimate_scratch_bytes(self) -> int:
        return self._value_bytes if self._value_bytes > self.resident_bytes else 0

    def start_output(self, fill: Array | None) -> BlockEncoder:
        return self._table.store.start_output(fill)

    def write_encoded(self, encoded: Any) -> None:
        if encoded is not None:
            self._table.store.write_encoded(encoded)

    def finish_output(self) -> None:
        columns = next(self._table.iter_row_batches())
        for aggregate in self.request.aggregates:
            values = columns[_get_statistic_name(aggregate)].tolist()
            self._aggregate_values[aggregate] = values[0] if values else math.nan
        self.close()

    def close(self) -> None:
        self._table.store.discard()
