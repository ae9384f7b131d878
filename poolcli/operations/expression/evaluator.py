"""Evaluates an expression on arrays, given the values of its aggregates."""

import math
from collections.abc import Mapping

from poolcli.model.boxes import Array, DType
from poolcli.model.expression_types import Operand, has_integer_values
from poolcli.operations.expression.blocks import SCRATCH_BYTES, run_in_blocks
from poolcli.operations.expression.compiler import ProgramSpec, compile_program
from poolcli.options.expression import Aggregate, Constant, Node, iter_leaves, list_variable_names


class ExpressionEvaluator:
    """Computes `node`, whose variables have the types in `operands`, as `output_dtype`. Threads can share it."""

    scratch_bytes = SCRATCH_BYTES  # the working memory of each thread

    def __init__(self, node: Node, operands: Mapping[str, Operand], output_dtype: DType) -> None:
        self._node = node
        self._operands = tuple(
            (name, operands[name]._replace(dtype=operands[name].dtype.newbyteorder("=")))
            for name in sorted(list_variable_names(node))
        )
        self._output_dtype = output_dtype.newbyteorder("=")
        self._is_integer_by_aggregate = {
            leaf: has_integer_values(leaf, operands) for leaf in iter_leaves(node) if isinstance(leaf, Aggregate)
        }

    def load_kernels(self) -> None:
        """Do nothing, since programs call only NumPy."""

    def evaluate(
        self,
        arrays: Mapping[str, Array],
        aggregate_values: Mapping[Aggregate, int | float],
        out: Array,
        is_valid: Array | None = None,
        fill: int | float = 0,
        thread_count: int = 1,
    ) -> None:
        """Write the result to `out`, on up to `thread_count` threads. Raise PoolError if a value does not fit.

        `arrays` has the stored values of each variable. They and `is_valid` broadcast to `out`. Where `is_valid` is
        False, `out` gets `fill`, which its dtype must hold.
        """
        if not out.size:
            return
        constants = tuple(
            (aggregate, _make_aggregate_constant(aggregate_values[aggregate], is_integer))
            for aggregate, is_integer in self._is_integer_by_aggregate.items()
        )
        fill_constant = None if is_valid is None else Constant(fill)
        program = compile_program(ProgramSpec(self._node, self._operands, constants, self._output_dtype, fill_constant))
        inputs = [arrays[name] for name, _ in self._operands]
        run_in_blocks(program, [*inputs, out] if is_valid is None else [*inputs, is_valid, out], thread_count)


def _make_aggregate_constant(value: int | float, is_integer: bool) -> Constant:
    """Return `value` with the type that inference gave its aggregate. The extremum of no integers may be NaN."""
    return Constant(int(value) if is_integer and math.isfinite(value) else float(value))
