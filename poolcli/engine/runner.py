"""Runs steps on threads. Reading, computing and encoding overlap, and results are consumed strictly in order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from poolcli.engine.planning.memory import WriteBlock, count_steps_in_flight
from poolcli.engine.readers import BlockReader, CachingBlockReader, OnDemandReader
from poolcli.engine.traversal import Step, Tile, TileUpdate
from poolcli.errors import add_error_context
from poolcli.formats.base import BlockEncoder, Source
from poolcli.model.boxes import Array, Box, DType, split_box
from poolcli.operations.base import LabelLimit, MergeableOperation
from poolcli.operations.sorting import find_distinct_values
from poolcli.runtime.concurrency import OrderedFutureQueue, create_executor, create_thread_pool, make_completed_future

type LabelOrigin = Literal["read", "written"]


class DistinctLabels(NamedTuple):
    """The distinct values among `voxel_count` input or output voxels."""

    origin: LabelOrigin
    values: Array
    voxel_count: int

    @classmethod
    def from_voxels(cls, origin: LabelOrigin, voxels: Array) -> Self:
        """Return the distinct values in `voxels`."""
        return cls(origin=origin, values=find_distinct_values([voxels]), voxel_count=voxels.size)


class DistinctLabelCollector:
    """Collects the distinct input and output labels of a job, each up to `limit`, for --lost-labels."""

    def __init__(self, limit: LabelLimit) -> None:
        self._limit = limit
        # In each list, the first array is the merged one and the rest wait to be merged into it.
        self._label_arrays: dict[LabelOrigin, list[Array]] = {"read": [], "written": []}
        self.written_voxel_count = 0

    def add_labels(self, labels: DistinctLabels) -> None:
        """Add `labels`. Raise `InsufficientMemoryError` if the number of distinct values exceeds the limit."""
        arrays = self._label_arrays[labels.origin]
        arrays.append(labels.values)
        unmerged_count = sum(map(len, arrays[1:]))
        if unmerged_count > len(arrays[0]):  # merging only when the size doubles keeps the total sorting linear
            arrays[:] = [find_distinct_values(arrays)]
        self._limit.validate_count(len(arrays[0]))
        if labels.origin == "written":
            self.written_voxel_count += labels.voxel_count

    def list_labels(self, origin: LabelOrigin, dtype: DType) -> Array:
        """Return the sorted distinct values from `origin` so far. An empty result has type `dtype`."""
        return find_distinct_values([np.empty(0, dtype), *self._label_arrays[origin]])


class NamedEncoder(NamedTuple):
    """A sink's encoder, with the name of its output for error messages."""

    output_name: str
    encode: BlockEncoder


class GridEncoder(NamedTuple):
    """The part of an output grid's sinks that any thread or process may use."""

    encoders: Sequence[NamedEncoder]
    write_block: WriteBlock

    def iter_write_blocks(self, box: Box) -> Iterator[Box]:
        """Yield the parts of `box` that are encoded at once, in the order that the sinks require."""
        return split_box(box, self.write_block.shape, self.write_block.order)

    def encode_block(self, box: Box, results: Sequence[Array]) -> list[object]:
        """Return the payload for each sink, given its array of `results` for `box`."""
        payloads = []
        for encoder, values in zip(self.encoders, results, strict=True):
            with add_error_context(encoder.output_name, "write it"):
                payloads.append(encoder.encode(box, values))
        return payloads


class PartialState(NamedTuple):
    """One step's contribution to a tile that takes several steps."""

    update: TileUpdate
    state: object  # in the representation of the tile's operation


class ConstantInput(NamedTuple):
    """A constant step's contribution to such a tile. Its state is cheaper to compute at the tile than to transfer."""

    update: TileUpdate
    value: Array
    input_box: Box


class TileClosed(NamedTuple):
    """Signals that no later step contributes to `tile`."""

    tile: Tile


class EncodedBlock(NamedTuple):
    """A block of results, as one payload for each sink of an output grid."""

    grid_index: int
    payloads: list[object]


type Event = PartialState | ConstantInput | TileClosed | EncodedBlock | DistinctLabels


class GridProcessor(NamedTuple):
    """Computes and encodes one output grid. It is picklable, so that cluster workers produce the same results."""

    operation: MergeableOperation[Any]
    encoder: GridEncoder
    counts_output_labels: bool

    def compute_update(self, update: TileUpdate, step: Step, arrays: Sequence[Array]) -> list[Event]:
        """Return the events for one `update` of `step`, whose inputs are `arrays`. A complete tile is encoded."""
        if step.constant is None:
            state = self.operation.accumulate_voxels(arrays, step.input_box, update.output_box)
        elif update.is_only_update:
            state = self.operation.accumulate_constant(step.constant, step.input_box, update.output_box)
        else:
            return [ConstantInput(update, step.constant, step.input_box)]
        if update.is_only_update:
            return self.encode_results(state, update.tile, update.output_box)
        return [PartialState(update, state)]

    def merge_update(self, tile_state: object, event: PartialState | ConstantInput) -> None:
        """Merge the contribution in `event` into `tile_state`, the state of its open tile."""
        update = event.update
        if isinstance(event, PartialState):
            self.operation.merge_state(tile_state, update.tile.box, event.state, update.output_box)
            return
        for output_box in self.encoder.iter_write_blocks(update.output_box):  # a constant step may have any size
            step_state = self.operation.accumulate_constant(event.value, event.input_box, output_box)
            self.operation.merge_state(tile_state, update.tile.box, step_state, output_box)
            del step_state  # freed before the next one is allocated

    def encode_results(self, tile_state: object, tile: Tile, output_box: Box) -> list[Event]:
        """Finalize and encode the part `output_box` of a complete `tile`."""
        results = self.operation.finalize_state(tile_state, tile.box, output_box)
        events: list[Event] = [EncodedBlock(tile.grid_index, self.encoder.encode_block(output_box, results))]
        if self.counts_output_labels:
            events.append(DistinctLabels.from_voxels("written", results[0]))
        return events

    def iter_encoding_tasks(self, tile_state: object, tile: Tile) -> Iterator[Callable[[], list[Event]]]:
        """Yield a function for each write block of a complete `tile`, which encodes it on any thread."""
        for output_box in self.encoder.iter_write_blocks(tile.box):
            yield partial(self.encode_results, tile_state, tile, output_box)


class StepProcessor(NamedTuple):
    """Everything that is needed to run a job's steps, except its open inputs."""

    grids: Sequence[GridProcessor]
    cached_block_count: int
    read_ahead_block_count: int
    counts_input_labels: bool
    first_on_demand_input: int | None = None  # this input and all later ones are read when the operation slices them

    def process_step(self, step: Step, input_fetchers: Sequence[Callable[[], Array]]) -> list[Event]:
        """Run `step` on any thread, and return its events. `input_fetchers` return the array of each input."""
        arrays = [fetch_input() for fetch_input in input_fetchers]
        events: list[Event] = []
        if self.counts_input_labels and arrays:
            events.append(DistinctLabels.from_voxels("read", arrays[0]))
        for update in step.updates:
            if all(update.output_box):  # otherwise the box is empty
                events += self.grids[update.tile.grid_index].compute_update(update, step, arrays)
        events += map(TileClosed, step.closed_tiles)
        return events


class StepRunner:
    """Runs steps on `thread_count` threads, and passes every event that it does not consume to `emit_event`, in order.

    It merges and encodes the multi-step tiles for which `owns_tile` is true. On a cluster worker, those are the tiles
    that lie entirely within its batch.
    """

    def __init__(
        self,
        processor: StepProcessor,
        thread_count: int,
        emit_event: Callable[[Event], None],
        owns_tile: Callable[[Tile], bool] = lambda tile: True,
    ) -> None:
        self._processor = processor
        self._thread_count = thread_count
        self._emit_event = emit_event
        self._owns_tile = owns_tile
        self._exit_stack = ExitStack()
        self._workers = create_executor(thread_count, self._exit_stack)
        self._open_tile_states: dict[Tile, object] = {}
        self._output_queue = OrderedFutureQueue(self._emit_events, max_pending=count_steps_in_flight(thread_count))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        with self._exit_stack:
            if exception_type is None:
                self._output_queue.drain_results()

    def _create_reader(self, source: Source, input_index: int) -> BlockReader:
        processor = self._processor
        if processor.first_on_demand_input is not None and input_index >= processor.first_on_demand_input:
            return OnDemandReader(source)
        if input_index or not processor.cached_block_count:
            return BlockReader(source)
        read_executor = self._workers
        if source.is_sequential and self._thread_count > 1:
            # A stream gets its own thread: it is the bottleneck, and must never queue behind other work.
            read_executor = create_thread_pool(1, self._exit_stack)
        return CachingBlockReader(source, processor.cached_block_count, processor.read_ahead_block_count, read_executor)

    def run_steps(
        self, inputs: Sequence[Source], steps: Iterable[Step], report_steps: Callable[[int], None] = lambda count: None
    ) -> None:
        """Run `steps` on `inputs`. `report_steps(1)` is called as each step that reads input is submitted."""
        readers = [self._create_reader(source, index) for index, source in enumerate(inputs)]
        step_queue: OrderedFutureQueue[list[Event]] = OrderedFutureQueue(
            self.consume_events, max_pending=count_steps_in_flight(self._thread_count) - 1
        )
        for step in steps:
            input_fetchers = [reader.request_input(step) for reader in readers] if step.reads_input else []
            step_queue.add_future(self._workers.submit(self._processor.process_step, step, input_fetchers))
            if step.reads_input:
                report_steps(1)
        step_queue.drain_results()
        readers[0].wait_for_reads()

    def consume_events(self, events: Iterable[Event]) -> None:
        """Merge, encode or forward each of `events`, which must arrive in step order."""
        for event in events:
            if isinstance(event, PartialState | ConstantInput) and self._owns_tile(event.update.tile):
                tile = event.update.tile
                self._processor.grids[tile.grid_index].merge_update(self._get_tile_state(tile), event)
            elif isinstance(event, TileClosed) and self._owns_tile(event.tile):
                self._close_tile(event.tile)
            else:
                self._output_queue.add_future(make_completed_future([event]))

    def _get_tile_state(self, tile: Tile) -> object:
        """Return the state of `tile`, opening the tile on first use."""
        if tile not in self._open_tile_states:
            self._open_tile_states[tile] = self._processor.grids[tile.grid_index].operation.create_state(tile.box)
        return self._open_tile_states[tile]

    def _close_tile(self, tile: Tile) -> None:
        """Submit the encoding of the complete `tile`, whose state is freed when that ends."""
        grid = self._processor.grids[tile.grid_index]
        for encoding_task in grid.iter_encoding_tasks(self._get_tile_state(tile), tile):
            self._output_queue.add_future(self._workers.submit(encoding_task))
        del self._open_tile_states[tile]

    def _emit_events(self, events: list[Event]) -> None:
        for event in events:
            self._emit_event(event)
