"""A failing run has the right exit code, names the file and the cause, and leaves every file unchanged."""

import errno
import gzip
import itertools
import json
import os
import pickle
import random
import resource
import signal
import struct
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import (
    assert_cli_error,
    drop_root_file_privileges,
    read_directory_tree,
    run_cli,
    start_paused_process,
)
from tests.support.settings import SEED_COUNT

VOLUME = files.make_noise((40, 42, 44))
SINGLE_FILES = [name for name in files.SOURCES if not name.endswith(".zarr")]


def rewrite_file(name, transform):
    """Replace the bytes of the file `name` by the result of `transform`, and return `name`."""
    Path(name).write_bytes(transform(Path(name).read_bytes()))
    return name


@pytest.mark.parametrize("name", SINGLE_FILES)
def test_input_that_is_truncated_empty_or_of_another_format_is_rejected(name):
    files.save_volume(name, VOLUME)
    for corrupt, expected_message in (
        (lambda content: content[:-9], "truncated"),
        (lambda content: b"", "empty"),
        (lambda content: b"hello\n" * 99, "not a" if ".h5" not in name else "not HDF5"),
    ):
        assert_cli_error(
            "max", rewrite_file(name, corrupt), "-o new/out.nii.gz -k 2", expected_message=[name, expected_message]
        )


def test_input_that_is_missing_or_an_empty_directory_is_rejected():
    os.mkdir("empty")
    assert_cli_error("max missing.nii.gz -o out.npy -k 2", expected_message=["missing.nii.gz", "No such file"])
    assert_cli_error("max empty -o out.npy -k 2", expected_message=["empty", "no Zarr store, DICOM or TIFF"])


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: content[:-8] + bytes(4) + content[-4:], lambda content: content[:-8]],
    ids=["wrong", "missing"],
)
@pytest.mark.parametrize("window", ["-k 2", "-k 1 -s 100"])
def test_gzip_input_with_bad_checksum_is_rejected_even_if_its_end_is_unused(corrupt, window):
    name = rewrite_file(files.save_volume("in.nii.gz", files.make_noise((128, 128, 100))), corrupt)
    assert_cli_error(f"max {name} -o out.h5 {window}", expected_message=[name, "checksum"])


@pytest.mark.parametrize("chunks", [(4, 4, 4), (20, 21, 22)])
def test_hdf5_input_with_corrupt_chunk_is_rejected(chunks):
    with h5py.File(files.save_volume("gzip.h5", VOLUME, chunks)) as file:
        start = file["volume"].id.get_chunk_info(3).byte_offset + 20
    rewrite_file("gzip.h5", lambda content: content[:start] + b"\xa5" * 9 + content[start + 9 :])
    assert_cli_error("max gzip.h5 -o out.nii.gz -k 2", expected_message=["gzip.h5", "corrupt chunk"])


@pytest.mark.parametrize("name", ["v2.zarr", "v3.zarr", "sharded.zarr"])
def test_zarr_input_with_corrupt_chunk_is_rejected(name):
    files.save_volume(name, VOLUME)
    chunk_path = next(path for path in sorted(Path(name).rglob("[0-9]*")) if path.is_file())
    rewrite_file(chunk_path, lambda content: content[: len(content) // 2])
    assert_cli_error(f"max {name} -o out.zarr -k 2", expected_message=[name, "corrupt"])


def test_header_that_declares_terabytes_is_rejected():
    content = Path(files.save_volume("in.nii", VOLUME)).read_bytes()
    huge_content = content[:42] + struct.pack("<3h", 30000, 30000, 30000) + content[48:]
    Path("in.nii").write_bytes(huge_content)
    Path("in.nii.gz").write_bytes(gzip.compress(huge_content))
    with open("in.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**5,) * 3})
    for name in ("in.nii", "in.nii.gz", "in.npy"):
        assert_cli_error(f"max {name} -o out.npy --global --memory 256M", expected_message=[name, "header declares"])


class _UnpicklingDetector:
    """Creates a directory if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_pickled_input_is_rejected_without_unpickling():
    np.save("objects.npy", np.array([_UnpicklingDetector(), 1], object))
    np.savez("objects.npz", a=np.array([_UnpicklingDetector(), 1], object))
    Path("bare.npy").write_bytes(pickle.dumps(_UnpicklingDetector()))
    for name in ("objects.npy", "objects.npz", "bare.npy"):
        assert_cli_error(f"max {name} -o out.npy -k 2", expected_message=[name, "pickle"])


@pytest.mark.parametrize(
    ("options", "expected_message", "exit_code"),
    [
        ("-k 1000000000000", "does not fit axis x", 1),
        ("-k 1000000000000 -p same", "the limit is 2^39 voxels", 1),
        ("-k 1000000000000 --ceil", "the limit is 2^39 voxels", 1),
        ("--size 1000000000000", "the limit is 2^39 voxels", 1),
        ("--size 100000", "of disk space", 1),
        ("-k 2 -p 1000000000000", "use at most 1", 2),
        ("--voxel-size 0.001", "of disk space", 1),
        ("-k 3 -d 1000000000000", "does not fit axis x", 1),
        ("-k 400000000000 -s 1 -p 399999999999", "the limit is 2^58 voxels", 1),
    ],
)
def test_extreme_window_option_is_rejected_before_allocation(options, expected_message, exit_code):
    files.save_volume("in.nii", VOLUME)
    assert_cli_error(
        "avg in.nii -o out.nii.gz --memory 256M", options, expected_message=expected_message, exit_code=exit_code
    )


def test_window_far_larger_than_input_pools_the_whole_input():
    result = poolcli.pool(VOLUME[:5, :6, :7], "max", kernel=10**9, stride=1, padding="same")
    np.testing.assert_array_equal(result, np.full((5, 6, 7), VOLUME[:5, :6, :7].max()))


@pytest.mark.parametrize("output", [*files.SINKS, "out.png", "old.h5:/new"])
def test_output_above_file_size_limit_fails_cleanly(output):
    files.save_volume("c.npy", files.make_noise((600, 700)))
    files.save_volume("old.h5", VOLUME[0])
    run_cli(f"max c.npy -o {output} -k 1")  # so that no kernel is written to the cache under the limit
    files.save_volume("old.h5", VOLUME[0])
    limit = (50_000, 50_000)
    arguments = f"max c.npy -o {output} -k 1 --force"
    assert_cli_error(
        arguments,
        expected_message=[output[:6], "File too large"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )


@pytest.mark.parametrize("output", files.SINKS)
def test_disk_full_at_sync_leaves_no_output(output, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(28, "No space left on device")

    files.save_volume("c.npy", VOLUME)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(poolcli.PoolError, match="No space left"):
        poolcli.pool_file("c.npy", "new/" + output, "max", kernel=2, indices="indices.npy")
    assert os.listdir() == ["c.npy"]


@pytest.mark.parametrize("output", files.SINKS)
def test_output_in_unwritable_directory_or_below_a_file_is_rejected(output):
    files.save_volume("c.npy", VOLUME)
    os.mkdir("locked", 0o555)
    assert_cli_error(
        f"max c.npy -o locked/{output} -k 2",
        expected_message=[output, "Permission denied"],
        preexec_fn=drop_root_file_privileges,
    )
    assert_cli_error(f"max c.npy -o c.npy/{output} -k 2", expected_message="not a directory")


def test_directory_that_is_not_an_output_is_kept_despite_force():
    files.save_volume("c.npy", VOLUME)
    for name in ("out.zarr", "out.npy"):
        os.mkdir(name)
        Path(name, "thesis.txt").write_text("only copy")
        assert_cli_error(f"max c.npy -o {name} -k 2 --force", expected_message="even --force keeps it")


def start_paused_job(source, output):
    chunks_option = "" if ".n" in output else "--chunks 4"
    return start_paused_process(f"max {source} -o {output} -k 2 --threads 2 --tile 4 {chunks_option}")


@pytest.mark.parametrize("output", files.SINKS)
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_run_removes_temporary_files_and_terminates(output, signal_number):
    process = start_paused_job(files.save_volume("c.npy", VOLUME), output)
    assert any(Path().glob(".*.part"))
    process.send_signal(signal_number)
    assert process.wait(10) == -signal_number
    assert process.communicate()[1] == ""
    assert os.listdir() == ["c.npy"]


@pytest.mark.parametrize("output", [*files.SINKS, "old.h5:/new"])
def test_sigkill_during_run_leaves_no_partial_output(output):
    original_bytes = Path(files.save_volume("old.h5", VOLUME)).read_bytes()
    process = start_paused_job(files.save_volume("c.npy", VOLUME), output)
    process.kill()
    process.communicate()
    assert sorted(name for name in os.listdir() if not name.endswith(".part")) == ["c.npy", "old.h5"]
    assert Path("old.h5").read_bytes() == original_bytes


@pytest.mark.parametrize("name", ["c.npy", "in.nii.gz", "plain.h5", "lzf.h5"])
def test_input_truncated_during_run_fails_without_output(name):
    process = start_paused_job(files.save_volume(name, VOLUME), "out.npy")
    os.truncate(name, 5000)
    message = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert os.listdir() == [name]
    assert name in message
    assert "shrank" in message


@pytest.mark.parametrize("source", ["c.npy", "in.nii.gz", "gzip.h5"])
def test_error_in_one_thread_stops_the_job(source):
    array = np.ones((200, 200, 200), "i2")
    array[100, 100, 100] = 300
    assert_cli_error(
        "max",
        files.save_volume(source, array),
        "-o out.nii.gz -k 2 --dtype uint8 --threads 4 --tile 20",
        expected_message="does not fit",
    )


def test_output_created_by_another_process_during_run_is_kept(monkeypatch):
    files.save_volume("c.npy", VOLUME)
    monkeypatch.setattr(os, "fsync", lambda _: Path("out.npy").write_text("from another process"))
    with pytest.raises(poolcli.PoolError, match="already exists"):
        poolcli.pool_file("c.npy", "out.npy", "max", kernel=2, indices="indices.npy")
    assert read_directory_tree().keys() == {Path("c.npy"), Path("out.npy")}
    assert Path("out.npy").read_text() == "from another process"


EXTREME_FIELD_VALUES = [
    b"\0" * 4,
    b"\xff" * 4,
    b"\xff\x7f",
    b"\0\x80",
    struct.pack("<f", np.nan),
    struct.pack("<f", 1e30),
    b"9",
]


def mutate_header(name, content, rng):
    """Return `content`, the bytes of the file `name`, with 1 to 4 random changes to its header."""
    is_gzip = name.endswith(".gz")
    data = bytearray(gzip.decompress(content) if is_gzip else content)
    header_size = {"npy": 128, "npz": len(data), "h5": min(len(data), 2500)}.get(name.rpartition(".")[2], 352)
    for _ in range(rng.randint(1, 4)):
        patch = rng.choice([*EXTREME_FIELD_VALUES, rng.randbytes(1), rng.randbytes(1)])
        offset = rng.randrange(header_size - 4)
        data[offset : offset + len(patch)] = patch
    return gzip.compress(data) if is_gzip else bytes(data)


@pytest.mark.parametrize("name", ["c.npy", "in.npz", "in.nii", "in.nii.gz", "plain.h5", "gzip.h5"])
def test_batch_of_mutated_headers_reports_each_input_within_memory_cap(name):
    array = VOLUME[:6, :7, :8]
    content = Path(files.save_volume(name, array)).read_bytes()
    rng = random.Random(name)
    input_count = SEED_COUNT or 60
    for index in range(input_count):
        Path(f"{index}_{name}").write_bytes(mutate_header(name, content, rng))
    Path(f"0_{name}").write_bytes(content)
    input_list = "".join(f"{index}_{name}\n" for index in range(input_count))
    min_success_count = 1 if name == "c.npy" else 2  # some mutations are harmless, except in NPY's text header
    for suffix in (".out.nii.gz", ".out.h5"):
        arguments = f"max --files-from - -o {{stem}}{suffix} -k 2 --memory 256M --json"
        result = run_cli(arguments, input=input_list, exit_code=1, max_peak_bytes=256 * 2**20)
        statuses = [json.loads(line)["status"] for line in result.stdout.splitlines()]
        assert len(statuses) == input_count
        assert statuses[0] == "ok"
        assert min_success_count <= statuses.count("ok") < input_count
        assert statuses.count("ok") == len(list(Path().glob("*" + suffix)))
        first_output = files.load_volume(f"0_{name.partition('.')[0]}{suffix}")
        np.testing.assert_array_equal(first_output, files.split_into_windows(array, 2).max(-1))
    assert not list(Path().glob(".*"))


def test_write_error_seen_only_by_background_sync_fails_the_job(monkeypatch):
    """Linux reports a failed writeback to the first sync alone."""
    files.save_volume("in.npy", files.make_noise((8, 8, 8)))
    monkeypatch.setattr("poolcli.storage.transaction._BACKGROUND_SYNC_BYTES", 1)
    results = iter([OSError(errno.EIO, "Input/output error")])
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=itertools.chain(results, itertools.repeat(None))))
    with pytest.raises(poolcli.PoolError, match="Input/output error"):
        poolcli.convert_file("in.npy", "out.nii")
    assert os.listdir() == ["in.npy"]
