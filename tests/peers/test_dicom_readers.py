"""DICOM values and world coordinates against SimpleITK and dcm2niix. Needs the `peers` extra: make peers."""

import subprocess

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

import poolcli
from tests.support import dicom_files, files


def make_random_datasets(kind, seed):
    """Return the files of a volume with a random orientation, spacing and rescale."""
    rng = np.random.default_rng(seed)
    row_direction, column_direction, normal = dicom_files.make_random_orientation(rng)
    orientation = [*row_direction, *column_direction]
    origin = rng.uniform(-100, 100, 3).round(3).tolist()
    slice_spacing = round(rng.uniform(1, 4), 2) * (-1 if seed % 2 else 1)
    array = files.make_noise((5, 6, 8), "u2", seed)
    attributes = {"PixelSpacing": rng.uniform(0.5, 3, 2).round(3).tolist(), "SliceThickness": abs(slice_spacing)}
    if kind == "spect":
        return [dicom_files.make_spect(array, slice_spacing, origin, orientation, **attributes)]
    attributes["ImageOrientationPatient"] = orientation
    if kind == "dose":
        attributes["GridFrameOffsetVector"] = [round(index * abs(slice_spacing), 2) for index in range(5)]
        dose = {"SOPClassUID": uid.RTDoseStorage, "Modality": "RTDOSE", "FrameIncrementPointer": 0x3004000C}
        # SimpleITK returns the stored values of these files, so the scaling is 1.
        return [dicom_files.make_image(array, origin, DoseGridScaling=1, **dose, **attributes)]
    rescale = {"RescaleSlope": int(rng.integers(1, 4)), "RescaleIntercept": -1024}
    ct = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "BitsStored": 12, "HighBit": 11}
    datasets = dicom_files.make_series(array, origin, normal * slice_spacing, **ct, **rescale, **attributes)
    for number, dataset in enumerate(datasets, 1):
        dataset.InstanceNumber = number
    return datasets


def assert_matches_reference(reference_path):
    poolcli.convert_file("series", "actual.nii")
    actual = nibabel.as_closest_canonical(nibabel.load("actual.nii"))
    expected = nibabel.as_closest_canonical(nibabel.load(reference_path))
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-3)
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["ct", "spect", "dose"])
def test_volume_with_random_geometry_matches_simpleitk(kind, seed):
    dicom_files.save_datasets("series", make_random_datasets(kind, seed))
    paths = sitk.ImageSeriesReader.GetGDCMSeriesFileNames("series") if kind == "ct" else "series/I0"
    sitk.WriteImage(sitk.ReadImage(paths), "expected.nii")
    assert_matches_reference("expected.nii")


@pytest.mark.parametrize("seed", range(8))
def test_volume_with_random_geometry_matches_dcm2niix(seed):
    dicom_files.save_datasets("series", make_random_datasets("ct", seed))
    subprocess.run(["dcm2niix", "-b", "n", "-z", "n", "-f", "expected", "-o", ".", "series"], check=True)
    assert_matches_reference("expected.nii")
