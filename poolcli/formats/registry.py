"""Detects the format of a location, and calls that format's module to open its source or create its sink."""

import os
import re
import stat
from dataclasses import replace
from importlib import import_module
from types import ModuleType

from poolcli.errors import Option, PoolError, add_error_context
from poolcli.formats.adapters import ValidRangeSource
from poolcli.formats.base import Sink, SinkRequest, Source
from poolcli.formats.catalog import (
    DICOM,
    DICOM_PREFIX_BYTES,
    FALLBACK_FORMAT,
    TIFF,
    ZARR,
    ZARR_NODE_FILES,
    Format,
    detect_local_format,
    has_dicom_signature,
)
from poolcli.formats.locations import Location, Output, ResourcePath, has_pattern_fields
from poolcli.model.volume import VolumeMetadata
from poolcli.storage.inputs import InputFile, InputSnapshot
from poolcli.storage.paths import is_url, join_path
from poolcli.storage.registry import is_file

_BIDS_LABEL_MAP = re.compile(r"(^|_)dseg$")
# Outside BIDS, "_phase" also ends the names of phase-contrast micrographs and of CT contrast phases.
_BIDS_PHASE_IMAGE = re.compile(r"(^|_)part-phase(_(?!.*(mask|dseg)$)|$)|_phasediff$|(^|_)sub-.*_phase[12]?$")


def _import_format_module(name: str | None) -> ModuleType:
    assert name
    return import_module(name)


def detect_input_format(location: Location) -> Format:
    """Return the format that reads `location`, by its suffix or else by its content."""
    path = location.path
    suffix_format = location.format if location.format and location.format.reader_module else None
    with add_error_context(path, "read it"):
        if not suffix_format:
            from poolcli.formats import unsupported

            unsupported.validate_suffix(location.name)
        if is_url(path):
            if suffix_format is TIFF and has_pattern_fields(path) and not is_file(path):
                raise PoolError("is a pattern, which needs a local directory to list; download the files first")
            return suffix_format or _detect_remote_format(location)
        if os.path.islink(path) and not os.path.exists(path):
            raise PoolError(f"is a broken link to {os.readlink(path)}; fetch that, as with datalad get")
        if "{" in path and not os.path.exists(path):
            if suffix_format is TIFF:
                return TIFF  # a pattern, such as img_z{z}.tif
            if has_pattern_fields(path):
                raise PoolError(t"is a pattern, which must end in .tif; list other files with {Option('stack', 'z')}")
        status = os.stat(path)
        is_directory = stat.S_ISDIR(status.st_mode)
        if not is_directory and not stat.S_ISREG(status.st_mode):
            raise PoolError("is not a regular file; save the stream to a file first")
        if not is_directory and not status.st_size:
            raise PoolError("is empty; copy or download it again")
        if suffix_format and not is_directory:
            return suffix_format
        content_format = detect_local_format(path)
        if is_directory and not content_format:
            raise PoolError(
                "is a directory with no Zarr store, DICOM or TIFF slices; name its files, as in directory/*.nii.gz"
            )
    return content_format or FALLBACK_FORMAT


def _detect_remote_format(location: Location) -> Format:
    from poolcli.formats import unsupported

    url = location.path
    if any(is_file(join_path(url, name)) for name in ZARR_NODE_FILES):
        return ZARR
    try:
        with InputFile(url) as input_file:
            prefix = input_file.file.read(DICOM_PREFIX_BYTES)
    except PoolError, OSError:
        unsupported.validate_directory(url)
        raise
    if has_dicom_signature(prefix):
        return DICOM
    if not prefix.startswith(unsupported.HDF5_SIGNATURE):
        unsupported.validate_generic_suffix(location.name)
    return FALLBACK_FORMAT


def open_source(location: Location) -> Source:
    """Open the volume at `location`, reading only its header."""
    try:
        file_format = detect_input_format(location)
        with add_error_context(str(location), "read it"):
            source: Source = _import_format_module(file_format.reader_module).open_source(location, InputSnapshot())
    except PoolError:
        from poolcli.formats import unsupported

        with add_error_context(location.path):
            unsupported.validate_unreadable_input(location)
        raise
    source.format = file_format
    source.open_location = open_source
    if _BIDS_LABEL_MAP.search(location.stem):
        source.volume = replace(source.volume, is_label_map=True)
    if _BIDS_PHASE_IMAGE.search(location.stem):
        source.volume = replace(source.volume, is_phase=True)
    if source.volume.valid_range is not None:
        source = ValidRangeSource(source)
        source.open_location = open_source
    return source


def make_sink(output: Output, volume: VolumeMetadata, request: SinkRequest) -> Sink:
    """Return the sink that writes `volume` to `output`, without creating any file."""
    with add_error_context(str(output.location), "write it"):
        sink: Sink = _import_format_module(output.format.writer_module).make_sink(output, volume, request)
        return sink


def list_output_resources(output: Output, may_replace: bool) -> list[ResourcePath]:
    """Return every resource that writing `output` would replace or remove. `may_replace` is whether --force applies."""
    if not (output.format.has_datasets or output.format.is_directory):
        return [] if output.level else [ResourcePath(output.location.path)]  # all levels share level 0's file
    with add_error_context(output.location.path, "write it"):
        writer = _import_format_module(output.format.writer_module)
        resources: list[ResourcePath] = writer.list_replaced_resources(output, may_replace)
        return resources


def read_parent_image(label_location: Location) -> VolumeMetadata:
    """Return the metadata of the OME image to which the label image `label_location` is added."""
    count_parent_levels(label_location)  # raises unless the store is an OME image
    with open_source(Location(label_location.path)) as source:
        return source.volume


def count_parent_levels(label_location: Location) -> int:
    """Return the number of levels of the OME image to which the label image `label_location` is added."""
    with add_error_context(label_location.path, "add to it"):
        return int(_import_format_module(ZARR.writer_module).count_levels(label_location.path))
