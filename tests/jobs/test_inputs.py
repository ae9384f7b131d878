"""The input options: --mask, --select, --stack, --across, --axis-names and --spacing."""

import json
import random
import resource
import shlex
from functools import partial
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import zarr

import poolcli
from tests.support import cases, files, reference
from tests.support.commands import assert_cli_error, run_cli
from tests.support.grids import make_affine
from tests.support.oriented_volumes import AFFINE, BOLD, save_reoriented
from tests.support.settings import SEED_COUNT


@pytest.mark.parametrize("seed", range(SEED_COUNT or 16))
def test_reoriented_mask_with_selection_is_aligned(seed, small_buffer_limits):
    rng = random.Random(seed)
    inside = np.random.default_rng(seed).random(BOLD.shape[:3]) < 0.6
    mask_name = rng.choice(["m.nii", "m.nii.gz", "m.h5", "m.zarr"])
    mask = save_reoriented(mask_name, np.where(inside, -0.5, rng.choice([0, np.nan])), rng)
    source = rng.choice(["in.nii", "in.nii.gz", "in.h5"])
    poolcli.convert_file(files.save_volume("bold.nii", BOLD, affine=AFFINE), source)
    select, slices = rng.choice(
        [("t=2:", np.s_[..., 2:]), ("x=1:-1,t=:6,z=2:", np.s_[1:-1, :, 2:, :6]), ("y=4", np.s_[:, 4])]
    )
    poolcli.pool_file(source, "out.npy", "snr", global_=True, axes="t", mask=mask, select=select, threads=2)
    series = BOLD[slices]
    selected_mask = np.broadcast_to(inside[..., None], BOLD.shape)[slices][..., 0]
    np.testing.assert_allclose(
        files.load_volume("out.npy")[..., 0], series.mean(-1) / series.std(-1, ddof=1) * selected_mask, rtol=1e-6
    )


def test_mask_on_another_grid_is_rejected_with_a_working_command():
    files.save_volume("in.nii", BOLD, affine=AFFINE)
    files.save_volume("my mask.nii", np.ones(BOLD.shape[:3], "u1"), affine=AFFINE @ make_affine(1, [0.02, 0, 0]))
    message = assert_cli_error(
        "avg in.nii -o out.nii -k 1 --mask", Path("my mask.nii"), expected_message="does not lie on"
    ).stderr
    suggested_command = shlex.split(message.partition("first: ")[2])
    run_cli(*map(Path, suggested_command[1:]))
    run_cli("avg in.nii -o out.nii -k 1 --mask", Path(suggested_command[-1]))
    files.save_volume("near.nii", np.ones(BOLD.shape[:3], "u1"), affine=AFFINE @ make_affine(1, [0.008, 0, 0]))
    run_cli("avg in.nii -o near_out.nii -k 1 --mask near.nii")
    assert_cli_error(
        "avg in.nii -o other.nii -k 1 --mask", files.save_volume("c.npy", np.ones((7, 9, 5))), expected_message="7x9x5"
    )
    assert_cli_error("avg in.nii -o near.nii -k 1 --mask near.nii --force", expected_message="is also an input")


def test_mask_as_array_or_template_is_applied():
    inside = BOLD[..., 0] > 40
    actual = poolcli.pool(BOLD, "max", global_=True, axes=3, mask=inside, fill=-1)
    np.testing.assert_array_equal(actual[..., 0], np.where(inside, BOLD.max(-1), -1))
    for index in (0, 1):
        Path(f"s{index}").mkdir()
        files.save_volume(f"s{index}/t1.nii", BOLD[..., 5])
        files.save_volume(f"s{index}/brain.nii", BOLD[..., index] // 60)
    run_cli("convert s0/t1.nii s1/t1.nii --mask {parent}/brain.nii -o {parent}/out.nii")
    np.testing.assert_array_equal(files.load_volume("s1/out.nii"), BOLD[..., 5] * (BOLD[..., 1] // 60))


def test_pyramid_with_mask_is_masked_at_every_level():
    array = BOLD[:6, :8, :, 0]
    inside = BOLD[:6, :8, :, 1] > 30
    poolcli.pyramid_file(array, "out.h5", "max", levels=1, mask=inside)
    np.testing.assert_array_equal(files.load_volume("out.h5:/s0"), array * inside)
    np.testing.assert_array_equal(files.load_volume("out.h5:/s1"), files.split_into_windows(array * inside, 2).max(-1))


def test_masked_voxel_of_scaled_input_has_real_value_zero():
    files.save_scaled_nifti("in.nii", BOLD, 2, 0.5)
    files.save_volume("mask.nii", BOLD[..., 0] // 60)
    run_cli("convert in.nii --mask mask.nii -o out.nii")
    np.testing.assert_array_equal(files.load_volume("out.nii"), (BOLD * 2 + 0.5) * (BOLD[..., :1] // 60))


@pytest.mark.parametrize("source", files.SOURCES)
def test_selection_from_each_format_equals_numpy_slicing(source, small_buffer_limits):
    rng = random.Random(source)
    files.save_volume(source, BOLD, chunks=(2, 4, 3, 3))
    for attempt in range(SEED_COUNT // 10 or 3):
        starts = [rng.randrange(length - 2) for length in BOLD.shape]
        slices = [
            rng.choice([slice(None), slice(start, rng.randint(start + 2, 12)), slice(-3, None)]) for start in starts
        ]
        slices[0] = rng.choice([slices[0], -2])
        poolcli.pool_file(source, f"{attempt}.npy", "sum", kernel=2, axes=-1, select=dict(enumerate(slices)), threads=2)
        expected = BOLD[tuple(slices)]
        expected = files.split_into_windows(expected, (1,) * (expected.ndim - 1) + (2,)).sum(-1)
        np.testing.assert_array_equal(files.load_volume(f"{attempt}.npy"), expected)


@pytest.mark.parametrize("output", ["out.nii", "out.h5"])
def test_geometry_after_selection_keeps_world_coordinates(output):
    image = nibabel.Nifti1Image(BOLD, AFFINE)
    image.set_qform(AFFINE, 1)
    image.header.set_zooms((1, 2, 1.5, 0.8))
    nibabel.save(image, "in.nii.gz")
    run_cli("avg in.nii.gz --select x=2:,z=1:5,t=5: -k 2 -o", output)
    run_cli("convert -o a.nii", output)
    run_cli("convert in.nii.gz --select x=3,t=0 -f -o", output)
    run_cli("convert -o b.nii", output)
    pooled = nibabel.load("a.nii")
    plane = nibabel.load("b.nii")
    for transform in (pooled.get_qform(), pooled.get_sform()):
        np.testing.assert_allclose(transform, AFFINE @ make_affine(2, [2.5, 0.5, 1.5]), atol=1e-5)
    assert pooled.shape == (2, 4, 2, 3)
    assert pooled.header["toffset"] == pytest.approx(4)
    for transform in (plane.get_qform(), plane.get_sform()):
        np.testing.assert_allclose(transform @ [5, 2, 0, 1], AFFINE @ [3, 5, 2, 1], atol=1e-5)
    np.testing.assert_array_equal(plane.dataobj, BOLD[3, :, :, 0])


def test_spacing_and_axis_names_options_set_output_metadata():
    files.save_volume("c.npy", BOLD[..., :3])
    files.save_volume("in.nii", BOLD, affine=AFFINE)
    run_cli("avg c.npy -o out.ome.zarr --axis-names zyxc --spacing 5,2,2um --voxel-size 5,4,4um")
    (multiscale,) = zarr.open_group("out.ome.zarr").attrs["ome"]["multiscales"]
    assert [(axis["name"], axis.get("unit")) for axis in multiscale["axes"]] == [
        ("c", None),
        *((name, "micrometer") for name in "zyx"),
    ]
    assert multiscale["datasets"][0]["coordinateTransformations"][0]["scale"] == [1, 5, 4, 4]
    run_cli("convert in.nii -o out.nii --spacing 3,3,3,750ms")
    image = nibabel.load("out.nii")
    np.testing.assert_allclose(image.affine, AFFINE @ make_affine([3, 1.5, 2]), atol=1e-5)
    assert image.header.get_zooms() == (3, 3, 3, 750)
    assert image.header.get_xyzt_units() == ("mm", "msec")


@pytest.mark.parametrize("seed", range(SEED_COUNT or 36))
def test_across_with_random_inputs_matches_reference(seed, small_buffer_limits, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("poolcli.jobs.joining.MAX_OPEN_MEMBER_COUNT", rng.choice([1, 4, 4, 96]))
    monkeypatch.setattr("poolcli.engine.stack._GROUP_BYTES", 300)
    reducer = cases.REDUCERS[seed % len(cases.REDUCERS)]
    dtypes = rng.choice([["i2"], ["u1", "i2"], ["f4", "u1"]])
    arrays = [cases.make_array_with_ties(rng, (5, 4, 9), rng.choice(dtypes)) for _ in range(rng.randint(1, 7))]
    suffixes = rng.choice([[".nii"], [".nii.gz"], [".nii", ".nii.gz", ".h5"]])
    names = [f"{index}{rng.choice(suffixes)}" for index in range(len(arrays))]
    for name, array in zip(names, arrays, strict=True):
        if name != names[0] and seed % 2:
            save_reoriented(name, array, rng)
        else:
            poolcli.convert_file(files.save_volume("plain.nii", array, affine=AFFINE), name)
    options = cases.choose_reducer_options(rng, reducer)
    inside = files.make_noise((5, 4, 9)) > (30 if seed % 5 == 0 else -1)
    expected_values, expected_indices = reference.pool_array(
        np.stack(arrays), reducer, {0: reference.make_adaptive_windows(len(arrays), 1)}, mask=inside, **options
    )
    if reducer == "max":
        options["indices"] = "indices.npy"
    if not inside.all():
        options["mask"] = inside
    output = rng.choice(files.SINKS)
    report = poolcli.pool_file(names, output, reducer, across=True, fill=5, threads=2, **options)
    actual = files.load_volume(output)
    np.testing.assert_allclose(
        actual, reference.convert_results(expected_values[0], actual.dtype, 5), rtol=2e-7, atol=1e-12
    )
    assert report.inputs == names
    if reducer == "max":
        np.testing.assert_array_equal(files.load_volume("indices.npy"), expected_indices[0])


def test_across_scaled_files_or_arrays_pools_real_values():
    for index in range(3):
        files.save_scaled_nifti(f"{index}.nii.gz", BOLD + index, 0.5 + index, -index)
    run_cli("median 0.nii.gz 1.nii.gz 2.nii.gz --across --select 3=1:4 -o out.nii.gz")
    real_arrays = [(BOLD + index) * (0.5 + index) - index for index in range(3)]
    np.testing.assert_array_equal(files.load_volume("out.nii.gz"), np.median(real_arrays, axis=0)[..., 1:4])
    np.testing.assert_array_equal(poolcli.pool(real_arrays, "max", across=True), np.max(real_arrays, axis=0))


def test_across_more_gzip_inputs_than_open_file_limit_succeeds():
    arrays = files.make_noise((300, 12, 12, 12))
    names = [files.save_volume(f"{index}.nii.gz", array) for index, array in enumerate(arrays)]
    limit_open_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128))
    run_cli("median --across -o out.nii.gz --memory 256M", *names, max_peak_bytes=2**28, preexec_fn=limit_open_files)
    np.testing.assert_array_equal(files.load_volume("out.nii.gz"), np.median(arrays, axis=0))


@pytest.mark.parametrize("input_count", [3, 110])
def test_across_with_one_corrupt_input_fails(input_count):
    names = [files.save_volume(f"{index}.nii.gz", BOLD[..., 0]) for index in range(input_count)]
    content = bytearray(Path(names[1]).read_bytes())
    content[-6] ^= 1
    Path(names[1]).write_bytes(content)
    assert_cli_error("avg --across --select z=0 -o out.nii", *names, expected_message=["1.nii.gz", "checksum"])


def test_stack_along_time_channel_or_z_joins_inputs(small_buffer_limits):
    names = [files.save_volume(f"{index}.nii.gz", BOLD[..., index], affine=AFFINE) for index in range(8)]
    poolcli.convert_file(names, "series.nii.gz", stack="t", spacing=(1, 2, 1.5, 2))
    np.testing.assert_array_equal(files.load_volume("series.nii.gz"), BOLD)
    np.testing.assert_allclose(nibabel.load("series.nii.gz").affine, AFFINE, atol=1e-5)
    assert nibabel.load("series.nii.gz").header.get_zooms()[3] == 2
    poolcli.pool_file(names, "max.npy", "max", stack="c", select="c=2:5", global_=True, axes="c")
    np.testing.assert_array_equal(files.load_volume("max.npy"), BOLD[..., 2:5].max(-1, keepdims=True))
    planes = [files.save_volume(f"c{index}.npy", BOLD[index, ..., 0]) for index in range(7)]
    run_cli("pyramid max --stack z --spacing 2 --levels 1 -o out.h5", *planes)
    np.testing.assert_array_equal(files.load_volume("out.h5:/s0"), BOLD[..., 0])
    with h5py.File("out.h5") as file:
        assert [dimension.label for dimension in file["s1"].dims] == ["z", "y", "x"]


def test_update_after_change_to_any_joined_input_reruns():
    names = [files.save_volume(f"{index}.nii", BOLD[..., index]) for index in range(3)]

    def run_update(*inputs):
        return json.loads(run_cli("avg --across --mask 0.nii -o out.nii --update --json", *inputs).stdout)["status"]

    assert run_update(*names[1:]) == "ok"
    assert run_update(*names[1:]) == "skipped"
    assert run_update(*names) == "ok"
    files.save_volume("2.nii", BOLD[..., 7])
    assert run_update(*names) == "ok"
    assert run_update(*names) == "skipped"


@pytest.mark.parametrize(
    ("arguments", "expected_message", "exit_code"),
    [
        ("convert in.nii --select t=8", "indices are 0 to 7", 1),
        ("convert in.nii --select t=-9", "indices are 0 to 7", 1),
        ("convert in.nii --select z=4:2", "selects no voxel of axis z", 1),
        ("convert in.nii --select c=0", "no axis named 'c'", 1),
        ("convert in.nii --select t=1,3=2", "twice", 1),
        ("convert in.nii --select t=::2", "no step", 2),
        ("convert in.nii --axis-names zyx", "has 3 names", 1),
        ("convert in.nii --spacing 1,1,1,2mm", "is invalid for axis t", 1),
        ("convert in.nii in.nii --stack t", "has an axis t already", 1),
        ("convert in.nii in.nii --across", "--across", 2),
        ("avg in.nii in.nii --across -k 2", "exactly one", 2),
        ("avg in.nii in.nii --across --stack c", "not both", 2),
        ("avg in.nii short.nii --across", "other axes", 1),
        ("avg in.nii moved.nii --across", "poolcli avg moved.nii --like in.nii", 1),
        ("percentile in.nii -k 2", "--q", 2),
        ("std sub_dseg.nii -k 2", "label map", 1),
    ],
)
def test_invalid_input_option_is_rejected(arguments, expected_message, exit_code):
    files.save_volume("in.nii", BOLD)
    files.save_volume("short.nii", BOLD[..., :5])
    files.save_volume("sub_dseg.nii", BOLD)
    files.save_volume("moved.nii", BOLD, affine=AFFINE)
    assert_cli_error(arguments, "-o out.nii", expected_message=expected_message, exit_code=exit_code)


def test_axis_named_input_is_pooled_like_any_other():
    array = files.make_noise((4, 6, 6))
    run_cli("max", files.save_volume("in.npy", array), "-o out.npy --axis-names input,y,x --axes input -k 2")
    np.testing.assert_array_equal(files.load_volume("out.npy"), np.maximum(array[::2], array[1::2]))


def test_labels_and_ignore_across_scaled_inputs_use_each_scaling():
    stored_values = np.array([[[3, 7]]], "i2")
    inputs = [
        files.save_scaled_nifti("a.nii", stored_values, 0.33, 0),
        files.save_scaled_nifti("b.nii", stored_values * 3, 0.11, 0),
    ]
    poolcli.pool_file(inputs, "fraction.npy", "fraction", across=True, labels=1)
    assert files.load_volume("fraction.npy").tolist() == [[[1, 0]]]
    poolcli.pool_file(inputs, "mean.npy", "avg", across=True, ignore=1, fill=-1)
    np.testing.assert_allclose(files.load_volume("mean.npy"), [[[-1, (7 * 0.33 + 21 * 0.11) / 2]]], 1e-6)


@pytest.mark.parametrize("mask_name", ["mask.npy", "mask.nii.gz", "v3.zarr"])
@pytest.mark.parametrize("values", [np.int8([-128, -127]), np.float32([0.01, 0.9]), np.int16([-1, 1])])
def test_mask_that_needs_a_threshold_is_rejected(mask_name, values):
    files.save_volume(mask_name, values[files.make_noise((6, 6, 6)) % 2])
    files.save_volume("in.nii", files.make_noise((6, 6, 6)))
    assert_cli_error("stats in.nii --mask", mask_name, expected_message=[mask_name, "threshold"])
    assert_cli_error("avg in.nii -k 2 -o out.nii --mask", mask_name, expected_message="threshold")


@pytest.mark.parametrize("mask_name", ["mask.npy", "mask.nii.gz"])
@pytest.mark.parametrize(("inside", "last_value", "expected_count"), [(-0.5, 0, 215), (0.5, np.nan, 215), (2, 1, 216)])
def test_mask_with_zero_nan_or_only_labels_is_accepted(
    mask_name, inside, last_value, expected_count, small_buffer_limits
):
    mask = np.full((6, 6, 6), inside, "f4")
    mask[-1, -1, -1] = last_value
    columns = poolcli.stats(
        files.save_volume("in.nii", files.make_noise(mask.shape)), mask=files.save_volume(mask_name, mask)
    )
    assert columns["voxels"].tolist() == [expected_count]


@pytest.mark.parametrize(
    "arguments", ["avg -k 2 -o out.nii", "median -k 3 -o out.nii", "pyramid avg -o out.h5", "stats --stats min,p5"]
)
def test_phase_image_is_rejected_by_arithmetic(arguments):
    assert_cli_error(
        arguments,
        files.save_volume("sub-1_part-phase_bold.nii", files.make_noise((4, 4, 4))),
        expected_message="phase image",
    )


@pytest.mark.parametrize("arguments", ["convert -o out.nii", "max -k 2 -o out.nii", "stats --stats min,max -o out.tsv"])
def test_phase_image_is_accepted_by_selection(arguments):
    result = run_cli(arguments, files.save_volume("sub-1_part-phase_bold.nii", files.make_noise((4, 4, 4))), "--json")
    assert '"status": "ok"' in result.stdout
