"""A time series on an oblique grid, and a way to save it with permuted and flipped axes."""

import nibabel
import numpy as np

import poolcli
from tests.support import files
from tests.support.grids import make_affine, make_rotation

AFFINE = make_rotation(8, -4, 12) @ make_affine([1, 2, 1.5], [-9, 4, 20])
BOLD = files.make_noise((7, 9, 6, 8))


def save_reoriented(name, array, rng):
    """Save `array` at the world coordinates of AFFINE, with its axes randomly permuted and flipped."""
    orientation = np.column_stack([rng.sample(range(3), 3), rng.choices([1, -1], k=3)])
    nibabel.save(nibabel.Nifti1Image(array, AFFINE, dtype=array.dtype).as_reoriented(orientation), "reoriented.nii")
    poolcli.convert_file("reoriented.nii", name, force=True)
    return name
