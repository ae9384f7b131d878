"""Order-preserving keys, and the reduction states of a vector of windows."""

from collections.abc import Callable
from typing import Literal

from poolcli.kernels.abi import FinalizerSpec, get_bit_width
from poolcli.kernels.arithmetic.lanes import Lanes, ScalarRecord, fuse_instruction, select

_MANTISSA_BITS = {16: 10, 32: 23, 64: 52}

# A buffer with one element per window of a block: a state component by index, or the driver's window weights.
type BufferId = int | Literal["inside_weights", "padded_weights"]


def _get_key_type(value: Lanes) -> str:
    return f"u{value.bits}"


def _count_nan_patterns(bit_width: int) -> int:
    """Return the number of NaN bit patterns of each sign, in a float of `bit_width` bits."""
    return (1 << _MANTISSA_BITS[bit_width]) - 1


def get_min_nan_key(bit_width: int) -> int:
    """Return the lowest key that encodes a NaN of `bit_width` bits."""
    return (1 << bit_width) - 2 * _count_nan_patterns(bit_width)


def encode_key(value: Lanes, xor_mask: Lanes) -> Lanes:
    """Return an unsigned integer that sorts as `value` does, with every NaN above all numbers.

    `xor_mask` is applied first. It converts signed to unsigned order, and reverses the order for min.
    """
    value_bits = value.view(_get_key_type(value))
    xor_mask = xor_mask.to(_get_key_type(value))
    return _encode_float_key(value_bits, xor_mask) if value.kind == "f" else value_bits ^ xor_mask


@fuse_instruction
def _encode_float_key(value_bits: Lanes, xor_mask: Lanes) -> Lanes:
    value_bits = value_bits ^ xor_mask
    bit_width = value_bits.bits
    negative_mask = (value_bits.view(f"i{bit_width}") >> (bit_width - 1)).view(value_bits.element)
    # Negative NaNs now sort below minus infinity; the subtraction wraps them around to the top.
    return (value_bits ^ (negative_mask | 1 << (bit_width - 1))) - _count_nan_patterns(bit_width)


def decode_key(key: Lanes, xor_mask: Lanes, value_type: str) -> Lanes:
    """Invert `encode_key`, giving values of `value_type`. Every NaN decodes to the same quiet NaN."""
    xor_mask = xor_mask.to(key.element)
    value_bits = _decode_float_key(key, xor_mask) if value_type[0] == "f" else key ^ xor_mask
    return value_bits.view(value_type)


@fuse_instruction
def _decode_float_key(key: Lanes, xor_mask: Lanes) -> Lanes:
    sign_bit = 1 << (key.bits - 1)
    unwrapped = key + _count_nan_patterns(key.bits)
    positive_mask = (unwrapped.view(f"i{key.bits}") >> (key.bits - 1)).view(key.element)
    value_bits = unwrapped ^ (~positive_mask | sign_bit) ^ xor_mask
    quiet_nan = sign_bit - 1 - (_count_nan_patterns(key.bits) >> 1)
    return select(key < get_min_nan_key(key.bits), value_bits, quiet_nan)


def is_negative_zero(value: Lanes) -> Lanes:
    """Return a mask of the lanes in which only the sign bit is set."""
    return value.view(_get_key_type(value)).equals(1 << (value.bits - 1))


def encode_tie_key(value: Lanes, xor_mask: Lanes) -> Lanes:
    """Like `encode_key`, but 0.0 and -0.0 have equal keys, and so do all NaNs."""
    if value.kind != "f":
        return encode_key(value, xor_mask)
    return _encode_float_tie_key(value.view(_get_key_type(value)), xor_mask.to(_get_key_type(value)))


@fuse_instruction
def _encode_float_tie_key(value_bits: Lanes, xor_mask: Lanes) -> Lanes:
    canonical_bits = select(~is_negative_zero(value_bits), value_bits, 0)
    return _encode_float_key(canonical_bits, xor_mask).minimum(get_min_nan_key(value_bits.bits))


class WindowStates:
    """The fully merged states of a vector of windows. Each buffer is loaded only on request.

    `load_buffer(buffer_id, element_type)` loads one buffer. `selected_keys` are the keys that a quantile or a mode
    selected, and `weight` is the weight of the mode.
    """

    def __init__(
        self,
        spec: FinalizerSpec,
        constants: ScalarRecord,
        load_buffer: Callable[[BufferId, str], Lanes],
        selected_keys: tuple[Lanes, ...] = (),
        weight: Lanes | None = None,
    ) -> None:
        self.spec = spec
        self.constants = constants
        self.selected_keys = selected_keys
        self._load_buffer = load_buffer
        self._weight = weight

    def load_component(self, index: int = 0) -> Lanes:
        """Load the state component `index`."""
        return self._load_buffer(index, self.spec.components[index])

    def load_sum(self, float_type: str | None = None) -> Lanes:
        """Load the sums in the first component: exactly, or converted to `float_type`."""
        state = self.load_component()
        if self.spec.merge != "halves":
            return state.to(float_type or state.element)
        low = state.extract_word(0)
        high = state.extract_word(1)
        if float_type:  # propagate the carry first, so that halves of opposite sign cannot cancel
            return (high + (low >> 32)).to(float_type) * 2.0**32 + (low & 0xFFFFFFFF).to(float_type)
        return (high.to("i128") << 32) + low.to("i128")

    def load_weight(self) -> Lanes:
        """Load the total weight of each window's valid voxels, in the element type in which it is stored."""
        if self._weight is not None:
            return self._weight
        if self.spec.has_count_component:
            return self.load_component(len(self.spec.components) - 1)
        return self._load_buffer("inside_weights", self.spec.weight_type)

    def load_divisor(self, float_type: str = "f64") -> Lanes:
        """Load the divisor of a mean: the weight of the valid voxels, plus that of the padding if it counts."""
        if not self.spec.padded:
            return self.load_weight().to(float_type)
        padded_weight = self._load_buffer("padded_weights", self.spec.weight_type)
        if not self.spec.has_count_component:
            return padded_weight.to(float_type)
        padding_weight = padded_weight - self._load_buffer("inside_weights", self.spec.weight_type)
        return padding_weight.to(float_type) + self.load_weight().to(float_type)

    def decode_value(self, key: Lanes) -> Lanes:
        """Return the stored input value that `key` encodes."""
        return decode_key(key.to(f"u{get_bit_width(self.spec.source)}"), self.constants.key_xor_mask, self.spec.source)

    def scale_to_output(self, value: Lanes) -> Lanes:
        """Convert `value` from the state's units to the output's, if they differ."""
        if not self.spec.affine:
            return value
        return value.to("f64") * self.constants.gain + self.constants.offset
