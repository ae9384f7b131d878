"""The input from which the released files were written, and the results that they must still give."""

import nibabel
import numpy as np

import poolcli
from tests.support import files

VOLUME = (np.arange(8 * 6 * 4).reshape(8, 6, 4) * 37 % 101).astype("i2")
AFFINE = np.array([[0, -1.5, 0, 10], [1, 0, 0.25, -20], [0, 0, 2, 30], [0, 0, 0, 1]])
POOLED = files.split_into_windows(VOLUME, 2).max(-1)  # by `max -k 2`
POOLED_AFFINE = AFFINE @ [[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]]


def assert_nifti_copy_matches(source, expected_values, expected_affine):
    """Copy `source` to NIfTI, and check the values and the affine that nibabel reads."""
    poolcli.pool_file(source, "copy.nii", "max", kernel=1, force=True)
    image = nibabel.load("copy.nii")
    np.testing.assert_array_equal(image.dataobj, expected_values)
    np.testing.assert_allclose(image.affine, expected_affine, atol=1e-5)
