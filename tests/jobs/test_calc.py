"""`calc` on files and arrays: variables, masks, whole-volume functions, missing values and metadata."""

import json

import h5py
import nibabel
import numpy as np
import pytest
import zarr

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli

VOLUME = files.make_noise((9, 10, 11))
OTHER = files.make_noise((9, 10, 11), "f4", seed=1)
MASK = files.make_noise((9, 10, 11), "u1", seed=2) > 50


@pytest.mark.parametrize("input_path", files.SOURCES)
def test_z_score_from_any_source_equals_numpy(input_path, small_buffer_limits):
    files.save_volume(input_path, VOLUME)
    poolcli.calc_file(input_path, "out.npy", "(x - mean(x)) / std(x)")
    expected = (VOLUME - VOLUME.mean()) / VOLUME.std(ddof=1)
    np.testing.assert_array_equal(files.load_volume("out.npy"), expected.astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("expression", "compute_expected"),
    [
        ("x - min(x)", lambda values: VOLUME - values.min()),
        ("x / max(x)", lambda values: VOLUME / values.max()),
        ("x / sum(x)", lambda values: VOLUME / values.sum()),
        ("x - percentile(x, 99.5)", lambda values: VOLUME - np.percentile(values, 99.5)),
        ("x - mean(x > 60)", lambda values: VOLUME - (values > 60).mean()),
        ("x / mean(abs(x - percentile(x, 50)))", lambda values: VOLUME / abs(values - np.median(values)).mean()),
    ],
)
def test_whole_volume_function_with_compressed_mask_uses_only_masked_voxels(expression, compute_expected):
    files.save_volume("in.nii.gz", VOLUME)
    files.save_volume("mask.nii.gz", MASK.astype("u1"))
    poolcli.calc_file("in.nii.gz", "out.npy", expression, mask="mask.nii.gz", tile=4)
    expected = np.where(MASK, compute_expected(VOLUME[MASK]), 0)
    np.testing.assert_allclose(files.load_volume("out.npy"), expected, rtol=1e-6)


def test_whole_volume_function_on_series_spans_all_time_points():
    series = files.make_noise((4, 5, 6, 7))
    files.save_volume("in.nii", series)
    poolcli.calc_file("in.nii", "out.nii", "x - max(x)")
    np.testing.assert_array_equal(files.load_volume("out.nii"), series - series.max())


def test_whole_volume_function_with_nan_is_nan_unless_it_is_ignored():
    values = np.array([1, np.nan, 3], "f4")
    assert np.isnan(poolcli.calc(values, "x / max(x)")).all()
    np.testing.assert_array_equal(poolcli.calc(values, "x - mean(x)", ignore=np.nan), [-1, np.nan, 1])


def test_empty_mask_gives_fill_everywhere():
    result = poolcli.calc(VOLUME, "minimum(x, max(x))", mask=np.zeros(VOLUME.shape, bool), fill=7)
    np.testing.assert_array_equal(result, np.full_like(VOLUME, 7), strict=True)


def test_variable_in_other_orientation_is_aligned_and_broadcast_over_time():
    series = files.make_noise((9, 10, 11, 3))
    files.save_volume("in.nii.gz", series, affine=files.OBLIQUE_AFFINE)
    reoriented = nibabel.Nifti1Image(OTHER, files.OBLIQUE_AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(reoriented, "in_mean.nii.gz")
    run_cli("calc x-m in.nii.gz --var m={stem}_mean.nii.gz -o out.nii")
    np.testing.assert_array_equal(files.load_volume("out.nii"), series - OTHER[..., None], strict=True)


def test_arrays_with_and_without_engine_give_the_same_result():
    direct = poolcli.calc(VOLUME, "where(x > y, x, y / 3)", var={"y": OTHER})
    streamed = poolcli.calc(VOLUME, "where(x > y, x, y / 3)", var={"y": OTHER}, tile=3)
    np.testing.assert_array_equal(direct, np.where(VOLUME > OTHER, VOLUME, OTHER.astype("f8") / 3).astype("f4"))
    np.testing.assert_array_equal(streamed, direct, strict=True)


def test_scaled_input_is_computed_in_real_values():
    image = nibabel.Nifti1Image(VOLUME, np.eye(4))
    image.header.set_slope_inter(-0.5, 10)
    nibabel.save(image, "in.nii")
    poolcli.calc_file("in.nii", "out.nii", "x - max(x)")
    real = nibabel.load("in.nii").get_fdata()
    np.testing.assert_array_equal(nibabel.load("out.nii").get_fdata(), real - real.max())


def test_missing_values_are_nan_in_a_result_and_false_in_a_condition():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("volume", data=np.array([5, -99, 300], "i2")).attrs["_FillValue"] = np.int16(-99)
    poolcli.calc_file("in.h5", "clipped.npy", "clip(x, min(x), 255)")
    np.testing.assert_array_equal(files.load_volume("clipped.npy"), [5, np.nan, 255])
    poolcli.calc_file("in.h5", "condition.npy", "x < 10")
    np.testing.assert_array_equal(files.load_volume("condition.npy"), np.array([1, 0, 0], "u1"), strict=True)
    assert_cli_error("calc x/2 in.h5 --dtype uint8 -o out.npy", expected_message="give a --fill")


def test_fill_outside_the_range_of_the_result_widens_its_type():
    result = poolcli.calc(VOLUME, "x > 60", mask=MASK, fill=-1)
    np.testing.assert_array_equal(result, np.where(MASK, VOLUME > 60, -1).astype("i2"), strict=True)


@pytest.mark.parametrize(("expression", "is_label_map"), [("where(x > 60, x, 0)", True), ("x / 2", False)])
def test_label_map_stays_one_only_if_its_values_are_selected(expression, is_label_map):
    image = nibabel.Nifti1Image(VOLUME, np.eye(4))
    image.header.set_intent("label")
    nibabel.save(image, "in.nii")
    poolcli.calc_file("in.nii", "out.nii", expression)
    assert (nibabel.load("out.nii").header.get_intent()[0] == "label") == is_label_map


def test_circular_mean_of_phase_image_is_allowed_but_its_arithmetic_mean_is_not():
    phase = np.array([3.1, -3.1], "f4").reshape(2, 1, 1)
    files.save_volume("sub-1_part-phase_T2starw.nii", phase)
    poolcli.calc_file("sub-1_part-phase_T2starw.nii", "out.nii", "cos(x)", then="avg --global")
    np.testing.assert_allclose(files.load_volume("out.nii").item(), np.cos(3.1), rtol=1e-6)
    assert_cli_error("calc x-mean(x) sub-1_part-phase_T2starw.nii -o bad.nii", expected_message="phase image")


def test_expression_with_leading_minus_is_not_read_as_options():
    files.save_volume("in.npy", VOLUME)
    run_cli("calc -floor(x) in.npy -o out.npy --then", ["calc -sqrt(-x)"])
    np.testing.assert_allclose(files.load_volume("out.npy"), -np.sqrt(VOLUME), rtol=1e-6)


def test_update_runs_again_when_the_expression_or_a_variable_changes():
    files.save_volume("in.npy", VOLUME)
    files.save_volume("other.npy", OTHER)

    def get_status(expression):
        return json.loads(run_cli(f"calc {expression} in.npy --var y=other.npy -o out.h5 --update --json").stdout)[
            "status"
        ]

    assert [get_status("x+y"), get_status("x+y"), get_status("x-y")] == ["ok", "skipped", "ok"]
    files.save_volume("other.npy", OTHER + 1)
    assert get_status("x-y") == "ok"


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_message"),
    [
        ("x+y in.npy -o out.npy", 2, "y"),
        ("input in.npy -o out.npy", 2, "input"),
        ("x+y in.npy --var other.npy -o out.npy", 2, "NAME=FILE"),
        ("x+y in.npy --var y=other.npy --var y=in.npy -o out.npy", 2, "twice"),
        ("x+y in.npy --var y=small.npy -o out.npy", 1, "small.npy: has shape"),
        ("x+y in.npy --var y=other.npy -o other.npy --force", 1, "is also an input"),
        ("x*9 in.npy --dtype uint8 -o out.npy", 1, "uint8"),
    ],
)
def test_invalid_calc_fails_with_its_cause(arguments, exit_code, expected_message):
    files.save_volume("in.npy", VOLUME)
    files.save_volume("other.npy", OTHER)
    files.save_volume("small.npy", OTHER[1:])
    assert_cli_error("calc", arguments, exit_code=exit_code, expected_message=expected_message)


@pytest.mark.parametrize(("expression", "keeps_quantity"), [("x - 273.15", False), ("clip(x, 0, 9)", True)])
def test_unit_attributes_are_kept_only_by_a_selection(expression, keeps_quantity):
    attributes = {"units": "K", "standard_name": "air_temperature"}
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("volume", data=VOLUME).attrs.update(attributes)
    poolcli.calc_file("in.h5", "out.h5", expression, then="avg -k 2")
    with h5py.File("out.h5") as file:
        assert [name in file["volume"].attrs for name in attributes] == [keeps_quantity] * len(attributes)


def test_display_window_after_a_clip_fits_the_result():
    values = np.arange(240, dtype="u1").reshape(2, 10, 12)
    poolcli.convert_file(values, "in.ome.zarr", axis_names="cyx", spacing=1, channel_names=["a", "b"])
    poolcli.calc_file("in.ome.zarr", "out.ome.zarr", "clip(x, 0, 150)")
    channels = zarr.open_group("out.ome.zarr").attrs["ome"]["omero"]["channels"]
    assert [channel["window"]["end"] for channel in channels] == [119, 150]
