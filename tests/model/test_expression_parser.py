"""The parser of expressions, and the queries on its nodes."""

import pickle
import random
import re
import warnings

import pytest

from poolcli.errors import UsageError
from poolcli.options.expression import (
    Aggregate,
    Call,
    Comparison,
    Constant,
    Variable,
    list_variable_names,
    parse_expression,
    selects_from,
    validate_variable_name,
)
from tests.support.expressions import make_random_expression
from tests.support.settings import SEED_COUNT

NAMES = ("x", "mask")
X = Variable("x")
FUZZ_FRAGMENTS = (
    *"x1(),[]+-*/%<>=!&|~^.:;#@'\"\\{}$`_ej \n\t\0²\u2212\ud800",
    *("**", "//", "mean(", "isin(", "percentile(", "lambda", " if ", " for ", "await ", "not ", "1e999", "0x1", "..."),
)


def parse_root(text):
    return parse_expression(text, NAMES).root


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x ** 2", Call("negative", (Call("**", (X, Constant(2))),))),
        ("0 < x <= 5.", Comparison(("<", "<="), (Constant(0), X, Constant(5.0)))),
        ("isin(x, (1, -2.5))", Call("isin", (X, Constant(1), Constant(-2.5)))),
        ("percentile(x, 99.5)", Aggregate("percentile", X, 99.5)),
        ("2**64 - 1", Constant(2**64 - 1)),
        ("2**-1", Call("**", (Constant(2), Constant(-1)))),
        ("1 // 0", Call("//", (Constant(1), Constant(0)))),
        ("+nan", Constant(float("nan"))),
        ("1_000", Constant(1000)),
        (" \n\tx\r\n  * .5e+1 \n", Call("*", (X, Constant(5.0)))),
    ],
)
def test_parse_valid_text_gives_nodes(text, expected):
    assert parse_root(text) == expected


def test_constants_of_different_type_or_sign_are_unequal():
    assert len({Constant(0), Constant(0.0), Constant(-0.0)}) == 3


@pytest.mark.parametrize(
    ("text", "position", "fragment"),
    [
        ("x * maks", 5, "'maks' is an unknown name (did you mean mask?); the names are x, mask, pi"),
        ("  \n X + 1", 5, "did you mean x?"),
        ("1 + sqr(x)", 5, "'sqr' is an unknown function (did you mean sqrt?)"),
        ("median(x)", 1, "write percentile(x, 50)"),
        ("input - x", 1, "'input' is defined only in a later step"),
        ("x - mean", 5, "'mean' is a function; write mean(x)"),
        ("x(x + 1)", 1, "'x' is not a function"),
        ("(x + 1)(x + 2)", 2, "write a product with *"),
        ("2x", 1, "'2x' is not a decimal number"),
        ("1j", 1, "'1j' is not a decimal number"),
        ("x + 007", 5, "leading zero"),
        ("clip(x, 0)", 1, "has 2 arguments, expected 3; write clip(x, low, high)"),
        ("clip(x, 5, 1)", 1, "lower bound 5 above the upper bound 1"),
        ("max(x, 0)", 1, "maximum(a, b) for each voxel"),
        ("minimum(x)", 1, "min(x) for the whole volume"),
        ("x > 1 and x < 5", 7, "'and' is not supported; write &"),
        ("x < 1 || x > 5", 7, "write |"),
        ("not x", 1, "write ~"),
        ("x ^ 2", 3, "write **"),
        ("x = 1", 3, "write =="),
        ("x in [1]", 3, "write isin"),
        ("1 if x else 0", 3, "write where(condition, a, b)"),
        ("x > 1 & x < 5", 5, "'1 & x' would be evaluated before the comparison"),
        ("(x > 1) | x < 5", 1, "put each comparison in parentheses"),
        ("~x > 1", 1, "put each comparison in parentheses"),
        ("x & 4", 5, "'4' is a number, but & takes conditions"),
        ("~(x + 1)", 3, "'x + 1' is a number"),
        ("x.mean()", 2, "no attributes"),
        ("x[0]", 1, "no subscripts"),
        ("'x > 1'", 1, "no strings"),
        ("lambda: 1", 1, "'lambda' is not part of the expression language"),
        ("x # comment", 3, "'#' is not part"),
        ("percentile(x, q=5)", 16, "keyword arguments"),
        ("abs(x, **x)", 1, "keyword arguments"),
        ("abs(*x)", 5, "'*x' is not part"),
        ("x > 0,5", 1, "write decimals with a point"),
        ("percentile(x, 101)", 15, "'101' is not a number from 0 to 100"),
        ("percentile(x, nan)", 15, "from 0 to 100"),
        ("isin(x, 1)", 9, "write isin(x, [1, 2, 3])"),
        ("isin(x, [1, x])", 13, "'x' is not a number"),
        ("isin(x, [nan])", 10, "isnan(x)"),
        ("x + 1e999", 5, "exceeds the range of float64"),
        pytest.param("9" * 5000, 1, "exceeds the range of float64", id="long literal"),
        ("x + 9**9**9", 5, "'9**9**9' exceeds the range of float64"),
        ("10**300 * 10**300", 1, "exceeds the range of float64"),
        ("x\0", 2, r"'\x00'"),
        ("x \N{MINUS SIGN} 1", 3, "(U+2212) is not an ASCII character"),
        ("abs(x", 4, "'(' is never closed"),
        ("x)", 2, "')' has no matching '('"),
        ("x + ", 3, "ends the expression too early"),
        ("x + * 2", 5, "invalid syntax"),
        ("x 2", 3, "invalid syntax"),
        pytest.param("x" + " " * 10_000, 10_001, "maximum length of 10000", id="too long"),
        pytest.param("(" * 300 + "x" + ")" * 300, 101, "maximum depth of 100", id="deep parentheses"),
        pytest.param("x" + "+x" * 4000, 1, "maximum depth of 100", id="long sum"),
        pytest.param("-" * 9000 + "x", 1, "maximum depth of 100", id="parser stack overflow"),
    ],
)
def test_parse_invalid_text_names_position_and_cause(text, position, fragment):
    with pytest.raises(UsageError) as raised:
        parse_root(text)
    message = str(raised.value)
    assert f"at character {position}: " in message
    assert fragment in message
    assert message.isprintable() and len(message) < 400


@pytest.mark.parametrize("text", ["", " \n"])
def test_parse_blank_text_raises(text):
    with pytest.raises(UsageError, match="the expression is empty"):
        parse_root(text)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 4))
def test_parse_mutated_text_succeeds_or_raises_usage_error(seed):
    rng = random.Random(seed)
    for _ in range(500):
        characters = list(make_random_expression(rng, NAMES, rng.randint(0, 2)))
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(characters) + 1)
            characters[index : index + rng.randint(0, 2)] = rng.choices(FUZZ_FRAGMENTS, k=rng.randint(0, 2))
        text = "".join(characters)
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            try:
                expression = parse_expression(text, NAMES)
            except UsageError as error:
                assert str(error).isprintable()
                if text.strip():
                    assert 1 <= int(re.search(r", at character (\d+): ", str(error))[1]) <= len(text), text
            else:
                assert hash(pickle.loads(pickle.dumps(expression))) == hash(expression)
        assert caught_warnings == [], text


def test_list_aggregate_levels_gives_distinct_calls_innermost_first():
    expression = parse_expression("std(x - mean(x)) + mean(x) + max(x / std(x - mean(x))) + sum(mask)", NAMES)
    expected_texts = [["mean(x)", "sum(mask)"], ["std(x - mean(x))"], ["max(x / std(x - mean(x)))"]]
    assert expression.list_aggregate_levels() == [list(map(parse_root, texts)) for texts in expected_texts]
    assert parse_expression("x", NAMES).list_aggregate_levels() == []


def test_list_variable_names_omits_names_inside_aggregates():
    assert list_variable_names(parse_root("0 < x / sum(mask)")) == {"x"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x", True),
        ("where(mask * 2 > 1, clip(x, 0, 5), max(x))", True),
        ("maximum(x, mask)", False),
        ("where(x > 3, 1, 0)", False),
        ("where(x > 3, x, mean(x))", False),
        ("x + 0", False),
    ],
)
def test_selects_from_is_true_only_for_selections(text, expected):
    assert selects_from(parse_root(text), "x") == expected


@pytest.mark.parametrize("name", ["", "1a", "a-b", "é", "x", "input", "pi", "mean", "where", "if", "True"])
def test_validate_variable_name_invalid_or_reserved_raises(name):
    with pytest.raises(UsageError, match="--var"):
        validate_variable_name(name)


@pytest.mark.parametrize("name", ["a", "T1", "brain_mask", "e", "match", "median"])
def test_validate_variable_name_accepts_names_that_parse(name):
    validate_variable_name(name)
    assert parse_expression(name, [name]).root == Variable(name)
