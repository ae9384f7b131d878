"""Jobs stay within the memory limit, and decode each stored byte once."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import h5py
import nibabel
import numpy as np
import pytest

import poolcli
from poolcli.formats import raw
from poolcli.formats.hdf5 import source
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli

MEMORY_LIMIT_BYTES = 256 * 2**20


def save_sparse_npy(path, shape, dtype, nonzero_values):
    """Write a large NPY as a sparse file. `nonzero_values` maps an index, or a range on the first axis, to a value."""
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    for index, value in nonzero_values.items():
        array[slice(index.start, index.stop) if isinstance(index, range) else index] = value
    array.flush()
    return path


def save_gzipped_ones(path, shape, last_value):
    """Write a .nii.gz of int16 ones that ends in `last_value`. Repeating one gzip member makes any size cheap."""
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype("i2")
    member_voxels = 2**19
    member_count, remaining_voxels = divmod(int(np.prod(shape)) - 1, member_voxels)
    one = np.int16(1).tobytes()
    with open(path, "wb") as file:
        file.write(gzip.compress(header.binaryblock + bytes(4)))
        file.write(gzip.compress(one * member_voxels, 1) * member_count)
        file.write(gzip.compress(one * remaining_voxels + np.int16(last_value).tobytes(), 1))
    return path


def assert_peak_within_plan(arguments):
    """Assert that the planned memory is within the limit, and that the measured peak is within the plan."""
    arguments = (arguments, "--memory 256M --force")
    planned_bytes = json.loads(run_cli(*arguments, "--dry-run --json").stdout)["plan"]["memory"]
    assert planned_bytes <= MEMORY_LIMIT_BYTES
    if os.environ["POOLCLI_KERNELS"] != "general":  # a run that compiles is bounded only by the limit
        run_cli(*arguments, max_peak_bytes=MEMORY_LIMIT_BYTES)
    run_cli(*arguments, max_peak_bytes=planned_bytes)


def test_max_index_above_32_bits_is_exact():
    input_path = save_sparse_npy("in.npy", (1100, 2048, 2048), "u1", {(1090, 7, 9): 5})
    run_cli(
        f"max {input_path} -o out.npy --global --indices indices.npy --memory 256M", max_peak_bytes=MEMORY_LIMIT_BYTES
    )
    assert files.load_volume("out.npy").item() == 5
    assert files.load_volume("indices.npy").item() == 1090 * 2048**2 + 7 * 2048 + 9


@pytest.mark.parametrize(
    ("shape", "job", "output"),
    [
        ((4, 8192, 8192), "max -k 2", "out.nii.gz"),
        ((3 * 10**8,), "max -k 1000", "out.h5"),
        ((300, 700, 700), "max -k 31 -s 1 -p same", "out.zarr"),
        ((600, 700, 700), "sum --global --axes 1", "out.npy"),
    ],
)
def test_raw_input_larger_than_limit_stays_within_plan(shape, job, output):
    assert_peak_within_plan(f"{job} {save_sparse_npy('in.npy', shape, 'i2', {(-1,) * len(shape): 9})} -o {output}")
    assert files.load_volume(output)[(-1,) * len(shape)] == 9


def test_projection_to_png_stays_within_plan():
    assert_peak_within_plan(
        f"max --global --axes 0 {save_sparse_npy('in.npy', (4, 8192, 8192), 'i2', {(-1, -1, -1): 9})} -o out.png"
    )
    assert os.path.getsize("out.png") > 0


@pytest.mark.parametrize(
    ("shape", "job", "output", "expected_last_value"),
    [
        ((512, 512, 600), "max -k 3 -s 2 -p 1 --ceil", "out.h5", 9),
        ((8192, 8192, 3), "max -k 3 --ceil", "out.nii.gz", 9),
        ((128, 128, 64, 160), "sum --global --axes t", "out.nii.gz", 159 + 9),
        ((128, 128, 64, 160), "median --global --axes t", "out.npy", 1),
        ((512, 512, 600), "pyramid max --levels 7", "out.ome.zarr", 9),
    ],
)
def test_stream_larger_than_limit_stays_within_plan(shape, job, output, expected_last_value):
    assert_peak_within_plan(f"{job} {save_gzipped_ones('in.nii.gz', shape, 9)} -o {output}")
    result = files.load_volume(f"{output}:/7" if job.startswith("pyramid") else output)
    assert result.flat[-1] == expected_last_value


def test_job_over_limit_fails_and_suggests_sufficient_limit():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("d", (400, 512, 512), "i2", chunks=(400, 512, 512), compression="gzip")
    save_sparse_npy("in.npy", (400, 512, 512), "i2", {})
    for job, cause in (("max in.h5 -k 2", "stored chunk"), ("median in.npy --global", "one window")):
        message = assert_cli_error(job, "-o out.npy --memory 256M", expected_message=[cause, "or more"]).stderr
        suggested_limit = message.split("--memory ")[1].split()[0]
        run_cli(job, f"-o out.npy --memory {suggested_limit}", max_peak_bytes=int(suggested_limit[:-1]) * 2**20)
        os.remove("out.npy")


def test_batch_of_many_files_takes_no_more_memory_than_few():
    files.save_volume("0.nii.gz", files.make_noise((8, 8, 8)))
    for index in range(1, 600):
        os.link("0.nii.gz", f"{index}.nii.gz")

    def measure_peak_bytes(file_count):
        file_list = "".join(f"{index}.nii.gz\n" for index in range(file_count))
        return int(
            run_cli(
                "avg --files-from - -o out/ -k 2 -q -f", input=file_list, max_peak_bytes=MEMORY_LIMIT_BYTES
            ).stderr.split()[-1]
        )

    # Runs differ by several megabytes, and a retained decoder would add over 64 kB for each file.
    assert measure_peak_bytes(600) < measure_peak_bytes(50) + 16 * 2**20


@pytest.mark.parametrize(
    ("reducer", "options"),
    [
        ("avg", {"global_": True, "axes": "t"}),
        ("max", {"global_": True, "axes": "z", "indices": "depth.nii.gz"}),
        ("max", {"kernel": 3, "stride": 1, "padding": 1}),
        ("median", {"global_": True, "axes": "t"}),
    ],
)
def test_stream_in_small_steps_is_decompressed_once(reducer, options, small_buffer_limits, monkeypatch):
    array = files.make_noise((6, 5, 12, 11))
    read_sizes = []
    original_fill = raw.StreamSource._read_exactly

    def record_fill(source, buffer):
        read_sizes.append(len(buffer))
        original_fill(source, buffer)

    monkeypatch.setattr(raw.StreamSource, original_fill.__name__, record_fill)
    poolcli.pool_file(files.save_volume("in.nii.gz", array), "out.npy", reducer, **options)
    assert sum(read_sizes) == array.nbytes
    array_options = {name: value for name, value in options.items() if name != "indices"}
    array_options["axes"] = {"t": 3, "z": 2}.get(options.get("axes"), (0, 1, 2))
    np.testing.assert_array_equal(files.load_volume("out.npy"), poolcli.pool(array, reducer, **array_options))


@pytest.mark.parametrize("chunks", [(32, 32, 32), (1, 200, 210), (50, 21, 33)])
@pytest.mark.parametrize("options", [{"kernel": 2}, {"kernel": 3, "stride": 1, "padding": 1}, {"size": 37}])
def test_chunked_input_with_any_window_decodes_each_chunk_once(chunks, options, monkeypatch):
    array = files.make_noise((190, 200, 210), "f4")
    decoded_chunks = []
    original_decode = source.Hdf5Source._decode_chunk

    def record_decode(source, chunk_offset, shape):
        decoded_chunks.append(chunk_offset)
        return original_decode(source, chunk_offset, shape)

    monkeypatch.setattr(source.Hdf5Source, original_decode.__name__, record_decode)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("d", data=array, chunks=chunks)
    poolcli.pool_file("in.h5", "out.h5", "max", memory="256M", **options)
    assert set(Counter(decoded_chunks).values()) == {1}
    np.testing.assert_array_equal(files.load_volume("out.h5"), poolcli.pool(array, "max", **options))


def test_input_with_tiny_chunks_stays_within_plan():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("d", data=files.make_noise((100_000, 3)), chunks=(1, 3))
    assert_peak_within_plan("max in.h5 -o out.npy -k 2,1")
    np.testing.assert_array_equal(
        files.load_volume("out.npy"), files.split_into_windows(files.load_volume("in.h5"), (2, 1)).max(-1)
    )


def test_global_median_of_long_axis_stays_within_plan():
    assert_peak_within_plan(
        f"median {save_sparse_npy('in.npy', (16_000_000,), 'u1', {range(8_000_000): 7})} -o out.npy --global"
    )
    assert files.load_volume("out.npy").item() == 3.5


def test_job_with_too_many_labels_fails_within_limit():
    files.save_volume("c.npy", np.random.default_rng(0).integers(0, 2**30, (160,) * 3, "i4"))
    for job in ("pyramid mode c.npy --levels 8", "mode c.npy -k 2 --lost-labels"):
        assert_cli_error(
            job, "-o out.h5 --memory 256M", expected_message="distinct labels", max_peak_bytes=MEMORY_LIMIT_BYTES
        )


def test_sliding_window_larger_than_limit_stays_within_plan():
    nonzero_values = {(5,): 3, (150_000_000,): 7}
    assert_peak_within_plan(
        f"max {save_sparse_npy('in.npy', (160_000_000,), 'i2', nonzero_values)} -o out.npy -k 130000000 -s 1000"
    )
    np.testing.assert_array_equal(files.load_volume("out.npy"), [3] + [0] * 20_000 + [7] * 10_000)


@pytest.mark.parametrize(("side_length", "kernel", "memory"), [(200, 151, "256M"), (600, 201, "8G")])
def test_plan_with_very_wide_windows_has_few_steps(side_length, kernel, memory):
    options = {"kernel": kernel, "stride": 1, "padding": "same", "memory": memory, "dry_run": True}
    assert (
        poolcli.pool_file(save_sparse_npy("in.npy", (side_length,) * 3, "f4", {}), "out.npy", "avg", **options).plan[
            "steps"
        ]
        < 100
    )


def test_job_with_halo_near_limit_takes_two_passes():
    save_sparse_npy("in.npy", (400, 400, 400), "i2", {(5, 399, 0): 9, (250, 250, 250): 7})
    job = "max in.npy -o out.npy -k 301 -s 1"
    assert json.loads(run_cli(job, "--memory 256M --dry-run --json").stdout)["plan"]["scratch"]
    assert_peak_within_plan(job)
    expected = np.full((100, 100, 100), 7)
    expected[:6, -1, 0] = 9
    np.testing.assert_array_equal(files.load_volume("out.npy"), expected)
    assert sorted(os.listdir()) == ["in.npy", "out.npy"]


def test_wide_window_with_compressed_mask_takes_two_passes():
    mask = np.ones((300, 300, 300), "u1", order="F")
    mask[250, 250, 250] = mask[:, 0] = 0
    save_sparse_npy("in.npy", mask.shape, "i2", {(5, 299, 0): 9, (250, 250, 250): 7})
    job = f"max in.npy -o out.npy -k 301 -s 1 -p same --mask {files.save_volume('mask.nii.gz', mask)}"
    assert json.loads(run_cli(job, "--memory 256M --dry-run --json").stdout)["plan"]["scratch"]
    assert_peak_within_plan(job)
    expected = np.zeros(mask.shape, "i2")
    expected[:156, 149:, :151] = 9
    np.testing.assert_array_equal(files.load_volume("out.npy"), expected)


def test_two_passes_with_short_first_axis_divide_the_wide_axes():
    options = {"kernel": (2, 300, 300, 300), "stride": 1, "padding": "same", "memory": "256M", "dry_run": True}
    input_path = save_sparse_npy("in.npy", (2, 350, 330, 310), "i8", {})
    assert poolcli.pool_file(input_path, "out.npy", "max", **options).plan["steps"] < 1000


@pytest.mark.parametrize("reducer", ["median", "mode"])
def test_sliding_histogram_over_sphere_of_distinct_floats_stays_within_plan(reducer):
    np.save("in.npy", np.random.default_rng(0).random((1100, 1200), "f4"))
    assert_peak_within_plan(f"{reducer} in.npy -o out.npy --radius 7")


def test_median_with_histogram_over_limit_falls_back_to_sorting():
    array = np.random.default_rng(0).random((103, 100, 100))
    expected = [np.median(array[start : start + 100]) for start in range(4)]
    assert poolcli.pool(array, "median", kernel=100, stride=1, memory="32M").ravel().tolist() == expected


@pytest.mark.parametrize(
    ("shape", "job"),
    [
        ((256, 400, 400), "max -k 1,1,2 -o out.zarr --compression zstd:12 --chunks 128 --threads 16"),
        ((256, 400, 400), "max -k 1,1,2 -o out.h5 --compression zstd:12 --chunks 128 --threads 16"),
        ((16, 200, 200), "max -k 1 -o out.h5 --chunks 2"),
        ((400, 400, 400), "max -k 2 -o out.h5 --indices indices.h5 --index-format coords"),
    ],
)
def test_job_with_large_encoders_or_tiny_chunks_stays_within_plan(shape, job):
    np.save("in.npy", np.tile(files.make_noise((8, *shape[1:]), "u1"), (shape[0] // 8, 1, 1)))
    assert_peak_within_plan(f"{job} in.npy")


def test_global_mode_of_volume_larger_than_limit_stays_within_plan():
    assert_peak_within_plan(
        f"mode {save_sparse_npy('in.npy', (600, 512, 512), 'u2', {range(300): 7})} -o out.npy --global"
    )
    assert files.load_volume("out.npy").item() == 7  # a tie, and 7 comes first


def test_unpool_with_coordinate_index_map_stays_within_plan():
    save_sparse_npy("in.npy", (160, 512, 512), "i2", {(-1, -1, -1): 9})
    run_cli("max in.npy -o peaks.npy -k 2 --indices indices.h5 --index-format coords --compression gzip")
    assert_peak_within_plan("unpool peaks.npy --indices indices.h5 --index-format coords --like in.npy -k 2 -o out.npy")
    assert np.load("out.npy", "r")[-1, -1, -2:].tolist() == [0, 9]


def test_across_with_scratch_copies_on_many_threads_stays_within_limit():
    volume = files.make_noise((91, 109, 30), "f4")
    files.save_volume("0.nii.gz", volume)
    files.save_volume("flipped.nii.gz", volume[::-1], affine=[[-1, 0, 0, 90], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    for index in range(1, 100):
        shutil.copy("0.nii.gz", f"{index}.nii.gz")
    inputs = [f"{name}.nii.gz" for name in (*range(100), "flipped")]
    run_cli("avg", *inputs, "--across -o out.nii --threads 32 --memory 256M", max_peak_bytes=2**28)
    np.testing.assert_array_equal(files.load_volume("out.nii"), volume)


def test_pyramid_of_scattered_labels_stays_within_limit():
    labels = np.random.default_rng(0).integers(1, 20000, (64, 128, 128)).astype("u2")
    run_cli(
        "pyramid mode",
        files.save_volume("c.npy", labels),
        "--levels 6 -o out.ome.zarr --memory 256M",
        max_peak_bytes=256 * 2**20,
    )
    windows = files.split_into_windows(labels, 64)
    top_level = files.load_volume("out.ome.zarr:/6")
    for index in np.ndindex(top_level.shape):
        counts = np.bincount(windows[index])
        assert counts[top_level[index]] == counts.max()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_llvm_library_after_linking_is_not_resident():
    script = """
import numpy, poolcli, psutil
poolcli.pool(numpy.ones((8, 8, 8), "f4"), "max", kernel=2)
print(*(mapping.rss for mapping in psutil.Process().memory_maps() if "libllvmlite" in mapping.path))
"""
    resident_bytes = int(subprocess.check_output([sys.executable, "-c", script]))
    assert resident_bytes < 12 * 2**20


@pytest.mark.parametrize(
    "steps",
    [
        ["smooth --sigma 1vox", "calc x>2", "max --radius 2", "calc input-x"],
        ["calc x*2", "calc x/max(x)-percentile(x,90)", "avg -k 2"],
        ["resample --voxel-size 0.9 --interpolation linear", "calc x>2", "stats --stats sum"],
    ],
)
def test_chain_on_stream_larger_than_limit_stays_within_plan(steps):
    output = "out.tsv" if "stats" in steps[-1] else "out.nii.gz"
    arguments = [*steps[0].split(), save_gzipped_ones("in.nii.gz", (512, 512, 400), 9), "-o", output]
    assert_peak_within_plan([*arguments, *(f"--then={step}" for step in steps[1:])])


def test_tiff_pyramid_of_plane_above_the_limit_stays_within_plan():
    input_path = save_sparse_npy("in.npy", (3000, 25_000), "f4", {(2999, 24_999): 5})
    assert_peak_within_plan(f"pyramid max {input_path} --compression zstd:1 -o out.ome.tif")
    assert files.read_with_poolcli("out.ome.tif:7")[-1, -1] == 5
