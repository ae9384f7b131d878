"""The job that computes an input's statistics by label."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from poolcli.engine.execution import Execution, ProgressCallback
from poolcli.engine.planning.builder import OutputGridSpec, Stage, build_execution
from poolcli.engine.planning.resources import MIB, ResourceBudget
from poolcli.errors import Option, PoolError, add_step_context
from poolcli.formats.adapters import ConvertedSource
from poolcli.formats.base import Source
from poolcli.formats.locations import Location, ResourcePath
from poolcli.formats.metadata.bids import find_label_table
from poolcli.jobs.chain import Chain
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.label_maps import RegionNames, align_label_map
from poolcli.jobs.region_summaries import PEAK_BUFFER_COUNT, RegionSummaryStore
from poolcli.jobs.runner import JobRunner, JobSettings, get_location, ignore_progress
from poolcli.jobs.stats_table import StatsTable, select_summary_fields, validate_unit
from poolcli.jobs.steps import StepRequest
from poolcli.jobs.validation import ResourceAccess, list_read_accesses, list_snapshot_accesses, make_write_access
from poolcli.model import axis_options
from poolcli.model.boxes import compute_slab_shape
from poolcli.model.geometry import WindowGeometry
from poolcli.model.labels import AbsentLabelFinder, LabelSet
from poolcli.model.values import collect_ignored_values, compute_valid_mask, decode_values, make_phase_error
from poolcli.model.volume import VolumeMetadata
from poolcli.model.windows import AxisWindows
from poolcli.operations.base import InsufficientMemoryError
from poolcli.operations.regions import RegionSummarizer, RegionSummaryOperation, get_label_type
from poolcli.options.records import TableOptions
from poolcli.storage.transaction import find_existing_ancestor, get_default_scratch_anchor

_STORE_BUDGET_FRACTION = 0.5  # of a job's buffers, for the summary store
_STORE_BUFFER_BYTES_RANGE = (MIB, 64 * MIB)
# An array is read without a copy, so steps larger than the planner's amortize the interpreter's overhead.
_ARRAY_STEP_VOXELS = 2**21
_LABELED_ARRAY_STEP_VOXELS = 2**20
_REAL_NODATA_VALUE = float(np.finfo(np.float64).min)  # marks an ignored voxel once scaling has been applied


class StatsTask(NamedTuple):
    """One input of a table of statistics; with --stack, several that are joined."""

    sources: Sequence[Location | Source]
    by: Location | Source | None  # the label map
    mask: Location | Source | None
    output: str | None  # None for standard output, or for a result in Python
    label_names: str | None = None  # the path of a table of label names; by default, a dseg.tsv beside `by`
    steps: Sequence[StepRequest] = ()  # they compute the volume of the table from the input

    @property
    def location(self) -> Location:
        """The location that names the task in messages and rows."""
        return get_location(self.sources[0])


class RegionInputs(NamedTuple):
    """The open inputs that define the regions of a table."""

    labels: Source | None
    mask: Source | None
    label_names: Mapping[int, str] | None = None  # from a separate file
    label_names_path: str | None = None

    @classmethod
    def from_task(cls, task: StatsTask, runner: JobRunner) -> Self:
        """Open the label map and the mask of `task` with `runner`, and read its table of label names."""
        labels = runner.open_input(task.by) if task.by else None
        mask = runner.open_input(task.mask) if task.mask else None
        path = task.label_names
        if path is None and isinstance(task.by, Location):
            path = find_label_table(task.by)
        if path is None:
            return cls(labels, mask)
        from poolcli.formats.metadata.label_names import read_label_names

        label_names = read_label_names(path, is_implicit=task.label_names is None)
        return cls(labels, mask) if label_names is None else cls(labels, mask, label_names, path)

    def list_read_accesses(self) -> list[ResourceAccess]:
        """List the files and datasets that are read, which no output may overlap."""
        accesses = [access for source in (self.labels, self.mask) if source for access in list_read_accesses(source)]
        if path := self.label_names_path:
            accesses.append(ResourceAccess(ResourcePath(path), job_index=0, input_name=str(path)))
        return accesses


class StatsStep(NamedTuple):
    """What the engine reads and computes for one table of statistics, and that table."""

    inputs: list[Source]  # the values, then optionally the label map, then optionally the mask
    grid_spec: OutputGridSpec
    table: StatsTable  # complete once the engine has run


def build_stats_step(
    runner: JobRunner, main_input: MainInput, regions: RegionInputs, options: TableOptions, anchor_path: str
) -> StatsStep:
    """Return the step that summarizes `main_input` by `regions`. It reads no voxel of `main_input`.

    The table's scratch files go next to `anchor_path`, and close along with the inputs of `runner`.
    """
    labels = regions.labels
    mask = regions.mask
    if main_input.source.volume.is_phase and options.averaging_statistics:
        raise make_phase_error(f"the {options.averaging_statistics[0]}")
    aligned_inputs = []
    label_metadata = None
    region_names = RegionNames()
    if labels:
        aligned_labels, region_names = align_label_map(main_input, labels, regions.label_names)
        aligned_inputs.append(aligned_labels)
        label_metadata = aligned_labels.source.volume.drop_format_metadata()
    if mask:
        aligned_inputs.append(main_input.align_mask(mask))
    values, ignored_values = _ensure_positive_slope(main_input.source, options.ignore)
    volume = values.volume
    if aligned_inputs:
        volume = _set_spatial_axes(volume, aligned_inputs[0].spatial_axes)
    validate_unit(options, volume)
    label_selection, absent_label_finder = _resolve_label_list(options, label_metadata)
    spatial_voxel_count = prod(volume.shape[axis] for axis in volume.spatial_axes)
    operation = RegionSummaryOperation(
        summarizer=RegionSummarizer(volume.dtype, select_summary_fields(options, volume), spatial_voxel_count),
        shape=volume.shape,
        order=volume.storage_order,
        spatial_axes=volume.spatial_axes,
        ignored_values=ignored_values,
        label_metadata=label_metadata,
        label_path=str(labels.location) if labels else "",
        is_masked=mask is not None,
        label_selection=label_selection,
    )

    store_bytes = runner.budget.target_buffer_bytes * _STORE_BUDGET_FRACTION
    buffer_bytes = int(np.clip(store_bytes / PEAK_BUFFER_COUNT, *_STORE_BUFFER_BYTES_RANGE))
    scratch_path = runner.transaction.get_scratch_anchor(anchor_path)
    store = RegionSummaryStore(
        Location(scratch_path), volume, operation, buffer_bytes, find_existing_ancestor(scratch_path), options.is_wide
    )
    runner.create_exit_stack().callback(store.discard)
    grid_spec = OutputGridSpec(
        geometry=WindowGeometry(tuple(map(AxisWindows.make_identity, volume.shape)), volume.spatial_axes),
        sinks=[store],
        create_operation=lambda request: operation,
        # One copy of a step's voxels as rows, and one of the values that quantiles need.
        extra_scratch_bytes_per_voxel=2 * store.item_size,
    )
    inputs = [values, *(aligned_input.source for aligned_input in aligned_inputs)]
    table = StatsTable(store, operation, volume, options, buffer_bytes, region_names, absent_label_finder)
    return StatsStep(inputs, grid_spec, table)


def _resolve_label_list(
    options: TableOptions, label_metadata: VolumeMetadata | None
) -> tuple[LabelSet, AbsentLabelFinder] | tuple[None, None]:
    """Return the filter and the finder for `options.labels`, if it lists any, on the decoded labels of a label map."""
    if not (options.labels and label_metadata):
        return None, None
    decoded_metadata = VolumeMetadata.from_shape([1], get_label_type(label_metadata))
    return LabelSet.from_labels(options.labels, decoded_metadata), AbsentLabelFinder(options.labels, decoded_metadata)


class StatsJob:
    """Opens and validates the inputs of `task`, and computes their statistics.

    `job_count` concurrent jobs share the budget. `exit_stack` owns the inputs and the scratch files, so it must stay
    open until `table` has been read.
    """

    def __init__(
        self, task: StatsTask, options: TableOptions, settings: JobSettings, job_count: int, exit_stack: ExitStack
    ) -> None:
        anchor_path = task.output or get_default_scratch_anchor()
        locations = [get_location(entry) for entry in (*task.sources, task.by, task.mask) if entry]
        self._runner = JobRunner(settings, exit_stack, anchor_path, locations=locations, job_count=job_count)
        accepts_uneven_slices = bool(task.steps) and task.steps[0].accepts_uneven_slices
        main_input = self._runner.open_main_input(task.sources, accepts_uneven_slices)
        steps = [step.open_inputs(self._runner.open_input) for step in task.steps]
        regions = RegionInputs.from_task(task, self._runner)
        self._chain = Chain(self._runner, main_input, steps, has_final_stage=True)
        if task.output:
            accesses = [*regions.list_read_accesses(), make_write_access(task.output, task.location)]
            for reference, snapshot in self._chain.transforms.files:
                accesses += list_snapshot_accesses(reference.location, snapshot)
            step_inputs = [entry for step in steps for entry in step.other_inputs if isinstance(entry, Source)]
            self._runner.validate_accesses([main_input.source, *step_inputs], accesses)
        table_input = self._chain.create_result_input()
        self._step_name = self._chain.format_step_name(len(steps), "stats")
        with add_step_context(self._step_name):
            self._step = build_stats_step(self._runner, table_input, regions, options, anchor_path)
        self.table = self._step.table

    def _plan_execution(self) -> Execution:
        inputs, grid_spec, table = self._step
        self._runner.prepare_inputs(inputs)
        setups = self._chain.setups
        tiled_axes = setups[0].tiled_axes if setups else table.volume.spatial_axes
        stage = Stage(inputs, grid_spec, name=self._step_name)
        if not setups and all(source.is_in_memory for source in inputs):
            step_voxels = _LABELED_ARRAY_STEP_VOXELS if table.operation.label_metadata else _ARRAY_STEP_VOXELS
            stage = stage._replace(plan_passes=partial(_plan_array_pass, grid_spec, step_voxels))
        return self._chain.plan_with_stages([stage], tiled_axes)

    def describe_plan(self) -> dict[str, Any]:
        """Plan the job without running it, and return the `plan` field of its report."""
        return self._runner.describe_plan(self._plan_execution())

    def compute_table(self, progress: ProgressCallback = ignore_progress) -> StatsTable:
        """Read every voxel, and return the completed `table`."""
        self._runner.run_execution(self._plan_execution(), progress)
        self._chain.transforms.verify_unchanged()
        return self.table


def _plan_array_pass(
    grid_spec: OutputGridSpec,
    step_voxels: int,
    inputs: Sequence[Source],
    budget: ResourceBudget,
    tile: Mapping[int, int],
) -> Execution:
    """Plan the pass over `inputs` in memory, in slabs of `step_voxels` if no `tile` is given and they fit."""
    volume = inputs[0].volume
    if not tile:
        slab_shape = compute_slab_shape(volume.shape, volume.storage_order, step_voxels)
        with suppress(InsufficientMemoryError):
            return build_execution(inputs, [grid_spec], budget, tile=dict(enumerate(slab_shape)))
    return build_execution(inputs, [grid_spec], budget, tile=tile)


def _ensure_positive_slope(source: Source, ignore: Sequence[float]) -> tuple[Source, Sequence[float]]:
    """Return a source whose stored values sort as the real values of `source` do, and its stored values to ignore."""
    volume = source.volume
    ignored_values = collect_ignored_values(volume, ignore)
    if not volume.scaling or volume.scaling.slope > 0:
        return source, ignored_values
    value_metadata = replace(VolumeMetadata.from_shape([1], volume.dtype), scaling=volume.scaling)
    convert = partial(_scale_or_mark_ignored, value_metadata, ignored_values)
    real_source = ConvertedSource(source, convert, np.dtype(np.float64))
    return real_source, [_REAL_NODATA_VALUE] if ignored_values else []


def _scale_or_mark_ignored(
    volume: VolumeMetadata, ignored_values: Sequence[float], stored_values: np.ndarray
) -> np.ndarray:
    return np.where(
        compute_valid_mask(stored_values, ignored_values), decode_values(stored_values, volume), _REAL_NODATA_VALUE
    )


def _set_spatial_axes(volume: VolumeMetadata, spatial_axes: Sequence[int]) -> VolumeMetadata:
    """Name the leading axes of an unnamed `volume` x, y and z, to match the `spatial_axes` of its labels or mask."""
    if tuple(spatial_axes) == volume.spatial_axes:
        return volume
    if len(spatial_axes) > 3:
        raise PoolError(
            t"has {len(spatial_axes)} axes in common with its label map or mask, but at most 3 can be spatial; "
            t"name the spatial axes with {Option('axis_names')}"
        )
    other_names = [f"axis_{axis}" for axis in range(len(spatial_axes), len(volume.shape))]
    return axis_options.override_axis_names(volume, [*"xyz"[: len(spatial_axes)], *other_names])
