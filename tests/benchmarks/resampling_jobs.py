"""Benchmarks of resample and smooth, file to file and in memory. MRtrix must be on the PATH."""

import tempfile
from functools import cache, partial

import nibabel
import numpy as np
import scipy.ndimage

import poolcli
from poolcli.runtime.system import count_usable_cpus
from tests.benchmarks.imaging_jobs import MRTRIX_FLAGS
from tests.benchmarks.processes import NIIMATH, PEER_COMMAND, compare_commands, get_volume, make_fsync_floor
from tests.benchmarks.timing import Row, measure_best_times, time_call
from tests.support import files, resampling
from tests.support.grids import make_affine, make_rotation, save_grid

CT_SPACING = (0.82, 0.82, 3.0)
SERIES_LENGTH = 200
MEMORY_LIMIT_BYTES = 256 * 2**20
_THREADS = f"-p {count_usable_cpus()}"


@cache
def save_input(name):
    """Save the T1, the thick-slice CT or its labels under the file `name`, once. Return the array and the affine."""
    if name.startswith("t1"):
        array = get_volume("t1").T
        affine = np.eye(4)
    else:
        array = get_volume("thick").T
        affine = make_affine(CT_SPACING)
    if "dseg" in name:
        blobs = scipy.ndimage.uniform_filter(array.astype("f4"), (15, 15, 5))
        array = np.where(blobs > 300, blobs // 12, 0).astype("u1")
    files.save_volume(name, array, affine=affine)
    return array, affine


def make_centered_grid(shape, affine, spacing, degrees):
    """Return the shape and the affine of a grid over the same extent as a volume, rotated about its center."""
    grid_shape = np.ceil(np.array(shape) * np.diag(affine)[:3] / spacing).astype(int)
    grid_affine = make_rotation(degrees, degrees / 2, degrees / 3) @ make_affine(spacing)
    center = nibabel.affines.apply_affine(affine, (np.array(shape) - 1) / 2)
    grid_affine[:3, 3] = center - grid_affine[:3, :3] @ (grid_shape - 1) / 2
    return tuple(grid_shape), grid_affine


def check_interior(output, array, locate_points, method):
    """Assert that a cube inside `output` is about `array` at the positions that `locate_points` gives its indices."""
    image = nibabel.load(output)
    corner = np.array(image.shape) // 3
    actual = image.dataobj[tuple(slice(start, start + 24) for start in corner)]
    positions = locate_points(np.indices(actual.shape) + corner[:, None, None, None].astype("f8"))
    expected = resampling.interpolate(array, positions, "nearest" if method == "label" else "linear")
    if method == "label":
        assert np.mean(actual == expected) > 0.9
    else:
        assert np.abs(actual - expected).mean() < (0.6 if method == "linear" else 8)


def measure_grid(title, name, spacing, degrees, method, min_speedup, suffix=".nii"):
    source = name + suffix
    output = "out/result" + suffix
    array, affine = save_input(source)
    grid_shape, grid_affine = make_centered_grid(array.shape, affine, spacing, degrees)
    save_grid(grid_shape, grid_affine, "grid.nii")
    peers = {"SimpleITK": PEER_COMMAND.format(f"resample_with_simpleitk {method}", f"{source} grid.nii", output)}
    if method == "linear":  # MRtrix's cubic is a Catmull-Rom spline, which is another result
        mrtrix_options = "-template grid.nii -interp linear -oversample 1"
        peers["mrgrid"] = f"mrgrid {MRTRIX_FLAGS} {source} regrid {mrtrix_options} {output}"
        peers["niimath"] = f"{NIIMATH} {source} {_THREADS} -reslice grid.nii -gz {int('gz' in suffix)} {output}"
    locate_points = partial(resampling.apply_matrix, np.linalg.inv(affine) @ grid_affine)
    output_bytes = int(np.prod(grid_shape)) * (1 if method == "label" else 4)
    return compare_commands(
        title,
        f"resample {source} --like grid.nii --interpolation {method} -o {output}",
        peers,
        partial(check_interior, output, array, locate_points, method),
        min_speedup,
        3,
        make_fsync_floor(output_bytes) if suffix == ".nii" else None,
    )


def make_smooth_field(shape, amplitude):
    """Return smooth displacement vectors of up to `amplitude` mm on a grid of `shape`."""
    x, y, z = np.ogrid[tuple(slice(0, 9, length * 1j) for length in shape)]
    components = [np.sin(y) * np.cos(z), np.sin(z) * np.cos(x), np.sin(x) * np.cos(y)]
    return np.stack([np.broadcast_to(amplitude * component, shape) for component in components], -1, dtype="f4")


def measure_warp(title):
    array, affine = save_input("t1.nii")
    vectors = make_smooth_field(array.shape, 5)
    resampling.save_itk_field("warp.nii", vectors, affine)
    output = "out/result.nii"
    locate_points = partial(resampling.displace_points, ras_vectors=vectors, field_affine=affine)
    return compare_commands(
        title,
        f"resample t1.nii --like t1.nii --transform warp.nii --interpolation linear -o {output}",
        {"SimpleITK": PEER_COMMAND.format("warp_with_simpleitk", "t1.nii warp.nii", output)},
        partial(check_interior, output, array, locate_points, "linear"),
        2.5,
        3,
        make_fsync_floor(4 * array.size),
    )


def measure_smoothing(title):
    frame = np.asarray(get_volume("frame")).T
    files.save_volume("series.nii", np.stack([frame + t for t in range(SERIES_LENGTH)], -1), affine=make_affine(2))
    output = "out/result.nii"
    expected = scipy.ndimage.gaussian_filter(frame.astype("f4"), 1.25)

    def verify_output():
        actual = nibabel.load(output).dataobj[8:-8, 8:-8, 8:-8, 0]
        assert np.abs(actual - expected[8:-8, 8:-8, 8:-8]).mean() < 0.5

    peers = {
        "niimath": f"{NIIMATH} series.nii {_THREADS} -s 2.5 -gz 0 {output}",
        "mrfilter": f"mrfilter {MRTRIX_FLAGS} series.nii smooth -stdev 2.5 -extent 11 {output}",
    }
    floor = make_fsync_floor(4 * frame.size * SERIES_LENGTH)
    return compare_commands(title, f"smooth series.nii --sigma 2.5mm -o {output}", peers, verify_output, 2.5, 3, floor)


def prepare_scalable_job(name, kind):
    """Save what `kind` of job needs on the volume `name`. Return the arguments of the command."""
    array = get_volume(name).T
    source = files.save_volume(f"{name}.nii", array)
    if kind == "smoothed":
        return f"smooth {source} --sigma 2mm --dtype same"
    if kind == "rotated":
        save_grid(*make_centered_grid(array.shape, np.eye(4), 1, 6), "grid.nii.gz")
        return f"resample {source} --like grid.nii.gz --dtype same"
    field_shape = tuple(np.array(array.shape) // 8)
    resampling.save_itk_field("warp.nii", make_smooth_field(field_shape, 5), make_affine(8, [3.5] * 3))
    return f"resample {source} --like {source} --transform warp.nii --dtype same"


def measure_scaling(title, kind):
    """Time a job on 2 GB under --memory 256M, against eleven times the same job on a tenth of the voxels."""
    small_row, large_row = (
        compare_commands(
            title, f"{prepare_scalable_job(name, kind)} --memory 256M -q -o out/result.nii", {}, None, round_count=1
        )
        for name in ("tenth_cube", "big")
    )
    max_seconds = 11 * small_row.seconds
    meets_goal = large_row.seconds <= max_seconds and large_row.peak_bytes <= MEMORY_LIMIT_BYTES
    return large_row._replace(peer="11 of a tenth", peer_seconds=max_seconds, meets_goal=meets_goal)


def list_benchmarks():
    """Yield each file-to-file benchmark as (title, measuring function, *arguments)."""
    yield "resample a thick-slice CT to 1 mm, linear", measure_grid, "ct", 1, 0, "linear", 3
    yield "resample a thick-slice CT to 1 mm, linear, .nii.gz", measure_grid, "ct", 1, 0, "linear", 3, ".nii.gz"
    yield "resample a thick-slice CT to 1 mm, area", measure_grid, "ct", 1, 0, "area", None
    yield "resample a thick-slice CT to 1 mm, cubic", measure_grid, "ct", 1, 0, "cubic", 15
    yield "resample its labels to 1 mm", measure_grid, "ct_dseg", 1, 0, "label", 8
    yield "resample a T1 onto a rotated 0.7 mm grid, linear", measure_grid, "t1", 0.7, 20, "linear", 2
    yield "resample a T1 onto a rotated 0.7 mm grid, cubic", measure_grid, "t1", 0.7, 20, "cubic", 6
    yield "resample a T1 through a displacement field", measure_warp
    yield "smooth a 96x96x60x200 series", measure_smoothing
    yield from ((f"2 GB .nii {kind} under 256M", measure_scaling, kind) for kind in ("rotated", "warped", "smoothed"))


def _compare_calls(title, poolcli_call, peers):
    """Time `poolcli_call` against `peers`, a mapping of names to calls whose results must agree away from the edges."""
    interior = (slice(16, -16),) * 3
    expected = poolcli_call()[interior]
    peer_times = {}
    for name, call in peers.items():
        peer_times[name], result = time_call(call)
        assert np.abs(np.asarray(result)[interior] - expected).mean() < 0.01, name
    fastest_peer = min(peer_times, key=peer_times.get)
    times = measure_best_times({"poolcli": poolcli_call, "peer": peers[fastest_peer]})
    return Row(title, times["poolcli"], fastest_peer, times["peer"], meets_goal=times["peer"] >= 3 * times["poolcli"])


def _measure_array_scaling(title, array, length, method):
    import torch

    order = 1 if method == "linear" else 3
    zoom = partial(scipy.ndimage.zoom, order=order, mode="nearest", grid_mode=True)
    peers = {"SciPy": lambda: zoom(array, length / len(array))}
    if method == "linear":
        tensor = torch.from_numpy(array)[None, None]
        peers["PyTorch"] = lambda: torch.nn.functional.interpolate(tensor, length, mode="trilinear")[0, 0]
    return _compare_calls(title, lambda: poolcli.resample(array, shape=length, interpolation=method), peers)


def _measure_array_rotation(title, array):
    import torch

    shape, affine = make_centered_grid(array.shape, np.eye(4), 1, 20)
    tensor = torch.from_numpy(array)[None, None]
    rotation = np.column_stack([affine[2::-1, 2::-1], np.zeros(3)])  # PyTorch lists the last axis first
    grid = torch.nn.functional.affine_grid(torch.tensor(rotation[None], dtype=torch.float32), tensor.shape, False)
    peers = {
        "PyTorch": lambda: torch.nn.functional.grid_sample(tensor, grid, align_corners=False)[0, 0],
        "SciPy": lambda: scipy.ndimage.affine_transform(array, affine, order=1),
    }
    with tempfile.TemporaryDirectory() as directory:
        like = save_grid(shape, affine, f"{directory}/grid.nii")
        options = {"spacing": 1, "axis_names": "xyz", "like": like, "interpolation": "linear"}
        return _compare_calls(title, lambda: poolcli.resample(array, **options), peers)


def _measure_array_smoothing(title, array, sigma):
    peers = {"SciPy": lambda: scipy.ndimage.gaussian_filter(array, sigma)}
    return _compare_calls(title, lambda: poolcli.smooth(array, sigma=sigma), peers)


def measure_array_rows(is_selected):
    """Yield a Row for each in-memory benchmark whose title satisfies `is_selected`."""
    benchmarks = [
        ("resample linear to 384³", _measure_array_scaling, 384, "linear"),
        ("resample linear to 171³", _measure_array_scaling, 171, "linear"),
        ("resample cubic to 300³", _measure_array_scaling, 300, "cubic"),
        ("resample linear onto a rotated grid", _measure_array_rotation),
        ("smooth sigma=2", _measure_array_smoothing, 2),
    ]
    array = np.random.default_rng(0).random((256,) * 3, "f4")
    for name, measure, *arguments in benchmarks:
        if is_selected(title := f"{name}, 256³ float32"):
            yield measure(title, array, *arguments)
