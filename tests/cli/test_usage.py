"""Usage errors, help, the version and shell completion, none of which needs a file."""

import os

import pytest

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli

COMMANDS = ["max", "avg", "mode", "percentile", "stats", "convert", "unpool", "pyramid", "info", "preview"]
MAX_HELP_LINES = 70


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("max in.npy -o out.npy", "exactly one of"),
        ("max in.npy -o out.npy -k 2 --global", "exactly one of"),
        ("max in.npy -k 2", "add -o"),
        ("max -o out.npy -k 2", "no input"),
        ("max in.npy -o out.txt -k 2", ".nii.gz"),
        ("max in.npy -o out.npy -k 0", "from 1"),
        ("max in.npy -o out.npy -k 2 -p -1", "0 or more"),
        ("max in.npy -o out.npy -k 2 -p 2", "at most 1"),
        ("max in.npy -o out.npy -k 2,2 -s 1,1,1", "do not match"),
        ("max in.npy -o out.npy --size 2 --ceil", "--kernel only"),
        ("avg in.npy -o out.npy -k 2 --indices i.npy", "max and min only"),
        ("max in.npy -o out.npy -k 2 --indices out.npy", "different names"),
        ("lp in.npy -o out.npy -k 2 --power inf", "finite"),
        ("max in.npy -o out.npy -k 2 --memory lots", "512M"),
        ("max in.npy -o out.npy -k 2 --memory 4000", ["needs a unit", "--memory 4000M"]),
        ("preview in.npy -o out.png --memory 1.5", ["needs a unit", "--memory 1.5G"]),
        ("max in.npy -o out.npy -k 2 --dtype complex64", "float32"),
        ("max in.npy -o out.npy -k 2 --resume", "Zarr"),
        ("max in.npy -o out.npy -k 2 --kernal 2", "--kernel"),
        ("max in.npy -o {foo}.npy -k 2", "{foo}"),
        ("max in.npy -o out.npy -k 2 2 2", "2,2,2"),
        ("max in.npy -o out.zarr -k 2 --compression lzf", "lzf"),
        ("max --files-from /dev/null -o out.npy -k 2", "no input"),
        ("max a.npy b.npy -o out.npy -k 2", "directory"),
        ("max a/x.npy b/x.npy -o out/ -k 2", "{parent}"),
        ("unpool in.npy --indices i.npy -o out.npy -k 2", "--like"),
        ("pyramid avg in.npy -o out.npy", "{level}"),
        ("pyramid sum in.npy -o out.h5", "avg, max"),
        ("preview in.npy -o out.jpg", ".png"),
        ("max in.npy -o out.h5 -k 2 --compression gzip:10", "levels 1 to 9"),
        ("mx in.npy -o out.npy -k 2", "Did you mean 'max'"),
    ],
)
def test_command_invalid_usage_exits_with_code_2_before_reading(arguments, expected_message):
    assert_cli_error(arguments, expected_message=expected_message, exit_code=2)


def test_memory_as_plausible_byte_count_needs_no_unit():
    files.save_volume("in.npy", files.make_noise((4, 4)))
    run_cli(f"max in.npy -o out.npy -k 2 --memory {2**28}")


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_any_command_is_short_and_imports_no_numpy(command):
    result = run_cli(command, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert len(result.stdout.splitlines()) <= MAX_HELP_LINES
    assert f"  poolcli {command}" in result.stdout.split("Examples:")[1]
    assert "click" in result.stderr
    assert "numpy" not in result.stderr
    assert "numba" not in result.stderr


def test_help_all_collapsed_option_is_explained():
    short_help = run_cli("avg --help").stdout
    assert "--memory" in short_help
    assert "Memory limit of the whole process" not in short_help
    assert "Memory limit of the whole process" in run_cli("avg --help-all").stdout


def test_version_option_prints_package_version():
    assert run_cli("--version").stdout == f"poolcli {poolcli.__version__}\n"


def test_completion_dtype_prefix_lists_matching_choices():
    request = {"_POOLCLI_COMPLETE": "bash_complete", "COMP_WORDS": "poolcli max --dtype flo", "COMP_CWORD": "3"}
    assert run_cli(env=os.environ | request).stdout.split() == [f"plain,float{bits}" for bits in (16, 32, 64)]
