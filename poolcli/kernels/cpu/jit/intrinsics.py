"""Numba intrinsics: access to raw memory, and traced functions over `Lanes`.

Numba widens every integer to 64 bits and leaves vectorization to LLVM's heuristics, which fail on short rows,
strides and NaN tests. A traced function is an intrinsic instead: it runs once, at compile time, and each operator
in it emits one vector instruction.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.extending import intrinsic, models, register_model

from poolcli.kernels import abi
from poolcli.kernels.arithmetic.lanes import BOOL, Lanes
from poolcli.kernels.cpu.jit.memory import RecordReader
from poolcli.kernels.cpu.jit.vectors import get_builder, make_ir_type, use_builder, wrap_value

type Kernel = Callable[[int, int], int]
KERNEL_SIGNATURE = types.int64(types.int64, types.int64)
NUMBA_FLAGS = {
    # Kernels never raise, allocate or use Python objects, so their code needs none of Numba's runtime.
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "no_rewrites": True,  # rewrite passes apply to array expressions, so here they only take time
}

_ELEMENTS_BY_SCALAR_TYPE = {types.boolean: BOOL, types.int64: "i64", types.float64: "f64"}


def inlined(function: Callable[..., Any]) -> Any:
    """Decorate a helper `function`, so that Numba compiles it into each kernel that calls it."""
    return njit(forceinline=True, **NUMBA_FLAGS)(function)


def _make_record_accessor(record_dtype: np.dtype[Any]) -> Any:
    """Return an intrinsic `(address, index)` that gives element `index` of the `record_dtype` array at `address`."""
    record_type = from_dtype(record_dtype)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        array_address, index = arguments
        byte_offset = builder.mul(index, index.type(record_dtype.itemsize))
        return builder.inttoptr(builder.add(array_address, byte_offset), context.get_value_type(record_type))

    return intrinsic(lambda _context, address, index: (record_type(types.int64, types.int64), generate_code))


def _make_pointer_cast(item_type: Any) -> Any:
    """Return an intrinsic `(address)` that gives an indexable pointer to values of the Numba type `item_type`."""
    pointer_type = types.CPointer(item_type)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

    return intrinsic(lambda _context, address: (pointer_type(types.int64), generate_code))


get_axis_record = _make_record_accessor(abi.AXIS)
get_call_record = _make_record_accessor(abi.CALL)
get_constants_record = _make_record_accessor(abi.CONSTANTS)
get_counting_record = _make_record_accessor(abi.COUNTING)
get_counting_axis_record = _make_record_accessor(abi.COUNTING_AXIS)
get_distribution_record = _make_record_accessor(abi.DISTRIBUTION)
get_entry_record = _make_record_accessor(abi.ENTRY)
get_filtering_record = _make_record_accessor(abi.FILTERING)
get_job_record = _make_record_accessor(abi.JOB)
get_summary_merge_record = _make_record_accessor(abi.SUMMARY_MERGE)
get_loop_record = _make_record_accessor(abi.LOOP)
get_port_record = _make_record_accessor(abi.PORT)
get_sampled_axis_record = _make_record_accessor(abi.SAMPLED_AXIS)
get_sampling_record = _make_record_accessor(abi.SAMPLING)
get_bytecode_record = _make_record_accessor(abi.BYTECODE)
get_coverage_record = _make_record_accessor(abi.COVERAGE)
get_sliding_record = _make_record_accessor(abi.SLIDING)
get_stage_record = _make_record_accessor(abi.STAGE)
get_summarizing_record = _make_record_accessor(abi.SUMMARIZING)
get_summary_record = _make_record_accessor(abi.SUMMARY)
get_tap_row_record = _make_record_accessor(abi.TAP_ROW)
get_taps_record = _make_record_accessor(abi.TAPS)
get_unpool_axis_record = _make_record_accessor(abi.UNPOOL_AXIS)
get_voting_record = _make_record_accessor(abi.VOTING)
get_window_record = _make_record_accessor(abi.WINDOW)

get_float64_pointer = _make_pointer_cast(types.float64)
get_int64_pointer = _make_pointer_cast(types.int64)
get_int32_pointer = _make_pointer_cast(types.int32)


def _generate_indirect_call(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    kernel_address, *kernel_arguments = arguments
    int64 = ir.IntType(64)
    kernel = builder.inttoptr(kernel_address, ir.FunctionType(int64, [int64, int64]).as_pointer())
    return builder.call(kernel, kernel_arguments)


def _generate_fetch_and_add(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    counter_address, amount = arguments
    counter = builder.inttoptr(counter_address, ir.IntType(64).as_pointer())
    return builder.atomic_rmw("add", counter, amount, "monotonic")


_INDIRECT_CALL_SIGNATURE = types.int64(types.int64, types.int64, types.int64)
# Calls the kernel at the address `kernel` with two arguments, and returns its result.
invoke_kernel = intrinsic(lambda _context, kernel, first, second: (_INDIRECT_CALL_SIGNATURE, _generate_indirect_call))
# Atomically adds `amount` to the int64 at the address `counter`, and returns its previous value.
fetch_and_add = intrinsic(lambda _context, counter, amount: (KERNEL_SIGNATURE, _generate_fetch_and_add))


class _VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of `Lanes` with `width` values of the type `element`."""

    def __init__(self, element: str, width: int) -> None:
        self.element = element
        self.width = width
        super().__init__(f"{element}x{width}")


def _make_data_model(manager: Any, vector_type: _VectorType) -> Any:
    return models.PrimitiveModel(manager, vector_type, make_ir_type(vector_type.element, vector_type.width))


register_model(_VectorType)(_make_data_model)


def _wrap_argument(value: Any, numba_type: Any) -> Any:
    """Return the LLVM `value` as a traced function receives it: as `Lanes`, a record reader or None."""
    if isinstance(numba_type, _VectorType):
        return wrap_value(value, numba_type.element, numba_type.width)
    if isinstance(numba_type, types.Record):
        address = wrap_value(get_builder().ptrtoint(value, ir.IntType(64)), "i64", 0)
        return RecordReader(address, numba_type.dtype)
    if isinstance(numba_type, types.NoneType):
        return None
    return wrap_value(value, _ELEMENTS_BY_SCALAR_TYPE[numba_type], 0)


def _make_argument_ir_type(numba_type: Any) -> Any:
    if isinstance(numba_type, _VectorType):
        return make_ir_type(numba_type.element, numba_type.width)
    if isinstance(numba_type, types.Record):
        return ir.IntType(8).as_pointer()
    return make_ir_type(_ELEMENTS_BY_SCALAR_TYPE.get(numba_type, "i64"), 0)


def _run_traced(
    function: Callable[..., Lanes | None], builder: Any, arguments: Sequence[Any], argument_types: Sequence[Any]
) -> Lanes | None:
    """Call `function` on the LLVM values `arguments`, emitting its instructions through `builder`."""
    with use_builder(builder):
        return function(*map(_wrap_argument, arguments, argument_types, strict=False))


def _infer_result_type(function: Callable[..., Lanes | None], argument_types: Sequence[Any]) -> Any:
    """Return the Numba type of the result of `function` for these `argument_types`."""
    # Numba needs the type before there is a function to emit into, so trace into a temporary one.
    function_type = ir.FunctionType(ir.VoidType(), list(map(_make_argument_ir_type, argument_types)))
    temporary = ir.Function(ir.Module(), function_type, "temporary")
    result = _run_traced(function, ir.IRBuilder(temporary.append_basic_block()), temporary.args, argument_types)
    if result is None:
        return types.none
    if not result.width and result.element in (BOOL, "i64"):
        return types.boolean if result.element == BOOL else types.int64
    return _VectorType(result.element, result.width)


def traced(function: Callable[..., Lanes | None]) -> Any:
    """Decorate `function`, so that Numba can call it. It receives integers as scalar `Lanes`, records as readers."""
    result_types: dict[tuple[Any, ...], Any] = {}  # by argument types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        result = _run_traced(function, builder, arguments, signature.args)
        return context.get_dummy_value() if result is None else result.value

    def resolve_signature(_context: Any, *argument_types: Any) -> Any:
        argument_types = tuple(map(types.unliteral, argument_types))
        if argument_types not in result_types:
            result_types[argument_types] = _infer_result_type(function, argument_types)
        return result_types[argument_types](*argument_types), generate_code

    # Numba binds a call's arguments by the Python signature of the intrinsic.
    parameter_names = ["_context", *inspect.signature(function).parameters]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in parameter_names]
    resolve_signature.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(resolve_signature)
