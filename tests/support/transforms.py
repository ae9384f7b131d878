"""Writes transform files by hand, and maps points through what poolcli reads from them."""

import struct
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

import h5py
import nibabel
import numpy as np
from nibabel.affines import apply_affine

from poolcli.formats.locations import Location
from poolcli.jobs.requests import parse_settings
from poolcli.jobs.runner import JobRunner
from poolcli.jobs.transforms import open_transforms, parse_transforms
from poolcli.model.boxes import allocate_array, make_full_box
from poolcli.model.transforms import AffineTransform
from tests.support.grids import make_affine, make_rotation

FLIP_XY = np.diag([-1.0, -1, 1, 1])  # between LPS and RAS

# Oblique and anisotropic. The input is right-handed and the reference is left-handed.
INPUT_SHAPE = (14, 12, 10)
INPUT_AFFINE = make_rotation(10, -20, 15) @ make_affine((1.5, 2, 2.5), (-10, -11, -12))
REFERENCE_SHAPE = (9, 11, 8)
REFERENCE_AFFINE = make_rotation(-5, 12, 25) @ make_affine((-2, 1.75, 3), (8, -9, -10))
FIELD_SHAPE = (9, 8, 7)
FIELD_AFFINE = make_rotation(7, 3, -9) @ make_affine((-6, 7, 8), (24, -25, -23))
# From output to input positions in RAS, with scale and shear.
RAS_MATRIX = make_rotation(8, -6, 12) @ np.array([[1.1, 0.1, 0, 2], [0, 0.9, 0.05, -1], [0, 0, 1, 1.5], [0, 0, 0, 1]])


def format_numbers(numbers):
    return " ".join(repr(float(number)) for number in np.ravel(numbers))


def save_text(name, text):
    Path(name).write_text(text)
    return name


def save_matrix(name, matrix):
    return save_text(name, "".join(format_numbers(row) + "\n" for row in matrix))


def make_itk_affine(ras_matrix, center=(3, -4, 5)):
    """Return the type, parameters and fixed parameters of the AffineTransform about `center` that is `ras_matrix`."""
    lps_matrix = FLIP_XY @ ras_matrix @ FLIP_XY
    translation = apply_affine(lps_matrix, center) - center
    return "AffineTransform_double_3_3", [*lps_matrix[:3, :3].ravel(), *translation], center


def make_itk_field(lps_vectors, affine=FIELD_AFFINE):
    """Return the type, parameters and fixed parameters of the field with the axes x, y, z and components."""
    lps_affine = FLIP_XY @ affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    fixed_parameters = [*lps_vectors.shape[:3], *lps_affine[:3, 3], *spacing, *(lps_affine[:3, :3] / spacing).ravel()]
    return "DisplacementFieldTransform_double_3_3", lps_vectors.transpose(2, 1, 0, 3).ravel(), fixed_parameters


COMPOSITE = ("CompositeTransform_double_3_3", None, None)


def save_itk_text(name, *transforms):
    lines = ["#Insight Transform File V1.0"]
    for index, (type_name, parameters, fixed_parameters) in enumerate(transforms):
        lines += [f"#Transform {index}", f"Transform: {type_name}"]
        if parameters is not None:
            lines += [
                f"Parameters: {format_numbers(parameters)}",
                f"FixedParameters: {format_numbers(fixed_parameters)}",
            ]
    return save_text(name, "\n".join(lines) + "\n")


def save_itk_matlab(name, transform, dtype="<f8"):
    type_name, parameters, fixed_parameters = transform
    type_code = 1000 * (dtype[0] == ">") + 10 * (dtype[2] == "4")
    with open(name, "wb") as file:
        for variable_name, values in ((type_name, parameters), ("fixed", fixed_parameters)):
            file.write(struct.pack(f"{dtype[0]}5i", type_code, len(values), 1, 0, len(variable_name) + 1))
            file.write(variable_name.encode() + b"\0" + np.array(values, dtype).tobytes())
    return name


def save_itk_hdf5(name, *transforms, name_prefix="Transform", dtype="f8", **field_storage):
    with h5py.File(name, "w") as file:
        for index, (type_name, parameters, fixed_parameters) in enumerate(transforms):
            group = file.create_group(f"TransformGroup/{index}")
            group["TransformType"] = [type_name]
            if parameters is not None:
                storage = field_storage if "Field" in type_name else {}
                group.create_dataset(f"{name_prefix}Parameters", data=parameters, dtype=dtype, **storage)
                group[f"{name_prefix}FixedParameters"] = np.array(fixed_parameters, float)
    return name


def make_vectors(shape=FIELD_SHAPE, seed=0):
    """Return random displacements of up to 2 mm, which float32 represents exactly."""
    return np.random.default_rng(seed).integers(-128, 129, (*shape, 3)) / 64


def save_nifti_field(name, vectors, affine=FIELD_AFFINE, dtype="f4", **header_fields):
    image = nibabel.Nifti1Image(vectors[:, :, :, None], affine, dtype=dtype)
    for field_name, value in ({"intent_code": 1007} | header_fields).items():
        image.header[field_name] = value
    nibabel.save(image, name)
    return name


def save_lta(name, forward_matrix, type_code, grids=None):
    """Save an .lta. `grids` has the shape and affine of its source and destination; by default the constants'."""
    lines = ["# transform file", f"type      = {type_code} # LINEAR", "nxforms   = 1", "mean      = 0.0 0.0 0.0"]
    lines += ["sigma     = 1.0000", "1 4 4", *map(format_numbers, forward_matrix)]
    grids = grids or [(INPUT_SHAPE, INPUT_AFFINE), (REFERENCE_SHAPE, REFERENCE_AFFINE)]
    for section, (shape, affine) in zip(("src", "dst"), grids, strict=True):
        header = nibabel.MGHImage(np.zeros(shape, "u1"), affine).header
        lines += [f"{section} volume info", "valid = 1  # volume info valid", f"filename = /subjects/{section}.mgz"]
        fields = {"volume": shape, "voxelsize": header["delta"]}
        fields |= dict(zip(("xras  ", "yras  ", "zras  "), header["Mdc"], strict=True)) | {"cras  ": header["Pxyz_c"]}
        lines += [f"{field_name} = {format_numbers(values)}" for field_name, values in fields.items()]
    return save_text(name, "\n".join([*lines, "subject bert", "fscale 0.100000", ""]))


def compute_flirt_matrix(ras_matrix, input_name="in.nii", reference_name="like.nii"):
    """Return FLIRT's matrix for `ras_matrix`, which maps positions of the reference to those of the input."""
    world_to_fsl = []
    for image in map(nibabel.load, (input_name, reference_name)):
        voxel_to_fsl = np.diag([*image.header.get_zooms()[:3], 1.0])
        if np.linalg.det(image.affine) > 0:
            voxel_to_fsl = voxel_to_fsl @ make_affine((-1, 1, 1), (image.shape[0] - 1, 0, 0))
        world_to_fsl.append(voxel_to_fsl @ np.linalg.inv(image.affine))
    return world_to_fsl[1] @ np.linalg.inv(ras_matrix) @ np.linalg.inv(world_to_fsl[0])


def interpolate_vectors(vectors, affine, points):
    """Interpolate `vectors` linearly at the world `points`, which lie between the field's voxel centers."""
    rank = vectors.ndim - 1
    indices = apply_affine(np.linalg.inv(affine), points)[:, :rank]
    lower_indices = np.floor(indices).astype(int)
    assert lower_indices.min() >= 0
    result = np.zeros((len(points), 3))
    for corner in product((0, 1), repeat=rank):
        weights = (1 - abs(indices - lower_indices - corner)).prod(axis=1)
        result[:, :rank] += weights[:, None] * vectors[tuple((lower_indices + corner).T)]
    return result


def read_vectors(source):
    volume = source.volume
    vectors = allocate_array(volume.shape, volume.dtype, volume.storage_order)
    source.read_box(make_full_box(volume.shape), vectors)
    return vectors


@contextmanager
def open_transform_option(transform, input_name="in.nii", reference_name="like.nii", **keywords):
    """Yield the OpenTransforms of a job with these files and options."""
    with ExitStack() as exit_stack:
        runner = JobRunner(parse_settings(keywords), exit_stack, "out.nii")
        references = parse_transforms({"transform": transform, "like": reference_name}, Location(input_name))
        volumes = [runner.open_input(Location(name)).volume for name in (input_name, reference_name)]
        yield open_transforms(runner, references, *volumes)


def map_points(transform, points, *names, **keywords):
    """Return the input positions that the option `transform` gives for the output positions `points`, in RAS."""
    with open_transform_option(transform, *names, **keywords) as opened:
        field_sources = iter(opened.field_sources)
        for step in opened.transforms:
            if isinstance(step, AffineTransform):
                points = apply_affine(step.matrix, points)
            else:
                vectors = interpolate_vectors(read_vectors(next(field_sources)), step.volume.affine, points)
                points = points + vectors @ step.vector_matrix.T
    return points
