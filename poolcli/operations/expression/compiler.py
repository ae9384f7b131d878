"""Compiles an expression, with the values of its aggregates, into a program."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from poolcli.model.boxes import Array, DType
from poolcli.model.expression_types import IntegerRange, Operand
from poolcli.operations.expression import instructions
from poolcli.operations.expression.blocks import run_in_blocks
from poolcli.operations.expression.emitter import BOOL, FLOAT64, MULTIPLIED_EXPONENTS, InstructionEmitter
from poolcli.operations.expression.program import Program, ProgramBuilder, Value
from poolcli.options.expression import (
    LOGICAL_OPERATORS,
    Aggregate,
    Call,
    Comparison,
    Constant,
    Node,
    Variable,
    list_variable_names,
)

_MAX_CACHED_PROGRAMS = 16
_MAX_TABULATED_ITEM_SIZE = 2  # bytes of the variable whose stored values index a lookup table
_SLOW_FUNCTIONS = frozenset(("exp", "log", "sin", "cos", "arctan2", "**", "//", "%"))  # slower than a lookup
_MAX_FAST_MEMBER_COUNT = 16  # `isin` with more members is slower than a lookup


class ProgramSpec(NamedTuple):
    """Everything that determines a program. Its inputs are the `operands`, and then a boolean mask if `fill` is set."""

    node: Node
    operands: tuple[tuple[str, Operand], ...]  # by name, in native byte order
    aggregate_values: tuple[tuple[Aggregate, Constant], ...]
    output_dtype: DType
    fill: Constant | None  # the output where the mask is false


@lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
def compile_program(spec: ProgramSpec) -> Program:
    """Return the program for `spec`."""
    builder = ProgramBuilder()
    emitter = InstructionEmitter(builder)
    stored_values = {name: builder.add_input(operand.dtype) for name, operand in spec.operands}
    is_valid = None if spec.fill is None else emitter.emit_decoding(builder.add_input(BOOL), Operand(BOOL))
    with np.errstate(all="ignore"):
        if _is_lookup_faster(spec):
            (stored,) = stored_values.values()
            value = emitter.emit_lookup(stored, *_tabulate_node(spec))
        else:
            rounded_dtype = spec.output_dtype if is_valid is None else FLOAT64
            value = _NodeLowering(emitter, stored_values, spec).lower_node(spec.node, rounded_dtype)
        result = emitter.emit_output(value, spec.output_dtype, is_valid, spec.fill.value if spec.fill else 0)
    needs_canonical_nans = emitter.has_ambiguous_nans and spec.output_dtype.kind == "f"
    return builder.build_program(result, instructions.canonicalize_nans if needs_canonical_nans else None)


def _is_lookup_faster(spec: ProgramSpec) -> bool:
    """Return whether `spec` applies a slow function to a single variable with few enough values for a table."""
    item_sizes = [operand.dtype.itemsize for _, operand in spec.operands]
    return len(item_sizes) == 1 and item_sizes[0] <= _MAX_TABULATED_ITEM_SIZE and _has_slow_function(spec.node)


def _has_slow_function(node: Node) -> bool:
    match node:
        case Call("**", (base, Constant(value=exponent))) if exponent in MULTIPLIED_EXPONENTS:
            return _has_slow_function(base)
        case Call("isin", (tested, *members)):
            return len(members) > _MAX_FAST_MEMBER_COUNT or _has_slow_function(tested)
        case Call(function) if function in _SLOW_FUNCTIONS and list_variable_names(node):
            return True
        case Call() | Comparison():
            return any(map(_has_slow_function, node.arguments))
    return False


def _tabulate_node(spec: ProgramSpec) -> tuple[Array, IntegerRange | None]:
    """Return the unrounded result of `spec` for each bit pattern of its only variable, and its range if it has one."""
    ((name, operand),) = spec.operands
    builder = ProgramBuilder()
    lowering = _NodeLowering(InstructionEmitter(builder), {name: builder.add_input(operand.dtype)}, spec)
    value = lowering.lower_node(spec.node)
    item_size = operand.dtype.itemsize
    stored = np.arange(256**item_size, dtype=f"u{item_size}").view(operand.dtype)
    table = np.empty(len(stored), value.dtype)
    run_in_blocks(builder.build_program(value), [stored, table], thread_count=1)
    return table, value.integer_range


class _NodeLowering:
    """Emits the instructions of the nodes in `spec`, whose variables have `stored_values`."""

    def __init__(self, emitter: InstructionEmitter, stored_values: Mapping[str, Value], spec: ProgramSpec) -> None:
        self._emitter = emitter
        self._stored_values = stored_values
        self._operands = dict(spec.operands)
        self._aggregate_values = dict(spec.aggregate_values)

    def lower_node(self, node: Node, rounded_dtype: DType = FLOAT64) -> Value:
        """Return the value of `node`. A float may already be rounded to `rounded_dtype`."""
        match node:
            case Constant():
                return self._emitter.emit_constant(node.value)
            case Variable():
                return self._emitter.emit_decoding(self._stored_values[node.name], self._operands[node.name])
            case Aggregate():
                return self.lower_node(self._aggregate_values[node])
            case Comparison():
                return self._lower_comparison(node)
            case Call():
                return self._lower_call(node, rounded_dtype)

    def _lower_comparison(self, comparison: Comparison) -> Value:
        result = None
        value_pairs = pairwise(map(self.lower_node, comparison.arguments))
        for symbol, (left, right) in zip(comparison.operators, value_pairs, strict=True):
            condition = self._emitter.emit_comparison(symbol, left, right)
            result = condition if result is None else self._emitter.emit_logic("&", (result, condition))
        assert result is not None
        return result

    def _lower_call(self, call: Call, rounded_dtype: DType) -> Value:
        emitter = self._emitter
        if call.function == "isin":
            members = [member.value for member in call.arguments[1:] if isinstance(member, Constant)]
            return emitter.emit_membership_test(self.lower_node(call.arguments[0]), members)
        values = [self.lower_node(argument) for argument in call.arguments]
        match call.function:
            case "where":
                return emitter.emit_selection(*values)
            case "clip":
                return emitter.emit_clip(*values)
            case "minimum" | "maximum":
                return emitter.emit_extremum(call.function, *values)
            case "**":
                return emitter.emit_power(*values)
            case "isnan":
                return emitter.emit_nan_test(*values)
            case symbol if symbol in LOGICAL_OPERATORS:
                return emitter.emit_logic(symbol, values)
            case _:
                return emitter.emit_arithmetic(call.function, values, rounded_dtype)
