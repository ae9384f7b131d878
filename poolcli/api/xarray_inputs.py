"""Reads the geometry of an xarray from its coordinates, and aligns a mask or label map with it by dimension name."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray

from poolcli.errors import Option, PoolError
from poolcli.formats.metadata import cf
from poolcli.formats.metadata.attributes import apply_axis_names
from poolcli.formats.metadata.conventions import apply_axis_coordinates
from poolcli.model.volume import Coordinates, VolumeMetadata
from poolcli.model.world import has_world_position

_COORDINATE_TOLERANCE = 0.01  # relative to the smallest distance between coordinates


def is_temporal(variable: xarray.Variable) -> bool:
    """Return whether `variable` holds dates or durations, of NumPy or of cftime."""
    if variable.dtype == object:
        return variable.size > 0 and type(variable.values.flat[0]).__module__.startswith("cftime")
    return isinstance(variable.dtype, np.dtype) and variable.dtype.kind in "mM"


def _read_coordinates(array: Any, dimension: Hashable) -> Coordinates | None:
    """Return the coordinates of `dimension` as numbers, or None if it has none or they are text. Times follow CF."""
    variable = array.coords.variables.get(dimension)
    if variable is None or variable.dims != (dimension,) or variable.chunks is not None:
        return None
    if is_temporal(variable):
        if variable.isnull().any():
            return None
        attributes = {name: value for name, value in variable.attrs.items() if name not in ("units", "calendar")}
        variable = xarray.conventions.encode_cf_variable(xarray.Variable(variable.dims, variable.data, attributes))
    if variable.dtype.kind not in "iuf":
        return None
    return Coordinates(str(dimension), variable.values, variable.attrs)


def _read_channel_names(volume: VolumeMetadata, array: Any) -> list[str]:
    """Return the coordinates of the xarray `array` along the axis c of `volume`, if they are text."""
    axis = volume.find_named_axis("c")
    index = None if axis is None else array.indexes.get(array.dims[axis])
    return list(index) if index is not None and all(isinstance(name, str) for name in index) else []


def apply_dimensions(volume: VolumeMetadata, array: Any) -> VolumeMetadata:
    """Return `volume` with the dimension names of the xarray `array`, and its coordinates' geometry and channels."""
    volume = apply_axis_names(volume, [str(dimension) for dimension in array.dims])
    for axis, dimension in enumerate(array.dims):
        if coordinates := _read_coordinates(array, dimension):
            is_second_time_axis = volume.find_named_axis("t") not in (None, axis) and cf.is_time_coordinate(
                coordinates.attributes
            )
            if not is_second_time_axis:
                volume = apply_axis_coordinates(volume, axis, coordinates)
    return volume.assign_channel_names(_read_channel_names(volume, array))


def describe_grid(array: Any) -> VolumeMetadata:
    """Return the shape and the geometry of the xarray `array`, with a placeholder dtype."""
    return apply_dimensions(VolumeMetadata.from_shape(array.shape, np.dtype(bool)), array)


def align_dimensions(other: Any, array: Any, keyword: str) -> Any:
    """Return the xarray `other`, the value of `keyword`, with the dimensions of the xarray `array` in their order.

    It is repeated along each spatial dimension that it lacks, and has length 1 along any other. If the two share no
    dimension name, it is returned unchanged, and is aligned as an unlabeled array is.
    """
    if not set(other.dims) & set(array.dims):
        return other
    extra_dimensions = [dimension for dimension in other.dims if dimension not in array.dims]
    if any(other.sizes[dimension] > 1 for dimension in extra_dimensions):
        raise PoolError(
            t"{Option(keyword)} has the dimensions {other.dims}; expected only those of the array, {array.dims}; "
            t"rename the others, or select one index of each"
        )
    other = other.squeeze(extra_dimensions).reset_coords(drop=True)
    volume = describe_grid(array)
    for axis, dimension in enumerate(array.dims):
        is_spatial = axis in volume.spatial_axes
        if dimension not in other.dims:
            other = other.expand_dims({dimension: array.sizes[dimension] if is_spatial else 1})
            if is_spatial and dimension in array.indexes:
                other = other.assign_coords({dimension: array[dimension].variable})
        elif is_spatial and has_world_position(volume):  # the job compares world positions
            if dimension in other.indexes:  # arithmetic on a coordinate may have dropped its unit
                attributes = array[dimension].attrs | other[dimension].attrs
                other = other.assign_coords({dimension: other[dimension].assign_attrs(attributes).variable})
        else:
            other = _align_index(other, array, dimension, keyword)
    return other.transpose(*array.dims)


def _align_index(other: Any, array: Any, dimension: Hashable, keyword: str) -> Any:
    """Return `other` with its labels along `dimension` in the order of `array`. Raise PoolError if they differ."""
    index = array.indexes.get(dimension)
    other_index = other.indexes.get(dimension)
    if index is None or other_index is None or len(index) != len(other_index) or index.equals(other_index):
        return other
    if index.is_unique and index.isin(other_index).all():
        return other.isel({dimension: other_index.get_indexer(index)})
    if index.dtype.kind in "iuf" and other_index.dtype.kind in "iuf" and len(index) > 1:
        tolerance = _COORDINATE_TOLERANCE * np.abs(np.diff(index.astype(float))).min()
        if np.allclose(index, other_index, rtol=0, atol=tolerance):
            return other
    raise PoolError(
        t"{Option(keyword)} has coordinates from {other_index[0]} to {other_index[-1]} along {dimension}; expected "
        t"those of the array, from {index[0]} to {index[-1]}; use reindex_like, or drop_vars to align it by index"
    )
