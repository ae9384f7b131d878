"""Chooses the method of `resample` for one input, and checks that it or `smooth` suits the input's values."""

from poolcli.errors import Option, PoolError
from poolcli.formats.base import Source
from poolcli.model.values import make_phase_error
from poolcli.model.volume import VolumeMetadata
from poolcli.options.records import DEFAULT_INTERPOLATION, ValueOptions, WindowOptions
from poolcli.options.reducers import INTERPOLATION_REDUCERS, REDUCERS


def resolve_method(
    volume: VolumeMetadata, sample_source: Source | None, window: WindowOptions, values: ValueOptions
) -> tuple[WindowOptions, ValueOptions]:
    """Return the options of `resample` or `smooth` with the interpolation and the reducer for `volume`.

    `sample_source` has the values of `volume`, or is None if they are computed and so cannot be labels.
    """
    if window.interpolation == DEFAULT_INTERPOLATION:
        window = window._replace(interpolation=choose_default_interpolation(volume, sample_source, values.not_labels))
    if window.interpolation:
        values = values._replace(reducer=INTERPOLATION_REDUCERS[window.interpolation])
    if REDUCERS[values.reducer].accepts_label_maps:
        return window, values
    method_name = f"{window.interpolation} interpolation" if window.interpolation else "smoothing"
    if volume.is_label_map and not values.not_labels:
        remedy = (
            t"use {Option('interpolation', 'label')}" if window.interpolation else t"use mode with {Option('radius')}"
        )
        raise PoolError(
            t"is a label map, and {method_name} would invent labels; {remedy}, or add {Option('not_labels', True)}"
        )
    if volume.is_phase:
        raise make_phase_error(method_name)
    return window, values


def choose_default_interpolation(volume: VolumeMetadata, sample_source: Source | None, is_not_labels: bool) -> str:
    """Return label for a declared label map, and area for an image. Raise PoolError if `volume` may be either."""
    if is_not_labels:
        return "area"
    if volume.is_label_map:
        return "label"
    from poolcli.jobs.label_detection import is_undeclared_label_map

    if sample_source and is_undeclared_label_map(sample_source):
        raise PoolError(
            t"looks like a label map, but does not declare itself one; add {Option('interpolation', 'label')} "
            t"to keep its labels, or {Option('interpolation', 'area')} if it is an image"
        )
    return "area"
