"""Finalizers that select among all taps of a window: the median, a percentile and the mode.

Each lane is one window. Its taps are in rows that are `pitch` elements apart. Missing and ignored taps are zeros.
"""

from collections.abc import Callable
from typing import Any

from poolcli.kernels import abi
from poolcli.kernels.abi import POSITION_BITS, FinalizerSpec, get_byte_size
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.arithmetic.window_states import WindowStates
from poolcli.kernels.cpu.jit.intrinsics import (
    Kernel,
    get_bytecode_record,
    get_call_record,
    get_constants_record,
    inlined,
    invoke_kernel,
    traced,
)
from poolcli.kernels.cpu.jit.memory import RecordReader, load_lanes, store_lanes
from poolcli.kernels.cpu.jit.vectors import is_any_true, make_constant
from poolcli.kernels.cpu.loops import finalizers
from poolcli.kernels.cpu.loops.finalizers import get_component_address, get_window_states

# Counting one key visits every tap, and this many visits cost as much as one comparator.
_STEPS_PER_COMPARATOR = 3
_POSITION_MASK = 2**POSITION_BITS - 1


def _build_selection_loop(
    spec: FinalizerSpec, select_keys: Callable[..., Any], get_states: Callable[..., WindowStates]
) -> Kernel:
    """Build the kernel that calls `select_keys` for each vector of windows, and finalizes and stores the result."""
    if spec.general:
        return _build_general_selection_loop(spec, select_keys)
    lanes = spec.lanes
    target_size = get_byte_size(spec.target)

    @traced
    def store_selected(
        call: RecordReader, position: Lanes, target: Lanes, stop: Lanes | None, first: Lanes, second: Lanes
    ) -> Lanes:
        return finalizers.store_results(get_states(call, position, first, second), target, target, stop)

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        run_length = call.run_length
        out_of_range = False
        for row in range(call.row_count):
            for i in range(0, run_length, lanes):
                position = call.source + row * call.source_row_stride + i
                target = call.target + row * call.target_row_stride
                first, second = select_keys(call, position)
                if i + lanes <= run_length:
                    out_of_range |= store_selected(call, position, target + i * target_size, None, first, second)
                else:
                    out_of_range |= store_selected(
                        call, position, target + i * target_size, run_length - i, first, second
                    )
        return 1 if out_of_range else 0

    return kernel


def _build_general_selection_loop(spec: FinalizerSpec, select_keys: Callable[..., Any]) -> Kernel:
    """Build the kernel that stores its selections in two extra components, and then runs bytecode to finalize them."""
    lanes = spec.lanes

    @traced
    def store_selected(call: RecordReader, position: Lanes, first: Lanes, second: Lanes) -> None:
        for component, selected in enumerate((first, second), len(spec.components)):
            store_lanes(get_component_address(call, component) + position * get_byte_size(selected.element), selected)

    def kernel(address: int, _: int) -> int:
        call = get_call_record(address, 0)
        for row in range(call.row_count):
            start = call.source + row * call.source_row_stride
            for position in range(start, start + call.run_length, lanes):
                first, second = select_keys(call, position)
                store_selected(call, position, first, second)
        return invoke_kernel(get_bytecode_record(call.bytecode, 0).interpreter, address, 0)  # type: ignore[no-any-return]

    return kernel


def _load_row(spec: FinalizerSpec, call: RecordReader, component: int, row: Lanes | int, position: Lanes) -> Lanes:
    """Load tap `row` of one state component, for the vector of windows at `position`."""
    element = spec.components[component]
    address = get_component_address(call, component) + (call.pitch * row + position) * get_byte_size(element)
    return load_lanes(address, element, spec.lanes)


def _get_constants(call: RecordReader) -> RecordReader:
    return RecordReader(call.constants, abi.CONSTANTS)


def _load_comparator(network: Lanes) -> list[Lanes]:
    """Load the comparator at the address `network`, as the byte offsets of two rows of keys."""
    return [load_lanes(network + 4 * side, "u32").to("i64") for side in (0, 1)]


def build_quantile_finalizer(spec: FinalizerSpec) -> Kernel:
    """Build the finalizer of the median or a percentile."""
    select_keys = _make_register_quantile(spec) if spec.taps <= abi.MAX_REGISTER_TAPS else _make_buffered_quantile(spec)
    return _build_selection_loop(
        spec, select_keys, lambda call, position, low, high: get_window_states(spec, call, position, (low, high))
    )


def _make_register_quantile(spec: FinalizerSpec) -> Callable[..., Any]:
    """Return the function that selects the two keys around a quantile, among taps that fit in registers."""

    @traced
    def select_key(call: RecordReader, position: Lanes, is_upper: Lanes) -> Lanes:
        keys = [_load_row(spec, call, 0, tap, position) for tap in range(spec.taps)]
        return finalizers.select_quantile_key(get_window_states(spec, call, position), keys, is_upper)

    # A traced function returns one value. LLVM merges the duplicated work, and removes an unused copy.
    return inlined(lambda call, position: (select_key(call, position, 0), select_key(call, position, 1)))  # type: ignore[no-any-return]


def _make_buffered_quantile(spec: FinalizerSpec) -> Callable[..., Any]:
    """Return the function that copies the taps to a buffer, sorts all lanes with a network, and selects two keys."""
    lanes = spec.lanes
    key_type = spec.components[0]
    row_size = lanes * get_byte_size(key_type)
    is_median = spec.finalizer != "quantile"

    @traced
    def compare_exchange(column: Lanes, network: Lanes) -> None:
        addresses = [column + offset for offset in _load_comparator(network)]
        first, second = (load_lanes(address, key_type, lanes) for address in addresses)
        store_lanes(addresses[0], first.minimum(second))
        store_lanes(addresses[1], first.maximum(second))

    get_rank = traced(
        lambda call, position, is_upper: finalizers.get_quantile_rank(get_window_states(spec, call, position), is_upper)
    )
    select_if_rank = traced(
        lambda selected, row, rank, target_rank: select(target_rank.equals(rank.to(target_rank.element)), row, selected)
    )
    copy_tap = traced(
        lambda call, tap, position: store_lanes(
            call.temp_buffer + tap * row_size, _load_row(spec, call, 0, tap, position)
        )
    )
    load_sorted_row = traced(lambda column, row: load_lanes(column + row * row_size, key_type, lanes))
    propagate_nan = traced(
        lambda call, selected, max_key: finalizers.propagate_nan(spec, _get_constants(call), selected, max_key)
    )

    @inlined
    def select_keys(call: Any, position: int) -> tuple[Lanes, Lanes]:
        constants = get_constants_record(call.constants, 0)
        column = call.temp_buffer
        tap_count = constants.tap_count
        network = constants.network
        for tap in range(tap_count):
            copy_tap(call, tap, position)
        for comparator in range(constants.comparator_count):
            compare_exchange(column, network + 8 * comparator)
        low_rank = get_rank(call, position, 0)
        high_rank = get_rank(call, position, 1)
        max_key = low = high = load_sorted_row(column, tap_count - 1)
        for rank in range(1, tap_count // 2 + 1 if is_median else tap_count):
            row = load_sorted_row(column, tap_count - 1 - rank)
            low = select_if_rank(low, row, rank, low_rank)
            high = select_if_rank(high, row, rank, high_rank)
        return propagate_nan(call, low, max_key), high

    return select_keys  # type: ignore[no-any-return]


def build_mode_finalizer(spec: FinalizerSpec) -> Kernel:
    """Build the finalizer of the mode. Of values with equal weight, the first in C order wins."""
    if spec.taps <= abi.MAX_REGISTER_TAPS:
        select_keys = _make_register_mode(spec)
    elif spec.taps <= abi.MAX_PAIRWISE_TAPS:
        select_keys = _make_pairwise_mode(spec)
    else:
        select_keys = _make_buffered_mode(spec)
    return _build_selection_loop(
        spec, select_keys, lambda call, position, key, weight: get_window_states(spec, call, position, (key,), weight)
    )


def _load_vote(spec: FinalizerSpec, call: RecordReader, tap: Lanes | int, position: Lanes) -> finalizers.Vote:
    """Load the keys and weights of `tap`, an index in C order."""
    row = load_lanes(_get_constants(call).tap_rows + tap * 8, "i64", invariant=True)
    weight = (
        _load_row(spec, call, 1, row, position).to(spec.vote_type)
        if spec.has_count_component
        else make_constant(1, spec.vote_type, spec.lanes)
    )
    return finalizers.Vote(_load_row(spec, call, 0, row, position), weight)


def _make_register_mode(spec: FinalizerSpec) -> Callable[..., Any]:
    """Return the function that selects the mode and its weight, among taps that fit in registers."""

    def load_votes(call: RecordReader, position: Lanes) -> list[finalizers.Vote]:
        return [_load_vote(spec, call, tap, position) for tap in range(spec.taps)]

    find_mode_key = traced(
        lambda call, position: finalizers.find_mode(spec, _get_constants(call), load_votes(call, position)).key
    )
    find_mode_weight = traced(
        lambda call, position: finalizers.find_mode(spec, _get_constants(call), load_votes(call, position)).weight
    )
    if spec.may_be_empty:
        return inlined(lambda call, position: (find_mode_key(call, position), find_mode_weight(call, position)))  # type: ignore[no-any-return]
    if spec.has_count_component:
        return inlined(lambda call, position: (find_mode_key(call, position), 1))  # type: ignore[no-any-return]
    lacks_majority = traced(lambda call, position: finalizers.lacks_majority(load_votes(call, position)))
    take_majority_key = traced(
        lambda call, position: finalizers.take_majority(spec, _get_constants(call), load_votes(call, position)).key
    )

    def select_keys(call: Any, position: int) -> tuple[Lanes, int]:
        return find_mode_key(call, position) if lacks_majority(call, position) else take_majority_key(call, position), 1

    return inlined(select_keys)  # type: ignore[no-any-return]


class _VoteBuffers:
    """The keys and the votes of a vector of windows, as two buffers with a row for each tap in C order.

    Every method runs at compile time and emits instructions.
    """

    def __init__(self, spec: FinalizerSpec) -> None:
        self._spec = spec
        self._key_row_size = spec.lanes * get_byte_size(spec.components[0])

    def get_row_addresses(self, call: RecordReader, offset: Lanes) -> tuple[Lanes, Lanes]:
        """Return the address of the key row at byte `offset`, and that of the corresponding vote row."""
        size_ratio = get_byte_size(self._spec.vote_type) // get_byte_size(self._spec.components[0])
        votes = call.temp_buffer + _get_constants(call).tap_count * self._key_row_size
        return call.temp_buffer + offset, votes + offset * size_ratio

    def copy_tap(self, call: RecordReader, tap: Lanes, position: Lanes) -> None:
        """Copy the keys and weights of `tap`, for the windows at `position`, to the buffers."""
        addresses = self.get_row_addresses(call, tap * self._key_row_size)
        for address, row in zip(addresses, _load_vote(self._spec, call, tap, position), strict=True):
            store_lanes(address, row)

    def load_key(self, call: RecordReader, tap: Lanes) -> Lanes:
        """Load the keys of `tap`."""
        address, _ = self.get_row_addresses(call, tap * self._key_row_size)
        return load_lanes(address, self._spec.components[0], self._spec.lanes)

    def load_vote(self, call: RecordReader, tap: Lanes) -> Lanes:
        """Load the votes of `tap`."""
        _, address = self.get_row_addresses(call, tap * self._key_row_size)
        return load_lanes(address, self._spec.vote_type, self._spec.lanes)

    def store_vote(self, call: RecordReader, tap: Lanes, vote: Lanes) -> None:
        """Replace the votes of `tap` with `vote`."""
        _, address = self.get_row_addresses(call, tap * self._key_row_size)
        store_lanes(address, vote)


_select_lanes = traced(select)
_is_equal = traced(lambda first, second: first.equals(second))
_is_greater = traced(lambda first, second: first > second)
_add_lanes = traced(lambda first, second: first + second)
_subtract_lanes = traced(lambda first, second: first - second)
_take_maximum = traced(lambda first, second: first.maximum(second))
_is_any_set = traced(is_any_true)


def _make_pairwise_mode(spec: FinalizerSpec) -> Callable[..., Any]:
    """Return the function that compares each tap with all later ones, for up to `abi.MAX_PAIRWISE_TAPS` taps.

    The first occurrence of a key then has that key's whole weight. It stops once no later key can win.
    """
    buffers = _VoteBuffers(spec)
    copy_tap = traced(buffers.copy_tap)
    load_key = traced(buffers.load_key)
    load_vote = traced(buffers.load_vote)
    get_zeros = traced(lambda: make_constant(0, spec.vote_type, spec.lanes))
    propagate_nan = traced(
        lambda call, selected, max_key: finalizers.propagate_nan(spec, _get_constants(call), selected, max_key)
    )

    @traced
    def add_if_equal(call: RecordReader, tap: Lanes, key: Lanes, weight: Lanes) -> Lanes:
        return weight + select(buffers.load_key(call, tap).equals(key), buffers.load_vote(call, tap), 0)

    @traced
    def can_later_key_win(best_weight: Lanes, later_weight: Lanes, total_weight: Lanes) -> Lanes:
        return is_any_true(later_weight.minimum(total_weight - best_weight) > best_weight)

    @inlined
    def select_keys(call: Any, position: int) -> tuple[Lanes, Lanes]:
        tap_count = get_constants_record(call.constants, 0).tap_count
        copy_tap(call, 0, position)
        best_key = max_key = load_key(call, 0)
        total_weight = load_vote(call, 0)
        for tap in range(1, tap_count):
            copy_tap(call, tap, position)
            max_key = _take_maximum(max_key, load_key(call, tap))
            total_weight = _add_lanes(total_weight, load_vote(call, tap))
        best_weight = get_zeros()
        later_weight = total_weight
        for tap in range(tap_count):
            key = load_key(call, tap)
            weight = vote = load_vote(call, tap)
            for later_tap in range(tap + 1, tap_count):
                weight = add_if_equal(call, later_tap, key, weight)
            # A missing tap must not win a tie for a later key 0.
            weight = _select_lanes(_is_equal(vote, get_zeros()), vote, weight)
            best_key = _select_lanes(_is_greater(weight, best_weight), key, best_key)
            best_weight = _take_maximum(best_weight, weight)
            later_weight = _subtract_lanes(later_weight, vote)
            if not can_later_key_win(best_weight, later_weight, total_weight):
                break
        return propagate_nan(call, best_key, max_key), best_weight

    return select_keys  # type: ignore[no-any-return]


def _make_buffered_mode(spec: FinalizerSpec) -> Callable[..., Any]:
    """Return the function that counts keys in order of first occurrence, and sorts the rest if there are many.

    The taps are copied to two buffers: keys and votes. A vote is the tap's weight, and becomes 0 once its key is
    counted. Before sorting, the tap's reversed position is packed into the bits below the weight.
    """
    lanes = spec.lanes
    key_type = spec.components[0]
    vote_type = spec.vote_type
    buffers = _VoteBuffers(spec)
    copy_tap = traced(buffers.copy_tap)
    load_key = traced(buffers.load_key)
    load_vote = traced(buffers.load_vote)
    store_vote = traced(buffers.store_vote)

    @traced
    def pack_position(weight: Lanes, tap: Lanes) -> Lanes:
        return select(weight > 0, weight << POSITION_BITS | (tap ^ _POSITION_MASK).to(vote_type), 0)

    @traced
    def compare_exchange(call: RecordReader, network: Lanes) -> None:
        low, high = (buffers.get_row_addresses(call, offset) for offset in _load_comparator(network))
        in_order = load_lanes(low[0], key_type, lanes) <= load_lanes(high[0], key_type, lanes)
        for first_address, second_address, element in zip(low, high, (key_type, vote_type), strict=True):
            first = load_lanes(first_address, element, lanes)
            second = load_lanes(second_address, element, lanes)
            store_lanes(first_address, select(in_order, first, second))
            store_lanes(second_address, select(in_order, second, first))

    @traced
    def is_better(weight: Lanes, tap_position: Lanes, best_weight: Lanes, best_position: Lanes) -> Lanes:
        return (weight > best_weight) | weight.equals(best_weight) & (tap_position > best_position)

    get_zeros = traced(lambda: make_constant(0, vote_type, lanes))
    add_weight = traced(lambda total, vote: total + (vote >> POSITION_BITS))
    keep_earliest = traced(lambda tap_position, vote: tap_position.maximum(vote & _POSITION_MASK))
    propagate_nan = traced(
        lambda call, selected, max_key: finalizers.propagate_nan(spec, _get_constants(call), selected, max_key)
    )

    @inlined
    def count_key(call: Any, tap_count: int, candidate: Lanes) -> tuple[Lanes, Lanes]:
        """Count the key `candidate` in each lane. Return its weight, and the first key that is still uncounted."""
        weight = get_zeros()
        next_key = candidate
        for tap in range(tap_count - 1, -1, -1):
            key = load_key(call, tap)
            vote = load_vote(call, tap)
            matches = _is_equal(key, candidate)
            weight = _select_lanes(matches, _add_lanes(weight, vote), weight)
            vote = _select_lanes(matches, get_zeros(), vote)
            next_key = _select_lanes(_is_equal(vote, get_zeros()), next_key, key)
            store_vote(call, tap, vote)
        return weight, next_key

    @inlined
    def find_best_run(call: Any, tap_count: int) -> tuple[Lanes, Lanes]:
        """Return the key and weight of the heaviest run of equal keys in the sorted buffers."""
        best_key = previous_key = load_key(call, 0)
        weight = tap_position = best_weight = best_position = get_zeros()
        for tap in range(tap_count):
            key = load_key(call, tap)
            vote = load_vote(call, tap)
            continues_run = _is_equal(key, previous_key)
            previous_key = key
            weight = add_weight(_select_lanes(continues_run, weight, get_zeros()), vote)
            tap_position = keep_earliest(_select_lanes(continues_run, tap_position, get_zeros()), vote)
            wins = is_better(weight, tap_position, best_weight, best_position)
            best_key = _select_lanes(wins, key, best_key)
            best_weight = _select_lanes(wins, weight, best_weight)
            best_position = _select_lanes(wins, tap_position, best_position)
        return best_key, best_weight

    @inlined
    def select_keys(call: Any, position: int) -> tuple[Lanes, Lanes]:
        constants = get_constants_record(call.constants, 0)
        tap_count = constants.tap_count
        network = constants.network
        copy_tap(call, tap_count - 1, position)
        best_key = candidate = max_key = load_key(call, tap_count - 1)
        remaining_weight = load_vote(call, tap_count - 1)
        best_weight = get_zeros()
        for tap in range(tap_count - 2, -1, -1):
            copy_tap(call, tap, position)
            key = load_key(call, tap)
            vote = load_vote(call, tap)
            candidate = _select_lanes(_is_equal(vote, get_zeros()), candidate, key)
            max_key = _take_maximum(max_key, key)
            remaining_weight = _add_lanes(remaining_weight, vote)
        # Count one key per iteration, until no uncounted key can win or sorting would be cheaper.
        for _ in range(_STEPS_PER_COMPARATOR * constants.comparator_count // tap_count):
            weight, next_key = count_key(call, tap_count, candidate)
            best_key = _select_lanes(_is_greater(weight, best_weight), candidate, best_key)
            best_weight = _take_maximum(best_weight, weight)
            candidate = next_key
            remaining_weight = _subtract_lanes(remaining_weight, weight)
            if not _is_any_set(_is_greater(remaining_weight, best_weight)):
                return propagate_nan(call, best_key, max_key), best_weight
        for tap in range(tap_count):
            store_vote(call, tap, pack_position(load_vote(call, tap), tap))
        for comparator in range(constants.comparator_count):
            compare_exchange(call, network + 8 * comparator)
        candidate, weight = find_best_run(call, tap_count)
        return propagate_nan(
            call, _select_lanes(_is_greater(weight, best_weight), candidate, best_key), max_key
        ), _take_maximum(best_weight, weight)

    return select_keys  # type: ignore[no-any-return]
