"""Evaluates the expressions of `calc`: `compiler` lowers one to a `program` of NumPy calls, which `blocks` runs."""

from poolcli.model.expression_types import Operand, infer_exact_dtype, infer_result_dtype
from poolcli.operations.expression.evaluator import ExpressionEvaluator

__all__ = ["ExpressionEvaluator", "Operand", "infer_exact_dtype", "infer_result_dtype"]
