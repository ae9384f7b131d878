"""Known formats that are not read are named, with a remedy."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import files
from tests.support.commands import assert_cli_error
from tests.support.servers import WebServer
from tests.support.tiff_files import assert_rejected

VOXEL_BYTES = bytes(range(1, 256)) * 8


def save_files(contents):
    """Write each entry of `contents`, a mapping of paths to bytes."""
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "title", "remedy"),
    [
        ("a.czi", "CZI", "bioformats2raw"),
        ("a.PAR", "PAR/REC", "dcm2niix"),
        ("a.mif", "MRtrix", "mrconvert"),
        ("a+orig.BRIK.gz", "AFNI", "3dAFNItoNIFTI"),
        ("a.eer", "EER", "relion"),
        ("a.v", "ECAT", "dcm2niix"),
        ("a.raw", "raw voxels", ".nhdr"),
    ],
)
def test_unsupported_suffix_names_the_format_and_a_remedy(name, title, remedy):
    save_files({name: VOXEL_BYTES})
    assert_cli_error(f"max {name} -k 2 -o out.npy", expected_message=[name, title, remedy])


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.REC", {"a.REC": VOXEL_BYTES, "a.PAR": b"#"}, "PAR/REC"),
        ("a.hdr", {"a.hdr": b"!INTERFILE :=\r\n" * 40}, "Interfile"),
        ("a.img", {"a.hdr": b"!INTERFILE :=\r\n" * 40, "a.img": VOXEL_BYTES}, "Interfile"),
        ("a.mnc", {"a.mnc": b"CDF\x01" + VOXEL_BYTES}, "mnc2nii"),
        ("a.raw", {"a.raw": VOXEL_BYTES, "a.mhd": b"NDims = 3"}, "name a.mhd"),
        ("a.raw", {"a.raw": b"\2\0\2\0" * 100}, "raw voxels"),  # it starts like DICOM without a preamble
        ("a.stk", {"a.stk": b"II*\0" + VOXEL_BYTES}, "rename it"),
        ("a.eer", {"a.eer": b"II+\0" + VOXEL_BYTES}, "EER"),
        ("a.n5/raw/s0", {"a.n5/raw/s0/attributes.json": b'{"blockSize": [8]}', "a.n5/raw/s0/0/0": VOXEL_BYTES}, "N5"),
        ("layer", {"layer/info": b'{"scales": []}', "layer/8_8_8/0-64": VOXEL_BYTES}, "Neuroglancer precomputed"),
        ("precomputed://layer", {}, "Neuroglancer precomputed"),
    ],
)
def test_unsupported_content_names_the_format(name, contents, cause):
    save_files(contents)
    assert_rejected(name, cause)


@pytest.mark.parametrize(("name", "cause"), [("layer", "Neuroglancer precomputed"), ("a.raw", "raw voxels")])
def test_unsupported_format_at_a_url_is_named(name, cause):
    save_files({"layer/info": b'{"scales": []}', "a.raw": VOXEL_BYTES})
    with WebServer(".") as server:
        assert_rejected(f"{server.url}/{name}", cause)


def test_hdf5_file_with_a_generic_suffix_is_read():
    array = files.make_noise((3, 4, 5))
    os.rename(files.save_volume("plain.h5", array), "a.raw")
    np.testing.assert_array_equal(files.read_with_poolcli("a.raw"), array)
