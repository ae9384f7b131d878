"""The commands in the documentation and in the sample Makefile."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import nibabel
import numpy as np
import pytest

from tests.support.settings import ROOT


@pytest.fixture
def environment():
    """The environment variables, with the `poolcli` executable on the PATH."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def run_make(environment):
    command = ["make", "-j4"]
    return subprocess.run(command, cwd="samples", env=environment, capture_output=True, text=True, check=True).stdout


def test_sample_makefile_second_run_rebuilds_nothing(environment):
    shutil.copytree(ROOT / "sample_data", "samples", ignore=shutil.ignore_patterns("derived"))
    assert run_make(environment).count("poolcli ") == 3
    assert "poolcli " not in run_make(environment)
    image = nibabel.load("samples/derived/head_2mm.nii.gz")
    labels = nibabel.load("samples/derived/head_labels_2mm.nii.gz")
    assert image.shape == labels.shape
    np.testing.assert_array_equal(image.affine, labels.affine)
    assert nibabel.load("samples/derived/head_depth.nii.gz").shape == (80, 96, 1)


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md", "docs/calc.md"])
def test_documentation_code_blocks_run_without_error(page, environment):
    shutil.copytree(ROOT / "sample_data", "sample_data")
    script = ""
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S):
        if "torch" not in code or find_spec("torch"):
            script += code if language == "sh" else f"python - <<'END'\n{code}END\n"
    result = subprocess.run(["bash", "-e", "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert script.count("poolcli") >= 5
