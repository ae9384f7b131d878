"""Parses and validates the numbers of transform files, and plain text matrices as FSL and MRtrix write them."""

from collections.abc import Sequence

import numpy as np

from poolcli.errors import PoolError
from poolcli.model.boxes import Array

_MAX_QUOTED_LENGTH = 40
_LAST_ROW_TOLERANCE = 1e-5  # an inverse in float32 has rounding errors there
_MIN_SINGULAR_VALUE_RATIO = 1e-6  # float32 rounding makes a singular matrix this far from singular


def split_lines(text: str) -> list[str]:
    """Return the non-empty lines of `text`, without `#` comments, and with single spaces between words."""
    lines = (" ".join(line.partition("#")[0].split()) for line in text.splitlines())
    return list(filter(None, lines))


def parse_numbers(text: str, field_name: str) -> Array:
    """Parse the numbers in `text`, which whitespace, commas or semicolons separate. Errors name `field_name`."""
    numbers = []
    for token in text.replace(",", " ").replace(";", " ").split():
        try:
            numbers.append(float.fromhex(token) if "0x" in token.lower() else float(token))  # FLIRT may write 0x1p+0
        except ValueError, OverflowError:
            raise PoolError(
                f"has {token[:_MAX_QUOTED_LENGTH]!r} in {field_name}, expected a number; export the transform again"
            ) from None
    return np.array(numbers)


def validate_numbers(numbers: Array, expected_counts: Sequence[int], field_name: str) -> None:
    """Raise PoolError unless the `numbers` of `field_name` are finite and their count is in `expected_counts`."""
    if len(numbers) not in expected_counts:
        expected = " or ".join(map(str, expected_counts))
        raise PoolError(
            f"has {len(numbers)} numbers in {field_name}, expected {expected}; copy or export the transform again"
        )
    non_finite_numbers = numbers[~np.isfinite(numbers)]
    if non_finite_numbers.size:
        raise PoolError(
            f"has {non_finite_numbers[0]} in {field_name}, expected finite numbers; run the registration again"
        )


def validate_invertible(matrix: Array, description: str = "matrix") -> None:
    """Raise PoolError unless the 4x4 `matrix` is finite and invertible. Errors name it by `description`."""
    if not np.isfinite(matrix).all():
        raise PoolError(f"has a {description} that is not finite; run the registration again")
    singular_values = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    if singular_values[-1] <= _MIN_SINGULAR_VALUE_RATIO * singular_values[0]:
        raise PoolError(
            f"has a singular {description}, with singular values "
            f"{', '.join(f'{value:.3g}' for value in singular_values)}, expected an invertible one; "
            "run the registration again"
        )


def parse_matrix(lines: Sequence[str]) -> Array:
    """Return the invertible 4x4 affine whose first 3 or all 4 rows are `lines`."""
    if len(lines) not in (3, 4):
        raise PoolError(f"has {len(lines)} rows, expected one matrix with 3 or 4 rows of 4 numbers")
    matrix = np.eye(4)
    for row_index, line in enumerate(lines):
        field_name = f"matrix row {row_index + 1}"
        row = parse_numbers(line, field_name)
        validate_numbers(row, [4], field_name)
        matrix[row_index] = row
    if not np.allclose(matrix[3], [0, 0, 0, 1], rtol=0, atol=_LAST_ROW_TOLERANCE):
        raise PoolError(
            f"has {' '.join(f'{value:g}' for value in matrix[3])} in matrix row 4, expected 0 0 0 1; "
            "if the matrix is transposed, transpose it"
        )
    matrix[3] = [0, 0, 0, 1]
    validate_invertible(matrix)
    return matrix
