"""Ranges in --labels, and the report of absent labels."""

import json
import random

import numpy as np
import pytest

import poolcli
from poolcli.model.labels import AbsentLabelFinder
from poolcli.model.volume import VolumeMetadata
from poolcli.options.parsing import LabelRange
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.grids import make_affine, make_rotation, save_grid
from tests.support.tables import parse_table

LABELS = np.array([-300, -7, -2, 0, 1, 2, 99, 1000, 2999, 3000, 3001, 32767], "i2").reshape(2, 3, 2)


@pytest.mark.parametrize("dtype", ["i2", "i8", "f4"])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("1000-2999", [1000, 2999]),
        ("1-4000000000", [1, 2, 99, 1000, 2999, 3000, 3001, 32767]),
        ("-7,-3--1, 2 - 3", [-7, -2, 2]),
        ("-300-1,1e3", [-300, -7, -2, 0, 1, 1000]),
        (range(3001, 10**15), [3001, 32767]),
        (range(1, 100, 2), [1, 99]),
        ([-7, range(2, 1000), "3000-3001"], [-7, 2, 99, 3000, 3001]),
    ],
)
def test_ranges_select_the_same_labels_in_stats_and_fraction(labels, expected, dtype):
    array = LABELS.astype(dtype)
    assert poolcli.stats(array, by=array, labels=labels)["label"].tolist() == expected
    np.testing.assert_array_equal(poolcli.pool(array, "fraction", kernel=1, labels=labels), np.isin(LABELS, expected))


def test_range_matches_only_whole_real_values_and_exact_uint64():
    assert poolcli.pool(np.array([1.0, 1.5, 900.0]), "fraction", kernel=1, labels="1-1000").tolist() == [1, 0, 1]
    large = np.array([2**64 - 1, 2**64 - 2, 5], "u8")
    assert poolcli.pool(large, "fraction", kernel=1, labels=f"6-{2**64 - 2}").tolist() == [0, 1, 0]
    assert poolcli.stats(large, by=large, labels=f"-9-{2**64 - 2}")["label"].tolist() == [5, 2**64 - 2]
    files.save_scaled_nifti("a.nii", np.array([10, 11, 2000], "i2").reshape(3, 1, 1), 0.1, 0)
    files.save_scaled_nifti("b.nii", np.array([10, 11, 2000], "i2").reshape(3, 1, 1), 1, 0)
    run_cli("fraction a.nii -k 1 --labels 1-500 -o one.npy")
    run_cli("fraction a.nii b.nii --across --labels 1-500 -o both.npy")
    assert np.load("one.npy").ravel().tolist() == [1, 0, 1]
    assert np.load("both.npy").ravel().tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize("command", ["stats in.nii.gz --by in.nii.gz -o out.tsv", "fraction in.nii.gz -k 1 -o out.nii"])
def test_absent_labels_are_named_in_summary_and_json(command):
    files.save_volume("in.nii.gz", LABELS)
    result = run_cli(command, "--json --labels -7,5,1-3,3000-4000000000")
    assert "absent labels: 5, 3, 3002-32766, 32768-4000000000" in result.stderr
    assert json.loads(result.stdout)["absent_labels"] == [5, 3, [3002, 32766], [32768, 4000000000]]
    result = run_cli(command, "--json --force --labels 1-2")
    assert "absent" not in result.stderr + result.stdout


def test_absent_label_of_a_table_on_stdout_is_named_on_stderr():
    files.save_volume("in.npy", LABELS)
    result = run_cli("stats in.npy --by in.npy --labels 2,17")
    assert [row["label"] for row in parse_table(result.stdout)] == ["2"]
    assert result.stderr == "in.npy: absent labels: 17\n"


@pytest.mark.parametrize("labels", ["9-1", "1-", "1-2-3", "1.5-3", "a-b"])
def test_invalid_range_is_a_usage_error(labels):
    assert_cli_error("stats in.npy --by in.npy --labels", labels, expected_message="1000-2999", exit_code=2)


@pytest.mark.parametrize("max_interval_count", [3, 1000])
def test_absent_label_finder_on_unordered_blocks_reports_only_absent_labels(max_interval_count, monkeypatch):
    monkeypatch.setattr("poolcli.model.labels._MAX_INTERVAL_COUNT", max_interval_count)
    rng = random.Random(0)
    for _ in range(50):
        blocks = [rng.sample(range(-20, 20), 12) for _ in range(4)]
        finder = AbsentLabelFinder([LabelRange(-15, 25)], VolumeMetadata.from_shape([1], np.dtype("i1")))
        for block in blocks:
            finder.add_values(np.array(block, "i1"))
        gaps = [gap if isinstance(gap, LabelRange) else (gap, gap) for gap in finder.list_absent_labels()]
        actual = [label for first, last in gaps for label in range(first, last + 1)]
        expected = sorted(set(range(-15, 26)).difference(*blocks))
        assert actual == (expected if max_interval_count == 1000 else expected[: len(actual)])


@pytest.mark.parametrize("degrees", [0, 10])
def test_fraction_onto_a_small_grid_names_the_labels_that_it_does_not_cover(degrees):
    labels = np.ones((20, 20, 20), "u1")
    labels[-1] = 2
    files.save_volume("in.nii.gz", labels)
    like = save_grid((3, 3, 3), make_affine(2, [3, 3, 3]) @ make_rotation(degrees, 0, 0), "like.nii")
    assert "absent labels: 2" in run_cli("fraction in.nii.gz --labels 1,2 -o out.nii --like", like).stderr
