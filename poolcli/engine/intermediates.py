"""Volumes that one pass of a job writes and later passes read."""

from collections.abc import Callable
from functools import partial

from poolcli.engine.scratch import create_scratch_array
from poolcli.formats.base import BlockEncoder, Sink, Source
from poolcli.formats.locations import Location
from poolcli.formats.raw import RawArrayLayout, open_raw_source
from poolcli.model.boxes import Array, Box, allocate_array, make_slices
from poolcli.model.volume import VolumeMetadata
from poolcli.runtime import system
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.transaction import Transaction


class IntermediateVolume(Source):
    """A source whose voxels exist from the end of the pass that writes its `sink` until it is closed.

    They are in an array if `is_in_memory`, and otherwise in a scratch file of `transaction` for the output at
    `anchor_path`. Nothing is allocated if no pass writes the sink. Errors name the volume by `location`.
    """

    def __init__(
        self,
        location: Location,
        volume: VolumeMetadata,
        transaction: Transaction,
        anchor_path: str,
        is_in_memory: bool = False,
    ) -> None:
        super().__init__(location, volume, InputSnapshot())
        self.is_in_memory = is_in_memory
        self.resident_bytes = volume.nbytes if is_in_memory else 0
        self._transaction = transaction
        self._anchor_path = anchor_path
        self._array: Array | None = None
        self._file: RawArrayLayout | None = None
        self.sink = IntermediateSink(Location(anchor_path), self)

    def allocate_storage(self) -> BlockEncoder:
        """Create the array or the file, and return the function that writes a box of it."""
        volume = self.volume
        if self.is_in_memory:
            self._array = allocate_array(volume.shape, volume.dtype, volume.storage_order)
            return self._write_to_array
        self._file = create_scratch_array(
            volume.shape, volume.storage_order, volume.dtype, self._transaction, self._anchor_path
        )
        return self._file.write_box

    def _write_to_array(self, box: Box, values: Array) -> None:
        assert self._array is not None
        self._array[make_slices(box)] = values

    def get_view(self, box: Box) -> Array | None:
        return None if self._array is None else self._array[make_slices(box)]

    def read_box(self, box: Box, out: Array) -> None:
        if self.is_in_memory:
            out[...] = self.get_view(box)
            return
        open_file = self.make_opener()
        with open_file() as file_source:
            file_source.read_box(box, out)

    def make_opener(self) -> Callable[[], Source]:
        assert self._file
        return partial(open_raw_source, self.location, self._file)

    def close(self) -> None:
        """Free the array, or delete the file."""
        self._array = None
        if self._file:
            system.remove_temporary_path(self._file.path)


class IntermediateSink(Sink):
    """Writes the voxels of `target`. `location` is the output that determines the directory of scratch files."""

    has_parallel_writes = True

    def __init__(self, location: Location, target: IntermediateVolume) -> None:
        super().__init__(location, target.volume, target.volume.storage_order)
        self.target = target
        self.is_raw = not target.is_in_memory
        self.resident_bytes = target.resident_bytes

    def estimate_scratch_bytes(self) -> int:
        return 0 if self.target.is_in_memory else self.volume.nbytes

    def start_output(self, fill: Array | None) -> BlockEncoder:
        return self.target.allocate_storage()
