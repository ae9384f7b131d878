"""Resampling of tilted and unevenly spaced DICOM series by their true slice positions."""

import nibabel
import numpy as np
import pytest

from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.dicom_files import make_image, make_random_orientation, save_datasets

EVEN_OFFSETS = np.arange(20) * 3.0
UNEVEN_OFFSETS = np.cumsum([0, *[2] * 9, 3.5, *[5] * 8])
PIXEL_SPACING = np.array([1.5, 1.25])  # between rows, then between columns
PLANE_SHAPE = (48, 40)
ORIGIN = np.array([-20, 10, 33.0])
LPS_TO_RAS = np.array([-1, -1, 1])


def compute_values(lps_positions):
    """Return a linear function of position, which linear interpolation reproduces."""
    return 20000 + lps_positions @ [30, -50, 70]


class Series:
    """A series on disk whose values are `compute_values`, with slices at `offsets` mm along its stacking direction."""

    def __init__(self, offsets, is_tilted, is_oblique=False):
        directions = make_random_orientation(np.random.default_rng(0)) if is_oblique else np.eye(3)
        row_direction, column_direction, normal = directions
        stacking_direction = 0.96 * normal + 0.28 * column_direction if is_tilted else normal
        self.offsets = offsets
        self.basis = np.array([stacking_direction, column_direction, row_direction])
        plane_offsets = (np.moveaxis(np.indices(PLANE_SHAPE), 0, -1) * PIXEL_SPACING) @ self.basis[1:]
        datasets = [
            make_image(
                compute_values(position + plane_offsets).round().astype("u2"),
                position,
                ImageOrientationPatient=[*row_direction.tolist(), *column_direction.tolist()],
                PixelSpacing=PIXEL_SPACING.tolist(),
            )
            for position in ORIGIN + np.outer(offsets, stacking_direction)
        ]
        save_datasets("series", datasets)

    def assert_values(self, name, margin=1.0, tolerance=1.0, slices=slice(None)):
        """Check the voxels of the NIfTI `name` that are `margin` mm inside the voxel centers of `slices`."""
        image = nibabel.load(name)
        indices = np.moveaxis(np.indices(image.shape), 0, -1)
        positions = nibabel.affines.apply_affine(image.affine, indices) * LPS_TO_RAS
        distances = (positions - ORIGIN) @ np.linalg.inv(self.basis)
        offsets = self.offsets[slices]
        lower = np.array([offsets[0], 0, 0])
        upper = np.array([offsets[-1], *(np.subtract(PLANE_SHAPE, 1) * PIXEL_SPACING)])
        is_inside = ((distances >= lower + margin) & (distances <= upper - margin)).all(axis=-1)
        assert is_inside.sum() > 100
        np.testing.assert_allclose(image.get_fdata()[is_inside], compute_values(positions)[is_inside], atol=tolerance)

    def assert_orthogonal_cover(self, name):
        """Check that the grid of the NIfTI `name` is orthogonal, and contains every voxel center of the series."""
        image = nibabel.load(name)
        gram_matrix = image.affine[:3, :3].T @ image.affine[:3, :3]
        np.testing.assert_allclose(gram_matrix, np.diag(np.diag(gram_matrix)), atol=1e-4)
        extents = np.array([self.offsets[-1], *(np.subtract(PLANE_SHAPE, 1) * PIXEL_SPACING)])
        corners = (ORIGIN + (np.array(list(np.ndindex(2, 2, 2))) * extents) @ self.basis) * LPS_TO_RAS
        indices = nibabel.affines.apply_affine(np.linalg.inv(image.affine), corners)
        assert ((indices >= -0.501) & (indices <= np.subtract(image.shape, 0.499))).all()


@pytest.fixture(
    params=[(EVEN_OFFSETS, True), (UNEVEN_OFFSETS, False), (UNEVEN_OFFSETS, True), (UNEVEN_OFFSETS, True, True)],
    ids=["tilted", "uneven", "tilted_uneven", "oblique_tilted_uneven"],
)
def series(request):
    return Series(*request.param)


@pytest.mark.parametrize(
    "options",
    [
        "--voxel-size 1",
        "--voxel-size z=2",
        "--voxel-size 1.7 --orient RAS",
        "--voxel-size 1.7 --orient IPR",
        "--shape 30",
    ],
)
def test_linear_resampling_of_series_has_true_values_on_an_orthogonal_grid(series, options):
    run_cli("resample series --interpolation linear -o out.nii", options)
    series.assert_values("out.nii")
    series.assert_orthogonal_cover("out.nii")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ("--voxel-size 1", 2),
        ("--voxel-size 6", 40),  # what 0.5 mm changes
        ("--voxel-size 1 --interpolation cubic", 40),
        ("--voxel-size 1 --interpolation nearest", 250),  # what half a voxel changes
    ],
)
def test_resampling_of_series_by_other_methods_has_true_values(series, options, tolerance):
    run_cli("resample series -o out.nii", options)
    series.assert_values("out.nii", margin=12, tolerance=tolerance)


def test_resampling_of_selected_slices_has_true_values(series):
    run_cli("resample series --select z=5:14 --voxel-size 1 --interpolation linear -o out.nii")
    series.assert_values("out.nii", slices=slice(5, 14))


def test_resampling_of_series_onto_a_reference_has_true_values(series):
    affine = np.diag([2.0, 2, 2, 1])
    affine[:3, 3] = ORIGIN * LPS_TO_RAS - 80
    files.save_volume("reference.nii", np.zeros((80, 80, 80), "u1"), affine=affine)
    run_cli("resample series --like reference.nii --interpolation linear -o out.nii")
    series.assert_values("out.nii")


def test_resampling_of_series_with_a_missing_slice_is_refused():
    Series(np.delete(UNEVEN_OFFSETS, 4), is_tilted=False)
    assert_cli_error("resample series --voxel-size 1 -o out.nii", expected_message="missing slices")
