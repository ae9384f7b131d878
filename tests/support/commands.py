"""Runs the command in a subprocess, and checks its errors."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from tests.support import fork_server

COMMAND = [sys.executable, "-m", "poolcli"]
_MEMORY_MONITOR = [sys.executable, str(Path(__file__).with_name("memory_monitor.py"))]


def _list_words(argument):
    """Return the words of a string, the items of a list, or a path as one word."""
    if isinstance(argument, str):
        return argument.split()
    return argument if isinstance(argument, list) else [os.fspath(argument)]


def run_cli(*arguments, exit_code=0, max_peak_bytes=None, **options):
    """Run the command and check its `exit_code`, one or several. A string of arguments is split at spaces.

    `max_peak_bytes` bounds its memory and its compiler's. With that, or with an option of subprocess.run, it starts
    a new interpreter; otherwise it forks one that has finished its imports.
    """
    argv = [word for part in arguments for word in _list_words(part)]
    prefix = [*_MEMORY_MONITOR, str(max_peak_bytes)] if max_peak_bytes else []
    if max_peak_bytes or options:
        result = subprocess.run([*prefix, *COMMAND, *argv], capture_output=True, text=True, timeout=300, **options)
    else:
        result = fork_server.run_forked(argv, timeout=300)
    assert "Traceback" not in result.stderr, result.stderr
    assert "internal error" not in result.stderr, result.stderr
    assert result.returncode in ((exit_code,) if isinstance(exit_code, int) else exit_code), result.stderr
    return result


def measure_python_peak(script):
    """Return the peak memory of a Python program in bytes, as memory_monitor.py measures it."""
    command = [*_MEMORY_MONITOR, str(2**40), sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return int(result.stderr.split()[-1])


# Runs the command, and blocks it at one step until its standard input ends.
_PAUSING_SCRIPT = """import itertools, runpy, sys
from poolcli.engine.runner import StepProcessor
process_step = StepProcessor.process_step
step_indices = itertools.count()
pause_index = int(sys.argv.pop(1))
def process_step_after_pause(*arguments):
    if next(step_indices) == pause_index:
        print(flush=True)
        sys.stdin.read()
    return process_step(*arguments)
StepProcessor.process_step = process_step_after_pause
runpy.run_module("poolcli")
"""


def start_paused_process(arguments, at_step=3):
    """Start the command, and return its process once it is blocked at `at_step`. `communicate` resumes it."""
    command = [sys.executable, "-c", _PAUSING_SCRIPT, str(at_step), *arguments.split()]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    assert process.stdout.readline(), process.stderr.read()
    return process


def read_directory_tree(directory="."):
    """Map each path below `directory` to its content, or to False for a directory."""
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def assert_cli_error(*arguments, expected_message, exit_code=1, **options):
    """Assert that the command fails with each text of `expected_message` in a short error, and changes no file."""
    files_before = read_directory_tree()
    result = run_cli(*arguments, exit_code=exit_code, **options)
    for expected_text in [expected_message] if isinstance(expected_message, str) else expected_message:
        assert expected_text in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert read_directory_tree() == files_before
    return result


def drop_root_file_privileges():
    """Make a child of root obey file permissions, by PR_CAPBSET_DROP of CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)
