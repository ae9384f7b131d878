"""MRC and CCP4: image stacks, extended headers, unit cells and the fields that position a map."""

import gzip
import struct
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from mrcfile.dtypes import get_ext_header_dtype

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.files import MRC_VOLUME, read_volume, save_mrc
from tests.support.mutation import assert_clear_error, mutate_bytes
from tests.support.settings import SEED_COUNT

SYMMETRY_OPERATORS = b"X,Y,Z".ljust(80) + b"-X,Y+1/2,-Z".ljust(80)
IMOD_STAMP = 1146047817

pytestmark = pytest.mark.filterwarnings("ignore:Setting the dtype:DeprecationWarning")  # raised inside mrcfile


def read_header(name):
    with mrcfile.open(name, header_only=True) as file:
        return file.header


def read_extended_header(name):
    return Path(name).read_bytes()[1024:][: read_header(name).nsymbt]


def get_start_indices(header):
    return [int(header[name]) for name in ("nxstart", "nystart", "nzstart")]


def compute_world_coordinates(header, use_origin=True):
    """Return X, Y and Z of each voxel as ChimeraX computes them, or without `use_origin` as CCP4 does."""
    cosines = np.cos(np.radians(header.cellb.tolist()))
    metric = [[1, cosines[2], cosines[1]], [cosines[2], 1, cosines[0]], [cosines[1], cosines[0], 1]]
    steps = np.linalg.cholesky(metric).T * header.cella.tolist() / [header.mx, header.my, header.mz]
    steps = steps[:, [header.mapc - 1, header.mapr - 1, header.maps - 1]]
    indices = np.stack(np.indices((header.nz, header.ny, header.nx))[::-1], axis=-1)
    origin = np.array(header.origin.tolist())
    return indices @ steps.T + (origin if use_origin and origin.any() else steps @ get_start_indices(header))


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_random_map_overlays_its_source_after_pooling(seed):
    generator = np.random.default_rng(seed)
    fields = dict(zip(("mapc", "mapr", "maps"), generator.permutation([1, 2, 3]), strict=True))
    if generator.random() < 0.6:
        fields |= dict(zip(("nxstart", "nystart", "nzstart"), generator.integers(-20, 20, 3), strict=True))
    if generator.random() < 0.4:
        fields["origin"] = tuple(generator.uniform(-50, 50, 3))
    if generator.random() < 0.5:
        fields["cellb"] = tuple(generator.uniform(75, 110, 3))
    dtype = generator.choice(["<f4", ">f4"])
    source_header = read_header(save_mrc(array=MRC_VOLUME.astype(dtype), **fields))
    options = generator.choice(["-k 1", "-k 2", "-k 3", "-k 1 --select x=1:3", "-k 2 --select z=1:4"])
    for world_index in range(3):
        ramp = compute_world_coordinates(source_header)[..., world_index]
        save_mrc(array=ramp.astype(dtype), **fields)
        run_cli(f"avg in.mrc {options} -o out.mrc --force")
        expected = compute_world_coordinates(read_header("out.mrc"))[..., world_index]
        np.testing.assert_allclose(mrcfile.read("out.mrc"), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", ">u2", "<f2", ">f4"])
def test_each_mode_with_a_wrong_machine_stamp_is_read(dtype):
    array = (MRC_VOLUME - (0 if "u" in dtype else 60)).astype(dtype)
    np.testing.assert_array_equal(files.read_with_poolcli(save_mrc(array=array, patches={212: b"\x44\x41"})), array)


@pytest.mark.parametrize("name", ["out.st", "out.ali", "out.mrcs"])
def test_image_stack_is_binned_per_image(name):
    poolcli.pool_file(save_mrc("in.st", ispg=0), name, "avg", kernel=2)
    assert mrcfile.validate(name)
    with mrcfile.open(name) as file:
        assert file.is_image_stack()
        assert file.voxel_size.tolist() == (2, 4, 3)
        np.testing.assert_array_equal(file.data, files.split_into_windows(MRC_VOLUME, (1, 2, 2)).mean(-1))


@pytest.mark.parametrize(("option", "space_group"), [("--axes t,y,x", 0), ("--axis-names z,y,x", 1)])
def test_image_stack_pooled_across_sections_matches_the_volume(option, space_group):
    run_cli("avg", save_mrc(ispg=0, origin=(10, 20, 30)), option, "-k 2 -o out.mrc")
    with mrcfile.open("out.mrc") as file:
        assert file.header.ispg == space_group
        assert file.voxel_size.tolist() == (2, 4, 6)
        assert file.header.origin.tolist() == (10.5, 21, 31.5)
        np.testing.assert_array_equal(file.data, files.split_into_windows(MRC_VOLUME, 2).mean(-1))


def test_image_stack_renamed_to_a_volume_has_its_z_spacing():
    run_cli("avg", save_mrc(ispg=0, origin=(10, 20, 30)), "--axis-names z,y,x --voxel-size 6angstrom -o out.h5")
    z_axis = read_volume("out.h5").axes[0]
    assert z_axis.spacing == pytest.approx(6)
    assert z_axis.origin == pytest.approx(31.5)


def test_volume_stack_is_pooled_per_volume():
    array = files.make_noise((3, 4, 6, 8), "f4")
    poolcli.pool_file(save_mrc(array=array), "out.mrc", "max", kernel=2)
    np.testing.assert_array_equal(mrcfile.read("out.mrc"), files.split_into_windows(array, (1, 2, 2, 2)).max(-1))


@pytest.mark.parametrize("space_group", [0, 1])
def test_single_section_keeps_its_z_position(space_group):
    run_cli("convert", save_mrc(ispg=space_group), "--select 0=2 -o out.mrc")
    assert read_header("out.mrc").origin.tolist() == (0, 0, 6)
    assert read_header("out.mrc").cella.tolist() == (8, 12, 3)


@pytest.mark.parametrize(("selection", "indices"), [("t=0:4", [0, 1, 2, 3]), ("t=1:3", [1, 2]), ("t=2", [2])])
@pytest.mark.parametrize("extended_type", [b"FEI1", b"FEI2"])
def test_fei_records_follow_selection_and_binning(selection, indices, extended_type):
    records = np.zeros(4, get_ext_header_dtype(extended_type, "<"))
    records["Metadata size"] = records.itemsize
    records["Alpha tilt"] = range(4)
    records["Pixel size X"] = 1e-10
    records["Pixel size Y"] = 2e-10
    save_mrc(ispg=0, extended_header=records.tobytes(), exttyp=extended_type, nversion=20140)
    run_cli(f"avg in.mrc -k 2 --select {selection} -o out.mrc")
    with mrcfile.open("out.mrc") as file:
        assert file.indexed_extended_header["Alpha tilt"].tolist() == indices
        assert set(file.indexed_extended_header["Pixel size X"]) == {2e-10}
        assert set(file.indexed_extended_header["Pixel size Y"]) == {4e-10}
        assert file.header.nversion == 20140  # by which IMOD decides to flip the rows


@pytest.mark.parametrize(("option", "expected"), [("", 5e-10), ("--spacing 4angstrom", 8e-10)])
def test_legacy_fei_records_get_the_output_pixel_size(option, expected):
    records = np.zeros((1024, 32), "<f4")
    records[:4, 11] = 2.5e-10
    save_mrc(ispg=0, extended_header=records.tobytes(), patches={128: struct.pack("<2h", 128, 32)})
    run_cli(f"avg in.mrc -k 2 {option} -o out.mrc")
    np.testing.assert_allclose(np.frombuffer(read_extended_header("out.mrc"), "<f4")[11:128:32], expected, 1e-6)


@pytest.mark.parametrize("byte_order", "<>")
def test_serialem_records_keep_tilt_angles_and_scale_piece_coordinates(byte_order):
    records = np.array([[-300, 0, 0, 0], [-100, 6, 0, 0], [100, 0, 4, 0], [300, 6, 4, 0]], byte_order + "i2")
    counts = struct.pack(byte_order + "2h", 8, 3)
    save_mrc(
        array=MRC_VOLUME.astype(byte_order + "f4"), ispg=0, extended_header=records.tobytes(), patches={128: counts}
    )
    run_cli("max in.mrc -k 2 --select t=1:3 -o out.mrc")
    assert np.frombuffer(read_extended_header("out.mrc"), records.dtype).tolist() == [-100, 3, 0, 0, 100, 0, 2, 0]
    assert Path("out.mrc").read_bytes()[128:132] == counts
    np.testing.assert_array_equal(mrcfile.read("out.mrc"), files.split_into_windows(MRC_VOLUME[1:3], (1, 2, 2)).max(-1))


@pytest.mark.parametrize(("option", "expected"), [("", b"data" * 8), ("--select t=1:3", b""), ("--axes t", b"")])
def test_unknown_extended_header_is_kept_only_with_all_sections(option, expected):
    run_cli("avg", save_mrc(ispg=0, extended_header=b"data" * 8, exttyp=b"HDF5"), f"-k 2 {option} -o out.mrc")
    assert read_extended_header("out.mrc") == expected


def test_tilt_axis_label_is_kept_without_the_binning():
    save_mrc(ispg=0, label=[b"/home/user", b"    Tilt axis angle = 85.3, binning = 1", *[b""] * 8], nlabl=2)
    run_cli("avg in.mrc -k 2 -o out.mrc")
    header = read_header("out.mrc")
    assert header.label[header.nlabl - 1] == b"    Tilt axis angle = 85.3"
    assert b"/home" not in header.tobytes()


def save_crystal_map():
    fields = {"mx": 20, "my": 12, "mz": 8, "cella": (10, 12, 16), "cellb": (90, 100, 90), "ispg": 4}
    return save_mrc("in.map", extended_header=SYMMETRY_OPERATORS, nxstart=-4, nystart=-3, nzstart=2, **fields)


def test_converted_crystal_map_keeps_its_cell_and_symmetry():
    poolcli.convert_file(save_crystal_map(), "out.map")
    for name in ("nxstart", "nystart", "nzstart", "mx", "my", "mz", "cella", "cellb", "ispg", "origin"):
        assert read_header("out.map")[name] == read_header("in.map")[name], name
    assert read_extended_header("out.map") == SYMMETRY_OPERATORS
    assert mrcfile.validate("out.map")


@pytest.mark.parametrize(("kernel", "sampling", "space_group"), [(2, (10, 6, 4), 4), (3, (2, 2, 1), 1)])
def test_pooled_crystal_map_keeps_its_space_group_only_with_its_cell(kernel, sampling, space_group):
    poolcli.pool_file(save_crystal_map(), "out.map", "avg", kernel=kernel)
    header = read_header("out.map")
    assert (header.mx, header.my, header.mz) == sampling
    assert header.ispg == space_group
    assert read_extended_header("out.map") == (SYMMETRY_OPERATORS if space_group == 4 else b"")


def test_binned_map_has_the_nearest_start_indices():
    poolcli.pool_file(save_mrc(nxstart=-40, nystart=30, nzstart=7), "out.map", "avg", kernel=2)
    assert get_start_indices(read_header("out.map")) == [-20, 15, 4]
    assert read_header("out.map").origin.tolist() == (-39.5, 61, 22.5)


def test_map_without_cell_gets_spacing_only_when_binned():
    save_mrc(cella=(0, 0, 0))
    poolcli.convert_file("in.mrc", "copy.mrc")
    poolcli.pool_file("in.mrc", "binned.mrc", "avg", kernel=2)
    assert read_header("copy.mrc").cella.tolist() == (0, 0, 0)
    assert read_header("binned.mrc").cella.tolist() == (8, 6, 4)


def test_chimerax_rotation_label_is_applied_and_kept():
    label = b"Chimera rotation:   0.00000000   0.00000000   1.00000000  90.00000000"
    poolcli.convert_file(save_mrc(label=[label, *[b""] * 9], origin=(1, 2, 3)), "out.mrc")
    expected = [[0, -2, 0, 1], [1, 0, 0, 2], [0, 0, 3, 3], [0, 0, 0, 1]]
    np.testing.assert_allclose(read_volume("in.mrc").affine, expected, atol=1e-6)
    np.testing.assert_allclose(read_volume("out.mrc").affine, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("version", "patches", "expected"),
    [
        (0, {}, [30, 20, 10]),
        (0, {152: struct.pack("<2i", IMOD_STAMP, 0)}, [-30, -20, -10]),
        (0, {152: struct.pack("<2i", IMOD_STAMP, 4)}, [30, 20, 10]),
        (20140, {152: struct.pack("<2i", IMOD_STAMP, 0)}, [30, 20, 10]),
        (0, {208: struct.pack("<3f", 3, 1, 2)}, [-3, -2, -1]),
        (0, {196: struct.pack("<f", 1e30)}, [0, 0, 0]),
    ],
)
def test_origin_follows_the_header_dialect(version, patches, expected):
    source = save_mrc(origin=(10, 20, 30), nversion=version, patches=patches)
    assert [axis.origin for axis in read_volume(source).axes] == expected


@pytest.mark.parametrize(
    ("patches", "expected"),
    [
        ({}, -56),
        ({152: struct.pack("<2i", IMOD_STAMP, 0)}, 200),
        ({152: struct.pack("<2i", IMOD_STAMP, 1)}, -56),
        ({76: struct.pack("<2f", 0, 200)}, 200),
        ({76: bytes(8), 208: bytes(12)}, 200),
    ],
)
def test_byte_sign_follows_imod_flags_or_statistics(patches, expected):
    assert (files.read_with_poolcli(save_mrc(array=np.full((2, 3, 4), -56, "i1"), patches=patches)) == expected).all()


@pytest.mark.parametrize(
    ("patches", "expected_row"),
    [({0: struct.pack("<i", 3), 12: struct.pack("<i", 101)}, [1, 2, 1]), ({152: b"IMOD\x10"}, [1, 2, 1, 2])],
)
def test_packed_nibbles_are_unpacked(patches, expected_row):
    source = save_mrc(array=np.full((2, 2, 2), 0x21, "i1"), patches=patches)
    assert files.read_with_poolcli(source).tolist() == [[expected_row] * 2] * 2


def test_rgb_image_stack_is_written_in_mode_16():
    colors = files.make_noise((2, 4, 6, 3), "i1")
    save_mrc(array=colors.reshape(2, 4, 18), ispg=0, patches={0: struct.pack("<i", 6), 12: struct.pack("<i", 16)})
    poolcli.pool_file("in.mrc", "out.mrc", "max", kernel=2)
    np.testing.assert_array_equal(
        files.read_with_poolcli("out.mrc"), files.split_into_windows(colors, (1, 2, 2, 1)).max(-1)
    )


@pytest.mark.parametrize(
    ("patches", "message"),
    [
        ({12: struct.pack("<i", 7)}, "MODE is 7"),
        ({36: struct.pack("<i", 3), 88: struct.pack("<i", 401)}, "MZ 3"),
        ({40: struct.pack("<f", -8)}, "CELLA"),
        ({52: struct.pack("<3f", 10, 10, 170)}, "CELLB"),
        ({68: struct.pack("<i", -2)}, "mapr"),
        ({92: struct.pack("<i", 2**30)}, "NSYMBT"),
        ({96: struct.pack("<i9f", 1, 0, 1, 0, -1, 0, 0, 0, 0, 1)}, "LSKFLG"),
        ({96: struct.pack("<h", -16224), 208: bytes(12)}, "DeltaVision"),
        ({108: struct.pack("<i", 20250)}, "NVERSION 20250"),
    ],
)
def test_unsupported_field_is_rejected(patches, message):
    assert_cli_error("convert", save_mrc(patches=patches), "-o out.mrc", expected_message=message)


@pytest.mark.parametrize("space_group", [0, 4])
def test_mutated_header_gives_a_result_or_a_clear_error(space_group):
    save_mrc(ispg=space_group, nxstart=3, extended_header=bytes(range(32)), patches={128: struct.pack("<2h", 8, 3)})
    content = Path("in.mrc").read_bytes()
    outcomes = set()
    for seed in range(SEED_COUNT or 40):
        Path("in.mrc.gz").write_bytes(gzip.compress(mutate_bytes(content, seed, range(224))))
        try:
            outcomes.add(poolcli.pool_file("in.mrc.gz", "out.mrc", "max", kernel=2, force=True).status)
        except poolcli.PoolError as error:
            assert_clear_error(error, seed)
            outcomes.add("rejected")
    assert outcomes == {"ok", "rejected"}
