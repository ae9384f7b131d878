"""The backend that emits operations on `Lanes` as LLVM vector instructions."""

import math
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config

from poolcli.kernels.abi import get_bit_width
from poolcli.kernels.arithmetic.lanes import BOOL, FUSED_INSTRUCTIONS, Lanes, select

# Without F16C, LLVM converts float16 by calling library routines, which the process may not have.
_HAS_FLOAT16_CONVERSION = "+f16c" in (config.CPU_FEATURES or "") or platform.machine() != "x86_64"
# By bit width. A float16 is only ever converted, so it is held as its bit pattern.
_FLOAT_IR_TYPES = {16: ir.IntType(16), 32: ir.FloatType(), 64: ir.DoubleType()}
# The IRBuilder method of each operator, by the kind of element.
_OPERATOR_METHODS = {
    "+": {"u": "add", "i": "add", "f": "fadd"},
    "-": {"u": "sub", "i": "sub", "f": "fsub"},
    "*": {"u": "mul", "i": "mul", "f": "fmul"},
    "/": {"f": "fdiv"},
    "&": {"u": "and_", "i": "and_"},
    "|": {"u": "or_", "i": "or_"},
    "^": {"u": "xor", "i": "xor"},
    "<<": {"u": "shl", "i": "shl"},
    ">>": {"u": "lshr", "i": "ashr"},
}
_COMPARISON_METHODS = {"u": "icmp_unsigned", "i": "icmp_signed", "f": "fcmp_ordered"}
_MATH_INTRINSICS = ("fabs", "sqrt", "rint", "floor")
_builder_stack: list[Any] = []


@contextmanager
def use_builder(builder: Any) -> Iterator[None]:
    """Emit the instructions of the block through the IRBuilder `builder`."""
    _builder_stack.append(builder)
    try:
        yield
    finally:
        _builder_stack.pop()


def get_builder() -> Any:
    """Return the IRBuilder of the innermost `use_builder` block."""
    return _builder_stack[-1]


def make_ir_type(element: str, width: int) -> Any:
    """Return the LLVM type of `width` lanes of `element`, or of a scalar if `width` is 0."""
    scalar_type = _FLOAT_IR_TYPES[get_bit_width(element)] if element[0] == "f" else ir.IntType(get_bit_width(element))
    return ir.VectorType(scalar_type, width) if width else scalar_type


def format_type_suffix(lanes: Lanes) -> str:
    """Return the type of `lanes` as the names of LLVM's intrinsics spell it, such as v8f32."""
    vector_prefix = f"v{lanes.width}" if lanes.width else ""
    kind = "f" if lanes.kind == "f" else "i"
    return f"{vector_prefix}{kind}{lanes.bits}"


def call_llvm_intrinsic(name: str, result_type: Any, *arguments: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`, and return its LLVM value."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    builder = get_builder()
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


class _LlvmBackend:
    """The `Backend` that emits each operation through the current IRBuilder."""

    def constant(self, value: float, element: str) -> Lanes:
        """Return `value` as a scalar of the type `element`. An integer wraps around."""
        number = float(value) if element[0] == "f" else int(value) % 2 ** get_bit_width(element)
        return wrap_value(make_ir_type(element, 0)(number), element, 0)

    def apply(self, name: str, result: str, operands: Sequence[Lanes], settings: tuple[int, ...] = ()) -> Lanes:
        """Emit the operation `name` on `operands`, and return its lanes, whose element type is `result`."""
        first = operands[0]
        builder = get_builder()
        if name in FUSED_INSTRUCTIONS:
            return FUSED_INSTRUCTIONS[name](*operands, *settings)
        if name == "broadcast":
            single_lane = builder.insert_element(make_ir_type(result, 1)(ir.Undefined), first.value, ir.IntType(32)(0))
            return shuffle_lanes(wrap_value(single_lane, result, 1), [0] * settings[0])
        if name == "view":
            width = first.width * first.bits // get_bit_width(result)
            return wrap_value(builder.bitcast(first.value, make_ir_type(result, width)), result, width)
        if name == "convert":
            return _convert_lanes(first, result)
        if name == "extract_word":
            return shuffle_lanes(first.view(result), range(settings[0], 2 * first.width, 2))
        if name == "add_halves":
            return (first.view("u64") + operands[1].view("u64")).view(result)
        return _emit_elementwise(name, result, [*operands, *map(first.coerce_operand, settings)])


_LLVM_BACKEND = _LlvmBackend()


def _emit_elementwise(name: str, result_element: str, operands: Sequence[Lanes]) -> Lanes:
    """Emit the operation `name` on corresponding lanes of `operands`, broadcasting scalars."""
    builder = get_builder()
    kind = operands[0].kind
    width = max(operand.width for operand in operands)
    if name == "select":  # LLVM accepts a scalar condition, so that is not broadcast
        condition, *branches = operands
        value = builder.select(condition.value, *(branch.broadcast(width).value for branch in branches))
        return wrap_value(value, result_element, width)
    values = [operand.broadcast(width).value for operand in operands]
    if name in _OPERATOR_METHODS:
        value = getattr(builder, _OPERATOR_METHODS[name][kind])(*values)
    elif name in _MATH_INTRINSICS:
        value = call_llvm_intrinsic(f"llvm.{name}.{format_type_suffix(operands[0])}", values[0].type, *values)
    elif name == "pack_words":
        interleaving = [lane + word * width for lane in range(width) for word in (0, 1)]
        interleaved = builder.shuffle_vector(*values, make_ir_type("i32", 2 * width)(interleaving))
        value = builder.bitcast(interleaved, make_ir_type(result_element, width))
    else:
        value = getattr(builder, _COMPARISON_METHODS[kind])(name, *values)
    return wrap_value(value, result_element, width)


def wrap_value(value: Any, element: str, width: int) -> Lanes:
    """Return the LLVM `value` as `width` lanes of `element`."""
    return Lanes(_LLVM_BACKEND, value, element, width)


def make_constant(value: float, element: str, width: int = 0) -> Lanes:
    """Return `width` lanes of `element` that all hold `value`, or a scalar if `width` is 0."""
    return _LLVM_BACKEND.constant(value, element).broadcast(width)


def make_constant_vector(values: Sequence[int], element: str) -> Lanes:
    """Return a constant vector of `element` with one lane for each of `values`."""
    scalars = [make_constant(value, element).value for value in values]
    return wrap_value(ir.Constant(make_ir_type(element, len(values)), scalars), element, len(values))


def shuffle_lanes(lanes: Lanes, indices: Sequence[int]) -> Lanes:
    """Return the vector whose lane `i` is lane `indices[i]` of `lanes`."""
    if lanes.bits == 128:  # CPUs shuffle no element wider than 64 bits
        word_indices = [2 * lane + word for lane in indices for word in (0, 1)]
        return shuffle_lanes(lanes.view("u64"), word_indices).view(lanes.element)
    shuffle_mask = ir.Constant(make_ir_type("i32", len(indices)), list(indices))
    return wrap_value(get_builder().shuffle_vector(lanes.value, lanes.value, shuffle_mask), lanes.element, len(indices))


def concatenate_vectors(vectors: Sequence[Lanes]) -> Lanes:
    """Return the concatenation of `vectors`. They must have equal widths, and their count must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    middle = len(vectors) // 2
    first = concatenate_vectors(vectors[:middle])
    second = concatenate_vectors(vectors[middle:])
    width = 2 * first.width
    shuffle_mask = ir.Constant(make_ir_type("i32", width), list(range(width)))
    return wrap_value(get_builder().shuffle_vector(first.value, second.value, shuffle_mask), first.element, width)


def find_first_true(mask: Lanes) -> Lanes:
    """Return the index of the first true lane of `mask`, or its width if no lane is true."""
    builder = get_builder()
    packed_bits = builder.bitcast(mask.value, ir.IntType(mask.width))
    return wrap_value(builder.cttz(packed_bits, ir.IntType(1)(0)), f"u{mask.width}", 0).to("i64")


def is_any_true(mask: Lanes) -> Lanes:
    """Return a scalar that is true if any lane of `mask` is."""
    intrinsic_name = f"llvm.vector.reduce.or.{format_type_suffix(mask)}"
    return wrap_value(call_llvm_intrinsic(intrinsic_name, ir.IntType(1), mask.value), BOOL, 0)


def _convert_lanes(lanes: Lanes, element: str) -> Lanes:
    """Convert the values of `lanes` to the type `element`."""
    target_kind = element[0]
    target_bits = get_bit_width(element)
    if lanes.element == "f16":
        return _convert_from_float16(lanes).to(element)
    if element == "f16":
        return _convert_to_float16(lanes)
    if lanes.kind == "f":
        float_method = "fpext" if target_bits > lanes.bits else "fptrunc"
        method = {"f": float_method, "i": "fptosi", "u": "fptoui"}[target_kind]
    elif target_kind == "f" and lanes.bits == 128:  # LLVM would call a library routine
        low_word = lanes.to("i64")
        high_word = ((lanes - low_word.to(lanes.element)) >> 64).to("i64")
        return (high_word.to("f64") * 2.0**64 + low_word.to("f64")).to(element)
    elif target_kind == "f":
        method = "sitofp" if lanes.kind == "i" else "uitofp"
    elif target_bits < lanes.bits:
        method = "trunc"
    else:
        method = "sext" if lanes.kind == "i" else "zext"
    value = getattr(get_builder(), method)(lanes.value, make_ir_type(element, lanes.width))
    return wrap_value(value, element, lanes.width)


def _make_float16_ir_type(width: int) -> Any:
    return ir.VectorType(ir.HalfType(), width) if width else ir.HalfType()


def _convert_from_float16(lanes: Lanes) -> Lanes:
    """Convert float16 `lanes`, which are held as bit patterns, to float32."""
    if _HAS_FLOAT16_CONVERSION:
        builder = get_builder()
        half_value = builder.bitcast(lanes.value, _make_float16_ir_type(lanes.width))
        return wrap_value(builder.fpext(half_value, make_ir_type("f32", lanes.width)), "f32", lanes.width)
    bit_pattern = lanes.view("u16").to("u32")
    magnitude = ((bit_pattern & 0x7FFF) << 13).view("f32") * 2.0**112  # 112 is the difference of the exponent biases
    is_finite = magnitude < 2.0**16
    magnitude_bits = select(is_finite, magnitude.view("u32"), magnitude.view("u32") | 0x7F800000)
    return (magnitude_bits | (bit_pattern & 0x8000) << 16).view("f32")


def _round_to_odd_float32(lanes: Lanes) -> Lanes:
    """Convert `lanes` to float32 such that a later rounding to float16 is not a double rounding.

    The float64 bits that float32 lacks are truncated, and its last bit is set if any of them was.
    """
    if lanes.element != "f64":
        return lanes.to("f32")
    bit_pattern = lanes.view("u64")
    truncated_mask = 2**29 - 1
    with_sticky_bit = bit_pattern | (bit_pattern & truncated_mask) + truncated_mask
    return (with_sticky_bit & ~truncated_mask).view("f64").to("f32")


def _convert_to_float16(lanes: Lanes) -> Lanes:
    """Round `lanes` of any type to float16, which is held as a bit pattern."""
    single = _round_to_odd_float32(lanes)
    if _HAS_FLOAT16_CONVERSION:
        builder = get_builder()
        half_value = builder.fptrunc(single.value, _make_float16_ir_type(lanes.width))
        return wrap_value(builder.bitcast(half_value, make_ir_type("f16", lanes.width)), "f16", lanes.width)
    magnitude = abs(single)
    bit_pattern = magnitude.view("u32")
    # Both sums round half to even.
    normal_bits = (bit_pattern - (112 << 23) + 0xFFF + (bit_pattern >> 13 & 1)) >> 13
    subnormal_bits = (magnitude + 0.5).view("u32") - make_constant(0.5, "f32").view("u32")
    number_bits = select(magnitude < 2.0**-14, subnormal_bits, normal_bits).minimum(0x7C00)  # at most infinity
    magnitude_bits = select(magnitude <= math.inf, number_bits, 0x7E00)  # or else NaN
    return (magnitude_bits | single.view("u32") >> 16 & 0x8000).to("u16").view("f16")
