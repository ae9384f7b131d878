"""Executes a plan: makes scratch copies, runs the steps on threads or a cluster, and finishes the sinks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import NamedTuple

from poolcli.engine.planning.memory import Plan, WriteBlock
from poolcli.engine.runner import (
    DistinctLabelCollector,
    DistinctLabels,
    EncodedBlock,
    Event,
    GridEncoder,
    GridProcessor,
    NamedEncoder,
    StepProcessor,
    StepRunner,
)
from poolcli.engine.scratch import ReorderingSink, ScratchCopier
from poolcli.engine.traversal import Sparsity, Tile
from poolcli.errors import add_error_context, add_step_context
from poolcli.formats.base import Sink, Source
from poolcli.model.boxes import Array, count_voxels
from poolcli.operations.base import LabelLimit, Operation
from poolcli.storage.paths import is_url
from poolcli.storage.transaction import Transaction

type ProgressCallback = Callable[[float], None]  # called with the completed fraction, from 0 to 1


class OutputGrid(NamedTuple):
    """One output grid of a job: the operation that computes its tiles, and a sink for each array that it returns."""

    operation: Operation
    sinks: Sequence[Sink]
    background: Sequence[Array] | None = None  # each array's value wherever a sparse input stores no chunk

    @property
    def can_skip_background(self) -> bool:
        """Whether unwritten regions read back as `background`: through a fill value, or as the zeros of a hole."""
        if self.background is None:
            return False
        return all(
            sink.has_fill or (sink.is_raw and not sink.is_sequential and not any(value.tobytes()))
            for sink, value in zip(self.sinks, self.background, strict=True)
        )


class ExecutionResult(NamedTuple):
    """What a run learned, apart from the outputs that it wrote."""

    label_collector: DistinctLabelCollector  # the distinct labels, if they were counted
    resumed_fraction: (
        float  # the fraction of the first grid's visited outputs that an interrupted run had already stored
    )


class _PassTracker:
    """Writes the results of one pass to its sinks, and tracks its progress, labels and resumed tiles."""

    def __init__(
        self,
        sinks_by_grid: Sequence[Sequence[Sink]],
        label_limit: LabelLimit | None,
        step_count: int,
        report_progress: ProgressCallback,
    ) -> None:
        self._sinks_by_grid = sinks_by_grid
        self._label_collector = DistinctLabelCollector(label_limit or LabelLimit())
        self._can_resume = label_limit is None  # counting labels requires every tile to be computed
        self._report_progress = report_progress
        self._step_count = step_count
        self._completed_step_count = 0
        # Output voxels of the first grid.
        self._visited_voxels = 0
        self._resumed_voxels = 0

    def handle_event(self, event: Event) -> None:
        """Write an encoded block to its sinks, or collect labels."""
        if isinstance(event, DistinctLabels):
            self._label_collector.add_labels(event)
        elif isinstance(event, EncodedBlock):
            for sink, payload in zip(self._sinks_by_grid[event.grid_index], event.payloads, strict=True):
                with add_error_context(str(sink.location), "write it"):
                    sink.write_encoded(payload)

    def report_steps(self, count: int) -> None:
        """Advance the progress by `count` steps."""
        self._completed_step_count += count
        self._report_progress(min(1.0, self._completed_step_count / self._step_count))

    def is_tile_stored(self, tile: Tile) -> bool:
        """Return whether an interrupted run already wrote `tile` to all of its sinks, and count the answer."""
        is_stored = self._can_resume and all(sink.has_box(tile.box) for sink in self._sinks_by_grid[tile.grid_index])
        if tile.grid_index == 0:
            voxel_count = count_voxels(tile.box)
            self._visited_voxels += voxel_count
            if is_stored:
                self._resumed_voxels += voxel_count
        return is_stored

    def get_result(self) -> ExecutionResult:
        return ExecutionResult(self._label_collector, round(self._resumed_voxels / max(1, self._visited_voxels), 3))


class Execution(NamedTuple):
    """A planned job that is ready to run."""

    plan: Plan
    inputs: Sequence[Source]
    output_grids: Sequence[OutputGrid]
    sparsity: Sparsity | None = None
    output_label_limit: LabelLimit | None = None  # if set, the distinct values of the results are collected
    counts_input_labels: bool = False  # those of the first input are collected too
    earlier_passes: Sequence[Execution] = ()  # they compute this one's inputs; their own `earlier_passes` are not run
    first_on_demand_input: int | None = None  # this input and all later ones are read when the operation slices them
    closed_inputs: Sequence[Source] = ()  # intermediate volumes that no later pass reads
    step_name: str = ""  # for errors, if the pass runs one step of a chain

    @property
    def passes(self) -> list[Execution]:
        """The passes that `run_passes` executes, in order."""
        return [*self.earlier_passes, self]

    @property
    def peak_bytes(self) -> int:
        """The most bytes that the buffers of any pass hold at once."""
        return max(execution.plan.peak_bytes for execution in self.passes)

    def load_kernels(self) -> None:
        """Load the compiled kernels of every pass, before the job's buffers are allocated."""
        for execution in self.passes:
            for output_grid in execution.output_grids:
                output_grid.operation.load_kernels()

    def get_scratch_disk_bytes(self, sink: Sink) -> int:
        """Return the size of the scratch file through which `sink`, of one of the output grids, is written."""
        return sink.volume.nbytes if self._needs_reordering(sink) else sink.estimate_scratch_bytes()

    def run_passes(
        self, transaction: Transaction, scheduler: str | None = None, progress: ProgressCallback = lambda fraction: None
    ) -> ExecutionResult:
        """Run every step, on threads or on the dask cluster at the address `scheduler`.

        The outputs are finished but not committed; `transaction` does that.
        """
        passes = self.passes

        def report_progress(completed_pass_count: int, fraction: float) -> None:
            progress((completed_pass_count + fraction) / len(passes))

        for position, execution in enumerate(passes):
            with add_step_context(execution.step_name):
                result = execution._run_pass(transaction, scheduler, partial(report_progress, position))
            for source in execution.closed_inputs:
                source.close()
        return result

    def _run_pass(self, transaction: Transaction, scheduler: str | None, progress: ProgressCallback) -> ExecutionResult:
        plan = self.plan
        with ExitStack() as exit_stack:
            if scheduler:
                from poolcli.engine import cluster

                connection = exit_stack.enter_context(cluster.connect_scheduler(scheduler))
            sinks_by_grid = [self._wrap_sinks(output_grid, transaction) for output_grid in self.output_grids]
            processor = self._start_sinks(sinks_by_grid, exit_stack)
            anchor_path = sinks_by_grid[0][0].location.path
            copier = ScratchCopier(transaction, anchor_path, plan.thread_count, is_shared=bool(scheduler))
            inputs = self._copy_inputs(copier, exit_stack)
            tracker = _PassTracker(sinks_by_grid, self.output_label_limit, plan.traversal.step_count, progress)
            steps = plan.traversal.iter_steps(self.sparsity, tracker.is_tile_stored)
            with StepRunner(processor, plan.thread_count, tracker.handle_event) as runner:
                if scheduler:
                    probe_path = None if is_url(anchor_path) else transaction.create_scratch_path(anchor_path)
                    payload = cluster.WorkerPayload.from_inputs(processor, inputs, probe_path)
                    batches = connection.batch_steps(steps, inputs[0].volume, self._get_returned_bytes(sinks_by_grid))
                    connection.run_batches(payload, batches, runner.consume_events, tracker.report_steps)
                else:
                    runner.run_steps(inputs, steps, tracker.report_steps)
            for source in self.inputs:
                with add_error_context(str(source.location), "read it"):
                    source.verify_integrity()
            for sink in chain.from_iterable(sinks_by_grid):
                with add_error_context(str(sink.location), "write it"):
                    sink.finish_output()
        return tracker.get_result()

    def _needs_reordering(self, sink: Sink) -> bool:
        return self.plan.reorders_outputs and sink.is_sequential

    def _wrap_sinks(self, output_grid: OutputGrid, transaction: Transaction) -> list[Sink]:
        """Return the sinks of `output_grid`, each behind a scratch file if the plan reorders its writes."""
        return [
            ReorderingSink(sink, transaction) if self._needs_reordering(sink) else sink for sink in output_grid.sinks
        ]

    def _start_sinks(self, sinks_by_grid: Sequence[Sequence[Sink]], exit_stack: ExitStack) -> StepProcessor:
        """Start every sink, to be closed by `exit_stack`, and return the processor that feeds their encoders."""
        counts_output_labels = self.output_label_limit is not None
        grid_processors = []
        for output_grid, sinks, write_block in zip(
            self.output_grids, sinks_by_grid, self.plan.write_blocks, strict=True
        ):
            encoder = _start_grid_sinks(sinks, output_grid.background, write_block, exit_stack)
            grid_processors.append(GridProcessor(output_grid.operation.as_mergeable(), encoder, counts_output_labels))
        return StepProcessor(
            grids=grid_processors,
            cached_block_count=self.plan.cached_block_count,
            read_ahead_block_count=self.plan.read_ahead_block_count,
            counts_input_labels=self.counts_input_labels,
            first_on_demand_input=self.first_on_demand_input,
        )

    def _copy_inputs(self, copier: ScratchCopier, exit_stack: ExitStack) -> list[Source]:
        """Return the inputs, with a scratch copy in place of each one that the plan copies."""
        inputs = list(self.inputs)
        for index, is_copied in enumerate(self.plan.is_input_copied):
            if is_copied:
                inputs[index] = exit_stack.enter_context(
                    copier.copy_source(inputs[index], inputs[0].volume.storage_order)
                )
        return inputs

    def _get_returned_bytes(self, sinks_by_grid: Sequence[Sequence[Sink]]) -> int:
        """Return the bytes per output voxel that cluster workers send back to this process."""
        if self.plan.traversal.has_partial_windows(0):
            return self.output_grids[0].operation.state_bytes
        return sum(sink.item_size for sink in chain.from_iterable(sinks_by_grid) if not sink.has_parallel_writes)


def _start_grid_sinks(
    sinks: Sequence[Sink], fill_values: Sequence[Array] | None, write_block: WriteBlock, exit_stack: ExitStack
) -> GridEncoder:
    """Start `sinks`, each with its entry of `fill_values`, and return their encoders."""
    encoders = []
    for index, sink in enumerate(sinks):
        fill_value = fill_values[index] if fill_values else None
        exit_stack.callback(sink.close)
        with add_error_context(str(sink.location), "write it"):
            encoders.append(NamedEncoder(str(sink.location), sink.start_output(fill_value)))
    return GridEncoder(encoders, write_block)
