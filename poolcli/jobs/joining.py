"""Joins many inputs into one volume, for --stack and --across."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from poolcli.engine.planning.resources import ReadProfile, ResourceBudget
from poolcli.engine.scratch import ScratchCopier
from poolcli.engine.stack import MAX_OPEN_MEMBER_COUNT, OPEN_MEMBER_BYTES, StackedSource, StackFiles, StackMember
from poolcli.errors import add_error_context, make_path_error
from poolcli.formats.adapters import ConvertedSource, RearrangedSource
from poolcli.formats.base import Source
from poolcli.formats.catalog import Format
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from poolcli.jobs.inputs import MainInput, make_grid_mismatch_error, replace_metadata, validate_even_slices
from poolcli.model import axis_options
from poolcli.model.boxes import AxisMapping
from poolcli.model.values import decode_values, encode_values, get_float_dtype
from poolcli.model.volume import VolumeMetadata
from poolcli.model.world import find_axis_mapping
from poolcli.options.parsing import Label, Spacing, split_labels
from poolcli.options.records import INPUT_AXIS, InputOptions
from poolcli.storage.inputs import InputSnapshot

_OPEN_MEMBER_FRACTION = 0.4  # of a job's buffers
_SCALE_TOLERANCE = 1e-4  # relative


class _InputHeader(NamedTuple):
    """The metadata that is retained of an input after it is closed."""

    location: Location
    format: Format | None
    open_source: Callable[[], Source]
    value_metadata: VolumeMetadata  # with only the fields that affect its values
    axis_mapping: AxisMapping  # to the axes of the first input
    read_profile: ReadProfile


class _JoinedSource(StackedSource):
    """A stack that can be opened again even if it is a stream, though then only in this process."""

    def make_opener(self) -> Callable[[], Source]:
        if not self.is_sequential:
            return super().make_opener()
        files = StackFiles(InputSnapshot(), [])
        return partial(
            StackedSource,
            self.members,
            self.volume,
            self.axis,
            files,
            self._copier,
            max_open_count=1,
            interleaves_members=False,
        )


def join_inputs(
    inputs: Sequence[Location | Source], options: InputOptions, copier: ScratchCopier, budget: ResourceBudget
) -> MainInput:
    """Validate the header of each of `inputs` against the first, and return them as one volume. None is left open."""
    input_files = StackFiles(InputSnapshot(), [])
    headers = []
    reference = None
    for entry in inputs:
        source_context = open_source(entry) if isinstance(entry, Location) else nullcontext(entry)
        with source_context as source, add_error_context(str(source.location), "read it"):
            if len(options.axis_names) == len(source.volume.shape):
                source = replace_metadata(source, axis_options.override_axis_names(source.volume, options.axis_names))
            reference = reference or (_drop_stacked_axis(source.volume, options.stack), str(source.location))
            headers.append(_align_input(source, *reference))
            input_files.snapshot.merge_snapshot(source.snapshot)
            input_files.resource_paths.extend(source.list_resources())
    assert reference
    _validate_unapplied_scales(headers)
    member_volume = _merge_value_metadata(reference[0], [header.value_metadata for header in headers])
    if len(options.axis_names) == len(member_volume.shape):
        options = options._replace(axis_names=())
    replaced_spacings: Mapping[str, Spacing] = {}
    if options.across:  # the user's lists and axis indices do not count the axis that it adds
        named_volume = axis_options.override_axis_names(member_volume, options.axis_names)
        member_volume = axis_options.override_spacing(named_volume, options.spacing)
        replaced_spacings = axis_options.find_replaced_spacings(named_volume, member_volume)
        selections = (
            selection._replace(axis=axis_options.shift_axis_index(selection.axis)) for selection in options.select
        )
        options = options._replace(select=tuple(selections), spacing=())
    volume, axis = axis_options.insert_stack_axis(member_volume, options.stack or INPUT_AXIS, len(headers))
    max_open_count = min(
        MAX_OPEN_MEMBER_COUNT, int(budget.max_buffer_bytes * _OPEN_MEMBER_FRACTION) // OPEN_MEMBER_BYTES
    )
    members = [_build_member(header, member_volume, options.matched_values) for header in headers]
    stack = _JoinedSource(
        members, volume, axis, input_files, copier, max_open_count, interleaves_members=options.across
    )
    stack.format = headers[0].format if all(header.format is headers[0].format for header in headers) else None
    try:
        main_input = MainInput.from_source(stack, options)
        return main_input._replace(replaced_spacings=replaced_spacings or main_input.replaced_spacings)
    except BaseException:
        stack.close()
        raise


def _drop_stacked_axis(volume: VolumeMetadata, name: str | None) -> VolumeMetadata:
    """Return `volume` without its axis `name` if that has length 1, so that the stacked axis can replace it."""
    axis = volume.find_named_axis(name)
    return axis_options.squeeze_axes(volume, [axis]) if axis is not None and volume.shape[axis] == 1 else volume


def _align_input(source: Source, reference: VolumeMetadata, reference_name: str) -> _InputHeader:
    """Map the axes of `source` to those of `reference`. Raise PoolError if their grids differ."""
    validate_even_slices(source)
    volume = source.volume
    alignment = find_axis_mapping(volume, reference, can_broadcast=False)
    if not alignment:
        raise make_grid_mismatch_error(source, reference, reference_name, "mode" if volume.is_label_map else "avg")
    source.list_stored_chunks()  # raises for a store whose chunks would be read as missing
    return _InputHeader(
        location=source.location,
        format=source.format,
        open_source=(lambda: source) if source.format is None else source.make_opener(),
        value_metadata=replace(
            VolumeMetadata.from_shape([1], volume.dtype),
            scaling=volume.scaling,
            nodata_values=volume.nodata_values,
            padding_value=volume.padding_value,
            is_label_map=volume.is_label_map,
            is_phase=volume.is_phase,
            unapplied_scale=volume.unapplied_scale,
            gradient_signature=volume.gradient_signature,
            label_names={} if volume.label_names == reference.label_names else volume.label_names,
        ),
        axis_mapping=alignment[0],
        read_profile=ReadProfile.from_source(RearrangedSource(source, alignment[0])),
    )


def _validate_unapplied_scales(headers: Sequence[_InputHeader]) -> None:
    """Raise PoolError if inputs have different private scale factors, which make their values incomparable."""
    reference = None
    for header in headers:
        scale = header.value_metadata.unapplied_scale
        if scale is None:
            continue
        reference = reference or (header.location, scale)
        reference_location, reference_scale = reference
        if not math.isclose(scale, reference_scale, rel_tol=_SCALE_TOLERANCE):
            raise make_path_error(
                str(header.location),
                f"has the private scale slope {scale:g}, and {reference_location} has {reference_scale:g}, so their "
                "values are not comparable; convert each with dcm2niix, which applies the slope",
            )


def _get_encoding_key(volume: VolumeMetadata) -> str:
    """Return a key for the meaning of `volume`'s stored values, which is equal for two NaN nodata values."""
    return repr((volume.scaling, volume.nodata_values))


def _merge_value_metadata(reference: VolumeMetadata, volumes: Sequence[VolumeMetadata]) -> VolumeMetadata:
    """Return `reference` with a dtype and an encoding that represent the values of all `volumes`."""
    label_names: dict[int, str] = {}
    for volume in (*reversed(volumes), reference):
        label_names.update(volume.label_names)
    padding_values = (volume.padding_value for volume in volumes if volume.padding_value is not None)
    merged = replace(
        reference,
        valid_range=None,
        padding_value=next(padding_values, None),
        is_label_map=any(volume.is_label_map for volume in volumes),
        is_phase=any(volume.is_phase for volume in volumes),
        label_names=label_names,
    )
    if len({volume.gradient_signature for volume in volumes}) > 1:  # the first input's gradients would be wrong
        merged = replace(merged, header=None, gradient_signature=None)
    if len(set(map(_get_encoding_key, volumes))) == 1:
        return replace(merged, dtype=np.result_type(*{volume.dtype for volume in volumes}))
    dtype = np.result_type(np.float32, *{get_float_dtype(volume.dtype) for volume in volumes})
    nodata_values = (math.nan,) if any(volume.nodata_values for volume in volumes) else ()
    return replace(merged, dtype=dtype, scaling=None, nodata_values=nodata_values)


def _convert_to_real_values(
    volume: VolumeMetadata, target_labels: Sequence[Label], stored_values: np.ndarray
) -> np.ndarray:
    """Apply `volume`'s scaling to `stored_values`. The one nearest to each of `target_labels` becomes exactly it."""
    values = decode_values(stored_values, volume)
    target_values, target_ranges = split_labels(target_labels)
    if target_ranges:
        from poolcli.model.labels import match_ranges

        np.rint(values, out=values, where=match_ranges(stored_values, target_ranges, volume.scaling))
    for value in filter(math.isfinite, target_values):
        for nearest in set(encode_values(volume, [value])).difference(volume.nodata_values):
            values[stored_values == nearest] = value
    return values


def _build_member(header: _InputHeader, member_volume: VolumeMetadata, target_values: Sequence[Label]) -> StackMember:
    """Return the stack member that reads an input with the dtype and encoding of `member_volume`."""
    convert = None
    if _get_encoding_key(header.value_metadata) != _get_encoding_key(member_volume):
        convert = partial(_convert_to_real_values, header.value_metadata, target_values)
    elif header.value_metadata.dtype != member_volume.dtype:
        convert = partial(np.asarray)
    read_profile = header.read_profile
    if convert:
        read_profile = read_profile._replace(item_size=read_profile.item_size + member_volume.dtype.itemsize)
    opener = partial(_open_member, header.open_source, convert, member_volume.dtype, header.axis_mapping)
    return StackMember(
        location=header.location,
        open_source=opener,
        read_profile=read_profile,
        is_flipped=bool(header.axis_mapping.flipped_axes),
    )


def _open_member(
    open_stored: Callable[[], Source],
    convert: Callable[[np.ndarray], np.ndarray] | None,
    dtype: np.dtype,
    axis_mapping: AxisMapping,
) -> Source:
    """Open an input, with `convert` applied to its values and `axis_mapping` to its axes."""
    source = ConvertedSource(open_stored(), convert, dtype) if convert else open_stored()
    return source if axis_mapping.is_identity else RearrangedSource(source, axis_mapping)
