"""OME-Zarr 0.6: coordinate systems and their transformations, checked with ome-zarr-models."""

import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from nibabel.affines import apply_affine, from_matvec
from ome_zarr_models.v06.image import Image
from ome_zarr_models.v06.image_label import ImageLabel

import poolcli
from poolcli.errors import PoolError
from poolcli.model.world import compute_world_affine
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.ome_images import (
    connect_systems,
    make_axes,
    read_levels,
    read_ome,
    read_volume,
    save_image_with_systems,
)

VALUES = files.make_noise((8, 12, 16), "u2")
INDEX = np.array([1, 2, 3])
ROTATION = [[1, 0, 0], [0, 0.6, -0.8], [0, 0.8, 0.6]]
AFFINE = {"type": "affine", "affine": [[1, 0.2, 0, 5], [0, -0.6, 0.8, 6], [0.1, 0.8, 1.6, -7]]}
SCALE = {"type": "scale", "scale": [2, 3, 4]}
TRANSLATION = {"type": "translation", "translation": [10, 20, 30]}
DISPLACEMENTS = {"type": "displacements", "path": "field"}
LINEAR_TRANSFORMS = [
    {"type": "identity"},
    SCALE,
    TRANSLATION,
    AFFINE,
    {"type": "rotation", "rotation": ROTATION},
    {"type": "mapAxis", "mapAxis": [1, 2, 0]},
    {"type": "sequence", "transformations": [TRANSLATION, AFFINE, SCALE]},
    {"type": "bijection", "forward": AFFINE, "inverse": DISPLACEMENTS},
    {
        "type": "byDimension",
        "transformations": [
            {"transformation": {"type": "scale", "scale": [2, 3]}, "inputAxes": [0, 1], "outputAxes": [2, 0]},
            {"transformation": {"type": "translation", "translation": [4]}, "inputAxes": [2], "outputAxes": [1]},
        ],
    },
]


def map_index(path, index, level=0, model=Image):
    """Validate the image at `path`, and return the coordinates of `index` after each of its transformations."""
    multiscale = model.from_zarr(zarr.open_group(path, mode="r")).ome_attributes.multiscales[0]
    points = [multiscale.datasets[level].coordinateTransformations[0].transform_point(tuple(index))]
    for transform in multiscale.coordinateTransformations or ():
        points.append(transform.transform_point(points[-1]))
    return np.array(points[0]), np.array(points[-1])


def locate_index(path, index=INDEX):
    """Return the position that poolcli gives the spatial `index`, as z, y, x in mm."""
    return apply_affine(compute_world_affine(read_volume(path)), index)[::-1]


def save_mapped_image(transform, path="in.ome.zarr", **options):
    return save_image_with_systems(path, VALUES, [connect_systems("physical", "world", transform)], **options)


@pytest.mark.parametrize("transform", LINEAR_TRANSFORMS, ids=lambda transform: transform["type"])
def test_linear_transform_gives_world_coordinates_that_outputs_keep(transform):
    save_mapped_image(transform)
    np.testing.assert_allclose(locate_index("in.ome.zarr"), map_index("in.ome.zarr", INDEX)[1])
    poolcli.pool_file("in.ome.zarr", "out.ome.zarr", "max", kernel=2, ngff="0.6")
    expected = map_index("in.ome.zarr", 2 * INDEX + 0.5)
    np.testing.assert_allclose(map_index("out.ome.zarr", INDEX), expected)
    np.testing.assert_allclose(locate_index("out.ome.zarr"), expected[1])


def test_matrix_in_an_array_equals_the_inline_one():
    save_mapped_image(AFFINE, "inline.zarr")
    group = save_mapped_image({"type": "affine", "path": "matrices/first"})
    group.create_array("matrices/first", data=np.array(AFFINE["affine"]))
    np.testing.assert_array_equal(locate_index("in.ome.zarr"), locate_index("inline.zarr"))


def test_chain_with_a_reversed_transform_is_composed():
    transforms = [connect_systems("physical", "stage", AFFINE), connect_systems("world", "stage", SCALE)]
    save_image_with_systems("in.ome.zarr", VALUES, transforms)
    np.testing.assert_allclose(locate_index("in.ome.zarr"), locate_index("in.ome.zarr:/@stage") / SCALE["scale"])


def test_array_system_takes_axes_and_units_from_the_world():
    axes = [{"name": f"dim_{index}", "type": "array"} for index in range(3)]
    save_mapped_image(SCALE, axes={"physical": axes, "world": make_axes("cyx")}, scale=[1, 1, 1])
    actual = [(axis.name, axis.spacing, axis.unit) for axis in read_volume("in.ome.zarr").axes]
    assert actual == [("c", None, None), ("y", 3, "um"), ("x", 4, "um")]


def test_world_with_lps_orientation_gives_ras_affine_and_is_kept():
    values = ["inferior-to-superior", "anterior-to-posterior", "right-to-left"]
    axes = [
        axis | {"orientation": {"type": "anatomical", "value": value}}
        for axis, value in zip(make_axes("zyx", "millimeter"), values, strict=True)
    ]
    save_mapped_image(AFFINE, axes={"world": axes})
    np.testing.assert_allclose(locate_index("in.ome.zarr"), map_index("in.ome.zarr", INDEX)[1] * [1, -1, -1])
    poolcli.convert_file("in.ome.zarr", "out.ome.zarr", ngff="0.6")
    assert read_ome("out.ome.zarr")["multiscales"][0]["coordinateSystems"][1] == {"name": "world", "axes": axes}


def test_several_worlds_are_refused_until_one_is_selected():
    transforms = [connect_systems("physical", "stage", SCALE), connect_systems("physical", "atlas", DISPLACEMENTS)]
    save_image_with_systems("in.ome.zarr", VALUES, transforms)
    assert_cli_error("info in.ome.zarr", expected_message=["stage, atlas", ":/@stage"])
    assert_cli_error("info in.ome.zarr:/@atlas", expected_message=["displacements", ":/@physical"])
    assert_cli_error("info in.ome.zarr:/@other", expected_message="physical, stage, atlas")
    run_cli("convert in.ome.zarr:/@stage -o out.ome.zarr")
    np.testing.assert_allclose(locate_index("out.ome.zarr"), locate_index("in.ome.zarr:/0@physical") * SCALE["scale"])


@pytest.mark.parametrize(
    ("transform", "world_axes", "message"),
    [
        (DISPLACEMENTS, "zyx", "displacements"),
        ({"type": "sequence", "transformations": [SCALE, {"type": "coordinates"}]}, "zyx", "coordinates transform"),
        ({"type": "thinPlateSpline"}, "zyx", "thinPlateSpline"),
        ({"type": "affine", "affine": ROTATION}, "zyx", "row of 4"),
        ({"type": "affine", "path": "missing"}, "zyx", "missing"),
        ({"type": "mapAxis", "mapAxis": [0, 1, 1]}, "zyx", "mapAxis"),
        ({"type": "scale", "scale": [1, 0, 1]}, "zyx", "singular"),
        ({"type": "projectAxis", "droppedInputs": [0]}, "yx", "drops a space axis"),
        (SCALE, "yx", "2 output axes"),
        (SCALE, "tyx", "mixes the axis z into t"),
    ],
)
def test_transform_that_cannot_be_applied_is_refused_by_name(transform, world_axes, message):
    save_mapped_image(transform, axes={"world": make_axes(world_axes)})
    with pytest.raises(PoolError, match=message):
        read_volume("in.ome.zarr")


def test_projection_that_drops_channels_keeps_the_channel_axis():
    transform = connect_systems("physical", "world", {"type": "projectAxis", "droppedInputs": [0]})
    axes = {"physical": make_axes("czyx", "millimeter")}
    save_image_with_systems("in.ome.zarr", VALUES[None], [transform], axes, scale=[1, 2, 3, 4])
    assert [axis.spacing for axis in read_volume("in.ome.zarr").axes] == [None, 2, 3, 4]


@pytest.mark.parametrize(("version", "message"), [("0.7", "0.1 to 0.6"), ("0.5", "with coordinateSystems")])
def test_version_that_does_not_match_is_refused(version, message):
    group = save_mapped_image(SCALE)
    group.attrs["ome"] = group.attrs["ome"] | {"version": version}
    with pytest.raises(PoolError, match=message):
        read_volume("in.ome.zarr")


def test_scene_positions_its_images_and_refuses_a_link_between_them():
    def refer_to(path):
        return {"path": path, "name": "physical"}

    transforms = [
        TRANSLATION | {"input": refer_to("first"), "output": {"name": "stage"}},
        SCALE | {"input": refer_to("second"), "output": refer_to("first")},
    ]
    systems = [{"name": "stage", "axes": make_axes("zyx", "millimeter")}]
    scene = {"coordinateSystems": systems, "coordinateTransformations": transforms}
    zarr.create_group("scene.zarr", attributes={"ome": {"version": "0.6", "scene": scene}})
    for name in ("first", "second"):
        save_image_with_systems(f"scene.zarr/{name}", VALUES)
    expected = locate_index("scene.zarr/second:/@physical") + TRANSLATION["translation"]
    np.testing.assert_allclose(locate_index("scene.zarr/first"), expected)
    with pytest.raises(PoolError, match="scene that maps it into the image first"):
        read_volume("scene.zarr/second")


@pytest.mark.parametrize("shape", [(8, 12, 16), (8, 12, 16, 2)])
def test_oblique_nifti_pyramid_keeps_world_coordinates(shape):
    files.save_volume("in.nii", files.make_noise(shape), affine=files.OBLIQUE_AFFINE)
    source = nibabel.load("in.nii")
    run_cli("pyramid avg in.nii -o out.ome.zarr --ngff 0.6 --levels 1 --factor 2 --chunks 4 --shards 8")
    for level, source_index in enumerate([INDEX, 2 * INDEX + 0.5]):
        world = map_index("out.ome.zarr", [*[0] * (len(shape) - 3), *INDEX], level)[1][-3:]
        np.testing.assert_allclose(world[::-1], apply_affine(source.affine, source_index[::-1]))
    poolcli.convert_file("out.ome.zarr", "back.nii")
    back = nibabel.load("back.nii")
    np.testing.assert_array_equal(back.get_fdata(), source.get_fdata())
    np.testing.assert_allclose(back.affine, source.affine, atol=1e-5)
    assert back.header["sform_code"] == source.header["sform_code"]
    zarr.open_array("out.ome.zarr/0").attrs.put({})
    np.testing.assert_allclose(read_volume("out.ome.zarr").affine, source.affine, atol=1e-9)


@pytest.mark.parametrize("affine", [files.OBLIQUE_AFFINE, from_matvec(np.diag([-2, 3, 1]), [4, 5, 0])])
def test_plane_of_a_nifti_keeps_world_coordinates(affine):
    files.save_volume("in.nii", VALUES, affine=affine)
    poolcli.convert_file("in.nii", "out.ome.zarr", select="z=0", ngff="0.6")
    expected = apply_affine(affine, [3, 2, 0])
    Image.from_zarr(zarr.open_group("out.ome.zarr", mode="r"))
    zarr.open_array("out.ome.zarr/0").attrs.put({})
    np.testing.assert_allclose(locate_index("out.ome.zarr", [2, 3, 0])[::-1], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{"orient": "LPS"}, {"select": "y=3:9"}, {"spacing": "2,3,4um"}])
def test_output_after_grid_change_has_the_affine_of_a_nifti_output(options):
    save_mapped_image(AFFINE)
    poolcli.convert_file("in.ome.zarr", "out.nii", **options)
    poolcli.convert_file("in.ome.zarr", "out.ome.zarr", ngff="0.6", **options)
    zarr.open_array("out.ome.zarr/0").attrs.put({})
    np.testing.assert_allclose(locate_index("out.ome.zarr"), locate_index("out.nii", INDEX[::-1]), 1e-5, 1e-6)


def test_levels_in_place_are_valid_and_keep_the_world_transform():
    save_mapped_image(AFFINE)
    assert_cli_error("pyramid max in.ome.zarr --in-place --ngff 0.5", expected_message="omit --ngff")
    run_cli("pyramid max in.ome.zarr --in-place --levels 1 --factor 2")
    np.testing.assert_allclose(map_index("in.ome.zarr", INDEX, 1), map_index("in.ome.zarr", 2 * INDEX + 0.5))
    np.testing.assert_array_equal(read_levels("in.ome.zarr")[1], poolcli.pool(VALUES, "max", kernel=2))


@pytest.mark.parametrize("transform", [AFFINE, SCALE], ids=["affine", "scale"])
@pytest.mark.parametrize("factor", [1, 2])
def test_added_and_copied_labels_overlay_the_image_in_both_systems(transform, factor):
    save_mapped_image(transform)
    np.save("labels.npy", VALUES[::factor, ::factor, ::factor] % 3)
    spacing = [f"{factor * axis.spacing}mm" for axis in read_volume("in.ome.zarr").axes]
    poolcli.convert_file("labels.npy", "in.ome.zarr/labels/cells", spacing=spacing, axis_names="zyx")
    poolcli.convert_file("in.ome.zarr", "out.ome.zarr", ngff="0.6")
    expected = map_index("in.ome.zarr", factor * INDEX + (factor - 1) / 2)
    for image in ("in.ome.zarr", "out.ome.zarr"):
        assert read_ome(f"{image}/labels") == {"version": "0.6", "labels": ["cells"]}
        np.testing.assert_allclose(map_index(f"{image}/labels/cells", INDEX, model=ImageLabel), expected)
        np.testing.assert_allclose(locate_index(f"{image}/labels/cells"), expected[1])


@pytest.mark.parametrize("has_link", [False, True])
def test_labels_without_a_world_take_that_of_their_image(has_link):
    link = TRANSLATION | {"input": {"name": "physical"}, "output": {"name": "physical", "path": "labels/cells"}}
    transforms = [connect_systems("physical", "world", AFFINE), *[link] * has_link]
    save_image_with_systems("in.ome.zarr", VALUES, transforms)
    zarr.create_group("in.ome.zarr/labels", attributes={"ome": {"version": "0.6", "labels": ["cells"]}})
    save_image_with_systems("in.ome.zarr/labels/cells", VALUES)
    shift = np.array(AFFINE["affine"])[:, :3] @ TRANSLATION["translation"] * has_link
    np.testing.assert_allclose(locate_index("in.ome.zarr/labels/cells"), locate_index("in.ome.zarr") - shift)


@pytest.mark.parametrize("channel_names", [("0", "1"), ("DAPI", "GFP")])
def test_acquisition_with_a_file_per_plane_has_its_values_scales_and_channels(channel_names):
    values = files.make_noise((2, 2, 3, 12, 16), "u2")
    for index in np.ndindex(values.shape[:3]):
        tifffile.imwrite(f"img_t{index[0]}_ch{channel_names[index[1]]}_z{index[2]}.tif", values[index])
    run_cli("pyramid avg img_t{t}_ch{c}_z{z}.tif --spacing 2,0.4,0.4um --levels 1 -o out.ome.zarr --ngff 0.6")
    np.testing.assert_array_equal(read_levels("out.ome.zarr")[0], values)
    np.testing.assert_allclose(map_index("out.ome.zarr", [1] * 5, level=1)[1], [1, 1, 2, 1, 1])
    channels = read_ome("out.ome.zarr")["omero"]["channels"]
    assert [channel["color"] for channel in channels] == ["00FF00", "FF00FF"]
    assert [channel["window"]["end"] for channel in channels] == values.max((0, 2, 3, 4)).tolist()


@pytest.mark.parametrize(("version", "sample_count"), [("0.5", 3), ("0.6", 4)])
def test_rgb_image_has_red_green_and_blue_channels_with_the_full_range(version, sample_count):
    tifffile.imwrite("slide.tif", files.make_noise((12, 16, sample_count), "u1") // 2, photometric="rgb")
    run_cli("pyramid avg slide.tif --levels 1 -o out.ome.zarr --ngff", version)
    active_channels = [channel for channel in read_ome("out.ome.zarr")["omero"]["channels"] if channel["active"]]
    assert [channel["color"] for channel in active_channels] == ["FF0000", "00FF00", "0000FF"]
    assert {(channel["window"]["start"], channel["window"]["end"]) for channel in active_channels} == {(0, 255)}


@pytest.mark.parametrize(("shape", "dtype", "layout"), [((3, 12, 16), "u1", "separate"), ((12, 16, 3), "u2", "contig")])
def test_planar_or_16_bit_rgb_image_has_red_green_and_blue_channels(shape, dtype, layout):
    tifffile.imwrite("slide.tif", files.make_noise(shape, dtype), photometric="rgb", planarconfig=layout)
    run_cli("pyramid avg slide.tif --levels 1 -o out.ome.zarr --ngff 0.6")
    channels = read_ome("out.ome.zarr")["omero"]["channels"]
    assert [channel["color"] for channel in channels] == ["FF0000", "00FF00", "0000FF"]
