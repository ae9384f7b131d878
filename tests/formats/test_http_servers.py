"""Inputs on web servers that differ in how they follow RFC 9110."""

import base64
import gzip
import itertools
import os
import pickle
import traceback
from email.utils import formatdate
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
import zarr

import poolcli
from poolcli.formats.locations import parse_input_location
from poolcli.formats.registry import open_source
from poolcli.storage import transport
from poolcli.storage.http import HttpStore
from poolcli.storage.inputs import InputSnapshot
from tests.support import files
from tests.support.servers import Response, WebServer, select_range
from tests.support.settings import SEED_COUNT

VOLUME = files.make_noise((6, 70, 90))
HTML_PAGE = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
PASSWORD = "SECRET/?#:@ é"
AUTHORIZATION = "Basic " + base64.b64encode(f"user:{PASSWORD}".encode()).decode()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_BACKOFF_SECONDS", 0)
    with WebServer(tmp_path) as web_server:
        yield web_server


def read_volume(url, **options):
    poolcli.convert_file(url, "out.npy", force=True, **options)
    return np.load("out.npy")


def add_headers(response, headers):
    return response._replace(headers=(response.headers or {}) | headers)


def serve_range(data, range_header):
    status, headers, offsets = select_range(range_header, len(data))
    return Response(status, headers, data[offsets.start : offsets.stop])


def make_short_range(data, range_header):
    _, _, offsets = select_range(range_header, len(data))
    if not (range_header and offsets):
        return serve_range(data, range_header)
    return serve_range(data, f"bytes={offsets.start}-{offsets.start + len(offsets) * 3 // 4}")


def make_unknown_total(data, range_header):
    response = serve_range(data, range_header)
    if response.status != 206:
        return response
    return add_headers(response, {"Content-Range": response.headers["Content-Range"].partition("/")[0] + "/*"})


# Each maps a file's content and the Range header to a response.
BEHAVIORS = {
    "ranges": serve_range,
    "no_ranges": lambda data, _: Response(200, body=data),
    "chunked": lambda data, _: Response(200, {"Transfer-Encoding": "chunked"}, data),
    "chunked_ranges": lambda *request: add_headers(serve_range(*request), {"Transfer-Encoding": "chunked"}),
    "close_delimited": lambda data, _: Response(200, {"Connection": "close"}, data),
    "gzip": lambda data, _: Response(200, {"Content-Encoding": "gzip"}, gzip.compress(data, 1)),
    "gzip_ranges": lambda data, header: add_headers(
        serve_range(gzip.compress(data, 1), header), {"Content-Encoding": "gzip"}
    ),
    "no_suffix_ranges": lambda data, header: Response(400) if "=-" in (header or "") else serve_range(data, header),
    "short_ranges": make_short_range,
    "unknown_total": make_unknown_total,
}


def set_behavior(server, behavior):
    def rewrite_response(handler, response):
        if response.status == 404:
            return response
        data = (server.directory / handler.name).read_bytes()
        return add_headers(BEHAVIORS[behavior](data, handler.headers["Range"]), {"ETag": 'W/"1"'})

    server.rewrite = rewrite_response


@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_byte_range_on_any_server_equals_the_slice(server, behavior):
    set_behavior(server, behavior)
    generator = np.random.default_rng(0)
    for size in [0, 1, *generator.integers(2, 2000, SEED_COUNT or 3).tolist()]:
        data = generator.bytes(size)
        Path("file").write_bytes(data)
        start, length = generator.integers(1, size + 10, 2).tolist()
        expected = {None: data, length: data[-length:], range(start, start + length): data[start : start + length]}
        for byte_range, expected_data in expected.items():
            content = HttpStore().read(f"{server.url}/file", byte_range)
            assert bytes(content.data) == expected_data
            assert content.state.matches(HttpStore().get_state(f"{server.url}/file"))


@pytest.mark.parametrize("behavior", ["chunked", "close_delimited", "gzip_ranges", "no_suffix_ranges"])
@pytest.mark.parametrize("name", ["in.nii.gz", "in.nhdr", "sharded.zarr", "in.zarr.zip"])
def test_volume_on_any_server_is_read(server, name, behavior):
    set_behavior(server, behavior)
    np.testing.assert_array_equal(read_volume(f"{server.url}/{files.save_volume(name, VOLUME)}"), VOLUME)


def test_shard_on_server_without_ranges_is_downloaded_once(server):
    server.has_ranges = False
    zarr.create_array("in.zarr", data=VOLUME, chunks=(1, 10, 10), shards=VOLUME.shape)
    np.testing.assert_array_equal(read_volume(f"{server.url}/in.zarr", tile="1,10,90", threads=1), VOLUME)
    assert sum("/c/" in target and "Range" not in headers for target, headers in server.requests) == 1


def test_gzip_file_labeled_with_content_encoding_keeps_its_bytes(server):
    server.rewrite = lambda _, response: add_headers(response, {"Content-Encoding": "gzip"})
    data = gzip.compress(b"voxels")
    Path("in.raw.gz").write_bytes(data)
    assert bytes(HttpStore().read(f"{server.url}/in.raw.gz", range(100)).data) == data


@pytest.mark.parametrize("missing", [Response(403), Response(200, body=HTML_PAGE)])
def test_complete_store_on_server_without_404_is_read(server, missing):
    server.rewrite = lambda _, response: missing if response.status == 404 else response
    np.testing.assert_array_equal(read_volume(f"{server.url}/{files.save_volume('v2.zarr', VOLUME)}"), VOLUME)


@pytest.mark.parametrize(
    "replacement",
    [Response(403), Response(410), Response(204), Response(200), Response(200, body=HTML_PAGE.ljust(VOLUME.nbytes))],
    ids=["403", "410", "204", "empty", "html"],
)
def test_chunk_with_wrong_response_is_an_error(server, replacement):
    zarr.create_array("in.zarr", data=VOLUME, chunks=VOLUME.shape, compressors=None)
    server.rewrite = lambda handler, response: replacement if "/c/" in handler.name else response
    with pytest.raises(poolcli.PoolError):
        read_volume(f"{server.url}/in.zarr")


def test_forbidden_attributes_on_server_with_404_are_an_error(server):
    server.fault = lambda name: 403 if name.endswith(".zattrs") else None
    with pytest.raises(poolcli.PoolError, match=r"\.zattrs.*403"):
        read_volume(f"{server.url}/{files.save_volume('v2.zarr', VOLUME)}")


def test_shard_changed_after_its_index_was_read_is_an_error(server):
    tags = itertools.count()
    server.rewrite = lambda handler, response: (
        add_headers(response, {"ETag": f'"{next(tags)}"'}) if "/c/" in handler.name else response
    )
    with pytest.raises(poolcli.PoolError, match="changed while"):
        read_volume(f"{server.url}/{files.save_volume('sharded.zarr', VOLUME)}")


def test_constant_etag_with_varying_dates_is_one_version(server):
    seconds = itertools.count()
    server.rewrite = lambda _, response: add_headers(response, {"Last-Modified": formatdate(next(seconds))})
    np.testing.assert_array_equal(read_volume(f"{server.url}/{files.save_volume('c.npy', VOLUME)}"), VOLUME)


def test_header_that_names_a_file_with_reserved_characters_is_read(server):
    name = "a b%41#?+é.raw"
    Path(name).write_bytes(VOLUME.tobytes())
    sizes = " ".join(map(str, VOLUME.shape[::-1]))
    fields = f"type: short\ndimension: 3\nsizes: {sizes}\nendian: little\nencoding: raw\ndata file: {name}\n"
    Path("in.nhdr").write_text(f"NRRD0004\n{fields}")
    np.testing.assert_array_equal(read_volume(f"{server.url}/in.nhdr"), read_volume("in.nhdr"))


def test_store_with_reserved_characters_and_transposed_chunks_is_read(server):
    concurrency = zarr.config.get("async.concurrency")
    filters = [zarr.codecs.TransposeCodec(order=(2, 0, 1))]
    zarr.open_group("a%20 b.zarr", mode="w").create_array("c %41", data=VOLUME, chunks=(2, 35, 45), filters=filters)
    np.testing.assert_array_equal(read_volume(f"{server.url}/{quote('a%20 b.zarr')}:/c %41"), VOLUME)
    assert zarr.config.get("async.concurrency") == concurrency


def make_secret_url(server, name):
    return f"{server.url.replace('//', f'//user:{PASSWORD}@')}/{name}?token=SECRET#SECRET"


def assert_all_requests_authorized(server):
    assert {target.partition("?")[2] for target, _ in server.requests} == {"token=SECRET"}
    assert {headers["Authorization"] for _, headers in server.requests} == {AUTHORIZATION}


@pytest.mark.parametrize("name", ["in.nhdr", "v2.zarr", "sharded.zarr", "gzip.h5", "in.ome.tif", "in.zarr.zip"])
def test_credentials_and_query_go_with_every_request_and_into_no_output(server, name):
    report = poolcli.convert_file(make_secret_url(server, files.save_volume(name, VOLUME)), "out.h5", update=True)
    assert_all_requests_authorized(server)
    assert b"SECRET" not in pickle.dumps(report) + Path("out.h5").read_bytes()


def test_companion_below_parent_shares_credentials_and_query(server):
    os.rename(files.save_volume("c.npy", VOLUME % 2), "a #1_mask.npy")
    os.rename(files.save_volume("c.npy", VOLUME), "a #1.npy")
    masked = read_volume(make_secret_url(server, "a%20%231.npy"), mask="{parent}/{stem}_mask.npy")
    np.testing.assert_array_equal(masked, VOLUME * (VOLUME % 2))
    assert_all_requests_authorized(server)


@pytest.mark.parametrize("name", ["c.npy", "v3.zarr", "gzip.h5"])
def test_source_reopened_from_a_pickle_keeps_credentials_and_query(server, name):
    with open_source(parse_input_location(make_secret_url(server, files.save_volume(name, VOLUME)))) as source:
        snapshot_copy: InputSnapshot
        reopen, snapshot_copy = pickle.loads(pickle.dumps((source.make_opener(), source.snapshot.copy_for_worker())))
    reopen().close()
    snapshot_copy.verify_unchanged()
    assert_all_requests_authorized(server)


def test_redirect_to_another_origin_gets_no_credentials_or_query(server, tmp_path):
    with WebServer(tmp_path) as mirror:
        server.rewrite = lambda handler, _: Response(302, {"Location": f"{mirror.url}/{handler.name}?own=1"})
        np.testing.assert_array_equal(
            read_volume(make_secret_url(server, files.save_volume("v3.zarr", VOLUME))), VOLUME
        )
    assert {target.partition("?")[2] for target, _ in mirror.requests} == {"own=1"}
    assert {headers["Authorization"] for _, headers in mirror.requests} == {None}


def test_redirect_within_the_origin_keeps_credentials(server):
    redirect = Response(307, {"Location": "c.npy?token=SECRET"})
    server.rewrite = lambda handler, response: redirect if handler.name == "moved.npy" else response
    files.save_volume("c.npy", VOLUME)
    np.testing.assert_array_equal(read_volume(make_secret_url(server, "moved.npy")), VOLUME)
    assert_all_requests_authorized(server)


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (Response(401, body=b"SECRET"), "refuses access"),
        (Response(500, body=b"SECRET"), "answered 500"),
        (Response(302, {"Location": "?token=SECRET"}), "redirects more than"),
        (Response(302, {"Location": "file:///?SECRET"}), "not HTTP"),
        (Response(302, {"Location": "http://127.0.0.1:SECRET/"}), "not valid"),
        (Response(200, {"Content-Encoding": "gzip"}, b"SECRET"), "Content-Encoding"),
        (Response(200, {"Content-Encoding": "compress"}), "Content-Encoding compress"),
    ],
)
def test_error_and_its_traceback_and_pickle_have_no_secret(server, response, expected_message):
    server.rewrite = lambda *_: response
    url = make_secret_url(server, "in.npy")
    with pytest.raises(poolcli.PoolError, match=expected_message) as raised:
        read_volume(url)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))
    assert b"SECRET" not in pickle.dumps(raised.value)


def test_proxy_variable_routes_requests_through_the_proxy(server, tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with WebServer(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        np.testing.assert_array_equal(read_volume(f"{server.url}/{files.save_volume('c.npy', VOLUME)}"), VOLUME)
    assert not server.requests


def test_label_image_at_a_url_with_a_query_is_a_label_map(server):
    image = zarr.open_group("in.zarr", mode="w", zarr_format=2)
    label_image = image.create_group("labels").create_group("cells")
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    for group in (image, label_image):
        group.create_array("0", data=VOLUME)
        group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [dataset]}]
    with open_source(parse_input_location(make_secret_url(server, "in.zarr/labels/cells"))) as source:
        assert source.volume.is_label_map
