"""python -m tests.benchmarks [memory|arrays|calc|files] [PATTERN]: print a table of verified timings."""

import re
import sys
from importlib import import_module

from tests.benchmarks.timing import HEADER

SUITE_MODULES = {"memory": "in_memory", "arrays": "array_kinds", "calc": "expressions", "files": "file_to_file"}


def main(suite=None, pattern=""):
    """Run the rows of `suite`, or of all suites, whose title matches the regular expression `pattern`."""
    print(HEADER, flush=True)
    summaries = []
    for name in [suite] if suite else SUITE_MODULES:
        module = import_module(f"tests.benchmarks.{SUITE_MODULES[name]}")
        rows = []
        for row in module.measure_rows(re.compile(pattern).search):
            print(row, flush=True)
            rows.append(row)
        summaries.append(module.format_summary(rows))
    print("", *summaries, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
