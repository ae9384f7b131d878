"""The planner's inputs: its size limits, the access pattern of each source and sink, and the job's budget."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import lcm, prod
from typing import NamedTuple, Self

from poolcli.formats.base import Sink, Source
from poolcli.kernels.cpu.schedule import MAX_CHANNEL_COUNT
from poolcli.model.boxes import AxisOrder, Shape, compute_slab_shape
from poolcli.model.windows import ceil_div
from poolcli.operations.base import InsufficientMemoryError, LabelLimit
from poolcli.runtime.system import count_usable_cpus, get_usable_memory_bytes

MIB = 2**20
STEP_OVERHEAD_BYTES = MIB // 2  # the fixed cost of one step, as the bytes that could be moved in that time
_WIDE_WINDOW_STEP_BYTE_LIMITS = tuple(count * MIB for count in (48, 64, 96, 128, 256, 512, 1024, 2048))

# Resident memory before any voxel is read, measured on Linux, plus a margin.
PROCESS_BYTES = 112 * MIB  # Python, NumPy, the linked kernels, nibabel and h5py
REMOTE_BYTES = 16 * MIB  # additional, for remote inputs or outputs
CLUSTER_BYTES = 32 * MIB  # additional, for the dask client
COMPILER_BYTES = 192 * MIB  # a separate process, which exits before the buffers fill

_TARGET_TOTAL_BYTES = 184 * MIB  # a job takes more only if that avoids reading twice or a scratch file
_MIN_TARGET_BUFFER_BYTES = 64 * MIB  # enough for two threads on typical steps, or on whole rows of chunks
_MIN_DEFAULT_LIMIT_BYTES = 256 * MIB  # enough for every format
_BYTES_PER_LABEL = 256  # while the label counts are being sorted
_MIN_LABEL_BYTES = 32 * MIB  # the margins in the figures above leave this much
_BYTES_PER_SINK_THREAD = 48 * MIB
_MAX_SINK_THREAD_COUNT = 8  # this many threads deflate faster than any input arrives


class PlannerConfig(NamedTuple):
    """The size limits that shape a plan. Tests shrink them so that small volumes take the code paths of large ones."""

    # A step grows at least to this size, which amortizes the interpreter's overhead and still fits the L3 cache.
    target_step_bytes: int = 4 * MIB
    # The limits to which halos may grow a step, in the order in which they are tried.
    step_byte_limits: tuple[int, ...] = (32 * MIB, 16 * MIB, 8 * MIB, 4 * MIB, 2 * MIB, MIB // 2)
    # Tried next. They matter only for windows so wide that a smaller step is nearly all halo.
    wide_window_step_byte_limits: tuple[int, ...] = _WIDE_WINDOW_STEP_BYTE_LIMITS
    # The same for a pyramid. 0 gives the smallest step that consists of whole chunks.
    pyramid_step_byte_limits: tuple[int, ...] = (8 * MIB, 4 * MIB, 2 * MIB, 0)
    # What each step adds to a plan's I/O amplification.
    step_overhead_bytes: int = STEP_OVERHEAD_BYTES
    # A window that needs more input than this in memory is read as partial windows.
    max_whole_window_bytes: int = 16 * MIB
    # The smallest efficient read from a stream, from chunked storage and from an uncompressed file.
    stream_read_block_bytes: int = 2 * MIB
    chunked_read_block_bytes: int = MIB // 4
    raw_read_block_bytes: int = MIB // 16
    # A finished tile is encoded and written in blocks of this size.
    write_block_bytes: int = 2 * MIB
    # The slab size for scanning an uncompressed input or a scratch file from start to end.
    scan_slab_bytes: int = 4 * MIB
    # The size of a default output chunk.
    default_chunk_voxels: int = 64**3
    # A scratch copy up to this size is an array instead of a file.
    max_in_memory_copy_bytes: int = 8 * MIB
    # A volume between two passes of a chain up to this size is an array too, if the memory limit has room for it.
    max_in_memory_intermediate_bytes: int = 128 * MIB
    # An output up to this size is transposed by many small writes, which cost less than a scratch file.
    max_direct_transpose_bytes: int = 16 * MIB


_active_config = PlannerConfig()


def get_planner_config() -> PlannerConfig:
    """Return the limits that are in effect."""
    return _active_config


@contextmanager
def override_planner_config(config: PlannerConfig) -> Iterator[None]:
    """Use `config` on every thread of this process until the `with` block ends."""
    global _active_config
    previous_config = _active_config
    _active_config = config
    try:
        yield
    finally:
        _active_config = previous_config


class ReadProfile(NamedTuple):
    """The access pattern and memory use of an input."""

    shape: Shape
    order: AxisOrder
    item_size: int  # bytes per voxel, including the source's temporary arrays
    chunks: Shape | None = None
    is_sequential: bool = False  # a stream, which can only be read forward
    chunk_offset: Shape | None = None  # per axis, the voxels of the first chunk that lie before the volume
    resident_bytes: int = 0  # held while the source is open
    is_in_memory: bool = False

    @classmethod
    def from_source(cls, source: Source) -> Self:
        """Return the profile of `source`."""
        volume = source.volume
        return cls(
            shape=volume.shape,
            order=volume.storage_order,
            item_size=volume.dtype.itemsize + source.read_bytes_per_voxel,
            chunks=source.chunks,
            is_sequential=source.is_sequential,
            chunk_offset=source.chunk_offset,
            resident_bytes=source.resident_bytes,
            is_in_memory=source.is_in_memory,
        )

    @property
    def needs_decoding(self) -> bool:
        """Whether reading a box decodes more than that box, as in a stream or chunked storage."""
        return self.is_sequential or self.chunks is not None

    @property
    def block_shape(self) -> Shape:
        """The shape of a read block: whole chunks or a run of a stream, large enough to amortize one call."""
        config = get_planner_config()
        if self.is_sequential:
            block_bytes = config.stream_read_block_bytes
        elif self.chunks:
            block_bytes = config.chunked_read_block_bytes
        else:
            block_bytes = config.raw_read_block_bytes
        return compute_slab_shape(self.shape, self.order, block_bytes // self.item_size, self.chunks)

    @property
    def block_bytes(self) -> int:
        """The size of one decoded read block."""
        return prod(self.block_shape) * self.item_size

    def get_block_offset(self, axis: int) -> int:
        """Return the voxels of the first read block that lie before the volume on `axis`. Blocks end with chunks."""
        if self.chunk_offset and self.block_shape[axis] < self.shape[axis]:
            return self.chunk_offset[axis]
        return 0

    def count_blocks_per_axis(self) -> list[int]:
        """Return the number of read blocks along each axis."""
        return [
            ceil_div(self.shape[axis] + self.get_block_offset(axis), block_length)
            for axis, block_length in enumerate(self.block_shape)
        ]

    def needs_transpose(self, order: AxisOrder) -> bool:
        """Return whether `order` has another fastest axis than the input, ignoring short channel axes."""
        own_axes = [axis for axis in self.order if self.shape[axis] > MAX_CHANNEL_COUNT]
        other_axes = [axis for axis in order if self.shape[axis] > MAX_CHANNEL_COUNT]
        return own_axes[-1:] != other_axes[-1:]

    def get_copy_profile(self) -> Self:
        """Return the profile of a scratch copy of the input, which allows random access."""
        return self._replace(chunks=None, is_sequential=False, chunk_offset=None)


class WriteProfile(NamedTuple):
    """The access pattern and memory use of an output."""

    order: AxisOrder
    item_size: int  # bytes per encoded value, including its part of the per-chunk overhead
    chunks: Shape | None = None
    is_sequential: bool = False  # can only be written forward
    queues_encoded_blocks: bool = False  # encoded blocks wait in memory until one thread writes them in order
    encoder_item_size: int = 0  # bytes per value in the encoder's temporary arrays
    encoder_bytes: int = 0  # the fixed memory of each thread that encodes
    resident_bytes: int = 0  # held from the sink's start to its finish
    finish_bytes: int = 0  # held additionally while it finishes
    takes_summaries: bool = False  # in place of voxels, so each tile must be one step

    @classmethod
    def from_sink(cls, sink: Sink) -> Self:
        """Return the profile of `sink`."""
        return cls(
            order=sink.order,
            item_size=sink.item_size + sink.overhead_bytes_per_chunk // prod(sink.chunks or ()),
            chunks=sink.chunks,
            is_sequential=sink.is_sequential,
            queues_encoded_blocks=not sink.has_parallel_writes,
            encoder_item_size=sink.encode_bytes_per_voxel,
            encoder_bytes=sink.encoder_bytes,
            resident_bytes=sink.resident_bytes,
            finish_bytes=sink.finish_bytes,
            takes_summaries=sink.takes_summaries,
        )


def sum_item_sizes(outputs: Sequence[WriteProfile]) -> int:
    """Return the encoded bytes per output voxel, over all of `outputs`."""
    return sum(output.item_size for output in outputs)


def compute_common_chunk_shape(outputs: Sequence[WriteProfile]) -> Shape:
    """Return the smallest shape that consists of whole chunks of each of `outputs`."""
    chunk_shapes = [output.chunks for output in outputs if output.chunks]
    rank = len(outputs[0].order)
    return tuple(lcm(*(chunk_shape[axis] for chunk_shape in chunk_shapes)) for axis in range(rank))


def count_contiguous_runs(box_shape: Sequence[int], shape: Shape, order: AxisOrder) -> int:
    """Return the number of contiguous runs in a box of `box_shape`, within an array of `shape` stored in `order`."""
    for position in reversed(range(len(order))):
        if box_shape[order[position]] < shape[order[position]]:
            return prod(box_shape[axis] for axis in order[:position])
    return 1


class ResourceBudget(NamedTuple):
    """Memory and thread limits of one job."""

    max_buffer_bytes: int  # the hard limit for buffers, in bytes: `--memory` minus `baseline_bytes`
    target_buffer_bytes: int  # the soft limit, which is exceeded only if no efficient plan fits
    baseline_bytes: int  # the resident size before buffers are allocated
    thread_count: int
    is_on_cluster: bool = False  # workers start at arbitrary offsets, so they cannot read a stream

    @classmethod
    def from_memory_limit(
        cls, limit_bytes: int | None, thread_count: int | None, baseline_bytes: int = PROCESS_BYTES
    ) -> Self:
        """Return the budget for a process that may use `limit_bytes` in total and already uses `baseline_bytes`.

        By default the limit is half of the usable memory, and `thread_count` is the number of usable CPUs.
        """
        if limit_bytes is not None and limit_bytes < COMPILER_BYTES and baseline_bytes:
            raise InsufficientMemoryError("poolcli itself", COMPILER_BYTES)
        limit_bytes = limit_bytes or max(get_usable_memory_bytes() // 2, _MIN_DEFAULT_LIMIT_BYTES)
        max_buffer_bytes = limit_bytes - baseline_bytes
        target_buffer_bytes = max(_TARGET_TOTAL_BYTES - baseline_bytes, _MIN_TARGET_BUFFER_BYTES)
        return cls(
            max_buffer_bytes=max_buffer_bytes,
            target_buffer_bytes=min(max_buffer_bytes, target_buffer_bytes),
            baseline_bytes=baseline_bytes,
            thread_count=thread_count or count_usable_cpus(),
        )

    @classmethod
    def from_working_memory_limit(cls, limit_bytes: int | None, thread_count: int | None) -> Self:
        """Return the budget for pooling into an array, where `limit_bytes` applies to the working memory alone."""
        budget = cls.from_memory_limit(limit_bytes, thread_count, baseline_bytes=0)
        return budget._replace(target_buffer_bytes=min(budget.max_buffer_bytes, _MIN_TARGET_BUFFER_BYTES))

    @property
    def compiler_count(self) -> int:
        """The number of compiler processes that may run at once."""
        return 2 if self.thread_count > 1 and self.max_buffer_bytes > 2 * COMPILER_BYTES else 1

    @property
    def sink_thread_count(self) -> int:
        """The threads that a sink or a stream decoder may start. It is fixed before planning, so it leaves memory."""
        return max(1, min(self.thread_count, _MAX_SINK_THREAD_COUNT, self.max_buffer_bytes // _BYTES_PER_SINK_THREAD))

    def reserve_bytes(self, byte_count: int) -> Self:
        """Return the budget that remains once `byte_count` bytes are in use."""
        return self._replace(
            max_buffer_bytes=self.max_buffer_bytes - byte_count,
            target_buffer_bytes=self.target_buffer_bytes - byte_count,
            baseline_bytes=self.baseline_bytes + byte_count,
        )

    def divide_among_jobs(self, job_count: int) -> Self:
        """Return the budget of each of `job_count` concurrent jobs."""
        return self._replace(
            max_buffer_bytes=self.max_buffer_bytes // job_count,
            target_buffer_bytes=self.target_buffer_bytes // job_count,
            thread_count=max(1, self.thread_count // job_count),
        )

    def get_label_limit(self, planned_bytes: int) -> LabelLimit:
        """Return the number of distinct labels that fit in what a plan of `planned_bytes` leaves."""
        return LabelLimit(max(self.max_buffer_bytes - planned_bytes, _MIN_LABEL_BYTES) // _BYTES_PER_LABEL)
