"""The expression language of `calc`: its nodes, and the parser that builds them from a whitelist of Python syntax."""

import ast
import keyword
import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from poolcli.errors import Option, UsageError, find_similar_name
from poolcli.options.expression_syntax import DEPTH_CAUSE, MAX_DEPTH, ExpressionSource

NAMED_CONSTANTS = {"pi": math.pi, "nan": math.nan, "inf": math.inf}
# The parameters of each function, by its name.
VOXEL_FUNCTIONS = {
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "sin", "cos"), ("x",)),
    "arctan2": ("y", "x"),
    **dict.fromkeys(("floor", "round"), ("x",)),
    **dict.fromkeys(("minimum", "maximum"), ("a", "b")),
    "clip": ("x", "low", "high"),
    "where": ("condition", "a", "b"),
    "isnan": ("x",),
    "isin": ("x", "[1, 2, 3]"),
}
AGGREGATE_FUNCTIONS = {**dict.fromkeys(("mean", "std", "min", "max", "sum"), ("x",)), "percentile": ("x", "95")}
LOGICAL_OPERATORS = frozenset(("&", "|", "~"))
SELECTING_FUNCTIONS = frozenset(("where", "clip", "minimum", "maximum"))
SELECTING_AGGREGATES = frozenset(("min", "max"))

_FUNCTIONS = VOXEL_FUNCTIONS | AGGREGATE_FUNCTIONS
_BINARY_OPERATORS: dict[type[ast.operator], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
}
_COMPARISON_OPERATORS: dict[type[ast.cmpop], str] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_INTEGER_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
# What to write in place of the names that other tools have.
_FUNCTION_REPLACEMENTS = {
    "median": "percentile(x, 50)",
    "avg": "mean(x)",
    "var": "std(x) ** 2",
    "ceil": "-floor(-x)",
    "tan": "sin(x) / cos(x)",
    "pow": "x ** y",
    "power": "x ** y",
    "ln": "log(x)",
    "log2": "log(x) / log(2)",
    "log10": "log(x) / log(10)",
    "log1p": "log(1 + x)",
    "atan": "arctan2(x, 1)",
    "arctan": "arctan2(x, 1)",
    "isinf": "abs(x) == inf",
    "isfinite": "abs(x) < inf",
    "nan_to_num": "where(isnan(x), 0, x)",
}


@dataclass(frozen=True, slots=True)
class Constant:
    """A number. Constants are equal if their `value` has the same `repr`, so NaN equals NaN, and 1 is not 1.0."""

    value: int | float = field(compare=False)
    _key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_key", repr(self.value))


@dataclass(frozen=True, slots=True)
class Variable:
    """The real value of each voxel of the volume `name`."""

    name: str


@dataclass(frozen=True, slots=True)
class Call:
    """An operator, by its symbol, or a per-voxel function. Unary minus is the function "negative".

    The arguments of `isin` are the tested node and then a Constant for each member.
    """

    function: str
    arguments: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Comparison:
    """A chain of comparisons, with one of `operators` between each two `arguments`. It is true if all of them are."""

    operators: tuple[str, ...]
    arguments: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Aggregate:
    """A `function` of `argument` over the whole volume. `percent`, from 0 to 100, is set for "percentile" only."""

    function: str
    argument: Node
    percent: float | None = None


type Node = Constant | Variable | Call | Comparison | Aggregate


@dataclass(frozen=True, slots=True)
class Expression:
    """A valid expression: its `text` as the user wrote it, and the `root` of its nodes."""

    text: str
    root: Node

    def list_aggregate_levels(self) -> list[list[Aggregate]]:
        """Return the distinct aggregates by level. Those of a level depend only on those of earlier levels."""
        level_numbers: dict[Aggregate, int] = {}

        def count_levels(node: Node) -> int:
            aggregates = [leaf for leaf in iter_leaves(node) if isinstance(leaf, Aggregate)]
            for aggregate in aggregates:
                level_numbers[aggregate] = count_levels(aggregate.argument) + 1
            return max((level_numbers[aggregate] for aggregate in aggregates), default=0)

        levels: list[list[Aggregate]] = [[] for _ in range(count_levels(self.root))]
        for aggregate, level_number in level_numbers.items():
            levels[level_number - 1].append(aggregate)
        return levels


def iter_leaves(node: Node) -> Iterator[Constant | Variable | Aggregate]:
    """Yield the constants, variables and aggregates of `node` from left to right, but not those inside aggregates."""
    if isinstance(node, Call | Comparison):
        for argument in node.arguments:
            yield from iter_leaves(argument)
    else:
        yield node


def list_variable_names(node: Node) -> frozenset[str]:
    """Return the names of the variables that `node` reads for each voxel, outside its aggregates."""
    return frozenset(leaf.name for leaf in iter_leaves(node) if isinstance(leaf, Variable))


def get_selectable_arguments(call: Call) -> tuple[Node, ...]:
    """Return the arguments that can become the result of `call`, which is one of SELECTING_FUNCTIONS."""
    return call.arguments[1:] if call.function == "where" else call.arguments


def selects_from(node: Node, name: str) -> bool:
    """Return whether `node` only selects among the values of the variable `name` and, optionally, constants."""

    def iter_choices(choice: Node) -> Iterator[Node]:
        if isinstance(choice, Call) and choice.function in SELECTING_FUNCTIONS:
            for argument in get_selectable_arguments(choice):
                yield from iter_choices(argument)
        elif isinstance(choice, Aggregate) and choice.function in SELECTING_AGGREGATES:
            yield from iter_choices(choice.argument)
        elif not isinstance(choice, Constant):
            yield choice

    return set(iter_choices(node)) == {Variable(name)}


def is_condition(node: Node) -> bool:
    """Return whether `node` is true or false for each voxel."""
    return isinstance(node, Comparison) or (
        isinstance(node, Call) and node.function in (*LOGICAL_OPERATORS, "isnan", "isin")
    )


def validate_variable_name(name: str) -> None:
    """Raise UsageError unless `name` can be the name of an additional variable."""
    if not (name.isascii() and name.isidentifier()):
        raise UsageError(
            t"{Option('var')} has the invalid name {name!r}; use ASCII letters, digits and _, and start with a letter"
        )
    if name in ("x", "input", *NAMED_CONSTANTS, *_FUNCTIONS) or keyword.iskeyword(name):
        raise UsageError(t"{Option('var')} has the name {name!r}, which is reserved in expressions; choose another")


def parse_expression(text: str, variable_names: Collection[str]) -> Expression:
    """Parse `text`, which may use `variable_names`. Raise UsageError, with the position, if it is invalid."""
    return _parse_with_cache(text, tuple(variable_names))


@lru_cache(maxsize=256)
def _parse_with_cache(text: str, variable_names: tuple[str, ...]) -> Expression:
    source = ExpressionSource(text)
    return Expression(text, _NodeBuilder(source, variable_names).build_node(source.parse_tree()))


class _NodeBuilder:
    """Converts the syntax tree of `source` to nodes. Syntax without a case in `_convert_syntax` is an error."""

    def __init__(self, source: ExpressionSource, variable_names: Collection[str]) -> None:
        self._source = source
        self._variable_names = variable_names
        self._make_error = source.make_node_error
        self._depth = 0

    def build_node(self, syntax: ast.expr) -> Node:
        """Return the node for `syntax`, or raise UsageError."""
        if self._depth > MAX_DEPTH:
            raise self._make_error(syntax, DEPTH_CAUSE)
        self._depth += 1
        node = self._convert_syntax(syntax)
        self._depth -= 1
        return node

    def _convert_syntax(self, syntax: ast.expr) -> Node:
        match syntax:
            case ast.Constant(value=int() | float() as value):
                return Constant(value)
            case ast.Name():
                return self._build_name(syntax)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.build_node(syntax.operand)
            case ast.UnaryOp(op=ast.USub()):
                operand = self.build_node(syntax.operand)
                return Constant(-operand.value) if isinstance(operand, Constant) else Call("negative", (operand,))
            case ast.UnaryOp(op=ast.Invert()):
                return Call("~", (self._build_condition(syntax.operand, "~"),))
            case ast.BinOp() if type(syntax.op) in _BINARY_OPERATORS:
                return self._build_binary_operation(syntax)
            case ast.Compare():
                return self._build_comparison(syntax)
            case ast.Call(func=ast.Name() as function_syntax):
                return self._build_call(syntax, function_syntax)
            case ast.Call():
                raise self._make_error(syntax.func, "is not a function; write a product with *")
            case ast.Subscript():
                raise self._make_error(syntax, "is not supported: an expression has no subscripts")
            case ast.List() | ast.Tuple():
                raise self._make_error(syntax, "is a list, which only isin takes; write decimals with a point")
        raise self._make_error(syntax, "is not part of the expression language")

    def _build_name(self, syntax: ast.Name) -> Node:
        name = syntax.id
        if name in self._variable_names:
            return Variable(name)
        if name in NAMED_CONSTANTS:
            return Constant(NAMED_CONSTANTS[name])
        if name in _FUNCTIONS:
            raise self._make_error(syntax, f"is a function; write {_format_signature(name)}")
        if name == "input":
            raise self._make_error(
                syntax,
                "is defined only in a later step of a chain, while the grid is unchanged; this step's input is x",
            )
        known_names = [*self._variable_names, *NAMED_CONSTANTS]
        suggestion = _suggest_name(name, known_names)
        raise self._make_error(syntax, f"is an unknown name{suggestion}; the names are {', '.join(known_names)}")

    def _build_binary_operation(self, syntax: ast.BinOp) -> Node:
        symbol = _BINARY_OPERATORS[type(syntax.op)]
        if symbol in LOGICAL_OPERATORS:
            return Call(symbol, tuple(self._build_condition(side, symbol) for side in (syntax.left, syntax.right)))
        left, right = self.build_node(syntax.left), self.build_node(syntax.right)
        if isinstance(left, Constant) and isinstance(right, Constant):
            try:
                if (value := _fold_integers(symbol, left.value, right.value)) is not None:
                    return Constant(value)
            except OverflowError:
                raise self._make_error(syntax, "exceeds the range of float64; write inf for infinity") from None
        return Call(symbol, (left, right))

    def _build_condition(self, syntax: ast.expr, symbol: str) -> Node:
        """Return the node for `syntax`, an operand of the logical operator `symbol`."""
        node = self.build_node(syntax)
        if isinstance(node, Constant) or _is_arithmetic(node):
            raise self._make_error(
                syntax,
                f"is a number, but {symbol} takes conditions and is not bitwise; write a comparison in parentheses, "
                "such as (x != 0), or (x // 4 % 2 == 1) to test a bit",
            )
        return node

    def _build_comparison(self, syntax: ast.Compare) -> Node:
        arguments = (syntax.left, *syntax.comparators)
        for argument in arguments:
            is_logical = isinstance(getattr(argument, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)
            if is_logical and not self._source.is_parenthesized(argument):
                raise self._make_error(
                    argument,
                    "would be evaluated before the comparison; put each comparison in parentheses, "
                    "as in (x > 1) & ~(x > 5)",
                )
        operators = tuple(_COMPARISON_OPERATORS[type(comparison)] for comparison in syntax.ops)
        return Comparison(operators, tuple(map(self.build_node, arguments)))

    def _build_call(self, syntax: ast.Call, function_syntax: ast.Name) -> Node:
        name = function_syntax.id
        if name not in _FUNCTIONS:
            raise self._make_error(function_syntax, self._describe_unknown_function(name))
        self._validate_argument_count(syntax, name)
        first_argument = self.build_node(syntax.args[0])
        if name == "isin":
            return Call(name, (first_argument, *self._build_members(syntax.args[1])))
        if name == "percentile":
            return Aggregate(name, first_argument, self._build_percent(syntax.args[1]))
        if name in AGGREGATE_FUNCTIONS:
            return Aggregate(name, first_argument)
        arguments = (first_argument, *map(self.build_node, syntax.args[1:]))
        match name, arguments:
            case "clip", (_, Constant(value=low), Constant(value=high)) if low > high:
                raise self._make_error(syntax, f"has the lower bound {low} above the upper bound {high}; swap them")
        return Call(name, arguments)

    def _describe_unknown_function(self, name: str) -> str:
        if name in self._variable_names or name in NAMED_CONSTANTS:
            return "is not a function; write a product with *"
        if name in _FUNCTION_REPLACEMENTS:
            return f"is an unknown function; write {_FUNCTION_REPLACEMENTS[name]}"
        return f"is an unknown function{_suggest_name(name, _FUNCTIONS)}; the functions are {', '.join(_FUNCTIONS)}"

    def _validate_argument_count(self, syntax: ast.Call, name: str) -> None:
        if syntax.keywords:
            raise self._make_error(syntax, f"has keyword arguments; write {_format_signature(name)}")
        argument_count = len(syntax.args)
        if argument_count == len(_FUNCTIONS[name]):
            return
        remedy = f"write {_format_signature(name)}"
        if name in SELECTING_AGGREGATES:
            remedy += f" for the whole volume, or {name}imum(a, b) for each voxel"
        elif name in ("minimum", "maximum"):
            remedy += f" for each voxel, or {name[:3]}(x) for the whole volume"
        plural_suffix = "" if argument_count == 1 else "s"
        raise self._make_error(
            syntax, f"has {argument_count} argument{plural_suffix}, expected {len(_FUNCTIONS[name])}; {remedy}"
        )

    def _build_members(self, syntax: ast.expr) -> Iterator[Constant]:
        """Yield the members in `syntax`, the second argument of `isin`."""
        if not isinstance(syntax, ast.List | ast.Tuple) or not syntax.elts:
            raise self._make_error(syntax, f"is not a list of one or more numbers; write {_format_signature('isin')}")
        for element in syntax.elts:
            member = self.build_node(element)
            if not isinstance(member, Constant):
                raise self._make_error(element, f"is not a number; write {_format_signature('isin')}")
            if math.isnan(member.value):
                raise self._make_error(element, "equals no value; test for it with isnan(x)")
            yield member

    def _build_percent(self, syntax: ast.expr) -> float:
        """Return the value of `syntax`, the second argument of `percentile`."""
        percent = self.build_node(syntax)
        if not isinstance(percent, Constant) or not 0 <= percent.value <= 100:
            raise self._make_error(syntax, f"is not a number from 0 to 100; write {_format_signature('percentile')}")
        return float(percent.value)


def _is_arithmetic(node: Node) -> bool:
    """Return whether `node` is computed in floating point, whatever the types of its variables."""
    if isinstance(node, Aggregate):
        return node.function not in SELECTING_AGGREGATES
    return isinstance(node, Call) and node.function not in {*LOGICAL_OPERATORS, *SELECTING_FUNCTIONS, "isnan", "isin"}


def _fold_integers(symbol: str, left: int | float, right: int | float) -> int | None:
    """Return the exact result of the operator `symbol` if it and both operands are integers, and otherwise None.

    So `2**16 - 1` is the same as its literal. Raise OverflowError if the result exceeds the range of float64.
    """
    if not (isinstance(left, int) and isinstance(right, int)) or symbol not in _INTEGER_OPERATIONS:
        return None
    if (symbol in ("//", "%") and right == 0) or (symbol == "**" and right < 0):
        return None
    if symbol == "**":
        math.pow(left, right)  # raises OverflowError before a huge power is computed
    result = _INTEGER_OPERATIONS[symbol](left, right)
    if abs(result) > sys.float_info.max:
        raise OverflowError
    return result


def _format_signature(function_name: str) -> str:
    return f"{function_name}({', '.join(_FUNCTIONS[function_name])})"


def _suggest_name(name: str, known_names: Collection[str]) -> str:
    """Return a parenthesis that suggests the one of `known_names` that resembles `name`, or "" if none does."""
    similar_name = find_similar_name(name, known_names)
    return f" (did you mean {similar_name}?)" if similar_name else ""
