"""Validates a run before it starts: overlapping files, storage options, existing outputs and disk space."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

from poolcli.engine.execution import Execution
from poolcli.errors import Option, PoolError, UsageError, add_error_context, format_size, make_path_error
from poolcli.formats.base import Sink, Source
from poolcli.formats.catalog import FORMATS, Format
from poolcli.formats.locations import Location, Output, ResourcePath, parse_input_location
from poolcli.options.records import StorageOptions
from poolcli.runtime import system
from poolcli.storage.inputs import InputSnapshot
from poolcli.storage.paths import is_url
from poolcli.storage.transaction import (
    Transaction,
    check_is_file,
    find_existing_ancestor,
    get_free_bytes,
    make_exists_error,
    resolve_parent_directory,
)

# The components of a path, then "" and the components of a name inside that file, if any.
# A resource lies within another if the other's key is a prefix of its own.
type _ResourceKey = tuple[str, ...]


class ResourceAccess(NamedTuple):
    """A file, or a part of one, that one job of a run reads or writes."""

    resource: ResourcePath
    job_index: int
    input_name: str
    output_name: str | None = None  # None for a read

    @property
    def is_write(self) -> bool:
        """Whether the job writes or removes the resource."""
        return self.output_name is not None


def list_read_accesses(source: Source, job_index: int = 0) -> list[ResourceAccess]:
    """List an access for each resource that `source` is read from."""
    return [
        ResourceAccess(resource, job_index, input_name=str(source.location)) for resource in source.list_resources()
    ]


def list_snapshot_accesses(location: Location, snapshot: InputSnapshot) -> list[ResourceAccess]:
    """List a single job's access to each file in `snapshot`, from which it reads the input `location`."""
    return [ResourceAccess(ResourcePath(path), job_index=0, input_name=str(location)) for path in snapshot.paths]


def make_write_access(output_path: str, source_location: Location) -> ResourceAccess:
    """Return the access of a single job that writes the whole file `output_path`."""
    return ResourceAccess(
        ResourcePath(output_path), job_index=0, input_name=str(source_location), output_name=output_path
    )


def _make_key(path: str, resource: ResourcePath) -> _ResourceKey:
    """Return the key of `resource`, with `path` as the spelling of its file."""
    path_components = tuple(filter(None, path.split("/")))
    return (*path_components, "", *resource.subpath) if resource.subpath else path_components


def _make_write_key(resource: ResourcePath) -> _ResourceKey:
    """Return the key of what writing `resource` changes. A link is followed only when a part is added."""
    if is_url(resource.path):
        return _make_key(resource.path, resource)
    path = os.path.realpath(resource.path) if resource.subpath else resolve_parent_directory(resource.path.rstrip("/"))
    return _make_key(path, resource)


def _make_alias_keys(resource: ResourcePath) -> set[_ResourceKey]:
    """Return every key of `resource`: as given, with symbolic links resolved, and by inode for hard links."""
    keys = {_make_write_key(resource)}
    if is_url(resource.path):
        return keys
    keys.add(_make_key(os.path.realpath(resource.path), resource))
    with suppress(OSError):
        status = os.stat(resource.path)
        keys.add(("", *_make_key(f"{status.st_dev}:{status.st_ino}", resource)))
    return keys


def _fold_case(key: _ResourceKey) -> _ResourceKey:
    """Normalize the path in `key` as a case-insensitive file system does. Names inside a file stay as they are."""
    path_length = key.index("") if "" in key else len(key)
    folded_path = (unicodedata.normalize("NFD", component).casefold() for component in key[:path_length])
    return (*folded_path, *key[path_length:])


class _AccessIndex:
    """Accesses by key, for finding those whose resources contain a given one."""

    def __init__(self, keyed_accesses: Iterable[tuple[_ResourceKey, ResourceAccess]]) -> None:
        self._entries_by_folded_key: dict[_ResourceKey, list[tuple[_ResourceKey, ResourceAccess]]] = defaultdict(list)
        for key, access in keyed_accesses:
            self._entries_by_folded_key[_fold_case(key)].append((key, access))

    def find_containing(self, key: _ResourceKey) -> Iterator[ResourceAccess]:
        """Yield the accesses whose key is `key` or a prefix of it."""
        folded_key = _fold_case(key)
        for length in range(1, len(key) + 1):
            for other_key, access in self._entries_by_folded_key.get(folded_key[:length], ()):
                if other_key == key[:length] or _is_case_insensitive(access.resource.path):
                    yield access


def _is_case_insensitive(path: str) -> bool:
    return not is_url(path) and system.is_case_insensitive(find_existing_ancestor(path))


def validate_accesses(accesses: Sequence[ResourceAccess]) -> None:
    """Raise UsageError if two writes among `accesses` overlap, or PoolError if a write overlaps a read."""
    reads = [access for access in accesses if not access.is_write]
    writes = [access for access in accesses if access.is_write]
    _validate_distinct_outputs(writes)
    _validate_inputs_preserved(reads, writes)


def _validate_distinct_outputs(writes: Sequence[ResourceAccess]) -> None:
    keyed_writes = [(_make_write_key(write.resource), write) for write in writes if not write.resource.is_link_target]
    write_index = _AccessIndex(keyed_writes)
    for key, write in keyed_writes:
        for other_write in write_index.find_containing(key):
            if other_write is not write:
                raise _make_collision_error(other_write, write)


def _validate_inputs_preserved(reads: Sequence[ResourceAccess], writes: Sequence[ResourceAccess]) -> None:
    keyed_reads = [(key, read) for read in reads for key in _make_alias_keys(read.resource)]
    keyed_writes = [(key, write) for write in writes for key in _make_alias_keys(write.resource)]
    write_index = _AccessIndex(keyed_writes)
    for key, _ in keyed_reads:
        for write in write_index.find_containing(key):
            raise _make_overwrite_error(write, "is also an input")
    read_index = _AccessIndex(keyed_reads)
    for key, write in keyed_writes:
        for read in read_index.find_containing(key):
            # A path below a file or a dataset cannot be created at all, which the output's own validation reports.
            changes_read_file = not read.resource.subpath and os.path.exists(write.resource.path)
            if os.path.isdir(read.resource.path) or is_url(read.resource.path) or changes_read_file:
                raise _make_overwrite_error(write, f"lies within the input {read.input_name}")


def _make_overwrite_error(write: ResourceAccess, cause: str) -> PoolError:
    return make_path_error(
        str(write.output_name), f"{cause}, and an input is never replaced; choose another output path"
    )


def _make_collision_error(first: ResourceAccess, second: ResourceAccess) -> UsageError:
    if first.job_index == second.job_index:
        return UsageError(f"two outputs would both write {first.output_name}; give them different names")
    return UsageError(
        t"{first.input_name} and {second.input_name} would both write {first.output_name}, a collision; "
        t"give {Option('output')} a template, such as '{_suggest_output_template(first, second)}'"
    )


def _suggest_output_template(first: ResourceAccess, second: ResourceAccess) -> str:
    """Return an output template under which the inputs of two colliding writes get different names."""
    first_path = parse_input_location(first.input_name).path
    second_path = parse_input_location(second.input_name).path
    output_name = str(first.output_name)
    suffix = Location(output_name).suffix or Location(output_name.partition(":/")[0]).suffix
    if first_path == second_path:
        return "out/{stem}_{dataset}" + suffix
    if os.path.dirname(first_path) == os.path.dirname(second_path):
        return "out/{name}" + suffix
    return "out/{parent}/{stem}" + suffix


def validate_storage_options(outputs: Sequence[Location], storage: StorageOptions) -> None:
    """Raise UsageError for each option in `storage` that the formats of `outputs` do not support."""
    formats = [Output(output).format for output in outputs]
    if storage.resume and not any(file_format.supports_resume for file_format in formats):
        resumable_formats = [file_format for file_format in FORMATS if file_format.supports_resume]
        titles = " and ".join(file_format.title for file_format in resumable_formats)
        suffixes = " or ".join(suffix for file_format in resumable_formats for suffix in file_format.writable_suffixes)
        raise UsageError(
            t"{Option('resume', True)} works only for {titles} output; end {Option('output')} in {suffixes}"
        )
    if storage.compression:
        _validate_compression(outputs, formats, storage.compression)
    if storage.chunks and not any(file_format.is_chunked for file_format in formats):
        titles = _join_format_titles(lambda file_format: file_format.is_chunked)
        raise UsageError(t"{Option('chunks')} is for {titles} output, not {formats[0].title}")
    if storage.range and not any(file_format.is_display_image for file_format in formats):
        raise UsageError(
            t"{Option('range')} sets the display range of a PNG image; end {Option('output')} in .png, or omit it"
        )
    if (storage.ngff or storage.shards) and not any(file_format.is_ome for file_format in formats):
        raise UsageError(
            t"{Option('ngff')} and {Option('shards')} are for Zarr output; end {Option('output')} in .ome.zarr"
        )
    if storage.shards and storage.ngff == "0.4":
        raise UsageError(t"OME-Zarr 0.4 has no shards; omit {Option('shards')}, or use {Option('ngff', '0.5')}")
    if storage.channel_names and not any(map(_is_ome_output, outputs)):
        raise UsageError(
            t"{Option('channel_names')} is for OME output; end {Option('output')} in .ome.zarr or .ome.tif"
        )


def _validate_compression(outputs: Sequence[Location], formats: Sequence[Format], codec: str) -> None:
    """Raise UsageError unless the `formats` of `outputs` support `codec`, or their suffixes imply it."""
    for file_format in formats:
        if file_format.compressions and codec not in file_format.compressions:
            codecs = ", ".join(file_format.compressions)
            raise UsageError(t"{file_format.title} has no {codec} codec; {Option('compression')} may be {codecs}")
    implied_codecs = {output.implied_codec or "none" for output in outputs}
    if not any(file_format.compressions for file_format in formats) and implied_codecs != {codec}:
        titles = _join_format_titles(lambda file_format: bool(file_format.compressions))
        raise UsageError(
            t"{Option('compression')} is for {titles} output; for {formats[0].title}, the suffix selects the codec"
        )


def _is_ome_output(location: Location) -> bool:
    return Output(location).format.is_ome or location.suffix.startswith(".ome")


def _join_format_titles(predicate: Callable[[Format], bool]) -> str:
    return ", ".join(file_format.title for file_format in FORMATS if predicate(file_format))


def _validate_parent_directory(path: str) -> None:
    """Raise PoolError if the nearest existing ancestor of `path` is not a directory."""
    if is_url(path):
        return
    ancestor = find_existing_ancestor(path)
    if not os.path.isdir(ancestor):
        raise PoolError(f"cannot be created, since {ancestor} is not a directory; choose another output path")


def validate_output_file(path: str, may_replace: bool) -> None:
    """Raise PoolError unless a regular file may be written at `path`."""
    with add_error_context(path, "write it"):
        _validate_parent_directory(path)
        check_is_file(path)
        if os.path.lexists(path) and not may_replace:
            raise make_exists_error()


def validate_sinks(sinks: Sequence[Sink], may_replace: bool) -> None:
    """Raise PoolError unless the output of each of `sinks` may be written."""
    for sink in sinks:
        with add_error_context(sink.location.path, "write it"):
            _validate_parent_directory(sink.location.path)
            sink.check_replaceable()
            if sink.has_existing_output() and not may_replace:
                raise make_exists_error(sink.location.dataset)


def _is_older_than_input(output_path: str, snapshot: InputSnapshot) -> bool:
    """Return whether `output_path` was modified before the input with `snapshot`, unless it is one of its files."""
    if is_url(output_path):
        return False
    local_paths = (path for path in snapshot.paths if not is_url(path))
    if any(os.path.samefile(output_path, path) for path in local_paths):
        return False
    return os.stat(output_path).st_mtime_ns < snapshot.last_change_ns


def is_up_to_date(sinks: Sequence[Sink], snapshots: Sequence[InputSnapshot]) -> bool:
    """Return whether each output has this job's stamp and, as make requires, is no older than any of `snapshots`."""
    return all(
        sink.is_current() and not any(_is_older_than_input(sink.location.path, snapshot) for snapshot in snapshots)
        for sink in sinks
    )


def list_scratch_sizes(execution: Execution) -> list[tuple[Sink, int]]:
    """List the size in bytes of each scratch file of `execution`, with the sink next to whose output it goes."""
    sizes = []
    counted_sources = set()  # a source makes its own scratch file only once
    for engine_pass in execution.passes:
        sinks = [sink for output_grid in engine_pass.output_grids for sink in output_grid.sinks]
        sizes += [(sink, engine_pass.get_scratch_disk_bytes(sink)) for sink in sinks]
        for source, is_copied in zip(engine_pass.inputs, engine_pass.plan.is_input_copied, strict=True):
            if source not in counted_sources:
                counted_sources.add(source)
                sizes.append((sinks[0], source.scratch_bytes))
            if is_copied:
                sizes.append((sinks[0], source.volume.nbytes))
    return [(sink, size) for sink, size in sizes if size]


def _estimate_written_fraction(execution: Execution) -> float:
    """Return the fraction of the output that is written, which is below 1 if a sparse input's gaps are skipped."""
    if not execution.sparsity or not execution.sparsity.skips_empty_tiles:
        return 1.0
    stored_chunks = execution.sparsity.stored_chunks
    stored_voxel_count = len(stored_chunks.indices) * prod(stored_chunks.chunks)
    return min(1.0, stored_voxel_count / prod(execution.inputs[0].volume.shape))


def _list_file_sizes(execution: Execution, sinks: Sequence[Sink], transaction: Transaction) -> list[tuple[str, int]]:
    """List the path and uncompressed size in bytes of each output, scratch file and copy of an existing container."""
    written_fraction = _estimate_written_fraction(execution)
    sizes = [(sink.location.path, sink.estimate_disk_bytes(written_fraction)) for sink in sinks]
    for sink, scratch_bytes in list_scratch_sizes(execution):
        sizes.append((transaction.get_scratch_anchor(sink.location.path), int(scratch_bytes * written_fraction)))
    copy_sizes = {
        os.path.realpath(sink.location.path): sink.count_copied_bytes() for sink in sinks if sink.count_copied_bytes()
    }
    return [*sizes, *copy_sizes.items()]


def validate_disk_space(execution: Execution, sinks: Sequence[Sink], transaction: Transaction) -> int:
    """Return the bytes of disk space that a job needs before compression. Raise PoolError if they are not free."""
    bytes_by_device: Counter[int] = Counter()
    path_by_device: dict[int, str] = {}
    for path, size in _list_file_sizes(execution, sinks, transaction):
        if not is_url(path):
            with add_error_context(path, "write it"):
                device = os.stat(find_existing_ancestor(path)).st_dev
            bytes_by_device[device] += size
            path_by_device.setdefault(device, path)
    for device, required_bytes in bytes_by_device.items():
        with add_error_context(path_by_device[device], "write it"):
            free_bytes = get_free_bytes(path_by_device[device])
            if required_bytes > free_bytes:
                raise PoolError(
                    t"needs {format_size(required_bytes)} of disk space before compression, and only "
                    t"{format_size(free_bytes)} is free; free some, request a smaller output, "
                    t"or move scratch files with {Option('scratch')}"
                )
    return bytes_by_device.total()
