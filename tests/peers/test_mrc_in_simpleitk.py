"""MRC outputs as SimpleITK reads them."""

import numpy as np
import pytest
import SimpleITK as sitk

import poolcli
from tests.support import files
from tests.support.files import save_mrc

pytestmark = pytest.mark.filterwarnings("ignore:Setting the dtype:DeprecationWarning")  # raised inside mrcfile


@pytest.mark.parametrize("dtype", ["i2", "u2", "f4"])
@pytest.mark.parametrize(("space_group", "factors"), [(1, [2, 2, 2]), (0, [2, 2, 1])])
def test_binned_mrc_matches_bin_shrink(dtype, space_group, factors):
    source = save_mrc(array=files.make_noise((4, 6, 8), dtype), ispg=space_group, origin=(10, -20, 30))
    poolcli.pool_file(source, "out.mrc", "avg", kernel=2)
    expected = sitk.BinShrink(sitk.ReadImage(source, sitk.sitkFloat32), factors)
    actual = sitk.ReadImage("out.mrc")
    np.testing.assert_allclose(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected))
    np.testing.assert_allclose(actual.GetSpacing(), expected.GetSpacing())
    np.testing.assert_allclose(actual.GetOrigin(), expected.GetOrigin())
