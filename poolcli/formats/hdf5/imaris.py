"""Reads the full resolution of an Imaris image."""

import re
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from poolcli.errors import PoolError
from poolcli.formats.base import AmbiguousDataset, Source, make_missing_dataset_error
from poolcli.formats.hdf5 import source as hdf5_source
from poolcli.formats.hdf5.conventions import read_text
from poolcli.formats.hdf5.files import open_input
from poolcli.formats.hdf5.source import TIME_AXIS, DatasetSeries, set_channels
from poolcli.formats.locations import Location
from poolcli.model.volume import Axis, Channel, Coordinates
from poolcli.storage.inputs import InputFile, InputSnapshot

_IMAGE_GROUP = re.compile(r"/?DataSet\d*")
_FULL_RESOLUTION = "ResolutionLevel 0"
_UNSET_NAME = "(name not specified)"


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open the file's only image, or the image group or dataset that `location` names."""
    if location.dataset and not _IMAGE_GROUP.fullmatch(location.dataset):
        return hdf5_source.open_source(location, snapshot)
    with ExitStack() as on_failure:
        input_file = on_failure.enter_context(InputFile(location.path).add_to_snapshot(snapshot))
        file = on_failure.enter_context(open_input(input_file))
        image_name = _select_image(file, location)
        level_name = f"{image_name}/{_FULL_RESOLUTION}"
        time_names = _list_numbered_members(file[level_name], "TimePoint")
        channel_names = _list_numbered_members(file[level_name].get(time_names[0], ()), "Channel")
        dataset_names = [
            [_require_dataset(file, f"{level_name}/{time_name}/{name}/Data") for name in channel_names]
            for time_name in time_names
        ]
        source = DatasetSeries(location, snapshot, dataset_names, dataset_names[0][0], file, input_file)
        info_name = image_name.replace("DataSet", "DataSetInfo")
        channels = [_read_channel(file.get(f"{info_name}/{name}")) for name in channel_names]
        time_axis = _read_time_axis(file.get(f"{info_name}/TimeInfo"), len(time_names))
        volume = set_channels(source.volume, channels).replace_axis(TIME_AXIS, time_axis)
        source.volume = replace(volume, format_name="imaris", dataset=location.dataset)
        on_failure.pop_all()
        return source


def _select_image(file: Any, location: Location) -> str:
    """Return the name of the image group to read: /DataSet, /DataSet1 and so on."""
    images = {
        f"/{name}": "image" for name in file if _IMAGE_GROUP.fullmatch(name) and f"{name}/{_FULL_RESOLUTION}" in file
    }
    if not images:
        raise PoolError("is not an Imaris image; name a dataset in it, as in FILE:/dataset")
    if location.dataset:
        name = "/" + location.dataset.lstrip("/")
        if name not in images:
            raise make_missing_dataset_error(name, dict.fromkeys(images, ()))
        return name
    if len(images) > 1:
        raise AmbiguousDataset(location.path, images, "several images")
    return next(iter(images))


def _list_numbered_members(group: Any, prefix: str) -> list[str]:
    """Return the names `prefix 0`, `prefix 1`, ... for as many members as `group` has with that prefix.

    If the numbers have a gap, one of the returned names does not exist.
    """
    member_count = sum(bool(re.fullmatch(rf"{prefix} \d+", name)) for name in group)
    return [f"{prefix} {index}" for index in range(max(member_count, 1))]


def _require_dataset(file: Any, name: str) -> str:
    if name not in file:
        raise PoolError(f"lacks {name}, so the image is incomplete; name one dataset, as poolcli info lists them")
    return name


def _read_channel(channel_info: Any) -> Channel:
    name = read_text(channel_info, "Name")
    return Channel("" if name == _UNSET_NAME else name, color=_read_color(channel_info))


def _read_color(channel_info: Any) -> str | None:
    """Return a channel's base color as RRGGBB, or None if it has none or is displayed with a color table."""
    if read_text(channel_info, "ColorMode") == "TableColor":
        return None
    try:
        components = [float(word) for word in read_text(channel_info, "Color").replace(",", ".").split()]
    except ValueError:
        return None
    if len(components) != 3 or not all(0 <= component <= 1 for component in components):
        return None
    return bytes(round(component * 255) for component in components).hex().upper()


def _read_time_axis(time_info: Any, time_count: int) -> Axis:
    """Return the axis t. It has a spacing in seconds only if the timestamps are evenly spaced and increase."""
    try:
        times = [datetime.fromisoformat(read_text(time_info, f"TimePoint{index + 1}")) for index in range(time_count)]
        seconds = np.array([(time - times[0]).total_seconds() for time in times])
    except ValueError, TypeError:
        return Axis("t")
    interval = Coordinates("t", seconds, {}).spacing
    if interval is None or interval < 0:
        return Axis("t")
    return Axis("t", spacing=interval, unit="s", origin=0.0)
