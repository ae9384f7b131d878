"""The lifecycle that every job shares: open inputs, validate file accesses, plan, load kernels, run, commit."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from poolcli.engine.execution import Execution, ExecutionResult, ProgressCallback
from poolcli.engine.planning.resources import CLUSTER_BYTES, COMPILER_BYTES, PROCESS_BYTES, REMOTE_BYTES, ResourceBudget
from poolcli.engine.scratch import ScratchCopier
from poolcli.errors import add_error_context
from poolcli.formats.base import Source, StoredChunks
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from poolcli.jobs.inputs import MainInput, validate_even_slices
from poolcli.jobs.validation import ResourceAccess, list_read_accesses, list_scratch_sizes, validate_accesses
from poolcli.kernels.cpu.jit.loader import CompilerLimits, KernelRuntime
from poolcli.model.boxes import AxisMapping
from poolcli.options.records import InputOptions, ResourceOptions, StorageOptions
from poolcli.runtime import system
from poolcli.storage.paths import is_url
from poolcli.storage.transaction import Transaction

_DECODER_MEMORY_FRACTION = 1 / 4  # of the buffers, for the threads that decode one stream
_MIN_REMOTE_THREAD_COUNT = 4  # threads that access a server mostly wait
_MIN_VOXELS_TO_COMPILE_FIRST = 2**33  # from here, general kernels lose more time than compiling tuned ones takes


class JobSettings(NamedTuple):
    """The options that every kind of job takes."""

    resources: ResourceOptions = ResourceOptions()
    storage: StorageOptions = StorageOptions()
    inputs: InputOptions = InputOptions()
    # Returns the file of --crop-to, if given, for the location of a main input.
    resolve_crop_input: Callable[[Location], Location | Source | None] = lambda main_location: None
    sidecars: bool = False
    dry_run: bool = False
    has_axes_option: bool = False  # the user gave --axes, and so knows the axis order
    on_compiler_wait: Callable[[], object] | None = None  # called whenever the job must wait for the kernel compiler


def get_location(entry: Location | Source) -> Location:
    """Return the location of an input, whether or not it is open."""
    return entry if isinstance(entry, Location) else entry.location


def ignore_progress(fraction_done: float | None) -> None:
    """Do nothing: the default progress callback."""


def create_transaction(settings: JobSettings) -> Transaction:
    """Return a transaction for the outputs and scratch files of one or more jobs."""
    return Transaction(settings.storage.may_overwrite, settings.resources.scratch)


def compute_budget(
    settings: JobSettings, locations: Sequence[Location], sources: Sequence[Source] = ()
) -> ResourceBudget:
    """Return the budget of a process that loads the libraries needed for `locations` and the open `sources`."""
    formats = [location.format for location in locations] + [source.format for source in sources]
    library_bytes = {file_format.title: file_format.library_bytes for file_format in formats if file_format}
    baseline_bytes = PROCESS_BYTES + sum(library_bytes.values())
    resources = settings.resources
    thread_count = resources.threads
    if any(is_url(location.path) for location in locations):
        baseline_bytes += REMOTE_BYTES
        thread_count = thread_count or max(system.count_usable_cpus(), _MIN_REMOTE_THREAD_COUNT)
    if resources.scheduler:
        baseline_bytes += CLUSTER_BYTES
    budget = ResourceBudget.from_memory_limit(resources.memory, thread_count, baseline_bytes)
    return budget._replace(is_on_cluster=bool(resources.scheduler))


class JobRunner:
    """Holds the transaction, the budget and the open inputs of one job, and runs its plans.

    Call, in this order: `open_main_input` and `open_input`, `validate_accesses`, `plan`, `execute` and `commit`.
    A job that reads voxels without the engine uses `scan_input` in place of all but `commit`.

    Args:
        settings: The job's options.
        exit_stack: Closes the inputs and ends the transaction.
        anchor_path: The path next to which scratch files go, unless --scratch is set.
        locations: The job's input and output files, whose formats determine the budget.
        job_count: The number of concurrent jobs that share the memory cap and the threads.
        transaction: The caller's transaction, which the caller commits. By default the runner has its own.
        budget: A fixed budget, in place of the one computed from `settings` and `locations`.
    """

    def __init__(
        self,
        settings: JobSettings,
        exit_stack: ExitStack,
        anchor_path: str,
        *,
        locations: Sequence[Location] = (),
        job_count: int = 1,
        transaction: Transaction | None = None,
        budget: ResourceBudget | None = None,
    ) -> None:
        self._settings = settings
        self._exit_stack = exit_stack
        self.anchor_path = anchor_path
        self._locations = locations
        self._job_count = job_count
        self._owns_transaction = transaction is None
        self._has_fixed_budget = budget is not None
        self._open_sources: list[Source] = []
        self.transaction = transaction or exit_stack.enter_context(create_transaction(settings))
        self.budget = budget or self._compute_budget()

    @property
    def input_options(self) -> InputOptions:
        """The options that `open_main_input` applies."""
        return self._settings.inputs

    @property
    def tile_option(self) -> tuple[int, ...]:
        """The value of --tile."""
        return self._settings.resources.tile

    def create_exit_stack(self) -> ExitStack:
        """Return a new exit stack that closes along with the job's inputs."""
        return self._exit_stack.enter_context(ExitStack())

    def _compute_budget(self) -> ResourceBudget:
        return compute_budget(self._settings, self._locations, self._open_sources).divide_among_jobs(self._job_count)

    def _register_source(self, source: Source) -> None:
        """Account for the library of `source`, whose format may be known only once it is open."""
        self._open_sources.append(source)
        is_known_format = not source.format or any(source.format is location.format for location in self._locations)
        if not (is_known_format or self._has_fixed_budget):
            self.budget = self._compute_budget()

    def _open_source(self, entry: Location | Source) -> Source:
        """Open `entry` until the exit stack closes, unless it is open already."""
        source = self._exit_stack.enter_context(open_source(entry)) if isinstance(entry, Location) else entry
        self._register_source(source)
        self._limit_decoder(source)
        return source

    def _limit_decoder(self, source: Source) -> None:
        source.set_decoder_limits(
            self.budget.sink_thread_count, int(self.budget.max_buffer_bytes * _DECODER_MEMORY_FRACTION)
        )

    def open_input(self, entry: Location | Source) -> Source:
        """Open an input other than the main one, as `_open_source` does. Its slices must be evenly spaced."""
        source = self._open_source(entry)
        validate_even_slices(source)
        return source

    def open_main_input(self, entries: Sequence[Location | Source], accepts_uneven_slices: bool = False) -> MainInput:
        """Open the main input and apply the input options. With --stack or --across, `entries` are joined.

        Unless `accepts_uneven_slices`, the selection must have no `VolumeMetadata.uneven_slice_axis`.
        """
        options = self._settings.inputs
        main_input = self._open_selected_input(entries)
        if region := self._settings.resolve_crop_input(get_location(entries[0])):
            from poolcli.jobs.cropping import crop_input

            main_input = crop_input(main_input, self.open_input(region), options, self.budget)
        if not accepts_uneven_slices:
            validate_even_slices(main_input.source)
        if options.orient:
            from poolcli.model.orientation import find_orientation_mapping

            return self.orient_input(main_input, find_orientation_mapping(main_input.source.volume, options.orient))
        return main_input

    def orient_input(self, main_input: MainInput, mapping: AxisMapping) -> MainInput:
        """Return `main_input` with its spatial axes permuted and flipped by `mapping`."""
        from poolcli.jobs.orienting import orient_input

        copier = ScratchCopier(self.transaction, self.anchor_path, thread_count=1, is_shared=self.budget.is_on_cluster)
        return orient_input(main_input, mapping, copier, self._exit_stack)

    def _open_selected_input(self, entries: Sequence[Location | Source]) -> MainInput:
        """Open or join `entries`, and apply the input options that precede --crop-to and --orient."""
        options = self._settings.inputs
        if not options.stacks_inputs:
            return MainInput.from_source(self._open_source(entries[0]), options)
        from poolcli.jobs.joining import join_inputs

        copier = ScratchCopier(self.transaction, self.anchor_path, self.budget.thread_count)
        main_input = join_inputs(entries, options, copier, self.budget)
        self._exit_stack.callback(main_input.source.close)
        self._register_source(main_input.source)
        return main_input

    def validate_accesses(self, inputs: Sequence[Source], accesses: Iterable[ResourceAccess]) -> None:
        """Raise PoolError if a write among `accesses` overlaps another of them, or any of `inputs`."""
        read_accesses = [access for source in inputs for access in list_read_accesses(source)]
        validate_accesses([*read_accesses, *accesses])

    def snapshot_inputs(self, inputs: Sequence[Source]) -> None:
        """Complete the snapshots that detect a change to `inputs`. Needed only for reads before `plan`."""
        for source in inputs:
            with add_error_context(str(source.location), "read it"):
                source.snapshot.finalize_snapshot()

    def _prepare_reads(self, inputs: Sequence[Source]) -> list[StoredChunks | None]:
        """Snapshot `inputs` and list their stored chunks, which rejects chunks that would be misread as missing."""
        self.snapshot_inputs(inputs)
        stored_chunks = []
        for source in inputs:
            with add_error_context(str(source.location), "read it"):
                stored_chunks.append(source.list_stored_chunks())
        return stored_chunks

    def prepare_inputs(self, inputs: Sequence[Source]) -> StoredChunks | None:
        """Validate the `inputs` that one pass will read. Return the stored chunks of a single, sparse one."""
        stored_chunks = self._prepare_reads(inputs)
        return stored_chunks[0] if len(inputs) == 1 else None

    def plan_execution(
        self, inputs: Sequence[Source], build_execution: Callable[[StoredChunks | None], Execution]
    ) -> Execution:
        """Return the result of `build_execution`, whose argument is that of `prepare_inputs(inputs)`."""
        return build_execution(self.prepare_inputs(inputs))

    def describe_plan(self, execution: Execution, disk_bytes: int = 0) -> dict[str, Any]:
        """Return the `plan` field of a dry run's report."""
        plans = [engine_pass.plan for engine_pass in execution.passes]
        return {
            "tile": execution.plan.traversal.list_tile_sizes()[0].tile_shape,
            "steps": sum(plan.traversal.step_count for plan in plans),
            "passes": len(plans),
            "threads": max(plan.thread_count for plan in plans),
            "memory": self.budget.baseline_bytes + execution.peak_bytes,
            "scratch": bool(list_scratch_sizes(execution)),
            "disk": disk_bytes,
        }

    def _get_compiler_limits(self, execution: Execution) -> CompilerLimits:
        """Compile in the background if the memory cap allows it; otherwise first, if the input is large enough."""
        caps_process_memory = self.budget.baseline_bytes > 0  # when pooling into an array, only the buffers are capped
        compiler_fits = not caps_process_memory or self.budget.max_buffer_bytes - execution.peak_bytes >= COMPILER_BYTES
        is_large = math.prod(execution.passes[0].inputs[0].volume.shape) >= _MIN_VOXELS_TO_COMPILE_FIRST
        return CompilerLimits(
            self.budget.compiler_count, allows_background=compiler_fits, tunes_first=is_large and not compiler_fits
        )

    def run_execution(self, execution: Execution, progress: ProgressCallback = ignore_progress) -> ExecutionResult:
        """Load the kernels of `execution` and run it. Its outputs are then ready for `commit`."""
        with KernelRuntime(self._get_compiler_limits(execution), self._settings.on_compiler_wait).activate():
            execution.load_kernels()
        return execution.run_passes(self.transaction, self._settings.resources.scheduler, progress)

    @contextmanager
    def scan_input(
        self, location: Location, write_accesses: Iterable[ResourceAccess], options: InputOptions
    ) -> Iterator[Source]:
        """Open and validate `location` for one pass over its voxels, and verify afterward that it did not change.

        The source has the axis names, spacing and selection in `options`.
        """
        with open_source(location) as whole_source, add_error_context(str(location), "read it"):
            self._limit_decoder(whole_source)
            source = MainInput.from_source(whole_source, options).source
            validate_even_slices(source)
            self.validate_accesses([source], write_accesses)
            self._prepare_reads([source])
            yield source
            source.verify_integrity()

    def commit(self) -> None:
        """Publish the outputs, unless the transaction is the caller's."""
        if self._owns_transaction:
            self.transaction.commit()
