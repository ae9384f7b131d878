"""Inputs on a web server, which may fail_always."""

import os
from collections import Counter

import numpy as np
import pytest

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.servers import WebServer

VOLUME = files.make_noise((30, 50, 60))
HALF = files.split_into_windows(VOLUME, 2).max(-1)


@pytest.fixture
def web(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


def pool_by_two(url, **options):
    poolcli.pool_file(url, "out.npy", "max", kernel=2, force=True, **options)
    return files.load_volume("out.npy")


@pytest.mark.parametrize("name", [name for name in (*files.SOURCES, *files.IMAGE_SOURCES) if "." in name])
def test_every_format_over_http_is_read(name, web):
    np.testing.assert_array_equal(pool_by_two(f"{web.url}/{files.save_volume(name, VOLUME)}"), HALF)


@pytest.mark.parametrize("name", ["c.npy", "gzip.h5", "sharded.zarr"])
def test_select_over_http_fetches_only_its_ranges(name, web):
    array = files.make_noise((64, 256, 256))
    run_cli(f"convert {web.url}/{files.save_volume(name, array, chunks=(4, 128, 128))} --select 0=8:10 -o out.npy")
    np.testing.assert_array_equal(files.load_volume("out.npy"), array[8:10])
    assert sum(web.sent) < array.nbytes / 8


def test_url_with_query_on_server_without_ranges_is_read(web):
    web.has_ranges = False
    os.rename(files.save_volume("gzip.h5", VOLUME), "a b.h5")
    np.testing.assert_array_equal(pool_by_two(f"{web.url}/a%20b.h5?token=1:2"), HALF)


def is_voxel_request(name, count):
    return "/c/" in name or (name.endswith(".npy") and count > 1)


@pytest.mark.parametrize("fault", [500, 503, "cut", "slow"])
@pytest.mark.parametrize("name", ["c.npy", "v3.zarr"])
def test_request_with_transient_failure_is_retried(name, fault, web, monkeypatch):
    monkeypatch.setenv("POOLCLI_REMOTE_TIMEOUT", "0.7")
    counts = Counter()
    failed = []

    def fail_once(name):
        counts[name] += 1
        if is_voxel_request(name, counts[name]) and not failed:
            failed.append(name)
            return fault
        return None

    web.fault = fail_once
    np.testing.assert_array_equal(pool_by_two(f"{web.url}/{files.save_volume(name, VOLUME)}"), HALF)
    assert failed


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [(500, "answered 500"), (403, "refuses"), ("cut", "request failed"), ("slow", "timeout")],
)
@pytest.mark.parametrize("name", ["c.npy", "v3.zarr"])
def test_request_with_persistent_failure_is_an_error(name, fault, expected_message, web):
    counts = Counter()

    def fail_always(name):
        counts[name] += 1
        return fault if is_voxel_request(name, counts[name]) else None

    web.fault = fail_always
    url = f"{web.url}/{files.save_volume(name, VOLUME)}?token=SECRET"
    environment = {"POOLCLI_REMOTE_TIMEOUT": "0.3"}
    result = assert_cli_error(
        f"max {url} -k 2 -o out.npy --json", expected_message=expected_message, env=os.environ | environment
    )
    assert "SECRET" not in result.stderr + result.stdout


def test_chunk_with_status_404_is_the_fill_value(web):
    array = VOLUME.copy()
    array[:11] = 0
    np.testing.assert_array_equal(
        pool_by_two(f"{web.url}/{files.save_volume('v2.zarr', array)}"), files.split_into_windows(array, 2).max(-1)
    )


def test_file_changed_during_the_run_is_an_error(web):
    def touch_file(name):
        os.utime(name, ns=(0, len(web.sent)))

    web.fault = touch_file
    with pytest.raises(poolcli.PoolError, match="replaced while"):
        pool_by_two(f"{web.url}/{files.save_volume('c.npy', VOLUME)}")


def test_update_with_changed_etag_runs_again(web):
    def run_update():
        return poolcli.pool_file(f"{web.url}/c.npy", "out.npy", "max", kernel=2, update=True).status

    files.save_volume("c.npy", VOLUME)
    assert [run_update(), run_update()] == ["ok", "skipped"]
    files.save_volume("c.npy", VOLUME + 1)
    assert run_update() == "ok"


def test_missing_input_or_unwritable_url_is_refused(web):
    files.save_volume("c.npy", VOLUME)
    assert_cli_error(f"max {web.url}/none.nii -k 2 -o out.npy", expected_message="no such file")
    assert_cli_error(f"max {web.url}/none.zarr -k 2 -o out.npy", expected_message="none.zarr")
    assert_cli_error(f"max c.npy -k 2 -o {web.url}/out.zarr", expected_message="s3://", exit_code=2)
    assert_cli_error("max c.npy -k 2 -o gs://bucket/out.zarr", expected_message="gs://", exit_code=2)
