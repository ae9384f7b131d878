"""Masks and label maps with another extent than the input, and overlapping segments."""

import random
from pathlib import Path

import nibabel
import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.grids import make_affine
from tests.support.oriented_volumes import AFFINE, BOLD, save_reoriented
from tests.support.settings import SEED_COUNT
from tests.support.tables import ATLAS, parse_header, parse_table

MARGIN = 3
LAYERS = np.stack([ATLAS % 3, ATLAS[::-1] > 2]).astype("u1")
SEGMENTS = {"liver": (0, 1), "sphere": (1, 1), "kidney": (0, 2)}  # the layer and label of each


def assert_tables_equal(actual, expected):
    assert list(actual) == list(expected)
    for name, column in expected.items():
        np.testing.assert_array_equal(actual[name], column, err_msg=name)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 16))
def test_label_map_with_random_extent_equals_its_zero_padded_copy(seed, request):
    rng = random.Random(seed)
    if seed % 2:
        request.getfixturevalue("small_buffer_limits")
    large_map = files.make_noise(np.add(ATLAS.shape, 2 * MARGIN), seed=seed) % 4
    starts = [rng.randrange(MARGIN + length) for length in ATLAS.shape]
    slices = tuple(slice(start, max(start, MARGIN) + rng.randint(1, 12)) for start in starts)
    image = nibabel.Nifti1Image(large_map, AFFINE @ make_affine(1, [-MARGIN] * 3)).slicer[slices]
    orientation = np.column_stack([rng.sample(range(3), 3), rng.choices([1, -1], k=3)])
    nibabel.save(image.as_reoriented(orientation), "cropped.nii")
    name = rng.choice(["by.nii", "by.nii.gz", "by.nrrd", "by.zarr"])
    poolcli.convert_file("cropped.nii", name)
    padded_map = np.zeros_like(large_map)
    padded_map[slices] = large_map[slices]
    save_reoriented("padded.nii", padded_map[(slice(MARGIN, -MARGIN),) * 3], rng)
    files.save_volume("in.nii", BOLD, affine=AFFINE)
    options = {"select": rng.choice([None, "x=5:,z=:2", "y=3,t=1:4"]), "orient": rng.choice([None, "SLA"])}
    if options["select"] == "y=3,t=1:4":
        options["orient"] = None
    tables = [poolcli.stats("in.nii", by=by, stats="sum,bbox", **options) for by in (name, "padded.nii")]
    assert_tables_equal(*tables)
    poolcli.pool_file("in.nii", "actual.npy", "avg", kernel=2, mask=name, **options)
    poolcli.pool_file("in.nii", "expected.npy", "avg", kernel=2, mask="padded.nii", **options)
    np.testing.assert_array_equal(np.load("actual.npy"), np.load("expected.npy"))


def test_cropped_label_map_with_an_intercept_has_background_outside():
    files.save_volume("in.nii", ATLAS)
    files.save_scaled_nifti("by.nii", np.full((2, 2, 2), 2, "u1"), 1, 5)
    columns = poolcli.stats("in.nii", by="by.nii", stats="voxels")
    assert (columns["label"].tolist(), columns["voxels"].tolist()) == ([7], [8])


@pytest.mark.parametrize("suffix", [".h5", ".ome.zarr", ".zarr"])
@pytest.mark.parametrize("selection", ["z=2:5,x=1:", "z=:5"])
def test_label_map_cropped_by_convert_is_located_without_an_affine(suffix, selection):
    poolcli.convert_file(ATLAS, f"in{suffix}", axis_names="zyx", spacing="2,1,1um")
    poolcli.convert_file(f"in{suffix}", f"by{suffix}", select=selection)
    expected = poolcli.stats(f"in{suffix}", by=ATLAS, select=selection, stats="sum,centroid")
    assert_tables_equal(poolcli.stats(f"in{suffix}", by=f"by{suffix}", stats="sum,centroid"), expected)


@pytest.mark.parametrize(
    ("spacing", "origin", "expected_message"),
    [(1, [1.5, 0, 0], "does not lie on"), (2, [0, 0, 0], "does not lie on"), (1, [7, 0, 0], "wholly outside")],
)
def test_smaller_mask_off_the_lattice_or_outside_is_refused(spacing, origin, expected_message):
    files.save_volume("in.nii", ATLAS, affine=AFFINE)
    files.save_volume("mask.nii", ATLAS[:3, :3, :3], affine=AFFINE @ make_affine(spacing, origin))
    assert_cli_error("stats in.nii --mask mask.nii", expected_message=["mask.nii: ", expected_message])


def save_segmentation(name, start=0):
    """Write LAYERS from the index `start` on x as 3D Slicer does, on the grid of an identity affine."""
    layers = LAYERS[:, start:]
    lines = [
        *("NRRD0004", "type: unsigned char", "dimension: 4", "space: left-posterior-superior", "encoding: raw"),
        f"sizes: {' '.join(map(str, layers.shape))}",
        "space directions: none (-1,0,0) (0,-1,0) (0,0,1)",
        "kinds: list domain domain domain",
        f"space origin: ({-start},0,0)",
    ]
    for number, (segment_name, (layer, label)) in enumerate(SEGMENTS.items()):
        lines += [
            f"Segment{number}_{key}" for key in (f"Name:={segment_name}", f"Layer:={layer}", f"LabelValue:={label}")
        ]
    Path(name).write_bytes("\n".join([*lines, "", ""]).encode() + layers.tobytes("F"))


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("time_point_count", [1, 2])
def test_overlapping_segments_each_get_a_row_or_column(start, time_point_count, small_stats_buffers):
    save_segmentation("by.seg.nrrd", start)
    series = BOLD[..., :time_point_count]
    files.save_volume("in.nii.gz", series.squeeze())
    columns = poolcli.stats("in.nii.gz", by="by.seg.nrrd", stats="median")
    wide_columns = poolcli.stats("in.nii.gz", by="by.seg.nrrd", stats="median", wide=True)
    assert len(columns["name"]) == len(SEGMENTS) * time_point_count
    for name, (layer, label) in SEGMENTS.items():
        expected = np.median(series[start:][LAYERS[layer, start:] == label], axis=0).tolist()
        is_segment = columns["name"] == name
        assert set(zip(columns["layer"][is_segment], columns["label"][is_segment], strict=True)) == {(layer, label)}
        assert columns["median"][is_segment].tolist() == wide_columns[name].tolist() == expected


def test_segmentation_by_itself_names_each_segment():
    save_segmentation("by.seg.nrrd")
    command = "stats by.seg.nrrd --by by.seg.nrrd --stats voxels"
    expected = {name: str((LAYERS[layer] == label).sum()) for name, (layer, label) in SEGMENTS.items()}
    assert {row["name"]: row["voxels"] for row in parse_table(run_cli(command).stdout)} == expected
    assert parse_header(run_cli(command, "--select c=1 --wide").stdout) == ["input", "sphere"]


@pytest.mark.parametrize("tile", [None, 2])
def test_overlapping_segments_in_the_last_step_of_a_chain_give_the_same_table(tile):
    save_segmentation("by.seg.nrrd")
    files.save_volume("in.nii.gz", BOLD[..., 0])
    step = poolcli.Step("stats", by="by.seg.nrrd", stats="voxels,max")
    poolcli.calc_file("in.nii.gz", "chain.tsv", "x", then=step, tile=tile)
    poolcli.stats_file("in.nii.gz", "single.tsv", by="by.seg.nrrd", stats="voxels,max")
    assert Path("chain.tsv").read_text() == Path("single.tsv").read_text()


@pytest.mark.parametrize("selection", ["c=1", "c=1:2", "c=1:2,z=1"])
def test_selected_layer_of_a_segmentation_keeps_its_names_through_a_chain(selection):
    save_segmentation("by.seg.nrrd")
    step = poolcli.Step("stats", by="by.seg.nrrd", stats="voxels")
    poolcli.calc_file("by.seg.nrrd", "chain.tsv", "x", then=step, select=selection)
    poolcli.stats_file("by.seg.nrrd", "single.tsv", by="by.seg.nrrd", stats="voxels", select=selection)
    assert Path("chain.tsv").read_text() == Path("single.tsv").read_text()
