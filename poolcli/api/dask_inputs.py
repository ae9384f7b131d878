"""Converts the sources that a job reads, with their adapters, to dask arrays. No voxel of a lazy input is read."""

from collections.abc import Callable, Mapping
from typing import Any

import dask.array
from dask.tokenize import tokenize

from poolcli.api.dask_tasks import add_task_error_context, convert_chunk, make_meta
from poolcli.api.kinds import find_dask_array, is_xarray
from poolcli.engine.readers import read_box
from poolcli.engine.stack import StackedSource
from poolcli.formats.adapters import ConvertedSource, CroppedSource, PaddedSource, RearrangedSource
from poolcli.formats.arrays import ArraySource, LazySource
from poolcli.formats.base import Source
from poolcli.jobs.inputs import MetadataView
from poolcli.model.boxes import Array, DType, make_full_box, make_slices


def convert_to_dask(source: Source, known_arrays: Mapping[Source, Any] = {}) -> Any:
    """Return the voxels of `source` as a dask array. `known_arrays` has those of sources such as a step's result."""
    if source in known_arrays:
        return known_arrays[source]
    match source:
        case StackedSource():
            return dask.array.stack([_convert_member(member.open_source) for member in source.members], source.axis)
        case LazySource():
            return _convert_lazy_array(source)
        case ArraySource():
            return _convert_numpy_array(source.get_view(make_full_box(source.volume.shape)))
        case MetadataView():
            return convert_to_dask(source.inner, known_arrays)
        case CroppedSource():
            return convert_to_dask(source.inner, known_arrays)[make_slices(source.box)]
        case RearrangedSource():
            return source.axis_mapping.invert_mapping().unmap_array(convert_to_dask(source.inner, known_arrays))
        case PaddedSource():
            return dask.array.pad(
                convert_to_dask(source.inner, known_arrays), source.widths, constant_values=source.value[()]
            )
        case ConvertedSource():
            volume = source.volume
            meta = make_meta(len(volume.shape), volume.dtype)
            return convert_to_dask(source.inner, known_arrays).map_blocks(
                _convert_values, source.convert, volume.dtype, meta=meta
            )
    return _convert_file(source)


def _convert_member(open_member: Callable[[], Source]) -> Any:
    with open_member() as source:
        return convert_to_dask(source)


@add_task_error_context()
def _convert_values(chunk: Any, convert: Callable[[Array], Array], dtype: DType) -> Array:
    return convert(convert_chunk(chunk, chunk.shape, chunk.dtype)).astype(dtype, copy=False)


def _convert_lazy_array(source: LazySource) -> Any:
    array = source.array
    if (dask_array := find_dask_array(array)) is not None:
        return dask_array
    chunks = dask.array.core.normalize_chunks("auto", array.shape, dtype=array.dtype, previous_chunks=source.chunks)
    if is_xarray(array):
        return array.variable.chunk(dict(zip(array.dims, chunks, strict=True))).data
    return dask.array.from_array(array, chunks, meta=make_meta(len(array.shape), array.dtype))


def _convert_numpy_array(array: Array) -> Any:
    """Return `array` as a dask array. An axis along which it is broadcast is not copied."""
    stored_slices = tuple(slice(None) if stride else slice(1) for stride in array.strides)
    stored_array = dask.array.from_array(array[stored_slices])
    auto_chunks = dask.array.core.normalize_chunks("auto", array.shape, dtype=array.dtype)
    chunks = [stored_array.chunks[axis] if stride else auto_chunks[axis] for axis, stride in enumerate(array.strides)]
    return dask.array.broadcast_to(stored_array, array.shape, chunks)


def _convert_file(source: Source) -> Any:
    """Return a dask array whose tasks open the file of `source` again. A stream is read by a single task."""
    volume = source.volume
    open_source = source.make_opener()
    source.snapshot.finalize_snapshot()
    chunks = dask.array.core.normalize_chunks(
        -1 if source.is_sequential else "auto", volume.shape, dtype=volume.dtype, previous_chunks=source.chunks
    )
    return dask.array.map_blocks(
        _read_file_chunk,
        open_source,
        chunks=chunks,
        meta=make_meta(len(chunks), volume.dtype),
        dtype=volume.dtype,
        name="poolcli-read-" + tokenize(open_source, source.compute_version(), chunks),
    )


@add_task_error_context()
def _read_file_chunk(open_source: Callable[[], Source], block_info: Any = None) -> Array:
    with open_source() as source:
        values = read_box(source, tuple(range(*edges) for edges in block_info[None]["array-location"]))
        source.verify_integrity()
    return values
