"""Records value maps and finalizers as bytecode, and assembles that for the interpreter kernel."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import FinalizerSpec, InstructionSpec, PassSpec, get_address, get_bit_width, get_byte_size
from poolcli.kernels.arithmetic import reducers
from poolcli.kernels.arithmetic.lanes import BOOL, Lanes
from poolcli.kernels.arithmetic.window_states import BufferId, WindowStates
from poolcli.kernels.cpu.jit import loader
from poolcli.model.boxes import Array

# Instructions that give the same bits for signed and unsigned integers, so that one kernel serves both.
_SIGNLESS_INSTRUCTIONS = frozenset(
    ("+", "-", "*", "&", "|", "^", "<<", "==", "select", "pack_words", "extract_word", "add_halves")
)
_FLOAT_STRUCT_FORMATS = {"f32": "f", "f64": "d"}

_CONSTANT_ROW_BYTES = abi.MAX_INSTRUCTION_LANES * get_byte_size("u128")  # the longest vector of any instruction


class LiteralValue(NamedTuple):
    """A value that is known when the bytecode is recorded."""

    raw_bytes: bytes


class ArrayPort(NamedTuple):
    """An array that bytecode reads or writes."""

    array: int  # abi.SOURCE, abi.TARGET and so on
    item_size: int
    buffer: BufferId | None = None  # which scratch buffer, if `array` is abi.BUFFER
    is_output: bool = False


class ComputedValue(NamedTuple):
    """The result of an instruction."""

    spec: InstructionSpec
    operand_ids: tuple[int, ...]


type _Value = LiteralValue | ArrayPort | ComputedValue


class Bytecode(NamedTuple):
    """A straight-line program in static single assignment form. Each value has an integer ID."""

    values: dict[int, _Value]  # by ID, each after its operands
    constant_ids: frozenset[int]  # of the values that are the same for every element
    output_ports: dict[int, ArrayPort]  # by the ID of the value that is written there
    out_of_range_id: int | None  # of the mask of results that the target type cannot hold

    @property
    def specs(self) -> list[abi.KernelSpec]:
        """The kernels that it needs."""
        return [abi.INTERPRETER, *(value.spec for value in self.values.values() if isinstance(value, ComputedValue))]


def _to_unsigned(element: str) -> str:
    return f"u{get_bit_width(element)}"


def _make_instruction_spec(
    name: str, result_type: str, operand_types: Sequence[str], immediates: tuple[int, ...]
) -> InstructionSpec:
    """Return the kernel of an instruction, with unsigned types wherever signedness does not affect its code."""
    if name == "select" or (name in _SIGNLESS_INSTRUCTIONS and operand_types[0][0] != "f"):
        result_type = _to_unsigned(result_type)
        operand_types = list(map(_to_unsigned, operand_types))
    elif name == "convert" and "f" not in (result_type[0], operand_types[0][0]):
        result_type = _to_unsigned(result_type)
        if get_bit_width(result_type) < get_bit_width(operand_types[0]):
            operand_types = [_to_unsigned(operand_types[0])]
    return InstructionSpec(
        name=name, result=result_type, operands=tuple(operand_types), immediates=tuple(map(int, immediates))
    )


class _BytecodeRecorder:
    """The `Backend` that gives each distinct value an ID.

    It also replaces the CONSTANTS record: reading a field as an attribute gives a literal.
    """

    def __init__(self, constants: Mapping[str, float]) -> None:
        self._constant_fields = constants
        self._ids_by_value: dict[_Value, int] = {}
        self._constant_ids: set[int] = set()

    def __getattr__(self, field_name: str) -> Lanes:
        return self.constant(self._constant_fields.get(field_name, 0), abi.CONSTANTS[field_name].kind + "64")

    def add_value(self, value: _Value, element: str) -> Lanes:
        """Record `value` unless an equal one exists, and return it as lanes of the type `element`."""
        value_id = self._ids_by_value.setdefault(value, len(self._ids_by_value))
        has_constant_operands = isinstance(value, ComputedValue) and self._constant_ids.issuperset(value.operand_ids)
        if isinstance(value, LiteralValue) or has_constant_operands:
            self._constant_ids.add(value_id)
        return Lanes(self, value_id, element, 0)

    def constant(self, value: float, element: str) -> Lanes:
        """Return `value` as a literal of the type `element`. An integer wraps around, and true has all bits set."""
        if element in _FLOAT_STRUCT_FORMATS:
            raw_bytes = struct.pack(_FLOAT_STRUCT_FORMATS[element], value)
        else:
            integer = -int(value) if element == BOOL else int(value)
            raw_bytes = (integer % 256 ** get_byte_size(element)).to_bytes(get_byte_size(element), "little")
        return self.add_value(LiteralValue(raw_bytes), element)

    def apply(self, name: str, result: str, operands: Sequence[Lanes], immediates: tuple[int, ...] = (), /) -> Lanes:
        """Record the operation `name` on `operands`, and return its lanes, whose element type is `result`."""
        if name == "view":
            return Lanes(self, operands[0].value, result, 0)
        spec = _make_instruction_spec(name, result, [operand.element for operand in operands], immediates)
        return self.add_value(ComputedValue(spec, tuple(operand.value for operand in operands)), result)

    def _materialize_value(self, lanes: Lanes) -> int:
        """Return the ID of a value equal to `lanes` that an instruction writes for every element, adding a copy."""
        is_computed = isinstance(list(self._ids_by_value)[lanes.value], ComputedValue)
        if is_computed and lanes.value not in self._constant_ids:
            return int(lanes.value)
        copy = lanes.view(_to_unsigned(lanes.element)) | 0
        self._constant_ids.discard(copy.value)
        return int(copy.value)

    def build_bytecode(self, outputs: Mapping[int, Lanes], is_in_range: Lanes | None = None) -> Bytecode:
        """Return the bytecode that writes `outputs`, by array, and checks `is_in_range`, without unused values."""
        output_ports = {}
        for array, lanes in outputs.items():
            output_ports[self._materialize_value(lanes)] = ArrayPort(
                array, get_byte_size(lanes.element), is_output=True
            )
        out_of_range_id = self._materialize_value(~is_in_range) if is_in_range else None
        live_ids = {*output_ports, out_of_range_id}
        for value, value_id in reversed(self._ids_by_value.items()):
            if value_id in live_ids and isinstance(value, ComputedValue):
                live_ids.update(value.operand_ids)
        return Bytecode(
            values={value_id: value for value, value_id in self._ids_by_value.items() if value_id in live_ids},
            constant_ids=frozenset(self._constant_ids),
            output_ports=output_ports,
            out_of_range_id=out_of_range_id,
        )


def record_value_map(map_spec: PassSpec, constants: Mapping[str, float], compared_values: Sequence[bytes]) -> Bytecode:
    """Return the bytecode of the value map of the pass `map_spec`, which turns voxels into its states.

    `compared_values` holds the bytes of each ignored value, then of each label.
    """
    recorder = _BytecodeRecorder(constants)
    voxels = recorder.add_value(ArrayPort(abi.SOURCE, get_byte_size(map_spec.source)), map_spec.source)
    literals = [
        recorder.add_value(LiteralValue(raw_bytes), map_spec.source)
        for raw_bytes in compared_values[: map_spec.ignored_count + map_spec.label_count]
    ]
    mask = recorder.add_value(ArrayPort(abi.MASK, 1), "u8") if map_spec.masked else None
    return recorder.build_bytecode({abi.TARGET: reducers.map_values(voxels, map_spec, recorder, literals, mask)})


def record_finalizer(finalizer: FinalizerSpec, constants: Mapping[str, float]) -> Bytecode:
    """Return the bytecode of `finalizer`.

    For a median or a mode, it reads the selection kernel's results from the two buffers after the state's components.
    """
    recorder = _BytecodeRecorder(constants)

    def load_buffer(buffer: BufferId, element: str) -> Lanes:
        return recorder.add_value(ArrayPort(abi.BUFFER, get_byte_size(element), buffer), element)

    key_type = finalizer.components[0]
    selection_buffer = len(finalizer.components)
    if finalizer.loop == "median":
        lower_key = load_buffer(selection_buffer, key_type)
        upper_key = load_buffer(selection_buffer + 1, key_type)
        window_states = WindowStates(finalizer, recorder, load_buffer, selected_keys=(lower_key, upper_key))
    elif finalizer.loop == "mode":
        mode_key = load_buffer(selection_buffer, key_type)
        weight = load_buffer(selection_buffer + 1, finalizer.vote_type)
        window_states = WindowStates(finalizer, recorder, load_buffer, selected_keys=(mode_key,), weight=weight)
    else:
        window_states = WindowStates(finalizer, recorder, load_buffer)
    if finalizer.finalizer == "state":
        earlier_states = recorder.add_value(ArrayPort(abi.TARGET, get_byte_size(finalizer.target)), finalizer.target)
        return recorder.build_bytecode({abi.TARGET: reducers.merge_into_states(earlier_states, window_states)})
    value, is_in_range, index = reducers.finalize_states(window_states)
    outputs = {abi.TARGET: value, abi.INDICES: index} if index else {abi.TARGET: value}
    return recorder.build_bytecode(outputs, is_in_range)


class _OperandLocation(NamedTuple):
    """The location of a value: the first two fields of an OPERAND record."""

    base: int  # the index of an address in the interpreter's frame
    offset: int  # in bytes


class AssembledBytecode(NamedTuple):
    """The record from which the interpreter runs bytecode, and the arrays that it points to."""

    record: Array
    referenced_arrays: list[Array]


def assemble_bytecode(
    bytecode: Bytecode, kernel_addresses: Mapping[abi.KernelSpec, int], buffer_offsets: Mapping[BufferId, int]
) -> AssembledBytecode:
    """Evaluate the constants of `bytecode`, allocate its registers, and encode its other instructions.

    `buffer_offsets` gives the offset of each buffer in a thread's scratch memory.
    """
    constant_values: dict[int, ComputedValue] = {}
    varying_values: dict[int, ComputedValue] = {}
    for value_id, value in bytecode.values.items():
        if isinstance(value, ComputedValue):
            destination = constant_values if value_id in bytecode.constant_ids else varying_values
            destination[value_id] = value
    constant_table, locations = _build_constant_table(bytecode)
    constant_instructions = _encode_instructions(constant_values, locations, kernel_addresses, frozenset())
    _evaluate_constants(constant_instructions, kernel_addresses)

    ports = {value_id: value for value_id, value in bytecode.values.items() if isinstance(value, ArrayPort)}
    ports |= bytecode.output_ports
    register_offsets = [abi.REGISTERS_OFFSET + index * abi.REGISTER_PITCH for index in range(abi.MAX_REGISTERS)]
    port_records = _build_port_records(list(ports.values()), register_offsets, buffer_offsets)
    for port_index, value_id in enumerate(ports):
        locations[value_id] = _OperandLocation(abi.FIRST_PORT + port_index, 0)
    _allocate_registers(varying_values, locations, register_offsets[len(ports) :], bytecode.out_of_range_id)

    instructions = _encode_instructions(varying_values, locations, kernel_addresses, bytecode.constant_ids)
    specs = [value.spec for value in varying_values.values()]
    max_item_size = max(get_byte_size(element) for spec in specs for element in (spec.result, *spec.operands))
    record = _build_bytecode_record(
        instructions,
        kernel_addresses,
        ports=get_address(port_records),
        port_count=len(ports),
        batch_length=abi.REGISTER_BYTES // max_item_size,
        out_of_range_flags=0 if bytecode.out_of_range_id is None else locations[bytecode.out_of_range_id].offset,
    )
    return AssembledBytecode(record, [instructions, port_records, constant_table])


def _build_constant_table(bytecode: Bytecode) -> tuple[Array, dict[int, _OperandLocation]]:
    """Return a table with a row for each constant of `bytecode`, and the location of each row by value ID.

    The row of a literal is filled with copies of it. The other rows are zero until they are evaluated.
    """
    constant_ids = [value_id for value_id in bytecode.values if value_id in bytecode.constant_ids]
    table = np.zeros((len(constant_ids), _CONSTANT_ROW_BYTES), np.uint8)
    table_address = get_address(table)
    locations = {}
    for row_index, value_id in enumerate(constant_ids):
        locations[value_id] = _OperandLocation(abi.ABSOLUTE, table_address + row_index * _CONSTANT_ROW_BYTES)
        value = bytecode.values[value_id]
        if isinstance(value, LiteralValue):
            repeat_count = _CONSTANT_ROW_BYTES // len(value.raw_bytes)
            table[row_index] = np.frombuffer(value.raw_bytes * repeat_count, np.uint8)
    return table, locations


def _build_port_records(
    ports: Sequence[ArrayPort], register_offsets: Sequence[int], buffer_offsets: Mapping[BufferId, int]
) -> Array:
    """Return a PORT record for each of `ports`, which take the first of `register_offsets`."""
    port_fields = [
        abi.pack_fields(
            abi.PORT,
            array=port.array,
            offset=0 if port.buffer is None else buffer_offsets[port.buffer],
            size=port.item_size,
            is_output=port.is_output,
            register=register_offset,
        )
        for port, register_offset in zip(ports, register_offsets, strict=False)
    ]
    return np.array(port_fields, abi.PORT)


def _allocate_registers(
    values: Mapping[int, ComputedValue],
    locations: dict[int, _OperandLocation],
    register_offsets: Sequence[int],
    pinned_id: int | None,
) -> None:
    """Add a register to `locations` for each of `values` that has no location.

    A register is reused after the last use of its value, except that of `pinned_id`.
    """
    last_user_ids = {operand_id: value_id for value_id, value in values.items() for operand_id in value.operand_ids}
    free_offsets = list(reversed(register_offsets))
    for value_id, value in values.items():
        if value_id not in locations:
            locations[value_id] = _OperandLocation(abi.WORKSPACE, free_offsets.pop())
        for operand_id in set(value.operand_ids):
            is_dead = last_user_ids[operand_id] == value_id and operand_id != pinned_id
            if is_dead and locations[operand_id].base == abi.WORKSPACE:
                free_offsets.append(locations[operand_id].offset)


def _encode_instructions(
    values: Mapping[int, ComputedValue],
    locations: Mapping[int, _OperandLocation],
    kernel_addresses: Mapping[abi.KernelSpec, int],
    constant_ids: frozenset[int],
) -> Array:
    """Return one row for each of `values`: its kernel's address, then OPERAND records, starting with the result.

    An instruction reads only the first vector of an operand in `constant_ids`.
    """
    rows = np.zeros((len(values), abi.INSTRUCTION_BYTES // 8), np.int64)
    for row, (value_id, value) in zip(rows, values.items(), strict=True):
        words: list[float] = [kernel_addresses[value.spec]]
        for operand_id in (value_id, *value.operand_ids):
            location = locations[operand_id]
            index_mask = 0 if operand_id in constant_ids else -1
            words += abi.pack_fields(abi.OPERAND, base=location.base, offset=location.offset, index_mask=index_mask)
        row[: len(words)] = words
    return rows


def _build_bytecode_record(instructions: Array, kernel_addresses: Mapping[abi.KernelSpec, int], **fields: int) -> Array:
    """Return the interpreter's record for `instructions`, with the additional `fields`."""
    values = abi.pack_fields(
        abi.BYTECODE,
        interpreter=kernel_addresses[abi.INTERPRETER],
        instructions=get_address(instructions),
        instruction_count=len(instructions),
        **fields,
    )
    return np.array([values], abi.BYTECODE)


def _evaluate_constants(instructions: Array, kernel_addresses: Mapping[abi.KernelSpec, int]) -> None:
    """Run `instructions` once, on whole rows of the constant table."""
    record = _build_bytecode_record(instructions, kernel_addresses, batch_length=abi.MAX_INSTRUCTION_LANES)
    workspace = np.zeros(abi.MAPPED_OFFSET, np.uint8)
    call_fields = abi.pack_fields(
        abi.CALL,
        bytecode=get_address(record),
        workspace=get_address(workspace),
        row_count=1,
        run_length=abi.MAX_INSTRUCTION_LANES,
    )
    call_record = np.array([call_fields], abi.CALL)
    interpreter = loader.wrap_kernel(kernel_addresses[abi.INTERPRETER])
    interpreter(get_address(call_record), 0)
