"""The command's entry point: signal handling, the conversion of errors to exit codes, and a fast exit."""

import io
import os
import sys
import threading
import warnings
from contextlib import suppress
from typing import NoReturn

from poolcli.cli import startup
from poolcli.errors import PoolError
from poolcli.runtime import system

_STDOUT_CLOSED = -1  # in place of an exit code
_SIGNAL_POLL_SECONDS = 0.1


def _run_command() -> int:
    """Run the command in `sys.argv`, print any error, and return the exit code or _STDOUT_CLOSED."""
    import click

    from poolcli.cli import commands
    from poolcli.cli.output import StdoutClosedError, format_error, print_message
    from poolcli.formats.locations import parse_url_arguments

    try:
        arguments = parse_url_arguments(sys.argv[1:])
        return int(commands.build_root_command().main(arguments, prog_name="poolcli", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "poolcli"
        print_message(f"poolcli: {error.format_message()} See '{command_path} --help'.")
        return error.exit_code
    except StdoutClosedError:
        return _STDOUT_CLOSED
    except SystemExit as error:  # from shell completion, and from click's own output to a closed pipe
        return int(error.code or 0)
    except Exception as error:
        print_message(f"poolcli: {format_error(error)}")
        return error.exit_code if isinstance(error, PoolError) else 1


def _run_command_on_worker_thread() -> int:
    """Return the result of `_run_command`, or 1 if it raises.

    Python runs signal handlers only on the main thread and between calls, so that thread must stay idle.
    """
    exit_codes = [1]
    worker = threading.Thread(target=lambda: exit_codes.append(_run_command()), daemon=True)
    worker.start()
    while worker.is_alive():
        worker.join(_SIGNAL_POLL_SECONDS)
    return exit_codes[-1]


def main() -> NoReturn:
    """Run the command and terminate the process."""
    try:
        system.validate_platform()
    except PoolError as error:
        sys.exit(f"poolcli: {error}")
    system.install_signal_handlers(system.remove_all_temporary_paths)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a file name may have characters that the locale lacks
    warnings.simplefilter("ignore")
    startup.configure_interpreter()
    exit_code = _run_command_on_worker_thread()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):
            stream.flush()
    if exit_code == _STDOUT_CLOSED:
        system.exit_with_sigpipe(system.remove_all_temporary_paths)
    system.remove_all_temporary_paths()
    os._exit(exit_code)  # every file is closed, and finalizing NumPy and LLVM takes a tenth of a small job's time
