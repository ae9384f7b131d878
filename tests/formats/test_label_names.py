"""Tables of label names in text files."""

import random
from pathlib import Path

import pytest

import poolcli
from poolcli.errors import PoolError
from poolcli.formats.metadata.label_names import parse_label_names
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.servers import WebServer
from tests.support.settings import SEED_COUNT
from tests.support.tables import ATLAS, parse_table

NAMES = {1: "Left-Caudate", 2: "área 17", 4: "layer #4"}
TABLES = {
    "bids": 'name\tindex\tcolor\nLeft-Caudate\t1\t#ff0000\n"área 17"\t2\t\nn/a\t3\t\nlayer #4\t4.0\t#00ff00\n',
    "csv": "Index,Name\n1,Left-Caudate\n2, área 17\n4,layer #4\n",
    "freesurfer": "#No. Label Name: R G B A\n\n1   Left-Caudate  122 186 220 0 #left\n"
    "2\tárea 17\t0 0 0 0 # V1\n  4 layer #4 1 2 3 0\n",
    "itk-snap": '####\n# ITK-SnAP Label Description File\n    1   255    0    0        1  1  1    "Left-Caudate"\n'
    '    2     0  255    0     0.55  1  0    "área 17"\n    4 1 2 3 1 1 1 "layer #4"',
    "tissue types": "#ctTType 1 cortex 1 1 1 0\n1 Left-Caudate 1 2 3 0 2\n2 área 17 0 0 0 0 1\n4 layer #4 1 2 3 0 1",
    "plain": "1 Left-Caudate\n2\tárea 17\n4 layer #4\n",
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \t \r\n\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_table_with_any_line_end_and_encoding_gives_the_same_names(table, line_end, encoding):
    assert parse_label_names(TABLES[table].replace("\n", line_end).encode(encoding)) == NAMES


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"# only a comment\n", "lists no labels"),
        (b"\x1f\x8b\x08\x00", "is not text"),
        (b"id\tregion\n1\ta\n", "'index' and 'name'"),
        (b"index\tname\n1\ta\n1.5\tb\n", "line 3 has the label '1.5'"),
        (b"index\tname\n1\ta\tb\n", "line 2 has 3 columns"),
        (b"1 a 0 0 0 0\n\n1 b 0 0 0 0\n", "line 3 names the label 1 'b'"),
        (b"1 a\nb\n", "line 2 is 'b'"),
    ],
)
def test_invalid_table_is_refused_with_its_path_and_line(content, expected_message):
    files.save_volume("in.npy", ATLAS)
    Path("names.txt").write_bytes(content)
    command = "stats in.npy --by in.npy --label-names names.txt"
    assert_cli_error(command, expected_message=["names.txt: ", expected_message])


@pytest.mark.parametrize("seed", range(SEED_COUNT or 4))
def test_mutated_table_gives_names_or_a_pool_error(seed):
    rng = random.Random(seed)
    fragments = [
        b'"',
        b"\t",
        b"\n",
        b"\r",
        b"#",
        b" ",
        b"-",
        b".",
        b"\xff",
        b"1e999",
        b"nan",
        b"9" * 5000,
        b" 1" * 2000,
    ]
    for _ in range(500):
        content = bytearray(rng.choice(list(TABLES.values())).encode())
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(content) + 1)
            content[start : start + rng.choice([0, 1, 9])] = rng.choice([*fragments, rng.randbytes(2), b""])
        try:
            names = parse_label_names(bytes(content))
        except PoolError as error:
            message = str(error)
        else:
            message = ""
            assert all(isinstance(label, int) and name for label, name in names.items())
        assert len(message) < 1000


@pytest.mark.parametrize(
    ("label_map", "table"),
    [
        ("atlas_dseg.nii.gz", "atlas_dseg.tsv"),
        ("atlas.nii.gz", "atlas_dseg.tsv"),
        ("tpl-MNI_res-02_atlas-X_dseg.nii", "tpl-MNI_atlas-X_dseg.tsv"),
        ("sub-1/anat/sub-1_desc-aseg_dseg.nii", "desc-aseg_dseg.tsv"),
    ],
)
def test_bids_table_is_found_without_the_option_and_is_never_overwritten(label_map, table):
    Path(label_map).parent.mkdir(parents=True, exist_ok=True)
    Path("dataset_description.json").write_text("{}")
    files.save_volume(label_map, ATLAS)
    Path(table).write_text(TABLES["bids"])
    rows = parse_table(run_cli("stats", label_map, "--by", label_map).stdout)
    assert [row["name"] for row in rows] == [NAMES.get(label, "") for label in range(1, 5)]
    assert_cli_error("stats", label_map, "--by", label_map, "--force -o", table, expected_message="is also an input")
    Path("other.txt").write_text("3 third")
    assert poolcli.stats(ATLAS, by=label_map, label_names=Path("other.txt"))["name"].tolist() == ["", "", "third", ""]


def test_bids_table_beside_a_url_is_found():
    files.save_volume("atlas_dseg.nii", ATLAS)
    Path("atlas_dseg.tsv").write_text(TABLES["bids"])
    with WebServer(".") as server:
        assert poolcli.stats(ATLAS, by=f"{server.url}/atlas_dseg.nii?key=1")["name"][0] == NAMES[1]


def test_missing_table_or_table_without_label_map_is_refused():
    files.save_volume("in.npy", ATLAS)
    assert_cli_error("stats in.npy --by in.npy --label-names no.tsv", expected_message="no.tsv")
    assert_cli_error("stats in.npy --label-names no.tsv", expected_message="--by", exit_code=2)


def test_earlier_output_with_the_name_of_a_bids_table_is_not_read_as_names():
    files.save_volume("a_dseg.nii", ATLAS)
    command = "stats a_dseg.nii --by a_dseg.nii -o {stem}.tsv --update"
    run_cli(command)
    assert "up to date" in run_cli(command).stderr
    Path("a_dseg.tsv").write_text("id\tregion\n")
    assert_cli_error(command, expected_message="--label-names overrides it")


def test_bids_table_with_color_as_first_column_is_not_read_as_comments():
    content = b"# colors first\ncolor\tname\tindex\n#ff0000\tskull\t1\n#00FF00\tcsf\t2\n"
    assert parse_label_names(content) == {1: "skull", 2: "csf"}
