"""MGH and MGZ: header fields, tags, and finding the trailer of a gzip stream."""

import gzip
import struct
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat

import poolcli
from poolcli.formats import mgh
from tests.support import files
from tests.support.commands import assert_cli_error
from tests.support.files import read_volume
from tests.support.mutation import assert_clear_error, mutate_bytes
from tests.support.settings import SEED_COUNT

VOLUME = files.make_noise((4, 6, 8))
PARAMETERS = struct.pack(">5f", 2300, 0.15, 3, 900, 256)
LIVER_ENTRY = struct.pack(">i6s4i", 6, b"liver", 11, 22, 33, 0)
COLOR_TABLE = struct.pack(">4i2s2i", 1, -2, 18, 2, b"/", 1, 17) + LIVER_ENTRY


def encode_mgh(tags=b"", version=1, array=VOLUME):
    content = nibabel.MGHImage(array, np.eye(4)).to_bytes()
    return struct.pack(">i", version) + content[4 : 284 + array.nbytes] + PARAMETERS + tags


def encode_tag(tag, content):
    return struct.pack(">iq", tag, len(content)) + content


def save_mgz(content):
    Path("in.mgz").write_bytes(gzip.compress(content, 1))
    return "in.mgz"


@pytest.mark.parametrize("seed", range(SEED_COUNT or 8))
def test_random_file_matches_nibabel_when_read_and_written(seed):
    generator = np.random.default_rng(seed)
    shape = generator.integers(2, 7, generator.choice([3, 4]))
    array = files.make_noise(shape, generator.choice(["u1", "i2", "u2", "i4", "f4"]), seed)
    steps = euler2mat(*generator.uniform(-3, 3, 3)) * generator.choice([-2, 0.5, 1.25], 3)
    image = nibabel.MGHImage(array, from_matvec(steps, generator.uniform(-99, 99, 3)))
    image.header["tr"], image.header["te"] = 2000, 30
    source = generator.choice(["in.mgh", "in.mgz"]).item()
    nibabel.save(image, source)
    for output in ("out.nii", "out.mgz"):
        poolcli.convert_file(source, output)
        np.testing.assert_array_equal(nibabel.load(output).dataobj, array)
        np.testing.assert_allclose(nibabel.load(output).affine, image.affine, atol=1e-4)
    assert [nibabel.load("out.mgz").header[name] for name in ("tr", "te")] == [2000, 30]


def test_file_without_ras_flag_gets_coronal_geometry():
    content = bytearray(encode_mgh())
    content[28:30] = bytes(2)
    expected = [[-1, 0, 0, 2], [0, 0, 1, -4], [0, -1, 0, 3], [0, 0, 0, 1]]
    np.testing.assert_array_equal(read_volume(save_mgz(content)).affine, expected)


@pytest.mark.parametrize(("intent", "is_labels"), [(0, False), (1, True), (2, False), (5, False), (-1, False)])
def test_supported_intent_declares_labels_only_if_1(intent, is_labels):
    assert read_volume(save_mgz(encode_mgh(version=intent << 8 | 1))).is_label_map == is_labels


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_mgh(version=2), "version is 2"),
        (encode_mgh(version=3 << 8 | 1), "warp field"),
        (encode_mgh(version=77 << 8 | 1), "intent 77"),
        (encode_mgh(COLOR_TABLE[:-3]), "color table that is truncated"),
        (encode_mgh(struct.pack(">2i", 1, -3)), "color table of version 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_field_is_rejected(content, message):
    assert_cli_error(f"convert {save_mgz(content)} -o out.nii", expected_message=message)


@pytest.mark.parametrize(
    "tag",
    [
        struct.pack(">2i", 2, 1),
        struct.pack(">2i4s", 30, 4, b"a/b"),
        encode_tag(42, bytes(2**24 + 1)),
        encode_tag(3, b'{"poolcli": ['),
    ],
    ids=["real RAS", "transform path", "large frame list", "invalid JSON"],
)
def test_color_table_after_another_tag_is_found(tag):
    assert read_volume(save_mgz(encode_mgh(tag + COLOR_TABLE))).label_names == {17: "liver"}


def test_version_1_color_table_numbers_its_entries():
    table = struct.pack(">3i", 1, 2, 0) + LIVER_ENTRY * 2
    assert read_volume(save_mgz(encode_mgh(table))).label_names == {0: "liver", 1: "liver"}


def test_output_keeps_colors_and_field_strength_and_drops_paths():
    field_strength = encode_tag(43, struct.pack(">f", 3))
    save_mgz(encode_mgh(encode_tag(31, b"/home/user") + field_strength + COLOR_TABLE))
    poolcli.pool_file("in.mgz", "out.mgh", "mode", kernel=2)
    content = Path("out.mgh").read_bytes()
    assert LIVER_ENTRY in content
    assert field_strength in content
    assert b"/home" not in content


def test_large_mgz_with_color_table_is_a_label_map():
    with gzip.open("in.mgz", "wb", 1) as file:
        header = bytearray(encode_mgh()[:284])
        header[4:16] = struct.pack(">3i", 1024, 1024, 65)
        file.write(header)
        for _ in range(65):
            file.write(bytes(2**21))
        file.write(PARAMETERS + COLOR_TABLE)
    assert read_volume("in.mgz").label_names == {17: "liver"}


def test_mgz_without_tags_or_from_poolcli_is_opened_without_a_full_pass(monkeypatch):
    array = files.make_noise((128, 128, 128))
    Path("labels.mgh").write_bytes(encode_mgh(COLOR_TABLE, array=array))
    poolcli.convert_file("labels.mgh", "labels.mgz")
    monkeypatch.delattr(mgh, "read_trailer")
    assert read_volume("labels.mgz").label_names == {17: "liver"}
    assert not read_volume(save_mgz(encode_mgh())).is_label_map


def test_mgz_with_multiple_members_keeps_its_color_table():
    content = encode_mgh(COLOR_TABLE)
    Path("in.mgz").write_bytes(gzip.compress(content[:400]) + gzip.compress(content[400:]))
    poolcli.convert_file("in.mgz", "out.nii")
    assert read_volume("out.nii").label_names == {17: "liver"}


def test_mgz_whose_last_member_hides_the_tags_is_rejected():
    content = encode_mgh(COLOR_TABLE)
    Path("in.mgz").write_bytes(gzip.compress(content[: len(COLOR_TABLE)]) + gzip.compress(content[len(COLOR_TABLE) :]))
    assert_cli_error("avg in.mgz -k 2 -o out.nii", expected_message="gzip members")


def test_mutated_file_gives_a_result_or_a_clear_error():
    content = encode_mgh(encode_tag(43, bytes(4)) + COLOR_TABLE + encode_tag(3, b'{"poolcli": {}, "labels": true}'))
    offsets = [*range(90), *range(284 + VOLUME.nbytes, len(content))]
    outcomes = set()
    for seed in range(SEED_COUNT or 60):
        mutated = mutate_bytes(content, seed, offsets)
        Path("in.mgz").write_bytes(gzip.compress(mutated) if seed % 2 else mutated)
        try:
            outcomes.add(poolcli.pool_file("in.mgz", "out.mgh", "max", kernel=1, force=True).status)
        except poolcli.PoolError as error:
            assert_clear_error(error, seed)
            outcomes.add("rejected")
    assert outcomes == {"ok", "rejected"}
