"""NRRD: syntax, geometry, gradients and segments."""

import bz2
import gzip
from pathlib import Path

import nrrd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import poolcli
from tests.support import files
from tests.support.itk_files import (
    VOLUME,
    VOXEL_BYTES,
    build_affine,
    pool_average,
    read_lps_affine,
    read_metadata,
    save_nrrd,
)
from tests.support.settings import SEED_COUNT

HEADER = "NRRD0004\n# a comment\ntype: short\ndimension: 3\nsizes: 6 8 10\nendian: little\n"
DIRECTIONS = "space directions: (1,0,0) (0,2,0) (0,0,3)"
SERIES = np.stack([VOLUME + index for index in range(4)])
COMPONENT_GRID = "space: RAS\nspace directions: none (1,0,0) (0,2,0) (0,0,3)\n"
GRADIENTS = np.array([[0, 0, 0], [0.6, 0, 0.8], [0, 0.5, 0], [0.3, 0.4, 0]])
LPS_SIGNS = {"RAS": (-1, -1, 1), "left-anterior-superior": (1, -1, 1), "LPS": (1, 1, 1), "scanner-xyz": (1, 1, 1)}


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ("encoding: bzip2\n", bz2.compress(VOXEL_BYTES)),
        ("encoding: ASCII\n", " ".join(map(str, VOLUME.ravel("F"))).encode()),
        ("encoding: txt\n", ",\n".join(f"{value:e}" for value in VOLUME.ravel("F")).encode()),
        ("encoding: hex\n", VOXEL_BYTES.hex("\n", 8).encode()),
        ("encoding: raw\nline skip: 2\nbyteskip: 3\n", b"one\ntwo\n123" + VOXEL_BYTES),
        ("encoding: raw\nByte Skip: -1\n", b"another header" + VOXEL_BYTES),
        ("encoding: gz\nbyte skip: -1\n", gzip.compress(b"another header" + VOXEL_BYTES)),
    ],
    ids=["bzip2", "ascii", "exponents", "hex", "skips", "raw at the end", "gzip at the end"],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encoding_attached_or_detached_gives_the_voxels(fields, data, newline):
    Path("in.nrrd").write_bytes(f"{HEADER}{fields}\n".replace("\n", newline).encode() + data)
    assert_array_equal(files.read_with_poolcli("in.nrrd"), VOLUME)
    Path("in.nhdr").write_text(f"\ufeff{HEADER}{fields}data file: the data.bin\n", newline=newline)
    Path("the data.bin").write_bytes(data)
    assert_array_equal(files.read_with_poolcli("in.nhdr"), VOLUME)


@pytest.mark.parametrize("encoding", ["bzip2", "hex", "ascii", "gzip"])
def test_encoded_voxels_with_invalid_data_are_rejected(encoding):
    Path("in.nrrd").write_text(f"{HEADER}encoding: {encoding}\n\n{'xyz ' * 500}")
    with pytest.raises(poolcli.PoolError, match="is corrupt"):
        files.read_with_poolcli("in.nrrd")


@pytest.mark.parametrize(
    ("fields", "steps", "origin"),
    [
        ("SPACE: lps\nSpace Directions:( 1, 0, 0 )\t(0,2,0)(0,0,3e0) ", (1, 2, 3), (0, 0, 0)),
        (f"space: Right Anterior Superior\n{DIRECTIONS}\nspaceorigin: (4, 5, 6)", (-1, -2, 3), (-4, -5, 6)),
        (f"space: LAS\n{DIRECTIONS}\nspace origin: (nan,nan,nan)", (1, -2, 3), (0, 0, 0)),
        (f"space: LPS\n{DIRECTIONS}\nspace:=RAS\nspace origin:=(1,1,1)", (1, 2, 3), (0, 0, 0)),
        (f'{DIRECTIONS}\nspace origin: (1,1,1)\nspace units: "cm" "mm" "microns"', (10, 2, 0.003), (10, 1, 0.001)),
        (f'{DIRECTIONS}\nunits: "cm" "cm" "cm"', (10, 20, 30), (0, 0, 0)),
        ("spacings: 1 -2 3\naxismins: 1 1 1\ncenters: NODE node cell", (1, -2, 3), (1, 1, 2.5)),
        ("axis mins: 0 0 0\naxis maxs: 12 7 5\ncenterings: cell node ???", (2, 1, 0.5), (1, 0, 0.25)),
        ("space: RAS\nspacings: 1 2 3\nspace origin: (4,5,6)", (-1, -2, 3), (-4, -5, 6)),
        ("spacings: -1 2 nan", (-1, 2, 1), (0, 0, 0)),
        ("spacings: -1 nan 3", (-1, 1, 3), (0, 0, 0)),
        ("space: LPS\nspace origin: (4,5,6)", (1, 1, 1), (4, 5, 6)),
    ],
)
def test_geometry_fields_in_any_spelling_give_the_affine(fields, steps, origin):
    assert_allclose(read_lps_affine(save_nrrd(fields)), build_affine(steps, origin))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (f"space: anterior-left-superior\n{DIRECTIONS}", "'space' is 'anterior-left-superior'"),
        ("space directions: (1,0,0) (0,1,0)", "3 items"),
        ("space directions: (1,0,0) (0,1) (0,0,1)", "'space directions'"),
        ("space directions: (1,0,0) (2,0,0) (0,0,1)", "coplanar"),
        ("space directions: (1,0,0,1) (0,1,0,0) (0,0,1,0)", "time component"),
        (f"{DIRECTIONS}\nspace origin: (1,nan,1)", "'space origin'"),
        (f'space: RAS\n{DIRECTIONS}\nspace units: "furlong" "furlong" "furlong"', "furlong"),
        (f'{DIRECTIONS}\nspace units: "um" "um" "um"\nunits: "mm" "mm" "mm"', "'units'"),
        ("spacings: 1,5 1,5 2", "'spacings'"),
        ("spacings: 1 1 1\nSpacings: 2 2 2", "only once"),
        ("kinds: domain domain spectrum", "'kinds'"),
        ("centerings: cell cell edge", "'centerings'"),
        ("measurement frame: (1,0,0) (0,1,0)", "'measurement frame'"),
        ("byte skip: -2", "'byte skip'"),
        ("line skip: 99999999999", "'line skip'"),
        ("data file: slice%03d.raw 1 10 1", "each slice"),
        ("data file: LIST\nslice1.raw", "each slice"),
        ("Doe^Jane", "line 7 of"),
    ],
)
def test_field_with_unknown_or_inconsistent_value_is_rejected(fields, message):
    with pytest.raises(poolcli.PoolError, match=message):
        read_metadata(save_nrrd(fields))


@pytest.mark.parametrize(("old", "new"), [("NRRD0004", "NRRD0006"), ("short", "block"), ("raw", "zrl")])
def test_version_type_or_encoding_that_is_unsupported_is_named(old, new):
    Path("in.nrrd").write_bytes(f"{HEADER}encoding: raw\n\n".replace(old, new).encode() + VOXEL_BYTES)
    with pytest.raises(poolcli.PoolError, match=new):
        read_metadata("in.nrrd")


@pytest.mark.parametrize(
    ("fields", "expected_names"),
    [
        ("spacings: nan 1 2 3", "cxyz"),
        ("kinds: RGBA space space space", "cxyz"),
        ('kinds: list domain domain domain\nlabels: "time" "a \\"b\\"" "" ""', "txyz"),
        ("space: RAST\nspace directions: (0,0,0,2) (1,0,0,0) (0,1,0,0) (0,0,1,0)", "txyz"),
        ("space directions: (1,0,0) (0,1,0) (0,0,1) (0,0,0)", "xyzt"),
    ],
)
def test_four_axes_with_kinds_or_directions_get_their_names(fields, expected_names):
    assert [axis.name for axis in read_metadata(save_nrrd(fields, SERIES)).axes] == list(expected_names)


def test_time_axis_in_a_four_dimensional_space_keeps_spacing_unit_and_origin():
    fields = "space: left-posterior-superior-time\nspace directions: (1,0,0,0) (0,1,0,0) (0,0,1,0) (0,0,0,40)\n"
    source = save_nrrd(fields + 'space origin: (0,0,0,5)\nspace units: "mm" "mm" "mm" "ms"', SERIES)
    time = read_metadata(pool_average(source)).axes[3]
    assert (time.name, time.spacing, time.unit, time.origin) == ("t", 40, "ms", 5)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_random_file_from_pynrrd_keeps_values_and_world_coordinates(seed):
    rng = np.random.default_rng(seed)
    dtype = rng.choice(["u1", "i1", ">i2", "u2", "i4", ">u4", "i8", "f4", ">f8"])
    array = files.make_noise(rng.integers(2, 7, 3), dtype, seed)
    space = str(rng.choice(list(LPS_SIGNS)))
    steps = rng.normal(size=(3, 3))
    origin = rng.normal(size=3) * 50
    encoding = str(rng.choice(["raw", "gzip", "bzip2", "ascii"]))
    source = str(rng.choice(["in.nrrd", "in.nhdr"]))
    nrrd.write(source, array, {"space": space, "space directions": steps, "space origin": origin, "encoding": encoding})
    poolcli.pool_file(source, "out.nrrd", "max", kernel=2)
    values, header = nrrd.read("out.nrrd")
    assert_array_equal(values, files.split_into_windows(array, 2).max(-1))
    assert header["space"] == "left-posterior-superior"
    assert_allclose(header["space directions"], 2 * steps * LPS_SIGNS[space])
    assert_allclose(header["space origin"], (origin + steps.sum(axis=0) / 2) * LPS_SIGNS[space])


def test_quantization_range_in_output_of_the_same_type_is_kept():
    source = save_nrrd("oldmin: -1\nold max: 2.5")
    poolcli.pool_file(source, "max.nrrd", "max", kernel=2)
    assert nrrd.read_header("max.nrrd")["old max"] == 2.5
    assert "old max" not in nrrd.read_header(pool_average(source))


def save_dwi(extra_fields="", gradients=GRADIENTS):
    fields = f"{COMPONENT_GRID}kinds: list domain domain domain\n{extra_fields}modality:=DWMRI\nDWMRI_b-value:=1000"
    for index, gradient in enumerate(gradients):
        fields += f"\nDWMRI_gradient_{index:04}:={' '.join(map(str, gradient))}"
    return save_nrrd(fields, SERIES)


def read_gradients(name):
    """Return the gradients in RAS, scaled to a b-value of 1000."""
    header = nrrd.read_header(name)
    gradients = np.array([value.split() for key, value in header.items() if key.startswith("DWMRI_gradient")], float)
    scale = np.sqrt(float(header["DWMRI_b-value"]) / 1000)
    return gradients @ header.get("measurement frame", np.eye(3)) * (-1, -1, 1) * scale


@pytest.mark.parametrize("frame", [None, np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])])
@pytest.mark.parametrize("options", [{"kernel": 2}, {"like": "like.nii"}, {"kernel": 2, "select": "z=0"}])
def test_gradients_on_another_grid_keep_their_world_directions(frame, options):
    files.save_volume("like.nii", VOLUME, affine=build_affine([[0, 2, 0], [0, 0, 2], [-2, 0, 0]], (5, 0, 0)))
    source = save_dwi("" if frame is None else "measurement frame: (0,1,0) (0,0,1) (1,0,0)\n")
    poolcli.pool_file(source, "out.nrrd", "avg", **options)
    assert_allclose(read_gradients("out.nrrd"), GRADIENTS if frame is None else GRADIENTS @ frame)


@pytest.mark.parametrize(("start", "stop"), [(0, 2), (1, 4), (2, 4)])
def test_gradients_of_selected_volumes_keep_direction_and_b_value(start, stop):
    gradients = read_gradients(pool_average(save_dwi(), select=f"c={start}:{stop}"))
    assert_allclose(gradients, GRADIENTS[start:stop])
    longest_weighting = 1000 * (GRADIENTS[start:stop] ** 2).sum(axis=1).max()
    assert_allclose(float(nrrd.read_header("out.nrrd")["DWMRI_b-value"]), longest_weighting)


def test_gradients_with_repeat_count_are_expanded_by_select():
    source = save_dwi("DWMRI_NEX_0000:=3\nDWMRI_gradient_0003:=1 0 0\n", gradients=[[0, 0, 0]])
    assert_allclose(read_gradients(pool_average(source, select="c=1:4")), [[0, 0, 0], [0, 0, 0], [1, 0, 0]])


def test_gradients_with_missing_entry_are_rejected_by_select():
    with pytest.raises(poolcli.PoolError, match="DWMRI_gradient_0002"):
        pool_average(save_dwi(gradients=GRADIENTS[:2]), select="c=1:4")


@pytest.mark.parametrize(("reducer", "options"), [("avg", {"select": "c=1"}), ("avg", {"axes": "c"}), ("std", {})])
def test_gradients_of_output_that_is_not_the_signal_are_omitted(reducer, options):
    poolcli.pool_file(save_dwi(), "out.nrrd", reducer, kernel=2, **options)
    assert b"DWMRI" not in Path("out.nrrd").read_bytes()


def test_tensor_in_ras_gets_a_measurement_frame():
    source = save_nrrd(f"{COMPONENT_GRID}kinds: 3D-symmetric-matrix space space space", np.stack([VOLUME] * 6))
    header = nrrd.read_header(pool_average(source))
    assert header["kinds"][0] == "3D-symmetric-matrix"
    assert_array_equal(header["measurement frame"], np.diag([-1, -1, 1]))


def test_tensor_with_selected_components_becomes_a_list():
    source = save_nrrd(f"{COMPONENT_GRID}kinds: 3D-symmetric-matrix space space space", np.stack([VOLUME] * 6))
    header = nrrd.read_header(pool_average(source, select="c=0:3"))
    assert header["kinds"][0] == "list"
    assert "measurement frame" not in header


def test_segments_of_selected_layers_are_renumbered():
    fields = COMPONENT_GRID + "Segmentation_SourceRepresentation:=Binary labelmap"
    for layer, name in enumerate(["ribs", "lung", "tumor", "liver"]):
        fields += f"\nSegment{layer}_Name:={name}\nSegment{layer}_Layer:={layer}\nSegment{layer}_LabelValue:=1"
    poolcli.convert_file(save_nrrd(fields, SERIES % 2), "out.seg.nrrd", select="c=2:4")
    header = nrrd.read_header("out.seg.nrrd")
    assert (header["Segment0_Name"], header["Segment0_Layer"]) == ("tumor", "0")
    assert (header["Segment1_Name"], header["Segment1_Layer"]) == ("liver", "1")
    assert "Segment2_Name" not in header


@pytest.mark.parametrize(
    ("stored_name", "expected_name"),
    [("a\rencoding: hex", "a encoding: hex"), ("a\0b\x85c", "a b c"), ("a\\n\\nb\\\\", "a\n\nb\\"), ("é: x", "é: x")],
)
@pytest.mark.parametrize("intermediate", ["copy.nrrd", "copy.h5"])
def test_segment_name_with_control_characters_stays_one_value(stored_name, expected_name, intermediate):
    poolcli.convert_file(save_nrrd(f"Segment0_Name:={stored_name}\nSegment0_LabelValue:=1"), intermediate)
    poolcli.convert_file(intermediate, "out.seg.nrrd")
    assert read_metadata("out.seg.nrrd").label_names == {1: expected_name}
    assert_array_equal(files.load_volume("out.seg.nrrd"), VOLUME)


def test_other_keys_and_content_of_the_source_are_not_written():
    source = save_nrrd("content: Doe^Jane\nDICOM_0010_0010:=Doe^Jane\n# Doe^Jane")
    assert b"Doe" not in Path(pool_average(source)).read_bytes()


def test_header_with_too_many_keys_is_rejected(monkeypatch):
    monkeypatch.setattr("poolcli.formats.nrrd.header._MAX_KEY_COUNT", 3)
    with pytest.raises(poolcli.PoolError, match="limit of 3 keys"):
        read_metadata(save_dwi())


@pytest.mark.parametrize(("other_gradients", "is_kept"), [(GRADIENTS, True), (GRADIENTS[::-1], False)])
def test_gradients_across_inputs_are_kept_only_if_equal(other_gradients, is_kept):
    Path(save_dwi()).rename("first.nrrd")
    poolcli.pool_file(["first.nrrd", save_dwi(gradients=other_gradients)], "out.nrrd", "avg", across=True)
    assert (b"DWMRI" in Path("out.nrrd").read_bytes()) == is_kept


def test_gradients_in_header_with_sidecars_are_rejected():
    with pytest.raises(poolcli.PoolError, match="gradients in its header"):
        poolcli.convert_file(save_dwi(), "out.nii", sidecars=True)
