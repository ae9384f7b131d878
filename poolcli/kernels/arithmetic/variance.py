"""The variance of a window, computed from sums that can be merged in any order.

A plain sum of squares suffers catastrophic cancellation when the mean is far from zero. Each value and each square is
therefore split in two. The leading part has so few digits that values of similar magnitude sum exactly, and the
trailing part is so small that its rounding error is negligible. Where magnitudes differ widely, nothing cancels.
"""

from poolcli.kernels.arithmetic.lanes import Lanes, ScalarRecord, fuse_instruction, select
from poolcli.kernels.arithmetic.window_states import WindowStates

FLOAT64_DIGITS = 53
_MAX_LEADING_DIGITS = 24  # the precision of float32; the square of such a value is still exact


def count_leading_digits(value_count: int) -> int:
    """Return the number of binary digits that each of `value_count` values may have for their sum to be exact."""
    return max(1, min(_MAX_LEADING_DIGITS, FLOAT64_DIGITS - value_count.bit_length()))


def get_leading_mask(digit_count: int) -> int:
    """Return, as a signed integer, the mask of a float64's sign, exponent and first `digit_count` binary digits."""
    return -(1 << (FLOAT64_DIGITS - digit_count))


def get_noise_floor(digit_count: int, addition_count: int) -> float:
    """Bound the relative error of a sum of squares with `digit_count` exact digits, after `addition_count` sums."""
    return addition_count * 2.0 ** -(digit_count + FLOAT64_DIGITS - 3)


@fuse_instruction
def extract_leading(value: Lanes, mask: Lanes) -> Lanes:
    """Return the f64 `value` truncated to the digits in `mask`."""
    return (value.view("i64") & mask).view("f64")


def extract_trailing(value: Lanes, mask: Lanes) -> Lanes:
    """Return the part of `value` that `extract_leading` drops."""
    return value - extract_leading(value, mask)


@fuse_instruction
def compute_leading_square(value: Lanes, mask: Lanes) -> Lanes:
    """Return the leading part of the square of the leading part of `value`."""
    leading = extract_leading(value, mask)
    return extract_leading(leading * leading, mask)


@fuse_instruction
def compute_trailing_square(value: Lanes, mask: Lanes) -> Lanes:
    """Return the part of the square of `value` that `compute_leading_square` drops."""
    leading = extract_leading(value, mask)
    return extract_trailing(leading * leading, mask) + (value - leading) * (value + leading)


def sum_squared_deviations(
    count: Lanes, sums: tuple[Lanes, Lanes], squares: tuple[Lanes, Lanes], constants: ScalarRecord
) -> Lanes:
    """Return the sum of squared deviations from the mean of `count` values.

    `sums` and `squares` are the (leading, trailing) parts of the sum of the values and of their squares. Both are
    first shifted to a pivot near the mean, which has so few digits that the large terms cancel exactly.
    """
    pivot = extract_leading((sums[0] + sums[1]) / count, constants.leading_mask)
    shifted_sum = (sums[0] - count * pivot) + sums[1]
    pivot_square_leading = extract_leading(pivot * pivot, constants.leading_mask)
    pivot_square_trailing = extract_trailing(pivot * pivot, constants.leading_mask)
    shifted_squares = (squares[0] - count * pivot_square_leading) + (squares[1] - count * pivot_square_trailing)
    total = shifted_squares - (pivot * 2 + shifted_sum / count) * shifted_sum
    return select(~(total <= squares[0] * constants.noise_floor), total, 0)


def _load_sum_parts(states: WindowStates) -> tuple[Lanes, Lanes]:
    """Load the (leading, trailing) parts of the sum. The trailing part is component 3, or 0 if there is none."""
    spec = states.spec
    leading = states.load_component(0).to("f64")
    sum_component_count = len(spec.components) - 1 if spec.has_count_component else len(spec.components)
    trailing = states.load_component(3) if sum_component_count > 3 else leading.constant(0, "f64")
    return leading, trailing


def compute_variance(states: WindowStates) -> Lanes:
    """Return the variance of each window, in real units."""
    constants = states.constants
    count = states.load_weight().to("f64")
    sums = _load_sum_parts(states)
    if states.spec.components[0] == "f64":
        squares = (states.load_component(1), states.load_component(2))
        total = sum_squared_deviations(count, sums, squares, constants)
    else:  # the integers are small enough for these products to be exact
        total = (count * states.load_component(1).to("f64") - sums[0] * sums[0]) / count
    return total / (count - constants.ddof) * (constants.slope * constants.slope)


def compute_signal_to_noise(states: WindowStates) -> Lanes:
    """Return each window's mean divided by its standard deviation, or 0 where the standard deviation is 0."""
    constants = states.constants
    sums = _load_sum_parts(states)
    standard_deviation = compute_variance(states).sqrt()
    mean = (sums[0] + sums[1]) / states.load_weight().to("f64") * constants.slope + constants.intercept
    return select(~standard_deviation.equals(0), mean / standard_deviation, 0)
