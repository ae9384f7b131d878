"""The interface of a step: one command of a chain, as the user gave it and as it is resolved for its input."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self

from poolcli.engine.planning.builder import Stage
from poolcli.formats.base import Sink, Source
from poolcli.formats.catalog import Format
from poolcli.formats.locations import Location
from poolcli.jobs.base import OpenTransforms, TransformReference
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.records import OptionRecord
from poolcli.jobs.runner import JobRunner
from poolcli.model.boxes import AxisMapping, DType
from poolcli.model.geometry import Geometry
from poolcli.model.volume import VolumeMetadata

type InputOpener = Callable[[Location | Source], Source]


class StepContext(NamedTuple):
    """What a step is resolved against."""

    runner: JobRunner
    main_input: MainInput  # of the step; after the first step, its voxels cannot be read until the job runs
    stored_volume: VolumeMetadata  # the step's input as stored, which transforms refer to
    chain_input: Source  # the main input of the first step
    has_input_values: bool  # whether every earlier step only selects among the values of `chain_input`
    output_format: Format | None  # of the job's output; None for an array or a table
    is_last: bool  # whether the step's result is that output

    def get_replacement_dtype(self, dtype: DType) -> str | None:
        """Return the type that stands in for the default output type `dtype`, if the output's format lacks that.

        The input's own floating-point type is never replaced, since that would round values without a request.
        """
        is_input_float_type = dtype.kind == "f" and dtype == self.main_input.source.volume.dtype
        if not (self.is_last and self.output_format) or is_input_float_type:
            return None
        return self.output_format.dtype_fallbacks.get(dtype.name)


class StepSetup(Protocol):
    """A step that has been resolved and validated for its input."""

    @property
    def output_volume(self) -> VolumeMetadata:
        """The metadata of the result."""

    @property
    def geometry(self) -> Geometry:
        """The windows, along the input's axes."""

    @property
    def axis_mapping(self) -> AxisMapping:
        """The mapping from the axes of `output_volume` to those of `geometry`."""

    @property
    def pooled_axes(self) -> Sequence[int]:
        """The axes of `output_volume` that the step pools."""

    @property
    def tiled_axes(self) -> Sequence[int]:
        """The input axes that a positional --tile list refers to."""

    @property
    def uncovered_counts(self) -> Mapping[int, int]:
        """For each of `pooled_axes`, the trailing slices that no window covers."""

    @property
    def selects_values(self) -> bool:
        """Whether each output is a value of the input or a constant, so that labels stay labels."""

    @property
    def transforms(self) -> OpenTransforms:
        """The content of the step's --transform files."""

    @property
    def record(self) -> OptionRecord:
        """The step's options, as outputs store them."""

    def list_stages(self, runner: JobRunner, sinks: Sequence[Sink]) -> list[Stage]:
        """Return the stages that compute the step, in order. The last one writes `sinks`."""


class StepRequest(Protocol):
    """The parsed options of one step."""

    @property
    def command(self) -> str:
        """The name of the step's command."""

    @property
    def other_inputs(self) -> Sequence[Location | Source]:
        """The inputs that the step reads besides its main input."""

    @property
    def transforms(self) -> Sequence[TransformReference]:
        """The values of --transform."""

    @property
    def accepts_uneven_slices(self) -> bool:
        """Whether the step places each slice at its true position."""

    def open_inputs(self, open_input: InputOpener) -> Self:
        """Return the step with the result of `open_input` for each of `other_inputs`, which is called in order."""

    def resolve_setup(self, context: StepContext) -> StepSetup:
        """Validate the step, whose inputs must be open, for the input in `context`."""


def get_open_source(entry: Location | Source | None) -> Source | None:
    """Return an optional input of a step after `StepRequest.open_inputs`."""
    assert not isinstance(entry, Location)
    return entry
