"""In-memory benchmarks of poolcli.calc against numexpr, on the same number of threads."""

from functools import cache, partial
from itertools import product

import numexpr
import numpy as np

import poolcli
from poolcli.runtime.system import count_usable_cpus
from tests.benchmarks.in_memory import compute_mean_speedup
from tests.benchmarks.timing import Row, measure_best_times

EDGE_LENGTHS = (64, 256)
DTYPES = ("uint8", "int16", "float32", "float64")
# The additional variables of each expression.
VARIABLE_NAMES = {
    "x > 0.5": "",
    "clip(x, 10, 50)": "",
    "(x - 3.2) / 1.7": "",
    "y - x": "y",
    "where(m > 0, x, 0)": "m",
    "sqrt(x*x + y*y)": "y",
    "exp(-x)": "",
    "arctan2(x, y)": "y",
}
NUMEXPR_SPELLINGS = {
    "clip(x, 10, 50)": "where(x < 10, 10, where(x > 50, 50, x))"
}  # faster than its minimum and maximum
MIN_SPEEDUP = 0.9  # level with numexpr, within the noise of the measurement


@cache
def make_arrays(edge_length, dtype):
    """Return the cubes `x` and `y` of `dtype`, and the random uint8 mask `m`, by name."""
    rng = np.random.default_rng(0)
    shape = (edge_length,) * 3
    arrays = {name: (80 * rng.random(shape, np.float32)).astype(dtype) for name in "xy"}
    return arrays | {"m": rng.integers(0, 2, shape, np.uint8)}


def measure_expression(title, expression, arrays):
    """Verify `expression` on `arrays` against numexpr, and return the Row with `title` that times both."""
    variables = {name: arrays[name] for name in VARIABLE_NAMES[expression]}
    calls = {
        "poolcli": partial(poolcli.calc, arrays["x"], expression, var=variables),
        "numexpr": partial(numexpr.evaluate, NUMEXPR_SPELLINGS.get(expression, expression), arrays),
    }
    if not np.allclose(calls["poolcli"](), calls["numexpr"](), rtol=1e-5, atol=0):
        raise AssertionError(f"{title}: numexpr does not give poolcli's result")
    times = measure_best_times(calls)
    meets_goal = times["numexpr"] >= MIN_SPEEDUP * times["poolcli"]
    return Row(title, times["poolcli"], "numexpr", times["numexpr"], meets_goal=meets_goal)


def measure_rows(is_selected):
    """Yield a Row for each job whose title satisfies `is_selected`."""
    numexpr.set_num_threads(min(count_usable_cpus(), numexpr.MAX_THREADS))
    for edge_length, dtype in product(EDGE_LENGTHS, DTYPES):
        for expression in VARIABLE_NAMES:
            title = f"calc `{expression}`, {edge_length}³ {dtype}"
            if is_selected(title):
                yield measure_expression(title, expression, make_arrays(edge_length, dtype))
        make_arrays.cache_clear()


def format_summary(rows):
    """Return a sentence on the goals that `rows` meet and their mean speedup."""
    return (
        f"calc in memory: {sum(row.meets_goal for row in rows)} of {len(rows)} rows meet their goal. "
        f"The geometric mean over numexpr is {compute_mean_speedup(rows):.1f}x."
    )
