"""OME-Zarr that ngff-zarr writes and reads."""

import numpy as np
import pytest

import poolcli
from poolcli.model.world import compute_world_affine
from tests.support import files
from tests.support.ome_images import read_volume
from tests.support.settings import SEED_COUNT

ngff_zarr = pytest.importorskip("ngff_zarr")
BODY_AXES = [("left", "right"), ("anterior", "posterior"), ("inferior", "superior")]


def save_random_image(rng, version, orientations=None, world_transform=None):
    image = ngff_zarr.to_ngff_image(
        files.make_noise((8, 12, 16), "u2"),
        dims=tuple("zyx"),
        scale=dict(zip("zyx", rng.uniform(0.5, 3, 3).tolist(), strict=True)),
        translation=dict(zip("zyx", rng.uniform(-50, 50, 3).tolist(), strict=True)),
        axes_units=dict.fromkeys("zyx", "millimeter"),
    )
    image.axes_orientations = orientations
    multiscales = ngff_zarr.to_multiscales(image, scale_factors=[])
    if world_transform:
        model = ngff_zarr.v06.zarr_metadata
        intrinsic = multiscales.metadata.coordinateSystems[0]
        multiscales.metadata.coordinateSystems.append(model.CoordinateSystem("world", intrinsic.axes))
        world_transform.input = model.CoordinateSystemIdentifier(name=intrinsic.name)
        world_transform.output = model.CoordinateSystemIdentifier(name="world")
        multiscales.metadata.coordinateTransformations = [world_transform]
    ngff_zarr.to_ngff_zarr("in.ome.zarr", multiscales, version=version)
    return image


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
@pytest.mark.parametrize("seed", range(SEED_COUNT or 3))
def test_level_added_in_place_is_read_at_its_position(seed, version):
    image = save_random_image(np.random.default_rng(seed), version)
    poolcli.pyramid_file("in.ome.zarr", None, "max", in_place=True, levels=1, factor=2)
    level = ngff_zarr.from_ngff_zarr("in.ome.zarr").images[1]
    np.testing.assert_array_equal(level.data, poolcli.pool(np.asarray(image.data), "max", kernel=2))
    assert level.scale == pytest.approx({name: 2 * image.scale[name] for name in "zyx"})
    assert level.translation == pytest.approx({name: image.translation[name] + image.scale[name] / 2 for name in "zyx"})


@pytest.mark.parametrize("version", ["0.5", "0.6"])
@pytest.mark.parametrize("seed", range(SEED_COUNT or 8))
def test_orientation_gives_the_world_coordinates_of_itk(seed, version):
    rng = np.random.default_rng(seed)
    values = ["-to-".join(rng.permutation(BODY_AXES[index])) for index in rng.permutation(3)]
    orientations = {
        name: ngff_zarr.AnatomicalOrientation(ngff_zarr.AnatomicalOrientationValues(value))
        for name, value in zip("zyx", values, strict=True)
    }
    save_random_image(rng, version, orientations)
    reference = ngff_zarr.ngff_image_to_itk_image(ngff_zarr.from_ngff_zarr("in.ome.zarr").images[0])
    expected_lps = reference.origin + reference.direction @ (np.array(reference.spacing) * [3, 2, 1])
    np.testing.assert_allclose(
        (compute_world_affine(read_volume("in.ome.zarr")) @ [1, 2, 3, 1])[:3] * [-1, -1, 1], expected_lps
    )
    poolcli.convert_file("in.ome.zarr", "out.ome.zarr", ngff=version)
    written = ngff_zarr.ngff_image_to_itk_image(ngff_zarr.from_ngff_zarr("out.ome.zarr").images[0])
    np.testing.assert_allclose(written.origin, reference.origin)
    np.testing.assert_allclose(written.direction, reference.direction)


def test_affine_that_ngff_zarr_writes_is_applied_and_kept():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3, 4))
    image = save_random_image(rng, "0.6", world_transform=ngff_zarr.v06.zarr_metadata.Affine(affine=rows.tolist()))
    point = [image.scale[name] * index + image.translation[name] for name, index in zip("zyx", [1, 2, 3], strict=True)]
    actual = compute_world_affine(read_volume("in.ome.zarr")) @ [1, 2, 3, 1]
    np.testing.assert_allclose(actual[2::-1], rows @ [*point, 1])
    poolcli.convert_file("in.ome.zarr", "out.ome.zarr", ngff="0.6")
    written = ngff_zarr.from_ngff_zarr("out.ome.zarr")
    assert written.images[0].translation == pytest.approx(image.translation)
    np.testing.assert_allclose(written.metadata.coordinateTransformations[0].affine, rows)


@pytest.mark.parametrize("select", [None, "z=2"])
def test_sharded_pyramid_of_oblique_nifti_has_its_values_and_scales(select):
    values = files.make_noise((8, 12, 16))
    files.save_volume("in.nii", values, affine=files.OBLIQUE_AFFINE)
    poolcli.pyramid_file("in.nii", "out.ome.zarr", "max", select=select, levels=1, ngff="0.6", chunks=4, shards=8)
    images = ngff_zarr.from_ngff_zarr("out.ome.zarr").images
    np.testing.assert_array_equal(images[0].data, values.T[2] if select else values.T)
    assert [images[1].scale[name] for name in "xy"] == pytest.approx([1.6, 2])
