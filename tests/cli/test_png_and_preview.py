"""PNG output and previews."""

import shutil

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.settings import ROOT


def read_pixels(name, mode="RGB"):
    return np.asarray(Image.open(name).convert(mode)).astype(int)


def is_colored(image):
    return np.ptp(image, axis=2) > 60


def find_bounds(is_set):
    """Return the first and last row, then the first and last column, in which `is_set` is true."""
    return [int(bound) for indices in np.nonzero(is_set) for bound in (indices.min(), indices.max())]


@pytest.mark.parametrize("flip", [1, -1])
def test_png_of_flipped_input_is_upright_to_scale_and_has_orientation_letters(flip):
    array = np.zeros((20, 10, 8), "f4")
    array[:5, :, -2:] = 1  # left and superior
    nibabel.save(nibabel.Nifti1Image(array[::flip, :, ::flip], np.diag([flip, 1, 5 * flip, 1])), "in.nii")
    run_cli("max in.nii -o mip.png --global --axes AP")
    expected = np.zeros((520, 260))
    expected[:130, :65] = 255
    is_different = read_pixels("mip.png", "L") != expected
    assert not is_different[30:-30, 30:-30].any()
    for margin in (is_different[:30], is_different[-30:], is_different[:, :30], is_different[:, -30:]):
        assert margin.any()
    assert_cli_error("max in.nii -o cube.png -k 2", expected_message="two axes")


def test_png_of_sphere_with_gantry_tilt_is_circular():
    affine = np.array([[1, 0, 0, 0], [0, 0.8, 0, 0], [0, -0.6, 2, 0], [0, 0, 0, 1]])
    offsets = np.moveaxis(np.indices((40, 60, 40)), 0, -1) - (20, 30, 20)
    files.save_volume("in.nii", (np.linalg.norm(offsets @ affine[:3, :3].T, axis=-1) < 15).astype("f4"), affine=affine)
    run_cli("max in.nii -o mip.png --global --axes LR --range 0,2")
    covariance = np.cov(np.nonzero(abs(read_pixels("mip.png", "L")[40:-40, 40:-40] - 128) <= 1))
    assert np.allclose(covariance / covariance[0, 0], np.eye(2), atol=0.05)


def test_range_option_sets_gray_levels_and_invalidates_update():
    np.save("in.npy", np.array([[-1000, -160, 40, 240, 3000]]))
    run_cli("convert in.npy -o out.png --range -160,240 --update")
    assert read_pixels("out.png", "L").tolist() == [[0, 0, 128, 255, 255]]
    assert poolcli.convert_file("in.npy", "out.png", range=(0, 1), update=True).status == "ok"
    assert_cli_error("convert in.npy -o out.npy --range 0,1", expected_message=".png", exit_code=2)
    assert_cli_error("convert in.npy -o other.png --range 5,1", expected_message="LOW,HIGH", exit_code=2)


def test_image_with_two_channels_is_green_and_magenta():
    stack = np.zeros((3, 2, 32, 32), "u2")
    stack[1, 0, :16] = 100
    stack[1, 1, :, :16] = 7000
    tifffile.imwrite("in.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    run_cli("max in.tif --global --axes z -o mip.png")
    expected_corners = [[[255, 255, 255], [0, 255, 0]], [[255, 0, 255], [0, 0, 0]]]
    assert read_pixels("mip.png")[::31, ::31].tolist() == expected_corners
    run_cli("preview in.tif -o slices.png")
    assert all(
        (read_pixels("slices.png") == color).all(axis=-1).sum() > 30000 for color in ([0, 255, 0], [255, 0, 255])
    )


def test_preview_of_image_and_label_map_has_a_gray_and_a_colored_row():
    for name in ("head.nii.gz", "head_labels.nii.gz"):
        shutil.copy(ROOT / "sample_data" / name, name)
    run_cli("preview head.nii.gz head_labels.nii.gz -o both.png")
    top, bottom = map(is_colored, np.split(read_pixels("both.png"), 2))
    assert top.mean() < 0.01
    assert bottom.mean() > 0.3
    assert_cli_error("preview head.nii.gz -o both.png", expected_message="--force")


@pytest.mark.parametrize("name", ["lesions.nii.gz", "gzip.h5"])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_preview_of_two_small_lesions_passes_through_one(name, dtype):
    mask = np.zeros((48, 48, 48), dtype)
    mask[2:6, 3:7, 4:8] = mask[40:43, 40:43, 40:43] = 1
    run_cli("preview", files.save_volume(name, mask), "-o out.png")
    panels = np.array_split(read_pixels("out.png", "L")[30:-30], 3, axis=1)
    assert all((panel == 255).sum() >= 32 * 32 for panel in panels)


def test_overlay_on_another_grid_is_outlined_at_its_world_position():
    image = np.zeros((48, 48, 48), "f4")
    labels = np.zeros((30, 30, 30), "u1")
    image[8:16, 20:32, 30:36] = 0.5
    labels[10:16, 3:6, 20:24] = 9
    rotated_affine = np.array([[0, 0, -2, 54.5], [2, 0, 0, 0.5], [0, 2, 0, 24.5], [0, 0, 0, 1]])
    files.save_volume("image.nii.gz", image)
    files.save_volume("image_seg.nii.gz", labels, affine=rotated_affine)
    run_cli("preview image.nii.gz --overlay {stem}_seg.nii.gz --range 0,1 -o out.png")
    for panel in np.array_split(read_pixels("out.png")[60:-60], 3, axis=1):
        is_inside = (panel[:, 40:-40] == 128).all(axis=-1)
        assert find_bounds(is_colored(panel[:, 40:-40])) == np.add(find_bounds(is_inside), [-1, 1, -1, 1]).tolist()
    run_cli("preview image.nii.gz --overlay image_seg.nii.gz --at 40,5,5 -o away.png")
    assert not is_colored(read_pixels("away.png")).any()
    assert_cli_error("preview image.nii.gz --at -9,0,0 -o other.png", expected_message="23.5,23.5,23.5")
    assert_cli_error(
        "preview image.nii.gz --overlay",
        files.save_volume("c.npy", labels),
        "-o other.png",
        expected_message="no world coordinates",
    )


def read_panels(name):
    """Return the three panels of a preview of one input, without its caption and titles."""
    pixels = read_pixels(name)[32:-32, 6:-6]
    return np.split(pixels, 3, axis=1)


@pytest.mark.parametrize("flip", [1, -1])
def test_radiological_preview_mirrors_left_and_right_with_letters_and_overlay(flip):
    labels = np.zeros((32, 32, 32), "u1")
    labels[4:8, 20:24, 22:26] = 1  # on the subject's left
    files.save_volume("in.nii", labels[::flip], affine=np.diag([flip, 1, 1, 1]))
    run_cli("preview in.nii --overlay in.nii --range 0,2 -o neurological.png")
    run_cli("preview in.nii --overlay in.nii --range 0,2 --radiological -o radiological.png")
    sagittal, *panels = read_panels("radiological.png")
    default_sagittal, *default_panels = read_panels("neurological.png")
    np.testing.assert_array_equal(sagittal, default_sagittal)
    for panel, default_panel in zip(panels, default_panels, strict=True):
        assert np.nonzero(is_colored(panel))[1].min() > panel.shape[1] / 2
        np.testing.assert_array_equal(panel[40:-40, 40:-40], default_panel[40:-40, 40:-40][:, ::-1])
        for edge, opposite_edge in ((np.s_[:, 6:36], np.s_[:, -36:-6]), (np.s_[:, -36:-6], np.s_[:, 6:36])):
            letter_brightness = panel[edge].sum()  # differs between L and R
            assert letter_brightness == default_panel[opposite_edge].sum() != default_panel[edge].sum()


def test_radiological_preview_without_orientation_is_refused():
    files.save_volume("in.npy", files.make_noise((8, 8, 8)))
    assert_cli_error("preview in.npy --radiological -o out.png", expected_message="has no orientation")


@pytest.mark.parametrize("suffix", [".nii.gz", ".npy"])
@pytest.mark.parametrize(
    ("selection", "spatial_selection"), [("3=2,0=4:20,2=3:", "0=4:20,2=3:"), ("3=-1,1=9,2=5:", "1=9,2=5:")]
)
def test_preview_with_select_matches_preview_of_converted_selection(suffix, selection, spatial_selection):
    labels = np.zeros((24, 20, 16), "u1")
    labels[6:12, 8:11, 9:14] = 3
    series = files.make_noise((*labels.shape, 5), "f4")
    if suffix == ".npy":  # its spatial axes are the last three
        series = series[..., 0]
        selection = spatial_selection
    files.save_volume(f"in{suffix}", series)
    files.save_volume(f"labels{suffix}", labels)
    poolcli.convert_file(f"in{suffix}", "selected.h5", select=selection)
    poolcli.convert_file(f"labels{suffix}", "selected_labels.h5", select=spatial_selection)
    run_cli("preview selected.h5 --overlay selected_labels.h5 -o expected.png")
    assert is_colored(read_pixels("expected.png")).any()
    for overlay in (f"labels{suffix}", "selected_labels.h5"):
        run_cli(f"preview in{suffix} --select {selection} --overlay {overlay} -o out.png --force")
        np.testing.assert_array_equal(read_panels("out.png"), read_panels("expected.png"))
