"""Reads ITK's HDF5 transform files: linear transforms, displacement fields, and composites of both."""

from contextlib import ExitStack
from math import prod
from typing import Any

import h5py
import numpy as np

from poolcli.errors import PoolError, format_shape
from poolcli.formats.adapters import SourceAdapter
from poolcli.formats.base import Source
from poolcli.formats.hdf5.files import open_input
from poolcli.formats.locations import Location
from poolcli.formats.metadata.affines import LPS_TO_RAS
from poolcli.formats.raw import RawArrayLayout, read_box_in_runs
from poolcli.formats.registry import open_source
from poolcli.formats.transforms.base import OpenField, TransformContent
from poolcli.formats.transforms.fields import LPS_VECTOR_MATRIX, describe_field
from poolcli.formats.transforms.itk_classes import (
    FIELD_CLASSES,
    TransformType,
    build_affine,
    order_components,
    validate_linear_class,
)
from poolcli.formats.transforms.matrices import validate_numbers
from poolcli.model.boxes import Array, Box
from poolcli.model.transforms import DisplacementField
from poolcli.model.volume import VolumeMetadata
from poolcli.storage.inputs import InputFile

_GROUP_NAME = "TransformGroup"
_NAME_PREFIXES = ("Transform", "Tranform")  # older versions of ITK misspelled the names of the parameters
_MAX_TRANSFORM_COUNT = 10_000
_MAX_PARAMETER_COUNT = 100  # of anything but a field's vectors
_MIN_BLOCK_LENGTH = 2**17  # values that are decoded at once
_BUFFERS_PER_BLOCK = 4  # the block, and a chunk as stored, as inflated and as unshuffled


class FlatFieldSource(SourceAdapter):
    """Presents the 1-D dataset `inner`, which lists vectors with x varying fastest, as the field `volume`.

    A chunk spans whole rows or planes, so a chunked dataset is read sequentially.
    """

    def __init__(self, inner: Source, volume: VolumeMetadata) -> None:
        super().__init__(inner, volume, volume)
        self._layout = RawArrayLayout(inner.location.path, 0, volume.shape, volume.storage_order, volume.dtype)
        self.chunks = None
        self._block_indices = range(0)
        self._block = np.empty(0, volume.dtype)
        if inner.chunks:
            self.is_sequential = True
            self._block_length = inner.chunks[0] * max(1, _MIN_BLOCK_LENGTH // inner.chunks[0])
            self.resident_bytes += _BUFFERS_PER_BLOCK * self._block_length * volume.dtype.itemsize

    def read_box(self, box: Box, out: Array) -> None:
        read_box_in_runs(self._layout, self._read_run, box, out)

    def _read_run(self, buffer: memoryview, byte_offset: int) -> None:
        values = np.frombuffer(buffer, self.volume.dtype)
        index = byte_offset // values.itemsize
        if not self.is_sequential:
            self.inner.read_box((range(index, index + len(values)),), values)
            return
        while len(values):
            if index not in self._block_indices:
                self._load_block(index)
            available_values = self._block[index - self._block_indices.start :][: len(values)]
            values[: len(available_values)] = available_values
            values = values[len(available_values) :]
            index += len(available_values)

    def _load_block(self, index: int) -> None:
        """Decode the block of whole chunks that contains the value at `index`."""
        start = index - index % self._block_length
        indices = range(start, min(start + self._block_length, self.inner.volume.shape[0]))
        if len(self._block) != len(indices):
            self._block = np.empty(len(indices), self.volume.dtype)
        self.inner.read_box((indices,), self._block)
        self._block_indices = indices


def _find_parameters(group: Any, name: str) -> Any:
    """Return the 1-D float dataset of `group` for `name`, Parameters or FixedParameters, or None if it has none."""
    dataset = next((group[prefix + name] for prefix in _NAME_PREFIXES if prefix + name in group), None)
    if dataset is not None and not (isinstance(dataset, h5py.Dataset) and dataset.ndim == 1):
        raise PoolError(f"has a {dataset.name} that is not a list of numbers; export the transform again")
    return dataset


def _read_parameters(group: Any, name: str) -> Array:
    dataset = _find_parameters(group, name)
    if dataset is None:
        return np.empty(0)
    if dataset.size > _MAX_PARAMETER_COUNT:
        raise PoolError(f"has {dataset.size:,} numbers in {dataset.name}, expected at most {_MAX_PARAMETER_COUNT}")
    return np.asarray(dataset[()], float)


def _read_type(group: Any) -> TransformType:
    dataset = group.get("TransformType")
    if not isinstance(dataset, h5py.Dataset) or dataset.size != 1 or not h5py.check_string_dtype(dataset.dtype):
        raise PoolError(f"has no TransformType text in {group.name}; export the transform again")
    return TransformType.from_text(np.asarray(dataset[()]).item().decode(errors="replace"))


def _open_field(path: str, group: Any, dimension: int, exit_stack: ExitStack) -> OpenField:
    """Open the field in `group` of the file at `path`. Its fixed parameters are size, origin, spacing and direction."""
    fixed_parameters = _read_parameters(group, "FixedParameters")
    validate_numbers(fixed_parameters, [dimension * (3 + dimension)], f"the FixedParameters of {group.name}")
    size, origin, spacing, *direction_rows = fixed_parameters.reshape(-1, dimension)
    shape = (*map(int, size), dimension)
    dataset = _find_parameters(group, "Parameters")
    value_count = 0 if dataset is None else dataset.size
    if min(shape) < 1 or value_count != prod(shape):
        raise PoolError(
            f"has {value_count:,} numbers in the Parameters of {group.name}, expected a field of shape "
            f"{format_shape(shape)}; export the transform again"
        )
    if dataset.dtype.kind != "f" or dataset.dtype.itemsize < 4:
        raise PoolError(f"has {dataset.dtype} vectors in {group.name}, expected float32 or float64")
    lps_affine = np.eye(4)
    lps_affine[:dimension, :dimension] = np.array(direction_rows) * spacing
    lps_affine[:dimension, 3] = origin
    flat_source = exit_stack.enter_context(open_source(Location(path, dataset.name)))
    storage_order = (*reversed(range(dimension)), dimension)
    stored_volume = VolumeMetadata.from_shape(shape, flat_source.volume.dtype, storage_order)
    volume = describe_field(stored_volume, LPS_TO_RAS @ lps_affine)
    return OpenField(DisplacementField(volume, LPS_VECTOR_MATRIX), FlatFieldSource(flat_source, volume))


def _list_groups(file: Any) -> list[Any]:
    """List the group of each transform in `file`, in the order of their numbers."""
    parent = file.get(_GROUP_NAME)
    if not isinstance(parent, h5py.Group):
        raise PoolError(f"is HDF5 without the group /{_GROUP_NAME}, expected a transform that ITK or ANTs wrote")
    groups = [parent.get(str(index)) for index in range(min(len(parent), _MAX_TRANSFORM_COUNT))]
    if len(groups) < len(parent) or not all(isinstance(group, h5py.Group) for group in groups):
        raise PoolError(
            f"has {len(parent)} members in /{_GROUP_NAME}, expected up to {_MAX_TRANSFORM_COUNT:,} groups "
            "numbered from 0; export the transform again"
        )
    return groups


def read_transforms(input_file: InputFile, exit_stack: ExitStack) -> TransformContent:
    """Read the transforms in `input_file`. The sources of its fields stay open until `exit_stack` closes."""
    with open_input(input_file) as file:
        groups = _list_groups(file)
        types = list(map(_read_type, groups))
        components: list[Array | OpenField] = []
        for transform_type, group in order_components(types, list(zip(types, groups, strict=True))):
            if transform_type.class_name in FIELD_CLASSES:
                components.append(_open_field(input_file.path, group, transform_type.dimension, exit_stack))
                continue
            validate_linear_class(transform_type)
            parameters = _read_parameters(group, "Parameters")
            components.append(build_affine(transform_type, parameters, _read_parameters(group, "FixedParameters")))
    return TransformContent(components, "itk", types[0].dimension)
