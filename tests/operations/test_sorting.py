"""In-place sorting, which selects one of three algorithms by type and length."""

import numpy as np
import pytest

from poolcli.operations.sorting import BATCH_LENGTH, sort_in_place


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", ">i2", "f2", "i4"])
@pytest.mark.parametrize("length", [0, 100, 2 * BATCH_LENGTH + 1])
def test_sort_in_place_for_any_dtype_and_length_equals_numpy(dtype, length):
    values = np.random.default_rng(0).integers(-(2**15), 2**15, length).astype(dtype)
    np.testing.assert_array_equal(sort_in_place(values.copy()), np.sort(values))
