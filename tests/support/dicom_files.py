"""Writes DICOM series of a synthetic patient."""

import os

import numpy as np
import pydicom
from pydicom import uid

from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from poolcli.model.volume import VolumeMetadata

PATIENT = {
    "PatientName": "SECRET^NAME",
    "PatientID": "SECRET-ID",
    "SeriesDescription": "SECRET",
    "StudyDate": "19991231",
}


def make_item(elements=(), **attributes):
    """Return a dataset. An attribute of None is omitted, and `elements` are (tag, VR, value) triples."""
    dataset = pydicom.Dataset()
    dataset.update({keyword: value for keyword, value in attributes.items() if value is not None})
    for element in elements:
        dataset.add_new(*element)
    return dataset


def make_image(pixels, position=(0, 0, 0), series=1, syntax=uid.ExplicitVRLittleEndian, **attributes):
    """Return the dataset of one file. If `pixels` has three axes, the first counts frames."""
    defaults = {
        "SOPClassUID": uid.MRImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": f"1.2.3.{series}",
        "SeriesNumber": series,
        "Modality": "MR",
        "ImagePositionPatient": [round(float(coordinate), 6) for coordinate in position],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [1, 1],
        "NumberOfFrames": len(pixels) if pixels.ndim > 2 else None,
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": 8 * pixels.itemsize,
        "HighBit": 8 * pixels.itemsize - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.astype(pixels.dtype.newbyteorder("<" if syntax.is_little_endian else ">")).tobytes(),
    }
    dataset = make_item(**defaults | PATIENT | attributes)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def save_datasets(directory, datasets, prefix="I"):
    """Write `datasets` under shuffled file names, and return `directory`."""
    os.makedirs(directory, exist_ok=True)
    for number, dataset in zip(np.random.default_rng(0).permutation(len(datasets)), datasets, strict=True):
        dataset.save_as(f"{directory}/{prefix}{number}", enforce_file_format=True)
    return directory


def make_series(array, origin=(0, 0, 0), step=(0, 0, 1), **attributes):
    """Return a dataset for each slice of `array`, at intervals of `step` mm from `origin`."""
    return [make_image(plane, np.add(origin, np.multiply(step, z)), **attributes) for z, plane in enumerate(array)]


def save_series(directory, array, **options):
    """Write `make_series(array, **options)`, and return `directory`."""
    return save_datasets(directory, make_series(array, **options))


def make_random_orientation(rng):
    """Return the row direction, the column direction and their normal."""
    row_direction, column_direction, _ = np.linalg.qr(rng.normal(size=(3, 3)))[0].round(8)
    return row_direction, column_direction, np.cross(row_direction, column_direction)


def make_spect(array, slice_spacing, origin=(-100, -120, 50), orientation=(1, 0, 0, 0, 1, 0), **attributes):
    """Return the dataset of a nuclear medicine reconstruction."""
    detector = make_item(ImagePositionPatient=list(origin), ImageOrientationPatient=list(orientation))
    defaults = {
        "SOPClassUID": uid.NuclearMedicineImageStorage,
        "Modality": "NM",
        "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
        "ImagePositionPatient": None,
        "ImageOrientationPatient": None,
        "SpacingBetweenSlices": slice_spacing,
        "SliceVector": list(range(1, len(array) + 1)),
        "DetectorInformationSequence": [detector],
    }
    return make_image(array, **defaults | attributes)


def read_series_metadata(datasets) -> VolumeMetadata:
    with open_source(Location(save_datasets("series", datasets))) as source:
        return source.volume
