"""Edge cases of the value semantics, each with its expected result."""

import math
from collections import Counter

import numpy as np
import pytest
import tensorstore

import poolcli
from tests.support import files

NAN = math.nan
INF = math.inf
SLIDING = {"kernel": 3, "stride": 1, "padding": 1}


@pytest.mark.parametrize(
    ("values", "dtype", "reducer", "options", "expected", "expected_dtype"),
    [
        ([4, 1, 7, 2, 9], "i2", "min", {"kernel": 2}, [1, 2], "i2"),
        ([4, 1, 7], "i2", "max", {"kernel": 2, "padding": 1, "ceil": True}, [4, 7], "i2"),
        ([50, 50, 50, 50], "u1", "avg", {"kernel": 3, "ceil": True}, [50, 50], "f4"),
        ([-7, -7], "i1", "max", SLIDING, [-7, -7], "i1"),
        ([6, 12], "f4", "avg", SLIDING, [9, 9], "f4"),
        ([6, 12], "f4", "avg", SLIDING | {"count_include_pad": True}, [6, 6], "f4"),
        ([2, 4, 6, 8], "f4", "avg", {"kernel": 3, "ceil": True, "count_include_pad": True}, [4, 8], "f4"),
        ([2, 4, 8], "f8", "avg", {"kernel": 2, "stride": 1, "padding": "same"}, [3, 6, 8], "f8"),
        ([0, 3, 6, 9], "i4", "avg", {"size": 3}, [1.5, 4.5, 7.5], "f8"),
        ([3, 6, 9], "u1", "avg", {"voxel_size": 1.5, "spacing": 1}, [4, 8], "f4"),
        ([3, 6, 9], "u1", "sum", {"voxel_size": 1.5, "spacing": 1}, [6, 12], "f4"),
        ([3, 1, 9], "u1", "mode", {"voxel_size": 1.5, "spacing": 1}, [3, 9], "u1"),
        ([1, 2, 3, 4, 5, 6], "u1", "max", {"kernel": "5mm", "spacing": 2}, [3, 6], "u1"),
        ([65535, 65535], "u2", "sum", {"kernel": 2}, [131070], "u4"),
        ([2**31 - 1, 1], "i4", "sum", {"kernel": 2}, [2**31], "i8"),
        ([True, True, False], "?", "sum", {"kernel": 3}, [2], "u4"),
        ([60000, 60000], "f2", "sum", {"kernel": 2}, [120000], "f4"),
        ([60000, 60000], "f2", "avg", {"kernel": 2}, [60000], "f2"),
        ([3e38, 3e38], "f4", "avg", {"kernel": 2}, [3e38], "f4"),
        ([2, 3, 3, 4, -2, -3], "i2", "avg", {"kernel": 2, "dtype": "same"}, [2, 4, -2], "i2"),
        ([2**64 - 1, 2**64 - 2], "u8", "avg", {"kernel": 2, "dtype": "same"}, [2**64 - 2], "u8"),
        ([2**63 + 1, 2**63, 2**63 + 1], "u8", "mode", {"kernel": 3}, [2**63 + 1], "u8"),
        ([2**63 + 1, 2**63], "u8", "max", {"kernel": 2, "ignore": 2**63 + 1}, [2**63], "u8"),
        ([0, -4, 0, 0], "i2", "max", {"kernel": 2, "ignore": 0}, [-4, 0], "i2"),
        ([9, 9, 1, 2], "u1", "avg", {"kernel": 2, "ignore": [9, 1]}, [9, 2], "f4"),
        ([1, NAN, 3, 5], "f4", "median", {"kernel": 2}, [NAN, 4], "f4"),
        ([1, NAN, NAN, NAN], "f4", "avg", {"kernel": 2, "ignore": "nan"}, [1, NAN], "f4"),
        ([1e308, 1e308], "f8", "avg", {"kernel": 2}, [1e308], "f8"),
        ([1e308, 1e308, -1e308, -1e308], "f8", "sum", {"kernel": 4}, [0], "f8"),
        ([INF, 1, 1e308, 0], "f8", "sum", {"kernel": 2}, [INF, 1e308], "f8"),
        ([1e200, 0, 1e-200, 0, 5, 12, INF, 1], "f8", "lp", {"kernel": 2}, [1e200, 1e-200, 13, INF], "f8"),
        ([7, 0, 0, 7], "u1", "mode", {"kernel": 2}, [7, 0], "u1"),
        ([5, 0, 9], "u1", "mode", {"kernel": 3, "stride": 1, "padding": 1}, [5, 5, 0], "u1"),
        ([-5, 12], "i1", "lp", {"kernel": 2}, [13], "f4"),
        ([200, 100], "u1", "lp", {"kernel": 2, "power": 1000}, [200], "f4"),
    ],
)
def test_pool_on_edge_case_gives_expected_values_and_dtype(values, dtype, reducer, options, expected, expected_dtype):
    result = poolcli.pool(np.array(values, dtype), reducer, **options)
    np.testing.assert_array_equal(result, np.array(expected, expected_dtype), strict=True)


@pytest.mark.parametrize(
    ("values", "dtype", "reducer", "options"),
    [
        ([300, 1], "i2", "max", {"dtype": "uint8"}),
        ([-1, -1], "i2", "avg", {"dtype": "uint16"}),
        ([NAN, 1], "f4", "max", {"dtype": "int32"}),
        ([2**63 - 1, 1], "i8", "sum", {}),
        ([3e38, 3e38], "f4", "sum", {}),
        ([-1e308, -1e308], "f8", "sum", {}),
        ([3e38, 3e38], "f4", "avg", {"divisor": 1}),
        ([60000, 60000], "f2", "lp", {}),
        ([1.5e308, 1.5e308], "f8", "lp", {}),
        ([1e300, 1], "f8", "max", {"dtype": "float32"}),
        ([NAN, NAN], "f4", "avg", {"dtype": "int16", "ignore": NAN}),
    ],
)
def test_result_that_does_not_fit_output_dtype_is_rejected(values, dtype, reducer, options):
    with pytest.raises(poolcli.PoolError, match="does not fit"):
        poolcli.pool(np.array(values, dtype), reducer, kernel=2, **options)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("background", [0.0, NAN, -INF])
def test_max_of_constant_window_returns_lowest_index(order, background):
    array = np.full((4, 6, 8), background, "f4", order)
    array[1::2] *= -1 if background == 0 else 1  # the two zeros tie
    values, indices = poolcli.pool(array, "max", kernel=2, return_indices=True)
    first_indices = np.arange(array.size).reshape(array.shape)[::2, ::2, ::2]
    np.testing.assert_array_equal(indices, first_indices)
    assert values.tobytes() == array.ravel()[first_indices].tobytes()


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((2, 3, 4, 6, 8), {"kernel": 2}, (2, 3, 2, 3, 4)),
        ((4, 6, 8), {"kernel": (2, 2)}, (4, 3, 4)),
        ((1, 6, 8), {"kernel": 2}, (1, 3, 4)),
        ((1, 6, 8), {"size": 4}, (1, 4, 4)),
        ((2, 4, 6, 8), {"kernel": "2x1x3x4"}, (1, 4, 2, 2)),
        ((4, 6, 8), {"kernel": (4, 2), "axes": (-1, 0)}, (2, 6, 2)),
        ((2, 3, 4, 6, 8), {"global": True}, (2, 3, 1, 1, 1)),
    ],
)
def test_window_options_select_expected_axes(shape, options, expected):
    assert poolcli.pool(np.zeros(shape, "u1"), "max", **options).shape == expected


@pytest.mark.parametrize("reducer", ["max", "avg", "sum"])
@pytest.mark.parametrize("outlier", [NAN, INF, 1e30])
def test_outlier_in_wide_windows_changes_only_windows_that_contain_it(reducer, outlier):
    original = np.random.default_rng(0).random((70, 75, 80), "f4")
    options = {"kernel": 31, "stride": 1, "padding": 15}
    modified = original.copy()
    modified[33, 40, 20] = outlier
    differs = poolcli.pool(modified, reducer, **options) != poolcli.pool(original, reducer, **options)
    expected = np.zeros(original.shape, bool)
    expected[18:49, 25:56, 5:36] = True
    np.testing.assert_array_equal(differs, expected)


@pytest.mark.parametrize("shape", [(2**22,), (160, 170, 180), (300, 5000, 3)])
@pytest.mark.parametrize("threads", [1, 3])
def test_single_window_over_large_array_matches_numpy(shape, threads):
    array = np.random.default_rng(0).random(shape, "f4").round(3) + 1000
    options = {"size": 1, "threads": threads, "axes": range(len(shape))}
    assert poolcli.pool(array, "avg", **options).item() == pytest.approx(array.mean(dtype="f8"), 1e-7)
    expected_mean = array[array > 1000].mean(dtype="f8")
    assert poolcli.pool(array, "avg", ignore=1000, **options).item() == pytest.approx(expected_mean, 1e-7)
    minimum, index = poolcli.pool(array, "min", return_indices=True, **options)
    assert minimum.item() == 1000
    assert index.item() == array.argmin()


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f4"])
@pytest.mark.parametrize("factor", [7, 17])
def test_median_and_mode_of_large_windows_match_python(dtype, factor):
    min_value = 0 if dtype in ("?", "u2") else -2
    array = (files.make_noise((34, 35, 36), "i2") % 7 + min_value).astype(dtype)
    windows = files.split_into_windows(array, factor).reshape(-1, factor**3)
    for ignore in ([], [0]):
        valid_windows = [window[window != 0] if ignore else window for window in windows]
        expected_modes = [
            Counter(values.tolist()).most_common(1)[0][0] for values in valid_windows
        ]  # the first on a tie
        expected_medians = [np.median(values.astype("f8")) for values in valid_windows]
        assert poolcli.pool(array, "mode", kernel=factor, ignore=ignore).ravel().tolist() == expected_modes
        assert poolcli.pool(array, "median", kernel=factor, ignore=ignore).ravel().tolist() == expected_medians


@pytest.mark.parametrize("reducer", ["avg", "sum", "lp", "max", "min", "median", "mode"])
def test_nan_of_either_sign_gives_canonical_nan(reducer):
    array = np.array([NAN, -NAN, -NAN, NAN, -NAN, 1.0, INF, -NAN])
    assert poolcli.pool(array, reducer, kernel=2).tobytes() == np.full(4, NAN).tobytes()


def test_mode_of_large_windows_weights_partial_voxels():
    array = np.zeros((41, 41, 41), "u1")
    array[:10] = 1
    array[10:21] = 2
    array[21:31] = 4
    array[31:] = 3
    assert poolcli.pool(array, "mode", voxel_size=20.5, spacing=1)[:, 0, 0].tolist() == [2, 4]


@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "i8"])
@pytest.mark.parametrize(("reducer", "method"), [("avg", "mean"), ("mode", "mode")])
def test_integer_downsampling_matches_tensorstore(dtype, reducer, method):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng(0)
    array = rng.choice(rng.integers(limits.min, limits.max, 5, dtype, endpoint=True), (21, 22, 23))
    for factors in ((2, 2, 2), (3, 1, 4)):
        expected = tensorstore.downsample(tensorstore.array(array), factors, method).read().result()
        actual = poolcli.pool(array, reducer, kernel=factors, ceil=True, dtype="same")
        is_comparable = np.ones(expected.shape, bool)
        if reducer == "mode":
            # tensorstore resolves a tie to the smallest value, so the complement agrees only if there is no tie.
            complement_mode = tensorstore.downsample(tensorstore.array(~array), factors, method).read().result()
            is_comparable = ~complement_mode == expected
        assert is_comparable.mean() > 0.5
        np.testing.assert_array_equal(actual[is_comparable], expected[is_comparable])


def test_unpool_with_index_outside_its_window_is_rejected():
    for index in (2, 99, -2):
        with pytest.raises(poolcli.PoolError, match=f"index {index} at \\(0,\\) lies outside"):
            poolcli.unpool([5, 6], [index, 3], shape=4, kernel=2)
    with pytest.raises(poolcli.PoolError, match="lies outside"):
        poolcli.unpool([5], [1], shape=3, kernel=2, dilation=2)
