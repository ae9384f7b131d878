"""Sharded Zarr, in the layouts that its specification allows."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, read_directory_tree

VOLUME = files.make_noise((21, 30, 19))
VOLUME[8:, 16:] = 7
INNER_CODECS = [
    [BytesCodec(endian="big")],
    [BytesCodec(), GzipCodec()],
    [TransposeCodec(order=(2, 0, 1)), BytesCodec()],
]
INDEX_CODECS = [[BytesCodec()], [BytesCodec(), Crc32cCodec()], [BytesCodec(endian="big")]]


def save_sharded(inner_codecs, index_codecs, index_location):
    codec = ShardingCodec(
        chunk_shape=(4, 8, 4), codecs=inner_codecs, index_codecs=index_codecs, index_location=index_location
    )
    zarr.create_array("in.zarr", data=VOLUME, chunks=(8, 16, 12), serializer=codec, compressors=None, fill_value=7)
    return "in.zarr"


@pytest.mark.parametrize(
    ("inner_codecs", "index_codecs", "index_location"),
    list(itertools.product(INNER_CODECS, INDEX_CODECS, ["start", "end"])),
)
def test_shard_in_any_layout_is_read(inner_codecs, index_codecs, index_location):
    np.testing.assert_array_equal(
        files.read_with_poolcli(save_sharded(inner_codecs, index_codecs, index_location)), VOLUME
    )


@pytest.mark.parametrize("index_location", ["start", "end"])
@pytest.mark.parametrize("kept_bytes", [0, 20, -1])
def test_truncated_shard_is_refused(kept_bytes, index_location):
    shard = Path(save_sharded([BytesCodec(), ZstdCodec()], INDEX_CODECS[1], index_location), "c/0/1/0")
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    assert_cli_error("convert in.zarr -o out.npy", expected_message="truncated or corrupt shard (0, 1, 0)")


@pytest.mark.parametrize("source", ["c.npy", "f.npy", "in.nii", "sparse.zarr"])
@pytest.mark.parametrize(("tile", "compression"), [(None, "none"), (4, "blosc"), ((8, 4, 16), "zstd")])
def test_appended_shards_equal_those_assembled_for_resume(source, tile, compression):
    if source == "sparse.zarr":
        zarr.create_array(source, data=VOLUME, chunks=(4, 4, 4), fill_value=7)
    else:
        files.save_volume(source, VOLUME - 7)
    options = {"levels": 1, "chunks": 4, "shards": 12, "tile": tile, "compression": compression}
    contents = []
    for output, resume in [("appended.ome.zarr", False), ("assembled.ome.zarr", True)]:
        poolcli.pyramid_file(source, output, "max", resume=resume, **options)
        tree = read_directory_tree(output)
        contents.append({path.relative_to(output): data for path, data in tree.items() if path.name != "zarr.json"})
    assert contents[0] == contents[1]
    expected = files.load_volume(source)
    np.testing.assert_array_equal(files.load_volume("appended.ome.zarr"), expected.T if ".nii" in source else expected)
