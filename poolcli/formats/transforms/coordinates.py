"""The coordinates that ITK and FSL give to the voxels of a volume, which their transforms refer to."""

from dataclasses import replace

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats.metadata.affines import LPS_TO_RAS
from poolcli.model.boxes import Array
from poolcli.model.volume import VolumeMetadata, compute_direction_cosines
from poolcli.model.world import compute_qform_sform_distance, compute_world_affine, is_reversed_by_fsl

_SCANNER_CODE = 1  # of a NIfTI sform
_ORTHOGONALITY_TOLERANCE = 1e-4  # ITK's


def compute_itk_affine(volume: VolumeMetadata) -> Array:
    """Return the 4x4 matrix from indices along `volume.spatial_axes` to ITK's physical points, as RAS mm.

    ITK aligns a volume without an orientation with LPS. If a NIfTI's qform and sform differ, it takes the qform,
    unless the sform is orthogonal and has the scanner's code.
    """
    matrix = compute_world_affine(volume)
    if volume.affine is None:
        return LPS_TO_RAS @ matrix
    forms = volume.compute_nifti_transforms()
    if not forms or not compute_qform_sform_distance(volume):
        return matrix
    directions = compute_direction_cosines(forms["sform"].matrix)
    is_orthogonal = np.allclose(directions.T @ directions, np.eye(3), atol=_ORTHOGONALITY_TOLERANCE)
    if is_orthogonal and forms["sform"].code == _SCANNER_CODE:
        return matrix
    return compute_world_affine(replace(volume, affine=forms["qform"].matrix))


def compute_fsl_affine(volume: VolumeMetadata) -> Array:
    """Return the 4x4 matrix from indices along `volume.spatial_axes` to FSL's scaled-voxel coordinates."""
    if volume.format_name == "dicom":
        raise PoolError(
            t"is a FLIRT matrix, which depends on the voxel order of the NIfTI files that FLIRT read; "
            t"give those as the input and {Option('like')}, in place of DICOM"
        )
    spacings = [abs(volume.axes[axis].spacing or 1) for axis in volume.world_axes]
    if volume.format_name in ("nifti", "analyze"):
        from poolcli.formats.nifti.source import NiftiHeader

        if isinstance(volume.grid_header, NiftiHeader):  # FSL takes pixdim even if the sform has other lengths
            spacings = list(abs(volume.grid_header.fields["pixdim"][1 : len(spacings) + 1]))
    matrix = np.eye(4)
    matrix[range(len(spacings)), range(len(spacings))] = spacings
    if is_reversed_by_fsl(volume) and volume.format_name != "analyze":  # FSL ignores SPM's orientation
        matrix[0] = np.array([-1, 0, 0, volume.shape[volume.world_axes[0]] - 1]) * spacings[0]
    columns = [*map(volume.world_axes.index, volume.spatial_axes), *range(len(spacings), 4)]
    return matrix[:, columns]
