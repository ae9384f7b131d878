"""Random expressions, and a naive reference that evaluates their text for one voxel in Python integers and floats."""

import ast
import math
import operator
from itertools import pairwise

import numpy as np

COMPARISONS = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
BINARY_UFUNCS = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.remainder,
    ast.Pow: np.float_power,
}
UNARY_FUNCTION_NAMES = ("abs", "sqrt", "exp", "log", "sin", "cos", "floor", "round")
CONSTANTS = (
    *("0", "1", "2", "3", "4", "-1", "-7", "100", "127", "255", "256", "-200", "300", "65535", "16777217"),
    *("9007199254740993", "9223372036854775807", "-9223372036854775808", "18446744073709551615"),
    *("0.5", "-2.5", "0.1", "2.0", "254.5", "1e30", "1e39", "-1e300", "1e-50", "pi", "nan", "inf", "-inf"),
)


class UnspecifiedResultError(Exception):
    """The result depends on which of 0.0 and -0.0 is the larger."""


def make_random_expression(rng, names, depth):
    """Return the text of an expression in the variables `names`, with up to `depth` levels of operations."""

    def make_operand():
        if rng.random() < 0.25:
            return f"({rng.choice(CONSTANTS)})"
        return make_random_expression(rng, names, depth - 1)

    if depth <= 0 or rng.random() < 0.1:
        return rng.choice(names)
    first = make_random_expression(rng, names, depth - 1)
    match rng.choice(("binary", "binary", "unary", "arctan2", "condition", "where", "extremum", "clip")):
        case "binary":
            left, right = rng.sample((first, make_operand()), 2)
            return f"({left} {rng.choice(('+', '-', '*', '/', '+', '-', '*', '/', '//', '%', '**'))} {right})"
        case "unary":
            return f"({rng.choice((*UNARY_FUNCTION_NAMES, '-'))}({first}))"
        case "arctan2":
            return f"arctan2({first}, {make_operand()})"
        case "condition":
            return make_random_condition(rng, names, depth)
        case "where":
            condition = make_random_condition(rng, names, depth - 1) if rng.random() < 0.8 else first
            return f"where({condition}, {make_operand()}, {make_operand()})"
        case "extremum":
            return "{}({}, {})".format(rng.choice(("minimum", "maximum")), *rng.sample((first, make_operand()), 2))
    if rng.random() < 0.7:
        return "clip({}, {}, {})".format(first, *sorted(rng.sample(CONSTANTS[:-4], 2), key=ast.literal_eval))
    return "clip({}, {}, {})".format(make_operand(), *rng.sample((first, make_operand()), 2))


def make_random_condition(rng, names, depth):
    """Return the text of a condition in parentheses, as `make_random_expression` does for any expression."""
    first = make_random_expression(rng, names, depth - 1)
    match rng.choice(("comparison", "comparison", "comparison", "isnan", "isin", *(("logic",) * 2 * (depth > 1)))):
        case "isnan":
            return f"isnan({first})"
        case "isin":
            members = rng.choices([text for text in CONSTANTS if text != "nan"], k=rng.choice((1, 3, 70)))
            return f"isin({first}, [{', '.join(members)}])"
        case "logic":
            left, right = (make_random_condition(rng, names, depth - 1) for _ in range(2))
            return f"({left} {rng.choice('&|')} {rng.choice(('', '~'))}{right})"
    candidates = [first, rng.choice(CONSTANTS), make_random_expression(rng, names, depth - 1)]
    operands = rng.sample(candidates, rng.choice((2, 2, 2, 3)))
    links = "".join(f" {rng.choice(('<', '<=', '>', '>=', '==', '!='))} {operand}" for operand in operands[1:])
    return f"({operands[0]}{links})"


def evaluate_syntax(syntax, values):
    """Return the int or float result of the Python syntax tree `syntax`, for the number in `values` of each name."""
    match syntax:
        case ast.Constant():
            return syntax.value
        case ast.Name():
            return {"pi": math.pi, "nan": math.nan, "inf": math.inf, **values}[syntax.id]
        case ast.List():
            return [evaluate_syntax(element, values) for element in syntax.elts]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            return -syntax.operand.value
        case ast.UnaryOp(op=ast.USub()):
            return -float(evaluate_syntax(syntax.operand, values))
        case ast.UnaryOp(op=ast.Invert()):
            return int(not evaluate_syntax(syntax.operand, values))
        case ast.BinOp():
            operands = [evaluate_syntax(side, values) for side in (syntax.left, syntax.right)]
            if isinstance(syntax.op, ast.BitAnd | ast.BitOr):
                return int(all(operands) if isinstance(syntax.op, ast.BitAnd) else any(operands))
            if isinstance(syntax.op, ast.Pow) and not any(map(values.__contains__, _list_names(syntax.right))):
                return _compute_constant_power(*map(float, operands))
            return _apply_ufunc(BINARY_UFUNCS[type(syntax.op)], operands)
        case ast.Compare():
            pairs = pairwise(evaluate_syntax(operand, values) for operand in (syntax.left, *syntax.comparators))
            comparisons = zip(syntax.ops, pairs, strict=True)
            return int(all(COMPARISONS[type(symbol)](*_promote_numbers(pair)) for symbol, pair in comparisons))
    return _apply_function(syntax.func.id, [evaluate_syntax(argument, values) for argument in syntax.args])


def _list_names(syntax):
    return [node.id for node in ast.walk(syntax) if isinstance(node, ast.Name)]


def _compute_constant_power(base, exponent):
    square = base * base
    shortcuts = {0.5: _apply_ufunc(np.sqrt, [base]), 2: square, 3: square * base, 4: square * square}
    return shortcuts.get(exponent, _apply_ufunc(np.float_power, (base, exponent)))


def _promote_numbers(numbers):
    """Return `numbers` unchanged if all are integers, and otherwise as floats."""
    return list(numbers if all(isinstance(number, int) for number in numbers) else map(float, numbers))


def _apply_ufunc(ufunc, numbers):
    """Return the float64 result of `ufunc`. Unlike `math`, NumPy follows IEEE 754 for invalid arguments."""
    with np.errstate(all="ignore"):
        return ufunc(*(np.array([float(number)] * 2) for number in numbers))[0].item()


def _apply_function(name, arguments):
    match name:
        case "where":
            return _promote_numbers(arguments[1:])[0 if arguments[0] else 1]
        case "minimum" | "maximum":
            numbers = _promote_numbers(arguments)
            if len({repr(number) for number in numbers if number == 0}) == 2:
                raise UnspecifiedResultError
            return math.nan if any(map(math.isnan, numbers)) else (min if name == "minimum" else max)(numbers)
        case "clip":
            return _apply_function("minimum", [_apply_function("maximum", arguments[:2]), arguments[2]])
        case "isnan":
            return int(math.isnan(arguments[0]))
        case "isin":
            return int(any(operator.eq(*_promote_numbers((arguments[0], member))) for member in arguments[1]))
    return _apply_ufunc(np.rint if name == "round" else getattr(np, name), arguments)
