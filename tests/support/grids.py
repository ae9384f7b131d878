"""Builds affines, and saves reference images that have them."""

import math

import nibabel
import numpy as np

from tests.support import files


def make_rotation(*degrees):
    """Return the affine that rotates about each axis by its angle in `degrees`."""
    affine = np.eye(4)
    for axis, angle in enumerate(np.radians(degrees)):
        plane_axes = [other_axis for other_axis in range(3) if other_axis != axis]
        cosine = math.cos(angle)
        sine = math.sin(angle)
        rotation = np.eye(4)
        rotation[np.ix_(plane_axes, plane_axes)] = [[cosine, -sine], [sine, cosine]]
        affine = affine @ rotation
    return affine


def make_affine(spacing, origin=(0, 0, 0)):
    """Return the axis-aligned affine with `spacing` and `origin`."""
    return nibabel.affines.from_matvec(np.diag(np.broadcast_to(spacing, 3).astype(float)), origin)


def save_grid(shape, affine, name="grid.nii.gz"):
    """Save a reference image of zeros, and return its name."""
    return files.save_volume(name, np.zeros(shape, "u1"), affine=affine)
