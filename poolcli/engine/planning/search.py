"""Lists the candidate plans for one output grid or for a pyramid, and selects the best that fits the budget."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import lcm, prod

from poolcli.engine.planning.memory import (
    GridCost,
    Plan,
    build_plan,
    count_cached_blocks,
    count_steps_in_flight,
    estimate_decodes_per_chunk,
    estimate_decoding_bytes,
)
from poolcli.engine.planning.resources import MIB, ReadProfile, ResourceBudget, get_planner_config, sum_item_sizes
from poolcli.engine.planning.shapes import PlanRequest, choose_tiling, count_intermediate_bytes, get_min_step_shape
from poolcli.engine.traversal import PyramidTraversal, Tiling
from poolcli.errors import Message, Option, format_shape
from poolcli.model.boxes import Shape, compute_slab_shape, replace_item
from poolcli.model.geometry import Geometry
from poolcli.model.windows import ceil_div
from poolcli.operations.base import InsufficientMemoryError

_MAX_THREAD_COUNT = 256
_MAX_USEFUL_THREAD_COUNT = 8  # beyond this a job is bound by disk or memory bandwidth, so fewer cost no time
_MAX_DECODES_PER_CHUNK = 1.6  # decoding chunks more often is slower than decoding them once into a scratch file
# I/O amplification is 1 if a plan moves each byte once.
_MAX_EFFICIENT_AMPLIFICATION = 3  # the halos of small windows stay below this
_MAX_ACCEPTABLE_AMPLIFICATION = 16  # only above this is a scratch file, or partial windows, worthwhile
# Estimates within these factors of the best count as equal to it.
_TIME_TOLERANCE = 1.5
_MEMORY_TOLERANCE = 1.25

_READ_AHEAD_BYTES = 12 * MIB  # about 25 ms of decompression, which outlasts the steps on one layer of cached blocks
# Multiplies the I/O amplification of forced partial windows, which may change the last bit of a float sum.
_PARTIAL_WINDOW_PENALTY = 4


def iter_thread_counts(max_thread_count: int) -> Iterator[int]:
    """Yield the thread counts to try, halving from `max_thread_count` down to 1."""
    thread_count = min(max_thread_count, _MAX_THREAD_COUNT)
    while thread_count:
        yield thread_count
        thread_count //= 2


def is_plan_efficient(plan: Plan, budget: ResourceBudget) -> bool:
    """Return whether `plan` is about as fast as any plan under `budget` could be."""
    useful_thread_count = min(budget.thread_count, _MAX_USEFUL_THREAD_COUNT, plan.traversal.step_count)
    return plan.io_amplification <= _MAX_EFFICIENT_AMPLIFICATION and 2 * plan.thread_count > useful_thread_count


def estimate_relative_time(plan: Plan) -> float:
    """Return the run time of `plan`, where 1 is one thread that moves each byte once."""
    return plan.io_amplification / min(plan.thread_count, _MAX_USEFUL_THREAD_COUNT, plan.traversal.step_count)


def select_plan(
    candidate_groups: Iterable[Iterable[Plan]], budget: ResourceBudget, first_input: ReadProfile, smallest_unit: Message
) -> Plan:
    """Return the best plan that fits `budget`.

    `candidate_groups` go from the most preferred strategy to the least, and are tried until one has a plan with an
    acceptable I/O amplification. The first efficient plan within the budget's target size wins. Failing that, time
    decides, then memory. If no plan fits, the error names `smallest_unit` of work, or a chunk of `first_input`.
    """
    min_peak_bytes = 2**63
    feasible_plans = []
    for candidates in candidate_groups:
        for plan in candidates:
            if plan.decodes_per_chunk > _MAX_DECODES_PER_CHUNK:
                continue
            if plan.peak_bytes <= budget.target_buffer_bytes and is_plan_efficient(plan, budget):
                return plan
            if plan.peak_bytes <= budget.max_buffer_bytes:
                feasible_plans.append(plan)
            min_peak_bytes = min(min_peak_bytes, plan.peak_bytes)
        if any(plan.io_amplification <= _MAX_ACCEPTABLE_AMPLIFICATION for plan in feasible_plans):
            break
    if feasible_plans:
        return _select_by_time_then_memory(feasible_plans)
    if first_input.chunks and 2 * estimate_decoding_bytes(first_input) > min_peak_bytes:
        smallest_unit = f"one stored chunk ({format_shape(first_input.chunks)})"
    elif first_input.is_sequential and 2 * first_input.resident_bytes > min_peak_bytes:
        smallest_unit = "its decompression window"
    raise InsufficientMemoryError(smallest_unit, min_peak_bytes + budget.baseline_bytes)


def _select_by_time_then_memory(plans: list[Plan]) -> Plan:
    """Return the first plan that is nearly the fastest and, among those, nearly the smallest."""
    min_time = min(map(estimate_relative_time, plans))
    fast_plans = [plan for plan in plans if estimate_relative_time(plan) <= _TIME_TOLERANCE * min_time]
    min_peak_bytes = min(plan.peak_bytes for plan in fast_plans)
    return next(plan for plan in fast_plans if plan.peak_bytes <= _MEMORY_TOLERANCE * min_peak_bytes)


def plan_pooling(request: PlanRequest, budget: ResourceBudget) -> Plan:
    """Return the best plan for `request` that fits `budget`. Raise `InsufficientMemoryError` if none does."""
    first_input = request.first_input
    if not first_input.needs_decoding:
        copy_choices = [False]
    elif not request.geometry.is_axis_aligned or (first_input.is_sequential and budget.is_on_cluster):
        copy_choices = [True]  # the steps need random access
    else:
        copy_choices = [False, True]
    partial_window_choices = [False, True] if request.partial_state_bytes else [False]
    candidate_groups = (
        _iter_pooling_candidates(request, budget, copies_first_input, forces_partial_windows)
        for forces_partial_windows in partial_window_choices
        for copies_first_input in copy_choices
    )
    plan = select_plan(candidate_groups, budget, first_input, _describe_smallest_unit(request))
    return _add_read_ahead(plan, first_input, budget)


def _iter_pooling_candidates(
    request: PlanRequest, budget: ResourceBudget, copies_first_input: bool, forces_partial_windows: bool
) -> Iterator[Plan]:
    """Yield the plans for one strategy: for each thread count, one for each distinct tiling."""
    config = get_planner_config()
    step_byte_limits = list(config.step_byte_limits)
    if any(windows.has_overlap for windows in request.geometry.windows):
        step_byte_limits += [limit for limit in config.wide_window_step_byte_limits if limit < budget.max_buffer_bytes]
    reorder_choices = [False, True] if request.has_sequential_output else [False]
    tiling_request = request
    if copies_first_input:
        tiling_request = request._replace(inputs=[request.first_input.get_copy_profile(), *request.inputs[1:]])

    @cache
    def get_tiling(max_step_bytes: int, reorders_outputs: bool) -> Tiling:
        return choose_tiling(tiling_request, max_step_bytes, reorders_outputs, forces_partial_windows)

    for thread_count in iter_thread_counts(budget.thread_count):
        seen = set()
        for max_step_bytes, reorders_outputs in product(step_byte_limits, reorder_choices):
            widest_tiling = get_tiling(max_step_bytes, reorders_outputs)
            if (widest_tiling, reorders_outputs) in seen:
                continue
            seen.add((widest_tiling, reorders_outputs))
            for tiling in _iter_narrower_columns(tiling_request, widest_tiling, reorders_outputs):
                costs = [request.estimate_cost(tiling)]
                plan = build_plan(tiling, request.inputs, costs, thread_count, copies_first_input, reorders_outputs)
                if request.first_input.needs_decoding and not copies_first_input:
                    plan = _add_block_cache(plan, request.first_input, tiling)
                penalty = _PARTIAL_WINDOW_PENALTY if forces_partial_windows else 1
                yield plan._replace(io_amplification=penalty * _estimate_io_amplification(request, tiling))


def _iter_narrower_columns(request: PlanRequest, tiling: Tiling, reorders_outputs: bool) -> Iterator[Tiling]:
    """Yield `tiling`, then variants with successively halved columns, which cache fewer decoded chunks."""
    yield tiling
    first_input = request.first_input
    chunk_shape = first_input.chunks
    if not chunk_shape or first_input.is_sequential or (request.has_sequential_output and not reorders_outputs):
        return
    while True:
        multi_tile_axes = [axis for axis in tiling.order if tiling.column_shape[axis] > tiling.tile_shape[axis]]
        cross_axes = multi_tile_axes[1:]  # a column runs along the slowest of them
        if not cross_axes or not count_cached_blocks(first_input, tiling).cached:
            return
        chunk_counts = {
            axis: tiling.get_max_read_length(axis, tiling.column_shape[axis]) / chunk_shape[axis] for axis in cross_axes
        }
        widest_axis = max(cross_axes, key=chunk_counts.__getitem__)
        tile_length = tiling.tile_shape[widest_axis]
        tile_count = ceil_div(tiling.column_shape[widest_axis], tile_length)
        column_shape = replace_item(tiling.column_shape, widest_axis, ceil_div(tile_count, 2) * tile_length)
        tiling = tiling._replace(column_shape=column_shape)
        yield tiling


def _estimate_io_amplification(request: PlanRequest, tiling: Tiling) -> float:
    """Return the bytes that all steps of `tiling` move, divided by the bytes of the input and outputs."""
    geometry = request.geometry
    input_item_size = request.first_input.item_size
    output_item_size = sum_item_sizes(request.outputs)
    overhead_bytes = get_planner_config().step_overhead_bytes
    step_bytes = prod(tiling.read_shape) * input_item_size + prod(tiling.step_output_shape) * output_item_size
    if not request.fixed_tile:
        step_bytes += overhead_bytes
    min_bytes = (
        prod(geometry.input_shape) * input_item_size + prod(geometry.output_shape) * output_item_size + overhead_bytes
    )
    if intermediate_bytes := count_intermediate_bytes(tiling):
        step_bytes += intermediate_bytes
        min_bytes += geometry.count_intermediate_bytes(geometry.output_shape)
    return tiling.step_count * step_bytes / min_bytes


def _add_block_cache(plan: Plan, first_input: ReadProfile, tiling: Tiling) -> Plan:
    """Return `plan` with a cache of decoded read blocks, if the steps of `tiling` share any."""
    block_counts = count_cached_blocks(first_input, tiling)
    if not block_counts.cached:
        return plan
    block_bytes = first_input.block_bytes
    cached_bytes = block_counts.cached * block_bytes
    in_flight_count = count_steps_in_flight(plan.thread_count)
    step_read_bytes = prod(tiling.read_shape) * first_input.item_size
    in_flight_bytes = min(
        in_flight_count * block_counts.per_step * block_bytes, max(cached_bytes, in_flight_count * step_read_bytes)
    )
    whole_input_bytes = prod(first_input.count_blocks_per_axis()) * block_bytes
    return plan.add_buffer("block cache", min(cached_bytes + in_flight_bytes, whole_input_bytes))._replace(
        cached_block_count=block_counts.cached, decodes_per_chunk=estimate_decodes_per_chunk(first_input, tiling)
    )


def _add_read_ahead(plan: Plan, first_input: ReadProfile, budget: ResourceBudget) -> Plan:
    """Return `plan` with read-ahead for a stream that has its own thread, in the memory that `budget` has left."""
    if not (first_input.is_sequential and plan.cached_block_count and plan.thread_count > 1):
        return plan
    block_bytes = first_input.block_bytes
    block_count = min(_READ_AHEAD_BYTES, (budget.max_buffer_bytes - plan.peak_bytes) // 2) // block_bytes
    return plan.add_buffer("read-ahead", block_count * block_bytes)._replace(read_ahead_block_count=block_count)


def _describe_smallest_unit(request: PlanRequest) -> Message:
    """Name the smallest unit of work, for the error that it does not fit in memory."""
    if request.fixed_tile:
        return t"one {Option('tile')}"
    window_shape = format_shape(
        windows.get_max_input_length(1) for windows in request.geometry.windows if windows.max_tap_count > 1
    )
    if window_shape and not request.partial_state_bytes:
        return f"one window (spanning {window_shape} voxels)"
    return "the smallest tile"


def plan_pyramid(
    geometries: Sequence[Geometry],
    inputs: Sequence[ReadProfile],
    output_chunks: Shape,
    fixed_tile: Mapping[int, int],
    estimate_costs: Callable[[PyramidTraversal], list[GridCost]],
    reorders_outputs: bool,
    budget: ResourceBudget,
) -> Plan:
    """Return the best plan that fits `budget`, for all levels in `geometries` in one pass.

    `fixed_tile` has the tile lengths that the user fixed, by axis. `estimate_costs` gives each level's memory cost.
    """
    first_input = inputs[0]
    order = first_input.order
    output_unit = tuple(map(lcm, output_chunks, get_min_step_shape(geometries[0], order), strict=True))

    def iter_candidates(copies_first_input: bool) -> Iterator[Plan]:
        input_chunks = (1,) * len(order)
        if first_input.chunks and not copies_first_input:
            input_chunks = first_input.chunks
        common_unit = tuple(map(lcm, output_unit, input_chunks, strict=True))
        traversals = {
            step_shape: PyramidTraversal.from_step_shape(geometries, order, output_chunks, step_shape)
            for unit_shape in (common_unit, output_unit)
            for step_shape in _iter_pyramid_step_shapes(first_input, unit_shape, fixed_tile)
        }
        for thread_count in iter_thread_counts(budget.thread_count):
            for step_shape, traversal in traversals.items():
                costs = estimate_costs(traversal)
                plan = build_plan(traversal, inputs, costs, thread_count, copies_first_input, reorders_outputs)
                decode_count = _estimate_uncached_decodes(step_shape, first_input.shape, input_chunks)
                yield plan._replace(decodes_per_chunk=decode_count)

    copy_choices = [] if first_input.is_sequential else [False]  # nested tiles do not follow a stream's order
    if first_input.needs_decoding:
        copy_choices.append(True)
    return select_plan(map(iter_candidates, copy_choices), budget, first_input, "one chunk of each level")


def _iter_pyramid_step_shapes(
    profile: ReadProfile, unit_shape: Shape, fixed_tile: Mapping[int, int]
) -> Iterator[Shape]:
    """Yield a step shape for each configured size limit. Each is a multiple of `unit_shape`, clipped to the input."""
    shape = profile.shape
    clipped_unit = tuple(map(min, shape, unit_shape, strict=True))
    for byte_limit in get_planner_config().pyramid_step_byte_limits:
        max_voxels = 0 if fixed_tile else byte_limit // profile.item_size
        slab_shape = compute_slab_shape(shape, profile.order, max_voxels, clipped_unit)
        yield tuple(
            min(shape[axis], ceil_div(fixed_tile.get(axis, 1), length) * length)
            for axis, length in enumerate(slab_shape)
        )


def _estimate_uncached_decodes(step_shape: Shape, shape: Shape, chunk_shape: Shape) -> float:
    """Return how often a chunk is decoded on average, if one that two steps share is decoded for both."""
    return prod(
        1 + chunk_length / step_length
        for step_length, axis_length, chunk_length in zip(step_shape, shape, chunk_shape, strict=True)
        if step_length < axis_length and step_length % chunk_length
    )
