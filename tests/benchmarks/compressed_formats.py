"""Benchmarks of compressed TIFF output, OME-TIFF pyramids and .nii.zst."""

import numpy as np
import tifffile

import poolcli
from tests.benchmarks.processes import PEER_COMMAND, check_downsampled, compare_commands, get_input_path, get_volume

_ROUND_COUNT = 3
_SLIDE_SHAPE = (12288, 12288)  # as many pixels as the volume "mid"
_SLIDE_LEVEL_COUNT = 6  # after level 0


def measure_tiff_output(title, codec):
    source = get_input_path("mid", ".npy")
    output = "out/copy.tif"
    peers = {"tifffile": PEER_COMMAND.format(f"compress_with_tifffile {codec}", source, output)}

    def verify_output():
        np.testing.assert_array_equal(tifffile.imread(output, key=288), get_volume("mid")[288])

    arguments = f"convert {source} --compression {codec} -o {output}"
    return compare_commands(title, arguments, peers, verify_output, round_count=_ROUND_COUNT)


def measure_slide_pyramid(title):
    planes = get_volume("mid").view("u2").reshape(24, 24, 512, 512)
    slide = planes.swapaxes(1, 2).reshape(_SLIDE_SHAPE)
    tifffile.imwrite("slide.tif", slide)
    output = "out/slide.ome.tif"
    peer_function = f"build_pyramid_with_tifffile_tinybrain {_SLIDE_LEVEL_COUNT}"
    peers = {"tifffile+tinybrain": PEER_COMMAND.format(peer_function, "slide.tif", output)}

    def verify_output():
        actual = tifffile.imread(output, level=3)[:64]
        assert np.abs(actual - slide[:512].reshape(64, 8, -1, 8).mean((1, 3))).max() <= 1

    arguments = f"pyramid avg slide.tif --levels {_SLIDE_LEVEL_COUNT} --compression gzip -o {output}"
    return compare_commands(title, arguments, peers, verify_output, round_count=_ROUND_COUNT)


def measure_zstd_halving(title, has_small_frames):
    source = get_input_path("mid", ".nii.zst")
    if has_small_frames:
        source = poolcli.convert_file(source, "frames.nii.zst", force=True).output
    output = "out/half.nii.zst"
    peers = {"nibabel+tinybrain": PEER_COMMAND.format("halve_with_nibabel_tinybrain", source, output)}
    arguments = f"avg {source} -k 2 --dtype same -o {output}"
    return compare_commands(title, arguments, peers, lambda: check_downsampled(output, "mid"), round_count=_ROUND_COUNT)


def list_benchmarks():
    """Yield the title, the function and the arguments of each benchmark."""
    for codec in ("gzip", "zstd"):
        yield f"300 MB NPY to TIFF with {codec}", measure_tiff_output, codec
    yield "300 MB slide to an OME-TIFF pyramid with gzip", measure_slide_pyramid
    yield "300 MB .nii.zst of one frame, halved", measure_zstd_halving, False
    yield "300 MB .nii.zst of 1 MB frames, halved", measure_zstd_halving, True
