"""The elementwise finalizer, and the selection of a quantile or mode among taps that fit in registers.

Each lane is one window. For a selection, each tap is a vector of keys; missing and ignored taps are zeros.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from poolcli.kernels import abi
from poolcli.kernels.abi import FinalizerSpec, get_byte_size
from poolcli.kernels.arithmetic import reducers
from poolcli.kernels.arithmetic.lanes import BOOL, Lanes, ScalarRecord, select
from poolcli.kernels.arithmetic.reducers import finalize_states, merge_into_states
from poolcli.kernels.arithmetic.window_states import BufferId, WindowStates
from poolcli.kernels.cpu.jit.intrinsics import Kernel, get_call_record, traced
from poolcli.kernels.cpu.jit.memory import (
    RecordReader,
    load_lanes,
    load_prefix,
    make_range_mask,
    prefetch_bytes,
    store_prefix,
)
from poolcli.kernels.cpu.jit.vectors import is_any_true, make_constant

_PREFETCH_BYTES = 1024  # keeps the next block's stores from waiting for memory


def get_component_address(call: RecordReader, index: int) -> Lanes:
    """Return the address of the block's state component `index` in the thread's scratch memory."""
    return call.scratch + load_lanes(call.components + 8 * index, "i64", invariant=True)


def get_window_states(
    spec: FinalizerSpec,
    call: RecordReader,
    position: Lanes,
    selected_keys: tuple[Lanes, ...] = (),
    weight: Lanes | None = None,
) -> WindowStates:
    """Return the states of the vector of windows at `position` in the block."""

    def load_buffer(buffer: BufferId, element: str) -> Lanes:
        start = get_component_address(call, buffer) if isinstance(buffer, int) else getattr(call, buffer)
        return load_lanes(start + position * get_byte_size(element), element, spec.lanes)

    return WindowStates(spec, RecordReader(call.constants, abi.CONSTANTS), load_buffer, selected_keys, weight)


def store_results(states: WindowStates, target: Lanes, indices: Lanes, stop: Lanes | None) -> Lanes:
    """Finalize `states` and store the first `stop` lanes, or all if None. Return whether a value is out of range."""
    spec = states.spec
    if spec.finalizer == "state":
        store_prefix(target, merge_into_states(load_prefix(target, spec.target, spec.lanes, stop), states), stop)
        return make_constant(0, BOOL)
    value, in_range, index_values = finalize_states(states)
    if index_values:
        store_prefix(indices, index_values, stop)
    store_prefix(target, value, stop)
    prefetch_bytes(target + _PREFETCH_BYTES, spec.lanes * get_byte_size(spec.target))
    return is_any_true(~in_range if stop is None else ~in_range & make_range_mask(0, stop, spec.lanes))


def build_elementwise_finalizer(spec: FinalizerSpec) -> Kernel:
    """Build the finalizer for states with one element per component. It returns 1 if a value is out of range."""
    lanes = spec.lanes
    target_size = get_byte_size(spec.target)
    index_size = get_byte_size(spec.index_type or "u8")
    finalize = traced(
        lambda call, position, target, indices, stop: store_results(
            get_window_states(spec, call, position), target, indices, stop
        )
    )

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        run_length = call.run_length
        out_of_range = False
        full_length = run_length - run_length % lanes
        for row in range(call.row_count):
            position = call.source + row * call.source_row_stride
            target = call.target + row * call.target_row_stride
            indices = call.indices + row * call.index_row_stride
            for i in range(0, full_length, lanes):
                out_of_range |= finalize(call, position + i, target + i * target_size, indices + i * index_size, None)
            if full_length < run_length:
                remainder = run_length - full_length
                out_of_range |= finalize(
                    call,
                    position + full_length,
                    target + full_length * target_size,
                    indices + full_length * index_size,
                    remainder,
                )
        return 1 if out_of_range else 0

    return kernel


class Vote(NamedTuple):
    """The key and the weight of one tap of a mode."""

    key: Lanes
    weight: Lanes


def propagate_nan(spec: FinalizerSpec, constants: ScalarRecord, key: Lanes, max_key: Lanes) -> Lanes:
    """Return `key`, or the window's largest key `max_key` if that encodes a NaN."""
    if spec.source[0] != "f" and not spec.general:
        return key
    return select(max_key <= constants.max_numeric_key.to(max_key.element), key, max_key)


def get_quantile_rank(states: WindowStates, is_upper: Lanes) -> Lanes:
    """Return the rank, counted from the largest key, of the lower or upper key that the quantile lies between."""
    key_type = states.spec.components[0]
    count_type = "u16" if key_type == "u8" and states.spec.taps > 255 else key_type
    count = states.load_weight().to(count_type)
    if states.spec.finalizer != "quantile":
        return (count - is_upper.to(count_type)) >> 1
    lower_index = reducers.get_quantile_position(states).floor().to("i32").to(count_type)
    return count - (lower_index + 1 + is_upper.to(count_type)).minimum(count)


def select_quantile_key(states: WindowStates, keys: Sequence[Lanes], is_upper: Lanes) -> Lanes:
    """Return the lower or upper key that the quantile lies between. Sorting puts the zeros below all valid taps."""
    sorted_keys = list(keys)
    for low, high in abi.build_sorting_network(len(sorted_keys)).tolist():
        sorted_keys[low], sorted_keys[high] = (
            sorted_keys[low].minimum(sorted_keys[high]),
            sorted_keys[low].maximum(sorted_keys[high]),
        )
    target_rank = get_quantile_rank(states, is_upper)
    selected_key = sorted_keys[-1]
    for rank in range(1, len(sorted_keys) if states.spec.finalizer == "quantile" else len(sorted_keys) // 2 + 1):
        selected_key = select(target_rank.equals(rank), sorted_keys[-1 - rank], selected_key)
    return select(
        is_upper > 0, selected_key, propagate_nan(states.spec, states.constants, selected_key, sorted_keys[-1])
    )


def _sum_first_key_weight(votes: Sequence[Vote]) -> Lanes:
    """Return the total weight of the `votes` whose key equals that of the first."""
    first, total = votes[0]
    for key, weight in votes[1:]:
        total = select(first.equals(key), total + weight, total)
    return select(votes[0].weight > 0, total, 0)  # a missing tap must not win a tie for a later key 0


def _propagate_vote_nan(spec: FinalizerSpec, constants: ScalarRecord, key: Lanes, votes: Sequence[Vote]) -> Lanes:
    return propagate_nan(spec, constants, key, reduce(Lanes.maximum, (vote.key for vote in votes)))


def find_mode(spec: FinalizerSpec, constants: ScalarRecord, votes: Sequence[Vote]) -> Vote:
    """Return the mode of `votes`, which are in C order, and its weight. Of equal weights, the earliest key wins."""
    best_key, best_weight = votes[-1]
    for position in reversed(range(len(votes) - 1)):
        total = _sum_first_key_weight(votes[position:])
        best_key = select(total >= best_weight, votes[position].key, best_key)
        best_weight = best_weight.maximum(total)
    return Vote(_propagate_vote_nan(spec, constants, best_key, votes), best_weight)


def lacks_majority(votes: Sequence[Vote]) -> Lanes:
    """Return whether, in any lane, the first key has less than half of `votes`, whose weights are 0 or 1.

    This is rare in a label map.
    """
    signed_type = f"i{votes[0].weight.bits}"  # a signed comparison is one instruction
    half_weight = (reduce(operator.add, (vote.weight for vote in votes)) + 1) >> 1
    return is_any_true(_sum_first_key_weight(votes).view(signed_type) < half_weight.view(signed_type))


def take_majority(spec: FinalizerSpec, constants: ScalarRecord, votes: Sequence[Vote]) -> Vote:
    """Return the result of `find_mode` for windows in which the first key has at least half of the weight."""
    return Vote(_propagate_vote_nan(spec, constants, votes[0].key, votes), _sum_first_key_weight(votes))
