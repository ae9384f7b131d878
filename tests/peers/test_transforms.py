"""Transform files against SimpleITK and MRtrix. Needs the `peers` extra: make peers."""

import shutil
import subprocess

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine
from numpy.testing import assert_allclose

from tests.support import files, transforms
from tests.support.commands import run_cli
from tests.support.grids import make_affine, make_rotation, save_grid
from tests.support.itk_files import save_nrrd
from tests.support.transforms import FLIP_XY, INPUT_AFFINE, RAS_MATRIX, REFERENCE_AFFINE, map_points

requires_mrtrix = pytest.mark.skipif(not shutil.which("transformconvert"), reason="needs MRtrix3")

# The counts of parameters and of fixed parameters.
PARAMETER_COUNTS = {
    2: {
        "Rigid2D": (3, 2),
        "Euler2D": (3, 2),
        "Similarity2D": (4, 2),
        "CenteredRigid2D": (5, 0),
        "CenteredSimilarity2D": (6, 0),
    },
    3: {
        "ScaleLogarithmic": (3, 3),
        "ScalableAffine": (12, 3),
        "FixedCenterOfRotationAffine": (12, 3),
        "Euler3D": (6, 3),
        "CenteredEuler3D": (9, 3),
        "QuaternionRigid": (7, 3),
        "Versor": (3, 3),
        "VersorRigid3D": (6, 3),
        "Similarity3D": (7, 3),
        "ScaleVersor3D": (9, 3),
        "ScaleSkewVersor3D": (15, 3),
        "ComposeScaleSkewVersor3D": (12, 3),
    },
}
LINEAR_CLASSES = [
    (f"{name}Transform", dimension, *counts)
    for dimension in (2, 3)
    for name, counts in {
        "Identity": (0, 0),
        "Translation": (dimension, 0),
        "Scale": (dimension, dimension),
        "Affine": (dimension * (dimension + 1), dimension),
        "CenteredAffine": (dimension * (dimension + 2), dimension),
        **PARAMETER_COUNTS[dimension],
    }.items()
]


@pytest.fixture(autouse=True)
def _input_and_reference(use_temporary_directory):
    files.save_volume("in.nii", files.make_noise(transforms.INPUT_SHAPE, "f4"), affine=INPUT_AFFINE)
    save_grid(transforms.REFERENCE_SHAPE, REFERENCE_AFFINE, "like.nii")
    save_grid((9, 8), make_affine((-2, -3, 1)), "plane.nii")


def run_mrtrix(command):
    subprocess.run([*command.split(), "-quiet"], check=True)


def assert_same_points(transform, itk_transform):
    """Assert that the option `transform` maps random points as `itk_transform` does."""
    dimension = itk_transform.GetDimension()
    lps_points = np.zeros((20, 3))
    lps_points[:, :dimension] = np.random.default_rng(0).uniform(-6, 6, (20, dimension))
    names = ["plane.nii"] * 2 if dimension == 2 else []
    actual = apply_affine(FLIP_XY, map_points(transform, apply_affine(FLIP_XY, lps_points), *names))
    expected = [itk_transform.TransformPoint(point[:dimension]) for point in lps_points]
    assert_allclose(actual[:, :dimension], expected, atol=1e-5)


def make_field_image(dimension=3, seed=0):
    """Return an oblique, anisotropic image of random vectors that is centered on the origin."""
    rng = np.random.default_rng(seed)
    size = np.array(transforms.FIELD_SHAPE[:dimension])
    image = sitk.GetImageFromArray(rng.uniform(-2, 2, (*size[::-1], dimension)), isVector=True)
    direction = np.linalg.qr(rng.normal(size=(dimension, dimension)))[0]
    spacing = np.array([6.0, 7, 8][:dimension])
    image.SetDirection(direction.ravel())
    image.SetSpacing(spacing)
    image.SetOrigin(-direction @ (spacing * (size - 1) / 2))
    return image


def make_itk_affine():
    return sitk.ReadTransform(transforms.save_itk_text("affine.tfm", transforms.make_itk_affine(RAS_MATRIX)))


def read_field_transform(name):
    return sitk.DisplacementFieldTransform(sitk.ReadImage(name, sitk.sitkVectorFloat64))


@pytest.mark.parametrize(("class_name", "dimension", "parameter_count", "fixed_count"), LINEAR_CLASSES)
def test_linear_class_in_each_format_maps_points_as_itk_does(class_name, dimension, parameter_count, fixed_count):
    rng = np.random.default_rng(parameter_count)
    type_name = f"{class_name}_double_{dimension}_{dimension}"
    stored = type_name, rng.uniform(0.1, 0.5, parameter_count), rng.uniform(-9, 9, fixed_count)
    # The public ReadTransform downcasts its result, which fails for the classes that SimpleITK does not wrap.
    itk_transform = sitk._SimpleITK.ReadTransform(transforms.save_itk_text("by_hand.tfm", stored))
    assert_same_points("by_hand.tfm", itk_transform)
    # SimpleITK wraps some classes in a composite, whose components ITK omits from a .mat.
    is_wrapped = itk_transform.GetTransformEnum() == sitk.sitkComposite
    for name in ["itk.tfm", "itk.txt", "itk.h5"] + ["itk.mat"] * (not is_wrapped):
        sitk.WriteTransform(itk_transform, name)
        assert_same_points(name, itk_transform)


@pytest.mark.parametrize("name", ["euler.tfm", "euler.mat", "euler.h5"])
@pytest.mark.parametrize("is_zyx", [False, True])
def test_euler_transform_with_either_order_maps_points_as_itk_does(name, is_zyx):
    itk_transform = sitk.Euler3DTransform((4, -5, 6), 0.3, -0.4, 0.5, (1, 2, 3))
    itk_transform.SetComputeZYX(is_zyx)
    sitk.WriteTransform(itk_transform, name)
    assert_same_points(name, itk_transform)
    assert_same_points(f"inverse:{name}", itk_transform.GetInverse())


@pytest.mark.parametrize("name", ["composite.tfm", "composite.h5"])
def test_linear_composite_and_its_inverse_map_points_as_itk_does(name):
    composite = sitk.CompositeTransform([make_itk_affine(), sitk.Euler3DTransform((4, 5, 6), 0.3, 0.4, 0.5, (1, 2, 3))])
    sitk.WriteTransform(composite, name)
    assert_same_points(name, composite)
    assert_same_points(f"inverse:{name}", composite.GetInverse())


@pytest.mark.parametrize("dimension", [2, 3])
def test_composite_with_two_fields_maps_points_as_itk_does(dimension):
    fields = [sitk.DisplacementFieldTransform(make_field_image(dimension, seed)) for seed in range(2)]
    affine = make_itk_affine() if dimension == 3 else sitk.Euler2DTransform((1, 2), 0.3, (2, -1))
    composite = sitk.CompositeTransform([fields[0], affine, fields[1]])
    sitk.WriteTransform(composite, "composite.h5")
    assert_same_points("composite.h5", composite)


# ITK's conversion from RAS assumes three components, so it is no reference for 1006 in 2-D.
@pytest.mark.parametrize(("dimension", "intent_code"), [(2, 1007), (3, 1006), (3, 1007)])
def test_nifti_field_with_either_intent_maps_points_as_itk_does(dimension, intent_code):
    sitk.WriteImage(make_field_image(dimension), "itk.nii")
    image = nibabel.load("itk.nii")
    image.header["intent_code"] = intent_code
    nibabel.save(image, "warp.nii.gz")
    assert_same_points("warp.nii.gz", read_field_transform("warp.nii.gz"))


@pytest.mark.parametrize(("qform_code", "sform_code"), [(0, 2), (1, 0), (1, 1), (1, 2), (2, 1), (2, 4)])
def test_nifti_field_with_different_qform_and_sform_maps_points_as_itk_does(qform_code, sform_code):
    image = nibabel.load(transforms.save_nifti_field("both.nii", transforms.make_vectors()))
    image.set_qform(make_affine(1, (2, -1, 3)) @ transforms.FIELD_AFFINE, qform_code)
    image.set_sform(transforms.FIELD_AFFINE, sform_code)
    nibabel.save(image, "warp.nii")
    assert_same_points("warp.nii", read_field_transform("warp.nii"))


@requires_mrtrix
@pytest.mark.parametrize("input_sign", [1, -1])
@pytest.mark.parametrize("reference_sign", [1, -1])
def test_flirt_matrix_with_any_handedness_maps_points_as_mrtrix_does(input_sign, reference_sign):
    permutation = np.eye(4)[[2, 0, 1, 3]]
    save_grid(transforms.INPUT_SHAPE, permutation @ INPUT_AFFINE @ make_affine((1, input_sign, 1)), "in.nii")
    save_grid(transforms.REFERENCE_SHAPE, REFERENCE_AFFINE @ make_affine((reference_sign, 1, 1)), "like.nii")
    transforms.save_matrix("flirt.mat", RAS_MATRIX)
    run_mrtrix("transformconvert flirt.mat in.nii like.nii flirt_import mrtrix.txt")
    points = np.random.default_rng(0).uniform(-20, 20, (20, 3))
    assert_allclose(map_points("fsl:flirt.mat", points), map_points("ras:mrtrix.txt", points), atol=1e-4)


@requires_mrtrix
def test_itk_affine_imported_by_mrtrix_maps_points_as_itk_does():
    itk_transform = make_itk_affine()
    run_mrtrix("transformconvert affine.tfm itk_import mrtrix.txt")
    assert_same_points("ras:mrtrix.txt", itk_transform)


ITK_INTERPOLATORS = {"nearest": sitk.sitkNearestNeighbor, "linear": sitk.sitkLinear, "cubic": sitk.sitkBSpline}


def save_transforms(kind):
    """Save transform files of one `kind`. Return the values of --transform, and the equivalent ITK transform."""
    affine = make_itk_affine()
    if kind in ("affine.tfm", "affine.mat", "affine.h5"):
        sitk.WriteTransform(affine, kind)
        return [kind], affine
    if kind == "inverse":
        return ["inverse:affine.tfm"], affine.GetInverse()
    if kind == "ras":
        return ["ras:" + transforms.save_matrix("matrix.txt", RAS_MATRIX)], affine
    if kind == "fsl":
        return ["fsl:" + transforms.save_matrix("flirt.mat", transforms.compute_flirt_matrix(RAS_MATRIX))], affine
    if kind == "lta":
        return [transforms.save_lta("affine.lta", np.linalg.inv(RAS_MATRIX), 1)], affine
    field_image = make_field_image()
    if kind == "small field":  # part of the output lies outside it
        field_image = field_image[3:6, 2:6, 2:5]
    sitk.WriteImage(field_image, "warp.nii.gz")
    field = read_field_transform("warp.nii.gz")
    if kind == "composite.h5":
        composite = sitk.CompositeTransform([affine, field])
        sitk.WriteTransform(composite, kind)
        return [kind], composite
    names = {
        "field, affine": ["warp.nii.gz", "affine.tfm"],
        "affine, field": ["affine.tfm", "warp.nii.gz"],
        "field, affine, field": ["warp.nii.gz", "affine.tfm", "warp.nii.gz"],
    }.get(kind, ["warp.nii.gz"])
    # antsApplyTransforms adds its -t options to a composite from the last to the first.
    return names, sitk.CompositeTransform([affine if name == "affine.tfm" else field for name in reversed(names)])


def run_with_transforms(command, values, output="out.nii"):
    """Run `command` with each of `values` as --transform, and return the output as ITK reads it."""
    run_cli(command, "-o", output, *(f"--transform {value}" for value in values))
    return sitk.GetArrayFromImage(sitk.ReadImage(output))


def resample_with_itk(itk_transform, interpolation="linear", input_name="in.nii", reference_name="like.nii"):
    images = map(sitk.ReadImage, (input_name, reference_name))
    return sitk.GetArrayFromImage(sitk.Resample(*images, itk_transform, ITK_INTERPOLATORS[interpolation]))


def assert_same_voxels(actual, expected):
    assert np.count_nonzero(expected) > expected.size / 3
    assert_allclose(actual, expected, atol=5e-3)


AFFINE_KINDS = ["affine.tfm", "affine.mat", "affine.h5", "inverse", "ras", "fsl", "lta"]
FIELD_KINDS = ["field", "small field", "composite.h5", "field, affine", "affine, field", "field, affine, field"]


@pytest.mark.parametrize("interpolation", ITK_INTERPOLATORS)
@pytest.mark.parametrize("kind", AFFINE_KINDS + FIELD_KINDS)
def test_resample_through_each_kind_of_transform_matches_simpleitk(kind, interpolation):
    values, itk_transform = save_transforms(kind)
    actual = run_with_transforms(f"resample in.nii --like like.nii --interpolation {interpolation}", values)
    assert_same_voxels(actual, resample_with_itk(itk_transform, interpolation))


@pytest.mark.parametrize("option", ["--orient LIP", "--orient SAR --select x=1:,z=:9", "--crop-to region.nii"])
@pytest.mark.parametrize("kind", ["fsl", "lta", "composite.h5"])
def test_resample_with_input_options_refers_transform_to_stored_file(kind, option):
    values, itk_transform = save_transforms(kind)
    region = np.zeros(transforms.INPUT_SHAPE, "u1")
    region[2:, 1:, :9] = 1
    files.save_volume("region.nii", region, affine=INPUT_AFFINE)
    run_cli(f"convert in.nii {option} -o selected.nii")
    actual = run_with_transforms(f"resample in.nii {option} --like like.nii --interpolation linear", values)
    assert_same_voxels(actual, resample_with_itk(itk_transform, input_name="selected.nii"))


@pytest.mark.parametrize("sform_code", [1, 2])
def test_resample_of_files_with_different_qform_and_sform_matches_simpleitk(sform_code):
    for name in ("in.nii", "like.nii"):
        image = nibabel.load(name, mmap=False)
        image.set_sform(image.affine, sform_code)
        image.set_qform(make_rotation(5, 0, 9) @ image.affine, 1)
        nibabel.save(image, f"both_{name}")
    values, itk_transform = save_transforms("field, affine")
    actual = run_with_transforms("resample both_in.nii --like both_like.nii --interpolation linear", values)
    assert_same_voxels(actual, resample_with_itk(itk_transform, "linear", "both_in.nii", "both_like.nii"))


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize("reference_angle", [0, 0.4, 3])
@pytest.mark.parametrize("has_field", [False, True])
def test_resample_in_two_dimensions_matches_simpleitk(suffix, reference_angle, has_field):
    for stem, shape, angle in [("in2", (12, 14), 0), ("like2", (11, 9), reference_angle)]:
        image = sitk.GetImageFromArray(files.make_noise(shape, "f4"))
        direction = make_rotation(0, 0, np.degrees(angle))[:2, :2]
        image.SetSpacing((1.5, 2))
        image.SetDirection(direction.ravel())
        image.SetOrigin(direction @ (-8, -10))
        sitk.WriteImage(image, stem + suffix)
    components = [sitk.Euler2DTransform((1, 2), 0.3, (2, -1)), sitk.DisplacementFieldTransform(make_field_image(2))]
    composite = sitk.CompositeTransform(components[: 1 + has_field])
    sitk.WriteTransform(composite, "composite.h5")
    actual = run_with_transforms(f"resample in2{suffix} --like like2{suffix} --interpolation linear", ["composite.h5"])
    assert_same_voxels(actual, resample_with_itk(composite, "linear", f"in2{suffix}", f"like2{suffix}"))


def test_resample_of_files_without_orientation_matches_simpleitk():
    for name, shape in [("plain_in.nrrd", (14, 12, 10)), ("plain_like.nrrd", (9, 11, 8))]:
        fields = "spacings: 1.5 2 2.5\naxis mins: -8 -9 -10\ncenterings: node node node"
        save_nrrd(fields, files.make_noise(shape), name)
    sitk.WriteImage(sitk.ReadImage("plain_in.nrrd", sitk.sitkFloat32), "float_in.nii")
    values, itk_transform = save_transforms("field, affine")
    command = "resample plain_in.nrrd --like plain_like.nrrd --interpolation linear --dtype float32"
    actual = run_with_transforms(command, values, "out.nrrd")
    assert_same_voxels(actual, resample_with_itk(itk_transform, "linear", "float_in.nii", "plain_like.nrrd"))


@pytest.mark.parametrize("kind", AFFINE_KINDS)
def test_fraction_through_affine_matches_supersampling_by_simpleitk(kind):
    labels = np.zeros(transforms.INPUT_SHAPE, "u1")
    labels[3:9, 2:8, 3:8] = 3
    files.save_volume("labels.nii", labels, affine=INPUT_AFFINE)
    factor = 12
    subdivision = make_affine(1 / factor, [0.5 / factor - 0.5] * 3)
    save_grid(np.multiply(transforms.REFERENCE_SHAPE, factor), REFERENCE_AFFINE @ subdivision, "fine.nii")
    values, itk_transform = save_transforms(kind)
    actual = run_with_transforms("fraction labels.nii --labels 3 --like like.nii", values)
    is_match = resample_with_itk(itk_transform, "nearest", "labels.nii", "fine.nii") == 3
    expected = files.split_into_windows(is_match, factor).mean(axis=-1)
    assert expected.max() == 1
    assert_allclose(actual, expected, atol=0.08)


@requires_mrtrix
@pytest.mark.parametrize("interpolation", ["nearest", "linear"])
def test_resample_through_ras_matrix_matches_mrtransform(interpolation):
    (value,), _ = save_transforms("ras")
    run_cli(f"resample in.nii --like like.nii --transform {value} --interpolation {interpolation} -o out.nii")
    options = f"-template like.nii -strides like.nii -interp {interpolation} -oversample 1"
    run_mrtrix(f"mrtransform in.nii -linear matrix.txt {options} mrtrix.nii")
    assert_same_voxels(files.load_volume("out.nii"), files.load_volume("mrtrix.nii"))


@requires_mrtrix
def test_gradients_under_rigid_transform_match_mrtransform():
    files.save_volume("dwi.nii", files.make_noise((*transforms.INPUT_SHAPE, 3), "f4"), affine=INPUT_AFFINE)
    np.savetxt("dwi.bvec", [[1, 0, 0.6], [0, 1, 0], [0, 0, 0.8]])
    np.savetxt("dwi.bval", [[1000, 1000, 1000]])
    transforms.save_matrix("matrix.txt", make_rotation(15, -10, 25))
    run_cli("resample dwi.nii --like like.nii --transform ras:matrix.txt --sidecars -o out.nii")
    run_mrtrix("mrtransform dwi.nii -fslgrad dwi.bvec dwi.bval -linear matrix.txt -template like.nii mrtrix.mif")
    run_mrtrix("mrinfo mrtrix.mif -export_grad_mrtrix expected.txt")
    run_mrtrix("mrinfo out.nii -fslgrad out.bvec out.bval -export_grad_mrtrix actual.txt")
    assert_allclose(np.loadtxt("actual.txt"), np.loadtxt("expected.txt"), rtol=1e-5, atol=1e-5)
