"""`calc` on dask arrays. Each level of whole-volume functions is a task that merges a summary of every chunk."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import dask.array
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize

import poolcli
from poolcli.api.dask_graphs import match_chunks
from poolcli.api.dask_inputs import convert_to_dask
from poolcli.api.dask_tasks import add_task_error_context, compute_digest, convert_chunk, make_meta
from poolcli.engine.planning.builder import OperationRequest, OutputGridSpec
from poolcli.engine.planning.resources import ResourceBudget
from poolcli.formats.base import Source
from poolcli.jobs.aggregates import AggregateRequest, AggregateSink
from poolcli.jobs.calc import CalcSetup
from poolcli.jobs.runner import JobRunner, JobSettings
from poolcli.jobs.steps import StepSetup
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import DType, make_full_box
from poolcli.operations.calc import AggregateValues, ExpressionOperation
from poolcli.storage.transaction import get_default_scratch_anchor


def calc_lazily(setup: StepSetup, runner: JobRunner, known_arrays: Mapping[Source, Any]) -> Any:
    """Return the result of the `calc` step `setup` as a dask array. `known_arrays` is as for `convert_to_dask`."""
    assert isinstance(setup, CalcSetup)
    inputs = [convert_to_dask(source, known_arrays) for source in setup.inputs]
    inputs = [match_chunks(array, inputs[0], setup.geometry) for array in inputs]
    *aggregate_stages, last_stage = setup.list_stages(runner, sinks=())
    aggregate_values: Any = None
    for stage in aggregate_stages:
        requests = []
        for sink in stage.grid.sinks:
            assert isinstance(sink, AggregateSink)
            requests.append(sink.request)
            sink.close()
        summaries = _map_operation(stage.grid, inputs, aggregate_values, np.dtype(object), "summary")
        aggregate_values = _merge_lazily(summaries, requests, aggregate_values)
    return _map_operation(last_stage.grid, inputs, aggregate_values, setup.output_volume.dtype, "calc")


def _map_operation(grid: OutputGridSpec, inputs: Sequence[Any], aggregate_values: Any, dtype: DType, label: str) -> Any:
    """Return the dask array of the operation of `grid` on each chunk of `inputs`. `aggregate_values` is delayed."""
    first_input = inputs[0]
    bounds = CallBounds(grid.geometry, tuple(range(first_input.ndim)), first_input.chunksize, first_input.chunksize)
    operation = grid.create_operation(OperationRequest(bounds, has_partial_windows=False))
    token = tokenize(poolcli.__version__, compute_digest(operation), inputs, aggregate_values)
    return dask.array.map_blocks(
        _compute_chunk,
        *inputs,
        operation=operation,
        aggregate_values=aggregate_values,
        input_types=tuple(array.dtype.newbyteorder("=") for array in inputs),
        chunks=first_input.chunks,
        meta=make_meta(first_input.ndim, dtype),
        name=f"poolcli-{label}-{token}",
    )


@add_task_error_context()
def _compute_chunk(
    *chunks: Any, operation: ExpressionOperation, aggregate_values: AggregateValues | None, input_types: Sequence[DType]
) -> Any:
    """Return the values of one chunk or, if `operation` has no output array, the list of its summaries."""
    arrays = [convert_chunk(chunk, chunk.shape, dtype) for chunk, dtype in zip(chunks, input_types, strict=True)]
    box = make_full_box(arrays[0].shape)
    operation.load_kernels()
    results = operation.replace_aggregate_values(aggregate_values or {}).compute_outputs(arrays, box, box)
    return results[0] if operation.output_types else results


def _merge_lazily(summaries: Any, requests: Sequence[AggregateRequest], earlier_values: Any) -> Any:
    """Return the delayed result of `_merge_summaries` for the chunks of the dask array `summaries`."""
    key = "poolcli-aggregates-" + tokenize(summaries, compute_digest(requests))
    references = List(*(TaskRef((summaries.name, *index)) for index in np.ndindex(summaries.numblocks)))
    has_earlier_level = earlier_values is not None
    task = Task(key, _merge_summaries, references, requests, TaskRef(earlier_values.key) if has_earlier_level else {})
    return Delayed(key, HighLevelGraph.from_collections(key, {key: task}, [summaries]))


@add_task_error_context()
def _merge_summaries(
    chunk_summaries: Sequence[Sequence[Any]], requests: Sequence[AggregateRequest], earlier_values: AggregateValues
) -> AggregateValues:
    """Return `earlier_values` with the aggregates of `requests`. Each chunk has a summary for each request."""
    aggregate_values = dict(earlier_values)
    budget = ResourceBudget.from_working_memory_limit(None, 1)
    with ExitStack() as exit_stack:
        runner = JobRunner(JobSettings(), exit_stack, get_default_scratch_anchor(), budget=budget)
        for position, request in enumerate(requests):
            sink = AggregateSink(runner, request, aggregate_values)
            exit_stack.callback(sink.close)
            for summaries in chunk_summaries:
                sink.write_encoded(deepcopy(summaries[position]))  # the sink modifies it, and dask may retry
            sink.finish_output()
    return aggregate_values
