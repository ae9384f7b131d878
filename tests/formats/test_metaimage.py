"""MetaImage: syntax, geometry and intensity scaling."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import poolcli
from tests.support import files
from tests.support.itk_files import (
    VOLUME,
    VOXEL_BYTES,
    build_affine,
    pool_average,
    read_lps_affine,
    read_metadata,
    save_metaimage,
)

CYCLIC = "0 1 0 0 0 1 1 0 0"
CYCLIC_ROWS = np.array(CYCLIC.split(), float).reshape(3, 3)
DEFLATED = zlib.compress(VOXEL_BYTES)


@pytest.mark.parametrize(
    ("fields", "steps", "origin"),
    [
        (f"ElementSpacing = 1 2 3\nOffset = 7 8 9\nRotation = {CYCLIC}", CYCLIC_ROWS * [[1], [2], [3]], (7, 8, 9)),
        (f"TransformMatrix = {CYCLIC}\nCenterOfRotation = 5 5 5", CYCLIC_ROWS, (0, 0, 0)),
        ("# a comment\n\nElementSpacing:\t1 2 3\r\nComment = a: b", (1, 2, 3), (0, 0, 0)),
        ("ElementSize = 4 4 4\nElementSpacing = 1 2 3\nAnatomicalOrientation = LPS", (1, 2, 3), (0, 0, 0)),
        ("ElementSize = 4 5 6\nTransformMatrix = 0 0 0 0 0 0 0 0 0", (4, 5, 6), (0, 0, 0)),
        ("ElementSpacing = 1 2 3\nPosition = 1 1 1\nDistanceUnits = cm", (10, 20, 30), (10, 10, 10)),
        ("ImagePosition = 4 4 4\nOffset = 1 1 1\nDistanceUnits = ?", (1, 1, 1), (4, 4, 4)),
        (f"FileFormatVersion = 1\nElementOrigin = 1 2 3\nElementDirection = {CYCLIC}", CYCLIC_ROWS, (1, 2, 3)),
    ],
)
def test_geometry_fields_under_any_synonym_give_the_affine(fields, steps, origin):
    assert_allclose(read_lps_affine(save_metaimage(fields)), build_affine(steps, origin))


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ("ElementByteOrderMSB = True\nHeaderSize = -1", b"junk" + VOLUME.astype(">i2").tobytes("F")),
        ("BinaryDataByteOrderMSB = False\nElementByteOrderMSB = True\nHeaderSize = 4", b"junk" + VOXEL_BYTES),
        (f"CompressedData = True\nCompressedDataSize = {len(DEFLATED)}\nHeaderSize = -1", b"junk" + DEFLATED),
        ("BinaryData = False", " ".join(map(str, VOLUME.ravel("F"))).encode()),
    ],
    ids=["big-endian at the end", "precedence of byte order", "compressed at the end", "text"],
)
def test_detached_data_in_each_layout_gives_the_voxels(fields, data):
    header = f"NDims = 3\nDimSize = 6 8 10\nElementType = MET_SHORT\n{fields}\nElementDataFile = in.raw"
    Path("in.mhd").write_text(header)
    Path("in.raw").write_bytes(data)
    assert_array_equal(files.read_with_poolcli("in.mhd"), VOLUME)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("FileFormatVersion = 2", "FileFormatVersion"),
        ("NDims = 2", "DimSize"),
        ("DimSize = 6 8 9.5", "DimSize"),
        ("ElementSpacing = 1,2,3", "ElementSpacing"),
        ("Offset = 1 nan 3", "Offset"),
        ("TransformMatrix = 1 0 0 1 0 0 0 0 1", "coplanar"),
        ("Offset = 1 1 1\nElementOrigin = 2 2 2", "ElementOrigin"),
        ("BinaryDataByteOrderMSB = yes", "True or False"),
        ("ElementToIntensityFunctionSlope = 0", "Slope"),
        ("ElementType = MET_FLOAT_MATRIX", "MET_FLOAT_MATRIX"),
        ("ObjectType = Tube", "Tube"),
        ("HeaderSize = -2", "HeaderSize"),
        ("ElementSpacing 1 2 3", "line 4"),
    ],
)
def test_field_with_unknown_or_inconsistent_value_is_rejected(fields, message):
    with pytest.raises(poolcli.PoolError, match=message):
        read_metadata(save_metaimage(fields))


@pytest.mark.parametrize("output", ["out.mha", "out.nrrd"])
def test_intensity_function_in_any_output_gives_real_values(output):
    source = save_metaimage("ElementToIntensityFunctionSlope = 0.5\nElementToIntensityFunctionOffset = -1024")
    poolcli.pool_file(source, output, "max", kernel=2)
    assert_allclose(files.read_with_poolcli(output), files.split_into_windows(VOLUME, 2).max(-1) * 0.5 - 1024)


def test_spacing_of_zero_on_a_single_slice_is_unknown():
    volume = read_metadata(save_metaimage("ElementSpacing = 2 3 0", VOLUME[..., :1]))
    assert [axis.spacing for axis in volume.axes] == [2, 3, None]


def test_time_axis_after_pooling_keeps_spacing_and_origin():
    source = save_metaimage("ElementSpacing = 1 1 1 2.5\nOffset = 0 0 0 7", np.stack([VOLUME] * 2, -1))
    time = read_metadata(pool_average(source, "out.mha")).axes[3]
    assert (time.name, time.spacing, time.origin) == ("t", 2.5, 7)


def test_matrix_that_mixes_space_and_time_is_rejected():
    source = save_metaimage("TransformMatrix = 1 0 0 0 0 1 0 0 0 0 0 1 0 0 1 0", np.stack([VOLUME] * 2, -1))
    with pytest.raises(poolcli.PoolError, match="mixes"):
        read_metadata(source)
