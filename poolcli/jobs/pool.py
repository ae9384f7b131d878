"""The step that pools, resamples, smooths or copies a volume: its geometry, reduction and plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from poolcli.engine import scratch
from poolcli.engine.execution import Execution
from poolcli.engine.planning import builder
from poolcli.engine.planning.builder import PoolingTask, Stage
from poolcli.engine.planning.resources import ResourceBudget
from poolcli.engine.planning.search import is_plan_efficient
from poolcli.engine.runner import DistinctLabelCollector
from poolcli.engine.scratch import iter_value_blocks
from poolcli.errors import Option, PoolError
from poolcli.formats.adapters import (
    ExpandingSink,
    PaddedSource,
    crop_source,
)
from poolcli.formats.base import Sink, Source
from poolcli.formats.locations import Location
from poolcli.jobs.base import OpenTransforms, TransformReference
from poolcli.jobs.records import OptionRecord, record_transforms, record_value_options, record_window_options
from poolcli.jobs.reducer_inputs import ReducerInputAdapter
from poolcli.jobs.runner import JobRunner
from poolcli.jobs.steps import InputOpener, StepContext, get_open_source
from poolcli.model.axis_options import squeeze_axes
from poolcli.model.boxes import AxisMapping, collapse_broadcast_axes, make_full_box
from poolcli.model.geometry import unravel_indices
from poolcli.model.resolution import ResolvedGrid, resolve_geometry
from poolcli.model.values import (
    find_background,
    make_index_metadata,
    make_pooled_metadata,
    make_reduction_spec,
)
from poolcli.model.volume import VolumeMetadata
from poolcli.model.windows import ceil_div
from poolcli.operations.base import InsufficientMemoryError
from poolcli.operations.separable import INDEX_TYPE
from poolcli.options.parsing import Label, contains_zero
from poolcli.options.records import INPUT_AXIS, ValueOptions, WindowOptions, validate_keeps_labels
from poolcli.options.reducers import REDUCERS
from poolcli.storage.transaction import Transaction

_NO_TRANSFORMS = OpenTransforms()


def _resolve_grid(
    volume: VolumeMetadata,
    reference: Source | None,
    window_options: WindowOptions,
    value_options: ValueOptions,
    transforms: OpenTransforms,
) -> ResolvedGrid:
    """Return the geometry of a job on `volume`. The arguments are those of `PoolingSetup`."""
    reference_path = str(reference.location) if reference else ""
    if window_options.interpolation:
        from poolcli.model.resampling import resolve_resampling

        reference_volume = reference.volume if reference else None
        return resolve_resampling(
            volume,
            window_options,
            reference_volume,
            reference_path,
            transforms.transforms,
            has_fill=value_options.fill is not None,
        )
    if not reference:
        rank = len(volume.shape)
        stored_axes = range(1 if window_options.axes == (INPUT_AXIS,) else 0, rank)
        return ResolvedGrid(resolve_geometry(volume, window_options), AxisMapping(tuple(stored_axes), rank))
    if transforms.field_sources:
        raise PoolError(
            t"{value_options.reducer} takes only an affine {Option('transform')}, not a displacement field; "
            t"use resample, with {Option('interpolation', 'area')} for a mean or label for a mode"
        )
    from poolcli.model.reference_grid import compute_grid_transform, resolve_reference_grid

    transform = compute_grid_transform(volume, reference.volume, reference_path, transforms.transforms)
    conserves_total = REDUCERS[value_options.reducer].conserves_sum or value_options.divisor is not None
    return ResolvedGrid(*resolve_reference_grid(volume, transform, conserves_total), reference.volume)


class PoolingSetup:
    """The window geometry, reduction and output volume of one pooling step, from which it plans the execution.

    It is a `StepSetup`. The engine works along the input's axes, while `output_volume` has the axes as they are stored.

    Args:
        source: The main input.
        mask: The mask, already aligned with `source`.
        reference: The input of --like, which gives the output grid.
        window_options: Which voxels each output takes.
        value_options: How they become one value.
        is_same_format: Whether the output has the input's format, and so may keep its scaling.
        transforms: Those of --transform, from the reference's world coordinates to the input's.
        reports_lost_labels: Whether the execution collects the distinct labels, for `find_lost_labels`.
    """

    def __init__(
        self,
        source: Source,
        mask: Source | None,
        reference: Source | None,
        window_options: WindowOptions,
        value_options: ValueOptions,
        is_same_format: bool = False,
        transforms: OpenTransforms = _NO_TRANSFORMS,
        reports_lost_labels: bool = False,
    ) -> None:
        input_volume = source.volume
        self._source = source
        self._mask = mask
        self._window_options = window_options
        self._value_options = value_options
        self.transforms = transforms
        self.reports_lost_labels = reports_lost_labels
        self._is_across = window_options.axes == (INPUT_AXIS,)
        grid = _resolve_grid(input_volume, reference, window_options, value_options, transforms)
        if grid.is_inside_input:
            value_options = value_options._replace(pads_with_zero=False)
        self.geometry = grid.geometry
        self.axis_mapping = grid.orientation
        output_reduction = make_reduction_spec(input_volume, self.geometry, value_options, is_same_format)
        self.output_volume = make_pooled_metadata(input_volume, self.geometry, output_reduction)
        self.pooled_axes = () if self._is_across else self.geometry.pooled_axes  # of `output_volume`
        if grid.reference:
            from poolcli.model.reference_grid import apply_reference_grid

            self.output_volume = apply_reference_grid(grid.reference, self.output_volume, self.axis_mapping)
        elif self._is_across:
            self.output_volume = squeeze_axes(self.output_volume, [0])

        may_exceed_input = bool(reference or window_options.shape)
        background = None
        if may_exceed_input and not window_options.interpolation:
            background = find_background(input_volume, value_options)
        self._padded_geometry = self.geometry
        self._covered_box = grid.inside_box
        if background is not None and self.geometry.is_axis_aligned:
            source = self._pad_with_background(source, background, value_options)
        self._adapter = ReducerInputAdapter.from_source(source, value_options, self._padded_geometry)
        self.reduction = self._adapter.make_reduction(self._padded_geometry, is_same_format)
        if background is not None and not self.geometry.is_axis_aligned:
            self.reduction = self.reduction._replace(background=self._adapter.convert_background(background))
        # Whether the job's own pass reads every voxel of the input, and no other.
        self.reads_whole_input = self._spans_input() if may_exceed_input or window_options.interpolation else True

    def _pad_with_background(self, source: Source, background: float, options: ValueOptions) -> Source:
        """Extend a label map so that each window that overlaps it lies inside it, and adapt the engine's geometry."""
        windows = self.geometry.windows
        pad_widths = [axis_windows.find_overhang() for axis_windows in windows]
        if not any(map(any, pad_widths)):
            return source
        if source.chunks and not source.is_sequential:  # so that a sparse store's list of chunks stays valid
            pad_widths = [
                (ceil_div(before, chunk_length) * chunk_length, after)
                for (before, after), chunk_length in zip(pad_widths, source.chunks, strict=True)
            ]
        padded_windows = tuple(
            axis_windows.pad_axis(*pad_width) for axis_windows, pad_width in zip(windows, pad_widths, strict=True)
        )
        self._padded_geometry = self.geometry.replace_windows(padded_windows)
        covered_box = tuple(axis_windows.find_covered_outputs() for axis_windows in windows)
        if covered_box != make_full_box(self.geometry.output_shape) and options.fill != int(
            contains_zero(options.labels)
        ):
            self._covered_box = covered_box  # the padding must not replace the user's --fill
        return PaddedSource(source, pad_widths, background)

    def _spans_input(self) -> bool:
        """Return whether the windows cover all of the input and none of any padding."""
        geometry = self.geometry
        is_unpadded = self._padded_geometry is geometry and geometry.is_axis_aligned
        return is_unpadded and geometry.get_input_box(make_full_box(geometry.output_shape)) == make_full_box(
            geometry.input_shape
        )

    @property
    def tiled_axes(self) -> Sequence[int]:
        """The input axes that a positional --tile list refers to."""
        return self._adapter.source.volume.spatial_axes if self._is_across else self.geometry.pooled_axes

    @property
    def uncovered_counts(self) -> dict[int, int]:
        """For each of `pooled_axes`, the trailing slices that no window covers."""
        has_kernel = bool(self._window_options.kernel)
        return {axis: self.geometry.windows[axis].uncovered_count if has_kernel else 0 for axis in self.pooled_axes}

    @property
    def selects_values(self) -> bool:
        """Whether each output is a value of the input, or the fill value."""
        return self.reduction.reducer.result_kind == "selected"

    @property
    def index_record(self) -> OptionRecord:
        """The step's options, as its index map stores them."""
        window_record = record_window_options(self._window_options)
        return window_record | record_value_options(self._value_options) | record_transforms(self.transforms.kinds)

    @property
    def record(self) -> OptionRecord:
        """The step's options, as its output stores them."""
        record = self.index_record | {"reducer": _get_command(self._window_options, self._value_options)}
        record.pop("index_format", None)
        return record

    def describe_index_map(self, prefers_int32: bool = False) -> VolumeMetadata:
        """Return the metadata of the index map. With `prefers_int32`, it has that type if every index fits."""
        return make_index_metadata(
            self.output_volume, self.geometry, self.reduction.index_format or "flat", prefers_int32
        )

    def list_stages(self, runner: JobRunner, sinks: Sequence[Sink]) -> list[Stage]:
        """Return the step's only stage. `sinks` are for `output_volume` and, if requested, the index map."""
        transaction = runner.transaction
        value_sink, *index_sinks = sinks
        engine_sinks = [self._adapter.adapt_sink(value_sink)]
        engine_sinks += [self._adapt_index_sink(sink, transaction) for sink in index_sinks]
        engine_sinks = [scratch.wrap_axis_mapping_sink(sink, self.axis_mapping, transaction) for sink in engine_sinks]
        task = self.make_task()._replace(sinks=engine_sinks)
        stored_chunks = runner.prepare_inputs(task.inputs)
        if task.geometry.is_separable and not task.covered_box:
            task = task._replace(stored_chunks=stored_chunks)
        plan_passes = partial(_plan_one_or_two_passes, task, transaction)
        return [Stage(task.inputs, task.make_grid_spec(), task.partial_state_bytes, plan_passes)]

    def make_task(self) -> PoolingTask:
        """Return what the step reads and computes, without sinks. Its outputs are in the view of `axis_mapping`."""
        inputs = [self._adapter.source, self._mask] if self._mask else [self._adapter.source]
        geometry = self._adapter.adapt_geometry(self._padded_geometry)
        if not geometry.is_axis_aligned:  # so that a scratch copy holds no more than the grid needs
            geometry, input_box = geometry.crop_input()
            inputs = [crop_source(source, collapse_broadcast_axes(input_box, source.volume.shape)) for source in inputs]
        return PoolingTask(
            inputs=[*inputs, *self.transforms.field_sources],
            sinks=(),
            geometry=geometry,
            reduction=self.reduction,
            stored_chunks=None,
            counts_output_labels=self.reports_lost_labels,
            counts_input_labels=self.reports_lost_labels and self.reads_whole_input,
            covered_box=self._covered_box,
        )

    def find_lost_labels(self, execution: Execution, collector: DistinctLabelCollector) -> list[int | float]:
        """List the input's labels that the output lacks, from those that `execution` gave to `collector`."""
        from poolcli.jobs.lost_labels import find_lost_labels

        unread_source = None
        if not self.reads_whole_input:
            unread_source = ReducerInputAdapter.from_source(self._source, self._value_options, self.geometry).source
        return find_lost_labels(execution, self.reduction, unread_source, collector)

    def find_absent_labels(self) -> list[Label]:
        """List those of --labels that the windows' part of the input lacks. It is read until all have been found."""
        if not self._value_options.labels:
            return []
        from poolcli.model.labels import AbsentLabelFinder
        from poolcli.operations.sorting import find_distinct_values

        source = self._source
        if not (self.reads_whole_input or source.list_stored_chunks()):  # a crop would not skip missing chunks
            source = crop_source(source, self.geometry.get_input_box(make_full_box(self.geometry.output_shape)))
        finder = AbsentLabelFinder(self._value_options.labels, source.volume)
        for stored_values in iter_value_blocks(source):
            finder.add_values(find_distinct_values([stored_values]))
            if finder.has_all_labels:
                break
        return finder.list_absent_labels()

    def _adapt_index_sink(self, sink: Sink, transaction: Transaction) -> Sink:
        """Return a sink that takes the kernels' flat indices, and writes them to `sink` in the requested format."""
        if self.reduction.index_format != "coords":
            return sink
        coordinate_axis = len(self.output_volume.shape)
        if sink.is_sequential and sink.order[-1] != coordinate_axis:
            sink = scratch.ReorderingSink(sink, transaction)
        convert_indices = partial(unravel_indices, geometry=self.geometry, dtype=sink.volume.dtype)
        return ExpandingSink(sink, replace(self.output_volume, dtype=INDEX_TYPE), convert_indices)


def _plan_one_or_two_passes(
    task: PoolingTask,
    transaction: Transaction,
    inputs: Sequence[Source],
    budget: ResourceBudget,
    tile: Mapping[int, int],
) -> Execution:
    """Plan `task` on `inputs` in one pass, or in two if one is inefficient or does not fit in memory."""
    task = task._replace(inputs=inputs, tile=tile)

    def plan_two_passes(single_pass: Execution | None) -> Execution | None:
        from poolcli.engine.planning import two_passes

        return two_passes.plan_two_passes(task, single_pass, transaction, budget)

    try:
        single_pass = builder.plan_single_pass(task, budget)
    except InsufficientMemoryError:
        if two_pass_execution := plan_two_passes(None):
            return two_pass_execution
        raise
    if is_plan_efficient(single_pass.plan, budget):
        return single_pass
    return plan_two_passes(single_pass) or single_pass


def _get_command(window: WindowOptions, values: ValueOptions) -> str:
    """Return the name of the command that has these options."""
    if window == WindowOptions():
        return "convert"
    if window.sigma:
        return "smooth"
    return "resample" if window.interpolation else values.reducer


class PoolStep(NamedTuple):
    """A `StepRequest` that pools its input, or copies it if `window` has only defaults."""

    window: WindowOptions
    values: ValueOptions
    mask: Location | Source | None = None
    like: Location | Source | None = None
    transforms: Sequence[TransformReference] = ()
    lost_labels: bool = False

    @property
    def command(self) -> str:
        """The name of the step's command."""
        return _get_command(self.window, self.values)

    @property
    def accepts_uneven_slices(self) -> bool:
        """Whether the step places each slice at its true position."""
        return self.window.interpolation is not None

    @property
    def other_inputs(self) -> Sequence[Location | Source]:
        """The mask and the reference grid, where given."""
        return [entry for entry in (self.mask, self.like) if entry]

    def open_inputs(self, open_input: InputOpener) -> Self:
        """Return the step with its mask and its reference grid open."""
        mask = open_input(self.mask) if self.mask else None
        return self._replace(mask=mask, like=open_input(self.like) if self.like else None)

    def resolve_setup(self, context: StepContext) -> PoolingSetup:
        """Resolve the options. A default output type that the format lacks is replaced by the nearest that it has.

        Values that do not fit the replacement are then an error.
        """
        source = context.main_input.source
        window, values = self._resolve_method(context)
        if self.command == "convert" and context.is_last and values.fill is None:
            source.preserve_padding()
        mask = get_open_source(self.mask)
        reference = get_open_source(self.like)
        transforms = _NO_TRANSFORMS
        if self.transforms and reference:
            from poolcli.jobs.transforms import open_transforms

            transforms = open_transforms(context.runner, self.transforms, context.stored_volume, reference.volume)
        aligned_mask = context.main_input.align_mask(mask).source if mask else None
        create_setup = partial(
            PoolingSetup,
            source,
            aligned_mask,
            reference,
            window,
            transforms=transforms,
            reports_lost_labels=self.lost_labels,
        )
        setup = create_setup(values, context.output_format is not None and source.format is context.output_format)
        replacement_dtype = None if values.dtype else context.get_replacement_dtype(setup.reduction.output_dtype)
        return create_setup(values._replace(dtype=replacement_dtype)) if replacement_dtype else setup

    def _resolve_method(self, context: StepContext) -> tuple[WindowOptions, ValueOptions]:
        """Return the options, with the interpolation and the reducer of `resample` or `smooth` chosen."""
        if not (self.window.interpolation or self.window.sigma):
            return self.window, self.values
        from poolcli.jobs.methods import resolve_method

        sample_source = context.chain_input if context.has_input_values else None
        window, values = resolve_method(context.main_input.source.volume, sample_source, self.window, self.values)
        if self.lost_labels and window.interpolation:
            validate_keeps_labels(window.interpolation)
        return window, values
