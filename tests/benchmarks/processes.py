"""Input files, and the timing of whole processes against peer commands."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import h5py
import nibabel
import numpy as np
import zarr

from poolcli.runtime.system import count_usable_cpus
from poolcli.storage.inputs import InputFile
from poolcli.storage.store import start_trailing_writeback
from poolcli.storage.transaction import BackgroundSync
from tests.benchmarks.installs import get_install_directories
from tests.benchmarks.timing import Row, time_call
from tests.support import files

POOLCLI_COMMAND = shlex.quote(str(Path(sys.executable).with_name("poolcli"))) + " {} -q"
PEER_COMMAND = shlex.join([sys.executable, str(Path(__file__).with_name("peer_scripts.py"))]) + " {} {} {}"
NIIMATH = "niimath"  # the Makefile puts it on the PATH
# The binary itself, without the Python launcher that its package puts on the PATH.
DCM2NIIX = shlex.quote(str(Path(find_spec("dcm2niix").origin).with_name("dcm2niix")))
SHAPES = {"t1": (176, 256, 256), "mid": (576, 512, 512), "big": (1024, 1024, 1024), "tenth": (104, 1024, 1024)}
SHAPES |= {"ct": (500, 512, 512), "frame": (60, 96, 96), "slab": (58, 512, 512)}
SHAPES |= {"thick": (99, 484, 500), "tenth_cube": (475, 475, 475)}


@cache
def get_volume(name):
    """Return the C-order int16 volume `name`: a smooth head phantom with noise."""
    shape = SHAPES[name]
    rng = np.random.default_rng(0)
    volume = np.lib.format.open_memmap(f"{name}.npy", "w+", "i2", shape)
    y, x = (axis.astype("f4") for axis in np.ogrid[-1 : 1 : shape[1] * 1j, -1 : 1 : shape[2] * 1j])
    noise = np.abs(rng.normal(0, 25, (17, shape[1] * shape[2] + 1024))).astype("f4")
    for plane, z in enumerate(np.linspace(-1, 1, shape[0], dtype="f4")):
        plane_noise = noise[plane % 17, plane : plane + shape[1] * shape[2]].reshape(shape[1:])
        volume[plane] = (x * x + y * y + z * z < 0.8) * (600 + 200 * np.sin(9 * x + 5 * y * z)) + plane_noise
    volume.flush()
    return volume


@cache
def get_input_path(name, suffix):
    """Save the volume `name` in the format of `suffix`, once, and return its path."""
    volume = get_volume(name)
    path = name + suffix
    if ".nii" in suffix:
        nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), path)
    elif suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("data", data=volume, chunks=(64, 64, 64), compression=1, shuffle=True)
    elif suffix == ".zarr":
        zarr.create_array(path, data=np.asarray(volume), chunks=(64, 64, 64))
    os.sync()
    return path


@cache
def get_study_paths():
    """Create 24 copies of the T1 volume in study/, once, and return their paths."""
    os.mkdir("study")
    return [shutil.copy(get_input_path("t1", ".nii.gz"), f"study/{index}.nii.gz") for index in range(24)]


def measure_process(command, **environment):
    """Run the shell `command` with an empty out/ directory. Return its seconds and peak resident bytes."""
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    os.sync()
    # A small wrapper process measures it, since a child inherits its parent's peak resident size.
    wrapper = (
        "import os, sys, time; start = time.perf_counter(); code = os.system(sys.argv[1]);"
        "import resource; print(time.perf_counter() - start, resource.getrusage(-1).ru_maxrss); sys.exit(bool(code))"
    )
    completed = subprocess.run(
        [sys.executable, "-c", wrapper, command], capture_output=True, text=True, env=os.environ | environment
    )
    assert completed.returncode == 0, (command, completed.stderr)
    seconds, kilobytes = completed.stdout.split()[-2:]
    return float(seconds), int(kilobytes) * 1024


def measure_cold_process(command, install):
    """Like `measure_process`, with the package from the directory `install` and an empty kernel cache."""
    measurement = measure_process(command, PYTHONPATH=str(install), POOLCLI_CACHE_DIR=tempfile.mkdtemp(dir="."))
    # A long job leaves a compiler process running, which must not slow the next measurement.
    while not subprocess.run(["pgrep", "-f", "poolcli.kernels.*jit.compiler"], stdout=subprocess.DEVNULL).returncode:
        time.sleep(0.1)
    return measurement


def check_downsampled(path, name, reduce=np.mean, factor=2, transposed=None):
    """Assert that the middle two planes at `path` are volume `name` downsampled, within the peers' rounding."""
    volume = get_volume(name)
    actual = files.load_volume(path)
    actual = actual.T if (".nii" in path if transposed is None else transposed) else actual
    middle = len(actual) // 2
    expected = reduce(files.split_into_windows(volume[factor * middle : factor * (middle + 2)], factor), -1)
    assert actual.shape == tuple(n // factor for n in volume.shape), path
    assert np.abs(actual[middle : middle + 2] - expected).max() <= 1 + (factor > 2), path


def compare_commands(title, arguments, peers, verify_output, min_speedup=None, round_count=5, floor=None):
    """Time poolcli with `arguments` against `peers`, a mapping of names to commands, and return a Row.

    `verify_output` checks each command's first output. The goal is `min_speedup` over the fastest peer.
    `floor` is a function whose time is a lower bound.
    """
    quiet_command = POOLCLI_COMMAND.format(arguments)
    commands = {"poolcli": quiet_command if verify_output else quiet_command.removesuffix(" -q"), **peers}
    runners = {name: partial(measure_process, command) for name, command in commands.items()}
    runners |= {
        install: partial(measure_cold_process, commands["poolcli"], install) for install in get_install_directories()
    }
    measure_process(commands["poolcli"], POOLCLI_KERNELS="tuned")  # fills the kernel cache
    runs = {}
    for round_index in range(round_count):
        for name, runner in runners.items():
            if not round_index or min(runs[name])[0] < 8:
                runs.setdefault(name, []).append(runner())
                if verify_output and not round_index:
                    verify_output()
    poolcli_runs = runs.pop("poolcli")
    cold_seconds = max(min(runs.pop(install))[0] for install in get_install_directories())
    seconds = min(poolcli_runs)[0]
    peak_bytes = max(peak for _, peak in poolcli_runs)
    peer, peer_seconds = min(
        ((name, min(times)[0]) for name, times in runs.items()), key=lambda entry: entry[1], default=(None, None)
    )
    meets_goal = peak_bytes < 200 * 2**20 and peer_seconds >= min_speedup * seconds if min_speedup else True
    floor_seconds = floor and min(time_call(floor)[0] for _ in range(3))
    return Row(
        title,
        seconds,
        peer,
        peer_seconds,
        floor_seconds,
        peak_bytes,
        meets_goal and cold_seconds <= 1.3 * seconds,
        cold_seconds,
    )


def make_inflate_floor(*paths):
    """Return a function that only decompresses the gzip files `paths`: the lower bound for one thread."""

    def inflate_input():
        buffer = bytearray(2**20)
        for path in paths:
            with closing(InputFile(path, may_be_gzip=True)) as input_file:
                while input_file.stream.readinto(buffer):
                    pass

    return inflate_input


def make_parallel_floor(function, items):
    """Return a function that applies `function` to `items` with one thread per CPU."""

    def map_items():
        with ThreadPoolExecutor(count_usable_cpus()) as executor:
            for _ in executor.map(function, items):
                pass

    return map_items


def make_fsync_floor(byte_count):
    """Return a function that only writes and syncs `byte_count` bytes: the lower bound for such an output."""
    block = bytes(range(256)) * 2**14

    def write_and_sync():
        with tempfile.NamedTemporaryFile(dir=".", buffering=0) as file, ExitStack() as exit_stack:
            background_sync = BackgroundSync(file.name, exit_stack)
            for start in range(0, byte_count, len(block)):
                start_trailing_writeback(file.fileno(), start, start + file.write(block))
                background_sync.add_written_bytes(len(block))
            os.fsync(file.fileno())

    return write_and_sync
