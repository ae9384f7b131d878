"""Each format of transform file maps output points to input points, or is rejected with its cause."""

import pickle
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine
from numpy.testing import assert_allclose, assert_array_equal

from poolcli.errors import PoolError, UsageError
from poolcli.formats.transforms import itk_hdf5
from poolcli.model.boxes import allocate_array, get_box_shape, make_slices
from tests.support import files, transforms
from tests.support.grids import make_affine, make_rotation, save_grid
from tests.support.transforms import (
    COMPOSITE,
    FIELD_AFFINE,
    INPUT_AFFINE,
    INPUT_SHAPE,
    RAS_MATRIX,
    REFERENCE_AFFINE,
    REFERENCE_SHAPE,
    compute_flirt_matrix,
    make_itk_affine,
    make_itk_field,
    map_points,
    open_transform_option,
    save_itk_hdf5,
    save_itk_matlab,
    save_itk_text,
    save_lta,
    save_matrix,
    save_nifti_field,
    save_text,
)

POINTS = np.random.default_rng(0).uniform(-7, 7, (20, 3))
ITK_AFFINE = make_itk_affine(RAS_MATRIX)
FORWARD_MATRIX = np.linalg.inv(RAS_MATRIX)
VOXEL_MATRIX = np.linalg.inv(REFERENCE_AFFINE) @ FORWARD_MATRIX @ INPUT_AFFINE
OTHER_MATRIX = make_rotation(20, 0, -10) @ make_affine(1, (1, 2, -1))
LPS_VECTORS = transforms.make_vectors()

# Each saves RAS_MATRIX, and returns the value of the option.
AFFINE_WRITERS = {
    "ITK text": lambda: save_itk_text("a.tfm", ITK_AFFINE),
    "ANTs text": lambda: save_itk_text("a.txt", ("MatrixOffsetTransformBase_float_3_3", *ITK_AFFINE[1:])),
    "MATLAB double": lambda: save_itk_matlab("a.mat", ITK_AFFINE),
    "MATLAB float": lambda: save_itk_matlab("a.mat", ITK_AFFINE, "<f4"),
    "MATLAB big-endian double": lambda: save_itk_matlab("a.mat", ITK_AFFINE, ">f8"),
    "MATLAB big-endian float": lambda: save_itk_matlab("a.mat", ITK_AFFINE, ">f4"),
    "HDF5": lambda: save_itk_hdf5("a.h5", ITK_AFFINE),
    "HDF5 misspelled": lambda: save_itk_hdf5("a.h5", COMPOSITE, ITK_AFFINE, name_prefix="Tranform", dtype="f4"),
    "LTA RAS": lambda: save_lta("a.lta", FORWARD_MATRIX, 1),
    "LTA voxels": lambda: save_lta("a.lta", VOXEL_MATRIX, 0),
    "FLIRT": lambda: "fsl:" + save_matrix("a.mat", compute_flirt_matrix(RAS_MATRIX)),
    "MRtrix": lambda: "ras:" + save_matrix("a.txt", RAS_MATRIX),
    "MRtrix 3 rows": lambda: "ras:" + save_matrix("a.txt", RAS_MATRIX[:3]),
}


@pytest.fixture(autouse=True)
def _input_and_reference(use_temporary_directory):
    save_grid(INPUT_SHAPE, INPUT_AFFINE, "in.nii")
    save_grid(REFERENCE_SHAPE, REFERENCE_AFFINE, "like.nii")


def assert_affine(transform, matrix, *names, **keywords):
    assert_allclose(map_points(transform, POINTS, *names, **keywords), apply_affine(matrix, POINTS), atol=1e-4)


def assert_rejected(transform, expected_pattern, *names, error_type=PoolError):
    with pytest.raises(error_type, match=expected_pattern):
        map_points(transform, POINTS, *names)


def displace_points(points, signs=(-1, -1, 1)):
    return points + transforms.interpolate_vectors(LPS_VECTORS, FIELD_AFFINE, points) * signs


def replace_text(name, old_text, new_text):
    text = Path(name).read_text()
    assert old_text in text
    return save_text(name, text.replace(old_text, new_text))


@pytest.mark.parametrize("format_name", AFFINE_WRITERS)
def test_affine_in_each_format_maps_output_to_input(format_name):
    assert_affine(AFFINE_WRITERS[format_name](), RAS_MATRIX)


@pytest.mark.parametrize("format_name", AFFINE_WRITERS)
def test_inverse_prefix_with_input_and_reference_exchanged_maps_back(format_name):
    assert_affine("inverse:" + AFFINE_WRITERS[format_name](), FORWARD_MATRIX, "like.nii", "in.nii")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format_name", ["ITK text", "LTA voxels", "FLIRT", "MRtrix"])
def test_text_with_bom_crlf_blanks_and_comments_gives_same_affine(format_name, encoding):
    transform = AFFINE_WRITERS[format_name]()
    path = Path(transform.rpartition(":")[2])
    text = "# command_history: µ\n" + path.read_text().replace(" ", " \t").replace("\n", "  \r\n\r\n")
    path.write_bytes(text.encode(encoding))
    assert_affine(transform, RAS_MATRIX)


def test_matrix_with_hexadecimal_floats_or_commas_gives_same_affine():
    save_text("hex.txt", "\n".join(" ".join(map(float.hex, row)) for row in RAS_MATRIX.tolist()))
    np.savetxt("commas.txt", RAS_MATRIX, delimiter=",")
    assert_affine("ras:hex.txt", RAS_MATRIX)
    assert_affine("ras:commas.txt", RAS_MATRIX)


QUARTER_TURN_VERSOR = [0, 0, np.sqrt(0.5)]


@pytest.mark.parametrize(
    ("class_name", "parameters", "fixed_parameters", "expected_lps_point"),
    [
        ("Identity", [], [], (1, 2, 3)),
        ("Translation", [1, 2, 3], [], (2, 4, 6)),
        ("Scale", [2, 3, 4], [1, 1, 1], (1, 4, 9)),
        ("Euler3D", [np.pi / 2, np.pi / 2, 0, 0, 0, 1], [0, 0, 0], (3, 1, 3)),
        ("Euler3D", [np.pi / 2, np.pi / 2, 0, 0, 0, 1], [0, 0, 0, 1], (2, -3, 0)),
        ("CenteredEuler3D", [0, 0, np.pi / 2, 1, 0, 0, 0, 0, 1], [0, 0, 0], (-1, 0, 4)),
        ("Rigid3D", [0, -1, 0, 1, 0, 0, 0, 0, 1, 0, 0, 1], [1, 0, 0], (-1, 0, 4)),
        ("VersorRigid3D", [*QUARTER_TURN_VERSOR, 0, 0, 1], [1, 0, 0], (-1, 0, 4)),
        ("Versor", [0, 0, 1.000001], [0, 0, 0], (-1, -2, 3)),
        ("Similarity3D", [*QUARTER_TURN_VERSOR, 0, 0, 1, 2], [0, 0, 0], (-4, 2, 7)),
        ("ScaleVersor3D", [*QUARTER_TURN_VERSOR, 0, 0, 0, 2, 1, 1], [0, 0, 0], (-1, 1, 3)),
        ("ScaleSkewVersor3D", [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 2], [0, 0, 0], (3, 2, 7)),
        ("ComposeScaleSkewVersor3D", [*QUARTER_TURN_VERSOR, 0, 0, 0, 2, 1, 1, 1, 0, 0], [0, 0, 0], (-2, 6, 3)),
    ],
)
def test_itk_class_maps_point_by_its_definition(class_name, parameters, fixed_parameters, expected_lps_point):
    save_itk_text("a.tfm", (f"{class_name}Transform_double_3_3", parameters, fixed_parameters))
    assert_allclose(map_points("a.tfm", np.array([[-1, -2, 3]]))[0] * (-1, -1, 1), expected_lps_point, atol=1e-9)


def test_two_dimensional_transform_applies_only_to_one_slice():
    save_itk_text("a.tfm", ("Similarity2DTransform_double_2_2", [2, np.pi / 2, 1, 0], [0, 0]))
    expected_matrix = make_affine(1, (-1, 0, 0)) @ make_rotation(0, 0, 90) @ make_affine((2, 2, 1))
    for shape in [(5, 6), (5, 6, 1)]:
        save_grid(shape, np.eye(4), "plane.nii")
        assert_affine("a.tfm", expected_matrix, "plane.nii", "plane.nii")
    assert_rejected("a.tfm", "2-D transform, but --like has 3 spatial axes")


def test_repeated_option_applies_first_file_to_output_point_first():
    save_itk_text("a.tfm", ITK_AFFINE)
    save_matrix("other.txt", OTHER_MATRIX)
    save_nifti_field("warp.nii.gz", LPS_VECTORS)
    assert_affine([Path("a.tfm"), "ras:other.txt"], OTHER_MATRIX @ RAS_MATRIX)
    assert_allclose(
        map_points(["warp.nii.gz", "a.tfm"], POINTS), apply_affine(RAS_MATRIX, displace_points(POINTS)), atol=1e-4
    )


@pytest.mark.parametrize("save", [save_itk_text, save_itk_hdf5])
def test_composite_applies_last_component_first(save):
    name = save("composite.any", COMPOSITE, ITK_AFFINE, make_itk_affine(OTHER_MATRIX))
    assert_affine(name, RAS_MATRIX @ OTHER_MATRIX)
    assert_affine(f"inverse:{name}", np.linalg.inv(RAS_MATRIX @ OTHER_MATRIX))


def test_consecutive_flirt_matrices_compose_through_an_unnamed_grid():
    save_grid((5, 6, 7), FIELD_AFFINE, "middle.nii")
    save_matrix("in_to_middle.mat", compute_flirt_matrix(RAS_MATRIX, "in.nii", "middle.nii"))
    save_matrix("like_to_middle.mat", compute_flirt_matrix(np.linalg.inv(OTHER_MATRIX), "like.nii", "middle.nii"))
    assert_affine(["fsl:inverse:like_to_middle.mat", "fsl:in_to_middle.mat"], RAS_MATRIX @ OTHER_MATRIX)


def test_flirt_matrix_for_input_in_another_format_gives_same_affine():
    transform = AFFINE_WRITERS["FLIRT"]()
    for name in ("in.mgz", "in.nrrd"):
        assert_affine(transform, RAS_MATRIX, save_grid(INPUT_SHAPE, INPUT_AFFINE, name), "like.nii")


def test_flirt_matrix_with_pixdim_other_than_sform_uses_pixdim():
    image = nibabel.Nifti1Image(np.zeros(INPUT_SHAPE, "u1"), INPUT_AFFINE)
    image.header.set_zooms((1, 1, 1))
    nibabel.save(image, "in.nii")
    assert_affine(AFFINE_WRITERS["FLIRT"](), RAS_MATRIX)


def test_flirt_matrix_with_spacing_option_selects_same_voxels():
    index_scaling = make_affine((2, 1, 1))
    expected_matrix = INPUT_AFFINE @ index_scaling @ np.linalg.inv(INPUT_AFFINE) @ RAS_MATRIX
    assert_affine(AFFINE_WRITERS["FLIRT"](), expected_matrix, spacing="3,2,2.5")


@pytest.mark.parametrize(
    ("options", "signs"),
    [({}, (-1, -1, 1)), ({"dtype": "f8"}, (-1, -1, 1)), ({"dtype": "i2"}, (-1, -1, 1)), ({"intent_code": 1006}, 1)],
)
def test_nifti_field_displaces_by_vectors_in_axes_of_its_intent(options, signs):
    name = save_nifti_field("warp.nii", LPS_VECTORS, **options)
    assert_allclose(map_points(name, POINTS), displace_points(POINTS, signs), atol=1e-4)


FIELD_WRITERS = {
    "NIfTI": lambda: save_nifti_field("warp.nii.gz", LPS_VECTORS),
    "contiguous": lambda: save_itk_hdf5("warp.h5", make_itk_field(LPS_VECTORS), dtype=">f8"),
    "chunked": lambda: save_itk_hdf5(
        "warp.h5", COMPOSITE, make_itk_field(LPS_VECTORS), dtype="f4", chunks=(100,), compression="gzip"
    ),
}


@pytest.mark.parametrize("storage", FIELD_WRITERS)
def test_field_source_reopened_from_pickle_reads_box_of_vectors(storage, monkeypatch):
    monkeypatch.setattr(itk_hdf5, "_MIN_BLOCK_LENGTH", 1)
    name = FIELD_WRITERS[storage]()
    assert_allclose(map_points(name, POINTS), displace_points(POINTS), atol=1e-4)
    with open_transform_option(name) as opened:
        opener = pickle.loads(pickle.dumps(opened.field_sources[0].make_opener()))
    box = (range(2, 7), range(1, 5), range(3, 6), range(3))
    with opener() as source:
        vectors = allocate_array(get_box_shape(box), source.volume.dtype, source.volume.storage_order)
        source.read_box(box, vectors)
    assert_array_equal(vectors, LPS_VECTORS[make_slices(box)])


@pytest.mark.parametrize("storage", FIELD_WRITERS)
def test_inverse_prefix_on_field_is_rejected(storage):
    assert_rejected("inverse:" + FIELD_WRITERS[storage](), "inverts only affines.*InverseWarp")


@pytest.mark.parametrize(
    ("header_fields", "expected_pattern"),
    [
        ({"intent_code": 0}, "intent_code 0, expected 1007"),
        ({"intent_code": 2006}, "FNIRT"),
        ({"intent_name": "NREG_TRANS"}, "NiftyReg"),
        ({"intent_name": "Mapping"}, "SPM"),
    ],
)
def test_field_of_another_tool_is_rejected_by_name(header_fields, expected_pattern):
    assert_rejected(save_nifti_field("warp.nii", LPS_VECTORS, **header_fields), expected_pattern)


def test_nifti_without_shape_of_itk_field_is_rejected():
    assert_rejected(files.save_volume("warp.nii", LPS_VECTORS), "4-D shape 9x8x7x3.*FNIRT or MRtrix.*wb_command")
    assert_rejected("like.nii", "has shape 9x11x8, expected a displacement field")


@pytest.mark.parametrize("name", ["a.txt", "a.mat", "a.tfm"])
def test_matrix_without_prefix_is_rejected_naming_both_prefixes(name):
    assert_rejected(save_matrix(name, RAS_MATRIX), f"{name}: .*fsl:FILE.*ras:FILE")


@pytest.mark.parametrize("format_name", ["ITK text", "MATLAB double", "HDF5", "LTA RAS"])
def test_prefix_on_file_with_own_convention_is_rejected(format_name):
    assert_rejected("fsl:" + AFFINE_WRITERS[format_name](), "fsl: is for a plain text matrix")


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ("", "is empty"),
        ("1 0 0 0\n0 1 0 0\n", "has 2 rows"),
        ("1 0 0 0\n" * 8, "has 8 rows"),
        ("1 0 0\n0 1 0\n0 0 1\n", "has 3 numbers in matrix row 1, expected 4"),
        ("1 0 0 0\n0 1 0 x\n0 0 1 0\n", "has 'x' in matrix row 2"),
        ("1 0 0 0\n0 1 0 nan\n0 0 1 0\n", "has nan in matrix row 2"),
        ("1 0 0 0\n0 1 0 0\n0 0 1 0\n5 0 0 1\n", "has 5 0 0 1 in matrix row 4"),
        (".1 .2 .3 0\n.4 .5 .6 0\n.7 .8 .9 0\n", "singular matrix"),
        ("0 0 0 0\n" * 3, "singular matrix"),
        pytest.param("1 0 0 0\n" * 2**18, "more than 1M", id="oversized"),
        ("MNI Transform File\n", "lta_convert --inmni"),
        ("\1\0\2\0", "binary file"),
    ],
)
def test_invalid_matrix_is_rejected_with_cause(text, expected_pattern):
    assert_rejected("ras:" + save_text("a.txt", text), expected_pattern)


@pytest.mark.parametrize("save", [save_itk_text, save_itk_matlab, save_itk_hdf5])
@pytest.mark.parametrize(
    ("transform", "expected_pattern"),
    [
        (("BSplineTransform_double_3_3", np.arange(2**18), np.ones(18)), "3-D BSplineTransform, expected"),
        (("AffineTransform_double_4_4", np.ones(20), np.ones(4)), "AffineTransform_double_4_4"),
        ((ITK_AFFINE[0], np.ones(12), np.ones(3)), "singular matrix"),
        ((ITK_AFFINE[0], np.ones(9), np.ones(3)), "9 numbers in the Parameters of AffineTransform, expected 12"),
        ((*ITK_AFFINE[:2], []), "0 numbers in the FixedParameters"),
        ((*ITK_AFFINE[:2], [0, np.inf, 0]), "has inf in the FixedParameters"),
        (("VersorTransform_double_3_3", [1, 1, 0], [0, 0, 0]), "versor of norm 1.41"),
    ],
)
def test_invalid_itk_transform_is_rejected_with_cause(save, transform, expected_pattern):
    assert_rejected(save("a.any", transform), expected_pattern)


@pytest.mark.parametrize("save", [save_itk_text, save_itk_hdf5])
def test_itk_file_without_one_complete_transform_is_rejected(save):
    assert_rejected(save("several.any", ITK_AFFINE, ITK_AFFINE), "2 separate transforms")
    assert_rejected(save("empty.any", COMPOSITE), "without its components")
    assert_rejected(save("nested.any", COMPOSITE, COMPOSITE, ITK_AFFINE), "nested")


def test_hdf5_without_valid_transform_is_rejected():
    type_name, parameters, fixed_parameters = make_itk_field(LPS_VECTORS)
    assert_rejected(save_itk_hdf5("short.h5", (type_name, parameters[3:], fixed_parameters)), "shape 9x8x7x3")
    with h5py.File("volume.h5", "w") as file:
        file["data"] = LPS_VECTORS
    assert_rejected("volume.h5", "without the group /TransformGroup")


@pytest.mark.parametrize("format_name", ["MATLAB double", "HDF5", "LTA voxels", "ITK text"])
def test_file_truncated_at_any_length_is_rejected(format_name):
    path = Path(AFFINE_WRITERS[format_name]())
    data = path.read_bytes()
    last_line_start = max(data.rfind(b"cras"), data.rfind(b"FixedParameters"))
    for length in range(0, last_line_start if last_line_start > 0 else len(data), len(data) // 80):
        path.write_bytes(data[:length])
        assert_rejected(path, path.name)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_pattern"),
    [
        ("type      = 0", "type = 14", r"type 14 \(REGISTER_DAT\).*lta_convert"),
        ("nxforms   = 1", "nxforms = 2", "nxforms = 2"),
        ("valid = 1", "valid = 0", "without valid src and dst volume info"),
        ("voxelsize = 1.5", "voxelsize = 0", "singular src volume info"),
    ],
)
def test_unusable_lta_is_rejected_with_cause(old_text, new_text, expected_pattern):
    assert_rejected(replace_text(save_lta("a.lta", VOXEL_MATRIX, 0), old_text, new_text), expected_pattern)


def test_ras_lta_without_valid_grids_maps_output_to_input():
    assert_affine(replace_text(save_lta("a.lta", FORWARD_MATRIX, 1), "valid = 1", "valid = 0"), RAS_MATRIX)


def test_lta_for_opposite_direction_is_rejected_naming_inverse():
    assert_rejected(save_lta("a.lta", FORWARD_MATRIX, 1), "opposite direction; write inverse:", "like.nii", "in.nii")


@pytest.mark.parametrize(
    ("transform", "expected_pattern"),
    [
        ("fsl:ras:a.txt", "prefixes fsl:ras"),
        ("inverse:inverse:a.txt", "at most one inverse:"),
        ("fsl:", "no path"),
        ("[a.mat,1]", "write inverse:FILE"),
        (["fsl:a.mat", "warp.nii", "fsl:b.mat"], "both sides"),
        (np.eye(4), "takes paths of transform files, not ndarray"),
    ],
)
def test_invalid_option_value_is_usage_error(transform, expected_pattern):
    assert_rejected(transform, expected_pattern, error_type=UsageError)
