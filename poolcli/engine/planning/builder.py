"""Builds the `Execution` of any job from its inputs, output grids and operation factories."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from poolcli.engine.execution import Execution, OutputGrid
from poolcli.engine.planning.memory import GridCost
from poolcli.engine.planning.resources import ReadProfile, ResourceBudget, WriteProfile
from poolcli.engine.planning.search import plan_pooling, plan_pyramid
from poolcli.engine.planning.shapes import PlanRequest
from poolcli.engine.traversal import Sparsity, Traversal
from poolcli.formats.base import Sink, Source, StoredChunks
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import AxisOrder, Box, DType, Shape
from poolcli.model.geometry import Geometry
from poolcli.model.values import ReductionSpec
from poolcli.operations import selection
from poolcli.operations.base import InsufficientMemoryError, LabelLimit, Operation
from poolcli.operations.separable import INDEX_TYPE

_CHUNK_LIST_COPIES = 3  # the list of stored chunks, and the subsets of it that a traversal holds


class OperationRequest(NamedTuple):
    """The argument of an operation factory. The planner calls the factory once for each step size that it tries."""

    bounds: CallBounds  # the geometry, and the largest input and output shapes of a step
    has_partial_windows: bool  # a window may span several steps
    is_sparse: bool = False  # some steps carry a constant instead of voxels
    label_limit: LabelLimit = LabelLimit()


class OutputGridSpec(NamedTuple):
    """One output grid to plan. A pyramid has one for each level."""

    geometry: Geometry
    sinks: Sequence[Sink]  # one for each array that the operation returns
    create_operation: Callable[[OperationRequest], Operation]
    # `reduction` and `index_type` are required only to skip the missing chunks of a sparse input.
    reduction: ReductionSpec | None = None
    index_type: DType = INDEX_TYPE
    extra_scratch_bytes_per_voxel: int = 0  # per input voxel of a step, beyond the operation's `scratch_bytes`


class Stage(NamedTuple):
    """One operation of a job, with what it reads and writes. It runs as a pass of its own, or shares one."""

    inputs: Sequence[Source]
    grid: OutputGridSpec
    partial_state_bytes: int = 0  # the state size of a window that spans several steps; 0 if windows cannot be split
    # Plans the stage by itself, from its inputs, a budget and the fixed tile lengths, if it has other strategies.
    plan_passes: Callable[[Sequence[Source], ResourceBudget, Mapping[int, int]], Execution] | None = None
    name: str = ""  # of its step, if the job is a chain of several

    def plan_alone(self, budget: ResourceBudget, tile: Mapping[int, int]) -> Execution:
        """Plan the stage by itself. `tile` has the tile lengths that the user fixed, by axis."""
        if self.plan_passes:
            return self.plan_passes(self.inputs, budget, tile)
        return build_execution(
            self.inputs, [self.grid], budget, tile=tile, partial_state_bytes=self.partial_state_bytes
        )


def build_execution(
    inputs: Sequence[Source],
    grids: Sequence[OutputGridSpec],
    budget: ResourceBudget,
    *,
    tile: Mapping[int, int] | None = None,
    pyramid_chunks: Shape | None = None,
    stored_chunks: StoredChunks | None = None,
    partial_state_bytes: int = 0,
    counts_output_labels: bool = False,
    counts_input_labels: bool = False,
) -> Execution:
    """Plan one pass from `inputs` to `grids`. Raise `InsufficientMemoryError` if no plan fits `budget`.

    Args:
        inputs: The sources that each step reads. Steps follow the storage order of the first.
        grids: One output grid or, with `pyramid_chunks`, one for each level.
        budget: The memory and thread limits.
        tile: The tile lengths that the user fixed, by axis.
        pyramid_chunks: The chunk shape of every level, if `grids` are the levels of a pyramid.
        stored_chunks: The chunks that a sparse first input stores; the others are not read.
        partial_state_bytes: The state size of a window that spans several steps; 0 if windows cannot be split.
        counts_output_labels: Whether to collect the distinct values of the results.
        counts_input_labels: Whether to collect those of the first input, which is then read completely.
    """
    order = inputs[0].volume.storage_order
    is_pyramid = pyramid_chunks is not None
    read_profiles = [ReadProfile.from_source(source) for source in inputs]
    write_profiles = [[_get_write_profile(sink, is_pyramid) for sink in grid.sinks] for grid in grids]
    estimate_costs = _make_cost_estimator(grids, write_profiles, order)
    chunk_list_bytes = _CHUNK_LIST_COPIES * stored_chunks.indices.nbytes if stored_chunks else 0
    remaining_budget = budget.reserve_bytes(chunk_list_bytes)

    if pyramid_chunks is not None:
        geometries = [grid.geometry for grid in grids]
        reorders_outputs = any(sink.is_sequential for grid in grids for sink in grid.sinks)
        plan = plan_pyramid(
            geometries, read_profiles, pyramid_chunks, tile or {}, estimate_costs, reorders_outputs, remaining_budget
        )
    else:
        (grid,) = grids
        plan_request = PlanRequest(
            geometry=grid.geometry,
            inputs=read_profiles,
            outputs=write_profiles[0],
            estimate_cost=lambda traversal: estimate_costs(traversal)[0],
            partial_state_bytes=partial_state_bytes,
            fixed_tile=tile or {},
            reads_all_voxels=counts_input_labels,
        )
        plan = plan_pooling(plan_request, remaining_budget)
    plan = plan.add_buffer("stored chunk list", chunk_list_bytes)

    requests = _list_operation_requests(grids, plan.traversal, order)
    if stored_chunks and not _can_skip_missing_chunks(stored_chunks, grids, requests, is_pyramid):
        stored_chunks = None
    label_limit = budget.get_label_limit(plan.peak_bytes)
    output_grids = [
        _create_output_grid(grid, request._replace(label_limit=label_limit), stored_chunks)
        for grid, request in zip(grids, requests, strict=True)
    ]
    skips_empty_tiles = all(output_grid.can_skip_background for output_grid in output_grids)
    return Execution(
        plan=plan,
        inputs=inputs,
        output_grids=output_grids,
        sparsity=Sparsity(stored_chunks, skips_empty_tiles) if stored_chunks else None,
        output_label_limit=label_limit if counts_output_labels else None,
        counts_input_labels=counts_input_labels,
        first_on_demand_input=0 if grids[0].geometry.reads_on_demand else None,
    )


def _get_write_profile(sink: Sink, is_pyramid_level: bool) -> WriteProfile:
    """Return the profile of `sink`. A forward-only pyramid level is written from a scratch file after the last step."""
    profile = WriteProfile.from_sink(sink)
    if is_pyramid_level and profile.is_sequential:
        return profile._replace(
            is_sequential=False, queues_encoded_blocks=False, resident_bytes=0, finish_bytes=profile.resident_bytes
        )
    return profile


def _list_operation_requests(
    grids: Sequence[OutputGridSpec], traversal: Traversal, order: AxisOrder
) -> list[OperationRequest]:
    """Return, for each of `grids`, the request for an operation that fits the steps of `traversal`."""
    read_shape = traversal.read_shape
    requests = []
    for grid_index, (grid, tile_sizes) in enumerate(zip(grids, traversal.list_tile_sizes(), strict=True)):
        bounds = CallBounds(grid.geometry, order, output_shape=tile_sizes.step_output_shape, input_shape=read_shape)
        requests.append(OperationRequest(bounds, traversal.has_partial_windows(grid_index)))
    return requests


def _make_cost_estimator(
    grids: Sequence[OutputGridSpec], write_profiles: Sequence[Sequence[WriteProfile]], order: AxisOrder
) -> Callable[[Traversal], list[GridCost]]:
    """Return a memoized function that gives the memory cost of each of `grids` under a candidate traversal."""

    @cache
    def estimate_grid_cost(grid_index: int, request: OperationRequest) -> GridCost:
        grid = grids[grid_index]
        operation = grid.create_operation(request)
        extra_bytes = prod(request.bounds.input_shape) * grid.extra_scratch_bytes_per_voxel
        return GridCost(write_profiles[grid_index], operation.state_bytes, operation.scratch_bytes + extra_bytes)

    @cache
    def estimate_costs(traversal: Traversal) -> list[GridCost]:
        requests = _list_operation_requests(grids, traversal, order)
        return [estimate_grid_cost(grid_index, request) for grid_index, request in enumerate(requests)]

    return estimate_costs


def _can_skip_missing_chunks(
    stored_chunks: StoredChunks, grids: Sequence[OutputGridSpec], requests: Sequence[OperationRequest], is_pyramid: bool
) -> bool:
    """Return whether constant steps may replace the reads of chunks that are not among `stored_chunks`."""
    for grid, request in zip(grids, requests, strict=True):
        assert grid.reduction
        is_exact = selection.is_constant_step_exact(grid.reduction, request.bounds, stored_chunks.fill, grid.index_type)
        # With partial windows a float sum's last digits may differ anyway, and a huge window is too slow to read.
        allows_rounding = request.has_partial_windows and not is_pyramid
        if not (is_exact or allows_rounding):
            return False
    return True


def _create_output_grid(
    grid: OutputGridSpec, request: OperationRequest, stored_chunks: StoredChunks | None
) -> OutputGrid:
    """Create the final operation of `grid` and, for a sparse input, its results where no chunk is stored."""
    operation = grid.create_operation(request._replace(is_sparse=stored_chunks is not None))
    if stored_chunks is None:
        return OutputGrid(operation, grid.sinks)
    assert grid.reduction
    background = selection.compute_background(grid.reduction, request.bounds, stored_chunks.fill, grid.index_type)
    return OutputGrid(operation, grid.sinks, background)


class PoolingTask(NamedTuple):
    """What a pooling job with one output grid reads, computes and writes."""

    inputs: Sequence[Source]  # the voxels, and optionally their mask
    sinks: Sequence[Sink]  # for the results, and optionally for their flat indices
    geometry: Geometry
    reduction: ReductionSpec
    stored_chunks: StoredChunks | None  # if the input is sparse
    counts_output_labels: bool  # collect the distinct values of the results
    counts_input_labels: bool  # collect those of the input too, in the same pass
    covered_box: Box | None = None  # if set, outputs outside it get the fill value
    tile: Mapping[int, int] = {}  # the tile lengths that the user fixed, by axis

    @property
    def full_bounds(self) -> CallBounds:
        """The bounds of a single step that covers the whole volume."""
        return CallBounds.from_geometry(self.geometry, self.inputs[0].volume.storage_order)

    @property
    def index_type(self) -> DType:
        """The type in which kernels return flat indices."""
        return self.sinks[1].volume.dtype if self.reduction.index_format and self.sinks else INDEX_TYPE

    @property
    def masks_outputs(self) -> bool:
        """Whether each masked voxel has its own output, which then gets the fill value."""
        return self.reduction.is_masked and self.geometry.keeps_grid_of_mask(self.inputs[1].volume.shape)

    @property
    def partial_state_bytes(self) -> int:
        """The state size of a window that spans several steps, or 0 if windows cannot be split."""
        return 0 if self.masks_outputs else selection.get_partial_state_bytes(self.reduction, self.full_bounds)

    def make_grid_spec(self, allows_sliding_histogram: bool = True) -> OutputGridSpec:
        """Return the task's output grid."""

        def create_operation(request: OperationRequest) -> Operation:
            operation = selection.select_operation(
                self.reduction,
                request.bounds,
                request.has_partial_windows,
                self.index_type,
                request.is_sparse,
                request.label_limit,
                allows_sliding_histogram,
            )
            return self.wrap_with_fill(operation)

        return OutputGridSpec(self.geometry, self.sinks, create_operation, self.reduction, self.index_type)

    def wrap_with_fill(self, operation: Operation) -> Operation:
        """Return `operation`, wrapped if necessary to fill the outputs outside `covered_box` or the mask."""
        if self.covered_box:
            from poolcli.operations.wrappers import FillOutsideOperation

            return FillOutsideOperation(operation, self.covered_box, self.reduction.outside_value or 0)
        if self.masks_outputs:
            from poolcli.operations.wrappers import MaskedOutputOperation

            return MaskedOutputOperation(operation, fill_values=(self.reduction.empty_value or 0, -1))
        return operation


def plan_single_pass(task: PoolingTask, budget: ResourceBudget) -> Execution:
    """Plan `task` as one pass within `budget`.

    A sliding histogram needs more memory than one window does, so a task that does not fit is retried without one.
    """
    try:
        return _build_single_pass(task, budget, allows_sliding_histogram=True)
    except InsufficientMemoryError:
        if task.reduction.reducer.has_mergeable_state:
            raise
        return _build_single_pass(task, budget, allows_sliding_histogram=False)


def _build_single_pass(task: PoolingTask, budget: ResourceBudget, allows_sliding_histogram: bool) -> Execution:
    return build_execution(
        task.inputs,
        [task.make_grid_spec(allows_sliding_histogram)],
        budget,
        tile=task.tile,
        stored_chunks=task.stored_chunks,
        partial_state_bytes=task.partial_state_bytes,
        counts_output_labels=task.counts_output_labels,
        counts_input_labels=task.counts_input_labels,
    )
