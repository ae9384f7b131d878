"""The contract that the source and sink of every format fulfill."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

import poolcli
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from tests.support import files
from tests.support.commands import assert_cli_error, read_directory_tree, run_cli

VOLUME = files.make_noise((13, 10, 17))
POOLED = files.split_into_windows(VOLUME, 2).max(-1)
SINKS = [*files.SINKS, *files.IMAGE_SINKS]

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
# For each image output, the type in which it stores each input type that it lacks.
WIDENED_DTYPES = {
    "out.nrrd": {"?": "u1", "f2": "f4"},
    "out.mha": {"?": "u1", "f2": "f4"},
    "out.mgz": {"?": "u1", "i1": "i2", "u2": "i4", "f2": "f4"},
    "out.mgh": {"?": "u1", "i1": "i2", "u2": "i4", "f2": "f4"},
    "out.mrc": {"?": "i1", "u1": "i2"},
    "out.tif": {"?": "u1", "i1": "i2", "f2": "f4"},
    "out.ome.tif": {"?": "u1", "f2": "f4"},
}
# The input types for which an image output has no type that represents every value.
REJECTED_DTYPES = {
    "out.mgz": ["u4", "u8", "i8", "f8"],
    "out.mgh": ["u4", "u8", "i8", "f8"],
    "out.mrc": ["u4", "i4", "u8", "i8", "f8"],
    "out.tif": ["u8", "i8"],
    "out.ome.tif": ["u8", "i8"],
}


@pytest.mark.parametrize("source", files.SOURCES)
def test_input_of_any_format_pools_to_every_output_format(source):
    files.save_volume(source, VOLUME)
    for output in files.SINKS:
        poolcli.pool_file(source, output, "max", kernel=2)
        np.testing.assert_array_equal(files.load_volume(output), POOLED, strict=True)


@pytest.mark.parametrize("source", files.IMAGE_SOURCES)
def test_image_input_with_any_tile_has_its_library_axis_order(source):
    files.save_volume(source, VOLUME)
    for tile in (None, (2, 3, 5)):
        poolcli.pool_file(source, "out.npy", "max", kernel=2, tile=tile, force=True)
        np.testing.assert_array_equal(files.load_volume("out.npy"), POOLED, strict=True)


@pytest.mark.parametrize("name", files.IMAGE_SINKS)
def test_image_output_read_by_its_library_equals_the_array(name):
    poolcli.pool_file(files.save_volume("c.npy", VOLUME), name, "max", kernel=2)
    np.testing.assert_array_equal(files.load_volume(name), POOLED, strict=True)


@pytest.mark.parametrize("source", files.SOURCES)
def test_input_of_any_format_pools_to_ome_zarr_0_6(source):
    poolcli.pool_file(files.save_volume(source, VOLUME), "out.ome.zarr", "max", kernel=2, ngff="0.6")
    expected = POOLED.T if ".nii" in source else POOLED
    np.testing.assert_array_equal(files.load_volume("out.ome.zarr"), expected, strict=True)


@pytest.mark.parametrize("source", ["c.npy", "f.npy", "gzip.h5"])
@pytest.mark.parametrize("name", ["out.nrrd", "out.mha", "out.tif", "out.ome.tif"])
def test_compressed_image_output_with_small_buffers_equals_the_array(source, name, small_buffer_limits):
    poolcli.pool_file(files.save_volume(source, VOLUME), name, "max", kernel=2, compression="gzip")
    np.testing.assert_array_equal(files.load_volume(name), POOLED, strict=True)
    assert files.read_volume(name).is_compressed


def list_supported_dtypes():
    """Return each image output with each input type that it accepts."""
    return [
        (name, dtype) for name in files.IMAGE_SINKS for dtype in DTYPES if dtype not in REJECTED_DTYPES.get(name, ())
    ]


def make_full_range_array(dtype):
    """Return an array that only a type with the full range and precision of `dtype` can represent."""
    array = files.make_noise((5, 6, 7), dtype)
    if array.dtype.kind in "iu":
        array[0, 0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif array.dtype.kind == "f":
        array /= 7
    return array


@pytest.mark.parametrize(("name", "dtype"), list_supported_dtypes())
def test_image_output_with_representable_dtype_keeps_values_in_expected_dtype(name, dtype):
    array = make_full_range_array(dtype)
    poolcli.convert_file(files.save_volume("c.npy", array), name)
    poolcli.convert_file(name, "back.npy")
    actual = files.load_volume("back.npy")
    assert actual.dtype == WIDENED_DTYPES[name].get(dtype, dtype)
    assert actual.tolist() == array.tolist()


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, dtypes in REJECTED_DTYPES.items() for dtype in dtypes]
)
def test_image_output_with_unrepresentable_dtype_is_rejected(name, dtype):
    with pytest.raises(poolcli.PoolError, match="dtype"):
        poolcli.convert_file(files.save_volume("c.npy", make_full_range_array(dtype)), name)
    assert os.listdir() == ["c.npy"]


@pytest.mark.parametrize("source", files.IMAGE_SOURCES)
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.5, 0.9])
def test_image_input_when_truncated_is_rejected(source, kept_fraction):
    files.save_volume(source, files.make_noise((12, 40, 48)))
    data_path = Path("in.raw" if source.endswith(".nhdr") else source)
    if source.endswith(".zarr"):
        data_path /= "0/c/0/0/0"
    elif data_path.is_dir():
        data_path = sorted(data_path.iterdir())[3]
    os.truncate(data_path, int(data_path.stat().st_size * kept_fraction))
    with pytest.raises(poolcli.PoolError, match=r"truncated|corrupt|missing|empty"):
        poolcli.pool_file(source, "out.npy", "max", kernel=2)
    assert not os.path.exists("out.npy")


@pytest.mark.parametrize("name", files.SINKS)
@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i4", "u8", "i8", "f2", "f4", "f8"])
def test_array_output_with_any_dtype_round_trips(name, dtype):
    array = files.make_noise((3, 4, 5), dtype)
    if array.dtype.kind in "iu":
        array[0, 0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    poolcli.pool_file(files.save_volume("c.npy", array), name, "max", kernel=1)
    poolcli.pool_file(name, "back.npy", "max", kernel=1)
    widened = {"?": "u1", "f2": "f4"} if ".nii" in name else {}
    np.testing.assert_array_equal(files.load_volume("back.npy"), array.astype(widened.get(dtype, dtype)), strict=True)


@pytest.mark.parametrize("name", SINKS)
def test_output_with_any_tile_memory_and_threads_has_identical_bytes(name):
    files.save_volume("in.nii.gz", files.make_noise((70, 80, 90), "f4") / 7)
    contents = []
    for directory, options in enumerate(["", "--threads 1 --memory 256M", "--threads 3 --tile 9,50,4"]):
        run_cli(f"avg in.nii.gz -o {directory}/{name} -k 3 -s 2 -p 1 {options}")
        contents.append(
            {path.relative_to(str(directory)): data for path, data in read_directory_tree(str(directory)).items()}
        )
    assert contents[1] == contents[0]
    assert contents[2] == contents[0]


@pytest.mark.parametrize("name", SINKS)
def test_existing_output_is_replaced_only_with_force(name):
    files.save_volume("c.npy", VOLUME)
    run_cli(f"min c.npy -o {name} -k 2")
    assert_cli_error(f"max c.npy -o {name} -k 2", expected_message=[name, "--force"])
    run_cli(f"max c.npy -o {name} -k 2 --force")
    np.testing.assert_array_equal(files.load_volume(name), POOLED)
    assert sorted(os.listdir()) == ["c.npy", name]


@pytest.mark.parametrize("name", SINKS)
def test_output_that_aliases_the_input_is_rejected_with_force(name):
    poolcli.pool_file(files.save_volume("c.npy", VOLUME), name, "max", kernel=1)
    os.symlink(name, "soft" + name)
    os.symlink(".", "here")
    if os.path.isfile(name):
        os.link(name, "hard" + name)
    for alias in filter(os.path.exists, (name, "soft" + name, "hard" + name, "here/" + name)):
        with pytest.raises(poolcli.PoolError, match="an input is never replaced"):
            poolcli.pool_file(name, alias, "max", kernel=2, force=True)
    np.testing.assert_array_equal(files.load_volume(name), VOLUME)


@pytest.mark.parametrize("name", SINKS)
def test_output_with_unusual_path_in_new_directory_follows_umask(name):
    output_path = Path("a b:c/д 脳 %s {}") / f"-s:1 é{name.upper()}"
    run_cli("max", Path(files.save_volume("c.npy", VOLUME)), "-k 1 -o", output_path, umask=0o027)
    assert stat.S_IMODE(output_path.stat().st_mode) == (0o750 if output_path.is_dir() else 0o640)
    run_cli("max", output_path, "-o back.npy -k 2")
    np.testing.assert_array_equal(files.load_volume("back.npy"), POOLED)


@pytest.mark.parametrize("name", [*SINKS, "out.png"])
def test_update_skips_only_an_unmodified_output_with_equal_options(name):
    def run_update(**options):
        return poolcli.pool_file("c.npy", name, "max", update=True, **options).status

    files.save_volume("c.npy", VOLUME[0])
    assert run_update(kernel=2) == "ok"
    assert run_update(kernel=2) == "skipped"
    assert run_update(kernel=3) == "ok"
    os.utime(name, (0, 0))
    assert run_update(kernel=3) == "ok"


@pytest.mark.parametrize("name", files.SINKS)
@pytest.mark.parametrize("index_format", ["flat", "array", "coords"])
def test_unpool_from_array_formats_restores_maxima(name, index_format):
    array = np.random.default_rng(0).permutation(720).reshape(2, 3, 4, 5, 6).astype("i2") + 1
    options = {"kernel": 2, "index_format": index_format}
    poolcli.pool_file(files.save_volume("c.npy", array), name, "max", indices="i" + name, **options)
    poolcli.unpool_file(name, "back.npy", indices="i" + name, like="c.npy", **options)
    maxima = files.split_into_windows(array, (1, 1, 2, 2, 2)).max(-1)
    np.testing.assert_array_equal(files.load_volume("back.npy"), np.where(np.isin(array, maxima), array, 0))


@pytest.mark.parametrize("name", ["out.nrrd", "out.mha", "out.mgz", "out.tif", "out.ome.tif"])
@pytest.mark.parametrize("index_format", ["flat", "coords"])
@pytest.mark.parametrize("source", ["c.npy", "in.nii", "in.tif"])
@pytest.mark.parametrize("shape", [(6, 6, 6), (4, 6, 8)])
def test_unpool_from_image_formats_restores_maxima(name, index_format, source, shape):
    array = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype("i2") + 1
    options = {"kernel": 2, "index_format": index_format}
    poolcli.pool_file(files.save_volume(source, array), name, "max", indices="i" + name, **options)
    poolcli.unpool_file(name, "back.npy", indices="i" + name, like=source, **options)
    maxima = files.split_into_windows(array, 2).max(-1)
    np.testing.assert_array_equal(files.load_volume("back.npy"), np.where(np.isin(array, maxima), array, 0))


@pytest.mark.parametrize("name", ["out.h5", "out.zarr"])
@pytest.mark.parametrize("codec", ["none", "gzip", "gzip:6", "zstd", "blosc", "lz4"])
def test_chunked_output_with_any_codec_round_trips_with_its_chunk_shape(name, codec):
    array = files.make_noise((40, 40, 40))
    poolcli.pool_file(files.save_volume("c.npy", array), name, "max", kernel=1, compression=codec, chunks=(16, 32, 24))
    np.testing.assert_array_equal(files.load_volume(name), array)
    with open_source(Location(name)) as source:
        assert source.chunks == (16, 32, 24)
        assert source.volume.is_compressed == (codec != "none")
    poolcli.pool_file(name, "back.npy", "max", kernel=1)
    np.testing.assert_array_equal(files.load_volume("back.npy"), array)


@pytest.mark.parametrize("shape", [(23, 17, 29), (40, 1, 11), (2, 13, 9, 14), (200, 9)])
@pytest.mark.parametrize("name", ["out.nii", "out.nii.gz"])
def test_transposed_output_with_small_buffers_uses_scratch_file(shape, name, small_buffer_limits):
    array = files.make_noise(shape)
    assert poolcli.pool_file(files.save_volume("c.npy", array), name, "max", kernel=1, dry_run=True).plan["scratch"]
    poolcli.pool_file("c.npy", name, "max", kernel=1)
    np.testing.assert_array_equal(files.load_volume(name), np.moveaxis(array, 0, 3) if len(shape) == 4 else array)


def test_index_map_in_format_without_int32_is_rejected():
    assert_cli_error(
        f"max {files.save_volume('c.npy', files.make_noise((4, 4, 4)))} -k 2 -o out.mrc --indices i.mrc",
        expected_message="--indices",
    )
