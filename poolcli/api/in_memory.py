"""Pools an array in memory without the engine: one kernel call uses all threads, and a repeated call is cached."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from poolcli.api.adapters import describe_array, override_metadata, wrap_described_array
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array
from poolcli.model.geometry import unravel_indices
from poolcli.model.resolution import resolve_geometry
from poolcli.model.values import find_background, make_reduction_spec
from poolcli.model.volume import VolumeMetadata
from poolcli.operations.selection import select_operation
from poolcli.operations.separable import is_readable, make_readable
from poolcli.options.records import parse_operation, parse_resources
from poolcli.options.reducers import INTERPOLATION_REDUCERS
from poolcli.options.table import UNSET_VALUES, Keywords
from poolcli.runtime import system

type _PoolFunction = Callable[..., list[Array]]  # takes an array and, optionally, its mask

_MAX_FULL_COPY_BYTES = 2**22  # a larger array that kernels cannot read in place is copied step by step
_MAX_PREPARED_FUNCTIONS = 256
# Only the engine implements these, and `across`.
_ENGINE_KEYWORDS = ("like", "transform", "select", "stack", "crop_to", "orient", "then", "expression")
_SCALAR_TYPES = frozenset((type(None), bool, int, float, str))
_CONTAINER_TYPES = (list, tuple, set, dict, np.ndarray)
# By array layout and options, so that a repeated call costs only its kernels.
_prepared: dict[tuple[object, ...], _PoolFunction] = {}


def needs_engine(keywords: Keywords) -> bool:
    """Return whether `keywords` have an option that `pool_in_memory` does not implement."""
    return any(keywords.get(keyword) is not None for keyword in _ENGINE_KEYWORDS) or bool(keywords.get("across"))


def lacks_interpolation(keywords: Keywords) -> bool:
    """Return whether `keywords` are those of `resample`, and leave it to choose the interpolation."""
    return keywords.get("command") == "resample" and not keywords.get("interpolation")


def pool_in_memory(data: Array, keywords: Keywords, volume: VolumeMetadata | None = None) -> list[Array]:
    """Pool `data` with the other arguments of `pool`. Return the values, and the index map if it is requested.

    `volume` describes `data`, if it has axis names or a geometry.
    """
    mask = keywords.get("mask")
    if mask is None:
        return _get_pool_function(data, volume, keywords)(data)
    if not _is_mask_readable_in_place(mask, data):
        return pool_with_engine(wrap_described_array(data, volume or describe_array(data)), keywords)
    return _get_pool_function(data, volume, {**keywords, "mask": True})(data, mask)


def _is_mask_readable_in_place(mask: object, data: Array) -> bool:
    """Return whether `mask` is a boolean array with the shape and the contiguous layout of `data`."""
    if type(mask) is not np.ndarray or mask.dtype != bool or mask.shape != data.shape:
        return False
    return (mask.flags.c_contiguous and data.flags.c_contiguous) or (mask.flags.fnc and data.flags.fnc)


def _make_cache_key(value: Any) -> object:
    """Return a hashable key for an option's `value`. It includes types, since 2.0 equals 2 but is no valid kernel.

    A value of an unknown type gets a key that equals no other.
    """
    if type(value) in _SCALAR_TYPES:
        return type(value), value
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return dict, _make_cache_key(list(value.items()))
    if isinstance(value, list | tuple | set):
        return tuple(map(_make_cache_key, value))
    return (type(value), value) if isinstance(value, np.generic | np.dtype | type | range) else object()


def _get_pool_function(data: Array, volume: VolumeMetadata | None, keywords: Keywords) -> _PoolFunction:
    """Return the cached function for the layout of `data` and for `keywords`, and build it if there is none."""
    values = tuple(keywords.values())
    value_types = tuple(map(type, values))
    value_keys = values if _SCALAR_TYPES.issuperset(value_types) else tuple(map(_make_cache_key, values))
    grid_key = volume and _make_grid_key(volume)
    key = (data.shape, data.strides, data.dtype, data.flags.aligned, grid_key, *keywords, value_keys, value_types)
    pool_function = _prepared.get(key)
    if pool_function is None:
        if len(_prepared) >= _MAX_PREPARED_FUNCTIONS:
            _prepared.clear()
        # The function outlives this call, after which the caller may mutate a list.
        copied_keywords = {
            name: deepcopy(value) if isinstance(value, _CONTAINER_TYPES) else value for name, value in keywords.items()
        }
        pool_function = _build_pool_function(data, volume or describe_array(data), copied_keywords)
        _prepared[key] = pool_function
    return pool_function


def _make_grid_key(volume: VolumeMetadata) -> object:
    """Return a hashable key for the axes of `volume`. Only uneven coordinates say more than their axis does."""
    return tuple(
        (axis._replace(coordinates=None), axis.coordinates and (axis.spacing or axis.coordinates.values.tobytes()))
        for axis in volume.axes
    )


def _build_pool_function(prototype: Array, array_volume: VolumeMetadata, keywords: Keywords) -> _PoolFunction:
    """Return a function that pools any array with the shape, strides and dtype of `prototype`."""
    window_options, value_options = parse_operation({**keywords, "indices": keywords.get("return_indices")})
    resources = parse_resources(keywords)
    volume = override_metadata(array_volume, keywords)

    def pool_in_steps(data: Array, mask: Array | None = None) -> list[Array]:
        return pool_with_engine(wrap_described_array(data, array_volume), {**keywords, "mask": mask})

    if window_options.interpolation:
        from poolcli.model.resampling import resolve_resampling

        grid = resolve_resampling(volume, window_options)
        if grid.inside_box:
            return pool_in_steps
        geometry = grid.geometry
        value_options = value_options._replace(reducer=INTERPOLATION_REDUCERS[window_options.interpolation])
    else:
        geometry = resolve_geometry(volume, window_options)
    reduction = make_reduction_spec(volume, geometry, value_options)
    bounds = CallBounds.from_geometry(geometry, volume.storage_order)
    is_readable_in_place = is_readable(prototype, volume.storage_order)
    if resources.tile or resources.memory or reduction.needs_label_prefilter:
        return pool_in_steps
    if reduction.is_masked and (not is_readable_in_place or geometry.keeps_grid_of_mask(prototype.shape)):
        return pool_in_steps
    may_pad = bool(window_options.shape) and not window_options.interpolation
    has_background = may_pad and find_background(volume, value_options) is not None
    if has_background and any(any(axis_windows.find_overhang()) for axis_windows in geometry.windows):
        return pool_in_steps  # only the engine pads with the background value
    is_copied_in_blocks = not is_readable_in_place and prototype.nbytes > _MAX_FULL_COPY_BYTES
    if is_copied_in_blocks:
        from poolcli.api.blockwise import bind_in_blocks, copy_array_block

        run_kernels = bind_in_blocks(reduction, geometry, volume.storage_order, copy_array_block)
    else:
        run_kernels = select_operation(reduction, bounds).bind_whole_array(
            make_readable(prototype, volume.storage_order), lambda arrays, _: pool_in_steps(*arrays)
        )
    if run_kernels is None:
        return pool_in_steps
    needs_full_copy = not (is_readable_in_place or is_copied_in_blocks)
    thread_count = resources.threads or system.count_usable_cpus()

    def pool_directly(data: Array, *masks: Array) -> list[Array]:
        results = run_kernels(
            [make_readable(data, volume.storage_order) if needs_full_copy else data, *masks], thread_count
        )
        return [results[0], unravel_indices(results[1], geometry)] if reduction.index_format == "coords" else results

    return pool_directly


def pool_with_engine(array: Any, keywords: Keywords) -> list[Array]:
    """Return the result of `pool_in_memory` for any `array` or list of arrays, in bounded memory."""
    from poolcli.api import streaming

    return streaming.pool_with_engine(array, {**UNSET_VALUES, **keywords})
