"""The median, percentiles and mode of large windows: tie-breaking with every algorithm, and the sliding histogram."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest

import poolcli
from poolcli.kernels import abi
from poolcli.kernels.cpu import schedule
from poolcli.operations import rank
from tests.support import files, reference
from tests.support.settings import SEED_COUNT


def make_random_windows(rng):
    """Return an input shape, window options, and the reference windows of each axis."""
    shape = [rng.randint(5, 13) for _ in range(3)]
    if rng.random() < 0.3:
        ratios = [Fraction(rng.choice(["3/2", "7/2", "9/2", "4"])) for _ in shape]
        windows = list(map(reference.make_resampling_windows, shape, ratios, strict=True))
        return shape, {"voxel_size": list(map(float, ratios))}, windows
    kernel = rng.choice([2, 4, 5])
    ceil = rng.random() < 0.5
    stride, padding = rng.choice([(kernel, 0), (3, 1)])
    windows = [reference.make_fixed_windows(length, kernel, stride, (padding, padding), 1, ceil) for length in shape]
    return shape, {"kernel": kernel, "stride": stride, "padding": padding, "ceil": ceil}, windows


@pytest.mark.parametrize("algorithm", ["gather", "counting", "counting partial windows"])
@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_mode_with_each_algorithm_equals_reference(seed, algorithm, request, monkeypatch):
    rng = random.Random(seed)
    shape, options, windows = make_random_windows(rng)
    # With few distinct values ties are frequent; with many, the kernels switch from counting to sorting.
    array = (files.make_noise(shape, "i2", seed) % rng.choice([2, 5, 120])).astype(rng.choice(["u1", "u1", "f4"]))
    array = np.asarray(array, order=rng.choice("CF"))
    ignored_values = rng.choice([[], [1]])
    if algorithm != "gather":
        monkeypatch.setattr(abi, "MAX_GATHERED_TAPS", 0)
        monkeypatch.setattr(rank, "_MAX_ENTRIES_PER_CALL", 64)
        options["memory"] = "1G"
    if algorithm == "counting partial windows":
        request.getfixturevalue("small_buffer_limits")
    exact, _ = reference.pool_array(array, "mode", dict(enumerate(windows)), ignored_values)
    actual = poolcli.pool(array, "mode", spacing=1, ignore=ignored_values, **options)
    np.testing.assert_array_equal(actual, reference.convert_results(exact, array.dtype, 1))


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8"])
@pytest.mark.parametrize("voxel_size", ["1.3", "1.5", "1.37", "1.25", "2.3", "3.7", "4.3"])
def test_mode_with_each_weight_type_and_tap_count_equals_reference(voxel_size, dtype):
    array = (files.make_noise((9, 10, 11), "i2") % (3 if dtype == "u1" else 90)).astype(dtype)
    windows = [reference.make_resampling_windows(length, Fraction(voxel_size)) for length in array.shape]
    exact, _ = reference.pool_array(array, "mode", dict(enumerate(windows)), [])
    actual = poolcli.pool(array, "mode", spacing=1, voxel_size=float(voxel_size))
    np.testing.assert_array_equal(actual, reference.convert_results(exact, array.dtype, 1))


@pytest.mark.parametrize("factor", [2, 4, 6, 18])
def test_mode_of_floats_propagates_nan_and_merges_signed_zeros(factor):
    array = np.ones((2 * factor, factor, factor), "f4")
    array[0, 0, 0] = np.nan
    array[factor:, :, 1::2] = 0.0
    array[factor:, 0, 1] = -0.0
    array[factor, 0, 0] = -0.0
    assert poolcli.pool(array, "mode", kernel=factor).tobytes() == np.array([np.nan, 0], "f4").tobytes()


def test_mode_with_kernel_2_favors_no_label():
    z, y, x = np.ogrid[:64, :64, :64]
    sphere = ((z - 30.3) ** 2 + (y - 31.9) ** 2 + (x - 33.1) ** 2 < 8**2).astype("u1")
    downsampled = poolcli.pool(sphere, "mode", kernel=2)
    np.testing.assert_array_equal(downsampled, files.compute_mode(files.split_into_windows(sphere, 2)))
    assert 8 * downsampled.sum() == pytest.approx(sphere.sum(), rel=0.03)


def set_min_sliding_taps(monkeypatch, tap_count):
    monkeypatch.setattr(rank, "_MIN_SLIDING_QUANTILE_TAPS", tap_count)
    monkeypatch.setattr(rank, "_MIN_SLIDING_MODE_TAPS", tap_count)


def record_results(monkeypatch, owner, function):
    """Return a list that receives the result of each call to `function`, an attribute of `owner`."""
    results = []

    def call_and_record(*arguments):
        result = function(*arguments)
        results.append(result)
        return result

    monkeypatch.setattr(owner, function.__name__, call_and_record)
    return results


@pytest.mark.parametrize("seed", range(SEED_COUNT or 120))
def test_sliding_histogram_on_random_windows_equals_separate_windows(seed, monkeypatch):
    rng = random.Random(seed)
    numpy_rng = np.random.default_rng(seed)
    shape = [rng.randint(6, 14) for _ in range(rng.randint(1, 3))]
    dtype = np.dtype(rng.choice("?bBhHilLefd"))
    array = numpy_rng.integers(0, rng.choice([2, 5, 100]), shape).astype(dtype, order=rng.choice("CF"))
    if dtype.kind in "iu" and rng.random() < 0.5:
        array.flat[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.kind == "f":
        array[numpy_rng.random(shape) < rng.choice([0, 0.01])] = rng.choice([np.nan, -np.inf, -0.0])
    kernel = [rng.randint(1, 6) for _ in shape]
    stride = [rng.randint(1, 2) for _ in shape]
    sliding_axis = rng.randrange(len(shape))
    kernel[sliding_axis] = rng.randint(4, 6)
    stride[sliding_axis] = 1
    dilation = [rng.choice([1, 1, 2, 3]) for _ in shape]
    dilation[sliding_axis] = min(dilation[sliding_axis], shape[sliding_axis] // 4)
    if rng.random() < 0.2:  # most of every window is then padding
        kernel[rng.randrange(len(shape))] = rng.randint(30, 40)
    options = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": "same", "axes": range(len(shape))}
    options |= rng.choice([{}, {"ignore": 0}, {"mask": numpy_rng.random(shape) < 0.4}, {"tile": 3}])
    reducer = rng.choice(["median", "mode", "percentile"])
    if reducer == "percentile":
        options["q"] = rng.choice([0, 25, 90, 100])

    set_min_sliding_taps(monkeypatch, math.inf)
    expected = poolcli.pool(array, reducer, **options)
    set_min_sliding_taps(monkeypatch, 1)
    reducer_class = rank.SlidingHistogramReducer
    sliding_results = record_results(monkeypatch, reducer_class, reducer_class.select_values)
    actual = poolcli.pool(array, reducer, memory="256M", **options)

    assert sliding_results
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-6 if reducer == "percentile" else 0)


def test_median_of_wide_windows_equals_numpy():
    array = np.random.default_rng(0).normal(size=(20, 21, 40))
    windows = np.lib.stride_tricks.sliding_window_view(array, (17, 17, 17))
    np.testing.assert_array_equal(poolcli.pool(array, "median", kernel=17, stride=1), np.median(windows, (3, 4, 5)))


def test_dilated_median_of_few_taps_uses_blocks_as_wide_as_the_dilation(monkeypatch):
    block_shapes = record_results(monkeypatch, schedule, schedule.choose_block_shape)
    array = np.random.default_rng(0).random((110, 110, 110), "f4")
    actual = poolcli.pool(array, "median", kernel=3, dilation=40, sliding=True)
    assert actual[50, 55, 60] == np.median(array[10:91:40, 15:96:40, 20:101:40])
    assert block_shapes
    assert all(min(shape[2:]) >= 40 for shape in block_shapes)


@pytest.mark.parametrize("tile", [None, (4, 40)])
def test_percentile_of_signed_zeros_is_positive_zero(tile):
    array = np.zeros((40, 40), "f4")
    array[::2] = -0.0
    assert not np.signbit(poolcli.pool(array, "percentile", q=30, kernel=17, stride=1, tile=tile)).any()
