"""Transform files are inputs of a job, and diffusion gradients follow the transform or the job is rejected."""

import json
import os
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
from numpy.testing import assert_allclose

import poolcli
from tests.support import files, transforms
from tests.support.commands import assert_cli_error, run_cli, start_paused_process
from tests.support.grids import make_affine, make_rotation, save_grid
from tests.support.servers import WebServer
from tests.support.transforms import (
    INPUT_AFFINE,
    INPUT_SHAPE,
    RAS_MATRIX,
    REFERENCE_AFFINE,
    REFERENCE_SHAPE,
    make_itk_affine,
    save_itk_hdf5,
    save_itk_matlab,
    save_matrix,
    save_nifti_field,
)

RESAMPLE = "resample in.nii --like like.nii -o out.nii"
GRADIENT_VECTORS = np.array([[0, 1, 0, 0.6], [0, 0, 1, 0], [0, 0, 0, 0.8]])
ROTATION = make_rotation(15, -10, 25)
STRETCH = np.array([[1.2, 0.1, 0, 1], [0.1, 0.9, 0, 2], [0, 0, 1, 0], [0, 0, 0, 1]])  # symmetric, so without rotation


@pytest.fixture(autouse=True)
def _input_files(use_temporary_directory):
    files.save_volume("in.nii", files.make_noise((*INPUT_SHAPE, 4), "f4"), affine=INPUT_AFFINE)
    save_grid(REFERENCE_SHAPE, REFERENCE_AFFINE, "like.nii")
    save_matrix("matrix.txt", RAS_MATRIX)
    save_nifti_field("warp.nii.gz", transforms.make_vectors())


def read_record(name="out.nii"):
    return json.loads(nibabel.load(name).header.extensions[-1].content)["poolcli"]


def run_with_update(transform):
    return json.loads(run_cli(f"{RESAMPLE} --transform {transform} --update --json").stdout)["status"]


def test_transform_without_like_is_usage_error():
    assert_cli_error(
        "avg in.nii -k 2 -o out.nii --transform ras:matrix.txt", expected_message="add --like FILE", exit_code=2
    )


def test_missing_transform_file_is_named_in_error():
    assert_cli_error(f"{RESAMPLE} --transform fsl:missing.mat", expected_message="missing.mat: cannot read it")


def test_record_lists_kinds_of_transforms_without_paths():
    run_cli(f"{RESAMPLE} --transform warp.nii.gz --transform ras:matrix.txt")
    assert read_record()["transform"] == ["field", "affine"]
    run_cli(f"{RESAMPLE} --force")
    assert "transform" not in read_record()


@pytest.mark.parametrize("output", ["warp.nii.gz", "affine.h5", "affine.h5:/result"])
def test_output_that_would_change_transform_file_is_rejected(output):
    save_itk_hdf5("affine.h5", make_itk_affine(RAS_MATRIX))
    arguments = f"resample in.nii --like like.nii --transform warp.nii.gz --transform affine.h5 -o {output} --force"
    assert_cli_error(arguments, expected_message="an input is never replaced")


def test_batch_output_that_is_transform_of_another_job_is_rejected():
    Path("in.nii").copy("in_warp.nii")
    for stem in ("in", "in_warp"):
        Path("warp.nii.gz").copy(f"fields_{stem}_warp.nii.gz")
    arguments = "resample in.nii in_warp.nii --like like.nii --transform fields_{stem}_warp.nii.gz"
    assert_cli_error(arguments, "-o fields_{stem}.nii.gz --force", expected_message="is also an input")


def test_batch_with_template_applies_transform_of_each_input():
    Path("in.nii").copy("other.nii")
    save_matrix("in.txt", RAS_MATRIX)
    save_matrix("other.txt", ROTATION)
    run_cli("resample in.nii other.nii --like like.nii --transform inverse:ras:{stem}.txt -o out/")
    for stem in ("in", "other"):
        run_cli(f"{RESAMPLE} --transform inverse:ras:{stem}.txt --force")
        np.testing.assert_array_equal(files.load_volume(f"out/{stem}.nii"), files.load_volume("out.nii"))


def test_update_runs_again_only_if_transform_file_or_prefix_changes():
    assert [run_with_update("ras:matrix.txt") for _ in range(2)] == ["ok", "skipped"]
    assert run_with_update("inverse:ras:matrix.txt") == "ok"
    save_matrix("matrix.txt", ROTATION)
    assert run_with_update("inverse:ras:matrix.txt") == "ok"


def test_transform_file_changed_during_job_fails_it():
    process = start_paused_process(f"{RESAMPLE} --transform ras:matrix.txt --threads 1", at_step=0)
    save_matrix("matrix.txt", ROTATION)
    _, error_text = process.communicate()
    assert process.returncode == 1
    assert "matrix.txt" in error_text
    assert not os.path.exists("out.nii")


def test_transform_urls_give_same_output_as_paths_and_errors_omit_query():
    field = transforms.make_itk_field(transforms.make_vectors())
    save_itk_hdf5("composite.h5", transforms.COMPOSITE, make_itk_affine(ROTATION), field, compression="gzip")
    save_itk_matlab("affine.mat", make_itk_affine(RAS_MATRIX))
    values = [("", "warp.nii.gz"), ("", "composite.h5"), ("inverse:", "affine.mat"), ("ras:", "matrix.txt")]
    poolcli.resample_file("in.nii", "local.nii", like="like.nii", transform=list(map("".join, values)))
    with WebServer(".") as server:
        urls = [f"{prefix}{server.url}/{name}?token=secret" for prefix, name in values]
        run_cli(RESAMPLE, *(f"--transform {url}" for url in urls))
        result = run_cli(f"{RESAMPLE} --force --transform fsl:{server.url}/affine.mat?token=secret", exit_code=1)
    assert Path("out.nii").read_bytes() == Path("local.nii").read_bytes()
    assert "secret" not in result.stderr


@pytest.mark.parametrize("transform", ["fsl:flirt.mat", "warp.nii.gz"])
def test_label_image_of_ome_image_follows_transform_of_its_image(transform):
    save_matrix("flirt.mat", transforms.compute_flirt_matrix(RAS_MATRIX))
    files.save_volume("cells_dseg.nii", files.make_noise(INPUT_SHAPE, "u1") // 40, affine=INPUT_AFFINE)
    run_cli("convert in.nii --select t=0 -o in.ome.zarr")
    run_cli("convert cells_dseg.nii -o in.ome.zarr/labels/cells")
    run_cli(f"resample in.ome.zarr --like like.nii --transform {transform} -o out.ome.zarr")
    run_cli(f"resample cells_dseg.nii --like like.nii --transform {transform} -o expected.nii")
    run_cli("convert out.ome.zarr/labels/cells -o actual.nii")
    np.testing.assert_array_equal(files.load_volume("actual.nii"), files.load_volume("expected.nii"))


def test_compressed_hdf5_field_larger_than_memory_limit_is_streamed():
    shape = (240, 240, 200)  # 264M of vectors
    values = files.make_noise(shape, "u1")
    files.save_volume("large.nii", values, affine=np.eye(4))
    field = transforms.make_itk_field(np.broadcast_to([0.0, 0, 1], (*shape, 3)), np.eye(4))
    save_itk_hdf5("warp.h5", field, chunks=(2**20,), compression="gzip", compression_opts=1)
    arguments = "resample large.nii --like large.nii --transform warp.h5 --interpolation nearest -o out.nii"
    run_cli(arguments, "--memory 256M", max_peak_bytes=2**28)
    np.testing.assert_array_equal(files.load_volume("out.nii")[..., :-1], values[..., 1:])


def save_sidecars():
    Path("in.json").write_text(json.dumps({"PhaseEncodingDirection": "j-", "SliceThickness": 2.5, "EchoTime": 0.1}))
    Path("in.bval").write_text("0 1000 1000 2000\n")
    np.savetxt("in.bvec", GRADIENT_VECTORS)


def get_directions(affine):
    return affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)


def test_sidecars_under_affine_have_gradients_rotated_by_its_rotation_part():
    save_sidecars()
    save_matrix("matrix.txt", ROTATION @ STRETCH)
    run_cli(f"{RESAMPLE} --transform ras:matrix.txt --sidecars")
    input_vectors = get_directions(INPUT_AFFINE) @ np.diag([-1, 1, 1]) @ GRADIENT_VECTORS  # right-handed, for FSL
    output_vectors = get_directions(REFERENCE_AFFINE) @ np.loadtxt("out.bvec")
    assert_allclose(ROTATION[:3, :3] @ output_vectors, input_vectors, atol=1e-6)
    assert json.loads(Path("out.json").read_text()) == {"EchoTime": 0.1}


def test_sidecars_under_quarter_turn_have_rotated_encoding_direction():
    save_sidecars()
    files.save_volume("in.nii", files.make_noise((5, 5, 5, 4), "f4"), affine=make_affine(1, (-2, -2, -2)))
    save_matrix("matrix.txt", make_rotation(0, 0, 90))  # the output's x is the input's y
    run_cli("resample in.nii --like in.nii -o out.nii --transform ras:matrix.txt --sidecars")
    assert json.loads(Path("out.json").read_text())["PhaseEncodingDirection"] == "i-"


def test_sidecars_under_field_reject_gradients_and_omit_directions():
    save_sidecars()
    arguments = f"{RESAMPLE} --transform warp.nii.gz --sidecars"
    assert_cli_error(arguments, expected_message=["gradients", "displacement field"])
    os.remove("in.bval")
    os.remove("in.bvec")
    run_cli(arguments)
    assert json.loads(Path("out.json").read_text()) == {"EchoTime": 0.1}


def test_replacing_output_under_new_affine_rejects_its_stale_gradients():
    save_sidecars()
    os.remove("in.json")
    run_cli("resample in.nii --like in.nii -o out.nii --sidecars")
    arguments = "resample in.nii --like in.nii -o out.nii --force --transform ras:matrix.txt"
    assert_cli_error(arguments, expected_message=["out.bvec", "--sidecars"])


def save_diffusion_nrrd(measurement_frame):
    header = {
        "space": "RAS",
        "space directions": np.vstack([np.full(3, np.nan), INPUT_AFFINE[:3, :3].T]),
        "space origin": INPUT_AFFINE[:3, 3],
        "kinds": ["list", "domain", "domain", "domain"],
        "measurement frame": measurement_frame.T,
        "DWMRI_b-value": "1000",
    }
    header |= {
        f"DWMRI_gradient_{index:04}": transforms.format_numbers(GRADIENT_VECTORS[:, index]) for index in range(4)
    }
    nrrd.write("dwi.nrrd", files.make_noise((4, *INPUT_SHAPE), "f4"), header)


def test_nrrd_gradients_under_affine_have_rotated_measurement_frame():
    input_frame = make_rotation(30, 0, 40)[:3, :3]
    save_diffusion_nrrd(input_frame)
    save_matrix("matrix.txt", ROTATION @ STRETCH)
    run_cli("resample dwi.nrrd --like like.nii --transform ras:matrix.txt -o out.nrrd")
    header = nrrd.read_header("out.nrrd")
    output_frame = transforms.FLIP_XY[:3, :3] @ header["measurement frame"].T
    assert_allclose(ROTATION[:3, :3] @ output_frame, input_frame, atol=1e-6)
    assert_allclose(np.array(header["DWMRI_gradient_0003"].split(), float), GRADIENT_VECTORS[:, 3])


def test_nrrd_gradients_under_field_are_rejected():
    save_diffusion_nrrd(np.eye(3))
    arguments = "resample dwi.nrrd --like like.nii --transform warp.nii.gz -o out.nrrd"
    assert_cli_error(arguments, expected_message=["gradients", "displacement field"])
