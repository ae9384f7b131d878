"""File-to-file benchmarks of whole processes, on noisy scan-like data, with the inputs in the page cache."""

import compileall
import os
import tempfile
import zlib
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import zarr
from isal import isal_zlib

import poolcli
from poolcli.runtime.system import count_usable_cpus
from tests.benchmarks import acquisition_jobs, chain_jobs, compressed_formats, imaging_jobs, resampling_jobs
from tests.benchmarks.processes import (
    NIIMATH,
    PEER_COMMAND,
    POOLCLI_COMMAND,
    check_downsampled,
    compare_commands,
    get_input_path,
    get_study_paths,
    get_volume,
    make_fsync_floor,
    make_inflate_floor,
    make_parallel_floor,
)
from tests.benchmarks.timing import Row, time_call
from tests.support import files

SUFFIXES = (".nii.gz", ".nii", ".h5", ".npy", ".zarr")


def measure_halving(title, name, peer_names, min_speedup):
    source = get_input_path(name, ".nii.gz")
    output = "out/half.nii.gz"
    peers = {
        "niimath": f"{NIIMATH} {source} -subsamp2offc {output}",
        "SimpleITK": PEER_COMMAND.format("halve_with_simpleitk", source, output),
        "nibabel+tinybrain": PEER_COMMAND.format("halve_with_nibabel_tinybrain", source, output),
    }
    selected_peers = {peer: command for peer, command in peers.items() if peer in peer_names}
    return compare_commands(
        title,
        f"avg {source} -o {output} -k 2",
        selected_peers,
        lambda: check_downsampled(output, name),
        min_speedup,
        floor=make_inflate_floor(source),
    )


def measure_max_filter(title):
    source = get_input_path("t1", ".nii.gz")
    output = "out/max.nii.gz"

    def verify_output():
        windows = np.lib.stride_tricks.sliding_window_view(get_volume("t1")[80:83], (3, 3, 3))
        assert np.array_equal(files.load_volume(output).T[81, 1:-1, 1:-1], windows.max((3, 4, 5))[0])

    peers = {"niimath": f"{NIIMATH} {source} -dilF {output}"}
    return compare_commands(
        title, f"max {source} -o {output} -k 3 -s 1 -p 1", peers, verify_output, 5, floor=make_inflate_floor(source)
    )


def measure_batch(title):
    paths = get_study_paths()
    peers = {"niimath, xargs": f"ls study | xargs -P {count_usable_cpus()} -I@ {NIIMATH} study/@ -subsamp2offc out/@"}
    halved = files.split_into_windows(get_volume("t1"), 2).mean(-1, "f4")
    floor = make_parallel_floor(lambda path: (make_inflate_floor(path)(), isal_zlib.compress(halved, 2)), paths)
    return compare_commands(
        title, "avg study/*.nii.gz -o out/ -k 2", peers, lambda: check_downsampled("out/23.nii.gz", "t1"), 3.5, 3, floor
    )


def measure_hdf5(title):
    source = get_input_path("mid", ".h5")
    output = "out/half.h5"
    peers = {
        "h5py+tinybrain": PEER_COMMAND.format("halve_with_h5py_tinybrain", source, output),
        "dask": PEER_COMMAND.format("halve_hdf5_with_dask", source, output),
    }
    with h5py.File(source) as file:
        chunks = [
            file["data"].id.read_direct_chunk([chunk_slice.start for chunk_slice in box])[1]
            for box in file["data"].iter_chunks()
        ]
    floor = make_parallel_floor(lambda chunk: len(isal_zlib.decompress(chunk, bufsize=2 * 64**3)), chunks)
    return compare_commands(
        title,
        f"avg {source} -o {output} -k 2 --dtype same",
        peers,
        lambda: check_downsampled(output, "mid"),
        5,
        3,
        floor,
    )


def measure_uncompressed(title, name, suffix, script=None):
    source = get_input_path(name, suffix)
    output = "out/half" + suffix
    peers = {"NumPy": PEER_COMMAND.format(script, source, output)} if script else {}
    verify_output = partial(check_downsampled, output, name, np.max)
    floor = make_fsync_floor(get_volume(name).nbytes // 8)
    return compare_commands(
        title, f"max {source} -o {output} -k 2", peers, verify_output, 2 if peers else None, floor=floor
    )


def measure_pyramid(title):
    source = get_input_path("big", ".npy")
    output = "out/levels.ome.zarr"

    def verify_output():
        group = zarr.open_group(output, mode="r")
        paths = sorted(name for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array))
        assert len(paths) == 5
        check_downsampled(f"{output}:/{paths[2]}", "big", factor=4)

    peers = {
        "dask": PEER_COMMAND.format("build_pyramid_with_dask", source, output),
        "ngff-zarr": PEER_COMMAND.format("build_pyramid_with_ngff_zarr", source, output),
    }
    return compare_commands(title, f"pyramid avg {source} -o {output} --levels 4", peers, verify_output, 6, 2)


def measure_filter(title, arguments, **options):
    source = get_input_path("t1", ".nii.gz")
    output = "out/pooled.nii.gz"

    def verify_output():
        expected = poolcli.pool(get_volume("t1").T, arguments.split()[0], spacing=1, **options)
        assert np.array_equal(files.load_volume(output), expected)

    return compare_commands(title, f"{arguments} {source} -o {output}", {}, verify_output, round_count=3)


def measure_format_pair(title, source_suffix, output_suffix):
    output = "out/half" + output_suffix
    arguments = f"max {get_input_path('mid', source_suffix)} -o {output} -k 2"
    return compare_commands(
        title,
        arguments,
        {},
        lambda: check_downsampled(output, "mid", np.max, transposed=".nii" in source_suffix),
        round_count=2,
    )


def measure_inspection(title, command, suffix):
    output = " -o out/slices.png" if command == "preview" else ""
    return compare_commands(title, f"{command} {get_input_path('mid', suffix)}{output}", {}, None, round_count=3)


def measure_memory_limit(title, arguments):
    """Compare a job whose windows exceed --memory 256M with the same job under 4G."""
    command = f"{arguments} {get_input_path('mid', '.npy')} -o out/wide.npy --memory "
    checksums = set()

    def verify_output():
        checksums.add(zlib.crc32(np.load("out/wide.npy", mmap_mode="r")))
        assert len(checksums) == 1

    return compare_commands(
        title, command + "256M", {"poolcli with 4G": POOLCLI_COMMAND.format(command + "4G")}, verify_output, 1 / 2, 2
    )


def measure_cluster_overhead(title):
    """Measure the scheduler's overhead per task, with one tile of negligible cost in each task."""
    import distributed

    from poolcli.engine import cluster

    np.save("tiny.npy", np.zeros((1000, 2, 16), "u1"))
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as local_cluster:
        default_batch_bytes = cluster.MAX_BATCH_BYTES
        cluster.MAX_BATCH_BYTES = 1
        options = {"kernel": (1, 2, 2), "tile": (1, 1, 8), "force": True, "scheduler": local_cluster.scheduler_address}
        seconds = min(
            time_call(lambda: poolcli.pool_file("tiny.npy", "tiny_out.npy", "max", **options))[0] for _ in range(2)
        )
        cluster.MAX_BATCH_BYTES = default_batch_bytes
    return Row(title, seconds / 1000)


def list_benchmarks():
    """Yield each benchmark as (title, measuring function, *arguments)."""
    yield "T1 .nii.gz halved, against scripts", measure_halving, "t1", ("SimpleITK", "nibabel+tinybrain"), 1
    yield "T1 .nii.gz halved, against C", measure_halving, "t1", ("niimath",), 1.3
    yield "T1 .nii.gz, 3³ max filter", measure_max_filter
    yield "24 T1 .nii.gz halved", measure_batch
    yield "300 MB .nii.gz halved", measure_halving, "mid", ("niimath", "SimpleITK", "nibabel+tinybrain"), 3
    yield "300 MB gzip+shuffle HDF5 halved", measure_hdf5
    yield (
        "2 GB NPY, max 2³, against slicing a memory map whole",
        measure_uncompressed,
        "big",
        ".npy",
        "halve_with_numpy_slices",
    )
    yield (
        "2 GB NPY, max 2³, against slicing it plane by plane",
        measure_uncompressed,
        "big",
        ".npy",
        "halve_with_numpy_planes",
    )
    yield "2 GB .nii, max 2³", measure_uncompressed, "big", ".nii"
    yield "0.2 GB NPY, max 2³", measure_uncompressed, "tenth", ".npy"
    yield "2 GB NPY, pyramid of 4 more levels", measure_pyramid
    yield from imaging_jobs.list_benchmarks()
    yield from resampling_jobs.list_benchmarks()
    yield from compressed_formats.list_benchmarks()
    yield from chain_jobs.list_benchmarks()
    yield from acquisition_jobs.list_benchmarks()
    yield "T1 .nii.gz, 3³ median filter", partial(measure_filter, kernel=3, stride=1), "median -k 3 -s 1"
    yield "T1 .nii.gz, mode at 1.5 mm", partial(measure_filter, voxel_size=1.5), "mode --voxel-size 1.5"
    yield (
        "T1 .nii.gz, avg 5³ ignoring 0",
        partial(measure_filter, kernel=5, stride=1, ignore=0),
        "avg -k 5 -s 1 --ignore 0",
    )
    yield "300 MB NPY, sliding max 301³ under 256M", measure_memory_limit, "max -k 301 --sliding"
    yield "one empty task on a cluster of 2 workers", measure_cluster_overhead
    for source in SUFFIXES:
        yield from (
            (f"300 MB {source} to {output}, max 2³", measure_format_pair, source, output) for output in SUFFIXES
        )
    for command in ("info", "preview"):
        yield from (
            (f"300 MB {suffix}, {command}", measure_inspection, command, suffix)
            for suffix in (".nii.gz", ".h5", ".npy")
        )


def measure_rows(is_selected):
    """Yield a Row for each benchmark whose title satisfies `is_selected`."""
    compileall.compile_dir(Path(poolcli.__file__).parent, quiet=1)
    original_directory = os.getcwd()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        try:
            yield from (
                measure(title, *arguments) for title, measure, *arguments in list_benchmarks() if is_selected(title)
            )
        finally:
            os.chdir(original_directory)


def format_summary(rows):
    """Return a sentence that counts the `rows` that meet their goal."""
    outcomes = [row.meets_goal for row in rows if row.meets_goal is not None]
    return f"File to file: {sum(outcomes)} of {len(outcomes)} rows with a goal meet it."
