"""Chains of steps: their passes, their stored record, their tables and their errors."""

import json
from collections import Counter
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import zarr
from scipy import ndimage

import poolcli
from poolcli import Step
from poolcli.formats import raw
from tests.support import files, resampling
from tests.support.commands import assert_cli_error, run_cli
from tests.support.grids import make_affine, make_rotation, save_grid

VOLUME = files.make_noise((20, 22, 24))
TOP_HAT_STEPS = ["max -k 5 --sliding", 'calc "input - x"']


def compute_top_hat(values):
    return values - ndimage.maximum_filter(ndimage.minimum_filter(values, 5, mode="nearest"), 5, mode="nearest")


@pytest.mark.parametrize("input_path", files.SOURCES)
def test_top_hat_from_any_source_takes_one_pass_and_equals_scipy(input_path):
    files.save_volume(input_path, VOLUME)
    options = {"kernel": 5, "sliding": True, "then": TOP_HAT_STEPS, "tile": 9}
    assert poolcli.pool_file(input_path, "out.npy", "min", dry_run=True, **options).plan["passes"] == 1
    report = poolcli.pool_file(input_path, "out.npy", "min", **options)
    assert report.commands == ["min", "max", "calc"]
    np.testing.assert_array_equal(files.load_volume("out.npy"), compute_top_hat(VOLUME))


@pytest.mark.parametrize("output_path", [*files.SINKS, *files.IMAGE_SINKS])
def test_chain_into_any_format_equals_the_chain_on_an_array(output_path, small_buffer_limits):
    files.save_volume("in.nii.gz", VOLUME[:8, :9, :10])
    steps = [Step("avg", kernel=2), Step("calc", "x > mean(x)")]
    poolcli.smooth_file("in.nii.gz", output_path, sigma="1vox", then=steps)
    expected = poolcli.smooth(np.asfortranarray(VOLUME[:8, :9, :10]), sigma=1, then=steps)
    poolcli.convert_file(files.save_volume("expected.nii", expected), f"expected_{output_path}")
    np.testing.assert_array_equal(files.load_volume(output_path), files.load_volume(f"expected_{output_path}"))


@pytest.mark.parametrize(
    "steps",
    [TOP_HAT_STEPS, ['calc "x - mean(x)"', 'calc "input / std(x - max(x))"'], ["avg --global --axes z"]],
)
def test_compressed_input_of_a_chain_is_decoded_once(steps, small_buffer_limits, monkeypatch):
    files.save_volume("in.nii.gz", VOLUME[:8, :8, :8])
    read_voxel_counts = Counter()
    read_box = raw.StreamSource.read_box

    def count_and_read_box(source, box, out):
        read_voxel_counts[source.location.path] += out.size
        read_box(source, box, out)

    monkeypatch.setattr(raw.StreamSource, "read_box", count_and_read_box)
    poolcli.calc_file("in.nii.gz", "out.nii", "x + 1", then=steps)
    assert read_voxel_counts == {"in.nii.gz": 8**3}


def test_projection_after_calc_streams_without_a_scratch_file():
    with open("in.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i2", "fortran_order": False, "shape": (2000, 500, 500)})
        file.truncate(file.tell() + 10**9)
    plan = poolcli.calc_file("in.npy", "out.npy", "x > 3", then="sum --global --axes 0", dry_run=True).plan
    assert (plan["passes"], plan["scratch"]) == (1, False)


def test_warp_followed_by_local_steps_equals_steps_run_one_by_one():
    files.save_volume("in.nii.gz", VOLUME)
    grid_affine = make_affine(1.5, [1, 1, 1])
    grid = save_grid((12, 13, 14), grid_affine)
    resampling.save_itk_field("warp.nii", np.random.default_rng(0).normal(0, 1, (12, 13, 14, 3)), grid_affine)
    options = {"like": grid, "transform": "warp.nii", "interpolation": "linear"}
    poolcli.resample_file("in.nii.gz", "warped.nii", **options)
    poolcli.pool_file("warped.nii", "expected.nii", "max", radius=2, mask="warped.nii")
    poolcli.resample_file("in.nii.gz", "first.nii", then="max --radius 2 --mask warped.nii", tile=5, **options)
    poolcli.convert_file(
        "in.nii.gz", "second.nii", then=[Step("resample", **options), "max --radius 2 --mask warped.nii"]
    )
    for path in ("first.nii", "second.nii"):
        np.testing.assert_array_equal(files.load_volume(path), files.load_volume("expected.nii"))


def test_chain_after_across_reduces_the_group_first():
    paths = [files.save_volume(f"{seed}.nii.gz", files.make_noise((6, 7, 8), seed=seed)) for seed in range(3)]
    run_cli("avg --across -o out.nii", *paths, ["--then", "calc x>60", "--then", "max -k 2"])
    mean = np.mean([files.load_volume(path) for path in paths], axis=0)
    np.testing.assert_array_equal(files.load_volume("out.nii"), files.split_into_windows(mean > 60, 2).max(axis=-1))


def test_chain_stores_the_record_of_every_step():
    files.save_volume("in.npy", VOLUME)
    poolcli.pool_file("in.npy", "out.h5", "min", kernel=2, then=["smooth --sigma 1vox", Step("calc", "x > 3")])
    with h5py.File("out.h5") as file:
        record = json.loads(file["data"].attrs["poolcli"])
    assert record == {
        "reducer": "chain",
        "steps": [
            {"reducer": "min", "kernel": [2]},
            {"reducer": "smooth", "sigma": ["1.0vox"]},
            {"reducer": "calc", "expression": "x > 3"},
        ],
    }


@pytest.mark.parametrize(
    ("arguments", "expected_dtype"),
    [(["--then", "calc x/2", "--dtype", "int16"], "i2"), (["--dtype", "int16", "--then", "calc x/2"], "f4")],
)
def test_dtype_applies_to_the_step_that_it_follows(arguments, expected_dtype):
    files.save_volume("in.npy", VOLUME)
    run_cli("calc x/3 in.npy -o out.npy", arguments)
    first_result = (VOLUME / 3).astype("f4")
    expected = np.round(first_result / 2) if expected_dtype == "i2" else np.round(first_result) / 2
    np.testing.assert_array_equal(np.load("out.npy"), expected.astype(expected_dtype), strict=True)


def test_label_images_follow_the_grid_of_a_chain():
    poolcli.convert_file(VOLUME, "in.ome.zarr", spacing=1, axis_names="zyx")
    poolcli.pyramid_file(VOLUME // 40, "in.ome.zarr/labels/cells", "mode")
    poolcli.calc_file("in.ome.zarr", "out.ome.zarr", "x * 2", then=["avg -k 2", "smooth --sigma 1vox"])
    labels = zarr.open_array("out.ome.zarr/labels/cells/0")[...]
    np.testing.assert_array_equal(labels, poolcli.pool(VOLUME // 40, "mode", kernel=2))


def test_label_images_of_a_top_hat_are_unchanged():
    poolcli.convert_file(VOLUME, "in.ome.zarr", spacing=1, axis_names="zyx")
    poolcli.pyramid_file(VOLUME // 40, "in.ome.zarr/labels/cells", "mode")
    poolcli.pool_file("in.ome.zarr", "out.ome.zarr", "min", kernel=5, sliding=True, then=TOP_HAT_STEPS)
    np.testing.assert_array_equal(zarr.open_array("out.ome.zarr/labels/cells/0")[...], VOLUME // 40)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".tif", {"select": "z=3:9"}),
        (".tif", {"select": "z=3:4"}),
        (".nii", {"select": "z=7"}),
        (".nii", {"select": "x=2:9", "spacing": "2mm", "orient": "LPS"}),
    ],
)
def test_later_steps_accept_inputs_on_the_grid_of_the_whole_file(suffix, options):
    values, labels = VOLUME, (VOLUME[::-1] // 40).astype("u1")
    input_path, labels_path = files.save_volume(f"in{suffix}", values), files.save_volume(f"by{suffix}", labels)
    options = options | {"axis_names": "zyx"} if suffix == ".tif" else options
    steps = [Step("calc", "x - v", var={"v": input_path}), Step("stats", by=labels_path, stats="voxels,sum")]
    poolcli.calc_file(input_path, "out.csv", "2 * x", then=steps, **options)
    table = np.genfromtxt("out.csv", delimiter=",", names=True)
    expected = poolcli.stats(input_path, by=labels_path, stats="voxels,sum", **options)
    for name in ("label", "voxels", "sum"):
        np.testing.assert_array_equal(table[name], expected[name])


@pytest.mark.parametrize(
    ("first_step", "expected_message"),
    [
        ("smooth --sigma 1vox", "poolcli resample other.nii --like in.nii"),
        ("avg -k 2", "use it in a step before the grid changes"),
    ],
)
def test_variable_on_another_grid_in_a_later_step_gets_a_usable_remedy(first_step, expected_message):
    files.save_volume("in.nii", VOLUME)
    files.save_volume("other.nii", VOLUME, affine=make_affine(3, [0, 0, 0]))
    steps = ["--then", "calc x-v --var v=other.nii"]
    assert_cli_error(first_step, "in.nii -o out.nii", steps, expected_message=["step 2 (calc)", expected_message])


def test_later_resample_of_selected_labels_needs_an_interpolation():
    labels = np.repeat(np.repeat(np.repeat(files.make_noise((4, 4, 4)), 6, 0), 6, 1), 6, 2)
    files.save_volume("atlas.nii", labels)
    with pytest.raises(poolcli.PoolError, match=r"step 2 \(resample\): looks like a label map"):
        poolcli.calc_file("atlas.nii", "out.nii", "where(x > 9, x, 0)", then="resample --shape 5")


def test_failed_step_leaves_no_scratch_file(small_buffer_limits):
    files.save_volume("in.nii.gz", VOLUME)
    steps = ['calc "x - mean(x)"', "max -k 2 --dtype uint8"]
    with pytest.raises(poolcli.PoolError, match=r"step 3 \(max\): .*uint8"):
        poolcli.calc_file("in.nii.gz", "out.nii", "x * 10", then=steps)
    assert [path.name for path in Path().iterdir()] == ["in.nii.gz"]


@pytest.mark.parametrize(
    ("step", "exit_code", "expected_message"),
    [
        ("", 2, "step 2: it is empty"),
        ("smoth --sigma 1", 2, ["step 2: 'smoth'", "did you mean smooth"]),
        ("pyramid avg", 2, "not a command of a step"),
        ("max", 2, "step 2 (max): give exactly one of"),
        ("max --radios 2", 2, ["step 2 (max)", "--radius"]),
        ("max -k 2 -k 3", 2, "given 2 times"),
        ("max -k 2 in.nii", 2, "reads the result of the step before it"),
        ("max -k 2 -o other.nii", 2, "applies to the whole chain"),
        ("max -k 2 --select z=1", 2, "applies to the chain's input"),
        ("max -k 2 --sigma 2", 2, "not an option of this step"),
        ("calc x + 1", 2, "quote the expression"),
        ("calc 'x + 1", 2, "no closing quotation"),
        ("calc 'x + sqr(x)'", 2, ["step 2 (calc)", "sqrt"]),
        ("calc", 2, "needs an expression"),
        ("calc input-x", 1, ["step 2 (calc)", "from 20x22x24 to 10x11x12"]),
        ("max -k 12", 1, "step 2 (max)"),
        ("max -k 2 --mask in.nii", 1, ["step 2 (max)", "the result of step 1"]),
    ],
)
def test_invalid_step_fails_before_any_work_and_is_named(step, exit_code, expected_message):
    files.save_volume("in.nii", VOLUME)
    assert_cli_error(
        "avg in.nii -k 2 -o out.nii --then", [step], exit_code=exit_code, expected_message=expected_message
    )


def test_invalid_step_does_not_echo_the_query_of_a_url():
    result = run_cli("avg in.nii -k 2 -o out.nii --then", ["max http://127.0.0.1:1/a.nii?token=secret"], exit_code=2)
    assert "a.nii" in result.stderr
    assert "secret" not in result.stderr


def test_index_map_with_then_is_a_usage_error():
    with pytest.raises(poolcli.UsageError, match="single step"):
        poolcli.pool(VOLUME, "max", kernel=2, return_indices=True, then="max -k 2")


def test_step_with_arrays_as_mask_and_variable_uses_them():
    step = Step("calc", "x + y", var={"y": VOLUME[::2, ::2, ::2]}, mask=VOLUME[1::2, ::2, ::2] > 60)
    result = poolcli.pool(VOLUME, "max", kernel=2, then=step)
    sums = files.split_into_windows(VOLUME, 2).max(axis=-1) + VOLUME[::2, ::2, ::2]
    np.testing.assert_array_equal(result, np.where(VOLUME[1::2, ::2, ::2] > 60, sums, 0))


def test_chain_keeps_world_coordinates_through_each_step():
    files.save_volume("in.nii", VOLUME, affine=files.OBLIQUE_AFFINE)
    poolcli.pool_file("in.nii", "out.nii", "avg", kernel=2, then="max -k 3 -s 2")
    index_transform = make_affine(2, [0.5] * 3) @ make_affine(2, [1] * 3)
    np.testing.assert_allclose(nibabel.load("out.nii").affine, files.OBLIQUE_AFFINE @ index_transform, atol=1e-4)


def test_stats_as_last_step_prints_the_table_of_the_result():
    files.save_volume("in.nii.gz", VOLUME)
    result = run_cli("calc x>60 in.nii.gz --then", ["stats --stats sum"])
    assert result.stdout == f"input\tsum\nin.nii.gz\t{(VOLUME > 60).sum()}\n"


@pytest.mark.parametrize("angle", [0, 20])
def test_stats_after_resampling_equals_stats_of_the_resampled_file(angle, small_buffer_limits):
    files.save_volume("in.nii.gz", VOLUME[:10, :10, :10])
    affine = make_affine(1, [2, 0, 1]) @ make_rotation(0, 0, angle)
    labels = files.save_volume("labels.nii.gz", files.make_noise((7, 8, 6), "u1") // 40, affine=affine)
    options = {"like": labels, "interpolation": "linear"}
    poolcli.resample_file("in.nii.gz", "resampled.nii", **options)
    expected = poolcli.stats("resampled.nii", by=labels, stats="voxels,median,max")
    step = Step("stats", by=labels, stats="voxels,median,max")
    for tile in (None, 3):
        report = poolcli.resample_file("in.nii.gz", "out.csv", then=step, tile=tile, force=True, **options)
        assert report.rows == 2
        table = np.genfromtxt("out.csv", delimiter=",", names=True)
        for name in ("label", "voxels", "median", "max"):
            np.testing.assert_array_equal(table[name], expected[name])


def test_stats_as_last_step_on_an_array_returns_columns():
    columns = poolcli.pool(VOLUME, "max", kernel=2, then=["calc x>110", "stats --stats sum"])
    assert columns["sum"].tolist() == [(files.split_into_windows(VOLUME, 2).max(axis=-1) > 110).sum()]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--then", "stats", "--then", "max -k 2"], "must be the last step"),
        (["--then", "stats", "--chunks", "4"], "gives a table"),
        (["--then", "stats --stats men"], "step 2 (stats)"),
        (["--then", "stats", "-o", "out.nii"], ".tsv"),
    ],
)
def test_invalid_stats_step_is_a_usage_error(arguments, expected_message):
    assert_cli_error("convert in.nii", arguments, exit_code=2, expected_message=expected_message)
