"""Reads FreeSurfer's linear transform arrays, which map a source volume (the input) to a destination (the output)."""

from itertools import takewhile

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.transforms.base import Grid, TransformContent
from poolcli.formats.transforms.matrices import parse_matrix, parse_numbers, validate_invertible, validate_numbers
from poolcli.model.boxes import Array

_VOX_TO_VOX = 0
_RAS_TO_RAS = 1
_OTHER_TYPE_NAMES = {2: "LINEAR_PHYSVOX_TO_PHYSVOX", 14: "REGISTER_DAT", 15: "FSLREG_TYPE", 21: "LINEAR_COR_TO_COR"}
_MATRIX_HEADER = "1 4 4"  # real numbers, rows, columns
_GRID_HEADERS = ("src volume info", "dst volume info")
_GRID_FIELDS = ("volume", "voxelsize", "xras", "yras", "zras", "cras")


def is_lta(lines: list[str]) -> bool:
    """Return whether `lines`, which have no comments, are those of an LTA file."""
    return bool(lines) and lines[0].partition("=")[0].strip() == "type"


def _parse_field(lines: list[str], name: str, count: int, section: str = "the header") -> Array:
    """Return the `count` numbers of the first of `lines` that has the form `name = numbers`."""
    pairs = (line.partition("=") for line in lines)
    field_name = f"'{name}' of {section}"
    numbers = parse_numbers(next((value for key, _, value in pairs if key.strip() == name), ""), field_name)
    validate_numbers(numbers, [count], field_name)
    return numbers


def _parse_grid(lines: list[str], section: str) -> Grid | None:
    """Return the grid that follows the line `section`, or None if it is absent or marked as invalid."""
    if section not in lines:
        return None
    section_lines = list(takewhile(lambda line: line not in _GRID_HEADERS, lines[lines.index(section) + 1 :]))
    if not _parse_field(section_lines, "valid", 1, section)[0]:
        return None
    shape, spacings, *directions, center = (_parse_field(section_lines, name, 3, section) for name in _GRID_FIELDS)
    affine = np.eye(4)
    affine[:3, :3] = np.transpose(directions) * spacings
    affine[:3, 3] = center - affine[:3, :3] @ (shape / 2)
    return Grid(tuple(map(int, shape)), affine)


def parse_lta(lines: list[str]) -> TransformContent:
    """Parse the `lines` of an LTA file, which have no comments."""
    type_code = _parse_field(lines, "type", 1)[0]
    if type_code not in (_VOX_TO_VOX, _RAS_TO_RAS):
        raise PoolError(
            f"has type {type_code:g} ({_OTHER_TYPE_NAMES.get(type_code, 'unknown')}), expected 0 (LINEAR_VOX_TO_VOX) "
            "or 1 (LINEAR_RAS_TO_RAS); convert it with lta_convert --inlta FILE --outlta NEW"
        )
    transform_count = _parse_field(lines, "nxforms", 1)[0]
    matrix_starts = [index + 1 for index, line in enumerate(lines) if line == _MATRIX_HEADER]
    if transform_count != 1 or len(matrix_starts) != 1:
        raise PoolError(
            f"has nxforms = {transform_count:g} and {len(matrix_starts)} matrices, expected 1 of each; "
            "export one transform again"
        )
    matrix_lines = lines[matrix_starts[0] :][:4]
    if len(matrix_lines) < 4:
        raise PoolError(f"is truncated: its matrix has {len(matrix_lines)} rows, expected 4; copy it again")
    forward_matrix = parse_matrix(matrix_lines)
    source_grid, destination_grid = (_parse_grid(lines, section) for section in _GRID_HEADERS)
    grids = (source_grid, destination_grid) if source_grid and destination_grid else None
    if type_code == _VOX_TO_VOX:
        if not grids:
            raise PoolError(
                "is LINEAR_VOX_TO_VOX without valid src and dst volume info; "
                "add that with lta_convert --inlta FILE --src INPUT --trg REFERENCE --outlta NEW"
            )
        for section, grid in zip(_GRID_HEADERS, grids, strict=True):
            validate_invertible(grid.affine, section)
        forward_matrix = grids[1].affine @ forward_matrix @ np.linalg.inv(grids[0].affine)
    return TransformContent([np.linalg.inv(forward_matrix)], "ras", grids=grids)
