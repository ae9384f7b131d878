"""DICOM series of several volumes: their order, their completeness and their time axis."""

import nibabel
import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import run_cli
from tests.support.dicom_files import make_image, make_item, make_series, read_series_metadata, save_datasets
from tests.support.files import convert_datasets, read_with_poolcli

ARRAY = files.make_noise((4, 3, 5, 6))
PHASE_DECLARATIONS = [
    {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]},
    {"ComplexImageComponent": "PHASE"},
    {"elements": [(0x00430010, "LO", "GEMS_PARM_01"), (0x0043102F, "SS", 1)]},
    {"elements": [(0x20050010, "LO", "Philips MR Imaging DD 001"), (0x20051011, "CS", "P")]},
    {"elements": [(0x00510010, "LO", "SIEMENS MR HEADER"), (0x00511016, "LO", "p2 P/DIS2D")]},
]


def make_volumes(**values_by_keyword):
    """Return the slices of ARRAY's volumes. A list gives a value per volume, and anything else is shared."""
    datasets = []
    for t, volume in enumerate(ARRAY):
        attributes = {name: value[t] if isinstance(value, list) else value for name, value in values_by_keyword.items()}
        for z, plane in enumerate(volume):
            datasets.append(make_image(plane, (0, 0, z), **{"InstanceNumber": 3 * t + z + 1} | attributes))
    return datasets


def make_enhanced_image(make_groups, **attributes):
    """Return ARRAY as one file with time fastest. `make_groups(t)` returns further functional groups of a frame."""
    items = []
    for z, t in np.ndindex(3, 4):
        items.append(make_item(PlanePositionSequence=[make_item(ImagePositionPatient=[0, 0, z])], **make_groups(t)))
    return make_image(ARRAY.swapaxes(0, 1).reshape(12, 5, 6), PerFrameFunctionalGroupsSequence=items, **attributes)


@pytest.mark.parametrize(
    "attributes", [{}, {"TemporalPositionIdentifier": [1, 2, 3, 4]}, {"AcquisitionNumber": [2, 3, 4, 5]}]
)
def test_volumes_without_times_are_a_repetition_time_apart(attributes):
    run_cli("convert", save_datasets("bold", make_volumes(RepetitionTime=800, **attributes)), "-o out.nii")
    np.testing.assert_array_equal(files.load_volume("out.nii"), ARRAY.T)
    assert nibabel.load("out.nii").header.get_zooms()[3] == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("attributes", "interval"),
    [
        ({"AcquisitionTime": ["120000", "120100", "120200", "120300"]}, 60),
        ({"AcquisitionTime": ["235900", "235930", "000000", "000030"], "InstanceNumber": None}, 30),
        ({"AcquisitionTime": "120000", "AcquisitionDate": ["20201230", "20201231", "20210101", "20210102"]}, 86400),
        ({"AcquisitionTime": ["120000", "120002", "120005", "120007"], "RepetitionTime": 2500}, 2.5),
        ({"AcquisitionTime": ["120000.0", "120002.005", "120003.9975", "120006.0025"], "RepetitionTime": 2000}, 2),
        ({"AcquisitionTime": ["120000", "120003", "120006", "120009"], "RepetitionTime": 2000}, 3),
        ({"AcquisitionTime": "120000", "RepetitionTime": 2000}, 2),
        ({"TriggerTime": [0, 40, 80, 120]}, 0.04),
        ({"FrameReferenceTime": [5000, 15000, 25000, 35000]}, 10),
    ],
)
def test_frame_interval_with_recorded_times_follows_them(attributes, interval):
    assert read_series_metadata(make_volumes(**{"RepetitionTime": 4.5} | attributes)).axes[0].spacing == pytest.approx(
        interval
    )
    np.testing.assert_array_equal(read_with_poolcli("series"), ARRAY)


def test_pet_frames_of_uneven_duration_have_coordinates_and_no_interval():
    datasets = make_volumes(Modality="PT", FrameReferenceTime=[0, 10000, 20000, 80000], NumberOfTimeSlices=4)
    np.testing.assert_array_equal(read_series_metadata(datasets).axes[0].coordinates.values, [0, 10, 20, 80])
    for output in files.SINKS:
        poolcli.convert_file("series", f"outputs/{output}", force=True)
    run_cli("convert series -o out.nii")
    assert nibabel.load("out.nii").header["pixdim"][4] == 0


@pytest.mark.parametrize(
    "attributes",
    [
        {"TemporalPositionIdentifier": [1, 2, 3, 5]},
        {"TemporalPositionIdentifier": [1, 2, 3, 4], "NumberOfTemporalPositions": 5},
        {"FrameReferenceTime": [0, 10, 20, 80], "NumberOfTimeSlices": 5},
        {"AcquisitionNumber": [1, 2, 4, 5]},
        {"InstanceNumber": [1, 2, 4, 5]},
        {"InstanceNumber": None, "AcquisitionTime": ["120000", "120002", "120006", "120008"]},
    ],
)
def test_series_with_a_missing_time_point_is_refused(attributes):
    with pytest.raises(poolcli.PoolError, match="missing time point"):
        convert_datasets(make_volumes(**attributes))


def test_series_with_an_incomplete_volume_is_refused():
    with pytest.raises(poolcli.PoolError, match="missing slices"):
        convert_datasets(make_volumes()[:-1])


@pytest.mark.parametrize(
    ("keyword", "message"),
    [("EchoTime", "echoes"), ("EchoNumbers", "echoes"), ("InversionTime", "inversion"), ("FlipAngle", "flip angles")],
)
def test_volumes_with_different_contrast_are_refused(keyword, message):
    with pytest.raises(poolcli.PoolError, match=message):
        convert_datasets(make_volumes(**{keyword: [5, 5, 10, 10]}))


@pytest.mark.parametrize(
    ("keyword", "first_value", "second_value"),
    [
        ("SequenceVariant", "MTC", "NONE"),
        ("MagnetizationTransfer", "OFF_RESONANCE", "NONE"),
        ("ReceiveCoilName", "Head", "Body"),
        ("Units", "BQML", "CNTS"),
        ("RescaleType", "HU", "MGML"),
    ],
)
def test_volumes_with_different_preparation_coil_or_unit_are_refused(keyword, first_value, second_value):
    with pytest.raises(poolcli.PoolError, match=f"{keyword} differs"):
        convert_datasets(make_volumes(**{keyword: [first_value] * 2 + [second_value] * 2}))


@pytest.mark.parametrize("attributes", PHASE_DECLARATIONS)
def test_phase_declared_by_any_vendor_is_reported(attributes):
    assert read_series_metadata(make_series(ARRAY[0], **attributes)).is_phase


@pytest.mark.parametrize("attributes", PHASE_DECLARATIONS)
def test_series_with_magnitude_and_phase_is_refused(attributes):
    slices = make_series(ARRAY[0], AcquisitionNumber=1) + make_series(ARRAY[1], AcquisitionNumber=2, **attributes)
    with pytest.raises(poolcli.PoolError, match="magnitude and phase"):
        convert_datasets(slices)


def test_dixon_in_phase_image_is_not_phase():
    assert not read_series_metadata(
        make_series(ARRAY[0], ImageType=["DERIVED", "PRIMARY", "DIXON", "IN_PHASE"])
    ).is_phase


def test_diffusion_series_with_multiple_b_values_has_four_axes():
    np.testing.assert_array_equal(convert_datasets(make_volumes(DiffusionBValue=[0.0, 1e3, 1e3, 2e3])), ARRAY)


def test_enhanced_file_with_time_fastest_is_reordered():
    def make_groups(t):
        content = make_item(TemporalPositionIndex=t + 1, FrameAcquisitionDateTime=f"202001011200{5 * t:02}")
        return {"FrameContentSequence": [content]}

    shared = make_item(PixelValueTransformationSequence=[make_item(RescaleSlope=2, RescaleIntercept=1)])
    volume = read_series_metadata([make_enhanced_image(make_groups, SharedFunctionalGroupsSequence=[shared])])
    assert volume.axes[0].spacing == 5
    np.testing.assert_array_equal(read_with_poolcli("series/I0"), 2 * ARRAY + 1)


def test_enhanced_diffusion_file_is_ordered_by_dimension_indices():
    def make_groups(t):
        return {
            "FrameContentSequence": [make_item(TemporalPositionIndex=1, DimensionIndexValues=[1, 4 - t])],
            "MRDiffusionSequence": [make_item(DiffusionBValue=1000.0 * t)],
        }

    np.testing.assert_array_equal(convert_datasets([make_enhanced_image(make_groups)]), ARRAY[::-1])


def test_enhanced_file_with_multiple_echoes_is_refused():
    dataset = make_enhanced_image(lambda t: {"MREchoSequence": [make_item(EffectiveEchoTime=5.0 + t)]})
    with pytest.raises(poolcli.PoolError, match="EffectiveEchoTime ranges from 5 to 8"):
        convert_datasets([dataset])


def test_cine_with_a_frame_time_vector_has_a_time_axis():
    axis = read_series_metadata([make_image(ARRAY[0], FrameTimeVector=[0, 40, 40])]).axes[0]
    assert axis.name == "t"
    assert axis.spacing == pytest.approx(0.04)
