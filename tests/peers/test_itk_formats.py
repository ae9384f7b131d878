"""NRRD and MetaImage against SimpleITK. Needs the `peers` extra: make peers."""

import mrcfile
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import poolcli
from tests.support import files
from tests.support.itk_files import VOLUME, pool_average, read_metadata, save_metaimage, save_nrrd
from tests.support.settings import SEED_COUNT

DIRECTIONS = "space directions: (0,1,0) (-2,0,0) (0,0,3)\nspace origin: (4,5,6)"


def assert_same_grid(actual, expected, scale=1):
    assert actual.GetSize() == expected.GetSize()
    assert_allclose(actual.GetSpacing(), np.multiply(expected.GetSpacing(), scale), rtol=1e-6)
    assert_allclose(actual.GetOrigin(), np.multiply(expected.GetOrigin(), scale), rtol=1e-5, atol=1e-9)
    assert_allclose(actual.GetDirection(), expected.GetDirection(), atol=1e-6)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 60))
def test_random_image_from_simpleitk_pools_as_bin_shrink_does(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(2, 4))
    channel_shape = [3] * int(rng.integers(2))
    array = files.make_noise([*2 * rng.integers(2, 5, rank), *channel_shape], "f4", seed)
    image = sitk.GetImageFromArray(array, isVector=bool(channel_shape))
    image.SetSpacing(rng.uniform(0.2, 4, rank))
    image.SetOrigin(rng.normal(size=rank) * 80)
    image.SetDirection(np.linalg.qr(rng.normal(size=(rank, rank)))[0].ravel())
    source = str(rng.choice(["in.nrrd", "in.nhdr", "in.mha", "in.mhd"]))
    sitk.WriteImage(image, source, bool(rng.integers(2)))
    actual = sitk.ReadImage(pool_average(source, str(rng.choice(["out.nrrd", "out.mha"]))))
    expected = sitk.BinShrink(image, [2] * rank)
    assert_same_grid(actual, expected)
    assert_allclose(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected), rtol=1e-6)


@pytest.mark.parametrize("output", ["out.nrrd", "out.mha"])
@pytest.mark.parametrize(
    ("save", "fields"),
    [
        (save_nrrd, "content: no geometry"),
        (save_nrrd, "spacings: 1 2 3"),
        (save_nrrd, "spacings: 2 3 nan"),
        (save_nrrd, "spacings: 1 -2 3\naxis mins: 4 5 6\ncenterings: node node node"),
        (save_nrrd, 'spacings: 1 2 3\naxis mins: 4 5 6\nunits: "um" "um" "um"'),
        (save_nrrd, f'space: RAS\n{DIRECTIONS}\nspace units: "microns" "microns" "microns"'),
        (save_nrrd, f"space: LAS\n{DIRECTIONS}"),
        (save_nrrd, f"space: 3D-left-handed\n{DIRECTIONS}"),
        (save_nrrd, f"space dimension: 3\n{DIRECTIONS}"),
        (save_nrrd, "space: RAS\nspace origin: (4,5,6)"),
        (save_metaimage, "Comment = no geometry"),
        (save_metaimage, "ElementSize: 1 2 3\nDistanceUnits = um\nAnatomicalOrientation = LPS"),
        (save_metaimage, "Orientation = 0 1 0 -1 0 0 0 0 1\nCenterOfRotation = 5 5 5"),
        (save_metaimage, "ElementSpacing = 1 -2 3\nOrigin = 1 2 3\nOffset = 4 5 6"),
    ],
)
def test_output_of_any_header_overlays_its_source(save, fields, output):
    source = save(fields)
    assert_same_grid(sitk.ReadImage(pool_average(source, output)), sitk.BinShrink(sitk.ReadImage(source), [2] * 3))


@pytest.mark.parametrize("output", ["out.nrrd", "out.mha"])
def test_output_of_tiff_overlays_its_source(output):
    tifffile.imwrite("in.tif", VOLUME, photometric="minisblack", metadata={"axes": "ZYX"})
    assert_same_grid(sitk.ReadImage(pool_average("in.tif", output)), sitk.BinShrink(sitk.ReadImage("in.tif"), [2] * 3))


@pytest.mark.parametrize("output", ["out.nrrd", "out.mha"])
def test_output_of_mrc_has_its_grid_in_millimetres(output):
    with mrcfile.new("in.mrc", VOLUME) as file:
        file.voxel_size = (1, 2, 3)
        file.header.origin = (40, 50, 60)
    expected = sitk.BinShrink(sitk.ReadImage("in.mrc"), [2] * 3)
    assert_same_grid(sitk.ReadImage(pool_average("in.mrc", output)), expected, scale=1e-7)


@pytest.mark.parametrize("source", ["in.nrrd", "in.mha"])
def test_time_series_from_simpleitk_keeps_its_time_axis(source):
    series = sitk.JoinSeries([sitk.GetImageFromArray(VOLUME)] * 3, 5, 2.5)
    sitk.WriteImage(series, source)
    poolcli.convert_file(source, "copy.nrrd")
    assert sitk.ReadImage("copy.nrrd").GetNumberOfComponentsPerPixel() == 3
    poolcli.convert_file("copy.nrrd", "out.mha")
    assert_same_grid(sitk.ReadImage("out.mha"), series)


def test_segment_name_with_escapes_is_read_by_simpleitk():
    poolcli.convert_file(save_nrrd("Segment0_Name:=a\\n\\nb: c\\\\\nSegment0_LabelValue:=1"), "copy.h5")
    poolcli.convert_file("copy.h5", "out.seg.nrrd")
    image = sitk.ReadImage("out.seg.nrrd")
    assert image.GetMetaData("Segment0_Name") == read_metadata("in.nrrd").label_names[1]
    assert_array_equal(sitk.GetArrayFromImage(image).T, VOLUME)
