"""Describes ITK's displacement fields, and reads those that are stored in NIfTI."""

from dataclasses import replace
from functools import partial

import numpy as np

from poolcli.errors import PoolError, format_shape
from poolcli.formats.adapters import ConvertedSource, RearrangedSource
from poolcli.formats.base import Source
from poolcli.formats.metadata.affines import LPS_TO_RAS
from poolcli.formats.transforms.base import OpenField, TransformContent
from poolcli.formats.transforms.coordinates import compute_itk_affine
from poolcli.formats.transforms.matrices import validate_invertible
from poolcli.model.axis_options import make_squeeze_mapping
from poolcli.model.boxes import Array
from poolcli.model.transforms import DisplacementField
from poolcli.model.values import decode_values
from poolcli.model.volume import SPATIAL_AXIS_NAMES, Axis, VolumeMetadata, compute_axis_origins

LPS_VECTOR_MATRIX = LPS_TO_RAS[:3, :3]
# By NIfTI intent. ITK and ANTs write 1007; ITK converts the vectors of 1006 from RAS, as the standard defines them.
_VECTOR_MATRICES = {1006: np.eye(3), 1007: LPS_VECTOR_MATRIX}
_FSL_INTENTS = range(2006, 2010)  # FNIRT's field and its three kinds of coefficients
# These tools use ITK's layout and intents, but store RAS or voxel coordinates, absolute or relative.
_TOOLS_BY_INTENT_NAME = {b"NREG_TRANS": "NiftyReg", b"Mapping": "SPM"}
_REMEDY = "convert it to ITK's convention, as with wb_command -convert-warpfield -to-itk or mri_warp_convert --outitk"


def describe_field(stored_volume: VolumeMetadata, affine: Array) -> VolumeMetadata:
    """Return the metadata of a field with the axes x, y, perhaps z, and components. `affine` gives RAS mm."""
    validate_invertible(affine, "voxel-to-world matrix")
    spacings = np.linalg.norm(affine[:3, :3], axis=0)
    origins = compute_axis_origins(affine)
    spatial_axes = [
        Axis(SPATIAL_AXIS_NAMES[axis], float(spacings[axis]), "mm", origins[axis])
        for axis in range(len(stored_volume.shape) - 1)
    ]
    return replace(
        VolumeMetadata.from_shape(stored_volume.shape, stored_volume.dtype, stored_volume.storage_order),
        axes=(*spatial_axes, Axis("c")),
        has_explicit_axis_names=True,
        affine=affine,
        is_compressed=stored_volume.is_compressed,
    )


def _select_vector_matrix(volume: VolumeMetadata) -> Array:
    """Return the matrix from the vectors of the NIfTI `volume` to RAS. Raise PoolError unless it is ITK's field."""
    from poolcli.formats.nifti.source import FREESURFER_CODE, NiftiHeader

    assert isinstance(volume.header, NiftiHeader)
    intent = int(volume.header.fields["intent_code"])
    tool = _TOOLS_BY_INTENT_NAME.get(volume.header.fields["intent_name"].item().partition(b"\0")[0])
    if intent in _FSL_INTENTS:
        tool = "FNIRT"
    elif any(extension.code == FREESURFER_CODE for extension in volume.header.extensions):
        tool = "FreeSurfer"
    if tool:
        raise PoolError(f"was written by {tool}, whose warps have a convention of their own; {_REMEDY}")
    shape = volume.shape
    if len(shape) == 4 and shape[3] in (2, 3):
        raise PoolError(
            f"has the 4-D shape {format_shape(shape)}, like a warp of FNIRT or MRtrix, and so does not record whether "
            f"its vectors are absolute or relative, or in which axes; {_REMEDY}"
        )
    if len(shape) != 5 or not (shape[3:] == (1, 3) or shape[2:] == (1, 1, 2)):
        raise PoolError(
            f"has shape {format_shape(shape)}, expected a displacement field of ITK or ANTs with shape "
            "X,Y,Z,1,3 or X,Y,1,1,2; give the registration's warp, such as 1Warp.nii.gz"
        )
    if intent not in _VECTOR_MATRICES:
        raise PoolError(
            f"has intent_code {intent}, expected 1007 (LPS vectors, as ITK and ANTs write) or 1006 (RAS vectors); "
            "if it has such displacements in mm, set that with nifti_tool -mod_hdr -mod_field intent_code"
        )
    return _VECTOR_MATRICES[intent]


def read_nifti_field(source: Source) -> TransformContent:
    """Return the displacement field in the open NIfTI file `source`."""
    stored_volume = source.volume
    vector_matrix = _select_vector_matrix(stored_volume)
    dimension = stored_volume.shape[-1]
    if stored_volume.scaling or stored_volume.dtype.kind != "f":
        decode = partial(decode_values, volume=stored_volume.drop_format_metadata())
        source = ConvertedSource(source, decode, np.dtype(np.float32))
    source = RearrangedSource(source, make_squeeze_mapping(range(dimension, 4), 5))
    source.volume = describe_field(source.volume, compute_itk_affine(stored_volume))
    return TransformContent([OpenField(DisplacementField(source.volume, vector_matrix), source)], "itk", dimension)
