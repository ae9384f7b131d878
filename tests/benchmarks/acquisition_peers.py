"""Scripts that write a TIFF acquisition as a sharded OME-Zarr pyramid: python acquisition_peers.py FUNCTION IN OUT.

All write the same levels, chunks and shards, with Blosc's zstd at level 1 and byte shuffling. Each function imports
only its own libraries.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

CHANNEL_COUNT = 2
PLANE_LENGTH = 1024
LEVEL_COUNT = 4
CHUNK_SHAPE = (1, 1, 32, 128, 128)
SHARD_SHAPE = (1, 1, 32, 1024, 1024)
TIME_POINT_COUNT = 2
_BLOSC_CONFIGURATION = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle"}


def format_plane_path(directory, time_point, channel, plane):
    return f"{directory}/img_t{time_point}_ch{channel}_z{plane}.tif"


def _get_shape(directory):
    plane_count = len(os.listdir(directory)) // (TIME_POINT_COUNT * CHANNEL_COUNT)
    return TIME_POINT_COUNT, CHANNEL_COUNT, plane_count, PLANE_LENGTH, PLANE_LENGTH


def _read_planes(directory, time_point, channel, planes):
    import numpy as np
    import tifffile

    slab = np.empty((len(planes), PLANE_LENGTH, PLANE_LENGTH), "u2")
    for index, plane in enumerate(planes):
        tifffile.imread(format_plane_path(directory, time_point, channel, plane), out=slab[index])
    return slab


def _list_slabs(shape):
    """List the time point, channel and range of planes of each shard of level 0."""
    plane_ranges = [range(shape[2])[start : start + SHARD_SHAPE[2]] for start in range(0, shape[2], SHARD_SHAPE[2])]
    return list(product(range(shape[0]), range(shape[1]), plane_ranges))


def write_with_acquire_zarr(source, output):
    import acquire_zarr

    shape = _get_shape(source)
    kinds = [
        acquire_zarr.DimensionType.TIME,
        acquire_zarr.DimensionType.CHANNEL,
        *[acquire_zarr.DimensionType.SPACE] * 3,
    ]
    dimensions = [
        acquire_zarr.Dimension(
            name=name, kind=kind, array_size_px=length, chunk_size_px=chunk, shard_size_chunks=shard // chunk
        )
        for name, kind, length, chunk, shard in zip("tczyx", kinds, shape, CHUNK_SHAPE, SHARD_SHAPE, strict=True)
    ]
    compression = acquire_zarr.CompressionSettings(
        compressor=acquire_zarr.Compressor.BLOSC1, codec=acquire_zarr.CompressionCodec.BLOSC_ZSTD, level=1, shuffle=1
    )
    array = acquire_zarr.ArraySettings(
        dimensions=dimensions,
        data_type=acquire_zarr.DataType.UINT16,
        compression=compression,
        downsampling_method=acquire_zarr.DownsamplingMethod.MEAN,
        max_levels=LEVEL_COUNT - 1,
    )
    stream = acquire_zarr.ZarrStream(acquire_zarr.StreamSettings(store_path=output, arrays=[array]))
    for slab in _list_slabs(shape):
        stream.append(_read_planes(source, *slab))
    stream.close()


def write_with_ngff_zarr(source, output):
    import dask
    import dask.array
    import ngff_zarr
    import numpy as np
    from zarr.codecs import BloscCodec

    shape = _get_shape(source)
    slabs = [
        dask.array.from_delayed(dask.delayed(_read_planes)(source, *slab), (len(slab[2]), *shape[3:]), np.uint16)
        for slab in _list_slabs(shape)
    ]
    image = ngff_zarr.to_ngff_image(dask.array.concatenate(slabs).reshape(shape), tuple("tczyx"))
    factors = [dict.fromkeys("zyx", 2**level) for level in range(1, LEVEL_COUNT)]
    levels = ngff_zarr.to_multiscales(image, factors, ngff_zarr.Methods.DASK_BIN_SHRINK, CHUNK_SHAPE, cache=False)
    chunks_per_shard = tuple(shard // chunk for shard, chunk in zip(SHARD_SHAPE, CHUNK_SHAPE, strict=True))
    compressors = [BloscCodec(**_BLOSC_CONFIGURATION)]
    ngff_zarr.to_ngff_zarr(output, levels, version="0.5", chunks_per_shard=chunks_per_shard, compressors=compressors)


def _create_tensorstore_level(path, shape):
    import tensorstore

    codecs = [{"name": "bytes"}, {"name": "blosc", "configuration": _BLOSC_CONFIGURATION}]
    metadata = {
        "shape": shape,
        "data_type": "uint16",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": SHARD_SHAPE}},
        "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": CHUNK_SHAPE, "codecs": codecs}}],
    }
    specification = {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}, "metadata": metadata}
    return tensorstore.open(specification, create=True).result()


def write_with_tensorstore(source, output):
    """Write each stack's levels from memory, so that no level is read back. It writes no OME metadata."""
    import tensorstore

    shape = _get_shape(source)
    levels = [
        _create_tensorstore_level(f"{output}/{level}", [*shape[:2], *(length >> level for length in shape[2:])])
        for level in range(LEVEL_COUNT)
    ]

    def write_stack(index):
        stack = _read_planes(source, *index, range(shape[2]))
        writes = [levels[0][index].write(stack, can_reference_source_data_indefinitely=True)]
        for level in levels[1:]:
            stack = tensorstore.downsample(tensorstore.array(stack, copy=False), [2, 2, 2], "mean").read().result()
            writes.append(level[index].write(stack, can_reference_source_data_indefinitely=True))
        for write in writes:
            write.result()

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        list(executor.map(write_stack, product(range(shape[0]), range(shape[1]))))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
