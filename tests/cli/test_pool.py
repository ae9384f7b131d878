"""What the pooling commands print for one input."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import files
from tests.support.commands import COMMAND, run_cli

VOLUME = files.make_noise((9, 10, 12))


def test_summary_one_input_is_one_line_on_stderr():
    result = run_cli("max", files.save_volume("in.nii", VOLUME), "-o out.nii -k 2")
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    for expected_text in ("x,y,z", "9x10x12 -> 4x5x6", "x=2,y=2,z=2 mm", "uncovered: 1 on x"):
        assert expected_text in result.stderr


def test_summary_voxel_size_gives_window_in_voxels():
    files.save_volume("in.nii", files.make_noise((9, 10, 12, 5)))
    assert "window x=1.5,y=2,z=3 voxels" in run_cli("avg in.nii --voxel-size 1.5,2,3 -o out.nii").stderr


def test_summary_global_time_pooling_has_no_spacing():
    files.save_volume("in.nii", files.make_noise((9, 10, 12, 5)))
    assert "spacing" not in run_cli("avg in.nii --global --axes t -o out.nii").stderr


def test_summary_control_characters_in_name_are_escaped():
    name = 'a "b"\n\x1b[31m{name}.h5:x.npy'
    result = run_cli("max", Path(files.save_volume(name, VOLUME)), "-o out/{stem}.npy -k 2 --json")
    assert json.loads(result.stdout)["input"] == name
    assert os.listdir("out") == [name]
    assert len(result.stderr.splitlines()) == 1
    assert "\x1b" not in result.stderr


def test_json_with_quiet_prints_only_to_stdout():
    result = run_cli("max", files.save_volume("in.nii", VOLUME), "-o out.nii -k 2 -q --json")
    expected = {"input": "in.nii", "output": "out.nii", "status": "ok", "shape": [4, 5, 6]}
    assert result.stderr == ""
    assert json.loads(result.stdout).items() >= expected.items()


def test_dry_run_prints_plan_and_writes_nothing():
    plan = run_cli("max", files.save_volume("in.nii", VOLUME), "-o new/out.h5 -k 2 --dry-run").stdout
    for expected_text in ("4x5x6", "tile", "memory", "disk"):
        assert expected_text in plan
    assert os.listdir() == ["in.nii"]


@pytest.mark.parametrize("name", ["c.npy", "in.nii.gz", "gzip.h5"])
def test_lost_labels_outside_every_window_are_reported(name):
    labels = np.ones((9, 10, 12), "u8")
    labels[0, 0, 0] = 2**60 + 1
    labels[8, 5, 5] = 7
    labels[2, 2, 2] = 9
    labels[4:6] = 3
    result = run_cli("mode", files.save_volume(name, labels), "-o out.npy -k 2 -s 4 --lost-labels --json --tile 1")
    assert json.loads(result.stdout)["lost_labels"] == [7, 9, 2**60 + 1]
    assert "lost labels: 7, 9" in result.stderr


@pytest.mark.parametrize("arguments", ["info c.npy", "max c.npy -o out.npy -k 2 -q --json"])
def test_command_closed_stdout_pipe_exits_silently_with_sigpipe(arguments):
    files.save_volume("c.npy", VOLUME)
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    result = subprocess.run([*COMMAND, *arguments.split()], stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert result.returncode == -signal.SIGPIPE
    assert result.stderr == b""
