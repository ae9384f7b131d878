"""Timing functions, and the rows of the result table."""

import time
from typing import NamedTuple


class Row(NamedTuple):
    """The measurements of one benchmark.

    `floor_seconds` is a lower bound for any implementation. `cold_seconds` is measured with an empty kernel cache.
    """

    title: str
    seconds: float
    peer: str | None = None
    peer_seconds: float | None = None
    floor_seconds: float | None = None
    peak_bytes: int | None = None
    meets_goal: bool | None = None
    cold_seconds: float | None = None
    avx2_seconds: float | None = None

    @property
    def speedup(self):
        """The fastest peer's time divided by poolcli's."""
        return self.peer_seconds / self.seconds

    def __str__(self):
        cells = [
            self.title,
            format_milliseconds(self.seconds),
            f"{format_milliseconds(self.cold_seconds)} ({self.cold_seconds / self.seconds:.2f}x)"
            if self.cold_seconds
            else "",
            format_milliseconds(self.avx2_seconds) if self.avx2_seconds else "",
            f"{self.peer} {format_milliseconds(self.peer_seconds)}" if self.peer else "",
            f"{self.speedup:.1f}x" if self.peer else "",
            format_milliseconds(self.floor_seconds) if self.floor_seconds else "",
            f"{self.peak_bytes / 2**20:.0f}" if self.peak_bytes else "",
            {True: "met", False: "**missed**", None: ""}[self.meets_goal],
        ]
        return f"| {' | '.join(cells)} |"


HEADER = """| job | poolcli, ms | cold, ms | AVX2, ms | fastest peer, ms | ratio | floor, ms | peak MB | goal |
|---|--:|--:|--:|---|--:|--:|--:|---|"""


def format_milliseconds(seconds):
    """Format `seconds` in milliseconds, with at least three significant digits."""
    milliseconds = seconds * 1000
    return f"{milliseconds:.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def time_call(function):
    """Call `function`, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_best_times(functions, round_count=3, seconds_per_round=0.06):
    """Return the minimum seconds per call of each of `functions`, by name.

    Rounds are interleaved, so that a change in machine load affects all functions equally.
    """
    best_seconds = dict.fromkeys(functions, float("inf"))
    for _ in range(round_count):
        for name, function in functions.items():
            deadline = time.perf_counter() + seconds_per_round
            while True:
                best_seconds[name] = min(best_seconds[name], time_call(function)[0])
                if time.perf_counter() > deadline:
                    break
    return best_seconds
