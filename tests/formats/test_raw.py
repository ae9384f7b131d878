"""NRRD, MetaImage, MGH and MRC: the formats that store a header and one contiguous array."""

import os
import random
import time
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.files import OBLIQUE_AFFINE
from tests.support.settings import SEED_COUNT

VOLUME = files.make_noise((6, 8, 10))
VOXEL_BYTES = VOLUME.tobytes("F")
NRRD_HEADER = "NRRD0004\n# a comment\ntype: short\ndimension: 3\nsizes: 6 8 10\nendian: little\n"
METAIMAGE_HEADER = "NDims = 3\nDimSize = 6 8 10\nElementType = MET_SHORT\n"


def get_affine(source):
    poolcli.convert_file(source, "copy.nii", force=True)
    return nibabel.load("copy.nii").affine


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.mgz", "a.h5"])
def test_oblique_volume_pooled_into_each_format_keeps_its_affine(name):
    poolcli.pool_file(files.save_volume("in.nii", VOLUME, affine=OBLIQUE_AFFINE), "direct.nii", "max", kernel=2)
    poolcli.pool_file("in.nii", name, "max", kernel=2)
    np.testing.assert_allclose(get_affine(name), nibabel.load("direct.nii").affine, atol=1e-4)
    np.testing.assert_array_equal(files.load_volume("copy.nii"), files.load_volume("direct.nii"))


def test_affine_in_nrrd_and_mgh_matches_pynrrd_and_nibabel():
    run_cli("convert", files.save_volume("in.nii", VOLUME, affine=OBLIQUE_AFFINE), "-o out.nrrd")
    run_cli("convert out.nrrd -o out.mgz")
    header = nrrd.read_header("out.nrrd")
    assert header["space"] == "left-posterior-superior"
    lps = np.c_[header["space directions"].T, header["space origin"]]
    np.testing.assert_allclose(lps * [[-1], [-1], [1]], OBLIQUE_AFFINE[:3], atol=1e-5)
    np.testing.assert_allclose(nibabel.load("out.mgz").affine, OBLIQUE_AFFINE, atol=1e-4)
    for name in ("in.nrrd", "in.mgz"):
        np.testing.assert_allclose(
            get_affine(files.save_volume(name, VOLUME, affine=OBLIQUE_AFFINE)), OBLIQUE_AFFINE, atol=1e-4
        )


@pytest.mark.parametrize(
    "header", [f"{NRRD_HEADER}encoding: raw\ndata file: ", f"{METAIMAGE_HEADER}ElementDataFile = "]
)
def test_data_file_that_is_missing_special_or_the_output_is_rejected(header):
    name = "in.nhdr" if header.startswith("NRRD") else "in.mhd"
    Path(name).write_text(header + "data.npy\n")
    assert_cli_error(f"max {name} -k 2 -o out.npy", expected_message="data.npy")
    Path("data.npy").write_bytes(VOXEL_BYTES)
    assert_cli_error(f"max {name} -k 2 -o data.npy --force", expected_message="an input is never replaced")
    os.mkfifo("pipe")
    Path(name).write_text(header + "pipe\n")
    assert_cli_error(f"max {name} -k 2 -o out.npy", expected_message="regular file")


def test_segment_names_after_mode_and_mgz_are_unchanged():
    names = {
        "Segment0_Name": "left kidney",
        "Segment0_LabelValue": "1",
        "Segment1_Name": "a:=b",
        "Segment1_LabelValue": "2",
    }
    nrrd.write("in.seg.nrrd", (VOLUME % 3).astype("u1"), names | {"space": "RAS", "space directions": np.eye(3)})
    assert_cli_error("avg in.seg.nrrd -k 2 -o out.nrrd", expected_message="mode")
    run_cli("mode in.seg.nrrd -k 2 -o out.mgz")
    assert_cli_error("avg out.mgz -k 2 -o out.nrrd", expected_message="mode")
    run_cli("convert out.mgz -o out.seg.nrrd")
    assert list(poolcli.stats("out.seg.nrrd", by="out.seg.nrrd")["name"]) == ["left kidney", "a:=b"]


def test_summary_for_mrc_output_reports_only_a_lost_orientation():
    assert (
        "orientation"
        in run_cli("convert", files.save_volume("in.nii", VOLUME, affine=OBLIQUE_AFFINE), "-o a.mrc").stderr
    )
    assert "orientation" not in run_cli("convert", files.save_volume("in.nii", VOLUME), "-o b.mrc").stderr
    skewed = np.eye(4) + 0.2 * np.diag([1, 1, 0], k=1)
    assert (
        "orientation" not in run_cli("convert", files.save_volume("in.nii", VOLUME, affine=skewed), "-o c.mrc").stderr
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", [name for name in files.IMAGE_SOURCES if not name.endswith("gz")])
def test_header_with_mutated_bytes_gives_result_or_pool_error(source):
    files.save_volume(source, VOLUME)
    target = sorted(Path(source).iterdir())[1] if os.path.isdir(source) else Path(source)
    original = target.read_bytes()
    outcomes = set()
    for seed in range(SEED_COUNT or 40):
        rng = random.Random(seed)
        content = bytearray(original)
        for _ in range(rng.choice([0, 1, 1, 1, 2, 8])):
            offset = rng.randrange(min(len(original), rng.choice([30, 200, 1000])))
            patch = rng.choice([b"\xff", b"\0", b"\x7f\xff\xff\xff", b"-", b"9", b"nan", b"\n", rng.randbytes(2)])
            content[offset : offset + len(patch)] = patch
        target.write_bytes(content)
        start = time.process_time()
        try:
            outcomes.add(poolcli.pool_file(source, "out.nii", "max", kernel=2, force=True, memory="256M").status)
        except poolcli.PoolError as error:
            assert "internal" not in str(error), seed
            assert len(str(error)) < 500, seed
            outcomes.add("refused")
        assert time.process_time() - start < 10, seed
    assert outcomes == {"ok", "refused"}
