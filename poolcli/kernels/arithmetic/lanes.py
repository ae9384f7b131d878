"""A symbolic SIMD vector, and the mathematical functions that are built from its operators.

A function over `Lanes` computes no values. Each operator passes one instruction to a backend: the JIT backend emits
it as SIMD code, and the recording backend appends it to bytecode. The arithmetic is therefore written once, and tuned
and general kernels give bit-identical results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from poolcli.kernels.abi import get_bit_width

BOOL = "u1"


class Backend(Protocol):
    """The receiver of the instructions that `Lanes` operators issue."""

    def constant(self, value: float, element: str) -> Lanes:
        """Return a scalar of the type `element` that equals `value`."""

    def apply(self, name: str, result: str, operands: Sequence[Lanes], settings: tuple[int, ...] = (), /) -> Lanes:
        """Issue the instruction `name` with the element type `result`. `settings` are compile-time integers."""


class ScalarRecord(Protocol):
    """A record of `abi` whose fields are read as scalar `Lanes`."""

    def __getattr__(self, name: str) -> Lanes: ...


class Lanes:
    """A vector of `width` values of the type `element`. Width 0 is a scalar, which broadcasts."""

    def __init__(self, backend: Backend, value: Any, element: str, width: int) -> None:
        self.backend = backend
        self.value = value  # the backend's handle
        self.element = element
        self.width = width

    @property
    def kind(self) -> str:
        """The kind of the element type: "u", "i" or "f"."""
        return self.element[0]

    @property
    def bits(self) -> int:
        """The width of one element in bits."""
        return get_bit_width(self.element)

    def constant(self, value: float, element: str) -> Lanes:
        """Return a vector of this width and the type `element`, with `value` in every lane."""
        return self.backend.constant(value, element).broadcast(self.width)

    def broadcast(self, width: int) -> Lanes:
        """Repeat a scalar in `width` lanes. A vector is returned unchanged."""
        if self.width or not width:
            return self
        return self.backend.apply("broadcast", self.element, [self], (width,))

    def coerce_operand(self, other: Operand) -> Lanes:
        """Return `other` as `Lanes` that are compatible with this element type."""
        if not isinstance(other, Lanes):
            return self.backend.constant(other, self.element)
        assert (other.kind == "f", other.bits) == (self.kind == "f", self.bits), (self.element, other.element)
        return other

    def _apply_unary(self, name: str, result_type: str | None = None) -> Lanes:
        return self.backend.apply(name, result_type or self.element, [self])

    def _apply_binary(self, name: str, other: Operand, result_type: str | None = None) -> Lanes:
        return self.backend.apply(name, result_type or self.element, [self, self.coerce_operand(other)])

    def _apply_shift(self, name: str, distance: Lanes | int) -> Lanes:
        if isinstance(distance, Lanes):
            return self._apply_binary(name, distance)
        return self.backend.apply(name, self.element, [self], (distance,)) if distance else self

    def __add__(self, other: Operand) -> Lanes:
        return self._apply_binary("+", other)

    def __sub__(self, other: Operand) -> Lanes:
        return self._apply_binary("-", other)

    def __mul__(self, other: Operand) -> Lanes:
        return self._apply_binary("*", other)

    def __truediv__(self, other: Operand) -> Lanes:
        """Divide floats. Integers are not supported."""
        return self._apply_binary("/", other)

    def __and__(self, other: Operand) -> Lanes:
        return self._apply_binary("&", other)

    def __or__(self, other: Operand) -> Lanes:
        return self._apply_binary("|", other)

    def __xor__(self, other: Operand) -> Lanes:
        return self._apply_binary("^", other)

    def __lshift__(self, distance: Lanes | int) -> Lanes:
        return self._apply_shift("<<", distance)

    def __rshift__(self, distance: Lanes | int) -> Lanes:
        return self._apply_shift(">>", distance)

    def __invert__(self) -> Lanes:
        return self ^ ((1 << self.bits) - 1)

    def __lt__(self, other: Operand) -> Lanes:
        return self._apply_binary("<", other, BOOL)

    def __le__(self, other: Operand) -> Lanes:
        return self._apply_binary("<=", other, BOOL)

    def __gt__(self, other: Operand) -> Lanes:
        return self.coerce_operand(other).view(self.element) < self

    def __ge__(self, other: Operand) -> Lanes:
        return self.coerce_operand(other).view(self.element) <= self

    def __abs__(self) -> Lanes:
        return self._apply_unary("fabs")

    def equals(self, other: Operand) -> Lanes:
        """Return a mask of the lanes that equal `other`."""
        return self._apply_binary("==", other, BOOL)

    def is_nan(self) -> Lanes:
        """Return a mask of the lanes that are NaN."""
        return ~self.equals(self)

    def sqrt(self) -> Lanes:
        """Return the square root of each lane."""
        return self._apply_unary("sqrt")

    def round_to_even(self) -> Lanes:
        """Round floats to the nearest integer, with ties to even."""
        return self._apply_unary("rint")

    def floor(self) -> Lanes:
        """Round floats toward minus infinity."""
        return self._apply_unary("floor")

    def maximum(self, other: Operand) -> Lanes:
        """Return the lane-wise maximum, or `other` where either operand is NaN."""
        return select(self > other, self, other)

    def minimum(self, other: Operand) -> Lanes:
        """Return the lane-wise minimum, or `other` where either operand is NaN."""
        return select(self < other, self, other)

    def view(self, element: str) -> Lanes:
        """Reinterpret the bits as the type `element`."""
        return self if element == self.element else self._apply_unary("view", element)

    def to(self, element: str) -> Lanes:
        """Convert the values to the type `element`. Integers wrap; floats must be in range, and are rounded once."""
        if (element[0] == "f") == (self.kind == "f") and get_bit_width(element) == self.bits:
            return self.view(element)
        return self._apply_unary("convert", element)

    def pack_words(self, high_word: Lanes, element: str) -> Lanes:
        """Pack this 64-bit word and `high_word` into the 128-bit type `element`."""
        return self._apply_binary("pack_words", high_word, element)

    def extract_word(self, index: int) -> Lanes:
        """Return the low (`index` 0) or high (`index` 1) 64-bit word of 128-bit elements."""
        return self.backend.apply("extract_word", "i64", [self], (index,))

    def add_halves(self, other: Lanes) -> Lanes:
        """Add 128-bit elements word by word, without a carry."""
        return self._apply_binary("add_halves", other)


type Operand = Lanes | int | float
FUSED_INSTRUCTIONS: dict[str, Callable[..., Lanes]] = {}  # the functions that `fuse_instruction` registered, by name


def select(condition: Lanes, if_true: Lanes, if_false: Operand) -> Lanes:
    """Return `if_true` in the lanes where `condition` is set, and `if_false` in the others."""
    return if_true.backend.apply("select", if_true.element, [condition, if_true, if_true.coerce_operand(if_false)])


def fuse_instruction[**Arguments](function: Callable[Arguments, Lanes]) -> Callable[Arguments, Lanes]:
    """Register `function` as one instruction, so that bytecode traverses its operands once, not once per operator.

    Its arguments are `Lanes`, optionally followed by integers. Its result has the element type of the first.
    """
    FUSED_INSTRUCTIONS[function.__name__] = function

    @functools.wraps(function)
    def issue_instruction(*arguments: Any, **_: Any) -> Lanes:
        operands: list[Lanes] = [argument for argument in arguments if isinstance(argument, Lanes)]
        immediates = arguments[len(operands) :]
        return operands[0].backend.apply(function.__name__, operands[0].element, operands, immediates)

    return issue_instruction


@fuse_instruction
def divide_exactly(dividend: Lanes, divisor: Lanes) -> Lanes:
    """Divide the i128 `dividend` by the integer-valued f64 `divisor`, rounding ties to even.

    Floats only estimate the quotient; the remainders are exact.
    """
    integer_divisor = divisor.to("i64")
    quarter_limit = 1.5 * 2.0**62  # four times this is out of range for every output type
    quarter_quotient = (dividend.to("f64") / divisor / 4).minimum(quarter_limit).maximum(-quarter_limit)
    estimate = quarter_quotient.to("i64").to("i128") << 2
    remainder = (dividend - estimate * integer_divisor.to("i128")).to("i64")
    correction = (remainder.to("f64") / divisor).round_to_even().to("i64")
    twice_remainder = (remainder - correction * integer_divisor) * 2
    quotient = estimate + correction.to("i128")
    parity = quotient.to("i64") & 1
    rounds_up = twice_remainder + parity > integer_divisor
    rounds_down = twice_remainder - parity + integer_divisor < 0
    return quotient + (rounds_up.to("i64") - rounds_down.to("i64")).to("i128")


def _evaluate_polynomial(x: Lanes, coefficients: list[float]) -> Lanes:
    """Evaluate a polynomial, lowest degree first, as even and odd parts that the CPU executes in parallel."""
    x_squared = x * x

    def apply_horner(terms: list[float]) -> Lanes:
        total = x.constant(terms[-1], "f64")
        for term in reversed(terms[:-1]):
            total = total * x_squared + term
        return total

    return apply_horner(coefficients[::2]) + x * apply_horner(coefficients[1::2])


@fuse_instruction
def compute_power(base: Lanes, exponent: Lanes, is_approximate: bool = False, /) -> Lanes:
    """Raise the f64 `base` >= 0 to `exponent` > 0. The relative error is about 1e-14, or 1e-8 if `is_approximate`.

    The C library's pow is scalar, so this evaluates exp2(log2(base) * exponent) in vectors.
    """
    is_tiny = base < 2.0**-1000
    base_bits = select(is_tiny, base * 2.0**100, base).view("i64")
    binary_exponent = (base_bits - base.constant(math.sqrt(0.5), "f64").view("i64")) >> 52
    mantissa = (base_bits - (binary_exponent << 52)).view("f64")
    ratio = (mantissa - 1) / (mantissa + 1)
    log_coefficients = [2 / math.log(2) / (2 * n + 1) for n in range(5 if is_approximate else 10)]
    series = _evaluate_polynomial(ratio * ratio, log_coefficients)
    base_log2 = select(is_tiny, binary_exponent - 100, binary_exponent).to("i32").to("f64") + ratio * series

    result_log2 = (base_log2 * exponent).minimum(2000).maximum(-2000)
    integer_part = result_log2.round_to_even()
    exp_coefficients = [math.log(2) ** n / math.factorial(n) for n in range(8 if is_approximate else 13)]
    result = _evaluate_polynomial(result_log2 - integer_part, exp_coefficients)
    shift = integer_part.to("i32")
    for half_shift in (shift >> 1, shift - (shift >> 1)):  # one factor could exceed float64's exponent range
        result = result * ((half_shift.to("i64") + 1023) << 52).view("f64")
    return select((base > 0) & (base < math.inf), result, base)
