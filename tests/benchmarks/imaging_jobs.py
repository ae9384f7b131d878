"""Benchmarks of resampling, ROI statistics, cohorts and scanner formats. MRtrix must be on the PATH."""

import os
from functools import cache, partial
from unittest import mock

import nibabel
import numpy as np
import scipy.ndimage
import tifffile

import poolcli
from poolcli.runtime.system import count_usable_cpus
from tests.benchmarks.processes import (
    DCM2NIIX,
    NIIMATH,
    PEER_COMMAND,
    check_downsampled,
    compare_commands,
    get_input_path,
    get_study_paths,
    get_volume,
    make_inflate_floor,
)
from tests.benchmarks.timing import Row, measure_best_times, time_call
from tests.support import dicom_files, files
from tests.support.servers import WebServer

OUTPUT = "out/result.nii.gz"
MRTRIX_FLAGS = f"-quiet -nthreads {count_usable_cpus()}"
TIME_POINT_COUNT = 270


def save_rotated_grid(name, degrees):
    """Save grid.nii, with 2 mm voxels rotated by `degrees` about the center. Return the input shape and the affine."""
    shape = np.array(get_volume(name).shape[::-1])
    affine = np.eye(4)
    affine[:3, :3] = 2 * nibabel.eulerangles.euler2mat(*np.radians([degrees, degrees / 2, 0]))
    affine[:3, 3] = (shape - 1) / 2 - affine[:3, :3] @ (shape // 2 - 1) / 2
    files.save_volume("grid.nii", np.zeros(shape // 2, "u1"), affine=affine)
    return shape, affine


def measure_resampling(title, name, degrees, peer, min_speedup):
    """Time `avg --like` against `peer`. mrgrid averages linear samples; niimath takes one sample, which aliases."""
    source = get_input_path(name, ".nii.gz")
    shape, affine = save_rotated_grid(name, degrees)

    def verify_output():
        """Away from edges, averaging and interpolating differ only by noise."""
        output_indices = np.indices((20, 20, 20)).reshape(3, -1).T + shape // 4 - 10
        input_indices = np.rint(nibabel.affines.apply_affine(affine, output_indices)).astype(int)
        assert (
            np.abs(
                files.load_volume(OUTPUT)[tuple(output_indices.T)] - get_volume(name).T[tuple(input_indices.T)]
            ).mean()
            < 20
        )

    peers = {
        "mrgrid": f"mrgrid {MRTRIX_FLAGS} {source} regrid -template grid.nii -interp linear {OUTPUT}",
        "niimath": f"{NIIMATH} {source} -p {count_usable_cpus()} -reslice grid.nii {OUTPUT}",
    }
    return compare_commands(
        title,
        f"avg {source} --like grid.nii -o {OUTPUT}",
        {peer: peers[peer]},
        verify_output,
        min_speedup,
        3,
        make_inflate_floor(source),
    )


@cache
def get_time_series():
    """Save a 4D time series, once, and return its path and array."""
    frame = np.asarray(get_volume("frame"))
    noise = np.random.default_rng(0).normal(0, 20, frame.size + 97 * TIME_POINT_COUNT).astype("i2")
    array = np.stack([frame + noise[97 * t :][: frame.size].reshape(frame.shape) for t in range(TIME_POINT_COUNT)]).T
    return files.save_volume("bold.nii.gz", array), array


def measure_temporal_std(title):
    source, array = get_time_series()
    peers = {
        "niimath": f"{NIIMATH} {source} -Tstd {OUTPUT}",
        "mrmath": f"mrmath {MRTRIX_FLAGS} {source} std -axis 3 {OUTPUT}",
        "NumPy": PEER_COMMAND.format("compute_std_with_numpy", source, OUTPUT),
    }

    def verify_output():
        assert np.allclose(files.load_volume(OUTPUT)[..., 30], array[:, :, 30].std(-1, ddof=1), 1e-3)

    return compare_commands(
        title, f"std {source} --global --axes t -o {OUTPUT}", peers, verify_output, 2.2, 3, make_inflate_floor(source)
    )


def measure_region_series(title):
    source, array = get_time_series()
    atlas = np.arange(6 * 6 * 5, dtype="i2").reshape(6, 6, 5).repeat(16, 0).repeat(16, 1).repeat(12, 2)
    input_paths = f"{source} {files.save_volume('atlas.nii.gz', atlas)}"
    peers = {
        name: PEER_COMMAND.format(f"average_regions_with_{name.lower()}", input_paths, "out/series.npy")
        for name in ("NumPy", "nilearn")
    }

    def verify_output():
        is_poolcli_output = os.path.exists("out/series.tsv")
        means = (
            np.loadtxt("out/series.tsv", skiprows=1, usecols=-1)
            if is_poolcli_output
            else np.load("out/series.npy").T.ravel()
        )
        assert np.allclose(means[:TIME_POINT_COUNT], array[atlas == 1].mean(0), atol=1)

    arguments = f"stats {source} --by atlas.nii.gz --stats mean -o out/series.tsv"
    return compare_commands(title, arguments, peers, verify_output, 3.5, 3, make_inflate_floor(source))


def measure_group_mean(title):
    def verify_output():
        assert np.allclose(files.load_volume(OUTPUT).T, get_volume("t1"), 1e-5)

    peers = {"mrmath": f"mrmath {MRTRIX_FLAGS} study/* mean {OUTPUT}"}
    floor = make_inflate_floor(*get_study_paths()[:: count_usable_cpus()])
    return compare_commands(title, f"avg study/*.nii.gz --across -o {OUTPUT}", peers, verify_output, 3, 3, floor)


def measure_spherical_kernel(title):
    source = get_input_path("t1", ".nii.gz")

    def verify_output():
        footprint = np.linalg.norm(np.indices((9, 9, 9)) - 4, axis=0) <= 4
        expected = scipy.ndimage.maximum_filter(get_volume("t1")[80:89], footprint=footprint)
        assert np.array_equal(files.load_volume(OUTPUT).T[84, 4:-4, 4:-4], expected[4, 4:-4, 4:-4])

    peers = {"niimath": f"{NIIMATH} {source} -kernel sphere 4 -dilF {OUTPUT}"}
    return compare_commands(
        title, f"max {source} --radius 4mm -o {OUTPUT}", peers, verify_output, 10, 3, make_inflate_floor(source)
    )


def measure_sphere_against_cube(title, reducer, dtype, radius, rank):
    """Time a sphere against its enclosing cube, on the center of the T1 or, for a `rank` of 2, on its planes."""
    volume = get_volume("t1")[64:112, 64:192, 64:192]
    fractions = np.random.default_rng(0).random(volume.shape)  # they make nearly all floats distinct
    array = (volume + fractions).astype(dtype)
    pool_array = partial(poolcli.pool, array, reducer, axes=range(3 - rank, 3), memory="256M")
    calls = {
        "sphere": partial(pool_array, radius=radius),
        "cube": partial(pool_array, kernel=2 * radius + 1, sliding=True),
    }
    seconds, cube_seconds = measure_best_times(calls).values()
    return Row(title, seconds, "its cube", cube_seconds, meets_goal=seconds <= 2 * cube_seconds)


def measure_dicom(title):
    dicom_files.save_series("series", np.asarray(get_volume("ct")))
    output = "out/half.nii"
    convert_command = f"{DCM2NIIX} -b n -z n -y n -f whole -o out series > /dev/null"
    peers = {
        "SimpleITK": PEER_COMMAND.format("halve_dicom_with_simpleitk", "series", output),
        "dcm2niix+niimath": f"{convert_command} && {NIIMATH} out/whole.nii -subsamp2offc -gz 0 {output} -odt input",
    }
    return compare_commands(
        title, f"avg series -k 2 --dtype same -o {output}", peers, lambda: check_downsampled(output, "ct"), 2, 3
    )


def measure_deflated_tiff(title, rows_per_strip=None):
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "rowsperstrip": rows_per_strip}
    tifffile.imwrite("mid.tif", get_volume("mid"), **options)
    peers = {"tifffile+tinybrain": PEER_COMMAND.format("halve_with_tifffile_tinybrain", "mid.tif", "out/half.tif")}
    output = "out/half.tif"
    return compare_commands(
        title, f"avg mid.tif -k 2 --dtype same -o {output}", peers, lambda: check_downsampled(output, "mid"), 1.3, 3
    )


def measure_raw_format(title, suffix):
    source = "mid" + suffix
    output = "out/half.nii"
    poolcli.convert_file(get_input_path("mid", ".nii"), source, force=True, quiet=True)
    peers = {} if suffix == ".mgz" else {"SimpleITK": PEER_COMMAND.format("halve_with_simpleitk", source, output)}
    arguments = f"avg {source} -k 2 --dtype same -o {output}"
    return compare_commands(title, arguments, peers, lambda: check_downsampled(output, "mid"), 2 if peers else None, 2)


def measure_remote_store(title):
    with WebServer(".", delay=0.03) as server:
        source = f"{server.url}/{get_input_path('mid', '.zarr')}"
        output = "out/half.npy"
        peers = {"tensorstore": PEER_COMMAND.format("halve_url_with_tensorstore", source + "/", output)}
        return compare_commands(
            title,
            f"avg {source} -k 2 --dtype same -o {output}",
            peers,
            lambda: check_downsampled(output, "mid"),
            1 / 1.5,
            3,
        )


def measure_scaling(title, reducer, options):
    """Check that a warm call from Python takes at most 11 times as long as on a tenth of the input."""

    def time_job(name):
        source = get_input_path(name, ".nii")
        shape, _ = save_rotated_grid(name, 2)
        files.save_volume(
            "atlas.nii", (np.indices(shape, "i2", sparse=True)[0] // 16 + np.zeros(shape, "i2")).astype("u1")
        )
        if reducer == "stats":
            call = partial(poolcli.stats, source, **options)
        else:
            call = partial(poolcli.pool_file, source, "grown.nii", reducer, force=True, quiet=True, **options)
        with mock.patch.dict(os.environ, POOLCLI_KERNELS="tuned"):
            return min(time_call(call)[0] for _ in range(3))

    max_seconds = 11 * time_job("slab")
    large_seconds = time_job("mid")
    return Row(title, large_seconds, "11 of a tenth", max_seconds, meets_goal=large_seconds <= max_seconds)


# The reducer, the type, the radius in voxels, and the number of pooled axes.
SPHERE_RANK_JOBS = [
    ("median", "i2", 3, 3),
    ("median", "i2", 9, 3),
    ("median", "f4", 9, 3),
    ("median", "i2", 20, 2),
    ("mode", "u1", 9, 3),
    ("mode", "i4", 20, 2),
]

SCALING_JOBS = {
    "an oblique grid": ("avg", {"like": "grid.nii"}),
    "a shape": ("avg", {"shape": (100, 100, 29)}),
    "a ball": ("max", {"radius": 2}),
    "a masked std": ("std", {"kernel": 4, "mask": "atlas.nii"}),
    "regions": ("stats", {"by": "atlas.nii"}),
}


def list_benchmarks():
    """Yield each benchmark as (title, measuring function, *arguments)."""
    yield "300 MB .nii.gz onto a parallel grid", measure_resampling, "mid", 0, "mrgrid", 20
    yield "300 MB .nii.gz onto a parallel grid, against one sample", measure_resampling, "mid", 0, "niimath", 2
    yield "T1 .nii.gz onto an oblique grid", measure_resampling, "t1", 20, "mrgrid", 4
    yield "T1 .nii.gz onto an oblique grid, against one sample", measure_resampling, "t1", 20, "niimath", 1
    yield "300 MB .nii.gz, temporal std", measure_temporal_std
    yield "300 MB .nii.gz, a series for each of 179 regions", measure_region_series
    yield "24 T1 .nii.gz, their mean", measure_group_mean
    yield "T1 .nii.gz, max in a 4 mm ball", measure_spherical_kernel
    for reducer, dtype, radius, rank in SPHERE_RANK_JOBS:
        title = f"{np.dtype(dtype).name} T1 from Python, {reducer} in a {rank}D ball of radius {radius}"
        yield title, measure_sphere_against_cube, reducer, dtype, radius, rank
    yield "500 DICOM slices halved", measure_dicom
    yield "300 MB deflated TIFF halved", measure_deflated_tiff
    yield "300 MB deflated TIFF in strips of 8 kB halved", measure_deflated_tiff, 8
    yield from ((f"300 MB {suffix} halved", measure_raw_format, suffix) for suffix in (".nrrd", ".mha", ".mrc", ".mgz"))
    yield "300 MB Zarr halved, 30 ms away", measure_remote_store
    yield from ((f"300 MB .nii from Python, {name}", measure_scaling, *job) for name, job in SCALING_JOBS.items())
