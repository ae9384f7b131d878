"""Which NIfTI extensions an output keeps, and the label tables in them."""

import codecs
import time
from pathlib import Path
from xml.etree import ElementTree

import nibabel
import numpy as np
import pytest

import poolcli
from poolcli.formats.nifti import label_tables
from poolcli.formats.nifti.source import Extension, encode_extensions, parse_label_names
from tests.support.files import read_volume
from tests.support.mutation import mutate_bytes
from tests.support.settings import SEED_COUNT

NAMES = {1: "liver", 2: "left kidney"}
WORKBENCH_TABLE = """<CaretExtension><LabelTable>
<Label Key="1" Red="1"><![CDATA[liver]]></Label>
<Label Red='0' Key = '2'>left kidney
</Label>
</LabelTable></CaretExtension>
"""
AFNI_TABLE = """<AFNI_attributes><AFNI_atr atr_name="HISTORY_NOTE">"SECRET"</AFNI_atr>
<AFNI_atr ni_type="String" atr_name="VALUE_LABEL_DTABLE">
 "&quot;1&quot; &quot;liver&quot;&#x0a;&quot;2&quot; &quot;left k"
 "idney&quot;"
</AFNI_atr></AFNI_attributes>
"""
AFNI_ATLAS_TABLE = """<AFNI_atr atr_name="ATLAS_LABEL_TABLE">
 "&lt;ATLAS_POINT STRUCT=&quot;liver&quot; VAL=&quot;1&quot; /&gt;
 &lt;ATLAS_POINT VAL=&quot;2&quot; STRUCT=&quot;left kidney&quot; /&gt;"
</AFNI_atr>
"""
MRICRON_TABLE = "1\tliver\n2 left kidney\n"
TABLES = [(30, WORKBENCH_TABLE), (4, AFNI_TABLE), (4, AFNI_ATLAS_TABLE), (None, MRICRON_TABLE)]


def save_nifti_with_gap(code, content, **fields):
    """Write in.nii with one extension, or with `content` in place of extensions if `code` is None."""
    gap = bytes(4) + content + bytes(-len(content) % 16)
    if code is not None:
        gap = encode_extensions([Extension(code, content)])
    header = nibabel.Nifti1Image(np.ones((2, 2, 2), "u1"), np.eye(4)).header
    for name, value in {"vox_offset": header.sizeof_hdr + len(gap), **fields}.items():
        header[name] = value
    Path("in.nii").write_bytes(header.binaryblock + gap + b"\1" * 8)


@pytest.mark.parametrize(
    ("code", "content"),
    [
        (2, b"SECRET"),
        (4, b"SECRET"),
        (8, b"<subject>SECRET</subject>"),
        (0, b'{"global": {"const": {"InstitutionName": "SECRET"}}, "dcmmeta_shape": [2, 2, 2]}'),
        (0, b"\x10\0\x10\0PN\x06\0SECRET"),
        (0, b"\x10\0\x20\0\x06\0\0\0SECRET"),
        (6, b'{"PatientName": "SECRET"}'),
        (6, b'{"00100010": {"vr": "PN", "Value": ["SECRET"]}}'),
        (6, b"(0010,0010) SECRET"),
        (6, "Patient's Name: SECRET".encode("utf-16")),
        (6, AFNI_TABLE.encode()),
        (30, b"<MD>PatientID SECRET</MD>" + WORKBENCH_TABLE.encode()),
    ],
)
def test_extension_with_patient_data_is_dropped_by_convert(code, content):
    save_nifti_with_gap(code, content, db_name=b"SECRET")
    poolcli.convert_file("in.nii", "out.nii")
    assert b"SECRET" not in Path("out.nii").read_bytes().replace(b"\0", b"")
    assert read_volume("out.nii").label_names == read_volume("in.nii").label_names


def test_comment_extension_is_kept():
    save_nifti_with_gap(6, b"denoised")
    poolcli.pool_file("in.nii", "out.nii", "max", kernel=2)
    assert nibabel.load("out.nii").header.extensions[0].content.rstrip(b"\0") == b"denoised"


@pytest.mark.parametrize(("code", "table"), TABLES)
@pytest.mark.parametrize(
    ("bom", "encoding", "line_ending"),
    [(b"", "utf-8", "\r"), (codecs.BOM_UTF8, "utf-8", " \t\r\n"), (codecs.BOM_UTF16_LE, "utf-16-le", "\n")],
)
def test_label_table_with_any_bom_and_line_ending_gives_its_names(code, table, bom, encoding, line_ending):
    save_nifti_with_gap(code, bom + table.replace("\n", line_ending).encode(encoding), intent_code=1002)
    poolcli.convert_file("in.nii", "out.nii")
    assert read_volume("in.nii").label_names == NAMES
    assert read_volume("out.nii").label_names == NAMES


def test_stacked_label_maps_keep_the_names_of_every_input():
    save_nifti_with_gap(30, label_tables.encode_workbench_table({1: "liver"}))
    Path("in.nii").rename("first.nii")
    save_nifti_with_gap(30, label_tables.encode_workbench_table({2: "left kidney"}))
    poolcli.convert_file(["first.nii", "in.nii"], "out.nii", stack="t")
    assert read_volume("out.nii").label_names == NAMES


@pytest.mark.parametrize(("code", "table"), TABLES)
def test_mutated_label_table_gives_names_that_encode_as_valid_xml(code, table):
    patches = (b"<", b">", b'"', b"&#0;", b"&#xd800;", b"&#x1b;", b"<![CDATA[", b"]]>", b"\0", b"\r", b"9" * 30)
    for seed in range(SEED_COUNT or 100):
        content = mutate_bytes(table.encode(), seed, range(len(table)), patches)
        names = label_tables.parse_mricron_table(label_tables.decode_text(content))
        if code is not None:
            names = parse_label_names([Extension(code, content)])
        root = ElementTree.fromstring(label_tables.encode_workbench_table(names))
        assert [int(label.get("Key")) for label in root.iter("Label")] == list(names), seed


@pytest.mark.parametrize(
    ("prefix", "repeated"),
    [
        (b"<LabelTable><Label ", b'Key="1" '),
        (b"<LabelTable>", b'<Label Key="1"><![CDATA['),
        (b"<LabelTable><Label ", b"a='"),
        (b"<AFNI_atr ", b'"VALUE_LABEL_DTABLE" '),
        (b'<LabelTable><Label Key="1">&#', b"9"),
    ],
)
def test_repetitive_label_table_is_parsed_in_linear_time(prefix, repeated):
    start_time = time.process_time()
    parse_label_names([Extension(4, prefix + repeated * 50_000 + b";")])
    assert time.process_time() - start_time < 2
