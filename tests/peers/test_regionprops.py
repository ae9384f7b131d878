"""Object tables against scikit-image's regionprops."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import regionprops

import poolcli


@pytest.mark.parametrize("shape", [(200, 310), (40, 53, 67)])
@pytest.mark.parametrize("tile", [None, 16])
def test_object_table_of_connected_components_matches_regionprops(shape, tile):
    image = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(shape), 2)
    labels, _ = ndimage.label(image > image.std())
    columns = poolcli.stats(image, by=labels, stats="voxels,bbox,centroid,mean", tile=tile)
    expected = [
        [region.label, region.num_pixels, *region.bbox, *region.centroid, region.intensity_mean]
        for region in regionprops(labels, image)
    ]
    np.testing.assert_allclose(np.column_stack(list(columns.values())), expected, rtol=1e-12)
