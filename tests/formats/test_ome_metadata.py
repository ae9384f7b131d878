"""Reading OME-Zarr: chunk keys, axes, units, transforms and orientation."""

import copy
import json
import random
from pathlib import Path

import nibabel
import numcodecs
import numpy as np
import pytest
import zarr

import poolcli
from poolcli.errors import PoolError
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from poolcli.model.world import compute_world_affine
from tests.support import files
from tests.support.ome_images import get_transforms, make_axes, make_dataset, read_ome, read_volume, save_image
from tests.support.servers import WebServer
from tests.support.settings import SEED_COUNT

VALUES = files.make_noise((4, 6, 8), "u2")


def save_old_image(version, separator, declared_separator=None, **options):
    """Save an image whose .zarray has `declared_separator`, or none. Its first chunk is not stored."""
    values = VALUES[None, None].copy()
    values[:, :, :2] = 0
    multiscale = {"version": version, "datasets": [{"path": "0"}]}
    group = zarr.create_group("in.zarr", zarr_format=2, attributes={"multiscales": [multiscale]})
    encoding = {"name": "v2", "separator": separator}
    group.create_array("0", data=values, chunks=(1, 1, 2, 6, 4), chunk_key_encoding=encoding, **options)
    path = Path("in.zarr/0/.zarray")
    metadata = json.loads(path.read_text())
    del metadata["dimension_separator"]
    path.write_text(json.dumps(metadata | ({"dimension_separator": declared_separator} if declared_separator else {})))
    return values


@pytest.fixture(params=["local", "http"])
def root(request, tmp_path):
    if request.param == "local":
        yield "."
        return
    with WebServer(tmp_path) as server:
        yield server.url


@pytest.mark.parametrize(("version", "separator"), [("0.1", "."), ("0.1", "/"), ("0.2", "/"), ("0.3", ".")])
def test_chunks_without_declared_separator_are_found(root, version, separator):
    expected = save_old_image(version, separator, filters=[numcodecs.Delta("u2")], order="F")
    poolcli.convert_file(f"{root}/in.zarr", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), expected)


@pytest.mark.parametrize(("separator", "declared_separator"), [("/", "."), (".", "/")])
def test_chunks_with_contradicting_separator_are_refused(root, separator, declared_separator):
    save_old_image("0.2", separator, declared_separator)
    with pytest.raises(PoolError, match="correct the separator"):
        poolcli.convert_file(f"{root}/in.zarr", "out.npy")


@pytest.mark.parametrize(
    ("names", "types", "expected"),
    [
        (["depth", "y", "x"], ["space"] * 3, "zyx"),
        (["AP", "DV", "ML"], ["space"] * 3, "zyx"),
        (["a", "b", "c"], ["space"] * 3, "zyx"),
        (["x", "row", "z"], ["space"] * 3, "xyz"),
        (["z", "row", "column"], ["time", "space", "space"], "tyx"),
        (["stain", "Y", "X"], ["channel", None, None], "cyx"),
    ],
)
def test_axes_with_unusual_names_are_named_by_type(names, types, expected):
    axes = [{"name": name, "type": axis_type} for name, axis_type in zip(names, types, strict=True)]
    save_image("in.zarr", [VALUES], axes=axes)
    assert [axis.name for axis in read_volume("in.zarr").axes] == list(expected)


def test_custom_axis_in_ome_output_keeps_name_and_type():
    angle = {"name": "angle", "type": "rotation", "unit": "degree"}
    save_image("in.zarr", [VALUES], axes=[angle, *make_axes("yx")])
    poolcli.pool_file("in.zarr", "out.ome.zarr", "max", kernel=2)
    assert read_ome("out.ome.zarr")["multiscales"][0]["axes"][0] == angle


@pytest.mark.parametrize(("unit", "millimeters"), [("attometer", 1e-15), ("megameter", 1e9), ("yard", 914.4)])
def test_rare_length_unit_is_converted(unit, millimeters):
    save_image("in.zarr", [VALUES], axes=make_axes("zyx", unit))
    assert read_volume("in.zarr").axes[0].spacing_mm == pytest.approx(millimeters, rel=1e-9, abs=0)


def test_pixel_unit_gives_no_length():
    save_image("in.zarr", [VALUES], axes=make_axes("zyx", "pixels"))
    assert read_volume("in.zarr").axes[0].unit is None


def add_orientations(*values):
    axes = make_axes("zyx", "millimeter")
    for axis, value in zip(axes, values, strict=False):
        axis["orientation"] = {"type": "anatomical", "value": value}
    return axes


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"axes": make_axes("zyx", "furlong")}, "furlong"),
        ({"axes": make_axes("zyx", "second")}, "unit of length"),
        ({"axes": make_axes("yyx")}, "different names"),
        ({"axes": make_axes("xyz")}, "dimension names"),
        ({"axes": add_orientations("up", "down", "left")}, "anatomical term"),
        ({"axes": add_orientations("left-to-right")}, "every space axis"),
        ({"axes": add_orientations(*["left-to-right"] * 3)}, "different body axis"),
        ({"coordinateTransformations": [{"type": "scale", "path": "scales"}]}, "path 'scales'"),
        ({"coordinateTransformations": [{"type": "scale", "scale": [2]}]}, "3 finite numbers"),
        ({"coordinateTransformations": [{"type": "rotation"}]}, "rotation"),
    ],
)
def test_unsupported_field_is_refused(fields, message):
    save_image("in.zarr", [VALUES], dimension_names=list("zyx"), **fields)
    with pytest.raises(PoolError, match=message):
        read_volume("in.zarr")


def test_level_without_transform_has_spacing_from_shape():
    levels = [VALUES[None, None], VALUES[None, None, :, ::2, ::2], VALUES[None, None, :, :4:4, ::4]]
    save_image("in.zarr", levels, zarr_format=2, version="0.2", axes=None, datasets=[{"path": p} for p in "012"])
    axes = read_volume("in.zarr/2").axes[2:]
    assert [(axis.spacing, axis.origin) for axis in axes] == [(1, 0), (4, 1.5), (4, 1.5)]


def test_levels_listed_coarsest_first_give_the_full_resolution():
    datasets = [make_dataset("0", [1, 2, 2]), make_dataset("1", [1, 1, 1])]
    save_image("in.zarr", [VALUES[:, ::2, ::2], VALUES], datasets=datasets)
    assert read_volume("in.zarr").shape == VALUES.shape


@pytest.mark.parametrize("path", ["in.zarr", "in.zarr/scale0/image"])
def test_level_below_directory_without_metadata_keeps_its_transform(path):
    save_image("in.zarr", [VALUES], datasets=[make_dataset("scale0/image", [3, 2, 1])])
    Path("in.zarr/scale0/zarr.json").unlink()
    assert [axis.spacing for axis in read_volume(path).axes] == [3, 2, 1]


def test_level_of_second_multiscale_has_its_own_transform_and_levels():
    group = save_image("in.zarr", [VALUES])
    group.create_array("other", data=VALUES[::2])
    metadata = read_ome("in.zarr")
    metadata["multiscales"].append({"axes": make_axes("zyx"), "datasets": [make_dataset("other", [2, 1, 1])]})
    group.attrs["ome"] = metadata
    with open_source(Location("in.zarr", "/other")) as source:
        assert source.list_level_shapes() == [(2, 6, 8)]
        assert source.volume.axes[0].spacing == 2


def save_oriented_image():
    axes = add_orientations("posterior-to-anterior", "superior-to-inferior", "left-to-right")
    datasets = [make_dataset("0", [3, 2, 1], [30, 20, 10])]
    save_image("in.zarr", [VALUES], axes=axes, datasets=datasets)
    save_image("in.zarr/labels/cells", [VALUES % 3], axes=make_axes("zyx", "millimeter"), datasets=datasets)
    zarr.open_group("in.zarr/labels", mode="a").attrs["ome"] = {"labels": ["cells"]}
    return axes


@pytest.mark.parametrize("path", ["in.zarr", "in.zarr/labels/cells"])
def test_orientation_of_image_sets_the_affine(path):
    save_oriented_image()
    poolcli.convert_file(path, "out.nii")
    np.testing.assert_allclose(nibabel.load("out.nii").affine[:3], [[1, 0, 0, -10], [0, 0, 3, -20], [0, -2, 0, 30]])


def test_oriented_image_after_pooling_keeps_orientation_and_position():
    axes = save_oriented_image()
    for output in ("out.ome.zarr", "out.h5"):
        poolcli.pool_file("in.zarr", output, "max", kernel=2, select="y=2:")
    assert read_ome("out.ome.zarr")["multiscales"][0]["axes"] == axes
    np.testing.assert_allclose(get_transforms("out.ome.zarr"), [[[6, 4, 2], [31.5, 25, 10.5]]])
    np.testing.assert_allclose(read_volume("out.ome.zarr").affine, read_volume("out.h5").affine)
    np.testing.assert_allclose(read_volume("out.ome.zarr/labels/cells").affine, read_volume("out.h5").affine)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 6))
def test_random_transforms_give_the_composed_world_coordinates(seed):
    rng = np.random.default_rng(seed)
    scale, translation, shared_scale, shared_translation = rng.uniform(0.2, 5, (4, 3))
    shared = make_dataset("", shared_scale, shared_translation)["coordinateTransformations"]
    datasets = [make_dataset("0", scale, translation)]
    save_image("in.zarr", [VALUES], 2 + seed % 2, datasets=datasets, coordinateTransformations=shared)
    poolcli.pool_file("in.zarr", "out.ome.zarr", "max", kernel=2)
    expected_millimeters = (shared_scale * (scale * 2.5 + translation) + shared_translation) / 1000
    np.testing.assert_allclose(
        (compute_world_affine(read_volume("out.ome.zarr")) @ np.ones(4))[2::-1], expected_millimeters
    )


def mutate_document(document, rng):
    """Replace or delete one value at a random depth."""
    key = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if isinstance(document[key], dict | list) and document[key] and rng.random() < 0.85:
        mutate_document(document[key], rng)
    elif rng.random() < 0.3:
        del document[key]
    else:
        document[key] = rng.choice([None, 0, -1, 1e30, True, "", "x", "space", "..", [], [1], ["a"], {}, {"a": 1}])


@pytest.mark.parametrize("seed", range(SEED_COUNT or 3))
def test_mutated_metadata_gives_values_or_a_clear_error(seed):
    save_oriented_image()
    path = Path("in.zarr/zarr.json")
    original = json.loads(path.read_text())
    original["attributes"]["ome"] |= {
        "omero": {"channels": [{"label": "a", "color": "FF0000", "window": {"start": 0, "end": 9}}]},
        "image-label": {"properties": [{"label-value": 1, "name": "one"}]},
    }
    rng = random.Random(seed)
    for _ in range(15):
        document = copy.deepcopy(original)
        mutate_document(document["attributes"]["ome"], rng)
        path.write_text(json.dumps(document))
        try:
            assert read_volume("in.zarr").shape == VALUES.shape
        except PoolError as error:
            assert "cannot read it" not in str(error), document
