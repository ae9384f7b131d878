"""Runs a command and checks its peak memory: `memory_monitor.py MAX_BYTES COMMAND...`.

The kernel's own peak includes the mapped pages of shared libraries, which vary by 100 MB with the size of the page
cache's folios. So this samples the private memory of each process, and adds a fixed size for the libraries.
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

LIBRARY_BYTES = 40 * 2**20
SAMPLING_INTERVAL_SECONDS = 0.005


def measure_private_bytes(process):
    """Return the largest private resident size among `process` and its descendants."""
    sizes = [0]
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            memory = member.memory_info()
            sizes.append(memory.rss - getattr(memory, "shared", LIBRARY_BYTES))  # macOS does not report it
    return max(sizes)


def main():
    max_bytes, *command = sys.argv[1:]
    child = subprocess.Popen(command)
    process = psutil.Process(child.pid)
    peak_bytes = 0
    while child.poll() is None:
        peak_bytes = max(peak_bytes, measure_private_bytes(process) + LIBRARY_BYTES)
        time.sleep(SAMPLING_INTERVAL_SECONDS)
    assert peak_bytes <= int(max_bytes), f"the peak was {peak_bytes}"
    print("peak", peak_bytes, file=sys.stderr)
    sys.exit(child.returncode)


if __name__ == "__main__":
    main()
