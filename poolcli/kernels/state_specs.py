"""Chooses, for each reducer, the components of its state, its finalizer, and the constants that they read.

A state is the partial result of a window. A value map turns a voxel into a state, a merge combines two states, and
the finalizer turns a state into an output value.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import FinalizerSpec, PassSpec, get_bit_width, get_element_type, get_unsigned_type
from poolcli.kernels.arithmetic import variance, window_states
from poolcli.model.geometry import Geometry
from poolcli.model.values import UNSCALED, ReductionSpec, get_float_dtype, get_integer_limits

_FLOAT32_INTEGER_LIMIT = 2**24  # float32 represents every integer below this
# Below these magnitudes, a floating-point quotient of two integers rounds to the same integer as the exact one.
_FLOAT32_QUOTIENT_LIMIT = 2**23
_FLOAT64_QUOTIENT_LIMIT = 2**52
_EXACT_DIVISOR_LIMIT = 2**50  # long division takes its divisor as a float64, and needs a few unused bits
_MAX_POWER_BITS = 960  # float64's exponent range, minus headroom for a sum of 2**60 voxels
_FLOAT32_RANGE_BITS = 150  # including subnormal numbers
_MAX_ADDITIONS = 2**20  # in a variance's rounding error bound; longer sums are computed in partial windows
_MULTIPLIED_POWERS = range(1, 7)  # computed by repeated multiplication
_INDEX_FLAG_BITS = 2  # "is not empty" and "is negative zero", in a state that holds a key and an index


class StateComponent(NamedTuple):
    """One array of a state: a value for each window, or with `gathers_taps` for each tap of each window."""

    map_spec: PassSpec  # its value map and its merge
    gathers_taps: bool = False


class StateSpec(NamedTuple):
    """The specs of a reducer's kernels, before their loops and vector widths are chosen."""

    components: tuple[StateComponent, ...]
    finalizer: FinalizerSpec
    constants: dict[str, float]  # fields of the CONSTANTS record
    fallback: StateSpec | None = None  # slower; for the windows that this state reports as out of range


class _StateTemplate(NamedTuple):
    """The parts of a state that do not depend on the reducer."""

    reduction: ReductionSpec
    geometry: Geometry
    map_spec: PassSpec  # gives the source type and the ignored values only
    finalizer: FinalizerSpec
    constants: dict[str, float]


def build_state_spec(reduction: ReductionSpec, geometry: Geometry, index_type: str = "") -> StateSpec:
    """Return the state that computes `reduction` over the windows of `geometry`.

    `index_type` is the element type of the index map, if there is one.
    """
    source_type = get_element_type(reduction.input_dtype)
    slope, intercept = reduction.scaling
    finalizer = FinalizerSpec(
        source=source_type,
        target=get_element_type(reduction.output_dtype),
        may_be_empty=reduction.drops_voxels or any(windows.may_be_empty for windows in geometry.windows),
        affine=reduction.scaling != UNSCALED and not reduction.keeps_scaling,
        weight_type="f32" if geometry.max_weight < _FLOAT32_INTEGER_LIMIT else "f64",
        index_type=index_type,
        boolean=reduction.output_dtype.kind == "b",
        checks_overflow=_may_overflow_target(reduction),
    )
    constants = {
        "slope": slope,
        "intercept": intercept,
        "gain": slope,
        "offset": intercept,
        "divisor": 1.0,
        "max_numeric_key": window_states.get_min_nan_key(get_bit_width(source_type)) - 1
        if reduction.input_dtype.kind == "f"
        else -1,
        "index_limit": geometry.get_index_limit(reduction.index_format or "flat"),
        "empty_value": int.from_bytes(np.array(reduction.empty_value or 0, reduction.output_dtype).tobytes(), "little"),
        "has_empty_value": reduction.empty_value is not None,
    }
    ignored_numbers = [value for value in reduction.ignored_values if not math.isnan(value)]
    map_spec = PassSpec(
        source=source_type,
        ignored_count=len(ignored_numbers),
        ignore_nan=len(ignored_numbers) < len(reduction.ignored_values),
        masked=reduction.is_masked,
    )
    build_state = STATE_BUILDERS[reduction.reducer.name]
    return build_state(_StateTemplate(reduction, geometry, map_spec, finalizer, constants))


def strip_value_map(map_spec: PassSpec) -> PassSpec:
    """Return the pass with the merge of `map_spec` that reads states instead of voxels."""
    return PassSpec(source=map_spec.state, state=map_spec.state, merge=map_spec.merge)


def make_merging_finalizer(map_spec: PassSpec) -> FinalizerSpec:
    """Return the finalizer that merges the component of `map_spec` into an array of earlier states."""
    state_type = map_spec.state
    return FinalizerSpec(
        source=state_type, target=state_type, finalizer="state", components=(state_type,), merge=map_spec.merge
    )


def _may_overflow_target(reduction: ReductionSpec) -> bool:
    """Return whether a result of `reduction` may exceed the range of its floating-point target type."""
    is_average = reduction.reducer.preserves_units or reduction.reducer.reduces_label_matches
    stays_in_range = is_average and reduction.divisor is None and reduction.scaling == UNSCALED
    has_full_width = reduction.output_dtype.itemsize >= get_float_dtype(reduction.input_dtype).itemsize
    return reduction.output_dtype.kind == "f" and not (stays_in_range and has_full_width)


def _complete_state(
    template: _StateTemplate,
    components: list[StateComponent],
    finalizer: FinalizerSpec,
    needs_weight: bool = False,
    **constants: float,
) -> StateSpec:
    """Return the state with `components`, `finalizer` and `constants`, and with a source of window weights if needed.

    Weights are needed with `needs_weight`, or if a window may be empty. The driver computes them from each window's
    position, unless voxels are ignored or the window is a sphere; then an additional component counts them.
    """
    must_count = template.reduction.drops_voxels or (needs_weight and template.geometry.footprint is not None)
    if must_count and not finalizer.has_count_component and not finalizer.index_type:
        components = [*components, StateComponent(_make_count_spec(template))]
        finalizer = finalizer._replace(has_count_component=True)
    is_weight_in_state = finalizer.has_count_component or finalizer.index_type
    if finalizer.padded or (not is_weight_in_state and (needs_weight or finalizer.may_be_empty)):
        finalizer = finalizer._replace(has_window_weights=True)
    component_types = tuple(component.map_spec.state for component in components)
    finalizer = finalizer._replace(components=component_types, merge=components[0].map_spec.merge)
    return StateSpec(tuple(components), finalizer, template.constants | constants)


def _make_count_spec(template: _StateTemplate) -> PassSpec:
    """Return the pass that sums the weights of the voxels that are not ignored."""
    state_type = _select_integer_type(0, template.geometry.max_weight)
    return template.map_spec._replace(
        state=state_type, merge="sum", value_map="one", tap_transform=_select_tap(template.geometry)
    )


def _select_tap(geometry: Geometry) -> str:
    """Return the name of the function that a sum applies to each tap, if any."""
    return "weight" if geometry.is_weighted else ""


def _select_integer_type(min_value: int, max_value: int) -> str:
    """Return the narrowest integer element type that holds both values, which gives the most lanes per vector."""
    bit_count = max(max_value, -min_value - 1, 1).bit_length()
    if min_value < 0 or bit_count > 64:
        return f"i{get_bit_width(get_unsigned_type(bit_count + 1))}"
    return get_unsigned_type(bit_count)


def _compute_flip_mask(dtype: np.dtype[Any], reverse: bool) -> int:
    """Return the bits to flip so that values of `dtype` sort as unsigned keys, descending if `reverse` is set."""
    sign_bit = 1 << (8 * dtype.itemsize - 1)
    if dtype.kind == "f":
        return sign_bit if reverse else 0
    flip_mask = sign_bit if dtype.kind == "i" else 0
    return flip_mask ^ (2 * sign_bit - 1) if reverse else flip_mask


def _build_extremum_state(template: _StateTemplate, is_minimum: bool) -> StateSpec:
    """Return the state of max or min: the largest key, above the voxel's index if there is an index map."""
    reduction = template.reduction
    key_bits = get_bit_width(template.map_spec.source)
    map_spec = template.map_spec._replace(state=f"u{key_bits}", merge="max", value_map="key")
    finalizer = template.finalizer._replace(finalizer="extremum")
    if finalizer.index_type:
        index_bits = (int(template.constants["index_limit"]) - 1).bit_length()
        state_type = get_unsigned_type(max(32, key_bits + index_bits + _INDEX_FLAG_BITS))
        key_shift = min(64, get_bit_width(state_type) - key_bits)
        map_spec = map_spec._replace(
            state=state_type, value_map="key_and_index", tap_transform="index", key_shift=key_shift
        )
        finalizer = finalizer._replace(key_shift=key_shift)
    flip_mask = _compute_flip_mask(reduction.input_dtype, reverse=is_minimum != (reduction.scaling.slope < 0))
    return _complete_state(template, [StateComponent(map_spec)], finalizer, key_xor_mask=flip_mask)


def _make_key_component(template: _StateTemplate) -> StateComponent:
    """Return the component that holds the sort key of every tap."""
    key_type = f"u{get_bit_width(template.map_spec.source)}"
    return StateComponent(
        template.map_spec._replace(state=key_type, merge="max", value_map="tie_key"), gathers_taps=True
    )


def _build_rank_state(template: _StateTemplate, finalizer_name: str) -> StateSpec:
    """Return the state of a median or a percentile."""
    return _complete_state(
        template,
        [_make_key_component(template)],
        template.finalizer._replace(finalizer=finalizer_name, loop="median"),
        needs_weight=True,
        key_xor_mask=_compute_flip_mask(template.reduction.input_dtype, reverse=False),
        quantile=template.reduction.quantile,
    )


def _build_mode_state(template: _StateTemplate) -> StateSpec:
    """Return the state of the mode: every tap's key, and its weight unless all taps count equally."""
    geometry = template.geometry
    components = [_make_key_component(template)]
    tap_weight_bits = math.prod(windows.denominator for windows in geometry.windows if windows.is_weighted).bit_length()
    # A vote holds a window's total weight, or in a sorted window a tap's weight above its position.
    vote_bits = max(get_bit_width(template.map_spec.source), geometry.max_weight.bit_length())
    if geometry.max_tap_count > abi.MAX_PAIRWISE_TAPS:
        vote_bits = max(vote_bits, tap_weight_bits + abi.POSITION_BITS)
    finalizer = template.finalizer._replace(finalizer="selected", loop="mode", vote_type=get_unsigned_type(vote_bits))
    if template.reduction.drops_voxels or not geometry.has_only_full_windows:
        weight_spec = _make_count_spec(template)._replace(state=get_unsigned_type(tap_weight_bits))
        components.append(StateComponent(weight_spec, gathers_taps=True))
        finalizer = finalizer._replace(has_count_component=True)
    return _complete_state(template, components, finalizer, key_xor_mask=0)


def _build_norm_state(template: _StateTemplate) -> StateSpec:
    """Return the state of an Lp norm: a sum of powers where that cannot overflow, or else the norm itself."""
    reduction = template.reduction
    power = reduction.power
    slope, intercept = reduction.scaling
    constants = {"power": power, "root": 1 / power, "gain": 1 / slope, "offset": -intercept / slope}
    map_spec = template.map_spec._replace(state="f64")
    finalizer = template.finalizer._replace(finalizer="root", affine=reduction.keeps_scaling)

    # A state that is the norm itself cannot overflow, but each merge computes two powers.
    norm_component = StateComponent(map_spec._replace(merge="norm", value_map="magnitude"))
    norm_finalizer = finalizer._replace(integer_power=1)
    norm_state = _complete_state(template, [norm_component], norm_finalizer, needs_weight=False, **constants)
    is_unscaled_integer = reduction.input_dtype.kind != "f" and reduction.scaling == UNSCALED
    value_bits = get_bit_width(map_spec.source) if is_unscaled_integer else _FLOAT32_RANGE_BITS
    if power * value_bits > _MAX_POWER_BITS:
        return norm_state

    integer_power = int(power) if power in _MULTIPLIED_POWERS else 0
    is_approximate = not integer_power and power > 0.5 and reduction.output_dtype in ("f2", "f4")
    map_name = "approximate_power" if is_approximate else "power"
    sum_component = StateComponent(map_spec._replace(merge="sum", value_map=map_name, integer_power=integer_power))
    is_clamped = map_spec.source == "f64"
    finalizer = finalizer._replace(integer_power=integer_power if integer_power <= 2 else 0, clamped=is_clamped)
    sum_state = _complete_state(template, [sum_component], finalizer, needs_weight=False, **constants)
    return sum_state._replace(fallback=norm_state) if is_clamped else sum_state


def _make_sum_spec(template: _StateTemplate) -> tuple[PassSpec, int | None]:
    """Return the pass of a sum, and the sum's largest magnitude if it is an integer.

    Floats are summed in float64, so that no window is too large and no float32 overflows.
    """
    map_spec = template.map_spec._replace(
        state="f64", merge="sum", value_map="value", tap_transform=_select_tap(template.geometry)
    )
    source_dtype = template.reduction.input_dtype
    window_weight = template.geometry.max_weight
    matching = template.reduction.label_filter
    if matching:
        map_spec = map_spec._replace(
            value_map="zero" if matching.is_inclusive else "one", label_count=len(matching.values)
        )
        if window_weight >= _EXACT_DIVISOR_LIMIT:
            return map_spec, None
        return map_spec._replace(state=_select_integer_type(0, window_weight)), window_weight
    if source_dtype.kind == "f" or window_weight >= _EXACT_DIVISOR_LIMIT:
        return map_spec._replace(value_map="downscaled_value" if map_spec.source == "f64" else "value"), None
    min_sum, max_sum = (limit * window_weight for limit in get_integer_limits(source_dtype))
    map_spec = map_spec._replace(state=_select_integer_type(min_sum, max_sum))
    if map_spec.state == "i128" and source_dtype.itemsize == 8 and window_weight < 2**31 and not map_spec.tap_transform:
        map_spec = map_spec._replace(merge="halves", value_map="halves")
    return map_spec, max(-min_sum, max_sum)


def _make_sum_constants(template: _StateTemplate, map_spec: PassSpec) -> dict[str, float]:
    """Return the constants that turn the sum of `map_spec` into the output's units."""
    slope, intercept = template.reduction.scaling
    # Dividing by a power of two changes no digit, and keeps a float64 sum from overflowing before its division.
    scale = 2.0 ** template.geometry.max_weight.bit_length() if map_spec.value_map == "downscaled_value" else 1.0
    if template.reduction.keeps_scaling:
        gain = 1.0
        bias = intercept / slope
        offset = -intercept / slope
    else:
        gain = slope
        bias = intercept
        offset = 0
    return {"gain": gain, "bias": bias / scale, "offset": offset / scale, "downscale": 1 / scale, "upscale": scale}


def _build_sum_state(template: _StateTemplate) -> StateSpec:
    """Return the state of a sum, or of an average with a fixed divisor."""
    reduction = template.reduction
    map_spec, _ = _make_sum_spec(template)
    constants = _make_sum_constants(template, map_spec)
    voxel_weight = math.prod(windows.denominator for windows in template.geometry.windows if windows.is_weighted)
    divisor = float((reduction.divisor or 1) * voxel_weight)
    is_scaled = (constants["gain"], constants["bias"]) != (1, 0)
    finalizer = template.finalizer._replace(
        finalizer="sum", affine=is_scaled or divisor != 1, downscaled=constants["upscale"] != 1
    )
    is_integer_result = map_spec.state != "f64" and reduction.output_dtype.kind != "f" and not is_scaled
    if is_integer_result and 1 < divisor < _EXACT_DIVISOR_LIMIT:
        finalizer = finalizer._replace(finalizer="quotient", affine=False)
    return _complete_state(
        template, [StateComponent(map_spec)], finalizer, needs_weight=finalizer.affine, divisor=divisor, **constants
    )


def _build_mean_state(template: _StateTemplate) -> StateSpec:
    """Return the state of an average or of a label fraction."""
    reduction = template.reduction
    axis_windows = template.geometry.windows
    if reduction.divisor is not None:
        return _build_sum_state(template)
    map_spec, max_magnitude = _make_sum_spec(template)
    constants = _make_sum_constants(template, map_spec)
    counts_padding = reduction.count_include_pad and any(
        windows.padding_before or windows.padding_after for windows in axis_windows
    )
    is_scaled = (constants["gain"], constants["bias"]) != (1, 0)
    finalizer = template.finalizer._replace(
        finalizer="mean",
        # A mean of stored values without padding has the input's scaling already.
        affine=is_scaled and (counts_padding or not reduction.keeps_scaling),
        padded=counts_padding,
        downscaled=constants["upscale"] != 1,
        weight_type="f64",
    )
    if max_magnitude is not None:
        if counts_padding:
            max_magnitude = max(max_magnitude, math.prod(windows.kernel_size for windows in axis_windows))
        if max_magnitude < _FLOAT32_QUOTIENT_LIMIT and reduction.output_dtype not in ("f2", "f8"):
            finalizer = finalizer._replace(weight_type="f32")
        needs_long_division = max_magnitude >= _FLOAT64_QUOTIENT_LIMIT and reduction.output_dtype.kind != "f"
        finalizer = finalizer._replace(divides_exactly=needs_long_division)
    return _complete_state(template, [StateComponent(map_spec)], finalizer, needs_weight=True, **constants)


def _build_variance_state(template: _StateTemplate, finalizer_name: str) -> StateSpec:
    """Return the state of std, var or snr: sums of values and of squares, as `arithmetic` explains."""
    reduction = template.reduction
    geometry = template.geometry
    voxel_count = geometry.max_weight
    map_spec = template.map_spec._replace(state="f64", merge="sum")
    leading_digits = variance.count_leading_digits(voxel_count)
    rounding_error = 0.0
    is_float = reduction.input_dtype.kind == "f"
    min_value, max_value = (0, 0) if is_float else get_integer_limits(reduction.input_dtype)
    max_magnitude = max(-min_value, max_value)
    if not is_float and (voxel_count * max_magnitude) ** 2 < 2**variance.FLOAT64_DIGITS:
        sum_type = _select_integer_type(min_value * voxel_count, max_value * voxel_count)
        square_sum_type = _select_integer_type(0, voxel_count * max_magnitude**2)
        components = [
            StateComponent(map_spec._replace(value_map="value", state=sum_type)),
            StateComponent(map_spec._replace(value_map="square", state=square_sum_type)),
        ]
    else:
        map_names = ["leading", "leading_square", "trailing_square"]
        source_digits = np.finfo(reduction.input_dtype).nmant + 1 if is_float else max_value.bit_length()
        if source_digits > leading_digits:
            map_names.append("trailing")
            separable_additions = min(sum(windows.max_tap_count for windows in geometry.windows), _MAX_ADDITIONS)
            addition_count = separable_additions if geometry.footprint is None else voxel_count
            rounding_error = variance.get_noise_floor(leading_digits, addition_count)
        components = [StateComponent(map_spec._replace(value_map=name)) for name in map_names]
    finalizer = template.finalizer._replace(
        finalizer=finalizer_name, has_squares=True, may_be_empty=True, affine=reduction.keeps_scaling
    )
    slope, intercept = reduction.scaling
    constants = {
        "gain": 1 / slope,
        "offset": -intercept / slope,
        "leading_mask": variance.get_leading_mask(leading_digits),
        "noise_floor": rounding_error,
        "ddof": reduction.ddof,
    }
    return _complete_state(template, components, finalizer, needs_weight=True, **constants)


# By the reducer's name.
STATE_BUILDERS: dict[str, Callable[[_StateTemplate], StateSpec]] = {
    "max": lambda template: _build_extremum_state(template, is_minimum=False),
    "min": lambda template: _build_extremum_state(template, is_minimum=True),
    "avg": _build_mean_state,
    "sum": _build_sum_state,
    "lp": _build_norm_state,
    "median": lambda template: _build_rank_state(template, "midpoint"),
    "mode": _build_mode_state,
    "fraction": _build_mean_state,
    "std": lambda template: _build_variance_state(template, "standard_deviation"),
    "var": lambda template: _build_variance_state(template, "variance"),
    "snr": lambda template: _build_variance_state(template, "signal_to_noise"),
    "percentile": lambda template: _build_rank_state(template, "quantile"),
}
