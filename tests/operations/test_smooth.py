"""`smooth` against SciPy's Gaussian filter, normalized over the voxels that are used."""

import nibabel
import numpy as np
import pytest
from scipy import ndimage

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.grids import make_affine
from tests.support.pooling import force_two_passes
from tests.support.settings import SEED_COUNT


def smooth_with_scipy(array, sigmas, is_valid=True):
    weights = np.broadcast_to(is_valid, array.shape).astype("f8")
    totals = ndimage.gaussian_filter(np.where(is_valid, array, 0).astype("f8"), sigmas, mode="constant")
    with np.errstate(invalid="ignore"):
        return totals / ndimage.gaussian_filter(weights, sigmas, mode="constant")


@pytest.mark.parametrize("seed", range(SEED_COUNT or 40))
def test_random_array_matches_scipy_for_any_tile(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 3, 7, 20, 37, 70], rng.integers(1, 4)))
    dtype = rng.choice(["?", "u1", "i2", ">i2", "i4", "f4", "f8"])
    array = np.asarray(files.make_noise(shape, dtype, seed), order=rng.choice(["C", "F"]))
    sigmas = rng.choice([0, 0.1, 0.6, 1.5, 4], len(shape))
    options = {"sigma": sigmas, "axes": range(len(shape))}
    expected = smooth_with_scipy(array, sigmas)
    if seed % 3 == 1:
        options["mask"] = rng.random(shape) < 0.7
        expected = np.where(options["mask"], smooth_with_scipy(array, sigmas, options["mask"]), 0)
    result = poolcli.smooth(array, **options)
    assert result.dtype == ("f8" if dtype in ("i4", "f8") else "f4")
    np.testing.assert_allclose(result, expected, atol=1e-4 if result.dtype == "f4" else 1e-11)
    np.testing.assert_array_equal(poolcli.smooth(array, tile=rng.integers(4, 9, len(shape)), **options), result)


def test_fwhm_in_mm_on_masked_series_follows_each_spacing():
    series = files.make_noise((12, 10, 8, 3))
    mask = series[..., 0] > 30
    affine = make_affine([2, 3, 4])
    files.save_volume("bold.nii.gz", series, affine=affine)
    files.save_volume("brain.nii.gz", mask.astype("u1"), affine=affine)
    run_cli("smooth bold.nii.gz --fwhm 6mm --mask brain.nii.gz -o out.nii.gz")
    sigmas = [*(6 / np.sqrt(8 * np.log(2)) / np.array([2, 3, 4])), 0]
    expected = np.where(mask[..., None], smooth_with_scipy(series, sigmas, mask[..., None]), 0)
    np.testing.assert_allclose(files.load_volume("out.nii.gz"), expected, atol=1e-4)
    np.testing.assert_array_equal(nibabel.load("out.nii.gz").affine, affine)


def test_width_as_duration_follows_time_spacing():
    series = files.make_noise((3, 3, 3, 20), "f4")
    poolcli.convert_file(series, "in.nii", axis_names="xyzt", spacing="1mm,1mm,1mm,2000ms")
    run_cli("smooth in.nii --fwhm t=6s -o out.nii --update")
    expected = smooth_with_scipy(series, (0, 0, 0, 3 / np.sqrt(8 * np.log(2))))
    np.testing.assert_allclose(files.load_volume("out.nii"), expected, atol=1e-4)
    assert poolcli.smooth_file("in.nii", "out.nii", fwhm="t=6vox", update=True).status == "ok"


def test_colors_are_smoothed_separately():
    image = files.make_noise((20, 45, 3), "u1")
    np.testing.assert_allclose(
        poolcli.smooth(image, sigma=2, axes=(0, 1)), smooth_with_scipy(image, (2, 2, 0)), atol=1e-4
    )


def test_line_longer_than_one_kernel_call_matches_scipy():
    line = files.make_noise((9000,), "f8")
    np.testing.assert_allclose(poolcli.smooth(line, sigma=30), smooth_with_scipy(line, 30))


def test_constant_stays_exact_at_edges():
    assert np.unique(poolcli.smooth(np.full((9, 40, 11), -1023, "i2"), sigma=1.7)).tolist() == [-1023]


def test_nan_spreads_within_kernel_unless_ignored():
    array = files.make_noise((30, 40), "f4")
    array[10, 10] = np.nan
    assert np.isnan(poolcli.smooth(array, sigma=1)).sum() == 9 * 9
    expected = smooth_with_scipy(array, 1, ~np.isnan(array))
    np.testing.assert_allclose(poolcli.smooth(array, sigma=1, ignore=np.nan), expected, atol=1e-4)


def test_infinity_stays_infinite():
    assert poolcli.smooth([0, 0, np.inf, 0], sigma=0.3).tolist() == [0, np.inf, np.inf, np.inf]


@pytest.mark.parametrize(
    ("arguments", "expected_message", "exit_code"),
    [
        ("in.nii", "exactly one of --sigma and --fwhm", 2),
        ("in.nii --sigma 1mm --fwhm 1mm", "exactly one of --sigma and --fwhm", 2),
        ("in.nii --sigma -1mm", "widths of 0 or more", 2),
        ("in.nii --fwhm 6", "add mm or vox", 1),
        ("in.nii --sigma 2s", "no even spacing in units of time on axis x", 1),
        ("in.npy --sigma 2mm", "--spacing", 1),
        ("in_dseg.nii --sigma 2mm", "would invent labels", 1),
    ],
)
def test_invalid_job_is_refused(arguments, expected_message, exit_code):
    files.save_volume(arguments.split()[0], files.make_noise((5, 5, 5)))
    assert_cli_error("smooth", arguments, "-o out.npy", expected_message=expected_message, exit_code=exit_code)


@pytest.mark.parametrize("shape", [(9, 20, 35), (12, 11, 10, 3)])
@pytest.mark.parametrize("options", [{}, {"ignore": 7, "dtype": "uint8"}, {"mask": "mask.npy"}])
def test_two_passes_through_scratch_files_are_bit_identical(shape, options, monkeypatch):
    array = files.make_noise(shape)
    np.save("mask.npy", array > 20)
    options = {"sigma": 2, "axes": (0, 1, 2), "memory": "64M", **options}
    expected = poolcli.smooth(array, **options)
    two_pass_executions = force_two_passes(monkeypatch)
    np.testing.assert_array_equal(poolcli.smooth(array, **options), expected)
    assert len(two_pass_executions) == 1
