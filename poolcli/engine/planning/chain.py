"""Divides the stages of a job into passes. Consecutive stages share a pass wherever that is possible and efficient."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from math import prod

from poolcli.engine.execution import Execution
from poolcli.engine.intermediates import IntermediateSink, IntermediateVolume
from poolcli.engine.planning.builder import OperationRequest, OutputGridSpec, Stage, build_execution
from poolcli.engine.planning.resources import ResourceBudget
from poolcli.engine.planning.search import is_plan_efficient
from poolcli.errors import add_step_context
from poolcli.formats.adapters import SourceAdapter
from poolcli.formats.base import Source
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.chain import ChainGeometry
from poolcli.operations.base import InsufficientMemoryError, Operation
from poolcli.operations.chain import ChainLink, ChainOperation


def plan_stages(
    stages: Sequence[Stage],
    budget: ResourceBudget,
    tile: Mapping[int, int],
    make_random_access: Callable[[Source], Source],
) -> Execution:
    """Return the last pass of `stages`, which holds the earlier ones.

    `tile` has the tile lengths that the user fixed, by axis. `make_random_access` returns a copy of a stream, and is
    called for each one that several passes read.
    """
    copies: dict[Source, Source] = {}
    while True:
        passes = _PassPlanner(stages, budget, tile, list(copies.values())).plan_passes()
        read_counts = Counter(source for execution in passes for source in execution.inputs)
        shared_streams = [source for source, count in read_counts.items() if count > 1 and source.is_sequential]
        if not shared_streams:
            break
        copies |= {source: make_random_access(source) for source in shared_streams}
        stages = [stage._replace(inputs=[copies.get(source, source) for source in stage.inputs]) for stage in stages]
    *earlier_passes, last_pass = _close_after_last_read(passes)
    return last_pass._replace(earlier_passes=earlier_passes)


def _get_innermost_source(source: Source) -> Source:
    return _get_innermost_source(source.inner) if isinstance(source, SourceAdapter) else source


def _close_after_last_read(passes: Sequence[Execution]) -> list[Execution]:
    """Return `passes`, each of which closes the intermediate volumes that no later pass reads."""
    last_readers = {
        innermost: position
        for position, execution in enumerate(passes)
        for innermost in map(_get_innermost_source, execution.inputs)
        if isinstance(innermost, IntermediateVolume)
    }
    return [
        execution._replace(closed_inputs=[source for source, reader in last_readers.items() if reader == position])
        for position, execution in enumerate(passes)
    ]


def _list_pass_inputs(stages: Sequence[Stage]) -> list[Source]:
    """Return the distinct sources that one pass of all `stages` reads."""
    return list(dict.fromkeys([stages[0].inputs[0], *(source for stage in stages for source in stage.inputs[1:])]))


def _compose_geometries(stages: Sequence[Stage]) -> ChainGeometry:
    item_sizes = [stage.inputs[0].volume.dtype.itemsize for stage in stages[1:]]
    return ChainGeometry([stage.grid.geometry for stage in stages], item_sizes)


def _is_pointwise(stage: Stage) -> bool:
    geometry = stage.grid.geometry
    return geometry.is_axis_aligned and all(windows.is_identity for windows in geometry.windows)


class _PassPlanner:
    """Plans `stages` in order. `copies` are sources that stay open, and perhaps in memory, during every pass."""

    def __init__(
        self, stages: Sequence[Stage], budget: ResourceBudget, tile: Mapping[int, int], copies: Sequence[Source]
    ) -> None:
        self._stages = stages
        self._budget = budget
        self._tile = tile
        self._copies = copies
        self._read_counts = Counter(source for stage in stages for source in stage.inputs)
        self._single_stage_executions: dict[int, Execution] = {}

    def plan_passes(self) -> list[Execution]:
        """Return the passes. Each takes as many of the remaining stages as it can."""
        passes = []
        start = 0
        while start < len(self._stages):
            stop = start + 1
            while self._can_extend_pass(start, stop):
                stop += 1
            execution = None
            while stop > start + 1 and not (execution := self._plan_shared_pass(self._stages[start:stop])):
                stop -= 1
            passes += (execution or self._plan_single_stage(start)).passes
            start = stop
        return passes

    def _can_extend_pass(self, start: int, stop: int) -> bool:
        """Return whether the stage at `stop` can join the pass of those from `start`."""
        if stop == len(self._stages):
            return False
        previous, stage = self._stages[stop - 1 : stop + 1]
        sink, *other_sinks = previous.grid.sinks
        is_direct = isinstance(sink, IntermediateSink) and sink.target is stage.inputs[0] and not other_sinks
        if not is_direct or self._read_counts[stage.inputs[0]] > 1 or not stage.grid.geometry.is_axis_aligned:
            return False
        earlier_stages = self._stages[start:stop]
        first_input = earlier_stages[0].inputs[0]
        if first_input in stage.inputs[1:] and not _compose_geometries(earlier_stages).reads_each_output_voxel:
            return False
        return not self._may_have_partial_windows(stop - 1)

    def _may_have_partial_windows(self, position: int) -> bool:
        """Return whether the stage at `position` has windows so large that they are best read in several steps."""
        stage = self._stages[position]
        if not stage.partial_state_bytes or _is_pointwise(stage):
            return False
        return self._plan_single_stage(position).plan.traversal.has_partial_windows(0)

    def _plan_within_budget(self, stages: Sequence[Stage], plan: Callable[[ResourceBudget], Execution]) -> Execution:
        """Call `plan` with the budget for one pass of `stages`, and account for the copies that it does not count.

        A volume in memory replaces a scratch file, so it counts against the hard limit only.
        """
        first_input = stages[0].inputs[0]
        copy_bytes = sum(copy.resident_bytes for copy in self._copies if copy is not first_input)
        volume_bytes = sum(sink.resident_bytes for sink in stages[-1].grid.sinks if isinstance(sink, IntermediateSink))
        if first_input.is_in_memory:
            volume_bytes += first_input.resident_bytes
        budget = self._budget.reserve_bytes(copy_bytes)
        target_bytes = min(self._budget.target_buffer_bytes + volume_bytes, budget.max_buffer_bytes)
        *earlier_passes, last_pass = (
            execution._replace(plan=execution.plan.add_buffer("shared inputs", copy_bytes))
            for execution in plan(budget._replace(target_buffer_bytes=target_bytes)).passes
        )
        return last_pass._replace(earlier_passes=earlier_passes)

    def _plan_single_stage(self, position: int) -> Execution:
        if position not in self._single_stage_executions:
            stage = self._stages[position]
            with add_step_context(stage.name):
                execution = self._plan_within_budget([stage], lambda budget: stage.plan_alone(budget, self._tile))
            self._single_stage_executions[position] = execution._replace(step_name=stage.name)
        return self._single_stage_executions[position]

    def _plan_shared_pass(self, stages: Sequence[Stage]) -> Execution | None:
        """Return one pass for all `stages`, or None if it would not fit or would be slower than separate passes."""
        with suppress(InsufficientMemoryError):
            execution = self._plan_within_budget(stages, lambda budget: _build_shared_pass(stages, budget, self._tile))
            if self._tile or is_plan_efficient(execution.plan, self._budget):
                return execution
        return None


def _build_shared_pass(stages: Sequence[Stage], budget: ResourceBudget, tile: Mapping[int, int]) -> Execution:
    """Plan one pass in which each step runs all `stages`."""
    inputs = _list_pass_inputs(stages)
    geometry = _compose_geometries(stages)
    last_stage = stages[-1]
    can_split_windows = all(map(_is_pointwise, stages[:-1]))

    def create_operation(request: OperationRequest) -> Operation:
        shapes = geometry.list_max_shapes(request.bounds.output_shape)
        if request.has_partial_windows:
            shapes[:-1] = [request.bounds.input_shape] * len(stages)
        links = []
        for stage, (input_shape, output_shape) in zip(stages, pairwise(shapes), strict=True):
            bounds = CallBounds(stage.grid.geometry, request.bounds.order, output_shape, input_shape)
            has_partial_windows = request.has_partial_windows and stage is last_stage
            operation = stage.grid.create_operation(
                request._replace(bounds=bounds, has_partial_windows=has_partial_windows)
            )
            links.append(ChainLink(operation, bounds, list(map(inputs.index, stage.inputs[1:])), stage.name))
        rank = len(geometry.input_shape)  # a label map may have a further axis, for its layers
        item_sizes = [
            (source.volume.dtype.itemsize + source.read_bytes_per_voxel) * prod(source.volume.shape[rank:])
            for source in inputs
        ]
        return ChainOperation(links, geometry, request.has_partial_windows, item_sizes)

    execution = build_execution(
        inputs,
        [OutputGridSpec(geometry, last_stage.grid.sinks, create_operation)],
        budget,
        tile=tile,
        partial_state_bytes=last_stage.partial_state_bytes if can_split_windows else 0,
    )
    return execution._replace(first_on_demand_input=0 if geometry.reads_on_demand else 1)
