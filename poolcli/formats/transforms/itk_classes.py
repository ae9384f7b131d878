"""The linear transform classes of ITK: the layout of each one's parameters, and the affine that they define."""

import re
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.metadata.affines import LPS_TO_RAS
from poolcli.formats.transforms.matrices import validate_invertible, validate_numbers
from poolcli.model.boxes import Array

COMPOSITE_CLASS = "CompositeTransform"
# The subclasses differ only in how a registration updates the field.
FIELD_CLASSES = (
    "DisplacementFieldTransform",
    "GaussianSmoothingOnUpdateDisplacementFieldTransform",
    "BSplineSmoothingOnUpdateDisplacementFieldTransform",
)
_TYPE_NAME = re.compile(r"(?P<name>\w+?)_(?:double|float)_(?P<dimension>\d)_(?P=dimension)")
_MAX_QUOTED_LENGTH = 80
_VERSOR_NORM_TOLERANCE = 1e-4  # a half turn has norm 1, which rounding may exceed


class TransformType(NamedTuple):
    """The class of a stored transform, and the number of spatial dimensions."""

    class_name: str
    dimension: int

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a type name such as AffineTransform_double_3_3."""
        match = _TYPE_NAME.fullmatch(text.strip())
        if not match or match["dimension"] not in "23":
            raise PoolError(
                f"has the transform type {text.strip()[:_MAX_QUOTED_LENGTH]!r}, "
                "expected a 2-D or 3-D one such as AffineTransform_double_3_3"
            )
        return cls(match["name"], int(match["dimension"]))


def _make_axis_rotation(axis: int, angle: float) -> Array:
    """Return the 3x3 right-handed rotation by `angle` radians about `axis`."""
    plane = [(axis + 1) % 3, (axis + 2) % 3]
    rotation = np.eye(3)
    rotation[np.ix_(plane, plane)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    return rotation


def _make_euler_rotation(angles: Array, is_zyx: bool) -> Array:
    about_x, about_y, about_z = (_make_axis_rotation(axis, angle) for axis, angle in enumerate(angles))
    rotation: Array = about_z @ about_y @ about_x if is_zyx else about_z @ about_x @ about_y
    return rotation


def _make_quaternion_matrix(vector: Array, scalar: float) -> Array:
    """Return the rotation of the quaternion with the parts `vector` and `scalar`, times its squared norm."""
    cross_product_matrix = np.cross(np.eye(3), vector)
    matrix: Array = (scalar**2 - vector @ vector) * np.eye(3) + 2 * np.outer(vector, vector)
    return matrix + 2 * scalar * cross_product_matrix


def _make_versor_rotation(parameters: Array) -> Array:
    """Return the rotation of the unit quaternion whose vector part is the first 3 of `parameters`."""
    vector = parameters[:3]
    norm = float(np.linalg.norm(vector))
    if norm > 1 + _VERSOR_NORM_TOLERANCE:
        raise PoolError(f"has a versor of norm {norm:.6g}, expected at most 1; export the transform again")
    return _make_quaternion_matrix(vector / max(norm, 1), np.sqrt(max(1 - norm**2, 0)))


def _make_scale_skew_matrix(parameters: Array) -> Array:
    """Return the matrix of ScaleVersor3D or ScaleSkewVersor3D, which add their scale and skew to the rotation."""
    matrix: Array = _make_versor_rotation(parameters) + np.diag(parameters[6:9] - 1)
    if len(parameters) > 9:
        matrix[~np.eye(3, dtype=bool)] += parameters[9:]
    return matrix


def _make_composed_matrix(parameters: Array) -> Array:
    """Return the matrix of ComposeScaleSkewVersor3D: the product of a rotation, a scale and an upper skew."""
    skew = np.eye(3)
    skew[np.triu_indices(3, 1)] = parameters[9:]
    matrix: Array = _make_versor_rotation(parameters) @ np.diag(parameters[6:9]) @ skew
    return matrix


class _LinearClass(NamedTuple):
    """The parameters of a class whose transform is `matrix @ (point - center) + center + translation`."""

    parameter_count: int
    make_matrix: Callable[[Array], Array] | None  # from the parameters; None if they start with Euler angles
    translation_start: int | None = None  # an index in the parameters
    center_start: int | None = None  # an index in the parameters; by default the center is the fixed parameters
    has_center: bool = True


def _list_linear_classes(dimension: int) -> dict[str, _LinearClass]:
    """Return the linear classes that have `dimension`, by name."""
    size = dimension**2
    affine = _LinearClass(size + dimension, lambda values: values[:size].reshape(dimension, dimension), size)
    identity = _LinearClass(0, lambda _: np.eye(dimension), has_center=False)
    classes = {
        "IdentityTransform": identity,
        "TranslationTransform": identity._replace(parameter_count=dimension, translation_start=0),
        "ScaleTransform": _LinearClass(dimension, np.diag),
        "ScaleLogarithmicTransform": _LinearClass(dimension, lambda values: np.diag(np.exp(values))),
        "MatrixOffsetTransformBase": affine,
        "AffineTransform": affine,
        "ScalableAffineTransform": affine,
        "FixedCenterOfRotationAffineTransform": affine,
        "CenteredAffineTransform": _LinearClass(size + 2 * dimension, affine.make_matrix, size + dimension, size),
    }
    if dimension == 2:
        rigid = _LinearClass(3, lambda values: _make_axis_rotation(2, values[0])[:2, :2], 1)
        similarity = _LinearClass(4, lambda values: values[0] * _make_axis_rotation(2, values[1])[:2, :2], 2)
        return classes | {
            "Rigid2DTransform": rigid,
            "Euler2DTransform": rigid,
            "Similarity2DTransform": similarity,
            "CenteredRigid2DTransform": _LinearClass(5, rigid.make_matrix, 3, 1),
            "CenteredSimilarity2DTransform": _LinearClass(6, similarity.make_matrix, 4, 2),
        }
    return classes | {
        "Rigid3DTransform": affine,
        "Euler3DTransform": _LinearClass(6, None, 3),
        "CenteredEuler3DTransform": _LinearClass(9, None, 6, 3),
        "QuaternionRigidTransform": _LinearClass(7, lambda values: _make_quaternion_matrix(values[:3], values[3]), 4),
        "VersorTransform": _LinearClass(3, _make_versor_rotation),
        "VersorRigid3DTransform": _LinearClass(6, _make_versor_rotation, 3),
        "Similarity3DTransform": _LinearClass(7, lambda values: values[6] * _make_versor_rotation(values), 3),
        "ScaleVersor3DTransform": _LinearClass(9, _make_scale_skew_matrix, 3),
        "ScaleSkewVersor3DTransform": _LinearClass(15, _make_scale_skew_matrix, 3),
        "ComposeScaleSkewVersor3DTransform": _LinearClass(12, _make_composed_matrix, 3),
    }


def validate_linear_class(transform_type: TransformType) -> None:
    """Raise PoolError, naming the class, unless `transform_type` is one that `build_affine` takes."""
    class_name, dimension = transform_type
    if class_name in _list_linear_classes(dimension):
        return
    if class_name == COMPOSITE_CLASS:
        raise PoolError(f"has a nested {class_name}, expected a flat one; call FlattenTransformQueue before saving it")
    if class_name in FIELD_CLASSES:
        raise PoolError(f"has a {class_name}, which is read only from .h5 and NIfTI; save it in one of those")
    raise PoolError(
        f"has a {dimension}-D {class_name}, expected a linear transform or a displacement field; "
        "convert it to a field, as with antsApplyTransforms -o [field.nii.gz,1]"
    )


def build_affine(transform_type: TransformType, parameters: Array, fixed_parameters: Array) -> Array:
    """Return the invertible 4x4 matrix, in RAS, of a transform with ITK's `parameters` and `fixed_parameters`."""
    validate_linear_class(transform_type)
    class_name, dimension = transform_type
    linear_class = _list_linear_classes(dimension)[class_name]
    validate_numbers(parameters, [linear_class.parameter_count], f"the Parameters of {class_name}")
    center = np.zeros(dimension)
    if linear_class.center_start is not None:
        center = parameters[linear_class.center_start :][:dimension]
    elif linear_class.has_center:
        # Euler3D stores ComputeZYX after the center, except in older files.
        fixed_counts = [dimension] if linear_class.make_matrix else [dimension, dimension + 1]
        validate_numbers(fixed_parameters, fixed_counts, f"the FixedParameters of {class_name}")
        center = fixed_parameters[:dimension]
    translation = np.zeros(dimension)
    if linear_class.translation_start is not None:
        translation = parameters[linear_class.translation_start :][:dimension]
    with np.errstate(all="ignore"):  # an overflow is reported below
        if linear_class.make_matrix:
            matrix = linear_class.make_matrix(parameters)
        else:
            matrix = _make_euler_rotation(parameters[:3], is_zyx=bool(fixed_parameters[3:].any()))
        lps_affine = np.eye(4)
        lps_affine[:dimension, :dimension] = matrix
        lps_affine[:dimension, 3] = center + translation - matrix @ center
    validate_invertible(lps_affine)
    ras_affine: Array = LPS_TO_RAS @ lps_affine @ LPS_TO_RAS
    return ras_affine


def order_components[Component](types: list[TransformType], components: list[Component]) -> list[Component]:
    """Return the `components` of a file, whose `types` these are, in the order in which they apply to a point."""
    if not types:
        raise PoolError("has no transform; copy or export it again")
    if len({transform_type.dimension for transform_type in types}) > 1:
        raise PoolError("has both 2-D and 3-D transforms, expected one dimension; export it again")
    if types[0].class_name == COMPOSITE_CLASS:
        if len(types) == 1:
            raise PoolError(f"has a {COMPOSITE_CLASS} without its components; copy it again, or save it as .h5")
        return components[:0:-1]  # the last one that was added applies first
    if len(types) > 1:
        raise PoolError(
            f"has {len(types)} separate transforms, expected one or a {COMPOSITE_CLASS}; "
            "save the one to apply in a file of its own"
        )
    return components
