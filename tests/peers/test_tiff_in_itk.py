"""TIFF files that SimpleITK writes or reads."""

import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.tiff_files import read_metadata

sitk = pytest.importorskip("SimpleITK")


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
def test_stack_from_itk_after_conversion_keeps_values_and_spacing(dtype, is_compressed, name):
    array = files.make_noise((5, 6, 7), dtype)
    image = sitk.GetImageFromArray(array)
    image.SetSpacing((0.5, 0.25, 1))
    sitk.WriteImage(image, "in.tif", is_compressed)
    poolcli.convert_file("in.tif", name)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(name)), array)
    assert [axis.spacing_mm for axis in read_metadata(name).axes[1:]] == pytest.approx([0.25, 0.5], rel=1e-5)
