"""BIDS sidecars are updated to describe the output, or the job is rejected."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest

from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.servers import WebServer

FIELDS = {"RepetitionTime": 2, "SliceTiming": [0, 1, 0.5, 1.5], "SliceThickness": 1, "PhaseEncodingDirection": "j-"}
GRADIENT_VECTORS = [[0, 1, 0, 0.6], [0, 0, 1, 0], [0, 0, 0, 0.8]]


@pytest.fixture(autouse=True)
def _input_series(use_temporary_directory):
    files.save_volume("in.nii.gz", files.make_noise((6, 8, 4, 4)))
    Path("in.json").write_text(json.dumps(FIELDS | {"Note": '="µ"', "FrameDuration": [5, 6, 7, 8]}))


def save_gradients():
    Path("in.bval").write_text("0 1000 1000 2000\r\n")
    np.savetxt("in.bvec", GRADIENT_VECTORS)


def read_fields(name="out.json"):
    return json.loads(Path(name).read_text())


def test_summary_without_sidecars_option_lists_uncopied_sidecars():
    save_gradients()
    assert "not copied: in.json, in.bval, in.bvec" in run_cli("avg in.nii.gz -o out.nii -k 2").stderr
    assert not Path("out.json").exists()


def test_sidecars_after_time_selection_have_values_of_selected_volumes():
    save_gradients()
    run_cli("avg in.nii.gz -o out.nii -k 2,2 --select t=1: --sidecars")
    assert read_fields() == {name: FIELDS[name] for name in FIELDS if name != "SliceThickness"} | {
        "Note": '="µ"',
        "FrameDuration": [6, 7, 8],
    }
    assert Path("out.bval").read_text() == "1000 1000 2000\n"
    np.testing.assert_array_equal(np.loadtxt("out.bvec"), np.array(GRADIENT_VECTORS)[:, 1:])


def test_sidecars_after_pooling_slices_or_time_have_updated_timing():
    run_cli("avg in.nii.gz -o out.nii -k 2 --axes t --sidecars")
    run_cli("avg in.nii.gz -o thick.nii -k 2 --sidecars")
    assert read_fields()["RepetitionTime"] == 4
    assert not {"SliceTiming", "FrameDuration"} & read_fields().keys()
    assert read_fields("thick.json")["RepetitionTime"] == 2
    assert "SliceTiming" not in read_fields("thick.json")
    save_gradients()
    assert_cli_error("avg in.nii.gz -o mean.nii --global --axes t --sidecars", expected_message=["in.bval", "gradient"])


def test_sidecars_on_reoriented_grid_have_reoriented_directions():
    save_gradients()
    nibabel.save(nibabel.load("in.nii.gz").as_reoriented([[1, 1], [2, -1], [0, 1]]), "like.nii")
    run_cli("avg in.nii.gz -o out.nii --like like.nii --sidecars")
    assert read_fields()["PhaseEncodingDirection"] == "k"
    assert "SliceTiming" not in read_fields()
    # The input is right-handed, so FSL's first axis runs against its x. The output is left-handed.
    world_vectors = nibabel.load("out.nii").affine[:3, :3] @ np.loadtxt("out.bvec")
    np.testing.assert_allclose(world_vectors, np.diag([-1, 1, 1]) @ GRADIENT_VECTORS)


def test_sidecar_output_follows_force_and_update_rules():
    assert_cli_error("convert in.nii.gz -o in.nii --sidecars --force", expected_message="is also an input")
    Path("out.json").write_text("existing text")
    assert_cli_error("convert in.nii.gz -o out.nii --sidecars", expected_message="out.json: already exists")
    assert "skipped" not in run_cli("convert in.nii.gz -o out.nii --sidecars --update").stderr
    assert "skipped" in run_cli("convert in.nii.gz -o out.nii --sidecars --update").stderr
    Path("in.json").write_text('{"EchoTime": 1}')
    run_cli("convert in.nii.gz -o out.nii --sidecars --update")
    assert read_fields() == {"EchoTime": 1}


def test_sidecar_of_joined_inputs_has_only_shared_fields():
    files.save_volume("other.nii", files.make_noise((6, 8, 4, 4)))
    Path("other.json").write_text('{"RepetitionTime": 2, "Note": 1}')
    run_cli("avg in.nii.gz other.nii --across -o out.nii --sidecars")
    assert read_fields() == {"RepetitionTime": 2}


def test_sidecar_in_directory_named_labels_is_not_reported_as_label_image():
    Path("labels").mkdir()
    Path("labels/in.json").write_text("{}")
    result = run_cli("max", files.save_volume("labels/in.nii", files.make_noise((4, 4, 4))), "-o out.nii -k 2")
    assert "not copied: in.json (see --sidecars)" in result.stderr


def save_bids_dataset(sidecars):
    """Save one diffusion image in a dataset, and `sidecars` by their paths from its root. Return the image's path."""
    Path("bids/sub-01/dwi").mkdir(parents=True)
    for name, text in ({"dataset_description.json": "{}"} | sidecars).items():
        Path("bids", name).write_text(text)
    return files.save_volume("bids/sub-01/dwi/sub-01_acq-fast_dwi.nii", files.make_noise((6, 8, 4, 2)))


def test_inherited_sidecars_are_merged_from_general_to_specific():
    image_path = save_bids_dataset(
        {
            "dwi.json": '{"A": 1, "B": 1, "C": 1}',
            "acq-fast_dwi.json": '{"B": 2, "C": 2}',
            "acq-slow_dwi.json": '{"A": 9}',
            "bold.json": '{"D": 9}',
            "sub-01/dwi/sub-01_acq-fast_dwi.json": '{"C": 3}',
            "dwi.bval": "0 500",
            "sub-01/sub-01_dwi.bval": "0 1000",
        }
    )
    run_cli("convert", image_path, "-o out.nii --sidecars")
    assert read_fields() == {"A": 1, "B": 2, "C": 3}
    assert Path("out.bval").read_text() == "0 1000\n"


def test_inherited_sidecars_apply_to_a_url():
    image_path = save_bids_dataset({"dwi.bval": "0 500", "sub-01/dwi/sub-01_acq-fast_dwi.json": '{"C": 3}'})
    with WebServer(Path.cwd()) as server:
        run_cli(f"convert {server.url}/{image_path} -o out.nii --sidecars")
    assert read_fields() == {"C": 3}
    assert Path("out.bval").read_text() == "0 500\n"


def test_inherited_sidecars_in_undefined_order_are_rejected():
    image_path = save_bids_dataset({"sub-01/sub-01_dwi.json": "{}", "sub-01/acq-fast_dwi.json": "{}"})
    assert_cli_error("convert", image_path, "-o out.nii --sidecars", expected_message="no defined order")


def test_sidecars_from_dicom_are_rejected():
    assert_cli_error(
        "convert",
        files.save_volume("series", files.make_noise((3, 4, 5))),
        "-o out.nii --sidecars",
        expected_message="dcm2niix",
    )


@pytest.mark.parametrize(
    ("arguments", "stale_name"),
    [
        ("avg in.nii.gz --like rotated.nii", "out.json"),
        ("avg in.nii.gz -k 2", "out.json"),
        ("avg in.nii.gz -k 2,2 --select t=1:", "out.json"),
        ("avg other.nii -k 2,2", "out.bval"),
        ("avg bare.nii -k 2,2 --select t=1:", "out.json"),
    ],
)
def test_replacing_output_with_sidecar_that_becomes_wrong_is_rejected(arguments, stale_name):
    save_gradients()
    files.save_volume("rotated.nii", files.make_noise((8, 6, 4)), affine=np.eye(4)[:, [1, 0, 2, 3]])
    files.save_volume("bare.nii", files.make_noise((6, 8, 4, 4)))
    files.save_volume("other.nii", files.make_noise((6, 8, 4, 4)))
    Path("other.bval").write_text("0 5 5 5")
    run_cli("avg in.nii.gz -o out.nii -k 2,2 --sidecars")
    assert_cli_error(arguments, "-o out.nii --force", expected_message=[stale_name, "--sidecars"])


@pytest.mark.parametrize("arguments", ["max in.nii.gz -k 2,2", "avg in.nii.gz -k 3,2", "avg bare.nii -k 2,2"])
def test_replacing_output_with_sidecars_that_stay_valid_succeeds(arguments):
    save_gradients()
    files.save_volume("bare.nii", files.make_noise((6, 8, 4, 4)))
    run_cli("avg in.nii.gz -o out.nii -k 2,2 --sidecars")
    expected_fields = read_fields()
    run_cli(arguments, "-o out.nii --force")
    assert read_fields() == expected_fields


@pytest.mark.parametrize("output", ["out.nii", "out.npy", "out.ome.zarr", "out.h5"])
@pytest.mark.parametrize("text", [json.dumps(FIELDS), '{"Author": "pipeline"}', "[1, 2]"])
def test_repeating_command_with_users_own_sidecar_succeeds(output, text):
    Path("in.json").write_text(json.dumps(FIELDS))
    run_cli("avg in.nii.gz -k 2 -o", output)
    Path("out.json").write_text(text)
    run_cli("avg in.nii.gz -k 2 --force -o", output)
    assert Path("out.json").read_text() == text
