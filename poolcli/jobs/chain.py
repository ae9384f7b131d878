"""A chain of steps, each applied to the result of the one before. A single command is a chain of one step."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from poolcli.engine.execution import Execution
from poolcli.engine.intermediates import IntermediateVolume
from poolcli.engine.planning import shapes
from poolcli.engine.planning.builder import Stage
from poolcli.engine.planning.resources import ReadProfile, get_planner_config
from poolcli.engine.scratch import RandomAccessSource, ScratchCopier
from poolcli.errors import Option, PoolError, add_step_context
from poolcli.formats.base import Sink, Source
from poolcli.formats.catalog import Format
from poolcli.formats.locations import Location, Output
from poolcli.jobs.base import ChunkLayout, JobContext, OpenTransforms, PreparedJob, TransformReference, make_output
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.pool import PoolingSetup
from poolcli.jobs.records import OptionRecord
from poolcli.jobs.runner import JobRunner
from poolcli.jobs.steps import StepContext, StepRequest, StepSetup
from poolcli.model.axis_options import map_values_to_axes
from poolcli.model.boxes import Shape
from poolcli.model.volume import VolumeMetadata
from poolcli.options.records import InputOptions
from poolcli.options.steps import format_step_name

_BUFFER_FRACTION_PER_VOLUME = 1 / 8  # the most that one intermediate volume takes of the memory for buffers


class Chain:
    """The resolved steps of one job. No voxel of the main input is read, except to recognize a label map.

    Args:
        runner: The job's runner.
        main_input: The input of the first step.
        steps: The steps, with their inputs open.
        output_format: The format of the output, or None for an array or a table.
        stored_volume: The main input as stored, which transforms refer to. By default, its `original_volume`.
        has_final_stage: Whether the caller appends a stage of its own, which reads `create_result_input`.
    """

    def __init__(
        self,
        runner: JobRunner,
        main_input: MainInput,
        steps: Sequence[StepRequest],
        output_format: Format | None = None,
        stored_volume: VolumeMetadata | None = None,
        has_final_stage: bool = False,
    ) -> None:
        self._runner = runner
        self._main_input = main_input
        self._output_format = output_format
        self._is_single_step = len(steps) + has_final_stage == 1
        self._step_names = [self.format_step_name(index, step.command) for index, step in enumerate(steps)]
        self._stages: list[Stage] = []  # of the steps whose results are intermediate volumes
        self.setups: list[StepSetup] = []
        self.step_sources: list[Source] = []  # the main input of each step
        for index, step in enumerate(steps):
            step_input = self.create_result_input()
            self.step_sources.append(step_input.source)
            context = StepContext(
                runner=runner,
                main_input=step_input,
                stored_volume=step_input.original_volume if index or not stored_volume else stored_volume,
                chain_input=main_input.source,
                has_input_values=all(setup.selects_values for setup in self.setups),
                output_format=output_format,
                is_last=index == len(steps) - 1 and not has_final_stage,
            )
            with add_step_context(self._step_names[index]):
                self.setups.append(step.resolve_setup(context))

    def format_step_name(self, index: int, command: str) -> str:
        """Return the name in errors of the step at `index`. The only step of a job needs none."""
        return "" if self._is_single_step else format_step_name(index, command)

    @property
    def output_volume(self) -> VolumeMetadata:
        """The metadata of the last step's result."""
        return self.setups[-1].output_volume

    @property
    def uncovered_counts(self) -> dict[int, int]:
        """For each axis that any step pools, the most trailing slices that a step leaves uncovered."""
        counts: dict[int, int] = {}
        for setup in self.setups:
            for axis, count in setup.uncovered_counts.items():
                counts[axis] = max(count, counts.get(axis, 0))
        return counts

    @property
    def transforms(self) -> OpenTransforms:
        """The content of --transform, which at most one step has."""
        return next((setup.transforms for setup in self.setups if setup.transforms.files), OpenTransforms())

    @property
    def record(self) -> OptionRecord:
        """The options of every step, as outputs store them."""
        if self._is_single_step:
            return self.setups[0].record
        return {"reducer": "chain", "steps": [setup.record for setup in self.setups]}

    @property
    def _max_in_memory_bytes(self) -> int:
        """The size up to which a volume between two passes is an array instead of a scratch file."""
        budget = self._runner.budget
        if budget.is_on_cluster:
            return 0
        max_bytes = int(budget.max_buffer_bytes * _BUFFER_FRACTION_PER_VOLUME)
        if self._main_input.source.is_in_memory:
            return max_bytes
        return min(max_bytes, get_planner_config().max_in_memory_intermediate_bytes)

    def _list_last_stages(self, sinks: Sequence[Sink]) -> list[Stage]:
        """Return the stages of the last resolved step, which writes `sinks`."""
        step_name = self._step_names[len(self.setups) - 1]
        with add_step_context(step_name):
            return [stage._replace(name=step_name) for stage in self.setups[-1].list_stages(self._runner, sinks)]

    def create_result_input(self) -> MainInput:
        """Return the result of the steps so far as the input of a further one. Call it once for each such step."""
        if not self.setups:
            return self._main_input
        volume = self.output_volume
        result = IntermediateVolume(
            Location(f"the result of step {len(self.setups)}"),
            volume,
            self._runner.transaction,
            self._runner.anchor_path,
            is_in_memory=volume.nbytes <= self._max_in_memory_bytes,
        )
        result.format = self._output_format  # it keeps a scaling as a file of that format would
        self._stages += self._list_last_stages([result.sink])
        return MainInput.from_source(result, InputOptions())._replace(chain_input=self._main_input)

    def choose_default_chunks(self) -> Shape:
        """Return the output's chunk shape without --chunks, which follows how the main input is read."""
        source = self._main_input.source
        read_profile = ReadProfile.from_source(source)
        *earlier_setups, last_setup = self.setups
        geometry = last_setup.geometry
        can_compose = geometry.is_axis_aligned and all(
            setup.geometry.is_axis_aligned and setup.axis_mapping.is_identity for setup in earlier_setups
        )
        spatial_axes = source.volume.spatial_axes
        if earlier_setups and can_compose:
            from poolcli.model.chain import ChainGeometry

            geometry = ChainGeometry([setup.geometry for setup in self.setups])
        elif earlier_setups:
            volume = earlier_setups[-1].output_volume
            read_profile = ReadProfile(volume.shape, volume.storage_order, volume.dtype.itemsize)
            spatial_axes = volume.spatial_axes
        elif not can_compose or len(self.output_volume.shape) < len(source.volume.shape):
            read_profile = read_profile.get_copy_profile()
        chunk_shape = shapes.choose_pooling_chunk_shape(geometry, read_profile, spatial_axes)
        return last_setup.axis_mapping.unmap_values(chunk_shape, 1)

    def resolve_tile(self, axes: Sequence[int]) -> Mapping[int, int]:
        """Return the tile lengths that --tile fixes, by axis. A positional list refers to the main input's `axes`."""
        volume = self._main_input.source.volume
        return map_values_to_axes(Option("tile"), self._runner.tile_option, volume, axes, is_order_known=True)

    def plan_execution(self, sinks: Sequence[Sink]) -> Execution:
        """Plan the job, whose last step writes `sinks`."""
        return self.plan_with_stages(self._list_last_stages(sinks), self.setups[0].tiled_axes)

    def plan_with_stages(self, final_stages: Sequence[Stage], tiled_axes: Sequence[int]) -> Execution:
        """Plan the steps whose results are intermediate volumes, and then `final_stages`."""
        runner = self._runner
        tile = self.resolve_tile(tiled_axes)
        stages = [*self._stages, *final_stages]
        if len(stages) == 1:  # most jobs need not import the planner of several passes
            return stages[0].plan_alone(runner.budget, tile)
        from poolcli.engine.planning.chain import plan_stages

        stream_count = len({source for stage in stages for source in stage.inputs if source.is_sequential})
        copier = ScratchCopier(
            runner.transaction,
            runner.anchor_path,
            thread_count=1,
            is_shared=runner.budget.is_on_cluster,
            concurrent_copy_count=stream_count,
            spare_memory_bytes=self._max_in_memory_bytes,
        )
        make_random_access = partial(RandomAccessSource, copier=copier, exit_stack=runner.create_exit_stack())
        return plan_stages(stages, runner.budget, tile, make_random_access)


class ChainJob(NamedTuple):
    """A `Job` that applies `steps` to its input, and writes the result."""

    steps: Sequence[StepRequest]
    output_locations: Sequence[Location]  # the values, then the index map if requested
    label_image: str | None = None  # its name, if the input is a label image that is pooled along with its image
    outputs_depend_on_volume: bool = False
    supports_label_images: bool = True

    @property
    def accepts_uneven_slices(self) -> bool:
        """Whether the first step places each slice at its true position."""
        return self.steps[0].accepts_uneven_slices

    @property
    def other_inputs(self) -> Sequence[Location | Source]:
        """The masks, reference grids and variables of all steps."""
        return [entry for step in self.steps for entry in step.other_inputs]

    @property
    def transforms(self) -> Sequence[TransformReference]:
        """The values of --transform in all steps."""
        return [reference for step in self.steps for reference in step.transforms]

    def list_outputs(self, source: Source | None) -> list[Output]:
        """List the output for the values, then that for the index map if requested."""
        outputs = [make_output(location, source) for location in self.output_locations]
        return [output._replace(label_image=self.label_image) for output in outputs]

    def prepare(self, context: JobContext) -> PreparedJob:
        """Create the sinks and plan the execution."""
        open_sources = iter(context.inputs[1:])
        steps = [step.open_inputs(lambda entry: next(open_sources)) for step in self.steps]
        chain = Chain(context.runner, context.main_input, steps, context.outputs[0].format, context.stored_volume)
        context.transforms = chain.transforms
        uncovered_counts = chain.uncovered_counts
        volume = chain.output_volume
        chunk_layout = context.resolve_chunk_layout(volume, list(uncovered_counts), chain.choose_default_chunks())
        sinks = [context.create_sink(context.outputs[0], volume, chain.record, chunk_layout)]
        setup = chain.setups[0]
        find_absent_labels = setup.find_absent_labels if isinstance(setup, PoolingSetup) else None
        if len(steps) > 1 or not isinstance(setup, PoolingSetup):
            commands = [step.command for step in steps] if len(steps) > 1 else []
            return PreparedJob(
                chain.plan_execution(sinks),
                context.source.volume.shape,
                uncovered_counts,
                commands=commands,
                find_absent_labels=find_absent_labels,
            )
        if setup.reduction.index_format:
            sinks.append(_create_index_sink(context, setup, chunk_layout))
        execution = chain.plan_execution(sinks)
        return PreparedJob(
            execution,
            context.source.volume.shape,
            uncovered_counts,
            window_lengths={axis: setup.geometry.get_window_length(axis) for axis in setup.pooled_axes},
            find_lost_labels=partial(setup.find_lost_labels, execution) if setup.reports_lost_labels else None,
            find_absent_labels=find_absent_labels,
        )


def _create_index_sink(context: JobContext, setup: PoolingSetup, chunk_layout: ChunkLayout) -> Sink:
    output = context.outputs[1]
    volume = setup.describe_index_map(prefers_int32=output.format.prefers_int32_indices)
    if volume.dtype.name in output.format.dtype_fallbacks:
        raise PoolError(
            t"{output.format.title} has no type for its indices, which need {volume.dtype.name}; "
            t"end {Option('indices')} in .h5 or .nii"
        )
    return context.create_sink(output, volume, setup.index_record, chunk_layout)
