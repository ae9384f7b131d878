"""A naive reference for `resample`, on SciPy's `map_coordinates`. Positions are input indices, by axis and output."""

from itertools import product

import nibabel
import numpy as np
from scipy import ndimage

RAS_TO_LPS = np.array([-1, -1, 1])


def apply_matrix(affine, points):
    """Apply a 4x4 `affine` to `points`, whose first axis has the coordinates."""
    return np.moveaxis(nibabel.affines.apply_affine(affine, np.moveaxis(points, 0, -1)), -1, 0)


def find_inside(positions, shape):
    return np.all([(axis >= -0.5) & (axis < length - 0.5) for axis, length in zip(positions, shape, strict=True)], 0)


def interpolate(array, positions, method):
    """Return `array` at `positions` by "nearest", "linear" or "cubic", without regard to what is outside."""
    if method == "nearest":
        indices = [
            np.floor(axis + 0.5).astype(int).clip(0, n - 1) for axis, n in zip(positions, array.shape, strict=True)
        ]
        return array[tuple(indices)]
    order, mode = (1, "nearest") if method == "linear" else (3, "mirror")
    return ndimage.map_coordinates(array.astype("f8"), positions, order=order, mode=mode)


def average_parallel(array, index_affine, output_shape):
    """Return the unnormalized `area` sums on a parallel grid, whose `index_affine` maps its indices to the input's."""
    result = array.astype("f8")
    input_axes = abs(index_affine[:3, :3]).argmax(axis=0)
    for output_axis, input_axis in enumerate(input_axes):
        ratio = index_affine[input_axis, output_axis]
        centers = ratio * np.arange(output_shape[output_axis])[:, None] + index_affine[input_axis, 3]
        half_width = max(abs(ratio), 1) / 2
        voxels = np.arange(array.shape[input_axis])
        overlaps = np.minimum(centers + half_width, voxels + 0.5) - np.maximum(centers - half_width, voxels - 0.5)
        result = np.moveaxis(np.tensordot(overlaps.clip(min=0), result, (1, input_axis)), 0, input_axis)
    return result.transpose(input_axes)


def average_oblique(array, locate_points, point_counts, output_shape):
    """Return the unnormalized `area` sums of linear samples. `locate_points` maps output indices to positions."""
    indices = np.indices(output_shape).astype("f8")
    totals = np.zeros(output_shape)
    has_point = np.zeros(output_shape, bool)
    for offsets in product(*((np.arange(count) + 0.5) / count - 0.5 for count in point_counts)):
        positions = locate_points(indices + np.reshape(offsets, (3, 1, 1, 1)))
        is_inside = find_inside(positions, array.shape)
        totals += np.where(is_inside, interpolate(array, positions, "linear"), 0)
        has_point |= is_inside
    return np.where(has_point, totals, interpolate(array, locate_points(indices), "linear"))


def save_itk_field(name, ras_vectors, affine):
    """Save `ras_vectors`, whose last axis has the components, as ITK saves a displacement field."""
    image = nibabel.Nifti1Image((ras_vectors * RAS_TO_LPS).astype("f4")[:, :, :, None], affine)
    image.set_qform(affine, code=1)
    image.header.set_intent("vector")
    image.to_filename(name)
    return name


def displace_points(points, ras_vectors, field_affine):
    """Return the world `points` displaced by a field, which is 0 outside its grid."""
    positions = apply_matrix(np.linalg.inv(field_affine), points)
    vectors = [interpolate(component, positions, "linear") for component in np.moveaxis(ras_vectors, -1, 0)]
    return points + np.where(find_inside(positions, ras_vectors.shape[:3]), vectors, 0)
