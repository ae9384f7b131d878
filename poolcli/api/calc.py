"""`calc` for arrays. Plain arrays of one shape bypass the engine: one call of the evaluator uses all threads."""

from collections.abc import Mapping
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from poolcli.api.adapters import CalcKeywords, Sliceable, describe_array, export_function
from poolcli.api.dispatch import pool_array
from poolcli.api.kinds import PreservedArray
from poolcli.errors import UsageError, add_error_context
from poolcli.jobs.calc import MAIN_VARIABLE, parse_calc
from poolcli.model.boxes import Array, allocate_array
from poolcli.operations.expression import ExpressionEvaluator, Operand, infer_result_dtype
from poolcli.options.table import parse_option
from poolcli.runtime import system

_DIRECT_KEYWORDS = frozenset(("command", "expression", "var", "dtype", "threads"))


def _evaluate_directly(array: Any, keywords: Mapping[str, Any]) -> Array | None:
    """Return the result of `calc` without the engine, or None if an argument or a whole-volume function needs that."""
    if type(array) is not np.ndarray or not keywords.keys() <= _DIRECT_KEYWORDS:
        return None
    expression, variables = parse_calc(keywords, is_first_step=True)
    arrays = {MAIN_VARIABLE: array, **variables}
    have_same_shape = all(type(other) is np.ndarray and other.shape == array.shape for other in arrays.values())
    if not have_same_shape or expression.list_aggregate_levels():
        return None
    with add_error_context("the array"):
        volumes = {name: describe_array(values) for name, values in arrays.items()}
        volume = volumes[MAIN_VARIABLE]
        operands = {name: Operand(other.dtype, None) for name, other in volumes.items()}
        dtype = infer_result_dtype(expression.root, operands)
        if dtype_name := parse_option(keywords, "dtype"):
            dtype = volume.dtype if dtype_name == "same" else np.dtype(dtype_name)
        result = allocate_array(volume.shape, dtype, volume.storage_order)
        thread_count = parse_option(keywords, "threads") or system.count_usable_cpus()
        ExpressionEvaluator(expression.root, operands, dtype).evaluate(arrays, {}, result, thread_count=thread_count)
    return result


@overload
def calc[Kind: PreservedArray](array: Kind, expression: str, **options: Unpack[CalcKeywords]) -> Kind: ...
@overload
def calc(array: ArrayLike | Sliceable, expression: str, **options: Unpack[CalcKeywords]) -> Array: ...
@export_function
def calc(array: ArrayLike | Sliceable | PreservedArray, expression: str, **options: Unpack[CalcKeywords]) -> Any:
    """Compute `expression` for each voxel x of `array`. `var` names further arrays or files on the same grid.

    >>> calc(np.array([1, 2, 6]), "x > mean(x)")
    array([0, 0, 1], dtype=uint8)
    """
    if isinstance(array, str) and not isinstance(expression, str):
        raise UsageError("calc takes the array first and the expression second, as in calc(array, 'x > 0')")
    keywords = {"command": "calc", "expression": expression, **options}
    result = _evaluate_directly(array, keywords)
    return pool_array(array, keywords)[0] if result is None else result
