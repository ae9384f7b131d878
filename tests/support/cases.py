"""Seeded random jobs over every reducer, kind of window and type, with their expected results."""

import math
import random
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tests.support import reference

TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", ">i2", ">f4"]
REDUCERS = ["max", "min", "avg", "sum", "lp", "median", "mode", "std", "var", "snr", "percentile", "fraction"]
UNWEIGHTED_REDUCERS = ["lp", "median", "std", "var", "snr", "percentile"]
WINDOW_KINDS = ["fixed", "sliding", "adaptive", "voxel", "shape"]


@dataclass
class Case:
    array: np.ndarray
    reducer: str
    options: dict
    has_indices: bool
    expected: np.ndarray | None  # None if a value does not fit the output type
    expected_indices: np.ndarray
    ulps: int  # how far a float result may be from the exact one, in its last place
    cancellation: float  # and how much more, where large terms of a sum cancel

    def assert_matches(self, values, indices=None):
        assert values.dtype == self.expected.dtype
        assert values.shape == self.expected.shape
        if self.ulps:
            np.testing.assert_allclose(values, self.expected, np.finfo(values.dtype).eps * self.ulps, self.cancellation)
        else:
            np.testing.assert_array_equal(values, self.expected)
        if self.has_indices:
            np.testing.assert_array_equal(indices, self.expected_indices)


def make_array_with_ties(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        choices = [False, True]
    elif dtype.kind == "f":
        choices = [0.0, -0.0, 1.0, -2.5, 3.25, 0.1] * 5 + [math.nan, -math.nan, math.inf, -math.inf] * rng.randrange(2)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        choices = [0, 1, 2, 7] + ([-3] if low else []) + [low, low + 1, high - 1, high] * rng.randrange(2)
    array = np.array(rng.choices(choices, k=math.prod(shape)), dtype).reshape(shape)
    return np.asfortranarray(array) if rng.random() < 0.5 else array


def _choose_fixed_windows(rng, lengths, sliding):
    ceil, same = rng.random() < 0.4, rng.random() < 0.2
    axis_options, windows = [], []
    for n in lengths:
        while True:
            kernel = rng.choice([2, 6, 7, 9, 13, 21] if sliding else [1, 2, 2, 3, 3, 4, 10])
            stride = rng.choice([1, 1, 1, 2] if sliding else [1, 2, 3, kernel, kernel])
            dilation = rng.choice([1, 1, 1, 1, 2, 3])
            span = dilation * (kernel - 1) + 1
            padding = "same" if same else tuple(rng.choice([0, rng.randrange(span)]) for _ in range(2))
            if axis_windows := reference.make_fixed_windows(n, kernel, stride, padding, dilation, ceil):
                break
        axis_options.append((kernel, stride, padding, dilation))
        windows.append(axis_windows)
    options = dict(zip(("kernel", "stride", "padding", "dilation"), zip(*axis_options, strict=True), strict=True))
    return options | {"ceil": ceil}, windows


def _choose_shape_windows(rng, lengths, whole_voxels):
    """Return options, windows, and the numbers that must all be whole for no voxel to be cut."""
    while True:
        counts = [rng.randint(1, n + 3) for n in lengths]
        ratios, options = list(map(Fraction, lengths, counts, strict=True)), {"shape": counts}
        if whole_voxels or rng.random() < 0.6:
            ratios = [Fraction(rng.choice(["1", "2", "3"] + ["3/2", "4/5"] * (not whole_voxels))) for _ in lengths]
            options["voxel_size"] = [f"{float(r)}mm" for r in ratios]
        starts = [(n - count * r) / 2 for n, count, r in zip(lengths, counts, ratios, strict=True)]
        if not whole_voxels or all(start == int(start) for start in starts):
            return (
                options,
                list(map(reference.make_grid_windows, lengths, counts, starts, ratios, strict=True)),
                ratios + starts,
            )


def choose_reducer_options(rng, reducer):
    return {
        "lp": {"power": rng.choice([2, 2, 1, 3, 1.5, 200])},
        "percentile": {"q": rng.choice([0, 25, 50, 62.5, 90, 100])},
        "fraction": rng.choice([{}, {"labels": [1]}, {"labels": [0, 1, 7]}]),
    }.get(reducer, {"ddof": rng.randrange(3)} if reducer in ("std", "var", "snr") else {})


def is_grid_preserved(windows, length):
    """Return whether each voxel has a window that is centered on it."""
    kernel, stride, padding, dilation = windows
    span = dilation * (kernel - 1)
    return length == 1 or (stride == 1 and span % 2 == 0 and padding in ("same", (span // 2, span // 2)))


def make_case(seed, reducer=None, kind=None, dtype=None, masked=False):
    """Return a random Case. Voxel sizes assume a spacing of 1 mm."""
    rng = random.Random(seed)
    reducer, kind, dtype = reducer or rng.choice(REDUCERS), kind or rng.choice(WINDOW_KINDS), dtype or rng.choice(TYPES)
    rank = rng.choice([1, 2, 2, 3, 3] + ([] if kind in ("voxel", "shape") else [4, 5]))
    shape = [rng.randint(1, [300, 40, 11, 6, 4][rank - 1]) for _ in range(rank)]
    axes = rng.sample(range(rank), rng.randint(1, min(rank, 2 if kind == "sliding" else 4)))
    if kind == "sliding":
        shape = [rng.randint(8, 30 if len(axes) == 1 else 14) if a in axes else min(n, 3) for a, n in enumerate(shape)]
    lengths = [shape[axis] for axis in axes]
    ratios = [1]
    if kind == "adaptive":
        sizes = [rng.choice([1, rng.randint(1, n), n + rng.randint(0, 2)]) for n in lengths]
        if reducer == "sum":  # it rejects windows that overlap
            sizes = list(map(math.gcd, sizes, lengths, strict=True))
        options, windows = {"size": sizes}, list(map(reference.make_adaptive_windows, lengths, sizes, strict=True))
    elif kind == "voxel":
        choices = ["1", "2", "3"] + ([] if reducer in UNWEIGHTED_REDUCERS else ["3/2", "5/4", "7/3", "4/5", "23/2"])
        ratios = [Fraction(rng.choice(choices)) for _ in axes]
        options, windows = (
            {"voxel_size": [f"{float(r)}mm" for r in ratios]},
            list(map(reference.make_resampling_windows, lengths, ratios, strict=True)),
        )
    elif kind == "shape":
        options, windows, ratios = _choose_shape_windows(rng, lengths, reducer in UNWEIGHTED_REDUCERS)
    else:
        options, windows = _choose_fixed_windows(rng, lengths, kind == "sliding")
    array = make_array_with_ties(rng, shape, dtype)
    if reducer in ("std", "var", "snr") and array.dtype.kind in "iu" and array.itemsize >= 4:
        array >>= 8 * array.itemsize - 20  # the spread of neighbours that are 2^31 from zero is not promised
    value_options = {}
    if rng.random() < 0.35:
        value_options["ignore"] = rng.choice(
            [[0], [0], [1, 0], *([[math.nan], [math.nan, 0]] * (array.dtype.kind == "f"))]
        )
    if reducer == "avg" and kind != "shape":
        value_options |= rng.choice([{}, {}, {"count_include_pad": True}, {"divisor": 4}])
    value_options |= choose_reducer_options(rng, reducer)
    if masked:
        value_options["mask"] = np.array(rng.choices([False, True, True], k=array.size)).reshape(shape)
    indices = reducer in ("max", "min") and rng.random() < 0.6
    if indices:
        value_options["index_format"] = rng.choice(["flat", "array", "coords"])
    exact, expected_indices = reference.pool_array(
        array, reducer, dict(zip(axes, windows, strict=True)), **value_options
    )
    if masked and "kernel" in options:
        fixed = zip(*(options[name] for name in ("kernel", "stride", "padding", "dilation")), strict=True)
        if all(map(is_grid_preserved, fixed, lengths, strict=True)) and exact.shape == array.shape:
            exact[~value_options["mask"]], expected_indices[~value_options["mask"]] = None, -1
    largest = math.prod(max(1, *(len(taps) for taps, _ in axis)) for axis in windows)
    target = reference.get_default_dtype(dtype, reducer, largest, any(r != int(r) for r in ratios))
    inexact = reducer not in ("max", "min", "mode")
    if (
        reducer in ("max", "min", "mode", "avg", "sum", "median")
        and not (inexact and array.dtype.kind == "f")
        and rng.random() < 0.3
    ):
        value_options["dtype"] = rng.choice(["same", "same", "int16"])
        target = array.dtype.newbyteorder("=") if value_options["dtype"] == "same" else np.dtype("int16")
    empty = value_options.get("ignore", [math.nan if target.kind == "f" else 0])[0]
    if rng.random() < 0.15:
        value_options["fill"] = 1
    is_outside_matched = (
        kind == "shape" and 0 in value_options.get("labels", ()) and not (masked or "ignore" in value_options)
    )
    empty = value_options.get("fill", int(is_outside_matched) if masked or kind == "shape" else empty)
    ulps = (
        (256 if reducer in UNWEIGHTED_REDUCERS and reducer != "median" and target == "f8" else 1)
        if inexact and target.kind == "f"
        else 0
    )
    cancellation = 1e-15 * largest if array.dtype.kind == "f" else 0  # integers are added exactly
    if reducer in ("median", "percentile") and array.dtype.kind != "f" and array.itemsize == 8:
        cancellation = 2.0**11  # they round 64-bit integers to float64 first
    expected = reference.convert_results(exact, target, empty)
    return Case(
        array,
        reducer,
        options | value_options | {"axes": axes},
        indices,
        expected,
        expected_indices,
        2 * ulps if target == "f8" else ulps,
        cancellation,
    )
