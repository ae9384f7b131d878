"""In-place sorting and distinct values, with NumPy's vectorized sort."""

from collections.abc import Iterable

import numpy as np

from poolcli.model.boxes import Array

BATCH_LENGTH = 2**18  # values processed at a time, which bounds the temporary arrays


def find_run_starts(values: Array) -> Array:
    """Return the index at which each run of equal `values` starts. NaNs count as equal."""
    is_change = values[1:] != values[:-1]
    if values.dtype.kind == "f":
        is_change &= ~(np.isnan(values[1:]) & np.isnan(values[:-1]))
    return np.flatnonzero(np.concatenate([[len(values) > 0], is_change]))


def find_distinct_values(arrays: Iterable[Array]) -> Array:
    """Return the distinct values of `arrays`, sorted.

    Label maps are mostly long runs, so only one value of each run is sorted. `numpy.unique` would hash the values,
    which takes ten times the memory.
    """
    run_values = []
    for array in arrays:
        flat = array.ravel("K")
        for start in range(0, flat.size + 1, BATCH_LENGTH):
            batch = flat[start : start + BATCH_LENGTH]
            run_values.append(batch[find_run_starts(batch)])
    values = np.concatenate(run_values)
    run_values.clear()
    sort_in_place(values)
    return values[find_run_starts(values)]


def sort_in_place(values: Array) -> Array:
    """Sort the contiguous 1-D array `values`, and return it."""
    if values.itemsize > 2 or values.dtype.kind == "f":
        values.sort()
    elif values.size <= BATCH_LENGTH:
        values.sort(kind="stable")  # a radix sort: ten times as fast where the CPU lacks AVX-512, but it makes a copy
    else:
        _apply_counting_sort(values)
    return values


def _apply_counting_sort(values: Array) -> None:
    """Sort `values`, which are integers of one or two bytes, in place."""
    unsigned = values.view(f"{values.dtype.byteorder}u{values.itemsize}")
    bin_count = 256**values.itemsize
    sign_bit = bin_count // 2 if values.dtype.kind == "i" else 0
    batches = (unsigned[start : start + BATCH_LENGTH] for start in range(0, unsigned.size, BATCH_LENGTH))
    histogram = np.roll(sum(np.bincount(batch, minlength=bin_count) for batch in batches), sign_bit)
    start = 0
    for rank, count in zip(np.flatnonzero(histogram).tolist(), histogram[histogram > 0].tolist(), strict=True):
        unsigned[start : start + count] = rank ^ sign_bit
        start += count
