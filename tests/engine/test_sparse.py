"""Skipping the chunks that a sparse input does not store never changes a result."""

import random
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.settings import SEED_COUNT

# Each kind of chunk index that HDF5 has, selected by `libver` and `maxshape`.
HDF5_INDEX_TYPES = {
    "B-tree 1": ("earliest", None),
    "fixed array": ("latest", None),
    "fixed array, resizable": ("latest", (40, 50)),
    "extensible array": ("latest", (None, 30)),
    "extensible array, not along the first axis": ("latest", (23, None)),
    "B-tree 2": ("latest", (None, None)),
}
WINDOW_OPTIONS = [
    {"kernel": 2},
    {"kernel": 5, "ceil": True},
    {"kernel": 3, "stride": 2, "padding": 1},
    {"kernel": 2, "stride": 3, "dilation": 4},
    {"kernel": 21, "stride": 15, "padding": 8},
    {"size": 1},
    {"size": 2, "axes": 1},
    {"voxel_size": 10.5},
]


def save_sparse_store(
    path, shape, chunks, fill_value, values_by_index, dtype="i2", index_type="B-tree 1", **hdf5_options
):
    """Write an HDF5 or Zarr array that stores only the chunks with an entry in `values_by_index`."""
    attributes = {"resolution": [1.0] * len(shape), "units": "mm"}
    if path == "in.h5":
        libver, max_shape = HDF5_INDEX_TYPES[index_type]
        with h5py.File(path, "w", libver=libver) as file:
            dataset = file.create_dataset(
                "d", shape, dtype, chunks=chunks, fillvalue=fill_value, maxshape=max_shape, **hdf5_options
            )
            dataset.attrs.update(attributes)
            for voxel_index, value in values_by_index.items():
                dataset[voxel_index] = value
        return path
    shards = tuple(2 * length for length in chunks) if "sharded" in path else None
    array = zarr.create_array(
        path, shape=shape, dtype=dtype, chunks=chunks, fill_value=fill_value, shards=shards, attributes=attributes
    )
    for voxel_index, value in values_by_index.items():
        array[voxel_index] = value
    return path


def check_pool_equals_dense(rng, input_path, dense, reducer, options):
    """Assert that pooling the store into a random format gives the values, indices and lost labels of `dense`."""
    output_path = rng.choice(files.SINKS)
    storage_options = {"chunks": 4} if output_path in ("out.h5", "out.zarr") else {}
    index_path = None
    if reducer in ("max", "min") and rng.random() < 0.5:
        index_path = "indices_" + output_path
        options = options | {"index_format": rng.choice(["flat", "coords"])}
    report = poolcli.pool_file(
        input_path,
        output_path,
        reducer,
        indices=index_path,
        lost_labels=reducer == "mode",
        **options,
        **storage_options,
    )
    expected = poolcli.pool(dense, reducer, return_indices=bool(index_path), spacing=1, **options)
    if index_path:
        expected, expected_indices = expected
        np.testing.assert_array_equal(files.load_volume(index_path).reshape(expected_indices.shape), expected_indices)
    np.testing.assert_array_equal(files.load_volume(output_path).reshape(expected.shape), expected)
    expected_lost_labels = np.setdiff1d(dense[~np.isnan(dense)], expected).tolist() if reducer == "mode" else None
    assert report.lost_labels == expected_lost_labels


def check_pyramid_equals_dense(rng, input_path, dense, reducer, ignored_value):
    """Assert that the levels of the store's pyramid, in a random format, equal those pooled from `dense`."""
    pattern = rng.choice(["levels.h5:/s{level}", "{level}.npy", "{level}.nii.gz"])
    storage_options = {"chunks": rng.choice([4, 5])} if ".h5" in pattern else {}
    poolcli.pyramid_file(input_path, pattern, reducer, levels=4, ignore=ignored_value, **storage_options)
    np.testing.assert_array_equal(files.load_volume(pattern.format(level=0)), dense)
    for level in (1, 3, 4):
        expected = poolcli.pool(dense, reducer, kernel=2**level, ceil=True, dtype="same", ignore=ignored_value)
        np.testing.assert_array_equal(files.load_volume(pattern.format(level=level)), expected)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 45))
def test_sparse_store_with_random_options_gives_dense_result(seed, small_buffer_limits):
    rng = random.Random(seed)
    dtype = rng.choice(["i2", "i2", "i2", "f4", "i8"])
    fill_value = rng.choice([0, 5, -3] + ([0.1, np.nan] if dtype == "f4" else []))
    value_count = rng.choice([0, 1, 3, 9])
    values_by_index = {(rng.randrange(23), rng.randrange(22)): rng.randint(-9, 9) for _ in range(value_count)}
    index_type = list(HDF5_INDEX_TYPES)[seed % len(HDF5_INDEX_TYPES)]
    input_path = rng.choice(["in.h5", "in.h5", "in.zarr", "sharded.zarr"])
    chunks = rng.choice([(4, 3), (1, 22), (12, 2)])
    save_sparse_store(input_path, (23, 22), chunks, fill_value, values_by_index, dtype, index_type)
    dense = files.load_volume(input_path)
    reducer = rng.choice(["max", "min", "avg", "sum", "lp", "median", "mode"])
    # The last window has fractional weights, which these reducers do not accept.
    window_options = rng.choice(WINDOW_OPTIONS[:-1] if reducer in ("lp", "median") else WINDOW_OPTIONS)
    ignored_value = rng.choice([None, None, fill_value])
    check_pool_equals_dense(rng, input_path, dense, reducer, window_options | {"ignore": ignored_value})
    if reducer in ("max", "min", "avg", "mode"):
        check_pyramid_equals_dense(rng, input_path, dense, reducer, ignored_value)


@pytest.mark.parametrize("index_type", HDF5_INDEX_TYPES)
@pytest.mark.parametrize("fill_time", ["never", "ifset", "alloc"])
@pytest.mark.parametrize("chunks", [(4, 3), (23, 22)])
def test_sparse_hdf5_with_each_chunk_index_and_fill_time_gives_dense_result(
    index_type, fill_time, chunks, small_buffer_limits
):
    values_by_index = {(13, 4): 7, (2, 19): -7} if chunks == (4, 3) else {}
    save_sparse_store(
        "in.h5", (23, 22), chunks, 5, values_by_index, index_type=index_type, fill_time=fill_time, compression="gzip"
    )
    poolcli.pool_file("in.h5", "out.h5", "sum", kernel=2, chunks=2, threads=1)
    np.testing.assert_array_equal(
        files.load_volume("out.h5"), files.split_into_windows(files.load_volume("in.h5"), 2).sum(-1)
    )


def test_sparse_store_with_inexact_float_fill_gives_dense_bits():
    dense = files.load_volume(save_sparse_store("in.h5", (60, 60), (6, 6), 0.1, {(0, 0): 1}, "f8"))
    poolcli.pool_file("in.h5", "out.h5", "avg", kernel=3, chunks=2, tile=2)
    assert files.load_volume("out.h5").tobytes() == poolcli.pool(dense, "avg", kernel=3).tobytes()


def test_unwritten_dataset_reads_as_fill_value():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("chunked", (17, 14, 33, 65), "f4", chunks=(17, 1, 2, 64), fillvalue=2)
        file.create_dataset("contiguous", (17, 14, 33, 65), "f4", fillvalue=2)
    for name in ("chunked", "contiguous"):
        run_cli(f"max in.h5:/{name} -o out.npy --axes 2 -k 13 --indices indices.npy -f")
        assert (files.load_volume("out.npy") == 2).all()
        assert files.load_volume("indices.npy")[0, 0, :, 0].tolist() == [0, 13]
        run_cli(f"preview in.h5:/{name} -o {name}.png")


def test_zarr_with_chunks_that_would_read_as_missing_is_rejected():
    files.save_volume("v2.zarr", files.make_noise((4, 4)), (2, 2))
    Path("v2.zarr/.DS_Store").write_text("harmless")
    run_cli("max v2.zarr -o out.npy -k 2")
    Path("v2.zarr/1").mkdir()
    Path("v2.zarr/1.0").rename("v2.zarr/1/0")
    assert_cli_error("max v2.zarr -o new.npy -k 2", expected_message=["1/0", "separator"])
    Path("v2.zarr/1/0").unlink()
    Path("v2.zarr/1.0").symlink_to("not fetched yet")
    assert_cli_error("max v2.zarr -o new.npy -k 2", expected_message=["1.0", "broken link"])


@pytest.mark.parametrize("input_path", ["in.h5", "in.zarr"])
def test_huge_sparse_store_reads_and_writes_only_stored_chunks(input_path):
    save_sparse_store(input_path, (10240,) * 3, (64,) * 3, 1, {(5000, 64, 10239): 7, (1, 1, 1): 3})
    run_cli(f"max {input_path} -o out.h5:/half -k 3 -s 2 -p 1 --memory 256M", max_peak_bytes=2**28)
    run_cli(f"pyramid max {input_path} -o out.zarr --memory 256M", max_peak_bytes=2**28)
    for reducer, expected in (("mode", 1), ("min", 1), ("max", 7)):
        run_cli(f"pyramid {reducer} {input_path} -o {reducer}.h5 --levels 14")
        assert files.load_volume(f"{reducer}.h5:/s14").item() == expected
    run_cli(f"mode {input_path} -o mode.npy --global")
    assert files.load_volume("mode.npy").item() == 1
    run_cli(f"sum {input_path} -o sum.npy --global")
    run_cli(f"max {input_path} -o max.npy --global --indices indices.npy")
    with h5py.File("out.h5") as file:
        assert file["half"][2500, 32, 5119] == 7
        assert file["half"].id.get_num_chunks() == 2
    assert zarr.open_array("out.zarr/6")[78, 1, 159] == 7
    assert len(list(Path("out.zarr/0/c").glob("*/*/*"))) == 2
    assert files.load_volume("sum.npy").item() == 10240**3 + 8
    assert files.load_volume("indices.npy").item() == (5000 * 10240 + 64) * 10240 + 10239
