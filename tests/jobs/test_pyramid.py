"""The levels of a pyramid, in each output format."""

import os
import random
import subprocess
import sys

import h5py
import nibabel
import numpy as np
import pytest
import tensorstore
import zarr
from ome_zarr_models.v05.image import Image

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.settings import SEED_COUNT


def compute_level(array, reducer, factor, **options):
    return poolcli.pool(array, reducer, kernel=factor, ceil=True, dtype="same", **options)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 24))
def test_each_level_with_random_options_equals_pooling_the_input(seed, small_buffer_limits):
    rng = random.Random(seed)
    reducer = ("avg", "max", "min", "mode")[seed % 4]
    factor = rng.choice([2, 2, 3, (1, 2, 2)])
    array = files.make_noise([rng.randint(9, 30) for _ in range(3)], "u1", seed) % 4
    source = files.save_volume(rng.choice(files.SOURCES), array)
    output, pattern = rng.choice([("o.h5", "o.h5:/s{level}"), ("o.zarr", "o.zarr:/{level}"), ("{level}.nii.gz",) * 2])
    ignore = rng.choice([None, 0])
    chunks = {"chunks": rng.choice([4, 6, 8])} if output[0] == "o" else {}
    poolcli.pyramid_file(source, output, reducer, levels=4, factor=factor, ignore=ignore, **chunks)
    for level in range(5):
        actual = files.load_volume(pattern.format(level=level))
        actual = actual.T if ".nii" in source and ".zarr" in output else actual
        expected = compute_level(array, reducer, np.broadcast_to(factor, 3) ** level, ignore=ignore if level else None)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", ["i1", "u8", "f4"])
def test_mode_with_windows_larger_than_a_step_is_exact(dtype, small_buffer_limits):
    array = files.make_noise((70, 34, 9), dtype) % 11
    poolcli.pyramid_file(files.save_volume("c.npy", array), "out.h5", "mode", levels=7, chunks=32, ignore=3)
    for level in (5, 6, 7):
        np.testing.assert_array_equal(
            files.load_volume(f"out.h5:/s{level}"), compute_level(array, "mode", 2**level, ignore=3)
        )


def test_mode_of_coarse_level_is_computed_from_the_input():
    array = np.array([[1, 1, 2, 2], [1, 2, 2, 2], [1, 1, 1, 1], [2, 2, 2, 2]], "u1")
    poolcli.pyramid_file(files.save_volume("c.npy", array), "{level}.npy", "mode", levels=2, factor=2)
    assert files.load_volume("1.npy").tolist() == [[1, 2], [1, 1]]
    assert files.load_volume("2.npy").tolist() == [[2]]


def test_anisotropic_ome_pyramid_is_valid_and_opens_in_tensorstore():
    array = files.make_noise((20, 600, 520), "u2")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("d", data=array).attrs["element_size_um"] = [2, 0.5, 0.5]
    assert poolcli.pyramid_file("in.h5", "default.h5", "avg").levels == [(20, 600, 520), (20, 300, 260), (20, 150, 130)]
    run_cli("pyramid avg in.h5 -o out.ome.zarr --levels 3")
    (image,) = Image.from_zarr(zarr.open_group("out.ome.zarr", mode="r")).attributes.ome.multiscales
    assert [(axis.name, axis.unit) for axis in image.axes] == [(name, "micrometer") for name in "zyx"]
    scale, translation = image.datasets[3].coordinateTransformations
    assert scale.scale == [4, 4, 4]
    assert translation.translation == [1, 1.75, 1.75]
    store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{os.getcwd()}/out.ome.zarr/3"}).result()
    np.testing.assert_array_equal(store.read().result(), compute_level(array, "avg", (2, 8, 8)))
    poolcli.pool_file("out.ome.zarr/3", "out.nii", "max", kernel=1)
    np.testing.assert_allclose(nibabel.load("out.nii").affine[:3], [[4, 0, 0, 1.75], [0, 4, 0, 1.75], [0, 0, 4, 1]])


def test_force_with_fewer_levels_removes_the_others():
    files.save_volume("c.npy", files.make_noise((16, 16)))
    for levels in (3, 1):
        poolcli.pyramid_file("c.npy", "out.h5", "max", levels=levels, force=True)
    with h5py.File("out.h5") as file:
        assert list(file) == ["s0", "s1"]


def test_ome_0_4_label_image_after_mode_keeps_declaration_and_position():
    transforms = [{"type": "scale", "scale": [1, 2, 3]}, {"type": "translation", "translation": [0, 10, 20]}]
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "millimeter"} for name in "yx")]
    image = {"version": "0.4", "axes": axes, "datasets": [{"path": "full", "coordinateTransformations": transforms}]}
    group = zarr.create_group("in.zarr", zarr_format=2, attributes={"multiscales": [image], "image-label": {}})
    group.create_array("full", data=files.make_noise((2, 6, 6), "u1"))
    assert_cli_error("avg in.zarr -o out.ome.zarr -k 2", expected_message="label map")
    run_cli("mode in.zarr -o out.ome.zarr --voxel-size 6")
    ome = zarr.open_group("out.ome.zarr").attrs["ome"]
    scale, translation = ome["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert scale["scale"] == [1, 6, 6]
    assert translation["translation"] == [0, 12, 21.5]
    assert "image-label" in ome


@pytest.mark.parametrize(
    ("module", "arguments", "expected_extra"),
    [("zarr", "-o out.zarr", "[zarr]"), ("distributed", "-o out.npy --scheduler x", "[cluster]")],
)
def test_missing_extra_is_named_in_the_error(module, arguments, expected_extra):
    files.save_volume("c.npy", np.ones(4))
    script = f"import sys; sys.modules[{module!r}] = None; import poolcli.__main__"
    result = subprocess.run(
        [sys.executable, "-c", script, *f"max c.npy -k 2 {arguments}".split()], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "pip install" in result.stderr
    assert expected_extra in result.stderr


def test_unnamed_color_axis_is_kept_only_with_axes_option():
    array = files.make_noise((32, 32, 3), "u1")
    assert_cli_error(
        "pyramid max", files.save_volume("c.npy", array), "-o out.ome.zarr --levels 1", expected_message="--axes 0,1 "
    )
    run_cli("pyramid max c.npy -o out.ome.zarr --levels 1 --axes 0,1")
    np.testing.assert_array_equal(
        files.load_volume("out.ome.zarr:/1"), np.moveaxis(files.split_into_windows(array, (2, 2, 1)).max(-1), 2, 0)
    )


@pytest.mark.parametrize("output", ["l_{level}.nii", "l_{level}.npy"])
@pytest.mark.parametrize("options", ["--mask ones.nii", "--fill 0", "--fill 3"])
def test_scaled_input_has_equal_real_values_at_every_level(options, output):
    files.save_scaled_nifti("in.nii", np.full((4, 4, 4), 100, "i2"), 2, 1)
    files.save_volume("ones.nii", np.ones((4, 4, 4), "u1"))
    run_cli(f"pyramid avg in.nii -o {output} --levels 1 {options}")
    assert [np.unique(files.load_volume(output.format(level=level))).tolist() for level in (0, 1)] == [[201], [201]]


def test_masked_voxel_of_scaled_input_is_zero():
    files.save_scaled_nifti("in.nii", np.full((4, 4, 4), 100, "i2"), 2, 1)
    files.save_volume("mask.nii", np.broadcast_to(np.array([1, 1, 0, 0], "u1"), (4, 4, 4)), affine=np.eye(4))
    run_cli("pyramid avg in.nii --mask mask.nii --levels 1 -o {level}.nii")
    assert [files.load_volume(f"{level}.nii")[0, 0].tolist() for level in range(2)] == [[201, 201, 0, 0], [201, 0]]
