"""The benchmark of a TIFF acquisition with a file per plane, written as a sharded OME-Zarr pyramid."""

import os
import shlex
import sys
from functools import partial

import imagecodecs
import numpy as np
import tifffile
import zarr

from tests.benchmarks import acquisition_peers
from tests.benchmarks.acquisition_peers import (
    CHANNEL_COUNT,
    CHUNK_SHAPE,
    LEVEL_COUNT,
    SHARD_SHAPE,
    TIME_POINT_COUNT,
    format_plane_path,
)
from tests.benchmarks.processes import compare_commands, get_volume, make_parallel_floor
from tests.support import files

DIRECTORY = "acquisition"
OUTPUT = "out/result.ome.zarr"
_PEER_FUNCTIONS = {
    "ngff-zarr": "write_with_ngff_zarr",
    "tensorstore": "write_with_tensorstore",
    "acquire-zarr": "write_with_acquire_zarr",
}


def save_acquisition(name):
    """Save the planes of the volume `name` as uint16 TIFF files, and return them with the axes t, c, z, y, x."""
    volume = get_volume(name).view("u2")
    stacks = volume.reshape(TIME_POINT_COUNT, CHANNEL_COUNT, -1, *volume.shape[1:])
    os.mkdir(DIRECTORY)
    for index in np.ndindex(stacks.shape[:3]):
        tifffile.imwrite(format_plane_path(DIRECTORY, *index), stacks[index])
    return stacks


def check_pyramid(stacks):
    """Assert that each level of the output is sharded, and starts with the means of the last of `stacks`."""
    level_path = "scale{}/image" if os.path.exists(f"{OUTPUT}/scale0") else "{}"  # the first is that of ngff-zarr
    for level in range(LEVEL_COUNT):
        array = zarr.open_array(f"{OUTPUT}/{level_path.format(level)}", mode="r")
        assert array.shards
        assert array.shape == (*stacks.shape[:2], *(length >> level for length in stacks.shape[2:]))
        expected = files.split_into_windows(stacks[-1, -1, : 2**level], 2**level).mean(-1)
        assert np.abs(array[-1, -1, :1] - expected).max() <= 2 * level  # peers round at every level


def make_compression_floor(stacks):
    """Return a function that only compresses the voxels of level 0, as poolcli does."""

    def compress_plane(index):
        imagecodecs.blosc_encode(stacks[index], 1, compressor="zstd", shuffle=1, blocksize=2**17, numthreads=1)

    return make_parallel_floor(compress_plane, list(np.ndindex(stacks.shape[:3])))


def measure_acquisition(title, name):
    stacks = save_acquisition(name)
    pattern = shlex.quote(format_plane_path(DIRECTORY, "{t}", "{c}", "{z}"))
    chunks, shards = (",".join(map(str, shape)) for shape in (CHUNK_SHAPE, SHARD_SHAPE))
    options = f"--levels {LEVEL_COUNT - 1} --factor 2 --chunks {chunks} --shards {shards} --compression blosc:1"
    peers = {
        peer: shlex.join([sys.executable, acquisition_peers.__file__, function, DIRECTORY, OUTPUT])
        for peer, function in _PEER_FUNCTIONS.items()
    }
    arguments = f"pyramid avg {pattern} {options} -o {OUTPUT}"
    return compare_commands(
        title, arguments, peers, partial(check_pyramid, stacks), 3, 3, make_compression_floor(stacks)
    )


def list_benchmarks():
    """Yield each benchmark as (title, measuring function, *arguments)."""
    yield "2 GB TIFF acquisition to a sharded OME-Zarr pyramid", measure_acquisition, "big"
