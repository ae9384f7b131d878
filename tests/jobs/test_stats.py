"""Tables of statistics."""

import json
import math
import random
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest

import poolcli
from tests.support import cases, files, reference
from tests.support.commands import assert_cli_error, run_cli
from tests.support.oriented_volumes import AFFINE, BOLD, save_reoriented
from tests.support.settings import SEED_COUNT
from tests.support.tables import ATLAS, parse_table

ALL_STATISTICS = "voxels,volume,mean,std,min,max,sum,median,p12.5,centroid,peak,bbox"


def compute_expected_row(values, voxel_indices, affine):
    """Return every statistic of one region by name, or None where it is undefined."""
    reducers = {"mean": "avg", "std": "std", "min": "min", "max": "max", "median": "median"}
    row = {name: reference.reduce_window(reducer, values) for name, reducer in reducers.items()}
    row["voxels"] = len(values)
    row["volume"] = len(values) * abs(np.linalg.det(affine))
    row["sum"] = reference.reduce_window("sum", values) or 0
    row["p12.5"] = reference.reduce_window("percentile", values, q=12.5)
    voxels = zip(voxel_indices, values, strict=True)
    peak = next((index for index, value in voxels if value == row["max"] or math.isnan(value)), None)
    centroid = voxel_indices.mean(axis=0) if values else None
    for name, position in (("centroid", centroid), ("peak", peak)):
        world_position = [None] * 3 if position is None else nibabel.affines.apply_affine(affine, position)
        row |= {f"{name}_{axis}": coordinate for axis, coordinate in zip("xyz", world_position, strict=True)}
    for axis, indices in zip("xyz", voxel_indices.T, strict=True):
        row[f"bbox_start_{axis}"] = indices.min() if values else None
        row[f"bbox_stop_{axis}"] = indices.max() + 1 if values else None
    return row


def assert_statistic_matches(name, actual, expected, input_dtype, has_voxels):
    """Compare one cell: exactly for the extremes and sums of integers, and otherwise within rounding."""
    if expected is not None and input_dtype.kind != "f" and name in ("min", "max", "sum") and has_voxels:
        assert actual == (float(expected) if isinstance(actual, float) else expected), name
        return
    tolerance = 2.0**11 if name in ("median", "p12.5") and input_dtype in ("i8", "u8") else 1e-12
    expected = math.nan if expected is None else float(expected)
    assert actual == pytest.approx(expected, rel=1e-12, abs=tolerance, nan_ok=True), name


@pytest.mark.parametrize("seed", range(SEED_COUNT or 28))
def test_every_statistic_with_random_options_matches_reference(seed, request):
    rng = random.Random(seed)
    if seed % 2:
        request.getfixturevalue("small_stats_buffers")
    dtype = [name for name in cases.TYPES if name not in ("?", "f2")][seed // 2 % 12]
    array = cases.make_array_with_ties(rng, (7, 9, 6, rng.choice([1, 3])), dtype)
    time_point_count = array.shape[3]
    label_map = ATLAS * rng.choice([1, -7, 0])
    mask = files.make_noise(ATLAS.shape) > rng.choice([-1, 50])
    ignore = rng.choice([[], [], [1]])
    options = {}
    if label_map.any():
        options["by"] = save_reoriented("by.nii.gz", label_map.astype(rng.choice(["i2", "f4"])), rng)
    if not mask.all():
        options["mask"] = mask
    source = files.save_volume(rng.choice(["in.nii", "in.nii.gz"]), array, affine=AFFINE)
    columns = poolcli.stats(source, stats=ALL_STATISTICS, ignore=ignore, threads=rng.choice([1, 3]), **options)
    labels = np.unique(label_map[label_map != 0]).tolist() or [0]
    assert columns["t"].tolist() == list(range(time_point_count)) * len(labels)
    row_labels = columns.get("label", np.zeros_like(columns["t"]))
    for row_index, (label, time_index) in enumerate(zip(row_labels, columns["t"], strict=True)):
        assert label == labels[row_index // time_point_count]
        volume = array[..., time_index]
        is_counted = (label_map == label) & mask & ~np.isin(volume, ignore)
        affine = nibabel.load(source).affine
        expected_row = compute_expected_row(volume[is_counted].tolist(), np.argwhere(is_counted), affine)
        for name, expected in expected_row.items():
            assert_statistic_matches(name, columns[name][row_index], expected, array.dtype, is_counted.any())


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_statistics_for_any_tile_threads_and_order_are_bit_identical(dtype):
    array = (np.random.default_rng(0).standard_normal((20, 30, 40)) * 7 + 7e6).astype(dtype)
    label_map = files.make_noise(array.shape) // 50
    expected = poolcli.stats(array, by=label_map, stats="mean,std,sum")
    assert expected["std"][0] == pytest.approx((array[label_map == 1].astype("f8") - 7e6).std(ddof=1), rel=1e-9)
    for actual in (
        poolcli.stats(array, by=label_map, stats="mean,std,sum", tile=7, threads=3),
        poolcli.stats(np.asfortranarray(array), by=label_map, stats="mean,std,sum"),
    ):
        assert all(expected[name].tobytes() == actual[name].tobytes() for name in expected)


def test_array_with_non_spatial_axes_has_a_row_per_label_and_index():
    columns = poolcli.stats(BOLD, by=ATLAS, stats=["max"])
    assert list(columns) == ["label", "axis_3", "max"]
    assert columns["max"].reshape(4, 8).tolist() == [BOLD[label == ATLAS].max(axis=0).tolist() for label in range(1, 5)]
    columns = poolcli.stats(BOLD, by=BOLD // 60 * np.arange(8), axis_names="xyzt", stats="voxels")
    assert columns["label"].tolist() == columns["t"].tolist() == list(range(1, 8))
    assert columns["voxels"].tolist() == (BOLD >= 60).sum(axis=(0, 1, 2))[1:].tolist()
    assert poolcli.stats(BOLD[..., 0], by=0 * ATLAS)["mean"].shape == (0,)


@pytest.mark.parametrize("slope", [0.5, -2])
def test_statistics_of_scaled_input_are_in_real_units(slope):
    real_values = BOLD[..., 0] * slope + 3
    columns = poolcli.stats(
        files.save_scaled_nifti("in.nii", BOLD[..., 0], slope, 3), stats="sum,std,min,p10,peak", ignore=3
    )
    counted_values = real_values[real_values != 3]
    expected = [
        counted_values.sum(),
        counted_values.std(ddof=1),
        counted_values.min(),
        np.percentile(counted_values, 10),
        np.argwhere(real_values == counted_values.max())[0, 1],
    ]
    np.testing.assert_allclose([columns[name][0] for name in ("sum", "std", "min", "p10", "peak_y")], expected)


def test_table_of_several_inputs_round_trips_exactly():
    series = np.random.default_rng(0).random(BOLD.shape).astype("f4")
    files.save_volume("a.nii.gz", series[..., 0])
    files.save_volume("b.nii", series)
    files.save_volume("atlas.nii", ATLAS)
    text = run_cli("stats a.nii.gz b.nii --by atlas.nii").stdout
    assert text.startswith("input\tlabel\tt\tvoxels\tvolume\tmean\tstd\tmin\tmax\na.nii.gz\t1\t\t")
    rows = parse_table(text)
    columns = poolcli.stats("b.nii", by="atlas.nii")
    assert len(rows) == 4 + 32
    for name in ("label", "t", "volume", "mean", "std", "min"):
        assert [float(row[name]) for row in rows[4:]] == columns[name].tolist()
    run_cli("stats a.nii.gz b.nii --by atlas.nii -o out.csv")
    run_cli("stats a.nii.gz b.nii --by atlas.nii -o {stem}.tsv")
    assert parse_table(Path("out.csv").read_text(), ",") == rows
    assert parse_table(Path("b.tsv").read_text()) == rows[4:]
    assert parse_table(run_cli("stats", files.save_volume("c.npy", ATLAS)).stdout)[0]["volume"] == ""


@pytest.mark.parametrize("output", ["out.tsv", "out.csv"])
def test_label_names_with_formulas_or_control_characters_are_escaped(output):
    names = {"=1+1": 1, 'a\t"b",c\nd': 2, "-µ\x1b[2J": 7}
    with h5py.File("seg.h5", "w") as file:
        file["seg"] = np.array([[0, 1, 2], [2, 2**64 - 1, 7]], h5py.enum_dtype(names, "u8"))
    run_cli("stats seg.h5 --by seg.h5 --stats voxels,max -o", output)
    rows = parse_table(Path(output).read_bytes().decode(), "," if "csv" in output else "\t")
    assert [row["name"] for row in rows] == ["'=1+1", 'a\t"b",c\nd', "'-µ\\x1b[2J", ""]
    assert [(row["label"], row["voxels"]) for row in rows][1:] == [("2", "2"), ("7", "1"), (str(2**64 - 1), "1")]
    assert rows[-1]["max"] == rows[-1]["label"]


def test_table_output_follows_failure_force_and_update_rules():
    files.save_volume("in.nii", BOLD)
    files.save_volume("fractional.nii", ATLAS / 3)
    assert_cli_error(
        "stats in.nii --by fractional.nii -o out.tsv", expected_message=["fractional.nii", "not whole numbers"]
    )
    assert_cli_error("stats in.nii -o out.txt", expected_message=".tsv", exit_code=2)
    assert_cli_error("stats in.nii --stats p101", expected_message="p100", exit_code=2)
    assert "out.tsv: is not written" in run_cli("stats in.nii missing.nii -o out.tsv", exit_code=1).stderr
    assert json.loads(run_cli("stats in.nii -o out.tsv --dry-run --json").stdout)["plan"]
    assert not Path("out.tsv").exists()
    assert len(parse_table(run_cli("stats missing.nii in.nii", exit_code=1).stdout)) == 8
    statuses = [
        json.loads(run_cli("stats in.nii -o out.tsv --update --json", extra_arguments).stdout)["status"]
        for extra_arguments in ("", "", "--ddof 0")
    ]
    assert statuses == ["ok", "skipped", "ok"]
    assert_cli_error("stats in.nii -o out.tsv", expected_message="already exists")


def test_table_with_more_labels_than_fit_in_memory_respects_the_cap():
    labels = np.random.default_rng(0).permutation(600_000).astype("u8").reshape(60, 100, 100) * 2**44
    files.save_volume("c.npy", labels)
    run_cli("stats c.npy --by c.npy --stats voxels,max -o out.tsv --memory 192M", max_peak_bytes=192 * 2**20)
    rows = np.loadtxt("out.tsv", "u8", skiprows=1, usecols=(1, 2, 3))
    np.testing.assert_array_equal(rows[:, 0], np.arange(1, 600_000, dtype="u8") * 2**44)
    np.testing.assert_array_equal(rows[:, 2], rows[:, 0])


def test_axis_with_name_of_a_statistic_gets_a_numbered_column():
    files.save_volume("in.npy", np.ones((2, 4, 4, 4), "u1"))
    rows = parse_table(run_cli("stats in.npy --axis-names volume,z,y,x --spacing 2 --stats volume").stdout)
    assert [row["axis_0"] for row in rows] == ["0", "1"]
    assert rows[0]["volume"] == rows[1]["volume"]


def test_dry_run_after_input_that_cannot_be_planned_continues():
    files.save_volume("cube.npy", np.ones((4, 4, 4), "u1"))
    files.save_volume("plane.npy", np.ones((4, 4), "u1"))
    result = run_cli("stats cube.npy plane.npy -o t.tsv --dry-run --tile 2,2 --json", exit_code=1)
    cube, plane = map(json.loads, result.stdout.splitlines())
    assert "cube.npy: --tile has 2 values" in cube["error"]
    assert "plan" in plane


@pytest.mark.parametrize("index", [(2, 7), (2, 7, 4)])
def test_centroid_on_unnamed_axes_has_numbered_columns(index):
    labels = np.zeros((9,) * len(index), "u1")
    labels[index] = 1
    columns = poolcli.stats(labels, by=labels, stats="centroid")
    assert {name: column.tolist() for name, column in columns.items()} == {"label": [1]} | {
        f"centroid_{axis}": [position] for axis, position in enumerate(index)
    }


def test_table_of_named_and_unnamed_inputs_has_both_kinds_of_column():
    volume = np.pad(np.ones((1, 1, 1), "u1"), ((1, 4), (2, 3), (3, 2)))
    lines = run_cli(
        "stats --stats peak", files.save_volume("in.nii", volume), files.save_volume("c.npy", volume)
    ).stdout.splitlines()
    assert [line.split("\t")[1:] for line in lines] == [
        ["peak_x", "peak_y", "peak_z", "peak_0", "peak_1", "peak_2"],
        ["1.0", "2.0", "3.0", "", "", ""],
        ["", "", "", "1.0", "2.0", "3.0"],
    ]


@pytest.mark.parametrize("shape", [(90,), (11, 70), (9, 8, 70)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_bbox_across_tiles_is_half_open_in_array_order(shape, order):
    labels = np.asarray(files.make_noise(shape) * (files.make_noise(shape, seed=1) < 9), order=order)
    columns = poolcli.stats(labels, by=labels, stats="bbox", tile=4)
    axes = range(len(shape))
    assert list(columns) == ["label", *(f"bbox_{bound}_{axis}" for bound in ("start", "stop") for axis in axes)]
    for label, *box in zip(*columns.values(), strict=True):
        indices = np.argwhere(labels == label)
        assert box == [*indices.min(axis=0), *indices.max(axis=0) + 1]


@pytest.mark.parametrize("dtype", cases.TYPES)
@pytest.mark.parametrize("run_length", [1, 150])
def test_statistics_of_short_and_long_runs_match_reference(dtype, run_length):
    rng = random.Random(run_length)
    array = cases.make_array_with_ties(rng, (2, 900), dtype)
    label_map = np.repeat(rng.choices([-3, 0, 1, 4], k=900 // run_length), run_length).astype("i1")
    mask = (label_map != 4) & (np.arange(900) % 7 > 0) if run_length == 1 else None
    statistics = ("voxels", "sum", "std", "min", "max")
    columns = poolcli.stats(array, by=label_map, mask=mask, axis_names="tx", stats=statistics)
    assert columns["label"][::2].tolist() == np.unique(label_map[label_map != 0]).tolist()
    for row_index, (label, time_index) in enumerate(zip(columns["label"], columns["t"], strict=True)):
        values = array[time_index, (label_map == label) & (mask is None or mask)].tolist()
        expected_row = compute_expected_row(values, np.zeros((len(values), 3)), np.eye(4))
        for name in statistics:
            assert_statistic_matches(name, columns[name][row_index], expected_row[name], array.dtype, bool(values))


def test_object_table_in_micrometers_has_exact_coordinates():
    labels = np.zeros((6, 8, 10), "u4")
    labels[1:4, 2:5, 7:9] = 70_000
    poolcli.convert_file(labels, "cells.zarr", axis_names="zyx", spacing="0.7,0.3,0.1um")
    run_cli("stats cells.zarr --by cells.zarr --stats voxels,bbox,centroid --units um -o objects.csv")
    assert Path("objects.csv").read_text().splitlines() == [
        "input,label,voxels,bbox_start_z,bbox_start_y,bbox_start_x,bbox_stop_z,bbox_stop_y,bbox_stop_x,"
        "centroid_x,centroid_y,centroid_z",
        f"cells.zarr,70000,18,1,2,7,4,5,9,{7.5 * 0.1},{3 * 0.3},{2 * 0.7}",
    ]
    for unit, expected in ((None, 0.378e-9), ("µm", 0.378), ("nm", 0.378e9)):
        assert poolcli.stats("cells.zarr", by=labels, units=unit)["volume"][0] == pytest.approx(expected, rel=1e-12)


def test_units_without_spacing_or_with_unknown_unit_is_refused():
    files.save_volume("in.npy", ATLAS)
    assert_cli_error("stats in.npy --stats centroid --units um", expected_message=["--units um", "--spacing"])
    assert_cli_error("stats in.npy --units s", expected_message="unit of length", exit_code=2)
