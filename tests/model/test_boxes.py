"""Boxes, and the regular grids that partition them."""

import random

import numpy as np
import pytest

from poolcli.model.boxes import get_box_shape, get_cell_box, iter_cell_overlaps, make_slices


@pytest.mark.parametrize("seed", range(20))
def test_cell_overlaps_of_random_box_cover_each_voxel_once(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 9) for _ in range(rng.randint(1, 4))]
    cell_shape = [rng.randint(1, 10) for _ in shape]
    box = tuple(range(*sorted(rng.sample(range(length + 1), 2))) for length in shape)
    volume = np.arange(np.prod(shape)).reshape(shape) + 1
    assembled = np.zeros(get_box_shape(box), int)
    for cell_index, box_slices, cell_slices in iter_cell_overlaps(box, cell_shape):
        cell_values = volume[make_slices(get_cell_box(cell_index, cell_shape, shape))]
        assembled[box_slices] += cell_values[cell_slices]
    np.testing.assert_array_equal(assembled, volume[make_slices(box)])
