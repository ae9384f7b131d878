"""OME-TIFF: units, plane coordinates, file sets, Modulo dimensions and memory."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile

import poolcli
from tests.support import files
from tests.support.commands import measure_python_peak
from tests.support.files import read_with_poolcli
from tests.support.settings import SEED_COUNT
from tests.support.tiff_files import STACK, assert_rejected, read_metadata

PLANES = STACK[:4, 0, :6, :8]


def format_document(body, uuid="urn:uuid:0"):
    namespace = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
    return f'<?xml version="1.0"?><OME xmlns="{namespace}" UUID="{uuid}">{body}</OME>'


def format_image(children="<TiffData/>", references="", **overrides):
    pixels = {"DimensionOrder": "XYZCT", "Type": "uint16", "SizeX": 8, "SizeY": 6, "SizeZ": 4, "SizeC": 1, "SizeT": 1}
    attributes = "".join(f' {name}="{value}"' for name, value in (pixels | overrides).items())
    return f'<Image ID="Image:0"><Pixels ID="Pixels:0"{attributes}>{children}</Pixels>{references}</Image>'


def save_ome(body, path="in.ome.tif", planes=PLANES, uuid="urn:uuid:0"):
    description = format_document(body, uuid).encode()
    tifffile.imwrite(path, planes, description=description, metadata=None, ome=False, photometric="minisblack")
    return path


def format_planes(index_name, name, values, unit):
    planes = (f'<Plane {index_name}="{i}" {name}="{value}" {name}Unit="{unit}"/>' for i, value in enumerate(values))
    return "<TiffData/>" + "".join(planes)


def read_pixels_element(path):
    return tifffile.xml2dict(tifffile.tiffcomment(path))["OME"]["Image"]["Pixels"]


def save_file_set(has_companion):
    """Write one file for each plane of PLANES into set/, in reverse order of their names."""
    os.mkdir("set")
    tiff_data = [
        f'<TiffData FirstZ="{3 - index}" PlaneCount="1"><UUID FileName="{index}.ome.tif">u{index}</UUID></TiffData>'
        for index in range(4)
    ]
    body = format_image("".join(tiff_data), PhysicalSizeZ=2)
    if has_companion:
        Path("set/all.companion.ome").write_text(format_document(body))
        body = '<BinaryOnly MetadataFile="all.companion.ome" UUID="urn:uuid:0"/>'
    for index in range(4):
        save_ome(body, f"set/{index}.ome.tif", PLANES[3 - index], f"u{index}")


def test_channel_names_with_markup_survive_pooling():
    names = ["DAPI", '<a & "b"> poolcli_labels=true']
    fields = {"axes": "ZCYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2}
    tifffile.imwrite("in.ome.tif", STACK, metadata=fields | {"Channel": {"Name": names, "Color": [-16776961, 65535]}})
    poolcli.pool_file("in.ome.tif", "out.ome.tif", "avg", kernel=(1, 2, 2))
    pixels = read_pixels_element("out.ome.tif")
    assert [pixels[f"PhysicalSize{letter}"] for letter in "XYZ"] == [1, 0.5, 2]
    assert [channel["Name"] for channel in pixels["Channel"]] == names
    assert [channel["Color"] for channel in pixels["Channel"]] == [-16776961, 65535]
    expected = files.split_into_windows(STACK, (1, 1, 2, 2)).mean(-1).swapaxes(0, 1)
    np.testing.assert_array_equal(files.load_volume("out.ome.tif"), expected)


@pytest.mark.parametrize("seed", range(SEED_COUNT or 12))
def test_random_image_after_conversion_matches_tifffile(seed):
    random = np.random.default_rng(seed)
    axes = "".join(random.permutation(list("TCZ"))) + "YX"
    array = files.make_noise(random.integers(2, 5, 5), random.choice(["i1", "u2", "i4", "f8"]), seed)
    fields = {"axes": axes, "TimeIncrement": random.uniform(1, 9), "TimeIncrementUnit": "ms"}
    for letter in "XYZ":
        fields[f"PhysicalSize{letter}"] = random.uniform(0.1, 9)
        fields[f"PhysicalSize{letter}Unit"] = str(random.choice(["nm", "µm", "mm", "cm"]))
    storage = [{}, {"compression": "zlib"}, {"tile": (16, 16), "bigtiff": True}][seed % 3]
    tifffile.imwrite("in.ome.tif", array, metadata=fields, photometric="minisblack", **storage)
    np.testing.assert_array_equal(read_with_poolcli("in.ome.tif"), array)
    poolcli.convert_file("in.ome.tif", "out.ome.tif")
    with tifffile.TiffFile("in.ome.tif") as source, tifffile.TiffFile("out.ome.tif") as output:
        np.testing.assert_array_equal(output.asarray(), array.transpose([axes.index(each) for each in "TCZYX"]))
        for letter in "TZYX":
            np.testing.assert_allclose(output.series[0].coords[letter], source.series[0].coords[letter])


@pytest.mark.parametrize(
    ("unit", "millimeters"), [("mm", 1), ("Mm", 1e9), ("Å", 1e-7), ("thou", 0.0254), ("micron", 1e-3), ("pixel", None)]
)
def test_length_unit_in_its_own_case_is_applied(unit, millimeters):
    save_ome(format_image(PhysicalSizeX=1, PhysicalSizeXUnit=unit))
    assert read_metadata("in.ome.tif").axes[-1].spacing_mm == pytest.approx(millimeters)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"PhysicalSizeX": 1, "PhysicalSizeXUnit": "MM"}, "PhysicalSizeXUnit='MM'"),
        ({"PhysicalSizeX": "wide"}, "PhysicalSizeX='wide'"),
        ({"DimensionOrder": "ZYXCT"}, "DimensionOrder"),
        ({"SizeX": 9}, "SizeX"),
        ({"SizeZ": 2_000_000_000}, "2,000,000,000 planes"),
    ],
)
def test_pixels_attribute_with_invalid_value_is_rejected(overrides, message):
    assert_rejected(save_ome(format_image(**overrides)), message)


@pytest.mark.parametrize("positions", [[1.0, 1.002, 1.004, 1.006], [1.006, 1.004, 1.002, 1.0]])
def test_z_positions_in_another_unit_are_written_back(positions):
    save_ome(format_image(format_planes("TheZ", "PositionZ", positions, "mm"), PhysicalSizeZ=2))
    poolcli.pool_file("in.ome.tif", "out.ome.tif", "max", kernel=2)
    written = [plane["PositionZ"] for plane in read_pixels_element("out.ome.tif")["Plane"]]
    assert written == pytest.approx(1000 * np.reshape(positions, (2, 2)).mean(1))


def test_z_positions_with_gap_give_uneven_axis():
    save_ome(format_image(format_planes("TheZ", "PositionZ", [0, 2, 4, 10], "µm"), PhysicalSizeZ=2))
    assert read_metadata("in.ome.tif").axes[0].is_uneven


@pytest.mark.parametrize(
    ("declared", "expected"), [({}, 60), ({"TimeIncrement": 1}, 60), ({"TimeIncrement": 60.1}, 60.1)]
)
def test_frame_interval_with_delta_t_follows_acquisition_times(declared, expected):
    save_ome(format_image(format_planes("TheT", "DeltaT", [0, 61, 119, 180], "s"), SizeZ=1, SizeT=4, **declared))
    assert read_metadata("in.ome.tif").axes[0].spacing == pytest.approx(expected)


def test_uneven_delta_t_after_conversion_is_kept():
    save_ome(format_image(format_planes("TheT", "DeltaT", [0, 1, 2, 9], "min"), SizeZ=1, SizeT=4))
    poolcli.convert_file("in.ome.tif", "out.ome.tif")
    assert [plane["DeltaT"] for plane in read_pixels_element("out.ome.tif")["Plane"]] == [0, 1, 2, 9]


def test_modulo_along_z_is_not_pooled_as_space():
    modulo = '<Modulo><ModuloAlongZ Type="angle"><Label>0</Label><Label>90</Label></ModuloAlongZ></Modulo>'
    annotation = f'<XMLAnnotation ID="A:0" Namespace="x/modulo"><Value>{modulo}</Value></XMLAnnotation>'
    image = format_image(references='<AnnotationRef ID="A:0"/>')
    save_ome(f"{image}<StructuredAnnotations>{annotation}</StructuredAnnotations>")
    assert [axis.name for axis in read_metadata("in.ome.tif").axes] == ["z", "angle", "y", "x"]
    np.testing.assert_array_equal(read_with_poolcli("in.ome.tif"), tifffile.imread("in.ome.tif"))


@pytest.mark.parametrize(
    ("has_companion", "path"),
    [(False, "set"), (False, "set/2.ome.tif"), (True, "set"), (True, "set/2.ome.tif"), (True, "set/all.companion.ome")],
)
def test_file_set_from_any_member_gives_whole_image(has_companion, path):
    save_file_set(has_companion)
    np.testing.assert_array_equal(read_with_poolcli(path), PLANES)
    assert read_metadata(path).axes[0].spacing == 2


@pytest.mark.parametrize("name", ["1.ome.tif", "all.companion.ome"])
def test_file_set_with_missing_member_is_rejected(name):
    save_file_set(has_companion=True)
    os.remove(f"set/{name}")
    assert_rejected("set/0.ome.tif", name, "missing")


def test_file_set_directory_with_unlisted_file_is_rejected():
    save_file_set(has_companion=False)
    tifffile.imwrite("set/other.tif", PLANES[0])
    assert_rejected("set", "other.tif")


def test_file_set_member_as_output_is_rejected():
    save_file_set(has_companion=True)
    with pytest.raises(poolcli.PoolError, match="also an input"):
        poolcli.convert_file("set/0.ome.tif", "set/1.ome.tif", force=True)


def test_document_in_latin1_keeps_its_unit():
    document = format_document(format_image(PhysicalSizeX=2, PhysicalSizeXUnit="µm")).encode("latin-1")
    tifffile.imwrite("in.ome.tif", PLANES, description=document, metadata=None, ome=False, photometric="minisblack")
    assert read_metadata("in.ome.tif").axes[-1].unit == "um"


def test_single_file_after_renaming_is_read():
    save_ome(format_image('<TiffData><UUID FileName="old.ome.tif">u9</UUID></TiffData>'))
    np.testing.assert_array_equal(read_with_poolcli("in.ome.tif"), PLANES)


def test_plane_without_tiff_data_is_rejected():
    assert_rejected(save_ome(format_image('<TiffData PlaneCount="3"/>')), "4 planes", "3")


def test_multiple_images_without_index_are_listed():
    save_ome("".join(format_image(f'<TiffData IFD="{ifd}" PlaneCount="2"/>', SizeZ=2) for ifd in (0, 2)))
    assert_rejected("in.ome.tif", "in.ome.tif:0")
    np.testing.assert_array_equal(read_with_poolcli("in.ome.tif:1"), PLANES[2:])


def test_many_planes_when_written_and_read_add_little_memory():
    np.save("small.npy", np.ones((2, 2, 2, 2), "u1"))
    np.save("large.npy", np.ones((200, 200, 2, 2), "u1"))
    script = (
        "import poolcli\n"
        "poolcli.pool_file('{0}.npy', '{0}.ome.tif', 'max', kernel=(1, 2, 2), spacing='1,1,1um')\n"
        "poolcli.convert_file('{0}.ome.tif', '{0}_copy.npy')"
    )
    growth = measure_python_peak(script.format("large")) - measure_python_peak(script.format("small"))
    assert growth < 400 * 200 * 200
