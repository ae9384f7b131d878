"""Reads and writes NRRD images and their geometry."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats import raw, text
from poolcli.formats.base import SinkRequest, Source
from poolcli.formats.locations import Location, Output
from poolcli.formats.metadata import affines
from poolcli.formats.metadata.attributes import RECORD_KEY, STAMP_KEY, parse_unit_name
from poolcli.formats.nrrd import header
from poolcli.formats.nrrd.header import (
    TYPE_NAMES,
    Header,
    format_header,
    is_segmentation,
    parse_label_names,
    parse_layer_names,
    quote_string,
    read_header,
)
from poolcli.model.boxes import Array, DType, pad_to_3d
from poolcli.model.volume import Axis, VolumeMetadata, normalize_axis_name
from poolcli.storage import codecs
from poolcli.storage.inputs import InputFile, InputSnapshot

DOMAIN_KINDS = ("domain", "space", "time", "???", "none", "")
# The kinds whose values are coordinates in the measurement frame.
ORIENTED_KINDS = (
    *("point", "vector", "covariant-vector", "normal", "2-vector", "3-vector", "3-gradient", "3-normal"),
    *("2d-symmetric-matrix", "2d-masked-symmetric-matrix", "2d-matrix", "2d-masked-matrix"),
    *("3d-symmetric-matrix", "3d-masked-symmetric-matrix", "3d-matrix", "3d-masked-matrix"),
)
_OTHER_KINDS = (
    *("list", "stub", "scalar", "complex", "4-vector", "quaternion"),
    *("3-color", "rgb-color", "hsv-color", "xyz-color", "4-color", "rgba-color"),
)
# The signs that convert each space to LPS. ITK takes the spaces that are not anatomical for LPS.
_LPS_SIGNS = {
    **dict.fromkeys(("rightanteriorsuperior", "ras", "rast"), (-1, -1, 1)),
    **dict.fromkeys(("leftanteriorsuperior", "las", "last"), (1, -1, 1)),
    **dict.fromkeys(("leftposteriorsuperior", "lps", "lpst", "scannerxyz", "scannerxyzt"), (1, 1, 1)),
    **dict.fromkeys(("3drighthanded", "3dlefthanded", "rightup", "rightdown", ""), (1, 1, 1)),
}

_LINE_BLOCK_BYTES = 2**16

_COLOR_KINDS = {3: "RGB-color", 4: "RGBA-color"}


def parse_lps_signs(header: Header) -> Array:
    """Return the three signs that convert coordinates in the header's space to LPS."""
    name = re.sub(r"[\s_-]", "", header.fields.get("space", "").lower()).removesuffix("time")
    if name not in _LPS_SIGNS:
        raise header.make_error("space", "a space of the NRRD format, such as left-posterior-superior or RAS")
    return np.array(_LPS_SIGNS[name], float)


def parse_kinds(header: Header) -> list[str]:
    """Return the kind of each axis in lower case, with Teem's abbreviations expanded."""
    kinds = []
    for spelling in header.parse_axis_strings("kinds"):
        kind = spelling.lower().removeprefix("contravariant-")
        kind = re.sub(r"-sym-", "-symmetric-", kind).replace("tensor", "matrix")
        kind = re.sub(r"^(rgba?|hsv|xyz)(color)?$", r"\1-color", kind)
        if kind not in (*DOMAIN_KINDS, *ORIENTED_KINDS, *_OTHER_KINDS):
            raise header.make_error("kinds", "kinds of the NRRD format, such as domain, list or vector")
        kinds.append(kind)
    return kinds


def apply_geometry(volume: VolumeMetadata, header: Header) -> VolumeMetadata:
    """Return `volume` with the axis names and the geometry that `header` describes."""
    directions = header.parse_directions()
    sampling = _parse_axis_sampling(header)
    signs = parse_lps_signs(header)
    origin = _parse_origin(header, directions)
    names = _name_axes(header, directions, sampling)
    volume = affines.assign_named_axes(volume, names)
    if "t" in names:
        index = names.index("t")
        time = sampling[index]
        if index in directions and directions[index].any():
            time = _parse_time_direction(header, directions[index], origin)
        volume = volume.replace_axis(index, time._replace(name="t") if time.spacing else Axis("t"))
    if "x" not in names:
        return volume
    spatial_sampling = [sampling[index] for index in volume.spatial_axes]
    units = _parse_spatial_units(header, spatial_sampling)
    if directions.keys() >= set(volume.spatial_axes):
        steps = np.array([directions[index] for index in volume.spatial_axes])
        if steps[:, 3:].any():
            raise header.make_error("space directions", "spatial axes without a time component")
        steps = affines.pad_vectors_to_3d(steps) * signs
        field_names = "space directions, space origin and space units"
    else:
        steps = affines.pad_vectors_to_3d(np.diag([axis.spacing or 0.0 for axis in spatial_sampling])) * signs
        if not steps.any() and origin is None:
            return volume
        if not steps.any():
            steps = np.eye(len(steps), 3)
        elif (steps < 0).any():  # an orientation needs a step on every axis, and ITK takes 1 for an unknown spacing
            steps += np.eye(len(steps), 3) * ~steps.any(axis=1, keepdims=True)
        field_names = "spacings, axis mins and units"
    if origin is None:
        origin = np.array([0.0 if directions else axis.origin or 0.0 for axis in spatial_sampling])
    grid = affines.LpsGrid(steps, affines.pad_vectors_to_3d(origin) * signs, units)
    return affines.apply_lps_grid(volume, grid, header.keys.get(affines.UNORIENTED_KEY), field_names)


def _parse_origin(header: Header, directions: Mapping[int, Array]) -> Array | None:
    vectors = header.parse_vectors("space origin") or [None]
    origin = vectors[0]
    min_length = min(3, max(map(len, directions.values()), default=1))
    if len(vectors) > 1 or (origin is not None and len(origin) < min_length):
        raise header.make_error("space origin", "one vector, as long as those of space directions")
    return origin


def _parse_axis_sampling(header: Header) -> list[Axis]:
    """Return the spacing, unit and origin of each axis from the fields that do not depend on a space."""
    axes = []
    for size, spacing, minimum, maximum, centering, unit in zip(
        header.parse_sizes(),
        header.parse_axis_numbers("spacings"),
        header.parse_axis_numbers("axis mins"),
        header.parse_axis_numbers("axis maxs"),
        map(str.lower, header.parse_axis_strings("centerings")),
        header.parse_axis_strings("units"),
        strict=True,
    ):
        if centering not in ("cell", "node", "???", "none", ""):
            raise header.make_error("centerings", "cell, node or ??? for each axis")
        interval_count = size - 1 if centering == "node" else size
        if math.isnan(spacing) and interval_count:
            spacing = (maximum - minimum) / interval_count
        origin = minimum if centering == "node" else minimum + spacing / 2
        axis = Axis(unit=parse_unit_name(unit.strip("?")))
        if math.isfinite(spacing) and spacing:
            axis = axis._replace(spacing=spacing, origin=origin if math.isfinite(origin) else None)
        axes.append(axis)
    return axes


def _name_axes(header: Header, directions: Mapping[int, Array], sampling: Sequence[Axis]) -> list[str | None]:
    """Name the spatial axes x, y and z, a series t, and the other axes c, v and w."""
    kinds = parse_kinds(header)
    labels = [normalize_axis_name(label) for label in header.parse_axis_strings("labels")]
    indices = range(len(kinds))
    time_axes = [index for index in indices if kinds[index] == "time" or labels[index] == "t"]
    time_axes += [index for index, vector in directions.items() if vector[3:4].any() and not vector[:3].any()]
    if directions:
        candidates = [index for index in directions if index not in time_axes]
        sampled_axes = [index for index in candidates if directions[index][:3].any()]
        if len(sampled_axes) > 3:
            raise header.make_error("space directions", "at most three spatial axes, and none for the others")
    else:
        candidates = [index for index in indices if kinds[index] in DOMAIN_KINDS and labels[index] != "c"]
        candidates = [index for index in candidates if index not in time_axes]
        sampled_axes = [index for index in candidates if sampling[index].spacing]
    spatial_axes = sampled_axes if len(sampled_axes) >= 3 else candidates
    names = dict(zip(spatial_axes, "xyz", strict=False))
    if time_axes:
        names[time_axes[0]] = "t"
    for index in indices:
        if index not in names:
            is_series = index > 0 and labels[index] != "c" and kinds[index] in (*DOMAIN_KINDS, "list")
            unused_names = [name for name in ("tcvw" if is_series else "cvw") if name not in names.values()]
            names[index] = unused_names[0] if unused_names else ""
    return [names[index] or None for index in indices]


def _parse_time_direction(header: Header, direction: Array, origin: Array | None) -> Axis:
    """Return the spacing, unit and origin of a time axis that has the space direction `direction`."""
    if np.count_nonzero(direction) > 1:
        raise header.make_error("space directions", "a time axis without a spatial component")
    component = int(abs(direction).argmax())
    units = header.parse_strings("space units")
    return Axis(
        spacing=float(direction[component]),
        unit=parse_unit_name(units[component]) if component < len(units) else None,
        origin=float(origin[component]) if origin is not None and component < len(origin) else None,
    )


def _parse_spatial_units(header: Header, spatial_sampling: Sequence[Axis]) -> list[str | None]:
    """Return the units of the three world coordinates, from space units or else from the units of the axes."""
    space_units = [unit for unit in header.parse_strings("space units")[:3] if unit.strip("? ")]
    axis_units = [axis.unit or "" for axis in spatial_sampling]
    if space_units and len(set(space_units)) > 1 and len(space_units) < len(spatial_sampling):
        raise header.make_error("space units", "a unit for each coordinate")
    units = [affines.parse_itk_unit(unit) for unit in space_units or axis_units]
    units += units[:1] * (3 - len(units))
    for axis_unit in filter(None, axis_units):
        if affines.parse_itk_unit(axis_unit) not in units:
            raise header.make_error("units", "the same units as in space units")
    directions = header.parse_directions().values()
    is_diagonal = all(np.flatnonzero(vector).tolist() == [row] for row, vector in enumerate(directions))
    if not space_units and len(set(units)) > 1 and not is_diagonal:
        raise header.make_error("units", "one unit for all axes that have space directions")
    return units


class SourceMetadata(NamedTuple):
    """What a NRRD output may retain of a NRRD source."""

    header: Header
    axis_names: tuple[str | None, ...]
    # The first non-spatial axis, which lists vector components, diffusion volumes or segmentation layers.
    component_axis: int | None
    measurement_frame: Array | None  # a row for each of its axes, in the world coordinates of the source's volume


def _parse_measurement_frame(header: Header, volume: VolumeMetadata) -> Array | None:
    """Return the frame of the header's vectors, tensors and gradients. By default it is the header's space."""
    vectors = header.parse_vectors("measurement frame")
    rows = [vector[:3] for vector in vectors if vector is not None]
    signs = parse_lps_signs(header)
    has_oriented_kind = any(kind in ORIENTED_KINDS for kind in parse_kinds(header))
    has_gradients = any(name.startswith("DWMRI_") for name in header.keys)
    if rows:
        if len(rows) != len(vectors) or len(rows[:3]) != len(rows[0]):
            raise header.make_error("measurement frame", "one vector for each coordinate of the space")
        frame = np.array(rows[:3])
    elif has_oriented_kind or has_gradients:
        frame = np.eye(3 if "space" in header.fields else len(volume.spatial_axes))
    else:
        return None
    if volume.affine is not None:
        signs *= np.diagonal(affines.LPS_TO_RAS)[:3]
    frame *= signs[: len(frame)]
    return frame


def _build_volume(header: Header, dtype: DType, location: Location) -> VolumeMetadata:
    shape = header.parse_sizes()
    volume = VolumeMetadata.from_shape(shape, dtype, tuple(reversed(range(len(shape)))))
    volume = apply_geometry(volume, header)
    component_axis = next((index for index in range(len(shape)) if index not in volume.spatial_axes), None)
    metadata = SourceMetadata(
        header=header,
        axis_names=tuple(axis.name for axis in volume.axes),
        component_axis=component_axis,
        measurement_frame=_parse_measurement_frame(header, volume),
    )
    label_names = parse_label_names(header.keys)
    is_labels = bool(label_names) or is_segmentation(header.keys) or location.suffix == ".seg.nrrd"
    gradient_keys = sorted(item for item in header.keys.items() if item[0].startswith("DWMRI_"))
    return replace(
        volume,
        format_name="nrrd",
        is_lps_by_default=True,
        is_label_map=is_labels,
        label_names=label_names,
        layer_names=() if component_axis is None else parse_layer_names(header.keys, shape[component_axis]),
        gradient_signature=repr((gradient_keys, metadata.measurement_frame)) if gradient_keys else None,
        header=metadata,
    )


def _start_decoder(input_file: InputFile, offset: int, encoding: str, dtype: DType) -> None:
    """Make `input_file.stream` decode the file from the byte `offset`."""
    input_file.file.seek(offset)
    if encoding == "gzip":
        input_file.attach_gzip_decoder()
    elif encoding == "bzip2":
        input_file.attach_decoder(codecs.decode_bzip2(input_file.file), codecs.MAX_BZIP2_RATIO)
    elif encoding == "ascii":
        input_file.attach_decoder(text.decode_text(input_file.file, dtype), dtype.itemsize)
    else:
        input_file.attach_decoder(text.decode_hex(input_file.file), 1)


def _skip_lines(input_file: InputFile, offset: int, header: Header) -> int:
    """Return the byte offset after the lines that `header` skips from `offset`."""
    remaining_count = header.parse_integer("line skip", minimum=0)
    reader = input_file.open_reader()
    reader.seek(offset)
    while remaining_count:
        if not (text := reader.readline(_LINE_BLOCK_BYTES)):
            raise header.make_error("line skip", "fewer lines than the data has, unless the file is truncated")
        remaining_count -= text.endswith(b"\n")
    return reader.tell()


def _seek_voxels(input_file: InputFile, offset: int, header: Header, dtype: DType, voxel_bytes: int) -> int:
    """Apply the skips of `header` from the byte `offset`. Return the offset of the voxels in the decoded content."""
    encoding = header.parse_encoding()
    byte_skip = header.parse_integer("byte skip", minimum=-1)  # -1 means that the voxels end the data
    offset = _skip_lines(input_file, offset, header)
    if encoding == "raw":
        return offset + byte_skip if byte_skip >= 0 else max(offset, input_file.state.size - voxel_bytes)
    if encoding in ("ascii", "hex"):  # these skip bytes of the file, and the others skip decoded bytes
        if not 0 <= byte_skip <= input_file.state.size:
            raise header.make_error("byte skip", f"0 to {input_file.state.size} with the encoding {encoding}")
        _start_decoder(input_file, offset + byte_skip, encoding, dtype)
        return 0
    if byte_skip < 0:
        _start_decoder(input_file, offset, encoding, dtype)
        byte_skip = max(0, codecs.skip_bytes(input_file.stream, math.inf) - voxel_bytes)
    _start_decoder(input_file, offset, encoding, dtype)
    return codecs.skip_bytes(input_file.stream, byte_skip)


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open an .nrrd, or an .nhdr with its data file."""
    raw.validate_no_dataset(location, "an NRRD file")
    with ExitStack() as on_failure, codecs.translate_inflate_errors():
        input_file = on_failure.enter_context(InputFile(location.path))
        header = read_header(input_file)
        dtype = header.parse_dtype()
        volume = _build_volume(header, dtype, location)
        offset = header.byte_count
        if "data file" in header.fields:
            input_file = on_failure.enter_context(raw.open_data_file(input_file, header.fields["data file"], snapshot))
            offset = 0
        offset = _seek_voxels(input_file, offset, header, dtype, volume.nbytes)
        source = raw.make_raw_array_source(location, volume, snapshot, dtype, offset, input_file)
        source.resident_bytes += header.resident_bytes
        on_failure.pop_all()
        return source


class Components(NamedTuple):
    """The part of the source's component axis that an output has unchanged."""

    axis: int  # of the output's volume
    indices: range  # in the source
    source_length: int
    kind: str  # as the source spells it


def _find_components(volume: VolumeMetadata, source: SourceMetadata | None) -> Components | None:
    """Locate the source's component axis in `volume`, unless it was dropped or pooled, or the values changed."""
    if source is None or source.component_axis is None or volume.value_semantics != "same":
        return None
    name = source.axis_names[source.component_axis]
    axis = volume.find_named_axis(name) if volume.is_edited else source.component_axis  # --axis-names may rename it
    if axis is None or axis in volume.spatial_axes or volume.axes[axis].is_pooled:
        return None
    start = round(volume.axes[axis].shift)
    return Components(
        axis=axis,
        indices=range(start, start + volume.shape[axis]),
        source_length=source.header.parse_sizes()[source.component_axis],
        kind=source.header.parse_axis_strings("kinds")[source.component_axis],
    )


def _format_vectors(vectors: Array) -> list[str]:
    return [f"({affines.format_numbers(vector, ',')})" for vector in vectors]


class NrrdSink(raw.RawArraySink):
    """Writes an attached NRRD in LPS: components if they are the fastest axis, then space, then the other axes."""

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        volume.validate_even_spacing("NRRD")
        self._source = volume.header if isinstance(volume.header, SourceMetadata) else None
        self._components = _find_components(volume, self._source)
        self._diffusion_keys = self._select_diffusion_keys()
        self._frame = self._select_measurement_frame()
        if request.reorientation:
            self._reorient_frame(request.reorientation.rotation)
        self._geometry = affines.build_output_geometry(volume, 1 if self._frame is None else len(self._frame))
        self._other_axes = affines.select_nonspatial_axes(volume, len(volume.shape), "NRRD")
        leading_axes = [
            axis for axis in self._other_axes[-1:] if axis == volume.storage_order[-1] and volume.axes[axis].name != "t"
        ]
        trailing_axes = [axis for axis in self._other_axes if axis not in leading_axes]
        axes = [*leading_axes, *self._geometry.axes, *trailing_axes]
        dtype = raw.choose_stored_dtype(volume.dtype, TYPE_NAMES, "NRRD").newbyteorder("<")
        order = affines.complete_storage_order(volume, axes[::-1])
        codec: raw.StreamCodec | None = "gzip" if raw.should_deflate(volume, request) else None
        super().__init__(output, volume, order, request, dtype, codec)
        self.axes = axes

    def _select_diffusion_keys(self) -> dict[str, str]:
        if self._source is None or self._components is None:
            return {}
        keys = self._source.header.keys
        return header.select_diffusion_keys(keys, self._components.indices, self._components.source_length)

    def _select_measurement_frame(self) -> Array | None:
        """Return the source's measurement frame, if the output still has whole vectors, tensors or gradients."""
        if self._source is None or self._components is None:
            return None
        is_complete = len(self._components.indices) == self._components.source_length
        return self._source.measurement_frame if is_complete or self._diffusion_keys else None

    def _reorient_frame(self, rotation: Array | None) -> None:
        """Apply the `rotation` of --transform to the measurement frame. None is a warp, which has no single one."""
        if rotation is None and self._diffusion_keys:
            raise PoolError(
                t"would have the input's gradients, which a displacement field rotates differently at each voxel; "
                t"fit the diffusion model before warping, or give {Option('transform')} only affines"
            )
        if rotation is not None and self._frame is not None:
            self._frame = self._frame @ rotation[: len(self._frame), : len(self._frame)].T

    def _choose_kind(self, axis: int | None) -> str:
        if axis is None or axis not in self._other_axes:
            return "domain"
        components = self._components
        if components and axis == components.axis and len(components.indices) == components.source_length:
            return "list" if components.kind.lower() in DOMAIN_KINDS else components.kind
        if self.volume.has_color_axis and axis == len(self.volume.shape) - 1:
            return _COLOR_KINDS.get(self.volume.shape[axis], "list")
        return "list"

    def _format_space_fields(self) -> dict[str, str]:
        grid = self._geometry
        if grid.is_default:
            return {}
        axis_count = len(grid.axes)
        fields = {"space": "left-posterior-superior"} if axis_count == 3 else {"space dimension": str(axis_count)}
        directions = iter(_format_vectors(grid.steps))
        fields["space directions"] = " ".join(
            "none" if axis in self._other_axes else next(directions) for axis in self.axes
        )
        fields["space origin"] = _format_vectors(grid.origin[None])[0]
        if grid.unit != "mm":
            fields["space units"] = " ".join([quote_string(grid.unit)] * axis_count)
        if self._frame is not None:
            frame = np.eye(axis_count)
            signs = np.diagonal(affines.LPS_TO_RAS)[: len(self._frame)] if self.volume.affine is not None else 1
            frame[: len(self._frame), : len(self._frame)] = self._frame * signs
            if not np.array_equal(frame, np.eye(axis_count)) or self._has_source_field("measurement frame"):
                fields["measurement frame"] = " ".join(_format_vectors(frame))
        return fields

    def _has_source_field(self, name: str) -> bool:
        return self._source is not None and name in self._source.header.fields

    def _format_axis_fields(self) -> dict[str, str]:
        """Return the kinds, and the labels and the time sampling of the non-spatial axes."""
        fields = {"kinds": " ".join(map(self._choose_kind, self.axes))}
        axes = [
            self.volume.axes[axis] if axis is not None and axis in self._other_axes else Axis() for axis in self.axes
        ]
        if self._other_axes:
            fields["labels"] = " ".join(f'"{axis.name}"' if axis.name in ("t", "c") else '""' for axis in axes)
        time_axes = [axis if axis.name == "t" and axis.spacing else Axis() for axis in axes]
        if any(axis.spacing for axis in time_axes):
            fields["spacings"] = affines.format_numbers([axis.spacing or math.nan for axis in time_axes])
            fields["units"] = " ".join(quote_string(axis.unit or "") for axis in time_axes)
        if any(axis.origin for axis in time_axes):
            fields["axis mins"] = affines.format_numbers([axis.origin or math.nan for axis in time_axes])
            fields["centerings"] = " ".join("node" if axis.origin else "???" for axis in time_axes)
        return fields

    def _select_value_fields(self) -> dict[str, str]:
        """Return the source's fields about its values that are true of the output too."""
        if self._source is None or self.volume.value_semantics != "same":
            return {}
        header = self._source.header
        names = ["sample units"]
        if header.parse_dtype().name == self.dtype.name:  # the quantization range refers to the type's range
            names += ["old min", "old max"]
        return {name: header.fields[name] for name in names if name in header.fields}

    def _select_segments(self) -> list[header.Segment]:
        """Return the source's segments while they describe the output, or else new ones from the label names."""
        source = self._source
        if source and header.parse_label_names(source.header.keys) == self.volume.label_names:
            if source.component_axis is None:
                return header.select_segments(source.header.keys, None)
            if self._components:
                is_complete = len(self._components.indices) == self._components.source_length
                return header.select_segments(source.header.keys, None if is_complete else self._components.indices)
        return header.build_segments(self.volume.label_names)

    def encode_header(self, stamp: str | None) -> bytes:
        fields = {
            "type": TYPE_NAMES[self.dtype.name],
            "dimension": str(len(self.axes)),
            "sizes": " ".join(map(str, self.shape)),
            **self._format_space_fields(),
            **self._format_axis_fields(),
            **self._select_value_fields(),
            "endian": "little",
            "encoding": self.codec or "raw",
        }
        keys = dict(self._diffusion_keys)
        if self.volume.is_label_map:
            lengths = [1 if axis is None else self.volume.shape[axis] for axis in self._geometry.axes]
            keys |= header.format_segments(self._select_segments(), pad_to_3d(lengths, 1))
        if self._geometry.unoriented_units and not self._geometry.is_default:
            keys[affines.UNORIENTED_KEY] = self._geometry.unoriented_units
        keys[RECORD_KEY] = self.request.record
        if stamp:
            keys[STAMP_KEY] = stamp
        return format_header(fields, keys)

    def read_stamp(self) -> str | None:
        with InputFile(self.location.path) as input_file:
            return read_header(input_file).keys.get(STAMP_KEY)


make_sink = NrrdSink
