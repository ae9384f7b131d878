"""The bytecode interpreter, and the kernels of its instructions."""

from typing import Any

from poolcli.kernels import abi
from poolcli.kernels.abi import InstructionSpec, get_byte_size
from poolcli.kernels.arithmetic.lanes import BOOL, FUSED_INSTRUCTIONS, Lanes
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    get_bytecode_record,
    get_call_record,
    get_int64_pointer,
    get_port_record,
    inlined,
    invoke_kernel,
    traced,
)
from poolcli.kernels.cpu.jit.memory import copy_bytes, load_lanes, make_range_mask, store_lanes
from poolcli.kernels.cpu.jit.vectors import is_any_true

_MIN_IN_PLACE_LENGTH = 128  # elements; shorter rows are packed into registers, to amortize each instruction's call
_VECTOR_BYTES = 128
_FUSED_VECTOR_BYTES = 64  # a fused instruction needs CPU registers for its intermediate values
_copy_memory = traced(copy_bytes)


def _load_operand(address: Lanes, element: str, width: int) -> Lanes:
    return load_lanes(address, "i8", width) < 0 if element == BOOL else load_lanes(address, element, width)


def _store_result(address: Lanes, lanes: Lanes) -> None:
    """Store `lanes` at `address`. A boolean is one byte, 0x00 or 0xFF."""
    store_lanes(address, lanes.view("i1").to("i8") if lanes.element == BOOL else lanes)


def build_instruction_kernel(spec: InstructionSpec) -> Kernel:
    """Build the kernel of one instruction. Its arguments are the addresses of its OPERAND records and the frame."""
    element_types = (spec.result, *spec.operands)
    vector_bytes = _FUSED_VECTOR_BYTES if spec.name in FUSED_INSTRUCTIONS else _VECTOR_BYTES
    lanes = min(abi.MAX_INSTRUCTION_LANES, vector_bytes // max(map(get_byte_size, element_types)))

    @traced
    def execute_vector(operands: Lanes, frame: Lanes, element_index: Lanes) -> None:
        def get_operand_address(index: int) -> Lanes:
            record = operands + index * abi.OPERAND.itemsize
            base, offset, index_mask = (load_lanes(record + 8 * field, "i64", invariant=True) for field in range(3))
            return (
                load_lanes(frame + base * 8, "i64", invariant=True)
                + offset
                + (element_index & index_mask) * get_byte_size(element_types[index])
            )

        values = [
            _load_operand(get_operand_address(index), element, lanes) for index, element in enumerate(spec.operands, 1)
        ]
        _store_result(get_operand_address(0), values[0].backend.apply(spec.name, spec.result, values, spec.immediates))

    def kernel(operands: int, frame: int) -> int:
        for element_index in range(0, get_int64_pointer(frame)[abi.COUNT], lanes):
            execute_vector(operands, frame, element_index)
        return 0

    return kernel


@inlined
def _get_port_address(call: Any, port: Any, row: int, start: int) -> Any:
    """Return the address of element `start` of `row` in the array of `port`."""
    if port.array == abi.SOURCE:
        return call.source + row * call.source_row_stride + start * port.size
    if port.array == abi.TARGET:
        return call.target + row * call.target_row_stride + start * port.size
    if port.array == abi.INDICES:
        return call.indices + row * call.index_row_stride + start * port.size
    if port.array == abi.MASK:
        return (call.source + row * call.source_row_stride) // call.source_size + call.mask + start
    return call.scratch + port.offset + (call.source + row * call.source_row_stride + start) * port.size


@inlined
def _copy_rows(call: Any, port: Any, row: int, start: int, count: int) -> None:
    """Copy `count` elements between the array of `port`, from element `start` of `row`, and its register."""
    register = call.workspace + port.register
    while count:
        length = min(count, call.run_length - start)
        address = _get_port_address(call, port, row, start)
        _copy_memory(
            address if port.is_output else register, register if port.is_output else address, length * port.size
        )
        register = register + length * port.size
        count = count - length
        row = row + 1
        start = 0


@traced
def _has_out_of_range(address: Lanes, stop: Lanes) -> Lanes:
    """Return whether any of the first `stop` flags in the vector at `address` is set."""
    return is_any_true(
        _load_operand(address, BOOL, abi.MAX_INSTRUCTION_LANES) & make_range_mask(0, stop, abi.MAX_INSTRUCTION_LANES)
    )


def _run_bytecode(address: int, _: int) -> int:
    call = get_call_record(address, 0)
    bytecode = get_bytecode_record(call.bytecode, 0)
    frame = get_int64_pointer(call.workspace + abi.FRAME_OFFSET)
    frame[abi.ABSOLUTE], frame[abi.WORKSPACE] = 0, call.workspace
    remaining = call.row_count * call.run_length
    row = 0
    start = 0
    out_of_range = False
    while remaining:
        in_place = call.run_length - start >= _MIN_IN_PLACE_LENGTH
        count = min(
            bytecode.batch_length, (call.run_length - start) & -abi.MAX_INSTRUCTION_LANES if in_place else remaining
        )
        if not in_place and call.run_length >= _MIN_IN_PLACE_LENGTH:
            count = call.run_length - start
        frame[abi.COUNT] = count
        for index in range(bytecode.port_count):
            port = get_port_record(bytecode.ports, index)
            base = _get_port_address(call, port, row, start) if in_place else call.workspace + port.register
            frame[abi.FIRST_PORT + index] = base
            if not in_place and not port.is_output:
                _copy_rows(call, port, row, start, count)
        for index in range(bytecode.instruction_count):
            record = bytecode.instructions + index * abi.INSTRUCTION_BYTES
            invoke_kernel(get_int64_pointer(record)[0], record + 8, call.workspace + abi.FRAME_OFFSET)
        for index in range(0 if in_place else bytecode.port_count):
            if get_port_record(bytecode.ports, index).is_output:
                _copy_rows(call, get_port_record(bytecode.ports, index), row, start, count)
        for offset in range(0, count if bytecode.out_of_range_flags else 0, abi.MAX_INSTRUCTION_LANES):
            out_of_range |= _has_out_of_range(call.workspace + bytecode.out_of_range_flags + offset, count - offset)
        remaining = remaining - count
        start = start + count
        if start >= call.run_length:
            row = row + start // call.run_length
            start = start % call.run_length
    return 1 if out_of_range else 0


def build_interpreter(_: abi.ControlSpec) -> Kernel:
    """Return the kernel that runs the bytecode of a call on its rows. It returns 1 if a value is out of range."""
    return _run_bytecode
