"""Writing to and reading from S3 when requests fail."""

import itertools
import os
import re
from contextlib import suppress

import numpy as np
import pytest

import poolcli
from poolcli.storage import transport
from tests.support import servers
from tests.support.servers import MemoryBucket, Response
from tests.support.settings import SEED_COUNT

SHAPE = (2, 2, 4)  # two chunks
OLD_VALUE = 1
NEW_VALUE = 2
OUTPUT = "s3://scans/out.zarr"
STAGING = "s3://scans/.out.zarr.part"
LAYOUTS = {"array": {}, "ome_0.4": {"ngff": "0.4"}}


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_BACKOFF_SECONDS", 0)
    with MemoryBucket() as server:
        servers.set_s3_environment(monkeypatch, servers.KEYS | {"AWS_ENDPOINT_URL": server.url})
        yield server


def write_store(value, **options):
    if not os.path.exists(f"{value}.npy"):  # --resume needs the same file
        np.save(f"{value}.npy", np.full(SHAPE, value, "u1"))
    poolcli.convert_file(f"{value}.npy", OUTPUT, chunks=2, threads=1, **options)


def get_files(objects, url):
    prefix = url.removeprefix("s3://scans/") + "/"
    files = {key.removeprefix(prefix): data for key, data in objects.items() if key.startswith(prefix)}
    files.pop("poolcli-job", None)
    return files


def write_versions(bucket, options):
    """Return the files of a complete old and a complete new store. The old one stays in the bucket."""
    versions = []
    for value in (NEW_VALUE, OLD_VALUE):
        bucket.objects.clear()
        write_store(value, **options)
        versions.insert(0, get_files(bucket.objects, OUTPUT))
    bucket.history.clear()
    return versions


def remove_stamps(objects):
    """Return `objects` without the stamp that --resume adds to an array's metadata."""
    return {key: re.sub(rb',\s+"poolcli_stamp": "\w+"', b"", data) for key, data in objects.items()}


def assert_has_complete_store(objects, versions):
    stores = [get_files(objects, url) for url in (OUTPUT, STAGING)]
    assert any(files in versions for files in stores)
    for files in stores:
        if files.keys() & {"zarr.json", ".zgroup"}:
            assert files in versions


def fail_requests(bucket, indices, is_executed=False):
    """Answer 403 to the requests with these `indices`. Returns the list of those that were."""
    counter = itertools.count()
    failed = []

    def intercept_request(handler, execute):
        index = next(counter)
        if index not in indices:
            return execute()
        failed.append(index)
        if is_executed:
            execute()
        return Response(403)

    bucket.intercept = intercept_request
    return failed


@pytest.mark.parametrize("is_executed", [False, True] if SEED_COUNT else [False])
@pytest.mark.parametrize("layout", LAYOUTS if SEED_COUNT else ["array"])
def test_force_with_each_request_failing_keeps_a_complete_store(bucket, layout, is_executed):
    versions = write_versions(bucket, LAYOUTS[layout])
    initial_objects = dict(bucket.objects)
    for index in itertools.count():
        bucket.objects = dict(initial_objects)
        failed = fail_requests(bucket, [index], is_executed)
        try:
            write_store(NEW_VALUE, force=True, **LAYOUTS[layout])
        except poolcli.PoolError as error:
            if get_files(bucket.objects, OUTPUT) not in versions:
                assert STAGING in str(error)
        else:
            assert get_files(bucket.objects, OUTPUT) == versions[1]
        if not failed:
            break
    assert index > 20
    for objects in bucket.history:
        assert_has_complete_store(objects, versions)


@pytest.mark.parametrize(("layout", "resume"), [("array", True), ("ome_0.4", False)])
def test_force_after_a_kill_at_each_change_completes_the_output(bucket, layout, resume):
    versions = write_versions(bucket, LAYOUTS[layout])
    options = LAYOUTS[layout] | {"force": True, "resume": resume}
    write_store(NEW_VALUE, **options)
    for objects in list(bucket.history):
        bucket.objects = dict(objects)
        write_store(NEW_VALUE, **options)
        assert remove_stamps(bucket.objects) == {f"out.zarr/{key}": data for key, data in versions[1].items()}
    for objects in bucket.history:
        assert_has_complete_store(remove_stamps(objects), versions)


def interrupt_replacement(bucket):
    """Leave the only complete store under the staging prefix. Returns the files of both versions."""
    versions = write_versions(bucket, {})
    bucket.intercept = lambda handler, execute: Response(403) if "x-amz-copy-source" in handler.headers else execute()
    with pytest.raises(poolcli.PoolError, match=STAGING):
        write_store(NEW_VALUE, force=True)
    return versions


def test_later_run_with_each_request_failing_keeps_the_only_copy(bucket):
    versions = interrupt_replacement(bucket)
    initial_objects = dict(bucket.objects)
    for index in itertools.count():
        bucket.objects = dict(initial_objects)
        failed = fail_requests(bucket, [index])
        with suppress(poolcli.PoolError):
            write_store(OLD_VALUE, force=True)
        if not failed:
            break
    assert bucket.objects == {f"out.zarr/{key}": data for key, data in versions[0].items()}
    for objects in bucket.history:
        assert_has_complete_store(objects, versions)


def test_later_run_without_force_names_the_only_copy(bucket):
    interrupt_replacement(bucket)
    with pytest.raises(poolcli.PoolError, match=f"force=True.*{STAGING}"):
        write_store(OLD_VALUE)
    np.testing.assert_array_equal(read_store(STAGING), np.full(SHAPE, NEW_VALUE))


def test_force_with_foreign_files_under_the_staging_prefix_keeps_them(bucket):
    write_store(OLD_VALUE)
    bucket.objects[".out.zarr.part/notes.txt"] = b"notes"
    expected = dict(bucket.objects)
    with pytest.raises(poolcli.PoolError, match="did not write"):
        write_store(NEW_VALUE, force=True)
    assert bucket.objects == expected


@pytest.mark.parametrize(
    ("method", "body"),
    [
        ("PUT", b"<Error><Code>InternalError</Code></Error>"),
        ("POST", b"<DeleteResult><Error><Key>key</Key><Code>InternalError</Code></Error></DeleteResult>"),
    ],
)
def test_error_in_a_200_response_fails_the_replacement(bucket, method, body):
    def intercept_request(handler, execute):
        is_upload = handler.command == "PUT" and "x-amz-copy-source" not in handler.headers
        return Response(200, body=body) if handler.command == method and not is_upload else execute()

    versions = write_versions(bucket, {})
    bucket.intercept = intercept_request
    with pytest.raises(poolcli.PoolError, match="InternalError"):
        write_store(NEW_VALUE, force=True)
    assert_has_complete_store(bucket.objects, versions)


def read_store(url):
    poolcli.convert_file(url, "read.npy", force=True)
    return np.load("read.npy")


def test_directory_markers_and_short_pages_change_no_result(bucket):
    markers = dict.fromkeys(["out.zarr/", "out.zarr/c/", "out.zarr/c/0/", "out.zarr/c_$folder$"], b"")
    bucket.objects.update(markers)
    bucket.page_size = 2
    write_store(OLD_VALUE)
    write_store(NEW_VALUE, force=True)
    np.testing.assert_array_equal(read_store(OUTPUT), np.full(SHAPE, NEW_VALUE))


@pytest.mark.parametrize(
    "listing", [Response(403), Response(404), Response(501), Response(200, body=b"<ListBucketResult/>")]
)
def test_store_on_a_server_without_listings_is_not_read_as_empty(bucket, listing):
    write_store(OLD_VALUE)
    bucket.intercept = lambda handler, execute: listing if "list-type" in handler.path else execute()
    np.testing.assert_array_equal(read_store(OUTPUT), np.full(SHAPE, OLD_VALUE))


def test_truncated_listing_without_a_token_is_an_error(bucket):
    write_store(OLD_VALUE)
    entry = "<Contents><Key>out.zarr/zarr.json</Key></Contents>"
    listing = Response(
        200, body=f"<ListBucketResult>{entry}<IsTruncated>true</IsTruncated></ListBucketResult>".encode()
    )
    bucket.intercept = lambda handler, execute: listing if "list-type" in handler.path else execute()
    with pytest.raises(poolcli.PoolError, match="continuation token"):
        read_store(OUTPUT)


def test_bucket_in_another_region_names_the_region(bucket):
    bucket.intercept = lambda handler, execute: Response(301, {"x-amz-bucket-region": "eu-west-2"})
    with pytest.raises(poolcli.PoolError, match="AWS_REGION to eu-west-2"):
        read_store(OUTPUT)
