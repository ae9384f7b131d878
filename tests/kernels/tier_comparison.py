"""Runs a computation on each kernel tier, within the test's process."""

from poolcli.api import in_memory


def compute_on_both_tiers(monkeypatch, function, *arguments):
    """Return the result of `function(*arguments)` on general kernels, and its result on tuned kernels."""
    results = []
    for tier in ("general", "tuned"):
        monkeypatch.setenv("POOLCLI_KERNELS", tier)
        monkeypatch.setattr(in_memory, "_prepared", {})  # a cached function would keep its tier
        results.append(function(*arguments))
    return results
