"""Input snapshots: a successful run read one version of its input, and --update skips only an identical run."""

import os
import shutil
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import xarray
import zarr

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, read_directory_tree, run_cli, start_paused_process

VOLUME = files.make_noise((16, 18, 20))


def save_virtual_dataset():
    files.save_volume("gzip.h5", VOLUME)
    layout = h5py.VirtualLayout(VOLUME.shape, "i2")
    layout[...] = h5py.VirtualSource("gzip.h5", "volume", VOLUME.shape)
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("all", layout)
    return "virtual.h5"


def save_pair():
    nibabel.save(nibabel.Nifti1Pair(VOLUME, np.eye(4)), "pair.img")
    return "pair.img"


def overwrite_byte(path, offset=-1):
    """Change the byte at `offset` in place and restore the modification time, as rsync --inplace can."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(b"\x07")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace_by_rename(path):
    os.rename(files.save_volume("new/" + path, VOLUME + 1), path)


CHANGES = {
    "in place": (lambda: files.save_volume("c.npy", VOLUME), lambda: overwrite_byte("c.npy")),
    "renamed over": (lambda: files.save_volume("in.nii", VOLUME), lambda: replace_by_rename("in.nii")),
    "HDF5 renamed over": (lambda: files.save_volume("gzip.h5", VOLUME), lambda: replace_by_rename("gzip.h5")),
    "a virtual dataset's source": (save_virtual_dataset, lambda: replace_by_rename("gzip.h5")),
    "the header of a pair": (save_pair, lambda: overwrite_byte("pair.hdr", 150)),
    "a Zarr chunk": (
        lambda: files.save_volume("v3.zarr", VOLUME),
        lambda: zarr.open_array("v3.zarr").__setitem__(0, 9),
    ),
    "a Zarr chunk removed": (lambda: files.save_volume("v2.zarr", VOLUME), lambda: os.unlink("v2.zarr/0.0.0")),
    "Zarr attributes": (
        lambda: files.save_volume("v2.zarr", VOLUME),
        lambda: zarr.open_array("v2.zarr").attrs.update(scale_factor=2),
    ),
}


@pytest.mark.parametrize("change_name", CHANGES)
def test_input_changed_during_the_run_is_an_error(change_name):
    save_input, change_input = CHANGES[change_name]
    os.mkdir("new")
    process = start_paused_process(f"max {save_input()} -o out.npy -k 2 --tile 2 --threads 1")
    change_input()
    assert "while it was being read" in process.communicate()[1]
    assert process.returncode == 1
    assert not list(Path().glob("*out.npy*"))


@pytest.mark.parametrize("change_name", CHANGES)
def test_update_with_changed_input_runs_again(change_name):
    save_input, change_input = CHANGES[change_name]
    os.mkdir("new")
    source = save_input()

    def run_update_twice():
        return [poolcli.pool_file(source, "out.h5", "max", kernel=2, update=True).status for _ in range(2)]

    assert run_update_twice() == ["ok", "skipped"]
    change_input()
    assert run_update_twice() == ["ok", "skipped"]


def test_dataset_added_to_the_input_by_a_parallel_run_is_allowed():
    process = start_paused_process(
        f"max {files.save_volume('gzip.h5', VOLUME)} -o gzip.h5:/high -k 2 --tile 2 --chunks 2"
    )
    run_cli("min gzip.h5:/volume -o gzip.h5:/low -k 2")
    process.communicate()
    assert process.returncode == 0
    np.testing.assert_array_equal(files.load_volume("gzip.h5:/high"), files.split_into_windows(VOLUME, 2).max(-1))
    np.testing.assert_array_equal(files.load_volume("gzip.h5:/low"), files.split_into_windows(VOLUME, 2).min(-1))


def modify_output(name):
    if name.endswith(".h5"):
        with h5py.File(name, "a") as file:
            file["data"][0, 0, 0] += 1
    elif name.endswith(".zarr"):
        os.unlink(next(path for path in Path(name).rglob("0") if path.is_file()))
    else:
        Path(name).write_bytes(Path(name).read_bytes())


@pytest.mark.parametrize("name", [*files.SINKS, "out.ome.zarr"])
def test_update_with_changed_input_options_or_output_runs_again(name):
    def run_update(source, **options):
        return poolcli.pool_file(source, name, "max", update=True, **{"kernel": 2} | options).status

    files.save_volume("older.npy", VOLUME + 1)
    files.save_volume("c.npy", VOLUME)
    poolcli.pool_file("c.npy", name, "max", kernel=2)
    assert [run_update("c.npy"), run_update("c.npy", threads=1)] == ["ok", "skipped"]
    assert [run_update("older.npy"), run_update("older.npy")] == ["ok", "skipped"]
    assert run_update("older.npy", ignore=1) == "ok"
    modify_output(name)
    assert [run_update("older.npy", ignore=1), run_update("older.npy", ignore=1)] == ["ok", "skipped"]
    np.testing.assert_array_equal(files.load_volume(name), files.split_into_windows(VOLUME + 1, 2).max(-1))


def test_update_detects_new_coordinates_but_not_a_moved_directory():
    os.mkdir("study")
    xarray.Dataset({"v": (tuple("zyx"), VOLUME)}, {"z": np.arange(16.0)}).to_zarr("study/in.zarr", consolidated=False)
    assert "skipped" not in run_cli("max in.zarr -o out.h5 -k 2 --update", cwd="study").stderr
    os.rename("study", "moved")
    assert "skipped" in run_cli("max in.zarr -o out.h5 -k 2 --update", cwd="moved").stderr
    zarr.open_array("moved/in.zarr/z")[...] = np.arange(16.0) * 3
    run_cli("max in.zarr -o out.h5 -k 2 --update", cwd="moved")
    assert files.load_volume("moved/out.h5:/z")[0] == 1.5


@pytest.mark.parametrize("name", files.SINKS)
def test_copied_input_without_update_gives_the_same_bytes(name):
    files.save_volume("c.npy", VOLUME)
    poolcli.pool_file("c.npy", f"a/{name}", "max", kernel=2, update=True)
    for directory, source in (("b", f"a/{name}"), ("c", f"copy/{name}")):
        shutil.copytree("a", "copy", dirs_exist_ok=True)
        poolcli.pool_file(source, f"{directory}/{name}", "max", kernel=2)
    assert list(read_directory_tree("b").values()) == list(read_directory_tree("c").values())
    assert not any(b"poolcli_stamp" in data for data in read_directory_tree("b").values() if data)


def test_killed_run_resumes_only_with_the_same_input_and_options():
    arguments = f"max {files.save_volume('c.npy', VOLUME)} -o out.zarr -k 2 --chunks 2 --tile 2 --threads 1 --resume"

    def get_chunk_inodes(store):
        return {path.relative_to(store): path.stat().st_ino for path in Path(store).glob("c/*/*/*")}

    def interrupt_run():
        process = start_paused_process(arguments, at_step=10)
        process.kill()
        process.communicate()
        return get_chunk_inodes(".out.zarr.resume")

    assert len(interrupt_run()) == 10
    assert not os.path.exists("out.zarr")
    assert_cli_error(arguments.replace("-k 2", "-k 3"), expected_message="input or options changed")
    overwrite_byte("c.npy")
    assert_cli_error(arguments, expected_message="input or options changed")
    shutil.rmtree(".out.zarr.resume")
    finished_inodes = interrupt_run()
    run_cli(arguments)
    assert get_chunk_inodes("out.zarr").items() > finished_inodes.items()
    assert sorted(os.listdir()) == ["c.npy", "out.zarr"]
    assert sorted(os.listdir("out.zarr")) == ["c", "zarr.json"]
    np.testing.assert_array_equal(
        files.load_volume("out.zarr"), files.split_into_windows(files.load_volume("c.npy"), 2).max(-1)
    )
