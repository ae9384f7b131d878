"""The option record that outputs store.

Its keys are part of the file format, so each is spelled out here and does not follow the name of an option's field.
A record has no path, user name or time, so that repeating a command gives the same bytes.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from poolcli.options.parsing import Duration, LabelRange, Length, NamedValues, VoxelLength
from poolcli.options.records import InputOptions, LevelOptions, StorageOptions, ValueOptions, WindowOptions

type OptionRecord = dict[str, Any]  # JSON values by stored key


def _map_window_keys(options: WindowOptions) -> dict[str, Any]:
    return {
        "kernel": options.kernel,
        "stride": options.stride,
        "padding": options.padding,
        "dilation": options.dilation,
        "ceil": options.ceil,
        "size": options.size,
        "voxel_size": options.voxel_size,
        "shape": options.shape,
        "radius": options.radius,
        "like": options.like,
        "axes": options.axes,
        "interpolation": options.interpolation,
        "sigma": options.sigma,
    }


def _map_value_keys(options: ValueOptions) -> dict[str, Any]:
    return {
        "reducer": options.reducer,
        "ignore": options.ignore,
        "count_include_pad": options.count_include_pad,
        "divisor": options.divisor,
        "power": options.power,
        "ddof": options.ddof,
        "q": options.q,
        "labels": options.labels,
        "fill": options.fill,
        "zero_outside": options.pads_with_zero,
        "masked": options.masked,
        "dtype": options.dtype,
        "index_format": options.index_format,
        "not_labels": options.not_labels,
    }


def _map_level_keys(options: LevelOptions) -> dict[str, Any]:
    return {"levels": options.levels, "factor": options.factor, "axes": options.axes}


def _map_input_keys(options: InputOptions) -> dict[str, Any]:
    return {
        "select": options.select,
        "stack": options.stack,
        "across": options.across,
        "spacing": options.spacing,
        "axis_names": options.axis_names,
        "crop_to": options.has_crop_to,
        "margin": options.margin,
        "orient": options.orient,
        "sought": options.matched_values,
    }


def _map_storage_keys(options: StorageOptions) -> dict[str, Any]:
    """Map the storage options that affect an output's content, which --force, --update and --resume do not."""
    return {
        "compression": options.compression,
        "level": options.compression_level,
        "chunks": options.chunks,
        "shards": options.shards,
        "ngff": options.ngff,
        "channel_names": options.channel_names,
        "range": options.range,
    }


def _convert_to_json(value: Any) -> Any:
    """Return a parsed option value as the record stores it."""
    if isinstance(value, Length):
        return f"{value.millimeters!r}mm"
    if isinstance(value, VoxelLength):
        return f"{value.voxels!r}vox"
    if isinstance(value, Duration):
        return f"{value.seconds!r}s"
    if isinstance(value, LabelRange):
        return str(value)
    if isinstance(value, NamedValues):
        return {str(name): _convert_to_json(item) for name, item in zip(value.axis_names, value, strict=True)}
    if isinstance(value, tuple):
        return [_convert_to_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _record_options[Options](
    map_keys: Callable[[Options], dict[str, Any]], options: Options, default_options: Options
) -> OptionRecord:
    """Return the entries of `map_keys(options)` that differ from those of `default_options`."""
    defaults = map_keys(default_options)
    return {key: _convert_to_json(value) for key, value in map_keys(options).items() if value != defaults[key]}


def record_window_options(options: WindowOptions) -> OptionRecord:
    """Return the record entries of the window options that are not at their defaults."""
    return _record_options(_map_window_keys, options, WindowOptions())


def record_value_options(options: ValueOptions) -> OptionRecord:
    """Return the record entries of the reducer, and of its options that are not at their defaults."""
    return _record_options(_map_value_keys, options, ValueOptions(reducer=""))


def record_level_options(options: LevelOptions) -> OptionRecord:
    """Return the record entries of the pyramid options that are not at their defaults."""
    return _record_options(_map_level_keys, options, LevelOptions())


def record_transforms(kinds: Sequence[str]) -> OptionRecord:
    """Return the record entry of --transform, if there are any: the `kinds` of its transforms, without paths."""
    return {"transform": list(kinds)} if kinds else {}


def format_record(job_record: OptionRecord, input_options: InputOptions, storage: StorageOptions) -> str:
    """Return the JSON text that an output stores: `job_record`, plus the options that every job takes."""
    input_record = _record_options(_map_input_keys, input_options, InputOptions())
    storage_record = _record_options(_map_storage_keys, storage, StorageOptions())
    return json.dumps(job_record | input_record | storage_record, sort_keys=True)
