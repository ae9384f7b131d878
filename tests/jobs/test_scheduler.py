"""The scheduler that batches of volumes and tables share."""

import pytest

from poolcli.errors import PoolError, UsageError
from poolcli.jobs.scheduler import schedule_tasks
from poolcli.operations.base import InsufficientMemoryError


def collect_results(run_task, job_count):
    """Schedule 4 tasks, and return their results in order, with the type of each error in place of a result."""
    results = []
    schedule_tasks(range(4), run_task, lambda _, error: type(error), results.append, job_count, max_pending=2)
    return results


def test_task_that_exceeds_its_memory_share_is_retried_with_the_whole_budget():
    def run_task(task_index, job_count):
        if task_index == 1 and job_count > 1:
            raise InsufficientMemoryError("one window", None)
        return task_index, job_count

    assert collect_results(run_task, job_count=3) == [(0, 3), (1, 1), (2, 3), (3, 3)]


@pytest.mark.parametrize("job_count", [1, 3])
@pytest.mark.parametrize("error", [InsufficientMemoryError("one window", None), PoolError("is truncated")])
def test_task_that_always_fails_does_not_stop_the_others(error, job_count):
    def run_task(task_index, _job_count):
        if task_index == 1:
            raise error
        return task_index

    assert collect_results(run_task, job_count) == [0, type(error), 2, 3]


@pytest.mark.parametrize("job_count", [1, 3])
def test_task_with_usage_error_ends_the_batch(job_count):
    def run_task(_task_index, _job_count):
        raise UsageError("invalid option")

    with pytest.raises(UsageError, match="invalid option"):
        collect_results(run_task, job_count)
