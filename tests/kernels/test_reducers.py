"""Reducer behavior that needs larger values or windows than the property tests use."""

import numpy as np
import pytest

import poolcli
from tests.support import files, reference


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
@pytest.mark.parametrize("window", [{"kernel": 2}, {"global_": True}, {"kernel": 13, "sliding": True, "axes": 0}])
def test_variance_with_large_mean_has_no_cancellation(dtype, window):
    array = ((np.random.default_rng(0).standard_normal((26, 20, 22)) + 1e6) * 300).astype(dtype)
    centered = array.astype("f8") - 3e8
    actual = poolcli.pool(array, "var", dtype="f8", **window)
    expected = poolcli.pool(centered, "var", dtype="f8", **window)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    if "global_" in window:
        assert actual.item() == pytest.approx(centered.var(ddof=1), rel=1e-9)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i4"])
@pytest.mark.parametrize("length", [3, 200, 70_000])
def test_std_and_snr_of_constant_series_are_zero(dtype, length):
    array = np.tile((np.random.default_rng(1).random(40) * 30_000).astype(dtype), (length, 1))
    for reducer in ("std", "snr"):
        assert not poolcli.pool(array, reducer, global_=True, axes=0).any()


def test_std_with_overflowing_squares_raises():
    with pytest.raises(poolcli.PoolError, match="scale the values down"):
        poolcli.pool(np.array([1e200, 2e200]), "std", kernel=2)


@pytest.mark.parametrize(("reducer", "options"), [("median", {}), ("percentile", {"q": 83.3}), ("mode", {})])
def test_rank_reducers_with_large_masked_windows_match_reference(reducer, options):
    array = files.make_noise((2, 70, 80), "f4")
    mask = np.random.default_rng(1).random((70, 80)) < 0.5
    array[:, :9] = 7
    actual = poolcli.pool(
        array, reducer, global_=True, axes=(1, 2), mask=np.stack([mask] * 2), ignore=3, **options
    ).ravel()
    expected = [reference.reduce_window(reducer, plane[mask & (plane != 3)].tolist(), **options) for plane in array]
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-7)


@pytest.mark.parametrize("slope", [0.25, -3])
@pytest.mark.parametrize("length", [5, 5000])
def test_statistics_of_scaled_input_use_real_values(slope, length):
    stored = files.make_noise((3, 1, 1, length))
    real = stored * slope + 10
    files.save_scaled_nifti("in.nii", stored, slope, 10)
    for reducer, options, expected in (
        ("std", {}, real.std(-1, ddof=1)),
        ("var", {"ddof": 0}, real.var(-1)),
        ("snr", {}, real.mean(-1) / real.std(-1, ddof=1)),
        ("percentile", {"q": 10}, np.percentile(real, 10, axis=-1)),
        ("fraction", {"labels": real.flat[0]}, (real == real.flat[0]).mean(-1)),
    ):
        poolcli.pool_file("in.nii", "out.nii", reducer, global_=True, axes="t", force=True, **options)
        np.testing.assert_allclose(files.load_volume("out.nii"), expected, rtol=1e-6)


@pytest.mark.parametrize("labels", [[2**63 + 1], range(10, 60), range(0, 120, 2), range(0, 200, 2)])
def test_fraction_with_large_or_many_labels_matches_isin(labels):
    array = files.make_noise((8, 8, 8), "u8")
    array[::3] += 2**63
    expected = files.split_into_windows(np.isin(array, np.array(labels, "u8")), 2).mean(-1)
    np.testing.assert_array_equal(poolcli.pool(array, "fraction", kernel=2, labels=labels), expected)
