"""A run changes only the outputs that it names."""

import os
import shutil
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import poolcli
from poolcli.formats.locations import ResourcePath
from poolcli.jobs.validation import ResourceAccess, validate_accesses
from poolcli.storage.transaction import make_hidden_path
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli

VOLUME = files.make_noise((16, 16, 16))
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def make_write(path, *part, job_index=0):
    return ResourceAccess(ResourcePath(path, part), job_index, f"input {job_index}", path)


def make_read(path, *part):
    return ResourceAccess(ResourcePath(path, part), 0, path)


@pytest.mark.parametrize(
    ("accesses", "expected_message"),
    [
        ([make_write("a.npy"), make_write("link/a.npy", job_index=1)], "collision"),
        ([make_write("a.zarr"), make_write("a.zarr/inner.npy")], "two outputs"),
        ([make_write("a.h5", "/", "x"), make_write("a.h5", "/", "x", "y", job_index=1)], "collision"),
        ([make_write("a.zarr"), make_read("a.zarr/labels/cells")], "is also an input"),
        ([make_write("link/a.zarr/c/out.npy"), make_read("a.zarr")], "lies within"),
    ],
)
def test_accesses_that_overlap_are_rejected(accesses, expected_message):
    os.symlink(".", "link")
    os.mkdir("a.zarr")
    with pytest.raises(poolcli.PoolError, match=expected_message):
        validate_accesses(accesses)


@pytest.mark.parametrize(
    "accesses",
    [
        [make_write("a.h5", "/", "x"), make_write("a.h5", "/", "X"), make_read("a.h5", "/", "raw")],
        [make_write("a.npy"), make_write("A.npy"), make_read("a.npy.bak")],
    ],
)
def test_accesses_with_similar_but_distinct_names_are_accepted(accesses):
    assert validate_accesses(accesses) is None


@pytest.mark.parametrize(
    ("accesses", "expected_message"),
    [
        ([make_write("É.npy"), make_write("e\u0301.NPY", job_index=1)], "collision"),
        ([make_write("Scan.npy"), make_read("scan.npy")], "also an input"),
    ],
)
def test_accesses_on_case_insensitive_file_system_overlap(accesses, expected_message, monkeypatch):
    monkeypatch.setattr("poolcli.runtime.system.is_case_insensitive", lambda directory: True)
    with pytest.raises(poolcli.PoolError, match=expected_message):
        validate_accesses(accesses)


@pytest.mark.parametrize("replace_flag", ["--force", "--update"])
@pytest.mark.parametrize(
    "arguments",
    [
        "pyramid max scan.npy scan_2.npy -o {stem}_{level}.npy --levels 2",
        "max scan.npy scan_2.npy -o out/ --indices {stem}_2.npy -k 2",
        "unpool scan.npy --indices scan_2.npy --shape 32 -k 2 -o scan_2.npy",
    ],
)
def test_output_with_name_of_another_input_is_rejected(arguments, replace_flag):
    files.save_volume("scan.npy", VOLUME)
    files.save_volume("scan_2.npy", VOLUME)
    assert_cli_error(arguments, replace_flag, expected_message="never replaced")


def test_output_that_another_input_links_to_is_rejected():
    files.save_volume("gzip.h5", VOLUME)
    files.save_volume("gzip.npy", VOLUME)
    layout = h5py.VirtualLayout(VOLUME.shape, "i2")
    layout[...] = h5py.VirtualSource("gzip.h5", "volume", VOLUME.shape)
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("all", layout)
    with h5py.File("linked.h5", "w") as file:
        file["link"] = h5py.ExternalLink("gzip.h5", "/volume")
    for linking_input in ("virtual.h5", "linked.h5:/link"):
        assert_cli_error(
            f"max gzip.npy {linking_input} -o {{stem}}.h5:/volume -k 2 -f", expected_message="never replaced"
        )


def test_hdf5_outputs_collide_only_if_their_resolved_datasets_overlap():
    with h5py.File("in.h5", "w") as file:
        file["red"] = VOLUME
        file["green"] = VOLUME
        file["alias"] = h5py.SoftLink("/group")
        file.create_group("group")
    assert_cli_error(
        "pyramid max in.h5:/red in.h5:/green -o out/ --levels 1 --update", expected_message="collision", exit_code=2
    )
    assert_cli_error(
        "max in.h5:/red -o in.h5:/group/a --indices in.h5:/alias/a -k 2", expected_message="two outputs", exit_code=2
    )
    run_cli("max in.h5:/red in.h5:/green -o out/ -k 2")
    assert set(h5py.File("out/in.h5")) == {"red", "green"}


def test_batch_into_one_file_is_deterministic():
    names = [files.save_volume(f"{index}.npy", files.make_noise((90 - 20 * index, 64, 64))) for index in range(4)]
    for directory in ("a", "b"):
        run_cli("max", *names, f"-o {directory}/all.h5:/{{stem}} -k 2 --threads 4")
    assert Path("a/all.h5").read_bytes() == Path("b/all.h5").read_bytes()


@pytest.mark.parametrize("store", ["out.zarr", "out.ome.zarr"])
@pytest.mark.parametrize("foreign_path", ["labels/drawn", "notes.txt", "c/notes.txt"])
def test_store_with_foreign_content_is_not_replaced(store, foreign_path):
    run_cli("max", files.save_volume("c.npy", VOLUME), f"-o {store} -k 2 --update")
    if foreign_path.startswith("labels"):
        zarr.create_array(f"{store}/{foreign_path}", data=VOLUME)
    else:
        Path(store, foreign_path).parent.mkdir(exist_ok=True)
        Path(store, foreign_path).write_text("only copy")
    assert "skipped" in run_cli(f"max c.npy -o {store} -k 2 --update").stderr
    for replace_flag in ("--force", "--update"):
        assert_cli_error(f"max c.npy -o {store} -k 4 {replace_flag}", expected_message=foreign_path.partition("/")[0])


def test_pyramid_levels_that_are_inputs_or_of_another_pyramid_are_not_removed():
    run_cli("pyramid max", files.save_volume("c.npy", VOLUME), "-o p.h5 --levels 3")
    assert_cli_error("pyramid max p.h5:/s3 -o p.h5 --levels 1 --force", expected_message="never replaced")
    with h5py.File("p.h5", "a") as file:
        del file["s0"], file["s1"]
    for replace_flag in ("", "--force"):
        run_cli(f"pyramid min c.npy -o p.h5 --levels 1 {replace_flag}")
        assert set(h5py.File("p.h5")) == {"s0", "s1", "s2", "s3"}


def test_existing_container_that_is_not_hdf5_is_not_replaced():
    files.save_volume("c.npy", VOLUME)
    with netCDF4.Dataset("old.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("x", 4)
    Path("notes.h5").write_text("only copy")
    for output in ("old.nc", "old.nc:/half", "notes.h5:/half"):
        assert_cli_error(f"max c.npy -o {output} -k 2 --force", expected_message="is not HDF5")


@pytest.mark.parametrize(
    "arguments", ["max c.npy -k 2 -o ftp://127.0.0.1:9/a.zarr", "info gs://bucket/a.npy", "preview c.npy -o x://a.png"]
)
def test_url_with_unsupported_scheme_is_rejected(arguments):
    files.save_volume("c.npy", VOLUME)
    assert_cli_error(arguments, expected_message="://", exit_code=2)


def test_disk_space_for_added_dataset_includes_copy_of_hdf5_file(monkeypatch):
    files.save_volume("c.npy", VOLUME)
    file_size = os.path.getsize(files.save_volume("plain.h5", files.make_noise((100, 100, 100))))
    monkeypatch.setattr("poolcli.jobs.validation.get_free_bytes", lambda path: file_size)
    assert poolcli.pool_file("c.npy", "new.h5", "max", kernel=2).status == "ok"
    with pytest.raises(poolcli.PoolError, match="disk space"):
        poolcli.pool_file("c.npy", "plain.h5:/half", "max", kernel=2)


def test_hidden_names_of_long_paths_are_distinct_and_valid_utf8():
    first_name = make_hidden_path("a" + "脳" * 70 + "1.h5", "lock")
    second_name = make_hidden_path("a" + "脳" * 70 + "2.h5", "lock")
    assert first_name != second_name
    assert "脳" in os.fsencode(first_name).decode("utf-8")


@pytest.mark.parametrize("name", files.SINKS)
def test_non_ascii_path_in_ascii_locale_round_trips(name):
    environment = os.environ | ASCII_LOCALE
    shutil.copy(files.save_volume("gzip.h5", VOLUME), "脳é.h5")
    run_cli(f"max --files-from - -o д/{{stem}}{name} -k 2 --json", input="脳é.h5\n", env=environment)
    run_cli(f"info д/脳é{name}", env=environment)
    run_cli(f"max 脳é.h5 -o д/脳é{name} -k 2 --dry-run -f", env=environment)
    np.testing.assert_array_equal(files.load_volume(f"д/脳é{name}"), files.split_into_windows(VOLUME, 2).max(-1))


def test_non_ascii_dataset_name_in_ascii_locale_round_trips():
    environment = os.environ | ASCII_LOCALE
    run_cli("max", files.save_volume("c.npy", VOLUME), "-o out.h5:/脳 -k 1", env=environment)
    run_cli("max out.h5:/脳 -o back.h5 -k 2", env=environment)
    np.testing.assert_array_equal(files.load_volume("back.h5:/脳"), files.split_into_windows(VOLUME, 2).max(-1))
