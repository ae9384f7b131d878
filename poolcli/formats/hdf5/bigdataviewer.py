"""Reads the channels and time points of one BigDataViewer tile as one image."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.formats.base import AmbiguousDataset, Source, StoredChunks, make_missing_dataset_error
from poolcli.formats.hdf5 import source as hdf5_source
from poolcli.formats.hdf5.files import get_attributes, open_input
from poolcli.formats.hdf5.source import CHANNEL_AXIS, TIME_AXIS, DatasetSeries, set_channels
from poolcli.formats.hdf5.spimdata import (
    MAX_VIEW_COUNT,
    SpimData,
    ViewGeometry,
    ViewId,
    ViewSetup,
    apply_view_geometry,
    compute_view_geometry,
    parse_settings_colors,
    parse_spimdata,
)
from poolcli.formats.locations import Location
from poolcli.formats.metadata import affines
from poolcli.formats.metadata.attributes import parse_numbers, parse_text
from poolcli.model import axis_options
from poolcli.model.boxes import Array, Box, DType, make_full_box
from poolcli.model.volume import Channel, VolumeMetadata
from poolcli.options.parsing import Spacing
from poolcli.storage import paths, registry
from poolcli.storage.inputs import InputFile, InputSnapshot

_BYTES_PER_VIEW = 800  # its registration and its dataset name
_DATA_TYPE = re.compile(r"u?int(8|16|32|64)|float(32|64)")


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open the only tile, the tile or channel `setupN`, or a dataset of the HDF5 file."""
    with InputFile(location.path) as xml_file:
        snapshot.add_file(location.path, xml_file.state)
        spimdata = parse_spimdata(xml_file.open_reader())
    hdf5_path = _find_data_file(location, spimdata, spimdata.hdf5_path)
    if not registry.is_file(hdf5_path):
        raise PoolError(f"stores its voxels in {spimdata.hdf5_path}, which is missing; put it next to the XML")
    if (location.dataset or "").startswith("/"):
        return hdf5_source.open_source(location._replace(path=hdf5_path), snapshot)
    setups = _apply_settings_colors(_select_setups(spimdata, location), location, snapshot)
    for partition_path in spimdata.partition_paths:
        if not paths.is_url(hdf5_path):
            snapshot.add_file(_find_data_file(location, spimdata, partition_path))
    with ExitStack() as on_failure:
        input_file = on_failure.enter_context(InputFile(hdf5_path).add_to_snapshot(snapshot))
        file = on_failure.enter_context(open_input(input_file))
        source = BigDataViewerSource(location, snapshot, spimdata, setups, file, input_file)
        on_failure.pop_all()
        return source


def _find_data_file(location: Location, spimdata: SpimData, path: str) -> str:
    return paths.resolve_sibling(location.path, posixpath.normpath(posixpath.join(spimdata.base_path, path)))


def _select_setups(spimdata: SpimData, location: Location) -> list[ViewSetup]:
    """Return the setups to read as channels.

    The first setup of a tile names all its channels if they have the same registrations. Otherwise a name selects
    one setup.
    """
    tiles: dict[tuple[object, ...], list[ViewSetup]] = {}
    for setup in spimdata.setups:
        tiles.setdefault(setup.image_key, []).append(setup)
    shapes: dict[str, Any] = {f"setup{tile[0].id}": (len(tile), *tile[0].size[::-1]) for tile in tiles.values()}
    if not location.dataset:
        if len(tiles) > 1:
            raise AmbiguousDataset(location.path, shapes, "several tiles or views")
        return spimdata.setups
    selected = next((setup for setup in spimdata.setups if location.dataset == f"setup{setup.id}"), None)
    if selected is None:
        raise make_missing_dataset_error(location.dataset, shapes)
    tile = tiles[selected.image_key]
    return tile if selected is tile[0] and _have_equal_registrations(spimdata, tile) else [selected]


def _have_equal_registrations(spimdata: SpimData, setups: Sequence[ViewSetup]) -> bool:
    """Return whether the `setups` of one tile have the same geometry at each time point."""
    setups_by_id = {setup.id: setup for setup in setups}
    size = [int(word) for word in setups[0].size if word.isdecimal()]
    first_geometries: dict[int, ViewGeometry] = {}
    for view in spimdata.registrations:
        if view.setup in setups_by_id and view not in spimdata.missing_views:
            geometry = _compute_geometry(spimdata, setups_by_id[view.setup], view, np.ones(3))
            first_geometry = first_geometries.setdefault(view.time_point, geometry)
            if not first_geometry.matches(geometry, size if len(size) == 3 else (1, 1, 1)):
                return False
    return True


def _compute_geometry(spimdata: SpimData, setup: ViewSetup, view: ViewId, resolution: Array) -> ViewGeometry:
    return compute_view_geometry(setup, spimdata.registrations.get(view), spimdata.min_voxel_edge, resolution)


def _apply_settings_colors(setups: list[ViewSetup], location: Location, snapshot: InputSnapshot) -> list[ViewSetup]:
    """Override the colors of `setups` with those that the viewer saved next to the XML, if it did."""
    path = paths.resolve_sibling(location.path, f"{location.stem}.settings.xml")
    try:
        if not registry.is_file(path):
            return setups
    except PoolError:  # some servers deny access to a file that does not exist
        return setups
    with InputFile(path) as settings_file:
        snapshot.add_file(path, settings_file.state)
        colors = parse_settings_colors(settings_file.open_reader())
    return [setup._replace(color=colors.get(setup.id, setup.color)) for setup in setups]


def _get_dataset_name(view: ViewId) -> str:
    return f"/t{view.time_point:05d}/s{view.setup:02d}/0/cells"


class BigDataViewerSource(DatasetSeries):
    """Reads `setups` as channels. `volume` has the geometry of the first stored view.

    Only the views that a job selects must exist and share one registration, so that is validated when the source is
    cropped, or else before it is read.
    """

    def __init__(
        self,
        location: Location,
        snapshot: InputSnapshot,
        spimdata: SpimData,
        setups: Sequence[ViewSetup],
        file: Any,
        input_file: InputFile,
    ) -> None:
        self._spimdata = spimdata
        self._setups = {setup.id: setup for setup in setups}
        self._file = file
        self._is_validated = False
        stored_time_points = (int(name[1:]) for name in file if re.fullmatch("t[0-9]{5,9}", name))
        time_points = spimdata.time_points or sorted(stored_time_points) or [0]
        view_count = len(time_points) * len(setups)
        if view_count > MAX_VIEW_COUNT:
            raise PoolError(f"lists {view_count} views; the limit is {MAX_VIEW_COUNT}; name one setup, as in :setup1")
        self._views = [[ViewId(time_point, setup.id) for setup in setups] for time_point in time_points]
        all_views = [view for row in self._views for view in row]
        first_view = next(filter(self._is_stored, all_views), all_views[0])
        self._require_view(first_view)
        dataset_names = [list(map(_get_dataset_name, row)) for row in self._views]
        super().__init__(location, snapshot, dataset_names, _get_dataset_name(first_view), file, input_file)
        self.resident_bytes += _BYTES_PER_VIEW * max(view_count, len(spimdata.registrations))
        self._resolutions = {setup.id: self._read_resolution(setup.id) for setup in setups}
        self._first_geometry = self._get_geometry(first_view)
        volume = replace(
            affines.assign_named_axes(self.volume, "tczyx"),
            dtype=self._read_dtype(first_view),
            format_name="bigdataviewer",
            dataset=location.dataset,
        )
        self._unpositioned = set_channels(volume, [Channel(setup.channel_name, color=setup.color) for setup in setups])
        self.volume = apply_view_geometry(self._unpositioned, self._first_geometry)
        self._dtype = self.volume.dtype

    def _is_stored(self, view: ViewId) -> bool:
        return view not in self._spimdata.missing_views and self._file.get(_get_dataset_name(view)) is not None

    def _require_view(self, view: ViewId) -> None:
        if self._is_stored(view):
            return
        cause = "lists it in MissingViews"
        if view not in self._spimdata.missing_views:
            cause = f"lacks {_get_dataset_name(view)} or its partition file"
        raise PoolError(
            t"has no view for time point {view.time_point} of setup {view.setup}: it {cause}; "
            t"exclude it with {Option('select', 't=...')} or :setupN"
        )

    def _read_resolution(self, setup_id: int) -> Array:
        """Return the x, y, z subsampling factors of a setup's first level."""
        name = f"s{setup_id:02d}/resolutions"
        dataset = self._file.get(name)
        if dataset is None:
            return np.ones(3)
        factors = parse_numbers(dataset[0] if dataset.shape[1:] == (3,) else ())
        if factors.size != 3 or factors.min() <= 0:
            raise PoolError(f"has {factors.tolist()} in {name}; expected 3 positive factors; export it again")
        return factors

    def _read_dtype(self, view: ViewId) -> DType:
        """Return the type of a view's values. Unsigned values are stored in signed datasets."""
        stored: DType = self._file[_get_dataset_name(view)].dtype.newbyteorder("=")
        declared = parse_text(get_attributes(self._file.get(f"s{view.setup:02d}")).get("dataType")) or "uint16"
        if not _DATA_TYPE.fullmatch(declared):
            raise PoolError(
                f"has dataType {declared[:40]!r} for setup {view.setup}; expected an integer or float type; "
                "export it as OME-Zarr"
            )
        return np.dtype(declared) if declared == f"u{stored.name}" else stored

    def _get_geometry(self, view: ViewId) -> ViewGeometry:
        return _compute_geometry(self._spimdata, self._setups[view.setup], view, self._resolutions[view.setup])

    def _validate_views(self, box: Box) -> ViewGeometry:
        """Return the common geometry of the views in `box`; raise if one is missing or differs."""
        views = [self._views[time][channel] for time in box[TIME_AXIS] for channel in box[CHANNEL_AXIS]]
        for view in views:
            self._require_view(view)
        for view in views[: len(box[CHANNEL_AXIS])]:
            if (dtype := self._read_dtype(view)) != self._dtype:
                raise PoolError(f"has type {dtype} in setup {view.setup}; expected {self._dtype}; name :setupN")
        geometry = self._get_geometry(views[0])
        for view in views[1:]:
            if not geometry.matches(self._get_geometry(view), self._unpositioned.shape[:1:-1]):
                raise self._make_registration_error(views[0], view)
        self._is_validated = True
        return geometry

    def _make_registration_error(self, first: ViewId, second: ViewId) -> PoolError:
        example = f"{self.location.name}:setup{second.setup}"
        if first.time_point == second.time_point:
            return PoolError(
                t"has different ViewRegistrations for setups {first.setup} and {second.setup}; expected one for all "
                t"selected views; name one setup, as in {example}, or add {Option('select', 'c=INDEX')}"
            )
        return PoolError(
            t"has different ViewRegistrations for time points {first.time_point} and {second.time_point}; expected "
            t"one for all selected views; add {Option('select', 't=INDEX')}, "
            t"and name {example} if the setups differ too"
        )

    def _require_validation(self) -> None:
        if not self._is_validated:
            self._validate_views(make_full_box(self.volume.shape))

    def describe_box(self, box: Box, volume: VolumeMetadata) -> VolumeMetadata:
        geometry = self._validate_views(box)
        if geometry.matches(self._first_geometry, self._unpositioned.shape[:1:-1]):
            return volume.crop_grid(box)
        return self._copy_overrides(apply_view_geometry(self._unpositioned, geometry), volume).crop_grid(box)

    def _copy_overrides(self, volume: VolumeMetadata, edited: VolumeMetadata) -> VolumeMetadata:
        """Apply to `volume` the changes that --axis-names and --spacing have made to `edited`."""
        names = [axis.name or "" for axis in edited.axes]
        if names != [axis.name for axis in volume.axes]:
            volume = axis_options.override_axis_names(volume, names)
        if edited.is_edited:
            space_axes = [edited.axes[axis] for axis in edited.spatial_axes]
            volume = axis_options.override_spacing(
                volume, [Spacing(axis.spacing or 1, axis.unit) for axis in space_axes]
            )
        axes = [axis if index in volume.spatial_axes else edited.axes[index] for index, axis in enumerate(volume.axes)]
        return replace(edited, axes=tuple(axes), affine=volume.affine)

    def list_stored_chunks(self) -> StoredChunks | None:
        self._require_validation()
        return None

    def read_box(self, box: Box, out: Array) -> None:
        self._require_validation()
        super().read_box(box, out)
