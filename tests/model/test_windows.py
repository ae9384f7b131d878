"""Windows along one axis, compared with the voxel lists of the reference implementation."""

import random
from fractions import Fraction

import pytest

from poolcli.model.windows import AxisWindows
from tests.support import reference


def make_random_windows(rng) -> tuple[AxisWindows, list]:
    """Return random windows, and the reference's description of the same windows."""
    length = rng.randint(1, 40)
    kind = rng.choice(["fixed", "fixed", "adaptive", "resampling"])
    if kind == "adaptive":
        window_count = rng.randint(1, length + 3)
        return AxisWindows.make_adaptive(length, window_count), reference.make_adaptive_windows(length, window_count)
    if kind == "resampling":
        ratio = Fraction(rng.randint(1, 30), rng.randint(1, 7))
        return AxisWindows.make_resampling(length, ratio), reference.make_resampling_windows(length, ratio)
    kernel = rng.randint(1, 6)
    dilation = rng.randint(1, 3)
    span = dilation * (kernel - 1) + 1
    stride = rng.randint(1, 7)
    padding = (rng.randrange(span), rng.randrange(span))
    ceil = rng.random() < 0.5
    arguments = (length + span, kernel, stride, padding, dilation, ceil)
    return AxisWindows.make_fixed(*arguments), reference.make_fixed_windows(*arguments)


def assert_coverage_matches(windows: AxisWindows, expected_taps, input_range):
    """Check the part of each window in `input_range`. `expected_taps` has the (voxel, weight) pairs of each window."""
    coverage = windows.compute_coverage(input_range, range(windows.window_count))
    weight_scale = windows.denominator if windows.is_weighted else 1
    for index, taps in enumerate(expected_taps):
        taps_in_range = [(voxel, weight) for voxel, weight in taps if voxel in input_range]
        assert coverage.tap_count[index] == len(taps_in_range)
        assert coverage.weight[index] == sum(weight for _, weight in taps_in_range) * weight_scale
        if taps_in_range:
            assert coverage.first_voxel[index] == taps_in_range[0][0]
            assert index in windows.get_output_range(input_range)


def assert_ranges_include_taps(windows: AxisWindows, expected_taps):
    """Check that each window's input range has its voxels, and that each voxel's inverse window has the window."""
    for index, taps in enumerate(expected_taps):
        for voxel, _ in taps:
            assert voxel in windows.get_input_range(range(index, index + 1))
            assert index in windows.invert_windows().get_input_range(range(voxel, voxel + 1))


@pytest.mark.parametrize("seed", range(10))
def test_windows_with_random_parameters_match_reference(seed):
    rng = random.Random(seed)
    for _ in range(50):
        windows, reference_windows = make_random_windows(rng)
        expected_taps = [taps for taps, _ in reference_windows]
        tap_counts = set(map(len, expected_taps))
        assert windows.window_count == len(expected_taps)
        assert windows.max_tap_count >= max(tap_counts)
        if windows.are_all_full:
            assert len(tap_counts) == 1
        start = rng.randrange(windows.input_length)
        assert_coverage_matches(windows, expected_taps, range(start, rng.randint(start + 1, windows.input_length)))
        assert_ranges_include_taps(windows, expected_taps)
