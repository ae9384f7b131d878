"""The DICOM parser against pydicom, against mutated files, and under the memory cap."""

import struct
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import uid

import poolcli
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from tests.support import files
from tests.support.commands import run_cli
from tests.support.dicom_files import make_image, make_item, make_random_orientation, make_spect, save_datasets
from tests.support.settings import SEED_COUNT

SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
]


def randomize_sequence_lengths(dataset, rng):
    for element in dataset.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = rng.random() < 0.5
            for item in element.value:
                item.is_undefined_length_sequence_item = rng.random() < 0.5


def make_random_enhanced_image(rng):
    """Return an enhanced file with a random encoding, geometry and frame order, and a rescale per frame."""
    row_direction, column_direction, normal = make_random_orientation(rng)
    origin = rng.uniform(-100, 100, 3)
    step = normal * rng.uniform(0.5, 3)
    items = []
    for frame_number in rng.permutation(6):
        t, z = divmod(int(frame_number), 3)
        groups = {
            "PlanePositionSequence": make_item(ImagePositionPatient=(origin + z * step).round(6).tolist()),
            "FrameContentSequence": make_item(TemporalPositionIndex=t + 1),
            "PixelValueTransformationSequence": make_item(RescaleSlope=z + 0.5, RescaleIntercept=-t),
            "ReferencedImageSequence": make_item(RescaleSlope=9, ReferencedSeriesSequence=[make_item(Rows=1)]),
        }
        items.append(make_item(**{keyword: [item] for keyword, item in groups.items()}))
    shared = make_item(
        PlaneOrientationSequence=[make_item(ImageOrientationPatient=[*row_direction, *column_direction])],
        PixelMeasuresSequence=[make_item(PixelSpacing=rng.uniform(0.5, 3, 2).round(3).tolist())],
    )
    pixels = rng.integers(0, 2**16, (6, 4, 6)).astype(rng.choice(["u1", "i1", "u2", "i2"]))
    bits_stored = int(rng.integers(6, 8 * pixels.itemsize + 1))
    dataset = make_image(
        pixels,
        syntax=SYNTAXES[rng.integers(len(SYNTAXES))],
        BitsStored=bits_stored,
        HighBit=bits_stored - 1,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=items,
    )
    randomize_sequence_lengths(dataset, rng)
    return dataset


def read_volume(path):
    with open_source(Location(path)) as source:
        values = np.empty(source.volume.shape, source.volume.dtype)
        source.read_box(tuple(map(range, values.shape)), values)
        return source.volume, values


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_enhanced_file_with_random_attributes_matches_pydicom(seed):
    volume, values = read_volume(save_datasets("series", [make_random_enhanced_image(np.random.default_rng(seed))]))
    dataset = pydicom.dcmread("series/I0")
    shared = dataset.SharedFunctionalGroupsSequence[0]
    directions = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    row_spacing, column_spacing = shared.PixelMeasuresSequence[0].PixelSpacing
    for item, stored in zip(dataset.PerFrameFunctionalGroupsSequence, dataset.pixel_array, strict=True):
        origin = np.array(item.PlanePositionSequence[0].ImagePositionPatient)
        last_pixel = origin + 5 * column_spacing * directions[0] + 3 * row_spacing * directions[1]
        indices = np.linalg.solve(volume.affine, [*last_pixel * [-1, -1, 1], 1])
        z = round(indices[2])
        np.testing.assert_allclose(indices[:3], [5, 3, z], atol=1e-3)
        expected = pydicom.pixels.apply_modality_lut(stored, item.PixelValueTransformationSequence[0])
        np.testing.assert_array_equal(values[item.FrameContentSequence[0].TemporalPositionIndex - 1, z], expected)


def make_fuzz_dataset(seed, rng):
    pixels = files.make_noise((4, 4, 6), "u2")
    if seed % 4 == 0:
        return make_spect(pixels, -2, SliceVector=[1, 2, 1, 2], TimeSlotVector=[1, 1, 2, 2])
    if seed % 4 == 1:
        padding = [(0x00280120, "US", 3), (0x00280121, "US", 9)]
        dataset = make_image(pixels, FrameTimeVector=[0, 10, 10, 30], AcquisitionTime="120000", elements=padding)
        dataset.compress(uid.RLELossless)
        return dataset
    return make_random_enhanced_image(rng)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 8))
def test_file_with_random_mutations_is_read_or_refused_without_a_library_error(seed):
    rng = np.random.default_rng(seed)
    path = Path(save_datasets("series", [make_fuzz_dataset(seed, rng)]), "I0")
    original = path.read_bytes()
    library_errors = []
    for _ in range(60):
        mutated = bytearray(original)
        for offset in rng.integers(128, len(original), rng.integers(1, 4)):
            mutated[offset] = rng.choice([0, 0xFF, rng.integers(256), *b"\\e-9"])
        path.write_bytes(mutated)
        try:
            read_volume(str(path))
        except poolcli.PoolError as error:
            if "cannot read it" in str(error):
                library_errors.append(repr(error.__cause__))
    assert library_errors == []


def encode_element(tag, value):
    return struct.pack("<HHL", tag >> 16, tag & 0xFFFF, len(value)) + value


def encode_sequence(tag, items):
    header = struct.pack("<HHL", tag >> 16, tag & 0xFFFF, 0xFFFFFFFF)
    return header + b"".join(encode_element(0xFFFEE000, item) for item in items) + encode_element(0xFFFEE0DD, b"")


def test_enhanced_file_with_many_frames_fits_under_the_memory_cap():
    array = files.make_noise((300, 100, 2, 2))
    items = []
    for t, z in np.ndindex(array.shape[:2]):
        content = encode_sequence(0x00209111, [encode_element(0x00209128, struct.pack("<L", t + 1))])
        position = encode_sequence(0x00209113, [encode_element(0x00200032, f"0\\0\\{z:<4}".encode())])
        items.append(content + position)
    header = make_image(array.reshape(-1, 2, 2), syntax=uid.ImplicitVRLittleEndian, PixelData=None)
    with Path(save_datasets("series", [header]), "I0").open("ab") as file:
        file.write(encode_sequence(0x52009230, items) + encode_element(0x7FE00010, array.tobytes()))
    run_cli("convert series -o out.npy --memory 256M", max_peak_bytes=200 * 2**20)
    np.testing.assert_array_equal(files.load_volume("out.npy"), array)
