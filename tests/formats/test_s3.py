"""Stores in S3. tests/peers runs the same tests against a real server."""

import os
from pathlib import Path

import numpy as np
import obstore
import pytest

import poolcli
from poolcli.storage import s3 as storage_s3
from poolcli.storage.s3 import S3Store
from poolcli.storage.store import Pieces
from tests.support import files, servers
from tests.support.commands import read_directory_tree, run_cli, start_paused_process

pytestmark = pytest.mark.xdist_group("s3")
VOLUME = files.make_noise((20, 24, 28))
# make peers sets this, to run these tests against a real server instead of moto's mock.
USES_SEAWEED = os.environ.get("POOLCLI_TEST_S3_SERVER") == "seaweedfs"


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """The `AWS_*` variables of a running S3 server."""
    if USES_SEAWEED:
        server = servers.start_seaweed_server(tmp_path_factory.mktemp("seaweed"))
    else:
        server = servers.start_moto_server()
    with server as environment:
        yield environment


class BucketPrefix:
    """A prefix in the bucket for one test."""

    def __init__(self, name):
        self.url = f"s3://scans/{name}"
        self.store = obstore.store.S3Store("scans", prefix=name, client_options={"allow_http": True})

    def upload_path(self, name):
        for path in [Path(name)] if os.path.isfile(name) else filter(Path.is_file, Path(name).rglob("*")):
            self.store.put(str(path), path.read_bytes())
        return f"{self.url}/{name}"

    def read_files(self, name):
        keys = (meta["path"] for meta in self.store.list(name).collect())
        return {key[len(name) + 1 :]: bytes(self.store.get(key).bytes()) for key in keys}


@pytest.fixture
def s3(variables, monkeypatch, tmp_path):
    servers.set_s3_environment(monkeypatch, variables)
    return BucketPrefix(tmp_path.name)


def read_local_files(name):
    return {str(path.relative_to(name)): data for path, data in read_directory_tree(name).items() if data}


@pytest.mark.parametrize("name", ["in.nii.gz", "gzip.h5", "lzw.tif", "sharded.zarr"])
def test_input_in_s3_is_read(name, s3):
    poolcli.pool_file(s3.upload_path(files.save_volume(name, VOLUME)), "out.npy", "max", kernel=2)
    np.testing.assert_array_equal(files.load_volume("out.npy"), files.split_into_windows(VOLUME, 2).max(-1))


@pytest.mark.parametrize("options", ["--ngff 0.4", "--shards 32"])
def test_pyramid_from_s3_to_s3_equals_a_local_one(options, s3):
    command = f"pyramid avg --levels 2 --chunks 16 {options}"
    run_cli(command, s3.upload_path(files.save_volume("v3.zarr", VOLUME)), f"-o {s3.url}/out.ome.zarr")
    run_cli(command, "v3.zarr -o out.ome.zarr")
    assert s3.read_files("out.ome.zarr") == read_local_files("out.ome.zarr")


def test_pyramid_on_workers_equals_a_local_one(s3, variables, tmp_path):
    source = s3.upload_path(files.save_volume("v3.zarr", VOLUME))
    with servers.start_cluster(tmp_path, 2, **variables) as (address, _):
        poolcli.pyramid_file(source, f"{s3.url}/out.ome.zarr", "avg", levels=2, chunks=8, tile=8, scheduler=address)
    poolcli.pyramid_file("v3.zarr", "out.ome.zarr", "avg", levels=2, chunks=8)
    assert s3.read_files("out.ome.zarr") == read_local_files("out.ome.zarr")


def test_existing_store_is_replaced_only_with_force_and_no_foreign_files(s3):
    output = f"{s3.url}/out.zarr"
    poolcli.pool_file(files.save_volume("c.npy", VOLUME), output, "max", kernel=1, chunks=8)
    with pytest.raises(poolcli.PoolError, match="force"):
        poolcli.pool_file("c.npy", output, "max", kernel=2)
    for target in (output, "out.zarr"):
        poolcli.pool_file("c.npy", target, "max", kernel=2, force=True)
    assert s3.read_files("out.zarr") == read_local_files("out.zarr")
    assert not s3.read_files(".out.zarr.part")
    s3.store.put("out.zarr/notes.txt", b"mine")
    with pytest.raises(poolcli.PoolError, match=r"notes\.txt"):
        poolcli.pool_file("c.npy", output, "min", kernel=2, force=True)
    with pytest.raises(poolcli.PoolError, match="an input is never replaced"):
        poolcli.pool_file(output, output, "min", kernel=2, force=True)
    assert s3.read_files("out.zarr") == read_local_files("out.zarr") | {"notes.txt": b"mine"}


def test_killed_run_leaves_no_metadata_and_resumes(s3):
    command = f"max {files.save_volume('c.npy', VOLUME)} -k 1 --chunks 12 --tile 12 --threads 1 --resume"
    with start_paused_process(f"{command} -o {s3.url}/out.zarr") as process:
        process.kill()
    assert "zarr.json" not in s3.read_files("out.zarr")
    assert len(s3.read_files("out.zarr")) > 1
    assert "% " in run_cli(f"{command} -o {s3.url}/out.zarr").stderr
    run_cli(f"{command} -o out.zarr")
    stamped_metadata = {"zarr.json": None}
    assert s3.read_files("out.zarr") | stamped_metadata == read_local_files("out.zarr") | stamped_metadata


@pytest.mark.parametrize("replaces_store", [False, True])
def test_finished_resume_job_is_skipped_until_a_chunk_is_missing(s3, replaces_store):
    def write_pyramid(**options):
        return poolcli.pyramid_file("c.npy", f"{s3.url}/out.ome.zarr", "max", levels=1, ngff="0.6", **options).status

    files.save_volume("c.npy", VOLUME)
    if replaces_store:
        write_pyramid()
    assert write_pyramid(resume=True, force=replaces_store, shards=32) == "ok"
    assert write_pyramid(resume=True, shards=32) == "skipped"
    s3.store.delete("out.ome.zarr/1/c/0/0/0")
    with pytest.raises(poolcli.PoolError, match="already exists"):
        write_pyramid(resume=True, shards=32)


def test_marker_file_is_kept_by_force(s3):
    s3.store.put("out.zarr/_SUCCESS", b"mine")
    for value in (1, 2):
        poolcli.convert_file(files.save_volume("c.npy", VOLUME + value), f"{s3.url}/out.zarr", force=True)
    poolcli.convert_file("c.npy", "out.zarr")
    assert s3.read_files("out.zarr") == read_local_files("out.zarr") | {"_SUCCESS": b"mine"}


def test_non_zarr_output_or_missing_access_key_is_refused(s3, monkeypatch):
    with pytest.raises(poolcli.PoolError, match="Zarr"):
        poolcli.pool_file(files.save_volume("c.npy", VOLUME), f"{s3.url}/out.nii", "max", kernel=2)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    done = run_cli(f"info {s3.url}/in.nii", exit_code=1)
    assert "AWS_ACCESS_KEY_ID" in done.stderr
    assert servers.KEYS["AWS_SECRET_ACCESS_KEY"] not in done.stderr


@pytest.mark.parametrize("name", ["a b+c", "100%25 & <more>", "what?#", "é~'=@"])
def test_key_with_special_characters_is_written_replaced_and_read(name, s3):
    output = f"{s3.url}/{name}/{name}.zarr"
    for value in (1, 2):
        poolcli.convert_file(files.save_volume("c.npy", VOLUME + value), output, force=True)
    poolcli.convert_file(output, "out.npy")
    np.testing.assert_array_equal(files.load_volume("out.npy"), VOLUME + 2)
    assert all(key.startswith(f"{name}/{name}.zarr/") for key in S3Store().list_keys(s3.url))


def test_object_above_the_request_limit_is_uploaded_and_copied_in_few_parts(s3, monkeypatch):
    monkeypatch.setattr(storage_s3, "MAX_SINGLE_REQUEST_BYTES", 2**20)
    monkeypatch.setattr(storage_s3, "COPIED_PART_BYTES", 2**20)
    monkeypatch.setattr(storage_s3, "MAX_PART_COUNT", 2)
    data = np.random.default_rng(0).bytes(11 * 2**20 + 1)
    store = S3Store()
    store.write(s3.url, "large/source", Pieces([data[:100], data[100:]], len(data)))
    store.copy(f"{s3.url}/large/source", f"{s3.url}/large/copy", len(data))
    assert s3.read_files("large") == {"source": data, "copy": data}
    assert s3.store.head("large/source")["e_tag"].strip('"').endswith("-2")  # the part count


@pytest.mark.skipif(not USES_SEAWEED, reason="moto does not verify signatures")
@pytest.mark.parametrize(
    "keys", [{"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, {"AWS_SECRET_ACCESS_KEY": "bad"}]
)
def test_missing_or_wrong_keys_are_refused(keys, s3, monkeypatch):
    source = s3.upload_path(files.save_volume("v3.zarr", VOLUME))
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(poolcli.PoolError, match="refuses access"):
        poolcli.pool_file(source, "out.npy", "max", kernel=2)
