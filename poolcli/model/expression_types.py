"""The type rules of expressions: which results are exact integers, their ranges, and the dtypes that hold them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from poolcli.errors import UsageError
from poolcli.model.boxes import DType
from poolcli.model.values import UNSCALED, get_float_dtype, get_integer_limits
from poolcli.model.volume import Scaling
from poolcli.options.expression import (
    LOGICAL_OPERATORS,
    SELECTING_AGGREGATES,
    SELECTING_FUNCTIONS,
    Aggregate,
    Call,
    Comparison,
    Constant,
    Node,
    Variable,
)

_INTEGER_LIMITS = {
    np.dtype(kind + size): get_integer_limits(np.dtype(kind + size)) for size in "1248" for kind in "ui"
}  # from the smallest type to the largest


class Operand(NamedTuple):
    """The stored type of a variable, and its map from stored to real values."""

    dtype: DType
    scaling: Scaling | None = None

    @property
    def is_scaled(self) -> bool:
        """Whether real values differ from stored ones."""
        return self.scaling not in (None, UNSCALED)


class IntegerRange(NamedTuple):
    """The inclusive bounds of a value that is an exact integer."""

    low: int
    high: int

    def find_dtype(self, preferred_dtypes: Iterable[DType] = ()) -> DType | None:
        """Return the smallest integer dtype that holds the range, or None if none does.

        Of two with the same size, it is the one in `preferred_dtypes`, or else the unsigned one.
        """
        preferred_kinds = {(dtype.kind, dtype.itemsize) for dtype in preferred_dtypes}
        dtypes = [dtype for dtype, (low, high) in _INTEGER_LIMITS.items() if low <= self.low and self.high <= high]
        return min(
            dtypes,
            key=lambda dtype: (dtype.itemsize, (dtype.kind, dtype.itemsize) not in preferred_kinds),
            default=None,
        )


CONDITION_RANGE = IntegerRange(0, 1)


class _NodeType(NamedTuple):
    integer_range: IntegerRange | None  # None for a floating-point value
    source_dtypes: frozenset[DType] = frozenset()  # of the operands that contribute values, and not only conditions


@lru_cache(maxsize=256)
def get_operand_range(operand: Operand) -> IntegerRange | None:
    """Return the range of the real values of `operand`, or None unless they are integers of at most 64 bits."""
    slope, intercept = map(float, operand.scaling or UNSCALED)
    if operand.dtype.kind == "f" or not (slope.is_integer() and intercept.is_integer()):
        return None
    real_limits = (limit * int(slope) + int(intercept) for limit in get_integer_limits(operand.dtype))
    real_range = IntegerRange(*sorted(real_limits))
    return None if real_range.find_dtype() is None else real_range


def get_constant_range(value: int | float) -> IntegerRange | None:
    """Return the range of the constant `value`, or None if it is a float."""
    return IntegerRange(value, value) if isinstance(value, int) else None


def compute_selection_range(function: str, argument_ranges: Sequence[IntegerRange | None]) -> IntegerRange | None:
    """Return the range of `function`, one of SELECTING_FUNCTIONS, from those of its arguments, without a condition.

    Return None if the result is a float: if an argument is one, or if a bound of the result exceeds 64 bits.
    """
    if function == "clip":
        raised_range = compute_selection_range("maximum", argument_ranges[:2])
        return compute_selection_range("minimum", (raised_range, argument_ranges[2]))
    first, second = argument_ranges
    if first is None or second is None:
        return None
    low = (max if function == "maximum" else min)(first.low, second.low)
    high = (min if function == "minimum" else max)(first.high, second.high)
    return IntegerRange(low, high) if low >= -(2**63) and high < 2**64 else None


def infer_result_dtype(node: Node, operands: Mapping[str, Operand]) -> DType:
    """Return the default output dtype of `node`, whose variables have the types in `operands`.

    A float result to which no variable contributes values has the float dtype of `x`. Raise UsageError if a logical
    operator has a floating-point operand.
    """
    node_type = _infer_node_type(node, operands)
    if (integer_dtype := _choose_integer_dtype(node_type)) is not None:
        return integer_dtype
    source_dtypes = node_type.source_dtypes or [operands["x"].dtype if "x" in operands else np.dtype(np.float32)]
    return np.result_type(*map(get_float_dtype, source_dtypes))


def infer_exact_dtype(node: Node, operands: Mapping[str, Operand]) -> DType:
    """Return a dtype that holds the values of `node` without rounding."""
    if (integer_dtype := _choose_integer_dtype(_infer_node_type(node, operands))) is not None:
        return integer_dtype
    if isinstance(node, Variable) and not operands[node.name].is_scaled:
        return operands[node.name].dtype.newbyteorder("=")
    return np.dtype(np.float64)


def has_integer_values(node: Node, operands: Mapping[str, Operand]) -> bool:
    """Return whether the values of `node` are exact integers."""
    return _infer_node_type(node, operands).integer_range is not None


def _choose_integer_dtype(node_type: _NodeType) -> DType | None:
    """Return the integer dtype for `node_type`, or None if it needs a float.

    No dtype holds both negative values and all of uint64. Those get int64, so a larger value is a range error.
    """
    integer_range = node_type.integer_range
    if integer_range is None:
        return None
    dtype = integer_range.find_dtype(node_type.source_dtypes)
    return np.dtype(np.int64) if dtype is None and integer_range.low < 0 < integer_range.high else dtype


def _infer_node_type(node: Node, operands: Mapping[str, Operand]) -> _NodeType:
    match node:
        case Constant():
            return _NodeType(get_constant_range(node.value))
        case Variable():
            operand = operands[node.name]
            return _NodeType(get_operand_range(operand), frozenset([operand.dtype]))
        case Aggregate():
            argument_type = _infer_node_type(node.argument, operands)
            return (
                argument_type if node.function in SELECTING_AGGREGATES else argument_type._replace(integer_range=None)
            )
    argument_types = [_infer_node_type(argument, operands) for argument in node.arguments]
    if isinstance(node, Comparison) or node.function in ("isnan", "isin"):
        return _NodeType(CONDITION_RANGE)
    if node.function in LOGICAL_OPERATORS:
        _validate_logical_operands(node, argument_types)
        return _NodeType(CONDITION_RANGE)
    if node.function == "where":
        del argument_types[0]
    source_dtypes = frozenset(dtype for argument_type in argument_types for dtype in argument_type.source_dtypes)
    if node.function not in SELECTING_FUNCTIONS:
        return _NodeType(None, source_dtypes)
    argument_ranges = [argument_type.integer_range for argument_type in argument_types]
    return _NodeType(compute_selection_range(node.function, argument_ranges), source_dtypes)


def _validate_logical_operands(call: Call, argument_types: Sequence[_NodeType]) -> None:
    """Raise UsageError if an argument of the logical operator `call` is a float, according to `argument_types`."""
    for argument, argument_type in zip(call.arguments, argument_types, strict=True):
        if argument_type.integer_range is None:
            subject, name = (argument.name,) * 2 if isinstance(argument, Variable) else ("an operand", "x")
            raise UsageError(
                f"in the expression, {call.function} takes conditions or integer masks, but {subject} has "
                f"floating-point values; write a comparison in parentheses, such as ({name} != 0)"
            )
