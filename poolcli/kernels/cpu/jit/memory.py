"""Emits loads and stores of `Lanes`. Addresses are plain integers, in bytes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config

from poolcli.kernels.abi import get_bit_width, get_byte_size, get_field_offset
from poolcli.kernels.arithmetic.lanes import BOOL, Lanes, select
from poolcli.kernels.cpu.jit.vectors import (
    call_llvm_intrinsic,
    format_type_suffix,
    get_builder,
    make_constant,
    make_constant_vector,
    make_ir_type,
    wrap_value,
)

# Without AVX-512 mask registers, LLVM turns a masked load into a branch per lane.
HAS_MASK_REGISTERS = "+avx512bw" in (config.CPU_FEATURES or "")
_MIN_PAGE_BYTES = 4096
_CACHE_LINE_BYTES = 64
_BYTE_ALIGNMENT = ir.IntType(32)(1)  # the alignment argument of LLVM's masked intrinsics


def _make_prefix_mask(lane_count: Lanes, width: int) -> Lanes:
    """Return a mask of `width` lanes whose first `lane_count` are true. Any `lane_count` is valid."""
    lane_count = lane_count.maximum(0).minimum(width)
    if not HAS_MASK_REGISTERS:
        return make_constant_vector(range(width), "i16") < lane_count.to("i16")
    mask_bits = make_constant(0, f"u{width}")
    for word_start in range(0, width, 64):
        bit_count = (lane_count - word_start).maximum(0)
        word = select(bit_count < 64, (make_constant(1, "i64") << bit_count.minimum(63)) - 1, -1).view("u64")
        mask_bits = mask_bits | word.to(mask_bits.element) << word_start
    return wrap_value(get_builder().bitcast(mask_bits.value, make_ir_type(BOOL, width)), BOOL, width)


def make_range_mask(start: Lanes | int, stop: Lanes, width: int) -> Lanes:
    """Return a mask of `width` lanes that is true in lanes [start, stop). An int `start` must be 0."""
    mask = _make_prefix_mask(stop, width)
    return mask & ~_make_prefix_mask(start, width) if isinstance(start, Lanes) else mask


def _load_prefix_byte_mask(lane_count: Lanes, template: Lanes) -> Lanes:
    """Return a byte for each byte of `template`: 0xFF in its first `lane_count` lanes, and 0 in the rest.

    They are loaded from a constant table of 0xFF bytes followed by as many zeros.
    """
    builder = get_builder()
    item_size = get_byte_size(template.element)
    byte_count = template.width * item_size
    table_name = f"prefix_mask_{byte_count}"
    contents = cgutils.make_bytearray(b"\xff" * byte_count + bytes(byte_count))
    table = builder.module.globals.get(table_name) or cgutils.global_constant(builder.module, table_name, contents)
    zeros_address = _cast_to_address(table) + byte_count
    prefix_bytes = lane_count.maximum(0).minimum(template.width) * item_size
    return load_lanes(zeros_address - prefix_bytes, "u8", byte_count, invariant=True)


def zero_outside_range(start: Lanes | int, stop: Lanes, lanes: Lanes) -> Lanes:
    """Return `lanes` with zeros outside lanes [start, stop). An int `start` must be 0."""
    if HAS_MASK_REGISTERS:
        return select(make_range_mask(start, stop, lanes.width), lanes, 0)
    # LLVM would expand a boolean mask again for each use, which takes most of a short row's time.
    byte_mask = _load_prefix_byte_mask(stop, lanes)
    if isinstance(start, Lanes):
        byte_mask = byte_mask & ~_load_prefix_byte_mask(start, lanes)
    return (lanes.view("u8") & byte_mask).view(lanes.element)


def _cast_to_pointer(address: Lanes, pointee_type: Any) -> Any:
    return get_builder().inttoptr(address.value, pointee_type.as_pointer())


def _cast_to_pointer_vector(addresses: Lanes, width: int) -> Any:
    return get_builder().inttoptr(addresses.value, ir.VectorType(ir.IntType(8).as_pointer(), width))


def _cast_to_address(pointer: Any) -> Lanes:
    return wrap_value(get_builder().ptrtoint(pointer, ir.IntType(64)), "i64", 0)


def load_lanes(address: Lanes, element: str, width: int = 0, invariant: bool = False) -> Lanes:
    """Load `width` lanes of `element`, or a scalar if `width` is 0, from the unaligned `address`.

    `invariant` declares that the memory does not change, so LLVM may hoist the load out of loops that store.
    """
    builder = get_builder()
    value = builder.load(_cast_to_pointer(address, make_ir_type(element, width)), align=1)
    if invariant:
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return wrap_value(value, element, width)


def store_lanes(address: Lanes, lanes: Lanes) -> None:
    """Store all of `lanes` at the unaligned `address`."""
    get_builder().store(lanes.value, _cast_to_pointer(address, lanes.value.type), align=1)


def prefetch_bytes(address: Lanes, byte_count: int) -> None:
    """Prefetch the cache lines of `byte_count` bytes from `address`."""
    int32 = ir.IntType(32)
    hints = (int32(0), int32(3), int32(1))  # for reading, into every cache level, as data
    for line_offset in range(0, byte_count, _CACHE_LINE_BYTES):
        pointer = _cast_to_pointer(address + line_offset, ir.IntType(8))
        call_llvm_intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, *hints)


def _allocate_stack_slot(template: Lanes) -> Lanes:
    """Return the address of stack memory for one value of the type of `template`."""
    return _cast_to_address(cgutils.alloca_once(get_builder(), template.value.type))


def _copy_lane_range(target: Lanes, source: Lanes, start: Lanes | int, stop: Lanes, template: Lanes) -> None:
    """Copy lanes [start, stop) of a vector like `template` from the address `source` to the address `target`."""
    first_lane = (start if isinstance(start, Lanes) else make_constant(start, "i64")).maximum(0)
    lane_count = (stop.minimum(template.width) - first_lane).maximum(0)
    item_size = get_byte_size(template.element)
    copy_bytes(target + first_lane * item_size, source + first_lane * item_size, lane_count * item_size)


def copy_bytes(target: Lanes, source: Lanes, byte_count: Lanes) -> None:
    """Copy `byte_count` bytes from the address `source` to the address `target`, which must not overlap."""
    target_pointer = _cast_to_pointer(target, ir.IntType(8))
    source_pointer = _cast_to_pointer(source, ir.IntType(8))
    cgutils.raw_memcpy(get_builder(), target_pointer, source_pointer, byte_count.value, 1)


def fill_bytes(target: Lanes, byte: Lanes, byte_count: Lanes) -> None:
    """Set `byte_count` bytes at the address `target` to `byte`."""
    cgutils.memset(get_builder(), _cast_to_pointer(target, ir.IntType(8)), byte_count.value, byte.to("u8").value)


def _emulate_masked_load(address: Lanes, element: str, width: int, start: Lanes | int, stop: Lanes) -> Lanes:
    """Load lanes [start, stop) without mask registers.

    If that range is not empty and the vector lies in one page, loading all of it cannot fault. Otherwise the lanes
    are copied through the stack.
    """
    zeros = make_constant(0, element, width)
    first_lane = stop.coerce_operand(start).maximum(0)
    is_in_one_page = (address & _MIN_PAGE_BYTES - 1) + width * get_byte_size(element) <= _MIN_PAGE_BYTES
    is_readable = is_in_one_page & (first_lane < stop.minimum(width))
    stack_slot = _allocate_stack_slot(zeros)
    with get_builder().if_then((~is_readable).value, likely=False):
        store_lanes(stack_slot, zeros)
        _copy_lane_range(stack_slot, address, start, stop, zeros)
    return zero_outside_range(start, stop, load_lanes(select(is_readable, address, stack_slot), element, width))


def load_masked(address: Lanes, element: str, width: int, start: Lanes | int, stop: Lanes) -> Lanes:
    """Load lanes [start, stop) of the vector at `address`. The other lanes are 0, and need not be readable."""
    if element == "f16":  # it is an integer in the IR
        return load_masked(address, "u16", width, start, stop).view(element)
    if not HAS_MASK_REGISTERS or get_bit_width(element) > 64:
        return _emulate_masked_load(address, element, width, start, stop)
    zeros = make_constant(0, element, width)
    pointer = _cast_to_pointer(address, zeros.value.type)
    mask = make_range_mask(start, stop, width)
    intrinsic_name = f"llvm.masked.load.{format_type_suffix(zeros)}.p0"
    value = call_llvm_intrinsic(intrinsic_name, zeros.value.type, pointer, _BYTE_ALIGNMENT, mask.value, zeros.value)
    return wrap_value(value, element, width)


def _store_masked(address: Lanes, lanes: Lanes, stop: Lanes) -> None:
    """Store the first `stop` of `lanes` at `address`, without accessing the memory of the others."""
    if lanes.element == "f16":
        lanes = lanes.view("u16")
    if not HAS_MASK_REGISTERS or lanes.bits > 64:
        stack_slot = _allocate_stack_slot(lanes)
        store_lanes(stack_slot, lanes)
        _copy_lane_range(address, stack_slot, 0, stop, lanes)
        return
    pointer = _cast_to_pointer(address, lanes.value.type)
    mask = make_range_mask(0, stop, lanes.width)
    intrinsic_name = f"llvm.masked.store.{format_type_suffix(lanes)}.p0"
    call_llvm_intrinsic(intrinsic_name, ir.VoidType(), lanes.value, pointer, _BYTE_ALIGNMENT, mask.value)


def scatter_lanes(addresses: Lanes, lanes: Lanes) -> None:
    """Store each of `lanes` at its own address, in lane order, so that the last of equal `addresses` prevails."""
    pointers = _cast_to_pointer_vector(addresses, lanes.width)
    full_mask = make_constant(1, BOOL, lanes.width)
    intrinsic_name = f"llvm.masked.scatter.{format_type_suffix(lanes)}.v{lanes.width}p0"
    call_llvm_intrinsic(intrinsic_name, ir.VoidType(), lanes.value, pointers, _BYTE_ALIGNMENT, full_mask.value)


def gather_lanes(addresses: Lanes, element: str) -> Lanes:
    """Load one `element` from each of `addresses`."""
    width = addresses.width
    if not width:
        return load_lanes(addresses, element)
    zeros = make_constant(0, element, width)
    full_mask = make_constant(1, BOOL, width)
    pointers = _cast_to_pointer_vector(addresses, width)
    intrinsic_name = f"llvm.masked.gather.{format_type_suffix(zeros)}.v{width}p0"
    arguments = (pointers, _BYTE_ALIGNMENT, full_mask.value, zeros.value)
    return wrap_value(call_llvm_intrinsic(intrinsic_name, zeros.value.type, *arguments), element, width)


def load_prefix(address: Lanes, element: str, width: int, stop: Lanes | None) -> Lanes:
    """Load the first `stop` of `width` lanes at `address`, or all of them if `stop` is None."""
    return load_lanes(address, element, width) if stop is None else load_masked(address, element, width, 0, stop)


def store_prefix(address: Lanes, lanes: Lanes, stop: Lanes | None) -> None:
    """Store the first `stop` of `lanes` at `address`, or all of them if `stop` is None."""
    if stop is None:
        store_lanes(address, lanes)
    else:
        _store_masked(address, lanes, stop)


def store_scratch_prefix(address: Lanes, lanes: Lanes, stop: Lanes | None) -> None:
    """Do as `store_prefix` does in the thread's scratch memory, where the other lanes may be read and written back."""
    if stop is None or HAS_MASK_REGISTERS:
        store_prefix(address, lanes, stop)
    else:
        byte_mask = _load_prefix_byte_mask(stop, lanes)
        store_lanes(address, lanes.view("u8") & byte_mask | load_lanes(address, "u8", byte_mask.width) & ~byte_mask)


class RecordReader:
    """Loads the fields of an `abi` record as attributes. The record must not change while the kernel runs."""

    def __init__(self, address: Lanes, record_dtype: np.dtype[Any]) -> None:
        self._address = address
        self._dtype = record_dtype

    def get_field_address(self, field_name: str) -> Lanes:
        """Return the address of the field `field_name`."""
        return self._address + get_field_offset(self._dtype, field_name)

    def __getattr__(self, field_name: str) -> Lanes:
        return load_lanes(self.get_field_address(field_name), self._dtype[field_name].kind + "64", invariant=True)
