"""The array functions on dask arrays. They resolve their options at once, and return lazy results."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import dask.array
from dask.tokenize import tokenize

from poolcli.api.dask_checks import attach_checks, convert_lazy_mask, make_label_checks
from poolcli.api.dask_graphs import build_lazy_outputs
from poolcli.api.dask_inputs import convert_to_dask
from poolcli.api.dask_tasks import make_meta
from poolcli.api.in_memory import lacks_interpolation
from poolcli.api.kinds import find_dask_array, is_xarray
from poolcli.api.streaming import ArrayJob, open_array_job
from poolcli.engine.planning.builder import OutputGridSpec
from poolcli.formats.base import Source
from poolcli.jobs.pool import PoolingSetup
from poolcli.jobs.requests import list_step_keywords
from poolcli.jobs.steps import StepSetup
from poolcli.model.geometry import Geometry, unravel_indices
from poolcli.operations.separable import INDEX_TYPE
from poolcli.operations.unpool import Unpooler, UnpoolOperation
from poolcli.options.steps import Step, get_command
from poolcli.options.table import Keywords


def pool_lazily(array: Any, arguments: Keywords, exit_stack: ExitStack) -> tuple[ArrayJob, list[Any]]:
    """Return the job that `open_array_job` gives for these parameters, and a dask array for each of its outputs."""
    step_keywords = list_step_keywords(arguments)
    checks: list[Any] = []
    first_keywords, *later_keywords = (_defer_checks(keywords, checks) for keywords in step_keywords)
    if later_keywords:
        first_keywords["then"] = list(map(_make_step, later_keywords))
    job = open_array_job(array, first_keywords, exit_stack)
    chain = job.chain
    main_source = job.main_input.source
    results = [convert_to_dask(main_source)]
    if _needs_label_check(chain.setups, step_keywords):
        checks += make_label_checks(results[0], main_source.volume)
    known_arrays = {}
    for setup, source, keywords in zip(chain.setups, chain.step_sources, step_keywords, strict=True):
        known_arrays[source] = results[0]
        if isinstance(setup, PoolingSetup):
            results = _pool_step(setup, known_arrays, label=f"poolcli-{get_command(keywords)}")
        else:
            from poolcli.api.dask_calc import calc_lazily

            results = [calc_lazily(setup, job.runner, known_arrays)]
    return job, [attach_checks(result, checks) for result in results]


def _defer_checks(keywords: Keywords, checks: list[Any]) -> dict[str, Any]:
    """Return the options of a step in a form that is resolved without reading a dask array. Extend `checks`."""
    resolved_keywords = dict(keywords)
    mask: Any = keywords.get("mask")
    if (lazy_mask := find_dask_array(mask)) is not None:
        lazy_mask, mask_checks = convert_lazy_mask(lazy_mask)
        checks += mask_checks
        resolved_keywords["mask"] = mask.copy(deep=False, data=lazy_mask) if is_xarray(mask) else lazy_mask
    if lacks_interpolation(keywords):
        resolved_keywords["interpolation"] = "area"  # an array cannot declare itself a label map
    return resolved_keywords


def _make_step(keywords: Keywords) -> Step:
    """Return the step whose options `parse_then` gives as `keywords`."""
    options = {name: value for name, value in keywords.items() if name not in ("command", "reducer")}
    return Step(get_command(keywords), **options)


def _needs_label_check(setups: Sequence[StepSetup], step_keywords: Sequence[Keywords]) -> bool:
    """Return whether a step resamples the values of the chain's input with the default interpolation."""
    for setup, keywords in zip(setups, step_keywords, strict=True):
        if lacks_interpolation(keywords) and not keywords.get("not_labels"):
            return True
        if not setup.selects_values:
            break
    return False


def _pool_step(setup: PoolingSetup, known_arrays: Mapping[Source, Any], label: str) -> list[Any]:
    """Return the dask array of each output of `setup`. `label` is the prefix of their keys."""
    task = setup.make_task()
    inputs = [convert_to_dask(source, known_arrays) for source in task.inputs]
    results = build_lazy_outputs(inputs, task.make_grid_spec(), bool(task.partial_state_bytes), label)
    results = list(map(setup.axis_mapping.unmap_array, results))
    if task.reduction.index_format == "coords":
        results[1] = _unravel_lazily(results[1], task.geometry)
    return results


def _unravel_lazily(flat_indices: Any, geometry: Geometry) -> Any:
    """Return `unravel_indices` of the dask array `flat_indices`."""
    rank = flat_indices.ndim
    return flat_indices.map_blocks(
        partial(unravel_indices, geometry=geometry),
        new_axis=rank,
        chunks=(*flat_indices.chunks, (len(geometry.pooled_axes),)),
        meta=make_meta(rank + 1, INDEX_TYPE),
        name="poolcli-coords-" + tokenize(flat_indices),
    )


def unpool_lazily(unpooler: Unpooler, geometry: Geometry, values: Any, indices: Any) -> Any:
    """Return a dask array over the input grid of `geometry`, with `values` at their `indices`."""
    inputs = [dask.array.asarray(values), dask.array.asarray(indices)]
    operation = UnpoolOperation(unpooler, indices.dtype.newbyteorder("="), "the index map", None, scratch_bytes=0)
    inverse_geometry = geometry.replace_windows([windows.invert_windows() for windows in geometry.windows])
    grid = OutputGridSpec(inverse_geometry, (), lambda _: operation)
    return build_lazy_outputs(inputs, grid, can_split_windows=False, label="poolcli-unpool")[0]
