"""Parses and encodes the label tables of NIfTI files: Workbench's XML, AFNI's attributes, and MRIcron's text.

Real tables are often not well-formed XML, so they are scanned with patterns. Each pattern takes linear time.
"""

import codecs
import re
import sys
from collections.abc import Mapping

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_INTEGER = r"[-+]?[0-9]{1,20}"
_CDATA = r"<!\[CDATA\[(.*?)(?:]]>|\Z)"
_ATTRIBUTE = re.compile(r"""(?<![\w.:-])([\w.:-]++)\s*+=\s*+("[^"]*+"|'[^']*+')""")
_WORKBENCH_LABEL = re.compile(rf"<Label\s(?P<attributes>[^<>]*+)>(?P<content>(?:{_CDATA}|[^<]++)*+)", re.DOTALL)
_CDATA_OR_REFERENCE = re.compile(rf"{_CDATA}|&(#[0-9]{{1,8}}|#x[0-9A-Fa-f]{{1,8}}|amp|lt|gt|quot|apos);", re.DOTALL)
_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\t": "&#9;", "\n": "&#10;", "\r": "&#13;"})
_NON_XML_CHARACTER = r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"

_AFNI_ELEMENT = re.compile(r"<AFNI_atr\s([^<>]*+)>([^<]*+)</AFNI_atr\s*+>")
_AFNI_TABLE_NAMES = ("VALUE_LABEL_DTABLE", "ATLAS_LABEL_TABLE")
_AFNI_ENTRY = re.compile(rf'"({_INTEGER})"[ \t]++"([^"\n]*+)"')
_AFNI_ATLAS_POINT = re.compile(r"<ATLAS_POINT\s([^<>]*+)")
_MRICRON_LINE = re.compile(rf"^[ \t]*+({_INTEGER})[ \t]++([^\0\n]++)", re.MULTILINE)


def decode_text(content: bytes) -> str:
    """Return `content` as text with LF line endings and no BOM. It may be UTF-8, Latin-1, or UTF-16 with a BOM."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    else:
        content = content.removeprefix(codecs.BOM_UTF8)
        try:
            text = content.decode()
        except UnicodeDecodeError:
            text = content.decode("latin-1")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_attributes(text: str) -> dict[str, str]:
    """Return the attributes in `text`, which is the inside of an XML start tag."""
    return {name: _unescape_xml(quoted_value[1:-1]).strip() for name, quoted_value in _ATTRIBUTE.findall(text)}


def _unescape_xml(text: str) -> str:
    """Return `text` with its references and CDATA sections resolved."""
    return _CDATA_OR_REFERENCE.sub(_resolve_match, text)


def _resolve_match(match: re.Match[str]) -> str:
    cdata, reference = match.groups()
    if reference is None:
        return str(cdata)
    if reference in _ENTITIES:
        return _ENTITIES[reference]
    code_point = int(reference[2:], 16) if reference.startswith("#x") else int(reference[1:])
    is_surrogate = 0xD800 <= code_point <= 0xDFFF
    return chr(code_point) if 0 < code_point <= sys.maxunicode and not is_surrogate else _REPLACEMENT


def parse_workbench_table(text: str) -> dict[int, str]:
    """Return the name of each label in the XML `text`."""
    names = {}
    for match in _WORKBENCH_LABEL.finditer(text) if "<LabelTable" in text else ():
        attributes = _parse_attributes(match["attributes"])
        key = attributes.get("Key", attributes.get("Index", ""))
        if re.fullmatch(_INTEGER, key):
            is_empty_element = match["attributes"].endswith("/")
            names[int(key)] = "" if is_empty_element else _unescape_xml(match["content"]).strip()
    return names


def _find_afni_tables(text: str) -> list[re.Match[str]]:
    """Return the matches of `_AFNI_ELEMENT` in `text` that are label tables."""
    elements = _AFNI_ELEMENT.finditer(text)
    return [match for match in elements if _parse_attributes(match[1]).get("atr_name") in _AFNI_TABLE_NAMES]


def parse_afni_tables(text: str) -> dict[int, str]:
    """Return the name of each label in AFNI's attributes `text`."""
    names: dict[int, str] = {}
    for match in _find_afni_tables(text):
        value = match[2].strip()
        if value.startswith('"') and "&quot;" in value:  # AFNI splits a long value into strings, at any character
            value = "".join(value.split('"')[1::2])
        table = _unescape_xml(value)
        names |= {int(key): name.strip() for key, name in _AFNI_ENTRY.findall(table)}
        for attributes in map(_parse_attributes, _AFNI_ATLAS_POINT.findall(table)):
            if "STRUCT" in attributes and re.fullmatch(_INTEGER, attributes.get("VAL", "")):
                names[int(attributes["VAL"])] = attributes["STRUCT"]
    return names


def extract_afni_tables(text: str) -> bytes:
    """Return AFNI attributes that hold only the label tables in `text`, or no bytes if it has none."""
    tables = "\n".join(match[0] for match in _find_afni_tables(text))
    xml = f'<?xml version="1.0" ?>\n<AFNI_attributes ni_form="ni_group" >\n{tables}\n</AFNI_attributes>\n'
    return xml.encode() if tables else b""


def parse_mricron_table(text: str) -> dict[int, str]:
    """Return the name of each label in `text`, whose lines hold a label and a name."""
    return {int(key): name.strip() for key, name in _MRICRON_LINE.findall(text) if name.strip()}


def encode_workbench_table(names: Mapping[int, str]) -> bytes:
    """Return Workbench's XML for the label `names`. A character that XML cannot hold becomes U+FFFD."""
    from poolcli.formats.metadata.attributes import get_label_color

    rows = []
    for key, name in names.items():
        red, green, blue = get_label_color(key)
        color = f'Red="{red:.3g}" Green="{green:.3g}" Blue="{blue:.3g}" Alpha="{1 if key else 0}"'
        escaped_name = re.sub(_NON_XML_CHARACTER, _REPLACEMENT, name).translate(_ESCAPES)
        rows.append(f'<Label Key="{key}" {color}>{escaped_name}</Label>\n')
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<CaretExtension><VolumeInformation Index="0">'
        f"<LabelTable>\n{''.join(rows)}</LabelTable>"
        "<VolumeType>Label</VolumeType></VolumeInformation></CaretExtension>\n"
    ).encode()
