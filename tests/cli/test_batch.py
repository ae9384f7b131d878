"""The pooling commands with several inputs: output templates, input lists, failures and the progress bar."""

import json
import os
import pty
import re
import shutil
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import COMMAND, assert_cli_error, run_cli

VOLUME = files.make_noise((9, 10, 12))
POOLED_VOLUME = files.split_into_windows(VOLUME, 2).max(-1)


@pytest.fixture
def input_files():
    for name in ("a/T1.nii.gz", "b/T1.nii.gz", "b/T2.npy"):
        Path(name).parent.mkdir(exist_ok=True)
        files.save_volume(name, VOLUME)


def test_output_directory_several_inputs_keep_their_names(input_files):
    run_cli("max a/T1.nii.gz b/T2.npy -o out/ -k 2 --indices indices/")
    for name in ("out/T1.nii.gz", "out/T2.npy"):
        np.testing.assert_array_equal(files.load_volume(name), POOLED_VOLUME)
    assert sorted(os.listdir("indices")) == ["T1.nii.gz", "T2.npy"]


@pytest.mark.parametrize(
    ("input_list", "template", "expected_outputs"),
    [
        ("\ufeffa/T1.nii.gz\r\n\r\nb/T1.nii.gz\r\n", "{parent}/half/{stem}.h5", ["a/half/T1.h5", "b/half/T1.h5"]),
        ("a/T1.nii.gz\0b/T2.npy\0", "all.h5:/{parent}/{stem}", ["all.h5:/a/T1", "all.h5:/b/T2"]),
    ],
)
def test_files_from_stdin_with_template_writes_each_output(input_files, input_list, template, expected_outputs):
    run_cli(f"max --files-from - -o {template} -k 2", input=input_list)
    for name in expected_outputs:
        np.testing.assert_array_equal(files.load_volume(name), POOLED_VOLUME)


def test_parent_placeholder_with_dot_dot_stays_in_output_directory(input_files):
    run_cli("max ../b/T2.npy -o out/{parent}/{name} -k 2", cwd="a")
    assert os.path.exists("a/out/b/T2.npy")
    poolcli.pool_file("a/../b/T2.npy", "{parent}/new/../half/", "max", kernel=2)
    assert os.path.exists("b/half/T2.npy")


def test_batch_output_that_is_another_input_is_rejected(input_files):
    shutil.copy("b/T2.npy", "b/T1.npy")
    assert_cli_error(
        "max b/T1.nii.gz b/T1.npy b/T2.npy -o b/{stem}.npy -k 2 -f", expected_message="collision", exit_code=2
    )
    assert_cli_error("max a/T1.nii.gz b/T1.npy -o b/T1.npy -k 2 -f", expected_message="directory", exit_code=2)
    os.rename("b/T1.npy", "b/T1x.npy")
    assert_cli_error("max a/T1.nii.gz b/T1x.npy -o b/{stem}x.npy -k 2 -f", expected_message="never replaced")


def test_batch_corrupt_input_fails_alone_and_update_reruns_only_it(input_files):
    Path("b/T1.nii.gz").write_text("not a scan")
    arguments = "max a/T1.nii.gz b/T1.nii.gz b/T2.npy -o out/{parent}/{name} -k 2 --json --update"
    reports = [json.loads(line) for line in run_cli(arguments, exit_code=1).stdout.splitlines()]
    assert [report["status"] for report in reports] == ["ok", "failed", "ok"]
    assert "b/T1" in reports[1]["error"]
    files.save_volume("b/T1.nii.gz", VOLUME)
    reports = [json.loads(line) for line in run_cli(arguments).stdout.splitlines()]
    assert [report["status"] for report in reports] == ["skipped", "ok", "skipped"]


def test_progress_bar_batch_on_terminal_counts_all_files():
    files.save_volume("0.npy", files.make_noise((60, 256, 256), "i4"))
    names = ["0.npy", shutil.copy("0.npy", "1.npy"), shutil.copy("0.npy", "2.npy")]
    master_descriptor, terminal_descriptor = pty.openpty()
    termios.tcsetwinsize(terminal_descriptor, (24, 80))
    command = [*COMMAND, "median", *names, "-o", "out/", "-k", "7", "-s", "1"]
    process = subprocess.Popen(command, stderr=terminal_descriptor)
    os.close(terminal_descriptor)
    terminal_output = b""
    with suppress(OSError):  # Linux reports the end of the output as EIO
        while data := os.read(master_descriptor, 4096):
            terminal_output += data
    assert process.wait() == 0
    assert re.search(rb"\d+%\|.*/3 files", terminal_output)
    assert terminal_output.count(b" -> out/") == 3
