"""Tables with a column for each region."""

import math
import random
from pathlib import Path

import h5py
import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.oriented_volumes import BOLD
from tests.support.tables import ATLAS, parse_header, parse_table


def test_time_series_matrix_has_named_columns_and_a_row_per_time_point():
    files.save_volume("bold.nii.gz", BOLD)
    files.save_volume("atlas_dseg.nii.gz", ATLAS)
    Path("atlas_dseg.tsv").write_text("index\tname\n1\tV1\n2\tleft insula\n4\tM1\n9\tabsent\n")
    run_cli("stats bold.nii.gz --by atlas_dseg.nii.gz --stats mean --wide -o series.tsv")
    assert parse_header(Path("series.tsv").read_text()) == ["input", "t", "V1", "left insula", "3", "M1"]
    expected = np.column_stack([range(8), *(BOLD[label == ATLAS].mean(axis=0) for label in range(1, 5))])
    np.testing.assert_allclose(np.loadtxt("series.tsv", delimiter="\t", skiprows=1, usecols=range(1, 6)), expected)
    columns = poolcli.stats("bold.nii.gz", by="atlas_dseg.nii.gz", stats="mean", wide=True)
    assert list(columns) == ["input", "t", "V1", "left insula", "3", "M1"]
    np.testing.assert_allclose(np.column_stack(list(columns.values())[1:]), expected)
    summary = run_cli("stats bold.nii.gz --by atlas_dseg.nii.gz --stats mean --wide -o series.tsv --update").stderr
    assert "up to date" in summary


@pytest.mark.usefixtures("small_stats_buffers")
@pytest.mark.parametrize("statistic", ["mean", "median", "max"])
def test_wide_table_with_spills_and_moving_labels_equals_long_table(statistic):
    rng = random.Random(statistic)
    labels = np.stack([ATLAS * rng.choice([0, 1, 2, -1]) for _ in range(8)], axis=-1)
    options = {"by": labels, "stats": statistic, "axis_names": "xyzt"}
    expected = {
        (str(label), index): value for label, index, value in zip(*poolcli.stats(BOLD, **options).values(), strict=True)
    }
    columns = poolcli.stats(BOLD, wide=True, **options)
    assert columns.pop("t").tolist() == list(range(8))
    assert list(columns) == [str(label) for label in np.unique(labels) if label]
    poolcli.stats_file(BOLD, "out.tsv", wide=True, **options)
    for index, row in zip(range(8), parse_table(Path("out.tsv").read_text()), strict=True):
        for header, column in columns.items():
            np.testing.assert_equal(column[index], expected.get((header, index), math.nan))
            assert row[header] == str(expected.get((header, index), ""))


def test_inputs_with_different_labels_share_columns_by_name():
    for stem, array, names in (
        ("a", [1, 2, 2], "1 liver\n2 kidney"),
        ("b", [1, 5, 5], "1 kidney"),
        ("c", [0] * 3, "1 x"),
    ):
        files.save_volume(f"{stem}.npy", np.array(array, "u1"))
        Path(f"{stem}.txt").write_text(names)
    command = "stats a.npy missing.npy b.npy c.npy --by {stem}.npy --label-names {stem}.txt --stats voxels --wide"
    lines = run_cli(command, exit_code=1).stdout.splitlines()
    assert lines == ["input\tliver\tkidney\t5", "a.npy\t1\t2\t", "b.npy\t\t1\t2", "c.npy\t\t\t"]


def test_duplicate_reserved_and_formula_names_get_distinct_headers():
    names = ["cortex", "cortex", "cortex (1)", "input", "t", "11", "=1+1", "'=1+1", "@sum", 'a,"b"']
    Path("names.txt").write_text("".join(f'{label} 0 0 0 1 1 1 "{name}"\n' for label, name in enumerate(names, 1)))
    files.save_volume("in.npy", np.ones((2, 13), "u1"))
    files.save_volume("by.npy", np.arange(-1, 12))
    text = run_cli("stats in.npy --axis-names tx --by by.npy --label-names names.txt --stats max --wide").stdout
    assert parse_header(text) == [
        *("input", "t", "-1", "cortex (1)_", "cortex (2)", "cortex (1)", "input (4)", "t (5)", "11 (6)"),
        *("'=1+1 (7)", "'=1+1 (8)", "'@sum", 'a,"b"', "11"),
    ]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--by in.npy", "--stats mean"),
        ("--by in.npy --stats centroid", "one value per region"),
        ("--stats sum", "--by"),
    ],
)
def test_wide_without_one_scalar_statistic_or_label_map_is_a_usage_error(options, expected_message):
    assert_cli_error("stats in.npy --wide", options, expected_message=expected_message, exit_code=2)


def test_matrix_larger_than_the_buffers_respects_the_cap():
    series = np.random.default_rng(0).integers(0, 200, (500, 1500), "u1")
    with h5py.File("in.h5", "w") as file:
        file["series"] = series
    files.save_volume("by.npy", np.arange(1, 1501))
    run_cli("stats in.h5 --axis-names tx --by by.npy --stats sum --wide -o out.tsv --memory 256M", max_peak_bytes=2**28)
    np.testing.assert_array_equal(np.loadtxt("out.tsv", int, skiprows=1, usecols=range(2, 1502)), series)


def test_more_columns_than_the_cap_allows_is_refused():
    files.save_volume("in.npy", np.arange(60_000))
    command = "stats in.npy --by in.npy --stats sum --wide -o out.tsv --memory 192M"
    assert_cli_error(command, expected_message=["more columns than --memory", "omit --wide"])
