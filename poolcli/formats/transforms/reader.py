"""Detects the format of a transform file by its content, and reads it."""

import codecs
import os
from contextlib import ExitStack

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats.catalog import NIFTI
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from poolcli.formats.transforms import itk, lta
from poolcli.formats.transforms.base import Convention, TransformContent
from poolcli.formats.transforms.fields import read_nifti_field
from poolcli.formats.transforms.matrices import parse_matrix, split_lines
from poolcli.storage.inputs import InputFile, InputSnapshot

_MAX_LINEAR_FILE_BYTES = 2**20
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_EXPECTED_FORMATS = "ITK's .tfm, .txt, .mat or .h5, a displacement field in NIfTI, .lta, or a matrix with fsl: or ras:"
# The start of a file of another tool, with its description and the remedy.
_UNSUPPORTED_SIGNATURES = {
    b"MATLAB": "a MATLAB file of level 5 or later, and ITK writes level 4; save it with ITK or with save -v4",
    b"MNI Transform File": "an MNI .xfm; convert it with lta_convert --inmni",
    b"(Transform ": "a parameter file of elastix; convert it to a field in NIfTI with transformix -def all",
}


def read_transform_file(
    location: Location, matrix_convention: Convention | None, snapshot: InputSnapshot, exit_stack: ExitStack
) -> TransformContent:
    """Read the file at `location`, and add it to `snapshot`. Its fields stay open until `exit_stack` closes.

    `matrix_convention` is the prefix that declares the file to be a plain text matrix, if there is one.
    """
    if location.dataset:
        raise PoolError(t"names the dataset {location.dataset}, but {Option('transform')} takes a whole file")
    if location.format is NIFTI:
        _validate_no_prefix(matrix_convention, "a NIfTI image")
        source = exit_stack.enter_context(open_source(location))
        snapshot.merge_snapshot(source.snapshot)
        return read_nifti_field(source)
    if os.path.exists(location.path) and not os.path.isfile(location.path):
        raise PoolError(f"is not a regular file, expected {_EXPECTED_FORMATS}")
    with InputFile(location.path) as input_file:
        snapshot.add_file(location.path, input_file.state)
        data = input_file.open_reader().read(_MAX_LINEAR_FILE_BYTES + 1)
        if data.startswith(_HDF5_SIGNATURE):
            from poolcli.formats.transforms import itk_hdf5

            _validate_no_prefix(matrix_convention, "HDF5")
            return itk_hdf5.read_transforms(input_file, exit_stack)
    if itk.is_matlab_level_4(data):
        _validate_no_prefix(matrix_convention, "a binary transform of ITK or ANTs")
        return itk.parse_matlab(data)
    return _parse_text(data, matrix_convention)


def _validate_no_prefix(matrix_convention: Convention | None, description: str) -> None:
    if matrix_convention:
        raise PoolError(f"is {description}, and {matrix_convention}: is for a plain text matrix; omit that prefix")


def _parse_text(data: bytes, matrix_convention: Convention | None) -> TransformContent:
    """Parse `data`, the start of a file that has none of the binary formats."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell redirects output
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if data.lstrip().startswith(signature):
            raise PoolError(f"is {description}")
    if "\0" in text:
        raise PoolError(f"is a binary file of an unsupported format, expected {_EXPECTED_FORMATS}")
    lines = split_lines(text)
    if itk.is_itk_text(lines):
        _validate_no_prefix(matrix_convention, "a transform of ITK or ANTs")
        itk.validate_text_classes(lines)
    if len(data) > _MAX_LINEAR_FILE_BYTES:
        raise PoolError(f"is text of more than 1M, too much for linear transforms; expected {_EXPECTED_FORMATS}")
    if not lines:
        raise PoolError("is empty, or has only comments; copy or export it again")
    if itk.is_itk_text(lines):
        return itk.parse_text(lines)
    if lta.is_lta(lines):
        _validate_no_prefix(matrix_convention, "a FreeSurfer .lta")
        return lta.parse_lta(lines)
    if matrix_convention:
        matrix = parse_matrix(lines)
        # FLIRT's matrix maps the input to the output, and MRtrix's maps the output to the input.
        return TransformContent([np.linalg.inv(matrix) if matrix_convention == "fsl" else matrix], matrix_convention)
    if lines[0][0] in "0123456789+-.":
        raise PoolError(
            "is a plain text matrix, which does not record its convention; write fsl:FILE for a matrix from FLIRT, "
            "or ras:FILE for one from output to input positions in RAS mm, as MRtrix writes"
        )
    raise PoolError(f"is not a known transform file, expected {_EXPECTED_FORMATS}")
