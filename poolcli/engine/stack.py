"""Reads many volumes on one grid as a single volume with an additional axis."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from poolcli.engine.planning.memory import estimate_copy_bytes
from poolcli.engine.planning.resources import MIB, ReadProfile
from poolcli.engine.readers import read_box
from poolcli.engine.scratch import ScratchCopier
from poolcli.errors import add_error_context
from poolcli.formats.base import Source
from poolcli.formats.locations import Location, ResourcePath
from poolcli.model.boxes import Array, AxisOrder, Box, Shape, compute_slab_shape
from poolcli.model.volume import VolumeMetadata
from poolcli.runtime.concurrency import create_executor
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.transaction import Transaction

MAX_OPEN_MEMBER_COUNT = 96  # members; with their scratch files, this stays under a limit of 256 open files
OPEN_MEMBER_BYTES = 5 * MIB // 4  # a decompressor and its buffer
_GROUP_BYTES = 4 * MIB  # the most that one read takes from a whole group of interleaved members
_MAX_MEMBER_READ_BYTES = MIB // 4  # the most that it takes from one of them
_MAX_GROUP_SIZE = 8  # interleaved members, if not all can be open; 16 leave too little memory for the steps


class StackMember(NamedTuple):
    """One volume of a stack. It stays closed until it is read."""

    location: Location
    open_source: Callable[[], Source]  # returns it with the axes and data type of the stack
    read_profile: ReadProfile
    is_flipped: bool  # along any axis, relative to the stack

    def needs_copy(self, order: AxisOrder) -> bool:
        """Return whether it cannot be read from start to end in `order`."""
        profile = self.read_profile
        stored_axes = [axis for axis in profile.order if profile.shape[axis] > 1]
        requested_axes = [axis for axis in order if profile.shape[axis] > 1]
        return stored_axes != requested_axes or bool(profile.chunks) or (self.is_flipped and profile.is_sequential)

    def allows_random_access(self, reference: ReadProfile) -> bool:
        """Return whether it has the axis order and chunks of `reference`, and reads any box efficiently."""
        profile = self.read_profile
        has_same_storage = profile.order == reference.order and profile.chunks == reference.chunks
        is_decoded_backward = profile.needs_decoding and self.is_flipped
        return has_same_storage and not profile.is_sequential and not is_decoded_backward


class StackFiles(NamedTuple):
    """The files from which the members of a stack are read."""

    snapshot: InputSnapshot
    resource_paths: list[ResourcePath]


class StackedSource(Source):
    """Joins `members` along `axis`, which is the slowest in storage.

    If there are at most `max_open_count` members, all stored alike with random access, they stay open and the stack
    has random access too. Otherwise it is a stream. The stream reads one member after another or, with
    `interleaves_members`, a group at once: all of them, if that many may be open. A member that cannot be read in
    the stream's order is copied by `copier` when it is first needed.
    """

    def __init__(
        self,
        members: Sequence[StackMember],
        volume: VolumeMetadata,
        axis: int,
        files: StackFiles,
        copier: ScratchCopier,
        max_open_count: int,
        interleaves_members: bool,
    ) -> None:
        super().__init__(members[0].location, volume, files.snapshot)
        first_profile = members[0].read_profile
        self.members = members
        self.axis = axis
        self._resource_paths = files.resource_paths
        self._member_order = first_profile.order
        self._open_members: dict[int, Source] = {}  # by member index

        can_open_all = len(members) <= max_open_count
        allows_random_access = all(member.allows_random_access(first_profile) for member in members)
        self.is_sequential = not (can_open_all and allows_random_access)
        self._keeps_all_open = can_open_all and (allows_random_access or interleaves_members)
        self._group_size = 1  # the number of members that are partly read at any time
        if self._keeps_all_open:
            self._group_size = len(members)
        elif interleaves_members and any(member.read_profile.needs_decoding for member in members):
            self._group_size = max(1, min(_MAX_GROUP_SIZE, max_open_count // 2))

        # Each thread has a member open and may be copying it, and no plan can reduce that memory.
        copy_bytes = self._estimate_member_copy_bytes()
        max_thread_count = max_open_count * OPEN_MEMBER_BYTES // max(copy_bytes, 2 * OPEN_MEMBER_BYTES)
        self._thread_count = max(1, min(copier.thread_count, max_thread_count))
        self._exit_stack = ExitStack()
        self._read_executor = create_executor(self._thread_count, self._exit_stack)
        open_count = min(len(members), self._group_size + self._thread_count - 1)
        self._copier = copier._replace(thread_count=1, is_shared=False, concurrent_copy_count=open_count)
        self.resident_bytes = open_count * OPEN_MEMBER_BYTES + self._thread_count * copy_bytes
        self.read_bytes_per_voxel = max(member.read_profile.item_size for member in members) - volume.dtype.itemsize

        if not self.is_sequential:
            self.chunks = first_profile.chunks and self._insert_stack_axis(first_profile.chunks, 1)
            for member_index in range(len(members)):
                self._open_member(member_index)
        elif self._group_size > 1:
            max_voxels = min(_GROUP_BYTES // self._group_size, _MAX_MEMBER_READ_BYTES) // volume.dtype.itemsize
            slab_shape = compute_slab_shape(first_profile.shape, first_profile.order, max_voxels)
            self.chunks = self._insert_stack_axis(slab_shape, self._group_size)

    def _needs_copy(self, member: StackMember) -> bool:
        return self.is_sequential and member.needs_copy(self._member_order)

    def _estimate_member_copy_bytes(self) -> int:
        """Return the most memory that one thread needs to copy a member; 0 if no member is copied."""
        copied_members = filter(self._needs_copy, self.members)
        return max((estimate_copy_bytes(member.read_profile, thread_count=1) for member in copied_members), default=0)

    def _insert_stack_axis(self, member_shape: Shape, length: int) -> Shape:
        return (*member_shape[: self.axis], length, *member_shape[self.axis :])

    def _open_member(self, member_index: int) -> Source:
        """Return the open source of a member, or of its scratch copy. Open it if this is the first use."""
        if member_index not in self._open_members:
            member = self.members[member_index]
            self._open_members[member_index] = member.open_source()
            if self._needs_copy(member):
                copy = self._copier.copy_source(self._open_members[member_index], self._member_order)
                self._close_member(member_index)
                copy.snapshot = InputSnapshot()
                self._open_members[member_index] = copy
        return self._open_members[member_index]

    def _close_member(self, member_index: int) -> None:
        """Verify that a member was read intact, and close it."""
        with self._open_members.pop(member_index) as source, add_error_context(str(source.location), "read it"):
            source.verify_integrity()

    def read_box(self, box: Box, out: Array) -> None:
        member_range = box[self.axis]
        member_box = box[: self.axis] + box[self.axis + 1 :]
        member_outputs = np.moveaxis(out, self.axis, 0)
        # A stream's box extends into a later group only if it includes the end of the earlier ones.
        last_group = member_range[-self._group_size :]

        def read_members(member_indices: range) -> None:
            for member_index in member_indices:
                read_box(self._open_member(member_index), member_box, member_outputs[member_index - member_range.start])
                if member_index not in last_group:
                    self._close_member(member_index)

        if not self._keeps_all_open:
            for member_index in [index for index in self._open_members if index < member_range.start]:
                self._close_member(member_index)
        if self.is_sequential:
            indices_by_thread = [member_range[start :: self._thread_count] for start in range(self._thread_count)]
            list(self._read_executor.map(read_members, indices_by_thread))
        else:
            read_members(member_range)

    def list_resources(self) -> list[ResourcePath]:
        return self._resource_paths

    def compute_version(self, written: Sequence[str] = ()) -> str | None:
        versions = []
        for member in self.members:
            with member.open_source() as source:
                source.snapshot.finalize_snapshot()
                version = source.compute_version(written)
                versions.append(version and (version, source.volume.dataset))
        return None if None in versions else ascii(versions)

    def verify_integrity(self) -> None:
        for member_index in list(self._open_members):
            self._close_member(member_index)
        self.snapshot.verify_unchanged()

    def close(self) -> None:
        self._exit_stack.close()
        for source in self._open_members.values():
            source.close()

    def make_opener(self) -> Callable[[], Source]:
        assert not self.is_sequential
        volume = VolumeMetadata.from_shape(self.volume.shape, self.volume.dtype, self.volume.storage_order)
        copier = self._copier._replace(transaction=Transaction())  # a random-access stack makes no copies
        return partial(
            StackedSource,
            self.members,
            volume,
            self.axis,
            StackFiles(InputSnapshot(), []),
            copier,
            MAX_OPEN_MEMBER_COUNT,
            False,
        )
