"""BigDataViewer and Imaris files."""

import random
import re
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest

import poolcli
from poolcli.errors import PoolError
from tests.support import files
from tests.support.ome_images import read_ome, read_volume
from tests.support.settings import SEED_COUNT

VIEWS = files.make_noise((3, 2, 4, 5, 6), "u2") * 500
VOXEL_SIZE = (0.5, 0.5, 2)
CALIBRATION = np.diag([*VOXEL_SIZE, 1])
RANGE = '<Timepoints type="range"><first>0</first><last>2</last></Timepoints>'


def format_registration(time_point, setup, matrices):
    transforms = "".join(
        f'<ViewTransform type="affine"><affine>{" ".join(map(str, matrix[:3].flat))}</affine></ViewTransform>'
        for matrix in matrices
    )
    return f'<ViewRegistration timepoint="{time_point}" setup="{setup}">{transforms}</ViewRegistration>'


def save_bigdataviewer(get_matrices=lambda time_point, setup: [CALIBRATION], sequence=RANGE, values=VIEWS):
    """Save in.xml and in.h5. `sequence` holds the Timepoints and MissingViews elements."""
    setups = "".join(
        f"<ViewSetup><id>{setup}</id><name>dye {setup}</name><size>6 5 4</size>"
        f"<voxelSize><unit>mm</unit><size>{' '.join(map(str, VOXEL_SIZE))}</size></voxelSize>"
        f"<attributes><displaysettings>{setup}</displaysettings></attributes></ViewSetup>"
        for setup in range(2)
    )
    display = "<Displaysettings><id>0</id><isset>true</isset><color>255 128 0 255</color></Displaysettings>"
    registrations = "".join(format_registration(*view, get_matrices(*view)) for view in np.ndindex(3, 2))
    Path("in.xml").write_text(
        '<SpimData version="0.2"><SequenceDescription><ImageLoader format="bdv.hdf5"><hdf5>in.h5</hdf5></ImageLoader>'
        f"<ViewSetups>{setups}<Attributes>{display}</Attributes></ViewSetups>{sequence}</SequenceDescription>"
        f"<ViewRegistrations>{registrations}</ViewRegistrations></SpimData>"
    )
    with h5py.File("in.h5", "w") as file:
        for time_point, setup in np.ndindex(3, 2):
            file[f"t{time_point:05}/s{setup:02}/0/cells"] = values[time_point, setup].view(f"i{values.itemsize}")
        for setup in range(2):
            file[f"s{setup:02}/resolutions"] = np.ones((1, 3))


def convert_to_affine(path, **options):
    poolcli.convert_file(path, "out.nii", **options)
    return nibabel.load("out.nii").affine


def make_translation(x):
    return nibabel.affines.from_matvec(np.eye(3), [x, 0, 0])


@pytest.mark.parametrize("global_unit", [1, 0.5, 1e-3])
@pytest.mark.parametrize("seed", range(SEED_COUNT or 2))
def test_transforms_in_any_global_unit_apply_from_last_to_first(seed, global_unit):
    rng = np.random.default_rng(seed)
    first, second = (
        nibabel.affines.from_matvec(np.eye(3) + rng.uniform(-0.2, 0.2, (3, 3)), rng.uniform(-9, 9, 3)) for _ in range(2)
    )
    to_millimeters = np.diag([global_unit] * 3 + [1])
    calibration = np.linalg.inv(to_millimeters) @ CALIBRATION
    save_bigdataviewer(lambda *view: [first, second, calibration])
    np.testing.assert_allclose(convert_to_affine("in.xml"), to_millimeters @ first @ second @ calibration, atol=1e-5)


def test_identity_registration_gives_the_voxel_size():
    save_bigdataviewer(lambda *view: [np.eye(4)])
    np.testing.assert_allclose(convert_to_affine("in.xml"), CALIBRATION)


@pytest.mark.parametrize(
    ("varying_axis", "path", "options"),
    [(0, "in.xml", {"select": "t=1"}), (1, "in.xml", {"select": "c=1"}), (1, "in.xml:setup1", {})],
)
def test_differing_registrations_are_refused_until_one_is_selected(varying_axis, path, options):
    save_bigdataviewer(lambda *view: [make_translation(7 * view[varying_axis]), CALIBRATION])
    with pytest.raises(PoolError, match=":setup"):
        poolcli.convert_file("in.xml", "out.npy", dry_run=True)
    np.testing.assert_allclose(convert_to_affine(path, **options), make_translation(7) @ CALIBRATION)


def test_spacing_option_with_selected_registration_overrides_its_spacing():
    save_bigdataviewer(lambda time_point, setup: [make_translation(time_point), CALIBRATION])
    np.testing.assert_allclose(np.diag(convert_to_affine("in.xml", select="t=2", spacing="3mm")), [3, 3, 3, 1])


@pytest.mark.parametrize(
    ("list_type", "content", "expected_indices"),
    [
        ("range", "<first>1</first><last>2</last>", [1, 2]),
        ("pattern", "<integerpattern>2-0:2</integerpattern>", [0, 2]),
        ("list", "<Timepoint><id>1</id></Timepoint>", [1]),
    ],
)
def test_time_points_of_the_xml_select_the_views(list_type, content, expected_indices):
    save_bigdataviewer(sequence=f'<Timepoints type="{list_type}">{content}</Timepoints>')
    poolcli.convert_file("in.xml", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), VIEWS[expected_indices], strict=True)


def test_missing_view_is_refused_only_if_selected():
    save_bigdataviewer(sequence=RANGE + '<MissingViews><MissingView timepoint="0" setup="0"/></MissingViews>')
    with pytest.raises(PoolError, match="MissingViews"):
        poolcli.convert_file("in.xml", "out.npy")
    poolcli.convert_file("in.xml", "out.npy", select="t=1:")
    np.testing.assert_array_equal(np.load("out.npy"), VIEWS[1:])


def test_partitioned_file_has_the_data_type_of_its_master():
    values = (VIEWS // 200).astype("u1")
    save_bigdataviewer(values=values)
    Path("in.h5").rename("part.h5")
    with h5py.File("in.h5", "w") as file:
        for time_point, setup in np.ndindex(3, 2):
            name = f"t{time_point:05}/s{setup:02}"
            file[name] = h5py.ExternalLink("part.h5", name)
            file.require_group(f"s{setup:02}").attrs["dataType"] = "uint8"
    poolcli.convert_file("in.xml", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), values, strict=True)


def test_subsampled_first_level_has_coarser_spacing():
    save_bigdataviewer()
    with h5py.File("in.h5", "a") as file:
        for setup in range(2):
            file[f"s{setup:02}/resolutions"][0] = [4, 4, 1]
    np.testing.assert_allclose(convert_to_affine("in.xml")[0], [2, 0, 0, 0.75])


def test_bigdataviewer_colors_reach_ome_output():
    save_bigdataviewer()
    converter = "<ConverterSetup><id>1</id><color>-16776961</color></ConverterSetup>"
    Path("in.settings.xml").write_text(
        f"<Settings><SetupAssignments><ConverterSetups>{converter}</ConverterSetups></SetupAssignments></Settings>"
    )
    poolcli.convert_file("in.xml", "out.ome.zarr")
    channels = read_ome("out.ome.zarr")["omero"]["channels"]
    assert [(channel["label"], channel["color"]) for channel in channels] == [("dye 0", "FF8000"), ("dye 1", "0000FF")]


@pytest.mark.parametrize(
    ("old", "new"), [(">mm<", ">cubit<"), ('"affine"', '"spline"'), ('"0.2"', '"0.9"'), ("bdv.hdf5", "bdv.imaris")]
)
def test_unknown_xml_value_is_refused(old, new):
    save_bigdataviewer()
    Path("in.xml").write_text(Path("in.xml").read_text().replace(old, new))
    with pytest.raises(PoolError, match=new.strip('<>"')):
        read_volume("in.xml")


@pytest.mark.parametrize("seed", range(SEED_COUNT or 3))
def test_mutated_xml_gives_a_volume_or_a_clear_error(seed):
    save_bigdataviewer()
    original = Path("in.xml").read_text()
    rng = random.Random(seed)
    tokens = list(re.finditer(r"(?<=[>\" ])[\w.]+(?=[<\" ])", original))
    for _ in range(20):
        token = rng.choice(tokens[: rng.choice([30, len(tokens)])])
        replacement = rng.choice(["", "0", "-1", "999999999", "1e308", "1e-320", "nan", "x", "<", "1 2", "\u0663"])
        Path("in.xml").write_text(original[: token.start()] + replacement + original[token.end() :])
        try:
            assert read_volume("in.xml").shape[2:] == VIEWS.shape[2:]
        except PoolError as error:
            assert "cannot read it" not in str(error), (token, replacement)


def set_text_attributes(group, attributes, encoding="utf-8"):
    for name, value in attributes.items():
        group.attrs[name] = np.frombuffer(str(value).encode(encoding), "S1")


def save_imaris(suffix="", encoding="utf-8", **image_attributes):
    """Add the image /DataSet`suffix` to in.ims, with padded datasets."""
    with h5py.File("in.ims", "a") as file:
        for time_point, channel in np.ndindex(3, 2):
            group = file.create_group(f"DataSet{suffix}/ResolutionLevel 0/TimePoint {time_point}/Channel {channel}")
            group["Data"] = np.pad(VIEWS[time_point, channel], (0, 3))
            set_text_attributes(group, {"ImageSizeX": 6, "ImageSizeY": 5, "ImageSizeZ": 4})
        info = file.create_group(f"DataSetInfo{suffix}")
        extents = {"ExtMin0": 1, "ExtMin1": 0, "ExtMin2": 0, "ExtMax0": 4, "ExtMax1": 5, "ExtMax2": 8, "Unit": "µm"}
        set_text_attributes(info.create_group("Image"), extents | image_attributes, encoding)
        set_text_attributes(info.create_group("Channel 0"), {"Name": "β-actin", "Color": "1.000 0.502 0.000"})
        times = {f"TimePoint{index + 1}": f"2020-01-01 00:0{index}:00.000" for index in range(3)}
        set_text_attributes(info.create_group("TimeInfo"), times)


@pytest.mark.parametrize("options", [{}, {"encoding": "latin-1"}, {"ExtMax0": "4,0"}])
def test_imaris_extents_give_spacing_and_origin(options):
    save_imaris(**options)
    axes = read_volume("in.ims").axes
    assert (axes[4].spacing, axes[4].origin, axes[4].unit) == (0.5, 1.25, "um")
    assert (axes[0].spacing, axes[0].unit) == (60, "s")


def test_imaris_image_in_ome_output_has_no_padding_and_keeps_channels():
    save_imaris()
    poolcli.convert_file("in.ims", "out.ome.zarr")
    np.testing.assert_array_equal(files.load_volume("out.ome.zarr"), VIEWS)
    channel = read_ome("out.ome.zarr")["omero"]["channels"][0]
    assert (channel["label"], channel["color"]) == ("β-actin", "FF8000")


def test_imaris_dataset_named_directly_has_no_padding():
    save_imaris()
    poolcli.convert_file("in.ims:/DataSet/ResolutionLevel 0/TimePoint 2/Channel 1/Data", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), VIEWS[2, 1])


@pytest.mark.parametrize(("name", "value"), [("Unit", "cubit"), ("ExtMax1", "nan"), ("ExtMin2", "low"), ("X", "7")])
def test_invalid_imaris_attribute_is_refused(name, value):
    save_imaris(**{name: value})
    with pytest.raises(PoolError, match=name):
        read_volume("in.ims")


def test_imaris_file_with_multiple_images_requires_a_name():
    save_imaris()
    save_imaris("1", ExtMax0=13)
    with pytest.raises(PoolError, match="several images"):
        read_volume("in.ims")
    assert read_volume("in.ims:/DataSet1").axes[4].spacing == 2


def test_hdf5_file_next_to_its_xml_is_refused_naming_the_xml():
    save_bigdataviewer()
    with pytest.raises(PoolError, match=r"in\.xml"):
        read_volume("in.h5")


@pytest.mark.parametrize("seed", range(SEED_COUNT or 2))
def test_mutated_imaris_attribute_gives_a_volume_or_a_clear_error(seed):
    rng = random.Random(seed)
    group_names = [f"DataSetInfo/{name}" for name in ("Image", "Channel 0", "TimeInfo")]
    group_names.append("DataSet/ResolutionLevel 0/TimePoint 0/Channel 0")
    for _ in range(10):
        Path("in.ims").unlink(missing_ok=True)
        save_imaris()
        value = rng.choice(["\0", "0", "-1", "2.5", "1e308", "inf", "x", "9 9 9", "nan 0 0", "2020-01-01T00:00Z"])
        with h5py.File("in.ims", "a") as file:
            group = file[rng.choice(group_names)]
            set_text_attributes(group, {rng.choice(list(group.attrs)): value})
        try:
            assert read_volume("in.ims").shape[:2] == VIEWS.shape[:2]
        except PoolError as error:
            assert "cannot read it" not in str(error), value
