"""The value semantics of a job: output dtype, scaling, ignored voxels and empty windows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from poolcli.errors import Option, PoolError
from poolcli.model.boxes import Array, DType
from poolcli.model.geometry import Geometry
from poolcli.model.volume import Scaling, VolumeMetadata
from poolcli.options.parsing import LabelRange, split_labels
from poolcli.options.records import ValueOptions
from poolcli.options.reducers import REDUCERS, Reducer

UNSCALED = Scaling(1.0, 0.0)
_COUNTED_WEIGHT_LIMIT = 2**63  # exclusive; for the total weight of a window in a reducer that counts values
_MAX_COMPARED_LABELS = 64  # with more labels, a lookup per voxel is faster than comparing with each


class LabelFilter(NamedTuple):
    """Selects the voxels that count as 1 in a reducer such as `fraction`. All others count as 0."""

    values: tuple[int | float, ...]  # stored values
    is_inclusive: bool  # True selects the voxels in `values`, and False all others
    ranges: tuple[LabelRange, ...] = ()  # of real values, in addition to `values`


class ReductionSpec(NamedTuple):
    """Everything that the kernels need to know about the values of one job."""

    reducer: Reducer
    input_dtype: DType
    output_dtype: DType
    ignored_values: tuple[int | float, ...] = ()  # stored values; may include NaN
    is_masked: bool = False  # a second input selects the voxels that count
    empty_value: int | float | None = 0  # the output for an empty window; None if `output_dtype` cannot represent it
    padding_value: int | float | None = None  # the output outside the input, if that is not `empty_value`
    nodata_values: tuple[int | float, ...] = ()  # the values that mean "no data" in the output
    scaling: Scaling = UNSCALED
    keeps_scaling: bool = False  # the output is stored under the input's scaling
    count_include_pad: bool = False
    divisor: int | None = None
    power: float = 2.0
    ddof: int = 0
    quantile: float = 0.5  # of the stored values, from 0 to 1
    background: int | float | None = None  # the stored value outside the input, if that counts as data
    index_format: str | None = None
    label_filter: LabelFilter | None = None

    @property
    def needs_label_prefilter(self) -> bool:
        """Whether `label_filter` must be applied before the kernels, which compare only a few integer labels."""
        if self.label_filter is None:
            return False
        has_many_labels = bool(self.label_filter.ranges) or len(self.label_filter.values) > _MAX_COMPARED_LABELS
        return self.input_dtype.kind == "f" or has_many_labels

    @property
    def outside_value(self) -> int | float | None:
        """The stored output whose center is outside the input."""
        return self.empty_value if self.padding_value is None else self.padding_value

    @property
    def drops_voxels(self) -> bool:
        """Whether a voxel inside a window can be excluded, by the mask or by its value."""
        return self.is_masked or bool(self.ignored_values)


def compute_valid_mask(stored: Array, ignored_values: Sequence[float]) -> Array:
    """Return a boolean array that is True where `stored` is none of the `ignored` values, which may include NaN."""
    is_valid = np.ones_like(stored, bool)
    for value in ignored_values:
        is_valid &= ~np.isnan(stored) if math.isnan(value) else stored != np.array(value, stored.dtype)
    return is_valid


def make_reduction_spec(
    volume: VolumeMetadata, geometry: Geometry, options: ValueOptions, is_same_format: bool = False
) -> ReductionSpec:
    """Resolve `options` for pooling `volume` with `geometry`, or raise PoolError if the result would be misleading.

    `is_same_format` says that the output has the input's format. Only then can it keep the input's scaling.
    """
    reducer = REDUCERS[options.reducer]
    _validate_reducer(volume, geometry, reducer, options)
    scaling = volume.scaling
    ignored_values = collect_ignored_values(volume, options.ignore)
    outside_options = options._replace(fill=0) if options.pads_with_zero else options
    if not ignored_values:  # only outputs outside the input can then be empty
        options = outside_options
    requests_input_dtype = options.dtype == "same" or (options.dtype is None and reducer.result_kind == "selected")
    keeps_scaling = (
        scaling is not None and requests_input_dtype and is_same_format and not reducer.reduces_label_matches
    )
    if scaling and outside_options.fill is not None and not _is_stored_exactly(outside_options.fill, volume):
        keeps_scaling = False
    if requests_input_dtype:
        output_dtype = volume.dtype if scaling is None or keeps_scaling else get_float_dtype(volume.dtype)
    elif options.dtype is not None:
        output_dtype = np.dtype(options.dtype)
    elif reducer.result_kind == "total":
        output_dtype = _choose_sum_dtype(volume, geometry)
    else:
        output_dtype = get_float_dtype(volume.dtype)
    quantile = 0.5 if options.q is None else options.q / 100
    if scaling and scaling.slope < 0:  # stored values are then in the reverse order of real ones
        quantile = 1 - quantile
    label_values, label_ranges = split_labels(options.labels or [0])
    label_filter = LabelFilter(encode_values(volume, label_values), bool(options.labels), label_ranges)
    output_scaling = scaling if keeps_scaling else None
    nodata_values = _choose_nodata_values(volume, options, output_dtype, output_scaling)
    empty_value, outside_value = (
        _choose_empty_value(volume, fill_options, output_dtype, output_scaling, nodata_values)
        for fill_options in (options, outside_options)
    )
    return ReductionSpec(
        reducer=reducer,
        input_dtype=volume.dtype,
        output_dtype=output_dtype,
        ignored_values=ignored_values,
        is_masked=options.masked,
        empty_value=empty_value,
        padding_value=None if options == outside_options else outside_value,
        nodata_values=nodata_values,
        scaling=UNSCALED if reducer.reduces_label_matches else scaling or UNSCALED,
        keeps_scaling=keeps_scaling,
        count_include_pad=options.count_include_pad,
        divisor=options.divisor,
        power=options.power,
        ddof=options.ddof if "ddof" in reducer.options else 0,
        quantile=quantile,
        index_format=options.index_format,
        label_filter=label_filter if reducer.reduces_label_matches else None,
    )


def encode_values(volume: VolumeMetadata, values: Sequence[float]) -> tuple[int | float, ...]:
    """Return the nearest stored value of `volume` for each of the real `values`. Unrepresentable ones are omitted."""
    encoded_values = (_encode_value(value, volume.scaling, volume.dtype) for value in values)
    return tuple(value for value in encoded_values if value is not None)


def collect_ignored_values(volume: VolumeMetadata, ignore: Sequence[float]) -> tuple[int | float, ...]:
    """Return the distinct stored values to exclude: those for the real values in `ignore`, and the nodata values."""
    return tuple(dict.fromkeys((*encode_values(volume, ignore), *volume.nodata_values)))


def _is_stored_exactly(value: float, volume: VolumeMetadata) -> bool:
    slope, intercept = volume.scaling or UNSCALED
    return any(stored * slope + intercept == value for stored in encode_values(volume, [value]))


def _validate_reducer(volume: VolumeMetadata, geometry: Geometry, reducer: Reducer, options: ValueOptions) -> None:
    """Raise PoolError if `reducer` would give a misleading result for the values of `volume` or for `geometry`."""
    if volume.is_label_map and not reducer.accepts_label_maps and not options.not_labels:
        raise PoolError(
            t"is a label map, and {reducer.name} would invent labels; use mode, or add {Option('not_labels', True)}"
        )
    if volume.is_phase and not reducer.accepts_label_maps:
        raise make_phase_error(reducer.name)
    if geometry.has_partial_voxels and not reducer.supports_partial_voxels:
        raise PoolError(
            t"{reducer.name} cannot weight parts of voxels, and these windows cover some voxels partly; "
            t"choose windows of whole voxels, as {Option('kernel')} gives, or use avg"
        )
    if not geometry.is_axis_aligned and options.index_format:
        raise PoolError(
            t"is oblique to the grid of {Option('like')}, and {Option('indices')} needs parallel axes; omit it"
        )
    if reducer.counts_values and geometry.max_weight >= _COUNTED_WEIGHT_LIMIT:
        raise PoolError(
            f"its windows are too large for {reducer.name} to weight exactly: their total weight is "
            f"{geometry.max_weight:.3g}, and the limit is 2^63; downsample in two steps"
        )
    for axis, windows in enumerate(geometry.windows):
        if reducer.conserves_sum and windows.denominator > 1 and not windows.is_weighted:
            raise PoolError(
                t"{Option('size', windows.window_count)} does not divide the {windows.input_length} voxels of axis "
                t"{volume.format_axis(axis)}, so its windows overlap and {reducer.name} would count voxels twice; "
                t"choose a {Option('size')} that divides the axis, or weight partial voxels with "
                t"{Option('voxel_size')} or {Option('shape')}"
            )


def make_phase_error(operation_name: str) -> PoolError:
    """Return the error for applying `operation_name` to the values of a phase image."""
    return PoolError(
        f"is declared as a phase image, and {operation_name} of wrapped angles is wrong (the mean of 3.1 and -3.1 rad "
        "is not 0); average its sin and cos from calc, or if it is unwrapped, convert it to a name without 'phase'"
    )


def find_background(volume: VolumeMetadata, options: ValueOptions) -> int | float | None:
    """Return the stored value that a label reducer sees outside `volume`, or None if the outside is excluded."""
    reducer = REDUCERS[options.reducer]
    if not (reducer.is_categorical or reducer.reduces_label_matches) or options.masked:
        return None
    ignored_values = collect_ignored_values(volume, options.ignore)
    return next((value for value in encode_values(volume, [0]) if value not in ignored_values), None)


def make_pooled_metadata(volume: VolumeMetadata, geometry: Geometry, reduction: ReductionSpec) -> VolumeMetadata:
    """Return the metadata of the result of pooling `volume` with `geometry` and `reduction`."""
    keeps_quantity = reduction.reducer.preserves_units and reduction.divisor is None
    is_label_map = volume.is_label_map and reduction.reducer.result_kind == "selected"
    return replace(
        volume.pool_grid(geometry.windows),
        dtype=reduction.output_dtype,
        scaling=volume.scaling if reduction.keeps_scaling else None,
        nodata_values=reduction.nodata_values,
        valid_range=None,
        is_edited=volume.is_edited or reduction.is_masked,
        is_label_map=is_label_map,
        is_phase=volume.is_phase and keeps_quantity,
        label_names=volume.label_names if is_label_map else {},
        value_semantics=volume.value_semantics if keeps_quantity else "changed",
    )


def make_index_metadata(
    pooled: VolumeMetadata, geometry: Geometry, index_format: str, prefers_int32: bool = False
) -> VolumeMetadata:
    """Return the metadata of the index map of `pooled`. It is int64, or with `prefers_int32` int32 if that suffices."""
    if index_format == "coords":
        pooled = pooled.append_coordinate_axis(len(geometry.pooled_axes))
        index_limit = max(geometry.input_shape)
    else:
        index_limit = geometry.get_index_limit(index_format)
    dtype = np.dtype(np.int32 if prefers_int32 and index_limit <= 2**31 else np.int64)
    return replace(
        pooled,
        dtype=dtype,
        scaling=None,
        nodata_values=(),
        is_label_map=False,
        label_names={},
        value_semantics="indices",
    )


def get_float_dtype(dtype: DType) -> DType:
    """Return the float dtype for averages of `dtype`: itself, float32 for up to 16 bits, or else float64."""
    return dtype if dtype.kind == "f" else np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)


def get_integer_limits(dtype: DType) -> tuple[int, int]:
    """Return the minimum and maximum of a boolean or integer `dtype`."""
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def get_dtype_limits(dtype: DType) -> tuple[float, float]:
    """Return the minimum and maximum of any `dtype`. For floats they are infinite."""
    return (-math.inf, math.inf) if dtype.kind == "f" else get_integer_limits(dtype)


def cast_scalar(value: float, dtype: DType) -> int | float | None:
    """Return `value` as `dtype` stores it; None if it overflows, or is fractional and `dtype` is not a float."""
    if dtype.kind == "f":
        if isinstance(value, int) and abs(value) > 2**1023:
            return None
        with np.errstate(over="ignore"):
            rounded = float(dtype.type(value))
        return None if math.isinf(rounded) and not math.isinf(value) else rounded
    dtype_min, dtype_max = get_integer_limits(dtype)
    return int(value) if dtype_min <= value <= dtype_max and value == int(value) else None


def decode_values(stored: Array, volume: VolumeMetadata) -> Array:
    """Return the `stored` values of `volume` with its scaling applied, as float64, with NaN for nodata values."""
    slope, intercept = volume.scaling or UNSCALED
    scaled = stored.astype(np.float64) * slope + intercept
    is_nodata = np.isin(stored, np.array(volume.nodata_values, stored.dtype))
    return np.where(is_nodata, np.nan, scaled)


def _choose_sum_dtype(volume: VolumeMetadata, geometry: Geometry) -> DType:
    """Return the output dtype of a sum: a float, or a 32-bit integer if that cannot overflow, or else a 64-bit one."""
    dtype = volume.dtype
    if dtype == np.float16:
        return np.dtype(np.float32)
    if dtype.kind == "f" or geometry.has_partial_voxels or volume.scaling:
        return get_float_dtype(dtype)
    kind = "i" if dtype.kind == "i" else "u"
    dtype_32_bit = np.dtype(kind + "4")
    fits_32_bits = all(
        cast_scalar(limit * geometry.max_tap_count, dtype_32_bit) is not None for limit in get_integer_limits(dtype)
    )
    return dtype_32_bit if fits_32_bits else np.dtype(kind + "8")


def _encode_value(value: float, scaling: Scaling | None, dtype: DType) -> int | float | None:
    """Return the real `value` as `dtype` stores it under `scaling`, or None if it is not representable."""
    if scaling is not None and math.isfinite(value):
        value = (value - scaling.intercept) / scaling.slope
        if dtype.kind != "f" and math.isfinite(value):
            value = round(value)
    return cast_scalar(value, dtype)


def _encode_padding(
    volume: VolumeMetadata, options: ValueOptions, output_dtype: DType, output_scaling: Scaling | None
) -> int | float | None:
    """Return `volume.padding_value` as the output stores it, or None if the output does not keep it."""
    if volume.padding_value is None or not volume.nodata_values or REDUCERS[options.reducer].reduces_label_matches:
        return None
    return _encode_value(volume.padding_value, output_scaling, output_dtype)


def _choose_nodata_values(
    volume: VolumeMetadata, options: ValueOptions, output_dtype: DType, output_scaling: Scaling | None
) -> tuple[int | float, ...]:
    """Return the stored values that mean "no data" in the output. Unscaled floats need none, since they use NaN."""
    keeps_quantity = REDUCERS[options.reducer].preserves_units and options.divisor is None
    padding = _encode_padding(volume, options, output_dtype, output_scaling)
    if padding is not None:
        return (padding,) if keeps_quantity else ()
    if output_dtype.kind == "f" and output_scaling is None:
        return ()
    converted_values = (cast_scalar(value, output_dtype) for value in volume.nodata_values)
    inherited_values = tuple(value for value in converted_values if value is not None)
    has_input_scale = output_scaling is not None or not volume.scaling
    has_input_range = has_input_scale and keeps_quantity
    if has_input_range or output_dtype.kind == "f" or not inherited_values or options.fill in inherited_values:
        return inherited_values
    # A valid sum or standard deviation could equal a nodata value of the input, and would then be read as missing.
    dtype_min, dtype_max = get_integer_limits(output_dtype)
    return () if output_dtype.kind == "b" else (dtype_min or dtype_max,)


def _choose_empty_value(
    volume: VolumeMetadata,
    options: ValueOptions,
    output_dtype: DType,
    output_scaling: Scaling | None,
    nodata_values: Sequence[int | float],
) -> int | float | None:
    """Return the stored output for a window without valid voxels, or None if `output_dtype` has no suitable value.

    In order of preference: --fill, the first --ignore value, the padding value, NaN, a nodata value, and 0.
    """
    is_float_output = output_dtype.kind == "f"
    if options.fill is not None:
        encoded_fill = _encode_value(options.fill, output_scaling, output_dtype)
        if encoded_fill is None:
            raise PoolError(
                t"{Option('fill', options.fill)} does not fit the output type {output_dtype.name}; "
                t"choose a value that does"
            )
        return encoded_fill
    if options.ignore:
        value = options.ignore[0]
        if not is_float_output and output_scaling is None and isinstance(value, float) and math.isfinite(value):
            value = round(value)
        encoded_value = _encode_value(value, output_scaling, output_dtype)
        if encoded_value is not None or not volume.nodata_values:
            return encoded_value
    padding = _encode_padding(volume, options, output_dtype, output_scaling)
    if padding is not None and not (options.masked and is_float_output):
        return padding
    if is_float_output:
        return math.nan
    if nodata_values:
        return nodata_values[0]
    return None if volume.nodata_values else 0
