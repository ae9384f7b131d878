"""Defers the checks that read voxels until a lazy result is computed."""

from collections.abc import Callable, Sequence
from typing import Any

import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, List, Task, TaskRef
from dask.tokenize import tokenize

from poolcli.api.dask_tasks import add_task_error_context, convert_chunk, make_meta
from poolcli.errors import add_error_context
from poolcli.formats.arrays import ArraySource
from poolcli.formats.base import Source
from poolcli.formats.locations import Location
from poolcli.jobs.inputs import validate_mask_values
from poolcli.jobs.methods import choose_default_interpolation
from poolcli.model.boxes import Array
from poolcli.model.volume import VolumeMetadata

_MAX_SAMPLE_VOXELS = 2**21


def _make_check(sample: Any, validate: Callable[..., None], *arguments: object) -> Any:
    """Return a dask array of one chunk, whose task calls `validate` on all of the dask array `sample`."""
    meta = make_meta(sample.ndim, np.dtype(bool))
    return sample.rechunk(-1).map_blocks(validate, *arguments, chunks=(0,) * sample.ndim, meta=meta)


def _wrap_sample(chunk: Any) -> Source:
    values = convert_chunk(chunk, chunk.shape, chunk.dtype.newbyteorder("="))
    volume = VolumeMetadata.from_shape(values.shape, values.dtype)
    return ArraySource(values, volume, Location("the array"))


@add_task_error_context()
def _validate_not_labels(chunk: Any) -> None:
    sample = _wrap_sample(chunk)
    choose_default_interpolation(sample.volume, sample, is_not_labels=False)


def make_label_checks(array: Any, volume: VolumeMetadata) -> list[Any]:
    """Return the checks that fail if the center of the dask `array`, which `volume` describes, looks like labels."""
    if volume.find_channel_axis() is not None:
        return []
    side = round(_MAX_SAMPLE_VOXELS ** (1 / len(volume.spatial_axes)))
    center = tuple(
        slice(max(0, (length - side) // 2), (length + side + 1) // 2) if axis in volume.spatial_axes else 0
        for axis, length in enumerate(volume.shape)
    )
    return [_make_check(array[center], _validate_not_labels)]


@add_task_error_context()
def _summarize_mask_chunk(chunk: Any) -> Array:
    """Return three values that pass the validation of masks only if the values of `chunk` do, and for that reason."""
    values = convert_chunk(chunk, chunk.shape, chunk.dtype).reshape(-1)
    summary = np.ones((3, *[1] * (chunk.ndim - 1)))
    if not values.all() or np.isnan(values).any():
        summary[0] = 0
    elif values.size:
        finite_values = np.nan_to_num(values)
        summary.flat[1:] = values.min(), values[np.abs(finite_values - finite_values.round()).argmax()]
    return summary


@add_task_error_context()
def _validate_mask_summary(summary: Array) -> None:
    with add_error_context("the array in mask"):
        validate_mask_values(_wrap_sample(summary))


def convert_lazy_mask(mask: Any) -> tuple[Any, list[Any]]:
    """Return the dask array `mask` as booleans, and the checks that fail if it still needs a threshold."""
    if mask.dtype.kind not in "if":
        return mask, []
    summary_chunks = (3, *[1] * (mask.ndim - 1))
    summary = mask.map_blocks(_summarize_mask_chunk, chunks=summary_chunks, meta=make_meta(mask.ndim, np.dtype(float)))
    return (mask != 0) & (mask == mask), [_make_check(summary, _validate_mask_summary)]


def _get_chunk(chunk: Array, _check_results: object) -> Array:
    return chunk


def attach_checks(array: Any, checks: Sequence[Any]) -> Any:
    """Return the dask `array` with its last chunk dependent on `checks`.

    If every chunk were, the scheduler would hold them all until the checks have read their inputs.
    """
    if not checks:
        return array
    name = "poolcli-checked-" + tokenize(array, checks)
    tasks: dict[Any, Any] = {
        (name, *index): Alias((name, *index), (array.name, *index)) for index in np.ndindex(array.numblocks)
    }
    last_index = [count - 1 for count in array.numblocks]
    check_references = List(*(TaskRef((check.name, *[0] * check.ndim)) for check in checks))
    last_key = (name, *last_index)
    tasks[last_key] = Task(last_key, _get_chunk, TaskRef((array.name, *last_index)), check_references)
    graph = HighLevelGraph.from_collections(name, tasks, [array, *checks])
    return dask.array.Array(graph, name, array.chunks, meta=make_meta(array.ndim, array.dtype))
