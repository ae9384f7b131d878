"""The rules of docs/rules.md, one window at a time, in exact arithmetic. Shares no code with poolcli."""

import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np


def make_fixed_windows(n, k, s, padding=(0, 0), d=1, ceil=False):
    """Return each window's (voxel, weight) pairs, and how many of its taps lie within the padded axis."""
    span = d * (k - 1) + 1
    if padding == "same":
        count = math.ceil(n / s)
        total = max(0, (count - 1) * s + span - n)
        before, after = total // 2, total - total // 2
    else:
        before, after = padding
        count = (math.ceil if ceil else math.floor)(Fraction(n + before + after - span, s)) + 1
        if ceil and (count - 1) * s - before >= n:
            count -= 1
    windows = []
    for j in range(count):
        positions = [j * s - before + i * d for i in range(k)]
        windows.append(([(p, 1) for p in positions if 0 <= p < n], sum(p < n + after for p in positions)))
    return windows


def make_adaptive_windows(n, m):
    bins = [range(j * n // m, math.ceil(Fraction((j + 1) * n, m))) for j in range(m)]
    return [([(p, 1) for p in voxels], len(voxels)) for voxels in bins]


def make_resampling_windows(n, r):
    windows = []
    for j in range(math.ceil(n / r)):
        overlaps = [(p, min(p + 1, (j + 1) * r) - max(p, j * r)) for p in range(n)]
        taps = [(p, weight) for p, weight in overlaps if weight > 0]
        windows.append((taps, sum(weight for _, weight in taps)))
    return windows


def make_grid_windows(n, count, start, r):
    """Windows of r voxels from `start` on. An edge within 1/1000 of a voxel's is on it. Taps may be outside."""
    edges = [start + j * r for j in range(count + 1)]
    edges = [round(edge) if abs(edge - round(edge)) <= Fraction(1, 1000) else edge for edge in edges]
    overlaps = [
        [(p, min(p + 1, high) - max(p, low)) for p in range(math.floor(low), math.ceil(high)) if low < n and high > 0]
        for low, high in itertools.pairwise(edges)
    ]
    return [([(p, weight) for p, weight in taps if weight > 0], 0) for taps in overlaps]


def get_default_dtype(dtype, reducer, largest_window, weighted):
    dtype = np.dtype(dtype).newbyteorder("=")
    if reducer in ("max", "min", "mode"):
        return dtype
    if dtype.kind == "f":
        return np.dtype("f4") if reducer == "sum" and dtype.itemsize == 2 else dtype
    if reducer == "sum" and not weighted:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        narrow = np.iinfo("i4" if dtype.kind == "i" else "u4")
        fits = narrow.min <= low * largest_window and high * largest_window <= narrow.max
        return np.dtype(narrow.dtype.kind + ("4" if fits else "8"))
    return np.dtype("f4" if dtype.itemsize <= 2 else "f8")


def reduce_window(reducer, values, weights=None, divisor=None, power=2, ddof=1, q=None, labels=None):
    """Return one window's exact result, or None if it is empty."""
    weights = weights or [1] * len(values)
    divisor = 1 if reducer == "sum" else divisor or sum(weights)
    if len(values) <= (ddof if reducer in ("std", "var", "snr") else 0):
        return None
    if any(value != value for value in values):
        return math.nan
    if reducer in ("max", "min"):
        return max(values) if reducer == "max" else min(values)
    if reducer == "fraction":
        values = [int(value in labels if labels else value != 0) for value in values]
    if reducer in ("std", "var", "snr"):
        if any(map(math.isinf, values)):
            return math.nan
        mean = sum(map(Fraction, values)) / len(values)
        variance = sum((Fraction(value) - mean) ** 2 for value in values) / (len(values) - ddof)
        return {"var": variance, "std": math.sqrt(variance), "snr": variance and mean / math.sqrt(variance)}[reducer]
    if reducer == "percentile":
        position, ordered = (len(values) - 1) * (q / 100), sorted(values)
        fraction = Fraction(position % 1)
        values, weights, divisor = (
            [ordered[math.floor(position)], ordered[math.ceil(position)]],
            [1 - fraction, fraction],
            1,
        )
    if reducer == "mode":
        totals = Counter()
        for value, weight in zip(values, weights, strict=True):
            totals[value] += weight
        return max(totals, key=totals.get)  # the first in a tie; the values are in tie-breaking order
    if reducer == "lp":
        largest = max(map(abs, values))
        return (
            largest
            if largest in (0, math.inf)
            else largest * sum((abs(v) / largest) ** power for v in values) ** (1 / power)
        )
    if reducer == "median":
        ordered = sorted(values)
        values, weights, divisor = [ordered[(len(values) - 1) // 2], ordered[len(values) // 2]], [1, 1], 2
    if any(math.isinf(value) for value in values):
        return sum(value for value in values if math.isinf(value))
    return sum(Fraction(value) * weight for value, weight in zip(values, weights, strict=True)) / divisor


def pool_array(
    array, reducer, windows, ignore=(), mask=True, count_include_pad=False, index_format="flat", tie_key=None, **rules
):
    """`windows` maps each pooled axis to its list. Returns exact values, with None where empty, and indices.

    `tie_key` sorts the indices of a window's voxels, if C order is not to break ties.
    """
    has_background = reducer in ("mode", "fraction") and mask is True
    mask = np.broadcast_to(mask, array.shape)
    pooled = sorted(windows)
    all_windows = [windows.get(axis, [([(p, 1)], 1) for p in range(n)]) for axis, n in enumerate(array.shape)]
    shape = tuple(map(len, all_windows))
    results = np.full(shape, None, object)
    indices = np.full(shape + ((len(pooled),) if index_format == "coords" else ()), -1, np.int64)
    for output_index in np.ndindex(shape):
        window = [all_windows[axis][j] for axis, j in enumerate(output_index)]
        voxel_indices, values, weights, inside = [], [], [], 0
        voxels = {
            tuple(p for p, _ in taps): math.prod(w for _, w in taps)
            for taps in itertools.product(*(taps for taps, _ in window))
        }
        for voxel_index in sorted(voxels, key=tie_key):
            weight = voxels[voxel_index]
            is_inside = all(0 <= p < n for p, n in zip(voxel_index, array.shape, strict=True))
            value = array[voxel_index].item() if is_inside else 0
            inside += weight
            is_kept = mask[voxel_index] if is_inside else has_background
            if is_kept and not any(value == v or (value != value and v != v) for v in ignore):
                voxel_indices.append(voxel_index), values.append(value), weights.append(weight)
        if not values:
            continue
        if reducer in ("max", "min"):
            nans = [i for i, value in enumerate(values) if value != value]
            position_of_extreme = nans[0] if nans else values.index(max(values) if reducer == "max" else min(values))
            results[output_index] = values[position_of_extreme]
            axes = range(array.ndim) if index_format == "array" else pooled
            voxel_index = [voxel_indices[position_of_extreme][axis] for axis in axes]
            flat = np.ravel_multi_index(voxel_index, [array.shape[axis] for axis in axes])
            indices[output_index] = voxel_index if index_format == "coords" else flat
        else:
            padding = math.prod(padded for _, padded in window) - inside if count_include_pad else 0
            divisor = rules.get("divisor") or sum(weights) + padding
            results[output_index] = reduce_window(reducer, values, weights, **rules | {"divisor": divisor})
    return results, indices


def convert_results(exact, dtype, empty):
    """Return `exact` as an array of `dtype`, with `empty` for None; or None if some value does not fit."""
    values = [empty if value is None else value for value in exact.flat]
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array([float(value) for value in values]).astype(dtype).reshape(exact.shape)
    if not all(math.isfinite(value) for value in values):
        return None
    rounded = [round(value) for value in values]
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(rounded, dtype).reshape(exact.shape) if low <= min(rounded) and max(rounded) <= high else None
