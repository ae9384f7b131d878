"""DICOM geometry, pixel encodings, value mappings and series selection."""

import os
import shutil
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid

import poolcli
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from tests.support import files
from tests.support.commands import assert_cli_error, read_directory_tree, run_cli
from tests.support.dicom_files import (
    make_image,
    make_item,
    make_series,
    make_spect,
    read_series_metadata,
    save_datasets,
    save_series,
)
from tests.support.files import convert_datasets, read_with_poolcli

VOLUME = files.make_noise((6, 10, 14))
FROM_LPS = np.diag([-1, -1, 1, 1])


def make_philips_elements(scale_slope):
    return [(0x20050011, "LO", "Philips MR Imaging DD 001"), (0x2005110E, "FL", scale_slope)]


def test_geometry_with_gantry_tilt_and_anisotropic_pixels_is_a_sheared_affine():
    tilt = {"ImageOrientationPatient": [1, 0, 0, 0, 0.8, -0.6], "PixelSpacing": [2, 0.5]}
    run_cli("convert", save_series("ct", VOLUME, origin=(10, 20, 30), step=(0, 0, 3), **tilt), "-o out.nii", cwd=".")
    image = nibabel.load("out.nii")
    np.testing.assert_array_equal(image.dataobj, VOLUME.T)
    lps_affine = [[0.5, 0, 0, 10], [0, 1.6, 0, 20], [0, -1.2, 3, 30], [0, 0, 0, 1]]
    np.testing.assert_allclose(image.affine, FROM_LPS @ lps_affine, atol=1e-6)


def test_slices_with_shuffled_names_are_sorted_along_the_normal():
    np.testing.assert_array_equal(convert_datasets(make_series(VOLUME, step=(0, 0, -2))), VOLUME[::-1])


def test_series_of_any_kind_requires_named_lists():
    assert read_series_metadata(make_series(VOLUME)).requires_named_lists


@pytest.mark.parametrize(("slice_spacing", "first_z"), [(4, 50), (-4, 30)])
def test_spect_with_signed_spacing_is_stacked_from_the_detector_position(slice_spacing, first_z):
    run_cli("convert", save_datasets("nm", [make_spect(VOLUME, slice_spacing)]), "-o out.nii")
    image = nibabel.load("out.nii")
    np.testing.assert_allclose(image.affine[:3], [[-1, 0, 0, 100], [0, -1, 0, 120], [0, 0, 4, first_z]])
    np.testing.assert_array_equal(np.transpose(image.dataobj), VOLUME[:: np.sign(slice_spacing)])


def test_spect_with_time_slots_has_a_time_axis():
    gating = make_item(DataInformationSequence=[make_item(FrameTime=125)])
    vectors = {"SliceVector": [1, 2, 3] * 2, "TimeSlotVector": [1, 1, 1, 2, 2, 2]}
    volume = read_series_metadata([make_spect(VOLUME, 4, GatedInformationSequence=[gating], **vectors)])
    assert volume.axes[0].spacing == 0.125
    np.testing.assert_array_equal(read_with_poolcli("series"), VOLUME.reshape(2, 3, 10, 14))


def test_nuclear_medicine_with_dynamic_phases_has_their_start_times():
    phases = [make_item(ActualFrameDuration=1000), make_item(ActualFrameDuration=5000, PhaseDelay=2000)]
    dynamic = {"ImageType": ["ORIGINAL", "PRIMARY", "DYNAMIC"], "SliceVector": None, "PhaseInformationSequence": phases}
    dataset = make_spect(VOLUME, None, PhaseVector=[1, 1, 1, 2, 2, 2], TimeSliceVector=[1, 2, 3] * 2, **dynamic)
    np.testing.assert_array_equal(read_series_metadata([dataset]).axes[0].coordinates.values, [0, 1, 2, 5, 10, 15])


@pytest.mark.parametrize("keyword", ["AngularViewVector", "DetectorVector", "EnergyWindowVector"])
def test_nuclear_medicine_with_frames_that_are_not_slices_is_refused(keyword):
    with pytest.raises(poolcli.PoolError, match=keyword):
        convert_datasets([make_spect(VOLUME, 4, SliceVector=None, **{keyword: [1, 1, 1, 2, 2, 2]})])


@pytest.mark.parametrize("first_offset", [0, 7])
def test_dose_grid_with_relative_or_absolute_offsets_starts_at_its_position(first_offset):
    offsets = [first_offset + 3 * index for index in range(6)]
    volume = read_series_metadata([make_image(VOLUME, (0, 0, 7), GridFrameOffsetVector=offsets, DoseGridScaling=0.5)])
    np.testing.assert_array_equal(volume.affine[2], [0, 0, 3, 7])
    assert volume.scaling == (0.5, 0)


ULTRASOUND_REGION = make_item(
    RegionSpatialFormat=1, PhysicalUnitsXDirection=3, PhysicalUnitsYDirection=3, PhysicalDeltaX=0.3, PhysicalDeltaY=0.2
)


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImagerPixelSpacing": [2, 3]},
        {"ImagePlanePixelSpacing": [2, 3]},
        {"PixelSpacing": [2, 3], "ImagerPixelSpacing": [4, 5]},
        {"SequenceOfUltrasoundRegions": [ULTRASOUND_REGION]},
    ],
)
def test_pixel_spacing_in_another_attribute_is_applied(attributes):
    no_geometry = {"ImagePositionPatient": None, "PixelSpacing": None}
    volume = read_series_metadata([make_image(VOLUME[0], **no_geometry | attributes)])
    assert [axis.spacing for axis in volume.axes] == [2, 3]


def test_rescale_that_differs_per_slice_is_applied():
    slices = [make_image(plane, (0, 0, z), RescaleSlope=z + 0.5, RescaleIntercept=-z) for z, plane in enumerate(VOLUME)]
    z = np.arange(6).reshape(-1, 1, 1)
    np.testing.assert_array_equal(convert_datasets(slices), VOLUME * (z + 0.5) - z)


@pytest.mark.parametrize(("rescale_slope", "expected"), [(None, (3, 1)), (1, (3, 1)), (2, (2, 0))])
def test_real_world_value_mapping_without_a_rescale_is_applied(rescale_slope, expected):
    mappings = [make_item(RealWorldValueSlope=3.0, RealWorldValueIntercept=1.0)]
    slices = make_series(VOLUME, RescaleSlope=rescale_slope, RealWorldValueMappingSequence=mappings)
    assert read_series_metadata(slices).scaling == expected


@pytest.mark.parametrize("high_bit", [11, 13, 15])
def test_bits_outside_the_stored_range_are_masked(high_bit):
    signed = VOLUME - 60
    shift = high_bit - 11
    samples = ((signed & 0x0FFF) << shift) | np.uint16(0x5005 & ~(0x0FFF << shift)).view("i2")
    np.testing.assert_array_equal(convert_datasets(make_series(samples, BitsStored=12, HighBit=high_bit)), signed)


@pytest.mark.parametrize("slopes", [[1] * 6, [1, 2, 3, 1, 2, 3]])
@pytest.mark.parametrize(
    ("elements", "padding"),
    [
        ([(0x00280120, "SS", -2000)], -2000),
        ([(0x00280120, "US", 2**16 - 2000)], -2000),
        ([(0x00280120, "SS", -2000), (0x00280121, "SS", -1500)], -1700),
    ],
)
def test_padding_in_a_window_is_excluded(elements, padding, slopes):
    stored = VOLUME.copy()
    stored[:, :, ::2] = padding
    slices = [make_image(stored[z], (0, 0, z), RescaleSlope=slopes[z], elements=elements) for z in range(6)]
    poolcli.pool_file(save_datasets("ct", slices), "out.npy", "avg", kernel="x=2,y=1,z=1")
    np.testing.assert_array_equal(files.load_volume("out.npy"), VOLUME[:, :, 1::2] * np.reshape(slopes, (-1, 1, 1)))


def save_padded_series(slopes):
    """Write a series whose first four columns are padding, and return its real values."""
    stored = VOLUME.copy()
    stored[:, :, :4] = [-2000, -2000, -1700, -1500]
    attributes = {"RescaleIntercept": -1024, "elements": [(0x00280120, "SS", -2000), (0x00280121, "SS", -1500)]}
    save_datasets("ct", [make_image(stored[z], (0, 0, z), RescaleSlope=slopes[z], **attributes) for z in range(6)])
    return stored * np.reshape(slopes, (-1, 1, 1)) - 1024


@pytest.mark.parametrize("slopes", [[1] * 6, [1, 2, 3, 1, 2, 3]])
def test_padding_under_convert_is_unchanged(slopes):
    expected = save_padded_series(slopes)
    np.testing.assert_array_equal(read_with_poolcli("ct"), expected)


@pytest.mark.parametrize("reducer", ["avg", "max", "sum"])
def test_window_with_only_padding_has_the_padding_value(reducer):
    save_padded_series([1] * 6)
    poolcli.pool_file("ct", "out.npy", reducer, kernel=2)
    np.testing.assert_array_equal(files.load_volume("out.npy")[:, :, :2], -3024)


def test_philips_inputs_with_different_scale_slopes_are_not_combined():
    for name, scale_slope in (("first", 0.01), ("same", 0.01), ("other", 0.04)):
        save_series(name, VOLUME, RescaleSlope=2.5, elements=make_philips_elements(scale_slope))
    run_cli("avg first same --across -o out.npy")
    np.testing.assert_array_equal(files.load_volume("out.npy"), VOLUME * 2.5)
    assert_cli_error("avg first same other --across -o mixed.npy", expected_message=["other", "0.04", "dcm2niix"])


def test_philips_volumes_with_different_scale_slopes_in_one_series_are_refused():
    slices = []
    for number in (1, 2):
        slices += make_series(VOLUME, TemporalPositionIdentifier=number, elements=make_philips_elements(number))
    with pytest.raises(poolcli.PoolError, match=r"scale slopes.*dcm2niix"):
        convert_datasets(slices)


def test_private_element_of_another_creator_is_ignored():
    elements = [(0x20050010, "LO", "OTHER"), (0x2005100E, "FL", 2.0)]
    assert read_series_metadata(make_series(VOLUME, elements=elements)).unapplied_scale is None


@pytest.mark.parametrize(
    "syntax",
    [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian],
)
def test_pixels_in_each_native_syntax_are_read(syntax):
    np.testing.assert_array_equal(read_with_poolcli(save_series("mr", VOLUME, syntax=syntax)), VOLUME)
    np.testing.assert_array_equal(convert_datasets([make_image(VOLUME, syntax=syntax)]), VOLUME)


def test_single_bit_frames_that_share_bytes_are_unpacked():
    bits = files.make_noise((3, 3, 5), "u1") % 2
    packed = np.packbits(bits, bitorder="little").tobytes()
    dataset = make_image(bits, BitsAllocated=1, BitsStored=1, HighBit=0, PixelData=packed)
    np.testing.assert_array_equal(convert_datasets([dataset]), bits)


@pytest.mark.parametrize(("photometric", "is_planar"), [("RGB", 0), ("RGB", 1), ("YBR_FULL", 1), ("YBR_FULL_422", 0)])
def test_color_pixels_in_each_layout_match_pydicom(photometric, is_planar):
    samples = files.make_noise((2 if photometric.endswith("422") else 3, 4, 6), "u1")
    color = {"PhotometricInterpretation": photometric, "PlanarConfiguration": is_planar, "SamplesPerPixel": 3}
    actual = convert_datasets([make_image(samples, NumberOfFrames=None, **color)])
    np.testing.assert_array_equal(actual, pydicom.dcmread("series/I0").pixel_array)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True)),
        (uid.JPEGLosslessSV1, lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, bitspersample=16)),
        (uid.RLELossless, None),
    ],
)
def test_compressed_frames_are_decoded_unless_truncated(syntax, encode):
    array = VOLUME.astype("u2") * 300
    slices = make_series(array)
    for dataset, plane in zip(slices, array, strict=True):
        if encode:
            dataset.file_meta.TransferSyntaxUID = syntax
            dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(plane))])
        else:
            dataset.compress(syntax)
    np.testing.assert_array_equal(convert_datasets(slices), array)
    os.truncate("series/I2", os.path.getsize("series/I2") - 40)
    with pytest.raises(poolcli.PoolError, match="I2"):
        read_with_poolcli("series")


@pytest.mark.parametrize("has_offset_table", [False, True])
@pytest.mark.parametrize("fragment_count", [1, 3])
def test_multi_frame_fragments_with_or_without_an_offset_table_are_grouped(fragment_count, has_offset_table):
    array = VOLUME.astype("u2")
    frames = [bytes(imagecodecs.jpegls_encode(plane)) for plane in array]
    pixel_data = pydicom.encaps.encapsulate(frames, fragment_count, has_offset_table)
    dataset = make_image(array, syntax=uid.JPEGLSLossless, PixelData=pixel_data)
    np.testing.assert_array_equal(convert_datasets([dataset]), array)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"NumberOfFrames": 150_000}, "NumberOfFrames"),
        ({"NumberOfFrames": 2**31 - 1}, "NumberOfFrames"),
        ({"Rows": 5}, "NumberOfFrames"),
        ({"BitsAllocated": 12}, "BitsAllocated"),
        ({"PixelSpacing": [1, 2, 3]}, "PixelSpacing"),
        ({"RescaleSlope": [1, 2]}, "RescaleSlope"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "ImageOrientationPatient"),
        ({"ModalityLUTSequence": [make_item(LUTExplanation="table")]}, "ModalityLUTSequence"),
        ({"RealWorldValueMappingSequence": [make_item(RealWorldValueLUTData=[1.0, 2.0])]}, "RealWorldValueMapping"),
        ({"PerFrameFunctionalGroupsSequence": [make_item(), make_item()]}, "2 items"),
    ],
)
def test_attribute_that_is_invalid_or_unsupported_is_named(attributes, message):
    with pytest.raises(poolcli.PoolError, match=message):
        convert_datasets([make_image(VOLUME[0], **attributes)])


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ([], "none at z=3.0"),
        ([make_image(VOLUME[3], (0, 0, 3.4))], "uneven"),
        ([make_image(VOLUME[3], (0, 0, 3), ImageOrientationPatient=[0, 1, 0, 0, 0, 1])], "different angles"),
        ([make_image(VOLUME[3, :5], (0, 0, 3))], "different sizes"),
        ([make_image(VOLUME[3], (0, 0, 3), PixelSpacing=[2, 2])], "pixel spacings"),
        ([make_image(VOLUME[3], (0, 0, 3), ImageType=["ORIGINAL", "MOSAIC"])], "dcm2niix"),
        ([make_image(VOLUME[3], (0, 0, 3), InstanceNumber=number) for number in (1, 2)], "duplicate slice positions"),
    ],
)
def test_stack_that_is_irregular_is_refused_with_its_cause(replacements, message):
    slices = make_series(VOLUME)
    with pytest.raises(poolcli.PoolError, match=message):
        convert_datasets([*slices[:3], *replacements, *slices[4:]])


def test_series_selected_by_number_or_uid_discloses_no_patient_data():
    save_series("study/a", VOLUME[:2], series=2)
    save_series("study/b/nested", VOLUME, series=7)
    result = assert_cli_error(
        "max study -k 2 -o out.npy", expected_message=["7 (MR 6x10x14)", "2 (MR 2x10x14)", "study:7"]
    )
    assert "SECRET" not in result.stderr + run_cli("info study").stdout
    np.testing.assert_array_equal(read_with_poolcli("study:7"), VOLUME)
    np.testing.assert_array_equal(read_with_poolcli("study:1.2.3.2"), VOLUME[:2])
    for output in (*files.SINKS, *files.IMAGE_SINKS):
        report = poolcli.convert_file("study:7", f"outputs/{output.removesuffix('.gz')}", force=True)
        assert "SECRET" not in repr(report)
    for content in filter(None, read_directory_tree("outputs").values()):
        assert not any(secret in content for secret in (b"SECRET", b"19991231", b"study", b"1.2.3.7"))


def test_series_with_unrelated_files_and_copies_is_unchanged():
    save_series("mr", VOLUME)
    shutil.copy("mr/I3", "mr/I3 (copy)")
    for name in ("README.txt", ".DS_Store", "._I1"):
        shutil.copy(__file__, f"mr/{name}")
    for name in ("LOCKFILE", "export1.log"):
        Path("mr", name).touch()
    np.testing.assert_array_equal(read_with_poolcli("mr"), VOLUME)


@pytest.mark.parametrize("length", [0, 60, 200, 560, -100])
@pytest.mark.parametrize(("directory", "prefix"), [("study/a", "other"), ("study/b", "I")])
def test_truncated_file_of_another_series_is_ignored(directory, prefix, length):
    save_series("study/a", VOLUME)
    damaged_path = Path(save_datasets(directory, make_series(VOLUME, series=2), prefix), f"{prefix}0")
    damaged_path.write_bytes(damaged_path.read_bytes()[:length])
    np.testing.assert_array_equal(read_with_poolcli("study:1"), VOLUME)
    with pytest.raises(poolcli.PoolError, match=rf"{prefix}0: is (empty|truncated)"):
        read_with_poolcli("study:2")


@pytest.mark.parametrize("suffix", ["", ".dcm"])
@pytest.mark.parametrize("preamble_length", [132, 0])
def test_last_slice_truncated_at_any_length_is_refused(preamble_length, suffix):
    directory = save_series("series", np.ones((3, 4, 4), "i2"))
    last_path = max(Path(directory).iterdir(), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])
    content = last_path.read_bytes()[132 - preamble_length :]
    last_path.unlink()
    for length in range(0, len(content), 7):
        last_path.with_suffix(suffix).write_bytes(content[:length])
        with pytest.raises(poolcli.PoolError, match=rf"{last_path.name}.*: is (empty|truncated)"):
            open_source(Location(directory))


def test_update_after_a_changed_or_added_slice_runs_again():
    def run_update():
        return poolcli.pool_file("mr", "out.nii", "max", kernel=2, update=True).status

    save_series("mr", VOLUME)
    assert [run_update(), run_update()] == ["ok", "skipped"]
    save_datasets("mr", [make_image(VOLUME[0], (0, 0, 6))], prefix="new")
    assert [run_update(), run_update()] == ["ok", "skipped"]
    save_datasets("mr", [make_image(VOLUME[1], (0, 0, 6))], prefix="new")
    assert run_update() == "ok"


def test_deflated_files_without_a_preamble_are_read():
    for path in Path(save_series("series", VOLUME, syntax=uid.DeflatedExplicitVRLittleEndian)).iterdir():
        path.write_bytes(path.read_bytes()[132:])
    np.testing.assert_array_equal(read_with_poolcli("series"), VOLUME)
