"""Baseline TIFF and ImageJ files: storage, tags, calibration and damage."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile

import poolcli
from poolcli.formats.tiff import ifds
from poolcli.storage.inputs import InputFile
from tests.support import files
from tests.support.commands import run_cli
from tests.support.files import read_with_poolcli
from tests.support.settings import SEED_COUNT
from tests.support.tiff_files import STACK, assert_rejected, read_first_plane, read_metadata

PLANES = STACK[:, 0]


def save_imagej(array, **fields):
    tifffile.imwrite("in.tif", array, imagej=True, metadata={"axes": "ZYX", **fields})
    return "in.tif"


def read_as_fiji(path):
    """Return the values that ImageJ reports under a linear calibration."""
    with tifffile.TiffFile(path) as tiff:
        fields = tiff.imagej_metadata
        stored = tiff.asarray()
    if "cf" not in fields or "vunit" not in fields:
        return stored
    return fields["c0"] + fields["c1"] * (stored.astype(float) + (32768 if stored.dtype == np.int16 else 0))


@pytest.mark.parametrize(
    "storage",
    [
        {"rowsperstrip": 7},
        {"byteorder": ">", "bigtiff": True},
        {"compression": "zlib", "predictor": True, "rowsperstrip": 9},
        {"compression": "zstd", "tile": (16, 32)},
        {"compression": "packbits", "metadata": None},
        {"compression": "zlib", "imagej": True, "metadata": {"axes": "ZYX"}},
        {"tile": (32, 16)},
        {"truncate": True},
        {"compression": "lzw", "volumetric": True, "tile": (2, 16, 16)},
    ],
)
def test_storage_of_any_kind_gives_same_values(storage):
    tifffile.imwrite("in.tif", PLANES, photometric="minisblack", **storage)
    poolcli.pool_file("in.tif", "out.npy", "max", kernel=2, tile=(1, 7, 9))
    np.testing.assert_array_equal(files.load_volume("out.npy"), files.split_into_windows(PLANES, 2).max(-1))


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "i8", "f2", "f8"])
def test_sample_format_of_any_kind_keeps_values(dtype):
    array = (PLANES % 2).astype(dtype)
    tifffile.imwrite("in.tif", array, photometric="minisblack")
    np.testing.assert_array_equal(read_with_poolcli("in.tif"), array, strict=True)


def test_jpeg_pages_in_ycbcr_match_tifffile():
    tifffile.imwrite("in.tif", files.make_noise((2, 32, 48, 3), "u1"), compression="jpeg", photometric="rgb")
    np.testing.assert_array_equal(read_with_poolcli("in.tif"), tifffile.imread("in.tif"))


def test_ycbcr_samples_without_jpeg_are_not_rgb():
    tifffile.imwrite("in.tif", files.make_noise((8, 8, 3), "u1"), photometric="ycbcr", subsampling=(1, 1))
    assert not read_metadata("in.tif").has_color_axis


@pytest.mark.parametrize(
    ("options", "field"),
    [({"photometric": "cielab"}, "CIELAB"), ({"extratags": [(274, "H", 1, 4, False)]}, "Orientation 4")],
)
def test_tag_without_one_meaning_is_rejected(options, field):
    tifffile.imwrite("in.tif", files.make_noise((8, 8, 3), "u1"), **options)
    assert_rejected("in.tif", field)


def test_nodata_tag_with_sparse_tile_is_excluded_and_written():
    tiles = [np.full((16, 16), 5, "i2"), None]
    nodata_tag = (42113, "s", 0, "-99", True)
    tifffile.imwrite("in.tif", iter(tiles), shape=(16, 32), dtype="i2", tile=(16, 16), extratags=[nodata_tag])
    poolcli.convert_file("in.tif", "out.tif")
    poolcli.pool_file("out.tif", "out.npy", "avg", kernel=(16, 32))
    assert files.load_volume("out.npy").item() == 5


@pytest.mark.parametrize("is_planar", [False, True])
def test_rgb_image_at_screen_resolution_keeps_samples_and_has_no_spacing(is_planar):
    image = files.make_noise((3, 40, 50) if is_planar else (40, 50, 3), "u1")
    planar_configuration = "separate" if is_planar else "contig"
    tifffile.imwrite("in.tif", image, photometric="rgb", planarconfig=planar_configuration, resolution=(72, 72))
    poolcli.pool_file("in.tif", "out.npy", "max", kernel=2)
    expected = files.split_into_windows(image, (1, 2, 2) if is_planar else (2, 2, 1)).max(-1)
    np.testing.assert_array_equal(files.load_volume("out.npy"), expected)
    assert [axis.spacing for axis in read_metadata("in.tif").axes] == [None] * 3


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
@pytest.mark.parametrize("sample_count", [3, 4])
def test_rgb_stack_when_written_matches_tifffile(name, sample_count):
    image = files.make_noise((2, 6, 7, sample_count), "u1")
    tifffile.imwrite("in.tif", image, photometric="rgb")
    poolcli.convert_file("in.tif", name)
    np.testing.assert_array_equal(tifffile.imread(name), image)
    np.testing.assert_array_equal(read_with_poolcli(name), image)


def test_appended_pages_of_one_shape_are_a_stack_and_others_need_an_index():
    for plane in PLANES:
        tifffile.imwrite("in.tif", plane, append=True)
    np.testing.assert_array_equal(read_with_poolcli("in.tif"), PLANES)
    tifffile.imwrite("in.tif", PLANES[0, :9], append=True)
    assert_rejected("in.tif", "in.tif:0")
    np.testing.assert_array_equal(read_with_poolcli("in.tif:5"), PLANES[0, :9])


def test_page_of_another_type_within_a_stack_is_detected():
    with tifffile.TiffWriter("in.tif") as writer:
        for index in range(10):
            writer.write(PLANES[0].astype("i2" if index == 4 else "u2"), metadata=None)
    assert_rejected("in.tif", "several datasets")


def test_pyramid_in_main_chain_gives_full_resolution():
    with tifffile.TiffWriter("in.tif") as writer:
        for step in (1, 2, 4):
            writer.write(PLANES[0, ::step, ::step], metadata=None)
    np.testing.assert_array_equal(read_with_poolcli("in.tif"), PLANES[0])


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
@pytest.mark.parametrize("shape", [(5, 4, 1), (5, 1, 4), (5, 1, 1), (4, 1), (2, 3, 4, 1)])
@pytest.mark.parametrize("dtype", ["i2", "f8"])
def test_page_of_width_one_keeps_shape_and_values(name, shape, dtype):
    array = files.make_noise(shape, dtype)
    poolcli.convert_file(files.save_volume("c.npy", array), name)
    with tifffile.TiffFile(name) as tiff:
        assert (tiff.pages[0].imagelength, tiff.pages[0].imagewidth) == shape[-2:]
    assert read_with_poolcli(name).shape[-2:] == shape[-2:]
    assert sorted(read_with_poolcli(name).flat) == sorted(array.flat)
    assert sorted(files.load_volume(name).flat) == sorted(array.flat)


@pytest.mark.parametrize(("name", "dtype", "is_bigtiff"), [("o.tif", "u2", False), ("o.tif", "i4", True)])
def test_output_above_classic_limit_matches_tifffile(name, dtype, is_bigtiff, monkeypatch):
    monkeypatch.setattr(ifds, "MAX_CLASSIC_OFFSET", 10_000)
    poolcli.convert_file(files.save_volume("c.npy", PLANES.astype(dtype)), name)
    with tifffile.TiffFile(name) as tiff:
        assert tiff.is_bigtiff == is_bigtiff
        assert len(tiff.pages) == (len(PLANES) if is_bigtiff else 1)
        np.testing.assert_array_equal(tiff.asarray(), PLANES)
    np.testing.assert_array_equal(read_with_poolcli(name), PLANES)


@pytest.mark.parametrize(("select", "fraction"), [(None, 1), ("2=0:32", 1 / 16)])
def test_small_tiles_when_selected_are_read_in_few_calls(select, fraction, monkeypatch):
    tifffile.imwrite("in.tif", files.make_noise((2, 512, 512), "u1"), tile=(16, 16), compression="zlib")
    read_sizes = []
    read_at = InputFile.read_at

    def record_read(opened, buffer, offset):
        read_sizes.append(len(buffer))
        return read_at(opened, buffer, offset)

    monkeypatch.setattr(InputFile, "read_at", record_read)
    poolcli.convert_file("in.tif", "out.npy", select=select)
    max_metadata_bytes = 2**16
    assert sum(read_sizes) < fraction * os.path.getsize("in.tif") + max_metadata_bytes
    assert len(read_sizes) <= 128


def test_strip_that_is_too_short_is_rejected():
    tifffile.imwrite("in.tif", PLANES[0], compression="packbits")
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        tiff.pages[0].tags["ImageLength"].overwrite(41)
        tiff.pages[0].tags["RowsPerStrip"].overwrite(41)
        tiff.pages[0].tags["ImageDescription"].overwrite("")
    assert_rejected("in.tif", "truncated")


def test_page_chain_with_cycle_is_rejected():
    tifffile.imwrite("in.tif", PLANES, photometric="minisblack")
    with tifffile.TiffFile("in.tif") as tiff:
        link_offset = tiff.pages.next_page_offset
        target_offset = tiff.pages[2].offset
    data = bytearray(Path("in.tif").read_bytes())
    struct.pack_into("<I", data, link_offset, target_offset)
    Path("in.tif").write_bytes(data)
    assert_rejected("in.tif", "circular")


def test_hyperstack_when_pooled_keeps_channels_and_calibration():
    fields = {"axes": "ZCYX", "spacing": 0.4, "unit": "micron"}
    tifffile.imwrite("in.tif", STACK, imagej=True, resolution=(10, 5), metadata=fields)
    run_cli("max in.tif -k 2 -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        np.testing.assert_array_equal(tiff.asarray(), files.split_into_windows(STACK, (2, 1, 2, 2)).max(-1))
        assert tiff.series[0].axes == "ZCYX"
        assert tiff.imagej_metadata["unit"] == "micron"
        assert (tiff.imagej_metadata["spacing"], *tiff.pages[0].resolution) == pytest.approx((0.8, 5, 2.5))


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_imagej_geometry_after_conversion_matches_tifffile(seed):
    random = np.random.default_rng(seed)
    array = files.make_noise((2, 3, 2, 4, 5), random.choice(["u1", "u2", "f4"]), seed)
    fields = {"axes": "TZCYX", "spacing": random.uniform(0.1, 5), "finterval": random.uniform(1, 900)}
    fields |= {name: str(random.choice(["nm", "um", "µm", "mm", "cm"])) for name in ("unit", "yunit", "zunit")}
    fields |= {f"{letter}origin": float(random.integers(-3, 3)) for letter in "xyz"}
    fields["inverty"] = bool(random.integers(2))
    fields["tunit"], seconds_per_unit = [("msec", 1e-3), ("sec", 1), ("min", 60)][random.integers(3)]
    tifffile.imwrite("in.tif", array, imagej=True, resolution=random.uniform(0.5, 20, 2), metadata=fields)
    poolcli.convert_file("in.tif", "out.tif")
    with tifffile.TiffFile("in.tif") as source, tifffile.TiffFile("out.tif") as output:
        np.testing.assert_array_equal(output.asarray(), array)
        assert output.imagej_metadata["finterval"] == pytest.approx(fields["finterval"] * seconds_per_unit)
        for letter in "ZYX":
            expected = source.series[0].coords[letter]
            np.testing.assert_allclose(output.series[0].coords[letter], expected, rtol=1e-6, atol=1e-6)


def test_imagej_units_with_unicode_escapes_are_decoded():
    save_imagej(PLANES, unit=r"\u00B5m", zunit=r"\u00C5")
    assert [axis.unit for axis in read_metadata("in.tif").axes] == ["angstrom", "um", "um"]
    save_imagej(PLANES, axes="TYX", finterval=2, tunit=r"\u00b5s")
    assert read_metadata("in.tif").axes[0].unit == "us"


@pytest.mark.parametrize(("value_unit", "expected"), [("µg", r"\u00B5g"), (r"\u00B5g\u000A", r"\u00B5g\u000A")])
def test_imagej_value_unit_outside_printable_ascii_is_written_with_escapes(value_unit, expected):
    poolcli.convert_file(save_imagej(PLANES, cf=0, c0=1, c1=2, vunit=value_unit), "out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.imagej_metadata["vunit"] == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"unit": "furlong"}, "unit 'furlong'"),
        ({"unit": "um", "zunit": "sec"}, "zunit 'sec'"),
        ({"axes": "TYX", "finterval": 2, "tunit": "Hz"}, "tunit 'Hz'"),
        ({"order": "xyz"}, "order='xyz'"),
        ({"cf": 8, "c0": 1, "c1": 2, "vunit": "OD"}, "cf=8"),
        ({"cf": 1, "c0": 1, "c1": 2, "vunit": "OD"}, "c2"),
    ],
)
def test_imagej_field_with_unknown_value_is_rejected(fields, message):
    assert_rejected(save_imagej(PLANES, **fields), message)


@pytest.mark.parametrize(("dtype", "shift"), [("u1", 0), ("u2", 0), ("i2", 32768)])
@pytest.mark.parametrize("slope", [1.0, -0.5])
def test_linear_calibration_in_any_output_keeps_real_values(dtype, shift, slope):
    save_imagej(PLANES.astype(dtype), cf=0, c0=-32768.0, c1=slope, vunit="HU")
    expected = -32768 + slope * (PLANES.astype(float) + shift)
    np.testing.assert_array_equal(read_with_poolcli("in.tif"), expected)
    poolcli.convert_file("in.tif", "out.tif")
    np.testing.assert_array_equal(read_as_fiji("out.tif"), expected)
    poolcli.pool_file("in.tif", "out.ome.tif", "max", kernel=2)
    np.testing.assert_array_equal(tifffile.imread("out.ome.tif"), files.split_into_windows(expected, 2).max(-1))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cf": 1, "c0": 1, "c1": 2, "c2": 3}, 1 + 2.0 * PLANES + 3.0 * PLANES**2),
        ({"cf": 11, "c0": 2, "c1": 0.01, "c2": 3}, 2 * np.exp(-0.01 * PLANES) + 3),
        ({"cf": 0, "c0": -50, "c1": 1, "zeroclip": True}, np.maximum(PLANES - 50.0, 0)),
    ],
)
def test_nonlinear_calibration_when_read_is_applied(fields, expected):
    np.testing.assert_allclose(read_with_poolcli(save_imagej(PLANES, vunit="OD", **fields)), expected, rtol=1e-6)


def test_calibration_of_float_image_is_ignored():
    np.testing.assert_array_equal(
        read_with_poolcli(save_imagej(PLANES.astype("f4"), cf=0, c0=5, c1=2, vunit="OD")), PLANES
    )


def test_lut_colors_through_ome_tiff_are_kept_without_display_range():
    luts = [np.outer(color, np.arange(256)).astype("u1") for color in ([1, 0, 1], [0, 1, 0])]
    save_imagej(STACK, axes="ZCYX", LUTs=luts, Ranges=(0, 9, 0, 9))
    poolcli.convert_file("in.tif", "out.ome.tif")
    assert [channel.color for channel in read_metadata("out.ome.tif").axes[0].channels] == ["FF00FF", "00FF00"]
    poolcli.pool_file("out.ome.tif", "out.tif", "avg", kernel=2)
    with tifffile.TiffFile("out.tif") as tiff:
        np.testing.assert_array_equal(tiff.imagej_metadata["LUTs"], luts)
        assert not {"Ranges", "min", "max"} & tiff.imagej_metadata.keys()


def test_lsm_metadata_when_read_gives_spacing():
    record = np.zeros(1, tifffile.TIFF.CZ_LSMINFO)
    record["MagicNumber"] = 0x0400494C
    record["StructureSize"] = record.nbytes
    for letter, length in zip(("X", "Y", "Z", "Channels", "Time"), (50, 40, 5, 1, 1), strict=True):
        record[f"Dimension{letter}"] = length
    for letter, meters in zip("XYZ", (1e-7, 2e-7, 3e-6), strict=True):
        record[f"VoxelSize{letter}"] = meters
    with tifffile.TiffWriter("in.lsm") as writer:
        for plane in PLANES:
            writer.write(plane, metadata=None, extratags=[(34412, "B", record.nbytes, record.tobytes(), True)])
            writer.write(plane[:4, :5], metadata=None, subfiletype=1)
    np.testing.assert_array_equal(read_with_poolcli("in.lsm"), PLANES)
    assert [axis.spacing_mm for axis in read_metadata("in.lsm").axes] == pytest.approx([3e-3, 2e-4, 1e-4])


@pytest.mark.parametrize("seed", range(SEED_COUNT or 5))
def test_mutated_file_when_read_gives_values_or_clear_error(seed):
    random = np.random.default_rng(seed)
    options = [
        {"imagej": True, "metadata": {"axes": "ZCYX", "unit": "um", "cf": 0, "c0": 1, "c1": 2, "vunit": "a"}},
        {"ome": True, "metadata": {"axes": "ZCYX", "PhysicalSizeX": 2, "Plane": {"PositionZ": [1, 2, 3, 4]}}},
        {"compression": "zlib", "rowsperstrip": 2},
        {"tile": (16, 16), "metadata": None, "bigtiff": True},
        {"metadata": None, "byteorder": ">"},
    ][seed % 5]
    tifffile.imwrite("in.tif", STACK[:2, :, :4, :5], photometric="minisblack", **options)
    original = Path("in.tif").read_bytes()
    for _ in range(30):
        data = bytearray(original)
        for offset in random.integers(len(data), size=random.integers(1, 4)):
            data[offset] = random.choice([0, 1, 255, ord("9"), random.integers(256)])
        Path("in.tif").write_bytes(data)
        try:
            voxel_count = read_first_plane("in.tif").size
        except poolcli.PoolError as error:
            assert "cannot read it" not in str(error)
        else:
            assert voxel_count > 0
