"""Parsing URLs, locations, name templates and name lists. No test here sends a request."""

import random
from contextlib import suppress
from pathlib import Path

import pytest

from poolcli.cli.arguments import collect_inputs
from poolcli.errors import UsageError
from poolcli.formats.locations import (
    Location,
    expand_template,
    parse_input_location,
    parse_url_arguments,
    resolve_output_location,
    resolve_table_path,
)
from poolcli.formats.registry import open_source
from poolcli.storage.paths import resolve_sibling, split_origin
from tests.support import files
from tests.support.settings import SEED_COUNT

ORIGIN = "http://127.0.0.1:8000"
TOKENS = [
    *"/:?#@%{}&=.[] \n\0\udcffé",
    *("http://", "s3://", "127.0.0.1", "..", "%2F", "%00", "a", "0", ".h5", ".zarr", ".nii.gz", ".csv", "labels"),
    *("{parent}", "{stem}", "{name}", "{dataset}", "{level}", "{other}"),
]


@pytest.mark.parametrize(
    ("text", "expected_location", "expected_credentials", "expected_query"),
    [
        (f"{ORIGIN}/a.zarr/?x=1#top", f"{ORIGIN}/a.zarr", "", "x=1"),
        (f"{ORIGIN}/a.h5?x=1:/raw", f"{ORIGIN}/a.h5:/raw", "", "x=1"),
        (f"{ORIGIN}/a.h5:/raw?x=1", f"{ORIGIN}/a.h5:/raw", "", "x=1"),
        (f"{ORIGIN}/a.h5?x=c:/d&y=1", f"{ORIGIN}/a.h5", "", "x=c:/d&y=1"),
        (f"{ORIGIN}/a.h5?x=12:30", f"{ORIGIN}/a.h5", "", "x=12:30"),
        (f"{ORIGIN}/a@2x/b.h5?x=c@d/e", f"{ORIGIN}/a@2x/b.h5", "", "x=c@d/e"),
        ("HTTP://u:p@w@127.0.0.1:8000/a.h5", f"{ORIGIN}/a.h5", "u:p@w", ""),
        ("http://u:/p?w#@127.0.0.1:8000/a.h5", f"{ORIGIN}/a.h5", "u:/p?w#", ""),
        (Path("http://u:p@127.0.0.1:8000/a.h5?x=1"), f"{ORIGIN}/a.h5", "u:p", "x=1"),
        ("s3://scans/a?#b.h5:/raw", "s3://scans/a?#b.h5:/raw", "", ""),
    ],
)
def test_input_url_is_split_into_its_components(text, expected_location, expected_credentials, expected_query):
    location = parse_input_location(text)
    assert str(location) == expected_location
    assert location.path.credentials == expected_credentials
    assert location.path.query == expected_query


@pytest.mark.parametrize(
    ("name", "expected_path"),
    [
        ("b c.raw", "d/b%20c.raw"),
        ("../../../b.raw", "b.raw"),
        ("/data/b.raw", "d/b.raw"),
        ("http://127.0.0.1:9/b.raw?x=1", "d/b.raw"),
    ],
)
def test_file_named_in_a_remote_header_stays_on_its_host(name, expected_path):
    assert split_origin(resolve_sibling(f"{ORIGIN}/d/a.nhdr", name)) == (ORIGIN, expected_path)


def test_output_name_from_a_url_is_decoded_and_stays_in_its_directory():
    assert resolve_output_location("out/", parse_input_location(f"{ORIGIN}/..%2Fa%20b.nii?x=1")).path == "out/a b.nii"


def test_template_url_encodes_values_in_its_path_and_query():
    location = parse_input_location(expand_template(ORIGIN + "/{stem}.h5?id={stem}:/{stem}", Location("a&#.nii")))
    assert str(location) == f"{ORIGIN}/a&%23.h5:/a&#"
    assert location.path.query == "id=a%26%23"


def make_text(generator, tokens=TOKENS):
    return "".join(generator.choices(tokens, k=generator.randrange(7)))


def describe_results(template, source):
    """Return the text of every parser's result or UsageError."""
    results = []
    for parse in (
        lambda text, _: parse_input_location(text),
        expand_template,
        resolve_table_path,
        resolve_output_location,
    ):
        try:
            results.append(str(parse(template, source)))
        except UsageError as error:
            results.append(str(error))
    return results


def test_random_names_give_a_result_or_a_usage_error():
    generator = random.Random(0)
    for _ in range(50 * SEED_COUNT or 1000):
        source = Location("a.nii")
        with suppress(UsageError):
            source = parse_input_location(make_text(generator))
        assert len(describe_results(make_text(generator), source)) == 4


def test_random_secrets_reach_no_result_or_message():
    generator = random.Random(0)
    # An unencoded @ before a slash is a valid URL with another host.
    password_tokens = [token for token in TOKENS if token != "@" and token != "0"]
    path_tokens = [token for token in TOKENS if token not in "@"]
    for _ in range(50 * SEED_COUNT or 1000):
        password = f"SECRET{make_text(generator, password_tokens)}SECRET"
        query = f"{make_text(generator)}&sig=SECRET"
        url = f"http://user:{password}@127.0.0.1/{make_text(generator, path_tokens)}a.h5?{query}"
        texts = describe_results(url, Location("a.nii"))
        texts += describe_results(f"{{parent}}/{make_text(generator, path_tokens)}", parse_input_location(url))
        texts += parse_url_arguments([url, f"--like={url}", f"-o{url}"])
        assert "SECRET" not in "".join(texts), url


@pytest.mark.parametrize(
    "content",
    [
        b"a.nii\rb c.nii",
        b"\xef\xbb\xbfa.nii \t\r\n\r\n  b c.nii\r\n",
        '"a.nii"\r\n"b c.nii"\r\n'.encode("utf-16"),
        b"a.nii\0b c.nii\0",
    ],
)
def test_name_list_in_any_text_layout_gives_the_same_inputs(content):
    Path("list.txt").write_bytes(content)
    assert collect_inputs([], "list.txt") == [Location("a.nii"), Location("b c.nii")]


def test_name_list_keeps_the_blank_of_an_existing_name():
    Path("series ").mkdir()
    Path("list.txt").write_text("series \n")
    assert collect_inputs([], "list.txt") == [Location("series ")]


def test_name_list_at_a_url_is_refused_without_its_query():
    with pytest.raises(UsageError, match=r"^the URL scheme http:// is not supported here; give a path$"):
        collect_inputs([], f"{ORIGIN}/list.txt?sig=SECRET")


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("sub-01_part-phase_T2starw", True),
        ("sub-01_phase", True),
        ("sub-01_run-1_phase2", True),
        ("sub-01_phasediff", True),
        ("sub-01_part-mag_T2starw", False),
        ("sub-01_part-phase_mask", False),
        ("liver_arterial_phase", False),
    ],
)
def test_bids_name_marks_a_phase_image(stem, expected):
    with open_source(Location(files.save_volume(f"{stem}.nii", files.make_noise((2, 2, 2))))) as source:
        assert source.volume.is_phase is expected
