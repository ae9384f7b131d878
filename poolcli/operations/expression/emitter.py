"""Emits the instructions of each typed operation, in the narrowest dtype that gives the bits of the definition.

By definition, arithmetic is in float64. Selections and comparisons are exact on integers, and otherwise in float64.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from poolcli.model.boxes import Array, DType
from poolcli.model.expression_types import (
    CONDITION_RANGE,
    IntegerRange,
    Operand,
    compute_selection_range,
    get_constant_range,
    get_operand_range,
)
from poolcli.model.values import UNSCALED, get_dtype_limits, get_integer_limits
from poolcli.operations.expression import instructions
from poolcli.operations.expression.program import OBJECT, InstructionFunction, ProgramBuilder, Value, convert_block

BOOL, UINT8, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.uint8, np.float32, np.float64))
MULTIPLIED_EXPONENTS = (2, 3, 4)  # powers that are computed as products

_ARITHMETIC_UFUNCS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.remainder,
    "**": np.float_power,  # `power` takes shortcuts that depend on the strides, and so on the block length
    "negative": np.negative,
    "abs": np.absolute,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "arctan2": np.arctan2,
    "floor": np.floor,
    "round": np.rint,
}
_COMMUTATIVE_FUNCTIONS = ("+", "*")
_EXACT_FUNCTIONS = ("negative", "abs", "floor", "round")  # these never round
# On float32 operands, these give the float64 result rounded to float32, since 53 >= 2 * 24 + 2 significant bits.
_CORRECTLY_ROUNDED_FUNCTIONS = ("+", "-", "*", "/", "sqrt")
_COMPARISON_UFUNCS: dict[str, np.ufunc] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
_MIRRORED_COMPARISONS = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_LOGICAL_UFUNCS: dict[str, np.ufunc] = {"&": np.logical_and, "|": np.logical_or, "~": np.logical_not}
_MAX_COMPARED_MEMBERS = 64  # with more members, a binary search is faster than comparing with each


class InstructionEmitter:
    """Adds instructions to `builder`. Each method returns the value of its result."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        # Which of two NaNs a commutative instruction returns differs between NumPy's SIMD loops and scalar tails.
        self.has_ambiguous_nans = False

    def emit_constant(self, number: int | float) -> Value:
        """Return `number` as an exact integer or as a float64, according to its Python type."""
        integer_range = get_constant_range(number)
        dtype = FLOAT64 if integer_range is None else _find_integer_dtype(integer_range)
        return self._emit_typed_constant(number, dtype)._replace(integer_range=integer_range)

    def emit_decoding(self, stored: Value, operand: Operand) -> Value:
        """Return the real values of `operand` from its `stored` ones."""
        if stored.dtype == BOOL:  # a true byte may be any but 0
            stored = self.emit_condition(Value(stored.buffer_id, UINT8, IntegerRange(0, 255)))
        slope, intercept = operand.scaling or UNSCALED
        integer_range = get_operand_range(operand)
        if not operand.is_scaled:
            real = self._emit_conversion(stored, FLOAT32) if stored.dtype == np.float16 else stored
            return real._replace(integer_range=integer_range)
        # Intermediate integers may wrap around, since the final ones fit.
        dtype = FLOAT64 if integer_range is None else _find_integer_dtype(integer_range)
        number_type = float if integer_range is None else int
        if slope != 1:
            stored = self._emit_call(np.multiply, (stored, self.emit_constant(number_type(slope))), dtype)
        real = self._emit_call(np.add, (stored, self.emit_constant(number_type(intercept))), dtype)
        return real._replace(integer_range=integer_range)

    def emit_arithmetic(self, function: str, operands: Sequence[Value], rounded_dtype: DType = FLOAT64) -> Value:
        """Return the float result of `function`, which may already be rounded to `rounded_dtype`, and range-checked."""
        ufunc = _ARITHMETIC_UFUNCS[function]
        if function in _COMMUTATIVE_FUNCTIONS:
            self._record_nan_ambiguity(operands)
        if function in _EXACT_FUNCTIONS:
            return self._emit_call(ufunc, operands, self._choose_float_dtype(operands))
        if function in _CORRECTLY_ROUNDED_FUNCTIONS and rounded_dtype == self._choose_float_dtype(operands) == FLOAT32:
            return self._emit_call(partial(instructions.run_with_overflow_check, ufunc), operands, FLOAT32)
        return self._emit_call(ufunc, operands, FLOAT64)

    def emit_power(self, base: Value, exponent: Value) -> Value:
        """Return `base ** exponent`. Common constant exponents avoid `pow`, which takes 10 to 50 times as long."""
        number = self._builder.get_constant(exponent)
        if number == 0.5:
            return self.emit_arithmetic("sqrt", [base])
        if number not in MULTIPLIED_EXPONENTS:
            return self.emit_arithmetic("**", (base, exponent))
        square = self.emit_arithmetic("*", (base, base))
        return square if number == 2 else self.emit_arithmetic("*", (square, base if number == 3 else square))

    def emit_lookup(self, stored: Value, table: Array, integer_range: IntegerRange | None) -> Value:
        """Return the element of `table` whose index has the bits of `stored`. Its elements are in `integer_range`."""
        indices = Value(stored.buffer_id, np.dtype(f"u{stored.dtype.itemsize}"))
        result = self._builder.add_instruction(partial(instructions.look_up_values, table), [indices], table.dtype)
        return result._replace(integer_range=integer_range)

    def emit_condition(self, value: Value) -> Value:
        """Return whether `value` is nonzero."""
        return value if value.dtype == BOOL else self.emit_comparison("!=", value, self.emit_constant(0))

    def emit_logic(self, symbol: str, operands: Sequence[Value]) -> Value:
        """Return the result of the logical operator `symbol`."""
        return self._emit_test(_LOGICAL_UFUNCS[symbol], list(map(self.emit_condition, operands)), BOOL)

    def emit_nan_test(self, value: Value) -> Value:
        """Return whether `value` is NaN."""
        return self._emit_boolean(False) if value.integer_range else self._emit_test(np.isnan, [value], value.dtype)

    def emit_comparison(self, symbol: str, left: Value, right: Value) -> Value:
        """Return the condition `left symbol right`."""
        if self._builder.get_constant(left) is not None:
            symbol, left, right = _MIRRORED_COMPARISONS[symbol], right, left
        number = self._builder.get_constant(right)
        if number is not None:
            return self._emit_constant_comparison(symbol, left, number if right.integer_range else float(number))
        return self._emit_test(_COMPARISON_UFUNCS[symbol], (left, right), self._choose_common_dtype((left, right)))

    def emit_membership_test(self, value: Value, members: Sequence[int | float]) -> Value:
        """Return whether `value` equals any of `members`."""
        if len(members) <= _MAX_COMPARED_MEMBERS:
            matches = (self._emit_constant_comparison("==", value, member) for member in members)
            return reduce(lambda first, second: self.emit_logic("|", (first, second)), matches)
        numbers_by_value: dict[Value, set[int | float]] = {}
        for member in members:
            compared, below, above = self._bracket_number(value, member)
            if below is not None and below == above:
                numbers_by_value.setdefault(compared, set()).add(below)
        result = self._emit_boolean(False)
        for compared, numbers in numbers_by_value.items():
            match_members = partial(instructions.match_members, np.array(sorted(numbers), compared.dtype))
            result = self.emit_logic("|", (result, self._emit_test(match_members, [compared], compared.dtype)))
        return result

    def emit_selection(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        """Return `if_true` where `condition` is nonzero, and `if_false` elsewhere."""
        choices = (if_true, if_false)
        integer_range = compute_selection_range("where", (if_true.integer_range, if_false.integer_range))
        dtype = self._choose_common_dtype(choices) if integer_range else self._choose_float_dtype(choices)
        converted_choices = [self._emit_conversion(choice, dtype) for choice in choices]
        return self._emit_blend(self.emit_condition(condition), *converted_choices)._replace(
            integer_range=integer_range
        )

    def emit_extremum(self, function: str, first: Value, second: Value) -> Value:
        """Return the result of `function`, which is "minimum" or "maximum"."""
        if self._builder.get_constant(first) is not None:
            first, second = second, first
        integer_range = compute_selection_range(function, (first.integer_range, second.integer_range))
        operands = (first, second)
        dtype = self._choose_common_dtype(operands) if integer_range else self._choose_float_dtype(operands)
        self._record_nan_ambiguity(operands)
        is_maximum = function == "maximum"
        if self._builder.get_constant(second) is None or dtype == OBJECT:
            extremum = instructions.compute_maximum if is_maximum else instructions.compute_minimum
            result = self._emit_call(extremum, operands, dtype)
        else:
            low, high = (self._emit_typed_constant(limit, dtype) for limit in get_dtype_limits(dtype))
            bounds = (second, high) if is_maximum else (low, second)
            result = self._emit_call(instructions.clip_block, (first, *bounds), dtype)
        return result._replace(integer_range=integer_range)

    def emit_clip(self, value: Value, low: Value, high: Value) -> Value:
        """Return `minimum(maximum(value, low), high)`."""
        operands = [value, low, high]
        low_number, high_number = map(self._builder.get_constant, (low, high))
        if low_number is None or high_number is None or not low_number <= high_number:
            return self.emit_extremum("minimum", self.emit_extremum("maximum", value, low), high)
        integer_range = compute_selection_range("clip", [operand.integer_range for operand in operands])
        if integer_range:  # its bounds give the same result, and may fit a narrower dtype
            operands[1:] = map(self.emit_constant, integer_range)
        dtype = self._choose_common_dtype(operands) if integer_range else self._choose_float_dtype(operands)
        return self._emit_call(instructions.clip_block, operands, dtype)._replace(integer_range=integer_range)

    def emit_output(self, value: Value, dtype: DType, is_valid: Value | None, fill: int | float) -> Value:
        """Return `value` rounded to `dtype`, and `fill` where `is_valid` is false. Only valid values must fit."""
        if dtype.kind != "f" and value.integer_range is None:
            value = self._emit_call(np.rint, [value], value.dtype)
        may_overflow = _may_overflow(value, dtype)
        if may_overflow and is_valid is not None:
            value = self._emit_blend(is_valid, value, self._emit_typed_constant(0, value.dtype))
        if value.dtype == OBJECT and dtype.kind == "f":
            value = self._emit_conversion(value, FLOAT64)
        if may_overflow and dtype.kind == "f":
            convert_with_check = partial(instructions.run_with_overflow_check, convert_block)
            value = self._builder.add_instruction(convert_with_check, [value], dtype)
        elif may_overflow:
            self._builder.add_side_effect(partial(instructions.validate_integer_range, dtype), value)
        value = self._emit_conversion(value, dtype)
        if is_valid is None:
            return value
        fill_value = self._emit_typed_constant(fill, dtype)
        is_filled = may_overflow and self._is_zero_bits(fill_value)
        return value if is_filled else self._emit_blend(is_valid, value, fill_value)

    def _emit_typed_constant(self, number: int | float, dtype: DType) -> Value:
        return self._builder.add_constant(np.array(number, dtype))

    def _emit_boolean(self, is_true: bool) -> Value:
        return self._emit_typed_constant(is_true, BOOL)._replace(integer_range=CONDITION_RANGE)

    def _emit_conversion(self, value: Value, dtype: DType) -> Value:
        """Return `value` as `dtype`, without a range check."""
        if value.dtype == BOOL and dtype != BOOL:
            value = value._replace(dtype=UINT8)
        if value.dtype == dtype:
            return value
        if value.dtype.kind in "iu" and dtype.kind in "iu" and value.dtype.itemsize == dtype.itemsize:
            return value._replace(dtype=dtype)
        number = self._builder.get_constant(value)
        if number is not None and value.dtype == OBJECT and dtype.kind in "iu":
            value = self._emit_typed_constant(number % 2**64, np.dtype(np.uint64))
        return self._builder.add_instruction(convert_block, [value], dtype)

    def _emit_call(self, function: InstructionFunction, operands: Sequence[Value], dtype: DType) -> Value:
        """Return the result of `function`, with it and all `operands` as `dtype`."""
        converted_operands = [self._emit_conversion(operand, dtype) for operand in operands]
        return self._builder.add_instruction(function, converted_operands, dtype)

    def _emit_test(self, function: InstructionFunction, operands: Sequence[Value], operand_dtype: DType) -> Value:
        """Return the condition that `function` computes from `operands`, converted to `operand_dtype`."""
        converted_operands = [self._emit_conversion(operand, operand_dtype) for operand in operands]
        return self._builder.add_instruction(function, converted_operands, BOOL)._replace(integer_range=CONDITION_RANGE)

    def _emit_constant_comparison(self, symbol: str, value: Value, number: int | float) -> Value:
        """Return the condition `value symbol number`, by comparing with a neighbor of `number` in the same dtype."""
        value, below, above = self._bracket_number(value, number)
        if symbol in ("==", "!="):
            neighbor = below if below == above else None
        else:
            neighbor = below if symbol in (">", "<=") else above
        if neighbor is None:  # every element then gives the same result
            return self._emit_boolean(symbol == "!=" or (symbol in ("<", ">") and not math.isnan(number)))
        operands = (value, self._emit_typed_constant(neighbor, value.dtype))
        return self._emit_test(_COMPARISON_UFUNCS[symbol], operands, value.dtype)

    def _bracket_number(
        self, value: Value, number: int | float
    ) -> tuple[Value, int | float | None, int | float | None]:
        """Return `value` in the dtype in which to compare it with `number`, and the neighbors of `number` there.

        The neighbors are the largest element that is at most `number` and the smallest that is at least `number`.
        Each is None if there is no such element.
        """
        integer_range = value.integer_range
        if integer_range and not isinstance(number, int) and not self._is_exact_in(value, FLOAT64):
            value, integer_range = self._emit_conversion(value, FLOAT64), None
        if math.isnan(number):
            return value, None, None
        if integer_range:
            low, high = integer_range
            below = math.floor(min(number, high)) if number >= low else None
            above = math.ceil(max(number, low)) if number <= high else None
            return self._emit_conversion(value, UINT8) if value.dtype == BOOL else value, below, above
        nearest = value.dtype.type(float(number))
        below_float, above_float = (
            float(np.nextafter(nearest, limit) if is_beyond(float(nearest), float(number)) else nearest)
            for is_beyond, limit in ((operator.gt, -math.inf), (operator.lt, math.inf))
        )
        return value, below_float, above_float

    def _emit_blend(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        """Select by the boolean `condition` between two values of one dtype, and keep the range of `if_true`.

        Integer arithmetic on their bits has no branches, so it is up to 10 times faster than `np.where`.
        """
        dtype = if_true.dtype
        if dtype == OBJECT:
            result = self._builder.add_instruction(instructions.select_objects, (condition, if_true, if_false), dtype)
            return if_true._replace(buffer_id=result.buffer_id)
        bits_dtype = np.dtype(f"u{dtype.itemsize}")
        true_bits, false_bits = (Value(choice.buffer_id, bits_dtype) for choice in (if_true, if_false))
        if self._is_zero_bits(if_false):
            result = self._emit_call(np.multiply, (true_bits, condition), bits_dtype)
        else:
            difference = self._emit_call(np.bitwise_xor, (true_bits, false_bits), bits_dtype)
            selected_difference = self._emit_call(np.multiply, (difference, condition), bits_dtype)
            result = self._emit_call(np.bitwise_xor, (selected_difference, false_bits), bits_dtype)
        return if_true._replace(buffer_id=result.buffer_id)

    def _is_zero_bits(self, value: Value) -> bool:
        number = self._builder.get_constant(value)
        return number == 0 and math.copysign(1, number) > 0

    def _record_nan_ambiguity(self, operands: Sequence[Value]) -> None:
        """Set `has_ambiguous_nans` if two distinct `operands` of one instruction may be NaN."""
        numbers = [self._builder.get_constant(operand) for operand in set(operands) if operand.integer_range is None]
        self.has_ambiguous_nans |= sum(number is None or math.isnan(number) for number in numbers) > 1

    def _choose_common_dtype(self, values: Sequence[Value]) -> DType:
        """Return an integer dtype that holds all `values` if they are integers, and otherwise a float dtype."""
        ranges = [value.integer_range for value in values if value.integer_range]
        if len(ranges) < len(values):
            return self._choose_float_dtype(values)
        union = IntegerRange(min(low for low, _ in ranges), max(high for _, high in ranges))
        return _find_integer_dtype(
            union, [value.dtype for value in values if self._builder.get_constant(value) is None]
        )

    def _choose_float_dtype(self, values: Sequence[Value]) -> DType:
        """Return float32 if it holds all `values` exactly, and otherwise float64."""
        return FLOAT32 if all(self._is_exact_in(value, FLOAT32) for value in values) else FLOAT64

    def _is_exact_in(self, value: Value, float_dtype: DType) -> bool:
        number = self._builder.get_constant(value)
        if number is not None:
            return math.isnan(number) or float(float_dtype.type(float(number))) == number
        if value.integer_range:
            return max(map(abs, value.integer_range)) <= 1 << (np.finfo(float_dtype).nmant + 1)
        return value.dtype.itemsize <= float_dtype.itemsize


def _find_integer_dtype(integer_range: IntegerRange, preferred_dtypes: Sequence[DType] = ()) -> DType:
    dtype = integer_range.find_dtype(preferred_dtypes)
    return OBJECT if dtype is None else dtype


def _may_overflow(value: Value, dtype: DType) -> bool:
    """Return whether `value` may have an element that is outside the range of `dtype`."""
    if value.integer_range is None:
        return dtype.kind != "f" or dtype.itemsize < value.dtype.itemsize
    if dtype.kind == "f":
        return max(map(abs, value.integer_range)) > float(np.finfo(dtype).max)
    low, high = get_integer_limits(dtype)
    return value.integer_range.low < low or value.integer_range.high > high
