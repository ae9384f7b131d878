"""The arithmetic of each reducer: map a voxel to a state, transform it by position, merge states, and finalize.

All-zero bits are the identity of every merge, called the empty state. Padding, ignored voxels and masked lanes are
therefore simply zeros.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from poolcli.kernels.abi import FinalizerSpec, PassSpec, get_bit_width
from poolcli.kernels.arithmetic.lanes import (
    BOOL,
    Lanes,
    ScalarRecord,
    compute_power,
    divide_exactly,
    fuse_instruction,
    select,
)
from poolcli.kernels.arithmetic.variance import (
    compute_leading_square,
    compute_signal_to_noise,
    compute_trailing_square,
    compute_variance,
    extract_leading,
    extract_trailing,
)
from poolcli.kernels.arithmetic.window_states import WindowStates, encode_key, encode_tie_key, is_negative_zero

# A power of a float64 is clamped to [MIN_POWER, MAX_POWER]. A sum of such powers is then either correct, or
# outside [MIN_POWER_SUM, MAX_POWER).
MIN_POWER = 2.0**-1022
MIN_POWER_SUM = 2.0**-900
MAX_POWER = 2.0**960
MAX_NORM = sys.float_info.max

type ValueMap = Callable[[Lanes, PassSpec, ScalarRecord], Lanes]


# Value maps


def _map_key_and_index(value: Lanes, spec: PassSpec, constants: ScalarRecord) -> Lanes:
    """Pack, from the top bit down: the key, a non-empty flag, room for the reversed index, a negative-zero flag."""
    key = encode_tie_key(value, constants.key_xor_mask).to(spec.state)
    state = (key << spec.key_shift) | 1 << (spec.key_shift - 1)
    return state | is_negative_zero(value).to(spec.state) if value.kind == "f" else state


def _map_halves(value: Lanes, spec: PassSpec, constants: ScalarRecord) -> Lanes:
    """Split a 64-bit integer into 32-bit halves that are summed separately, since lanes have no carry."""
    return (value & 0xFFFFFFFF).pack_words(value >> 32, spec.state)


def _map_integer_square(value: Lanes, spec: PassSpec, constants: ScalarRecord) -> Lanes:
    """Square an integer of 8 or 16 bits."""
    widened = value.to(f"u{2 * value.bits}")  # the product wraps to the correct value for either sign
    return (widened * widened).to(spec.state)


def _map_magnitude(value: Lanes, spec: PassSpec, constants: ScalarRecord) -> Lanes:
    return _compute_real_magnitude(value.to("f64"), constants.slope, constants.intercept)


@fuse_instruction
def _compute_real_magnitude(value: Lanes, slope: Lanes, intercept: Lanes) -> Lanes:
    return abs(value * slope + intercept)


@fuse_instruction
def _clamp_power(power: Lanes, magnitude: Lanes) -> Lanes:
    is_positive_finite = (magnitude > 0) & (magnitude < math.inf)
    return select(is_positive_finite, power.maximum(MIN_POWER).minimum(MAX_POWER), power)


def _map_power(value: Lanes, spec: PassSpec, constants: ScalarRecord) -> Lanes:
    """Raise the magnitude of the real value to the exponent of lp."""
    magnitude = _map_magnitude(value, spec, constants)
    power = magnitude
    if not spec.integer_power:
        power = compute_power(magnitude, constants.power, spec.value_map == "approximate_power")
    for _ in range(spec.integer_power - 1):
        power = power * magnitude
    return _clamp_power(power, magnitude) if spec.source == "f64" else power


def _make_split_map(get_part: Callable[[Lanes, Lanes], Lanes]) -> ValueMap:
    """Return the value map that applies `get_part` to a float64 value and the mask of its leading digits."""
    return lambda value, spec, constants: get_part(value.to("f64"), constants.leading_mask)


VALUE_MAPS: dict[str, ValueMap] = {
    "key": lambda value, spec, constants: encode_key(value, constants.key_xor_mask),
    "tie_key": lambda value, spec, constants: encode_tie_key(value, constants.key_xor_mask),
    "key_and_index": _map_key_and_index,
    "value": lambda value, spec, constants: value.to(spec.state),
    "downscaled_value": lambda value, spec, constants: value * constants.downscale,
    "halves": _map_halves,
    "one": lambda value, spec, constants: value.constant(1, spec.state),
    "zero": lambda value, spec, constants: value.constant(0, spec.state),
    "magnitude": _map_magnitude,
    "power": _map_power,
    "approximate_power": _map_power,
    "square": _map_integer_square,
    "leading": _make_split_map(extract_leading),
    "trailing": _make_split_map(extract_trailing),
    "leading_square": _make_split_map(compute_leading_square),
    "trailing_square": _make_split_map(compute_trailing_square),
}


def map_values(
    values: Lanes, spec: PassSpec, constants: ScalarRecord, match_values: Sequence[Lanes], mask: Lanes | None
) -> Lanes:
    """Map the voxel `values` to states. Ignored voxels, and those where `mask` is 0, get the empty state.

    `match_values` are the values to ignore, followed by the labels.
    """
    if not spec.value_map:
        return values
    state = VALUE_MAPS[spec.value_map](values, spec, constants)
    ignored_values = match_values[: spec.ignored_count]
    labels = match_values[spec.ignored_count :]
    if labels:  # a label gets the complement of the 0 or 1 that all other voxels get
        is_label = reduce(operator.or_, (values.equals(label) for label in labels))
        state = select(is_label, state.constant(0 if spec.value_map == "one" else 1, spec.state), state)
    comparable = values.to("f32") if values.element == "f16" else values
    if spec.ignore_nan:
        state = select(comparable.equals(comparable), state, 0)
    for ignored_value in ignored_values:
        is_ignored = comparable.equals(ignored_value.to(comparable.element))
        state = select(is_ignored, state.constant(0, state.element), state)
    if mask is None:
        return state
    return select(mask.equals(0), state.constant(0, state.element), state)


# Tap transforms


class TapPosition(NamedTuple):
    """The position of a vector's voxels on the reduced axis."""

    axis: ScalarRecord  # the AXIS record
    origin: Lanes  # the block's first voxel
    first_voxel: Lanes  # the first lane's voxel, relative to `origin`
    lane_offsets: Lanes  # each lane's voxel, relative to `first_voxel`
    window_edge: Lanes  # the window's start relative to `origin`, in 1/unit of a voxel


def _add_reversed_index(state: Lanes, position: TapPosition) -> Lanes:
    """Add this axis's term of the reversed flat index, so that the lowest index wins among equal keys."""
    word_type = f"u{min(state.bits, 64)}"
    index_stride = (position.axis.index_weight * 2).to(word_type)  # bit 0 is the negative-zero flag
    first_index = (position.axis.length - 1 - position.origin - position.first_voxel).to(word_type)
    return state + (first_index * index_stride - position.lane_offsets.to(word_type) * index_stride).to(state.element)


def _apply_overlap_weight(state: Lanes, position: TapPosition) -> Lanes:
    """Multiply `state` by the overlap of each voxel with the window, in 1/unit of a voxel."""
    axis = position.axis
    start = (position.first_voxel * axis.unit - position.window_edge) + position.lane_offsets * axis.unit
    stop = start + axis.unit
    clipped_stop = select(stop <= axis.span + axis.snap, stop, axis.span)
    clipped_start = select(start >= axis.snap * -1, start, 0)
    return state * (clipped_stop - clipped_start).to(state.element)


TAP_TRANSFORMS: dict[str, Callable[[Lanes, TapPosition], Lanes]] = {
    "index": _add_reversed_index,
    "weight": _apply_overlap_weight,
}


# Merges


def _merge_norms(first: Lanes, second: Lanes, constants: ScalarRecord) -> Lanes:
    """Merge states that are norms, for exponents whose sum of powers would overflow. Saturates at MAX_NORM."""
    larger = first.maximum(second)
    smaller = first.minimum(second)
    norm = larger * compute_power(compute_power(smaller / larger, constants.power) + 1, constants.root)
    return select((first > 0) & (second > 0) & (larger < math.inf), norm.minimum(MAX_NORM), first + second)


MERGES: dict[str, Callable[[Lanes, Lanes, ScalarRecord], Lanes]] = {
    "max": lambda first, second, constants: first.maximum(second),
    "sum": lambda first, second, constants: first + second,
    "halves": lambda first, second, constants: first.add_halves(second),
    "norm": _merge_norms,
}


# Finalizers


def _finalize_extremum(states: WindowStates) -> Lanes:
    spec = states.spec
    state = states.load_component()
    value = states.decode_value(state >> spec.key_shift)
    if spec.index_type and value.kind == "f":  # restore the sign of a negative zero
        sign_bit = (state & 1).to(f"u{value.bits}") << (value.bits - 1)
        value = (value.view(sign_bit.element) | sign_bit).view(value.element)
    return states.scale_to_output(value)


def _compute_affine_sum(states: WindowStates) -> Lanes:
    return states.load_sum("f64") * states.constants.gain + states.load_weight().to("f64") * states.constants.bias


def _finalize_sum(states: WindowStates) -> Lanes:
    if not states.spec.affine:
        return states.load_sum()
    return _compute_affine_sum(states) / states.constants.divisor + states.constants.offset


def _finalize_mean(states: WindowStates) -> Lanes:
    spec = states.spec
    if spec.affine:
        return _compute_affine_sum(states) / states.load_divisor() + states.constants.offset
    if spec.divides_exactly:
        return divide_exactly(states.load_sum().to("i128"), states.load_divisor().maximum(1))
    return states.load_sum(spec.weight_type) / states.load_divisor(spec.weight_type)


def _finalize_quotient(states: WindowStates) -> Lanes:
    """Divide an integer sum by the constant divisor."""
    return divide_exactly(states.load_sum().to("i128"), states.constants.divisor)


def _finalize_root(states: WindowStates) -> Lanes:
    """Convert a sum of powers to a norm."""
    spec = states.spec
    state = states.load_component()
    if spec.integer_power == 2:
        state = state.sqrt()
    elif spec.integer_power != 1:
        state = compute_power(state, states.constants.root)
    return states.scale_to_output(state)


def _finalize_midpoint(states: WindowStates) -> Lanes:
    """Average the two values that a median selected."""
    spec = states.spec
    low, high = map(states.decode_value, states.selected_keys)
    if low.kind != "f" and low.bits == 64 and spec.target[0] != "f" and not spec.affine:
        return divide_exactly(low.to("i128") + high.to("i128"), low.constant(2, "f64"))
    float_type = "f32" if low.kind != "f" and low.bits <= 16 else "f64"
    low = low.to(float_type)
    high = high.to(float_type)
    midpoint = (low + high) * 0.5
    if spec.source == "f64":  # the sum may have overflowed
        midpoint = select(abs(midpoint) < math.inf, midpoint, low * 0.5 + high * 0.5)
    return states.scale_to_output(midpoint)


def get_quantile_position(states: WindowStates) -> Lanes:
    """Return the fractional index of the quantile among each window's sorted values, as NumPy defines it."""
    return (states.load_weight().to("f64") - 1) * states.constants.quantile


def _finalize_quantile(states: WindowStates) -> Lanes:
    low, high = (states.decode_value(key).to("f64") for key in states.selected_keys)
    position = get_quantile_position(states)
    return states.scale_to_output(_interpolate_linearly(low, high, position - position.floor()))


@fuse_instruction
def _interpolate_linearly(low: Lanes, high: Lanes, fraction: Lanes) -> Lanes:
    """Return the value at `fraction` of the way from `low` to `high`, computed from the nearer endpoint."""
    difference = high - low
    complement = fraction.constant(1, "f64") - fraction
    from_nearer = select(fraction < 0.5, low + difference * fraction, high - difference * complement)
    needs_interpolation = (fraction > 0) & ~low.equals(high)
    interpolated = select(abs(difference) < math.inf, from_nearer, low * complement + high * fraction)
    return select(needs_interpolation, interpolated, low)


FINALIZERS: dict[str, Callable[[WindowStates], Lanes]] = {
    "extremum": _finalize_extremum,
    "sum": _finalize_sum,
    "mean": _finalize_mean,
    "quotient": _finalize_quotient,
    "root": _finalize_root,
    "midpoint": _finalize_midpoint,
    "quantile": _finalize_quantile,
    "variance": lambda states: states.scale_to_output(compute_variance(states)),
    "standard_deviation": lambda states: states.scale_to_output(compute_variance(states).sqrt()),
    "signal_to_noise": lambda states: states.scale_to_output(compute_signal_to_noise(states)),
    "selected": lambda states: states.scale_to_output(states.decode_value(states.selected_keys[0])),
}


class WindowResults(NamedTuple):
    """The outputs of a vector of windows."""

    value: Lanes
    in_range: Lanes  # a mask of the values that the output type can represent
    indices: Lanes | None = None


@fuse_instruction
def _canonicalize_float(value: Lanes) -> Lanes:
    """Clear the sign of zeros and NaNs, which would depend on the operand order of a sum."""
    return select(~value.is_nan(), value + 0, math.nan)


def _is_finite(value: Lanes) -> Lanes:
    if value.kind != "f":
        return value.constant(1, BOOL)
    return abs(value.to(f"f{max(value.bits, 32)}")) < math.inf


def _is_always_in_range(spec: FinalizerSpec) -> bool:
    """Return whether the results are averages in the input's element type, which need no range check."""
    is_average = spec.finalizer in ("mean", "midpoint") and not (spec.affine or spec.may_be_empty)
    return is_average and spec.target == spec.source and get_bit_width(spec.source) <= 32 and not spec.boolean


def _get_target_range(spec: FinalizerSpec) -> tuple[int, int]:
    """Return the minimum and maximum of the integer or boolean output type."""
    bit_width = get_bit_width(spec.target)
    if spec.target[0] == "i":
        return -(2 ** (bit_width - 1)), 2 ** (bit_width - 1) - 1
    return 0, 1 if spec.boolean else 2**bit_width - 1


def _convert_to_integer(value: Lanes, spec: FinalizerSpec) -> tuple[Lanes, Lanes]:
    """Return `value` in the output type, with ties rounded to even, and a mask of the lanes that are in range."""
    target = spec.target
    low, high = _get_target_range(spec)
    if value.kind == "f":
        value = value.to(f"f{max(value.bits, 32)}").round_to_even()
        in_range = value.constant(1, BOOL) if _is_always_in_range(spec) else (value >= low) & (value < high + 1)
        conversion_type = target if get_bit_width(target) >= 32 else "i32"
        return select(in_range, value, 0).to(conversion_type).to(target), in_range
    in_range = value.constant(1, BOOL)
    magnitude_bits = value.bits - 1 if value.kind == "i" else value.bits
    if value.kind == "i" and low > -(2**magnitude_bits):
        in_range = in_range & (value >= low)
    if high < 2**magnitude_bits - 1:
        in_range = in_range & (value <= high)
    return value.to(target), in_range


def _compute_output_value(states: WindowStates) -> tuple[Lanes, Lanes]:
    """Return each window's result in the output type, and a mask of the lanes that are in range."""
    spec = states.spec
    value = FINALIZERS[spec.finalizer](states)
    was_finite = _is_finite(value)
    in_range = value.constant(1, BOOL)
    if spec.downscaled:
        value = value * states.constants.upscale
    if spec.clamped:
        power_sum = states.load_component()
        has_overflowed = (power_sum >= MAX_POWER) & (power_sum < math.inf)
        has_underflowed = (power_sum > 0) & (power_sum < MIN_POWER_SUM)
        in_range = ~(has_overflowed | has_underflowed)
        value = select(in_range, value, math.nan)
    if spec.merge == "norm":
        in_range = ~states.load_component().equals(MAX_NORM)
    if spec.has_squares and spec.source == "f64":
        in_range = _is_finite(states.load_component(1)) | ~_is_finite(states.load_component(0))
    if spec.components[0] == "f64":
        value = _canonicalize_float(value)
    if spec.target[0] != "f":
        value, is_representable = _convert_to_integer(value, spec)
        return value, is_representable & in_range
    value = value.to(spec.target)
    if spec.checks_overflow:
        in_range = in_range & (_is_finite(value) | ~was_finite)
    return value, in_range


def finalize_states(states: WindowStates) -> WindowResults:
    """Convert `states` to output values and indices. An empty window gets the empty value and the index -1."""
    spec = states.spec
    constants = states.constants
    indices = None
    value, in_range = _compute_output_value(states)
    if spec.index_type:
        low_word = states.load_component().to(f"u{min(get_bit_width(spec.components[0]), 64)}")
        non_empty_flag = 1 << (spec.key_shift - 1)
        is_non_empty = (low_word & non_empty_flag) > 0
        reversed_index = ((low_word & (non_empty_flag - 1)) >> 1).to(spec.index_type)
        indices = select(is_non_empty, (constants.index_limit - 1).to(spec.index_type) - reversed_index, -1)
    elif spec.has_squares:
        is_non_empty = states.load_weight().to("f64") > constants.ddof
    elif spec.may_be_empty:
        is_non_empty = states.load_weight() > 0
    if spec.may_be_empty:
        bits_type = f"u{value.bits}"
        value = select(is_non_empty, value.view(bits_type), constants.empty_value.to(bits_type))
        in_range = select(is_non_empty, in_range, constants.has_empty_value > 0)
    return WindowResults(value=value, in_range=in_range, indices=indices)


def merge_into_states(accumulated: Lanes, states: WindowStates) -> Lanes:
    """Return `accumulated` merged with the first component of `states`. This is the finalizer named "state"."""
    return MERGES[states.spec.merge](accumulated, states.load_component(), states.constants)
