"""The interface of a job that writes volumes, and the context in which it creates its sinks and its plan."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import poolcli
from poolcli.engine.execution import Execution
from poolcli.engine.runner import DistinctLabelCollector
from poolcli.engine.scratch import wrap_transposing_sink
from poolcli.errors import Option, PoolError, UsageError, add_error_context, format_shape
from poolcli.formats import registry
from poolcli.formats.base import Sink, SinkRequest, Source
from poolcli.formats.locations import Location, Output
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.records import OptionRecord, format_record
from poolcli.jobs.runner import JobRunner, JobSettings
from poolcli.model.axis_options import map_values_to_axes
from poolcli.model.boxes import Shape
from poolcli.model.volume import VolumeMetadata
from poolcli.model.windows import ceil_div
from poolcli.options.parsing import Label
from poolcli.options.reducers import REDUCERS
from poolcli.storage.inputs import InputSnapshot

if TYPE_CHECKING:
    from poolcli.model.transforms import Transform
    from poolcli.model.world import Reorientation


class TransformReference(NamedTuple):
    """One value of --transform: a file, and what its prefixes declare."""

    location: Location
    convention: Literal["fsl", "ras"] | None = None  # of a plain text matrix
    is_inverse: bool = False


class TransformFile(NamedTuple):
    """A transform file that a job has read."""

    reference: TransformReference
    snapshot: InputSnapshot


class OpenTransforms(NamedTuple):
    """The content of all values of --transform, from `jobs.transforms.open_transforms`. The default has none."""

    # In the order in which they apply to an output point. Consecutive affines are multiplied into one.
    transforms: Sequence[Transform] = ()
    # The float32 or float64 vectors of each DisplacementField in `transforms`, with the component axis last.
    field_sources: Sequence[Source] = ()
    files: Sequence[TransformFile] = ()
    kinds: Sequence[str] = ()  # "affine" or "field" for each of `transforms`
    reorientation: Reorientation | None = None

    def verify_unchanged(self) -> None:
        """Raise PoolError if a file has changed since it was read."""
        for reference, snapshot in self.files:
            with add_error_context(str(reference.location), "read it"):
                snapshot.verify_unchanged()


class PreparedJob(NamedTuple):
    """A planned job, with the values that its report needs."""

    execution: Execution
    input_shape: Shape
    uncovered_counts: Mapping[int, int]  # by pooled output axis: the trailing slices that no window covers
    window_lengths: Mapping[int, float] | None = None  # by pooled output axis, in input voxels
    is_pyramid: bool = False
    commands: Sequence[str] = ()  # of each step, if the job is a chain of several
    find_lost_labels: Callable[[DistinctLabelCollector], list[int | float]] | None = None  # set with --lost-labels
    find_absent_labels: Callable[[], list[Label]] | None = None  # those of --labels that the input lacks


class Job(Protocol):
    """One operation on one main input, with its options and output locations."""

    @property
    def other_inputs(self) -> Sequence[Location | Source]:
        """The inputs that the job reads besides the main input."""

    @property
    def transforms(self) -> Sequence[TransformReference]:
        """The values of --transform."""

    @property
    def output_locations(self) -> Sequence[Location]:
        """The outputs as the user named them, the main one first."""

    @property
    def outputs_depend_on_volume(self) -> bool:
        """Whether `list_outputs` needs the open input, whatever the formats."""

    @property
    def supports_label_images(self) -> bool:
        """Whether the label images of an OME image can be processed along with it."""

    @property
    def accepts_uneven_slices(self) -> bool:
        """Whether the main input may have a `VolumeMetadata.uneven_slice_axis`, whose positions the job then uses."""

    def list_outputs(self, source: Source | None) -> list[Output]:
        """List every volume that the job writes; without the main input `source`, as far as that is known."""

    def prepare(self, context: JobContext) -> PreparedJob:
        """Create a sink for each of `context.outputs`, in order, and plan the execution."""


def make_output(location: Location, source: Source | None) -> Output:
    """Return the output at `location`. It inherits the dataset name of `source` if both have the same format."""
    inherited_name = source.volume.dataset if source and source.format is location.format else None
    return Output(location, inherited_name=inherited_name)


class ChunkLayout(NamedTuple):
    """The chunk shape and shard shape of an output, in voxels."""

    chunk_shape: Shape
    shard_shape: Shape = ()  # empty without --shards

    def fit_to_shape(self, shape: Shape) -> ChunkLayout:
        """Clip the layout to an array of `shape`. Each additional trailing axis of `shape` is one chunk."""
        chunk_shape = tuple(map(min, self.chunk_shape, shape, strict=False)) + shape[len(self.chunk_shape) :]
        if not self.shard_shape:
            return ChunkLayout(chunk_shape)
        shard_lengths = (*self.shard_shape, *chunk_shape[len(self.shard_shape) :])
        shard_shape = tuple(
            ceil_div(min(shard_length, axis_length), chunk_length) * chunk_length
            for shard_length, chunk_length, axis_length in zip(shard_lengths, chunk_shape, shape, strict=True)
        )
        return ChunkLayout(chunk_shape, shard_shape)


def _find_largest_divisor(number: int, max_divisor: int) -> int:
    return next(divisor for divisor in range(min(number, max_divisor), 0, -1) if not number % divisor)


def _apply_channel_names(volume: VolumeMetadata, names: Sequence[str]) -> VolumeMetadata:
    """Return `volume` with one of `names` for each index of its channel axis."""
    non_spatial_axes = [axis for axis in range(len(volume.shape)) if axis not in volume.spatial_axes]
    candidate_axes = [axis for axis in non_spatial_axes if volume.axes[axis].name != "t"]
    if volume.find_named_axis("c") is None and candidate_axes:
        last_axis = candidate_axes[-1]  # OME writers name this one c
        volume = volume.replace_axis(last_axis, volume.axes[last_axis]._replace(name="c"))
    channel_axis = volume.find_named_axis("c")
    channel_count = 0 if channel_axis is None else volume.shape[channel_axis]
    if channel_count != len(names):
        raise PoolError(
            t"has {channel_count} channels, but {Option('channel_names')} has {len(names)} names; "
            t"give one name for each channel"
        )
    return volume.assign_channel_names(names)


class JobContext:
    """The open inputs and validated outputs that `Job.prepare` receives."""

    def __init__(
        self,
        runner: JobRunner,
        settings: JobSettings,
        main_input: MainInput,
        inputs: Sequence[Source],
        outputs: Sequence[Output],
        label_image_names: Sequence[str] = (),
        stored_volume: VolumeMetadata | None = None,
    ) -> None:
        self.runner = runner
        self.settings = settings
        self.main_input = main_input
        self.inputs = inputs  # the source of `main_input`, then those of `Job.other_inputs`
        self.outputs = outputs
        self.label_image_names = label_image_names  # of those that are written with the main output
        # The task's input as stored, which transforms refer to even if the job is for a label image.
        self.stored_volume = stored_volume or main_input.original_volume
        self.transforms = OpenTransforms()  # a job that opens any sets this before it creates a sink
        self.sinks: list[Sink] = []  # each format's own sink, in the order of the calls to `create_sink`

    @property
    def source(self) -> Source:
        """The source of the main input."""
        return self.inputs[0]

    def list_snapshots(self) -> list[InputSnapshot]:
        """List the snapshots of the inputs and of the transform files."""
        return [source.snapshot for source in self.inputs] + [file.snapshot for file in self.transforms.files]

    def resolve_tile(self, axes: Sequence[int]) -> dict[int, int]:
        """Return the tile lengths that --tile fixes, by axis. A positional list refers to `axes`."""
        tile = self.settings.resources.tile
        return map_values_to_axes(Option("tile"), tile, self.source.volume, axes, is_order_known=True)

    def _override_lengths(
        self, option: Option, lengths: Shape, volume: VolumeMetadata, pooled_axes: Sequence[int], default_shape: Shape
    ) -> Shape:
        """Override `default_shape` with `lengths`: named, or for all axes, the `pooled_axes` or the spatial axes."""
        axes: Sequence[int] = volume.spatial_axes
        if len(lengths) == len(volume.shape):
            axes = range(len(lengths))
        elif len(lengths) == len(pooled_axes):
            axes = pooled_axes
        lengths_by_axis = map_values_to_axes(option, lengths, volume, axes, self.settings.has_axes_option)
        return tuple(lengths_by_axis.get(axis, length) for axis, length in enumerate(default_shape))

    def resolve_chunk_layout(
        self, volume: VolumeMetadata, pooled_axes: Sequence[int], default_chunks: Shape
    ) -> ChunkLayout:
        """Apply --chunks and --shards to the `default_chunks` of the output `volume`."""
        storage = self.settings.storage
        chunk_shape = self._override_lengths(Option("chunks"), storage.chunks, volume, pooled_axes, default_chunks)
        if storage.shards and not storage.chunks:  # default chunks must divide the shards
            shard_shape = self._override_lengths(Option("shards"), storage.shards, volume, pooled_axes, chunk_shape)
            chunk_shape = tuple(map(_find_largest_divisor, shard_shape, chunk_shape, strict=True))
        chunk_shape = tuple(map(min, chunk_shape, volume.shape, strict=True))
        if not storage.shards:
            return ChunkLayout(chunk_shape)
        shard_shape = self._override_lengths(Option("shards"), storage.shards, volume, pooled_axes, chunk_shape)
        for shard_length, chunk_length, axis_length in zip(shard_shape, chunk_shape, volume.shape, strict=True):
            if shard_length % chunk_length and shard_length < axis_length:
                raise PoolError(
                    t"{Option('shards')} must be whole multiples of {Option('chunks')}, but the shard shape is "
                    t"{format_shape(shard_shape)} and the chunk shape is {format_shape(chunk_shape)}"
                )
        return ChunkLayout(chunk_shape, shard_shape)

    def create_sink(
        self, output: Output, volume: VolumeMetadata, job_record: OptionRecord, chunk_layout: ChunkLayout
    ) -> Sink:
        """Return the sink that writes `volume` to `output`, and stores `job_record` in its option record."""
        storage = self.settings.storage
        record = format_record(job_record, self.settings.inputs, storage)
        chunk_shape, shard_shape = chunk_layout.fit_to_shape(volume.shape)
        if storage.channel_names and volume.value_semantics != "indices":
            volume = _apply_channel_names(volume, storage.channel_names)
        request = SinkRequest(
            transaction=self.runner.transaction,
            storage=storage,
            record=record,
            reducer=REDUCERS.get(job_record["reducer"]),
            chunks=chunk_shape,
            shards=shard_shape,
            label_images=self.label_image_names,
            thread_count=self.runner.budget.sink_thread_count,
            job_digest=self._compute_digest(record, chunk_shape, output) if storage.update or storage.resume else "",
            reorientation=self.transforms.reorientation,
            is_on_cluster=self.runner.budget.is_on_cluster,
        )
        sink = registry.make_sink(output, volume, request)
        self.sinks.append(sink)
        return wrap_transposing_sink(sink, self.runner.transaction, chunk_shape)

    @cached_property
    def _input_versions(self) -> list[str | None]:
        output_paths = [output.location.path for output in self.outputs]
        versions = [source.compute_version(output_paths) for source in self.inputs]
        for reference, snapshot in self.transforms.files:
            digest = snapshot.compute_digest()
            versions.append(digest and f"{digest} {reference.convention} {reference.is_inverse}")
        return versions

    def _compute_digest(self, record: str, chunk_shape: Shape, output: Output) -> str:
        """Hash everything that the content of `output` depends on, for --update and --resume.

        Only built-in types are hashed, since the `repr` of a record would contain its class and field names.
        """
        if None in self._input_versions:
            if self.settings.storage.resume:
                raise UsageError(
                    t"{Option('resume', True)} needs to detect whether the input has changed, which is not possible "
                    t"for an array or an HTTP directory; use a local file or an S3 URL"
                )
            return os.urandom(32).hex()
        input_kinds = [(source.volume.dataset, source.volume.is_label_map) for source in self.inputs]
        output_key = (self.outputs.index(output), output.location.suffix)
        hashed_values = [poolcli.__version__, self._input_versions, input_kinds, record, chunk_shape, output_key]
        return hashlib.sha256(ascii(hashed_values).encode()).hexdigest()
