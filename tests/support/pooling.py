"""Runs the random jobs of `cases` through the Python API."""

import pytest

import poolcli
from poolcli.engine.planning import two_passes
from poolcli.jobs import pool
from tests.support import cases


def pool_case(case, array=None, **extra_options):
    """Pool `array`, by default the case's own, and return a tuple of the values and any indices."""
    array = case.array if array is None else array
    results = poolcli.pool(
        array, case.reducer, return_indices=case.has_indices, spacing=[1] * array.ndim, **case.options, **extra_options
    )
    return results if case.has_indices else (results,)


def check_in_memory(case):
    """Assert that pooling in memory gives the reference result, or fails if that overflows the output type."""
    if case.expected is None:
        with pytest.raises(poolcli.PoolError, match="does not fit"):
            pool_case(case)
    else:
        case.assert_matches(*pool_case(case))


def make_fitting_case(seed, **constraints):
    """Return a random case whose results fit its output type."""
    for attempt in range(1000):
        case = cases.make_case(f"{seed}/{attempt}", **constraints)
        if case.expected is not None:
            return case
    raise AssertionError(f"every case for seed {seed} and {constraints} overflows its output type")


def force_two_passes(monkeypatch):
    """Make the planner use two passes wherever it can. Return a list that gains an entry each time it does."""
    two_pass_executions = []

    def accept_two_passes(task, execution, single_pass):
        two_pass_executions.append(execution)
        return True

    monkeypatch.setattr(pool, "is_plan_efficient", lambda plan, budget: False)
    monkeypatch.setattr(two_passes, "_is_faster_than_single_pass", accept_two_passes)
    return two_pass_executions
