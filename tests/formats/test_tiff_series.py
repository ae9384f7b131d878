"""Directories of TIFF files, and patterns that name a file for each position."""

import os
import pickle
import random
from itertools import product

import numpy as np
import pytest
import tifffile

import poolcli
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from poolcli.formats.tiff import names
from poolcli.model.volume import Channel
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.files import read_with_poolcli
from tests.support.settings import SEED_COUNT
from tests.support.tiff_files import assert_rejected, read_metadata

PATTERN = "series/img_t{t}_{c}_z{z}.tif"


def save_series(stems, shape=(4, 6), **options):
    """Write series/STEM.tif for each of `stems`, filled with its index."""
    for index, stem in enumerate(stems):
        os.makedirs(os.path.dirname(f"series/{stem}"), exist_ok=True)
        tifffile.imwrite(f"series/{stem}.tif", np.full(shape, index, "u2"), **options)
    return "series"


def save_pattern_series():
    save_series([f"img_t{t}_{c}_z{z}" for t, c, z in product((1, 2), ("Cy5", "DAPI"), (8, 9, 10))])


@pytest.mark.parametrize(
    ("stems", "expected_lengths"),
    [
        ("z8 z9 z10", {"z": 3}),
        ("img-001 img-002 img-003", {"z": 3}),
        ("img_-0000 img_-0001", {"z": 2}),
        ("z-2 z-1 z0 z+1", {"z": 4}),
        ("z_\N{MINUS SIGN}2 z_\N{MINUS SIGN}1 z_0", {"z": 3}),
        ("z_-3 z_-2 z_-1", {"z": 3}),
        ("z_0um z_0.25um z_0.5um z_0.75um z_1um", {"z": 5}),
        ("z0.33 z0.67 z1.00", {"z": 3}),
        ("scan1.9 scan1.10 scan1.11", {"z": 3}),
        ("2024-05-01_s10 2024-05-01_s20 2024-05-01_s30", {"z": 3}),
        ("mouse_C_1 mouse_C_2", {"z": 2}),
        ("well_ch0 well_ch1", {"c": 2}),
        ("ch488 ch561 ch640", {"c": 3}),
        ("t000 t001", {"t": 2}),
        ("a_5min a_10min", {"t": 2}),
        ("Z0C1T0 Z1C1T0 Z0C2T0 Z1C2T0 Z0C1T1 Z1C1T1 Z0C2T1 Z1C2T1", {"t": 2, "c": 2, "z": 2}),
    ],
)
def test_directory_with_complete_grid_gives_ordered_axes(stems, expected_lengths):
    volume = read_metadata(save_series(stems.split()))
    lengths = {axis.name: length for axis, length in zip(volume.axes, volume.shape, strict=True)}
    assert lengths == expected_lengths | {"y": 4, "x": 6}
    assert list(read_with_poolcli("series")[..., 0, 0].flat) == list(range(len(stems.split())))


@pytest.mark.parametrize(
    ("stems", "cause"),
    [
        ("z1 z2 z4", "between z2.tif and z4.tif"),
        ("z0.1 z0.2 z0.4", "between z0.2.tif and z0.4.tif"),
        ("z1 z2 MAX_z", "MAX_z.tif"),
        ("z1 z01 z2", "z1.tif and z01.tif"),
        ("z0_DAPI z0_GFP z1_DAPI z1_GFP", "template"),
        ("c0_z0 c0_z1 c1_z0", "c=1, z=1"),
        ("a0_0 a0_1 a1_0 a1_1", "second field"),
        ("Pos0 Pos1", "does not mark"),
    ],
)
def test_directory_with_irregular_names_is_rejected(stems, cause):
    assert_rejected(save_series(stems.split()), cause, "img_t{t}_ch{c}_z{z}.tif")


@pytest.mark.parametrize(
    ("template", "expected_axis"),
    [
        ("a - C={}", "c"),
        ("Channel #{}", "c"),
        ("a - T={}", "t"),
        ("a_Time Point {}", "t"),
        ("day{}", "t"),
        ("a_{} min", "t"),
        ("a_{}hours", "t"),
        ("a - Z={}", "z"),
        ("a_{}_min", "z"),
        ("a_{} stack", "z"),
    ],
)
def test_directory_with_marked_field_gives_that_axis(template, expected_axis):
    assert read_metadata(save_series(map(template.format, (1, 2)))).axes[0].name == expected_axis


@pytest.mark.parametrize("template", ["a_w{}", "tile_x{}", "a_cam{}", "a_echo{}", "a_{}deg", "a_{} nm", "Position #{}"])
def test_directory_with_acquisition_setting_field_is_rejected(template):
    assert_rejected(save_series(map(template.format, (1, 2))), "does not mark")


def test_directory_of_stacks_with_time_field_gives_four_axes():
    save_series(["t0", "t1"], (5, 4, 6), imagej=True, metadata={"axes": "ZYX", "unit": "um", "spacing": 3})
    assert [axis.spacing for axis in read_metadata("series").axes] == [None, 3, 1, 1]
    np.testing.assert_array_equal(read_with_poolcli("series"), np.indices((2, 5, 4, 6))[0])


def test_directory_of_stacks_with_unmarked_field_is_rejected():
    assert_rejected(save_series(["a0", "a1"], (5, 4, 6)), "axis z", "stack='t'")


@pytest.mark.parametrize("options", [{"imagej": True, "metadata": {"unit": "um", "spacing": 3}}, {"ome": True}])
def test_slices_with_declared_thickness_give_z_spacing(options):
    save_series(["z0", "z1"], **{"metadata": {"PhysicalSizeZ": 3}} | options)
    assert read_metadata("series").axes[0].spacing_mm == pytest.approx(3e-3)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((3, 6), {}, "3x6"),
        ((4, 6), {"resolution": (5, 5), "resolutionunit": "centimeter"}, "spacing"),
        ((4, 6), {"imagej": True, "metadata": {"cf": 0, "c0": 1, "c1": 2, "vunit": "a"}}, "value calibration"),
    ],
)
def test_slice_that_differs_from_first_is_rejected(shape, options, cause):
    save_series(["z0", "z1", "z2"], resolution=(10, 10), resolutionunit="centimeter")
    tifffile.imwrite("series/z1.tif", np.zeros(shape, "u2"), **options)
    assert_rejected("series", "z1.tif", cause)


def test_pattern_with_word_field_names_channels():
    save_pattern_series()
    tifffile.imwrite("series/img_t1_DAPI_zMAX.tif", np.zeros((2, 2), "u1"))
    np.testing.assert_array_equal(read_with_poolcli(PATTERN)[..., 0, 0], np.arange(12).reshape(2, 2, 3))
    assert [channel.name for channel in read_metadata(PATTERN).axes[1].channels] == ["Cy5", "DAPI"]


def test_pattern_with_repeated_field_spans_directories():
    save_series([f"t{t}/img[{t}]-{z}" for t, z in product(range(2), (1, 2))])
    np.testing.assert_array_equal(read_with_poolcli("series/t{t}/img[{t}]-{z}.tif")[..., 0, 0], [[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a{z:03d}.tif", "{z:03d}"),
        ("a{z}.npy", "end in .tif"),
        (PATTERN, "t=2, c=Cy5, z=9"),
        ("series/a{z}.tif", "no file"),
        ("a{x}.tif", "{x}"),
        ("{t}{z}.tif", "two fields"),
    ],
)
def test_pattern_without_complete_grid_is_rejected(pattern, cause):
    save_pattern_series()
    os.remove("series/img_t2_Cy5_z9.tif")
    assert_rejected(pattern, cause)


def test_pattern_member_as_output_is_rejected():
    save_pattern_series()
    assert_cli_error("convert", PATTERN, "-o series/img_t2_Cy5_z9.tif --force", expected_message="also an input")


@pytest.mark.parametrize(("command", "output"), [("convert", PATTERN), ("convert", "z{z}.tif"), ("stats", "{c}.tsv")])
def test_pattern_field_in_output_is_rejected(command, output):
    save_pattern_series()
    assert_cli_error(command, PATTERN, "-o", output, "--force", expected_message="output is one file", exit_code=2)


@pytest.mark.parametrize(
    ("stem_format", "channel_names"),
    [
        ("a_{c}_z{z}", ["Cy5", "Cy5.5", "GFP (488)"]),
        ("{c}_{z}", ["Alexa_488", "Alexa_594", "DAPI", "GFP [a,b]"]),
        ("{c}/z{z}", ["GFP", "GFP_low"]),
    ],
)
def test_pattern_with_punctuated_words_keeps_every_channel(stem_format, channel_names):
    save_series([stem_format.format(c=name, z=z) for name, z in product(channel_names, range(2))])
    assert [channel.name for channel in read_metadata(f"series/{stem_format}.tif").axes[0].channels] == channel_names


@pytest.mark.parametrize("derived_name", ["DAPI_cp_masks", "MAX_DAPI", "DAPI.ome"])
def test_pattern_with_files_derived_from_a_channel_ignores_them(derived_name):
    save_series([f"z{z}_{name}" for name, z in product(("DAPI", "GFP", derived_name), range(2))])
    np.testing.assert_array_equal(read_with_poolcli("series/z{z}_{c}.tif")[..., 0, 0], [[0, 1], [2, 3]])


def make_channel_options(variant, name, color):
    """Return the options of tifffile.imwrite that store the `name` and the RRGGBB `color` of a single channel."""
    lut = np.outer(np.frombuffer(bytes.fromhex(color), "u1") // 255, np.arange(256)).astype("u1")
    return {
        "colormap": {"imagej": True, "colormap": lut.astype("u2") << 8},
        "luts": {"imagej": True, "metadata": {"LUTs": [lut]}},
        "ome": {"ome": True, "metadata": {"Channel": {"Name": name, "Color": int(f"{color}FF", 16)}}},
    }[variant]


@pytest.mark.parametrize("variant", ["colormap", "luts", "ome"])
@pytest.mark.parametrize(
    ("colors", "expected_colors"), [(["0000FF", "FFFF00"], ["0000FF", "FFFF00"]), (["FFFFFF"] * 2, [None, None])]
)
def test_series_with_a_channel_in_each_file_has_their_names_and_colors(variant, colors, expected_colors):
    for t, c, z in product(range(2), range(2), range(3)):
        options = make_channel_options(variant, ("DAPI", "YFP")[c], colors[c])
        save_series([f"img_t{t}_ch{c}_z{z}"], **options)
    channels = read_metadata("series").axes[1].channels or [Channel("")] * 2
    assert [channel.color for channel in channels] == expected_colors
    assert [channel.name for channel in channels] == (["DAPI", "YFP"] if variant == "ome" else ["", ""])


def test_pattern_with_directory_fields_expands_templates_to_the_common_directory():
    save_series([f"t{t}/{z}" for t, z in product(range(2), range(2))])
    run_cli("convert series/t{t}/{z}.tif -o {parent}/{stem}.npy")
    assert np.load("series/series.npy").shape == (2, 2, 4, 6)


def test_pattern_over_one_multi_file_ome_image_opens_it_only_whole():
    positions = list(product(range(2), range(2)))
    planes = "".join(
        f'<TiffData FirstT="{t}" FirstZ="{z}" IFD="0"><UUID FileName="t{t}_z{z}.ome.tif">u{t}{z}</UUID></TiffData>'
        for t, z in positions
    )
    sizes = 'SizeX="6" SizeY="4" SizeZ="2" SizeC="1" SizeT="2"'
    description = f'<OME><Image><Pixels DimensionOrder="XYZCT" {sizes}>{planes}</Pixels></Image></OME>'
    save_series([f"t{t}_z{z}.ome" for t, z in positions], description=description, metadata=None, ome=False)
    np.testing.assert_array_equal(read_with_poolcli("series/t{t}_z{z}.ome.tif")[..., 0, 0], [[0, 1], [2, 3]])
    assert_rejected("series/t0_z{z}.ome.tif", "OME image of 4", "select")


def test_pattern_as_mask_of_a_single_file_is_read():
    save_series(["z0", "z1"])
    run_cli("sum", files.save_volume("c.npy", np.ones((2, 4, 6), "u1")), "--global --mask series/z{z}.tif -o out.npy")
    assert np.load("out.npy").item() == 24


def test_pattern_in_another_working_directory_reopens_from_its_opener(monkeypatch):
    save_pattern_series()
    with open_source(Location(PATTERN)) as source:
        opener = pickle.dumps(source.make_opener())
    monkeypatch.chdir("series")
    with pickle.loads(opener)() as reopened:
        assert reopened.volume.shape == (2, 2, 3, 4, 6)


def test_pattern_with_update_reruns_only_after_a_change():
    save_series(["z0", "z1"])
    command = "convert series/z{z}.tif -o out.tif --update"
    run_cli(command)
    first_inode = os.stat("out.tif").st_ino
    run_cli(command)
    assert os.stat("out.tif").st_ino == first_inode
    tifffile.imwrite("series/z2.tif", np.zeros((4, 6), "u2"))
    run_cli(command)
    assert files.load_volume("out.tif").shape == (3, 4, 6)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 5))
def test_mutated_names_when_arranged_give_permutation_or_pool_error(seed):
    generator = random.Random(seed)
    for _ in range(100):
        stems = [f"a_t{t}_z{z / 4}" for t, z in product(range(2), range(-2, 2))]
        for index in generator.sample(range(len(stems)), generator.randrange(3)):
            position = generator.randrange(len(stems[index]))
            stems[index] = stems[index][:position] + generator.choice("-+._019c²٣{ ") + stems[index][position + 1 :]
        paths = [f"{stem}.tif" for stem in stems]
        try:
            grid = names.arrange_directory(paths)
        except poolcli.PoolError as error:
            assert names.PATTERN_HINT in str(error)
        else:
            assert sorted(grid.paths) == sorted(paths)
