"""Straight-line programs of NumPy calls on one-dimensional blocks: recording, register allocation and execution."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from poolcli.model.boxes import Array, DType
from poolcli.model.expression_types import IntegerRange

OBJECT = np.dtype(object)  # of Python integers, for a range that no integer dtype holds
_OBJECT_BYTES = 56  # a pointer, and the integer that it points to

# Takes its operands and then, if it has a result, the array for that. A constant operand has no axes.
type InstructionFunction = Callable[..., object]


class Value(NamedTuple):
    """The contents of a buffer, viewed as `dtype`. Each buffer is written once."""

    buffer_id: int
    dtype: DType
    integer_range: IntegerRange | None = None  # None for a float, and for the bits of one

    @property
    def slot(self) -> _Slot:
        """The array that an instruction receives for this value."""
        return self.buffer_id, self.dtype


type _Slot = tuple[int, DType]  # a buffer ID, and the dtype of a view of that buffer


class _Instruction(NamedTuple):
    function: InstructionFunction
    operands: tuple[_Slot, ...]
    result: _Slot | None


class ProgramBuilder:
    """Records instructions. It runs those on constants at once, and records equal ones only once."""

    def __init__(self) -> None:
        self._ids_by_key: dict[Hashable, int] = {}
        self._constants: dict[int, Array] = {}
        self._ports: list[_Slot] = []
        self._instructions: list[_Instruction] = []

    def add_input(self, dtype: DType) -> Value:
        """Return the value of the program's next input block, whose type is `dtype`."""
        value = Value(self._ids_by_key.setdefault(len(self._ports), len(self._ids_by_key)), dtype)
        self._ports.append(value.slot)
        return value

    def add_constant(self, constant: Array) -> Value:
        """Return the value of `constant`, an array without axes."""
        contents = constant.item() if constant.dtype == OBJECT else constant.tobytes()
        buffer_id = self._ids_by_key.setdefault((constant.dtype, contents), len(self._ids_by_key))
        self._constants[buffer_id] = constant
        return Value(buffer_id, constant.dtype)

    def get_constant(self, value: Value) -> int | float | None:
        """Return the number that `value` has in every element, or None if it is not a constant."""
        if value.buffer_id not in self._constants:
            return None
        number: int | float = _view_as(self._constants[value.buffer_id], value.dtype).item()
        return number

    def add_instruction(self, function: InstructionFunction, operands: Sequence[Value], dtype: DType) -> Value:
        """Return the result, of type `dtype`, of `function`. It may overwrite an operand of the same item size."""
        slots = tuple(operand.slot for operand in operands)
        if all(buffer_id in self._constants for buffer_id, _ in slots):
            result = np.empty(1, dtype)
            function(*(_view_as(self._constants[buffer_id], view_dtype) for buffer_id, view_dtype in slots), result)
            return self.add_constant(result.reshape(()))
        key = (function, slots, dtype)
        if key not in self._ids_by_key:
            self._ids_by_key[key] = len(self._ids_by_key)
            self._instructions.append(_Instruction(function, slots, (self._ids_by_key[key], dtype)))
        return Value(self._ids_by_key[key], dtype)

    def add_side_effect(self, function: InstructionFunction, operand: Value) -> None:
        """Record a call of `function` on `operand`, without a result."""
        self._instructions.append(_Instruction(function, (operand.slot,), None))

    def build_program(self, result: Value, finalizer: InstructionFunction | None = None) -> Program:
        """Return the program that writes `result` to its output block, and then calls `finalizer` on that block."""
        output = result.slot
        last_result = self._instructions[-1].result if self._instructions else None
        if last_result is None or last_result[0] != result.buffer_id:
            output = (len(self._ids_by_key), result.dtype)
            self._instructions.append(_Instruction(convert_block, (result.slot,), output))
        if finalizer:
            self._instructions.append(_Instruction(finalizer, (output,), None))
        return Program(self._instructions, [*self._ports, output], self._constants)


class Program:
    """Computes an output block from input blocks of the same length. It is immutable, so threads can share it.

    A port is an input or the output, and `port_dtypes` has the output's last. A register holds intermediate values.
    """

    def __init__(
        self, instructions: Sequence[_Instruction], ports: Sequence[_Slot], constants: dict[int, Array]
    ) -> None:
        port_indices = {buffer_id: index for index, (buffer_id, _) in enumerate(ports)}
        self.port_dtypes = [dtype for _, dtype in ports]
        self.register_dtypes, register_indices = _allocate_registers(instructions, {*port_indices, *constants})
        # Buffers that share a register share its views too, so that there are few to create.
        view_indices: dict[tuple[str, int, DType], int] = {}
        self._initial_views: list[Array | None] = []
        self._port_views: list[tuple[int, int, DType]] = []
        self._register_views: list[tuple[int, int, DType]] = []

        def get_view_index(slot: _Slot) -> int:
            buffer_id, dtype = slot
            is_register = buffer_id in register_indices
            key = ("register", register_indices[buffer_id], dtype) if is_register else ("buffer", buffer_id, dtype)
            if key not in view_indices:
                view_index = view_indices[key] = len(view_indices)
                self._initial_views.append(_view_as(constants[buffer_id], dtype) if buffer_id in constants else None)
                if is_register:
                    self._register_views.append((view_index, register_indices[buffer_id], dtype))
                elif buffer_id in port_indices:
                    self._port_views.append((view_index, port_indices[buffer_id], dtype))
            return view_indices[key]

        self._calls = [
            (function, [get_view_index(slot) for slot in (*operands, result) if slot is not None])
            for function, operands, result in instructions
        ]

    @property
    def bytes_per_element(self) -> int:
        """The memory for one element of every register and port."""
        dtypes = (*self.register_dtypes, *self.port_dtypes)
        return sum(_OBJECT_BYTES if dtype == OBJECT else dtype.itemsize for dtype in dtypes)

    def bind_registers(self, registers: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        """Return a function that runs the program on a block for each port, all as long as each of `registers`."""
        views = self._initial_views.copy()
        for view_index, register_index, dtype in self._register_views:
            views[view_index] = _view_as(registers[register_index], dtype)
        get_view = views.__getitem__

        def run_program(blocks: Sequence[Array]) -> None:
            for view_index, port_index, dtype in self._port_views:
                views[view_index] = _view_as(blocks[port_index], dtype)
            for function, view_indices in self._calls:
                function(*map(get_view, view_indices))

        return run_program


def convert_block(source: Array, result: Array) -> None:
    """Copy `source` to `result`, which may have another dtype. Integers wrap around."""
    result[...] = source


def _view_as(array: Array, dtype: DType) -> Array:
    return array if array.dtype is dtype else array.view(dtype)


def _allocate_registers(
    instructions: Sequence[_Instruction], external_ids: set[int]
) -> tuple[list[DType], dict[int, int]]:
    """Return the dtype of each register, and the register index of each buffer ID that is not in `external_ids`.

    A register is reused from the instruction that last reads it. NumPy would copy an operand that overlaps a result
    of another dtype, so such a register is reused only after that instruction.
    """
    last_reader_indices = {
        buffer_id: index for index, instruction in enumerate(instructions) for buffer_id, _ in instruction.operands
    }
    register_dtypes: list[DType] = []
    register_indices: dict[int, int] = {}
    free_indices: defaultdict[DType, list[int]] = defaultdict(list)

    def release_register(buffer_id: int) -> None:
        register_index = register_indices[buffer_id]
        free_indices[register_dtypes[register_index]].append(register_index)

    for index, (_, operands, result) in enumerate(instructions):
        dead_operands = {
            buffer_id: dtype
            for buffer_id, dtype in operands
            if buffer_id in register_indices and last_reader_indices[buffer_id] == index
        }
        if result is not None and result[0] not in external_ids:
            result_id, result_dtype = result
            overwritten_ids = [buffer_id for buffer_id, dtype in dead_operands.items() if dtype == result_dtype]
            register_dtype = OBJECT if result_dtype == OBJECT else np.dtype(f"u{result_dtype.itemsize}")
            if overwritten_ids:
                register_indices[result_id] = register_indices[overwritten_ids[0]]
                del dead_operands[overwritten_ids[0]]
            elif free_indices[register_dtype]:
                register_indices[result_id] = free_indices[register_dtype].pop()
            else:
                register_indices[result_id] = len(register_dtypes)
                register_dtypes.append(register_dtype)
            if result_id not in last_reader_indices:
                release_register(result_id)
        for buffer_id in dead_operands:
            release_register(buffer_id)
    return register_dtypes, register_indices
