"""Reads ITK's linear transforms from its text format, and from the MATLAB level 4 files that ANTs writes."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.transforms.base import TransformContent
from poolcli.formats.transforms.itk_classes import (
    COMPOSITE_CLASS,
    TransformType,
    build_affine,
    order_components,
    validate_linear_class,
)
from poolcli.formats.transforms.matrices import parse_numbers
from poolcli.model.boxes import Array

_TYPE_FIELD = "Transform"
_NUMBER_FIELDS = ("Parameters", "FixedParameters")
_MAX_QUOTED_LENGTH = 40

_MATLAB_HEADER_BYTES = 20
# By the first header field, which encodes the byte order and the precision.
_MATLAB_DTYPES = {
    (0).to_bytes(4, "little"): "<f8",
    (10).to_bytes(4, "little"): "<f4",
    (1000).to_bytes(4, "big"): ">f8",
    (1010).to_bytes(4, "big"): ">f4",
}


class _StoredTransform(NamedTuple):
    transform_type: TransformType
    numbers_by_field: dict[str, Array]


def _build_content(transforms: list[_StoredTransform]) -> TransformContent:
    types = [transform.transform_type for transform in transforms]
    matrices = [
        build_affine(transform_type, *(numbers_by_field.get(name, np.empty(0)) for name in _NUMBER_FIELDS))
        for transform_type, numbers_by_field in order_components(types, transforms)
    ]
    return TransformContent(list(matrices), "itk", types[0].dimension)


def _validate_type_name(type_name: str) -> None:
    """Raise PoolError unless `type_name` is that of a linear transform or of a composite."""
    transform_type = TransformType.from_text(type_name)
    if transform_type.class_name != COMPOSITE_CLASS:
        validate_linear_class(transform_type)


def is_itk_text(lines: list[str]) -> bool:
    """Return whether `lines`, which have no comments, are those of an ITK text file."""
    return bool(lines) and lines[0].partition(":")[0].strip() == _TYPE_FIELD


def validate_text_classes(lines: list[str]) -> None:
    """Raise PoolError if `lines`, which may be only the start of a file, name a class that is not linear."""
    for line in lines:
        name, _, value = line.partition(":")
        if name.strip() == _TYPE_FIELD:
            _validate_type_name(value)


def parse_text(lines: list[str]) -> TransformContent:
    """Parse the `lines` of an ITK text file, which have no comments."""
    transforms: list[_StoredTransform] = []
    for line in lines:
        name, _, value = map(str.strip, line.partition(":"))
        if name == _TYPE_FIELD:
            transforms.append(_StoredTransform(TransformType.from_text(value), {}))
        elif name in _NUMBER_FIELDS and name not in transforms[-1].numbers_by_field:
            transforms[-1].numbers_by_field[name] = parse_numbers(value, name)
        else:
            raise PoolError(
                f"has the line {line[:_MAX_QUOTED_LENGTH]!r}, expected one each of Transform:, Parameters: and "
                "FixedParameters: for a transform; export it again"
            )
    return _build_content(transforms)


def is_matlab_level_4(data: bytes) -> bool:
    """Return whether `data` starts with a full matrix of floats in MATLAB's level 4 format."""
    return data[:4] in _MATLAB_DTYPES


def _iter_matlab_variables(data: bytes) -> Iterator[tuple[str, Array]]:
    """Yield the name and the flat values of each variable in `data`, after validating each class that one names."""
    offset = 0
    while offset < len(data):
        name_offset = offset + _MATLAB_HEADER_BYTES
        dtype_name = _MATLAB_DTYPES.get(data[offset : offset + 4])
        if not dtype_name or name_offset > len(data):
            raise PoolError(f"is truncated or corrupt: byte {offset} starts no MATLAB matrix; copy it again")
        row_count, column_count, is_complex, name_length = struct.unpack_from(f"{dtype_name[0]}4I", data, offset + 4)
        values_offset = name_offset + name_length
        offset = values_offset + row_count * column_count * np.dtype(dtype_name).itemsize
        name = data[name_offset:values_offset].partition(b"\0")[0].decode(errors="replace")
        if name != "fixed" and values_offset <= len(data):  # before the size, since large classes are unsupported
            _validate_type_name(name)
        if is_complex or offset > len(data):
            raise PoolError("is truncated or corrupt: a MATLAB matrix is incomplete or complex; copy it again")
        yield name, np.frombuffer(data[values_offset:offset], dtype_name).astype(float)


def parse_matlab(data: bytes) -> TransformContent:
    """Parse a MATLAB level 4 file. Each transform is a variable named for its type, and then the variable `fixed`."""
    parameters_field, fixed_field = _NUMBER_FIELDS
    transforms: list[_StoredTransform] = []
    for name, values in _iter_matlab_variables(data):
        if name != "fixed":
            transforms.append(_StoredTransform(TransformType.from_text(name), {parameters_field: values}))
        elif transforms and fixed_field not in transforms[-1].numbers_by_field:
            transforms[-1].numbers_by_field[fixed_field] = values
        else:
            raise PoolError("has a variable 'fixed' that follows no transform's parameters; export it again")
    return _build_content(transforms)
