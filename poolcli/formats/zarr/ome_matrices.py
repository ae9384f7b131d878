"""Converts the coordinate transformations of OME-Zarr 0.6 to homogeneous matrices."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.metadata.attributes import parse_numbers
from poolcli.formats.zarr.ome import Json, make_field_error
from poolcli.model.boxes import Array

type ReadParameters = Callable[[str], Array]  # returns the array at a transformation's `path`

_FIELD_TYPES = ("displacements", "coordinates")
_LINEAR_TYPES_TEXT = (
    "identity, scale, translation, affine, rotation, mapAxis, projectAxis, sequence, byDimension or bijection"
)


class NonlinearTransformError(PoolError):
    """A transformation is a field, which no affine can represent."""


def build_matrix(linear: Array, translation: Array | float = 0) -> Array:
    """Return the homogeneous matrix of `linear`, which has a row for each output axis, followed by `translation`."""
    matrix = np.zeros(np.add(linear.shape, 1))
    matrix[:-1, :-1] = linear
    matrix[:-1, -1] = translation
    matrix[-1, -1] = 1
    return matrix


def parse_matrix(transform: Any, rank: int, read_parameters: ReadParameters) -> Array:
    """Return the homogeneous matrix of `transform`, whose input has `rank` axes."""
    if not isinstance(transform, Mapping):
        raise make_field_error("transformation", transform, "an object with a type")
    identity = np.eye(rank)
    match transform.get("type"):
        case "identity":
            return build_matrix(identity)
        case "scale":
            return build_matrix(np.diag(_parse_vector(transform, rank, read_parameters)))
        case "translation":
            return build_matrix(identity, _parse_vector(transform, rank, read_parameters))
        case "rotation":
            return build_matrix(_parse_rows(transform, rank, read_parameters))
        case "affine":
            rows = _parse_rows(transform, rank + 1, read_parameters)
            return build_matrix(rows[:, :-1], rows[:, -1])
        case "mapAxis":
            return build_matrix(identity[_parse_indices(transform.get("mapAxis"), "mapAxis", rank)])
        case "projectAxis":
            return _parse_projection(transform, rank)
        case "bijection":
            return parse_matrix(transform.get("forward"), rank, read_parameters)
        case "sequence":
            matrix = build_matrix(identity)
            for step in _list_children(transform):
                matrix = parse_matrix(step, len(matrix) - 1, read_parameters) @ matrix
            return matrix
        case "byDimension":
            return _parse_by_dimension(transform, rank, read_parameters)
        case transform_type if transform_type in _FIELD_TYPES:
            raise NonlinearTransformError(f"has an OME {transform_type} transform, which poolcli cannot apply")
        case transform_type:
            raise make_field_error("transform type", transform_type, _LINEAR_TYPES_TEXT)


def _get_parameters(transform: Json, read_parameters: ReadParameters) -> Any:
    """Return the numbers of `transform`, which are in the field named after its type, or in the array at `path`."""
    if transform.get(transform["type"]) is None and isinstance(transform.get("path"), str):
        return read_parameters(transform["path"]).tolist()
    return transform.get(transform["type"])


def _parse_vector(transform: Json, rank: int, read_parameters: ReadParameters) -> Array:
    parameters = _get_parameters(transform, read_parameters)
    vector = parse_numbers(parameters)
    if vector.size != rank:
        raise make_field_error(transform["type"], parameters, f"{rank} finite numbers, one for each axis")
    return vector


def _parse_rows(transform: Json, column_count: int, read_parameters: ReadParameters) -> Array:
    parameters = _get_parameters(transform, read_parameters)
    numbers = parse_numbers(parameters)
    if not numbers.size or np.shape(parameters)[1:] != (column_count,):
        expected = f"a row of {column_count} finite numbers for each output axis"
        raise make_field_error(transform["type"], parameters, expected)
    return numbers.reshape(-1, column_count)


def _parse_indices(indices: Any, field: str, rank: int) -> list[int]:
    is_valid = isinstance(indices, list) and all(index in range(rank) for index in indices)
    if not is_valid or len(set(indices)) < len(indices):
        raise make_field_error(field, indices, f"a list of different axis indices below {rank}")
    return list(map(int, indices))


def _list_children(transform: Json) -> list[Json]:
    children = transform.get("transformations")
    if not isinstance(children, list) or not all(isinstance(child, Mapping) for child in children):
        raise make_field_error(f"{transform['type']} transformations", children, "a list of objects")
    return children


def _parse_projection(transform: Json, rank: int) -> Array:
    dropped_axes = _parse_indices(transform.get("droppedInputs") or [], "droppedInputs", rank)
    created_field = transform.get("createdOutputs") or []
    output_rank = rank - len(dropped_axes) + np.size(created_field)
    created_axes = _parse_indices(created_field, "createdOutputs", output_rank)
    kept_rows = np.delete(np.eye(rank), dropped_axes, axis=0)
    return build_matrix(np.delete(np.eye(output_rank), created_axes, axis=1) @ kept_rows)


def _parse_by_dimension(transform: Json, rank: int, read_parameters: ReadParameters) -> Array:
    """Combine the children of a byDimension `transform`. Drafts spell their fields input_axes and output_axes."""
    rows: list[Array] = []
    output_axes = []
    for child in _list_children(transform):
        input_axes = _parse_indices(child.get("inputAxes", child.get("input_axes")), "inputAxes", rank)
        child_matrix = parse_matrix(child.get("transformation"), len(input_axes), read_parameters)
        child_outputs = child.get("outputAxes", child.get("output_axes"))
        if not isinstance(child_outputs, list) or len(child_outputs) != len(child_matrix) - 1:
            raise make_field_error("outputAxes", child_outputs, f"a list of {len(child_matrix) - 1} axis indices")
        rows.extend((child_matrix @ build_matrix(np.eye(rank)[input_axes]))[:-1])
        output_axes += child_outputs
    matrix = build_matrix(np.zeros((len(rows), rank)))
    for axis, row in zip(_parse_indices(output_axes, "outputAxes", len(rows)), rows, strict=True):
        matrix[axis] = row
    return matrix
