"""Compressed TIFF output and OME-TIFF pyramids, checked with tifffile."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile

import poolcli
from poolcli.formats.tiff import ifds
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.tiff_files import assert_rejected, read_metadata

SLIDE = files.make_noise((601, 530, 3), "u1")
STACK = files.make_noise((2, 2, 3, 300, 270), "u2")
COMPRESSION_CODES = {"gzip": 8, "gzip:7": 8, "zstd": 50000, "zstd:5": 50000, "lzw": 5}


def save_slide():
    tifffile.imwrite("slide.tif", SLIDE, resolution=(20_000, 20_000), resolutionunit="centimeter")
    return "slide.tif"


def save_stack():
    metadata = {"axes": "TCZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2, "TimeIncrement": 3}
    metadata["Channel"] = {"Name": ["DAPI", "GFP <&>"], "Color": [65535, 16711935]}
    tifffile.imwrite("stack.ome.tif", STACK, photometric="minisblack", metadata=metadata)
    return "stack.ome.tif"


def compute_max_level(array, factor, plane_axes=(-2, -1)):
    for axis in plane_axes:
        array = np.maximum.reduceat(array, range(0, array.shape[axis], factor), axis)
    return array


def read_levels(path):
    with tifffile.TiffFile(path) as tiff:
        (series,) = tiff.series
        return [level.asarray() for level in series.levels]


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
@pytest.mark.parametrize("codec", COMPRESSION_CODES)
def test_compressed_output_with_any_codec_has_the_values_and_metadata_of_an_uncompressed_one(name, codec):
    poolcli.convert_file(save_stack(), name, compression=codec)
    poolcli.convert_file("stack.ome.tif", f"plain_{name}")
    with tifffile.TiffFile(name) as tiff:
        assert {(page.compression, page.is_tiled) for page in tiff.pages} == {(COMPRESSION_CODES[codec], False)}
        assert not tiff.is_bigtiff
        np.testing.assert_array_equal(tiff.asarray(), tifffile.imread(f"plain_{name}"), strict=True)
    assert read_metadata(name).axes == read_metadata(f"plain_{name}").axes
    assert os.path.getsize(name) < 0.8 * STACK.nbytes


@pytest.mark.parametrize("shape", [(9,), (1, 1), (3, 700, 301), (40, 5000), (2, 3, 5, 7)])
@pytest.mark.parametrize("source", ["c.npy", "f.npy"])
def test_compressed_output_with_any_shape_and_storage_order_round_trips(shape, source):
    array = files.make_noise(shape, "f4")
    poolcli.convert_file(files.save_volume(source, array), "out.ome.tif", compression="zstd")
    np.testing.assert_array_equal(tifffile.imread("out.ome.tif").squeeze(), array.squeeze(), strict=True)


@pytest.mark.parametrize(
    "command",
    [
        "max c.npy -k 1 --compression gzip -o {}.tif",
        "pyramid avg c.npy --compression zstd -o {}.ome.tif",
        "pyramid avg c.npy -o {}.ome.tif",
    ],
)
def test_segmented_output_with_any_tile_and_threads_has_identical_bytes(command):
    files.save_volume("c.npy", files.make_noise((3, 700, 600)))
    run_cli(command.format("first"))
    run_cli(command.format("second"), "--threads 3 --tile", "100,100" if "pyramid" in command else "3,100,100")
    (first_path,) = Path().glob("first*")
    assert first_path.read_bytes() == Path(first_path.name.replace("first", "second")).read_bytes()
    assert len(os.listdir()) == 3


@pytest.mark.parametrize(
    ("output", "codec"), [("out.tif", "blosc"), ("out.ome.tif", "lzf"), ("out.h5", "lzw"), ("out.zarr", "lzw")]
)
def test_codec_that_the_format_lacks_is_rejected(output, codec):
    command = f"convert {save_slide()} -o {output} --compression {codec}"
    assert_cli_error(command, expected_message=[f"no {codec} codec", "gzip"], exit_code=2)


def test_compressed_ome_output_of_scaled_input_has_real_values():
    stored = files.make_noise((7, 6, 5))
    poolcli.convert_file(files.save_scaled_nifti("in.nii", stored, 0.5, -3), "out.ome.tif", compression="gzip")
    np.testing.assert_array_equal(tifffile.imread("out.ome.tif"), stored.T * 0.5 - 3)


def test_disk_estimate_of_compressed_pyramid_includes_its_sorted_copy():
    def estimate_disk_bytes(codec):
        return poolcli.pyramid_file(save_slide(), "out.ome.tif", "max", compression=codec, dry_run=True).plan["disk"]

    assert estimate_disk_bytes("gzip") == 2 * estimate_disk_bytes("none")


def test_pyramid_of_rgb_slide_has_tiled_sub_ifds():
    run_cli("pyramid max", save_slide(), "--axes y,x --compression gzip -o slide.ome.tif")
    with tifffile.TiffFile("slide.ome.tif") as tiff:
        (page,) = tiff.pages
        assert [each.subfiletype for each in (page, *page.pages)] == [0, 1, 1]
        for level, each in enumerate((page, *page.pages)):
            assert (each.is_tiled, each.compression, each.photometric) == (True, 8, tifffile.PHOTOMETRIC.RGB)
            assert each.get_resolution(tifffile.RESUNIT.MICROMETER) == pytest.approx((2 / 2**level,) * 2)
            np.testing.assert_array_equal(each.asarray(), compute_max_level(SLIDE, 2**level, (0, 1)), strict=True)
        assert len(ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image")) == 1


@pytest.mark.parametrize("is_big", [False, True])
@pytest.mark.parametrize(
    ("codec", "factor", "level_count"), [(None, 2, 2), ("zstd", 3, 3), ("gzip", 4, 1), (None, 2, 0)]
)
def test_pyramid_of_stack_is_reduced_in_x_and_y_only(is_big, codec, factor, level_count, monkeypatch):
    if is_big:
        monkeypatch.setattr(ifds, "MAX_CLASSIC_OFFSET", STACK.nbytes)
    poolcli.pyramid_file(save_stack(), "out.ome.tif", "max", compression=codec, factor=factor, levels=level_count)
    with tifffile.TiffFile("out.ome.tif") as tiff:
        assert (tiff.is_bigtiff, len(tiff.pages)) == (is_big, 12)
    levels = read_levels("out.ome.tif")
    assert len(levels) == level_count + 1
    for level, actual in enumerate(levels):
        np.testing.assert_array_equal(actual, compute_max_level(STACK, factor**level), strict=True)


@pytest.mark.parametrize("factor", [2, 5])
def test_pyramid_level_when_read_equals_a_separate_file(factor):
    options = f"--axes y,x --factor {factor} --levels 4 --compression gzip"
    run_cli("pyramid avg", save_stack(), options, "-o out.ome.tif")
    run_cli("pyramid avg stack.ome.tif", options, "-o level{level}.ome.tif")
    for level in range(5):
        expected = read_metadata(f"level{level}.ome.tif")
        for name in (f"out.ome.tif:{level}", f"out.ome.tif:0/{level}"):
            assert read_metadata(name).axes == expected.axes
        np.testing.assert_array_equal(files.read_with_poolcli(name), tifffile.imread(f"level{level}.ome.tif"))
    channels = read_metadata("out.ome.tif:1").axes[1].channels
    assert [(channel.name, channel.color) for channel in channels] == [("DAPI", "0000FF"), ("GFP <&>", "00FF00")]
    assert len(json.loads(run_cli("info --json out.ome.tif").stdout)["levels"]) == 5
    assert_rejected("out.ome.tif:5", "no dataset 5", "4 (")


def test_pyramid_from_tifffile_with_two_images_gives_each_level_its_spacing():
    plane = files.make_noise((67, 101), "u1")
    with tifffile.TiffWriter("in.ome.tif") as writer:
        writer.write(plane[:9])
        writer.write(plane, subifds=1, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
        writer.write(plane[:64:4, :100:4], subfiletype=1)
    np.testing.assert_array_equal(files.read_with_poolcli("in.ome.tif:1/1"), plane[:64:4, :100:4])
    assert [(axis.spacing, axis.origin) for axis in read_metadata("in.ome.tif:1/1").axes] == [(2, 0.75)] * 2
    assert read_metadata("in.ome.tif:1").shape == plane.shape


@pytest.mark.parametrize("options", ["--factor 1,2,2", "--factor 2,2", "--factor x=2,y=2", "--axes x,y"])
def test_pyramid_options_that_keep_z_give_the_default_levels(options):
    run_cli("pyramid max", save_stack(), options, "-o out.ome.tif")
    np.testing.assert_array_equal(read_levels("out.ome.tif")[-1], compute_max_level(STACK, 2))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--axes z,y,x", "not along axis z"),
        ("--factor 2,2,2", "not along axis z"),
        ("--axes t,y,x", "not along axis t"),
        ("--axes x", "not 1 and 2"),
        ("--factor 2,4", "not 2 and 4"),
    ],
)
def test_pyramid_outside_the_ome_tiff_specification_is_rejected(options, cause):
    assert_cli_error("pyramid avg", save_stack(), options, "-o out.ome.tif", expected_message=[cause, "--axes y,x"])


def test_pyramid_into_plain_tiff_is_rejected():
    assert_cli_error("pyramid avg", save_slide(), "-o out.tif", expected_message=".ome.tif", exit_code=2)


def test_pyramid_of_unnamed_color_array_needs_axes():
    assert_cli_error("pyramid max", files.save_volume("c.npy", SLIDE), "-o out.ome.tif", expected_message="--axes 0,1")
    run_cli("pyramid max c.npy -o out.ome.tif --axes 0,1")
    np.testing.assert_array_equal(read_levels("out.ome.tif")[1], compute_max_level(SLIDE, 2, (0, 1)).transpose(2, 0, 1))


def test_mode_pyramid_of_rgb_slide_keeps_whole_colors():
    poolcli.pyramid_file(save_slide(), "out.ome.tif", "mode", compression="gzip")
    poolcli.pool_file("slide.tif", "half.tif", "mode", kernel=2, ceil=True)
    np.testing.assert_array_equal(read_levels("out.ome.tif")[1], tifffile.imread("half.tif"))


def test_pyramid_with_update_skips_only_an_unmodified_output_with_equal_options():
    def run_update(**options):
        return poolcli.pyramid_file("slide.tif", "out.ome.tif", "avg", update=True, **options).status

    save_slide()
    statuses = [run_update(compression="gzip"), run_update(compression="gzip"), run_update(), run_update()]
    assert statuses == ["ok", "skipped", "ok", "skipped"]
    os.utime("out.ome.tif", (0, 0))
    assert run_update() == "ok"


def test_pyramid_that_replaces_its_input_is_rejected():
    assert_cli_error("pyramid avg", save_stack(), "-o stack.ome.tif --force", expected_message="also an input")
