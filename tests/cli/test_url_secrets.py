"""No message quotes the password or the query of a URL, wherever the URL is given."""

import traceback

import pytest

import poolcli
from tests.support import files
from tests.support.commands import run_cli
from tests.support.servers import WebServer

COMMANDS = [
    "{url}",
    "unpool c.npy {url}",
    "pyramid {url} c.npy -o out.zarr",
    "max c.npy -k {url} -o out.npy",
    "max c.npy -k 2 -o{url}",
    "max c.npy -k 2 -o out.npy --indices {url}",
    "max c.npy --like={url} -o out.npy --json",
    "max c.npy -k 2 --mask {url} -o out.npy",
    "max c.npy -k 2 -o out.npy --scheduler {url}",
    "max --files-from {url} -k 2 -o out/",
    "stats c.npy --by {url} --json -o out.csv",
    "stats c.npy -o {url}",
    "preview c.npy --overlay {url} -o out.png",
    "info {url} --json",
]


@pytest.fixture
def url(tmp_path):
    files.save_volume("c.npy", files.make_noise((4, 4, 4)))
    with WebServer(tmp_path) as server:
        yield server.url.replace("//", "//user:SECRET@") + "/missing.npy?sig=SECRET#SECRET"


@pytest.mark.parametrize("command", COMMANDS)
def test_command_error_with_url_has_no_secret(command, url):
    result = run_cli(command.format(url=url), exit_code=(1, 2))
    assert "SECRET" not in result.stdout + result.stderr


def test_request_for_url_in_option_keeps_query(tmp_path):
    files.save_volume("c.npy", files.make_noise((4, 4, 4)))
    with WebServer(tmp_path) as server:
        run_cli(f"max {server.url}/c.npy?sig=1 --mask={server.url}/c.npy?sig=1 -k 2 -o out.npy")
    assert {target for target, _ in server.requests} == {"/c.npy?sig=1"}


@pytest.mark.parametrize("keyword", ["mask", "indices", "scheduler", "memory"])
def test_api_error_with_url_has_no_secret(keyword, url):
    with pytest.raises(poolcli.PoolError) as raised:
        poolcli.pool_file("c.npy", "out.npy", "max", kernel=2, **{keyword: url})
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))
