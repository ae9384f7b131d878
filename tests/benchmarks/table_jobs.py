"""Benchmarks of poolcli.stats on arrays in memory."""

from functools import partial

import numpy as np
import scipy.ndimage

import poolcli
from tests.benchmarks.timing import Row, measure_best_times

SHAPE = (181, 217, 381)
LABEL_COUNT = 200
GOAL_SPEEDUP = 2


def make_label_map(block_length):
    """Return a label map of cubes with `block_length` voxels on a side and random labels."""
    labels = np.random.default_rng(1).integers(
        0, LABEL_COUNT + 1, [length // block_length + 1 for length in SHAPE], "u2"
    )
    return np.ascontiguousarray(labels[np.ix_(*(np.arange(length) // block_length for length in SHAPE))])


def compute_whole_statistics(array):
    """Return the mean, standard deviation, minimum and maximum of `array`."""
    return array.mean(dtype="f8"), array.std(ddof=1), array.min(), array.max()


def compute_label_statistics(array, labels):
    """Return the mean and the standard deviation of `array` for each of `labels`, from 0."""
    flat_labels = labels.ravel().astype(np.intp)
    values = array.ravel().astype("f8")
    counts, sums, squares = (np.bincount(flat_labels, weights) for weights in (None, values, values * values))
    return sums / counts, np.sqrt((squares - sums * sums / counts) / (counts - 1))


def _make_whole_volume_calls(dtype):
    array = (np.random.default_rng(0).random(SHAPE, "f4") * 3000).astype(dtype)
    return "NumPy", partial(poolcli.stats, array), partial(compute_whole_statistics, array)


def _make_label_calls(block_length):
    array = np.random.default_rng(0).random(SHAPE, "f4")
    labels = make_label_map(block_length)
    poolcli_call = partial(poolcli.stats, array, by=labels, stats="mean,std")
    return "NumPy", poolcli_call, partial(compute_label_statistics, array, labels)


def _make_bounding_box_calls(block_length):
    labels = make_label_map(block_length)
    return "SciPy", partial(poolcli.stats, labels, by=labels, stats="bbox"), partial(scipy.ndimage.find_objects, labels)


def measure_table_rows(is_selected):
    """Yield a Row for each benchmark whose title satisfies `is_selected`."""
    benchmarks = {
        "stats, float32": partial(_make_whole_volume_calls, "f4"),
        "stats, int16": partial(_make_whole_volume_calls, "i2"),
        f"stats mean,std by {LABEL_COUNT} blocky labels, float32": partial(_make_label_calls, 20),
        f"stats mean,std by {LABEL_COUNT} scattered labels, float32": partial(_make_label_calls, 1),
        f"stats bbox of {LABEL_COUNT} blocky labels, uint16": partial(_make_bounding_box_calls, 20),
    }
    for name, make_calls in benchmarks.items():
        if is_selected(title := f"{name}, {'x'.join(map(str, SHAPE))}"):
            peer, poolcli_call, peer_call = make_calls()
            seconds, peer_seconds = measure_best_times({"poolcli": poolcli_call, peer: peer_call}).values()
            yield Row(title, seconds, peer, peer_seconds, meets_goal=peer_seconds >= GOAL_SPEEDUP * seconds)
