"""The conventions of netCDF-4, NeXus, Imaris, MATLAB and others: which datasets are volumes, and their metadata."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import h5py
import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.hdf5.files import get_attributes, read_portable_attributes, set_attributes
from poolcli.formats.metadata import cf, conventions
from poolcli.formats.metadata.attributes import (
    RECORD_KEY,
    apply_axis_names,
    apply_implied_axis_names,
    parse_length_unit,
    parse_numbers,
    parse_text,
    parse_text_list,
)
from poolcli.formats.metadata.conventions import select_invariant_attributes
from poolcli.model.boxes import Shape
from poolcli.model.volume import MAX_COORDINATE_COUNT, Coordinates, Scaling, VolumeMetadata

NETCDF_DTYPE_FALLBACKS = {"bool": "uint8", "float16": "float32"}  # for the types that netCDF lacks
_DIMENSION_ID_ATTRIBUTE = "_Netcdf4Dimid"
_PLACEHOLDER_SCALE_NAME = "This is a netCDF dimension but not a netCDF variable."
_OWNED_SCALE_ATTRIBUTE = "poolcli_scale"  # marks a scale written for an output, which is deleted once it is unused
_COORDINATE_ENCODING_ATTRIBUTES = ("units", "calendar", "scale_factor", "add_offset")
# The nodata value of a variable with no _FillValue. 8-bit types have none, since all their values may be valid.
_DEFAULT_FILL_VALUES = {
    "int16": -(2**15) + 1,
    "uint16": 2**16 - 1,
    "int32": -(2**31) + 1,
    "uint32": 2**32 - 1,
    "int64": -(2**63) + 2,
    "uint64": 2**64 - 2,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}

_MAX_DEFAULT_DEPTH = 8  # of a chain of `default` attributes

_DATASET_NAME = re.compile(r"/DataSet(?P<image>\d*)/ResolutionLevel (?P<level>\d+)/[^/]+/[^/]+/Data")
_DEFAULT_UNIT = "um"  # as the format defines it


def is_netcdf_file(file: Any) -> bool:
    """Return whether the netCDF library wrote `file`, or poolcli wrote it as netCDF."""
    if "_NCProperties" in file.attrs or is_classic_netcdf(file):
        return True
    root_names = (name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink))
    return any(
        h5py.h5a.exists(file.id, _DIMENSION_ID_ATTRIBUTE.encode(), obj_name=name.encode())
        for name in root_names
        if isinstance(name, str)
    )


def is_classic_netcdf(file: Any) -> bool:
    """Return whether `file` is restricted to netCDF's classic data model."""
    return "_nc3_strict" in file.attrs


def is_placeholder_scale(scale: Any) -> bool:
    """Return whether the dimension scale `scale` only names a dimension, and has no coordinates."""
    return parse_text(scale.attrs.get("NAME")).startswith(_PLACEHOLDER_SCALE_NAME)


def has_netcdf_dimension(datasets: Collection[Any]) -> bool:
    """Return whether any of `datasets` has a netCDF dimension ID."""
    return any(_DIMENSION_ID_ATTRIBUTE in dataset.attrs for dataset in datasets)


def get_default_attributes(dataset: Any, scales: Collection[Any]) -> dict[str, Any]:
    """Return the `_FillValue` that netCDF readers assume for `dataset`, if it is a netCDF variable and one applies."""
    is_variable = "_NCProperties" in dataset.file.attrs or has_netcdf_dimension((dataset, *scales))
    fill_value = _DEFAULT_FILL_VALUES.get(dataset.dtype.name)
    # poolcli writes _FillValue whenever an output has a nodata value.
    return {"_FillValue": fill_value} if fill_value and is_variable and RECORD_KEY not in dataset.attrs else {}


def attach_scales(dataset: Any, volume: VolumeMetadata, reserved_names: Collection[str], is_netcdf: bool) -> None:
    """Attach a scale to each axis of `dataset` that has coordinates in `volume`, or with `is_netcdf` to every axis.

    An equal scale in the same group is reused. No scale gets one of `reserved_names`.
    """
    group = dataset.parent
    attached_names = []
    for axis_index, (axis, length) in enumerate(zip(volume.axes, volume.shape, strict=True)):
        if not axis.coordinates and not is_netcdf:
            continue
        stem = axis.coordinates.name if axis.coordinates else axis.label or axis.name or f"dim_{axis_index}"
        for name in _generate_scale_names(stem.replace("/", "_")):
            if name in reserved_names or name in attached_names:
                continue
            if name not in group:
                _create_scale(group, name, length, axis.coordinates, is_netcdf)
            if _is_same_scale(group.get(name), length, axis.coordinates):
                dataset.dims[axis_index].attach_scale(group[name])
                attached_names.append(name)
                break


def _generate_scale_names(stem: str) -> Iterator[str]:
    yield stem
    yield from (f"{stem}_{number}" for number in count(1))


def _is_same_scale(node: Any, length: int, coordinates: Coordinates | None) -> bool:
    """Return whether `node` is a scale of `length` with `coordinates`, or a placeholder if they are None."""
    if not isinstance(node, h5py.Dataset) or not node.is_scale or node.shape != (length,):
        return False
    if coordinates is None or is_placeholder_scale(node):
        return coordinates is None and is_placeholder_scale(node)
    has_same_encoding = all(
        parse_text(node.attrs.get(name)) == parse_text(coordinates.attributes.get(name))
        for name in _COORDINATE_ENCODING_ATTRIBUTES
    )
    return has_same_encoding and np.array_equal(node[()], coordinates.values)


def _create_scale(group: Any, name: str, length: int, coordinates: Coordinates | None, is_netcdf: bool) -> None:
    attributes: dict[str, Any] = {_OWNED_SCALE_ATTRIBUTE: np.int8(1)}
    if is_netcdf:
        attributes[_DIMENSION_ID_ATTRIBUTE] = np.int32(_find_unused_dimension_id(group.file))
    if coordinates is None:
        scale = group.create_dataset(name, (length,), "f4", track_order=is_netcdf)
        scale.make_scale(f"{_PLACEHOLDER_SCALE_NAME}{length:10}")
    else:
        scale = group.create_dataset(name, data=coordinates.values, track_order=is_netcdf)
        scale.make_scale(name if is_netcdf else coordinates.name)
        attributes |= coordinates.attributes
    set_attributes(scale, attributes, is_netcdf)


def _find_unused_dimension_id(file: Any) -> int:
    """Return an ID that no dimension of `file` has. netCDF assigns consecutive IDs to scales that store none."""
    dimension_ids: list[int] = []

    def collect_id(_: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.is_scale:
            dimension_ids.append(int(np.ravel(node.attrs.get(_DIMENSION_ID_ATTRIBUTE, 0))[0]))

    file.visititems(collect_id)
    return max(max(dimension_ids, default=-1) + 1, len(dimension_ids))


def remove_dataset(file: Any, name: str) -> None:
    """Remove the link `name` from `file`, and any scales that poolcli wrote and only its dataset uses."""
    is_hard_link = isinstance(file.get(name, getlink=True), h5py.HardLink)
    is_last_link = is_hard_link and h5py.h5o.get_info(file[name].id).rc == 1
    if is_last_link and "DIMENSION_LIST" in file[name].attrs:
        with suppress(RuntimeError, KeyError, ValueError):  # references dangle in copied datasets
            for dimension in file[name].dims:
                for scale in dimension.values():
                    dimension.detach_scale(scale)
                    if _OWNED_SCALE_ATTRIBUTE in scale.attrs and not len(scale.attrs.get("REFERENCE_LIST", ())):
                        del file[scale.name]
    del file[name]


def create_parent_groups(file: Any, name: str, is_netcdf: bool) -> None:
    """Create the missing groups above the dataset `name`. netCDF can add only to groups that track creation order."""
    group = file
    for component in name.strip("/").split("/")[:-1]:
        group = group[component] if component in group else group.create_group(component, track_order=is_netcdf)


def _get_nexus_class(node: Any) -> str:
    return parse_text(get_attributes(node).get("NX_class"))


def _find_signal_name(group: Any) -> str | None:
    """Return the name of the dataset that the NXdata `group` marks as its signal."""
    if "signal" in group.attrs:
        names = [parse_text(group.attrs["signal"])]
    else:
        names = [name for name in group if parse_text(get_attributes(group.get(name)).get("signal")) == "1"]
    return next((name for name in names if isinstance(group.get(name), h5py.Dataset)), None)


def find_default_signal(file: Any) -> str | None:
    """Return the path of the signal that `default` attributes, or else single NeXus children, lead to from the root."""
    group = file
    group_path = ""
    for _ in range(_MAX_DEFAULT_DEPTH):
        if _get_nexus_class(group) == "NXdata" or "signal" in group.attrs:
            signal_name = _find_signal_name(group)
            return signal_name and f"{group_path}/{signal_name}"
        if "default" in group.attrs:
            child_names = [parse_text(group.attrs["default"])]
        else:
            child_names = [name for name in group if _get_nexus_class(group.get(name)) in ("NXentry", "NXdata")]
        if len(child_names) != 1 or not child_names[0] or not isinstance(group.get(child_names[0]), h5py.Group):
            break
        group = group[child_names[0]]
        group_path += f"/{child_names[0].strip('/')}"
    return None


def read_axis_fields(group: Any, dataset: Any) -> dict[int, str]:
    """Return the name of the field of the NXdata `group` that has the coordinates of each axis of `dataset`."""
    if _get_nexus_class(group) != "NXdata":
        return {}
    names = parse_text_list(group.attrs.get("axes", dataset.attrs.get("axes")))
    if len(names) == 1:
        names = re.split("[:,]", names[0])
    if len(names) != dataset.ndim:
        return {}
    return {axis: name for axis, name in enumerate(names) if name not in ("", ".")}


def find_scaling_fields(group: Any, name: str) -> dict[str, Any]:
    """Return the existing datasets with the `scaling_factor` and `offset` of the field `name`, by those two keys."""
    if _get_nexus_class(group) != "NXdata":
        return {}
    # In older files these fields have no prefix, and apply to the signal. A prefixed one takes precedence.
    prefixes = ["", f"{name}_"] if name in (_find_signal_name(group), "data") else [f"{name}_"]
    nodes = {}
    for prefix in prefixes:
        for key in ("scaling_factor", "offset"):
            if prefix + key in group:
                nodes[key] = group.get(prefix + key)
    return {key: node for key, node in nodes.items() if isinstance(node, h5py.Dataset)}


def read_nexus_scaling(fields: dict[str, Any]) -> Scaling | None:
    """Return the scaling in the result of `find_scaling_fields`. NeXus adds the offset before it multiplies."""
    values = {"scaling_factor": 1.0, "offset": 0.0}
    for key, node in fields.items():
        if node.size != 1 or not parse_numbers(node[()]).size or (key == "scaling_factor" and not node[()]):
            expected = "one nonzero number" if key == "scaling_factor" else "one number"
            raise PoolError(f"its NeXus field {node.name} is not {expected}; apply it to the values first")
        values[key] = float(parse_numbers(node[()])[0])
    scaling = Scaling(slope=values["scaling_factor"], intercept=values["offset"] * values["scaling_factor"])
    return None if scaling == (1, 0) else scaling


def read_text(node: Any, name: str) -> str:
    """Return the attribute `name` of an HDF5 `node` as text; empty if the node or the attribute is absent."""
    value = get_attributes(node).get(name, "")
    if isinstance(value, np.ndarray):
        items = value.reshape(-1).tolist()
        value = b"".join(item if isinstance(item, bytes) else str(item).encode() for item in items)
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            value = value.decode("latin-1")
    return str(value).strip("\0 ")


def _read_number(node: Any, name: str) -> float | None:
    """Return a numeric attribute, which may have a decimal comma, or None if it is absent."""
    value = read_text(node, name)
    if not value:
        return None
    try:
        number = float(value.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise PoolError(f"has Imaris attribute {name} = {value[:40]!r}; expected a finite number; export it again")
    return number


def is_imaris_dataset(dataset: Any) -> bool:
    """Return whether `dataset` holds the voxels of one time point and channel of an Imaris image."""
    if dataset.ndim != 3 or not dataset.name.endswith("/Data"):
        return False
    return "ImageSizeX" in dataset.parent.attrs or bool(_DATASET_NAME.fullmatch(dataset.name))


def apply_imaris_attributes(dataset: Any, volume: VolumeMetadata) -> VolumeMetadata:
    """Crop `volume`, whose `dataset` is padded to whole chunks, and set its spacing and origin from the extents."""
    match = _DATASET_NAME.fullmatch(dataset.name)
    image_info = dataset.file.get(f"DataSetInfo{match['image'] if match else ''}/Image")
    is_full_resolution = match is not None and int(match["level"]) == 0
    shape = tuple(
        _read_length(dataset.parent, image_info if is_full_resolution else None, axis_name, stored_length)
        for axis_name, stored_length in zip("ZYX", volume.shape, strict=True)
    )
    volume = apply_implied_axis_names(replace(volume, shape=shape))
    for axis, length in enumerate(shape):
        low = _read_number(image_info, f"ExtMin{2 - axis}")
        high = _read_number(image_info, f"ExtMax{2 - axis}")
        if low is None or high is None:
            continue
        unit = parse_length_unit(read_text(image_info, "Unit") or _DEFAULT_UNIT, "Imaris attribute Unit")
        spacing = (high - low) * unit.factor / length
        volume = conventions.apply_axis_spacing(volume, axis, spacing, unit.name, low * unit.factor + spacing / 2)
    return volume


def _read_length(channel_group: Any, image_info: Any, axis_name: str, stored_length: int) -> int:
    """Return the length of the axis X, Y or Z without padding. `image_info` is None below the full resolution."""
    level_length = _read_number(channel_group, f"ImageSize{axis_name}")
    image_length = _read_number(image_info, axis_name)
    if level_length and image_length and image_length > level_length:
        raise PoolError(
            f"has Imaris attribute ImageSize{axis_name} = {level_length:g} at full resolution; "
            f"expected the image's {axis_name} = {image_length:g}; export it again"
        )
    length = image_length or level_length
    if length is None:
        return stored_length
    if not length.is_integer() or not 1 <= length <= stored_length:
        raise PoolError(
            f"is a corrupt Imaris file: ImageSize{axis_name} is {length:g}; "
            f"expected 1 to the stored length {stored_length}; copy it again"
        )
    return int(length)


class EnumHeader(NamedTuple):
    """The members of a source's HDF5 enum type, by name. An HDF5 output keeps them."""

    members: Mapping[str, int]


def validate_not_minc(file: Any) -> None:
    """Raise a PoolError if `file` is MINC-2, whose stored values would be misread."""
    if "minc-2.0" in file:
        raise PoolError("is MINC-2, which scales each slice separately; convert it with mnc2nii first")


def list_volume_shapes(file: Any) -> dict[str, Shape]:
    """Return the shape of each numeric dataset in `file` by path, without auxiliary ones unless there are no others."""
    shapes: dict[str, Shape] = {}
    auxiliary_paths: set[str] = set()
    visited_ids: set[Any] = set()

    def visit_link(name: str, _: Any) -> None:
        link = file.get(name, getlink=True)
        node = file.get(name) if isinstance(link, h5py.HardLink | h5py.ExternalLink) else None
        if not isinstance(node, h5py.Dataset) or name.startswith(("#refs#", "#subsystem#")) or node.id in visited_ids:
            return
        visited_ids.add(node.id)
        path = "/" + name
        with suppress(TypeError):
            if node.shape and node.dtype.kind in "biufc" and not _is_matlab_non_array(node):
                shapes[path] = node.shape
        if node.is_scale or parse_text(node.attrs.get("CLASS")) == "PALETTE":
            auxiliary_paths.add(path)
        group_path = path.rpartition("/")[0]
        auxiliary_paths.update(
            f"{group_path}/{sibling_name}" for sibling_name in cf.list_auxiliary_variables(node.attrs)
        )

    file.visititems_links(visit_link)
    return {path: shape for path, shape in shapes.items() if path not in auxiliary_paths} or shapes


def _is_matlab_non_array(dataset: Any) -> bool:
    """Return whether `dataset` is MATLAB text (as uint16), an empty array's shape, or part of a sparse matrix."""
    matlab_class = parse_text(dataset.attrs.get("MATLAB_class"))
    is_numeric = not matlab_class or re.fullmatch(r"double|single|logical|u?int\d+", matlab_class)
    return not is_numeric or "MATLAB_empty" in dataset.attrs or "MATLAB_sparse" in dataset.parent.attrs


def apply_conventions(dataset: Any, group: Any, name: str, volume: VolumeMetadata) -> tuple[VolumeMetadata, list[Any]]:
    """Return `volume` with the file's metadata for `dataset`, and the auxiliary datasets that were read for it.

    `dataset` is the member `name` of `group`.
    """
    if _is_matlab_non_array(dataset):
        raise PoolError("is MATLAB text, or an empty or sparse matrix, not a numeric array")
    scales = _find_scales(dataset, group)
    scaling_fields = find_scaling_fields(group, name)
    auxiliary_datasets = [*(scale for _, scale in scales.values()), *scaling_fields.values()]
    attributes = get_default_attributes(dataset, auxiliary_datasets) | read_portable_attributes(dataset)
    volume = replace(volume, scaling=read_nexus_scaling(scaling_fields))
    volume = conventions.apply_attributes(volume, attributes)
    if "_NCProperties" in dataset.file.attrs or has_netcdf_dimension(auxiliary_datasets):
        volume = replace(volume, file_attributes=select_invariant_attributes(read_portable_attributes(dataset.file)))
    if not volume.has_explicit_axis_names:
        volume = apply_axis_names(volume, [scales[axis][0] if axis in scales else "" for axis in range(dataset.ndim)])
    for axis, (scale_name, scale) in scales.items():
        coordinate_scaling_fields = find_scaling_fields(group, scale_name)
        auxiliary_datasets += coordinate_scaling_fields.values()
        coordinates = _read_coordinates(scale_name, scale, coordinate_scaling_fields, volume.shape[axis])
        if coordinates:
            volume = conventions.apply_axis_coordinates(volume, axis, coordinates)
    volume = _apply_label_type(dataset, volume)
    return _apply_microscopy_conventions(dataset, volume), auxiliary_datasets


def _find_scales(dataset: Any, group: Any) -> dict[int, tuple[str, Any]]:
    """Return the name and dataset of the dimension scale or NeXus axis field of each axis that has one."""
    scales = {axis: (name, group.get(name)) for axis, name in read_axis_fields(group, dataset).items()}
    if "DIMENSION_LIST" in dataset.attrs:
        with suppress(RuntimeError, OSError, KeyError, ValueError, AttributeError):  # references dangle in copies
            attached = {axis: dimension[0] for axis, dimension in enumerate(dataset.dims) if len(dimension)}
            scales = {axis: (node.name.rpartition("/")[2], node) for axis, node in attached.items()}
    return {axis: (name, node) for axis, (name, node) in scales.items() if isinstance(node, h5py.Dataset)}


def _read_coordinates(name: str, scale: Any, scaling_fields: dict[str, Any], length: int) -> Coordinates | None:
    """Return the coordinates in `scale` for an axis of `length`, or None if it has no usable ones."""
    has_valid_shape = scale.shape in ((length,), (length + 1,)) and length <= MAX_COORDINATE_COUNT
    if not has_valid_shape or scale.dtype.kind not in "iuf" or is_placeholder_scale(scale):
        return None
    attributes = read_portable_attributes(scale)
    values = cf.unpack_values(scale[()], attributes, read_nexus_scaling(scaling_fields))
    if len(values) > length:  # NeXus lists bin edges, which become centers
        values = (values[1:].astype(float) + values[:-1]) / 2
    return Coordinates(
        name=parse_text(attributes.get("NAME")) or name,
        values=values,
        attributes=select_invariant_attributes(attributes),
    )


def _apply_label_type(dataset: Any, volume: VolumeMetadata) -> VolumeMetadata:
    """Mark `volume` as labels if `dataset` has an enum type or is an indexed image."""
    members = h5py.check_enum_dtype(dataset.dtype)
    if members:
        label_names = {int(value): parse_text(name) for name, value in members.items()}
        return replace(volume, is_label_map=True, label_names=label_names, header=EnumHeader(members))
    is_indexed = parse_text(dataset.attrs.get("IMAGE_SUBCLASS")) == "IMAGE_INDEXED"
    return replace(volume, is_label_map=True) if is_indexed else volume


def _apply_microscopy_conventions(dataset: Any, volume: VolumeMetadata) -> VolumeMetadata:
    """Apply the metadata of Imaris or BigDataViewer, if one of them wrote `dataset`."""
    if is_imaris_dataset(dataset):
        return apply_imaris_attributes(dataset, volume)
    match = re.fullmatch(r"/t\d+/(?P<setup>s\d+)/\d+/cells", dataset.name)
    if not match:
        return volume
    # BigDataViewer stores unsigned values in a signed type.
    declared_dtype = parse_text(get_attributes(dataset.file.get(match["setup"])).get("dataType")) or "uint16"
    if volume.dtype.kind == "i" and declared_dtype == "u" + volume.dtype.name and RECORD_KEY not in dataset.attrs:
        volume = replace(volume, dtype=np.dtype(declared_dtype))
    return apply_implied_axis_names(volume)
