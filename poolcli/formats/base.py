"""The base classes of every format's reader and writer. Boxes and arrays are always in the user's axis order."""

import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from poolcli.errors import PoolError, format_shape
from poolcli.formats.catalog import Format
from poolcli.formats.locations import Location, Output, ResourcePath
from poolcli.model.boxes import Array, AxisOrder, Box, Shape, iter_product, make_contiguous
from poolcli.model.volume import VolumeMetadata
from poolcli.options.records import StorageOptions
from poolcli.options.reducers import Reducer
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.paths import make_absolute
from poolcli.storage.transaction import StagedOutput, Transaction, check_is_file

if TYPE_CHECKING:
    from poolcli.model.world import Reorientation

MAX_LISTED_CHUNKS = 2**20  # a store with more is treated as dense
_MAX_DATASET_LIST_LENGTH = 300  # characters in an error message

type BlockEncoder = Callable[[Box, Array], Any]  # encodes the values of a box for `Sink.write_encoded`
STAMP_BITS = 128

_MIN_ENCODER_BYTES = 2**20  # zlib, ISA-L, LZ4 and LZF all need less
_MAX_BLOSC_BLOCK_BYTES = 2**21
_MAX_ZSTD_LEVEL = 22
_ZSTD_BYTES_PER_ENTRY = 10  # in its hash table, tag table and chain table together


class StoredChunks(NamedTuple):
    """The chunks that a sparse source stores. Every other voxel has the value `fill`."""

    indices: Array  # in the chunk grid, one row per chunk
    chunks: Shape  # the shape of one chunk
    fill: Array  # zero-dimensional


class Source(ABC):
    """An open input volume. A subclass implements `read_box`, and sets the attributes that apply to it."""

    # Both are set by the registry, and are None for an array.
    format: Format | None = None
    open_location: Callable[[Location], Source] | None = None  # the function that opened it

    chunks: Shape | None = None  # the shape of the unit that must be decoded whole
    chunk_offset: Shape | None = None  # the voxels of the first chunk that precede the volume, along each axis
    is_sequential = False  # each box that is read must follow the previous one in storage order
    is_in_memory = False
    resident_bytes = 0  # memory while the source is open
    scratch_bytes = 0  # the size of a scratch file that the source creates when it is read
    read_bytes_per_voxel = 0  # memory of the temporary arrays of a read

    def __init__(self, location: Location, volume: VolumeMetadata, snapshot: InputSnapshot) -> None:
        self.location = location
        self.volume = volume
        self.snapshot = snapshot

    @abstractmethod
    def read_box(self, box: Box, out: Array) -> None:
        """Read `box` into `out`, which is contiguous in storage order. It is thread-safe unless `is_sequential`."""

    def get_view(self, box: Box) -> Array | None:
        """Return the voxels of `box` without a copy, or None if they are not in memory."""
        return None

    def describe_box(self, box: Box, volume: VolumeMetadata) -> VolumeMetadata:
        """Crop `volume`, the metadata with the user's edits, to `box`. Override this if geometry varies by box."""
        return volume.crop_grid(box)

    def list_stored_chunks(self) -> StoredChunks | None:
        """Return the stored chunks, or None if the source is dense or cannot list them reliably."""
        return None

    def list_resources(self) -> list[ResourcePath]:
        """Return every resource that the volume is read from. No output may replace one."""
        return [ResourcePath(path) for path in self.snapshot.paths]

    def compute_version(self, output_paths: Sequence[str] = ()) -> str | None:
        """Return a digest that changes whenever the volume may have changed, or None if changes cannot be detected.

        `output_paths` are the files that the job will write, one of which may also contain the volume.
        """
        return self.snapshot.compute_digest()

    def list_level_shapes(self) -> list[Shape]:
        """Return the shape of each level of the pyramid that the volume belongs to, if any."""
        return []

    def list_label_images(self) -> dict[str, Location]:
        """Return the label images that are stored with the volume and belong to it, by name."""
        return {}

    def list_axis_orders(self, written_volume: VolumeMetadata) -> list[Sequence[int | None]]:
        """Return each value that `Sink.axes` may have had if this file was written from `written_volume`."""
        return []

    def set_decoder_limits(self, thread_count: int, max_bytes: int) -> None:  # noqa: B027
        """Let a stream's decoder use `thread_count` threads and `max_bytes` of buffers, and update `resident_bytes`."""

    def preserve_padding(self) -> None:  # noqa: B027
        """Read padding voxels with their original values, instead of the volume's first nodata value."""

    def verify_integrity(self) -> None:
        """Raise a PoolError if any part of the input is corrupt or has changed. It is called after the last read."""
        self.snapshot.verify_unchanged()

    def close(self) -> None:  # noqa: B027
        """Close the source's files."""

    def make_opener(self) -> Callable[[], Source]:
        """Return a function that can be pickled, and that opens the same voxels in another process."""
        assert self.open_location
        return partial(self.open_location, Location(make_absolute(self.location.path), self.location.dataset))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _format_dataset_list(shapes: Mapping[str, Shape | str]) -> str:
    """Return the names in `shapes`, each with its shape or summary, truncated to fit an error message."""
    entries = [f"{name} ({shape if isinstance(shape, str) else format_shape(shape)})" for name, shape in shapes.items()]
    cumulative_lengths = accumulate(map(len, entries))
    shown_count = max(1, sum(length <= _MAX_DATASET_LIST_LENGTH for length in cumulative_lengths))
    text = ", ".join(entries[:shown_count])
    if len(entries) > shown_count:
        text += f" and {len(entries) - shown_count} more (see poolcli info)"
    return text


class AmbiguousDataset(PoolError):
    """A file contains several volumes, and the user named none. `shapes` has the shape or a summary of each."""

    def __init__(self, path: str, shapes: Mapping[str, Shape | str], description: str = "several datasets") -> None:
        self.names = list(shapes)
        example = shlex.quote(str(Location(path, self.names[0])))
        super().__init__(f"holds {description}: {_format_dataset_list(shapes)}; name one, as in {example}")


def select_only_dataset(path: str, shapes: Mapping[str, Shape]) -> str:
    """Return the only name in `shapes`, or else the only one with two or more axes. Raise if there is neither.

    `shapes` has the numeric datasets of the file at `path`.
    """
    if not shapes:
        raise PoolError("holds no numeric dataset to pool")
    multidimensional_names = [name for name in shapes if len(shapes[name]) > 1]
    for names in (list(shapes), multidimensional_names):
        if len(names) == 1:
            return names[0]
    largest_first = sorted(shapes.items(), key=lambda item: -prod(item[1]))
    raise AmbiguousDataset(path, dict(largest_first))


def make_missing_dataset_error(name: str, shapes: Mapping[str, Shape]) -> PoolError:
    """Return the error for a dataset `name` that is not in a file whose numeric datasets are `shapes`."""
    return PoolError(f"has no dataset {name}; it holds {_format_dataset_list(shapes) or 'none that is numeric'}")


def iterate_parts(outer_shape: Shape, box: Box, out: Array) -> Iterator[tuple[int, Array]]:
    """Yield the C-order index of each part that `box` intersects, with its view of `out`.

    `outer_shape` has the lengths of the leading axes, which enumerate the parts.
    """
    outer_box = box[: len(outer_shape)]
    for index in iter_product(outer_box):
        part_index = 0
        for position, length in zip(index, outer_shape, strict=True):
            part_index = part_index * length + position
        out_index = tuple(position - indices.start for position, indices in zip(index, outer_box, strict=True))
        yield part_index, out[out_index]


class MultipartSource(Source):
    """A volume in C order whose first `outer_rank` axes enumerate the parts."""

    def __init__(self, location: Location, volume: VolumeMetadata, snapshot: InputSnapshot, outer_rank: int) -> None:
        super().__init__(location, volume, snapshot)
        self.outer_rank = outer_rank

    @abstractmethod
    def read_part(self, part_index: int, box: Box, out: Array) -> None:
        """Fill `out` with `box` of the part whose C-order index is `part_index`."""

    def read_box(self, box: Box, out: Array) -> None:
        for part_index, part_out in iterate_parts(self.volume.shape[: self.outer_rank], box, out):
            self.read_part(part_index, box[self.outer_rank :], part_out)


class SinkRequest(NamedTuple):
    """The parameters of a sink other than its output and volume."""

    transaction: Transaction
    storage: StorageOptions
    record: str  # the job's options as JSON, which the output stores
    reducer: Reducer | None  # None for unpooling
    chunks: Shape  # the chunk shape, for a chunked format
    shards: Shape  # the shard shape, a multiple of `chunks`; empty for no shards
    label_images: Sequence[str]  # the names of those that are written with the image
    thread_count: int
    job_digest: str  # with --update or --resume, a digest of the inputs' versions and the options
    reorientation: Reorientation | None = None  # set with --transform
    is_on_cluster: bool = False  # the encoder runs in other processes


class Sink(ABC):
    """Writes one volume. No file is created before `start_output`, and the transaction commits the result."""

    chunks: Shape | None = None  # if set, each box must consist of whole chunks of this shape
    is_sequential = False  # each box must follow the previous one in `order`
    has_parallel_writes = False  # the encoder stores the voxels itself, so any process may call it
    has_fill = False  # unwritten voxels read as the `fill` passed to `start_output`
    is_raw = False  # the file has the voxels contiguously in `order`, and unwritten ones are zero
    takes_summaries = False  # the encoder receives the summaries of one step in place of voxels

    # Memory in bytes.
    resident_bytes = 0  # from `start_output` to `finish_output`
    finish_bytes = 0  # additionally, during `finish_output`
    encoder_bytes = 0  # in each encoding thread
    overhead_bytes_per_chunk = 0  # of an encoded chunk, in addition to its data
    encode_bytes_per_voxel = 0  # of the encoder's temporary arrays

    def __init__(self, location: Location, volume: VolumeMetadata, order: AxisOrder) -> None:
        self.location = location
        self.volume = volume
        self.order = order
        # The axis of `volume` for each axis of the file. None is an added axis of length 1.
        self.axes: Sequence[int | None] = range(len(volume.shape))

    @property
    def shape(self) -> Shape:
        """The shape of the array in the file."""
        return tuple(1 if axis is None else self.volume.shape[axis] for axis in self.axes)

    @property
    def item_size(self) -> int:
        """The size in bytes of one encoded value, before compression."""
        return self.volume.dtype.itemsize

    def has_existing_output(self) -> bool:
        """Return whether writing would replace an earlier output."""
        return os.path.lexists(self.location.path)

    def check_replaceable(self) -> None:
        """Raise a PoolError if writing would discard anything other than an earlier output."""
        check_is_file(self.location.path)

    def is_current(self) -> bool:
        """Return whether the same job wrote the existing output with --update or --resume, and it is unmodified."""
        return False

    def estimate_disk_bytes(self, stored_fraction: float) -> int:
        """Return the disk space needed before compression, if `stored_fraction` of the voxels is written."""
        return int(prod(self.volume.shape) * stored_fraction) * self.item_size

    def estimate_scratch_bytes(self) -> int:
        """Return the size in bytes of the scratch file that buffers the values, if there is one."""
        return 0

    def count_copied_bytes(self) -> int:
        """Return the size in bytes of the existing file that is copied. All sinks of one file share one copy."""
        return 0

    @abstractmethod
    def start_output(self, fill: Array | None) -> BlockEncoder:
        """Create the staged output and return its encoder, which can be pickled and is thread-safe.

        Chunks in which every value equals `fill` need not be stored.
        """

    def write_encoded(self, encoded: Any) -> None:  # noqa: B027
        """Store a result of the encoder. Calls come from one thread, in the order of the boxes."""

    def has_box(self, box: Box) -> bool:
        """Return whether an interrupted run already stored `box`."""
        return False

    def finish_output(self) -> None:  # noqa: B027
        """Complete the output, after the last box."""

    def close(self) -> None:  # noqa: B027
        """Close the sink's files. It is also called after a failure."""


def compute_stamp(job_digest: str, output_state: object) -> str:
    """Return the hash that --update stores in an output. `output_state` must change if the output is edited."""
    import hashlib

    return hashlib.sha256(f"{job_digest} {output_state}".encode()).hexdigest()[: STAMP_BITS // 4]


class FileSink(Sink):
    """Writes a file that contains one volume. Its stamp includes the modification time, which any edit changes."""

    def __init__(self, output: Output, volume: VolumeMetadata, order: AxisOrder, request: SinkRequest) -> None:
        super().__init__(output.location, volume, order)
        self.request = request

    def stage_file(self) -> tuple[str, str | None]:
        """Create the staged file. Return its temporary path and, with --update, the stamp to store in it."""
        staged = self.request.transaction.stage_output(self.location.path, StagedOutput)
        return staged.temporary_path, self.create_stamp(staged)

    def create_stamp(self, staged: StagedOutput) -> str | None:
        """With --update or --resume, pin the modification time of `staged`, and return the stamp to store in it."""
        return compute_stamp(self.request.job_digest, staged.pin_mtime()) if self.request.job_digest else None

    @abstractmethod
    def read_stamp(self) -> str | None:
        """Return the stamp of the existing output. It may raise any exception if that file is invalid."""

    def is_current(self) -> bool:
        with suppress(Exception):  # an invalid file is written again
            return self.read_stamp() == compute_stamp(self.request.job_digest, os.stat(self.location.path).st_mtime_ns)
        return False


def is_all_fill(values: Array, fill: Array | None) -> bool:
    """Return whether all `values` have the bit pattern of `fill`, so that NaN matches NaN. False if `fill` is None."""
    if fill is None:
        return False
    bits_dtype = f"u{values.itemsize}"
    value_bits = values.view(bits_dtype)
    fill_bits = fill.astype(values.dtype).view(bits_dtype)
    return bool(value_bits.flat[0] == fill_bits and (value_bits == fill_bits).all())


def pad_chunk(values: Array, chunk_shape: Shape, fill: Array | None = None) -> Array:
    """Return `values` in C order, padded at the end of each axis to `chunk_shape` with `fill`, or else 0."""
    if values.shape == chunk_shape:
        return make_contiguous(values)
    chunk = np.full(chunk_shape, 0 if fill is None else fill, values.dtype)
    chunk[tuple(map(slice, values.shape))] = make_contiguous(values)
    return chunk


def estimate_encoder_bytes(codec: str, level: int | None, chunk_bytes: int) -> int:
    """Return an upper bound on the memory that `codec` needs for one chunk, excluding its input and output."""
    if codec == "none":
        return 0
    if codec == "blosc":  # it runs zstd on one block at a time, at about twice the level
        zstd_level = min(_MAX_ZSTD_LEVEL, 3 * (level or 1))
        return estimate_encoder_bytes("zstd", zstd_level, min(chunk_bytes, _MAX_BLOSC_BLOCK_BYTES))
    if codec != "zstd":
        return _MIN_ENCODER_BYTES
    # zstd's tables double about every second level, up to twice the size of the input.
    entry_count = min(2 ** (17 + (level or 3) // 2), 2 << (chunk_bytes - 1).bit_length())
    return _MIN_ENCODER_BYTES + _ZSTD_BYTES_PER_ENTRY * entry_count
