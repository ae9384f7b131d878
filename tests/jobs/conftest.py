"""Fixtures of the tests of jobs."""

import pytest


@pytest.fixture
def small_stats_buffers(small_buffer_limits, monkeypatch):
    """Shrink the buffers, so that steps split their boxes, summaries spill, and medians are selected on disk."""
    for name, value in {
        "poolcli.operations.regions.MAX_RUNS": 9,
        "poolcli.operations.regions.MAX_SUMMARIES": 5,
        "poolcli.jobs.region_summaries._SPARSE_INDEX_STRIDE": 2,
        "poolcli.jobs.region_summaries._MIN_LARGE_REGION_VOXELS": 40,
        "poolcli.jobs.region_summaries._BLOCK_VALUE_COUNT": 70,
        "poolcli.jobs.stats_table._MAX_BATCH_ROW_COUNT": 3,
        "poolcli.jobs.stats._STORE_BUFFER_BYTES_RANGE": (500, 500),
    }.items():
        monkeypatch.setattr(name, value)
