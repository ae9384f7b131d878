"""Runs the command in forks of a process that has finished its imports, which are nine tenths of a small job."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

# Parts of the names of modules that the command imports only for rare jobs, or never.
_NOT_PRELOADED = ("__main__", "build_hook", ".api", "cluster", ".loops", ".jit.", "remote", "storage.")


@cache
def _start_server():
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/")


def run_forked(arguments, timeout):
    """Run the command in the current directory and environment, and return its `CompletedProcess`."""
    server = _start_server()
    with tempfile.TemporaryDirectory() as directory:
        stream_paths = [os.path.join(directory, name) for name in ("stdout", "stderr")]
        request = [arguments, os.getcwd(), dict(os.environ), stream_paths, timeout]
        print(json.dumps(request), file=server.stdin, flush=True)
        exit_code = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, exit_code, *(Path(path).read_text() for path in stream_paths))


def _run_in_child(arguments, working_directory, environment, stream_paths, timeout):
    from poolcli.cli.main import main

    signal.alarm(timeout)
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate([os.devnull, *stream_paths]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    sys.argv[1:] = arguments
    main()


def _serve_requests():
    """Import the package; then fork for each JSON line of standard input, and print the child's exit code."""
    import poolcli.cli.startup

    poolcli.cli.startup.configure_interpreter()
    for library in poolcli.cli.startup.UNUSED_MODULES:
        poolcli.cli.startup.import_library(library)
    for module in pkgutil.walk_packages(poolcli.__path__, "poolcli."):
        if not any(part in module.name for part in _NOT_PRELOADED):
            import_module(module.name)
    for line in sys.stdin:
        child_pid = os.fork()
        if child_pid == 0:
            _run_in_child(*json.loads(line))
        _, wait_status = os.waitpid(child_pid, 0)
        print(os.waitstatus_to_exitcode(wait_status), flush=True)


if __name__ == "__main__":
    _serve_requests()
