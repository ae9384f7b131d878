"""`poolcli info`."""

import json
import re

import nibabel
import numpy as np
import pytest

from tests.support import files
from tests.support.commands import run_cli

VOLUME = files.make_noise((9, 10, 12))
OBLIQUE_AFFINE = np.array([[0, 0, -2, 0], [0.8, -0.6, 0, 0], [0.6, 0.8, 0, 0], [0, 0, 0, 1]])


def save_with_shifted_qform(name, shift_millimeters):
    image = nibabel.Nifti1Image(VOLUME, OBLIQUE_AFFINE)
    image.set_qform(image.get_sform() + np.eye(4, k=3) * shift_millimeters, code=1, update_affine=False)
    nibabel.save(image, name)


def test_info_nifti_reports_axes_spacing_and_direction():
    files.save_volume("in.nii", VOLUME, affine=np.diag([-2.0, 3, 4, 1]))
    expected = {"format": "nifti", "shape": [9, 10, 12], "axes": list("xyz"), "spacing": [2, 3, 4]}
    assert json.loads(run_cli("info in.nii --json").stdout).items() >= expected.items()
    assert re.search(r"x +9 +2 mm +R to L", run_cli("info in.nii").stdout)


def test_info_missing_file_fails_alone():
    files.save_volume("in.nii", VOLUME)
    json_lines = run_cli("info missing.nii in.nii --json", exit_code=1).stdout.splitlines()
    assert [json.loads(line).get("status") for line in json_lines] == ["failed", None]


def test_info_rotated_affine_reports_orientation_and_obliquity():
    save_with_shifted_qform("in.nii", 0)
    expected = {"orientation": "ASL", "obliquity": 36.87, "forms_apart": 0}
    assert json.loads(run_cli("info in.nii --json").stdout).items() >= expected.items()
    assert "  orientation ASL, oblique by 36.9 degrees\n" in run_cli("info in.nii").stdout


def test_info_gantry_tilt_reports_shear():
    affine = np.eye(4)
    affine[1, 2] = np.tan(np.radians(20))
    files.save_volume("in.nii", VOLUME, affine=affine)
    assert "  orientation RAS, sheared by 20 degrees\n" in run_cli("info in.nii").stdout


def test_info_shifted_qform_reports_disagreement():
    save_with_shifted_qform("in.nii", 7)
    assert json.loads(run_cli("info in.nii --json").stdout)["forms_apart"] == pytest.approx(7, abs=1e-3)
    assert "disagree" in run_cli("info in.nii").stdout
