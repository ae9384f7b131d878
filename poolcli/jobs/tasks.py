"""Runs a task: one job that writes volumes, together with its label images and sidecars."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from poolcli.engine.execution import ProgressCallback
from poolcli.errors import add_error_context
from poolcli.formats import registry
from poolcli.formats.base import Sink, Source
from poolcli.formats.locations import Location, Output
from poolcli.jobs import sidecars
from poolcli.jobs.base import Job, JobContext, PreparedJob
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.report import Report
from poolcli.jobs.runner import JobRunner, JobSettings, get_location, ignore_progress
from poolcli.jobs.sidecars import Sidecar
from poolcli.jobs.validation import (
    ResourceAccess,
    is_up_to_date,
    list_snapshot_accesses,
    validate_disk_space,
    validate_output_file,
    validate_sinks,
    validate_storage_options,
)
from poolcli.kernels.cpu.jit.loader import CompilerLimits, KernelRuntime
from poolcli.model.volume import VolumeMetadata
from poolcli.model.world import is_rotated_or_flipped
from poolcli.storage.paths import is_url
from poolcli.storage.transaction import Transaction


class Task(NamedTuple):
    """A job and its main input: a file or an open array; with --stack or --across, several."""

    sources: Sequence[Location | Source]
    job: Job

    @property
    def locations(self) -> list[Location]:
        """The location of each of `sources`."""
        return list(map(get_location, self.sources))

    @property
    def location(self) -> Location:
        """The location that names the task in messages."""
        return get_location(self.sources[0])

    def make_failure_report(self, message: str) -> Report:
        """Return the report of this task after it failed with `message`."""
        output = str(self.job.output_locations[0])
        return Report(input=str(self.location), output=output, status="failed", error=message)

    def iter_write_accesses(
        self, outputs: Sequence[Output], settings: JobSettings, job_index: int = 0
    ) -> Iterator[ResourceAccess]:
        """Yield what writing `outputs` would replace or remove; with --sidecars, also the accesses to sidecars."""
        for output in outputs:
            for resource in registry.list_output_resources(output, settings.storage.may_overwrite):
                yield ResourceAccess(resource, job_index, str(self.location), output_name=str(output.location))
        if settings.sidecars:
            yield from sidecars.iter_sidecar_accesses(job_index, self.locations, outputs[0].location)


class _Subjob(NamedTuple):
    """A prepared job of a task: the main one, or that of a label image."""

    context: JobContext
    prepared: PreparedJob


def run_task(
    task: Task,
    settings: JobSettings,
    job_count: int = 1,
    progress: ProgressCallback = ignore_progress,
    transaction: Transaction | None = None,
) -> Report:
    """Run `task` with its share of the memory and threads among `job_count` concurrent jobs.

    If `transaction` is given, the outputs appear when the caller commits it.
    """
    start_time = time.perf_counter()
    output_locations = task.job.output_locations
    validate_storage_options(output_locations, settings.storage)
    with add_error_context(str(task.location)), ExitStack() as exit_stack:
        runner = JobRunner(
            settings,
            exit_stack,
            output_locations[0].path,
            locations=[*task.locations, *output_locations],
            job_count=job_count,
            transaction=transaction,
        )
        context = _open_main_context(task, settings, runner)
        planning_limits = CompilerLimits(runner.budget.compiler_count, allows_background=False)
        with KernelRuntime(planning_limits, settings.on_compiler_wait).activate():
            prepared = task.job.prepare(context)
            label_subjobs = [_prepare_label_image(task, context, name) for name in context.label_image_names]
            subjobs = [_Subjob(context, prepared), *label_subjobs]
            report = _build_report(task, context, prepared)
            output_sidecars = _make_output_sidecars(task, context)
            if settings.storage.skips_up_to_date and _is_task_up_to_date(subjobs, output_sidecars):
                return replace(report, status="skipped")
            disk_bytes = _validate_outputs(task, subjobs, output_sidecars)
            if settings.dry_run:
                return replace(report, plan=runner.describe_plan(prepared.execution, disk_bytes))
        outcome = runner.run_execution(prepared.execution, progress)
        lost_labels = prepared.find_lost_labels(outcome.label_collector) if prepared.find_lost_labels else None
        absent_labels = prepared.find_absent_labels() if prepared.find_absent_labels else None
        for subjob in label_subjobs:
            runner.run_execution(subjob.prepared.execution)
        for sidecar in output_sidecars:
            sidecar.write(runner.transaction)
        context.transforms.verify_unchanged()
        runner.commit()
    return replace(
        report,
        lost_labels=lost_labels,
        absent_labels=absent_labels or None,
        resumed=outcome.resumed_fraction if settings.storage.resume else None,
        seconds=round(time.perf_counter() - start_time, 3),
    )


def _open_context(
    task: Task, job: Job, main_input: MainInput, stored_volume: VolumeMetadata, settings: JobSettings, runner: JobRunner
) -> JobContext:
    """Open the other inputs of `job`, which belongs to `task`, and validate its outputs against all inputs.

    `stored_volume` is the task's input as stored, which transforms refer to even if `job` is for a label image.
    """
    inputs = [main_input.source, *map(runner.open_input, job.other_inputs)]
    outputs = job.list_outputs(main_input.source)
    runner.validate_accesses(inputs, task.iter_write_accesses(outputs, settings))
    runner.snapshot_inputs(inputs)  # preparing reads a mask, and hashes the snapshots
    main_output = outputs[0]
    is_ome = main_output.is_ome_image or (main_output.format.is_ome and bool(settings.storage.ngff))
    copies_label_images = job.supports_label_images and is_ome and not main_output.location.dataset
    label_image_names = tuple(main_input.source.list_label_images()) if copies_label_images else ()
    return JobContext(runner, settings, main_input, inputs, outputs, label_image_names, stored_volume)


def _open_main_context(task: Task, settings: JobSettings, runner: JobRunner) -> JobContext:
    """Open the inputs of the main job of `task`. An input that becomes a label image is aligned with its image."""
    main_input = runner.open_main_input(task.sources, task.job.accepts_uneven_slices)
    output_location = task.job.output_locations[0]
    if Output(output_location).adds_to_image:
        from poolcli.jobs.label_images import align_with_image

        main_input = align_with_image(main_input, registry.read_parent_image(output_location))
    return _open_context(task, task.job, main_input, main_input.original_volume, settings, runner)


def _prepare_label_image(task: Task, image_context: JobContext, name: str) -> _Subjob:
    """Prepare the job that processes the label image `name` as the main job processes its image."""
    from poolcli.jobs import label_images

    runner = image_context.runner
    source = runner.open_input(image_context.source.list_label_images()[name])
    with add_error_context(str(source.location)):
        options = label_images.map_input_options(image_context.main_input, image_context.settings.inputs, source.volume)
        main_input = MainInput.from_source(source, options)
        if mapping := label_images.map_orientation(image_context.main_input, main_input.source.volume):
            main_input = runner.orient_input(main_input, mapping)
        labels = main_input.source.volume
        level_count = len(image_context.outputs)
        job = label_images.make_label_job(task.job, image_context.source.volume, name, labels, level_count)
        settings = label_images.map_settings(image_context.settings, options, labels)
        context = _open_context(task, job, main_input, image_context.main_input.original_volume, settings, runner)
        return _Subjob(context, job.prepare(context))


def _make_output_sidecars(task: Task, context: JobContext) -> list[Sidecar]:
    """Return the sidecars that --sidecars writes, if it is set."""
    if not context.settings.sidecars:
        return []
    output_location = context.outputs[0].location
    change = sidecars.describe_change(context.main_input, context.sinks[0].volume, context.transforms.reorientation)
    return sidecars.make_sidecars(task.locations, output_location, change)


def _is_task_up_to_date(subjobs: Sequence[_Subjob], output_sidecars: Sequence[Sidecar]) -> bool:
    volumes_are_current = all(is_up_to_date(context.sinks, context.list_snapshots()) for context, _ in subjobs)
    return volumes_are_current and all(sidecar.is_current() for sidecar in output_sidecars)


def _validate_outputs(task: Task, subjobs: Sequence[_Subjob], output_sidecars: Sequence[Sidecar]) -> int:
    """Raise PoolError unless every output may be written and fits on disk. Return the disk space needed, in bytes."""
    main_context = subjobs[0].context
    transaction = main_context.runner.transaction
    for context, _ in subjobs:
        _validate_transform_accesses(task, context)
    for sidecar in output_sidecars:
        validate_output_file(sidecar.path, transaction.force)
    for context, _ in subjobs:
        validate_sinks(context.sinks, transaction.force)
    if transaction.force:
        _validate_existing_sidecars(task, main_context)
    return sum(validate_disk_space(prepared.execution, context.sinks, transaction) for context, prepared in subjobs)


def _validate_transform_accesses(task: Task, context: JobContext) -> None:
    """Raise PoolError if an output of `context` overlaps a transform file that its job has read."""
    if context.transforms.files:
        accesses = list(task.iter_write_accesses(context.outputs, context.settings))
        for reference, snapshot in context.transforms.files:
            accesses += list_snapshot_accesses(reference.location, snapshot)
        context.runner.validate_accesses([], accesses)


def _validate_existing_sidecars(task: Task, context: JobContext) -> None:
    """Validate the sidecars next to each output that is replaced, except those that --sidecars writes."""
    sinks_by_path: dict[str, Sink] = {}
    for sink in context.sinks:
        sinks_by_path.setdefault(sink.location.path, sink)  # level 0 represents a pyramid's file
    first_index = 1 if context.settings.sidecars else 0
    for sink in list(sinks_by_path.values())[first_index:]:
        if not is_url(sink.location.path) and sink.has_existing_output():
            change = sidecars.describe_change(context.main_input, sink.volume, context.transforms.reorientation)
            sidecars.validate_existing_sidecars(task.locations, sink.location, change)


def _list_uncopied_files(task: Task, context: JobContext) -> list[str]:
    """List the input's sidecars and label images that the output will not have."""
    sidecar_paths = [] if context.settings.sidecars else sidecars.list_local_sidecars(task.locations)
    label_names = [name for name in context.source.list_label_images() if name not in context.label_image_names]
    return sidecar_paths + [f"labels/{name}" for name in label_names]


def _get_reported_spacing(sink: Sink, axis: int) -> float | None:
    """Return the absolute spacing of an output `axis`, or None if it is non-spatial and reduced to length 1."""
    volume = sink.volume
    if volume.shape[axis] == 1 and axis not in volume.spatial_axes:
        return None
    spacing = volume.axes[axis].spacing
    return spacing and abs(spacing)


def _build_report(task: Task, context: JobContext, prepared: PreparedJob) -> Report:
    """Return the fields of the report that are known before the job runs. A pyramid reports its last level."""
    output_locations = task.job.output_locations
    sink = context.sinks[-1 if prepared.is_pyramid else 0]
    volume = sink.volume
    uncovered_counts = prepared.uncovered_counts
    pooled_axes = [axis for axis in sink.axes if axis is not None and axis in uncovered_counts]  # in stored order
    pooled_axes += [axis for axis in uncovered_counts if axis not in pooled_axes]
    return Report(
        input=str(task.location),
        inputs=list(map(str, task.locations)) if context.settings.inputs.stacks_inputs else None,
        output=str(output_locations[0]),
        dataset=None if prepared.is_pyramid else sink.location.dataset,
        indices=str(output_locations[1]) if len(output_locations) > 1 else None,
        commands=list(prepared.commands) or None,
        input_shape=prepared.input_shape,
        shape=sink.shape,
        dtype=volume.dtype.name,
        axes=[volume.format_axis(axis) for axis in pooled_axes],
        window=[prepared.window_lengths[axis] for axis in pooled_axes] if prepared.window_lengths else None,
        spacing=[_get_reported_spacing(sink, axis) for axis in pooled_axes],
        units=[volume.axes[axis].unit for axis in pooled_axes],
        uncovered=[uncovered_counts[axis] for axis in pooled_axes],
        levels=[level_sink.shape for level_sink in context.sinks] if prepared.is_pyramid else None,
        left_behind=_list_uncopied_files(task, context) or None,
        replaced_spacing=dict(context.main_input.replaced_spacings) or None,
        lost_orientation=(context.outputs[0].format.drops_orientation and is_rotated_or_flipped(volume)) or None,
    )
