"""Label map declarations, and label names."""

import re
from pathlib import Path
from xml.etree import ElementTree

import h5py
import netCDF4
import nibabel
import numpy as np
import pytest
import zarr

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error
from tests.support.files import read_volume
from tests.support.ome_images import write_two_level_image

LABELS = (files.make_noise((4, 6, 8)) % 2 * 3).astype("u1")
AFNI = (
    b'<AFNI_attributes NIfTI_nums="4,6,8,1,1,2" ni_form="ni_group">'
    b'<AFNI_atr ni_type="int" atr_name="DATASET_DIMENSIONS">4 6 8</AFNI_atr>%s</AFNI_attributes>'
)
AFNI_TABLE = b'<AFNI_atr ni_type="String" atr_name="VALUE_LABEL_DTABLE">"&quot;3&quot; &quot;liver&quot;"</AFNI_atr>'


def save_nifti_with_extension(code, content):
    image = nibabel.Nifti1Image(LABELS, np.eye(4))
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension(code, content))
    nibabel.save(image, "in.nii")
    return "in.nii"


def save_mricron_labels():
    header = nibabel.Nifti1Image(LABELS, np.eye(4)).header
    header["intent_code"] = 1002  # NIFTI_INTENT_LABEL
    header["vox_offset"] = 384
    Path("in.nii").write_bytes(header.binaryblock + bytes(4) + b"3\tliver\r\n".ljust(32, b"\0") + LABELS.tobytes("F"))
    return "in.nii"


def save_hdf5(dtype="u1", **attributes):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("d", data=LABELS, dtype=dtype).attrs.update(attributes)
    return "in.h5"


def save_ome_labels(**attributes):
    labels = zarr.create_group("in.zarr").create_group("labels", attributes={"labels": ["cells"]})
    write_two_level_image(labels.create_group("cells"), **attributes)
    return "in.zarr/labels/cells"


NAMED_LABEL_WRITERS = {
    "Workbench": lambda: save_nifti_with_extension(
        0, b'<CaretExtension><LabelTable><Label Key="3"><![CDATA[liver]]></Label></LabelTable>'
    ),
    "AFNI": lambda: save_nifti_with_extension(4, AFNI % AFNI_TABLE),
    "MRIcron": save_mricron_labels,
    "enum": lambda: save_hdf5(h5py.enum_dtype({"liver": 3}, "u1")),
    "CF flags": lambda: save_hdf5(flag_values=[3], flag_meanings="liver"),
    "OME": lambda: save_ome_labels(**{"image-label": {"properties": [{"label-value": 3, "name": "liver"}]}}),
}
UNNAMED_LABEL_WRITERS = {
    "BIDS": lambda: files.save_volume("sub-01_dseg.nii.gz", LABELS),
    "bit flags": lambda: save_hdf5(flag_masks=[1, 2]),
    "palette": lambda: save_hdf5(IMAGE_SUBCLASS="IMAGE_INDEXED"),
    "OME labels group": save_ome_labels,
}


@pytest.mark.parametrize("kind", NAMED_LABEL_WRITERS | UNNAMED_LABEL_WRITERS)
def test_label_map_is_rejected_by_avg_and_preserved_by_mode(kind):
    source = (NAMED_LABEL_WRITERS | UNNAMED_LABEL_WRITERS)[kind]()
    with pytest.raises(poolcli.PoolError, match="use mode"):
        poolcli.pool_file(source, "out.npy", "avg", kernel=2)
    for output in ("out.nii.gz", "out.h5", "out.nc", "out.zarr", "out.ome.zarr"):
        poolcli.pool_file(source, output, "mode", kernel=2)
        metadata = read_volume(output)
        assert metadata.is_label_map
        assert metadata.label_names == ({3: "liver"} if kind in NAMED_LABEL_WRITERS else {})
        poolcli.pool_file(source, output, "avg", kernel=2, not_labels=True, force=True)
        assert not read_volume(output).is_label_map


def test_label_name_with_markup_is_preserved_in_each_format():
    name = 'a "b" <c> ]]> &amp; 脳'
    source = save_hdf5(h5py.enum_dtype({name: 3}, "u1"))
    for output in ("out.h5", "out.nii", "out.nc"):
        poolcli.pool_file(source, output, "mode", kernel=2)
    assert h5py.check_enum_dtype(h5py.File("out.h5")["d"].dtype) == {name: 3}
    assert read_volume("out.h5").header.members == {name: 3}
    assert read_volume("out.nii").label_names == {3: name}
    with netCDF4.Dataset("out.nc") as file:
        assert file["d"].flag_values == 3
        assert file["d"].flag_meanings == name.replace(" ", "_")


@pytest.mark.parametrize(("code", "content"), [(4, AFNI % b""), (4, AFNI % AFNI_TABLE), (0, b'{"dcmmeta_shape": [4]}')])
def test_extension_with_source_grid_is_dropped(code, content):
    poolcli.pool_file(save_nifti_with_extension(code, content), "out.nii", "max", kernel=2)
    output_bytes = Path("out.nii").read_bytes()
    assert not any(word in output_bytes for word in (b"NIfTI_nums", b"DATASET_DIMENSIONS", b"dcmmeta"))
    assert (b"liver" in output_bytes) == (b"liver" in content)


@pytest.mark.parametrize("output", ["out.nii", "out.nii.gz", "out.h5", "out.npy"])
def test_mode_of_rgb_treats_each_color_as_one_value(output):
    palette = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)], "u1")
    palette_indices = files.make_noise((8, 8, 4)) % 4
    files.save_volume("in.nii", palette[palette_indices].view([(name, "u1") for name in "RGB"])[..., 0])

    def load_colors(name):
        array = np.ascontiguousarray(files.load_volume(name))
        return array.view("u1").reshape(*array.shape[:3], 3)

    poolcli.pool_file("in.nii", output, "mode", kernel=2, ignore=0)
    np.testing.assert_array_equal(
        load_colors(output), palette[poolcli.pool(palette_indices, "mode", kernel=2, ignore=3)]
    )
    poolcli.pyramid_file("in.nii", "{level}" + output, "mode", levels=2, factor=2)
    for level in (0, 2):
        np.testing.assert_array_equal(
            load_colors(f"{level}{output}"), palette[poolcli.pool(palette_indices, "mode", kernel=2**level)]
        )


def test_rgb_fill_above_255_is_rejected():
    files.save_volume("in.nii", np.zeros((2, 2, 2), [(name, "u1") for name in "RGB"]))
    assert_cli_error(
        "mode in.nii -k 2 --fill 300 --dtype int16 -o out.nii", expected_message="a gray level from 0 to 255"
    )


@pytest.mark.parametrize("name", ["a\0b", "a\x1bb", "a\r\nb", "a\ufffeb", "a\x85b"])
def test_label_name_with_control_character_gives_valid_outputs(name):
    save_ome_labels(**{"image-label": {"properties": [{"label-value": 3, "name": name}]}})
    for output in ("out.nii", "out.h5", "out.nc", "out.zarr", "out.mgz"):
        poolcli.convert_file("in.zarr/labels/cells", output)
        assert re.fullmatch(r"(?s)a.{1,2}b", read_volume(output).label_names[3]), output
    table = ElementTree.fromstring(nibabel.load("out.nii").header.extensions[0].content.rstrip(b"\0"))
    assert [label.get("Key") for label in table.iter("Label")] == ["3"]


@pytest.mark.parametrize(
    ("meanings", "expected"),
    [
        ("air liver", {0: "air", 3: "liver"}),
        (["open air", "liver"], {0: "open air", 3: "liver"}),
        ("open air liver", {}),
    ],
)
def test_cf_flag_meanings_are_used_only_with_one_per_value(meanings, expected):
    assert read_volume(save_hdf5(flag_values=[0, 3], flag_meanings=meanings)).label_names == expected
