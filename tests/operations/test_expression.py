"""The type rules and the evaluator of expressions."""

import ast
import math
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from poolcli.errors import PoolError, UsageError
from poolcli.model.volume import Scaling
from poolcli.operations.expression import ExpressionEvaluator, Operand, blocks, infer_exact_dtype, infer_result_dtype
from poolcli.options.expression import parse_expression
from poolcli.options.expression_syntax import MAX_DEPTH
from tests.support.expressions import UnspecifiedResultError, evaluate_syntax, make_random_expression
from tests.support.settings import SEED_COUNT

DTYPES = ("?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")
SCALINGS = (Scaling(1.0, -1024.0), Scaling(-3.0, 7.0), Scaling(0.25, 0.0), Scaling(1.5, -0.1))
SPECIAL_FLOATS = (
    0.0,
    -0.0,
    0.5,
    -2.5,
    0.1,
    1.0,
    2.0,
    254.5,
    255.5,
    1e30,
    3e38,
    1e300,
    np.nan,
    -np.nan,
    np.inf,
    -np.inf,
)


def make_random_array(rng, dtype, length):
    """Return `length` values of `dtype`, among which its limits and the constants of random expressions are common."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            numbers = [rng.choice((rng.choice(SPECIAL_FLOATS), rng.gauss(0, 100))) for _ in range(length)]
            return np.array(numbers).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    special_integers = (low, high, high - 1, 0, 1, 2, 3, -1, 100, 255, 256, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1)
    numbers = [rng.choice((rng.choice(special_integers), rng.randint(low, high))) for _ in range(length)]
    return np.array([min(max(number, low), high) for number in numbers], dtype)


def make_random_operands(rng):
    operands = {}
    for name in rng.choice(("x", "xy", "xyz")):
        dtype = np.dtype(rng.choice(DTYPES))
        operands[name] = Operand(dtype, rng.choice(SCALINGS) if dtype.itemsize < 8 and rng.random() < 0.2 else None)
    return operands


def decode_value(stored, scaling):
    """Return the real value of the NumPy scalar `stored`, as an int if its type and `scaling` make it one."""
    slope, intercept = scaling or (1.0, 0.0)
    if stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer():
        return int(stored) * int(slope) + int(intercept)
    return float(stored) * slope + intercept if scaling else float(stored)


def round_to_dtype(number, dtype):
    """Return `number` rounded to `dtype`, or None if it does not fit."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = np.array(number).astype(dtype).item()
        return None if math.isinf(rounded) and math.isfinite(number) else rounded
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return round(number) if math.isfinite(number) and low <= round(number) <= high else None


def compute_reference(text, arrays, operands):
    """Return the unrounded result of the expression `text` for each element of the one-dimensional `arrays`."""
    syntax = ast.parse(text, mode="eval").body
    columns = [[decode_value(stored, operands[name].scaling) for stored in array] for name, array in arrays.items()]
    return [evaluate_syntax(syntax, dict(zip(arrays, row, strict=True))) for row in zip(*columns, strict=True)]


def evaluate_text(text, arrays, dtype=None, aggregate_values=(), **keywords):
    """Return the result of `text` on the unscaled `arrays`, with `aggregate_values` in the order of their levels."""
    expression = parse_expression(text, arrays)
    operands = {name: Operand(array.dtype) for name, array in arrays.items()}
    dtype = infer_result_dtype(expression.root, operands) if dtype is None else np.dtype(dtype)
    aggregates = [aggregate for level in expression.list_aggregate_levels() for aggregate in level]
    out = np.empty(np.broadcast_shapes(*(array.shape for array in arrays.values())), dtype)
    evaluator = ExpressionEvaluator(expression.root, operands, dtype)
    evaluator.evaluate(arrays, dict(zip(aggregates, aggregate_values, strict=True)), out, **keywords)
    return out


def copy_to_random_layout(rng, array):
    """Return a copy of `array` with a random memory order, strides, alignment and byte order."""
    order = rng.sample(range(array.ndim), array.ndim)
    steps = [rng.choice((1, 1, 1, -1, 2)) for _ in order]
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    dtype = array.dtype.newbyteorder(rng.choice("==S"))
    offset = rng.choice((0, 0, 1, dtype.itemsize))
    storage = np.ndarray(shape, dtype, np.zeros(math.prod(shape) * dtype.itemsize + offset, np.uint8), offset)
    copy = storage[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    copy[...] = array
    return copy


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_evaluate_random_expressions_matches_reference(seed):
    rng = random.Random(seed)
    for _ in range(50):
        operands = make_random_operands(rng)
        text = make_random_expression(rng, list(operands), rng.randint(1, 3))
        root = parse_expression(text, operands).root
        arrays = {name: make_random_array(rng, operand.dtype, 24) for name, operand in operands.items()}
        is_default_dtype = rng.random() < 0.6
        dtype = infer_result_dtype(root, operands) if is_default_dtype else np.dtype(rng.choice(DTYPES))
        try:
            exact_results = compute_reference(text, arrays, operands)
        except UnspecifiedResultError:
            continue
        expected = [round_to_dtype(number, dtype) for number in exact_results]
        context = f"{text} as {dtype} with {operands}"
        if is_default_dtype:
            assert isinstance(exact_results[0], int) == (dtype.kind != "f"), context
            assert dtype.kind == "f" or dtype == np.int64 or None not in expected, context

        evaluator = ExpressionEvaluator(root, operands, dtype)
        out = np.empty(24, dtype)
        is_valid = np.array([number is not None for number in expected])
        if is_valid.all() and rng.random() < 0.8:
            evaluator.evaluate(arrays, {}, out)
        else:
            if not is_valid.all():
                with pytest.raises(PoolError, match=f"a result does not fit the output type {dtype.name}"):
                    evaluator.evaluate(arrays, {}, out)
            is_valid[::5] = False
            fill = rng.choice((0, 1))
            evaluator.evaluate(arrays, {}, out, is_valid, fill)
            expected = [number if is_kept else fill for number, is_kept in zip(expected, is_valid, strict=True)]
        np.testing.assert_array_equal(out, np.array(expected, dtype), context)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 6))
def test_evaluate_any_layout_and_block_length_is_bit_identical(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(blocks, "_MIN_ELEMENTS_PER_THREAD", 1)
    shape = (3, 5, 11)
    for _ in range(25):
        monkeypatch.setattr(blocks, "_MAX_BLOCK_LENGTH", 2**17)
        arrays = {}
        for name in "xy":
            array_shape = [length if name == "x" or rng.random() < 0.8 else 1 for length in shape]
            dtype = np.dtype(rng.choice(("f4", "f8", rng.choice(DTYPES))))
            arrays[name] = make_random_array(rng, dtype, math.prod(array_shape)).reshape(array_shape)
        text = make_random_expression(rng, list(arrays), rng.randint(1, 3))
        is_valid = rng.choice((None, make_random_array(rng, np.dtype(bool), 55).reshape(1, 5, 11)))
        expected = evaluate_text(text, arrays, np.float64, is_valid=is_valid, fill=7)

        operands = {name: Operand(array.dtype) for name, array in arrays.items()}
        evaluator = ExpressionEvaluator(parse_expression(text, arrays).root, operands, expected.dtype)
        evaluator.evaluate(arrays, {}, np.empty_like(expected), is_valid, 7)  # builds any lookup table in large blocks
        monkeypatch.setattr(blocks, "_MAX_BLOCK_LENGTH", rng.choice((1, 2, 7, 37, 1000)))
        out = copy_to_random_layout(rng, np.zeros_like(expected))
        copies = {name: copy_to_random_layout(rng, array) for name, array in arrays.items()}
        pickle.loads(pickle.dumps(evaluator)).evaluate(copies, {}, out, is_valid, 7, thread_count=rng.randint(1, 3))
        assert out.astype(np.float64).tobytes() == expected.tobytes(), f"{text} with {operands}"


@pytest.mark.parametrize(
    ("text", "dtypes", "expected"),
    [
        ("x", "i2", "i2"),
        ("x", "?", "u1"),
        ("x > 0.5", "f8", "u1"),
        ("where(x > 3, 1, 0)", "f4", "u1"),
        ("where(x > 3, 1, -1)", "f4", "i1"),
        ("clip(x, 0, 255)", "i2", "u1"),
        ("clip(x, 0, 2**8)", "i2", "i2"),
        ("clip(x, 0, 2**16 - 1)", "i8", "u2"),
        ("clip(x, 0, 255.0)", "i2", "f4"),
        ("clip(x, 0, 255)", "f8", "f8"),
        ("minimum(x, 10**30)", "u8", "u8"),
        ("maximum(x, y)", "u8 i8", "u8"),
        ("minimum(x, y)", "u8 i8", "i8"),
        ("where(x > 0, x, y)", "u1 i1", "i2"),
        ("where(x > 0, x, -1)", "u8", "i8"),
        ("where(x > 0, x, nan)", "u1", "f4"),
        ("where(x > 0, x, min(x))", "i4", "i4"),
        ("where(x > 0, x, mean(x))", "i4", "f8"),
        ("where(y > 0, x, 0)", "i2 f8", "i2"),
        ("x * (y > 0)", "u1 f8", "f4"),
        ("(x > 0) * 0.1", "f8", "f8"),
        ("x + 1", "u1", "f4"),
        ("x + 1", "f2", "f2"),
        ("abs(x)", "i4", "f8"),
        ("x - y", "i2 f8", "f8"),
        ("x & ~y", "u1 ?", "u1"),
    ],
)
def test_infer_result_dtype_follows_type_rules(text, dtypes, expected):
    operands = {name: Operand(np.dtype(dtype)) for name, dtype in zip("xy", dtypes.split(), strict=False)}
    assert infer_result_dtype(parse_expression(text, operands).root, operands) == expected


@pytest.mark.parametrize(
    ("text", "operand", "result_dtype", "exact_dtype"),
    [
        ("x", Operand(np.dtype("u2"), Scaling(1.0, -1024.0)), "i4", "i4"),
        ("clip(x, -200, 300)", Operand(np.dtype("u2"), Scaling(1.0, -1024.0)), "i2", "i2"),
        ("clip(x, -200, 300)", Operand(np.dtype("u2"), Scaling(0.5, 0.0)), "f4", "f8"),
        ("x", Operand(np.dtype("i8"), Scaling(2.0, 0.0)), "f8", "f8"),
        ("x", Operand(np.dtype("f4"), Scaling(2.0, 0.0)), "f4", "f8"),
        ("x", Operand(np.dtype("f4")), "f4", "f4"),
        ("x / 3", Operand(np.dtype("f4")), "f4", "f8"),
    ],
)
def test_infer_dtypes_with_scaling_use_real_values(text, operand, result_dtype, exact_dtype):
    root = parse_expression(text, ["x"]).root
    assert infer_result_dtype(root, {"x": operand}) == result_dtype
    assert infer_exact_dtype(root, {"x": operand}) == exact_dtype


def test_infer_result_dtype_logic_on_float_variable_raises():
    with pytest.raises(UsageError, match=r"& takes conditions .* m has floating-point values.*\(m != 0\)"):
        evaluate_text("(x > 0) & m", {"x": np.ones(1), "m": np.ones(1)})


def test_evaluate_logic_on_integers_treats_nonzero_as_true():
    arrays = {"x": np.array([0, 1, 2, 2], "u1"), "m": np.array([1, 0, 1, 255], "u1").view(bool)}
    assert evaluate_text("x & m", arrays).tolist() == [0, 0, 1, 1]
    assert evaluate_text("~x", arrays).tolist() == [1, 0, 0, 0]
    assert evaluate_text("m + 0", arrays).tolist() == [1, 0, 1, 1]


def test_evaluate_integer_extremum_aggregate_is_exact():
    x = np.array([2**64 - 1, 2**64 - 2, 5], "u8")
    result = evaluate_text("where(x == max(x), min(x), x)", {"x": x}, aggregate_values=(2**64 - 1, 5))
    assert (result.dtype, result.tolist()) == (np.uint64, [5, 2**64 - 2, 5])


def test_evaluate_different_aggregate_values_give_different_results():
    arrays = {"x": np.array([1, 2], "i2")}
    assert evaluate_text("x - sum(x)", arrays, aggregate_values=[3]).tolist() == [-2, -1]
    assert evaluate_text("x - sum(x)", arrays, aggregate_values=[0.5]).tolist() == [0.5, 1.5]


def test_evaluate_nan_extremum_of_empty_mask_gives_fill():
    arrays = {"x": np.array([1, 2], "i2")}
    result = evaluate_text("minimum(x, max(x))", arrays, None, [math.nan], is_valid=np.zeros(1, bool), fill=9)
    assert result.tolist() == [9, 9]


def test_evaluate_float32_result_is_rounded_once():
    x = np.array([1.0], "f4")
    assert evaluate_text("(x + 1e-10 - x) * 1e10", {"x": x}) == pytest.approx(1)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,)])
def test_evaluate_degenerate_shapes_succeeds(shape):
    assert evaluate_text("x + 1", {"x": np.ones(shape)}).tolist() == np.full(shape, 2).tolist()
    assert evaluate_text("1 / 0", {"x": np.ones(shape)}).tolist() == np.full(shape, np.inf).tolist()


def test_evaluate_range_error_on_any_thread_propagates():
    x = np.zeros(2**19, "f4")
    x[-1] = 255.5
    with pytest.raises(PoolError, match=r"output type uint8 \(0 to 255, and no NaN\); use a wider --dtype"):
        evaluate_text("x", {"x": x}, np.uint8, thread_count=4)


def test_evaluate_maximum_depth_succeeds():
    text = "(0 < " * MAX_DEPTH + "x" + " < 5)" * MAX_DEPTH
    assert evaluate_text(text, {"x": np.array([1, 9], "u1")}).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        (" * ".join(["(" + " + ".join(f"abs(x - {index})" for index in range(60)) + ")"] * 2), "f8"),
        (" - ".join("(" + f" {symbol} ".join(f"(x + {index})" for index in range(60)) + ")" for symbol in "+*"), "f8"),
        (f"isin(x, {list(range(100))})", "i4"),
        ("exp(x)", "u2"),
        ("where(x > 5, x, -1)", "u8"),
    ],
    ids=["long", "many registers", "binary search", "lookup table", "Python integers"],
)
def test_evaluate_large_strided_array_stays_within_scratch_bytes(text, dtype):
    x = (np.arange(2**19) % 1000).astype(dtype)[::2]
    evaluator = ExpressionEvaluator(parse_expression(text, ["x"]).root, {"x": Operand(x.dtype)}, np.dtype("f8"))
    out = np.empty(x.shape)
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(1) as executor:  # a new thread has no scratch memory to reuse
            executor.submit(evaluator.evaluate, {"x": x}, {}, out).result()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes <= evaluator.scratch_bytes + 2**20  # the trace includes the Python objects of every thread
