"""Behavior common to NRRD and MetaImage: units, sources without orientation, and robustness of the header parsers."""

import random
import re
from pathlib import Path

import h5py
import nibabel
import nrrd
import numpy as np
import pytest
from numpy.testing import assert_allclose

import poolcli
from tests.support import files
from tests.support.itk_files import VOLUME, build_affine, pool_average, read_metadata, save_metaimage, save_nrrd
from tests.support.settings import SEED_COUNT

FURLONG_FIELDS = 'space directions: (1,0,0) (0,2,0) (0,0,3)\nspace units: "furlong" "furlong" "furlong"'


@pytest.mark.parametrize("output", ["out.nii", "out.nrrd", "out.mha", "out.mgz"])
def test_unit_that_is_not_a_length_is_rejected_without_spacing_option(output):
    source = save_nrrd(FURLONG_FIELDS)
    assert read_metadata(source).axes[0].unit == "furlong"
    with pytest.raises(poolcli.PoolError, match=r"furlong.*add spacing"):
        pool_average(source, output)
    pool_average(source, output, spacing="3mm")
    assert_allclose([axis.spacing_mm for axis in read_metadata(output).axes], [6, 6, 6])


def test_unit_of_pixels_after_pooling_is_not_a_length():
    source = save_nrrd(FURLONG_FIELDS.replace("furlong", "pixel"))
    assert [axis.unit for axis in read_metadata(pool_average(source)).axes] == [None] * 3


@pytest.mark.parametrize("output", ["out.nrrd", "out.mha"])
def test_unit_of_an_itk_source_is_kept_in_the_output(output):
    source = save_metaimage("ElementSpacing = 1 2 3\nDistanceUnits = um")
    axes = read_metadata(pool_average(source, output)).axes
    assert [(axis.spacing, axis.unit) for axis in axes] == [(2, "um"), (4, "um"), (6, "um")]


def save_unoriented_hdf5():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("volume", data=VOLUME).attrs["element_size_um"] = [1000, 2000, 3000]
    return "in.h5"


def test_source_without_orientation_is_written_along_the_lps_axes():
    header = nrrd.read_header(pool_average(save_unoriented_hdf5()))
    assert_allclose(header["space directions"], np.diag([2, 4, 6]))
    assert_allclose(header["space origin"], [0.5, 1, 1.5])


def test_source_without_spacing_is_written_in_its_own_voxel_coordinates():
    header = nrrd.read_header(pool_average(files.save_volume("c.npy", VOLUME)))
    assert_allclose(header["space directions"], np.diag([2, 2, 2]))
    assert_allclose(header["space origin"], [0.5, 0.5, 0.5])
    assert read_metadata("out.nrrd").axes[0].spacing_mm is None


@pytest.mark.parametrize("output", ["out.nrrd", "out.mha"])
def test_output_of_source_without_orientation_is_read_without_one(output):
    volume = read_metadata(pool_average(save_unoriented_hdf5(), output))
    assert volume.affine is None
    assert_allclose([(axis.spacing_mm, axis.origin) for axis in volume.axes], [(2, 0.5), (4, 1), (6, 1.5)])


def test_unoriented_key_in_a_rotated_file_is_ignored():
    source = save_nrrd("space directions: (0,1,0) (1,0,0) (0,0,1)\npoolcli_unoriented:=mm mm mm")
    assert read_metadata(source).affine is not None


def test_nrrd_with_only_spacings_is_lps_in_nifti():
    output = pool_average(save_nrrd("spacings: 1 2 3"), "out.nii")
    assert_allclose(nibabel.load(output).affine, build_affine((-2, -4, 6), (-0.5, -1, 1.5)))


FUZZ_NRRD_FIELDS = [
    "space: RAS\nspace directions: none (1,0,0) (0,2,0) (0,1,3)\nspace origin: (1,2,3)\n"
    'kinds: list domain domain domain\nspace units: "um" "um" "um"\nmeasurement frame: (1,0,0) (0,1,0) (0,0,1)\n'
    "DWMRI_b-value:=1000\nDWMRI_gradient_0000:=1 0 0\nDWMRI_NEX_0000:=2\nDWMRI_gradient_0002:=0 0.5 0",
    'spacings: nan 1 2 3\naxis mins: 0 0 0 0\naxis maxs: 9 9 9 9\ncenterings: cell node cell cell\nlabels: "t" "" "" ""'
    '\nunits: "s" "cm" "mm" "mm"\nline skip: 0\nbyte skip: 0\npoolcli_unoriented:=mm none mm',
    "space dimension: 4\nspace directions: (0,0,0,1) (1,0,0,0) (0,1,0,0) (0,0,1,0)\nspace origin: (1,2,3,4)\n"
    "Segment0_Name:=a\nSegment0_LabelValue:=1\nSegment0_Layer:=1",
]
FUZZ_METAIMAGE_FIELDS = (
    "ElementSpacing = 1 2 3 4\nOffset = 1 2 3 4\nTransformMatrix = 0 1 0 0 1 0 0 0 0 0 1 0 0 0 0 1\nHeaderSize = 0\n"
    "DistanceUnits = um\nCompressedData = False\nBinaryData = True\nElementNumberOfChannels = 1\n"
    "ElementToIntensityFunctionSlope = 2"
)
FUZZ_TOKENS = [
    *(b"", b"0", b"-1", b"1", b"2", b"0.5", b"nan", b"inf", b"1e308", b"1e90", b"1e-320", b"9" * 30, b"none", b"True"),
    *(b"(", b")", b'"', b"\n", b"\0", b"\xff", b"1 1", b"1,1", b"time", b"list", b"gzip", b"bz2", b"hex", b"ascii"),
]


def mutate_header(name, voxel_byte_count, rng):
    content = Path(name).read_bytes()
    lines = content[:-voxel_byte_count].splitlines(keepends=True)
    for _ in range(rng.choice([1, 1, 2, 4])):
        index = rng.randrange(len(lines))
        tokens = list(re.finditer(rb"[\w.]+", lines[index]))
        if tokens and rng.random() < 0.8:
            start, stop = rng.choice(tokens).span()
            lines[index] = lines[index][:start] + rng.choice(FUZZ_TOKENS) + lines[index][stop:]
        else:
            lines[index] = b""
    Path(name).write_bytes(b"".join(lines) + content[-voxel_byte_count:])


@pytest.mark.filterwarnings("error")
def test_header_with_mutated_tokens_gives_readable_output_or_pool_error():
    array = files.make_noise((3, 4, 4, 4))
    outcomes = set()
    for seed in range(SEED_COUNT or 150):
        rng = random.Random(seed)
        is_nrrd = rng.random() < 0.75
        source = (
            save_nrrd(rng.choice(FUZZ_NRRD_FIELDS), array) if is_nrrd else save_metaimage(FUZZ_METAIMAGE_FIELDS, array)
        )
        mutate_header(source, array.nbytes, rng)
        output = rng.choice(["out.nrrd", "out.mha"])
        try:
            poolcli.convert_file(source, output, force=True, select=rng.choice(["0=1:3", "2=0", "1=:"]))
        except poolcli.PoolError as error:
            assert not re.search("internal|cannot (read|write) it", str(error)), seed
            assert len(str(error)) < 500, seed
            outcomes.add("rejected")
        else:
            outcomes.add(read_metadata(output).format_name)
    assert outcomes == {"nrrd", "metaimage", "rejected"}


@pytest.mark.parametrize("signs", [(-1, -1, 1), (1, 1, 1)], ids=["drawn in Slicer", "converted from the source"])
def test_mask_with_affine_matches_an_output_without_orientation(signs):
    image = pool_average(save_unoriented_hdf5())
    labels = files.make_noise((3, 4, 5)) % 2
    affine = build_affine(np.multiply(signs, (2, 4, 6)), np.multiply(signs, (0.5, 1, 1.5)))
    table = poolcli.stats(image, by=files.save_volume("labels.nii", labels, affine=affine))
    assert_allclose(table["mean"][-1], files.load_volume(image)[labels == 1].mean(), rtol=1e-6)
