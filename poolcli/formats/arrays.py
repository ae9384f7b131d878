"""Sources and sinks for arrays: NumPy arrays, and the lazy arrays of h5py, zarr, dask and xarray."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from poolcli.errors import PoolError
from poolcli.formats.base import BlockEncoder, Sink, Source
from poolcli.formats.locations import Location, ResourcePath
from poolcli.model.boxes import Array, Box, Shape, convert_to_ndarray, make_slices, split_into_cell_groups
from poolcli.model.volume import VolumeMetadata
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.transaction import get_default_scratch_anchor

_MAX_CHUNKS_PER_READ = 256  # array libraries allocate several kilobytes per chunk of a request


class ArraySource(Source):
    """A source for a NumPy array. `mapped_file` is the file behind it, if it is memory-mapped."""

    is_in_memory = True

    def __init__(
        self, array: Array, volume: VolumeMetadata, location: Location, mapped_file: str | None = None
    ) -> None:
        super().__init__(location, volume, InputSnapshot())
        self._array = array
        self._mapped_file = mapped_file

    def get_view(self, box: Box) -> Array:
        return self._array[make_slices(box)]

    def read_box(self, box: Box, out: Array) -> None:
        out[...] = self.get_view(box)

    def list_resources(self) -> list[ResourcePath]:
        return [ResourcePath(os.fspath(self._mapped_file))] if self._mapped_file else []

    def compute_version(self, written: Sequence[str] = ()) -> None:
        return None

    def make_opener(self) -> Callable[[], Source]:
        raise PoolError("is in memory and cannot be sent to a cluster; save it to a file that every worker can see")


class LazySource(Source):
    """A source for an array that reads or computes its voxels only when it is sliced."""

    def __init__(self, array: Any, volume: VolumeMetadata, location: Location) -> None:
        super().__init__(location, volume, InputSnapshot())
        self.array = array
        self.chunks = _find_chunk_shape(array)

    def read_box(self, box: Box, out: Array) -> None:
        for read_box in split_into_cell_groups(box, self.chunks or self.volume.shape, _MAX_CHUNKS_PER_READ):
            values = self.array[make_slices(read_box)]
            if hasattr(values, "dask"):  # dask's own threads would hold chunks outside the memory budget
                values = values.compute(scheduler="synchronous")
            out[make_slices(read_box, box)] = convert_to_ndarray(values)

    def list_resources(self) -> list[ResourcePath]:
        return _find_backing_resources(self.array)

    def compute_version(self, written: Sequence[str] = ()) -> None:
        return None

    def make_opener(self) -> Callable[[], Source]:
        return partial(LazySource, self.array, self.volume, self.location)


def _find_chunk_shape(array: Any) -> Shape | None:
    """Return the chunk shape of `array`, clipped to its shape, or None if it is not chunked."""
    chunks = getattr(array, "chunks", None) or getattr(array, "encoding", {}).get("chunksizes")
    if not chunks or len(chunks) != len(array.shape):
        return None
    # dask lists the length of every chunk along each axis.
    sizes = (max(size) if isinstance(size, tuple) else size for size in chunks)
    return tuple(min(int(size), length) for size, length in zip(sizes, array.shape, strict=True))


def _find_backing_resources(array: Any) -> list[ResourcePath]:
    """Return the file or dataset that `array` reads, if its type exposes one."""
    if hasattr(array, "file") and hasattr(array, "id"):  # an h5py dataset
        from poolcli.formats.hdf5.files import get_object_resource

        return [get_object_resource(array)]
    zarr_root = getattr(getattr(array, "store", None), "root", None)
    if zarr_root:
        return [ResourcePath(os.path.join(zarr_root, array.path))]
    nibabel_path = getattr(array, "file_like", None)
    xarray_path = getattr(array, "encoding", {}).get("source")
    for path in (nibabel_path, xarray_path):
        if isinstance(path, str | os.PathLike):
            return [ResourcePath(os.fsdecode(path))]
    return []


class ArraySink(Sink):
    """Writes into an array in memory. Its location only determines the directory of scratch files."""

    has_parallel_writes = True

    def __init__(self, array: Array, volume: VolumeMetadata) -> None:
        super().__init__(Location(get_default_scratch_anchor()), volume, volume.storage_order)
        self._array = array

    def start_output(self, fill: Array | None) -> BlockEncoder:
        def store_block(box: Box, values: Array) -> None:
            self._array[make_slices(box)] = values

        return store_block
