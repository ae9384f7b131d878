"""The instructions that are not a single ufunc call. Each takes its operands and then the block for its result."""

import numpy as np

from poolcli.model.boxes import Array, DType
from poolcli.model.values import get_integer_limits
from poolcli.operations.expression.program import InstructionFunction
from poolcli.operations.separable import make_out_of_range_error

TEMPORARY_BYTES_PER_ELEMENT = 16  # the most that any instruction allocates


def compute_minimum(first: Array, second: Array, result: Array) -> None:
    """Write the smaller of `first` and `second`, or NaN if either is NaN."""
    np.minimum(first, second, out=result)


def compute_maximum(first: Array, second: Array, result: Array) -> None:
    """Write the larger of `first` and `second`, or NaN if either is NaN."""
    np.maximum(first, second, out=result)


def clip_block(block: Array, low: Array, high: Array, result: Array) -> None:
    """Write `block` limited to the constants `low` and `high`. For constants, only `clip` has a SIMD loop."""
    block.clip(low, high, out=result)


def select_objects(condition: Array, if_true: Array, if_false: Array, result: Array) -> None:
    """Write `if_true` where `condition` holds, and `if_false` elsewhere."""
    result[...] = np.where(condition, if_true, if_false)


def match_members(sorted_members: Array, block: Array, result: Array) -> None:
    """Write whether each element of `block` is one of `sorted_members`."""
    np.equal(sorted_members.take(sorted_members.searchsorted(block), mode="clip"), block, out=result)


def look_up_values(table: Array, indices: Array, result: Array) -> None:
    """Write the element of `table` at each of `indices`, which are all in range."""
    table.take(indices, out=result, mode="wrap")  # the default mode buffers the result


def run_with_overflow_check(function: InstructionFunction, *blocks: Array) -> None:
    """Call `function` on `blocks`, and raise PoolError if a finite result overflows the float dtype of the last."""
    try:
        with np.errstate(over="raise"):
            function(*blocks)
    except FloatingPointError:
        raise make_out_of_range_error(blocks[-1].dtype) from None


def validate_integer_range(output_dtype: DType, block: Array) -> None:
    """Raise PoolError unless `output_dtype` holds all of `block`, whose elements are whole numbers or NaN."""
    low, high = get_integer_limits(output_dtype)
    if not (low <= block.min(keepdims=True).item() and block.max(keepdims=True).item() <= high):
        raise make_out_of_range_error(output_dtype)


def canonicalize_nans(block: Array) -> None:
    """Give every NaN in `block` the same sign and payload."""
    if np.isnan(block.max()):
        np.putmask(block, np.isnan(block), np.nan)
