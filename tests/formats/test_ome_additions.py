"""Writing OME-Zarr: display windows, label images, and levels that are added in place."""

from pathlib import Path

import numpy as np
import pytest
import zarr

import poolcli
from poolcli.errors import PoolError
from poolcli.formats.zarr.sink import ZarrSink
from tests.support import files
from tests.support.ome_images import get_transforms, make_axes, make_dataset, read_levels, read_ome, save_image

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
CHANNELS = np.stack([files.make_noise((8, 12, 12), "u2") + 5, files.make_noise((8, 12, 12), "u2", seed=1) * 3 + 20])
LABELS = files.make_noise((5, 19, 23), "u1") % 4
WINDOW = {"min": 0, "max": 4095, "start": 7, "end": 300}
OMERO = {"channels": [{"label": "a", "color": "#0000ff", "window": WINDOW}, {"label": "b", "color": "FF8000"}]}


def get_windows(path):
    return [(channel["window"]["start"], channel["window"]["end"]) for channel in read_ome(path)["omero"]["channels"]]


def compute_ranges(values):
    return [(channel[np.isfinite(channel)].min(), channel[np.isfinite(channel)].max()) for channel in values]


def test_source_window_after_max_is_kept_and_missing_one_is_measured():
    save_image("in.zarr", [CHANNELS], omero=OMERO)
    poolcli.pool_file("in.zarr", "out.ome.zarr", "max", kernel=2)
    assert get_windows("out.ome.zarr") == [(7, 300), compute_ranges(*read_levels("out.ome.zarr"))[1]]


def test_window_after_sum_is_the_finite_range():
    values = CHANNELS.astype("f4")
    values[0, 0, 0, :4] = [np.nan, 0, np.inf, 0]
    save_image("in.zarr", [values], omero=OMERO)
    poolcli.pool_file("in.zarr", "out.ome.zarr", "sum", kernel=2, chunks=2, tile=2)
    assert get_windows("out.ome.zarr") == compute_ranges(*read_levels("out.ome.zarr"))


@pytest.mark.parametrize("shards", [None, 8])
def test_window_of_sparse_input_includes_fill_only_where_chunks_are_missing(shards):
    array = zarr.create_array("in.zarr", shape=CHANNELS.shape, dtype="u2", chunks=(1, 4, 4, 4), fill_value=999)
    array[0] = CHANNELS[0]
    array[1, :4, :4, :4] = CHANNELS[1, :4, :4, :4]
    poolcli.pyramid_file(
        "in.zarr", "out.ome.zarr", "max", levels=1, chunks=4, tile=4, shards=shards, channel_names="a,b"
    )
    assert get_windows("out.ome.zarr") == compute_ranges(array[...])


@pytest.mark.parametrize("compression", ["none", "lz4", "gzip"])
def test_window_after_resume_covers_chunks_of_the_interrupted_run(compression, monkeypatch):
    def interrupt_run(sink):
        raise PoolError("interrupted")

    np.save("in.npy", np.moveaxis(CHANNELS, 0, 3))
    options = {"axis_names": "zyxc", "channel_names": "a,b", "chunks": 5, "compression": compression, "resume": True}
    with monkeypatch.context() as patch, pytest.raises(PoolError, match="interrupted"):
        patch.setattr(ZarrSink, "finish_output", interrupt_run)
        poolcli.convert_file("in.npy", "out.ome.zarr", **options)
    assert poolcli.convert_file("in.npy", "out.ome.zarr", **options).resumed == 1
    assert get_windows("out.ome.zarr") == compute_ranges(CHANNELS)


@pytest.mark.parametrize("intermediate", ["between.h5", "between.zarr"])
def test_channel_colors_through_plain_array_are_kept(intermediate):
    save_image("in.zarr", [CHANNELS], omero=OMERO)
    poolcli.convert_file("in.zarr", intermediate)
    poolcli.convert_file(intermediate, "out.ome.zarr")
    channels = read_ome("out.ome.zarr")["omero"]["channels"]
    assert [(channel["label"], channel["color"]) for channel in channels] == [("a", "0000FF"), ("b", "FF8000")]


@pytest.mark.parametrize("chunks", [3, 64])
@pytest.mark.parametrize(
    "shapes_and_factors",
    [
        [((5, 10, 12), (1, 2, 2)), ((5, 5, 6), (1, 4, 4))],
        [((2, 9, 11), (2, 2, 2)), ((1, 4, 5), (4, 4, 4))],
        [((5, 6, 7), (1, 3, 3)), ((2, 3, 3), (2, 6, 6))],
    ],
)
def test_added_labels_have_the_shapes_and_transforms_of_the_image(shapes_and_factors, chunks):
    shapes, factors = zip((LABELS.shape, (1, 1, 1)), *shapes_and_factors, strict=True)
    datasets = [make_dataset(f"s{level}", factor, [7, 8, 9]) for level, factor in enumerate(factors)]
    save_image("image.zarr", [np.ones(shape, "u1") for shape in shapes], datasets=datasets)
    np.save("labels.npy", LABELS)
    poolcli.pyramid_file("labels.npy", "image.zarr/labels/cells", "mode", chunks=chunks, shards=2 * chunks)
    assert get_transforms("image.zarr/labels/cells") == get_transforms("image.zarr")
    for level, shape, factor in zip(read_levels("image.zarr/labels/cells"), shapes, factors, strict=True):
        expected = poolcli.pool(LABELS, "mode", kernel=factor, ceil=True)[tuple(map(slice, shape))]
        np.testing.assert_array_equal(level, expected, strict=True)


@pytest.mark.parametrize("chunks", [3, 64])
def test_added_labels_under_fractional_factor_use_adaptive_windows(chunks):
    save_image("image.zarr", [LABELS, LABELS[:, :13, :15], LABELS[:, :8, :10]])
    np.save("labels.npy", LABELS)
    poolcli.pyramid_file("labels.npy", "image.zarr/labels/cells", "mode", chunks=chunks, tile=chunks)
    for level, shape in zip(read_levels("image.zarr/labels/cells")[1:], [(5, 13, 15), (5, 8, 10)], strict=True):
        np.testing.assert_array_equal(level, poolcli.pool(LABELS, "mode", size=shape), strict=True)


def test_unnamed_labels_of_a_time_series_get_the_time_axis():
    save_image("image.zarr", [CHANNELS], axes=make_axes("tzyx"))
    np.save("labels.npy", CHANNELS % 2)
    poolcli.pyramid_file("labels.npy", "image.zarr/labels/cells", "mode")
    assert read_ome("image.zarr/labels/cells")["multiscales"][0]["axes"] == make_axes("tzyx")


def save_labels(values, scale, translation=None):
    save_image("in.zarr/labels/cells", [values], datasets=[make_dataset("0", scale, translation)])
    zarr.open_group("in.zarr/labels", mode="a").attrs["ome"] = {"labels": ["cells"]}


def test_carried_labels_without_true_spacing_follow_the_image_levels():
    save_image("in.zarr", [LABELS], datasets=[make_dataset("0", [4, 1, 1])])
    save_labels(LABELS, [1, 1, 1])
    poolcli.pyramid_file("in.zarr", "out.ome.zarr", "avg", levels=2)
    assert [level.shape for level in read_levels("out.ome.zarr/labels/cells")] == [(5, 19, 23), (5, 10, 12), (5, 5, 6)]


@pytest.mark.parametrize(
    ("labels", "scale", "translation", "expected"),
    [(LABELS[:, 6:15], [1, 1, 1], [0, 6, 0], LABELS[:, 8:12]), (LABELS[:, :18:2], [1, 2, 1], None, LABELS[:, 8:12:2])],
)
def test_selection_of_labels_on_another_grid_covers_the_same_region(labels, scale, translation, expected):
    save_image("in.zarr", [LABELS[:, :18]])
    save_labels(labels, scale, translation)
    poolcli.convert_file("in.zarr", "out.ome.zarr", select="y=8:12")
    np.testing.assert_array_equal(*read_levels("out.ome.zarr/labels/cells"), expected)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("old_paths", "expected_paths"),
    [
        (["scale0/image", "coarse/a/b"], ["scale0/image", "scale1/image", "scale2/image"]),
        (["1", "2"], ["1", "2", "3"]),
        (["s00", "half"], ["s00", "s01", "s02"]),
    ],
)
def test_levels_in_place_are_readable_through_consolidated_parent(old_paths, expected_paths, zarr_format):
    zarr.create_group("plate.zarr", zarr_format=zarr_format).create_group("A")
    datasets = [make_dataset(path, [2**level] * 3) for level, path in enumerate(old_paths)]
    save_image("plate.zarr/A/0", [LABELS, LABELS[::2, ::2, ::2]], zarr_format, datasets=datasets)
    zarr.consolidate_metadata("plate.zarr/A/0")
    zarr.consolidate_metadata("plate.zarr")
    poolcli.pyramid_file("plate.zarr/A/0", None, "max", in_place=True, levels=2, factor=3, force=True)
    image = zarr.open_group("plate.zarr", mode="r", use_consolidated=True)["A/0"]
    paths = [dataset["path"] for dataset in image.attrs.get("ome", image.attrs)["multiscales"][0]["datasets"]]
    assert paths == expected_paths
    assert set(image) == {path.partition("/")[0] for path in expected_paths}
    for level, (path, own_level) in enumerate(zip(paths, read_levels("plate.zarr/A/0"), strict=True)):
        np.testing.assert_array_equal(image[path], poolcli.pool(LABELS, "max", kernel=3**level, ceil=True))
        np.testing.assert_array_equal(own_level, image[path])


def test_levels_in_place_keep_arrays_of_other_multiscales():
    group = save_image("in.zarr", [LABELS, LABELS[::2]])
    metadata = read_ome("in.zarr")
    metadata["multiscales"] *= 2
    group.attrs["ome"] = metadata
    poolcli.pyramid_file("in.zarr", None, "max", in_place=True, levels=1, force=True)
    np.testing.assert_array_equal(zarr.open_array("in.zarr/1"), LABELS[::2])
    assert read_levels("in.zarr")[1].shape == (3, 10, 12)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_added_labels_are_listed_in_consolidated_parent(zarr_format):
    zarr.create_group("raw.zarr", zarr_format=zarr_format)
    save_image("raw.zarr/0", [LABELS], zarr_format)
    zarr.consolidate_metadata("raw.zarr")
    np.save("labels.npy", LABELS)
    poolcli.convert_file("labels.npy", "raw.zarr/0/labels/cells")
    np.testing.assert_array_equal(zarr.open_group("raw.zarr", mode="r")["0/labels/cells/0"], LABELS)
    assert not list(Path().rglob("*.lock"))
