"""Chooses how an array function runs, by the kind of its input: in memory, through the engine, or lazily."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from poolcli.api.adapters import convert_to_numpy, describe_array, is_lazy_array
from poolcli.api.in_memory import lacks_interpolation, needs_engine, pool_in_memory, pool_with_engine
from poolcli.api.kinds import (
    convert_tensor_dtype,
    convert_to_input_kind,
    find_dask_array,
    is_xarray,
    validate_no_gradient,
)
from poolcli.api.suggestions import validate_not_path
from poolcli.errors import PoolError, add_error_context
from poolcli.formats.locations import parse_url_arguments
from poolcli.model.boxes import Array
from poolcli.options.steps import has_table_output
from poolcli.options.table import UNSET_VALUES, Keywords


@contextmanager
def add_array_error_context() -> Iterator[None]:
    """Name the array in errors from the block, and convert a MemoryError to a PoolError."""
    with add_error_context("the array"):
        try:
            yield
        except MemoryError as error:
            raise PoolError(f"the result does not fit in memory ({error}); write it to a file instead") from None


def pool_array(array: Any, keywords: Keywords) -> list[Any]:
    """Pool `array` with the other arguments of an array function.

    Return the values, and the index map if it is requested, as the kind of array that `array` is. If the last step
    of `then` is stats, return its columns.
    """
    try:
        if keywords.get("then") is not None and has_table_output(keywords, parse_url_arguments):
            from poolcli.api.stats import compute_columns

            return [compute_columns(array, keywords)]
        if type(array) is np.ndarray:
            return _pool_to_numpy(array, keywords)
        validate_not_path(array, keywords.get("command", "pool"))
        is_list = isinstance(array, Sequence) and (keywords.get("across") or keywords.get("stack"))
        members = list(array) if is_list and array else [array]
        validate_no_gradient(members)
        keywords = convert_tensor_dtype(keywords)
        is_lazy = any(find_dask_array(member) is not None for member in members)
        if is_lazy or all(map(is_xarray, members)):
            return _pool_with_job(array, members, keywords, is_lazy)
        results = _pool_to_numpy(array, keywords)
        return [convert_to_input_kind(result, members[0], keywords.get("dtype")) for result in results]
    except MemoryError, PoolError:
        with add_array_error_context():
            raise


def _choose_interpolation(array: Any, keywords: Keywords) -> Keywords:
    """Return `keywords` with the default interpolation for `array`, which is in memory, if they need one."""
    if not lacks_interpolation(keywords):
        return keywords
    from poolcli.api.streaming import choose_array_interpolation

    return {**keywords, "interpolation": choose_array_interpolation(array, keywords)}


def _pool_to_numpy(array: Any, keywords: Keywords) -> list[Array]:
    """Return the results as NumPy arrays."""
    if keywords.get("across") and isinstance(array, list | tuple) and array:
        from poolcli.api.blockwise import reduce_across

        return reduce_across(array, keywords) or pool_with_engine(array, keywords)
    if needs_engine(keywords) or is_lazy_array(array):
        return pool_with_engine(array, keywords)
    data = convert_to_numpy(array)
    return pool_in_memory(data, _choose_interpolation(data, keywords))


def _pool_with_job(array: Any, members: Sequence[Any], keywords: Keywords, is_lazy: bool) -> list[Any]:
    """Return the results for xarrays or dask arrays, which need the job's metadata. `members` are those of `array`."""
    from poolcli.api.streaming import open_array_job, run_array_job

    arguments = {**UNSET_VALUES, **keywords}
    results: list[Any]
    with ExitStack() as exit_stack:
        if is_lazy:
            from poolcli.api.dask_outputs import pool_lazily

            job, results = pool_lazily(array, arguments, exit_stack)
        elif needs_engine(keywords) or is_lazy_array(array):
            job = open_array_job(array, arguments, exit_stack)
            results = run_array_job(job)
        else:
            keywords = _choose_interpolation(array, keywords)
            job = open_array_job(array, {**arguments, **keywords, "mask": None}, exit_stack)
            results = pool_in_memory(array.values, keywords, describe_array(array))
    if not all(map(is_xarray, members)):
        return results
    from poolcli.api.xarray_outputs import label_results

    return label_results(results, members, job, keywords)
