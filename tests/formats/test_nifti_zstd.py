"""NIfTI files in Zstandard frames, checked with nibabel."""

import struct
from compression import zstd
from pathlib import Path

import nibabel
import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli

VOLUME = np.random.default_rng(0).integers(0, 2**14, (130, 120, 110), "i2")
CONTENT = nibabel.Nifti1Image(VOLUME, np.eye(4)).to_bytes()
CHECKSUM = {zstd.CompressionParameter.checksum_flag: True}


def compress_stream(content, window_log=21):
    """Return one frame without a content size, as a compressor in a pipe writes it."""
    compressor = zstd.ZstdCompressor(options=CHECKSUM | {zstd.CompressionParameter.window_log: window_log})
    return compressor.compress(content) + compressor.flush()


def compress_frames(content, frame_bytes, separator=b""):
    starts = range(0, len(content), frame_bytes)
    return separator.join(zstd.compress(content[start : start + frame_bytes], options=CHECKSUM) for start in starts)


def make_skippable_frame(byte_count):
    return struct.pack("<II", 0x184D2A5E, byte_count) + bytes(byte_count)


ENCODERS = {
    "one frame": lambda: zstd.compress(CONTENT, options=CHECKSUM),
    "stream": lambda: compress_stream(CONTENT),
    "frames": lambda: compress_frames(CONTENT, 300_001),
    "skippable": lambda: (
        make_skippable_frame(3_000_000)
        + compress_frames(CONTENT, 500_000, make_skippable_frame(4))
        + make_skippable_frame(0)
    ),
    "mixed": lambda: compress_frames(CONTENT[:400], 7) + zstd.compress(b"") + compress_stream(CONTENT[400:]),
}


def save_bytes(data, name="in.nii.zst"):
    Path(name).write_bytes(data)
    return name


@pytest.mark.parametrize("layout", ENCODERS)
@pytest.mark.parametrize("options", ["--threads 1 --memory 256M", "--threads 3"])
def test_input_with_any_frame_layout_has_the_stored_values(layout, options):
    run_cli("convert", save_bytes(ENCODERS[layout]()), "-o out.npy", options)
    np.testing.assert_array_equal(np.load("out.npy"), VOLUME, strict=True)


@pytest.mark.parametrize("layout", ["one frame", "skippable"])
@pytest.mark.parametrize("length", [5, 100, 1_000_000, -2])
def test_truncated_input_is_rejected(layout, length):
    assert_cli_error("convert", save_bytes(ENCODERS[layout]()[:length]), "-o out.npy", expected_message="truncated")


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda: compress_frames(CONTENT[:2_000_000], 500_000), "truncated"),
        (lambda: ENCODERS["stream"]()[:-4] + bytes(4), "checksum is wrong"),
        (lambda: ENCODERS["frames"]()[:-4] + bytes(4), "checksum is wrong"),
        (lambda: ENCODERS["frames"]() + b"trailing text", "not a frame"),
        (lambda: b"\x28\xb5\x2f\xfd\x01\x58\x07" + bytes(20), "dictionary 7"),
    ],
)
def test_invalid_input_is_rejected_even_if_the_fault_is_outside_the_selection(encode, cause):
    assert_cli_error("convert", save_bytes(encode()), "--select z=0:2 -o out.npy", expected_message=cause)


@pytest.mark.parametrize("first_frame_bytes", [0, 352])
def test_window_above_the_memory_limit_is_rejected_until_that_is_raised(first_frame_bytes):
    data = compress_frames(CONTENT[:first_frame_bytes], 352) + compress_stream(CONTENT[first_frame_bytes:], 28)
    assert_cli_error("convert", save_bytes(data), "-o out.npy --memory 256M", expected_message=["window", "--memory"])
    run_cli("convert in.nii.zst -o out.npy --memory 2G")
    np.testing.assert_array_equal(np.load("out.npy"), VOLUME)


@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz"])
def test_input_with_another_suffix_is_decoded_by_its_content(name):
    np.testing.assert_array_equal(files.read_with_poolcli(save_bytes(ENCODERS["frames"](), name)), VOLUME)


@pytest.mark.parametrize("compression", [None, "zstd:9"])
def test_output_consists_of_checksummed_frames_that_nibabel_reads(compression):
    poolcli.convert_file(save_bytes(CONTENT, "in.nii"), "out.nii.zst", compression=compression)
    np.testing.assert_array_equal(files.load_volume("out.nii.zst"), VOLUME, strict=True)
    data = Path("out.nii.zst").read_bytes()
    assert zstd.get_frame_info(data).decompressed_size == 2**20
    assert data[4] & 4  # the checksum flag


@pytest.mark.parametrize(("name", "codec"), [("out.nii.zst", "gzip"), ("out.nii.gz", "zstd")])
def test_codec_that_contradicts_the_suffix_is_rejected(name, codec):
    command = f"convert {save_bytes(CONTENT, 'in.nii')} -o {name} --compression {codec}"
    assert_cli_error(command, expected_message="the suffix selects", exit_code=2)


def test_batch_with_mask_template_and_sidecars_uses_the_stem():
    array = files.make_noise((4, 6, 8))
    files.save_volume("T1w.nii.zst", array)
    files.save_volume("T1w_mask.nii.zst", np.ones_like(array))
    Path("T1w.json").write_text('{"EchoTime": 0.003}')
    run_cli("max T1w.nii.zst -k 2 --mask {stem}_mask.nii.zst --sidecars -o out/")
    assert sorted(path.name for path in Path("out").iterdir()) == ["T1w.json", "T1w.nii.zst"]
    np.testing.assert_array_equal(files.load_volume("out/T1w.nii.zst"), files.split_into_windows(array, 2).max(-1))
