"""Opens HDF5 files, reads and writes their attributes, and identifies their objects and links as resources."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import h5py
import numpy as np

from poolcli.errors import PoolError, make_locked_file_error
from poolcli.formats.locations import ResourcePath
from poolcli.formats.metadata.attributes import parse_numbers
from poolcli.runtime import system
from poolcli.storage.inputs import InputFile
from poolcli.storage.paths import is_url

# By default the cache of chunk indices grows to 32 MB as stored, which takes over ten times that in memory.
_METADATA_CACHE_BYTES = 2**19
# HDF5 reads an unfiltered chunk that exceeds this cache one row, or even one voxel, at a time.
_CHUNK_CACHE_BYTES = 2**16

_MAX_ATTRIBUTE_BYTES = 60_000  # the limit of the most widely readable version of the file format
_NETCDF_ATTRIBUTE_DTYPES = {"bool": "int8", "float16": "float32"}  # for the types that netCDF lacks


class NotHdf5Error(PoolError):
    """A file is not in the HDF5 format."""


def open_file(path_or_file: Any, mode: str = "r", track_order: bool = False) -> Any:
    """Return an `h5py.File` with small caches, since the engine caches the chunks that it needs."""
    try:
        file = h5py.File(path_or_file, mode, rdcc_nbytes=_CHUNK_CACHE_BYTES, track_order=track_order)
    except BlockingIOError:
        raise make_locked_file_error() from None
    cache_config = file.id.get_mdc_config()
    cache_config.set_initial_size = True
    cache_config.initial_size = _METADATA_CACHE_BYTES
    cache_config.min_size = _METADATA_CACHE_BYTES
    cache_config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(cache_config)
    return file


def open_input(input_file: InputFile) -> Any:
    """Return the `h5py.File` of a local or remote `input_file`. Raise NotHdf5Error if it has another format."""
    is_remote = is_url(input_file.path)
    if not is_remote and not h5py.is_hdf5(input_file.path):
        raise NotHdf5Error("is not HDF5")
    try:
        return open_file(input_file.file if is_remote else input_file.path)
    except OSError as error:
        if "signature not found" in str(error):
            raise NotHdf5Error("is not HDF5") from None
        raise


def acquire_read_lock(path: str, exit_stack: ExitStack) -> None:
    """Hold a shared lock on `path` until `exit_stack` closes. A writer's changes would be lost when it is replaced."""
    file = exit_stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if not system.try_lock(file.fileno(), is_shared=True):
        raise make_locked_file_error()


def is_hdf5(path: str) -> bool:
    """Return whether `path` is a local HDF5 file."""
    return os.path.isfile(path) and bool(h5py.is_hdf5(path))


@contextmanager
def open_existing(path: str) -> Iterator[Any]:
    """Yield the locked `h5py.File` to which an output at `path` will be added, or None if there is none."""
    if not is_hdf5(path):
        yield None
        return
    with ExitStack() as exit_stack:
        acquire_read_lock(path, exit_stack)
        yield exit_stack.enter_context(open_file(path))


def read_portable_attributes(node: Any) -> dict[str, Any]:
    """Return the numeric and text attributes of `node`. Object references would dangle in another file."""
    attributes = {}
    for name in node.attrs:
        with suppress(OSError, TypeError, KeyError):
            dtype = node.attrs.get_id(name).dtype
            if isinstance(name, str) and (dtype.kind in "biufcS" or h5py.check_string_dtype(dtype)):
                attributes[name] = node.attrs[name]
    return attributes


def get_attributes(node: Any) -> Any:
    """Return `node.attrs`, or an empty mapping if `node` is None, as `Group.get` returns for a missing name."""
    return getattr(node, "attrs", {})


def _format_address(node: Any) -> str:
    return f"#{h5py.h5o.get_info(node.id).addr}"


def get_object_resource(node: Any) -> ResourcePath:
    """Return the resource of the HDF5 object `node`, in the file that stores it."""
    return ResourcePath(node.file.filename, ("objects", _format_address(node)))


def get_link_resource(path: str, file: Any, name: str) -> ResourcePath:
    """Return the resource of the link `name` in `file`, which is open at `path`.

    The link and its groups need not exist, and `file` is None if the file does not.
    """
    components = name.strip("/").split("/")
    group = file
    while group is not None and len(components) > 1 and isinstance(group.get(components[0]), h5py.Group):
        group = group[components.pop(0)]
    if group is None or group == file["/"]:
        return ResourcePath(path, ("/", *components))
    return ResourcePath(group.file.filename, (_format_address(group), *components))


def set_attributes(node: Any, attributes: Mapping[str, Any], is_netcdf: bool) -> None:
    """Write `attributes` to `node`, omitting those that HDF5, or with `is_netcdf` netCDF, cannot store."""
    for name, value in attributes.items():
        if isinstance(value, list | dict | None):
            value = _convert_from_json(value)
        if is_netcdf and not isinstance(value, str | bytes | list | h5py.Empty):
            value = _convert_for_netcdf(np.asarray(value))
        if value is None:
            continue
        if isinstance(value, str | h5py.Empty) or np.asarray(value).nbytes < _MAX_ATTRIBUTE_BYTES:
            with suppress(ValueError, UnicodeError, TypeError):  # text that HDF5 cannot store
                node.attrs[name] = value


def _convert_from_json(value: Any) -> Any:
    """Return the JSON `value` as a list of strings, a numeric array, or else JSON text."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return value
    return np.asarray(value) if parse_numbers(value).size else json.dumps(value)


def _convert_for_netcdf(array: Any) -> Any:
    """Return `array` flattened and in a netCDF type, or None if it is complex.

    netCDF rejects a whole file that has an attribute of any other type or shape.
    """
    if array.dtype.kind == "c":
        return None
    wider_dtype = _NETCDF_ATTRIBUTE_DTYPES.get(array.dtype.name)
    return (array.astype(wider_dtype) if wider_dtype else array).reshape(-1)
