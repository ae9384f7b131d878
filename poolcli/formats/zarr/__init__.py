"""Zarr 2 and 3, and OME-Zarr."""

from importlib.util import find_spec

from poolcli.errors import make_missing_extra_error

if not find_spec("zarr"):
    raise make_missing_extra_error("Zarr", "zarr")
