"""Unpools arrays: in memory on all threads, or lazily."""

import math
from typing import Any

import numpy as np

from poolcli.api.adapters import convert_to_numpy, describe_array, override_metadata
from poolcli.api.kinds import convert_to_input_kind, find_dask_array, is_xarray, validate_no_gradient
from poolcli.api.suggestions import validate_not_path
from poolcli.errors import UsageError
from poolcli.formats.metadata.attributes import apply_axis_names
from poolcli.kernels.cpu import calls
from poolcli.model.boxes import Array, compute_slab_shape, make_full_box, make_slices, split_on_grid
from poolcli.model.geometry import Geometry, make_shape_mismatch_error
from poolcli.model.resolution import override_shape, resolve_geometry
from poolcli.model.volume import VolumeMetadata
from poolcli.operations.unpool import Unpooler
from poolcli.options.records import parse_resources, parse_unpooling
from poolcli.options.table import Keywords, parse_option
from poolcli.runtime import system

_MIN_VOXELS_PER_THREAD = 2**20  # fewer are unpooled before another thread would wake
_MAX_UNPOOL_BOX_BYTES = 2**23  # of output; on smaller boxes, the calls cost more than the cache saves
_MIN_WINDOWS_PER_BOX = 4  # on an axis where windows overlap, so that few are visited twice


def unpool_array(values: Any, indices: Any, keywords: Keywords) -> Any:
    """Return the result of `unpool` for its `values`, its `indices` and its other `keywords`."""
    validate_not_path(values, "unpool")
    reference: Any = keywords.get("like")
    if (keywords.get("shape") is None) == (reference is None):
        raise UsageError("give exactly one of like and shape, for the array to unpool into")
    window_options, index_format = parse_unpooling(keywords)
    thread_count = parse_resources(keywords).threads or system.count_usable_cpus()
    validate_no_gradient([values])
    if is_xarray(values) and is_xarray(indices) and set(values.dims) <= set(indices.dims):
        indices = indices.transpose(*values.dims, ...)
    is_lazy = find_dask_array(values) is not None or find_dask_array(indices) is not None
    value_data = _get_data(values)
    index_data = _get_data(indices)
    volume = _describe_output(value_data, values, keywords)
    geometry = resolve_geometry(volume, window_options)
    if value_data.shape != geometry.output_shape:
        raise make_shape_mismatch_error(value_data.shape, geometry.output_shape, "values ")
    index_shape = (
        (*geometry.output_shape, len(geometry.pooled_axes)) if index_format == "coords" else geometry.output_shape
    )
    if index_data.shape != index_shape:
        raise make_shape_mismatch_error(index_data.shape, index_shape, "indices ")
    unpooler = Unpooler(geometry, volume.storage_order, index_format, np.zeros((), volume.dtype))
    if is_lazy:
        from poolcli.api.dask_outputs import unpool_lazily

        result = unpool_lazily(unpooler, geometry, value_data, index_data)
    else:
        result = _unpool_in_memory(unpooler, geometry, value_data, index_data, thread_count)
    if not is_xarray(values):
        return result if is_lazy else convert_to_input_kind(result, values)
    from poolcli.api.xarray_outputs import GridLabels

    if is_xarray(reference) and reference.shape == result.shape:
        labels = GridLabels.from_array(reference)
    else:
        labels = GridLabels.from_array(values).unpool_grid(geometry.windows)
    return labels.label_array(result, values.name, values.attrs)


def _get_data(array_like: Any) -> Any:
    """Return the dask array of `array_like`, or else an aligned NumPy array in native byte order."""
    if (dask_array := find_dask_array(array_like)) is not None:
        return dask_array
    array = convert_to_numpy(array_like)
    return np.require(array, array.dtype.newbyteorder("="), "A")


def _describe_output(value_data: Any, values: Any, keywords: Keywords) -> VolumeMetadata:
    """Return the metadata of the unpooled array. `value_data` is the data of `values`, whose spacing is not its own."""
    reference: Any = keywords.get("like")
    volume = describe_array(value_data)
    if is_xarray(reference) and reference.ndim == value_data.ndim:
        from poolcli.api.xarray_inputs import apply_dimensions

        volume = apply_dimensions(volume, reference)
    elif is_xarray(values):
        from poolcli.api.xarray_inputs import describe_grid

        volume = apply_axis_names(volume, [axis.name for axis in describe_grid(values).axes])
    output_shape = parse_option(keywords if reference is None else {"shape": tuple(np.shape(reference))}, "shape")
    return override_shape(override_metadata(volume, keywords), output_shape)


def _unpool_in_memory(
    unpooler: Unpooler, geometry: Geometry, values: Array, indices: Array, thread_count: int
) -> Array:
    """Return the input grid of `geometry` with `values` at their `indices`, on up to `thread_count` threads."""
    full_box = make_full_box(geometry.input_shape)
    result = unpooler.allocate_target(full_box)
    thread_count = min(thread_count, 1 + result.size // _MIN_VOXELS_PER_THREAD)
    max_box_voxels = min(_MAX_UNPOOL_BOX_BYTES // values.itemsize, math.ceil(result.size / thread_count))
    box_shape = compute_slab_shape(result.shape, unpooler.order, max_box_voxels, _get_unpool_alignment(geometry))
    # A list iterator, unlike a generator, can be shared between threads.
    pending_boxes = iter(list(split_on_grid(full_box, box_shape, unpooler.order)))

    def scatter_pending_boxes() -> int:
        for box in pending_boxes:
            pooled_box = geometry.get_output_box(box)
            pooled_slices = make_slices(pooled_box)
            unpooler.scatter_values(
                values[pooled_slices], indices[pooled_slices], pooled_box, box, result[make_slices(box)]
            )
        return 0

    calls.run_on_threads(scatter_pending_boxes, thread_count)
    return result


def _get_unpool_alignment(geometry: Geometry) -> list[int]:
    """Return, for each axis, the voxel count of which the length of an unpooled box should be a multiple."""
    alignment = []
    for windows in geometry.windows:
        stride_count = math.ceil(_MIN_WINDOWS_PER_BOX * windows.span / windows.step) if windows.has_overlap else 1
        alignment.append(windows.step * stride_count)
    return alignment
